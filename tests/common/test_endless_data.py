"""Data that contains itself, is very deep, or doubles at each level gives a result or our own error, and soon."""

from dataclasses import dataclass
from itertools import product
from types import SimpleNamespace
from typing import Any

import pytest
from pydantic import BaseModel, Field

from resultbus.trackers import ConfigError, InvalidValueError, JournalTracker, MemoryTracker
from resultbus.training import ConfigTracker, start
from support import long, readers


class Node(BaseModel):
    left: Any = None
    right: Any = None
    token: str = Field(default="hunter2", exclude=True)


@dataclass
class Pair:
    left: Any = None
    right: Any = None


class Layer(ConfigTracker):
    def __init__(self, left=None, right=None):
        self.left = left


KINDS = [dict, SimpleNamespace, Pair, Node]


def pointing_back(kind):
    parent = kind()
    fill = parent.update if kind is dict else vars(parent).update
    fill(left=kind(left=parent, right=1), right=kind(left=parent, right=2))
    return parent


def deep(kind):
    data = 1.0
    for _ in range(5000):
        data = kind(left=data, right=2.0)
    return data


def doubling(kind, levels=25):
    data = 1.0
    for _ in range(levels):
        data = kind(left=data, right=data)
    return data


def doubling_and_deep(kind):
    return doubling(kind, 60)


def all_pointing_at_all(kind):
    sections = [kind() for _ in range(14)]
    for section in sections:
        (section if kind is dict else vars(section)).update(left=dict(enumerate(sections)), right=1.0)
    return sections[0]


SHAPES = [pointing_back, deep, doubling, doubling_and_deep, all_pointing_at_all]


@pytest.mark.parametrize("kind", KINDS)
def test_params_that_point_back_at_their_parent_are_logged_once(kind):
    tracker = MemoryTracker()
    tracker.log_params(pointing_back(kind))
    back = "<contains itself>"
    assert tracker.params == {"left/left": back, "left/right": 1, "right/left": back, "right/right": 2}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("kind", "shape"), [*product(KINDS, [deep, doubling, doubling_and_deep]), long(Node, all_pointing_at_all)]
)
def test_params_without_an_end_are_cut_with_a_note_and_read_back(kind, shape):
    with JournalTracker("log") as tracker:
        tracker.log_params({"odd": shape(kind), "lr": 0.1})
    params = readers.from_journal("log").params
    assert params["lr"] == "0.1"
    assert {"<nested too deeply>", "<repeated too often>"} & {*params.values()}
    assert len(params) < 200_000
    assert "hunter2" not in params.values()


def test_parts_that_are_merely_shared_are_written_out_each_time():
    tracker, sizes = MemoryTracker(), {"sizes": [1, 2]}
    tracker.log_params({"a": sizes, "b": sizes, "rows": [[0] * 300] * 300, "pairs": [(1, 2)] * 30_000})
    assert tracker.params["a/sizes"] == tracker.params["b/sizes"] == tracker.params["pairs"][-1] == (1, 2)
    assert tracker.params["rows"][-1] == (0,) * 300


@pytest.mark.parametrize("shape", SHAPES)
def test_metrics_without_an_end_are_refused_and_the_others_logged(shape):
    tracker = MemoryTracker()
    with pytest.raises(InvalidValueError, match="is a mapping without an end"):
        tracker.log_metrics({"odd": shape(dict), "loss": 1})
    assert tracker.history("loss") == [(1, 1)]


@pytest.mark.parametrize(("kind", "shape"), [*product([SimpleNamespace], SHAPES), *product([dict], SHAPES[:-1])])
def test_an_object_that_knows_its_config_takes_such_an_argument(kind, shape):
    layer = Layer(shape(kind), right=(1, 2))
    again = Layer.from_config(layer.config)
    assert (type(again.left), again.config["right"]) == (kind, [1, 2])


@pytest.mark.parametrize("shape", SHAPES)
def test_what_has_to_be_validated_is_refused_by_its_place(shape):
    with pytest.raises(ConfigError, match=r"^params: has a part without an end"):
        start({"params": {"left": shape(dict)}}, params=Pair)
    with pytest.raises(ConfigError, match=r"^stop: has a part without an end"):
        start({"stop": shape(dict)})


@pytest.mark.heavy
@pytest.mark.parametrize("shape", [pointing_back, deep, long(doubling)])
def test_params_that_nothing_validates_are_stored_with_a_note_beside_those_of_other_layers(shape):
    layers = [{"trackers": [], "params": {"lr": 0.1, "odd": shape(dict)}}, {"params": {"odd": shape(dict)}}]
    with start(layers) as run:
        stored = " ".join((run.dir / "config.yaml").read_text().split())
    assert "lr: 0.1" in stored
    assert any(note in stored for note in ("<contains itself>", "<nested too deeply>", "<repeated too often>"))
