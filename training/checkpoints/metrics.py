"""What had been logged when a checkpoint was saved."""

from collections.abc import Callable, Mapping

from ...listeners.counting import CountingRule
from ...policies.decide import are_sound
from ...trackers.base import ResultTracker
from ...trackers.events import (
    CheckpointDeleted,
    CheckpointSaved,
    CheckpointStarted,
    Event,
    FrozenDict,
    MetricsLogged,
    RolledBack,
    ValuesRecounted,
)


class StepMetrics:
    """Remembers the latest value of each key, so that a checkpoint can carry those of its step.

    Values that come for a step which has been saved, and that count, go to `on_late_values`.
    """

    def __init__(
        self,
        tracker: ResultTracker,
        on_late_values: Callable[[int, Mapping[str, float]], object],
        alert_keys: frozenset[str],
    ) -> None:
        self.latest_log: MetricsLogged | None = None
        self.unsound_steps: set[int] = set()
        """Those that were saved while a loss or a monitored metric was not finite."""
        self._tracker = tracker
        self._on_late_values = on_late_values
        self._alert_keys = alert_keys
        self._counting = CountingRule()
        self._saved_steps: set[int] = set()
        self._latest_logs: dict[str, MetricsLogged] = {}
        tracker.bus.subscribe(self._hear_values, MetricsLogged)
        for kind in (ValuesRecounted, RolledBack, *CountingRule.EVENT_TYPES):
            tracker.bus.subscribe(self._hear, kind)

    def at(self, step: int) -> Mapping[str, float]:
        """The latest value of each key, where that was logged for `step`."""
        with self._tracker.bus.lock:
            logs = self._latest_logs.items()
            return FrozenDict({key: log.metrics[key] for key, log in logs if log.counted_step == step})

    def are_sound(self) -> bool:
        """Whether the latest value of each loss and each monitored metric is finite."""
        with self._tracker.bus.lock:
            return are_sound(self._latest_values(), self._tracker.thinning.monitored - self._alert_keys)

    def note_saved(self, step: int, latest: Mapping[str, float]) -> None:
        """Take in that `step` is saved as it was when these were the `latest` values."""
        self._saved_steps.add(step)
        self._note_soundness(step, latest)

    def _hear_values(self, event: MetricsLogged) -> None:
        self.latest_log = event
        for key in event.metrics:
            self._latest_logs[key] = event
        step = event.step if event.loop_step is None else event.loop_step
        if step in self._saved_steps and self._counting.admit(event) is not None:
            self._note_soundness(step, event.metrics)
            self._on_late_values(step, event.metrics)

    def _hear(self, event: Event) -> None:
        self._counting.note(event)
        match event:
            case CheckpointStarted() | CheckpointSaved() if event.step not in self._saved_steps:
                self.note_saved(event.step, self._latest_values())
            case CheckpointDeleted():
                self._saved_steps.discard(event.step)
                self.unsound_steps.discard(event.step)
            case RolledBack() if event.target < event.step:
                self._latest_logs = {}
                self._saved_steps = {step for step in self._saved_steps if step < event.void_from}
                self.unsound_steps &= self._saved_steps
            case ValuesRecounted():
                for key, values in event.values.items():
                    self._latest_logs.pop(key, None)
                    if values:
                        self._latest_logs[key] = MetricsLogged({key: values[-1]}, event.step)
            case _:
                pass

    def _latest_values(self) -> dict[str, float]:
        return {key: log.metrics[key] for key, log in self._latest_logs.items()}

    def _note_soundness(self, step: int, latest: Mapping[str, float]) -> None:
        if not are_sound(latest, self._tracker.thinning.monitored - self._alert_keys):
            self.unsound_steps.add(step)
