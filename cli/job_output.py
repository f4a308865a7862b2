"""Passing on what a watched job prints, while `watch` reads it."""

import math
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from typing import Any

from ..listeners.logs.text.reader import StreamReader

_CHUNK_BYTES = 1 << 16
# A process that the job has left behind may hold its output open for ever.
_QUIET_SECONDS = 1.0
_STDIN, _STDOUT, _STDERR = 0, 1, 2
# Its source is descriptor 2, since `sh` cannot name one above 9. The second `cat` reads on if the target has gone.
_STAND_IN = "read line || cat <&2 2>/dev/null; exec cat <&2 >/dev/null 2>&1"


def after_our_end(
    script: str, stdout: int = subprocess.DEVNULL, stderr: int = subprocess.DEVNULL
) -> subprocess.Popen[bytes] | None:
    """Start a shell `script` whose `read` fails when this process ends, even by SIGKILL. None without a shell."""
    with suppress(OSError):
        if os.name == "posix":
            words = ["/bin/sh", "-c", script]
            return subprocess.Popen(words, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr, start_new_session=True)
    return None


def relay_standard_input(reader: StreamReader) -> "Relay":
    """Begin to copy it to standard output."""
    return Relay(_STDIN, _STDOUT, reader.add_stream())


class Relay:
    """Copies `source` to `target` on a thread. If nobody takes the output any more, the job is not held up.

    A job dies at its next write once nobody reads `source`. So a stand-in takes over when we end, however that happens.
    """

    def __init__(self, source: int, target: int, read_along: Callable[[bytes], None]) -> None:
        self.source = source
        self.target = target
        self._read_along = read_along
        self._quiet_since: float | None = time.monotonic()
        self._stand_in = None if source == _STDIN and os.isatty(source) else after_our_end(_STAND_IN, target, source)
        self._thread = threading.Thread(target=self._copy, name="resultbus-relay", daemon=True)
        self._thread.start()

    @property
    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    def drain(self, job_ended: float = math.inf) -> None:
        """Wait for the end of the output, or until it has been quiet for a while after the time `job_ended`."""
        while not self.has_ended:
            since = self._quiet_since
            if since is not None and time.monotonic() - max(since, job_ended) > _QUIET_SECONDS:
                return
            self._thread.join(0.05)

    def discard_the_rest(self) -> None:
        """Let go of `target`, whose reader would otherwise wait for each process that the job has left behind."""
        if self._stand_in is not None:
            with suppress(OSError, subprocess.TimeoutExpired):
                self._stand_in.communicate(b"\n", timeout=0.05)

    def close_at_our_end(self) -> None:
        """Do without the stand-in."""
        if self._stand_in is not None:
            self._stand_in.kill()
            self._stand_in.communicate()

    def _copy(self) -> None:
        with suppress(OSError):  # A terminal ends with an error.
            while data := os.read(self.source, _CHUNK_BYTES):
                self._quiet_since = None
                with suppress(OSError):
                    self._write(memoryview(data))
                self._read_along(data)
                self._quiet_since = time.monotonic()
        self._read_along(b"")

    def _write(self, data: memoryview) -> None:
        while data:
            try:
                data = data[os.write(self.target, data) :]
            except BlockingIOError:  # Another program has left it non-blocking.
                select.select([], [self.target], [])


class JobOutput:
    """Stands in for our two outputs: a terminal for a terminal, so that progress bars stay as they are, else a pipe."""

    def __init__(self, reader: StreamReader) -> None:
        self._reader = reader
        self._relays: list[Relay] = []

    @contextmanager
    def connecting(self) -> Generator[dict[str, Any]]:
        """Start the job inside, with these arguments of `Popen`."""
        # If both go to one place, one stream keeps their order.
        targets = [_STDOUT] if os.path.sameopenfile(_STDOUT, _STDERR) else [_STDOUT, _STDERR]
        ends = {target: _terminal() if _is_terminal(target) else os.pipe() for target in targets}
        takers = [self._reader.add_stream() for _ in targets]
        self._relays = [Relay(ends[target][0], target, take) for target, take in zip(targets, takers, strict=True)]
        if terminals := [relay for relay in self._relays if _is_terminal(relay.target)]:
            _copy_sizes(terminals)
            signal.signal(signal.SIGWINCH, lambda _number, _frame: _copy_sizes(terminals))
        try:
            environment = os.environ | {"PYTHONUNBUFFERED": os.environ.get("PYTHONUNBUFFERED") or "1"}
            yield {"stdout": ends[_STDOUT][1], "stderr": ends[targets[-1]][1], "env": environment}
        finally:
            for _, jobs_end in ends.values():
                os.close(jobs_end)

    def drain(self) -> None:
        """Pass on the rest of what a job that has ended wrote."""
        now = time.monotonic()
        for relay in self._relays:
            relay.drain(now)
            relay.discard_the_rest()


def _is_terminal(target: int) -> bool:
    return sys.platform != "win32" and os.isatty(target)


def _terminal() -> tuple[int, int]:
    import termios

    ours, jobs = os.openpty()
    settings = termios.tcgetattr(jobs)
    settings[1] &= ~termios.OPOST  # The real terminal turns a newline into what it needs.
    termios.tcsetattr(jobs, termios.TCSANOW, settings)
    return ours, jobs


def _copy_sizes(terminals: list[Relay]) -> None:
    import fcntl
    import termios

    for relay in terminals:
        with suppress(OSError):
            fcntl.ioctl(relay.source, termios.TIOCSWINSZ, fcntl.ioctl(relay.target, termios.TIOCGWINSZ, bytes(8)))
