"""Holding Ctrl-C back while a few things change that belong together.

A script may catch `KeyboardInterrupt` and go on, and a notebook always does. Then an event must not be in the journal
without the policies having heard it, nor a checkpoint be complete without the run knowing of it.
"""

# The `signal` module wraps these two in conversions to enums, which would take longer than all the rest of a log call.
import _signal  # pyright: ignore[reportMissingImports]
import _thread
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, TypeVar, cast

T = TypeVar("T")

_LONGEST_HOLD_SECONDS = 1.0
_SIGINT = int(signal.SIGINT)
_get_handler: Callable[[int], Any] = cast("Any", _signal).getsignal
_set_handler: Callable[[int, Any], Any] = cast("Any", _signal).signal


class Uninterrupted:
    """A ``with`` block during which SIGINT waits. The script's own handler gets it when the outermost block ends.

    It waits for one second at most, and a second Ctrl-C does not wait at all. So a slow receiver, or a backend that
    waits for its server, can still be interrupted. Outside the main thread, which alone gets signals, it does nothing.
    """

    _handler: Callable[[int, FrameType | None], object] | None = None
    """The script's, if this block has taken its place."""
    _is_holding = False
    _waiting: list[FrameType | None] | None = None
    """After Ctrl-C, where it struck. Whoever takes that out passes the signal on, so that happens exactly once."""

    def __enter__(self) -> None:
        handler = _get_handler(_SIGINT)
        if type(handler) is Uninterrupted or not callable(handler):  # An outer block holds it, or it is ignored.
            return
        self._handler = handler
        self._is_holding = True
        try:
            _set_handler(_SIGINT, self)
        except ValueError:  # This is not the main thread.
            self._handler = None

    def __exit__(self, error_type: object, error: object, trace: object) -> None:
        handler = self._handler
        if handler is None:
            return
        replaced = _set_handler(_SIGINT, handler)
        self._is_holding = False
        if replaced is not self:  # The code inside has installed a handler, which stays.
            _set_handler(_SIGINT, replaced)
        if self._waiting:
            for frame in _take(self._waiting):
                handler(_SIGINT, frame)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        """The handler inside the block."""
        if self._is_holding:
            self._is_holding = False
            self._waiting = [frame]
            # Not `threading.Thread`, whose start takes locks that the interrupted code may have.
            with suppress(RuntimeError):  # Python starts no thread while it exits.
                _thread.start_new_thread(_repeat_if_overdue, (self._waiting,))
        elif self._handler is not None:
            _take(self._waiting or [])
            self._handler(number, frame)


def _take(waiting: list[T]) -> list[T]:
    try:
        return [waiting.pop()]
    except IndexError:
        return []


def _repeat_if_overdue(waiting: list[FrameType | None]) -> None:
    time.sleep(_LONGEST_HOLD_SECONDS)
    if not _take(waiting):
        return
    if hasattr(signal, "pthread_kill"):  # Only a real signal ends a system call that blocks.
        signal.pthread_kill(threading.main_thread().ident or 0, _SIGINT)
    else:
        signal.raise_signal(_SIGINT)
