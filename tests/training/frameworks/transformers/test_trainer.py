"""The Hugging Face Trainer's callback: NaNs, the Trainer's options, and a run that has stopped."""

import json
import math
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from resultbus.listeners.loggers import patching
from resultbus.trackers import ConfigError, ResultbusWarning, StepError
from support import kept, readers
from support.frameworks import as_if_requeued
from support.ranks import launch
from support.trainer import (
    CLASSES,
    EVERY_STEP,
    Plain,
    bert,
    run_with,
    trainer_for,
    weights,
)

pytestmark = pytest.mark.heavy

BEST_AND_LAST = {"save": {"type": "every", "frequency": 1}, "keep": ["best", "last"]}


def logged(run, key):
    return readers.from_journal(run.dir).series.get(key, [])


def are_finite(model):
    return all(parameter.isfinite().all() for parameter in model.parameters())


def with_loss(change):
    """A Trainer whose training loss is ``change(step, loss)``."""

    class Changed(transformers.Trainer):
        def compute_loss(self, model, *arguments, **options):
            loss = super().compute_loss(model, *arguments, **options)
            return change(self.state.global_step + 1, loss) if model.training else loss

    return Changed


def diverging_at(first):
    return with_loss(lambda step, loss: loss * math.nan if step >= first else loss)


def overflowing_at(*steps):
    """As under fp16, where the update of such a step is skipped: the loss is NaN, and the weights stay finite."""
    return with_loss(lambda step, loss: loss + math.nan if step in steps else loss)


class Breaker(transformers.TrainerCallback):
    """Breaks one row of the embedding, which only one example uses."""

    def __init__(self, step):
        self.step = step

    def on_optimizer_step(self, args, state, control, model, **_):
        if state.global_step + 1 == self.step:
            model.embedding.weight.data[7] = math.nan


# NaNs


@pytest.mark.parametrize("monitor", ["loss", "eval_loss"])
def test_a_nan_loss_between_two_logging_steps_stops_the_run_at_once(monitor):
    with run_with(monitor, stop="divergence", checkpoints=BEST_AND_LAST) as run:
        trainer_for(run, model := bert(), kind=diverging_at(6), logging_steps=4).fit()
    assert (run.stop.step, run.stop.reason, kept(run)) == (6, "divergence", [4, 5])
    assert math.isnan(logged(run, "loss")[-1][1])
    assert (run.restore("best").step, are_finite(model)) == (4, True)


def test_nan_weights_are_neither_saved_nor_ranked_without_a_stopper():
    with run_with("loss", checkpoints=BEST_AND_LAST) as run:
        trainer = trainer_for(run, model := bert(), kind=diverging_at(6), logging_steps=2)
        with pytest.warns(ResultbusWarning, match="not finite at step 6.*stop: divergence"):
            trainer.fit()
    assert [math.isnan(value) for _, value in logged(run, "loss")] == [False, False, True, True]
    assert (run.stop, kept(run)[-1], run.best.step <= 4) == (None, 5, True)
    run.restore("best")
    assert are_finite(model)


@pytest.mark.parametrize("monitor", ["eval_loss", "eval_error"])
def test_weights_that_are_nan_for_a_few_examples_only_do_not_become_the_best(monitor):
    parts = {"compute_metrics": lambda _: {"error": -trainer.state.global_step}}
    with run_with(monitor, stop="divergence") as run:
        trainer = trainer_for(run, Plain(), parts=parts, per_device_eval_batch_size=1, logging_steps=500)
        trainer.add_callback(Breaker(8))
        trainer.fit()
    assert (run.stop.reason, run.best.step, kept(run)) == ("divergence", 4, [4])


def test_a_scheduled_save_notices_nan_weights_that_no_loss_has_shown():
    with run_with(stop="divergence", checkpoints=BEST_AND_LAST) as run:
        trainer = trainer_for(run, Plain(), CLASSES[:-1] + CLASSES[:1], logging_steps=500)
        trainer.add_callback(Breaker(6))
        trainer.fit()
    assert (run.stop.step, run.stop.reason, kept(run)) == (6, "divergence", [4, 5])


@pytest.mark.parametrize(("monitor", "stop_step"), [("loss", 6), ("eval_loss", 8)])
def test_a_finite_training_log_has_the_weights_checked_only_if_a_policy_reads_it(monitor, stop_step):
    with run_with(monitor, stop="divergence") as run:
        trainer = trainer_for(run, model := Plain(), CLASSES[:-1] + CLASSES[:1], logging_steps=2)
        trainer.add_callback(Breaker(6))
        trainer.fit()
    assert (run.stop.step, run.stop.reason, run.restore("best").step <= 4) == (stop_step, "divergence", True)
    assert are_finite(model)


@pytest.mark.parametrize(("logging_steps", "steps"), [(1, [2, 3, 5, 6, 7, 8]), (2, [4, 6, 8])])
def test_single_overflows_neither_stop_the_run_nor_lower_its_loss(logging_steps, steps):
    with run_with("loss", stop="divergence") as run:
        settings = {"logging_steps": logging_steps, "learning_rate": 0}
        trainer_for(run, bert(), kind=overflowing_at(1, 4), **settings).fit()
    assert run.stop is None
    assert logged(run, "loss") == [(step, pytest.approx(math.log(2), abs=0.02)) for step in steps]


def test_a_loss_that_stays_nan_stops_the_run_though_the_weights_are_finite():
    with run_with("loss", stop="divergence") as run:
        trainer_for(run, model := bert(), kind=overflowing_at(*range(3, 99)), num_train_epochs=9).fit()
    assert (run.stop.step, run.stop.reason, are_finite(model), run.best.step <= 2) == (12, "divergence", True, True)


def test_a_weight_that_is_infinite_from_the_start_is_no_divergence():
    (model := Plain()).forbidden = torch.nn.Parameter(torch.tensor(-math.inf))
    with run_with(stop="divergence") as run:
        trainer_for(run, model).fit()
    assert (run.stop, kept(run)[-1]) == (None, 8)


def test_an_evaluation_of_the_restored_best_after_a_divergence_is_logged_as_it_is():
    with run_with(stop="divergence") as run:
        (trainer := trainer_for(run, bert(), kind=diverging_at(6))).fit()
        run.restore("best")
        trainer.evaluate()
    assert logged(run, "eval_loss")[-1] == (4, run.best.value)


def test_all_ranks_stop_when_the_weights_of_one_are_nan():
    ranks = launch("""
        import transformers
        from support.trainer import Plain, run_with, trainer_for

        class Breaker(transformers.TrainerCallback):
            def on_optimizer_step(self, args, state, control, model, **_):
                if (RANK, state.global_step) == (1, 2):
                    model.norm.running_mean[0] = float("nan")

        checkpoints = {"save": {"type": "every", "frequency": 1}, "keep": "last"}
        with run_with(stop="divergence", checkpoints=checkpoints) as run:
            trainer = trainer_for(run, Plain(), ddp_backend="gloo", logging_steps=500)
            trainer.add_callback(Breaker())
            trainer.fit()
        say(stop=[run.stop.step, run.stop.reason], kept=[checkpoint.step for checkpoint in run.checkpoints])
    """)
    assert ranks == [{"stop": [3, "divergence"], "kept": [2]}] * 2


# Evaluations


def test_the_decision_waits_for_the_last_evaluation_set():
    parts = {"eval_dataset": {"a": CLASSES, "b": CLASSES}, "compute_metrics": lambda _: {"error": -trainer.state.epoch}}
    with run_with("eval_b_error", stop={"type": "early_stopping", "patience_steps": 4}) as run:
        (trainer := trainer_for(run, Plain(), parts=parts, num_train_epochs=3)).fit()
    assert (run.stop, kept(run)) == (None, [12])


@pytest.mark.filterwarnings("ignore:the run ended without")
@pytest.mark.parametrize(("settings", "steps"), [({}, 4), ({"eval_strategy": "no", "logging_steps": 3}, 3)])
def test_a_missing_key_is_reported_after_the_first_evaluation_or_else_the_first_log(settings, steps):
    with run_with("f1") as run:
        trainer = trainer_for(run, Plain(), **{"logging_steps": 500} | settings)
        with pytest.raises(ResultbusWarning, match="'f1' has not been logged"):
            trainer.fit()
    assert len(trainer.seen) == steps


@pytest.mark.filterwarnings("ignore:the run ended without")
def test_a_trainer_that_will_never_evaluate_is_reported_before_it_trains():
    with run_with() as run:
        trainer = trainer_for(run, Plain(), eval_strategy="no")
        with pytest.raises(ResultbusWarning, match="'eval_loss' will decide nothing; set eval_strategy="):
            trainer.fit()
    assert len(trainer.seen) == 0


def test_a_training_value_that_comes_after_the_first_evaluation_is_not_called_missing():
    with run_with(stop={"type": "divergence", "monitor": {"metric": "grad_norm", "mode": "min"}}) as run:
        trainer_for(run, Plain(), logging_steps=7, eval_on_start=True).fit()
    assert [step for step, _ in logged(run, "loss")] == [7]


def test_a_metric_by_class_does_not_keep_the_trainer_from_saving():
    with run_with() as run:
        (trainer := trainer_for(run, Plain(), parts={"compute_metrics": lambda _: {"f1": np.ones(2)}})).fit()
    saved = json.loads((run.checkpoints[-1].path / "transformers/trainer_state.json").read_text())
    assert saved["log_history"][-1]["eval_f1"] == [1, 1]
    assert isinstance(trainer.state.log_history[-2]["eval_f1"], np.ndarray)


def test_a_save_at_the_end_of_an_epoch_costs_the_trainer_none_of_its_history():
    with run_with(None, checkpoints=EVERY_STEP) as run:
        (trainer := trainer_for(run, Plain(), eval_strategy="no", logging_strategy="epoch")).fit()
    assert [entry["step"] for entry in trainer.state.log_history if "loss" in entry] == [4, 8]


# The Trainer's options


def out_of_memory_once(at):
    failures = [RuntimeError("CUDA out of memory.")]

    def change(step, loss):
        if step == at and failures:
            raise failures.pop()
        return loss

    return with_loss(change)


def test_the_runs_steps_count_on_when_the_trainer_starts_again_with_smaller_batches_also_in_a_resumed_job():
    def job(folder, kind, stop_at=None):
        torch.manual_seed(0)
        with run_with(
            dir=folder, checkpoints=EVERY_STEP, stop=stop_at and {"type": "max_steps", "steps": stop_at}
        ) as run:
            trainer = trainer_for(run, bert(), kind=kind, auto_find_batch_size=True, num_train_epochs=1)
            trainer.fit()
        return run, trainer

    # Two steps of two examples, and then eight of one.
    run, unbroken = job("unbroken", out_of_memory_once(3))
    assert kept(run) == [step for step, _ in logged(run, "loss")] == list(range(1, 11))
    run.restore(3)
    assert weights(unbroken.model) == unbroken.seen[2]

    job("broken", out_of_memory_once(3), stop_at=5)
    run, resumed = job("broken", transformers.Trainer)
    assert (kept(run), resumed.seen) == (list(range(1, 11)), unbroken.seen[5:])


@pytest.mark.filterwarnings("ignore:the run ended without")
def test_hyperparameter_search_is_refused_before_its_first_trial():
    with run_with() as run:
        trainer = trainer_for(run, None, parts={"model_init": lambda: bert()})
        with pytest.raises(ConfigError, match=r"call start\(\) in it for each trial"):
            trainer.hyperparameter_search(lambda _: {}, n_trials=2, backend="optuna")
    assert trainer.seen == []


class Hub:
    """Stands in for the Hub. Like the real one, it reads a folder later, in a thread: here when it is `released`."""

    def __init__(self):
        self.released, self.pool, self.uploads = threading.Event(), ThreadPoolExecutor(1), []

    def upload_folder(self, folder_path, path_in_repo="", **_):
        def upload():
            self.released.wait(60)
            self.uploads.append((path_in_repo, Path(folder_path, "model.safetensors").read_bytes()))

        return self.pool.submit(upload)


@pytest.mark.parametrize("strategy", ["every_save", "all_checkpoints"])
def test_push_to_hub_uploads_each_save_and_leaves_no_copies(strategy, monkeypatch):
    hub = Hub()
    monkeypatch.setattr(transformers.Trainer, "init_hf_repo", lambda *_, **__: None)
    monkeypatch.setattr("transformers.trainer.upload_folder", hub.upload_folder, raising=False)
    monkeypatch.setattr("transformers.trainer.hf_api", lambda: hub, raising=False)
    releaser = transformers.TrainerCallback()
    releaser.on_train_end = lambda *_, **__: hub.released.set()
    with run_with(None, checkpoints={"save": EVERY_STEP["save"], "keep": "last"}) as run:
        settings = {"push_to_hub": True, "hub_strategy": strategy, "hub_always_push": True, "max_steps": 3}
        trainer = trainer_for(run, bert(), **settings)
        trainer.push_in_progress = None
        trainer.add_callback(releaser)
        trainer.fit()
    hub.pool.shutdown()
    last = (run.checkpoints[0].path / "transformers/model.safetensors").read_bytes()
    assert [data for path, data in hub.uploads if not path] == [last] * 3
    checkpoints = {path: data for path, data in hub.uploads if path}
    assert len(set(checkpoints.values())) == (3 if strategy == "all_checkpoints" else 0)
    assert [*Path("out").glob("checkpoint-*"), *run.dir.glob(".transformers*")] == []


@pytest.mark.filterwarnings("ignore:the run ended without")
def test_a_version_that_is_too_old_gets_a_warning(monkeypatch):
    monkeypatch.setattr("resultbus.training.frameworks.transformers.callback.transformers.__version__", "4.30.2")
    with run_with() as run, pytest.warns(ResultbusWarning, match="transformers 4.30.2 is not supported"):
        run.callback("transformers")


# After the end


@pytest.mark.parametrize("settings", [{}, {"max_steps": 6}], ids=["stopped", "finished"])
def test_a_requeued_job_gets_the_last_weights_and_trains_and_logs_nothing(settings, caplog):
    stop = None if settings else {"type": "max_steps", "steps": 6}
    with run_with(stop=stop) as run:
        (first := trainer_for(run, bert(), **settings)).fit()
    before = readers.from_journal(run.dir).series
    as_if_requeued()
    transformers.logging.get_logger().addHandler(caplog.handler)
    with run_with(stop=stop) as run:
        (again := trainer_for(run, model := bert(), **settings)).fit()
    transformers.logging.get_logger().removeHandler(caplog.handler)
    assert (again.seen, weights(model), again.state.global_step) == ([], first.seen[5], 6)
    assert readers.from_journal(run.dir).series == before
    assert "single sample" not in caplog.text


def test_a_second_train_after_the_stop_does_not_even_load_the_checkpoint_that_the_job_resumed_from():
    with run_with() as run:
        trainer_for(run, bert(), num_train_epochs=1).fit()
    with run_with(stop={"type": "max_steps", "steps": 6}) as run:
        (trainer := trainer_for(run, model := bert())).fit()
        with pytest.raises(StepError, match=r"second fit .* has stopped at step 6"):
            trainer.fit()
    assert (len(trainer.seen), weights(model)) == (2, trainer.seen[-1])


def test_a_second_train_of_a_job_that_is_being_preempted_returns_at_once():
    class Preempting(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            signal.raise_signal(signal.SIGUSR1)

    with run_with(monitor=None, stop="preemption") as run:
        (trainer := trainer_for(run, bert())).add_callback(Preempting())
        trainer.fit()
        result = trainer.fit()
    assert (len(trainer.seen), result.global_step) == (1, 1)
    trainer.log_metrics("train", result.metrics)


def test_after_an_interrupt_the_trainer_evaluates_and_saves_as_if_it_had_no_callback():
    earlier = set(patching._patches)  # Those of other tests' callbacks go when Python collects them.

    def interrupt(step, loss):
        if step == 3:
            raise KeyboardInterrupt
        return loss

    with run_with("loss", checkpoints=EVERY_STEP) as run:
        trainer = trainer_for(run, bert(), kind=with_loss(interrupt))
        with pytest.raises(KeyboardInterrupt):
            trainer.fit()
        run.request_stop()
        trainer.evaluate()
        trainer.save_model()
    assert (kept(run), Path("out/model.safetensors").exists(), set(patching._patches) - earlier) == (
        [1, 2],
        True,
        set(),
    )
