"""The callback for Stable-Baselines3. A step is a time step of the environments, `model.num_timesteps`."""

import io
import json
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from ...common.errors import ConfigError
from ...common.versions import check_version
from ...trackers.events import RunEnded
from ..checkpoints.unpickling import load_attributes
from .driver import LoopDriver
from .finding import import_framework
from .fits import FITS_FILE, Fit
from .internals import require_internals

sb3 = import_framework("stable_baselines3")
callbacks = import_framework("stable_baselines3.common.callbacks")
torch = import_framework("torch")

_MODEL_FILE = "model.zip"
_BUFFER_FILE = "replay_buffer.pkl"
_NORMALIZATION_FILE = "vec_normalize.pkl"
# An off-policy algorithm has a rollout for every few time steps, which are too short to pay for a decision each.
_MOST_UNDECIDED_STEPS = 100
_OF_TRAINING = ("rollout/", "time/", "train/")
_REWARD = "eval/mean_reward"
# What the callbacks of Stable-Baselines3 have counted, and forget between two jobs.
_COUNTS = {
    callbacks.EvalCallback: "n_calls best_mean_reward last_mean_reward evaluations_results evaluations_timesteps "
    "evaluations_length evaluations_successes",
    callbacks.StopTrainingOnNoModelImprovement: "n_calls last_best_mean_reward no_improvement_evals",
    callbacks.StopTrainingOnMaxEpisodes: "n_calls n_episodes",
    callbacks.StopTrainingOnRewardThreshold: "n_calls",
    callbacks.CheckpointCallback: "n_calls",
    callbacks.EveryNTimesteps: "n_calls last_time_trigger",
}
_LIMITS = ("max_no_improvement_evals", "max_episodes", "reward_threshold")
_SETTINGS = (
    "learning_rate n_envs n_steps batch_size n_epochs gamma gae_lambda ent_coef vf_coef max_grad_norm "
    "buffer_size learning_starts tau gradient_steps seed policy_kwargs"
)


class RunCallback(callbacks.BaseCallback):
    """Logs what the model's logger dumps, saves the model, and stops `learn`."""

    model: Any

    def __init__(self, driver: LoopDriver) -> None:
        super().__init__()  # pyright: ignore[reportUnknownMemberType]
        check_version("stable-baselines3", sb3.__version__)
        require_internals("stable-baselines3", _COUNTS | {sb3.common.base_class.BaseAlgorithm: "_total_timesteps"})
        self._driver = driver
        self._is_updating = self._has_news = False
        self._listening = ExitStack()
        driver.run.bus.subscribe(lambda _: self._listening.close(), RunEnded)

    @staticmethod
    def load_weights(model: Any, folder: Path) -> None:
        """Load a checkpoint's policy into an algorithm, and its statistics into that one's `VecNormalize`."""
        with zipfile.ZipFile(folder / _MODEL_FILE) as archive:
            policy = torch.load(io.BytesIO(archive.read("policy.pth")), "cpu", weights_only=True)
            _load_normalization(model, folder)  # First, since it may be refused.
        model.policy.load_state_dict(policy)

    @property
    def resume_path(self) -> Path | None:
        """The file to pass to the algorithm's `load` in a resumed run, or None."""
        return self._driver.resume_path(_MODEL_FILE)

    def _on_training_start(self) -> None:
        model = self.model
        driver = self._driver
        has_loaded = driver.step == driver.run.resumed_step == model.num_timesteps
        folder = driver.resume_path() if has_loaded else None
        settings = {name: getattr(model, name) for name in _SETTINGS.split() if hasattr(model, name)}
        settings |= {"algorithm": type(model).__name__, "total_timesteps": model._total_timesteps}
        free = ["total_timesteps", "n_envs", *(_as_saved(settings, folder) if folder else ())]
        driver.log_settings(lambda: {"sb3": settings}, [f"sb3/{name}" for name in free])
        is_finished = model.num_timesteps >= model._total_timesteps
        if is_finished:  # The script has asked for the steps that remain, which does not say how many it wants.
            driver.ask_for(None)
        else:
            driver.ask_for(model._total_timesteps, "sb3/total_timesteps")
        self._join_callbacks()
        training_only = [_BUFFER_FILE, FITS_FILE]
        driver.register(self._save, partial(self.load_weights, model), training_only=training_only, shrink=_shrink)
        if folder:
            if not is_finished and not callable(model.learning_rate):
                driver.require_new_rate("sb3/learning_rate", "pass it to the algorithm's load(), as `learning_rate=`")
            _load_normalization(model, folder)
            if (folder / _BUFFER_FILE).exists():
                model.load_replay_buffer(folder / _BUFFER_FILE)
        how = "callback.resume_path to the algorithm's load(), and reset_num_timesteps=False to learn()"
        self._is_updating = self._has_news = False
        self._listening.close()
        if self._fit.has_ended:
            driver.skip_fit(how, model.num_timesteps)
        elif driver.begin(model.num_timesteps, how, is_finished=is_finished, expected_step=model._total_timesteps):
            writer = _Writer(self._hear)
            model.logger.output_formats.append(writer)
            self._listening.callback(model.logger.output_formats.remove, writer)

    def _join_callbacks(self) -> None:
        """Stand behind the others, since a checkpoint needs their last word, and give them back what they counted."""
        driver, everyone = self._driver, list(_callbacks_in(self.locals["callback"]))
        for holder in (each for each in everyone if isinstance(each, callbacks.CallbackList)):
            holder.callbacks = sorted(holder.callbacks, key=lambda each: self in _callbacks_in(each))
        evaluations = [each for each in everyone if isinstance(each, callbacks.EvalCallback)]
        is_by_another_key = driver.run.config.get("monitor") and _REWARD not in driver.monitored_keys
        if is_by_another_key and any(each.best_model_save_path for each in evaluations):
            raise ConfigError(
                f"EvalCallback would save another best model than the run's, since it goes by {_REWARD!r}; monitor "
                "that, or leave out `best_model_save_path` and use run.restore('best')"
            )
        if _REWARD in driver.monitored_keys and sum(type(each) is callbacks.EvalCallback for each in evaluations) > 1:
            raise ConfigError(f"two EvalCallbacks would mix their scores under {_REWARD!r}, which decides; use one")
        for each in evaluations:
            driver.time_calls(each, "_on_step")
        self._counting: list[tuple[Any, list[str]]] = [
            (each, _COUNTS[kind].split()) for each in everyone for kind in _COUNTS if isinstance(each, kind)
        ]
        kinds = [[type(each).__name__, *map(each.__dict__.get, _LIMITS)] for each, _ in self._counting]
        self._fit = Fit(driver, self.model, kinds, self.model._total_timesteps)
        for (each, _), state in zip(self._counting, self._fit.states, strict=False):
            each.__dict__.update(state)

    def _on_rollout_start(self) -> None:
        self._is_updating = False
        if self._has_news or self.model.num_timesteps >= self._driver.step + _MOST_UNDECIDED_STEPS:
            self._decide()

    def _on_step(self) -> bool:
        if self._has_news:
            self._decide()
        return self._driver.is_training

    def _on_rollout_end(self) -> None:
        self._is_updating = True

    def _on_training_end(self) -> None:
        self._listening.close()
        self._decide(final=True)
        self._driver.end(save=False)
        self._fit.end()

    def _hear(self, values: Mapping[str, Any]) -> None:
        step = self.model.num_timesteps
        if not self._driver.is_training:
            return
        self._driver.log(values, step)
        for key, value in values.items():
            if isinstance(value, sb3.common.logger.Figure):
                self._driver.run.log_image(key, value.figure, step)
            elif isinstance(value, sb3.common.logger.Image):
                self._driver.run.log_image(key, value.image, step)
        is_evaluation = any(key.startswith("eval/") for key in values)
        if is_evaluation and not any(key.startswith(_OF_TRAINING) for key in self._driver.monitored_keys):
            self._driver.check_evaluation()
        self._has_news = True
        # An evaluation is saved with the weights that earned it: at once, or when this time step reaches this callback.
        # A rollout's figures wait for its update.
        if not self._is_updating and self.num_timesteps == step:
            self._decide()

    def _decide(self, *, final: bool = False) -> None:
        driver = self._driver
        step = self.model.num_timesteps
        self._has_news = False
        if not driver.is_training or (step <= driver.run.resumed_step and driver.run.loop_step is None):
            return
        driver.enter(step)
        if driver.plan(final=final):
            if all(parameter.isfinite().all() for parameter in self.model.policy.parameters()):
                driver.run.checkpoint(step, force=True)
            else:
                driver.run.warn_once("diverged", f"the weights are not finite at step {step}, so they are not saved")
        driver.leave()
        if driver.run.stop is not None:
            driver.end(save=False)

    def _save(self, folder: Path) -> None:
        self.model.save(folder / _MODEL_FILE)
        if getattr(self.model, "replay_buffer", None) is not None:
            self.model.save_replay_buffer(folder / _BUFFER_FILE)
        if (normalization := self.model.get_vec_normalize_env()) is not None:
            normalization.save(folder / _NORMALIZATION_FILE)
        states = [{name: getattr(each, name) for name in names} for each, names in self._counting]
        self._fit.save(folder, states, has_ended=any(_has_stopped(each) for each, _ in self._counting))


class _Writer(sb3.common.logger.KVWriter):
    def __init__(self, hear: Callable[[Mapping[str, Any]], None]) -> None:
        self._hear = hear

    def write(self, key_values: Mapping[str, Any], key_excluded: object, step: int = 0) -> None:
        self._hear(key_values)

    def close(self) -> None:
        """The run ends by itself."""


def _callbacks_in(callback: Any) -> Iterator[Any]:
    """`callback`, and all that it calls."""
    yield callback
    children = [getattr(callback, name, None) for name in ("callback", "callback_on_new_best")]
    for inner in [*getattr(callback, "callbacks", ()), *children]:
        if isinstance(inner, callbacks.BaseCallback):
            yield from _callbacks_in(inner)


def _has_stopped(callback: Any) -> bool:
    """Whether it is one of Stable-Baselines3's stoppers, and has reached its limit. No callback is told of that."""
    if isinstance(callback, callbacks.StopTrainingOnNoModelImprovement):
        return bool(callback.no_improvement_evals > callback.max_no_improvement_evals)
    if isinstance(callback, callbacks.StopTrainingOnRewardThreshold):
        return bool(callback.parent.best_mean_reward >= callback.reward_threshold)
    is_by_episodes = isinstance(callback, callbacks.StopTrainingOnMaxEpisodes)
    return is_by_episodes and bool(callback.n_episodes >= callback.max_episodes * callback.model.n_envs)


def _as_saved(settings: Mapping[str, Any], folder: Path) -> list[str]:
    """The names of those that `load` has taken from the checkpoint. A callback may have changed them in training."""
    with zipfile.ZipFile(folder / _MODEL_FILE) as archive:
        saved = json.loads(archive.read("data"))
    return [name for name, value in settings.items() if name in saved and saved[name] == value]


def _load_normalization(model: Any, folder: Path) -> None:
    """A policy is of no use without the statistics by which its observations were scaled."""
    normalization = model.get_vec_normalize_env()
    if normalization is not None and (folder / _NORMALIZATION_FILE).exists():
        saved = load_attributes(folder / _NORMALIZATION_FILE)
        normalization.__dict__.update({name: saved[name] for name in saved.keys() & {"obs_rms", "ret_rms"}})


def _shrink(folder: Path, smaller: Path) -> None:
    """Empty the optimizers' states. Their files stay, since the algorithm's `load` asks for them."""
    with zipfile.ZipFile(folder / _MODEL_FILE) as whole, zipfile.ZipFile(smaller / _MODEL_FILE, "w") as slim:
        for name in whole.namelist():
            content = whole.read(name)
            if name.endswith("optimizer.pth"):
                state = torch.load(io.BytesIO(content), "cpu", weights_only=True)
                emptied = io.BytesIO()
                torch.save(state | {"state": {}}, emptied)
                content = emptied.getvalue()
            slim.writestr(name, content)
