"""Lightning's ways to ask for a checkpoint, `ckpt_path=` and `best_model_path`, answered from the run."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ....common.errors import ConfigError, warn
from ....common.manifest import CheckpointError, Manifest
from ....common.process import is_requeued_by_slurm
from ....common.versions import check_version
from ....trackers.journal.format import JOURNAL_NAME
from ...checkpoints.items import Saver
from ...checkpoints.wrappers import with_keys_of
from ...restoring import restore
from ..internals import require_internals, variables_of_caller
from . import INTERNALS, pl, torch
from .checkpoints import FILE_NAME, TRAINED_KEY, read_with

SLURM_JOB_KEY = "resultbus_slurm_job"
_ITEM = "lightning"


class EarlyCallback(pl.Callback):
    """A callback that meets its Trainer when that is built.

    A Trainer launches its processes and picks its checkpoint before it calls any hook. But its constructor reads the
    `state_key` of each callback that has a `state_dict`.
    """

    def __init__(self) -> None:
        check_version("lightning", pl.__version__)
        require_internals("lightning", INTERNALS)

    @property
    def run(self) -> Any:
        raise NotImplementedError

    @property
    def run_folder(self) -> Path:
        return self.run.dir

    @property
    def state_key(self) -> str:
        # Each hook reads this too, and must not pay for a search of the stack.
        if sys._getframe(1).f_code.co_name == "_validate_callbacks_list":  # pyright: ignore[reportPrivateUsage]
            trainer = variables_of_caller(pl.Trainer.__init__).get("self")
            if trainer is not None:
                self.meet(trainer)
        return type(self).__qualname__

    def state_dict(self) -> dict[str, Any]:
        return {}

    def meet(self, trainer: Any) -> None:
        """Internal. Have `trainer` find the run's checkpoints. Repeating it is harmless."""
        ours = next((each for each in trainer.callbacks if isinstance(each, RunCheckpoints)), None)
        if ours is None:
            ours = RunCheckpoints(trainer)
            others = [each for each in trainer.callbacks if each not in trainer.checkpoint_callbacks]
            trainer.callbacks = [*others, ours, *trainer.checkpoint_callbacks]
        ours.callback = self

    def owns(self, path: Any) -> bool:
        """Internal. Whether `path` is Lightning's file in one of the run's checkpoints."""
        file = Path(os.path.realpath(path))
        if self.run is None:
            return file.match(f"{_ITEM}/{FILE_NAME}") and file.is_relative_to(self.run_folder.resolve())
        return any(checkpoint.location.resolve() == file.parent.parent for checkpoint in self.run.checkpoints)

    def step_saved_in(self, path: Any) -> int | None:
        """Internal. None unless the run :meth:`owns` that file."""
        return Manifest.read(Path(os.path.realpath(path)).parent.parent).step if path and self.owns(path) else None


class RunCheckpoints(pl.callbacks.Checkpoint):
    """A Trainer's `checkpoint_callback`, for as long as it has the run's `callback`. It saves nothing.

    That lasts beyond the run's end, since a script may well call `trainer.test` after it. What the run has no answer to
    is left to the Trainer's `ModelCheckpoint`. It can be pickled, so that it works under ``ddp_spawn``.
    """

    callback: EarlyCallback

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._best_of_launched = ""
        self._unasked_hpc_path: str | None = None
        self._replace(trainer._checkpoint_connector, "_parse_ckpt_path", self._choose)
        self._replace(trainer.strategy, "load_checkpoint", self._read)
        self._replace(trainer.strategy, "load_model_state_dict", self._load_weights)

    @property
    def best_model_path(self) -> str:
        best = self._best()
        return str(best.path / _ITEM / FILE_NAME) if best else self._best_of_launched or self._theirs("best_model_path")

    @best_model_path.setter
    def best_model_path(self, path: str) -> None:
        self._best_of_launched = path

    @property
    def best_model_score(self) -> Any:
        best = self._best()
        # A job without a monitor has the best of the earlier jobs.
        monitor = best and self.callback.run.config.get("monitor")
        score = best.metrics.get(monitor["metric"]) if best and monitor else None
        return self._theirs("best_model_score", None) if score is None else torch.tensor(score)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or self._model_checkpoint() is None:
            raise AttributeError(name)
        return getattr(self._model_checkpoint(), name)

    def __setattr__(self, name: str, value: object) -> None:
        is_ours = name.startswith("_") or name in ("callback", "log", "log_dict") or hasattr(RunCheckpoints, name)
        theirs = None if is_ours else self._model_checkpoint()
        object.__setattr__(theirs or self, name, value)

    def _model_checkpoint(self) -> Any:
        return next((each for each in self._trainer.checkpoint_callbacks if each is not self), None)

    def _theirs(self, name: str, default: Any = "") -> Any:
        return getattr(self._model_checkpoint(), name, default)

    def _best(self) -> Any:
        run = self.callback.run if self.callback in self._trainer.callbacks else None
        return None if run is None or self._has_rival() else run.best_checkpoint

    def _has_rival(self) -> bool:
        """Whether a `ModelCheckpoint` has a best by another measure. One that monitors nothing only has its latest."""
        if not (self._theirs("monitor") and self._theirs("best_model_path")):
            return False
        monitor: Any = (self.callback.run and self.callback.run.config.get("monitor")) or {}
        return (monitor.get("metric"), monitor.get("mode")) != (self._theirs("monitor"), self._theirs("mode"))

    def _replace(self, owner: object, name: str, replacement: Callable[..., Any]) -> None:
        setattr(owner, name, partial(self._call, replacement, getattr(owner, name)))

    def _call(self, replacement: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_ours = self.callback in self._trainer.callbacks
        return replacement(original, *args, **kwargs) if is_ours else original(*args, **kwargs)

    def _choose(self, theirs: Callable[..., Any], function: str, ckpt_path: Any, **model: bool) -> object:
        """The path that `ckpt_path` stands for. `model` says whether a module was passed, and whether one is known."""
        self._unasked_hpc_path = None
        if self._trainer.fast_dev_run and function == "fit" and ckpt_path and self.callback.owns(ckpt_path):
            return None
        if ckpt_path is None and not model["model_provided"] and model["model_connected"]:
            ckpt_path = "best"
        if ckpt_path == "best" and self._best_of_launched and self.callback.run is None:
            return self._best_of_launched
        is_ours = not self._has_rival() if ckpt_path == "best" else ckpt_path == "last" and not self._model_checkpoint()
        if is_ours and (path := self._path_of(str(ckpt_path))):
            return path
        path = theirs(function, ckpt_path, **model)
        if ckpt_path is None and path and path == self._trainer._checkpoint_connector._hpc_resume_path:
            if not self._takes_hpc(function, path):
                return None
            self._unasked_hpc_path = path
        return path

    def _path_of(self, which: str) -> Path | None:
        """The verified file of the run's best or last checkpoint."""
        run, folder = self.callback.run, self.callback.run_folder
        if run is not None:
            checkpoint = run.best_checkpoint if which == "best" else next(reversed(run.checkpoints), None)
            if checkpoint is None and which == "best" and not self._theirs("best_model_path"):
                raise CheckpointError(f'cannot load ckpt_path="best": no checkpoint in {folder} has a monitored value')
            if checkpoint is None:
                return None
            folder, which = checkpoint.path, checkpoint.step
        elif self._trainer.state.fn == "fit" and not (folder / JOURNAL_NAME).is_file():
            return None
        return restore(folder, which, trust=True, **{_ITEM: Saver(save=id, load=id)}).path / _ITEM / FILE_NAME  # pyright: ignore[reportArgumentType]

    def _takes_hpc(self, function: str, path: str) -> bool:
        """Whether to go on from an ``hpc_ckpt_*.ckpt``, as Lightning does under SLURM when it is given no path.

        Lightning writes one when it requeues a job. But it takes whichever is in its folder, also another run's.
        """
        run = self.callback.run
        say = warn if run is None else partial(run.warn_once, "hpc checkpoint")
        takes = function == "fit" and is_requeued_by_slurm()
        if not takes:
            say(f'{path} is not loaded, since it may be of another run; remove it, or pass ckpt_path="hpc"')
        elif run is not None and not run.checkpoints:
            say(f"this run is new, but Lightning goes on from {path}; if another run saved that, remove it")
        return takes

    def _read(self, theirs: Callable[..., Any], checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
        is_own = self.callback.owns(checkpoint_path)
        checkpoint = read_with(theirs, checkpoint_path) if is_own else theirs(checkpoint_path, *args, **kwargs)
        if checkpoint_path == self._unasked_hpc_path:
            saved_by = checkpoint.get(SLURM_JOB_KEY)
            if saved_by not in (None, os.environ.get("SLURM_JOB_ID")):
                raise ConfigError(
                    f"Lightning would go on from {checkpoint_path}, which another job ({saved_by}) has saved; give "
                    "each job's Trainer a `default_root_dir` of its own, or pass the right file as `ckpt_path`"
                )
        if self._trainer.state.fn == "fit" and TRAINED_KEY in checkpoint:
            checkpoint["state_dict"] = checkpoint.pop(TRAINED_KEY)
        elif self._trainer.state.fn != "fit" and is_own and "current_model_state" in checkpoint:
            # `WeightAveraging` would load the trained weights, and it swaps its average in only to validate.
            checkpoint["current_model_state"] = checkpoint["state_dict"]
        return checkpoint

    def _load_weights(self, theirs: Callable[..., Any], checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
        if "state_dict" in checkpoint:  # A sharding strategy has loaded them already.
            state = with_keys_of(self._trainer.lightning_module, checkpoint["state_dict"])
            checkpoint = {**checkpoint, "state_dict": state}
        return theirs(checkpoint, *args, **kwargs)
