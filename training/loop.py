"""The course of a training loop, whether `run.steps`, a framework or the user's own code drives it.

`Loop.end_step` is the heart of a run. With several ranks all of them make each call here; a run of one process is a run
of one rank. `deciding.py` has the questions that it puts to the policies.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property, partial
from typing import cast

from ..common.errors import StepError
from ..common.interrupts import uninterrupted
from ..listeners.series import Point
from ..policies.base import (
    Policy,
    Stop,
    call,
    with_named_members,
)
from ..policies.decide import (
    Jumps,
    PolicySet,
    divergence_at,
    has_baseline,
    inherited_stop,
)
from ..policies.recovery import Rollback
from ..trackers.base import ResultTracker
from ..trackers.events import (
    REWOUND,
    LoopEnded,
    LoopStarted,
    RunStopped,
    StepEnded,
    SteppedBack,
    ValuesRecounted,
)
from ..trackers.journal.folder import RunFolder
from ..trackers.journal.state import RunState
from .checkpoints.manager import CheckpointManager
from .checkpoints.store import Checkpoint
from .deciding import Decider
from .evaluator.scores import LateScores
from .experiment import Experiment
from .means import Means
from .rollbacks import Rollbacks, end_scaling
from .step_values import StepValues
from .timekeeping import Timekeeper
from .verdicts import NOTHING, Verdict, Verdicts


class Phase(Enum):
    """Where a job is in its training. Only :class:`Loop` changes it."""

    NEW = auto()
    """No loop has begun. One of the user's own begins only when it ends its first step."""
    RESUMED = auto()
    """An earlier job ran a loop, and this job has not got back to it yet."""
    RUNNING = auto()
    ENDED = auto()
    """The loop is over, though another may begin."""

    @cached_property
    def counts_values(self) -> bool:
        """Whether a value that is logged now can change the best, or the patience."""
        return self in (Phase.NEW, Phase.RUNNING)


Assign = Callable[[], None]
"""Has the values that were logged for a step of the user's own loop count at it. It may raise `StepError`."""


class Loop:
    """Knows the `phase`, the `step` and the `stop` of a run, ends each step, and announces all that on `tracker`.

    `stoppers` are asked before the config's.
    """

    def __init__(
        self,
        tracker: ResultTracker,
        folder: RunFolder,
        policies: PolicySet,
        checkpoints: CheckpointManager,
        timekeeper: Timekeeper,
        experiment: Experiment,
        stoppers: Sequence[Callable[[int], Stop | None]] = (),
    ) -> None:
        self.policies = policies
        self.experiment = experiment
        self.checkpoints = checkpoints
        self.timekeeper = timekeeper
        self.registry = checkpoints.registry
        self.registry.settings.find_changed_params = lambda: experiment.changed_params
        self.ranks = ranks = checkpoints.registry.ranks
        self.values = values = StepValues(tracker, policies, checkpoints.has, self.registry.items)
        deciding_keys = [view.selection.key for view in policies.deciding_views]
        self.means = Means(tracker, ranks, values, deciding_keys)
        self.late_scores = LateScores(tracker, checkpoints, policies, values, lambda: self.phase.counts_values)
        self.verdicts = Verdicts(tracker, folder.path, policies, stoppers, checkpoints, self.means)
        self.rollbacks = policies.recovery and Rollbacks(tracker, policies.recovery, checkpoints)

        self.phase = Phase.NEW
        self.step = self.registry.resumed_step
        """The latest step that has begun, or else the one from which this job resumes."""
        self.last_step: int | None = None
        """That of the latest `run.steps`."""
        self.is_reached = False
        """Whether the script has got to a loop that the run or a framework counts."""
        self.has_asked_where_to_begin = False
        """Whether the run's own script has, for a loop of its own. With no step left, that makes no other call."""
        self.was_left_running: bool = False
        """Whether the earlier job was killed inside its loop."""
        self.had_no_steps_left = False
        """Whether the script's latest loop has found its last step done by an earlier job."""
        self.driver: object | None = None
        """The framework's driver that has begun the running loop. None in any other, and between loops."""
        self.is_own = False
        """Whether a loop is running, and is the user's own."""
        self.restored_step: int | None = None
        """That of the run's own checkpoint which was restored since the last loop."""
        self.unended_step: int | None = None
        """The step of `run.steps` that was cut short, for as long as the model may have its weights."""
        self.unsaved_best: Point | None = None
        """The best that a step had reached when it was cut short. Only the model has those weights."""
        self.postponed: BaseException | None = None
        """An error that could not be raised at once. The next call raises it."""
        self.after_step: Callable[[int], object] | None = None
        """Gets each step that is done, after its decisions."""

        self._tracker = tracker
        self._folder = folder
        self._resumes_own_loop = False
        self._earlier_stop: RunStopped | None = None
        self._deciding = self.verdicts.policies
        self._decider = Decider(self.verdicts, checkpoints, self.late_scores, deciding_keys)
        self._open_step: int | None = None
        self.decided_step = self.step
        """The latest step that has ended, with any save that was due."""
        self._taken_back: ValuesRecounted | None = None

    @property
    def stop(self) -> Stop | None:
        return self.verdicts.stop

    @property
    def best(self) -> Point | None:
        return self.verdicts.best

    @property
    def latest_logged_step(self) -> int:
        """The step of the latest log call, or 0."""
        latest = self.values.latest_log
        return 0 if latest is None else latest.counted_step

    @property
    def is_pausing(self) -> bool:
        """Whether the run has stopped so as to go on in another job."""
        return self.stop is not None and self.stop.resumable

    @property
    def step_was_chosen(self) -> bool:
        """Whether the job is on its way to the step that a rewind or a fork has named, so that no later one will do."""
        was_rewound = self._earlier_stop is not None and self._earlier_stop.reason == REWOUND
        return self.phase is Phase.RESUMED and (was_rewound or self.registry.source_params is not None)

    @property
    def is_under_run_steps(self) -> bool:
        return self.phase is Phase.RUNNING and self.driver is None and not self.is_own

    # The end of a step

    def end_step(
        self,
        step: int,
        *,
        final: bool = False,
        announce: bool = True,
        assign: Assign | None = None,
        force: bool = False,
        asks_stoppers: bool = True,
        may_go_on: bool = False,
    ) -> Stop | None:
        """Decide on `step`, whose weights and values are final, and carry that out. Returns the run's stop.

        `final` says that the loop has no further step. A framework that may yet log more for the step does not
        `announce` its end, and may then repeat this. The other arguments are for a loop of the user's own. One that
        `may_go_on` with the step has not said for sure that it is over.
        """
        was_trained_on = self.values.was_trained_on() and self.driver is None

        # A scheduled save comes before the stoppers are asked. So they see the time that it took, and one that raises
        # cannot cost the best checkpoint.
        def ask_schedules_then_stoppers() -> Verdict:
            self._gather(step, assign)
            self.values.require_one_each(step, was_trained_on=was_trained_on)
            self.checkpoints.holds_pruning = may_go_on and self._may_change(step)
            if rollback := self._decider.rollback_at(step):
                return Verdict(rollback=rollback)
            if self._decider.saves_now(step, force=force):
                return Verdict(save=True, is_scheduled=True)
            return ask_stoppers()

        def ask_stoppers() -> Verdict:
            if asks_stoppers or self.stop is not None:
                return self._decider.decide(step, final=final, by_schedule=False)
            self.verdicts.announce_standing()
            return NOTHING

        # Gather. The means of all ranks are logged on the way to the first decision.
        self.means.close(step)

        # Decide, and agree.
        decision = self._agree_on_step(step, ask_schedules_then_stoppers, final=final)
        self.means.may_go_on = may_go_on
        self.checkpoints.holds_pruning = may_go_on and self._may_change(step)

        # Save.
        may_wait = decision.is_scheduled and not (final or force or self._decider.jumps.skipped_before(step))
        if not (may_wait and self.checkpoints.hold(step)):
            self._carry_out(step, decision)
        self.decided_step = step
        if decision.is_scheduled:
            self._catch_up()
            ask = partial(self._decider.or_refusal, step, ask_stoppers)
            self._carry_out(step, self.verdicts.agree(f"going on after step {step}", ask, is_after_save=True))
        if final or self.stop is not None:
            self._settle(step)
        self.checkpoints.write_held(may_wait=self.stop is None)

        # Announce.
        if announce:
            self.leave()
        return self.stop

    def plan(self, step: int, *, final: bool) -> bool:
        """Like :meth:`end_step` up to the save, which is left to the caller. Returns whether `step` has to be saved."""

        def ask() -> Verdict:
            self._gather(step, None)
            self.values.require_one_each(step, was_trained_on=False)
            if rollback := self._decider.rollback_at(step):
                return Verdict(rollback=rollback)
            decision = self._decider.decide(step, final=final, by_schedule=True)
            return decision._replace(save=self._decider.must_save(step) or decision.save)

        self.means.close(step)
        decision = self._agree_on_step(step, ask, final=final)
        self.decided_step = step
        if decision.refusal is not None:
            self.checkpoints.holds_pruning = True
            self.postponed = decision.refusal  # Until the caller has saved.
            if not decision.save:
                self.raise_postponed()
        return decision.save

    def checkpoint(self, step: int, *, force: bool, assign: Assign | None = None) -> Checkpoint | None:
        """Save `step` if a schedule or `force` says so, without ending it. Returns its checkpoint.

        A script may do so in the middle of a step. Then the step's end saves it again if it has changed.
        """
        is_in_mid_step = self.phase is Phase.RUNNING and self.driver is None and step > self.decided_step

        def ask() -> Verdict:
            if self._taken_back is not None and self._taken_back.step == step and force:
                self._tracker.emit(replace(self._taken_back, time=time.time()))
                self._taken_back = self.unsaved_best = None
            if step >= self.step:
                self._gather(step, assign)
            return Verdict(self._decider.saves_now(step, force=force))

        self.checkpoints.write_held()
        refusal, self.postponed = self.postponed, None  # That of `plan` waits for this save.
        self.raise_postponed()
        decision = self.verdicts.agree(f"asking to save step {step}", partial(self._decider.or_refusal, step, ask))
        if is_in_mid_step:  # The step may yet get another score, or turn out to have diverged.
            self.checkpoints.holds_pruning = True
        self._carry_out(step, decision, is_in_mid_step=is_in_mid_step)
        self.values.was_trained_on()  # Whatever follows, the weights that were scored have had their chance.
        self.verdicts.announce_standing()
        if self.stop is not None:
            self._settle(step)
        if refusal is not None:
            raise refusal
        return self.checkpoints.of_step(step)

    def save_if_best(self, step: int, assign: Assign | None) -> None:
        """Save `step`, which is under way, if its value so far makes it one of the best. For one rank only."""

        def ask() -> Verdict:
            self._gather(step, assign)
            self.values.require_one_each(step, was_trained_on=False)
            return NOTHING

        verdict = self._decider.or_refusal(step, ask)
        if verdict.refusal is not None:
            self._carry_out(step, verdict)
        rules = self._deciding.checkpoints
        is_best = self.best is not None and self.best.step == step
        if rules is not None and (is_best or rules.is_due_by_value(step)):
            self.save_if_sound(step)

    def stop_if_diverged(self, step: int) -> Stop | None:
        """Before a restore in mid-step, after which the stop would be blamed on sound weights. For one rank only."""
        return self.should_stop(step) if divergence_at(self._deciding, step) else None

    def require_best_saved(self) -> None:
        """Before a restore: raise if this rank has logged a best on which the ranks have yet to decide."""
        monitor, best = self.policies.monitor, self.best
        if monitor is None or self.phase is not Phase.RUNNING or not self.checkpoints.is_enabled:
            return
        values = filter(math.isfinite, self.means.held_values(monitor.key))
        if any(best is None or monitor.gain(value, best.value) > 0 for value in values):
            raise StepError(
                f"cannot restore yet: the latest {monitor.key!r} may be the best, and the ranks have not decided on "
                "its step; call run.end_step(step) on all ranks first"
            )

    def save_if_sound(self, step: int) -> None:
        """Save `step` unasked, unless it has diverged or there is nothing to save. For one rank only."""
        if self.registry.items and divergence_at(self._deciding, step) is None:
            self.checkpoint(step, force=True)

    def save(self, step: int, *, is_in_mid_step: bool = False) -> None:
        """Save `step` on all ranks."""
        is_counted = self.is_under_run_steps and self.last_step is not None
        steps_left = cast("int", self.last_step) - step if is_counted else None
        skipped = self._decider.jumps.skipped_before(step)
        self.checkpoints.save(
            step, skipped, steps_left, has_final_weights=self.driver is not None, is_in_mid_step=is_in_mid_step
        )

    def should_stop(self, step: int | None, *, leaves_values_to_end: bool = False) -> Stop | None:
        """The run's stop, which is looked for now if it has none. It ends no step, and saves nothing.

        With `leaves_values_to_end`, no stopper is asked that reads a deciding key, whose values have no step yet.
        """
        self.raise_postponed()
        if self.stop is None:
            ask = partial(self._find_stop, step, leaves_values_to_end=leaves_values_to_end)
            self.verdicts.agree("asking whether to stop", ask)
        if self.stop is not None:
            self.checkpoints.finish_saving()
        return self.stop

    def recall_stop(self) -> Stop | None:
        """The stop that earlier jobs or their values have led to. Ask before any value of this job counts."""
        ask = partial(self._decider.recall_stop, self.step, self._earlier_stop)
        self.verdicts.agree("asking whether the run has stopped", ask)
        return self.stop

    def raise_postponed(self) -> None:
        """Raise what has gone wrong since the script's last call."""
        error, self.postponed = self.postponed, None
        if error is not None:
            raise error
        if self.ranks.size == 1 and self.checkpoints.has_failed:  # Several ranks have to agree on that first.
            self.checkpoints.finish_saving()

    def _gather(self, step: int, assign: Assign | None) -> None:
        if assign is not None:
            assign()
        elif self.phase.counts_values:  # Or else they may be for the first step of a loop of the user's own.
            self.values.gather(step)
        self._catch_up()

    def is_scored(self, step: int) -> bool:
        """Whether `step` has its score. All ranks have heard the same means, but only rank 0 hears an evaluator."""
        has_value = any(view.value_at(step) is not None for view in self.policies.deciding_views)
        return has_value and not self.late_scores.is_used

    def _may_change(self, step: int) -> bool:
        """Whether more values would change those by which `step` ranks."""
        return self.means.has_logged(step) or any(view.selection.reduce for view in self._deciding.deciding_views)

    def _roll_back(self, rollbacks: Rollbacks, choices: Rollback) -> Stop | None:
        """Returns the stop if that has failed."""

        def forget_values(void_from: int) -> None:
            self.values.note_rollback(void_from)
            self.means.forget_latest()

        self.verdicts.announce_standing()
        if failure := rollbacks.carry_out(choices, forget_values):
            self.verdicts.accept(failure)
        return failure

    def _catch_up(self) -> None:
        """Take in what has happened beside the loop: an evaluator's scores, and the end of a background save."""
        self.late_scores.catch_up()
        self.checkpoints.catch_up()

    def _find_stop(self, step: int | None, *, leaves_values_to_end: bool) -> Verdict:
        self._catch_up()
        self.verdicts.announce_standing()
        latest_step = self.latest_logged_step if step is None else step
        is_in_mid_step = self.phase is Phase.RUNNING and (step is None or step > self.decided_step)
        return self._decider.find_stop(
            step, latest_step, is_in_mid_step=is_in_mid_step, leaves_values_to_end=leaves_values_to_end
        )

    def _agree_on_step(self, step: int, ask: Callable[[], Verdict], *, final: bool) -> Verdict:
        """Like `Verdicts.agree`. But at a step at which no policy is due, several ranks do not talk."""
        self.raise_postponed()
        ask = partial(self._decider.or_refusal, step, ask)
        may_skip_talking = self.ranks.size > 1 and not final and self.stop is None and not self.is_own
        if may_skip_talking and self.policies.is_quiet(step, self._decider.jumps.skipped_before(step)):
            self.verdicts.announce_standing()
            decision = NOTHING
        else:
            topic = f"deciding on {'the last ' if final else ''}step {step}"
            decision = self.verdicts.agree(topic, ask)
            if decision.rollback and self.rollbacks:
                failure = self._roll_back(self.rollbacks, decision.rollback)
                decision = Verdict(stop=failure) if failure else self.verdicts.agree(topic, ask)
            if self.stop is not None and decision == NOTHING:
                decision = self.verdicts.agree(
                    f"stopping at step {step}", ask
                )  # Another rank's stop makes this the last step.
        self.values.was_trained_on()  # The means have only just been logged.
        return decision

    def _carry_out(self, step: int, decision: Verdict, *, is_in_mid_step: bool = False) -> None:
        if decision.refusal is not None:
            self.checkpoints.holds_pruning = True
        if decision.save:
            self.save(step, is_in_mid_step=is_in_mid_step)
        else:
            self.checkpoints.rescore(step)
        if decision.refusal is not None:
            self.checkpoints.settle()
            raise decision.refusal

    def _settle(self, step: int) -> None:
        """Wait until `step` is safe: after a stop, the script may be about to requeue its job, or to be killed."""
        self.checkpoints.settle()
        if self.is_pausing and self.checkpoints.has(step):  # Its own save must not have to wait.
            for copy in self._folder.copies:
                copy.wait(None)

    # The loop's course

    def resume(self, earlier: RunState, *, last_loop: LoopStarted | None, void_step: int | None) -> None:
        """Go on with the run as `earlier` jobs have left it.

        If they had a `last_loop` that is not void, what this job logs on its way back there, such as a baseline, is
        old. `void_step` is that of the last value that was announced, if no checkpoint has one.
        """
        self.verdicts.inherited_stop = inherited_stop(self.policies, earlier.divergence)
        self._earlier_stop = earlier.stop
        if void_step is not None:
            self.verdicts.note_void_standing(void_step)
        self.values.forget()
        if last_loop is not None:
            self.phase = Phase.RESUMED
        # An earlier release announced no loop of the user's own.
        self._resumes_own_loop = earlier.has_trained if last_loop is None else last_loop.is_own
        self.was_left_running = earlier.loop is not None

    def tell_where_to_begin(self) -> int:
        """The step after which this job goes on. A loop of the user's own asks, so another experiment is refused."""
        if self._resumes_own_loop and not self.has_asked_where_to_begin and self.experiment.is_same_script:
            self.experiment.compare()
            self.has_asked_where_to_begin = True
        return self.registry.resumed_step

    def share_resume(self) -> None:
        """Tell all ranks what rank 0 has learnt in :meth:`resume`, so that they go on to make the same calls."""
        own: tuple[Phase, bool, Stop | None] = (self.phase, self.was_left_running, self.verdicts.inherited_stop)
        known: tuple[Phase, bool, Stop | None] = self.ranks.from_main("going on with the loop", lambda: own)
        self.phase, self.was_left_running, self.verdicts.inherited_stop = known
        if self.rollbacks:
            self.rollbacks.share_factor()

    def get_ready(self) -> None:
        """Call this before a loop that the run or a framework counts. It refuses another experiment."""
        self.experiment.require_same()
        self.is_reached = True
        if self.is_own:
            self.end(is_cut_short=True, keeps_values=True)
        self.checkpoints.catch_up()
        self.timekeeper.restart_step(self.step)

    def stop_before_training(self) -> Stop | None:
        """The stop, if the run has had it already or its time is spent."""
        self.get_ready()
        if self._tracker.loop_step is None:
            self.means.close(self.step)
        return self.should_stop(self.step)

    def has_baseline(self) -> bool:
        """Whether rank 0 has an evaluation from before training."""
        self.means.close(0)
        return self.verdicts.agree("looking for a baseline", lambda: Verdict(has_baseline(self._deciding), None)).save

    def needs_start_saved(self) -> bool:
        """Whether `recover` has nothing to go back to. A step may be an epoch, and the first may well blow up."""
        if self.step or not self.rollbacks:
            return False
        self.rollbacks.begin()  # A script that is refused must leave no checkpoint, which would not fit the mended one.
        return self.ranks.from_main("looking for a checkpoint", lambda: self.checkpoints.owes_save)

    def begin(
        self,
        first: int,
        last: int | None,
        driver: object | None = None,
        *,
        is_own: bool = False,
        expected: int | None = None,
    ) -> None:
        """Start counting at step `first`. A framework passes its `driver`. Only `run.steps` knows the `last` step."""
        self.ranks.require_all_joined()
        self.registry.require_trainable()
        self.experiment.require_same()
        if self.rollbacks:
            self.rollbacks.begin()
        else:
            end_scaling(self.registry)
        for params in self.registry.settings.begin_training():
            self._tracker.log_params(params)
        with self._tracker.bus.lock, uninterrupted:
            self.phase = Phase.RUNNING
            self.driver = driver
            self.is_own = is_own
            self.last_step = last
            self.restored_step = self.unended_step = self.unsaved_best = self._taken_back = None
            self.decided_step = first - 1
            if not is_own:
                self.values.forget()
            self._tracker.emit(LoopStarted(first, last, is_own, expected))

    def note_restore(self, step: int | None) -> None:
        """Take in that the model has other weights now: those of the run's checkpoint of `step`, or another run's."""
        self.unended_step = self.unsaved_best = self._taken_back = None
        self.values.note_restore()
        self.means.forget_latest()
        if self.phase is not Phase.RUNNING:
            self.restored_step = step
            if self.stop is not None:
                self.end()  # What is evaluated next must change no decision.

    def step_back(self, step: int) -> None:
        """Have `step`, which the user's loop has trained again after a restore, replace all from it on."""
        self.checkpoints.finish_saving()
        with self._tracker.bus.lock, uninterrupted:
            self.checkpoints.replace_from(step)
            self.step = self.restored_step or 0
            self._decider.jumps = Jumps(self.step)
            for policy in with_named_members([*self.policies.stoppers, *self.policies.schedules]):
                call(Policy.forget_from, policy, step)
            self._tracker.emit(SteppedBack(step))
            self.values.take_back_lost_bests()

    def name_step(self, step: int) -> None:
        """Take in that the user's loop has reached the end of `step`."""
        self.step = self._open_step = step

    def enter(self, step: int) -> None:
        """Count what is logged from now on at `step`."""
        if step != self._tracker.loop_step:
            self.leave()
            self._tracker.loop_step = self.step = self._open_step = step

    def leave(self) -> None:
        """Announce that the current step is done, once."""
        step, self._open_step = self._open_step, None
        if step is not None:
            self._tracker.emit(StepEnded(step))
            if self.after_step is not None:
                self.after_step(step)

    def await_scores(self) -> None:
        """Wait until the evaluator has scored the last checkpoint. A job that is being preempted does not wait."""

        def wait() -> Verdict:
            self.late_scores.await_last_score()
            return NOTHING

        is_over = self.phase is Phase.ENDED or self.is_pausing
        if self.late_scores.is_used and self._tracker.is_owned_here and not is_over:
            self.verdicts.agree("waiting for the last score", wait)

    def end(self, *, is_cut_short: bool = False, keeps_values: bool = False) -> None:
        """End the loop. Later values are recorded, but change no decision. Repeating it is harmless.

        The values of a step that `is_cut_short` are taken back, unless it `keeps_values`: their weights are not saved.
        """
        if self.phase is Phase.ENDED or not self._tracker.is_owned_here:
            return
        try:
            self.checkpoints.write_held()
            self.checkpoints.wait()  # First, since an evaluator takes the end of the loop for the end of its saves.
        finally:
            with self._tracker.bus.lock, uninterrupted:
                if is_cut_short and not keeps_values:
                    self._take_back_undecided()
                self.verdicts.announce_standing()
                if self.ranks.size == 1:  # Or else a stop needs all ranks, which may not be here.
                    self.verdicts.accept_request(self.step if self.phase is Phase.RUNNING else self.latest_logged_step)
                self.phase = Phase.ENDED
                self.is_own = False
                self._tracker.loop_step = self._open_step = self.driver = None
                self._tracker.emit(LoopEnded(self.step or None, is_cut_short))
        # Only now, since those of a step that was cut short must not count.
        if not keeps_values:
            if is_cut_short:
                self.means.log_own()
            self.checkpoints.release_pruning()  # Not before a restore, which may be about to load what would go.
            self.means.close(self.step or None)
            self.values.forget()

    def finish(self) -> None:
        """Call this when the script is over in good order. It raises what would otherwise go unnoticed."""
        self.raise_postponed()
        self.checkpoints.release_pruning()
        is_at_fork = self.registry.source_params is not None and self.step == self.registry.resumed_step
        if is_at_fork and self.stop is None and (self.is_reached or self.has_asked_where_to_begin):
            raise StepError(f"this fork has trained nothing: its loop has to go beyond step {self.step}")
        if self.ranks.is_main and self.step and self.stop is None:
            for view in self.policies.deciding_views:
                view.expect_no_look_alike()

    def close(self, *, is_finished: bool, error: str | None) -> None:
        """At the end of the run, leave the other ranks and log what is still owed. `error` is what has ended it."""
        if is_finished or self.ranks.size == 1:
            self.means.finish()
        self.means.stop_holding()
        self.means.log_own()
        self.ranks.leave(error)  # Before any wait for delivery, which the others must not share.
        self.late_scores.close()
        self.verdicts.announce_standing()
        last_step = self.step or self.latest_logged_step
        self.verdicts.accept_request(last_step)
        self.timekeeper.log_totals(last_step)
        self.values.close()
        if self.rollbacks:
            self.rollbacks.close()

    def _take_back_undecided(self) -> None:
        best = self.best
        self.unended_step = self.step if self.is_under_run_steps else None
        is_refused_but_saved = self.is_own and self.checkpoints.has(self.step)
        self._taken_back = self.values.abandon(self.step if is_refused_but_saved else self.decided_step)
        if self.best != best and self.registry.items:
            self.unsaved_best = best
