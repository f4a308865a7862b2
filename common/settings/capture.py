"""Objects that remember the arguments they were built with, as plain data, and building them again from that."""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from pathlib import Path, PurePath
from typing import Any, ClassVar, TypeVar, cast

from ..errors import ConfigError, located, unknown
from ..plain import (
    CONFIG_ATTRIBUTE,
    MAX_DEPTH,
    SCALARS,
    Walker,
    fields_of,
    is_endless,
    parts_of,
    plain_parts,
    recorded_config,
)
from .classes import ARGTYPES, CLASSPATH, Recipe, by_name, classpath_of, import_named, importable_name, signature_of
from .masked import note_secrets, refuse_masked

T = TypeVar("T", bound="ConfigTracker")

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
            arguments = by_name(cls, args, kwargs)
            vars(self)[CONFIG_ATTRIBUTE] = _Writer().describe(self, arguments)
            _see_to_secrets(cls, arguments)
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
    """Like :func:`recorded_config`, but raises :class:`ConfigError` if `value` has none."""
    config = recorded_config(value, typed=typed)
    if config is None:
        raise ConfigError(
            f"this {type(value).__name__} has no config: its class was not called, or has an argument {CLASSPATH!r}"
        )
    return config


def arguments_in(config: Mapping[str, Any], *, builds_nested: bool) -> dict[str, Any]:
    """The arguments that `config` holds, without stand-ins."""
    return _Reader({}, builds_nested).arguments(config)


def class_named(path: object) -> type[Any]:
    """The class that a `classpath` stands for. Raises :class:`ConfigError`."""
    found = _local_classes.get(str(path)) or import_named(path)
    if not isinstance(found, type):
        raise ConfigError(f"{path!r} is not a class")
    return found


@dataclass(frozen=True)
class _Kind:
    """A type that JSON lacks, with the ways to its stand-in and back."""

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


class _Writer(Walker):
    """Turns arguments into plain data from which they can be made again."""

    def __init__(self) -> None:
        super().__init__()
        # By path, the kind of each stand-in that no config has listed yet.
        self._kinds: list[tuple[tuple[Any, ...], str]] = []

    def describe(self, instance: object, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The config of `instance`. Raises `TypeError` if an argument has the name of one of a config's own keys."""
        excluded = _excluded_by(instance.__class__)
        recorded = {name: value for name, value in arguments.items() if name not in excluded}
        if CLASSPATH in recorded or ARGTYPES in recorded:
            raise TypeError(instance.__class__)
        outer_kinds = self._kinds
        self._kinds = []
        config = {CLASSPATH: classpath_of(instance.__class__), **self.copy(instance, recorded)}
        if self._kinds:
            config[ARGTYPES] = {_dotted(path[len(self.path) :]): kind for path, kind in self._kinds}
        self._kinds = outer_kinds
        return config

    def convert(self, value: Any) -> Any:
        if value.__class__.__module__ == "numpy" and getattr(value, "shape", None) == ():
            value = value.item()
        if type(value) in SCALARS or len(self.path) > MAX_DEPTH + 1:
            return value
        if len(self.path) == 1 and is_endless(value, parts_of):  # Such an argument stays whole, as it is.
            return value
        if (config := recorded_config(value)) is not None:
            return config
        if (fields := fields_of(value)) is not None:
            return self.describe(value, fields)
        if _is_plain_mapping(value):
            return self.copy(value, value)
        simple = self._stand_in(value)
        return self.copy(value, simple) if isinstance(simple, list) else simple

    def turn_back(self, parts: Any, note: str) -> Any:
        return parts

    def _stand_in(self, value: object) -> object:
        if (name := importable_name(value)) is not None:
            self._kinds.append((tuple(self.path), _BY_NAME))
            return name
        for name, kind in _KINDS.items():
            if isinstance(value, kind.cls):
                self._kinds.append((tuple(self.path), name))
                return kind.simplify(value)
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
        endless = {name: value for name, value in given.items() if is_endless(value, plain_parts)}
        return self._read(given | dict.fromkeys(endless), (), cast("Mapping[str, str]", kinds)) | endless

    def _recipe(self, cls: type[Any], config: Mapping[str, Any]) -> Recipe[Any]:
        recipe = Recipe(cls, self.arguments(config))
        parameters = signature_of(cls).parameters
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
            kind = kinds.get(_dotted(path))
            return value if kind is None else _restored(kind, value)


def _restored(kind: str, simple: object) -> object:
    """The value that the stand-in `simple` was made from. Raises :class:`ConfigError`."""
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


def _dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _class_of(config: Mapping[str, Any]) -> type[Any]:
    with located(CLASSPATH):
        return class_named(config[CLASSPATH])


def _see_to_secrets(cls: type[ConfigTracker], arguments: Mapping[str, Any]) -> None:
    """Every tracker and policy is built through here, whether by a job, by `reopen` or by a command."""
    excluded, secret_names = _excluded_by(cls), getattr(cls, "secret_settings", ())
    note_secrets(
        {key: item for key, item in arguments.items() if key in secret_names or key not in excluded}, secret_names
    )
    passed_over = excluded.union(getattr(cls, "_takes_masked", ()))
    refuse_masked({key: item for key, item in arguments.items() if key not in passed_over}, secret_names)


def _excluded_by(cls: type) -> set[str]:
    lists: list[Any] = [vars(base).get("config_exclude", ()) for base in cls.__mro__]
    return {name for names in lists for name in ([names] if isinstance(names, str) else names)}


def _is_plain_mapping(value: Any) -> bool:
    return isinstance(value, dict) and all(type(key) is str and key != CLASSPATH for key in cast("Any", value))
