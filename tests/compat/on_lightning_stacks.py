"""Lightning under DeepSpeed, FSDP2 and DDP, on two ranks of the CPU."""

import pytest

from resultbus.training import restore
from support.lightning import Net, weights, whole_run
from support.ranks import launch

STRATEGIES = """
    import lightning.pytorch as pl
    from torch.distributed.fsdp import fully_shard
    from support import lightning as support
    from support.frameworks import as_if_requeued

    STRATEGY = os.environ["STRATEGY"]
    dist.init_process_group("gloo")

    if STRATEGY.startswith("zero"):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Or else it would be compiled.

    class DeepSpeedOnCpu(pl.strategies.DeepSpeedStrategy):
        '''Without Lightning's demand for CUDA.'''

        root_device = torch.device("cpu", 0)

        def setup_environment(self):
            self.set_world_ranks()
            deepspeed.init_distributed("gloo", auto_mpi_discovery=False)

    def on_two_ranks():
        if STRATEGY.startswith("zero"):
            zero = {"stage": int(STRATEGY[-1]), "stage3_prefetch_bucket_size": 0}  # `weights` gathers in mid-step.
            strategy = DeepSpeedOnCpu(config={"zero_optimization": zero, "train_micro_batch_size_per_gpu": 2})
        else:
            strategy = pl.strategies.ModelParallelStrategy(2, 1) if STRATEGY == "fsdp2" else "ddp"
        return {"strategy": strategy, "devices": 2}

    def weights(module):
        if STRATEGY == "zero3":
            with deepspeed.zero.GatheredParameters(list(module.parameters())):
                return [tensor.tolist() for tensor in module.parameters()]
        return [getattr(tensor, "full_tensor", tensor.detach)().tolist() for tensor in module.parameters()]

    support.weights = weights

    class Net(support.Net):
        def configure_model(self):
            if STRATEGY == "fsdp2":
                fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def job(module, epochs=4, options={}, **config):
        return support.whole_run(module, config, max_epochs=epochs, **options, **on_two_ranks())
"""
LOADING = """
    class Still(Net):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.0)

    class BuiltLate(Still):
        def build(self):
            pass

        def configure_model(self):
            if not hasattr(self, "net"):
                Net.build(self)
                super().configure_model()

    for kind in (Still, BuiltLate):
        job(module := kind(seed=1), 1, dir=kind.__name__, from_checkpoint=restore("plain"))
        say(**{kind.__name__: module.trained})

    stopping = {"stop": {"type": "max_steps", "steps": 8}}
    run = job(trained := Net(), dir="trained", **stopping)
    run.restore("best")
    assert weights(trained) == trained.scored[2]
    run.restore(restore("plain"))
    say(restored=weights(trained))

    # DeepSpeed's own files hold objects of its classes.
    job(tuned := Still(seed=1), 1, dir="tuned", from_checkpoint=run.best_checkpoint, trust=STRATEGY != "fsdp2")
    assert tuned.trained == [trained.scored[2]] * 2

    as_if_requeued()
    with support.new_run(dir="trained", **stopping) as run:
        trainer = support.trainer_with(run.callback("lightning"), **on_two_ranks())
        try:
            trainer.fit(Net(), support.loader(), support.loader())
        except ValueError as error:
            say(refusal=str(error))
"""
RESUMING = """
    class Pausing(Net):
        pause = None

        def training_step(self, batch):
            if self.global_step + 1 == self.pause:
                signal.raise_signal(signal.SIGUSR1)
            self.log("mean", loss := self.loss(batch), on_step=False, on_epoch=True, sync_dist=True)
            return loss

    def until(pause, folder):
        (module := Pausing()).pause = pause
        batches = torch.utils.data.DataLoader(support.INPUTS, 1, shuffle=True)
        monitor = {"metric": "mean", "mode": "min"}
        run = job(module, 3, {"train": batches}, dir=folder, monitor=monitor, stop="preemption")
        return module.trained, run.best

    jobs = [until(pause, "run") for pause in (4, 6, None)]
    batches, best = until(None, "unbroken")
    assert [each for trained, _ in jobs for each in trained] == batches
    say(lengths=[len(trained) for trained, _ in jobs], best=jobs[-1][1], expected=best)
"""
SWAPPING = """
    def negate(_, module):
        for tensor in module.parameters():
            getattr(tensor, "ds_tensor", tensor).data.neg_()

    try:
        job(Net(), options={"after": [pl.callbacks.LambdaCallback(on_validation_start=negate)]})
    except ValueError as error:
        say(swapped=str(error))
"""
SHARDING = ["zero2", "zero3", "fsdp2"]


@pytest.fixture
def on_two_ranks(tmp_path):
    variables = {"DS_ACCELERATOR": "cpu", "TRITON_CACHE_DIR": tmp_path, "TORCHDYNAMO_DISABLE": 1}
    return lambda script, strategy: launch(STRATEGIES + script, STRATEGY=strategy, **variables)


@pytest.mark.parametrize("strategy", SHARDING)
def test_weights_load_into_shards_and_a_swap_that_cannot_be_saved_is_refused(strategy, on_two_ranks):
    whole_run(Net(), {"dir": "plain"})
    restore("plain", model=(source := Net(seed=1)))
    for said in on_two_ranks(LOADING + SWAPPING, strategy):
        assert said["Still"] == said["BuiltLate"] == [weights(source)] * 2
        assert said["restored"] == weights(source)
        assert "starts from step 0; to go on, pass ckpt_path" in said["refusal"]
        assert "other weights were swapped in" in said["swapped"]


@pytest.mark.parametrize("strategy", [*SHARDING, "ddp"])
def test_a_run_that_is_paused_in_and_between_epochs_equals_an_unbroken_one(strategy, on_two_ranks):
    for said in on_two_ranks(RESUMING, strategy):
        assert (said["lengths"], said["best"]) == ([4, 2, 6], pytest.approx(said["expected"]))
