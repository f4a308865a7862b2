import pickle

import pytest

from resultbus.listeners import MetricSelection
from resultbus.trackers import ConfigError


def test_every_spelling_of_one_selection_is_equal():
    spellings = [
        MetricSelection("val/acc", mode="max"),
        MetricSelection("acc", "val", mode="MAX"),
        MetricSelection("acc", prefix="val/", maximize=True),
        MetricSelection("val/acc", mode="increase", maximize=True),
        MetricSelection.of({"metric": "acc", "prefix": "val", "mode": "max"}),
        MetricSelection.of("val/acc", "max"),
    ]
    assert len(set(spellings)) == 1
    assert spellings[0].key == "val/acc"
    assert MetricSelection("val/acc", maximize=False) == MetricSelection("val/acc", mode="decrease") != spellings[0]


def test_a_selection_survives_its_settings_its_repr_and_pickle():
    selection = MetricSelection("a", "b", mode="min", warmup_steps=0, smooth={"ema": 0.5}, expect_within=9)
    assert MetricSelection.of(selection.settings()) == eval(repr(selection)) == selection
    assert pickle.loads(pickle.dumps(selection)) == selection


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": None}, "mode: missing"),
        ({"mode": "mni"}, "mode: unknown mode 'mni'; did you mean 'min'?"),
        ({"mode": "auto"}, "mode: unknown mode 'auto'"),
        ({"maximize": True}, "mode: 'min' contradicts maximize=True"),
        ({"metric": ""}, "metric: "),
        ({"warmup_steps": -1}, "warmup_steps: should be greater than or equal to 0"),
        ({"smooth": 3}, "smooth: expected one of"),
        ({"smooth": {"mean": 3, "ema": 0.5}}, "smooth: expected one of"),
        ({"smooth": {"medain": 3}}, "smooth.medain: unknown setting 'medain'; did you mean 'median'?"),
        ({"smooth": {"mean": 0}}, "smooth.mean: should be greater than or equal to 1"),
        ({"smooth": {"ema": 1}}, "smooth.ema: should be less than 1"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ConfigError) as error:
        MetricSelection(**{"metric": "a", "mode": "min"} | settings)
    assert str(error.value).startswith(message)
