"""Measuring a job's time by stage, and stopping when it is up."""

import time
from collections.abc import Callable, Generator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Annotated, Any, Literal

from ...common.durations import format_duration, to_seconds
from ...common.errors import ConfigError, located, unknown
from ...common.process import slurm_seconds_left
from ...common.settings.checks import Cadence, Count, DurationOrZero, WrittenDuration, checked, read_by
from ..base import Stop
from .gate import Clock, GatedStopper

STAGES = ("train", "validate", "test")
TOTAL = "total"


def checked_stage(name: str) -> str:
    """`name`, if it is a stage."""
    if name not in STAGES:
        raise ConfigError(unknown("stage", name, STAGES))
    return name


class Stopwatch:
    """Seconds per stage, and in `total`, since it was made. One stage runs at a time, so an inner one pauses the outer.

    Outside the others the stage is ``train``, unless :meth:`set_training` says that no loop is running.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.began: dict[str, float] = {}
        """The clock's reading when each stage first began."""
        self.ended: dict[str, float] = {}
        """And when it last ended, unless it is under way again."""
        self._clock = clock
        self._created = self._switched = clock()
        self._seconds: dict[str, float] = dict.fromkeys(STAGES, 0.0)
        self._inner: list[str] = []
        self._is_training = True
        self._has_had_loop = False
        self._switch()

    def seconds(self) -> Mapping[str, float]:
        """What has passed in each stage, and in all."""
        now, seconds = self._clock(), dict(self._seconds)
        if stage := self._current():
            seconds[stage] += now - self._switched
        return seconds | {TOTAL: now - self._created}

    def total(self) -> float:
        return self._clock() - self._created

    @contextmanager
    def stage(self, name: str) -> Generator[None]:
        name = checked_stage(name)
        self._settle()
        self._inner.append(name)
        self._switch()
        try:
            yield
        finally:
            self._settle()
            self._inner.remove(name)
            self._switch()

    def set_training(self, is_training: bool) -> None:
        """A loop begins or ends. What came before the first loop was setting up, and no training."""
        self._settle()
        if is_training and not self._has_had_loop:
            self._seconds["train"] = 0.0
            self.began.pop("train", None)
            self._has_had_loop = True
        self._is_training = is_training
        self._switch()

    def _current(self) -> str | None:
        return self._inner[-1] if self._inner else "train" if self._is_training else None

    def _settle(self) -> None:
        now = self._clock()
        if stage := self._current():
            self._seconds[stage] += now - self._switched
        self._switched = now

    def _switch(self) -> None:
        under_way = {*self._inner, *["train"] * self._is_training}
        for stage in under_way:
            self.began.setdefault(stage, self._switched)
            self.ended.pop(stage, None)
        for stage in self.began.keys() - under_way:
            self.ended.setdefault(stage, self._switched)


_SLURM = "slurm"


def _read_duration(value: object) -> float | str:
    return _SLURM if isinstance(value, str) and value.strip().lower() == _SLURM else to_seconds(value)


class Timer(GatedStopper):
    """Stops when `duration` has passed since it was made. With no duration it only measures.

    With the `scope` ``run``, the default, time adds up over the jobs of a run. With ``job`` it starts anew with each,
    and the stop is resumable. The duration ``slurm`` is what is left of the SLURM job, and no limit outside of one.
    With the `interval` ``epoch`` it never stops inside a framework's epoch. With `reserve` it looks ahead, and stops
    when one more step (or epoch) would leave less than `reserve`, or less than a save has taken.
    """

    _is_inside_epoch = False

    @checked
    def __init__(
        self,
        duration: Annotated[Any, read_by(_read_duration, WrittenDuration)] | None = None,
        *,
        interval: Literal["step", "epoch"] = "step",
        scope: Literal["run", "job"] | None = None,
        reserve: DurationOrZero | None = None,
        min_steps: Count = 0,
        check_every: Cadence | None = None,
        clock: Clock = time.monotonic,
    ) -> None:
        super().__init__(min_steps, check_every, clock)
        reserve = None if reserve is None else to_seconds(reserve, may_be_zero=True)
        self.scope: str = scope or ("job" if duration == _SLURM else "run")
        if duration == _SLURM:
            if self.scope == "run":
                raise ConfigError("SLURM's limit is that of one job, so the scope must be 'job'", "scope")
            with located("duration"):
                duration = slurm_seconds_left()
        elif reserve is not None and (duration is None or reserve >= duration):
            raise ConfigError("needs a `duration` that is longer than it", "reserve")
        self.duration: float | None = duration
        self.interval = interval
        self.reserve: float | None = reserve
        self._stopwatch = Stopwatch(clock)
        self._earlier: Mapping[str, float] = {}
        self._pace = _Pace()

    def time_elapsed(self, stage: str | None = None) -> float:
        """The seconds spent in ``train``, ``validate`` or ``test`` within the scope; without `stage`, all of them."""
        name = TOTAL if stage is None else checked_stage(stage)
        seconds = self._stopwatch.total() if stage is None else self._stopwatch.seconds()[name]
        return seconds + (self._earlier.get(name, 0.0) if self.scope == "run" else 0.0)

    def time_remaining(self) -> float | None:
        """The seconds that are left, or None without a duration."""
        return None if self.duration is None else max(0.0, self.duration - self.time_elapsed())

    def start_time(self, stage: str = "train") -> float | None:
        """The clock's reading when `stage` first began in this job, or None."""
        return self._stopwatch.began.get(checked_stage(stage))

    def end_time(self, stage: str = "train") -> float | None:
        """The clock's reading when `stage` last ended, or None while it is under way or has not begun."""
        return self._stopwatch.ended.get(checked_stage(stage))

    def stage(self, name: str) -> AbstractContextManager[None]:
        """Count the time inside for the stage `name`."""
        return self._stopwatch.stage(name)

    @contextmanager
    def saving(self) -> Generator[None]:
        """Tell the look-ahead that the time inside goes to a save."""
        began = self._stopwatch.total()
        yield
        self._pace.note_save(self._stopwatch.total() - began)

    def expect_save(self, seconds: float) -> None:
        """Tell the look-ahead that saving may take this long, though the loop has not had to wait for it."""
        self._pace.save = max(self._pace.save, seconds)

    def restart_step(self, steps_done: int) -> None:
        """Tell the look-ahead that the next step begins now, and what came before was setting up."""
        self._pace.restart(steps_done, self._stopwatch.total())

    def set_training(self, is_training: bool) -> None:
        """Say that a loop has begun or ended. Between loops, time counts for no stage."""
        self._stopwatch.set_training(is_training)

    def set_inside_epoch(self, is_inside: bool) -> None:
        """Say whether the next question comes in the middle of an epoch."""
        self._is_inside_epoch = is_inside

    def verdict(self, step: int) -> Stop | None:
        if self.duration is None or (self._is_inside_epoch and self.interval == "epoch"):
            return None
        self._pace.note_question(step, self._stopwatch.total())
        elapsed = self.time_elapsed()
        ahead = self._time_to_stop_later()
        if elapsed < self.duration and elapsed + ahead <= self.duration:
            return None
        message = f"The {self.scope} has used {format_duration(elapsed)} of its {format_duration(self.duration)}."
        if elapsed < self.duration:
            more = "Going on to the next check" if self.check_every else f"One more {self.interval}"
            message += f" {more} and a save would take {format_duration(ahead)}."
        return Stop(step, "timer", message, resumable=self.scope == "job")

    def state_dict(self) -> dict[str, Any]:
        """The run's `seconds` by stage, whatever the scope, and what a step and a save take."""
        seconds = {name: now + self._earlier.get(name, 0.0) for name, now in self._stopwatch.seconds().items()}
        return {"seconds": seconds, "step_seconds": self._pace.step, "save_seconds": self._pace.save}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Count on from the state's seconds. Time is never given back, so an older state of its own changes nothing."""
        self._earlier = {
            name: max(self._earlier.get(name, 0.0), state["seconds"][name] - own)
            for name, own in self._stopwatch.seconds().items()
        }
        if self.scope == "run":
            self._pace.step = max(self._pace.step, state["step_seconds"])
            self._pace.save = max(self._pace.save, state["save_seconds"])

    def _time_to_stop_later(self) -> float:
        """What it would take to train until the next chance to stop, and to save then."""
        # A job has to try at least one step, or a run could be requeued for ever.
        if self.reserve is None or (self.scope == "job" and not self._pace.steps_timed):
            return 0.0
        every = self.check_every or 1
        further_steps = every if isinstance(every, float) else (every - 1) * self._pace.mean_step
        return self._pace.step + further_steps + max(self.reserve, self._pace.save)

    def _needs_step(self) -> bool:
        return self.reserve is not None or super()._needs_step()

    def _is_checked(self, step: int) -> bool:
        if self._latest_asked is None:  # A budget that is already spent stops before the first step.
            self._extra_checks.add(step)
        return super()._is_checked(step)


class _Pace:
    """The longest step and the longest save so far. The first step stands only until there is another: it warms up."""

    def __init__(self) -> None:
        self.step = self.save = self.mean_step = 0.0
        self.steps_timed = 0
        self._latest_step: int | None = None
        self._since = 0.0

    def restart(self, step: int, now: float) -> None:
        self._latest_step, self._since = step, now

    def note_save(self, seconds: float) -> None:
        self.save = max(self.save, seconds)
        self._since += seconds

    def note_question(self, step: int, now: float) -> None:
        if step != self._latest_step:
            self.steps_timed += 1
            self.step = max(now - self._since, self.step if self.steps_timed > 2 else 0.0)
            per_step = (now - self._since) / max(1, step - (self._latest_step or 0))
            self.mean_step += (per_step - self.mean_step) / max(1, self.steps_timed - 1)
            self.restart(step, now)
