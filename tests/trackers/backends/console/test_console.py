"""The console when piped. test_terminal.py has it on a terminal."""

import gc
import os
import shlex
import sys
import sysconfig

import pytest

from resultbus.trackers import ConsoleTracker
from resultbus.trackers.backends.console.report import laid_out
from support import Clock, quiet_run, readers, run_python, train


def step_lines(capsys):
    return [line for line in capsys.readouterr().out.splitlines() if line.startswith("step")]


@pytest.mark.parametrize("activated", [True, False])
def test_a_run_prints_plain_lines_and_a_summary(capsys, monkeypatch, activated):
    scripts = sysconfig.get_path("scripts")
    monkeypatch.setenv("PATH", scripts if activated else "")
    tensorboard = "tensorboard" if activated else shlex.quote(f"{scripts}/tensorboard")
    values = [{"loss": value, "n": 12345} for value in (0.5, 0.25, 0.75, 0.8, 0.1)]
    stop = [{"type": "early_stopping", "patience": 2}]
    train(values, trackers=["console", "tensorboard"], stop=stop, name="demo", params={"lr": 0.1})
    lines = capsys.readouterr().out.splitlines()
    assert lines.pop(6).startswith("Run demo stopped at step 4 after ")
    assert lines == [
        "Run demo started in runs/1",
        "params  lr=0.1",
        "step 1/5  loss 0.5000  n 12345  best 0.5000 at 1  patience 2  saved",
        "step 2/5  loss 0.2500  n 12345  best 0.2500 at 2  patience 2  saved  deleted 1",
        "step 3/5  loss 0.7500  n 12345  best 0.2500 at 2  patience 1",
        "step 4/5  loss 0.8000  n 12345  best 0.2500 at 2  patience 0  saved",
        "  Stopped by       early_stopping",
        "  Why              loss has not improved for 2 evaluations. Best: 0.25 at step 2. Closest since: 0.75.",
        "  Best             loss 0.2500 at step 2",
        "  Best checkpoint  runs/1/checkpoints/step-00000002",
        "  Checkpoints      steps 2, 4, in runs/1/checkpoints",
        "  Journal          runs/1/journal.jsonl",
        f"  TensorBoard      {tensorboard} --logdir runs/1/tensorboard",
    ]


def test_the_summary_of_a_paused_run_says_how_to_go_on(capsys):
    clock = iter(range(0, 10**6, 10)).__next__
    train(
        [1, 2], trackers="console", stop={"type": "timer", "duration": 1, "scope": "job", "clock": clock}, monitor=None
    )
    output = capsys.readouterr().out
    assert "Run paused at step 0 after" in output
    assert "To go on    Start the job again, in the same folder and with `resume: true`." in output


def test_the_summary_of_a_failed_run_names_the_error(capsys):
    with pytest.raises(MemoryError), ConsoleTracker():
        raise MemoryError("out of it")
    *_, title, error = capsys.readouterr().out.splitlines()
    assert title.startswith("Run failed after")
    assert error == "  Error  MemoryError: out of it"


def test_a_flood_is_thinned_but_rare_values_show_at_once_and_the_last_is_never_dropped(capsys):
    clock = Clock()
    with ConsoleTracker(interval=1, clock=clock) as tracker:
        for step in range(1, 20_001):
            clock.now = step / 1000
            tracker.log_metrics({"train": step}, step)
            if step == 10_500:
                before = step_lines(capsys)
                tracker.log_metrics({"val": 1}, step)
                assert step_lines(capsys) == ["step 10500  train 10500  val 1"]
    after = step_lines(capsys)
    assert 25 <= len(before) <= 31
    assert 8 <= len(after) <= 11
    assert after[-1] == "step 20000  train 20000"


def test_a_key_is_news_only_after_an_interval_without_it(capsys):
    clock = Clock()
    with ConsoleTracker(interval=1, clock=clock) as tracker:
        for step in range(1, 3501):
            clock.now = step / 1000
            tracker.log_metrics({"train": step}, step)
        step_lines(capsys)
        tracker.log_metrics({"val": 1}, 3500)
        tracker.log_metrics({"train": 0}, 3501)
        assert step_lines(capsys) == ["step 3500  train 3500  val 1"]
        clock.now += 1
        tracker.log_metrics({"train": 1}, 3502)
        assert step_lines(capsys) == ["step 3502  train 1"]


def test_a_flood_of_new_keys_is_thinned_too(capsys):
    with ConsoleTracker(clock=Clock()) as tracker:
        for number in range(1000):
            tracker.log_metrics({f"key{number}": 1})
        assert len(step_lines(capsys)) == 30


def test_a_long_step_shows_its_batches_now_and_then(capsys):
    clock = Clock()
    run, _ = quiet_run(trackers=ConsoleTracker(interval=10, clock=clock), monitor=None, checkpoints=False)
    with run:
        for _ in run.steps(1):
            for batch in range(1, 36):
                clock.now = batch
                run.log_metrics({"batch": batch})
    assert step_lines(capsys) == [f"step 1/1  batch {batch}" for batch in (10, 20, 30, 35)]


def test_checkpoints_between_two_lines_share_the_next_one(capsys):
    keep = [{"type": "last", "keep": 2}]
    train(range(30, 0, -1), trackers=ConsoleTracker(clock=Clock()), checkpoints={"keep": keep})
    assert step_lines(capsys)[-1] == "step 30/30  loss 1  best 1 at 30  saved 29, 30  deleted 19, 20"


@pytest.mark.parametrize(
    ("metrics", "shown"), [("val/*", {"val/a"}), (["*/a", "x[0]"], {"val/a", "train/a", "x[0]"}), ([], set())]
)
def test_the_filter_picks_keys_by_pattern(capsys, metrics, shown):
    with ConsoleTracker(metrics) as tracker:
        tracker.log_metrics({"val/a": 1, "train/a": 1, "x[0]": 1})
    assert set(readers.from_console(capsys.readouterr().out).series) == shown


def test_names_cannot_steer_the_terminal(capsys):
    with ConsoleTracker(stream="stderr") as tracker:
        tracker.log_metrics({"\x1b[2J[red]a\nb": 1})
    assert r"step 1  \x1b[2J[red]a\nb 1" in capsys.readouterr().err.splitlines()


def test_a_stream_that_cannot_encode_a_name_gets_it_spelled_out():
    script = "from resultbus.trackers import ConsoleTracker; ConsoleTracker().log_metrics({'\\u03bb': 1})"
    result = run_python(script, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert r"step 1  \u03bb 1" in result.stdout


def lines_of_python_run_by(work):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    earlier = sys.gettrace()
    gc.disable()  # The finalizers of other tests' objects would count too.
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(earlier)
        gc.enable()
    return count


def test_a_step_costs_the_same_however_many_keys_wait_to_be_printed(capsys):
    def cost_of_a_step(keys):
        run, _ = quiet_run(trackers=[ConsoleTracker(clock=Clock())], monitor=None, checkpoints=False)
        with run:
            steps = iter(run.steps(50))
            for step in steps:
                run.log_metrics({f"class{number}": 1.0 for number in range(keys if step == 45 else 1)})
                if step == 46:
                    cost = lines_of_python_run_by(lambda: next(steps))
        assert f"class{keys - 1} " in capsys.readouterr().out
        return cost

    assert cost_of_a_step(50_000) == cost_of_a_step(2)


def test_a_long_line_is_not_copied_for_each_of_its_cells():
    copied = []

    class Text(str):
        def __add__(self, other):
            copied.append(len(self))
            return Text(str(self) + other)

    (line,) = laid_out([[Text("step 1"), *["a 1"] * 5000]], None)
    assert line == "step 1" + "  a 1" * 5000
    assert sum(copied) <= len(line)


@pytest.mark.skipif(os.name == "nt", reason="Windows has another error for it")
def test_a_run_goes_on_in_silence_when_its_reader_has_gone():
    script = """
import os, sys
from resultbus.trackers import ConsoleTracker

unread, written = os.pipe()
os.dup2(written, 1)
with ConsoleTracker(interval=0) as tracker:
    tracker.log_metrics({"loss": 0.5})
    os.close(unread)  # As `head` does.
    tracker.log_metrics({"loss": 0.25})
    assert tracker.flush()
assert os.path.sameopenfile(written, 1)
"""
    assert run_python(script, env=os.environ | {"PYTHONUNBUFFERED": ""}).stderr == ""


def test_the_summary_has_the_rollbacks_and_alerts_of_earlier_jobs(capsys):
    recover = {"when": {"type": "early_stopping", "patience": 2}, "lr_factor": 1}
    alert = {"type": "divergence", "threshold": 50}
    for values in ([3, 2, 99, 99, 1], [3, 2, 99, 99, 1, 0.5]):
        train(values, dir="run", resume=True, trackers="console", recover=recover, alert=alert)
        output = capsys.readouterr().out
        assert output.count("at step 4 to 2, by early_stopping") == 1
        assert "divergence at step 3" in output
