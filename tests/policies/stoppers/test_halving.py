"""The stopper that compares a run with its siblings: in `replay_sweep`, live, after a resume and in a replay."""

import random
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

from resultbus.policies import replay, replay_sweep
from resultbus.trackers import ConfigError, ResultbusWarning, SiblingsSeen
from resultbus.training import siblings as lookout
from support import LOSS, NAN, quiet_run, read_journal, train, wait_for
from support.cli import resultbus
from support.logs import losses_csv, write

STEPS = 20
HALVING = {"type": "halving", "max_steps": STEPS}
NO_RIVAL = "resultbus: halving found no rival, which is right only for the first run of its kind. It left out"


def curve(level, steps=STEPS):
    return [level + 1 / step for step in range(1, steps + 1)]


def stops(runs, workers=1, monitor=LOSS, **settings):
    return [run.stop and run.stop.step for run in replay_sweep(runs, workers, monitor=monitor, stop=HALVING | settings)]


def sightings(folder):
    return [event for event in read_journal(folder) if type(event) is SiblingsSeen]


@pytest.mark.parametrize("workers", [1, 2, 9])
def test_a_run_that_trails_is_stopped_at_a_rung_and_the_others_go_on(workers):
    falls_behind = [1] + [0.5] * 19
    runs = [curve(1), curve(5), curve(0), curve(0.2), falls_behind, [NAN] * STEPS]
    assert stops(runs, workers) == [None, 2, None, None, 4, 2]
    upside_down = [[-value for value in run] for run in runs]
    assert stops(upside_down, workers, {"metric": "gain", "mode": "max"}) == [None, 2, None, None, 4, 2]


def test_a_replay_says_what_the_stop_saves_and_why():
    _, second = replay_sweep({"a": curve(1), "b": dict(enumerate(curve(5), 1))}, monitor=LOSS, stop=HALVING)
    assert (second.steps_saved, second.best_at_stop, second.best, second.kept_checkpoints) == (
        18,
        (2, 5.5),
        (20, 5.05),
        [2],
    )
    assert second.stop.message == "By step 2 loss had reached 5.5; 1 of 1 sibling did clearly better, the best 1.5."


def test_a_small_sweep_is_treated_with_more_care():
    def is_stopped(others):
        return stops([[level] * STEPS for level in np.linspace(1, 0, others)] + [[0.28] * STEPS], max_steps=3)[-1]

    assert (is_stopped(10), is_stopped(49)) == (None, 2)


def test_runs_that_all_hover_at_chance_level_get_their_time():
    rng = random.Random(0)

    def late_starter(takes_off):
        return [
            2.3 + 0.01 * (-1) ** step + rng.uniform(0, 0.005) if step < takes_off else 1 / step for step in range(100)
        ]

    runs = [late_starter(35) for _ in range(20)]
    assert not any(stops(runs, max_steps=100))
    assert sum(step is not None and step < 35 for step in stops(runs, max_steps=100, reduction=2)) > 10


@pytest.mark.parametrize("seed", range(10))
def test_with_a_reduction_it_follows_the_rule_of_asha(seed):
    """`make compat` compares with Ray's own class."""
    rng, recorded, expected = random.Random(seed), {2: [], 6: [], 18: []}, []
    runs = [[round(rng.random(), 1) for _ in range(STEPS)] for _ in range(30)]
    for run in runs:
        expected.append(None)
        for rung, earlier in recorded.items():
            trails = bool(earlier) and -run[rung - 1] < np.percentile(earlier, (1 - 1 / 3) * 100)
            earlier.append(-run[rung - 1])
            if trails:
                expected[-1] = rung
                break
    assert stops(runs, 4, grace=2, reduction=3) == expected


def test_a_run_sees_only_what_was_logged_by_then():
    seldom = dict.fromkeys((2, 10, 20), 5.0)
    assert stops([curve(0), seldom], workers=1)[1] == 2
    assert stops([curve(0), seldom], workers=2)[1] is None


def test_live_runs_decide_as_the_sweep_does_and_as_a_replay_of_each():
    rng = random.Random(1)
    runs = [curve(rng.random() * 3) for _ in range(8)]
    live = [train(values, stop=HALVING)[0] for values in runs]
    assert [run.stop and run.stop.step for run in live] == stops(runs)
    assert 2 < sum(run.stop is not None for run in live) < 8
    for run in live:
        moved = shutil.move(run.dir, "alone")
        assert replay(moved, **run.config).stop == run.stop
        shutil.rmtree(moved)


def test_siblings_are_the_other_runs_with_the_same_monitor(reports):
    good = [{"loss": value, "other": value} for value in curve(0)]
    train(good, dir="runs/other", monitor={"metric": "other", "mode": "min"})
    train(good, dir="runs/upside down", monitor={"metric": "loss", "mode": "max"})
    train(good, dir="runs/smooth", monitor=LOSS | {"smooth": {"ema": 0.5}})
    train(good, dir="elsewhere/2026/deep")
    write("runs/damaged/journal.jsonl", "no journal")
    assert train(curve(5), dir="runs/own", stop=HALVING)[0].stop is None
    assert [event.bests for event in sightings("runs/own")] == [()] * 4
    assert reports() == [f"{NO_RIVAL} 3 with another monitor"]

    Path("elsewhere/latest").symlink_to("2026/deep")
    run, _ = train(curve(5), dir="runs/second", stop=HALVING | {"siblings": "elsewhere"})
    assert (run.stop.reason, [(event.step, event.rung, event.bests) for event in sightings(run.dir)]) == (
        "halving",
        [(2, 2, (0.5,))],
    )


def test_it_hears_of_a_sibling_that_starts_later_but_not_of_its_void_steps():
    run, _ = quiet_run(dir="runs/own", stop=HALVING | {"grace": 3})
    config = {"dir": "runs/sibling", "resume": True, "checkpoints": {"save": {"type": "explicit", "steps": [1]}}}
    config["stop"] = HALVING
    sibling, _ = quiet_run(**config)

    def known():
        return [marks.get(3) for _, marks in watching._known]

    watching = run._loop.policies.stoppers[0]._look.__self__
    with sibling:
        for step in sibling.steps(4):
            sibling.log_metrics({"loss": -step})
            if step == 4:
                wait_for(lambda: known() == [(-3, -3)])
                shutil.copytree(sibling.dir, "frozen")
    shutil.rmtree(sibling.dir)
    Path("frozen").rename(sibling.dir)
    train([0, 9, 8], **config)
    wait_for(lambda: known() == [(8, -1)])
    with run:
        for _ in run.steps(3):
            run.log_metrics({"loss": 5})
    assert run.stop.step == 3
    wait_for(lambda: "resultbus-siblings" not in [thread.name for thread in threading.enumerate()])


def test_a_resumed_job_goes_by_what_the_run_saw_then():
    config = {
        "dir": "runs/own",
        "resume": True,
        "stop": HALVING,
        "checkpoints": {"save": {"type": "explicit", "steps": [1]}},
    }
    run, _ = quiet_run(**config)
    with run:
        for step in run.steps(3):
            run.log_metrics({"loss": 5})
            if step == 3:
                shutil.copytree(run.dir, "frozen")
    shutil.rmtree(run.dir)
    Path("frozen").rename(run.dir)
    train(curve(0), dir="runs/better")
    assert train([5] * STEPS, **config)[0].stop.step == 4, "it had passed the rung at 2 alone"
    shutil.rmtree("runs/better")
    run, model = train([5] * STEPS, **config)
    assert (run.stop.step, run.stop.reason, model.saves) == (4, "halving", [])


def test_the_loop_does_not_wait_for_siblings_that_are_slow_to_read(monkeypatch):
    train(curve(0), dir="runs/better")
    may_read, glance = threading.Event(), lookout.glance

    def slow_glance(journal):
        assert journal.parent.name == "own" or may_read.wait(60)
        return glance(journal)

    monkeypatch.setattr(lookout, "glance", slow_glance)
    monkeypatch.setattr(lookout, "_WAIT_AT_START_SECONDS", 0)
    run, _ = quiet_run(dir="runs/own", stop=HALVING)
    with run:
        for step in run.steps(STEPS):
            run.log_metrics({"loss": 5})
            if step == 3:
                may_read.set()
                assert run._loop.policies.stoppers[0]._look.__self__._has_read_all.wait(60)
    assert run.stop.step == replay(run.dir, **run.config).stop.step == 3


def test_where_it_has_no_siblings_it_says_so():
    with pytest.warns(ResultbusWarning, match="halving has no siblings to compare with here"):
        assert replay(losses_csv(curve(0)), monitor=LOSS, stop=HALVING).stop is None


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"grace": 20}, "grace: must be less than max_steps"),
        ({"reduction": 1}, "reduction"),
        ({"reduction": 1.000001}, "rungs"),
    ],
)
def test_bad_settings_are_refused(settings, problem):
    with pytest.raises(ConfigError, match=problem):
        stops([curve(0)], **settings)
    with pytest.raises(ConfigError, match="workers"):
        stops([curve(0)], 0)


def test_the_command_says_what_the_sweep_would_have_saved_and_whether_its_winner_survives():
    for name, values in {"1": curve(1), "2": curve(5), "3": curve(0.5)}.items():
        losses_csv(values, f"old/{name}/metrics.csv")
    write("halving.yaml", f"monitor: {LOSS}\nstop: {HALVING}")
    out = resultbus("replay", "old", "--config", "halving.yaml", "--workers", 2).out
    assert "Steps saved  18 of 60 (30%)" in out
    assert "survives: old/3, with loss 0.55" in out
    assert "shuffle" not in out
    assert "shuffle" in resultbus("replay", "old/2", "old/1", "--config", "halving.yaml", "--workers", 1).out
    losses_csv([9] * 19 + [0], "old/4/metrics.csv")
    write("old/5/metrics.csv", "step,other\n1,1\n")
    outcome = resultbus("replay", "old", "--config", "halving.yaml", "--workers", 2, status=2)
    assert "is stopped too early: old/4 would have reached loss 0" in outcome.out
    assert "old/5: has no metric 'loss'" in outcome.err
    assert (
        resultbus("replay", "old/1", "old/2", "--config", "halving.yaml", "--workers", 1, "--json").out.count("\n") == 2
    )
