"""Turning a config entry into an object: by name, by entry point or by ``classpath``."""

from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any, TypeVar, cast

from class_resolver import ClassResolver

from ..errors import ConfigError, located, refuse_misspelt, unknown
from .capture import arguments_in, class_named
from .classes import Recipe

T = TypeVar("T")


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
            is_synonym = self.normalize(name) != self.normalize_cls(cls)
            self.register(cls, synonyms=[name] if is_synonym else [])

    def by_name(self) -> dict[str, type[T]]:
        """The built-in classes, by the names that the manual gives them."""
        return {name: self.lookup(name) for name in self._spellings.values()}

    def plugin_names(self) -> set[str]:
        return entry_points(group=f"resultbus.{self.kind}s").names

    def lookup(self, query: Any, default: type[T] | None = None) -> type[T]:
        if not isinstance(query, str) or self.normalize(query) in self.options:
            return super().lookup(query, default)
        for plugin in entry_points(group=f"resultbus.{self.kind}s"):
            if self.normalize(plugin.name) == self.normalize(query):
                return self._import(f"{plugin.module}:{plugin.attr}")
        names = {self._spellings.get(option, option) for option in self.options}
        raise ConfigError(unknown(self.kind, query, names | self.plugin_names()))

    def recipe(self, entry: object) -> Recipe[T]:
        """Read a config entry: a name, a class, or a mapping with ``type`` or ``classpath`` and the settings."""
        if not isinstance(entry, Mapping):
            return Recipe(self._class_of(entry))
        settings = dict(cast("Mapping[str, Any]", entry))
        if "classpath" in settings:
            if "type" in settings:
                raise ConfigError("give either `type` or `classpath`, not both")
            with located("classpath"):
                cls = self._import(settings["classpath"])
            # The members of a policy are entries themselves, which get the run's tracker and monitor.
            return Recipe(cls, arguments_in(settings, builds_nested=not getattr(cls, "members_setting", None)))
        if "type" in settings:
            with located("type"):
                return Recipe(self._class_of(settings.pop("type")), settings)
        refuse_misspelt(settings, "type", "classpath")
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
        found = class_named(classpath)
        if issubclass(found, self.base):
            return found
        raise ConfigError(f"{classpath!r} is not a subclass of {self.base.__name__}")
