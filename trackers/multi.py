"""A tracker that writes to several others."""

from collections.abc import Iterable

from ..common.durations import countdown
from ..common.errors import ConfigError
from ..common.settings.checks import Cadence, Texts, as_list
from .base import ResultTracker
from .events import Event
from .thinning import Thinning


class MultiTracker(ResultTracker):
    """Passes each event to `trackers` in turn. One log call is one event, on this bus and on each of theirs.

    A tracker that fails disturbs neither the others nor the listeners. `every` and `metrics` go to those that have
    none of their own.
    """

    def __init__(
        self, trackers: Iterable[ResultTracker], *, every: Cadence | None = None, metrics: Texts | None = None
    ) -> None:
        super().__init__()
        given = as_list(trackers)
        for index, tracker in enumerate(given):
            if not isinstance(tracker, ResultTracker):
                raise ConfigError(f"expected a ResultTracker, got {tracker!r}; see make_tracker", "trackers", index)
        self.trackers: tuple[ResultTracker, ...] = tuple(dict.fromkeys(given))
        if every is not None or metrics is not None:
            self.thin_like(Thinning.of(every, metrics))

    def never_thin(self, keys: Iterable[str]) -> None:
        keys = tuple(keys)
        for tracker in self.trackers:
            tracker.never_thin(keys)

    def thin_like(self, other: Thinning) -> None:
        for tracker in self.trackers:
            tracker.thin_like(other)

    def write(self, event: Event) -> None:
        interruption: BaseException | None = None
        for tracker in self.trackers:
            try:
                tracker.pass_on(event)
            except BaseException as error:  # Ctrl-C while one waits for its server must not leave the others open.
                interruption = error
        if interruption is not None:
            raise interruption

    def wait_until_stored(self, timeout: float) -> bool:
        time_left = countdown(timeout)
        stored = [tracker.flush(time_left()) for tracker in self.trackers]
        return all(stored)

    def losses(self) -> list[str]:
        of_each = [(tracker, tracker.losses()) for tracker in self.trackers]
        if any(tracker.keeps_everything and not losses for tracker, losses in of_each):
            return []
        return [loss for _, losses in of_each for loss in losses]

    @property
    def keeps_everything(self) -> bool:
        return any(tracker.keeps_everything for tracker in self.trackers)

    def views(self) -> list[tuple[str, str]]:
        return [view for tracker in self.trackers for view in tracker._guarded_views()]
