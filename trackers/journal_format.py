"""The journal's format: a header line, then one JSON object per event. docs/formats.md describes it."""

import dataclasses
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from . import events
from .common.errors import JournalError
from .common.files import read_first_line
from .common.notices import report
from .events import Event, frozen
from .values import to_text

JOURNAL_NAME = "journal.jsonl"
FORMAT = "resultbus-journal"
VERSION = 1
HEADER = to_json({"format": FORMAT, "version": VERSION}) + b"\n"

# These names are stored. They never change, whatever the classes are called.
_EVENT_TYPES: dict[str, type[Event]] = {
    "run_started": events.RunStarted,
    "run_resumed": events.RunResumed,
    "run_renamed": events.RunRenamed,
    "params": events.ParamsLogged,
    "metrics": events.MetricsLogged,
    "loop_started": events.LoopStarted,
    "step_ended": events.StepEnded,
    "loop_ended": events.LoopEnded,
    "monitor": events.MonitorUpdated,
    "checkpoint_saved": events.CheckpointSaved,
    "checkpoint_deleted": events.CheckpointDeleted,
    "checkpoint_restored": events.CheckpointRestored,
    "stopped": events.RunStopped,
    "run_ended": events.RunEnded,
}
_LAYOUTS = {cls: (name, [field.name for field in dataclasses.fields(cls)]) for name, cls in _EVENT_TYPES.items()}


def encode(event: Event) -> bytes:
    """One line of the journal; nothing for an event of the user's own. NaN and infinity become JSON strings."""
    if (layout := _LAYOUTS.get(type(event))) is None:
        return b""
    record: dict[str, object] = {"event": layout[0]}
    for name in layout[1]:
        record[name] = getattr(event, name)
    if type(event) is events.RunStarted and event.dir is not None:
        record["dir"] = to_text(event.dir)
    return to_json(record, inf_nan_mode="strings") + b"\n"


def check_header(line: bytes, path: Path) -> None:
    """Refuse a file whose first line is not the header of a journal that this version can read."""
    try:
        header = from_json(line)
        known, version = header["format"] == FORMAT, int(header["version"])
    except (ValueError, TypeError, KeyError):
        known, version = False, 0
    if not known:
        raise JournalError(f"{path} is not a resultbus journal")
    if version > VERSION:
        raise JournalError(f"{path} has journal format {version}; this resultbus reads up to {VERSION}. Upgrade it.")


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


def read_from(path: Path, position: int) -> Iterator[tuple[Event | None, int]]:
    """For each whole line from byte `position` on, yield its event, if it holds one, and the position after it."""
    with path.open("rb") as file:
        if not HEADER.startswith(header := read_first_line(file)):
            check_header(header, path)
        position = file.seek(max(position, file.tell()))
        unknown_kinds: set[str] = set()
        for line in file:
            event = None
            try:
                event = _decode(line) if line.strip() else None
            except _UnknownKindError as error:
                if str(error) not in unknown_kinds:
                    unknown_kinds.add(str(error))
                    report(f"skipped the events of kind {error} in {path}, which this version does not know")
            except (ValueError, TypeError, KeyError, AttributeError):
                if not line.endswith(b"\n"):
                    return
                report(f"skipped a damaged line at byte {position} of {path}")
            position += len(line)
            yield event, position


class _UnknownKindError(Exception):
    """Later versions may add kinds of event without a new format version."""


def _decode(line: bytes) -> Event:
    record: dict[str, Any] = from_json(line)
    event_type = _EVENT_TYPES.get(record["event"])
    if event_type is None:
        raise _UnknownKindError(repr(record["event"]))
    event = _validator(event_type).validate_python(record)
    for name in ("metrics", "params", "tags"):
        if hasattr(event, name):
            object.__setattr__(event, name, frozen(getattr(event, name)))
    return event


@functools.cache
def _validator(event_type: type[Event]) -> TypeAdapter[Event]:
    return TypeAdapter(event_type)
