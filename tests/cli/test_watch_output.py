"""`resultbus watch -`, with real processes, pipes and terminals."""

import fcntl
import os
import pty
import struct
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from support import python_command, wait_for
from support.cli import resultbus

pytestmark = pytest.mark.heavy

POLICY = ["--monitor", "val loss", "--mode", "min", "--patience", "2", "--interval", "0.02", "--settle", "0"]
WATCH = [sys.executable, "-m", "resultbus", "watch", "-", *POLICY]
STALLS = "for epoch, loss in enumerate([3, 1, 2, 2], 1): print(f'Epoch {epoch}: val loss {loss}.5', file=%s)"
PRINTED = b"".join(b"Epoch %d: val loss %d.5\n" % pair for pair in enumerate([3, 1, 2, 2], 1))


@pytest.fixture(autouse=True)
def python_buffers_pipes(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)


def watched(script, *flags, **streams):
    command = [*WATCH, *flags, "--", *python_command(f"import os, sys, time\n{script}")]
    return subprocess.run(command, timeout=100, check=False, **streams or {"capture_output": True})


def watched_here(script, status=0):
    """Quicker than `watched`. It returns our own messages, and the job's output goes to `capfdbinary`."""
    return resultbus(*WATCH[3:], "--", *python_command(f"import os, sys, time\n{script}"), status=status).err


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_it_stops_a_script_that_never_flushes_and_passes_on_what_it_printed(stream, capfdbinary):
    said = watched_here(STALLS % f"sys.{stream}" + "\ntime.sleep(300)")
    assert capfdbinary.readouterr() == ((PRINTED, b"") if stream == "stdout" else (b"", PRINTED))
    assert "stop at step 4; early_stopping" in said
    assert "reading 'val loss' from lines such as 'Epoch 1: val loss 3.5'; its step is 'Epoch' on the" in said


def test_every_byte_and_the_status_of_a_job_that_ends_by_itself_come_through(capfdbinary):
    said = watched_here("sys.stdout.buffer.write(bytes(range(256)) * 4000 + b'\\nval loss 1.5')\nsys.exit(7)", 7)
    assert capfdbinary.readouterr().out == bytes(range(256)) * 4000 + b"\nval loss 1.5"
    assert "unwatched" not in said


def test_a_job_has_a_terminal_of_the_same_size_if_we_have_one(capfdbinary):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", 31, 97, 0, 0))
    script = f"print(*os.get_terminal_size(1), os.isatty(2), end='\\r')\n{STALLS % 'None'}\ntime.sleep(300)"
    assert watched(script, stdout=terminal, stderr=terminal).returncode == 0
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while more := os.read(screen, 65536):
            shown += more
    os.close(screen)
    assert (shown[:11], b"val loss 1.5\r\n" in shown, b"\r\r" in shown) == (b"97 31 True\r", True, False)
    watched_here("print(os.isatty(1), os.isatty(2))", status=2)
    assert capfdbinary.readouterr().out == b"False False\n"


def test_a_job_outlives_output_that_is_ambiguous_and_a_reader_that_has_gone(capfdbinary):
    script = "print('step 1 val loss 1.5 val loss 2.5')\ntime.sleep(0.3)\nprint('x' * 500_000)"
    said = watched_here(script, status=2)
    assert ("--pattern" in said, "The job goes on" in said) == (True, True)
    assert len(capfdbinary.readouterr().out) > 500_000
    closed, writable = os.pipe()
    os.close(closed)
    assert watched(f"{script}\nsys.exit(3)", stdout=writable, stderr=writable).returncode == 3
    os.close(writable)


@pytest.mark.parametrize(("flags", "status"), [((), 2), (("--monitor", "acc with step"), 0)])
def test_training_s_accuracy_stops_a_job_only_if_the_key_says_so(flags, status, capfdbinary):
    trains = "for step in range(5): print(f'step {step} loss 0.5 acc 0.{9 - step}')"
    job = python_command(f"import time\n{trains}\ntime.sleep({0.3 if status else 300})\nprint('Done')")
    said = resultbus(*WATCH[3:], "--monitor", "acc", "--mode", "max", *flags, "--", *job, status=status).err
    assert (b"Done" in capfdbinary.readouterr().out, "'acc with step' to stop" in said) == (bool(status),) * 2


def test_a_job_whose_output_came_only_at_its_end_is_not_said_to_be_stopped():
    script = python_command(f"import sys\n{STALLS % 'None'}\nsys.stdin.read()")
    with (
        subprocess.Popen(script, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job,
        subprocess.Popen([*WATCH, "--settle", "60"], stdin=job.stdout, stderr=subprocess.PIPE) as watch,
    ):
        wait_for(psutil.Process(watch.pid).children)
        job.stdin.close()
        assert b"has ended by itself before it could be stopped" in watch.stderr.read()
    assert (job.returncode, watch.returncode) == (0, 0)


def test_a_process_that_the_job_leaves_behind_does_not_keep_us_and_can_still_print():
    script = (
        "if os.fork(): print('val loss 1.5')\n"
        "else:\n    while not os.path.exists('done'): time.sleep(0.05)\n    print('late'); open('printed', 'w')"
    )
    try:
        assert watched(script).stdout == b"val loss 1.5\n"
    finally:
        Path("done").touch()
    wait_for(Path("printed").exists)


def test_without_a_command_it_reads_standard_input():
    with subprocess.Popen(WATCH, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watch:
        watch.stdin.write(PRINTED)
        watch.stdin.flush()
        assert (watch.wait(100), watch.stdout.read(), b"stop at step 4" in watch.stderr.read()) == (0, PRINTED, True)
    done = subprocess.run(WATCH, input=PRINTED[:44], capture_output=True, timeout=100, check=True)
    assert (done.stdout, b"stop at" in done.stderr) == (PRINTED[:44], False)


def test_with_a_stop_file_the_pipe_stays_open_for_the_job_to_end_by_itself():
    waits = "while not os.path.exists('STOP'): time.sleep(0.02)\ntime.sleep(0.2)\nprint('saved')"
    script = python_command(f"import os, sys, time\n{STALLS % 'None'}\nsys.stdout.flush()\n{waits}")
    with subprocess.Popen(script, stdout=subprocess.PIPE) as job:
        done = subprocess.run([*WATCH, "--stop-file", "STOP"], stdin=job.stdout, capture_output=True, timeout=100)
    assert (job.returncode, done.returncode, done.stdout) == (0, 0, PRINTED + b"saved\n")
