"""Trackers: they record what a training loop logs, and publish it as events on a bus."""

from .base import ResultTracker
from .common.errors import ConfigError, InvalidValueError, JournalError, MissingExtraError, ResultbusError
from .common.notices import ResultbusWarning
from .console.tracker import ConsoleTracker
from .csv import CSVTracker
from .events import (
    CheckpointDeleted,
    CheckpointRestored,
    CheckpointSaved,
    Event,
    LoopEnded,
    LoopStarted,
    MetricsLogged,
    MonitorUpdated,
    ParamsLogged,
    RunEnded,
    RunRenamed,
    RunResumed,
    RunStarted,
    RunStopped,
    StepEnded,
    TimeMeasured,
)
from .factory import make_tracker, tracker_resolver
from .journal import JournalTracker
from .memory import MemoryTracker
from .mlflow.tracker import MLflowTracker
from .multi import MultiTracker
from .tensorboard import TensorBoardTracker
from .wandb import WandbTracker

__all__ = [
    "CSVTracker",
    "CheckpointDeleted",
    "CheckpointRestored",
    "CheckpointSaved",
    "ConfigError",
    "ConsoleTracker",
    "Event",
    "InvalidValueError",
    "JournalError",
    "JournalTracker",
    "LoopEnded",
    "LoopStarted",
    "MLflowTracker",
    "MemoryTracker",
    "MetricsLogged",
    "MissingExtraError",
    "MonitorUpdated",
    "MultiTracker",
    "ParamsLogged",
    "ResultTracker",
    "ResultbusError",
    "ResultbusWarning",
    "RunEnded",
    "RunRenamed",
    "RunResumed",
    "RunStarted",
    "RunStopped",
    "StepEnded",
    "TensorBoardTracker",
    "TimeMeasured",
    "WandbTracker",
    "make_tracker",
    "tracker_resolver",
]
