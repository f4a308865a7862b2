"""Any Lightning or Fabric logger."""

from collections.abc import Mapping
from typing import Any

from .kinds import describe_logger
from .tracker import Logged


def _log_metrics(_: object, metrics: Mapping[str, Any], step: Any = None, *rest: Any, **options: Any) -> Logged:
    return metrics, step


# The loggers of lightning.pytorch and pytorch_lightning derive from these.
for _package in ("lightning.fabric", "lightning_fabric"):
    describe_logger(
        f"{_package}.loggers.logger.Logger", {"log_metrics": _log_metrics}, label="a Lightning or Fabric logger"
    )
