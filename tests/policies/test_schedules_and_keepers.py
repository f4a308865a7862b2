import numpy as np
import pytest

from resultbus.policies import (
    BestCheckpointKeeper,
    BestCheckpointSchedule,
    EveryCheckpointSchedule,
    ExplicitCheckpointKeeper,
    ExplicitCheckpointSchedule,
    LastCheckpointKeeper,
    ModuloCheckpointKeeper,
    TimeCheckpointSchedule,
    UnionCheckpointKeeper,
    UnionCheckpointSchedule,
    keeper_resolver,
    schedule_resolver,
)
from resultbus.trackers import ConfigError, MemoryTracker
from support import NAN, Clock


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (EveryCheckpointSchedule(), [10, 20]),
        (EveryCheckpointSchedule(np.int64(7)), [7, 14]),
        (ExplicitCheckpointSchedule(range(3, 6)), [3, 4, 5]),
        (ExplicitCheckpointSchedule(4), [4]),
        (UnionCheckpointSchedule([]), []),
        (UnionCheckpointSchedule(["every", "explicit"], [None, {"steps": [1]}]), [1, 10, 20]),
        (UnionCheckpointSchedule("every", [{"frequency": 9}, {"frequency": 20}]), [9, 18, 20]),
        (UnionCheckpointSchedule([{"type": "every", "frequency": 15}, lambda step: step == 2]), [2, 15]),
        (schedule_resolver.make("Every", frequency=11), [11]),
    ],
)
def test_schedules_that_read_only_the_step(schedule, expected):
    assert [step for step in range(1, 21) if schedule(step)] == expected


@pytest.mark.parametrize(("top", "expected"), [(1, [1, 3]), (2, [1, 2, 3, 5])])
def test_the_best_schedule_saves_what_enters_the_top(top, expected):
    tracker, saved = MemoryTracker(), []
    schedule = BestCheckpointSchedule(tracker, "loss", top, mode="min")
    for step, value in enumerate([3, 4, 1, NAN, 1, 1], start=1):
        tracker.log_metrics({"loss": value})
        saved += [step] * schedule(step)
    assert saved == expected


def test_the_time_schedule_counts_from_its_last_yes_and_a_steps_answer_stands():
    clock = Clock()
    schedule = UnionCheckpointSchedule([lambda step: step == 3, TimeCheckpointSchedule("10m", clock=clock)])
    answers = []
    for step in range(1, 8):
        clock.now = step * 4 * 60
        answers.append(schedule(step))
    clock.now = 1e9
    assert answers == [schedule(step) for step in range(1, 8)] == [False, False, True, False, False, True, False]


@pytest.mark.parametrize(
    ("keeper", "expected"),
    [
        (LastCheckpointKeeper(), [9]),
        (LastCheckpointKeeper(2), [6, 9]),
        (LastCheckpointKeeper(99), [2, 3, 6, 9]),
        (ModuloCheckpointKeeper(3), [3, 6, 9]),
        (ExplicitCheckpointKeeper([2, 5]), [2]),
        (UnionCheckpointKeeper(["last", ModuloCheckpointKeeper], [{}, {"divisor": 2}]), [2, 6, 9]),
        (keeper_resolver.make("last", keep=3), [3, 6, 9]),
    ],
)
def test_keepers_that_read_only_the_steps(keeper, expected):
    assert keeper([9, 2, 6, 3]) == keeper(iter([2, 3, 6, 9])) == expected
    assert keeper([]) == []


def test_the_best_keeper_ranks_only_saved_steps_that_have_a_finite_value():
    tracker = MemoryTracker()
    keeper = BestCheckpointKeeper(tracker, "acc", keep=2, mode="max")
    for value in (0.9, 0.5, NAN, 0.7, 0.5):
        tracker.log_metrics({"acc": value})
    assert keeper([2, 3, 4, 5, 6]) == [2, 4]
    assert keeper([3, 6]) == []


def test_detaching_a_union_detaches_its_members():
    tracker = MemoryTracker()
    settings = {"result_tracker": tracker, "metric_selection": "loss", "mode": "min"}
    policies = UnionCheckpointSchedule("best", settings), UnionCheckpointKeeper("best", settings)
    tracker.log_metrics({"loss": 2})
    for policy in policies:
        policy.detach()
    tracker.log_metrics({"loss": 1})
    assert (policies[0](1), policies[1]([1, 2])) == (True, [1])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: EveryCheckpointSchedule(0), "frequency: should be greater than or equal to 1, got 0"),
        (lambda: EveryCheckpointSchedule(2.5), "frequency: should be a valid integer"),
        (lambda: ExplicitCheckpointSchedule([1, "x"]), "steps.1: should be a valid integer"),
        (lambda: TimeCheckpointSchedule("12:30"), "interval: cannot read '12:30' as a duration"),
        (lambda: BestCheckpointSchedule(MemoryTracker(), "a", top=0, mode="min"), "top: should be greater"),
        (lambda: BestCheckpointKeeper(MemoryTracker(), "a", keep=0, mode="min"), "keep: should be greater"),
        (lambda: LastCheckpointKeeper(0), "keep: should be greater"),
        (lambda: LastCheckpointKeeper(True), "keep: expected a number"),
        (lambda: ModuloCheckpointKeeper(-1), "divisor: should be greater"),
        (lambda: UnionCheckpointKeeper(["last", "lats"]), "bases.1: unknown keeper 'lats'; did you mean 'last'?"),
        (lambda: UnionCheckpointKeeper(["last"] * 3, [{}, {}]), "bases: there are 3 bases but 2 bases_kwargs"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises(ConfigError) as error:
        build()
    assert str(error.value).startswith(message)
