"""Bringing a run that goes on back to where its checkpoint was saved."""

from ..policies.base import Stop
from ..policies.rules import Policies
from ..trackers.base import ResultTracker
from ..trackers.events import CheckpointSaved, LoopStarted, MetricsLogged, RunStopped
from .loop import Loop
from .origin import Resumption


def go_on(run: ResultTracker, loop: Loop, policies: Policies, resumption: Resumption) -> dict[str, int]:
    """Rebuild the policies' state under today's config, from events that the backends have already.

    Returns the last step of each key.
    """
    earlier, resumed = resumption.earlier, resumption.event
    loop.checkpointer.take_over(resumption.checkpoints, earlier)
    unannounced, last_steps = dict(resumed.checkpoints), dict[str, int]()
    for event in earlier.valid_events(resumed):
        if type(event) is MetricsLogged:
            for key in event.metrics:
                last_steps[key] = event.step
        elif type(event) is LoopStarted:
            loop.awaits_restart, loop.decider.late_scores.can_count = True, False
        elif type(event) is CheckpointSaved:
            unannounced.pop(event.step, None)
        elif type(event) is RunStopped and event.requested:  # The stoppers are asked again; a request cannot be.
            loop.referee.request(event.reason)
        run.bus.publish(event)
    run.emit(resumed)
    if (diverged := earlier.divergence) is not None and policies.divergences:
        loop.referee.inherited = Stop(diverged.step, diverged.reason, diverged.message)
    for step, path in unannounced.items():  # The job died between renaming it and saying so.
        run.emit(CheckpointSaved(step, path))
    return last_steps
