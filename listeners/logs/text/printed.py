"""Reading what a script has printed. docs/logs.md has the main rules.

Values of one shape at the same step are one series, and the last counts, unless every step has the same two to four. A
line that adds a remark or more values belongs to the same series, and one that repeats the latest value is passed over.
A single value of another shape after the curve's end is left out, with a note. Without a monitor, the first series has
the plain name, and each later one has the key that picks it.
"""

import functools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

from ....trackers.events import FrozenDict, MetricsLogged
from ...printed_line import (
    COUNTERS,
    FreeText,
    Shape,
    Value,
    as_number,
    captured,
    is_whole,
    name_in,
    read_line,
    shape_of_names,
    split_line,
)
from ...printed_series import EXAMPLE_LENGTH, Source, Wanted, best_fit, is_echo, several_series
from ..base import LogError, Reading, Request
from .parser import ROW, Parser, as_date, unknown_step_column
from .printed_steps import HIGHEST_COUNT, Axis, Counters
from .screen import Line, Screen, Tables, is_rule, may_be_row

_ASK_FOR_PATTERN = r"say which is meant with --pattern, as in 'Test: loss (?P<test_loss>\S+)'"
_NOTHING_FOUND = (
    "is no log that can be read: no row of column names stands above a row of numbers, "
    "and no line has a name followed by a number; --pattern reads any other line"
)

_DATE = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d")
_BAR_AT_ZERO = re.compile(r"(?<![a-z:])[ |]0/\d")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_MOST_NAMES = 10_000
_MOST_PLANNED = 20_000
_MOST_SERIES = 20
_MOST_BEFORE_STEPS = 20
_MOST_WAITING = 8
_SHAPES_OF_FREE_TEXT = 8
_MOST_IN_TURN = 4


class _Held(NamedTuple):
    """A value that may yet turn out not to count. `unknown` is as in `Counters`."""

    step: int
    value: float
    time: float
    line: int
    unknown: Mapping[str, int]


@dataclass(eq=False, slots=True)
class _Series:
    """The values of one name in lines that are alike."""

    metric: "_Metric"
    source: Source
    reading: Reading
    axis: Axis = field(default_factory=Axis)
    count: int = 0
    """How many values it has had, whether or not they were passed on."""
    opening: list[_Held] | None = field(default_factory=list[_Held])
    """Its first values, while no step has been named. If one is named soon, they were only mentions."""
    drawn: _Held | None = None
    """What a progress bar shows for now."""
    first: _Held | None = None
    """If it has come second, its first value waits for another. It may be a mention, or the lines hold free text."""
    step: int = -1
    number: str = ""
    latest: tuple[Source, Line] | None = None
    """These three are of its latest value."""
    turn: int = 1
    turns_before: int = 1
    """How many values it has had at that step, and at the one before."""
    is_placed: bool = False
    """Whether its lines say where in the step they are, as ``[10/500]`` does."""
    _key: str = ""

    @property
    def key(self) -> str:
        """That of its `metric`, or if it has come second, the one that picks it."""
        if not self._key:
            first, *others = self.metric.active
            sources = [each.source for each in (first, *others)]
            self._key = self.metric.key if self is first else self.source.picked_by(self.metric.key, sources)
        return self._key

    @property
    def is_picked(self) -> bool:
        """False if the key asks for another of a step's values than the latest."""
        wanted = self.metric.wanted
        return wanted is None or not wanted.nth or self.source.value.nth > 0 or wanted.nth == self.turn


_Found = tuple[Source, _Series, str, float]
"""A value with its series, as it is printed and as a number."""


class _Metric:
    """The series that a monitored key fits, or that share a name. It is the one of them that has values first."""

    def __init__(self, key: str, wanted: Wanted | None) -> None:
        self.key = key
        self.wanted = wanted
        self.series: list[_Series] = []
        self.active: list[_Series] = []
        """Those with values of their own, in the order of their first."""
        self.latest = ""
        self.latest_counts: Mapping[str, float] = {}
        """The latest number, and the counters of its line."""
        self.is_contested = False
        """Whether the first series has gone on beside another, which then cannot be a closing remark."""
        self.problem: str | None = None
        self.has_free_text = False
        self.apart: set[tuple[str, ...]] = set()
        """The words of lines that look like others, but have had another value at the same step."""

    def series_of(self, source: Source, line: Line, *, is_loose: bool) -> _Series | None:
        """None if there are too many."""
        for series in self.series:
            known = series.source
            if known.words != source.words and not self.apart.isdisjoint((known.words, source.words)):
                continue
            if known.kind == source.kind if self.has_free_text else known.is_like(source, is_loose=is_loose):
                return series
        if len(self.series) >= _MOST_SERIES:
            self.series = list(self.active)
        if len(self.series) >= _MOST_SERIES:
            return None
        self.series.append(_Series(self, source, Reading(line.number, line.text[:EXAMPLE_LENGTH].strip())))
        return self.series[-1]

    def is_repeated_by(self, number: str, counts: Mapping[str, float]) -> bool:
        """Whether a line only says the latest value again, as ``Saving, val_loss 0.5`` does."""
        is_next_step = counts.keys() == self.latest_counts.keys() and counts != self.latest_counts
        return bool(self.active) and not is_next_step and is_echo(number, self.latest)

    def is_ambiguous(self, *, final: bool) -> bool:
        """Whether a monitored key fits several series for sure. A single value after a curve's end is no series."""
        if self.wanted is None or len(self.active) < 2:
            return False
        first, *others = self.active
        if self.is_contested or any(series.count > 1 for series in others):
            return True
        labels = {series.source.value.label for series in self.active} - {""}
        shares_line = any(series.reading.first_line == first.reading.first_line for series in others)
        return shares_line or (final and (first.count == 1 or len(labels) > 1))

    def begin_job(self) -> None:
        """Forget the values so far, and which lines had them. Only the steps go on."""
        for series in self.series:
            series.drawn = series.opening = series.first = series.latest = None
            series.count, series.step, series.turn, series.turns_before = 0, -1, 1, 1
        self.active = []
        self.is_contested = False
        self.problem = None

    def refuse(self, problem: str) -> None:
        self.problem = self.problem or problem
        self.is_contested = True

    def require_one_series(self, *, final: bool) -> None:
        if self.is_ambiguous(final=final):
            examples = [(one.source, f"line {one.reading.first_line}, {one.reading.example!r}") for one in self.active]
            raise LogError(f"{several_series(self.key, examples)}or {_ASK_FOR_PATTERN}")
        if self.problem:
            raise LogError(self.problem)


@dataclass(slots=True)
class _Plan:
    """What is done with the lines of one shape."""

    may_be_row: bool
    is_rule: bool
    series: dict[int, tuple[Source, _Series] | None] = field(default_factory=dict[int, tuple[Source, _Series] | None])
    """By the place of the value, once that has had a number. None if it is not needed."""


@dataclass(slots=True)
class _Stretch:
    """Lines in a row of one shape, whose values count as they are while the step rises. Most of a long log is such."""

    shape: Shape
    free_text: FreeText | None
    found: list[_Found]
    places: list[tuple[str, int]]
    """Each key, and the place of its number."""
    step_at: int
    offset: int
    step: int
    numbers: list[str]
    line: Line
    """These three are of the latest line."""
    length: int = 0

    def has(self, text: str) -> bool:
        return text == self.shape.text or (self.free_text is not None and self.free_text.covers(text))

    def event(self, numbers: list[str], line: Line, time: float) -> MetricsLogged | None:
        """None if this next line needs a closer look."""
        try:
            step = self.offset + int(numbers[self.step_at])
            metrics = FrozenDict([(key, float(numbers[at])) for key, at in self.places])
        except ValueError:
            return None
        if not self.step < step < HIGHEST_COUNT or line.may_change:
            return None
        for count in self.shape.counts:
            if count.at != self.step_at and numbers[count.at] != self.numbers[count.at]:
                return None
        self.step, self.numbers, self.line = step, numbers, line
        self.length += 1
        return MetricsLogged(metrics, step, time=time)


class PrintedParser(Parser):
    """Reads the lines of one or more :class:`Screen`.

    From the line on that shows a monitored key to fit two series, it has no more values. The refusal comes at the next
    pause, so that it can list all series of a stored log.
    """

    keeps_line_ends = True

    def __init__(self, request: Request) -> None:
        self._request = request
        self._screen = Screen(request)
        self._wanted = [Wanted(key) for key in request.keys]
        self._step_name = None if request.step_column == ROW else request.step_column
        order = [name_in(self._step_name).counter or "step"] if self._step_name else COUNTERS
        self._counters = Counters(() if request.step_column == ROW else order)
        self._tables = Tables()
        self._metrics: dict[str, _Metric] = {}
        self._plans: dict[Shape, _Plan] = {}
        self._planned = 0
        self._drawn: dict[_Series, None] = {}
        self._events: list[MetricsLogged] = []
        self._above = ""
        """The latest line that may be a header."""
        self._under_way: tuple[Shape, list[str], Line] | None = None
        """The latest line of an evaluation that shows running means. Only its last line counts."""
        self._shape = Shape()
        """That of the latest line."""
        self._stretch: _Stretch | None = None
        self._date = ("", 0.0)
        self._is_recap = self._has_steps = self._follows_unknown = False
        request.readings.clear()
        request.near.update(dict.fromkeys(request.keys, ""))

    def feed(self, text: str) -> Iterator[MetricsLogged]:
        return self.read(self._screen.feed(text))

    def read(self, lines: Iterable[Line]) -> Iterator[MetricsLogged]:
        """The events that `lines` settle."""
        for line in lines:
            if not line.text:
                continue
            text, numbers = split_line(line.text)
            stretch = self._stretch
            event = stretch.event(numbers, line, self._time_of(line.text)) if stretch and stretch.has(text) else None
            if event is None:
                self._end_stretch()
                self._read_line(*read_line(text, numbers, self._step_name), line)
                events, self._events = self._events, []
                yield from events
            elif event.metrics:
                yield event
        self._end_stretch()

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
        if final:
            self._end_evaluation()
        for metric in self._metrics.values():
            for series in metric.active:
                if series.opening and (final or _shows_its_steps(series.opening)):
                    self._release_opening(series)
                if final:
                    self._release_drawn(series)
                    self._release_first(series)
            metric.require_one_series(final=final)
            if final and metric.wanted and len(metric.active) > 1:
                line = metric.active[1].reading.first_line
                note = f"the {metric.key!r} in line {line} is left out, since that line is unlike those of its curve"
                self._request.report_once(("closing", metric.key), note)
        events, self._events = self._events, []
        yield from events

    def drop_unfinished_line(self) -> None:
        self._screen.drop_unfinished_line()
        self._under_way = None
        for metric in self._metrics.values():
            metric.begin_job()

    # From a line to its named numbers

    def _read_line(self, shape: Shape, numbers: list[str], line: Line) -> None:
        text = line.text
        previous, self._shape = self._shape, shape
        plan = self._plan(shape, text)
        is_recap, self._is_recap = self._is_recap, shape.announces_recap
        if shape.is_bar:
            line = line._replace(may_change=True)
        if self._request.pattern:
            shape, numbers = self._captured(self._request.pattern, text, shape, numbers)
        elif is_recap:
            return
        elif plan.may_be_row and (row := self._tables.read(text, self._above)):
            shape = shape_of_names(row.names, self._step_name, row.heading)
            numbers = row.cells
            for count in shape.counts:
                numbers[count.at] = numbers[count.at].partition("/")[0]
        if not plan.is_rule:
            self._above = text
        if shape.has_means:
            self._follow_evaluation(shape, numbers, line)
        elif shape.values or shape.counts or shape.others:
            if self._under_way and (shape.counts or shape.position is not None or not self._has_steps):
                self._end_evaluation()
            found = self._read_numbers(shape, numbers, line)
            if shape is self._shape and shape.counts == previous.counts and not (plan.may_be_row or line.may_change):
                self._stretch = self._begin_stretch(previous, found, numbers, line)

    def _begin_stretch(self, previous: Shape, found: list[_Found], numbers: list[str], line: Line) -> _Stretch | None:
        """None unless the line at hand is like the `previous` one, and nothing about its values is in doubt."""
        shape = self._shape
        is_picked_by_words = any(wanted.has or wanted.lacks for wanted in self._wanted)
        free_text = None if shape is previous or is_picked_by_words else FreeText.between(previous, shape)
        if shape is not previous and free_text is None:
            return None
        counter = self._counters.likeliest
        count = next((count for count in shape.counts if count.counter == counter), None)
        if count is None or counter not in self._counters.own or self._drawn or self._follows_unknown:
            return None
        own = int(self._counters.own[count.counter])
        step = found[0][1].step if found else own
        needed = [value for value in shape.values if self._plan(shape, line.text).series.get(value.at, True)]
        if len(needed) > len(found):
            return None
        for source, series, _, _ in found:
            is_plain = series.axis.counter == counter and not series.axis.is_numbered and not source.value.has_unit
            is_alone = series.metric.active == [series] and series.is_picked and not series.metric.problem
            if shape.heading != previous.heading and not series.metric.has_free_text:
                return None
            if not (is_plain and is_alone and series.step == step and series.turn == series.turns_before == 1):
                return None
        places = [(series.key, source.value.at) for source, series, _, _ in found]
        return _Stretch(shape, free_text, found, places, count.at, step - own, step, numbers, line)

    def _end_stretch(self) -> None:
        """Bring the counters and the series to where its last line has left them."""
        stretch, self._stretch = self._stretch, None
        if stretch and stretch.length:
            self._counters.next_line(stretch.shape, stretch.numbers)
            for source, series, _, _ in stretch.found:
                series.step = series.axis.next_step(self._counters, {})
                series.number = series.metric.latest = stretch.numbers[source.value.at]
                series.metric.latest_counts = self._counters.own
                series.count += stretch.length
                self._note(series, series.step, stretch.line.number, stretch.length)

    def _plan(self, shape: Shape, text: str) -> _Plan:
        if plan := self._plans.get(shape):
            return plan
        self._planned += 10 + len(shape.words)
        if self._planned > _MOST_PLANNED:
            self._plans.clear()
            self._planned = 0
        for key, near in self._request.near.items():
            if not near and key not in self._request.seen and _mentions(text, Wanted(key).name):
                self._request.near[key] = text[:EXAMPLE_LENGTH].strip()
        plan = self._plans[shape] = _Plan(may_be_row(text), is_rule(text))
        return plan

    def _captured(self, pattern: re.Pattern[str], text: str, whole: Shape, all_: list[str]) -> tuple[Shape, list[str]]:
        """What the `pattern` finds. Unless it has a group for the step, the `whole` line's counters count."""
        found = list(captured(pattern, text))
        only = self._wanted[0].key if len(self._wanted) == 1 else "value"
        shape = shape_of_names(tuple(only if name == "value" else name for name, _ in found), self._step_name)
        numbers = [number for _, number in found]
        if any(name_in(group).counter for group in pattern.groupindex) or shape.counts:
            return shape, numbers
        return _with_counters_of(whole, shape, len(numbers)), numbers + all_

    def _follow_evaluation(self, shape: Shape, numbers: list[str], line: Line) -> None:
        at = shape.position or 0
        done, total = (as_number(number) or 0 for number in numbers[at : at + 2])
        if self._under_way:
            earlier, its_numbers, _ = self._under_way
            if earlier.heading != shape.heading or done <= (as_number(its_numbers[earlier.position or 0]) or 0):
                self._end_evaluation()
        self._under_way = (shape, numbers, line)
        if done >= total:
            self._end_evaluation()

    def _end_evaluation(self) -> None:
        last, self._under_way = self._under_way, None
        if last:
            self._read_numbers(*last)

    # From named numbers to their series

    def _read_numbers(self, shape: Shape, numbers: list[str], line: Line) -> list[_Found]:
        counters = self._counters
        found = self._values_in(shape, numbers, line)
        if line.may_change and _BAR_AT_ZERO.search(line.text):
            found = self._without_last_steps(found, shape, line)
        before = dict(counters.latest) if self._drawn else None
        counters.next_line(shape, numbers)
        if before is not None:
            for series in list(self._drawn):
                if before.get(series.axis.counter or "") != counters.latest.get(series.axis.counter or ""):
                    self._release_drawn(series)
        self._has_steps = self._has_steps or (bool(counters.latest or found) and counters.likeliest is not None)
        counters.note_unknown(shape, numbers)
        if found:
            self._place(found, line)
        return found

    def _values_in(self, shape: Shape, numbers: list[str], line: Line) -> list[_Found]:
        known = self._plan(shape, line.text).series
        found: list[_Found] = []
        for value in shape.values:
            bound = known.get(value.at)
            if bound is None and value.at in known:
                continue
            number = numbers[value.at]
            amount = value.amount(number)
            if amount is None:
                self._refuse_decimal_comma(Source(value, shape), number, line)
            elif bound := bound or self._bind(value, shape, number, line, known):
                found.append((*bound, number, amount))
        return found

    def _bind(
        self, value: Value, shape: Shape, number: str, line: Line, known: dict[int, tuple[Source, _Series] | None]
    ) -> tuple[Source, _Series] | None:
        """Find the series of a `value`, and make it `known`. None if this number is no value, or is not needed."""
        source, request = Source(value, shape), self._request
        wanted = best_fit(self._wanted, source) if self._wanted else None
        key = wanted.key if wanted else value.labelled
        metric = self._metrics.get(key)
        amount = as_number(number) or 0.0
        # `val_loss = 0.0` is source code, unless real values came in that form before it.
        is_placeholder = shape.is_assignment and (math.isinf(amount) or amount.is_integer())
        if is_placeholder and not (metric and any(each.source.shape.is_assignment for each in metric.active)):
            return None
        if not value.mark and metric is None and wanted is None and is_whole(number):
            return None
        known[value.at] = None
        if wanted is None and key not in request.seen and len(request.seen) >= _MOST_NAMES:
            request.report_once("names", f"a printed log has more than {_MOST_NAMES:,} names; the rest are left out")
        elif (wanted or key not in request.keys) and request.needs(key):
            metric = metric or self._metrics.setdefault(key, _Metric(key, wanted))
            if series := metric.series_of(source, line, is_loose=line.may_change or request.pattern is not None):
                known[value.at] = (source, series)
            else:
                request.report_once("series", f"{key!r} is in too many kinds of line; the later ones are left out")
        return known[value.at]

    def _refuse_decimal_comma(self, source: Source, number: str, line: Line) -> None:
        """Unless the key has had decimal points, in which case the line is only garbled."""
        has_comma = _DECIMAL_COMMA.fullmatch(number) and as_number(number) is None
        wanted = best_fit(self._wanted, source) if has_comma else None
        if wanted and not (wanted.key in self._metrics and "." in self._metrics[wanted.key].latest):
            raise LogError(f"line {line.number}: {wanted.key!r} is {number}; print it with a decimal point")

    def _without_last_steps(self, found: list[_Found], shape: Shape, line: Line) -> list[_Found]:
        """A bar at zero shows the values of the step before. Rich's may show them only now."""
        if any(count.counter == self._counters.likeliest for count in shape.counts):
            self._place([each for each in found if each[1].axis.counter is None], line)
        for _, series, _, value in found:
            if series.drawn:
                series.drawn = series.drawn._replace(value=value)
        return [each for each in found if not each[1].drawn]

    # From the values of series to events

    def _place(self, found: list[_Found], line: Line) -> None:
        """Pass on those values that count now, with one event for each step."""
        time = self._time_of(line.text)
        by_step: dict[int, dict[str, float]] = {}
        for source, series, number, value in found:
            if settled := self._take(series, source, number, _Held(0, value, time, line.number, {}), line):
                by_step.setdefault(settled.step, {})[settled.key] = value
                self._note(settled, settled.step, line.number)
        self._events += [MetricsLogged(FrozenDict(metrics), step, time=time) for step, metrics in by_step.items()]

    def _take(self, series: _Series, source: Source, number: str, held: _Held, line: Line) -> _Series | None:
        """Give a value its step. Returns its series if it counts now, and else drops it or holds it back."""
        metric, counters = series.metric, self._counters
        if not series.count and metric.is_repeated_by(number, counters.own):
            return None
        has_step = series.axis.counter is not None or self._find_counter(series)
        if line.is_overwritten and not has_step:
            return None
        is_opening = series.opening is not None
        step = 0 if is_opening else series.axis.next_step(counters, counters.unknown)
        is_drawn = has_step and line.may_change
        if series.drawn and series.drawn.step != step:
            self._release_drawn(series)
        if not is_drawn and not is_opening:
            if step == series.step and (other := self._set_apart(series, source, number, line)):
                return self._take(other, source, number, held, line)
            self._count_turn(series, source, step, number)
            series.latest = (source, line)
        series.count += 1
        series.number = metric.latest = number
        metric.latest_counts = counters.own
        series.drawn = None
        is_alone = series.count > 1 and len(metric.active) == 1 and not metric.problem
        if is_alone and not is_drawn and not is_opening:
            return series if series.is_picked else None
        held = held._replace(step=step, unknown=counters.unknown)
        counts = is_alone or self._admit(series, held)
        if series.opening is not None:
            series.opening.append(held)
            if len(series.opening) > _MOST_BEFORE_STEPS:
                self._release_opening(series)
        elif counts and is_drawn:
            series.drawn = held
            self._drawn[series] = None
        return series if counts and not is_drawn and not is_opening and series.is_picked else None

    def _find_counter(self, series: _Series) -> bool:
        """Whether the log names a step for a series that has had none. What came before that was only mentioned."""
        if not self._has_steps:
            return False
        if series.opening and len(series.opening) > 2 and series.axis.find_unknown([e.unknown for e in series.opening]):
            self._release_opening(series)
        if series.opening and self._counters.names_steps_afterwards and not self._counters.own:
            series.axis.keep_numbering()
        has_counter = series.axis.find_counter(self._counters)
        if has_counter:
            self._drop_mentions(series.metric)
        self._release_opening(series)
        return has_counter

    def _drop_mentions(self, metric: _Metric) -> None:
        for series in [series for series in metric.active if series.opening]:
            metric.active.remove(series)
            series.opening, series.count = [], 0

    def _set_apart(self, series: _Series, source: Source, number: str, line: Line) -> _Series | None:
        """Lines that look alike are two series if each has its own value at a step. Returns a new one for `source`."""
        if series.latest is None or series.turn > 1 or series.turns_before > 1 or is_echo(number, series.number):
            return None
        earlier, its_line = series.latest
        if earlier.words == source.words:
            return None
        odd, odd_line = (earlier, its_line) if source.words == series.source.words else (source, line)
        series.metric.apart.add(odd.words)
        self._plans.clear()
        other = series.metric.series_of(odd, odd_line, is_loose=False)
        if other is not None and odd is not source and not other.count:
            other.count = 1
            series.metric.active.append(other)
        return other if odd is source and other is not series else None

    def _count_turn(self, series: _Series, source: Source, step: int, number: str) -> None:
        """Lines of one shape may take turns, as training's and validation's do. Then each step has as many values."""
        metric = series.metric
        if step == series.step:
            series.turn += not is_echo(number, series.number) or bool(metric.wanted and metric.wanted.nth)
            series.is_placed |= source.shape.position is not None or "batch" in source.shape.text.lower()
        else:
            is_regular = 1 < series.turn == series.turns_before <= _MOST_IN_TURN and not series.is_placed
            if is_regular and metric.wanted and not metric.wanted.nth and not self._request.pattern:
                metric.refuse(
                    f"{metric.key!r} has {series.turn} values at each step, in lines such as {series.reading.example!r}"
                    f". Monitor '{metric.wanted.name}#1' for the first of them, '{metric.wanted.name}#2' for the second"
                    f", or {_ASK_FOR_PATTERN}"
                )
            series.turns_before, series.turn = series.turn, 1
        if step < series.step and series.axis.unknown and metric.wanted:
            metric.refuse(
                f"{series.axis.unknown!r} was taken for the step of {metric.key!r}, but goes back from {series.step} "
                f"to {step}. If that is a restart, say --step-column {series.axis.unknown!r}; else --step-column {ROW}"
            )
        series.step = step

    def _admit(self, series: _Series, held: _Held) -> bool:
        """Whether a value counts, of a series that is new or is one of several."""
        metric = series.metric
        if series.count == 1:
            metric.active.append(series)
        elif series.count == 2 and metric.wanted and series is metric.active[-1] and _are_mentions(metric.active[:-1]):
            opening = series.opening
            self._drop_mentions(metric)
            metric.active, series.opening, series.count = [series], opening, 2
        first = metric.active[0]
        if series is first:
            metric.is_contested |= len(metric.active) > 1
            return metric.wanted is None or not metric.is_contested
        if series.count == 1 and series.opening is None:
            series.first = held
            self._join_free_text(metric)
            return False
        self._release_first(series)
        return metric.wanted is None

    def _join_free_text(self, metric: _Metric) -> None:
        """If each value has come in a line of another shape and at a later step, they are all one series."""
        first, *others = metric.active
        if len(others) < _SHAPES_OF_FREE_TEXT or any(each.count > 1 for each in metric.active):
            return
        steps = [each.step for each in metric.active]
        is_one_kind = all(each.source.kind == first.source.kind and each.first for each in others)
        if is_one_kind and all(earlier < later for earlier, later in pairwise(steps)):
            metric.has_free_text = True
            metric.series, metric.active = [first], [first]
            first.count, first.step = len(steps), steps[-1]
            self._plans.clear()
            self._emit(first, [each.first for each in others if each.first])

    def _release_opening(self, series: _Series) -> None:
        held, series.opening = series.opening or [], None
        self._follows_unknown |= series.axis.find_unknown([each.unknown for each in held])
        for each in held:
            step = series.axis.next_step(self._counters, each.unknown)
            self._count_turn(series, series.source, step, repr(each.value))
            series.number = repr(each.value)
            if series.is_picked:
                self._emit(series, [each._replace(step=step)])

    def _release_drawn(self, series: _Series) -> None:
        self._drawn.pop(series, None)
        drawn, series.drawn = series.drawn, None
        self._emit(series, [drawn] if drawn else [])

    def _release_first(self, series: _Series) -> None:
        first, series.first = series.first, None
        self._emit(series, [first] if first else [])

    def _emit(self, series: _Series, held: list[_Held]) -> None:
        metric = series.metric
        if held and (metric.wanted is None or (series is metric.active[0] and not metric.is_contested)):
            for step, value, time, line, _ in held:
                self._note(series, step, line)
                self._events.append(MetricsLogged(FrozenDict({series.key: value}), step, time=time))

    def _note(self, series: _Series, step: int, line: int, count: int = 1) -> None:
        reading, wanted = series.reading, series.metric.wanted
        if wanted and not reading.values and not self._request.pattern:
            self._request.of_training[wanted.key] = wanted.said_of_training(series.source)
        reading.repeats += reading.values > 0 and step == reading.last_step
        reading.values += count
        reading.last_line = line
        reading.last_step = step
        reading.step = series.axis.description
        self._request.seen.add(series.key)
        self._request.readings[series.key] = reading  # Last, since another thread may look.

    def _time_of(self, text: str) -> float:
        date = _DATE.search(text, 0, 60)
        if date and date[0] != self._date[0]:
            self._date = (date[0], as_date(date[0]) or 0.0)
            self._request.note_start(self._date[1])
        return self._date[1] if date else 0.0


@functools.lru_cache(maxsize=256)
def _with_counters_of(whole: Shape, shape: Shape, length: int) -> Shape:
    """The shape of the `length` numbers of `shape`, followed by those of a `whole` line."""
    counts = [count._replace(at=count.at + length) for count in whole.counts]
    others = [(name, at + length) for name, at in whole.others]
    return replace(shape, counts=counts, others=others, is_evaluation=whole.is_evaluation)


def _are_mentions(earlier: list[_Series]) -> bool:
    return all(series.opening and series.count == 1 for series in earlier)


def _shows_its_steps(opening: list[_Held]) -> bool:
    """Whether a growing log's first values may be passed on. It takes a few to tell if a number rises with them."""
    if not opening[0].unknown:
        return len(opening) > 1
    return len(opening) >= _MOST_WAITING or (len(opening) > 2 and Axis().find_unknown([e.unknown for e in opening]))


def _mentions(text: str, name: str) -> bool:
    words = [word for word in re.split(r"[\W_]+", name.casefold()) if word]
    return bool(words) and len(text) < 10 * EXAMPLE_LENGTH and all(word in text.casefold() for word in words)
