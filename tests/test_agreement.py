"""A live run, `replay`, `watch` and `restore(folder)` read one journal, and must come to the same answers."""

import json
import os
import shutil
import warnings
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resultbus.listeners import MissingMetricError, ResultListenerAdapter
from resultbus.listeners.logs.reading import Log
from resultbus.policies import BestCheckpointSchedule, EarlyStopping, replay
from resultbus.policies.offline.watch import Watcher
from resultbus.trackers import CheckpointDeleted, CheckpointSaved, ResultbusWarning, ResultTracker
from resultbus.trackers.journal.state import RunState
from resultbus.training import CheckpointError, restore
from support import LOSS, NAN, Model, kept, quiet_run, read_journal, train
from support.cli import resultbus
from support.report import drawn, shown_run

PATIENT = {"type": "early_stopping", "patience": 2}
STOPPERS = [
    PATIENT,
    PATIENT | {"min_steps": 6, "min_delta": 1},
    {"type": "early_stopping", "patience_steps": 4, "check_every": 2},
    {"type": "target", "value": 0},
    {"type": "max_steps", "steps": 7},
    {"type": "divergence", "monitor": {"metric": "train", "mode": "min"}, "threshold": 8},
    {"type": "divergence", "check_every": 3},
    {"type": "all", "of": [PATIENT, {"type": "max_steps", "steps": 5}]},
]
CHECKPOINTS = [
    {},
    False,
    {"keep": [{"type": "best", "keep": 2}]},
    {"save": {"type": "every", "frequency": 2}, "keep": [{"type": "modulo", "divisor": 4}], "pending": 1},
    {"save": {"type": "explicit", "steps": [3, 4]}},
]
EVERY_STEP = {"save": {"type": "every", "frequency": 1}}


class Watch:
    """`resultbus watch`, with the moments at which it looks at the log left to the test."""

    def __init__(self, config):
        self._watcher = Watcher(config)
        self._log = Log(Path(config["dir"], "journal.jsonl"), self._watcher.request())

    def look(self):
        return self._watcher.hear(self._log.poll())


class Job:
    """One job of a run. With `dies_after`, the folder is left as a kill after that many events would leave it."""

    def __init__(self, config, dies_after=None, watch=None):
        self.run, self.model = quiet_run(**config)
        self._events_left = dies_after
        self._watch = watch
        self._frozen = self.run.dir.with_name("frozen")
        self.run.bus.subscribe(self._count)

    def train(self, baseline, steps):
        run = self.run
        with run:
            if baseline is not None:
                run.log_metrics({"loss": baseline}, 0)
            for self.model.weights in run.steps(len(steps)):
                batches, loss = steps[self.model.weights - 1]
                for value in batches:
                    run.log_metrics({"train": value})
                run.log_metrics({} if loss is None else {"loss": loss})
            run.log_metrics({"loss": -1})
        if self._frozen.exists():
            shutil.rmtree(run.dir)
            self._frozen.rename(run.dir)
        return run

    def _count(self, event):
        if self._events_left == 0:
            shutil.copytree(self.run.dir, self._frozen)
            if type(event) is CheckpointSaved and event.step % 2:  # The power failed before that line was on the disk.
                manifest = json.loads((self._frozen / event.path / "manifest.json").read_text())
                os.truncate(self._frozen / "journal.jsonl", manifest["journal_position"])
        elif self._watch is not None and not self._frozen.exists() and type(event) is not CheckpointSaved:
            self._watch.look()
        self._events_left = None if self._events_left is None else self._events_left - 1


def restored(folder, which):
    model = Model()
    with suppress(CheckpointError):
        step = restore(folder, which, model=model).step
        assert model.weights == step
        return step
    return None


def best_and_last(run):
    return [run.best_checkpoint and run.best_checkpoint.step, max(kept(run), default=None)]


values = st.sampled_from([0, 1, 2, 3, 5, 9, NAN])
curves = st.lists(st.tuples(st.lists(values, min_size=1, max_size=2), st.none() | values), min_size=8, max_size=8)


@pytest.mark.heavy
@settings(max_examples=settings().max_examples * 3 // 4)
@given(
    length=st.integers(1, 8),
    baseline=st.none() | values,
    # Each job logs other values, as on hardware that does not repeat itself. So a void value would show.
    killed_jobs=st.lists(st.tuples(curves, st.integers(0, 30)), max_size=3),
    last_job=curves,
    stop=st.lists(st.sampled_from(STOPPERS), max_size=2),
    checkpoints=st.sampled_from(CHECKPOINTS),
    smooth=st.sampled_from([None, {"median": 3}]),
)
def test_for_any_values_baselines_kills_and_resumes(
    length, baseline, killed_jobs, last_job, stop, checkpoints, smooth, tmp_path_factory
):
    config = {"monitor": LOSS | {"smooth": smooth}, "stop": stop, "checkpoints": checkpoints, "resume": True}
    config |= {"dir": tmp_path_factory.mktemp("run") / "run", "trackers": []}
    live_watch = Watch(config)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the run ended without the monitored metric", ResultbusWarning)
        for steps, dies_after in [*killed_jobs, (last_job, None)]:
            before = [restored(config["dir"], "best"), restored(config["dir"], "last")]
            job = Job(config, dies_after, live_watch)
            assert before == best_and_last(job.run), "restore(folder) finds what a resume does"
            run = job.train(baseline, steps[:length])

    assert [restored(run.dir, "best"), restored(run.dir, "last")] == best_and_last(run)
    assert (live_watch.look(), Watch(config).look()) == (run.stop, run.stop)
    try:
        replayed = replay(run.dir, **run.config)
    except MissingMetricError:
        assert run.best is None or run.best.step == 0  # No step that counts has logged one of the keys.
    else:
        # A job that finds the run diverged trains nothing. So the values stand, also those of weights that are lost.
        is_visit = [*read_journal(run.dir)][-1].kept_status is not None
        best = RunState.read(run.dir / "journal.jsonl").best if is_visit else run.best
        assert (replayed.stop, replayed.best_at_stop, replayed.kept_checkpoints) == (run.stop, best, kept(run))


def test_a_resume_protects_no_checkpoint_whose_score_is_nan():
    config = {"dir": "run", "resume": True, "checkpoints": {"save": {"type": "explicit", "steps": 2}}}
    train([0, NAN], **config)
    assert kept(train([0, NAN, None], **config)[0]) == [3]


def job_that_dies_on_nan(config):
    run, _ = quiet_run(**config)
    with pytest.raises(MemoryError), run:  # noqa: PT012
        for step in run.steps(5):
            run.log_metrics({"loss": NAN if step == 3 else 1 / step, "epoch": step})
            if step == 3:
                raise MemoryError


def job_that_finishes(config):
    run, _ = quiet_run(**config)
    with run:
        for step in run.steps(5):
            run.log_metrics({"loss": 1 / step})
    return run


def test_watch_lets_a_resumed_job_go_on_whose_nan_is_void():
    config = {"dir": "run", "resume": True, "monitor": LOSS, "stop": "divergence"}
    watch = Watch(config)
    job_that_dies_on_nan(config)
    assert watch.look() is None
    lines_of_first_job = len(Path("run/journal.jsonl").read_bytes().splitlines())
    assert (job_that_finishes(config).stop, watch.look()) == (None, None)
    assert resultbus("watch", "run", "--config", "run/config.yaml", "--dry-run").out == ""

    # Also if it looks between any two lines, such as those that start and resume the second job.
    lines, watch = Path("run/journal.jsonl").read_bytes().splitlines(keepends=True), Watch(config)
    for count in range(lines_of_first_job, len(lines)):
        Path("run/journal.jsonl").write_bytes(b"".join(lines[:count]))
        assert watch.look() is None


@pytest.mark.parametrize("copy", ["exported", "second journal", "with Windows line ends"])
def test_a_copy_of_the_journal_has_the_same_void_values_though_its_bytes_are_elsewhere(copy):
    config = {"dir": "run", "resume": True, "stop": "divergence", "trackers": {"type": "journal", "path": "second"}}
    config["trackers"] |= {"metrics": "loss"}
    job_that_dies_on_nan(config)
    run = job_that_finishes(config)
    path = Path("second" if copy == "second journal" else "copy/journal.jsonl")
    if copy == "exported":
        resultbus("export", "run", "--to", f"{{type: journal, path: {path}}}")
    elif copy == "with Windows line ends":
        path.parent.mkdir()
        path.write_bytes(Path("run/journal.jsonl").read_bytes().replace(b"\n", b"\r\n"))
    replayed = replay(path, **run.config)
    assert (replayed.stop, replayed.best, replayed.evaluations) == (None, run.best, 5)


def test_the_report_draws_no_void_value():
    config = {"dir": "run", "resume": True}
    job_that_dies_on_nan(config)
    quiet_run(**config)[0].end_run()
    assert drawn(shown_run("run"), "epoch") == [(1, 1), (2, 2), (3, 3)]
    run, _ = quiet_run(**config)
    with suppress(MemoryError), run:
        for _ in run.steps(5):
            raise MemoryError
    shown = shown_run("run")
    assert (drawn(shown, "epoch"), drawn(shown, "loss"), shown.kept) == ([(1, 1), (2, 2)], [(1, 1), (2, 0.5)], [2])


def test_a_run_that_diverged_and_was_requeued_has_that_stop_everywhere():
    config = {"dir": "run", "resume": True, "monitor": LOSS, "stop": "divergence"}
    first, _ = train([3, 2, NAN, 1], **config)
    second, _ = train([3, 2, 1, 0], **config)
    assert first.stop == second.stop == replay("run", **config).stop == Watch(config).look() is not None


@pytest.mark.parametrize("checkpoints", [{}, {"save": {"type": "explicit", "steps": 2}}])
def test_a_baseline_that_already_stops_the_run_is_saved(checkpoints):
    run, model = quiet_run(stop={"type": "target", "value": 1}, checkpoints=checkpoints)
    with run:
        run.log_metrics({"loss": 0.5}, step=0)
        assert list(run.steps(3)) == []
    assert (run.best.step, run.restore("best").step, model.saves) == (0, 0, [0])
    assert replay(run.dir, **run.config).kept_checkpoints == kept(run) == [0]


@pytest.mark.parametrize("fault", ["unreadable manifest", "no permission"])
def test_a_checkpoint_that_cannot_be_deleted_is_reported_and_not_journaled_as_deleted(fault, reports, monkeypatch):
    run, _ = quiet_run()
    with run:
        for step in run.steps(3):
            run.log_metrics({"loss": -step})
            if step == 2 and fault == "unreadable manifest":
                (run.checkpoints[0].path / "manifest.json").write_text("{")
            elif step == 2:
                first, rename = run.checkpoints[0].path, Path.rename
                monkeypatch.setattr(Path, "rename", lambda old, new: rename(old, new if old != first else "no/such"))  # noqa: B023
    assert sorted(path.name for path in run.dir.glob("checkpoints/*")) == ["step-00000001", "step-00000003"]
    assert [event.step for event in read_journal(run.dir) if type(event) is CheckpointDeleted] == [2]
    (report,) = reports()
    assert "cannot delete the checkpoint" in report


def test_a_listener_or_a_policy_that_is_built_on_a_resumed_run_knows_its_past():
    config = {"dir": "run", "resume": True, "checkpoints": EVERY_STEP}
    run, _ = quiet_run(**config)
    with suppress(MemoryError), run:
        for step in run.steps(9):
            run.log_metrics({"loss": -99 if step == 4 else 1 / step, "other": step})
            if step == 4:
                raise MemoryError
    run, _ = quiet_run(**config)
    with run:
        listener, schedule = ResultListenerAdapter(run, LOSS), BestCheckpointSchedule(run, LOSS)
        stopper = EarlyStopping(run, "other", patience=9, mode="min")
        assert listener.best == 1 / 3
        for step in run.steps(4):
            run.log_metrics({"loss": 9.0, "other": step})
            assert (listener.is_best(step), schedule(step), stopper.patience_left) == (False, False, 6)
            assert ResultListenerAdapter(run, LOSS).view.last == (4, 9.0)
    assert (listener.best_step, listener.best) == run.best == (3, 1 / 3)


def test_a_policy_that_is_built_after_the_loop_of_a_resumed_run_counts_what_comes_next():
    for _ in range(2):
        run, _ = quiet_run(dir="run", resume=True)
        with run:
            for step in run.steps(2):
                run.log_metrics({"loss": step})
            stopper = EarlyStopping(run, "probe", patience=2, mode="min")
            for step in (1, 2, 3):
                run.log_metrics({"probe": step}, step)
            assert stopper().step == 3


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: path.write_text('{"format": "resultbus-checkpoint", "version": 9}')]
)
def test_restore_raises_for_a_checkpoint_without_a_readable_manifest_but_only_if_that_is_asked_for(damage):
    run, _ = train([1, 2])
    damage(run.checkpoints[-1].path / "manifest.json")
    assert restore(run.dir).step == 1
    with pytest.raises(CheckpointError, match="step-00000002"):
        restore(run.dir, "last")


def improving_job(steps, **config):
    return train([1 / step for step in range(1, steps + 1)], dir="run", resume=True, **config)


@pytest.mark.parametrize("monitor", [{}, {"monitor": None, "stop": PATIENT | {"monitor": LOSS}}])
def test_restore_finds_a_checkpoint_whose_line_a_power_cut_took(monitor):
    improving_job(5, params={"resultbus": {"note": "mine"}}, **monitor)
    manifest = json.loads(Path("run/checkpoints/step-00000005/manifest.json").read_text())
    os.truncate("run/journal.jsonl", manifest["journal_position"])
    assert restore("run").step == 5


def test_restore_finds_a_checkpoint_that_ctrl_c_kept_from_being_announced(monkeypatch):
    def interrupted(tracker, event, emit=ResultTracker.emit):
        if type(event) is CheckpointSaved and event.step == 3:
            raise KeyboardInterrupt
        emit(tracker, event)

    monkeypatch.setattr(ResultTracker, "emit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        improving_job(5)
    assert restore("run").step == 3


def test_restore_finds_the_checkpoints_that_one_job_could_not_see(reports):
    for folder in ("run", "scratch"):
        Path(folder).mkdir()
    Path("run/checkpoints").symlink_to(Path("scratch").absolute())
    improving_job(5)
    Path("scratch").rename("unmounted")
    with pytest.raises(FileExistsError):
        improving_job(9)
    Path("unmounted").rename("scratch")
    assert restore("run").step == 5
    assert "step 5 is gone" in reports()[0]


def test_restore_does_not_put_another_in_the_place_of_a_best_that_was_removed():
    run, _ = train([2, 1, 3], checkpoints=EVERY_STEP)
    shutil.rmtree(run.best_checkpoint.path)
    with pytest.raises(CheckpointError, match="step-00000002 is gone; restore 'last'"):
        restore(run.dir)
