"""A history as one JSON object, wandb's file, tables with more below them, and files that are no text."""

import io
import json
import os
import pickle
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest

from resultbus.listeners import LogError, read_log
from resultbus.policies import replay
from support import LOSS, python_command
from support.logs import append, poller, series, write

TABLE = "epoch,loss,acc\n1,0.5,0.25\n2,0.25,0.5\n"
EXPECTED = {"loss": [(1, 0.5), (2, 0.25)], "acc": [(1, 0.25), (2, 0.5)]}


@pytest.mark.parametrize("seed", range(12))
def test_a_history_as_one_object_of_lists(seed):
    rng = random.Random(seed)
    length = 20_000 if seed < 2 else rng.randint(1, 9)
    history = {key: [rng.random() for _ in range(length)] for key in ("loss", "val_loss")}
    first, epochs = (0, {"epoch": list(range(length))}) if seed % 3 == 0 else (1, {})
    write("history.json", json.dumps(history | epochs, indent=[None, 2][seed % 2]) + "\n" * (seed % 4 == 0))
    assert series("history.json") == {key: list(enumerate(values, first)) for key, values in history.items()}


def test_a_history_that_is_saved_after_each_epoch_or_cut_short_or_ragged(reports):
    poll = poller(write("h.json", json.dumps({"loss": [0.5], "a" * 60: []})), "loss")
    assert poll() == {"loss": [(1, 0.5)]}
    write("h.json", json.dumps({"loss": [0.5, 0.25], "a" * 60: []}))
    assert poll() == {"loss": [(2, 0.25)]}
    with pytest.raises(LogError, match="cut short"):
        series(write("h.json", '{"loss": [0.5, 0.'))
    assert series(write("h.json", '{"loss": [3, 2], "val_loss": [1]}'))["val_loss"] == [(1, 1)]
    assert "'val_loss' has 1 values in 2 rows" in reports()[0]
    assert series(write("lines", '{"betas": [1, 2], "loss": 3}\n' * 2)) == {"loss": [(1, 3), (2, 3)]}


@pytest.mark.parametrize(
    "below",
    [
        "\nBest epoch,2\nTest accuracy,0.9,%\n",
        "Test accuracy,0.9\n",
        "Report\nprecision,recall,f1\n0,0.9,0.8\n1,0.7,0.6\n",
        "\nloss,acc\n0.1,0.9\n",
        "\n   precision  recall\n\n 0   0.91   0.80\n[[5, 1],\n [2, 7]]\n0.93\nBest loss: 0.25 at epoch 2\n",
    ],
)
def test_a_report_below_a_table_is_left_out_with_a_note(below, reports):
    assert series(write("log.csv", TABLE + below)) == EXPECTED
    assert ["is no row of the table" in report for report in reports()] == [True]
    append("log.csv", "3,0.125,0.75\n")
    assert series("log.csv")["loss"][2:] == [(3, 0.125)]
    reports()


def test_fastais_missing_value_and_the_step_of_stable_baselines():
    assert replay(write("history.csv", TABLE + "3,#na#\n"), monitor=LOSS).evaluations == 2
    write("progress.csv", "time/iterations,reward,time/total_timesteps\n1,5,2048\n2,6,4096\n")
    assert series("progress.csv")["reward"] == [(2048, 5), (4096, 6)]


def test_a_binary_file_is_called_that():
    np.save(array := io.BytesIO(), np.arange(9.0))
    weights = (90).to_bytes(8, "little") + b'{"weight":{"dtype":"F32"}}'
    for data in (pickle.dumps({"loss": [0.5]}), array.getvalue(), weights, random.Random(0).randbytes(9000)):
        Path("log").write_bytes(data)
        with pytest.raises(LogError, match=r"^log: is a binary file"):
            series("log")


@pytest.mark.heavy
def test_a_real_wandb_run_whole_growing_and_damaged(reports):
    script = """
        import wandb
        with wandb.init(mode="offline") as run:
            for step in range(1500):
                run.log({"loss": step / 4, "val": {"acc": 0.5}, "weights": wandb.Histogram([1, 2], num_bins=2)})
            run.log({"loss": float("inf"), "note": "a" * 70_000}, step=2000)
        with wandb.init(mode="offline", dir="other") as run:
            run.log({"loss": 1, "trainer/global_step": 50, "epoch": 0})
    """
    Path("other").mkdir()
    quiet = {"WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true", "WANDB_CACHE_DIR": "cache", "WANDB_DIR": "."}
    # With this variable, the script would use the service of an earlier test, which has another working directory.
    inherited = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}
    subprocess.run(python_command(script), env=inherited | quiet, check=True)
    (file,) = Path("wandb").glob("offline-run-*/*.wandb")
    losses = [*((step, step / 4) for step in range(1500)), (2000, float("inf"))]
    expected = {"loss": losses, "val/acc": [(step, 0.5) for step in range(1500)]}
    assert series(file) == series(file.parent) == series("wandb/latest-run") == series("wandb") == expected
    assert series("other/wandb") == {"loss": [(50, 1)], "epoch": [(50, 0)]}

    data, rng = file.read_bytes(), random.Random(0)
    poll, followed, at = poller(write("growing.wandb", ""), "loss"), [], 0
    while piece := data[at : (at := at + rng.choice([3, 500, 20_000]))]:
        append("growing.wandb", piece)
        followed += poll().get("loss", [])
    assert followed == losses
    for _ in range(5):
        at = rng.randrange(9000, 100_000)
        Path("damaged.wandb").write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        left = series("damaged.wandb")["loss"]
        assert (set(left) < set(losses), left[-1], "damaged" in reports()[0]) == (True, losses[-1], True)


@pytest.mark.parametrize("source", ["mlruns/0/a", "file:./mlruns#a"])
def test_mlflows_values_of_one_millisecond_are_all_read(source):
    write("mlruns/0/a/meta.yaml", "start_time: 1\n")
    write("mlruns/0/a/metrics/loss", "1 0.9 1\n1 0.7 1\n2 0.6 2\n2 0.6 2\n")
    assert [event.metrics["loss"] for event in read_log(source)] == [0.9, 0.7, 0.6]
