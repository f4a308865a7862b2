"""Numbering the values of a key that was logged without steps, which TensorBoard stores as step 0 each time."""

from array import array
from collections.abc import Iterable, Iterator

from ...trackers.events import Event, FrozenDict, MetricsLogged


class OmittedSteps:
    """Holds a key's values at step 0 back until it is clear what they are: until a later step, or the end of a poll.

    Several without a later step become 1, 2, 3, as they do for a logger that is attached. One alone stays at 0.
    """

    def __init__(self) -> None:
        self._has_steps: set[str] = set()
        self._counts: dict[str, int] = {}
        self._held: dict[str, array[float]] = {}
        """Each value, followed by its time."""

    def numbered(self, events: Iterable[Event]) -> Iterator[Event]:
        has_steps = self._has_steps
        for event in events:
            if type(event) is not MetricsLogged or has_steps.issuperset(event.metrics):
                yield event
            elif event.step != 0:
                for key in event.metrics:
                    has_steps.add(key)
                    yield from self._release(key, is_numbered=False)
                yield event
            else:
                yield from self._hold(event)
        for key in list(self._held):
            yield from self._release(key, is_numbered=key in self._counts or len(self._held[key]) > 2)

    def _hold(self, event: MetricsLogged) -> Iterator[Event]:
        for key, value in event.metrics.items():
            if key in self._has_steps:
                yield MetricsLogged(FrozenDict({key: value}), 0, time=event.time)
            else:
                self._held.setdefault(key, array("d")).extend((value, event.time))

    def _release(self, key: str, *, is_numbered: bool) -> Iterator[Event]:
        held = iter(self._held.pop(key, ()))
        for value, time in zip(held, held, strict=True):
            self._counts[key] = count = self._counts.get(key, 0) + 1
            yield MetricsLogged(FrozenDict({key: value}), count if is_numbered else 0, time=time)
