"""Turning a config entry into an object: by name, by entry point or by ``classpath``."""

import inspect
import pkgutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import Any, Generic, TypeVar, cast

from class_resolver import ClassResolver

from .errors import ConfigError, ResultbusError, closest, located, unknown
from .settings import check_names

T = TypeVar("T")


@dataclass
class Recipe(Generic[T]):
    """A class, and the settings that a config gives it."""

    cls: type[T]
    settings: dict[str, Any] = field(default_factory=dict[str, Any])

    def takes(self, name: str) -> bool:
        """Whether the constructor has a parameter of this name."""
        return name in inspect.signature(self.cls).parameters

    def check(self, supplied: Collection[str] = (), also_valid: Collection[str] = ()) -> None:
        """Refuse unknown and missing settings. A config may not set the `supplied` parameters."""
        parameters = [p for p in inspect.signature(self.cls).parameters.values() if p.name not in supplied]
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            check_names(self.settings, [*also_valid, *(p.name for p in named)])
        for parameter in named:
            if parameter.default is parameter.empty and parameter.name not in self.settings:
                raise ConfigError(f"{self.cls.__name__} needs this setting", parameter.name)

    def build(self, **supplied: Any) -> T:
        """Call the class with its settings and the `supplied` arguments."""
        self.check(supplied)
        try:
            return self.cls(**self.settings, **supplied)
        except ResultbusError:
            raise
        except (TypeError, ValueError) as error:
            raise ConfigError(f"{self.cls.__name__} refused its settings: {error}") from error


class Resolver(ClassResolver[T]):
    """Finds the classes of one kind by name, in any letter case.

    Other packages add names through the entry point group ``resultbus.<kind>s``. A plugin is imported only when its
    name is asked for, so a broken one harms nobody who does not use it.
    """

    def __init__(self, kind: str, base: type[T], classes: Mapping[str, type[T]], suffix: str | None = None) -> None:
        super().__init__(base=base, suffix=suffix)
        self.kind = kind
        self._spellings = {self.normalize(name): name for name in classes}
        for name, cls in classes.items():
            self.register(cls, synonyms=[name])

    def lookup(self, query: Any, default: type[T] | None = None) -> type[T]:
        if not isinstance(query, str) or self.normalize(query) in self.options:
            return super().lookup(query, default)
        plugins = entry_points(group=f"resultbus.{self.kind}s")
        for plugin in plugins:
            if self.normalize(plugin.name) == self.normalize(query):
                return self._import(f"{plugin.module}:{plugin.attr}")
        names = {self._spellings.get(option, option) for option in self.options}
        raise ConfigError(unknown(self.kind, query, names | plugins.names))

    def recipe(self, entry: object) -> Recipe[T]:
        """Read a config entry: a name, a class, or a mapping with ``type`` or ``classpath`` and the settings."""
        if not isinstance(entry, Mapping):
            return Recipe(self._class_of(entry))
        settings = dict(cast("Mapping[str, Any]", entry))
        if "classpath" in settings:
            if "type" in settings:
                raise ConfigError("give either `type` or `classpath`, not both")
            with located("classpath"):
                return Recipe(self._import(settings.pop("classpath")), settings)
        if "type" in settings:
            with located("type"):
                return Recipe(self._class_of(settings.pop("type")), settings)
        for name in ("type", "classpath"):
            for typo in closest(name, map(str, settings), 1, cutoff=0.7):
                raise ConfigError(f"unknown setting {typo!r}; did you mean {name!r}?", typo)
        raise ConfigError(f"a {self.kind} needs the key 'type' or 'classpath'; {self._forms()}")

    def _forms(self) -> str:
        names = sorted(self._spellings.values())
        return f"give a name ({', '.join(names)}), or a mapping such as {{type: {names[0]}, ...}} with its settings"

    def _class_of(self, name: object) -> type[T]:
        if isinstance(name, str):
            return self.lookup(name)
        if isinstance(name, type) and issubclass(name, self.base):
            return name
        raise ConfigError(f"expected the name of a {self.kind}, got {name!r}; {self._forms()}")

    def _import(self, classpath: object) -> type[T]:
        try:
            found = pkgutil.resolve_name(str(classpath))
        except Exception as error:  # Importing runs the module, which may raise anything.
            raise ConfigError(f"cannot import {classpath!r}: {type(error).__name__}: {error}") from error
        if isinstance(found, type) and issubclass(found, self.base):
            return found
        raise ConfigError(f"{classpath!r} is not a subclass of {self.base.__name__}")
