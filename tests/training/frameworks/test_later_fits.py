"""What is particular to a framework when a later fit has other settings. The conformance suite has the rest."""

import os
from pathlib import Path

import keras
import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import xgboost
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.tuner import Tuner
from pykeen.datasets import Nations
from pykeen.models import DistMult
from pykeen.training import SLCWATrainingLoop
from stable_baselines3 import PPO

from resultbus.callbacks import KerasCallback, LightningCallback
from resultbus.trackers import ConfigError, StepError
from resultbus.trackers.journal.state import RunState
from resultbus.training import start
from support import contents, run_python
from support.frameworks import as_if_requeued
from support.lightning import Net, fit, loader, trainer_with
from support.trainer import bert, run_with, trainer_for

pytestmark = pytest.mark.heavy

CONFIG = {"dir": "run", "resume": True, "trackers": []}


def state():
    return RunState.read(Path("run/journal.jsonl"))


class Scheduled(Net):
    def __init__(self, lr=0.1, num_workers=0):
        super().__init__()
        self.save_hyperparameters()
        self.rates = []

    def on_train_epoch_start(self):
        self.rates.append(self.optimizers().param_groups[0]["lr"])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class Fold(pl.LightningDataModule):
    def __init__(self, fold):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return loader()

    val_dataloader = train_dataloader


def rates_of(module, epochs, fold=0, **config):
    trainer_with(LightningCallback(CONFIG | config), max_epochs=epochs).fit(module, Fold(fold))
    return module.rates


def test_lightning_refuses_other_hparams_and_takes_a_rate_that_may_change():
    assert rates_of(Scheduled(), 2) + rates_of(Scheduled(num_workers=2), 3) == [0.1, 0.05, 0.025]
    with pytest.raises(ConfigError, match=r"fold was 0, and is now 1; lr was 0\.1, and is now 0\.8"):
        rates_of(Scheduled(0.8), 3, fold=1)
    assert rates_of(Scheduled(0.8), 5, may_change=["lr"]) == pytest.approx([0.1, 0.05])
    assert [state().params_at(step)["lr"] for step in (12, 13)] == [0.1, 0.8]


def test_folds_with_a_callback_each_are_refused_also_in_a_requeued_job():
    rates_of(Scheduled(), 2)
    with pytest.raises(StepError, match="second fit"):
        rates_of(Scheduled(), 2)
    as_if_requeued()
    assert rates_of(Scheduled(), 2) == []
    with pytest.raises(StepError, match="second fit"):
        rates_of(Scheduled(), 2)
    assert state().status == "finished"


def test_the_same_callback_and_trainer_cannot_fit_twice():
    (trainer := trainer_with(LightningCallback(CONFIG))).fit(Scheduled(), Fold(0))
    with pytest.raises(StepError, match="second fit"):
        trainer.fit(Scheduled(), Fold(0))


def test_folds_are_refused_where_each_fit_has_new_processes():
    script = f"""
        from resultbus.callbacks import LightningCallback
        from support.lightning import Net, loader, trainer_with
        from support.ranks import listen_on_loopback

        listen_on_loopback()
        for fold in range(2):
            print("fold", fold, flush=True)
            trainer_with(LightningCallback({CONFIG}), strategy="ddp_fork", devices=2).fit(Net(), loader(), loader())
    """
    result = run_python(script, returncode=1, warm=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert ("fold 1" in result.stdout, "this is a second fit" in result.stderr, state().jobs) == (True, True, 1)


def test_a_tuner_that_finds_another_rate_in_a_requeued_job_changes_nothing():
    rates = []
    for epochs, found in [(1, 0.2), (2, 0.3), (2, 0.4)]:
        as_if_requeued()
        module, trainer = Scheduled(), trainer_with(LightningCallback(CONFIG), max_epochs=epochs)
        Tuner(trainer).lr_find(module, datamodule=Fold(0), num_training=3, update_attr=False)
        module.hparams.lr, module.rates = found, rates
        trainer.fit(module, Fold(0))
    assert (rates, state().params["lr"]) == ([0.2, 0.1], 0.2)


def test_fast_dev_run_neither_starts_a_run_nor_touches_one():
    def smoke_test():
        trainer = trainer_with(LightningCallback(CONFIG), LearningRateMonitor(), fast_dev_run=True)
        trainer.fit(module := Scheduled(0.5), Fold(1))
        trainer.validate(module, Fold(1), verbose=False)
        assert len(module.trained) == 1

    smoke_test()
    assert not Path("run").exists()
    rates_of(Scheduled(), 2)
    before = contents("run")
    smoke_test()
    assert contents("run") == before


def test_fast_dev_run_with_a_run_of_the_scripts_own():
    for rate, options, epochs in [(0.5, {"fast_dev_run": True}, 1), (0.1, {}, 4), (0.5, {"fast_dev_run": True}, 1)]:
        with start(CONFIG) as run:
            fit(run, module := Scheduled(rate), **options)
        assert (module.rates[0], len(module.rates)) == (rate, epochs)
    assert (state().params["lr"], state().last_saved_step) == (0.1, 16)


def test_the_trainer_takes_a_rate_that_may_change_at_its_place_in_the_schedule():
    def last_rate(folder, rate, **config):
        with run_with(dir=folder, **config) as run:
            (trainer := trainer_for(run, bert(), learning_rate=rate, warmup_steps=2)).fit()
        return trainer.optimizer.param_groups[0]["lr"]

    last_rate("run", 0.05, stop={"type": "max_steps", "steps": 3})
    later = {"stop": {"type": "max_steps", "steps": 6}, "may_change": ["learning_rate"]}
    assert last_rate("run", 0.01, **later) == last_rate("lower", 0.01, **later) > 0


def test_the_trainer_refuses_another_model_but_not_what_saving_and_loading_change():
    with run_with() as run:
        trainer_for(run, bert(), num_train_epochs=1).fit()
    with run_with() as run, pytest.raises(ConfigError, match=r"hidden_dropout_prob was 0\.1, and is now 0\.5"):
        trainer_for(run, bert(hidden_dropout_prob=0.5)).fit()
    with run_with() as run:
        model = type(bert()).from_pretrained(run.resumed_from.path / "transformers")
        (trainer := trainer_for(run, model, run_name="later", logging_steps=3, per_device_eval_batch_size=1)).fit()
    assert len(trainer.seen) == 4


INPUTS = np.linspace(-1, 1, 16, dtype="float32").reshape(8, 2)


def keras_model(optimizer=None):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    model.compile(optimizer or keras.optimizers.Adam(0.5), "mse")
    return model


def halve(epoch, rate):
    return rate / 2


def keras_rates(model, callback, **options):
    callbacks = [keras.callbacks.LearningRateScheduler(halve), callback]
    return model.fit(INPUTS, INPUTS, callbacks=callbacks, verbose=0, **options).history.get("learning_rate", [])


def test_a_second_phase_in_keras_is_refused_or_trains_at_its_rate():
    model = keras_model()
    assert keras_rates(model, KerasCallback(CONFIG), epochs=1) == [0.25]
    assert keras_rates(model, KerasCallback(CONFIG), epochs=2) == [0.125]
    model.compile(keras.optimizers.Adam(2.0), "mse")
    with pytest.raises(ConfigError, match=r"optimizer/learning_rate was 0\.5, and is now 2"):
        keras_rates(model, KerasCallback(CONFIG), epochs=3)
    assert keras_rates(model, KerasCallback(CONFIG | {"may_change": ["lr"]}), epochs=3) == [1]
    assert keras_rates(keras_model(keras.optimizers.Adam(2.0)), KerasCallback(CONFIG), epochs=4) == [0.5]


@pytest.mark.parametrize("wrap", [lambda inner: inner, keras.optimizers.LossScaleOptimizer], ids=["plain", "scaled"])
def test_two_phases_in_one_keras_run_can_be_requeued_at_any_time(wrap):
    def job(*ends):
        as_if_requeued()
        rates, model = [], keras_model()
        with start(CONFIG) as run:
            callback = run.callback("keras")
            for rate, end in zip((0.5, 4.0), ends, strict=False):
                model.compile(wrap(keras.optimizers.Adam(rate)), "mse")
                if callback.resume_path and (rate == 0.5 or run.resumed_step > 2):
                    model.optimizer.build(model.trainable_variables)
                    model.load_weights(callback.resume_path)
                first = max(run.resumed_step, 0 if rate == 0.5 else 2)
                rates += keras_rates(model, callback, initial_epoch=first, epochs=end)
        return rates

    assert [job(1), job(2), job(2, 3), job(2, 4), job(2, 4)] == [[0.25], [0.125], [2], [1], []]


def test_pykeen_resumes_with_a_scheduler():
    triples = Nations().validation

    def last_rate(epochs, rate, **config):
        model = DistMult(triples_factory=triples, embedding_dim=2, random_seed=0)
        schedule = {"lr_scheduler": "exponential", "lr_scheduler_kwargs": {"gamma": 0.5}}
        loop = SLCWATrainingLoop(model=model, triples_factory=triples, optimizer_kwargs={"lr": rate}, **schedule)
        with start(CONFIG | config) as run:
            path = (callback := run.callback("pykeen")).resume_path
            resuming = {"checkpoint_directory": path.parent, "checkpoint_name": path.name} if path else {}
            loop.train(triples, epochs, callbacks=[callback], use_tqdm=False, **resuming)
        return loop.optimizer.param_groups[0]["lr"]

    assert [last_rate(1, 0.5), last_rate(2, 0.5), last_rate(3, 4.0, may_change=["lr"])] == [0.25, 0.125, 0.5]


def test_stable_baselines3_refuses_a_new_rate_that_its_load_has_overruled():
    def job(total, rate, **loaded_with):
        with start(CONFIG | {"params": {"lr": rate}, "may_change": ["lr"]}) as run:
            callback = run.callback("sb3")
            model = PPO("MlpPolicy", "CartPole-v1", rate, n_steps=4, batch_size=4, n_epochs=1)
            if callback.resume_path:
                model = PPO.load(callback.resume_path, model.env, **loaded_with)
            model.learn(4, callback, reset_num_timesteps=False)
            model.ent_coef += 0.25  # As a script's own schedule would.
            model.learn(total - model.num_timesteps, callback, reset_num_timesteps=False)
        return model.policy.optimizer.param_groups[0]["lr"]

    assert [job(8, 0.01), job(16, 0.01)] == [0.01, 0.01]
    with pytest.raises(ConfigError, match="as `learning_rate=`"):
        job(24, 0.02)
    assert job(24, 0.02, learning_rate=0.02) == 0.02


def test_a_schedule_of_stable_baselines3_is_the_same_after_its_load():
    for _ in range(2):
        with start(CONFIG) as run:
            callback = run.callback("sb3")
            settings = {"n_steps": 4, "batch_size": 4, "policy_kwargs": {"activation_fn": torch.nn.ReLU}}
            model = PPO("MlpPolicy", "CartPole-v1", lambda left: left / 100, **settings)
            if callback.resume_path:
                model = PPO.load(callback.resume_path, model.env)
            model.learn(4, callback, reset_num_timesteps=False)
    assert model.num_timesteps == 8


class TwoRates(Net):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate

    def configure_optimizers(self):
        groups = [{"params": self.net[0].parameters(), "lr": self.rate}, {"params": self.net[1].parameters()}]
        optimizer = torch.optim.SGD(groups, 0.1)
        return [optimizer], [torch.optim.lr_scheduler.LinearLR(optimizer)]


def test_lightning_compares_the_rates_of_parameter_groups():
    def job(rate, epochs, **config):
        trainer_with(LightningCallback(CONFIG | config), max_epochs=epochs).fit(TwoRates(rate), Fold(0))

    job(0.01, 1)
    job(0.01, 2)
    with pytest.raises(ConfigError, match=r"optimizer/group_1/lr was 0\.01, and is now 0\.02"):
        job(0.02, 3)
    job(0.02, 3, may_change=["lr"])
    assert state().last_saved_step == 12


def test_keras_compares_the_batches_and_lets_a_schedule_grow_with_the_epochs():
    def job(epochs, decay_steps, batch_size=4):
        model = keras_model(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.5, decay_steps)))
        model.fit(INPUTS, INPUTS, batch_size, epochs, verbose=0, callbacks=[KerasCallback(CONFIG)])

    job(1, 2)
    with pytest.raises(ConfigError, match="decay_steps was 2, and is now 9"):
        job(1, 9)
    with pytest.raises(ConfigError, match="steps_per_epoch was 2, and is now 4"):
        job(2, 4, batch_size=2)
    job(2, 4)
    assert state().last_saved_step == 2


STOPS_EARLY = CONFIG | {"stop": {"type": "max_steps", "steps": 2}}


def test_lightning_without_its_resume_path_is_refused_also_when_the_run_has_stopped():
    with start(STOPS_EARLY) as run:
        fit(run, Net())
    as_if_requeued()
    with start(STOPS_EARLY) as run, pytest.raises(ConfigError, match="starts from step 0; to go on, pass ckpt_path"):
        trainer_with(run.callback("lightning")).fit(Net(), loader(), loader())


@pytest.mark.parametrize("rounds", [0, 3])
def test_so_is_xgboost(rounds):
    data = xgboost.DMatrix(INPUTS, INPUTS[:, 0])
    with start(STOPS_EARLY) as run:
        xgboost.train({}, data, 3, callbacks=[run.callback("xgboost")])
    as_if_requeued()
    with start(STOPS_EARLY) as run, pytest.raises(ConfigError, match="starts from step 0; to go on, pass xgb_model"):
        xgboost.train({}, data, rounds, callbacks=[run.callback("xgboost")])


def test_keras_gets_the_weights_of_a_run_that_has_stopped():
    found = []
    for _ in range(2):
        as_if_requeued()
        with start(STOPS_EARLY) as run:
            (model := keras_model()).fit(INPUTS, INPUTS, epochs=3, verbose=0, callbacks=[run.callback("keras")])
        found.append([each.tolist() for each in model.get_weights()])
    assert found[0] == found[1]
