"""Two jobs at one URL, and stores that could not keep them apart."""

import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from resultbus.listeners import read_log
from resultbus.trackers import ConfigError, RunStopped
from resultbus.training import MirrorError, start
from support import ROOT, contents, python_command, quiet_run, read_journal, readers, train, wait_for
from support.buckets import KEY_ID, SECRET, die, step
from support.cli import resultbus

pytestmark = pytest.mark.heavy


def test_without_resume_a_url_that_holds_a_run_is_refused(s3):
    train([1], mirror=s3.url)
    before = s3.head()
    with pytest.raises(ConfigError, match=f"mirror: {s3.url} already holds a run; set `resume: true`"):
        train([1], dir="second", mirror=s3.url)
    assert (s3.head(), Path("second").exists()) == (before, False)


def test_a_start_that_fails_leaves_the_url_free(s3):
    with pytest.raises(ConfigError, match="from_checkpoint"):
        train([1], dir="run", mirror=s3.url, from_checkpoint="nowhere")
    assert not Path("run").exists()
    train([1], dir="run", mirror=s3.url)
    assert s3.steps() == [1]


@pytest.mark.parametrize("is_copy", [False, True], ids=["an empty disk", "a copy of its folder"])
def test_a_job_is_refused_while_the_earlier_one_is_alive(s3, is_copy, reports):
    run, model = quiet_run(dir="first", mirror={"url": s3.url, "lease": 3})
    with run:
        step(run, model, 1, 1)
        assert run.flush()
        if is_copy:
            shutil.copytree("first", "second")
        # Its own short lease must not make it overlook a job that has promised less.
        with pytest.raises(ConfigError, match=f"is still writing to {s3.url}"):
            quiet_run(dir="second", mirror={"url": s3.url, "lease": 0.01}, resume=True)
        step(run, model, 2, 0)
        assert run.should_stop(2) is None
    assert (s3.steps(), s3.head().job) == ([2], 1)
    assert "gives no sign of life for 3" in reports()[0]


def test_a_job_goes_on_as_soon_as_the_earlier_one_ends(s3, reports):
    run, model = quiet_run(dir="first", mirror={"url": s3.url, "lease": "1h"})
    step(run, model, 1, 1)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(quiet_run, dir="second", mirror=s3.url, resume=True)
        wait_for(reports)
        step(run, model, 2, 0)
        run.end_run()
        with second.result()[0] as resumed:
            assert resumed.resumed_step == 2


def test_a_job_waits_for_a_lease_after_one_that_was_killed(s3, reports):
    run, model = quiet_run(dir="first", mirror={"url": s3.url, "lease": 1})
    step(run, model, 1, 1)
    assert run.flush()
    die(run)
    began = time.monotonic()
    with quiet_run(dir="second", mirror={"url": s3.url, "lease": 1}, resume=True)[0] as resumed:
        assert time.monotonic() - began >= 1
        assert resumed.resumed_step == 1
    assert len(reports()) == 1


def test_of_jobs_that_start_together_one_wins(s3):
    together = threading.Barrier(3)
    seen = []

    def at_the_first_commit(request):
        if request.kind == "commit" and len(seen) < 3:
            seen.append(request)
            together.wait(60)

    s3.before = at_the_first_commit
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(quiet_run, dir=f"run_{n}", mirror=s3.url, resume=True, monitor=None) for n in range(3)]
    (winner,) = (job.result()[0] for job in jobs if job.exception() is None)
    winner.end_run()
    assert all("is writing to" in str(job.exception()) for job in jobs if job.exception())
    assert [path.name for path in Path().glob("run_*")] == [winner.dir.name]


def test_a_frozen_job_that_wakes_up_commits_nothing_and_says_why(s3, reports):
    script = f"""
        import os, signal, sys, time
        sys.path.append("{ROOT / "tests"}")
        from support import quiet_run

        run, model = quiet_run(dir="first", mirror={{"url": "{s3.url}", "lease": 0.4}})
        with run:
            for step in run.steps(5000):
                run.log_metrics({{"loss": -step}})
                if step == 3:
                    assert run.flush()
                    os.kill(os.getpid(), signal.SIGSTOP)
                time.sleep(0.02)
            assert (run.stop.reason, run.stop.resumable, run.flush()) == ("superseded", False, False)
    """
    with subprocess.Popen(python_command(script), stderr=subprocess.PIPE, text=True) as frozen:
        try:
            wait_for(lambda: psutil.Process(frozen.pid).status() == psutil.STATUS_STOPPED)
            train([9, 9, 9, 9], dir="second", mirror={"url": s3.url, "lease": 0.4}, resume=True)
            head, keys = s3.head(), s3.all_keys()
        finally:
            frozen.send_signal(signal.SIGCONT)
        errors = frozen.communicate(timeout=100)[1]
    assert frozen.returncode == 1
    assert f"DataLossError: another job has taken over the run in {s3.url}" in errors
    assert errors.count(f"another job has taken over {s3.url}") == 1
    assert s3.head() == head
    assert keys <= s3.all_keys()
    (stop,) = (event for event in read_journal("first") if type(event) is RunStopped)
    assert f"another job has taken over the run in {s3.url}" in stop.message
    assert list(read_log(s3.url)) == list(read_log("second"))
    assert len(reports()) == 1


@pytest.mark.parametrize("header", ["if-match", "if-none-match"])
def test_a_store_that_ignores_conditional_writes_is_refused(s3, header):
    # The header is signed, so the gateway cannot leave it out. It answers as such a store would.
    s3.after = lambda request: (200, b"") if header in request.headers else None
    with pytest.raises(ConfigError, match="ignores conditional writes"):
        train([1], dir="run", mirror=s3.url)
    assert (s3.all_keys(), Path("run").exists()) == (set(), False)


def test_a_store_that_lets_nothing_be_deleted_is_refused(s3):
    s3.before = lambda request: 403 if request.kind == "delete" else None
    with pytest.raises(MirrorError, match="has to delete what it has replaced"):
        train([1], mirror=s3.url)


def test_no_credential_reaches_a_file_or_a_message(s3, monkeypatch, reports):
    monkeypatch.setenv("AWS_SESSION_TOKEN", token := "dummy-session-token")
    echo = f"{KEY_ID} {SECRET} {token}"
    messages = []
    for answer in (echo, f"<Error><Code>Denied</Code><Message>{echo}</Message><Request>{echo}</Request></Error>"):
        s3.before = lambda request, answer=answer: (403, answer.encode())
        with pytest.raises(MirrorError, match="403") as raised:
            train([1], mirror=s3.url)
        messages += [str(raised.value), resultbus("replay", s3.url, status=2).err]
    monkeypatch.delenv("AWS_SESSION_TOKEN")
    s3.come_back()
    train([1], dir="run", mirror=s3.url, trackers=["csv"])
    stored = [*contents("run").values(), *(s3.bucket().read(key)[0] for key in s3.all_keys())]
    for secret in (KEY_ID, SECRET, token):
        assert not any(secret in text for text in [*messages, *(data.decode("latin-1") for data in stored)])


def test_a_superseded_job_leaves_the_status_in_mlflow_to_its_successor(sqlite_uri):
    with start({"dir": "run", "trackers": [{"type": "mlflow", "tracking_uri": sqlite_uri}]}) as run:
        run.log_metrics({"loss": 1})
        assert run.flush()
        run.emit(RunStopped(1, "superseded", "Another job has taken over."))
        assert run.flush()
    remote = readers.client(sqlite_uri).get_run(run.trackers[0].run_id)
    assert (remote.info.status, remote.data.tags.get("resultbus.stop_reason")) == ("RUNNING", None)


def test_the_probe_of_a_job_that_died_before_its_first_commit_is_cleared_away(s3):
    s3.bucket().write("jobs/000001/probes/left", b"1")
    train([1], mirror=s3.url)
    assert s3.all_keys() == s3.named_keys()
