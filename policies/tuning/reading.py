"""Reading the runs to tune on."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

from ...listeners.logs.base import LogError, Request
from ...listeners.logs.reading import Log, Source, each_run, is_source
from ...listeners.logs.summary import Summary
from ...listeners.logs.tracks import Tracks
from ...listeners.missing import MissingMetricError, closest_keys
from ...trackers.common.errors import ConfigError
from ...trackers.values import to_step
from ..base import DIVERGENCE
from .runs import Curve

PastRun = Source | Iterable[float] | Mapping[int, float]


def read_curves(
    runs: Iterable[tuple[Any, PastRun]],
    key: str,
    step_column: str | None,
    on_each: Callable[[int], object] = lambda done: None,
) -> list[Curve]:
    """A log that cannot be read gives an unfit curve, since a sweep has its crashes. If none can be, this raises."""
    curves: list[Curve] = []
    errors: list[Exception] = []
    for name, run in runs:
        try:
            curves.append(_from_log(run, key, step_column) if is_source(run) else _from_values(run, name))
        except (LogError, MissingMetricError) as error:
            errors.append(error)
            curves.append(Curve(str(error), [], [], unfit="cannot be read"))
        on_each(len(curves))
    if errors and len(errors) == len(curves):
        raise errors[0]
    return curves


def named_runs(runs: Any) -> Iterable[tuple[Any, PastRun]]:
    """Each run with its name or number. Among logs, a folder of runs stands for those."""
    if hasattr(runs, "items"):
        return runs.items()
    listed: list[Any] = [runs] if is_source(runs) else list(runs)
    return enumerate(each_run(listed) if all(map(is_source, listed)) else listed)


def _from_values(run: Any, name: str | int) -> Curve:
    """By step, or those of the steps 1, 2, 3."""
    try:
        points = sorted(cast("Mapping[int, float]", run).items()) if isinstance(run, Mapping) else [*enumerate(run, 1)]
        return Curve(f"run {name}", [to_step(step) for step, _ in points], [float(value) for _, value in points])
    except (TypeError, ValueError) as error:
        raise ConfigError(f"expected a log, or a run's values as numbers: {error}", "runs", name) from None


def _from_log(source: Source, key: str, step_column: str | None) -> Curve:
    log, summary = Log(source, Request([key], only=True, step_column=step_column)), Summary()
    tracks = Tracks([key]).gather(summary.noting(log.read()))
    if not (track := tracks.by_key[key]):
        raise MissingMetricError(f"{log.name}: has no metric {key!r} to go by; {closest_keys(key, log.request.seen)}")
    unfit = None
    if summary.stop is not None and summary.stop.reason not in ("max_steps", DIVERGENCE):
        unfit = "were stopped early, and so hide what came next"
    elif summary.stop is None and summary.status not in (None, "finished"):
        unfit = "failed, were killed or still run, and so hide what came next"
    elif track.went_back and summary.keys[key].count >= 2 * len(track):
        unfit = "go back to an earlier step, which replaces most of their values"
    has_repeats = bool(track.went_back or (track.repeats > len(track) and not tracks.has_loop) or tracks.runs > 1)
    return Curve(log.name, track.steps, track.values, unfit, has_repeats, is_own=tracks.is_run)
