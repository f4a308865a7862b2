"""Bringing what another process logs into a run, and letting it count at the moments at which the run decides."""

import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from ...common.durations import Pacer
from ...common.errors import report, warn
from ...listeners.logs.base import FIRST_DATE, LogError, Request
from ...listeners.logs.reading import Log, Source
from ...policies.decide import PolicySet
from ...trackers.base import ResultTracker
from ...trackers.events import FrozenDict, MetricsLogged
from ...trackers.values import join_key
from ..checkpoints.manager import CheckpointManager
from ..step_values import StepValues

_POLL_SECONDS = 0.1
_REMOTE_POLL_SECONDS = 0.5
_CLOCK_SKEW_SECONDS = 600.0
_SECONDS_FOR_LAST_POLL = 5.0
_SLOW_SECONDS = 0.002


class Past(NamedTuple):
    """What a run has already: when its first job began, the last step of each key, and whether it has yet to train."""

    began: float
    last_steps: Mapping[str, int]
    is_new: bool


class Follower:
    """Reads one log for a run. A file is read when asked, and MLflow in the background.

    It passes over what an earlier run left in the log, and what the run has already.
    """

    def __init__(self, log: Log, prefix: str | None, past: Past) -> None:
        self._log = log
        self._prefix = prefix
        self._since, self._known, self._is_new = past
        self._arrived: queue.SimpleQueue[MetricsLogged] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._is_first_poll = True
        self._pacer = Pacer(_SLOW_SECONDS)
        self._thread: threading.Thread | None = None
        if not log.may_block:
            self._poll(log.poll)  # A log that is there but cannot be read is the caller's error.
        if log.may_block:  # That may have shown only now.
            self._read_in_background()

    def take(self, *, now: bool = False) -> Iterator[MetricsLogged]:
        """What has been logged since the last call. Unless it is needed `now`, a slow file may be left for later."""
        if self._thread is None and self._log.may_block:
            self._read_in_background()
        elif self._thread is None and (self._pacer.may_look() or now):
            self._poll_guarded(self._log.poll)
            self._pacer.has_looked()
        while not self._arrived.empty():
            yield self._arrived.get()

    def close(self) -> None:
        """Have a log that is read in the background read one last time. What that finds can still be taken."""
        self._closed.set()
        if self._thread is not None:
            self._thread.join(_SECONDS_FOR_LAST_POLL)
        if self._log.problem is not None:
            report(f"the run followed a log that it could not read to the end. {self._log.problem}")

    def _read_in_background(self) -> None:
        def work() -> None:
            while not self._closed.is_set():
                self._poll_guarded(self._log.poll)
                self._closed.wait(_REMOTE_POLL_SECONDS)
            if self._log.problem is None:
                self._poll_guarded(self._log.read)

        self._thread = threading.Thread(target=work, name="resultbus-follow", daemon=True)
        self._thread.start()

    def _poll_guarded(self, read: Callable[[], Iterator[object]]) -> None:
        try:
            self._poll(read)
        except Exception as error:
            cause = error if isinstance(error, LogError) else f"{self._log.name}: {type(error).__name__}: {error}"
            self._log.request.report_once(
                str(cause), f"the run goes on, but misses values of the log that it follows. {cause}"
            )

    def _poll(self, read: Callable[[], Iterator[object]]) -> None:
        for event in read():
            if type(event) is not MetricsLogged:
                continue
            if self._is_left_over(event):
                self._log.request.report_once(
                    "left over", f"{self._log.name} has values from before this run, which are ignored"
                )
                continue
            step, metrics = event.step, {join_key(self._prefix, key): value for key, value in event.metrics.items()}
            new = {key: value for key, value in metrics.items() if key not in self._known or step > self._known[key]}
            if new:
                date = event.time if event.time >= FIRST_DATE else None
                self._arrived.put(MetricsLogged(FrozenDict(new), step, time=date))
        self._is_first_poll = False

    def _is_left_over(self, event: MetricsLogged) -> bool:
        if event.time < FIRST_DATE:
            # Without times, a later job of this run could not tell such values from its own.
            if self._is_first_poll and self._is_new:
                raise LogError(f"{self._log.name}: has values from before this run, and no times; remove it first")
            return False
        # What a file gets after the first look is new, even if the other machine's clock is a little behind.
        came_later = not self._is_first_poll and self._thread is None
        return event.time < self._since - (_CLOCK_SKEW_SECONDS if came_later else 0)


class LateScores:
    """Logs to the run what its followed logs have gained, each value at its own step, and prunes by those scores.

    That happens only while `values_count`. Between loops a score would change no decision, so it waits for the next.
    """

    def __init__(
        self,
        tracker: ResultTracker,
        checkpoints: CheckpointManager,
        policies: PolicySet,
        values: StepValues,
        values_count: Callable[[], bool],
    ) -> None:
        self._tracker = tracker
        self._checkpoints = checkpoints
        self._policies = policies
        self._values = values
        self._values_count = values_count
        self._followers: list[Follower] = []
        self._waits: list[float] = []
        """For each followed log, for how many seconds of silence the end of the loop waits for the last score."""
        self._given_up_on: int | None = None

    @property
    def is_used(self) -> bool:
        """Whether the run follows a log. Every rank knows that, though only rank 0 reads it."""
        return bool(self._waits)

    def follow(self, source: Source, prefix: str | None, wait: float, past: Past) -> None:
        """Begin to follow a log. The arguments are those of `run.follow`."""
        self._waits.append(wait)
        self._checkpoints.awaits_scores = True
        if self._checkpoints.registry.ranks.is_main:
            rules = self._policies.checkpoints
            if rules is not None and not self._followers and rules.schedules_by_value == rules.schedule.alternatives():
                warn("a score that comes later cannot make a `best` schedule save; add a schedule such as `every`")
            start = join_key(prefix, "") if prefix else ""
            keys = {key.removeprefix(start) for key in self._policies.followed_keys if key.startswith(start)}
            self._followers.append(Follower(Log(source, Request(keys)), prefix, past))

    def catch_up(self, *, now: bool = False) -> bool:
        """Log the new values, and say whether there were any. Unless they are needed `now`, a slow file may wait."""
        if not self._followers or not self._values_count() or not self._log_new_values(now=now):
            return False
        self._checkpoints.prune_by_late_scores()
        return True

    def await_last_score(self) -> None:
        """Wait until the newest checkpoint has its score, or the followed logs have been silent for too long."""
        self.catch_up(now=True)
        wait = max(self._waits, default=0.0)
        if not (wait and self._followers and self._values_count()):
            return
        deadline = time.monotonic() + wait
        while (step := self._checkpoints.newest_unscored) is not None:
            if step == self._given_up_on:
                return
            if time.monotonic() > deadline:
                self._given_up_on = step
                warn(f"the followed log has no score for the checkpoint of step {step}, so that one is not ranked")
                return
            time.sleep(_POLL_SECONDS)
            if self.catch_up(now=True):
                deadline = time.monotonic() + wait

    def close(self) -> None:
        """Record what the logs still hold, and stop following them, at the end of the run."""
        self._log_new_values(now=True)
        for follower in self._followers:
            follower.close()
        self._log_new_values(now=False)
        self._followers = []

    def _log_new_values(self, *, now: bool) -> bool:
        events = [event for follower in self._followers for event in follower.take(now=now)]
        with self._tracker.bus.lock:
            self._values.is_listening = False  # These are not about the step under way.
            try:
                for event in events:
                    self._tracker.emit(event)
            finally:
                self._values.is_listening = True
        return bool(events)
