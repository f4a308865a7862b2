"""Keeping a feed up to date through outages, in the helper process or in ``resultbus sync``."""

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from ...common.anchor import anchor_of
from ...common.errors import ResultbusError, report
from ..journal.format import end_of_whole_lines

_POLL_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 30.0
# A frozen server says nothing for minutes. That is reported after this long, and sooner to somebody who waits.
_SILENCE_SECONDS = 30.0
_SILENCE_SECONDS_IF_AWAITED = 10.0


class Deliverable(Protocol):
    """What follows a `journal` to some other place, as a `Feed` does. Its `str` names that place."""

    @property
    def journal(self) -> Any:
        """Its path. Type checkers do not take a `Following` for one here."""
        ...

    @property
    def delivered(self) -> int:
        """The position in the journal up to which everything has arrived."""
        ...

    @property
    def busy_until(self) -> float:
        """The monotonic time until which a long transfer that is under way still counts as progress."""
        ...

    def advance(self) -> bool:
        """Deliver some more, and say whether more is waiting. An exception means "try again later"."""
        ...


class DeliveryEndedError(ResultbusError):
    """Nothing more can ever be delivered. Whoever raises it tells the user."""


class Delivery:
    """A thread that keeps a feed up to date. A failure pauses it, with one report then and one when it recovers.

    It looks for more each second, and less often while it fails. With `every`, it keeps to that many seconds.

    It ends when another job has taken the run folder over. One that `needs_folder` ends with any loss of the folder.
    """

    def __init__(self, feed: Deliverable, every: float | None = None, *, needs_folder: bool = False) -> None:
        self._feed = feed
        self._anchor = anchor_of(feed.journal.parent)
        self._needs_folder = needs_folder
        self._shortest_rest = every or _POLL_SECONDS
        self._longest_rest = every or _LONGEST_RETRY_SECONDS
        self._changed = threading.Condition()
        self._delivered = feed.delivered
        self._progress_at = time.monotonic()
        self._attempt_began = math.inf
        self._waiters = 0
        self._is_wanted_now = False
        self._paused = False
        self._closed = False
        # A daemon, because a call to a frozen server cannot be interrupted and must not keep the process alive.
        self._thread = threading.Thread(target=self._work, name="resultbus-delivery", daemon=True)
        self._thread.start()

    def check_pulse(self) -> None:
        """Report an attempt that hangs, which the thread itself cannot."""
        self._pause_if_silent(_SILENCE_SECONDS)

    def wait(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for what is in the journal now, and say whether it has arrived."""
        deadline = time.monotonic() + timeout
        return self._wait_until(lambda _: deadline, lambda: None)

    def wait_while_progress(self, give_up_after: float, on_progress: Callable[[], object] = lambda: None) -> bool:
        """Like :meth:`wait`, until there have been `give_up_after` seconds without progress."""
        return self._wait_until(lambda quiet_since: quiet_since + give_up_after, on_progress)

    def finish(self, give_up_after: float, on_progress: Callable[[], object] = lambda: None) -> bool:
        """Wait while there is progress, then end the thread. Returns whether everything has arrived."""
        try:
            delivered = self.wait_while_progress(give_up_after, on_progress)
        finally:
            self.close()
        self.join(_SILENCE_SECONDS_IF_AWAITED if delivered else 0.1)
        return delivered

    def close(self) -> None:
        """Have the thread end after the attempt that is under way."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def join(self, timeout: float) -> None:
        self._thread.join(timeout)

    def _wait_until(self, deadline: Callable[[float], float], on_progress: Callable[[], object]) -> bool:
        if self._is_over():
            return False
        try:
            target = end_of_whole_lines(self._feed.journal)
            began = time.monotonic()
        except OSError as error:  # The journal was moved or deleted. Nobody can say that it has arrived.
            self._pause(f"{type(error).__name__}: {error}")
            return False
        with self._changed:
            self._waiters += 1
            self._is_wanted_now = True
            self._changed.notify_all()
            try:
                while min(self._delivered, self._feed.delivered) < target:
                    left = deadline(max(began, self._progress_at, self._feed.busy_until)) - time.monotonic()
                    if left <= 0 or self._closed:
                        return False
                    self._pause_if_silent(_SILENCE_SECONDS_IF_AWAITED)
                    self._changed.wait(min(_POLL_SECONDS, left))
                    on_progress()
            finally:
                self._waiters -= 1
        return True

    def _work(self) -> None:
        retry_delay = 0.0
        while True:
            try:
                has_more = self._advance()
                retry_delay = 0.0
            except DeliveryEndedError:
                self.close()
                return
            except Exception as error:
                self._pause(f"{type(error).__name__}: {error}")
                has_more = False
                retry_delay = min(max(2 * retry_delay, _POLL_SECONDS), _LONGEST_RETRY_SECONDS)
            self._attempt_began = math.inf
            if self._feed.delivered != self._delivered and not retry_delay:
                self._note_progress()
            with self._changed:
                least = 0.0 if has_more else self._shortest_rest
                unhurried = min(max(least, retry_delay), self._longest_rest)
                delay = min(least, _POLL_SECONDS) if self._waiters else unhurried
                self._changed.wait_for(lambda: self._closed or self._is_wanted_now, delay)
                self._is_wanted_now = False
                if self._closed:
                    return

    def _advance(self) -> bool:
        with suppress(Exception):  # One failure may be no more than a connection that had gone stale.
            if not self._is_over():
                self._attempt_began = time.monotonic()  # Not before, since a job that is suspended holds that check up.
                return self._feed.advance()
        if self._is_over():
            raise DeliveryEndedError
        return not self._closed and self._feed.advance()

    def _is_over(self) -> bool:
        self._anchor.check()
        eviction = self._anchor.eviction
        return eviction is not None and (eviction.is_superseded or self._needs_folder)

    def _pause_if_silent(self, seconds: float) -> None:
        if time.monotonic() - max(self._attempt_began, self._feed.busy_until) > seconds:
            self._pause(f"no answer for {seconds:.0f} s")

    def _pause(self, cause: str) -> None:
        with self._changed:
            if not self._paused and not self._closed:
                self._paused = True
                is_there = os.path.exists(self._feed.journal)  # noqa: PTH110 - unlike pathlib's, it never raises
                outlook = "The journal keeps every value" if is_there else "The journal was moved or deleted"
                report(f"delivery to {self._feed} is paused ({cause}). {outlook}.")

    def _note_progress(self) -> None:
        with self._changed:
            if self._paused and not self._closed:
                self._paused = False
                report(f"delivery to {self._feed} has resumed")
            self._delivered = self._feed.delivered
            self._progress_at = time.monotonic()
            self._changed.notify_all()
