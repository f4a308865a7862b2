"""A class with the settings that a config gives it: what its constructor takes, checking them, and building it."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from ..errors import ConfigError, ResultbusError
from .checks import check_names

T = TypeVar("T")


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
