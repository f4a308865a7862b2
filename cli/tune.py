"""`resultbus tune`: choose the stopping rule from past runs."""

import dataclasses
import math
from pathlib import Path
from typing import Annotated

import typer

from ..common.errors import ConfigError
from ..listeners.logs.reading import each_run
from ..listeners.selection import MetricSelection
from ..policies.tuning.inputs import ENOUGH_RUNS, Curve, Tuning, read_curves
from ..policies.tuning.tune import tune_on
from ..training.config.files import to_yaml_line
from ..training.outputs import Output
from . import options
from .output import progress_bar, say, say_json, table

_MOST_RUNS_DRAWN = 60


def tune(
    logs: options.Logs,
    config: options.Config = None,
    monitor: options.Monitor = None,
    mode: options.Mode = None,
    max_regret: Annotated[
        float, typer.Option(help="How much of the metric a run may lose on average, as a share.", metavar="X")
    ] = 0.01,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Also write a page with charts.", metavar="FILE")
    ] = None,
    overwrite: options.Overwrite = False,
    step_column: options.StepColumn = None,
    pattern: options.Pattern = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """From finished runs of one kind, find the cheapest rule that stays within the regret, and print it as config.

    What it expects of the rule comes from runs that were held out of the search.
    """
    if not 0 <= max_regret < 1:
        raise ConfigError(f"expected a share from 0 to below 1, such as 0.01 for 1%, got {max_regret}", "--max-regret")
    given = options.PolicyFlags(config, monitor, mode).resolved().get("monitor")
    if given is None:
        raise options.no_monitor()
    selection = MetricSelection.of(given)
    page = None if output is None else options.page_output(output, "tune", overwrite)
    logs = each_run(logs)
    hints = options.hints(step_column, pattern)
    with progress_bar("Reading the runs") as progress:
        curves = read_curves(enumerate(logs), selection, hints, lambda done: progress(done / len(logs)))
        tuning, stopped = tune_on(curves, selection, max_regret)
    if as_json:
        say_json(dataclasses.asdict(tuning))
    else:
        say(*_as_config(tuning), "", *(f"# {line}".rstrip() for line in _remarks(tuning)))
    if page is not None:
        _write_page(page, tuning, stopped)


def _remarks(tuning: Tuning) -> list[str]:
    """The notes come first, since they may say not to paste the rule."""
    notes = [*(f"  {note}." for note in tuning.notes), ""] if tuning.notes else []
    return [*notes, *table(_expectation_rows(tuning)), "", *table(_trade_off_rows(tuning))]


def _as_config(tuning: Tuning) -> list[str]:
    """The rule as lines to paste into a config."""
    stop = ["stop:", *(f"  - {to_yaml_line(entry)}" for entry in tuning.stop)]
    return [f"monitor: {to_yaml_line(tuning.monitor)}", *(stop if tuning.stop else ["stop: []  # Do not stop early."])]


def _expectation_rows(tuning: Tuning) -> list[tuple[str, str]]:
    """What to expect of the rule, and how sure that is."""
    if not tuning.stop:
        return [
            ("Why", f"no rule saves training within a regret of {_percent(tuning.max_regret)} on {tuning.runs} runs")
        ]
    least, most = tuning.training_saved_interval
    lowest, highest = tuning.mean_regret_interval
    sure = "90% sure: " if tuning.runs >= ENOUGH_RUNS else ""
    return [
        ("Judged on", f"{tuning.runs} runs, each held out of the search in turn"),
        ("Training saved", f"{tuning.training_saved:.1%} ({sure}{least:.1%} to {most:.1%})"),
        ("Mean regret", f"{_percent(tuning.mean_regret)} ({sure}{_percent(lowest)} to {_percent(highest)})"),
        ("Worst regret", _percent(tuning.worst_regret)),
    ]


def _trade_off_rows(tuning: Tuning) -> list[tuple[str, ...]]:
    """A header, and a row for each regret around the one that was asked for."""
    rows = [
        (
            f"{other.max_regret:g} (chosen)" if other.max_regret == tuning.max_regret else f"{other.max_regret:g}",
            f"{other.training_saved:.1%}",
            _percent(other.mean_regret),
            _percent(other.worst_regret),
        )
        for other in tuning.trade_off
    ]
    return [("--max-regret", "Training saved", "Mean regret", "Worst regret"), *rows]


def _percent(regret: float) -> str:
    return f"{regret:.2%}" if regret >= 1e-4 or not regret else f"{100 * regret:.1g}%"


def _write_page(output: Output, tuning: Tuning, stopped: list[tuple[Curve, int]]) -> None:
    """The rule, its trade-off, and where it stops. `stopped` has each run with the evaluation at which it does."""
    # Imported late, since it needs the extra `report`.
    from .pages.page import Page, PageTable, plain_line, rendered, write_page

    regrets = [100 * other.mean_regret for other in tuning.trade_off]
    savings = [100 * other.training_saved for other in tuning.trade_off]
    trade_off_chart = {"kind": "lines", "xTitle": "mean regret, %", "yTitle": "training saved, %", "height": 360}
    chosen = (100 * tuning.mean_regret, 100 * tuning.training_saved, "chosen")

    metric = str(tuning.monitor["metric"])
    drawn = stopped[:: math.ceil(len(stopped) / _MOST_RUNS_DRAWN)]
    cut_short = [(run, stop) for run, stop in drawn if stop < len(run.steps) - 1]
    lines = [plain_line(run.name, run.steps[stop:], run.values[stop:], is_grey=True) for run, stop in cut_short]
    lines += [plain_line(run.name, run.steps[: stop + 1], run.values[: stop + 1]) for run, stop in drawn]

    header, *rows = _trade_off_rows(tuning)
    title = f"A stopping rule for {metric}"
    body = rendered(
        "tuning_page",
        title=title,
        tuning=tuning,
        config="\n".join(_as_config(tuning)),
        expectations=_expectation_rows(tuning),
        trade_off=PageTable(header, rows),
        trade_off_chart=trade_off_chart | {"lines": [plain_line("held out", regrets, savings)], "star": chosen},
        runs_drawn=len(drawn),
        runs_chart={"kind": "lines", "xTitle": "step", "yTitle": metric, "height": 480, "lines": lines},
    )
    write_page(output, Page(title, body, {}))
