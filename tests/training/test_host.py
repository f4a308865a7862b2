"""Where a run came from, what its machine did, and its best in MLflow's table."""

import os
import platform
import re
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from resultbus.common.secrets import redact_command
from resultbus.listeners import read_log
from resultbus.policies import replay
from resultbus.trackers import JobDescribed, MetricsLogged
from support import LOSS, contents, quiet_run, read_journal, readers, train, wait_for
from support.cli import resultbus

SCRIPT = """
import resultbus
with resultbus.start({"dir": "run", "resume": True, "trackers": ["tensorboard"]}) as run:
    import numpy
    run.register(model={})
    list(run.steps(run.resumed_step + 1))
"""


def git(*words):
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.run(["git", "-C", "code", *settings, *words], check=True, capture_output=True, text=True).stdout


def jobs_in(folder):
    return [event for event in read_journal(folder) if type(event) is JobDescribed]


@pytest.fixture
def commit():
    Path("code").mkdir()
    Path("code/train.py").write_text(SCRIPT)
    git("init", "--initial-branch", "trunk")
    git("remote", "add", "origin", "https://me:hunter2@127.0.0.1/code.git")
    git("add", ".")
    git("commit", "--message", "Train")
    return git("rev-parse", "HEAD").strip()


def test_each_job_records_its_commit_its_command_its_host_and_its_versions(commit):
    Path("code/untracked.txt").touch()
    subprocess.run([sys.executable, "code/train.py", "--lr", "0.1", "--hf-token", "hunter2"], check=True)
    Path("code/train.py").write_text(SCRIPT + "\n")
    subprocess.run([sys.executable, "code/train.py"], check=True)
    first, *_, last = jobs_in("run")
    assert (first.commit, first.branch, first.is_dirty, last.is_dirty) == (commit, "trunk", False, True)
    assert first.command.endswith("code/train.py --lr 0.1 --hf-token '***'")
    assert (first.host, first.repository) == (socket.gethostname(), "https://me:***@127.0.0.1/code.git")
    assert (last.versions["python"], "numpy" in last.versions) == (platform.python_version(), True)
    assert commit in readers.texts("run/tensorboard", "resultbus/job")[0][1]
    assert not [path for path, data in contents("run").items() if b"hunter2" in data]


def test_mlflow_gets_its_own_tags(commit, sqlite_uri, monkeypatch):
    monkeypatch.chdir("code")
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)  # As in a notebook.
    run, _ = train([1], trackers={"type": "mlflow", "tracking_uri": sqlite_uri})
    tags = readers.client(sqlite_uri).get_run(run.trackers[0].run_id).data.tags
    assert [tags[f"mlflow.source.git.{name}"] for name in ("commit", "branch", "dirty")] == [commit, "trunk", "false"]
    assert tags["resultbus.host"] == socket.gethostname()


def test_a_framework_whose_import_is_blocked_has_no_version(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    run, _ = train([1])
    [job] = [event for event in read_journal(run.dir) if type(event) is JobDescribed]
    assert "tensorflow" not in job.versions


def test_without_git_the_rest_is_recorded(commit, monkeypatch):
    monkeypatch.chdir("code")
    monkeypatch.setenv("PATH", "")
    (job,) = jobs_in(train([1])[0].dir)
    assert (job.commit, job.is_dirty, job.host) == (None, None, socket.gethostname())


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("--api-key abc --next 1", "--api-key *** --next 1"),
        ("--password=a,b wandb.apiKey=abc +hub_token=abc", "--password=*** wandb.apiKey=*** +hub_token=***"),
        ("--use-auth --lr 1", None),
        ("--tokenizer bert --max-tokens 5 --keys a", None),
        ('--config {"token":"abc","lr":1}', '--config {"token":"***","lr":1}'),
        ("--store postgresql://me:abc@host/db", "--store postgresql://me:***@host/db"),
        (f"hf_{'a' * 34} AKIA{'A' * 16}", "*** ***"),
        ("--login=from-a-variable", "--login=***"),
    ],
)
def test_secrets_in_a_command_are_masked(given, shown, monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", "from-a-variable")
    assert " ".join(redact_command(given.split())) == (shown or given)


def await_sample(run):
    count = len(run.trackers[0].history("system/cpu_utilization_percentage"))
    wait_for(lambda: len(run.trackers[0].history("system/cpu_utilization_percentage")) > count)


def test_system_metrics_are_logged_at_the_runs_step_and_decide_nothing(capsys, monkeypatch):
    Path("nvidia-smi").write_text("#!/bin/sh\necho '0, 87, 1000, 250.5'; echo '1, 0, 0, [N/A]'")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    stop = {"type": "max_steps", "steps": 3}
    run, _ = quiet_run(system_metrics=0.01, trackers=["memory", "console"], stop=stop)
    with run:
        for step in (1, 2):
            run.log_metrics({"loss": step}, step)
            for _ in range(3):
                await_sample(run)
            run.checkpoint(step)
            assert run.should_stop() is None
    wait_for(lambda: "resultbus-system" not in [thread.name for thread in threading.enumerate()])
    sample = [event for event in read_journal(run.dir) if type(event) is MetricsLogged][-1]
    values = {key.removeprefix("system/"): value for key, value in sample.metrics.items()}
    assert sample.step == 2
    assert values["process_memory_usage_megabytes"] > 0
    assert 0 < values["system_memory_usage_percentage"] <= 100
    assert values["disk_available_megabytes"] == pytest.approx(shutil.disk_usage(run.dir).free / 1e6, rel=0.5)
    assert {key: value for key, value in values.items() if key.startswith("gpu")} == {
        "gpu_0_utilization_percentage": 87,
        "gpu_0_memory_usage_megabytes": pytest.approx(1048.576),
        "gpu_0_power_usage_watts": 250.5,
        "gpu_1_utilization_percentage": 0,
        "gpu_1_memory_usage_megabytes": 0,
    }
    assert "system/" not in capsys.readouterr().out
    assert replay(run.dir, monitor=LOSS, stop=stop).stop is None


def test_mlflows_table_ranks_runs_by_their_best(sqlite_uri):
    tracker = {"type": "mlflow", "tracking_uri": sqlite_uri, "experiment": "sweep"}
    for values in ([20, 10.5, 11], [3, 2.5, 99], [9]):
        run, _ = train(values, trackers=tracker)
    client = readers.client(sqlite_uri)
    experiment = client.get_experiment_by_name("sweep").experiment_id
    ranked = client.search_runs([experiment], order_by=["metrics.`resultbus/best/loss` ASC"])
    assert [each.data.metrics["resultbus/best/loss"] for each in ranked] == [2.5, 9, 10.5]
    assert readers.from_events(read_log(f"{sqlite_uri}#{run.trackers[0].run_id}")).series.keys() == {"loss"}


def test_the_best_in_mlflow_is_not_that_of_a_void_step(sqlite_uri):
    tracker = {"type": "mlflow", "tracking_uri": sqlite_uri}
    config = {
        "dir": "run",
        "resume": True,
        "trackers": tracker,
        "checkpoints": {"save": {"type": "explicit", "steps": [1]}},
    }
    run, _ = quiet_run(**config)
    with run:
        for step in run.steps(5):
            run.log_metrics({"loss": 10 - step})
            if step == 5:
                assert run.flush()
                shutil.copytree("run", "frozen")
    shutil.rmtree("run")
    Path("frozen").rename("run")
    run, _ = train([9, 8.5, 8.25], **config)
    (cursor,) = Path("run/delivery").glob("*.json")
    for _ in range(2):
        history = readers.client(sqlite_uri).get_metric_history(run.trackers[0].run_id, "resultbus/best/loss")
        latest = readers.client(sqlite_uri).get_run(run.trackers[0].run_id).data.metrics["resultbus/best/loss"]
        assert (latest, len(history) <= 8) == (8.25, True)
        cursor.write_text(re.sub(r'"position": \d+', '"position": 0', cursor.read_text()))
        resultbus("sync", "run")
