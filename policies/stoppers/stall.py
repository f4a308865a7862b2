"""Noticing that nothing has been logged for far longer than usual."""

import math
from typing import Protocol, runtime_checkable

from ...common.durations import to_seconds
from ...common.errors import ConfigError
from ...common.settings.checks import Duration, checked
from ...trackers.events import Event, LoopEnded, LoopStarted, MetricsLogged, RunEnded, RunStarted, RunStopped, StepEnded
from ...trackers.journal.stalls import is_progress
from ..base import Stop, Stopper

_LEAST_SECONDS = 15 * 60.0
_TIMES_THE_LONGEST_PAUSE = 5


class Pace:
    """Works out from a job's events how long it may now be silent: `limit` seconds, or for None as long as it likes.

    That is `fixed`, or else five times the longest pause so far, and no less than `least`. There is no limit before a
    loop's first value or after its last step.
    """

    def __init__(self, fixed: float | None, least: float) -> None:
        self.fixed = fixed
        self.limit: float | None = None
        self.longest_pause = 0.0
        self.step = 0
        self.progress_time: float | None = None
        """That of the latest progress, or else when the job's set-up began."""
        self.awaited_key: str | None = None
        """A key that comes with the first evaluation, which may take as long as all training before it."""
        self._least = least
        self._began = self._first_pause = 0.0
        self._last_step: int | None = None
        self._step_outside_a_loop: float = math.inf
        self._is_over = False

    def note(self, event: Event, now: float, *, has_slept: bool = False) -> None:
        """Take in an event that comes at the time `now`. If the machine `has_slept` before it, that was no pause."""
        since = now if self.progress_time is None else self.progress_time
        if is_progress(event):
            if not self._is_over and self._is_of_training(event):
                self._note_progress(event, now, 0.0 if has_slept else now - since)
        elif type(event) is RunStopped:
            self._last_step = event.step
        elif type(event) is LoopStarted:
            self._is_over, self._last_step = False, event.last_step
            if not event.is_own:  # Such a loop is announced only as its first step ends.
                self.limit = None
        elif isinstance(event, LoopEnded | RunEnded | RunStarted):
            self._is_over, self._step_outside_a_loop = type(event) is not RunStarted, math.inf
            self.limit, self.progress_time = None, now

    def _is_of_training(self, event: Event) -> bool:
        """A baseline or a model's size may come in the middle of the set-up. Without a loop, steps have to rise."""
        if self.limit is not None or type(event) is StepEnded:
            return True
        if type(event) is not MetricsLogged:
            return False
        before, self._step_outside_a_loop = self._step_outside_a_loop, event.step
        return event.loop_step is not None or event.step > before

    def _note_progress(self, event: Event, now: float, pause: float) -> None:
        if self.limit is None:
            self._began, self._first_pause = now, pause
        else:  # One that was over the limit may have been a hang, and must not make the next one pass for usual.
            self.longest_pause = max(self.longest_pause, min(pause, self.limit))
        self.progress_time = now
        if type(event) is MetricsLogged:
            self.step = event.counted_step
            if self.awaited_key in event.metrics:
                self.awaited_key = None
        elif type(event) is StepEnded:
            self.step = event.step
            self._is_over = event.step == self._last_step  # The loop may yet wait for an evaluator.
        self.limit = None if self._is_over else self.fixed or self._usual_limit(now - self._began)

    def _usual_limit(self, seconds_trained: float) -> float:
        # The first value may have taken an epoch, or else only the set-up. Later ones tell which it was.
        is_early = seconds_trained < _TIMES_THE_LONGEST_PAUSE * self._first_pause
        longest = max(self.longest_pause, self._first_pause if is_early else 0.0)
        return max(self._least, _TIMES_THE_LONGEST_PAUSE * longest, seconds_trained if self.awaited_key else 0.0)


@runtime_checkable
class NoticesSilence(Protocol):
    """A stopper that is about a job which hangs. Nobody in that job can ask it, so it is followed from outside."""

    def new_pace(self) -> Pace:
        """What says how long one job may be silent."""
        ...


class Stall(Stopper):
    """Fires when nothing has been logged for five times the run's longest pause, and for `at_least` 15 minutes.

    `after` sets a fixed time instead. It is for `alert`, and with `after` for the `stop` of `resultbus watch`.
    """

    @checked
    def __init__(self, after: Duration | None = None, *, at_least: Duration | None = None) -> None:
        if after is not None and at_least is not None:
            raise ConfigError("give either `after`, which is a fixed time, or `at_least`, and not both", "at_least")
        self.after = None if after is None else to_seconds(after)
        self.at_least = _LEAST_SECONDS if at_least is None else to_seconds(at_least)

    def new_pace(self) -> Pace:
        """Internal. What says how long one job may be silent."""
        return Pace(self.after, self.at_least)

    def __call__(self, step: int | None = None) -> Stop | None:
        """None, since a loop that asks does not hang."""
        return None
