"""Runs that went back, were rewound or forked, or hold a framework's models, open whole. The folders never change."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from resultbus.listeners import read_log, read_runs
from resultbus.policies import replay
from resultbus.trackers import ConfigError
from resultbus.trackers.delivery.sync import saved_feeds
from resultbus.training import export_weights, restore, start
from support import LOSS, ROOT, read_journal, readers
from support.cli import resultbus

pytestmark = pytest.mark.heavy

ALONE = {"trackers": ["csv"], "alert": []}


@pytest.fixture(autouse=True)
def stored_runs():
    shutil.copytree(ROOT / "tests/fixtures/format-1-recovery", "stored")


def register(run):
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=run.params["lr"])
    run.register(model=model, optimizer=optimizer)
    return model.weight, optimizer


def size_of_an_update(weight, optimizer):
    before, weight.grad = weight.item(), torch.ones_like(weight)
    optimizer.step()
    return before - weight.item()


@pytest.mark.parametrize(("name", "checkpoints"), [("main", 4), ("fork", 3), ("models", 2)])
def test_every_line_is_read_and_every_checksum_holds(name, checkpoints):
    lines = Path("stored", name, "journal.jsonl").read_bytes().splitlines()
    assert len(list(read_journal(f"stored/{name}"))) == len(lines) - 1
    assert f"the journal and {checkpoints} checkpoints are intact" in resultbus("verify", f"stored/{name}").out


def test_they_are_listed_with_their_tags_alerts_and_rollbacks():
    rows = {Path(row["run"]).name: row for row in read_runs("stored")}
    assert {name: (row["status"], row["step"], row["best_step"], row["best_value"]) for name, row in rows.items()} == {
        "main": ("paused", 8, 7, 4),
        "fork": ("killed", 20, 10, 2),
        "models": ("finished", 2, 1, 0),
        "1": ("stopped", 3, 3, 1 / 3),
        "2": ("stopped", 3, 3, 1 / 6),
    }
    main = rows["main"]
    assert (main["tags"], rows["fork"]["tags"]["note"]) == ({"team": "vision", "note": "größer"}, "waits")
    assert sorted(alert["reason"] for alert in main["alerts"] if alert["is_over"]) == ["early_stopping", "stall"]
    assert [(each["step"], each["target"]) for each in main["rollbacks"]] == [(3, 2), (5, 4)]
    assert (main["last"]["test"], rows["models"]["planned_step"]) == (3, 2)


def test_what_was_rewound_or_trained_again_does_not_count():
    losses = readers.from_events(read_log("stored/main")).series["loss"]
    assert repr(losses) == repr(list(enumerate([9.0, 8.0, math.nan, 7.0, math.nan, 5.0, 4.0, 4.5], 1)))
    model = torch.nn.Linear(1, 1, bias=False)
    for name, best in {"main": (7, 4), "fork": (10, 2)}.items():
        assert replay(f"stored/{name}", monitor=LOSS, stop=[]).best == best
        assert (restore(f"stored/{name}", model=model).step, model.weight.item()) == (best[0], best[0])


def test_a_resume_goes_on_at_the_scaled_rate_and_keeps_what_was_asked_for_or_spared():
    with start("stored/main/config.yaml", ALONE) as run:
        weight, optimizer = register(run)
        assert (run.resumed_step, weight.item(), run.best) == (8, 8, (7, 4))
        for step in run.steps(10):
            assert size_of_an_update(weight, optimizer) == 0.25 * 0.5
            run.log_metrics({"loss": 1 / step})
    assert (run.checkpoints[0].step, run.best_checkpoint.step) == (6, 10)
    assert torch.load("stored/main/checkpoints/step-00000009/model.pt")["weight"].item() == 9
    assert [step for step, _ in readers.from_csv("stored/main/metrics.csv").series["loss"]] == list(range(1, 11))


def test_a_killed_fork_resumes_without_its_source():
    shutil.rmtree("stored/main")
    with start("stored/fork/config.yaml") as run:
        weight, optimizer = register(run)
        assert (run.resumed_step, weight.item(), run.best) == (20, 20, (10, 2))
        assert size_of_an_update(weight, optimizer) == 0.125 * 0.5
        run.log_metrics({"loss": 1.5})
        run.end_step(30)
    assert (run.restore("best").step, read_runs("stored/fork")[0]["tags"]["note"]) == (30, "waits")


def test_another_experiment_is_refused():
    with pytest.raises(ConfigError, match=r"lr was 0\.25, and is now 1"):
        start("stored/main/config.yaml", ALONE | {"params.lr": 1})


def test_a_model_is_exported_by_its_layout_or_refused_with_the_stored_reason():
    export_weights("stored/models", "gpt", which="last", item="gpt")
    saved = torch.load("stored/models/checkpoints/step-00000002/gpt.pt")
    del saved["lm_head.weight"]  # It is tied to the embedding.
    torch.testing.assert_close(load_file("gpt/model.safetensors"), dict(saved))
    assert json.loads(Path("gpt/config.json").read_text())["architectures"] == ["GPT2LMHeadModel"]
    refusal = resultbus("weights", "stored/models", "--which", "last", "--item", "prompted", "-o", "out", status=2)
    assert "is computed by its encoder" in " ".join(refusal.err.split())


def test_lightnings_slim_checkpoint_gives_its_weights():
    export_weights("stored/models", "best.safetensors")
    assert load_file("best.safetensors")["weight"].item() == 1


def test_the_cursor_is_followed_and_has_every_field_that_a_delivery_stores(sqlite_uri):
    (feed,) = saved_feeds(Path("stored/main"))
    assert (feed.delivered, feed.thinning.every, feed.destination.state["job"] > 0) == (feed.end(), 2, True)

    feed.cursor_path.write_text(feed.cursor_path.read_text().replace("sqlite:////project/mlflow.db", sqlite_uri))
    (anew,) = saved_feeds(Path("stored/main"))
    while anew.advance():
        pass
    (run,) = readers.runs_of(sqlite_uri, "Default")
    assert (run.data.tags["note"], run.data.tags["resultbus.best_step"]) == ("größer", "7")
    assert set(anew.destination.state) <= set(feed.destination.state), "add a fixture with the new field"
