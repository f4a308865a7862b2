from functools import partial

import pytest

from resultbus.policies import EarlyStopping, Stop
from resultbus.trackers import ConfigError, MemoryTracker
from support import INF, NAN, first_stop

on_loss = partial(EarlyStopping, metric_selection="loss", mode="min")


@pytest.mark.parametrize(
    ("values", "settings", "step"),
    [
        ([1, 1, 1], {"patience": 2}, 3),
        ([1, NAN, -INF], {"patience": 2}, 3),
        ([NAN, NAN], {"patience": 2}, 2),
        ([NAN, 5, 6], {"patience": 2}, None),
        ([NAN, NAN, NAN], {"patience_steps": 2}, 3),
        ([1, 0.5], {"patience": 1, "min_delta": 0.5}, 2),
        ([-100, -100.5], {"patience": 1, "min_relative_delta": 0.01}, 2),
        ([-100, -102], {"patience": 1, "min_relative_delta": 0.01}, None),
        ([-100, -102], {"patience": 1, "min_relative_delta": 0.01, "min_delta": 3}, 2),
        ([1, 2, 3, 4, 5], {"patience": 1, "min_steps": 4}, 4),
    ],
)
def test_where_it_stops(values, settings, step):
    stop = first_stop(partial(on_loss, **settings), values)
    assert (stop and stop.step) == step


@pytest.mark.parametrize(
    ("settings", "values", "message"),
    [
        ({}, [4, 6, 5], "has not improved for 2 evaluations. Best: 4 at step 1. Closest since: 5."),
        ({}, [1, 2, 1.00002], "has not improved for 2 evaluations. Best: 1 at step 1. Closest since: 1.00002."),
        ({}, [4, NAN, NAN], "has not improved for 2 evaluations. Best: 4 at step 1. No value since has been finite."),
        ({}, [NAN, NAN], "has had no finite value for 2 evaluations."),
        (
            {"min_delta": 0.5},
            [4, 3.75, 5],
            "has not improved by more than 0.5 for 2 evaluations. Best: 3.75 at step 2. "
            "Last improvement that counted: 4 at step 1.",
        ),
    ],
)
def test_the_stop_gives_the_figures(settings, values, message):
    stop = first_stop(partial(on_loss, patience=2, **settings), values)
    assert stop == Stop(len(values), "early_stopping", f"loss {message}")


def test_steps_without_an_evaluation_use_up_no_patience():
    tracker = MemoryTracker()
    by_count, by_steps = on_loss(tracker, patience=1), on_loss(tracker, patience_steps=10)
    tracker.log_metrics({"loss": 1}, 5)
    assert (by_count(1000), by_steps(1000)) == (None, None)
    tracker.log_metrics({"loss": 2}, 9)
    assert (by_count().step, by_count(12).step, by_count.patience_left, by_steps.patience_left) == (9, 12, 0, 6)


def test_a_gain_after_a_stop_that_was_ignored_takes_it_back():
    tracker = MemoryTracker()
    stopper, answers = on_loss(tracker, patience=1), []
    for value in (2, 3, 1):
        tracker.log_metrics({"loss": value})
        answers.append(bool(stopper()))
    assert answers == [False, True, False]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "patience: give either"),
        ({"patience": 1, "patience_steps": 1}, "patience: give either"),
        ({"patience": 0}, "patience: should be greater than or equal to 1"),
        ({"patience_steps": 0}, "patience_steps: should be greater than or equal to 1"),
        ({"patience": 1, "min_delta": -0.1}, "min_delta: should be greater than or equal to 0"),
        ({"patience": 1, "min_relative_delta": NAN}, "min_relative_delta: should be a finite number"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ConfigError, match=f"^{message}"):
        on_loss(MemoryTracker(), **settings)
