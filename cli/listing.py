"""What `ls` shows of runs and of settings: as the columns of a table, and as records for JSON and CSV."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from ..common.durations import format_duration
from ..common.errors import first_few
from ..common.text import counted
from ..listeners.logs.runs import RunRow, differing_params
from ..listeners.selection import is_evaluation
from ..trackers.events import OWN_PREFIX, SYSTEM_PREFIX
from .cells import LONGEST_CELL, alerts_cell, best_cell, cut, in_one_unit, param_cells, rollbacks_cell, status_cell
from .output import figure
from .results import SECTIONS, STATUSES, Field, Fields, Group, Spread, as_number, identity
from .terminal import Column

_COLOURS = {"running": "green", "paused": "yellow", "failed": "red", "killed": "red", "unreadable": "red"}

# The ranks of the columns. A narrow terminal loses them in this order.
EXTRA, MINOR, PARAM, USEFUL, ASKED_FOR, VITAL = range(6)
_FIRST_PARAMS = 3
_MOST_SPARSE_COLUMNS = 4


@dataclass
class Listing:
    """A table with the `remarks` that go below it, and the numbers of its rows that are `live`."""

    columns: list[Column]
    remarks: list[str] = field(default_factory=list[str])
    live: Collection[int] = ()


def of_runs(rows: Sequence[RunRow], shown: Sequence[Field]) -> Listing:
    """A line for each run. Its last columns are what is `shown`, and the params and tags that differ."""
    monitors = {row["monitor"] for row in rows} - {None}
    bests = [(row["best_value"], row["monitor"]) for row in rows]
    has_sweeps = len({row["sweep"] for row in rows} - {None}) > 1
    columns = [
        *run_columns(rows),
        *([Column("Sweep", [_text(row["sweep"]) for row in rows], USEFUL)] if has_sweeps else []),
        *if_any(Column("Copy of", [row["copy_of"] or "" for row in rows], MINOR, least=20)),
        Column(
            best_heading(monitors),
            ["" if value is None else best_cell(value, key, names_metric=len(monitors) > 1) for value, key in bests],
            VITAL if monitors else EXTRA,
        ),
        Column("At", [_text(row["best_step"]) for row in rows], MINOR if monitors else EXTRA),
        *if_any(_of_latest(rows, monitors)),
        Column("Age", ["" if row["age"] is None else in_one_unit(row["age"]) for row in rows], MINOR),
        *(_of_field(each, rows, ASKED_FOR) for each in shown),
        *param_columns(rows, shown),
    ]
    return Listing(columns, [_tally_of_runs(rows)], {at for at, row in enumerate(rows) if row["status"] == "running"})


def run_columns(rows: Sequence[RunRow]) -> list[Column]:
    """Which runs they are, and how far."""
    statuses = [status_cell(row["status"], row["reason"]) for row in rows]
    names = ["" if row["name"] == os.path.basename(row["run"]) else row["name"] or "" for row in rows]  # noqa: PTH119
    lefts = ["" if row["seconds_left"] is None else _time_left(row["seconds_left"]) for row in rows]
    return [
        Column("Run", [row["run"] for row in rows], least=26),
        *if_any(_of_values("Name", names, USEFUL)),
        Column(
            "Status",
            statuses,
            VITAL,
            least=max((len(row["status"]) for row in rows), default=0),
            narrowed=lambda width: [_status_within(cell, width) for cell in statuses],
            styles=[_COLOURS.get(row["status"], "") for row in rows],
        ),
        Column("Step", list(map(_step_cell, rows)), ASKED_FOR),
        *if_any(_of_alerts(rows)),
        *if_any(Column("Went back", [cut(rollbacks_cell(row["rollbacks"])) for row in rows], ASKED_FOR, least=16)),
        *if_any(Column("Left", lefts, USEFUL)),
    ]


def param_columns(rows: Sequence[RunRow], shown: Sequence[Field]) -> list[Column]:
    """The params and the tags that differ, but for those that are `shown` anyway."""
    taken = {(each.section, each.key) for each in shown}
    params = [key for key in _differing_params(rows) if ("params", key) not in taken]
    tags = [key for key in _differing_tags(rows) if ("tags", key) not in taken]
    # Each framework has dozens of params of its own, whose columns would be mostly empty.
    complete = [row["params"] for row in rows if row["params"] and row["step"]]
    sparse = {key for key in params if not all(key in each for each in complete)}
    folded = sparse if len(sparse) > _MOST_SPARSE_COLUMNS else set[str]()
    columns: list[Column] = []
    fields = Fields(rows)
    for section, keys in {"params": [key for key in params if key not in folded], "tags": tags}.items():
        for number, key in enumerate(keys):
            named = Field(fields.name_of(section, key), section, key)
            columns.append(_of_field(named, rows, PARAM if number < _FIRST_PARAMS else EXTRA))
    return [*columns, *if_any(_of_sparse([key for key in params if key in folded], rows))]


def _of_sparse(keys: Sequence[str], rows: Sequence[RunRow]) -> Column:
    """Each run's own among `keys`: those whose values differ, or else the first few, and the number of the rest."""
    varying = set(differing_params([(row["params"], False) for row in rows]) if keys else ())

    @cache
    def cells_of(key: str) -> list[str]:
        return param_cells([row["params"].get(key, "") for row in rows])

    def cell(at: int, row: RunRow) -> str:
        own = [key for key in keys if key in row["params"]]
        named = [key for key in own if key in varying] or own[:_FIRST_PARAMS]
        rest = f" +{len(own) - len(named)}" if len(own) > len(named) else ""
        return " ".join(f"{key}={cells_of(key)[at]}" for key in named) + rest

    return Column("Other params", [cell(at, row) for at, row in enumerate(rows)], PARAM, least=24)


def of_groups(groups: Sequence[Group[RunRow]], by: Sequence[Field], shown: Sequence[Field]) -> Listing:
    """A line for each setting, with means and standard deviations."""
    monitors = {group.monitor for group in groups} - {None}
    bests = [spread_cell(group.best, group.best.n) for group in groups]
    if len(monitors) > 1:
        bests = [cell and f"{cell} {group.monitor}" for cell, group in zip(bests, groups, strict=True)]
    statuses = [_tally(group.rows) for group in groups]
    columns = [
        *(_of_values(each.name, [group.shown[each.name] for group in groups], VITAL) for each in by),
        Column("n", [str(size_of(group)) for group in groups], VITAL),
        *([Column(best_heading(monitors), bests, VITAL)] if monitors else []),
        *(Column(each.name, [_group_cell(group, each) for group in groups], ASKED_FOR, least=28) for each in shown),
        Column("Status", statuses, USEFUL, least=24, narrowed=partial(_tallies_within, statuses)),
    ]
    rows = [row for group in groups for row in group.rows]
    remarks = [f"{counted(len(groups), 'setting')} of {_tally_of_runs(rows)}"]
    varying = list(dict.fromkeys(key for group in groups for key in _differing_params(group.rows)))
    if varying:
        remarks.append(f"mean ± standard deviation over {first_few(varying)}")
    # A setting that has only had the easy folds so far would seem to win.
    covered = {frozenset(_values_of(varying, group.rows, needs_best=bool(monitors))) for group in groups}
    if len(covered) > 1 and len(set(map(size_of, groups))) > 1:
        remarks.append("the settings do not have results for the same ones")
    return Listing(columns, remarks)


def size_of(group: Group[RunRow]) -> int:
    """The number of its runs that have a best, or of all if they monitor nothing."""
    return group.best.n if group.monitor else len(group.rows)


def group_record(group: Group[RunRow], shown: Sequence[Field]) -> dict[str, Any]:
    """What `--json` says of a setting."""
    record: dict[str, Any] = {"params": group.params, "n": size_of(group), "monitor": group.monitor, "mode": group.mode}
    record |= {"best_mean": group.best.mean, "best_std": group.best.std}
    for each in shown:
        if texts := _texts_in(group, each):
            record[f"{each.name}_values"] = texts
        spread = group.spread(each)
        record |= {f"{each.name}_mean": spread.mean, f"{each.name}_std": spread.std, f"{each.name}_n": spread.n}
    statuses = Counter(row["status"] for row in group.rows)
    return record | {"statuses": dict(statuses), "runs": [row["run"] for row in group.rows]}


def flat_records(records: Iterable[dict[str, Any]]) -> tuple[list[str], list[dict[str, Any]]]:
    """The columns and the rows for a spreadsheet, named as ``pandas.json_normalize`` would."""
    columns: dict[str, dict[str, None]] = {}
    rows: list[dict[str, Any]] = []
    for record in records:
        row: dict[str, Any] = {}
        for name, value in record.items():
            is_section = name in (*SECTIONS, "statuses")
            cells = {f"{name}.{key}": cell for key, cell in value.items()} if is_section else {name: value}
            columns.setdefault(name, {}).update(dict.fromkeys(cells))
            row |= cells
        if "alerts" in row:
            row |= {"alerts": alerts_cell(row["alerts"]), "rollbacks": rollbacks_cell(row["rollbacks"])}
        rows.append(row)
    return list(dict.fromkeys(column for names in columns.values() for column in names)), rows


def _of_alerts(rows: Sequence[RunRow]) -> Column:
    cells = [cut(alerts_cell(row["alerts"])) for row in rows]
    styles = ["" if all(alert["is_over"] for alert in row["alerts"]) else "yellow" for row in rows]
    return Column("Alerts", cells, ASKED_FOR, least=16, styles=styles)


def _step_cell(row: RunRow) -> str:
    """That of a live run also says where it is to end."""
    is_on_its_way = row["status"] == "running" and row["planned_step"] is not None
    return f"{row['step'] or 0}/{row['planned_step']}" if is_on_its_way else _text(row["step"])


def _time_left(seconds: float) -> str:
    """An estimate has no tenths of a second."""
    return f"{seconds:.0f}s" if seconds < 59.5 else format_duration(max(seconds, 60))


def _of_values(heading: str, values: Sequence[Any], rank: int) -> Column:
    cells = partial(param_cells, ["" if value is None else value for value in values])
    return Column(heading, cells(LONGEST_CELL), rank, least=16, narrowed=cells)


def _of_field(shown: Field, rows: Sequence[RunRow], rank: int) -> Column:
    if shown.section in ("last", "at_best"):
        return Column(shown.name, ["" if (value := shown.of(row)) is None else figure(value) for row in rows], rank)
    return _of_values(shown.name, list(map(shown.as_shown, rows)), rank)


def _of_latest(rows: Sequence[RunRow], monitors: set[str | None]) -> Column:
    """The latest value of each live run: the monitored one, or until there is one, a loss."""
    keys = [_key_to_follow(row) if row["status"] == "running" else None for row in rows]
    found = set(keys) - {None}
    is_plain = found == monitors and len(found) == 1
    heading = "Last" if is_plain or len(found) != 1 else f"Last {next(iter(found))}"
    cells = [
        "" if key is None else best_cell(row["last"][key], key, names_metric=len(found) > 1 and {key} != monitors)
        for row, key in zip(rows, keys, strict=True)
    ]
    return Column(heading, cells, USEFUL, least=12, narrowed=lambda width: [cut(cell, width) for cell in cells])


def _key_to_follow(row: RunRow) -> str | None:
    keys = (key for key in row["last"] if not key.startswith(SYSTEM_PREFIX))
    return min(keys, key=lambda key: rank_of(key, [row["monitor"]]), default=None)


def rank_of(key: str, monitored: Collection[str | None]) -> tuple[bool, bool, bool]:
    """A monitored key comes first, then losses, then scores."""
    return key not in monitored, "loss" not in key.lower(), not is_evaluation(key)


def _differing_params(rows: Sequence[RunRow]) -> list[str]:
    return differing_params([(row["params"], bool(row["step"])) for row in rows])


def _differing_tags(rows: Sequence[RunRow]) -> list[str]:
    """A run that is listed alone shows all of its own."""
    readable = [row["tags"] for row in rows if row["status"] != "unreadable"]
    keys = dict.fromkeys(key for tags in readable for key in tags if not key.startswith(f"{OWN_PREFIX}."))
    return [key for key in keys if len(readable) == 1 or len({tags.get(key) for tags in readable}) > 1]


def _values_of(keys: Sequence[str], rows: Sequence[RunRow], *, needs_best: bool) -> Iterable[object]:
    having = (row for row in rows if row["best_value"] is not None or not needs_best)
    return (tuple(identity(row["params"].get(key)) for key in keys) for row in having)


def _group_cell(group: Group[RunRow], shown: Field) -> str:
    return cut(", ".join(_texts_in(group, shown))) or spread_cell(group.spread(shown), size_of(group))


def _texts_in(group: Group[RunRow], shown: Field) -> list[str]:
    """The different values, unless all are numbers."""
    values = [value for value in map(shown.of, group.rows) if value is not None]
    return [] if None not in map(as_number, values) else list(dict.fromkeys(param_cells(values, 2**31)))


def spread_cell(spread: Spread, usual_count: int) -> str:
    """A mean with its standard deviation, and with its count if that is not the usual one."""
    if spread.mean is None:
        return ""
    std = "" if spread.std is None else f" ± {float(f'{spread.std:.2g}'):g}"
    return figure(spread.mean) + std + ("" if spread.n == usual_count else f" (n={spread.n})")


def best_heading(monitors: set[str | None]) -> str:
    """It names the metric, if all have the same."""
    return f"Best {next(iter(monitors))}" if len(monitors) == 1 else "Best"


def _status_within(cell: str, width: int) -> str:
    """A few letters of a reason say nothing."""
    status = cell.partition(":")[0]
    return cut(cell, width) if len(cell) <= width or width >= len(status) + 10 else status


def _tally(rows: Sequence[RunRow]) -> str:
    counts = Counter(row["status"] for row in rows)
    return ", ".join(f"{counts[status]} {status}" for status in STATUSES if counts[status])


def _tallies_within(tallies: Sequence[str], width: int) -> list[str]:
    """Each count whole, or not at all."""
    return [each if len(each) <= width else each[: width - 3].rpartition(",")[0] + ", ..." for each in tallies]


def _tally_of_runs(rows: Sequence[RunRow]) -> str:
    return f"{counted(len(rows), 'run')}: {_tally(rows)}" if rows else "0 runs"


def if_any(column: Column) -> list[Column]:
    """The column, unless it is empty."""
    return [column] if any(column.cells) else []


def _text(number: int | None) -> str:
    return "" if number is None else str(number)
