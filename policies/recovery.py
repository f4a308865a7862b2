"""When a run goes back to an earlier checkpoint, to which one, and which ones it has to keep for that.

It only answers. `training/rollbacks.py` loads the weights.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from ..common.text import counted
from ..listeners.view import MetricView
from ..trackers.base import ResultTracker
from ..trackers.events import RolledBack, SteppedBack
from ..trackers.values import STEP_LIMIT
from .base import Stop, Stopper, SuspectsTrouble, Until, all_idle_until, call, divergence_checks_of, listeners_of
from .config import RecoverConfig
from .keepers import Saved

# The second serves if the first is damaged, or if the trouble was in its weights already.
_TARGETS_KEPT = 2

Rollback = list[RolledBack]
"""The event of going back to each checkpoint that would do, the first choice first."""


class Recovery(Stopper):
    """Plans a rollback where one of the stoppers `when` would stop. It says stop itself only if none is possible.

    It counts the attempts by the `RolledBack` events on `tracker`. The best checkpoint by each of `rankings` stays.
    """

    members_setting = "when"

    def __init__(
        self, tracker: ResultTracker, config: RecoverConfig, when: Sequence[Any], rankings: Sequence[MetricView]
    ) -> None:
        self.config = config
        self.when = list(when)
        self.rollbacks: list[RolledBack] = []
        """Those whose steps have not been trained again since. Each has used up an attempt."""
        self.find_saved: Callable[[int], Saved] = lambda _: {}
        """The checkpoints at the end of a step. Whoever saves them sets this."""
        self._rankings = rankings
        self._suspecting = [each for each in self.when if isinstance(each, SuspectsTrouble)]
        tracker.bus.subscribe(self._hear_rollback, RolledBack)
        tracker.bus.subscribe(self._hear_step_back, SteppedBack)

    def __call__(self, step: int | None = None) -> Stop | None:
        answer = self._answer(step)
        return answer if isinstance(answer, Stop) else None

    def plan(self, step: int, *, ungated: bool = False) -> Rollback | None:
        """The rollback that is due at `step`. If `ungated`, diverged weights do not wait for a `check_every`."""
        answer = self._answer(step, ungated=ungated)
        return answer if isinstance(answer, list) else None

    def may_go_back(self, step: int) -> bool:
        """Whether trouble that was there at `step` may yet lead to a rollback. A `blowup` takes time to be sure."""
        has_attempt = len(self.rollbacks) < self.config.attempts
        return has_attempt and any(each.suspects_since(step) for each in self._suspecting)

    def steps_to_keep(self, saved: Saved) -> set[int]:
        """Those that a later rollback may need."""
        return steps_before_trouble(self.when, self._usable(saved), max(saved), _TARGETS_KEPT)

    def due_steps(self, last: int) -> Collection[int] | None:
        return call(Stopper.due_steps, self.when[0], last) if len(self.when) == 1 else None

    def idle_until(self, step: int) -> Until:
        return all_idle_until(self.when, step)

    def _answer(self, step: int | None, *, ungated: bool = False) -> Rollback | Stop | None:
        if self.rollbacks and self.rollbacks[-1].step == step:  # It has to train before it can be judged again.
            return None
        for trigger in self.when:
            stop = trigger(step)
            if stop is None and ungated and step is not None:
                stop = _divergence(trigger, step)
            if stop is not None:
                return self._remedy(trigger, stop)
        return None

    def _remedy(self, trigger: Any, stop: Stop) -> Rollback | Stop | None:
        attempt, step, saved = len(self.rollbacks) + 1, stop.step, self.find_saved(stop.step)
        if attempt > self.config.attempts:
            return _with_remark(stop, f"No attempt is left, after {counted(len(self.rollbacks), 'rollback')}.")
        onset = step if stop.onset is None else stop.onset
        is_best = any(view.best and view.best.step == step for view in self._rankings)
        if onset <= step and is_best and _divergence(trigger, step) is None:
            return None  # The step is saved first, and the rollback follows at the next.
        targets = [step] if onset > step else self._targets(trigger, onset, saved)
        if not targets:
            return _with_remark(stop, f"There is no checkpoint from before step {onset} to go back to.")
        spared = [*self._bests(saved), *(at for at, each in saved.items() if each.is_requested)]
        factor = self.config.lr_factor ** (attempt - 1)
        return [
            RolledBack(step, target, max([target, *spared]) + 1, stop.reason, stop.message, attempt, factor)
            for target in targets
        ]

    def _targets(self, trigger: Any, onset: int, saved: Saved) -> list[int]:
        last_good = _last_good_step(trigger, onset)
        usable = self._usable(saved)
        targets = [step for step in reversed(usable) if step <= last_good]
        if not targets:  # After a rollback, the trigger is as it was at the target, and may blame a step before.
            return [step for step in usable[:1] if step < onset or self.rollbacks]
        if self.rollbacks and last_good <= (latest := self.rollbacks[-1]).step < onset:
            # The trouble was back with the first value, so it may be in the weights that were loaded.
            targets.sort(key=lambda step: step == latest.target)
        return targets

    def _usable(self, saved: Saved) -> list[int]:
        """The whole checkpoints that today's weights descend from, in order. Unsound ones only for want of others."""
        whole = [
            step
            for step in sorted(saved)
            if not saved[step].is_slim and not any(each.target < step < each.void_from for each in self.rollbacks)
        ]
        bests = self._bests(saved)  # A good score vouches for its weights, even if a batch's loss has overflowed.
        return [step for step in whole if saved[step].is_sound or step in bests] or whole

    def _bests(self, saved: Saved) -> list[int]:
        return [best for view in self._rankings for best in view.ranked(saved)[:1]]

    def _hear_rollback(self, event: RolledBack) -> None:
        self.rollbacks.append(event)

    def _hear_step_back(self, event: SteppedBack) -> None:
        self.rollbacks = [each for each in self.rollbacks if each.step < event.step]


def steps_before_trouble(stoppers: Iterable[object], steps: Sequence[int], now: int, count: int) -> set[int]:
    """Which of `steps` have to stay so that `count` of them lie before any onset that `stoppers` may yet name.

    Of those since the earliest such onset, the fewer stay the further back they lie.
    """
    kept: set[int] = set()
    for stopper in stoppers:
        onsets = call(Stopper.possible_onsets, stopper, now)
        first = bisect_right(steps, _last_good_step(stopper, onsets.start))
        kept.update(steps[:first][-count:])
        kept.update(_thinned(steps[max(first - 1, 0) : bisect_left(steps, onsets.stop - 1)], now))
    return kept


def growing_steps() -> list[int]:
    """The first step, and each at which a run has grown by a quarter. With those saved, a rollback loses little."""
    steps = [1]
    while steps[-1] < STEP_LIMIT // 2:
        steps.append(steps[-1] + max(steps[-1] // 4, 10))
    return steps


def _last_good_step(trigger: object, onset: int) -> int:
    """That of the last value before `onset`. Nothing vouches for a checkpoint between the two."""
    series = (listener.view.series.steps for listener in listeners_of([trigger]))
    return min((steps[count - 1] for steps in series if (count := bisect_left(steps, onset))), default=onset - 1)


def _thinned(steps: Sequence[int], now: int) -> list[int]:
    """The first and the last of `steps`, and so many between that no gap is longer than the time since its end."""
    kept = list(steps[:1])
    for step, after in pairwise(steps[1:]):
        if after - kept[-1] > now - after:
            kept.append(step)
    return [*kept, *steps[-1:]]


def _divergence(trigger: object, step: int) -> Stop | None:
    return next(filter(None, (check(step) for check in divergence_checks_of([trigger]))), None)


def _with_remark(stop: Stop, remark: str) -> Stop:
    return replace(stop, message=f"{stop.message} {remark}")
