"""The tracker interface: log calls in, events out."""

import dataclasses
import os
import sys
import threading
import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from ..common import process
from ..common.errors import FailureReporter, ResultbusError, in_words, report, warn
from ..common.interrupts import uninterrupted
from ..common.plain import to_text
from ..common.settings.capture import ConfigTracker
from ..common.settings.checks import Cadence, Texts
from .bus import Bus
from .events import (
    Event,
    FrozenDict,
    MediaKind,
    MediaLogged,
    MetricsLogged,
    ParamsLogged,
    RunEnded,
    RunRenamed,
    RunStarted,
    Status,
    frozen,
)
from .exits import DataLossError, end_at_exit, fail_at_exit, forget_at_exit, status_after
from .media import Content, name_of_file
from .thinning import Thinner, Thinning
from .values import STEP_LIMIT, join_key, refusal, to_metrics, to_params, to_step

TrackerT = TypeVar("TrackerT", bound="ResultTracker")

_START_AND_END = frozenset({RunStarted, RunEnded})


class ResultTracker(ConfigTracker, ABC):
    """Records a run's params, metrics and media, and publishes each as an event on its `bus`.

    A backend implements :meth:`write`, and as needed :meth:`wait_until_stored`, :meth:`release` and :meth:`views`.
    A backend's failure is reported and never raised into a log call. If no other backend has what it lost, the end of
    the run raises :class:`DataLossError`.

    Any thread may log. A tracker belongs to the process that made it: in a forked child a log call raises.
    As a context manager it starts a run, and ends it as finished, failed (an exception) or killed (Ctrl-C).
    A run that is still open when the script exits is ended then.

    `every` (steps, or a duration) and `metrics` (patterns such as ``val/*`` or ``!grad/*``) thin what the backend
    stores. The bus still carries everything, and a key that a policy monitors is never thinned.
    """

    secret_settings: ClassVar[tuple[str, ...]] = ()
    """The settings that a run's stored config and its params show as ``***``."""

    def __init__(self, *, every: Cadence | None = None, metrics: Texts | None = None) -> None:
        self.bus = Bus()
        """Carries every event, thinned or not: `bus.subscribe(receiver, event_type)`."""
        self._owner_pid = process.pid
        self._run_started: RunStarted | None = None
        self._run_is_open = False
        self.loop_step: int | None = None
        """The step of the run's loop that is under way, or None. Values that are logged now count at it."""
        self.hold_back: Callable[[FrozenDict[float], int | None], FrozenDict[float]] | None = None
        """Internal. Gets the values and the step of a log call, and returns those that are to be logged now."""
        self.unusable_values: dict[str, str] = {}
        """Internal. What is wrong with each monitored key for which a foreign logger has given no number."""
        self._last_steps: dict[str, int] = {}
        self._last_media_steps: dict[tuple[MediaKind, str], int] = {}
        self._warned: set[Hashable] = set()
        self._unwritten: deque[Event] = deque()
        self.is_writing = False
        """Internal. Whether a backend is in the middle of a write."""
        self._failure: str | None = None
        """The first of the backend's in this run."""
        self._has_told_of_loss = False
        self._report_failure = FailureReporter(type(self).__name__)
        self.thinning = Thinning() if every is None and metrics is None else Thinning.of(every, metrics)
        """Internal. `every` and `metrics`, with the keys that are exempt."""
        self._thinner = Thinner(self.thinning) if self.thinning.thins else None

    # What users call

    def start_run(self, run_name: str | None = None) -> None:
        """Start a run. If one is under way, only give it the name."""
        if not self.is_owned_here:
            return
        name = None if run_name is None else to_text(run_name)
        with self.bus.lock:
            if not self._run_is_open:
                started = self._describe_start(name)
                end_at_exit(self._end_after)
                self.emit(started)
            elif name is not None:
                self.emit(RunRenamed(name))

    def log_params(self, params: object, prefix: str | None = None) -> None:
        """Record settings: a mapping, `ConfigTracker`, dataclass, pydantic model, namespace or OmegaConf config.

        Nested ones are flattened with ``/``. What has no JSON form is stored as its text.
        """
        self._require_own_process()
        if flat := to_params(params, prefix):
            with self.bus.lock:
                if self._run_started is None:
                    self.start_run()
                self.emit(ParamsLogged(frozen(flat)))
            self._tell_of_losses()

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None, prefix: str | None = None) -> None:
        """Record values as one event. When this returns, local files hold them and every receiver has run.

        `prefix` and nested mappings join with ``/``. An omitted `step` is one more than the last step of these keys,
        or the loop step if that is larger. After `end_run`, values are added to the run that ended.

        Raises :class:`InvalidValueError` for what is not a number, after the call's other values are logged.
        """
        if process.pid != self._owner_pid:
            self._require_own_process()
        values, refused = to_metrics(metrics, prefix)
        if step is not None and (type(step) is not int or not 0 <= step < STEP_LIMIT):
            step = to_step(step)
        if self.hold_back is not None:
            values = self.hold_back(values, step)
        if values:
            with self.bus.lock, uninterrupted:
                if self._run_started is None:
                    self.start_run()
                step = self._next_step(values) if step is None else step
                for key in values:
                    self._last_steps[key] = step
                self._emit_locked(MetricsLogged(values, step, self.loop_step))
            if not self._run_is_open:
                self._tell_of_losses()
        if refused:
            raise refusal(refused)

    def log_image(self, key: str, value: Any, step: int | None = None, prefix: str | None = None) -> None:
        """Record a NumPy array or a tensor (channels first or last), a PIL image or a matplotlib figure.

        A batch becomes a grid. Numbers from 0 to 1, or whole ones to 255, span black to white; any other range is
        stretched to fit. If the channels could be at either end, a torch tensor has them first and anything else last.
        A list becomes a grid too, and a figure stays open. `step` and `prefix` are as in :meth:`log_metrics`. Raises
        :class:`InvalidValueError`.
        """
        self._log_media("image", join_key(prefix, key), value, step)

    def log_text(self, key: str, value: str, step: int | None = None, prefix: str | None = None) -> None:
        """Record a text. Every backend shows it as it is, and never as Markdown or HTML."""
        self._log_media("text", join_key(prefix, key), value, step)

    def log_histogram(self, key: str, value: Any, step: int | None = None, prefix: str | None = None) -> None:
        """Record how the numbers of an array, a tensor or a list are spread, in 64 bins."""
        self._log_media("histogram", join_key(prefix, key), value, step)

    def log_table(self, key: str, value: Any, step: int | None = None, prefix: str | None = None) -> None:
        """Record a list of dicts, one for each row, or a DataFrame, whose index becomes a column if it has labels.

        A cell holds a number, a text, or a list, array or dict of those.
        """
        self._log_media("table", join_key(prefix, key), value, step)

    def log_file(self, path: str | os.PathLike[str], key: str | None = None) -> None:
        """Record a copy of a file as it is now. `key` defaults to its name.

        The copy is no more readable than the original.
        """
        self._log_media("file", join_key(None, key or name_of_file(path)), path, self.loop_step or 0)

    def flush(self, timeout: float = 30) -> bool:
        """Wait up to `timeout` seconds, and say whether every backend has stored everything logged so far."""
        if not self.is_owned_here:
            return False
        try:
            return self.wait_until_stored(timeout) and self._failure is None
        except Exception as error:
            self._report_failure(error)
            return False

    def end_run(self, success: bool = True) -> None:
        """End the run as finished or failed, and release its files and threads. Repeating it is harmless.

        Raises :class:`DataLossError`, once, if not all could be stored.
        """
        self._end("finished" if success else "failed", None, sys.exc_info()[1])

    def __enter__(self: TrackerT) -> TrackerT:
        self.start_run()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, trace: object) -> None:
        self._end_after(error)

    # What backends implement

    @abstractmethod
    def write(self, event: Event) -> None:
        """Store one event, and ignore the kinds that this backend has no use for.

        Calls never overlap. A run's first event is :class:`RunStarted`.
        """

    def wait_until_stored(self, timeout: float) -> bool:
        """Wait for writes that are still under way, and say whether they are done. May overlap :meth:`write`."""
        return True

    def release(self) -> None:
        """Free files and threads. Called after :class:`RunEnded`, and again after each event that comes later."""

    def views(self) -> list[tuple[str, str]]:
        """The summary's rows for this backend: its name, with the command, address or path that shows the run."""
        return []

    # What listeners and wrapping trackers call

    def emit(self, event: Event) -> None:
        """Write a ready-made event to the backend, then publish it."""
        if process.pid != self._owner_pid:
            return
        with self.bus.lock, uninterrupted:
            self._emit_locked(event)

    def pass_on(self, event: Event) -> None:
        """Internal. Like `emit`, for the `write` of a wrapping tracker, during which signals are held back already."""
        if process.pid != self._owner_pid:
            return
        with self.bus.lock:
            self._emit_locked(event)

    def losses(self) -> list[str]:
        """Internal. What this run has lost for good if it ends now, or has lost by its end, with the remedy."""
        if self._failure is None:
            return []
        return [
            f"{type(self).__name__} has failed to store a part of the run ({self._failure}). Mend that, and run again"
        ]

    @property
    def keeps_everything(self) -> bool:
        """Internal. Whether the backend stores all that is logged, so that another's failure is no loss."""
        return False

    def past_events(self) -> Iterable[Event]:
        """Internal. What a listener that is built now has to hear first. Only a run that was resumed has any."""
        return ()

    def count_on_from(self, event: Event) -> None:
        """Internal. Have omitted steps go on from those of `event`, which an earlier job has logged."""
        if type(event) is MetricsLogged:
            for key in event.metrics:
                self._last_steps[key] = event.step
        elif type(event) is MediaLogged:
            self._last_media_steps[event.kind, event.key] = event.step

    def never_thin(self, keys: Iterable[str]) -> None:
        """Store every value of `keys`, whatever `every` and `metrics` say. Each listener asks this for its key."""
        self._thin_by(dataclasses.replace(self.thinning, monitored=self.thinning.monitored.union(keys)))

    def thin_like(self, other: Thinning) -> None:
        """Internal. Take over the `every` and `metrics` of `other`, where this tracker has none of its own."""
        self._thin_by(self.thinning.or_else(other))

    @property
    def has_started(self) -> bool:
        """Whether a run was ever started, as the first log call does."""
        return self._run_started is not None

    @property
    def last_steps(self) -> Mapping[str, int]:
        """Internal. The step of each key's latest value in this run. It follows what is logged later."""
        return self._last_steps

    @property
    def is_owned_here(self) -> bool:
        """Internal. False in a forked child."""
        return process.pid == self._owner_pid

    def warn_once(self, topic: Hashable, message: str) -> None:
        """Give a `ResultbusWarning`, unless this run has had one about `topic`. In a run, only rank 0 warns."""
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)

    # Internals, some of which Run extends

    def _log_media(self, kind: MediaKind, key: str, value: Any, step: int | None) -> None:
        self._require_own_process()
        step = None if step is None else to_step(step)
        content = Content.of(kind, key, value)
        with self.bus.lock, uninterrupted:
            if self._run_started is None:
                self.start_run()
            if step is None:
                step = self._step_after([(kind, key)], self._last_media_steps.get((kind, key), 0))
            self._last_media_steps[kind, key] = step
            self._emit_locked(content.event(key, step, self.loop_step))
        self._tell_of_losses()

    def _emit_locked(self, event: Event) -> None:
        """Write `event`, then have the receivers hear it. The caller holds the bus's lock, and holds signals back."""
        bus, unwritten = self.bus, self._unwritten
        unwritten.append(event)
        # A signal handler, or a listener of an inner tracker, may log in the middle of a write. It waits its turn.
        while unwritten and not self.is_writing:
            event = unwritten.popleft()
            if type(event) in _START_AND_END:
                self._follow_run(event)
            try:
                self.is_writing = True
                if bus.has_receivers:
                    bus.queue.append(event)
                if self._thinner is None:
                    self.write(event)
                else:
                    self._write_thinned(self._thinner, event)
            except Exception as error:
                self._note_failure(error)
            finally:
                self.is_writing = False
                try:
                    if bus.queue:
                        bus.deliver()
                finally:
                    if not self._run_is_open:
                        self._let_go()

    def _let_go(self) -> None:
        if self._run_started is not None:
            uninterrupted.unwrap_at_exit()
        try:
            self.release()
        except Exception as error:
            self._note_failure(error)

    def _write_thinned(self, thinner: Thinner, event: Event) -> None:
        for kept in thinner.thin(event):
            self.write(kept)
        keys = thinner.keys_if_none_matched() if type(event) is RunEnded else None
        if keys:
            patterns = ", ".join(self.thinning.metrics or ())
            report(f"the `metrics` of {type(self).__name__} ({patterns}) matched none of {', '.join(keys[:10])}")

    def _thin_by(self, thinning: Thinning) -> None:
        with self.bus.lock:
            self.thinning = thinning
            self._thinner = (self._thinner or Thinner(thinning)).by(thinning) if thinning.thins else None

    def _follow_run(self, event: Event) -> None:
        if type(event) is RunStarted:
            if self._run_is_open:
                self._end_as("finished", None)
            self._run_started, self._run_is_open = event, True
            self._failure, self._has_told_of_loss = None, False
            self._last_steps.clear()
            self._last_media_steps.clear()
            self._warned.clear()
        elif type(event) is RunEnded:
            self._run_is_open = False
            forget_at_exit(self._end_after)

    def _describe_start(self, name: str | None) -> RunStarted:
        return RunStarted(uuid.uuid4().hex, name)

    def _describe_end(self, status: Status, error: str | None) -> RunEnded:
        return RunEnded(status, error, views=tuple(self._guarded_views()))

    def _guarded_views(self) -> list[tuple[str, str]]:
        views: list[tuple[str, str]] = []
        try:
            views.extend((name, to_text(view)) for name, view in self.views())
        except Exception as error:
            self._report_failure(error)
        return views

    def _end_after(self, error: BaseException | None) -> None:
        status = status_after(error)
        described = None if status == "finished" else to_text(in_words(error))
        self._end(status, described, error)

    def _end(self, status: Status, described: str | None, on_its_way: BaseException | None) -> None:
        was_open = self._run_is_open
        try:
            self._end_as(status, described)
        except BaseException as failure:
            self._tell_of_losses(failure, again=was_open)
            raise
        self._tell_of_losses(on_its_way, again=was_open)  # Even if a receiver's or a thread's log call has met them.

    def _tell_of_losses(self, on_its_way: BaseException | None = None, *, again: bool = False) -> None:
        """Once the run has ended, raise what it has lost. An exception that is `on_its_way` is not hidden.

        The loss is then reported. The script may yet catch that exception, so the process is made to fail as it exits.
        """
        is_due = not self._run_is_open and self.is_owned_here and (again or not self._has_told_of_loss)
        losses = self.losses() if is_due else []
        if not losses:
            return
        self._has_told_of_loss = True
        message = ". Also, ".join(losses)
        is_exit = isinstance(on_its_way, SystemExit)
        if on_its_way is None or (is_exit and status_after(on_its_way) == "finished"):
            if not threading.main_thread().is_alive():  # Python is exiting, and ignores what its hooks raise.
                fail_at_exit()
            raise DataLossError(message)
        report(message)
        if not is_exit:
            fail_at_exit()

    def _end_as(self, status: Status, error: str | None) -> None:
        if not self.is_owned_here:
            return
        with self.bus.lock:
            if self._run_is_open:
                self.emit(self._describe_end(status, error))

    def _next_step(self, keys: Mapping[str, float]) -> int:
        last_steps = self._last_steps
        last = max([last_steps[key] for key in keys if key in last_steps], default=0)
        return self._step_after(keys, last) if self.loop_step is None else max(last + 1, self.loop_step)

    def _step_after(self, keys: Collection[Hashable], last: int) -> int:
        """The step for a log call without one. `last` is the last step of its `keys`."""
        return max(last + 1, self.loop_step or 0)

    def _note_failure(self, error: Exception) -> None:
        self._failure = self._failure or in_words(error)
        self._report_failure(error)

    def _require_own_process(self) -> None:
        # Asked before taking the lock: a child may have inherited it from a thread that does not exist there.
        if not self.is_owned_here:
            raise ResultbusError(
                f"this {type(self).__name__} belongs to process {self._owner_pid}, and its fork {process.pid} can "
                "store nothing in it; return the values to that process, and log them there"
            )


def output_folder(run: RunStarted) -> Path:
    """Where a backend that was given no path writes: the run folder, or else a new one under ``runs/``."""
    return run.dir or Path("runs", f"{datetime.fromtimestamp(run.time):%Y%m%d-%H%M%S}-{run.id[:6]}").absolute()
