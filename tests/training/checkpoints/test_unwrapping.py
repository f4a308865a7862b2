import pytest
import torch

from resultbus.training.checkpoints.wrappers import find_wrapped, without_wrapper_keys, without_wrappers

pytestmark = pytest.mark.heavy


def test_wrappers_are_taken_off_in_any_order():
    model = torch.nn.Linear(1, 1)
    for wrapped in (torch.compile(torch.nn.DataParallel(model)), torch.nn.DataParallel(torch.compile(model))):
        assert without_wrappers(wrapped) is model
        assert find_wrapped(wrapped, lambda module: isinstance(module, torch.nn.Linear)) is model
        assert find_wrapped(wrapped, lambda module: isinstance(module, torch.nn.Conv1d)) is None


def test_a_layer_that_is_called_module_is_no_wrapper():
    model = torch.nn.ModuleDict({"module": torch.nn.Linear(1, 1)})
    assert without_wrappers(torch.compile(model)) is model
    assert without_wrapper_keys(model, {"_orig_mod.module.bias": 1}) == {"module.bias": 1}
    assert without_wrapper_keys(model.module, {"_orig_mod.module.bias": 1}) == {"bias": 1}
