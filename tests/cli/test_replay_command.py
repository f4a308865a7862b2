import json
import os
import pty
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import pytest

from resultbus.listeners import LogError, read_log
from resultbus.trackers import TensorBoardTracker
from support import train
from support.cli import resultbus
from support.logs import losses_csv, series, write

FLAGS = ["--monitor", "loss", "--mode", "min"]


def test_it_says_where_and_why_and_at_what_cost():
    assert resultbus("replay", losses_csv([5, 4, 6, 7, 2, 3, 1, 8]), *FLAGS, "--patience", 2).out.splitlines() == [
        "log.csv",
        "  Best         loss 1 at step 7, of 8 evaluations",
        "  Stop         at step 4 of 8",
        "  Why          early_stopping: loss has not improved for 2 evaluations. Best: 4 at step 2. Closest since: 6.",
        "  Steps saved  4 (50%)",
        "  Gives up     3; the best by then is 4 at step 2",
        "  Checkpoints  2, 4",
    ]


def test_json_has_a_line_per_log_and_one_that_is_bad_costs_only_itself():
    logs = [losses_csv([2, 1, 3], "a"), "missing", losses_csv(["nan", "nan"], "b")]
    _, out, err = resultbus("replay", *logs, *FLAGS, "--patience-steps", 1, "--json", status=2)
    names = [
        "log",
        "evaluations",
        "best_step",
        "best_value",
        "stop_step",
        "reason",
        "best_value_at_stop",
        "kept_checkpoints",
    ]
    assert [[json.loads(line)[name] for name in names] for line in out.splitlines()] == [
        ["a", 3, 2, 1, 3, "early_stopping", 1, [2, 3]],
        ["b", 2, None, None, 2, "early_stopping", None, [2]],
    ]
    assert err == "resultbus: missing: does not exist\n"


def test_flags_lie_over_a_config():
    write(
        "run.yaml", "monitor: {metric: loss, mode: min}\nstop: [{type: Early_Stopping, patience_steps: 9}, divergence]"
    )
    out = resultbus("replay", losses_csv([3, 2.9, 2.8]), "--config", "run.yaml", "--patience", 2, "--min-delta", 1).out
    assert "stop.0 alone  stops at step 3, saves 0 steps" in out
    assert "stop.1 alone  never stops" in out


def test_without_a_policy_it_summarises_and_a_name_cannot_steer_the_terminal():
    log = write("log", '{"step": 2, "\\u001b[2J[b]": 1, "a": "nan"}\n{"step": 4, "\\u001b[2J[b]": 3}\n')
    assert resultbus("replay", log).out.splitlines()[1:] == [
        "  Key         Values  Steps   Lowest  Highest  Last",
        r"  \x1b[2J[b]  2       2 to 4  1       3        3",
        "  a           1       2 to 2  none    none     nan",
    ]
    assert (
        json.loads(resultbus("replay", log, "--json").out, parse_constant=pytest.fail)["metrics"]["a"]["last"] == "NaN"
    )


def test_the_summary_of_a_run_folder_has_what_it_decided():
    run, _ = train([2, 1, 3, 4], stop={"type": "early_stopping", "patience": 1})
    lines = resultbus("replay", run.dir).out.splitlines()
    assert [line[:33] for line in lines[-3:]] == [
        "  Its best    loss 1 at step 2",
        "  It stopped  at step 3; early_st",
        "  It kept     2, 3",
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--monitor", "los", "--mode", "min"], "log.csv: has no metric 'los' to go by; the closest keys are 'loss'"),
        (["--monitor", "loss"], "--mode: missing"),
        (["--patience", 1], "--monitor: missing"),
        (["--mode", "min"], "--monitor: missing"),
        ([*FLAGS, "--patience", 0], "--patience: should be greater than or equal to 1"),
        ([*FLAGS, "--min-delta", 1], "--patience: give either"),
        (["--config", "log.csv"], "log.csv: expected a mapping of settings"),
    ],
)
def test_bad_input_exits_2_with_one_message(flags, message):
    _, out, err = resultbus("replay", losses_csv([1]), *flags, status=2)
    assert (out, err.count("\n")) == ("", 1)
    assert err.startswith(f"resultbus: {message}")


def test_a_long_read_shows_progress_on_a_terminal():
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "resultbus", "replay", losses_csv(range(50_000))]
    with subprocess.Popen(
        command, stderr=terminal, stdout=subprocess.PIPE, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # The terminal closes with the process.
            while more := os.read(screen, 65536):
                shown += more
        os.close(screen)
        assert b"50000" in process.stdout.read()
    assert b"Reading log.csv" in shown
    assert b"100%" in shown


def test_a_folder_of_runs_stands_for_each_of_them():
    for number in (10, 9):
        losses_csv([number], f"lightning_logs/version_{number}/metrics.csv")
    with TensorBoardTracker("lightning_logs/version_2") as tracker:
        tracker.log_metrics({"loss": 2})
    lines = resultbus("replay", "lightning_logs", *FLAGS, "--json").out.splitlines()
    assert [(log["log"], log["best_value"]) for log in map(json.loads, lines)] == [
        (f"lightning_logs/version_{number}", number) for number in (2, 9, 10)
    ]
    with pytest.raises(LogError, match=r"holds runs; name one \(version_2, version_9, version_10"):
        list(read_log("lightning_logs"))


def test_it_prints_its_version():
    assert resultbus("--version").out == f"resultbus {version('resultbus')}\n"


def test_a_table_beside_sub_runs_or_a_trainers_checkpoints_is_no_run():
    for folder in ("keras/train", "keras/validation"):
        with TensorBoardTracker(folder) as tracker:
            tracker.log_metrics({"loss": 2})
    write("trainer/checkpoint-1/trainer_state.json", '{"log_history": [{"step": 1, "loss": 2}]}')
    for folder, key in (("keras", "validation/loss"), ("trainer", "loss")):
        losses_csv([7], f"{folder}/eval/results.csv")
        assert (
            json.loads(resultbus("replay", folder, "--monitor", key, "--mode", "min", "--json").out)["best_value"] == 2
        )


def test_runs_of_ours_are_read_by_their_journals_and_their_store_is_passed_over(empty_database):
    train([1, 2], trackers=["tensorboard"])
    assert series("runs") == {"loss": [(1, 1), (2, 2)]}
    store = shutil.copy(empty_database, "runs")
    assert json.loads(resultbus("replay", "runs/1", store, *FLAGS, "--json").out)["log"] == "runs/1"


def test_on_a_run_folder_what_is_simulated_stands_apart_from_what_the_run_did():
    run, _ = train([2, 1, 3, 0, 5])
    shutil.rmtree(run.checkpoints[-1].path)
    for log in (run.dir, run.dir / "journal.jsonl"):
        lines = resultbus("replay", log, *FLAGS, "--patience", 1).out.splitlines()
        assert [lines[2], *lines[-2:]] == [
            "  Would stop   at step 3 of 5",
            "  Would keep   2, 3",
            "  It kept      4, 5; no longer on disk: 5",
        ]
    answer = json.loads(resultbus("replay", run.dir, *FLAGS, "--patience", 1, "--json").out)
    assert (answer["kept_checkpoints"], answer["checkpoints_on_disk"]) == ([2, 3], [4])


@pytest.mark.heavy
def test_a_report_says_whether_its_marks_are_simulated():
    run, _ = train([2, 1, 3, 0, 5])
    for flags in ([], FLAGS):
        resultbus("report", run.dir, *flags)
        page = Path("report.html").read_text()
        assert ("Would keep" in page) == ("These are simulated" in page) == bool(flags)


def test_a_sweep_names_its_logs_without_their_secrets(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "dummy-word-99")
    Path("a_dummy-word-99.csv").write_text("step,loss\n1,3\n2,4\n")
    flags = ["--monitor", "loss", "--mode", "min", "--patience", 1, "--workers", 1]
    out = resultbus("replay", "a_dummy-word-99.csv", *flags).out
    assert ("a_***.csv" in out, "dummy-word-99" in out) == (True, False)
