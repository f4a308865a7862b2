"""The stoppers that are tried, each as a config entry and as where it says stop in every run at once.

Each grid is in shares of the runs' own length and values, so that nothing here suits one kind of run.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .curves import Curves, Flags, Floats

Entry = dict[str, Any]

_DELTAS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05)
_SMOOTHINGS: tuple[dict[str, float], ...] = ({"mean": 3}, {"median": 5}, {"ema": 0.8})
_PATIENCES = 14
_TARGETS = 17


class Trigger(NamedTuple):
    """A stopper without its `min_steps`, whether it says stop at each evaluation, and how many settings it has."""

    entry: Entry
    fires: Flags
    settings: int


Family = Callable[[Curves, int], Iterator[Trigger]]
"""Takes the curves, and how many of them are real runs, from which alone it may take its grid."""


def targets(curves: Curves, real: int) -> Iterator[Trigger]:
    """Stop a run that is good enough. Where the good runs level off first, this saves what patience cannot."""
    levels = np.quantile(curves.bests[:real, -1], np.linspace(0.1, 0.9, _TARGETS))
    for level in sorted({_rounded(level, 4) for level in levels}, reverse=True):
        yield Trigger({"type": "target", "value": curves.sign * level}, curves.bests >= level, 1)


def stalls(curves: Curves, real: int) -> Iterator[Trigger]:
    """Early stopping: alone, and only for a run that has come half the usual way, which a slow starter has not."""
    best = float(np.median(curves.bests[:real, -1]))
    first = float(np.median(curves.bests[:real, -1] - curves.losses[:real, 0]))
    halfway = _rounded((first + best) / 2, 3)
    has_learnt, gate = curves.bests >= halfway, {"type": "target", "value": curves.sign * halfway}
    relative = [{}, *({"min_relative_delta": share} for share in _DELTAS)]
    absolute = [{"min_delta": _rounded(share * abs(best), 1)} for share in _DELTAS]
    longest = max(float(np.median(curves.last[:real])) / 2, 1)
    patiences = sorted({round(patience) for patience in np.geomspace(1, longest, _PATIENCES)}, reverse=True)
    for smooth in (None, *_SMOOTHINGS):
        values, deltas = (curves.values, relative + absolute) if smooth is None else (curves.smoothed(smooth), relative)
        monitor = {} if smooth is None else {"monitor": curves.selection.settings() | {"smooth": smooth}}
        for delta, misses in zip(deltas, misses_in_a_row(values, deltas), strict=True):
            for patience in patiences:
                entry = {"type": "early_stopping", "patience": patience, **delta, **monitor}
                yield Trigger(entry, misses >= patience, len(entry) - 1)
                yield Trigger({"type": "all", "of": [entry, gate]}, (misses >= patience) & has_learnt, len(entry))


FAMILIES: tuple[Family, ...] = (targets, stalls)


def misses_in_a_row(values: Floats, deltas: list[dict[str, float]]) -> Floats:
    """For each delta, run and evaluation, what `EarlyStopping` has counted by then."""
    absolute, relative = (
        np.array([[delta.get(name, 0.0)] for delta in deltas]) for name in ("min_delta", "min_relative_delta")
    )
    last_gain = np.full((len(deltas), len(values)), np.nan)
    misses = np.zeros((*last_gain.shape, values.shape[1] + 1), np.float32)
    for index, column in enumerate(np.transpose(values)):
        gain = column - last_gain
        is_gain = (gain > np.maximum(absolute, relative * np.abs(last_gain))) | (
            np.isnan(last_gain) & ~np.isnan(column)
        )
        last_gain = np.where(is_gain, column, last_gain)
        misses[..., index + 1] = np.where(is_gain, 0, misses[..., index] + 1)
    return misses[..., 1:].astype(np.float64)


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")
