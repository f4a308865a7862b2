"""What the parsers of all text formats share, and what a cell means: a step, a time or a number."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic_core import SchemaValidator, core_schema

from ....common.errors import unknown
from ....common.text import letters
from ....trackers.events import MetricsLogged
from ....trackers.values import STEP_LIMIT
from ...printed_line import SPLITS, split_in
from ..base import FIRST_DATE, MAX_LINE, LogError, Request

ROW = "row"
# By precedence. An iteration often counts within its epoch. `train_loss_step` is a loss.
_QUALIFIERS = "(global|train|trainer|training|total|num|optimizer|current)*"
_STEP_NAMES = [
    re.compile(name)
    for name in (
        "step",
        f"{_QUALIFIERS}steps?",
        f"{_QUALIFIERS}epochs?",
        f"{_QUALIFIERS}iter(ation)?s?",
        "(time)?(total|num)timesteps|timestepstotal|numupdates",  # Those of stable-baselines3, RLlib and fairseq.
    )
]
_TIME_NAMES = ("walltime", "timestamp", "datetime", "time")
_LAST_DATE = 1e11
_LINES_AT_ONCE = 200
_CASES = (str.lower, str.title, str.upper)

NO_VALUE = frozenset({"", "na", "n/a", "#n/a", "#na#", "<na>", "null", "none", "-", "--"})

_SPLIT_CELLS = frozenset(f"{space}{case(word)}" for word in SPLITS for case in _CASES for space in ("", " "))

_PLAIN = r"[-+]?(\d+{0}?\d*|{0}\d+)([eE][-+]?\d+)?"
_GROUPED = r"[-+]?[1-9]\d{{0,2}}({1}\d{{3}})+({0}\d*)?"
_WITH_MARK = {
    mark: re.compile(f"{_PLAIN}|{_GROUPED}".format(re.escape(mark), re.escape(other))) for mark, other in (".,", ",.")
}
_SPACED_GROUPS = re.compile(r"(?<=\d)[ '\u2019\xa0\u202f](?=\d{3}(\D|$))")
_CELLS = SchemaValidator(core_schema.list_schema(core_schema.nullable_schema(core_schema.float_schema())))


class AmbiguousLogError(LogError):
    """The whole log can be read in two ways, which leaving out a line does not settle."""


class Parser(ABC):
    """Turns text that comes in pieces into events."""

    keeps_line_ends = False
    """If so, it also gets NULs, and a mark for each byte that is not valid. Otherwise every line ends in a newline."""

    @abstractmethod
    def feed(self, text: str) -> Iterator[MetricsLogged]:
        """Take in more of the file, and yield the events that `text` completes."""

    @abstractmethod
    def pause(self, *, final: bool) -> Iterator[MetricsLogged]:
        """Yield the events that were held back, since there is no more text for now, or with `final` for good."""

    def drop_unfinished_line(self) -> None:  # noqa: B027 - a parser need not go by lines
        """Forget the last line if it has no end. Its writer is gone, and what comes next is no part of it."""


class LineParser(Parser):
    """A parser of whole lines. `line_number` is that of the line at hand."""

    def __init__(self, path: Path, request: Request) -> None:
        self._path = path
        self._request = request
        self.line_number: int = 0
        self._unfinished = ""

    @abstractmethod
    def parse(self, line: str, *, is_whole: bool) -> Iterator[MetricsLogged]:
        """`is_whole` is false for a last line without a line break, which may have been cut short."""

    def feed(self, text: str) -> Iterator[MetricsLogged]:
        # Of a line that is too long already, no more is kept.
        joined = self._unfinished + text if len(self._unfinished) <= MAX_LINE or "\n" in text else self._unfinished
        *lines, self._unfinished = joined.split("\n") if "\n" in text else [joined]
        for start in range(0, len(lines), _LINES_AT_ONCE):
            yield from self.parse_several(lines[start : start + _LINES_AT_ONCE])
        self._is_short(self._unfinished, self.line_number + 1)

    def parse_several(self, lines: list[str]) -> Iterator[MetricsLogged]:
        """Parse the next whole `lines`. A parser may know a quicker way."""
        for line in lines:
            self.line_number += 1
            if self._is_short(line, self.line_number):
                yield from self.parse(line, is_whole=True)

    def pause(self, *, final: bool) -> Iterator[MetricsLogged]:
        if final and self._unfinished:
            line, self._unfinished = self._unfinished, ""
            self.line_number += 1
            if self._is_short(line, self.line_number):
                yield from self.parse(line, is_whole=False)

    def drop_unfinished_line(self) -> None:
        self._unfinished = ""

    def _is_short(self, line: str, number: int) -> bool:
        if len(line) > MAX_LINE:
            self._refuse(f"line {number} is longer than {MAX_LINE:,} characters")
        return len(line) <= MAX_LINE

    def _refuse(self, problem: str) -> None:
        """Raise for a line that cannot be read, unless such lines are to be skipped."""
        if not self._request.skips_bad_lines:
            raise LogError(problem) from None
        self._request.report_once("bad line", f"{self._path}: {problem}. It is skipped, like any other bad line")


def split_among(texts: Iterable[str]) -> str:
    """The split, such as ``val``, that one of a row's `texts` is, or else nothing."""
    return min(_SPLIT_CELLS.intersection(texts), default="").strip().lower()


class Splits:
    """Keeps the values of one name apart if their rows are marked as different splits, as a printed log does."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._wanted = {letters(key): key for key in request.keys}
        self._first: dict[str, str] = {}
        self._has_trained = False
        self._evaluations = self._repeats = 0
        self._evaluated_step: int | None = None

    def note_row(self, split: str, step: int, keys: Iterable[str]) -> None:
        """Raises if the monitored evaluations keep sharing a step, though training has gone on between them."""
        if split.startswith("train"):
            self._has_trained = True
        elif self._has_trained and (key := next((key for key in keys if key in self._request.keys), None)):
            self._evaluations += 1
            self._repeats += step == self._evaluated_step
            self._has_trained, self._evaluated_step = False, step
            # A job that is resumed may repeat one now and then.
            if self._repeats > 1 and 3 * self._repeats > self._evaluations and self._request.step_column is None:
                raise AmbiguousLogError(
                    f"{key!r} is evaluated more than once at step {step}, with training in between. To count each "
                    f"evaluation, say --step-column {ROW}; to count the last at each step, name the step's column"
                )

    def key(self, name: str, split: str) -> str:
        """The first split has the plain `name`, and a later one such as ``val acc``. Raises if `name` is monitored."""
        if split and letters(split + name) in self._wanted:
            return self._wanted[letters(split + name)]
        first = self._first.setdefault(name, split)
        if split == first:
            if split.startswith("train") and name in self._request.keys and not split_in(name):
                self._request.of_training[name] = f"{split} {name}"
            return name
        if name in self._request.keys:
            keys = " or ".join(repr(f"{each} {name}") for each in (first, split) if each)
            raise AmbiguousLogError(f"{name!r} is in rows of several splits. Monitor {keys}, or give a --pattern")
        return f"{split} {name}".lstrip()


def step_column(names: Iterable[str], chosen: str | None = None) -> str | None:
    """The `chosen` one among `names`, or else the one that is most like a step."""
    names = list(names)
    if chosen is not None:
        return chosen if chosen in names else next((name for name in names if letters(name) == letters(chosen)), None)
    names.sort(key=lambda name: letters(name).startswith(("total", "num")))  # Beside a counter, that is its end.
    return next((name for like in _STEP_NAMES for name in names if like.fullmatch(letters(name))), None)


def unknown_step_column(chosen: str, names: Iterable[str]) -> LogError:
    """The error for a `chosen` one that the log does not have."""
    return LogError(unknown("step column", chosen, [*list(names)[:50], ROW]))


def time_column(names: Iterable[str]) -> str | None:
    """The one among `names` that may hold the time."""
    by_letters = {letters(name): name for name in names}
    return next((by_letters[name] for name in _TIME_NAMES if name in by_letters), None)


def as_date(value: float | str | None) -> float | None:
    """Seconds since the Unix epoch, from those, from milliseconds or from ISO 8601. Nothing for a mere duration."""
    if isinstance(value, str):
        with suppress(ValueError, OverflowError, OSError):
            return datetime.fromisoformat(value.strip().replace("Z", "+00:00")).timestamp()
        return None
    if value is None or not FIRST_DATE <= value < 1000 * _LAST_DATE:
        return None
    return value if value < _LAST_DATE else value / 1000


def as_step(value: float | None, column: str, written: object) -> int:
    """`value` as a step, or an error that says how to choose another column."""
    if value is None or not math.isfinite(value) or value != int(value) or abs(value) >= STEP_LIMIT:
        raise LogError(
            f"the step ({column!r}) is {str(written)[:50]!r}, not a whole number; "
            f"mend that line, or choose another with --step-column NAME or --step-column {ROW}"
        )
    return int(value)


def as_steps(values: Sequence[float]) -> list[int] | None:
    """`values` as steps, or None if :func:`as_step` would refuse one."""
    are_steps = all(map(float.is_integer, values)) and max(map(abs, values)) < STEP_LIMIT
    return list(map(int, values)) if are_steps else None


class Numbers:
    """Learns the decimal mark from a `sample` of the cells, for those such as ``1,234`` that could have either."""

    def __init__(self, sample: Iterable[str], delimiter: str) -> None:
        shown: set[str] = set()
        for cell in sample:
            is_nothing_new = "." in shown and "," not in cell and cell.count(".") < 2
            if not is_nothing_new and len(readings := _readings(cell.strip())) == 1:
                shown.update(readings)
        self._mark = next(iter(shown)) if len(shown) == 1 else None
        self._has_shown_none = not shown
        self._delimiter = delimiter
        self._has_no_commas = "," not in shown

    def read_plain(self, lines: list[str], width: int) -> list[list[Any]] | None:
        """The columns of `lines`, or None unless each has `width` cells that are empty, or numbers as in JSON."""
        text, delimiter = "\n".join(lines).encode(errors="replace"), self._delimiter.encode()
        others = text.translate(None, b"0123456789.eE+-") + b"\n"
        if not self._has_no_commas or others != (delimiter * (width - 1) + b"\n") * len(lines):
            return None
        cells = b",%b," % text.replace(delimiter, b",").replace(b"\n", b",")
        for _ in range(2):  # JSON has no empty cells. Of those in a row, one `replace` fills every other one.
            with suppress(ValueError):
                values = _CELLS.validate_json(b"[%b]" % cells[1:-1])
                return [values[column::width] for column in range(width)] if len(values) == width * len(lines) else None
            cells = cells.replace(b",,", b",null,").replace(b",,", b",null,")
        return None

    def read(self, cell: str) -> float | None:
        """The number in `cell`, or None if it is text. Raises if it is one of two numbers."""
        if self._has_no_commas or "." not in cell:
            try:
                return float(cell)
            except ValueError:
                pass
        text = _SPACED_GROUPS.sub("", cell.strip().replace("\N{MINUS SIGN}", "-"))
        readings = _readings(text)
        mark = self._mark or ("," if self._has_shown_none and self._delimiter == ";" else None)
        if len(readings) == 2:
            if mark is None:
                raise LogError(f"{cell!r} could be {readings['.']:g} or {readings[',']:g}; save it without separators")
            return readings[mark]
        # A spreadsheet that expects decimal commas makes 1.234.567 of 1.234567.
        if text.count(".") > 1 and mark != ",":
            return None
        return next(iter(readings.values())) if readings else _plain(text)


def is_number(cell: str) -> bool:
    """Whether `cell` is a number with either decimal mark."""
    return _plain(cell) is not None or bool(_readings(cell.strip()))


def _readings(text: str) -> dict[str, float]:
    """The value under each decimal mark that fits. A number without marks tells nothing, and has none."""
    if "." not in text and "," not in text:
        return {}
    fitting = (mark for mark, pattern in _WITH_MARK.items() if len(text) < 400 and pattern.fullmatch(text))
    return {mark: float(text.replace("," if mark == "." else ".", "").replace(",", ".")) for mark in fitting}


def _plain(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
