"""A run: one tracker that ties the backends, the policies and the checkpoints together."""

import dataclasses
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from ..listeners.adapter import ResultListenerAdapter
from ..listeners.series import Point
from ..policies.base import Stop
from ..trackers.base import ResultTracker
from ..trackers.common.errors import ConfigError, InvalidValueError, located
from ..trackers.events import (
    CheckpointRestored,
    Event,
    LoopEnded,
    LoopStarted,
    RunEnded,
    RunStarted,
    Status,
    StepEnded,
    frozen,
)
from ..trackers.factory import make_trackers
from ..trackers.journal import JournalTracker
from ..trackers.journal_format import JOURNAL_NAME
from ..trackers.multi import MultiTracker
from ..trackers.values import to_plain, to_step, to_text
from .assembly import build_policies
from .checkpointing import Checkpointer
from .config import RunConfig, as_record, validate
from .config_file import read_config, to_yaml
from .folder import RunFolder
from .items import Item, check_item
from .overrides import with_overrides
from .steps import Steps
from .stopping import Referee
from .store import Checkpoint, CheckpointStore


def start(
    config: str | os.PathLike[str] | Mapping[str, Any] | RunConfig | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> "Run":
    """Start a run from a YAML, TOML or JSON file, a dict or a :class:`RunConfig`.

    `overrides` sets single settings by their path, as in ``{"stop.0.patience": 3}``. A bad config raises one
    `ConfigError` that names its place, and leaves no run folder behind.
    """
    path = Path(config) if isinstance(config, str | os.PathLike) else None
    with located(source=path and str(path)):
        data = read_config(path.expanduser()) if path else RunConfig() if config is None else config
        return Run(validate(with_overrides(data, overrides or {})))


class Run(ResultTracker):
    """A training run, made by :func:`start`. What is logged goes to its journal and its `trackers`.

    `dir` is the run folder, and `params` is the config's section of that name.
    """

    def __init__(self, config: RunConfig) -> None:
        super().__init__()
        # Everything that can be wrong with the config shows before the folder is created.
        policies = build_policies(config, self)
        with located("dir"):
            self._folder = RunFolder(Path(config.dir))
        with located("trackers"):
            self.trackers = tuple(make_trackers(config.trackers))
        with located("dir"):
            self._folder.claim(to_yaml(as_record(config)))

        self.dir = self._folder.path
        self.params = config.params
        self._start = RunStarted(uuid.uuid4().hex, to_plain(config.name), frozen(to_plain(config.tags)), self.dir)
        journal = next(filter(self._is_own_journal, self.trackers), None)
        journal = journal if isinstance(journal, JournalTracker) else JournalTracker()
        # The journal comes first: remote backends read it, and it must not depend on another backend's fate.
        self._backends = MultiTracker([journal, *self.trackers])
        self._monitor = policies.monitor and ResultListenerAdapter(self, policies.monitor)
        self._referee = Referee(self, policies.stoppers, self._monitor)
        store = CheckpointStore(self.dir / "checkpoints", self._start.id, journal.sync)
        self._checkpointer = Checkpointer(self, self.dir, store, policies.checkpoints, self._monitor)
        self._steps_begun = 0
        self._loop_ended = False
        self.start_run()
        self.log_params(self.params)

    @property
    def best(self) -> Point | None:
        """The `step` and `value` of the monitored metric's best, saved or not."""
        return self._monitor and self._monitor.best_point

    @property
    def stop(self) -> Stop | None:
        """Why the run stopped early, or None."""
        return self._referee.stop

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The checkpoints that are kept, in step order."""
        return self._checkpointer.all

    @property
    def best_checkpoint(self) -> Checkpoint | None:
        """The saved checkpoint with the best monitored value. It is never deleted."""
        return self._checkpointer.best

    def register(self, **items: Item) -> None:
        """Make `items` part of each checkpoint: objects with `state_dict` and `load_state_dict`, or a `Saver`."""
        registered = self._checkpointer.items
        for name, item in items.items():
            check_item(name, item)
            if any(other != name and other.lower() == name.lower() for other in [*registered, *items]):
                raise ConfigError(f"cannot register {name!r}: on macOS and Windows another item has the same file name")
        registered.update(items)

    def steps(self, n: int) -> Steps:
        """Count from 1 to `n`. After each body, save a checkpoint if one is due, and end if a stopper says so.

        The step at which the loop ends is saved, except after divergence. After `break` or an exception nothing is
        saved, with a warning if the best has no checkpoint. Another call counts on from where this one ended.
        """
        last = _to_count(n, "the number of steps")
        return Steps(lambda: self._walk(last), max(0, last - self._steps_begun))

    def checkpoint(self, step: int, *, force: bool = False) -> Checkpoint | None:
        """Save `step` if a schedule or `force` says so, then delete what no keeper wants. Returns its checkpoint.

        A step is saved at most once. If saving fails, the error is raised and the earlier checkpoints are untouched.
        """
        if self._in_forked_child():
            return None
        return self._checkpointer.save_if_due(_to_count(step, "a checkpoint's step"), force=force)

    def should_stop(self, step: int | None = None) -> Stop | None:
        """The `Stop`, if training should end by `step`. The first one is final, and is recorded in every tracker."""
        if self._in_forked_child():
            return self.stop
        step = self._loop_step if step is None else to_step(step)
        if self._loop_ended and self.stop is None and step is not None and step > self._steps_begun:
            self.warn_once(
                "asked after the loop",
                f"asked about step {step}, but the loop has ended, so new values move no decision; "
                "to train on, use run.steps() again",
            )
        return self._referee.decide(step)

    def request_stop(self, reason: str = "requested") -> None:
        """End the loop after the current step, which is saved. Safe in a signal handler and from any thread."""
        self._referee.request(to_text(reason) or "requested")

    def restore(self, which: Literal["best", "last"] | int | Checkpoint = "best") -> Checkpoint:
        """Load a checkpoint into the registered items, also after the run has ended. Raises `CheckpointError`."""
        checkpoint = self._checkpointer.restore(which)
        if self._run_is_open:
            self.emit(CheckpointRestored(checkpoint.step))
        if self.stop is not None and self._loop_step is None:
            self._end_loop()  # A loop of the user's own is over: what is evaluated next must move no decision.
        return checkpoint

    def write(self, event: Event) -> None:
        self._backends.emit(event)

    def wait_until_stored(self, timeout: float) -> bool:
        return self._backends.flush(timeout)

    def release(self) -> None:
        self._folder.release()

    def views(self) -> list[tuple[str, str]]:
        return self._backends.views()

    def _is_own_journal(self, tracker: ResultTracker) -> bool:
        return isinstance(tracker, JournalTracker) and tracker.path in (None, self.dir / JOURNAL_NAME)

    def _walk(self, last: int) -> Iterator[int]:
        self._require_open()
        if self._loop_step is not None:
            raise RuntimeError(f"run.steps() is already counting, at step {self._loop_step}; loops cannot be nested")
        first = self._steps_begun + 1
        if first > last or self.should_stop(self._steps_begun):
            return
        self._loop_ended = False
        self.emit(LoopStarted(first, last))
        try:
            for step in range(first, last + 1):
                self._loop_step = self._steps_begun = step
                yield step
                if self._loop_ended or self._finish_step(step, last):
                    break
        except BaseException:
            self._end_loop(left_early=True)
            raise
        self._end_loop()

    def _finish_step(self, step: int, last: int) -> Stop | None:
        self.checkpoint(step)
        stop = self.should_stop(step)
        diverged = stop is not None and stop.reason == "divergence"
        if (stop or step == last) and not diverged:
            self.checkpoint(step, force=True)
        self.emit(StepEnded(step))
        return stop

    def _end_loop(self, *, left_early: bool = False) -> None:
        if self._loop_ended or os.getpid() != self._owner_pid:
            return
        with self.bus.lock:
            self._referee.settle(self._loop_step)
            self._loop_step, self._loop_ended = None, True
            self.emit(LoopEnded(self._steps_begun or None))
        if left_early:
            self._checkpointer.warn_of_unsaved_work()

    def _require_open(self) -> None:
        if self._run_started is not None and not self._run_is_open:
            raise RuntimeError(f"the run in {self.dir} has ended; call start() for another")

    def _describe_start(self, name: str | None) -> RunStarted:
        self._require_open()
        return self._start

    def _describe_end(self, status: Status, error: str | None) -> RunEnded:
        best = self.best_checkpoint
        ended = super()._describe_end(status, error)
        return dataclasses.replace(ended, best_checkpoint=best and self._checkpointer.relative_path(best))

    def _end_as(self, status: Status, error: str | None) -> None:
        try:
            self._end_loop(left_early=self._loop_step is not None)
        finally:
            super()._end_as(status, error)


def _to_count(value: object, what: str) -> int:
    count = to_step(value)
    if count < 0:
        raise InvalidValueError(f"{what} cannot be negative, got {count}")
    return count
