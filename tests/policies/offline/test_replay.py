import csv
import json
import operator
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resultbus.listeners import MissingMetricError
from resultbus.policies import EarlyStopping, MaxSteps, Stop, Until, replay
from resultbus.policies.config import PolicyConfig
from resultbus.policies.offline.replay import Replayer
from resultbus.trackers import (
    ConfigError,
    JournalTracker,
    LoopStarted,
    MemoryTracker,
    MetricsLogged,
    RunStarted,
    StepEnded,
)
from resultbus.trackers.journal.format import HEADER, encode
from resultbus.training import RunConfig, start
from support import LOSS, NAN, Model, kept, log_points, quiet_run, train
from support.cli import resultbus
from support.logs import losses_csv, shared, write

PATIENT = {"type": "early_stopping", "patience": 2}


def test_every_public_log_gives_the_answers_of_its_index():
    folder = shared("logs")
    rows = list(csv.DictReader((folder / "index.tsv").read_text().splitlines(), delimiter="\t"))
    assert rows
    for row in rows:
        flags = ["--monitor", row["monitor"], "--mode", row["mode"], "--patience", 5, "--json"]
        answer = json.loads(resultbus("replay", folder / row["log"], *flags).out)
        assert [str(answer[name] or "") for name in ("evaluations", "best_step", "best_value", "stop_step")] == [
            row[name] for name in ("evaluations", "best_step", "best_value", "stop_step_at_patience_5")
        ]


def test_a_loop_of_the_users_own_and_a_break_keep_what_the_run_did():
    checkpoints = {"save": {"type": "every", "frequency": 10}, "keep": {"type": "last", "keep": 3}}
    own, _ = quiet_run(checkpoints=checkpoints)
    with own:
        for step in range(7, 85, 7):
            own.log_metrics({"loss": -step}, step)
            own.checkpoint(step)
    left, _ = quiet_run(checkpoints=checkpoints, monitor=LOSS | {"warmup_steps": 9})
    with left:
        for step in left.steps(99):
            left.log_metrics({"loss": step})
            if step == 30:
                break
    for run, stay in ((own, [63, 70, 84]), (left, [10, 20, 30])):
        assert replay(run.dir, **run.config).kept_checkpoints == kept(run) == stay


def test_many_checkpoints_are_pruned_to_the_same_and_a_schedule_in_another_unit_is_reported(reports):
    checkpoints = {"save": {"type": "every", "frequency": 1}, "keep": [{"type": "modulo", "divisor": 2}]}
    assert replay(losses_csv(range(5001)), monitor=LOSS, checkpoints=checkpoints).kept_checkpoints == [
        1,
        *range(2, 5001, 2),
        5001,
    ]
    assert replay(losses_csv([1], first=10**12), monitor=LOSS, checkpoints=checkpoints).kept_checkpoints == [10**12]
    assert "replayed at the evaluations only" in reports()[0]


def test_a_run_that_diverged_replays_so():
    run, _ = train([3, 2, NAN, 1], stop="divergence", checkpoints={"save": {"type": "every", "frequency": 1}})
    replayed = replay(run.dir, **run.config)
    assert (replayed.stop, replayed.kept_checkpoints) == (run.stop, [2])


def test_a_run_that_was_preempted_and_went_on_replays_as_one_and_takes_no_signal():
    config = {
        "dir": "run",
        "resume": True,
        "stop": ["preemption", PATIENT],
        "checkpoints": {"keep": {"type": "last", "keep": 9}},
    }
    for is_preempted in (True, False):
        run, _ = quiet_run(**config)
        with run:
            for step in run.steps(9):
                run.log_metrics({"loss": abs(step - 2)})
                if is_preempted and step == 3:
                    signal.raise_signal(signal.SIGUSR1)
    replayed = replay("run", **run.config)
    assert (replayed.stop, replayed.kept_checkpoints) == (run.stop, [1, 2, 3, 4])
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


def test_it_says_what_the_stop_saves_and_gives_up_and_where_each_stopper_alone_would_have():
    stop = [{"type": "max_steps", "steps": 6}, EarlyStopping(MemoryTracker(), "loss", 2, mode="min"), "divergence"]
    replayed = replay(losses_csv([5, 4, 6, 7, 2, 3, 1, 8]), monitor=LOSS, stop=stop)
    assert (replayed.stop.step, replayed.best_at_stop, replayed.steps_saved, replayed.given_up) == (4, (2, 4), 4, 3)
    assert (replayed.evaluations, replayed.best, replayed.kept_checkpoints) == (8, (7, 1), [2, 4])
    assert [(each.stop and each.stop.step, each.steps_saved, each.given_up) for each in replayed.stoppers] == [
        (6, 2, 1),
        (4, 4, 3),
        (None, 0, 0),
    ]


def test_repeats_are_resolved_before_anything_is_decided(reports):
    replayed = replay(write("a", "step,loss\n1,5\n2,0\n3,6\n4,7\n2,4\n3,3\n3,2\n"), monitor=LOSS, stop=PATIENT)
    assert (replayed.stop, replayed.evaluations, replayed.best) == (None, 3, (3, 2))
    assert reports() == ["resultbus: a: 'loss' goes back from step 4 to 2, which replaces the later values"]


def test_time_is_the_logs(reports):
    with JournalTracker("log") as tracker:
        began = tracker._run_started.time
        for step in range(1, 10):
            tracker.emit(MetricsLogged({"loss": step}, step, time=began + 3600 * step + 1))
    checkpoints = {"save": {"type": "time", "interval": "2h"}, "keep": {"type": "last", "keep": 9}}
    stop = [{"type": "timer", "duration": "7h"}, PATIENT | {"patience": 1, "check_every": "8h"}]
    replayed = replay("log", monitor=LOSS, stop=stop, checkpoints=checkpoints)
    assert ([each.stop.step for each in replayed.stoppers], replayed.kept_checkpoints) == ([7, 8], [2, 4, 6, 7])
    ultralytics = write("results", "epoch,time,metrics/a\n1,30,1\n2,60,1\n3,30,1\n4,60,1\n")
    assert replay(ultralytics, stop={"type": "timer", "duration": 80}).stop.step == 3
    assert replay(losses_csv([1]), stop=stop[0]).stop is None
    assert reports() == ["resultbus: log.csv: has no times, so no timer stops"]


def test_a_schedule_saves_between_the_evaluations():
    checkpoints = {"save": {"type": "every", "frequency": 300}, "keep": {"type": "last", "keep": 9}}
    assert replay(write("a", "step,loss\n449,1\n899,2\n"), monitor=LOSS, checkpoints=checkpoints).kept_checkpoints == [
        300,
        600,
        899,
    ]


@pytest.mark.heavy
def test_a_key_that_is_charted_by_batch_counts_at_its_epoch():
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter("logs") as writer:
        for epoch in range(1, 5):
            for batch in range(10 * epoch - 9, 10 * epoch + 1):
                writer.add_scalar("train", NAN if batch == 25 else 1, batch)
            writer.add_scalar("loss", -epoch, epoch)
    replayed = replay("logs", monitor=LOSS, stop={"type": "divergence", "monitor": {"metric": "train", "mode": "min"}})
    assert (replayed.stop.step, replayed.last_step, replayed.kept_checkpoints) == (3, 4, [2])


def test_of_several_runs_in_one_journal_the_last_is_replayed(reports):
    for steps in ([1, 2, 3], [5, 6]):
        with JournalTracker("log") as tracker:
            log_points(tracker, steps)
    assert replay("log", monitor=LOSS).best == (5, 5)
    assert reports() == ["resultbus: log: holds 2 runs; the last one is replayed"]


def test_replaying_a_run_folder_imports_nothing_that_its_config_names():
    with start({"dir": "run", "trackers": [], "monitor": LOSS}) as run:
        run.register(model=Model())
        run.log_metrics({"loss": 1})
    write("run/config.yaml", "stop: {classpath: no_such_module.Stopper}")
    assert "loss" in resultbus("replay", "run").out


def test_bad_arguments_are_refused():
    assert list(PolicyConfig.model_fields) == list(RunConfig.model_fields)
    with pytest.raises(
        MissingMetricError, match=r"^log.csv: has no metric 'los' to go by; the closest keys are 'loss'"
    ):
        replay(losses_csv([1]), monitor={"metric": "los", "mode": "min"})
    with pytest.raises(ConfigError, match="unknown setting 'stopp'; did you mean 'stop'"):
        replay("log.csv", stopp=[])
    with pytest.raises(ConfigError, match=r"^checkpoints.kep: unknown setting"):
        replay("log.csv", checkpoints={"kep": []})


class AtStep(MaxSteps):
    """It answers in its own way, so it must not be taken to be as idle as its base."""

    def verdict(self, step):
        return Stop(step, "own", "") if step % 13 == 0 else None


GATES = st.fixed_dictionaries({}, optional={"min_steps": st.integers(0, 99), "check_every": st.sampled_from([7, "9s"])})
SIMPLE = [PATIENT, {"type": "max_steps", "steps": 55}, {"type": "target", "value": 1}, {"type": "divergence"}]
OTHERS = [{"type": "timer", "duration": "50s"}, {"type": AtStep, "steps": 99}, {"type": "all", "of": SIMPLE[:2]}]
SCHEDULES = [
    {"type": "every", "frequency": 17},
    {"type": "explicit", "steps": [8, 41]},
    {"type": "time", "interval": 6},
]


@settings(max_examples=120, deadline=None)
@given(
    st.lists(st.sampled_from([5.0, 4.0, 3.0, 1.0, NAN]), min_size=1, max_size=6),
    st.integers(1, 3),
    st.lists(st.builds(operator.or_, st.sampled_from(SIMPLE + OTHERS), GATES), max_size=2),
    st.lists(st.sampled_from([*SCHEDULES, "best"]), min_size=1, max_size=2),
)
def test_passing_over_idle_steps_changes_nothing(losses, stride, stop, save):
    events = [RunStarted("id", dir=Path("run"), time=1e9), LoopStarted(1, 120, time=1e9)]
    scores = dict(zip(range(18, 120, 18), losses, strict=False))
    for step in range(stride, 121, stride):
        events += [MetricsLogged({"loss": scores[step]}, step, step, time=1e9 + step)] if step in scores else []
        events += [MetricsLogged({"lr": 1.0}, step, step, time=1e9 + step), StepEnded(step, time=1e9 + step)]
    config = {"monitor": LOSS, "stop": stop, "checkpoints": {"save": save, "keep": {"type": "last", "keep": 99}}}
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        Path(folder, "journal.jsonl").write_bytes(HEADER + b"".join(map(encode, events)))
        quick = replay(folder, **config)
        patch.setattr(Replayer, "_idle_until", lambda _, step: Until(step + 1))
        assert repr(quick) == repr(replay(folder, **config))
