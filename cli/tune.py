"""`resultbus tune`: choose the stopping rule from past runs."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from ..common.errors import ConfigError
from ..listeners.logs.reading import each_run
from ..listeners.selection import MetricSelection
from ..policies.tuning.inputs import Tuning, read_curves
from ..policies.tuning.tune import tune_on
from . import options
from .output import progress_bar, say, say_json, table
from .pages.page import require_page_or_nothing
from .tuning_text import as_config, expectation_rows, trade_off_rows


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
    if output is not None:
        require_page_or_nothing(output)
    logs, hints = each_run(logs), options.hints(step_column, pattern)
    with progress_bar("Reading the runs") as progress:
        curves = read_curves(enumerate(logs), selection.key, hints, lambda done: progress(done / len(logs)))
        tuning, stopped = tune_on(curves, selection, max_regret)
    if as_json:
        say_json(dataclasses.asdict(tuning))
    else:
        say(*as_config(tuning), "", *(f"# {line}".rstrip() for line in _remarks(tuning)))
    if output is not None:
        from .pages.tuning import write_tuning_page  # It imports plotly, which is an extra.

        write_tuning_page(output, tuning, stopped)


def _remarks(tuning: Tuning) -> list[str]:
    """The notes come first, since they may say not to paste the rule."""
    notes = [*(f"  {note}." for note in tuning.notes), ""] if tuning.notes else []
    return [*notes, *table(expectation_rows(tuning)), "", *table(trade_off_rows(tuning))]
