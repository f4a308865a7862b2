"""A loop of the user's own: working out from the script's calls where its steps end, and refusing what cannot be.

`run.end_step` says so outright. In a script that does not call it, `run.checkpoint` and `run.should_stop` end the step
that they name. What is done next depends only on the calls, which all ranks make alike.
"""

from collections.abc import Collection, Hashable
from contextlib import ExitStack
from functools import partial

from ..common.errors import StepError
from ..common.interrupts import uninterrupted
from ..policies.base import Stop
from ..trackers.base import ResultTracker
from ..trackers.events import MetricsLogged
from .checkpoints.store import Checkpoint
from .loop import Loop, Phase

_HOW_TO_LOOP = "end each step with `if run.end_step(step): break`, or count with run.steps"


class OwnLoop:
    """Passes the calls of a script on to `loop`, and begins that when the script ends a step outside any other loop."""

    def __init__(self, tracker: ResultTracker, loop: Loop) -> None:
        self.was_asked_to_stop = False
        self._tracker = tracker
        self._loop = loop
        self._calls_end_step = False
        self._is_stop_from_mid_step = False
        """Whether `run.should_stop` has found the stop in the step under way. To end that step is not to ignore it."""
        self._asks_after_its_steps = False
        """Whether the script has been seen to call `run.should_stop` after a step, and not ahead of it."""
        self._steps_ended = 0
        self._stride = 1
        self._entered_step = 0
        """The latest step that has got values or a checkpoint. It need not have ended."""
        self._void_steps: set[int] | None = None
        """Those that this job has named, if an earlier one has stopped the run."""
        self._has_gone_back = False
        self._log_at_last_end: MetricsLogged | None = None
        self._interrupts_at_last_end = 0
        self._keys_logged_since_restore: set[Hashable] = set()

    def end_step(self, step: int) -> Stop | None:
        loop = self._loop
        if loop.driver is not None:
            raise StepError("the framework's callback ends each step, so leave run.end_step out")
        if loop.is_under_run_steps:
            self._require_step_under_way(step, "run.end_step", may_be_earlier=False)
            return loop.end_step(step, announce=False)
        self._calls_end_step = self.was_asked_to_stop = True
        if self._had_stopped(step):
            return loop.stop
        if step == 0 < loop.step and not self._steps_ended:  # A resumed job repeats its baseline.
            return loop.should_stop(loop.step)
        if self._is_new(step, retrains_last=True) or (step == loop.step and loop.is_own):
            self._end(step, is_stop_ignored=step > loop.step)
            return self._tell_stop()
        if step < loop.step and step != loop.restored_step:
            raise self._went_back(step)
        if loop.phase is Phase.RESUMED:  # The script ends its steps before their updates, as after an evaluation.
            loop.registry.reach_checkpoint(trains_on=True)
        loop.values.forget()
        return loop.should_stop(loop.step)

    def checkpoint(self, step: int, *, force: bool) -> Checkpoint | None:
        loop = self._loop
        if loop.phase is Phase.RUNNING and not loop.is_own:
            if loop.driver is None:
                self._require_step_under_way(step, "run.checkpoint", may_be_earlier=True)
            return loop.checkpoint(step, force=force)
        is_new = self._is_new(step)
        if is_new and self._had_stopped(step):
            return None
        if not is_new and step < loop.step and loop.checkpoints.of_step(step) is None:
            if force:
                raise self._went_back(step)
            self._refuse_if_trained_again(step)
            return None
        if self._calls_end_step and is_new:  # The step goes on.
            if not force:
                return None
            assign = self._enter(step, is_over=False)
            return loop.checkpoint(step, force=force, assign=assign)
        is_told = loop.stop is not None and self.was_asked_to_stop and loop.phase is not Phase.NEW
        if (is_new and not is_told) or (step == loop.step and loop.is_own):
            # A stop is final, so it is left to the script when to ask. But one that never does would never stop.
            never_asks = not self.was_asked_to_stop
            is_first = self._steps_ended + is_new <= 1
            asks_stoppers = never_asks and not is_first
            self._end(step, force=force, asks_stoppers=asks_stoppers, is_stop_ignored=never_asks and is_new)
            return loop.checkpoints.of_step(step)
        if not (self._calls_end_step and self._is_new(step, retrains_last=True)):
            loop.means.close(step)
        return loop.checkpoint(step, force=force)

    def should_stop(self, step: int | None) -> Stop | None:
        loop = self._loop
        self.was_asked_to_stop = True
        if loop.phase is Phase.RUNNING and not loop.is_own:
            return loop.should_stop(step)
        if self._had_stopped(step):
            return loop.stop
        if self._calls_end_step:
            return self._ask_in_mid_step(step)
        if step is not None:
            is_latest = step == loop.step and loop.is_own
            if is_latest or (loop.stop is None and self._is_new(step) and self._has_been_trained()):
                self._end(step)
                return self._tell_stop()
            if step < loop.step:
                self._refuse_if_trained_again(step)
        loop.means.close(step)
        if self._ask_in_mid_step(step) and loop.is_own:
            self._end(self._step_of_stop())  # To save it.
        return self._tell_stop()

    def before_restore(self) -> None:
        """Keep what the weights that are about to go have earned, and end a loop of the user's own."""
        loop = self._loop
        is_training = loop.is_under_run_steps or (loop.is_own and loop.stop is None)
        if is_training and loop.ranks.size == 1:  # Of several, only one may be restoring.
            step = loop.step if loop.is_under_run_steps else self._step_under_way(is_last=False)
            if loop.is_own or any(view.selection.key in loop.means.open_keys for view in loop.policies.deciding_views):
                loop.means.close(step)
            if loop.values.fresh_step is not None or not loop.is_own or self._entered_step > loop.step:
                loop.checkpoints.holds_pruning = True  # Or the save could cost the checkpoint that is to be loaded.
                loop.save_if_best(step, assign=self._enter(step, is_over=False) if loop.is_own else None)
                if loop.is_own and loop.stop_if_diverged(step):
                    self._is_stop_from_mid_step = True
        if loop.is_own:
            if loop.ranks.size == 1:
                loop.await_scores()
            loop.end(is_cut_short=loop.stop is None, keeps_values=True)

    def hand_over(self) -> None:
        """Have `run.steps` count on after all that the user's loop has done, also in a step that it has not ended."""
        if self._loop.is_own:
            self.before_restore()
        self._loop.step = max(self._loop.step, self._entered_step)
        self._entered_step = 0

    def after_restore(self, step: int | None) -> None:
        """`step` is that of the checkpoint, if it is the run's own."""
        self._loop.note_restore(step)
        self._keys_logged_since_restore.clear()

    def omitted_step(self, keys: Collection[Hashable], last: int) -> int:
        """The step of a log call that names none, outside `run.steps`. `last` is the last step of its `keys`."""
        loop = self._loop
        # What is logged right after a restore is about those weights, unless the key counts something else, as batches.
        if loop.restored_step is not None and last <= loop.step and self._keys_logged_since_restore.isdisjoint(keys):
            self._keys_logged_since_restore.update(keys)
            return loop.restored_step
        is_closing = loop.phase is Phase.ENDED and not self._steps_ended
        return max(last + 1, loop.step if is_closing else loop.decided_step + 1, self._entered_step)

    def finish(self) -> None:
        """Save the last step, now that the script is over in good order. All ranks call it."""
        loop = self._loop
        if self._steps_ended:
            steps = loop.ranks.exchange("ending the run", self._last_step)
            if None not in steps:
                step = max(step or 0 for step in steps)
                with ExitStack() as left_out:
                    left_out.enter_context(loop.means.set_aside())
                    if self._calls_end_step:
                        loop.values.drop_closing_scores(loop.step)
                        left_out.enter_context(loop.means.holding_on(loop.step))
                    loop.end_step(step, final=True, assign=self._enter(step, is_strict=False))
                    loop.await_scores()
        elif loop.ranks.size == 1 and loop.phase in (Phase.NEW, Phase.RESUMED):
            # An earlier release announced no loop of the user's own, so a job that resumes such a run is still new.
            has_only_tested = loop.registry.resumed_step and loop.latest_logged_step <= loop.step + 1
            if loop.phase is Phase.RESUMED or has_only_tested:
                loop.recall_stop()  # Its loop has had no step left.
            else:
                self._save_uncounted_training()

    def _is_new(self, step: int, *, retrains_last: bool = False) -> bool:
        """Whether `step` has yet to end. After a restore that may be one which has ended before."""
        loop = self._loop
        may_train = loop.stop is None or self._is_stop_from_mid_step
        if loop.restored_step is not None and loop.restored_step < step and may_train:
            return step != loop.decided_step or retrains_last
        is_untrained = loop.phase is Phase.NEW and not loop.registry.is_own
        return step > loop.step or is_untrained

    def _has_been_trained(self) -> bool:
        """Whether `run.should_stop` comes after the new step that it names. Some loops ask ahead of each."""
        if not self._asks_after_its_steps:
            self._asks_after_its_steps = any(self._loop.ranks.exchange("asking whether to stop", self._has_news))
        return self._asks_after_its_steps

    def _has_news(self) -> bool:
        """Whether anything has been logged for a step that has not ended."""
        loop = self._loop
        latest = loop.values.latest_log
        if loop.means.open_keys or loop.values.fresh_step == 0 == loop.step:
            return True
        after = loop.step if loop.restored_step is None else loop.restored_step
        return latest is not None and latest is not self._log_at_last_end and latest.step > after

    def _enter(self, step: int, *, is_over: bool = True, is_strict: bool = True) -> partial[None]:
        """Make `step` the loop's. Returns what has the values so far count at it, once the means are logged."""
        loop = self._loop
        # An earlier release announced no loop of the user's own, so a job that resumes such a run is still new.
        is_resuming = loop.phase is Phase.NEW and loop.registry.is_own
        have_counted = loop.phase.counts_values and loop.restored_step is None and not is_resuming
        closed_steps = {0} if have_counted else {0, loop.restored_step or 0, loop.step}
        if step <= loop.step and loop.restored_step is not None and loop.restored_step < step:
            loop.step_back(step)
        if self._steps_ended < 2:  # The first may be a baseline.
            loop.registry.end_loading(has_trained=step > 0)
        if not loop.is_own:
            loop.begin(step, None, is_own=True)
        if is_over and step != loop.step:
            self._stride = max(step - loop.step, 1) if self._steps_ended else 1
        if is_over and (step != loop.step or not self._steps_ended):
            self._steps_ended += 1
            loop.name_step(step)
        self._entered_step = step
        self._has_gone_back = False
        return partial(
            loop.values.assign,
            step,
            have_counted=have_counted,
            closed_steps=closed_steps,
            may_be_given=not self._calls_end_step,
            is_strict=is_strict,
        )

    def _end(
        self, step: int, *, force: bool = False, asks_stoppers: bool = True, is_stop_ignored: bool = False
    ) -> None:
        loop = self._loop
        loop.raise_postponed()
        ignored = loop.stop if is_stop_ignored and not self._is_stop_from_mid_step else None
        is_further = step != self._entered_step
        assign = self._enter(step)
        if is_further:  # The step before it can get no more values.
            loop.checkpoints.release_pruning()
        may_go_on = not self._calls_end_step
        loop.end_step(step, assign=assign, force=force, asks_stoppers=asks_stoppers, may_go_on=may_go_on)
        self._log_at_last_end = loop.values.latest_log
        self._interrupts_at_last_end = uninterrupted.keyboard_interrupts
        self._is_stop_from_mid_step = False
        if ignored is not None:
            stop = f"the run has stopped at step {ignored.step} ({ignored.reason})"
            advice = "leave every loop when run.end_step returns a stop. To train on, start another run"
            raise StepError(f"{stop}, but the loop has gone on to step {step}; {advice}")

    def _had_stopped(self, step: int | None) -> bool:
        """Whether an earlier job has stopped the run. A loop cannot know that before its first step, which is void."""
        loop = self._loop
        is_resuming = loop.phase is Phase.RESUMED or (loop.phase is Phase.NEW and loop.verdicts.inherited_stop)
        if is_resuming and loop.stop is None and loop.recall_stop():
            self._void_steps = set()
            loop.end(is_cut_short=loop.phase is Phase.NEW)
        if self._void_steps is None:
            return False
        if step is not None and step > loop.step:
            self._void_steps.add(step)
        return len(self._void_steps) <= 1

    def _ask_in_mid_step(self, step: int | None) -> Stop | None:
        loop = self._loop
        had_stop = loop.stop is not None
        if loop.phase is Phase.NEW:
            loop.values.take_back_unsaved_baseline()
        if loop.should_stop(step, leaves_values_to_end=self._calls_end_step) and not had_stop:
            self._is_stop_from_mid_step = True
        return loop.stop

    def _tell_stop(self) -> Stop | None:
        """The run's stop. It ends the loop, so that a test score decides nothing, unless the step awaits its score."""
        loop = self._loop
        if loop.stop is not None and loop.is_own and (self._calls_end_step or loop.is_scored(loop.step)):
            loop.await_scores()
            loop.means.may_go_on = False
            loop.end()
        return loop.stop

    def _step_under_way(self, *, is_last: bool) -> int:
        """The step after the last that has ended, as far as one can tell.

        Unless it `is_last`, a guess must not be too high: the steps that follow would replace it.
        """
        loop = self._loop
        if self._entered_step > loop.step:  # A save has named it.
            return self._entered_step
        logged_at = loop.values.fresh_step
        guess = loop.step + self._stride
        if logged_at is not None and loop.step <= logged_at <= guess:
            return logged_at
        return guess if is_last else loop.step + 1

    def _step_of_stop(self) -> int:
        """The step that ends, now that a question without a step has found the run's stop."""
        loop = self._loop
        logged_at = loop.values.fresh_step or 0
        if logged_at <= loop.step:
            return loop.step
        is_named = loop.stop is not None and loop.stop.step == logged_at and not loop.stop.resumable
        return logged_at if is_named else self._step_under_way(is_last=False)

    def _last_step(self) -> int | None:
        """The step whose weights the model has, or None if a restore or the loop's end has seen to it."""
        loop = self._loop
        was_refused = loop.decided_step < loop.step or self._has_gone_back
        if not loop.is_own or was_refused:
            return None
        if uninterrupted.keyboard_interrupts != self._interrupts_at_last_end:
            # The script has caught Ctrl-C in mid-step. The next job would take that step for a whole one.
            return None if loop.checkpoints.is_resumable else self._step_under_way(is_last=True)
        # A script that leaves its loop with `break` has evaluated a step that it has not ended.
        is_further = max(loop.values.fresh_step or 0, self._entered_step) > loop.step
        is_evaluated = is_further or loop.means.goes_past(loop.step)
        return self._step_under_way(is_last=True) if is_evaluated and loop.stop is None else loop.step

    def _save_uncounted_training(self) -> None:
        """A script that registers a model and logs step after step means to have it saved. A few values are no loop."""
        loop = self._loop
        step = loop.values.fresh_step or loop.latest_logged_step
        if step >= 3 and loop.registry.items and loop.checkpoints.is_enabled and loop.restored_step is None:
            best = loop.best
            loop.checkpoint(step, force=True)
            if best is not None and best.step != step:
                problem = f"no step was ended, so the best, step {best.step}, was never saved, and only the last is"
                raise StepError(f"{problem}; {_HOW_TO_LOOP}")

    def _refuse_if_trained_again(self, step: int) -> None:
        """Raise if the script has logged for `step` anew. Or else it merely asks about the past."""
        latest = self._loop.values.latest_log
        is_logged = latest is not None and latest is not self._log_at_last_end and latest.step == step
        if is_logged and step and self._loop.restored_step is None and self._loop.checkpoints.of_step(step) is None:
            raise self._went_back(step)

    def _went_back(self, step: int) -> StepError:
        """The refusal of `step`. What was logged for it is taken back."""
        self._has_gone_back = True
        if self._loop.phase.counts_values:
            self._loop.values.withdraw(step)
        return StepError(
            f"the loop is at step {step}, but the run has reached step {self._loop.step}. Count on from there (a job "
            "begins after run.resumed_step), or start another run. To train steps again, call run.restore() and go on "
            "after the step of that checkpoint"
        )

    def _require_step_under_way(self, step: int, call: str, *, may_be_earlier: bool) -> None:
        if step > self._loop.step or (step < self._loop.step and not may_be_earlier):
            raise StepError(f"{call} got step {step}, but run.steps is at step {self._loop.step}; pass that one")
