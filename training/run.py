"""A run: one tracker that ties the backends, the policies and the checkpoints together."""

import dataclasses
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from itertools import chain
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar, cast

from ..common import process
from ..common.durations import countdown, to_seconds
from ..common.errors import in_words, located
from ..common.plain import to_plain, to_text
from ..common.process import short_path
from ..common.settings.checks import Duration
from ..listeners.loggers.attach import AttachedLoggers
from ..listeners.loggers.tracker import AttachedTracker
from ..listeners.logs.reading import Source
from ..listeners.series import Point
from ..policies.abilities import KeepsTime
from ..policies.base import Stop
from ..policies.stoppers.timer import Timer
from ..trackers.base import ResultTracker
from ..trackers.events import (
    CheckpointRestored,
    Event,
    LoopStarted,
    MetricsLogged,
    MonitorUpdated,
    ParamsLogged,
    RunEnded,
    RunStarted,
    Status,
    StepEnded,
    frozen,
)
from ..trackers.exits import is_pruning, status_after
from ..trackers.journal.format import JOURNAL_NAME
from ..trackers.journal.state import RunState
from ..trackers.journal.tracker import JournalTracker
from ..trackers.multi import MultiTracker
from ..trackers.values import STEP_LIMIT, to_count, to_step
from .checkpoints.in_bucket import for_the_script, naming_urls
from .checkpoints.lineage import events_for_listeners
from .checkpoints.restore import Which, find_checkpoint
from .checkpoints.store import Checkpoint
from .config.models import RunConfig, params_of, policies_of
from .config.record import as_record
from .evaluator.scores import Past
from .folder import own_journal, require_latest_job
from .frameworks.driver import LoopDriver
from .frameworks.finding import find_callback, find_logger
from .host import SystemSampler
from .loop import Phase, Steps
from .parts import Parts
from .ranks import log_rank_means

ParamsT = TypeVar("ParamsT")

_AT_EVERY_STEP = frozenset({MetricsLogged, MonitorUpdated, StepEnded})


class Run(ResultTracker, Generic[ParamsT]):
    """A training run, made by :func:`start`. What is logged goes to its journal and its `trackers`.

    `dir` is the run folder, and `params` is the config's section of that name. `config` is the resolved config as plain
    data, from which `start` makes the same run again.
    """

    config_exclude = ("config", "params")

    def __init__(self, config: RunConfig, params: type[ParamsT] | None = None) -> None:
        """Internal. Use :func:`start`."""
        super().__init__()
        self._backends = MultiTracker([])
        self.trackers: tuple[ResultTracker, ...] = ()
        self._private_journal: JournalTracker | None = None
        self._journal_with_past: Path | None = None
        self._was_asked_to_stop = False
        self._sampler: SystemSampler | None = None
        self._attached_loggers = AttachedLoggers(self)
        self._param_keys: set[str] = set()
        self.bus.subscribe(lambda event: self._param_keys.update(event.params), ParamsLogged)
        # Everything that can be wrong with the config shows before anything is written.
        self._policies = policies_of(config, self)
        self.params: ParamsT = params_of(config, params)
        self.config = as_record(config, self.params, self._policies)
        self._parts = parts = Parts(self, config, self._policies)
        with parts.held:
            origin = parts.claim()
            self.dir, self.trackers = origin.dir, parts.trackers
            source = {"resultbus.from_checkpoint": config.from_checkpoint} if config.from_checkpoint else {}
            tags = frozen(to_plain(source | config.tags))
            self._start = RunStarted(origin.run_id, to_plain(config.name), tags, self.dir)
            self._connect_backends()
            parts.assemble(origin, self._journal)
            self._loop, self._checkpoints = parts.loop, parts.checkpoints
            parts.begin(self._start)
            if parts.lineage is not None:
                self._journal_with_past = self.dir / JOURNAL_NAME
            if config.system_metrics is not None and self.is_main:
                seconds, standing = to_seconds(config.system_metrics), self._loop.standing
                self._sampler = SystemSampler(self, self.dir, seconds, lambda: standing.latest_step)
            parts.held = parts.held.pop_all()

    @property
    def is_main(self) -> bool:
        """Whether this process is rank 0, which owns the folder and the trackers. True in a run of one process."""
        return self._parts.ranks.is_main

    @property
    def best(self) -> Point | None:
        """The `step` and `value` of the monitored metric's best, saved or not."""
        return self._loop.decisions.best

    @property
    def stop(self) -> Stop | None:
        """Why the run stopped early, or None."""
        return self._loop.stopping.stop

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The checkpoints that are kept, in step order."""
        return [for_the_script(checkpoint) for checkpoint in self._checkpoints.all]

    @property
    def best_checkpoint(self) -> Checkpoint | None:
        """The saved checkpoint with the best monitored value. It is never deleted."""
        return (best := self._checkpoints.best) and for_the_script(best)

    @property
    def resumed_from(self) -> Checkpoint | None:
        """The checkpoint from which this job goes on, if any: the run's latest, or else `from_checkpoint`."""
        return (checkpoint := self._parts.registry.started_from) and for_the_script(checkpoint)

    @property
    def resumed_step(self) -> int:
        """The step after which this job goes on. It is 0 in a new run, also with `from_checkpoint`."""
        return self._parts.resumed_step

    @property
    def timer(self) -> Timer | None:
        """The first timer among the stoppers, or None."""
        return cast("Timer | None", next(iter(self._parts.timekeeper.timers), None))

    def stage(self, name: Literal["train", "validate", "test"]) -> AbstractContextManager[None]:
        """Inside, the run's timers count the time for this stage."""
        return self._parts.timekeeper.stage(name)

    def log_rank_means(self, metrics: Mapping[str, Any], step: int | None = None, prefix: str | None = None) -> None:
        """Like `log_metrics`, with each key's mean over the ranks that give it. All ranks must call it."""
        if not self._in_forked_child():
            log_rank_means(self, self._parts.ranks, metrics, step, prefix)

    def average(self, metrics: Mapping[str, Any], prefix: str | None = None, weight: Any = 1) -> None:
        """Add each value to its key's weighted mean, which is logged once: before the decisions of this step.

        Give it each batch's loss, with the batch's size as `weight`. The mean is over all ranks. Until it is logged
        nothing waits for an accelerator, and no autograd graph is kept. Raises `InvalidValueError`.
        """
        if process.pid == self._owner_pid or not self._in_forked_child():
            if not self._run_is_open:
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
        self._parts.registry.register(items)

    def attach(self, logger: object, **options: Any) -> AttachedTracker:
        """Log to this run whatever is logged through a foreign `logger`, until the run ends. See `listeners.attach`."""
        self._require_open()
        return self._attached_loggers.attach(logger, options)

    def follow(self, source: Source, *, prefix: str | None = None, wait: Duration | None = None) -> None:
        """Log to this run what another process logs to `source`, each value at its own step. All ranks call it.

        `source` is anything that `read_log` takes, and need not exist yet. With `wait`, the loop does not end until its
        last checkpoint has a score, or the log has been silent for that long.
        """
        self._require_open()
        with located("wait"):
            seconds = 0.0 if wait is None else to_seconds(wait)
        first_start = (self._parts.lineage and self._parts.lineage.state.started) or self._start
        is_new = not self._loop.step and not self.checkpoints
        past = Past(first_start.time, dict(self._last_steps), is_new)
        self._loop.late_scores.follow(source, prefix, seconds, past)

    def callback(self, framework: str) -> Any:
        """A callback by which a framework drives the run, in the place of :meth:`steps`.

        There are ``lightning``, ``transformers``, ``keras``, ``pykeen``, ``xgboost``, ``lightgbm`` and
        ``stable_baselines3``. The callback's `resume_path` is what the framework resumes from, or None. A package can
        add a framework through the entry point group ``resultbus.frameworks``.
        """
        name, make_callback = find_callback(framework)
        parts = self._loop, self._policies, self._parts.registry, self._checkpoints, self._parts.timekeeper
        return make_callback(LoopDriver(name, self, *parts, self._last_steps.keys(), self._param_keys))

    def logger(self, framework: str) -> Any:
        """The run as a logger for ``lightning`` and Fabric, or as a tracker for the `log_with` of ``accelerate``.

        A logger only records. Beside :meth:`callback`, a value that reaches both is stored once.
        """
        return find_logger(framework)(self)

    def steps(self, n: int) -> Steps:
        """Count from 1 to `n`. After each body, save a checkpoint if one is due, and end if a stopper says so.

        The step at which the loop ends is saved, except after divergence. After `break` or an exception nothing is
        saved, with a warning if the best has no checkpoint. Another call counts on from where this one ended.
        """
        last = to_count(n, "the number of steps")
        self._loop.take_back_failed_step()
        return Steps(lambda: self._walk(last), max(0, last - self._loop.step))

    def checkpoint(self, step: int, *, force: bool = False) -> Checkpoint | None:
        """Save `step` if a schedule or `force` says so, then delete what no keeper wants. Returns its checkpoint.

        A step is saved at most once. If saving fails, the error is raised and the earlier checkpoints are untouched.
        A background save returns after its snapshot. Reading the checkpoint's `path` then waits for the rest.
        """
        if self._in_forked_child():
            return None
        if self.is_main and not self._run_is_open:
            require_latest_job(self.dir, self._start)
        checkpoint = self._loop.decisions.checkpoint(to_count(step, "a checkpoint's step"), force=force)
        return checkpoint and for_the_script(checkpoint)

    def should_stop(self, step: int | None = None) -> Stop | None:
        """The `Stop`, if training should end by `step`. The first one is final, and is recorded in every tracker."""
        if process.pid != self._owner_pid and self._in_forked_child():
            return self.stop
        if type(step) is not int or not 0 <= step < STEP_LIMIT:
            step = self.loop_step if step is None else to_step(step)
        self._was_asked_to_stop = True
        if not self._loop.phase.counts_values and self.stop is None and step is not None and step > self._loop.step:
            self.warn_once(
                "asked after the loop",
                f"asked about step {step}, but the loop has ended, so new values change no decision; "
                "to train on, use run.steps() again",
            )
        return self._loop.decisions.should_stop(step)

    def request_stop(self, reason: str = "requested") -> None:
        """End the loop after the current step, which is saved. Safe in a signal handler and from any thread."""
        self._loop.stopping.request(to_text(reason) or "requested")

    def restore(self, which: Which | Checkpoint | os.PathLike[str] = "best") -> Checkpoint:
        """Load a checkpoint into the registered items, also after the run has ended. Raises `CheckpointError`."""
        self._checkpoints.finish_saving()
        self._await_scores_of_own_loop()
        if self._loop.phase is not Phase.RUNNING:
            self._loop.means.close(None)  # They describe the weights that are about to go.
        with naming_urls():
            checkpoint = find_checkpoint(which, self._checkpoints, self._policies.monitor, list(self._last_steps))
            self._parts.registry.restore(checkpoint)
        if self._run_is_open:
            self.emit(CheckpointRestored(checkpoint.step))
        if self.stop is not None and self._loop.phase is not Phase.RUNNING:
            self._loop.end()  # A loop of the user's own is over: what is evaluated next must change no decision.
        return checkpoint

    def flush(self, timeout: float | None = None) -> bool:
        """Wait up to `timeout` seconds, and say whether every backend and the mirror have everything so far.

        Without a `timeout`, the backends get 30 seconds, and the mirror gets as long as it makes progress.
        """
        time_left = countdown(timeout)
        is_stored = super().flush() if timeout is None else super().flush(timeout)
        return self.is_owned_here and self._parts.mirror.wait(time_left()) and is_stored

    def end_training(self) -> None:
        """Internal. Have what is logged from now on change no decision, until a loop begins."""
        self._loop.end()

    def past_events(self) -> Iterable[Event]:
        if (journal := self._journal_with_past) is None:
            return ()
        state = RunState.read(journal)
        past = events_for_listeners(journal, state.voids_in(journal), state.checkpoints)
        # A listener that is built after the loop is meant for what comes next, so it must count that.
        return chain(past, [LoopStarted(self._loop.step + 1, None)] if self._loop.phase is Phase.ENDED else [])

    def never_thin(self, keys: Iterable[str]) -> None:
        super().never_thin(keys)
        self._backends.never_thin(self.thinning.monitored)

    def write(self, event: Event) -> None:
        journal = self._private_journal
        if journal is None or type(event) not in _AT_EVERY_STEP or not self._run_is_open:
            self._backends.write(event)
            return
        # Nobody else has this journal, so these need not pass through its queue and its bus.
        try:
            journal.write(event)
        finally:
            for tracker in self.trackers:
                tracker.emit(event)

    def _complete_write(self, event: Event) -> None:
        if self._journal.lacks(event):
            self._journal.emit(event)
        for tracker in self.trackers:
            tracker.emit_unless_done(event)

    def wait_until_stored(self, timeout: float) -> bool:
        time_left = countdown(timeout)
        is_saved = self._checkpoints.wait(timeout)
        return self._backends.wait_until_stored(time_left()) and is_saved

    def release(self) -> None:
        self._attached_loggers.close()
        self._parts.release()

    def views(self) -> list[tuple[str, str]]:
        return self._backends.views() + self._parts.mirror.views()

    def __repr__(self) -> str:
        best = self.best and f"best {self.best.value:.6g} at step {self.best.step}"
        state = f"stopped ({self.stop.reason})" if self.stop else "open" if self._run_is_open else "ended"
        return f"<Run {short_path(self.dir)}: {', '.join(filter(None, [state, best]))}>"

    def _connect_backends(self) -> None:
        self._journal = journal = own_journal(self.trackers, self.dir) or JournalTracker()
        if self.is_main:
            # The journal comes first: remote backends read it, and it must not depend on another backend's fate.
            self._backends = MultiTracker([journal, *self.trackers])
            self._backends.never_thin(self.thinning.monitored)
            if journal not in self.trackers:  # `write` goes straight to it, so the run's lock has to guard its file.
                self._private_journal, journal.bus.lock = journal, self.bus.lock

    def _walk(self, last: int) -> Iterator[int]:
        self._require_open()
        if self._loop.phase is Phase.RUNNING:
            raise RuntimeError(f"the run is already counting, at step {self.loop_step}; loops cannot be nested")
        return self._loop.walk(last)

    def _require_open(self) -> None:
        if self._run_started is not None and not self._run_is_open:
            raise RuntimeError(f"the run in {self.dir} has ended; call start() for another")

    def _describe_start(self, name: str | None) -> RunStarted:
        self._require_open()
        return self._start

    def _describe_end(self, status: Status, error: str | None) -> RunEnded:
        best = self._checkpoints.best
        ended = super()._describe_end(status, error)
        return dataclasses.replace(ended, best_checkpoint=best and self._checkpoints.relative_path(best))

    def _await_scores_of_own_loop(self) -> None:
        """Wait for the evaluator in a loop of the user's own, which ends only with a restore or with the run."""
        if self._parts.ranks.size == 1 and self._run_is_open and self._loop.phase is not Phase.RUNNING:
            self._loop.await_scores()

    def _warn_of_unused_policies(self) -> None:
        """Warn if a loop of the user's own never asked to stop or to save. A few values are no training."""
        if self._loop.step or max(self._last_steps.values(), default=0) < 3:
            return
        can_stop = any(not isinstance(stopper, KeepsTime) or stopper.duration for stopper in self._policies.stoppers)
        if can_stop and not self._was_asked_to_stop:
            self.warn_once(
                "never asked", "the run could not stop, since neither run.steps nor run.should_stop was used"
            )
        elif self._checkpoints.is_enabled and self._parts.registry.items and not self.checkpoints:
            advice = "count with run.steps, or call run.checkpoint with the step that you log"
            self.warn_once("never saved", f"the run has saved no checkpoint; {advice}")

    def _end_after(self, error: BaseException | None) -> None:
        if is_pruning(error):
            self.request_stop("pruned")
        super()._end_after(error)

    def _end_as(self, status: Status, error: str | None) -> None:
        try:
            self._checkpoints.wait()
            if status == "finished":  # Or else it has been reported, and must not hide what ends the run.
                self._checkpoints.finish_saving()
        except BaseException as failure:
            self._checkpoints.close()
            self._wind_up(status_after(failure), to_text(in_words(failure)))
            raise
        self._wind_up(status, error)
        if self._parts.ray_reporter is not None and status == "finished":
            self._parts.ray_reporter.finish()

    def _wind_up(self, status: Status, error: str | None) -> None:
        try:
            if self._sampler is not None:
                self._sampler.stop()
            if status == "finished":
                self._await_scores_of_own_loop()
            self._loop.end(left_early=self._loop.phase is Phase.RUNNING)
            if self._run_is_open and self.is_owned_here:
                if status == "finished" or self._parts.ranks.size == 1:
                    self._loop.means.finish()
                self._parts.ranks.leave(error)  # Before any wait for delivery, which the others must not share.
                self._loop.late_scores.close()
                self._loop.standing.announce()
                last_step = self._loop.step or self._loop.standing.latest_step
                self._loop.stopping.accept_request(last_step)
                if status == "finished":
                    self._warn_of_unused_policies()
                self._parts.timekeeper.log_totals(last_step)
        finally:
            super()._end_as(status, error)
