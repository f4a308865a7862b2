"""Keeping a visit from changing what a backend shows of the run."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...common.errors import JournalError
from ..events import (
    SUPERSEDED,
    CheckpointDeleted,
    Event,
    RunEnded,
    RunResumed,
    RunStarted,
    RunStopped,
    RunTagged,
    frozen,
)
from .format import JOURNAL_NAME, skim
from .state import NEVER_HELD, RunState


class Sifter(RunState):
    """A run's state that gives a backend each event once it counts.

    Values count at once. What a later job says about the run, such as its `RunResumed` and its params, comes when the
    job trains, and so possibly after its first values. If it only visits, that never comes.

    A backend that `follows_jobs` gets each job's start at once, and for a visit's end the run's own. Any other gets
    neither from a visit, unless that is the first to know that the run was killed.
    """

    def __init__(self, *, follows_jobs: bool = True) -> None:
        super().__init__()
        self._follows_jobs = follows_jobs
        self._counted: list[Event] = []

    @classmethod
    def at(cls, journal: Path, position: int, *, follows_jobs: bool = True) -> "Sifter":
        """One that has been given the events of `journal` up to byte `position`."""
        sifter = cls(follows_jobs=follows_jobs)
        for event, end in skim(journal) if position else ():
            if end > position:
                break
            sifter.sift(event)
        return sifter

    @classmethod
    def after(cls, start: RunStarted) -> "Sifter":
        """One for the job that has just begun with `start`, which its run's journal has already."""
        if start.dir is not None:
            with suppress(OSError, JournalError):
                return cls.at(start.dir / JOURNAL_NAME, (start.dir / JOURNAL_NAME).stat().st_size)
        return cls()

    def copy(self) -> "Sifter":
        """Another that goes on from here."""
        other = Sifter()
        vars(other).update({name: copy.copy(value) for name, value in vars(self).items()})
        return other

    def sift(self, event: Event) -> Sequence[Event]:
        """Take in the next event, and return those that count now."""
        if type(event) in NEVER_HELD or (type(event) is RunStopped and event.reason == SUPERSEDED):
            return (event,)
        had_ended = self.status != "running"
        counted = self._counted = []
        if type(event) is RunResumed:  # It may never count, but it knows of deletions that a kill has left unannounced.
            gone = sorted(self.checkpoints.items() - set(event.checkpoints))
            counted += [CheckpointDeleted(step, path, time=event.time) for step, path in gone]
        self.note(event)
        if type(event) is RunEnded and not counted and (self._follows_jobs or not had_ended):
            return [replace(self.ended or RunEnded("killed"), time=event.time)]
        if self._follows_jobs:
            return [event] if type(event) is RunStarted else [each for each in counted if type(each) is not RunStarted]
        return counted

    def _apply(self, event: Event, position: int | None) -> None:
        super()._apply(event, position)
        if type(event) is RunResumed:  # The job may have pruned while this was held.
            event = replace(event, checkpoints=tuple(sorted(self.checkpoints.items())))
        self._counted.append(event)
        if type(event) is RunStarted and self.set_tags and not self._follows_jobs:  # They win over this job's too.
            self._counted.append(RunTagged(frozen(self.set_tags), time=event.time))
