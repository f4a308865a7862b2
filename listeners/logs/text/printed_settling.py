"""Whether and when a printed value counts. It is held back until its step is known, and that it is no mere mention.

Values of one shape at the same step are one series, and the last counts, unless every step has the same two to four. A
line that adds a remark or more values belongs to the same series, and one that repeats the latest value is passed over.
A single value of another shape after the curve's end is left out, with a note. Without a monitor, the first series has
the plain name, and each later one has the key that picks it.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from ....trackers.events import FrozenDict, MetricsLogged
from ...printed_line import Shape
from ...printed_series import EXAMPLE_LENGTH, Source, Wanted, is_echo, several_series
from ..base import LogError, Reading, Request
from .parser import ROW, as_date
from .printed_steps import Axis, Counters
from .screen import Line

_ASK_FOR_PATTERN = r"say which is meant with --pattern, as in 'Test: loss (?P<test_loss>\S+)'"
_DATE = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d")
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
class Series:
    """The values of one name in lines that are alike."""

    metric: "Metric"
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


Found = tuple[Source, Series, str, float]
"""A value with its series, as it is printed and as a number."""


class Metric:
    """The series that a monitored key fits, or that share a name. It is the one of them that has values first."""

    def __init__(self, key: str, wanted: Wanted | None) -> None:
        self.key = key
        self.wanted = wanted
        self.series: list[Series] = []
        self.active: list[Series] = []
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

    def series_of(self, source: Source, line: Line, *, is_loose: bool) -> Series | None:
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
        self.series.append(Series(self, source, Reading(line.number, line.text[:EXAMPLE_LENGTH].strip())))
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


class Settler:
    """Turns the values of series into events. It calls `on_regrouping` when lines may now belong to other series."""

    def __init__(self, request: Request, counters: Counters, on_regrouping: Callable[[], object]) -> None:
        self.metrics: dict[str, Metric] = {}
        self.has_steps = False
        """Whether the log has named a step."""
        self._request = request
        self._counters = counters
        self._on_regrouping = on_regrouping
        self._drawn: dict[Series, None] = {}
        self._events: list[MetricsLogged] = []
        self._date = ("", 0.0)
        self._follows_unknown = False

    @property
    def needs_each_line(self) -> bool:
        """Whether any line may settle a bar's value, or name a step by a counter that has no usual name."""
        return bool(self._drawn) or self._follows_unknown

    def take_events(self) -> list[MetricsLogged]:
        """Those that have been settled since the last call."""
        events, self._events = self._events, []
        return events

    def count_line(self, shape: Shape, numbers: list[str], *, has_values: bool) -> None:
        """Take in the counters of the next line. What a bar has shown at an earlier step counts now."""
        counters = self._counters
        before = dict(counters.latest) if self._drawn else None
        counters.next_line(shape, numbers)
        if before is not None:
            for series in list(self._drawn):
                if before.get(series.axis.counter or "") != counters.latest.get(series.axis.counter or ""):
                    self._release_drawn(series)
        self.has_steps = self.has_steps or (bool(counters.latest or has_values) and counters.likeliest is not None)
        counters.note_unknown(shape, numbers)

    def place(self, found: list[Found], line: Line) -> None:
        """Pass on those values that count now, with one event for each step."""
        time = self.time_of(line.text)
        by_step: dict[int, dict[str, float]] = {}
        for source, series, number, value in found:
            if settled := self._take(series, source, number, _Held(0, value, time, line.number, {}), line):
                by_step.setdefault(settled.step, {})[settled.key] = value
                self.note(settled, settled.step, line.number)
        self._events += [MetricsLogged(FrozenDict(metrics), step, time=time) for step, metrics in by_step.items()]

    def release(self, *, final: bool) -> None:
        """Settle what cannot wait any longer. A growing log's first value does wait, since it alone stops nothing."""
        for metric in self.metrics.values():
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

    def note(self, series: Series, step: int, line: int, count: int = 1) -> None:
        """Tell the request that `count` values of `series` have been passed on, the last from `line`."""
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

    def time_of(self, text: str) -> float:
        """That of the date near the start of a line, or else 0."""
        date = _DATE.search(text, 0, 60)
        if date and date[0] != self._date[0]:
            self._date = (date[0], as_date(date[0]) or 0.0)
            self._request.note_start(self._date[1])
        return self._date[1] if date else 0.0

    def _take(self, series: Series, source: Source, number: str, held: _Held, line: Line) -> Series | None:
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

    def _find_counter(self, series: Series) -> bool:
        """Whether the log names a step for a series that has had none. What came before that was only mentioned."""
        if not self.has_steps:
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

    def _drop_mentions(self, metric: Metric) -> None:
        for series in [series for series in metric.active if series.opening]:
            metric.active.remove(series)
            series.opening, series.count = [], 0

    def _set_apart(self, series: Series, source: Source, number: str, line: Line) -> Series | None:
        """Lines that look alike are two series if each has its own value at a step. Returns a new one for `source`."""
        if series.latest is None or series.turn > 1 or series.turns_before > 1 or is_echo(number, series.number):
            return None
        earlier, its_line = series.latest
        if earlier.words == source.words:
            return None
        odd, odd_line = (earlier, its_line) if source.words == series.source.words else (source, line)
        series.metric.apart.add(odd.words)
        self._on_regrouping()
        other = series.metric.series_of(odd, odd_line, is_loose=False)
        if other is not None and odd is not source and not other.count:
            other.count = 1
            series.metric.active.append(other)
        return other if odd is source and other is not series else None

    def _count_turn(self, series: Series, source: Source, step: int, number: str) -> None:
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

    def _admit(self, series: Series, held: _Held) -> bool:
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

    def _join_free_text(self, metric: Metric) -> None:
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
            self._on_regrouping()
            self._emit(first, [each.first for each in others if each.first])

    def _release_opening(self, series: Series) -> None:
        held, series.opening = series.opening or [], None
        self._follows_unknown |= series.axis.find_unknown([each.unknown for each in held])
        for each in held:
            step = series.axis.next_step(self._counters, each.unknown)
            self._count_turn(series, series.source, step, repr(each.value))
            series.number = repr(each.value)
            if series.is_picked:
                self._emit(series, [each._replace(step=step)])

    def _release_drawn(self, series: Series) -> None:
        self._drawn.pop(series, None)
        drawn, series.drawn = series.drawn, None
        self._emit(series, [drawn] if drawn else [])

    def _release_first(self, series: Series) -> None:
        first, series.first = series.first, None
        self._emit(series, [first] if first else [])

    def _emit(self, series: Series, held: list[_Held]) -> None:
        metric = series.metric
        if held and (metric.wanted is None or (series is metric.active[0] and not metric.is_contested)):
            for step, value, time, line, _ in held:
                self.note(series, step, line)
                self._events.append(MetricsLogged(FrozenDict({series.key: value}), step, time=time))


def _are_mentions(earlier: list[Series]) -> bool:
    return all(series.opening and series.count == 1 for series in earlier)


def _shows_its_steps(opening: list[_Held]) -> bool:
    """Whether a growing log's first values may be passed on. It takes a few to tell if a number rises with them."""
    if not opening[0].unknown:
        return len(opening) > 1
    return len(opening) >= _MOST_WAITING or (len(opening) > 2 and Axis().find_unknown([e.unknown for e in opening]))
