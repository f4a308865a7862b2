"""The resolved config as plain data: for the run folder, for the trackers, and for showing."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, cast

from ...listeners.selection import MetricSelection
from ...policies.assembly import Policies
from ...trackers.common.capture import CLASSPATH, ConfigTracker, config_of
from ...trackers.common.classpaths import classpath_of
from ...trackers.common.errors import ConfigError
from ...trackers.values import to_plain
from .models import RunConfig, as_settings


def as_record(config: RunConfig, params: object, policies: Policies) -> dict[str, Any]:
    """What starts the same run again: with the defaults, with each ready-made object's config, and without secrets."""
    settings = as_settings(config)
    if policies.checkpoints is not None:
        settings["checkpoints"] = policies.checkpoints.entries._asdict()
    del settings["params"]
    return to_plain(_described(settings) | {"params": params})


def as_params(record: Mapping[str, Any]) -> dict[str, Any]:
    """The run's own settings, for logging. The entries of a list are numbered, so that each setting gets a key."""
    return {key: _numbered(value) for key, value in record.items() if key not in ("params", "tags") and value != []}


def _numbered(value: Any) -> Any:
    if isinstance(value, list) and any(isinstance(item, dict | str) for item in cast("list[Any]", value)):
        value = dict(enumerate(cast("list[Any]", value)))
    if isinstance(value, dict):
        return {key: _numbered(item) for key, item in cast("dict[Any, Any]", value).items()}
    return cast("Any", value)


def _described(value: Any) -> Any:
    if isinstance(value, ConfigTracker) and not isinstance(value, MetricSelection):
        with suppress(ConfigError):
            return config_of(value)
    value = as_settings(value)
    if isinstance(value, Mapping):
        settings = {key: _described(item) for key, item in cast("Mapping[Any, Any]", value).items()}
        is_class = isinstance(cast("Mapping[Any, Any]", value).get("type"), type)
        return settings.pop("type") | settings if is_class else settings
    if isinstance(value, list | tuple | range):
        return [_described(item) for item in cast("list[Any]", value)]
    if isinstance(value, timedelta):
        return value.total_seconds()
    if callable(value) or isinstance(value, ConfigTracker):
        named = value if hasattr(value, "__qualname__") and hasattr(value, "__module__") else type(value)
        return {CLASSPATH: classpath_of(named)}
    return value
