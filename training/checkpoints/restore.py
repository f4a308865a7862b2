"""Finding the checkpoint that somebody asks their run for."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from ...common.manifest import CheckpointError
from ...listeners.selection import MetricSelection, closest_keys
from ...trackers.mirror.client import is_bucket_url
from .in_bucket import checkpoint_at
from .loader import Loader
from .manager import CheckpointManager
from .store import Checkpoint

Which = Literal["best", "last"] | int


def find_checkpoint(
    which: object, manager: CheckpointManager, monitor: MetricSelection | None, logged_keys: Collection[str]
) -> Checkpoint:
    """What `run.restore` loads. That may also be any run's checkpoint, or its path. Raises `CheckpointError`."""
    if isinstance(which, Checkpoint):
        return which
    if is_bucket_url(which):
        return Loader(checkpoint_at(str(which))).checkpoint
    if isinstance(which, os.PathLike) or (isinstance(which, str) and len(Path(which).parts) > 1):
        return Loader(Path(which).expanduser().absolute()).checkpoint  # pyright: ignore[reportUnknownArgumentType]
    if not (existing := {checkpoint.step: checkpoint for checkpoint in manager.all}):
        why = "no checkpoint has been saved" if manager.is_enabled else "the config says `checkpoints: false`"
        raise CheckpointError(f"cannot restore {which!r}: {why}")
    best_step = manager.agreed_best_step() if which == "best" else None
    return existing[step_of(which, existing, best_step, _why_no_best(monitor, logged_keys))]


def _why_no_best(monitor: MetricSelection | None, logged_keys: Collection[str]) -> str:
    if monitor is None:
        return "there is no monitor"
    if monitor.key not in logged_keys:
        return f"{monitor.key!r} was never logged, and {closest_keys(monitor.key, logged_keys)}"
    return f"no checkpoint has a finite {monitor.key!r}"


def step_of(which: object, existing: Collection[int], best_step: int | None, why_no_best: str) -> int:
    """The one among the `existing` steps that `which` means. Raises `CheckpointError`."""
    wanted = best_step if which == "best" else max(existing) if which == "last" else which
    if (step := next((step for step in existing if step == wanted), None)) is not None:
        return step
    choices = f"'last' or one of the steps {', '.join(map(str, existing))}"
    why = f"{why_no_best}; restore" if which == "best" else "expected 'best',"
    raise CheckpointError(f"cannot restore {which!r}: {why} {choices}")
