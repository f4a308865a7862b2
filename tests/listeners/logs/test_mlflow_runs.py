import math
import sys
from pathlib import Path

import pytest
from mlflow.entities import Metric

from resultbus.listeners import LogError, read_log
from resultbus.listeners.logs import mlflow as mlflow_logs
from resultbus.listeners.logs import mlflow_server
from resultbus.trackers import MLflowTracker
from support import contents, log_points, points, readers
from support.logs import append, poller, series
from support.servers import MLFLOW_PYTHON

pytestmark = pytest.mark.heavy

START = 1_700_000_000_000


class StoredRun:
    """A run that MLflow's own client writes, and what names it as a log."""

    def __init__(self, uri, name):
        self.client = readers.client(uri)
        info = self.client.create_run(self.client.create_experiment(name), run_name=name).info
        self.id = info.run_id
        self.source = f"mlruns/{info.experiment_id}/{self.id}" if uri.endswith("mlruns") else f"{uri}#{self.id}"

    def log(self, steps, key="loss", omitted=False):
        self.client.log_batch(self.id, [Metric(key, step, START + step, 0 if omitted else step) for step in steps])


@pytest.fixture(params=["server_uri", "sqlite_uri", "mlruns"])
def run(request, experiment, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setattr(mlflow_logs, "SETTLING_SECONDS", 0)
    monkeypatch.setattr(mlflow_server, "PAGE_POINTS", 4)
    return StoredRun(
        str(Path("mlruns").absolute()) if request.param == "mlruns" else request.getfixturevalue(request.param),
        experiment,
    )


def test_a_run_is_read_in_the_order_of_logging_with_its_times_and_is_not_changed(run):
    run.log([9, 3, 10, 1, 2, 8, 7, 6, 5, 4])
    run.log([2, 1], key="a/b", omitted=True)
    run.client.log_batch(run.id, [Metric("odd", value, START, step) for step, value in [(1, math.nan), (2, math.inf)]])
    run.client.log_param(run.id, "lr", 0.1)
    before = contents(".")
    events = list(read_log(run.source))
    stored = readers.from_events(events)
    assert repr(stored.series.pop("odd")) == repr([(1, math.nan), (2, math.inf)])
    assert (stored.series, stored.params) == (points(range(1, 11)) | {"a/b": [(1, 1), (2, 2)]}, {"lr": "0.1"})
    assert (events[-1].time, contents(".")) == ((START + 10) / 1000, before)


def test_a_follower_gets_what_is_new_and_after_a_late_point_the_later_ones_again(run):
    poll = poller(run.source, "loss")
    assert poll() == {}
    run.log([1, 2, 4])
    assert poll() == points([1, 2, 4])
    run.log([6, 5])
    assert (poll(), poll()) == (points([5, 6]), {})
    run.log([3, 7])
    assert poll() == points([3, 4, 5, 6, 7])


def test_a_point_waits_for_those_before_it(run, monkeypatch):
    poll = poller(run.source, "loss")
    monkeypatch.setattr(mlflow_logs, "SETTLING_SECONDS", math.inf)
    run.log([1, 3])
    assert poll() == {}
    run.log([2])
    monkeypatch.setattr(mlflow_logs, "SETTLING_SECONDS", 0)
    assert poll() == points([1, 2, 3])


def test_a_poll_of_a_server_asks_only_for_the_new_points_and_outlasts_an_outage(
    gateway, experiment, monkeypatch, reports
):
    monkeypatch.setattr(mlflow_logs, "SETTLING_SECONDS", 0)
    monkeypatch.setattr(mlflow_server, "PAGE_POINTS", 4)
    run = StoredRun(gateway.uri, experiment)
    run.log(range(1, 40))
    poll = poller(run.source, "loss")
    poll()
    run.log([40])
    gateway.status = 503
    assert (poll(), poll(), len(reports())) == ({}, {}, 1)
    gateway.status, gateway.requests = None, []
    assert poll() == points([40])
    # An old server has no pages, and is asked for the whole history.
    histories = ["metrics/get-history"] * (1 if sys.executable == MLFLOW_PYTHON else 2)
    assert [endpoint for endpoint, _, _ in gateway.requests] == ["runs/get", *histories]


def test_each_way_to_name_a_run_and_the_keys_that_we_had_to_rename(
    server_uri, sqlite_uri, experiment, monkeypatch, reports
):
    sources = []
    for uri in (server_uri, sqlite_uri):
        with MLflowTracker(uri, experiment, run_name=f"it's {experiment}") as tracker:
            log_points(tracker, [1])
            tracker.log_metrics({"hits@10": 2})
        sources += [
            f"{uri}#{tracker.run_id}",
            f"{uri}#it's {experiment}",
            *[tracker.views()[0][1]] * (uri == server_uri),
        ]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", sqlite_uri)
    for source in [*sources, "store/mlflow.db", f"store/mlflow.db#{tracker.run_id}", f"runs:/{tracker.run_id}"]:
        assert series(source) == points([1]) | {"hits@10": [(1, 2)]}
    reports()


def test_a_run_that_is_not_named_or_not_there_is_refused(sqlite_uri, server_uri):
    first = StoredRun(sqlite_uri, "first")
    StoredRun(sqlite_uri, "second")
    with pytest.raises(LogError, match=rf"holds several runs; add #ID or #NAME.*{first.id} \(first\)"):
        series("store/mlflow.db")
    with pytest.raises(LogError, match="has no such run"):
        series("store/mlflow.db#third")
    with pytest.raises(LogError, match=r"^http://me:\*\*\*@.*has no such run") as error:
        series(f"{server_uri.replace('//', '//me:secret@')}#{'0' * 32}")
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("run", ["mlruns"], indirect=True)
def test_a_torn_line_in_a_runs_folder_is_waited_for(run):
    run.log([1])
    append(Path(run.source, "metrics/loss"), f"{START + 2} 2.0")
    poll = poller(f"mlruns#{run.id}")
    assert poll() == points([1])
    append(Path(run.source, "metrics/loss"), " 2\n")
    assert poll() == points([2])
