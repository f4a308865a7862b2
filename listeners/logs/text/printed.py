"""Reading what a script has printed. docs/logs.md has the main rules.

This finds the series of each named number. `printed_settling.py` says whether and when it counts.
"""

import functools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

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
from ...printed_series import EXAMPLE_LENGTH, Source, Wanted, best_fit
from ..base import LogError, Request
from .parser import ROW, Parser, unknown_step_column
from .printed_settling import Found, Metric, Series, Settler
from .printed_steps import HIGHEST_COUNT, Counters
from .screen import Line, Screen, Tables, is_rule, may_be_row

_NOTHING_FOUND = (
    "is no log that can be read: no row of column names stands above a row of numbers, "
    "and no line has a name followed by a number; --pattern reads any other line"
)

_BAR_AT_ZERO = re.compile(r"(?<![a-z:])[ |]0/\d")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_MOST_NAMES = 10_000
_MOST_PLANNED = 20_000


@dataclass(slots=True)
class _Plan:
    """What is done with the lines of one shape."""

    may_be_row: bool
    is_rule: bool
    series: dict[int, tuple[Source, Series] | None] = field(default_factory=dict[int, tuple[Source, Series] | None])
    """By the place of the value, once that has had a number. None if it is not needed."""


@dataclass(slots=True)
class _Stretch:
    """Lines in a row of one shape, whose values count as they are while the step rises. Most of a long log is such."""

    shape: Shape
    free_text: FreeText | None
    found: list[Found]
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
        self._plans: dict[Shape, _Plan] = {}
        self._planned = 0
        self._settler = Settler(request, self._counters, on_regrouping=self._plans.clear)
        self._above = ""
        """The latest line that may be a header."""
        self._under_way: tuple[Shape, list[str], Line] | None = None
        """The latest line of an evaluation that shows running means. Only its last line counts."""
        self._shape = Shape()
        """That of the latest line."""
        self._stretch: _Stretch | None = None
        self._is_recap = False
        request.readings.clear()
        request.near.update(dict.fromkeys(request.keys, ""))

    def feed(self, text: str) -> Iterator[MetricsLogged]:
        return self.read(self._screen.feed(text))

    def read(self, lines: Iterable[Line]) -> Iterator[MetricsLogged]:
        """The events that `lines` settle."""
        time_of = self._settler.time_of
        for line in lines:
            if not line.text:
                continue
            text, numbers = split_line(line.text)
            stretch = self._stretch
            event = stretch.event(numbers, line, time_of(line.text)) if stretch and stretch.has(text) else None
            if event is None:
                self._end_stretch()
                self._read_line(*read_line(text, numbers, self._step_name), line)
                yield from self._settler.take_events()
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
        if final and self._step_name is not None and not self._settler.has_steps:
            raise unknown_step_column(self._step_name, self._request.seen)

    def release(self, *, final: bool) -> Iterator[MetricsLogged]:
        """The events that cannot wait any longer."""
        if final:
            self._end_evaluation()
        self._settler.release(final=final)
        yield from self._settler.take_events()

    def drop_unfinished_line(self) -> None:
        self._screen.drop_unfinished_line()
        self._under_way = None
        for metric in self._settler.metrics.values():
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
            if self._under_way and (shape.counts or shape.position is not None or not self._settler.has_steps):
                self._end_evaluation()
            found = self._read_numbers(shape, numbers, line)
            if shape is self._shape and shape.counts == previous.counts and not (plan.may_be_row or line.may_change):
                self._stretch = self._begin_stretch(previous, found, numbers, line)

    def _begin_stretch(self, previous: Shape, found: list[Found], numbers: list[str], line: Line) -> _Stretch | None:
        """None unless the line at hand is like the `previous` one, and nothing about its values is in doubt."""
        shape = self._shape
        is_picked_by_words = any(wanted.has or wanted.lacks for wanted in self._wanted)
        free_text = None if shape is previous or is_picked_by_words else FreeText.between(previous, shape)
        if shape is not previous and free_text is None:
            return None
        counter = self._counters.likeliest
        count = next((count for count in shape.counts if count.counter == counter), None)
        if count is None or counter not in self._counters.own or self._settler.needs_each_line:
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
                self._settler.note(series, series.step, stretch.line.number, stretch.length)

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

    def _read_numbers(self, shape: Shape, numbers: list[str], line: Line) -> list[Found]:
        found = self._values_in(shape, numbers, line)
        if line.may_change and _BAR_AT_ZERO.search(line.text):
            found = self._without_last_steps(found, shape, line)
        self._settler.count_line(shape, numbers, has_values=bool(found))
        if found:
            self._settler.place(found, line)
        return found

    def _values_in(self, shape: Shape, numbers: list[str], line: Line) -> list[Found]:
        known = self._plan(shape, line.text).series
        found: list[Found] = []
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
        self, value: Value, shape: Shape, number: str, line: Line, known: dict[int, tuple[Source, Series] | None]
    ) -> tuple[Source, Series] | None:
        """Find the series of a `value`, and make it `known`. None if this number is no value, or is not needed."""
        source, request = Source(value, shape), self._request
        wanted = best_fit(self._wanted, source) if self._wanted else None
        key = wanted.key if wanted else value.labelled
        metric = self._settler.metrics.get(key)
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
            metric = metric or self._settler.metrics.setdefault(key, Metric(key, wanted))
            if series := metric.series_of(source, line, is_loose=line.may_change or request.pattern is not None):
                known[value.at] = (source, series)
            else:
                request.report_once("series", f"{key!r} is in too many kinds of line; the later ones are left out")
        return known[value.at]

    def _refuse_decimal_comma(self, source: Source, number: str, line: Line) -> None:
        """Unless the key has had decimal points, in which case the line is only garbled."""
        has_comma = _DECIMAL_COMMA.fullmatch(number) and as_number(number) is None
        wanted = best_fit(self._wanted, source) if has_comma else None
        metrics = self._settler.metrics
        if wanted and not (wanted.key in metrics and "." in metrics[wanted.key].latest):
            raise LogError(f"line {line.number}: {wanted.key!r} is {number}; print it with a decimal point")

    def _without_last_steps(self, found: list[Found], shape: Shape, line: Line) -> list[Found]:
        """A bar at zero shows the values of the step before. Rich's may show them only now."""
        if any(count.counter == self._counters.likeliest for count in shape.counts):
            self._settler.place([each for each in found if each[1].axis.counter is None], line)
        for _, series, _, value in found:
            if series.drawn:
                series.drawn = series.drawn._replace(value=value)
        return [each for each in found if not each[1].drawn]


@functools.lru_cache(maxsize=256)
def _with_counters_of(whole: Shape, shape: Shape, length: int) -> Shape:
    """The shape of the `length` numbers of `shape`, followed by those of a `whole` line."""
    counts = [count._replace(at=count.at + length) for count in whole.counts]
    others = [(name, at + length) for name, at in whole.others]
    return replace(shape, counts=counts, others=others, is_evaluation=whole.is_evaluation)


def _mentions(text: str, name: str) -> bool:
    words = [word for word in re.split(r"[\W_]+", name.casefold()) if word]
    return bool(words) and len(text) < 10 * EXAMPLE_LENGTH and all(word in text.casefold() for word in words)
