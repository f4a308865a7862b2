"""A model may be loaded from a mapped file, but nothing that is restored stays tied to it."""

import functools
from pathlib import Path

import pytest
import torch

from resultbus.training import restore, start
from resultbus.training.checkpoints import mapping

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux"),
    pytest.mark.disk,
]


def layers(first=torch.nn.Linear):
    return torch.nn.Sequential(first(4, 4), torch.nn.BatchNorm1d(4))


class Assigning(torch.nn.Linear):
    @functools.wraps(torch.nn.Linear.load_state_dict)
    def load_state_dict(self, state):
        return super().load_state_dict(state, assign=True)


class Keeping(torch.nn.Linear):
    def _load_from_state_dict(self, state, prefix, *_):
        self.weight.data, self.bias.data = state[f"{prefix}weight"], state[f"{prefix}bias"]


class WithExtraState(torch.nn.Linear):
    def get_extra_state(self):
        return self.weight.detach() * 2

    def set_extra_state(self, state):
        self.kept = state.numpy()


def hooked():
    model = layers()
    model[0].register_load_state_dict_pre_hook(lambda layer, state, *_: setattr(layer, "kept", [*state.values()]))
    return model


def once_assigned():
    state = (model := layers()).state_dict()
    model.load_state_dict(state, assign=True)
    model.state_dict = lambda: state
    return model


def is_mapped():
    return f"{Path.cwd()}/run/checkpoints" in Path("/proc/self/maps").read_text()


def save(**items):
    with start({"dir": "run", "trackers": [], "checkpoints": {"keep": "last"}}) as run:
        run.register(**items)
        run.checkpoint(1, force=True)


@pytest.mark.parametrize(
    "build",
    [layers, lambda: Assigning(4, 4), lambda: layers(Keeping), lambda: layers(WithExtraState), hooked, once_assigned],
)
def test_nothing_that_is_restored_stays_mapped(build):
    saved, model, plain = build(), build(), {}
    optimizers = [torch.optim.Adam(each.parameters()) for each in (saved, model)]
    sum(parameter.sum() for parameter in saved.parameters()).backward()
    optimizers[0].step()
    save(model=saved, optimizer=optimizers[0], plain={"new": torch.ones(3)})
    restore("run", "last", model=model, optimizer=optimizers[1], plain=plain)
    assert not is_mapped()
    torch.testing.assert_close(list(model.parameters()), list(saved.parameters()), rtol=0, atol=0)
    assert (len(optimizers[1].state), plain["new"].tolist()) == (len(optimizers[0].state), [1, 1, 1])


@pytest.mark.parametrize("is_local", [True, False])
def test_only_a_file_on_a_local_disk_is_mapped(monkeypatch, is_local):
    monkeypatch.setattr(mapping, "is_on_local_disk", lambda _: is_local)
    save(model=(model := layers()))
    seen = []
    model.register_load_state_dict_post_hook(lambda *_: seen.append(is_mapped()))
    restore("run", "last", model=model)
    assert seen == [is_local]


def test_a_file_that_cannot_be_mapped_is_read(monkeypatch):
    save(model=(saved := layers()))
    monkeypatch.setattr(torch.UntypedStorage, "from_file", None)
    restore("run", "last", model=(model := layers()))
    assert torch.equal(model[0].weight, saved[0].weight)
