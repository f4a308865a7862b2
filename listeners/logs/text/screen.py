"""Cutting what a script has printed into lines, and reading the lines that stand under a header as rows."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ...printed_line import OF_LOGGER
from ..base import MAX_LINE, Request
from .parser import NO_VALUE

_LINE_END = re.compile(r"(\r{0,2}\n|\r|\x08+\r?)")
_CONTROL = re.compile(r"\x1b(?:\[[0-?]{0,60}[ -/]{0,4}[@-~]|\][^\x07\x1b]{0,2000}(?:\x07|\x1b\\)|\(B)|\0+")
_HIDE_CURSOR, _SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"

_END_OF_BAR = re.compile(r"\[[\d:]{5,9}[<,][^\[\]]{0,300}\](?=.)")
_BAR_AFTER_LABEL = re.compile(r"(?:: {1,3}\d{1,3}%[| ]|^ {0,3}\d{1,3}%\|).*")
_DELIMITER = re.compile(r"[|│┃║;\t]|,")
_WIDE_CELL = re.compile(r"\S+(?: \S+)*")
_CELL = re.compile(r"\S+")
_TWO_CELLS = re.compile(r"\d(?:\s\s|\t)")
_NUMERIC = re.compile(r"[-+]?\.?\d|[-+]?(?:nan|inf)$", re.IGNORECASE)
_CHANGING = re.compile(rf"\d+|\b(?:{OF_LOGGER.pattern})\b")
_NO_NAME = re.compile(r"^[-+]?\.?\d(?![^\W\d_])|\w=\w|: ")
_GLUED_PREFIX = re.compile(r"^\S*:")  # As in `INFO:root:epoch`.
_WIDEST_ROW = 2000
_MOST_TABLES = 8


class Line(NamedTuple):
    """Its `text` has no colours. It `may_change` if it can be drawn again, as a progress bar is."""

    text: str
    number: int
    is_overwritten: bool
    may_change: bool


class Screen:
    """Takes one stream's text in pieces, with its line ends as they are. A line that is too long is left out."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._pieces: list[str] = []
        self._length = 0
        self._returns = ""
        """Carriage returns that a line feed may follow."""
        self._number = 1
        self._redraws = False
        """False while a carriage return may still be this file's way to end a line."""
        self._is_cursor_hidden = False

    def feed(self, text: str) -> Iterator[Line]:
        """The lines that `text` completes."""
        text = self._returns + text
        self._returns = "\r" * min(len(text) - len(text.rstrip("\r")), 2)
        text = text[: len(text) - len(self._returns)]
        if not _is_plain(text):
            parts = iter(_LINE_END.split(text))
            for part in parts:
                self._add(part)
                if end := next(parts, None):
                    yield from self._line(end)
            return
        first, *rest = text.split("\n")
        self._add(first)
        if rest:
            yield from self._line("\n")
            self._add(rest.pop())
            for number, line in enumerate(rest, self._number):
                yield Line(line.rstrip(), number, False, self._is_cursor_hidden)
            self._number += len(rest)

    def finish(self) -> Iterator[Line]:
        """The last line, if it has no end."""
        yield from self.feed("\n")

    def drop_unfinished_line(self) -> None:
        self._pieces = []
        self._length = 0

    def _add(self, piece: str) -> None:
        self._length += len(piece)
        self._pieces.append(piece)
        if self._length > MAX_LINE:
            self._pieces = []
            problem = f"line {self._number} is longer than {MAX_LINE:,} characters, and is left out like any such line"
            self._request.report_once("long line", problem, is_loss=True)

    def _line(self, end: str) -> Iterator[Line]:
        text = "".join(self._pieces)
        number = self._number
        self.drop_unfinished_line()
        self._redraws = self._redraws or end != "\r" or (number == 1 and not text)
        is_overwritten = self._redraws and not end.endswith("\n")
        if not is_overwritten:
            self._number += 1
        # Rich draws several lines again and again, and hides the cursor for that long.
        self._is_cursor_hidden = self._is_cursor_hidden or _HIDE_CURSOR in text
        may_change = is_overwritten or self._is_cursor_hidden
        if text.rfind(_SHOW_CURSOR) > text.rfind(_HIDE_CURSOR):
            self._is_cursor_hidden = False
        text = _CONTROL.sub("", text).rstrip()
        if bar := _END_OF_BAR.search(text, 0, _WIDEST_ROW):  # The script has printed a line right behind it.
            yield Line(text[: bar.end()], number, is_overwritten=True, may_change=True)
            text = text[bar.end() :]
        yield Line(text, number, is_overwritten, may_change)


def _is_plain(text: str) -> bool:
    """Whether `text` needs only to be cut at its newlines, which is much quicker."""
    has_controls = "\r" in text or "\b" in text or "\x1b" in text or ("\0" in text and "\n" in text)
    return not has_controls and len(text) <= MAX_LINE and not _END_OF_BAR.search(text)


class Row(NamedTuple):
    """The `cells` with numbers and their columns' `names`. `heading` is the text of the other cells."""

    names: tuple[str, ...]
    cells: list[str]
    heading: str
    is_sure: bool
    """Whether the header has exactly those columns, so that it is no sentence that happens to fit."""


class Tables:
    """Reads rows under the headers so far. Both may stand behind a logger's prefix, or be a progress bar's label."""

    def __init__(self) -> None:
        self._headers: dict[str, tuple[bool, ...]] = {}
        """The latest ones, and for each which cells of its first row had a point."""

    def read(self, line: str, above: str) -> Row | None:
        """`line` as a row under the line `above`, or else under an earlier header."""
        new = _row(above, line)
        if new is None or not new.is_sure:
            # A row has a step in its first cell or has none. Tables of one width differ in where their points are.
            rows = [(_row(header, line), points) for header, points in reversed(self._headers.items())]
            fitting = [(row, points) for row, points in rows if row and _points_in(row)[0] == points[0]]
            if fitting:
                return max(fitting, key=lambda pair: _points_in(pair[0]) == pair[1])[0]
        if new is not None:
            self._headers.pop(above, None)
            self._headers = dict([*self._headers.items(), (above, _points_in(new))][-_MOST_TABLES:])
        return new


def is_rule(line: str) -> bool:
    """Whether `line` may stand between a header and its rows: it is only dashes, or a bar without a label."""
    return not any(map(str.isalnum, _BAR_AFTER_LABEL.sub("", line[:_WIDEST_ROW])))


def may_be_row(line: str) -> bool:
    """Whether `line` ends with two cells that are numbers. That is so for all lines of a shape, or for none."""
    cells = _DELIMITER.sub(" ", _BAR_AFTER_LABEL.sub("", line[:_WIDEST_ROW])[-200:]).split()
    cells = [cell for cell in cells if not _is_empty(cell)][-2:]
    return len(cells) == 2 and len(line) < _WIDEST_ROW and all(map(_NUMERIC.match, cells))


def _row(header: str, line: str) -> Row | None:
    header, line = _without_prefix(_BAR_AFTER_LABEL.sub("", header[:_WIDEST_ROW]), _BAR_AFTER_LABEL.sub("", line))
    evident = _in_evident_columns(header, line)
    pairs = evident or _paired(header, line)
    if any(_NO_NAME.search(name) for name, _ in pairs):
        return None
    pairs = [(name, cell) for name, cell in pairs if not _is_empty(cell)]
    first = next((at for at, (_, cell) in enumerate(pairs) if _NUMERIC.match(cell)), 0)
    if len(pairs) - first < 2 or not all(_NUMERIC.match(cell) for _, cell in pairs[first:]):
        return None
    # A bracket around several names, as in `Box(P  R  mAP)`, is no part of the last.
    names = tuple(name if "(" in name else name.rstrip("):") for name, _ in pairs[first:])
    heading = " ".join(cell for _, cell in pairs[:first])
    return Row(names, [cell.rstrip("%*") for _, cell in pairs[first:]], heading, is_sure=bool(evident))


def _without_prefix(header: str, line: str) -> tuple[str, str]:
    """Both without the first words that they share, but for a date or the like."""
    ends = (0, 0)
    for one, other in zip(_CELL.finditer(header), _CELL.finditer(line), strict=False):
        if _CHANGING.sub("0", one[0]) != _CHANGING.sub("0", other[0]):
            break
        ends = (one.end(), other.end())
    header, line = header[ends[0] :], line[ends[1] :]
    glued = "".join(_GLUED_PREFIX.findall(header))
    return (header[len(glued) :], line[len(glued) :]) if line.startswith(glued) else (header, line)


def _in_evident_columns(header: str, line: str) -> list[tuple[str, str]]:
    """Each cell of `line` with the name above it. None at all if the two do not fit."""
    for delimiter in dict.fromkeys(_DELIMITER.findall(header)):
        names, cells = ([cell.strip() for cell in text.strip(" |│┃║").split(delimiter)] for text in (header, line))
        if len(names) == len(cells) > 1 and not any(map(_TWO_CELLS.search, cells)):
            return list(zip(names, cells, strict=True))
    names, cells = _WIDE_CELL.findall(header), line.split()
    return list(zip(names, cells, strict=True)) if len(names) == len(cells) else []


def _paired(header: str, line: str) -> list[tuple[str, str]]:
    """The same, if the header's columns are not the row's."""
    columns, found = list(_WIDE_CELL.finditer(header.expandtabs())), list(_CELL.finditer(line.expandtabs()))
    # Any sentence has words with one space between them, so below those every cell must be a number.
    if len(header.split()) == len(found) and all(_NUMERIC.match(cell[0]) for cell in found[len(columns) > 2 :]):
        return list(zip(header.split(), line.split(), strict=True))
    # Some cells are empty or have no name, so each must stand right below its own.
    pairs: list[tuple[str, str]] = []
    for cell in found:
        names = [column[0] for column in columns if column.start() < cell.end() and cell.start() < column.end()]
        if _NUMERIC.match(cell[0]) and (len(names) != 1 or (pairs and pairs[-1][0] == names[0])):
            return []
        pairs.append(("".join(names), cell[0]))
    return pairs


def _is_empty(cell: str) -> bool:
    return cell.lower() in NO_VALUE or not any(map(str.isalnum, cell))


def _points_in(row: Row) -> tuple[bool, ...]:
    return tuple(not cell.isdigit() for cell in row.cells)
