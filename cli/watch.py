"""`resultbus watch`: stop a job by what it logs, without touching its code.

The job is a command that it starts, a process that runs already, or what writes to its standard input.
"""

import os
import shutil
import signal
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from ..common.errors import ConfigError, ResultbusError, located
from ..common.files import replace_file, require_writable
from ..common.process import read_signal
from ..listeners.logs.reading import Log
from ..listeners.logs.text.reader import StreamReader
from ..policies.base import Stop, listeners_of, with_named_members
from ..policies.offline.watch import Watcher
from ..policies.stoppers.basic import EarlyStopping, Target
from ..trackers.events import Event, MetricsLogged
from . import options
from .job_output import JobOutput, Relay, relay_standard_input
from .jobs import POLL_SECONDS, Command, Job, Pipeline, RunningProcess
from .output import complain, drop_unread_output, say
from .safe_moment import Obstacle, SafeMoment

_SECONDS_TO_FIRST_VALUE = 60
_MANY_REPEATS = 5
_MOST_OBSTACLES_NAMED = 10
_FAILED = 2
_UNBUFFER = "A script may hold back what it prints into a pipe; start it after `watch ... --`, or with `python -u`"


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
    blowup: options.Blowup = False,
    settle: Annotated[
        str, _stop_option("First give a save so long to begin, after a value or another file.", metavar="DURATION")
    ] = "10s",
    max_wait: Annotated[str, _stop_option("Wait at most so long for the job's saves.", metavar="DURATION")] = "30m",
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

    What the log holds before COMMAND starts is ignored. The signal waits until the job is not saving.
    Exits 0 only if the job was watched to its stop, or to an end with status 0.

    A COMMAND that fails gives its own status. It exits 2 if the log or the metric never came, or a stop went wrong.
    """
    watcher = Watcher(
        options.PolicyFlags(config, monitor, mode, patience, patience_steps, min_delta, blowup).resolved()
    )
    if not watcher.policies.stoppers and not watcher.policies.alerts:
        raise ConfigError("there is nothing to stop by; give --patience, --blowup, or a --config with `stop`")
    if command and pid:
        raise ConfigError("give either a command or --pid, not both")
    if command and not os.path.exists(log) and shutil.which(log) and not shutil.which(command[0]):  # noqa: PTH110
        raise ConfigError(f"missing; to read what {log} prints, put - in front of the options", "LOG")
    seconds = options.seconds_in(interval, "--interval")
    action = None if dry_run else _StopAction(signal_name, grace, max_wait, stop_file)
    settle_seconds = options.seconds_in(settle, "--settle", may_be_zero=True)
    request = watcher.request(options.hints(step_column, pattern))
    stream = StreamReader(request) if log == "-" else None
    followed = Log(log, request) if stream is None else Log("the output", request, stream)
    with ExitStack() as held:
        held.callback(drop_unread_output)
        job: Job | None = None if pid is None else RunningProcess(pid)
        piped = None
        if command:
            if stream is None:
                followed.skip_existing()
            job = Command(command, None if stream is None else JobOutput(stream))
            held.enter_context(job.passing_signals_on())
        elif stream is not None:
            piped = relay_standard_input(stream)
            job = job or Pipeline(piped)
        # Other monitored keys, such as a training loss, may come at every step. Saves follow the main one.
        keys = [watcher.policies.monitor.key] if watcher.policies.monitor else request.keys
        moment = job and SafeMoment(job, None if stream else Path(os.path.realpath(log)), keys, settle_seconds)
        raise typer.Exit(_Supervisor(followed, watcher, job, moment, stream, piped, seconds).run(action))


class _StopAction:
    """What is done on a stop. It is checked when it is built, since that moment may be days away."""

    def __init__(self, signal_name: str | None, grace: str, max_wait: str, stop_file: Path | None) -> None:
        self.signal = None if stop_file else signal.SIGTERM
        if signal_name:
            with located("--signal"):
                self.signal = read_signal(signal_name)
                if self.signal != signal.SIGTERM and not hasattr(os, "killpg"):
                    raise ConfigError(
                        f"Windows cannot send {self.signal.name} to a job, only end it at once with TERM; "
                        "to let it save first, use --stop-file"
                    )
        self.max_wait = options.seconds_in(max_wait, "--max-wait", may_be_zero=True)
        self.grace = options.seconds_in(grace, "--grace", may_be_zero=True)
        self._stop_file = stop_file
        if stop_file is not None:
            if stop_file.exists():
                raise ConfigError(
                    f"{stop_file} exists already, so the job would stop at once; remove it", "--stop-file"
                )
            require_writable(stop_file.parent, "--stop-file")

    def write_stop_file(self, stop: Stop) -> None:
        if self._stop_file is not None:
            try:
                replace_file(self._stop_file, f"{stop.reason} at step {stop.step}: {stop.message}\n".encode())
            except OSError as error:
                raise ConfigError(f"cannot write {self._stop_file}: {error.strerror}", "--stop-file") from None


class _Supervisor:
    """Watches one log and its job. `stream` reads the log if that is an output, and `piped` brings standard input."""

    def __init__(
        self,
        log: Log,
        watcher: Watcher,
        job: Job | None,
        moment: SafeMoment | None,
        stream: StreamReader | None,
        piped: Relay | None,
        interval: float,
    ) -> None:
        self._log = log
        self._watcher = watcher
        self._job = job
        self._moment = moment
        self._stream = stream
        self._piped = piped
        self._interval = interval
        self._job_needs_us = isinstance(job, Command) or piped is not None
        """Whether the job is our child or writes through us. It has then just begun, and we must not leave it."""
        self._explained: set[str] = set()
        self._earlier_keys = set(log.request.seen if stream is None else ())
        self._unheard = set(log.request.keys)
        stoppers = with_named_members(watcher.policies.stoppers)
        by_score = [stopper for stopper in stoppers if isinstance(stopper, EarlyStopping | Target)]
        self._score_keys = {listener.selection.key for listener in listeners_of(by_score)}
        """What is taken for an evaluation. A blow-up, in contrast, shows in training's values as well."""
        self._status = 0

    def run(self, action: _StopAction | None) -> int:
        """Watch until the job ends or is stopped, and return the exit status."""
        try:
            if self._stops_job(action):
                return self._status
        except Exception as error:
            # A job of days is worth more than its watch.
            if not self._job_needs_us:
                raise
            cause = error if isinstance(error, ResultbusError) else f"{type(error).__name__}: {error}"
            self._fail(f"{cause}. The job goes on, and nothing will stop it early")
        finally:
            if self._stream is not None:
                self._stream.close()
        if self._piped is not None:
            self._piped.drain()
        return (self._job.wait() if isinstance(self._job, Command) else 0) or self._status

    def _fail(self, problem: str) -> None:
        complain(problem)
        self._status = _FAILED

    def _stops_job(self, action: _StopAction | None) -> bool:
        """Whether we have ended the job, and have nothing more to pass on."""
        stop = self._first_stop()
        self._watcher.report_strays(self._log.name)
        if stop is None:
            return False
        message = f"{'stop' if action else 'would stop'} at step {stop.step}; {stop.reason}: {stop.message}"
        with suppress(OSError):  # Whoever read the output may have gone, and the stop is due all the same.
            if self._stream is None:
                say(f"resultbus: {message}")
            else:  # Standard output is the job's alone.
                complain(message)
        if action is None:
            return False
        action.write_stop_file(stop)
        if self._job is None or self._moment is None:
            return True
        if action.signal is not None:
            return _Ending(self._job, self._moment, self._log, action, self._fail).run(self._interval)
        if self._stream is not None:
            self._stream.close()
        self._job.wait()
        return self._piped is None

    def _first_stop(self) -> Stop | None:
        """Wait for a stop. Returns None if the job ends first, or without a job if the log's run has ended."""
        log = self._log
        job = self._job
        is_announced = False
        began = time.monotonic()
        while True:
            stop = self._hear()
            if log.problem and not is_announced:
                complain(f"waiting for the log. {log.problem}")
            is_announced = True
            is_overdue = time.monotonic() - began > _SECONDS_TO_FIRST_VALUE
            if is_overdue or not self._job_needs_us:
                _note_missing_keys(log)
            if is_overdue and self._piped is not None and not log.request.seen:
                log.request.report_once("buffered", _UNBUFFER)
            if stop is not None and (job is None or isinstance(job, Pipeline) or job.wait(0) is None):
                return stop
            if self._moment is not None:
                self._moment.glance()
            if self._watcher.has_ended if job is None else job.wait(self._interval) is not None:
                break
            if job is None:
                time.sleep(self._interval)
        stop = self._hear()
        if stop is not None and isinstance(job, Pipeline):  # A stored log, piped in, has its answer too.
            return stop
        # A reader may hold back a key's only value. What it saw before the job began was another job's.
        missing = self._unheard - (set(log.request.seen) - self._earlier_keys)
        if log.problem:
            self._fail(f"the job has ended, and nothing was watched. {log.problem}")
        elif missing:
            key = min(missing)
            advice = "it has only an earlier job's" if key in log.request.seen else log.request.why_missing(key)
            self._fail(f"the job has ended unwatched, since {log.name} got no value of {key!r}; {advice}")
        return None

    def _hear(self) -> Stop | None:
        events = self._noting_keys(self._log.poll())
        stop = self._watcher.hear(events if self._moment is None else self._moment.hearing(events))
        for alert in self._watcher.take_alerts():
            complain(alert.in_words())
        self._note_readings()
        self._refuse_training_values()
        return stop

    def _refuse_training_values(self) -> None:
        """A stored log shows whether evaluations print the same name. A live one may be stopped before the first."""
        for key in self._score_keys:
            if plainer := self._log.request.of_training.get(key):
                raise ConfigError(
                    f"{key!r} has only come from training so far. Monitor the evaluation's, as in 'val {key}', "
                    f"or {plainer!r} to stop by training's"
                )

    def _noting_keys(self, events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            if self._unheard and type(event) is MetricsLogged:
                self._unheard.difference_update(event.metrics)
            yield event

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


class _Ending:
    """Ends a job at a safe moment. `fail` is told if that did not go as it should."""

    def __init__(
        self, job: Job, moment: SafeMoment, log: Log, action: _StopAction, fail: Callable[[str], None]
    ) -> None:
        self._job = job
        self._moment = moment
        self._log = log
        self._action = action
        self._fail = fail
        self._named: set[str] = set()
        self._seconds_between_polls = 0.0
        self._next_poll = 0.0
        self._is_hurried = False
        self._last_obstacle: Obstacle | None = None
        """At the last look at the suspended job."""

    def run(self, interval: float) -> bool:
        """Returns False if the job has ended by itself, or if its output is still to be passed on."""
        job = self._job
        self._seconds_between_polls = interval if self._log.may_block else 0.0
        self._moment.begin(interval)
        job.hold_ctrl_c = self._hurry
        try:
            if not self._signal_safely(self._action.signal, lambda: job.wait(0) is not None):
                advice = f". {_UNBUFFER}" if isinstance(job, Pipeline) and job.roots else ""
                complain(f"the job has ended by itself before it could be stopped{advice}")
                return False
        finally:
            job.hold_ctrl_c = lambda: False
        if isinstance(job, Pipeline) and not job.roots:  # Whoever writes to it ends at its next write.
            job.relay.close_at_our_end()
            return True
        deadline = time.monotonic() + self._action.grace
        while job.members() and time.monotonic() < deadline:
            self._read_log()
            self._obstacle()  # A save that the signal sets off is followed too.
            time.sleep(POLL_SECONDS)
        if alive := job.members():
            outlived = f"{len(alive)} of the job's processes outlived the signal and the grace time"
            if not isinstance(job, Command):
                self._fail(f"{outlived}, such as {alive[0].pid}; they are not ours to kill")
                return False
            complain(f"{outlived}, and are killed")
            self._signal_safely(None, lambda: not job.members())
        job.wait()
        return isinstance(job, Command)

    def _signal_safely(self, number: signal.Signals | None, has_ended: Callable[[], bool]) -> bool:
        """Wait for a safe moment and send the signal, or without one kill the job. False if it ends before that."""
        began = time.monotonic()
        while not has_ended():
            self._read_log()
            obstacle = self._obstacle()
            waited = time.monotonic() - began
            is_over = waited >= self._action.max_wait
            # The last tenth of the time is spent on finding at least a moment between two files.
            is_late = waited >= 0.9 * self._action.max_wait
            is_safe = partial(self._is_still_safe, is_late=is_late, is_over=is_over)
            is_fleeting = self._moment.is_fleeting  # Then only a look at the suspended job is of use.
            if obstacle is not None and not (is_fleeting or is_over) and (obstacle.is_open_file or not is_late):
                self._name(obstacle)
            elif self._job.signal_if(number, is_safe, must_halt=is_fleeting or is_late):
                if is_late and self._last_obstacle is not None:
                    self._admit(self._last_obstacle)
                return True
            else:
                self._name(self._last_obstacle or Obstacle("all of the job's processes to stand still"))
            time.sleep(POLL_SECONDS)
        return False

    def _is_still_safe(self, stands_still: bool, *, is_late: bool, is_over: bool) -> bool:
        if not self._log.may_block:  # The job is suspended, and must not wait for a server.
            self._read_log()
        self._last_obstacle = obstacle = self._obstacle()
        if is_late:
            return is_over or obstacle is None or not obstacle.is_open_file
        return stands_still and obstacle is None

    def _admit(self, obstacle: Obstacle) -> None:
        problem = f"--max-wait is over, so the job is stopped without waiting any longer for {obstacle.what}"
        if obstacle.is_write:
            self._fail(f"{problem}. Its last save may be incomplete")
        else:
            complain(problem)

    def _read_log(self) -> None:
        if time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + self._seconds_between_polls
            with suppress(ResultbusError):  # The stop is due, whatever the log holds from here on.
                deque(self._moment.hearing(self._log.poll()), maxlen=0)

    def _obstacle(self) -> Obstacle | None:
        obstacle = self._moment.obstacle()
        return None if obstacle and self._is_hurried and not obstacle.is_write else obstacle

    def _name(self, obstacle: Obstacle) -> None:
        if obstacle.what not in self._named and len(self._named) < _MOST_OBSTACLES_NAMED:
            self._named.add(obstacle.what)
            complain(f"waiting for {obstacle.what}")

    def _hurry(self) -> bool:
        """The first Ctrl-C ends the wait for a save that has not begun. Only the second can cut one short."""
        was_hurried, self._is_hurried = self._is_hurried, True
        if not was_hurried:
            with suppress(RuntimeError):  # The signal may come in the middle of another message.
                complain("the job is stopped as soon as it is not saving; Ctrl-C again interrupts it now")
        return not was_hurried


def _note_missing_keys(log: Log) -> None:
    """Mention a monitored key that the log lacks. It may be misspelt, or the first evaluation may be hours away."""
    if log.problem is not None:
        return
    seen = set(log.request.seen)  # A job's output is read on another thread.
    for key in set(log.request.keys) - seen:
        log.request.report_once(("missing", key), f"{log.name} has no {key!r} yet; {log.request.why_missing(key)}")
