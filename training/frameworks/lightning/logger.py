"""The logger for Lightning and Fabric."""

import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from ....listeners.selection import log_numbers
from ....trackers.values import to_params
from . import pl


class RunLogger(pl.loggers.Logger):
    """Passes metrics and hyperparameters on to the run, which is its `experiment`. The run ends by itself."""

    name = "resultbus"
    version = ""

    def __init__(self, run: Any) -> None:
        super().__init__()  # pyright: ignore[reportUnknownMemberType]
        self.experiment = run
        """The run: `self.logger.experiment.log_image(...)`."""
        self._trainer_with_callback: Callable[[], Any] = lambda: None
        self._step_of: Callable[[], Any] = lambda: None
        self._last_epoch: object = None

    @property
    def save_dir(self) -> str:
        """A folder inside the run's, where Lightning's own files cannot meet its config or its checkpoints."""
        return str(self.experiment.dir / "lightning")

    root_dir = log_dir = save_dir

    def stand_beside_callback(self, trainer: Any, step_of: Callable[[Any], int]) -> None:
        """Internal. Leave to the run's callback in `trainer` what that logs too. Its method `step_of` has its step."""
        self._step_of = weakref.WeakMethod(step_of)
        self._trainer_with_callback = weakref.ref(trainer)

    def log_hyperparams(self, params: Any, *args: object, **kwargs: object) -> None:
        flat = to_params(params, None)
        trainer = self._trainer_with_callback()
        if trainer is not None and trainer.state.fn == "fit":
            owners = (trainer.lightning_module, trainer.datamodule)
            theirs = {key for owner in owners for key in to_params(dict(getattr(owner, "hparams", {})), None)}
            flat = {key: value for key, value in flat.items() if key not in theirs}
        self.experiment.log_params(flat)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if (trainer := self._trainer_with_callback()) is not None:
            # Not the property `callback_metrics`, which may start a collective that the other ranks never enter.
            theirs = trainer._logger_connector._callback_metrics
            metrics = {key: value for key, value in metrics.items() if not _is_same(theirs.get(key), value)}
            if metrics.get("epoch") == trainer.current_epoch and (step_of := self._step_of()):
                # It places the callback's values under `--x epoch`. After the fit, it is no epoch of any weights.
                epoch = metrics.pop("epoch")
                if trainer.state.fn == "fit":
                    self._log({"epoch": epoch}, step_of(trainer))
        self._log(metrics, step)

    def _log(self, metrics: Mapping[str, Any], step: int | None) -> None:
        if "epoch" in metrics:  # Lightning adds it to each of a step's calls.
            epoch_at_step = (step, metrics["epoch"])
            if epoch_at_step == self._last_epoch:
                metrics = {key: value for key, value in metrics.items() if key != "epoch"}
            self._last_epoch = epoch_at_step
        log_numbers(self.experiment, metrics, step)


def _is_same(tensor: Any, value: Any) -> bool:
    """`LearningRateMonitor` gives the callbacks a float32, and the loggers the number itself."""
    try:
        stored, given = float(tensor), float(value)
    except (TypeError, ValueError, RuntimeError):
        return False
    return math.isclose(stored, given, rel_tol=1e-6) or (math.isnan(stored) and math.isnan(given))
