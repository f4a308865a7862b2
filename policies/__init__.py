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
from .limits import Divergence, MaxSteps, Target
from .preemption import Preemption
from .replaying import Replay, replay
from .schedules import (
    BestCheckpointSchedule,
    EveryCheckpointSchedule,
    ExplicitCheckpointSchedule,
    TimeCheckpointSchedule,
    UnionCheckpointSchedule,
    schedule_resolver,
)
from .stoppers import AllOf, AnyOf, stopper_resolver
from .timer import Timer
from .tuning.outcomes import Tuning
from .tuning.runs import TuningError
from .tuning.tune import tune

__all__ = [
    "AllOf",
    "AnyOf",
    "BestCheckpointKeeper",
    "BestCheckpointSchedule",
    "CheckpointKeeper",
    "CheckpointSchedule",
    "Divergence",
    "EarlyStopping",
    "EveryCheckpointSchedule",
    "ExplicitCheckpointKeeper",
    "ExplicitCheckpointSchedule",
    "LastCheckpointKeeper",
    "MaxSteps",
    "ModuloCheckpointKeeper",
    "Preemption",
    "Replay",
    "Stop",
    "Stopper",
    "Target",
    "TimeCheckpointSchedule",
    "Timer",
    "Tuning",
    "TuningError",
    "UnionCheckpointKeeper",
    "UnionCheckpointSchedule",
    "keeper_resolver",
    "replay",
    "schedule_resolver",
    "stopper_resolver",
    "tune",
]
