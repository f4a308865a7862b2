"""A job does not end well while its mirror lacks anything, and the loss of its folder costs the mirror nothing."""

import shutil
from pathlib import Path

import pytest

from resultbus.trackers import DataLossError
from resultbus.trackers.mirror import job, writer
from resultbus.training import reopen
from support import quiet_run, train
from support.buckets import step
from support.cli import resultbus


@pytest.mark.parametrize(
    "last_call",
    [lambda run, model: step(run, model, 2, 5), lambda run, model: run.log_metrics({"test/loss": 1})],
    ids=["checkpoint", "journal"],
)
def test_an_outage_at_the_end_raises_and_names_the_remedy(s3, set_in_both, reports, last_call):
    set_in_both(job, "GIVE_UP_SECONDS", 0.3)
    set_in_both(writer, "_SECOND_CHANCE_SECONDS", 0.3)
    run, model = quiet_run(dir="run", mirror=s3.url)
    step(run, model, 1, 1)
    assert run.flush(60)
    s3.go_down()
    last_call(run, model)
    with pytest.raises(DataLossError, match=f"that of step 1.*resultbus sync {run.dir}"):
        run.end_run()
    s3.come_back()
    resultbus("sync", "run")
    assert s3.journal() == (run.dir / "journal.jsonl").read_bytes()
    assert all("is paused" in message for message in reports())


def test_the_mirror_keeps_the_best_of_a_folder_that_is_deleted(s3, reports):
    run, model = quiet_run(dir="run", mirror=s3.url)
    step(run, model, 1, 1)
    assert run.flush()
    journal = s3.journal()
    shutil.rmtree("run")
    step(run, model, 2, 5)
    with pytest.raises(DataLossError, match="was deleted"):
        run.end_run()
    assert (s3.steps(), s3.head().writer) == ([1], None)
    assert s3.journal().startswith(journal)
    resultbus("verify", s3.url)
    assert all("is paused" in message for message in reports())


def test_an_outage_at_the_end_of_a_reopened_run_raises(s3, set_in_both, reports):
    train([1], dir="run", mirror=s3.url)
    set_in_both(job, "GIVE_UP_SECONDS", 0.3)
    run = reopen("run")
    s3.go_down()
    run.log_metrics({"test/loss": 1})
    with pytest.raises(DataLossError, match="does not have the whole run yet"):
        run.end_run()
    assert all("is paused" in message for message in reports())


def test_the_mirror_follows_a_folder_that_is_moved_and_not_the_run_in_its_old_place(s3):
    run, model = quiet_run(dir="run", mirror=s3.url)
    step(run, model, 1, 1)
    assert run.flush()
    Path("run").rename("moved")
    train([9, 8, 7, 6], dir="run")
    step(run, model, 2, 5)
    run.end_run()
    assert (s3.steps(), s3.journal()) == ([1, 2], Path("moved/journal.jsonl").read_bytes())
    resultbus("verify", s3.url)
