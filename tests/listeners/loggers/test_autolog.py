"""Policies that are asked from a framework's callback, on loggers that get the value later or in batches."""

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

from resultbus.listeners import MissingMetricError, attach
from resultbus.policies import BestCheckpointSchedule, EarlyStopping
from resultbus.trackers import StepError
from support import heard_on

pytestmark = pytest.mark.heavy

CURVE = [5.0, 4.0, 4.5, 3.0, 3.5, 3.75, 4.0, 4.25, 4.5, 4.75]
BESTS, LAST = [0, 1, 3], 5
X = np.arange(8, dtype="float32").reshape(-1, 1)


class Asker:
    """Asks two policies, as a callback does, and notes their answers."""

    def __init__(self, logger, key):
        self.key = key
        self.is_best = BestCheckpointSchedule(logger, key, mode="min")
        self.should_stop = EarlyStopping(logger, key, mode="min", patience=2)
        self.heard = heard_on(attach(logger))
        self.bests, self.last = [], None

    def __call__(self, step):
        stops = bool(self.should_stop(step))
        self.bests += [step] * self.is_best(step)
        self.last = step
        return stops

    @property
    def points(self):
        return [(step, metrics[self.key]) for step, metrics in self.heard if self.key in metrics]


@pytest.fixture
def autolog(fluent_mlflow):
    """Turns on the autolog of a flavor, and gives an `Asker` on the mlflow module. The fit starts the MLflow run."""
    flavors = []

    def turn_on(flavor, key, **options):
        flavors.append(getattr(fluent_mlflow, flavor))
        flavors[-1].autolog(log_models=False, log_datasets=False, **options)
        return Asker(fluent_mlflow, key)

    yield turn_on
    attach(fluent_mlflow).detach()
    for flavor in flavors:
        flavor.autolog(disable=True)


def stored(mlflow, key):
    mlflow.flush_async_logging()
    history = mlflow.MlflowClient().get_metric_history(mlflow.last_active_run().info.run_id, key)
    return sorted((metric.step, metric.value) for metric in history)


def assert_as_for_direct_calls(asker):
    assert (asker.bests, asker.last) == (BESTS, LAST)
    assert asker.points == list(enumerate(CURVE[: LAST + 1]))


class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch, index):
        self.log("mean", CURVE[self.current_epoch], on_step=False, on_epoch=True)
        self.log("of_batch", CURVE[self.global_step % len(CURVE)])
        return self.layer(batch).sum()

    def validation_step(self, batch, index):
        self.log("val_loss", CURVE[self.current_epoch])

    def on_train_epoch_end(self):
        self.log("late", CURVE[self.current_epoch])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def fit(asker, hook, step_of=lambda trainer: trainer.current_epoch, logger=False, **options):
    def ask(_, trainer, *rest):
        if not trainer.sanity_checking:
            trainer.should_stop = asker(step_of(trainer))

    callback = type("Ask", (lightning.Callback,), {hook: ask})()
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(max_epochs=10, callbacks=[callback], logger=logger, **quiet, **options)
    trainer.fit(Net(), DataLoader(X, batch_size=4), DataLoader(X, batch_size=8))


@pytest.mark.parametrize(
    ("hook", "key"),
    [
        ("on_train_epoch_end", "val_loss"),
        ("on_train_epoch_end", "mean"),
        ("on_validation_end", "val_loss"),
        ("on_validation_epoch_end", "val_loss"),
    ],
)
def test_lightning(autolog, fluent_mlflow, hook, key):
    asker = autolog("pytorch", key, checkpoint=False)
    fit(asker, hook)
    assert_as_for_direct_calls(asker)
    assert stored(fluent_mlflow, key) == asker.points


def test_lightning_by_the_batch(autolog, fluent_mlflow):
    asker = autolog("pytorch", "of_batch", checkpoint=False, log_every_n_step=1)
    fit(asker, "on_train_batch_end", lambda trainer: trainer.global_step)
    assert (asker.bests, asker.last) == ([1, 2, 4], 6)
    assert stored(fluent_mlflow, "of_batch") == asker.points


def test_a_score_that_autolog_repeats_between_validations_costs_no_patience(autolog):
    asker = autolog("pytorch", "val_loss", checkpoint=False)
    fit(asker, "on_train_epoch_end", check_val_every_n_epoch=2)
    assert (asker.bests, asker.last) == ([1, 3], 7)
    assert [step for step, _ in asker.points] == [1, 3, 5, 7]


@pytest.mark.parametrize(
    ("hook", "key", "options", "remedy"),
    [
        ("on_validation_end", "val_loss", {"val_check_interval": 1}, "ask in on_train_epoch_end"),
        ("on_validation_end", "mean", {}, "ask in on_train_epoch_end"),
        ("on_train_epoch_end", "late", {}, "ask after that `self.log` call"),
    ],
)
def test_a_value_that_autolog_cannot_have_yet_is_refused(autolog, hook, key, options, remedy):
    with pytest.raises(StepError, match=remedy):
        fit(autolog("pytorch", key, checkpoint=False), hook, **options)


@pytest.mark.parametrize(
    ("hook", "key", "remedy"),
    [("on_validation_epoch_end", "val_loss", "on_validation_end"), ("on_train_epoch_end", "mean", "LightningCallback")],
)
def test_a_lightning_logger_refuses_the_first_question_that_comes_before_its_value(hook, key, remedy):
    asker = Asker(logger := CSVLogger("logs"), key)
    with pytest.raises(StepError, match=remedy):
        fit(asker, hook, lambda trainer: trainer.global_step - 1, logger)
    assert asker.last is None


@pytest.mark.parametrize("hook", ["on_validation_end", "on_train_epoch_end"])
def test_a_lightning_logger_answers_after_the_validation(hook):
    asker = Asker(logger := CSVLogger("logs"), "val_loss")
    fit(asker, hook, lambda trainer: trainer.global_step - 1, logger)
    assert (asker.bests, asker.last) == ([2 * epoch + 1 for epoch in BESTS], 2 * LAST + 1)


@pytest.mark.parametrize("by_batch", [False, True])
def test_keras(autolog, fluent_mlflow, by_batch):
    import keras

    def ask(index, logs):
        logs["score"] = CURVE[index]
        model.stop_training = asker(index + by_batch)

    asker = autolog("keras", "score", log_every_epoch=not by_batch, log_every_n_steps=1 if by_batch else None)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    callback = keras.callbacks.LambdaCallback(**{"on_train_batch_end" if by_batch else "on_epoch_end": ask})
    model.fit(X, X, epochs=1 if by_batch else 10, batch_size=1, callbacks=[callback], verbose=0)
    assert (asker.bests, asker.last) == ([step + by_batch for step in BESTS], LAST + by_batch)
    assert stored(fluent_mlflow, "score") == asker.points


def test_xgboost(autolog):
    import xgboost

    class Ask(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            return asker(epoch)

    asker, scores, data = autolog("xgboost", "val-score_at_3", importance_types=[]), iter(CURVE), xgboost.DMatrix(X, X)
    options = {"custom_metric": lambda *_: ("score@3", next(scores)), "callbacks": [Ask()], "verbose_eval": False}
    xgboost.train({"nthread": 1}, data, 10, evals=[(data, "val")], **options)
    assert_as_for_direct_calls(asker)


def test_lightgbm(autolog):
    import lightgbm

    def ask(env):
        if asker(env.iteration):
            raise lightgbm.callback.EarlyStopException(env.iteration, env.evaluation_result_list)

    asker, scores, data = autolog("lightgbm", "valid_0-score"), iter(CURVE), lightgbm.Dataset(X, X[:, 0])
    options = {"feval": lambda *_: ("score", next(scores), False), "callbacks": [ask]}
    lightgbm.train({"verbose": -1, "num_threads": 1}, data, 10, [data.create_valid(X, X[:, 0])], **options)
    assert_as_for_direct_calls(asker)


@pytest.mark.parametrize("hook", ["on_log", "on_evaluate"])
def test_transformers(autolog, hook):
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": super().forward(x).sum(), "logits": x}

    def ask(_, args, state, control, **others):
        if "eval_score" in (others.get("logs") or others["metrics"]):
            control.should_training_stop = asker(state.global_step)

    asker, scores, data = autolog("transformers", "eval_score"), iter(CURVE), [{"x": x, "labels": x} for x in X]
    arguments = transformers.TrainingArguments(
        "out", max_steps=10, eval_strategy="epoch", save_strategy="no", use_cpu=True, disable_tqdm=True
    )
    callback = type("Ask", (transformers.TrainerCallback,), {hook: ask})()
    options = {"compute_metrics": lambda _: {"score": next(scores)}, "callbacks": [callback]}
    transformers.Trainer(Model(1, 1), arguments, train_dataset=data, eval_dataset=data, **options).train()
    assert (asker.bests, asker.last) == ([step + 1 for step in BESTS], LAST + 1)
    assert asker.points == list(enumerate(CURVE[: LAST + 1], 1))


def test_scalars_that_autolog_copies_from_a_summary_writer(autolog, fluent_mlflow):
    asker = autolog("pytorch", "loss", log_every_n_step=1)
    with fluent_mlflow.start_run(), SummaryWriter("tb") as writer:
        for step, value in enumerate(CURVE):
            writer.add_scalar("loss", value, step)
            if asker(step):
                break
        writer.add_text("note", "makes autolog send the last value")
    assert_as_for_direct_calls(asker)
    assert stored(fluent_mlflow, "loss") == asker.points


def test_a_client_that_also_logs_to_another_run_is_refused_only_for_the_monitored_key(fluent_mlflow):
    client = fluent_mlflow.MlflowClient()
    ours, other = (client.create_run("0").info.run_id for _ in range(2))
    is_best = BestCheckpointSchedule(client, "loss", mode="min")
    client.log_metric(ours, "loss", 1, step=1)
    client.log_metric(other, "progress", 1)
    assert is_best(1)
    client.log_metric(other, "loss", 0, step=2)
    with pytest.raises(MissingMetricError, match=f"now go to {other}"):
        is_best(2)


def test_a_value_that_comes_after_its_question_is_refused_unless_the_question_is_repeated():
    with SummaryWriter("tb") as writer:
        is_best = BestCheckpointSchedule(writer, "loss", mode="min")
        assert not is_best(10)
        writer.add_scalar("loss", 2, 10)
        assert is_best(10)
        assert not is_best(20)
        writer.add_scalar("loss", 1, 20)
        with pytest.raises(StepError, match="of step 20 came after the question about step 20"):
            is_best(21)
