import argparse
import copy
import dataclasses
import enum
import gc
import json
import pickle
import sys
import types
import weakref
from collections import namedtuple
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pydantic
import pytest
import torch
from omegaconf import OmegaConf
from ruamel.yaml import YAML

from resultbus import policies, trackers
from resultbus.listeners import MetricSelection
from resultbus.policies.base import listeners_of
from resultbus.trackers import ConfigError, MemoryTracker
from resultbus.training import ConfigTracker, from_config, start
from support import Model, kept

pytestmark = pytest.mark.heavy

# Under importlib mode a test module has no importable name of its own.
sys.modules["captured"] = captured = types.ModuleType("captured")


def importable(cls):
    cls.__module__ = "captured"
    setattr(captured, cls.__name__, cls)
    return cls


@importable
class Box(ConfigTracker):
    def __init__(self, content, size=3, **more):
        self.content, self.size, self.more = content, size, more

    def __eq__(self, other):
        return (type(self), type(self.content), vars(self)) == (type(other), type(other.content), vars(other))


@importable
class Net(torch.nn.Module, ConfigTracker):
    def __init__(self, width=2, activation=torch.nn.ReLU):
        super().__init__()
        self.layer, self.activation = torch.nn.Linear(width, 1), activation()


@importable
@dataclasses.dataclass
class Point:
    x: int
    y: tuple = (1, 2)


@importable
class Options(pydantic.BaseModel):
    rate: float = pydantic.Field(0.1, alias="lr")


Colour = importable(enum.Enum("Colour", "RED GREEN"))
Pair = importable(namedtuple("Pair", "left right"))


def through_json(config):
    return json.loads(json.dumps(config))


def through_yaml(config):
    YAML(typ="safe").dump(config, Path("config.yaml"))
    return YAML(typ="safe").load(Path("config.yaml"))


def test_a_config_has_the_arguments_the_defaults_the_keywords_and_the_classpath():
    inner = {"classpath": "captured.Box", "content": "a", "size": 1}
    assert Box([Box("a", 1)], colour="red").config == {
        "classpath": "captured.Box",
        "content": [inner],
        "size": 3,
        "colour": "red",
    }


@pytest.mark.parametrize("trip", [dict, through_json, through_yaml])
@pytest.mark.parametrize(
    "content",
    [
        None,
        [1, {"a": [2.5]}],
        (1, [2, (3,)]),
        {1, 2},
        frozenset("ab"),
        range(1, 9, 2),
        {0: 1.5, (1, 2): "x"},
        {"classpath": "not a class", "n": 1},
        Path("a/b"),
        timedelta(hours=1),
        date(2026, 1, 2),
        Colour.GREEN,
        torch.nn.GELU,
        torch.relu,
        torch.float16,
        json.dumps,
        Box({"deep": Box((1,))}),
        Point(1),
        Options(lr=2),
        Pair(1, (2,)),
        argparse.Namespace(a=(1,)),
        types.SimpleNamespace(a=1),
    ],
    ids=lambda content: type(content).__name__,
)
def test_from_config_builds_an_equal_object(content, trip):
    box = Box(content, extra=content)
    assert from_config(trip(box.config)) == Box.from_config(trip(box.config)) == box


def test_a_numpy_number_becomes_a_plain_one():
    assert through_json(Box(np.float32(0.5)).config)["content"] == 0.5


def test_it_keeps_what_the_outermost_call_was_given_before_anything_changed_it():
    class Child(Box):
        def __init__(self, items, /, first=1, *rest, **more):
            items.append("changed")
            super().__init__(items, more.pop("size"), rest=rest, first=first)

    child = Child(["a"], 2, 3, 4, size=5)
    child.config["items"].append("changed too")
    assert {**child.config, "classpath": ""} == {"classpath": "", "items": ["a"], "first": 2, "rest": [3, 4], "size": 5}
    assert from_config(through_json(child.config)) == child


def test_a_torch_module_and_a_dataclass_capture_and_survive_copying():
    @dataclasses.dataclass(frozen=True)
    class Sized(ConfigTracker):
        size: int = 1

    assert Sized.from_config(Sized(2).config) == Sized.from_config({"size": 2}) == Sized(2)
    net = Net(4, torch.nn.Tanh)
    assert net.config == pickle.loads(pickle.dumps(net)).config == copy.deepcopy(net).config
    assert repr(from_config(through_json(net.config))) == repr(net)


def test_an_excluded_argument_is_neither_recorded_nor_kept_alive_and_is_asked_for():
    class Loader(ConfigTracker):
        config_exclude = ("data",)

        def __init__(self, data, size=1):
            self.count = data.weights + size

    data = Model()
    loader, alive = Loader(data), weakref.ref(data)
    del data
    gc.collect()
    assert (alive(), list(loader.config)) == (None, ["classpath", "size"])
    with pytest.raises(ConfigError, match=r"^content.data: is left out of the config of Loader; pass data="):
        from_config(Box(loader).config)
    assert from_config(Box(loader).config, data=Model()).content.count == 1
    assert from_config(loader.config, data=Model(), size=7).count == 7


def test_an_iterator_is_not_used_up_and_does_not_come_back_as_nothing():
    box = Box(iter([1]))
    assert list(box.content) == [1]
    with pytest.raises(ConfigError, match=r"^content: was an iterator"):
        from_config(box.config)
    assert from_config(box.config, content=[2]).content == [2]


def test_a_class_may_have_a_config_attribute_of_its_own_and_still_nests():
    class Wrapper(ConfigTracker):
        def __init__(self, config):
            self.config = config

    assert from_config(Box(Wrapper("own")).config).content.config == "own"


def test_a_base_that_would_hide_the_arguments_is_refused():
    class Layer:
        def __new__(cls, *args):
            return super().__new__(cls)

    with pytest.raises(TypeError, match="list ConfigTracker before it"):
        type("Dense", (Layer, ConfigTracker), {})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"size": 1}, "expected a mapping with the key 'classpath'"),
        ({"classpath": "captured.Boks"}, "classpath: cannot import 'captured.Boks'"),
        ({"classpath": "json.dumps"}, "classpath: 'json.dumps' is not a class"),
        ({"classpath": "captured.Box"}, "content: Box needs this setting"),
        ({"classpath": "captured.Box", "content": [{"classpath": "captured.Net", "widht": 1}]}, "content.0.widht: unk"),
        ({"classpath": "captured.Box", "content": 1, "argtypes": {"content": "tupel"}}, "content: unknown kind"),
    ],
)
def test_a_bad_config_names_its_place(config, message):
    with pytest.raises(ConfigError, match=f"^{message}"):
        from_config(config)


def test_a_class_builds_only_itself_and_its_subclasses():
    with pytest.raises(ConfigError, match="is not a subclass of Net"):
        Net.from_config(Box(1).config)


def our_policies(tracker):
    smoothed = MetricSelection("loss", mode="min", smooth={"median": 3})
    patient = policies.EarlyStopping(tracker, smoothed, 2, check_every="30s")
    return [
        policies.AllOf((patient, policies.MaxSteps(3))),
        policies.AnyOf([policies.Target(tracker, "loss", 0.5, mode="min"), {"type": "max_steps", "steps": 9}]),
        policies.BestCheckpointKeeper(tracker, "loss", 2, mode="min"),
        policies.BestCheckpointSchedule(tracker, {"metric": "loss", "mode": "min"}),
        policies.Divergence(tracker, "loss", mode="min"),
        policies.Blowup(tracker, "loss", patience_steps=5, mode="min"),
        policies.Stall(after="1h"),
        patient,
        policies.EveryCheckpointSchedule(),
        policies.ExplicitCheckpointKeeper({1, 2}),
        policies.ExplicitCheckpointSchedule(range(0, 9, 3)),
        policies.Halving(tracker, "loss", 100, mode="min", reduction=3),
        policies.LastCheckpointKeeper(2),
        policies.MaxSteps(2),
        policies.ModuloCheckpointKeeper(2),
        policies.Preemption(),
        policies.Target(tracker, smoothed, 2),
        policies.TimeCheckpointSchedule(timedelta(hours=1)),
        policies.Timer("1h", reserve="5m"),
        policies.UnionCheckpointKeeper([policies.LastCheckpointKeeper, "modulo"], [{"keep": 1}, {"divisor": 2}]),
        policies.UnionCheckpointSchedule([policies.BestCheckpointSchedule(tracker, smoothed), "every"]),
    ]


@pytest.mark.parametrize("trip", [through_json, through_yaml])
def test_every_policy_round_trips_and_then_decides_alike(trip):
    tracker, other = MemoryTracker(), MemoryTracker()
    originals = our_policies(tracker)
    resolvers = (policies.stopper_resolver, policies.schedule_resolver, policies.keeper_resolver)
    assert {type(policy) for policy in originals} == {cls for resolver in resolvers for cls in resolver}
    copies = [
        from_config(trip(p.config), **({"result_tracker": other} if listeners_of([p]) else {})) for p in originals
    ]
    assert [policy.config for policy in copies] == [policy.config for policy in originals]
    for step, loss in enumerate([3, 0.4, 5, 6, 7], 1):
        tracker.log_metrics({"loss": loss})
        other.log_metrics({"loss": loss})
        for original, rebuilt in zip(originals, copies, strict=True):
            question = range(1, step + 1) if isinstance(original, policies.CheckpointKeeper) else step
            assert original(question) == rebuilt(question)
    for policy in reversed([*originals, *copies]):
        policy.detach()


def test_every_tracker_round_trips_under_its_public_name(sqlite_uri):
    originals = [
        trackers.ConsoleTracker(["val/*"], interval=2),
        trackers.CSVTracker(Path("a.csv"), every="1m"),
        trackers.JournalTracker("a.jsonl"),
        trackers.MemoryTracker(every=2),
        trackers.MLflowTracker(sqlite_uri, tags={"a": "b"}, give_up_after=timedelta(seconds=5)),
        trackers.NotifyTracker("json://127.0.0.1:1", when=["failed"]),
        trackers.TensorBoardTracker("logs", port=0),
        trackers.WandbTracker("project", mode="offline"),
    ]
    assert {type(tracker) for tracker in originals} == set(trackers.tracker_resolver)
    for tracker in [*originals, trackers.MultiTracker(originals[:2])]:
        config = through_json(tracker.config)
        assert config["classpath"] == f"resultbus.trackers.{type(tracker).__name__}"
        for rebuilt in (from_config(config), trackers.make_tracker(config)):
            assert (type(rebuilt), rebuilt.config, rebuilt.thinning) == (type(tracker), config, tracker.thinning)


def test_a_policys_config_is_an_entry_of_a_run_and_listens_to_that_run():
    elsewhere = MemoryTracker()
    patient = policies.EarlyStopping(elsewhere, MetricSelection("loss", mode="min"), patience=2)
    stop = through_json(policies.AnyOf((patient,)).config)
    ready_made = {"save": policies.ExplicitCheckpointSchedule((1, 3)), "keep": policies.LastCheckpointKeeper(2)}
    for config in (
        {"stop": stop, "checkpoints": ready_made, "trackers": MemoryTracker(every=3)},
        "runs/run_1/config.yaml",
    ):
        with start(config) as run:
            run.register(model=Model())
            for step in run.steps(9):
                run.log_metrics({"loss": abs(step - 3), "other": 0})
        assert (run.stop.step, kept(run), run.trackers[0].history("other")) == (5, [3, 5], [(3, 0), (5, 0)])


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        (Box(Point(1)), {"classpath": "captured.Box", "content/classpath": "captured.Point", "content/x": 1,
                         "content/y": (1, 2), "size": 3}),
        (Point(Options(lr=2), ()), {"x/lr": 2, "y": ()}),
        (Options(), {"lr": 0.1}),
        (argparse.Namespace(a=Path("p"), b=argparse.Namespace(c=torch.nn.ReLU)),
         {"a": "p", "b/c": "torch.nn.modules.ReLU"}),
        (OmegaConf.create({"a": [1, {"b": "${c.d}"}], "c": {"d": 2, "e": "???", "f": "${nope}"}}),
         {"a": (1, {"b": 2}), "c/d": 2, "c/e": "???", "c/f": "${nope}"}),
        ({"model": 2, "uri": Point("http://a:secret@b/")},
         {"model": 2, "uri/x": "http://a:***@b/", "uri/y": (1, 2)}),
    ],
    ids=lambda value: type(value).__name__,
)  # fmt: skip
def test_log_params_takes_the_objects_that_settings_live_in(params, expected):
    tracker = MemoryTracker()
    tracker.log_params(params)
    assert tracker.params == expected
