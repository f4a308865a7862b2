"""Printing to a terminal, a pipe or a notebook, and showing that a long save or load is getting on."""

import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Generator, Iterable
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Literal, TextIO

from .durations import format_duration
from .manifest import Manifest
from .text import printable

_SILENT_SECONDS = 2.0
_REDRAW_SECONDS = 0.2

Traffic = Literal["read", "write"] | Callable[[], tuple[int, int]]
"""The bytes that this process reads or writes, or a function that gives the bytes so far and their total."""


def is_terminal(stream: Any) -> bool:
    """Whether a line of `stream` can be redrawn."""
    try:
        return bool(stream.isatty()) and os.environ.get("TERM") != "dumb"
    except (AttributeError, ValueError):
        return False


def terminal_width(stream: Any) -> int | None:
    """How many columns `stream` has, if it is a terminal that says so."""
    try:
        return os.get_terminal_size(stream.fileno()).columns or None
    except (AttributeError, ValueError, OSError):
        return None


def print_lines(stream: TextIO | None, lines: Iterable[str]) -> None:
    """Write `lines` as the text that they are, above any tqdm bars."""
    if stream is None:  # As under pythonw.
        return
    encoding = getattr(stream, "encoding", None) or "utf-8"
    text = "".join(f"{printable(line)}\n" for line in lines).encode(encoding, "backslashreplace").decode(encoding)
    if text:
        tqdm = active_tqdm()
        with tqdm.external_write_mode(file=stream) if tqdm else nullcontext():
            stream.write(text)
            stream.flush()


def drop_unwritten(stream: TextIO) -> None:
    """Empty the buffer of a stream whose reader has gone. Python would fail on it at exit, with the status 120."""
    with suppress(OSError), ExitStack() as undo, Path(os.devnull).open("wb") as nowhere:
        pipe = os.dup(stream.fileno())
        undo.callback(os.close, pipe)
        undo.callback(os.dup2, pipe, stream.fileno())  # The script's own output fails as it would without us.
        os.dup2(nowhere.fileno(), stream.fileno())
        stream.flush()


def active_tqdm() -> Any:
    """The class `tqdm`, if one of its bars is open."""
    tqdm = getattr(sys.modules.get("tqdm"), "tqdm", None)
    return tqdm if getattr(tqdm, "_instances", None) else None


def showing_progress(label: str, traffic: Traffic, total: int | None = None) -> AbstractContextManager[None]:
    """If what is done inside takes long, show a line with the time and the bytes so far, out of `total`.

    What this process reads or writes is counted by the operating system, so that covers a framework's own files too.
    """
    return _line(sys.stderr, label, traffic, total) if is_terminal(sys.stderr) else nullcontext()


def showing_reading(verb: str, manifest: Manifest, only: Collection[str] | None) -> AbstractContextManager[None]:
    """:func:`showing_progress` for reading the items `only`, or all items, of one checkpoint."""
    total = sum(item.bytes for item in manifest.items_among(only).values())
    return showing_progress(f"{verb} step {manifest.step}", "read", total)


@contextmanager
def _line(stream: TextIO, label: str, traffic: Traffic, total: int | None) -> Generator[None]:
    """Redraw one line by carriage returns alone. Rich's `Progress` hides the cursor, which a killed job leaves so."""
    from rich.filesize import decimal  # Imported late, to keep `import resultbus.training` quick.

    began = time.monotonic()
    is_over = threading.Event()
    count = traffic if callable(traffic) else _counting(traffic, total)

    def draw() -> None:
        if is_over.wait(_SILENT_SECONDS):
            return
        width = 0
        while not is_over.is_set():
            cells = [printable(label), format_duration(time.monotonic() - began)]
            done, of_all = count()
            if done:
                cells.insert(1, f"{decimal(done)} of {decimal(of_all)}" if done <= of_all else decimal(done))
            text = "  ".join(cells)[: (terminal_width(stream) or 80) - 1].ljust(width)
            width = len(text)
            print(f"\r{text}\r", end="", file=stream, flush=True)
            is_over.wait(_REDRAW_SECONDS)
        print(f"\r{' ' * width}\r", end="", file=stream, flush=True)

    drawing = threading.Thread(target=draw, name="resultbus-progress", daemon=True)
    try:
        with suppress(RuntimeError):  # Python starts no thread while it exits.
            drawing.start()
        yield
    finally:
        is_over.set()
        if drawing.is_alive():
            drawing.join()


def _counting(traffic: str, total: int | None) -> Callable[[], tuple[int, int]]:
    before = _bytes_so_far(traffic)
    return lambda: (_bytes_so_far(traffic) - before, total or 0)


def _bytes_so_far(traffic: str) -> int:
    """Always 0 on macOS, which does not count them."""
    import psutil

    with suppress(AttributeError, OSError, ValueError, psutil.Error):
        counters = psutil.Process().io_counters()
        return getattr(counters, f"{traffic}_chars", None) or getattr(counters, f"{traffic}_bytes")
    return 0
