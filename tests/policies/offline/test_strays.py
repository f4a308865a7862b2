"""A closing test score under the validation key replaces no evaluation, and a restart still does."""

import json
import warnings

import pytest

from resultbus.listeners import read_log
from resultbus.listeners.logs.reading import Log
from resultbus.policies import replay, tune
from resultbus.policies.offline.watch import Watcher
from resultbus.trackers import make_tracker
from support import LOSS, NAN, quiet_run
from support.cli import resultbus
from support.logs import append, losses_csv, write
from support.report import drawn, shown_run

CURVE = [(100 * index, loss) for index, loss in enumerate([5, 3, 1, 2, 3, 4, 5, 6], 1)]
CONFIG = {"monitor": LOSS, "stop": {"type": "early_stopping", "patience": 5}}
CLOSINGS = {
    "at step 0": [(0, 6.5)],
    "at the best step": [(300, 0.5)],
    "at the last step": [(800, 0.5)],
    "two test sets": [(0, 0.5), (0, 0.25)],
}


def table(points):
    return write("log.csv", "step,loss\n" + "".join(f"{step},{value}\n" for step, value in points))


def json_lines(points):
    return write("log", "".join(json.dumps({"step": step, "loss": value}) + "\n" for step, value in points))


def trainer_state(points):
    history = [{"step": step, "loss": value} for step, value in points]
    return write("trainer_state.json", json.dumps({"log_history": history}, indent=1))


def event_file(points):
    from tensorboardX import SummaryWriter

    with SummaryWriter("tb") as writer:
        for step, value in points:
            writer.add_scalar("loss", value, step)
    return "tb"


def journal(points):
    with make_tracker({"type": "journal", "path": "log"}) as tracker:
        for step, value in points:
            tracker.log_metrics({"loss": value}, step)
    return "log"


def watched(source):
    watcher = Watcher(CONFIG)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*went back")
        return watcher.hear(Log(source, watcher.request()).read())


@pytest.mark.parametrize("closing", CLOSINGS)
@pytest.mark.parametrize(
    "written", [table, json_lines, trainer_state, journal, pytest.param(event_file, marks=pytest.mark.heavy)]
)
def test_replay_and_the_report_give_the_curves_own_best_and_stop(written, closing, reports):
    log = written(CURVE + CLOSINGS[closing])
    replayed = replay(log, **CONFIG)
    assert (replayed.best, replayed.stop.step, replayed.evaluations) == ((300, 1), 800, 8)
    step, value = CLOSINGS[closing][0]
    (message,) = reports()
    assert f"the value {value} of 'loss' at step {step} is left out" in message

    for policies in (CONFIG, None):
        assert (drawn(shown_run(log, policies), "loss"), reports()) == (CURVE, [message])


def test_in_an_mlflow_run(sqlite_uri, reports):
    from mlflow import MlflowClient

    client = MlflowClient(sqlite_uri)
    run_id = client.create_run("0").info.run_id
    for time, (step, value) in enumerate([*CURVE, (None, 0.5)], 2**40):
        client.log_metric(run_id, "loss", value, time, step)
    assert replay(sqlite_uri, **CONFIG).best == (300, 1)
    assert "left out" in reports()[0]


@pytest.mark.parametrize(
    ("after", "best", "evaluations"),
    [
        ([(300, 9), (400, 8)], (200, 3), 4),
        ([(0, 9), (100, 8)], (100, 8), 2),
        ([(250, 9), (850, 8)], (200, 3), 4),
        ([(800, 0), (900, 8)], (800, 0), 9),
        ([(0, 0), (700, 0.5), (800, 8)], (700, 0.5), 8),  # A baseline again, and then a restart from step 600.
        ([(0, 0), (900, 8)], (300, 1), 9),
        ([(300, 9), (400, 8), (0, 0)], (200, 3), 4),
    ],
)
def test_a_restart_replaces_and_a_stray_beside_it_does_not(after, best, evaluations, reports):
    replayed = replay(table(CURVE + after), monitor=LOSS)
    assert (replayed.best, replayed.evaluations) == (best, evaluations)
    assert any("left out" in message for message in reports()) == ((0, 0) in after)


def test_the_last_value_counts_where_steps_have_several_and_a_nan_always_does():
    assert replay(table([(1, 5), (1, 4), (2, 3), (2, 2), (3, 1), (3, 0)]), monitor=LOSS).best == (3, 0)
    assert replay(table([*CURVE, (800, NAN)]), monitor=LOSS, stop="divergence").stop.step == 800


@pytest.mark.parametrize("step", [None, 0, 3])
def test_a_runs_table_counts_what_the_run_did(step, reports):
    run, _ = quiet_run(trackers="csv")
    with run:
        for epoch in run.steps(3):
            run.log_metrics({"loss": epoch})
        run.log_metrics({"loss": -1}, step)
    assert replay(run.dir / "metrics.csv", monitor=LOSS).best == replay(run.dir, monitor=LOSS).best == run.best
    assert len(reports()) == 1


def test_watch_keeps_its_stop_and_is_not_stopped_by_a_test_score(reports):
    for closing in ("at step 0", "at the last step"):
        assert watched(table(CURVE + CLOSINGS[closing])).step == 800
    flags = ["--monitor", "loss", "--mode", "min", "--patience", 5, "--dry-run"]
    assert "would stop at step 800" in resultbus("watch", "log.csv", *flags).out
    assert "left out" in reports()[0]
    for closing in CLOSINGS.values():
        assert (
            Watcher({"monitor": LOSS, "stop": {"type": "target", "value": 0.5}}).hear(read_log(table(CURVE + closing)))
            is None
        )


def test_watch_does_not_stop_a_job_that_may_just_have_restarted():
    assert watched(table([*CURVE, (400, 2)])) is None
    assert watched(table([*CURVE, (400, 2), (500, 2)])) is None
    assert watched(table([*CURVE, *CURVE[3:]])).step == 800


@pytest.mark.heavy
def test_tune_uses_the_curves_and_says_so():
    runs = [[1 + abs(step - turn) / 20 for step in range(1, 31)] for turn in range(5, 13)]
    logs = [losses_csv(run, f"{number}.csv") for number, run in enumerate(runs)]
    clean = tune(logs, LOSS)
    for number, log in enumerate(logs):
        append(log, f"{30 * (number % 2)},0.1\n")
    tuning = tune(logs, LOSS)
    assert (tuning.runs, tuning.stop, tuning.mean_regret) == (8, clean.stop, clean.mean_regret)
    assert any(note.startswith("8 have a stray value") for note in tuning.notes)


def test_a_last_value_that_is_logged_twice_is_nothing_to_report():
    assert replay(table([*CURVE, CURVE[-1]]), **CONFIG).evaluations == 8
