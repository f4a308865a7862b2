"""A Weights & Biases run."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple, cast

from ...common.errors import StepError
from ...common.plain import Walker
from ...trackers.values import join_key, to_step
from .tracker import AttachedTracker, Logged, LoggerKind, add_kind, listen_to_methods

_DEFINED_EARLIER = (
    "this wandb run's define_metric was called before it was attached, and wandb does not tell what was defined. If it "
    "gave a `step_metric`, call it after building the policies; until then, the steps are counted 1, 2, 3"
)


class _Axes:
    """Which metric gives the step of which key, as `define_metric` has said, and where each of those stands."""

    def __init__(self) -> None:
        self.by_name: dict[str, str] = {}
        """A name may end in ``*``."""
        self.steps: dict[str, int] = {}
        self._unfit: set[str] = set()

    def of(self, key: str) -> str | None:
        patterns = (name for name in self.by_name if name.endswith("*") and key.startswith(name[:-1]))
        axis = self.by_name.get(key) or self.by_name.get(max(patterns, key=len, default=""))
        return None if axis in self._unfit else axis

    def note(self, data: Mapping[str, Any]) -> set[str]:
        """Take in a call's values, and return the axes that it gives."""
        given = {axis for axis in self.by_name.values() if _value_at(data, axis) is not None}
        for axis in given:
            step = None
            with suppress(ValueError):
                step = to_step(_value_at(data, axis))
            # A chart may be drawn over anything, such as the learning rate. Steps are whole, and do not go back.
            if step is None or step < self.steps.get(axis, -math.inf):
                self._unfit.add(axis)
            else:
                self.steps[axis] = step
        return given


class _Value(NamedTuple):
    """One value of a call, by our spelling of its key and by wandb's."""

    key: str
    dotted: str
    value: Any


class _Rows:
    """Reads a run's calls. wandb gathers calls with ``commit=False`` into one row, whose step metric may come last."""

    def __init__(self, tracker: AttachedTracker, *, was_defined_earlier: bool) -> None:
        self._tracker = tracker
        self._axes = _Axes()
        self._axes_in_row: set[str] = set()
        self._waiting: list[_Value] = []
        self._was_defined_earlier = was_defined_earlier
        self._has_counted = False

    def define_metric(self, _: object, name: str, step_metric: Any = None, *rest: Any, **options: Any) -> None:
        if step_metric is not None:
            self._axes.by_name[name] = getattr(step_metric, "name", step_metric)
            self._was_defined_earlier = False

    def log(
        self, _: object, data: Mapping[str, Any], step: Any = None, commit: bool | None = None, *rest: Any, **more: Any
    ) -> list[Logged]:
        values = {**data, **dict(_dotted(data, self._tracker.thinning.monitored))}
        self._axes_in_row |= self._axes.note(data)
        if step is not None:  # The script has said which step it means, and will ask about that one.
            return [*self.end_row(), (values, step)]
        self._has_counted = True
        if not self._axes.by_name:
            return [(values, None)]
        self._waiting += _Leaves().of(values)
        if commit is not False:
            return self.end_row()
        known = {None, *self._axes_in_row}
        row = self._waiting
        self._waiting = [each for each in row if self._axes.of(each.dotted) not in known]
        return self._at_their_steps([each for each in row if self._axes.of(each.dotted) in known])

    def end_row(self, *arguments: Any, **options: Any) -> list[Logged]:
        """A row without its step metric gets the last value of that, as in wandb."""
        row = self._waiting
        self._waiting = []
        self._axes_in_row = set()
        return self._at_their_steps(row)

    def require_step(self, key: str) -> None:
        """Raise if a value of `key` has no step yet."""
        for each in self._waiting:
            if each.key == key:
                axis = self._axes.of(each.dotted)
                raise StepError(f"{key!r} waits for its step metric {axis!r}; log that before asking a policy")
        if self._was_defined_earlier and self._has_counted:
            self._tracker.warn_once("defined earlier", _DEFINED_EARLIER)

    def _at_their_steps(self, values: list[_Value]) -> list[Logged]:
        by_step: dict[int | None, dict[str, Any]] = {}
        for key, dotted, value in values:
            by_step.setdefault(self._axes.steps.get(self._axes.of(dotted) or ""), {})[key] = value
        return [(metrics, step) for step, metrics in by_step.items()]


class _Leaves(Walker):
    """Collects the values of a nested row. A mapping without an end counts as a value, which the tracker refuses."""

    def __init__(self) -> None:
        super().__init__()
        self._found: list[_Value] = []

    def of(self, row: Mapping[str, Any]) -> list[_Value]:
        self.copy(row, dict(row.items()))
        return self._found

    def convert(self, value: Any) -> None:
        if type(value) is not float and isinstance(value, Mapping):
            self.copy(value, value)
        else:
            self._add(value)

    def turn_back(self, parts: Any, note: str) -> None:
        self._add(parts)

    def _add(self, value: Any) -> None:
        names = [str(name) for name in self.path]
        self._found.append(_Value(reduce(join_key, names), ".".join(names), value))


def _dotted(data: Mapping[str, Any], monitored: Collection[str]) -> Iterator[tuple[str, Any]]:
    """The nested values that a policy asks for in wandb's spelling. All others would only be heard twice."""
    for key in monitored:
        if "." in key and key not in data:
            value = _value_at(data, key)
            if value is not None:
                yield key, value


def _value_at(data: object, dotted: str) -> Any:
    """The value that wandb calls `dotted`, or None. A name may have dots of its own."""
    if not isinstance(data, Mapping):
        return None
    values = cast("Mapping[str, Any]", data)
    if dotted in values:
        return values[dotted]
    dots = (at for at, letter in enumerate(dotted) if letter == ".")
    inner = (_value_at(values.get(dotted[:at]), dotted[at + 1 :]) for at in dots)
    return next((value for value in inner if value is not None), None)


def _connect(tracker: AttachedTracker, run: Any) -> None:
    # The definitions themselves are in wandb's own process, which has no call that gives them back.
    features = getattr(getattr(run, "_telemetry_obj", None), "feature", None)
    rows = _Rows(tracker, was_defined_earlier=bool(getattr(features, "metric", False)))
    tracker.attachment.catch_up = rows.require_step
    # `wandb.log` and the like were bound before anybody could attach. They are heard in the methods that they call.
    methods = {"log": rows.log, "_log": rows.log, "_define_metric": rows.define_metric, "_finish": rows.end_row}
    listen_to_methods(tracker, run, {name: read for name, read in methods.items() if hasattr(run, name)})


add_kind("wandb.sdk.wandb_run.Run", LoggerKind("a wandb run", _connect))
