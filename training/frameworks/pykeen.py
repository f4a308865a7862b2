"""The callback for PyKEEN. A step is an epoch, counted from 1."""

import math
import shutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ...common.versions import check_version
from ...listeners.loggers.patching import answering
from ...trackers.events import SYSTEM_PREFIX, MetricsLogged, RunEnded
from ..checkpoints.wrappers import uncompiled, with_keys_of, without_wrappers
from ..checkpoints.writing import create_file
from .driver import LoopDriver
from .finding import import_framework
from .fits import FITS_FILE, Fit
from .internals import require_internals, variables_of_caller, wrap_method

callbacks = import_framework("pykeen.training.callbacks")
stoppers = import_framework("pykeen.stoppers")
trackers = import_framework("pykeen.trackers")
training = import_framework("pykeen.training")
torch = import_framework("torch")

_FILE = "checkpoint.pt"
_STOPPERS_BEST = "early_stopper.pt"
_TRAINING_ONLY = ("optimizer_state_dict", "lr_scheduler_state_dict")
_LENGTH = "pykeen/num_epochs"
_FREE = (_LENGTH, "*/foreach", "*/fused", "*/capturable")
_HOW_TO_GO_ON = "continue_training=True to the train() of the same training loop"
_ALWAYS_THERE = (
    callbacks.TrackerTrainingCallback,
    callbacks.OptimizerTrainingCallback,
    callbacks.LearningRateSchedulerTrainingCallback,
)


class RunCallback(callbacks.TrainingCallback):
    """Hears PyKEEN's result tracker, saves and resumes the training loop's state, and stops it."""

    resume_path = None
    """The callback resumes the loop by itself."""

    def __init__(self, driver: LoopDriver) -> None:
        check_version("pykeen", version("pykeen"))
        needs = {
            training.TrainingLoop: "_epoch _should_stop _save_state _load_state",
            training.TrainingLoop.train: "num_epochs batch_size label_smoothing continue_training stopper",
            training.TrainingLoop._train_epoch: "callbacks only_size_probing",
            stoppers.EarlyStopper: "_write_from_summary_dict",
        }
        require_internals("pykeen", needs)
        self._training_loop: Any = None
        self._driver = driver
        self._logs_the_loss = False
        self._keys_of_epoch: set[str] = set()
        self._until_first_epoch = ExitStack()
        driver.run.bus.subscribe(lambda _: self._until_first_epoch.close(), RunEnded)
        driver.run.bus.subscribe(lambda new: self._keys_of_epoch.update(new.metrics), MetricsLogged)

    @staticmethod
    def load_weights(model: Any, folder: Path) -> None:
        """Load a checkpoint's weights into a PyKEEN model."""
        state = torch.load(folder / _FILE, map_location="cpu", weights_only=False)
        model.load_state_dict(with_keys_of(model, state["model_state_dict"]))

    def register_training_loop(self, training_loop: Any) -> None:
        """PyKEEN is about to initialise the model and build the optimizer anew, so most has to wait for the epoch."""
        self._training_loop = loop = training_loop
        driver, arguments = self._driver, variables_of_caller(training.TrainingLoop.train)
        epochs, stopper = arguments["num_epochs"], arguments["stopper"]
        self._until_first_epoch.close()
        driver.log_settings(partial(_settings_of, loop, arguments), _FREE)
        # Without a tracker PyKEEN logs no loss, and its evaluation callbacks fail.
        self._logs_the_loss = loop.result_tracker is None
        loop.result_tracker = loop.result_tracker or trackers.ResultTracker()
        driver.run.attach(loop.result_tracker)
        self._stopper: Any = stopper if isinstance(stopper, stoppers.EarlyStopper) else None
        self._fit = Fit(driver, loop.model, self._stopper and [stopper.metric, stopper.patience], epochs)
        has_weights = driver.register(
            self._save,
            partial(self.load_weights, loop.model),
            training_only=[FITS_FILE, _STOPPERS_BEST],
            shrink=_shrink,
        )
        driver.ask_for(epochs, _LENGTH)
        self._resumes_from = (
            driver.resume_path(_FILE) if loop._epoch != driver.step == driver.run.resumed_step else None
        )
        if self._resumes_from:
            loop._epoch = driver.step
        if arguments["continue_training"]:  # It insists on an optimizer that has a state.
            self._resume()
        if self._fit.has_ended:
            driver.skip_fit(_HOW_TO_GO_ON, loop._epoch)
        elif loop._epoch >= epochs:
            driver.end()
        else:
            driver.begin(loop._epoch, _HOW_TO_GO_ON, expected_step=epochs)
        model = uncompiled(loop.model)
        if has_weights or not driver.is_training:
            self._until_first_epoch.callback(wrap_method(model, "reset_parameters_", answering(model)))
        self._until_first_epoch.callback(wrap_method(loop, "_train_epoch", self._first_epoch))
        driver.time_calls(model, "predict")  # The evaluator of the final test is shown to no callback.

    def on_batch(self, epoch: int, *args: object, **kwargs: object) -> None:
        self._driver.enter(epoch)

    def post_epoch(self, epoch: int, epoch_loss: float, **kwargs: object) -> None:
        if self._logs_the_loss:
            self._driver.log({"loss": epoch_loss}, epoch)

    def post_train(self, *args: object, **kwargs: object) -> None:
        self._until_first_epoch.close()
        self._resume()  # If no epoch was left.
        self._end()

    def _first_epoch(self, train_epoch: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs["only_size_probing"]:
            return train_epoch(*args, **kwargs)
        self._until_first_epoch.close()
        self._resume()
        holder = kwargs["callbacks"]
        if not self._driver.is_training:
            return self._skip_epoch(holder)
        for other in holder.callbacks:
            if hasattr(other, "evaluator") or getattr(other, "stopper", self) is self._stopper:
                self._driver.time_calls(other, "post_epoch")
        if self._stopper is not None:
            self._join_stopper()
        self._keys_of_epoch.clear()
        # With only the callbacks that PyKEEN adds, no evaluation can ever come.
        may_evaluate = any(other is not self and type(other) not in _ALWAYS_THERE for other in holder.callbacks)
        # The user's callbacks run before PyKEEN logs the loss and evaluates, so the decisions wait for all of them.
        holder.register_callback(_AfterEpoch(partial(self._decide, may_evaluate=may_evaluate)))
        return train_epoch(*args, **kwargs)

    def _resume(self) -> None:
        loop = self._training_loop
        saved, self._resumes_from = self._resumes_from, None
        self._driver.note_optimizers(loop.optimizer, loop.lr_scheduler)
        if saved is not None:
            # PyKEEN refuses a checkpoint unless the optimizer has the very rate that it was saved with.
            loop.optimizer.load_state_dict(
                torch.load(saved, map_location="cpu", weights_only=False)["optimizer_state_dict"]
            )
            loop._load_state(saved)
            self._driver.apply_new_settings(loop._epoch)

    def _join_stopper(self) -> None:
        self._driver.warn_of_rival("PyKEEN's stopper")
        # This epoch's weights are saved before the stopper replaces them with its best.
        self._stopper.stopped_callbacks = [*self._stopper.stopped_callbacks, _AfterEpoch(self._driver.end).post_epoch]
        if self._fit.folder and self._fit.states:
            self._stopper._write_from_summary_dict(**self._fit.states[0])
            if (self._fit.folder / _STOPPERS_BEST).exists():
                shutil.copyfile(self._fit.folder / _STOPPERS_BEST, self._stopper.best_model_path)

    def _skip_epoch(self, holder: Any) -> float:
        """PyKEEN looks at `_should_stop` only after an epoch. So that one trains nothing, and is then taken back."""
        loop, fit = self._training_loop, self._fit
        as_it_was = {"_epoch": loop._epoch, "losses_per_epochs": list(loop.losses_per_epochs)}
        holder.callbacks = [_AfterEpoch(partial(loop.__dict__.update, as_it_was))]
        loop._should_stop = True
        if fit.folder and fit.has_ended and fit.is_latest:
            loop.model.load_state_dict(torch.load(fit.folder / _STOPPERS_BEST, "cpu", weights_only=True))
            self._hand_back_best()
        return math.nan

    def _decide(self, *, may_evaluate: bool) -> None:
        loop = self._training_loop
        keys, self._keys_of_epoch = self._keys_of_epoch, set()
        if not may_evaluate or any(key != "loss" and not key.startswith(SYSTEM_PREFIX) for key in keys):
            self._driver.check_evaluation()
        if self._driver.decide(loop._epoch) or loop._should_stop:
            loop._should_stop = True
            self._end()  # After a stop, PyKEEN does not call post_train.
        self._driver.leave()
        if self._stopper is not None and self._stopper.stopped:
            self._hand_back_best()

    def _hand_back_best(self) -> None:
        """PyKEEN's stopper has put its best weights in the model. It passes over small gains, which the run counts."""
        best = self._driver.run.best_checkpoint
        if best is not None and self._driver.monitored_keys - {"loss"}:
            self.load_weights(self._training_loop.model, best.path / "pykeen")

    def _end(self) -> None:
        self._driver.end()
        self._fit.end()

    def _save(self, folder: Path) -> None:
        stopper = self._stopper
        with create_file(folder / _FILE) as file:
            self._training_loop._save_state(path=file, stopper=stopper)
        states = [] if stopper is None else [stopper.get_summary_dict()]
        self._fit.save(folder, states, has_ended=stopper is not None and stopper.stopped)
        if stopper is not None and stopper.best_model_path.exists():
            shutil.copyfile(stopper.best_model_path, folder / _STOPPERS_BEST)


class _AfterEpoch(callbacks.TrainingCallback):
    def __init__(self, action: Callable[[], object]) -> None:
        self._action = action

    def post_epoch(self, *args: object, **kwargs: object) -> None:
        self._action()


def _settings_of(loop: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    parts = {"model": without_wrappers(loop.model), "loss": loop.model.loss, "training_loop": loop}
    optimizer = {"name": type(loop.optimizer).__name__, **loop.optimizer.defaults}
    given = {name: arguments.get(name) for name in ("num_epochs", "batch_size", "label_smoothing")}
    return {"pykeen": {name: type(part).__name__ for name, part in parts.items()} | given, "optimizer": optimizer}


def _shrink(folder: Path, smaller: Path) -> None:
    state = torch.load(folder / _FILE, map_location="cpu", weights_only=False, mmap=True)
    torch.save({key: part for key, part in state.items() if key not in _TRAINING_ONLY}, smaller / _FILE)
