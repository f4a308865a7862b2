"""The callback for XGBoost. A step is a boosting round, counted from 1."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ...common.errors import ConfigError
from ...common.versions import check_version
from ...listeners.loggers.patching import intercept, intercept_method
from ...trackers.events import RunEnded
from .driver import LoopDriver
from .finding import import_framework

xgboost = import_framework("xgboost")

_FILE = "model.ubj"
_HOW_TO_RESUME = "xgb_model=callback.resume_path"
# These stand in the config a second time, under the names that the estimators have for them.
_OTHER_NAMES = ("xgboost/eta", "xgboost/alpha", "xgboost/lambda", "xgboost/min_split_loss")


class RunCallback(xgboost.callback.TrainingCallback):
    """Logs each round's scores as ``<data set>/<metric>``, saves the booster, and stops training."""

    def __init__(self, driver: LoopDriver) -> None:
        check_version("xgboost", xgboost.__version__)
        self._driver = driver
        self._booster: Any = None
        """The one that is being trained, and afterwards the one that the user was given."""
        self._is_first_round = False
        self._following = ExitStack()
        driver.run.bus.subscribe(lambda _: self._following.close(), RunEnded)
        driver.time_calls(xgboost.Booster, "eval_set")

    @staticmethod
    def load_weights(model: Any, folder: Path) -> None:
        """Load a checkpoint's trees into a booster or an estimator."""
        model.load_model(folder / _FILE)

    @property
    def resume_path(self) -> Path | None:
        """The file to pass as `xgb_model=` in a resumed run, or None."""
        return self._driver.resume_path(_FILE)

    def before_training(self, model: Any) -> Any:
        if not isinstance(model, xgboost.Booster):
            raise ConfigError("xgboost.cv trains several models at once; the callback works with train() and fit()")
        self._booster = model
        self._driver.register(
            lambda to: _save(self._booster, to / _FILE), lambda at: self.load_weights(self._booster, at)
        )
        self._following.close()
        container = xgboost.callback.CallbackContainer
        self._following.callback(intercept(container, "after_training", self._after_all_callbacks))
        self._driver.log_settings(lambda: _settings_of(model), _OTHER_NAMES)
        self._is_first_round = True
        return model

    def before_iteration(self, model: Any, epoch: int, evals_log: object) -> bool:
        if self._is_first_round:  # Only now is it known that there is a round to train.
            self._is_first_round = False
            self._driver.ask_for(self._driver.step + 1)
            self._driver.begin(model.num_boosted_rounds(), _HOW_TO_RESUME)
        return not self._driver.is_training

    def after_iteration(self, model: Any, epoch: int, evals_log: dict[str, dict[str, list[float]]]) -> bool:
        if model.attr("best_iteration") is not None:
            self._driver.warn_of_rival("XGBoost's early_stopping_rounds")
        # `epoch` starts again at 0 when a model is trained on.
        step = model.num_boosted_rounds()
        scores = {data: {name: values[-1] for name, values in log.items()} for data, log in evals_log.items()}
        self._driver.log(scores, step)
        self._driver.check_evaluation()
        return self._driver.decide(step)

    def after_training(self, model: Any) -> Any:
        if self._is_first_round and not model.num_boosted_rounds():
            self._driver.require_fresh_start(_HOW_TO_RESUME)
        # XGBoost skips the callbacks after one that stops, and its own may have cut the model back since.
        self._driver.end(save=model.num_boosted_rounds() == self._driver.step)
        return model

    def _after_all_callbacks(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Follow the booster on its way to the user, so that `run.restore` loads into the one that they hold.

        Any callback may put another in its place, as ``EarlyStopping(save_best=True)`` does. XGBoost 2 then copies it.
        """
        booster = function(*args, **kwargs)
        if self in args[0].callbacks:
            self._following.close()
            self._booster = booster
            if not hasattr(booster, "reset"):  # What XGBoost 3 calls in place of `copy`.
                self._following.callback(intercept_method(booster, "copy", self._follow_copy))
        return booster

    def _follow_copy(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._following.close()
        self._booster = function(*args, **kwargs)
        return self._booster

    def __getstate__(self) -> dict[str, object]:
        """A scikit-learn estimator is pickled with its callbacks. The run stays behind."""
        return {}

    def __deepcopy__(self, memo: object) -> "RunCallback":
        return self


def _settings_of(booster: Any) -> dict[str, Any]:
    learner = json.loads(booster.save_config())["learner"]
    of_booster = learner["gradient_booster"]
    of_trees = of_booster.get("gbtree", of_booster).get("tree_train_param", {})
    return {"xgboost": {name: learner["learner_train_param"][name] for name in ("booster", "objective")} | of_trees}


def _save(booster: Any, path: Path) -> None:
    # XGBoost's own early stopping notes its best round in the model, one round late, and predict() would stop there.
    notes = {name: booster.attr(name) for name in ("best_iteration", "best_score")}
    booster.set_attr(**dict.fromkeys(notes))
    try:
        booster.save_model(path)
    finally:
        booster.set_attr(**notes)
