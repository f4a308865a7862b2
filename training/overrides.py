"""Changing single settings of a config by their dotted path."""

from collections.abc import Mapping
from typing import Any, cast

from ..trackers.common.errors import ConfigError, located
from ..trackers.common.settings import as_list
from .config import RunConfig, as_settings


def with_overrides(config: object, overrides: Mapping[str, Any]) -> object:
    """A copy of `config` with each path, such as ``stop.0.patience``, set to its value.

    Missing sections are created, and the index just past a list's end appends.
    """
    if not hasattr(overrides, "items"):
        raise ConfigError(f"overrides must be a mapping such as {{'stop.0.patience': 3}}, got {overrides!r}")
    if isinstance(config, Mapping):
        config = as_settings(RunConfig()) | dict(cast("Mapping[str, Any]", config))
    for path, value in overrides.items():
        config = _with_value(config, str(path).split("."), value, parent="")
    return config


def _with_value(node: object, path: list[str], value: object, parent: str) -> object:
    if not path:
        return value
    name, *rest = path
    node = as_settings(node)
    with located(name):
        if isinstance(node, list | tuple) or (name.isdecimal() and parent in ("trackers", "stop", "save", "keep")):
            items = as_list(cast("object", node))
            if not name.isdecimal() or int(name) > len(items):
                raise ConfigError(f"cannot be overridden: expected a list index from 0 to {len(items)}")
            index = int(name)
            items[index : index + 1] = [_with_value(items[index] if index < len(items) else None, rest, value, name)]
            return items
        section = _as_section(node, parent)
        return section | {name: _with_value(section.get(name), rest, value, name)}


def _as_section(node: object, parent: str) -> dict[Any, object]:
    if node is None or (parent == "checkpoints" and node is True):
        return {}
    if isinstance(node, Mapping):
        return dict(cast("Mapping[Any, object]", node))
    # The short forms: `monitor: val/loss`, and a bare name in a list.
    if isinstance(node, str) and (parent == "monitor" or parent.isdecimal()):
        return {"metric" if parent == "monitor" else "type": node}
    raise ConfigError(f"cannot be overridden: {node!r} has no settings inside")
