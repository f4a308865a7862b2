"""What the readers of all formats share."""

import os
import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, TypedDict

from ...common.errors import ResultbusError, report, report_loss
from ...common.limits import LONGEST_LINE
from ...trackers.events import Event
from ..printed_line import as_pattern
from ..selection import closest_keys

MAX_LINE = LONGEST_LINE
"""Characters in a line of a text format, or in one record of a JSON document."""
MAX_KEYS = 100_000
FIRST_DATE = 1e8
"""An event's `time` below this is no date. It counts from the start of the run, and is 0 in a log without times."""

CHUNK_BYTES = 1 << 18
_MARK_BYTES = 1024


class LogError(ResultbusError, ValueError):
    """A log cannot be read, or could be read in more than one way. The message names the log and the cause."""


class LogUnavailableError(LogError):
    """The log does not exist, is empty or cannot be reached, which may change."""


@dataclass(frozen=True, slots=True)
class StartedOver(Event):
    """A resume has made some of the events so far void. Forget them all: the log follows again from its start."""


class Hints(TypedDict, total=False):
    """What a user may say about a log whose content leaves it open. :class:`Request` takes them."""

    step_column: str | None
    pattern: re.Pattern[str] | None


def hints_of(step_column: str | None, pattern: str | re.Pattern[str] | None) -> Hints:
    """Raises `ConfigError` for a bad `pattern`."""
    return {"step_column": step_column, "pattern": None if pattern is None else as_pattern(pattern)}


@dataclass
class Reading:
    """Where a key's values were found in a printed log, so that a person can check. `example` is the first line."""

    first_line: int
    example: str
    last_line: int = 0
    values: int = 0
    step: str = ""
    last_step: int = 0
    repeats: int = 0
    """How many values came at the step of the one before."""

    @property
    def lines(self) -> str:
        many = f"{self.values} lines between {self.first_line} and {self.last_line}"
        return many if self.values > 1 else f"line {self.first_line}"

    def __str__(self) -> str:
        return f"{self.lines}, starting with {self.example!r}; the step is {self.step}"


@dataclass
class Request:
    """What a caller needs of a log. `keys` are those that it knows by name; with `only`, no others are needed.

    `step_column` names the column or field that holds the step, or is ``row``. `progress` gets the share that is read.
    With a `pattern` the log is a printed one, and only its groups are values.
    With `marks_void`, the events of a journal that a resume made void come as `Voided`, which no listener hears. So
    does what a visit says about the run. With `drops_void`, those that are void when they are read do not come.

    `in_bulk` is much quicker. A journal's values without any of `keys`, and with `marks_void` its ends of steps, may
    then come in a `Stretch`. Unless `only` is set, a `Log` also gives all values as `Columns`.
    """

    keys: Collection[str] = ()
    only: bool = False
    step_column: str | None = None
    progress: Callable[[float], object] | None = None
    marks_void: bool = False
    pattern: re.Pattern[str] | None = None
    drops_void: bool = False
    in_bulk: bool = False
    skips_bad_lines: bool = False
    """Whether a line of a table or of JSON Lines that cannot be read is reported and left out, and not an error."""

    readings: dict[str, Reading] = field(default_factory=dict[str, Reading], init=False)
    """For each key of a printed log."""
    near: dict[str, str] = field(default_factory=dict[str, str], init=False)
    """For each of `keys`, if the log is a printed one: the first line that has the key's words, if any has."""
    of_training: dict[str, str | None] = field(default_factory=dict[str, str | None], init=False)
    """For one of `keys` that has begun with training's values and does not say so: a key that would."""
    seen: set[str] = field(default_factory=set[str], init=False)
    """Every key that the log has shown, needed or not."""
    started_at: float | None = field(default=None, init=False)
    """The earliest time in the log, if it is known to lie before that of its first value."""
    most_keys: float = field(default=MAX_KEYS, init=False)
    """In other people's text, more keys than this are data that is taken for names. What we write has no limit."""
    _reported: set[object] = field(default_factory=set[object], init=False)

    def needs(self, key: str) -> bool:
        """Note that the log has `key`, and say whether its values are needed."""
        if key not in self.seen:
            if len(self.seen) >= self.most_keys:
                raise LogError(f"has more than {MAX_KEYS:,} different keys")
            self.seen.add(key)
        return not self.only or key in self.keys

    def why_missing(self, key: str) -> str:
        """The end of a message about one of `keys` that the log has not shown."""
        closest = closest_keys(key, set(self.seen))  # A job's output is read on another thread.
        if key not in self.near:
            return closest
        near = f"; there is something like it in the line {self.near[key]!r}" if self.near[key] else ""
        return f"{closest}{near}; --pattern reads a line of any form"

    def note_start(self, time: float) -> None:
        if time > 0 and (self.started_at is None or time < self.started_at):
            self.started_at = time

    def note_progress(self, done: int, total: int) -> None:
        if self.progress is not None and total:
            self.progress(min(done / total, 1.0))

    def report_once(self, topic: object, message: str, *, is_loss: bool = False) -> None:
        """What `is_loss` is damage that has cost the log values. A command that copies the log then fails."""
        if topic not in self._reported:
            self._reported.add(topic)
            (report_loss if is_loss else report)(message)


class Reader(ABC):
    """Reads one log, each time from where it got to. It never changes the log."""

    is_remote = False
    """Whether a poll may wait for somebody else."""
    has_step_column = False
    """Whether the format leaves open what the step is, so that a request may name it."""

    @abstractmethod
    def poll(self, *, final: bool) -> Iterator[Event]:
        """The events that are new. With `final` the log is taken to be complete, so nothing is held back."""

    def skip_existing(self) -> None:
        """Go to the end of the log. What is in it now is another job's."""
        deque(self.poll(final=False), maxlen=0)


class GrowingFile:
    """A `position` in a file, with the first and the last bytes before it, by which the file is recognised."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.position = 0
        self.size = 0
        self._head: bytes = b""
        self._tail: bytes = b""
        self._read_as: tuple[int, int, int] | None = None

    def has_changed(self) -> bool:
        """Whether anything has happened since it was last read to its end. This costs one `stat`."""
        return _signature(self.path.stat()) != self._read_as or self.position < self.size

    @contextmanager
    def opened(self) -> Generator[tuple[BinaryIO, bool]]:
        """The file at `position`, and whether it was written anew, in which case that is 0 again."""
        with self.path.open("rb") as file:
            status = os.fstat(file.fileno())
            self.size = status.st_size
            is_new = file.read(len(self._head)) != self._head or self._before(file, len(self._tail)) != self._tail
            if is_new:
                self.position = 0
                self._head = b""
                self._tail = b""
            file.seek(self.position)
            yield file, is_new
            self._read_as = _signature(status)

    def advance(self, read: bytes) -> None:
        """Move past the bytes that stand at `position`."""
        if self.position == len(self._head):
            self._head = (self._head + read[:_MARK_BYTES])[:_MARK_BYTES]
        self._tail = (self._tail + read[-_MARK_BYTES:])[-_MARK_BYTES:]
        self.position += len(read)

    def jump(self, file: BinaryIO, position: int) -> None:
        """Move to `position` without reading what lies between."""
        self.position = position
        length = min(position, _MARK_BYTES)
        file.seek(0)
        self._head = file.read(length)
        self._tail = self._before(file, length)

    def _before(self, file: BinaryIO, length: int) -> bytes:
        file.seek(self.position - length)
        return file.read(length)


def _signature(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
