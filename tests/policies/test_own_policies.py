"""A policy of the user's own can do all that the built-in ones do, through the documented interface alone."""

import signal
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from resultbus.listeners import ResultListenerAdapter
from resultbus.policies import (
    AllOf,
    AnyOf,
    BestCheckpointSchedule,
    CheckpointKeeper,
    CheckpointSchedule,
    EarlyStopping,
    EveryCheckpointSchedule,
    MaxSteps,
    Stop,
    Stopper,
    Timer,
    replay,
)
from resultbus.policies.build import policies_outside_a_run
from resultbus.trackers import ConfigError, MemoryTracker, MonitorUpdated
from support import LOSS, NAN, kept, quiet_run, read_journal, train
from support.cli import resultbus
from support.logs import write

OTHER = {"metric": "other", "mode": "min"}
HOLDERS = {
    "list": lambda listener: [listener],
    "dict of tuples": lambda listener: {"other": ("name", listener)},
    "another policy": lambda listener: Holding(listener),
    "an object": lambda listener: SimpleNamespace(listener=listener),
}


class Holding(Stopper):
    def __init__(self, listener):
        self.listener = listener

    def __call__(self, step=None):
        return None


class OtherIsLow(Stopper):
    def __init__(self, result_tracker, holder):
        listener = ResultListenerAdapter(result_tracker, OTHER)
        self.held = HOLDERS[holder](listener)
        self.is_low = lambda: listener.best is not None and listener.best < 1

    def __call__(self, step=None):
        return Stop(step, "low", "It is low.") if self.is_low() else None


@pytest.mark.parametrize("holder", HOLDERS)
def test_replay_feeds_its_listeners_wherever_it_keeps_them(holder):
    stop = {"type": OtherIsLow, "holder": holder}
    run, _ = train([{"loss": 1, "other": other} for other in (2, 0.5, 3)], stop=stop)
    assert run.stop.step == 2
    assert replay(run.dir, monitor=LOSS, stop=stop).stop == run.stop


@pytest.mark.parametrize("holder", ["list", "dict of tuples", "another policy"])
def test_its_state_has_those_listeners_and_detaching_spares_only_a_policy_that_may_be_shared(holder):
    tracker = MemoryTracker()
    first, detached, second = (
        OtherIsLow(tracker, holder),
        OtherIsLow(tracker, holder),
        OtherIsLow(MemoryTracker(), holder),
    )
    detached.detach()
    tracker.log_metrics({"other": 0.5})
    second.load_state_dict(first.state_dict())
    assert [stopper(1) is not None for stopper in (first, second, detached)] == [True, True, holder == "another policy"]
    with pytest.raises(ConfigError, match="not the state of a OtherIsLow like this one"):
        second.load_state_dict({"listeners": [{}, {}], "members": []})


def test_a_state_of_the_first_release_still_loads_though_it_lacks_the_listeners_in_a_list():
    class Both(Holding):
        def __init__(self):
            self.one = ResultListenerAdapter(MemoryTracker(), LOSS)
            self.more = [ResultListenerAdapter(MemoryTracker(), LOSS)]

    listener = {"metric": "loss", "steps": [1, 2, 3], "values": [3.0, 1.0, 2.0], "checkpoint_scores": []}
    (both := Both()).load_state_dict({"listeners": [listener], "members": []})
    assert (both.one.best, both.more[0].best) == (1, None)


def test_policies_that_refer_to_each_other_are_not_each_others_members():
    parent, child = Holding(None), Holding(None)
    parent.child, child.parent = child, parent
    assert parent.state_dict() == {"listeners": [], "members": []}
    assert train([1, 2], stop=parent)[0].stop is None


def test_data_under_a_name_of_the_interface_does_no_harm():
    class Limit(Stopper):
        due_steps = frozenset({2})

        def __init__(self, result_tracker):
            self.listeners, self.members = [ResultListenerAdapter(result_tracker, LOSS)], 5
            self.step_limit, self.divergence_checks, self.patience_left = 2, None, "plenty"

        def __call__(self, step=None):
            return Stop(step, "limit", "It is there.") if step >= self.step_limit else None

    run, _ = train([3, 2, 1], stop=Limit)
    assert run.stop.step == replay(run.dir, monitor=LOSS, stop=Limit).stop.step == 2
    assert len(Limit(MemoryTracker()).state_dict()["listeners"]) == 1


class Rising(Stopper):
    """Stops after three rises in a row."""

    def __init__(self, result_tracker, metric_selection):
        self.listener = ResultListenerAdapter(result_tracker, metric_selection)
        self.rises = self.listener.view.fold((0, None), self.count)

    @staticmethod
    def count(so_far, point):
        rises, before = so_far
        return (rises + 1 if before is not None and point.value > before else 0), point.value

    @property
    def patience_left(self):
        return 3 - self.rises()[0]

    def __call__(self, step=None):
        self.listener.view.expect_metric(step)
        return None if self.patience_left else Stop(step, "rising", "It has risen three times.")


def test_it_folds_a_series_and_its_patience_is_shown():
    run, _ = train([5, 6, 4, 5, 6, 7, 8], stop=Rising)
    shown = [event.patience_left for event in read_journal(run.dir) if type(event) is MonitorUpdated]
    assert (run.stop.step, shown) == (6, [3, 2, 3, 2, 1, 0])


class Exploded(Stopper):
    defines_best = False

    def __init__(self, result_tracker, metric_selection):
        self.listener = ResultListenerAdapter.of_worst_values(result_tracker, metric_selection)
        self.has_exploded = self.listener.view.fold(False, lambda so_far, point: so_far or not point.value < 100)

    def __call__(self, step=None):
        return Stop(step, "divergence", "It has exploded.") if self.has_exploded() else None

    def divergence_checks(self):
        return [self]


def test_it_keeps_diverged_weights_from_being_saved_between_its_checks():
    stop = [{"type": Exploded, "monitor": OTHER, "check_every": 4}, {"type": "target", "monitor": LOSS, "value": -9}]
    run, _ = quiet_run(monitor=None, stop=stop, checkpoints={"save": {"type": "every", "frequency": 1}})
    with run:
        for step in run.steps(9):
            for other in (NAN if step == 3 else 1, 1):
                run.log_metrics({"other": other, "loss": -step})
    assert (run.stop.step, run.best, kept(run)) == (4, (4, -4), [2])


class PowersOfTwo(CheckpointSchedule):
    def __call__(self, step):
        return step.bit_count() == 1

    def due_steps(self, last):
        return {2**power for power in range(last.bit_length())}


class TopTwo(CheckpointKeeper):
    keeps_best = most_kept = 2

    def __init__(self, result_tracker, metric_selection):
        self.listener = ResultListenerAdapter(result_tracker, metric_selection)

    def __call__(self, steps):
        return self.listener.view.ranked(steps)[:2]


class AtTwenty(Stopper):
    def __call__(self, step=None):
        return Stop(step, "twenty", "It is at twenty.") if step >= 20 else None

    def step_limit(self):
        return 20


def test_replay_asks_a_schedule_at_its_due_steps_where_nothing_was_logged():
    checkpoints = {"save": PowersOfTwo, "keep": {"type": "last", "keep": 9}}
    replayed = replay(write("log.csv", "step,loss\n5,1\n10,2\n"), monitor=LOSS, checkpoints=checkpoints)
    assert replayed.kept_checkpoints == [1, 2, 4, 8, 10]


def test_the_best_schedule_saves_as_many_as_a_keeper_wants():
    assert kept(train([1, 5, 2, 9], checkpoints={"keep": TopTwo})[0]) == [1, 3, 4]


def test_check_foresees_its_steps():
    def entry(cls):
        return f"{{classpath: '{cls.__module__}.{cls.__name__}'}}"

    rules = f"stop: {entry(AtTwenty)}\ncheckpoints: {{save: {entry(PowersOfTwo)}, keep: {entry(TopTwo)}}}"
    Path("run.yaml").write_text(f"monitor: {{metric: loss, mode: min}}\n{rules}")
    assert resultbus("check", "run.yaml", "--steps", 99).out.splitlines()[-4:] == [
        "# Checkpoints in 20 steps",
        "#   written: 1, 2, 4, 8, 16, 20",
        "#   kept:    20",
        "#   also kept: the best 2 by loss",
    ]


@pytest.mark.parametrize(
    "make",
    [
        lambda: MaxSteps(5, check_every=4),
        lambda: MaxSteps(5, min_steps=7),
        lambda: AnyOf([MaxSteps(9), MaxSteps(5)], check_every=2),
        lambda: AllOf([MaxSteps(9), MaxSteps(5)]),
    ],
)
def test_a_step_limit_is_the_step_at_which_a_run_stops(make):
    assert make().step_limit() == train(range(20), stop=make(), monitor=None)[0].stop.step
    assert AllOf([make(), EarlyStopping(MemoryTracker(), LOSS, 1)]).step_limit() is None


class Hangup(Stopper):
    signals = (signal.SIGHUP,)
    received = earlier = None

    def listen(self):
        for number in self.signals:
            self.earlier = signal.signal(number, lambda *_: setattr(self, "received", True))

    def detach(self):
        signal.signal(signal.SIGHUP, self.earlier)

    def __call__(self, step=None):
        return Stop(step, "hangup", "The terminal is gone.", resumable=True) if self.received else None


def test_it_has_a_signal_for_as_long_as_the_run_lasts():
    before, (run, _) = signal.getsignal(signal.SIGHUP), quiet_run(stop=Hangup, monitor=None)
    with run:
        for step in run.steps(5):
            if step == 2:
                signal.raise_signal(signal.SIGHUP)
    assert (run.stop.step, kept(run), signal.getsignal(signal.SIGHUP)) == (2, [2], before)


class SavesCostAnHour(Stopper):
    duration, scope, reserve = 7200, "run", None
    seconds = 0

    def __call__(self, step=None):
        return Stop(step, "budget", "The budget is spent.") if self.seconds >= self.duration else None

    @contextmanager
    def saving(self):
        yield
        self.seconds += 3600

    def time_elapsed(self, stage=None):
        return self.seconds

    def stage(self, name):
        return nullcontext()

    def state_dict(self):
        return {"seconds": {"total": self.seconds}, "step_seconds": 0, "save_seconds": 3600}

    def load_state_dict(self, state):
        self.seconds = state["seconds"]["total"]

    set_training = set_inside_epoch = restart_step = lambda self, _: None


def test_it_keeps_time_over_jobs_and_sees_what_a_save_took():
    config = {"dir": "run", "resume": True, "stop": SavesCostAnHour}
    assert train([3], **config)[0].stop is None
    assert train([3, 2, 1, 0], **config)[0].stop.step == 2


def test_a_stopper_is_asked_once_a_step_and_one_that_raises_does_not_cost_the_checkpoint():
    asked = []

    def stopper(step):
        asked.append(step)
        return 1 / (3 - step) and None

    run, _ = quiet_run(stop=stopper)
    with pytest.raises(ZeroDivisionError), run:  # noqa: PT012
        for step in run.steps(5):
            run.log_metrics({"loss": -step})
    assert (asked, kept(run)) == ([0, 1, 2, 3], [3])


def test_a_wrapper_is_told_the_step_and_its_private_timer_is_not_the_runs():
    class AfterThree(Stopper):
        def __init__(self, result_tracker):
            self.inner, self.timer = EarlyStopping(result_tracker, LOSS, 1), Timer("1h")

        def __call__(self, step=None):
            return self.inner(step) if step > 3 else None

    with quiet_run(stop=[AfterThree, {"type": "timer", "duration": "5h"}], checkpoints=False)[0] as run:
        while not run.should_stop():
            run.log_metrics({"loss": 1})
    assert (run.stop.step, run.timer.duration) == (4, 5 * 3600)


def test_a_subclass_keeps_its_own_verdict_top_and_steps():
    class Late(EarlyStopping):
        def verdict(self, step):
            return super().verdict(step) if step >= 4 else None

    class TopThree(BestCheckpointSchedule):
        def __init__(self, result_tracker, metric_selection, top=3):
            super().__init__(result_tracker, metric_selection, top)

    class AlsoEarly(EveryCheckpointSchedule):
        def __call__(self, step):
            return step <= 3 or super().__call__(step)

    checkpoints = {"save": TopThree, "keep": {"type": "last", "keep": 9}}
    run, _ = train([1, 2, 3, 4, 5], stop={"type": Late, "patience": 1}, checkpoints=checkpoints)
    assert (run.stop.step, kept(run)) == (4, [1, 2, 3, 4])
    for schedule, is_quiet in ((EveryCheckpointSchedule, True), (AlsoEarly, False)):
        config = {"stop": {"type": "max_steps", "steps": 99, "check_every": 10}, "checkpoints": {"save": schedule}}
        assert policies_outside_a_run(config)[1].is_quiet(2) == is_quiet


def test_a_patience_that_cannot_be_read_is_not_shown():
    class Unready(Rising):
        patience_left = property(lambda self: 1 / 0)

        def __call__(self, step=None):
            return None

    run, _ = train([1], stop=Unready)
    assert [event.patience_left for event in read_journal(run.dir) if type(event) is MonitorUpdated] == [None]


def test_only_check_every_and_clocks_mind_the_order_of_asking():
    in_order, out_of_order = MaxSteps(5, check_every=10), MaxSteps(5, check_every=10)
    assert [bool(in_order(step)) for step in (1, 11, 11, 1, 11)] == [False, True, True, False, True]
    assert [bool(out_of_order(step)) for step in (11, 1, 11)] == [False, False, False]
    assert [bool(MaxSteps(5)(step)) for step in (11, 1, 11)] == [True, False, True]
