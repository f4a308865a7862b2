"""What happens in a run, as immutable records. Backends write them, listeners hear them and the journal stores them.

An event masks its own secrets when it is made. So none reaches a backend, whoever has made the event, and also when it
is read from the journal of an earlier release.
"""

import os
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from time import time as now
from typing import Any, Literal, NoReturn, TypeVar, cast

from ..common.checksums import checksum_of_file
from ..common.errors import JournalError
from ..common.secrets import redact, redact_command, redact_message, without_secrets

V = TypeVar("V")

Status = Literal["finished", "failed", "killed"]
MediaKind = Literal["image", "text", "histogram", "table", "file"]

OWN_PREFIX = "resultbus"
"""A run logs its config under this prefix, beside the user's params."""

SYSTEM_PREFIX = "system/"
"""The keys of `system_metrics` begin with this."""
TIME_PREFIX = "time/"
"""And those of a timer's totals with this."""
_OF_A_SAMPLE = re.compile(rf"{SYSTEM_PREFIX}(cpu|system|process|disk|gpu_\d+)_\w+_(percentage|megabytes|watts)")

DIVERGENCE = "divergence"
BLOWUP = "blowup"
DIVERGED_REASONS = (DIVERGENCE, BLOWUP)
"""The reasons of a stop whose weights are not worth saving."""

STALL = "stall"
"""The reason of an alert about a job that has logged nothing for too long."""

SUPERSEDED = "superseded"
"""The reason of a stop after another job has taken the run's mirror over."""

STOP_FILE = "stop_file"
"""The reason of a stop that a file in the run folder has asked for."""

REWOUND = "rewound"
"""The reason for which a run is paused after `resultbus rewind`."""

PASSING_REASONS = (STOP_FILE, SUPERSEDED)
"""These say nothing about the training, so a later job goes on past such a stop."""

_set_field = object.__setattr__  # A frozen dataclass refuses an assignment, even in its constructor.


class FrozenDict(dict[str, V]):
    """A dict that cannot be changed. Unlike a mapping proxy it can be pickled, copied and written as JSON."""

    __slots__ = ()

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("logged data is immutable; change a copy made with dict()")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse  # pyright: ignore[reportAssignmentType]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


def frozen(value: Any) -> Any:
    """A copy of JSON-like data in which dicts are frozen and lists are tuples."""
    if isinstance(value, dict):
        return FrozenDict({key: frozen(item) for key, item in cast("dict[str, Any]", value).items()})
    if isinstance(value, list):
        return tuple(map(frozen, cast("list[Any]", value)))
    return value


def _mask(event: "Event", redaction: Callable[[Any], Any], *fields: str) -> None:
    for name in fields:
        if value := getattr(event, name):
            _set_field(event, name, redaction(value))


def _redact_line(command: str) -> str:
    try:
        words = shlex.split(command)
    except ValueError:  # It was cut short inside quotes.
        return " ".join(redact_command(command.split(" ")))
    redacted = redact_command(words)
    return command if redacted == words else shlex.join(redacted)


@dataclass(frozen=True, slots=True)
class Event:
    """The base of all events. `time` is in seconds since the Unix epoch."""

    time: float = field(default_factory=now, kw_only=True)


@dataclass(frozen=True, slots=True)
class RunStarted(Event):
    """A run begins. `dir` is its run folder, if it has one; the journal is there."""

    id: str
    name: str | None = None
    tags: Mapping[str, str] = field(default_factory=FrozenDict[str])
    dir: Path | None = None

    def __post_init__(self) -> None:
        _mask(self, without_secrets, "tags", "name")


@dataclass(frozen=True, slots=True)
class RunResumed(Event):
    """The run that just started again goes on from the checkpoint of `step`, or afresh if that is None.

    What the loop logged after byte `position` of the journal, which is after the time `void_since`, is void.
    `checkpoints` has the step and path of each checkpoint that exists.

    One that `is_tentative` makes nothing void until its job trains, since the job may only have come to look.
    """

    step: int | None
    position: int
    void_since: float
    checkpoints: tuple[tuple[int, str], ...] = ()
    is_tentative: bool = False

    def is_confirmed_by(self, event: Event) -> bool:
        """Internal. Whether `event`, a later one of the same job, shows that the job trains."""
        if type(event) is CheckpointSaved:  # A job first announces those that an earlier one had no time for.
            return (event.step, event.path) not in self.checkpoints
        return type(event) in (LoopStarted, CheckpointStarted)


@dataclass(frozen=True, slots=True)
class RunRenamed(Event):
    """`start_run` gave a name to a run that was already under way."""

    name: str

    def __post_init__(self) -> None:
        _mask(self, without_secrets, "name")


@dataclass(frozen=True, slots=True)
class RunTagged(Event):
    """`resultbus tag` has set these tags, or removed those that are None. They win over the config's."""

    tags: Mapping[str, str | None]

    def __post_init__(self) -> None:
        _mask(self, without_secrets, "tags")


@dataclass(frozen=True, slots=True)
class JobDescribed(Event):
    """Where a job runs, and what. `versions` are those of Python and of the frameworks that are imported.

    The last four describe the git repository that holds the script, and are None without one.
    """

    host: str
    command: str
    versions: Mapping[str, str]
    commit: str | None = None
    is_dirty: bool | None = None
    branch: str | None = None
    repository: str | None = None

    def __post_init__(self) -> None:
        _mask(self, _redact_line, "command")
        _mask(self, redact, "repository")


@dataclass(frozen=True, slots=True)
class ExperimentDescribed(Event):
    """What a job trains after `step`. That of a job which trains nothing says nothing about the run.

    `monitor` has the settings of the metric by which the run ranks. `params` are the config's, and `settings` are the
    framework's own, both by flat key. `place` is the config's `dir`, as it was given. `script` and `source`, which is
    the config's `from_checkpoint`, are absolute.
    """

    step: int
    monitor: Mapping[str, Any] | None
    params: Mapping[str, Any]
    settings: Mapping[str, Any] = field(default_factory=FrozenDict[Any])
    script: str | None = None
    place: str = ""
    source: str | None = None

    def __post_init__(self) -> None:
        _mask(self, without_secrets, "params", "settings")


@dataclass(frozen=True, slots=True)
class ParamsLogged(Event):
    """One `log_params` call: full key to JSON-like value."""

    params: Mapping[str, Any]

    def __post_init__(self) -> None:
        _mask(self, without_secrets, "params")


@dataclass(frozen=True, slots=True, init=False)
class MetricsLogged(Event):
    """One `log_metrics` call: full key to value.

    `step` is where charts draw the values. `loop_step` is the step of `run.steps` during which they were logged.
    """

    metrics: Mapping[str, float]
    step: int
    loop_step: int | None = None

    def __init__(
        self, metrics: Mapping[str, float], step: int, loop_step: int | None = None, *, time: float | None = None
    ) -> None:
        _set_time(self, now() if time is None else time)
        _set_metrics(self, metrics)
        _set_step(self, step)
        _set_loop_step(self, loop_step)

    @property
    def counted_step(self) -> int:
        """The step at which policies count the values."""
        return self.step if self.loop_step is None else self.loop_step


# There is one of these events for each log call and each row of a table, and a slot's own setter is the quickest.
_set_time, _set_metrics, _set_step, _set_loop_step = (
    getattr(MetricsLogged, name).__set__ for name in ("time", "metrics", "step", "loop_step")
)


@dataclass(frozen=True, slots=True)
class MediaLogged(Event):
    """One image, text, histogram, table or file. The steps are as in :class:`MetricsLogged`.

    A journal has the content in a file of `size` bytes, at `path` from its own folder. :meth:`read` gives it: a PNG,
    UTF-8 text, JSON for a histogram or a table, or the file as it was.
    """

    kind: MediaKind
    key: str
    step: int
    loop_step: int | None
    path: str
    size: int
    checksum: str
    _source: bytes | os.PathLike[str] = field(default=b"", kw_only=True, compare=False, repr=False)

    @property
    def counted_step(self) -> int:
        """The step that it belongs to, by which a resume makes it void."""
        return self.step if self.loop_step is None else self.loop_step

    def read(self) -> bytes:
        """The content. Raises `JournalError` if its file is missing or has changed."""
        source = self.content_or_file()
        return source if isinstance(source, bytes) else source.read_bytes()

    def content_or_file(self) -> bytes | Path:
        """Internal. Like :meth:`read`, but gives the path of a file, which may be too large to hold in memory."""
        if isinstance(self._source, bytes):
            return self._source
        file = Path(self._source)
        if not self._is_content_of(file):
            what = f"the {self.kind} {self.key!r} of step {self.step}"
            raise JournalError(f"{self.path}, {what}, is missing or no longer has the checksum that was logged")
        return file

    def is_in(self, folder: Path) -> bool:
        """Internal. Whether the content is intact at its `path` from `folder`."""
        return self._is_content_of(folder / self.path)

    def _is_content_of(self, file: Path) -> bool:
        try:
            return file.is_file() and file.stat().st_size == self.size and checksum_of_file(file) == self.checksum
        except OSError:
            return False


@dataclass(frozen=True, slots=True)
class LoopStarted(Event):
    """A loop begins to count from `first_step` to `last_step`, which only `run.steps` knows.

    A loop that `is_own`, the user's, is known only when it ends its first step. So that step's values come before this.
    `expected_step` is where a framework means to end. It only serves to show progress.
    """

    first_step: int
    last_step: int | None
    is_own: bool = False
    expected_step: int | None = None


@dataclass(frozen=True, slots=True)
class StepEnded(Event):
    """A step is done, and its decisions are made."""

    step: int


@dataclass(frozen=True, slots=True)
class ValuesRecounted(Event):
    """For each key of `values`, all that counted from `first_step` on no longer does, and these count at `step`.

    They were logged earlier, under another step or while no loop ran. A key without any has its values taken back.
    """

    step: int
    first_step: int
    values: Mapping[str, tuple[float, ...]]


@dataclass(frozen=True, slots=True)
class SteppedBack(Event):
    """After a restore, `step` was trained again. The earlier values and checkpoints from that step on are replaced."""

    step: int


@dataclass(frozen=True, slots=True)
class RolledBack(Event):
    """At `step`, the run has loaded the weights of its checkpoint of step `target`, and trains on from `step`.

    The values and checkpoints from step `void_from` up to here no longer count. That is the step after `target`, or
    after a later checkpoint that is the best or was asked for. `reason` and `message` are the trigger's. From here on
    the learning rate is scaled by `lr_factor`.
    """

    step: int
    target: int
    void_from: int
    reason: str
    message: str
    attempt: int
    lr_factor: float

    def __post_init__(self) -> None:
        _mask(self, redact_message, "message")

    def in_words(self) -> str:
        """Internal. One line for people."""
        rate = "" if self.lr_factor == 1 else f", with {self.lr_factor:g} times the learning rate"
        back = f"Went back at step {self.step} to the weights of step {self.target} (attempt {self.attempt}{rate})"
        return f"{back} by {self.reason}: {self.message}"


@dataclass(frozen=True, slots=True)
class LoopEnded(Event):
    """Training ended at `step`, if it had steps. Until another loop starts, values change no decision.

    One that `is_cut_short`, by an exception or a restore, has not saved its last step.
    """

    step: int | None
    is_cut_short: bool = False


@dataclass(frozen=True, slots=True)
class MonitorUpdated(Event):
    """Where the run's monitored `metric` stands after a new value.

    `patience_left` is what remains before early stopping: evaluations, or steps under `patience_steps`.
    """

    metric: str
    step: int
    value: float
    best_step: int | None
    best_value: float | None
    patience_left: int | None


@dataclass(frozen=True, slots=True)
class RunRewound(Event):
    """`resultbus rewind` has set the run back to the checkpoint of `step`. The next three fields are a resume's.

    Of the later checkpoints, the next job deletes the `discarded` after its first save, and leaves the `spared` alone.
    `standing` and `best_checkpoint` are the run's from here on. A rewind replaces any that no job has trained after.
    One that `is_undo` does only that.
    """

    step: int
    position: int
    void_since: float
    checkpoints: tuple[tuple[int, str], ...] = ()
    discarded: tuple[str, ...] = ()
    spared: tuple[str, ...] = ()
    standing: MonitorUpdated | None = None
    best_checkpoint: str | None = None
    is_undo: bool = False


@dataclass(frozen=True, slots=True)
class SiblingsSeen(Event):
    """At `step`, the run has looked how its siblings stood when they passed `rung`, a step at which runs are compared.

    For each of them, `values` has its `metric` there and `bests` its best by then. Those that are NaN are left out.
    """

    metric: str
    step: int
    rung: float
    values: tuple[float, ...]
    bests: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class TimeMeasured(Event):
    """The `seconds` of all the run's jobs so far, by stage and in ``total``, and what a step and a save take."""

    seconds: Mapping[str, float]
    step_seconds: float
    save_seconds: float


@dataclass(frozen=True, slots=True)
class CheckpointStarted(Event):
    """A background save takes its snapshot of `step`, which fixes its score. :class:`CheckpointSaved` comes later."""

    step: int


@dataclass(frozen=True, slots=True)
class CheckpointSaved(Event):
    """A checkpoint is complete. `path` is relative to the run folder, so it stays true when that is moved.

    `is_best` says whether it is the run's best checkpoint by the scores that are known then.
    """

    step: int
    path: str
    is_best: bool = False


@dataclass(frozen=True, slots=True)
class CheckpointSlimmed(Event):
    """A checkpoint has lost all but its `items`, since no keeper wants more of it. No run resumes from it."""

    step: int
    path: str
    items: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class CheckpointDeleted(Event):
    """A checkpoint is gone."""

    step: int
    path: str


@dataclass(frozen=True, slots=True)
class CheckpointRestored(Event):
    """The checkpoint of `step` was loaded. What is now logged under an old step does not describe that step."""

    step: int


@dataclass(frozen=True, slots=True)
class MirrorUpdated(Event):
    """A job on another machine would go on after `step`, or afresh if that is None.

    The mirror lacks about the last `seconds_behind` of the run. That is rounded down, and 0 while it keeps up.
    """

    step: int | None
    seconds_behind: int


@dataclass(frozen=True, slots=True)
class RunStopped(Event):
    """A stopper, or a request, ends training at `step`. The other fields are those of the `Stop`."""

    step: int
    reason: str
    message: str
    resumable: bool = False
    requested: bool = False

    def __post_init__(self) -> None:
        _mask(self, redact_message, "reason", "message")


@dataclass(frozen=True, slots=True)
class AlertRaised(Event):
    """A stopper under `alert` has begun to say stop at `step`. The run goes on, and no resume makes this void.

    `rule` tells that stopper from the others, and the next three fields are those of its `Stop`. A stall `is_told`
    already, by the helper process: a job can write it only when it wakes.
    """

    step: int
    rule: str
    reason: str
    message: str
    onset: int | None = None
    is_told: bool = False

    def __post_init__(self) -> None:
        _mask(self, redact_message, "message")

    def in_words(self) -> str:
        """Internal. One line for people."""
        return f"Alert at step {self.step} by {self.reason}: {self.message}"


@dataclass(frozen=True, slots=True)
class AlertEnded(Event):
    """The episode of the latest alert by `rule` is over at `step`."""

    step: int
    rule: str


@dataclass(frozen=True, slots=True)
class PaceMeasured(Event):
    """From now on, more than `limit` seconds without a value are a stall. None says that no value is expected.

    `longest_pause` is the longest time between two values that counts as usual, in all the run's jobs.
    """

    limit: float | None
    longest_pause: float


@dataclass(frozen=True, slots=True)
class RunEnded(Event):
    """A job is over, and with it the run, unless the job has trained nothing: then the run has its `kept_status`.

    `error` describes the exception that ended it. `best_checkpoint` is a path like that of :class:`CheckpointSaved`.
    `views` pairs each backend's name with the command, address or path that opens it.
    """

    status: Status
    error: str | None = None
    best_checkpoint: str | None = None
    views: tuple[tuple[str, str], ...] = ()
    kept_status: Status | None = None

    def __post_init__(self) -> None:
        _mask(self, redact_message, "error")


def facts_of(job: JobDescribed) -> dict[str, str]:
    """The text of each fact that is known, by its name."""
    commit = job.commit
    if commit and job.is_dirty:
        commit += ", with changes that are not committed"
    facts = {
        "command": job.command,
        "host": job.host,
        "commit": commit,
        "branch": job.branch,
        "repository": job.repository,
        "versions": ", ".join(f"{name} {version}" for name, version in job.versions.items()),
    }
    return {name: fact for name, fact in facts.items() if fact}


def is_system_sample(event: Event) -> bool:
    """Whether `event` is one of `system_metrics`. A script may have keys of its own under the same prefix."""
    return type(event) is MetricsLogged and bool(event.metrics) and all(map(_OF_A_SAMPLE.fullmatch, event.metrics))


def is_of_script(key: str) -> bool:
    """Whether a metric shows the script's work. A run logs its timers' totals and its machine's use by itself."""
    return not key.startswith((TIME_PREFIX, SYSTEM_PREFIX))
