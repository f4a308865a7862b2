from pathlib import Path

import pytest
from torch.utils.tensorboard import SummaryWriter

from resultbus.listeners import read_log
from resultbus.trackers import MetricsLogged
from support import contents, readers, train
from support.cli import resultbus
from support.logs import losses_csv, series, write

pytestmark = pytest.mark.heavy


def timed(source):
    events = (event for event in read_log(source) if isinstance(event, MetricsLogged))
    return sorted((key, event.step, value, event.time) for event in events for key, value in event.metrics.items())


def test_a_log_keeps_its_steps_and_times_through_every_backend(sqlite_uri):
    with SummaryWriter("board") as writer:
        for step in (0, 5, 10):
            writer.add_scalar("val/loss", step / 4, step, walltime=1.6e9 + step)
    before = contents("board")
    assert (
        "Exported 3 values"
        in resultbus("export", "board", "--to", "mlflow", "-o", sqlite_uri, "--set", "experiment=old").out
    )
    (run,) = readers.runs_of(sqlite_uri, "old")
    assert (run.info.run_name, run.info.status, run.info.start_time, run.info.end_time) == (
        "board",
        "FINISHED",
        1.6e12,
        1.6e12 + 1e4,
    )
    resultbus("export", "store/mlflow.db", "--to", "{type: csv, path: a.csv}")
    resultbus("export", "a.csv", "--to", "journal", "-o", "a.jsonl")
    resultbus("export", "a.jsonl", "--to", "tensorboard", "-o", "again")
    assert timed("again") == timed("board")
    assert readers.from_tensorboard("again").series == {"val/loss": [(0, 0), (5, 1.25), (10, 2.5)]}
    assert contents("board") == before


def test_a_run_folder_brings_its_params_and_decisions_and_is_left_alone(sqlite_uri):
    run, _ = train([1, 2, 3], name="mine", params={"lr": 1}, stop={"type": "early_stopping", "patience": 1})
    before = contents(run.dir)
    for _ in range(2):
        resultbus("export", run.dir, "--to", "mlflow", "-o", "store/mlflow.db", "--set", "experiment=old")
    first, _ = readers.runs_of(sqlite_uri, "old")
    assert (first.info.run_name, first.data.params["lr"], first.data.tags["resultbus.stop_step"]) == ("mine", "1", "2")
    assert contents(run.dir) == before


def test_a_name_stays_text_in_a_spreadsheet_and_a_log_without_times_gets_its_files():
    resultbus("export", write("log", '{"=cmd()": -1}\n'), "--to", "csv", "-o", "out.csv", "--name", "@name")
    rows = readers.csv_rows("out.csv")
    assert (rows[0]["text"], rows[1]["key"], rows[1]["value"]) == ("'@name", "'=cmd()", "-1.0")
    assert (series("out.csv"), float(rows[1]["time"])) == ({"=cmd()": [(1, -1)]}, Path("log").stat().st_mtime)


def test_a_server_that_is_down_exits_1_and_names_the_command_that_delivers(gateway, reports):
    gateway.status = 503
    resultbus("export", losses_csv([1]), "--to", "mlflow", "-o", gateway.uri, "--set", "give_up_after=0.2", status=1)
    assert " sync " in reports()[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["logs/log.csv", "--to", "mlfow"], "--to: type: unknown tracker 'mlfow'; did you mean 'mlflow'"),
        (["logs", "--to", "tensorboard", "-o", "logs/new"], "--to: would write into logs, which is being read"),
        (["logs/log.csv", "--to", "console", "-o", "x"], "--to: --output is for"),
        (["missing", "--to", "csv"], "missing: does not exist"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(arguments, message):
    losses_csv([1], "logs/log.csv")
    assert resultbus("export", *arguments, status=2).err.startswith(f"resultbus: {message}")
    assert list(contents(".")) == [Path("logs/log.csv")]


def test_a_progress_bar_on_the_terminal_leaves_standard_output_where_it_is(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    printed = resultbus("export", losses_csv([0.625]), "--to", "console")
    assert "Exporting" in printed.err
    assert "0.625" in printed.out
    assert "0.625" not in printed.err
