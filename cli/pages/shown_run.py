"""What a report shows of one run beside its curves: its row, its decisions and its media."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...common.errors import ResultbusError
from ...common.files import stamp_of
from ...listeners.logs.base import Hints, LogError, StartedOver
from ...listeners.logs.runs import row_of, sweep_at
from ...listeners.series import Point
from ...policies.base import Stop
from ...policies.offline.replay import Replay, Replayer
from ...policies.offline.tracks import Tracks
from ...trackers.events import Event, MediaLogged, RolledBack, RunStopped
from ...trackers.journal.format import JOURNAL_NAME
from ...trackers.journal.tags import REQUESTS_FOLDER
from ...trackers.mirror import is_bucket_url
from ..curves import FollowedRun, Monitored
from .media import Frames

_SECONDS_BEFORE_RETRY = 20
# A replay begins at the first step, so that of a long live run is renewed less often than its curves.
_SHARE_OF_TIME_FOR_REPLAYS = 0.02


@dataclass(frozen=True)
class Reading:
    """How each run is read. Without `policies`, the decisions are those that its log has recorded."""

    hints: Hints
    patterns: list[str] | None
    x: str
    policies: Mapping[str, Any] | None
    asked: Sequence[str]
    """The keys and conditions that the rows must answer. What is not asked about need not be read."""


class ShownRun:
    """One run, as of the last :meth:`refresh`. If that has failed, it has an `error` and no values.

    `row` has what `--where` and `--group-by` ask about: for a run folder that of `read_runs`, with the params that
    trained its `best`. `version` changes with the values.
    """

    def __init__(self, source: str, reading: Reading, buckets: int) -> None:
        self.source = source
        self.version = 0
        self.error: ResultbusError | None = None
        self.row: dict[str, Any] = {}
        self._reading, self._buckets = reading, buckets
        self._failed_at = 0.0
        self._stamp: object = None
        self._begin()

    @property
    def name(self) -> str:
        return self.curves.name

    @property
    def metric(self) -> str | None:
        """The monitored key, once it has a value."""
        monitored = self.curves.monitored
        return monitored.key if monitored and self.curves.curve(monitored.key) else None

    @property
    def best(self) -> Point | None:
        if self._reading.policies is not None:
            return self.replay.best if self.replay else None
        return Point(*self.curves.state.best) if self.curves.state.best else None

    @property
    def stop(self) -> Stop | RunStopped | None:
        if self._reading.policies is not None:
            return self.replay.stop if self.replay else None
        return self.curves.state.stop

    @property
    def rollbacks(self) -> list[RolledBack]:
        """Those that the run has made, and then the one that the policies would have."""
        foreseen = self.replay and self.replay.next_rollback
        return [*self.curves.state.rollbacks, *([foreseen] if foreseen else [])]

    @property
    def kept(self) -> list[int]:
        if self._reading.policies is not None:
            return self.replay.kept_checkpoints if self.replay else []
        return sorted(self.curves.state.checkpoints)

    def refresh(self, *, final: bool, progress: Callable[[float], object] | None = None) -> None:
        """Read what is new. Unless it is `final`, the log may be unfinished. One that failed is tried again later."""
        if self.error and time.monotonic() < self._failed_at + _SECONDS_BEFORE_RETRY:
            return
        version, self.error = self.version, None
        try:
            self._read(final=final, progress=progress)
        except ResultbusError as error:
            self.error, self._failed_at = error, time.monotonic()
            self.version += 1
            self._begin()
        if self.version != version:
            self.sweep = self._sweep()
        self.look()

    def look(self) -> None:
        """Renew the `row`. That of a run folder needs no :meth:`refresh`, unless there are policies."""
        curves, asked = self.curves, self._reading.asked
        needs_at_best = any("at_best." in each for each in asked)
        state, folder = curves.state, curves.folder
        stamp = (self.version, *(stamp_of(folder / name) for name in (JOURNAL_NAME, REQUESTS_FOLDER) if folder))
        if stamp == self._stamp and self.row.get("status") != "running":
            return
        row: dict[str, Any]
        if folder is not None:
            row = dict(row_of(folder, with_results=bool(asked)))
        else:
            last = {key: latest.value for key, latest in curves.latest.items()}
            row = {"run": self.name, "name": state.name, "last": last, "tags": state.tags}
        if folder is None or (self._reading.policies is not None and self.error is None):
            best_step, best_value = self.best or (None, None)
            if best_step != row.get("best_step"):
                row["at_best"] = curves.values_at(best_step) if needs_at_best and best_step is not None else {}
            row |= {"best_step": best_step, "best_value": best_value, "params": state.params_at(best_step)}
            row |= {"monitor": self.metric, "mode": self._mode or (state.monitor.mode if state.monitor else None)}
        self.row, self._stamp = row, stamp

    def _begin(self) -> None:
        reading = self._reading
        self.media = defaultdict[tuple[str, str], Frames](Frames)
        """By key and kind."""
        self.replay: Replay | None = None
        self._replayed_version, self._next_replay = self.version, 0.0
        self.sweep: Hashable | None = None
        replayer = None if reading.policies is None else Replayer(reading.policies)
        monitor = replayer.policies.monitor if replayer else None
        self._mode = monitor.mode if monitor else None
        self._tracks: Tracks | None = replayer.tracks if replayer else None
        self.curves = FollowedRun(
            self.source,
            reading.hints,
            patterns=reading.patterns,
            x=reading.x,
            monitored=Monitored(monitor.key, monitor.reduce) if monitor else None,
            keys=replayer.keys if replayer else (),
            buckets=self._buckets,
        )

    def _read(self, *, final: bool, progress: Callable[[float], object] | None) -> None:
        events = self._noting(self.curves.news(final=final, progress=progress))
        tracks, policies = self._tracks, self._reading.policies
        if tracks is None or policies is None:
            for _ in events:
                pass
        else:
            tracks.gather(events)
            is_due = self.curves.state.has_job_ended or time.monotonic() >= self._next_replay
            has_news = self.version != self._replayed_version and self.curves.latest and all(tracks.by_key.values())
            if final or (is_due and has_news):
                self._renew_replay(tracks, policies)
        if final and not self.curves.latest and not self.media:
            raise LogError(f"{self.name}: holds no metric")
        if final:
            # The monitored metric's chart shows the values that count, and replaying has said which do not.
            self.curves.report_strays(besides=tracks.by_key if tracks else ())

    def _renew_replay(self, tracks: Tracks, policies: Mapping[str, Any]) -> None:
        began = time.process_time()
        replayer = Replayer(policies)  # One plays only once.
        replayer.tracks = tracks
        self.replay = replayer.run(self.curves.log, ())
        self._replayed_version = self.version = self.version + 1
        self._next_replay = time.monotonic() + (time.process_time() - began) / _SHARE_OF_TIME_FOR_REPLAYS

    def _noting(self, events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            self.version += 1
            if type(event) is MediaLogged and self.curves.chosen.lets_through(event.key):
                self.media[event.key, event.kind].add(event)
            elif type(event) is StartedOver:
                self.media.clear()
            yield event

    def _sweep(self) -> Hashable | None:
        state, folder = self.curves.state, self.curves.folder
        if state.started and (folder is not None or is_bucket_url(self.source)):
            sweep = sweep_at(str(folder or self.source), state)
            # Replaying has ranked all runs by the same monitor, whatever their own were.
            return sweep._replace(monitor=()) if self._mode else sweep
        # Another tool's log does not say which sweep it is of, so those that are given together count as one.
        return (self.metric, self._mode or (state.monitor and state.monitor.mode)) if self.metric else None
