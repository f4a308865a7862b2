"""Training: a whole run from one config, with its folder, its checkpoints and its loop."""

from .config import CheckpointConfig, RunConfig
from .items import Saver
from .manifest import CheckpointError
from .run import Run, start
from .store import Checkpoint

__all__ = ["Checkpoint", "CheckpointConfig", "CheckpointError", "Run", "RunConfig", "Saver", "start"]
