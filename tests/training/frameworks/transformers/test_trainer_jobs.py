"""How the callbacks get hold of a Trainer, and what a later job carries on."""

import signal
from pathlib import Path

import pytest
import torch
import transformers

from resultbus.callbacks import TrainerCallback
from resultbus.listeners import read_runs
from resultbus.trackers import ConfigError
from resultbus.trackers.journal.state import RunState
from resultbus.training import CheckpointError
from support import readers
from support.frameworks import as_if_requeued
from support.trainer import (
    CLASSES,
    EVERY_STEP,
    Plain,
    Recorder,
    bert,
    run_with,
    trainer_for,
    weights,
)

pytestmark = pytest.mark.heavy

CONFIG = {"dir": "run", "resume": True, "trackers": [], "monitor": {"metric": "eval_loss", "mode": "min"}}


def plain_trainer(seed, *callbacks, kind=transformers.Trainer):
    torch.manual_seed(seed)
    settings = {"num_train_epochs": 2, "per_device_train_batch_size": 2, "eval_strategy": "epoch", "use_cpu": True}
    arguments = transformers.TrainingArguments("out", save_strategy="no", disable_tqdm=True, report_to=[], **settings)
    return kind(Plain(), arguments, train_dataset=CLASSES, eval_dataset=CLASSES, callbacks=list(callbacks))


class At(transformers.TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_begin(self, args, state, control, **_):
        if state.global_step + 1 == self.step:
            self.action()


def test_no_class_of_transformers_changes():
    def members():
        kinds = transformers.Trainer, transformers.TrainerState, transformers.trainer_callback.CallbackHandler
        return [dict(vars(kind)) for kind in kinds]

    before, during = members(), []
    timed = CONFIG | {"stop": {"type": "timer", "duration": "1h"}}
    plain_trainer(0, TrainerCallback(timed), At(6, lambda: during.extend(members()))).train()
    assert during == before


def test_a_release_without_a_method_that_is_wrapped_is_refused_when_the_callback_is_built(monkeypatch):
    monkeypatch.delattr(transformers.trainer_callback.CallbackHandler, "call_event")
    for name in [name for name in vars(transformers.trainer_callback.CallbackHandler) if name.startswith("on_")]:
        monkeypatch.delattr(transformers.trainer_callback.CallbackHandler, name)
    with pytest.raises(ConfigError, match="transformers has no call_event in CallbackHandler"):
        TrainerCallback(CONFIG)


def test_a_callback_that_is_added_later_sees_a_crash_and_resumes():
    plain_trainer(0, unbroken := Recorder()).train()
    (crashing := plain_trainer(0, At(6, lambda: 1 / 0))).add_callback(TrainerCallback(CONFIG))
    with pytest.raises(ZeroDivisionError):
        crashing.train()
    assert RunState.read(Path("run/journal.jsonl")).status == "failed"
    (resuming := plain_trainer(1, resumed := Recorder())).add_callback(TrainerCallback(CONFIG))
    resuming.train()
    assert resumed.weights == unbroken.weights[4:]


def test_a_callback_that_was_removed_does_nothing_and_one_that_is_bypassed_says_so():
    (trainer := plain_trainer(0, callback := TrainerCallback(CONFIG))).remove_callback(callback)
    trainer.train()
    assert callback.run is None
    with pytest.raises(RuntimeError, match=r"then call trainer\.train\(\)"):
        transformers.Trainer.train(plain_trainer(0, callback))


def test_a_subclass_may_have_a_train_without_arguments():
    class Own(transformers.Trainer):
        def train(self):
            return super().train()

    plain_trainer(0, callback := TrainerCallback(CONFIG), kind=Own).train()
    assert callback.run.checkpoints[-1].step == 8


def test_a_baseline_is_that_of_from_checkpoint():
    plain_trainer(0, source := TrainerCallback(CONFIG)).train()
    tuning = CONFIG | {"dir": "tuned", "from_checkpoint": source.run.best_checkpoint}
    trainer = plain_trainer(1, TrainerCallback(tuning))
    assert trainer.evaluate()["eval_loss"] == source.run.best.value
    trainer.train()
    assert [step for step, _ in readers.from_journal("tuned").series["eval_loss"]] == [0, 4, 8]


def test_from_checkpoint_goes_into_the_model_that_model_init_makes():
    with run_with() as source:
        trainer_for(source, model := bert()).fit()
    with run_with(dir="tuned", from_checkpoint=source.checkpoints[-1]) as run:
        (trainer := trainer_for(run, None, parts={"model_init": lambda: bert()}, learning_rate=0)).fit()
    assert trainer.seen[0] == weights(model)


@pytest.mark.parametrize("schedule", ["linear", "reduce_lr_on_plateau"])
def test_jobs_that_are_preempted_inside_epochs_equal_one_job_also_in_the_epochs_loss(schedule):
    settings = {"num_train_epochs": 4, "logging_strategy": "epoch", "lr_scheduler_type": schedule}
    if schedule != "linear":
        settings["lr_scheduler_kwargs"] = {"patience": 0, "factor": 0.5, "threshold": 0.5}

    def job(folder, preempted_in=None):
        torch.manual_seed(0)
        as_if_requeued()
        with run_with("loss", dir=folder, stop="preemption") as run:
            trainer = trainer_for(run, bert(), **settings)
            trainer.add_callback(At(preempted_in, lambda: signal.raise_signal(signal.SIGUSR1)))
            trainer.fit()
        return trainer.seen, run.best

    expected, best = job("unbroken")
    jobs = [job("run", step) for step in (5, 7, 14, None)]
    assert ([step for seen, _ in jobs for step in seen], jobs[-1][1]) == (expected, best)
    assert readers.from_journal("run").series["loss"] == readers.from_journal("unbroken").series["loss"]


@pytest.mark.filterwarnings("ignore:the run ended without")
@pytest.mark.parametrize("settings", [{"metric_for_best_model": "f1"}, {"greater_is_better": True}])
def test_another_idea_of_the_best_is_refused(settings):
    with run_with() as run:
        trainer = trainer_for(run, Plain(), **{"metric_for_best_model": "loss"} | settings)
        with pytest.raises(ConfigError, match="but the run the min of 'eval_loss'"):
            trainer.fit()


@pytest.mark.skipif(transformers.__version__.startswith("4.46"), reason="its stopper needs load_best_model_at_end")
def test_an_evaluation_at_the_start_costs_a_resumed_job_no_patience():
    def job(folder, crashes_in=None):
        as_if_requeued()
        with run_with(None, dir=folder, checkpoints=EVERY_STEP) as run:
            settings = {"learning_rate": 0, "num_train_epochs": 9, "metric_for_best_model": "loss"}
            trainer = trainer_for(run, bert(), eval_on_start=True, **settings)
            trainer.add_callback(transformers.EarlyStoppingCallback(3))
            trainer.add_callback(At(crashes_in, lambda: 1 / 0))
            trainer.fit()
        return trainer.state.global_step

    with pytest.raises(ZeroDivisionError):
        job("run", 10)
    assert job("run") == job("unbroken") == 16


@pytest.mark.filterwarnings("ignore:the run ended without")
def test_no_job_resumes_without_the_optimizer():
    with run_with() as run, pytest.raises(ConfigError, match="save_only_model leaves nothing to resume from"):
        trainer_for(run, Plain(), save_only_model=True).fit()
    with run_with(dir="once", resume=False) as run:
        trainer_for(run, Plain(), save_only_model=True).fit()
    as_if_requeued()
    with run_with(dir="once") as run, pytest.raises(CheckpointError, match="was saved with save_only_model"):
        trainer_for(run, Plain(), num_train_epochs=3).fit()


def test_the_trainers_state_names_the_best_also_with_background_saves_and_in_a_job_with_nothing_to_train():
    for _ in range(2):
        as_if_requeued()
        with run_with(checkpoints={"background": True}) as run:
            (trainer := trainer_for(run, Plain())).fit()
        named = trainer.state.best_metric, Path(trainer.state.best_model_checkpoint)
        assert named == (run.best.value, run.best_checkpoint.path / "transformers")


def test_a_test_score_stands_at_the_step_of_the_restored_weights():
    with run_with(monitor="epoch") as run:  # So the first evaluation is the best.
        (trainer := trainer_for(run, bert(), logging_strategy="no")).fit()
        trainer.evaluate(metric_key_prefix="last")
        run.restore("best")
        score = trainer.evaluate(metric_key_prefix="test")["test_loss"]
    (row,) = read_runs("run")
    assert (row["best_step"], row["at_best"]["test_loss"], "last_loss" in row["at_best"]) == (4, score, False)
    assert row["at_best"]["epoch"] == 1
