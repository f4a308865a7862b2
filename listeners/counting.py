"""Which logged values count for decisions."""

from ..trackers.events import (
    CheckpointDeleted,
    CheckpointRestored,
    CheckpointSaved,
    CheckpointStarted,
    Event,
    LoopEnded,
    LoopStarted,
    MetricsLogged,
    RunResumed,
)


class CountingRule:
    """Tells the values of training from those of a final evaluation, by the events around them.

    After the loop has ended, no value counts. A loop of the user's own announces no end, but a final evaluation follows
    a restore: from then on, a value does not count at a step that has a checkpoint, or at the step of the last value.

    A script logs its baseline again in each job. So after a resume, none counts until the run's loop goes on; in a loop
    of the user's own, none counts at a step that is done and was evaluated. A score that comes late still does.
    """

    EVENT_TYPES = (
        LoopStarted,
        LoopEnded,
        CheckpointStarted,
        CheckpointSaved,
        CheckpointDeleted,
        CheckpointRestored,
        RunResumed,
    )
    """What :meth:`note` needs to hear."""

    def __init__(self) -> None:
        self._has_loop = self._loop_ended = False
        self.latest_step: int | None = None
        """The step of the last value that counted."""
        self.saved_steps: set[int] = set()
        """The steps that have a checkpoint, or whose checkpoint is being written."""
        self._closed_steps: set[int | None] = set()
        self._steps_done: int | None = None

    def note(self, event: Event) -> None:
        """Take in an event other than values."""
        match event:
            case LoopStarted():
                self._has_loop = True
                self._loop_ended = False
            case LoopEnded():
                self._loop_ended = True
            case CheckpointStarted() | CheckpointSaved():
                self.saved_steps.add(event.step)
            case CheckpointDeleted():
                self.saved_steps.discard(event.step)
            case CheckpointRestored():
                self._closed_steps = {*self.saved_steps, self.latest_step}
            case RunResumed(step=int(step)):
                if self._has_loop:
                    self._loop_ended = True
                self._steps_done = None if self.latest_step is None else min(step, self.latest_step)
            case _:
                pass

    def admit(self, event: MetricsLogged) -> int | None:
        """The step at which the values of `event` count, or None if they do not."""
        if self._loop_ended:
            return None
        step = event.loop_step
        if step is None:
            step = event.step
            if step in self._closed_steps or (self._steps_done is not None and step <= self._steps_done):
                return None
        self.latest_step = step
        return step
