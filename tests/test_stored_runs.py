"""A run folder of each format version opens whole. The folders, and what is expected of them, never change."""

import json
import math
import random
import shutil
from pathlib import Path

import pytest
import torch

from resultbus.listeners import read_log
from resultbus.trackers import MediaLogged
from resultbus.trackers.delivery.sync import saved_feeds
from resultbus.training import CheckpointError, PerRank, Saver, restore, start
from support import ROOT, kept, read_journal, readers
from support.cli import resultbus

pytestmark = pytest.mark.heavy

BEST = (3, 0.1 + 0.2)


# The second has the same versions, with checksums, a slim checkpoint, media and more kinds of events.
KINDS_OF_EVENTS = {"format-1": 15, "format-1-extended": 20}
SLIM_STEPS = {"format-1": [], "format-1-extended": [1]}


@pytest.fixture(autouse=True, params=KINDS_OF_EVENTS)
def stored_run(request):
    shutil.copytree(ROOT / "tests/fixtures" / request.param, "run")
    return request.param


def register(run):
    model, rng, notes = torch.nn.Linear(1, 1, bias=False), random.Random(), []
    run.register(
        model=model, rng=PerRank(rng), notes=Saver(id, lambda folder: notes.append((folder / "step.txt").read_text()))
    )
    return model, rng, notes


def test_its_journal_is_read_line_for_line(stored_run):
    events = list(read_journal("run"))
    assert len(events) == len(Path("run/journal.jsonl").read_bytes().splitlines()) - 1
    assert len({type(event) for event in events}) == KINDS_OF_EVENTS[stored_run]
    stored = readers.from_events(events)
    own_params = {key: value for key, value in stored.params.items() if not key.startswith("resultbus/")}
    assert own_params == {"lr": "0.001", "layers": "(4, 2)", "note": "größer"}
    assert repr(stored.series["val/loss"]) == repr([(1, 3.0), (2, 2.0), (3, -99.0), BEST, (4, math.nan), (5, 4.0)])
    assert {value for _, value in stored.series["train/hits@10"]} == {math.inf}


def test_it_resumes_by_its_own_config_with_its_decisions_and_its_items(stored_run, reports):
    with start("run/config.yaml") as run:
        model, rng, notes = register(run)
        assert list(run.steps(9)) == []
    assert (run.stop.step, run.best, model.weight.item(), notes) == (5, BEST, 5, ["5"])
    assert kept(run) == [*SLIM_STEPS[stored_run], 3, 5]
    unbroken = random.Random(0)
    assert rng.random() == [unbroken.random() for _ in range(6)][-1]
    assert (run.restore("best").metrics["val/loss"], model.weight.item()) == (BEST[1], 3)
    assert "logged offline" in reports()[0]


def test_it_trains_on_and_its_files_are_continued(stored_run, reports):
    with start("run/config.yaml", {"stop.0.patience": 5}) as run:
        register(run)
        for _ in run.steps(6):
            run.log_metrics({"val/loss": 0.25})
    assert kept(run) == [*SLIM_STEPS[stored_run], 6]
    table, charts = readers.from_csv("run/metrics.csv"), readers.from_tensorboard("run/tensorboard")
    assert [step for step, _ in table.series["val/loss"]] == [1, 2, 3, 4, 5, 6]
    void = [3] if stored_run == "format-1" else []  # The second one's event files tell TensorBoard to forget it.
    assert [step for step, _ in charts.series["val/loss"]] == [1, 2, *void, 3, 4, 5, 6]
    reports()


def test_another_run_starts_from_its_checkpoint():
    with start({"dir": "new", "trackers": [], "from_checkpoint": "run/checkpoints/step-00000003"}) as run:
        assert register(run)[0].weight.item() == 3


@pytest.mark.parametrize("stored_run", ["format-1-extended"], indirect=True)
def test_its_checksums_hold_and_its_slim_checkpoint_loads():
    assert "the journal and 3 checkpoints are intact" in resultbus("verify", "run").out
    model = torch.nn.Linear(1, 1, bias=False)
    restore("run", 1, model=model)
    assert model.weight.item() == 1
    Path("run/checkpoints/step-00000005/notes/step.txt").write_text("6")
    with pytest.raises(CheckpointError, match=r"step\.txt"):
        restore("run", 5, notes=Saver(id, id))


@pytest.mark.parametrize("stored_run", ["format-1-extended"], indirect=True)
def test_its_media_are_read():
    media = [event for event in read_log("run") if isinstance(event, MediaLogged)]
    texts = [event.read().decode() for event in media if event.kind == "text"]
    assert [text for text in texts if text != "void"] == [f"größer {step}" for step in range(1, 6)]
    content = {event.kind: event.read() for event in media}
    assert content["image"].startswith(b"\x89PNG")
    assert json.loads(content["histogram"])["not_finite"] == 1
    assert json.loads(content["table"]) == {"columns": ["class", "f1"], "data": [["=cat", 0.5]]}
    assert content["file"] == Path("run/config.yaml").read_bytes()


def test_its_cursor_still_delivers(empty_database, reports):
    uri = f"sqlite:///{Path(shutil.copy(empty_database, '.')).absolute()}"
    (feed,) = saved_feeds(Path("run"))
    while feed.advance():
        pass
    (run,) = readers.runs_of(uri, "fixtures")
    assert (run.info.status, run.info.run_name, run.data.tags["resultbus.best_step"]) == ("FINISHED", "renamed", "3")
    assert len(readers.from_mlflow(uri, run.info.run_id).series["train/noise"]) == 6
    assert len(reports()) == 2  # MLflow renames a key, and has no infinity.
