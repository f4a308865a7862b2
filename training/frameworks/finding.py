"""Finding a framework's callback by name, and importing the framework."""

import importlib
from collections.abc import Callable
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from ...common.errors import ConfigError, MissingExtraError, unknown
from ...common.settings.classes import import_named

_CALLBACK_MODULES = {
    "keras": "keras",
    "lightgbm": "lightgbm",
    "lightning": "lightning.callback",
    "pykeen": "pykeen",
    "stable_baselines3": "stable_baselines3",
    "transformers": "transformers.callback",
    "xgboost": "xgboost",
}
FRAMEWORKS = tuple(_CALLBACK_MODULES)
_OTHER_NAMES = {"sb3": "stable_baselines3"}
_LOGGER_MODULES = {"accelerate": "accelerate", "lightning": "lightning.logger"}
_ENTRY_POINT_GROUP = "resultbus.frameworks"


def find_callback(framework: str) -> tuple[str, Callable[[Any], Any]]:
    """The framework's name in lower case, and what makes its callback from a `LoopDriver`: ours, or a plugin's."""
    name = str(framework).strip().lower()
    name = _OTHER_NAMES.get(name, name)
    if name in FRAMEWORKS:
        return name, importlib.import_module(f"{__package__}.{_CALLBACK_MODULES[name]}").RunCallback
    plugins = _plugins()
    if name not in plugins:
        raise ConfigError(unknown("framework", framework, [*FRAMEWORKS, *plugins]))
    return name, import_named(f"{plugins[name].module}:{plugins[name].attr}")


def find_logger(framework: str) -> Callable[[Any], Any]:
    """What makes the framework's logger from a run."""
    name = str(framework).strip().lower()
    if name not in _LOGGER_MODULES:
        advice = f"; {name} has no loggers of its own, so use run.callback({name!r})" if name in FRAMEWORKS else ""
        raise ConfigError(unknown("logger", framework, _LOGGER_MODULES) + advice)
    return importlib.import_module(f"{__package__}.{_LOGGER_MODULES[name]}").RunLogger


def find_weights_loader(name: str) -> Callable[[Any, Path], object] | None:
    """If `name` is a framework's, its callback's `load_weights(model, folder)`, which needs no run and no trainer."""
    if name not in FRAMEWORKS and name not in _plugins():
        return None
    _, make_callback = find_callback(name)
    return getattr(make_callback, "load_weights", None)


def import_framework(module: str) -> Any:
    """Import a framework's module, or say how to install it. It is typed as `Any`: most have no complete types."""
    try:
        return importlib.import_module(module)
    except (ImportError, AttributeError) as error:  # A `from` import of `resultbus.callbacks` would hide the latter.
        package = module.partition(".")[0]
        advice = f"Install it with: pip install {package}" if error.name == package else "Its own import fails"
        raise MissingExtraError(f"cannot import {module} ({error}). {advice}") from error


def _plugins() -> dict[str, EntryPoint]:
    return {plugin.name.lower(): plugin for plugin in entry_points(group=_ENTRY_POINT_GROUP)}
