"""Training: a whole run from one config, with its folder, its checkpoints and its loop."""

from ..trackers.common.capture import ConfigTracker, from_config
from .config.models import CheckpointConfig, RunConfig
from .config.one_per import one_per
from .config.sections import Section
from .evaluating import follow_checkpoints
from .history import History
from .items import PerRank, Saver
from .manifest import CheckpointError
from .ranks import RankError
from .restoring import restore
from .run import Run
from .sharding import sharded
from .starting import start
from .store import Checkpoint

__all__ = [
    "Checkpoint",
    "CheckpointConfig",
    "CheckpointError",
    "ConfigTracker",
    "History",
    "PerRank",
    "RankError",
    "Run",
    "RunConfig",
    "Saver",
    "Section",
    "follow_checkpoints",
    "from_config",
    "one_per",
    "restore",
    "sharded",
    "start",
]
