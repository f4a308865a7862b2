"""Reading a log that is text, from a file or from a job's output.

A file's beginning tells whether it is a table, JSON, or what a script printed.
"""

import codecs
import io
import json
import re
import threading
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from ....common.text import NUL_PROBLEM, decoder_for, letters
from ....trackers.backends.csv import HEADER
from ....trackers.events import Event, MetricsLogged
from ...printed_line import is_whole, read_line, split_line
from ...printed_series import Wanted
from ..base import CHUNK_BYTES, GrowingFile, LogError, Reader, Request
from .json import HISTORY_START, JSONColumnsParser, JSONLinesParser, JSONListParser, is_columns, unwrapped
from .parser import ROW, Parser, is_number, step_column
from .printed import PrintedParser
from .screen import Screen, Tables, is_rule, may_be_row
from .table import MOST_LINES_ABOVE, OwnTableParser, TableParser, find_header, split

_LIST_OF_RECORDS = re.compile(r"\[\s*(\{|\]|$)")
_OBJECT = re.compile(r'\s*\{\s*"')
_OBJECT_OF_LISTS = re.compile(r'\{\s*"[^"\n]*"\s*:\s*(?:\{\s*"(?:steps|values|timestamps)"\s*:\s*)?\[(?!\[\[)')
_FOR_PEOPLE = re.compile(r" \| |^[^,;\t]{0,40}(?:\d\d:\d\d:\d\d|\bINFO\b)")  # A drawn table, or a logger's prefix.
_LINES_LOOKED_AT = 2 * MOST_LINES_ABOVE
_JSON_WITHIN = 20


class TextReader(Reader):
    """Reads the file that `locate` names at the moment, with the parser that fits its beginning.

    When the file is written anew, as by a script that saves its whole table after each epoch, only what differs is new.
    """

    has_step_column = True

    def __init__(self, locate: Callable[[], Path], request: Request) -> None:
        self._locate = locate
        self._request = request
        self._file = GrowingFile(locate())
        self._heard = array("q")
        """A hash of each event so far."""
        self._left_over = 0
        """How many of those are an earlier job's."""
        self._begin()

    def poll(self, *, final: bool) -> Iterator[Event]:
        if final and not self._heard:  # The only poll, which need not remember anything.
            yield from self._events(final)
            return
        repeated: list[MetricsLogged] = []
        for event in self._events(final):
            if self._is_new(event):
                yield from [*repeated, event]
                repeated = []
            elif self._count < self._left_over:
                repeated.append(event)
            else:
                repeated = []
        # A job that goes on writes all the earlier history at once. One that begins anew may repeat it bit by bit.
        if repeated:
            del self._heard[self._count :]
            self._left_over = 0
            yield from repeated

    def skip_existing(self) -> None:
        try:
            deque(self.poll(final=False), maxlen=0)
        except LogError:  # The job will write it anew, or else the next poll says the same.
            self._file = GrowingFile(self._file.path)
            self._begin()
        self._left_over = len(self._heard)
        if self._parser is not None:
            self._parser.drop_unfinished_line()

    def _begin(self) -> None:
        self._decoder: io.IncrementalNewlineDecoder | None = None
        self._parser: Parser | None = None
        self._unparsed = b""
        self._count = 0

    def _is_new(self, event: MetricsLogged) -> bool:
        # By text, since NaN equals nothing. Sorted, since a table that is written anew may order its columns anew.
        digest = hash(repr((event.step, sorted(event.metrics.items()))))
        self._count = self._count + 1
        if self._count <= len(self._heard) and self._heard[self._count - 1] == digest:
            return False
        del self._heard[self._count - 1 :]
        self._heard.append(digest)
        self._left_over = self._left_over if self._count > self._left_over else 0
        return True

    def _events(self, final: bool) -> Iterator[MetricsLogged]:
        self._file.path = self._locate()
        if self._file.has_changed():
            with self._file.opened() as (file, is_new):
                if is_new:
                    self._begin()
                while data := file.read(CHUNK_BYTES):
                    self._file.advance(data)
                    self._request.note_progress(self._file.position, self._file.size)
                    yield from self._parse(data, final=False)
        if final:
            yield from self._parse(b"", final=True)
        if self._parser is not None:
            yield from self._parser.pause(final=final)

    def _parse(self, data: bytes, *, final: bool) -> Iterable[MetricsLogged]:
        if self._parser is None or self._decoder is None:
            data = self._unparsed = self._unparsed + data
            is_all = final or len(data) > CHUNK_BYTES
            self._parser = _parser_for(self._file.path, self._request, data, must_choose=is_all)
            if self._parser is None:
                return ()
            keeps_ends = self._parser.keeps_line_ends
            is_lenient = keeps_ends or self._request.skips_bad_lines
            self._unparsed = b""
            self._decoder = decoder_for(data, "replace" if is_lenient else "strict", keeps_line_ends=keeps_ends)
        try:
            text = self._decoder.decode(data)
        except UnicodeDecodeError as error:
            where = self._file.position - len(data) + error.start
            raise LogError(f"byte {where} is not valid {error.encoding.upper()}; save the file as UTF-8") from None
        if "\0" in text and not self._parser.keeps_line_ends and not self._request.skips_bad_lines:
            raise LogError(NUL_PROBLEM)
        if final and self._decoder.getstate()[1] % 2:  # It holds a last carriage return back.
            text += "\r" if self._parser.keeps_line_ends else "\n"
        return self._parser.feed(text)


class StreamReader(Reader):
    """Reads a job's output, which other threads hand it as bytes. It keeps only the events, until the next poll."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._parser = PrintedParser(request)
        self._lock = threading.Lock()
        self._events: deque[Event] = deque()
        self._error: Exception | None = None
        self._is_closed = False
        self._open_streams = 0

    def add_stream(self) -> Callable[[bytes], None]:
        """A function that takes the bytes of one stream, and no bytes at its end. It never raises."""
        decoder = codecs.getincrementaldecoder("utf-8-sig")("replace")
        screen = Screen(self._request)
        self._open_streams += 1

        def take(data: bytes) -> None:
            with self._lock:
                self._keep(self._parser.read(screen.feed(decoder.decode(data)) if data else screen.finish()))
                if not data:
                    self._open_streams -= 1

        return take

    def poll(self, *, final: bool) -> Iterator[Event]:
        with self._lock:
            self._keep(self._parser.release(final=final or not self._open_streams))
            events, self._events = self._events, deque()
        yield from events
        if self._error is not None:
            raise self._error

    def close(self) -> None:
        """Pass over all further bytes, since nobody will poll."""
        self._is_closed = True

    def _keep(self, events: Iterable[Event]) -> None:
        try:
            self._events.extend(() if self._is_closed else events)
        except Exception as error:  # The job's output has to flow on.
            self._error = error
            self._is_closed = True


def _parser_for(path: Path, request: Request, head: bytes, *, must_choose: bool) -> Parser | None:
    """The parser for a file that begins with `head`, or None while that is too short to tell."""
    if request.pattern is not None:
        return PrintedParser(request) if len(head) >= 4 or must_choose else None  # A byte-order mark has up to four.
    if head.startswith(HEADER):
        return OwnTableParser(path, request)
    whole = decoder_for(head, "replace").decode(head).lstrip()
    text = unwrapped(whole)
    first, has_line, _ = text.partition("\n")
    if _LIST_OF_RECORDS.match(first) or (first.startswith("{") and HISTORY_START.search(first)):
        return JSONListParser(path, request) if has_line or len(first) > 1 else None
    if first.rstrip() == "{" or _OBJECT_OF_LISTS.match(first):
        document, rest = _first_document(text)
        is_one = not rest and (first.rstrip() == "{" or "\n" not in text.rstrip() or document is not None)
        may_be_columns = is_columns(document) if document is not None else _OBJECT_OF_LISTS.match(text)
        if is_one and may_be_columns and not HISTORY_START.search(text):
            return JSONColumnsParser(path, request) if document is not None or must_choose else None
        if not rest and first.rstrip() == "{":  # Unless it is a config, and the script prints more below it.
            return JSONListParser(path, request) if must_choose or HISTORY_START.search(text) else None
    lines = whole.split("\n", _LINES_LOOKED_AT)
    lines = lines if must_choose and len(lines) <= _LINES_LOOKED_AT else lines[:-1]
    must_choose = must_choose or len(lines) >= _LINES_LOOKED_AT
    # It takes as long as reading thousands of rows, and most tables are evident without it.
    printed = cache(partial(_Printed, [line for line in lines if not _OBJECT.match(line)], request))
    records = list(filter(_OBJECT.match, lines))
    if any(map(_OBJECT.match, lines[:_JSON_WITHIN])):
        has_key = any(f'"{key.rpartition("/")[2]}"' in record for key in request.keys for record in records)
        if has_key or (len(records) > 1 and not printed().has_key) or (must_choose and not printed().is_evident):
            return JSONLinesParser(path, request)
        if not request.keys and len(records) == len(list(filter(str.strip, lines))):
            return JSONLinesParser(path, request)
    elif _is_table(lines, request, printed, must_choose=must_choose) or (must_choose and "\0" in first[1:9]):
        return TableParser(path, request)
    return PrintedParser(request) if printed().is_evident or must_choose else None


class _Printed:
    """What speaks for printed values in some lines. A title above a table may have one too, but it is not evident."""

    def __init__(self, lines: list[str], request: Request) -> None:
        self.has_key = self.has_series = self.is_evident = False
        wanted = [letters(Wanted(key).name) for key in request.keys]
        earlier: set[str] = set()
        tables, above = Tables(), ""
        looks_for_columns = wanted and "\0" not in "".join(lines[:1])
        for text, *_ in Screen(request).feed("".join(f"{line[:2000]}\n" for line in lines)):
            shape, numbers = read_line(*split_line(text))
            values = [value for value in shape.values if value.amount(numbers[value.at]) is not None]
            names = {value.name for value in values if not (shape.is_assignment and is_whole(numbers[value.at]))}
            has_step = any(count.holds_on for count in shape.counts)
            self.has_key |= any(letters(name).endswith(key) for name in names for key in wanted)
            row = tables.read(text, above) if looks_for_columns and may_be_row(text) else None
            above = above if is_rule(text) else text
            self.has_key |= row is not None and any(letters(name) in wanted for name in row.names)
            self.is_evident |= self.has_key or bool(names and has_step) or not earlier.isdisjoint(names)
            self.has_series |= has_step and not earlier.isdisjoint(names)
            earlier |= names


def _is_table(lines: list[str], request: Request, printed: Callable[[], _Printed], *, must_choose: bool) -> bool:
    chosen = None if request.step_column == ROW else request.step_column
    header = find_header(lines[: MOST_LINES_ABOVE + 1], chosen)
    if header is None:
        return False
    names = [name.strip() for name in split(lines[header.line], header.delimiter) or ()]
    below = (split(line, header.delimiter) or line.split(header.delimiter) for line in lines[header.line + 1 :])
    rows = [any(map(is_number, cells)) for cells in below if any(map(str.strip, cells))]
    if _FOR_PEOPLE.search(lines[header.line]) or _Printed(lines[: header.line], request).has_series:
        return False
    has_key = not {*map(letters, names)}.isdisjoint(map(letters, request.keys))
    if has_key or (len(names) > 1 and step_column(names, chosen) is not None):
        return any(rows[:3]) or (must_choose and not printed().is_evident)
    # Any two lines of text may look like a name above a number.
    return not printed().has_key and 2 * sum(rows) > len(rows) and (must_choose or len(names) > 1 or not request.keys)


def _first_document(text: str) -> tuple[object, str]:
    """The JSON value with which `text` begins, and what follows it. None if it is not whole."""
    with suppress(ValueError, RecursionError):
        document, end = json.JSONDecoder().raw_decode(text)
        return document, text[end:].strip()
    return None, ""
