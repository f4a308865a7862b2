"""Reading a journal of our own."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from ...common.manifest import CheckpointError
from ...trackers.events import (
    CheckpointSaved,
    CheckpointStarted,
    Event,
    LoopStarted,
    MediaLogged,
    MetricsLogged,
    RunEnded,
    RunResumed,
)
from ...trackers.journal.format import JOURNAL_NAME, end_of_whole_lines, mentions, read_from, skim
from ...trackers.journal.state import RunState, Void, valid_events
from ...trackers.mirror import LocalFolder, MirrorError, naming_urls
from .base import CHUNK_BYTES, MAX_LINE, GrowingFile, LogUnavailableError, Reader, Request, StartedOver


class JournalReader(Reader):
    """Yields a journal's events. The kinds `without`, and metrics without `only_key`, are passed over unread.

    If the request `marks_void`, what a resume made void comes as a `Voided`. A resume that is written later takes back
    events that were yielded already, as does a file that is written anew. The reader then yields `StartedOver`,
    and all events again.
    """

    def __init__(
        self, path: Path, request: Request, without: tuple[type[Event], ...] = (), only_key: str | None = None
    ) -> None:
        self._file = GrowingFile(path)
        self._request = request
        self._without = without
        self._only_key = only_key
        self._first_position = 0
        self._voids: list[Void] = []
        self._is_visited = False

    def poll(self, *, final: bool) -> Iterator[Event]:
        if not self._file.has_changed():
            return
        with self._file.opened() as (file, is_new):
            if is_new:
                self._first_position = 0
                self._voids = []
            start = self._file.position
            end = end_of_whole_lines(self._file.path, longest=MAX_LINE)
            if self._request.marks_void:
                has_resumed = self._look_for_resumes(start, end)
                if is_new or (has_resumed and start > self._first_position):
                    start = self._first_position
                    yield StartedOver()
            yield from valid_events(self._entries(start, end), self._voids)
            self._file.jump(file, max(start, end))

    def skip_existing(self) -> None:
        with self._file.opened() as (file, _):
            self._first_position = end_of_whole_lines(self._file.path, longest=MAX_LINE)
            self._file.jump(file, self._first_position)

    def _look_for_resumes(self, start: int, end: int) -> bool:
        """Find what is void up to `end`, and say whether that has changed since `start`."""
        kinds = (LoopStarted, CheckpointStarted, CheckpointSaved, RunEnded) if self._is_visited else (RunResumed,)
        if not any(mentions(self._file.path, kind, start, end) for kind in {RunResumed, *kinds}):
            return False
        known = self._voids
        state = RunState()
        for event, position in skim(self._file.path, self._first_position, longest=MAX_LINE):
            if position <= end:
                state.note(event, position)
        self._is_visited = state.is_visited
        self._voids = state.voids_in(self._file.path)
        return self._voids != known

    def _entries(self, start: int, end: int) -> Iterable[tuple[Event | None, int]]:
        # What comes after `end` is read next time, once it has been searched for resumes.
        shown = start
        for entry in read_from(self._file.path, start, self._without, MAX_LINE, end, self._only_key):
            event, position = entry
            if position - shown > CHUNK_BYTES:
                shown = position
                self._request.note_progress(position, self._file.size)
            if type(event) is MetricsLogged:
                self._request.seen.update(event.metrics)
            yield entry


class RemoteJournalReader(JournalReader):
    """Reads the journal of a `folder` that each poll has to refresh first. Media come when they are read."""

    is_remote = True

    def __init__(self, folder: LocalFolder, request: Request) -> None:
        super().__init__(folder.path / JOURNAL_NAME, request)
        self._folder = folder

    def poll(self, *, final: bool) -> Iterator[Event]:
        try:
            self._refresh()
        finally:
            if final:
                self._folder.close()
        with naming_urls():
            for event in super().poll(final=final):
                if type(event) is MediaLogged:
                    yield replace(event, _source=_FetchedOnDemand(self._folder, event))
                else:
                    yield event

    def skip_existing(self) -> None:
        self._refresh()
        super().skip_existing()

    def _refresh(self) -> None:
        try:
            self._folder.refresh()
        except CheckpointError:
            raise LogUnavailableError("holds no run") from None
        except MirrorError as error:
            raise LogUnavailableError(str(error).replace(f"cannot use {self._folder.name}", "cannot be read")) from None


class _FetchedOnDemand(os.PathLike[str]):
    """The path of a logged file, which is downloaded when somebody opens it."""

    def __init__(self, folder: LocalFolder, event: MediaLogged) -> None:
        self._folder = folder
        self._event = event

    def __fspath__(self) -> str:
        self._folder.fetch_media([self._event])
        return os.fspath(self._folder.path / self._event.path)

    def __reduce__(self) -> tuple[type[bytes], tuple[bytes]]:
        """A pickle has the content, since the temporary folder does not outlive this process."""
        return bytes, (Path(self).read_bytes(),)
