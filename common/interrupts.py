"""Holding Ctrl-C and other signals back while a few things change that belong together.

A script may catch `KeyboardInterrupt` and go on, and a notebook always does. Its handler for SIGTERM may save, or call
`sys.exit`. Then an event must not be in the journal without the policies having heard it, nor a checkpoint be complete
without the run knowing of it.
"""

import _signal  # pyright: ignore[reportMissingImports]
import _thread
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import FrameType
from typing import Any, cast

Handler = Callable[[int, FrameType | None], object]

_LONGEST_HOLD_SECONDS = 1.0
# Those with which people and schedulers end a job, or warn it.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM")
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]
# `signal.getsignal` converts to enums, which would take longer than all the rest of a log call.
_get_handler: Callable[[int], Any] = cast("Any", _signal).getsignal


class _Sections:
    """``with uninterrupted:`` is a section in which the script's signal handlers wait, until the outermost one ends.

    A signal waits for one second at most, and not at all if it comes a second time. So a slow receiver, or a backend
    that waits for its server, can still be interrupted. Outside the main thread, which alone runs handlers, a section
    does nothing.

    To that end each of the script's handlers is wrapped, from the first section that finds it until a run ends.
    """

    def __init__(self) -> None:
        self._handlers: list[Any] = []
        """Those of `_SIGNALS`, as the last section left them."""
        self._unwraps_at_exit = False
        self._begin_process()

    def __enter__(self) -> None:
        if _thread.get_ident() == self._main_thread:
            if not self._depth and self._handlers != [*map(_get_handler, _SIGNALS)]:
                self._wrap_handlers()
            self._depth += 1

    def __exit__(self, error_type: object, error: object, trace: object) -> None:
        if _thread.get_ident() == self._main_thread and self._depth:
            self._depth -= 1
            if (self._waiting or self._unwraps_at_exit) and not self._depth:
                self._leave()

    def unwrap_at_exit(self) -> None:
        """Give the script its own handlers back when the sections under way have ended."""
        self._unwraps_at_exit = True

    def on_signal(self, handler: Handler, number: int, frame: FrameType | None) -> None:
        """What a wrapped `handler` does."""
        if handler is signal.default_int_handler:
            self.keyboard_interrupts += 1
        if not self._depth or self._is_passing_on:
            handler(number, frame)
        elif number in self._overdue:
            self._overdue.discard(number)
            self._pass_on([(handler, number, frame)])
        elif (earlier := self._waiting.pop(number, None)) is not None:
            self._pass_on([earlier, (handler, number, frame)])
        else:
            self._waiting[number] = held = (handler, number, frame)
            # Not `threading.Thread`, whose start takes locks that the interrupted code may have.
            with suppress(RuntimeError):  # Python starts no thread while it exits.
                _thread.start_new_thread(self._send_again_if_overdue, (number, held))

    def _begin_process(self) -> None:
        self._main_thread = threading.main_thread().ident or 0
        self._depth = 0
        self._waiting: dict[int, tuple[Handler, int, FrameType | None]] = {}
        """Whoever takes a signal out passes it on, so that happens exactly once."""
        self._overdue: set[int] = set()
        self._is_passing_on = False
        self.keyboard_interrupts = 0
        """It rises at each Ctrl-C that raises, which tells of one that the script has caught."""

    def _wrap_handlers(self) -> None:
        self._overdue.clear()
        for number in _SIGNALS:
            handler = _get_handler(number)
            if callable(handler) and type(handler) is not _Wrapped:
                with suppress(ValueError):  # Python is embedded, and this is not where it runs handlers.
                    signal.signal(number, _Wrapped(handler))
        self._handlers = [*map(_get_handler, _SIGNALS)]

    def _leave(self) -> None:
        if self._unwraps_at_exit:
            self._unwraps_at_exit = False
            for number in _SIGNALS:
                if type(_get_handler(number)) is _Wrapped:
                    signal.signal(number, handler_of(number))
        taken = [self._waiting.pop(number, None) for number in list(self._waiting)]
        _call_all([held for held in taken if held is not None])

    def _pass_on(self, signals: list[tuple[Handler, int, FrameType | None]]) -> None:
        """Inside a section. A handler may call the one that it has replaced, which may be wrapped too."""
        self._is_passing_on = True
        try:
            _call_all(signals)
        finally:
            self._is_passing_on = False

    def _send_again_if_overdue(self, number: int, held: object) -> None:
        time.sleep(_LONGEST_HOLD_SECONDS)
        if self._waiting.get(number) is held and self._waiting.pop(number, None) is not None:
            self._overdue.add(number)
            if hasattr(signal, "pthread_kill"):  # Only a real signal ends a system call that blocks.
                signal.pthread_kill(self._main_thread, number)
            else:
                signal.raise_signal(number)


class _Wrapped:
    """Stands in for one of the script's handlers."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        uninterrupted.on_signal(self.handler, number, frame)


uninterrupted = _Sections()
if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(after_in_child=uninterrupted._begin_process)  # pyright: ignore[reportPrivateUsage]


def handler_of(number: int) -> Any:
    """Like `signal.getsignal`, without our wrapper."""
    handler: object = signal.getsignal(number)
    return handler.handler if isinstance(handler, _Wrapped) else handler


def _call_all(signals: list[tuple[Handler, int, FrameType | None]]) -> None:
    """In order, and each also if an earlier one raises."""
    with ExitStack() as calls:
        for handler, number, frame in reversed(signals):
            calls.callback(handler, number, frame)
