"""The job's side of its helper process: starting it, giving it errands, and replacing it if it dies.

A process has one helper for all its runs, so that a loop over folds imports MLflow only once.
"""

import atexit
import itertools
import math
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Generic, TypeVar, cast
from weakref import WeakKeyDictionary

from ...common import process
from ...common.anchor import Anchor, anchor_of
from ...common.errors import ResultbusError, in_words, report, report_loss
from ...common.secrets import known_secrets
from ..journal.format import JOURNAL_NAME
from . import errands
from .errands import (
    Answer,
    Begin,
    Call,
    Close,
    Errand,
    Question,
    Report,
    Result,
    Statuses,
    Surroundings,
    Whereabouts,
)

StatusT = TypeVar("StatusT")
T = TypeVar("T")

# Python would otherwise import from the working directory first, which may be a run that was downloaded.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:-1]; from {__package__}.helper import main; main(sys.argv[-1])"
_NAME = "resultbus-helper"
_IDLE_SIGNS_OF_LIFE = 10
_WAKE_SECONDS = 0.2
_SILENCE_SECONDS = 60.0
_ANSWER_SECONDS = 2.0
_MOST_DEATHS_PER_CALL = 4
_MOST_KILLS_PER_CALL = 2
_LONGEST_RESTART_SECONDS = 30.0

_numbers = itertools.count()
_folder_numbers = WeakKeyDictionary[Anchor, int]()


class NoAnswerError(ResultbusError):
    """The helper has not answered a call in time, or has died of it again and again."""


@dataclass
class _Pending:
    request: Call | Close
    result: queue.SimpleQueue[Result] = field(default_factory=queue.SimpleQueue[Result])
    deaths: int = 0


class Commission(Generic[StatusT]):
    """Has the helper do `errand` for the run in `folder`, from now until :meth:`close`. Raises `OSError`.

    `status` is the errand's latest, or None before it has begun. Any thread may use the methods.
    """

    def __init__(
        self, errand: Errand[StatusT], folder: Path | None, on_status: Callable[[StatusT], object] = lambda _: None
    ) -> None:
        self.errand = errand
        self.anchor = anchor_of(folder or Path(os.devnull))
        self.folder_number = _folder_numbers.setdefault(self.anchor, next(_numbers))
        self.status: StatusT | None = None
        self.on_status = on_status
        self._helper = _helper
        self._number = self._helper.begin(self)

    def call(
        self,
        method: Callable[..., T],
        *arguments: object,
        timeout: float = math.inf,
        while_waiting: Callable[[], object] = lambda: None,
    ) -> T:
        """What a `method` of the errand's class returns or raises in the helper. Raises :class:`NoAnswerError`.

        `timeout` is for a method that takes at most that long.
        """
        # One that is still starting has nothing to say yet.
        seconds = timeout if self.status is None else timeout + _ANSWER_SECONDS
        return self._helper.request(
            lambda ticket: Call(self._number, method, arguments, ticket), seconds, while_waiting
        )

    def confirms(
        self,
        method: Callable[..., bool],
        *arguments: object,
        timeout: float = math.inf,
        while_waiting: Callable[[], object] = lambda: None,
    ) -> bool:
        """Like :meth:`call`, but no answer is a no."""
        with suppress(NoAnswerError):
            return self.call(method, *arguments, timeout=timeout, while_waiting=while_waiting)
        return False

    def tell(self, method: Callable[..., object], *arguments: object) -> None:
        """Have `method` called, and do not wait. The next helper does not repeat it, so change the `errand` too."""
        self._helper.send(Call(self._number, method, arguments, None))

    def close(self, timeout: float) -> None:
        """End the errand, and wait up to `timeout` seconds for that. Repeating it is harmless."""
        self._helper.close(self._number, timeout)


def in_helper(function: Callable[..., T], *arguments: object) -> T:
    """What a module's `function` returns or raises in the helper. It is for one whose imports take long."""
    commission = Commission(_Idle(), None)
    try:
        return commission.call(_Idle.apply, function, arguments)
    finally:
        commission.close(_ANSWER_SECONDS)


class _Idle(Errand[None]):
    def apply(self, function: Callable[..., T], arguments: tuple[object, ...]) -> T:
        return function(*arguments)

    def begin(self, folder: Path, job_is_gone: threading.Event) -> None:
        pass

    def status(self) -> None:
        pass

    def carry_on_alone(self) -> None:
        pass

    def close(self) -> None:
        pass


class _Helper:
    """It has a process while there are errands, and for some seconds more. A thread listens to that."""

    def __init__(self) -> None:
        self._pid = process.pid
        self._guard = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._listener: threading.Thread | None = None
        self._commissions: dict[int, Commission[Any]] = {}
        self._pending: dict[int, _Pending] = {}
        self._surroundings: Surroundings | None = None
        self._is_awaited = threading.Event()
        self._idle_signs = self._messages_heard = 0
        self._has_answered = False

    def begin(self, commission: Commission[Any]) -> int:
        whereabouts = _whereabouts(commission.anchor)
        with self._guard:
            if self._listener is None:
                listener = threading.Thread(target=self._supervise, args=[self._start()], name=_NAME, daemon=True)
                listener.start()
                self._listener = listener
            number = next(_numbers)
            self._commissions[number] = commission
            self._idle_signs = 0
            self.send(Begin(number, commission.errand, commission.folder_number, whereabouts))
        return number

    def send(self, message: object) -> None:
        if self._pid != process.pid:
            return
        with self._guard:
            if self._process is not None:
                pipe = cast("IO[bytes]", self._process.stdin).fileno()
                if (surroundings := _surroundings()) != self._surroundings:
                    self._surroundings = surroundings
                    errands.send(pipe, surroundings)
                errands.send(pipe, message)

    def request(
        self, make: Callable[[int], Call | Close], seconds: float, while_waiting: Callable[[], object] = lambda: None
    ) -> Any:
        ticket, deadline = next(_numbers), time.monotonic() + seconds
        pending = _Pending(make(ticket))
        try:
            with self._guard:
                if self._pid != process.pid or pending.request.number not in self._commissions:
                    raise NoAnswerError("the helper process has no such errand any more")
                self._pending[ticket] = pending
                self.send(pending.request)
                if type(pending.request) is Close:
                    self._forget(pending.request.number)
            self._is_awaited.set()
            result = self._await(pending, deadline, while_waiting)
        finally:
            self._pending.pop(ticket, None)
        if result.error is not None:
            raise result.error
        return result.value

    def close(self, number: int, timeout: float) -> None:
        try:
            with suppress(NoAnswerError):
                self.request(lambda ticket: Close(number, ticket), timeout)
        finally:
            self._commissions.pop(number, None)

    def dismiss(self) -> None:
        """End the process, unless it has an errand."""
        with self._guard:
            helper = None if self._commissions else self._process
            if helper is not None:
                self._listener = self._process = None
                helper.kill()
                helper.wait()

    def leave_to_parent(self) -> None:
        """In a fork. The helper knows that the job is dead by the end of its pipe, so no worker may hold that open."""
        nowhere = os.open(os.devnull, os.O_RDWR)
        for pipe in (self._process.stdin, self._process.stdout) if self._process else ():
            if pipe is not None and not pipe.closed:
                os.dup2(nowhere, pipe.fileno(), inheritable=False)
        os.close(nowhere)

    def _forget(self, number: int) -> None:
        """Those who wait for an errand that is being closed would not get their answer from the next helper."""
        for ticket, pending in list(self._pending.items()):
            if pending.request.number == number and type(pending.request) is Call:
                pending.result.put(Result(ticket, None, NoAnswerError("the errand was closed")))

    def _await(self, pending: _Pending, deadline: float, while_waiting: Callable[[], object]) -> Result:
        # Silence is counted in wake-ups, since the clock goes on while this process is suspended.
        heard, silent_for, kills = self._messages_heard, 0.0, 0
        while (left := deadline - time.monotonic()) > 0 and kills < _MOST_KILLS_PER_CALL:
            with suppress(queue.Empty):
                return pending.result.get(timeout=min(left, _WAKE_SECONDS))
            while_waiting()
            silent_for = silent_for + _WAKE_SECONDS if heard == self._messages_heard else 0.0
            heard = self._messages_heard
            if silent_for > _SILENCE_SECONDS:
                silent_for, kills = 0.0, kills + 1
                if (helper := self._process) is not None:
                    helper.kill()
        raise NoAnswerError("the helper process has not answered in time")

    def _start(self) -> subprocess.Popen[bytes]:
        self._surroundings = None
        stderr = _copy_of_stderr()
        try:
            command, passed = [*_command(), str(stderr or "")], [stderr] if stderr else []
            self._process = process.spawn(command, stderr=subprocess.STDOUT, bufsize=0, pass_fds=passed)
        finally:
            if stderr:
                os.close(stderr)
        return self._process

    def _supervise(self, helper: subprocess.Popen[bytes] | None) -> None:
        delay = 0.0
        with process.own_write():  # An attached logger would hear a report, and wait for whoever waits for us.
            while True:
                began, self._has_answered = time.monotonic(), False
                cause = self._listen_to(helper) if helper else ""
                if not self._note_death():
                    return
                if self._has_answered or time.monotonic() - began > _LONGEST_RESTART_SECONDS:
                    delay = 0.0
                if not delay:
                    report(f"the helper process that delivers this run has ended ({cause}), and is started again")
                self._is_awaited.wait(0 if self._pending else delay)
                self._is_awaited.clear()
                delay = min(2 * delay + 0.5, _LONGEST_RESTART_SECONDS)
                helper = self._start_again()

    def _listen_to(self, helper: subprocess.Popen[bytes]) -> str:
        """Returns why it has ended."""
        pipe = cast("IO[bytes]", helper.stdout).fileno()
        printed, cause = bytearray(), None
        try:
            while not printed.endswith(errands.GREETING) and (more := os.read(pipe, 1)):
                printed += more
            for message in errands.receive(pipe):
                self._messages_heard += 1
                self._take(message)
        except Exception as error:
            cause = in_words(error)
        if not printed.endswith(errands.GREETING):
            cause = printed.decode(errors="replace").strip().rpartition("\n")[2]
        helper.kill()
        status = helper.wait()
        with self._guard, helper:  # Which closes its pipes.
            self._process = None if self._process is helper else self._process
        return cause or (f"signal {-status}" if status < 0 else f"status {status}")

    def _take(self, message: object) -> None:
        match message:
            case Statuses(changed):
                for number, status in changed.items():
                    if commission := self._commissions.get(number):
                        commission.status = status
                        commission.on_status(status)
                self._idle_signs = 0 if self._commissions else self._idle_signs + 1
                if self._idle_signs > _IDLE_SIGNS_OF_LIFE:
                    self.dismiss()
            case Result(ticket) if pending := self._pending.get(ticket):
                self._has_answered = True
                pending.result.put(message)
            case Report(text, is_loss):
                (report_loss if is_loss else report)(text)
            case Question(ticket, folder_number):
                anchors = [
                    each.anchor for each in list(self._commissions.values()) if each.folder_number == folder_number
                ]
                self.send(Answer(ticket, _whereabouts(anchors[0]) if anchors else None))
            case _:
                pass

    def _note_death(self) -> bool:
        """Returns whether another process is needed."""
        with self._guard:
            if self._listener is not threading.current_thread():
                return False
            for ticket, pending in list(self._pending.items()):
                pending.deaths += 1
                if type(pending.request) is Close or pending.deaths >= _MOST_DEATHS_PER_CALL:
                    del self._pending[ticket]
                    pending.result.put(Result(ticket, None, NoAnswerError("the helper process keeps ending")))
                if type(pending.request) is Close:
                    self._commissions.pop(pending.request.number, None)
            if not self._commissions:
                self._listener = None
            return self._listener is not None

    def _start_again(self) -> subprocess.Popen[bytes] | None:
        with self._guard, suppress(OSError):  # The machine may be out of memory, which is also what killed it.
            self._start()
            for number, each in list(self._commissions.items()):
                self.send(Begin(number, each.errand, each.folder_number, _whereabouts(each.anchor)))
            for pending in list(self._pending.values()):
                self.send(pending.request)
        return self._process


def _command() -> list[str]:
    return [sys.executable, "-c", _PROGRAM, *map(str, sys.path)]


def _copy_of_stderr() -> int | None:
    """A descriptor above the standard ones, for the helper. None on Windows, and in a job that began without one."""
    with suppress(ImportError, OSError):
        import fcntl

        return sys.__stderr__ and fcntl.fcntl(2, fcntl.F_DUPFD_CLOEXEC, 3)
    return None


def _surroundings() -> Surroundings:
    folder = None
    with suppress(OSError):  # It has been deleted.
        folder = os.getcwd()  # noqa: PTH109 - it is sent as text
    # Another thread may remove one meanwhile.
    variables = {name: value for name in os.environ if (value := os.environ.get(name)) is not None}
    return Surroundings(variables, folder, [*map(str, sys.path)], known_secrets())


def _whereabouts(anchor: Anchor) -> Whereabouts:
    anchor.check()
    path, size = anchor.path, 0
    with suppress(OSError):
        size = (path / JOURNAL_NAME).stat().st_size
    return Whereabouts(path, anchor.eviction, size)


def _after_fork() -> None:
    global _helper
    _helper.leave_to_parent()
    _of_parents.append(_helper)
    _helper = _Helper()


_helper = _Helper()
_of_parents: list[_Helper] = []
"""They are kept, since a `Popen` that is dropped warns of its running process."""
atexit.register(lambda: _helper.dismiss())
if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(after_in_child=_after_fork)
