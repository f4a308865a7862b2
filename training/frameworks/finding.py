"""Finding a framework's callback by name, and importing the framework."""

import importlib
from collections.abc import Callable
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from ...common.errors import ConfigError, MissingExtraError, unknown
from ...common.settings.classpaths import import_named
from .driver import LoopDriver

FRAMEWORKS = ("keras", "lightgbm", "lightning", "pykeen", "stable_baselines3", "transformers", "xgboost")
_OTHER_NAMES = {"sb3": "stable_baselines3"}
_LOGGER_MODULES = {"accelerate": "accelerate", "lightning": "lightning.logger"}
_ENTRY_POINT_GROUP = "resultbus.frameworks"


def find_callback(framework: str) -> tuple[str, Callable[[LoopDriver], Any]]:
    """The framework's name in lower case, and what makes its callback from a driver: one of ours, or a plugin's."""
    name = str(framework).strip().lower()
    if (name := _OTHER_NAMES.get(name, name)) in FRAMEWORKS:
        return name, importlib.import_module(f"{__package__}.{name}").RunCallback
    if name not in (plugins := _plugins()):
        raise ConfigError(unknown("framework", framework, [*FRAMEWORKS, *plugins]))
    return name, import_named(f"{plugins[name].module}:{plugins[name].attr}")


def find_logger(framework: str) -> Callable[[Any], Any]:
    """What makes the framework's logger from a run."""
    if (name := str(framework).strip().lower()) not in _LOGGER_MODULES:
        advice = f"; {name} has no loggers of its own, so use run.callback({name!r})" * (name in FRAMEWORKS)
        raise ConfigError(unknown("logger", framework, _LOGGER_MODULES) + advice)
    return importlib.import_module(f"{__package__}.{_LOGGER_MODULES[name]}").RunLogger


def find_weights_loader(name: str) -> Callable[[Any, Path], object] | None:
    """If `name` is a framework's, its callback's `load_weights(model, folder)`, which needs no run and no trainer."""
    return getattr(find_callback(name)[1], "load_weights", None) if name in FRAMEWORKS or name in _plugins() else None


def import_framework(module: str) -> Any:
    """Import a framework's module, or say how to install it. It is typed as `Any`: most have no complete types."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise MissingExtraError(f"cannot import {module} ({error}). Install it with: pip install {package}") from error


def _plugins() -> dict[str, EntryPoint]:
    return {plugin.name.lower(): plugin for plugin in entry_points(group=_ENTRY_POINT_GROUP)}
