"""Reading a journal's frequent lines many at a time, without making an event of each."""

import functools
from array import array
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, compress, repeat
from operator import itemgetter
from pathlib import Path
from typing import Any, TypedDict

from pydantic_core import SchemaValidator, core_schema, to_json

from ..events import Event, MetricsLogged, StepEnded
from .format import METRICS_SCHEMA, STEP_SCHEMA, TIME_SCHEMA, event_in, opened_in_blocks, read_from, start_of

_VALUES, _STEP_END = start_of(MetricsLogged), start_of(StepEnded)


class Call(TypedDict):
    """What a line of metrics holds."""

    metrics: dict[str, float]
    step: int
    time: float


@dataclass(frozen=True, slots=True)
class Stretch(Event):
    """Consecutive lines that are a `MetricsLogged` or a `StepEnded`. Its `time` is that of the last.

    `calls` are the former, and `ended_steps` the latter, with their `end_times`. There is no order between the two.
    """

    calls: Sequence[Call]
    ended_steps: "array[int]"
    end_times: "array[float]"


class StretchReader:
    """Reads a journal like `read_from`, but gives a :class:`Stretch` for the lines between two other events.

    A `MetricsLogged` with one of `keys` is such an other event. While `needs_values` says no, a stretch has at most
    its last call. Likewise without `needs_ends`.
    """

    def __init__(
        self, path: Path, keys: Collection[str], needs_values: Callable[[], bool], *, needs_ends: bool
    ) -> None:
        self._path = path
        self._folder = path.absolute().parent
        self._keys = [to_json(key) for key in keys]
        self._needs_values = needs_values
        self._needs_ends = needs_ends
        self._unknown_kinds: set[str] = set()

    def entries(self, start: int, end: int) -> Iterator[tuple[Event | None, int]]:
        """Each event between two line ends, with the position after it."""
        with opened_in_blocks(self._path, start, end) as (blocks, position):
            for lines, first in blocks:
                starts = list(accumulate(map(len, lines), initial=first))
                block = b"".join(lines)
                # Damage has to be reported also where no value is needed: it may have swallowed one that is.
                if b"\0" in block or not all(map(bytes.endswith, lines, repeat(b"}\n"))):
                    yield from self.one_by_one(position, starts[-1])
                else:
                    yield from self._entries_in(block, lines, starts)
                position = starts[-1]

    def one_by_one(self, start: int, end: int) -> Iterator[tuple[Event | None, int]]:
        """Like :meth:`entries`, with no stretches."""
        return read_from(self._path, start, end=end, unknown_kinds=self._unknown_kinds)

    def _entries_in(self, block: bytes, lines: list[bytes], starts: list[int]) -> Iterator[tuple[Event | None, int]]:
        are_values = bytes(map(bytes.startswith, lines, repeat(_VALUES)))
        are_ends = bytes(map(bytes.startswith, lines, repeat(_STEP_END)))
        are_frequent = (int.from_bytes(are_values, "big") | int.from_bytes(are_ends, "big")).to_bytes(len(lines), "big")
        with_key = (bisect_right(starts, starts[0] + at) - 1 for key in self._keys for at in _places_of(key, block))
        done = 0
        for single in sorted({*_places_of(b"\0", are_frequent), *with_key, len(lines)}):
            if single > done:
                part = slice(done, single)
                try:
                    yield self._stretch(lines[part], are_values[part], are_ends[part]), starts[single]
                except ValueError:
                    yield from self.one_by_one(starts[done], starts[single])
            done = single + 1
            if single < len(lines):
                event = event_in(lines[single], self._folder)
                yield from self.one_by_one(starts[single], starts[done]) if event is None else [(event, starts[done])]

    def _stretch(self, lines: list[bytes], are_values: bytes, are_ends: bytes) -> Stretch:
        def chosen(are_of_kind: bytes, are_needed: bool) -> list[bytes]:
            return list(compress(lines, are_of_kind) if are_needed else compress(lines[-1:], are_of_kind[-1:]))

        calls = _parsed(chosen(are_values, self._needs_values()), MetricsLogged)
        ends = _parsed(chosen(are_ends, self._needs_ends), StepEnded)
        steps, times = (list(map(itemgetter(name), ends)) for name in ("step", "time"))
        time = calls[-1]["time"] if are_values[-1] else times[-1]
        return Stretch(calls, array("q", steps), array("d", times), time=time)


def _places_of(wanted: bytes, data: bytes) -> Iterator[int]:
    place = -1
    while (place := data.find(wanted, place + 1)) >= 0:
        yield place


def _parsed(lines: list[bytes], kind: type[Event]) -> list[Any]:
    """Raises `ValueError` if one of `lines` is not as we write them."""
    records = _validator(kind)(b"[%b]" % b",".join(lines)) if lines else []
    if len(records) != len(lines):
        raise ValueError("a line holds several")
    return records


@functools.cache
def _validator(kind: type[Event]) -> Callable[[bytes], list[Any]]:
    schemas = {"time": TIME_SCHEMA, "step": STEP_SCHEMA} | (
        {"metrics": METRICS_SCHEMA} if kind is MetricsLogged else {}
    )
    fields = {name: core_schema.typed_dict_field(schema) for name, schema in schemas.items()}
    return SchemaValidator(core_schema.list_schema(core_schema.typed_dict_schema(fields))).validate_json
