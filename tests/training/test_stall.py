"""`stall`: how long a job may be silent, and who tells when it hangs."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from resultbus.listeners import read_runs
from resultbus.policies import Stall, replay
from resultbus.policies.offline.watch import Watcher
from resultbus.trackers import (
    AlertRaised,
    ConfigError,
    LoopEnded,
    LoopStarted,
    MetricsLogged,
    PaceMeasured,
    RunStarted,
    StepEnded,
)
from resultbus.trackers.journal.format import read_journal
from support import quiet_run
from support.cli import resultbus
from support.helper import helpers_of
from support.logs import write
from support.webhooks import serving_webhook

MINUTE, HOUR = 60, 3600
posix_only = pytest.mark.skipif(os.name != "posix", reason="it suspends processes")


def false_alarms(pauses, set_up=0, awaited_key=None):
    """The steps that come too late, if each takes its pause. Also returns the limit after them."""
    pace, now, late = Stall().new_pace(), set_up, []
    pace.awaited_key = awaited_key
    pace.note(RunStarted(""), 0)
    pace.note(MetricsLogged({"parameters": 1e9}, 1), 0)
    pace.note(LoopStarted(1, None), now)
    for step, pause in enumerate(pauses, 1):
        now += pause
        late += [step] if pace.limit and pause > pace.limit else []
        pace.note(MetricsLogged({"val" if pause > MINUTE else "loss": 1.0}, step, step), now)
        pace.note(StepEnded(step), now)
    return late, pace.limit


def test_the_limit_follows_the_runs_own_pauses():
    assert false_alarms([1] * 10) == ([], 15 * MINUTE)
    assert false_alarms([3 * HOUR] * 10) == ([], 15 * HOUR)  # One value in each long epoch.
    assert false_alarms([MINUTE] * 400, set_up=HOUR) == ([], 15 * MINUTE)
    epochs = ([MINUTE] * 120 + [40 * MINUTE]) * 3
    assert false_alarms(epochs, awaited_key="val") == ([], 200 * MINUTE)
    assert false_alarms(epochs) == ([121], 200 * MINUTE)  # Without a monitor, nothing announces the first.
    assert false_alarms([1, 1, 24 * HOUR, 1]) == ([3], 75 * MINUTE)  # A hang does not become usual.


@pytest.mark.parametrize("end", [LoopEnded(1), StepEnded(2)])
def test_there_is_no_limit_after_the_loop(end):
    pace = Stall(after=1).new_pace()
    for event in (LoopStarted(1, 2), StepEnded(1)):
        pace.note(event, 0)
    assert pace.limit == 1
    for event in (end, MetricsLogged({"test": 1}, 3), MetricsLogged({"test": 1}, 4)):
        pace.note(event, 0)
    assert pace.limit is None


def test_a_resumed_job_knows_the_usual_pauses():
    for last in (3, 5):
        run, _ = quiet_run(dir="run", resume=True, alert={"type": "stall", "at_least": 30})
        with run:
            for step in run.steps(last):
                run.emit(MetricsLogged({"loss": 1.0}, step, step, time=time.time() + 20 * (step == 2)))
    limits = [event.limit or 0 for event in read_journal("run") if type(event) is PaceMeasured]
    assert limits == pytest.approx([30, 100, 0, 100, 0], rel=0.1)


JOB = """
import ctypes, os, signal, sys, time, resultbus
def kill_helper():
    resultbus.trackers.delivery.commissions._helper._process.kill()
with resultbus.start({config}) as run:
    for step in run.steps(1000):
        run.log_metrics({{"loss": 1 / step}})
        if step == 3:
            print("pausing", flush=True)
            {pause}
        if step == 4:
            break
"""


@contextmanager
def paused_job(pause, webhook):
    config = {
        "dir": "run",
        "alert": {"type": "stall", "after": 0.5},
        "system_metrics": 0.05,
        "trackers": [{"type": "notify", "urls": webhook.url, "when": "alert"}, {"type": "console", "stream": "stderr"}],
    }
    with Path("stderr").open("w") as stderr:
        command = [sys.executable, "-c", JOB.format(config=config, pause=pause)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr) as job:
            try:
                assert job.stdout.readline().strip() == b"pausing"
                yield job
            finally:
                job.kill()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def stalls():
    return [(alert["step"], alert["is_over"]) for alert in read_runs("run")[0]["alerts"]]


@posix_only
@pytest.mark.heavy
@pytest.mark.parametrize(
    "pause",
    [
        "sys.stdin.read(1)",
        "ctypes.PyDLL(None).getchar()",  # It holds the GIL.
        "os.kill(os.getpid(), signal.SIGSTOP)",
    ],
)
def test_the_helper_tells_of_a_job_that_hangs_and_the_job_journals_it_when_it_wakes(pause):
    with serving_webhook() as webhook, paused_job(pause, webhook) as job:
        wait_until(lambda: webhook.messages and "by stall" in Path("stderr").read_text())
        time.sleep(0.6)  # Long enough for a second one.
        assert stalls() == [(3, False)]
        assert AlertRaised not in map(type, read_journal("run"))
        job.send_signal(signal.SIGCONT)
        job.communicate(b"\n")
    assert job.returncode == 0
    assert [message["title"] for message in webhook.messages] == ["Run run has an alert: stall"]
    assert Path("stderr").read_text().count("Alert at step 3 by stall: Nothing has been logged for") == 1
    assert stalls() == [(3, True)]


@posix_only
@pytest.mark.heavy
def test_a_helper_that_takes_anothers_place_tells_of_the_hang():
    with serving_webhook() as webhook, paused_job("kill_helper(); sys.stdin.read(1)", webhook):
        wait_until(lambda: webhook.messages and "Alert at step 3 by stall" in Path("stderr").read_text())


@posix_only
@pytest.mark.heavy
def test_a_machine_that_sleeps_is_no_stall():
    with serving_webhook() as webhook, paused_job("sys.stdin.read(1)", webhook) as job:
        machine = [*helpers_of(job.pid), psutil.Process(job.pid)]
        for process in machine:
            process.suspend()
        time.sleep(1)
        job.stdin.write(b"\n")
        job.stdin.flush()
        for process in machine:
            process.resume()
        assert job.wait() == 0
    assert (webhook.messages, stalls()) == ([], [])


def test_watch_times_a_silence_by_its_own_looks():
    now = 0
    watcher = Watcher({"stop": {"type": "stall", "after": 100}}, lambda: now)

    def stops_within(seconds):
        nonlocal now
        for _ in range(seconds):
            now += 1
            if stop := watcher.hear([]):
                return stop.step, stop.reason
        return None

    assert stops_within(500) is None  # The set-up.
    watcher.hear([MetricsLogged({"loss": 1.0}, step) for step in (1, 2)])
    now += 10_000  # The machine sleeps.
    assert (stops_within(70), stops_within(30)) == (None, (2, "stall"))


@pytest.mark.heavy
def test_watch_ends_a_job_that_hangs():
    write("stop.yaml", "stop: {type: stall, after: 0.3}")
    job = "import time\nfor step in range(1, 9): print(f'step {step} loss {1 / step:.3f}')\ntime.sleep(60)"
    words = ["watch", "-", "--config", "stop.yaml", "--interval", "0.02", "--", sys.executable, "-c", job]
    done = subprocess.run([sys.executable, "-m", "resultbus", *words], capture_output=True, text=True, check=True)
    assert "stop at step 8; stall: Nothing has been logged" in done.stderr


def test_only_a_limit_of_the_users_own_may_end_a_job():
    write("stop.yaml", "stop: stall")
    assert "needs `after`" in resultbus("watch", "log.csv", "--config", "stop.yaml", status=2).err
    with pytest.raises(ConfigError, match="cannot stop itself"):
        replay("log.csv", stop="stall")
