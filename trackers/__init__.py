"""Trackers: they record what a training loop logs, and publish it as events on a bus."""

from ..common.errors import (
    ConfigError,
    InvalidValueError,
    JournalError,
    MissingExtraError,
    ResultbusError,
    ResultbusWarning,
    StepError,
)
from .backends.console.tracker import ConsoleTracker
from .backends.csv import CSVTracker
from .backends.memory import MemoryTracker
from .backends.mlflow.tracker import MLflowTracker
from .backends.notify import NotifyTracker
from .backends.tensorboard.tracker import TensorBoardTracker
from .backends.wandb import WandbTracker
from .base import ResultTracker
from .events import (
    AlertEnded,
    AlertRaised,
    CheckpointDeleted,
    CheckpointRestored,
    CheckpointSaved,
    CheckpointSlimmed,
    CheckpointStarted,
    Event,
    ExperimentDescribed,
    JobDescribed,
    LoopEnded,
    LoopStarted,
    MediaLogged,
    MetricsLogged,
    MirrorUpdated,
    MonitorUpdated,
    PaceMeasured,
    ParamsLogged,
    RolledBack,
    RunEnded,
    RunRenamed,
    RunResumed,
    RunStarted,
    RunStopped,
    RunTagged,
    SiblingsSeen,
    StepEnded,
    SteppedBack,
    TimeMeasured,
    ValuesRecounted,
)
from .exits import DataLossError
from .factory import make_tracker, tracker_resolver
from .journal.tracker import JournalTracker
from .multi import MultiTracker

__all__ = [
    "AlertEnded",
    "AlertRaised",
    "CSVTracker",
    "CheckpointDeleted",
    "CheckpointRestored",
    "CheckpointSaved",
    "CheckpointSlimmed",
    "CheckpointStarted",
    "ConfigError",
    "ConsoleTracker",
    "DataLossError",
    "Event",
    "ExperimentDescribed",
    "InvalidValueError",
    "JobDescribed",
    "JournalError",
    "JournalTracker",
    "LoopEnded",
    "LoopStarted",
    "MLflowTracker",
    "MediaLogged",
    "MemoryTracker",
    "MetricsLogged",
    "MirrorUpdated",
    "MissingExtraError",
    "MonitorUpdated",
    "MultiTracker",
    "NotifyTracker",
    "PaceMeasured",
    "ParamsLogged",
    "ResultTracker",
    "ResultbusError",
    "ResultbusWarning",
    "RolledBack",
    "RunEnded",
    "RunRenamed",
    "RunResumed",
    "RunStarted",
    "RunStopped",
    "RunTagged",
    "SiblingsSeen",
    "StepEnded",
    "StepError",
    "SteppedBack",
    "TensorBoardTracker",
    "TimeMeasured",
    "ValuesRecounted",
    "WandbTracker",
    "make_tracker",
    "tracker_resolver",
]
