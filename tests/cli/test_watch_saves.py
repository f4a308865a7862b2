"""`resultbus watch` never harms a save. The jobs are real processes, and the signals are real."""

import os
import shlex
import signal
import subprocess
import sys
import textwrap
from collections import namedtuple
from pathlib import Path

import psutil
import pytest

from resultbus.cli import jobs, safe_moment
from resultbus.trackers.events import FrozenDict, MetricsLogged
from support import wait_for
from support.cli import resultbus

POLICY = ["--monitor", "loss", "--mode", "min", "--patience", "1", "--interval", "0.02", "--settle", "0.2"]
WATCH = [sys.executable, "-m", "resultbus", "watch"]
WHOLE = "begun, ended"
PRELUDE = """
import os, signal, sys, time
log = open(os.devnull if "prints" in sys.argv else "log.csv", "w", buffering=1)
log.write("step,loss\\n")
def report(*steps):
    for step in steps:
        log.write(f"{step},{step}\\n")
        if "prints" in sys.argv:
            print(f"epoch {step}: loss {step}.5", flush=True)
def save(name="ckpt", seconds=0.35):
    with open(name, "w", buffering=1) as file:
        file.write("begun, ")
        file.flush()
        time.sleep(seconds)
        file.write("ended")
"""


def script(body):
    """A job that ends with status 9 if nothing stops it."""
    Path("train.py").write_text(f"{PRELUDE}{textwrap.dedent(body)}\ntime.sleep(20)\nsys.exit(9)")
    return [sys.executable, "-IS", "train.py"]


def watched(body, *flags, status=0):
    return resultbus("watch", "log.csv", *POLICY, *flags, "--", *script(body), status=status).err


def saved(name="ckpt"):
    return Path(name).read_text()


def test_the_save_that_follows_the_value_is_made_with_all_its_files_and_its_rename():
    said = watched("""
        report(1, 2)
        time.sleep(0.08)
        save("model.tmp")
        time.sleep(0.08)
        os.rename("model.tmp", "model")
        save("optimizer", 0.05)
    """)
    assert (saved("model"), saved("optimizer")) == (WHOLE, WHOLE)
    assert f"waiting for the job to finish writing {Path('model.tmp').resolve()}" in said


def test_a_save_by_a_worker_in_a_session_of_its_own_counts_and_so_does_a_kill_after_the_grace_time():
    said = watched("report(1, 2)\nif not os.fork():\n    os.setsid()\n    save()", "--grace", "0")
    assert (saved(), "1 of the job's processes outlived" in said) == (WHOLE, True)


def test_a_save_that_the_signal_sets_off_may_outlast_the_grace_time_and_its_helpers_are_spared():
    train = script("""
        def on_term(*_):
            time.sleep(0.05)
            print("saving", flush=True)
            save()
        signal.signal(signal.SIGTERM, on_term)
        report(1, 2)
    """)
    resultbus("watch", "log.csv", *POLICY, "--grace", "0.1", "--", "sh", "-c", f"{shlex.join(train)} | tee output")
    assert (saved(), saved("output")) == (WHOLE, "saving\n")


def test_a_job_that_saves_at_every_step_is_stopped_after_a_save():
    body = """
        for step in range(1, 100):
            report(step)
            time.sleep(0.03)
            save(seconds=0.05)
            os.symlink("ckpt", f"saved{step}")
            time.sleep(0.2)
    """
    watched(body, "--settle", "1h")
    last_step = saved("log.csv").rpartition(",")[2].strip()
    assert (saved(), Path(f"saved{last_step}").exists()) == (WHOLE, True)


def test_a_job_that_saves_nearly_all_the_time_is_caught_between_two_saves():
    watched("for step in range(1, 400): report(step); save(seconds=0.04); time.sleep(0.02)", "--settle", "1h")
    assert saved() == WHOLE


def test_a_save_that_begins_just_after_the_look_is_seen_and_the_job_goes_on(monkeypatch):
    halted = jobs._halted

    def halted_late(processes):
        Path("go").touch()
        wait_for(Path("ckpt").exists)
        return halted(processes)

    monkeypatch.setattr(jobs, "_halted", halted_late)
    watched("report(1, 2)\nwhile not os.path.exists('go'): time.sleep(0.01)\nsave()", "--settle", "0")
    assert saved() == WHOLE


def test_logs_and_files_that_are_open_all_along_do_not_hold_the_stop_up():
    said = watched("""
        names = ["train.log", "events.out.tfevents.1.host", "study.db-wal", "run.lock"]
        kept = [open(name, "w") for name in names] + [open("history", "a"), open("train.py"), open("replay.npy", "w")]
        for step in range(1, 200):
            report(step)
            time.sleep(0.05)
    """)
    assert [line.rpartition("/")[2] for line in said.splitlines() if "finish writing" in line] == ["replay.npy"]


def test_the_wait_is_bounded_and_a_save_that_was_cut_is_a_failure():
    said = watched("report(1, 2)\nsave(seconds=20)", "--max-wait", "0.2", status=2)
    assert "ckpt. Its last save may be incomplete" in said


def test_a_job_that_fails_while_we_wait_gives_its_own_status():
    watched("report(1, 2)\nsave(seconds=0.2)\nsys.exit(7)", status=7)


@pytest.mark.parametrize("reports_modes", [True, False])
def test_the_pid_of_a_shell_script_stands_for_what_that_runs(reports_modes, monkeypatch):
    if not reports_modes:  # As on macOS and Windows.
        open_files, bare = psutil.Process.open_files, namedtuple("bare", "path fd")
        monkeypatch.setattr(psutil.Process, "open_files", lambda self: [bare(*each[:2]) for each in open_files(self)])
    train = script("data = open(os.__file__)\nprint(os.getpid(), flush=True)\nreport(1, 2)\nsave()")
    with subprocess.Popen(["sh", "-c", f"{shlex.join(train)}; true"], stdout=subprocess.PIPE) as shell:
        python = psutil.Process(int(shell.stdout.readline()))
        resultbus("watch", "log.csv", *POLICY, "--pid", shell.pid)
        assert (shell.wait(), jobs._is_running(python), saved()) == (-signal.SIGTERM, False, WHOLE)


class Clocked:
    """A `SafeMoment` of a real process that writes nothing, on a clock that the test moves."""

    def __init__(self, monkeypatch, process):
        self.now = 0.0
        monkeypatch.setattr(safe_moment, "time", namedtuple("clock", "monotonic")(lambda: self.now))
        self.moment = safe_moment.SafeMoment(jobs.RunningProcess(process.pid), None, ["val"], settle=10)
        list(self.moment.hearing([MetricsLogged(FrozenDict(val=1), 1)]))
        self.moment.begin(0.5)

    def is_safe_at(self, now, key=None, step=0):
        self.now = now
        list(self.moment.hearing([MetricsLogged(FrozenDict({key: 1}), step)] if key else []))
        return self.moment.obstacle() is None


@pytest.fixture
def clocked(monkeypatch):
    with subprocess.Popen(["sleep", "60"]) as process:
        yield Clocked(monkeypatch, process)
        process.kill()


def test_the_wait_is_short_once_training_goes_on_which_other_scores_do_not_show(clocked):
    assert not clocked.is_safe_at(2, "test", 500)
    assert not clocked.is_safe_at(3, "train", 501)
    assert clocked.is_safe_at(4, "train", 502)


def test_quick_steps_do_not_shorten_the_wait_for_the_next_file_of_a_save(clocked, monkeypatch):
    clocked.is_safe_at(0.1, "val", 2), clocked.is_safe_at(0.15), clocked.is_safe_at(0.2, "val", 3)
    with monkeypatch.context() as saving, Path("model").open("w"):
        model = [file for file in psutil.Process().open_files() if file.path.endswith("model")]
        saving.setattr(psutil.Process, "open_files", lambda _: model)
        assert not clocked.is_safe_at(0.3)
    assert [clocked.is_safe_at(5), clocked.is_safe_at(11)] == [False, True]


def test_a_job_whose_files_cannot_be_seen_is_stopped_right_after_a_step_of_training(clocked, monkeypatch):
    def refused(process):
        raise psutil.AccessDenied(process.pid)

    monkeypatch.setattr(psutil.Process, "open_files", refused)
    assert not clocked.is_safe_at(30, "train", 1)
    assert "cannot be seen" in clocked.moment.obstacle().what
    assert [clocked.is_safe_at(31, "train", 2), clocked.is_safe_at(32), clocked.is_safe_at(61)] == [True, False, True]


def test_a_job_that_is_suspended_goes_on_if_we_are_killed_at_that_moment():
    with subprocess.Popen(["sleep", "60"]) as process:
        job = jobs.RunningProcess(process.pid)
        if not (child := os.fork()):
            job.signal_if(signal.SIGTERM, lambda stands_still: os._exit(stands_still))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
        wait_for(lambda: job.roots[0].status() == psutil.STATUS_SLEEPING)
        process.kill()


@pytest.mark.heavy
def test_in_a_pipeline_the_writer_is_stopped_between_saves_and_not_by_its_next_line():
    train = script("""
        report(1, 2)
        while not os.path.exists("begun"): time.sleep(0.01)
        with open("ckpt", "w") as file:
            for part in ("begun", ", ", "ended"):
                print("saving", flush=True)
                time.sleep(0.25)
                file.write(part)
        os.symlink("ckpt", "saved")
    """)
    pipeline = f"{shlex.join(train)} prints | tee output | {shlex.join([*WATCH, '-', *POLICY])}"
    with subprocess.Popen(["sh", "-c", pipeline], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as shell:
        shell.stdout.readline()
        Path("begun").touch()
        assert (shell.wait(15), saved()) == (0, WHOLE)


@pytest.mark.heavy
def test_neither_a_first_ctrl_c_nor_our_own_death_cuts_a_save_or_the_output():
    train = script("""
        report(1, 2)
        with open("ckpt", "w") as file:
            while not os.path.exists("go"): time.sleep(0.01)
            print("still here", flush=True)
            file.write("begun, ended")
        sys.exit()
    """)
    with subprocess.Popen(
        [*WATCH, "-", *POLICY, "--", *train, "prints"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as watch:
        try:
            assert any(b"finish writing" in line for line in watch.stderr)
            watch.send_signal(signal.SIGINT)
            assert b"Ctrl-C again" in watch.stderr.readline()
            watch.kill()
            watch.wait()
        finally:
            Path("go").touch()
        assert (watch.stdout.read().endswith(b"still here\n"), saved()) == (True, WHOLE)
