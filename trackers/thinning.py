"""Choosing the values that one backend stores, by key and by cadence."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from ..common.settings.checks import Cadence, Texts, as_list, checked
from .events import Event, FrozenDict, MediaLogged, MetricsLogged, RunEnded, RunStarted


@dataclass(frozen=True)
class Thinning:
    """A backend's `every` (steps as an int, seconds as a float), its `metrics` patterns, and the exempt keys."""

    every: int | float | None = None
    metrics: tuple[str, ...] | None = None
    monitored: frozenset[str] = frozenset()

    @classmethod
    @checked
    def of(cls, every: Cadence | None = None, metrics: Texts | None = None) -> "Thinning":
        """Read the two settings as a user gives them. Raises `ConfigError`."""
        return cls(every, None if metrics is None else tuple(as_list(metrics)))

    @property
    def thins(self) -> bool:
        return self.every is not None or self.metrics is not None

    def or_else(self, other: "Thinning") -> "Thinning":
        """A copy that takes the settings of `other` where this one has none."""
        return Thinning(
            self.every or other.every, other.metrics if self.metrics is None else self.metrics, self.monitored
        )

    def lets_through(self, key: str) -> bool:
        """Whether the patterns choose `key`. One that starts with ``!`` takes keys away: alone, from all of them."""
        patterns = ("*",) if self.metrics is None else self.metrics
        dropped = [pattern[1:] for pattern in patterns if pattern.startswith("!")]
        chosen = [pattern for pattern in patterns if not pattern.startswith("!")]
        if dropped and not chosen:
            chosen = ["*"]
        return _matches(key, chosen) and not _matches(key, dropped)

    def without_match(self, keys: Collection[str]) -> str | None:
        """The first pattern that is to choose keys and matches none of `keys`."""
        choosing = (pattern for pattern in self.metrics or () if not pattern.startswith("!"))
        return next((pattern for pattern in choosing if not any(_matches(key, [pattern]) for key in keys)), None)


class _Value(NamedTuple):
    """A value that was passed over. It is text, so that a NaN survives being saved as JSON."""

    text: str
    step: int
    loop_step: int | None
    time: float


class Thinner:
    """Applies a :class:`Thinning` to a run's events. The outcome depends on those alone, and never on a clock.

    Each key is thinned on its own steps: it is stored at each multiple of `every`, or at its first step past one. A
    duration stores its first value, and then one per that long. When the run ends, each key's last value is stored.
    Media are thinned alike, but a file only by its key. The media in a `state` are those of the journal in `folder`.
    """

    def __init__(self, thinning: Thinning, state: Mapping[str, Any] | None = None, folder: Path = Path()) -> None:
        self.thinning = thinning
        state = state or {}
        self._stored: dict[str, tuple[int, float]] = dict(state.get("stored", {}))
        self._passed_over = {key: _Value(*value) for key, value in state.get("passed_over", {}).items()}
        self._media = {
            name: MediaLogged(**of, _source=folder / of["path"]) for name, of in state.get("media", {}).items()
        }
        """The latest of each key that was passed over."""
        self._has_ended: bool = state.get("has_ended", False)
        self._is_let_through: dict[str, bool] = {}

    def state(self) -> dict[str, Any]:
        """Plain data from which another thinner goes on."""
        return {
            "stored": {key: list(latest) for key, latest in self._stored.items()},
            "passed_over": {key: list(value) for key, value in self._passed_over.items()},
            "has_ended": self._has_ended,
            "media": {
                name: {each.name: getattr(event, each.name) for each in fields(event) if each.compare}
                for name, event in self._media.items()
            },
        }

    def by(self, thinning: Thinning) -> "Thinner":
        """Go on with other settings."""
        self.thinning = thinning
        self._is_let_through = {}
        return self

    def thin(self, event: Event) -> list[Event]:
        """What the backend stores for `event`."""
        if type(event) is MetricsLogged:
            kept = FrozenDict({key: value for key, value in event.metrics.items() if self._keeps(key, event)})
            return [MetricsLogged(kept, event.step, event.loop_step, time=event.time)] if kept else []
        if type(event) is MediaLogged:
            return [event] if self._keeps_media(event) else []
        if type(event) not in (RunStarted, RunEnded):
            return [event]
        last_values = [*self._last_values(), *self._media.values()] if type(event) is RunEnded else []
        self._stored = {}
        self._passed_over = {}
        self._media = {}
        self._has_ended = type(event) is RunEnded
        return [*last_values, event]

    def keys_if_none_matched(self) -> list[str]:
        """The keys that it has seen, if there are patterns and they chose none: those are probably misspelt."""
        return list(self._is_let_through) if self.thinning.metrics and not any(self._is_let_through.values()) else []

    def _keeps(self, key: str, event: MetricsLogged) -> bool:
        if key not in self._is_let_through:
            self._is_let_through[key] = self.thinning.lets_through(key)
        if key in self.thinning.monitored or (self._is_let_through[key] and self._is_due(key, event)):
            self._stored[key] = event.step, event.time
            self._passed_over.pop(key, None)
            return True
        if self._is_let_through[key]:
            self._passed_over[key] = _Value(repr(event.metrics[key]), event.step, event.loop_step, event.time)
        return False

    def _keeps_media(self, event: MediaLogged) -> bool:
        if not self._is_let_through.setdefault(event.key, self.thinning.lets_through(event.key)):
            return False
        name = f"{event.kind}\0{event.key}"  # A metric may have the same key.
        if event.kind != "file" and not self._is_due(name, event):
            self._media[name] = event
            return False
        self._stored[name] = event.step, event.time
        self._media.pop(name, None)
        return True

    def _is_due(self, key: str, event: MetricsLogged | MediaLogged) -> bool:
        every = self.thinning.every
        (step, time) = self._stored.get(key, (0, None))
        # A value that replaces a stored one must be stored too. And after the end, nothing would store a last value.
        if every is None or self._has_ended or (time is not None and event.step <= step):
            return True
        if isinstance(every, float):
            return time is None or not 0 <= event.time - time < every
        return event.step % every == 0 or event.step // every != step // every

    def _last_values(self) -> list[Event]:
        calls: dict[tuple[int, int | None, float], dict[str, float]] = {}
        for key, last in self._passed_over.items():
            calls.setdefault((last.step, last.loop_step, last.time), {})[key] = float(last.text)
        return [
            MetricsLogged(FrozenDict(values), step, loop_step, time=time)
            for (step, loop_step, time), values in calls.items()
        ]


def _matches(key: str, patterns: Iterable[str]) -> bool:
    return any(key == pattern or fnmatchcase(key, pattern) for pattern in patterns)
