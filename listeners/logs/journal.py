"""Reading a journal of our own."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from ...trackers.events import Event, MediaLogged, MetricsLogged, RunResumed
from ...trackers.journal.format import JOURNAL_NAME, end_of_whole_lines, mentions, read_from, skim
from ...trackers.journal.state import RunState, Void, valid_events
from ...trackers.mirror.client import MirrorError, checked_url
from ...trackers.mirror.pull import FetchedOnDemand, NoRunError, Replica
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

    def poll(self, *, final: bool) -> Iterator[Event]:
        if not self._file.has_changed():
            return
        with self._file.opened() as (file, is_new):
            if is_new:
                self._first_position, self._voids = 0, []
            start, end = self._file.position, end_of_whole_lines(self._file.path, longest=MAX_LINE)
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
        if not mentions(self._file.path, RunResumed, start, end):
            return False
        state, known = RunState(), self._voids
        for event, position in skim(self._file.path, self._first_position, longest=MAX_LINE):
            if position <= end:
                state.note(event, position)
        self._voids = state.voids_in(self._file.path)
        return self._voids != known

    def _entries(self, start: int, end: int) -> Iterable[tuple[Event | None, int]]:
        # What comes after `end` is read next time, once it has been searched for resumes.
        shown = start
        for entry in read_from(self._file.path, start, self._without, MAX_LINE, end, self._only_key):
            event, position = entry
            if position - shown > CHUNK_BYTES:
                self._request.note_progress(shown := position, self._file.size)
            if type(event) is MetricsLogged:
                self._request.seen.update(event.metrics)
            yield entry


class MirrorReader(Reader):
    """Reads the journal from a temporary copy, to which each poll adds what is new. Media come when they are read."""

    is_remote = True

    def __init__(self, url: str, request: Request) -> None:
        self._replica = Replica(checked_url(url))
        self._journal = JournalReader(self._replica.folder / JOURNAL_NAME, request)

    def poll(self, *, final: bool) -> Iterator[Event]:
        try:
            self._update()
        finally:
            if final:
                self._replica.disconnect()
        for event in self._journal.poll(final=final):
            if type(event) is MediaLogged:
                yield replace(event, _source=FetchedOnDemand(partial(self._fetch, event)))
            else:
                yield event

    def skip_existing(self) -> None:
        self._update()
        self._journal.skip_existing()

    def _fetch(self, event: MediaLogged) -> Path:
        self._replica.fetch_media([event])
        return self._replica.folder / event.path

    def _update(self) -> None:
        try:
            self._replica.update_journal()
        except NoRunError:
            raise LogUnavailableError("holds no run") from None
        except MirrorError as error:
            raise LogUnavailableError(str(error).replace(f"cannot use {self._replica.url}", "cannot be read")) from None
