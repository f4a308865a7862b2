"""Keeping a run's timers informed, and their totals in its log."""

import time
from collections.abc import Generator
from contextlib import ExitStack, contextmanager

from ..policies.base import KeepsTime
from ..policies.stoppers.timer import checked_stage
from ..trackers.base import ResultTracker
from ..trackers.events import TIME_PREFIX, AlertRaised, Event, LoopEnded, LoopStarted, StepEnded, TimeMeasured, frozen

# What a job that is killed between two saves can leave uncounted, besides the step that was under way.
_RECORD_SECONDS = 60.0


class Timekeeper:
    """Tells `timers` of the stages, saves and epochs of the run on `tracker`. Without timers it does nothing."""

    def __init__(self, tracker: ResultTracker, timers: list[KeepsTime], earlier: TimeMeasured | None) -> None:
        self.timers = timers
        self._tracker = tracker
        self._recorded_at = 0.0
        self._longest_save = self._longest_upload = 0.0
        if earlier is not None:
            state = {name: getattr(earlier, name) for name in ("seconds", "step_seconds", "save_seconds")}
            for timer in timers:
                timer.load_state_dict(state)

    def follow_loops(self) -> None:
        """Begin to hear the loop's events. Not earlier, since a resumed run first publishes its old ones again."""
        if self.timers:
            self._recorded_at = self.timers[0].time_elapsed()
            for kind in (LoopStarted, LoopEnded, StepEnded):
                self._tracker.bus.subscribe(self._hear, kind)
            # Or after a kill, a timer under `alert` could fall short of its duration, and tell a second time.
            self._tracker.bus.subscribe(lambda _: self._record(), AlertRaised)

    def restart_step(self, steps_done: int) -> None:
        for timer in self.timers:
            timer.restart_step(steps_done)
        self.set_inside_epoch(False)

    def set_inside_epoch(self, is_inside: bool) -> None:
        for timer in self.timers:
            timer.set_inside_epoch(is_inside)

    @contextmanager
    def stage(self, name: str) -> Generator[None]:
        checked_stage(name)
        with ExitStack() as stages:
            for timer in self.timers:
                stages.enter_context(timer.stage(name))
            yield

    @contextmanager
    def saving(self) -> Generator[None]:
        began = time.monotonic()
        with ExitStack() as saves:
            for timer in self.timers:
                saves.enter_context(timer.saving())
            yield
        self._longest_save = max(self._longest_save, time.monotonic() - began)
        self._record()

    def expect_save(self, seconds: float) -> None:
        """Tell the timers that a save may take this long, though the loop has not had to wait for it."""
        self._longest_save = max(self._longest_save, seconds)
        if self._longest_upload:
            seconds = self._longest_save + self._longest_upload
        for timer in self.timers:
            if expect_save := getattr(timer, "expect_save", None):
                expect_save(seconds)

    def expect_upload(self, seconds: float) -> None:
        """Tell the timers that after a save, the mirror may need this long."""
        if seconds > self._longest_upload:
            self._longest_upload = seconds
            self.expect_save(0.0)

    def log_totals(self, step: int) -> None:
        """Log the seconds by stage as metrics, at the end of a job."""
        if self.timers:
            self._record()
            seconds = self.timers[0].state_dict()["seconds"]
            self._tracker.log_metrics(seconds, step, prefix=TIME_PREFIX.removesuffix("/"))

    def _record(self) -> None:
        if self.timers:
            # The run's own budget is the one whose look-ahead the next job must repeat.
            timer = max(self.timers, key=lambda timer: timer.scope == "run" and timer.reserve is not None)
            self._recorded_at = self.timers[0].time_elapsed()
            self._tracker.emit(TimeMeasured(**frozen(timer.state_dict())))

    def _hear(self, event: Event) -> None:
        if type(event) is not StepEnded:
            for timer in self.timers:
                timer.set_training(type(event) is LoopStarted)
        elif self.timers[0].time_elapsed() - self._recorded_at >= _RECORD_SECONDS:
            self._record()
