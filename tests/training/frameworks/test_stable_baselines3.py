"""Stable-Baselines3's own evaluation and stoppers, beside the run's callback."""

import itertools
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common import callbacks
from stable_baselines3.common.monitor import Monitor

from resultbus.trackers import ConfigError
from resultbus.trackers.journal.state import RunState
from resultbus.training import start
from resultbus.training.frameworks import driver

pytestmark = pytest.mark.heavy

REWARDS = {6: 1, 12: 5, 18: 2, 24: 3, 30: 4, 36: 9}
"""By time step. The rollouts have four steps each, so that every other evaluation is inside one."""


class OneStep(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, reward):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, "float32"), {}

    def step(self, action):
        return np.zeros(1, "float32"), self.reward(), True, False, {}


def job(*, fails_at=None, error=MemoryError, key="eval/mean_reward", total=36, others=(), config=None, **stoppers):
    """Returns the run, the model, and the time steps that were evaluated."""
    evaluated = []

    def score():
        if model.num_timesteps == fails_at:
            raise error
        evaluated.append(model.num_timesteps)
        return REWARDS[model.num_timesteps]

    checkpoints = {"save": {"type": "every", "frequency": 2}, "keep": ["best", "last"]}
    defaults = {"dir": "run", "resume": True, "trackers": [], "checkpoints": checkpoints}
    files = {"best_model_save_path": "theirs", "log_path": "theirs", "verbose": 0}
    evaluation = callbacks.EvalCallback(Monitor(OneStep(score)), n_eval_episodes=1, eval_freq=6, **files, **stoppers)
    driver._fits.clear()  # As in a new process.
    with start(defaults | {"monitor": {"metric": key, "mode": "max"}} | (config or {})) as run:
        callback, environment = run.callback("sb3"), OneStep(lambda: 1)
        settings = {"n_steps": 4, "batch_size": 4, "n_epochs": 1, "policy_kwargs": {"net_arch": [2]}}
        path = callback.resume_path
        model = PPO.load(path, environment) if path else PPO("MlpPolicy", environment, **settings)
        ours_first = [callbacks.CallbackList([callback]), evaluation, *others]
        model.learn(total - model.num_timesteps, ours_first, reset_num_timesteps=False)
    return run, model, evaluated


def test_a_resumed_evaluation_keeps_its_rhythm_its_history_and_its_best_model():
    with pytest.raises(MemoryError):
        job(fails_at=18)
    assert RunState.read(Path("run/journal.jsonl")).status == "failed"
    assert job(total=20)[2] == [18]
    run, model, evaluated = job(total=32)
    assert (evaluated, run.restore("best").step) == ([24, 30], 12)
    theirs = PPO.load("theirs/best_model.zip")
    assert np.array_equal(model.policy.parameters_to_vector(), theirs.policy.parameters_to_vector())
    assert np.load("theirs/evaluations.npz")["timesteps"].tolist() == [6, 12, 18, 24, 30]


@pytest.mark.parametrize(
    ("stoppers", "last"),
    [
        (lambda: {"callback_after_eval": callbacks.StopTrainingOnNoModelImprovement(2)}, 30),
        (lambda: {"callback_on_new_best": callbacks.StopTrainingOnRewardThreshold(5)}, 12),
        (lambda: {"others": [callbacks.StopTrainingOnMaxEpisodes(19)]}, 19),
    ],
)
def test_its_own_stoppers_keep_their_count_and_their_stop(stoppers, last):
    with pytest.raises(MemoryError):
        job(fails_at=last // 6 * 6, **stoppers())
    for evaluated in ([last // 6 * 6], []):
        run, _, found = job(**stoppers())
        assert (found, run.checkpoints[-1].step) == (evaluated, last)


def test_a_stop_by_a_callback_of_the_users_is_not_final():
    job(others=[callbacks.ConvertCallback(lambda variables, _: variables["self"].num_timesteps < 8)])
    assert job(total=12)[2] == [12]


@pytest.mark.filterwarnings("ignore:the run ended without")
def test_a_best_model_by_another_metric_is_refused_and_so_are_two_evaluations_under_one_key():
    with pytest.raises(ConfigError, match="two EvalCallbacks"):
        job(others=[callbacks.EvalCallback(Monitor(OneStep(int)))], config={"dir": "two"})
    with pytest.raises(ConfigError, match="would save another best model than the run's"):
        job(key="rollout/ep_rew_mean")


def test_a_pruned_trial_has_stopped():
    from optuna import TrialPruned

    with pytest.raises(TrialPruned):
        job(fails_at=12, error=TrialPruned)
    state = RunState.read(Path("run/journal.jsonl"))
    assert (state.status, state.stop.reason) == ("finished", "pruned")


def test_evaluations_are_timed_with_no_patch_of_the_module():
    before, seen = callbacks.evaluate_policy, set()
    watch = callbacks.ConvertCallback(lambda *_: seen.add(callbacks.evaluate_policy) or True)
    run, *_ = job(total=8, others=[watch], config={"stop": {"type": "timer", "clock": itertools.count().__next__}})
    assert (seen, run.timer.time_elapsed("validate") > 0) == ({before}, True)
