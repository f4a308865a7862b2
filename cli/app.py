"""The list of subcommands, and how bad input ends them."""

import io
import sys
import warnings

import typer

from ..trackers.common.errors import ResultbusError
from .check import check
from .export import export
from .output import complain
from .replay import replay
from .report import report
from .sync import sync
from .tune import tune
from .watch import watch

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (replay, watch, tune, report, export, sync, check):
    app.command()(command)


@app.callback()
def _resultbus() -> None:  # pyright: ignore[reportUnusedFunction]
    """Log results once; every decision follows from the log."""


def _one_line(message: Warning | str, *_: object, **__: object) -> str:
    return f"resultbus: {message}\n"


def main() -> None:
    """Run the command line. Bad input exits with status 2 and one message."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A name in a log may have letters that the terminal lacks.
            stream.reconfigure(errors="backslashreplace")
    warnings.formatwarning = _one_line
    try:
        app(prog_name="resultbus")
    except ResultbusError as error:
        complain(error)
        sys.exit(2)
