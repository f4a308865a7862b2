"""Carrying a journal to a remote backend in batches, by a saved cursor.

Live delivery, catching up after an outage and ``resultbus sync`` are all :meth:`Feed.advance`.
"""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from .common.errors import JournalError
from .common.files import replace_file
from .common.own_writes import own_write
from .events import Event, MetricsLogged
from .journal_format import read_from
from .values import to_plain

CURSOR_FOLDER = "delivery"
# Bounds the memory, and keeps one batch to about a second so that progress shows.
_VALUES_PER_BATCH = 5000


class Destination(ABC):
    """One run's place in a remote backend.

    `settings` say where that is, and `state` is what it must remember between batches. Both are saved with the cursor,
    the settings without their secrets. `folder` holds the journal.
    """

    backend: ClassVar[str]
    address_settings: ClassVar[tuple[str, ...]]
    """The settings that tell one destination from another. The rest may change between the jobs of a run."""

    def __init__(self, folder: Path, settings: dict[str, Any], state: dict[str, Any]) -> None:
        self.folder = folder
        self.settings = settings
        self.state = state
        self.rejected = 0
        """How many values the server has refused for good."""
        self.busy_until = 0.0
        """The monotonic time until which a long transfer that is under way still counts as progress."""

    def digest(self, names: Sequence[str]) -> str:
        """A short hash of these settings."""
        return hashlib.sha256(json.dumps([to_plain(self.settings[name]) for name in names]).encode()).hexdigest()[:8]

    @abstractmethod
    def __str__(self) -> str:
        """The backend and its address, for messages."""

    @abstractmethod
    def deliver(self, events: Sequence[Event]) -> None:
        """Store `events`, each once even if they are delivered again. Any exception means "try again later"."""


class Cursor(BaseModel):
    """How far a journal has been delivered, and where to."""

    model_config = ConfigDict(defer_build=True)

    version: Literal[1] = 1
    backend: str
    settings: dict[str, Any]
    position: int
    state: dict[str, Any]

    @classmethod
    def load(cls, path: Path) -> "Cursor":
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            first = error.errors()[0]
            where = "".join(f"{part}: " for part in first["loc"])
            raise JournalError(f"{path} is not a cursor that this version can read: {where}{first['msg']}") from None


class Feed:
    """A journal, a destination, and the position up to which the one has reached the other."""

    def __init__(self, journal: Path, destination: Destination, position: int = 0) -> None:
        self.journal = journal
        self.destination = destination
        self.position = position
        name = f"{destination.backend}-{destination.digest(destination.address_settings)}.json"
        self.cursor_path = journal.parent / CURSOR_FOLDER / name

    def load_cursor(self) -> None:
        """Go on where an earlier job of this run got to. Without a usable cursor, everything is delivered again."""
        with suppress(OSError, JournalError):
            cursor = Cursor.load(self.cursor_path)
            self.position = cursor.position
            self.destination.state.update(cursor.state)

    def end(self) -> int:
        """The position after the last event that has been logged."""
        try:
            return self.journal.stat().st_size
        except FileNotFoundError:
            return 0

    def advance(self) -> bool:
        """Deliver the next batch and move the cursor past it. Returns whether the batch was full, so more may wait."""
        batch: list[Event] = []
        position, values = self.position, 0
        if position == self.end():
            return False
        for event, position in read_from(self.journal, self.position):  # noqa: B007 - the last position is the result
            if event is not None:
                batch.append(event)
                values += len(event.metrics) if type(event) is MetricsLogged else 1
            if values >= _VALUES_PER_BATCH:
                break
        if batch:
            with own_write():
                self.destination.deliver(batch)
        if position != self.position:
            self.save_cursor(position)
            self.position = position
        return values >= _VALUES_PER_BATCH

    def save_cursor(self, position: int) -> None:
        to = self.destination
        cursor = Cursor(backend=to.backend, settings=to_plain(to.settings), position=position, state=to.state)
        # A stale cursor only means that `sync` repeats some events, which is no reason to stop delivering.
        with suppress(OSError):
            replace_file(self.cursor_path, cursor.model_dump_json(indent=2).encode())
