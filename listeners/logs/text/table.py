"""Reading a table: one column per metric, or one row per value with the columns `key` and `value`."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

from ....common.text import letters
from ....trackers.backends.csv import HEADER, ROW_PATTERN, Row, RowSplitter, unquoted
from ....trackers.events import FrozenDict, MetricsLogged
from ....trackers.values import STEP_LIMIT, join_key
from ..base import FIRST_DATE, MAX_KEYS, MAX_LINE, LogError, LogUnavailableError, Request
from .parser import (
    NO_VALUE,
    ROW,
    AmbiguousLogError,
    LineParser,
    Numbers,
    Parser,
    Splits,
    as_date,
    as_step,
    as_steps,
    is_number,
    split_among,
    step_column,
    time_column,
    unknown_step_column,
)

MOST_LINES_ABOVE = 100
_DELIMITERS = ",;\t|"

_CUT_NUMBER = re.compile(r"\s*-?\d+([.,]|[.,]?\d*[eE][-+]?)")
_TENSORBOARD_DOWNLOAD = ["walltime", "step", "value"]


class Header(NamedTuple):
    """Which of a table's first lines is its header, and what separates the cells."""

    line: int
    delimiter: str


def split(line: str, delimiter: str) -> list[str] | None:
    """The cells of a row, or None if a quoted one goes on in the next line."""
    if '"' not in line:
        return line.split(delimiter)
    # The reader takes the second line only if the first one is unfinished.
    rows = csv.reader([f"{line}\n", ""], delimiter=delimiter, skipinitialspace=True)
    try:
        cells = next(rows)
    except csv.Error:  # A cell beyond the csv module's limit, which is no number.
        return line.split(delimiter)
    return cells if rows.line_num == 1 else None


def find_header(lines: list[str], chosen_step: str | None) -> Header | None:
    """The first row of names with a step among them; or else the widest that has numbers below it."""
    ranks: dict[Header, tuple[int, int, int]] = {}
    for delimiter in _DELIMITERS:
        rows = [(index, _filled(split(line, delimiter) or [])) for index, line in enumerate(lines)]
        rows = [(index, cells) for index, cells in rows if cells and not cells[0].startswith("# ")]
        for (index, cells), below in zip(rows, [*(cells for _, cells in rows[1:]), []], strict=False):
            names = [cell for cell in cells if cell]
            if any(map(is_number, names)):
                continue
            has_numbers = len(below) <= len(cells) and any(map(is_number, below))
            if len(names) > 1 and step_column(names, chosen_step) is not None:
                # A row of units may come first. But a title that mentions epochs has no numbers below it either.
                ranks[Header(index, delimiter)] = (2 if any(map(is_number, below)) else 1, -index, len(names))
            elif has_numbers:
                ranks[Header(index, delimiter)] = (0, len(names), -index)
    return max(ranks, key=ranks.__getitem__, default=None)


class TableParser(LineParser):
    """An empty cell is no value, and a row without numbers is no data. A header that comes again applies from there."""

    def __init__(self, path: Path, request: Request) -> None:
        super().__init__(path, request)
        self._opening: list[tuple[str, bool]] = []
        """The first lines, until the header is found among them."""
        self._open_row = ""
        self._delimiter = ","
        self._rows: _Rows | None = None

    def parse(self, line: str, *, is_whole: bool) -> Iterator[MetricsLogged]:
        if self._rows is None:
            self._opening.append((line, is_whole))
            if len(self._opening) >= 2 * MOST_LINES_ABOVE:
                yield from self._begin(final=True)
        elif event := self._parse_row(self._rows, line, self.line_number, is_whole=is_whole):
            yield event

    def parse_several(self, lines: list[str]) -> Iterator[MetricsLogged]:
        is_possible = not self._open_row and max(map(len, lines)) <= MAX_LINE
        events = self._rows.read_plain(lines) if self._rows and is_possible else None
        if events is None:
            return super().parse_several(lines)
        self.line_number += len(lines)
        return iter(events)

    def pause(self, *, final: bool) -> Iterator[MetricsLogged]:
        yield from super().pause(final=final)
        if self._rows is None:
            yield from self._begin(final=final)
        if final and self._open_row:
            raise LogError(f"a quote is never closed in the row that begins {self._open_row[:50]!r}")

    def _begin(self, *, final: bool) -> Iterator[MetricsLogged]:
        lines = [line for line, _ in self._opening]
        chosen = self._request.step_column
        header = find_header(lines[: MOST_LINES_ABOVE + 1], None if chosen == ROW else chosen)
        if header is None:
            if final and not any(map(str.strip, lines)):
                raise LogUnavailableError("is empty")
            if final:
                raise LogError("is no log that can be read: no row of column names stands above a row of numbers")
            return
        self._delimiter = header.delimiter
        body = self._opening[header.line + 1 :]
        sample = (cell for line, is_whole in body if is_whole for cell in split(line, self._delimiter) or ())
        self._rows = rows = _Rows(self._path, self._request, Numbers(sample, self._delimiter))
        rows.set_header(split(lines[header.line], self._delimiter) or [])
        for number, (line, is_whole) in enumerate(body, header.line + 2):
            if event := self._parse_row(rows, line, number, is_whole=is_whole):
                yield event

    def _parse_row(self, rows: "_Rows", line: str, number: int, *, is_whole: bool) -> MetricsLogged | None:
        if self._open_row and '"' not in line:
            cells = None
            self._open_row = f"{self._open_row}\n{line}"
        else:
            row = f"{self._open_row}\n{line}" if self._open_row else line
            cells = [] if row.startswith("# ") else split(row, self._delimiter)
            self._open_row = row if cells is None else ""
        try:
            if len(self._open_row) > MAX_LINE // 100:
                raise LogError("a quote is never closed")
            if cells and not is_whole and (len(cells) < rows.width or _CUT_NUMBER.fullmatch(cells[-1])):
                self._request.report_once("torn", f"{self._path}: the last line is cut short, and is left out")
                return None
            return rows.read(cells, number) if cells else None
        except AmbiguousLogError as error:
            raise LogError(f"line {number}: {error}") from None
        except LogError as error:
            self._open_row = ""
            self._refuse(f"line {number}: {error}")
            return None


class OwnTableParser(Parser):
    """Takes text with its line ends as they are. A row that somebody has edited is read like one of any other table."""

    keeps_line_ends = True  # A key may hold any line end, and zeros may begin inside a character.

    def __init__(self, path: Path, request: Request) -> None:
        self._path = path
        self._request = request
        self._splitter = RowSplitter()
        self._lines = 0
        self._edited = TableParser(path, request)
        request.most_keys = math.inf

    def feed(self, text: str) -> Iterator[MetricsLogged]:
        for row in self._splitter.feed(text):
            yield from self._read(row)

    def pause(self, *, final: bool) -> Iterator[MetricsLogged]:
        for row in self._splitter.finish() if final else ():
            yield from self._read(row)
        yield from self._edited.pause(final=final)

    def drop_unfinished_line(self) -> None:
        self._splitter = RowSplitter()

    def _read(self, row: Row) -> Iterator[MetricsLogged]:
        number = self._lines
        self._lines = self._lines + row.text.count("\n")
        if not row.is_whole:
            if "\0" not in row.text and row.text.count("\n") > 1 and row.text.endswith("\n"):
                raise LogError(f"line {number + 1}: a quote is never closed")
            self._request.report_once(
                "torn", f"{self._path}: line {number + 1} is cut short or zeroed, and is left out", is_loss=True
            )
            return
        cells = ROW_PATTERN.fullmatch(row.text)
        if cells and cells["kind"] != "metric":
            return
        event = _event_in(cells) if cells and self._request.step_column is None else None
        if event is None:
            self._edited.line_number = number
            yield from self._edited.feed(io.IncrementalNewlineDecoder(None, True).decode(row.text, final=True))
            if row.text == HEADER.decode():  # It would wait for more lines, to look for a header among them.
                yield from self._edited.pause(final=False)
            return
        self._request.note_start(event.time)
        if self._request.needs(next(iter(event.metrics))):
            yield event


class _Rows:
    """Turns rows of cells into events, under the latest header."""

    def __init__(self, path: Path, request: Request, numbers: Numbers) -> None:
        self._path = path
        self._request = request
        self._numbers = numbers
        self._splits = Splits(request)
        self._count = 0
        self._numeric: set[int] = set()
        """The columns that have held a number."""
        self._first_texts: dict[int, LogError] = {}
        """Of the others, the first cell that was no number."""
        self._last_step: int | None = None
        self._has_gap = False
        """Whether a line without numbers has followed the last row. A report may begin there."""
        self._is_other_table = False

    def set_header(self, cells: list[str]) -> None:
        if len(cells) > MAX_KEYS:
            raise LogError(f"has more than {MAX_KEYS:,} columns")
        self._names = names = [join_key(None, cell.strip()) for cell in cells]
        self._first_texts.clear()
        self.width = max(index for index, name in enumerate(names) if name) + 1
        chosen = self._request.step_column
        step = None if chosen == ROW and ROW not in names else step_column(names, chosen)
        if chosen not in (None, ROW) and step is None:
            raise unknown_step_column(str(chosen), filter(None, names))
        time = time_column(names)
        plain = [letters(name) for name in names]
        self._step = None if step is None else names.index(step)
        self._time = None if time is None else names.index(time)
        # Only Ultralytics is known to mean the seconds since the start by `time`. Others mean those of one step.
        self._has_elapsed = plain[:2] == ["epoch", "time"] and any(name.startswith("metrics") for name in plain)
        self._omits_steps = plain == _TENSORBOARD_DOWNLOAD
        self._long = {name: plain.index(name) for name in ("key", "value", "kind", "loopstep") if name in plain}
        self._is_long = "key" in self._long and "value" in self._long
        self._keys = {} if self._is_long else self._keys_by_column()

    def read(self, cells: list[str], line: int) -> MetricsLogged | None:
        """The row's event. A line that is no row is an error inside the table, and is left out below its end."""
        is_narrow = len(cells) < self.width
        cells += [""] * (self.width - len(cells))
        if not any(map(is_number, cells)) and (self._step is None or self._numbers.read(cells[self._step]) is None):
            self._read_words(cells)
            return None
        if self._last_step is not None and (self._has_gap or is_narrow) and not self._goes_on_with(cells):
            self._has_gap = True
            note = (
                f"{self._path}: line {line} is no row of the table, and is left out like any other such line below it"
            )
            self._request.report_once("appended", note)
            return None
        self._has_gap = self._is_other_table = False
        return self._read_row(cells)

    def read_plain(self, lines: list[str]) -> list[MetricsLogged] | None:
        """The events that :meth:`read` would give, if `lines` are whole rows of plain numbers."""
        if self._is_long or self._omits_steps or self._has_gap:
            return None
        columns = self._numbers.read_plain(lines, len(self._names))
        if columns is None:
            return None
        numbered = range(self._count + 1, self._count + len(lines) + 1)
        if None in columns[self._step or 0] or (self._time is not None and None in columns[self._time]):
            return None
        steps = numbered if self._step is None else as_steps(columns[self._step])
        if steps is None:
            return None
        times = [0.0] * len(lines) if self._time is None else [*map(self._time_of, columns[self._time])]
        if min(times) < FIRST_DATE <= max(times):
            return None
        filled = {column for column, cells in enumerate(columns) if any(cell is not None for cell in cells)}
        self._numeric |= filled.intersection([*self._keys, self._time, 0 if self._step is None else None])
        self._count, self._last_step = numbered[-1], steps[-1]
        keys = {
            key: columns[column]
            for column, key in self._keys.items()
            if column in filled and (column != self._time or times[0] < FIRST_DATE) and self._request.needs(key)
        }
        calls: Iterable[Iterable[tuple[str, Any]]] = map(zip, repeat(keys), zip(*keys.values(), strict=True))
        if not all(map(all, keys.values())):  # Quicker than looking for None, and a zero does no harm.
            calls = ([pair for pair in pairs if pair[1] is not None] for pairs in calls)
        each_row = zip(map(FrozenDict, calls), steps, times, strict=False)
        return [MetricsLogged(metrics, step, time=time) for metrics, step, time in each_row if metrics]

    def _read_words(self, cells: list[str]) -> None:
        """A header again, an empty line, a note, or the header of another table."""
        names = [cell.strip() for cell in cells]
        self._has_gap = True
        if sum(map(bool, names)) > 1:
            is_familiar = not set(map(letters, filter(None, names))).isdisjoint(map(letters, self._names))
            has_step = step_column(names) is not None or step_column(names, self._request.step_column) is not None
            self._is_other_table = not has_step and not (is_familiar and self._step is None)
            if not self._is_other_table:
                self._has_gap = False
                self.set_header(cells)

    def _goes_on_with(self, cells: list[str]) -> bool:
        """Whether `cells` are one more row. Below another table's header, only a later step shows that."""
        if any(map(str.strip, cells[len(self._names) :])):
            return False
        if self._step is None:
            return not self._is_other_table and (0 not in self._numeric or is_number(cells[0]) or not cells[0].strip())
        if self._is_long and "kind" in self._long and cells[self._long["kind"]].strip().lower() != "metric":
            return True
        step = self._numbers.read(cells[self._step])
        return step is not None and step.is_integer() and not (self._is_other_table and step <= (self._last_step or 0))

    def _read_row(self, cells: list[str]) -> MetricsLogged | None:
        step = None if self._step is None else self._numbers.read(cells[self._step])
        if any(map(str.strip, cells[len(self._names) :])):
            raise LogError(
                f"has {len(cells)} cells, but the header has {len(self._names)}; are commas its decimal mark?"
            )
        if self._is_long and "kind" in self._long and cells[self._long["kind"]].strip().lower() != "metric":
            return None
        self._count += 1
        if self._step is not None:
            step = as_step(step, self._names[self._step], cells[self._step])
        elif not self._is_long and self._value_in(cells, 0, self._names[0], is_needed=0 in self._numeric) is not None:
            self._numeric.add(0)  # So that a row "Average" at the end is not taken for one more step.
        self._last_step = self._count if step is None else int(step)
        return self._event(cells, self._last_step)

    def _event(self, cells: list[str], step: int) -> MetricsLogged | None:
        time = self._time_in(cells)
        loop_step = None
        keys = self._keys
        if self._is_long:
            key = cells[self._long["key"]]
            is_as_written = "kind" in self._long and cells[self._long["kind"]] == "metric"  # Its spaces are its own.
            key = key if is_as_written else key.strip()
            key = join_key(None, key.removeprefix("'") if "kind" in self._long else key)
            keys = {self._long["value"]: key} if key else {}
            cell = cells[self._long["loopstep"]] if "loopstep" in self._long else ""
            if cell.strip():
                loop_step = as_step(self._numbers.read(cell), "loop_step", cell)
        if split := split_among(cells):
            keys = {at: self._splits.key(key, split) if is_number(cells[at]) else key for at, key in keys.items()}
        metrics: dict[str, float] = {}
        for column, key in keys.items():
            if cells[column] and (column != self._time or time < FIRST_DATE):
                value = self._value_in(cells, column, key, is_needed=key in self._request.keys)
                if value is not None and self._request.needs(key):
                    metrics[key] = value
        if self._omits_steps and (step != 0 or self._count == 1):
            self._omits_steps = step == 0
        elif self._omits_steps:
            step = self._count
        if split:
            self._splits.note_row(split, step, metrics)
        return MetricsLogged(FrozenDict(metrics), step, loop_step, time=time) if metrics else None

    def _value_in(self, cells: list[str], column: int, key: str, *, is_needed: bool) -> float | None:
        try:
            value = self._numbers.read(cells[column])
            if value is None and cells[column].strip().lower() not in NO_VALUE:
                raise LogError(f"{cells[column].strip()[:50]!r} is no number")
        except LogError as error:
            if is_needed:
                raise LogError(f"in {key!r}, {error}") from None
            self._first_texts.setdefault(column, error)
            value = None
        if value is not None:
            self._numeric.add(column)
        if column in self._first_texts and (column in self._numeric or is_number(cells[column])):
            problem = f"{self._path}: in {key!r}, {self._first_texts.pop(column)}; such cells are left out"
            if not self._request.only:
                self._request.report_once(key, problem)
        return value

    def _time_in(self, cells: list[str]) -> float:
        if self._time is None:
            return 0.0
        seconds = self._value_in(cells, self._time, "time", is_needed=False)
        return self._time_of(cells[self._time] if seconds is None else seconds)

    def _time_of(self, cell: float | str) -> float:
        time = as_date(cell)
        self._request.note_start(time or 0.0)
        return time or (cell if self._has_elapsed and not isinstance(cell, str) and 0 < cell < FIRST_DATE else 0.0)

    def _keys_by_column(self) -> dict[int, str]:
        """A key that is requested stands for a column whose name differs from it in letter case alone."""
        requested = {key.casefold(): key for key in self._request.keys if key not in self._names}
        keys: dict[str, int] = {}
        for column, name in enumerate(self._names):
            key = name if name in self._request.keys else requested.get(name.casefold(), name)
            if name and column != self._step and keys.setdefault(key, column) != column:
                problem = f"columns {keys[key] + 1} and {column + 1} are both called {key!r}"
                if key in self._request.keys:
                    raise LogError(problem)
                self._request.report_once(key, f"{self._path}: {problem}; the second is left out")
        return {column: key for key, column in keys.items()}


def _filled(cells: list[str]) -> list[str]:
    """Stripped, and without the empty ones at the end."""
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _event_in(cells: re.Match[str]) -> MetricsLogged | None:
    with suppress(ValueError, TypeError):
        key = unquoted(cells["key"]).removeprefix("'")
        text = unquoted(cells["text"])
        key = str(json.loads(text)) if text.startswith('"') else key
        step = int(cells["step"])
        loop_step = int(cells["loop_step"]) if cells["loop_step"] else None
        time = float(cells["time"])
        if (
            key
            and FIRST_DATE <= time < math.inf
            and all(-STEP_LIMIT <= at < STEP_LIMIT for at in (step, loop_step or 0))
        ):
            return MetricsLogged(FrozenDict({key: float(cells["value"])}), step, loop_step, time=time)
    return None
