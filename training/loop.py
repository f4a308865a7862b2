"""The course of a training loop, whether `run.steps` or a framework drives it."""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import cached_property
from pathlib import Path

from ..common.errors import warn
from ..common.process import Departure, is_interactive
from ..policies.base import Stop
from ..policies.policy_set import PolicySet
from ..trackers.base import ResultTracker
from ..trackers.events import LoopEnded, LoopStarted, StepEnded
from .announcing import change_and_announce
from .checkpoints.manager import CheckpointManager
from .checkpoints.registry import Registry
from .decisions import Decisions
from .evaluator.scores import LateScores
from .means import Means
from .mirroring import JobMirror
from .ranks import Ranks
from .standing import Standing
from .stopping import Stopping
from .timekeeping import Timekeeper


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


class Loop:
    """Knows the `phase` and the `step`, has each step decided, and announces the loop's course on the run's tracker."""

    def __init__(
        self,
        tracker: ResultTracker,
        run_dir: Path,
        policies: PolicySet,
        ranks: Ranks,
        registry: Registry,
        checkpoints: CheckpointManager,
        timekeeper: Timekeeper,
        mirror: JobMirror,
        steps_done: int,
    ) -> None:
        self.stopping = Stopping(tracker)
        self.standing = Standing(tracker, policies if ranks.is_main else PolicySet())
        self.late_scores = LateScores(tracker, checkpoints, policies, ranks, lambda: self._phase.counts_values)
        self.means = Means(tracker, ranks)
        self.decisions = Decisions(
            policies,
            run_dir,
            ranks,
            checkpoints,
            mirror,
            self.means,
            self.stopping,
            self.standing,
            self.late_scores,
            steps_done,
        )
        self.last_step: int | None = None
        """That of the latest `run.steps`."""
        self.after_step: Callable[[int], object] | None = None
        """Gets each step that is done, after its decisions."""
        self._tracker = tracker
        self._ranks = ranks
        self._registry = registry
        self._checkpoints = checkpoints
        self._timekeeper = timekeeper
        self._phase = Phase.NEW
        self._step = steps_done
        self._driver: object | None = None
        self._open_step: int | None = None
        self._departure: Departure | None = None
        self._failed_step: int | None = None

    @property
    def phase(self) -> Phase:
        return self._phase

    @property
    def step(self) -> int:
        """The latest step that has begun, or else the one from which this job resumes."""
        return self._step

    @property
    def driver(self) -> object | None:
        """The framework's driver that has begun the running loop. None under `run.steps`, and between loops."""
        return self._driver

    def await_restart(self) -> None:
        """Note that an earlier job ran a loop. What this job logs on its way back there, such as a baseline, is old."""
        self._phase = Phase.RESUMED

    def stop_before_training(self) -> Stop | None:
        """The stop, if the run has had it already or its time is spent."""
        self._get_ready()
        return self.decisions.should_stop(self._step)

    def begin(self, first: int, last: int | None, driver: object | None = None) -> None:
        """Start counting at step `first`. A framework passes its `driver`, and no `last` step."""

        def start() -> LoopStarted:
            self._phase, self._driver, self.last_step = Phase.RUNNING, driver, last
            return LoopStarted(first, last)

        change_and_announce(self._tracker, LoopStarted, start)

    def enter(self, step: int) -> None:
        """Count what is logged from now on at `step`."""
        if step != self._tracker.loop_step:
            self.leave()
            self._tracker.loop_step = self._step = self._open_step = step

    def leave(self) -> None:
        """Announce that the current step is done, once."""
        step, self._open_step = self._open_step, None
        if step is not None:
            self._tracker.emit(StepEnded(step))
            if self.after_step is not None:
                self.after_step(step)

    def await_scores(self) -> None:
        """Wait until the evaluator has scored the last checkpoint. A job that is being preempted does not wait."""
        if self._phase is not Phase.ENDED and self._tracker.is_owned_here and not self.stopping.is_pausing:
            self.decisions.await_scores()

    def end(self, *, left_early: bool = False) -> None:
        """End the loop. Later values are recorded, but change no decision. Repeating it is harmless."""
        if self._phase is Phase.ENDED or not self._tracker.is_owned_here:
            return
        try:
            self._checkpoints.wait()  # First, since an evaluator takes the end of the loop for the end of its saves.
        finally:
            with self._tracker.bus.lock:
                self.standing.announce()
                if self._ranks.size == 1:  # Or else a stop needs all ranks, which may not be here.
                    step = self._tracker.loop_step
                    self.stopping.accept_request(self.standing.latest_step if step is None else step)
                change_and_announce(self._tracker, LoopEnded, self._close)
        self.means.close(self._step or None)  # Only now, since those of a step that was cut short must not count.
        if left_early:
            self._checkpoints.warn_of_unsaved_work()

    def take_back_failed_step(self) -> None:
        """In a notebook, train a step again if an exception ended it, unless it was saved or the run has stopped."""
        departure, self._departure = self._departure, None
        has_failed = departure is not None and departure.was_by_error() and self.stopping.stop is None
        if has_failed and self._step not in (checkpoint.step for checkpoint in self._checkpoints.all):
            self._failed_step, self._step = self._step, self._step - 1

    def walk(self, last: int) -> Iterator[int]:
        """The generator behind `run.steps`."""
        if not self._prepare_to_walk(last):
            if is_interactive() and self._phase is Phase.ENDED:  # A script may well have a second loop that is skipped.
                self._warn_of_no_steps(last)
            self.end()
            return
        try:
            self.begin(self._step + 1, last)
            for step in range(self._step + 1, last + 1):
                self.enter(step)
                yield step
                if self._phase is Phase.ENDED:  # The run was ended from inside the body.
                    return
                stop = self._tracker.is_owned_here and self.decisions.decide(step, final=step == last)
                self.leave()
                if stop:
                    break
            self.await_scores()
            self.end()
        except BaseException:
            self._departure = Departure()
            self.end(left_early=True)
            raise

    def _close(self) -> LoopEnded:
        self._phase = Phase.ENDED
        self._tracker.loop_step = self._open_step = self._driver = None
        return LoopEnded(self._step or None)

    def _get_ready(self) -> None:
        self._checkpoints.catch_up()
        self._timekeeper.restart_step(self._step)

    def _prepare_to_walk(self, last: int) -> bool:
        """Decide on the state that training starts from, and say whether there is anything to train."""
        failed_step, self._failed_step = self._failed_step, None
        saves_baseline = False
        if failed_step is not None:
            pass  # What it has logged is about to be replaced, and must not stop the run.
        elif self._step == 0 and self.decisions.has_baseline():
            self._get_ready()
            saves_baseline = self.decisions.plan(0, final=False)
        else:
            self.stop_before_training()
        trains_on = self.stopping.stop is None and self._step < last
        if last < self._step:
            self._registry.skip_loop()
        else:
            self._registry.reach_checkpoint(trains_on=trains_on)
        if saves_baseline:
            self._checkpoints.carry_out(0, save=True)
        return trains_on

    def _warn_of_no_steps(self, last: int) -> None:
        stop = self.stopping.stop
        why = f"has stopped at step {stop.step} ({stop.reason})" if stop else f"is at step {self._step} already"
        advice = "" if stop else "ask for more to count on, or "
        warn(f"run.steps({last}) has no steps, since the run {why}; {advice}call start() for a new run")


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
