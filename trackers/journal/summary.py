"""What a listing needs to know of a run, in a time that does not depend on the length of its journal.

A summary file beside the journal holds the fold up to some position, and a reader goes on from there. It is only a
cache: whoever finds it missing or unfit reads the journal instead, and leaves a new one. docs/formats.md describes it.
"""

import functools
import io
import json
import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...common.checksums import checksum_of_bytes
from ...common.errors import JournalError
from ...common.files import replacing
from ..events import Event, LoopEnded, MetricsLogged, MonitorUpdated, RunTagged, StepEnded
from .format import FREQUENT, end_of_whole_lines, is_line_end, skim
from .results import Results
from .snapshot import snapshot_of, value_in
from .state import RunState

SUMMARY_NAME = ".summary"

# A shorter journal is read as quickly as a summary.
_LEAST_BYTES = 8192
# So much of each end of the part that a summary covers is compared.
_END_BYTES = 32768
# The summary of a journal that is still growing may fall behind by this much, so that it is written seldom.
_MOST_BYTES_BEHIND = 32768
_QUIET_SECONDS = 60
# A job that writes more in a second does little but log, and would notice the reading of its results.
_FLOOD_BYTES = 4_000_000

# The summaries that their folders would not take, by journal. Watching such a run must not read all of it each time.
_unwritten: dict[Path, bytes] = {}


@dataclass
class Glance:
    """The run's `state`, the `step` that it has reached, and the `time` of its latest event. A visit moves neither."""

    state: RunState = field(default_factory=RunState)
    time: float | None = None
    step_ended: StepEnded | None = None
    """The latest."""
    results: Results = field(default_factory=Results, repr=False)
    _start: int = 0
    _ended_step: int | None = None
    _logged_step: int | None = None

    @property
    def step(self) -> int | None:
        return self._logged_step if self._ended_step is None else self._ended_step

    def note(self, event: Event, position: int) -> None:
        """Take in the next event, whose line ends at byte `position`."""
        state = self.state
        started, resumes, was_visited = state.started, len(state.resumes), state.is_visited
        state.note(event, position)
        if state.started is not started:
            self._ended_step = self._logged_step = None
            self._start = position
        elif len(state.resumes) > resumes:
            self._ended_step, self._logged_step = state.resumes[-1][0].step, None
        if state.is_visited or (was_visited and state.has_job_ended and state.ended is not event):
            return
        if type(event) is RunTagged:
            return
        if type(event) is StepEnded:
            self.step_ended = event
        if isinstance(event, StepEnded | LoopEnded | MonitorUpdated) and event.step is not None:
            self._ended_step = event.step
        elif type(event) is MetricsLogged:
            self._logged_step = event.counted_step
        # What `reopen` adds to a run that was killed comes after the end of a loop that has no step.
        is_added = state.loop_ended is not None and state.loop_ended.step is None and state.last_loop is not None
        if state.ended is event or (state.ended is None and not is_added):
            self.time = event.time

    def read_results(self, journal: Path, end: int) -> None:
        """Bring the `results` up to byte `end`, to which the events have been noted."""
        ended_step = self.step_ended.step if self.step_ended else None
        self.results.advance(journal, self._start, end, self.state, ended_step)


def glance(journal: Path, *, with_results: bool = False) -> Glance:
    """Raises `OSError`, or `JournalError` if the file is no journal that this version reads.

    Unless it is asked for `with_results`, those may be behind.
    """
    status = journal.stat()
    seen, position = _summary_of(journal, status) or (Glance(), 0)
    if position and position == status.st_size and (seen.results.position == position or not with_results):
        return seen
    end = end_of_whole_lines(journal)
    for event, after in skim(journal, position, end=end, latest=FREQUENT, saved=lambda: seen.state.checkpoints):
        seen.note(event, after)
    seconds = (seen.time or 0.0) - (seen.state.started.time if seen.state.started else 0.0)
    if with_results or end < _FLOOD_BYTES * max(seconds, 0.25):
        position = min(position, seen.results.position)
        seen.read_results(journal, end)
    is_growing = not seen.state.has_job_ended and time.time() - status.st_mtime < _QUIET_SECONDS
    if end >= _LEAST_BYTES and end - position > (_MOST_BYTES_BEHIND if position and is_growing else 0):
        with suppress(OSError, RecursionError):
            stamp = [end, status.st_size, status.st_mtime_ns, _identity(journal, status, end)]
            summary = _unwritten[journal] = _header() + snapshot_of([*stamp, vars(seen)])
            with replacing(journal.with_name(SUMMARY_NAME)) as partial:
                partial.touch(status.st_mode & 0o666)  # It has the params, so it is as private as the journal.
                partial.write_bytes(summary)
            _unwritten.pop(journal, None)
    return seen


def update_summary(journal: Path) -> None:
    """Bring it near the end of a `journal` that is being written, so that a kill leaves little to read."""
    with suppress(OSError, JournalError):
        if journal.stat().st_size >= _LEAST_BYTES:
            glance(journal)


def _summary_of(journal: Path, status: os.stat_result) -> tuple[Glance, int] | None:
    """The stored fold with its position, if it is intact and the journal has only been appended to since."""
    path, kept = journal.with_name(SUMMARY_NAME), _unwritten.get(journal)
    with suppress(Exception), io.BytesIO(kept) if kept else path.open("rb") as file:  # The file may hold anything.
        if file.readline(len(_header())) == _header():
            position, size, modified, identity, fields = value_in(file)
            is_untouched = (status.st_size, status.st_mtime_ns) == (size, modified)
            has_grown = status.st_size > size and is_line_end(journal, position)
            if (is_untouched or has_grown) and identity == _identity(journal, status, position):
                return Glance(**fields), position
    return None


def _identity(journal: Path, status: os.stat_result, position: int) -> list[Any]:
    """What appending leaves as it is. An edit that changes a length moves the bytes before `position`."""
    with journal.open("rb", buffering=0) as file:
        length = min(_END_BYTES, position)
        first = checksum_of_bytes(file.read(length))
        file.seek(position - length)
        return [status.st_ino, status.st_mode, first, checksum_of_bytes(file.read(length))]


@functools.cache
def _header() -> bytes:
    """Its version is the checksum of the code that folds, since any change there may change what a journal means."""
    here = Path(__file__).parent
    sources = sorted([*here.glob("*.py"), *here.parent.glob("events.py")])
    version = checksum_of_bytes(b"".join(source.read_bytes() for source in sources))
    return json.dumps({"format": "resultbus-summary", "version": version}).encode() + b"\n"
