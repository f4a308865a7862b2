"""Background saves. The disk is held or broken at will, so that a save is in flight for as long as a test needs."""

import dataclasses
import errno
import os
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from resultbus.policies import Timer, replay
from resultbus.trackers import (
    CheckpointDeleted,
    CheckpointSaved,
    CheckpointStarted,
    MetricsLogged,
    RunEnded,
    StepEnded,
    StepError,
)
from resultbus.training import Checkpoint, Saver, restore, start
from resultbus.training.checkpoints import writing
from resultbus.training.verifying import verify
from support import LOSS, Clock, Model, kept, quiet_run, read_journal, run_python, train, wait_for

EACH_STEP = {"type": "every", "frequency": 1}


def in_background(**settings):
    return {"checkpoints": {"background": True, **settings}}


class Disk:
    """Holds up each sync from another thread while it is not `free`, and then lets it fail if it has an `error`."""

    def __init__(self, monkeypatch):
        self.free, self.error, fsync = threading.Event(), None, os.fsync

        def held(descriptor):
            if threading.current_thread() is not threading.main_thread():
                assert self.free.wait(60)
                if self.error:
                    raise self.error
            fsync(descriptor)

        monkeypatch.setattr(os, "fsync", held)

    def free_soon(self):
        threading.Timer(0.1, self.free.set).start()

    def fill(self):
        self.error = OSError(errno.ENOSPC, "No space left on device")
        self.free.set()


@pytest.fixture
def disk(monkeypatch):
    yield (disk := Disk(monkeypatch))
    disk.free.set()


def on_disk(run):
    return sorted(int(path.name.split("-")[1]) for path in run.dir.glob("checkpoints/step-*"))


def course(run, *kinds):
    return [(type(event), event.step) for event in read_journal(run.dir) if type(event) in kinds]


@pytest.mark.parametrize("keep", [None, [{"type": "best", "keep": 2}, "last"], {"type": "modulo", "divisor": 2}])
def test_it_ends_as_with_blocking_saves(keep):
    values, stop = [5, 3, 4, 2, 2.5, 6, 7, 1], {"type": "early_stopping", "patience": 3}
    outcomes = []
    for background in (False, True):
        run, model = train(values, stop=stop, checkpoints={"save": EACH_STEP, "keep": keep, "background": background})
        weights = [(run.restore(checkpoint).metrics, model.weights) for checkpoint in run.checkpoints]
        events = course(run, CheckpointSaved, CheckpointDeleted)
        outcomes.append((run.stop, kept(run), weights, events, restore(run.dir).step))
        assert replay(run.dir, **run.config).kept_checkpoints == kept(run)
    assert outcomes[0] == outcomes[1]


def test_the_loop_goes_on_and_the_checkpoint_is_of_its_own_step(disk):
    run, model = quiet_run(**in_background(save={"type": "explicit", "steps": 1}))
    counts = {"seen": []}
    run.register(counts=counts)
    with run:
        for step in run.steps(4):
            model.weights = step
            counts["seen"].append(step)
            run.log_metrics({"loss": step})
            if step == 4:
                assert on_disk(run) == []
                disk.free.set()
    assert (run.restore("best").step, model.weights, counts) == (1, 1, {"seen": [1]})


def test_a_snapshot_may_span_blocks_and_the_next_one_may_be_smaller(monkeypatch):
    monkeypatch.setattr(writing, "_BLOCK", 4096)
    run, model = quiet_run(monitor=None, **in_background(keep={"type": "last", "keep": 9}))
    contents = [os.urandom(size) for size in (10_000, 100_000, 5)]
    run.register(other=(other := Model()))
    with run:
        for step, model.weights in enumerate(contents):
            other.weights = model.weights[::-1]
            run.checkpoint(step, force=True)
    for step, content in enumerate(contents):
        run.restore(step)
        assert (model.weights, other.weights) == (content, content[::-1])


def test_memory_takes_any_buffer_at_any_place_in_a_block(monkeypatch):
    monkeypatch.setattr(writing, "_BLOCK", 64)
    memory, columns = writing.Memory(), np.asfortranarray(np.arange(6, dtype="u2").reshape(2, 3))
    pieces = [b"", os.urandom(64), b"", b"a", pickle.PickleBuffer(columns), os.urandom(51), os.urandom(130), b"b"]
    expected = [columns.tobytes("F") if type(piece) is pickle.PickleBuffer else piece for piece in pieces]
    for _ in range(2):
        memory.clear()
        assert list(map(memory.append, pieces)) == list(map(len, expected))
        assert b"".join(memory.parts(range(memory.used))) == b"".join(expected)


def test_nothing_is_deleted_before_its_successor_is_complete_and_the_next_save_waits(disk):
    run, model = quiet_run(monitor=None, **in_background(keep="last"))
    with run:
        disk.free.set()
        assert run.checkpoint(1, force=True).path.exists()
        disk.free.clear()
        run.checkpoint(2, force=True)
        assert (run.should_stop(2), on_disk(run)) == (None, [1])
        disk.free_soon()
        model.state_dict = lambda: {"weights": on_disk(run)}
        run.checkpoint(3, force=True)
    assert (run.restore("last").step, model.weights, kept(run)) == (3, [2], [3])


@pytest.mark.parametrize(
    "call",
    [
        lambda run, saving: run.checkpoints,
        lambda run, saving: run.best_checkpoint,
        lambda run, saving: saving.path,
        lambda run, saving: run.restore("best"),
        lambda run, saving: run.flush(),
        lambda run, saving: run.end_run(),
        lambda run, saving: run.request_stop() or run.should_stop(1),
    ],
    ids=["checkpoints", "best_checkpoint", "path", "restore", "flush", "end_run", "stop"],
)
def test_what_waits_for_it(disk, call):
    run, _ = quiet_run(**in_background())
    with run:
        run.log_metrics({"loss": 1}, 1)
        saving = run.checkpoint(1)
        assert (saving.step, saving.metrics, run.should_stop(1), run.flush(0)) == (1, {"loss": 1}, None, False)
        assert run.checkpoint(1, force=True).step == 1, "asking again neither waits nor saves again"
        disk.free_soon()
        call(run, saving)
        assert on_disk(run) == [1]
    assert saving == run.best_checkpoint == saving
    assert type(pickle.loads(pickle.dumps(saving))) is Checkpoint


def test_after_the_stop_a_save_is_complete_when_it_returns(disk):
    run, _ = quiet_run(monitor=None, **in_background())
    with run:
        run.request_stop("preempted")
        assert run.should_stop(1)
        disk.free_soon()
        run.checkpoint(1, force=True)
        assert on_disk(run) == [1]


def test_it_is_announced_when_it_is_complete_and_not_at_the_end_of_the_next_step():
    run, _ = quiet_run(**in_background())
    with run:
        for step in run.steps(2):
            if step == 2:
                wait_for(lambda: course(run, CheckpointSaved))
            run.log_metrics({"loss": step})
    assert course(run, CheckpointStarted, CheckpointSaved)[:2] == [(CheckpointStarted, 1), (CheckpointSaved, 1)]


def test_its_predecessor_goes_as_soon_as_it_is_complete():
    run, _ = quiet_run(monitor=None, **in_background(keep="last"))
    with run:
        run.checkpoint(1, force=True)
        run.checkpoint(2, force=True)
        wait_for(lambda: course(run, CheckpointDeleted))
        assert on_disk(run) == [2]


def test_the_score_is_that_of_the_snapshot_also_for_a_later_job(disk):
    config = {"dir": "run", "resume": True, **in_background(keep={"type": "best", "keep": 2})}
    run, _ = quiet_run(**config)
    with run:
        run.log_metrics({"loss": 5}, 1)
        run.checkpoint(1, force=True)
        run.log_metrics({"loss": 1, "late": 7}, 1)  # As of averaged weights, which the checkpoint does not hold.
        disk.free.set()
        run.log_metrics({"loss": 3}, 2)
        with pytest.raises(StepError, match="too late to save"):
            run.checkpoint(2, force=True)
    assert (run.best, run.best_checkpoint.step, run.checkpoints[0].metrics) == ((2, 3), 2, {"loss": 5, "late": 7})
    with quiet_run(**config)[0] as again:
        assert again.best_checkpoint.step == 2


KILLED_AFTER_THE_COMMIT = """
    import os, threading
    from resultbus.training import start

    free, fsync, state = threading.Event(), os.fsync, {}
    os.fsync = lambda descriptor: free.wait() and fsync(descriptor)
    free.set()
    run = start({"dir": "run", "trackers": [], "monitor": {"metric": "loss", "mode": "min"},
                 "checkpoints": {"background": True, "save": {"type": "explicit", "steps": 2}}})
    run.register(state=state)
    free.clear()
    for step in run.steps(9):
        state["step"] = step
        run.log_metrics({"loss": 10 - step})
        if step == 5:
            free.set()
            run.flush()
            os._exit(0)
"""


@pytest.mark.parametrize("power_is_cut", [False, True])
def test_what_was_logged_while_it_was_written_is_void_after_a_kill(tmp_path, reports, power_is_cut):
    run_python(KILLED_AFTER_THE_COMMIT)
    if power_is_cut:  # The lines between the snapshot and the announcement were not synced.
        journal = tmp_path / "run/journal.jsonl"
        journal.write_bytes(journal.read_bytes().replace(b'{"loss":6.0}', bytes(12)))
    with start({"dir": "run", "resume": True, "trackers": [], "monitor": LOSS}) as run:
        run.register(state=(state := {}))
        assert (run.resumed_step, state, run.best) == (2, {"step": 2}, (2, 8))
    assert ["power cut" in message for message in reports()] == [True] * power_is_cut
    assert {finding.verdict for finding in verify(run.dir)} == {"intact"}


@pytest.mark.parametrize(
    "call",
    [
        lambda run: run.should_stop(2),
        lambda run: run.checkpoint(3),
        lambda run: run.checkpoint(3, force=True),
        lambda run: run.restore("last"),
    ],
    ids=["should_stop", "checkpoint", "save", "restore"],
)
def test_a_failure_is_reported_at_once_and_raised_once_at_the_next_decision(disk, reports, call):
    run, _ = quiet_run(monitor=None, **in_background(keep="last"))
    with run:
        disk.free.set()
        assert run.checkpoint(1, force=True).path.exists()
        disk.fill()
        run.checkpoint(2, force=True)
        assert not run.flush()
        assert ["step 2 could not be written" in message for message in reports()] == [True]
        disk.error = None
        with pytest.raises(OSError, match="No space"):
            call(run)
        assert kept(run) == [1]
        run.checkpoint(2, force=True)
        run.should_stop(2)
    assert kept(run) == [2]


def test_a_failure_of_the_last_save_fails_the_run(disk, reports):
    run, _ = quiet_run(monitor=None, **in_background())
    disk.fill()
    run.checkpoint(1, force=True)
    with pytest.raises(OSError, match="No space"):
        run.end_run()
    ended = list(read_journal(run.dir))[-1]
    assert (type(ended), ended.status, len(reports()), kept(run)) == (RunEnded, "failed", 1, [])


def test_a_failure_ends_the_loop(disk, reports):
    disk.fill()
    with pytest.raises(OSError, match="No space"):
        train([3, 2, 1], **in_background())
    assert len(reports()) == 1


def test_a_failure_does_not_hide_the_scripts_own_error(disk, reports):
    run, _ = quiet_run(monitor=None, **in_background())
    disk.fill()
    run.checkpoint(1, force=True)
    with pytest.raises(ZeroDivisionError), run:
        _ = 1 / 0
    assert len(reports()) == 1


def test_what_cannot_be_pickled_is_raised_by_the_save_itself():
    run, model = quiet_run(monitor=None, **in_background())
    with run:
        model.weights = threading.Lock()
        with pytest.raises(TypeError, match="pickle"):
            run.checkpoint(1, force=True)
        assert kept(run) == []


def test_a_script_that_just_exits_completes_its_save_and_prunes():
    run_python("""
        import os, time
        from resultbus.training import start

        fsync = os.fsync
        os.fsync = lambda descriptor: time.sleep(0.02) or fsync(descriptor)
        run = start({"dir": "run", "trackers": [], "checkpoints": {"background": True, "keep": "last"}})
        run.register(state={})
        run.checkpoint(1, force=True)
        run.checkpoint(2, force=True)
    """)
    assert (os.listdir("run/checkpoints"), list(read_journal("run"))[-1].status) == (["step-00000002"], "finished")  # noqa: PTH208


@pytest.mark.parametrize("kind", [CheckpointSaved, CheckpointDeleted, MetricsLogged, StepEnded])
def test_a_receiver_may_ask_for_the_checkpoints(kind):
    run, _ = quiet_run(**in_background(save=EACH_STEP, keep="last"))
    found = []
    run.bus.subscribe(lambda _: found.append(all(each.path.exists() for each in run.checkpoints)), kind)
    with run:
        for step in run.steps(4):
            run.log_metrics({"loss": -step})
    assert (len(found) >= 3, all(found), kept(run)) == (True, True, [4])
    assert [step for _, step in course(run, CheckpointSaved)] == [1, 2, 3, 4]


def test_a_savers_files_are_written_at_once_and_checked_later(disk):
    run, _ = quiet_run(monitor=None, **in_background())
    run.register(words=Saver(lambda folder: (folder / "words.txt").write_text("a b"), id))
    with run:
        run.checkpoint(1, force=True)
        disk.free.set()
    (run.checkpoints[0].path / "words/words.txt").write_text("a c")
    assert [finding.verdict for finding in verify(run.dir)] == ["intact", "damaged"]


def test_a_timers_reserve_covers_the_save_in_flight_and_the_last_one(disk, monkeypatch):
    clock = Clock()
    monkeypatch.setattr("resultbus.training.checkpoints.manager.time", type("time", (), {"monotonic": clock}))
    run, _ = quiet_run(
        monitor=None, stop=Timer(100, reserve=1, clock=clock), **in_background(save=lambda step: step == 1)
    )
    with run:
        for step in run.steps(100):
            clock.now += 1
            if step == 21:  # The save of step 1 has taken 20 s, for none of which the loop has waited.
                disk.free.set()
                run.flush()
    assert (run.stop.reason, run.stop.step) == ("timer", 60)


def test_a_forked_child_does_not_wait_for_a_thread_that_it_lacks(disk):
    run, _ = quiet_run(monitor=None, **in_background())
    with run:
        run.checkpoint(1, force=True)
        if (child := os.fork()) == 0:
            os._exit(len(run.checkpoints))
        assert os.waitpid(child, 0)[1] == 0
        disk.free.set()


def test_the_end_of_the_run_frees_the_snapshot_though_the_script_keeps_its_checkpoint():
    run, _ = quiet_run(monitor=None, **in_background())
    memory = weakref.ref(run._checkpoints._memory)
    with run:
        checkpoint = run.checkpoint(1, force=True)
    wait_for(lambda: memory() is None, 10)
    assert checkpoint.path.exists()


def test_a_save_after_the_end_blocks():
    run, _ = train([1], **in_background(keep="last"), monitor=None)
    assert type(run.checkpoint(2, force=True)) is Checkpoint
    assert kept(run) == [2]


def test_a_save_for_which_no_thread_can_start_blocks_and_leaves_the_next_alone(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    run, _ = quiet_run(monitor=None, **in_background(keep={"type": "last", "keep": 2}))
    with run:
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            run.checkpoint(1, force=True)
            assert on_disk(run) == [1]
        run.checkpoint(2, force=True)
    assert kept(run) == [1, 2]


def test_between_saves_no_thread_is_left_and_asking_for_the_checkpoints_takes_no_lock():
    run, _ = quiet_run(monitor=None, **in_background())
    with run:
        run.checkpoint(1, force=True)
        run.flush()
        wait_for(lambda: not any("checkpoint" in thread.name for thread in threading.enumerate()))
        with run.bus.lock, ThreadPoolExecutor(1) as other_thread:
            assert len(other_thread.submit(lambda: run.checkpoints).result(30)) == 1


def test_a_checkpoint_is_a_frozen_dataclass_also_while_it_is_in_flight(disk):
    run, _ = quiet_run(monitor=None, **in_background())
    with run:
        saving = run.checkpoint(1, force=True)
        disk.free_soon()
        assert dataclasses.asdict(saving) == {"step": 1, "path": run.dir / "checkpoints/step-00000001", "metrics": {}}
    assert dataclasses.replace(saving, step=2) == Checkpoint(2, saving.path, {})
    with pytest.raises(dataclasses.FrozenInstanceError):
        saving.path = run.dir
