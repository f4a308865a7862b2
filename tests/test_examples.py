"""The examples other than the demo. They run in this process, which has imported the frameworks already."""

import runpy
import threading
from pathlib import Path

import pytest

from resultbus.trackers import exits
from support import ROOT, kept, readers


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
