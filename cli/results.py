"""Asking about the rows of `read_runs`: `--where`, `--sort` and `--group-by`, with one meaning in every command.

A row may be any mapping with some of the keys of a `RunRow`, so a log that is no run of ours can have one too.
"""

import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar, get_args

from ..common.errors import ConfigError, did_you_mean, first_few, unknown
from ..common.plain import param_text
from ..common.text import matches
from ..listeners.logs.runs import RunRow
from ..trackers.journal.state import Outcome

T = TypeVar("T")
Row = Mapping[str, Any]
RowT = TypeVar("RowT", bound=Row)

SECTIONS = ("params", "last", "tags", "at_best")
"""The parts of a row that have keys of their own, in the order in which a bare name is looked for."""

STATUSES = ("running", *get_args(Outcome), "unreadable")

_COLUMNS = {name: name for name in RunRow.__annotations__ if name not in SECTIONS} | {"best": "best_value"}
# Scripts often have a `name` or a `mode` of their own, and whoever asks for one then means that.
_GIVE_WAY = ("run", "name", "mode", "monitor", "sweep", "reason", "alerts", "rollbacks")
_MOST_NAMES_LISTED = 30
# `float` takes any underscore between digits, but only one before thousands is part of a number: 64_32 is a name.
_JOINS_NUMBERS = re.compile(r"_(?!\d{3}(?!\d))")
_ONLY_SPELLING_IN_A_LIST = str.maketrans("()", "[]", " '\"")
_CONDITION = re.compile(r"\s*(?P<name>.+?)\s*(?P<sign><=|>=|!=|==|=|<|>)\s*(?P<value>.*?)\s*")
_SIGNS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
}


class Field(NamedTuple):
    """What the user has called `name`: the `key` in one of a row's `SECTIONS`, or for None in the row itself."""

    name: str
    section: str | None
    key: str

    def of(self, row: Row) -> Any:
        """Its value, or None if the run lacks it."""
        return (row if self.section is None else row.get(self.section, {})).get(self.key)

    def as_shown(self, row: Row) -> Any:
        """Like :meth:`of`, but a param that is set to None has a value: that text."""
        return "None" if self.section == "params" and row.get("params", {}).get(self.key, ...) is None else self.of(row)


class Fields:
    """Finds what a name means among all `rows`.

    A name that no run has raises `ConfigError`, unless it `may_come` later. Then it is listed in `awaited`.
    """

    def __init__(self, rows: Sequence[Row], *, may_come: bool = False) -> None:
        self._rows = rows
        self.may_come = may_come or not rows
        self.awaited: list[str] = []

    @cached_property
    def keys(self) -> dict[str, dict[str, Any]]:
        """Those of each section, in the order in which the runs have them."""
        merged: dict[str, dict[str, Any]] = {section: {} for section in SECTIONS}
        for row in self._rows:
            for section, keys in merged.items():
                keys.update(row.get(section, {}))
        return merged

    def one(self, name: str, flag: str) -> Field:
        """A column, a param, a metric's latest value or a tag, whichever comes first. ``tags.`` and the like choose."""
        if name in _GIVE_WAY and (own := next((each for each in ("params", "tags") if name in self.keys[each]), None)):
            return Field(name, own, name)
        if name in _COLUMNS:
            return Field(name, None, _COLUMNS[name])
        section, _, key = name.partition(".")
        places = [(section, key)] if section in SECTIONS else []
        for place, given in [*places, *((each, name) for each in SECTIONS)]:
            for spelling in (given, given.replace(".", "/")):
                if spelling in self.keys[place]:
                    return Field(name, place, spelling)
        # A tag is made up by whoever asks, and a metric need not have been logged at any best step.
        if section == "tags" or (section == "at_best" and key in self.keys["last"]):
            return Field(name, section, key)
        if not self.may_come:
            raise self._unknown(name, flag)
        self.awaited.append(name)
        return Field(name, "last", name)

    def several(self, given: Iterable[str], flag: str) -> list[Field]:
        """Each of `given` may have commas between names. A pattern such as ``test/*`` stands for all it matches."""
        fields: list[Field] = []
        for text in given:
            is_one = any(text in keys for keys in self.keys.values())
            for name in [text] if is_one else map(str.strip, text.split(",")):
                fields += [self.one(each, flag) for each in self._matching(name) or [name]]
        return list(dict.fromkeys(fields))

    def name_of(self, section: str, key: str) -> str:
        """The heading for a param or a tag, which is also what to ask for: the bare `key`, unless that is taken."""
        is_param = section == "tags" and key in self.keys["params"]
        return f"{section}.{key}" if is_param or (key in _COLUMNS and key not in _GIVE_WAY) else key

    def _matching(self, pattern: str) -> list[str]:
        section, _, rest = pattern.partition(".")
        if "*" not in pattern:
            return []
        if section in SECTIONS:
            return [f"{section}.{key}" for key in self.keys[section] if matches(key, [rest])]
        return [key for keys in self.keys.values() for key in keys if matches(key, [pattern])]

    def require_comparable(self, field: Field, sign: str, limit: str) -> None:
        """Raise for a `limit` that can only be a slip, as in ``lr=>0.1``. It would silently keep no run, or all."""
        if field[1:] == (None, "status") and limit.casefold() not in STATUSES:
            raise ConfigError(unknown("status", limit, STATUSES), "--where")
        is_equality = sign in ("=", "==", "!=")
        may_be_text = field.section == "tags" or limit.casefold() == "none" or self.may_come
        if as_number(limit) is not None or (is_equality and may_be_text):
            return
        values = [value for value in map(field.of, self._rows) if value is not None]
        if values and None not in map(as_number, values):
            raise ConfigError(
                f"{field.name} is a number in every run, so expected one after {sign!r}, got {limit!r}; "
                "repeat the flag for a second condition",
                "--where",
            )

    def _unknown(self, name: str, flag: str) -> ConfigError:
        keys = list(dict.fromkeys(key for section in ("last", "tags", "params") for key in self.keys[section]))
        listed = first_few(keys, _MOST_NAMES_LISTED)
        advice = did_you_mean(name, [*_COLUMNS, *keys])
        return ConfigError(
            f"no run has a column, param, metric or tag {name!r}{advice} (they have: {listed or 'only columns'})", flag
        )


def meeting(rows: Sequence[RowT], conditions: Iterable[str], fields: Fields) -> list[RowT]:
    """The rows that meet each condition, such as ``lr<0.01``. A run without the value meets none.

    A missing tag is an empty one, so ``verdict!=bad`` keeps the runs that nobody has judged.
    """
    for condition in conditions:
        parts = _CONDITION.fullmatch(condition)
        if parts is None:
            raise ConfigError(
                f"expected a condition such as 'lr<0.01' or 'optimizer=adam', got {condition!r}", "--where"
            )
        field = fields.one(parts["name"], "--where")
        fields.require_comparable(field, parts["sign"], parts["value"])
        holds = _SIGNS[parts["sign"]]
        limit = _comparable(parts["value"])
        missing = "" if field.section == "tags" and holds in (operator.eq, operator.ne) else None
        found = ((row, field.as_shown(row)) for row in rows)
        found = ((row, missing if value is None else value) for row, value in found)
        values = ((row, _comparable(value)) for row, value in found if value is not None)
        # A number and a text are unequal, but neither is less than the other.
        rows = [row for row, value in values if (value[0] == limit[0] or holds is operator.ne) and holds(value, limit)]
    return list(rows)


def in_order(items: Iterable[T], value_of: Callable[[T], Any], *, descending: bool) -> list[T]:
    """Sorted by their values. Those that have none, or NaN, come last either way."""
    having: list[tuple[tuple[int, float | str], T]] = []
    lacking: list[T] = []
    for item in items:
        value = value_of(item)
        if value is None or value != value:
            lacking.append(item)
        else:
            having.append((_comparable(value), item))
    having.sort(key=operator.itemgetter(0), reverse=descending)
    return [item for _, item in having] + lacking


class Spread(NamedTuple):
    """The `mean` and the sample standard deviation of `n` numbers. One number has no `std`."""

    n: int
    mean: float | None
    std: float | None

    @classmethod
    def of(cls, values: Iterable[Any]) -> "Spread":
        """Only numbers count. A NaN among them makes the mean one, since leaving it out would flatter the setting."""
        numbers = [number for number in map(as_number, values) if number is not None]
        if not numbers:
            return cls(0, None, None)
        first = numbers[0] if math.isfinite(numbers[0]) else 0.0  # So that equal numbers have a spread of exactly 0.
        mean = first + sum(number - first for number in numbers) / len(numbers)
        if len(numbers) == 1:
            return cls(1, mean, None)
        distance = math.hypot(*(number - mean for number in numbers))
        return cls(len(numbers), mean, distance / math.sqrt(len(numbers) - 1))


@dataclass
class Group(Generic[RowT]):
    """The `rows` of one setting. `params` has the values that they share, by the names that were asked for.

    `shown` has them for a table, which tells a param that is None from one that is missing.
    """

    params: dict[str, Any]
    shown: dict[str, Any]
    monitor: str | None
    mode: str | None
    rows: list[RowT]

    @property
    def best(self) -> Spread:
        """That of the runs' bests."""
        return Spread.of(row.get("best_value") for row in self.rows)

    def spread(self, field: Field) -> Spread:
        return Spread.of(map(field.of, self.rows))


def grouped(rows: Sequence[RowT], by: Sequence[Field]) -> list[Group[RowT]]:
    """A group for each combination of the values of `by`, with the best mean first.

    Runs with different monitors are never in one group. A run that cannot be read is in none, and a copy does not
    count beside its original.
    """
    listed = {row.get("run") for row in rows} - {None}
    groups: dict[object, Group[RowT]] = {}
    for row in rows:
        if row.get("status") != "unreadable" and row.get("copy_of") not in listed:
            params = {field.name: field.of(row) for field in by}
            monitor, mode = row.get("monitor"), row.get("mode")
            key = (monitor, mode, *map(identity, params.values()))
            group = groups.setdefault(key, Group(params, dict(params), monitor, mode, []))
            group.shown |= {field.name: field.as_shown(row) for field in by if group.shown[field.name] is None}
            group.rows.append(row)
    monitors = list(dict.fromkeys((group.monitor, group.mode) for group in groups.values()))

    def rank(group: Group[RowT]) -> tuple[bool, int, float]:
        mean = group.best.mean
        is_unranked = mean is None or math.isnan(mean)
        loss = 0.0 if mean is None or is_unranked else -mean if group.mode == "max" else mean
        return is_unranked, monitors.index((group.monitor, group.mode)), loss

    return sorted(groups.values(), key=rank)


def identity(value: Any) -> object:
    """The same for values that mean one setting: 1 and 1.0, or 0.001 and the text ``1e-3``, but not 1 and True."""
    number = value if type(value) is int else as_number(value)
    return None if value is None else param_text(value) if number is None or number != number else number


def as_number(value: Any) -> float | None:
    """None unless it is a number, or a text that spells one, as `1e-3` on a command line and in a tag."""
    if not (isinstance(value, bool) or (isinstance(value, str) and _JOINS_NUMBERS.search(value))):
        with suppress(ValueError, TypeError, OverflowError):
            return float(value)
    return None


def _comparable(value: Any) -> tuple[int, float | str]:
    """Numbers come before texts. A list is the same with any brackets, spaces and quotes."""
    number = as_number(value)
    if number is not None and not math.isnan(number):
        return 0, number
    text = param_text(value).casefold()
    return 1, text.translate(_ONLY_SPELLING_IN_A_LIST) if text.startswith(("[", "(")) else text
