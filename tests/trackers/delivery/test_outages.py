"""An MLflow server that is down, dies, hangs or sheds load, with MLflow's settings at their defaults."""

import random
import signal
import subprocess
from pathlib import Path

import pytest
from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_MAX_RETRIES

from resultbus.trackers import MLflowTracker
from resultbus.trackers.delivery import worker as delivery
from support import kept, log_points, points, python_command, quiet_run, readers, train, wait_for
from support.helper import helpers_of
from support.servers import mlflow_server

pytestmark = pytest.mark.heavy


def test_a_real_server_that_is_down_at_the_start_hangs_and_dies(empty_database, reports, set_in_both):
    set_in_both(delivery, "_SILENCE_SECONDS", 3)
    logged = []

    def log_until(expected):
        """The loop goes on, and never asks after delivery."""

        def log_one():
            log_points(tracker, [len(logged) + 1])
            logged.append(len(logged) + 1)
            return reports()

        (message,) = wait_for(log_one)
        assert expected in message

    with mlflow_server(Path(), template=empty_database) as server, MLflowTracker(server.uri, "e") as tracker:
        random_state = random.getstate()
        log_until("is paused (MlflowException")
        server.start()
        log_until("has resumed")
        server.send(signal.SIGSTOP)
        log_until("is paused (no answer")
        server.send(signal.SIGCONT)
        log_until("has resumed")
        server.kill()
        log_until("is paused (MlflowException")
        server.start()
        tracker.end_run()
        assert random.getstate() == random_state
        assert "has resumed" in reports()[0]
        (run,) = readers.runs_of(server.uri, "e")
        assert (run.info.status, readers.from_mlflow(server.uri, run.info.run_id).series) == (
            "FINISHED",
            points(logged),
        )


def test_an_outage_in_the_middle_gives_one_warning_the_same_decisions_and_every_value(gateway, server_uri, reports):
    values = [5, 4, 6, 3, 7, 2, 8, 8, 8, 8]
    config = {"stop": {"type": "early_stopping", "patience": 4}, "checkpoints": {"keep": {"type": "best", "keep": 2}}}
    unbroken, _ = train(values, **config)
    run, _ = quiet_run(trackers={"type": "mlflow", "tracking_uri": gateway.uri}, **config)
    with run:
        for step in run.steps(10):
            gateway.status = 503 if 3 <= step <= 5 else None
            run.log_metrics({"loss": values[step - 1]})
            if gateway.status:
                attempts = len(gateway.requests)
                wait_for(lambda: not run.flush(0.01) and len(gateway.requests) > attempts + 2)  # noqa: B023
            else:
                assert run.flush()
    assert (run.stop, run.best, kept(run)) == (unbroken.stop, unbroken.best, kept(unbroken))
    assert readers.from_mlflow(server_uri, run.trackers[0].run_id).series == {"loss": list(enumerate(values, start=1))}
    paused, resumed = reports()
    assert ("is paused" in paused, "has resumed" in resumed) == (True, True)


def test_a_server_that_takes_one_batch_at_a_time_gets_them_all(gateway, server_uri, reports):
    gateway.batches_allowed = 0
    with MLflowTracker(gateway.uri) as tracker:
        log_points(tracker, range(2500))
        for _ in range(3):
            wait_for(lambda: not tracker.flush(0.01) and any("is paused" in message for message in reports()))
            gateway.batches_allowed = 1
        assert tracker.flush()
        gateway.batches_allowed = None
    assert readers.from_mlflow(server_uri, tracker.run_id).series == points(range(2500))
    assert "has resumed" in reports()[0]


@pytest.mark.parametrize(("setting", "attempts"), [(None, 2), ("1", 4)])
def test_the_users_own_mlflow_calls_and_their_setting_keep_their_retries(
    gateway, reports, monkeypatch, setting, attempts
):
    if setting:
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", setting)
    before = MLFLOW_HTTP_REQUEST_MAX_RETRIES.get()
    gateway.status = 503
    gateway.thawed.clear()
    with MLflowTracker(gateway.uri):
        wait_for(lambda: gateway.requests)
        assert MLFLOW_HTTP_REQUEST_MAX_RETRIES.get() == before
        gateway.thawed.set()
        wait_for(reports)
        assert len(gateway.requests) == attempts
        gateway.status = None
    assert "get" not in vars(MLFLOW_HTTP_REQUEST_MAX_RETRIES)
    reports()


def test_jobs_that_start_together_share_one_new_experiment(gateway, server_uri, experiment):
    gateway.thawed.clear()
    trackers = [MLflowTracker(gateway.uri, experiment) for _ in range(4)]
    for tracker in trackers:
        tracker.start_run()
    wait_for(lambda: len(gateway.requests) == 4)  # All of them are about to hear that it does not exist.
    gateway.thawed.set()
    for tracker in trackers:
        tracker.end_run()
    assert {run.info.run_id for run in readers.runs_of(server_uri, experiment)} == {each.run_id for each in trackers}


def test_a_job_that_is_killed_while_it_creates_the_database_does_not_spoil_it():
    script = "from resultbus.trackers import MLflowTracker; MLflowTracker('sqlite:///new.db').start_run()"
    with subprocess.Popen(python_command(script)) as job:
        wait_for(lambda: any(path.stat().st_size > 100_000 for path in Path().glob(".new.db.*.partial")))
        for process in [job, *helpers_of(job.pid)]:
            process.kill()
    with MLflowTracker("sqlite:///new.db") as tracker:
        log_points(tracker, [1])
    assert readers.from_mlflow(tracker.tracking_uri, tracker.run_id).series == points([1])
    assert list(Path().glob("*partial*")) == []
