"""PyKEEN's real pipeline, with its own stopper and its search for a batch size."""

from pathlib import Path

import pytest
import torch
from pykeen.evaluation import Evaluator
from pykeen.pipeline import pipeline
from pykeen.training import TrainingLoop
from pykeen.training.callbacks import MultiTrainingCallback, TrainingCallback

from resultbus.trackers import ConfigError
from resultbus.trackers.journal.state import RunState
from resultbus.training import start
from resultbus.training.frameworks import driver
from support.trainer import weights

pytestmark = pytest.mark.heavy

RANK = "both.realistic.arithmetic_mean_rank"
EACH_EPOCH = {"save": {"type": "every", "frequency": 1}, "keep": ["best", "last"]}


class Each(TrainingCallback):
    def __init__(self, action):
        self.action = action

    def post_epoch(self, epoch, **_):
        self.action(epoch)


def job(folder, each_epoch=id, config=None, **options):
    monitor = {"metric": f"validation/{RANK}", "mode": "min"}
    defaults = {"dir": folder, "resume": True, "trackers": [], "monitor": monitor, "checkpoints": EACH_EPOCH}
    # No gain is large enough for it, so its best is the first epoch.
    stopper = {"frequency": 1, "patience": 3, "relative_delta": 0.9, "metric": RANK, "larger_is_better": False}
    driver._fits.clear()  # As in a new process.
    with start(defaults | (config or {})) as run:
        result = pipeline(
            dataset="nations",
            model="DistMult",
            model_kwargs={"embedding_dim": 4},
            optimizer_kwargs={"lr": 0.05},
            lr_scheduler="exponential",
            lr_scheduler_kwargs={"gamma": 0.9},
            training_kwargs={"callbacks": [run.callback("pykeen"), Each(each_epoch)], "batch_size": 512},
            **{"epochs": 9, "stopper": "early", "stopper_kwargs": stopper, "random_seed": 0, "use_tqdm": False}
            | options,
        )
    return run, result


def raising(error, at):
    def each_epoch(epoch):
        if epoch == at:
            raise error

    return each_epoch


def test_after_its_own_stopper_the_model_is_the_runs_best_also_in_a_resumed_and_in_a_requeued_job():
    unbroken, expected = job("unbroken")
    final = weights(expected.model)
    assert unbroken.restore("best").step > expected.stopper.best_epoch == 1
    assert weights(expected.model) == final
    with pytest.raises(MemoryError):
        job("run", raising(MemoryError, 3))
    assert RunState.read(Path("run/journal.jsonl")).status == "failed"
    for epochs in ([3, 4], []):
        run, result = job("run", (trained := []).append)
        assert (trained, result.losses, run.best, weights(result.model)) == (
            epochs,
            expected.losses,
            unbroken.best,
            final,
        )


def test_a_pruned_trial_has_stopped():
    from optuna import TrialPruned

    with pytest.raises(TrialPruned):
        job("run", raising(TrialPruned, 2))
    state = RunState.read(Path("run/journal.jsonl"))
    assert (state.status, state.stop.reason) == ("finished", "pruned")


def test_no_class_of_training_and_no_module_is_patched():
    def functions():
        return [
            torch.save,
            TrainingLoop.train,
            TrainingLoop._train_epoch,
            MultiTrainingCallback.post_epoch,
            Evaluator.evaluate,
        ]

    before, seen = functions(), []
    config = {"checkpoints": EACH_EPOCH | {"background": True}, "stop": "timer"}
    with pytest.warns(match="PyKEEN's stopper"):
        run, _ = job("run", lambda _: seen.append(functions()), config, epochs=2)
    assert seen == [before] * 2
    assert min(run.timer.time_elapsed("validate"), run.timer.time_elapsed("test")) > 0


def test_a_release_without_what_the_callback_needs_is_refused(monkeypatch):
    monkeypatch.setattr(TrainingLoop, "_train_epoch", lambda self, batches, only_size_probing: 0)
    with start({"trackers": []}) as run, pytest.raises(ConfigError, match="pykeen has no callbacks"):
        run.callback("pykeen")
