"""What counts as a job's progress, and telling from outside that it has made none for too long."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from ...common.durations import format_duration
from ..events import STALL, AlertRaised, Event, MediaLogged, MetricsLogged, StepEnded, is_system_sample
from .format import event_in
from .lines import start_of_line
from .state import RunState

Progress = MetricsLogged | MediaLogged | StepEnded

LOOKS_PER_LIMIT = 10
"""A `Silence` needs this many looks within its limit to keep time."""


class Silence:
    """Counts the `seconds` of a silence look by look. So time in which the onlooker slept too counts for little."""

    def __init__(self, now: float) -> None:
        self.seconds = 0.0
        self._looked_at = now

    def is_over(self, limit: float | None, now: float) -> bool:
        """Look at the time `now`, and say whether it has lasted longer than `limit`."""
        passed, self._looked_at = now - self._looked_at, now
        self.seconds = 0.0 if limit is None else self.seconds + min(passed, 2 * limit / LOOKS_PER_LIMIT)
        return self.seconds > (math.inf if limit is None else limit)


def is_progress(event: Event) -> bool:
    """Whether `event` shows that the script moves on. The system's metrics keep coming while it hangs."""
    if type(event) is MetricsLogged:
        return not is_system_sample(event)
    return type(event) in (StepEnded, MediaLogged)


def latest_progress(journal: BinaryIO, start: int, end: int) -> Progress | None:
    """The last such event among the lines of an open `journal` that end after byte `start`, and by `end`."""
    end = start_of_line(journal, end)
    while end > start:
        begin = start_of_line(journal, end - 1)
        journal.seek(begin)
        event = event_in(journal.read(end - begin))
        if isinstance(event, Progress) and is_progress(event):
            return event
        end = begin
    return None


def step_of(progress: Progress) -> int:
    """The loop's step at that event."""
    return progress.step if isinstance(progress, StepEnded) else progress.counted_step


def stall_in(journal: Path, state: RunState, now: float) -> AlertRaised | None:
    """The stall that the live job of `journal` is in, going by the limit that it has announced. Raises `OSError`."""
    limit = state.pace and state.pace.limit
    if not limit:
        return None
    with journal.open("rb", buffering=0) as file:
        progress = latest_progress(file, 0, file.seek(0, os.SEEK_END))
    if progress is None or now - progress.time <= limit:
        return None
    return replace(stall_alert(step_of(progress), now - progress.time, limit), time=progress.time + limit)


def stall_alert(step: int, seconds: float, limit: float) -> AlertRaised:
    """The alert for a job that has been silent for `seconds`, after `step`."""
    message = f"Nothing has been logged for {format_duration(seconds)}; the limit is {format_duration(limit)}."
    return AlertRaised(step, STALL, STALL, message)
