"""`ls`, `stop` and `clean`, on runs of every status."""

import errno
import fcntl
import io
import json
import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

from resultbus.common import locks
from resultbus.listeners import LogError, read_runs
from resultbus.trackers import CheckpointDeleted
from resultbus.training import CheckpointError, restore
from support import ROOT, Model, contents, python_command, quiet_run, read_journal, train, wait_for
from support.browser import opened
from support.cli import resultbus
from support.logs import write

KEEP_ALL = {"save": {"type": "every", "frequency": 1}, "keep": {"type": "last", "keep": 9}}


def job(folder):
    """A process that trains until it is stopped."""
    script = f"""
        import sys, time
        sys.path.append("{ROOT / "tests"}")
        from support import quiet_run

        run, _ = quiet_run(dir="{folder}", params={{"lr": 0.5, "net": {{"width": 8}}}})
        with run:
            for step in run.steps(10**6):
                run.log_metrics({{"loss": 7 + step}})
                time.sleep(0.01)
    """
    process = subprocess.Popen(python_command(script))
    wait_for(lambda: Path(folder).exists() and [row for row in read_runs(folder) if row["step"]])
    return process


def sweep():
    """A run of each status but `running`, under dated folders."""

    def settings(name, lr, **more):
        return {
            "dir": f"runs/2026-12-01/{name}",
            "params": {"lr": lr, "net": {"width": 8}},
            "checkpoints": KEEP_ALL,
            **more,
        }

    train([3, 1, 2], **settings("finished", 0.1))
    train([2, 3, 4], **settings("stopped", 1e-3, stop={"type": "early_stopping", "patience": 1}))
    run, _ = quiet_run(**settings("paused", 0.01, stop="preemption"))
    with run:
        for step in run.steps(9):
            run.log_metrics({"loss": 5 - step})
            if step == 2:
                signal.raise_signal(signal.SIGUSR1)
    run, _ = quiet_run(**settings("failed", 10))
    with pytest.raises(ZeroDivisionError), run:  # noqa: PT012
        for step in run.steps(9):
            run.log_metrics({"loss": 6 / (2 - step)})
    run, _ = quiet_run(**settings("killed", 1))
    with run:
        for step in run.steps(3):
            if step == 3:
                shutil.copytree(run.dir, "frozen")
            run.log_metrics({"loss": 6 - step})
    shutil.rmtree(run.dir)
    Path("frozen").rename(run.dir)
    write("runs/broken/journal.jsonl", "something else\n")


def names(*flags):
    return [Path(json.loads(line)["run"]).name for line in resultbus("ls", "runs", "--json", *flags).out.splitlines()]


def test_ls_has_a_row_for_each_run_with_the_best_first():
    sweep()
    header, *lines = (line.split() for line in resultbus("ls", "runs").out.splitlines())
    assert header == ["Run", "Status", "Step", "Best", "loss", "At", "Age", "lr"]
    assert [" ".join(line[1:-2] + line[-1:]) for line in lines[:-1]] == [
        "finished 3 1 2 0.1",
        "stopped: early_stopping 2 2 1 0.001",
        "paused: preemption 2 3 2 0.01",
        "killed 2 4 2 1",
        "failed: ZeroDivisionError: division by zero 2 6 1 10",
    ]
    assert lines[-1][:2] == ["runs/broken", "unreadable:"]

    rows = read_runs("runs")
    printed = [
        json.loads(line) for line in resultbus("ls", "runs", "runs/2026-12-01/paused", "--json").out.splitlines()
    ]
    assert [row | {"age": 0} for row in rows] == [row | {"age": 0} for row in printed]
    assert "is not a resultbus journal" in rows[-1]["reason"]
    assert pd.json_normalize(rows).set_index("status").loc["stopped", "params.lr"] == 1e-3
    with pytest.raises(LogError, match="nowhere: does not exist"):
        read_runs("nowhere")


def test_ls_sorts_and_filters():
    sweep()
    assert names("--sort", "lr") == ["stopped", "paused", "finished", "killed", "failed", "broken"]
    assert names("--sort", "-best", "--status", "killed,failed", "--status", "paused") == ["failed", "killed", "paused"]
    assert names("--where", "lr<=1e-1", "--where", "best > 1", "--where", "net.width=8") == ["stopped", "paused"]
    assert names("--where", "reason=early_stopping") == ["stopped"]
    for flags, problem in [
        (["--sort", "lrr"], "did you mean 'lr'"),
        (["--status", "done"], "unknown status 'done'"),
        (["--where", "lr"], "expected a condition"),
    ]:
        assert problem in resultbus("ls", "runs", *flags, status=2).err


def test_the_other_commands_find_runs_at_any_depth_too():
    for number in range(5):
        train(
            [3 - number / 9, 2, 1 + number / 9, 4],
            dir=f"outputs/day {number % 2}/{number}/run",
            trackers=["tensorboard"],
        )
    Path("outputs/day 0/up").symlink_to("..")
    assert resultbus("replay", "outputs", "--json").out.count("\n") == len(read_runs("outputs")) == 5
    assert json.loads(resultbus("tune", "outputs", "--monitor", "loss", "--mode", "min", "--json").out)["runs"] == 5


@pytest.mark.heavy
def test_a_live_run_is_running_until_it_is_stopped_or_killed():
    with job("runs/a") as first, job("runs/b") as second:
        try:
            assert [row["status"] for row in read_runs("runs")] == ["running"] * 2
            assert "left alone: running" in resultbus("clean", "runs", "--best-only", "--yes").out
            second.kill()
            second.wait()
            assert "runs/b: is not running; it is killed" in resultbus("stop", "runs/b").out
            assert "runs/a: stopped at step" in resultbus("stop", "runs", "--wait").out
            assert first.wait(60) == 0
        finally:
            first.kill()
            second.kill()
    stopped, killed = read_runs("runs")
    assert (stopped["reason"], killed["status"], Path("runs/b/STOP").exists()) == ("stop_file", "killed", False)
    assert restore("runs/a", "last").step == stopped["step"]


def test_without_waiting_stop_claims_only_that_it_has_asked():
    with quiet_run(dir="run", monitor=None, checkpoints=False)[0]:
        assert resultbus("stop", "run").out == "run: asked to stop after its current step\n"


@pytest.mark.parametrize(
    ("error", "outcome"), [(None, "finished"), (ValueError("no data"), "failed"), (KeyboardInterrupt(), "killed")]
)
def test_stop_fails_for_a_run_that_ends_without_having_stopped(error, outcome):
    run, _ = quiet_run(dir="run", monitor=None, checkpoints=False)
    run.log_metrics({"loss": 1}, step=3)

    def end_when_asked():
        wait_for(Path("run/STOP").exists)
        run.__exit__(error and type(error), error, None)

    with ThreadPoolExecutor() as pool:
        ending = pool.submit(end_when_asked)
        said = resultbus("stop", "run", "--wait", status=1)
    ending.result()
    assert f"run: did not stop as asked: {outcome} at step 3" in said.err
    assert "stopped" not in said.out


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_job_on_another_host_is_alive_for_as_long_as_its_heart_beats(has_locks, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(locks, "is_on_local_disk", lambda path: False)
    monkeypatch.setattr(locks, "_BEAT_SECONDS", 0.01)
    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", no_locks)

    def status_after_an_hour_of_silence(folder):
        for path in Path(folder).iterdir():
            os.utime(path, (0, time.time() - 3600))
        return read_runs(folder)[0]["status"]

    with quiet_run(dir="live", monitor=None)[0]:
        monkeypatch.setattr(locks, "_host", lambda: "another")
        shutil.copytree("live", "dead")
        assert read_runs("dead")[0]["status"] == "running", "nothing tells yet"
        assert status_after_an_hour_of_silence("dead") == "killed"
        status_after_an_hour_of_silence("live")
        wait_for(lambda: read_runs("live")[0]["status"] == "running")


def test_a_journal_that_an_editor_has_saved_gives_the_same_row():
    train([2, 1], dir="run", params={"lr": 1})
    (before,), journal = read_runs("run"), Path("run/journal.jsonl")
    journal.write_bytes(b"\xef\xbb\xbf" + journal.read_bytes().replace(b"\n", b"\r\n").rstrip())
    assert read_runs("run")[0] | {"age": 0} == before | {"age": 0}


def on_disk():
    folders = sorted(Path("runs/2026-12-01").iterdir())
    return {run.name: [int(path.name[5:]) for path in sorted(run.glob("checkpoints/*"))] for run in folders}


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        (["--keep", 1], {"finished": [1, 2, 3], "stopped": [], "paused": [1, 2], "killed": [1, 2], "failed": [1]}),
        (["--best-only"], {"finished": [2], "stopped": [1], "paused": [2], "killed": [2], "failed": [1]}),
        (["--keep", 1, "--best-only"], {"finished": [2], "stopped": [], "paused": [2], "killed": [2], "failed": [1]}),
    ],
)
def test_clean_shows_asks_deletes_and_journals(flags, left, monkeypatch):
    sweep()
    before, files = on_disk(), contents("runs")
    assert "This would delete" in resultbus("clean", "runs", *flags, "--dry-run").out
    for answer in ("", "n\n"):
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        assert "Nothing was deleted" in resultbus("clean", "runs", *flags, status=1).out
    assert contents("runs") == files

    rows = read_runs("runs")
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    resultbus("clean", "runs", *flags)
    assert on_disk() == left
    for name, steps in left.items():
        deleted = [event.step for event in read_journal(f"runs/2026-12-01/{name}") if type(event) is CheckpointDeleted]
        assert sorted(deleted + steps) == before[name]
    resultbus("verify", *Path("runs/2026-12-01").iterdir())
    assert restore("runs/2026-12-01/finished").step == 2
    assert [row | {"age": 0} for row in read_runs("runs")] == [row | {"age": 0} for row in rows]
    assert "nothing to delete" in resultbus("clean", "runs", *flags).out


def test_clean_keeps_a_best_that_is_really_there():
    for name, loss in {"emptied": 1, "damaged": 2, "whole": 3, "worst": 4}.items():
        train([loss, 9], dir=f"runs/{name}")
    train([0], dir="runs/unranked", monitor=None)
    train([{"accuracy": 0}], dir="runs/other", monitor={"metric": "accuracy", "mode": "max"})
    shutil.rmtree("runs/emptied/checkpoints")
    (path := Path("runs/damaged/checkpoints/step-00000001/model.pkl")).write_bytes(bytes(path.stat().st_size))
    resultbus("clean", "runs", "--keep", 1, "--yes")
    assert {path.parts[1] for path in Path("runs").glob("*/checkpoints/*")} == {"damaged", "whole", "unranked", "other"}
    assert "say what stays" in resultbus("clean", "runs", status=2).err


@pytest.mark.parametrize(
    ("links", "named"),
    [
        ({"runs/latest": "runs/best"}, ["runs/best", "runs/latest", "runs/worst"]),
        ({"runs/a": "runs/best", "runs/b": "runs/best"}, ["runs/a", "runs/b", "runs/worst"]),
        ({"scratch": "runs"}, ["runs", "scratch"]),
    ],
)
def test_clean_takes_a_link_to_a_run_for_that_run(links, named):
    train([1], dir="runs/best")
    train([2], dir="runs/worst")
    for link, target in links.items():
        Path(link).symlink_to(Path(target).absolute())
    assert len(read_runs(*named)) == 2
    resultbus("clean", *named, "--keep", 1, "--yes")
    assert restore("runs/best", model=Model()).step == 1
    assert list(Path("runs/worst/checkpoints").iterdir()) == []


def test_clean_spares_the_checkpoints_that_a_copy_of_the_winner_links_to():
    train([1], dir="runs/best")
    shutil.copytree("runs/best", "runs/copy", ignore=shutil.ignore_patterns("checkpoints"))
    Path("runs/copy/checkpoints").symlink_to(Path("runs/best/checkpoints").absolute())
    resultbus("clean", "runs", "--keep", 1, "--yes")
    assert restore("runs/best", model=Model()).step == 1


def test_clean_ranks_the_runs_by_what_they_have_saved():
    train([0.5, 0.2], dir="runs/good")
    checkpoints = {"save": {"type": "explicit", "steps": 1}}
    train([0.9, 0.1, 1], dir="runs/unsaved", checkpoints=checkpoints)
    assert [row["best_value"] for row in read_runs("runs")] == [0.1, 0.2]
    assert "0.9" in resultbus("clean", "runs", "--keep", 1, "--yes").out
    assert [path.parts[1] for path in Path("runs").glob("*/checkpoints/*")] == ["good"]


def test_asking_a_sweep_for_its_weights_names_the_best_run():
    train([2], dir="runs/a")
    train([1], dir="runs/b")
    with pytest.raises(CheckpointError, match=r"such as the best, .*runs/b$"):
        restore("runs")


def test_a_run_that_failed_before_it_logged_its_settings_adds_no_columns():
    for name, lr in {"a": 1, "b": 2}.items():
        train([1], dir=f"runs/{name}", params={"lr": lr, "betas": 0.9})
    quiet_run(dir="runs/early", params={"lr": 3}, monitor=None)[0].end_run(success=False)
    assert resultbus("ls", "runs").out.splitlines()[0].split()[-2:] == ["Age", "lr"]
    assert "no run matches" in resultbus("ls", "runs", "--status", "running").err


def test_clean_leaves_a_run_alone_that_has_gone_on_while_it_asked(monkeypatch):
    class SlowAnswer:
        def readline(self):
            train([3, 2, 1], dir="runs/a", resume=True)
            return "y"

    train([3, 4], dir="runs/a")
    monkeypatch.setattr("sys.stdin", SlowAnswer())
    assert "has gone on" in resultbus("clean", "runs", "--best-only", status=1).err
    assert restore("runs/a").step == 3


@pytest.mark.heavy
def test_the_report_of_a_sweep_sorts_and_plots_the_best_against_each_param():
    sweep()
    train(
        [{"loss": 1e4}, *({"loss": 1 + 1 / step} for step in range(1, 30)), {"loss": 2, "test": 0.5}],
        dir="runs/2026-12-01/steep",
        params={"lr": 2, "net": {"width": "<b>"}},
    )
    assert "is not a resultbus journal" in resultbus("report", "runs").err
    page = opened("report.html", clicks=["lr", "lr"])
    assert [row[:2] for row in page["tables"][0]] == [
        ["Run", "Status"],
        ["2026-12-01/failed", "failed: ZeroDivisionError: division by zero"],
        ["2026-12-01/steep", "finished"],
        ["2026-12-01/killed", "killed"],
        ["2026-12-01/finished", "finished"],
        ["2026-12-01/paused", "paused: preemption"],
        ["2026-12-01/stopped", "stopped: early_stopping"],
        ["broken", page["tables"][0][-1][1]],
    ]
    _, (by_lr,), (by_width,) = page["charts"]
    assert dict(zip(by_lr["x"], by_lr["y"], strict=True)) == {0.1: 1, 1e-3: 2, 0.01: 3, 1: 4, 10: 6, 2: 1 + 1 / 29}
    assert (len(by_width["x"]), page["elements"]) == (6, 0)
    (header, _, steep, *_), *others = page["tables"]
    assert (steep[header.index("test")], others) == ("0.5", [])
    assert page["ranges"][0][0] < 1 < page["ranges"][0][1] < 10
    assert page["buttons"][:3] == ["Detail", "All", "Log"]
