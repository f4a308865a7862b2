"""The hooks into the Trainer that a callback does not get: which Trainer calls it, and taking over what it saves."""

import json
import logging
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ....common.errors import ConfigError
from ....common.secrets import is_secret
from ....listeners.loggers.patching import intercept, intercept_method
from ....trackers.events import RunEnded
from ...checkpoints.wrappers import without_wrappers
from ..driver import LoopDriver
from ..finding import import_framework
from . import torch, transformers
from .weights import load_weights, save_what_adapters_omit

TRAINING_ONLY = ("optimizer.pt", "optimizer.bin", "optimizer_[0-9]*", "scheduler.pt", "scaler.pt", "rng_state*.pth")
"""What the Trainer saves only so as to resume. DeepSpeed's folder is not among it, since it may hold the weights."""


class TrainerHooks:
    """Surrounds the methods of each Trainer that has `callback`, until the run ends."""

    def __init__(self, driver: LoopDriver, callback: object, after_train: Callable[[Any], None]) -> None:
        self.trainer: Any = None
        """The Trainer whose `train` is under way. It stays None for a subclass that trains without that method."""
        self._driver = driver
        self._callback = callback
        self._after_train = after_train
        undo = ExitStack()
        undo.callback(intercept(transformers.Trainer, "train", self._train))
        undo.callback(intercept(transformers.Trainer, "hyperparameter_search", self._search))
        driver.run.bus.subscribe(lambda _: undo.close(), RunEnded)
        driver.time_calls(transformers.Trainer, "evaluate", lambda trainer: self._stage(trainer, "validate"))
        driver.time_calls(transformers.Trainer, "predict", lambda trainer: self._stage(trainer, "test"))

    def _is_ours(self, trainer: Any) -> bool:
        return self._callback in trainer.callback_handler.callbacks

    def _stage(self, trainer: Any, stage: str) -> str | None:
        return stage if self._is_ours(trainer) else None

    def _search(self, search: Callable[..., Any], call: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_ours(call[0]):
            raise ConfigError(
                "hyperparameter_search trains many models, but a run is one training; "
                "search without the callback, or write the objective yourself and call start() in it for each trial"
            )
        return search(*call, **kwargs)

    def _train(self, train: Callable[..., Any], call: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        trainer = call[0]
        run = self._driver.run
        if not self._is_ours(trainer):
            return train(*call, **kwargs)
        if run.stop is not None and self._driver.step > run.resumed_step and not self._driver.can_train():
            # Even getting ready would change the weights, by loading a checkpoint or by calling `model_init`.
            summary = {"train_runtime": 0.0, "train_loss": math.nan}
            return transformers.trainer_utils.TrainOutput(trainer.state.global_step, math.nan, summary)
        with ExitStack() as undo:
            undo.callback(self._after_train, trainer)
            undo.callback(setattr, self, "trainer", None)
            self.trainer = trainer
            undo.callback(intercept(transformers.Trainer, "_load_from_checkpoint", _load_to_resume, only=trainer))
            undo.callback(intercept_method(trainer, "_load_optimizer_and_scheduler", self._note_optimizer))
            if not hasattr(transformers.trainer, "safe_globals") and hasattr(torch.serialization, "safe_globals"):
                undo.callback(intercept(transformers.Trainer, "_load_rng_state", _allow_numpy, only=trainer))
            return train(*call, **kwargs)

    def _note_optimizer(self, load: Callable[..., Any], call: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._driver.note_optimizers(self.trainer.optimizer, self.trainer.lr_scheduler)
        return load(*call, **kwargs)


def _holds_whole_model(trainer: Any) -> bool:
    """Whether each process has all the weights. FSDP, DeepSpeed and the like split them, and do their own loading."""
    settings = ("is_fsdp_enabled", "is_fsdp_xla_enabled", "is_deepspeed_enabled", "is_tp_enabled")
    is_split = any(getattr(trainer, name, False) for name in settings) or transformers.utils.is_sagemaker_mp_enabled()
    return not is_split and not any(hasattr(parameter, "to_local") for parameter in trainer.model.parameters())


def _load_to_resume(load: Callable[..., Any], call: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Load the weights in the Trainer's place. It would pass over renamed keys, and knows only some adapters."""
    if len(call) == 2 and not kwargs and _holds_whole_model(call[0]):
        # A subclass may save without the frozen weights.
        load_weights(call[0].model, Path(call[1]), partly=True, resuming=True)
    else:
        load(*call, **kwargs)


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
    undo = intercept_method(trainer, "get_batch_samples", _no_batches)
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
    to delete. `trainer` is None if a subclass trains without `Trainer.train`.
    """

    def __init__(self, run_dir: Path, is_main: bool) -> None:
        self._staging = run_dir / ".transformers"
        self._uploads = run_dir / ".transformers-uploads"
        self._is_main = is_main
        self._asked_for: Path | None = None
        self._whole_model: Any = None
        self._output_dir = ""
        self._undo = ExitStack()

    @property
    def is_asked_for(self) -> bool:
        return self._asked_for is not None

    def ask(self, trainer: Any, args: Any, state: Any, control: Any) -> None:
        """Have the Trainer save this step. :meth:`close` undoes all that this changes."""
        # If the Trainer is about to save anyway, the folder is its own and is copied.
        if not control.should_save and not (args.push_to_hub and trainer is None):
            self._redirect(trainer, args, state)
        self._undo.callback(intercept_method(state, "save_to_json", partial(_save_state, state)))
        if trainer is not None:
            self._undo.callback(intercept_method(trainer, "_save", partial(_save_without_tokens, args)))
        if trainer is not None and _holds_whole_model(trainer):
            self._undo.callback(intercept_method(trainer, "_save", partial(_save_model, trainer)))
            self._set(self, "_whole_model", without_wrappers(trainer.model))
        self._set(self, "_asked_for", Path(args.output_dir, f"checkpoint-{state.global_step}"))
        control.should_save = True

    def collect(self, folder: Path) -> None:
        """Put what the Trainer has just saved into `folder`."""
        if self._asked_for is None:
            raise RuntimeError("only the Trainer can save its state; use a schedule, or run.request_stop()")
        if self._asked_for.parent == self._staging:
            folder.rmdir()
            self._asked_for.rename(folder)
        else:
            shutil.copytree(self._asked_for, folder, dirs_exist_ok=True)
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
            self._undo.callback(intercept_method(trainer, "_push_from_checkpoint", partial(self._push, trainer)))

    def _push(self, trainer: Any, push: Callable[..., Any], call: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Upload from the real `output_dir`. It goes on in the background, where it may outlast the checkpoint."""
        folder = Path(call[-1])
        if trainer.args.hub_strategy in ("checkpoint", "all_checkpoints"):
            self._uploads.mkdir(exist_ok=True)
            own = Path(tempfile.mkdtemp(dir=self._uploads), folder.name)
            folder = Path(shutil.copytree(folder, own, copy_function=_link_or_copy))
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
    secrets = {name: value for name, value in vars(args).items() if is_secret(name, value)}
    vars(args).update(dict.fromkeys(secrets))
    try:
        save(*call, **kwargs)
    finally:
        vars(args).update(secrets)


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


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
