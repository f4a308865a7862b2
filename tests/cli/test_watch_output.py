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
