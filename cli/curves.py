"""Following one log and keeping its curves, for `report` and `show`. A refresh reads only what is new."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from ..common.errors import ConfigError, JournalError, ResultbusError, needs_extra
from ..listeners.logs.base import FIRST_DATE, Hints, LogError, Request, StartedOver
from ..listeners.logs.columns import Column, Columns
from ..listeners.logs.reading import Log
from ..listeners.selection import closest_keys
from ..policies.offline.tracks import CountedValues, Strays, replaced_by
from ..trackers.events import Event, MetricsLogged, RolledBack, RunStarted
from ..trackers.journal.format import JOURNAL_NAME
from ..trackers.journal.state import RunState
from ..trackers.journal.stretches import Stretch
from ..trackers.journal.summary import glance
from ..trackers.thinning import Thinning
from .replay import run_folder
from .thinned import Curve, Cut, Floats, Points

with needs_extra("report"):
    import numpy as np

STEP = "step"
TIME = "time"
MOST_CURVES = 36
MOST_BUCKETS = 1000

# The key on the x axis places all the others, so it keeps more.
_BUCKETS_OF_X = 4000


class Monitored(NamedTuple):
    """A key that is charted as a monitor with this `reduce` counts it."""

    key: str
    reduce: str | None = None


class Latest(NamedTuple):
    """A key's last value in the log, with its step, and how many values the key has had."""

    step: int
    value: float
    total: int


class Line(NamedTuple):
    """A curve to draw. `xs` and `values` are logged values, among them each spike, NaN and infinity.

    Smooth or average the `means`, which stand at `mean_xs` and are over `counts` finite values each.
    """

    xs: Floats
    values: Floats
    mean_xs: Floats
    means: Floats
    counts: Floats


class FollowedRun:
    """The curves of the log at `source`: those of the first `most_curves` keys that `patterns` choose.

    `x` is `STEP`, `TIME` or a key. Time is in seconds of the run, without the waits between its jobs. The curve of the
    `monitored` key, by default the run's own, has the values that count, at the steps at which they do.
    `keys` are those whose `MetricsLogged` the caller of :meth:`news` needs.
    """

    def __init__(
        self,
        source: str,
        hints: Hints,
        *,
        patterns: list[str] | None = None,
        x: str = STEP,
        monitored: Monitored | None = None,
        keys: Collection[str] = (),
        buckets: int = MOST_BUCKETS,
        most_curves: int = MOST_CURVES,
    ) -> None:
        self.source = source
        self.x = x
        self.folder = run_folder(source)
        self.chosen = Thinning.of(metrics=patterns)
        self.monitored = monitored or self._monitored_by_summary()
        self._is_own_monitor = monitored is None
        self._hints, self._keys, self._buckets, self._most_curves = hints, keys, buckets, most_curves
        self._is_final = False
        self.log = self._new_log()
        self._begin({})

    @property
    def name(self) -> str:
        return self.log.name

    @property
    def state(self) -> RunState:
        return self._counted.state

    @property
    def keys(self) -> list[str]:
        """All that the patterns choose, whether or not there was room for their curves."""
        return [key for key, is_chosen in self._is_chosen.items() if is_chosen]

    def refresh(self, *, final: bool = False) -> bool:
        """Read what is new, and say whether there was any. With `final` the log is complete. Raises `LogError`."""
        return sum(1 for _ in self.news(final=final)) > 0

    def news(self, *, final: bool = False, progress: Callable[[float], object] | None = None) -> Iterator[Event]:
        """Like :meth:`refresh`, but it passes the events on. After a `StartedOver` they all come again."""
        self._is_final = final
        while True:
            self.log.request.progress = progress
            for event in self.log.read() if final else self.log.poll():
                self._hear(event)
                yield event
            curves: dict[str | None, Curve] = {None: self._counted_curve}
            curves.update(self._curves)
            monitored = (self._is_own_monitor and _monitored_by(self.state)) or self.monitored
            if monitored == self.monitored and all(curve.is_exact for curve in curves.values()):
                self._counted_curve.compact()
                return
            # Seldom: no summary has named the monitored key, or the steps have gone back into a thinned part.
            if monitored != self.monitored:
                del curves[None]
            self.monitored = monitored
            self.log = self._new_log()
            self._begin({key: curve.cuts for key, curve in curves.items()})
            yield StartedOver()

    def curve(self, key: str) -> Curve | None:
        """None if the key has no values, is not chosen, or came after the first `most_curves`."""
        if self.monitored and key == self.monitored.key:
            return self._counted_curve or None
        return self._curves.get(key) or None

    def line(self, key: str, buckets: int | None = None) -> Line | None:
        """The curve of `key` in at most so many buckets. None if there is none, or if :meth:`lack_of_x` says why."""
        curve = self.curve(key)
        if curve is None or self.lack_of_x():
            return None
        points, means, _ = curve.thinned(buckets)
        to_x = self._axis_for(points)
        xs, mean_xs = to_x(points.steps.astype(float), points.times), to_x(means.steps, means.times)
        return Line(xs, points.values, mean_xs, means.values, means.counts.astype(float))

    def on_line(self, key: str, steps: Iterable[int]) -> list[tuple[float, float]]:
        """The x of each step, and the last finite value of `key` that is kept up to it, or else the first."""
        curve = self.curve(key)
        points = curve.thinned().points.finite() if curve and not self.lack_of_x() else None
        if points is None or not len(points.steps):
            return []
        wanted = np.array(list(steps), float)
        before = np.maximum(np.searchsorted(points.steps, wanted, "right") - 1, 0)
        xs = self._axis_for(points)(wanted, np.interp(wanted, points.steps, points.times))
        return list(zip(xs.tolist(), points.values[before].tolist(), strict=True))

    def values_at(self, step: int) -> dict[str, float]:
        """Each key's value at a `step` of the monitored one. For those not kept, it reads the log once more."""
        if self._values_at[0] != step:
            self._values_at = (step, {})
        known = self._values_at[1]
        for key, latest in self.latest.items():
            if latest.step == step:
                known[key] = latest.value
            elif key in self._curves and self._curves[key].has_all_from(step):
                known[key] = self._curves[key].value_at(step)
        if unknown := self.latest.keys() - known.keys():
            known |= dict.fromkeys(unknown) | dict(self._logged_at(step, unknown))
        monitored = self._counted_curve.thinned().points

        def is_comparable(curve: Curve | None) -> bool:
            return not curve or not self._counted_curve or _counts_alike(monitored, curve.thinned().points)

        return {key: value for key, value in known.items() if value is not None and is_comparable(self.curve(key))}

    def lack_of_x(self) -> LogError | None:
        """Why the values so far cannot be placed on the x axis, if they cannot."""
        if self.x == STEP or self._is_by_clock or len(self._points_of_x().steps):
            return None
        if self.x == TIME:
            return LogError(f"{self.name}: has no times, which --x {TIME} needs")
        why = "no value of it is finite" if self.x in self.latest else closest_keys(self.x, self.latest)
        return LogError(f"{self.name}: has no {self.x!r} for --x; {why}")

    def report_strays(self, *, besides: Collection[str] = ()) -> None:
        """Say which values look like test scores, and so are in no curve."""
        for key in sorted(self._strays.keys() - {*besides}):
            self._strays[key].report(self.name, key)

    def _new_log(self) -> Log:
        keys = [*self._keys, self.monitored.key] if self.monitored else self._keys
        return Log(self.source, Request(list(dict.fromkeys(keys)), marks_void=True, in_bulk=True, **self._hints))

    def _logged_at(self, step: int, keys: set[str]) -> Iterator[tuple[str, float]]:
        log = self._new_log()
        for event in log.read() if self._is_final else log.poll():
            for key, column in event.by_key.items() if type(event) is Columns else ():
                if key in keys and len(places := np.flatnonzero(np.asarray(column.steps) == step)):
                    yield key, column.values[int(places[-1])]

    def _monitored_by_summary(self) -> Monitored | None:
        with suppress(OSError, JournalError):  # Reading the log says why.
            return _monitored_by(glance(self.folder / JOURNAL_NAME).state) if self.folder else None
        return None

    def _begin(self, cuts: Mapping[str | None, list[Cut]]) -> None:
        self.latest: dict[str, Latest] = {}
        """For each key, whether chosen or not."""
        self._cuts = cuts
        self._is_chosen: dict[str, bool] = {}
        self._curves: dict[str, Curve] = {}
        self._room = self._most_curves
        self._strays = defaultdict[str, Strays[tuple[int, float, float]]](Strays)
        self._counted = CountedValues[float]([self.monitored.key] if self.monitored else [])
        self._counted_curve = Curve(MOST_BUCKETS, cuts.get(None, ()))
        self._repeats: tuple[int | None, float, int] = (None, 0.0, 0)
        """The step of the last monitored value, and the sum and the number of those at that step."""
        self._x_points: Points | None = None
        self._values_at: tuple[int | None, dict[str, float | None]] = (None, {})
        self._first_time = math.inf
        self._last_time = self._waited = 0.0

    def _hear(self, event: Event) -> None:
        if type(event) is Columns:
            self._hear_columns(event)
        elif type(event) is MetricsLogged:
            if self.monitored:
                for step, value, time in self._counted.sift(self.monitored.key, event, event.time - self._waited):
                    self._count(step, value, time)
        elif type(event) is StartedOver:
            self._begin({})
        elif type(event) is not Stretch:
            self._hear_rare(event)

    def _hear_rare(self, event: Event) -> None:
        if type(event) is RunStarted and event.time >= FIRST_DATE:
            if not self.latest:
                self._first_time = event.time
            elif self._last_time >= FIRST_DATE:
                self._waited = max(event.time - self._last_time, self._waited)
        begins_run = self._counted.note(event)
        is_drawn_on = type(event) is RolledBack  # What led to it is worth seeing, and no step comes twice.
        replacement = replaced_by(event, self.monitored.key) if self.monitored and not is_drawn_on else None
        if begins_run or replacement:
            first_step, points = replacement or (-math.inf, [])
            self._counted_curve.drop_from(first_step)
            self._repeats = (None, 0.0, 0)
            for step, value in points:
                self._count(step, value, event.time - self._waited)

    def _count(self, step: int, value: float, time: float) -> None:
        if self.monitored and self.monitored.reduce == "mean":
            last_step, total, count = self._repeats
            _, total, count = self._repeats = (
                (step, total + value, count + 1) if step == last_step else (step, value, 1)
            )
            value = total / count
        self._counted_curve.add(step, value, time)

    def _hear_columns(self, event: Columns) -> None:
        self._x_points = None
        self._counted_curve.compact()
        for key, column in event.by_key.items():
            if key not in self.latest:
                self._meet(key, column)
            total = self.latest[key].total if key in self.latest else 0
            self.latest[key] = Latest(column.steps[-1], column.values[-1], total + len(column.values))
            if key in self._curves:
                self._extend(key, column)
        self._last_time = max(self._last_time, event.time - self._waited)

    def _meet(self, key: str, column: Column) -> None:
        is_chosen = self._is_chosen[key] = self.chosen.lets_through(key)
        self._first_time = min(self._first_time, column.times[0] or math.inf)
        if key == self.x and key != STEP:
            self._curves[key] = Curve(_BUCKETS_OF_X, self._cuts.get(key, ()))
        elif is_chosen and self._room:
            self._curves[key] = Curve(self._buckets, self._cuts.get(key, ()))
            self._room -= 1

    def _extend(self, key: str, column: Column) -> None:
        curve, strays = self._curves[key], self._strays[key]
        steps, times = np.asarray(column.steps), np.asarray(column.times) - self._waited
        if (steps[1:] > steps[:-1]).all() and strays.take_rising(column.steps, column.values):
            curve.extend(Points(steps, times, np.asarray(column.values)))
        else:
            for point in zip(column.steps, column.values, times.tolist(), strict=True):
                for each in strays.sift(point[0], point[1], point):
                    curve.add(*each)
        curve.compact()

    @property
    def _is_by_clock(self) -> bool:
        """In a log without times, a key of that name serves."""
        return self.x == TIME and self._first_time < math.inf

    def _points_of_x(self) -> Points:
        if self._x_points is None:
            self._x_points = self._curves.get(self.x, Curve(2)).thinned().points.finite()
        return self._x_points

    def _axis_for(self, curve: Points) -> Callable[[Floats, Floats], Floats]:
        """What gives the x of some steps of a `curve`, from those and their times."""
        if self.x == STEP:
            return lambda steps, _: steps
        if self._is_by_clock:
            start = min(self._first_time, self.log.request.started_at or math.inf)
            return lambda _, times: np.maximum(times - (start if start >= FIRST_DATE else 0.0), 0.0)
        of_x = self._points_of_x()
        if _counts_alike(curve, of_x):
            return lambda steps, _: np.interp(steps, of_x.steps, of_x.values)
        return lambda _, times: np.interp(times, np.maximum.accumulate(of_x.times), of_x.values)


def require_readable(errors: Mapping[FollowedRun, ResultbusError | None]) -> None:
    """Raise if there is no run to show, or if a log cannot be read, which is most likely misspelt.

    A sweep has its crashes, and they belong in its table. So a run folder's error is raised only if all have one.
    """
    if not errors:
        raise ConfigError("no run meets the conditions", "--where")
    have_all_failed = all(errors.values())
    for run, error in errors.items():
        if error and (run.folder is None or have_all_failed):
            raise error


def lack_among(runs: Sequence[FollowedRun], other_keys: Iterable[str] = ()) -> ResultbusError | None:
    """What `--x` or `--metrics` names and none of the `runs` has. A misspelt pattern would only leave charts out."""
    having = [run for run in runs if run.latest]
    if having and all(run.lack_of_x() for run in having):
        return having[0].lack_of_x()
    keys = dict.fromkeys([*(key for run in having for key in run.latest), *other_keys])
    if keys and (pattern := runs[0].chosen.without_match(keys)) is not None:
        return ConfigError(f"{pattern!r} matches no key; {closest_keys(pattern, keys)}", "--metrics")
    return None


def _monitored_by(state: RunState) -> Monitored | None:
    named = state.standing or state.monitor
    return Monitored(named.metric, state.monitor.settings.get("reduce") if state.monitor else None) if named else None


def _counts_alike(curve: Points, other: Points) -> bool:
    """Whether the steps of two keys mean the same. One may count epochs, and the other batches.

    An evaluator's scores come late, so it is enough that both had come about as far when `curve` was last logged.
    """
    times: Floats = np.maximum.accumulate(other.times)
    if times[0] == times[-1]:
        return True
    before = other.steps[max(bisect_left(times, curve.times[-1]) - 1, 0)]
    after = other.steps[min(bisect_right(times, curve.times[-1]), len(times) - 1)]
    return bool(before / 2 <= curve.steps[-1] <= 2.0 * after)
