"""A file named SAVE gets one checkpoint, which stays."""

import time
from pathlib import Path

import pytest

from resultbus.common.anchor import Anchor
from resultbus.trackers import MetricsLogged
from resultbus.training import start
from resultbus.training.checkpoints import requests
from resultbus.training.checkpoints.store import CheckpointStore
from support import NAN, kept, quiet_run
from support.ranks import launch

SAVE = Path("run/SAVE")
RARELY = {"save": {"type": "every", "frequency": 4}, "keep": "last"}


def ask():
    SAVE.touch()
    time.sleep(requests._SECONDS_BETWEEN_LOOKS)


def job(steps, asks_at=(), loop="steps", losses=None, **config):
    run, model = quiet_run(**{"dir": "run", "resume": True, "monitor": None, "checkpoints": RARELY} | config)
    with run:
        for step in run.steps(steps) if loop == "steps" else range(run.resumed_step + 1, steps + 1):
            model.weights = step
            run.log_metrics({"loss": (losses or {}).get(step, 1.0)}, step)
            if step in asks_at:
                ask()
            if loop != "steps":
                getattr(run, loop)(step)
    return run, model


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("loop", ["steps", "end_step", "checkpoint", "should_stop"])
def test_the_step_is_saved_once_and_outlasts_the_keepers_of_every_job(loop, background, reports):
    checkpoints = RARELY | {"background": background}
    run, model = job(9, [2], loop, checkpoints=checkpoints)
    assert (model.saves, kept(run), SAVE.exists()) == ([2, 4, 8, 9], [2, 9], False)
    assert reports() == ["resultbus: step 2 is saved, as the file SAVE has asked. No keeper deletes its checkpoint"]
    assert kept(job(13, loop=loop, checkpoints=checkpoints)[0]) == [2, 13]


def test_a_step_that_is_due_anyway_answers_it_and_is_not_slimmed(reports):
    keep = [{"type": "modulo", "divisor": 4, "items": ["model"]}, "last"]
    run, model = quiet_run(dir="run", monitor=None, checkpoints=RARELY | {"keep": keep})
    run.register(optimizer={"moment": 1})
    with run:
        for model.weights in run.steps(13):
            if model.weights == 4:
                ask()
    assert model.saves == [4, 8, 12, 13]
    assert [any(each.path.glob("optimizer*")) for each in run.checkpoints] == [True, False, False, True]
    assert len(reports()) == 1


def test_it_waits_while_the_loss_is_not_finite(reports):
    run, _ = job(7, [1], losses={1: NAN, 2: NAN})
    assert kept(run) == [3, 7]
    assert len(reports()) == 1


def test_weights_that_a_stopper_calls_diverged_are_not_saved():
    stop = {"type": "divergence", "threshold": 10, "monitor": {"metric": "loss", "mode": "min"}}
    run, _ = job(7, [5], losses={5: 99.0}, stop=stop)
    assert (kept(run), SAVE.exists()) == ([4], True)


def test_a_save_that_fails_leaves_the_request_to_the_next_job(monkeypatch, reports):
    def fail(*_):
        raise OSError("the disk is full")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):  # noqa: PT012
        patch.setattr(CheckpointStore, "_complete", fail)
        job(3, [2])
    assert kept(job(3)[0]) == [1, 3]
    assert len(reports()) == 1


def test_one_that_cannot_be_removed_asks_once(reports):
    SAVE.mkdir(parents=True)
    run, _ = job(3, [1, 2])
    assert kept(run) == [1, 3]
    assert "cannot remove" in reports()[1]


def test_quick_steps_do_not_each_look_for_it(monkeypatch):
    looks, has = [], Anchor.has
    monkeypatch.setattr(Anchor, "has", lambda self, name: looks.append(name) or has(self, name))
    monkeypatch.setattr(requests, "_SECONDS_BETWEEN_LOOKS", 3600)
    job(20)
    assert looks.count("SAVE") == 1


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["lightning", "transformers", "keras", "pykeen", "xgboost"])
def test_a_framework_saves_the_step(name, reports):
    from support import frameworks

    frameworks.as_if_requeued()
    key, scores = frameworks.KEYS[name], [6.0, 5.0, 4.0, 3.0, 2.0]
    with start({"dir": "run", "trackers": [], "checkpoints": RARELY}) as run:
        run.bus.subscribe(lambda event: event.metrics.get(key) == 5.0 and ask(), MetricsLogged)
        trained = getattr(frameworks, name)(run.callback(name), scores)
    (asked, last) = kept(run)
    assert asked in (2, 3)  # Without a monitor, a framework may decide on a step before it has evaluated that.
    assert last == 5
    run.restore(asked)
    assert trained.weights() == trained.weights_at[asked]
    assert len(reports()) == 1


@pytest.mark.heavy
def test_all_ranks_save():
    said = launch(
        """
        import time
        checkpoints = {"save": {"type": "every", "frequency": 4}, "keep": "last"}
        with start({"dir": "run", "trackers": [], "checkpoints": checkpoints}) as run:
            run.register(part=PerRank(model := Model()))
            for model.weights in run.steps(5):
                if model.weights == 2 and RANK == 0:
                    (run.dir / "SAVE").touch()
                    time.sleep(0.02)
            say(saves=model.saves, kept=[each.step for each in run.checkpoints])
    """
    )
    assert said == [{"saves": [2, 4, 5], "kept": [2, 5]}] * 2
