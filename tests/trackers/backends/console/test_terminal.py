"""The console on a real pseudo-terminal, as a terminal emulator shows it."""

import os
import pty
import re
import subprocess
import textwrap
from contextlib import suppress

import pyte
import pytest

from support import python_command

pytestmark = pytest.mark.heavy

SET_UP = """
import itertools, logging, sys
from tqdm import tqdm
from resultbus.trackers import ConsoleTracker
from resultbus.training import start

def screenshot():
    sys.__stdout__.write("\\0")
    sys.__stdout__.flush()

logging.basicConfig(format="%(message)s")
streams = sys.stdout, sys.stderr, logging.root.handlers[0].stream
run = start({
    "dir": "run",
    "trackers": ConsoleTracker(clock=itertools.count().__next__),
    "monitor": {"metric": "loss", "mode": "min"},
    "stop": {"type": "early_stopping", "patience": 3},
    "checkpoints": False,
})
"""
CHECK_RESTORED = """
run.end_run()
assert all(a is b for a, b in zip(streams, (sys.stdout, sys.stderr, logging.root.handlers[0].stream)))
"""
STEP_LINES = ["step 1/3  loss 1", "step 2/3  loss 2"]
# While tqdm has the last line, the lines say what the bar would.
FULL_STEP_LINES = ["step 1/3  loss 1  best 1 at 1  patience 3", "step 2/3  loss 2  best 1 at 1  patience 2"]


def screens(loop, columns=100):
    """The screen's lines at each screenshot() and at the end."""
    ours, theirs = pty.openpty()
    subprocess.run(["stty", "rows", "40", "cols", str(columns)], stdin=theirs, check=True)
    environment = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES", "NO_COLOR")}
    command = python_command(SET_UP + textwrap.dedent(loop) + CHECK_RESTORED)
    environment |= {"TERM": "xterm-256color", "PYTHONUTF8": "1"}
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
    os.close(theirs)
    output = b""
    with suppress(OSError):  # Linux ends a pseudo-terminal's output with an error.
        while chunk := os.read(ours, 65536):
            output += chunk
    os.close(ours)
    assert process.wait() == 0, output.decode()
    screen = pyte.Screen(columns, 40)
    stream, shots = pyte.ByteStream(screen), []
    for part in output.split(b"\0"):
        stream.feed(part)
        shots.append("\n".join(line.rstrip() for line in screen.display).rstrip().splitlines()[1:])
    return shots


def test_the_bar_shows_the_standing_below_the_lines_and_is_gone_at_the_end():
    during, end = screens("""
        for step in run.steps(3):
            if step == 3:
                screenshot()
            run.log_metrics({"loss": step})
    """)
    assert during[:-1] == STEP_LINES
    assert re.fullmatch(r"[━╸╺]{30} 2/3  loss 2  best 1 at 1  patience 2  \S+ left", during[-1])
    assert end[3].startswith("Run finished at step 3")
    assert "━" not in "".join(end)


def test_prints_and_log_records_appear_whole_above_the_bar():
    during, _ = screens("""
        for step in run.steps(3):
            if step == 3:
                print("a", "b")
                print("c", end="", file=sys.stderr)
                run.log_metrics({"other": 1})
                print("d", file=sys.stderr)
                logging.warning("e")
                screenshot()
            run.log_metrics({"loss": step})
    """)
    assert during[:-1] == [*STEP_LINES, "a b", "cd", "e"]
    assert "2/3" in during[-1]


def test_two_runs_at_once_share_one_bar_and_leave_the_streams_as_they_were():
    during, _ = screens("""
        with start({"dir": "other", "checkpoints": False}) as other:
            for step, _ in zip(run.steps(3), other.steps(3)):
                if step == 3:
                    screenshot()
                run.log_metrics({"loss": step})
    """)
    assert ["━" in line for line in during] == [False, False, False, True]


def test_the_bar_and_the_lines_fit_a_narrow_terminal():
    during, _ = screens(
        """
        for step in run.steps(3):
            if step == 2:
                screenshot()
            run.log_metrics({"loss": step, "accuracy": 1, "precision": 1})
        """,
        columns=32,
    )
    assert during[:-1] == ["step 1/3  loss 1  accuracy 1", "          precision 1"]
    assert during[-1].endswith(" 1/3  loss 1  best 1 at 1")


@pytest.mark.parametrize("leave", [False, True])
def test_a_tqdm_bar_inside_the_loop_has_the_last_line_to_itself(leave):
    during, end = screens(f"""
        for step in run.steps(3):
            for batch in tqdm(range(4), desc="batches", leave={leave}, mininterval=0):
                if (step, batch) == (3, 2):
                    screenshot()
            run.log_metrics({{"loss": step}})
    """)
    assert [line for line in during[:-1] if not line.startswith("batches: 100%")] == FULL_STEP_LINES
    assert during[-1].startswith("batches:  50%")
    assert sum(line.startswith("batches") for line in end) == 3 * leave
    assert "━" not in "".join(during + end)


def test_a_tqdm_bar_around_the_loop_knows_the_total_and_stays_below_the_lines():
    during, _ = screens("""
        for step in tqdm(run.steps(3), desc="epochs", mininterval=0):
            if step == 3:
                screenshot()
            run.log_metrics({"loss": step})
    """)
    assert during[:-1] == FULL_STEP_LINES
    assert re.match(r"epochs: +67%.* 2/3 ", during[-1])
