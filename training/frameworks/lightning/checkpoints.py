"""Lightning's file in a checkpoint: writing it, and loading its weights under any strategy."""

import importlib
import inspect
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from ....common.errors import ConfigError
from ....common.manifest import CheckpointError
from ....listeners.loggers.patching import intercept
from ...checkpoints import unpickling
from ...checkpoints.wrappers import find_wrapped, with_keys_of
from ...rollbacks import holds_weights
from ..driver import LoopDriver
from ..finding import import_framework
from ..internals import wrap_method
from . import class_named, pl, torch

FILE_NAME = "model.ckpt"
TRAINED_KEY = "resultbus_trained_state"
"""Where `state_dict` has averaged weights, this has those from which training goes on."""
_TRAINING_ONLY = ("optimizer_states", "lr_schedulers", TRAINED_KEY)


def write_file(trainer: Any, path: Path, driver: LoopDriver, averaged: Mapping[str, Any] | None) -> None:
    """Save all of `trainer` as Lightning does. The file is whole when this returns, or else is in our snapshot."""
    checkpoint = trainer._checkpoint_connector.dump_checkpoint(False)
    if averaged:
        trained = checkpoint[TRAINED_KEY] = checkpoint["state_dict"]
        checkpoint["state_dict"] = trained.copy()
        checkpoint["state_dict"].update({key: averaged[key] for key in trained.keys() & averaged.keys()})
        if hasattr(trained, "_metadata"):
            checkpoint["state_dict"]._metadata = trained._metadata
    with _without_threads(trainer.strategy.checkpoint_io, driver):
        # `trainer.save_checkpoint` has a barrier, in which the other ranks would hang if one fails to write.
        trainer.strategy.save_checkpoint(checkpoint, path)


def shrink_file(folder: Path, smaller: Path) -> None:
    """Write the file again without the optimizers and the schedulers. A sharding strategy's folder stays as it is."""
    if (folder / FILE_NAME).is_file():
        checkpoint = torch.load(folder / FILE_NAME, map_location="cpu", weights_only=False, mmap=True)
        torch.save({key: part for key, part in checkpoint.items() if key not in _TRAINING_ONLY}, smaller / FILE_NAME)


def _read_file(path: Path) -> dict[str, Any]:
    """A checkpoint's contents on the CPU, without a Trainer. Sharded weights come whole."""
    if not path.is_dir():
        return unpickling.load_torch(path, map_location="cpu")
    if not (path / ".metadata").exists():
        raise CheckpointError(
            f"{path} can be read only by a Trainer with the strategy that wrote it; "
            "for DeepSpeed's, Lightning's convert_zero_checkpoint_to_fp32_state_dict makes a single file"
        )
    shards: Any = importlib.import_module("torch.distributed.checkpoint.format_utils")
    checkpoint: dict[str, Any] = {}
    planner = shards._EmptyStateDictLoadPlanner()
    shards._load_state_dict(checkpoint, storage_reader=shards.FileSystemReader(path), planner=planner, no_dist=True)
    checkpoint.update(unpickling.load_torch(path / "meta.pt", map_location="cpu"))
    if unpickling.allowed() != "anything":
        checkpoint = unpickling.PartlyKnown(checkpoint, path)
    if "state_dict" not in checkpoint:
        checkpoint["state_dict"] = checkpoint.pop("model")  # As FSDPStrategy calls it.
    return checkpoint


def read_with(load_checkpoint: Callable[..., Any], path: Any) -> Any:
    """Call a strategy's method. A trusted file may hold any object, such as a `Path` among the hparams."""
    if unpickling.allowed() != "anything":
        return load_checkpoint(path)
    if "weights_only" in inspect.signature(load_checkpoint).parameters:  # From Lightning 2.6 on.
        return load_checkpoint(path, weights_only=False)
    with ExitStack() as undo:  # The oldest releases leave it to torch's default, which has changed since.
        undo.callback(intercept(torch, "load", partial(_load_any_object, threading.get_ident())))
        return load_checkpoint(path)


def _load_any_object(thread: int, load: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The patch is seen by all threads, and only the one that loads is to trust its file."""
    defaults = {"weights_only": False} if threading.get_ident() == thread else {}
    return load(*args, **defaults | kwargs)


def _read_by(strategy: Any, path: Path) -> Any:
    """By the method of its class, since the instance's is wrapped to serve `ckpt_path=`."""
    return read_with(partial(strategy.__class__.load_checkpoint, strategy), path)


def _without_threads(plugin: Any, driver: LoopDriver) -> ExitStack:
    """Until the result is closed, an `AsyncCheckpointIO` among the nested plugins writes at once.

    In a background save, Lightning's default plugin writes into our snapshot. Any other writes as it likes.
    """

    def take_snapshot(save: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = inspect.signature(save).bind(*args, **kwargs).arguments
        driver.save_with_torch(given["checkpoint"], Path(given["path"]))

    undo = ExitStack()
    while plugin is not None:
        if class_named(plugin, "AsyncCheckpointIO"):
            inner = plugin.checkpoint_io
            undo.callback(wrap_method(plugin, "save_checkpoint", lambda _, a, k, io=inner: io.save_checkpoint(*a, **k)))
        elif driver.is_taking_snapshot and class_named(plugin, "TorchCheckpointIO") is plugin.__class__:
            undo.callback(wrap_method(plugin, "save_checkpoint", take_snapshot))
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
    if is_attached and _is_sharded(strategy) and (path.is_dir() or getattr(strategy, "load_full_weights", False)):
        _load_shards(trainer, path)
    elif is_attached and class_named(strategy, "DeepSpeedStrategy"):
        _load_under_deepspeed(strategy, module, path)
    elif is_attached and _is_sharded(strategy):  # FSDPStrategy would read the file with an unpickler of its own.
        module.on_load_checkpoint(checkpoint := _read_file(path))
        load_whole = pl.strategies.fsdp._load_raw_module_state
        load_whole(checkpoint["state_dict"], strategy.model, strategy.world_size, module.strict_loading)
    elif path.is_dir() or strategy.restore_checkpoint_after_setup:
        _load_into(module, _read_file(path), path)
    else:  # The Trainer's plugins may have a format of their own.
        checkpoint = _read_by(strategy, path)
        _load_into(module, checkpoint, path, strategy if is_attached else None)
    for callback in trainer.callbacks:
        # It would swap its own, other weights in for the next validation.
        if class_named(callback, "WeightAveraging") and callback._average_model is not None:
            callback._average_model.module.load_state_dict(module.state_dict(), strict=module.strict_loading)


def go_back(trainer: Any, path: Path) -> None:
    """In the middle of a fit, load all that is trained: the module, its averages, the optimizers and the loss scale."""
    module, strategy, precision = trainer.lightning_module, trainer.strategy, trainer.precision_plugin
    checkpoint = _read_by(strategy, path)
    trained = checkpoint.get(TRAINED_KEY, checkpoint["state_dict"])
    _load_into(module, checkpoint | {"state_dict": trained}, path, strategy)
    for callback in trainer.callbacks:
        state = checkpoint.get("callbacks", {}).get(callback.state_key)
        is_lightnings = callback.__class__.__module__.startswith(("lightning.", "pytorch_lightning."))
        if class_named(callback, "WeightAveraging") or (not is_lightnings and holds_weights(state)):
            callback.on_load_checkpoint(trainer, module, checkpoint)
            callback.load_state_dict(state or callback.state_dict())
    strategy.load_optimizer_state_dict(checkpoint)
    if (state := checkpoint.get(precision.__class__.__qualname__)) is not None:
        precision.load_state_dict(state)


def require_way_back(trainer: Any) -> None:
    """Raise `ConfigError` for a Trainer whose state :func:`go_back` could not load."""
    kinds = ("StochasticWeightAveraging", "BaseFinetuning", "ModelPruning")
    obstacles = [each for each in trainer.callbacks if any(class_named(each, kind) for kind in kinds)]
    if trainer.strategy.restore_checkpoint_after_setup or class_named(trainer.strategy, "ModelParallelStrategy"):
        obstacles.append(trainer.strategy)
    if obstacles:
        problem = f"Lightning cannot go back in the middle of a fit with {obstacles[0].__class__.__name__}"
        raise ConfigError(f"{problem}; use `stop`, and then `resultbus rewind`", "recover")


def start_from(trainer: Any, path: Path) -> Callable[[], None]:
    """Give the module another run's weights. Call this before its `setup`. The result cancels what is left to do.

    Lightning loads after `setup` and `configure_model`, which may build the layers. But they may also copy layers that
    are there already, or adapt them by a new head or by LoRA, after which the checkpoint fits no more. So both moments
    are tried.
    """
    module, strategy = trainer.lightning_module, trainer.strategy
    allowed = unpickling.allowed()
    fitted = None
    with suppress(Exception):  # Whatever is wrong with the file shows at the second attempt.
        is_torchs = (path / ".metadata").exists()
        saved = _read_file(path) if is_torchs else unpickling.load_torch(path, map_location="cpu", mmap=True)
        if _is_built(module, saved["state_dict"]) and _fits(module, saved["state_dict"]):
            module.load_state_dict(with_keys_of(module, saved["state_dict"]))
            fitted = {key: _shape_of(value) for key, value in saved["state_dict"].items()}

    def load_first(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        undo()
        if fitted is None or _fits(module, fitted):
            with unpickling.allowing(allowed):
                load_with_trainer(trainer, module, path)
        return function(*args, **kwargs)

    # DeepSpeed's engine trains copies of the weights, which it makes in `setup`. Its own folders need that engine.
    if class_named(strategy, "DeepSpeedStrategy") and path.is_file() and not strategy.load_full_weights:
        undo = wrap_method(strategy, "setup", load_first)
    else:
        undo = wrap_method(trainer._checkpoint_connector, "_restore_modules_and_callbacks", load_first)
    return undo


def _load_under_deepspeed(strategy: Any, module: Any, path: Path) -> None:
    """Load a single file, which the strategy would refuse."""
    partitioned = [weights for weights in module.parameters() if hasattr(weights, "ds_id")]
    gather = import_framework("deepspeed").zero.GatheredParameters
    with gather(partitioned, modifier_rank=0) if partitioned else nullcontext():
        _load_into(module, _read_file(path), path)
    for optimizer in strategy.optimizers:
        if hasattr(optimizer, "refresh_fp32_params"):
            optimizer.refresh_fp32_params()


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
        checkpoint = _read_by(strategy, path)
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
        return {key: _shape_of(value) for key, value in weights.items()}

    return shapes(with_keys_of(module, state)) == shapes(module.state_dict(keep_vars=True))


def _shape_of(value: Any) -> Any:
    """That of the whole tensor, also under ZeRO-3. A shape stands for itself."""
    return value if isinstance(value, torch.Size) else getattr(value, "ds_shape", getattr(value, "shape", None))
