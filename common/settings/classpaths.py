"""Naming classes and functions by their dotted path, and finding them again."""

import pkgutil
import sys
from enum import Enum
from typing import Any

from ..errors import ConfigError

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
