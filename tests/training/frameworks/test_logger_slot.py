"""`run.logger`, and what each framework knows as params."""

from pathlib import Path

import lightning
import pytest
import torch
from accelerate import Accelerator
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint

from resultbus.trackers import ConfigError, ParamsLogged
from support import read_journal, readers
from support.lightning import Net, fit, loader, new_run, trainer_with
from support.media import PIXELS
from support.trainer import bert, run_with, trainer_for

pytestmark = pytest.mark.heavy


class Talkative(Net):
    def __init__(self, width=2):
        super().__init__()
        self.save_hyperparameters()

    def training_step(self, batch):
        self.log("loss", loss := self.loss(batch), on_step=True, on_epoch=True)
        return loss

    def on_validation_epoch_end(self):
        self.logger.log_metrics({"direct": self.current_epoch, "words": "text"}, self.global_step)
        self.logger.experiment.log_image("samples", PIXELS)


def steps_by_key():
    return {key: [step for step, _ in points] for key, points in readers.from_journal("run").series.items()}


def test_beside_the_callback_each_value_is_stored_once():
    with new_run() as run:
        options = {"logger": run.logger("lightning"), "max_epochs": 2, "log_every_n_steps": 2}
        fit(run, Talkative(), after=[LearningRateMonitor("step")], **options)
    assert steps_by_key() == {
        "lr-Adam": [2, 4, 6, 8],
        "loss_step": [2, 4, 6, 8],
        "epoch": [2, 4, 6, 8],
        **{key: [4, 8] for key in ("direct", "val_loss", "loss", "loss_epoch")},
    }
    params = [key for event in read_journal("run") if type(event) is ParamsLogged for key in event.params]
    assert params.count("width") == params.count("optimizer/lr") == params.count("trainer/max_epochs") == 1
    assert [step for _, _, step, _ in readers.media("run")] == [4, 8]
    assert run.best == (8, 3)


def test_alone_it_records_all_and_lightnings_own_files_stay_out_of_the_runs():
    with new_run(monitor=None) as run:
        options = {"logger": run.logger("lightning"), "max_epochs": 1, "log_every_n_steps": 4}
        trainer = trainer_with(LearningRateMonitor("step"), ModelCheckpoint(), enable_checkpointing=True, **options)
        trainer.fit(Talkative(), loader(), loader())
    once = {key: [3] for key in ("lr-Adam", "loss_step", "epoch", "val_loss", "loss_epoch")}
    assert steps_by_key() == once | {"direct": [4]}
    assert readers.from_journal("run").params["width"] == "2"
    assert len(list(Path("run/lightning").rglob("*.ckpt"))) == 1


def test_fabric_logs_through_it_and_the_run_decides():
    with new_run(checkpoints=False) as run:
        fabric = lightning.Fabric(accelerator="cpu", loggers=run.logger("lightning"))
        for step in run.steps(3):
            fabric.log("val_loss", torch.tensor(abs(step - 2.0)))
    assert run.best == (2, 0)


def test_accelerate_logs_through_it():
    with new_run(checkpoints=False) as run:
        accelerator = Accelerator(cpu=True, log_with=run.logger("accelerate"))
        accelerator.init_trackers("project", config={"lr": 0.1})
        for step in run.steps(2):
            accelerator.log({"val_loss": torch.tensor(1.0 * step), "sample": "hello"}, step=step)
        accelerator.get_tracker("resultbus").log_images({"picture": PIXELS[None]}, step=2)
        assert accelerator.get_tracker("resultbus", unwrap=True) is run
        accelerator.end_training()
    stored = readers.from_journal("run")
    assert (stored.series, stored.params["lr"], run.best) == ({"val_loss": [(1, 1), (2, 2)]}, "0.1", (1, 1))
    assert [key for _, key, *_ in readers.media("run")] == ["sample", "sample", "picture"]


def test_a_framework_without_loggers_is_pointed_to_its_callback():
    with new_run(monitor=None) as run, pytest.raises(ConfigError, match=r"use run.callback\('keras'\)"):
        run.logger("keras")


def test_the_trainers_arguments_and_the_models_config_become_params():
    with run_with(params={"seed": "mine"}) as run:
        trainer = trainer_for(run, bert(), hub_token="hunter2", num_train_epochs=1)
        trainer.fit()
    params = readers.from_journal("run").params
    assert params.keys() >= {*trainer.args.to_dict(), *trainer.model.config.to_dict()}
    assert (params["learning_rate"], params["hidden_size"], params["seed"]) == ("0.05", "4", "mine")
    assert "hunter2" not in Path("run/journal.jsonl").read_text()


def test_means_under_lightning_leave_out_the_sanity_check():
    class Averaging(Net):
        def validation_step(self, batch, index):
            run.average({"val_loss": 0 if self.trainer.sanity_checking else self.score() + index})

    with new_run() as run:
        fit(run, Averaging(), limit_val_batches=3, num_sanity_val_steps=2)
    assert readers.from_journal("run").series == {"val_loss": [(4, 6), (8, 4), (12, 2), (16, 3)]}
    assert run.best_checkpoint.step == 12
