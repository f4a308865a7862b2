"""A progress bar below the printed lines, which makes way for everybody else's output."""

import inspect
import logging
import os
import sys
import threading
from collections.abc import Iterable
from typing import Any, TextIO

from ....common.terminal import active_tqdm, is_terminal, print_lines
from ....common.text import printable


class ProgressLine:
    """A progress bar on the terminal's last line.

    While it is open, `sys.stdout`, `sys.stderr` and the logging handlers on them erase it before they write, and draw
    it again after a whole line. It stays away as long as a tqdm bar is showing. rich's own live display is not used
    because it turns each update of a tqdm bar into a new line.
    """

    def __init__(self, stream: TextIO) -> None:
        from rich.console import Console  # Imported late: most processes that log have no terminal.

        self.has_given_way = False
        """Whether a tqdm bar has taken the line, so that this one may hardly ever be seen."""
        self._stream = stream
        self._console = Console(file=stream, highlight=False)
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._text = ""
        self._width = 0
        self._drawn = False
        self._mid_line = False
        self._shared = {
            name: _SharedStream(getattr(sys, name), self)
            for name in ("stdout", "stderr")
            if is_terminal(getattr(sys, name))
        }
        for name, shared in self._shared.items():
            _replace_stream(name, shared.stream, shared)

    @staticmethod
    def fits(stream: object) -> bool:
        """Whether `stream` is a terminal whose last line no other run's bar has taken."""
        return is_terminal(stream) and not isinstance(stream, _SharedStream)

    def show(self, fraction: float, cells: list[str]) -> None:
        from rich.progress_bar import ProgressBar
        from rich.text import Text

        width = self._console.width - 1
        label = Text(printable(" " + "  ".join(cells)))
        bar_width = min(max(width - label.cell_len, 5), 30)
        line = Text()
        for segment in self._console.render(ProgressBar(1, fraction, width=bar_width)):
            line.append(segment.text, segment.style)
        line.truncate(bar_width, pad=True)
        line.append(label).truncate(width)
        with self._console.capture() as capture:
            self._console.print(line, end="", soft_wrap=True)
        with self._lock:
            self._erase()
            self._text = capture.get()
            self._width = line.cell_len
            self._draw()

    def print_lines(self, lines: list[str]) -> None:
        """Print `lines` above the bar."""
        if lines:
            from_line_start = ["", *lines] if self._mid_line else lines
            print_lines(_SharedStream(self._stream, self), from_line_start)  # pyright: ignore[reportArgumentType]

    def close(self) -> None:
        with self._lock:
            self._erase()
            self._text = ""
        for name, shared in self._shared.items():
            _replace_stream(name, shared, shared.stream)

    def write_above(self, stream: TextIO, text: str) -> int:
        """Write anybody's `text` to `stream` without mixing it with the bar."""
        if not text or os.getpid() != self._pid:
            return stream.write(text)
        with self._lock:
            self._erase()
            count = stream.write(text)
            self._mid_line = not self._gives_way() and text[-1] not in "\r\n"
            if text[-1] == "\n" and self._text:
                stream.flush()
                self._draw()
            return count

    def _gives_way(self) -> bool:
        showing = active_tqdm() is not None
        self.has_given_way |= showing
        return showing

    def _draw(self) -> None:
        if self._text and not self._mid_line and not self._gives_way():
            # The cursor goes back to the start, so that output which bypasses Python at least begins where it should.
            self._stream.write(f"\r{self._text}\r")
            self._stream.flush()
            self._drawn = True

    def _erase(self) -> None:
        if self._drawn:
            self._drawn = False
            self._stream.write(f"\r{' ' * self._width}\r")
            self._stream.flush()


class _SharedStream:
    """Stands in for a stream that shares the terminal with a :class:`ProgressLine`."""

    def __init__(self, stream: TextIO, line: ProgressLine) -> None:
        self.stream = stream
        self._line = line

    def write(self, text: str) -> int:
        return self._line.write_above(self.stream, text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    # tqdm finds the bars that share a terminal by comparing their streams with sys.stdout and sys.stderr.
    def __eq__(self, other: object) -> bool:
        return self.stream == (other.stream if isinstance(other, _SharedStream) else other)

    def __hash__(self) -> int:
        return hash(self.stream)


def _replace_stream(name: str, old: object, new: object) -> None:
    if getattr(sys, name) is old:
        setattr(sys, name, new)
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        for handler in getattr(logger, "handlers", ()):
            # The handler of last resort has a property of this name, which follows sys.stderr by itself.
            if inspect.getattr_static(handler, "stream", None) is old:
                handler.stream = new
