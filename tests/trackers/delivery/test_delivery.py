"""Feeding a real MLflow server from the journal, through a gateway that fails on demand."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest

from resultbus.trackers import MetricsLogged, MLflowTracker, RunEnded, RunStarted
from support import log_points, points, readers, skip_before, wait_for


def test_points_travel_in_full_batches_within_the_limits(gateway, server_uri):
    gateway.thawed.clear()
    with MLflowTracker(gateway.uri) as tracker:
        tracker.log_params({f"p{number}": "é" * 5000 for number in range(60)})
        for step in range(600):
            tracker.log_metrics({f"m{number}": step for number in range(10)}, step)
        gateway.thawed.set()
    bodies = [body for endpoint, body, _ in gateway.requests if endpoint == "runs/log-batch"]
    assert len(bodies) <= 12
    assert max(map(len, bodies)) < 1_000_000
    assert sum(len(json.loads(body).get("metrics", [])) for body in bodies) == 6000
    assert len(readers.from_mlflow(server_uri, tracker.run_id).series["m9"]) == 600


def test_points_arrive_while_the_run_goes_on_without_being_asked(sqlite_uri):
    with MLflowTracker(sqlite_uri) as tracker:
        log_points(tracker, [1, 2])
        wait_for(lambda: tracker.run_id and readers.from_mlflow(sqlite_uri, tracker.run_id).series == points([1, 2]))


def test_its_own_journal_is_gone_once_all_is_delivered(sqlite_uri):
    with MLflowTracker(sqlite_uri) as tracker:
        log_points(tracker, [1])
        (journal,) = Path().glob(".resultbus/*/journal.jsonl")
        assert readers.from_journal(journal).series == points([1])
    assert not Path(".resultbus").exists()
    skip_before("mlflow", "3.2", "the client itself makes an empty ./mlruns")
    assert [path.name for path in Path().iterdir()] == ["store"]


@pytest.mark.parametrize("status", [401, 429, 503])
def test_an_outage_pauses_with_one_report_and_loses_nothing(gateway, server_uri, reports, status):
    with MLflowTracker(gateway.uri) as tracker:
        log_points(tracker, [1, 2])
        assert tracker.flush()
        gateway.status = status
        log_points(tracker, [3, 4])
        attempts = len(gateway.requests)
        wait_for(lambda: not tracker.flush(0.05) and len(gateway.requests) >= attempts + 3)
        gateway.status = None
        log_points(tracker, [5])
    assert readers.from_mlflow(server_uri, tracker.run_id).series == points(range(1, 6))
    paused, resumed = reports()
    assert "is paused" in paused
    assert "has resumed" in resumed


def test_lost_answers_make_neither_a_second_run_nor_a_second_point(gateway, server_uri, experiment, reports):
    gateway.lose_answers = ["experiments/create", "runs/create", "runs/log-batch"]
    with MLflowTracker(gateway.uri, experiment) as tracker:
        log_points(tracker, [1, 2])
    (run,) = readers.runs_of(server_uri, experiment)
    assert gateway.lose_answers == []
    assert readers.from_mlflow(server_uri, run.info.run_id).series == points([1, 2])
    assert len(reports()) == 2


@pytest.mark.parametrize("frozen_at", ["runs/search", "runs/create", "runs/log-batch"])
def test_a_job_that_wakes_up_after_its_successor_leaves_one_run_that_has_ended(
    gateway, server_uri, experiment, frozen_at
):
    from resultbus.trackers.backends.mlflow.destination import MLflowDestination

    def destination(folder):
        settings = {"tracking_uri": gateway.uri, "experiment": experiment, "tags": {"mlflow.source.type": "LOCAL"}}
        unset = dict.fromkeys(["experiment_id", "run_id", "run_name", "log_best_checkpoint"])
        return MLflowDestination(Path(folder).absolute(), settings | unset)

    def let_the_successor_finish(endpoint, body):
        if endpoint == frozen_at:
            gateway.answer_for = lambda endpoint, body: None
            successor.deliver([started, RunStarted("id"), MetricsLogged({"loss": 1.0}, 1), RunEnded("finished")])

    started, frozen, successor = RunStarted("id"), destination("frozen"), destination("successor")
    gateway.answer_for = let_the_successor_finish
    frozen.deliver([started])
    (run,) = readers.runs_of(server_uri, experiment)
    assert (run.info.status, run.data.metrics) == ("FINISHED", {"loss": 1})
    assert frozen.state["run_id"] == successor.state["run_id"] == run.info.run_id


def test_what_the_server_rejects_is_isolated_reported_and_kept_in_the_journal(gateway, server_uri, reports):
    gateway.refuse = b"forbidden"
    with MLflowTracker(gateway.uri) as tracker:
        for step in (1, 2, 3):
            tracker.log_metrics({"loss": step, "forbidden": step}, step)
    assert readers.from_mlflow(server_uri, tracker.run_id).series == points([1, 2, 3])
    (message,) = reports()
    assert "refused the metric 'forbidden'" in message
    (journal,) = Path().glob(".resultbus/*/journal.jsonl")
    assert len(readers.from_journal(journal).series["forbidden"]) == 3


def test_a_deleted_run_only_pauses_since_it_can_be_restored(sqlite_uri, reports):
    with MLflowTracker(sqlite_uri) as tracker:
        assert tracker.flush()
        readers.client(sqlite_uri).delete_run(tracker.run_id)
        log_points(tracker, [1, 2])
        (paused,) = wait_for(reports)
        assert "is deleted" in paused
        readers.client(sqlite_uri).restore_run(tracker.run_id)
    assert readers.from_mlflow(sqlite_uri, tracker.run_id).series == points([1, 2])
    assert len(reports()) == 1


def test_a_frozen_server_holds_up_neither_the_loop_nor_its_end(gateway, server_uri, experiment, reports):
    gateway.thawed.clear()  # Any call that waited for the server would hang this test.
    with MLflowTracker(gateway.uri, experiment, give_up_after=0.2) as tracker:
        log_points(tracker, [1, 2])
    log_points(tracker, [3])
    assert not tracker.flush()
    (message,) = reports()
    gateway.thawed.set()

    assert subprocess.run(shlex.split(message.rpartition("with: ")[2])).returncode == 0
    (run,) = readers.runs_of(server_uri, experiment)
    assert run.info.status == "FINISHED"
    assert readers.from_mlflow(server_uri, run.info.run_id).series == points([1, 2, 3])


def test_a_journal_that_is_taken_away_never_counts_as_delivered(sqlite_uri, reports):
    with MLflowTracker(sqlite_uri) as tracker:
        assert tracker.flush()
        Path(".resultbus").rename("elsewhere")
        log_points(tracker, [1])
        assert not tracker.flush()
    paused, gave_up = reports()
    assert ("was moved or deleted" in paused, "does not have the whole run" in gave_up) == (True, True)
