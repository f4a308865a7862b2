import subprocess
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import mlflow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlflow.utils.validation import _validate_metric

from resultbus.trackers import ConfigError, MLflowTracker, ResultbusError
from resultbus.trackers.backends.mlflow.entries import Translator, valid_key
from resultbus.training import restore
from resultbus.training.verifying import verify
from support import Model, python_command, quiet_run, readers, run_python, skip_before, train
from support.cli import resultbus
from support.mlflow_runs import deliver, only_run
from support.servers import MLFLOW_STORE

pytestmark = pytest.mark.heavy


@pytest.fixture(params=["sqlite", "server"])
def uri(request):
    return request.getfixturevalue(f"{request.param}_uri")


def stored_run(tracker):
    return readers.client(tracker.tracking_uri).get_run(tracker.run_id)


def test_name_tags_experiment_and_parent(uri):
    parent = readers.client(uri).create_run("0").info.run_id
    name = "is new" if MLFLOW_STORE == "mlruns" else "it's new"  # MLflow's file store cannot look a quote up.
    tracker = MLflowTracker(uri, name, run_name="child", tags={"team": "x", "year": 2026}, parent_run_id=parent)
    with tracker:
        pass
    run = stored_run(tracker)
    assert run.info.run_name == "child"
    assert run.data.tags.items() >= {"team": "x", "year": "2026", "mlflow.parentRunId": parent}.items()
    assert readers.client(uri).get_experiment(run.info.experiment_id).name == name


def test_a_name_given_later_renames_the_run(sqlite_uri):
    with MLflowTracker(sqlite_uri) as tracker:
        assert tracker.flush()
        tracker.start_run("at last")
    assert stored_run(tracker).info.run_name == "at last"


@pytest.mark.parametrize(
    ("error", "status"), [(SystemExit, "FINISHED"), (OSError, "FAILED"), (KeyboardInterrupt, "KILLED")]
)
def test_the_final_status(uri, error, status):
    tracker = MLflowTracker(uri)
    tracker.start_run()
    assert tracker.flush()
    assert stored_run(tracker).info.status == "RUNNING"
    with pytest.raises(error), tracker:
        raise error
    info = stored_run(tracker).info
    assert info.status == status
    assert info.end_time >= info.start_time


def test_an_existing_run_is_continued_under_its_own_name(uri):
    client = readers.client(uri)
    run_id = client.create_run("0", run_name="theirs").info.run_id
    client.log_metric(run_id, "loss", 9, step=0)
    client.set_terminated(run_id, "FAILED")
    run, _ = quiet_run(trackers={"type": "mlflow", "tracking_uri": uri, "run_id": run_id})
    with run:
        run.log_metrics({"loss": 1})
        assert run.flush()
        assert client.get_run(run_id).info.status == "RUNNING"
    info = client.get_run(run_id).info
    assert (info.run_name, info.status) == ("theirs", "FINISHED")
    assert readers.from_mlflow(uri, run_id).series == {"loss": [(0, 9), (1, 1)]}


def test_the_users_active_run_is_left_alone(fluent_mlflow):
    with mlflow.start_run() as theirs:
        with MLflowTracker() as tracker:
            tracker.log_metrics({"a": 1})
        assert mlflow.active_run().info.run_id == theirs.info.run_id != tracker.run_id
        untouched = mlflow.get_run(theirs.info.run_id)
        assert (untouched.info.status, untouched.data.metrics) == ("RUNNING", {})
    assert mlflow.get_run(tracker.run_id).data.metrics == {"a": 1}


def test_a_run_shows_its_decisions_as_tags_and_uploads_its_best_checkpoint(uri):
    settings = {"type": "mlflow", "tracking_uri": uri, "experiment": "decisions", "log_best_checkpoint": True}
    stop = [{"type": "early_stopping", "patience": 1}]
    run, _ = train([2, 1, 3, 0], trackers=settings, stop=stop, name="mine", tags={"k": "v"})
    stored = stored_run(run.trackers[0])
    assert (stored.info.run_name, stored.info.status, stored.data.tags["k"]) == ("mine", "FINISHED", "v")
    expected = {"best_step": "2", "best_value": "1.0", "stop_reason": "early_stopping", "checkpoints": "2, 3"}
    assert {name: stored.data.tags[f"resultbus.{name}"] for name in expected} == expected
    Path("down").mkdir()
    copy = mlflow.artifacts.download_artifacts(
        run_id=stored.info.run_id, artifact_path="best_checkpoint", tracking_uri=uri, dst_path="down"
    )
    assert (Path(copy) / "model.pkl").read_bytes() == (run.best_checkpoint.path / "model.pkl").read_bytes()
    skip_before("mlflow", "3.2", "the client itself makes an empty ./mlruns")
    assert not Path("mlruns").exists()


@pytest.mark.parametrize(
    ("items", "uploaded"),
    [
        (["model"], ["model.pkl"]),
        ("model", ["model.pkl"]),
        ("modle", ["model.pkl", "other.pkl", "resultbus.generators.pkl"]),
    ],
)
def test_only_the_named_items_of_the_best_checkpoint_are_uploaded(uri, experiment, reports, items, uploaded):
    run, model = quiet_run(
        trackers={"type": "mlflow", "tracking_uri": uri, "experiment": experiment, "log_best_checkpoint": items}
    )
    run.register(other=Model())
    with run:
        for model.weights in run.steps(1):
            run.log_metrics({"loss": 1})
    copy = mlflow.artifacts.download_artifacts(
        run_id=run.trackers[0].run_id, artifact_path="best_checkpoint", tracking_uri=uri, dst_path="."
    )
    assert sorted(path.name for path in Path(copy).iterdir()) == ["manifest.json", *uploaded]
    assert ["unknown item 'modle'" in message for message in reports()] == [True] * (items == "modle")
    restore(copy, model=(loaded := Model()))
    assert (loaded.weights, [finding.verdict for finding in verify(Path(copy))]) == (1, ["intact"])


def test_jobs_that_start_together_share_one_new_database_beside_their_folders():
    script = """
        from resultbus.training import start

        config = {"dir": "my runs/r<autoindex>", "trackers": {"type": "mlflow", "experiment": "new"}}
        with start(config) as run:
            run.log_metrics({"a": 1})
    """
    jobs = [subprocess.Popen(python_command(script), stderr=subprocess.PIPE, text=True) for _ in range(3)]
    assert [("resultbus" in job.communicate()[1], job.returncode) for job in jobs] == [(False, 0)] * 3
    runs = readers.runs_of(f"sqlite:///{Path('my runs/mlflow.db').absolute()}", "new")
    assert sorted((run.info.run_name, run.data.metrics["a"]) for run in runs) == [("r1", 1), ("r2", 1), ("r3", 1)]


def test_the_environment_chooses_the_store_and_the_experiment(sqlite_uri, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", sqlite_uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "from outside")
    train([1], trackers="mlflow")
    assert len(readers.runs_of(sqlite_uri, "from outside")) == 1
    assert not Path("runs/mlflow.db").exists()


def test_a_relative_database_stays_put_when_the_working_directory_changes(sqlite_uri, monkeypatch):
    tracker = MLflowTracker("sqlite:///store/mlflow.db")
    monkeypatch.chdir("store")
    with tracker:
        tracker.log_metrics({"a": 1})
    assert readers.from_mlflow(sqlite_uri, tracker.run_id).series == {"a": [(1, 1)]}


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("htp://localhost", "htp://localhost"),
        ("localhost:5000", "unknown scheme 'localhost'"),
        ("./mlruns", "MLFLOW_ALLOW_FILE_STORE"),
        ("sqlite:///notes.txt", "not a database"),
        ("sqlite:///notes.txt/mlflow.db", "cannot write to"),
    ],
)
def test_a_uri_that_cannot_work_is_refused_at_once(bad, message):
    if bad == "./mlruns" and not hasattr(mlflow.environment_variables, message):
        pytest.skip("this MLflow still takes a file store")
    Path("notes.txt").write_text("some text, and long enough to be no database")
    with pytest.raises(ConfigError, match=f"(?s)^tracking_uri: .*{message}"):
        MLflowTracker(bad)


@pytest.mark.parametrize("setting", ["run_id", "parent_run_id"])
def test_an_id_that_a_local_store_does_not_have_is_refused_at_once(sqlite_uri, setting):
    with pytest.raises(ConfigError, match=f"^{setting}: not in sqlite"):
        MLflowTracker(sqlite_uri, **{setting: "deadbeef"})


def test_it_leaves_the_users_random_numbers_alone(sqlite_uri, server_uri):
    run_python(f"""
        import random
        from resultbus.trackers import MLflowTracker

        state = random.getstate()
        for uri in ("{sqlite_uri}", "{server_uri}"):
            with MLflowTracker(uri) as tracker:
                tracker.log_metrics({{"a": 1}})
        assert random.getstate() == state
    """)


def test_a_param_too_long_for_a_tag_and_one_that_changes_back_can_be_found(sqlite_uri, reports):
    text = "".join(f"{number:05}" for number in range(4000))
    with MLflowTracker(sqlite_uri) as tracker:
        for lr in (1, 2, 1):
            tracker.log_params({"text": text, "lr": lr})
            assert tracker.flush()
    tags = stored_run(tracker).data.tags
    assert "".join(tags[f"resultbus.param.text{part}"] for part in ("", ".2", ".3")) == text
    assert tags["resultbus.param.lr"] == "1"
    assert len(reports()) == 2


@given(st.text() | st.text("./a@ _", max_size=6) | st.text("a/", min_size=195, max_size=260))
def test_any_key_becomes_one_that_mlflow_accepts(key):
    _validate_metric(valid_key(key), 1.0, 0, 0)
    assert valid_key(valid_key(key)) == valid_key(key)
    assert valid_key(key) != valid_key(key + "@") != valid_key(key + "_")


def test_creating_a_store_leaves_the_scripts_logging_alone():
    run_python("""
        import logging
        from resultbus.trackers import MLflowTracker

        logging.basicConfig(filename="train.log", level=logging.INFO)
        MLflowTracker("sqlite:///new.db")
        logging.info("still here")
    """)
    assert "still here" in Path("train.log").read_text()


def offline(uri, **config):
    tracker = {"type": "mlflow", "tracking_uri": uri, "experiment": "e", "offline": True}
    return {"dir": "run", "resume": True, "trackers": tracker} | config


def test_a_password_that_a_shell_must_quote_is_masked(capsys, reports):
    tracker = {"type": "mlflow", "tracking_uri": "postgresql://me:my'dummy-pw@127.0.0.1/db", "offline": True}
    train([1], dir="run", trackers=["console", tracker])
    assert "dummy-pw" not in Path("run/journal.jsonl").read_text() + capsys.readouterr().out
    reports()


def test_the_latest_version_of_a_file_wins_after_a_failed_upload(sqlite_uri, reports):
    Path("in the way").touch()
    readers.client(sqlite_uri).create_experiment("e", Path("in the way").absolute().as_uri())
    with quiet_run(**offline(sqlite_uri, monitor=None))[0] as run:
        for text in ("old", "new"):
            Path("notes.txt").write_text(text)
            run.log_file("notes.txt")
    with pytest.raises(ResultbusError, match="fails on an upload"):
        deliver("run")
    Path("in the way").unlink()
    deliver("run")
    assert readers.artifacts(sqlite_uri, only_run(sqlite_uri, "e")[0].info.run_id) == {"files/notes.txt": b"new"}
    reports()


def test_a_later_job_gives_its_name_and_tags_but_those_set_by_hand_stay(sqlite_uri, reports):
    train([3], **offline(sqlite_uri, name="first", tags={"phase": "1", "verdict": "open"}))
    resultbus("tag", "run", "verdict=keep")
    train([3, 2], **offline(sqlite_uri, name="second", tags={"phase": "2", "verdict": "open"}))
    deliver("run")
    run, _ = only_run(sqlite_uri, "e")
    assert (run.info.run_name, run.data.tags["phase"], run.data.tags["verdict"]) == ("second", "2", "keep")
    reports()


def test_a_job_that_finds_the_training_done_clears_the_error(sqlite_uri, reports):
    for fails in (True, False):
        with suppress(MemoryError), quiet_run(**offline(sqlite_uri))[0] as run:
            for step in run.steps(2):
                run.log_metrics({"loss": 1 / step})
            if fails:
                raise MemoryError
        deliver("run")
    remote, _ = only_run(sqlite_uri, "e")
    assert (remote.info.status, remote.data.tags["resultbus.error"]) == ("FINISHED", "")
    reports()


def test_a_shorter_tag_empties_the_parts_of_a_longer():
    translator = Translator(SimpleNamespace(params={}, tags={}, _metric_objs=[]), [], set())
    for text in ("a" * 17000, "b"):
        translator.set_tags({"note": text})
    assert {entry.key: entry.value for entry in translator.take()} == {"note": "b", "note.2": "", "note.3": ""}
