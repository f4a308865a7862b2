"""What a tracker's bus has said about one metric, and the questions that a policy can ask about it."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from ..common.errors import ConfigError, StepError
from ..trackers.base import ResultTracker
from ..trackers.bus import Subscription
from ..trackers.events import (
    CheckpointDeleted,
    CheckpointRestored,
    CheckpointSaved,
    CheckpointStarted,
    Event,
    MetricsLogged,
    RolledBack,
    RunEnded,
    RunResumed,
    RunStarted,
    SteppedBack,
    ValuesRecounted,
)
from ..trackers.values import to_step
from .counting import CountingRule
from .loggers.tracker import AttachedTracker
from .selection import MetricSelection, MissingMetric, MissingMetricError
from .series import Fold, Keeps, Point, Series, as_point

S = TypeVar("S")

# Once may be a question about the past. This often in a row, the caller counts steps in another way than the log does.
_MISMATCHES_IN_A_ROW = 3

_record_numbers = itertools.count()


class HeardRollback(NamedTuple):
    """A rollback, with the points that it has taken out of a series."""

    event: RolledBack
    lost: list[Point]


class MetricView:
    """One metric's values as policies see them: after warm-up and smoothing, with one value for each step.

    Get it from a `ResultListenerAdapter`, as its `view`. All built-in policies read their metric through this class.
    Any thread may ask.
    """

    def __init__(self, tracker: ResultTracker, selection: MetricSelection, *, keeps: Keeps = "one") -> None:
        self.selection = selection
        """The metric's key, and how it is read."""
        self._tracker = tracker
        self._lock = tracker.bus.lock
        self._attached = tracker if isinstance(tracker, AttachedTracker) else None
        self._values_checked = self._lag = self._mismatches = 0
        self._previous_question: tuple[int | None, int | None] = (None, None)
        """Its step, and that of the latest value then."""
        self._record = _Record(tracker, selection, keeps)
        with self._lock:
            self._record.listen(tracker.past_events())

    @property
    def best(self) -> Point | None:
        """The best finite value so far, with its step. A tie goes to the earlier step."""
        return self._record.series.best

    @property
    def last(self) -> Point | None:
        """The latest value, with its step."""
        last = self._record.series.last
        return None if last is None else as_point(last)

    @property
    def series(self) -> Series:
        """Internal. All its points, which may be read only while nothing is logged."""
        return self._record.series

    @property
    def rollbacks(self) -> list[HeardRollback]:
        """Internal. Each time that the run has gone back to earlier weights, in order."""
        return self._record.rollbacks

    @property
    def values_heard(self) -> int:
        """A count that rises whenever a value is added or taken back. It tells whether anything is new."""
        return self._record.values_heard

    def value_at(self, step: int) -> float | None:
        """The value of `step`, or None if that step has none."""
        with self._lock:
            return self._record.series.value_at(step)

    def score(self, step: int) -> float | None:
        """The value by which a checkpoint of `step` is ranked.

        That is the value of the step. Once the step is saved and has a value, a later one no longer changes its score.
        """
        with self._lock:
            fixed = self._record.checkpoint_scores.get(step)
            return self._record.series.value_at(step) if fixed is None else fixed

    def ranked(self, steps: Iterable[int]) -> list[int]:
        """Those of `steps` with a finite :meth:`score`, the best first. A tie goes to the earlier step."""
        scored = ((step, self.score(step)) for step in steps)
        scores = {step: score for step, score in scored if score is not None and math.isfinite(score)}
        return sorted(scores, key=lambda step: (-self.selection.gain(scores[step], 0), step))

    def fold(self, initial: S, advance: Callable[[S, Point], S]) -> Callable[[], S]:
        """Make a function that gives a running result, such as the number of evaluations since the last improvement.

        The result starts as `initial`, and ``advance(result, point)`` gives the next one for each point in step order.
        Each point is folded in once, so a call costs the same at any step. `advance` must return a new result and
        change nothing: it is called again for points that are replaced.
        """
        fold = Fold(initial, advance)

        def result() -> S:
            series = self._record.series
            last, state = fold.latest
            if last is series.last:  # Nothing is new, which can be told without the lock.
                return state
            with self._lock:
                return fold.result(series)

        return result

    def leaders(self, count: int) -> Callable[[], tuple[Point, ...]]:
        """Make a function that gives the `count` best points so far, the best first."""
        gain = self.selection.gain

        def advance(leaders: tuple[Point, ...], point: Point) -> tuple[Point, ...]:
            if not math.isfinite(point.value):
                return leaders
            rank = len(leaders)
            while rank and gain(point.value, leaders[rank - 1].value) > 0:
                rank -= 1
            return (*leaders[:rank], point, *leaders[rank:])[:count] if rank < count else leaders

        return self.fold((), advance)

    def expect_metric(self, step: int | None) -> None:
        """Call this before answering about `step`, or about the latest step with None.

        While the metric has not been logged, it raises `MissingMetricError` if it was in another spelling, or if the
        selection's `expect_within` has passed. It warns of a key that differs by its prefix or by a typo. On a
        foreign logger, it first hears a value that is on its way, and raises if that cannot be known yet.
        """
        if self._attached is not None:
            self._catch_up(self._attached, step)
        missing = self._record.missing
        if missing is not None:
            with self._lock:
                missing.asked(step)

    def expect_value(self, step: int | None) -> int | None:
        """Call this in place of :meth:`expect_metric` if the answer depends on the value of `step` itself.

        It also warns if the steps that are asked about keep missing those at which the metric is logged. On a
        foreign logger, that raises `StepError`. Returns `step`, or for None that of the latest value.
        """
        asked = None if step is None else to_step(step)
        self.expect_metric(asked)
        if asked is None:
            last = self.last
            return None if last is None else last.step
        if self._attached is not None:
            self._refuse_late_value(asked)
        self._check_step_axis(asked)
        return asked

    def expect_no_look_alike(self) -> None:
        """Internal. Call this when training is over. It raises if a similar key has come in the place of the metric."""
        missing = self._record.missing
        if missing is not None and missing.look_alike is not None and self.selection.expect_within is None:
            raise missing.misspelt_as(missing.look_alike)

    def stop_listening(self) -> None:
        """Internal. Keep what was heard, and hear no more."""
        with self._lock:
            record = self._record
            if record.is_shared:  # The others listen on.
                self._record = record.with_state(record.state())
                self._record.values_heard = record.values_heard
                self._record.missing = record.missing
            else:
                record.stop_listening()

    def state(self) -> dict[str, Any]:
        """Internal. The series and the scores, as plain data."""
        with self._lock:
            return self._record.state()

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Internal. Replace what was heard, and listen on from there."""
        if state["metric"] != self.selection.key:
            raise ConfigError(f"the state is of the metric {state['metric']!r}, not of {self.selection.key!r}")
        with self._lock:
            loaded = self._record.with_state(state)
            loaded.values_heard = self._record.values_heard + 1
            if not self._record.is_shared:
                self._record.stop_listening()
            self._record = loaded
            loaded.listen()

    def share_records(self, others: Iterable["MetricView"]) -> None:
        """Internal. Have the views of this tracker that are equal and have heard nothing yet read one record.

        A run has several policies on one metric, and then a log call pays for only one.
        """
        blank = [view for view in (self, *others) if view._tracker is self._tracker and view._record.is_blank]
        firsts: dict[tuple[MetricSelection, Keeps], _Record] = {}
        # The oldest record stays, so that each policy's own receivers still hear a value after its listener.
        for view in sorted(blank, key=lambda view: view._record.number):
            first = firsts.setdefault((view.selection, view.series.keeps), view._record)
            if view._record is not first:
                view._record.stop_listening()
                view._record = first
                first.is_shared = True

    def _catch_up(self, attached: AttachedTracker, step: int | None) -> None:
        attached.attachment.catch_up(self.selection.key)
        if attached.attachment.is_orphaned and step is not None and step != self._record.latest_step:
            raise MissingMetricError("this policy's logger no longer exists; build the policy on the new one")

    def _refuse_late_value(self, step: int) -> None:
        """Raise if the previous question came before its value, and the caller has gone on without asking again."""
        asked, logged_then = self._previous_question
        logged_at = self._record.latest_step
        self._previous_question = step, logged_at
        if asked is not None and logged_at is not None and logged_at != logged_then and logged_at <= asked < step:
            raise StepError(
                f"the monitored metric {self.selection.key!r} of step {logged_at} came after the question about step "
                f"{asked}, so the best is missed; log it first, with the same step that you ask about"
            )

    def _check_step_axis(self, step: int) -> None:
        logged_at = self._record.latest_step
        if logged_at is None or self._values_checked == self._record.values_heard:
            return
        self._values_checked = self._record.values_heard
        # A run's constant lag is an evaluator's. Any other is another way of counting, or a question before its value.
        allowed_lag = 0 if self._attached else max(self._lag, 0)
        self._lag = step - logged_at
        is_mismatch = not 0 <= self._lag <= allowed_lag
        self._mismatches = self._mismatches + 1 if is_mismatch else 0
        counts_from_zero = self._values_checked == 1 and logged_at == 1 and step == 0
        if self._mismatches >= _MISMATCHES_IN_A_ROW or (counts_from_zero and self._attached):
            problem = (
                f"was just logged at step {logged_at}, but the question is about step {step}, so the best is missed; "
                "log it first, with the same step that you ask about (an omitted one counts from 1)"
            )
            if self._attached:
                raise StepError(f"the monitored metric {self.selection.key!r} {problem}")
            self._record.warn_once("other axis", problem)  # A run may be waiting for an evaluator.


class _Record:
    """One selection's series and the scores of its checkpoints, kept up to date from the bus.

    Call its methods with the bus's lock held.
    """

    def __init__(self, tracker: ResultTracker, selection: MetricSelection, keeps: Keeps) -> None:
        self.number = next(_record_numbers)
        self.is_shared = False
        """Whether several views have read it. Then it listens for as long as the tracker lives."""
        self.series = Series(selection, keeps=keeps)
        self.values_heard = 0
        self._tracker = tracker
        self._selection = selection
        self._subscriptions: list[Subscription] = []
        self._begin_run()

    @property
    def is_blank(self) -> bool:
        """Whether it is listening, and has no value yet."""
        return bool(self._subscriptions) and not self.values_heard and not self.series

    @property
    def latest_step(self) -> int | None:
        """The step of the last value that counted, even if that was during the warm-up."""
        return self._rule.latest_step

    def listen(self, past: Iterable[Event] = ()) -> None:
        """Hear the `past` events, and then those of the bus."""
        self._tracker.never_thin([self._selection.key])
        for event in past:
            if type(event) is MetricsLogged:
                self._hear_metrics(event)
            else:
                self._hear(event)
        bus = self._tracker.bus
        self._subscriptions.append(bus.subscribe(self._hear_metrics, MetricsLogged))
        for kind in (RunStarted, RunEnded, ValuesRecounted, RolledBack, *CountingRule.EVENT_TYPES):
            self._subscriptions.append(bus.subscribe(self._hear, kind))

    def stop_listening(self) -> None:
        while self._subscriptions:
            self._subscriptions.pop().unsubscribe()

    def state(self) -> dict[str, Any]:
        steps, values = self.series.raw_points()
        scores = [[step, score] for step, score in self.checkpoint_scores.items()]
        return {"metric": self._selection.key, "steps": steps, "values": values, "checkpoint_scores": scores}

    def with_state(self, state: Mapping[str, Any]) -> "_Record":
        """Another record of the same metric, which holds `state` and is not listening."""
        record = _Record(self._tracker, self._selection, self.series.keeps)
        for step, value in zip(state["steps"], state["values"], strict=True):
            record.series.add(step, value)
        if len(state["steps"]):
            record.missing = None
            record._rule.latest_step = state["steps"][-1]
        record.checkpoint_scores = dict(state["checkpoint_scores"])
        return record

    def warn_once(self, topic: str, what_it_did: str) -> None:
        key = self._selection.key
        self._tracker.warn_once((topic, key), f"the monitored metric {key!r} {what_it_did}")

    def _begin_run(self) -> None:
        self.series.clear()
        self.missing: MissingMetric | None = MissingMetric(self._tracker, self._selection)
        self.checkpoint_scores: dict[int, float | None] = {}
        self.rollbacks: list[HeardRollback] = []
        self._step_of_snapshot: int | None = None
        self._step_scored_late: int | None = None
        self._step_of_other_weights: int | None = None
        """That of the latest value, if the weights which earned it have been replaced since."""
        self._rule = CountingRule()
        self._run_ended = False

    def _hear(self, event: Event) -> None:
        self._rule.note(event)
        match event:
            case RunResumed(step=int(step)) if self.missing is not None:
                self.missing.resumed(step)
            case CheckpointStarted():
                self._fix_score(event.step)
                self._step_of_snapshot = event.step
            case CheckpointSaved() if event.step != self._step_of_snapshot or event.step not in self.checkpoint_scores:
                self._fix_score(event.step)
            case CheckpointDeleted():
                self.checkpoint_scores.pop(event.step, None)
            case CheckpointRestored() if event.step != self._rule.latest_step:
                self._step_of_other_weights = self._rule.latest_step
            case SteppedBack():
                self._drop_from(event.step)
                self.rollbacks = [each for each in self.rollbacks if each.event.step < event.step]
            case RolledBack():
                # Only a ranking spares a later best. A series of raw values must lose all of the trouble.
                first_step = event.void_from if self.series.keeps == "one" else event.target + 1
                self.rollbacks.append(HeardRollback(event, self.series.points_from(first_step)))
                self._drop_from(first_step)
            case ValuesRecounted() if self._selection.key in event.values:
                self._rule.recount(event, self._selection.key)
                self._drop_from(event.first_step)
                for value in event.values[self._selection.key]:
                    self._add(event.step, value)
            case RunStarted() if self._run_ended:
                self.values_heard += bool(self.series)
                self._begin_run()
            case RunEnded(status="failed"):  # Its error says why the metric has decided nothing.
                self._run_ended = True
            case RunEnded():
                self._run_ended = True
                if self.missing is not None:
                    self.missing.run_ended()
                elif not self.series and self._selection.warmup_steps is not None:
                    self.warn_once("warm-up", f"never got past warmup_steps={self._selection.warmup_steps}")
            case _:
                pass

    def _hear_metrics(self, event: MetricsLogged) -> None:
        value = event.metrics.get(self._selection.key)
        if value is None:
            if self.missing is not None:
                self.missing.saw(event)
            return
        previous = self._rule.latest_step
        step = self._rule.admit(event)
        if step is None:
            return
        self._add(step, value)
        if previous is not None and step < previous:
            self.warn_once("went back", f"went back from step {previous} to step {step}, replacing later values")

    def _fix_score(self, step: int) -> None:
        self.checkpoint_scores[step] = math.nan if step == self._step_of_other_weights else self.series.value_at(step)

    def _add(self, step: int, value: float) -> None:
        self._step_of_other_weights = None
        self.missing = None
        self.values_heard += 1
        self.series.add(step, value)
        # The first value after the save may be only that of the first batch.
        if step in self.checkpoint_scores and (self.checkpoint_scores[step] is None or step == self._step_scored_late):
            self._step_scored_late = step
            self.checkpoint_scores[step] = self.series.value_at(step)

    def _drop_from(self, step: int) -> None:
        self.values_heard += 1
        self.series.drop_from(step)
        self.checkpoint_scores = {at: score for at, score in self.checkpoint_scores.items() if at < step}
