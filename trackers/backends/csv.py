"""The tracker that writes a table, and splitting such a table into rows, also if a power cut has damaged it."""

import functools
import json
import re
import shutil
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...common.anchor import Following
from ...common.append_file import AppendFile, Content, content_of, cut_off, is_zeroed, lines_before
from ...common.errors import ConfigError
from ...common.files import first_line, rename, sync_file
from ...common.plain import param_text
from ...common.process import short_path
from ...common.settings.checks import Cadence, PathSetting, Texts, checked
from ..base import output_folder
from ..events import (
    CheckpointDeleted,
    CheckpointSaved,
    Event,
    MediaLogged,
    MetricsLogged,
    ParamsLogged,
    RunEnded,
    RunResumed,
    RunStarted,
    RunStopped,
)
from ..file_tracker import FileTracker
from ..journal.format import JOURNAL_NAME, read_from
from ..journal.repair import events_since, last_time_before
from ..journal.sifter import Sifter
from ..journal.state import RunState
from ..journal.void import Voided, valid_events

_COLUMNS: tuple[str, ...] = ("time", "kind", "step", "loop_step", "key", "value", "text")
HEADER = ",".join(_COLUMNS).encode() + b"\r\n"

_START = r"(?P<time>\d+\.\d+),(?P<kind>[a-z_]+),(?P<step>-?\d{1,19})?,(?P<loop_step>-?\d{1,19})?,"
_CELL = r'"[^"]*(?:""[^"]*)*"|[^,"\r\n]*'
_ROW_START = re.compile(_START, re.ASCII)
ROW_PATTERN = re.compile(rf"{_START}(?P<key>{_CELL}),(?P<value>[-+.\w]*),(?P<text>{_CELL})\r?\n?", re.ASCII)
_STORED_ROW = re.compile(b"^" + ROW_PATTERN.pattern.encode(), re.MULTILINE)

# A spreadsheet runs a cell that starts with one of these. The apostrophe is there so that the guard can be undone.
_GUARDED_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "'")
_NEEDS_QUOTES = re.compile(r'[,"\r\n]')
_CHUNK_BYTES = 1 << 20


class CSVTracker(FileTracker):
    """Appends one row per value to a CSV file, so that a new key never means rewriting it.

    `path` defaults to ``metrics.csv`` in the run folder. A file of this tracker is continued; any other is refused.
    When a run is resumed, the rows that a power cut took are written again from its journal. Once the job trains,
    the void rows are taken out.
    """

    _journal = Following()

    @checked
    def __init__(
        self, path: PathSetting | None = None, *, every: Cadence | None = None, metrics: Texts | None = None
    ) -> None:
        super().__init__(every=every, metrics=metrics)
        self._given_path = None if path is None else Path(path).absolute()
        if self.path is not None:
            _require_own_table(self.path)
        self._sifter = Sifter()
        self._rows_ahead: list[tuple[int, int]] = []
        """The counted step and the hash of each value's row whose event the journal has lost."""

    @property
    def path(self) -> Path | None:
        """The table of the latest run."""
        return self._given_path if self._file is None else self._file.path

    def write(self, event: Event) -> None:
        if type(event) is RunStarted:
            self._sifter = Sifter.after(event)
            super().write(event)
            return
        for counted in self._sifter.sift(event):
            if type(counted) is RunResumed and self._file is not None and self._run_started is not None:
                lost = {row for step, row in self._rows_ahead if counted.step is None or step > counted.step}
                self._drop_void_rows(self._file, self._run_started, lost)
            super().write(counted)

    def views(self) -> list[tuple[str, str]]:
        return [] if self._file is None else [("CSV", short_path(self._file.path))]

    def _file_for(self, run: RunStarted) -> AppendFile:
        path = self._given_path or output_folder(run) / "metrics.csv"
        if path.exists():
            _require_own_table(path)
        self._keeps_media = run.dir is None  # Or else the run's journal does.
        self._journal = output_folder(run) / JOURNAL_NAME
        file = AppendFile(path, HEADER, lines=True)
        with suppress(OSError):  # Appending reports it.
            # A table elsewhere may also hold other runs, whose rows this journal cannot give back.
            _mend(path, can_refill=run.dir is not None and path.is_relative_to(run.dir))
            stored_until, last_rows = _last_rows(path)
            self._rows_ahead = _rows_ahead_of_journal(path, run)
            has_void = False
            for event in events_since(stored_until, run, self.thinning):
                has_void |= type(event) is RunResumed
                rows = self._encode(event)
                if event.time != stored_until:
                    file.append(rows)
                elif rows.startswith(last_rows):  # The table may end between two rows of one event.
                    file.append(rows.removeprefix(last_rows))
            if has_void:
                self._drop_void_rows(file, run, set())
        return file

    def _drop_void_rows(self, file: AppendFile, run: RunStarted, hashes: set[int]) -> None:
        """Take out the rows of the run's void events, and those with these `hashes`."""
        if run.dir is None:
            return
        journal = self._journal
        voids = RunState.read(journal).voids_in(journal)
        read_to = 0
        for void in sorted(voids, key=lambda void: void.start):
            for event in valid_events(read_from(journal, max(void.start, read_to), end=void.end), voids):
                if type(event) is Voided:
                    hashes.update(map(_hash_of, _STORED_ROW.finditer(self._encode(event.event))))
            read_to = max(read_to, void.end)
        if hashes:
            file.close()  # It opens again with the next row, by its name.
            _drop_rows(file.path.resolve(), hashes, run.id)

    def _encode(self, event: Event) -> bytes:
        if type(event) is MetricsLogged:
            start = f"{event.time},metric,{event.step},{'' if event.loop_step is None else event.loop_step},"
            around = zip(_around_values(*event.metrics), event.metrics.values(), strict=True)
            return "".join([f"{start}{before}{value}{after}" for (before, after), value in around]).encode()
        rows = ({"time": event.time} | row for row in _rows(event))
        return "".join(_line(*map(row.get, _COLUMNS)) + "\r\n" for row in rows).encode()


class Row(NamedTuple):
    """A row with its line end, or else a stretch of the table that is damaged."""

    text: str
    is_whole: bool


class RowSplitter:
    """Splits a table that comes in pieces. A quoted cell may have line breaks, and be of any length."""

    def __init__(self) -> None:
        self._line: list[str] = []
        self._row: list[str] = []
        self._is_quoted = self._is_lost = False

    def feed(self, text: str) -> Iterator[Row]:
        """The rows that `text` completes."""
        *lines, rest = text.split("\n")
        for line in lines:
            yield from self._add("".join([*self._line, line, "\n"]))
            self._line = []
        self._line.append(rest)

    def finish(self) -> Iterator[Row]:
        """What is left at the end of the table. A row without its line end is whole if it has all its cells."""
        line = "".join(self._line)
        self._line = []
        if self._is_lost and self._begins_row(line):
            yield self._take(is_whole=False)
        self._row.append(line)
        if text := "".join(self._row):
            has_all_cells = sum(part.count(",") for part in text.split('"')[::2]) >= len(_COLUMNS) - 1
            yield self._take(is_whole=has_all_cells and text.count('"') % 2 == 0 and "\0" not in text)
        self._row = []

    def _add(self, line: str) -> Iterator[Row]:
        if self._is_lost and self._begins_row(line):
            yield self._take(is_whole=False)
        self._row.append(line)
        # Zeros may have taken a quote with them, so nothing is known until a line begins like a row.
        self._is_lost |= _is_zeroed(line)
        self._is_quoted ^= line.count('"') % 2 == 1
        if not self._is_lost and not self._is_quoted:
            yield self._take(is_whole=True)

    def _take(self, *, is_whole: bool) -> Row:
        text = "".join(self._row)
        self._row = []
        self._is_quoted = self._is_lost = False
        return Row(text, is_whole)

    @staticmethod
    def _begins_row(line: str) -> bool:
        return _ROW_START.match(line) is not None and not _is_zeroed(line)


def unquoted(cell: str) -> str:
    """The text of a cell that :data:`ROW_PATTERN` has matched."""
    return cell[1:-1].replace('""', '"') if cell.startswith('"') else cell


def _require_own_table(path: Path) -> None:
    line = first_line(path, "path")
    if line.rstrip() != HEADER.rstrip() and not HEADER.startswith(line) and not is_zeroed(line, HEADER):
        raise ConfigError(f"{path} holds another table; its first line is not {HEADER.decode().rstrip()}", "path")


def _line(*cells: object) -> str:
    """The cells as `csv.writer` joins them, but without a line end."""
    return ",".join(["" if cell is None else _quoted(cell) if isinstance(cell, str) else str(cell) for cell in cells])


def _quoted(text: str) -> str:
    cell = str(as_cell(text))
    return '"{}"'.format(cell.replace('"', '""')) if _NEEDS_QUOTES.search(cell) else cell


@functools.lru_cache(maxsize=256)
def _around_values(*keys: str) -> list[tuple[str, str]]:
    """What a metric's row has between the steps and the value, and after the value, for each of a call's `keys`."""
    return [(_line(key, None), _line(None, json.dumps(key) if "\0" in key else None) + "\r\n") for key in keys]


def _rows(event: Event) -> Iterator[dict[str, object]]:
    match event:
        case MediaLogged():
            yield {
                "kind": event.kind,
                "step": event.step,
                "loop_step": event.loop_step,
                "key": event.key,
                "text": event.path,
            }
        case ParamsLogged():
            for key, value in event.params.items():
                cell = {"value": value} if type(value) in (int, float) else {"text": param_text(value)}
                yield {"kind": "param", "key": key, **cell}
        case CheckpointSaved():
            yield {"kind": "checkpoint_saved", "step": event.step, "text": event.path}
        case CheckpointDeleted():
            yield {"kind": "checkpoint_deleted", "step": event.step, "text": event.path}
        case RunStopped():
            yield {"kind": "stopped", "step": event.step, "key": event.reason, "text": event.message}
        case RunStarted():
            yield {"kind": "run_started", "key": event.id, "text": event.name}
        case RunEnded():
            yield {"kind": "run_ended", "key": event.status, "text": event.error}
        case _:
            pass


def as_cell(cell: object) -> object:
    """What a CSV file has for `cell`, so that a spreadsheet takes no text for a formula."""
    if not isinstance(cell, str):
        return cell
    cell = cell.replace("\0", "\\x00")  # pandas would end the cell there.
    return f"'{cell}" if cell.lstrip(" ").startswith(_GUARDED_STARTS) else cell


def _is_zeroed(line: str) -> bool:
    # Earlier versions wrote a NUL in a key or a text as it was.
    return "\0" in line and ("\0" * 4 in line or not ROW_PATTERN.fullmatch(line))


def _mend(table: Path, *, can_refill: bool) -> None:
    """Take out what is damaged. If the journal `can_refill` it, so are the rows after that, to keep them in order."""
    with content_of(table) as content:
        if _looks_whole(content):
            return
        position = 0
        later: list[Row] = []
        for row in _stored_rows(content):
            # A few zeros inside a key may be the key's own, as the first release wrote it. The journal knows.
            is_doubtful = not row.text.endswith("\n") or "\0" in row.text
            if later or not row.is_whole or (can_refill and is_doubtful):
                later.append(row)
            else:
                position += len(row.text)
    if not later:
        return
    whole = [row.text for row in later[1:] if row.is_whole]
    cut_off(table, position, keep_rest=bool(whole) or "\n" in later[0].text)
    if whole and not can_refill:
        with table.open("ab") as file:
            if position == 0:
                file.write(HEADER)
            file.write("".join(whole).encode("latin-1"))


def _last_rows(table: Path) -> tuple[float | None, bytes]:
    """The time of the table's last event, if it has one, and those rows of that event which are there."""
    with content_of(table) as content:
        time = None
        start = len(content)
        for position, line in lines_before(content, len(content)):
            if row := _ROW_START.match(line[:200].decode("latin-1")):
                if time not in (None, float(row["time"])):
                    break
                time = float(row["time"])
                start = position
        return time, content[start:]


def _rows_ahead_of_journal(table: Path, run: RunStarted) -> list[tuple[int, int]]:
    """A power cut may have taken more of the journal than of the table. In a shared one, they may be another run's."""
    journal_time = last_time_before(run)
    found: list[tuple[int, int]] = []
    with content_of(table) as content:
        for position, _ in lines_before(content, len(content)) if journal_time else ():
            row = _STORED_ROW.match(content, position)
            if row and float(row["time"]) <= journal_time:
                break
            if row and row["step"] and not row["kind"].startswith(b"checkpoint"):
                found.append((int(row["loop_step"] or row["step"]), _hash_of(row)))
        return found if found and not _is_shared(content, run.id) else []


def _drop_rows(table: Path, hashes: Container[int], run_id: str) -> None:
    """Replace the table by one without these rows.

    Another run's job may have it open, and would write on into the old file. So in a table that is shared, or that
    cannot be replaced, only the rows' kind is overwritten, which leaves each row whole at any moment.
    """
    with content_of(table) as content:
        size, is_shared = len(content), _is_shared(content, run_id)
        rows = [(*row.span(), *row.span("kind")) for row in _STORED_ROW.finditer(content) if _hash_of(row) in hashes]
    if not rows:
        return
    with suppress(OSError):
        if not is_shared:
            _replace_without(table, size, [(start, end) for start, end, _, _ in rows])
            return
    with table.open("r+b") as file:
        for _, _, start, end in rows:
            file.seek(start)
            file.write(b"void".ljust(end - start, b"_"))
    sync_file(table)


def _replace_without(table: Path, size: int, spans: list[tuple[int, int]]) -> None:
    partial = table.with_name(f".{table.name}.partial")  # If a kill leaves it, the next job takes it over.
    try:
        with table.open("rb") as old, partial.open("wb") as new:
            for start, end in [*spans, (size, size)]:
                while chunk := old.read(min(start - old.tell(), _CHUNK_BYTES)):
                    new.write(chunk)
                old.seek(end)
        shutil.copymode(table, partial)
        sync_file(partial)
        if table.stat().st_size != size:
            raise OSError("another run has begun to write to it")
        rename(partial, table, replace=True)
    finally:
        partial.unlink(missing_ok=True)


def _is_shared(content: Content, run_id: str) -> bool:
    return re.search(rb",run_started,,,(?!%s,)" % re.escape(run_id.encode()), content) is not None


def _hash_of(row: re.Match[bytes]) -> int:
    """It covers the event's time, which tells a void row from the one that has replaced it, and from another run's."""
    return hash(row[0].rstrip())


def _looks_whole(content: Content) -> bool:
    """Takes a small part of the time of going through the rows."""
    quotes = sum(chunk.count(b'"') for chunk in _chunks(content))
    return content[-1:] in (b"", b"\n") and quotes % 2 == 0 and content.find(b"\0") < 0


def _stored_rows(content: Content) -> Iterator[Row]:
    splitter = RowSplitter()
    for chunk in _chunks(content):
        yield from splitter.feed(chunk.decode("latin-1"))  # One character a byte, whatever the damage.
    yield from splitter.finish()


def _chunks(content: Content) -> Iterator[bytes]:
    return (content[start : start + _CHUNK_BYTES] for start in range(0, len(content), _CHUNK_BYTES))
