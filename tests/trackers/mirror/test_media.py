"""Logged images, texts and files follow the run into its bucket."""

import pickle
import shutil

import pytest

from resultbus.listeners import read_log
from resultbus.trackers import MediaLogged
from resultbus.training import reopen
from support import quiet_run, readers, wait_for
from support.buckets import die, step
from support.cli import resultbus
from support.media import log_one_of_each

pytestmark = pytest.mark.heavy


def test_a_job_on_an_empty_disk_gets_them_all_and_sends_none_again(s3):
    config = {"dir": "run", "resume": True, "mirror": s3.url, "trackers": ["tensorboard"]}
    run, model = quiet_run(**config)
    with run:
        log_one_of_each(run, 1)
        step(run, model, 1, 1)
    expected = readers.media("run")
    shutil.rmtree("run")
    assert readers.media(s3.url) == expected
    pickled = pickle.dumps([event for event in read_log(s3.url) if type(event) is MediaLogged])
    assert [event.read() for event in pickle.loads(pickled)] == [content for *_, content in expected]
    s3.requests.clear()
    quiet_run(**config)[0].end_run()
    assert readers.media("run") == expected
    assert len(readers.accumulator("run/tensorboard").Images("val/picture")) == 1
    assert [each.kind for each in s3.requests if each.key.startswith("media/")] == ["download"] * 5

    with reopen("run") as reopened:
        reopened.log_text("later", "text")
    assert readers.media(s3.url)[-1] == ("text", "later", 1, b"text")
    s3.bucket().delete([key for key in s3.all_keys() if key.startswith("media/images/")])
    outcome = resultbus("verify", s3.url, status=1)
    assert "media/images/val_picture" in outcome.out + outcome.err


def test_no_checkpoint_is_committed_before_the_media_that_came_before_it(s3, reports):
    run, model = quiet_run(dir="run", mirror={"url": s3.url, "lease": 0.4})
    gate = s3.hold(lambda request: request.key.startswith("media/"))
    run.log_text("sample", "text")
    step(run, model, 1, 1)
    assert not run.flush(0)
    gate.await_request()
    assert not run.flush(0.3)
    assert s3.steps() == []
    die(run)
    gate.open()
    resultbus("sync", "run")
    assert (s3.steps(), readers.media(s3.url)) == ([1], [("text", "sample", 1, b"text")])
    reports()


def test_a_file_that_went_with_its_machine_is_not_missed_once_its_step_is_trained_again(s3, reports):
    config = {"dir": "run", "resume": True, "mirror": {"url": s3.url, "lease": 0.4}}
    run, model = quiet_run(**config)
    step(run, model, 1, 1)
    assert run.flush()
    gate = s3.hold(lambda request: request.key.startswith("media/"))
    run.log_text("sample", "lost", 2)
    gate.await_request()
    wait_for(lambda: any(type(event) is MediaLogged for event in read_log(s3.url)))
    (lost,) = (event.path for event in read_log(s3.url) if type(event) is MediaLogged)
    die(run)
    shutil.rmtree("run")
    gate.open()
    run, model = quiet_run(**config)
    with run:
        run.log_text("sample", "again", 2)
        step(run, model, 2, 0.5)
    s3.bucket().delete([lost])  # The gate may have let it through after all.
    shutil.rmtree("run")
    quiet_run(**config)[0].end_run()
    assert not [report for report in reports() if "logged files" in report]
    assert readers.media("run") == [("text", "sample", 2, b"again")]
    resultbus("verify", s3.url)
