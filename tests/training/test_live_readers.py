"""A reader chooses again when the run's job deletes or slims what it has chosen."""

import pytest

from resultbus.common.manifest import Manifest
from resultbus.training import CheckpointError, export_weights, restore, start
from resultbus.training.checkpoints.lineage import Lineage
from resultbus.training.checkpoints.store import CheckpointStore
from resultbus.training.verifying import verify
from support import LOSS, change_a_byte


@pytest.fixture
def job():
    """A run after its step 2, and a function that trains one more. Each is the best, and the one before is slimmed."""
    checkpoints = {"keep": [{"type": "best", "keep": 2, "items": ["model"]}, "last"]}
    with start({"dir": "run", "trackers": [], "monitor": LOSS, "checkpoints": checkpoints}) as run:
        run.register(model=(model := {}), optimizer=(optimizer := {}))
        steps = iter(run.steps(100))

        def train():
            import numpy as np

            step = next(steps)
            model["w"] = optimizer["m"] = np.full(1, float(step))
            run.log_metrics({"loss": -step})

        for _ in range(3):
            train()
        yield train
        steps.close()


def before_next(monkeypatch, owner, name, action):
    """Have `action` happen once, right before the next call of `owner.name`."""
    function = getattr(owner, name)

    def overtaken(*args, **kwargs):
        monkeypatch.undo()
        action()
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, overtaken)


@pytest.fixture
def overtake(job):
    with pytest.MonkeyPatch.context() as patch:
        yield lambda owner, name, steps: before_next(patch, owner, name, lambda: [job() for _ in range(steps)])


@pytest.mark.parametrize("which", ["best", "last"])
@pytest.mark.parametrize("steps", [1, 2], ids=["slimmed", "deleted"])
def test_restore_takes_the_successor(overtake, which, steps):
    from resultbus.training.checkpoints import loader

    overtake(loader, "load_item", steps)
    checkpoint = restore("run", which, model=(model := {}), optimizer=(optimizer := {}))
    assert checkpoint.step == model["w"] == optimizer["m"] == 2 + steps


def test_a_step_that_was_asked_for_and_has_gone_is_an_error(overtake):
    from resultbus.training.checkpoints import loader

    overtake(loader, "load_item", 2)
    with pytest.raises(CheckpointError, match=r"\b2\b"):
        restore("run", 2, model={})


def test_the_job_may_move_on_between_the_journal_and_the_disk(overtake):
    overtake(Lineage, "find", 2)
    assert restore("run", model={}).step == 4


def test_from_checkpoint_gets_the_model_of_one_that_is_slimmed_meanwhile(overtake):
    overtake(Manifest, "verify", 1)
    config = {"dir": "mine", "trackers": [], "from_checkpoint": "run/checkpoints/step-00000002"}
    with start(config) as run:
        run.register(model=(model := {}))
    assert model["w"] == 2


def test_damage_is_still_an_error(job):
    change_a_byte("run/checkpoints/step-00000002/model.pkl")
    with pytest.raises(CheckpointError, match="is damaged"):
        restore("run", model={})


@pytest.mark.parametrize("moment", [(Lineage, "find"), (Manifest, "verify")], ids=["choosing", "reading"])
def test_weights_averages_the_best_that_there_are_now(overtake, moment):
    from safetensors.numpy import load_file

    overtake(*moment, 1)
    used = export_weights("run", "mean.safetensors", average=2)
    assert ([each.step for each in used], load_file("mean.safetensors")["w"]) == ([3, 2], 2.5)


@pytest.mark.parametrize("steps", [1, 2])
def test_verify_finds_no_damage_in_what_the_job_has_pruned(overtake, steps):
    overtake(Manifest, "verify", steps)
    assert {finding.verdict for finding in verify("run")} == {"intact"}


def test_verify_finds_no_damage_between_a_deletion_and_its_event(job, monkeypatch):
    delete, findings = CheckpointStore.delete, []

    def delete_and_verify(*args):
        delete(*args)
        findings.extend(verify("run"))

    monkeypatch.setattr(CheckpointStore, "delete", delete_and_verify)
    job()
    assert {finding.verdict for finding in findings} == {"intact"}
