"""`resultbus watch`: stop a job by what it logs, without touching its code.

The job is a command that it starts, or a process that runs already. Where the log is what the job prints, that is
passed on while it is read.
"""

import math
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
from pathlib import Path
from typing import Annotated, Any

import psutil
import typer

from ..common.errors import ConfigError, ResultbusError, located
from ..common.files import replace_file, require_writable
from ..common.process import read_signal
from ..listeners.logs.reading import Log
from ..listeners.logs.text.printed import StreamReader
from ..listeners.selection import closest_keys
from ..policies.base import Stop
from ..policies.offline.watch import Watcher
from . import options
from .output import complain, drop_unread_output, say

_SECONDS_TO_FIRST_VALUE = 60
_MANY_REPEATS = 5
_POLL_SECONDS = 0.05
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_CHUNK_BYTES = 1 << 16
# A process that the job has left behind may hold its output open for ever.
_QUIET_SECONDS = 1.0
_STDIN, _STDOUT, _STDERR = 0, 1, 2


def _stop_option(text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="On a stop", **settings)


def watch(
    log: Annotated[
        str,
        typer.Argument(
            help="A file, a folder, a mirror or an MLflow run; or - for what COMMAND prints, or standard input.",
            metavar="LOG",
            show_default=False,
        ),
    ],
    command: Annotated[
        list[str] | None, typer.Argument(help="The job to start.", metavar="[-- COMMAND...]", show_default=False)
    ] = None,
    pid: Annotated[int | None, options.positive_option("The job, if it runs already.")] = None,
    config: options.Config = None,
    monitor: options.Monitor = None,
    mode: options.Mode = None,
    patience: options.Patience = None,
    patience_steps: options.PatienceSteps = None,
    min_delta: options.MinDelta = None,
    signal_name: Annotated[
        str | None, _stop_option("Send this. Default: TERM, unless there is a stop file.", "--signal", metavar="NAME")
    ] = None,
    grace: Annotated[
        str, _stop_option("Then wait so long, and kill what is left of COMMAND.", metavar="DURATION")
    ] = "60s",
    stop_file: Annotated[Path | None, _stop_option("Write this file.", metavar="PATH")] = None,
    dry_run: Annotated[bool, _stop_option("Only say so.", "--dry-run")] = False,
    step_column: options.StepColumn = None,
    pattern: options.Pattern = None,
    interval: Annotated[str, typer.Option(help="How often to look at the log.", metavar="DURATION")] = "0.5s",
) -> None:
    """Follow a log as it grows, and stop its job when a policy says so.

    What the log holds before COMMAND starts is ignored. Exits 0 if a policy stopped the job, and else as the job did.
    """
    watcher = Watcher(options.PolicyFlags(config, monitor, mode, patience, patience_steps, min_delta).resolved())
    if not watcher.policies.stoppers:
        raise ConfigError("there is nothing to stop by; give --patience, or a --config with `stop`")
    if command and pid:
        raise ConfigError("give either a command or --pid, not both")
    seconds = options.seconds_in(interval, "--interval")
    action = None if dry_run else _StopAction(signal_name, grace, stop_file)
    request = watcher.request(options.hints(step_column, pattern))
    stream = StreamReader(request) if log == "-" else None
    followed = Log(log, request) if stream is None else Log("the output", request, stream)
    with ExitStack() as held:
        held.callback(drop_unread_output)
        job = None if pid is None else _RunningProcess(pid)
        if command:
            if stream is None:
                followed.skip_existing()
            job = _Command(command, None if stream is None else _JobOutput(stream))
            held.enter_context(job.passing_signals_on())
        piped = _Relay(_STDIN, _STDOUT, stream.add_stream()) if stream is not None and not command else None
        raise typer.Exit(_Supervisor(followed, watcher, job, stream, piped).run(action, seconds))


class _Relay:
    """Copies `source` to `target` on a thread. If nobody takes the output any more, the job is not held up."""

    def __init__(self, source: int, target: int, read_along: Callable[[bytes], None]) -> None:
        self.source = source
        self.target = target
        self._read_along = read_along
        self._quiet_since: float | None = time.monotonic()
        self._thread = threading.Thread(target=self._copy, name="resultbus-relay", daemon=True)
        self._thread.start()

    @property
    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    def drain(self, quiet_seconds: float = _QUIET_SECONDS) -> None:
        """Wait for the end of the output, or until nothing has come for so long."""
        began = time.monotonic()
        while not self.has_ended:
            since = self._quiet_since
            if since is not None and time.monotonic() - max(since, began) > quiet_seconds:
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


class _JobOutput:
    """Stands in for our two outputs: a terminal for a terminal, so that progress bars stay as they are, else a pipe."""

    def __init__(self, reader: StreamReader) -> None:
        self._reader = reader
        self._relays: list[_Relay] = []

    @contextmanager
    def connecting(self) -> Generator[dict[str, Any]]:
        """Start the job inside, with these arguments of `Popen`."""
        # If both go to one place, one stream keeps their order.
        targets = [_STDOUT] if os.path.sameopenfile(_STDOUT, _STDERR) else [_STDOUT, _STDERR]
        ends = {target: _terminal() if _is_terminal(target) else os.pipe() for target in targets}
        takers = [self._reader.add_stream() for _ in targets]
        self._relays = [_Relay(ends[target][0], target, take) for target, take in zip(targets, takers, strict=True)]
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


def _copy_sizes(terminals: list[_Relay]) -> None:
    import fcntl
    import termios

    for relay in terminals:
        with suppress(OSError):
            fcntl.ioctl(relay.source, termios.TIOCSWINSZ, fcntl.ioctl(relay.target, termios.TIOCGWINSZ, bytes(8)))


class _Job(ABC):
    """A process that is being watched."""

    @abstractmethod
    def wait(self, timeout: float | None) -> int | None:
        """Its exit status as a shell gives it, or None if it still runs after `timeout` seconds."""

    @abstractmethod
    def stop(self, number: signal.Signals, grace: float) -> None:
        """Send the signal, and give it `grace` seconds to end."""


class _Command(_Job):
    """A command in a session of its own, so that a signal reaches all of it and nothing else.

    It writes to `output` if there is one, and has not ended before all of that is passed on.
    """

    def __init__(self, words: list[str], output: _JobOutput | None = None) -> None:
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
                    earlier = signal.signal(number, lambda got, _: self._send(got))
                    undo.callback(signal.signal, number, earlier)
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
        members = self._members()
        deadline = time.monotonic() + grace
        self._send(number)
        while any(map(_is_running, members)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        if alive := set(filter(_is_running, [*members, *self._members()])):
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


class _RunningProcess(_Job):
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


class _StopAction:
    """What is done on a stop. It is checked when it is built, since that moment may be days away."""

    def __init__(self, signal_name: str | None, grace: str, stop_file: Path | None) -> None:
        self._signal = None if stop_file else signal.SIGTERM
        if signal_name:
            with located("--signal"):
                self._signal = read_signal(signal_name)
                if self._signal != signal.SIGTERM and not hasattr(os, "killpg"):
                    raise ConfigError(
                        f"Windows cannot send {self._signal.name} to a job, only end it at once with TERM; "
                        "to let it save first, use --stop-file"
                    )
        self._grace = options.seconds_in(grace, "--grace", may_be_zero=True)
        self._stop_file = stop_file
        self.writes_file = stop_file is not None
        if stop_file is not None:
            if stop_file.exists():
                raise ConfigError(
                    f"{stop_file} exists already, so the job would stop at once; remove it", "--stop-file"
                )
            require_writable(stop_file.parent, "--stop-file")

    def take(self, stop: Stop, job: _Job | None) -> None:
        if self._stop_file is not None:
            try:
                replace_file(self._stop_file, f"{stop.reason} at step {stop.step}: {stop.message}\n".encode())
            except OSError as error:
                raise ConfigError(f"cannot write {self._stop_file}: {error.strerror}", "--stop-file") from None
        if job is not None and self._signal is not None:
            job.stop(self._signal, self._grace)
        elif job is not None:
            job.wait(None)


class _Supervisor:
    """Watches one log and its job. `stream` reads the log if that is an output, and `piped` brings standard input."""

    def __init__(
        self, log: Log, watcher: Watcher, job: _Job | None, stream: StreamReader | None, piped: _Relay | None
    ) -> None:
        self._log = log
        self._watcher = watcher
        self._job = job
        self._stream = stream
        self._piped = piped
        self._job_needs_us = isinstance(job, _Command) or piped is not None
        """Whether the job is our child or writes through us. It has then just begun, and we must not leave it."""
        self._explained: set[str] = set()

    def run(self, action: _StopAction | None, interval: float) -> int:
        """Watch until the job ends or is stopped, and return the exit status."""
        status = 0
        try:
            if self._stops_job(action, interval):
                return 0
        except Exception as error:
            # A job of days is worth more than its watch.
            if not self._job_needs_us:
                raise
            cause = error if isinstance(error, ResultbusError) else f"{type(error).__name__}: {error}"
            complain(f"{cause}. The job goes on, and nothing will stop it early")
            status = 2
        if self._piped is not None:
            self._piped.drain(quiet_seconds=math.inf)
        return (self._job.wait(None) or 0) if isinstance(self._job, _Command) else status

    def _stops_job(self, action: _StopAction | None, interval: float) -> bool:
        try:
            stop = self._first_stop(interval)
        finally:
            if self._stream is not None:
                self._stream.close()
        self._watcher.report_strays(self._log.name)
        if stop is None:
            return False
        message = f"{'stop' if action else 'would stop'} at step {stop.step}; {stop.reason}: {stop.message}"
        with suppress(OSError):  # Whoever read the output may have gone, and the stop is due all the same.
            if self._stream is None:
                say(f"resultbus: {message}")
            else:  # Standard output is the job's alone.
                complain(message)
        if action is not None:
            action.take(stop, self._job)
        # What writes to our standard input ends when that closes, unless it has been asked to end by itself.
        return action is not None and not (self._piped and (self._job or action.writes_file))

    def _first_stop(self, interval: float) -> Stop | None:
        """Wait for a stop. Returns None if the job ends first, or without a job if the log or its run has ended."""
        log = self._log
        watcher = self._watcher
        job = self._job
        is_announced = False
        began = time.monotonic()
        while True:
            is_all = self._piped is not None and self._piped.has_ended
            stop = watcher.hear(log.poll())
            if log.problem and not is_announced:
                complain(f"waiting for the log. {log.problem}")
            is_announced = True
            self._note_readings()
            if not self._job_needs_us or time.monotonic() - began > _SECONDS_TO_FIRST_VALUE:
                _note_missing_keys(log)
            if job is not None and job.wait(0 if stop else interval) is not None:
                break
            if stop is not None:
                return stop
            if job is None:
                if watcher.has_ended or is_all:
                    break
                time.sleep(interval)
        watcher.hear(log.poll())
        self._note_readings()
        if log.problem:
            complain(f"the job has ended, and nothing was watched. {log.problem}")
        else:
            watcher.end()
        return None

    def _note_readings(self) -> None:
        """Say how a printed log is read, as soon as that is known."""
        request = self._log.request
        for key in request.keys:
            reading = request.readings.get(key)
            if reading is None:
                continue
            if key not in self._explained:
                self._explained.add(key)
                complain(f"reading {key!r} from lines such as {reading.example!r}; its step is {reading.step}")
            if reading.repeats >= _MANY_REPEATS and 2 * reading.repeats > reading.values:
                advice = "only the last at each counts; see --step-column"
                request.report_once(("repeats", key), f"{key!r} has many values at one step, and {advice}")


def _note_missing_keys(log: Log) -> None:
    """Mention a monitored key that the log lacks. It may be misspelt, or the first evaluation may be hours away."""
    if log.problem is not None:
        return
    seen = set(log.request.seen)  # A job's output is read on another thread.
    for key in set(log.request.keys) - seen:
        log.request.report_once(("missing", key), f"{log.name} has no {key!r} yet; {closest_keys(key, seen)}")
