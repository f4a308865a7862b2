"""Finding the steps of printed values, from the counters in their lines and in earlier ones.

In a log that names no counter, the step is a whole number that begins a line and rises with the values, such as `round
7`. Values are numbered if the epoch is a fraction, or if they stand above their step's line.
"""

import math
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby, pairwise

from ....trackers.values import STEP_LIMIT
from ...printed_line import Shape, as_number, is_whole

HIGHEST_COUNT = STEP_LIMIT / 2**10
_FIRST_TIMESTAMP = 10**9
_ENDINGS = frozenset({"done", "finished", "complete", "completed", "ended", "took"})
_MOST_UNKNOWN = 16
_RISES_TO_TELL_BY = 3


class Counters:
    """What a log has counted so far. `own` has the counters of the line at hand, and `latest` those that hold on."""

    def __init__(self, order: Iterable[str]) -> None:
        self._order = tuple(order)
        self.own: dict[str, float] = {}
        self.latest: dict[str, float] = {}
        self._highest: dict[str, float] = {}
        self.names: dict[str, str] = {}
        self.unknown: dict[str, int] = {}
        """The whole numbers with which lines have begun, under other names. The latest line's come first."""
        self.names_steps_afterwards = False
        """Whether the first step was named in a line such as ``Epoch 1 finished``, below its values."""
        self._totals: dict[str, str] = {}
        self._last_named: dict[str, float] = {}

    def next_line(self, shape: Shape, numbers: Sequence[str]) -> None:
        own: dict[str, float] = {}
        for name, counter, at, holds_on, has_total in shape.counts:
            value = as_number(numbers[at])
            if value is None or counter in own or not 0 <= value < HIGHEST_COUNT:
                continue
            if has_total and self._counts_batches(shape, counter, "".join(numbers[at + 1 : at + 2])):
                continue
            own[counter] = value
            self.names[counter] = name
            if value > self._highest.get(counter, -1):
                self._highest[counter] = value
            if holds_on and not self.latest:
                self.names_steps_afterwards = not _ENDINGS.isdisjoint(shape.words)
            if holds_on:
                self.latest[counter] = value
                self._last_named = own
        self.own = own

    def note_unknown(self, shape: Shape, numbers: Sequence[str]) -> None:
        """Take in the whole numbers that stand before the first value of the line at hand."""
        found: dict[str, int] = {}
        for name, at in shape.others:
            value = as_number(numbers[at])
            if value is not None and not is_whole(numbers[at]):
                break
            if value is not None and 0 <= value < _FIRST_TIMESTAMP and not (shape.has_means and at == shape.position):
                found[name] = int(value)
        if found and self._order:
            self.unknown = dict([*(found | self.unknown | found).items()][:_MOST_UNKNOWN])

    @property
    def likeliest(self) -> str | None:
        """The finest counter of the line at hand, or else of the latest line that had one."""
        named = [counter for counter in self._order if counter in self.own]
        named = named or [counter for counter in self._order if counter in self._last_named and counter in self.latest]
        values = self.latest | self.own
        return next((counter for counter in named if values[counter].is_integer()), named[0] if named else None)

    def per_epoch(self, counter: str, *, is_from_zero: bool) -> int:
        """The steps of an epoch, if `counter` starts again in each: its total, as in ``40/47``, or its highest."""
        total = as_number(self._totals.get(counter, "")) or 0
        return int(max(total if total < HIGHEST_COUNT else 0, self._highest[counter] + is_from_zero))

    def _counts_batches(self, shape: Shape, counter: str, total: str) -> bool:
        """Whether an evaluation's ``iter 7/7`` counts its own batches, since training's has another total."""
        if shape.is_evaluation and counter != "epoch" and counter in self.latest:
            if counter in self._totals:
                return total != self._totals[counter]
            return (as_number(total) or 0) < self.latest[counter]
        self._totals[counter] = total
        return False


class Axis:
    """The steps of one series. It keeps to the `counter` that it first finds, and numbers its values until then."""

    def __init__(self) -> None:
        self.counter: str | None = None
        self.unknown: str | None = None
        """The name that it goes by instead, if a number of that name has risen with its first values."""
        self.description = "the number of the value, since no step is named"
        self._may_find = True
        self._last = 0
        self._offset = 0
        self._count = self._epoch = -1.0
        """As at the previous value."""
        self._epochs = array("d")
        self._offsets = array("q")
        """What is added from each of those epochs on. A restart goes back to one of them."""
        self._fractions: array[float] | None = None
        """The counter at each value, if it is not whole."""

    @property
    def is_numbered(self) -> bool:
        """Whether it numbers its values since the counter is a fraction, as the Trainer's epoch is."""
        return self._fractions is not None

    def keep_numbering(self) -> None:
        self._may_find = False
        self.description = "the number of the value, since a step is named only after its values"

    def find_counter(self, counters: Counters) -> bool:
        """Whether a value on the line at hand has a counter that the log names."""
        if self.counter is None and self.unknown is None and self._may_find and (counter := counters.likeliest):
            self.counter = counter
            where = "on the same line" if counter in counters.own else "on an earlier line"
            self.description = f"{counters.names[counter]!r} {where}"
        return self.counter is not None

    def find_unknown(self, seen: Sequence[Mapping[str, int]]) -> bool:
        """Whether a number has risen with the first values. Of several, a later one must be finer and rise evenly."""
        most = 0
        for name in seen[0] if seen else ():
            counts = [count for count, _ in groupby(each.get(name, -1) for each in seen)]
            rises = [later - earlier for earlier, later in pairwise(counts) if later > earlier]
            needed = max(min(len(seen) - 1, _RISES_TO_TELL_BY), 0.75 * (len(counts) - 1), 1)  # A restart goes back.
            is_finer = len(rises) > 1 and len(set(rises)) == 1 and rises[0] > most
            if len(rises) >= needed and (self.unknown is None or is_finer):
                self.unknown, most = name, max(rises)
                self.description = f"{name!r}, which rises with the lines"
        return self.unknown is not None

    def next_step(self, counters: Counters, unknown: Mapping[str, int]) -> int:
        """The step of a value on the line at hand."""
        if self.counter is None:
            self._last = self._last + 1 if self.unknown is None else unknown.get(self.unknown, self._last)
            return self._last
        count = counters.own.get(self.counter)
        if count is None:
            count = counters.latest.get(self.counter, self._count)
        if self.is_numbered or not count.is_integer():
            return self._next_number(count, counters.names[self.counter])
        epoch = counters.own.get("epoch", counters.latest.get("epoch", 0.0))
        if epoch != self._epoch:
            self._change_epoch(epoch, count, counters.per_epoch(self.counter, is_from_zero=count == 0))
        self._count = count
        self._last = self._offset + int(count)
        return self._last

    def _change_epoch(self, epoch: float, count: float, per_epoch: int) -> None:
        if epoch < self._epoch:
            kept = bisect_right(self._epochs, epoch)
            del self._epochs[kept:], self._offsets[kept:]
            self._offset = self._offsets[-1] if kept else 0
        elif math.floor(epoch) > math.floor(self._epoch) and count <= self._count:
            if "added up" not in self.description:
                self.description += ", added up over the epochs"
            self._offset = min(self._offset + per_epoch, STEP_LIMIT // 2)
            self._epochs.append(epoch)
            self._offsets.append(self._offset)
        self._epoch = epoch

    def _next_number(self, count: float, name: str) -> int:
        if self._fractions is None:
            self._fractions = array("d")
            self.description = f"the number of the value, since {name!r} is not whole"
        if self._fractions and count < self._fractions[-1]:
            kept = bisect_left(self._fractions, count)
            self._last -= len(self._fractions) - kept
            del self._fractions[kept:]
        self._fractions.append(count)
        self._last += 1
        return self._last
