"""Reading what an earlier job left in a run folder, to go on from there."""

import os
from collections.abc import Iterator
from pathlib import Path

from ..trackers.events import (
    CheckpointRestored,
    CheckpointSaved,
    Event,
    LoopEnded,
    LoopStarted,
    MetricsLogged,
    RunResumed,
    RunStarted,
    RunStopped,
)
from ..trackers.journal_format import read_from


class EarlierJobs:
    """The journal of a run that is being resumed. Building this drops a last line that a crash cut short."""

    def __init__(self, journal: Path) -> None:
        self.run_id: str | None = None
        self._journal = journal
        # Each with the end of what it made void.
        self._resumes: list[tuple[RunResumed, int]] = []
        self._end = 0
        for event, end_of_line in read_from(journal, 0):
            if type(event) is RunStarted:
                self.run_id = event.id
            elif type(event) is RunResumed:
                self._resumes.append((event, self._end))
            self._end = end_of_line
        os.truncate(journal, self._end)

    def valid_events(self, resumed: RunResumed) -> Iterator[Event]:
        """What policies need to hear again, without what this resume and the earlier ones made void."""
        voids = [*self._resumes, (resumed, self._end)]
        existing = set(resumed.checkpoints)
        for event, position in read_from(self._journal, 0):
            if position > self._end:
                return
            after = [resume for resume, end in voids if resume.position < position <= end]
            match event:
                case MetricsLogged():
                    # A step that was saved before its evaluation is not done again, so that value stands.
                    valid = all(resume.step is not None and event.loop_step == resume.step for resume in after)
                case RunStopped():
                    valid = all(resume.step is not None and event.step <= resume.step for resume in after)
                case CheckpointSaved():
                    valid = (event.step, event.path) in existing
                case LoopStarted() | LoopEnded() | CheckpointRestored() | RunResumed():
                    valid = not after
                case _:
                    continue
            if valid:
                yield event
