"""What every tracker does with a log call, before any backend sees it."""

import copy
import dataclasses
import enum
import pickle
from collections import OrderedDict
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from resultbus.common.plain import MAX_DEPTH
from resultbus.trackers import (
    DataLossError,
    InvalidValueError,
    MemoryTracker,
    MetricsLogged,
    MultiTracker,
    ResultTracker,
    RunEnded,
    RunRenamed,
    RunStarted,
)
from resultbus.trackers.values import to_metrics

pytestmark = pytest.mark.heavy


@pytest.fixture
def tracker():
    return MemoryTracker()


@pytest.mark.parametrize(
    "value",
    [
        1,
        True,
        Fraction(1),
        Decimal(1),
        np.float16(1),
        np.float64(1),
        np.longdouble(1),
        np.uint8(1),
        np.True_,
        np.array(1.0),
        np.ones((1, 1)),
        torch.tensor(1),
        torch.tensor([True]),
        torch.ones(1, dtype=torch.bfloat16),
        torch.ones(1, requires_grad=True) * 1,
    ],
    ids=repr,
)
@pytest.mark.filterwarnings("error")
def test_numbers_become_builtin_floats(tracker, value):
    tracker.log_metrics({"a": value})
    ((_, stored),) = tracker.history("a")
    assert type(stored) is float
    assert stored == 1


@pytest.mark.parametrize(
    "value",
    [
        "1.5",
        np.str_("1"),
        b"1",
        None,
        [1.0, 2.0],
        1j,
        np.complex64(1),
        10**400,
        np.ones(2),
        torch.ones(0),
        torch.ones(2, 2),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_anything_else_is_refused_by_key_after_the_good_values(tracker, value):
    with pytest.raises(InvalidValueError, match="'val/bad'"):
        tracker.log_metrics({"before": 1, "bad": value, "after": 2}, prefix="val")
    assert tracker.events[-1].metrics == {"val/before": 1, "val/after": 2}


def test_keys_join_with_one_slash_and_need_not_be_text(tracker):
    tracker.log_metrics(OrderedDict(f1={0: 0.5, "macro": {"x": 1}}), prefix="val/")
    assert tracker.events[-1].metrics == {"val/f1/0": 0.5, "val/f1/macro/x": 1}


def test_an_enum_names_a_key_by_its_value(tracker):
    names = enum.Enum("Names", {"VAL": "val", "LOSS": "loss"}, type=str)
    tracker.log_metrics({names.LOSS: 1}, prefix=names.VAL)
    assert tracker.events[-1].metrics == {"val/loss": 1}


def test_a_password_reaches_no_key_param_or_message(tracker):
    uri = "https://ann:hunter2@host/" + "x" * 99
    tracker.log_params({uri: [uri, Path(uri)]})
    with pytest.raises(InvalidValueError) as error:
        tracker.log_metrics({uri: 1, "bad": [uri]})
    assert "hunter2" not in repr([tracker.events, error.value])


@pytest.mark.parametrize(
    ("metrics", "message"),
    [({"a/b": 1, "a": {"b": 2}}, "'a/b' is given twice"), ({"": 1}, "empty key"), (0.5, "must be a mapping")],
)
def test_a_call_that_would_lose_a_value_says_so(tracker, metrics, message):
    with pytest.raises(InvalidValueError, match=message):
        tracker.log_metrics(metrics)


def test_a_mapping_that_contains_itself_is_refused(tracker):
    metrics = {}
    metrics["again"] = metrics
    with pytest.raises(InvalidValueError, match="again/again"):
        tracker.log_metrics(metrics)


@pytest.mark.parametrize("step", [7, 7.0, np.int32(7), torch.tensor(7)], ids=repr)
def test_steps_become_builtin_ints(tracker, step):
    tracker.log_metrics({"a": 1}, step)
    assert repr(tracker.events[-1].step) == "7"


@pytest.mark.parametrize("step", [1.5, "3", True, 2**63, float("nan"), float("inf"), np.ones(2)], ids=repr)
def test_other_steps_are_refused(tracker, step):
    with pytest.raises(InvalidValueError, match="step must be a whole number"):
        tracker.log_metrics({"a": 1}, step)


def test_an_omitted_step_follows_the_last_step_of_those_keys(tracker):
    for metrics, step in [("a", None), ("a", None), ("b", None), ("a", 10), ("ab", None), ("b", 4), ("b", None)]:
        tracker.log_metrics(dict.fromkeys(metrics, 0), step)
    assert [event.step for event in tracker.events[1:]] == [1, 2, 1, 10, 11, 4, 5]


def test_events_are_immutable_and_independent_of_the_callers_data(tracker):
    metrics, params = {"a": 1.0}, {"layers": [1, {"width": 2}]}
    tracker.log_metrics(metrics)
    tracker.log_params(params)
    metrics["a"] = params["layers"][1]["width"] = 0
    _, logged, params_logged = tracker.events
    with pytest.raises(dataclasses.FrozenInstanceError):
        logged.step = 5
    for mapping in (logged.metrics, params_logged.params, params_logged.params["layers"][1]):
        for change in (lambda m: m.update(a=2), lambda m: m.clear(), lambda m: m.__setitem__("a", 2)):
            with pytest.raises(TypeError):
                change(mapping)
    assert (logged.metrics, params_logged.params) == ({"a": 1}, {"layers": (1, {"width": 2})})
    assert pickle.loads(pickle.dumps(tracker.events)) == copy.deepcopy(tracker.events) == tracker.events


def test_params_become_plain_data(tracker):
    color = enum.Enum("Color", {"RED": "red"})
    given = [Path("a/b"), color.RED, np.int8(3), np.ones(2), {2, 1}, None, {}, torch.float16, "bad\udcff"]
    plain = [str(Path("a/b")), "red", 3, (1.0, 1.0), (1, 2), None, {}, "torch.float16", "bad\\udcff"]
    tracker.log_params(dict(zip("abcdefghi", given, strict=True)))
    assert list(tracker.params.values()) == plain


def test_the_first_log_call_starts_the_run_and_ending_twice_ends_it_once(tracker):
    tracker.end_run()
    tracker.log_metrics({})
    tracker.log_metrics({"a": 1})
    tracker.end_run(success=False)
    tracker.end_run()
    assert [type(event) for event in tracker.events] == [RunStarted, MetricsLogged, RunEnded]
    assert tracker.events[-1].status == "failed"


def test_starting_a_run_that_is_under_way_only_names_it(tracker):
    with tracker:
        tracker.start_run("second thought")
    assert [type(event) for event in tracker.events] == [RunStarted, RunRenamed, RunEnded]


def test_a_tracker_can_start_another_run(tracker):
    for name in ("one", "two"):
        tracker.start_run(name)
        tracker.log_metrics({"a": 1})
        tracker.end_run()
    first, second = (event for event in tracker.events if isinstance(event, RunStarted))
    assert (first.name, second.name) == ("one", "two")
    assert first.id != second.id
    assert tracker.history("a") == [(1, 1), (1, 1)]


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (ValueError("bad"), "failed"),
        (KeyboardInterrupt(), "killed"),
        (SystemExit(0), "finished"),
        (SystemExit(1), "failed"),
        (SystemExit("no data"), "failed"),
        (SystemExit(143), "killed"),
    ],
    ids=repr,
)
def test_the_way_out_of_the_block_decides_the_status(tracker, error, status):
    with pytest.raises(type(error)), tracker:
        raise error
    assert tracker.events[-1].status == status


class Broken(ResultTracker):
    def write(self, event):
        raise OSError("no luck")

    def release(self):
        raise OSError("no luck")

    def views(self):
        raise OSError("no luck")


def test_a_backend_that_fails_disturbs_neither_the_others_nor_the_listeners(reports):
    before, broken, after, heard = MemoryTracker(), Broken(), MemoryTracker(), []
    broken.bus.subscribe(heard.append, MetricsLogged)
    tracker = MultiTracker([before, broken, after])
    tracker.bus.subscribe(heard.append, MetricsLogged)
    tracker.log_metrics({"a": 1})
    assert not tracker.flush()
    with pytest.raises(DataLossError, match="Broken has failed"):
        tracker.end_run()
    assert before.events == after.events
    assert heard == [after.events[1]] * 2
    (message,) = reports()
    assert "Broken failed" in message


def test_all_backends_get_one_order_when_a_listener_of_one_of_them_logs():
    first, second, heard = MemoryTracker(), MemoryTracker(), []
    with MultiTracker([first, second]) as tracker:
        first.bus.subscribe(lambda e: "a" in e.metrics and tracker.log_metrics({"derived": 1}), MetricsLogged)
        tracker.bus.subscribe(heard.append)
        tracker.log_metrics({"a": 1})
    assert first.events[1:] == second.events[1:] == heard
    assert [list(event.metrics) for event in heard[:2]] == [["a"], ["derived"]]


def test_ctrl_c_while_one_backend_ends_still_ends_the_others():
    class Slow(MemoryTracker):
        def release(self):
            raise KeyboardInterrupt

    other = MemoryTracker()
    with pytest.raises(KeyboardInterrupt), MultiTracker([Slow(), other]):
        pass
    assert isinstance(other.events[-1], RunEnded)


def test_a_key_that_only_equals_an_earlier_one_still_becomes_plain_text():
    tracker = MemoryTracker()
    for key in ("loss", enum.Enum("Key", {"LOSS": "loss"}, type=str).LOSS):
        tracker.log_metrics({key: 1.0})
        assert list(map(type, tracker.events[-1].metrics)) == [str]


def test_a_masked_number_is_nan_and_not_zero():
    tracker = MemoryTracker()
    tracker.log_metrics({"none": np.ma.masked_invalid([np.nan]).mean(), "one": np.ma.masked_invalid([2.0])})
    assert tracker.events[-1].metrics == pytest.approx({"none": np.nan, "one": 2}, nan_ok=True)


def test_a_param_that_cannot_be_printed_costs_no_other():
    class Model:
        def __repr__(self):
            raise AttributeError("width")

    tracker = MemoryTracker()
    tracker.log_params({"model": Model(), "lr": 0.1})
    assert tracker.params == {"model": "<Model that cannot be printed>", "lr": 0.1}


def nested_by(levels):
    return {"a": nested_by(levels - 1)} if levels else 1


_LEAVES = [0.5, 3, True, 10**400, "2", 1j, None, [0.1], np.float32(0.1), np.float16("nan"), np.uint64(2**64 - 1)]
_LEAVES += [np.True_, np.complex64(1), np.str_("2"), np.timedelta64(1, "s"), torch.tensor(0.1, requires_grad=True)]
_LEAVES += [torch.tensor([[7]]), torch.tensor(1j), torch.ones(2), torch.ones(1, device="meta"), {}, {"b": 1}]
_NAMES = st.sampled_from(["a", "b", "a/b", "a/", "/", "", "é:", 1])


@given(
    st.dictionaries(_NAMES, st.recursive(st.sampled_from(_LEAVES), lambda inner: st.dictionaries(_NAMES, inner))),
    st.sampled_from([None, "", "train/"]),
)
@example({"a": {"b": np.float32(0.1), "a": {"b": torch.tensor(2)}}, "b": 3}, "train")
@example({"a": {"b": 1}, "a/b": 2}, None)
@example(nested_by(MAX_DEPTH + 1), None)
@example(nested_by(MAX_DEPTH + 2), None)
def test_a_dict_gives_the_same_values_and_refusals_as_any_other_mapping(metrics, prefix):
    assert repr(to_metrics(metrics, prefix)) == repr(to_metrics(OrderedDict(metrics), prefix))
