"""Having a step decided, so that all ranks get one answer, and carrying that out."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from ..listeners.series import Point
from ..policies.abilities import CatchesSignals
from ..policies.base import Stop, Stopper, highest_priority_stop
from ..policies.decide import Decision, Jumps, decide, find_stop, has_baseline, is_save_due
from ..policies.policy_set import PolicySet
from .checkpoints.manager import CheckpointManager
from .checkpoints.store import Checkpoint
from .evaluator.scores import LateScores
from .means import Means, Share
from .mirroring import JobMirror
from .ranks import Ranks
from .standing import Standing
from .stopping import StopFile, Stopping

_NOTHING = Decision(False, None)


class Decisions:
    """Asks `decide` about a run's steps, and has the checkpoints saved and the stop announced.

    With several ranks, all of them make each call. Rank 0's policies answer, but a signal or a request on any rank
    stops all. Each question takes one exchange, and at a step at which no policy is due the ranks do not talk.
    """

    def __init__(
        self,
        policies: PolicySet,
        run_dir: Path,
        ranks: Ranks,
        checkpoints: CheckpointManager,
        mirror: JobMirror,
        means: Means,
        stopping: Stopping,
        standing: Standing,
        late_scores: LateScores,
        steps_done: int,
    ) -> None:
        self._ranks = ranks
        self._is_alone = ranks.size == 1
        self._checkpoints = checkpoints
        self._mirror = mirror
        self._means = means
        self._stopping = stopping
        self._standing = standing
        self._late_scores = late_scores
        self._is_quiet = policies.is_quiet
        self._best_of_main: Point | None = None
        self._jumps = Jumps(steps_done)
        if ranks.is_main:
            self._policies = replace(policies, stoppers=[*mirror.stoppers, *policies.stoppers, StopFile(run_dir)])
        else:  # It stores nothing, and of all reasons to stop it can only know of a signal.
            self._policies = PolicySet(stoppers=cast("list[Stopper]", policies.stoppers_that(CatchesSignals)))
        self._once_scheduled = self._policies.without_schedule()

    @property
    def best(self) -> Point | None:
        """The monitored metric's best. Ranks other than 0 know it as of the latest question."""
        monitor = self._policies.monitor_view
        return self._best_of_main if monitor is None else monitor.best

    def decide(self, step: int, *, final: bool) -> Stop | None:
        """Save `step` if that is due or if it is the last, and return the run's stop. It may be repeated."""
        if self._is_alone:
            # A scheduled save comes first. So the stoppers see the time that it took, and one that raises cannot cost
            # the best checkpoint. Several ranks would need a second exchange for that.
            self.checkpoint(step, force=False)
            if self._plan(self._once_scheduled, step, final=final):
                self._checkpoints.carry_out(step, save=True)
        else:
            self._checkpoints.carry_out(step, save=self.plan(step, final=final))
        if final or self._stopping.stop is not None:
            self._settle(step)
        return self._stopping.stop

    def plan(self, step: int, *, final: bool) -> bool:
        """Announce the stop if there is one, and say whether `step` has to be saved, which is left to the caller."""
        self._close_means(step)
        can_skip_talking = not (self._is_alone or final or self._stopping.stop)
        if can_skip_talking and self._is_quiet(step, self._jumps.skipped_before(step)):
            self._standing.announce()
            return False
        return self._plan(self._policies, step, final=final)

    def should_stop(self, step: int | None) -> Stop | None:
        """The run's stop, which is looked for now if it has none. Nothing is saved."""
        if self._means.are_waiting and self._means.end_with_any_question:
            self._means.close(step)
        if self._is_alone:  # Some loops ask after each batch, so this does without the exchange.
            if self._stopping.accept(self._find_stop(step)) is None:
                return None
        elif self._stopping.stop is None:
            self._agree("asking whether to stop", partial(self._stop_only, step))
        if self._stopping.stop is not None:
            self._checkpoints.finish_saving()
        return self._stopping.stop

    def checkpoint(self, step: int, *, force: bool) -> Checkpoint | None:
        """The checkpoint of `step`, which is saved now if a schedule or `force` says so. No stopper is asked."""

        def ask() -> Decision:
            self._catch_up()
            self._check_values(step)
            return Decision((force or is_save_due(self._policies, step, skipped)) and self._prepare_to_save(step), None)

        self._close_means(step)
        skipped = self._jumps.skipped_before(step)
        checkpoint = self._checkpoints.carry_out(step, save=self._agree(f"asking to save step {step}", ask).save)
        if self._stopping.stop is not None:
            self._settle(step)
        return checkpoint

    def has_baseline(self) -> bool:
        """Whether rank 0 has an evaluation from before training."""
        self._close_means(0)
        return self._agree("looking for a baseline", lambda: Decision(has_baseline(self._policies), None)).save

    def await_scores(self) -> None:
        """Wait until the evaluator, if one is followed, has scored the last checkpoint."""

        def wait() -> Decision:
            self._late_scores.await_last_score()
            return _NOTHING

        if self._late_scores.is_used:
            self._agree("waiting for the last score", wait)

    def _plan(self, policies: PolicySet, step: int, *, final: bool) -> bool:
        def ask() -> Decision:
            self._catch_up()
            self._standing.announce()
            self._check_values(step)
            save, stop = decide(
                policies, step, final=final, known_stop=self._stopping.known_stop(step), skipped=skipped
            )
            return Decision(save and self._prepare_to_save(step), stop)

        skipped = self._jumps.skipped_before(step)
        decision = self._agree(f"deciding on step {step}", ask)
        if decision.stop is None and self._stopping.stop is not None:
            decision = self._agree(f"stopping at step {step}", ask)  # Another rank's stop makes this the last step.
        return decision.save

    def _close_means(self, step: int) -> None:
        if self._means.are_waiting:
            self._means.close(step)

    def _settle(self, step: int) -> None:
        """Wait until `step` is safe: after a stop, the script may be about to requeue its job, or to be killed."""
        self._checkpoints.settle()
        if self._stopping.is_pausing and not self._checkpoints.can_save(step):  # Its own save must not have to wait.
            self._mirror.wait(None)

    def _catch_up(self) -> None:
        """Take in what has happened beside the loop: an evaluator's scores, and the end of a background save."""
        self._late_scores.catch_up()
        self._checkpoints.catch_up()
        if self._is_alone and self._checkpoints.has_failed:
            self._checkpoints.finish_saving()

    def _find_stop(self, step: int | None) -> Stop | None:
        self._catch_up()
        self._standing.announce()
        latest_step = self._standing.latest_step if step is None else step
        return self._stopping.known_stop(latest_step) or find_stop(self._policies, step, latest_step)

    def _stop_only(self, step: int | None) -> Decision:
        return Decision(False, self._find_stop(step))

    def _prepare_to_save(self, step: int) -> bool:
        """Whether `step` can still be saved."""
        if not self._checkpoints.can_save(step):
            return False
        self._late_scores.catch_up(now=True)  # The save prunes, and a score that has come may make one the best.
        return True

    def _check_values(self, step: int) -> None:
        """Warn if the values that rank checkpoints keep coming at other steps than the saves, or several at one."""
        monitor, rules = self._policies.monitor_view, self._policies.checkpoints
        if monitor is not None and rules is not None and not rules.pending and monitor.values_heard:
            monitor.expect_value(step)
        for view in self._policies.ranking_views:
            view.expect_single_value(step)

    def _agree(self, topic: str, ask: Callable[[], Decision]) -> Decision:
        """Rank 0's decision. On the way, all ranks accept the same one of their stops, and learn rank 0's best."""
        if self._is_alone:
            decision = ask()
            self._stopping.accept(decision.stop)
            return decision

        def answer() -> tuple[bool, Stop | None, tuple[int, float] | None, int | None, bool]:
            # Plain tuples keep the message short enough for a single round.
            (save, stop), best = ask(), self.best
            return (
                save,
                stop,
                best and (best.step, best.value),
                self._checkpoints.best_step,
                self._checkpoints.has_failed,
            )

        # A rank with means to log sends those in place of its answer. So a run without any pays nothing for them.
        answers: list[Any] = self._ranks.exchange(topic, lambda: self._means.take() or answer())
        if shares := [cast("Share", each) for each in answers if type(each) is list]:
            self._means.log(shares)
            answers = self._ranks.exchange(topic, answer)
        if any(has_failed for *_, has_failed in answers):
            self._checkpoints.finish_saving()  # A save fails on all ranks, so each raises here.
        save, stop, best, best_checkpoint_step, _ = answers[0]
        self._best_of_main = best and Point(*best)
        self._checkpoints.note_agreed_best(best_checkpoint_step)
        self._stopping.accept(highest_priority_stop(stop for _, stop, *_ in answers))
        return Decision(save, stop)
