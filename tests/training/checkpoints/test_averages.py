"""Averaged and swapped weights in a loop of the user's own."""

import gc

import pytest
import torch
from safetensors.torch import load_file
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from resultbus.trackers import ConfigError, StepError
from resultbus.training import export_weights, restore, start
from support.cli import resultbus

pytestmark = pytest.mark.heavy

INPUTS = torch.linspace(-1, 1, 6)[:, None]


class Net(torch.nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(1, 1)


class Swapping(torch.optim.SGD):
    """Like the optimizers of the package schedulefree, it has the model hold the average only in eval mode."""

    def __init__(self, parameters):
        super().__init__(parameters, 0.2)
        self.param_groups[0]["train_mode"] = False

    def train(self, mode=True):
        (group,) = self.param_groups
        for parameter in group["params"] if group["train_mode"] != mode else ():
            state = self.state[parameter]
            parameter.data, state["other"] = state.get("other", parameter.data.clone()), parameter.data
        group["train_mode"] = mode

    def eval(self):
        self.train(False)

    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["other"].lerp_(parameter.data, 0.5)


def update(model, optimizer):
    optimizer.zero_grad()
    (model(INPUTS) - 3 * INPUTS).pow(2).mean().backward()
    optimizer.step()


def score(model):
    """Training goes past the weights that this is best for."""
    return (model(INPUTS) - 1.2 * INPUTS).pow(2).mean().item()


def new_run(folder="run", **config):
    return start(
        {"dir": folder, "resume": True, "trackers": [], "monitor": {"metric": "val/loss", "mode": "min"}} | config
    )


def exported_score(**options):
    export_weights("run", "out.safetensors", **options)
    model = Net()
    model.load_state_dict(load_file("out.safetensors"))
    return score(model)


def with_average(steps, folder="run", items=lambda average: {"ema": average}, averaging=None, **config):
    model = Net()
    average, optimizer = AveragedModel(model, multi_avg_fn=averaging), torch.optim.SGD(model.parameters(), 0.2)
    with new_run(folder, **config) as run:
        run.register(model=model, optimizer=optimizer, **items(average))
        for _ in run.steps(steps):
            update(model, optimizer)
            average.update_parameters(model)
            run.log_metrics({"val/loss": score(average)})
    return run, model, average


@pytest.fixture(autouse=True)
def no_average_of_an_earlier_test():
    gc.collect()


@pytest.mark.parametrize("averaging", [None, get_ema_multi_avg_fn(0.5)], ids=["swa", "ema"])
def test_the_average_that_was_scored_comes_back_and_training_goes_on_from_the_other_weights(averaging):
    _, *unbroken = with_average(8, "unbroken", averaging=averaging)
    with_average(2, averaging=averaging)
    run, model, average = with_average(8, averaging=averaging)
    assert [score(model), score(average)] == list(map(score, unbroken))
    assert run.restore("best").step < 8
    restore("run", ema=(plain := Net()))
    assert score(average) == score(plain) == exported_score(item="ema") == run.best.value != score(model)


def test_an_export_does_not_guess_which_of_the_two_was_scored():
    run, model, _ = with_average(2)
    with pytest.raises(ConfigError, match="has both 'model' and its average 'ema'"):
        export_weights("run", "out.safetensors")
    assert "--item: " in resultbus("weights", "run", "-o", "out.safetensors", status=2).err
    run.restore("best")
    assert exported_score(item="model") == score(model)


def test_an_average_that_is_not_registered_is_refused_at_the_first_evaluation_with_the_step_saved():
    with pytest.raises(StepError, match="an AveragedModel of the registered model"):
        with_average(8, items=lambda average: {})
    assert restore("run", "last").step == 1


class Holder:
    def __init__(self, average):
        self.state_dict, self.load_state_dict = average.state_dict, average.load_state_dict


@pytest.mark.parametrize("hold", [Holder, torch.nn.Sequential])
def test_an_average_may_be_inside_an_item(hold):
    assert with_average(2, items=lambda average: {"held": hold(average)})[0].best.step == 2


def test_a_keeper_that_would_drop_the_average_is_refused():
    with pytest.raises(StepError, match="keeps 'model' and drops its average 'ema'"):
        with_average(8, "refused", checkpoints={"keep": {"type": "best", "items": ["model"]}})
    run, *_ = with_average(8, checkpoints={"keep": {"type": "best", "items": ["ema"]}})
    assert exported_score(item="ema") == run.best.value


def with_swapping(steps, folder="run", *, swaps_back=False):
    optimizer = Swapping((model := Net()).parameters())
    with new_run(folder) as run:
        run.register(model=model, optimizer=optimizer)
        for _ in run.steps(steps):
            optimizer.train()
            update(model, optimizer)
            optimizer.eval()
            run.log_metrics({"val/loss": score(model)})
            optimizer.train(swaps_back)
    return run, model


def test_swapped_weights_are_saved_as_they_were_scored_and_resumed_as_they_were_trained():
    with_swapping(2)
    run, model = with_swapping(8)
    assert score(model) == score(with_swapping(8, "unbroken")[1])
    assert run.restore("best").step < 8
    assert score(model) == exported_score() == run.best.value


def test_swapping_back_before_the_step_ends_is_refused_with_nothing_lost():
    with pytest.raises(StepError, match="schedule-free optimizer is in train mode"):
        with_swapping(8, swaps_back=True)
    run, model = with_swapping(8)
    assert (run.resumed_step, score(model)) == (1, score(with_swapping(8, "unbroken")[1]))
