"""A run: one tracker that ties the backends, the policies and the checkpoints together."""

import dataclasses
import os
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from itertools import chain
from pathlib import Path
from typing import Any, Generic, Literal, Protocol, TypeVar, cast

from ..common import process
from ..common.anchor import Place
from ..common.durations import countdown, to_seconds
from ..common.errors import in_words, located
from ..common.manifest import CheckpointError
from ..common.plain import to_text
from ..common.process import short_path
from ..common.settings.checks import Duration
from ..listeners.loggers.attach import AttachedLoggers
from ..listeners.loggers.tracker import AttachedTracker
from ..listeners.logs.reading import Source
from ..listeners.series import Point
from ..policies.base import KeepsTime, Stop
from ..policies.stoppers.timer import Timer
from ..trackers.base import ResultTracker
from ..trackers.events import (
    CheckpointRestored,
    Event,
    LoopStarted,
    RunEnded,
    RunStarted,
    Status,
)
from ..trackers.exits import DataLossError, is_pruning, status_after
from ..trackers.journal.folder import RunFolder
from ..trackers.journal.state import RunState
from ..trackers.mirror import naming_urls
from ..trackers.multi import MultiTracker
from ..trackers.values import STEP_LIMIT, to_count, to_step
from .checkpoints.lineage import events_for_listeners
from .checkpoints.loader import named_checkpoint
from .checkpoints.store import Checkpoint, Which
from .evaluator.scores import Past
from .folder import own_journal, require_latest_job
from .loop import Loop, Phase
from .own_loop import OwnLoop
from .ranks import Ranks
from .steps import CountedLoop, Steps
from .visit import Visit

ParamsT = TypeVar("ParamsT")


class Frameworks(Protocol):
    """What makes a run's callbacks and loggers. They stand beside the run, which knows no framework."""

    def callback(self, framework: str) -> Any: ...

    def logger(self, framework: str) -> Any: ...


class Run(ResultTracker, Generic[ParamsT]):
    """A training run, made by :func:`start`. What is logged goes to its journal and its `trackers`.

    `params` is the config's section of that name. `config` is the resolved config as plain data, from which `start`
    makes the same run again. Its end raises `DataLossError` if its journal or its mirror lacks anything.
    """

    params: ParamsT
    config: Any

    def __init__(self) -> None:
        """Internal. Only a tracker, to which policies can subscribe, until :func:`start` calls :meth:`assemble`."""
        super().__init__()
        self.trackers: tuple[ResultTracker, ...] = ()
        self.held = ExitStack()
        """Internal. What the job has taken. It is let go, the latest first, at the end or after a failed start."""
        self.after_finish: Callable[[], object] | None = None
        """Internal. Called when the run has finished in good order, and all is stored."""
        self.visit: Visit | None = None
        """Internal. On rank 0, if the job has resumed a run that has been trained."""
        self._ranks = Ranks()
        self._backends = MultiTracker([])
        self._attached_loggers = AttachedLoggers(self)
        self._first_start: RunStarted | None = None
        self._has_lost_save = False

    def assemble(
        self,
        started: RunStarted,
        folder: RunFolder,
        backends: Sequence[ResultTracker],
        loop: Loop,
        frameworks: Frameworks,
    ) -> None:
        """Internal. Become the run in `folder`, which `start_run` will open with the event `started`."""
        self._dir = Place(folder.path)
        self._start = started
        self._folder = folder
        self._loop = loop
        self._counted_loop = CountedLoop(self, loop)
        self._own_loop = OwnLoop(self, loop)
        self._checkpoints = loop.checkpoints
        self._ranks = loop.ranks
        self._frameworks = frameworks
        self._backends = MultiTracker(backends)
        self._journal = own_journal(backends, folder.path)
        if self._journal is not None:
            folder.anchor.guards.append(self._journal.guard)
        self._backends.never_thin(self.thinning.monitored)

    def note_earlier_jobs(self, first_start: RunStarted | None) -> None:
        """Internal. Say that the journal has a past, which began with `first_start`."""
        self._first_start = first_start

    @property
    def dir(self) -> Path:
        """The run folder. If that is moved while the run is open, this is its new path."""
        return self._dir.path

    @property
    def is_main(self) -> bool:
        """Whether this process is rank 0, which owns the folder and the trackers. True in a run of one process."""
        return self._ranks.is_main

    @property
    def best(self) -> Point | None:
        """The `step` and `value` of the monitored metric's best, saved or not."""
        return self._loop.best

    @property
    def stop(self) -> Stop | None:
        """Why the run stopped early, or None."""
        return self._loop.stop

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The checkpoints that are kept, in step order."""
        return self._checkpoints.all

    @property
    def best_checkpoint(self) -> Checkpoint | None:
        """The saved checkpoint with the best monitored value. It is never deleted."""
        return self._checkpoints.best

    @property
    def resumed_from(self) -> Checkpoint | None:
        """The checkpoint from which this job goes on, if any: the run's latest, or else `from_checkpoint`."""
        return self._loop.registry.started_from

    @property
    def resumed_step(self) -> int:
        """The step after which this job goes on. It is 0 in a new run, unless that has `keep_step`."""
        self._loop.registry.generators.note_read()
        return self._loop.tell_where_to_begin()

    @property
    def timer(self) -> Timer | None:
        """The first timer among the stoppers, or None."""
        return cast("Timer | None", next(iter(self._loop.policies.stoppers_that(KeepsTime)), None))

    def stage(self, name: Literal["train", "validate", "test"]) -> AbstractContextManager[None]:
        """Inside, the run's timers count the time for this stage."""
        return self._loop.timekeeper.stage(name)

    def log_rank_means(self, metrics: Mapping[str, Any], step: int | None = None, prefix: str | None = None) -> None:
        """Like `log_metrics`, with each key's mean over the ranks that give it. All ranks must call it."""
        self._require_own_process()
        self._loop.means.log_now(metrics, step, prefix)

    def average(self, metrics: Mapping[str, Any], prefix: str | None = None, weight: Any = 1) -> None:
        """Add each value to its key's weighted mean, which is logged once: before the decisions of this step.

        Give it each batch's loss, with the batch's size as `weight`. The mean is over all ranks. Until it is logged
        nothing waits for an accelerator, and no autograd graph is kept. Raises `InvalidValueError`.
        """
        if process.pid != self._owner_pid or not self._run_is_open:
            self._require_own_process()
            self._require_open()
        self._loop.means.add(metrics, prefix, weight)

    def warn_once(self, topic: Hashable, message: str) -> None:
        # The other ranks would say the same, or would speak of metrics that only rank 0 needs to log.
        if self.is_main:
            super().warn_once(topic, message)

    def register(self, **items: object) -> None:
        """Make `items` part of each checkpoint. When the run starts from a checkpoint, they are loaded here.

        An item has `state_dict` and `load_state_dict`, or is a `Saver`. Or it is a dict, a list, a tensor or a NumPy
        array, which is restored in place. Or it is a random generator: one of Python, NumPy or torch, or `random`,
        `numpy.random` or `torch` for their global ones.
        """
        self._ranks.require_all_joined()
        self._loop.registry.register(items)
        if self._loop.rollbacks:
            self._loop.rollbacks.note_items()

    def attach(self, logger: object, **options: Any) -> AttachedTracker:
        """Log to this run whatever is logged through a foreign `logger`, until the run ends. See `listeners.attach`."""
        self._require_open()
        return self._attached_loggers.attach(logger, options)

    def follow(self, source: Source, *, prefix: str | None = None, wait: Duration | None = None) -> None:
        """Log to this run what another process logs to `source`, each value at its own step. All ranks call it.

        `source` is anything that `read_log` takes, and need not exist yet. With `wait`, the loop does not end until its
        last checkpoint has a score, or the log has been silent for that long.

        Without `wait`, a score that comes after the loop is only recorded, and the checkpoints that lack one stay.
        """
        self._require_open()
        with located("wait"):
            seconds = 0.0 if wait is None else to_seconds(wait)
        first_start = self._first_start or self._start
        is_new = not self._loop.step and not self.checkpoints
        past = Past(first_start.time, dict(self._last_steps), is_new)
        self._loop.late_scores.follow(source, prefix, seconds, past)

    @property
    def lr_factor(self) -> float:
        """By how much `recover` scales the learning rate in each `optimizer.step()`. The optimizer shows its own."""
        return self._loop.rollbacks.lr_factor if self._loop.rollbacks else 1.0

    def callback(self, framework: str) -> Any:
        """A callback by which a framework drives the run, in the place of :meth:`steps`.

        There are ``lightning``, ``transformers``, ``keras``, ``pykeen``, ``xgboost``, ``lightgbm`` and
        ``stable_baselines3``. The callback's `resume_path` is what the framework resumes from, or None. A package can
        add a framework through the entry point group ``resultbus.frameworks``.
        """
        self._loop.registry.generators.expect_loop()
        return self._frameworks.callback(framework)

    def logger(self, framework: str) -> Any:
        """The run as a logger for ``lightning`` and Fabric, or as a tracker for the `log_with` of ``accelerate``.

        A logger only records. Beside :meth:`callback`, a value that reaches both is stored once.
        """
        return self._frameworks.logger(framework)

    def steps(self, n: int) -> Steps:
        """Count from 1 to `n`. After each body, save a checkpoint if one is due, and end if a stopper says so.

        The step at which the loop ends is saved, also by `break`, but not after divergence or an exception. Another
        call counts on from where this one ended.
        """
        self._loop.registry.generators.expect_loop()
        self._own_loop.hand_over()
        return self._counted_loop.steps(to_count(n, "the number of steps"))

    def end_step(self, step: int) -> Stop | None:
        """Say that the weights and the values of `step` are final, in a loop of your own. Returns the run's `Stop`.

        It logs the means, saves the step if that is due or if the run stops there, and deletes what no keeper wants. So
        ``if run.end_step(step): break`` is a whole loop. What was logged since the last call counts for `step`.

        Steps must rise, by any amount. After :meth:`restore` they may go on from the restored step, and then replace
        the later ones. Raises `StepError`, with the step saved, for a loop that would get a wrong result.
        """
        self._require_own_process()
        self._require_open()
        if type(step) is not int or not 0 <= step < STEP_LIMIT:
            step = to_count(step, "the step")
        return self._own_loop.end_step(step)

    def checkpoint(self, step: int, *, force: bool = False) -> Checkpoint | None:
        """Save `step` if a schedule or `force` says so, then delete what no keeper wants. Returns its checkpoint.

        In a script that uses neither :meth:`steps` nor :meth:`end_step`, it also ends the step. If saving fails, the
        error is raised and the earlier checkpoints are untouched. A background save returns after its snapshot. Reading
        the checkpoint's `path` then waits for the rest.
        """
        self._require_own_process()
        step = to_count(step, "a checkpoint's step")
        if self._run_is_open:
            return self._own_loop.checkpoint(step, force=force)
        if self.is_main:
            require_latest_job(self.dir, self._start)
        checkpoint = self._loop.checkpoint(step, force=force)
        self._tell_of_losses()
        return checkpoint

    def should_stop(self, step: int | None = None) -> Stop | None:
        """The `Stop`, if training should end by `step`. The first one is final, and is recorded in every tracker.

        In a script that uses neither :meth:`steps` nor :meth:`end_step`, it also ends the step, which a stop saves.
        """
        if process.pid != self._owner_pid or not self._run_is_open:
            return self.stop
        if type(step) is not int or not 0 <= step < STEP_LIMIT:
            step = self.loop_step if step is None else to_step(step)
        return self._own_loop.should_stop(step)

    def request_stop(self, reason: str = "requested") -> None:
        """End the loop after the current step, which is saved. Safe in a signal handler and from any thread."""
        self._loop.verdicts.request_stop(to_text(reason) or "requested")

    def restore(self, which: Which | Checkpoint | os.PathLike[str] = "best", *, trust: bool = False) -> Checkpoint:
        """Load a checkpoint into the registered items, also after the run has ended. Raises `CheckpointError`.

        Of another run's checkpoint only data is loaded, unless `trust` is set here or in the config.
        """
        loop = self._loop
        loop.raise_postponed()
        self._checkpoints.finish_saving()
        if which == "best" and loop.unsaved_best is not None:
            step = loop.unsaved_best.step
            raise CheckpointError(
                f"cannot restore 'best': step {step} was cut short, and the model has the only copy of "
                f"its weights. Save them with run.checkpoint({step}, force=True), or restore run.best_checkpoint"
            )
        loop.require_best_saved()
        with naming_urls():
            # A save of the step under way may make it the best, but must not change what "last" means.
            checkpoint = None if which == "best" else named_checkpoint(which) or self._checkpoints.choose(which)
            if self._run_is_open and self.is_owned_here:
                self._own_loop.before_restore()
                self._await_scores_outside_a_loop()
            checkpoint = checkpoint or self._checkpoints.choose(which)
            if loop.phase is not Phase.RUNNING:
                loop.means.close(None)  # They describe the weights that are about to go.
            loop.registry.restore(checkpoint, trust=trust is True)
        if self._run_is_open:
            self.emit(CheckpointRestored(checkpoint.step))
        own = self._checkpoints.of_step(checkpoint.step)
        self._own_loop.after_restore(checkpoint.step if own and own.location.samefile(checkpoint.location) else None)
        return checkpoint

    def flush(self, timeout: float | None = None) -> bool:
        """Wait up to `timeout` seconds, and say whether every backend and the mirror have everything so far.

        Without a `timeout`, the backends get 30 seconds, and the mirror gets as long as it makes progress. The other
        ranks wait for rank 0's call, so none runs ahead into a collective that would time out.
        """
        time_left = countdown(timeout)
        self._folder.anchor.check()
        flush_backends = super().flush

        def flush_here() -> bool:
            is_stored = flush_backends() if timeout is None else flush_backends(timeout)
            if not self.is_owned_here:
                return False
            are_copied = [copy.wait(time_left()) for copy in self._folder.copies]
            return is_stored and all(are_copied) and self._folder.anchor.eviction is None

        return self._ranks.ask_with_main(flush_here, timeout) if self.is_owned_here else flush_here()

    def end_training(self) -> None:
        """Internal. Have what is logged from now on change no decision, until a loop begins. It saves nothing."""
        self._loop.end(is_cut_short=self._loop.is_own)

    def past_events(self) -> Iterable[Event]:
        if self._first_start is None:
            return ()
        journal = self._folder.journal
        state = RunState.read(journal)
        past = events_for_listeners(journal, state.voids_in(journal), state.checkpoints)
        # A listener that is built after the loop is meant for what comes next, so it must count that.
        return chain(past, [LoopStarted(self._loop.step + 1, None)] if self._loop.phase is Phase.ENDED else [])

    def never_thin(self, keys: Iterable[str]) -> None:
        super().never_thin(keys)
        self._backends.never_thin(self.thinning.monitored)

    def write(self, event: Event) -> None:
        self._backends.write(event)

    def wait_until_stored(self, timeout: float) -> bool:
        time_left = countdown(timeout)
        is_saved = self._checkpoints.wait(timeout)
        return self._backends.wait_until_stored(time_left()) and is_saved

    def release(self) -> None:
        self._attached_loggers.close()
        with self.held:  # The copies come first, while the folder is still this job's.
            for copy in self._folder.copies:
                copy.finish()

    def losses(self) -> list[str]:
        # The other backends can be filled from the journal.
        of_journal = [] if self._journal is None else self._journal.losses()
        of_save = (
            ["the last checkpoint could not be written. Mend the cause, and resume"] if self._has_lost_save else []
        )
        return self._folder.losses() + of_journal + of_save

    def views(self) -> list[tuple[str, str]]:
        return self._backends.views() + [view for copy in self._folder.copies for view in copy.views()]

    def __repr__(self) -> str:
        state = "open" if self._run_is_open else "ended"
        if self.stop is not None:
            state = f"stopped ({self.stop.reason})"
        if self.best is not None:
            state += f", best {self.best.value:.6g} at step {self.best.step}"
        return f"<Run {short_path(self.dir)}: {state}>"

    def _require_open(self) -> None:
        if self._run_started is not None and not self._run_is_open:
            raise RuntimeError(f"the run in {self.dir} has ended; call start() for another")

    def _describe_start(self, name: str | None) -> RunStarted:
        self._require_open()
        return self._start

    def _describe_end(self, status: Status, error: str | None) -> RunEnded:
        best = self._checkpoints.best
        ended = super()._describe_end(status, error)
        return dataclasses.replace(
            ended,
            best_checkpoint=None if best is None else self._checkpoints.relative_path(best),
            kept_status=None if self.visit is None else self.visit.kept_status(status),
        )

    def _step_after(self, keys: Collection[Hashable], last: int) -> int:
        if self.loop_step is not None:
            return super()._step_after(keys, last)
        self._loop.values.is_next_step_omitted = isinstance(keys, Mapping)
        return self._own_loop.omitted_step(keys, last)

    def _await_scores_outside_a_loop(self) -> None:
        """Wait for the evaluator where no loop's end does."""
        if self._ranks.size == 1 and self._run_is_open and not self._loop.is_under_run_steps and not self._loop.driver:
            self._loop.await_scores()

    def _warn_of_unused_stoppers(self) -> None:
        """Warn if a loop of the user's own never ended a step, or asked to stop. A few values are no training."""
        if self._loop.step or self._own_loop.was_asked_to_stop or max(self._last_steps.values(), default=0) < 3:
            return
        if any(not isinstance(stopper, KeepsTime) or stopper.duration for stopper in self._loop.policies.stoppers):
            self.warn_once("never asked", "the run could not stop, since neither run.steps nor run.end_step was used")

    def _end_after(self, error: BaseException | None) -> None:
        if is_pruning(error):
            self.request_stop("pruned")
        if error is not None and self._loop.is_own:  # Even `sys.exit(0)` may come in the middle of an update.
            self._loop.end(is_cut_short=True)
        super()._end_after(error)

    def _end_as(self, status: Status, error: str | None) -> None:
        try:
            self._folder.anchor.check()
            self._checkpoints.wait()
            if status == "finished":  # Or else it has been reported, and must not hide what ends the run.
                if self._run_is_open and self.is_owned_here:
                    self._own_loop.finish()
                    self._counted_loop.finish()
                    self._loop.finish()
                self._checkpoints.finish_saving()
            elif error is None:  # `end_run(success=False)`, after which the script may well exit with 0.
                self._has_lost_save |= self._checkpoints.has_failed
        except BaseException as failure:
            self._checkpoints.close()
            self._wind_up(status_after(failure), to_text(in_words(failure)))
            raise
        self._wind_up(status, error)
        if status == "finished" and self.after_finish is not None and not self.losses():
            self.after_finish()

    def _wind_up(self, status: Status, error: str | None) -> None:
        is_finished = status == "finished"
        try:
            if is_finished:
                self._await_scores_outside_a_loop()
            self._loop.end(is_cut_short=self._loop.phase is Phase.RUNNING and not is_finished)
            if self._run_is_open and self.is_owned_here:
                self._loop.close(is_finished=is_finished, error=error)
                if is_finished:
                    self._warn_of_unused_stoppers()
        finally:
            if is_finished and self._run_is_open and self.is_owned_here and (losses := self.losses()):
                status, error = "failed", to_text(in_words(DataLossError(losses[0])))  # No backend may say otherwise.
            self._folder.take_last_tags()
            super()._end_as(status, error)
