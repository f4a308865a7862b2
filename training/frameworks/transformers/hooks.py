"""The hooks into the Trainer that a callback does not get: which Trainer calls it, and taking over what it saves."""

import json
import logging
import shutil
import tempfile
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from ....common.errors import ConfigError
from ....common.files import link_or_copy
from ....common.manifest import CheckpointError
from ....common.secrets import is_secret
from ....common.versions import check_version
from ...checkpoints.wrappers import without_wrappers
from ..finding import import_framework
from ..internals import require_internals, variables_of_caller, wrap_method
from . import torch, transformers
from .companions import COMPANIONS_FILE
from .shards import is_sharded
from .weights import load_weights, save_what_adapters_omit

_LOSS_FILE = "unlogged_loss.json"
TRAINING_ONLY = (
    *("optimizer.pt", "optimizer.bin", "optimizer_[0-9]*", "scheduler.pt", "scaler.pt", "rng_state*.pth"),
    *(COMPANIONS_FILE, _LOSS_FILE),
)
"""What is saved only so as to resume. DeepSpeed's folder is not among it, since it may hold the weights."""

_Trainer = transformers.Trainer
_INTERNALS = {
    _Trainer: """
        _inner_training_loop _load_from_checkpoint _load_optimizer_and_scheduler _load_rng_state _evaluate _save
        _push_from_checkpoint _maybe_log_save_evaluate _globalstep_last_logged _total_loss_scalar get_batch_samples
    """,
    transformers.trainer_callback.CallbackHandler: "call_event",
}
# For each Trainer, the ids of the callbacks that have wrapped it. It keeps those alive.
_wrapped_by: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()


class WrappingCallback(transformers.TrainerCallback):
    """Wraps methods of each Trainer that it is given to. No other Trainer changes, nor does the class.

    The Trainer has loaded its checkpoint before it tells a callback of a training, and it tells none of an exception.
    """

    _BYPASSED = "give the callback to Trainer(callbacks=...) or trainer.add_callback(), and then call trainer.train()"
    wraps_trainers = True
    """Internal. False if another callback calls its :meth:`wrappers`."""

    def __init__(self) -> None:
        check_version("transformers", transformers.__version__)
        require_internals("transformers", _INTERNALS)
        require_internals("transformers", {_Trainer._maybe_log_save_evaluate: "tr_loss"})

    @property
    def __class__(self) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        """`Trainer.add_callback` calls no hook. All that it does with a callback is to ask for its class."""
        self._wrap_caller(_Trainer.add_callback)
        return type(self)

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._wrap_caller(_Trainer.__init__)

    def wrappers(self) -> dict[str, Callable[..., Any]]:
        """Internal. By a method's name, what is called in its place: with the Trainer, the method and the arguments."""
        raise NotImplementedError

    def _wrap_caller(self, method: Any) -> None:
        """Wrap the Trainer whose `method` is under way, once."""
        trainer = variables_of_caller(method).get("self")
        if trainer is not None and self.wraps_trainers and id(self) not in _wrapped_by.setdefault(trainer, set()):
            _wrapped_by[trainer].add(id(self))
            for name, wrapper in self.wrappers().items():
                wrap_method(trainer, name, partial(self._unless_removed, trainer, wrapper))

    def _unless_removed(self, trainer: Any, wrapper: Any, method: Any, call: Any, kwargs: dict[str, Any]) -> Any:
        is_ours = self in trainer.callback_handler.callbacks
        return wrapper(trainer, method, *call, **kwargs) if is_ours else method(*call, **kwargs)


@contextmanager
def resuming_exactly(trainer: Any) -> Generator[None]:
    """Inside, `trainer` loads a checkpoint's weights only if they fit, and NumPy's generator in any release."""
    with ExitStack() as undo:
        undo.callback(wrap_method(trainer, "_load_from_checkpoint", partial(_load_to_resume, trainer)))
        if not hasattr(transformers.trainer, "safe_globals") and hasattr(torch.serialization, "safe_globals"):
            undo.callback(wrap_method(trainer, "_load_rng_state", _allow_numpy))
        yield


@contextmanager
def replacing_weights(trainer: Any) -> Generator[None]:
    """Weights that are loaded inside stay, though the optimizer of `trainer`, if there is one, has copies of them."""
    optimizer: Any = getattr(trainer, "optimizer", None)
    engine: Any = getattr(trainer, "deepspeed", None)
    if hasattr(optimizer, "eval"):
        optimizer.eval()  # Or a schedule-free one would mix its own into them at the next evaluation.
    yield
    if engine is not None and hasattr(engine.optimizer, "refresh_fp32_params"):
        engine.optimizer.refresh_fp32_params()  # Or DeepSpeed's next step would write its master weights over them.


def save_unlogged_loss(trainer: Any, folder: Path) -> None:
    """Keep the sum of the losses since the last log, which the Trainer forgets. All ranks must call it."""
    total = variables_of_caller(_Trainer._maybe_log_save_evaluate).get("tr_loss")
    if total is not None and trainer._globalstep_last_logged < trainer.state.global_step:
        saved = {"since": trainer._globalstep_last_logged, "sum": trainer.accelerator.reduce(total, "mean").item()}
        if trainer.is_world_process_zero():
            (folder / _LOSS_FILE).write_text(json.dumps(saved), "utf-8")


def resume_unlogged_loss(trainer: Any, folder: Path) -> None:
    """Have the next `loss` be the mean since the last log. That of only a few batches could become the best."""
    total = _sum_of_losses(trainer)
    if total is not None and (folder / _LOSS_FILE).exists():
        saved = json.loads((folder / _LOSS_FILE).read_bytes())
        total.fill_(saved["sum"])
        trainer._globalstep_last_logged = saved["since"]
        trainer._total_loss_scalar -= saved["sum"]  # `train_loss` is about the steps of this job.


def go_back(trainer: Any, folder: Path) -> None:
    """In the middle of training, load the model, the optimizer and the loss scale, and forget the unlogged losses."""
    with replacing_weights(trainer):
        load_weights(trainer.model, folder, partly=True, resuming=True)
    load = partial(torch.load, map_location="cpu", weights_only=False)
    trainer.optimizer.load_state_dict(load(folder / "optimizer.pt"))
    if trainer.accelerator.scaler is not None and (folder / "scaler.pt").exists():  # transformers 4.46 saves none.
        trainer.accelerator.scaler.load_state_dict(load(folder / "scaler.pt"))
    if (total := _sum_of_losses(trainer)) is not None:
        total.zero_()  # The Trainer clears it by a subtraction, which would leave a NaN.
        trainer._globalstep_last_logged = trainer.state.global_step


def require_way_back(trainer: Any) -> None:
    """Raise `ConfigError` for a Trainer whose state :func:`go_back` could not load."""
    if trainer.args.save_only_model:
        raise ConfigError("has to load the optimizer too; remove save_only_model", "recover")
    if not _holds_whole_model(trainer) or transformers.utils.is_torch_xla_available():
        problem = "the Trainer cannot go back in mid-training under DeepSpeed, FSDP, tensor parallelism or XLA"
        raise ConfigError(f"{problem}; use `stop`, and then `resultbus rewind`", "recover")


def _sum_of_losses(trainer: Any) -> Any:
    """The tensor with those since the last log. Where the Trainer keeps it depends on the release."""
    return variables_of_caller(_Trainer._inner_training_loop).get("tr_loss", getattr(trainer, "_tr_loss", None))


def _holds_whole_model(trainer: Any) -> bool:
    """Whether each process has all the weights. FSDP, DeepSpeed and the like split them, and do their own loading."""
    settings = ("is_fsdp_enabled", "is_fsdp_xla_enabled", "is_deepspeed_enabled", "is_tp_enabled")
    is_split = any(getattr(trainer, name, False) for name in settings) or transformers.utils.is_sagemaker_mp_enabled()
    return not is_split and not any(map(is_sharded, trainer.model.parameters()))


def _load_to_resume(trainer: Any, load: Callable[..., Any], call: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Load the weights in the Trainer's place. It would pass over renamed keys, and knows only some adapters."""
    if len(call) != 1 or kwargs or not _holds_whole_model(trainer):
        load(*call, **kwargs)
    elif trainer.__class__._load_from_checkpoint is _Trainer._load_from_checkpoint:
        # A subclass may save without the frozen weights.
        load_weights(trainer.model, Path(call[0]), partly=True, resuming=True)
    else:
        load(*call)
        with suppress(CheckpointError):  # The subclass may have a format of its own, or rely on the Trainer's loading.
            load_weights(trainer.model, Path(call[0]))


def _allow_numpy(load: Callable[..., Any], call: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Let transformers 4.46 load the state of NumPy's generator, which torch refuses from 2.6 on."""
    numpy = import_framework("numpy")
    keys = numpy.zeros(1, "uint32")
    with torch.serialization.safe_globals([keys.__reduce__()[0], numpy.ndarray, numpy.dtype, type(keys.dtype)]):
        load(*call, **kwargs)


@contextmanager
def without_batches(trainer: Any) -> Generator[None]:
    """Inside, `trainer` sets itself up and ends in good order, but trains nothing.

    `should_training_stop` is not enough: the Trainer looks at that only after its first step.
    """
    logger = logging.getLogger("transformers.trainer")
    undo = wrap_method(trainer, "get_batch_samples", _no_batches)
    logger.addFilter(_is_not_about_empty_data)
    try:
        yield
    finally:
        logger.removeFilter(_is_not_about_empty_data)
        undo()


def _no_batches(*_: object) -> tuple[list[Any], None]:
    return [], None


def _is_not_about_empty_data(record: logging.LogRecord) -> bool:
    return "not to be a single sample" not in str(record.msg)


class Saves:
    """A callback cannot save; it can only ask the Trainer to, after the step's logging and evaluation.

    For that save the Trainer's `output_dir` points into the run folder, where its rotation finds nothing of the user's
    to delete.
    """

    def __init__(self, run_dir: Path, is_main: bool) -> None:
        self._staging = run_dir / ".transformers"
        self._uploads = run_dir / ".transformers-uploads"
        self._is_main = is_main
        self.folder: Path | None = None
        """Where the Trainer puts the save that has been asked for. None between saves."""
        self._whole_model: Any = None
        self._output_dir = ""
        self._undo = ExitStack()

    def ask(self, trainer: Any, args: Any, state: Any, control: Any) -> None:
        """Have the Trainer save this step. :meth:`close` undoes all that this changes."""
        # If the Trainer is about to save anyway, the folder is its own and is copied.
        if not control.should_save:
            self._redirect(trainer, args, state)
        self._undo.callback(wrap_method(state, "save_to_json", partial(_save_state, state)))
        self._undo.callback(wrap_method(trainer, "_save", partial(_save_without_tokens, args)))
        if _holds_whole_model(trainer):
            self._undo.callback(wrap_method(trainer, "_save", partial(_save_model, trainer)))
            self._set(self, "_whole_model", without_wrappers(trainer.model))
        self._set(self, "folder", Path(args.output_dir, f"checkpoint-{state.global_step}"))
        control.should_save = True

    def collect(self, folder: Path) -> None:
        """Put what the Trainer has just saved into `folder`."""
        if self.folder is None:
            raise RuntimeError("only the Trainer can save its state; use a schedule, or run.request_stop()")
        if self.folder.parent == self._staging:
            folder.rmdir()
            self.folder.rename(folder)
        else:
            shutil.copytree(self.folder, folder, dirs_exist_ok=True)
        if self._whole_model is not None:
            save_what_adapters_omit(self._whole_model, folder)

    def close(self) -> None:
        self._undo.close()

    def clear_leftovers(self, trainer: Any) -> None:
        """Remove what a killed job has left, and the folders of uploads once none is under way."""
        if self._is_main:
            shutil.rmtree(self._staging, ignore_errors=True)
            if not _pending_uploads(trainer):
                shutil.rmtree(self._uploads, ignore_errors=True)

    def _set(self, owner: object, name: str, value: object) -> None:
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def _redirect(self, trainer: Any, args: Any, state: Any) -> None:
        if self._is_main:
            self._undo.callback(shutil.rmtree, self._staging, ignore_errors=True)
        self._undo.callback(setattr, state, "best_model_checkpoint", state.best_model_checkpoint)
        self._output_dir = args.output_dir
        self._set(args, "output_dir", str(self._staging))
        if args.push_to_hub and self._is_main:
            self._undo.callback(wrap_method(trainer, "_push_from_checkpoint", partial(self._push, trainer)))

    def _push(self, trainer: Any, push: Callable[..., Any], call: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Upload from the real `output_dir`. It goes on in the background, where it may outlast the checkpoint."""
        folder = Path(call[-1])
        if trainer.args.hub_strategy in ("checkpoint", "all_checkpoints"):
            self._uploads.mkdir(exist_ok=True)
            own = Path(tempfile.mkdtemp(dir=self._uploads), folder.name)
            folder = Path(shutil.copytree(folder, own, copy_function=link_or_copy))
        earlier = _pending_uploads(trainer)
        trainer.args.output_dir = self._output_dir
        try:
            push(*call[:-1], str(folder), **kwargs)
        finally:
            trainer.args.output_dir = str(self._staging)
        if folder.is_relative_to(self._uploads):
            _remove_after([job for job in _pending_uploads(trainer) if job not in earlier], folder.parent)


def _save_without_tokens(args: Any, save: Callable[..., Any], call: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """The Trainer pickles its arguments into each checkpoint, `hub_token` too, and never loads them again."""
    settings: dict[str, Any] = args.__dict__
    secrets = {name: value for name, value in settings.items() if is_secret(name, value)}
    settings.update(dict.fromkeys(secrets))
    try:
        save(*call, **kwargs)
    finally:
        settings.update(secrets)


def _save_model(trainer: Any, save: Callable[..., Any], call: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Let the Trainer save the models that it can train but would fail on."""
    wrapped = trainer.model
    # Inside a wrapper the keys have a prefix. PEFT then finds none of its own, and saves an empty adapter.
    trainer.model = model = without_wrappers(wrapped)
    try:
        save(*call, **kwargs)
    except (RuntimeError, ValueError):
        # safetensors refuses tensors that share memory or are not contiguous. save_pretrained knows only declared ties.
        copies = {key: tensor.to("cpu", copy=True).contiguous() for key, tensor in model.state_dict().items()}
        save(*call, **kwargs | {"state_dict": copies})
    finally:
        trainer.model = wrapped


def _save_state(state: Any, save: Callable[..., Any], call: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """The Trainer writes all its logs as JSON, and would fail on an array such as F1 by class."""
    history = state.log_history
    state.log_history = json.loads(json.dumps(history, default=_as_json))
    try:
        save(*call, **kwargs)
    finally:
        state.log_history = history


def _as_json(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _pending_uploads(trainer: Any) -> list[Any]:
    uploads = getattr(trainer, "push_in_progress", None)
    return [] if uploads is None else [job for job in uploads.jobs if not job.done()]


def _remove_after(jobs: list[Any], folder: Path) -> None:
    def remove(_: object) -> None:
        if all(job.done() for job in jobs):
            shutil.rmtree(folder, ignore_errors=True)

    for job in jobs:
        job.add_done_callback(remove)
    remove(None)
