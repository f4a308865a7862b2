"""Reading what a report shows of one run."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...common.errors import ResultbusError
from ...listeners.logs.base import Hints, Reading, Request
from ...listeners.logs.reading import Log
from ...listeners.logs.runs import row_of
from ...listeners.series import Point
from ...policies.base import Stop
from ...policies.offline.build import policies_outside_a_run
from ...policies.offline.tracks import Strays, Track, Tracks
from ...trackers.events import Event, JobDescribed, MediaLogged, MetricsLogged, RunStopped
from ...trackers.thinning import Thinning
from ..log_summary import examine, run_folder
from ..output import figure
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
    readings: dict[str, Reading] = field(default_factory=dict[str, Reading])


def read_run(source: str, policies: Mapping[str, Any], hints: Hints, patterns: list[str] | None) -> ShownRun:
    """Read one run, with what the `policies` decide on it, or without any with what its log has recorded."""
    curves, chosen = dict[str, Track](), Thinning.of(metrics=patterns)
    is_charted, media = dict[str, bool](), dict[tuple[str, str], MediaLogged]()
    strays = defaultdict[str, Strays[tuple[int, float]]](Strays)

    def charting(events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            if type(event) is MediaLogged and chosen.lets_through(event.key):
                media[event.key, event.kind] = event
            for key, value in event.metrics.items() if type(event) is MetricsLogged else ():
                if key not in is_charted:
                    is_charted[key] = len(curves) < MOST_CHARTS and chosen.lets_through(key)
                    curves.update({key: Track()} if is_charted[key] else {})
                if is_charted[key] and isinstance(event, MetricsLogged):
                    for point in strays[key].sift(event.step, value, (event.step, value)):
                        curves[key].add(*point)
            yield event

    log = examine(source, policies, hints, charting)
    run = ShownRun(log.name, curves, [key for key in is_charted if chosen.lets_through(key)])
    state, run.readings = log.summary.state, log.readings
    run.media, run.job, run.params, run.mode = media, state.job, state.params, state.config.get("monitor/mode")
    if log.folder is not None:
        row = row_of(log.folder)
        run.status = status_cell(row["status"], row["reason"])
    # The monitored metric's chart shows the values that count, and replaying has said which do not.
    for key in sorted(strays.keys() - {log.replay and log.replay.metric}):
        strays[key].report(log.name, key)
    if (replay := log.replay) is not None:
        monitor = policies_outside_a_run(policies)[1].monitor
        run.is_simulated, run.mode = True, monitor and monitor.mode
        run.metric, run.monitored = replay.metric, log.monitored or Track()
        run.best, run.stop, run.kept = replay.best, replay.stop, replay.kept_checkpoints
        if replay.stop:
            run.saves, run.gives_up = str(replay.steps_saved), figure(replay.given_up)
        return run
    run.stop, run.kept = state.stop, sorted(state.checkpoints)
    if (standing := state.standing) is not None:
        # Which key a run monitored is known only from its log, so that is read again for it.
        run.metric = standing.metric
        events = Log(source, Request(marks_void=True)).read()
        run.monitored = Tracks([standing.metric]).gather(events).by_key[standing.metric]
        run.best = state.best and Point(*state.best)
    return run


def without_values(source: str, error: ResultbusError) -> ShownRun:
    """A run that could not be read, or that has ended before it logged anything. Only one of ours gets a row."""
    if (folder := run_folder(source)) is None:
        raise error
    row = row_of(folder)
    return ShownRun(source, {}, [], status=status_cell(row["status"], row["reason"]), params=row["params"])
