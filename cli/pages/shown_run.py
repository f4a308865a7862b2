"""Reading what a report shows of one run."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...common.errors import ResultbusError
from ...listeners.logs.base import Hints, Reading, Request
from ...listeners.logs.reading import Log
from ...listeners.logs.runs import row_of, sweep_at
from ...listeners.series import Point
from ...policies.base import Stop
from ...policies.build import policies_outside_a_run
from ...policies.offline.tracks import Strays, Track, Tracks
from ...trackers.events import Event, JobDescribed, MediaLogged, MetricsLogged, RunStarted, RunStopped
from ...trackers.journal.state import RunState
from ...trackers.mirror import is_bucket_url
from ...trackers.thinning import Thinning
from ..output import figure
from ..replay import examine, run_folder
from ..runs import status_cell

MOST_CHARTS = 36


@dataclass
class ShownRun:
    """`monitored` is the track of `metric`, at the steps at which its values count. `curves` has them as charted."""

    name: str
    curves: dict[str, Track]
    keys: list[str]
    metric: str | None = None
    monitored: Track = field(default_factory=Track)
    best: Point | None = None
    stop: Stop | RunStopped | None = None
    kept: list[int] = field(default_factory=list[int])
    saves: str = ""
    gives_up: str = ""
    is_simulated: bool = False
    media: dict[tuple[str, str], MediaLogged] = field(default_factory=dict[tuple[str, str], MediaLogged])
    """The latest of each key and kind."""
    job: JobDescribed | None = None
    mode: str | None = None
    status: str = ""
    params: dict[str, Any] = field(default_factory=dict[str, Any])
    """Those that trained its `best`."""
    sweep: Hashable | None = None
    started: RunStarted | None = None
    readings: dict[str, Reading] = field(default_factory=dict[str, Reading])


def read_run(source: str, policies: Mapping[str, Any], hints: Hints, patterns: list[str] | None) -> ShownRun:
    """Read one run, with what the `policies` decide on it, or without any with what its log has recorded."""
    chosen = Thinning.of(metrics=patterns)
    curves: dict[str, Track] = {}
    is_charted: dict[str, bool] = {}
    media: dict[tuple[str, str], MediaLogged] = {}
    strays = defaultdict[str, Strays[tuple[int, float]]](Strays)

    def chart(event: MetricsLogged) -> None:
        for key, value in event.metrics.items():
            if key not in is_charted:
                is_charted[key] = len(curves) < MOST_CHARTS and chosen.lets_through(key)
                if is_charted[key]:
                    curves[key] = Track()
            if is_charted[key]:
                for point in strays[key].sift(event.step, value, (event.step, value)):
                    curves[key].add(*point)

    def charting(events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            if type(event) is MediaLogged and chosen.lets_through(event.key):
                media[event.key, event.kind] = event
            elif type(event) is MetricsLogged:
                chart(event)
            yield event

    log = examine(source, policies, hints, charting)
    state = log.summary.state
    keys = [key for key in is_charted if chosen.lets_through(key)]
    run = ShownRun(log.name, curves, keys, media=media, job=state.job, started=state.started, readings=log.readings)
    run.mode = state.monitor.mode if state.monitor else None
    if log.folder is not None:
        row = row_of(log.folder)
        run.status = status_cell(row["status"], row["reason"])
    # The monitored metric's chart shows the values that count, and replaying has said which do not.
    replayed_key = log.replay.metric if log.replay else None
    for key in sorted(strays.keys() - {replayed_key}):
        strays[key].report(log.name, key)
    replay = log.replay
    if replay is not None:
        monitor = policies_outside_a_run(policies)[1].monitor
        run.is_simulated = True
        run.mode = monitor.mode if monitor else None
        run.metric = replay.metric
        run.monitored = log.monitored or Track()
        run.monitored.reduce(monitor.reduce if monitor else None)
        run.best = replay.best
        run.stop = replay.stop
        run.kept = replay.kept_checkpoints
        if replay.stop:
            run.saves = str(replay.steps_saved)
            run.gives_up = figure(replay.given_up)
    else:
        _add_recorded(run, source, state)
    run.params = state.params_at(run.best.step if run.best else None)
    # Another tool's log does not say which sweep it is of, so those that are given together count as one.
    run.sweep = (run.metric, run.mode) if run.metric else None
    if log.folder is not None or (state.started and is_bucket_url(source)):
        sweep = sweep_at(str(log.folder or source), state)
        # Replaying has ranked all runs by the same monitor, whatever their own were.
        run.sweep = sweep._replace(monitor=()) if replayed_key else sweep
    return run


def _add_recorded(run: ShownRun, source: str, state: RunState) -> None:
    run.stop = state.stop
    run.kept = sorted(state.checkpoints)
    standing = state.standing
    if standing is not None:
        # Which key a run monitored is known only from its log, so that is read again for it.
        run.metric = standing.metric
        events = Log(source, Request(marks_void=True)).read()
        tracks = Tracks([standing.metric]).gather(events)
        run.monitored = tracks.by_key[standing.metric]
        run.monitored.reduce(tracks.own_reduce)
        run.best = Point(*state.best) if state.best else None


def without_values(source: str, error: ResultbusError) -> ShownRun:
    """A run that could not be read, or that has ended before it logged anything. Only one of ours gets a row."""
    folder = run_folder(source)
    if folder is None:
        raise error
    row = row_of(folder)
    return ShownRun(source, {}, [], status=status_cell(row["status"], row["reason"]), params=row["params"])
