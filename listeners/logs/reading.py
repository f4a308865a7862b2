"""Reading any log, once or as it grows."""

import math
import os
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeGuard

from ...common.durations import to_seconds
from ...common.errors import JournalError, located, report
from ...common.secrets import redact
from ...common.settings.checks import Duration
from ...trackers.events import Event, MediaLogged, MetricsLogged
from ...trackers.journal.state import RunState
from .base import LogError, LogUnavailableError, Reader, Request, hints_of
from .columns import Column, Columns, with_columns
from .detect import as_path, reader_for
from .folders import has_journal, has_journal_or_table, may_hold_runs, runs_below, runs_in, several_runs_in, subfolders
from .wandb import run_file

Source = str | os.PathLike[str]


def is_source(value: object) -> TypeGuard[Source]:
    """Whether `value` can name a log."""
    return isinstance(value, str | os.PathLike)


def read_log(
    source: Source, *, step_column: str | None = None, pattern: str | None = None, include_void: bool = False
) -> Iterator[Event]:
    """Yield the events of a stored log, whose format is found from its content. docs/logs.md lists the formats.

    `step_column` names the column or field that holds the step, or is ``row``. `pattern` is a regular expression whose
    named groups are the values in a printed log. What a resume has made void in a journal is left out, unless you say
    `include_void`. Raises :class:`LogError`.
    """
    return Log(source, Request(drops_void=not include_void, **hints_of(step_column, pattern))).read()


def follow_log(
    source: Source,
    *,
    step_column: str | None = None,
    pattern: str | None = None,
    interval: Duration = 0.5,
    include_void: bool = False,
) -> Iterator[Event]:
    """Like :func:`read_log`, but it never ends: it waits for the log to appear, and looks for more each `interval`.

    An event that a later resume makes void cannot be taken back.
    """
    log = Log(source, Request(drops_void=not include_void, **hints_of(step_column, pattern)))
    with located("interval"):
        return _polled(log, to_seconds(interval))


def each_run(sources: Iterable[Source]) -> list[str]:
    """`sources`, with the runs below a folder of runs in place of that folder."""
    given = [os.fspath(source) for source in sources]
    names: list[str] = []
    for name in given:
        try:
            path = as_path(name)
            # `runs/*` takes in the default store, which holds the same runs again.
            if path.name == "mlflow.db" and not {*map(as_path, given)}.isdisjoint(runs_in(path.parent)):
                continue
            names += [str(run) for run in runs_below(path)] or [name]
        except (OSError, ValueError):  # Reading it says why.
            names.append(name)
    return names


class Log:
    """A source, which need not exist yet, and how far it has been read. Its errors are a `LogError` with its name.

    With a `reader`, the source is only a name.
    """

    def __init__(self, source: Source, request: Request, reader: Reader | None = None) -> None:
        self.name = redact(os.fspath(source))
        self.request = request
        self.problem: str | None = None
        """Why the latest poll found no log, if it did not."""
        self._source = os.fspath(source)
        self._reader = reader
        self._is_only_name = reader is not None
        self._was_found = False
        self._next_run: _NextRun | None = None

    @property
    def may_block(self) -> bool:
        """Whether the next poll may have to wait for somebody else."""
        return self._reader.is_remote if self._reader else "#" in self._source or ":/" in self._source

    def read(self) -> Iterator[Event]:
        """The rest of a log that is complete."""
        with self._named():
            yield from self._events(final=True)

    def poll(self) -> Iterator[Event]:
        """What is new. A log that is not there, or cannot be reached for now, has nothing new."""
        try:
            with self._named():
                yield from self._events(final=False)
        except LogUnavailableError as error:
            if self._was_found and self.problem is None:
                report(f"{error}; trying on")
            self.problem = str(error)
        else:
            self._was_found = True
            self.problem = None

    def skip_existing(self) -> None:
        """Pass over what is in the log now."""
        with suppress(LogUnavailableError), self._named():
            self._next_run = _NextRun(as_path(self._source), self.request)
            self._opened(final=False).skip_existing()

    def _events(self, *, final: bool) -> Iterator[Event]:
        reader, request = self._opened(final=final), self.request
        if request.step_column is not None and not reader.has_step_column:
            raise LogError(
                "has steps of its own, so --step-column cannot apply; `report` and `show` chart by a key with --x"
            )
        events = reader.poll(final=final)
        return with_columns(events) if request.in_bulk and not request.only else events

    def _opened(self, *, final: bool) -> Reader:
        if not final and not self._is_only_name:
            if self._next_run is None:
                next_run = _NextRun(as_path(self._source), self.request)
                next_run.refuse_earlier_runs()
                self._next_run = next_run
            if folder := self._next_run.look():
                self._source = str(folder)
                self._reader = None
        self._reader = self._reader or reader_for(self._source, self.request, final=final)
        return self._reader

    @contextmanager
    def _named(self) -> Generator[None]:
        try:
            yield
        except LogError as error:
            raise type(error)(f"{self.name}: {error}") from None
        except JournalError as error:
            raise LogError(str(error)) from None
        except OSError as error:
            raise LogUnavailableError(f"{self.name}: cannot be read: {error.strerror}") from None


@dataclass
class KeySummary:
    """Of all values of a key that are not void. The lowest and the highest are None without a finite one."""

    count: int
    first_step: int
    last_step: int
    last: float
    lowest: float | None = None
    highest: float | None = None


class Summary:
    """Each key's figures, and for a journal of ours the `state` of its run."""

    def __init__(self) -> None:
        self.keys: dict[str, KeySummary] = {}
        self.has_media = False
        self.state = RunState()

    def noting(self, events: Iterable[Event]) -> Iterator[Event]:
        """Pass on the `events` of a log that is read `in_bulk`, and take note of each."""
        for event in events:
            if type(event) is Columns:
                for key, column in event.by_key.items():
                    self._note_values(key, column)
            elif type(event) is not MetricsLogged:
                self.has_media |= type(event) is MediaLogged
                self.state.note(event)
            yield event

    def _note_values(self, key: str, column: Column) -> None:
        so_far = self.keys.setdefault(key, KeySummary(0, column.steps[0], 0, math.nan))
        so_far.count += len(column.values)
        so_far.last_step = column.steps[-1]
        so_far.last = column.values[-1]
        finite = [each for each in (so_far.lowest, so_far.highest) if each is not None]
        finite += filter(math.isfinite, column.values)
        so_far.lowest, so_far.highest = min(finite, default=None), max(finite, default=None)


class _NextRun:
    """Looks for the run that appears in `folder` from now on, with a journal or a table.

    Event files need no looking for: their reader finds new ones, and once it has the requested keys this is done.
    """

    def __init__(self, folder: Path, request: Request) -> None:
        self._folder = folder
        self._request = request
        # Also those without a log yet, whose job may still be in its first epoch.
        self._earlier = set(subfolders(folder))
        self._tables: dict[Path, tuple[Reader, Request]] = {}
        self._is_done = False

    def refuse_earlier_runs(self) -> None:
        """Raise if the folder has runs already: the job's run could be one of them, or could be still to come."""
        runs = runs_in(self._folder)
        if any(has_journal_or_table(run) or run_file(run) for run in runs):
            raise several_runs_in(runs)

    def look(self) -> Path | None:
        """The new run's folder when it first appears, and None before and after that."""
        self._is_done |= not self._request.seen.isdisjoint(self._request.keys)
        if self._is_done or not may_hold_runs(self._folder):
            return None
        new = [folder for folder in subfolders(self._folder) if folder not in self._earlier]
        found = list(filter(has_journal, new)) or list(filter(self._has_table_with_keys, new))
        found = found or [folder for folder in new if run_file(folder) and not folder.is_symlink()]
        if len(found) > 1:
            raise several_runs_in(sorted(found))
        self._is_done = bool(found)
        return next(iter(found), None)

    def _has_table_with_keys(self, folder: Path) -> bool:
        with suppress(LogError):  # It may be half written, or be some other table.
            if folder not in self._tables and has_journal_or_table(folder):
                request = Request(self._request.keys, only=True, step_column=self._request.step_column)
                self._tables[folder] = reader_for(str(folder), request, final=False), request
            if folder in self._tables:
                reader, request = self._tables[folder]
                deque(reader.poll(final=False), maxlen=0)
                return not request.keys or not request.seen.isdisjoint(request.keys)
        return False


def _polled(log: Log, seconds: float) -> Iterator[Event]:
    while True:
        yield from log.poll()
        time.sleep(seconds)
