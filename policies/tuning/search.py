"""Trying every stopping rule on every finished run at once, as arrays.

Each grid is in shares of the runs' own length and values, so that nothing here suits one kind of run.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...listeners.selection import MetricSelection
from ...listeners.series import Series
from .inputs import Curve, counts_from_zero

Floats = NDArray[np.floating[Any]]
Indices = NDArray[np.signedinteger[Any]]
Flags = NDArray[np.bool_]
Entry = dict[str, Any]

_SLOW_STARTS = (1 / 8, 1 / 4, 1 / 2)
_RUNS_DELAYED = 4

_OF_A_GOOD_GAIN = 0.25
"""A run has learnt if it gains this share of what the best tenth of the runs gain."""
_STIRRING = 0.05
"""And it has stopped waiting when it has gained this share."""
_SHORTEST_WAIT = 3
_LATEST = 5
_BEYOND = ((0.3, 0.25), (1.0, 0.5), (2.3, 0.75))
"""In units of its mean, about where a quarter, two thirds and nine tenths of an exponential tail lie. With each, the
most that it may take of what is left of the run."""
_LATER_BY = 0.6
"""The mean of that tail, as a share of the span of the take-offs. Waits for a lucky break have long tails."""

_DELTAS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05)
_SMOOTHINGS: tuple[dict[str, float], ...] = ({"mean": 3}, {"median": 5}, {"ema": 0.8})
_PATIENCES = 14
_TARGETS = 17

_FIRST_STEPS = 24
_LAST_STEPS = 48


class Curves:
    """A row per run and a column per evaluation. A row is NaN past its `last` one, and wherever it is not finite.

    `losses` is what a stop at each evaluation gives up, in the metric's unit, and `shares` what it has used by then.
    """

    def __init__(self, runs: Sequence[Curve], selection: MetricSelection) -> None:
        self.runs = runs
        self.selection = selection
        self.sign = 1 if selection.mode == "max" else -1
        self.last: Indices = np.array([len(run.values) - 1 for run in runs])
        self.values = self._as_rows([run.values for run in runs])
        self.bests: Floats = np.fmax.accumulate(self.values, axis=1)
        # A stop before any finite value is as bad as the run ever was.
        standing = np.where(np.isnan(self.bests), np.nanmin(self.values, axis=1, keepdims=True), self.bests)
        self.losses: Floats = self.bests[:, -1:] - standing
        self.shares: Floats = (np.arange(self.values.shape[1]) + 1) / (self.last[:, None] + 1)

    def smoothed(self, smooth: dict[str, float]) -> Floats:
        """The values as a monitor with this `smooth` has them. Its own code computes them, so they agree to the bit."""
        selection = MetricSelection(self.selection.key, mode=self.selection.mode, smooth=smooth)
        rows: list[list[float]] = []
        for run in self.runs:
            series = Series(selection)
            for index, value in enumerate(run.values):
                series.add(index, value)
            rows.append(series.values.tolist())
        return self._as_rows(rows)

    def latest_at(self, steps: Sequence[int]) -> Indices:
        """For each run and each of `steps`, its latest evaluation by then. A live run is asked at every step."""
        return np.maximum([np.searchsorted(run.steps, steps, side="right") - 1 for run in self.runs], 0)

    def _as_rows(self, rows: Sequence[Sequence[float]]) -> Floats:
        values = np.full((len(rows), self.last.max() + 1), np.nan)
        for index, row in enumerate(rows):
            values[index, : len(row)] = row
        return np.where(np.isfinite(values), self.sign * values, np.nan)


def _slow_starters(runs: Sequence[Curve]) -> list[Curve]:
    """Copies of some runs that sit at their first value for a long time, and only then learn as they did."""
    chosen = runs[:: max(len(runs) // _RUNS_DELAYED, 1)][:_RUNS_DELAYED]
    return [_delayed(run, max(round(share * len(run.values)), 1)) for run in chosen for share in _SLOW_STARTS]


def _delayed(run: Curve, evaluations: int) -> Curve:
    """A copy of the same length that first sits at its first value for so many `evaluations`."""
    first = next(value for value in run.values if np.isfinite(value))
    return Curve(run.name, run.steps, [*[first] * evaluations, *run.values][: len(run.values)])


def _counted_from_one(runs: Sequence[Curve]) -> list[Curve]:
    """If the logs count from 0, as those of Keras and Lightning do: the runs as a live run would number them."""
    if not counts_from_zero(runs):
        return []
    return [Curve(run.name, [step + 1 for step in run.steps], run.values) for run in runs]


class TakeOffs:
    """A run takes off at the evaluation by which it has made half of its gain. One that never learns has none.

    Until a run stirs, its values are noise. Among thousands of rules, some spare the few late runs only by the luck of
    that noise. So the copies that are made here wait with the noise of other runs.
    """

    def __init__(self, curves: Curves) -> None:
        self._runs = curves.runs
        gains = curves.losses[:, 0]
        good_gain = float(np.quantile(gains, 0.9))
        self._learners = np.flatnonzero((gains > 0) & (gains >= _OF_A_GOOD_GAIN * good_gain))
        self._waits = np.minimum((gains[:, None] - curves.losses <= _STIRRING * good_gain).sum(axis=1), curves.last + 1)
        self._rng = np.random.default_rng(0)
        self._at = (curves.losses <= gains[:, None] / 2).argmax(axis=1)
        self._bests = curves.bests[:, -1]

    @property
    def failures(self) -> int:
        """How many runs never learn and so end below those that do. A run that merely starts well is not among them."""
        if not len(self._learners):
            return 0
        others = np.delete(self._bests, self._learners)
        return int((others < self._bests[self._learners].min()).sum())

    def with_other_noise(self) -> list[Curve]:
        """A copy of each run, in their order."""
        return [self._copy(run, 0) if run in self._learners else each for run, each in enumerate(self._runs)]

    def later_ones(self) -> list[Curve]:
        """Copies of the latest runs that take off later still. Among n runs, the next is such a one once in n + 1.

        How much later is judged by how far the take-offs lie apart.
        """
        order = self._learners[np.argsort(-self._at[self._learners], kind="stable")][:_LATEST]
        if not len(order):
            return [self._runs[0]]
        at = self._at[order]
        latest = int(at[0])
        left = len(self._runs[int(order[0])].values) - int(at[0])
        # If all take off at one step, as at a drop of the learning rate, so will the next. One alone shows nothing.
        earliest = int(self._at[self._learners].min()) if len(order) > 1 else 0
        excess = max(float(at.mean() - at[-1]), _LATER_BY * (latest - earliest))
        return [
            self._copy(run, latest - int(own) + round(min(beyond * excess, most * left)))
            for run, own in zip(order, at, strict=True)
            for beyond, most in _BEYOND
        ]

    def _copy(self, run: int, delay: int) -> Curve:
        """It waits `delay` evaluations longer, with the values of another run that waited so long, if there is one."""
        copy = _delayed(self._runs[run], delay)
        wait = min(self._waits[run] + delay, len(copy.values))
        others = [other for other in np.flatnonzero(self._waits >= wait) if other != run]
        if not others or self._waits[run] < _SHORTEST_WAIT:
            return copy
        return copy._replace(values=[*self._runs[int(self._rng.choice(others))].values[:wait], *copy.values[wait:]])


class Trigger(NamedTuple):
    """A stopper without its `min_steps`, whether it says stop at each evaluation, and how many settings it has."""

    entry: Entry
    fires: Flags
    settings: int


Family = Callable[[Curves, int], Iterator[Trigger]]
"""Takes the curves, and how many of them are real runs, from which alone it may take its grid."""


def _targets(curves: Curves, real: int) -> Iterator[Trigger]:
    """Stop a run that is good enough. Where the good runs level off first, this saves what patience cannot."""
    levels = np.quantile(curves.bests[:real, -1], np.linspace(0.1, 0.9, _TARGETS))
    for level in sorted({_rounded(level, 4) for level in levels}, reverse=True):
        yield Trigger({"type": "target", "value": curves.sign * level}, curves.bests >= level, 1)


def stalls(curves: Curves, real: int) -> Iterator[Trigger]:
    """Early stopping: alone, and only for a run that has come half the usual way, which a slow starter has not."""
    best = float(np.median(curves.bests[:real, -1]))
    first = float(np.median(curves.bests[:real, -1] - curves.losses[:real, 0]))
    halfway = _rounded((first + best) / 2, 3)
    has_learnt = curves.bests >= halfway
    gate = {"type": "target", "value": curves.sign * halfway}
    relative = [{}, *({"min_relative_delta": share} for share in _DELTAS)]
    absolute = [{"min_delta": _rounded(share * abs(best), 1)} for share in _DELTAS]
    longest = max(float(np.median(curves.last[:real])) / 2, 1)
    patiences = sorted({round(patience) for patience in np.geomspace(1, longest, _PATIENCES)}, reverse=True)
    for smooth in (None, *_SMOOTHINGS):
        values = curves.values if smooth is None else curves.smoothed(smooth)
        deltas = relative + absolute if smooth is None else relative
        monitor = {} if smooth is None else {"monitor": curves.selection.settings() | {"smooth": smooth}}
        for delta, misses in zip(deltas, misses_in_a_row(values, deltas), strict=True):
            for patience in patiences:
                entry = {"type": "early_stopping", "patience": patience, **delta, **monitor}
                yield Trigger(entry, misses >= patience, len(entry) - 1)
                yield Trigger({"type": "all", "of": [entry, gate]}, (misses >= patience) & has_learnt, len(entry))


FAMILIES: tuple[Family, ...] = (_targets, stalls)


def misses_in_a_row(values: Floats, deltas: list[dict[str, float]]) -> Floats:
    """For each delta, run and evaluation, what `EarlyStopping` has counted by then."""
    absolute = np.array([[delta.get("min_delta", 0.0)] for delta in deltas])
    relative = np.array([[delta.get("min_relative_delta", 0.0)] for delta in deltas])
    last_gain = np.full((len(deltas), len(values)), np.nan)
    misses = np.zeros((*last_gain.shape, values.shape[1] + 1), np.float32)
    for index, column in enumerate(np.transpose(values)):
        gain = column - last_gain
        is_first_finite = np.isnan(last_gain) & ~np.isnan(column)
        is_gain = is_first_finite | (gain > np.maximum(absolute, relative * np.abs(last_gain)))
        last_gain = np.where(is_gain, column, last_gain)
        misses[..., index + 1] = np.where(is_gain, 0, misses[..., index] + 1)
    return misses[..., 1:].astype(np.float64)


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


class Rule(NamedTuple):
    """Which trigger with which `min_steps`, which `max_steps`, and whether it stops at a value that is not finite."""

    trigger: int
    limit: int
    on_divergence: bool


NEVER = Rule(0, 0, on_divergence=False)


class Search:
    """Where each rule stops each run. A rule is one trigger or none, with a `max_steps` or none.

    Its rows are the `count` real runs, then `slow` starters, `late` take-offs, `noisy` and `renumbered` copies of
    them, then the runs in `also`, which have no say in anything.
    `trigger_stops` and `limit_stops` hold an evaluation per row, and begin with the one for "none".
    """

    def __init__(
        self,
        runs: Sequence[Curve],
        selection: MetricSelection,
        families: Sequence[Family] = FAMILIES,
        also: Sequence[Curve] = (),
    ) -> None:
        slow = _slow_starters(runs)
        renumbered = _counted_from_one(runs)
        self.count = len(runs)
        self.slow = slice(len(runs), len(runs) + len(slow))
        self.take_offs = TakeOffs(Curves(runs, selection))
        late = self.take_offs.later_ones()
        noisy = self.take_offs.with_other_noise()
        self.late = slice(self.slow.stop, self.slow.stop + len(late))
        self.noisy = slice(self.late.stop, self.late.stop + len(noisy))
        self.renumbered = slice(self.noisy.stop, self.noisy.stop + len(renumbered))
        self.curves = curves = Curves([*runs, *slow, *late, *noisy, *renumbered, *also], selection)
        steps = np.unique(np.concatenate([run.steps for run in runs]))

        last_steps = _spread(steps[:-1][steps[:-1] >= max(run.steps[0] for run in runs)], _LAST_STEPS)[::-1]
        self._limits: list[int | None] = [None, *last_steps]
        self.limit_stops: Indices = np.vstack([curves.last, np.transpose(curves.latest_at(last_steps))])

        first_steps = _spread(steps[:-1], _FIRST_STEPS)
        begins = curves.latest_at(first_steps)
        self._entries: list[Entry | None] = [None]
        stops = [curves.last[None, :].astype(np.int32)]
        settings = [0]
        for trigger in (trigger for family in families for trigger in family(curves, self.count)):
            stops.append(np.transpose(_first_true(trigger.fires, begins, curves.last)).astype(np.int32))
            for step in first_steps:
                self._entries.append(trigger.entry | ({"min_steps": step} if step > max(steps[0], 0) else {}))
                settings.append(trigger.settings + (step > steps[0]))
        self.trigger_stops: Indices = np.vstack(stops)
        self.scale = abs(float(np.median(curves.bests[: self.count, -1])))
        """What a regret is a share of: the median best."""
        self.settings: Indices = np.array(settings)
        self.divergences = _first_true(np.isnan(curves.values), np.zeros_like(begins[:, :1]), curves.last)[:, 0]

    def entries(self, rule: Rule) -> list[Entry]:
        """The rule as a config's `stop`."""
        limit = self._limits[rule.limit]
        entries = [
            self._entries[rule.trigger],
            None if limit is None else {"type": "max_steps", "steps": limit},
            {"type": "divergence"} if rule.on_divergence else None,
        ]
        return [entry for entry in entries if entry]

    def stops(self, rule: Rule) -> Indices:
        """The evaluation at which the rule stops each row."""
        stops = np.minimum(self.trigger_stops[rule.trigger], self.limit_stops[rule.limit])
        return np.minimum(stops, self.divergences) if rule.on_divergence else stops

    def outcome(self, rule: Rule) -> tuple[Floats, Floats]:
        """For each row, the share of it that is used and what is given up, in the metric's unit."""
        rows = np.arange(len(self.curves.last))
        stops = self.stops(rule)
        return self.curves.shares[rows, stops], self.curves.losses[rows, stops]

    def share_of_gain_lost(self, rule: Rule) -> float:
        """How much of the way from its first value to its best the rule costs a run that learns, on average."""
        gains = self.curves.losses[: self.count, 0]
        losses = self.outcome(rule)[1][: self.count]
        return float((losses[gains > 0] / gains[gains > 0]).mean()) if gains.any() else 0.0

    def regret_of_later_take_off(self, rule: Rule) -> float:
        """What the rule would cost a run that begins to learn later than all that were seen."""
        return float(self.outcome(rule)[1][self.late].mean()) / self.scale

    def loss_of_slow_starters(self, rule: Rule) -> float:
        """The worst regret that the rule's trigger would cause among them, beyond that of its `max_steps`."""
        extra = self.outcome(rule)[1] - self.outcome(rule._replace(trigger=0))[1]
        return float(extra[self.slow].max()) / self.scale


def _spread(steps: Indices, count: int) -> list[int]:
    """Up to `count` of the `steps`, evenly, the first among them."""
    return sorted({int(steps[round(place)]) for place in np.linspace(0, len(steps) - 1, min(count, len(steps)))})


def _first_true(flags: Flags, begins: Indices, last: Indices) -> Indices:
    """For each row and each of its `begins`, the first column from there on that is set; or else its `last`."""
    columns = np.where(flags, np.arange(flags.shape[1], dtype=np.int32), np.int32(flags.shape[1]))
    following = np.minimum.accumulate(columns[:, ::-1], axis=1)[:, ::-1]
    return np.minimum(np.take_along_axis(following, begins, axis=1), last[:, None])
