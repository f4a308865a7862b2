"""The helper process, which does a job's errands. If the job is killed outright, it finishes them and exits."""

import importlib
import itertools
import logging
import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from ...common.anchor import Anchor, Eviction
from ...common.errors import ResultbusError, in_words, noting_losses, report
from ...common.locks import Lock
from ..events import RunStarted
from ..journal.folder import LOCK_NAME
from ..journal.format import JOURNAL_NAME, mentions
from . import errands
from .errands import Answer, Begin, Call, Close, Question, Report, Result, Statuses, Surroundings, Whereabouts

_TICK_SECONDS = 0.2
_TICKS_PER_SIGN_OF_LIFE = 5
_LOOK_SECONDS = 0.05
_TAKEN_OVER = Eviction("the folder is no longer that of this job", is_superseded=True)


def main(stderr: str = "") -> NoReturn:
    """Serve the job at the other end of the standard streams. `stderr` is the descriptor of its own, if it has one."""
    errands.jobs_stderr.descriptor = int(stderr) if stderr else None
    # A scheduler's warning goes to all processes of the job, and that is just when this one is needed.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    with suppress(OSError):  # The job may be dead already, and its errands are in the other pipe.
        print(end=errands.GREETING.decode(), flush=True)
    incoming, outgoing = os.dup(0), os.dup(1)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(nowhere, stream)
    helper = _Helper(outgoing)
    with noting_losses() as losses:
        logging.getLogger("resultbus").addHandler(_Forwarding(helper.send, losses))
        threading.Thread(target=helper.listen, args=[incoming], daemon=True).start()
        helper.serve()
        if stderr:  # Whoever reads the dead job's output must not wait for this process.
            os.dup2(nowhere, int(stderr))
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        helper.carry_on_alone()
    os._exit(0)  # A call to a frozen server cannot be interrupted, and must not keep this process alive.


class _Forwarding(logging.Handler):
    """Sends each report to the job. One that comes after an entry in `losses` tells of that loss."""

    def __init__(self, send: Callable[[Report], None], losses: list[str]) -> None:
        super().__init__()
        self._send = send
        self._losses = losses

    def emit(self, record: logging.LogRecord) -> None:
        is_loss = bool(self._losses and self._losses.pop())
        self._send(Report(record.getMessage().removeprefix("resultbus: "), is_loss))


class _Helper:
    def __init__(self, outgoing: int) -> None:
        self.job_is_gone = threading.Event()
        self._outgoing = outgoing
        self._sending = threading.Lock()
        self._comparing = threading.Lock()
        self._parent = os.getppid()
        self._surroundings = Surroundings(dict(os.environ), None, [], [])
        self._guard = threading.Lock()
        self._runners: dict[int, _Runner] = {}
        self._anchors: dict[int, _JobsAnchor] = {}
        self._statuses: dict[int, object] = {}
        self._questions: dict[int, queue.SimpleQueue[Whereabouts | None]] = {}
        self._tickets = itertools.count()

    def send(self, message: object) -> None:
        if not self.job_is_gone.is_set():
            with self._sending:
                errands.send(self._outgoing, message)

    def listen(self, incoming: int) -> None:
        """It waits for nothing but the pipe, since the other threads wait for the answers in it."""
        try:
            for message in errands.receive(incoming):
                self._take(message)
        except BaseException as error:  # The job is alive, and must not be declared dead.
            report(f"the helper process has failed: {in_words(error)}")
            os._exit(1)
        self._note_that_job_is_gone()

    def serve(self) -> None:
        """Keep the job informed while it lives."""
        for tick in itertools.count():
            # A fork that was not Python's may hold the pipe open.
            if self.job_is_gone.wait(_TICK_SECONDS) or os.getppid() != self._parent:
                break
            self._send_statuses(is_due=tick % _TICKS_PER_SIGN_OF_LIFE == 0)
        self._note_that_job_is_gone()

    def carry_on_alone(self) -> None:
        """Return when each errand is done, or has lost its folder to the next job. One that was closed stays so."""
        runners = list(self._runners.values())
        # All stay open until the last is done: a mirror is the first to hear of a next job on another machine.
        for method in ("carry_on_alone", "close"):
            done = [each.closed or each.do(getattr(each.errand, method), self._tell_nobody) for each in runners]
            while True:
                for runner in runners:
                    if runner.has_begun and runner.errand.knows_of_successor():
                        runner.anchor.give_up(_TAKEN_OVER)
                    runner.anchor.check()
                if all(each.is_set() or runner.anchor.eviction for runner, each in zip(runners, done, strict=True)):
                    break
                time.sleep(_LOOK_SECONDS)
            runners = [runner for runner in runners if runner.anchor.eviction is None]

    def ask(self, folder_number: int) -> Whereabouts | None:
        """Wait for the job's answer. So the work stands still while the job does. None if it has gone."""
        ticket = next(self._tickets)
        waiting = self._questions[ticket] = queue.SimpleQueue[Whereabouts | None]()
        try:
            self.send(Question(ticket, folder_number))
            return None if self.job_is_gone.is_set() else waiting.get()
        finally:
            del self._questions[ticket]

    def _note_that_job_is_gone(self) -> None:
        self.job_is_gone.set()
        for waiting in list(self._questions.values()):
            waiting.put(None)

    def _take(self, message: object) -> None:
        match message:
            case Surroundings():
                message.take_over(self._surroundings)
                self._surroundings = message
            case Answer(ticket, whereabouts):
                if waiting := self._questions.get(ticket):
                    waiting.put(whereabouts)
            case Begin(number, errand, folder_number, whereabouts):
                importlib.invalidate_caches()  # A notebook may have installed an extra since.
                with self._guard:
                    if folder_number not in self._anchors:
                        self._anchors[folder_number] = _JobsAnchor(self, folder_number, whereabouts)
                    self._anchors[folder_number].journal_bytes = whereabouts.journal_bytes
                    self._runners[number] = _Runner(errand, self._anchors[folder_number], self.job_is_gone)
            case Call(number, method, arguments, ticket) if number in self._runners:
                runner = self._runners[number]
                task = partial(method, runner.errand, *arguments)
                runner.do(task, None if ticket is None else partial(self._answer, ticket))
            case Close(number, ticket) if number in self._runners:
                runner = self._runners[number]
                runner.closed = runner.do(partial(self._close, number), partial(self._answer, ticket))
            case _:
                pass

    def _close(self, number: int) -> None:
        runner = self._runners[number]
        try:
            runner.errand.close()
        finally:
            self._send_statuses(is_due=False)
            runner.end()
            with self._guard:
                del self._runners[number]
                is_last = all(other.anchor is not runner.anchor for other in self._runners.values())
                if is_last:
                    del self._anchors[runner.anchor.number]
            if is_last:
                runner.anchor.release()

    def _answer(self, ticket: int, value: object, error: Exception | None) -> None:
        if error is not None and not isinstance(error, ResultbusError) and type(error).__module__ != "builtins":
            error = ResultbusError(in_words(error))  # The job would import its library to unpickle it.
        self._send_statuses(is_due=False)
        try:
            self.send(Result(ticket, value, error))
        except Exception as failure:  # It cannot be pickled. The job must not wait for ever.
            self.send(Result(ticket, None, ResultbusError(in_words(error or failure))))

    def _tell_nobody(self, value: object, error: Exception | None) -> None:
        pass

    def _send_statuses(self, *, is_due: bool) -> None:
        with self._comparing:
            now = {number: each.errand.status() for number, each in list(self._runners.items()) if each.has_begun}
            changed = {
                number: status for number, status in now.items() if (number, status) not in self._statuses.items()
            }
            self._statuses = now
            if changed or is_due:
                self.send(Statuses(changed))


_Reply = Callable[[object, Exception | None], None]


class _Runner:
    """The thread that begins an `errand`, and then takes the tasks for it in their order."""

    def __init__(self, errand: errands.Errand[Any], anchor: "_JobsAnchor", job_is_gone: threading.Event) -> None:
        self.errand = errand
        self.anchor = anchor
        self.has_begun = False
        self.closed: threading.Event | None = None
        """There is one once the job has asked for that, and it is set when that is done. No task may follow."""
        self._failure: Exception | None = None
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, args=[job_is_gone], daemon=True).start()

    def do(self, task: Callable[[], object], reply: _Reply | None) -> threading.Event:
        """The event is set once it is done. A task with a `reply` may wait for long, so it holds up no other."""
        is_done = threading.Event()

        def perform() -> None:
            value = failure = None
            try:
                value = task()
            except Exception as error:
                failure = self._failure or error
            is_done.set()
            if reply is not None:
                reply(value, failure)

        self._tasks.put(perform if reply is None else threading.Thread(target=perform, daemon=True).start)
        return is_done

    def end(self) -> None:
        self._tasks.put(None)

    def _work(self, job_is_gone: threading.Event) -> None:
        try:
            self.anchor.hold()
            self.errand.begin(self.anchor.path, job_is_gone)
            self.has_begun = True
        except Exception as error:
            self._failure = error
        for task in iter(self._tasks.get, None):
            task()


class _JobsAnchor(Anchor):
    """The job's word on its folder. Once the job is gone, it gives the folder up to whoever comes next."""

    def __init__(self, helper: _Helper, number: int, whereabouts: Whereabouts) -> None:
        super().__init__(whereabouts.path)
        self.number = number
        self.journal_bytes = whereabouts.journal_bytes
        self._helper = helper
        self._last_sign: float | None = None

    def hold(self) -> None:
        self.check()
        with self._changing, suppress(OSError):  # Delivery says that the journal has gone.
            if self._descriptor is None:
                super().hold()

    def check(self) -> None:
        began = time.time()
        whereabouts = self._helper.ask(self.number)
        if whereabouts is not None:
            self.move_to(whereabouts.path)
            self.eviction, self.journal_bytes = whereabouts.eviction, whereabouts.journal_bytes
            self.note_check(began)
        elif not self._helper.job_is_gone.is_set():
            self.give_up(_TAKEN_OVER)
        elif self.eviction is not None or self._descriptor is None:
            self.give_up(self.eviction or self._next_job_in(self._path))
        else:
            self.guards = [self._next_job_in]
            super().check()

    def refuge_near(self, folder: Path) -> Path:
        return Path(os.devnull)  # Nothing can be written below it.

    def give_up(self, eviction: Eviction | None) -> None:
        if eviction is not None:
            self.eviction, self._path = eviction, self.refuge_near(self._path)

    def _next_job_in(self, folder: Path) -> Eviction | None:
        """It shows in the lock at once. The journal tells of one that came before this process first looked."""
        sign = Lock(folder / LOCK_NAME).latest_sign()
        self._last_sign = sign if self._last_sign is None else self._last_sign
        journal = folder / JOURNAL_NAME
        with suppress(OSError):
            if sign != self._last_sign or mentions(journal, RunStarted, self.journal_bytes, journal.stat().st_size):
                return _TAKEN_OVER
        return None
