"""Trackers that write no file: one keeps its events in a list, and one only publishes those of a stored log."""

from collections.abc import Generator, Hashable
from contextlib import contextmanager
from typing import Any

from ...common.settings.checks import Cadence, Texts, checked
from ..base import ResultTracker
from ..events import Event, MediaLogged, MetricsLogged, ParamsLogged, RunEnded, RunStarted


class MemoryTracker(ResultTracker):
    """Keeps every event in `events`: for tests, notebooks, and policies that need no storage."""

    @checked
    def __init__(self, *, every: Cadence | None = None, metrics: Texts | None = None) -> None:
        super().__init__(every=every, metrics=metrics)
        self.events: list[Event] = []

    @property
    def params(self) -> dict[str, Any]:
        """The latest value of each param."""
        logged = (event.params for event in self.events if isinstance(event, ParamsLogged))
        return {key: value for params in logged for key, value in params.items()}

    def history(self, key: str) -> list[tuple[int, float]]:
        """Each ``(step, value)`` of a metric, in the order in which they were logged."""
        logged = (event for event in self.events if isinstance(event, MetricsLogged))
        return [(event.step, event.metrics[key]) for event in logged if key in event.metrics]

    def media(self, key: str) -> list[MediaLogged]:
        """The images, texts, histograms, tables or files of a key, in the order in which they were logged."""
        return [event for event in self.events if isinstance(event, MediaLogged) and event.key == key]

    def write(self, event: Event) -> None:
        self.events.append(event)


class UnrecordedTracker(ResultTracker):
    """Publishes events, and stores none."""

    _is_muted = False

    def write(self, event: Event) -> None:
        """Store nothing: the event comes from a log."""

    def warn_once(self, topic: Hashable, message: str) -> None:
        if not self._is_muted:
            super().warn_once(topic, message)

    @contextmanager
    def muted(self) -> Generator[None]:
        """Inside, the listeners give no warnings."""
        self._is_muted = True
        try:
            yield
        finally:
            self._is_muted = False

    def forget(self) -> None:
        """Make the listeners begin again with an empty series, as they do when another run starts."""
        with self.muted():
            self.bus.publish(RunEnded("finished"))
            self.bus.publish(RunStarted(""))
