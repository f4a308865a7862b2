"""What the real frameworks print, against the values that they had."""

import contextlib
import io
from pathlib import Path

import numpy as np
import pytest
import torch

from resultbus.listeners.logs.base import Request
from resultbus.listeners.logs.reading import Log
from support import readers

pytestmark = pytest.mark.heavy

X = np.random.default_rng(0).normal(size=(64, 2)).astype("float32")
Y = X[:, :1] * 2 + 1
DATA = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))


class Terminal(io.StringIO):
    def isatty(self):
        return True


@contextlib.contextmanager
def printing(kind=io.StringIO):
    with contextlib.redirect_stdout(screen := kind()), contextlib.redirect_stderr(screen):
        yield
    Path("out.txt").write_bytes(screen.getvalue().encode())


def assert_printed(key, values, first_step, tolerance):
    found = readers.from_events(Log("out.txt", Request([key])).read()).series.get(key, [])
    shown = Path("out.txt").read_bytes()[-2500:]
    assert [step for step, _ in found] == list(range(first_step, first_step + len(values))), shown
    assert [value for _, value in found] == pytest.approx(values, abs=tolerance, rel=tolerance), shown


@pytest.mark.parametrize("verbose", [1, 2])
def test_keras(verbose):
    import keras

    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    best = keras.callbacks.ModelCheckpoint("a.keras", save_best_only=True, verbose=1)
    keras.config.enable_interactive_logging()
    with printing():
        model.summary()
        history = model.fit(X, Y, 8, 4, verbose, [best], validation_data=(X, Y)).history
    assert_printed("val_loss", history["val_loss"], 1, 1e-4)
    assert_printed("loss", history["loss"], 1, 1e-4)


@pytest.mark.parametrize(("every", "has_bar"), [("epoch", True), ("steps", True), ("steps", False)])
def test_the_trainer(every, has_bar):
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).square().mean()}

    rows = [{"x": x, "labels": y} for x, y in DATA]
    options = {"eval_strategy": every, "eval_steps": 4, "logging_steps": 3, "disable_tqdm": not has_bar}
    arguments = TrainingArguments("out", learning_rate=0.05, use_cpu=True, **options)
    with printing():
        (trainer := Trainer(Model(2, 1), arguments, train_dataset=rows, eval_dataset=rows)).train()
    assert_printed("eval_loss", [row["eval_loss"] for row in trainer.state.log_history if "eval_loss" in row], 1, 1e-3)


@pytest.mark.parametrize("bar", ["TQDMProgressBar", "RichProgressBar"])
def test_lightning(bar, monkeypatch):
    import lightning.pytorch as pl
    import rich

    losses = [0.75, 0.5, 0.625, 0.25]

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch[0]).sum()

        def validation_step(self, batch):
            self.log("val_loss", losses[self.current_epoch], prog_bar=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "160")
    monkeypatch.setattr(rich, "_console", None)
    loader = torch.utils.data.DataLoader(DATA, batch_size=16)
    with printing(Terminal):
        callbacks = [getattr(pl.callbacks, bar)(), pl.callbacks.EarlyStopping("val_loss", patience=9, verbose=True)]
        pl.Trainer(max_epochs=4, callbacks=callbacks, log_every_n_steps=1).fit(Module(), loader, loader)
    assert_printed("val_loss", losses, 0, 1e-3)


def test_xgboost():
    import xgboost

    data, history = xgboost.DMatrix(X, Y), {}
    with printing():
        xgboost.train({}, data, 5, evals=[(data, "train"), (data, "valid")], evals_result=history)
    assert_printed("valid-rmse", history["valid"]["rmse"], 0, 1e-5)


def test_lightgbm_which_prints_its_best_again():
    import lightgbm

    history = {}
    callbacks = [lightgbm.log_evaluation(), lightgbm.early_stopping(3), lightgbm.record_evaluation(history)]
    with printing():
        lightgbm.train({}, lightgbm.Dataset(X, Y[:, 0]), 9, [lightgbm.Dataset(X, -Y[:, 0])], callbacks=callbacks)
    assert_printed("valid_0's l2", history["valid_0"]["l2"], 1, 1e-4)
