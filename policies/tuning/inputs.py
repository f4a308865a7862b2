"""What tuning takes and gives: reading the runs, leaving out those that would mislead, and the result."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...common.errors import ResultbusError, first_few
from ...listeners.logs.base import Hints, LogError, Reading, Request
from ...listeners.logs.reading import Log, Source, is_source
from ...listeners.selection import MetricSelection, MissingMetricError
from ...trackers.events import DIVERGED_REASONS
from ..offline.tracks import PastRun, Tracks, points_of

FEWEST_RUNS = 5
ENOUGH_RUNS = 30
_FEWEST_EVALUATIONS = 3
_SAME_LENGTH = 0.1
_MOST_NAMED = 3


@dataclass(frozen=True)
class Expectation:
    """A config's `stop` for a `max_regret`, and what it did on runs that were held out of the search.

    All are shares: of a run's evaluations, or of the median best. From 30 runs on, an interval holds the mean
    about 9 times in 10.
    """

    max_regret: float
    stop: list[dict[str, Any]]
    training_saved: float
    training_saved_interval: tuple[float, float]
    mean_regret: float
    mean_regret_interval: tuple[float, float]
    worst_regret: float


@dataclass(frozen=True)
class Tuning(Expectation):
    """The rule for the `monitor`, from so many `runs`. An empty `stop` means: do not stop early.

    `notes` say what was left out and what to beware of. `trade_off` has the rules for smaller and larger regrets.
    """

    monitor: dict[str, Any]
    runs: int
    notes: list[str]
    trade_off: list[Expectation]


class Curve(NamedTuple):
    """A run's evaluations. `unfit` says why, if its log shows that it is of no use. `is_own`: resultbus ran it."""

    name: str
    steps: Sequence[int]
    values: Sequence[float]
    unfit: str | None = None
    has_repeats: bool = False
    is_own: bool = False
    has_strays: bool = False
    reading: Reading | None = None


class TuningError(ResultbusError, ValueError):
    """The runs cannot tell which rule is good."""


def read_curves(
    runs: Iterable[tuple[Any, PastRun]],
    selection: MetricSelection,
    hints: Hints,
    on_each: Callable[[int], object] = lambda done: None,
) -> list[Curve]:
    """A log that cannot be read gives an unfit curve, since a sweep has its crashes. If none can be, this raises."""
    curves: list[Curve] = []
    errors: list[Exception] = []
    for name, run in runs:
        try:
            curve = _from_log(run, selection, hints) if is_source(run) else Curve(f"run {name}", *points_of(run, name))
            curves.append(curve)
        except (LogError, MissingMetricError) as error:
            errors.append(error)
            curves.append(Curve(str(error), [], [], unfit="cannot be read"))
        on_each(len(curves))
    if errors and len(errors) == len(curves):
        raise errors[0]
    return curves


def fit_to_tune_on(runs: list[Curve], selection: MetricSelection) -> tuple[list[Curve], list[str]]:
    """The runs that show what a stop would have cost, and notes on the others. Raises :class:`TuningError`."""
    notes: list[str] = []

    def leave_out(why: str, is_unfit: Callable[[Curve], bool]) -> list[Curve]:
        if unfit := list(filter(is_unfit, runs)):
            notes.append(f"Left out {len(unfit)} that {why}: {_names(unfit)}")
        return [run for run in runs if not is_unfit(run)]

    for why in dict.fromkeys(run.unfit for run in runs if run.unfit):
        runs = leave_out(why, lambda run, why=why: run.unfit == why)
    runs = leave_out("have no finite value", lambda run: not any(map(math.isfinite, run.values)))
    runs = leave_out(
        f"have fewer than {_FEWEST_EVALUATIONS} evaluations", lambda run: len(run.values) < _FEWEST_EVALUATIONS
    )
    # Copies would be on both sides when runs are held out. Runs that never moved may well be equal.
    first_by_points = {repr((list(run.steps), list(run.values))): run for run in reversed(runs)}
    firsts = {id(run) for run in first_by_points.values()}
    runs = leave_out("repeat another", lambda run: id(run) not in firsts and len(set(run.values)) > 3)
    _refuse_if_stopped_early(runs, selection)
    if ends := [run.steps[-1] for run in runs if _ends_finite(run)]:
        usual = statistics.median(ends)
        if 2 * sum(abs(end - usual) <= _SAME_LENGTH * abs(usual) for end in ends) > len(ends):
            runs = leave_out(
                f"end well before the usual step {usual:.0f}, and so look cut short",
                lambda run: run.steps[-1] < (1 - _SAME_LENGTH) * usual and _ends_finite(run),
            )
        else:
            span = f"The runs end between step {min(ends)} and {max(ends)}"
            notes.append(f"{span}. If some were cut short, the regret is understated")
    if len(runs) < FEWEST_RUNS:
        problem = f"tuning needs at least {FEWEST_RUNS} runs that ran to their end, and there are {len(runs)}"
        raise TuningError(". ".join([problem, *notes, "`resultbus replay` tries a rule on any number"]))
    return runs, notes + _caveats(runs, selection)


def counts_from_zero(runs: Sequence[Curve]) -> bool:
    """Whether most runs have steps such as 0, 1, 2 or 99, 199, 299, which a run of ours would call one more."""

    def does(run: Curve) -> bool:
        return not run.is_own and run.steps[1] - run.steps[0] == run.steps[0] + 1

    return 2 * sum(map(does, runs)) > len(runs)


def _caveats(runs: list[Curve], selection: MetricSelection) -> list[str]:
    notes: list[str] = []
    if printed := next((run for run in runs if run.reading), None):
        notes.append(f"{printed.name} was read from {printed.reading}")
    if len(runs) < ENOUGH_RUNS:
        notes.append(f"{len(runs)} runs are few: on new ones the regret is often above the range that is shown")
    if repeating := [run for run in runs if run.has_repeats]:
        notes.append(
            f"{len(repeating)} repeat steps, of which the last values count (see `replay`): {_names(repeating)}"
        )
    if straying := [run for run in runs if run.has_strays]:
        what = "have a stray value such as a closing test score, which is left out"
        notes.append(f"{len(straying)} {what} (see `replay`): {_names(straying)}")
    if 2 * sum(not _ends_finite(run) for run in runs) > len(runs):
        notes.append("Most runs end in NaN, which is taken for divergence. If it is padding, remove it")
    if 2 * sum(_best_index(run, selection) == 0 for run in runs) > len(runs):
        notes.append(f"Most runs are best at their first evaluation. Check that the mode {selection.mode!r} is right")
    return notes


def _refuse_if_stopped_early(runs: list[Curve], selection: MetricSelection) -> None:
    """Early stopping leaves runs that end at different steps, but equally long after their best."""
    ends_by_wait: dict[int, list[int]] = {}
    for run in runs:
        last = max(index for index, value in enumerate(run.values) if math.isfinite(value))
        wait = last - _best_index(run, selection)
        shortest_wait = 1 if _ends_finite(run) else 2  # One value between the best and NaN is how a run diverges.
        if wait >= shortest_wait:
            ends_by_wait.setdefault(wait, []).append(run.steps[last])
    for wait, ends in ends_by_wait.items():
        if 2 * len(ends) > len(runs) >= FEWEST_RUNS and len(set(ends)) > 1:
            raise TuningError(
                f"{len(ends)} of the {len(runs)} runs end {wait} evaluations after their best, so early stopping has "
                "cut them short, and they hide what a stop costs. Tune on runs that ran to their end"
            )


def _best_index(run: Curve, selection: MetricSelection) -> int:
    finite = (index for index, value in enumerate(run.values) if math.isfinite(value))
    return max(finite, key=lambda index: selection.gain(run.values[index], 0))


def _ends_finite(run: Curve) -> bool:
    return math.isfinite(run.values[-1])


def _names(runs: list[Curve]) -> str:
    return first_few([run.name for run in runs], _MOST_NAMED)


def _from_log(source: Source, selection: MetricSelection, hints: Hints) -> Curve:
    key = selection.key
    log = Log(source, Request([key], only=True, marks_void=True, in_bulk=True, **hints))
    tracks = Tracks([key]).gather(log.read())
    track, state = tracks.by_key[key], tracks.state
    if not track:
        raise MissingMetricError(f"{log.name}: has no metric {key!r} to go by; {log.request.why_missing(key)}")
    track.reduce(selection.reduce or tracks.own_reduce)
    unfit = None
    if state.stop is not None and state.stop.reason not in ("max_steps", *DIVERGED_REASONS):
        unfit = "were stopped early, and so hide what came next"
    elif state.stop is None and state.status not in (None, "finished"):
        unfit = "failed, were killed or still run, and so hide what came next"
    elif track.went_back and track.dropped >= len(track):
        unfit = "go back to an earlier step, which replaces most of their values"
    has_repeats = bool(track.went_back or (track.repeats > len(track) and not tracks.has_loop) or tracks.runs > 1)
    has_strays = tracks.feed.strays[key].count > 0
    reading = log.request.readings.get(key)
    return Curve(log.name, track.steps, track.values, unfit, has_repeats, tracks.is_run, has_strays, reading)
