"""Measuring a job's time by stage, and stopping when it is up."""

import time
from collections.abc import Generator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from ...common.durations import format_duration, to_seconds
from ...common.errors import ConfigError, located, unknown
from ...common.process import slurm_seconds_left
from ...common.settings.checks import Cadence, Count, DurationOrZero, WrittenDuration, checked, read_by
from ..base import Stop
from .gate import Clock, GatedStopper

_STAGES = ("train", "validate", "test")
_TOTAL = "total"
_SLURM = "slurm"


def checked_stage(name: str) -> str:
    """`name`, if it is a stage."""
    if name not in _STAGES:
        raise ConfigError(unknown("stage", name, _STAGES))
    return name


def _read_duration(value: object) -> float | str:
    return _SLURM if isinstance(value, str) and value.strip().lower() == _SLURM else to_seconds(value)


class _Stopwatch:
    """The half of a `Timer` that measures: the seconds in each stage, and how long a step and a save take.

    One stage runs at a time, so an inner one pauses the outer. Outside the others the stage is ``train``, unless
    :meth:`set_training` says that no loop is running.
    """

    def __init__(self, clock: Clock, scope: str) -> None:
        self.scope = scope
        self._clock = clock
        self._created = self._counted_until = clock()
        self._seconds: dict[str, float] = dict.fromkeys(_STAGES, 0.0)
        self._seconds_of_earlier_jobs: Mapping[str, float] = {}
        self._began = {"train": self._created}
        self._ended: dict[str, float] = {}
        self._inner_stages: list[str] = []
        self._is_training = True
        self._has_had_loop = False

        self._last_timed_step: int | None = None
        self._step_began = 0.0
        self._steps_timed = 0
        self._longest_step = self._mean_step = 0.0
        self._longest_save = 0.0

    def time_elapsed(self, stage: str | None = None) -> float:
        """The seconds spent in ``train``, ``validate`` or ``test`` within the scope; without `stage`, all of them."""
        seconds = self._now() if stage is None else self._seconds_of_this_job()[checked_stage(stage)]
        if self.scope == "run":
            seconds += self._seconds_of_earlier_jobs.get(stage or _TOTAL, 0.0)
        return seconds

    def start_time(self, stage: str = "train") -> float | None:
        """The clock's reading when `stage` first began in this job, or None."""
        return self._began.get(checked_stage(stage))

    def end_time(self, stage: str = "train") -> float | None:
        """The clock's reading when `stage` last ended, or None while it is under way or has not begun."""
        return self._ended.get(checked_stage(stage))

    @contextmanager
    def stage(self, name: str) -> Generator[None]:
        """Count the time inside for the stage `name`."""
        checked_stage(name)
        self._count_time()
        self._inner_stages.append(name)
        self._note_stages_under_way()
        try:
            yield
        finally:
            self._count_time()
            self._inner_stages.remove(name)
            self._note_stages_under_way()

    def set_training(self, is_training: bool) -> None:
        """Say that a loop has begun or ended. Between loops, time counts for no stage."""
        self._count_time()
        if is_training and not self._has_had_loop:  # What came before was setting up.
            self._seconds["train"] = 0.0
            self._began.pop("train", None)
            self._has_had_loop = True
        self._is_training = is_training
        self._note_stages_under_way()

    @contextmanager
    def saving(self) -> Generator[None]:
        """Tell the look-ahead that the time inside goes to a save."""
        began = self._now()
        yield
        seconds = self._now() - began
        self._longest_save = max(self._longest_save, seconds)
        self._step_began += seconds

    def expect_save(self, seconds: float) -> None:
        """Tell the look-ahead that saving may take this long, though the loop has not had to wait for it."""
        self._longest_save = max(self._longest_save, seconds)

    def restart_step(self, steps_done: int) -> None:
        """Tell the look-ahead that the next step begins now, and what came before was setting up."""
        self._last_timed_step = steps_done
        self._step_began = self._now()

    def state_dict(self) -> dict[str, Any]:
        """The run's `seconds` by stage, whatever the scope, and what a step and a save take."""
        earlier = self._seconds_of_earlier_jobs
        seconds = {name: own + earlier.get(name, 0.0) for name, own in self._seconds_of_this_job().items()}
        return {"seconds": seconds, "step_seconds": self._longest_step, "save_seconds": self._longest_save}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Count on from the state's seconds. Time is never given back, so an older state of its own changes nothing."""
        self._seconds_of_earlier_jobs = {
            name: max(self._seconds_of_earlier_jobs.get(name, 0.0), state["seconds"][name] - own)
            for name, own in self._seconds_of_this_job().items()
        }
        if self.scope == "run":
            self._longest_step = max(self._longest_step, state["step_seconds"])
            self._longest_save = max(self._longest_save, state["save_seconds"])

    def _now(self) -> float:
        return self._clock() - self._created

    def _time_step(self, step: int) -> None:
        """`step` has ended. The first step stands only until there is another, since it warms up."""
        if step == self._last_timed_step:
            return
        now = self._now()
        seconds = now - self._step_began
        self._steps_timed += 1
        self._longest_step = max(seconds, self._longest_step if self._steps_timed > 2 else 0.0)
        per_step = seconds / max(1, step - (self._last_timed_step or 0))
        self._mean_step += (per_step - self._mean_step) / max(1, self._steps_timed - 1)
        self._last_timed_step = step
        self._step_began = now

    def _seconds_of_this_job(self) -> dict[str, float]:
        now = self._clock()
        seconds = self._seconds | {_TOTAL: now - self._created}
        if stage := self._current_stage():
            seconds[stage] += now - self._counted_until
        return seconds

    def _current_stage(self) -> str | None:
        if self._inner_stages:
            return self._inner_stages[-1]
        return "train" if self._is_training else None

    def _count_time(self) -> None:
        now = self._clock()
        if stage := self._current_stage():
            self._seconds[stage] += now - self._counted_until
        self._counted_until = now

    def _note_stages_under_way(self) -> None:
        for stage in _STAGES:
            if stage in self._inner_stages or (stage == "train" and self._is_training):
                self._began.setdefault(stage, self._counted_until)
                self._ended.pop(stage, None)
            elif stage in self._began:
                self._ended.setdefault(stage, self._counted_until)


class Timer(_Stopwatch, GatedStopper):
    """Stops when `duration` has passed since it was made. With no duration it only measures.

    With the `scope` ``run``, the default, time adds up over the jobs of a run. With ``job`` it starts anew with each,
    and the stop is resumable. The duration ``slurm`` is what is left of the SLURM job, and no limit outside of one.
    With the `interval` ``epoch`` it never stops inside a framework's epoch. With `reserve` it looks ahead, and stops
    when one more step (or epoch) would leave less than `reserve`, or less than a save has taken.

    The time in the queue does not count, but that of steps which were lost to a kill does.
    """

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
        GatedStopper.__init__(self, min_steps, check_every, clock)
        reserve = None if reserve is None else to_seconds(reserve, may_be_zero=True)
        _Stopwatch.__init__(self, clock, scope or ("job" if duration == _SLURM else "run"))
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
        self._is_inside_epoch = False

    def time_remaining(self) -> float | None:
        """The seconds that are left, or None without a duration."""
        return None if self.duration is None else max(0.0, self.duration - self.time_elapsed())

    def set_inside_epoch(self, is_inside: bool) -> None:
        """Say whether the next question comes in the middle of an epoch."""
        self._is_inside_epoch = is_inside

    def verdict(self, step: int) -> Stop | None:
        if self.duration is None or (self._is_inside_epoch and self.interval == "epoch"):
            return None
        self._time_step(step)
        elapsed = self.time_elapsed()
        ahead = self._time_to_stop_later()
        if elapsed < self.duration and elapsed + ahead <= self.duration:
            return None
        message = f"The {self.scope} has used {format_duration(elapsed)} of its {format_duration(self.duration)}."
        if elapsed < self.duration:
            more = "Going on to the next check" if self.check_every else f"One more {self.interval}"
            message += f" {more} and a save would take {format_duration(ahead)}."
        return Stop(step, "timer", message, resumable=self.scope == "job")

    def _time_to_stop_later(self) -> float:
        """What it would take to train until the next chance to stop, and to save then."""
        # A job has to try at least one step, or a run could be requeued for ever.
        if self.reserve is None or (self.scope == "job" and not self._steps_timed):
            return 0.0
        every = self.check_every or 1
        further_steps = every if isinstance(every, float) else (every - 1) * self._mean_step
        return self._longest_step + further_steps + max(self.reserve, self._longest_save)

    def _needs_step(self) -> bool:
        return self.reserve is not None or super()._needs_step()

    def _is_checked(self, step: int) -> bool:
        if self._latest_asked is None:  # A budget that is already spent stops before the first step.
            self._extra_checks.add(step)
        return super()._is_checked(step)
