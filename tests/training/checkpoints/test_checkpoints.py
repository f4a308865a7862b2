import json
import pickle
import shutil
from pathlib import Path

import pytest
import xxhash

from resultbus.trackers import CheckpointDeleted, CheckpointSaved, ConfigError, ResultbusWarning, StepError
from resultbus.training import CheckpointError, Saver, start
from support import LOSS, NAN, Clock, Model, kept, quiet_run, train

EVERY_STEP = {"type": "every", "frequency": 1}


@pytest.mark.heavy
def test_a_real_torch_model_and_optimizer_are_restored_to_the_best_step():
    import torch

    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    inputs, weights = torch.randn(16, 3), {}
    stop = [{"type": "early_stopping", "patience": 2}]
    with start({"trackers": [], "monitor": LOSS, "stop": stop}) as run:
        run.register(model=model, optimizer=optimizer, scheduler=scheduler)
        for step in run.steps(100):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
            scheduler.step()
            weights[step] = model.weight.detach().clone()
            run.log_metrics({"loss": model(inputs).square().mean()})
    best = run.restore("best")
    assert best.step == run.best.step == run.stop.step - 2
    assert torch.equal(model.weight, weights[best.step])
    assert optimizer.state[model.weight]["step"] == scheduler.last_epoch == best.step
    assert torch.equal(torch.load(best.path / "model.pt")["weight"], weights[best.step])


def test_the_layout_and_the_manifest():
    run, _ = train([{"loss": 1, "odd": NAN}])
    (checkpoint,) = run.checkpoints
    assert checkpoint.path == run.dir / "checkpoints" / "step-00000001"
    assert pickle.loads((checkpoint.path / "model.pkl").read_bytes()) == {"weights": 1}
    manifest = json.loads((checkpoint.path / "manifest.json").read_text(), parse_constant=pytest.fail)
    before_it = (run.dir / "journal.jsonl").read_bytes()[: manifest.pop("journal_position")]
    assert json.loads(before_it.splitlines()[-1])["event"] == "metrics"
    own = manifest["checksums"].pop("manifest.json")
    assert len(own) == 32
    generators = (checkpoint.path / "resultbus.generators.pkl").read_bytes()
    assert manifest["checksums"].pop("resultbus.generators.pkl") == xxhash.xxh3_128_hexdigest(generators)
    stored = {"format": "pickle", "path": "resultbus.generators.pkl", "bytes": len(generators)}
    assert manifest["items"].pop("resultbus.generators") == stored
    assert manifest == {
        "checksums": {"model.pkl": xxhash.xxh3_128_hexdigest((checkpoint.path / "model.pkl").read_bytes())},
        "journal_checksum": xxhash.xxh3_128_hexdigest(before_it),
        "format": "resultbus-checkpoint",
        "version": 1,
        "run_id": run.trackers[0].events[0].id,
        "step": 1,
        "items": {"model": {"format": "pickle", "path": "model.pkl", "bytes": len(pickle.dumps({"weights": 1}))}},
        "metrics": {"loss": 1, "odd": "NaN"},
        "time": manifest["time"],
    }


def test_a_saver_gets_a_directory_and_restore_takes_a_name_a_step_or_a_checkpoint():
    run, _ = quiet_run(checkpoints={"save": EVERY_STEP, "keep": {"type": "last", "keep": 3}})
    loaded = []
    with run:
        saver = Saver(
            save=lambda d: (d / "n").write_text(str(step)), load=lambda d: loaded.append((d / "n").read_text())
        )
        run.register(notes=saver)
        for step in run.steps(3):
            run.log_metrics({"loss": step})
    for which in ("best", "last", 2, run.checkpoints[0]):
        run.restore(which)
    assert loaded == ["1", "3", "2", "1"]


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_save_that_fails_is_raised_and_leaves_the_earlier_checkpoint_alone(error):
    def save(directory):
        (directory / "half").touch()
        if run.checkpoints:
            assert not (run.dir / "checkpoints/step-00000002").exists()
            raise error

    def loop():
        for step in run.steps(3):
            run.log_metrics({"loss": -step})

    run, _ = quiet_run()
    run.register(big=Saver(save, lambda _: None))
    with pytest.raises(type(error)), run:
        loop()
    assert (kept(run), run.best.step) == ([1], 1)
    with pytest.raises(CheckpointError, match="the model has the only copy"):
        run.restore("best")
    assert run.restore(run.best_checkpoint).step == 1


def test_an_old_checkpoint_goes_only_after_the_new_one_is_complete():
    run, _ = train([2, 1])
    changes = [event for event in run.trackers[0].events if isinstance(event, CheckpointSaved | CheckpointDeleted)]
    assert [(type(event), event.step) for event in changes] == [
        (CheckpointSaved, 1),
        (CheckpointSaved, 2),
        (CheckpointDeleted, 1),
    ]


def test_a_step_that_was_deleted_is_not_saved_again_with_later_weights():
    run, model = train([3, 2, 1], checkpoints={"save": EVERY_STEP})
    assert (run.checkpoint(2), model.saves) == (None, [1, 2, 3])


def test_restoring_another_runs_checkpoint_loads_that_one():
    (theirs, _), (ours, model) = train([1]), quiet_run(monitor=None)
    with ours:
        model.weights = "ours"
        ours.checkpoint(1, force=True)
        ours.restore(theirs.best_checkpoint)
    assert model.weights == 1


def test_the_time_schedule_saves_without_a_monitor():
    clock = Clock()
    run, model = quiet_run(monitor=None, checkpoints={"save": {"type": "time", "interval": "10m", "clock": clock}})
    with run:
        for step in run.steps(7):
            model.weights, clock.now = step, step * 4 * 60
    assert (model.saves, kept(run), run.best_checkpoint) == ([3, 6, 7], [7], None)


def test_a_best_keeper_on_another_metric_gets_its_checkpoints_saved_by_default():
    values = [{"loss": loss, "acc": acc} for loss, acc in [(1, 1), (2, 9), (3, 8), (4, 2), (5, 3)]]
    keeper = {"type": "union", "bases": {"type": "best", "keep": 2, "monitor": {"metric": "acc", "mode": "max"}}}
    run, _ = train(values, checkpoints={"keep": keeper})
    assert kept(run) == [1, 2, 3, 5]


@pytest.mark.parametrize(("pending", "best"), [(3, 2), (0, None)])
def test_pending_checkpoints_wait_for_a_score_that_lags(pending, best):
    run, _ = quiet_run(checkpoints={"save": EVERY_STEP, "pending": pending})
    with run:
        for step in range(1, 8):
            run.checkpoint(step)
            if step > 2:
                run.log_metrics({"loss": abs(step - 4)}, step - 2)
        run.checkpoint(7)
    assert kept(run) == ([2, 6, 7] if pending else [7])
    assert (run.best_checkpoint and run.best_checkpoint.step) == best


def test_what_the_user_puts_under_a_checkpoints_name_is_neither_replaced_nor_deleted(reports):
    run, _ = quiet_run()
    folder = run.dir / "checkpoints"
    (folder / "step-00000003").mkdir(parents=True)
    with run:
        for step in run.steps(3):
            if step == 2:  # Moves the first checkpoint to safety and leaves a link.
                (folder / "step-00000001").rename("safe")
                (folder / "step-00000001").symlink_to(Path("safe").absolute())
            run.log_metrics({"loss": -step})
    assert sorted(path.name for path in folder.iterdir()) == ["step-00000001", "step-00000003", "step-00000003-2"]
    assert Path("safe/model.pkl").exists()
    assert run.restore("best").path.name == "step-00000003-2"
    assert ["it has been replaced by a link" in report for report in reports()] == [True]


def test_when_the_best_is_removed_by_hand_the_next_best_is_protected():
    run, _ = quiet_run(checkpoints={"save": EVERY_STEP})
    with run:
        for step in run.steps(4):
            run.log_metrics({"loss": step})
            if step == 3:
                shutil.rmtree(run.best_checkpoint.path)
    assert kept(run) == [2, 4]


@pytest.mark.parametrize(
    ("config", "values", "which", "message"),
    [
        ({"checkpoints": False}, [1], "best", "the config says `checkpoints: false`"),
        ({"monitor": None}, [1], "best", "there is no monitor; restore 'last' or one of the steps 1"),
        ({}, [NAN], "best", "no checkpoint has a finite 'loss'"),
        ({}, [1, 2, 3], 2, "expected 'best', 'last' or one of the steps 1, 3"),
    ],
)
def test_restoring_what_is_not_there_says_what_is(config, values, which, message):
    run, _ = train(values, **config)
    with pytest.raises(CheckpointError, match=message):
        run.restore(which)


def test_restoring_the_best_of_a_misspelt_metric_names_the_logged_one():
    with pytest.warns(ResultbusWarning):
        run, _ = train([{"eval_los": 1}])
    with pytest.raises(CheckpointError, match="'loss' was never logged, and the closest keys are 'eval_los'"):
        run.restore("best")


PICKLED = {"format": "pickle", "path": "model.pkl", "bytes": 1}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"items": {"model": PICKLED, "ema": PICKLED}}, "nothing is registered under"),
        ({"items": {"model": PICKLED | {"format": "directory"}}}, "another kind of item"),
        ({"items": {"model": PICKLED | {"path": "gone.pkl"}}}, "has lost gone.pkl"),
        ({"items": {"model": PICKLED | {"bytes": 999}}}, "of the 999 bytes of model.pkl"),
        ({"step": "soon"}, "cannot read the manifest .*: step: "),
        ({"version": 2}, "checkpoint format 2"),
    ],
)
def test_nothing_is_loaded_unless_all_of_the_checkpoint_can_be(change, message):
    run, model = train([1, 2])
    manifest = run.best_checkpoint.path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(CheckpointError, match=message):
        run.restore("best")
    assert model.weights == 2


def test_forgetting_to_register_is_not_silent():
    with start({"trackers": []}) as run:
        with pytest.raises(StepError, match="nothing is registered"):
            run.checkpoint(1, force=True)
        run.register(model=Model())
        run.checkpoint(2, force=True)
        run.register(late=Model())
        with pytest.warns(ResultbusWarning, match="late: not in"):
            run.restore("last")


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ({"weights": 1}, "put it in a dict and register that, or register Saver"),
        ({"net": Model}, "register Saver"),
        ({"../up": Model()}, "file name"),
        ({"Model": Model()}, "same file name"),
    ],
)
def test_what_cannot_be_saved_is_refused_before_training(items, message):
    run, _ = quiet_run(monitor=None)
    with run, pytest.raises(ConfigError, match=message):
        run.register(**items)
