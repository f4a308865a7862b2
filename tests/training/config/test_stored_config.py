"""The config in a run folder says how the run was trained, whoever opens it later."""

from pathlib import Path

import pytest

from resultbus.training.config.files import read_config
from support import NAN, quiet_run, train

RUN = {"dir": "run", "resume": True}
PARAMS = {"lr": 0.1, "model": {"layers": [4, 2], "clip": NAN}}


def configs():
    return {path.name: read_config(path) for path in Path("run").glob("config*")}


def test_opening_a_finished_run_with_other_params_keeps_its_config():
    train([3, 1, 2], dir="run", params=PARAMS)
    before = Path("run/config.yaml").read_bytes()
    run, _ = quiet_run(**RUN, params=PARAMS | {"lr": 0.2}, may_change="lr")
    with run:
        assert list(run.steps(3)) == []
        run.restore("best")
        run.log_metrics({"test/loss": 1})
    assert (list(configs()), Path("run/config.yaml").read_bytes()) == (["config.yaml"], before)


def test_a_job_that_trains_on_with_another_config_keeps_each_earlier_one():
    train([3], **RUN, params={"lr": 1})
    train([3, 2], **RUN, params={"lr": 2}, may_change="lr")
    run, _ = quiet_run(**RUN, params={"lr": 2}, stop="divergence")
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


@pytest.mark.parametrize(("content", "is_kept"), [(b"", False), (bytes(200), False), (b"[torn", True), (b"text", True)])
def test_a_damaged_config_is_replaced_and_kept_if_it_holds_anything(content, is_kept):
    train([3], **RUN)
    Path("run/config.yaml").write_bytes(content)
    train([3, 2], **RUN)
    assert read_config(Path("run/config.yaml"))["dir"] == "run"
    assert [path.read_bytes() for path in Path("run").glob("config.*.yaml")] == [content] * is_kept
