"""The list of subcommands, and how bad input ends them."""

import importlib.metadata
import io
import sys
import warnings
from typing import Annotated

import typer

from ..common.errors import ResultbusError, fit_to_print
from .check import check
from .checkpoints import clean, verify, weights
from .export import export
from .output import complain, say
from .replay import replay
from .report import report
from .runs import ls, stop
from .sync import sync
from .tune import tune
from .watch import watch

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (ls, stop, clean, replay, watch, tune, report, export, sync, verify, weights, check):
    app.command()(command)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        say(f"resultbus {importlib.metadata.version('resultbus')}")
        raise typer.Exit


@app.callback()
def _resultbus(  # pyright: ignore[reportUnusedFunction]
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Log results once; every decision follows from the log."""


def _one_line(message: Warning | str, *_: object, **__: object) -> str:
    return fit_to_print(f"resultbus: {message}\n")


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
