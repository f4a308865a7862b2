from pathlib import Path

import pytest

from resultbus.trackers import ConfigError, TensorBoardTracker
from support import INF, readers, run_python, train, wait_for
from support.servers import running_tensorboard

pytestmark = pytest.mark.heavy


def test_it_needs_neither_torch_nor_tensorflow():
    run_python("""
        import sys
        from resultbus.trackers import TensorBoardTracker

        with TensorBoardTracker("tb") as tracker:
            tracker.log_params({"lr": 1})
            tracker.log_metrics({"a": 1})
        assert not {"torch", "tensorflow", "mlflow"} & set(sys.modules)
    """)
    assert readers.from_tensorboard("tb").series == {"a": [(1, 1)]}


def test_params_keep_their_type_and_digits_and_the_latest_value_wins():
    with TensorBoardTracker("tb") as tracker:
        tracker.log_params({"lr": 1, "amp": True, "seed": 2**60 + 1, "clip": INF, "none": None, "scale": 1e20})
        tracker.log_metrics({"a": 1})
        tracker.log_params({"lr": 0.1})
    expected = {"lr": 0.1, "amp": True, "seed": str(2**60 + 1), "clip": "inf", "none": "None", "scale": 1e20}
    assert readers.hparams("tb") == expected


def test_the_stop_and_the_checkpoints_are_text_that_markdown_leaves_alone():
    values = [{"*a*": value} for value in (2, 1, 3)]
    stop = [{"type": "early_stopping", "patience": 1}]
    run, _ = train(values, trackers="tensorboard", monitor={"metric": "*a*", "mode": "min"}, stop=stop)
    log_dir = run.dir / "tensorboard"
    assert readers.texts(log_dir, "resultbus/stop") == [(3, f"    early_stopping: {run.stop.message}")]
    assert dict(readers.texts(log_dir, "resultbus/checkpoints"))[2].split() == [
        *("saved", "checkpoints/step-00000002"),
        *("deleted", "checkpoints/step-00000001"),
    ]


def test_two_trackers_in_one_folder_overwrite_nothing():
    for key in "ab":
        with TensorBoardTracker("tb") as tracker:
            tracker.log_metrics({key: 1})
    assert set(readers.from_tensorboard("tb").series) == {"a", "b"}


def test_a_value_beyond_float32_is_reported_once(reports):
    with TensorBoardTracker("tb") as tracker:
        tracker.log_metrics({"fine": 0, "also": INF})
        tracker.log_metrics({"a": 1e39})
        tracker.log_metrics({"a": 1e-60})
    assert readers.from_tensorboard("tb").series["a"] == [(1, INF), (2, 0)]
    (message,) = reports()
    assert "a = 1e+39" in message


def test_an_unwritable_folder_is_refused_at_once():
    Path("file").touch()
    with pytest.raises(ConfigError, match="log_dir: cannot write to"):
        TensorBoardTracker("file/tb")


@pytest.mark.parametrize("load_fast", ["auto", "false"])
def test_the_real_server_shows_one_run_with_its_scalars_and_all_its_params(load_fast):
    with TensorBoardTracker("logs/one") as tracker:
        tracker.log_params({"lr": 1})
        tracker.log_metrics({"loss": 0.5})
        tracker.log_params({"layers": [1, 2]})

    with running_tensorboard("logs", load_fast) as ask:
        query = {"allowedStatuses": ["STATUS_SUCCESS"], "sliceSize": 10}
        (group,) = wait_for(lambda: ask("/data/plugin/hparams/session_groups", query).get("sessionGroups"), seconds=20)
        assert ask("/data/runs") == ["one"]
    assert group["hparams"] == {"lr": 1, "layers": "[1, 2]"}
    assert [(metric["name"]["tag"], metric["value"]) for metric in group["metricValues"]] == [("loss", 0.5)]
