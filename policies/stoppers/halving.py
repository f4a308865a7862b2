"""Stopping a run that trails the other runs of its sweep."""

import math
import statistics
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import Annotated

from pydantic import Field

from ...common.errors import ConfigError, did_you_mean
from ...common.settings.checks import Cadence, Count, Number, PathSetting, PositiveCount, Texts, as_list, checked
from ...common.text import counted, matches
from ...listeners.adapter import ResultListenerAdapter
from ...listeners.series import Series
from ...trackers.base import ResultTracker
from ...trackers.events import SiblingsSeen
from ..base import Metric, Stop, TrackerOrLogger
from .gate import GatedStopper

_DEFAULT_GRACE = 0.1
# A run stops if this many siblings are clearly ahead, plus this share of all. So it takes 1 of 1, 2 of 2 to 5, 4 of 10
# and 13 of 49: the fewer there are, the larger a part of them must agree. docs/benchmarks.md has the outcome.
_FEW_AHEAD = 0.75
_SHARE_AHEAD = 0.25
# "Clearly" is by more than this much of the run's usual change between two evaluations, and of its recent gain.
_OF_A_CHANGE = 0.5
_OF_THE_GAIN = 0.1


class Halving(GatedStopper):
    """Stops a run that trails its siblings: the runs of its sweep, or those in `siblings`, that are comparable with it.

    They have the same script, monitor, fold and data set, and the same value of each param that `same` names. Runs that
    differ only in their seed are not compared.

    Runs are compared at a few *rungs*: after `grace` steps (a tenth of `max_steps`, their planned length), and each
    time that the steps have doubled. A run stops there if enough siblings were clearly better by the same share of
    their own length.

    With `reduction`, it follows Ray's ASHA instead: the rungs grow by that factor, and a run goes on only if its latest
    value is within the best ``1 / reduction`` of its siblings'.
    """

    @checked
    def __init__(
        self,
        result_tracker: TrackerOrLogger,
        metric_selection: Metric,
        max_steps: PositiveCount,
        *,
        grace: PositiveCount | None = None,
        reduction: Annotated[Number, Field(gt=1)] | None = None,
        siblings: PathSetting | None = None,
        same: Texts = (),
        min_steps: Count = 0,
        check_every: Cadence | None = None,
        mode: str | None = None,
    ) -> None:
        super().__init__(min_steps, check_every)
        if not isinstance(result_tracker, ResultTracker):
            raise ConfigError("halving compares the runs of a sweep, so it belongs in the `stop` of a run's config")
        if grace is not None and grace >= max_steps:
            raise ConfigError(f"must be less than max_steps, which is {max_steps}, or no run is ever compared", "grace")
        self.max_steps = max_steps
        self.reduction = reduction
        self.siblings = siblings
        self.same: Sequence[str] = as_list(same)
        self.listener = ResultListenerAdapter(result_tracker, metric_selection, mode=mode)
        # A first evaluation says next to nothing.
        self._rungs = _rungs(grace or max(round(_DEFAULT_GRACE * max_steps), 2), reduction or 2, max_steps)
        self._tracker = result_tracker
        self._look: Callable[[float, int], object] = self._have_no_siblings
        self._unchecked_params: Collection[str] | None = None
        self._seen: dict[float, SiblingsSeen] = {}
        self._judged: dict[tuple[float, int, float], str | None] = {}
        for event in result_tracker.past_events():
            if type(event) is SiblingsSeen:
                self._hear(event)
        result_tracker.bus.subscribe(self._hear, SiblingsSeen)

    def look_with(self, look: Callable[[float, int], object]) -> None:
        """Call ``look(rung, step)`` to have a `SiblingsSeen` published, now or at a later call."""
        self._look = look

    def know_params(self, keys: Collection[str]) -> None:
        """Have `same` checked against these `keys` at the first evaluation, by when a script has logged its params."""
        self._unchecked_params = keys

    def marks_of(self, series: Series) -> dict[float, tuple[float, float]]:
        """For each rung that a run with this `series` has passed, its value there and its best by then."""
        places = self._places(series.steps).items()
        return {rung: (series.values[index], self._best_of(series.values[: index + 1])) for rung, index in places}

    def marks_by_share(self, series: Series, planned_steps: int) -> dict[float, tuple[float, float]]:
        """The same for a run of another length. No value counts that came at a later share of it than the rung's."""
        marks: dict[float, tuple[float, float]] = {}
        for rung in self._rungs:
            step = rung * planned_steps / self.max_steps
            count = bisect_right(series.steps, step)
            if count and series.steps[-1] >= step:
                marks[rung] = (series.values[count - 1], self._best_of(series.values[:count]))
        return marks

    def verdict(self, step: int) -> Stop | None:
        view = self.listener.view
        view.expect_metric(step)
        with self._tracker.bus.lock:
            series = view.series
            if self._unchecked_params is not None and series.steps and series.steps[-1] > 0:
                self._require_same_among(self._unchecked_params)
                self._unchecked_params = None
            for rung, index in self._places(series.steps).items():
                if rung not in self._seen:
                    self._look(rung, step)
                seen = self._seen.get(rung)
                if seen is None or seen.step > step:
                    continue
                point = (rung, series.steps[index], series.values[index])
                if point not in self._judged:
                    self._judged[point] = (
                        self._why_it_trails(series, index, seen)
                        if self.reduction is None
                        else self._why_asha_stops_it(series, index, seen, self.reduction)
                    )
                if why := self._judged[point]:
                    return Stop(step, "halving", why)
        return None

    def _require_same_among(self, keys: Collection[str]) -> None:
        for name in self.same:
            if not any(matches(key, [name]) for key in keys):
                advice = did_you_mean(name, keys) or "; put it in `params`, or log it before the first evaluation"
                raise ConfigError(f"halving's `same` names {name!r}, and the run has no such param{advice}")

    def _hear(self, event: SiblingsSeen) -> None:
        if event.metric == self.listener.selection.key:  # The first look stands, also in a job that trains it again.
            self._seen.setdefault(event.rung, event)

    def _have_no_siblings(self, rung: float, step: int) -> None:
        advice = "it works in a run, in `replay_sweep` and in `resultbus replay --workers N`"
        self._tracker.warn_once("no siblings", f"halving has no siblings to compare with here; {advice}")

    def _places(self, steps: Sequence[int]) -> dict[float, int]:
        """The evaluation that stands for each rung that is passed. As in Ray, each takes the highest that is open."""
        places: dict[float, int] = {}
        open_rungs = list(self._rungs)
        index = -1
        while open_rungs:
            index = bisect_left(steps, open_rungs[0], index + 1)
            if index >= len(steps) or steps[index] >= self.max_steps:
                break
            highest = open_rungs.pop(bisect_right(open_rungs, steps[index]) - 1)
            places[highest] = index
        return places

    def _why_it_trails(self, series: Series, index: int, seen: SiblingsSeen) -> str | None:
        selection = self.listener.selection
        best = self._best_of(series.values[: index + 1])
        margin = self._margin(series, index)
        ahead = sum(math.isnan(best) or selection.gain(theirs, best) > margin for theirs in seen.bests)
        if ahead < _FEW_AHEAD + _SHARE_AHEAD * len(seen.bests):
            return None
        return (
            f"By step {series.steps[index]} {selection.key} had reached {best:.6g}; {ahead} of "
            f"{counted(len(seen.bests), 'sibling')} did clearly better, the best {self._best_of(seen.bests):.6g}."
        )

    def _why_asha_stops_it(self, series: Series, index: int, seen: SiblingsSeen, reduction: float) -> str | None:
        selection = self.listener.selection
        value = series.values[index]
        cutoff = _quantile([selection.gain(each, 0) for each in seen.values], 1 - 1 / reduction)
        if not selection.gain(value, 0) < cutoff:  # With a NaN on either side, it goes on.
            return None
        return (
            f"{selection.key} was {value:.6g} at step {series.steps[index]}, and to go on among "
            f"{counted(len(seen.values), 'sibling')} it needed {selection.gain(cutoff, 0):.6g}."
        )

    def _margin(self, series: Series, index: int) -> float:
        """What the run may still make up. One that hovers at chance level with all the others has lost nothing yet."""
        values = series.values[: index + 1]
        step = series.steps[index]
        later_half = values[max(bisect_right(series.steps, step / 2) - 1, 0) :]
        changes = [abs(other - one) for one, other in pairwise(later_half) if math.isfinite(other - one)]
        if not changes or not math.isfinite(values[-1]):
            return 0.0
        earlier = self._best_of(values[: max(bisect_right(series.steps, step * 3 / 4), 1)])
        gain = 0.0 if math.isnan(earlier) else self.listener.selection.gain(self._best_of(values), earlier)
        return max(_OF_A_CHANGE * statistics.median(changes), _OF_THE_GAIN * gain)

    def _best_of(self, values: Sequence[float]) -> float:
        choose = min if self.listener.selection.mode == "min" else max
        return choose(filter(math.isfinite, values), default=math.nan)


def _rungs(grace: int, factor: float, max_steps: int) -> tuple[float, ...]:
    count = int(math.log(max_steps / grace) / math.log(factor)) + 1
    if count > 1000:
        raise ConfigError(f"{factor} is so close to 1 that it gives {count:,} rungs", "reduction")
    return tuple(rung for power in range(count) if (rung := grace * factor**power) < max_steps)


def _quantile(values: list[float], share: float) -> float:
    """As NumPy works it out, to the last bit, so that a tie falls as it does in Ray. NaN if there are none."""
    if not values:
        return math.nan
    values = sorted(values)
    part, whole = math.modf((len(values) - 1) * (share * 100 / 100))
    low = values[int(whole)]
    high = values[min(int(whole) + 1, len(values) - 1)]
    return low + (high - low) * part if part < 0.5 else high - (high - low) * (1 - part)
