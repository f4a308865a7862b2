"""Readying a run's event files for another job: mending what a power cut has left, and purging the void points.

A `SessionLog.START` record at a step makes TensorBoard's Python loaders drop every tag's points from that step on. But
keys have different step axes: after epoch 2, the purge from step 3 also takes a loss that is charted at the batches 3
to 2,000.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ....common.append_file import content_of, cut_off
from ....common.files import sync_file
from ...events import CheckpointRestored, Event, LoopStarted, MediaLogged, MetricsLogged, RunStarted, RunStopped
from ...journal.format import read_from, skim
from ...journal.repair import last_time_before
from ...journal.state import RunState, Voided, valid_events
from .records import Records


class Purge:
    """Reads a journal that ends with a resume. A point is stale if it describes training that will be done again."""

    def __init__(self, journal: Path) -> None:
        self._journal = journal
        state, self._has_loop = RunState(), False
        for event, position in skim(journal):
            state.note(event, position)
            self._has_loop |= type(event) is LoopStarted
        self._voids = state.voids_in(journal)

    def stale_steps(self, position: int) -> Iterator[int]:
        """The steps at which the stale points after byte `position` are charted."""
        for event, is_stale in self._events(position):
            if is_stale and isinstance(event, MetricsLogged | MediaLogged | RunStopped):
                yield event.step

    def events_to_keep(self) -> Iterator[Event]:
        """All of the run's events that are not stale."""
        return (event for event, is_stale in self._events(0) if not is_stale)

    def _events(self, position: int) -> Iterator[tuple[Event, bool]]:
        was_restored = False
        for entry in valid_events(read_from(self._journal, position), self._voids):
            event, is_void = (entry.event, True) if type(entry) is Voided else (entry, False)
            if isinstance(event, CheckpointRestored | RunStarted):
                was_restored = isinstance(event, CheckpointRestored)
            # A test score after the loop is void too. But it is a result, and the next job may not log it again.
            is_outside = isinstance(event, MetricsLogged | MediaLogged) and event.loop_step is None
            is_result = is_outside and (self._has_loop or was_restored)
            yield event, is_void and not is_result


OWN_NAME = re.compile(r"events\.out\.tfevents\.[\d.]+\.(?P<run>[0-9a-f]{32})(?P<params>\.params)?")


@dataclass
class Stored:
    """How far the event files got: the `time` of their last event, and the lowest step that the journal has lost."""

    time: float | None = None
    step_ahead: int | None = None


def repair(log_dir: Path, run: RunStarted, records: Records) -> Stored:
    """End each file before its damage, since TensorBoard would pass over the rest in silence.

    What is checked is synced, so that the next job need not go through those files again.
    """
    stored, journal_time = Stored(), last_time_before(run)
    is_own_folder = run.dir is not None and log_dir.is_relative_to(run.dir)
    for path in sorted(log_dir.glob("*tfevents*"), reverse=True):
        name = OWN_NAME.fullmatch(path.name)
        if name and (name["run"] == run.id or is_own_folder) and (name["params"] or stored.time is None):
            found = _repair_file(path, records, journal_time)
            stored = found if name["run"] == run.id and not name["params"] else stored
    return stored


def _repair_file(path: Path, records: Records, journal_time: float) -> Stored:
    stored, whole, began, copies_before = Stored(), 0, 0.0, 0.0
    with content_of(path) as content:
        for message, whole in records.read(content):  # noqa: B007 - the last is needed
            if message.file_version:
                began = message.wall_time
            elif message.HasField("session_log"):
                copies_before = began  # A purge is followed by copies of older records.
            elif message.wall_time >= copies_before:
                stored.time = message.wall_time
                if message.wall_time > journal_time and _has_scalar(message):
                    is_lowest = stored.step_ahead is None or message.step < stored.step_ahead
                    stored.step_ahead = message.step if is_lowest else stored.step_ahead
        size, rest = len(content), content[whole:]
    if whole < size:
        cut_off(path, whole, keep_rest=b"\0" * 16 in rest.rstrip(b"\0"))
    if whole:
        sync_file(path)
    else:
        path.unlink()
    return stored


def _has_scalar(message: Any) -> bool:
    return any(value.HasField("simple_value") for value in message.summary.value)
