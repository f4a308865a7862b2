"""The course of a training loop, whether `run.steps`, a framework or the user's own code drives it.

`Loop.end_step` is the heart of a run. With several ranks all of them make each call here; a run of one process is a run
of one rank.
"""

import inspect
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, cast

from ..common.durations import Pacer
from ..common.errors import warn
from ..common.interrupts import uninterrupted
from ..common.plain import to_text
from ..common.process import Departure, is_interactive
from ..listeners.series import Point
from ..policies.base import CatchesSignals, CountsPatience, Stop, Stopper, highest_priority_stop, listeners_of
from ..policies.decide import Jumps, PolicySet, decide, find_stop, has_baseline, is_save_due
from ..trackers.base import ResultTracker
from ..trackers.events import LoopEnded, LoopStarted, MetricsLogged, MonitorUpdated, RunStopped, StepEnded
from ..trackers.journal.folder import RunFolder
from .checkpoints.manager import CheckpointManager
from .checkpoints.store import Checkpoint
from .evaluator.scores import LateScores
from .means import Means, Share
from .timekeeping import Timekeeper

STOP_NAME = "STOP"
# A local disk answers in microseconds.
_SLOW_DISK_SECONDS = 0.0005


class Phase(Enum):
    """Where a job is in its training. Only :class:`Loop` changes it."""

    NEW = auto()
    """No loop has begun. A loop of the user's own, which calls `run.checkpoint` and `run.should_stop`, stays here."""
    RESUMED = auto()
    """An earlier job ran a loop, and this job has not got back to it yet."""
    RUNNING = auto()
    ENDED = auto()
    """The loop is over, though another may begin."""

    @cached_property
    def counts_values(self) -> bool:
        """Whether a value that is logged now can change the best, or the patience."""
        return self in (Phase.NEW, Phase.RUNNING)


class _Verdict(NamedTuple):
    """Whether to save and to stop. If the save `is_scheduled`, the stoppers have yet to be asked."""

    save: bool = False
    stop: Stop | None = None
    is_scheduled: bool = False


_NOTHING = _Verdict()


class _Answer(NamedTuple):
    """What a rank tells the others. It travels as a plain tuple, which keeps the message short enough for one round."""

    save: bool
    stop: Stop | None
    is_scheduled: bool
    best: tuple[int, float] | None
    best_checkpoint_step: int | None
    has_failed_save: bool


class _Request(Stop):
    """A stop that no stopper would repeat in a resumed run, so that the journal has to say so."""


class Loop:
    """Knows the `phase`, the `step` and the `stop` of a run, ends each step, and announces all that on `tracker`.

    Rank 0's policies decide, but a signal or a request on any rank stops all. `stoppers` are asked before the config's.
    """

    def __init__(
        self,
        tracker: ResultTracker,
        folder: RunFolder,
        policies: PolicySet,
        checkpoints: CheckpointManager,
        timekeeper: Timekeeper,
        stoppers: Sequence[Callable[[int], Stop | None]] = (),
    ) -> None:
        self.policies = policies
        self.checkpoints = checkpoints
        self.timekeeper = timekeeper
        self.registry = checkpoints.registry
        self.ranks = ranks = checkpoints.registry.ranks
        self.means = Means(tracker, ranks)
        self.late_scores = LateScores(tracker, checkpoints, policies, ranks, lambda: self.phase.counts_values)

        self.phase = Phase.NEW
        self.step = self.registry.resumed_step
        """The latest step that has begun, or else the one from which this job resumes."""
        self.last_step: int | None = None
        """That of the latest `run.steps`."""
        self.driver: object | None = None
        """The framework's driver that has begun the running loop. None under `run.steps`, and between loops."""
        self.stop: Stop | None = None
        """The first stop that the ranks agree on is final."""
        self.after_step: Callable[[int], object] | None = None
        """Gets each step that is done, after its decisions."""

        self._tracker = tracker
        self._folder = folder
        if ranks.is_main:
            self._deciding = replace(policies, stoppers=[*stoppers, *policies.stoppers, _StopFile(folder.path)])
        else:  # It stores nothing, and of all reasons to stop it can only know of a signal.
            self._deciding = PolicySet(stoppers=cast("list[Stopper]", policies.stoppers_that(CatchesSignals)))
        self._counting_patience = _counting_patience(self._deciding)
        self._jumps = Jumps(self.step)
        self._open_step: int | None = None
        self._requested_reason: str | None = None
        self._inherited_stop: Stop | None = None
        self._best_of_main: Point | None = None
        self._values_announced = 0
        self._departure: Departure | None = None
        self._repeats_failed_step = False
        self._latest_log: deque[MetricsLogged] = deque(maxlen=1)
        tracker.bus.subscribe(self._latest_log.append, MetricsLogged)  # A builtin, since each log call pays for it.

    @property
    def best(self) -> Point | None:
        """The monitored metric's best. Ranks other than 0 know it as of the latest decision."""
        monitor = self._deciding.monitor_view
        return self._best_of_main if monitor is None else monitor.best

    @property
    def latest_logged_step(self) -> int:
        """The step of the latest log call, or 0."""
        return self._latest_log[0].counted_step if self._latest_log else 0

    @property
    def is_pausing(self) -> bool:
        """Whether the run has stopped so as to go on in another job."""
        return self.stop is not None and self.stop.resumable

    @property
    def is_under_run_steps(self) -> bool:
        return self.phase is Phase.RUNNING and self.driver is None

    # The end of a step

    def end_step(self, step: int, *, final: bool = False, announce: bool = True) -> Stop | None:
        """Decide on `step`, whose weights and values are final, and carry that out. Returns the run's stop.

        `final` says that the loop has no further step. A framework that may yet log more for the step does not
        `announce` its end, and may then repeat this.
        """

        # A scheduled save comes before the stoppers are asked. So they see the time that it took, and one that raises
        # cannot cost the best checkpoint.
        def ask_schedules_then_stoppers() -> _Verdict:
            self._gather(step)
            if is_save_due(self._deciding, step, self._jumps.skipped_before(step)) and self._prepare_to_save(step):
                return _Verdict(save=True, is_scheduled=True)
            return self._decide(step, final=final, by_schedule=False)

        def ask_stoppers() -> _Verdict:
            self._gather(step)
            return self._decide(step, final=final, by_schedule=False)

        # Gather. The means of all ranks are logged on the way to the first decision.
        self.means.close(step)

        # Decide, and agree.
        decision = self._agree_on_step(step, ask_schedules_then_stoppers, final=final)

        # Save.
        self._save_or_rescore(step, decision)
        if decision.is_scheduled:
            self._agree(f"going on after step {step}", ask_stoppers)
        if final or self.stop is not None:
            self._settle(step)

        # Announce.
        if announce:
            self.leave()
        return self.stop

    def plan(self, step: int, *, final: bool) -> bool:
        """Like :meth:`end_step` up to the save, which is left to the caller. Returns whether `step` has to be saved."""

        def ask() -> _Verdict:
            self._gather(step)
            return self._decide(step, final=final, by_schedule=True)

        self.means.close(step)
        return self._agree_on_step(step, ask, final=final).save

    def checkpoint(self, step: int, *, force: bool) -> Checkpoint | None:
        """The saving half of :meth:`end_step`: the checkpoint of `step`, if a schedule or `force` gives it one."""

        def ask() -> _Verdict:
            self._gather(step)
            is_due = force or is_save_due(self._deciding, step, skipped)
            return _Verdict(is_due and self._prepare_to_save(step), None)

        self.means.close(step)
        skipped = self._jumps.skipped_before(step)
        self._save_or_rescore(step, self._agree(f"asking to save step {step}", ask))
        if self.stop is not None:
            self._settle(step)
        return self.checkpoints.of_step(step)

    def should_stop(self, step: int | None) -> Stop | None:
        """The stopping half of :meth:`end_step`: the run's stop, which is looked for now if it has none."""
        if self._tracker.loop_step is None:  # Under `run.steps`, a script may ask in the middle of a step.
            self.means.close(step)
        if self.stop is None:
            self._agree("asking whether to stop", partial(self._find_stop, step))
        if self.stop is not None:
            self.checkpoints.finish_saving()
        return self.stop

    def _gather(self, step: int) -> None:
        """Catch up, and warn if the values that rank checkpoints keep missing the saves, or come several at a step."""
        self._catch_up()
        monitor, rules = self._deciding.monitor_view, self._deciding.checkpoints
        if monitor is not None and rules is not None and not rules.pending and monitor.values_heard:
            monitor.expect_value(step)
        for view in self._deciding.ranking_views:
            view.expect_single_value(step)

    def _catch_up(self) -> None:
        """Take in what has happened beside the loop: an evaluator's scores, and the end of a background save."""
        self.late_scores.catch_up()
        self.checkpoints.catch_up()

    def _decide(self, step: int, *, final: bool, by_schedule: bool) -> _Verdict:
        self._announce_standing()
        skipped, known_stop = self._jumps.skipped_before(step), self._known_stop(step)
        decision = decide(
            self._deciding, step, final=final, known_stop=known_stop, skipped=skipped, by_schedule=by_schedule
        )
        if decision.save or decision.stop is not None:
            return _Verdict(decision.save and self._prepare_to_save(step), decision.stop)
        return _NOTHING

    def _find_stop(self, step: int | None) -> _Verdict:
        self._catch_up()
        self._announce_standing()
        latest_step = self.latest_logged_step if step is None else step
        stop = self._known_stop(latest_step) or find_stop(self._deciding, step, latest_step)
        return _NOTHING if stop is None else _Verdict(False, stop)

    def _agree_on_step(self, step: int, ask: Callable[[], _Verdict], *, final: bool) -> _Verdict:
        """Like :meth:`_agree`. But at a step at which no policy is due, several ranks do not talk."""
        may_skip_talking = self.ranks.size > 1 and not final and self.stop is None
        if may_skip_talking and self.policies.is_quiet(step, self._jumps.skipped_before(step)):
            self._announce_standing()
            return _NOTHING
        decision = self._agree(f"deciding on step {step}", ask)
        if self.stop is not None and decision.stop is None and not decision.save:
            decision = self._agree(f"stopping at step {step}", ask)  # Another rank's stop makes this the last step.
        return decision

    def _agree(self, topic: str, ask: Callable[[], _Verdict]) -> _Verdict:
        """Rank 0's answer to `ask`. On the way, all ranks take the same one of their stops, and learn rank 0's best."""
        if self.ranks.size == 1:  # Nobody has to be told, and some loops ask after each batch.
            if self.checkpoints.has_failed:
                self.checkpoints.finish_saving()
            decision = ask()
            if decision.stop is not None:
                self._accept(decision.stop)
            return decision

        def answer() -> tuple[Any, ...]:
            decision, best, checkpoints = ask(), self.best, self.checkpoints
            plain_best = None if best is None else (best.step, best.value)
            return tuple(_Answer(*decision, plain_best, checkpoints.best_step, checkpoints.has_failed))

        # A rank with means to log sends those in place of its answer. So a run without any pays nothing for them.
        messages: list[Any] = self.ranks.exchange(topic, lambda: self.means.take() or answer())
        if shares := [cast("Share", message) for message in messages if type(message) is list]:
            self.means.log(shares)
            messages = self.ranks.exchange(topic, answer)
        answers = [_Answer(*message) for message in messages]
        if any(answer.has_failed_save for answer in answers):
            self.checkpoints.finish_saving()  # A save fails on all ranks, so each raises here.
        of_main = answers[0]
        self._best_of_main = None if of_main.best is None else Point(*of_main.best)
        self.checkpoints.agreed_best_step = of_main.best_checkpoint_step
        if of_main.is_scheduled:  # The other ranks' stops wait until rank 0 can say whether its own comes first.
            return _Verdict(save=True, is_scheduled=True)
        if stop := highest_priority_stop(answer.stop for answer in answers):
            self._accept(stop)
        return _Verdict(of_main.save, of_main.stop)

    def _prepare_to_save(self, step: int) -> bool:
        """Whether `step` can still be saved."""
        if not self.checkpoints.can_save(step):
            return False
        self.late_scores.catch_up(now=True)  # The save prunes, and a score that has come may make one the best.
        return True

    def _save_or_rescore(self, step: int, decision: _Verdict) -> None:
        if not decision.save:
            self.checkpoints.rescore(step)
        elif self.phase is Phase.RUNNING and self.last_step is not None:
            self.checkpoints.save(step, steps_left=self.last_step - step)
        else:
            self.checkpoints.save(step)

    def _settle(self, step: int) -> None:
        """Wait until `step` is safe: after a stop, the script may be about to requeue its job, or to be killed."""
        self.checkpoints.settle()
        if self.is_pausing and not self.checkpoints.can_save(step):  # Its own save must not have to wait.
            for copy in self._folder.copies:
                copy.wait(None)

    def _announce_standing(self) -> None:
        """Publish the monitor's latest value, its best and the patience left, unless nothing is new."""
        monitor = self._deciding.monitor_view
        if monitor is None:
            return
        values_heard = monitor.values_heard
        if values_heard == self._values_announced:
            return
        self._values_announced = values_heard
        last = monitor.last
        if last is not None:
            best_step, best_value = monitor.best or (None, None)
            patience = _least_patience(self._counting_patience)
            self._tracker.emit(
                MonitorUpdated(monitor.selection.key, last.step, last.value, best_step, best_value, patience)
            )

    # Stopping

    def request_stop(self, reason: str) -> None:
        """Ask for a stop at the next decision. It takes no lock, so a signal handler may call it."""
        self._requested_reason = self._requested_reason or reason

    def accept_request(self, step: int) -> None:
        """Record a request that came too late for any decision."""
        if stop := self._requested_stop(step):
            self._accept(stop)

    def _known_stop(self, step: int) -> Stop | None:
        """A stop for which no stopper has to be asked: the run's, an earlier job's, or one that was requested."""
        return self.stop or self._inherited_stop or self._requested_stop(step)

    def _requested_stop(self, step: int) -> Stop | None:
        reason = self._requested_reason
        return None if reason is None else _Request(step, reason, f"run.request_stop({reason!r}) was called.")

    def _accept(self, stop: Stop) -> None:
        """Make `stop` the run's and announce it, unless the run has one."""
        with self._tracker.bus.lock, uninterrupted:
            if self.stop is None:
                is_requested = type(stop) is _Request
                self.stop = Stop(**vars(stop)) if is_requested else stop
                reason, message = to_text(stop.reason), to_text(stop.message)
                self._tracker.emit(RunStopped(int(stop.step), reason, message, stop.resumable, is_requested))

    # The loop's course

    def resume(self, inherited_stop: Stop | None, *, had_loop: bool) -> None:
        """Go on after an earlier job, with its stop if no stopper could find that again.

        If it `had_loop`, what this job logs on its way back there, such as a baseline, is old.
        """
        self._inherited_stop = inherited_stop
        if had_loop:
            self.phase = Phase.RESUMED

    def stop_before_training(self) -> Stop | None:
        """The stop, if the run has had it already or its time is spent."""
        self._get_ready()
        return self.should_stop(self.step)

    def begin(self, first: int, last: int | None, driver: object | None = None) -> None:
        """Start counting at step `first`. A framework passes its `driver`, and no `last` step."""
        with self._tracker.bus.lock, uninterrupted:
            self.phase = Phase.RUNNING
            self.driver = driver
            self.last_step = last
            self._tracker.emit(LoopStarted(first, last))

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

        def wait() -> _Verdict:
            self.late_scores.await_last_score()
            return _NOTHING

        is_over = self.phase is Phase.ENDED or self.is_pausing
        if self.late_scores.is_used and self._tracker.is_owned_here and not is_over:
            self._agree("waiting for the last score", wait)

    def end(self, *, left_early: bool = False) -> None:
        """End the loop. Later values are recorded, but change no decision. Repeating it is harmless."""
        if self.phase is Phase.ENDED or not self._tracker.is_owned_here:
            return
        try:
            self.checkpoints.wait()  # First, since an evaluator takes the end of the loop for the end of its saves.
        finally:
            with self._tracker.bus.lock, uninterrupted:
                self._announce_standing()
                if self.ranks.size == 1:  # Or else a stop needs all ranks, which may not be here.
                    step = self._tracker.loop_step
                    self.accept_request(self.latest_logged_step if step is None else step)
                self.phase = Phase.ENDED
                self._tracker.loop_step = self._open_step = self.driver = None
                self._tracker.emit(LoopEnded(self.step or None))
        self.means.close(self.step or None)  # Only now, since those of a step that was cut short must not count.
        if left_early:
            self.checkpoints.warn_of_unsaved_work()

    def close(self, *, is_finished: bool, error: str | None) -> None:
        """At the end of the run, leave the other ranks and log what is still owed. `error` is what has ended it."""
        if is_finished or self.ranks.size == 1:
            self.means.finish()
        self.ranks.leave(error)  # Before any wait for delivery, which the others must not share.
        self.late_scores.close()
        self._announce_standing()
        last_step = self.step or self.latest_logged_step
        self.accept_request(last_step)
        self.timekeeper.log_totals(last_step)

    # `run.steps`

    def steps(self, last: int) -> "Steps":
        """The steps up to `last`. In a notebook, one that an exception ended is trained again, unless it was saved."""
        departure, self._departure = self._departure, None
        has_failed = departure is not None and departure.was_by_error() and self.stop is None
        if has_failed and all(checkpoint.step != self.step for checkpoint in self.checkpoints.all):
            self._repeats_failed_step = True
            self.step -= 1
        return Steps(partial(self._start_walking, last), max(0, last - self.step))

    def _start_walking(self, last: int) -> Iterator[int]:
        self._tracker.start_run()  # Refuses a run that has ended.
        if self.phase is Phase.RUNNING:
            step = self._tracker.loop_step
            raise RuntimeError(f"the run is already counting, at step {step}; loops cannot be nested")
        return self._walk(last)

    def _walk(self, last: int) -> Iterator[int]:
        if not self._prepare_to_walk(last):
            if is_interactive() and self.phase is Phase.ENDED:  # A script may well have a second loop that is skipped.
                self._warn_of_no_steps(last)
            self.end()
            return
        try:
            self.begin(self.step + 1, last)
            for step in range(self.step + 1, last + 1):
                self.enter(step)
                yield step
                if self.phase is Phase.ENDED:  # The run was ended from inside the body.
                    return
                if self._tracker.is_owned_here and self.end_step(step, final=step == last):
                    break
            self.await_scores()
            self.end()
        except BaseException:
            self._departure = Departure()
            self.end(left_early=True)
            raise

    def _get_ready(self) -> None:
        self.checkpoints.catch_up()
        self.timekeeper.restart_step(self.step)

    def _prepare_to_walk(self, last: int) -> bool:
        """Decide on the state that training starts from, and say whether there is anything to train."""
        saves_baseline = False
        if self._repeats_failed_step:  # What it has logged is about to be replaced, and must not stop the run.
            self._repeats_failed_step = False
        elif self.step == 0 and self._has_baseline():
            self._get_ready()
            saves_baseline = self.plan(0, final=False)
        else:
            self.stop_before_training()
        trains_on = self.stop is None and self.step < last
        if last < self.step:
            self.registry.skip_loop()
        else:
            self.registry.reach_checkpoint(trains_on=trains_on)
        if saves_baseline:
            self.checkpoints.save(0)
        return trains_on

    def _has_baseline(self) -> bool:
        """Whether rank 0 has an evaluation from before training."""
        self.means.close(0)
        return self._agree("looking for a baseline", lambda: _Verdict(has_baseline(self._deciding), None)).save

    def _warn_of_no_steps(self, last: int) -> None:
        if self.stop is None:
            why = f"is at step {self.step} already; ask for more to count on, or call start() for a new run"
        else:
            why = f"has stopped at step {self.stop.step} ({self.stop.reason}); call start() for a new run"
        warn(f"run.steps({last}) has no steps, since the run {why}")


class Steps:
    """The steps of a loop, with a length, so that tqdm can show a total.

    A ``for`` statement gets a generator that nobody else holds. So `break` closes it, and the loop ends, at once,
    even if this object lives on in a variable or inside a progress bar.
    """

    def __init__(self, walk: Callable[[], Iterator[int]], length: int) -> None:
        self._walk = walk
        self._length = length
        self._begun: Iterator[int] | None = None

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        begun, self._begun = self._begun, None
        return begun or self._walk()

    def __next__(self) -> int:
        self._begun = iter(self)
        return next(self._begun)


class _StopFile(Stopper):
    """Stops while `run_dir` holds a file named STOP."""

    def __init__(self, run_dir: Path) -> None:
        self._path = os.fsencode(run_dir / STOP_NAME)
        self._pacer = Pacer(_SLOW_DISK_SECONDS)

    def __call__(self, step: int | None = None) -> Stop | None:
        if not self._pacer.may_look():
            return None
        if os.access(self._path, os.F_OK):
            return Stop(step or 0, "stop_file", f"The run folder holds a file named {STOP_NAME}. Remove it to go on.")
        self._pacer.has_looked()
        return None


def _counting_patience(policies: PolicySet) -> list[CountsPatience]:
    """The stoppers whose `patience_left` is about the run's monitor."""
    monitor = policies.monitor
    return [
        cast("CountsPatience", stopper)
        for stopper in policies.stoppers
        # Looked up without reading it, which may fail before the first value.
        if inspect.getattr_static(stopper, "patience_left", None) is not None
        and any(monitor is not None and each.selection.key == monitor.key for each in listeners_of([stopper]))
    ]


def _least_patience(stoppers: list[CountsPatience]) -> int | None:
    least = None
    for stopper in stoppers:
        try:
            left = stopper.patience_left
        except Exception:  # It is only shown, so it must not end the run.
            continue
        if type(left) is int and (least is None or left < least):
            least = left
    return least
