"""What a listing needs to know of a run, without reading its whole journal."""

from pathlib import Path
from typing import NamedTuple

from ..events import LoopEnded, MetricsLogged, MonitorUpdated, RunResumed, StepEnded
from .format import read_from
from .state import RunState


class Glance(NamedTuple):
    """The run's `state`, the `step` that it has reached, and the `time` of its latest event."""

    state: RunState
    step: int | None
    time: float | None


def glance(journal: Path) -> Glance:
    """Raises `OSError`, or `JournalError` if the file is no journal that this version reads."""
    state = RunState()
    step = logged_at = time = None
    for event, position in read_from(journal, 0):
        if event is None:
            continue
        state.note(event, position)
        if state.is_visited:
            continue
        if isinstance(event, StepEnded | LoopEnded | RunResumed | MonitorUpdated) and event.step is not None:
            step = event.step
        elif type(event) is MetricsLogged:
            logged_at = event.counted_step
        if state.ended in (None, event):
            time = event.time
    return Glance(state, logged_at if step is None else step, time)
