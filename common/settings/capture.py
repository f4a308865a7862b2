"""Objects that remember the arguments they were built with, as plain data, and building them again from that."""

import dataclasses
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any, ClassVar, TypeVar, cast

from pydantic import BaseModel

from ..errors import ConfigError, located, unknown
from .classpaths import classpath_of, import_named, importable_name
from .nesting import MAX_DEPTH as MAX_DEPTH
from .nesting import Walk, plain_parts
from .recipe import Recipe, by_name, signature_of


@dataclass(frozen=True)
class _Kind:
    cls: type
    simplify: Callable[[Any], object]
    restore: Callable[[Any], object]


def _in_order(items: Any) -> list[object]:
    return sorted(items, key=repr)


def _refuse_iterator(_: object) -> object:
    raise ConfigError("was an iterator, which cannot be recorded; pass it to from_config by name")


# These names are stored in configs.
_KINDS = {
    "tuple": _Kind(tuple, list, tuple),
    "set": _Kind(set, _in_order, set),
    "frozenset": _Kind(frozenset, _in_order, frozenset),
    "range": _Kind(range, lambda steps: [steps.start, steps.stop, steps.step], lambda ends: range(*ends)),
    "dict": _Kind(Mapping, lambda mapping: [list(pair) for pair in mapping.items()], dict),
    "path": _Kind(PurePath, str, Path),
    "timedelta": _Kind(timedelta, timedelta.total_seconds, lambda seconds: timedelta(seconds=seconds)),
    "datetime": _Kind(datetime, datetime.isoformat, datetime.fromisoformat),
    "date": _Kind(date, date.isoformat, date.fromisoformat),
    "iterator": _Kind(Iterator, lambda _: None, _refuse_iterator),
}
_BY_NAME = "import"


def is_named_tuple(value: object) -> bool:
    """Whether `value` is a tuple with a class of its own, which is built from its fields."""
    return hasattr(value, "_fields") and isinstance(value, tuple)


def stand_in(value: object) -> tuple[str, object] | None:
    """The name of the kind of `value` and its simpler form, if it has one."""
    if (path := importable_name(value)) is not None:
        return _BY_NAME, path
    return next(((name, kind.simplify(value)) for name, kind in _KINDS.items() if isinstance(value, kind.cls)), None)


def restored(kind: str, simple: object) -> object:
    """The value that :func:`stand_in` was given. Raises :class:`ConfigError`."""
    if kind == _BY_NAME:
        return import_named(simple)
    if kind not in _KINDS:
        raise ConfigError(unknown("kind of argument", kind, [*_KINDS, _BY_NAME]))
    try:
        return _KINDS[kind].restore(simple)
    except ConfigError:
        raise
    except (TypeError, ValueError) as error:
        raise ConfigError(f"cannot make a {kind} of {simple!r}: {error}") from None


T = TypeVar("T", bound="ConfigTracker")

CLASSPATH = "classpath"
ARGTYPES = "argtypes"
_RECORD = "_resultbus_config"
_SCALARS = (type(None), bool, int, float, str)

# A class that is defined inside a function cannot be imported.
_local_classes: "weakref.WeakValueDictionary[str, type]" = weakref.WeakValueDictionary()


class _Config:
    """Unlike a property, this gives way if a subclass sets `self.config` to something of its own."""

    def __get__(self, instance: object, owner: type) -> dict[str, Any]:
        return cast("Any", self) if instance is None else config_of(instance)


class ConfigTracker:
    """Inherit this, and each instance has a `config`: its `classpath` and the arguments that it was built with.

    Defaults and ``**kwargs`` are included. An argument that has a config itself, a dataclass or a pydantic model nests.
    The config is plain data: a value that JSON lacks has a stand-in, and the key ``argtypes`` says what it was. An
    object that has none stays as it is. The arguments in `config_exclude` are neither recorded nor kept alive.
    """

    config = _Config()
    config_exclude: ClassVar[Collection[str]] = ()
    """Adds to the names that the base classes exclude."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for base in cls.__mro__[: cls.__mro__.index(ConfigTracker)]:
            if "__new__" in vars(base) and not issubclass(base, ConfigTracker):
                raise TypeError(f"{base.__name__} would hide the arguments; list ConfigTracker before it in the bases")
        if "<locals>" in cls.__qualname__:
            _local_classes[classpath_of(cls)] = cls

    def __new__(cls: type[T], *args: Any, **kwargs: Any) -> T:
        create: Any = super().__new__
        self: T = create(cls) if create is object.__new__ else create(cls, *args, **kwargs)
        # Arguments that do not fit are for `__init__` to refuse. Unpickling gives none, and brings the record along.
        with suppress(TypeError):
            vars(self)[_RECORD] = _describe(cls, by_name(cls, args, kwargs), depth=0)
        return self

    @classmethod
    def from_config(cls: type[T], config: Mapping[str, Any], /, **arguments: Any) -> T:
        """Like the function :func:`from_config`, for a config of this class or a subclass. `classpath` is optional."""
        named = cls if config.get(CLASSPATH) in (None, classpath_of(cls)) else _class_of(config)
        if not issubclass(named, cls):
            raise ConfigError(f"{config[CLASSPATH]!r} is not a subclass of {cls.__name__}", CLASSPATH)
        return _Reader(arguments).build_outermost(named, config)


def from_config(config: Mapping[str, Any], /, **arguments: Any) -> Any:
    """Build the object that `config` describes. This imports and calls what it names, so give it only trusted ones.

    `arguments` replace the config's. Those that a class excludes, such as a policy's `result_tracker`, are given here,
    and reach the nested objects too. Raises :class:`ConfigError`.
    """
    if not isinstance(cast("object", config), Mapping) or CLASSPATH not in config:
        raise ConfigError(f"expected a mapping with the key {CLASSPATH!r}, got {config!r}")
    return _Reader(arguments).build_outermost(_class_of(config), config)


def config_of(value: object, *, typed: bool = True) -> dict[str, Any]:
    """A copy of a :class:`ConfigTracker`'s config. Unless `typed`, it is for reading, and has no ``argtypes``."""
    record = getattr(value, "__dict__", {}).get(_RECORD)
    if record is None:
        raise ConfigError(
            f"this {type(value).__name__} has no config: its class was not called, or has an argument {CLASSPATH!r}"
        )
    return _copy(record, typed, Walk(), 0)


def arguments_in(config: Mapping[str, Any], *, builds_nested: bool) -> dict[str, Any]:
    """The arguments that `config` holds, without stand-ins."""
    return _Reader({}, builds_nested).arguments(config)


def class_named(path: object) -> type[Any]:
    """The class that a `classpath` stands for. Raises :class:`ConfigError`."""
    found = _local_classes.get(str(path)) or import_named(path)
    if not isinstance(found, type):
        raise ConfigError(f"{path!r} is not a class")
    return found


def fields_of(value: Any) -> dict[str, Any] | None:
    """The arguments that build an equal dataclass, pydantic model, namespace or named tuple."""
    if isinstance(value, BaseModel):
        aliases = {name: field.validation_alias for name, field in type(value).model_fields.items()}
        return {alias if isinstance(alias := aliases.get(name), str) else name: item for name, item in value}
    if is_namespace(value):
        return dict(value.__dict__)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    return cast("Any", value)._asdict() if is_named_tuple(value) else None


def is_namespace(value: object) -> bool:
    """Whether `value` is a namespace of `argparse` or of `types`."""
    return isinstance(value, SimpleNamespace | getattr(sys.modules.get("argparse"), "Namespace", SimpleNamespace))


def parts_of(value: Any) -> Collection[Any] | None:
    """What a collection, a dataclass, a pydantic model or a namespace holds. None for anything else."""
    if type(value) in _SCALARS:
        return None
    if isinstance(value, Mapping):
        return list(cast("Mapping[Any, Any]", value).values())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return plain_parts(fields_of(value) if isinstance(value, BaseModel) or is_namespace(value) else value)


def _describe(cls: type, arguments: Mapping[str, Any], depth: int) -> dict[str, Any]:
    excluded, writer = _excluded_by(cls), _Writer()
    config = {
        # An argument that cannot be written out stays as it is.
        name: value if depth == 0 and Walk().is_endless(value, parts_of) else writer.write(value, name, depth)
        for name, value in arguments.items()
        if name not in excluded
    }
    # An argument that is itself called `classpath` cannot be told from the key.
    if CLASSPATH in config or ARGTYPES in config:
        raise TypeError(cls)
    return {CLASSPATH: classpath_of(cls), **config, **({ARGTYPES: writer.kinds} if writer.kinds else {})}


class _Writer:
    """Turns arguments into plain data. `kinds` gets the path and the kind of each stand-in."""

    def __init__(self) -> None:
        self.kinds: dict[str, str] = {}

    def write(self, value: Any, path: str, depth: int) -> Any:
        if value.__class__.__module__ == "numpy" and getattr(value, "shape", None) == ():
            value = value.item()
        if type(value) in _SCALARS or depth > MAX_DEPTH:
            return value
        if _RECORD in getattr(value, "__dict__", ()):
            return config_of(value)
        if (fields := fields_of(value)) is not None:
            return _describe(value.__class__, fields, depth + 1)
        if _is_plain_mapping(value):
            return {key: self.write(item, f"{path}.{key}", depth + 1) for key, item in value.items()}
        if (found := stand_in(value)) is not None:
            self.kinds[path], value = found
        if isinstance(value, list):
            return [self.write(item, f"{path}.{n}", depth + 1) for n, item in enumerate(cast("list[Any]", value))]
        return value


class _Reader:
    """Undoes :class:`_Writer`. Each object takes from `supplied` what its class excludes."""

    def __init__(self, supplied: Mapping[str, Any], builds_nested: bool = True) -> None:
        self._supplied = supplied
        self._builds_nested = builds_nested
        self._taken: set[str] = set()

    def build_outermost(self, cls: type[Any], config: Mapping[str, Any]) -> Any:
        """Build the config's own object, with the supplied arguments. One that nothing takes is refused."""
        recipe = self._recipe(cls, {name: value for name, value in config.items() if name not in self._supplied})
        own = {name: value for name, value in self._supplied.items() if recipe.takes(name) or name not in self._taken}
        return Recipe(cls, recipe.settings | own).build()

    def arguments(self, config: Mapping[str, Any]) -> dict[str, Any]:
        kinds: Any = config.get(ARGTYPES) or {}
        if not isinstance(kinds, Mapping):
            raise ConfigError(f"expected a kind, such as 'tuple', by each argument's path, got {kinds!r}", ARGTYPES)
        given = {name: value for name, value in config.items() if name not in (CLASSPATH, ARGTYPES)}
        endless = {name: value for name, value in given.items() if Walk().is_endless(value, plain_parts)}
        return self._read(given | dict.fromkeys(endless), (), cast("Mapping[str, str]", kinds)) | endless

    def _recipe(self, cls: type[Any], config: Mapping[str, Any]) -> Recipe[Any]:
        recipe, parameters = Recipe(cls, self.arguments(config)), signature_of(cls).parameters
        for name in sorted(_excluded_by(cls) & parameters.keys()):
            if name in self._supplied:
                recipe.settings[name] = self._supplied[name]
                self._taken.add(name)
            elif name not in config and parameters[name].default is parameters[name].empty:
                raise ConfigError(f"is left out of the config of {cls.__name__}; pass {name}=... to from_config", name)
        return recipe

    def _read(self, value: Any, path: tuple[str | int, ...], kinds: Mapping[str, str]) -> Any:
        with located(*path[-1:]):
            if isinstance(value, Mapping):
                mapping = cast("Mapping[str, Any]", value)
                if CLASSPATH in mapping and self._builds_nested:
                    return self._recipe(_class_of(mapping), mapping).build()
                value = {key: self._read(item, (*path, key), kinds) for key, item in mapping.items()}
            elif isinstance(value, list):
                value = [self._read(item, (*path, n), kinds) for n, item in enumerate(cast("list[Any]", value))]
            kind = kinds.get(".".join(map(str, path)))
            return value if kind is None else restored(kind, value)


def _class_of(config: Mapping[str, Any]) -> type[Any]:
    with located(CLASSPATH):
        return class_named(config[CLASSPATH])


def _excluded_by(cls: type) -> set[str]:
    lists: list[Any] = [vars(base).get("config_exclude", ()) for base in cls.__mro__]
    return {name for names in lists for name in ([names] if isinstance(names, str) else names)}


def _is_plain_mapping(value: Any) -> bool:
    return isinstance(value, dict) and all(type(key) is str and key != CLASSPATH for key in cast("Any", value))


def _copy(data: Any, typed: bool, walk: Walk, depth: int) -> Any:
    """Copy a config's lists and dicts. Its other objects may be large, and are shared."""
    if type(data) not in (dict, list) or walk.obstacle(data, len(data), depth):
        return data
    if type(data) is list:
        return [_copy(item, typed, walk, depth + 1) for item in cast("list[Any]", data)]
    wanted = (key for key in data if typed or key != ARGTYPES or CLASSPATH not in data)
    return {key: _copy(data[key], typed, walk, depth + 1) for key in wanted}
