"""Seeing the objects in which people keep their settings as mappings. None of their libraries is imported here."""

import dataclasses
import sys
from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from .common.capture import ConfigTracker, config_of, is_namespace
from .common.errors import ConfigError

OWN_PREFIX = "resultbus"
"""A run logs its config under this prefix, beside the user's params."""


def as_mapping(value: Any) -> Any:
    """The settings in a `ConfigTracker`, dataclass, pydantic model, namespace or OmegaConf config; else `value`."""
    if isinstance(value, ConfigTracker):
        with suppress(ConfigError):
            return config_of(value, typed=False)
    if isinstance(value, BaseModel):
        return value.model_dump(by_alias=True, round_trip=True, warnings=False)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if is_namespace(value):
        return dict(vars(value))
    omegaconf = getattr(sys.modules.get("omegaconf"), "OmegaConf", None)
    if omegaconf is not None and omegaconf.is_config(value):
        return _resolved(omegaconf, value)
    return value


def _resolved(omegaconf: Any, config: Any) -> Any:
    """An interpolation that cannot be resolved stays as it is written, and costs no other value."""
    written = omegaconf.to_container(config, resolve=False)
    for key in range(len(written)) if omegaconf.is_list(config) else written:
        with suppress(Exception):
            written[key] = _resolved(omegaconf, item) if omegaconf.is_config(item := config[key]) else item
    return written
