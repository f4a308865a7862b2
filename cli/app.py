"""The list of subcommands, and how bad input ends them."""

import sys

import typer

from ..trackers.common.errors import ResultbusError
from .check import check
from .sync import sync

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(check)
app.command()(sync)


@app.callback()
def _resultbus() -> None:  # pyright: ignore[reportUnusedFunction]
    """Log results once; every decision follows from the log."""


def main() -> None:
    """Run the command line. Bad input exits with status 2 and one message."""
    try:
        app(prog_name="resultbus")
    except ResultbusError as error:
        print(f"resultbus: {error}", file=sys.stderr)
        sys.exit(2)
