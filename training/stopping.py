"""A run's stop, and the reasons to stop that come from outside its policies."""

import os
from functools import partial
from pathlib import Path

from ..common.durations import Pacer
from ..common.plain import to_text
from ..policies.base import Stop, Stopper
from ..trackers.base import ResultTracker
from ..trackers.events import RunStopped
from .announcing import change_and_announce

STOP_NAME = "STOP"
# A local disk answers in microseconds.
_SLOW_SECONDS = 0.0005


class _Request(Stop):
    """A stop that no stopper would repeat in a resumed run, so that the journal has to say so."""


class Stopping:
    """Holds a run's `stop`. The first one that is accepted is final, and is announced on the run's tracker."""

    def __init__(self, tracker: ResultTracker) -> None:
        self.stop: Stop | None = None
        self._tracker = tracker
        self._inherited: Stop | None = None
        self._requested: str | None = None

    @property
    def is_pausing(self) -> bool:
        """Whether the run has stopped so as to go on in another job."""
        return self.stop is not None and self.stop.resumable

    def request(self, reason: str) -> None:
        """Ask for a stop at the next decision. It takes no lock, so a signal handler may call it."""
        self._requested = self._requested or reason

    def inherit(self, stop: Stop | None) -> None:
        """Take over an earlier job's stop that no stopper could find again."""
        self._inherited = stop

    def known_stop(self, step: int) -> Stop | None:
        """A stop for which no stopper has to be asked: the run's, an earlier job's, or one that was requested."""
        return self.stop or self._inherited or (None if self._requested is None else self._as_requested(step))

    def accept(self, stop: Stop | None) -> Stop | None:
        """Make `stop` the run's, unless that has one. Returns the run's."""
        if stop is not None and self.stop is None:
            with self._tracker.bus.lock:
                if self.stop is None:  # pyright: ignore[reportUnnecessaryComparison] - another thread may have been first
                    change_and_announce(self._tracker, RunStopped, partial(self._take, stop))
        return self.stop

    def accept_request(self, step: int) -> None:
        """Record a request that came too late for any decision."""
        if self._requested is not None:
            self.accept(self._as_requested(step))

    def _take(self, stop: Stop) -> RunStopped:
        self.stop, is_requested = (Stop(**vars(stop)), True) if type(stop) is _Request else (stop, False)
        return RunStopped(int(stop.step), to_text(stop.reason), to_text(stop.message), stop.resumable, is_requested)

    def _as_requested(self, step: int) -> Stop:
        return _Request(step, self._requested or "", f"run.request_stop({self._requested!r}) was called.")


class StopFile(Stopper):
    """Stops while `run_dir` holds a file named STOP."""

    def __init__(self, run_dir: Path) -> None:
        self._path = os.fsencode(run_dir / STOP_NAME)
        self._pacer = Pacer(_SLOW_SECONDS)

    def __call__(self, step: int | None = None) -> Stop | None:
        if not self._pacer.may_look():
            return None
        if os.access(self._path, os.F_OK):
            return Stop(step or 0, "stop_file", f"The run folder holds a file named {STOP_NAME}. Remove it to go on.")
        self._pacer.has_looked()
        return None
