"""A checkpoint whose bytes have changed is never loaded."""

import json
import random
import shutil
from pathlib import Path

import pytest

from resultbus.trackers import ConfigError
from resultbus.training import CheckpointError, PerRank, Saver, restore, start
from support import ROOT, Model, change_a_byte, contents, quiet_run

KEEP_ALL = {"save": {"type": "every", "frequency": 1}, "keep": {"type": "last", "keep": 9}}
FILES = ["model.pkl", "rng/rank-000000.pkl", "notes/in a folder/100%.txt"]


def job(losses):
    """Returns the run, its model, and the folders from which its `Saver` has loaded."""
    run, model = quiet_run(dir="run", resume=True, checkpoints=KEEP_ALL)
    loaded = []

    def save(folder):
        (folder / "in a folder").mkdir()
        (folder / "in a folder/100%.txt").write_text("a note")

    with run:
        run.register(rng=PerRank(random.Random(0)), notes=Saver(save, loaded.append))
        for step in run.steps(len(losses)):
            model.weights = step
            run.log_metrics({"loss": losses[step - 1]})
    return run, model, loaded


@pytest.mark.parametrize("file", FILES)
def test_a_resume_falls_back_and_leaves_the_damaged_one_alone(file, reports):
    first, second = job([3, 1])[0].checkpoints
    change_a_byte(second.path / file)
    before = contents(second.path)
    run, _, loaded = job([3, 4])
    assert (run.resumed_from, run.best, loaded) == (first, (1, 3), [first.path / "notes"])
    assert contents(second.path) == before
    (message,) = reports()
    assert f"{second.path} is damaged: {file} no longer has the checksum" in message


@pytest.mark.parametrize("file", FILES)
def test_restoring_it_raises_before_any_item_is_loaded(file):
    run, model, loaded = job([1, 3])
    change_a_byte(run.best_checkpoint.path / file)
    with pytest.raises(CheckpointError, match="is damaged"):
        run.restore("best")
    assert (model.weights, loaded) == (2, [])
    with pytest.raises(ConfigError, match=r"^from_checkpoint: .* is damaged"):
        start({"dir": "other", "from_checkpoint": run.best_checkpoint.path})


def test_restoring_from_a_folder_checks_what_it_loads_and_no_more():
    best = job([1, 3])[0].best_checkpoint
    change_a_byte(best.path / FILES[2])
    restore("run", model=(model := Model()))
    assert model.weights == 1
    change_a_byte(best.path / "model.pkl")
    with pytest.raises(CheckpointError, match=r"model\.pkl no longer has the checksum"):
        restore("run", model=Model())


def test_with_every_checkpoint_damaged_a_resume_is_refused_and_changes_nothing():
    for checkpoint in job([3, 1])[0].checkpoints:
        change_a_byte(checkpoint.path / "model.pkl")
    before = contents("run")
    with pytest.raises(CheckpointError, match="no other to resume from"):
        start({"dir": "run", "resume": True})
    assert contents("run") == before


def test_no_change_of_a_value_in_a_manifest_goes_unnoticed():
    run = job([1.5])[0]
    manifest = run.best_checkpoint.path / "manifest.json"
    original = manifest.read_bytes()
    for index in range(len(original)):
        manifest.write_bytes(changed := original[:index] + bytes([original[index] ^ 1]) + original[index + 1 :])
        try:
            run.restore(run.best_checkpoint.path)
        except CheckpointError:
            continue
        # Such as the last digit of a time, which a float does not hold, or the name of the field `checksums`.
        assert list(json.loads(changed).values()) == list(json.loads(original).values()), changed


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
        lambda text: json.dumps(json.loads(text), indent=4, sort_keys=True).encode() + b"\n",
    ],
)
def test_a_manifest_that_an_editor_has_saved_and_files_that_were_added_do_no_harm(resave):
    run, model, _ = job([1, 3])
    manifest = run.best_checkpoint.path / "manifest.json"
    manifest.write_bytes(resave(manifest.read_bytes()))
    (run.best_checkpoint.path / "notes/.DS_Store").write_text("the Finder's")
    run.restore("best")
    assert model.weights == 1


def test_a_checkpoint_that_was_edited_on_purpose_loads_once_its_checksums_are_removed():
    run, model, _ = job([1, 3])
    shutil.copy(run.checkpoints[1].path / "model.pkl", best := run.best_checkpoint.path)
    fields = json.loads((best / "manifest.json").read_text())
    del fields["checksums"]
    (best / "manifest.json").write_text(json.dumps(fields))
    model.weights = 0
    run.restore("best")
    assert model.weights == 2


@pytest.mark.heavy
def test_a_checkpoint_without_checksums_is_checked_by_the_crc_in_torchs_archive():
    import torch

    shutil.copytree(ROOT / "tests/fixtures/format-1", "run")
    file = Path("run/checkpoints/step-00000003/model.pt")
    file.write_bytes(file.read_bytes().replace(torch.tensor(3.0).numpy().tobytes(), bytes(4)))
    assert torch.load(file)["weight"].item() == 0, "torch itself does not look"
    with pytest.raises(CheckpointError, match=r"model\.pt fails the CRC check"):
        restore("run", model=torch.nn.Linear(1, 1, bias=False))
