import subprocess
import sys
from pathlib import Path

import filelock
import pytest

from resultbus.trackers import ConfigError
from resultbus.training import start
from support import python_command, readers, train

pytestmark = pytest.mark.disk


def folder_of(template):
    with start({"dir": template, "trackers": []}) as run:
        return run.dir.relative_to(Path.cwd()).as_posix()


def test_what_a_run_folder_holds():
    run, _ = train([1], trackers=["tensorboard", "csv", "journal"])
    visible = sorted(path.name for path in run.dir.glob("[!.]*"))
    assert visible == ["checkpoints", "config.yaml", "journal.jsonl", "metrics.csv", "tensorboard"]
    assert readers.from_journal(run.dir).series == {"loss": [(1, 1)]}


def test_autoindex_is_one_more_than_the_highest_in_use():
    assert [folder_of("runs/a+<autoindex>_x") for _ in range(2)] == ["runs/a+1_x", "runs/a+2_x"]
    for name in ("a+009_x", "a+50_y", "aa70_x"):
        Path("runs", name).mkdir()
    assert folder_of("runs/a+<autoindex>_x") == "runs/a+10_x"
    assert folder_of("runs/<autoindex>/train") == "runs/1/train"


def test_jobs_that_start_together_each_get_a_folder_of_their_own():
    script = """
        import sys
        from resultbus.training import start

        print(flush=True)
        sys.stdin.read()
        for _ in range(25):
            with start({"dir": "new/runs/<autoindex>", "trackers": []}) as run:
                print(run.dir.name)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    jobs = [subprocess.Popen(python_command(script), **pipes) for _ in range(4)]
    for job in jobs:
        job.stdout.readline()
    for job in jobs:
        job.stdin.close()
    names = []
    for job in jobs:
        with job:
            names += job.stdout.read().split()
    assert sorted(map(int, names)) == list(range(1, 101))


def test_a_folder_that_holds_a_run_is_refused_and_left_as_it_is():
    run, _ = train([1], dir="once")
    before = {path: path.read_bytes() for path in run.dir.rglob("*") if path.is_file()}
    with pytest.raises(ConfigError, match=r"dir: .*once already holds a run"):
        start({"dir": "once"})
    assert {path: path.read_bytes() for path in run.dir.rglob("*") if path.is_file()} == before


def test_a_folder_is_held_until_the_run_ends():
    take = [sys.executable, "-c", "import filelock; filelock.FileLock('held/.lock', timeout=0).acquire()"]
    with start({"dir": "held", "trackers": []}):
        assert b"Timeout" in subprocess.run(take, capture_output=True).stderr
    subprocess.run(take, check=True)


def test_a_folder_that_another_job_has_just_claimed_is_refused():
    Path("busy").mkdir()
    with filelock.FileLock("busy/.lock"), pytest.raises(ConfigError, match="another job is running"):
        start({"dir": "busy"})


def test_the_users_files_may_be_there_but_are_never_overwritten():
    for name in ("a/notes.txt", "b/config.yaml"):
        Path(name).parent.mkdir()
        Path(name).write_text("mine")
    assert folder_of("a") == "a"
    with pytest.raises(ConfigError, match="would overwrite"):
        folder_of("b")
    assert Path("a/notes.txt").read_text() == Path("b/config.yaml").read_text() == "mine"
