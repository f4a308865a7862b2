import math
import subprocess
from pathlib import Path

import pandas as pd
import pytest

from resultbus.listeners import LogError, read_log
from resultbus.listeners.logs import detect
from resultbus.listeners.logs.base import MAX_LINE
from resultbus.policies import replay
from resultbus.trackers import CSVTracker
from support import LOSS
from support.logs import append, poller, series, write

CLEAN = "epoch,loss,lr\n1,1.234,1e-05\n2,0.5,\n1000,1234.5,0.25\n"
EXPECTED = {"loss": [(1, 1.234), (2, 0.5), (1000, 1234.5)], "lr": [(1, 1e-05), (1000, 0.25)]}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", " ,   "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace("\n1000", "\nepoch,loss,lr\n1000"),
        CLEAN.replace("\n1000,1234.5,0.25", "\nepoch,lr,loss\n1000,0.25,1234.5"),
        CLEAN.replace("1000,1234.5", '"1,000","1,234.5"'),
        CLEAN.replace("2,0.5,", "2.0,0.5,NA"),
        "Model,resnet\nEpochs,all\n\n" + CLEAN,
        CLEAN.replace("\n1000,1234.5,0.25", "\nstep,lr,loss\n1000,0.25,1234.5"),
        CLEAN + "Exported by me,,\n",
        GERMAN,
        GERMAN.replace("1000;1234,5", "1.000;1.234,5"),
        GERMAN.replace("1000;1234,5", "1\xa0000;1\u202f234,5"),
        "sep=;\n" + GERMAN,
        "My run, with a comma;;\nSeed;3\n\n" + GERMAN,
        "# a comment, 1\nRun 7\n" + CLEAN,
        'epoch,loss,lr\n1,"1,234","1E-05"\n2,"0,5",\n1000,"1234,5","0,25"\n',
        ',"epoch","loss","lr","note"\n0,1,1.234,1e-05,"two\nlines, ""quoted"""\n1,2,0.5,,5"\n2,1000,1234.5,0.25,\n',
    ],
    ids=range(22),
)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_a_table_as_spreadsheets_and_people_save_it_reads_like_the_clean_one(text, encoding, newline):
    assert series(write("log.dat", text, encoding=encoding, newline=newline)) == EXPECTED


def test_a_key_is_found_in_another_letter_case_unless_that_is_ambiguous():
    assert replay(write("a.csv", CLEAN.upper()), monitor=LOSS).best == (2, 0.5)
    assert replay(write("a.csv", "step,Loss,loss\n1,7,8\n"), monitor=LOSS).best == (1, 8)
    with pytest.raises(LogError, match="columns 2 and 3 are both called 'loss'"):
        replay(write("a.csv", "step,Loss,LOSS\n1,7,8\n"), monitor=LOSS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch,loss\n1,0,5\n", "line 2: has 3 cells, but the header has 2"),
        ("epoch\tloss\n1\t1,234\n", "line 2: in 'loss', '1,234' could be 1234 or 1.234"),
        ("epoch;loss\n1;0.5\n2;160.039.630\n", "line 3: in 'loss', '160.039.630' is no number"),
        ("epoch,loss\n1,1\n2,#DIV/0!\n", "line 3: in 'loss', '#DIV/0!' is no number"),
        ("epoch,loss\n1,45%\n", "line 2: in 'loss', '45%' is no number"),
        ("epoch,loss\n1,1\nMean,1\n", "line 3: the step ('epoch') is 'Mean', not a whole number"),
        ("lr,loss\n1,1\nMean,1\n", "line 3: in 'lr', 'Mean' is no number"),
        ("epoch,loss\n0.5,1\n", "is '0.5', not a whole number; mend that line, or choose another with --step-column"),
        ('epoch,loss\n1,"1\n2,2\n', "a quote is never closed"),
        ("1,2\n3,4\n", "no row of column names stands above a row of numbers"),
        ("epoch,loss\n", "holds no metric"),
        ("\n\n", "is empty"),
        ("epoch,loss\n1," + "1" * (MAX_LINE + 1), "line 2 is longer than 10,000,000 characters"),
        (b"epoch,loss,gr\xf6\xdfe\n", "byte 13 is not valid UTF-8; save the file as UTF-8"),
        (CLEAN.encode("utf-16-le"), "holds NUL bytes"),
        (b"PK\x03\x04\x14\0", "is a workbook or a zip file; save it as CSV"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_what_is_ambiguous_or_no_table_is_refused_with_its_cause(text, message):
    Path("log.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    with pytest.raises(LogError, match=r"^log.csv: ") as error:
        replay("log.csv", monitor=LOSS)
    assert message in str(error.value)


def test_text_above_the_first_number_of_a_column_is_reported_too(reports):
    assert series(write("a", "step,a,name\n1,#DIV/0!,x\n2,3,y\n")) == {"a": [(2, 3)]}
    assert [report.split(": ", 2)[2] for report in reports()] == [
        "in 'a', '#DIV/0!' is no number; such cells are left out"
    ]


def test_our_own_table_with_a_space_after_each_comma():
    text = "time, kind, step, loop_step, key, value, text\n1800000000.5, metric, 3, , val/loss, 0.5, \n"
    assert series(write("a", text)) == {"val/loss": [(3, 0.5)]}


def test_an_empty_cell_is_no_value_and_nan_is_one():
    assert repr(series(write("a", "step,a\n1,\n2,nan\n3,-inf\n"))) == repr({"a": [(2, math.nan), (3, -math.inf)]})


def test_text_among_the_numbers_of_another_column_and_a_torn_line_are_reported(reports):
    assert series(write("a", "step,a,b,name\n1,1,1,x\n2,oops,2,y\n3,3")) == {"a": [(1, 1)], "b": [(1, 1), (2, 2)]}
    assert [report.split(": ", 2)[2] for report in reports()] == [
        "in 'a', 'oops' is no number; such cells are left out",
        "the last line is cut short, and is left out",
    ]


def test_a_number_that_is_ambiguous_or_cut_and_rows_that_share_a_step_are_reported(reports):
    assert series(write("a", "step\ta\tb\n1\t2,303\t1\n2\t1\t0.")) == {"b": [(1, 1)]}
    assert replay(write("b", "epoch,steps,loss\n1,500,1\n2,500,2\n3,500,3\n"), monitor=LOSS).evaluations == 1
    ambiguous, cut, shared = reports()
    assert "could be 2303 or 2.303" in ambiguous
    assert "cut short" in cut
    assert "3 values at only 1 steps" in shared


@pytest.mark.parametrize(
    ("header", "flag", "step"),
    [
        ("epoch,Global Step,loss", None, 8),
        ("Epoch,train_loss_step,loss", None, 7),
        ("iter,epoch,loss", None, 8),
        ("a,b,loss", None, 1),
        ("epoch,step,loss", "EPOCH", 7),
        ("epoch,step,loss", "row", 1),
        ("a,samples,loss", "samples", 8),
    ],
)
def test_the_step_is_a_column_like_step_or_else_like_epoch_or_else_the_row(header, flag, step):
    assert series(write("a", f"{header}\n7,8,9\n"), step_column=flag)["loss"] == [(step, 9)]


def test_an_unknown_step_column_is_refused():
    with pytest.raises(LogError, match="unknown step column 'epock'; did you mean 'epoch'"):
        series(write("a", CLEAN), step_column="epock")


@pytest.mark.parametrize(
    ("text", "times"),
    [
        ("Wall time,Step,Value\n1700000000.5,0,1\n", [1700000000.5]),
        ("timestamp,step,a\n1700000000500,1,1\n", [1700000000.5]),
        ("time,step,a\n2023-11-14T22:13:20Z,1,1\n", [1700000000]),
        ("epoch,time,metrics/a\n1,5.5,1\n2,11,1\n", [5.5, 11]),
        ("step,time,a\n1,0.25,1\n", [0]),
    ],
)
def test_a_time_is_a_date_or_ultralytics_seconds_but_no_duration_of_a_step(text, times):
    assert [event.time for event in read_log(write("a", text))] == times


def test_our_own_table_and_mlflows_download_have_a_row_per_value():
    with CSVTracker("own.csv") as tracker:
        tracker.log_params({"lr": 1})
        tracker.log_metrics({"=a": -1, "b,\n": math.inf}, 3)
    assert series("own.csv") == {"=a": [(3, -1)], "b,\n": [(3, math.inf)]}
    assert series(write("a", "run_id,key,value,step,timestamp\nab,loss,0.5,2,1700000000000\n")) == {"loss": [(2, 0.5)]}


def test_a_growing_table_gives_each_whole_row_once_even_byte_by_byte():
    poll, steps = poller("log.csv"), []
    for byte in CLEAN.replace("\n", "\r\n").replace("lr", "größe").encode("utf-16"):
        append("log.csv", bytes([byte]))
        steps += poll().get("loss", [])
    assert steps == EXPECTED["loss"]


def test_a_table_that_is_written_anew_gives_only_what_differs():
    poll = poller("log.csv")
    rows = [{"epoch": 1, "loss": math.nan}, {"epoch": 2, "loss": 2}]
    pd.DataFrame(rows).to_csv("log.csv", index=False, na_rep="nan")
    assert len(poll()["loss"]) == 2
    write("log.csv", "epoch,loss\n1,nan\n")  # Caught in the middle of being written.
    assert poll() == {}
    pd.DataFrame([*rows, {"epoch": 3, "loss": 3}])[["loss", "epoch"]].to_csv("log.csv", index=False, na_rep="nan")
    assert poll() == {"loss": [(3, 3)]}
    write("log.csv", "epoch,loss\n1,7\n2,2\n3,3\n4,4\n5,5\n6,6\n7,7\n")
    assert poll()["loss"][:2] == [(1, 7), (2, 2)]


def test_a_folder_that_appears_during_a_poll_is_read_at_the_next(monkeypatch):
    in_file = detect._in_file

    def after_the_writer(*args, **kwargs):
        monkeypatch.setattr(detect, "_in_file", in_file)
        Path("scores").mkdir()
        return in_file(*args, **kwargs)

    monkeypatch.setattr(detect, "_in_file", after_the_writer)
    poll = poller("scores")
    assert poll() == {}
    write("scores/metrics.csv", "epoch,loss\n1,7\n")
    assert poll() == {"loss": [(1, 7)]}


def test_a_pipe_is_refused_and_not_waited_for():
    subprocess.run(["mkfifo", "pipe"], check=True)
    with pytest.raises(LogError, match="is no regular file"):
        series("pipe")


def test_a_total_beside_its_counter_is_no_step():
    assert series(write("a", "num_epochs,epoch,loss\n9,1,3\n9,2,2\n"))["loss"] == [(1, 3), (2, 2)]
