"""Policies: they answer "save now?", "still keep?" and "stop?" from what was logged, and touch no file."""

from .base import CheckpointKeeper, CheckpointSchedule, Stop, Stopper
from .early_stopping import EarlyStopping
from .keepers import (
    BestCheckpointKeeper,
    ExplicitCheckpointKeeper,
    LastCheckpointKeeper,
    ModuloCheckpointKeeper,
    UnionCheckpointKeeper,
    keeper_resolver,
)
from .schedules import (
    BestCheckpointSchedule,
    EveryCheckpointSchedule,
    ExplicitCheckpointSchedule,
    TimeCheckpointSchedule,
    UnionCheckpointSchedule,
    schedule_resolver,
)
from .stoppers import stopper_resolver

__all__ = [
    "BestCheckpointKeeper",
    "BestCheckpointSchedule",
    "CheckpointKeeper",
    "CheckpointSchedule",
    "EarlyStopping",
    "EveryCheckpointSchedule",
    "ExplicitCheckpointKeeper",
    "ExplicitCheckpointSchedule",
    "LastCheckpointKeeper",
    "ModuloCheckpointKeeper",
    "Stop",
    "Stopper",
    "TimeCheckpointSchedule",
    "UnionCheckpointKeeper",
    "UnionCheckpointSchedule",
    "keeper_resolver",
    "schedule_resolver",
    "stopper_resolver",
]
