"""Policies: they answer "save now?", "still keep?" and "stop?" from what was logged, and touch no file."""

from .base import (
    CatchesSignals,
    CheckpointKeeper,
    CheckpointSchedule,
    ChoosesRivals,
    ComparesWithSiblings,
    CountsPatience,
    KeepsTime,
    Stop,
    Stopper,
    Until,
)
from .keepers import (
    BestCheckpointKeeper,
    ExplicitCheckpointKeeper,
    LastCheckpointKeeper,
    ModuloCheckpointKeeper,
    UnionCheckpointKeeper,
    keeper_resolver,
)
from .offline.replay import Replay, replay, replay_sweep
from .schedules import (
    BestCheckpointSchedule,
    EveryCheckpointSchedule,
    ExplicitCheckpointSchedule,
    TimeCheckpointSchedule,
    UnionCheckpointSchedule,
    schedule_resolver,
)
from .stoppers.basic import Divergence, EarlyStopping, MaxSteps, Target
from .stoppers.blowup import Blowup
from .stoppers.combined import AllOf, AnyOf, stopper_resolver
from .stoppers.halving import Halving
from .stoppers.preemption import Preemption
from .stoppers.stall import Stall
from .stoppers.timer import Timer
from .tuning.inputs import Tuning, TuningError
from .tuning.tune import tune

__all__ = [
    "AllOf",
    "AnyOf",
    "BestCheckpointKeeper",
    "BestCheckpointSchedule",
    "Blowup",
    "CatchesSignals",
    "CheckpointKeeper",
    "CheckpointSchedule",
    "ChoosesRivals",
    "ComparesWithSiblings",
    "CountsPatience",
    "Divergence",
    "EarlyStopping",
    "EveryCheckpointSchedule",
    "ExplicitCheckpointKeeper",
    "ExplicitCheckpointSchedule",
    "Halving",
    "KeepsTime",
    "LastCheckpointKeeper",
    "MaxSteps",
    "ModuloCheckpointKeeper",
    "Preemption",
    "Replay",
    "Stall",
    "Stop",
    "Stopper",
    "Target",
    "TimeCheckpointSchedule",
    "Timer",
    "Tuning",
    "TuningError",
    "UnionCheckpointKeeper",
    "UnionCheckpointSchedule",
    "Until",
    "keeper_resolver",
    "replay",
    "replay_sweep",
    "schedule_resolver",
    "stopper_resolver",
    "tune",
]
