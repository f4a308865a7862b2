"""The callback for PyKEEN. A step is an epoch, counted from 1."""

import inspect
import math
import shutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ...common.versions import check_version
from ...listeners.loggers.patching import answering, intercept, intercept_method
from ...trackers.events import SYSTEM_PREFIX, LoopEnded, MetricsLogged, RunEnded
from ..checkpoints.wrappers import with_keys_of, without_wrappers
from .driver import LoopDriver
from .finding import import_framework

callbacks = import_framework("pykeen.training.callbacks")
evaluation = import_framework("pykeen.evaluation")
stoppers = import_framework("pykeen.stoppers")
trackers = import_framework("pykeen.trackers")
training = import_framework("pykeen.training")
torch = import_framework("torch")

_FILE = "checkpoint.pt"
_COPY = "pykeen-resume.pt"
_TRAINING_ONLY = ("optimizer_state_dict", "lr_scheduler_state_dict")
_LENGTH = "pykeen/num_epochs"
_FREE = (_LENGTH, "*/foreach", "*/fused", "*/capturable")
_ALWAYS_THERE = (
    callbacks.TrackerTrainingCallback,
    callbacks.OptimizerTrainingCallback,
    callbacks.LearningRateSchedulerTrainingCallback,
)


class RunCallback(callbacks.TrainingCallback):
    """Hears PyKEEN's result tracker, saves the training loop's state, and stops it."""

    def __init__(self, driver: LoopDriver) -> None:
        check_version("pykeen", version("pykeen"))
        self._training_loop: Any = None
        self._driver = driver
        self._logs_the_loss = False
        self._their_stopper: Any = None
        self._skipping = ExitStack()
        driver.run.bus.subscribe(lambda _: self._skipping.close(), RunEnded)
        self._arguments: dict[str, Any] = {}
        undo = ExitStack()
        undo.callback(intercept(training.TrainingLoop, "train", self._note_call))
        undo.enter_context(driver.run.bus.subscribe(lambda _: undo.close(), RunEnded))
        driver.time_calls(evaluation.Evaluator, "evaluate")

    @staticmethod
    def load_weights(model: Any, folder: Path) -> None:
        """Load a checkpoint's weights into a PyKEEN model."""
        state = torch.load(folder / _FILE, map_location="cpu", weights_only=False)
        model.load_state_dict(with_keys_of(model, state["model_state_dict"]))

    @property
    def resume_path(self) -> Path | None:
        """The file for PyKEEN to resume from in a resumed run, or None. It is a copy, since PyKEEN overwrites it."""
        saved = self._driver.resume_path(_FILE)
        return None if saved is None else Path(shutil.copy(saved, self._driver.run.dir / _COPY))

    def register_training_loop(self, training_loop: Any) -> None:
        self._training_loop = loop = training_loop
        self._driver.log_settings(partial(_settings_of, loop, self._arguments), _FREE)
        # Without a tracker PyKEEN logs no loss, and its evaluation callbacks fail.
        self._logs_the_loss = loop.result_tracker is None
        loop.result_tracker = loop.result_tracker or trackers.ResultTracker()
        self._driver.run.attach(loop.result_tracker)
        has_weights = self._driver.register(self._save, partial(self.load_weights, loop.model), shrink=_shrink)
        epochs = self._arguments.get("num_epochs")
        self._driver.ask_for(epochs, _LENGTH)
        self._driver.apply_new_settings(loop._epoch)
        if epochs is not None and loop._epoch >= epochs:
            self._driver.end()
            return
        if not self._driver.begin(loop._epoch, "callback.resume_path as checkpoint_directory and checkpoint_name"):
            self._skip_training(loop)
            return
        # The user's callbacks run before PyKEEN logs the loss and evaluates, so the decisions wait for all of them.
        undo = ExitStack()
        undo.callback(intercept(callbacks.MultiTrainingCallback, "post_epoch", self._after_all_callbacks))
        if has_weights:  # PyKEEN is about to initialise the model.
            undo.callback(self._keep_weights())
        undo.enter_context(self._driver.run.bus.subscribe(lambda _: undo.close(), LoopEnded))

    def on_batch(self, epoch: int, *args: object, **kwargs: object) -> None:
        self._driver.enter(epoch)

    def post_epoch(self, epoch: int, epoch_loss: float, **kwargs: object) -> None:
        if self._logs_the_loss:
            self._driver.log({"loss": epoch_loss}, epoch)

    def post_train(self, *args: object, **kwargs: object) -> None:
        self._skipping.close()
        self._driver.end()

    def _note_call(self, train: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """PyKEEN tells a callback none of its arguments, and has loaded the optimizer before it calls one."""
        call = inspect.signature(train).bind(*args, **kwargs)
        call.apply_defaults()
        self._arguments = call.arguments
        loop = args[0]
        self._driver.note_optimizers(loop.optimizer, loop.lr_scheduler)
        saved = self._driver.resume_path(_FILE)
        if saved is not None and call.arguments.get("checkpoint_name") == _COPY:
            # PyKEEN refuses a checkpoint unless the optimizer has the very rate that it was saved with.
            state = torch.load(saved, map_location="cpu", weights_only=False, mmap=True)
            loop.optimizer.load_state_dict(state["optimizer_state_dict"])
        return train(*args, **kwargs)

    def _skip_training(self, loop: Any) -> None:
        """PyKEEN looks at `_should_stop` only after an epoch. So that one trains nothing, and is then taken back."""
        epoch = loop._epoch
        losses = list(loop.losses_per_epochs)

        def take_back(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if self not in args[0].callbacks:
                function(*args, **kwargs)
                return
            loop._epoch = epoch
            loop.losses_per_epochs = losses
            self._skipping.close()

        loop._should_stop = True
        self._skipping.callback(self._keep_weights())
        self._skipping.callback(intercept_method(loop, "_train_epoch", answering(math.nan)))
        self._skipping.callback(intercept(callbacks.MultiTrainingCallback, "post_epoch", take_back))

    def _after_all_callbacks(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        everyone = args[0].callbacks
        loop = self._training_loop
        if self not in everyone:
            function(*args, **kwargs)
            return
        their_stoppers = (getattr(other, "stopper", None) for other in everyone)
        self._their_stopper = next((s for s in their_stoppers if isinstance(s, stoppers.EarlyStopper)), None)
        with ExitStack() as watching:
            if self._their_stopper is not None:
                self._driver.warn_of_rival("PyKEEN's stopper")
                watching.callback(intercept_method(loop.model, "load_state_dict", self._before_other_weights))
            keys: set[str] = set()
            watching.enter_context(self._driver.run.bus.subscribe(lambda new: keys.update(new.metrics), MetricsLogged))
            function(*args, **kwargs)
        # An evaluation logs more than the loss. With only the callbacks that PyKEEN adds, none can ever come.
        is_evaluated = any(key != "loss" and not key.startswith(SYSTEM_PREFIX) for key in keys)
        if is_evaluated or all(other is self or type(other) in _ALWAYS_THERE for other in everyone):
            self._driver.check_evaluation()
        if self._driver.decide(loop._epoch) or loop._should_stop:
            loop._should_stop = True
            self._driver.end()  # After a stop, PyKEEN does not call post_train.
        self._driver.leave()

    def _before_other_weights(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Save this epoch's weights before PyKEEN's stopper replaces them with its own best."""
        self._driver.end()
        return function(*args, **kwargs)

    def _keep_weights(self) -> Callable[[], None]:
        """Keep PyKEEN from initialising the model, until the returned function is called."""
        model = self._training_loop.model
        # A compiled model only passes the call on, so the method is looked for on the object that it is bound to.
        return intercept_method(
            getattr(model.reset_parameters_, "__self__", model), "reset_parameters_", answering(model)
        )

    def _save(self, folder: Path) -> None:
        path = folder / _FILE

        def take_snapshot(save: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if args[1:] == (path,):
                self._driver.save_with_torch(*args, **kwargs)
            else:
                save(*args, **kwargs)

        with ExitStack() as undo:
            if self._driver.is_taking_snapshot:
                undo.callback(intercept(torch, "save", take_snapshot))
            self._training_loop._save_state(path=path, stopper=self._their_stopper)


def _settings_of(loop: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    parts = {"model": without_wrappers(loop.model), "loss": loop.model.loss, "training_loop": loop}
    optimizer = {"name": type(loop.optimizer).__name__, **loop.optimizer.defaults}
    given = {name: arguments.get(name) for name in ("num_epochs", "batch_size", "label_smoothing")}
    return {"pykeen": {name: type(part).__name__ for name, part in parts.items()} | given, "optimizer": optimizer}


def _shrink(folder: Path, smaller: Path) -> None:
    state = torch.load(folder / _FILE, map_location="cpu", weights_only=False, mmap=True)
    torch.save({key: part for key, part in state.items() if key not in _TRAINING_ONLY}, smaller / _FILE)
