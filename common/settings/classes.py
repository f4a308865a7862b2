"""The classes that a config names: finding one by its dotted path, checking its settings, and building it."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from ..errors import ConfigError, ResultbusError
from .checks import check_names

T = TypeVar("T")


CLASSPATH = "classpath"
"""The key under which a config names its class."""
ARGTYPES = "argtypes"
"""The key under which it says what each stand-in among its arguments was."""


def classpath_of(named: Any) -> str:
    """The dotted path of a class or function, through the outermost package that lists it in its ``__all__``.

    Such a path is stored in configs, and a public name outlives the module that defines it.
    """
    parts = str(named.__module__).split(".")
    name = named.__qualname__
    for package in (".".join(parts[:length]) for length in range(1, len(parts))):
        names = getattr(sys.modules.get(package), "__dict__", {})
        if names.get(name) is named and name in names.get("__all__", ()):
            return f"{package}.{name}"
    return f"{named.__module__}.{name}"


def importable_name(value: Any) -> str | None:
    """The path that gives this very object: a class, a function, an enum's member, or a dtype of torch."""
    if isinstance(value, Enum):
        candidates = [f"{classpath_of(type(value))}.{value.name}"]
    elif type(value).__module__ == "torch" and type(value).__name__ == "dtype":
        candidates = [str(value)]
    elif callable(value) and hasattr(value, "__qualname__") and getattr(value, "__module__", None):
        # A function written in C may have a qualified name that leads nowhere, as `torch.relu` has.
        candidates = [classpath_of(value), f"{value.__module__}.{getattr(value, '__name__', '')}"]
    else:
        return None
    return next((path for path in candidates if _already_imported(path) is value), None)


def import_named(path: object) -> Any:
    """The module, or the name in a module, that `path` stands for. Raises :class:`ConfigError`."""
    try:
        return pkgutil.resolve_name(str(path))
    except Exception as error:  # Importing runs the module, which may raise anything.
        raise ConfigError(f"cannot import {path!r}: {type(error).__name__}: {error}") from error


def _already_imported(path: str) -> object:
    parts = path.split(".")
    length = next((n for n in range(len(parts) - 1, 0, -1) if ".".join(parts[:n]) in sys.modules), 0)
    found: object = sys.modules.get(".".join(parts[:length]))
    for name in parts[length:]:
        found = getattr(found, name, None)
    return found


@dataclass
class Recipe(Generic[T]):
    """A class, and the settings that a config gives it."""

    cls: type[T]
    settings: dict[str, Any] = field(default_factory=dict[str, Any])

    def takes(self, name: str) -> bool:
        """Whether the constructor has a parameter of this name."""
        return name in signature_of(self.cls).parameters

    def check_names(self, supplied: Collection[str] = (), also_valid: Collection[str] = ()) -> None:
        """Refuse unknown settings. A config may not set the `supplied` parameters."""
        parameters = [p for p in signature_of(self.cls).parameters.values() if p.name not in supplied]
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            check_names(self.settings, [*also_valid, *(p.name for p in parameters)])

    def check(self, supplied: Collection[str] = (), also_valid: Collection[str] = ()) -> None:
        """Refuse unknown settings, and missing ones."""
        self.check_names(supplied, also_valid)
        for name, p in signature_of(self.cls).parameters.items():
            is_needed = p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
            if is_needed and name not in self.settings and name not in supplied:
                raise ConfigError(f"{self.cls.__name__} needs this setting", name)

    def take_unless_its_own(self, *names: str) -> dict[str, Any]:
        """Remove and return those of these settings for which the constructor has no parameter."""
        return {name: self.settings.pop(name) for name in names if name in self.settings and not self.takes(name)}

    def build(self, **supplied: Any) -> T:
        """Call the class with its settings and the `supplied` arguments."""
        self.check(supplied)
        try:
            return _call_by_name(self.cls, self.settings | supplied)
        except ResultbusError:
            raise
        except (TypeError, ValueError) as error:
            raise ConfigError(f"{self.cls.__name__} refused its settings: {error}") from error


def signature_of(cls: type) -> inspect.Signature:
    """The parameters that `cls` is called with. Unlike `inspect.signature`, it looks past a catch-all `__new__`."""
    constructor: Any = cls.__init__
    if constructor is object.__init__:
        return inspect.signature(cls) if tuple in cls.__mro__ else inspect.Signature()
    if cls is SimpleNamespace:  # Written in C, with no signature that says so.
        return inspect.Signature([inspect.Parameter("fields", inspect.Parameter.VAR_KEYWORD)])
    if issubclass(cls, BaseModel):
        return inspect.signature(cls)
    return _without_self(constructor)


@functools.lru_cache
def _without_self(constructor: Any) -> inspect.Signature:
    signature = inspect.signature(constructor)
    parameters = list(signature.parameters.values())
    has_self = bool(parameters) and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL
    return signature.replace(parameters=parameters[1:] if has_self else parameters)


def by_name(cls: type, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Each argument of this call, and each default. `*args` is one list, and `**kwargs` is spread out."""
    bound = signature_of(cls).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        kind = bound.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_KEYWORD:
            arguments |= value
        elif kind is not inspect.Parameter.VAR_POSITIONAL:
            arguments[name] = value
        elif value:
            arguments[name] = list(value)
    return arguments


def _call_by_name(cls: type[T], arguments: Mapping[str, Any]) -> T:
    """Call `cls` with what :func:`by_name` gives."""
    named = dict(arguments)
    parameters = signature_of(cls).parameters.values()
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL and p.name in named), None)
    leading = [p for p in parameters if p.kind is p.POSITIONAL_ONLY or (rest and p.kind is p.POSITIONAL_OR_KEYWORD)]
    positional = [named.pop(p.name, p.default) for p in leading]
    return cls(*positional, *(named.pop(rest) if rest else ()), **named)
