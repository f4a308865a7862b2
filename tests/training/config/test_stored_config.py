"""The config in a run folder says how the run was trained, whoever opens it later."""

from pathlib import Path

import pytest

from resultbus.trackers import ResultbusWarning
from resultbus.training.config.files import read_config
from support import NAN, quiet_run, train

RUN = {"dir": "run", "resume": True}
PARAMS = {"lr": 0.1, "model": {"layers": [4, 2], "clip": NAN}}


def configs():
    return {path.name: read_config(path) for path in Path("run").glob("config*")}


@pytest.mark.parametrize(
    ("params", "differences"),
    [
        (PARAMS | {"lr": 0.2, "seed": 1}, "lr was 0.1, and is now 0.2; seed was not set, and is now 1. Its"),
        ({}, "lr was 0.1, and is now not set; model/layers was"),
    ],
)
def test_opening_a_finished_run_with_other_params_keeps_its_config_and_lists_what_differs(params, differences):
    train([3, 1, 2], dir="run", params=PARAMS)
    before = Path("run/config.yaml").read_bytes()
    with pytest.warns(ResultbusWarning, match=f"trained with other params: {differences}"):
        run, _ = quiet_run(**RUN, params=params)
    with run:
        assert list(run.steps(3)) == []
        run.restore("best")
        run.log_metrics({"test/loss": 1})
    assert (list(configs()), Path("run/config.yaml").read_bytes()) == (["config.yaml"], before)


def test_a_job_that_trains_on_with_another_config_keeps_each_earlier_one():
    train([3], **RUN, params={"lr": 1})
    with pytest.warns(ResultbusWarning, match=r"becomes config\.1\.yaml if this job trains"):
        train([3, 2], **RUN, params={"lr": 2})
    run, _ = quiet_run(**RUN, params={"lr": 2}, stop="divergence")  # What is no param gets no warning.
    with run:
        run.should_stop()
        run.checkpoint(3, force=True)
    found = {name: (config["params"]["lr"], bool(config["stop"])) for name, config in configs().items()}
    assert found == {"config.1.yaml": (1, False), "config.2.yaml": (2, False), "config.yaml": (2, True)}


def test_the_same_config_in_a_moved_folder_is_no_other():
    train([3], dir="first", params=PARAMS)
    Path("first").rename("run")
    train([3, 2], **RUN, params=PARAMS)
    assert [(config["dir"], config["resume"]) for config in configs().values()] == [("run", True)]


def test_of_many_differences_ten_are_listed():
    train([3], **RUN, params=dict.fromkeys(map(str, range(25)), "x" * 1000))
    with pytest.warns(ResultbusWarning, match="; and 15 more") as caught:
        train([3], **RUN)
    assert len(str(caught[0].message)) < 1500


@pytest.mark.parametrize(("content", "is_kept"), [(b"", False), (bytes(200), False), (b"[torn", True), (b"text", True)])
def test_a_damaged_config_is_replaced_and_kept_if_it_holds_anything(content, is_kept):
    train([3], **RUN)
    Path("run/config.yaml").write_bytes(content)
    train([3, 2], **RUN)
    assert read_config(Path("run/config.yaml"))["dir"] == "run"
    assert [path.read_bytes() for path in Path("run").glob("config.*.yaml")] == [content] * is_kept
