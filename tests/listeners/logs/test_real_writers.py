"""The frameworks' own log files, written by a real training."""

import pytest
import torch

from support.logs import poller, series

pytestmark = [pytest.mark.heavy, pytest.mark.disk]

DATA = torch.utils.data.TensorDataset(torch.ones(4, 1), torch.ones(4, 1))


def test_lightnings_csv_with_its_sparse_rows_and_its_rewritten_header():
    import lightning.pytorch as pl

    poll, followed = poller("logs/lightning_logs/version_0/metrics.csv"), {}

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            for key, new in poll().items():
                followed.setdefault(key, []).extend(new)
            self.log("train_loss", 1.0 + self.global_step)
            return self.layer(batch[0]).sum()

        def validation_step(self, batch):
            self.log("val_loss", 0.5 * self.current_epoch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    loader = torch.utils.data.DataLoader(DATA, batch_size=2)
    options = {"log_every_n_steps": 1, "enable_checkpointing": False, "enable_progress_bar": False}
    pl.Trainer(max_epochs=3, logger=pl.loggers.CSVLogger("logs"), **options).fit(Module(), loader, loader)
    stored = series("logs/lightning_logs/version_0")
    assert stored["val_loss"] == [(1, 0), (3, 0.5), (5, 1)]
    assert stored["train_loss"] == [(step, step + 1) for step in range(6)]
    assert followed["train_loss"] + poll()["train_loss"] == stored["train_loss"]


@pytest.mark.parametrize("separator", [",", ";"])
def test_keras_csv_with_sparse_validation_and_a_second_fit(separator):
    import keras

    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    data, losses = [tensor.numpy() for tensor in DATA.tensors], []
    for first in (0, 2):
        logger = keras.callbacks.CSVLogger("training.log", separator, append=True)
        options = {"validation_data": data, "validation_freq": 2, "callbacks": [logger], "verbose": 0}
        losses += model.fit(*data, initial_epoch=first, epochs=first + 2, **options).history["val_loss"]
    assert series("training.log")["val_loss"] == list(zip([1, 3], losses, strict=True))


def test_the_trainers_state_in_its_output_folder():
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).square().mean()}

    rows = [{"x": x, "labels": y} for x, y in DATA]
    each = {"eval_strategy": "steps", "eval_steps": 4, "save_steps": 4, "logging_steps": 3}
    arguments = TrainingArguments(
        "out", max_steps=12, per_device_train_batch_size=1, use_cpu=True, disable_tqdm=True, **each
    )
    trainer = Trainer(Model(1, 1), arguments, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    expected = [(entry["step"], entry["eval_loss"]) for entry in trainer.state.log_history if "eval_loss" in entry]
    assert series("out")["eval_loss"] == expected
    assert series("out/checkpoint-8/trainer_state.json")["eval_loss"] == expected[:2]
