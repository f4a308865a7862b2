"""One key's values in bounded memory, thinned so that a chart of them looks like a chart of all.

The steps are divided into buckets whose width is a power of two, and which merge in pairs as the curve grows. Of each
bucket we keep the lowest and the highest value, the first NaN and the first infinity of each sign, so that no spike is
lost. Smoothing or averaging those would be biased, so the bucket's mean is kept as well.
"""

import math
from array import array
from bisect import bisect_left
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..common.errors import needs_extra

with needs_extra("report"):
    import numpy as np
    from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

# So many of the latest values stay as they are, since a later one often replaces them.
_RECENT = 32


class Points(NamedTuple):
    """Values that were logged, in the order of their steps."""

    steps: Integers
    times: Floats
    values: Floats

    def finite(self) -> "Points":
        """Without NaN and infinity."""
        is_finite = np.isfinite(self.values)
        return self if is_finite.all() else Points._make(each[is_finite] for each in self)


class Means(NamedTuple):
    """For each bucket with finite values: the step of its first, how many it has, and the means over those."""

    first_steps: Integers
    counts: Integers
    steps: Floats
    times: Floats
    values: Floats


class Thinned(NamedTuple):
    """A curve in buckets of ``2 ** shift`` steps. `points` has its ends too. With a `shift` of 0 it has all values."""

    points: Points
    means: Means
    shift: int


class Cut(NamedTuple):
    """After `position` values, a curve went back to `step`."""

    position: int
    step: int


_NO_STEPS, _NO_VALUES = np.empty(0, np.int64), np.empty(0)
_EMPTY = Thinned(
    Points(_NO_STEPS, _NO_VALUES, _NO_VALUES), Means(_NO_STEPS, _NO_STEPS, _NO_VALUES, _NO_VALUES, _NO_VALUES), 0
)


class Curve:
    """Takes a key's values in the log's order. One at or before the last step replaces the values from that step on.

    That cannot be done within a bucket, so the curve may cease to be `is_exact`. Then give the same values to a new
    one that gets this one's `cuts`, and so passes over the values that are going to be replaced.
    """

    def __init__(self, buckets: int, cuts: Iterable[Cut] = ()) -> None:
        self.buckets = buckets
        self.cuts = sorted(cuts)
        self.is_exact = True
        self._ahead = self.cuts[::-1]
        self._position = 0
        self._older = _EMPTY
        self._steps, self._times, self._values = array("q"), array("d"), array("d")

    def __bool__(self) -> bool:
        return bool(self._steps or len(self._older.points.steps))

    @property
    def is_single(self) -> bool:
        """Whether it has just one value."""
        return len(self._steps) + len(self._older.points.steps) == 1

    @property
    def last_step(self) -> float:
        """Minus infinity while there are no values."""
        return self._steps[-1] if self._steps else self._last_older_step

    def has_all_from(self, step: int) -> bool:
        """Whether nothing from `step` on has been thinned."""
        return step > self._last_older_step

    def value_at(self, step: int) -> float | None:
        """Among the values that have not been thinned."""
        place = bisect_left(self._steps, step)
        return self._values[place] if place < len(self._steps) and self._steps[place] == step else None

    def add(self, step: int, value: float, time: float) -> None:
        self.drop_from(step)
        if not self._ahead or step < self._limit():
            self._steps.append(step)
            self._times.append(time)
            self._values.append(value)
        self._position += 1

    def extend(self, points: Points) -> None:
        """Like :meth:`add` for each of `points`, whose steps must rise."""
        self.drop_from(int(points.steps[0]))
        # The steps rise, so no cut lies among these points.
        count = int(np.searchsorted(points.steps, self._limit())) if self._ahead else len(points.steps)
        for own, new in zip((self._steps, self._times, self._values), points, strict=True):
            own.frombytes(new[:count].tobytes())
        self._position += len(points.steps)

    def drop_from(self, step: float) -> None:
        """Drop the values that a new one at `step` replaces."""
        if step > self.last_step or not self:
            return
        count = bisect_left(self._steps, step)
        del self._steps[count:], self._times[count:], self._values[count:]
        if len(self._older.points.steps) and step <= self._last_older_step:
            if step > self._older.points.steps[0]:
                self.cuts.append(Cut(self._position, int(step)))
                self.is_exact = False
            self._older = _EMPTY

    def compact(self) -> None:
        """Merge what has been added into the buckets, if that is worth it. This is what bounds the memory."""
        if len(self._steps) > 4 * self.buckets + _RECENT:
            count = len(self._steps) - _RECENT
            self._older = self._merged(count, self.buckets)
            del self._steps[:count], self._times[:count], self._values[:count]

    def thinned(self, buckets: int | None = None) -> Thinned:
        """All values so far, in at most so many `buckets`."""
        return self._merged(len(self._steps), max(min(buckets or self.buckets, self.buckets), 2))

    @property
    def _last_older_step(self) -> float:
        steps = self._older.points.steps
        return int(steps[-1]) if len(steps) else -math.inf

    def _limit(self) -> float:
        """The lowest step to which the curve is yet going to go back."""
        while self._ahead and self._ahead[-1].position <= self._position:
            self._ahead.pop()
        return min((cut.step for cut in self._ahead), default=math.inf)

    def _merged(self, count: int, buckets: int) -> Thinned:
        """The buckets with the first `count` of the values that are not yet in them."""
        points = Points(
            np.asarray(self._steps[:count]), np.asarray(self._times[:count]), np.asarray(self._values[:count])
        )
        steps, times, values = points.finite()
        means = Means(steps, np.ones(len(steps), np.int64), steps.astype(float), times, values)
        older = self._older
        if len(older.points.steps):
            points, means = Points._make(_joined(older.points, points)), Means._make(_joined(older.means, means))
        shift = max(older.shift, _least_shift(points.steps, buckets))
        return Thinned(_extremes(points, shift), _means(means, shift), shift) if shift else Thinned(points, means, 0)


def _joined(first: Iterable[NDArray[Any]], second: Iterable[NDArray[Any]]) -> list[NDArray[Any]]:
    return [np.concatenate(pair) for pair in zip(first, second, strict=True)]


def _least_shift(steps: Integers, buckets: int) -> int:
    """That of the narrowest buckets of which `steps` fill at most so many."""
    if len(steps) <= buckets:
        return 0
    # Two steps share a bucket unless they differ in a bit from `shift` on.
    differences = np.bitwise_xor(steps[1:], steps[:-1]).astype(np.uint64)
    return int(np.partition(differences, -buckets)[-buckets]).bit_length()


def _buckets_of(steps: Integers, shift: int) -> tuple[Integers, Integers]:
    """Where each bucket starts among `steps`, and how many it has."""
    numbers = steps >> shift
    bounds = np.flatnonzero(np.concatenate(([True], numbers[1:] != numbers[:-1], [True])))
    return bounds[:-1], bounds[1:] - bounds[:-1]


def _extremes(points: Points, shift: int) -> Points:
    starts, lengths = _buckets_of(points.steps, shift)
    finite = values = points.values
    kinds: list[NDArray[np.bool_]] = []
    is_finite = np.isfinite(values)
    if not is_finite.all():
        finite = np.where(is_finite, values, np.nan)
        kinds += [np.isnan(values), values == np.inf, values == -np.inf]
    kinds += [finite == np.repeat(extreme.reduceat(finite, starts), lengths) for extreme in (np.fmin, np.fmax)]
    is_kept = np.zeros(len(values), bool)
    is_kept[0] = is_kept[-1] = True
    for is_of_kind in kinds:
        places = np.flatnonzero(is_of_kind)
        if len(places):  # A bucket that has none finds the first of a later bucket.
            is_kept[places[np.searchsorted(places, starts[starts <= places[-1]])]] = True
    kept = np.flatnonzero(is_kept)
    return Points(points.steps[kept], points.times[kept], values[kept])


def _means(means: Means, shift: int) -> Means:
    if not len(means.counts):
        return means
    starts, lengths = _buckets_of(means.first_steps, shift)
    counts = np.add.reduceat(means.counts, starts)
    shares = means.counts / np.repeat(counts, lengths)  # A sum of the values themselves could overflow.
    steps, times, values = (np.add.reduceat(each * shares, starts) for each in (means.steps, means.times, means.values))
    return Means(means.first_steps[starts], counts, steps, times, values)
