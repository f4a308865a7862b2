"""A live run follows its folder, writes into no other run's, and does not end well without one."""

import itertools
import os
import shutil
import sys
import threading
from pathlib import Path

import pytest

import resultbus
from resultbus.common import anchor
from resultbus.common.locks import Lock
from resultbus.trackers import ConfigError, DataLossError
from resultbus.training import Saver, start
from resultbus.training.verifying import verify
from support import Model, contents, kept, points, quiet_run, readers, train

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="Windows moves no folder in which a file is open"),
    pytest.mark.disk,
]
in_both_ways = pytest.mark.parametrize("background", [False, True], ids=["blocking", "background"])


def assert_intact(folder, best):
    assert [finding for finding in verify(folder) if finding.verdict != "intact"] == []
    resultbus.restore(folder, model=(model := Model()))
    assert model.weights == best


@in_both_ways
@pytest.mark.parametrize(("old", "new", "folder"), [("runs/a", "b", "b"), ("runs", "archive", "archive/a")])
def test_all_goes_on_in_the_new_place_while_another_run_has_the_old(old, new, folder, background, capsys):
    trackers = ["csv", "tensorboard", "console"]
    run, model = quiet_run(dir="runs/a", trackers=trackers, checkpoints={"background": background})
    with run:
        for step in run.steps(9):
            if step == 3:
                earlier = run.best_checkpoint
                Path(old).rename(new)
                train([7], dir="runs/a", trackers=trackers[:2])
                Path("runs/a/STOP").touch()
                of_the_other = contents("runs/a")
                assert earlier.path.parent.parent == run.dir == Path(folder).absolute()
                with pytest.raises(ConfigError, match="has a run open"):
                    start({"dir": folder, "resume": True})
                assert Lock(Path(folder, ".lock")).is_held()
            if step == 5:
                Path(folder, "STOP").touch()
            model.weights = step
            run.log_text("sample", f"of step {step}")
            run.log_params({f"late{step}": step})
            run.log_metrics({"loss": abs(step - 4)})

    assert (run.stop.step, kept(run), run.restore().step) == (5, [4, 5], 4)
    assert contents("runs/a") == of_the_other
    assert_intact(folder, best=4)
    series = {"loss": [(step, abs(step - 4)) for step in range(1, 6)]}
    assert readers.from_journal(folder).series == readers.from_csv(Path(folder, "metrics.csv")).series == series
    assert readers.from_tensorboard(Path(folder, "tensorboard")).series == series
    assert len(readers.media(folder)) == 5
    assert f"steps 4, 5, in {folder}/checkpoints" in capsys.readouterr().out


@in_both_ways
def test_a_move_at_any_moment_of_a_save_costs_nothing(background, monkeypatch):
    """The folder is moved before each of the calls by which the save opens, syncs, renames or removes something."""
    calls_left, mover = [-1], threading.Lock()

    def moving_first(call):
        def wrapper(*arguments, **options):
            if threading.current_thread().name != "resultbus-heartbeat" and mover.acquire(blocking=False):
                calls_left[0] -= 1
                if calls_left[0] == 0:
                    os.rename(f"old{moment}", f"new{moment}")  # noqa: PTH104
                mover.release()
            return call(*arguments, **options)

        return wrapper

    def save(folder):
        for name in ("one", "two"):
            folder.mkdir(parents=True, exist_ok=True)  # As frameworks do.
            (folder / name).write_text(name)

    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    for owner, name in [(Path, "open"), (Path, "rename"), (Path, "rglob"), (os, "open"), (os, "rmdir")]:
        monkeypatch.setattr(owner, name, moving_first(getattr(owner, name)))
    for moment in itertools.count(1):
        run, model = quiet_run(dir=f"old{moment}", checkpoints={"background": background})
        run.register(files=Saver(save, id))
        with run:
            for step in run.steps(2):
                model.weights = step
                run.log_metrics({"loss": -step})
                if step == 2:
                    run.flush()
                    calls_left[0] = moment
            run.flush()
            has_moved, calls_left[0] = calls_left[0] <= 0, -1
        if not has_moved:
            break
        assert not Path(f"old{moment}").exists(), moment
        assert (run.dir.name, kept(run)) == (f"new{moment}", [2]), moment
        assert [finding for finding in verify(run.dir) if finding.verdict != "intact"] == []
        assert sorted(path.name for path in run.best_checkpoint.path.glob("files/*")) == ["one", "two"]
    assert moment > 15


def test_a_rename_that_the_system_cannot_name_is_found(monkeypatch):
    """As on NFS, when another machine has renamed it."""
    monkeypatch.setattr(anchor, "_path_of", lambda descriptor: Path("a").absolute())
    run, _ = quiet_run(dir="a", monitor=None)
    with run:
        Path("a").rename("b")
        assert run.dir.name == "b"


def to_another_disk():
    shutil.copytree("runs/a", "copy")
    shutil.rmtree("runs/a")


def replace_by_another_run():
    shutil.rmtree("runs")
    train([7], dir="runs/a")


@in_both_ways
@pytest.mark.parametrize("lose", [to_another_disk, replace_by_another_run, Path("runs/a/journal.jsonl").unlink])
def test_without_its_folder_a_job_saves_what_it_has_and_raises(lose, background):
    run, model = quiet_run(dir="runs/a", checkpoints={"background": background})
    for step in run.steps(9):
        if step == 3:
            run.flush()
            lose()
            left = contents("runs/a")
        model.weights = step
        run.log_metrics({"loss": -step})
    assert (run.stop.reason, run.flush()) == ("folder_lost", False)
    with pytest.raises(DataLossError, match=f"was deleted.* could still save is in {run.dir}"):
        run.end_run()
    assert contents("runs/a") == left
    assert_intact(run.dir, best=3)

    resumed, _ = train([-1, -2, -3, -4], dir=run.dir, resume=True)
    assert resumed.resumed_step == 3
    assert readers.from_journal(run.dir).series == {"loss": [(step, -step) for step in (1, 2, 3, 4)]}


def test_a_run_that_was_moved_to_another_disk_goes_on_there_with_its_best():
    run, model = quiet_run(dir="runs/a")
    for step in run.steps(9):
        if step == 3:
            to_another_disk()
            assert not run.flush()  # Or else the next save or heartbeat finds it out.
        model.weights = step
        run.log_metrics({"loss": step})
    with pytest.raises(DataLossError, match="copy that over"):
        run.end_run()
    shutil.copytree(run.dir, "copy", dirs_exist_ok=True)
    resumed, _ = train([1, 2, 3, 4], dir="copy", resume=True)
    assert (resumed.resumed_step, kept(resumed)) == (3, [1, 4])
    assert_intact("copy", best=1)


@pytest.mark.heavy
def test_all_ranks_follow_and_rank_0_fails_for_the_job():
    from support.ranks import launch

    script = """
        import shutil
        model = Model()
        run = start({"dir": "a", "trackers": [], "monitor": LOSS, "checkpoints": {"background": True}})
        run.register(model=model)
        for step in run.steps(4):
            if step == 3 and RANK == 0:
                os.rename("a", "b")
            model.weights = step
            run.log_metrics({"loss": abs(step - 2)})
        say(best=run.restore().step, weights=model.weights, dir=run.dir.name, is_made_anew=os.path.exists("a"))
        for step in run.steps(400):
            if step == 6 and RANK == 0:
                run.flush()
                shutil.rmtree("b")
            run.log_metrics({"loss": -step})
        say(stop=run.stop.reason, last=run.checkpoints[-1].path.is_relative_to(run.dir))
        run.end_run()
    """
    said = {"best": 2, "weights": 2, "dir": "b", "is_made_anew": False, "stop": "folder_lost", "last": True}
    assert launch(script, returncodes=[1, 0]) == [said, said]
    assert "DataLossError" in Path("rank-0.log").read_text()


def test_a_folder_that_is_deleted_after_the_last_step_is_missed_too():
    run, _ = quiet_run(dir="run", monitor=None)
    run.log_metrics({"loss": 1}, 1)
    shutil.rmtree("run")
    with pytest.raises(DataLossError, match="was deleted"):
        run.end_run()
    assert readers.from_journal(run.dir).series == points([1])


def test_a_deleted_lock_is_harmless_until_another_job_takes_the_folder():
    run, _ = quiet_run(dir="run", monitor=None)
    Path("run/.lock").unlink()
    assert run.checkpoint(1, force=True).path.is_relative_to(Path("run").absolute())
    successor = Lock(Path("run/.lock"))
    assert successor.acquire(0)
    before = contents("run/checkpoints")
    run.checkpoint(2, force=True)
    with pytest.raises(DataLossError, match="another job has taken over"):
        run.end_run()
    successor.release()
    assert contents("run/checkpoints") == before


@pytest.mark.heavy
def test_mlflow_is_fed_from_the_new_place(sqlite_uri):
    run, _ = quiet_run(dir="a", trackers=[{"type": "mlflow", "tracking_uri": sqlite_uri}])
    with run:
        assert run.flush()
        Path("a").rename("b")
        run.log_metrics({"loss": 1}, 1)
        run.log_text("sample", "text")
    assert readers.from_mlflow(sqlite_uri, run.trackers[0].run_id).series == points([1])
    assert not Path("a").exists()


@pytest.mark.heavy
def test_a_job_that_was_taken_over_leaves_mlflow_to_its_successor(sqlite_uri):
    run, _ = quiet_run(dir="run", monitor=None, trackers=[{"type": "mlflow", "tracking_uri": sqlite_uri}])
    assert run.flush()
    Path("run/.lock").unlink()
    Path("run/.lock").touch()
    with pytest.raises(DataLossError, match="taken over"):
        run.end_run()
    assert readers.client(sqlite_uri).get_run(run.trackers[0].run_id).info.status == "RUNNING"
