"""accelerate's `Accelerator`."""

from collections.abc import Mapping
from typing import Any

from .kinds import describe_logger
from .tracker import Logged


def _log(_: object, values: Mapping[str, Any], step: Any = None, *rest: Any, **options: Any) -> Logged:
    return values, step


describe_logger("accelerate.accelerator.Accelerator", {"log": _log}, label="an accelerate Accelerator")
