"""The callback for XGBoost. A step is a boosting round, counted from 1."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ...common.errors import ConfigError
from ...common.versions import check_version
from .driver import LoopDriver, second_fit
from .finding import import_framework
from .fits import FITS_FILE, Fit
from .internals import require_internals, variables_of_caller, wrap_method

xgboost = import_framework("xgboost")

_FILE = "model.ubj"
_HOW_TO_RESUME = "xgb_model=callback.resume_path"
# These stand in the config a second time, under the names that the estimators have for them.
_OTHER_NAMES = ("xgboost/eta", "xgboost/alpha", "xgboost/lambda", "xgboost/min_split_loss")
_BEST = ("best_iteration", "best_score")


class RunCallback(xgboost.callback.TrainingCallback):
    """Logs each round's scores as ``<data set>/<metric>``, saves the booster, and stops training."""

    def __init__(self, driver: LoopDriver) -> None:
        check_version("xgboost", xgboost.__version__)
        needs = {
            xgboost.callback.CallbackContainer: "callbacks history before_training after_iteration after_training",
            xgboost.callback.EarlyStopping: "rounds data metric_name current_rounds best_scores stopping_history",
        }
        require_internals("xgboost", needs)
        self._driver = driver
        self._booster: Any = None
        """The one that is being trained, and afterwards the one that the user was given."""
        self._is_first_round = False

    @staticmethod
    def load_weights(model: Any, folder: Path) -> None:
        """Load a checkpoint's trees into a booster or an estimator."""
        model.load_model(folder / _FILE)

    @property
    def resume_path(self) -> str | None:
        """The file to pass as `xgb_model=` in a resumed run, or None. With a data frame, an estimator takes no Path."""
        path = self._driver.resume_path(_FILE)
        return None if path is None else str(path)

    def before_training(self, model: Any) -> Any:
        if not vars(self):
            raise ConfigError("the callback was pickled, and has left its run behind; fit in the run's own process")
        if not isinstance(model, xgboost.Booster):
            raise ConfigError("xgboost.cv trains several models at once; the callback works with train() and fit()")
        container = variables_of_caller(xgboost.callback.CallbackContainer.before_training)["self"]
        wrap_method(container, "after_iteration", partial(self._after_round, container.history))
        wrap_method(container, "after_training", self._after_all_callbacks)
        self._stoppers = [each for each in container.callbacks if isinstance(each, xgboost.callback.EarlyStopping)]
        self._driver.abandon()  # XGBoost tells nobody if the last fit raised.
        self._booster = model
        self._driver.register(
            lambda folder: self._hold()(folder),
            lambda folder: self.load_weights(self._booster, folder),
            training_only=[FITS_FILE],
            hold=self._hold,
        )
        settings, self._only_adds_trees = _read_config(model)
        self._driver.log_settings(lambda: settings, _OTHER_NAMES)
        of_stoppers = [(each.rounds, each.data, each.metric_name) for each in self._stoppers]
        self._fit = Fit(self._driver, self._driver.run, [settings, of_stoppers])
        self._is_first_round = True
        return model

    def before_iteration(self, model: Any, epoch: int, evals_log: object) -> bool:
        if self._is_first_round:  # Only now is it known that there is a round to train.
            self._is_first_round = False
            self._resume_stoppers()
            if self._fit.has_ended:
                self._driver.skip_fit(_HOW_TO_RESUME, model.num_boosted_rounds())
            else:
                self._driver.ask_for(self._driver.step + 1)
                self._driver.begin(model.num_boosted_rounds(), _HOW_TO_RESUME)
        return not self._driver.is_training

    def _after_round(self, history: Any, evaluate: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
        """XGBoost skips the callbacks after one that stops. So this stands in for `after_iteration`, after them all."""
        with self._driver.run.stage("validate"):
            is_last = bool(evaluate(*args, **kwargs))
        step = self._booster.num_boosted_rounds()  # XGBoost's `epoch` starts again at 0 when a model is trained on.
        scores = {data: {name: values[-1] for name, values in log.items()} for data, log in history.items()}
        self._driver.log(scores, step)
        self._driver.check_evaluation()
        return self._driver.decide(step, final=is_last) or is_last

    def _after_all_callbacks(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """End the loop, and follow the booster to the user, so that `run.restore` loads into the one that they hold.

        Any callback may put another in its place, as ``EarlyStopping(save_best=True)`` does. XGBoost 2 then copies it.
        """
        if self._is_first_round:
            if not self._booster.num_boosted_rounds():
                self._driver.require_fresh_start(_HOW_TO_RESUME)
            self._resume_stoppers()
        self._driver.end()
        self._fit.end()
        self._name_the_best()
        booster = self._booster = function(*args, **kwargs)
        if not hasattr(booster, "reset"):  # What XGBoost 3 calls in place of `copy`.
            self._stop_following = wrap_method(booster, "copy", self._follow_copy)
        return booster

    def _follow_copy(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._stop_following()
        self._booster = function(*args, **kwargs)
        return self._booster

    def _name_the_best(self) -> None:
        """Have `best_iteration`, up to which an estimator predicts, be the run's best."""
        run = self._driver.run
        is_asked_for = self._stoppers or self._driver.stops_early or self._booster.attr("best_iteration")
        if not is_asked_for or run.best is None or run.best.step > self._booster.num_boosted_rounds():
            return
        if not self._only_adds_trees:
            if run.best_checkpoint is None:
                return
            self.load_weights(self._booster, run.best_checkpoint.path / "xgboost")
        self._booster.set_attr(best_iteration=str(run.best.step - 1), best_score=str(run.best.value))

    def _resume_stoppers(self) -> None:
        for stopper, state in zip(self._stoppers, self._fit.states, strict=False):
            stopper.current_rounds, stopper.best_scores = state["count"], state["best"]
            stopper.stopping_history = _last_values(state["best"])
            self._booster.set_attr(**state["notes"])

    def _hold(self) -> Callable[[Path], None]:
        """A save of the booster as it is now. Where rounds only add trees, those can be picked out later."""
        booster, fit, rounds = self._booster, self._fit, self._booster.num_boosted_rounds()
        has_categories = "c" in (booster.feature_types or ())  # A slice of the booster loses their names.
        copy = None if self._only_adds_trees and not has_categories else _to_bytes(booster)
        notes = {name: booster.attr(name) for name in _BEST} if self._stoppers else {}
        states = [
            {"count": each.current_rounds, "best": _last_values(each.best_scores), "notes": notes}
            for each in self._stoppers
        ]
        has_ended = any(each.current_rounds >= each.rounds for each in self._stoppers)

        def save(folder: Path) -> None:
            has_grown = copy is None and booster.num_boosted_rounds() > rounds
            (folder / _FILE).write_bytes(copy or _to_bytes(booster[:rounds] if has_grown else booster))
            fit.save(folder, states, has_ended=has_ended)

        return save

    def __getstate__(self) -> dict[str, object]:
        """A scikit-learn estimator is pickled with its callbacks. The run stays behind."""
        return {}

    def __deepcopy__(self, memo: object) -> "RunCallback":
        return self

    def __sklearn_clone__(self) -> "RunCallback":
        """Refuse a later fold here: `cross_val_score` and the searches turn an error of `fit` into a score of NaN."""
        if vars(self).get("_booster") is not None:
            raise second_fit(self._driver.run.dir, "has another clone of this estimator as its model")
        return self


def _read_config(booster: Any) -> tuple[dict[str, Any], bool]:
    """Its settings, and whether a round leaves the earlier trees as they are. Dart and the linear booster do not."""
    learner = json.loads(booster.save_config())["learner"]
    of_booster = learner["gradient_booster"]
    of_trees = of_booster.get("gbtree", of_booster).get("tree_train_param", {})
    settings = {name: learner["learner_train_param"][name] for name in ("booster", "objective")}
    of_dart = of_booster.get("dart_train_param", {})
    drops_trees = any(float(of_dart.get(name, 0)) for name in ("rate_drop", "one_drop"))
    is_plain = settings["booster"] == "gbtree" and of_booster["gbtree_train_param"]["process_type"] == "default"
    return {"xgboost": settings | of_trees}, is_plain and not drops_trees


def _last_values(scores: dict[str, dict[str, list[float]]]) -> dict[str, Any]:
    return {data: {name: values[-1:] for name, values in log.items()} for data, log in scores.items()}


def _to_bytes(booster: Any) -> bytearray:
    # XGBoost's own early stopping notes its best round in the model, and predict() would stop there.
    notes = {name: booster.attr(name) for name in _BEST}
    booster.set_attr(**dict.fromkeys(notes))
    try:
        return booster.save_raw("ubj")
    finally:
        booster.set_attr(**notes)
