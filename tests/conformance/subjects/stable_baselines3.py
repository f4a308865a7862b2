import gymnasium
import numpy as np
import torch
import torch._dynamo  # Imported once for all jobs.
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from conformance.subject import Subject, torch_weights

ROLLOUT = 4


class Corridor(gymnasium.Env):
    """An episode is one rollout and has no chance in it, since no checkpoint holds an environment's state."""

    observation_space = gymnasium.spaces.Box(-10, 10, (2,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))
    factor = 1.0

    def reset(self, *, seed=None, options=None):
        self.state = np.zeros(2, "float32")
        return self.state.copy(), {}

    def step(self, action):
        self.state += [1, action[0]]
        return self.state.copy(), -abs(self.state[1] - 1) * Corridor.factor, bool(self.state[0] == ROLLOUT), False, {}


def environment(is_normalized):
    plain = DummyVecEnv([Corridor])
    return VecNormalize(plain, norm_obs=False) if is_normalized else plain


class StableBaselines3(Subject):
    steps_per_epoch = ROLLOUT
    score_key = "eval/score"
    loss_keys = ("train/loss",)
    own_errors = ("found invalid values",)

    def build(self, shape, seed):
        settings = {"n_steps": ROLLOUT, "batch_size": ROLLOUT, "n_epochs": 1, "policy_kwargs": {"net_arch": [8]}}
        model = PPO("MlpPolicy", environment(shape == "normalized"), seed=seed, **settings)
        torch.nn.init.normal_(model.policy.log_std, std=0.1)
        return model

    def weights(self, model):
        normalization = model.get_vec_normalize_env()
        return torch_weights(model.policy) + ([np.array(normalization.ret_rms.var)] if normalization else [])

    def train(self, run, model, script):
        class Scripted(BaseCallback):
            has_updated = False

            def _on_rollout_start(self):
                self._on_training_end()
                Corridor.factor = np.nan if script.is_nan(self.model.num_timesteps // ROLLOUT + 1) else 1.0
                if self.model.num_timesteps == 0:  # By now `from_checkpoint` has loaded the generators.
                    torch.manual_seed(0)
                    np.random.seed(0)

            def _on_step(self):
                return True

            def _on_rollout_end(self):
                self.has_updated = True

            def _on_training_end(self):
                if self.has_updated:
                    self.has_updated, epoch = False, self.model.num_timesteps // ROLLOUT
                    script.epoch_trained(epoch, SUBJECT.weights(self.model))
                    self.logger.record("eval/score", script.scores[epoch - 1])
                    self.logger.dump()

        run.register(torch=torch, numpy=np.random)
        callback = run.callback("sb3")
        if callback.resume_path:
            same_environment = environment(model.get_vec_normalize_env() is not None)
            model = PPO.load(callback.resume_path, same_environment, learning_rate=script.learning_rate)
        else:
            model.learning_rate = script.learning_rate
            model._setup_lr_schedule()
        left = len(script.scores) * ROLLOUT - model.num_timesteps
        return model.learn(left, [Scripted(), callback], reset_num_timesteps=False)


SUBJECT = StableBaselines3()
