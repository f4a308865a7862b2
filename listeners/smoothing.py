"""Trailing smoothers for noisy metrics."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any, cast

from pydantic import Field

from ..trackers.common.errors import ConfigError
from ..trackers.common.settings import Amount, PositiveCount, check_names, checked


@dataclass(frozen=True)
class Smoothing:
    """`kind` is ``median`` or ``mean`` over `amount` values, or ``ema`` with `amount` as the weight of the past."""

    kind: str
    amount: float

    @classmethod
    def parse(cls, setting: object) -> "Smoothing":
        """Read ``{median: N}``, ``{mean: N}`` or ``{ema: weight}``."""
        given = dict(cast("Mapping[str, Any]", setting)) if isinstance(setting, Mapping) else {}
        if len(given) != 1:
            raise ConfigError(f"expected one of {{median: N}}, {{mean: N}} or {{ema: weight}}, got {setting!r}")
        check_names(given, ["median", "mean", "ema"])
        return cls(next(iter(given)), _checked_amount(**given))

    def apply(self, value: float, earlier_raw: Iterable[float], earlier_smoothed: Iterable[float]) -> float:
        """Smooth `value`, given the earlier values with the newest first. Non-finite values stay out of it."""
        if not math.isfinite(value):
            return value
        if self.kind == "ema":
            past = next(filter(math.isfinite, earlier_smoothed), value)
            window, result = [past, value], self.amount * past + (1 - self.amount) * value
        else:
            window = [value, *islice(filter(math.isfinite, earlier_raw), int(self.amount) - 1)]
            result = statistics.median(window) if self.kind == "median" else _mean(window)
        # Rounding must not move a flat series, or a plateau would look like a gain.
        return min(max(result, min(window)), max(window))


def _mean(values: list[float]) -> float:
    try:
        return statistics.fmean(values)
    except OverflowError:
        return sum(value / len(values) for value in values)


@checked
def _checked_amount(
    median: PositiveCount = 0, mean: PositiveCount = 0, ema: Annotated[Amount, Field(lt=1)] = 0
) -> float:
    return median or mean or ema
