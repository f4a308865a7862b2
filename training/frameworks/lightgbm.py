"""The callback for LightGBM. A step is a boosting round, counted from 1."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ...common.errors import ConfigError
from ...common.manifest import CheckpointError
from ...common.text import matches
from ...common.versions import check_version
from .driver import LoopDriver
from .finding import import_framework
from .fits import FITS_FILE, Fit
from .internals import require_internals, variables_of_caller

lightgbm = import_framework("lightgbm")

_FILE = "model.txt"
_HOW_TO_RESUME = "init_model=callback.resume_path"
_FREE = """
    num_iterations early_stopping* verbos* metric* first_metric_only snapshot_freq output_* save_*
    *thread* n_jobs device* gpu_* num_gpu force_*_wise histogram_pool_size machine* num_machines *_port time_out
"""
_Stopper = lightgbm.early_stopping(1).__class__
_Stop = lightgbm.callback.EarlyStopException


class RunCallback:
    """Logs each round's scores as ``<data set>/<metric>``, saves the booster, and stops training."""

    def __init__(self, driver: LoopDriver) -> None:
        check_version("lightgbm", lightgbm.__version__)
        needs = {
            lightgbm.train: "callbacks_after_iter",
            lightgbm.LGBMModel: "_Booster",
            _Stopper: "_init enabled stopping_rounds first_metric_only best_score best_iter best_score_list",
        }
        require_internals("lightgbm", needs)
        self.order = 25  # After those that print and record, before its stoppers. LightGBM ignores a class's `order`.
        self._driver = driver
        self._booster: Any = None
        self._rounds_without_trees = 0
        self._best_scores: dict[str, float] = {}

    @staticmethod
    def load_weights(model: Any, folder: Path) -> None:
        """Load a checkpoint's trees into a booster, or into an estimator that has been fitted."""
        booster = model if isinstance(model, lightgbm.Booster) else getattr(model, "_Booster", None)
        if booster is None:
            raise CheckpointError(
                f"the estimator is not fitted; use lightgbm.Booster(model_file={str(folder / _FILE)!r})"
            )
        booster.model_from_string((folder / _FILE).read_text("utf-8"))
        booster.best_iteration = 0  # Or else `predict` would use only so many of the trees.

    @property
    def resume_path(self) -> Path | None:
        """The file to pass as `init_model=`, or None. It also serves `from_checkpoint`: no callback can load trees."""
        checkpoint = self._driver.run.resumed_from
        if checkpoint is None:
            return None
        path = checkpoint.path / "lightgbm" / _FILE
        return path if path.exists() else None

    def __call__(self, env: Any) -> None:
        if env.iteration == env.begin_iteration:
            self._begin(env)
        theirs = None
        try:
            for stopper in self._stoppers:  # One that has been resumed would start afresh at `begin_iteration`.
                stopper(
                    lightgbm.callback.CallbackEnv(**vars(env) | {"begin_iteration": -1}) if self._fit.states else env
                )
        except _Stop as stop:  # It raises that at the last round too.
            theirs = stop
            self._has_ended = any(
                env.iteration - stop.best_iteration >= each.stopping_rounds for each in self._stoppers
            )
        is_last = theirs is not None or env.iteration + 1 == env.end_iteration
        has_stopped = self._end_round(env, is_last=is_last)
        if has_stopped or theirs is not None or (is_last and self._driver.stops_early):
            raise self._stop_at_the_best(env, theirs)

    def _end_round(self, env: Any, *, is_last: bool) -> bool:
        step = env.iteration + 1 + self._rounds_without_trees
        if self._driver.run.loop_step != step:
            scores = {f"{data}/{metric}": value for data, metric, value, *_ in env.evaluation_result_list}
            self._driver.log(scores, step)
            self._driver.check_evaluation()
            if (best := self._driver.run.best) and best.step == step:
                self._best_scores = scores
        has_stopped = self._driver.decide(step, final=is_last)
        if has_stopped or is_last:
            self._driver.end()
            self._fit.end()
        return has_stopped

    def _call_other(self, callback: Callable[[Any], None], env: Any) -> None:
        """If it stops, LightGBM calls no further callback and cuts the model back. So the round is saved first."""
        try:
            callback(env)
        except _Stop:
            self._end_round(env, is_last=True)
            raise

    def _stop_at_the_best(self, env: Any, theirs: Any) -> Exception:
        """Raising it has LightGBM cut the model back to the run's best, and name that as its own."""
        run, trees = self._driver.run, env.model.current_iteration()
        best, checkpoint = run.best, run.best_checkpoint
        whole = _Stop(-1, env.evaluation_result_list)
        if best is None or (theirs is None and not self._driver.stops_early):
            return theirs or whole
        if not self._only_adds_trees:
            if checkpoint is None:
                return whole
            self.load_weights(env.model, checkpoint.path / "lightgbm")
        rounds = best.step if best.step <= env.begin_iteration else best.step - self._rounds_without_trees
        known = self._best_scores or (checkpoint.metrics if checkpoint else {})
        scores = [
            _with_value(result, known[key])
            for result in env.evaluation_result_list
            if (key := f"{result[0]}/{result[1]}") in known
        ]
        return _Stop(min(rounds, trees) - 1, scores)

    def _begin(self, env: Any) -> None:
        """LightGBM calls a callback either before each round or after it. So this is after the first."""
        driver, trees = self._driver, env.begin_iteration
        if not isinstance(env.model, lightgbm.Booster):
            raise ConfigError("lightgbm.cv trains several models at once; the callback works with train() and fit()")
        if self.resume_path is not None and not trees:
            raise ConfigError(f"the run starts from a checkpoint, but LightGBM starts afresh; pass {_HOW_TO_RESUME}")
        driver.abandon()  # LightGBM tells nobody if the last fit raised.
        self._take_over(variables_of_caller(lightgbm.train)["callbacks_after_iter"])
        self._booster = None  # The trees of `from_checkpoint` have come through `init_model`.
        driver.register(lambda folder: self._hold()(folder), self._load, training_only=[FITS_FILE], hold=self._hold)
        self._booster = env.model
        self._only_adds_trees = "dart" not in [env.params.get(name) for name in ("boosting", "boosting_type", "boost")]
        # LightGBM counts on from the trees that it is given. A round that finds no split adds none, and a second phase
        # goes on from a model that was cut back to the best.
        goes_on = driver.step == driver.run.resumed_step or (driver.run.best and driver.run.best.step == trees)
        self._rounds_without_trees = max(driver.step - trees, 0) if trees and goes_on else 0
        settings = {"lightgbm": {**env.params, "num_iterations": env.end_iteration}}
        theirs = None
        try:
            driver.log_settings(lambda: settings, [f"lightgbm/{name}" for name in _FREE.split()])
            theirs = self._find_fit(env)
            if self._fit.has_ended:
                driver.skip_fit(_HOW_TO_RESUME, trees + self._rounds_without_trees)
            else:
                driver.ask_for(driver.step + 1)
                last_step = env.end_iteration + self._rounds_without_trees
                driver.begin(trees + self._rounds_without_trees, _HOW_TO_RESUME, expected_step=last_step)
        finally:
            if not driver.is_training and env.model.current_iteration() > trees:
                env.model.rollback_one_iter()
        if not driver.is_training:
            raise self._stop_at_the_best(env, theirs)
        driver.time_calls(env.model, "eval_valid")

    def _take_over(self, callbacks: list[Any]) -> None:
        """Change the list that LightGBM is going through. Its stoppers stand after this callback, so they can go."""
        self._stoppers = [each for each in callbacks if isinstance(each, _Stopper)]
        callbacks[:] = [
            each if each is self else partial(self._call_other, each)
            for each in callbacks
            if each not in self._stoppers
        ]

    def _find_fit(self, env: Any) -> Exception | None:
        """Give LightGBM's stoppers back what they had counted. Returns their best, as they would raise it."""
        params = {name: value for name, value in env.params.items() if not matches(name, _FREE.split())}
        of_stoppers = [(each.stopping_rounds, each.first_metric_only) for each in self._stoppers]
        keys = [result[:2] for result in env.evaluation_result_list]
        self._fit = Fit(self._driver, self._driver.run, [params, of_stoppers, keys])
        self._has_ended = False
        theirs = None
        for stopper, state in zip(self._stoppers, self._fit.states, strict=False):
            stopper._init(env)
            if stopper.enabled:
                stopper.best_score, stopper.best_iter = state["best"], state["rounds"]
                stopper.best_score_list = [
                    list(map(_with_value, env.evaluation_result_list, values)) for values in state["scores"]
                ]
                first = stopper.best_iter.index(min(stopper.best_iter))
                theirs = _Stop(stopper.best_iter[first], stopper.best_score_list[first])
        return theirs

    def _hold(self) -> Callable[[Path], None]:
        """A save of the booster as it is now. Where rounds only add trees, those can be picked out later."""
        booster, fit, has_ended = self._booster, self._fit, self._has_ended
        rounds, copy = booster.current_iteration(), None if self._only_adds_trees else booster.model_to_string(-1)
        states = [
            {
                "best": [*each.best_score],
                "rounds": [*each.best_iter],
                "scores": [[result[2] for result in results] for results in each.best_score_list],
            }
            for each in self._stoppers
        ]

        def save(folder: Path) -> None:
            (folder / _FILE).write_bytes((copy or booster.model_to_string(rounds)).encode())
            fit.save(folder, states, has_ended=has_ended)

        return save

    def _load(self, folder: Path) -> None:
        if self._booster is not None:
            self.load_weights(self._booster, folder)


def _with_value(result: Any, value: float) -> Any:
    """An evaluation's result with another value. It is a named tuple from LightGBM 4.7 on."""
    fields = (result[0], result[1], value, result[3])
    return fields if type(result) is tuple else type(result)(*fields)
