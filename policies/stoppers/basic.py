"""Stopping when the metric no longer improves, reaches a target or diverges, and at a given step."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ...common.errors import ConfigError
from ...common.settings.checks import Amount, Cadence, Count, Number, PositiveCount, checked
from ...common.text import counted
from ...listeners.adapter import ResultListenerAdapter
from ...listeners.series import Point
from ...trackers.events import DIVERGENCE
from ..base import Metric, Stop, TrackerOrLogger, Until
from .gate import GatedStopper


class _Streak(NamedTuple):
    """The evaluations since the last improvement."""

    last_improvement: Point | None
    since_step: int
    """The step of the last improvement or rollback, or of the first evaluation while there is neither."""
    waited: int
    """The evaluations since then, or with `patience_steps` the steps."""
    closest: float | None
    """The best finite value since then."""
    patience_left: int
    ran_out_at: int | None
    """The step at which the patience ran out, once it has."""


# Half the cost of the constructor, which is written in Python.
_as_streak: Callable[[tuple[object, ...]], _Streak] = partial(tuple.__new__, _Streak)  # pyright: ignore[reportUnknownMemberType, reportUnknownArgumentType]


def _never(_: int) -> bool:
    return False


class EarlyStopping(GatedStopper):
    """Stops after `patience` evaluations, or `patience_steps` steps, without an improvement. Give one of the two.

    A value is an improvement when it beats the last improvement by more than `min_delta`, and by more than
    `min_relative_delta` times that one's magnitude. So small gains add up. The first finite value is an improvement;
    a tie or a NaN is not. Before step `min_steps` it never stops, and a stall that has ended by then is forgotten.
    Under `recover`, it waits while a `blowup` is not yet sure, and has all its patience again after a rollback.
    """

    @checked
    def __init__(
        self,
        result_tracker: TrackerOrLogger,
        metric_selection: Metric,
        patience: PositiveCount | None = None,
        *,
        patience_steps: PositiveCount | None = None,
        min_delta: Amount = 0,
        min_relative_delta: Amount = 0,
        min_steps: Count = 0,
        check_every: Cadence | None = None,
        mode: str | None = None,
    ) -> None:
        super().__init__(min_steps, check_every)
        limit = patience or patience_steps
        if limit is None or (patience and patience_steps):
            raise ConfigError("give either `patience` (in evaluations) or `patience_steps`, and not both", "patience")
        self.patience = patience
        self.patience_steps = patience_steps
        self.min_delta = min_delta
        self.min_relative_delta = min_relative_delta
        self.listener = ResultListenerAdapter(result_tracker, metric_selection, mode=mode)
        self._limit = limit
        self._may_go_back: Callable[[int], bool] = _never
        self._sign = self.listener.selection.gain(1.0, 0.0)
        self._streak = self.listener.view.fold(None, self._advance)

    @property
    def patience_left(self) -> int:
        """How many more evaluations (with `patience_steps`: steps) may pass without an improvement."""
        streak = self._streak()
        return self._limit if streak is None or self._is_just_back() else streak.patience_left

    def wait_while(self, may_go_back: Callable[[int], bool]) -> None:
        """Internal. Do not stop while `may_go_back` says so for the step at which the patience ran out."""
        self._may_go_back = may_go_back

    def idle_until(self, step: int) -> Until:
        return self._gate_idle_until(step)

    def verdict(self, step: int) -> Stop | None:
        self.listener.view.expect_metric(step)
        streak = self._streak()
        if streak is None or streak.ran_out_at is None or self._is_just_back() or self._may_go_back(streak.ran_out_at):
            return None
        return Stop(step, "early_stopping", self._explain(streak), onset=self.possible_onsets(step).start)

    def possible_onsets(self, step: int) -> range:
        best = self.listener.view.best
        onset = step if best is None else best.step + 1
        return range(onset, onset + 1)

    def _is_just_back(self) -> bool:
        """Whether no evaluation has come since the run's latest rollback."""
        view = self.listener.view
        return bool(view.rollbacks) and (view.last is None or view.last.step <= view.rollbacks[-1].event.step)

    def _advance(self, streak: _Streak | None, point: Point) -> _Streak | None:
        step, value = point
        last_improvement, since_step, waited, closest, _, ran_out_at = streak or (None, step, 0, None, 0, None)
        for rollback, _ in self.listener.view.rollbacks:
            if since_step < rollback.step < step:
                since_step, waited, closest, ran_out_at = rollback.step, 0, None, None
        if math.isfinite(value):
            if last_improvement is None or self._improves_on(last_improvement, value):
                return _as_streak((point, step, 0, None, self._limit, None))
            if closest is None or self._sign * (value - closest) > 0:
                closest = value
        waited = waited + 1 if self.patience else step - since_step
        left = self._limit - waited if waited < self._limit else 0
        if not left and ran_out_at is None:
            ran_out_at = step
        return _as_streak((last_improvement, since_step, waited, closest, left, ran_out_at))

    def _improves_on(self, last_improvement: Point, value: float) -> bool:
        gain = self._sign * (value - last_improvement.value)
        return gain > 0 and gain > self._gain_needed(last_improvement)

    def _gain_needed(self, last_improvement: Point) -> float:
        return max(self.min_delta, self.min_relative_delta * abs(last_improvement.value))

    def _explain(self, streak: _Streak) -> str:
        key = self.listener.selection.key
        best = self.listener.view.best
        span = counted(streak.waited, "evaluation" if self.patience else "step")
        if streak.last_improvement is None or best is None:
            return f"{key} has had no finite value for {span}."
        needed = self._gain_needed(streak.last_improvement)
        by_enough = f" by more than {needed:.4g}" if needed else ""
        stalled = f"{key} has not improved{by_enough} for {span}."
        if best != streak.last_improvement:
            best_text, last_text = _told_apart(best.value, streak.last_improvement.value)
            since = f"Last improvement that counted: {last_text} at step {streak.last_improvement.step}."
        else:
            best_text, closest = _told_apart(best.value, best.value if streak.closest is None else streak.closest)
            since = "No value since has been finite." if streak.closest is None else f"Closest since: {closest}."
        return f"{stalled} Best: {best_text} at step {best.step}. {since}"


class Target(GatedStopper):
    """Stops once the metric's best is as good as `value`, or better."""

    @checked
    def __init__(
        self,
        result_tracker: TrackerOrLogger,
        metric_selection: Metric,
        value: Number,
        *,
        min_steps: Count = 0,
        check_every: Cadence | None = None,
        mode: str | None = None,
    ) -> None:
        super().__init__(min_steps, check_every)
        self.value = value
        self.listener = ResultListenerAdapter(result_tracker, metric_selection, mode=mode)

    def idle_until(self, step: int) -> Until:
        return self._gate_idle_until(step)

    def verdict(self, step: int) -> Stop | None:
        self.listener.view.expect_metric(step)
        selection = self.listener.selection
        best = self.listener.view.best
        if best is None or selection.gain(best.value, self.value) < 0:
            return None
        message = (
            f"{selection.key} has reached its target of {self.value:.6g}, with {best.value:.6g} at step {best.step}."
        )
        return Stop(step, "target", message)


class Divergence(GatedStopper):
    """Stops once a value is not finite, or is worse than `threshold`. Values before step `min_steps` are forgiven.

    It reads every raw value: no warm-up, no smoothing, and also one that a later value of the same step replaced.
    """

    defines_best = False  # What it watches, usually the training loss, says nothing about the best.

    @checked
    def __init__(
        self,
        result_tracker: TrackerOrLogger,
        metric_selection: Metric,
        threshold: Number | None = None,
        *,
        min_steps: Count = 0,
        check_every: Cadence | None = None,
        mode: str | None = None,
    ) -> None:
        super().__init__(min_steps, check_every)
        self.threshold = threshold
        self.listener = ResultListenerAdapter.of_worst_values(result_tracker, metric_selection, mode=mode)
        self._first_bad = self.listener.view.fold(None, self._advance)

    def idle_until(self, step: int) -> Until:
        return self._gate_idle_until(step)

    def verdict(self, step: int) -> Stop | None:
        self.listener.view.expect_metric(step)
        bad = self._first_bad()
        if bad is None:
            return None
        past = f", past the threshold of {self.threshold:.6g}" if math.isfinite(bad.value) else ""
        message = f"{self.listener.selection.key} was {bad.value:.6g} at step {bad.step}{past}."
        return Stop(step, DIVERGENCE, message, onset=bad.step)

    def divergence_checks(self) -> list[Callable[[int], Stop | None]]:
        return [self.verdict]

    def _advance(self, first_bad: Point | None, point: Point) -> Point | None:
        if first_bad is not None or (self.min_steps and point.step < self.min_steps):
            return first_bad
        is_past = self.threshold is not None and self.listener.selection.gain(point.value, self.threshold) < 0
        return point if is_past or not math.isfinite(point.value) else None


class MaxSteps(GatedStopper):
    """Stops from step `steps` on. It hears no log, so outside a run it must be told the step."""

    @checked
    def __init__(self, steps: Count, *, min_steps: Count = 0, check_every: Cadence | None = None) -> None:
        super().__init__(min_steps, check_every)
        self.steps = steps

    def idle_until(self, step: int) -> Until:
        return self._gate_idle_until(step)

    def verdict(self, step: int) -> Stop | None:
        if step < self.steps:
            return None
        return Stop(step, "max_steps", f"The run has reached its limit of {counted(self.steps, 'step')}.")

    def _ungated_limit(self) -> int | None:
        return self.steps

    def _needs_step(self) -> bool:
        return True


def _told_apart(one: float, other: float) -> tuple[str, str]:
    """Two numbers with four significant digits, or with as many more as it takes to show that they differ."""
    digits = next((count for count in range(4, 18) if f"{one:.{count}g}" != f"{other:.{count}g}"), 4)
    return f"{one:.{digits}g}", f"{other:.{digits}g}"
