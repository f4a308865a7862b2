"""Void values are gone from all that reads or shows a run, and a job that trains nothing changes none of that."""

import json
import os
import shutil
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pytest

from resultbus.listeners import follow_log, read_log
from resultbus.listeners.logs.reading import Log
from resultbus.policies import replay
from resultbus.policies.offline.watch import Watcher
from resultbus.trackers import CSVTracker, MetricsLogged
from resultbus.trackers.backends import csv
from resultbus.trackers.journal.state import RunState
from resultbus.training import reopen
from support import LOSS, quiet_run, readers, run_python
from support.cli import resultbus
from support.mlflow_runs import deliver, only_run

CONFIG = {"dir": "run", "resume": True, "checkpoints": {"save": {"type": "explicit", "steps": [2]}}}
PATIENT = {"monitor": LOSS, "stop": {"type": "early_stopping", "patience": 2}}
OTHER = {"monitor": {"metric": "loss", "mode": "max"}, "stop": {"type": "max_steps", "steps": 1}, "may_change": ["*"]}
JOURNAL = Path("run/journal.jsonl")
TABLE = Path("run/metrics.csv")
LOST = [5, 4, 0, 99, 99]
VALID = [(1, 5), (2, 4), (3, 3), (4, 6)]
loops = pytest.mark.parametrize("is_own", [False, True], ids=["run.steps", "own loop"])


def job(losses, *, fails=False, is_own=False, closing=None, **config):
    """Trains up to the last of `losses`. One that `fails` does so in the step after that."""
    run, _ = quiet_run(**CONFIG | {"params": {"lr": 1}} | config)
    last = len(losses) + fails
    with suppress(MemoryError), run:
        for step in range(run.resumed_step + 1, last + 1) if is_own else run.steps(last):
            if step > len(losses):
                raise MemoryError
            run.log_metrics({"loss": losses[step - 1]}, step)
            if is_own:
                run.end_step(step)
        run.log_metrics(closing or {}, last)
    return run


def resumed_run(**options):
    job(LOST, fails=True, **options)
    return job([5, 4, 3, 6], **options)


def visit(ending="finished", **config):
    """A job with another monitor, params, name and tags, which logs two values and asks for a stop."""
    run, _ = quiet_run(**CONFIG | OTHER | {"params": {"lr": 7}, "name": "visit", "tags": {"by": "visit"}} | config)
    with suppress(MemoryError, KeyboardInterrupt), run:
        run.log_params({"extra": 1})
        run.log_metrics({"loss": -1, "visited": 1}, 9)
        if ending == "outright":
            run.flush()
            shutil.copytree("run", "frozen")
        elif ending != "finished":
            run.should_stop(2)
            raise {"failed": MemoryError, "killed": KeyboardInterrupt}[ending]
    if ending == "outright":
        shutil.rmtree("run")
        Path("frozen").rename("run")


def losses_in(source, **options):
    return readers.from_events(read_log(source, **options)).series["loss"]


def exported(*flags, to="journal"):
    path = Path(f"export-{len(list(Path().glob('export-*')))}")
    resultbus("export", "run", "--to", to, "-o", path, *flags)
    return path


def watched(source, config):
    watcher = Watcher(config)
    return watcher.hear(Log(source, watcher.request()).poll())


# Readers


@loops
def test_no_reader_gives_a_void_value_unless_it_is_asked_to(is_own):
    resumed_run(is_own=is_own)
    everything = [*enumerate(LOST, 1), *VALID[2:]]
    assert losses_in("run") == readers.from_csv(exported(to="csv")).series["loss"] == VALID
    assert losses_in("run", include_void=True) == everything
    assert readers.from_csv(exported("--include-void", to="csv")).series["loss"] == everything
    assert losses_in(exported("--include-void")) == VALID
    summary = json.loads(resultbus("replay", "run", "--json").out)["metrics"]["loss"]
    assert (summary["count"], summary["lowest"], summary["highest"]) == (4, 3, 6)


@pytest.mark.heavy
def test_a_mirror_is_read_like_its_folder(s3):
    resumed_run(mirror=s3.url)
    visit("failed", mirror=s3.url)
    assert losses_in(s3.url) == [*VALID, (9, -1)]
    assert losses_in(s3.url, include_void=True) == losses_in("run", include_void=True)
    assert replay(s3.url, **PATIENT).best == (3, 3)


def test_the_summary_has_no_void_best_though_the_next_job_has_evaluated_nothing():
    job(LOST, fails=True)
    job([5, 4], fails=True)
    assert "loss 4 at step 2" in resultbus("replay", "run").out


def test_follow_log_leaves_out_what_is_void_by_then_and_repeats_nothing():
    job(LOST, fails=True)
    job([5, 4, 98], fails=True)
    losses = (event.metrics["loss"] for event in follow_log("run", interval=0.01) if type(event) is MetricsLogged)
    assert list(islice(losses, 3)) == [5, 4, 98]
    job([5, 4, 97], fails=True)
    job([5, 4, 3, 6])
    assert list(islice(losses, 2)) == [3, 6]


@loops
@pytest.mark.parametrize("ending", ["finished", "failed", "outright"])
@pytest.mark.parametrize("is_resumed", [False, True])
def test_an_exported_journal_reads_back_with_the_same_values_best_and_decisions(is_own, ending, is_resumed):
    job(LOST, fails=True, is_own=is_own)
    visit(ending)
    if is_resumed:
        job([5, 4, 3, 6, 7], is_own=is_own, closing={"test": 1}, **PATIENT)
        visit(ending)
    copy = exported()
    assert readers.from_journal(copy).series == readers.from_events(read_log("run")).series
    assert readers.from_events(read_log(copy)).series == readers.from_journal(copy).series
    facts = ("best", "stop", "checkpoints", "params", "monitor", "lasting_status", "experiment")
    theirs, own = RunState.read(copy), RunState.read(JOURNAL)
    assert {name: getattr(theirs, name) for name in facts} == {name: getattr(own, name) for name in facts}
    assert replay(copy, **PATIENT) == replay("run", **PATIENT)


def test_the_export_of_a_killed_run_is_killed_and_its_visits_values_count_for_nothing():
    job(LOST, fails=True)
    lines = JOURNAL.read_bytes().splitlines(keepends=True)
    JOURNAL.write_bytes(b"".join(line for line in lines if b"loop_ended" not in line and b"run_ended" not in line))
    visit()
    copy = exported()
    assert (RunState.read(copy).status, replay(copy, **PATIENT).best) == ("killed", (3, 0))


@loops
@pytest.mark.parametrize("ending", ["finished", "failed", "killed", "outright"])
@pytest.mark.parametrize("fails", [False, True])
def test_a_visit_changes_no_decision_and_takes_no_value_away(is_own, ending, fails):
    job(LOST, fails=fails, is_own=is_own)
    before = replay("run", **PATIENT), watched("run", PATIENT)
    assert before[0].stop == before[1] is not None
    visit(ending)
    assert replay("run", **PATIENT) == before[0]
    # Nothing tells `watch` a visit that has left no end from a job that is about to train the stalled steps again.
    assert watched("run", PATIENT) == (None if fails and ending == "outright" else before[1])
    assert losses_in("run") == [*enumerate(LOST, 1), (9, -1)]


def test_a_visit_does_not_make_a_pause_look_like_the_end_of_one_job_among_several():
    timer = {"monitor": LOSS, "stop": {"type": "timer", "duration": 1e-6, "scope": "job"}}
    job(LOST)
    before = replay("run", **timer).stop
    visit()
    assert before.resumable
    assert replay("run", **timer).stop == before


@loops
def test_watch_stops_no_job_for_a_stall_that_is_about_to_become_void(is_own):
    job(LOST, fails=True, is_own=is_own)
    first_job = len(JOURNAL.read_bytes().splitlines())
    job([5, 4, 3, 2], is_own=is_own)
    lines, watcher = JOURNAL.read_bytes().splitlines(keepends=True), Watcher(PATIENT)
    log = Log(JOURNAL, watcher.request())
    for count in range(first_job + 1, len(lines) + 1):
        JOURNAL.write_bytes(b"".join(lines[:count]))
        assert watcher.hear(log.poll()) is None


# The CSV table and TensorBoard


@pytest.mark.heavy
@loops
@pytest.mark.parametrize("ending", ["failed", "outright"])
@pytest.mark.parametrize("has_files", [True, False], ids=["files kept", "files made again"])
def test_local_backends_drop_void_values_when_a_job_trains_and_not_before(is_own, ending, has_files):
    config = {"trackers": ["csv", "tensorboard"]}

    def shown_after(next_job):
        if not has_files:
            TABLE.unlink()
            shutil.rmtree("run/tensorboard")
        next_job()
        table, charts = readers.from_csv(TABLE), readers.from_tensorboard("run/tensorboard")
        # TensorBoard keeps for good what was logged outside run.steps, such as the value of a visit.
        assert {*table.series["loss"]} <= {*charts.series["loss"]} <= {*table.series["loss"], (9, -1)}
        assert [step for step, _ in charts.series["loss"]].count(3) == 1
        assert table.series.get("test") == charts.series.get("test")
        assert (table.params["lr"], charts.params["lr"]) == ("1", "1.0")
        assert "extra" not in table.params | charts.params
        assert "max_steps" not in table.notes + charts.notes
        return table.series

    job(LOST, fails=True, is_own=is_own, **config)
    assert shown_after(lambda: visit(ending, **config))["loss"] == [*enumerate(LOST, 1), (9, -1)]
    trained = shown_after(lambda: job([5, 4, 3, 6], is_own=is_own, closing={"test": 1}, **config))
    assert trained == {"loss": VALID, "test": [(4, 1)]}
    with reopen("run") as run:
        run.log_metrics({"test": 2}, 5)
    visited = shown_after(lambda: visit(ending, **config))
    assert visited == {"loss": [*VALID, (9, -1)], "test": [(4, 1), (5, 2)], "visited": [(9, 1)]}
    assert [row["key"] for row in readers.csv_rows(TABLE) if row["kind"] == "run_ended"][-1] == "finished"


def test_the_table_loses_void_media_stops_and_rows_of_several_lines_and_keeps_its_mode():
    run, _ = quiet_run(**CONFIG, trackers="csv", params={"note": 'a\n"b"'})
    with suppress(MemoryError), run:
        for step in run.steps(4):
            run.log_metrics({"loss": 1, 'odd\n"key", é': step})
            run.log_text("sample", "text")
            if step == 3:
                raise MemoryError
    TABLE.chmod(0o640)
    before = readers.csv_rows(TABLE)
    job([5, 4], fails=True, trackers="csv", params={"note": 'a\n"b"'})
    expected = [row for row in before if row["step"] != "3"]
    assert (readers.csv_rows(TABLE)[: len(expected)], len(before) - len(expected)) == (expected, 3)
    assert TABLE.stat().st_mode & 0o777 == 0o640


def test_the_table_loses_the_void_rows_that_a_power_cut_took_from_the_journal():
    job(LOST, fails=True, trackers="csv")
    os.truncate(
        JOURNAL, json.loads(Path("run/checkpoints/step-00000002/manifest.json").read_text())["journal_position"]
    )
    job([5, 4, 3, 6], trackers="csv")
    assert readers.from_csv(TABLE).series["loss"] == VALID


def test_a_table_behind_a_link_stays_there():
    Path("link.csv").symlink_to("real.csv")
    resumed_run(trackers={"type": "csv", "path": "link.csv"})
    assert (Path("link.csv").is_symlink(), readers.from_csv("real.csv").series["loss"]) == (True, VALID)


@pytest.mark.parametrize("other_begins", ["before", "meanwhile"])
def test_a_shared_table_loses_nothing_of_a_run_that_is_still_writing_to_it(other_begins, monkeypatch):
    config = {"trackers": {"type": "csv", "path": "all.csv"}}
    other = CSVTracker("all.csv")
    job(LOST, fails=True, **config)
    if other_begins == "before":
        other.log_metrics({"theirs": 1}, 3)
    else:
        monkeypatch.setattr(csv.shutil, "copymode", lambda *_: other.log_metrics({"theirs": 1}, 3))
    job([5, 4, 3, 6], **config)
    other.log_metrics({"theirs": 2}, 4)
    other.end_run()
    assert readers.from_csv("all.csv").series == {"loss": VALID, "theirs": [(3, 1), (4, 2)]}
    assert readers.from_events(read_log("all.csv")).series["loss"] == VALID


@pytest.mark.parametrize("moment", ["shutil.copymode", "pathlib.Path.replace", "after"])
def test_a_kill_while_the_table_is_replaced_leaves_it_whole_and_the_next_job_finishes_that(moment):
    job(LOST, fails=True, trackers="csv")
    script = f"""
        import os, pathlib, shutil
        from resultbus.training import start

        run = start({CONFIG | {"trackers": "csv", "monitor": LOSS, "params": {"lr": 1}}})
        run.register(model={{"weights": 0}})
        {moment} = lambda *_: os._exit(9)
        for step in run.steps(4):
            os._exit(9)
    """
    run_python(script, 9)
    assert readers.from_csv(TABLE).series["loss"] == (VALID[:2] if moment == "after" else [*enumerate(LOST, 1)])
    visit(trackers="csv")
    assert readers.from_csv(TABLE).series["loss"] == [*VALID[:2], (9, -1)]
    assert sorted(path.name for path in Path("run").glob(".*partial")) == []


# Remote backends


def in_mlflow(uri):
    run, stored = only_run(uri, "e")
    tags = {key: text for key, text in run.data.tags.items() if key != "resultbus.probe"}
    bests = {key: value for key, value in run.data.metrics.items() if key.startswith("resultbus/")}
    return (run.info.status, run.info.end_time, run.info.run_name, tags, run.data.params, bests), stored.series


def deliver_line_by_line():
    """With a new feed for each, as if delivery were killed and taken up by `sync` at every moment."""
    whole = JOURNAL.read_bytes()
    (cursor,) = Path("run/delivery").glob("*.json")
    end = json.loads(cursor.read_text())["position"]
    while end < len(whole):
        end = whole.index(b"\n", end) + 1
        JOURNAL.write_bytes(whole[:end])
        deliver("run")


@pytest.mark.heavy
@pytest.mark.parametrize("delivery", ["live", "later", "line by line"])
def test_mlflow_gets_the_values_of_a_visit_and_is_changed_only_by_a_job_that_trains(sqlite_uri, delivery, reports):
    config = {
        "trackers": {"type": "mlflow", "tracking_uri": sqlite_uri, "experiment": "e", "offline": delivery != "live"}
    }
    catch_up = deliver_line_by_line if delivery == "line by line" else lambda: deliver("run")
    job([5, 4, 6, 7], is_own=True, **config, **PATIENT)
    deliver("run")
    before, _ = in_mlflow(sqlite_uri)
    assert (before[0], before[3]["resultbus.stop_reason"]) == ("FINISHED", "early_stopping")
    for count, ending in enumerate(["failed", "outright", "killed"], 1):
        visit(ending, **config)
        catch_up()
        after, series = in_mlflow(sqlite_uri)
        assert (after, len(series["visited"])) == (before, count)

    job([5, 4, 6, 7, 1], fails=True, is_own=True, name="again", **config)
    catch_up()
    (status, _, name, tags, _, _), series = in_mlflow(sqlite_uri)
    assert (status, name, tags["resultbus.stop_reason"], tags["resultbus.best_step"]) == ("FAILED", "again", "", "5")
    (until,) = (int(key.rpartition(".")[2]) for key in tags if key.startswith("resultbus.void."))
    run_id = only_run(sqlite_uri, "e")[0].info.run_id
    (first,) = (point for point in readers.client(sqlite_uri).get_metric_history(run_id, "loss") if point.step == 5)
    assert first.timestamp >= until
    reports()


@pytest.mark.heavy
def test_a_visit_tells_mlflow_that_a_run_was_killed(sqlite_uri):
    config = {"trackers": {"type": "mlflow", "tracking_uri": sqlite_uri, "experiment": "e"}}
    script = f"""
        import os
        from resultbus.training import start

        run = start({CONFIG | config | {"monitor": LOSS, "params": {"lr": 1}}})
        run.register(model={{"weights": 0}})
        for step in run.steps(4):
            run.log_metrics({{"loss": 1}})
            if step == 3:
                run.flush()
                os._exit(9)
    """
    run_python(script, 9)
    visit("failed", **config)
    assert only_run(sqlite_uri, "e")[0].info.status == "KILLED"


@pytest.mark.heavy
def test_wandb_gets_the_values_of_a_visit_and_is_changed_only_by_a_job_that_trains():
    def names():
        runs = [record.run for record in readers.wandb_records("run") if record.HasField("run")]
        return runs[-1].display_name, list(runs[-1].tags)

    def decisions():
        items = (item for record in readers.wandb_records("run") for item in record.summary.update)
        summary = {item.key or "/".join(item.nested_key): item.value_json for item in items}
        return {key: text for key, text in summary.items() if key.startswith("resultbus/") and key != "resultbus/step"}

    job([5, 4], trackers="wandb", name="first")
    before, decided = readers.from_wandb("run"), decisions()
    visit("failed", trackers="wandb")
    after = readers.from_wandb("run")
    assert (after.params, decisions(), after.series["visited"]) == (before.params, decided, [(9, 1)])
    assert [record.exit.exit_code for record in readers.wandb_records("run") if record.HasField("exit")] == [0, 0]
    assert names() == ("first", [])
    job([5, 4, 3], trackers="wandb", name="second", tags={"k": "v"})
    assert names() == ("second", ["k=v"])
