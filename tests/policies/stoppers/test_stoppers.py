import json

import pytest

from resultbus.listeners import MetricSelection
from resultbus.policies import (
    AllOf,
    AnyOf,
    BestCheckpointKeeper,
    BestCheckpointSchedule,
    Divergence,
    EarlyStopping,
    MaxSteps,
    Stop,
    Stopper,
    Target,
    TimeCheckpointSchedule,
    UnionCheckpointSchedule,
)
from resultbus.trackers import ConfigError, InvalidValueError, MemoryTracker
from support import INF, LOSS, NAN, Clock, first_stop, kept, train


def of_loss(kind, *args, **settings):
    return lambda tracker: kind(tracker, LOSS, *args, **settings)


@pytest.mark.parametrize(("kind", "step", "reason"), [("any", 3, "early_stopping"), ("all", 5, "all")])
def test_any_and_all_of_two_metrics(kind, step, reason):
    values = [{"a": a, "b": b} for a, b in zip([1, 2, 2, 2, 2, 2], [5, 4, 3, 3, 3, 3], strict=True)]
    members = [{"type": "early_stopping", "patience": 2, "monitor": key, "mode": "min"} for key in "ab"]
    run, _ = train(values, monitor=None, stop={"type": kind, "of": members})
    assert (run.stop.step, run.stop.reason) == (step, reason)


@pytest.mark.parametrize(("mode", "values", "step"), [("min", [3, -INF, 2, 1], 3), ("max", [1, INF, 1.9, 2.5], 4)])
def test_a_target_is_met_by_a_finite_value_that_is_as_good(mode, values, step):
    stop = first_stop(lambda tracker: Target(tracker, "loss", 2, mode=mode), values)
    assert (stop.step, stop.reason, stop.resumable) == (step, "target", False)


@pytest.mark.parametrize(
    ("values", "settings", "step"),
    [
        ([1, 1e300, NAN], {}, 3),
        ([1, -INF], {}, 2),
        ([1, 10, 10.5], {"threshold": 10}, 3),
        ([99, NAN, 1, 99], {"threshold": 10, "min_steps": 3}, 4),
        ([1, NAN, 1, 1, 1], {"check_every": 4}, 4),
    ],
)
def test_divergence(values, settings, step):
    assert first_stop(of_loss(Divergence, **settings), values).step == step


def test_divergence_reads_raw_values_even_one_that_its_step_replaces():
    tracker = MemoryTracker()
    diverged = Divergence(tracker, MetricSelection("loss", mode="min", smooth={"median": 9}, warmup_steps=9), 10)
    for value in (1, 50, 1):
        tracker.log_metrics({"loss": value}, 1)
    assert diverged().message == "loss was 50 at step 1, past the threshold of 10."


def test_a_run_does_not_save_the_step_of_a_divergence_whatever_else_stops_it():
    stop = [{"type": "max_steps", "steps": 2}, {"type": "any", "of": "divergence"}]
    run, _ = train([1, NAN, 0], stop=stop)
    assert (run.stop.reason, kept(run)) == ("divergence", [1])


@pytest.mark.parametrize(("check_every", "step"), [(None, 4), (50, 6)])
def test_diverged_weights_never_replace_the_last_good_checkpoint_and_a_requeued_run_stays_stopped(check_every, step):
    config = {"dir": "run", "resume": True, "monitor": None, "checkpoints": {"save": {"type": "every", "frequency": 2}}}
    for _ in range(3):
        stop = {"type": "divergence", "monitor": LOSS, "check_every": check_every}
        run, model = train([3, 2, 1, NAN, NAN, NAN], stop=stop, **config)
        assert (run.stop.step, run.stop.reason, kept(run)) == (step, "divergence", [2])
    assert model.weights == 2
    assert kept(train([1] * 6, **config)[0]) == [6]


def test_what_divergence_watches_does_not_become_the_runs_monitor():
    assert train([2, 1], monitor=None, stop={"type": "divergence", "monitor": LOSS})[0].best is None


def test_max_steps_needs_a_step_and_gets_it_from_a_run():
    assert (MaxSteps(2)(1), MaxSteps(2)(2).reason) == (None, "max_steps")
    with pytest.raises(InvalidValueError, match="cannot know the step"):
        MaxSteps(2)()
    run, _ = train([3, 2, 1], stop={"type": "max_steps", "steps": 2})
    assert (run.stop.step, kept(run)) == (2, [2])


class Always(Stopper):
    def __call__(self, step=None):
        return Stop(step, "always", "", resumable=True)


@pytest.mark.parametrize("stopper", [{"type": Always}, {"type": "max_steps", "steps": 0}], ids=["own", "built in"])
@pytest.mark.parametrize(("limits", "step"), [({"min_steps": 3}, 3), ({"min_steps": 5, "check_every": "4"}, 8)])
def test_any_stopper_takes_min_steps_and_check_every(stopper, limits, step):
    assert train([1] * 9, stop=stopper | limits)[0].stop.step == step


def test_check_every_cannot_be_missed_and_its_answers_stand():
    stopper = MaxSteps(2, check_every=10)
    asked = [1, 6, 11, 16, 21]
    assert [step for step in asked + asked if stopper(step)] == [11, 21, 11, 21]


def test_a_combination_is_resumable_only_if_the_run_would_go_on():
    assert not AnyOf([Always(), MaxSteps(1)])(1).resumable
    assert AllOf([Always(), MaxSteps(1)])(1).resumable


@pytest.mark.parametrize(
    ("stop", "message"),
    [
        ({"type": "any", "of": []}, "stop.0.of: needs at least one"),
        ({"type": "all", "of": ["divergence", "targt"]}, "stop.0.of.1: .*did you mean 'target'"),
        ({"type": "target", "value": NAN}, "stop.0.value: .*finite"),
        ({"type": "divergence", "check_every": 0}, "stop.0.check_every: expected at least 1"),
        ({"type": Always, "check_every": 1.5}, "stop.0.check_every: .*whole number of steps, or a duration"),
        ({"type": "timer", "duration": "12:30"}, "stop.0.duration: cannot read '12:30'.*D-HH:MM:SS"),
        ({"type": "timer", "duration": "5m", "reserve": "1h"}, "stop.0.reserve: needs a `duration` that is longer"),
        ({"type": "timer", "duration": "slurm", "scope": "run"}, "stop.0.scope: "),
        ({"type": "preemption", "signals": "SIGUSR"}, "stop.0.signals: unknown signal 'SIGUSR'; did you mean"),
        ({"type": "preemption", "signals": [9]}, "stop.0.signals: no program can catch SIGKILL"),
    ],
)
def test_a_bad_setting_is_refused_with_its_place(stop, message):
    with pytest.raises(ConfigError, match=f"^{message}"):
        train([1], stop=stop)


POLICIES = {
    "early stopping": of_loss(EarlyStopping, 3),
    "smoothed": lambda tracker: EarlyStopping(tracker, LOSS | {"smooth": {"ema": 0.5}, "warmup_steps": 1}, 2),
    "divergence": of_loss(Divergence, 6),
    "all": lambda tracker: AllOf([Target(tracker, LOSS, 1), EarlyStopping(tracker, LOSS, 2)]),
    "schedules": lambda tracker: UnionCheckpointSchedule(["every", BestCheckpointSchedule(tracker, LOSS, 2)]),
    "keeper": lambda tracker: BestCheckpointKeeper(tracker, LOSS, 2),
}


@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.parametrize("restart", range(7))
def test_a_policy_goes_on_from_its_state_like_an_unbroken_one(name, restart):
    def answers(restart):
        policy = POLICIES[name](tracker := MemoryTracker())
        for step, value in enumerate([5, 1, 7, 4, 4, 3, 9], start=1):
            if step - 1 == restart:
                state = json.loads(json.dumps(policy.state_dict()))
                policy.detach()
                policy = POLICIES[name](tracker := MemoryTracker())
                policy.load_state_dict(state)
            tracker.log_metrics({"loss": value}, step)
            yield policy(range(1, step + 1) if name == "keeper" else step)

    assert list(answers(restart)) == list(answers(None))


def test_a_state_replaces_what_was_heard_for_its_own_policy_only_and_must_fit():
    tracker = MemoryTracker()
    first, second = (EarlyStopping(tracker, LOSS, 1) for _ in range(2))
    blank = first.state_dict()
    for value in (1, 2):
        tracker.log_metrics({"loss": value})
    assert first()
    first.load_state_dict(blank)
    assert (first(), bool(second())) == (None, True)
    for other in (EarlyStopping(tracker, "other", 1, mode="min"), MaxSteps(1)):
        with pytest.raises(ConfigError, match="state"):
            other.load_state_dict(blank)
        other.detach()
    first.detach()


def test_a_time_schedule_remembers_how_long_ago_it_saved():
    old, new = (TimeCheckpointSchedule(10, clock=clock) for clock in (Clock(), Clock()))
    old._clock.now, new._clock.now = 7, 100
    new.load_state_dict(old.state_dict())
    assert not new(1)
    new._clock.now += 3
    assert new(2)
