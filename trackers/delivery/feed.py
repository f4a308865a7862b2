"""Carrying a journal to a remote backend in batches, by a saved cursor.

Live delivery, catching up after an outage and ``resultbus sync`` are all :meth:`Feed.advance`.
"""

import dataclasses
import hashlib
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt, ValidationError

from ...common.anchor import Following
from ...common.errors import JournalError, ResultbusError
from ...common.files import replace_file
from ...common.locks import Lock
from ...common.plain import to_plain
from ...common.settings.checks import first_problem
from ..events import Event, MediaLogged, MetricsLogged, MonitorUpdated, ParamsLogged, RunEnded, RunResumed, RunStarted
from ..journal.format import end_of_whole_lines, is_line_end, read_from
from ..journal.sifter import Sifter
from ..journal.state import RunState
from ..thinning import Thinner, Thinning

CURSOR_FOLDER = "delivery"
_MOST_EVENTS_PER_BATCH = 5000
_VALUES_PER_UPLOAD = 10
_WAIT_FOR_TURN_SECONDS = 1.0
_LONGEST_TURN_SECONDS = 20.0


class RemoteRunGoneError(Exception):
    """The backend does not have the run that a destination's state names, so all of it must be delivered again."""


class Destination(ABC):
    """One run's place in a remote backend.

    `settings` say where that is, and `state` is what it must remember between batches. Both are saved with the cursor,
    the settings without their secrets. `folder` holds the journal.
    """

    backend: ClassVar[str]
    address_settings: ClassVar[tuple[str, ...]]
    """The settings that tell one destination from another. The rest may change between the jobs of a run."""
    folder = Following()

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.folder = folder
        self.settings = settings
        self.state: dict[str, Any] = {}
        self.values_per_batch = 1000
        """At best what one request takes: a batch that fails is sent again as a whole."""
        self.rejected = 0
        """How many values the server has refused for good."""
        self.busy_until = 0.0
        """The monotonic time until which a long transfer that is under way still counts as progress."""

    def digest(self, names: Sequence[str]) -> str:
        """A short hash of these settings."""
        return hashlib.sha256(json.dumps([to_plain(self.settings[name]) for name in names]).encode()).hexdigest()[:8]

    def replace_state(self, state: dict[str, Any]) -> None:
        """Go on from `state`, as after another process has delivered. Whatever was cached is out of date."""
        self.state = state

    @property
    def unfinished(self) -> str | None:
        """Why some values of earlier batches are still to be stored, if any are. `deliver` tries them again."""
        return None

    @abstractmethod
    def __str__(self) -> str:
        """The backend and its address, for messages."""

    def prepare(self) -> None:  # noqa: B027 - not all have something to do
        """Spend the seconds that the first delivery would, on imports and the like. It waits for no network."""

    @abstractmethod
    def mark_killed(self, milliseconds: int) -> None:
        """Show the run as killed at that time, unless a later job has been heard of there."""

    @abstractmethod
    def deliver(self, events: Sequence[Event]) -> None:
        """Store `events`, each once even if they are delivered again.

        Any exception but :class:`RemoteRunGoneError` means "try again later".
        """


class ClockReading(BaseModel):
    """Where a :class:`_ForwardClock` stands after the byte `position` of a journal. Times are in milliseconds."""

    model_config = ConfigDict(defer_build=True, frozen=True)

    position: int
    logged: int
    shown: int


class _ForwardClock:
    """Leaves an event's time as it is, unless the system's clock has stepped back, or a later job's host is behind.

    Then time goes on by a millisecond per event, until that clock has caught up. The same journal always gets the same
    times, so a backend can still recognise a point that is sent again.
    """

    def __init__(self, reading: ClockReading | None, position: int) -> None:
        self._logged = self._shown = 0
        if reading is not None and reading.position == position:
            self._logged, self._shown = reading.logged, reading.shown

    def reading(self, position: int) -> ClockReading:
        return ClockReading(position=position, logged=self._logged, shown=self._shown)

    def in_order(self, event: Event) -> Event:
        """`event`, at a time that is not before that of any earlier one."""
        if type(event) not in (MetricsLogged, MonitorUpdated, RunStarted, RunResumed, RunEnded):
            return event
        logged = round(event.time * 1000)
        # Events of one millisecond stay together, or a quick loop would get ever further ahead of the clock.
        if logged != self._logged:
            self._logged, self._shown = logged, max(logged, self._shown + 1)
        return event if self._shown == logged else dataclasses.replace(event, time=self._shown / 1000)


class Cursor(BaseModel):
    """How far a journal has been delivered, and where to."""

    model_config = ConfigDict(defer_build=True)

    version: Literal[1] = 1
    backend: str
    settings: dict[str, Any]
    position: NonNegativeInt
    state: dict[str, Any]
    thinning: Thinning | None = None
    thinned: dict[str, Any] | None = None
    """The state of the thinner at `position`."""
    clock: ClockReading | None = None

    @classmethod
    def load(cls, path: Path) -> "Cursor":
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise JournalError(f"{path} is not a cursor that this version can read: {first_problem(error)}") from None


class Feed:
    """A journal, a destination, and the position up to which the one has reached the other.

    Several processes may feed one destination, such as a job and ``resultbus sync``. They take turns, batch by batch.
    What is delivered is thinned by `thinning`, which the journal never is. Of a visit, it is what it has logged.
    """

    journal = Following()
    cursor_path = Following()

    def __init__(self, journal: Path, destination: Destination, thinning: Thinning | None = None) -> None:
        self.journal = journal
        self.destination = destination
        self.position = 0
        self.thinning = thinning or Thinning()
        self._thinned: dict[str, Any] | None = None
        name = f"{destination.backend}-{destination.digest(destination.address_settings)}.json"
        self.cursor_path = journal.parent / CURSOR_FOLDER / name
        self._known_cursor: Cursor | None = None
        self._clock: ClockReading | None = None
        self._sifted = 0, Sifter(follows_jobs=False)
        """A position, and the sifter that stands there."""
        self._lock = Lock(self.cursor_path.with_suffix(".lock"))
        self._waiting_since: float | None = None
        """Since when another process has had the turn without moving the cursor."""
        self._killed_at: int | None = None
        """The end of a journal whose job was killed, until the destination has been told so."""
        self.follow_cursor()

    @property
    def delivered(self) -> int:
        """The `position`, or just short of it while the destination has yet to store something from before."""
        return self.position - 1 if self.destination.unfinished or self._killed_at else self.position

    @property
    def busy_until(self) -> float:
        return self.destination.busy_until

    def __str__(self) -> str:
        return str(self.destination)

    def end(self) -> int:
        """The position after the last event that has been logged. Raises `OSError`."""
        return end_of_whole_lines(self.journal)

    def advance(self) -> bool:
        """Deliver the next batch and move the cursor past it. Returns whether more may be waiting."""
        if self.delivered == self.end():
            return False
        with self._turn() as is_ours:
            if not is_ours:
                return True
            # Each attempt has a clock, a thinner and a sifter of its own, so that one which fails leaves no trace.
            clock = _ForwardClock(self._clock, self.position)
            thinner = Thinner(self.thinning, self._thinned, self.journal.parent) if self.thinning.thins else None
            if self._sifted[0] != self.position:
                self._sifted = self.position, Sifter.at(self.journal, self.position, follows_jobs=False)
            sifter = self._sifted[1].copy()
            batch, position, is_full = self._next_batch(clock, thinner, sifter)
            was_unfinished = self.destination.unfinished
            try:
                if batch or was_unfinished:
                    self.destination.deliver(batch)
            except RemoteRunGoneError:
                self.start_over()
                return True
            if position != self.position or was_unfinished:
                self._thinned = None if thinner is None else thinner.state()
                self._clock = clock.reading(position)
                self._sifted = position, sifter
                self.save_cursor(position)
                self.position = position
            if self._killed_at and position >= self._killed_at:
                if position == self._killed_at:  # Or else the next job has begun.
                    self.destination.mark_killed(clock.reading(position).shown)
                self._killed_at = None
        if self.destination.unfinished and not is_full:
            raise ResultbusError(self.destination.unfinished)
        return is_full

    def note_kill(self) -> None:
        """The job is dead. If it has left the run without an end, the destination is told after the last batch."""
        end = self.end()
        self._killed_at = end if RunState.read(self.journal).status == "running" else None

    def start_over(self) -> None:
        """Forget the remote run, and deliver everything again."""
        self.destination.replace_state({})
        self.position = 0
        self._thinned = None
        self.save_cursor(0)

    def change_thinning(self, thinning: Thinning) -> None:
        """Thin by other settings from the next batch on. It is safe while another thread delivers."""
        self.thinning = thinning
        # An outage may keep any batch from saving it, and `sync` must not thin what a policy has monitored.
        saved = self._known_cursor
        if thinning.thins and saved is not None:
            self._save(saved.model_copy(update={"thinning": thinning}))

    def save_cursor(self, position: int) -> None:
        to = self.destination
        settings = to_plain(to.settings)
        state = to_plain(to.state)
        cursor = Cursor(backend=to.backend, settings=settings, position=position, state=state, clock=self._clock)
        if self.thinning.thins:
            cursor.thinning = self.thinning
            cursor.thinned = self._thinned
        self._save(cursor)

    def _save(self, cursor: Cursor) -> None:
        # A stale cursor only means that `sync` repeats some events, which is no reason to stop delivering.
        with suppress(OSError):
            replace_file(self.cursor_path, cursor.model_dump_json(indent=2).encode())
            self._known_cursor = cursor

    def _next_batch(
        self, clock: _ForwardClock, thinner: Thinner | None, sifter: Sifter
    ) -> tuple[list[Event], int, bool]:
        """The next events, the position after them, and whether the batch is full."""
        batch: list[Event] = []
        position = self.position
        values = 0
        for lines, (event, end_of_line) in enumerate(read_from(self.journal, self.position)):
            is_too_large = values + _values_in(event) > self.destination.values_per_batch
            if (batch and is_too_large) or lines == _MOST_EVENTS_PER_BATCH:
                return batch, position, True
            if event is not None:
                event = clock.in_order(event)
                thinned = [event] if thinner is None else thinner.thin(event)
                kept = [counted for each in thinned for counted in sifter.sift(each)]
                values += sum(map(_values_in, kept))
                batch += kept
            position = end_of_line
        return batch, position, False

    def follow_cursor(self) -> None:
        """Go on where another process got to. Without a usable cursor, everything is delivered again."""
        with suppress(OSError, JournalError):
            cursor = Cursor.load(self.cursor_path)
            if cursor != self._known_cursor and cursor.position >= self.position:
                self._known_cursor = cursor
                self.destination.replace_state(to_plain(cursor.state))
                # A power failure may have cost the journal lines that were delivered, or an editor has changed it.
                self.position = cursor.position if is_line_end(self.journal, cursor.position) else 0
                self._thinned = cursor.thinned if self.position else None
                self._clock = cursor.clock

    @contextmanager
    def _turn(self) -> Generator[bool]:
        """Follow the cursor, and yield whether it is this process's turn to deliver."""
        # Without turns, two processes could each create the remote run, or both append a point to a file store. That is
        # less bad than no delivery, so a folder that cannot be locked, or a holder that hangs, does not hold it up.
        now = time.monotonic()
        is_stuck = self._waiting_since is not None and now - self._waiting_since > _LONGEST_TURN_SECONDS
        try:
            try:
                is_free = self._lock.acquire(0 if is_stuck else _WAIT_FOR_TURN_SECONDS)
            except OSError:
                is_free = True
            before = self.position
            self.follow_cursor()
            if is_free or self.position != before:
                self._waiting_since = None
                is_stuck = False
            elif self._waiting_since is None:
                self._waiting_since = now
            yield is_free or is_stuck
        finally:
            self._lock.release()


def _values_in(event: Event | None) -> int:
    if type(event) is MediaLogged:
        return _VALUES_PER_UPLOAD
    if type(event) is MetricsLogged:
        return len(event.metrics)
    return len(event.params) if type(event) is ParamsLogged else 0
