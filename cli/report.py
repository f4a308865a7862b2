"""`resultbus report`: one page that shows runs side by side."""

import logging
import signal
import time
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..common.errors import first_few
from ..training.outputs import Output
from . import options
from .output import complain, progress_bar, reading_lines, say
from .replay import has_policy

if TYPE_CHECKING:
    from .pages.runs import RunsPage

_REFRESH_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 10.0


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
    x: options.X = "step",
    where: options.Where = None,
    group_by: options.GroupBy = None,
    show: Annotated[
        list[str] | None, typer.Option(help="Add a column, such as 'at_best.val/acc'.", metavar="KEY")
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep the page current while it is open, until Ctrl-C.")
    ] = False,
    config: options.Config = None,
    monitor: options.Monitor = None,
    mode: options.Mode = None,
    patience: options.Patience = None,
    patience_steps: options.PatienceSteps = None,
    min_delta: options.MinDelta = None,
    blowup: options.Blowup = False,
    step_column: options.StepColumn = None,
    pattern: options.Pattern = None,
) -> None:
    """Write one self-contained page with the curves of the logs, and the best, the stop and the checkpoints marked.

    With policies those are what `replay` finds. Without, they are what a run folder of resultbus has recorded.
    """
    # Imported late, since they need the extra `report`.
    from .pages.runs import Choice, RunsPage
    from .pages.shown_run import Reading

    policies = options.PolicyFlags(config, monitor, mode, patience, patience_steps, min_delta, blowup).resolved()
    hints = options.hints(step_column, pattern)
    choice = Choice(where or (), group_by or (), show or ())
    asked = [*choice.where, *choice.group_by, *choice.show]
    runs = RunsPage(logs, Reading(hints, metrics, x, policies if has_policy(policies) else None, asked), choice)
    (_keep_current if watch else _write_once)(runs, options.page_output(output, "report", overwrite))


def _write_once(followed: "RunsPage", output: Output) -> None:
    from .curves import lack_among, require_readable
    from .pages.page import write_page

    with progress_bar("Reading") as progress:
        followed.refresh(final=True, progress=progress)
    runs = followed.runs
    require_readable({run.curves: run.error for run in runs})
    if lack := lack_among([run.curves for run in runs], (key for run in runs for key, _ in run.media)):
        raise lack
    for run in runs:
        if problem := run.error or (run.curves.latest and run.curves.lack_of_x()):
            complain(problem)
    write_page(output, followed.page(_notes(followed)))
    say(f"Wrote {output.path}")
    if printed := next((run for run in runs if run.curves.log.request.readings), None):
        say(f"{printed.name} was read like this:", *reading_lines(printed.curves.log.request.readings))


def _keep_current(followed: "RunsPage", output: Output) -> None:
    from .pages.live import LivePage

    shown: object = None
    told, earlier = set[str](), set[str]()
    with suppress(KeyboardInterrupt), _ending_like_ctrl_c(), _reporting_once(), LivePage(output) as live:
        while True:
            began = time.monotonic()
            state = followed.refresh(final=False)
            notes = [*_notes(followed), *followed.problems]
            live.show(followed.page(notes) if (state, notes) != shown else None)
            if shown is None:
                say(f"Wrote {output.path}. It stays current in a browser until you press Ctrl-C here.")
            shown = (state, notes)
            # A run that is being made looks faulty for a moment, so only what lasts is told.
            problems = {*followed.problems, *(str(run.error) for run in followed.runs if run.error)}
            for problem in sorted((problems & earlier) - told):
                told.add(problem)
                complain(problem)
            earlier = problems
            # It should take no more than a fifth of a core from the runs.
            time.sleep(min(max(_REFRESH_SECONDS, 4 * (time.monotonic() - began)), _LONGEST_PAUSE_SECONDS))


@contextmanager
def _ending_like_ctrl_c() -> Generator[None]:
    """So that `kill` and a closed terminal leave a page that stands alone, too."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]  # Not under `nohup`.
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def _reporting_once() -> Generator[None]:
    """Each replay of a log would say again what is odd about it."""
    told: set[str] = set()

    def is_news(record: logging.LogRecord) -> bool:
        was_told = record.getMessage() in told
        told.add(record.getMessage())
        return not was_told

    logger = logging.getLogger("resultbus")
    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)


def _notes(followed: "RunsPage") -> list[str]:
    """What the reader of the page must know to understand what it lacks."""
    notes = [f"Only the runs with {' and '.join(followed.choice.where)}"] if followed.choice.where else []
    if names := [run.name for run in followed.runs if run.curves.latest and run.curves.lack_of_x()]:
        notes.append(f"No curves are drawn of {first_few(names)}, for want of {followed.reading.x!r}")
    return notes
