"""Weighted means of what a script gives to `run.average`, over a step and over all ranks."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..common.errors import InvalidValueError, report
from ..trackers.base import ResultTracker
from ..trackers.values import describe, fetched_together, is_on_accelerator, refusal, to_metrics
from .ranks import RankError, Ranks

Sums = dict[str, list[float]]
"""For each key, the sum of its weighted values and the sum of its weights."""
Share = list[tuple[int | None, int | None, Sums]]
"""One rank's sums for each step that has ended, with the step at which they are charted and the loop's step."""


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
        return self.sums


class Means:
    """Adds values up until their step is closed. Whoever decides on the step then has them logged on `tracker`."""

    def __init__(self, tracker: ResultTracker, ranks: Ranks) -> None:
        self._are_waiting = False
        self._tracker = tracker
        self._ranks = ranks
        self._open: _Tally | None = None
        self._closed: list[tuple[int | None, int | None, _Tally]] = []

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
        if refused:
            raise refusal(refused)

    def log_now(self, metrics: Mapping[str, Any], step: int | None, prefix: str | None) -> None:
        """Log each key's mean over the ranks that give it. What is no number is refused afterwards, on its own rank."""
        values, refused = to_metrics(metrics, prefix)
        tally = _Tally()
        tally.add(values, weight=1.0)
        of_ranks = self._ranks.exchange("logging means", lambda: tally.sums)
        self.log([(step, self._tracker.loop_step, sums)] for sums in of_ranks)
        if refused:
            raise refusal(refused)

    @property
    def open_keys(self) -> Collection[str]:
        """Those that will be logged for the step under way."""
        tally = self._open or _Tally()
        return {*tally.sums, *(key for values, _ in tally.unread for key in values)}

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
        """This rank's sums for the steps that are closed."""
        with self._tracker.bus.lock:
            closed, self._closed = self._closed, []
            self._are_waiting = self._open is not None
        return [(step, loop_step, tally.read()) for step, loop_step, tally in closed]

    def log(self, shares: Iterable[Share]) -> None:
        """Log the means of these ranks' sums."""
        by_step: dict[tuple[int | None, int | None, int], Sums] = {}
        for share in shares:
            for index, (step, loop_step, sums) in enumerate(share):
                # Outside a loop, a script may average the same key for one checkpoint after the other.
                merged = by_step.setdefault((step, loop_step, index if loop_step is None else 0), {})
                for key, (total, weight) in sums.items():
                    earlier_total, earlier_weight = merged.get(key, (0.0, 0.0))
                    merged[key] = [earlier_total + total, earlier_weight + weight]
        tracker = self._tracker
        for (step, loop_step, _), sums in by_step.items():
            with tracker.bus.lock:  # The ranks may not have talked for some steps.
                current, tracker.loop_step = tracker.loop_step, loop_step
                try:
                    tracker.log_metrics({key: total / weight for key, (total, weight) in sums.items()}, step)
                finally:
                    tracker.loop_step = current

    def finish(self) -> None:
        """Log the rest, at the end of the run. A rank that has none does not wait here, but leaves."""
        self.close(None)
        if share := self.take():
            try:
                self.log(self._ranks.exchange("logging the last means", lambda: share))
            except RankError:
                if self._ranks.is_main:
                    keys = ", ".join(dict.fromkeys(key for *_, sums in share for key in sums))
                    report(f"the last means of {keys} are those of rank 0 alone, since another rank had none")
                    self.log([share])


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
