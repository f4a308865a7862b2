"""Dicts, lists, tensors and arrays as items."""

import random
from collections import Counter, defaultdict

import numpy as np
import pytest

from resultbus.trackers import ConfigError
from resultbus.trackers.events import FrozenDict
from resultbus.training import CheckpointError, restore, start
from support import Model, run_python


def saved(**items):
    with start({"dir": "run", "trackers": []}) as run:
        run.register(**items)
        run.checkpoint(1, force=True)
    return run


def test_a_token_count_goes_on_in_a_resumed_job():
    for steps, tokens in [(2, 200), (5, 500)]:
        progress = {"tokens": 0}
        with start({"dir": "run", "trackers": [], "resume": True}) as run:
            run.register(progress=progress)
            for _ in run.steps(steps):
                progress["tokens"] += 100
        assert progress == {"tokens": tokens}


def test_what_is_inside_is_restored_in_place_too():
    saved(
        state={"losses": [1, 2], "table": np.arange(3.0), "pair": (np.ones(2), 5), "new": {"a": None}}, order=[3, [4]]
    )
    losses, table, first, inner = [9, 9, 9], np.zeros(3), np.zeros(2), []
    state, order = {"stale": 0, "losses": losses, "table": table, "pair": (first, 0)}, [0, inner, 7]
    restore("run", "last", state=state, order=order)
    assert (losses, table.tolist(), first.tolist(), inner, order) == ([1, 2], [0, 1, 2], [1, 1], [4], [3, [4]])
    assert (list(state), state["pair"][1], state["new"]) == (["losses", "table", "pair", "new"], 5, {"a": None})
    assert state["losses"] is losses


def test_an_entry_that_cannot_hold_what_was_saved_is_replaced():
    saved(state={"a": np.ones(2), "b": np.full(2, 2.0), "grown": np.ones(4), "fixed": np.ones(1), "kind": [1]})
    shared, fixed = np.zeros(2), np.frombuffer(bytes(8))
    state = {"a": shared, "b": shared, "grown": np.zeros(0), "fixed": fixed, "kind": None}
    restore("run", "last", state=state)
    assert [list(value) for value in state.values()] == [[1, 1], [2, 2], [1] * 4, [1], [1]]


def test_kinds_of_dict_keep_their_ways():
    saved(counts=Counter(a=2), groups=defaultdict(list, a=[1]))
    counts, groups = Counter(a=5, b=1), defaultdict(list)
    restore("run", "last", counts=counts, groups=groups)
    assert (counts, groups, groups["b"]) == ({"a": 2}, {"a": [1], "b": []}, [])


def test_an_immutable_dict_inside_is_replaced():
    saved(state={"best": FrozenDict(loss=1), "first": FrozenDict(loss=2)})
    restore("run", "last", state=(state := {"best": FrozenDict(loss=9)}))
    assert state == {"best": {"loss": 1}, "first": {"loss": 2}}


@pytest.mark.parametrize("array", [np.arange(6.0).reshape(2, 3).T, np.arange(9)[::2], np.array(3), np.zeros((0, 2))])
@pytest.mark.parametrize("background", [False, True])
def test_an_array_of_any_layout(array, background):
    with start({"dir": "run", "trackers": [], "checkpoints": {"background": background}}) as run:
        run.register(array=array, large=(large := np.asfortranarray(np.random.default_rng(0).random((300, 200)))))
        run.checkpoint(1, force=True)
    restore("run", "last", array=(same := np.zeros_like(array)), large=(as_large := np.zeros((300, 200))))
    assert (same.tolist(), as_large.tolist()) == (array.tolist(), large.tolist())


def test_what_does_not_fit_is_refused_by_name():
    saved(table=np.ones(3), state={})
    with pytest.raises(
        CheckpointError, match=r"'table' is a ndarray of float64 with the shape \(2,\), but was saved as"
    ):
        restore("run", "last", table=np.ones(2))
    with pytest.raises(CheckpointError, match="'state' is a list, but was saved as a dict"):
        restore("run", "last", state=[])


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"nets": [Model()]}, "holds a Model, which restoring would replace by a copy"),
        ([random.Random()], "holds a Random"),
        ({"state": {}, "param_groups": []}, r"the result of state_dict\(\); register the object itself"),
        ((1, 2), "put it in a dict"),
    ],
)
def test_what_would_not_be_restored_is_refused_before_training(item, message):
    with pytest.raises(ConfigError, match=message):
        saved(item=item)


@pytest.mark.heavy
def test_tensors_stay_those_that_an_optimizer_holds():
    import torch

    saved(scale=torch.nn.Parameter(torch.tensor(2.0)), parts={"w": torch.ones(2, requires_grad=True), "n": 3})
    scale, weights = torch.nn.Parameter(torch.tensor(0.0)), torch.zeros(2, requires_grad=True)
    restore("run", "last", scale=scale, parts=(parts := {"w": weights}))
    assert (scale.item(), weights.tolist(), parts["w"] is weights, weights.is_leaf) == (2, [1, 1], True, True)
    with pytest.raises(ConfigError, match="register the object itself"):
        restore("run", "last", parts=torch.nn.Linear(1, 1).state_dict())


@pytest.mark.heavy
def test_a_flax_train_state_resumes_with_its_devices_and_gives_its_weights():
    run_python("""
        import os, warnings
        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
        import jax, jax.numpy as jnp, numpy as np, optax, pytest
        from flax.training.train_state import TrainState
        from safetensors.numpy import load_file
        from resultbus.training import CheckpointError, export_weights, restore, start

        spread = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.sharding.PartitionSpec("x"))

        def job(folder, steps):
            params = {"w": jax.device_put(jnp.ones(4), spread), "half": jnp.ones(2, jnp.bfloat16)}
            train = TrainState.create(apply_fn=lambda: None, params=params, tx=optax.adam(0.1))
            state = {"train": train, "key": jax.random.key(0)}
            with start({"dir": folder, "resume": True, "trackers": [], "checkpoints": {"background": True}}) as run:
                run.register(state=state)
                assert state["train"].params["w"].sharding == spread
                for _ in run.steps(steps):
                    state["key"], key = jax.random.split(state["key"])
                    noise = jax.tree.map(lambda w: jax.random.normal(key, w.shape, w.dtype), params)
                    state["train"] = state["train"].apply_gradients(grads=noise)
            return state["train"]

        job("broken", 2)
        resumed, unbroken = job("broken", 5), job("unbroken", 5)
        assert [*map(np.ndarray.tobytes, map(np.asarray, jax.tree.leaves(resumed)))] == [
            *map(np.ndarray.tobytes, map(np.asarray, jax.tree.leaves(unbroken)))
        ]
        with pytest.raises(CheckpointError, match="a JAX structure in 'state' differs from the saved one"):
            restore("broken", "last", state={})
        with pytest.warns(match="left out"):
            export_weights("broken", "w.safetensors", which="last", item="state")
        found = load_file("w.safetensors")
        for name, value in resumed.params.items():
            exported = found[f"train.params.{name}"]
            assert (exported.dtype, exported.tolist()) == (value.dtype, value.tolist())
    """)
