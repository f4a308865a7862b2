"""Tags that wait for a run's journal, which only the process that has the folder open may write.

Anybody may leave a request in the folder, also from another machine. Readers count it from that moment.
"""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from ...common.files import create_as_private_as, replacing, sync_file
from ...common.limits import LONGEST_EVENT
from ..events import Event, RunTagged, frozen
from .format import JOURNAL_NAME, encode, event_in

REQUESTS_FOLDER = ".tags"


def request_tags(folder: Path, tags: Mapping[str, str | None]) -> None:
    """Leave a request in the run `folder`. Raises `OSError`."""
    line = encode(RunTagged(frozen(dict(tags))))
    # It comes after those that are there, whatever the clocks of two machines say.
    numbers = [int(number) for name in _names(folder) if (number := name.partition("-")[0]).isdecimal()]
    name = f"{max(time.time_ns(), max(numbers, default=0) + 1):020}-{os.urandom(4).hex()}.json"
    with replacing(folder / REQUESTS_FOLDER / name) as partial:
        create_as_private_as((folder / JOURNAL_NAME).stat(), partial)
        partial.write_bytes(line)
        sync_file(partial)


def requested_tags(folder: Path) -> dict[Path, RunTagged]:
    """The requests that wait, in their order. Read them before the journal, to which they may move at any moment."""
    requests: dict[Path, RunTagged] = {}
    for name in _names(folder):
        path = folder / REQUESTS_FOLDER / name
        with suppress(OSError):
            is_fit = path.is_file() and path.stat().st_size <= LONGEST_EVENT
            event = event_in(path.read_bytes()) if is_fit else None
            if type(event) is RunTagged:
                requests[path] = event
    return requests


def take_tags(folder: Path, emit: Callable[[Event], object]) -> None:
    """Give the requests to `emit`, which journals them. Only for the process that has `folder` open."""
    for path, request in requested_tags(folder).items():
        if not os.access(path.parent, os.W_OK):  # It would be journaled again and again.
            return
        emit(RunTagged(request.tags))
        with suppress(OSError):
            sync_file(folder / JOURNAL_NAME)
            path.unlink()


def _names(folder: Path) -> list[str]:
    try:
        names = os.listdir(f"{folder}{os.sep}{REQUESTS_FOLDER}")  # noqa: PTH208 - a listing asks about each of its runs
    except OSError:
        return []
    return sorted(name for name in names if name.endswith(".json") and not name.startswith("."))
