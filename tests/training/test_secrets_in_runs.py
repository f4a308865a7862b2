"""Planted secrets, searched for in all that a run leaves, and what a later job makes of their masks."""

import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

import pytest
from pydantic import BaseModel, SecretStr

from resultbus.common import secrets
from resultbus.trackers import ConfigError, MemoryTracker, make_tracker
from resultbus.training import reopen, start
from resultbus.training.config import record
from support.cli import resultbus
from support.webhooks import serving_webhook

MARK = b"PLANTED"
MONITOR = {"metric": "loss", "mode": "min"}


@pytest.fixture(autouse=True)
def forget(monkeypatch):
    """Makes what follows the work of another process."""

    def forget():
        monkeypatch.setattr(secrets, "_known", secrets._KnownSecrets())

    forget()
    return forget


class Service(MemoryTracker):
    secret_settings = ("login",)

    def __init__(self, login):
        super().__init__()
        self.login = login


def leaking_files(*but):
    files = [path for path in Path().rglob("*") if path.is_file() and path.parts[0] not in but]
    assert files
    return [str(path) for path in files if MARK in path.read_bytes()]


def careless_job(monkeypatch, trackers, **config):
    words = ["train.py", "--db-pass", "PLANTED-option", "--hook", "https://hooks.slack.com/services/T0/B0/PLANTED"]
    monkeypatch.setattr(sys, "argv", words)
    monkeypatch.setattr(sys, "orig_argv", ["python", *words])
    monkeypatch.setenv("MY_API_KEY", "PLANTED-variable")
    params = {"hf_token": "PLANTED-param", "pwd": "PLANTED", "login": "hf_PLANTED" + "a1" * 15, "pad_token": "[PAD]"}
    trackers = [*trackers, {"type": Service, "login": "PLANTED-setting"}]
    config |= {"dir": "run", "trackers": trackers, "params": params, "tags": {"api_key": "PLANTED-tag"}}
    everything = "PLANTED-option PLANTED-variable PLANTED-param PLANTED-setting PLANTED-logged PLANTED-typed"
    with pytest.raises(RuntimeError, match=everything), start(config, {"monitor": MONITOR}) as run:  # noqa: PT012
        assert run.params == params
        run.log_params(Namespace(api_key="PLANTED-logged", typed=SecretStr("PLANTED-typed"), argv=words))
        run.log_params(config, prefix="config")
        run.register(state={"w": 1})
        for step in run.steps(3):
            run.log_metrics({"loss": 1 / step})
            run.log_text("text", everything)
            run.log_table("table", [{"cell": everything}])
            if step == 2:
                run.request_stop(everything)
        raise RuntimeError(everything)


def test_no_file_page_command_or_notification_has_a_secret(monkeypatch, capsys, forget):
    with serving_webhook() as webhook:
        careless_job(monkeypatch, ["console", "csv", {"type": "notify", "urls": f"{webhook.url}/PLANTED"}])
    forget()
    monkeypatch.delenv("MY_API_KEY")
    shown = [resultbus(*words.split()).out for words in ("ls . --json", "report run -o page.html", "replay run")]
    assert "RuntimeError: *** *** *** *** *** ***" in webhook.messages[0]["message"]
    assert "PLANTED" not in json.dumps([shown, webhook.messages, capsys.readouterr()])
    assert "--db-pass" in Path("page.html").read_text("utf-8")
    assert leaking_files() == []


@pytest.mark.heavy
def test_no_backend_has_a_secret(monkeypatch, sqlite_uri):
    from mlflow import MlflowClient

    mlflow = {"type": "mlflow", "tracking_uri": sqlite_uri, "experiment": "e", "tags": {"password": "PLANTED"}}
    careless_job(monkeypatch, ["tensorboard", "wandb", mlflow])
    (run,) = MlflowClient(sqlite_uri).search_runs(["1"])
    assert (run.data.params["hf_token"], run.data.params["pad_token"]) == ("***", "[PAD]")
    assert leaking_files() == []


def test_the_mirror_has_no_secret(monkeypatch, s3):
    careless_job(monkeypatch, [], mirror=s3.url)
    Path("run").rename("elsewhere")
    params = {"hf_token": "other", "pwd": "other", "login": "other", "pad_token": "[PAD]"}
    with start({"dir": "run", "mirror": s3.url, "resume": True, "trackers": [], "params": params}) as run:
        assert run.resumed_step == 2
    assert leaking_files() == []


class Typed(BaseModel):
    password: int = 0


@pytest.mark.parametrize(
    "config",
    [
        {"trackers": ["unheard-of://host/PLANTED"]},
        {"trackers": [{"type": "notify", "urls": {"team": "unheard-of://host/PLANTED"}}]},
        {"trackers": [{"urls": "unheard-of://host/PLANTED"}]},
        {"params": {"password": "PLANTED"}},
        {"resume": {"token": "PLANTED"}},
    ],
)
def test_no_config_error_shows_a_secret(config):
    with pytest.raises(ConfigError) as error:
        start(config, params=Typed)
    assert "PLANTED" not in f"{error.value} {error.value!r}"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("hf_token", "abc"),
        ("store", "postgresql://u:abc@db/x"),
        ("login", "hf_" + "a1" * 17),
        ("prompt", "Log in with from-a-variable first"),
    ],
)
def test_a_job_never_starts_with_a_mask_but_takes_the_value_given_again(name, value, monkeypatch, forget):
    monkeypatch.setenv("MY_TOKEN", "from-a-variable")
    params = {name: value, "separator": "***", "style": "***bold***"}
    with start({"params": params, "trackers": []}) as first:
        pass
    forget()
    for stored in (first.dir / "config.yaml", first.config):
        with pytest.raises(ConfigError, match=rf"params\.{name}: is masked"):
            start(stored, {"dir": "second"})
    assert not Path("second").exists()
    with start(first.dir / "config.yaml", {"dir": "second", f"params.{name}": value, "trackers": []}) as second:
        assert second.params == params


def test_a_tracker_is_never_built_with_a_mask():
    with start({"trackers": [{"type": Service, "login": "abc"}]}) as first:
        pass
    with pytest.raises(ConfigError, match=r"trackers\.0\.login: is masked"):
        start(first.dir / "config.yaml", {"dir": "second"})
    with start(first.dir / "config.yaml", {"dir": "second", "trackers.0.login": "abc"}) as second:
        assert second.trackers[0].login == "abc"


def job(steps, params, logged):
    with start({"dir": "run", "resume": True, "trackers": [], "params": params}) as run:
        run.log_params(logged)
        run.register(state={})
        return list(run.steps(steps))


@pytest.fixture
def old_run(forget, monkeypatch):
    """As releases that masked only URIs, and too much of those, have left it."""
    with monkeypatch.context() as patch:
        patch.setattr(secrets, "_test_for", lambda name: None)
        patch.setattr(sys, "orig_argv", ["python", "a.py", "--db-pass", "PLANTED"])
        patch.setattr(record, "refuse_masked", lambda settings: None)
        params = {"token": "PLANTED", "login": "PLANTED-unknown", "data": "https://a.org/?sort_key=***", "lr": 1}
        job(1, params, {"api_key": "PLANTED-logged"})
    assert Path("run/journal.jsonl").read_bytes().count(MARK) == 6
    forget()
    return {"token": "rotated", "login": "hf_" + "a1" * 17, "data": "https://a.org/?sort_key=date", "lr": 1}


def test_a_run_resumes_with_other_secrets_whether_it_stored_them_in_clear_or_masked(old_run):
    assert job(2, old_run, {"api_key": "rotated"}) == [2]
    assert job(3, old_run | {"token": None, "login": "no-longer-known"}, {"api_key": ["a", "b"]}) == [3]


def test_a_change_beside_a_secret_is_refused_without_showing_it(old_run):
    with pytest.raises(ConfigError, match="data has changed; lr was 1, and is now 2") as error:
        job(2, old_run | {"lr": 2, "data": "https://b.org/?sort_key=date"}, {})
    assert "PLANTED" not in str(error.value)


def test_stars_in_a_prompt_hide_no_change():
    job(1, {"prompt": "***Answer*** now"}, {})
    with pytest.raises(ConfigError, match="prompt"):
        job(2, {"prompt": "Think. Then Answer now"}, {})


def test_commands_mask_what_an_old_run_has_in_clear(old_run):
    with reopen("run") as run:
        run.log_metrics({"test": 1})
    Path("ls.json").write_text(resultbus("ls", ".", "--json").out)
    resultbus("report", "run", "-o", "page.html")
    resultbus("export", "run", "--to", "journal", "-o", "copy.jsonl")
    for name in ("ls.json", "page.html", "copy.jsonl"):
        # Only a secret under an innocent name, in no known form, cannot be told from any other text.
        assert MARK not in Path(name).read_bytes().replace(b"PLANTED-unknown", b"")


@pytest.mark.heavy
def test_a_stored_mlflow_uri_takes_its_password_from_the_variable_of_the_same_server(monkeypatch):
    entry = {"type": "mlflow", "tracking_uri": "http://me:***@127.0.0.1:1", "offline": True}
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://me:PLANTED@127.0.0.1:2")
    with pytest.raises(ConfigError, match="set MLFLOW_TRACKING_URI to the full form"):
        make_tracker(entry)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://me:PLANTED@127.0.0.1:1")
    assert make_tracker(entry).tracking_uri == "http://me:PLANTED@127.0.0.1:1"


def test_reopen_leaves_out_a_tracker_whose_secret_is_not_stored(reports):
    start({"dir": "run", "trackers": [{"type": Service, "login": "abc"}, "csv"]}).end_run()
    with reopen("run", trust=True) as run:
        run.log_metrics({"later": 1})
    assert "later" in Path("run/metrics.csv").read_text("utf-8")
    assert reports() == ["resultbus: the tracker with the secret setting 'login' gets nothing that is logged now"]


class Login(NamedTuple):
    user: str
    password: str


class WithLogins(BaseModel):
    logins: list[Login]


@pytest.mark.parametrize("kind", [None, WithLogins])
def test_a_named_tuples_secret_is_not_stored_and_may_change(kind):
    for password in ("first!", "second!"):
        config = {"dir": "run", "resume": True, "trackers": [], "params": {"logins": [Login("ann", password)]}}
        with start(config, params=kind) as run:
            run.register(state={})
            list(run.steps(run.resumed_step + 1))
        assert password not in Path("run/journal.jsonl").read_text() + Path("run/config.yaml").read_text()
    with pytest.raises(ConfigError, match="is masked"):
        start("run/config.yaml", params=kind)
