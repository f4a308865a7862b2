"""Which runs `show` draws, and how each of them stands. Only those are read."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from ..common.errors import ConfigError, ResultbusError
from ..listeners.logs.base import Hints, LogError
from ..listeners.logs.reading import each_run
from ..listeners.logs.runs import Lister, RunRow, alert_rows
from ..listeners.selection import closest_keys
from .charts import COLOURS
from .curves import STEP, TIME, FollowedRun, Monitored, lack_among, require_readable
from .replay import run_folder
from .results import Fields, meeting

BUCKETS = 512

# Keys of any interest may come after those of each layer, and a curve of so few buckets is small.
_MOST_CURVES = 100
# The speed is that over the last so many points of a curve.
_RECENT = 20


@dataclass
class DrawnRun:
    """`number` stays the same while it is drawn, and gives its colour. `mode` overrules the run's own monitor."""

    curves: FollowedRun
    number: int
    row: RunRow
    mode: str | None
    error: ResultbusError | None = None

    @property
    def monitored(self) -> str | None:
        return self.curves.monitored.key if self.curves.monitored else None

    def best(self) -> tuple[int, float] | None:
        """Its step and value: the run's own, or those of the monitored curve, whose extremes outlast thinning."""
        if self.mode is None:
            return self.curves.state.best
        curve = self.curves.curve(self.monitored or "")
        points = curve.thinned().points.finite() if curve else None
        if points is None or not len(points.steps):
            return None
        index = points.values.argmax() if self.mode == "max" else points.values.argmin()
        return int(points.steps[index]), float(points.values[index])

    def patience_left(self) -> int | None:
        """None once it is of no account."""
        standing = self.curves.state.standing
        return standing.patience_left if standing and not self.mode and self.row["status"] != "finished" else None

    def speed(self) -> float | None:
        """Of late, per second: the growth of the key on the x axis, or else that of the steps."""
        followed = self.curves
        is_by_key = followed.x not in (STEP, TIME)
        # Other keys may count batches, while the run's steps are those of its monitored key.
        by_length = sorted(followed.keys, key=lambda key: (key != self.monitored, -followed.latest[key].total))
        for curve in filter(None, map(followed.curve, [followed.x] if is_by_key else by_length)):
            points = curve.thinned().points.finite()
            counts, times = (points.values if is_by_key else points.steps)[-_RECENT:], points.times[-_RECENT:]
            if len(times) > 1 and times[-1] > times[0] and counts[-1] > counts[0]:
                return float(counts[-1] - counts[0]) / float(times[-1] - times[0])
        return None


class DrawnRuns:
    """The `runs` that are drawn, of the `count` that `logs` name and that meet the conditions."""

    def __init__(
        self,
        logs: list[str],
        hints: Hints,
        patterns: list[str] | None,
        x: str,
        where: list[str],
        monitor: str | None,
        mode: str | None,
    ) -> None:
        self.runs: list[DrawnRun] = []
        self.count = 0
        self._lister = Lister()
        self.patterns, self.x = patterns, x
        self._logs, self._hints, self._where = logs, hints, where
        self._monitored, self._mode = Monitored(monitor) if monitor else None, mode

    def refresh(self, *, final: bool) -> None:
        """Choose the runs again, and read what is new in them. One that cannot be read gets an `error`."""
        rows = self._rows(may_come=not final)
        self.count = len(rows)
        known = {run.curves.source: run for run in self.runs}
        first = next(iter(rows), None)

        def priority(source: str) -> tuple[bool, bool, bool]:
            is_live = rows[source]["status"] == "running"
            return source != first, not is_live, is_live and source not in known

        chosen = set(sorted(rows, key=priority)[: len(COLOURS)])
        taken = {run.number for source, run in known.items() if source in chosen}
        free = (number for number in range(1, len(COLOURS) + 1) if number not in taken)
        self.runs = []
        for source in (source for source in rows if source in chosen):
            run = known.get(source) or DrawnRun(self._follow(source), next(free), rows[source], self._mode)
            run.row, run.error = rows[source], None
            try:
                run.curves.refresh(final=final)
            except ResultbusError as error:
                run.error = error
            if not run.row["status"]:
                run.row = _row_of_log(source, run.curves)
            self.runs.append(run)

    def require_values(self) -> None:
        """Raise unless there is something to show, and it is what was asked for."""
        require_readable({run.curves: run.error for run in self.runs})
        if problem := self.lack():
            raise problem

    def lack(self) -> ResultbusError | None:
        """What a flag names and no run has."""
        keys = {key: None for run in self.runs for key in run.curves.latest}
        if keys and self._monitored and self._monitored.key not in keys:
            key = self._monitored.key
            return ConfigError(f"no log has {key!r}; {closest_keys(key, keys)}", "--monitor")
        return lack_among([run.curves for run in self.runs])

    def _follow(self, source: str) -> FollowedRun:
        return FollowedRun(
            source,
            self._hints,
            patterns=self.patterns,
            x=self.x,
            monitored=self._monitored,
            buckets=BUCKETS,
            most_curves=_MOST_CURVES,
        )

    def _rows(self, *, may_come: bool) -> dict[str, RunRow]:
        """By source: our run folders in the order of `ls`, and then other logs, of which nothing is known yet."""
        sources = {source: run_folder(source) for source in each_run(self._logs)}
        own = {folder: source for source, folder in sources.items() if folder}
        rows: dict[str, RunRow] = {}
        with suppress(LogError):  # One has just been removed, and reading it says so.
            rows = {own[Path(row["run"])]: row for row in self._lister.rows(*own)}
        others = [source for source, folder in sources.items() if folder is None or not rows]
        if others and self._where and not may_come:
            raise ConfigError(f"is for run folders of resultbus, and {others[0]} is none", "--where")
        rows |= {source: _row_of_log(source, None) for source in others}
        everyone = list(rows.values())
        kept = {id(row) for row in meeting(everyone, self._where, Fields(everyone, may_come=may_come))}
        return {source: row for source, row in rows.items() if id(row) in kept}


def _row_of_log(source: str, curves: FollowedRun | None) -> RunRow:
    """For a log that is no run folder. Nobody knows its status."""
    row: dict[str, Any] = dict.fromkeys(RunRow.__annotations__)
    steps = [latest.step for latest in curves.latest.values()] if curves else []
    row |= {"run": curves.name if curves else source, "status": "", "step": max(steps, default=None)}
    row |= {"params": curves.state.params if curves else {}, "alerts": alert_rows(curves.state) if curves else []}
    return cast("RunRow", row | {"rollbacks": [], "tags": {}, "last": {}, "at_best": {}})
