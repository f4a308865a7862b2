"""What a launcher sets for MLflow is followed, and a clock that steps back changes no order."""

import itertools
from pathlib import Path

import pytest

from resultbus.policies import replay
from resultbus.trackers import MLflowTracker, events
from support import LOSS, log_points, points, quiet_run, readers, train
from support.mlflow_runs import deliver, logged_offline, move_cursor, only_run

pytestmark = pytest.mark.heavy


@pytest.fixture
def launchers_run(server_uri, experiment, monkeypatch):
    client = readers.client(server_uri)
    run_id = client.create_run(client.create_experiment(experiment), run_name="launched").info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", run_id)
    return run_id


def test_the_launchers_run_gets_the_first_run_and_its_later_jobs_and_no_other(server_uri, experiment, launchers_run):
    tracker = {"type": "mlflow", "tracking_uri": server_uri, "experiment": experiment}
    for losses in ([1], [1, 2]):
        train(losses, dir="run", resume=True, trackers=tracker)
    remote, stored = only_run(server_uri, experiment)
    assert (remote.info.run_id, remote.info.status, stored.series) == (launchers_run, "FINISHED", points([1, 2]))
    train([7], trackers=tracker)
    assert len(readers.runs_of(server_uri, experiment)) == 2
    assert readers.from_mlflow(server_uri, launchers_run).series == points([1, 2])


def test_sync_knows_the_launchers_run_without_the_variable(server_uri, experiment, launchers_run, monkeypatch, reports):
    with logged_offline(server_uri, experiment, reports) as run:
        log_points(run, [1])
    monkeypatch.delenv("MLFLOW_RUN_ID")
    deliver(run.dir)
    remote, stored = only_run(server_uri, experiment)
    assert (remote.info.run_id, stored.series) == (launchers_run, points([1]))


def test_a_launchers_run_that_does_not_exist_loses_no_value(server_uri, experiment, monkeypatch, reports):
    monkeypatch.setenv("MLFLOW_RUN_ID", "0" * 32)
    with MLflowTracker(server_uri, experiment) as tracker:
        log_points(tracker, [1])
    assert only_run(server_uri, experiment)[1].series == points([1])
    (message,) = reports()
    assert "so this run gets one of its own" in message


@pytest.mark.parametrize("sent", ["once", "again"])
def test_after_the_clock_steps_back_mlflow_replays_as_the_journal_does(server_uri, experiment, monkeypatch, sent):
    minutes = itertools.chain(range(7), itertools.count(2))
    run, _ = quiet_run(trackers={"type": "mlflow", "tracking_uri": server_uri, "experiment": experiment})
    began = events.now()
    with run:
        for step in run.steps(10):
            monkeypatch.setattr(events, "now", (began + 60 * next(minutes)).__float__)
            run.log_metrics({"loss": -step})
            if step == 8:
                assert run.flush()
    if sent == "again":
        move_cursor(run.dir, 0)
        deliver(run.dir)
    remote, stored = only_run(server_uri, experiment)
    assert stored.series == {"loss": [(step, -step) for step in range(1, 11)]}
    replayed = replay(f"{server_uri}#{remote.info.run_id}", monitor=LOSS)
    assert (replayed.evaluations, replayed.best) == (10, run.best)


def test_a_table_among_a_runs_artifacts_is_not_taken_for_the_run(monkeypatch, experiment):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    with MLflowTracker(uri := Path("mlruns").absolute().as_uri(), experiment) as tracker:
        log_points(tracker, [1, 2])
    info = only_run(uri, experiment)[0].info
    folder = Path("mlruns", info.experiment_id, info.run_id)
    (folder / "artifacts/results.csv").write_text("step,loss\n1,9\n2,0\n")
    assert replay(folder, monitor=LOSS).best == (1, 1)
