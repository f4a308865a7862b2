"""What a run's policies say about a step: go back, save, or stop. `Loop` asks here, and carries the answer out."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace

from ..common.errors import StepError
from ..listeners.selection import MissingMetricError
from ..policies.base import Stop, highest_priority_stop, listeners_of
from ..policies.decide import Jumps, decide, divergence_at, find_stop, is_save_due
from ..policies.recovery import Rollback
from ..trackers.events import RunStopped
from .checkpoints.manager import CheckpointManager
from .evaluator.scores import LateScores
from .verdicts import NOTHING, Verdict, Verdicts


class Decider:
    """Puts the questions about a step to this rank's policies. `Verdicts` has the ranks agree on the answers.

    It saves nothing and stops nothing. `keys` are those of the run's deciding metrics.
    """

    def __init__(
        self, verdicts: Verdicts, checkpoints: CheckpointManager, late_scores: LateScores, keys: Collection[str]
    ) -> None:
        self.jumps = Jumps(checkpoints.registry.resumed_step)
        self._verdicts = verdicts
        self._checkpoints = checkpoints
        self._registry = checkpoints.registry
        self._late_scores = late_scores
        self._policies = verdicts.policies
        self._recovery = self._policies.recovery
        # A mean over the step is not known before the step's end, and a part of it must stop nothing.
        sure = [stopper for stopper in self._policies.stoppers if not _reads_several_values(stopper)]
        self._policies_in_mid_step = replace(self._policies, stoppers=sure)
        others = [each for each in sure if not any(one.selection.key in keys for one in listeners_of([each]))]
        self._policies_without_values = replace(self._policies, stoppers=others)

    def saves_now(self, step: int, *, force: bool) -> bool:
        """Whether `step` is to be saved if training goes on after it. No stopper is asked."""
        is_due = is_save_due(self._policies, step, self.jumps.skipped_before(step))
        return (self.must_save(step) or is_due or force) and self._prepare_to_save(step, force=force)

    def must_save(self, step: int) -> bool:
        """Whether `step` is saved whatever the schedules say."""
        checkpoints = self._checkpoints
        is_wanted = checkpoints.is_requested(step) or (checkpoints.owes_save and checkpoints.can_save(step))
        return (is_wanted and divergence_at(self._policies, step) is None) or checkpoints.must_save_again(step)

    def rollback_at(self, step: int) -> Rollback | None:
        """Only rank 0 can say. A run that has stopped stays so."""
        recovery = self._recovery
        if recovery is None or self._verdicts.stop is not None or self._verdicts.inherited_stop is not None:
            return None
        return recovery.plan(step, ungated=True)

    def decide(self, step: int, *, final: bool, by_schedule: bool) -> Verdict:
        """Whether to save `step` and to stop. A caller that has asked the schedules turns `by_schedule` off."""
        self._verdicts.announce_standing()
        skipped, known_stop = self.jumps.skipped_before(step), self._verdicts.known_stop(step)
        decision = decide(
            self._policies, step, final=final, known_stop=known_stop, skipped=skipped, by_schedule=by_schedule
        )
        if decision.save or decision.stop is not None:
            return Verdict(decision.save and self._prepare_to_save(step), decision.stop)
        return NOTHING

    def find_stop(
        self, step: int | None, latest_step: int, *, is_in_mid_step: bool, leaves_values_to_end: bool
    ) -> Verdict:
        """The answer to `Loop.should_stop`."""
        policies = self._policies_in_mid_step if is_in_mid_step else self._policies
        if leaves_values_to_end:
            policies = self._policies_without_values
        stop = self._verdicts.known_stop(latest_step) or find_stop(policies, step, latest_step)
        return NOTHING if stop is None or self._is_left_to_rollback(stop, latest_step) else Verdict(False, stop)

    def recall_stop(self, step: int, earlier_stop: RunStopped | None) -> Verdict:
        """The stop that earlier jobs or their values have led to by `step`. The last of them had `earlier_stop`."""
        stoppers = [stopper for stopper, has_metric in self._policies.stoppers_with_metric if has_metric]
        stop = self._verdicts.inherited_stop or highest_priority_stop(stopper(step) for stopper in stoppers)
        if stop is None and earlier_stop is not None:  # Any other must be news, and wait for the step's end.
            again = self._verdicts.known_stop(step) or find_stop(self._policies, step, step)
            stop = again if again is not None and again.reason == earlier_stop.reason else None
        is_open = stop is None or stop.resumable or self._is_left_to_rollback(stop, step)
        return NOTHING if is_open else Verdict(False, stop)

    def or_refusal(self, step: int, ask: Callable[[], Verdict]) -> Verdict:
        """The answer of `ask`. If that refuses to go on, the step is saved first, so that its training is not lost."""
        try:
            return ask()
        except (StepError, MissingMetricError) as refusal:
            may_save = bool(self._registry.items) and self._checkpoints.can_save(step)
            with suppress(MissingMetricError):
                may_save = may_save and divergence_at(self._policies, step) is None
            self._verdicts.announce_standing()
            return Verdict(save=may_save, refusal=refusal)

    def _is_left_to_rollback(self, stop: Stop, step: int) -> bool:
        """Whether the next end of a step sees to the trouble that `stop` names."""
        return stop.onset is not None and self.rollback_at(step) is not None

    def _prepare_to_save(self, step: int, *, force: bool = False) -> bool:
        """Whether `step` can still be saved. Only rank 0 can say."""
        checkpoints = self._checkpoints
        if not (self._registry.ranks.is_main and checkpoints.can_save(step) and checkpoints.has_items(force=force)):
            return False
        self._late_scores.catch_up(now=True)  # The save prunes, and a score that has come may make one the best.
        return True


def _reads_several_values(stopper: object) -> bool:
    return any(listener.selection.reduce for listener in listeners_of([stopper]))
