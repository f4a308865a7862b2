"""An exit status of 0 means that nothing was lost, however the script ends."""

import errno
import re
import shutil
import tempfile
import textwrap
from pathlib import Path

import pytest

from resultbus.common.append_file import AppendFile
from resultbus.trackers import (
    CSVTracker,
    DataLossError,
    JournalTracker,
    MemoryTracker,
    MultiTracker,
    ResultTracker,
    RunEnded,
    file_tracker,
)
from resultbus.training import reopen
from support import log_points, points, quiet_run, readers, run_python, train

FILL_THE_DISK = """
import atexit, multiprocessing, resource, sys, resultbus
from resultbus.trackers import JournalTracker

fork = multiprocessing.get_context('fork')

def fill(tracker=None):
    tracker = tracker or resultbus.start({"dir": "run", "trackers": [], "checkpoints": False})
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    for step in range(100):
        tracker.log_metrics({"loss": step})
    return tracker
"""


@pytest.fixture(autouse=True)
def own_temporary_folder(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setenv("TMPDIR", tempfile.tempdir)


@pytest.fixture
def fill(monkeypatch):
    """Has all further writes to the files of a name fail, while the temporary folder has room."""
    full, write = set(), AppendFile._write_backlog

    def if_there_is_room(file):
        if file.path.name in full:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(file)

    def append(file, data):
        file._backlog += data
        file.catch_up()

    monkeypatch.setattr(AppendFile, "_write_backlog", if_there_is_room)
    monkeypatch.setattr(AppendFile, "append", append)
    return full.add


class Broken(ResultTracker):
    def write(self, event):
        raise ConnectionError("no answer")


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("with fill(): pass", 1),
        ("fill().end_run()", 1),
        ("fill().end_run(success=False)", 1),
        ("with fill(): sys.exit(0)", 1),
        ("with fill(JournalTracker('plain.jsonl')): pass", 1),
        ("fill()", 120),
        ("fill(); sys.exit(0)", 120),
        ("atexit.register(fill().end_run)", 120),
        ("try:\n  with fill(): raise KeyboardInterrupt\nexcept KeyboardInterrupt: pass", 120),
        ("job = fork.Process(target=fill)\njob.start(); job.join(); exit(job.exitcode)", 120),
        ("with fill(): sys.exit(75)", 75),
    ],
)
def test_a_script_whose_disk_stays_full_fails(script, status):
    assert "could not be written (File too large)" in run_python(FILL_THE_DISK + script, status).stderr


@pytest.mark.parametrize("script", ["with run: 1 / 0", "try: 1 / 0\nfinally: run.end_run()", "1 / 0"])
def test_an_exception_on_its_way_is_not_hidden(script):
    errors = run_python(f"{FILL_THE_DISK}run = fill()\n{script}", 1).stderr
    assert ("ZeroDivisionError" in errors, "could not be written" in errors) == (True, True)
    assert "DataLossError" not in errors


def test_the_status_at_exit_costs_neither_another_hook_nor_an_open_file():
    script = """
        import gc
        atexit.unregister(gc.freeze)  # That of sitecustomize.py keeps any file from being closed.
        atexit.register(print, "hook")
        notes = open("notes", "w")
        notes.write("buffered")
        fill()
    """
    assert run_python(FILL_THE_DISK + textwrap.dedent(script), 120).stdout == "hook\n"
    assert Path("notes").read_text() == "buffered"


def test_a_last_save_that_fails_at_exit_fails_the_script():
    script = """
        import time, resultbus
        from resultbus.training.checkpoints import store
        store.sync_tree = lambda path: time.sleep(0.2) or 1 / 0
        run = resultbus.start({"dir": "run", "trackers": [], "checkpoints": {"background": True}})
        run.register(state={})
        run.checkpoint(1, force=True)
    """
    assert "ZeroDivisionError" in run_python(script, 120).stderr


def test_what_did_not_fit_is_rescued_and_the_remedy_works(fill, monkeypatch, reports):
    def write_content(event, target, write=file_tracker.write_content):
        if target.is_relative_to(run.dir):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(event, target)

    run, _ = quiet_run(dir="run", monitor=None)
    log_points(run, [1])
    fill("journal.jsonl")
    monkeypatch.setattr(file_tracker, "write_content", write_content)
    run.log_text("sample", "held")
    log_points(run, [2])
    with pytest.raises(DataLossError, match="No space left") as raised:
        run.end_run()
    run.end_run()

    shutil.copytree(*re.search(r"is in (\S+)\. Copy that into (\S+)", str(raised.value)).groups(), dirs_exist_ok=True)
    assert readers.from_journal("run").series == points([1, 2])
    assert readers.media("run") == [("text", "sample", 1, b"held")]
    assert [event.status for event in run.trackers[0].events if type(event) is RunEnded] == ["failed"]
    assert len(reports()) == 1


def test_a_file_that_could_not_be_stored_is_a_loss(reports):
    run, _ = quiet_run(dir="run", monitor=None)
    Path("run/media").touch()
    run.log_text("sample", "text")
    with pytest.raises(DataLossError, match="JournalTracker has failed to store a part of the run"):
        run.end_run()
    assert len(reports()) == 1


def test_a_value_that_is_lost_after_the_end_raises_in_its_call(fill, reports):
    run, _ = quiet_run(dir="run", monitor=None)
    run.end_run()
    fill("journal.jsonl")
    with pytest.raises(DataLossError):
        run.log_metrics({"test/loss": 1})
    assert len(reports()) == 1


def test_a_backend_beside_a_whole_journal_loses_nothing(fill, reports):
    fill("metrics.csv")
    run, _ = quiet_run(dir="run", monitor=None, trackers=["csv", Broken()])
    for tracker in (run, MultiTracker([JournalTracker(), CSVTracker(), Broken()])):
        with tracker:
            log_points(tracker, [1])
    assert reports()


@pytest.mark.parametrize(
    "make",
    [Broken, lambda: MultiTracker([Broken(), MemoryTracker(), JournalTracker(every=2)])],
    ids=["alone", "thinned"],
)
def test_a_backend_that_alone_had_the_values_loses_them(make, reports):
    with pytest.raises(DataLossError, match="no answer"), make() as tracker:
        log_points(tracker, [1])
    assert len(reports()) == 1


def test_a_plain_trackers_file_may_be_moved_but_not_deleted():
    with JournalTracker("journal.jsonl") as tracker:
        Path("journal.jsonl").rename("moved.jsonl")
    tracker = JournalTracker("journal.jsonl")
    log_points(tracker, [1])
    tracker.path.unlink()
    log_points(tracker, [2])
    with pytest.raises(DataLossError, match="was deleted"):
        tracker.end_run()
    (rescued,) = Path("temporary").iterdir()
    assert readers.from_journal(rescued).series == points([1, 2])


@pytest.mark.heavy
def test_mlflow_alone_loses_a_run_only_with_its_own_journal(sqlite_uri, reports):
    from resultbus.trackers import MLflowTracker

    with MLflowTracker(sqlite_uri, offline=True) as tracker:
        log_points(tracker, [1])
    log_points(tracker := MLflowTracker(sqlite_uri, offline=True), [1])
    shutil.rmtree(".resultbus")
    with pytest.raises(DataLossError, match=r"lacks a part of the run.*was deleted.*resultbus sync"):
        tracker.end_run()
    assert all("logged offline" in message for message in reports())


def test_a_reopened_run_raises_for_what_its_journal_lacks(fill, reports):
    train([1], dir="run")
    run = reopen("run")
    fill("journal.jsonl")
    run.log_metrics({"test/loss": 1})
    with pytest.raises(DataLossError, match="No space left"):
        run.end_run()
    assert "No space left" in reports()[0]


def test_a_reopened_run_follows_its_folder():
    train([1], dir="run")
    with reopen("run") as run:
        Path("run").rename("moved")
        run.log_metrics({"test/loss": 2}, 1)
        assert run.dir == Path("moved").absolute()
    assert readers.from_journal("moved").series["test/loss"] == [(1, 2)]


def test_a_journal_that_is_emptied_under_its_job_is_a_loss():
    run, _ = quiet_run(dir="run", checkpoints=False)
    log_points(run, [1])
    Path("run/journal.jsonl").write_bytes(b"")
    log_points(run, range(2, 100))
    with pytest.raises(DataLossError, match="was emptied or cut"):
        run.end_run()
