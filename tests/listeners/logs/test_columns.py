"""Reading in bulk gives what reading event by event gives."""

import logging
import math
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import resultbus
from resultbus.listeners import LogError, MissingMetricError, read_log
from resultbus.listeners.logs import columns
from resultbus.listeners.logs.base import Request
from resultbus.listeners.logs.reading import Log
from resultbus.listeners.logs.text.parser import Numbers
from resultbus.trackers import ConfigError, JournalTracker, MetricsLogged
from support import LOSS, NAN, Model
from support.cli import resultbus as command
from support.logs import append, losses_csv, write

KEYS = ["loss", "val/loss", 'a "loss"', "é\n"]


def by_events(source):
    found = defaultdict(list)
    for event in read_log(source):
        for key, value in event.metrics.items() if type(event) is MetricsLogged else ():
            found[key].append((event.step, repr(value), event.time))
    return found


def by_columns(events):
    found = defaultdict(list)
    for event in events:
        for key, column in event.by_key.items() if type(event) is columns.Columns else ():
            found[key] += zip(column.steps, map(repr, column.values), column.times, strict=True)
    return found


def in_bulk(source, keys=()):
    return Log(source, Request(keys, drops_void=True, in_bulk=True))


def job(folder, steps, crash_at=None, **config):
    config = {"dir": folder, "resume": True, "trackers": [], "monitor": LOSS} | config
    with suppress(ZeroDivisionError), resultbus.start(config) as run:
        run.register(model=Model())
        for step in run.steps(steps):
            run.log_metrics({"loss": abs(step - 2), "job": crash_at or 0} | ({"rare": NAN} if step % 3 == 0 else {}))
            if step == crash_at:
                raise ZeroDivisionError
    return run


DAMAGE = [b"\n", b"\0" * 9, b"}\n", b'{"event":"metrics","ti\n', b'{"event":"new","time":1}\n', b"x", b",{}", b" "]


@settings(max_examples=150, deadline=None)
@given(
    st.lists(st.tuples(st.dictionaries(st.sampled_from(KEYS), st.floats(), min_size=1), st.integers(0, 9)), max_size=9),
    st.lists(st.tuples(st.floats(0, 1), st.sampled_from(DAMAGE)), max_size=2),
    st.lists(st.sampled_from(KEYS), max_size=2),
)
def test_a_journal_gives_the_same_values_also_with_damage(calls, damages, keys):
    with tempfile.TemporaryDirectory() as folder:
        with JournalTracker(path := Path(folder, "journal.jsonl")) as tracker:
            tracker.log_params({"a": 1})
            for metrics, step in calls:
                tracker.log_metrics(metrics, step)
        header, _, body = path.read_bytes().partition(b"\n")
        for share, damage in damages:
            body = body[: (place := int(share * len(body)))] + damage + body[place:]
        path.write_bytes(header + b"\n" + body)
        logging.disable()
        try:
            found, expected = by_columns(in_bulk(path, keys).read()), by_events(path)
        finally:
            logging.disable(logging.NOTSET)
    # A line whose time has lost its name gets that of the reading.
    assert {key: [each[: 3 - bool(damages)] for each in found[key]] for key in found} == {
        key: [each[: 3 - bool(damages)] for each in expected[key]] for key in expected
    }


def test_batches_stay_small_and_a_poll_has_only_what_is_new(monkeypatch):
    monkeypatch.setattr(columns, "_VALUES_AT_ONCE", 500)
    monkeypatch.setattr(columns, "_MOST_KINDS_OF_CALL", 2)
    with resultbus.start({"dir": "run", "trackers": [], "checkpoints": False}) as run:
        for step in run.steps(3000):
            run.log_metrics({key: step * number for number, key in enumerate("abc", 2) if step % number})
        events = list((log := in_bulk("run")).poll())
        assert by_columns(events) == by_events("run")
        assert sum(type(event) is columns.Columns for event in events) > 3
        run.log_metrics({"a": -1}, 3000)
        assert [each[:2] for each in by_columns(log.poll())["a"]] == [(3000, "-1.0")]


@pytest.mark.parametrize("damage", [b"\0" * 20, b'{"event":"metrics","time":1,"metrics":{"lo\n'])
def test_damage_is_reported_also_among_values_that_are_not_needed(damage, reports):
    journal = job("run", 9).dir / "journal.jsonl"
    before, found, after = journal.read_bytes().rpartition(b'{"event":"step_ended"')
    journal.write_bytes(before + damage + found + after)
    list(Log("run", Request(["loss"], only=True, in_bulk=True)).read())
    assert ["damaged line" in report for report in reports()] == [True]


@pytest.mark.heavy
def test_read_metrics_leaves_void_values_out_and_joins_with_read_runs():
    import pandas as pd

    job("runs/a", 9, crash_at=7, params={"lr": 1})
    run = job("runs/a", 9, params={"lr": 1})
    job("runs/deep/b", 2, params={"lr": 2})
    Path("runs/latest").symlink_to("a")
    table = resultbus.read_metrics("runs")
    assert list(table.columns) == ["run", "key", "step", "time", "value"]
    for (name, key), rows in table.groupby(["run", "key"]):
        assert [*zip(rows.step, map(repr, rows.value), rows.time, strict=True)] == by_events(name)[key]
    assert table.query("run == 'runs/a' and key == 'loss'").step.tolist() == [*range(1, 10)]
    joined = table.merge(pd.json_normalize(resultbus.read_runs("runs")), on="run")
    assert (len(joined), set(joined["params.lr"])) == (len(table), {1, 2})
    for source in (run, "./runs/a/", Path("runs/a/journal.jsonl"), ["runs/latest", "runs/a", run]):
        alone = resultbus.read_metrics(source, "l*")
        assert (len(alone), set(alone.key), alone.run.nunique()) == (9, {"loss"}, 1)


@pytest.mark.heavy
def test_read_metrics_takes_other_logs_and_names_what_is_wrong():
    table = resultbus.read_metrics([losses_csv([3, 2]), write("b.jsonl", '{"step": 5, "acc": 1}\n')], ["loss", "acc"])
    assert table.drop(columns="time").to_numpy().tolist() == [
        ["log.csv", "loss", 1, 3.0],
        ["log.csv", "loss", 2, 2.0],
        ["b.jsonl", "acc", 5, 1.0],
    ]
    assert all(map(math.isnan, table.time))
    table.loc[0, "value"] = 0  # It is the user's to change.
    assert resultbus.read_metrics([]).dtypes.equals(table.dtypes)
    with pytest.raises(MissingMetricError, match=r"no log has a metric 'los'.*'loss'"):
        resultbus.read_metrics("log.csv", ["loss", "los"])
    with pytest.raises(LogError, match="nowhere: does not exist"):
        resultbus.read_metrics("nowhere")
    with pytest.raises(ConfigError, match="expected a run, a path or a list of those, got int"):
        resultbus.read_metrics(3)


def test_a_step_column_is_refused_where_it_cannot_apply():
    job("run", 2)
    assert "has steps of its own" in command("replay", "run", "--step-column", "job", status=2).err


CELLS = ["", "", "1", "2.5", "-3e-2", "1e999", "1799042254.5", "007", ".5", "nan", "x", "1e", "18446744073709551617"]


@settings(max_examples=200, deadline=None)
@given(
    st.sampled_from(["step,a,b", "a,b,c", "epoch,time,metrics/a", "a,timestamp,step", "step,a,a", "step,a,"]),
    st.lists(st.lists(st.sampled_from(CELLS[:7]) | st.sampled_from(CELLS), min_size=2, max_size=3), max_size=3),
    st.sampled_from(",;\t"),
)
def test_plain_rows_of_a_table_read_as_they_do_one_by_one(header, rows, delimiter):
    def outcome(path):
        log = Log(path, Request())
        try:
            events = [*log.poll()]
            append(path, "".join(f"{delimiter.join(row)}\n" for row in rows))
            events += log.poll()
            append(path, f"9{delimiter}x{delimiter}9\n")
            return repr([*events, *log.poll()]), log.request.seen, log.request.started_at
        except LogError as error:
            return str(error)

    start = f"{header}\n" + "1,1799042254,1\n" * 5
    logging.disable()
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        try:
            quick = outcome(write(f"{folder}/log.csv", start.replace(",", delimiter)))
            patch.setattr(Numbers, "read_plain", lambda *_: None)
            assert quick == outcome(write(f"{folder}/log.csv", start.replace(",", delimiter)))
        finally:
            logging.disable(logging.NOTSET)
