"""The callback for LightGBM. A step is a boosting round, counted from 1."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ...common.errors import ConfigError
from ...common.manifest import CheckpointError
from ...common.versions import check_version
from ...listeners.loggers.patching import intercept
from ...trackers.events import LoopEnded
from .driver import LoopDriver
from .finding import import_framework

lightgbm = import_framework("lightgbm")

_FILE = "model.txt"
_HOW_TO_RESUME = "init_model=callback.resume_path"
_FREE = """
    num_iterations early_stopping* verbos* metric* first_metric_only snapshot_freq output_* save_*
    *thread* n_jobs device* gpu_* num_gpu force_*_wise histogram_pool_size machine* num_machines *_port time_out
"""


class RunCallback:
    """Logs each round's scores as ``<data set>/<metric>``, saves the booster, and stops training."""

    # After LightGBM's callbacks that print and record, and before its own early stopping.
    order = 25

    def __init__(self, driver: LoopDriver) -> None:
        check_version("lightgbm", lightgbm.__version__)
        self._driver = driver
        self._booster: Any = None
        self._rounds_without_trees = 0
        self._following = ExitStack()
        driver.run.bus.subscribe(lambda _: self._following.close(), LoopEnded)
        driver.time_calls(lightgbm.Booster, "eval_valid")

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
        step = env.iteration + 1 + self._rounds_without_trees
        self._driver.log({f"{data}/{metric}": value for data, metric, value, *_ in env.evaluation_result_list}, step)
        self._driver.check_evaluation()
        is_last = env.iteration + 1 == env.end_iteration
        has_stopped = self._driver.decide(step, final=is_last)
        if has_stopped or is_last:
            self._driver.end()
        if has_stopped:
            raise lightgbm.callback.EarlyStopException(env.iteration, env.evaluation_result_list)

    def _begin(self, env: Any) -> None:
        """LightGBM calls a callback either before each round or after it. So this is after the first."""
        if not isinstance(env.model, lightgbm.Booster):
            raise ConfigError("lightgbm.cv trains several models at once; the callback works with train() and fit()")
        if self.resume_path is not None and not env.begin_iteration:
            raise ConfigError(f"the run starts from a checkpoint, but LightGBM starts afresh; pass {_HOW_TO_RESUME}")
        self._booster = None  # The trees of `from_checkpoint` have come through `init_model`.
        self._driver.register(self._save, self._load)
        self._booster = env.model
        if env.begin_iteration and self._driver.step == self._driver.run.resumed_step:
            # A round that finds no split adds no tree, and LightGBM counts on from the trees in the file.
            self._rounds_without_trees = max(self._driver.step - env.begin_iteration, 0)
        settings = {"lightgbm": {**env.params, "num_iterations": env.end_iteration}}
        try:
            self._driver.log_settings(lambda: settings, [f"lightgbm/{name}" for name in _FREE.split()])
            self._driver.ask_for(self._driver.step + 1)
            self._driver.begin(env.begin_iteration + self._rounds_without_trees, _HOW_TO_RESUME)
        finally:
            if not self._driver.is_training and env.model.current_iteration() > env.begin_iteration:
                env.model.rollback_one_iter()
        if not self._driver.is_training:
            raise lightgbm.callback.EarlyStopException(env.begin_iteration - 1, [])
        self._following.callback(intercept(lightgbm.callback._EarlyStoppingCallback, "__call__", self._with_rival))

    def _with_rival(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Save the last round before LightGBM's own early stopping cuts the model back to its best."""
        is_ours = args[1].model is self._booster
        if is_ours:
            self._driver.warn_of_rival("LightGBM's early_stopping")
        try:
            function(*args, **kwargs)
        except lightgbm.callback.EarlyStopException:
            if is_ours:
                self._driver.end()
            raise

    def _save(self, folder: Path) -> None:
        self._booster.save_model(folder / _FILE, num_iteration=-1)

    def _load(self, folder: Path) -> None:
        if self._booster is not None:
            self.load_weights(self._booster, folder)
