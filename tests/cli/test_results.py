"""The table of results: `last`, `at_best` and tags in each row, and what `ls` makes of them."""

import csv
import io
import json
import math
import shutil
import statistics
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from resultbus import start
from resultbus.cli import runs as runs_command
from resultbus.cli import terminal
from resultbus.cli.cells import param_cells, shortened
from resultbus.common import locks
from resultbus.common.errors import ConfigError
from resultbus.listeners import read_log, read_runs
from resultbus.listeners.logs import runs as runs_module
from resultbus.trackers import RunTagged
from resultbus.trackers.journal import summary
from resultbus.trackers.journal.tags import request_tags
from resultbus.training import reopen
from support import NAN, quiet_run, train, wait_for
from support.cli import resultbus

EVERY_2 = {"save": {"type": "every", "frequency": 2}, "keep": {"type": "last", "keep": 9}}


def row(folder="run"):
    (found,) = read_runs(folder)
    return found


def records(*flags):
    return [json.loads(line) for line in resultbus("ls", "runs", "--json", *flags).out.splitlines()]


def names(*flags):
    return [Path(record["run"]).name for record in records(*flags)]


def test_a_row_has_the_latest_values_and_those_of_the_best_step():
    with quiet_run(dir="run")[0] as run:
        for step in run.steps(4):
            run.log_metrics({"batch": step * 10}, step=step * 100)
            run.log_metrics({"loss": [3, 1, 2, NAN][step - 1]})
            run.log_metrics({f"layer{step % 2}": step, 'a"b': step})
        run.restore("best")
        run.log_metrics({"test": 0.5})
    with reopen("run") as reopened:
        reopened.log_metrics({"later": 0.25})
        reopened.log_metrics({"of the last": 0.75}, step=4)
    found = row()
    assert found["at_best"] == {"batch": 20, "loss": 1, "layer0": 2, 'a"b': 2, "test": 0.5, "later": 0.25}
    assert math.isnan(found["last"].pop("loss"))
    tests = {"test": 0.5, "later": 0.25, "of the last": 0.75}
    assert found["last"] == {"batch": 40, "layer0": 4, "layer1": 3, 'a"b': 4, **tests}
    assert json.loads(resultbus("ls", "run", "--json").out)["last"]["loss"] == "NaN"


@pytest.mark.parametrize("best", [1, 2])
def test_in_an_own_loop_a_value_that_is_charted_by_batch_belongs_to_its_epoch(best):
    with quiet_run(dir="run")[0] as run:
        for epoch in (1, 2, 3):
            for batch in range(5):
                run.log_metrics({"batch": epoch + batch / 10})
            run.log_metrics({"loss": abs(epoch - best)}, step=epoch)
            run.end_step(epoch)
    assert row()["at_best"] == {"batch": best + 0.4, "loss": 0}


def test_the_monitored_value_at_the_best_is_the_one_that_counted():
    with quiet_run(dir="run", monitor={"metric": "loss", "mode": "min", "reduce": "mean"})[0] as run:
        for _ in run.steps(1):
            run.log_metrics({"loss": 1})
            run.log_metrics({"loss": 3})
    assert row()["at_best"] == {"loss": 2}


@settings(max_examples=15)
@given(st.data())
def test_no_value_is_void_and_the_summary_changes_none(data):
    """Jobs fail at random steps, and the run is listed at random moments."""
    with tempfile.TemporaryDirectory(dir=".") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(summary, "_LEAST_BYTES", 0)
        patch.setattr(summary, "_MOST_BYTES_BEHIND", 0)
        logged = {}
        for job in range(data.draw(st.integers(1, 3))):
            fails_at = data.draw(st.integers(1, 9))
            with suppress(KeyError), quiet_run(dir=folder, resume=True, checkpoints=EVERY_2)[0] as run:
                for step in run.steps(7):
                    logged = {at: values for at, values in logged.items() if at < step}
                    logged[step] = {"loss": data.draw(st.integers(0, 5)), f"job{job}": step, "which": job * 10 + step}
                    for key, value in logged[step].items():
                        run.log_metrics({key: value})
                        if data.draw(st.booleans()):
                            row(folder)
                    if step == fails_at:
                        raise KeyError
            found = row(folder)
            assert found["last"] == {key: value for values in logged.values() for key, value in values.items()}
            assert found["at_best"] == logged.get(found["best_step"], {})
        Path(folder, summary.SUMMARY_NAME).unlink()
        assert row(folder) | {"age": 0} == found | {"age": 0}


def test_a_job_that_floods_its_journal_leaves_the_results_to_the_first_reader(monkeypatch):
    monkeypatch.setattr(summary, "_FLOOD_BYTES", 1)
    train(range(200), dir="run", checkpoints=False)
    journal = Path("run/journal.jsonl")
    assert summary.glance(journal).results.last == {}
    assert row()["last"] == summary.glance(journal).results.last == {"loss": 199}


def test_a_live_run_shows_its_latest_value_its_progress_and_the_time_left(monkeypatch):
    with quiet_run(dir="runs/a", name="first try")[0] as run:
        for step in run.steps(10):
            run.log_metrics({"loss": step / 8})
            if step == 3:
                began, *_, ended = (
                    e.time for e in read_log(run.dir) if type(e).__name__ in ("LoopStarted", "StepEnded")
                )
                monkeypatch.setattr(runs_module, "time", type("Clock", (), {"time": lambda: ended}))  # noqa: B023
                assert row("runs")["seconds_left"] == pytest.approx((ended - began) * 4)
                header, line = resultbus("ls", "runs").out.splitlines()
                cells = {name: line[header.index(name) :].split("  ")[0] for name in ("Name", "Step", "Last")}
                assert (cells, "Left" in header) == ({"Name": "first try", "Step": "2/10", "Last": "0.375"}, True)
                assert "test/acc" in resultbus("ls", "runs", "--show", "test/acc").out
    assert (row("runs")["planned_step"], row("runs")["seconds_left"]) == (10, None)


def test_an_own_loop_is_planned_by_its_stopper():
    with quiet_run(dir="run", stop={"type": "max_steps", "steps": 50})[0] as run:
        for step in (1, 2):
            run.log_metrics({"loss": 1})
            run.end_step(step)
        assert (row()["planned_step"], row()["seconds_left"] is None) == (50, False)


def folds():
    """The easiest fold is one of the worse setting."""
    for lr, losses in {0.1: [1, 8, 9], 0.01: [4, 5, 6]}.items():
        for fold, loss in enumerate(losses):
            with quiet_run(dir=f"runs/{lr}-{fold}", params={"lr": lr, "fold": fold}, tags={"by": "me"})[0] as run:
                for step in run.steps(2):
                    run.log_metrics({"loss": loss + step - 1, "acc": step * fold})
                run.log_metrics({"test/acc": 1 / loss})


def test_any_metric_or_tag_is_shown_sorted_by_and_asked_for():
    folds()
    resultbus("tag", "runs/0.1-0", "verdict=leaky")
    header, first, *_ = resultbus("ls", "runs", "--show", "test/*,at_best.loss", "--show", "by").out.splitlines()
    assert header.split()[-6:] == ["test/acc", "at_best.loss", "by", "lr", "fold", "verdict"]
    assert first.split()[-6:] == ["1", "1", "me", "0.1", "0", "leaky"]
    assert names("--sort", "test/acc", "--where", "test.acc>0.18", "--where", "verdict!=leaky") == ["0.01-1", "0.01-0"]
    assert (
        names("--where", "acc=2", "--sort", "-loss") == names("--where", "at_best.acc=1")[::-1] == ["0.1-1", "0.01-1"]
    )
    assert names("--where", "tags.verdict=leaky") == ["0.1-0"]
    for flag in ("--show", "--sort", "--group-by"):
        assert "did you mean 'test/acc'" in resultbus("ls", "runs", flag, "test/ac", status=2).err


def test_settings_are_ranked_by_their_mean():
    folds()
    shutil.copytree("runs/0.1-0", "runs/copy")
    best, other = records("--group-by", "lr", "--show", "test/acc,by")
    assert [best[key] for key in ("params", "n", "best_mean", "best_std")] == [{"lr": 0.01}, 3, 5, 1]
    assert (other["n"], other["best_std"], other["by_values"]) == (
        3,
        pytest.approx(statistics.stdev([1, 8, 9])),
        ["me"],
    )
    assert best["test/acc_mean"] == pytest.approx(statistics.mean([1 / 4, 1 / 5, 1 / 6]))
    assert [each["params"] for each in records("--group-by", "lr", "--sort", "-test/acc")] == [
        {"lr": 0.1},
        {"lr": 0.01},
    ]
    assert [each["best_std"] for each in records("--group-by", "lr,fold", "--where", "fold=0")] == [None, None]
    assert resultbus("ls", "runs", "--group-by", "lr").out.splitlines() == [
        "lr    n  Best loss  Status",
        "0.01  3  5 ± 1      3 finished",
        "0.1   3  6 ± 4.4    3 finished",
    ]
    train([7], dir="runs/highest", params={"lr": 0.1}, monitor={"metric": "loss", "mode": "max"})
    assert [(each["mode"], each["n"]) for each in records("--group-by", "lr")] == [("min", 3), ("min", 3), ("max", 1)]


@pytest.mark.parametrize(
    ("condition", "problem"),
    [
        ("lr=>0.1", "expected one after '=', got '>0.1'"),
        ("lr!=0.1,0.2", "lr is a number in every run"),
        ("step>0 and lr<1", "repeat the flag"),
        ("age<1h", "got '1h'"),
        ("status!=faild", "did you mean 'failed'"),
    ],
)
def test_a_slip_in_a_condition_is_refused(condition, problem):
    train([1], params={"lr": 0.1}, checkpoints=False)
    assert problem in resultbus("ls", "runs", "--where", condition, status=2).err


def test_numbers_that_an_underscore_joins_are_a_name_unless_it_marks_thousands():
    for number, layers in enumerate(["1_16", "11_6", "10_000", 10000]):
        train([number], dir=f"runs/{number}", params={"layers": layers})
    assert [each["n"] for each in records("--group-by", "layers")] == [1, 1, 2]


def test_a_live_run_without_a_monitor_shows_its_loss_in_any_case():
    with start({"dir": "runs/a", "trackers": []}) as run:
        run.log_metrics({"lr": 0.25, "Loss/train": 1.5})
        assert "Loss/train" in resultbus("ls", "runs").out


def test_lists_and_none_are_found_as_they_are_typed():
    train([1], dir="runs/a", params={"layers": [64, 32], "acts": ["relu"], "depth": None, "batch": "auto"})
    train([2], dir="runs/b", params={"layers": [6, 432], "acts": ["gelu"], "depth": 3, "batch": 8})
    for condition in ("layers=[64,32]", "layers=(64, 32)", "acts=['relu']", "depth=None", "depth!=3", "batch=auto"):
        assert names("--where", condition) == ["a"]
    assert names("--where", "depth<5") == names("--where", "depth!=None") == ["b"]
    lines = resultbus("ls", "runs", "--group-by", "depth").out.splitlines()
    assert [line.split()[0] for line in lines] == ["depth", "None", "3"]
    assert records("--group-by", "depth")[0]["params"] == {"depth": None}


def test_each_heading_of_a_param_or_a_tag_is_the_key_that_asks_for_it():
    for loss, name in enumerate("ab"):
        tags = {"sweep": name, "status": name, "mode": name}
        train([loss], dir=f"runs/{name}", params={"name": name, "mode": name, "step": name}, tags=tags)
    headings = resultbus("ls", "runs").out.splitlines()[0].split("Age")[1].split()
    assert sorted(headings) == ["mode", "name", "params.step", "sweep", "tags.mode", "tags.status"]
    for key in headings:
        assert names("--where", f"{key}=b") == ["b"]
        assert [each["params"] for each in records("--group-by", key)] == [{key: "a"}, {key: "b"}]
    assert names("--where", "step=1", "--where", "status=finished") == ["a", "b"]


def test_read_runs_says_how_to_give_several_folders():
    with pytest.raises(ConfigError, match=r"got list; give several as in read_runs\(\*folders\)"):
        read_runs(["a", "b"])


def test_a_spreadsheet_gets_all_digits_and_no_formula():
    train([1 / 3], dir="runs/a", name="@x", params={"text": "=1+1", "low": -2, "list": [1, "a"]})
    resultbus("tag", "runs/a", 'note=-1, "so"\nit \x1b[2Jgoes')
    (found,) = csv.DictReader(io.StringIO(resultbus("ls", "runs", "--csv", "--show", "loss").out))
    assert float(found["loss"]) == float(found["last.loss"]) == float(found["best_value"]) == 1 / 3
    cells = [found[key] for key in ("name", "params.text", "params.low", "params.list", "tags.note")]
    assert cells == ["'@x", "'=1+1", "-2", '[1, "a"]', '\'-1, "so"\nit \\x1b[2Jgoes']
    (group,) = csv.DictReader(io.StringIO(resultbus("ls", "runs", "--csv", "--group-by", "text").out))
    assert (group["params.text"], group["n"], group["best_std"]) == ("'=1+1", "1", "")


def tags_in_journal(folder="run"):
    return [dict(event.tags) for event in read_log(folder) if type(event) is RunTagged]


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_tag_changes_nothing_else_and_outlasts_the_next_job(is_killed, monkeypatch):
    config = {"dir": "run", "resume": True, "tags": {"by": "me", "old": "yes"}}
    train([2, 1], **config)
    if is_killed:
        lines = Path("run/journal.jsonl").read_text().splitlines(keepends=True)
        Path("run/journal.jsonl").write_text("".join(lines[:-2]))
    monkeypatch.setattr(runs_module, "time", type("Clock", (), {"time": lambda: 1e10}))
    before = row()
    resultbus("tag", "run", "by=you", "note=a=b c", "old=")
    resultbus("tag", "run", "hf_token=hf_0123456789abcdefghij")
    tags = {"by": "you", "note": "a=b c", "hf_token": "***"}
    assert row() == before | {"tags": tags}
    assert len(tags_in_journal()) == (0 if is_killed else 2)
    train([2, 1, 0], **config)
    assert (row()["tags"], len(tags_in_journal()), list(Path("run/.tags").iterdir())) == (tags, 2, [])


def test_a_live_run_journals_its_tags_itself(monkeypatch):
    monkeypatch.setattr(locks, "_BEAT_SECONDS", 0.01)
    with quiet_run(dir="runs/lr=1", monitor=None)[0], quiet_run(dir="runs/lr=2", monitor=None)[0]:
        assert resultbus("tag", "runs/lr=1", "runs/lr=2", "a=1").out == "Tagged 2 runs.\n"
        assert [each["tags"] for each in read_runs("runs")] == [{"a": "1"}] * 2
        wait_for(lambda: tags_in_journal("runs/lr=1"))
        resultbus("tag", "runs", "a=2")
    assert tags_in_journal("runs/lr=2") == [{"a": "1"}, {"a": "2"}]


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["run"], "expected a tag after the run"),
        (["run", "note=two", "words"], "expected KEY=VALUE, got 'words'"),
        (["run", "=x"], "expected KEY=VALUE"),
        (["nowhere", "a=1"], "nowhere: does not exist"),
    ],
)
def test_a_bad_tag_is_refused(words, problem):
    train([1], dir="run")
    assert problem in resultbus("tag", *words, status=2).err
    assert row()["tags"] == {}


def test_a_misspelt_folder_that_looks_like_a_tag_does_not_become_one():
    train([1], dir="runs/lr=1")
    assert "runs/lr=2: does not exist" in resultbus("tag", "runs/lr=1", "runs/lr=2", "a=1", status=2).err
    resultbus("tag", "runs", "runs/kind=x", "data/version=a/b")
    assert row("runs")["tags"] == {"runs/kind": "x", "data/version": "a/b"}


def test_long_values_show_where_they_differ():
    paths = [f"pretrained/backbones/resnet50/imagenet/weights_{name}.pt" for name in ("supervised", "contrastive")]
    assert [cell[-22:] for cell in param_cells(paths)] == ["/weights_supervised.pt", "weights_contrastive.pt"]
    assert param_cells([0.1234567, 0.12345671]) == ["0.1234567", "0.12345671"]
    grid = [f"{first}/{'x' * 50}/{last}" for first in ("one", "two") for last in ("a", "b")]
    assert [(cell[:3], cell[-1]) for cell in shortened(grid, 20)] == [(text[:3], text[-1]) for text in grid]


@given(st.lists(st.lists(st.sampled_from(["a", "b", "/", "語", "x" * 20])).map("".join)), st.integers(12, 44))
def test_texts_that_differ_stay_apart_in_any_width(texts, width):
    cells = shortened(texts, width)
    assert len(set(cells)) == len(set(zip(cells, texts, strict=True))) == len(set(texts))
    assert all(len(cell) + cell.count("語") <= width for cell in cells)


def test_a_swept_value_has_one_column():
    for lr, decay in ((0.1, 1), (0.01, 2)):
        params = {"optimizer": {"lr": lr, "decay": decay}, "model": {"lr": lr, "decay": decay}, "head": {"lr": lr / 2}}
        train([lr], params=params | {"lr": lr})
    headings = resultbus("ls", "runs").out.splitlines()[0].split("Age")[1].split()
    assert sorted(headings) == ["head/lr", "lr", "model/decay", "optimizer/decay"]


def test_the_params_of_several_frameworks_share_a_column():
    for seed, name in enumerate(["tree", "tree", "net", "net"]):
        train([seed], params={"seed": seed} | {f"{name}{number}": 0 for number in range(40)} | {f"{name}9": seed})
    header, *lines = resultbus("ls", "runs").out.splitlines()
    assert header.endswith("seed  Other params")
    cells = [line[header.index("Other") :] for line in lines]
    assert cells == ["tree9=0 +39", "tree9=1 +39", "net9=2 +39", "net9=3 +39"]


def test_a_watched_table_that_is_too_long_keeps_its_live_runs(monkeypatch):
    for loss in range(6):
        train([loss], dir=f"runs/r{loss}", checkpoints=False)
    seen = []
    monkeypatch.setattr(runs_command, "Console", lambda: Console(force_terminal=True, width=100, height=6))
    monkeypatch.setattr(runs_command, "keep_live", lambda _, look: seen.extend(line.plain for line in look()[0]))
    with quiet_run(dir="runs/live", monitor=None)[0]:
        resultbus("ls", "runs", "--watch")
    assert [line.split()[0] for line in seen[:-1]] == ["Run", "runs/r0", "runs/r1", "runs/live"]
    assert seen[-1] == "7 runs: 1 running, 6 finished; 3 are shown: the first and the live ones"


def test_a_run_that_has_ended_is_listed_again_without_being_read(monkeypatch):
    config = {"dir": "run", "resume": True}
    train([2], **config)
    lister = runs_module.Lister()
    (first,) = lister.rows("run")
    with monkeypatch.context() as patch:
        patch.setattr(runs_module, "glance", None)
        (second,) = lister.rows("run")
    assert second["age"] > first["age"]
    assert second | {"age": 0} == first | {"age": 0}
    request_tags(Path("run"), {"a": "1"})
    assert lister.rows("run")[0]["tags"] == {"a": "1"}
    train([2, 1], **config)
    assert lister.rows("run")[0]["best_value"] == 1


def test_a_pipe_gets_the_watched_table_again_only_when_it_has_changed(monkeypatch):
    train([1], dir="runs/a")
    actions = [lambda: None, lambda: train([2], dir="runs/b"), lambda: None]

    def between_refreshes(_):
        if not actions:
            raise KeyboardInterrupt
        actions.pop()()

    monkeypatch.setattr(terminal, "time", type("Time", (), {"sleep": between_refreshes, "monotonic": float}))
    tables = resultbus("ls", "runs", "--watch").out.strip().split("\n\n")
    assert [table.splitlines()[-1] for table in tables] == ["1 run: 1 finished", "2 runs: 2 finished"]
