"""Reading what a script has printed, from a file or as it runs: cutting it into lines, and finding their steps."""

import codecs
import math
import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from ....common.text import letters
from ....trackers.events import Event, FrozenDict, MetricsLogged
from ....trackers.values import STEP_LIMIT
from ...printed_line import COUNTERS, Count, Value, WantedKeys, announces_recap, name_in, read_line
from ..base import LogError, Reader, Reading, Request, require_short_line
from .parser import ROW, Parser, as_date, unknown_step_column

_LINE_END = re.compile(r"(\r{0,2}\n|\r|\x08+\r?)")
_CONTROL = re.compile(r"\x1b(?:\[[0-?]{0,60}[ -/]{0,4}[@-~]|\][^\x07\x1b]{0,2000}(?:\x07|\x1b\\)|\(B)|\0+")
_HIDE_CURSOR, _SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"
_BAR = re.compile(r"\d%\||\[\d\d:\d\d[<,:]|\d ━")  # Of tqdm with and without a total, and of Keras.

_ASK_FOR_PATTERN = r"say which is meant with --pattern, as in 'Test: loss (?P<test_loss>\S+)'"
_NOTHING_FOUND = (
    "is no log that can be read: no row of column names stands above a row of numbers, "
    "and no line has a name followed by a number"
)

_DATE = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d")
_BAR_AT_ZERO = re.compile(r"(?<![a-z:])[ |]0/\d")
_DIGITS = re.compile(r"\d+")
_LONGEST_REPEAT = 10_000
_MOST_NAMES = 10_000
_MOST_BEFORE_STEPS = 20
_SHOWN = 200


class Line(NamedTuple):
    """A line without its colours, or one drawing of a progress bar."""

    text: str
    number: int
    is_overwritten: bool
    """Whether the cursor went back to its start."""
    may_change: bool
    """Whether it is overwritten, or a part of a progress bar that may be drawn again."""


class Screen:
    """Takes one stream's text in pieces, with its line ends as they are."""

    def __init__(self) -> None:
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
        parts = iter(_LINE_END.split(text[: len(text) - len(self._returns)]))
        for part in parts:
            self._pieces.append(part)
            self._length += len(part)
            require_short_line(self._length, self._number)
            if end := next(parts, None):
                yield self._line(end)

    def finish(self) -> Iterator[Line]:
        """The last line, if it has no end."""
        yield from self.feed("\n")

    def drop_unfinished_line(self) -> None:
        self._pieces = []
        self._length = 0

    def _line(self, end: str) -> Line:
        text = "".join(self._pieces)
        number = self._number
        self.drop_unfinished_line()
        self._redraws = self._redraws or end != "\r" or (number == 1 and not text)
        is_overwritten = self._redraws and not end.endswith("\n")
        if not is_overwritten:
            self._number += 1
        # Rich draws several lines again and again, and hides the cursor for that long.
        self._is_cursor_hidden = self._is_cursor_hidden or _HIDE_CURSOR in text
        plain = _CONTROL.sub("", text).rstrip()
        may_change = is_overwritten or self._is_cursor_hidden or _BAR.search(plain) is not None
        if text.rfind(_SHOW_CURSOR) > text.rfind(_HIDE_CURSOR):
            self._is_cursor_hidden = False
        return Line(plain, number, is_overwritten, may_change)


class _Counters:
    """The steps that a log has named so far. `own` are those of the line at hand."""

    def __init__(self, counters: Iterable[str]) -> None:
        self._order = tuple(counters)
        self.own: dict[str, Count] = {}
        self.latest: dict[str, Count] = {}
        self.highest: dict[str, float] = {}
        self._last_named: str | None = None

    def next_line(self, counts: Mapping[str, Count]) -> list[str]:
        """Take in the next line's counts, and return the counters that they move."""
        self.own = {counter: count for counter, count in counts.items() if 0 <= count.value < STEP_LIMIT / 2**10}
        moved = [name for name, count in self.own.items() if self.latest.get(name, count).value != count.value]
        if lasting := {counter: count for counter, count in self.own.items() if count.holds_on}:
            self.latest |= lasting
            self._last_named = self._finest(lasting) or self._last_named
        for counter, count in self.own.items():
            self.highest[counter] = max(count.value, self.highest.get(counter, 0))
        return moved

    @property
    def on_this_line(self) -> str | None:
        """The finest counter that the line at hand names."""
        return self._finest(self.own)

    @property
    def likeliest(self) -> str | None:
        return self.on_this_line or self._last_named

    def now(self, counter: str) -> Count | None:
        return self.own.get(counter) or self.latest.get(counter)

    def _finest(self, counts: Mapping[str, Count]) -> str | None:
        named = [counter for counter in self._order if counter in counts]
        return next((counter for counter in named if counts[counter].value.is_integer()), named[0] if named else None)


class _Axis:
    """The steps of one key. It keeps to the `counter` that it first finds, and counts its values until then."""

    def __init__(self) -> None:
        self.counter: str | None = None
        self.description = "the number of the value, since no step is named"
        self.is_on_its_lines = False
        """Whether the counter stood on the line of the first value that had one."""
        self._only_counts = False
        self._last = 0
        self._offset = 0
        self._previous: tuple[float, float] | None = None
        """The counter and the epoch at the previous value."""

    def follows_the_log(self, counters: _Counters) -> bool:
        """Whether a value on the line at hand takes a step that the log names."""
        counter = self.counter or counters.likeliest
        count = None if self._only_counts or counter is None else counters.now(counter)
        if count is None:
            return False
        if not count.value.is_integer():  # The Trainer prints epochs such as 0.25.
            self.counter = None
            self.is_on_its_lines = False
            self._only_counts = True
            self.description = f"the number of the value, since {count.name!r} is not whole"
        elif self.counter is None:
            self.is_on_its_lines = counter in counters.own
            where = "on the same line" if self.is_on_its_lines else "on an earlier line"
            self.counter = counter
            self.description = f"{count.name!r} {where}"
        return self.counter is not None

    def next_step(self, counters: _Counters) -> int:
        """The step of a value on the line at hand."""
        count = counters.now(self.counter) if self.counter else None
        if count is None:
            self._last += 1
            return self._last
        named = counters.now("epoch")
        epoch = math.floor(named.value) if named else 0
        if self._previous and epoch > self._previous[1] and count.value <= self._previous[0]:
            if not self._offset:
                self.description += ", added up over the epochs"
            self._offset += int(counters.highest[count.counter])
            if count.value == 0:  # It counts from 0, so the epoch had one step more than its highest number.
                self._offset += 1
        self._previous = (count.value, epoch)
        self._last = min(self._offset + int(count.value), STEP_LIMIT // 2)
        return self._last


class _Held(NamedTuple):
    """A value that may yet turn out not to count."""

    step: int
    value: float
    time: float
    line: Line


class _Key:
    """One metric: its steps, and the values that are held back."""

    def __init__(self, name: str, label: str, first_line: int) -> None:
        self.name = name
        self.label = label
        self.first_line = first_line
        self.axis = _Axis()
        self.was_assigned = False
        self.drawn: _Held | None = None
        """What a progress bar shows for now."""
        self.before_steps: list[_Held] | None = []
        """Its first values, while no step has been named. If one is named soon, they were only mentions."""


class PrintedParser(Parser):
    """Reads the lines of one or more :class:`Screen`. docs/printed.md has the rules."""

    keeps_line_ends = True

    def __init__(self, request: Request) -> None:
        self._request = request
        self._screen = Screen()
        self._wanted = WantedKeys(request.keys)
        self._step_name = None if request.step_column == ROW else request.step_column
        if request.step_column == ROW:
            self._counters = _Counters(())
        elif self._step_name:
            self._counters = _Counters([name_in(self._step_name).counter or "step"])
        else:
            self._counters = _Counters(COUNTERS)
        self._keys: dict[str, _Key] = {}
        self._drawn_at: dict[str, dict[_Key, None]] = {}
        """For each counter, the keys whose drawing is settled when that moves on."""
        self._is_recap = self._has_steps = self._is_idle = False
        request.readings.clear()

    def feed(self, text: str) -> Iterator[MetricsLogged]:
        return self.read(self._screen.feed(text))

    def read(self, lines: Iterable[Line]) -> Iterator[MetricsLogged]:
        """The events that `lines` settle."""
        for line in self._without_repeats(lines):
            is_recap = self._is_recap
            self._is_recap = announces_recap(line.text)
            if not is_recap or self._request.pattern:
                yield from self._read_line(line)

    def _without_repeats(self, lines: Iterable[Line]) -> Iterator[Line]:
        """Of lines that differ only in their numbers and hold nothing that is needed, the last says all: the step."""
        keys = "".join(self._request.keys)
        idle_shape = None
        last = None
        may_skip = self._request.only and not self._request.pattern and not _DIGITS.search(keys)
        for line in (line for line in lines if line.text):
            shape = _DIGITS.sub("0", line.text) if may_skip and len(line.text) < _LONGEST_REPEAT else None
            if shape is not None and shape == idle_shape:
                last = line
                continue
            if last is not None:
                yield last
            last = None
            self._is_idle = False
            yield line
            idle_shape = shape if self._is_idle else None
        if last is not None:
            yield last

    def pause(self, *, final: bool) -> Iterator[MetricsLogged]:
        if final:
            yield from self.read(self._screen.finish())
        yield from self.release(final=final)
        if final and not self._request.seen:
            raise LogError(
                "has no line that the pattern finds a number in" if self._request.pattern else _NOTHING_FOUND
            )
        if final and self._step_name is not None and not self._has_steps:
            raise unknown_step_column(self._step_name, self._request.seen)

    def release(self, *, final: bool) -> Iterator[MetricsLogged]:
        """What cannot wait any longer. A growing log's first value does wait, since it alone stops nothing."""
        for key in self._keys.values():
            if key.before_steps and (final or len(key.before_steps) > 1):
                yield from self._release_first_values(key)
            if final and key.drawn:
                yield from self._release_drawn(key)

    def drop_unfinished_line(self) -> None:
        self._screen.drop_unfinished_line()
        for key in self._keys.values():  # They are the earlier job's too.
            key.drawn = None
            key.before_steps = None

    def _read_line(self, line: Line) -> Iterator[MetricsLogged]:
        counts: dict[str, Count] = {}
        values: dict[_Key, float] = {}
        is_assignment = False  # Whether that is a value depends on its number.
        for found in read_line(line.text, self._step_name, self._request.pattern):
            if isinstance(found, Count):
                counts.setdefault(found.counter, found)
                continue
            is_assignment = found.is_assigned
            key = self._key_of(found, line)
            if key is not None:
                first = values.setdefault(key, found.value)
                if repr(first) != repr(found.value) and key.name in self._request.keys:
                    raise LogError(f"line {line.number} has two values for {key.name!r}; {_ASK_FOR_PATTERN}")
        self._is_idle = not values and not is_assignment
        if line.may_change and _BAR_AT_ZERO.search(line.text):
            # Nothing has been computed in this step, so these are the last one's. Rich's bar may show them only now.
            if self._counters.likeliest in counts:  # A key that is new gets that step before the counter moves on.
                new = [key for key in values if key.axis.counter is None and key.axis.follows_the_log(self._counters)]
                yield from self._place({key: values[key] for key in new}, line)
            for key, value in values.items():
                if key.drawn:
                    key.drawn = key.drawn._replace(value=value)
            values = {key: value for key, value in values.items() if not key.drawn}
        for counter in self._counters.next_line(counts):
            for key in self._drawn_at.pop(counter, ()):
                yield from self._release_drawn(key)
        self._has_steps = self._has_steps or self._counters.likeliest is not None
        yield from self._place(values, line)

    def _place(self, values: dict[_Key, float], line: Line) -> Iterator[MetricsLogged]:
        """Give `values` the step at which the counters stand, and hold back those that may yet change."""
        if not values:
            return
        line = line._replace(text=line.text[:_SHOWN])  # It may be held, once for each key.
        date = _DATE.search(line.text, 0, 60)
        time = (as_date(date[0]) or 0.0) if date else 0.0
        self._request.note_start(time)
        settled: dict[int, dict[str, float]] = {}
        for key, value in values.items():
            has_step = key.axis.follows_the_log(self._counters)
            if not has_step and line.is_overwritten:
                continue
            self._require_one_counter(key, line)
            step = key.axis.next_step(self._counters)
            if key.drawn and key.drawn.step != step:
                yield from self._release_drawn(key)
            key.drawn = _Held(step, value, time, line) if has_step and line.may_change else None
            if key.drawn and key.axis.counter:
                self._drawn_at.setdefault(key.axis.counter, {})[key] = None
            if has_step:
                key.before_steps = None
            if key.before_steps is not None and not self._has_steps:
                key.before_steps.append(_Held(step, value, time, line))
                if len(key.before_steps) > _MOST_BEFORE_STEPS:
                    yield from self._release_first_values(key)
            elif key.drawn is None:
                yield from self._release_first_values(key)
                settled.setdefault(step, {})[key.name] = value
                self._note(key, step, line)
        for step, metrics in settled.items():
            yield MetricsLogged(FrozenDict(metrics), step, time=time)

    def _key_of(self, found: Value, line: Line) -> _Key | None:
        """None if it is no value, or one that is not needed."""
        labelled = found.labelled
        name = self._wanted.key_of(found)
        if found.name == "value" and self._request.pattern:
            name = self._wanted.only or name
        is_wanted = name is not None
        name = name or labelled
        key = self._keys.get(name)
        if found.is_placeholder and not (key and key.was_assigned):
            return None
        if found.is_doubtful and key is None and not is_wanted:
            return None
        if not is_wanted and name not in self._request.seen and len(self._request.seen) >= _MOST_NAMES:
            self._request.report_once(
                "names", f"a printed log has more than {_MOST_NAMES:,} names; the rest are left out"
            )
            return None
        if not self._request.needs(name):
            return None
        label = "" if letters(labelled) == letters(name) else found.label
        key = key or self._keys.setdefault(name, _Key(name, label, line.number))
        key.was_assigned |= found.is_assigned
        if key.label != label:
            one, other = (f"{each} {found.name}".lstrip() for each in (key.label, label))
            raise LogError(
                f"{name!r} could be {one!r} in line {key.first_line} or {other!r} in line {line.number}; "
                f"monitor {(other if label else one)!r}, or {_ASK_FOR_PATTERN}"
            )
        return key

    def _require_one_counter(self, key: _Key, line: Line) -> None:
        own = self._counters.on_this_line
        counter = key.axis.counter
        if own and key.axis.is_on_its_lines and counter not in self._counters.own and key.name in self._request.keys:
            both = f"by {counter} in line {key.first_line}, and by {own} in line {line.number}"
            raise LogError(f"{key.name!r} goes {both}; {_ASK_FOR_PATTERN}")

    def _release_drawn(self, key: _Key) -> Iterator[MetricsLogged]:
        drawn, key.drawn = key.drawn, None
        return self._events(key, [drawn] if drawn else [])

    def _release_first_values(self, key: _Key) -> Iterator[MetricsLogged]:
        held, key.before_steps = key.before_steps, None
        return self._events(key, held or [])

    def _events(self, key: _Key, held: list[_Held]) -> Iterator[MetricsLogged]:
        for step, value, time, line in held:
            self._note(key, step, line)
            yield MetricsLogged(FrozenDict({key.name: value}), step, time=time)

    def _note(self, key: _Key, step: int, line: Line) -> None:
        reading = self._request.readings.get(key.name) or Reading(line.number, line.text.strip())
        if reading.values > 0 and step == reading.last_step:
            reading.repeats += 1
        reading.values += 1
        reading.last_line = line.number
        reading.last_step = step
        reading.step = key.axis.description
        self._request.readings[key.name] = reading  # Last, since another thread may look.


class StreamReader(Reader):
    """Other threads hand it bytes. It keeps only the events, and only until the next poll."""

    def __init__(self, request: Request) -> None:
        self._parser = PrintedParser(request)
        self._lock = threading.Lock()
        self._events: deque[Event] = deque()
        self._error: Exception | None = None
        self._is_closed = False
        self._open_streams = 0

    def add_stream(self) -> Callable[[bytes], None]:
        """A function that takes the bytes of one stream, and no bytes at its end. It never raises."""
        decoder = codecs.getincrementaldecoder("utf-8-sig")("replace")
        screen = Screen()
        self._open_streams += 1

        def take(data: bytes) -> None:
            with self._lock:
                self._keep(self._parser.read(screen.feed(decoder.decode(data)) if data else screen.finish()))
                if not data:
                    self._open_streams -= 1

        return take

    def poll(self, *, final: bool) -> Iterator[Event]:
        with self._lock:
            self._keep(self._parser.release(final=final or not self._open_streams))
            events, self._events = self._events, deque()
        yield from events
        if self._error is not None:
            raise self._error

    def close(self) -> None:
        """Pass over all further bytes, since nobody will poll."""
        self._is_closed = True

    def _keep(self, events: Iterable[Event]) -> None:
        try:
            self._events.extend(() if self._is_closed else events)
        except Exception as error:  # The job's output has to flow on.
            self._error = error
            self._is_closed = True
