"""The loggers of accelerate, Lightning, Fabric and PyKEEN, and the `SummaryWriter` of torch and tensorboardX."""

from collections.abc import Mapping
from typing import Any, cast

from ...trackers.values import join_key
from .hooks import require_given_to_lightning_loggers
from .tracker import AttachedTracker, Logged, LoggerKind, add_kind, describe_logger, listen_to_methods


def _log(_: object, values: Mapping[str, Any], step: Any = None, *rest: Any, **options: Any) -> Logged:
    return values, step


describe_logger("accelerate.accelerator.Accelerator", {"log": _log}, label="an accelerate Accelerator")


def _of_lightning(_: object, metrics: Mapping[str, Any], step: Any = None, *rest: Any, **options: Any) -> Logged:
    return metrics, step


def _connect_lightning(tracker: AttachedTracker, logger: object) -> None:
    listen_to_methods(tracker, logger, {"log_metrics": _of_lightning})
    tracker.attachment.catch_up = require_given_to_lightning_loggers


# The loggers of lightning.pytorch and pytorch_lightning derive from these.
for _package in ("lightning.fabric", "lightning_fabric"):
    add_kind(f"{_package}.loggers.logger.Logger", LoggerKind("a Lightning or Fabric logger", _connect_lightning))


def _of_pykeen(_: object, metrics: Mapping[str, Any], step: Any = None, prefix: str | None = None) -> Logged:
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


describe_logger("pykeen.trackers.base.ResultTracker", {"log_metrics": _of_pykeen}, label="a PyKEEN result tracker")


def _add_scalar(
    writer: Any, tag: str, scalar_value: Any, global_step: Any = None, *rest: Any, **options: Any
) -> Logged:
    if global_step is None:  # tensorboardX's `use_metadata` gives one. It does not reach the files of `add_scalars`.
        global_step = getattr(getattr(writer, "file_writer", None), "_default_metadata", {}).get("global_step")
    return {tag: scalar_value}, global_step


def _add_scalars(
    _: object, main_tag: str, tag_scalar_dict: Mapping[str, Any], global_step: Any = None, *rest: Any, **options: Any
) -> Logged:
    return {main_tag: tag_scalar_dict}, global_step


for _package in ("torch.utils.tensorboard", "tensorboardX"):
    describe_logger(
        f"{_package}.writer.SummaryWriter",
        {"add_scalar": _add_scalar, "add_scalars": _add_scalars},
        label="a SummaryWriter of torch or tensorboardX",
    )
