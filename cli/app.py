"""The list of subcommands, and how bad input ends them. Only the subcommand that runs is imported."""

import importlib
import io
import sys
import warnings
from collections.abc import Container
from typing import Annotated

import typer

# The module of each, and its line in the list of commands.
_COMMANDS = {
    "ls": ("runs", "List runs or settings, with their status, best, results and params."),
    "show": ("show", "Draw the curves of runs in the terminal."),
    "tag": ("runs", "Label runs, or add a note."),
    "stop": ("runs", "Ask live runs to finish their step, save it and end."),
    "rewind": ("checkpoints", "Have a run's next job go on from an earlier checkpoint."),
    "clean": ("checkpoints", "Delete the checkpoints that a sweep no longer needs."),
    "replay": ("replay", "Say what policies would have decided on finished logs."),
    "watch": ("watch", "Stop a job by what it logs, without changing its code."),
    "tune": ("tune", "Choose early-stopping settings from finished runs."),
    "report": ("report", "Make a page with the curves, results and params of runs."),
    "export": ("export", "Copy a log to another backend or format."),
    "sync": ("sync", "Deliver what a run's backends and mirror still lack."),
    "verify": ("checkpoints", "Check that journals and checkpoints are intact."),
    "weights": ("checkpoints", "Write a checkpoint's weights as safetensors."),
    "check": ("check", "Check a config without starting a run."),
}


def application(imported: Container[str] = _COMMANDS) -> typer.Typer:
    """Subcommands other than the `imported` are only listed."""
    made = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    made.callback()(_resultbus)
    for name, (module, summary) in _COMMANDS.items():
        command = getattr(importlib.import_module(f".{module}", __package__), name) if name in imported else _listed
        made.command(name, short_help=summary)(command)
    return made


def _listed() -> None:
    pass


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        print(f"resultbus {version('resultbus')}")
        raise typer.Exit


def _resultbus(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Log results once; every decision follows from the log."""


def main() -> None:
    """Run the command line. Bad input exits with status 2 and one message."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A name in a log may have letters that the terminal lacks.
            stream.reconfigure(errors="backslashreplace")
    name = next((word for word in sys.argv[1:] if not word.startswith("-")), None)
    if name not in _COMMANDS:
        application(())(prog_name="resultbus")
        return

    from ..common.errors import ResultbusError, fit_to_print
    from .output import complain

    def one_line(message: Warning | str, *_: object, **__: object) -> str:
        return fit_to_print(f"resultbus: {message}\n")

    warnings.formatwarning = one_line
    try:
        application([name])(prog_name="resultbus")
    except ResultbusError as error:
        complain(error)
        sys.exit(2)
