"""One metric's values in step order, and running results over them."""

import itertools
import math
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import itemgetter
from typing import Generic, NamedTuple, TypeVar

from .selection import MetricSelection

S = TypeVar("S")


class Point(NamedTuple):
    """A metric's value at a step."""

    step: int
    value: float


# A third of the cost of the constructor, which is written in Python.
as_point: Callable[[tuple[int, float]], Point] = partial(tuple.__new__, Point)  # pyright: ignore[reportUnknownMemberType, reportUnknownArgumentType]

# Shared, so that a fold also notices when it is given another series.
_versions = itertools.count(1)
_SHORTEST_STRETCH = 16


def points_kept(steps: Sequence[int], step: int) -> int:
    """How many of the points at `steps` stay when a value comes for `step`. It replaces those from that step on."""
    return bisect_left(steps, step)


class Series:
    """A selection's values after warm-up, smoothed, with repeats resolved. A point costs 24 bytes, a new best 32.

    Of several values at one step it keeps the last, or with `keeps_worst` the worst, which may be a non-finite one.
    `last` and `best` are replaced and never changed, so they can be read without a lock.
    """

    def __init__(self, selection: MetricSelection, *, keeps_worst: bool = False) -> None:
        self.keeps_worst = keeps_worst
        self.steps = array("q")
        self.values = array("d")
        self.last: tuple[int, float] | None = None
        """The last step and value. It is a new tuple after any change, so it also tells whether there was one."""
        self.best: Point | None = None
        self.removals = next(_versions)
        """Changes whenever a point is removed."""
        self.revision = next(_versions)
        """Changes whenever a point other than the last one is removed."""
        self._cuts = [(self.revision, 0)]
        """Each `revision` with the number of points that it left, unless a later one left as few."""
        self._selection = selection
        self._sign = selection.gain(1.0, 0.0)
        self._raw = array("d")
        self._leads = array("q")
        """The index of each point that was the best when it came, so that the best can be taken back."""
        self._to_beat = -math.inf

    def __len__(self) -> int:
        return len(self.steps)

    def add(self, step: int, value: float) -> None:
        """Add a value. One at or before the last step replaces the values from that step on."""
        if self.last is not None and step <= self.last[0]:
            if self.keeps_worst and step == self.last[0] and not self._is_worse(value, self._raw[-1]):
                return
            self._keep_first(points_kept(self.steps, step))
        warmup, smoothing = self._selection.warmup_steps, self._selection.smoothing
        if warmup is None or step > warmup:
            smoothed = smoothing.apply(value, reversed(self._raw), reversed(self.values)) if smoothing else value
            self._raw.append(value)
            self.values.append(smoothed)
            self.steps.append(step)
            self.last = (step, smoothed)
            if self._to_beat < self._sign * smoothed < math.inf:
                self._leads.append(len(self.steps) - 1)
                self._find_best()

    def would_change_last(self, step: int, value: float) -> bool:
        """Whether the last value is that of `step`, and `value` is another finite number."""
        return bool(self._raw) and self.steps[-1] == step and math.isfinite(value) and value != self._raw[-1]

    def points_kept_since(self, revision: int) -> int:
        """How many of the first points are still those of an earlier `revision`, but for the one that was the last."""
        later = bisect_right(self._cuts, (revision, math.inf))
        return self._cuts[later][1] if later < len(self._cuts) else 0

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

    def _note_cut(self, count: int) -> None:
        revision = next(_versions)
        self._cuts[bisect_left(self._cuts, count, key=itemgetter(1)) :] = [(revision, count)]
        self.revision = revision

    def _keep_first(self, count: int) -> None:
        if count < len(self) - 1:
            self._note_cut(count)
        self.removals = next(_versions)
        del self.steps[count:], self._raw[count:], self.values[count:]
        self.last = (self.steps[-1], self.values[-1]) if count else None
        if self._leads and self._leads[-1] >= count:
            del self._leads[bisect_left(self._leads, count) :]
            self._find_best()

    def _find_best(self) -> None:
        self.best = as_point((self.steps[self._leads[-1]], self.values[self._leads[-1]])) if self._leads else None
        self._to_beat = -math.inf if self.best is None else self._sign * self.best.value


class Fold(Generic[S]):
    """The result of applying a pure function `advance` to each point of a series in turn, starting from `initial`.

    Each point is folded in once, so asking after every step costs the same at step one million as at step one. The
    state before the last point is remembered too, because another value at the same step may replace that point.
    Once the steps have gone back, so are a few earlier states. Then going back a little costs only a little.
    """

    def __init__(self, initial: S, advance: Callable[[S, Point], S]) -> None:
        self._initial = initial
        self._advance = advance
        self._remembered = (0, 0, 0, initial, initial)
        self._milestones: dict[int, S] = {}
        """The state after some numbers of points. It is empty until the steps go back for the first time."""
        self.latest: tuple[object, S] = (None, initial)
        """The series' `last` at the latest call, and the result then."""

    def result(self, series: Series) -> S:
        """The state after the last point of `series`."""
        revision, removals, count, state, state_before = self._remembered
        steps, values = series.steps, series.values
        size = len(steps)
        if removals != series.removals and count:
            if revision == series.revision and count <= size:  # Only the last point was replaced.
                count, state = count - 1, state_before
            else:
                count, state = self._last_milestone(min(series.points_kept_since(revision), count - 1, size - 1))
        if self._milestones and count < size:
            count, state = self._pass_milestones(series, count, state)
        if count < size - 1:
            state = self._fold(series, count, size - 1, state)
        if count < size:
            state_before, state = state, self._advance(state, as_point((steps[-1], values[-1])))
        self._remembered = (series.revision, series.removals, size, state, state_before)
        self.latest = (series.last, state)
        return state

    def _fold(self, series: Series, start: int, end: int, state: S) -> S:
        points = map(as_point, zip(series.steps[start:end], series.values[start:end], strict=True))
        return reduce(self._advance, points, state)

    def _last_milestone(self, most: int) -> tuple[int, S]:
        """Forget the states after more than `most` points, and return the latest of the others."""
        self._milestones = {0: self._initial} | {count: s for count, s in self._milestones.items() if count <= most}
        return max(self._milestones.items(), key=itemgetter(0))

    def _pass_milestones(self, series: Series, count: int, state: S) -> tuple[int, S]:
        """Fold up to the last milestone before the last point. The further back they lie, the fewer are kept."""
        end = len(series) - 1
        if end - end % _SHORTEST_STRETCH < count:
            return count, state
        stretches = (_SHORTEST_STRETCH << doublings for doublings in range(end.bit_length()))
        wanted = {0, *(end - end % stretch - back for stretch in stretches for back in (0, stretch))}
        milestones = {at: kept for at, kept in self._milestones.items() if at in wanted}
        for at in sorted(at for at in wanted if at >= count):
            count, state = at, self._fold(series, count, at, state)
            milestones[at] = state
        self._milestones = milestones
        return count, state
