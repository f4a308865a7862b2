"""What MLflow will not take holds nothing else up, and what it cannot take for now is never lost."""

import json
from pathlib import Path

import pytest

from resultbus.common.errors import ResultbusError
from resultbus.listeners import read_log
from resultbus.trackers import MLflowTracker
from resultbus.trackers.delivery import feed as feeds
from resultbus.trackers.delivery.sync import saved_feeds
from resultbus.trackers.delivery.worker import Delivery
from support import NAN, log_points, points, quiet_run, readers
from support.mlflow_runs import deliver, logged_offline, move_cursor, only_run
from support.servers import Gateway, running_mlflow_server

pytestmark = pytest.mark.heavy

BAD_REQUEST = 400, {"error_code": "BAD_REQUEST", "message": "bad value"}
INTERNAL_ERROR = 500, {"error_code": "INTERNAL_ERROR", "message": "[Errno 28] No space left on device"}
TOO_LARGE = 413, b"<html>Request Entity Too Large</html>"
NO_CONNECTION = 400, {"error_code": "BAD_REQUEST", "message": "QueuePool limit (https://sqlalche.me/e/20/3o7r)"}


@pytest.fixture(scope="module")
def server_on_files(tmp_path_factory):
    with running_mlflow_server(tmp_path_factory.mktemp("files"), store="mlruns") as uri:
        yield uri


@pytest.fixture(params=["folder", "server"])
def file_store(request, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    return (
        request.getfixturevalue("server_on_files") if request.param == "server" else Path("mlruns").absolute().as_uri()
    )


def for_batches(answer, condition=lambda body: True):
    return lambda endpoint, body: answer if endpoint == "runs/log-batch" and condition(body) else None


def batches(gateway):
    return [body for endpoint, body, _ in gateway.requests if endpoint == "runs/log-batch"]


def test_keys_that_cannot_be_files_arrive_in_a_file_store_each_point_once(file_store, experiment, reports):
    keys = ["loss", "loss/kl", "loss/hits@10", "val/acc", "val", "損" * 100, "later"]
    config = {"dir": "run", "resume": True, "may_change": "optimizer/lr", "checkpoints": False}
    config["trackers"] = {"type": "mlflow", "tracking_uri": file_store, "experiment": experiment}
    for steps, lr in (([1, 2], 0.1), ([3], 0.2)):
        run, _ = quiet_run(**config, tags={"team": "a", "team/lead": "b"})
        with run:
            run.log_params({"optimizer": "adam", "optimizer/lr": lr})
            for step in steps:
                run.log_metrics(dict.fromkeys(keys, step), step)
    remote, stored = only_run(file_store, experiment)
    assert (remote.info.status, stored.series) == ("FINISHED", {key: [(1, 1), (2, 2), (3, 3)] for key in keys})
    assert stored.params.items() >= {"optimizer": "adam", "optimizer/lr": "0.1"}.items()
    assert {"a", "b", "0.2"} <= set(remote.data.tags.values())
    assert {"loss", "val/acc", "later"} <= set(remote.data.metrics)
    assert readers.from_events(read_log(f"{file_store}#{remote.info.run_id}")).series == stored.series
    assert all("MLflow stores" in message or "cannot change a param" in message for message in reports())


@pytest.mark.parametrize("cursor", ["at the start", "halfway", "lost"])
def test_what_sync_sends_again_is_stored_once_in_a_file_store(file_store, experiment, reports, cursor):
    expected = [(1, 0.5), (1, 0.75), (2, NAN), *((step, 1.0) for step in range(3, 1200))]
    with logged_offline(file_store, experiment, reports) as run:
        for step, value in [expected[1], expected[2], expected[0], *expected[3:]]:
            run.log_metrics({"loss": value}, step)
    (path,) = run.dir.glob("delivery/*.json")
    untouched = path.read_text()
    saved_feeds(run.dir)[0].advance()
    halfway = path.read_text()
    deliver(run.dir)
    if cursor == "at the start":
        move_cursor(run.dir, 0)
    else:
        path.write_text(halfway if cursor == "halfway" else untouched)
    deliver(run.dir)
    assert repr(only_run(file_store, experiment)[1].series) == repr({"loss": expected})


def test_a_lost_answer_doubles_no_point_in_a_file_store(server_on_files, experiment):
    with Gateway(server_on_files) as gateway, MLflowTracker(gateway.uri, experiment) as tracker:
        assert tracker.flush()
        gateway.lose_answers = ["runs/log-batch"]
        log_points(tracker, [1, 2])
    assert (gateway.lose_answers, only_run(server_on_files, experiment)[1].series) == ([], points([1, 2]))


def test_a_feed_leaves_the_batch_to_the_holder_of_the_turn_unless_that_one_hangs(sqlite_uri, reports, monkeypatch):
    monkeypatch.setattr(feeds, "_WAIT_FOR_TURN_SECONDS", 0)
    with logged_offline(sqlite_uri, "e", reports) as run:
        log_points(run, [1])
    (holder,), (other,) = saved_feeds(run.dir), saved_feeds(run.dir)
    with holder._turn():
        assert (other.advance(), other.advance(), other.position) == (True, True, 0)
        monkeypatch.setattr(feeds, "_LONGEST_TURN_SECONDS", -1)
        while other.advance():
            pass
    assert only_run(sqlite_uri, "e")[1].series == points([1])


def test_keys_keep_their_names_in_a_database_that_fails_for_a_moment(sqlite_uri, reports, monkeypatch):
    from mlflow import MlflowClient, MlflowException

    with logged_offline(sqlite_uri, "e", reports) as run:
        run.log_metrics({"loss": 1, "loss/kl": 2})
    log_batch, failed = MlflowClient.log_batch, []

    def flaky(client, run_id, metrics, **entries):
        keys = [each.key for each in [*metrics, *entries["params"], *entries["tags"]]]
        if "loss/kl" in keys and failed.count(["loss/kl"]) < 2:  # Until it has been narrowed down, and once more.
            failed.append(keys)
            raise MlflowException("the connection was reset")
        log_batch(client, run_id, metrics, **entries)

    monkeypatch.setattr(MlflowClient, "log_batch", flaky)
    deliver(run.dir)
    assert only_run(sqlite_uri, "e")[0].data.metrics == {"loss": 1, "loss/kl": 2}


def test_a_bad_request_is_narrowed_down_to_its_entry(gateway, server_uri, experiment, reports):
    gateway.answer_for = for_batches(BAD_REQUEST, lambda body: b"poison" in body)
    with logged_offline(gateway.uri, experiment, reports) as run:
        run.log_params({"note": "poison", "lr": 1})
        log_points(run, range(1, 20))
    deliver(run.dir)
    remote, stored = only_run(server_uri, experiment)
    assert (remote.info.status, stored.series, stored.params["lr"]) == ("FINISHED", points(range(1, 20)), "1")
    (message,) = reports()
    assert "refused the param 'note'" in message


def test_a_long_name_and_a_nul_arrive_in_the_form_that_the_store_takes(gateway, server_uri, experiment, reports):
    """The gateway answers as PostgreSQL makes MLflow answer. `make compat` has the real one."""

    def answer_for(endpoint, body):
        tags = json.loads(body).get("tags", []) if endpoint == "runs/log-batch" else []
        if any(tag["key"] == "mlflow.runName" and len(tag["value"]) > 250 for tag in tags):
            return BAD_REQUEST
        return INTERNAL_ERROR if b"\\u0000" in body else None

    gateway.answer_for = answer_for
    with logged_offline(gateway.uri, experiment, reports, name="n" * 300) as run:
        run.log_params({"pad": "a\0b"})
        log_points(run, [1])
    deliver(run.dir)
    remote, stored = only_run(server_uri, experiment)
    assert (remote.info.run_name, remote.data.tags["resultbus.name"]) == ("n" * 250, "n" * 300)
    assert (stored.params["pad"], stored.series, len(reports())) == ("a␀b", points([1]), 2)


def test_a_proxy_with_a_small_limit_gets_smaller_requests(gateway, server_uri, experiment, reports):
    gateway.answer_for = lambda _, body: TOO_LARGE if len(body) > 20_000 else None
    with logged_offline(gateway.uri, experiment, reports) as run:
        run.log_params({"essay": "é" * 5000})
        log_points(run, range(1, 2501))
    deliver(run.dir)
    remote, stored = only_run(server_uri, experiment)
    assert (remote.info.status, stored.series) == ("FINISHED", points(range(1, 2501)))
    assert sum(len(body) > 20_000 and b'"loss"' in body for body in batches(gateway)) <= 3, "it remembers the limit"
    (message,) = reports()
    assert "refused the param 'essay'" in message


def test_a_checkpoint_that_is_too_large_for_a_proxy_does_not_keep_the_run_open(gateway, experiment, reports):
    gateway.answer_for = lambda endpoint, _: TOO_LARGE if "best_checkpoint" in endpoint else None
    settings = {"type": "mlflow", "tracking_uri": gateway.uri, "experiment": experiment, "log_best_checkpoint": True}
    run, _ = quiet_run(trackers=settings)
    with run:
        for _ in run.steps(1):
            run.log_metrics({"loss": 1})
    assert run.flush()
    (message,) = reports()
    assert "refused the checkpoint step-00000001" in message


@pytest.mark.parametrize(
    "refusal",
    [
        {"error_code": "QUOTA_EXCEEDED", "message": "too many"},
        {"error_code": "BAD_REQUEST", "message": "exceeded the maximum. To raise this quota please contact support"},
    ],
    ids=["by code", "by message"],
)
def test_a_quota_is_filled_and_the_run_still_ends(gateway, server_uri, experiment, reports, refusal):
    room = 300

    def answer_for(endpoint, body):
        nonlocal room
        wanted = len(json.loads(body).get("metrics", [])) if endpoint == "runs/log-batch" else 0
        if wanted > room:
            return 400, refusal
        room -= wanted
        return None

    gateway.answer_for = answer_for
    with logged_offline(gateway.uri, experiment, reports) as run:
        log_points(run, range(1, 2001))
    (feed,) = deliver(run.dir)
    remote, stored = only_run(server_uri, experiment)
    assert (remote.info.status, stored.series, feed.destination.rejected) == ("FINISHED", points(range(1, 301)), 1700)
    assert len(batches(gateway)) < 40
    (message,) = reports()
    assert "over its quota" in message


@pytest.mark.parametrize(
    "outage",
    [
        for_batches(INTERNAL_ERROR),
        for_batches(BAD_REQUEST),
        for_batches(TOO_LARGE),
        for_batches((403, {"error_code": "PERMISSION_DENIED", "message": "read only"})),
        for_batches(INTERNAL_ERROR, lambda body: b'"metrics"' in body),
        for_batches(NO_CONNECTION, lambda body: b'"metrics"' in body),
        lambda *_: (400, {"error_code": "INVALID_PARAMETER_VALUE", "message": "no such workspace"}),
    ],
    ids=["500", "400", "413", "403", "500 for metrics", "no connection for metrics", "invalid for all"],
)
def test_a_server_that_fails_on_writes_for_a_while_loses_nothing(gateway, server_uri, experiment, reports, outage):
    with logged_offline(gateway.uri, experiment, reports) as run:
        deliver(run.dir)
        run.log_params({"lr": 1})
        log_points(run, [1, 2, 3])
    gateway.answer_for = outage
    for _ in range(2):
        with pytest.raises(
            Exception, match=r"400|413|too many 500|INTERNAL_ERROR|BAD_REQUEST|PERMISSION_DENIED|INVALID"
        ):
            deliver(run.dir)
    gateway.answer_for = lambda *_: None
    deliver(run.dir)
    remote, stored = only_run(server_uri, experiment)
    assert (remote.info.status, stored.series, stored.params["lr"]) == ("FINISHED", points([1, 2, 3]), "1")


def test_an_entry_that_fails_without_a_reason_waits_while_the_rest_arrives(gateway, server_uri, experiment, reports):
    gateway.answer_for = for_batches(INTERNAL_ERROR, lambda body: b"poison" in body)
    with logged_offline(gateway.uri, experiment, reports) as run:
        run.log_metrics({"poison": NAN}, 1)
        log_points(run, range(1, 1201))
    with pytest.raises(ResultbusError, match="fails on the metric 'poison'"):
        deliver(run.dir)
    remote, stored = only_run(server_uri, experiment)
    assert (remote.info.status, stored.series) == ("FINISHED", points(range(1, 1201)))

    assert not Delivery(saved_feeds(run.dir)[0]).finish(0.2), "`sync` does not call the run whole"
    reports()
    gateway.answer_for = lambda *_: None
    assert Delivery(saved_feeds(run.dir)[0]).finish(60)
    assert repr(only_run(server_uri, experiment)[1].series["poison"]) == repr([(1, NAN)])
    reports()
