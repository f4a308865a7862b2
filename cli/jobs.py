"""The job that `resultbus watch` stops: one that it starts, or one that runs already."""

import os
import select
import signal
import subprocess
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import psutil

from ..common.errors import ConfigError
from ..listeners.logs.text.printed import StreamReader
from .output import complain

_STDIN, _STDOUT, _STDERR = 0, 1, 2
_CHUNK_BYTES = 1 << 16
# A process that the job has left behind may hold its output open for ever.
_QUIET_SECONDS = 1.0


class Relay:
    """Copies `source` to `target` on a thread. If nobody takes the output any more, the job is not held up."""

    def __init__(self, source: int, target: int, read_along: Callable[[bytes], None]) -> None:
        self.source, self.target = source, target
        self._read_along = read_along
        self._quiet_since: float | None = time.monotonic()
        self._thread = threading.Thread(target=self._copy, name="resultbus-relay", daemon=True)
        self._thread.start()

    @classmethod
    def of_standard_input(cls, reader: StreamReader) -> "Relay":
        return cls(_STDIN, _STDOUT, reader.add_stream())

    @property
    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    def drain(self, quiet_seconds: float = _QUIET_SECONDS) -> None:
        """Wait for the end of the output, or until nothing has come for so long."""
        began = time.monotonic()
        while not self.has_ended:
            if (since := self._quiet_since) is not None and time.monotonic() - max(since, began) > quiet_seconds:
                return
            self._thread.join(0.05)

    def _copy(self) -> None:
        with suppress(OSError):  # A terminal ends with an error.
            while data := os.read(self.source, _CHUNK_BYTES):
                self._quiet_since = None
                with suppress(OSError):
                    self._write(memoryview(data))
                self._read_along(data)
                self._quiet_since = time.monotonic()
        self._read_along(b"")

    def _write(self, data: memoryview) -> None:
        while data:
            try:
                data = data[os.write(self.target, data) :]
            except BlockingIOError:  # Another program has left it non-blocking.
                select.select([], [self.target], [])


class JobOutput:
    """Stands in for our two outputs: a terminal for a terminal, so that progress bars stay as they are, else a pipe."""

    def __init__(self, reader: StreamReader) -> None:
        self._reader = reader
        self._relays: list[Relay] = []

    @contextmanager
    def connecting(self) -> Generator[dict[str, Any]]:
        """Start the job inside, with these arguments of `Popen`."""
        # If both go to one place, one stream keeps their order.
        targets = [_STDOUT] if os.path.sameopenfile(_STDOUT, _STDERR) else [_STDOUT, _STDERR]
        ends = {target: _terminal() if _is_terminal(target) else os.pipe() for target in targets}
        takers = [self._reader.add_stream() for _ in targets]
        self._relays = [Relay(ends[target][0], target, take) for target, take in zip(targets, takers, strict=True)]
        if terminals := [relay for relay in self._relays if _is_terminal(relay.target)]:
            _copy_sizes(terminals)
            signal.signal(signal.SIGWINCH, lambda _number, _frame: _copy_sizes(terminals))
        try:
            environment = os.environ | {"PYTHONUNBUFFERED": os.environ.get("PYTHONUNBUFFERED") or "1"}
            yield {"stdout": ends[_STDOUT][1], "stderr": ends[targets[-1]][1], "env": environment}
        finally:
            for _, jobs_end in ends.values():
                os.close(jobs_end)

    def drain(self) -> None:
        """Pass on the rest of what a job that has ended wrote."""
        for relay in self._relays:
            relay.drain()


def _is_terminal(target: int) -> bool:
    return sys.platform != "win32" and os.isatty(target)


def _terminal() -> tuple[int, int]:
    import termios

    ours, jobs = os.openpty()
    settings = termios.tcgetattr(jobs)
    settings[1] &= ~termios.OPOST  # The real terminal turns a newline into what it needs.
    termios.tcsetattr(jobs, termios.TCSANOW, settings)
    return ours, jobs


def _copy_sizes(terminals: list[Relay]) -> None:
    import fcntl
    import termios

    for relay in terminals:
        with suppress(OSError):
            fcntl.ioctl(relay.source, termios.TIOCSWINSZ, fcntl.ioctl(relay.target, termios.TIOCGWINSZ, bytes(8)))


_POLL_SECONDS = 0.05
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


class Job(ABC):
    """A process that is being watched."""

    @abstractmethod
    def wait(self, timeout: float | None) -> int | None:
        """Its exit status as a shell gives it, or None if it still runs after `timeout` seconds."""

    @abstractmethod
    def stop(self, number: signal.Signals, grace: float) -> None:
        """Send the signal, and give it `grace` seconds to end."""


class Command(Job):
    """A command in a session of its own, so that a signal reaches all of it and nothing else.

    It writes to `output` if there is one, and has not ended before all of that is passed on.
    """

    def __init__(self, words: list[str], output: JobOutput | None = None) -> None:
        self._output = output
        try:
            with output.connecting() if output else nullcontext(dict[str, Any]()) as streams:
                self._process: subprocess.Popen[Any] = subprocess.Popen(words, start_new_session=True, **streams)
        except OSError as error:
            raise ConfigError(f"cannot start {words[0]!r}: {error.strerror}") from None

    @contextmanager
    def passing_signals_on(self) -> Generator[None]:
        """Inside, Ctrl-C and a scheduler's signals go to the job. The terminal no longer sends them there."""
        with ExitStack() as undo:
            for number in (signal.Signals[name] for name in _PASSED_ON if hasattr(signal, name)):
                if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup, which the job has inherited.
                    undo.callback(signal.signal, number, signal.signal(number, lambda got, _: self._send(got)))
            yield

    def wait(self, timeout: float | None) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            status = self._process.wait(timeout)
            if self._output is not None:
                self._output.drain()
            return status if status >= 0 else 128 - status
        return None

    def stop(self, number: signal.Signals, grace: float) -> None:
        # Noted first: a launcher such as torchrun gives its workers sessions of their own, and may end before them.
        members, deadline = self._members(), time.monotonic() + grace
        self._send(number)
        while (alive := [member for member in members if _is_running(member)]) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        if alive := {*alive, *filter(_is_running, self._members())}:
            complain(f"{len(alive)} of the job's processes outlived {number.name} and the grace time, and are killed")
            for member in alive:
                with suppress(psutil.Error):
                    member.kill()
        self.wait(None)

    def _send(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            if hasattr(os, "killpg"):
                os.killpg(self._process.pid, number)
            elif number != signal.SIGINT:  # On Windows the job shares the console, and hears Ctrl-C by itself.
                self._process.terminate()

    def _members(self) -> list[psutil.Process]:
        """The command's process, those of its session, and all that descend from them."""
        found: dict[psutil.Process, None] = {}
        for process in psutil.process_iter():  # pyright: ignore[reportUnknownMemberType]
            with suppress(psutil.Error, OSError):
                if (os.getsid(process.pid) if hasattr(os, "getsid") else process.pid) == self._process.pid:
                    found |= dict.fromkeys([process, *process.children(recursive=True)])
        return list(found)


class RunningProcess(Job):
    """Somebody else started it, so it is never killed, and its status cannot be known."""

    def __init__(self, pid: int) -> None:
        try:
            self._process = psutil.Process(pid)
            if os.name == "posix":
                os.kill(pid, 0)  # So that a lack of permission shows now, and not when the stop is due.
        except (psutil.NoSuchProcess, ProcessLookupError, OverflowError):
            raise ConfigError(f"there is no process {pid}", "--pid") from None
        except (psutil.AccessDenied, PermissionError):
            raise ConfigError(f"you may not signal process {pid}", "--pid") from None

    def wait(self, timeout: float | None) -> int | None:
        began = time.monotonic()
        while _is_running(self._process):
            if timeout is not None and time.monotonic() - began >= timeout:
                return None
            time.sleep(_POLL_SECONDS)
        return 0

    def stop(self, number: signal.Signals, grace: float) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process.send_signal(number)
        if self.wait(grace) is None:
            complain(f"process {self._process.pid} outlived {number.name} and the grace time; it is not ours to kill")


def _is_running(process: psutil.Process) -> bool:
    """False also if another process has got its id since, or if it only waits for its parent to notice its end."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
