"""The processes of a job that `watch` follows: finding them, holding them still, and signalling them."""

import math
import os
import signal
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterable
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import psutil

from ..common.errors import ConfigError
from .job_output import JobOutput, Relay, after_our_end

POLL_SECONDS = 0.02
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish"})
# These end with the process that they serve. If they went first, it would fail in the save that it makes on the signal:
# torch raises when a loader's worker is killed, and so does a `print` into a pipe without a reader.
_SPARED = frozenset({"pt_data_worker", "tee", "cat", "grep"})
_KILL = getattr(signal, "SIGKILL", signal.SIGTERM)  # On Windows, TERM kills.
_SECONDS_TO_HALT = 0.5
_SECONDS_TO_FORWARD = 1.0


class Job(ABC):
    """A process that is being watched, with all that descend from it."""

    def __init__(self, roots: Iterable[psutil.Process]) -> None:
        self.roots = list(roots)
        self._members = list(self.roots)
        self.hold_ctrl_c: Callable[[], bool] = lambda: False
        """Asked at a Ctrl-C that we would pass on. If it says so, that one is not passed on."""

    @abstractmethod
    def wait(self, timeout: float = math.inf) -> int | None:
        """Its exit status as a shell gives it, or None if it still runs after `timeout` seconds."""

    def members(self) -> list[psutil.Process]:
        """The processes that run now. One stays a member when its parent ends, as a launcher may before its workers."""
        found: dict[psutil.Process, None] = {}
        for process in [*self._members, *self._strays()]:
            with suppress(psutil.Error):
                if process not in found:
                    found |= dict.fromkeys([process, *process.children(recursive=True)])
        # A script may start its own watch, with `--pid $$`.
        ours = [we, *we.children(recursive=True)] if (we := psutil.Process()) in found else []
        self._members = [process for process in found if process not in ours and _is_running(process)]
        return self._members

    def signal_if(
        self, number: signal.Signals | None, is_safe: Callable[[bool], bool], *, must_halt: bool = False
    ) -> bool:
        """Hold the job still, and send the signal if `is_safe`, so that no save begins between the look and the signal.

        `is_safe` is told whether the job does stand still. Without a `number`, every member is killed.
        Only with `must_halt` is a job held that may be in the foreground of another terminal.
        """
        members = self.members()
        recipients = members if number is None else self._recipients()
        with _halted(process for process in members if must_halt or not _is_job_of_a_shell(process)) as halted:
            stands_still = _until(lambda: all(map(_stands_still, halted)), _SECONDS_TO_HALT, pause=0.001)
            if not is_safe(stands_still and set(self.members()) <= set(members)):
                return False
            for process in recipients:
                with suppress(psutil.Error):
                    process.send_signal(number or _KILL)
            _resume(process for process in halted if process in recipients or _name(process) in _SPARED)
            # The rest wait, so that a launcher such as torchrun can pass the signal on before they begin a save.
            if any(process not in recipients and _name(process) not in _SPARED for process in halted):
                _until(lambda: not any(map(_is_running, recipients)), _SECONDS_TO_FORWARD)
        return True

    def _strays(self) -> list[psutil.Process]:
        """Processes of the job that need not descend from a known one."""
        return []

    def _recipients(self) -> list[psutil.Process]:
        """Those that get the signal to stop."""
        addressed = [process for process in self._addressed() if process in self._members]
        return [process for process in addressed if _name(process) not in _SPARED] or addressed

    def _addressed(self) -> list[psutil.Process]:
        """The roots, and the children of each shell among them, since a shell passes no signal on."""
        found = list(self.roots)
        for process in found:
            with suppress(psutil.Error):
                if Path(process.exe()).name in _SHELLS:  # Its `name` is that of the script.
                    found += [child for child in process.children() if child not in found]
        return found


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
        super().__init__([psutil.Process(self._process.pid)])

    @contextmanager
    def passing_signals_on(self) -> Generator[None]:
        """Inside, Ctrl-C and a scheduler's signals go to the job. The terminal no longer sends them there."""
        with ExitStack() as undo:
            for number in (signal.Signals[name] for name in _PASSED_ON if hasattr(signal, name)):
                if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup, which the job has inherited.
                    earlier = signal.signal(number, lambda got, _: self._pass_on(got))
                    undo.callback(signal.signal, number, earlier)
            yield

    def wait(self, timeout: float = math.inf) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            status = self._process.wait(None if timeout == math.inf else timeout)
            if self._output is not None:
                self._output.drain()
                self._output = None
            return status if status >= 0 else 128 - status
        return None

    def _pass_on(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            if not hasattr(os, "killpg"):
                if number != signal.SIGINT:  # On Windows the job shares the console, and hears Ctrl-C by itself.
                    self._process.terminate()
            elif number != signal.SIGINT or not self.hold_ctrl_c():
                os.killpg(self._process.pid, number)

    def _strays(self) -> list[psutil.Process]:
        found: list[psutil.Process] = []
        for pid in psutil.pids() if hasattr(os, "getsid") else ():
            with suppress(psutil.Error, OSError):
                if os.getsid(pid) == self._process.pid:
                    found.append(psutil.Process(pid))
        return found

    def _addressed(self) -> list[psutil.Process]:
        """Its session. A process that has begun another, as torchrun's workers do, hears from its launcher."""
        return self._strays() or self.roots


class RunningProcess(Job):
    """Somebody else started it, so it is never killed, and its status cannot be known."""

    def __init__(self, pid: int) -> None:
        try:
            super().__init__([psutil.Process(pid)])
            if os.name == "posix":
                os.kill(pid, 0)  # So that a lack of permission shows now, and not when the stop is due.
        except (psutil.NoSuchProcess, ProcessLookupError, OverflowError):
            raise ConfigError(f"there is no process {pid}", "--pid") from None
        except (psutil.AccessDenied, PermissionError):
            raise ConfigError(f"you may not signal process {pid}", "--pid") from None

    def wait(self, timeout: float = math.inf) -> int | None:
        return 0 if _until(lambda: not _is_running(self.roots[0]), timeout) else None


class Pipeline(Job):
    """What stands before us in a shell's pipeline. Only Linux tells who that is; otherwise it has no members."""

    def __init__(self, relay: Relay) -> None:
        self.relay = relay
        super().__init__(_upstream())

    def wait(self, timeout: float = math.inf) -> int | None:
        return 0 if _until(lambda: self.relay.has_ended, timeout) else None


def _upstream() -> list[psutil.Process]:
    """The processes of our session whose output reaches our standard input, also through others such as `tee`."""
    ours = _pipe(os.getpid(), 0)
    if ours is None:
        return []
    neighbours: list[psutil.Process] = []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            if os.getsid(pid) == os.getsid(0) and _is_ours_to_touch(process := psutil.Process(pid)):
                neighbours.append(process)
    # What feeds the shell itself, as in `ls | while read name; do ...`, is no part of the job.
    shells_input = _pipe(os.getppid(), 0)
    pipes, found = [ours], list[psutil.Process]()
    for pipe in pipes:
        for process in neighbours:
            if process not in found and pipe in (_pipe(process.pid, 1), _pipe(process.pid, 2)):
                found.append(process)
                if (source := _pipe(process.pid, 0)) not in (None, shells_input):
                    pipes.append(str(source))
    # A `tee` alone is not the job, which is then out of our sight.
    return found if any(_name(process) not in _SPARED for process in found) else []


def _pipe(pid: int, descriptor: int) -> str | None:
    """The name of the pipe that the process has there."""
    with suppress(OSError):
        target = str(Path(f"/proc/{pid}/fd/{descriptor}").readlink())
        return target if target.startswith("pipe:") else None
    return None


def _is_ours_to_touch(process: psutil.Process) -> bool:
    """Whether it is neither this process, nor one that has started it, nor one of its stand-ins."""
    we = psutil.Process()
    return process != we and process not in we.parents() and process.ppid() != we.pid


@contextmanager
def _halted(processes: Iterable[psutil.Process]) -> Generator[Collection[psutil.Process]]:
    """Suspend those that can be, and yield them. They go on afterwards, even if this process is killed meanwhile."""
    halted = [process for process in processes if not _stands_still(process)]
    guard = after_our_end(f"read line || kill -CONT {' '.join(str(process.pid) for process in halted)}")
    try:
        for process in list(halted):
            try:
                process.suspend()
            except psutil.Error:
                halted.remove(process)
        yield halted
    finally:
        _resume(halted)
        if guard is not None:
            guard.communicate(b"\n")


def _is_job_of_a_shell(process: psutil.Process) -> bool:
    """Whether another terminal's shell has started it. If it were suspended, that would go on to its next command."""
    with suppress(psutil.Error, OSError):
        if hasattr(os, "getpgid"):
            pid, parent = process.pid, process.ppid()
            return os.getpgid(pid) != os.getpgid(parent) and os.getsid(0) != os.getsid(pid) == os.getsid(parent)
    return False


def _resume(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.resume()


def _stands_still(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)
    return True


def _name(process: psutil.Process) -> str:
    with suppress(psutil.Error):
        return process.name()
    return ""


def _is_running(process: psutil.Process) -> bool:
    """False also if another process has got its id since, or if it only waits for its parent to notice its end."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _until(condition: Callable[[], bool], seconds: float, pause: float = POLL_SECONDS) -> bool:
    """Wait for `condition`, and say whether it came within so many seconds."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
    return True
