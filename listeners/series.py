"""One metric's values in step order, and running results over them."""

import math
from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, Literal, NamedTuple, TypeVar

from .selection import MetricSelection

S = TypeVar("S")
Keeps = Literal["one", "worst", "all"]

# How many points a fold can take back at no cost. A late evaluator's scores go back by a few, and often.
_RECENT_STATES = 256
# For going back further, as a rollback does, it keeps one state in so many.
_POINTS_PER_MILESTONE = 4096


class Point(NamedTuple):
    """A metric's value at a step."""

    step: int
    value: float


# A third of the cost of the constructor, which is written in Python.
as_point: Callable[[tuple[int, float]], Point] = partial(tuple.__new__, Point)  # pyright: ignore[reportUnknownMemberType, reportUnknownArgumentType]


def points_kept(steps: Sequence[int], step: int) -> int:
    """How many of the points at `steps` stay when a value comes for `step`. It replaces those from that step on."""
    return bisect_left(steps, step)


class Series:
    """A selection's values after warm-up, smoothed, with repeats resolved. A point costs 24 bytes, a new best 32.

    Of several values at one step it `keeps` ``one``, which is the last or, if the selection says so, their mean; or the
    ``worst``, which may be a non-finite one; or ``all``, so that `steps` has repeats.
    `last` and `best` are replaced and never changed, so they can be read without a lock.
    """

    def __init__(self, selection: MetricSelection, *, keeps: Keeps = "one") -> None:
        self.keeps: Keeps = keeps
        self.steps = array("q")
        self.values = array("d")
        self.last: tuple[int, float] | None = None
        """The last step and value. It is a new tuple after any change, so it also tells whether there was one."""
        self.best: Point | None = None
        self.cuts = array("q")
        """For each time that points were removed, how many stayed."""
        self._selection = selection
        self._sign = selection.gain(1.0, 0.0)
        self._raw = array("d")
        self._leads = array("q")
        """The index of each point that was the best when it came, so that the best can be taken back."""
        self._to_beat = -math.inf
        self._takes_mean = selection.reduce == "mean"
        self._counts: dict[int, int] = {}
        """For a mean, how many values each step has."""

    def __len__(self) -> int:
        return len(self.steps)

    def add(self, step: int, value: float) -> None:
        """Add a value. One at or before the last step replaces the values from that step on, but see `keeps`."""
        count = 1
        if self.last is not None and step <= self.last[0]:
            if step == self.last[0]:
                if self.keeps == "worst" and not self._is_worse(value, self._raw[-1]):
                    return
                if self._takes_mean:
                    count += self._counts.get(step, 1)
                    value = self._raw[-1] + (value - self._raw[-1]) / count
            if step < self.last[0] or self.keeps != "all":
                self.drop_from(step)
        if self._takes_mean:
            self._counts[step] = count
        warmup = self._selection.warmup_steps
        smoothing = self._selection.smoothing
        if warmup is None or step > warmup:
            smoothed = smoothing.apply(value, reversed(self._raw), reversed(self.values)) if smoothing else value
            self._raw.append(value)
            self.values.append(smoothed)
            self.steps.append(step)
            self.last = (step, smoothed)
            if self._to_beat < self._sign * smoothed < math.inf:
                self._leads.append(len(self.steps) - 1)
                self._find_best()

    def drop_from(self, step: int) -> None:
        """Remove the values from `step` on."""
        if self.last is not None and step <= self.last[0]:
            self._keep_first(points_kept(self.steps, step))

    def points_from(self, step: int) -> list[Point]:
        first = points_kept(self.steps, step)
        return list(map(as_point, zip(self.steps[first:], self.values[first:], strict=True)))

    def value_at(self, step: int) -> float | None:
        index = bisect_left(self.steps, step)
        return self.values[index] if index < len(self) and self.steps[index] == step else None

    def clear(self) -> None:
        self._keep_first(0)

    def raw_points(self) -> tuple[list[int], list[float]]:
        """The steps and the values as they were added."""
        return self.steps.tolist(), self._raw.tolist()

    def _is_worse(self, value: float, than: float) -> bool:
        return math.isfinite(than) and (not math.isfinite(value) or self._selection.gain(value, than) < 0)

    def _keep_first(self, count: int) -> None:
        self.cuts.append(count)
        del self.steps[count:], self._raw[count:], self.values[count:]
        self.last = (self.steps[-1], self.values[-1]) if count else None
        if self._leads and self._leads[-1] >= count:
            del self._leads[bisect_left(self._leads, count) :]
            self._find_best()

    def _find_best(self) -> None:
        if self._leads:
            index = self._leads[-1]
            self.best = as_point((self.steps[index], self.values[index]))
            self._to_beat = self._sign * self.values[index]
        else:
            self.best = None
            self._to_beat = -math.inf


class Fold(Generic[S]):
    """The result of applying a pure function `advance` to each point of a series in turn, starting from `initial`.

    Each point is folded in once, so asking after every step costs the same at step one million as at step one. If
    points are replaced, it goes on from the state before them, or from one that is a few thousand points earlier.
    """

    def __init__(self, initial: S, advance: Callable[[S, Point], S]) -> None:
        self._advance = advance
        self._series: Series | None = None
        self._cuts_seen = 0
        self._count = 0
        """How many points are folded in."""
        self._states = deque([initial], maxlen=_RECENT_STATES)
        self._milestones = [initial]
        self.latest: tuple[object, S] = (None, initial)
        """The series' `last` at the latest call, and the result then."""

    def result(self, series: Series) -> S:
        """The state after the last point of `series`."""
        if series is not self._series:
            self._series = series
            self._go_back_to(0)
        elif self._cuts_seen < len(series.cuts):
            self._go_back_to(min(series.cuts[self._cuts_seen :]))
        self._cuts_seen = len(series.cuts)
        states = self._states
        while self._count < len(series.steps):
            point = as_point((series.steps[self._count], series.values[self._count]))
            states.append(self._advance(states[-1], point))
            self._count += 1
            if not self._count % _POINTS_PER_MILESTONE:
                self._milestones.append(states[-1])
        self.latest = (series.last, states[-1])
        return states[-1]

    def _go_back_to(self, count: int) -> None:
        while self._count > count and self._states:
            self._states.pop()
            self._count -= 1
        del self._milestones[count // _POINTS_PER_MILESTONE + 1 :]
        if not self._states:
            self._states.append(self._milestones[-1])
            self._count = (len(self._milestones) - 1) * _POINTS_PER_MILESTONE
