"""Reading the runs to tune on, and leaving out those that would mislead."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, cast

from ...listeners.logs.base import Request
from ...listeners.logs.reading import Log, Source, is_source
from ...listeners.logs.summary import Summary
from ...listeners.logs.tracks import Tracks
from ...listeners.missing import MissingMetricError, closest_keys
from ...listeners.selection import MetricSelection
from ...trackers.common.errors import ConfigError, ResultbusError

PastRun = Source | Iterable[float] | Mapping[int, float]

FEWEST_RUNS = 5
ENOUGH_RUNS = 30
_FEWEST_EVALUATIONS = 3
_SAME_LENGTH = 0.1
_MOST_NAMED = 3


class Curve(NamedTuple):
    """A run's evaluations. `unfinished` says why, if its log shows that it did not run to its end."""

    name: str
    steps: Sequence[int]
    values: Sequence[float]
    unfinished: str | None = None


class TuningError(ResultbusError, ValueError):
    """The runs cannot tell which rule is good."""


def read_curve(run: PastRun, number: int, key: str, step_column: str | None) -> Curve:
    """From a log, from values by step, or from the values of the steps 1, 2, 3."""
    if not is_source(run):
        try:
            points = (
                sorted(cast("Mapping[int, float]", run).items())
                if isinstance(run, Mapping)
                else list(enumerate(cast("Iterable[float]", run), 1))
            )
            return Curve(f"run {number}", [int(step) for step, _ in points], [float(value) for _, value in points])
        except (TypeError, ValueError) as error:
            raise ConfigError(f"expected a log, or a run's values as numbers: {error}", "runs", number) from None
    log, summary = Log(run, Request([key], only=True, step_column=step_column)), Summary()
    track = Tracks([key]).gather(summary.noting(log.read())).by_key[key]
    if not track:
        raise MissingMetricError(f"{log.name}: has no metric {key!r} to go by; {closest_keys(key, log.request.seen)}")
    unfinished = None
    if summary.stop is not None and summary.stop.reason != "max_steps":
        unfinished = "were stopped early" if summary.stop.reason != "divergence" else None
    elif summary.status not in (None, "finished"):
        unfinished = "failed, were killed or still run"
    return Curve(log.name, track.steps, track.values, unfinished)


def fit_to_tune_on(runs: list[Curve], selection: MetricSelection) -> tuple[list[Curve], list[str]]:
    """The runs that show what a stop would have cost, and notes on the others. Raises :class:`TuningError`."""
    notes: list[str] = []

    def leave_out(why: str, unfit: list[Curve]) -> list[Curve]:
        if unfit:
            names = ", ".join(run.name for run in unfit[:_MOST_NAMED]) + ", ..." * (len(unfit) > _MOST_NAMED)
            notes.append(f"Left out {len(unfit)} that {why}: {names}")
        ids = set(map(id, unfit))
        return [run for run in runs if id(run) not in ids]

    runs = leave_out("have no finite value", [run for run in runs if not any(map(math.isfinite, run.values))])
    runs = leave_out(
        f"have fewer than {_FEWEST_EVALUATIONS} evaluations",
        [run for run in runs if len(run.values) < _FEWEST_EVALUATIONS],
    )
    for why in dict.fromkeys(run.unfinished for run in runs if run.unfinished):
        runs = leave_out(f"{why}, and so hide what came next", [run for run in runs if run.unfinished == why])
    # Copies would be on both sides when runs are held out. Runs that never moved may well be equal.
    firsts = {repr((list(run.steps), list(run.values))): id(run) for run in reversed(runs)}
    runs = leave_out(
        "repeat another", [run for run in runs if id(run) not in firsts.values() and len(set(run.values)) > 3]
    )
    if runs:
        usual = statistics.median(run.steps[-1] for run in runs)
        if 2 * sum(abs(run.steps[-1] - usual) <= _SAME_LENGTH * abs(usual) for run in runs) > len(runs):
            short = [
                run for run in runs if run.steps[-1] < (1 - _SAME_LENGTH) * usual and math.isfinite(run.values[-1])
            ]
            runs = leave_out(f"end well before the usual step {usual:.0f}, and so look cut short", short)
        else:
            notes.append(_about_lengths(runs, selection))
    if len(runs) < FEWEST_RUNS:
        problem = f"tuning needs at least {FEWEST_RUNS} runs that ran to their end, and there are {len(runs)}"
        raise TuningError(". ".join([problem, *notes, "`resultbus replay` tries a rule on any number"]))
    if len(runs) < ENOUGH_RUNS:
        notes.append(f"{len(runs)} runs are few: a loss that hits one run in {len(runs)} may well not show among them")
    return runs, notes


def _about_lengths(runs: list[Curve], selection: MetricSelection) -> str:
    def since_best(run: Curve) -> int:
        finite = (index for index, value in enumerate(run.values) if math.isfinite(value))
        return len(run.values) - 1 - max(finite, key=lambda index: selection.gain(run.values[index], 0))

    ((wait, count),) = Counter(map(since_best, runs)).most_common(1)
    if wait and 2 * count > len(runs) and len(runs) >= FEWEST_RUNS:
        raise TuningError(
            f"{count} of the {len(runs)} runs end {wait} evaluations after their best, so early stopping has cut them "
            "short, and they hide what a stop costs. Tune on runs that ran to their end"
        )
    ends = [run.steps[-1] for run in runs]
    return f"The runs end between step {min(ends)} and {max(ends)}. If some were cut short, the regret is understated"
