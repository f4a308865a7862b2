"""What a Lightning checkpoint holds, and every way of loading it."""

import copy
import threading
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from safetensors.torch import load_file

from resultbus.trackers import ConfigError
from resultbus.training import CheckpointError, follow_checkpoints, restore
from support import kept
from support.cli import resultbus
from support.frameworks import as_if_requeued
from support.lightning import Net, fit, loader, new_run, stored, trainer_with, weights, whole_run
from support.ranks import launch

pytestmark = pytest.mark.heavy

KEEP_ALL = {"checkpoints": {"save": "best", "keep": {"type": "last", "keep": 99}}}
# Lightning has WeightAveraging from 2.6 on.
AVERAGERS = [getattr(pl.callbacks, name) for name in ["WeightAveraging"] if hasattr(pl.callbacks, name)]


def listed(state):
    return [tensor.tolist() for tensor in state.values()]


def exported():
    """What `resultbus weights` writes for the best of a `Net`."""
    resultbus("weights", "run", "-o", "best.safetensors")
    tensors = load_file("best.safetensors")
    return [tensors[key].tolist() for key in Net().state_dict()]


class EverBetter(Net):
    def score(self):
        return -float(self.global_step)


def negate(module):
    """Stands for swapping averaged weights in, and out again."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.neg_()


class Swapping(EverBetter):
    on_validation_start = on_validation_end = negate


class SwappingWithTheMode(EverBetter):
    on_validation_model_eval = on_validation_model_train = negate


class Swapper(pl.Callback):
    def on_validation_start(self, trainer, module):
        negate(module)

    on_validation_end = on_validation_start


@pytest.mark.parametrize(("kind", "others"), [(Swapping, []), (SwappingWithTheMode, []), (EverBetter, [Swapper()])])
def test_weights_that_are_swapped_in_to_validate_are_restored_and_the_raw_ones_train_on(kind, others):
    options = {"after": others, "val_check_interval": 2}
    run = whole_run(module := kind(), KEEP_ALL, max_epochs=2, **options)
    assert module.scored[0] != module.trained[1]
    assert [listed(stored(each)["state_dict"]) for each in run.checkpoints] == module.scored
    assert (run.restore("best").step, weights(module), exported()) == (8, module.scored[-1], module.scored[-1])

    whole_run(resumed := kind(seed=1), KEEP_ALL, max_epochs=3, **options)
    whole_run(unbroken := kind(), {"dir": "unbroken"}, max_epochs=3, **options)
    assert resumed.trained == unbroken.trained[8:]


class Exchanging(EverBetter):
    """It holds the other weights itself, and has the two sets change places."""

    def build(self):
        super().build()
        self.other = copy.deepcopy(self.net).requires_grad_(False)

    def exchange(self):
        for one, other in zip(self.net.parameters(), self.other.parameters(), strict=True):
            one.data, other.data = other.data, one.data

    on_validation_start = on_validation_end = exchange


def test_a_module_that_exchanges_two_sets_of_its_own_scores_the_same_after_a_load():
    with new_run() as run:
        fit(run, module := Exchanging(), max_epochs=1).validate(module, loader(), "best", verbose=False)
    assert module.scored[0] == module.scored[1] != module.trained[-1]


@pytest.mark.parametrize("averager", AVERAGERS)
def test_an_average_that_is_updated_after_the_validation_is_saved_as_it_was_scored(averager):
    class ByEpoch(averager):
        def should_update(self, step_idx=None, epoch_idx=None):
            return epoch_idx is not None

    whole_run(unbroken := Net(), {"dir": "unbroken"}, before=[ByEpoch()], max_epochs=5)
    whole_run(Net(), before=[ByEpoch()])
    with new_run() as run:
        trainer = fit(run, resumed := Net(seed=1), before=[ByEpoch()], max_epochs=5)
        final = weights(resumed)
        trainer.test(resumed, loader(), "best", verbose=False)
    assert (resumed.scored, final) == (unbroken.scored[4:], weights(unbroken))
    assert resumed.tested[0] == exported() == unbroken.scored[2]

    as_if_requeued()
    whole_run(idle := Net(seed=1), before=[ByEpoch()], max_epochs=5)
    assert weights(idle) == final


@pytest.mark.parametrize("averager", AVERAGERS)
def test_with_weight_averaging_the_scored_weights_are_restored_and_the_raw_ones_train_on(averager):
    whole_run(unbroken := Net(), {"dir": "unbroken"}, before=[averager()], max_epochs=5, val_check_interval=2)
    whole_run(first := Net(), before=[averager()], val_check_interval=2)
    with new_run() as run:
        trainer = fit(run, resumed := Net(seed=1), before=[averager()], max_epochs=5, val_check_interval=2)
        assert (resumed.trained, resumed.scored) == (unbroken.trained[16:], unbroken.scored[8:])
        assert run.restore("best").step == 10
        trainer.validate(resumed, loader(), verbose=False)
    assert weights(resumed) == resumed.scored[-1] == first.scored[4] == exported() != first.trained[9]


@pytest.mark.parametrize("averager", AVERAGERS)
def test_weight_averaging_starts_from_the_weights_of_from_checkpoint(averager):
    class Late(averager):
        def should_update(self, **_):
            return False

    best = whole_run(old := Net(), {"dir": "old"}).best_checkpoint
    whole_run(new := Net(seed=1), {"from_checkpoint": best}, before=[Late()], max_epochs=1)
    assert new.scored == [old.scored[2]]


@pytest.mark.parametrize("place", ["before", "after"])
def test_the_average_that_swa_puts_in_after_training_is_a_last_step_without_a_score(place):
    def job(module):
        return whole_run(module, **{place: [StochasticWeightAveraging(0.01, swa_epoch_start=2)]})

    run = job(module := EverBetter())
    average = weights(module)
    assert (run.restore("best").step, weights(module)) == (16, module.scored[-1])
    assert (run.restore("last").step, weights(module)) == (17, average) != (17, module.scored[-1])

    as_if_requeued()
    assert (kept(job(again := EverBetter(seed=1))), again.trained, weights(again)) == ([16, 17], [], average)


def test_after_swas_average_a_longer_job_trains_on_from_the_raw_weights():
    whole_run(first := Net(), before=[StochasticWeightAveraging(0.01, swa_epoch_start=2)])
    swa = StochasticWeightAveraging(0.01, swa_epoch_start=2)
    run = whole_run(Net(seed=1), before=[swa], after=[seen := Starting()], max_epochs=5)
    assert (seen.weights, kept(run)) == (first.trained[-1], [12, 22])


def test_swas_extra_epoch_for_batch_norm_is_scored_and_saved():
    class Normed(EverBetter):
        def build(self):
            self.net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))

    run = whole_run(module := Normed(), before=[StochasticWeightAveraging(0.01, swa_epoch_start=2)])
    run.restore("best")
    assert (len(module.scored), weights(module)) == (5, module.scored[-1])


def test_async_checkpoint_io_gives_whole_checkpoints_and_still_serves_lightnings_own():
    writers = {}

    class Noting(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, **options):
            writers[Path(path).name] = threading.current_thread()
            super().save_checkpoint(checkpoint, path, **options)

    theirs = {"after": [ModelCheckpoint("theirs", "own")], "enable_checkpointing": True}
    run = whole_run(module := Net(), plugins=[AsyncCheckpointIO(Noting())], **theirs)
    assert writers["model.ckpt"] is threading.current_thread() is not writers["own.ckpt"]
    assert (run.restore("best").step, weights(module)) == (12, module.scored[2])


def test_a_plugin_with_a_format_of_its_own_reads_what_it_wrote():
    class Boxed(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, **_):
            super().save_checkpoint({"box": checkpoint}, path)

        def load_checkpoint(self, path, **_):
            return super().load_checkpoint(path)["box"]

    whole_run(module := Net(), plugins=[Boxed()]).restore("best")
    assert weights(module) == module.scored[2]


class WithOwnState(Net):
    epoch = None

    def on_save_checkpoint(self, checkpoint):
        checkpoint["own"] = self.current_epoch + 1

    def on_load_checkpoint(self, checkpoint):
        self.epoch = checkpoint["own"]


class WithoutItsFrozenPart(Net):
    def build(self):
        super().build()
        self.register_buffer("frozen", torch.ones(1))
        self.strict_loading = False

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["frozen"]


class BuiltLate(Net):
    def build(self):
        self.net = None

    def configure_model(self):
        if self.net is None:
            Net.build(self)


class CompiledLate(Net):
    def configure_model(self):
        self.net.compile(backend="eager")
        self.net[1] = torch.compile(self.net[1], backend="eager")


class WithPath(Net):
    def __init__(self, seed=0, folder=Path("data")):
        super().__init__(seed)
        self.save_hyperparameters()


class Starting(pl.Callback):
    def on_train_start(self, trainer, module):
        self.weights, self.optimizer_state = weights(module), dict(trainer.optimizers[0].state)


def first_weights(module, source, **options):
    """The weights from which `module` trains in a new run with `from_checkpoint`."""
    whole_run(module, {"dir": "tuned", "from_checkpoint": source}, after=[seen := Starting()], max_epochs=1, **options)
    assert seen.optimizer_state == {}
    return seen.weights


@pytest.mark.parametrize("kind", [WithOwnState, WithoutItsFrozenPart, BuiltLate, CompiledLate, WithPath])
def test_each_way_of_loading_does_what_lightning_does(kind):
    run = whole_run(trained := kind())
    run.restore("best")
    restore("run", model=(alone := kind(seed=1)))
    assert next(follow_checkpoints("run", model=(following := kind(seed=1)))).step == 12
    started_from = first_weights(tuned := kind(seed=1), run.best_checkpoint)
    assert weights(trained) == weights(alone) == weights(following) == started_from == trained.scored[2]
    if kind is WithOwnState:
        assert [module.epoch for module in (trained, alone, following, tuned)] == [3] * 4


def test_from_checkpoint_comes_after_a_setup_that_initialises_the_layers():
    class Initialising(Net):
        def setup(self, stage):
            self.net[0].reset_parameters()

    best = whole_run(old := Net()).best_checkpoint
    assert first_weights(Initialising(), best) == old.scored[2]


def test_from_checkpoint_comes_before_a_setup_that_replaces_the_head():
    class NewHead(Net):
        def setup(self, stage):
            self.net[1] = torch.nn.Linear(2, 5)

    best = whole_run(old := Net()).best_checkpoint
    assert first_weights(NewHead(seed=1), best)[:2] == old.scored[2][:2]


def test_weights_that_fit_nothing_are_an_error():
    class Renamed(Net):
        def build(self):
            self.other = torch.nn.Linear(2, 1)

    best = whole_run(Net()).best_checkpoint
    with (
        pytest.raises(RuntimeError, match="Missing key"),
        new_run(dir="new", from_checkpoint=best, monitor=None) as run,
    ):
        fit(run, Renamed())
    (lenient := Renamed()).strict_loading = False
    with pytest.raises(CheckpointError, match="nothing was loaded"):
        restore("run", model=lenient)
    with (
        pytest.raises(CheckpointError, match="nothing was loaded"),
        new_run(dir="lenient", from_checkpoint=best, monitor=None) as run,
    ):
        fit(run, lenient)
    with pytest.raises(ConfigError, match="has to be the LightningModule"):
        restore("run", model={})


def test_a_module_that_hides_its_weights_from_its_state_dict_still_gets_them():
    class Frozen(Net):
        def state_dict(self, *args, **kwargs):
            return {}

    whole_run(trained := Net())
    (frozen := Frozen(seed=1)).strict_loading = False
    restore("run", "last", model=frozen)
    assert all(map(torch.equal, frozen.parameters(), trained.parameters()))


def test_the_hooks_of_a_module_inside_a_wrapper_and_of_the_other_package_are_called():
    import pytorch_lightning

    class OfOldName(pytorch_lightning.LightningModule):
        build, on_load_checkpoint = Net.build, WithOwnState.on_load_checkpoint

    whole_run(trained := WithOwnState())
    (old := OfOldName()).build()
    for module in (WithOwnState(seed=1), old):
        restore("run", model=torch.nn.DataParallel(torch.compile(module, backend="eager")))
        assert (module.epoch, weights(module)) == (3, trained.scored[2])


@pytest.mark.parametrize(("first", "second"), [(WithPath, WithPath), (Net, CompiledLate), (CompiledLate, Net)])
def test_the_documented_resume_takes_any_hparams_and_other_wrappers(first, second):
    whole_run(unbroken := Net(), {"dir": "unbroken"}, max_epochs=2)
    whole_run(first(), max_epochs=1)
    whole_run(resumed := second(seed=1), {"may_change": ["seed"]}, max_epochs=2)
    assert resumed.trained == unbroken.trained[4:]


def test_a_file_that_is_not_the_runs_is_unpickled_no_further_than_lightning_would():
    other = whole_run(WithPath(), {"dir": "other"}, max_epochs=1).best_checkpoint.path / "lightning/model.ckpt"
    asked = []

    class Noting(TorchCheckpointIO):
        def load_checkpoint(self, path, **_):
            asked.append(path)
            return torch.load(path)

    with pytest.raises(Exception, match="Weights only load failed"), new_run(monitor=None) as run:
        trainer_with(run.callback("lightning"), plugins=[Noting()]).fit(WithPath(), loader(), ckpt_path=other)
    assert asked == [other]


def test_ckpt_path_best_and_last_are_the_runs_also_after_it_has_ended():
    with new_run() as run:
        trainer = fit(run, module := WithPath(), limit_test_batches=1)
        trainer.test(dataloaders=loader(), ckpt_path="best", verbose=False)
    trainer.test(module, loader(), ckpt_path="last", verbose=False)
    trainer.test(dataloaders=loader(), verbose=False)
    assert (module.tested, kept(run)) == ([module.scored[epoch] for epoch in (2, 3, 2)], [12, 16])

    file = run.best_checkpoint.path / "lightning/model.ckpt"
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    with pytest.raises(CheckpointError, match=r"model\.ckpt"):
        trainer.test(module, loader(), ckpt_path="best")


def test_ckpt_path_best_without_a_best_is_an_error():
    with new_run(monitor=None) as run, pytest.raises(CheckpointError, match="has a monitored value"):
        fit(run, Net(), max_epochs=1).test(dataloaders=loader(), ckpt_path="best")


def test_ckpt_path_best_stays_that_of_a_model_checkpoint():
    with new_run() as run:
        theirs = ModelCheckpoint("theirs", monitor="val_loss", mode="max")
        trainer = fit(run, module := Net(), after=[theirs], enable_checkpointing=True, limit_test_batches=1)
        trainer.test(dataloaders=loader(), ckpt_path="best", verbose=False)
    assert module.tested == [module.scored[0]]


# Lightning has ModelParallelStrategy from 2.3 on. The FSDPStrategy of 2.2 needs a GPU.
SHARDED = """
    from lightning.pytorch.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard
    from support import lightning as support
    from support.frameworks import as_if_requeued

    support.weights = weights = lambda module: [
        getattr(tensor, "full_tensor", tensor.detach)().tolist() for tensor in module.state_dict().values()
    ]

    class Sharded(support.Net):
        epoch = None

        def __init__(self, seed=0, folder=pathlib.Path("data"), shards=True):
            super().__init__(seed)
            self.save_hyperparameters()

        def configure_model(self):
            if self.hparams.shards:
                fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        def on_save_checkpoint(self, checkpoint):
            checkpoint["own"] = self.current_epoch + 1

        def on_load_checkpoint(self, checkpoint):
            self.epoch = checkpoint["own"]

        def on_train_start(self):
            self.began_with = weights(self), self.trainer.optimizers[0].param_groups[0]["lr"]

    def job(module, epochs, as_folder=True, **config):
        strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=as_folder)
        # Without sharding nothing keeps the ranks' weights the same, unless their batches are.
        options = {"devices": 2, "max_epochs": epochs, "use_distributed_sampler": module.hparams.shards}
        return support.whole_run(module, config, strategy=strategy, **options)

    class Slower(Sharded):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.001)

    for name, options, shards in [("folder", {}, True), ("file", {"as_folder": False}, True), ("whole", {}, False)]:
        run = job(trained := Sharded(shards=shards), 4, dir=name, **options)
        run.restore("best")
        assert (trained.epoch, weights(trained)) == (3, trained.scored[2]), name
        job(tuned := Slower(1, shards=shards), 1, dir=f"{name} tuned", from_checkpoint=run.best_checkpoint)
        assert (tuned.epoch, tuned.began_with) == (3, (trained.scored[2], 0.001)), name
        say(**{name: trained.scored[2]})
        if name == "folder":
            job(Sharded(), 2, dir="broken")
            job(resumed := Sharded(1), 4, dir="broken", may_change=["seed"])
            assert resumed.trained == trained.trained[4:]  # Each rank has two batches an epoch.

    whole = support.Net()
    restore("plain", model=whole)
    job(tuned := Slower(1), 1, dir="from plain", from_checkpoint=restore("plain"))
    assert tuned.began_with == (weights(whole), 0.001)

    stopping = {"dir": "stopped", "stop": {"type": "max_steps", "steps": 4}}
    assert job(Sharded(), 4, **stopping).stop.step == 4
    as_if_requeued()
    with support.new_run(**stopping) as run:
        trainer = support.trainer_with(run.callback("lightning"), strategy=ModelParallelStrategy(2, 1), devices=2)
        try:
            trainer.fit(Sharded(), support.loader(), support.loader())
        except ValueError as error:
            say(refusal=str(error))
"""


@pytest.mark.parametrize("script", [SHARDED] if hasattr(pl.strategies, "ModelParallelStrategy") else [])
def test_a_sharded_checkpoint_loads_on_its_ranks_and_into_one_process(script):
    whole_run(WithOwnState(seed=2), {"dir": "plain"})
    best, _ = launch(script)
    assert "starts from step 0; to go on, pass ckpt_path" in best["refusal"]
    for name in ("folder", "file", "whole"):
        checkpoint = restore(name, model=(module := WithOwnState()))
        assert (checkpoint.path / "lightning/model.ckpt").is_dir() == (name != "file")
        assert (module.epoch, weights(module)) == (3, best[name])
    assert first_weights(Net(), restore("folder")) == best["folder"]
