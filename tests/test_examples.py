"""The examples other than the demo. They run in this process, which has imported the frameworks already."""

import pickle
import runpy
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from resultbus.listeners import read_runs
from resultbus.trackers import RunStopped, exits
from resultbus.training import restore
from support import ROOT, kept, read_journal, readers, run_python
from support.ranks import launch

pytestmark = pytest.mark.heavy


@pytest.fixture(autouse=True)
def beside_the_examples(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")


def example(name, run_name="__main__"):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name=run_name)


def test_attach_summary_writer():
    names = example("attach_summary_writer")
    best_step, _ = min(readers.from_tensorboard("runs/summary_writer").series["val/loss"], key=lambda point: point[1])
    assert names["stop"].step == best_step + 5
    assert Path("runs/summary_writer/best.pt").exists()


def test_attach_mlflow(fluent_mlflow, sqlite_uri):
    names = example("attach_mlflow")
    points = readers.from_mlflow(sqlite_uri, fluent_mlflow.last_active_run().info.run_id).series["accuracy"]
    assert names["stop"].step == max(points, key=lambda point: point[1])[0] + 5 == points[-1][0]


@pytest.mark.parametrize("framework", ["lightning", "keras", "transformers", "xgboost"])
def test_a_framework_example_learns_and_stops_early(framework):
    run = example(f"with_{framework}")["run"]
    assert run.stop.reason == "early_stopping"
    assert run.best.value < 1.5  # Guessing gives 2.3.
    assert run.best.step in kept(run)


def sweep(*overrides):
    words = [sys.executable, "-W", "error::UserWarning", ROOT / "examples/sweep.py", *overrides]
    winner, epochs = subprocess.run(words, capture_output=True, text=True, check=True).stdout.splitlines()
    return winner, int(epochs.split()[2])


def test_a_short_sweep_stops_most_runs_early_and_finds_one_that_learns():
    _, epochs = sweep("params.epochs=6", "stop.max_steps=6", "stop.grace=1")
    assert read_runs("runs/sweep")[0]["best_value"] < 0.5  # Guessing gives 2.3.
    assert epochs < 0.7 * 48 * 6


@pytest.mark.long
def test_the_sweep_finds_the_winner_of_the_full_one_with_well_under_half_of_the_epochs():
    winner, epochs = sweep()
    assert (read_runs("runs/sweep")[0]["best_value"] < 0.22, epochs < 0.45 * 48 * 40) == (True, True)
    assert sweep("stop=[]", "dir=runs/full/<autoindex>") == (winner, 48 * 40)


def test_the_jax_example_learns_and_restores_its_best():
    # In a process of its own, since one that has started JAX's threads must not fork.
    said = run_python(f"import runpy; runpy.run_path({str(ROOT / 'examples/with_jax.py')!r})").stdout
    best = restore("runs/jax")
    assert (f"those of update {best.step}\n" in said, "early_stopping" in said) == (True, True)
    assert best.metrics["val/loss"] < 0.5


def test_fifty_optuna_trials_end_pruned_ones_as_stopped_and_pile_nothing_up(sqlite_uri, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", sqlite_uri)
    held = []

    def count(*_):
        held.append((threading.active_count(), len(list(Path("/dev/fd").iterdir())), len(exits._open_runs)))

    study = example("with_optuna", run_name="example")["search"](callbacks=[count])
    assert all(last <= first for first, last in zip(held[1], held[49], strict=True))
    runs = readers.runs_of(sqlite_uri, "search")
    assert [run.info.status for run in runs] == ["FINISHED"] * 50
    pruned = {f"trial {trial.number}" for trial in study.trials if trial.state.name == "PRUNED"}
    assert len(pruned) >= 5
    assert {run.info.run_name for run in runs if run.data.tags.get("resultbus.stop_reason") == "pruned"} == pruned


def test_the_cluster_example_asks_to_be_requeued_when_its_slot_is_over_and_then_finishes():
    script = f"""
        import runpy, sys
        sys.path.append("{ROOT}/examples")
        sys.argv[1:] = ["{ROOT}/examples/cluster.yaml"]
        runpy.run_path("{ROOT}/examples/cluster.py")
    """
    launch(script, returncodes=[75, 0], SLURM_JOB_END_TIME=1, SLURM_ARRAY_TASK_ID=3)
    launch(script, SLURM_ARRAY_TASK_ID=3)
    stops = [event for event in read_journal("runs/cluster_3") if isinstance(event, RunStopped)]
    assert [stop.reason for stop in stops] == ["timer", "early_stopping"]


def pretrain(folder, ranks, signal_name=None, at_update=None, **options):
    """A job of 14 updates, with several epochs. All ranks get SIGKILL in an update, or the last rank SIGTERM."""
    update = 2 * 16 * 32 * ranks
    params = {"tokens": 14 * update, "evaluate_every": 5 * update - 1, "sequences": 110 * ranks}
    words = [f"dir={folder}", "trackers=[]", f"checkpoints.save.1.frequency={3 * update}"]
    script = f"""
        import itertools, runpy, sys
        from torch.optim.optimizer import register_optimizer_step_post_hook

        def interrupt(*_, updates=itertools.count(1)):
            if next(updates) == {at_update} and ("{signal_name}" == "SIGKILL" or RANK == {ranks - 1}):
                if dist.is_initialized() and "{signal_name}" == "SIGKILL":
                    dist.barrier()
                os.kill(os.getpid(), getattr(signal, "{signal_name}"))

        register_optimizer_step_post_hook(interrupt)
        sys.argv[1:] = {words + [f"params.{key}={value}" for key, value in params.items()]}
        names = runpy.run_path("{ROOT}/examples/pretrain.py")
        run, weights = names["run"], [each.tolist() for each in names["model"].parameters()]
        updates = [run.resumed_step // {update}, names["tokens"] // {update}]
        say(updates=updates, stop=run.stop and run.stop.reason, end=[run.best, weights])
    """
    return launch(script, ranks, **options)


@pytest.mark.parametrize("ranks", [1, 2])
def test_pretraining_ends_bit_for_bit_like_an_unbroken_run_after_a_kill_and_a_preemption(ranks):
    unbroken = pretrain("unbroken", ranks)
    pretrain("broken", ranks, "SIGKILL", at_update=8, returncodes=[-9] * ranks)
    preempted = pretrain("broken", ranks, "SIGTERM", at_update=2)
    assert [(each["updates"], each["stop"]) for each in preempted] == [([6, 8], "preemption")] * ranks
    resumed = pretrain("broken", ranks)
    assert [each["updates"] for each in resumed] == [[8, 14]] * ranks
    assert [each["end"] for each in resumed] == [each["end"] for each in unbroken]
    losses = [dict(readers.from_journal(folder).series["train/loss"]) for folder in ("broken", "unbroken")]
    assert losses[0] == losses[1]


def experiment(*words, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["experiment.py", str(ROOT / "examples/experiment.yaml"), *words])
    return example("experiment")["run"]


def weights(checkpoint):
    return torch.load(checkpoint.path / "model.pt")


def test_the_experiment_follows_its_config_and_its_record_repeats_it_also_across_a_resume(monkeypatch):
    run = experiment(monkeypatch=monkeypatch)
    series, last = readers.from_tensorboard(run.dir / "tensorboard").series, run.checkpoints[-1]
    assert run.best.value < 0.5  # Guessing gives 2.3.
    assert [step for step, _ in series["train/loss"]] == list(range(5, last.step + 1, 5))
    assert [step for step, _ in series["val/loss"]] == list(range(25, last.step + 1, 25))
    assert kept(run) == sorted({run.best.step, last.step, *range(100, last.step, 100)})
    groups = [torch.load(last.path / f"{name}.pt")["param_groups"][0] for name in ("body", "head")]
    assert [(group["lr"], group["weight_decay"]) for group in groups] == [(3e-3, 1e-4), (3e-2, 1e-4)]
    assert pickle.loads((last.path / "history.pkl").read_bytes())["batches"] == 4 * last.step

    again = [str(run.dir / "config.yaml"), "dir=again", "resume=true"]
    experiment(*again, "params.batches=200", monkeypatch=monkeypatch)
    resumed = experiment(*again, "may_change=batches", monkeypatch=monkeypatch)
    torch.testing.assert_close(weights(resumed.checkpoints[-1]), weights(last), atol=0, rtol=0)


def test_the_experiment_starts_from_only_the_weights_of_another_run(monkeypatch):
    source = experiment("params.batches=100", monkeypatch=monkeypatch).best_checkpoint
    words = [
        str(ROOT / "examples/finetune.yaml"),
        f"from_checkpoint={source.path}",
        "params.lr=0",
        "params.batches=100",
    ]
    run = experiment(*words, monkeypatch=monkeypatch)
    (last,) = run.checkpoints
    torch.testing.assert_close(weights(last), weights(source))
    assert torch.load(last.path / "body.pt")["state"][0]["step"] == last.step == 25
    assert dict(run.params.dataset) == {"module": "noisy_digits", "noise": 0.3, "seed": 0}


@pytest.mark.long
@pytest.mark.parametrize("trouble", ["params.bad_batches=[400,430]", "params.lr=0.1"])
def test_a_transformer_that_diverges_finishes_only_with_recover(trouble, monkeypatch):
    def last_loss(*overrides):
        monkeypatch.setattr(sys, "argv", ["recovery.py", *overrides])
        return example("recovery")["run"].checkpoints[-1].metrics["val/loss"]

    healthy = last_loss()
    assert last_loss(trouble) < 1.1 * healthy < 1.3 * healthy < last_loss(trouble, "recover=false")
