import math
from contextlib import nullcontext

import pytest

from resultbus.listeners import MetricSelection, MissingMetricError, ResultListenerAdapter
from resultbus.policies.build import policies_outside_a_run
from resultbus.trackers import MemoryTracker, ResultbusWarning
from support import INF, LOSS, NAN


def listening(values=(), metric="loss", **settings):
    tracker = MemoryTracker()
    listener = ResultListenerAdapter(tracker, MetricSelection(metric, **{"mode": "min"} | settings))
    for value in values:
        tracker.log_metrics({metric: value})
    return tracker, listener


@pytest.mark.parametrize(("mode", "best", "best_step"), [("min", 1, 3), ("max", 3, 2)])
def test_the_best_is_finite_and_a_tie_goes_to_the_earlier_step(mode, best, best_step):
    _, listener = listening([NAN, 3, 1, 1, 3, INF, -INF], mode=mode)
    assert (listener.best, listener.best_step, listener.last_step) == (best, best_step, 7)
    assert [step for step in range(9) if listener.is_best(step)] == [best_step]


def test_before_any_value_there_is_no_best():
    _, listener = listening()
    assert (listener.best, listener.best_step, listener.last_step, listener.is_best(1)) == (None, None, None, False)


def test_it_subscribes_without_patching_and_detaches():
    tracker, listener = listening([2])
    assert "log_metrics" not in vars(tracker)
    listener.detach()
    tracker.log_metrics({"loss": 1})
    tracker.end_run()
    assert listener.best == 2


def test_a_repeated_step_replaces_its_value_without_a_warning():
    tracker, listener = listening([2, 1])
    tracker.log_metrics({"loss": 3}, 2)
    assert (listener.best, listener.best_step) == (2, 1)


def test_an_earlier_step_replaces_the_values_from_there_on_with_one_warning():
    tracker, listener = listening([5, 4, 1, 0])
    ResultListenerAdapter(tracker, "loss", mode="max")
    with pytest.warns(ResultbusWarning, match="went back from step 4 to step 3") as warned:
        tracker.log_metrics({"loss": 6}, 3)
    tracker.log_metrics({"loss": 7}, 2)
    assert (listener.best, listener.best_step, listener.last_step) == (5, 1, 2)
    assert [warning.filename for warning in warned] == [__file__]


@pytest.mark.parametrize(
    ("smooth", "expected"),
    [({"mean": 2}, [8, 6, 2, 3]), ({"median": 3}, [8, 6, 4, 4]), ({"ema": 0.75}, [8, 7, 5.25, 5.4375])],
)
def test_smoothing_trails_starts_after_warm_up_and_lets_non_finite_values_through(smooth, expected):
    _, listener = listening([100, 8, 4, NAN, 0, 6], smooth=smooth, warmup_steps=1)
    assert [listener.view.value_at(step) for step in (1, 2, 3, 5, 6)] == [None, *expected]
    assert math.isnan(listener.view.value_at(4))
    assert listener.best == min(expected)


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("smooth", [{"mean": 7}, {"median": 4}, {"ema": 0.9}])
@pytest.mark.parametrize("value", [0.1, 0.7, 1.7e308])
def test_rounding_never_makes_a_flat_series_gain(mode, smooth, value):
    _, listener = listening([value] * 12, mode=mode, smooth=smooth)
    assert (listener.best, listener.best_step) == (value, 1)


def test_another_run_on_the_same_tracker_starts_anew():
    tracker, listener = listening([1])
    tracker.end_run()
    assert listener.best == 1
    tracker.start_run()
    tracker.log_metrics({"loss": 5}, 10)
    assert listener.best == 5


@pytest.mark.parametrize("logged", ["val_loss", "Val/Loss", "val.loss", "valLoss", "valid/loss", "validation_loss"])
def test_asking_raises_if_the_metric_is_logged_in_another_spelling_unless_it_is_said_to_come_later(logged):
    tracker, listener = listening(metric="val/loss")
    patient = ResultListenerAdapter(tracker, {"metric": "val/loss", "mode": "min", "expect_within": 9})
    tracker.log_metrics({logged: 1})
    with pytest.raises(MissingMetricError, match=f"'val/loss' has not been logged, but '{logged}' has"):
        listener.is_best(1)
    assert not patient.is_best(1)
    tracker.log_metrics({"val/loss": 1})
    assert listener.is_best(1)


@pytest.mark.parametrize("logged", ["eval_loss", "test/loss", "val/los"])
def test_asking_warns_once_of_a_look_alike(logged):
    tracker, listener = listening(metric="val/loss")
    other = ResultListenerAdapter(tracker, "val/loss", mode="min")
    tracker.log_metrics({logged: 1})
    with pytest.warns(ResultbusWarning, match=f"'val/loss' has not been logged, but '{logged}' has"):
        assert not listener.is_best(1)
    assert not listener.is_best(1)
    assert not other.is_best(1)
    tracker.log_metrics({"val/loss": 1})


@pytest.mark.parametrize("logged", ["train/loss", "train_loss", "val/aux_loss", "lr"])
def test_a_sparse_evaluation_is_no_cause_for_a_warning(logged):
    tracker, listener = listening(metric="val/loss")
    with tracker:
        tracker.log_metrics({logged: 1})
        assert not listener.is_best(1)
        tracker.log_metrics({"val/loss": 1, "val_loss": 1}, 2)
        assert listener.is_best(2)


@pytest.mark.parametrize("metric", ["val_loss", "eval_loss", "val/loss"])
def test_a_plain_loss_is_no_look_alike(metric):
    tracker, listener = listening(metric=metric)
    tracker.log_metrics({"loss": 1})
    assert not listener.is_best(1)
    listener.detach()


def test_an_evaluation_before_training_is_no_look_alike_of_the_training_loss():
    tracker, listener = listening(metric="train/loss")
    tracker.log_metrics({"val/loss": 1}, 0)
    assert not listener.is_best(0)
    listener.detach()


def test_a_run_that_ends_without_the_metric_lists_the_closest_keys_first():
    tracker, _ = listening(metric="val/loss")
    tracker.log_metrics({"lr": 1, "train/loss": 1, "val/los": 1})
    with pytest.warns(ResultbusWarning, match="closest keys are 'val/los', 'train/loss', 'lr'"):
        tracker.end_run()


def test_past_expect_within_asking_is_an_error_but_a_warm_up_value_counts_as_logged():
    tracker, listener = listening(expect_within=2, warmup_steps=10)
    assert not listener.is_best(2)
    with pytest.raises(MissingMetricError, match="'loss' was not logged within 2 steps; no metric was logged"):
        listener.is_best(3)
    tracker.log_metrics({"loss": 1})
    assert not listener.is_best(3)
    listener.detach()


@pytest.mark.parametrize("epochs", [range(5), range(5, 30, 5)], ids=["from zero", "sparse"])
def test_asking_about_other_steps_than_are_logged_warns(epochs):
    tracker, listener = listening()

    def loop():
        for epoch in epochs:
            tracker.log_metrics({"loss": 1})  # Lands at 1, 2, 3, ...
            listener.is_best(epoch)

    with pytest.warns(ResultbusWarning, match="log it first, with the same step that you ask about"):
        loop()


def test_a_run_that_ends_inside_the_warm_up_warns():
    tracker, _ = listening([1, 2], warmup_steps=500)
    with pytest.warns(ResultbusWarning, match="never got past warmup_steps=500"):
        tracker.end_run()


def test_listeners_of_one_metric_detach_and_begin_each_on_their_own():
    tracker, first = listening()
    second = ResultListenerAdapter(tracker, LOSS)
    tracker.log_metrics({"loss": 2})
    late = ResultListenerAdapter(tracker, LOSS)
    assert first.best == 2
    first.detach()
    first.detach()
    tracker.log_metrics({"loss": 3})
    assert [(each.best, each.last_step) for each in (first, second, late)] == [(2, 1), (2, 2), (3, 2)]
    second.detach()
    tracker.log_metrics({"loss": 1})
    assert [each.best for each in (first, second, late)] == [2, 2, 1]


def test_a_runs_policies_share_one_series_and_still_detach_and_load_each_on_their_own():
    stop = [{"type": "early_stopping", "patience": 9}] * 2
    tracker, policies = policies_outside_a_run({"monitor": LOSS, "stop": stop})
    detached, loaded = (stopper.listener for stopper in policies.stoppers)
    assert detached.view.series is loaded.view.series is policies.monitor_view.series
    tracker.log_metrics({"loss": 2})
    detached.detach()
    loaded.load_state_dict(listening([0])[1].state_dict())
    tracker.log_metrics({"loss": 1})
    assert [(each.best, each.last_step) for each in (detached, loaded)] == [(2, 1), (0, 2)]
    assert (policies.monitor_view.best, detached.view.values_heard) == ((2, 1), 1)


@pytest.mark.filterwarnings("ignore:the monitored metric .loss. went back")
@pytest.mark.parametrize("back", [0, 1, 254, 255, 256, 257, 599])
def test_a_fold_is_right_however_far_the_steps_go_back(back):
    tracker, listener = listening(range(1, 601))
    total = listener.view.fold(0, lambda so_far, point: so_far + point.value)
    assert total() == sum(range(601))
    tracker.log_metrics({"loss": 0.5}, 600 - back)
    assert total() == sum(range(600 - back)) + 0.5


@pytest.mark.parametrize(("key", "is_alike"), [("time/test", False), ("accuracy/test", True)])
def test_a_timers_total_is_no_look_alike(key, is_alike):
    listener = ResultListenerAdapter(tracker := MemoryTracker(), "acc/test", mode="max")
    tracker.log_metrics({key: 0}, 1)
    with pytest.raises(MissingMetricError) if is_alike else nullcontext():
        listener.view.expect_no_look_alike()
    tracker.log_metrics({"acc/test": 0}, 2)


def test_a_loaded_state_is_news():
    listener = ResultListenerAdapter(MemoryTracker(), "v", mode="min")
    listener.load_state_dict({"metric": "v", "steps": [1], "values": [1.0], "checkpoint_scores": []})
    assert listener.view.values_heard > 0


def test_a_failed_run_does_not_blame_the_warm_up(recwarn):
    tracker = MemoryTracker()
    ResultListenerAdapter(tracker, {"metric": "v", "mode": "min", "warmup_steps": 3})
    tracker.log_metrics({"x": 1}, 1)
    with pytest.raises(KeyError), tracker:
        raise KeyError
    assert not recwarn
