"""A Weights & Biases run."""

from collections.abc import Mapping
from typing import Any

from .kinds import describe_logger
from .tracker import Logged


def _log(_: object, data: Mapping[str, Any], step: Any = None, *rest: Any, **options: Any) -> Logged:
    return data, step


# `wandb.log` is the run's `log`, bound before anybody could attach. It is heard in `_log`, which it calls.
describe_logger("wandb.sdk.wandb_run.Run", {"log": _log, "_log": _log}, label="a wandb run")
