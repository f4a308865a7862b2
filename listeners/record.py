"""What a tracker's bus has said about one metric."""

import copy
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from ..common.errors import ConfigError
from ..trackers.base import ResultTracker
from ..trackers.events import (
    CheckpointDeleted,
    CheckpointSaved,
    CheckpointStarted,
    Event,
    LoopStarted,
    MetricsLogged,
    RunEnded,
    RunResumed,
    RunStarted,
)
from .counting import CountingRule
from .selection import MetricSelection, MissingMetric
from .series import Series


class MetricRecord:
    """One selection's series and the scores of its checkpoints, kept up to date from the bus.

    A run has several policies that read the same metric. They share a record, so a log call pays for one.
    """

    _blank: ClassVar["weakref.WeakValueDictionary[tuple[int, MetricSelection, bool], MetricRecord]"] = (
        weakref.WeakValueDictionary()
    )
    _step_of_snapshot: int | None = None
    repeated_step: int | None = None
    """The latest step that has got more than one value."""
    _step_before_loop: int | None = None
    """A loop that begins may train this step again, and then its new value replaces the old."""

    def __init__(self, tracker: ResultTracker, selection: MetricSelection, keeps_worst: bool) -> None:
        self.series = Series(selection, keeps_worst=keeps_worst)
        self.values_heard = 0
        self._tracker = tracker
        self._selection = selection
        self._is_blank = True
        self._readers = 0
        self._begin_run()
        tracker.never_thin([selection.key])
        self._subscriptions = [
            tracker.bus.subscribe(self._hear_metrics, MetricsLogged),
            *(tracker.bus.subscribe(self._hear, kind) for kind in (RunStarted, RunEnded, *CountingRule.EVENT_TYPES)),
        ]

    @classmethod
    def join(cls, tracker: ResultTracker, selection: MetricSelection, keeps_worst: bool) -> "MetricRecord":
        """A record that begins now, or on a resumed run with that run's past. It may be shared with other readers."""
        with tracker.bus.lock:
            record = cls._blank.get(key := (id(tracker), selection, keeps_worst))
            if record is None or not record._is_blank:
                record = cls._blank[key] = cls(tracker, selection, keeps_worst)
                record._hear_past(tracker.past_events())
            record._readers += 1
            return record

    def leave(self) -> "MetricRecord":
        """Undo one :meth:`join`. Returns a record of what was heard until now, which hears no more."""
        with self._tracker.bus.lock:
            if self._readers > 1:
                self._readers -= 1
                # The tracker is not copied, and the subscriptions stay with those who still read.
                return copy.deepcopy(self, {id(self._tracker): self._tracker, id(self._subscriptions): []})._alone()
            for subscription in self._subscriptions:
                subscription.unsubscribe()
            return self._alone()

    def state(self) -> dict[str, Any]:
        """The series and the scores, as plain data."""
        with self._tracker.bus.lock:
            steps, values = self.series.raw_points()
            scores = [[step, score] for step, score in self.checkpoint_scores.items()]
        return {"metric": self._selection.key, "steps": steps, "values": values, "checkpoint_scores": scores}

    def replaced(self, state: Mapping[str, Any]) -> "MetricRecord":
        """Leave this record for one of the caller's own, which goes on from `state`."""
        if state["metric"] != self._selection.key:
            raise ConfigError(f"the state is of the metric {state['metric']!r}, not of {self._selection.key!r}")
        with self._tracker.bus.lock:
            record = MetricRecord(self._tracker, self._selection, self.series.keeps_worst)._alone()
            for step, value in zip(state["steps"], state["values"], strict=True):
                record.series.add(step, value)
                record.missing, record._rule.latest_step = None, step
            record.checkpoint_scores = dict(state["checkpoint_scores"])
            self.leave()
        return record

    @property
    def latest_step(self) -> int | None:
        """The step of the last value that counted, even if that was during the warm-up."""
        return self._rule.latest_step

    def warn_once(self, topic: str, what_it_did: str) -> None:
        key = self._selection.key
        self._tracker.warn_once((topic, key), f"the monitored metric {key!r} {what_it_did}")

    def _alone(self) -> "MetricRecord":
        self._readers, self._is_blank = 1, False
        return self

    def _begin_run(self) -> None:
        self.series.clear()
        self.missing: MissingMetric | None = MissingMetric(self._tracker, self._selection)
        self.checkpoint_scores: dict[int, float | None] = {}
        self._step_of_snapshot = None
        self._rule = CountingRule()
        self._run_ended = False

    def _hear_past(self, events: Iterable[Event]) -> None:
        for event in events:
            if type(event) is MetricsLogged:
                self._hear_metrics(event)
            else:
                self._hear(event)
        self._is_blank = True  # Whoever joins before the next event would hear just the same.

    def _hear(self, event: Event) -> None:
        self._is_blank = False
        self._rule.note(event)
        match event:
            case CheckpointStarted():
                self.checkpoint_scores[event.step] = self.series.value_at(event.step)
                self._step_of_snapshot = event.step
            case CheckpointSaved() if event.step != self._step_of_snapshot:
                self.checkpoint_scores[event.step] = self.series.value_at(event.step)
            case CheckpointDeleted():
                self.checkpoint_scores.pop(event.step, None)
            case LoopStarted() | RunResumed():
                self._step_before_loop, self.repeated_step = self._rule.latest_step, None
            case RunStarted() if self._run_ended:
                self._begin_run()
            case RunEnded():
                self._run_ended = True
                if self.missing is not None:
                    self.missing.run_ended()
                elif not self.series:
                    self.warn_once("warm-up", f"never got past warmup_steps={self._selection.warmup_steps}")
            case _:
                pass

    def _hear_metrics(self, event: MetricsLogged) -> None:
        self._is_blank = False
        value = event.metrics.get(self._selection.key)
        if value is None:
            if self.missing is not None:
                self.missing.saw(event)
            return
        previous = self._rule.latest_step
        if (step := self._rule.admit(event)) is not None:
            self.missing = None
            self.values_heard += 1
            # A framework may log a value again, or take it back with a NaN. Neither is another batch's.
            if step == previous != self._step_before_loop and self.series.would_change_last(step, value):
                self.repeated_step = step
            self.series.add(step, value)
            if self.checkpoint_scores.get(step, value) is None:
                self.checkpoint_scores[step] = self.series.value_at(step)
            if previous is not None and step < previous:
                self.warn_once("went back", f"went back from step {previous} to step {step}, replacing later values")
