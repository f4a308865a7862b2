"""The wandb backend, offline. test_backends.py has what it shares with the others."""

import subprocess
from pathlib import Path

import pytest
import wandb

from resultbus.listeners import attach
from resultbus.trackers import WandbTracker
from resultbus.training import reopen, start
from support import heard_on, readers, run_python, train

pytestmark = pytest.mark.heavy


def test_it_leaves_the_users_own_run_alone():
    with wandb.init(dir=".", settings=wandb.Settings(console="off")) as theirs:
        heard = heard_on(attach(theirs))
        with WandbTracker(dir="ours") as tracker:
            tracker.log_metrics({"ours": 1})
        assert wandb.run is theirs
        wandb.log({"theirs": 1})
    assert heard == [(1, {"theirs": 1})]
    assert readers.from_wandb("ours").series == {"ours": [(1, 1)]}


def test_a_run_has_its_name_its_tags_and_a_step_axis_and_the_summary_says_how_to_upload_it():
    run, _ = train([1], trackers={"type": "wandb", "project": "p", "tags": "a"}, name="mine", tags={"k": "v"})
    records = list(readers.wandb_records(run.dir))
    started = next(record.run for record in records if record.HasField("run"))
    assert (started.project, started.display_name, list(started.tags)) == ("p", "mine", ["a", "k=v"])
    assert ("*", "resultbus/step") in [(record.metric.glob_name, record.metric.step_metric) for record in records]
    assert "wandb sync runs/1/wandb/offline-run-" in dict(run.views())["W&B"]


@pytest.mark.parametrize(("ending", "code"), [("", 0), ("1 / 0", 1)])
def test_a_script_that_closes_nothing_loses_nothing(ending, code):
    script = f"""
        from resultbus.trackers import WandbTracker

        tracker = WandbTracker(dir="wb")
        for step in range(1, 11):
            tracker.log_metrics({{"loss": step}})
        {ending}
    """
    assert "resultbus:" not in run_python(script, code).stderr
    assert readers.from_wandb("wb").series == {"loss": [(step, step) for step in range(1, 11)]}
    assert [record.exit.exit_code for record in readers.wandb_records("wb") if record.HasField("exit")] == [code]


def test_offline_jobs_continue_one_run_and_the_summarys_command_names_them_all():
    for steps in (1, 2):
        with start({"dir": "my run", "resume": True, "trackers": ["wandb"]}) as run:
            run.register(state={})
            list(run.steps(steps))
    started = [record.run for record in readers.wandb_records(run.dir) if record.HasField("run")]
    assert len({each.run_id for each in started}) == 1
    words = subprocess.getoutput(f"printf '%s\\n' {dict(run.views())['W&B']}").splitlines()
    assert "--append" in words or all(each.resume for each in started)
    assert words[-2:] == sorted(map(str, Path("my run/wandb").glob("offline-run-*")))


@pytest.mark.parametrize("ending", ["", "tracker.flush(); os._exit(0)"])
def test_the_values_after_the_end_share_one_start_of_wandb(ending):
    run_python(f"""
        import os
        from resultbus.trackers import WandbTracker

        with WandbTracker(dir="wb") as tracker:
            tracker.log_metrics({{"loss": 1}})
        for score in (1, 2, 3):
            tracker.log_metrics({{"test": score}})
        {ending}
    """)
    assert len(list(Path("wb").rglob("*.wandb"))) == 2
    assert readers.from_wandb("wb").series["test"] == [(1, 1), (2, 2), (3, 3)]


def test_a_later_job_clears_the_earlier_error_and_a_reopening_keeps_its_tags():
    config = {"dir": "run", "resume": True, "trackers": ["wandb"]}
    with pytest.raises(KeyError), start(config | {"tags": {"a": "1"}}):
        raise KeyError
    train([2, 1], tags={"a": "2", "b": "3"}, **config)
    reopen("run").end_run()
    records = list(readers.wandb_records("run"))
    items = [item for record in records for item in record.summary.update]
    errors = [item.value_json for item in items if (item.key or "/".join(item.nested_key)) == "resultbus/error"]
    assert errors == ['"KeyError"', "null"]
    assert list([record.run for record in records if record.HasField("run")][-1].tags) == ["a=2", "b=3"]


def test_a_late_value_keeps_the_name():
    with WandbTracker(dir="wb") as tracker:
        tracker.start_run("mine")
    tracker.log_metrics({"test": 1})
    tracker.flush()
    assert [record.run for record in readers.wandb_records("wb") if record.HasField("run")][-1].display_name == "mine"
