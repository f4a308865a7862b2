"""Tensors that are not on the CPU."""

import pytest
import torch

from resultbus.trackers import InvalidValueError, MemoryTracker
from support.tensors import Waits, accelerator

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def device():
    return accelerator()


@pytest.mark.parametrize("types", [[torch.float32], [torch.bfloat16, torch.float64, torch.int64, torch.bool]], ids=str)
def test_several_tensors_on_one_device_wait_once_and_keep_their_exact_values(device, types):
    tensors = {f"{dtype}/{n}": torch.tensor([[n * 1000.1]]).to(dtype) for dtype in types for n in range(3)}
    on_device = {key: tensor.to(device) for key, tensor in tensors.items()}
    loss = torch.tensor(2.0, device=device, requires_grad=True) ** 2
    tracker = MemoryTracker()
    with Waits() as waits:
        tracker.log_metrics({"plain": 1, **on_device, "nested": {"loss": loss, "cpu": torch.tensor(3)}})
    assert waits.count == 1
    expected = {"plain": 1} | {key: t.item() for key, t in tensors.items()} | {"nested/loss": 4, "nested/cpu": 3}
    assert list(tracker.events[-1].metrics.items()) == list(expected.items())


def test_what_cannot_be_fetched_is_refused_by_name_and_the_rest_is_logged(device):
    tracker, one = MemoryTracker(), torch.ones(1, device=device)
    with pytest.raises(InvalidValueError, match=r"'many' is a Tensor of shape \(2,\).*'no_data'"):
        tracker.log_metrics({"a": one, "many": torch.ones(2, device=device), "no_data": one.to("meta"), "b": one})
    assert tracker.events[-1].metrics == {"a": 1, "b": 1}


@pytest.mark.parametrize("tensor", [torch.ones(3, device="meta"), torch.eye(2).to_sparse()], ids=["meta", "sparse"])
def test_a_param_whose_numbers_cannot_be_listed_is_stored_as_its_text(tensor):
    tracker = MemoryTracker()
    tracker.log_params({"weight": tensor, "lr": 0.1})
    assert tracker.params == {"weight": str(tensor), "lr": 0.1}
