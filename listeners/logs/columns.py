"""A log's values as columns, for those who need all of them: a table, a summary or a chart."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ...trackers.events import Event, MetricsLogged, RunStarted
from ...trackers.journal.stretches import Stretch
from .base import StartedOver

_VALUES_AT_ONCE = 100_000
# What is done for each key of a batch takes as long as reading tens of values, so many keys make a larger batch.
_VALUES_FOR_EACH_KEY = 100
_MOST_VALUES_AT_ONCE = 1_000_000
_MOST_KINDS_OF_CALL = 256


class Column(NamedTuple):
    """Values of one key in the log's order, at the steps at which they are charted. Keys may share an array."""

    steps: "array[int]"
    values: "array[float]"
    times: "array[float]"


@dataclass(frozen=True, slots=True)
class Columns(Event):
    """The next values of a log. Its keys come in the order in which these values first have them."""

    by_key: Mapping[str, Column]


def with_columns(events: Iterable[Event]) -> Iterator[Event]:
    """Pass `events` on, and add :class:`Columns` that hold each of their values once, in batches of bounded size.

    A batch comes after the events that it was made of, and before a `RunStarted` that follows them.
    """
    batch = _Batch()
    for event in events:
        if type(event) is Stretch:
            for call in event.calls:
                batch.add(call["metrics"], call["step"], call["time"])
        elif type(event) is MetricsLogged:
            batch.add(event.metrics, event.step, event.time)
        elif type(event) in (RunStarted, StartedOver):
            yield from batch.as_events()
            batch = _Batch()
        yield event
        if batch.count > _VALUES_AT_ONCE and batch.is_full():
            yield from batch.as_events()
            batch = _Batch()
    yield from batch.as_events()


class _Batch:
    """Keeps the calls that have the same keys together, so that a column is a slice, and no value is handled alone."""

    def __init__(self) -> None:
        self.count = 0
        self._steps: list[int] = []
        self._times: list[float] = []
        self._by_keys: dict[tuple[str, ...], tuple[list[int], list[float]]] = defaultdict(lambda: ([], []))
        """The numbers of those calls, and their values one call after the other."""
        self._keys: set[str] = set()

    def add(self, metrics: Mapping[str, float], step: int, time: float) -> None:
        keys = tuple(metrics)
        alike = self._by_keys.get(keys)
        if alike is None:
            self._keys.update(keys)
        if alike is not None or len(self._by_keys) < _MOST_KINDS_OF_CALL:
            calls, values = alike or self._by_keys[keys]
            calls.append(len(self._steps))
            values.extend(metrics.values())
        else:  # The keys come in ever new combinations.
            for key, value in metrics.items():
                calls, values = self._by_keys[key,]
                calls.append(len(self._steps))
                values.append(value)
        self._steps.append(step)
        self._times.append(time)
        self.count += len(keys)

    def is_full(self) -> bool:
        return self.count > min(_VALUES_FOR_EACH_KEY * len(self._keys), _MOST_VALUES_AT_ONCE)

    def as_events(self) -> list[Columns]:
        if not self.count:
            return []
        parts: dict[str, list[tuple[list[int], list[float]]]] = defaultdict(list)
        for keys, (calls, values) in self._by_keys.items():
            for place, key in enumerate(keys):
                parts[key].append((calls, values[place :: len(keys)]))
        axes: dict[int, tuple[array[int], array[float]]] = {}
        by_key: dict[str, Column] = {}
        for key, ((calls, values), *others) in parts.items():
            if others:
                calls, values = _merged(parts[key])
                steps, times = self._axes_of(calls)
            else:
                steps, times = axes[id(calls)] = axes.get(id(calls)) or self._axes_of(calls)
            by_key[key] = Column(steps, array("d", values), times)
        return [Columns(by_key, time=self._times[-1])]

    def _axes_of(self, calls: list[int]) -> "tuple[array[int], array[float]]":
        return array("q", [self._steps[call] for call in calls]), array("d", [self._times[call] for call in calls])


def _merged(parts: list[tuple[list[int], list[float]]]) -> tuple[list[int], list[float]]:
    by_call: dict[int, float] = {}
    for calls, values in parts:
        by_call.update(zip(calls, values, strict=True))
    calls = sorted(by_call)
    return calls, [by_call[call] for call in calls]
