"""A copy of a file is no more readable than the original."""

import codecs
import os
import pickle
import shutil
import stat
from pathlib import Path

import pytest

from resultbus.trackers import MemoryTracker
from resultbus.training import start
from support.cli import resultbus

pytestmark = [pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes"), pytest.mark.disk]


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode_of(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def modes_of_copies(folder):
    return [mode_of(path) for path in Path(folder).rglob("patients*.csv")]


def log_file(mode, size=10, group=-1, trackers=()):
    original = Path("patients.csv")
    original.touch()
    os.truncate(original, size)
    original.chmod(mode)
    os.chown(original, -1, group)
    with start({"dir": "run", "trackers": list(trackers), "checkpoints": False}) as run:
        run.log_file(original)


@pytest.mark.parametrize("size", [10, 17 << 20], ids=["small", "large"])
@pytest.mark.parametrize(("mode", "copied"), [(0o600, 0o600), (0o400, 0o600), (0o640, 0o640), (0o777, 0o644)])
def test_a_logged_file_and_its_export(mode, copied, size):
    log_file(mode, size)
    assert modes_of_copies("run") == [copied]
    resultbus("export", "run", "--to", "journal", "-o", "exported/journal.jsonl")
    assert modes_of_copies("exported") == [copied]


@pytest.mark.parametrize(("mode", "copied"), [(0o640, 0o600), (0o644, 0o644)])
def test_the_rights_of_one_group_do_not_go_to_another(mode, copied):
    others = {os.getegid() + 1} if os.geteuid() == 0 else set(os.getgroups()) - {os.getegid()}
    if not others:
        pytest.skip("this user has only one group")
    log_file(mode, group=min(others))
    assert modes_of_copies("run") == [copied]


def test_a_logged_file_in_a_local_store_of_mlflow(sqlite_uri):
    log_file(0o600, trackers=[{"type": "mlflow", "tracking_uri": sqlite_uri, "experiment": "own"}])
    assert modes_of_copies(".") == [0o600] * 3  # The original, the run's and MLflow's.


def test_the_event_of_a_file_pickles_as_plain_bytes():
    Path("patients.csv").write_text("private")
    tracker = MemoryTracker()
    tracker.log_file("patients.csv")
    content = pickle.loads(pickle.dumps(tracker.media("patients.csv")[0])).read()
    assert (type(content), content) == (bytes, b"private")


def test_a_journal_that_is_repaired():
    log_file(0o600)
    journal = Path("run/journal.jsonl")
    journal.write_bytes(codecs.BOM_UTF8 + journal.read_bytes())
    journal.chmod(0o600)
    start({"dir": "run", "trackers": [], "checkpoints": False, "resume": True}).end_run()
    assert journal.read_bytes().startswith(b"{")
    assert mode_of(journal) == 0o600


def test_a_logged_file_that_a_mirror_gives_back(s3):
    Path("patients.csv").write_text("private")
    Path("patients.csv").chmod(0o600)
    config = {"dir": "run", "resume": True, "mirror": s3.url, "trackers": [], "checkpoints": False}
    with start(config) as run:
        run.log_file("patients.csv")
    shutil.rmtree("run")
    start(config).end_run()
    assert modes_of_copies("run") == [0o600]
