"""A resumed torch loop equals an unbroken one, however its model, optimizer and data are set up."""

import pytest
import torch
from torch.optim import lr_scheduler as schedules
from torchdata.stateful_dataloader import StatefulDataLoader

from conformance.subject import torch_weights
from resultbus.training import CheckpointError, PerRank, restore, sharded, start

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")]

STEPS = 6
INPUTS = torch.linspace(-1, 1, 32).reshape(16, 2)


def new_model(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))


def start_in(folder):
    checkpoints = {"save": {"type": "every", "frequency": 1}, "keep": "last"}
    return start({"dir": folder, "resume": True, "trackers": [], "checkpoints": checkpoints})


def learn(model, *optimizers, inputs=INPUTS):
    model.zero_grad()
    model(inputs).square().mean().backward()
    for optimizer in optimizers:
        optimizer.step()


def assert_resuming_changes_nothing(job, pauses=(1, 3)):
    """`job(run, last)` trains up to that step, and returns its model."""

    def weights_after(folder, *lasts):
        for last in lasts:
            with start_in(folder) as run:
                model = job(run, last)
        return [weights.tolist() for weights in torch_weights(model)]

    assert weights_after("paused", *pauses, STEPS) == weights_after("unbroken", STEPS)


SCHEDULERS = {
    "warm-up": lambda optimizer: schedules.LambdaLR(optimizer, lambda step: (step + 1) / 8),
    "linear": lambda optimizer: schedules.LinearLR(optimizer, 0.125, total_iters=8),
    "cosine": lambda optimizer: schedules.CosineAnnealingLR(optimizer, 8),
    "one cycle": lambda optimizer: schedules.OneCycleLR(optimizer, 0.1, total_steps=8),
    "cyclic": lambda optimizer: schedules.CyclicLR(optimizer, 0.01, 0.1, 2),
    "in sequence": lambda optimizer: schedules.SequentialLR(
        optimizer, [schedules.ConstantLR(optimizer, 0.1, 2), schedules.ExponentialLR(optimizer, 0.5)], [2]
    ),
    "chained": lambda optimizer: schedules.ChainedScheduler(
        [schedules.ConstantLR(optimizer, 0.1, 4), schedules.StepLR(optimizer, 2)]
    ),
}


@pytest.mark.parametrize("registered_as", ["plain", "per rank", "sharded"])
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_scheduler_that_is_built_after_its_optimizer_was_registered(kind, registered_as):
    def job(run, last):
        model = new_model()
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        if registered_as == "sharded":
            run.register(both=sharded(model, optimizer))
        else:
            run.register(model=model, optimizer=PerRank(optimizer) if registered_as == "per rank" else optimizer)
        run.register(scheduler=(scheduler := SCHEDULERS[kind](optimizer)))
        for _ in run.steps(last):
            learn(model, optimizer)
            scheduler.step()
        return model

    assert_resuming_changes_nothing(job)


@pytest.mark.parametrize("before", ["a backward pass", "a frozen layer", "a layer is frozen later", "two optimizers"])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
def test_sharded_keeps_all_of_an_optimizers_state(before, kind):
    def job(run, last):
        model = new_model()
        parts = [model[:2], model[2:]] if before == "two optimizers" else [model]
        optimizers = [kind(part.parameters(), 0.1 / number) for number, part in enumerate(parts, 1)]
        if before == "a backward pass":
            model[0](INPUTS).sum().backward()
        model[0].requires_grad_(before != "a frozen layer")
        run.register(both=sharded(model, *optimizers))
        for step in run.steps(last):
            model[0].requires_grad_(
                {"a frozen layer": step > 2, "a layer is frozen later": step != 3}.get(before, True)
            )
            learn(model, *optimizers)
        return model

    assert_resuming_changes_nothing(job)


def test_saving_sharded_state_before_the_first_step_does_not_step_the_optimizer():
    def job(run, last):
        model = new_model()
        run.register(both=sharded(model, optimizer := torch.optim.AdamW(model.parameters(), 0.1)))
        if run.dir.name == "paused":
            run.checkpoint(0, force=True)
        for _ in run.steps(last):
            learn(model, optimizer)
        return model

    assert_resuming_changes_nothing(job, pauses=[0])


def test_sharded_state_that_the_optimizer_has_no_place_for_is_refused():
    model = new_model()
    with start_in("run") as run:
        run.register(both=sharded(model, optimizer := torch.optim.Adam(model.parameters(), amsgrad=True)))
        for _ in run.steps(1):
            learn(model, optimizer)
    with start_in("run") as run, pytest.raises(CheckpointError, match="holds 'max_exp_avg_sq'"):
        run.register(both=sharded(model, torch.optim.Adam(model.parameters())))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("pauses", [(1, 3), (4,)], ids=["inside an epoch", "at its end"])
def test_a_stateful_data_loader_leaves_the_dropout_masks_as_they_were(shuffle, pauses):
    def job(run, last):
        model = torch.nn.Sequential(new_model(), torch.nn.Dropout())
        optimizer, loader = torch.optim.SGD(model.parameters(), 0.1), StatefulDataLoader(INPUTS, 4, shuffle)
        run.register(model=model, optimizer=optimizer, loader=loader, torch=torch)
        batches = (batch for _ in range(STEPS) for batch in loader)
        for _ in run.steps(last):
            learn(model, optimizer, inputs=next(batches))
        return model

    assert_resuming_changes_nothing(job, pauses)


class WithLayerCalledModule(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.module, self.weight = new_model(seed)[0], torch.nn.Parameter(torch.randn(2))


def with_checkpointed_layer(model):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

    apply_activation_checkpointing(model, check_fn=lambda layer: isinstance(layer, torch.nn.Linear))
    return model


def with_compiled_layer(model):
    name, layer = next(model.named_children())
    setattr(model, name, torch.compile(layer))
    return model


WRAPPERS = {
    "none": lambda model: model,
    "compiled": torch.compile,
    "parallel": torch.nn.DataParallel,
    "both": lambda model: torch.compile(torch.nn.DataParallel(model)),
    "a compiled layer": with_compiled_layer,
    "activation checkpointing": with_checkpointed_layer,
}


@pytest.mark.parametrize("build", [new_model, WithLayerCalledModule])
@pytest.mark.parametrize("saved_in", WRAPPERS)
def test_weights_load_into_any_other_wrapper(build, saved_in):
    with start_in("run") as run:
        run.register(model=WRAPPERS[saved_in](saved := build(0)))
        run.checkpoint(1, force=True)
    for name, wrap in WRAPPERS.items():
        restore("run", "last", model=wrap(loaded := build(1)))
        assert str(torch_weights(loaded)) == str(torch_weights(saved)), name


def test_weights_of_another_model_are_still_refused_by_torch():
    with start_in("run") as run:
        run.register(model=torch.compile(new_model()))
        run.checkpoint(1, force=True)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*2\.weight"):
        restore("run", "last", model=new_model()[:2])
