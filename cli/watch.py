"""`resultbus watch`: stop a job by what it logs, without touching its code."""

import math
import signal
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any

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
from .jobs import Command, Job, JobOutput, Relay, RunningProcess
from .output import complain, drop_unread_output, say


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
    action = None if dry_run else StopAction(signal_name, grace, stop_file)
    request = watcher.request(options.hints(step_column, pattern))
    stream = StreamReader(request) if log == "-" else None
    followed = Log(log, request) if stream is None else Log("the output", request, stream)
    with ExitStack() as held:
        held.callback(drop_unread_output)
        job = None if pid is None else RunningProcess(pid)
        if command:
            if stream is None:
                followed.skip_existing()
            job = Command(command, stream and JobOutput(stream))
            held.enter_context(job.passing_signals_on())
        piped = Relay.of_standard_input(stream) if stream is not None and not command else None
        raise typer.Exit(Supervisor(followed, watcher, job, stream, piped).run(action, seconds))


_SECONDS_TO_FIRST_VALUE = 60
_MANY_REPEATS = 5


class StopAction:
    """What is done on a stop. It is checked when it is built, since that moment may be days away."""

    def __init__(self, signal_name: str | None, grace: str, stop_file: Path | None) -> None:
        with located("--signal"):
            self._signal = read_signal(signal_name) if signal_name else None if stop_file else signal.SIGTERM
        self._grace = options.seconds_in(grace, "--grace", may_be_zero=True)
        self._stop_file = stop_file
        self.writes_file = stop_file is not None
        if stop_file is not None:
            if stop_file.exists():
                raise ConfigError(
                    f"{stop_file} exists already, so the job would stop at once; remove it", "--stop-file"
                )
            require_writable(stop_file.parent, "--stop-file")

    def take(self, stop: Stop, job: Job | None) -> None:
        if self._stop_file is not None:
            try:
                replace_file(self._stop_file, f"{stop.reason} at step {stop.step}: {stop.message}\n".encode())
            except OSError as error:
                raise ConfigError(f"cannot write {self._stop_file}: {error.strerror}", "--stop-file") from None
        if job is not None and self._signal is not None:
            job.stop(self._signal, self._grace)
        elif job is not None:
            job.wait(None)


class Supervisor:
    """Watches one log and its job. `stream` reads the log if that is an output, and `piped` brings standard input."""

    def __init__(
        self, log: Log, watcher: Watcher, job: Job | None, stream: StreamReader | None, piped: Relay | None
    ) -> None:
        self._log = log
        self._watcher = watcher
        self._job = job
        self._stream = stream
        self._piped = piped
        self._job_needs_us = isinstance(job, Command) or piped is not None
        """Whether the job is our child or writes through us. It has then just begun, and we must not leave it."""
        self._explained: set[str] = set()

    def run(self, action: StopAction | None, interval: float) -> int:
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
        return (self._job.wait(None) or 0) if isinstance(self._job, Command) else status

    def _stops_job(self, action: StopAction | None, interval: float) -> bool:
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
        log, watcher, job = self._log, self._watcher, self._job
        is_announced, began = False, time.monotonic()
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
            if (reading := request.readings.get(key)) is None:
                continue
            if key not in self._explained:
                self._explained.add(key)
                complain(f"reading {key!r} from lines such as {reading.example!r}; its step is {reading.step}")
            if reading.repeats >= _MANY_REPEATS and 2 * reading.repeats > reading.values:
                advice = "only the last at each counts; see --step-column"
                request.report_once(("repeats", key), f"{key!r} has many values at one step, and {advice}")


def _note_missing_keys(log: Log) -> None:
    """Mention a monitored key that the log lacks. It may be misspelt, or the first evaluation may be hours away."""
    seen = set(log.request.seen)  # A job's output is read on another thread.
    for key in set(log.request.keys) - seen if log.problem is None else ():
        log.request.report_once(("missing", key), f"{log.name} has no {key!r} yet; {closest_keys(key, seen)}")
