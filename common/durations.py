"""Reading, writing and counting down lengths of time, and pacing what takes time."""

import math
import re
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar, cast

from .errors import ConfigError

_FORMS = "seconds as a number, '3h45m' (units d, h, m, s), 'HH:MM:SS', 'D-HH:MM:SS', 'DD:HH:MM:SS' or a timedelta"
_CLOCK = re.compile(r"(?:(\d+)[-:])?(\d+):([0-5]?\d):([0-5]?\d(?:\.\d+)?)")
_UNITS = re.compile("".join(rf"(?:(\d+(?:\.\d+)?) ?(?:{unit}) ?)?" for unit in ("d", "h", "min|m", "s")))
_UNIT_SECONDS = (86400, 3600, 60, 1)

TimeoutT = TypeVar("TimeoutT", bound=float | None)

SLOW_DISK_SECONDS = 0.0005
"""For a `Pacer` that looks for a file. A local disk answers in microseconds."""


def countdown(timeout: TimeoutT) -> Callable[[], TimeoutT]:
    """A function that gives what is left of `timeout`, so that several waits can share it. None stays None."""
    began = time.monotonic()
    return lambda: cast("TimeoutT", None if timeout is None else max(timeout - (time.monotonic() - began), 0.0))


def to_seconds(duration: object, *, may_be_zero: bool = False) -> float:
    """The positive length of `duration` in seconds. An ambiguous text such as ``12:30`` is refused."""
    try:
        seconds = _read(duration)
    except (TypeError, ValueError, OverflowError):
        raise ConfigError(f"cannot read {duration!r} as a duration; give {_FORMS}") from None
    if not (0 < seconds < math.inf or (may_be_zero and seconds == 0)):
        raise ConfigError(f"a duration must be positive and finite, got {duration!r}")
    return seconds


def _read(duration: object) -> float:
    if isinstance(duration, Mapping):
        duration = timedelta(**cast("Mapping[str, Any]", duration))
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    if isinstance(duration, int | float) and not isinstance(duration, bool):
        return float(duration)
    if isinstance(duration, str):
        text = duration.strip().lower()
        match = _CLOCK.fullmatch(text) or _UNITS.fullmatch(text)
        if text and match:
            return sum(float(count or 0) * unit for count, unit in zip(match.groups(), _UNIT_SECONDS, strict=True))
    raise ValueError(duration)


def format_duration(seconds: float) -> str:
    """A short form for people: ``4.2s``, ``3m05s``, ``26h10m``."""
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


class Pacer:
    """Lets a look that usually takes more than `slow_seconds` have a hundredth of the loop's time.

    However quick they are, two looks are at least `pause_seconds` apart.
    """

    def __init__(self, slow_seconds: float, pause_seconds: float = 0.0) -> None:
        self._slow_seconds = slow_seconds
        self._pause_seconds = pause_seconds
        self._began = self._last_cost = self._next_look = 0.0

    def may_look(self) -> bool:
        """Whether it is time. A look that follows is timed from here."""
        self._began = time.monotonic()
        return self._began >= self._next_look

    def has_looked(self) -> None:
        """The look is over. The next one is put off if this one and the one before were slow; one may be chance."""
        cost = time.monotonic() - self._began
        is_slow = cost > self._slow_seconds and self._last_cost > self._slow_seconds
        self._next_look = self._began + (100 * min(cost, self._last_cost) if is_slow else self._pause_seconds)
        self._last_cost = cost
