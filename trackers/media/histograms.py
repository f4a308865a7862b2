"""A histogram's stored form, and counting an array into one."""

import math
from typing import Any

from pydantic import BaseModel, ConfigDict

from .arrays import import_extra, to_array

_BINS = 64
# Beyond this, a square would overflow.
_LARGEST = 1e150


class Histogram(BaseModel):
    """`counts` has one for each two neighbours in `edges`. NaN and infinity are only counted, in `not_finite`."""

    model_config = ConfigDict(defer_build=True)

    edges: list[float]
    counts: list[int]
    min: float
    max: float
    sum: float
    sum_of_squares: float
    not_finite: int

    @classmethod
    def of(cls, value: Any) -> "Histogram":
        """Raises `InvalidValueError`. A NaN is none: gradients that have blown up must not end the run."""
        numpy = import_extra("numpy")
        given = to_array(value, "an array, a tensor or a list of numbers").ravel()
        # `clip` converts as it goes. A separate `astype` would be one more copy, which is slow for a large tensor.
        numbers = given[numpy.isfinite(given)].clip(-_LARGEST, _LARGEST, dtype="float64")
        low, high = (float(numbers.min()), float(numbers.max())) if numbers.size else (0.0, 0.0)
        # Bins need a width, also if all numbers are the same.
        margin = 0.0 if high - low > 1024 * math.ulp(max(-low, high)) else max(0.5, abs(high) * 1e-9)
        counts, edges = numpy.histogram(numbers, _BINS, (low - margin, high + margin))
        return cls(
            edges=edges.tolist(),
            counts=counts.tolist(),
            min=low,
            max=high,
            sum=numbers.sum(),
            sum_of_squares=min(numbers @ numbers, _LARGEST**2),
            not_finite=given.size - numbers.size,
        )

    def in_words(self) -> str:
        """How many numbers there are, and their range."""
        others = f", and {self.not_finite:,} that are not finite" * bool(self.not_finite)
        return f"{sum(self.counts):,} values from {self.min:.4g} to {self.max:.4g}{others}"
