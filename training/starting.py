"""Starting a run from the layers of its config."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, overload

from ..common.errors import ConfigError
from .config.layers import Layer, Layers, Overrides
from .run import Run

T = TypeVar("T")


@overload
def start(
    config: Layer | Sequence[Layer] | None = None, overrides: Overrides | None = None, *, params: None = None
) -> Run[dict[Any, Any]]: ...


@overload
def start(
    config: Layer | Sequence[Layer] | None = None, overrides: Overrides | None = None, *, params: type[T]
) -> Run[T]: ...


def start(
    config: Layer | Sequence[Layer] | None = None, overrides: Overrides | None = None, *, params: type | None = None
) -> Run[Any]:
    """Start a run from a YAML, TOML or JSON file, a dict or a :class:`RunConfig`, or from several, merged in order.

    ``RESULTBUS_`` variables come over those, and `overrides` over all: ``{"stop.0.patience": 3}``, or words such as
    ``stop.0.patience=3``. `params` is a pydantic model or a dataclass that validates the section of that name, and is
    the type of `run.params`. A bad config raises one `ConfigError` that names its place, and leaves no run folder.
    """
    if isinstance(params, Mapping):
        advice = 'give values as an override: start(config, {"params": {...}})'
        raise ConfigError(f"`params=` takes a pydantic model or a dataclass that checks the params; {advice}")
    layers = Layers(config, os.environ, overrides)
    with layers.blaming():
        return Run(layers.resolve(params_are_checked=params is not None), params)
