"""What a run does about a full disk, Ctrl-C, other processes, and files that were damaged since the last job."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from resultbus.trackers import ConfigError, JournalError, ResultbusWarning
from resultbus.training import CheckpointError, Saver, start
from support import contents, kept, python_command, quiet_run, read_journal, readers, run_python, train

KEEP_ALL = {"dir": "run", "resume": True, "checkpoints": {"keep": {"type": "best", "keep": 9}}}
JOURNAL = Path("run/journal.jsonl")

# The second save of a torch model meets `{fault}`.
SECOND_SAVE = """
    import pathlib, resource, signal, threading, time, torch
    from resultbus.training import Saver, start

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, -1))

    def press_ctrl_c():
        def when_writing():
            while not any(path.stat().st_size for path in pathlib.Path().glob("run/*/.partial*/model.pt")):
                pass
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=when_writing).start()

    with start({{"dir": "run", "monitor": {{"metric": "loss", "mode": "min"}}}}) as run:
        run.register(model=torch.nn.Linear(3000, 3000), slow=Saver(lambda _: step == 2 and time.sleep(60), print))
        for step in run.steps(3):
            run.log_metrics({{"loss": -step}})
            if step == 2:
                {fault}()
"""


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("fault", "returncode", "error", "status"),
    [
        ("fill_the_disk", 1, "OSError: [Errno 27] File too large", "failed"),
        ("press_ctrl_c", -signal.SIGINT, "KeyboardInterrupt", "killed"),
    ],
)
def test_a_save_that_is_cut_off_is_removed_and_raised_and_the_first_survives(fault, returncode, error, status):
    result = run_python(SECOND_SAVE.format(fault=fault), returncode)
    assert result.stderr.splitlines()[-1] == error
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-00000001"]
    assert (list(read_journal("run"))[-1].status, readers.from_journal("run").series["loss"][-1]) == (status, (2, -2))
    with start({"dir": "run", "resume": True, "trackers": []}) as run:
        assert run.resumed_from.step == 1


def saving_gigabytes(monkeypatch, *, free, steps, total=10**12, **checkpoints):
    """A run whose checkpoints are sparse files of 1 GB, on a disk that says it has `free` GB."""

    def save(folder):
        with (folder / "weights").open("wb") as file:
            file.truncate(10**9)

    def usage(_):
        return SimpleNamespace(
            total=total, free=(free - len(list(run.dir.glob("checkpoints/step-*")))) * (10**9 + 10**5)
        )

    monkeypatch.setattr(shutil, "disk_usage", usage)
    run, _ = quiet_run(checkpoints=checkpoints)
    with run:
        run.register(big=Saver(save, print))
        for step in run.steps(steps):
            run.log_metrics({"loss": -step})
            yield step


def test_a_disk_that_will_fill_is_a_warning_as_soon_as_the_size_is_known(monkeypatch):
    steps = saving_gigabytes(monkeypatch, free=2, steps=9, keep={"type": "last", "keep": 3})
    next(steps)
    with pytest.warns(ResultbusWarning, match=r"takes 1.0 GB and the run needs room for 4 more.* has 1.0 GB free"):
        next(steps)
    assert list(steps) == [3, 4, 5, 6, 7, 8, 9]


@pytest.mark.parametrize(
    "disk", [{"free": 5, "steps": 9}, {"free": 2, "steps": 2}, {"free": 0, "total": 0, "steps": 9}], ids=str
)
def test_there_is_no_such_warning_if_all_fit_or_the_disk_does_not_say(monkeypatch, disk):
    assert list(saving_gigabytes(monkeypatch, **disk, keep={"type": "best", "keep": 3}))[-1] == disk["steps"]


def test_a_second_job_is_refused_but_the_orphaned_worker_of_a_killed_one_holds_nothing():
    script = """
        import os, sys
        from resultbus.training import start

        run = start({"dir": "run", "trackers": []})
        run.log_metrics({"loss": 1})
        if os.fork() == 0:
            print(flush=True)
        sys.stdin.read()
    """
    with subprocess.Popen(python_command(script), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        before = contents("run")
        with pytest.raises(ConfigError, match="another job is running"):
            start({"dir": "run", "resume": True})
        assert contents("run") == before
        job.kill()
        job.wait()
        start({"dir": "run", "resume": True, "trackers": []}).end_run()
    assert readers.from_journal("run").series == {"loss": [(1, 1)]}


def test_a_script_that_exits_without_ending_its_run_leaves_it_finished_and_delivered(sqlite_uri):
    run_python(f"""
        from resultbus.training import Saver, start

        mlflow = {{"type": "mlflow", "tracking_uri": "{sqlite_uri}", "experiment": "e"}}
        run = start({{"dir": "run", "trackers": mlflow}})
        run.register(nothing=Saver(print, print))
        for step in run.steps(3):
            run.log_metrics({{"loss": step}})
    """)
    (stored,) = readers.runs_of(sqlite_uri, "e")
    assert (stored.info.status, stored.data.metrics, stored.data.tags["resultbus.checkpoints"]) == (
        "FINISHED",
        {"loss": 3},
        "3",
    )


@pytest.mark.parametrize(
    "tail", [b'{"event":"metrics","time":1,"metrics":{"loss":-', bytes(70_000)], ids=["cut", "zeros"]
)
def test_a_torn_last_line_is_dropped(tail):
    train([3, 2], **KEEP_ALL)
    whole = JOURNAL.read_bytes()
    JOURNAL.write_bytes(whole + tail)
    assert train([3, 2, 4], **KEEP_ALL)[0].best == (2, 2)
    assert JOURNAL.read_bytes().startswith(whole + b'{"event":"run_started"')


@pytest.mark.parametrize(
    "resave", [lambda data: data.replace(b"\n", b"\r\n"), lambda data: b"\xef\xbb\xbf" + data.rstrip()]
)
def test_a_folder_that_was_copied_as_text_resumes_like_the_original(resave):
    values = [*range(9, 0, -1), 5]
    train(values[:-1], **KEEP_ALL)
    whole = JOURNAL.read_bytes()
    for path in [JOURNAL, *Path("run").rglob("manifest.json")]:
        path.write_bytes(resave(path.read_bytes()))
    run, _ = train(values, **KEEP_ALL)
    assert (run.resumed_from.step, run.best) == (9, (9, 1))
    assert JOURNAL.read_bytes().startswith(whole)


@pytest.mark.parametrize(("lines", "message"), [(4, "was cut or edited.*step-00000002"), (0, "has lost the run")])
def test_a_journal_that_lacks_what_led_to_the_checkpoint_is_refused(lines, message):
    train([3, 2], **KEEP_ALL)
    JOURNAL.write_bytes(b"".join(JOURNAL.read_bytes().splitlines(keepends=True)[:lines]))
    with pytest.raises(JournalError, match=message):
        quiet_run(**KEEP_ALL)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: os.truncate(folder / "model.pkl", 5), "has only 5 of the"),
        (lambda folder: (folder / "model.pkl").unlink(), "has lost model.pkl"),
        (lambda folder: os.truncate(folder / "manifest.json", 50), "cannot read the manifest"),
    ],
)
def test_a_half_copied_checkpoint_is_passed_over_and_left_alone_and_without_another_it_is_an_error(
    reports, damage, cause
):
    first, second = train([3, 2], **KEEP_ALL)[0].checkpoints
    damage(second.path)
    before = contents(second.path)
    run, _ = train([3, 4], **KEEP_ALL)
    assert (run.resumed_from, run.best, run.checkpoints[-1].path.name) == (first, (1, 3), "step-00000002-2")
    assert contents(second.path) == before
    (message,) = reports()
    assert cause in message

    for checkpoint in run.checkpoints:
        damage(checkpoint.path)
    before = contents("run")
    with pytest.raises(CheckpointError, match=f"{cause}.* no other to resume from"):
        start({"dir": "run", "resume": True})
    assert contents("run") == before


def test_checkpoints_that_were_away_for_one_job_count_again_unless_it_saved_its_own(reports):
    train([3, 1, 2], **KEEP_ALL)
    Path("run/checkpoints").rename("away")
    start({"dir": "run", "resume": True, "trackers": []}).end_run()
    (message,) = reports()
    assert "the checkpoint of step 3 is gone" in message
    shutil.copytree("away", "run/checkpoints")
    run, _ = train([3, 1, 2], **KEEP_ALL)
    assert (run.resumed_from.step, run.best) == (3, (2, 1))

    shutil.rmtree("run/checkpoints")
    train([7], **KEEP_ALL)
    shutil.copytree("away/step-00000002", "run/checkpoints/step-00000002")
    run, _ = train([7], **KEEP_ALL)
    assert (run.resumed_from.step, run.best, run.best_checkpoint.step) == (1, (1, 7), 1)
    assert Path("run/checkpoints/step-00000002").exists()
    assert len(reports()) == 1


def test_a_checkpoint_of_a_later_version_is_refused_by_name_and_nothing_is_changed():
    manifest = train([3, 2], **KEEP_ALL)[0].checkpoints[-1].path / "manifest.json"
    manifest.write_text(json.dumps({"format": "resultbus-checkpoint", "version": 2}))
    before = contents("run")
    with pytest.raises(CheckpointError, match="step-00000002 has checkpoint format 2; this resultbus reads up to 1"):
        start({"dir": "run", "resume": True})
    assert contents("run") == before


def test_pruning_that_a_kill_cut_off_is_finished_even_if_no_step_is_left():
    script = """
        import os, signal
        from resultbus.trackers import CheckpointSaved
        from resultbus.training import Saver, start

        with start({"dir": "run", "checkpoints": {"save": {"type": "every", "frequency": 1}}}) as run:
            run.register(state=Saver(print, print))
            run.bus.subscribe(lambda saved: saved.step == 2 and os.kill(os.getpid(), signal.SIGKILL), CheckpointSaved)
            list(run.steps(2))
    """
    run_python(script, -signal.SIGKILL)
    with start({"dir": "run", "resume": True, "trackers": []}) as run:
        assert (kept(run), list(run.steps(2)), kept(run)) == ([1, 2], [], [2])
