"""Training: a whole run from one config, with its folder, its checkpoints and its loop."""

from ..common.manifest import CheckpointError
from ..common.settings.capture import ConfigTracker, from_config
from ..policies.config import CheckpointConfig
from ..trackers.mirror import MirrorError
from .accumulation import History
from .checkpoints.items import PerRank, Saver
from .checkpoints.sharding import sharded
from .checkpoints.store import Checkpoint
from .config.models import MirrorConfig, RunConfig
from .config.params import one_per
from .config.sections import Section
from .evaluator.checkpoints import follow_checkpoints
from .frameworks.driver import LoopDriver
from .ranks import RankError
from .reopening import ReopenedRun, reopen
from .restoring import restore
from .run import Run
from .starting import start
from .weights.export import export_weights

__all__ = [
    "Checkpoint",
    "CheckpointConfig",
    "CheckpointError",
    "ConfigTracker",
    "History",
    "LoopDriver",
    "MirrorConfig",
    "MirrorError",
    "PerRank",
    "RankError",
    "ReopenedRun",
    "Run",
    "RunConfig",
    "Saver",
    "Section",
    "export_weights",
    "follow_checkpoints",
    "from_config",
    "one_per",
    "reopen",
    "restore",
    "sharded",
    "start",
]
