"""One metric's values in step order, and running results over them."""

from array import array
from bisect import bisect_left
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from .selection import MetricSelection

S = TypeVar("S")


class Point(NamedTuple):
    """A metric's value at a step."""

    step: int
    value: float


class Series:
    """A selection's values after warm-up, smoothed, with repeats resolved. A point costs 24 bytes."""

    def __init__(self, selection: MetricSelection) -> None:
        self._selection = selection
        self._steps = array("q")
        self._raw = array("d")
        self._values = array("d")
        self.revision = 0
        """Changes whenever a point other than the last one stops being what it was."""

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, index: int) -> Point:
        return Point(self._steps[index], self._values[index])

    def add(self, step: int, value: float) -> None:
        """Add a value. One at or before the last step replaces the values from that step on."""
        if self._steps and step <= self._steps[-1]:
            self._keep_first(bisect_left(self._steps, step))
        warmup, smoothing = self._selection.warmup_steps, self._selection.smoothing
        if warmup is None or step > warmup:
            smoothed = smoothing.apply(value, reversed(self._raw), reversed(self._values)) if smoothing else value
            self._raw.append(value)
            self._values.append(smoothed)
            self._steps.append(step)

    def value_at(self, step: int) -> float | None:
        index = bisect_left(self._steps, step)
        return self._values[index] if index < len(self) and self._steps[index] == step else None

    def clear(self) -> None:
        self._keep_first(0)

    def _keep_first(self, count: int) -> None:
        if count < len(self) - 1:
            self.revision += 1
        del self._steps[count:], self._raw[count:], self._values[count:]


class Fold(Generic[S]):
    """The result of applying a pure function `advance` to each point of a series in turn, starting from `initial`.

    Each point is folded in once, so asking after every step costs the same at step one million as at step one. The last
    point is kept out of what is remembered, because another value at the same step may replace it.
    """

    def __init__(self, series: Series, initial: S, advance: Callable[[S, Point], S]) -> None:
        self._series = series
        self._initial = initial
        self._advance = advance
        self._remembered = (series.revision, 0, initial)

    def result(self) -> S:
        series = self._series
        revision, count, state = self._remembered
        if revision != series.revision:
            count, state = 0, self._initial
        last = len(series) - 1
        for index in range(count, last):
            state = self._advance(state, series[index])
        self._remembered = (series.revision, max(count, last), state)
        return self._advance(state, series[last]) if count <= last else state
