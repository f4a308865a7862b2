"""After a resume, TensorBoard's loaders show each step once, and lose no point of a key that is charted by batch."""

import os
from contextlib import suppress
from pathlib import Path

import pytest

from resultbus.trackers import TensorBoardTracker
from resultbus.trackers.backends.tensorboard import resuming
from support import quiet_run, readers, wait_for
from support.servers import running_tensorboard

pytestmark = pytest.mark.heavy

EVENTS = "run/tensorboard"
EXPECTED = {
    "loss": [(step, 1 if step <= 2 else 2) for step in range(1, 7)],
    "train": [(batch, 1 if batch <= 20 else 2) for batch in range(1, 61)],
}


def job(number, leaves_in=None, after=None):
    """Each value is the number of the job that logged it."""
    checkpoints = {"save": {"type": "explicit", "steps": [2]}}
    run, _ = quiet_run(dir="run", resume=True, trackers="tensorboard", checkpoints=checkpoints, monitor=None)
    with run:
        with suppress(MemoryError):
            for step in run.steps(6):
                for batch in range(10 * step - 9, 10 * step + 1):
                    run.log_metrics({"train": number}, batch)
                run.log_metrics({"loss": number})
                if step == leaves_in:
                    raise MemoryError
        run.log_metrics(after or {}, 6)


def in_both_loaders():
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    older = readers.from_tensorboard(EVENTS).series
    loaded = EventAccumulator(EVENTS, tensor_size_guidance={"scalars": 0}).Reload()
    assert older == {
        key: [(point.step, point.tensor_proto.float_val[0]) for point in loaded.Tensors(key)] for key in older
    }
    return older


@pytest.mark.parametrize("lost_jobs", [0, 2])
def test_the_steps_that_are_trained_again_replace_the_earlier(lost_jobs):
    job(1, leaves_in=5)
    for _ in range(lost_jobs):
        job(9, leaves_in=4)
    job(2)
    assert in_both_loaders() == EXPECTED
    assert [step for step, _ in readers.texts(EVENTS, "resultbus/checkpoints")][:2] == [2, 6]
    assert readers.hparams(EVENTS)["resultbus/resume"] is True


@pytest.mark.parametrize("load_fast", ["auto", "false"])
def test_in_the_real_server(load_fast):
    job(1, leaves_in=5)
    job(2)
    with running_tensorboard("run", load_fast) as ask:

        def shown():
            tags = ask("/data/plugin/scalars/tags").get("tensorboard", {})
            points = {key: ask(f"/data/plugin/scalars/scalars?run=tensorboard&tag={key}") for key in tags}
            return {key: [(step, value) for _, step, value in of] for key, of in points.items()}

        wait_for(lambda: shown() == EXPECTED, seconds=30)


def test_also_the_steps_that_a_power_cut_took_from_the_journal():
    job(1, leaves_in=5)
    journal = Path("run/journal.jsonl")
    os.truncate(journal, journal.read_bytes().index(b'{"event":"checkpoint_saved"'))
    job(2)
    assert in_both_loaders() == EXPECTED


@pytest.mark.parametrize("leaves_in", [None, 5])
def test_a_test_score_stays_though_the_next_job_does_not_log_it(leaves_in):
    job(1, leaves_in, after={"test": 7})
    job(1)
    assert in_both_loaders()["test"] == [(6, 7)]


def test_another_writers_points_in_the_folder_stay():
    with TensorBoardTracker(EVENTS) as other:
        other.log_metrics({"theirs": 1}, 50)
    job(1, leaves_in=5)
    job(2)
    assert in_both_loaders()["theirs"] == [(50, 1)]


def test_where_too_many_points_would_have_to_be_copied_none_is_purged_that_is_valid(monkeypatch):
    monkeypatch.setattr(resuming, "_MOST_COPIES", 5)
    job(1, leaves_in=5)
    job(2)
    loaded = in_both_loaders()
    assert loaded["train"] == EXPECTED["train"]
    assert set(loaded["loss"]) > set(EXPECTED["loss"])


def test_in_a_folder_that_moves_before_the_loop():
    job(1, leaves_in=5)
    with quiet_run(dir="run", resume=True, trackers="tensorboard", monitor=None)[0] as run:
        Path("run").rename("moved")
        for _ in run.steps(6):
            run.log_metrics({"loss": 2})
    assert readers.from_tensorboard("moved/tensorboard").series["loss"] == EXPECTED["loss"]
