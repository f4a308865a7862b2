"""One suite for every backend. Each is read back with its real consumer."""

import math
import threading
from pathlib import Path

import numpy as np
import pytest

from resultbus.policies import EarlyStopping
from resultbus.trackers import InvalidValueError, MetricsLogged, WandbTracker, make_tracker, tracker_resolver
from support import INF, NAN, readers, train

pytestmark = pytest.mark.heavy

BACKENDS = ["console", "csv", "journal", "memory", "mlflow-sqlite", "mlflow-server", "tensorboard", "wandb", "multi"]


@pytest.fixture(params=BACKENDS)
def backend(request, capsys):
    """A tracker, and a function that returns what it stored."""
    name, _, store = request.param.partition("-")
    if name == "multi":
        tracker = make_tracker(["memory", {"type": "csv", "path": "all.csv"}])
        return tracker, lambda: readers.from_csv("all.csv")
    if name == "mlflow":
        uri = request.getfixturevalue(f"{store}_uri")
        tracker = make_tracker({"type": name, "tracking_uri": uri})
        return tracker, lambda: readers.from_mlflow(uri, tracker.run_id)
    if name == "wandb":
        return make_tracker({"type": name, "dir": "wb"}), lambda: readers.from_wandb("wb")
    tracker = make_tracker({"type": name, "interval": 0} if name == "console" else name)
    return tracker, {
        "console": lambda: readers.from_console(capsys.readouterr().out),
        "csv": lambda: readers.from_csv(tracker.path),
        "journal": lambda: readers.from_journal(tracker.path),
        "memory": lambda: readers.from_events(tracker.events),
        "tensorboard": lambda: readers.from_tensorboard(tracker.log_dir),
    }[name]


def test_the_suite_covers_every_built_in_backend():
    covered = {tracker_resolver.lookup(name.partition("-")[0]) for name in BACKENDS if name != "multi"}
    assert covered == set(tracker_resolver) - {tracker_resolver.lookup("notify")}  # It stores no values.


def test_values_are_stored_at_their_steps_under_their_full_keys(backend):
    tracker, read = backend
    with tracker:
        tracker.log_metrics({"loss": 0.5, "acc": {"top1": 0.25}}, step=3, prefix="val")
        tracker.log_metrics({"loss": np.float32(0.125)}, step=np.int64(2**40), prefix="val")
    assert read().series == {"val/loss": [(3, 0.5), (2**40, 0.125)], "val/acc/top1": [(3, 0.25)]}


def test_three_calls_without_a_step_make_three_points(backend):
    tracker, read = backend
    with tracker:
        for _ in range(3):
            tracker.log_metrics({"loss": 0.5})
    assert read().series == {"loss": [(1, 0.5), (2, 0.5), (3, 0.5)]}


# wandb's own process writes its file when it sees fit.
@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "wandb"], indirect=True)
def test_flush_makes_everything_readable_while_the_run_goes_on(backend):
    tracker, read = backend
    with tracker:
        tracker.log_metrics({"loss": 1})
        assert tracker.flush()
        assert read().series == {"loss": [(1, 1.0)]}


def test_params_of_several_calls_are_all_stored(backend):
    tracker, read = backend
    with tracker:
        tracker.log_params({"lr": 0.5, "model": {"name": "résnet"}})
        tracker.log_metrics({"loss": 1})
        tracker.log_params({"shuffle": True}, prefix="data")
    assert read().params == {"lr": "0.5", "model/name": "résnet", "data/shuffle": "True"}


def test_non_finite_values_are_stored(backend, reports):
    tracker, read = backend
    with tracker:
        tracker.log_metrics({"nan": NAN, "up": INF, "down": -INF})
    (_, nan), (_, up), (_, down) = (points[0] for points in map(read().series.get, ["nan", "up", "down"]))
    assert math.isnan(nan)
    assert down < -1e308 < 1e308 < up
    assert all("largest finite number" in message for message in reports())


def test_odd_keys_stay_apart(backend, reports):
    tracker, read = backend
    keys = ["hits@10", "hits_10", "Hits@10", "a", "a/b", "/a", "a/", "../a", "ü (%)", 'q"uo,te', "x" * 300]
    with tracker:
        tracker.log_metrics({key: index for index, key in enumerate(keys)})
    assert read().series == {key: [(1, index)] for index, key in enumerate(keys)}
    assert len(reports()) <= 1


def test_the_good_values_of_a_bad_call_are_stored(backend):
    tracker, read = backend
    with tracker, pytest.raises(InvalidValueError, match="'val/note'"):
        tracker.log_metrics({"note": "text", "loss": 2}, prefix="val")
    assert read().series == {"val/loss": [(1, 2.0)]}


def test_listeners_hear_one_event_with_the_original_key_and_value(backend, reports):
    tracker, _ = backend
    heard = []
    tracker.bus.subscribe(heard.append, event_type=MetricsLogged)
    stopper = EarlyStopping(tracker, "hits@10", mode="max", patience=1)
    with tracker:
        tracker.log_metrics({"hits@10": 0.1})
        tracker.log_metrics({"hits@10": 0.1 + 1e-12})  # A tie in float32.
        assert stopper() is None
    assert [event.metrics for event in heard] == [{"hits@10": 0.1}, {"hits@10": 0.1 + 1e-12}]
    assert len(reports()) <= 1


def test_nothing_is_lost_between_threads(backend):
    tracker, read = backend

    def log(key):
        for value in range(50):
            tracker.log_metrics({key: value})

    threads = [threading.Thread(target=log, args=(key,)) for key in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    tracker.end_run()
    assert read().series == {key: [(value + 1, value) for value in range(50)] for key in "abcd"}


def test_a_value_logged_after_the_end_joins_that_run(backend):
    tracker, read = backend
    with tracker:
        tracker.log_metrics({"loss": 1})
    tracker.log_metrics({"test": 2})
    if isinstance(tracker, WandbTracker):  # It stays open for more of them.
        tracker.flush()
    assert read().series == {"loss": [(1, 1.0)], "test": [(1, 2.0)]}


def test_ending_releases_threads_and_files(backend, tmp_path):
    tracker, _ = backend
    threads = set(threading.enumerate())
    with tracker:
        tracker.log_metrics({"loss": 1})
    tracker.end_run()
    tracker.log_metrics({"late": 1})
    if isinstance(tracker, WandbTracker):
        tracker.flush()
    # The helper process waits a little for a next run.
    assert {thread.name for thread in set(threading.enumerate()) - threads} <= {"resultbus-helper"}
    open_files = {link.resolve() for link in Path("/dev/fd").iterdir()}
    assert [path for path in open_files if path.is_relative_to(tmp_path)] == []


def test_a_run_shows_its_values_and_why_it_stopped(backend):
    tracker, read = backend
    run, _ = train([2, 1, 3, 4, 0], trackers=[tracker], stop=[{"type": "early_stopping", "patience": 2}])
    stored = read()
    assert stored.series == {"loss": [(1, 2.0), (2, 1.0), (3, 3.0), (4, 4.0)]}
    assert run.stop.message in stored.notes
    assert "checkpoints/step-00000002" in stored.notes
