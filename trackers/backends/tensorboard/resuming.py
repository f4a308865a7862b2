"""Readying a run's event files for another job: giving back what they lack, and purging the void points.

A `SessionLog.START` record at a step makes TensorBoard's Python loaders drop every tag's points from that step on. But
keys have different step axes: after epoch 2, the purge from step 3 also takes a loss that is charted at the batches 3
to 2,000. So a purge is followed by copies of the valid points that it takes.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from ....common.anchor import Following
from ....common.append_file import content_of, cut_off
from ....common.files import sync_file
from ...events import (
    CheckpointDeleted,
    CheckpointRestored,
    CheckpointSaved,
    Event,
    LoopStarted,
    MediaLogged,
    MetricsLogged,
    ParamsLogged,
    RunResumed,
    RunStarted,
    RunStopped,
    is_system_sample,
)
from ...journal.format import read_from, skim
from ...journal.repair import events_since, last_time_before
from ...journal.sifter import Sifter
from ...journal.state import RunState
from ...journal.void import Voided, valid_events
from ...thinning import Thinner, Thinning
from ...values import STEP_LIMIT
from .records import Records

OWN_NAME = re.compile(r"events\.out\.tfevents\.[\d.]+\.(?P<run>[0-9a-f]{32})(?P<params>\.params)?")
"""The name of an event file that we have written."""

_ZEROS = re.compile(rb"\0{16,}")
# Each resume would add them to the files again. A point has about 50 bytes.
_MOST_COPIES = 100_000
_MOST_COPIED_BYTES = 64 << 20


class EarlierJobs:
    """What the jobs before `run` have left in `log_dir`, held against the run's `journal`."""

    _log_dir = Following()
    _journal = Following()

    def __init__(self, log_dir: Path, run: RunStarted, journal: Path, records: Records) -> None:
        self._log_dir = log_dir
        self._run = run
        self._journal = journal
        self._records = records
        records.run_began = next((event.time for event, _ in skim(journal)), run.time)
        self._steps_ahead: set[int] = set()
        """The steps of the points that the files have and the journal has lost."""

    def catch_up(self, thinning: Thinning) -> Iterator[bytes]:
        """Mend the files, and yield the records that they lack: all of them if there are no files."""
        stored_until = self._mend_files()
        sifter = Sifter()
        for event in (counted for logged, _ in skim(self._journal) for counted in sifter.sift(logged)):
            if type(event) is ParamsLogged:
                self._records.params.update(event.params)
            elif isinstance(event, CheckpointSaved | CheckpointDeleted) and event.time <= (stored_until or 0):
                self._records.encode(event)  # A deletion that comes next joins the note of the last save.
        void_from: list[int] = []
        for event in events_since(stored_until, self._run, thinning):
            if type(event) is RunResumed:  # What it made void is written too, or is there already.
                void_from.append(event.position)
            elif event.time != stored_until:
                yield self._records.encode(event)
        if void_from:
            yield self._purge(min(void_from), (), self._run.time, thinning)

    def purge(self, resumed: RunResumed, thinning: Thinning) -> bytes:
        """The records that take the stale points off the charts, and put back the others that go with them."""
        return self._purge(resumed.position, self._steps_ahead, resumed.time, thinning)

    def _purge(self, position: int, steps_ahead: Iterable[int], time: float, thinning: Thinning) -> bytes:
        if any(self._run.id not in path.name for path in self._log_dir.glob("*tfevents*")):
            return b""  # It would also take another writer's points, which the journal cannot put back.
        history = _History(self._journal)
        lowest = min(chain(steps_ahead, history.stale_steps(position)), default=None)
        if lowest is None:
            return b""
        first = highest = max(lowest, 1)  # The params are at step 0.
        copies: list[bytes] = []
        size = 0
        is_too_much = False
        for event in history.events_to_keep(thinning):
            if isinstance(event, CheckpointSaved | CheckpointDeleted):
                record = self._records.encode(event)
                step = self._records.newest_checkpoint
            elif isinstance(event, MetricsLogged | MediaLogged | RunStopped):
                step = self._records.step_of(event)
                record = b"" if is_too_much or step < first else self._records.encode(event)
            else:
                continue
            if step >= first:
                copies.append(record)
                highest = max(highest, step)
                size += len(record)
                is_too_much = len(copies) > _MOST_COPIES or size > _MOST_COPIED_BYTES
        if is_too_much:
            return self._records.purge(min(highest + 1, STEP_LIMIT - 1), time)
        return self._records.purge(first, time) + b"".join(copies)

    def _mend_files(self) -> float | None:
        """Mend the newest files, back to one that holds an event of this run, and return that event's time.

        Those before it were mended and synced by an earlier job.
        """
        run = self._run
        is_own_folder = run.dir is not None and self._log_dir.is_relative_to(run.dir)
        journal_time = last_time_before(run)
        stored_until = None
        for path in sorted(self._log_dir.glob("*tfevents*"), reverse=True):
            name = OWN_NAME.fullmatch(path.name)
            if name is None or not (name["run"] == run.id or is_own_folder):
                continue
            if name["params"]:
                self._mend(path, journal_time)
            elif stored_until is None:
                last_time, steps_ahead = self._mend(path, journal_time)
                if name["run"] == run.id:
                    stored_until = last_time
                    self._steps_ahead = steps_ahead
        return stored_until

    def _mend(self, path: Path, journal_time: float) -> tuple[float | None, set[int]]:
        """End a file before its damage, since TensorBoard would pass over the rest in silence.

        Returns the time of its last event, and the steps of its points that came after `journal_time`.
        """
        last_time = None
        steps_ahead: set[int] = set()
        whole = 0
        began = copies_before = 0.0
        with content_of(path) as content:
            for message, end in self._records.read(content):
                whole = end
                if message.file_version:
                    began = message.wall_time
                elif message.HasField("session_log"):
                    copies_before = began  # A purge is followed by copies of older records.
                elif message.wall_time >= copies_before:
                    last_time = message.wall_time
                    if last_time > journal_time and any(v.HasField("simple_value") for v in message.summary.value):
                        steps_ahead.add(message.step)
            size = len(content)
            zeros = _ZEROS.search(content, whole)
            goes_on_after_zeros = zeros is not None and zeros.end() < size
        if whole < size:
            cut_off(path, whole, keep_rest=goes_on_after_zeros)
        if whole:
            sync_file(path)
        else:
            path.unlink()
        return last_time, steps_ahead


class _History:
    """Reads the journal of a resumed run. A point is stale if it describes training that is done again."""

    def __init__(self, journal: Path) -> None:
        self._journal = journal
        self._has_loop = has_loop = False
        state = RunState()
        for event, position in skim(journal):
            state.note(event, position)
            has_loop |= type(event) is LoopStarted and not event.is_own  # Its values carry no loop step.
            if type(event) is RunResumed:  # The loop that follows says nothing about the earlier values.
                self._has_loop = has_loop
        self._voids = state.voids_in(journal)

    def stale_steps(self, position: int) -> Iterator[int]:
        """The steps at which the stale points after byte `position` are charted."""
        for event, is_stale in self._events(position):
            if is_stale and isinstance(event, MetricsLogged | MediaLogged | RunStopped):
                yield event.step

    def events_to_keep(self, thinning: Thinning) -> Iterator[Event]:
        """All of the run's events that are not stale, thinned."""
        thinner = Thinner(thinning)
        for event, is_stale in self._events(0):
            if not is_stale:
                yield from thinner.thin(event)

    def _events(self, position: int) -> Iterator[tuple[Event, bool]]:
        was_restored = False
        for entry in valid_events(read_from(self._journal, position), self._voids):
            event, is_void = (entry.event, True) if type(entry) is Voided else (entry, False)
            if isinstance(event, CheckpointRestored | RunStarted):
                was_restored = isinstance(event, CheckpointRestored)
            # A test score after the loop is void too. But it is a result, and the next job may not log it again.
            is_outside = isinstance(event, MetricsLogged | MediaLogged) and event.loop_step is None
            is_result = is_outside and (self._has_loop or was_restored)
            yield event, is_void and not is_result and not is_system_sample(event)
