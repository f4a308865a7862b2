"""Finding the cheapest stopping rule that stays within a regret."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import Field, SkipValidation

from ...common.errors import ConfigError, needs_extra
from ...common.settings.checks import Amount, checked
from ...listeners.logs.base import hints_of
from ...listeners.selection import MetricSelection
from ..offline.tracks import PastRun, named_runs
from .inputs import Curve, Tuning, counts_from_zero, fit_to_tune_on, read_curves

MaxRegret = Annotated[Amount, Field(lt=1)]

# A slow starter that loses this share of the median best to the rule is worth a word.
_NOTABLE_LOSS = 0.1
# And so is a rule that gives up this share of what the runs learn.
_NOTABLE_SHARE_OF_GAIN = 0.2


@checked
def tune(
    runs: SkipValidation[Iterable[PastRun] | Mapping[str, PastRun]],
    monitor: SkipValidation[MetricSelection | str | Mapping[str, Any]],
    *,
    mode: str | None = None,
    max_regret: MaxRegret = 0.01,
    step_column: str | None = None,
    pattern: str | None = None,
) -> Tuning:
    """The cheapest `stop` list whose mean regret on finished `runs` of one kind is within `max_regret`.

    A run is a log, its values by step, or a list of its values. Regret is what a run's best loses by the stop, as a
    share of the median best. Raises `TuningError` if the runs cannot tell, and `LogError` if none can be read.
    """
    selection = MetricSelection.of(monitor, mode)
    curves = read_curves(named_runs(runs), selection, hints_of(step_column, pattern))
    tuning, _ = tune_on(curves, selection, max_regret)
    return tuning


def tune_on(
    curves: list[Curve], selection: MetricSelection, max_regret: float
) -> tuple[Tuning, list[tuple[Curve, int]]]:
    """Tune on these curves. Also returns each run that was used, with the evaluation at which the rule stops it."""
    if selection.smoothing or selection.warmup_steps:
        raise ConfigError(
            "the search chooses `smooth` and `min_steps` itself; give only the metric and its mode", "monitor"
        )
    with needs_extra("tune"):
        from .choosing import Judge
        from .search import Search
    used, notes = fit_to_tune_on(curves, selection)
    search = Search(used, selection)
    judge = Judge(search, max_regret)
    rule, expected = judge.within(max_regret)
    if search.loss_of_slow_starters(rule) > _NOTABLE_LOSS:
        notes.append("A run that sits at its first value for long and only then learns would lose much to this rule")
    failures = search.take_offs.failures
    if 2 * failures >= len(used):
        notes.append(
            f"{failures} of the {len(used)} runs never learn, so the median best, {search.scale:.3g}, is that of a "
            "failure and a poor scale for the regret. If you would not wait for such runs, tune on the others"
        )
    if search.share_of_gain_lost(rule) > _NOTABLE_SHARE_OF_GAIN:
        notes.append(
            "The rule gives up much of what the runs learn, which is small beside their best; allow less regret"
        )
    if counts_from_zero(used) and "steps" in repr(expected.stop):
        notes.append(
            "These logs count from 0, and a run of resultbus from 1. For such a run, add 1 to each number of steps"
        )
    trade_off = [judge.within(limit)[1] for limit in judge.limits]
    tuning = Tuning(**vars(expected), monitor=selection.settings(), runs=len(used), notes=notes, trade_off=trade_off)
    return tuning, list(zip(used, search.stops(rule).tolist(), strict=False))
