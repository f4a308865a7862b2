"""A part of the params that names the module or class which defines its settings."""

import inspect
import typing
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import ModuleType, SimpleNamespace
from typing import Any, cast

from pydantic_core import core_schema

from ...common.errors import ConfigError, located, refuse_misspelt
from ...common.plain import as_mapping
from ...common.settings.capture import ConfigTracker, arguments_in, class_named, config_of, from_config
from ...common.settings.classes import ARGTYPES, CLASSPATH, Recipe, import_named, signature_of
from .params import adapter_for, is_settings_class, validated, validated_by

MODULE = "module"


class Section(Mapping[str, Any]):
    """The type of a field whose value is ``{module: name, ...}`` or ``{classpath: name, ...}``, with settings.

    `source` is that module or class, and `settings` are the other keys, validated: by the module's class `Settings`, by
    the class itself if it is a pydantic model or a dataclass, or else by the annotations of its constructor. As a
    mapping, a section is what it was read from, with the defaults of a model or a dataclass filled in.
    """

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._key = _naming_key(given)
        self._name = given[self._key]
        rest = {key: value for key, value in given.items() if key != self._key}
        with located(self._key):
            self.source: Any = class_named(self._name) if self._key == CLASSPATH else _module_named(self._name)
        model = self.source.Settings if self._key == MODULE else self.source
        self.settings: Any = (
            validated(model, arguments_in(rest, builds_nested=False))
            if is_settings_class(model)
            else _arguments_for(model, rest)
        )

    def build(self, **arguments: Any) -> Any:
        """Call the class with its settings and `arguments`, or the module's ``build(settings, **arguments)``."""
        if self._key == CLASSPATH:
            if set_twice := [name for name in arguments if name in self]:
                problem = f"is set by the script, so the config's value for {self._name} would be lost"
                raise ConfigError(problem, set_twice[0])
            is_built = isinstance(self.settings, self.source) and not arguments
            return self.settings if is_built else from_config(self, **arguments)
        if not hasattr(self.source, "build"):
            raise ConfigError(f"the module {self._name} has no function build(settings)")
        return self.source.build(self.settings, **arguments)

    def __getitem__(self, key: str) -> Any:
        return self._as_dict()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._as_dict())

    def __len__(self) -> int:
        return len(self._as_dict())

    def __repr__(self) -> str:
        return f"Section({self._as_dict()})"

    def __reduce__(self) -> tuple[Any, ...]:
        # A module cannot be pickled, and params travel to data loaders and into checkpoints.
        return type(self), (self._as_dict(),)

    def _as_dict(self) -> dict[str, Any]:
        return {self._key: self._name, **as_mapping(self.settings)}

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> core_schema.CoreSchema:
        as_dict = core_schema.plain_serializer_function_ser_schema(cls._as_dict)
        return core_schema.no_info_plain_validator_function(cls._read, serialization=as_dict)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: object, handler: object) -> dict[str, Any]:
        naming = [{"required": [key], "properties": {key: {"type": "string"}}} for key in (MODULE, CLASSPATH)]
        return {"type": "object", "anyOf": naming}

    @classmethod
    def _read(cls, value: object) -> "Section":
        if isinstance(value, cls):
            return value
        return cls(config_of(value) if isinstance(value, ConfigTracker) else as_mapping(value))


def _naming_key(given: object) -> str:
    keys = [str(key) for key in cast("Mapping[object, object]", given)] if isinstance(given, Mapping) else []
    if CLASSPATH in keys or MODULE in keys:
        return CLASSPATH if CLASSPATH in keys else MODULE
    refuse_misspelt(keys, MODULE, CLASSPATH)
    raise ConfigError(f"expected a mapping with either `{MODULE}` or `{CLASSPATH}`, and the settings beside it")


def _module_named(name: object) -> ModuleType:
    module = import_named(name)
    if not isinstance(module, ModuleType):
        raise ConfigError(f"{name!r} is not a module; name a class with `{CLASSPATH}`")
    if not is_settings_class(getattr(module, "Settings", None)):
        raise ConfigError(f"the module {name!r} needs a pydantic model or a dataclass that is called Settings")
    return module


def _arguments_for(cls: type, given: dict[str, Any]) -> SimpleNamespace:
    """One that is missing is no error yet: `build` may bring it, as it does an optimizer's parameters."""
    Recipe(cls, given).check_names(also_valid=[ARGTYPES])
    hints: dict[str, Any] = {}
    with suppress(Exception):  # An annotation may name what is imported only for type checkers.
        hints = typing.get_type_hints(cls.__init__, include_extras=True)
    arguments_in(given, builds_nested=False)  # Refuses bad `argtypes`.
    stand_ins = {path.split(".")[0] for path in given.get(ARGTYPES) or ()}
    arguments = dict(given)
    for name, parameter in signature_of(cls).parameters.items():
        if name in given and name in hints and name not in stand_ins and _can_check(parameter, given[name]):
            with located(name):
                arguments[name] = validated_by(adapter_for(hints[name]), given[name])
    return SimpleNamespace(**arguments)


def _can_check(parameter: inspect.Parameter, value: object) -> bool:
    """Not a nested config, which is no instance of its class yet, nor the None of ``size: int = None``."""
    is_unset = value is None and parameter.default is None
    return parameter.kind is not parameter.VAR_POSITIONAL and not is_unset and not _holds_config(value)


def _holds_config(value: Any) -> bool:
    if isinstance(value, Mapping):
        return CLASSPATH in value or _holds_config(list(cast("Mapping[str, Any]", value).values()))
    return isinstance(value, list) and any(map(_holds_config, cast("list[Any]", value)))
