"""A file system without flock. Its error and the names of its hosts are simulated; the jobs are real processes."""

import errno
import fcntl
import json
import os
import signal
import socket
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from resultbus.common import locks
from resultbus.trackers import ConfigError
from resultbus.training import start
from support import contents, python_command, readers, wait_for

pytestmark = pytest.mark.disk

CONFIG = {"dir": "run", "resume": True, "trackers": []}


@pytest.fixture(autouse=True)
def failing_flock(request, monkeypatch):
    number = getattr(request, "param", errno.ENOSYS)

    def flock(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(socket, "gethostname", lambda: "here")
    return number


with_each_error = pytest.mark.parametrize(
    "failing_flock", [errno.ENOSYS, errno.ENOLCK], ids=["ENOSYS", "ENOLCK"], indirect=True
)


@contextmanager
def job_on(host, number):
    script = f"""
        import fcntl, socket, sys
        def flock(*arguments):
            raise OSError({number}, "no locks")
        fcntl.flock, socket.gethostname = flock, lambda: {host!r}

        from resultbus.common import locks
        from resultbus.training import start
        locks._BEAT_SECONDS = 0.02
        run = start({CONFIG})
        print(flush=True)
        sys.stdin.read()
    """
    with subprocess.Popen(python_command(script), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        try:
            assert job.stdout.readline()
            yield job
        finally:
            job.kill()


@with_each_error
@pytest.mark.parametrize("host", ["here", "elsewhere"])
def test_a_live_job_keeps_a_second_one_out_and_a_killed_one_does_not(failing_flock, host, monkeypatch, reports):
    with job_on(host, failing_flock), pytest.raises(ConfigError, match="another job is running"):
        start(CONFIG)
    reports()
    # On its own host nobody waits to learn that a job is dead.
    monkeypatch.setattr(locks, "_SILENCE_SECONDS", 0.3 if host == "elsewhere" else float("inf"))
    monkeypatch.setattr(locks, "_BEAT_SECONDS", 0.02)
    with start(CONFIG):
        assert len(list(Path("run").glob("*.claim"))) == 1
    assert list(Path("run").glob("*.claim")) == []
    assert all("no sign of life" in message for message in reports())


def test_a_suspended_job_on_this_host_keeps_its_folder(failing_flock, monkeypatch):
    monkeypatch.setattr(locks, "_SILENCE_SECONDS", 0)
    with job_on("here", failing_flock) as job:
        job.send_signal(signal.SIGSTOP)
        with pytest.raises(ConfigError, match="another job is running"):
            start(CONFIG)


@pytest.mark.parametrize("text", [b"", bytes(80), json.dumps({"host": locks._host(), "pid": 1, "started": 0}).encode()])
def test_what_a_power_cut_or_an_earlier_version_left_holds_no_job_up(text, monkeypatch):
    monkeypatch.setattr(locks, "_SILENCE_SECONDS", 0)
    Path("run").mkdir()
    Path("run/.lock").write_text("4321\nelsewhere\n")  # filelock's own marker.
    Path("run/.lock.0123.claim").write_bytes(text)
    start(CONFIG).end_run()


def test_a_job_that_wakes_up_after_a_takeover_leaves_its_successor_alone_and_fails(failing_flock, monkeypatch, reports):
    script = f"""
        import fcntl, os, signal, socket
        def flock(*arguments):
            raise OSError({failing_flock}, "no locks")
        fcntl.flock, socket.gethostname = flock, lambda: "elsewhere"

        from resultbus.common import anchor
        from resultbus.training import start
        anchor._SURE_SECONDS = 0.1
        with start({CONFIG | {"trackers": ["csv", "tensorboard"]}}) as run:
            run.register(state={{"job": 1}})
            for step in run.steps(9):
                if step == 3:
                    os.kill(os.getpid(), signal.SIGSTOP)
                run.log_metrics({{"first": step}})
                run.log_text("sample", "of the first job")
                run.checkpoint(step, force=True)
    """
    monkeypatch.setattr(locks, "_SILENCE_SECONDS", 0.2)
    with subprocess.Popen(python_command(script), stderr=subprocess.PIPE, text=True) as frozen:
        try:
            wait_for(lambda: psutil.Process(frozen.pid).status() == psutil.STATUS_STOPPED)
            with start(CONFIG) as run:
                run.register(state={})
                for step in run.steps(5):
                    run.log_metrics({"second": step})
            before = contents("run")
        finally:
            frozen.send_signal(signal.SIGCONT)
        errors = frozen.communicate(timeout=100)[1]
    assert (frozen.returncode, contents("run")) == (1, before)
    assert "DataLossError: another job has taken over" in errors
    (rescued,) = Path().glob("run.rescued-*")
    assert readers.from_journal(rescued).series == {"first": [(1, 1), (2, 2), (3, 3)]}
    assert all("no sign of life" in message for message in reports())


def test_of_those_who_try_at_once_exactly_one_gets_the_lock():
    for _ in range(10):
        rivals, together, won = [locks.Lock(Path("lock")) for _ in range(4)], threading.Barrier(4), []

        def compete(lock, together=together, won=won):
            together.wait()
            won.append(lock.acquire_unless_in_use())

        threads = [threading.Thread(target=compete, args=(lock,)) for lock in rivals]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        for lock in rivals:
            lock.release()
        assert sorted(won) == [False, False, False, True]


def test_a_forked_child_cannot_give_the_lock_away():
    lock = locks.Lock(Path("lock"))
    assert lock.acquire(0)
    if (child := os.fork()) == 0:
        lock.release()
        os._exit(0)
    os.waitpid(child, 0)
    assert not locks.Lock(Path("lock")).acquire(0)
    lock.release()


@with_each_error
def test_a_run_is_delivered_to_a_database(sqlite_uri):
    from support import readers, train

    run, _ = train([2, 1], trackers={"type": "mlflow", "tracking_uri": sqlite_uri})
    assert readers.from_mlflow(sqlite_uri, run.trackers[0].run_id).series == {"loss": [(1, 2), (2, 1)]}
    assert list(Path().rglob("*.claim")) == []


def test_a_job_that_hangs_on_a_database_is_not_waited_for_for_ever(sqlite_uri, monkeypatch):
    from resultbus.trackers.backends.mlflow import store

    monkeypatch.setattr(store, "_LONGEST_CREATION_SECONDS", 0.1)
    held = [locks.Lock(Path("store", name)) for name in (".mlflow.db.lock", ".new.db.lock")]
    assert all(lock.acquire(0) for lock in held)
    store.connect(sqlite_uri)
    with pytest.raises(TimeoutError, match=r"another job is creating .*new\.db"):
        store.connect("sqlite:///store/new.db")
    for lock in held:
        lock.release()
