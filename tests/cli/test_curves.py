"""The thinned curves that `report` and `show` draw."""

import json
import math
import random
import shutil
import tracemalloc
from array import array
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from resultbus.cli.curves import FollowedRun
from resultbus.listeners.logs.base import StartedOver
from resultbus.listeners.logs.columns import Column, Columns
from resultbus.policies.offline.tracks import Strays, Track
from resultbus.training import start
from support import INF, NAN, quiet_run, train
from support.logs import append, losses_csv, write
from support.report import drawn, shown_run


def lines_of(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def read(source, **options):
    run = FollowedRun(str(source), {}, **options)
    run.refresh(final=True)
    return run


def points(line):
    return list(zip(line.xs.tolist(), line.values.tolist(), strict=True))


def test_thinning_keeps_each_spike_and_each_kind_of_gap_and_biases_no_mean():
    odd = {5000: 99.0, 5001: NAN, 5002: INF, 5003: -INF, 5004: -99.0}
    values = [odd.get(step, 10.0 * (step % 10 == 0)) for step in range(1, 20_001)]
    line = read(losses_csv(values), buckets=20).line("loss")
    assert len(line.xs) < 50
    assert {step: str(value) for step, value in odd.items()}.items() <= {x: str(y) for x, y in points(line)}.items()
    assert (line.xs[0], line.xs[-1], line.counts.sum()) == (1, 20_000, 19_997)
    assert line.means @ line.counts == pytest.approx(sum(filter(math.isfinite, values)))
    assert line.means == pytest.approx(1, abs=0.02)


@given(
    st.lists(
        st.tuples(st.integers(-3, 150), st.integers(1, 120), st.integers(0, 3), st.booleans()), min_size=1, max_size=8
    )
)
def test_steps_that_go_back_replace_what_they_do_in_a_replay_however_the_log_arrives(stretches):
    name = write("log.jsonl", "")
    numbers = random.Random(0)
    run, strays, track = FollowedRun(name, {}, buckets=4), Strays(), Track()
    for first, count, stride, is_seen in stretches:
        logged = [(first + 3 + stride * number, numbers.random()) for number in range(count)]
        append(name, lines_of({"step": step, "loss": value} for step, value in logged))
        for step, value in logged:
            for point in strays.sift(step, value, (step, value)):
                track.add(*point)
        if is_seen:
            run.refresh()
    run.refresh()
    kept, means, shift = run.curve("loss").thinned()
    steps, values = np.array(track.steps), np.array(track.values)
    buckets = [steps >> shift == number for number in np.unique(steps >> shift)]
    extremes = {extreme(values[bucket]) for bucket in buckets for extreme in (min, max)}
    assert set(kept.values) == extremes | {values[0], values[-1]}
    assert means.values == pytest.approx([values[bucket].mean() for bucket in buckets])
    assert len(buckets) <= 4


def test_a_test_score_under_the_same_key_is_left_out_and_reported(reports):
    run = read(write("log", lines_of({"step": step, "loss": step + 1} for step in (1, 2, 3, 4, 0))))
    run.report_strays()
    assert points(run.line("loss")) == [(1, 2), (2, 3), (3, 4), (4, 5)]
    assert "the value 1 of 'loss' at step 0 is left out" in reports()[0]


@pytest.mark.parametrize(("source", "readings"), [("run", 1), ("copy.jsonl", 2)])
def test_the_monitored_curve_has_the_values_that_count_and_a_run_folder_is_read_once(source, readings):
    run, _ = quiet_run(dir="run", monitor={"metric": "loss", "mode": "min", "reduce": "mean"})
    with run:
        for step in run.steps(3):
            run.log_metrics({"loss": step}, 100 * step)
            run.log_metrics({"loss": step + 1}, 100 * step + 1)
        run.log_metrics({"loss": 0}, 1000)
    shutil.copy("run/journal.jsonl", "copy.jsonl")
    followed = FollowedRun(source, {})
    assert 1 + sum(type(event) is StartedOver for event in followed.news(final=True)) == readings
    assert points(followed.line("loss")) == [(1, 1.5), (2, 2.5), (3, 3.5)]
    assert followed.on_line("loss", [0, 2]) == [(0, 1.5), (2, 2.5)]


def test_a_refresh_reads_what_is_new_and_a_resume_takes_void_values_away():
    run, _ = quiet_run(dir="run", resume=True, checkpoints={"save": {"type": "every", "frequency": 2}})
    followed = FollowedRun("run", {})
    with run:
        for step in run.steps(3):
            run.log_metrics({"a": step})
            news = [event.by_key["a"].values.tolist() for event in followed.news() if type(event) is Columns]
            assert news == [[step]]
            assert not followed.refresh()
            if step == 3:
                shutil.copytree("run", "killed")
            run.log_metrics({"loss": 1})
            followed.refresh()
    followed = read("killed")
    train([{"a": -step, "loss": 1} for step in range(1, 5)], dir="killed", resume=True)
    assert followed.refresh()
    assert points(followed.line("a")) == [(1, 1), (2, 2), (3, -3), (4, -4)]


def test_x_is_a_key_at_the_same_step_or_else_at_the_same_time():
    records = [{"step": step, "time": 2e9 + step, "loss": step} for step in range(1, 101)]
    records += [{"step": step, "time": 2e9 + step + 0.1, "tokens": 8 * step} for step in range(10, 101, 10)]
    records += [{"step": step, "time": 2e9 + step + 15, "late": 1} for step in (20, 80)]
    records += [{"step": epoch, "time": 2e9 + 50 * epoch + 0.1, "by epoch": 1} for epoch in (1, 2)]
    run = read(write("log", lines_of(records)), x="tokens", patterns=["!tokens"])
    assert points(run.line("loss"))[9:] == [(8 * step, step) for step in range(10, 101)]
    assert (run.line("late").xs.tolist(), run.line("by epoch").xs.tolist()) == ([160, 640], [400, 800])
    assert run.keys == ["loss", "late", "by epoch"]
    assert "has no 'token' for --x; the closest keys are 'tokens'" in str(read("log", x="token").lack_of_x())
    assert "has no times" in str(read(losses_csv([1, 2]), x="time").lack_of_x())


def test_time_leaves_out_the_wait_between_two_jobs():
    train([3, 2], dir="run")
    train([3, 2, 1, 0], dir="run", resume=True)
    header, *events = map(json.loads, Path("run/journal.jsonl").read_text().splitlines())
    now = events[0]["time"]
    for event in events:
        now += {"run_started": 5000, "metrics": 10}.get(event["event"], 0)
        event["time"] = now
        if "void_since" in event:
            event["void_since"] = now - 5000
    write("copy.jsonl", "".join(json.dumps(each, separators=(",", ":")) + "\n" for each in (header, *events)))
    line = read("copy.jsonl", x="time").line("loss")
    assert (line.xs.round().tolist(), line.values.tolist()) == ([10, 20, 30, 40], [3, 2, 1, 0])


def test_memory_does_not_grow_with_the_run():
    run = FollowedRun("log", {})
    held = []
    tracemalloc.start()
    for first in range(0, 1_000_000, 10_000):
        steps = array("q", np.arange(first, first + 10_000).tobytes())
        values = array("d", np.random.default_rng(first).random(10_000).tobytes())
        run._hear(Columns({"loss": Column(steps, values, values)}))
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert max(held[50:]) < 1.2 * max(held[:10])


def test_a_report_marks_each_rollback_and_still_draws_what_led_to_it():
    config = {"dir": "run", "trackers": [], "monitor": {"metric": "loss", "mode": "min"}}
    config["recover"] = {"when": {"type": "early_stopping", "patience": 2}, "attempts": 1}
    values = [3.0, 1.0, 2.0, 2.5, 0.5]
    with start(config) as run:
        run.register(model={"weight": 0})
        for step in run.steps(5):
            run.log_metrics({"loss": values[step - 1]})
    for policies in (None, config):
        shown = shown_run("run", policies)
        assert ([(each.step, each.target) for each in shown.rollbacks], shown.best) == ([(4, 2)], (5, 0.5))
        assert drawn(shown, "loss") == list(enumerate(values, 1))
