"""Doing the disk work of checkpoints in order, and handing each outcome back to the run."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, TimeoutError  # Not the builtin before Python 3.11.
from contextlib import AbstractContextManager, suppress
from typing import Any, TypeVar

from ...common.durations import countdown
from ...common.interrupts import Uninterrupted

T = TypeVar("T")


class Worker:
    """Runs tasks one after the other on a thread, for which the process waits when it exits.

    A task must not take the run's `lock`. Its `then` runs under that lock, in whichever thread waits for it first: so
    a receiver on the bus, which holds the lock, can wait too. `in_background`, a second thread does the waiting.
    Otherwise :meth:`submit` does.
    """

    def __init__(self, lock: AbstractContextManager[object], *, in_background: bool) -> None:
        self.in_background = in_background
        self.failure: BaseException | None = None
        """What has gone wrong where nobody could be told, until somebody takes it."""
        self._lock = lock
        self._disk = ThreadPoolExecutor(1, "resultbus-checkpoint")
        self._waiter = ThreadPoolExecutor(1, "resultbus-checkpoint-events")
        self._tasks: deque[tuple[Future[Any], Callable[[Future[Any]], object]]] = deque()

    @property
    def is_idle(self) -> bool:
        with self._lock:  # Or else a `then` may be half done.
            return not self._tasks

    def submit(self, task: Callable[[], T], then: Callable[[Future[T]], object]) -> Future[T]:
        """Do `task` after the earlier ones, and give `then` its future once that is done."""
        with Uninterrupted():
            try:
                future = self._disk.submit(task)
            except RuntimeError:  # The worker is closed, or Python is exiting.
                self.wait()
                future = _done_here(task)
            self._tasks.append((future, then))
            if self.in_background:
                with suppress(RuntimeError):
                    self._waiter.submit(self._wait_in_background)
                    return future
            self.wait()
        return future

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until all tasks and their `then` are done, and say whether they are."""
        time_left = countdown(timeout)
        while True:
            with self._lock, Uninterrupted():
                while self._tasks and self._tasks[0][0].done():
                    future, then = self._tasks.popleft()
                    then(future)
                if not self._tasks:
                    return True
                unfinished, _ = self._tasks[0]
            try:
                unfinished.exception(time_left())
            except TimeoutError:
                return False

    def close(self) -> None:
        """Do any later task in the caller's thread. Those under way end by themselves, without their `then`."""
        with self._lock:
            self.in_background = False
            self.failure = None
            self._tasks.clear()
        self._disk.shutdown(wait=False)
        self._waiter.shutdown(wait=False)

    def _wait_in_background(self) -> None:
        while not self.is_idle:
            try:
                self.wait()
            except BaseException as error:
                self.failure = self.failure or error


def _done_here(task: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    try:
        future.set_result(task())
    except Exception as error:
        future.set_exception(error)
    return future
