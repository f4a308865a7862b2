"""The tables of a report: one with a row for each run, and under `--group-by` one with a row for each setting."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ...common.plain import param_text
from ..cells import alerts_cell, best_cell, param_cells, rollbacks_cell, status_cell
from ..listing import best_heading, spread_cell
from ..output import figure, listed
from ..results import Field, Fields, Group, Spread
from .shown_run import ShownRun


class Entry(NamedTuple):
    """A run with its short name, the number of its sweep, and the name of the run that it copies."""

    name: str
    run: ShownRun
    sweep: int | None
    copy_of: str


class Column(NamedTuple):
    """The filter knows it by `name`. Where a cell shortens its value, `whole` has all of that."""

    heading: str
    cells: Sequence[str]
    name: str = ""
    whole: Sequence[str] = ()


def value_column(heading: str, values: Sequence[Any]) -> Column:
    """That of a param or a tag. None is a run without it."""
    given = ["" if value is None else value for value in values]
    return Column(heading, param_cells(given), whole=list(map(param_text, given)))


def param_values(key: str, entries: Iterable[Entry]) -> list[Any]:
    """None for a run that lacks it, and a text where it is set to None."""
    return [Field(key, "params", key).as_shown(entry.run.row) for entry in entries]


def runs_table(
    entries: list[Entry], params: list[str], scores: list[str], shown: list[Field], *, is_simulated: bool
) -> list[Column]:
    """`scores` are keys with one value. Columns that are empty in all rows are left out."""
    runs = [entry.run for entry in entries]
    monitored = {run.metric for run in runs} - {None}
    stops, keeps = ("Would stop at", "Would keep") if is_simulated else ("Stop at", "Checkpoints")
    names = [run.row.get("name") for run in runs]
    tags = dict.fromkeys(key for run in runs for key in run.row.get("tags", ()))
    replays = [run.replay if run.replay and run.stop else None for run in runs]
    bests = [best_cell(run.best.value, run.metric, names_metric=len(monitored) > 1) if run.best else "" for run in runs]
    numbers_sweeps = len({entry.sweep for entry in entries} - {None}) > 1
    name_of = Fields([run.row for run in runs]).name_of
    columns = [
        Column("Run", [entry.name for entry in entries]),
        Column("Status", [status_cell(run.row.get("status", ""), run.row.get("reason")) for run in runs]),
        Column("Alerts", [alerts_cell(run.row.get("alerts", ())) for run in runs]),
        Column("Went back", [rollbacks_cell(run.row.get("rollbacks", ())) for run in runs]),
        value_column("Name", names),
        Column("Sweep", [str(entry.sweep) if entry.sweep and numbers_sweeps else "" for entry in entries]),
        Column("Copy of", [entry.copy_of for entry in entries], "copy_of"),
        Column("Step", [_progress(run) for run in runs]),
        Column(best_heading(monitored), bests, "best"),
        Column("At", [str(run.best.step) if run.best else "" for run in runs], "best_step"),
        *(value_column(field.name, [field.as_shown(run.row) for run in runs]) for field in shown),
        *(value_column(name_of("params", key), param_values(key, entries)) for key in params),
        *(Column(key, [_figure(score_of(run, key)) for run in runs]) for key in scores),
        *(value_column(name_of("tags", key), [run.row.get("tags", {}).get(key) for run in runs]) for key in tags),
        Column(stops, [str(run.stop.step) if run.stop else "" for run in runs], "stop"),
        Column("Steps saved", [str(replay.steps_saved) if replay else "" for replay in replays]),
        Column("Gives up", [figure(replay.given_up) if replay else "" for replay in replays]),
        Column(keeps, [listed(run.kept) if run.kept else "" for run in runs]),
        Column("Why it stops", [f"{run.stop.reason}: {run.stop.message}" if run.stop else "" for run in runs]),
    ]
    return _filled(columns)


def groups_table(
    groups: list[Group[Any]], members: list[list[ShownRun]], scores: list[str], shown: list[Field]
) -> list[Column]:
    """Each of `groups` comes with its runs in `members`."""
    monitored = {group.monitor for group in groups} - {None}

    def spreads(heading: str, found: Iterable[Spread]) -> Column:
        return Column(heading, [spread_cell(*pair) for pair in zip(found, map(len, members), strict=True)])

    return _filled(
        [
            *(value_column(name, [group.shown[name] for group in groups]) for name in groups[0].params),
            Column("Runs", [str(len(runs)) for runs in members]),
            Column("Running", [str(sum(run.row.get("status") == "running" for run in runs) or "") for runs in members]),
            Column("Monitor", [group.monitor or "" if len(monitored) > 1 else "" for group in groups]),
            spreads(best_heading(monitored), (group.best for group in groups)),
            *(spreads(field.name, (group.spread(field) for group in groups)) for field in shown),
            *(spreads(key, (Spread.of(score_of(run, key) for run in runs) for runs in members)) for key in scores),
        ]
    )


def group_names(groups: list[Group[Any]]) -> list[str]:
    """Such as ``lr=0.01, width=64``."""
    names = list(groups[0].params) if groups else []
    cells = {name: value_column(name, [group.shown[name] for group in groups]).cells for name in names}
    texts = [", ".join(f"{name}={cells[name][at] or 'none'}" for name in names) for at in range(len(groups))]
    has_several = len({group.monitor for group in groups}) > 1
    return [f"{text} ({group.monitor})" if has_several else text for text, group in zip(texts, groups, strict=True)]


def score_of(run: ShownRun, key: str) -> float | None:
    """The one value of a key such as a test score."""
    latest = run.curves.latest.get(key)
    return latest.value if latest else None


def _filled(columns: list[Column]) -> list[Column]:
    """Without the empty ones, and those that `--show` has added already."""
    distinct: dict[tuple[str, ...], Column] = {}
    for column in columns:
        if any(column.cells):
            distinct.setdefault((column.heading, *column.cells), column)
    return list(distinct.values())


def _progress(run: ShownRun) -> str:
    """How far a live run has come."""
    step, planned = run.row.get("step"), run.row.get("planned_step")
    if run.row.get("status") != "running" or step is None:
        return ""
    return f"{step} of {planned}" if planned else str(step)


def _figure(value: float | None) -> str:
    return "" if value is None else figure(value)
