"""LightGBM and Stable-Baselines3 as people use them. The conformance suite has what all frameworks share."""

import lightgbm
import numpy as np
import pytest
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from resultbus.trackers import ConfigError
from resultbus.training import start
from support import readers

pytestmark = pytest.mark.heavy

INPUTS = np.random.default_rng(0).normal(size=(400, 5))
TARGETS = INPUTS[:, 0] + np.random.default_rng(1).normal(size=400)


def new_run(metric, mode, **config):
    return start({"dir": "run", "resume": True, "trackers": [], "monitor": {"metric": metric, "mode": mode}} | config)


def boost(*callbacks, **options):
    data = lightgbm.Dataset(INPUTS[:200], TARGETS[:200])
    validation = [data.create_valid(INPUTS[200:], TARGETS[200:])]
    return lightgbm.train(
        {"verbose": -1, "n_jobs": 1}, data, valid_sets=validation, callbacks=list(callbacks), **options
    )


def test_lightgbm_stops_where_its_own_early_stopping_does_and_restores_the_same_model():
    theirs = boost(lightgbm.early_stopping(5))
    with new_run("valid_0/l2", "min", stop={"type": "early_stopping", "patience": 5}) as run:
        ours = boost(run.callback("lightgbm"))
    assert (run.best.step, run.stop.step) == (theirs.best_iteration, theirs.best_iteration + 5)
    assert (ours.best_iteration, ours.best_score) == (theirs.best_iteration, theirs.best_score)
    assert np.array_equal(ours.predict(INPUTS), theirs.predict(INPUTS))
    assert readers.from_journal("run").params["lightgbm/n_jobs"] == "1"


def test_lightgbms_own_early_stopping_has_its_last_round_saved():
    run = new_run("valid_0/l2", "min", stop={"type": "early_stopping", "patience": 50})
    with run:
        booster = boost(run.callback("lightgbm"), lightgbm.early_stopping(5))
    assert [each.step for each in run.checkpoints] == [booster.best_iteration, booster.best_iteration + 5]


def test_lightgbm_is_refused_where_it_would_lose_the_trees():
    with new_run("valid_0/l2", "min") as run:
        boost(run.callback("lightgbm"), num_boost_round=2)
    with new_run("valid_0/l2", "min") as run:
        with pytest.raises(ConfigError, match="pass init_model="):
            boost(run.callback("lightgbm"))
        with pytest.raises(ConfigError, match="trains several models at once"):
            lightgbm.cv(
                {"verbose": -1},
                lightgbm.Dataset(INPUTS, TARGETS),
                stratified=False,
                callbacks=[run.callback("lightgbm")],
            )


@pytest.mark.parametrize("ours_first", [True, False])
def test_the_best_checkpoint_has_the_policy_that_earned_the_best_evaluation(ours_first):
    environment = make_vec_env("CartPole-v1", seed=0)
    model = PPO("MlpPolicy", make_vec_env("CartPole-v1", seed=0), n_steps=64, n_epochs=2, learning_rate=0.01, seed=0)
    evaluation = EvalCallback(environment, n_eval_episodes=1, eval_freq=64, best_model_save_path="theirs", verbose=0)
    with new_run("eval/mean_reward", "max", stop={"type": "early_stopping", "patience": 2}) as run:
        model.learn(6400, [run.callback("stable_baselines3"), evaluation][:: 1 if ours_first else -1])
    assert run.stop.step == run.best.step + 128 >= model.num_timesteps - 1
    assert run.best.value == evaluation.best_mean_reward
    run.restore("best")
    theirs = PPO.load("theirs/best_model.zip")
    assert np.array_equal(model.policy.parameters_to_vector(), theirs.policy.parameters_to_vector())
    stored = readers.from_journal("run")
    assert (stored.params["sb3/algorithm"], "rollout/ep_rew_mean" in stored.series) == ("PPO", True)


def test_an_off_policy_algorithm_resumes_with_its_replay_buffer_and_ships_without_it():
    every = {"type": "every", "frequency": 100}
    checkpoints = {"save": every, "keep": ["last", {"type": "last", "keep": 9, "items": "model"}]}
    config = {"dir": "run", "resume": True, "trackers": [], "checkpoints": checkpoints}
    for total in (200, 400):
        with start(config) as run:
            callback, environment = run.callback("sb3"), make_vec_env("CartPole-v1", seed=0)
            settings = {"buffer_size": 1000, "learning_starts": 50}
            path = callback.resume_path
            model = DQN.load(path, environment) if path else DQN("MlpPolicy", environment, **settings)
            model.learn(total - model.num_timesteps, callback, reset_num_timesteps=False)
    assert (model.replay_buffer.size(), run.checkpoints[-1].step) == (400, 400)
    slim = run.checkpoints[0].path / "stable_baselines3"
    assert [path.name for path in slim.iterdir()] == ["model.zip"]
    assert evaluate_policy(DQN.load(slim / "model.zip"), environment, 1)[0] > 0
