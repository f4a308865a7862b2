"""Naming the metric that a policy reads, what "better" means for it, and what was meant if it is never logged."""

import math
import re
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Annotated, Any, Literal, cast

from pydantic import Field

from ..common.errors import ConfigError, InvalidValueError, ResultbusError, closest, located, unknown
from ..common.settings.capture import CLASSPATH, ConfigTracker, arguments_in
from ..common.settings.checks import Amount, Count, Name, PositiveCount, Text, check_names, checked
from ..common.settings.classes import Recipe, classpath_of
from ..common.spelling import meant_by
from ..common.text import letters
from ..trackers.base import ResultTracker
from ..trackers.events import MetricsLogged, is_of_script
from ..trackers.values import join_key

Mode = Literal["min", "max"]
Reduce = Literal["mean", "last"]

_MODES: dict[str, Mode] = {"min": "min", "max": "max", "decrease": "min", "increase": "max"}
_TRAINING = ("train", "training")
_EVALUATION = ("val", "valid", "validation", "eval", "evaluation", "dev", "test", "testing")
_SPLIT_PREFIX = re.compile(rf"({'|'.join(_TRAINING + _EVALUATION)})[\W_]+(.+)")
_LONG_FOR_VAL = re.compile(r"(?<![a-z])valid(ation)?(?![a-z])")
# A dot in a number is no separator, and a sign such as that of bleu+ may tell two metrics apart.
_SEPARATORS = re.compile(r"[\s/_:-]|(?<!\d)\.")
_MOST_KEYS_LISTED = 10


@dataclass(frozen=True, init=False, repr=False)
class MetricSelection(ConfigTracker):
    """Exactly one full key, and how to read it. ``MetricSelection("loss", "val", ...)`` equals ``"val/loss"``.

    `mode` is ``min`` or ``max`` and is never guessed; ``decrease``, ``increase`` and `maximize` are other spellings.
    Values at steps up to `warmup_steps` are ignored. `smooth` is ``{"median": N}``, ``{"mean": N}`` or
    ``{"ema": weight of the past}``, and makes every "best" mean the smoothed series. Past step `expect_within`,
    asking about a metric that was never logged is an error. `reduce` says what counts of several values in one step,
    their ``mean`` or the ``last``. Without it, a run refuses them.
    """

    key: str
    mode: Mode
    warmup_steps: int | None
    smoothing: "Smoothing | None"
    """`smooth` once it is read, with its `kind` and its `amount`."""
    expect_within: int | None
    reduce: Reduce | None = None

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
        reduce: Reduce | None = None,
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
            reduce=reduce,
        )

    @classmethod
    def of(cls, selection: "MetricSelection | str | Mapping[str, Any]", mode: str | None = None) -> "MetricSelection":
        """Read a monitor as a user may give it: a selection, a key with a `mode`, or a mapping of settings."""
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
        """The mapping that :meth:`of` turns into an equal selection."""
        smooth = None if self.smoothing is None else {self.smoothing.kind: self.smoothing.amount}
        optional = {
            "warmup_steps": self.warmup_steps,
            "smooth": smooth,
            "expect_within": self.expect_within,
            "reduce": self.reduce,
        }
        return {"metric": self.key, "mode": self.mode} | {k: v for k, v in optional.items() if v is not None}

    def __repr__(self) -> str:
        return f"MetricSelection({', '.join(f'{name}={value!r}' for name, value in self.settings().items())})"


def _read_mode(key: str, mode: str | None, maximize: bool | None) -> Mode:
    by_flag: Mode | None = None
    if maximize is not None:
        by_flag = "max" if maximize else "min"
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
            window = [past, value]
            result = self.amount * past + (1 - self.amount) * value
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


class MissingMetricError(ResultbusError, LookupError):
    """A monitored metric is logged in another spelling, is overdue by `expect_within`, or is not in a stored log."""


class MissingMetric:
    """Watches the other keys for as long as the monitored one has not been logged."""

    def __init__(self, tracker: ResultTracker, selection: MetricSelection) -> None:
        self._tracker = tracker
        self._selection = selection
        self._keys: set[str] = set()
        self._misspelling: str | None = None
        self.look_alike: str | None = None
        """A key that may well be meant, though it could be another metric."""
        self._latest_step = self._steps_before = 0

    def resumed(self, step: int) -> None:
        """A fork resumes before it has logged anything, and its steps count from there."""
        if not self._keys:
            self._steps_before = step

    def saw(self, event: MetricsLogged) -> None:
        self._latest_step = event.counted_step
        for key in event.metrics:
            if key not in self._keys:
                self._keys.add(key)
                if _spelling(key) == _spelling(self._selection.key):
                    self._misspelling = key
                elif self.look_alike is None and _looks_like(key, self._selection.key):
                    self.look_alike = key

    def asked(self, step: int | None) -> None:
        """A policy was asked about `step`, or about the latest."""
        key = self._selection.key
        limit = self._selection.expect_within
        if limit is not None and (self._latest_step if step is None else step) > self._steps_before + limit:
            raise MissingMetricError(
                f"the monitored metric {key!r} was not logged within {limit} steps; {self._seen()}"
            )
        if key in self._tracker.unusable_values:
            raise MissingMetricError(self._tracker.unusable_values[key])
        if limit is not None:  # The user has said that it comes later.
            return
        if self._misspelling is not None:
            raise self.misspelt_as(self._misspelling)
        if self.look_alike is not None:
            message = f"the monitored metric {key!r} has not been logged, but {self.look_alike!r} has; is that meant?"
            self._tracker.warn_once(("look-alike", key), message)

    def misspelt_as(self, logged: str) -> MissingMetricError:
        return MissingMetricError(
            f"the monitored metric {self._selection.key!r} has not been logged, but {logged!r} has; monitor that key, "
            "or give the monitor `expect_within` if its own comes later"
        )

    def run_ended(self) -> None:
        key = self._selection.key
        message = f"the run ended without the monitored metric {key!r}, so it decided nothing; {self._seen()}"
        self._tracker.warn_once(("missing", key), message)

    def _seen(self) -> str:
        return closest_keys(self._selection.key, self._keys)


def log_numbers(tracker: ResultTracker, values: Mapping[str, Any], step: int | None) -> set[str]:
    """Log the numbers among what a framework gives. Returns the other keys."""
    try:
        tracker.log_metrics(values, step)
    except InvalidValueError as error:
        if not error.refused:
            raise
        note_no_number(tracker, values, error)
        return set(error.refused)
    return set()


def note_no_number(tracker: ResultTracker, values: Mapping[str, Any], error: InvalidValueError) -> None:
    """Take in that some of the `values` which a framework or a foreign logger gave were refused.

    They also log text and arrays, which are their own business. So the `error` is not raised into their call. But if a
    policy reads such a key and has no number for it, the next question raises.
    """
    for key in error.refused.keys() & tracker.thinning.monitored:
        problem = f"the monitored metric {error.refused[key]}, so it decides nothing"
        message = f"{problem}; log one number under that key, such as the mean"
        if isinstance(values.get(key), str | None):  # It may only stand in for an evaluation that is yet to come.
            tracker.warn_once(("missing", key), message)
        else:
            tracker.unusable_values[key] = message


def warn_of_absence(tracker: ResultTracker, key: str, logged: Iterable[str]) -> None:
    """Warn that a framework's first evaluation has not given the monitored `key`, unless a look-alike was named."""
    problem = f"the first evaluation is over, and the monitored metric {key!r} has not been logged"
    advice = "if it is meant to come later, give its monitor `expect_within`"
    tracker.warn_once(("look-alike", key), f"{problem}; {closest_keys(key, logged)}; {advice}")


def closest_keys(wanted: str, logged: Iterable[str]) -> str:
    """The end of a message about a metric that is missing."""
    nearest = closest(wanted, logged, _MOST_KEYS_LISTED)
    return f"the closest keys are {', '.join(map(repr, nearest))}" if nearest else "no metric was logged"


def is_evaluation(key: str) -> bool:
    """Whether a key is named like a score on held-out data, as ``val/loss`` and ``eval_accuracy`` are."""
    return _split(key)[0] in _EVALUATION


@lru_cache(maxsize=4096)
def resembles(logged: str, wanted: str) -> bool:
    """Whether a listener that waits for the key `wanted` would point out `logged`."""
    return _spelling(logged) == _spelling(wanted) or _looks_like(logged, wanted)


def _spelling(key: str) -> str:
    """The same for keys that differ only in letter case, in separators, or in how they shorten "validation"."""
    return _SEPARATORS.sub("", _LONG_FOR_VAL.sub("val", key.lower()))


def _looks_like(logged: str, wanted: str) -> bool:
    """Whether two keys differ only in their prefix, or as by a typo."""
    (logged_prefix, logged_name), (wanted_prefix, wanted_name) = _split(logged), _split(wanted)
    # train/loss, or just loss, nearly always comes before the first val/loss. That is a sparse evaluation.
    if logged_prefix in ("", *_TRAINING) and wanted_prefix not in ("", *_TRAINING):
        return False
    if logged_prefix in _EVALUATION and wanted_prefix in _TRAINING:  # An evaluation before training, as nanoGPT's.
        return False
    if is_of_script(wanted) and not is_of_script(logged):
        return False
    return logged_name == wanted_name or meant_by(wanted, [logged]) is not None


def _split(key: str) -> tuple[str, str]:
    prefix, _, name = key.lower().rpartition("/")
    if match := _SPLIT_PREFIX.fullmatch(name):
        prefix, name = match.groups()
    return letters(prefix), letters(name)
