"""`system_metrics` on a shared or a troubled machine, with a stand-in for nvidia-smi, and in TensorBoard."""

import os
from pathlib import Path

import pytest

from resultbus.trackers import MetricsLogged
from resultbus.training import start
from support import Model, read_journal, readers, train, wait_for
from support.cli import resultbus

CPU = "system/cpu_utilization_percentage"
THREE_GPUS = "echo '0, 99, 1, 1, GPU-aa-0'; echo '1, 50, 1, 1, GPU-bb-1'; echo '2, 7, 1, 1, GPU-cc-2'"


def await_samples(run, count):
    history = run.trackers[0].history
    wanted = len(history(CPU)) + count
    wait_for(lambda: len(history(CPU)) >= wanted)


def samples_in(folder):
    return [event.metrics for event in read_journal(folder) if type(event) is MetricsLogged and CPU in event.metrics]


def gpu_loads(monkeypatch, program, visible):
    Path("nvidia-smi").write_text(f"#!/bin/sh\n{program}")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with start({"dir": "run", "system_metrics": 0.01, "trackers": ["memory"]}) as run:
        await_samples(run, 3)
    sample = samples_in(run.dir)[-1]
    return [sample[key] for number in range(3) if (key := f"system/gpu_{number}_utilization_percentage") in sample]


@pytest.mark.parametrize(
    ("visible", "loads"), [("2", [7]), ("2,0", [7, 99]), ("GPU-bb", [50]), ("1,-1,2", [50]), ("", []), ("-1", [])]
)
def test_only_the_jobs_own_gpus_are_logged_under_cudas_numbers(monkeypatch, visible, loads):
    assert gpu_loads(monkeypatch, THREE_GPUS, visible) == loads


@pytest.mark.parametrize(
    ("program", "visible", "cause"),
    [("echo version mismatch; exit 18", "0", "status 18: version mismatch"), (THREE_GPUS, "MIG-dd", "=MIG-dd")],
)
def test_missing_gpu_figures_are_reported_once_and_the_others_go_on(monkeypatch, reports, program, visible, cause):
    assert gpu_loads(monkeypatch, program, visible) == []
    assert [cause in message for message in reports()] == [True]


def test_the_samples_go_on_in_a_folder_that_is_moved():
    with start({"dir": "run", "system_metrics": 0.01, "trackers": ["memory"]}) as run:
        Path("run").rename("moved")
        await_samples(run, 3)
    assert len(samples_in("moved")) >= 3


@pytest.mark.heavy
def test_tensorboard_keeps_each_sample_of_each_job():
    config = {"dir": "run", "resume": True, "trackers": ["memory", "tensorboard"], "system_metrics": 0.02}

    def job(fails_at):
        with start(config | {"checkpoints": {"save": {"type": "every", "frequency": 1}}}) as run:
            run.register(model=Model())
            for step in run.steps(3):
                run.log_metrics({"system/queue": step})
                await_samples(run, 3)
                assert step != fails_at

    with pytest.raises(AssertionError):
        job(fails_at=2)
    job(fails_at=None)
    series = readers.from_tensorboard("run/tensorboard").series
    steps = [step for step, _ in series[CPU]]
    assert steps == sorted(set(steps))
    assert len(steps) == len(samples_in("run")) >= 12
    assert series["system/queue"] == [(1, 1), (2, 2), (3, 3)]


@pytest.mark.heavy
@pytest.mark.parametrize("key", ["system/cpu_utilization", "system/gpu_0_peak_megabytes"])
def test_a_scripts_own_call_is_no_sample(capsys, key):
    train([{key: 5, "loss": 1}], dir="run", trackers=["console", "tensorboard"])
    assert f"{key} 5" in capsys.readouterr().out
    assert readers.from_tensorboard("run/tensorboard").series["loss"] == [(1, 1)]


@pytest.mark.heavy
def test_an_export_counts_from_the_runs_start():
    with start({"dir": "run", "trackers": ["memory"], "system_metrics": 0.02}) as run:
        await_samples(run, 2)
    resultbus("export", "run", "--to", "tensorboard", "-o", "tb")
    assert readers.from_tensorboard("tb").series[CPU][-1][0] < 600_000
