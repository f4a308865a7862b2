"""Fitting a table into the terminal, and keeping what is shown there up to date."""

import io
import os
import sys
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import dataclass, field, replace

from rich.cells import cell_len
from rich.console import Console
from rich.control import Control
from rich.text import Text

from ..common.text import printable
from .cells import cut, shortened
from .output import say, table

_REFRESH_SECONDS = 1.0
_GAP = 2
_LONGEST_HEADING = 20


@dataclass
class Column:
    """Where room is short, the columns of the lowest `rank` are left out, from the right. The first one always stays.

    Before that, the cells of one that has a `least` width are made narrower, by `narrowed` or else by `shortened`.
    `styles` has one of rich's for each cell, or none.
    """

    heading: str
    cells: list[str]
    rank: int = 0
    least: int | None = None
    narrowed: Callable[[int], list[str]] | None = None
    styles: Sequence[str] = ()
    width: int = field(init=False)

    def __post_init__(self) -> None:
        self.heading = printable(self.heading)
        self.cells = list(map(printable, self.cells))
        self.width = max(map(cell_len, self.cells), default=0)

    def within(self, width: int) -> list[str]:
        if width >= self.width:
            return self.cells
        return list(map(printable, self.narrowed(width))) if self.narrowed else shortened(self.cells, width)


def plain_lines(columns: Sequence[Column]) -> list[str]:
    """The whole table, for a pipe or a file."""
    return table(list(zip(*([column.heading, *column.cells] for column in columns), strict=True)), indent="")


def without_common_folder(columns: Sequence[Column], width: int) -> tuple[Column, str]:
    """The first column, which has paths, and the folder that is taken off them all if the table is too wide."""
    paths = columns[0]
    if sum(max(column.width, cell_len(column.heading)) + _GAP for column in columns) - _GAP <= width:
        return paths, ""
    folder = "".join(os.path.commonprefix(paths.cells).rpartition(os.sep)[:2])  # noqa: RUF071 - they may be URLs
    return replace(paths, cells=[cell.removeprefix(folder) for cell in paths.cells]), folder


def fitted(columns: Sequence[Column], width: int, rows: Sequence[int] | None = None) -> tuple[list[Text], list[str]]:
    """The heading and the `rows`, by default all, within `width`; and the headings of the columns that had no room."""
    short_headings = shortened([column.heading for column in columns], _LONGEST_HEADING)
    widths = {
        index: max(cell_len(heading), min(column.width, column.least or column.width))
        for index, (column, heading) in enumerate(zip(columns, short_headings, strict=True))
    }

    def spare() -> int:
        return width + _GAP - sum(each + _GAP for each in widths.values())

    while spare() < 0 and len(widths) > 1:
        del widths[min(list(widths)[1:], key=lambda index: (columns[index].rank, -index))]
    wanted = {index: max(columns[index].width, cell_len(columns[index].heading)) for index in widths}
    for index in sorted(widths, key=lambda index: wanted[index] - widths[index]):  # As many as can be come whole.
        widths[index] = max(min(wanted[index], widths[index] + spare()), 1)

    rows = range(len(columns[0].cells)) if rows is None else rows
    lines = [Text(style="bold"), *(Text() for _ in rows)]
    for index, room in widths.items():
        column = columns[index]
        heading = column.heading if cell_len(column.heading) <= room else cut(short_headings[index], room)
        narrowed = column.within(room) if rows else []
        cells = [heading, *(narrowed[row] for row in rows)]
        styles = ["", *(column.styles[row] if column.styles else "" for row in rows)]
        used = max(map(cell_len, cells))
        for line, cell, style in zip(lines, cells, styles, strict=True):
            line.append(cell, style or None).append(" " * (used + _GAP - cell_len(cell)))
    for line in lines:
        line.rstrip()
    return lines, [column.heading for index, column in enumerate(columns) if index not in widths]


def remark_lines(remarks: Sequence[str], console: Console) -> list[Text]:
    """What is said below a table or a chart, wrapped."""
    return list(Text(printable("; ".join(remarks)), style="dim").wrap(console, console.width)) if remarks else []


def put(console: Console, lines: Sequence[Text]) -> None:
    """Print lines that fit, in colour on a terminal."""
    if console.is_terminal:
        console.print(Text("\n").join(lines), soft_wrap=True)
    else:
        say(*(line.plain.rstrip() for line in lines))


def keep_live(console: Console, look: Callable[[], tuple[Sequence[Text], object]]) -> None:
    """Show the lines that `look` gives, until Ctrl-C. Looking takes a fifth of the time at most.

    A terminal is redrawn when they have changed, which spares a slow connection. Anywhere else they are printed again
    when the second thing that `look` gives has changed.
    """
    shown: object = None
    with suppress(KeyboardInterrupt), _drawing(console) as draw:
        while True:
            began = time.monotonic()
            lines, progress = look()
            if shown != (shown := (lines, console.size) if console.is_interactive else [progress]):
                draw(lines)
            time.sleep(max(_REFRESH_SECONDS, 4 * (time.monotonic() - began)))


@contextmanager
def _drawing(console: Console) -> Generator[Callable[[Sequence[Text]], None]]:
    """A terminal's second screen is written over, not erased, so it neither flickers nor minds a change of size.

    What is on it last is printed at the end, and so is each message that has come meanwhile.
    """
    if not console.is_interactive:
        yield lambda lines: put(console, [*lines, Text()])
        return
    last: list[Text] = []
    messages = _Messages()

    def draw(lines: Sequence[Text]) -> None:
        last[:] = lines
        console.control(Control.home())
        screen.update(Text("\n", no_wrap=True, overflow="crop").join(lines))

    try:
        with console.screen() as screen, redirect_stderr(messages):
            yield draw
    finally:
        put(console, last)
        sys.stderr.writelines(messages.texts)


class _Messages(io.StringIO):
    """Keeps each text once, since a message may come again at each refresh."""

    def __init__(self) -> None:
        super().__init__()
        self.texts: dict[str, None] = {}

    def write(self, text: str, /) -> int:
        if text.strip():
            self.texts[text.rstrip() + "\n"] = None
        return len(text)
