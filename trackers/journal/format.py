"""The journal's format: a header line, then one JSON object per event. docs/formats.md describes it."""

import dataclasses
import functools
import math
import os
import re
import sys
import time
from collections.abc import Callable, Container, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from pydantic import TypeAdapter
from pydantic_core import SchemaSerializer, SchemaValidator, core_schema, from_json, to_json

from ...common.append_file import is_zeroed
from ...common.errors import JournalError, NewerJournalError, report_loss
from ...common.files import read_first_line
from ...common.limits import LONGEST_EVENT
from ...common.plain import to_text
from .. import events
from ..events import Event, FrozenDict, MediaLogged, MetricsLogged, frozen
from ..media import MEDIA_PATH
from ..values import STEP_LIMIT
from .lines import BLOCK, Block, Line, blocks_in, find, lines_of, start_of_line

JOURNAL_NAME = "journal.jsonl"
FORMAT = "resultbus-journal"
VERSION = 1
HEADER = to_json({"format": FORMAT, "version": VERSION}) + b"\n"
LINE_START = b'{"event":"'

# These names are stored. They never change, whatever the classes are called.
_EVENT_TYPES: dict[str, type[Event]] = {
    "run_started": events.RunStarted,
    "run_resumed": events.RunResumed,
    "run_rewound": events.RunRewound,
    "run_renamed": events.RunRenamed,
    "run_tagged": events.RunTagged,
    "job": events.JobDescribed,
    "experiment": events.ExperimentDescribed,
    "params": events.ParamsLogged,
    "metrics": MetricsLogged,
    "media": MediaLogged,
    "loop_started": events.LoopStarted,
    "step_ended": events.StepEnded,
    "recounted": events.ValuesRecounted,
    "stepped_back": events.SteppedBack,
    "rolled_back": events.RolledBack,
    "loop_ended": events.LoopEnded,
    "monitor": events.MonitorUpdated,
    "siblings": events.SiblingsSeen,
    "time": events.TimeMeasured,
    "checkpoint_started": events.CheckpointStarted,
    "checkpoint_saved": events.CheckpointSaved,
    "checkpoint_slimmed": events.CheckpointSlimmed,
    "checkpoint_deleted": events.CheckpointDeleted,
    "checkpoint_restored": events.CheckpointRestored,
    "mirror": events.MirrorUpdated,
    "stopped": events.RunStopped,
    "alert": events.AlertRaised,
    "alert_ended": events.AlertEnded,
    "pace": events.PaceMeasured,
    "run_ended": events.RunEnded,
}
_NAMES = {event_type: name for name, event_type in _EVENT_TYPES.items()}
_STORED_FIELDS = {
    event_type: [field.name for field in dataclasses.fields(event_type) if field.compare] for event_type in _NAMES
}
_METRICS_START = b'{"event":"metrics",'
_STEP_ENDED_START = b'{"event":"step_ended",'
FREQUENT = (MetricsLogged, MediaLogged, events.StepEnded, events.MonitorUpdated)
_TELLING_BYTES = len(b'{"event":"metrics')  # So much of a line tells each of those from all other kinds.
_BEST_STEP = re.compile(rb'"best_step":(\d{1,19}),')
_DAMAGE = (ValueError, TypeError, KeyError, AttributeError)

METRICS_SCHEMA = core_schema.dict_schema(core_schema.str_schema(), core_schema.float_schema())
STEP_SCHEMA = core_schema.int_schema(ge=-STEP_LIMIT, le=STEP_LIMIT - 1)
TIME_SCHEMA = core_schema.float_schema(allow_inf_nan=False)
# Knowing what `metrics` holds saves the serializer looking up the type of each key and value.
_FIELD_SCHEMAS = {
    "metrics": METRICS_SCHEMA,
    "dir": core_schema.any_schema(
        serialization=core_schema.plain_serializer_function_ser_schema(to_text, when_used="unless-none")
    ),
}


def encode(event: Event) -> bytes:
    """One line of the journal; nothing for an event of the user's own. NaN and infinity become JSON strings.

    Raises `JournalError` rather than make a line that no reader would take.
    """
    if type(event) not in _NAMES:
        return b""
    if type(event) is MetricsLogged and not isinstance(event.metrics, dict):
        event = dataclasses.replace(event, metrics=dict(event.metrics))
    start, serializer = _encoder_of(type(event))
    line = serializer.to_json(event).replace(b"{", start, 1) + b"\n"
    if len(line) > LONGEST_EVENT:
        raise JournalError(f"a {type(event).__name__} has {len(line):,} bytes, and the limit is {LONGEST_EVENT:,}")
    return line


@functools.cache
def _encoder_of(event_type: type[Event]) -> tuple[bytes, SchemaSerializer]:
    """How the lines of this kind of event begin, and what writes its stored fields."""
    names = _STORED_FIELDS[event_type]
    fields = [core_schema.dataclass_field(name, _FIELD_SCHEMAS.get(name, core_schema.any_schema())) for name in names]
    arguments = core_schema.dataclass_args_schema(event_type.__name__, fields)
    config = core_schema.CoreConfig(ser_json_inf_nan="strings")
    schema = core_schema.dataclass_schema(event_type, arguments, names, slots=True, config=config)
    return start_of(event_type), SchemaSerializer(schema, config)


def check_header(line: bytes, path: Path) -> None:
    """Refuse a file whose first line is not the header of a journal that this version can read.

    A header that a power cut has zeroed or cut short will do.
    """
    if HEADER.startswith(line) or is_zeroed(line, HEADER):
        return
    try:
        header = from_json(line)
        version = int(header["version"]) if header["format"] == FORMAT else None
    except (ValueError, TypeError, KeyError, OverflowError):
        version = None
    if version is None:
        raise JournalError(f"{path} is not a resultbus journal")
    if version > VERSION:
        raise NewerJournalError(
            f"{path} has journal format {version}; this resultbus reads up to {VERSION}. Upgrade it."
        )


def read_journal(source: str | os.PathLike[str]) -> Iterator[Event]:
    """Yield the events of a journal, or of the journal in a run folder.

    A last line that is cut short was never acknowledged, and is left out. A damaged line is reported and skipped.
    """
    return (event for event, _ in read_from(find_journal(Path(source)), 0) if event is not None)


def find_journal(source: Path) -> Path:
    """The journal that `source` is, or holds."""
    path = source / JOURNAL_NAME if source.is_dir() else source
    if not path.is_file():
        raise JournalError(f"there is no journal at {path}")
    return path


def is_line_end(path: Path, position: int) -> bool:
    """Whether reading can go on from byte `position` of a journal."""
    with path.open("rb") as file:
        file.seek(max(position - 1, 0))
        return position == 0 or file.read(1) == b"\n"


def end_of_whole_lines(path: Path) -> int:
    """The position after a journal's last line, unless that is cut short: then the position before it."""
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        start = start_of_line(file, size)
        if start == size or (start and find(file, b"\0", max(start, size - BLOCK), size) is not None):
            return start
    # An editor may have taken the line break from a last line that is whole.
    return max((end for _, end in read_from(path, start)), default=start)


def mentions(path: Path, kind: type[Event], start: int, end: int) -> bool:
    """Whether the name of this kind of event stands between two positions. It only searches bytes, so it is quick."""
    with path.open("rb", buffering=0) as file:
        return find(file, f'"{_NAMES[kind]}"'.encode(), start, end) is not None


def skim(
    path: Path,
    position: int = 0,
    end: int = sys.maxsize,
    latest: Iterable[type[Event]] = (events.MonitorUpdated,),
    saved: Callable[[], Container[int]] = tuple,
) -> Iterator[tuple[Event, int]]:
    """Yield a journal's rare events with the position after each, in a small part of the time of reading it all.

    Of the `FREQUENT` kinds there are only those in `latest`, and between two rare events only the last of each is sure
    to come. So is the last update of the monitor whose best step is among those that are `saved` by then, since that
    names the best checkpoint. The other arguments are those of :func:`read_from`.
    """
    wanted = tuple(map(start_of, latest))
    frequent = {start_of(kind)[:_TELLING_BYTES] for kind in FREQUENT}
    monitor = start_of(events.MonitorUpdated)[:_TELLING_BYTES]
    head = slice(_TELLING_BYTES)
    with _opened(path, position, end) as (lines, after_rare):
        last_lines: dict[bytes, tuple[int, bytes]] = {}
        for line, position in lines:
            start = line[head]
            if start in frequent:
                last_lines[start] = (position, line)
                if start == monitor and saved() and (best := _BEST_STEP.search(line)) and int(best[1]) in saved():
                    last_lines[b"saved"] = (position, line)
                continue
            yield from _latest_of(wanted, last_lines.values(), path, after_rare)
            yield from _if_readable(line, position)
            last_lines, after_rare = {}, position
    yield from _latest_of(wanted, last_lines.values(), path, after_rare)


def _latest_of(
    wanted: tuple[bytes, ...], last_lines: Iterable[tuple[int, bytes]], path: Path, start: int
) -> Iterator[tuple[Event, int]]:
    """The `wanted` events in `last_lines`. If one is damaged, those that stand before it from `start` on come too."""
    chosen = [(end, line) for end, line in sorted(set(last_lines)) if line.startswith(wanted)]
    found = [entry for end, line in chosen for entry in _if_readable(line, end)]
    if len(found) == len(chosen):
        yield from found
        return
    with _opened(path, start, chosen[-1][0]) as (lines, _):
        for line, position in lines:
            if line.startswith(wanted):
                yield from _if_readable(line, position)


def media_in(path: Path, start: int = 0, end: int = sys.maxsize) -> Iterator[MediaLogged]:
    """Yield just the media that were logged between two positions."""
    wanted = start_of(MediaLogged)
    with _opened(path, start, end) as (lines, _):
        for line, position in lines:
            if line.startswith(wanted) and position <= end:
                with suppress(*_DAMAGE):  # Reading the whole journal reports it.
                    yield decode_media(line, path.parent)


def decode_media(line: bytes, folder: Path) -> MediaLogged:
    """The event that :func:`encode` has made `line` of, whose content is in `folder`."""
    return cast("MediaLogged", _decode(line, folder))


def read_from(
    path: Path,
    position: int,
    without: Iterable[type[Event]] = (),
    end: int = sys.maxsize,
    only_key: str | None = None,
    unknown_kinds: set[str] | None = None,
) -> Iterator[tuple[Event | None, int]]:
    """For each whole line from byte `position` on, yield its event, if it holds one, and the position after it.

    Lines that are recognised as being of the kinds `without` are passed over unread, as are metrics without `only_key`.
    What follows byte `end` is left out. Raises `JournalError` for a line that is too long. `unknown_kinds` has those
    that were reported already, and gains the others.
    """
    unwanted = tuple(map(start_of, without))
    needed = to_json(only_key) if only_key else None
    folder = path.absolute().parent
    with _opened(path, position, end) as (lines, position):
        unknown_kinds = set() if unknown_kinds is None else unknown_kinds
        decode_metrics = _quick_decoder(MetricsLogged)  # Nearly every line is one of those.
        for line, after in lines:
            is_unwanted = unwanted and line.startswith(unwanted)
            if is_unwanted or (needed and needed not in line and line.startswith(_METRICS_START)):
                position = after
                continue
            event = None
            try:
                event = decode_metrics(line) if line.startswith(_METRICS_START) else _unless_blank(line, folder)
            except _UnknownKindError as error:
                if str(error) not in unknown_kinds:
                    unknown_kinds.add(str(error))
                    report_loss(f"skipped the events of kind {error} in {path}, which this version does not know")
            except _DAMAGE:
                if not line.endswith(b"\n"):
                    return
                report_loss(f"skipped a damaged line at byte {position} of {path}")
            position = after
            yield event, position


def damaged_lines(path: Path) -> Iterator[int]:
    """The position of each line that :func:`read_from` would skip as damaged."""
    with _opened(path, 0) as (lines, position):
        for line, after in lines:
            try:
                if line.endswith(b"\n") and not line.isspace():
                    _decode(line)
            except _UnknownKindError:
                pass
            except _DAMAGE:
                yield position
            position = after


def start_of(event_type: type[Event]) -> bytes:
    """How :func:`encode` begins a line of this kind."""
    return f'{{"event":"{_NAMES[event_type]}",'.encode()


def event_in(line: bytes, folder: Path = Path()) -> Event | None:
    """The event in a line, if it holds one. The content of media is in `folder`."""
    try:
        return _decode(line, folder)
    except (_UnknownKindError, *_DAMAGE):
        return None  # Reading the whole journal reports it.


class _UnknownKindError(Exception):
    """Later versions may add kinds of event without a new format version."""


@contextmanager
def opened_in_blocks(path: Path, position: int, end: int) -> Generator[tuple[Iterator[Block], int]]:
    """The lines from `position` on, or from after the header if that is further, and that place."""
    with path.open("rb", buffering=BLOCK) as file:  # Each read lets go of the GIL, which a thread has to win back.
        header = read_first_line(file)
        check_header(header, path)
        position = file.seek(position if b"\0" in header else max(position, file.tell()))
        yield blocks_in(file, end), position


@contextmanager
def _opened(path: Path, position: int, end: int = sys.maxsize) -> Generator[tuple[Iterator[Line], int]]:
    with opened_in_blocks(path, position, end) as (blocks, position):
        yield lines_of(blocks), position


def _unless_blank(line: bytes, folder: Path) -> Event | None:
    return None if line.isspace() else _decode(line, folder)


def _if_readable(line: bytes, position: int) -> list[tuple[Event, int]]:
    event = event_in(line)
    return [] if event is None else [(event, position)]


def _decode(line: bytes, folder: Path = Path()) -> Event:
    if line.startswith(_METRICS_START):
        return _quick_decoder(MetricsLogged)(line)
    if line.startswith(_STEP_ENDED_START):
        return _quick_decoder(events.StepEnded)(line)
    record: dict[str, Any] = from_json(line)
    event_type = _EVENT_TYPES.get(record["event"])
    if event_type is None:
        raise _UnknownKindError(repr(record["event"]))
    event = _validator(event_type).validate_python(record)
    steps = [getattr(event, name) for name in _STORED_FIELDS[event_type] if name.endswith("step")]
    if not math.isfinite(event.time) or any(abs(step or 0) >= STEP_LIMIT for step in steps):
        raise ValueError("no writer of ours would have put that")
    if type(event) is MediaLogged:
        if not MEDIA_PATH.fullmatch(event.path):
            raise ValueError("no writer of ours would have put that")
        object.__setattr__(event, "_source", folder / event.path)
    for name in ("metrics", "params", "monitor", "settings", "tags", "seconds", "versions"):
        if hasattr(event, name):
            object.__setattr__(event, name, frozen(getattr(event, name)))
    return event


@functools.cache
def _quick_decoder(event_type: type[MetricsLogged | events.StepEnded]) -> Callable[[bytes], Event]:
    """Parses and checks a line that each step writes in one pass, which takes a third of the general way's time."""
    schemas = {
        "time": core_schema.with_default_schema(TIME_SCHEMA, default_factory=time.time),
        "metrics": core_schema.no_info_after_validator_function(FrozenDict, METRICS_SCHEMA),
        "step": STEP_SCHEMA,
        "loop_step": core_schema.with_default_schema(core_schema.nullable_schema(STEP_SCHEMA), default=None),
    }
    names = _STORED_FIELDS[event_type]
    fields = [core_schema.dataclass_field(name, schemas[name]) for name in names]
    arguments = core_schema.dataclass_args_schema(event_type.__name__, fields)
    return SchemaValidator(core_schema.dataclass_schema(event_type, arguments, names, slots=True)).validate_json


@functools.cache
def _validator(event_type: type[Event]) -> TypeAdapter[Event]:
    return TypeAdapter(event_type)
