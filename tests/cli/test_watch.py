import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from resultbus.listeners import LogError, read_log
from resultbus.listeners.logs.base import MAX_LINE, Request
from resultbus.listeners.logs.reading import Log
from resultbus.policies.offline.watch import Watcher
from resultbus.trackers import TensorBoardTracker
from support import LOSS, log_points, python_command, quiet_run, read_journal, readers, train, wait_for
from support.cli import resultbus
from support.logs import append, losses_csv, series, write

POLICY = ["--monitor", "loss", "--mode", "min", "--patience", "2", "--interval", "0.02", "--settle", "0"]
WATCH = [sys.executable, "-m", "resultbus", "watch"]


def job(losses, before="", after="time.sleep(60)", mode="a"):
    """A script that writes `losses` to log.csv, with a header if that is empty."""
    return [
        "--",
        *python_command(
            f"import os, signal, subprocess, sys, time\n{before}\n"
            f"log = open('log.csv', '{mode}', buffering=1)\n"
            "log.write('epoch,loss\\n' * (log.tell() == 0))\n"
            f"for epoch, loss in enumerate({losses}, 1): log.write(f'{{epoch}},{{loss}}\\n')\n{after}"
        ),
    ]


@pytest.mark.heavy
def test_it_stops_an_unmodified_summary_writer_script_in_a_folder_of_its_own_choosing():
    script = """
        import itertools, sys, time
        sys.modules["torch"] = None  # It would be imported, which takes seconds.
        from tensorboardX import SummaryWriter
        writer = SummaryWriter()
        for epoch in itertools.count():
            writer.add_scalar("val/loss", abs(epoch - 3), epoch)
            writer.flush()
            time.sleep(0.05)
    """
    flags = ["--monitor", "val/loss", "--mode", "min", "--patience", "5", "--interval", "0.1"]
    outcome = resultbus("watch", "runs", *flags, "--", *python_command(script))
    assert outcome.out.startswith("resultbus: stop at step 8; early_stopping: val/loss has not improved for 5")
    assert "waiting for the log" in outcome.err
    (logged,) = series("runs").values()
    assert 9 <= len(logged) < 200


def test_the_chosen_signal_comes_first_and_the_job_gets_time_to_save():
    saving = "signal.signal(signal.SIGUSR1, lambda *_: (time.sleep(0.3), open('saved', 'w'), sys.exit(9)))"
    assert "stop at step 3" in resultbus("watch", "log.csv", *POLICY, "--signal", "usr1", *job([1, 2, 3], saving)).out
    assert Path("saved").exists()


def test_a_signal_that_windows_cannot_send_is_refused_before_the_job_starts(monkeypatch):
    monkeypatch.delattr("os.killpg")
    refused = resultbus("watch", "log.csv", *POLICY, "--signal", "INT", *job([1, 2, 3]), status=2)
    assert refused.err.startswith("resultbus: --signal: Windows cannot send SIGINT")
    assert not Path("log.csv").exists()
    assert "stop at step 3" in resultbus("watch", "log.csv", *POLICY, "--signal", "TERM", *job([1, 2, 3])).out


def test_after_the_grace_time_it_kills_all_that_it_started_and_nothing_else():
    stubborn = (
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "workers = [subprocess.Popen(['sleep', '60'], start_new_session=own) for own in (False, True)]\n"
        "print(os.getpid(), *(worker.pid for worker in workers), file=open('pids', 'w'), flush=True)"
    )
    with subprocess.Popen(["sleep", "60"]) as bystander:
        assert (
            "3 of the job's processes"
            in resultbus("watch", "log.csv", *POLICY, "--grace", "0.2", *job([1, 2, 3], stubborn)).err
        )
        assert bystander.poll() is None
        bystander.kill()
    for pid in map(int, Path("pids").read_text().split()):
        wait_for(lambda pid=pid: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie")


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("sys.exit(7)", 7), ("os.kill(os.getpid(), 9)", 137)])
def test_a_job_that_ends_by_itself_gives_its_own_status(ending, status):
    assert resultbus("watch", "log.csv", *POLICY, *job([3, 2, 1], after=ending), status=status).out == ""


def test_a_dry_run_only_reports_and_a_stop_file_is_all_that_the_job_gets():
    outcome = resultbus(
        "watch", "log.csv", *POLICY, "--dry-run", *job([1, 2, 3], after="time.sleep(0.4); sys.exit(7)"), status=7
    )
    assert outcome.out.startswith("resultbus: would stop at step 3")
    waiting = "while not os.path.exists('STOP'): time.sleep(0.01)\ntime.sleep(0.2); open('saved', 'w')"
    resultbus("watch", "log.csv", *POLICY, "--stop-file", "STOP", *job([1, 2, 3], after=waiting))
    assert Path("saved").exists()
    assert Path("STOP").read_text().startswith("early_stopping at step 3")
    assert "exists already" in resultbus("watch", "log.csv", *POLICY, "--stop-file", "STOP", status=2).err


@pytest.mark.parametrize("mode", ["a", "w"])
def test_what_an_earlier_job_left_is_ignored(mode):
    losses_csv([0, 5, 6, 7, 8])
    outcome = resultbus("watch", "log.csv", *POLICY, *job([4, 3, 2, 5, 6], before="time.sleep(0.2)", mode=mode))
    assert outcome.out.startswith(
        "resultbus: stop at step 5; early_stopping: loss has not improved for 2 evaluations. Best: 2 at step 3."
    )


def after_skipping(source):
    log = Log(source, Request(["loss"]))
    log.skip_existing()
    return lambda: readers.from_events(log.poll()).series.get("loss", [])


def test_history_that_a_resumed_job_writes_again_is_ignored_but_a_rerun_with_the_same_values_is_not():
    poll = after_skipping(write("a", "loss,epoch\n1,1\n2,2\n"))
    losses_csv([1, 2, 3], "a")
    assert poll() == [(3, 3)]
    poll = after_skipping("a")
    losses_csv([1], "a")
    assert poll() == [(1, 1)]
    append("a", "2,2\n")
    assert poll() == [(2, 2)]


def test_a_line_that_an_earlier_job_left_unfinished_is_no_part_of_the_next():
    poll = after_skipping(write("a", "epoch,loss\n1,1\n2,0."))
    append("a", "2,5\n")
    assert poll() == [(2, 5)]


def test_a_short_key_does_not_mean_another_job_that_was_running_already():
    with TensorBoardTracker("runs/other") as other:
        poll = after_skipping("runs")
        with TensorBoardTracker("runs/mine") as mine:
            log_points(other, [1])
            log_points(mine, [2])
    assert poll() == [(2, 2)]


def test_the_job_is_stopped_though_nobody_reads_the_output():
    with subprocess.Popen([*WATCH, "log.csv", *POLICY, *job([1, 2, 3])], stdout=subprocess.PIPE) as watch:
        watch.stdout.close()
        assert watch.wait(50) == 0


def test_a_key_that_a_log_lacks_is_named_at_once(reports):
    with subprocess.Popen(["sleep", "0.3"]) as process:
        resultbus("watch", losses_csv([1]), *POLICY, "--monitor", "los", "--pid", process.pid, status=2)
    assert reports() == ["resultbus: log.csv has no 'los' yet; the closest keys are 'loss'"]


def test_a_running_process_is_signalled_but_never_killed():
    with subprocess.Popen(job([1, 2, 3])[1:]) as process:
        resultbus("watch", "log.csv", *POLICY, "--pid", process.pid)
        assert process.wait() == -signal.SIGTERM
    Path("log.csv").unlink()
    with subprocess.Popen(job([1, 2, 3], "signal.signal(signal.SIGTERM, signal.SIG_IGN)")[1:]) as process:
        outcome = resultbus("watch", "log.csv", *POLICY, "--pid", process.pid, "--grace", "0.1", status=2)
        assert "not ours to kill" in outcome.err
        assert process.poll() is None
        process.kill()


def test_ctrl_c_is_passed_on():
    handling = "signal.signal(signal.SIGINT, lambda *_: sys.exit(42))"
    with subprocess.Popen(
        [*WATCH, "log.csv", *POLICY, *job([1], handling)],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as watch:
        wait_for(Path("log.csv").exists)
        watch.send_signal(signal.SIGINT)
        assert watch.wait() == 42


def test_a_log_that_cannot_be_read_is_said_loudly_and_costs_the_job_nothing():
    ends = job([1, 2, 3], after="time.sleep(0.3); open('ended', 'w')")
    outcome = resultbus("watch", "log.csv", *POLICY, "--step-column", "stp", *ends, status=2)
    assert ("The job goes on, and nothing will stop it early" in outcome.err, Path("ended").exists()) == (True, True)


@pytest.mark.parametrize(("header", "row"), [(b"epoch,loss\n", b"%d,%b\n"), (b"", b'{"epoch": %d, "loss": "%b"}\n')])
@pytest.mark.parametrize("bad", [b"oops", b"\xff", b"\0", None])
def test_a_line_that_is_too_long_or_cannot_be_read_is_skipped(header, row, bad, reports):
    losses = [b"1", b"2", bad or b"0" * (MAX_LINE + 10**6), b"3"]
    Path("log").write_bytes(header + b"".join(row % pair for pair in enumerate(losses, 1)))
    assert "stop at step 4" in resultbus("watch", "log", *POLICY).out
    assert [f"line {3 + bool(header)}" in report for report in reports()] == [True]


def test_a_job_whose_metric_or_log_never_came_was_not_watched():
    misspelt = resultbus("watch", "log.csv", *POLICY, "--monitor", "f1", *job([1], after=""), status=2)
    assert "got no value of 'f1'; the closest keys are 'loss'" in misspelt.err
    assert "only an earlier job's" in resultbus("watch", "log.csv", *POLICY, "--", "true", status=2).err
    assert "other.csv: does not exist" in resultbus("watch", "other.csv", *POLICY, "--", "true", status=2).err
    resultbus("watch", "other.csv", *POLICY, "--", "sh", "-c", "exit 7", status=7)


def test_a_timer_stops_a_job_that_logs_nothing():
    Path("run.yaml").write_text("stop: {type: timer, duration: 0.2}")
    assert "timer" in resultbus("watch", "log.csv", "--config", "run.yaml", *POLICY[-4:], "--", "sleep", 60).out


def watcher():
    return Watcher({"monitor": LOSS, "stop": {"type": "early_stopping", "patience": 2}})


def test_a_stall_that_was_made_good_stops_nothing_and_one_that_lasts_gives_its_first_stop():
    assert watcher().hear(read_log(losses_csv([1, 2, 3, 0]))) is None
    assert watcher().hear(read_log(losses_csv([1, 2, 3, 0, 4, 5, 6]))).step == 6


def test_in_a_journal_it_decides_when_a_step_has_ended_and_goes_on_across_jobs():
    for last in (2, 3):
        run, _ = quiet_run(dir="run", resume=True, monitor={"metric": "loss", "mode": "min", "reduce": "last"})
        with run:
            for step in run.steps(last):
                run.log_metrics({"loss": 9})
                assert watcher().hear(read_journal("run")) is None
                run.log_metrics({"loss": step})
    assert watcher().hear(read_journal("run")).step == 3
    assert resultbus("watch", "run", *POLICY, "--patience", 9).out == ""


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--monitor", "a", "--mode", "min"], "there is nothing to stop by"),
        ([*POLICY, "--signal", "TREM"], "--signal: unknown signal 'TREM'; did you mean 'SIGTERM'"),
        ([*POLICY, "--grace", "soon"], "--grace: cannot read 'soon' as a duration"),
        ([*POLICY, "--pid", 2**22 + 9], "--pid: there is no process"),
        ([*POLICY, "--pid", 2**22 + 9, "--", "true"], "give either a command or --pid"),
        ([*POLICY, "--", "no-such-program"], "cannot start 'no-such-program'"),
    ],
)
def test_bad_input_exits_2_before_anything_is_started(flags, message):
    assert resultbus("watch", "log.csv", *flags, status=2).err.startswith(f"resultbus: {message}")


@pytest.mark.parametrize("earlier", ["nothing", "a table", "event files"])
def test_in_a_folder_of_runs_it_follows_the_one_that_the_job_makes(earlier):
    if earlier == "a table":
        losses_csv([1, 2, 3, 4], "logs/version_0/metrics.csv")
    elif earlier == "event files":
        with TensorBoardTracker("logs/version_0") as tracker:
            log_points(tracker, range(1, 5))
    command = job([3, 2, 1, 2, 3], "time.sleep(0.2); os.makedirs('logs/version_1')")
    command[-1] = command[-1].replace("log.csv", "logs/version_1/metrics.csv")
    assert "stop at step 5" in resultbus("watch", "logs", *POLICY, *command).out


def test_in_an_mlflow_store_it_follows_the_run_that_is_made_next(fluent_mlflow, sqlite_uri):
    def log_run(losses):
        with fluent_mlflow.start_run():
            for step, loss in enumerate(losses):
                fluent_mlflow.log_metric("loss", loss, step)

    log_run([1]), log_run([2])
    log = Log(sqlite_uri, Request(["loss"]))
    log.skip_existing()
    assert (list(log.poll()), log.problem) == ([], f"{sqlite_uri}: has no new run")
    log_run([3, 4])
    assert readers.from_events(log.read()).series == {"loss": [(0, 3), (1, 4)]}
    fluent_mlflow.MlflowClient().create_run("0", start_time=2**41)
    assert list(log.read()) == []
    log_run([5])
    with pytest.raises(LogError, match="holds several runs"):
        list(log.read())


def test_in_a_folder_of_runs_no_other_job_and_no_other_table_is_taken_for_the_jobs():
    Path("runs/in_its_first_epoch").mkdir(parents=True)
    with TensorBoardTracker("runs/earlier") as tracker:
        log_points(tracker, [1])
    (log := Log("runs", Request(["loss"]))).skip_existing()
    losses_csv([7], "runs/in_its_first_epoch/results.csv")
    write("runs/eval/results.csv", "class,recall\n1,1\n")
    assert list(log.poll()) == []
    losses_csv([3], "runs/ours/results.csv")
    assert readers.from_events(log.poll()).series == {"loss": [(1, 3)]}


def test_without_a_command_a_folder_of_runs_is_refused():
    losses_csv([1, 2, 3], "runs/old/results.csv")
    assert "holds runs; name one (old)" in resultbus("watch", "runs", *POLICY, status=2).err


def test_a_new_run_of_ours_is_followed_by_its_journal_and_one_of_two_loggers_will_do():
    logs = [Log(folder, Request(["loss"])) for folder in ("runs", "logs")]
    for log in logs:
        log.skip_existing()
    run, _ = train([1], trackers=["tensorboard"])
    with TensorBoardTracker("logs/version_0") as tracker:
        log_points(tracker, [1])
    losses_csv([1], "logs/version_1/metrics.csv")
    assert list(logs[0].poll()) == list(read_journal(run.dir))
    assert readers.from_events(logs[1].poll()).series == {"loss": [(1, 1)]}


def test_a_command_without_a_log_is_told_of_the_dash():
    flags = ["--monitor", "loss", "--mode", "min", "--patience", 1]
    assert "put - in front" in resultbus("watch", *flags, "--", "sh", "train.sh", status=2).err
