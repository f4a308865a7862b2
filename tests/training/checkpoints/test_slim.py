"""Keepers with `items`."""

import itertools
import os
import shutil
import sys
from pathlib import Path

import pytest

from resultbus.common.manifest import GENERATORS, size_of
from resultbus.policies import BestCheckpointKeeper, CheckpointKeeper, ModuloCheckpointKeeper, replay
from resultbus.trackers import CheckpointSlimmed, ConfigError, MemoryTracker, ResultbusWarning
from resultbus.training import CheckpointError, follow_checkpoints, restore, start
from resultbus.training.verifying import verify
from support import LOSS, Model, change_a_byte, read_journal
from support.cli import resultbus

BEST_MODELS = [{"type": "best", "keep": 2, "items": ["model"]}, "last"]
ALL = ["ema", "model", "optimizer"]


def job(values, keep=BEST_MODELS, checkpoints=None, **config):
    checkpoints = {"save": {"type": "every", "frequency": 1}, "keep": keep} | (checkpoints or {})
    items = {name: Model() for name in ALL}
    with start(
        {"dir": "run", "resume": True, "trackers": [], "monitor": LOSS, "checkpoints": checkpoints} | config
    ) as run:
        run.register(**items)
        for step in run.steps(len(values)):
            for item in items.values():
                item.weights = step
            run.log_metrics({} if values[step - 1] is None else {"loss": values[step - 1]})
    return run, items


def held(folder="run"):
    """The names in each checkpoint, by step, after checking that all are intact."""
    assert {finding.verdict for finding in verify(Path(folder))} == {"intact"}
    return {
        int(path.name.split("-")[1]): sorted({each.stem for each in path.iterdir()} - {"manifest", GENERATORS})
        for path in Path(folder, "checkpoints").iterdir()
    }


class Odd(CheckpointKeeper):
    def __call__(self, steps):
        return [step for step in steps if step % 2]


class WithItsOwnItems(CheckpointKeeper):
    def __init__(self, items):
        self.items = items

    def __call__(self, steps):
        return [step for step in steps if step in self.items]


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    ("keep", "expected"),
    [
        (BEST_MODELS, {2: ["model"], 3: ["model"], 5: ALL}),
        ({"type": "best", "keep": 9, "items": "model"}, {**{step: ["model"] for step in (1, 2, 3, 4)}, 5: ALL}),
        ([*BEST_MODELS, {"type": "explicit", "keep": 3}], {2: ["model"], 3: ALL, 5: ALL}),
        ([*BEST_MODELS, {"type": "explicit", "keep": 3, "items": "ema"}], {2: ["model"], 3: ["ema", "model"], 5: ALL}),
        ({"type": "last", "keep": 3, "items": ["ema"]}, {2: ALL, 3: ["ema"], 4: ["ema"], 5: ALL}),
        (ModuloCheckpointKeeper(2, items=["ema"]), {2: ALL, 4: ["ema"], 5: ALL}),
        ({"type": Odd, "items": ["model"]}, {1: ["model"], 2: ALL, 3: ["model"], 5: ALL}),
        ({"type": WithItsOwnItems, "items": [1]}, {1: ALL, 2: ALL, 5: ALL}),
        ([{"type": Odd, "items": "model"}, lambda steps: [1]], {1: ALL, 2: ALL, 3: ["model"], 5: ALL}),
        (
            {"type": "union", "bases": ["best", {"type": "explicit", "keep": 4, "items": "ema"}], "items": "model"},
            {2: ["model"], 4: ["ema"], 5: ALL},
        ),
        ({"type": "best", "items": ALL}, {2: ALL, 5: ALL}),
    ],
)
def test_a_checkpoint_keeps_what_any_keeper_wants_of_it(keep, expected, background):
    job([5, 1, 2, 4, 3], keep, {"background": background})
    assert held() == expected


def test_it_loses_more_when_fewer_keepers_want_it_and_each_loss_is_an_event(capsys):
    keep = [*BEST_MODELS, {"type": "last", "keep": 2, "items": ["ema"]}]
    run, _ = job([1, 2, 3], keep, trackers="console")
    assert held() == {1: ["model"], 2: ["ema", "model"], 3: ALL}
    slimmed = [(event.step, event.items) for event in read_journal("run") if type(event) is CheckpointSlimmed]
    assert slimmed == [(1, ("ema", "model")), (1, ("model",)), (2, ("ema", "model"))]
    assert "1 with only model" in capsys.readouterr().out
    assert replay("run", **run.config).kept_checkpoints == [1, 2, 3]


def test_restoring_loads_what_is_left_and_says_why_the_rest_is_missing():
    run, items = job([1, 2, 3])
    assert (run.restore("best").step, items["model"].weights, items["optimizer"].weights) == (1, 1, 3)
    assert restore("run", model=Model()).step == 1
    with pytest.raises(
        CheckpointError, match="no longer holds 'optimizer', since a keeper's `items` left it only model"
    ):
        restore("run", optimizer=Model())
    with pytest.raises(CheckpointError, match=r"ema, optimizer: no longer in .* is slim; .*`resume_items: \[model\]`"):
        job([], dir="tuned", monitor=None, keep="last", from_checkpoint=run.best_checkpoint)
    _, items = job(
        [], dir="meant", monitor=None, keep="last", from_checkpoint=run.best_checkpoint, resume_items="model"
    )
    assert items["model"].weights == 1


def test_one_that_waits_for_its_score_stays_whole():
    job([1, None, None, 2], {"type": "last", "keep": 9, "items": "model"}, {"pending": 1})
    assert held() == {1: ALL, 2: ["model"], 3: ALL, 4: ALL}


def test_an_evaluator_passes_over_one_that_has_lost_its_item(reports):
    job([1, 2, 3])
    assert [checkpoint.step for checkpoint in follow_checkpoints("run", model=Model())] == [1, 2, 3]
    assert [checkpoint.step for checkpoint in follow_checkpoints("run", ema=Model())] == [3]
    assert ["was slimmed before its turn" in message for message in reports()] == [True, True]


def test_resuming_never_picks_a_slim_one(reports):
    keep = [*BEST_MODELS, {"type": "explicit", "keep": 1}]
    job([5, 1, 4, 3], keep)
    change_a_byte("run/checkpoints/step-00000004/model.pkl")
    run, items = job([5, 6, 7], keep, resume_items=["model"])
    assert (run.resumed_step, [checkpoint.path.name for checkpoint in run.checkpoints][-1]) == (1, "step-00000003")
    assert ["is slim" in message for message in reports()] == [False, True]
    assert restore("run/checkpoints/step-00000002", model=items["model"]).metrics == {"loss": 1}, "it is left alone"


@pytest.mark.parametrize("loss", [shutil.rmtree, lambda path: change_a_byte(path / "model.pkl")])
def test_a_run_with_only_slim_ones_does_not_start_afresh(loss):
    job([1, 2, 3])
    loss(Path("run/checkpoints/step-00000003"))
    with pytest.raises(CheckpointError, match=r"The others are slim.*from_checkpoint: .*step-00000002"):
        job([1, 2, 3, 4])
    assert restore("run", model=Model()).step == 1


def test_a_misspelt_item_costs_nothing():
    with pytest.warns(ResultbusWarning, match="`items` has 'modle', but only ema, model, optimizer are registered"):
        job([1, 2], {"type": "best", "items": ["modle", "ema"]})
    assert held() == {1: ALL, 2: ALL}


@pytest.mark.parametrize(
    ("items", "problem"), [([], "names no item"), ([["model"]], "valid string"), ({"a": 1}, "string")]
)
@pytest.mark.parametrize("kind", ["best", Odd])
def test_bad_items_are_refused_at_the_start(kind, items, problem):
    with pytest.raises(ConfigError, match=rf"checkpoints\.keep\.0\.items.*{problem}"):
        job([1], {"type": kind, "items": items})


def test_the_config_is_checked_and_repeatable(tmp_path):
    run, _ = job([1, 2], checkpoints={"background": True})
    assert "background: true" in resultbus("check", "run/config.yaml", "--steps", 3).out
    assert run.config["checkpoints"]["keep"] == BEST_MODELS
    assert BestCheckpointKeeper(MemoryTracker(), "loss", mode="min", items="model").config["items"] in (
        "model",
        ["model"],
    )


def test_a_damaged_one_gets_no_new_manifest(reports):
    with start({"dir": "other", "trackers": [], "monitor": LOSS, "checkpoints": {"keep": BEST_MODELS}}) as run:
        run.register(model=Model(), ema=Model())
        for step in run.steps(2):
            run.log_metrics({"loss": step})
            if step == 2:
                manifest = run.checkpoints[0].path / "manifest.json"
                manifest.write_text(edited := manifest.read_text().replace('"loss": 1.0', '"loss": 0.5'))
    assert (manifest.read_text(), ["cannot slim" in message for message in reports()]) == (edited, [True])


def test_the_warning_of_a_full_disk_does_not_count_slim_ones_as_whole(monkeypatch):
    usage = shutil.disk_usage(".")
    whole = size_of(job([1], dir="sample")[0].best_checkpoint.path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=4 * whole))
    job(range(9), [{"type": "best", "keep": 8, "items": "model"}, "last"])
    with pytest.warns(ResultbusWarning, match="the disk will fill up"):
        job(range(9), [{"type": "best", "keep": 8}, "last"], dir="whole")


def framework_job(model, steps):
    """Its framework keeps the weights and the optimizer in one file, and the generators in another."""

    def save(folder):
        (folder / "state.txt").write_text(f"{model.weights} and a large optimizer")
        (folder / "generators.txt").write_text("seeds")

    def shrink(folder, smaller):
        (smaller / "state.txt").write_text((folder / "state.txt").read_text().split()[0])

    def load(folder):
        model.weights = int((folder / "state.txt").read_text().split()[0])

    checkpoints = {"save": {"type": "every", "frequency": 1}, "keep": BEST_MODELS}
    with start({"dir": "run", "resume": True, "trackers": [], "monitor": LOSS, "checkpoints": checkpoints}) as run:
        run.register(extra=Model())
        driver = run.callback("toy")
        driver.register(save, load, training_only=["gener*"], shrink=shrink)
        driver.begin(driver.step, "nothing")
        for model.weights in range(driver.step + 1, steps + 1):
            driver.log({"loss": model.weights}, model.weights)
            driver.decide(model.weights)
        driver.end()
    return run


@pytest.mark.skipif(sys.version_info < (3, 11), reason="its pathlib does not call the patched functions of os")
def test_a_kill_at_any_call_of_slimming_leaves_the_weights_and_the_next_job_finishes_it(monkeypatch):
    monkeypatch.setattr("resultbus.training.starting.find_callback", lambda name: (name, lambda driver: driver))
    framework_job(Model(), 1)
    shutil.move("run", "start")
    for number in itertools.count():
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree("start", "run")
        calls = itertools.count()

        def freezing(function, number=number, calls=calls):
            def call(*arguments, **keywords):
                # A copy of the folder is what a kill at this moment would leave.
                if "step-00000001" in repr(arguments) and next(calls) == number:
                    shutil.copytree("run", "killed")
                return function(*arguments, **keywords)

            return call

        with monkeypatch.context() as patch:
            for name in ("replace", "unlink", "rmdir", "mkdir", "open"):
                patch.setattr(os, name, freezing(getattr(os, name)))
            framework_job(Model(), 2)
        if not Path("killed").exists():
            break
        shutil.rmtree("run")
        shutil.move("killed", "run")
        assert {finding.verdict for finding in verify(Path("run"))} == {"intact"}, number
        run = framework_job(model := Model(), 2)
        assert (run.restore("best").step, model.weights, held()) == (1, 1, {1: ["toy"], 2: ["extra", "toy"]}), number
        assert {path.name: path.read_text() for path in (run.best_checkpoint.path / "toy").iterdir()} == {
            "state.txt": "1"
        }
        assert [event.step for event in read_journal("run") if type(event) is CheckpointSlimmed] == [1]
    assert number > 8


def test_a_step_that_is_trained_again_is_slimmed_again():
    checkpoints = {"save": {"type": "every", "frequency": 1}, "keep": [{"type": "last", "keep": 9, "items": "model"}]}
    checkpoints["keep"].append({"type": "explicit", "keep": 1})
    with start({"dir": "run", "trackers": [], "checkpoints": checkpoints}) as run:
        run.register(**{name: Model() for name in ALL})
        for step in (1, 2, 3):
            run.end_step(step)
        run.restore(1)
        for step in (2, 3):
            run.end_step(step)
    assert held() == {1: ALL, 2: ["model"], 3: ALL}
    assert [event.step for event in read_journal("run") if type(event) is CheckpointSlimmed] == [2, 2]


def test_one_that_is_whole_again_as_from_a_mirror_can_be_gone_back_to():
    job([1])
    shutil.copytree("run/checkpoints/step-00000001", "whole")
    job([1, 2])
    shutil.rmtree("run/checkpoints/step-00000001")
    Path("whole").rename("run/checkpoints/step-00000001")
    recover = {"when": {"type": "early_stopping", "patience": 2}, "lr_factor": 1, "items": ALL}
    _, items = job([1, 2, 3], recover=recover)
    assert items["optimizer"].weights == 1
