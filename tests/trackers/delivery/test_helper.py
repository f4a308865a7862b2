"""The helper process: what it spares the job, what it does when either of them dies, and that none is left."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from resultbus.common.errors import ResultbusError
from resultbus.trackers import ConfigError, MLflowTracker, NotifyTracker, RunEnded
from resultbus.trackers.delivery import commissions, worker
from resultbus.training import start
from support import contents, log_points, points, python_command, quiet_run, readers, run_python, train, wait_for
from support.buckets import is_file_of, step
from support.helper import hang, has_ended, helpers_of, own_helper
from support.mlflow_runs import only_run
from support.webhooks import serving_webhook

JOB = """
    import json, os, sys, time, resultbus

    config = {"dir": "run", "resume": True, "monitor": {"metric": "loss", "mode": "min"}} | json.loads(sys.argv[1])
    with resultbus.start(config) as run:
        run.register(state={})
        for step in run.steps(9):
            run.log_metrics({"loss": 10 - step})
            if step == 3:
                print(flush=True)
                exec(sys.stdin.readline())
"""


@contextmanager
def job_in_third_step(**config):
    """Yields the job, which runs the next line of its input, and its helper. Both are gone afterwards."""
    command = [*python_command(JOB), json.dumps(config)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as job:
        job.stdout.readline()
        (helper,) = helpers_of(job.pid)
        try:
            yield job, helper
        finally:
            job.kill()
            with suppress(psutil.NoSuchProcess):
                helper.kill()


def to_mlflow(uri, experiment, **settings):
    return {"type": "mlflow", "tracking_uri": uri, "experiment": experiment, **settings}


@pytest.mark.heavy
def test_the_job_imports_no_mlflow_uses_one_helper_for_all_runs_and_leaves_none():
    script = """
        import sys, psutil, resultbus
        helpers = set()
        for fold in range(2):
            with resultbus.start({"dir": "runs/<autoindex>", "trackers": ["mlflow"], "checkpoints": False}) as run:
                run.log_metrics({"loss": fold})
                helpers.update(child.pid for child in psutil.Process().children())
        assert not {"mlflow", "sqlalchemy"} & sys.modules.keys()
        print(*helpers)
    """
    (helper,) = map(int, run_python(script).stdout.split())
    assert not psutil.pid_exists(helper)
    runs = readers.runs_of(f"sqlite:///{Path('runs/mlflow.db').absolute()}", "Default")
    assert sorted((run.info.status, run.data.metrics["loss"]) for run in runs) == [("FINISHED", 0), ("FINISHED", 1)]


def test_an_idle_helper_ends_and_the_next_run_gets_another():
    run_python("""
        import os, psutil
        from resultbus.trackers.delivery import commissions
        from support import wait_for

        commissions._IDLE_SIGNS_OF_LIFE = 0
        first = commissions.in_helper(os.getpid)
        wait_for(lambda: not psutil.Process().children())
        assert commissions.in_helper(os.getpid) != first
    """)


def test_after_a_kill_the_helper_delivers_the_rest_tells_of_it_and_exits(gateway, server_uri, experiment):
    gateway.thawed.clear()
    with serving_webhook() as webhook:
        trackers = [to_mlflow(gateway.uri, experiment), {"type": "notify", "urls": webhook.url}]
        with job_in_third_step(trackers=trackers) as (job, helper):
            wait_for(lambda: gateway.requests)  # The batch that is under way lacks the last value.
            lingering = "os.fork() or (os.close(1), time.sleep(30), os._exit(0))"
            job.stdin.write(f"run.log_metrics({{'last': 1}}, 3); {lingering}; os.kill(os.getpid(), 9)\n")
            assert job.stdout.read() == "", "nothing holds the job's output open"
            (message,) = wait_for(lambda: webhook.messages, seconds=20)  # A worker that lingers does not hide the kill.
            gateway.thawed.set()
            wait_for(lambda: has_ended(helper))
    assert message["message"].splitlines()[:2] == ["Run run was killed at step 2.", "Best: loss 8 at step 2"]
    run, stored = only_run(server_uri, experiment)
    assert (run.info.status, stored.series["loss"]) == ("KILLED", [(1, 9), (2, 8), (3, 7)])
    assert (stored.series["last"], len(webhook.messages)) == ([(3, 1)], 1)


def test_the_helper_of_a_killed_job_gives_way_to_the_next_one(gateway, server_uri, experiment):
    gateway.status = 503
    trackers = [to_mlflow(gateway.uri, experiment, give_up_after="1h")]
    with job_in_third_step(trackers=trackers) as (job, helper):
        wait_for(lambda: gateway.requests)
        job.kill()
        job.wait()
        with start({"dir": "run", "resume": True, "trackers": []}):
            before = contents("run/delivery")
            wait_for(lambda: has_ended(helper))
            assert contents("run/delivery") == before
    assert readers.client(server_uri).get_experiment_by_name(experiment) is None


def test_a_kill_is_not_marked_once_a_later_job_has_been_heard_of(sqlite_uri):
    from resultbus.trackers import RunStarted
    from resultbus.trackers.backends.mlflow.destination import MLflowDestination

    unset = dict.fromkeys(["experiment_id", "run_id", "run_name", "log_best_checkpoint"])
    settings = {"tracking_uri": sqlite_uri, "experiment": "e", "tags": {}, **unset}
    earlier, later = (MLflowDestination(Path(machine).absolute(), settings) for machine in "ab")
    later.deliver([RunStarted("id", time=20)])
    earlier.deliver([RunStarted("id", time=10)])
    earlier.mark_killed(11_000)
    assert only_run(sqlite_uri, "e")[0].info.status == "RUNNING"
    later.mark_killed(21_000)
    assert only_run(sqlite_uri, "e")[0].info.status == "KILLED"


def test_a_killed_job_without_a_run_folder_is_delivered_and_its_journal_removed(sqlite_uri):
    script = f"""
        import os
        from resultbus.trackers import MLflowTracker
        MLflowTracker({sqlite_uri!r}, "e").log_metrics({{"loss": 1}}, 1)
        os._exit(0)
    """
    run_python(script)
    wait_for(lambda: not Path(".resultbus").exists())
    run, stored = only_run(sqlite_uri, "e")
    assert (run.info.status, stored.series) == ("KILLED", points([1]))


@pytest.mark.parametrize(("when", "titles"), [("killed", []), ("finished", ["Run finished"])])
def test_a_process_that_is_gone_right_at_its_runs_end_gets_the_message_that_was_due(when, titles):
    with serving_webhook() as webhook:
        script = f"""
            import os
            from resultbus.trackers import NotifyTracker
            from resultbus.trackers.delivery import commissions

            with NotifyTracker({webhook.url!r}, when={when!r}):
                print(commissions._helper._process.pid, flush=True)
                commissions.Commission.confirms = lambda *_: os._exit(0)  # Just as it would wait for the sending.
            os._exit(0)  # As a pool's worker does.
        """
        with suppress(psutil.NoSuchProcess):
            helper = psutil.Process(int(run_python(script).stdout))
            wait_for(lambda: has_ended(helper))
    assert [message["title"] for message in webhook.messages] == titles


def test_a_run_that_follows_at_once_in_the_same_folder_is_delivered(gateway, server_uri, experiment, reports):
    config = {"dir": "run", "resume": True, "checkpoints": False}
    gateway.thawed.clear()
    with start(config | {"trackers": [to_mlflow(gateway.uri, experiment, give_up_after=0.1)]}) as run:
        run.log_metrics({"loss": 1}, 1)
    with start(config | {"trackers": [to_mlflow(server_uri, experiment)]}) as run:
        commissions.in_helper(time.sleep, 0.2)
        gateway.status = 503
        gateway.thawed.set()
        time.sleep(0.5)  # The first run's delivery ends.
        run.log_metrics({"later": 2}, 1)
        assert run.flush(10)
    assert only_run(server_uri, experiment)[1].series["later"] == [(1, 2)]
    (message,) = reports()
    assert f"{gateway.uri} does not have the whole run" in message


def test_a_store_that_is_replaced_between_two_runs_gets_the_second(sqlite_uri, empty_database):
    for step_number in (1, 2):
        Path(shutil.copy(empty_database, "new.db")).replace(sqlite_uri.removeprefix("sqlite:///"))
        with MLflowTracker(sqlite_uri, "e", give_up_after=5) as tracker:
            log_points(tracker, [step_number])
    assert only_run(sqlite_uri, "e")[1].series == points([2])


@pytest.mark.heavy
def test_a_database_server_that_hangs_does_not_hold_up_the_end(set_in_both, reports):
    from resultbus.trackers.backends.mlflow import store

    set_in_both(store, "MlflowClient", hang)
    set_in_both(worker, "_SILENCE_SECONDS_IF_AWAITED", 0)
    with MLflowTracker("postgresql://127.0.0.1:1/mlflow", give_up_after=1.2):
        pass
    paused, not_whole = reports()
    assert "no answer" in paused
    assert "does not have the whole run" in not_whole


def test_a_job_that_stands_still_is_not_told_of_an_outage(sqlite_uri):
    script = f"""
        import os, signal
        from resultbus.trackers import MLflowTracker
        from resultbus.trackers.delivery import commissions, worker
        from support.helper import replace

        with MLflowTracker({sqlite_uri!r}) as tracker:
            assert tracker.flush()
            commissions.in_helper(replace, worker.__name__, "_SILENCE_SECONDS", 0.5)
            os.system(f"kill -STOP {{os.getpid()}}; sleep 2; kill -CONT {{os.getpid()}}")
            commissions.in_helper(replace, worker.__name__, "_SILENCE_SECONDS", 30)
    """
    assert run_python(script).stderr == ""


def test_a_helper_that_dies_is_replaced_and_each_point_is_stored_once(gateway, server_uri, experiment, reports):
    with MLflowTracker(gateway.uri, experiment) as tracker:
        log_points(tracker, [1])
        assert tracker.flush()

        def kill_as_it_arrives(endpoint, body):
            if endpoint == "runs/log-batch":
                gateway.answer_for = lambda endpoint, body: None
                own_helper().kill()

        gateway.answer_for = kill_as_it_arrives
        log_points(tracker, [2, 3])
    run, stored = only_run(server_uri, experiment)
    assert (run.info.status, stored.series, run.info.run_id) == ("FINISHED", points([1, 2, 3]), tracker.run_id)
    (message,) = reports()
    assert "has ended (signal 9), and is started again" in message


def test_a_helper_that_cannot_start_is_reported_with_the_cause_and_holds_up_no_end():
    script = """
        import sys
        from resultbus.trackers import NotifyTracker
        from resultbus.trackers.delivery import commissions

        commissions._command = lambda: [sys.executable, "-c", "import not_there"]
        with NotifyTracker("json://127.0.0.1:1"):
            pass
    """
    started_again, not_sent = run_python(script).stderr.splitlines()
    assert "has ended (ModuleNotFoundError: No module named 'not_there')" in started_again
    assert "the notification was not sent" in not_sent


def test_a_frozen_helper_is_replaced_by_whoever_waits_for_it(monkeypatch, reports):
    monkeypatch.setattr(commissions, "_SILENCE_SECONDS", 3)
    with serving_webhook() as webhook:
        with NotifyTracker(webhook.url):
            commissions.in_helper(os.getpid)
            own_helper().suspend()
        assert len(webhook.messages) == 1
    assert "is started again" in reports()[0]


def test_an_answer_that_cannot_be_sent_is_an_error_and_no_endless_wait():
    commission = commissions.Commission(commissions._Idle(), None)
    with pytest.raises(ResultbusError, match="cannot pickle"):
        commission.call(commissions._Idle.apply, eval, ["(each for each in [])"], timeout=10)
    commission.close(0)


def test_a_schedulers_warning_to_all_processes_does_not_end_it():
    before = commissions.in_helper(os.getpid)
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP):
        own_helper().send_signal(number)
    assert commissions.in_helper(os.getpid) == before


def test_a_token_that_the_script_renews_is_used_from_then_on(gateway, monkeypatch):
    with MLflowTracker(gateway.uri) as tracker:
        for token in ("first", "renewed"):
            monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", token)
            log_points(tracker, [1])
            assert tracker.flush()
            assert gateway.requests[-1][2] == f"Bearer {token}"


def test_it_imports_nothing_from_the_working_directory_that_the_job_would_not():
    Path("pickle.py").write_text("raise SystemExit(3)")
    script = "import os; from resultbus.trackers.delivery.commissions import in_helper; in_helper(os.getpid)"
    Path("job").mkdir()
    Path("job/train.py").write_text(script)
    subprocess.run([sys.executable, "job/train.py"], check=True)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("uri", "problem"),
    [("sqlite:///notes.txt", "not a database"), ("sqlite:///notes.txt/a.db", "cannot write"), ("sqlite:/a", "parse")],
)
def test_a_file_that_can_be_no_store_is_refused_at_once(uri, problem):
    Path("notes.txt").write_text("These are notes, and long enough for a database's header. " * 9)
    with pytest.raises(ConfigError, match=problem):
        MLflowTracker(uri)


def test_the_next_helper_goes_on_with_the_mirror_and_clears_what_was_cut_off(s3, reports):
    run, model = quiet_run(dir="run", mirror=s3.url)
    with run:
        gate = s3.hold(is_file_of(1))
        step(run, model, 1, 2)
        gate.await_request()
        own_helper().kill()
        gate.open()
        assert run.flush()
        step(run, model, 2, 1)
    assert (s3.steps(), s3.head().writer, s3.all_keys()) == ([2], None, s3.named_keys())
    assert "is started again" in reports()[0]


def test_the_next_helper_does_not_take_the_mirror_back_from_another_job(s3):
    config = {"mirror": {"url": s3.url, "lease": 0.5}, "trackers": []}
    with job_in_third_step(**config) as (job, helper):
        job.send_signal(signal.SIGSTOP)
        helper.kill()
        with job_in_third_step(dir="elsewhere", **config) as (successor, _):
            successor.communicate("\n")
        head = s3.head()
        job.send_signal(signal.SIGCONT)
        job.communicate("run.flush()\n")
    assert (job.returncode, s3.head()) == (1, head)
    assert '"reason":"superseded"' in Path("run/journal.jsonl").read_text()


def test_the_summary_of_a_short_run_has_its_page_and_later_values_still_arrive(server_uri, experiment):
    with quiet_run(trackers=[to_mlflow(server_uri, experiment)], monitor=None)[0] as run:
        run.bus.subscribe((ends := []).append, RunEnded)
    run.log_metrics({"test": 1}, 1)
    remote, stored = only_run(server_uri, experiment)
    assert dict(ends[0].views)["MLflow"].endswith(f"/runs/{remote.info.run_id}")
    assert stored.series == {"test": [(1, 1)]}


def test_sync_imports_no_mlflow_if_nothing_is_left(sqlite_uri):
    train([1], dir="run", trackers=[to_mlflow(sqlite_uri, "e")])
    script = """
        import sys
        from support.cli import resultbus
        assert "is up to date" in resultbus("sync", "run").out
        assert "mlflow" not in sys.modules
    """
    run_python(script)
