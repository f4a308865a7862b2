"""No command replaces a file that it did not make, and none ends well after a loss."""

import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from resultbus.trackers import ConfigError
from resultbus.training import Saver, export_weights, start
from support import LOSS, change_a_byte, contents, train
from support.cli import resultbus
from support.logs import losses_csv, series

POLICY = ["--monitor", "loss", "--mode", "min"]
COMMANDS = {"weights": ["run"], "report": ["run"], "tune": [*(f"logs/{number}.csv" for number in range(5)), *POLICY]}
each_command = pytest.mark.parametrize("command", COMMANDS)


@pytest.fixture(autouse=True)
def run(in_empty_folder):
    def save_pretrained(folder):
        save_file({"w": np.ones(3)}, folder / "model.safetensors")
        (folder / "config.json").write_text("{}")

    for number in range(5):
        losses_csv([3, 2, 1 + number, 2, 3], f"logs/{number}.csv")
    with start({"dir": "run", "monitor": LOSS, "trackers": ["csv"]}) as run:
        run.register(model={"w": np.ones(3)}, hub=Saver(save_pretrained, id))
        for step in run.steps(2):
            run.log_metrics({"loss": 1 / step})
            run.log_text("sample", f"text {step}")
    return run


def write_to(command, output, *flags, status=0):
    return resultbus(command, *COMMANDS[command], "-o", output, *flags, status=status).err


@each_command
def test_another_file_is_replaced_only_with_the_flag_and_its_own_output_always(command):
    save_file({"other": np.ones(1)}, "model")
    Path("page").write_text("<!doctype html>\n<p>My thesis")
    for name in ("model", "page"):
        before = Path(name).read_bytes()
        assert f"--output: {name} exists, and is no output of" in write_to(command, name, status=2)
        assert Path(name).read_bytes() == before
    write_to(command, "page", "--overwrite")
    write_to(command, "page")
    assert b"My thesis" not in Path("page").read_bytes()
    write_to("report" if command == "weights" else "weights", "page", status=2)


@each_command
def test_an_empty_file_is_filled_and_a_link_stays(command):
    Path("empty").touch()
    Path("latest").symlink_to("empty")
    write_to(command, "latest")
    assert (Path("latest").is_symlink(), Path("empty").stat().st_size > 0) == (True, True)


@each_command
def test_the_flag_does_not_reach_a_runs_files_or_what_is_no_file(command):
    before = contents("run")
    for name in ("journal.jsonl", "metrics.csv", "config.yaml", "checkpoints/step-00000002/manifest.json"):
        assert "is a part of a run" in write_to(command, f"run/{name}", "--overwrite", status=2)
    os.mkfifo("pipe")
    for name in ("pipe", "logs"):
        assert "name a file" in write_to(command, name, "--overwrite", status=2)
    assert contents("run") == before
    write_to(command, "run/output")


def test_the_function_has_the_same_rule():
    Path("model").write_text("another model")
    with pytest.raises(ConfigError, match="overwrite=True"):
        export_weights("run", "model")
    export_weights("run", "model", overwrite=True)
    assert list(load_file("model")) == ["w"]


def test_equal_weights_give_equal_files():
    assert len({export_weights("run", "model") and Path("model").read_bytes() for _ in range(12)}) == 1


def test_in_a_folder_the_rule_holds_for_each_file_and_nothing_is_deleted():
    for _ in range(2):
        export_weights("run", "best", item="hub")
    Path("best/config.json").write_text("{} edited")
    with pytest.raises(ConfigError, match=r"config\.json exists"):
        export_weights("run", "best", item="hub")
    export_weights("run", "best", item="hub", overwrite=True)
    assert Path("best/config.json").read_text() == "{}"
    Path("best/adapter_config.json").write_text("{}")
    before = contents("best")
    with pytest.raises(ConfigError, match=r"has other files, such as adapter_config\.json"):
        export_weights("run", "best", item="hub", overwrite=True)
    assert contents("best") == before


def test_a_folder_is_not_exported_without_a_file_that_is_a_link(run):
    (run.best_checkpoint.path / "hub/tokenizer.json").symlink_to("config.json")
    assert "tokenizer.json is a symbolic link" in write_to("weights", "best", "--item", "hub", status=2)
    write_to("weights", "best.safetensors", "--item", "hub")


@pytest.mark.parametrize(("tracker", "name"), [("csv", "metrics.csv"), ("journal", "journal.jsonl")])
def test_export_writes_neither_into_a_run_nor_over_another_file(tracker, name):
    before = contents(".")
    for output in (f"run/{name}", "logs/1.csv"):
        resultbus("export", "logs/0.csv", "--to", tracker, "-o", output, status=2)
    assert contents(".") == before
    for _ in range(2):
        resultbus("export", "logs/0.csv", "--to", tracker, "-o", f"copy/{name}")


def test_export_copies_the_rest_and_exits_1_if_a_logged_file_is_damaged(reports):
    change_a_byte(next(Path("run/media").rglob("sample*")))
    outcome = resultbus("export", "run", "--to", "csv", "-o", "out.csv", status=1)
    assert ("Exported 3 values" in outcome.out, "lacks a part of run" in outcome.err) == (True, True)
    assert series("out.csv") == {"loss": [(1, 1), (2, 0.5)]}
    assert "left out" in reports()[0]


def test_sync_exits_1_if_a_logged_file_cannot_be_copied(s3, reports):
    with start({"dir": "mirrored", "mirror": s3.url, "trackers": []}) as run:
        run.log_text("sample", "text", 1)
    s3.bucket().delete(list(s3.all_keys()))
    change_a_byte(next(Path("mirrored/media").rglob("sample*")))
    assert "lacks a part of the run" in resultbus("sync", "mirrored", status=1).err
    assert "has changed" in reports()[0]


def test_export_exits_1_if_a_line_of_the_journal_is_damaged(reports):
    train([3, 2, 1], dir="damaged")
    journal = Path("damaged/journal.jsonl")
    journal.write_text(journal.read_text().replace('{"loss":2.0}', '{"loss":2.0'))
    assert "lacks a part" in resultbus("export", "damaged", "--to", "csv", "-o", "out.csv", status=1).err
    assert "skipped a damaged line" in reports()[0]
