"""Means over a step and over all ranks: of what `run.average` gets, and of the values by which the ranks decide."""

import math
from collections import Counter
from collections.abc import Collection, Generator, Hashable, Iterable, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..common.errors import InvalidValueError
from ..trackers.base import ResultTracker
from ..trackers.events import FrozenDict
from ..trackers.values import describe, fetched_together, is_on_accelerator, refusal, to_metrics
from .ranks import RankError, Ranks
from .step_values import StepValues

Sums = dict[str, list[float]]
"""For each key, the sum of its weighted values and the sum of its weights."""
Share = list[tuple[int | None, int | None, Hashable, Sums]]
"""One rank's sums, each with the step at which it is charted, the loop's step, and what tells it from others there."""


@dataclass
class _Tally:
    """One step's values. A call with anything on an accelerator is kept `unread`, with its weight."""

    sums: Sums = field(default_factory=Sums)
    unread: list[tuple[dict[str, Any], Any]] = field(default_factory=list[tuple[dict[str, Any], Any]])

    def add(self, values: Mapping[str, float], weight: float) -> None:
        if weight:  # The mean of an empty batch is NaN, and counts for nothing.
            sums = self.sums
            for key, value in values.items():
                so_far = sums.get(key)
                if so_far is None:
                    sums[key] = [value * weight, weight]
                else:
                    so_far[0] += value * weight
                    so_far[1] += weight

    def read(self) -> Sums:
        """This waits for the accelerator, once."""
        entries = [entry for values, weight in self.unread for entry in [("", weight), *values.items()]]
        numbers = (float(value.item() if hasattr(value, "item") else value) for _, value in fetched_together(entries))
        for values, _ in self.unread:
            weight = next(numbers)
            self.add({key: next(numbers) for key in values}, weight)
        self.unread = []
        return self.sums


class Means:
    """Adds values up until their step is closed. Whoever decides on the step then has them logged on `tracker`.

    With several ranks, a value of one of the `deciding_keys` waits for that moment too, so that no rank's shard of the
    data decides alone.
    """

    def __init__(
        self, tracker: ResultTracker, ranks: Ranks, values: StepValues, deciding_keys: Collection[str]
    ) -> None:
        self.may_go_on = False
        """Whether the step that was closed last may get more values. Its mean is then logged again, in its place."""
        self._are_waiting = self._is_logging = False
        self._tracker = tracker
        self._ranks = ranks
        self._values = values
        self._deciding_keys = frozenset(deciding_keys)
        self._open: _Tally | None = None
        self._closed: list[tuple[int | None, int | None, _Tally]] = []
        self._held: list[tuple[int | None, int | None, str, float]] = []
        self._latest: tuple[int | None, Sums] = (None, {})
        if ranks.size > 1:
            tracker.hold_back = self._hold_deciding_values

    def add(self, metrics: Mapping[str, Any], prefix: str | None, weight: Any) -> None:
        """Raises `InvalidValueError`, after the call's other values are added."""
        is_plain = type(weight) in (int, float) and 0 <= weight < math.inf
        weight = weight if is_plain else _read_weight(weight)
        unread: dict[str, Any] = {}
        values, refused = to_metrics(metrics, prefix, unread)
        with self._tracker.bus.lock:
            if self._open is None:
                self._open = _Tally()
                self._are_waiting = True
            if unread or not (is_plain or type(weight) is float):
                self._open.unread.append(({**values, **{key: _kept(each) for key, each in unread.items()}}, weight))
            else:
                self._open.add(values, weight)
        self._values.note_evaluation([*values, *unread])
        if refused:
            raise refusal(refused)

    def log_now(self, metrics: Mapping[str, Any], step: int | None, prefix: str | None) -> None:
        """Log each key's mean over the ranks that give it. What is no number is refused afterwards, on its own rank."""
        values, refused = to_metrics(metrics, prefix)
        tally = _Tally()
        tally.add(values, weight=1.0)
        of_ranks = self._ranks.exchange("logging means", lambda: tally.sums)
        self.log([(step, self._tracker.loop_step, "now", sums)] for sums in of_ranks)
        if refused:
            raise refusal(refused)

    @property
    def open_keys(self) -> Collection[str]:
        """Those that will be logged for the step under way."""
        tally = self._open or _Tally()
        unread = (key for values, _ in tally.unread for key in values)
        return {*tally.sums, *unread, *(key for _, _, key, _ in self._held)}

    def goes_past(self, step: int) -> bool:
        """Whether a value that has yet to be logged shows that the weights have moved on from `step`."""
        return self.has_nan or any(at is None or at > step for at, *_ in self._held)

    def held_values(self, key: str) -> list[float]:
        return [value for _, _, held_key, value in self._held if held_key == key]

    @property
    def has_nan(self) -> bool:
        """Whether one of the means of the step under way is NaN."""
        return self._open is not None and any(math.isnan(total) for total, _ in self._open.read().values())

    @contextmanager
    def holding_on(self, last_step: int) -> Generator[None]:
        """Inside, the values that this rank has held back stay so, unless they name a step after `last_step`."""
        held = [each for each in self._held if (each[0] or 0) <= last_step]
        self._held = [each for each in self._held if (each[0] or 0) > last_step]
        try:
            yield
        finally:
            self._held += held

    @contextmanager
    def set_aside(self) -> Generator[None]:
        """Inside, what has been added is not closed. A step that was broken off may have only a part of its batches.

        But a mean that is NaN is closed, since no further batch could change it.
        """
        sums = self._open.read() if self._open else {}
        nans = {key: sums.pop(key) for key in [*sums] if math.isnan(sums[key][0])}
        self._open = _Tally(nans) if nans else None
        try:
            yield
        finally:
            if sums:
                self._open, self._are_waiting = _Tally(sums), True

    def has_logged(self, step: int) -> bool:
        """Whether `step`, in a loop of the user's own, has got means."""
        return self._latest[0] == step

    def forget_latest(self) -> None:
        """Have the next mean be one of its own, even if it is for the same step."""
        self._latest = (None, {})

    def forget_open(self) -> None:
        self._open = None

    def close(self, step: int | None) -> None:
        """Take what has been added as that of `step`. In a run of one process it is logged now."""
        if not self._are_waiting:
            return
        with self._tracker.bus.lock:
            if self._open is not None:
                self._closed.append((step, self._tracker.loop_step, self._open))
                self._open = None
        if self._ranks.size == 1:
            self.log([self.take()])

    def take(self) -> Share:
        """This rank's sums for the steps that are closed, and the values that it has held back."""
        with self._tracker.bus.lock:
            closed, self._closed = self._closed, []
            self._are_waiting = self._open is not None
            held = self._take_held()
        # Outside a loop, a script may average the same key for one checkpoint after the other.
        turns = (index if loop_step is None else 0 for index, (_, loop_step, _) in enumerate(closed))
        return held + [(step, at, turn, tally.read()) for turn, (step, at, tally) in zip(turns, closed, strict=True)]

    def log(self, shares: Iterable[Share]) -> None:
        """Log the means of these ranks' sums."""
        gathered: dict[tuple[int | None, int | None, Hashable], list[Sums]] = {}
        for share in shares:
            for step, loop_step, turn, sums in share:
                gathered.setdefault((step, loop_step, turn), []).append(sums)
        for (step, loop_step, turn), of_ranks in gathered.items():
            sums = _merged(of_ranks)
            if type(turn) is int and loop_step is None and step is not None:
                sums = self._with_earlier_part(step, sums)
            self._log({key: total / weight for key, (total, weight) in sums.items()}, step, loop_step)

    def log_own(self) -> None:
        """Log the values that this rank has held back, as they are. That is for when they can decide nothing."""
        self.log([self._take_held()])

    def finish(self) -> None:
        """Log the rest, at the end of the run. A rank that has none does not wait here, but leaves."""
        self.close(None)
        if share := self.take():
            try:
                self.log(self._ranks.exchange("logging the last means", lambda: share))
            except RankError:  # Another rank has none.
                self.log([share])

    def stop_holding(self) -> None:
        """From now on no value waits for the other ranks, which are about to leave."""
        self._deciding_keys = frozenset[str]()

    def _hold_deciding_values(self, values: FrozenDict[float], step: int | None) -> FrozenDict[float]:
        with self._tracker.bus.lock:
            if self._is_logging or self._deciding_keys.isdisjoint(values):
                return values
            held = [key for key in values if key in self._deciding_keys]
            self._held += [(step, self._tracker.loop_step, key, values[key]) for key in held]
        self._values.note_evaluation(held)
        return FrozenDict({key: value for key, value in values.items() if key not in held})

    def _take_held(self) -> Share:
        """A rank's first value of a key at a step goes with the other ranks' first, and so on."""
        held, self._held = self._held, []
        counts = Counter[Hashable]()
        share: Share = []
        for step, loop_step, key, value in held:
            counts[step, loop_step, key] += 1
            share.append((step, loop_step, (key, counts[step, loop_step, key]), {key: [value, 1.0]}))
        return share

    def _with_earlier_part(self, step: int, sums: Sums) -> Sums:
        earlier_step, earlier = self._latest
        if step != earlier_step or not self.may_go_on:
            earlier = {}
        repeated = {key: earlier[key] for key in sums if key in earlier}
        self._values.take_back(repeated, step)
        sums = {key: _added([each, repeated.get(key, [0.0, 0.0])]) for key, each in sums.items()}
        self._latest = (step, earlier | sums)
        return sums

    def _log(self, means: Mapping[str, float], step: int | None, loop_step: int | None) -> None:
        tracker = self._tracker
        with tracker.bus.lock:  # The ranks may not have talked for some steps.
            current, tracker.loop_step = tracker.loop_step, loop_step
            self._is_logging = True
            try:
                tracker.log_metrics(means, step)
            finally:
                self._is_logging = False
                tracker.loop_step = current


def _merged(of_ranks: list[Sums]) -> Sums:
    by_key: dict[str, list[list[float]]] = {}
    for sums in of_ranks:
        for key, pair in sums.items():
            by_key.setdefault(key, []).append(pair)
    # Ranks that have reduced a value themselves all give the same, which rounding must not change.
    is_one_value = {key for key, pairs in by_key.items() if all(pair == [pairs[0][0], 1.0] for pair in pairs)}
    return {key: pairs[0] if key in is_one_value else _added(pairs) for key, pairs in by_key.items()}


def _added(pairs: list[list[float]]) -> list[float]:
    return [sum(total for total, _ in pairs), sum(weight for _, weight in pairs)]


def _read_weight(weight: Any) -> Any:
    if is_on_accelerator(weight):
        return _kept(weight)
    values, _ = to_metrics({"weight": weight}, None)
    number = values.get("weight", math.nan)
    if not 0 <= number < math.inf:
        raise InvalidValueError(f"the weight must be a finite number that is not negative, got {describe(weight)}")
    return number


def _kept(value: Any) -> Any:
    """A copy without the autograd graph, since the script may write into a tensor again. JAX's arrays never change."""
    return value.detach().clone() if hasattr(value, "detach") else value
