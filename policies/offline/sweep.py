"""Playing finished runs as one sweep, in which each sees only what its siblings would have logged by then."""

import heapq
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from ...common.errors import ConfigError
from ...common.settings.checks import PositiveCount, checked
from ...listeners.logs.base import Hints, hints_of
from ...listeners.logs.reading import Log, Source, is_source
from ...trackers.events import FrozenDict, MetricsLogged
from ..abilities import ComparesWithSiblings
from ..stoppers.halving import sighting
from .replay import Replay, Replayer, TimelineStep
from .tracks import PastRun, named_runs, points_of


def replay_sweep(
    logs: Source | Iterable[PastRun] | Mapping[Any, PastRun],
    /,
    workers: int = 1,
    *,
    step_column: str | None = None,
    pattern: str | None = None,
    **config: Any,
) -> list[Replay]:
    """Like `replay` for each of `logs`, as one sweep: they start in this order, and `workers` of them run at a time.

    A run is a log, a list of its values at the steps 1, 2, 3 and so on, or a mapping from step to value. A folder of
    runs stands for those. Each evaluation takes equally long.
    """
    sweep = Sweep(config, workers)
    for name, run in named_runs(logs):
        sweep.add(run, name, hints_of(step_column, pattern))
    return sweep.play()


class Sweep:
    """Takes the runs in their order, and then plays them once."""

    def __init__(self, config: Mapping[str, Any], workers: int) -> None:
        self._config = config
        self._workers = _checked_workers(workers)
        self._runs: list[Replayer] = []
        self._marks: dict[tuple[int, float], list[tuple[float, float]]] = defaultdict(list)
        """Those of the runs that have passed a rung, by the stopper's number and the rung."""
        Replayer(config)  # A bad config is no fault of the first run's.

    def add(self, run: PastRun, name: object, hints: Hints) -> Replayer:
        """Raises as `replay` does, and then leaves the run out."""
        replayer = Replayer(self._config)
        request = replayer.request(hints)
        monitor = replayer.policies.monitor
        if is_source(run):
            log = Log(run, request)
            replayer.load(log, log.read())
        elif monitor is None:
            raise ConfigError("missing; say which metric the values are, as in {metric: loss, mode: min}", "monitor")
        else:
            points = zip(*points_of(run, name), strict=True)
            request.seen.add(monitor.key)
            events = (MetricsLogged(FrozenDict({monitor.key: value}), step, time=0.0) for step, value in points)
            replayer.load(Log(f"run {name}", request), events)
        for number, stopper in enumerate(replayer.policies.stoppers_that(ComparesWithSiblings)):
            stopper.look_with(partial(self._look, replayer, number, stopper))
        self._runs.append(replayer)
        return replayer

    def play(self) -> list[Replay]:
        waiting = deque(enumerate(self._runs))
        running: list[tuple[int, int, Iterator[TimelineStep]]] = []  # By the time of the next evaluation, and by age.
        now = 0
        while waiting or running:
            while waiting and len(running) < self._workers:
                number, replayer = waiting.popleft()
                heapq.heappush(running, (now + 1, number, replayer.steps()))
            now, number, steps = heapq.heappop(running)
            evaluated = next((entry for entry in steps if entry.values), None)
            if evaluated is None or evaluated.is_last or self._runs[number].has_stopped:
                for _ in steps:  # Its worker is free. The rest only shows what a stop gives up.
                    pass
            else:
                heapq.heappush(running, (now + 1, number, steps))
        return [replayer.result() for replayer in self._runs]

    def _look(self, run: Replayer, number: int, stopper: ComparesWithSiblings, rung: float, step: int) -> None:
        marks = self._marks[number, rung]
        view = stopper.listener.view
        run.tracker.emit(sighting(view.selection.key, rung, step, marks))
        if not run.has_stopped:
            marks.append(stopper.marks_of(view.series)[rung])


@checked
def _checked_workers(workers: PositiveCount) -> int:
    return workers
