"""When to save a checkpoint."""

import math
import time
from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ..common.durations import format_duration, to_seconds
from ..common.errors import located
from ..common.settings.checks import Duration, PositiveCount, Steps, as_list, checked
from ..common.settings.resolver import Resolver
from ..listeners.adapter import ResultListenerAdapter
from .base import CheckpointSchedule, Metric, TrackerOrLogger, Until, alternatives_of, make_members


class EveryCheckpointSchedule(CheckpointSchedule):
    """Saves at each multiple of `frequency`."""

    @checked
    def __init__(self, frequency: PositiveCount = 10) -> None:
        self.frequency = frequency

    def __call__(self, step: int) -> bool:
        return step % self.frequency == 0

    def due_steps(self, last: int) -> Collection[int] | None:
        return range(0, last + 1, self.frequency)

    def idle_until(self, step: int) -> Until:
        return Until(step - step % self.frequency + self.frequency)


class ExplicitCheckpointSchedule(CheckpointSchedule):
    """Saves at the given `steps`."""

    @checked
    def __init__(self, steps: Steps) -> None:
        self.steps = frozenset(as_list(steps))
        self._in_order = sorted(self.steps)

    def __call__(self, step: int) -> bool:
        return step in self.steps

    def due_steps(self, last: int) -> Collection[int] | None:
        return self.steps

    def idle_until(self, step: int) -> Until:
        later = bisect_right(self._in_order, step)
        return Until(min(self._in_order[later : later + 1], default=math.inf))


class BestCheckpointSchedule(CheckpointSchedule):
    """Saves at a step whose value is among the `top` best so far. A tie goes to the earlier step; NaN never counts."""

    takes_top_from_keepers = True

    @checked
    def __init__(
        self,
        result_tracker: TrackerOrLogger,
        metric_selection: Metric,
        top: PositiveCount = 1,
        *,
        mode: str | None = None,
    ) -> None:
        self.top = top
        self.listener = ResultListenerAdapter(result_tracker, metric_selection, mode=mode)
        self._leaders = self.listener.view.leaders(top)

    def __call__(self, step: int | None = None) -> bool:
        """Whether to save `step`. Without it, the answer is for the latest value, so ask right after logging that."""
        step = self.listener.view.expect_value(step)
        return step in [point.step for point in self._leaders()]

    def idle_until(self, step: int) -> Until:
        return Until()

    def in_words(self) -> str | None:
        rank = "the best" if self.top == 1 else f"among the best {self.top}"
        return f"each step whose {self.listener.selection.key} is {rank} so far"


class TimeCheckpointSchedule(CheckpointSchedule):
    """Saves at the first step after each `interval`, counted from its creation and then from its last yes.

    The clock is read once per step, so a step's answer stands.
    """

    @checked
    def __init__(self, interval: Duration, *, clock: Callable[[], float] = time.monotonic) -> None:
        self.interval = to_seconds(interval)
        self._clock = clock
        self._counting_since = clock()
        self._latest_step: int | None = None
        self._due_steps: set[int] = set()

    def __call__(self, step: int) -> bool:
        if self._latest_step is None or step > self._latest_step:
            self._latest_step = step
            now = self._clock()
            if now - self._counting_since >= self.interval:
                self._counting_since = now
                self._due_steps.add(step)
        return step in self._due_steps

    def forget_from(self, step: int) -> None:
        self._latest_step = None
        self._due_steps = {due for due in self._due_steps if due < step}

    def due_steps(self, last: int) -> Collection[int] | None:
        return ()  # Its save can wait for the next step at which it is asked.

    def idle_until(self, step: int) -> Until:
        return Until(time=self._counting_since + self.interval)

    def in_words(self) -> str | None:
        return f"every {format_duration(self.interval)}"

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self._clock() - self._counting_since}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._counting_since = self._clock() - state["seconds"]


class UnionCheckpointSchedule(CheckpointSchedule):
    """Saves when any of `bases` says so: schedules, or names and classes with their settings in `bases_kwargs`."""

    members_setting = "bases"

    def __init__(self, bases: Any, bases_kwargs: Any = None) -> None:
        with located("bases"):
            self.bases = make_members(schedule_resolver, bases, bases_kwargs)

    def __call__(self, step: int) -> bool:
        # Each is asked, so that one which reads a clock gives the same answers wherever it stands in the list.
        answers = [base(step) for base in self.bases]
        return any(answers)

    def alternatives(self) -> list[Any]:
        return alternatives_of(self.bases)


schedule_resolver: Resolver[CheckpointSchedule] = Resolver(
    "schedule",
    CheckpointSchedule,
    {
        "best": BestCheckpointSchedule,
        "every": EveryCheckpointSchedule,
        "explicit": ExplicitCheckpointSchedule,
        "time": TimeCheckpointSchedule,
        "union": UnionCheckpointSchedule,
    },
)
"""The schedules by config name. `register(cls)` adds one, as does an entry point in ``resultbus.schedules``."""
