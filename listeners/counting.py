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
    RunRewound,
    SteppedBack,
    ValuesRecounted,
)


class CountingRule:
    """Tells the values of training from those of a final evaluation, by the events around them.

    After the loop has ended, no value counts. A script logs its baseline again in each job, so after a resume none
    counts until the loop goes on. In a loop of the user's own, a value that goes back replaces nothing: it counts only
    as the first score of a checkpoint. That loop sets right with `ValuesRecounted` what this rule cannot know.

    A log may announce no loop at all. There a final evaluation follows a restore, so from then on a value does not
    count at a step that has a checkpoint, or at the step of the last value. And after a resume, none counts at a step
    that is done and was evaluated. A score that comes late still does.
    """

    EVENT_TYPES = (
        LoopStarted,
        LoopEnded,
        CheckpointStarted,
        CheckpointSaved,
        CheckpointDeleted,
        CheckpointRestored,
        RunResumed,
        RunRewound,
        SteppedBack,
    )
    """What :meth:`note` needs to hear."""

    def __init__(self) -> None:
        self._has_loop = self._has_own_loop = self._loop_ended = False
        self.latest_step: int | None = None
        """The step of the last value that counted."""
        self._saved_steps: set[int] = set()
        self._unscored_steps: set[int] = set()
        self._closed_steps: set[int | None] = set()
        self._steps_done: int | None = None

    def note(self, event: Event) -> None:
        """Take in an event other than values."""
        match event:
            case LoopStarted():
                self._has_loop = True
                self._has_own_loop = event.is_own
                self._loop_ended = False
                if event.is_own:
                    self._closed_steps = set()
                    self._steps_done = None
            case SteppedBack():
                self._go_back_before(event.step)
            case LoopEnded() | RunRewound():
                self._loop_ended = True
            case CheckpointStarted() | CheckpointSaved():
                if event.step not in self._saved_steps and event.step != self.latest_step:
                    self._unscored_steps.add(event.step)
                self._saved_steps.add(event.step)
            case CheckpointDeleted():
                self._saved_steps.discard(event.step)
                self._unscored_steps.discard(event.step)
            case CheckpointRestored():
                self._closed_steps = {*self._saved_steps, self.latest_step}
            case RunResumed(step=step):
                if self._has_loop:
                    self._loop_ended = True
                if step is not None:
                    self._steps_done = None if self.latest_step is None else min(step, self.latest_step)
            case _:
                pass

    def recount(self, event: ValuesRecounted, key: str) -> None:
        """Take in an event that has values of `key`, the one whose values this rule is given."""
        self._go_back_before(event.first_step)
        if event.values[key]:
            self.latest_step = event.step

    def admit(self, event: MetricsLogged) -> int | None:
        """The step at which the values of `event` count, or None if they do not."""
        if self._loop_ended:
            return None
        step = event.loop_step
        if step is None:
            step = event.step
            if step in self._closed_steps or (self._steps_done is not None and step <= self._steps_done):
                return None
            if step in self._unscored_steps:
                self._unscored_steps.remove(step)
            elif self._has_own_loop and self.latest_step is not None and step < self.latest_step:
                return None
        self.latest_step = step
        return step

    def _go_back_before(self, step: int) -> None:
        if self.latest_step is not None:
            self.latest_step = min(self.latest_step, step - 1)
