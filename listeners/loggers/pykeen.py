"""Any PyKEEN result tracker."""

from collections.abc import Mapping
from typing import Any, cast

from ...trackers.values import join_key
from .kinds import describe_logger
from .tracker import Logged


def _log_metrics(_: object, metrics: Mapping[str, Any], step: Any = None, prefix: str | None = None) -> Logged:
    return {join_key(prefix, key): value for key, value in _dotted(metrics).items()}, step


def _dotted(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """PyKEEN logs the same metrics flat during training and nested at the end. This gives both the flat names."""
    flat: dict[str, Any] = {}
    for key, value in metrics.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{inner}": leaf for inner, leaf in _dotted(cast("Mapping[str, Any]", value)).items()}
        else:
            flat[key] = value
    return flat


describe_logger("pykeen.trackers.base.ResultTracker", {"log_metrics": _log_metrics}, label="a PyKEEN result tracker")
