"""How the subcommands show figures, problems and progress."""

import json
import math
import sys
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, cast

from rich.cells import cell_len

from ..common.secrets import redact_message
from ..common.terminal import drop_unwritten, print_lines
from ..common.text import printable
from ..listeners.logs.base import Reading
from ..listeners.series import Point

_MOST_STEPS_LISTED = 30


def say(*lines: str) -> None:
    """Print a result. A name from a log cannot steer the terminal."""
    print_lines(sys.stdout, lines)


def complain(problem: object) -> None:
    """Print a note or an error to standard error."""
    with suppress(OSError):  # `watch` must go on with its job when the terminal has gone.
        print_lines(sys.stderr, [redact_message(f"resultbus: {problem}")])


def drop_unread_output() -> None:
    """Python exits with 120 if it cannot flush, which would hide the status of a job whose reader has gone."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            drop_unwritten(stream)


def say_json(data: object) -> None:
    """Print one line of JSON that a strict parser takes: a number that is not finite is text, as in the journal."""
    print(json.dumps(_finite(data)), flush=True)


def table(rows: Sequence[Sequence[str]], indent: str = "  ") -> list[str]:
    """The rows with their columns aligned. No cell is cut or wrapped, so that a key can be copied.

    Rich's `Table` takes a hundred times as long, which would show in a list of a thousand runs.
    """
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    padded = ([cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)] for row in cells)
    return [(indent + "  ".join(row)).rstrip() for row in padded]


def reading_lines(readings: Mapping[str, Reading]) -> list[str]:
    """Where each key of a printed log was found, so that a misreading shows."""
    rows = [(key, reading.lines, reading.step) for key, reading in readings.items()]
    return ["", *table([("Key", "Read from", "Its step is"), *rows])] if rows else []


def figure(value: float | None) -> str:
    """A value to six digits."""
    return "none" if value is None else f"{value:.6g}"


def at_step(point: Point | None) -> str:
    """A value and its step."""
    return "none" if point is None else f"{figure(point.value)} at step {point.step}"


def listed(steps: Iterable[int]) -> str:
    """Steps in their order, or the first and the last of many."""
    steps = sorted(steps)
    if len(steps) <= _MOST_STEPS_LISTED:
        return ", ".join(map(str, steps)) or "none"
    return f"{listed(steps[:10])}, ..., {listed(steps[-5:])} ({len(steps)} in all)"


@contextmanager
def progress_bar(label: str) -> Generator[Callable[[float], None]]:
    """Yields a function of the share that is done. The bar shows on a terminal only, and goes when it ends."""
    from rich.console import Console  # Imported late, since most commands draw no bar.
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    # Standard output may be a file or a pipe. Rich would send it to the bar's terminal, as it does with messages.
    with Progress(console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False) as progress:
        task = progress.add_task(escape(printable(redact_message(label))), total=1)
        yield lambda share: progress.update(task, completed=share)


def _finite(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _finite(item) for key, item in cast("dict[str, Any]", data).items()}
    if isinstance(data, list | tuple):
        return [_finite(item) for item in cast("list[Any]", data)]
    return json.dumps(data) if isinstance(data, float) and not math.isfinite(data) else data
