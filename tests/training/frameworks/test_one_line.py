"""The callbacks that take a config, and start, resume and end the run by themselves."""

import json
import os
import random
import subprocess
from contextlib import suppress
from pathlib import Path

import keras
import numpy as np
import pytest
import torch
import transformers
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.tuner import Tuner

from resultbus.callbacks import KerasCallback, LightningCallback, TrainerCallback
from resultbus.trackers import ConfigError
from resultbus.trackers.journal.state import RunState
from resultbus.training import restore
from support import readers, run_python
from support.lightning import Net, loader, trainer_with
from support.trainer import CLASSES, Plain, Recorder
from warm_python import warm_python_for

pytestmark = pytest.mark.heavy


def config(metric="val_loss", **changes):
    return {"dir": "run", "resume": True, "trackers": [], "monitor": {"metric": metric, "mode": "min"}} | changes


def state():
    return RunState.read(Path("run/journal.jsonl"))


def test_importing_them_imports_no_framework():
    run_python("import sys, resultbus.callbacks; assert not {'torch', 'keras', 'transformers'} & {*sys.modules}")


class Tested(Net):
    __test__ = False
    fails_in = None
    learning_rate = 0.1

    def on_train_epoch_start(self):
        if self.current_epoch == self.fails_in:
            raise ZeroDivisionError

    def test_step(self, batch):
        super().test_step(batch)
        self.log("test_loss", 0.5)


def test_lightning_fails_resumes_stops_and_tests_its_best():
    settings = config(stop={"type": "early_stopping", "patience": 2})
    unbroken, first, second = Tested(), Tested(), Tested(seed=1)
    trainer_with(LightningCallback(settings, {"dir": "unbroken"}), max_epochs=8).fit(unbroken, loader(), loader())
    first.fails_in = 2
    with pytest.raises(ZeroDivisionError):
        trainer_with(LightningCallback(settings), max_epochs=8).fit(first, loader(), loader())
    assert (state().status, state().ended.error) == ("failed", "ZeroDivisionError")

    trainer = trainer_with(callback := LightningCallback(settings), LearningRateMonitor(), max_epochs=8)
    trainer.fit(second, loader(), loader())
    assert first.trained + second.trained == unbroken.trained
    assert (state().status, state().stop.step, callback.run.best) == ("finished", 20, (12, 1))
    trainer.test(second, loader(), ckpt_path="best", verbose=False)
    assert second.tested[0] == unbroken.scored[2]

    before = state()
    # As another script would.
    trainer_with(LightningCallback(settings)).test(third := Tested(), loader(), ckpt_path="best", verbose=False)
    assert third.tested[0] == unbroken.scored[2]
    series = readers.from_journal("run").series
    assert (len(series["test_loss"]), "lr-Adam" in series, state()) == (2, True, before)


def test_the_best_is_the_runs_beside_lightnings_default_checkpoints():
    callback = LightningCallback(config(dir="run_<autoindex>", resume=False))
    (trainer := trainer_with(callback, enable_checkpointing=True)).fit(module := Tested(), loader(), loader())
    for tester in (trainer, trainer_with(callback, enable_checkpointing=True)):
        tester.test(other := Tested(seed=1), loader(), ckpt_path="best", verbose=False)
        assert other.tested[0] == module.scored[2] != module.scored[3]
    with pytest.raises(ConfigError, match=r"Tested\.load_from_checkpoint\('.*step-00000012/lightning/model\.ckpt'\)"):
        restore("run_1", model=Tested)


class Noisy(Tested):
    def loss(self, batch):
        return super().loss(batch * (random.random() + np.random.rand() + torch.rand(())))


@pytest.mark.parametrize("background", [False, True])
def test_a_resumed_fit_draws_the_random_numbers_of_an_unbroken_one(background):
    def fit(folder, fails_in=None):
        seed_everything(0)
        (module := Noisy()).fails_in = fails_in
        with suppress(ZeroDivisionError):
            callback = LightningCallback(config(dir=folder, checkpoints={"background": background}))
            trainer_with(callback).fit(module, loader(shuffle=True), loader())
        return module.trained

    assert fit("run", fails_in=2) + fit("run") == fit("unbroken")


def test_lightning_may_validate_and_tune_before_it_fits():
    module, trainer = Tested(), trainer_with(callback := LightningCallback(config(resume=False)), max_epochs=2)
    trainer.validate(module, loader(), verbose=False)
    Tuner(trainer).lr_find(module, loader(), num_training=3, update_attr=False)
    trainer.fit(module, loader(), loader())
    assert (state().jobs, state().status, callback.run.best) == (1, "finished", (8, 3))
    assert readers.from_journal("run").series["val_loss"][0] == (0, 5)


CLI = """
import json, os, sys
import torch
from lightning.pytorch.cli import LightningCLI
from support.lightning import Net, loader, weights

class Module(Net):
    def __init__(self, seed: int = 0):
        super().__init__(seed)

    def train_dataloader(self):
        return loader()

    def val_dataloader(self):
        return loader()

    def on_train_end(self):
        with open(f"rank-{self.global_rank}.json", "w") as file:
            json.dump([self.trainer.world_size, self.global_step, weights(self)], file)

if __name__ == "__main__":
    # Lightning's launchers would have the store listen on every interface.
    from support.ranks import listen_on_loopback
    listen_on_loopback()
    LightningCLI(Module, seed_everything_default=0, save_config_kwargs={"overwrite": True})
"""
YAML = """
trainer:
  accelerator: cpu
  devices: 2
  logger: false
  enable_checkpointing: false
  callbacks:
    - class_path: resultbus.callbacks.LightningCallback
      init_args:
        config:
          dir: run
          resume: true
          trackers: [csv]
          monitor: {metric: val_loss, mode: min}
          stop: {type: early_stopping, patience: 2}
"""


def test_lightning_cli_names_it_and_lightnings_own_launchers_start_one_run():
    Path("train.py").write_text(CLI)
    Path("cli.yaml").write_text(YAML)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    for strategy, epochs in [("ddp_fork", 2), ("ddp", 8)]:
        words = ["fit", "--config", "cli.yaml", f"--trainer.strategy={strategy}", f"--trainer.max_epochs={epochs}"]
        done = subprocess.run(
            [warm_python_for(CLI), "train.py", *words], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
    first, second = (json.loads(Path(f"rank-{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    assert first[:2] == [2, 10]
    assert (state().jobs, state().status, state().stop.step, state().standing.best_step) == (2, "finished", 10, 6)
    assert readers.from_csv("run/metrics.csv").series["val_loss"] == [(2, 5), (4, 3), (6, 1), (8, 2), (10, 3)]
    assert "LightningCallback" in Path("run/lightning/config.yaml").read_text()


def test_the_trainer_fails_resumes_and_evaluates():
    class Failing(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            assert state.global_step < 6

    def trainer(seed, *callbacks, **changes):
        torch.manual_seed(seed)
        settings = {"num_train_epochs": 3, "per_device_train_batch_size": 2, "eval_strategy": "epoch", "use_cpu": True}
        arguments = transformers.TrainingArguments(
            "out", save_strategy="no", disable_tqdm=True, report_to=[], **settings
        )
        ours = TrainerCallback(config("eval_loss", **changes))
        return transformers.Trainer(
            Plain(), arguments, train_dataset=CLASSES, eval_dataset=CLASSES, callbacks=[ours, *callbacks]
        )

    trainer(0, unbroken := Recorder(), dir="unbroken").train()
    failing = trainer(0, Failing())
    failing.evaluate()
    with pytest.raises(AssertionError):
        failing.train()
    assert (state().status, state().jobs) == ("failed", 1)
    (resuming := trainer(1, resumed := Recorder())).train()
    assert (resumed.weights, state().status) == (unbroken.weights[4:], "finished")
    resuming.evaluate(metric_key_prefix="test")
    series = readers.from_journal("run").series
    assert ([step for step, _ in series["eval_loss"]], len(series["test_loss"])) == ([0, 4, 8, 12], 1)


def test_keras_fails_resumes_and_ends():
    inputs = np.linspace(-1, 1, 16, dtype="float32").reshape(8, 2)

    def fit(seed, callback, fails_in=None):
        keras.utils.set_random_seed(seed)
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.Adam(0.1), "mse")
        failing = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: 1 / (epoch != fails_in))
        options = {"epochs": 4, "shuffle": False, "verbose": 0, "validation_data": (inputs, inputs[:, :1] * 9)}
        epochs = model.fit(inputs, inputs[:, :1] * 9, callbacks=[callback, failing], **options).epoch
        return epochs, [each.tolist() for each in model.get_weights()]

    _, unbroken = fit(0, KerasCallback(config(dir="unbroken")))
    with pytest.raises(ZeroDivisionError):
        fit(0, callback := KerasCallback(config()), fails_in=2)
    assert fit(1, callback) == ([2, 3], unbroken)
    assert (state().status, state().jobs, callback.run.best.step) == ("finished", 2, 4)
    assert readers.from_journal("run").params["optimizer/name"] == "Adam"
