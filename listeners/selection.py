"""Naming the metric that a policy reads, and saying what "better" means for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ..trackers.common.capture import CLASSPATH, ConfigTracker, arguments_in
from ..trackers.common.classpaths import classpath_of
from ..trackers.common.errors import ConfigError, located, unknown
from ..trackers.common.recipe import Recipe
from ..trackers.common.settings import Count, Name, Text, checked
from ..trackers.values import join_key
from .smoothing import Smoothing

Mode = Literal["min", "max"]

_MODES: dict[str, Mode] = {"min": "min", "max": "max", "decrease": "min", "increase": "max"}


@dataclass(frozen=True, init=False, repr=False)
class MetricSelection(ConfigTracker):
    """Exactly one full key, and how to read it. ``MetricSelection("loss", "val", ...)`` equals ``"val/loss"``.

    `mode` is ``min`` or ``max`` and is never guessed; ``decrease``, ``increase`` and `maximize` are other spellings.
    Values at steps up to `warmup_steps` are ignored. `smooth` is ``{"median": N}``, ``{"mean": N}`` or
    ``{"ema": weight of the past}``, and makes every "best" mean the smoothed series. Past step `expect_within`,
    asking about a metric that was never logged is an error.
    """

    key: str
    mode: Mode
    warmup_steps: int | None
    smoothing: Smoothing | None
    """Internal. `smooth`, once it is read."""
    expect_within: int | None

    @checked
    def __init__(
        self,
        metric: Name,
        prefix: Text | None = None,
        *,
        mode: str | None = None,
        maximize: bool | None = None,
        warmup_steps: Count | None = None,
        smooth: Any = None,
        expect_within: Count | None = None,
    ) -> None:
        key = join_key(prefix, metric)
        with located("smooth"):
            smoothing = None if smooth is None else Smoothing.parse(smooth)
        # The class is frozen, so plain assignment is closed to its own constructor too.
        vars(self).update(
            key=key,
            mode=_read_mode(key, mode, maximize),
            warmup_steps=warmup_steps,
            smoothing=smoothing,
            expect_within=expect_within,
        )

    @classmethod
    def of(cls, selection: "MetricSelection | str | Mapping[str, Any]", mode: str | None = None) -> "MetricSelection":
        """Internal. From a selection, a key with a `mode`, or a mapping of settings."""
        if isinstance(selection, MetricSelection):
            chosen = selection
        else:
            settings = dict(selection) if isinstance(selection, Mapping) else {"metric": selection}
            if settings.get(CLASSPATH) == classpath_of(cls):  # A selection's own `config`.
                settings = arguments_in(settings, builds_nested=False)
            chosen = Recipe(cls, {"mode": mode} | settings).build()
        if mode is not None and _read_mode(chosen.key, mode, None) != chosen.mode:
            raise ConfigError(f"{mode!r} contradicts the mode {chosen.mode!r} of {chosen.key!r}", "mode")
        return chosen

    def gain(self, value: float, over: float) -> float:
        """By how much `value` is better than `over`; negative if it is worse."""
        return over - value if self.mode == "min" else value - over

    def settings(self) -> dict[str, Any]:
        """Internal. The mapping that :meth:`of` turns into an equal selection."""
        smooth = self.smoothing and {self.smoothing.kind: self.smoothing.amount}
        optional = {"warmup_steps": self.warmup_steps, "smooth": smooth, "expect_within": self.expect_within}
        return {"metric": self.key, "mode": self.mode} | {k: v for k, v in optional.items() if v is not None}

    def __repr__(self) -> str:
        return f"MetricSelection({', '.join(f'{name}={value!r}' for name, value in self.settings().items())})"


def _read_mode(key: str, mode: str | None, maximize: bool | None) -> Mode:
    by_flag = None if maximize is None else "max" if maximize else "min"
    if mode is None:
        if by_flag is None:
            raise ConfigError(f"missing; say 'min' if a lower {key!r} is better, or 'max' if a higher one is", "mode")
        return by_flag
    by_name = _MODES.get(mode.strip().lower())
    if by_name is None:
        raise ConfigError(unknown("mode", mode, _MODES), "mode")
    if by_flag not in (None, by_name):
        raise ConfigError(f"{mode!r} contradicts maximize={maximize}", "mode")
    return by_name
