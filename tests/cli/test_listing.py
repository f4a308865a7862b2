"""`ls`, `read_runs` and `report` rank within a sweep, and give a run the row that its training has earned."""

import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from resultbus.common.errors import StepError
from resultbus.listeners import read_runs
from resultbus.listeners.logs.runs import differing_params
from resultbus.training import CheckpointError, restore
from support import NAN, quiet_run, train
from support.browser import opened
from support.cli import resultbus


def two_sweeps():
    for name, loss in {"cifar/a": 4, "cifar/b": 2, "cifar/c": 6, "mnist/a": 3, "mnist/b": 1}.items():
        train([loss], dir=f"runs/{name}", params={"lr": loss / 10, "data": name[:5]})


def columns(*names):
    header, *lines = resultbus("ls", "runs").out.splitlines()
    return [[line[header.index(name) :].split(" ")[0] for name in names] for line in lines]


def test_the_runs_of_a_sweep_stand_together_with_the_best_first():
    two_sweeps()
    train([NAN], dir="runs/cifar/empty")
    train([9], dir="runs/mnist/highest", monitor={"metric": "loss", "mode": "max"})
    assert [" ".join(line) for line in columns("Run", "Sweep")] == [
        "runs/cifar/b 1",
        "runs/cifar/a 1",
        "runs/cifar/c 1",
        "runs/cifar/empty 1",
        "runs/mnist/b 2",
        "runs/mnist/a 2",
        "runs/mnist/highest 3",
    ]
    assert "Sweep" not in resultbus("ls", "runs", "--where", "sweep=2").out
    with pytest.raises(CheckpointError, match=r"the best of one of its sweeps, .*mnist/b$"):
        restore("runs/mnist")


def test_a_copy_says_so_and_a_link_is_no_second_run(reports):
    train([1], dir="runs/winner")
    train([2], dir="runs/second")
    shutil.copytree("runs/winner", "runs/backup")
    Path("runs/latest").symlink_to("winner")
    Path("runs/dangling").symlink_to("gone")
    assert columns("Run", "Copy of") == [["runs/winner", ""], ["runs/backup", "runs/winner"], ["runs/second", ""]]
    assert [row["copy_of"] for row in read_runs(*Path("runs").iterdir())] == [None, "runs/winner", None]
    assert reports() == ["resultbus: runs/dangling is a link that leads nowhere"]


def test_the_status_cell_has_room_for_the_reason():
    with suppress(StepError), quiet_run(dir="runs/a", monitor=None)[0]:
        raise StepError("see a.b: it fell")
    assert "failed: StepError: see a.b: it fell " in resultbus("ls", "runs").out


def kill_in(step, **config):
    """Leave what a job would that is killed in `step`, or for 0 before its loop."""
    run, _ = quiet_run(dir="run", resume=True, **config)
    with run:
        for each in run.steps(step) if step else ():
            if each == step:
                shutil.copytree("run", "frozen")
            run.log_metrics({"loss": 1 / each})
        if not step:
            run.log_metrics({"loss": 0}, step=77)
            shutil.copytree("run", "frozen")
    shutil.rmtree("run")
    Path("frozen").rename("run")


@pytest.mark.parametrize("visit", ["ends", "fails", "is killed"])
@pytest.mark.parametrize("before", ["finished", "killed"])
def test_a_visit_changes_no_field_of_a_row_but_its_values(before, visit, monkeypatch):
    config = {"params": {"lr": 1}, "checkpoints": {"save": {"type": "every", "frequency": 3}}}
    if before == "killed":
        kill_in(6, **config)
    else:
        train([3, 2, 1], dir="run", **config)
    monkeypatch.setattr("resultbus.listeners.logs.runs.time", type("Clock", (), {"time": lambda: 1e10}))
    (row,) = read_runs("run")
    row["last"]["loss"] = 0 if visit == "is killed" else 9  # What it logs is the run's.
    other = {"params": {"lr": 2}, "may_change": ["lr"], "monitor": {"metric": "loss", "mode": "max"}}
    if visit == "is killed":
        kill_in(0, **other)
    else:
        with suppress(KeyError), quiet_run(dir="run", resume=True, **other)[0] as run:
            run.log_metrics({"loss": 9}, step=77)
            assert read_runs("run") == [row | {"status": "running"}]
            if visit == "fails":
                raise KeyError
    assert read_runs("run") == [row]


def test_a_resumed_run_is_at_the_step_of_its_checkpoint_once_it_trains():
    config = {"checkpoints": {"save": {"type": "every", "frequency": 3}}}
    kill_in(6, **config)
    assert read_runs("run")[0]["step"] == 5
    kill_in(4, **config)
    (row,) = read_runs("run")
    assert (row["step"], row["best_step"]) == (3, 3)


def test_params_differ_by_value_by_type_or_by_absence():
    runs = [
        {"same": (1, 2), "value": 1, "type": 1, "absent": 1, "none": None},
        {"same": (1, 2), "value": 2, "type": True},
    ]
    assert differing_params([(params, True) for params in runs]) == ["value", "type", "absent"]
    assert differing_params([(params, False) for params in runs]) == ["value", "type"]


@pytest.mark.heavy
@pytest.mark.parametrize("flags", [[], ["--monitor", "loss", "--mode", "min"]])
def test_a_report_mixes_no_sweeps_and_shows_a_best_with_the_params_that_trained_it(flags):
    two_sweeps()
    train([2, 5], dir="runs/cifar/b", resume=True, params={"lr": 7, "data": "cifar"}, may_change=["lr"])
    shutil.copytree("runs/mnist/b", "runs/mnist/c")
    resultbus("report", "runs", *flags)
    page = opened("report.html")
    assert [row[:1] + row[2:5] + row[6:7] for row in page["tables"][0]] == [
        ["Run", "Sweep", "Copy of", "Best loss", "lr"],
        ["cifar/b", "1", "", "2", "0.2"],
        ["cifar/a", "1", "", "4", "0.4"],
        ["cifar/c", "1", "", "6", "0.6"],
        ["mnist/b", "2", "", "1", "0.1"],
        ["mnist/c", "2", "mnist/b", "1", "0.1"],
        ["mnist/a", "2", "", "3", "0.3"],
    ]
    _, (cifar,), (mnist,) = page["charts"]
    assert (cifar["x"], mnist["y"]) == ([0.6, 0.4, 0.2], [3, 1, 1])
    assert "The best loss against each param in sweep 2" in page["headings"]


@pytest.mark.heavy
def test_a_visit_changes_nothing_in_a_report():
    train([3, 2], dir="run", params={"lr": 1})
    train([4], dir="other", params={"lr": 2})
    resultbus("report", "run", "other", "-o", "before.html")
    kill_in(0, params={"lr": 3}, may_change=["lr"], monitor={"metric": "loss", "mode": "max"})
    resultbus("report", "run", "other", "-o", "after.html")
    assert opened("after.html")["tables"][0] == opened("before.html")["tables"][0]


@pytest.mark.parametrize(
    ("texts", "widths", "is_shown"),
    [
        (["Net(8)", "Net(16)", "Net(16)"], [8, 16, 16], False),
        (["Net(8)", "Net(16)", "Other(16)"], [8, 16, 16], True),
        (["Net(1)", "Net(2)", "Net(3)"], [8, 8, 8], True),
        (["small", "large", "large"], [8, 16, 16], True),
    ],
)
def test_the_text_of_an_object_is_left_out_if_its_settings_say_how_it_differs(texts, widths, is_shown):
    runs = [({"net": text, "model/net/width": width}, True) for text, width in zip(texts, widths, strict=True)]
    assert ("net" in differing_params(runs)) == is_shown
