"""`resultbus show`: the curves of a few runs in the terminal, and how each of them stands."""

from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from ..common.errors import needs_extra
from . import options
from .cells import alerts_cell
from .terminal import keep_live, put


def show(
    logs: options.Logs,
    metrics: Annotated[
        list[str] | None, typer.Option(help="Draw only these keys, such as 'val/*'.", metavar="PATTERN")
    ] = None,
    x: options.X = "step",
    where: options.Where = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it live, until Ctrl-C.")] = False,
    monitor: options.Monitor = None,
    mode: options.Mode = None,
    step_column: options.StepColumn = None,
    pattern: options.Pattern = None,
) -> None:
    """Draw the curves of the logs, with each run's latest values, speed, best and patience left.

    Of more than eight runs, it draws the best one, the live ones, and then the next best.
    """
    with needs_extra("show"):
        from .drawn_runs import DrawnRuns
        from .screen import screen

    if monitor or mode:
        options.PolicyFlags(None, monitor, mode).resolved()
    drawn = DrawnRuns(logs, options.hints(step_column, pattern), metrics, x, where or [], monitor, mode)
    console = Console()

    def look() -> tuple[list[Text], object]:
        drawn.refresh(final=False)
        lines = screen(drawn, console, console.height - 1 if console.is_terminal else None)
        return lines, [
            (run.row["status"], alerts_cell(run.row["alerts"]), repr(run.curves.latest)) for run in drawn.runs
        ]

    if watch:
        keep_live(console, look)
    else:
        drawn.refresh(final=True)
        drawn.require_values()
        put(console, screen(drawn, console, None))
