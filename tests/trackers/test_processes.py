"""Real processes that exit, crash, are interrupted, are killed or fork."""

import signal
from pathlib import Path

import pytest

from support import read_journal, readers, run_python

OPEN_RUN = """
import os, signal, sys
from resultbus.trackers import make_tracker

files = [{"type": "journal", "path": "j"}, {"type": "csv", "path": "c"}, {"type": "tensorboard", "log_dir": "t"}]
tracker = make_tracker(files)
for value in range(250):
    tracker.log_metrics({"a": value})
"""
ALL_POINTS = {"a": [(value + 1, value) for value in range(250)]}


@pytest.mark.parametrize(
    ("ending", "returncode", "status"),
    [
        ("", 0, "finished"),
        ("1 / 0", 1, "failed"),
        ("signal.signal(2, signal.default_int_handler); signal.raise_signal(2)", -signal.SIGINT, "killed"),
    ],
)
def test_a_run_left_open_is_ended_with_the_status_of_the_exit(ending, returncode, status):
    run_python(OPEN_RUN + ending, returncode)
    assert list(read_journal("j"))[-1].status == status


def test_sigkill_loses_no_point_that_was_acknowledged():
    run_python(OPEN_RUN + "os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL)
    for stored in (readers.from_journal("j"), readers.from_csv("c"), readers.from_tensorboard("t")):
        assert stored.series == ALL_POINTS


def test_a_forked_child_is_refused_and_touches_nothing():
    result = run_python("""
        import os, sys
        from resultbus.training import Saver, start

        with start({"dir": "run"}) as run:
            run.register(nothing=Saver(print, print))
            for step in run.steps(2):
                run.log_metrics({"a": step})
                if step == 1 and os.fork() == 0:
                    calls = [run.log_metrics, run.log_params, run.average, lambda _: run.log_text("child", "")]
                    for call in [*calls, lambda _: run.checkpoint(step, force=True), lambda _: run.end_step(step)]:
                        try:
                            call({"child": 1})
                        except Exception as error:
                            print(error, file=sys.stderr)
                    sys.exit()  # Through the loop, the `with` block and the exit hooks.
                if step == 1:
                    os.wait()
    """)
    assert result.stderr.count("return the values to that process") == 6
    assert result.stdout.count("Run finished") == 1
    assert '"child"' not in Path("run/journal.jsonl").read_text()
    assert [type(event).__name__ for event in read_journal("run")].count("LoopEnded") == 1
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-00000002"]


def test_a_tracker_made_in_a_multiprocessing_worker_is_ended_with_that_worker():
    run_python("""
        import multiprocessing
        from resultbus.trackers import JournalTracker

        def work():
            JournalTracker("child").log_metrics({"a": 1})

        parent = JournalTracker("parent")
        parent.start_run()
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
    """)
    assert list(read_journal("child"))[-1].status == "finished"
    assert [type(event).__name__ for event in read_journal("parent")] == ["RunStarted", "RunEnded"]


def test_importing_the_library_imports_no_backend_and_no_framework():
    run_python("""
        import sys
        import resultbus.training

        assert not {"mlflow", "tensorboard", "torch", "numpy", "rich", "typer"} & set(sys.modules)
    """)
