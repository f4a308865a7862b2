"""How a run stands, from the two ends of its journal. That takes as long for a million lines as for a hundred."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...common.append_file import Content, content_of
from ..events import (
    Event,
    LoopEnded,
    MetricsLogged,
    MonitorUpdated,
    ParamsLogged,
    RunEnded,
    RunResumed,
    RunStarted,
    RunStopped,
    StepEnded,
)
from .format import HEADER, event_in, read_from, start_of
from .state import RunState

# A script logs its params before it trains.
_HEAD_BYTES = 1 << 16
# How far the lines about a stop may lie before those of the last step.
_SLACK_BYTES = 1 << 14
_AT_THE_END = (RunStarted, RunResumed, MonitorUpdated, RunStopped, StepEnded, LoopEnded, RunEnded, MetricsLogged)


class Glance(NamedTuple):
    """The run's `state` but for its checkpoints, the `step` that it has reached, and the `time` of its latest event."""

    state: RunState
    step: int | None
    time: float | None


def glance(journal: Path) -> Glance:
    """Raises `OSError`, or `JournalError` if the file is no journal that this version reads."""
    with content_of(journal) as content:
        # An editor may have saved it another way. And a config that was replaced is logged somewhere in the middle.
        if content[: len(HEADER)] != HEADER or journal.with_name("config.1.yaml").exists():
            return _folded(event for event, _ in read_from(journal, 0) if event is not None)
        head = [event for _, event in sorted([*_first(content, RunStarted), *_first(content, ParamsLogged)])]
        start = _start_of_tail(content, has_monitor="monitor/metric" in _folded(iter(head)).state.config)
        tail = sorted(found for kind in _AT_THE_END if (found := _last(content, kind, start)))
    return _folded(iter([*head, *(event for _, event in tail)]))


def _folded(events: Iterator[Event]) -> Glance:
    state, step, logged_at, time = RunState(), None, None, None
    for event in events:
        state.note(event)
        if isinstance(event, StepEnded | LoopEnded | RunResumed | MonitorUpdated) and event.step is not None:
            step = event.step
        elif type(event) is MetricsLogged:
            logged_at = event.counted_step
        time = event.time if state.ended in (None, event) else time
    return Glance(state, logged_at if step is None else step, time)


def _start_of_tail(content: Content, *, has_monitor: bool) -> int:
    """A little before the latest line that shows training. Whatever has ended the run comes after that."""
    if has_monitor and (found := _last(content, MonitorUpdated, 0)):
        return max(found[0] - _SLACK_BYTES, 0)
    end = max(len(content) - _SLACK_BYTES, 0)
    places = ((LoopEnded, end), (StepEnded, 0), (LoopEnded, 0))
    found = next(filter(None, (_last(content, kind, start) for kind, start in places)), None)
    return max((found[0] if found else len(content)) - _SLACK_BYTES, 0)


def _first(content: Content, kind: type[Event]) -> Iterator[tuple[int, Event]]:
    begin, position = b"\n" + start_of(kind), 0
    while (position := content.find(begin, position, _HEAD_BYTES) + 1) > 0:
        if (event := _event_at(content, position)) is not None:
            yield position, event


def _last(content: Content, kind: type[Event], start: int) -> tuple[int, Event] | None:
    begin, end = b"\n" + start_of(kind), len(content)
    while (end := content.rfind(begin, start, end)) >= 0:
        if (event := _event_at(content, end + 1)) is not None:  # Or else it is torn.
            return end + 1, event
    return None


def _event_at(content: Content, position: int) -> Event | None:
    end = content.find(b"\n", position)
    return event_in(content[position : len(content) if end < 0 else end])
