"""`min_steps` and `check_every`, which any stopper takes."""

import time
from abc import abstractmethod
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

from ...common.errors import InvalidValueError
from ...common.settings.checks import Cadence, Count, as_list, checked
from ...listeners.view import MetricView
from ...trackers.values import to_step
from ..base import Stop, Stopper, Until, all_idle_until, call, highest_priority_stop, listeners_of
from ..schedules import TimeCheckpointSchedule

Clock = Callable[[], float]


class GatedStopper(Stopper):
    """A stopper that says stop only from step `min_steps` on, and with `check_every` only at some steps.

    Those are the first that is asked about in each multiple of that many steps, or after each such duration.
    """

    def __init__(self, min_steps: int, check_every: int | float | None, clock: Clock = time.monotonic) -> None:
        self.min_steps = min_steps
        self.check_every = check_every
        self._latest_asked: int | None = None
        self._extra_checks: set[int] = set()
        self.check_by(clock)

    def check_by(self, clock: Clock) -> None:
        """Internal. From now on, measure a `check_every` that is a duration with this clock."""
        every = self.check_every
        self._clock = clock
        # Only its method is kept, or the schedule would be taken for a member of this stopper.
        self._by_time = TimeCheckpointSchedule(every, clock=clock).__call__ if isinstance(every, float) else None

    @abstractmethod
    def verdict(self, step: int) -> Stop | None:
        """The answer without `min_steps` and `check_every`. It is called at every step, so that warnings come early."""

    def __call__(self, step: int | None = None) -> Stop | None:
        if type(step) is not int:
            step = self._latest_step() if step is None else to_step(step)
        stop = self.verdict(step)
        is_checked = self.check_every is None or self._is_checked(step)
        if self._latest_asked is None or step > self._latest_asked:
            self._latest_asked = step
        return stop if is_checked and step >= self.min_steps else None

    def forget_from(self, step: int) -> None:
        self._latest_asked = None
        self._extra_checks = {extra for extra in self._extra_checks if extra < step}
        self.check_by(self._clock)

    def due_steps(self, last: int) -> Collection[int] | None:
        return range(0, last + 1, self.check_every) if type(self.check_every) is int else None

    def _gate_idle_until(self, step: int) -> Until:
        """The `idle_until` of a stopper whose verdict changes only with a value, or with those of its members."""
        every = self.check_every
        if isinstance(every, float):
            return Until(step + 1)
        of_members = all_idle_until(getattr(self, self.members_setting) if self.members_setting else (), step)
        limits = (self.min_steps, self._ungated_limit() or 0, step - step % every + every if every else 0)
        return Until(min([of_members.step, *(limit for limit in limits if limit > step)]), of_members.time)

    def step_limit(self) -> int | None:
        limit = self._ungated_limit()
        if limit is None or isinstance(self.check_every, float):
            return None
        every = self.check_every or 1
        return -(-max(limit, self.min_steps) // every) * every  # The first check from there on.

    def _ungated_limit(self) -> int | None:
        """The step from which :meth:`verdict` says stop, whatever is logged."""
        return None

    @cached_property
    def _views(self) -> list[MetricView]:
        return [listener.view for listener in listeners_of([self])]

    def _latest_step(self) -> int:
        heard: list[int] = []
        for view in self._views:
            view.expect_metric(None)  # Only the view knows how far the log is without its metric.
            if last := view.last:
                heard.append(last.step)
        if not self._views and self._latest_asked is None and self._needs_step():
            raise InvalidValueError(
                f"this {type(self).__name__} cannot know the step; pass it, as in should_stop(step)"
            )
        return max(heard, default=self._latest_asked or 0)

    def _needs_step(self) -> bool:
        """Whether it would never stop, or too late, if it stayed at step 0."""
        members = (member for member in call(Stopper.members, self) if isinstance(member, GatedStopper))
        return self.min_steps > 0 or type(self.check_every) is int or any(member._needs_step() for member in members)

    def _is_checked(self, step: int) -> bool:
        before = self._latest_asked
        if self._by_time is not None:
            # The first question is a check, so that a run that has stopped trains no further when it is requeued.
            is_extra = before is None
            is_regular = self._by_time(step)
        else:
            every = int(self.check_every or 1)
            # A loop that asks about 1, 11, 21 never meets a multiple of 10.
            is_regular = step % every == 0
            is_extra = not is_regular and before is not None and step // every > before // every
        if is_extra:
            self._extra_checks.add(step)
        return is_regular or step in self._extra_checks


class Gated(GatedStopper):
    """Puts one stopper, or any of several, behind `min_steps` and `check_every`.

    A config builds this for a stopper that does not take them itself.
    """

    members_setting = "of"

    @checked
    def __init__(self, of: Any, *, min_steps: Count = 0, check_every: Cadence | None = None) -> None:
        super().__init__(min_steps, check_every)
        self.of: list[Stopper] = as_list(of)

    def idle_until(self, step: int) -> Until:
        return self._gate_idle_until(step)

    def verdict(self, step: int) -> Stop | None:
        # Each is asked, so that one which reads a clock gives the same answers wherever it stands in the list.
        return highest_priority_stop([member(step) for member in self.of])

    def _ungated_limit(self) -> int | None:
        limits = [call(Stopper.step_limit, member) for member in self.of]
        return min((limit for limit in limits if limit is not None), default=None)
