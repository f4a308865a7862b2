"""Training: a whole run from one config, with its folder, its checkpoints and its loop."""

from .config import CheckpointConfig, RunConfig
from .items import PerRank, Saver
from .manifest import CheckpointError
from .ranks import RankError
from .run import Run, start
from .sharding import sharded
from .store import Checkpoint

__all__ = [
    "Checkpoint",
    "CheckpointConfig",
    "CheckpointError",
    "PerRank",
    "RankError",
    "Run",
    "RunConfig",
    "Saver",
    "sharded",
    "start",
]
