"""Lightning's part of a checkpoint: its file, its weights, the random generators, and a Trainer's `ckpt_path=`."""

import importlib
import inspect
import os
import pickle
import random
import threading
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from ....common.errors import ConfigError
from ....common.manifest import CheckpointError
from ....common.process import is_requeued_by_slurm
from ....listeners.loggers.patching import intercept
from ...checkpoints import unpickling
from ...checkpoints.items import GeneratorState, Saver, generator_state
from ...checkpoints.wrappers import find_wrapped, with_keys_of
from ...restoring import restore
from ..driver import LoopDriver
from ..finding import import_framework
from . import FABRIC, class_named, pl, torch

FILE_NAME = "model.ckpt"
GENERATORS_PATTERN = "generators-*.pkl"
_ITEM = "lightning"
_JOB_KEY = "resultbus_slurm_job"
_TRAINING_ONLY = ("optimizer_states", "lr_schedulers")


def write_file(trainer: Any, path: Path, driver: LoopDriver) -> None:
    """Save all of `trainer` as Lightning does. The file is whole when this returns, or else is in our snapshot."""
    with _without_threads(trainer.strategy.checkpoint_io, driver):
        if trainer.world_size == 1:
            trainer.save_checkpoint(path, weights_only=False)
        else:  # The same without its barrier, in which the other ranks would hang if one fails to write.
            trainer.strategy.save_checkpoint(trainer._checkpoint_connector.dump_checkpoint(False), path)


def shrink_file(folder: Path, smaller: Path) -> None:
    """Write the file again without the optimizers and the schedulers. A sharding strategy's folder stays as it is."""
    if (folder / FILE_NAME).is_file():
        checkpoint = torch.load(folder / FILE_NAME, map_location="cpu", weights_only=False, mmap=True)
        torch.save({key: part for key, part in checkpoint.items() if key not in _TRAINING_ONLY}, smaller / FILE_NAME)


def _read_file(path: Path) -> dict[str, Any]:
    """A checkpoint's contents on the CPU, without a Trainer. Sharded weights come whole."""
    if not path.is_dir():
        return torch.load(path, map_location="cpu", weights_only=False)
    if not (path / ".metadata").exists():
        raise CheckpointError(
            f"{path} can be read only by a Trainer with the strategy that wrote it; "
            "for DeepSpeed's, Lightning's convert_zero_checkpoint_to_fp32_state_dict makes a single file"
        )
    with _unpickling():
        checkpoint = importlib.import_module(f"{FABRIC}.utilities.load")._load_distributed_checkpoint(path)
    if unpickling.allowed() != "anything":  # Lightning has poured its files into a plain dict.
        checkpoint = unpickling.PartlyKnown(checkpoint, path)
    if "state_dict" not in checkpoint:
        checkpoint["state_dict"] = checkpoint.pop("model")  # As FSDPStrategy calls it.
    return checkpoint


@contextmanager
def _unpickling() -> Generator[None]:
    """Inside, this thread's `torch.load` takes any object, such as a `Path` among the hparams, unless told otherwise.

    Lightning's own `weights_only` is missing before 2.6, and does not reach the sharding strategies. Of another run's
    checkpoint, `torch.load` still takes only what `unpickling` allows.
    """
    thread = threading.get_ident()

    def load(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if threading.get_ident() == thread and kwargs.get("weights_only") is None:
            kwargs = kwargs | {"weights_only": False}
        return function(*args, **kwargs)

    def load_lazily(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if unpickling.allowed() == "anything":
            return function(*args, **kwargs)
        return torch.load(args[0], map_location="cpu", mmap=True)  # FSDPStrategy has an unpickler of its own.

    with ExitStack() as undo:
        undo.callback(intercept(torch, "load", load))
        undo.callback(intercept(pl.strategies.fsdp, "_lazy_load", load_lazily))
        yield


def _without_threads(plugin: Any, driver: LoopDriver) -> ExitStack:
    """Until the result is closed, an `AsyncCheckpointIO` among the nested plugins writes at once.

    In a background save, Lightning's default plugin writes into our snapshot. Any other writes as it likes.
    """

    def take_snapshot(save: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = inspect.signature(save).bind(*args, **kwargs).arguments
        driver.save_with_torch(given["checkpoint"], Path(given["path"]))

    def save_now(_: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args[0].checkpoint_io.save_checkpoint(*args[1:], **kwargs)

    undo = ExitStack()
    while plugin is not None:
        if owner := class_named(plugin, "AsyncCheckpointIO"):
            undo.callback(intercept(owner, "save_checkpoint", save_now, only=plugin))
        elif driver.is_taking_snapshot and class_named(plugin, "TorchCheckpointIO") is plugin.__class__:
            undo.callback(intercept(plugin.__class__, "save_checkpoint", take_snapshot, only=plugin))
        plugin = getattr(plugin, "checkpoint_io", None)
    return undo


def load_without_trainer(model: Any, path: Path) -> None:
    """Load into `model` what `LightningModule.load_from_checkpoint` would load into a new one."""
    if isinstance(model, type):
        advice = f"to build it from its saved hparams, call {model.__name__}.load_from_checkpoint({str(path)!r})"
        raise ConfigError(f"`model` has to be a LightningModule, and not its class; {advice}")
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(f"cannot load {path} into a {type(model).__name__}; `model` has to be the LightningModule")
    inner = find_wrapped(model, lambda module: class_named(module, "LightningModule"))
    module = model if inner is None else inner
    checkpoint = _read_file(path)
    if hasattr(module, "configure_model") and not _is_built(module, checkpoint["state_dict"]):
        module.configure_model()
    _load_into(module, checkpoint, path)


def load_with_trainer(trainer: Any, module: Any, path: Path) -> None:
    """Load into `module` what `trainer.validate(ckpt_path=path)` would."""
    strategy = trainer.strategy
    is_attached = trainer.lightning_module is module
    if is_attached and _is_sharded(strategy):
        _load_shards(trainer, path)
    elif path.is_dir() or strategy.restore_checkpoint_after_setup:
        _load_into(module, _read_file(path), path)
    else:
        with _unpickling():  # The Trainer's plugins may have a format of their own.
            checkpoint = strategy.load_checkpoint(path)
        _load_into(module, checkpoint, path, strategy if is_attached else None)
    for callback in trainer.callbacks:
        # It would swap its own, other weights in for the next validation.
        if class_named(callback, "WeightAveraging") and callback._average_model is not None:
            callback._average_model.module.load_state_dict(module.state_dict(), strict=module.strict_loading)


def start_from(trainer: Any, path: Path) -> Callable[[], None]:
    """Give the module another run's weights. Call this before its `setup`, and the result where Lightning loads.

    Lightning loads after `setup` and `configure_model`, which may build the layers. But they may also adapt layers that
    are there already, by a new head or by LoRA, after which the checkpoint fits no more. So both moments are tried.
    """
    module = trainer.lightning_module
    allowed = unpickling.allowed()
    fitted = None
    with suppress(Exception):  # Whatever is wrong with the file shows at the second attempt.
        state = torch.load(path, map_location="cpu", weights_only=False, mmap=True)["state_dict"]
        if _is_built(module, state) and _fits(module, state):
            module.load_state_dict(with_keys_of(module, state))
            fitted = state

    def finish() -> None:
        if fitted is None or _fits(module, fitted):
            with unpickling.allowing(allowed):
                load_with_trainer(trainer, module, path)

    return finish


def _load_into(module: Any, checkpoint: dict[str, Any], path: Path, strategy: Any = None) -> None:
    if hasattr(module, "on_load_checkpoint"):
        module.on_load_checkpoint(checkpoint)
    state = with_keys_of(module, checkpoint["state_dict"])
    strict = getattr(module, "strict_loading", True)
    # Only torch can say which keys found no place: a module may rename them, or hide some from its `state_dict`.
    unused: set[str] = set()

    def note_unused(_: object, keys: Any) -> None:
        unused.update(keys.unexpected_keys)

    with module.register_load_state_dict_post_hook(note_unused):
        if strategy is None:
            module.load_state_dict(state, strict=strict)
        else:
            strategy.load_model_state_dict(checkpoint | {"state_dict": state}, strict=strict)
    if state and unused.issuperset(state):
        raise CheckpointError(
            f"nothing was loaded from {path}: the module has none of its keys, such as {next(iter(state))!r}; "
            "build the module's layers first, under the names that they had in training"
        )


def _load_shards(trainer: Any, path: Path) -> None:
    """Have a sharding strategy load the weights, on all ranks. In `fit`, it would load its optimizers too."""
    strategy = trainer.strategy
    optimizers = strategy._optimizers
    function = trainer.state.fn
    strategy._optimizers = []
    trainer.state.fn = pl.trainer.states.TrainerFn.VALIDATING
    try:
        with _unpickling():
            checkpoint = strategy.load_checkpoint(path)
    finally:
        strategy._optimizers = optimizers
        trainer.state.fn = function
    trainer.lightning_module.on_load_checkpoint(checkpoint)
    strategy.load_model_state_dict(checkpoint, strict=trainer.lightning_module.strict_loading)


def _is_sharded(strategy: Any) -> bool:
    if class_named(strategy, "ModelParallelStrategy"):  # It leaves the sharding to the module, which may do none.
        return any(class_named(weights, "DTensor") for weights in strategy.lightning_module.parameters())
    return strategy.restore_checkpoint_after_setup


def _is_built(module: Any, state: Mapping[str, Any]) -> bool:
    """Whether `module` has a place in memory for each of the saved weights."""
    has_keys = with_keys_of(module, state).keys() <= module.state_dict().keys()
    return has_keys and not any(weights.is_meta for weights in module.parameters())


def _fits(module: Any, state: Mapping[str, Any]) -> bool:
    """Whether `module` has just the saved weights, by name and by shape."""

    def shapes(weights: Mapping[str, Any]) -> dict[str, object]:
        return {key: getattr(value, "shape", None) for key, value in weights.items()}

    return shapes(with_keys_of(module, state)) == shapes(module.state_dict())


def save_generators(trainer: Any, folder: Path) -> None:
    """Write this rank's random generators.

    With them, a run that resumes between two epochs gets the batches and the dropout of an unbroken one.
    """
    _generators_file(trainer, folder).write_bytes(pickle.dumps([each.state_dict() for each in _generators()]))


def load_generators(trainer: Any, folder: Path) -> None:
    """Load this rank's generators, if `folder` has them. It has none for a job with another number of ranks."""
    file = _generators_file(trainer, folder)
    if file.is_file():
        for each, state in zip(_generators(), pickle.loads(file.read_bytes()), strict=True):
            each.load_state_dict(state)


def _generators_file(trainer: Any, folder: Path) -> Path:
    return folder / GENERATORS_PATTERN.replace("*", f"{trainer.global_rank}-of-{trainer.world_size}")


def _generators() -> list[GeneratorState]:
    return list(filter(None, map(generator_state, (random, import_framework("numpy.random"), torch))))


def note_slurm_job(checkpoint: dict[str, Any]) -> None:
    """Write into a checkpoint which SLURM job has saved it. A job keeps its id when it is requeued."""
    if job := os.environ.get("SLURM_JOB_ID"):
        checkpoint[_JOB_KEY] = job


def _require_own_slurm_job(checkpoint: Mapping[str, Any], path: str) -> None:
    saved_by = checkpoint.get(_JOB_KEY)
    if saved_by not in (None, os.environ.get("SLURM_JOB_ID")):
        raise ConfigError(
            f"Lightning would go on from {path}, which another job ({saved_by}) has saved; give each job's Trainer a "
            "`default_root_dir` of its own, or pass the right file as `ckpt_path`"
        )


class CkptPath:
    """Changes how one Trainer finds and reads a checkpoint, for as long as it has the `callback`.

    That lasts beyond the run's end, since a script may well call `trainer.test` after it.
    """

    def __init__(self, driver: LoopDriver, trainer: Any, callback: object) -> None:
        self._driver = driver
        self._trainer = trainer
        self._callback = callback
        self._unasked_hpc_path: str | None = None
        self._replace(trainer._checkpoint_connector, "_parse_ckpt_path", self._choose)
        self._replace(trainer.strategy, "load_checkpoint", self._read)
        self._replace(trainer.strategy, "load_model_state_dict", self._load_weights)

    def _replace(self, owner: object, name: str, replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        def method(*args: Any, **kwargs: Any) -> Any:
            function = partial(replacement, original) if self._callback in self._trainer.callbacks else original
            return function(*args, **kwargs)

        setattr(owner, name, method)

    def _choose(self, theirs: Callable[..., Any], function: str, ckpt_path: object, **model: bool) -> object:
        """The path that `ckpt_path` stands for. `model` says whether a module was passed, and whether one is known."""
        connector = self._trainer._checkpoint_connector
        self._unasked_hpc_path = None
        if self._trainer.fast_dev_run and function == "fit" and ckpt_path == self._driver.resume_path(FILE_NAME):
            return None
        is_implied = ckpt_path is None and not model["model_provided"] and model["model_connected"]
        name = "best" if is_implied else ckpt_path
        ours = self._path_of(name) if _means_the_runs(self._trainer, name) else None
        if ours is not None:
            return ours
        path = theirs(function, ckpt_path, **model)
        if ckpt_path is None and path and path == connector._hpc_resume_path:
            if not self._takes_hpc(function, path):
                return None if model["model_provided"] else theirs(function, "best", **model)
            self._unasked_hpc_path = path
        return path

    def _path_of(self, which: object) -> Path | None:
        run = self._driver.run
        checkpoint = run.best_checkpoint if which == "best" else next(reversed(run.checkpoints), None)
        if checkpoint is None and which == "best" and self._trainer.checkpoint_callback is None:
            raise CheckpointError(f'cannot load ckpt_path="best": no checkpoint in {run.dir} has a monitored value')
        return None if checkpoint is None else _verified_file(checkpoint.path, checkpoint.step)

    def _takes_hpc(self, function: str, path: str) -> bool:
        """Whether to go on from an ``hpc_ckpt_*.ckpt``, as Lightning does under SLURM when it is given no path.

        Lightning writes one when it requeues a job. But it takes whichever is in its folder, also another run's.
        """
        takes = function == "fit" and is_requeued_by_slurm()
        if not takes:
            message = f'{path} is not loaded, since it may be of another run; remove it, or pass ckpt_path="hpc"'
            self._driver.run.warn_once("hpc checkpoint", message)
        elif self._driver.step == 0:
            message = f"this run is new, but Lightning goes on from {path}; if another run saved that, remove it"
            self._driver.run.warn_once("hpc checkpoint", message)
        return takes

    def _read(self, theirs: Callable[..., Any], checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
        folder = Path(os.path.realpath(checkpoint_path)).parent.parent
        is_own = any(checkpoint.location.resolve() == folder for checkpoint in self._driver.run.checkpoints)
        with _unpickling() if is_own else nullcontext():
            checkpoint = theirs(checkpoint_path, *args, **kwargs)
        if checkpoint_path == self._unasked_hpc_path:
            _require_own_slurm_job(checkpoint, checkpoint_path)
        return checkpoint

    def _load_weights(self, theirs: Callable[..., Any], checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
        if "state_dict" in checkpoint:  # A sharding strategy has loaded them already.
            state = with_keys_of(self._trainer.lightning_module, checkpoint["state_dict"])
            checkpoint = {**checkpoint, "state_dict": state}
        return theirs(checkpoint, *args, **kwargs)


def options_for_stored_run(trainer: Any, ckpt_path: object, folder: Callable[[], Path]) -> dict[str, Any]:
    """The arguments that make `trainer.test` load a checkpoint of the run in `folder`, if `ckpt_path` means one."""
    if not _means_the_runs(trainer, ckpt_path):
        return {}
    options: dict[str, Any] = {"ckpt_path": _verified_file(folder(), ckpt_path)}
    if "weights_only" in inspect.signature(trainer.test).parameters:  # From Lightning 2.6 on.
        options["weights_only"] = False
    return options


def _means_the_runs(trainer: Any, ckpt_path: object) -> bool:
    """Whether `ckpt_path` is "best" or "last", and no `ModelCheckpoint` has the older claim to that word.

    One that monitors nothing, such as the Trainer's default, has no claim to "best": it would give its latest.
    """
    if (theirs := trainer.checkpoint_callback) is None:
        return ckpt_path in ("best", "last")
    return ckpt_path == "best" and getattr(theirs, "monitor", "") is None


def _verified_file(source: Path, which: Any) -> Path:
    """Lightning does the loading. This raises if the files are damaged."""
    return restore(source, which, trust=True, **{_ITEM: Saver(save=id, load=id)}).path / _ITEM / FILE_NAME
