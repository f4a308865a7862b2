"""The generators and the tensors of accelerators. The devices are stand-ins."""

import pytest
import torch

from resultbus.training import start
from resultbus.training.checkpoints import generators

pytestmark = pytest.mark.heavy


def begin(folder="run"):
    return start({"dir": folder, "resume": True, "trackers": []})


def add_device(monkeypatch, kind):
    """Give torch one device of this kind, and return its generator."""
    generator, device = torch.Generator(), getattr(torch, kind)
    if kind == "mps":
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
        monkeypatch.setattr(device, "_default_mps_generator", generator)
    else:
        monkeypatch.setattr(device, "device_count", lambda: 1)
        monkeypatch.setattr(device, "is_initialized", lambda: True)
        monkeypatch.setattr(device, "init", lambda: None)
        monkeypatch.setattr(device, "get_rng_state_all", lambda: [generator.get_state()])
        monkeypatch.setattr(device, "set_rng_state_all", lambda states: generator.set_state(*states))
    return generator


def draw(generator, folder, last, **items):
    generator.manual_seed(0)
    with begin(folder) as run:
        run.register(state={}, **items)
        return [torch.rand(1, generator=generator).item() for _ in run.steps(last)]


@pytest.mark.parametrize("kind", ["cuda", "xpu", "mps"])
def test_a_resumed_job_draws_on_a_device_what_an_unbroken_one_does(monkeypatch, kind):
    with monkeypatch.context() as patch:
        generator = add_device(patch, kind)
        assert draw(generator, "run", 2) + draw(generator, "run", 4) == draw(generator, "unbroken", 4)
    assert len(draw(generator, "run", 5)) == 1  # This job has no such device.


def test_a_checkpoint_from_before_xpu_and_mps_were_saved_still_loads(monkeypatch):
    def earlier_states(states=generators._states):
        return {name: state for name, state in states().items() if name != "torch_devices"}

    class EarlierTorch:
        def state_dict(self):
            return {"cpu": torch.get_rng_state(), "cuda": []}

        def load_state_dict(self, state): ...

    with monkeypatch.context() as patch:
        patch.setattr(generators, "_states", earlier_states)
        first = draw(torch.default_generator, "run", 2, torch=EarlierTorch())
    add_device(monkeypatch, "xpu")
    add_device(monkeypatch, "mps")
    resumed = draw(torch.default_generator, "run", 4, torch=torch)
    assert first + resumed == draw(torch.default_generator, "unbroken", 4)


class Assigns:
    value = None

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


@pytest.mark.parametrize(("gpus", "device"), [(2, "cuda:1"), (1, "cuda"), (0, None)])
def test_a_tensor_that_has_no_place_to_be_copied_into_goes_back_to_its_device(monkeypatch, gpus, device):
    def job(last, state, item):
        with begin() as run:
            run.register(state=state, item=item, model=torch.nn.Linear(1, 1))
            list(run.steps(last))

    def to(tensor, target):
        moved[tensor.item()] = str(target)
        return tensor

    moved, item = {}, Assigns()
    item.value = torch.tensor(4.0)
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:1")
        job(1, {"none": torch.tensor(1.0), "empty": [torch.tensor(2.0)], "filled": torch.tensor(3.0)}, item)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.Tensor, "to", to)
    job(1, state := {"none": None, "empty": [], "filled": torch.tensor(0.0)}, item := Assigns())
    assert (state, item.value) == ({"none": 1, "empty": [2], "filled": 3}, 4)
    assert moved == (dict.fromkeys([1, 2, 4], device) if device else {})
