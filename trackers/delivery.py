"""Running a feed in the background, so that no log call waits for a server."""

import threading
import time
from collections.abc import Callable

from .common.notices import report
from .feed import Feed

_POLL_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 30.0
# Clients retry inside a call for minutes without a word. Whoever waits for one is told sooner.
_SILENCE_SECONDS = 10.0


class Delivery:
    """A thread that keeps a feed up to date. A failure pauses it, with one report then and one when it recovers."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._wake = threading.Event()
        self._progress = threading.Condition()
        self._progress_at = time.monotonic()
        self._paused = False
        self._closed = False
        # A daemon, because a call to a frozen server cannot be interrupted and must not keep the process alive.
        self._thread = threading.Thread(target=self._work, name="resultbus-delivery", daemon=True)
        self._thread.start()

    def wait(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for what is in the journal now, and say whether it has arrived."""
        deadline = time.monotonic() + timeout
        return self._wait_until(lambda _: deadline)

    def finish(self, give_up_after: float) -> bool:
        """Wait while there is progress, then end the thread. Returns whether everything has arrived."""
        try:
            delivered = self._wait_until(lambda quiet_since: quiet_since + give_up_after)
        finally:
            self._closed = True
            self._wake.set()
        self._thread.join(_SILENCE_SECONDS if delivered else 0.1)
        return delivered

    def _wait_until(self, deadline: Callable[[float], float]) -> bool:
        target, began = self._feed.end(), time.monotonic()
        with self._progress:
            while self._feed.position < target:
                now = time.monotonic()
                quiet_since = max(began, self._progress_at, self._feed.destination.busy_until)
                if now >= deadline(quiet_since):
                    return False
                if now >= quiet_since + _SILENCE_SECONDS:
                    self._pause(f"no answer for {_SILENCE_SECONDS:.0f} s")
                self._wake.set()
                self._progress.wait(min(_POLL_SECONDS, deadline(quiet_since) - now))
        return True

    def _work(self) -> None:
        delay = 0.0
        while True:
            self._wake.wait(delay)
            self._wake.clear()
            if self._closed:
                return
            position = self._feed.position
            try:
                delay = 0.0 if self._feed.advance() else _POLL_SECONDS
            except Exception as error:
                self._pause(f"{type(error).__name__}: {error}")
                delay = min(max(2 * delay, _POLL_SECONDS), _LONGEST_RETRY_SECONDS)
            if self._feed.position != position:
                self._note_progress()

    def _pause(self, cause: str) -> None:
        with self._progress:
            if not self._paused and not self._closed:
                self._paused = True
                report(f"delivery to {self._feed.destination} is paused ({cause}). The journal keeps every value.")

    def _note_progress(self) -> None:
        with self._progress:
            if self._paused and not self._closed:
                self._paused = False
                report(f"delivery to {self._feed.destination} has resumed")
            self._progress_at = time.monotonic()
            self._progress.notify_all()
