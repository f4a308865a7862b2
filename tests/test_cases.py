"""What goes wrong for users of other tools, each reduced to a small input with its right result."""

from functools import partial
from pathlib import Path

import pytest

from resultbus.listeners import MetricSelection, MissingMetricError
from resultbus.policies import BestCheckpointKeeper, BestCheckpointSchedule, EarlyStopping
from resultbus.trackers import ConfigError, MemoryTracker, MLflowTracker, ResultbusWarning, TensorBoardTracker
from support import LOSS, NAN, first_stop, kept, quiet_run, readers, run_python, train

EVERY_STEP = {"type": "every", "frequency": 1}


def early_stopping(**settings):
    return [{"type": "early_stopping", **settings}]


@pytest.mark.parametrize(("settings", "step"), [({"patience": 3}, 20), ({"patience_steps": 10}, 15)])
def test_patience_counts_evaluations_and_patience_steps_counts_steps(settings, step):
    stopper = partial(EarlyStopping, metric_selection=LOSS, **settings)
    assert first_stop(stopper, [1, 2, 2, 2], steps=[5, 10, 15, 20]).step == step


def test_a_stall_that_was_made_good_before_min_steps_never_stops():
    run, _ = train([5, 6, 7, 4, 3, 2, 1], stop=early_stopping(patience=2, min_steps=6))
    assert (run.stop, run.best.step) == (None, 7)


def test_a_lucky_value_in_the_warm_up_is_ignored():
    run, _ = train([1, 5, 6, 4, 3, 2], monitor=LOSS | {"warmup_steps": 3}, stop=early_stopping(patience=2))
    assert (run.stop, run.best_checkpoint.step) == (None, 6)


def test_the_delta_never_affects_which_checkpoint_is_best():
    run, _ = train([4, 3.75, 3.875, 0], stop=early_stopping(patience=2, min_delta=0.5))
    assert (run.stop.step, run.best, run.best_checkpoint.step) == (3, (2, 3.75), 2)


def test_gains_below_the_delta_add_up_to_an_improvement():
    run, _ = train([10 - 0.25 * n for n in range(40)], stop=early_stopping(patience=3, min_delta=0.625))
    assert (run.stop, run.best.step) == (None, 40)


def test_the_stop_says_how_close_the_metric_came_and_how_much_was_needed():
    stopper = partial(EarlyStopping, metric_selection="loss", mode="max", patience=2, min_relative_delta=0.01)
    stop = first_stop(stopper, [0.500, 0.502, 0.504])
    assert stop.step == 3
    assert (
        "by more than 0.005 for 2 evaluations. Best: 0.504 at step 3. Last improvement that counted: 0.5"
        in stop.message
    )


def test_a_metric_that_is_never_logged_is_not_silent():
    values, monitor, stop = [{"eval_loss": 1}] * 3, {"metric": "f1", "mode": "max"}, early_stopping(patience=1)
    with pytest.warns(ResultbusWarning, match="'f1'.*'eval_loss'") as warned:
        run, _ = train(values, monitor=monitor, stop=stop)
    assert (len(warned), run.stop, kept(run)) == (1, None, [3])
    with pytest.raises(MissingMetricError, match=r"'f1'.*'eval_loss'"):
        train(values, monitor=monitor | {"expect_within": 2}, stop=stop)


@pytest.mark.parametrize(("smooth", "step"), [(None, 6), ({"median": 3}, None)])
def test_a_median_sees_past_one_lucky_value(smooth, step):
    run, _ = train([10, 9, 2, 8, 7, 6, 5, 4], monitor=LOSS | {"smooth": smooth}, stop=early_stopping(patience=3))
    assert (run.stop and run.stop.step) == step


@pytest.mark.parametrize(
    "build",
    [
        lambda: MetricSelection("mape"),
        lambda: EarlyStopping(MemoryTracker(), "mape", patience=1),
        lambda: BestCheckpointSchedule(MemoryTracker(), "mape"),
        lambda: BestCheckpointKeeper(MemoryTracker(), "mape"),
        lambda: quiet_run(monitor={"metric": "mape"}),
    ],
)
def test_the_direction_is_never_guessed(build):
    with pytest.raises(ConfigError, match="mode: missing"):
        build()


def test_nan_is_never_best():
    run, _ = train([NAN, 2, 1], checkpoints={"save": EVERY_STEP, "keep": "best"})
    assert (kept(run), run.best_checkpoint.step) == ([3], 3)


def test_a_checkpoint_is_ranked_by_its_own_value():
    run, model = train([None, 5, None, 1, None, 3, None, 4], checkpoints={"save": {"type": "every", "frequency": 2}})
    assert run.restore("best").step == model.weights == 4


def test_the_best_and_the_last_are_both_kept():
    run, _ = train([1, 2, 3, 4], checkpoints={"save": EVERY_STEP, "keep": ["best", "last"]})
    assert kept(run) == [1, 4]


def test_the_best_of_two_metrics_and_the_last_are_each_written_once():
    values = [{"loss": loss, "accuracy": accuracy} for loss, accuracy in [(1, 0.1), (2, 0.9), (3, 0.5), (4, 0.4)]]
    best_of_each = ["best", {"type": "best", "monitor": {"metric": "accuracy", "mode": "max"}}]
    run, model = train(values, checkpoints={"save": best_of_each, "keep": [*best_of_each, "last"]})
    assert kept(run) == model.saves == [1, 2, 4]


def test_the_users_own_folders_among_the_checkpoints_are_never_deleted():
    theirs = [Path("run/checkpoints", name, "weights") for name in ("mine", "step-00000000", "step-00000002")]
    for path in theirs:
        path.parent.mkdir(parents=True)
        path.write_text("precious")
    run, _ = train([3, 2, 1], dir="run")
    assert [checkpoint.step for checkpoint in run.checkpoints] == [3]
    assert [path.read_text() for path in theirs] == ["precious"] * 3


@pytest.mark.heavy
@pytest.mark.parametrize("store", ["sqlite_uri", "server_uri"])
def test_a_long_param_and_a_changed_one_can_be_found_and_cost_nothing_else(store, request, reports):
    uri, long = request.getfixturevalue(store), "x" * 6999 + "!"
    with MLflowTracker(uri) as first:
        first.log_params({"prompt": long, "lr": 1})
    with MLflowTracker(uri, run_id=first.run_id) as resumed:
        resumed.log_params({"lr": 0.1, "new": "kept"})
        resumed.log_metrics({"loss": 1})
    data = readers.client(uri).get_run(first.run_id).data
    assert (data.metrics, data.params) == ({"loss": 1}, {"prompt": long[:6000], "lr": "1", "new": "kept"})
    assert (data.tags["resultbus.param.prompt"], data.tags["resultbus.param.lr"]) == (long, "0.1")
    cut, changed = reports()
    assert "'resultbus.param.prompt'" in cut
    assert "'resultbus.param.lr'" in changed


@pytest.mark.heavy
@pytest.mark.parametrize("store", ["sqlite_uri", "server_uri"])
def test_keys_that_mlflow_refuses_are_stored_apart(store, request, reports):
    uri = request.getfixturevalue(store)
    with MLflowTracker(uri) as tracker:
        schedule = BestCheckpointSchedule(tracker, "hits@10", mode="max")
        tracker.log_metrics({"ok": 1, "hits@10": 2, "hits_10": 3})
    assert schedule.listener.best == 2
    assert readers.from_mlflow(uri, tracker.run_id).series == {"ok": [(1, 1)], "hits@10": [(1, 2)], "hits_10": [(1, 3)]}
    (message,) = reports()
    assert "stores 'hits@10' as 'hits_10-" in message


def test_params_are_in_the_hparams_tab_of_the_same_run():
    with TensorBoardTracker("tb") as tracker:
        tracker.log_params({"lr": 1, "layers": [1, 2]})
        tracker.log_metrics({"loss": 0.5})
    assert not any(path.is_dir() for path in Path("tb").iterdir())
    assert readers.hparams("tb") == {"lr": 1, "layers": "[1, 2]"}
    assert readers.from_tensorboard("tb").series == {"loss": [(1, 0.5)]}


@pytest.mark.parametrize("make", ["start({'dir': 'runs/a', 'trackers': trackers})", "make_tracker(trackers)"])
def test_a_script_that_closes_nothing_loses_nothing(make, server_uri, tmp_path):
    result = run_python(f"""
        from resultbus.trackers import make_tracker
        from resultbus.training import start

        on_server = {{"type": "mlflow", "tracking_uri": "{server_uri}", "experiment": "{tmp_path.name}"}}
        trackers = ["console", "csv", "journal", "tensorboard", {{"type": "mlflow", "experiment": "e"}}, on_server]
        tracker = {make}
        for step in range(1, 11):
            tracker.log_metrics({{"loss": step}})
    """)
    (folder,) = Path("runs").glob("*/tensorboard/..")
    (database,) = Path().absolute().rglob("mlflow.db")
    stored = [
        readers.from_console(result.stdout),
        readers.from_csv(folder / "metrics.csv"),
        readers.from_journal(folder),
        readers.from_tensorboard(folder / "tensorboard"),
    ]
    for uri, experiment in [(f"sqlite:///{database}", "e"), (server_uri, tmp_path.name)]:
        (run,) = readers.runs_of(uri, experiment)
        assert run.info.status == "FINISHED"
        stored.append(readers.from_mlflow(uri, run.info.run_id))
    assert [backend.series for backend in stored] == [{"loss": [(step, step) for step in range(1, 11)]}] * 6


def test_swapping_the_trackers_changes_no_decision(sqlite_uri):
    def decisions(trackers):
        values = [0.5, 0.1 + 1e-12, 0.1, NAN, 0.3, 0.2, 0]
        keep = {"type": "best", "keep": 2}
        run, _ = train(values, trackers=trackers, stop=early_stopping(patience=3), checkpoints={"keep": keep})
        return (
            run.stop,
            run.best,
            [(path.name, (path / "model.pkl").read_bytes()) for path in sorted(run.dir.glob("*/step-*"))],
        )

    stop, best, checkpoints = decisions(["tensorboard"])
    assert (stop, best, checkpoints) == decisions([{"type": "mlflow", "tracking_uri": sqlite_uri}, "console"])
    assert (stop.step, best.step, len(checkpoints)) == (6, 3, 3)


@pytest.mark.parametrize("again", [1, 0.5])
def test_evaluating_the_best_weights_under_the_last_step_changes_nothing(again):
    run, model = quiet_run()
    with run:
        for step in run.steps(3):
            model.weights = step
            run.log_metrics({"loss": step})
        run.restore("best")
        run.log_metrics({"loss": again}, step=3)
        run.checkpoint(3)
    assert (run.best, run.best_checkpoint.step, kept(run), model.saves) == ((1, 1), 1, [1, 3], [1, 3])
    assert readers.from_journal(run.dir).series["loss"][-1] == (3, again)
