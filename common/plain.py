"""Turning any object into text or JSON-like data. None of the libraries whose objects it knows is imported here.

:class:`Walker` goes through nested data. Its subclasses say what each value becomes: in logged params, in an object's
`config`, and in a run's ``config.yaml``.
"""

import dataclasses
import json
import os
import sys
from collections.abc import Callable, Collection, Mapping, Set
from contextlib import suppress
from enum import Enum
from types import SimpleNamespace
from typing import Any, cast

from pydantic import BaseModel

from .secrets import redact, remember, with_masked_fields
from .settings.classes import ARGTYPES, CLASSPATH, importable_name

MAX_DEPTH = 32
"""How many levels of nested data are taken apart."""
SCALARS = (type(None), bool, int, float, str)
CONFIG_ATTRIBUTE = "_resultbus_config"
"""Where an object that knows its config holds it."""

CYCLE = "<contains itself>"
TOO_DEEP = "<nested too deeply>"
REPEATED = "<repeated too often>"

# Python neither prints nor parses a whole number of more than 4,300 decimal digits.
_MOST_BITS = 14_000

PartsOf = Callable[[Any], Collection[Any] | None]


def to_plain(value: Any, *, is_redacted: bool = True, spares: Callable[[Any], bool] | None = None) -> Any:
    """`value` as JSON-like data. What has no such form becomes its text, which `is_redacted` as by :func:`to_text`.

    Where the data would never end, a note such as ``<contains itself>`` stands in for the rest. The parts that it
    `spares` stay as they are.
    """
    return _Plain(is_redacted, spares).convert(value)


def to_text(value: object) -> str:
    """`value` as text that any backend can store, without the secrets that show in a text."""
    return redact(_as_text(value))


def _as_text(value: object) -> str:
    if hasattr(type(value), "get_secret_value"):  # pydantic's SecretStr prints as stars.
        remember(cast("Any", value).get_secret_value())
    value = value.value if isinstance(value, Enum) else value
    try:
        text = os.fsdecode(value) if isinstance(value, bytes) else str(value)
    except RecursionError:
        return TOO_DEEP
    except Exception:  # A framework may log an object that is only half built.
        return f"<{type(value).__name__} that cannot be printed>"
    # File names that are not UTF-8 come with lone surrogates, which no backend can store.
    return text.encode("utf-8", "backslashreplace").decode()


def param_text(value: Any) -> str:
    """A logged param for a backend that stores text: lists and mappings as JSON, the rest as Python prints it."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, tuple | dict) else str(value)


class Walker:
    """One pass, depth first, through nested data. It ends soon, whatever the data.

    A subclass says in `convert` what a value becomes, and calls `copy` for one that holds others. `copy` turns back
    at a container that holds itself, that lies too deep, or that has come up too often. A shared container is
    entered each time, as a list of sizes that two layers use should be. But 30 levels that each hold the next one
    twice would make a billion values, so repeats have an allowance, which grows with the data that is new.
    """

    deepest = 150
    """How many levels are entered. Python's own recursion, as in `repr`, can be trusted with this many."""

    def __init__(self) -> None:
        self.path: list[Any] = []
        """The keys and indices that lead to the value that is being converted."""
        self._entered: list[int] = []
        self._seen: dict[int, object] = {}  # Holds on to each, or another object could get its id.
        self._repeats_left = 10_000
        self._repeated_items_left = 2_000_000
        self._has_met_endless_model = False

    def convert(self, value: Any) -> Any:
        """What `value` becomes."""
        raise NotImplementedError

    def turn_back(self, parts: Any, note: str) -> Any:
        """What stands for a container that is not entered. `note` says why not."""
        return note

    def copy(self, container: Any, parts: Any) -> Any:
        """The `parts` of `container`, each converted: a dict if they are a mapping, and else a list."""
        if note := self._enter(container, len(parts)):
            return self.turn_back(parts, note)
        is_mapping = _is_mapping(parts)
        copied: Any = {} if is_mapping else [None] * len(parts)
        self.path.append(None)
        for key, item in parts.items() if is_mapping else enumerate(parts):
            self.path[-1] = key
            copied[key] = self.convert(item)
        self.path.pop()
        self._entered.pop()
        return copied

    def obstacle_in(self, value: object, parts_of: PartsOf) -> str | None:
        """The note for the first place in `value` at which `copy` would turn back; None if there is none.

        `parts_of` gives what a container holds, and None for any other value.
        """
        parts = parts_of(value)
        if parts is None:
            return None
        if note := self._enter(value, len(parts)):
            return note
        for part in parts:
            if note := self.obstacle_in(part, parts_of):
                break
        self._entered.pop()
        return note

    def can_dump(self, model: BaseModel) -> bool:
        """Whether pydantic would come to an end. After one no it stays no, or each inner model would be measured."""
        if not self._has_met_endless_model:
            self._has_met_endless_model = is_endless(model, parts_of)
        return not self._has_met_endless_model

    def _enter(self, container: object, size: int) -> str | None:
        if id(container) in self._entered:
            return CYCLE
        if len(self._entered) >= self.deepest:
            return TOO_DEEP
        if id(container) not in self._seen:
            self._seen[id(container)] = container
            self._repeats_left += size
            self._repeated_items_left += 30 * size
        elif size:
            if self._repeats_left <= 0 or self._repeated_items_left < size:
                return REPEATED
            self._repeats_left -= 1
            self._repeated_items_left -= size
        self._entered.append(id(container))
        return None


def is_endless(value: object, parts_of: PartsOf) -> bool:
    """Whether `value` can never be written out in full."""
    return type(value) not in SCALARS and Walker().obstacle_in(value, parts_of) is not None


def plain_parts(value: object) -> Collection[Any] | None:
    """What a dict, a list, a tuple or a set holds. None for anything else."""
    if isinstance(value, dict):
        return cast("dict[Any, Any]", value).values()
    return cast("Collection[Any]", value) if isinstance(value, list | tuple | set | frozenset) else None


def parts_of(value: Any) -> Collection[Any] | None:
    """What a collection, a dataclass, a pydantic model or a namespace holds. None for anything else."""
    if type(value) in SCALARS:
        return None
    if isinstance(value, Mapping):
        return list(cast("Mapping[Any, Any]", value).values())
    if _is_dataclass(value):
        return _all_fields(value).values()
    return plain_parts(fields_of(value) if isinstance(value, BaseModel) or _is_namespace(value) else value)


def as_mapping(value: Any, walker: Walker | None = None) -> Any:
    """The settings in a `ConfigTracker`, dataclass, pydantic model, namespace or OmegaConf config; else `value`."""
    if type(value) in (str, dict, list, tuple):
        return value
    if (config := recorded_config(value, typed=False)) is not None:
        return config
    if isinstance(value, BaseModel):
        if (walker or Walker()).can_dump(value):
            return _with_named_tuples(value.model_dump(by_alias=True, round_trip=True, warnings=False), value)
        excluded = {name for name, field in type(value).model_fields.items() if field.exclude}
        return {name: item for name, item in value if name not in excluded}
    if _is_dataclass(value):
        return _all_fields(value)
    if _is_namespace(value):
        return dict(value.__dict__)
    omegaconf = getattr(sys.modules.get("omegaconf"), "OmegaConf", None)
    if omegaconf is not None and omegaconf.is_config(value):
        return _resolved(omegaconf, value)
    return value


def fields_of(value: Any) -> dict[str, Any] | None:
    """The arguments that build an equal dataclass, pydantic model, namespace or named tuple."""
    if isinstance(value, BaseModel):
        fields = type(value).model_fields.items()
        aliases = {name: field.validation_alias for name, field in fields if isinstance(field.validation_alias, str)}
        return {aliases.get(name, name): item for name, item in value}
    if _is_namespace(value):
        return dict(value.__dict__)
    if _is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    is_named_tuple = hasattr(value, "_fields") and isinstance(value, tuple)
    return cast("Any", value)._asdict() if is_named_tuple else None


def recorded_config(value: object, *, typed: bool = True) -> dict[str, Any] | None:
    """A copy of the config that `value` holds, if any. Unless `typed`, it is for reading, and has no ``argtypes``."""
    attributes = getattr(value, "__dict__", None) or dict[str, Any]()
    return _ConfigCopy(typed).convert(attributes[CONFIG_ATTRIBUTE]) if CONFIG_ATTRIBUTE in attributes else None


class _Plain(Walker):
    def __init__(self, is_redacted: bool, spares: Callable[[Any], bool] | None) -> None:
        super().__init__()
        self._is_redacted = is_redacted
        self._text_of = to_text if is_redacted else _as_text
        self._spares = spares

    def convert(self, value: Any) -> Any:
        if type(value) is float or (self._spares is not None and self._spares(value)):
            return value
        given = value
        if isinstance(value, Enum):
            value = value.value
        elif hasattr(value, "tolist") and hasattr(value, "shape") and not isinstance(value, type):
            with suppress(Exception):  # A sparse tensor or one on the meta device has only its text.
                value = value.tolist()
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int):
            return int(value) if value.bit_length() <= _MOST_BITS else hex(value)
        if isinstance(value, float):
            return float(value)
        if len(self.path) >= MAX_DEPTH:
            return self.obstacle_in(value, parts_of) or importable_name(value) or self._text_of(value)
        value = as_mapping(value, self)
        if type(value) is str or not isinstance(value, Mapping | list | tuple | Set):
            return importable_name(value) or self._text_of(value)
        copied = self.copy(given, with_masked_fields(value) if self._is_redacted else value)
        if type(copied) is dict:
            return {to_text(key): item for key, item in cast("dict[Any, Any]", copied).items()}
        if type(copied) is list and isinstance(value, Set):
            return sorted(cast("list[Any]", copied), key=str)
        return cast("Any", copied)


class _ConfigCopy(Walker):
    """Copies a config's lists and dicts. Its other objects may be large, and are shared."""

    def __init__(self, typed: bool) -> None:
        super().__init__()
        self._typed = typed

    def convert(self, value: Any) -> Any:
        kind = value.__class__
        if kind is dict and not self._typed and CLASSPATH in value:
            return self.copy(value, {key: item for key, item in value.items() if key != ARGTYPES})
        return self.copy(value, value) if kind in (dict, list) else value

    def turn_back(self, parts: Any, note: str) -> Any:
        return parts


def _with_named_tuples(dumped: Any, value: Any) -> Any:
    """A model's dump with the named tuples of `value`. pydantic drops their names, and only those tell a secret."""
    kind: Any = dumped.__class__
    if kind is dict:
        parts = cast("Any", value if isinstance(value, Mapping) else {})
        if isinstance(value, BaseModel):
            aliases = {name: field.serialization_alias for name, field in type(value).model_fields.items()}
            parts = {aliases.get(name) or name: item for name, item in value}
        elif _is_dataclass(cast("object", value)):
            parts = _all_fields(value)
        return {key: _with_named_tuples(item, parts.get(key)) for key, item in dumped.items()}
    if kind not in (list, tuple) or not isinstance(value, list | tuple):
        return dumped
    items = cast("Any", value)
    if len(items) != len(dumped):
        return dumped
    parts = list(map(_with_named_tuples, dumped, items))
    return parts if kind is list else getattr(items, "_make", tuple[Any, ...])(parts)


def _is_mapping(parts: object) -> bool:
    return type(parts) is dict or (type(parts) is not list and isinstance(parts, Mapping))  # `Mapping` is slow to ask.


def _is_dataclass(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _all_fields(dataclass: Any) -> dict[str, Any]:
    return {field.name: getattr(dataclass, field.name, None) for field in dataclasses.fields(dataclass)}


def _is_namespace(value: object) -> bool:
    return isinstance(value, (SimpleNamespace, getattr(sys.modules.get("argparse"), "Namespace", SimpleNamespace)))


def _resolved(omegaconf: Any, config: Any) -> Any:
    """An interpolation that cannot be resolved stays as it is written, and costs no other value."""
    written = omegaconf.to_container(config, resolve=False)
    for key in range(len(written)) if omegaconf.is_list(config) else written:
        with suppress(Exception):
            item = config[key]
            written[key] = _resolved(omegaconf, item) if omegaconf.is_config(item) else item
    return written
