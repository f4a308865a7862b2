"""Reading a journal of our own."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from operator import attrgetter, itemgetter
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
    RunRewound,
    RunStarted,
)
from ...trackers.journal.format import JOURNAL_NAME, end_of_whole_lines, is_line_end, mentions, read_from, skim
from ...trackers.journal.state import TRUE_OF_ANY_JOB, RunState
from ...trackers.journal.stretches import Stretch, StretchReader
from ...trackers.journal.void import Void, Voided, valid_events
from ...trackers.mirror import LocalFolder, MirrorError, naming_urls
from .base import CHUNK_BYTES, GrowingFile, LogUnavailableError, Reader, Request, StartedOver

_KEPT_OF_A_VISIT = (MetricsLogged, Stretch, MediaLogged, *TRUE_OF_ANY_JOB)


class JournalReader(Reader):
    """Yields a journal's events. The kinds `without`, and metrics without `only_key`, are passed over unread.

    If the request `marks_void`, what a resume made void comes as a `Voided`, as does what a visit says about the run.
    A job that begins to train later changes that for events that were yielded already, as does a file that is written
    anew. The reader then yields `StartedOver`, and all events again.
    """

    def __init__(
        self, path: Path, request: Request, without: tuple[type[Event], ...] = (), only_key: str | None = None
    ) -> None:
        self._file = GrowingFile(path)
        self._request = request
        self._without = without
        self._only_key = only_key
        self._in_bulk = StretchReader(path, request.keys, self._needs_values, needs_ends=request.marks_void)
        self._first_position = 0
        self._voids: list[Void] = []
        self._visits: set[int] = set()
        """The position after the `RunResumed` of each job that has only visited so far."""
        self._is_visited = self._is_in_visit = False

    def poll(self, *, final: bool) -> Iterator[Event]:
        if not self._file.has_changed():
            return
        with self._file.opened() as (file, is_new):
            if is_new:
                self._first_position = 0
                self._voids, self._visits, self._is_in_visit = [], set(), False
            start = self._file.position
            end = end_of_whole_lines(self._file.path)
            request = self._request
            has_resumed = (request.marks_void or request.drops_void) and self._look_for_resumes(start, end)
            if request.marks_void and (is_new or (has_resumed and start > self._first_position)):
                start, self._is_in_visit = self._first_position, False
                yield StartedOver()
            events = valid_events(self._entries(start, end), self._voids)
            yield from (event for event in events if type(event) is not Voided) if request.drops_void else events
            self._file.jump(file, max(start, end))

    def skip_existing(self) -> None:
        with self._file.opened() as (file, _):
            self._first_position = end_of_whole_lines(self._file.path)
            self._file.jump(file, self._first_position)

    def _look_for_resumes(self, start: int, end: int) -> bool:
        """Find the visits and what is void up to `end`, and say whether that has changed before `start`."""
        kinds = (LoopStarted, CheckpointStarted, CheckpointSaved, RunEnded) if self._is_visited else (RunResumed,)
        if not any(mentions(self._file.path, kind, start, end) for kind in {RunResumed, RunRewound, *kinds}):
            return False
        state = RunState()
        visits: dict[int, int] = {}  # By the number of the job.
        for event, position in skim(self._file.path, end=end):
            state.note(event, position)
            if type(event) is RunResumed:
                visits[state.jobs] = position
            has_trained = state.resumes and state.resumes[-1][1] == visits.get(state.jobs)
            if has_trained or state.ended is event:  # Or it has found the training done, and completed the run.
                visits.pop(state.jobs, None)
        voids = state.voids_in(self._file.path)
        has_changed = voids != self._voids or not self._visits.issubset(visits.values())
        self._voids, self._visits, self._is_visited = voids, set(visits.values()), state.is_visited
        return has_changed

    def _entries(self, start: int, end: int) -> Iterable[tuple[Event | None, int]]:
        # What comes after `end` is read next time, once it has been searched for resumes.
        shown = start
        for event, position in self._read(start, end):
            if position - shown > CHUNK_BYTES:
                shown = position
                self._request.note_progress(position, self._file.size)
            if type(event) is MetricsLogged:
                self._request.seen.update(event.metrics)
            elif type(event) is Stretch:
                self._request.seen.update(*map(itemgetter("metrics"), event.calls))
            elif type(event) is MediaLogged:
                event = self._with_content(event)
            elif type(event) in (RunStarted, RunEnded):
                self._is_in_visit = False
            elif type(event) is RunResumed:
                self._is_in_visit = self._request.marks_void and position in self._visits
            if self._is_in_visit and event is not None and not isinstance(event, _KEPT_OF_A_VISIT):
                event = Voided(event, is_of_visit=True, time=event.time)
            yield event, position

    def _read(self, start: int, end: int) -> Iterable[tuple[Event | None, int]]:
        if not self._request.in_bulk:
            return read_from(self._file.path, start, self._without, end, self._only_key)
        return chain.from_iterable(self._parts_in_bulk(start, end))

    def _parts_in_bulk(self, start: int, end: int) -> Iterator[Iterable[tuple[Event | None, int]]]:
        """Where a resume has gone back, each line has to be judged."""
        for void in sorted(self._voids, key=attrgetter("start")):
            if start < void.end and void.start < end:
                first, last = max(void.start, start), min(void.end, end)
                if is_line_end(self._file.path, first):
                    yield self._in_bulk.entries(start, first)
                    start = first
                yield self._in_bulk.one_by_one(start, last)
                start = last
        yield self._in_bulk.entries(start, end)

    def _needs_values(self) -> bool:
        """Also while a key is missing, so that the error can name the nearest."""
        return not (self._request.only and self._request.seen.issuperset(self._request.keys))

    def _with_content(self, event: MediaLogged) -> MediaLogged:
        return event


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
            yield from super().poll(final=final)

    def skip_existing(self) -> None:
        self._refresh()
        super().skip_existing()

    def _with_content(self, event: MediaLogged) -> MediaLogged:
        return replace(event, _source=_FetchedOnDemand(self._folder, event))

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
