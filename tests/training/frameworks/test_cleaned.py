"""A framework's job that is submitted again after `clean` has deleted the run's last checkpoint."""

import keras
import numpy as np
import pytest

from resultbus.callbacks import KerasCallback, LightningCallback
from resultbus.training import CheckpointError, restore, start
from support import readers
from support.cli import resultbus
from support.frameworks import as_if_requeued
from support.lightning import Net, loader, trainer_with, weights
from support.trainer import bert, trainer_for

pytestmark = pytest.mark.heavy

CONFIG = {"dir": "run", "resume": True, "trackers": [], "monitor": {"metric": "val_loss", "mode": "min"}}


def clean(*words):
    resultbus("clean", *words, "--yes")
    as_if_requeued()


class Scored(Net):
    def test_step(self, batch):
        self.log("test_loss", self.loss(batch))


def lightning_job(folder="run", scores=(5.0, 3.0, 1.0, 2.0), **options):
    module, trainer = Scored(), trainer_with(LightningCallback(CONFIG | {"dir": folder}))
    module.score = lambda: scores[module.current_epoch]
    trainer.fit(module, loader(), loader())
    trainer.test(module, loader(), verbose=False, **options)
    return module


def test_lightning_gets_the_best_weights_and_the_run_keeps_its_test_score(reports):
    first = lightning_job()
    before = readers.from_journal("run").series
    clean("run", "--best-only")
    assert weights(lightning_job()) == first.scored[2]
    assert readers.from_journal("run").series["test_loss"] == before["test_loss"]
    assert reports()[-1] == "resultbus: the run's last weights were cleaned away, so its earlier test_loss stays"


def test_a_loser_says_that_its_model_is_untrained_and_why_it_has_no_best(reports):
    lightning_job("runs/winner")
    lightning_job("runs/loser", (9.0,) * 4)
    clean("runs", "--keep", "1")
    with pytest.raises(CheckpointError, match="best"):
        lightning_job("runs/loser", ckpt_path="best")
    assert ["model stays untrained" in message for message in reports()] == [True]


def test_the_trainer_gets_the_best_weights():
    def job():
        with start(CONFIG | {"monitor": {"metric": "eval_loss", "mode": "max"}}) as run:
            trainer_for(run, model := bert()).fit()
        return run, weights(model)

    run, last = job()
    assert run.best.step < run.checkpoints[-1].step
    clean("run", "--best-only")
    restore("run", model=(best := bert()))
    assert job()[1] == weights(best) != last


def test_keras_gets_the_best_weights():
    inputs = np.linspace(-1, 1, 16, dtype="float32").reshape(8, 2)

    def job():
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
        model.compile(keras.optimizers.SGD(0.1), "mse")
        config = CONFIG | {"monitor": {"metric": "loss", "mode": "max"}}
        model.fit(inputs, inputs, epochs=3, verbose=0, callbacks=[KerasCallback(config)])
        return model

    best = job()
    restore("run", model=best)
    clean("run", "--best-only")
    assert [each.tolist() for each in job().get_weights()] == [each.tolist() for each in best.get_weights()]
