"""Doing the disk work of checkpoints in order, and handing each outcome back to the run."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, TimeoutError  # Not the builtin before Python 3.11.
from contextlib import AbstractContextManager, suppress
from typing import Any, TypeVar

from ...common.durations import countdown
from ...common.interrupts import uninterrupted

T = TypeVar("T")


class Worker:
    """Runs tasks one after the other: `in_background` on an executor, or else at once in the caller's thread.

    A task must not take the run's `lock`. Its `then` runs under that lock, in whichever thread waits for it first, so
    that a receiver on the bus, which holds the lock, can wait too. The process waits for the tasks when it exits.
    """

    def __init__(self, lock: AbstractContextManager[object], *, in_background: bool) -> None:
        self.in_background = in_background
        self._lock = lock
        self._executor: ThreadPoolExecutor | None = None
        """There is one only while there are tasks, so that no idle thread outlives a save."""
        self._tasks: deque[tuple[Future[Any], Callable[[Future[Any]], object]]] = deque()
        self._failure: Exception | None = None

    @property
    def is_idle(self) -> bool:
        return self._executor is None

    @property
    def has_failed(self) -> bool:
        """Whether a `then` has raised in the background."""
        return self._failure is not None

    def note_failure(self, error: Exception) -> None:
        """Keep `error` for :meth:`raise_failure`, unless an earlier one is waiting there."""
        self._failure = self._failure or error

    def raise_failure(self) -> None:
        """Raise what a `then` has raised in the background, once."""
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def submit(self, task: Callable[[], T], then: Callable[[Future[T]], object]) -> Future[T]:
        """Do `task` after the earlier ones, and give `then` its future once that is done."""
        with uninterrupted:
            if self.in_background:
                with suppress(RuntimeError):  # No thread can start, as while Python exits.
                    return self._start(task, then)
                self.wait()
            future: Future[T] = Future()
            try:
                future.set_result(task())
            except Exception as error:
                future.set_exception(error)
            with self._lock:
                then(future)
            return future

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until all tasks and their `then` are done, and say whether they are."""
        time_left = countdown(timeout)
        while not self.is_idle:
            if unfinished := self._hand_over():
                try:
                    unfinished.exception(time_left())
                except TimeoutError:
                    return False
        return True

    def close(self) -> None:
        """Do any later task at once. Those that are under way end by themselves, without their `then`."""
        with self._lock:
            self.in_background = False
            self._failure = None
            self._tasks.clear()
            self._hand_over()

    def _start(self, task: Callable[[], T], then: Callable[[Future[T]], object]) -> Future[T]:
        with self._lock:
            executor = self._executor or ThreadPoolExecutor(1, "resultbus-checkpoint")
            future = executor.submit(task)
            self._tasks.append((future, then))
            if self._executor is None:
                self._executor = executor
                with suppress(RuntimeError):  # Then the outcome waits for the loop.
                    threading.Thread(target=self.wait, name="resultbus-checkpoint-events", daemon=False).start()
            return future

    def _hand_over(self) -> "Future[Any] | None":
        """Call the `then` of each task that is done. Returns the future of the first that is not."""
        with self._lock, uninterrupted:
            while self._tasks:
                future, then = self._tasks[0]
                if not future.done():
                    return future
                self._tasks.popleft()
                try:
                    then(future)
                except Exception as error:
                    self.note_failure(error)
            if self._executor is not None:
                self._executor.shutdown(wait=False)
                self._executor = None
            return None
