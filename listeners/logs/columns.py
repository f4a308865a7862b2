"""Telling which column of a table, or field of a record, holds the step and which the time."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime

from ...trackers.common.errors import unknown
from ...trackers.common.text import letters
from ...trackers.values import STEP_LIMIT
from .base import FIRST_DATE, LogError

ROW = "row"
# By precedence. An iteration often counts within its epoch. `train_loss_step` is a loss.
_QUALIFIERS = "(global|train|trainer|training|total|num|optimizer|current)*"
_STEP_NAMES = [
    re.compile(name)
    for name in ("step", f"{_QUALIFIERS}steps?", f"{_QUALIFIERS}epochs?", f"{_QUALIFIERS}iter(ation)?s?")
]
_TIME_NAMES = ("walltime", "timestamp", "datetime", "time")
_LAST_DATE = 1e11


def step_column(names: Iterable[str], chosen: str | None = None) -> str | None:
    """The `chosen` one among `names`, or else the one that is most like a step."""
    names = list(names)
    if chosen is not None:
        return chosen if chosen in names else next((name for name in names if letters(name) == letters(chosen)), None)
    return next((name for like in _STEP_NAMES for name in names if like.fullmatch(letters(name))), None)


def unknown_step_column(chosen: str, names: Iterable[str]) -> LogError:
    """The error for a `chosen` one that the log does not have."""
    return LogError(unknown("step column", chosen, [*list(names)[:50], ROW]))


def time_column(names: Iterable[str]) -> str | None:
    """The one among `names` that may hold the time."""
    by_letters = {letters(name): name for name in names}
    return next((by_letters[name] for name in _TIME_NAMES if name in by_letters), None)


def as_date(value: float | str | None) -> float | None:
    """Seconds since the Unix epoch, from those, from milliseconds or from ISO 8601. Nothing for a mere duration."""
    if isinstance(value, str):
        with suppress(ValueError, OverflowError, OSError):
            return datetime.fromisoformat(value.strip().replace("Z", "+00:00")).timestamp()
        return None
    if value is None or not FIRST_DATE <= value < 1000 * _LAST_DATE:
        return None
    return value if value < _LAST_DATE else value / 1000


def as_step(value: float | None, column: str, written: object) -> int:
    """`value` as a step, or an error that says how to choose another column."""
    if value is None or not math.isfinite(value) or value != int(value) or abs(value) >= STEP_LIMIT:
        raise LogError(
            f"the step ({column!r}) is {str(written)[:50]!r}, not a whole number; "
            f"mend that line, or choose another with --step-column NAME or --step-column {ROW}"
        )
    return int(value)
