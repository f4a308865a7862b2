"""Stopping when a curve blows up, judged against its own recent level and noise."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from statistics import median, median_low
from typing import NamedTuple

from ...common.settings.checks import Cadence, Count, checked
from ...listeners.adapter import ResultListenerAdapter
from ...listeners.series import Point
from ...listeners.view import HeardRollback
from ...trackers.events import BLOWUP
from ..base import Metric, Stop, TrackerOrLogger, Until
from .gate import GatedStopper

# After each `_BLOCK` values, the level and the noise of the last `_WINDOW` are measured.
_BLOCK = 16
_WINDOW = 64
# The best of this many windows is the baseline.
_WINDOWS_REMEMBERED = 128
# A value is bad if it is worse than the baseline by these multiples of its noise, its swing and its level.
_NOISE_MULTIPLE = 4
_SWING_MULTIPLE = 3
_LEAST_SHARE = 0.15
# A rise counts once the bad values outnumber the others by this many.
_LASTING = 10
# A window's noise is at most this multiple of that in a typical part of it.
_MOST_NOISE_OVER_PARTS = 2
# The distance between the 10th and the 90th percentile of a normal distribution, in standard deviations.
_DECILE_RANGE = 2.563


class _Window(NamedTuple):
    """A stretch of the curve, turned so that lower is better."""

    number: int
    first_step: int
    level: float
    noise: float


class _History(NamedTuple):
    """What the complete blocks have shown."""

    limit: float = math.inf
    """Values above this are bad."""
    points: tuple[Point, ...] = ()
    """Those of the latest window."""
    lowest: tuple[_Window, ...] = ()
    """The remembered windows that are lower than all later ones. The first is the baseline."""
    calm_step: int | None = None
    """The first step of the latest window that was about as low as the baseline. No later rise began before it."""
    heights: tuple[float, ...] = ()
    """How far each remembered window was above the baseline of its time."""
    swing: float = 0.0
    """The upper quartile of those. It is the noise that is too slow for one window, as from unshuffled data."""


class _Episode(NamedTuple):
    """Bad values, from the first until the curve is back."""

    onset: int
    first_bad_step: int
    values: int = 0
    excess: int = 0
    """By how many the bad values outnumber the others, up to `_LASTING`. At 0 the episode is over."""
    non_finite_in_a_row: int = 0
    finding: str | None = None
    """What makes it a blow-up, once it is one."""
    non_finite_step: int | None = None
    """The latest step with more non-finite values than are tolerated."""


class _Probation(NamedTuple):
    """After a rollback at `step`, and `values_left` later, the level must stay below `ceiling` until it is at `goal`.

    Otherwise a run that blows up again at once would set its own baseline, and seem healthy.
    """

    step: int
    values_left: float
    ceiling: float
    goal: float


class _State(NamedTuple):
    history: _History
    block: tuple[Point, ...]
    """The finite values that have come since."""
    episode: _Episode | None
    rollbacks_heard: int = 0
    probation: _Probation | None = None


# Half the cost of the constructor, which is written in Python.
_as_state: Callable[[tuple[object, ...]], _State] = partial(tuple.__new__, _State)  # pyright: ignore[reportUnknownMemberType, reportUnknownArgumentType]


class Blowup(GatedStopper):
    """Stops on a value that is not finite, and on a rise that lasts, whether sudden or slow. Its stop has an `onset`.

    A value is bad if it is worse than the curve's best recent level by 4 times its noise and by 15%. A rise lasts
    once the bad values outnumber the others by ten, and it has gone on for more than `patience_steps` steps or values.
    Up to `tolerate_non_finite` non-finite values in a row are merely bad. A curve that comes back is forgiven.

    It reads every raw value from step `min_steps` on, also several in one step. With ``mode="max"``, a fall is bad.
    """

    defines_best = False  # What it watches, usually the training loss, says nothing about the best.

    @checked
    def __init__(
        self,
        result_tracker: TrackerOrLogger,
        metric_selection: Metric,
        *,
        patience_steps: Count = 60,
        tolerate_non_finite: Count = 0,
        min_steps: Count = 0,
        check_every: Cadence | None = None,
        mode: str | None = None,
    ) -> None:
        super().__init__(min_steps, check_every)
        self.patience_steps = patience_steps
        self.tolerate_non_finite = tolerate_non_finite
        self.listener = ResultListenerAdapter.of_all_values(result_tracker, metric_selection, mode=mode)
        self._sign = self.listener.selection.gain(0.0, 1.0)
        self._state = self.listener.view.fold(_State(_History(), (), None), self._advance)

    def idle_until(self, step: int) -> Until:
        return self._gate_idle_until(step)

    def verdict(self, step: int) -> Stop | None:
        self.listener.view.expect_metric(step)
        episode = self._state().episode
        if episode is None or episode.finding is None:
            return None
        return Stop(step, BLOWUP, episode.finding, onset=episode.onset)

    def divergence_checks(self) -> list[Callable[[int], Stop | None]]:
        return [self.verdict]

    def suspects_since(self, step: int) -> bool:
        """Internal. Whether the curve has been bad since `step` or earlier, and has not come back yet."""
        episode = self._state().episode
        return episode is not None and episode.first_bad_step <= step

    def possible_onsets(self, step: int) -> range:
        history, block, episode, _, probation = self._state()
        onset = (step if probation is None else probation.step) + 1
        if history.calm_step is not None:
            onset = min(onset, history.calm_step)
        elif block:
            onset = min(onset, block[0].step)
        return range(onset if episode is None else min(onset, episode.onset), step + 2)

    def _advance(self, state: _State, point: Point) -> _State:
        for rollback in self.listener.view.rollbacks[state.rollbacks_heard :]:
            if rollback.event.step < point.step:
                probation = self._probation(state, rollback) or state.probation
                state = state._replace(rollbacks_heard=state.rollbacks_heard + 1, probation=probation)
        if state.probation is not None:
            state = self._on_probation(state, state.probation)
        return self._judge(state, point)

    def _probation(self, state: _State, rollback: HeardRollback) -> _Probation | None:
        """None unless a rise has led to `rollback`. The run gets the time to reach its best level again."""
        event, lost = rollback
        history, _, episode, *_ = reduce(self._judge, lost, state)
        if not (lost and history.lowest and episode and episode.finding) or episode.non_finite_step is not None:
            return None
        baseline = history.lowest[0]
        risen = median(self._sign * value for _, value in lost[-_LASTING:]) - baseline.level
        ceiling = baseline.level + max(risen / 2, _LEAST_SHARE * abs(baseline.level))
        to_make_up = sum(point.step < baseline.first_step for point in lost) + _WINDOW
        earlier = math.inf if state.probation is None else state.probation.ceiling
        return _Probation(
            event.step, to_make_up / event.lr_factor, min(ceiling, earlier), baseline.level + baseline.noise
        )

    def _on_probation(self, state: _State, probation: _Probation) -> _State:
        if probation.values_left > 0:
            return state._replace(probation=probation._replace(values_left=probation.values_left - 1))
        history, onset = state.history, probation.step + 1
        level = history.lowest[-1].level if history.lowest else -math.inf
        if level <= probation.ceiling:
            return state._replace(probation=None) if level <= probation.goal else state
        finding = (
            f"{self.listener.selection.key} has not come back since the rollback at step {probation.step}. "
            f"It is still at {self._sign * level:.4g}."
        )
        episode = _Episode(onset, onset, excess=_LASTING, finding=finding)
        return state._replace(history=history._replace(limit=probation.ceiling), episode=episode, probation=None)

    def _judge(self, state: _State, point: Point) -> _State:
        step, value = point
        if self.min_steps and step < self.min_steps:
            return state
        history, block, episode, rollbacks_heard, probation = state
        is_finite = math.isfinite(value)
        is_bad = not is_finite or self._sign * value > history.limit
        if is_bad and episode is None:
            episode = _Episode(self._onset(history, block, point), step)
        if episode is not None:
            episode = self._follow(episode, history, point, is_bad=is_bad)
        # A lone bad value is part of the noise. But a blow-up must not become normal, however late somebody asks.
        is_trouble = episode is not None and (episode.finding is not None or (is_bad and episode.excess > 2))
        if is_finite and not is_trouble:
            block = (*block, point)
            if len(block) == _BLOCK:
                history, block = self._with_block(history, block), ()
        return _as_state((history, block, episode, rollbacks_heard, probation))

    def _follow(self, episode: _Episode, history: _History, point: Point, *, is_bad: bool) -> _Episode | None:
        """The episode after one more value, or None if that ends it."""
        onset, first_bad_step, values, excess, in_a_row, finding, non_finite_step = episode
        key = self.listener.selection.key
        values += 1
        duration = max(values, point.step - first_bad_step + 1)
        excess = min(excess + 1, _LASTING) if is_bad else excess - 1
        in_a_row = 0 if math.isfinite(point.value) else in_a_row + 1
        if in_a_row > self.tolerate_non_finite:
            excess, non_finite_step = _LASTING, point.step
            began = f" The trouble began at step {onset}." if onset != point.step else ""
            finding = finding or f"{key} was {point.value} at step {point.step}.{began}"
        elif point.step == non_finite_step:  # The step's later values do not make up for it.
            excess = _LASTING
        elif finding is None and excess == _LASTING and history.lowest and duration > self.patience_steps:
            baseline = history.lowest[0]
            finding = (
                f"{key} has been getting worse since step {onset}. It was {point.value:.4g} at step {point.step}, "
                f"against {self._sign * baseline.level:.4g} ± {baseline.noise:.2g} before."
            )
        return _Episode(onset, first_bad_step, values, excess, in_a_row, finding, non_finite_step) if excess else None

    def _onset(self, history: _History, block: tuple[Point, ...], first_bad: Point) -> int:
        """Where the trouble began. Unless it came with a leap, that is hidden in the noise, and the answer is early."""
        if history.calm_step is None:
            return first_bad.step
        baseline = history.lowest[0]
        margin = history.limit - baseline.level
        before = (*history.points, *block)[-_BLOCK:]
        values = [self._sign * point.value for point in before]
        level = median(values)
        is_leap = not math.isfinite(first_bad.value) or self._sign * first_bad.value - values[-1] > margin
        has_crept_up = level - baseline.level > margin / 2 or median(values[-5:]) - level > 1.5 * baseline.noise
        if has_crept_up or not is_leap:
            return history.calm_step
        onset = first_bad
        for point in reversed(before):
            if self._sign * point.value <= level + 2 * baseline.noise:
                break
            onset = point
        return max(onset.step, history.calm_step)

    def _with_block(self, history: _History, block: tuple[Point, ...]) -> _History:
        points = (*history.points, *block)[-_WINDOW:]
        level, noise = _level_and_noise([self._sign * value for _, value in points])
        lowest = history.lowest
        number = lowest[-1].number + 1 if lowest else 0
        if lowest and not noise:  # A curve that is rounded may stand still, and then move as it did before.
            noise = lowest[-1].noise
        while lowest and lowest[-1].level >= level:
            lowest = lowest[:-1]
        if lowest and lowest[0].number <= number - _WINDOWS_REMEMBERED:
            lowest = lowest[1:]
        lowest = (*lowest, _Window(number, points[0].step, level, noise))
        baseline = lowest[0]
        height = level - baseline.level
        heights = (*history.heights, height)[-_WINDOWS_REMEMBERED:]
        calm_step, swing = max(history.calm_step or 0, baseline.first_step), history.swing
        if height <= baseline.noise / 2:  # Only a rise that has gone away again counts as a swing.
            calm_step, swing = points[0].step, sorted(heights)[len(heights) * 3 // 4]
        margin = max(_NOISE_MULTIPLE * baseline.noise, _SWING_MULTIPLE * swing, _LEAST_SHARE * abs(baseline.level))
        return _History(baseline.level + margin, points, lowest, calm_step, heights, swing)


def _level_and_noise(values: Sequence[float]) -> tuple[float, float]:
    """The median of the later half, and the noise as a standard deviation. Outliers move neither.

    A bend is no noise, be it the end of the first steep descent or the start of a blow-up. It leaves most parts of the
    window as calm as they are, so these set a limit.
    """
    half = len(values) // 2
    length = min(half, _BLOCK)
    of_parts = median_low(_spread(values[first : first + length]) for first in range(0, len(values), length))
    return median(values[half:]), min(_spread(values), _MOST_NOISE_OVER_PARTS * of_parts or math.inf)


def _spread(values: Sequence[float]) -> float:
    """Around a straight trend, as a standard deviation."""
    half = len(values) // 2
    slope = (median(values[half:]) - median(values[:half])) / half
    residuals = sorted([value - slope * index for index, value in enumerate(values)])
    tenth = len(values) // 10
    return (residuals[-1 - tenth] - residuals[tenth]) / _DECILE_RANGE
