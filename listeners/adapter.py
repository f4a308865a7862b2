"""Listening to one metric on a tracker, or on a foreign logger."""

from collections.abc import Mapping
from typing import Any

from ..trackers.base import ResultTracker
from .loggers.attach import tracker_for
from .loggers.tracker import AttachedTracker
from .selection import MetricSelection
from .series import Keeps
from .view import MetricView

Selection = MetricSelection | str | Mapping[str, Any]


class ResultListenerAdapter:
    """Subscribes to a tracker, or attaches to a foreign logger, and knows one metric's series from then on.

    A value counts at its loop step if it has one, else at its step. The best is the strictly best finite value, so a
    tie goes to the earlier step. A value at or before the last step replaces the values from that step on. After the
    loop has ended, values change nothing. When the tracker starts another run, the series starts anew. On a run that
    was resumed, the series begins with all that the run has logged before.
    """

    def __init__(
        self, tracker: object, metric_selection: Selection, *, mode: str | None = None, _keeps: Keeps = "one"
    ) -> None:
        self.selection = MetricSelection.of(metric_selection, mode)
        tracker = tracker if isinstance(tracker, ResultTracker) else tracker_for(tracker, {})
        self._let_go = tracker.attachment.hold() if isinstance(tracker, AttachedTracker) else None
        self.view = MetricView(tracker, self.selection, keeps=_keeps)
        """The whole series, for a policy that needs more than the best."""

    @classmethod
    def of_worst_values(
        cls, tracker: object, metric_selection: Selection, *, mode: str | None = None
    ) -> "ResultListenerAdapter":
        """A listener that misses no bad value: it has no warm-up and no smoothing, and keeps the worst of each step.

        So a NaN in one batch is seen, even if the next batch of the same step is fine.
        """
        return cls(tracker, _raw(metric_selection, mode), _keeps="worst")

    @classmethod
    def of_all_values(
        cls, tracker: object, metric_selection: Selection, *, mode: str | None = None
    ) -> "ResultListenerAdapter":
        """Like :meth:`of_worst_values`, but its view's `fold` is given each of a step's values, in their order."""
        return cls(tracker, _raw(metric_selection, mode), _keeps="all")

    @property
    def best(self) -> float | None:
        """The best value so far, or None before the first finite one."""
        point = self.view.best
        return None if point is None else point.value

    @property
    def best_step(self) -> int | None:
        """The step of `best`, or None."""
        point = self.view.best
        return None if point is None else point.step

    @property
    def last_step(self) -> int | None:
        """The step of the latest value that counts."""
        point = self.view.last
        return None if point is None else point.step

    def is_best(self, step: int | None = None) -> bool:
        """Whether the best value so far is that of `step`, which defaults to that of the latest value."""
        step = self.view.expect_value(step)
        return step is not None and step == self.best_step

    def detach(self) -> None:
        """Stop listening, and keep what was heard. A logger that nobody else has attached is put back as it was."""
        self.view.stop_listening()
        if self._let_go:
            self._let_go()

    def state_dict(self) -> dict[str, Any]:
        """The values that were heard, as plain data."""
        return self.view.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace what was heard, and listen on from there."""
        self.view.load_state(state)


def _raw(metric_selection: Selection, mode: str | None) -> MetricSelection:
    """The selection without its warm-up, its smoothing and its `reduce`."""
    given = MetricSelection.of(metric_selection, mode)
    return MetricSelection(given.key, mode=given.mode, expect_within=given.expect_within)
