"""Another run is data: opening it imports and runs nothing that its files name."""

import argparse
import codecs
import datetime
import decimal
import io
import json
import pickle
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from resultbus.listeners import MetricSelection
from resultbus.policies import Stop
from resultbus.trackers import ConfigError, ConsoleTracker, CSVTracker, MultiTracker
from resultbus.training import (
    CheckpointError,
    PerRank,
    Saver,
    export_weights,
    follow_checkpoints,
    reopen,
    restore,
    sharded,
    start,
)
from resultbus.training.checkpoints import unpickling
from support import contents, train
from support.cli import resultbus
from support.payloads import Call, has_run, payload

CHECKPOINT = Path("theirs/checkpoints/step-00000001")


class Pair(NamedTuple):
    first: object
    second: object


def their_run(config=None, **items):
    with start({"dir": "theirs", "trackers": []} | (config or {})) as run:
        run.register(**items)
        run.checkpoint(1, force=True)


def by_restore(trust, **items):
    restore("theirs", "last", trust=trust, **items)


def by_following(trust, **items):
    list(follow_checkpoints("theirs", trust=trust, **items))


def by_from_checkpoint(trust, **items):
    with start({"dir": f"mine-{trust}", "trackers": [], "from_checkpoint": CHECKPOINT, "trust": trust}) as run:
        run.register(**items)


def by_run_restore(trust, **items):
    with start({"dir": f"mine-{trust}", "trackers": []}) as run:
        run.register(**items)
        run.restore(CHECKPOINT, trust=trust)


def by_run_restore_and_config(trust, **items):
    with start({"dir": f"mine-{trust}", "trackers": [], "trust": trust}) as run:
        run.register(**items)
        run.restore(CHECKPOINT)


@pytest.fixture
def importable(tmp_path, monkeypatch):
    """The module `theirs_code`, whose import leaves the mark."""
    Path("theirs_code.py").write_text(
        "import os, resultbus.trackers as t\nos.mkdir('ran')\nclass Tracker(t.MemoryTracker): pass\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("theirs_code", None)


@pytest.mark.parametrize(
    "load", [by_restore, by_following, by_from_checkpoint, by_run_restore, by_run_restore_and_config]
)
@pytest.mark.parametrize("wrap", [lambda item: item, PerRank], ids=["plain", "per rank"])
def test_more_than_data_is_refused_by_name_with_nothing_loaded_and_trust_loads_it(load, wrap):
    their_run({"trust": True}, model={"w": 1}, extra=wrap({"object": payload()}))
    assert "trust: true" in Path("theirs/config.yaml").read_text()
    model, extra = {}, {}

    with pytest.raises((CheckpointError, ConfigError), match=r"extra.* holds os\.makedirs, .*trust=True"):
        load(False, model=model, extra=wrap(extra))
    assert (model, extra, has_run()) == ({}, {}, False)

    load(True, model=model, extra=wrap(extra))
    assert (model, extra, has_run()) == ({"w": 1}, {"object": None}, True)


def test_the_items_that_are_data_load_beside_one_that_is_not():
    their_run(model={"w": 1}, extra={"object": payload()})
    restore("theirs", "last", model=(model := {}))
    with start({"dir": "mine", "trackers": [], "from_checkpoint": CHECKPOINT, "resume_items": ["model"]}) as run:
        run.register(model=(other := {}))
    assert (model, other, has_run()) == ({"w": 1}, {"w": 1}, False)


def test_a_run_trusts_its_own_checkpoints():
    their_run(extra={"object": payload()})
    with start({"dir": "theirs", "trackers": [], "resume": True}) as run:
        run.register(extra={})
        Path("ran").rmdir()
        run.restore("last")
    assert has_run()


def test_only_true_is_trust():
    with pytest.raises(ConfigError, match="trust: expected True or False"):
        restore("theirs", trust="false")


def plain_data():
    return {
        "containers": [OrderedDict(a=1), defaultdict(list, a=[1]), Counter("aab"), deque([1], 3), {1}, frozenset([2])],
        "scalars": [1j, b"", b"\xff" * 100_000, bytearray(b"a"), range(3), slice(2), decimal.Decimal("0.1"), Path("a")],
        "times": [
            datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc),
            datetime.timedelta(1),
            datetime.date(2020, 1, 2),
        ],
        "records": [argparse.Namespace(a=1), Pair(1, 2), Stop(1, "reason", "message")],
        "numbers": [np.float32(1), np.str_("a"), np.dtype("i2"), np.datetime64(1, "s")],
        "arrays": [np.arange(50_000), np.eye(4)[::2], np.array(["a", None]), np.zeros(2, "i4,(2,)f4"), np.array(["a"])],
    }


def test_plain_data_and_arrays_need_no_trust():
    their_run(state=plain_data())
    restore("theirs", "last", state=(state := {}))
    assert repr(state) == repr(plain_data())


@pytest.mark.parametrize(
    "stored",
    [
        pytest.param(b"ctheirs_code\nTracker\n.", id="a module"),
        pytest.param(b"cresultbus.cli.__main__\napp\n.", id="one of our modules"),
        pytest.param(b"cresultbus.trackers.events\nPath\n.", id="what our module has imported"),
        pytest.param(b"\x80\x04\x8c\x05numpy\x8c\x0edtype.__init__\x93.", id="an attribute"),
        pytest.param(b"cargparse\nNamespace\n(N}Vmark\nI1\nstb.", id="changing a class"),
        pytest.param(pickle.dumps(Call(getattr, Path("ran"), "mkdir")), id="getattr"),
        pytest.param(pickle.dumps(Call(codecs.encode, "a", "rot13")), id="a codec"),
        pytest.param(pickle.dumps(Call(np.ndarray, (1,), "O", bytes(8))), id="bytes as pointers"),
        pytest.param(
            pickle.dumps(Call(np.dtype, "O8", False, True, state=(3, "|", None, None, None, -1, -1, 0))),
            id="a dtype that hides its pointers",
        ),
    ],
)
def test_what_only_looks_like_data_is_refused(stored, importable):
    with unpickling.allowing("data"), pytest.raises(CheckpointError, match="trust=True"):
        unpickling.load(io.BytesIO(stored))
    assert not has_run()
    assert not hasattr(argparse.Namespace, "mark")


@pytest.mark.parametrize(
    "read",
    [
        lambda file: pickle.loads(file.read_bytes()),
        lambda file: np.load(file, allow_pickle=True),
    ],
)
def test_a_savers_own_unpickling_is_held_to_the_same_but_not_that_of_other_threads(read):
    their_run(model=Saver(lambda folder: (folder / "file").write_bytes(pickle.dumps(payload())), id))
    elsewhere, before = [], pickle.loads

    def load(folder):
        thread = threading.Thread(target=lambda: elsewhere.append(pickle.loads(pickle.dumps(len))))
        thread.start()
        thread.join()
        read(folder / "file")

    with pytest.raises((CheckpointError, pickle.UnpicklingError)):
        restore("theirs", "last", model=Saver(id, load))
    assert (has_run(), elsewhere, pickle.loads) == (False, [len], before)
    restore("theirs", "last", trust=True, model=Saver(id, load))
    assert has_run()


@pytest.mark.heavy
class TestTorch:
    def test_each_kind_of_tensor_and_an_optimizer_need_no_trust(self):
        import torch

        def tensors():
            marked = torch.ones(2)
            marked.note = "a"
            kinds = [
                torch.ones(2, dtype=each) for each in (torch.bfloat16, torch.float8_e5m2, torch.uint16, torch.bool)
            ]
            others = [
                torch.eye(2).to_sparse(),
                torch.nn.Parameter(torch.ones(1)),
                marked,
                torch.empty(1, device="meta"),
            ]
            return {"tensors": kinds + others, "facts": [torch.Size([1]), torch.device("cpu"), torch.float16]}

        def items():
            model = torch.nn.Linear(1, 1)
            optimizer = torch.optim.Adam(model.parameters())
            schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])
            return {"model": model, "optimizer": optimizer, "schedule": schedule, "generator": torch.Generator()}

        saved, loaded = items(), items()
        saved["model"](torch.ones(1)).backward()
        saved["optimizer"].step()
        their_run(state=tensors() | plain_data(), buffer={"queue": deque([torch.ones(2)])}, **saved)
        restore("theirs", "last", state=(state := {}), buffer=(buffer := {}), **loaded)
        assert (CHECKPOINT / "buffer.pkl").exists()
        assert repr(buffer) == repr({"queue": deque([torch.ones(2)])})
        assert repr(state) == repr(tensors() | plain_data())
        assert repr(loaded["optimizer"].state_dict()) == repr(saved["optimizer"].state_dict())

    def test_an_archive_or_a_pickle_inside_a_pickle_runs_nothing(self):
        import torch

        inner = io.BytesIO()
        torch.save(payload(), inner, _use_new_zipfile_serialization=False)
        nested = {"storage": Call(torch.storage._load_from_bytes, inner.getvalue())}
        their_run(archive={"w": torch.ones(1), "object": payload()}, nested=nested)
        for name in ("archive", "nested"):
            with pytest.raises(CheckpointError, match=r"holds os\.makedirs"):
                restore("theirs", "last", **{name: {}})
        assert not has_run()

    @pytest.mark.filterwarnings("ignore:.*jit")
    def test_a_torchscript_program_is_no_data(self):
        import torch

        torch.jit.trace(torch.nn.Identity(), torch.ones(1)).save("program.pt")
        with unpickling.allowing("data"), pytest.raises(CheckpointError, match="TorchScript"):
            torch.load("program.pt", weights_only=False)

    @pytest.mark.filterwarnings("ignore:torch.distributed is")
    @pytest.mark.parametrize("fault", ["none", "in the index", "in a shard", "a shard outside"])
    def test_shards(self, fault):
        import torch

        class State(dict):
            def state_dict(self):
                return dict(self)

            load_state_dict = dict.update

        def save(folder):
            sharded(State(w=torch.ones(2), x=payload() if fault == "in a shard" else 1)).save(folder)
            metadata = pickle.loads((folder / ".metadata").read_bytes())
            metadata.extra = payload() if fault == "in the index" else None
            for place in metadata.storage_data.values() if fault == "a shard outside" else ():
                place.relative_path = f"../../../../{place.relative_path}"
            (folder / ".metadata").write_bytes(pickle.dumps(metadata))

        their_run(model=Saver(save, id))
        state = State(w=torch.zeros(2), x=0)
        if fault == "none":
            restore("theirs", "last", model=sharded(state))
        else:
            with pytest.raises(CheckpointError, match=r"holds os\.makedirs|not inside the checkpoint"):
                restore("theirs", "last", model=sharded(state))
        assert (state["w"].sum(), state["x"], has_run()) == ((2, 1, False) if fault == "none" else (0, 0, False))


@pytest.mark.heavy
def test_jax_arrays_keys_and_an_optax_state_need_no_trust():
    import jax
    import optax

    params = {"w": jax.numpy.ones(2, "bfloat16")}
    saved = {"params": params, "optimizer": optax.adam(0.1).init(params), "key": jax.random.key(3)}
    their_run(state=saved)
    restore("theirs", "last", state=(state := {}))
    assert repr(state) == repr(saved)


@pytest.mark.parametrize(
    "entry",
    [
        {"classpath": "theirs_code.Tracker"},
        {"classpath": "resultbus.trackers.MultiTracker", "trackers": [{"classpath": "theirs_code.Tracker"}]},
        {
            "classpath": "resultbus.trackers.ConsoleTracker",
            "clock": "theirs_code.os.getpid",
            "argtypes": {"clock": "import"},
        },
        {"type": "csv", "path": "ran"},
        {"type": "tensorboard", "log_dir": "theirs/../ran"},
    ],
)
def test_reopen_builds_only_our_trackers_inside_the_folder(entry, importable):
    train([1], dir="theirs")
    Path("theirs/config.yaml").write_text(json.dumps({"trust": True, "trackers": [entry]}))
    journal = Path("theirs/journal.jsonl").read_bytes()
    with pytest.raises(ConfigError, match=r"names \S*(theirs_code|ran).*trust=True"):
        reopen("theirs")
    assert (has_run(), Path("theirs/journal.jsonl").read_bytes()) == (False, journal)
    with reopen("theirs", trust=True):
        assert has_run()


def test_reopen_needs_no_trust_for_our_trackers_that_were_given_as_objects():
    train([1], dir="run", trackers=[ConsoleTracker(), MultiTracker([CSVTracker()])])
    with reopen("run") as run:
        run.log_metrics({"later": 1})
    assert "later" in Path("run/metrics.csv").read_text()


@pytest.mark.parametrize("uri", ["theirs://store", "sqlite:///a.db?plugin=theirs", "postgresql+theirs://localhost/a"])
def test_neither_reopen_nor_sync_opens_a_store_that_loads_a_plugin(uri):
    train([1], dir="theirs")
    Path("theirs/config.yaml").write_text("trackers: [mlflow]")
    Path("theirs/delivery").mkdir()
    cursor = {"backend": "mlflow", "settings": {"tracking_uri": uri}, "position": 0, "state": {}}
    Path("theirs/delivery/mlflow.json").write_text(json.dumps(cursor))
    before = contents("theirs/delivery")
    with pytest.raises(ConfigError, match="set MLFLOW_TRACKING_URI to it"):
        reopen("theirs")
    assert "set MLFLOW_TRACKING_URI to it" in resultbus("sync", "theirs", status=2).err
    assert contents("theirs/delivery") == before


def test_the_monitor_in_a_journal_imports_nothing(importable):
    train([2, 1, 3], dir="theirs", checkpoints={"keep": [{"type": "best", "keep": 2}, "last"]})
    journal = Path("theirs/journal.jsonl")
    events = [json.loads(line) for line in journal.read_text().splitlines()]
    (record,) = [event for event in events if event.get("event") == "experiment"]
    record["monitor"] = MetricSelection("loss", mode="min").config | {"metric": "theirs_code"}
    record["monitor"]["argtypes"] = {"metric": "import"}
    journal.write_text("".join(json.dumps(event, separators=(",", ":")) + "\n" for event in events))
    with pytest.raises(CheckpointError, match="has 1 with a score"):
        export_weights("theirs", "out.safetensors", average=2)
    assert not has_run()
