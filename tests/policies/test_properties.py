"""The policies against a plain, slow restatement of their rules, which starts over from the whole log each time."""

import math
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resultbus.listeners import MetricSelection, ResultListenerAdapter
from resultbus.policies import BestCheckpointKeeper, BestCheckpointSchedule, EarlyStopping
from resultbus.trackers import MemoryTracker
from support import INF, NAN

pytestmark = pytest.mark.filterwarnings("ignore::resultbus.trackers.ResultbusWarning")

# Few distinct values, so that ties and gains of exactly the delta are common.
values = st.integers(-8, 8).map(lambda n: n / 4) | st.sampled_from([NAN, INF, -INF, 0.0, 1.0])
# Each entry: how far the step moves (mostly on, sometimes not, rarely back), the value, and whether anybody asks then.
logs = st.lists(
    st.tuples(st.sampled_from([1, 1, 1, 1, 2, 5, 0, -1, -4]), values, st.booleans()), min_size=4, max_size=30
)
selections = st.fixed_dictionaries(
    {
        "mode": st.sampled_from(["min", "max"]),
        "warmup_steps": st.none() | st.integers(0, 4),
        "smooth": st.sampled_from([None, None, {"median": 3}, {"median": 2}, {"mean": 3}, {"ema": 0.5}]),
    }
)
stoppers = st.builds(
    lambda kind, patience, rest: {kind: patience, **rest},
    st.sampled_from(["patience", "patience_steps"]),
    st.integers(1, 5),
    st.fixed_dictionaries(
        {
            "min_delta": st.sampled_from([0, 0.25, 1]),
            "min_relative_delta": st.sampled_from([0, 0.5]),
            "min_steps": st.sampled_from([0, 8]),
        }
    ),
)


def evaluations(log, mode, warmup_steps, smooth):
    """(step, value) after repeats, warm-up and smoothing, with the sign turned so that lower is better."""
    points = []
    for step, value in log:
        points = [point for point in points if point[0] < step] + [(step, value if mode == "min" else -value)]
    points = [point for point in points if warmup_steps is None or point[0] > warmup_steps]
    return [(step, smoothed([value for _, value in points[: n + 1]], smooth)) for n, (step, _) in enumerate(points)]


def smoothed(so_far, smooth):
    if not smooth or not math.isfinite(so_far[-1]):
        return so_far[-1]
    finite = [value for value in so_far if math.isfinite(value)]
    ((kind, amount),) = smooth.items()
    if kind != "ema":
        return getattr(statistics, kind)(finite[-amount:])
    average = finite[0]
    for value in finite[1:]:
        average = amount * average + (1 - amount) * value
    return average


def best_first(points):
    return [step for _, step in sorted((value, step) for step, value in points if math.isfinite(value))]


def says_stop(points, step, min_delta, min_relative_delta, min_steps, patience=None, patience_steps=None):
    gains = []
    for at, value in points:
        last = gains[-1][1] if gains else None
        if math.isfinite(value) and (
            last is None or (last - value > min_delta and last - value > min_relative_delta * abs(last))
        ):
            gains.append((at, value))
    if not points or step < min_steps:
        return False
    if patience:
        return len(points) >= patience and not any(point in gains for point in points[-patience:])
    return points[-1][0] - (gains[-1][0] if gains else points[0][0]) >= patience_steps


def replay(tracker, moves, settings):
    """Log the moves. Wherever somebody asks, and at the end, yield the step and the evaluations so far."""
    log, step = [], 0
    for index, (move, value, asked) in enumerate(moves):
        step += move
        log.append((step, value))
        tracker.log_metrics({"m": value, "other": 0}, step)
        if asked or index == len(moves) - 1:
            yield step, evaluations(log, **settings)
    tracker.end_run()


@given(logs, selections)
def test_the_listener(moves, settings):
    tracker = MemoryTracker()
    listener = ResultListenerAdapter(tracker, MetricSelection("m", **settings))
    for _, points in replay(tracker, moves, settings):
        best_step = next(iter(best_first(points)), None)
        assert listener.best_step == best_step
        assert listener.last_step == (points[-1][0] if points else None)
        if best_step is not None:
            assert listener.best == dict(points)[best_step] * (1 if settings["mode"] == "min" else -1)


@given(logs, selections, stoppers)
def test_early_stopping(moves, settings, rule):
    tracker = MemoryTracker()
    stopper = EarlyStopping(tracker, MetricSelection("m", **settings), **rule)
    for step, points in replay(tracker, moves, settings):
        for asked in (step + 3, step, step):
            assert bool(stopper(asked)) == says_stop(points, asked, **rule)


@given(logs, selections, st.integers(1, 4))
def test_the_best_schedule(moves, settings, top):
    tracker = MemoryTracker()
    schedule = BestCheckpointSchedule(tracker, MetricSelection("m", **settings), top)
    for step, points in replay(tracker, moves, settings):
        for asked in (step, step + 1, step - 1, step):
            assert schedule(asked) == (asked in best_first(points)[:top])


@given(logs, selections, st.integers(1, 4), st.sets(st.integers(0, 20), min_size=5))
def test_the_best_keeper(moves, settings, keep, saved):
    tracker = MemoryTracker()
    keeper = BestCheckpointKeeper(tracker, MetricSelection("m", **settings), keep)
    for _, points in replay(tracker, moves, settings):
        assert keeper(list(saved)) == sorted([step for step in best_first(points) if step in saved][:keep])
