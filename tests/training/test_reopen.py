"""Logging more to a run that has ended."""

import shutil
from pathlib import Path

import pytest

from resultbus.policies import replay
from resultbus.trackers import ConfigError, JournalError
from resultbus.trackers.journal.state import RunState
from resultbus.training import reopen, restore
from support import LOSS, contents, quiet_run, readers, train
from support.cli import resultbus

STOP = {"type": "early_stopping", "patience": 2}


def test_it_adds_to_each_backend_and_changes_nothing_else(sqlite_uri, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", sqlite_uri)
    trackers = ["tensorboard", "csv", "journal", {"type": "mlflow", "experiment": "again"}]
    train([3, 1, 2, 2, 0], dir="run", trackers=trackers, stop=STOP)
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.setenv("RESULTBUS_TRACKERS", "memory")
    state, files = RunState.read(Path("run/journal.jsonl")), contents("run/checkpoints")
    config = Path("run/config.yaml").read_bytes()
    (before,) = readers.runs_of(sqlite_uri, "again")

    with pytest.raises(ZeroDivisionError), reopen("run") as run:  # noqa: PT012
        run.log_metrics({"accuracy": 0.5}, run.best.step, prefix="test")
        run.log_metrics({"loss": -1})
        run.log_text("note", "tested")
        assert run.flush()
        raise ZeroDivisionError

    (after,) = readers.runs_of(sqlite_uri, "again")
    expected = {"loss": [(1, 3), (2, 1), (3, 2), (4, 2), (5, -1)], "test/accuracy": [(2, 0.5)]}
    assert readers.from_mlflow(sqlite_uri, after.info.run_id).series == expected
    assert readers.from_journal("run").series == readers.from_csv("run/metrics.csv").series == expected
    assert readers.from_tensorboard("run/tensorboard").series == expected
    assert list(readers.artifacts(sqlite_uri, after.info.run_id).values()) == [b"tested"]
    assert (after.info, after.data.tags) == (before.info, before.data.tags)
    assert after.data.metrics["resultbus/best/loss"] == 1
    assert RunState.read(Path("run/journal.jsonl")) == state
    assert (contents("run/checkpoints"), Path("run/config.yaml").read_bytes()) == (files, config)
    assert replay("run", monitor=LOSS, stop=STOP).best == (2, 1)
    assert restore("run").step == 2
    assert not Path("mlflow.db").exists()
    resultbus("verify", "run")


def test_a_run_that_was_killed_can_still_be_resumed_and_what_was_added_decides_nothing():
    config = {"dir": "run", "resume": True, "trackers": ["csv", "tensorboard"]}
    run, _ = quiet_run(**config)
    with run:
        for step in run.steps(3):
            run.log_metrics({"loss": 5 - step})
            if step == 3:
                shutil.copytree("run", "killed")
    shutil.rmtree("run")
    Path("killed").rename("run")
    with reopen("run") as reopened:
        reopened.log_metrics({"loss": -9}, 2)
    assert replay("run", monitor=LOSS).best == (3, 2)
    assert train([4, 3, 7, 7], **config)[0].best == (2, 3)


def test_what_cannot_be_reopened_is_refused():
    with pytest.raises(JournalError, match="there is no run in"):
        reopen("nowhere")
    with pytest.raises(ConfigError, match="takes a run folder"):
        reopen("s3://bucket/run")
    with quiet_run(dir="run", monitor=None)[0], pytest.raises(ConfigError, match=r"a job has the run in .* open"):
        reopen("run")
    with reopen("run"), pytest.raises(ConfigError, match="another job is running"):
        quiet_run(dir="run", resume=True)
    assert not Path("nowhere").exists()


@pytest.mark.heavy
def test_it_gives_a_backend_back_the_last_jobs_points():
    train([3, 2], dir="run", trackers="tensorboard")
    shutil.rmtree("run/tensorboard")
    for _ in range(2):
        with reopen("run") as run:
            run.log_metrics({"test": 1})
    assert readers.from_tensorboard("run/tensorboard").series["loss"] == [(1, 3), (2, 2)]
