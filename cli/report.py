"""`resultbus report`: one page that shows runs side by side."""

from pathlib import Path
from typing import Annotated

import typer

from ..common.errors import ResultbusError
from ..listeners.logs.reading import each_run
from . import options
from .output import complain, reading_lines, say
from .pages.shown_run import ShownRun, read_run, without_values


def report(
    logs: options.Logs,
    output: Annotated[Path, typer.Option("--output", "-o", help="The page to write.", metavar="FILE")] = Path(
        "report.html"
    ),
    overwrite: options.Overwrite = False,
    metrics: Annotated[
        list[str] | None,
        typer.Option(help="Chart only these keys, such as 'val/*', beside the monitored one.", metavar="PATTERN"),
    ] = None,
    config: options.Config = None,
    monitor: options.Monitor = None,
    mode: options.Mode = None,
    patience: options.Patience = None,
    patience_steps: options.PatienceSteps = None,
    min_delta: options.MinDelta = None,
    step_column: options.StepColumn = None,
    pattern: options.Pattern = None,
) -> None:
    """Write one self-contained page with the curves of the logs, and the best, the stop and the checkpoints marked.

    With policies those are what `replay` finds. Without, they are what a run folder of resultbus has recorded.
    """
    from .pages.runs import write_runs_page  # Imported late, since it needs the extra `report`.

    policies = options.PolicyFlags(config, monitor, mode, patience, patience_steps, min_delta).resolved()
    hints = options.hints(step_column, pattern)
    page = options.page_output(output, "report", overwrite)
    runs: list[ShownRun] = []
    errors: list[ResultbusError] = []
    for log in each_run(logs):
        try:
            runs.append(read_run(log, policies, hints, metrics))
        except ResultbusError as error:  # A sweep has its crashes, and they belong in its table.
            errors.append(error)
            runs.append(without_values(log, error))
    if len(errors) == len(runs):
        raise errors[0]
    for error in errors:
        complain(error)
    write_runs_page(page, runs)
    say(f"Wrote {output}")
    if printed := next((run for run in runs if run.readings), None):
        say(f"{printed.name} was read like this:", *reading_lines(printed.readings))
