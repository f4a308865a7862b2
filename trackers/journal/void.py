"""Which events a resume has made void.

A resumed job goes back to its checkpoint and trains the later steps again. What the earlier job logged for those steps
stays in the journal, but describes weights that no longer exist. We call it void. docs/formats.md states the rule.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..events import (
    CheckpointRestored,
    CheckpointStarted,
    Event,
    LoopEnded,
    LoopStarted,
    MediaLogged,
    MetricsLogged,
    MonitorUpdated,
    RolledBack,
    RunResumed,
    RunRewound,
    RunStarted,
    RunStopped,
    StepEnded,
    SteppedBack,
    ValuesRecounted,
)

_ABOUT_VALUES = (MetricsLogged, MediaLogged, ValuesRecounted, MonitorUpdated)
_ABOUT_TRAINING = (*_ABOUT_VALUES, StepEnded, RunStopped, CheckpointStarted)
_ABOUT_THE_LOOP = (LoopStarted, LoopEnded, SteppedBack, RolledBack, CheckpointRestored, RunResumed, RunRewound)
_END_OF_TRAINING = (LoopEnded, CheckpointRestored, RunStarted, RunResumed, RunRewound)


class Void(NamedTuple):
    """The part of a journal that one resume went back over: the lines that end after byte `start`, and by `end`.

    `step` is that of the checkpoint from which the run went on, or None if it began again. If it `spares_results`,
    what was logged outside a loop for a step up to that one, such as a test score, stays.
    """

    step: int | None
    start: int
    end: int
    spares_results: bool = False


@dataclass(frozen=True, slots=True)
class Voided(Event):
    """Stands in for a void `event`. No listener hears it, but a reader can still count it and see when it happened.

    One that `is_of_visit` is not void, but says something about the run that only a job which trains may say.
    """

    event: Event
    is_of_visit: bool = False


def valid_events(entries: Iterable[tuple[Event | None, int]], voids: Sequence[Void]) -> Iterator[Event]:
    """The events of `entries`, which pair each with the position after it. A void one comes as a :class:`Voided`.

    `voids` are those of all the run's resumes, in order. Facts about a job or about the disk are never void: its start,
    its end, its params, its time and its checkpoints.
    """
    ahead = [Void(None, sys.maxsize, sys.maxsize), *in_force(voids)]  # The next one last, and one that never comes.
    void = ahead.pop()
    valid_up_to = void.start
    was_training = is_in_loop = True
    for event, position in entries:
        if position > valid_up_to:
            while position > void.end:
                void = ahead.pop()
                valid_up_to = void.start
                was_training = is_in_loop = True
            if event is not None and position > void.start:
                is_in_loop = type(event) is LoopStarted or (is_in_loop and not isinstance(event, _END_OF_TRAINING))
                was_training = was_training and is_in_loop
                if not is_in_loop and _is_result(event, void):
                    yield LoopEnded(None, is_cut_short=True, time=event.time)  # So that it counts for no decision.
                elif _is_void(event, void.step, was_training=was_training):
                    event = Voided(event, time=event.time)
        if event is not None:
            yield event


def leads_to(earlier: int, later: int, voids: Sequence[Void]) -> bool:
    """Whether the run's state at position `earlier` is part of how it got to position `later`."""
    before = [void for void in voids if void.end <= later]
    return not any(void.start < earlier <= void.end for void in in_force(before))


def in_force(voids: Sequence[Void]) -> list[Void]:
    """The latest first. A resume that a later one went back over is void itself, and so voids nothing."""
    found: list[Void] = []
    for void in reversed(voids):
        if not found or void.end <= found[-1].start:
            found.append(void)
    return found


def _is_result(event: Event, void: Void) -> bool:
    if not void.spares_results or void.step is None or not isinstance(event, MetricsLogged | MediaLogged):
        return False
    return event.loop_step is None and event.step <= void.step


def _is_void(event: Event, resumed_step: int | None, *, was_training: bool) -> bool:
    """Whether an event that was written after the checkpoint of `resumed_step` is void."""
    if not isinstance(event, _ABOUT_TRAINING):
        return isinstance(event, _ABOUT_THE_LOOP)
    # The checkpoint's own step is not trained again. So its evaluation stands, even if that came after the save.
    step = event.counted_step if isinstance(event, MetricsLogged | MediaLogged) else event.step
    is_done = resumed_step is not None and step <= resumed_step
    return not (is_done and (was_training or isinstance(event, RunStopped)))
