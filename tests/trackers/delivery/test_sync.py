"""`resultbus sync`, and logging offline for it."""

import base64
import json
import os
import pty
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from resultbus.trackers import JournalError, MLflowTracker
from resultbus.trackers.delivery.sync import saved_feeds
from support import log_points, points, quiet_run, readers, train, wait_for

pytestmark = pytest.mark.heavy

COMMAND = Path(sys.executable).with_name("resultbus")


def resultbus(*arguments):
    return subprocess.run([COMMAND, *arguments], capture_output=True, text=True)


def offline(uri, experiment):
    return {"type": "mlflow", "tracking_uri": uri, "experiment": experiment, "offline": True}


def deliver(folder):
    """What the command does, without the seconds that its process takes to import MLflow."""
    for feed in saved_feeds(Path(folder)):
        while feed.advance():
            pass


def stored(uri, experiment):
    (run,) = readers.runs_of(uri, experiment)
    return run.info.status, readers.from_mlflow(uri, run.info.run_id).series


def test_an_offline_tracker_sends_nothing_and_names_the_command_that_does(gateway, server_uri, experiment, reports):
    with MLflowTracker(gateway.uri, experiment, offline=True) as tracker:
        log_points(tracker, [1, 2])
        assert not tracker.flush()
    log_points(tracker, [3])
    assert gateway.requests == []
    (message,) = reports()
    assert subprocess.run(shlex.split(message.rpartition("with: ")[2])).returncode == 0
    assert stored(server_uri, experiment) == ("FINISHED", points([1, 2, 3]))


def test_an_offline_run_can_be_synced_while_it_goes_on(sqlite_uri, reports):
    run, _ = quiet_run(trackers=offline(sqlite_uri, "e"))
    with run:
        log_points(run, [1])
        deliver(run.dir)
        assert stored(sqlite_uri, "e") == ("RUNNING", points([1]))
        log_points(run, [2])
    deliver(run.dir)
    assert stored(sqlite_uri, "e") == ("FINISHED", points([1, 2]))
    assert "logged offline" in reports()[0]


def test_the_default_store_is_the_one_beside_the_folder_wherever_that_is(empty_database, reports):
    config = {"resume": True, "trackers": {"type": "mlflow", "experiment": "e", "offline": True}}
    train([1], dir="node/run", **config)
    assert [path.name for path in Path("node").iterdir()] == ["run"]
    for count, (old, new) in enumerate([("node", "laptop"), ("laptop", "archive")], start=2):
        Path(new).mkdir()
        uri = f"sqlite:///{Path(shutil.copy(empty_database, new)).absolute()}"
        train(list(range(1, count + 1)), dir=f"{old}/run", **config)
        deliver(shutil.move(f"{old}/run", new))
        assert stored(uri, "e") == ("FINISHED", points(range(1, count + 1)))
    assert len(reports()) == 3
    uri = f"sqlite:///{Path(shutil.copy(empty_database, '.')).absolute()}"
    deliver(shutil.move("archive/run", "."))  # Though nothing is new.
    assert stored(uri, "e") == ("FINISHED", points([1, 2, 3]))


def test_sync_shows_progress_and_can_be_interrupted_and_run_twice_at_once(gateway, server_uri, experiment, reports):
    run, _ = quiet_run(trackers=offline(gateway.uri, experiment), checkpoints=False)
    with run:
        log_points(run, range(1, 3001))
    reports()
    gateway.batches_allowed = 1
    screen, terminal = pty.openpty()
    process = subprocess.Popen(
        [COMMAND, "sync", run.dir],
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(terminal)
    shown = b""
    while b"is paused" not in shown or not re.search(rb" 3\d%", shown):
        shown += os.read(screen, 65536)
    process.send_signal(signal.SIGINT)
    with suppress(OSError):  # The terminal closes with the process.
        while more := os.read(screen, 65536):
            shown += more
    os.close(screen)
    assert (process.wait(), b"Traceback" in shown) == (130, False)

    already = len(stored(server_uri, experiment)[1]["loss"])
    gateway.batches_allowed, gateway.requests = None, []
    both = [subprocess.Popen([COMMAND, "sync", run.dir]) for _ in range(2)]
    assert [process.wait() for process in both] == [0, 0]
    assert stored(server_uri, experiment) == ("FINISHED", points(range(1, 3001)))
    sent = [
        json.loads(body).get("metrics", []) for endpoint, body, _ in gateway.requests if endpoint == "runs/log-batch"
    ]
    assert sum(metric["key"] == "loss" for batch in sent for metric in batch) == 3000 - already < 2100


def test_a_job_and_sync_take_turns_and_share_one_run(gateway, server_uri, experiment, reports):
    gateway.status = 503
    run, _ = quiet_run(trackers={"type": "mlflow", "tracking_uri": gateway.uri, "experiment": experiment})
    with run:
        log_points(run, [1])
        wait_for(reports)
        gateway.status = None
        deliver(run.dir)
        log_points(run, [2])
    assert stored(server_uri, experiment) == ("FINISHED", points([1, 2]))
    assert "has resumed" in reports()[0]


def test_neither_a_torn_last_line_nor_a_bad_argument_holds_a_run_up(sqlite_uri, reports):
    run, _ = train([1, 2], trackers=offline(sqlite_uri, "e"))
    reports()
    with (run.dir / "journal.jsonl").open("ab") as journal:
        journal.write(b'{"event":"metrics","time":1' + bytes(100_000))
    result = resultbus("sync", "store/mlflow.db", run.dir)
    errors = [
        line for line in result.stderr.splitlines() if not re.search(r"\bINFO\b", line)
    ]  # As an old client prints.
    assert (result.returncode, result.stdout.count("is up to date"), len(errors)) == (2, 1, 1)
    assert stored(sqlite_uri, "e") == ("FINISHED", points([1, 2]))


def test_a_cursor_past_the_end_of_a_journal_that_lost_its_tail_skips_nothing(sqlite_uri):
    config = {"dir": "run", "resume": True, "checkpoints": False}
    config["trackers"] = {"type": "mlflow", "tracking_uri": sqlite_uri, "experiment": "e"}
    train([1], **config)
    journal = Path("run/journal.jsonl")
    journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:2]))
    train([None, 2, 3, 4, 5], **config)
    assert stored(sqlite_uri, "e") == ("FINISHED", points(range(1, 6)))


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("journal.jsonl", '"version":1', '"version":2', "has journal format 2"),
        ("delivery/*.json", '"version": 1', '"version": 2', "not a cursor that this version can read: version"),
        ("delivery/*.json", '"tracking_uri"', '"other"', "has no setting 'tracking_uri'"),
        ("delivery/*.json", '"mlflow",', '"os.system",', "the backend 'os.system'"),
    ],
)
def test_a_file_that_this_version_cannot_read_is_refused_by_name(sqlite_uri, reports, name, old, new, message):
    run, _ = train([1], trackers=offline(sqlite_uri, "e"))
    reports()
    (path,) = run.dir.glob(name)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(JournalError, match=f"{path.name}.* {message}"):
        deliver(run.dir)


def test_sync_delivers_a_moved_run_once_and_no_password_is_stored(
    gateway, server_uri, experiment, reports, monkeypatch, capfd
):
    uri = gateway.uri.replace("://", "://ann:hunter2@")
    gateway.status = 503
    settings = {"type": "mlflow", "tracking_uri": uri, "experiment": experiment, "give_up_after": 0.5}
    run, _ = train([1, 2], trackers=["console", "tensorboard", "csv", settings], params={"data": uri})
    moved = shutil.move(run.dir, "moved")

    without_password = resultbus("sync", moved)
    assert without_password.returncode == 2
    assert "set MLFLOW_TRACKING_URI" in without_password.stderr
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    results = [resultbus("sync", moved, "--give-up-after", "1s")]
    gateway.status = None
    results += [resultbus("sync", moved), resultbus("sync", moved)]
    assert [result.returncode for result in results] == [1, 0, 0]

    (stored,) = readers.runs_of(server_uri, experiment)
    assert readers.from_mlflow(server_uri, stored.info.run_id).series == points([1, 2])
    assert gateway.requests[-1][2] == f"Basic {base64.b64encode(b'ann:hunter2').decode()}"
    files = [path.read_bytes() for path in Path().rglob("*") if path.is_file()]
    assert "hunter2" not in repr([files, results, reports(), capfd.readouterr(), stored])


def test_sync_of_something_else_exits_2_with_one_message():
    result = resultbus("sync", "nowhere")
    assert result.returncode == 2
    assert result.stderr == f"resultbus: there is no journal at {Path('nowhere').absolute()}\n"
