"""A tracker that writes to several others."""

import time
from collections.abc import Iterable
from contextlib import ExitStack

from .base import ResultTracker
from .common.errors import ConfigError
from .common.settings import as_list
from .events import Event, RunEnded


class MultiTracker(ResultTracker):
    """Passes each event to `trackers` in turn. One log call is one event, on this bus and on each of theirs.

    A tracker that fails disturbs neither the others nor the listeners.
    """

    def __init__(self, trackers: Iterable[ResultTracker]) -> None:
        super().__init__()
        given = as_list(trackers)
        for index, tracker in enumerate(given):
            if not isinstance(tracker, ResultTracker):
                raise ConfigError(f"expected a ResultTracker, got {tracker!r}; see make_tracker", "trackers", index)
        self.trackers: tuple[ResultTracker, ...] = tuple(dict.fromkeys(given))

    def write(self, event: Event) -> None:
        if type(event) is not RunEnded:
            for tracker in self.trackers:
                tracker.emit(event)
            return
        # Ctrl-C while one backend waits for its server must not leave the others open.
        with ExitStack() as endings:
            for tracker in reversed(self.trackers):
                endings.callback(tracker.emit, event)

    def wait_until_stored(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        stored = [tracker.flush(max(0, deadline - time.monotonic())) for tracker in self.trackers]
        return all(stored)

    def views(self) -> list[tuple[str, str]]:
        return [view for tracker in self.trackers for view in tracker._guarded_views()]
