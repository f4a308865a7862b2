"""Telling from a job's open files and from its log whether it can be stopped now without harm to a save."""

import math
import re
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from ..trackers.events import Event, MetricsLogged
from .jobs import Job

# Logs, locks, databases, which survive a kill, and the shared memory of well-known libraries.
_NO_SAVE = re.compile(
    r"\.(log|out|err|wandb|lock)$|tfevents[^/]*$|\.(db|sqlite3?)(-wal|-shm|-journal)?$"
    r"|^/(proc|sys)/|^/dev/shm/(torch_|psm_|pym-|sem\.|nccl|cuda|__KMP)"
)
_TEXT_LOGS = (".csv", ".tsv", ".jsonl", ".txt")
# What these run is no descendant of theirs.
_REMOTE_CONTROLS = frozenset({"docker", "podman", "kubectl", "srun", "ssh"})
_BURST_BYTES = 1 << 16
_BULK_BYTES = 1 << 20
_LONGEST_STALL = 60.0
"""Seconds for which a save may hold its file open and write next to nothing."""
_FRESH_SECONDS = 0.25
_FLEETING_SECONDS = 0.15
_SHARE_OF_PAUSE = 0.75
_SHARE_OF_TIME_FOR_LOOKS = 0.01


class Obstacle(NamedTuple):
    """Why the job cannot be stopped now. `what` completes "waiting for"."""

    what: str
    is_write: bool = False
    is_open_file: bool = False


@dataclass
class _OpenFile:
    """A file that has been open for writing at each look since one, and has not begun anew."""

    is_from_start: bool
    opened_in_round: int
    size: int
    modified: int
    changed_at: float
    bulk_size: int
    bulk_at: float
    """When it was opened, or had last grown by `_BULK_BYTES`. It then had `bulk_size`."""


class _Files:
    """Tells a job's saves from the files that it keeps open all along. `log` is the file or folder that is watched."""

    def __init__(self, job: Job, log: Path | None, settle: float) -> None:
        self._job = job
        self._log = log
        self._settle = settle
        self._open: dict[str, _OpenFile] = {}
        self._bytes_written: dict[psutil.Process, int] = {}
        self._has_looked = False
        self.saves: list[str] = []
        """The files that were being written at the last look."""
        self.had_burst = False
        """Whether it wrote much before the last look. This shows a file that was opened and closed between two."""
        self.is_hidden = False
        """Whether the job may write where we cannot see it."""
        self.in_background: set[str] = set()
        """Files that were saved while training went on."""

    def look(self, rounds: int) -> None:
        """`rounds` says how often the log has shown a new step so far."""
        members = self._job.members()
        self.is_hidden = not self._job.roots
        now = time.monotonic()
        earlier, self._open, self.saves = self._open, {}, []
        for path, is_appended in dict(self._open_for_writing(members)).items():
            try:
                status = Path(path).stat()
            except OSError:  # It has just been renamed or deleted.
                self.saves.append(path)
                continue
            size, modified = status.st_size, status.st_mtime_ns
            file = earlier.get(path)
            if file is None or size < file.size or (size == 0 and modified != file.modified):
                bulk_at = -math.inf if is_appended else now
                file = _OpenFile(not self._has_looked, rounds, size, modified, now, size, bulk_at)
                self.in_background.discard(path)
            if (size, modified) != (file.size, file.modified):
                file.size, file.modified, file.changed_at = size, modified, now
            if size >= file.bulk_size + _BULK_BYTES:
                file.bulk_size, file.bulk_at = size, now
            self._open[path] = file
            # One round proves nothing: the value that came before a save may reach the log after that has begun.
            outlasts_steps = rounds - file.opened_in_round >= 2
            if self._is_save(path, file, now, is_like_log=is_appended or outlasts_steps):
                self.saves.append(path)
                if outlasts_steps and not file.is_from_start:
                    self.in_background.add(path)
        self._count_bytes(members)
        self._has_looked = True

    def _is_save(self, path: str, file: _OpenFile, now: float, *, is_like_log: bool) -> bool:
        """A file stops being one when it grows as a log does, or if it was open from the start and lies still."""
        if not file.is_from_start:
            return not is_like_log or now - file.bulk_at < _LONGEST_STALL
        a_while = max(self._settle, 1.0)
        if now - file.changed_at > (a_while if path.endswith(_TEXT_LOGS) else _LONGEST_STALL):
            return False
        return not is_like_log or now - file.bulk_at < a_while

    def _open_for_writing(self, members: list[psutil.Process]) -> Iterator[tuple[str, bool]]:
        """The path of each such file that is not known to be a log, and whether it is only appended to."""
        outputs: set[str] = set()
        found: list[tuple[str, bool]] = []
        for process in members:
            try:
                name = process.name()
                self.is_hidden |= name in _REMOTE_CONTROLS
                for file in process.open_files():
                    if name == "tee" or file.fd == 2 or (file.fd == 1 and process in self._job.roots):
                        outputs.add(file.path)
                    elif not self._is_log(file.path):
                        # Only Linux gives the mode. Elsewhere, a file that is older than the process is only read.
                        mode = getattr(file, "mode", None) or ("w" if _is_newer(file.path, process) else "r")
                        if mode != "r":
                            found.append((file.path, mode.startswith("a")))
            except psutil.NoSuchProcess:
                continue
            except (psutil.Error, OSError, LookupError, ValueError):  # The last two where /proc is an imitation.
                with suppress(psutil.Error):  # The files of a process that is just ending are refused too.
                    self.is_hidden |= process.memory_info().rss > 0
        return (each for each in found if each[0] not in outputs)

    def _is_log(self, name: str) -> bool:
        path = Path(name)
        is_watched = path == self._log or (self._log in path.parents and path.suffix in _TEXT_LOGS)
        return is_watched or _NO_SAVE.search(name) is not None

    def _count_bytes(self, members: list[psutil.Process]) -> None:
        earlier, self._bytes_written = self._bytes_written, {}
        for process in members:
            with suppress(psutil.Error, OSError, ValueError, AttributeError):  # macOS does not count.
                self._bytes_written[process] = process.io_counters().write_bytes
        gained = sum(count - earlier.get(process, 0) for process, count in self._bytes_written.items())
        self.had_burst = self._has_looked and gained >= _BURST_BYTES


def _is_newer(path: str, process: psutil.Process) -> bool:
    with suppress(OSError):
        return Path(path).stat().st_mtime >= process.create_time() - 1
    return True


class SafeMoment:
    """A moment is safe if the job has no save open, and has been calm: no value of `keys`, and no write, for a while.

    The calm covers the time between a value and its save, and between the files of one save. It lasts `settle` seconds,
    or a tenth of that once the log shows that training goes on. A job whose values come sooner is never that calm. Its
    longest pause between two values is taken to be its training, and the moment is late in such a pause.
    """

    def __init__(self, job: Job, log: Path | None, keys: Collection[str], settle: float) -> None:
        self._files = _Files(job, log, settle)
        self._keys = keys
        self._settle = settle
        self._rounds = 0
        self._next_glance = 0.0
        self._value_step: int | None = None
        self._value_at = self._write_at = self._trained_at = -math.inf
        self._period = 0.0
        """The time between the last two values."""
        self._steps_since_value: dict[str, int] = {}
        self._longest_pause = 0.0
        self._last_pause: float | None = None
        """The longest between the last two values, once they have come while we looked closely."""
        self._last_pause_with_save = math.inf
        self._has_saved = False
        """Whether a write was seen since the last value."""
        self._unseen_seconds = 0.0

    @property
    def is_fleeting(self) -> bool:
        """Whether the job saves so often that a safe moment is over before we can act on having seen it."""
        return self._last_pause_with_save < _FLEETING_SECONDS and not self._files.in_background

    def hearing(self, events: Iterable[Event]) -> Iterator[Event]:
        """Pass on what the log has gained, and take note of it."""
        now = time.monotonic()
        has_new_value = has_trained = False
        for event in events:
            if type(event) is MetricsLogged:
                if not self._keys or any(key in event.metrics for key in self._keys):
                    if event.step != self._value_step and not has_new_value:
                        has_new_value = True
                        self._period = now - self._value_at if self._value_step is not None else 0.0
                    self._value_step, self._value_at, self._trained_at = event.step, now, -math.inf
                    self._steps_since_value.clear()
                # Other scores of the same evaluation may follow the value. Only training gives one key at two steps.
                elif any(self._steps_since_value.setdefault(key, event.step) < event.step for key in event.metrics):
                    has_trained = True
                    self._trained_at = now
            yield event
        self._rounds += has_new_value or has_trained
        if has_new_value:
            self._last_pause = self._longest_pause + self._unseen_seconds
            if self._has_saved:
                self._last_pause_with_save = self._last_pause
            self._longest_pause = self._unseen_seconds = 0.0
            self._has_saved = False

    def glance(self) -> None:
        """While no stop is due, learn which files stay open. This takes a small share of the time."""
        began = time.monotonic()
        if self._rounds and began >= self._next_glance:
            self._files.look(self._rounds)
            self._next_glance = began + (time.monotonic() - began) / _SHARE_OF_TIME_FOR_LOOKS

    def begin(self, unseen_seconds: float) -> None:
        """A stop is due, by a value that may be so old. From now on, `obstacle` is asked many times a second."""
        self._value_at = time.monotonic()
        self._unseen_seconds = unseen_seconds
        self._last_pause = None

    def obstacle(self) -> Obstacle | None:
        """Look at the job. None if it can be stopped now."""
        files = self._files
        files.look(self._rounds)
        now = time.monotonic()
        if files.saves or files.had_burst:
            self._write_at = now
            self._has_saved = True
        calm = now - max(self._value_at, self._write_at)
        self._longest_pause = max(self._longest_pause, calm)
        if files.saves:
            return Obstacle(f"the job to finish writing {min(files.saves)}", is_write=True, is_open_file=True)
        if files.in_background and now - self._write_at < self._settle / 10:
            return Obstacle("the job's save to go on or end", is_write=True)
        if calm >= min(self._calm_needed(now), _SHARE_OF_PAUSE * self._expected_pause()):
            return None
        if self._write_at > self._value_at:
            return Obstacle("the job's save to go on or end", is_write=True)
        if files.is_hidden:
            return Obstacle("a sign that training goes on, since the job's files cannot be seen")
        return Obstacle("a save that may follow the last value")

    def _expected_pause(self) -> float:
        """How long the job will train before its next value, as far as that can be told."""
        if self._last_pause is not None:  # Steps without a save tell nothing about the gaps between its files.
            return self._last_pause_with_save if self._has_saved else self._last_pause
        if self._period <= 2 * self._unseen_seconds:  # The log was not read often enough to measure that.
            return math.inf
        rest = self._period - max(self._write_at - self._value_at, 0)
        return rest if rest > self._period / 3 else math.inf

    def _calm_needed(self, now: float) -> float:
        if not self._files.is_hidden:
            return self._settle / 10 if self._trained_at > -math.inf else self._settle
        # A save of any length may be under way, unless the job has only just logged a step of training.
        if now - self._trained_at < _FRESH_SECONDS:
            return self._settle / 10
        return max(6 * self._settle, _SHARE_OF_PAUSE * self._period)
