"""The tracker `notify`, against a webhook on loopback."""

import logging
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from resultbus.trackers import ConfigError, MultiTracker, NotifyTracker
from resultbus.training import reopen, start
from support import contents, quiet_run, train
from support.cli import resultbus
from support.logs import write
from support.webhooks import serving_webhook

TOKEN = "s3cr3t-t0ken"


@pytest.fixture
def webhook():
    with serving_webhook() as server:
        server.url += f"/{TOKEN}"
        server.entry = {"type": "notify", "urls": server.url}
        yield server


def titles(webhook):
    return [message["title"] for message in webhook.messages]


def test_one_message_has_the_reason_the_best_and_the_folder_and_no_later_job_repeats_it(webhook):
    config = {
        "dir": "run",
        "resume": True,
        "trackers": [webhook.entry],
        "stop": {"type": "early_stopping", "patience": 1},
    }
    for _ in range(2):
        run, _ = train([2, 1, 3, 4], **config)
    with reopen("run") as reopened:
        reopened.log_metrics({"test": 1})
    (message,) = webhook.messages
    assert (message["title"], message["type"]) == ("Run run stopped", "success")
    for part in ("at step 3", "Reason: early_stopping.", "Best: loss 1 at step 2", f"Folder: {run.dir}"):
        assert part in message["message"]


def test_a_pause_a_failure_and_the_end_are_each_news(webhook):
    def job(interrupt=None, **settings):
        run, _ = quiet_run(dir="run", name="mine", resume=True, stop="preemption", trackers=[webhook.entry | settings])
        with run:
            for step in run.steps(4):
                if interrupt and step > run.resumed_step:
                    interrupt()
                run.log_metrics({"loss": -step})

    job(lambda: signal.raise_signal(signal.SIGUSR1))
    job(lambda: signal.raise_signal(signal.SIGUSR1), when=["failed", "finished"])
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            job(lambda: 1 / 0)
    job()
    assert titles(webhook) == ["Run mine is paused", "Run mine failed", "Run mine finished"]
    assert "Error: ZeroDivisionError" in webhook.messages[1]["message"]


@pytest.mark.parametrize("form", ["an entry", "an object", "inside another"])
def test_the_tokens_reach_no_file_and_no_message(webhook, form, capsys, caplog, reports, monkeypatch):
    caplog.set_level(logging.DEBUG, "apprise")
    webhook.status, tracker = 500, NotifyTracker([webhook.url])
    entry = {"an entry": webhook.entry, "an object": tracker, "inside another": MultiTracker([tracker])}[form]
    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", f"trackers.0.urls=[{webhook.url}]"])
    caplog.clear()
    train([1], dir="run", trackers=[entry, "csv", "console", "tensorboard"])
    assert reports() == ["resultbus: the notification could not be sent through JSON"]
    assert not [path for path, data in contents("run").items() if TOKEN.encode() in data]
    assert TOKEN not in capsys.readouterr().out + caplog.text

    webhook.status = 200
    with start("run/config.yaml", {"dir": "again"}) as run:
        run.log_metrics({"loss": 1}, step=1)
    assert "does not have the URLs to notify" in reports()[0]
    monkeypatch.setenv("APPRISE_URLS", webhook.url)
    with start("run/config.yaml", {"dir": "third"}) as run:
        run.log_metrics({"loss": 1}, step=1)
    assert titles(webhook) == ["Run run finished", "Run third finished"]


def test_a_service_that_hangs_holds_up_only_the_end_and_not_for_long(webhook, reports):
    webhook.may_answer.clear()
    train([1], trackers=[webhook.entry | {"give_up_after": 0.1}])
    assert "was not sent within" in reports()[0]
    webhook.may_answer.set()


def test_bad_settings_are_refused_without_the_url():
    write("run.yaml", f"trackers: [{{type: notify, urls: 'slak://{TOKEN}'}}]")
    error = resultbus("check", "run.yaml", status=2).err
    assert ("trackers.0.urls.0: Apprise cannot read" in error, TOKEN in error) == (True, False)
    with pytest.raises(ConfigError, match="urls: missing"):
        NotifyTracker()
    with pytest.raises(ConfigError, match="did you mean 'failed'"):
        NotifyTracker("json://127.0.0.1:1", when="fail")


@pytest.mark.heavy
def test_a_script_that_crashes_without_closing_its_run_still_sends(webhook):
    Path("train.py").write_text(f"import resultbus\nresultbus.start({{'trackers': [{webhook.entry}]}})\n1 / 0")
    subprocess.run([sys.executable, "train.py"], capture_output=True)
    assert titles(webhook) == ["Run run_1 failed"]


def test_it_names_the_folder_where_that_is_now(webhook):
    with start({"dir": "old", "trackers": [webhook.entry]}) as run:
        Path("old").rename("new")
    assert titles(webhook) == ["Run new finished"]
    assert f"Folder: {run.dir}" in webhook.messages[0]["message"]
