"""This process and its surroundings: its id, a notebook or prompt, the user's shell, signals and SLURM."""

import dis
import inspect
import os
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from .errors import ConfigError, unknown

pid = os.getpid()


# `Popen` can hang if another thread forks in the middle of it.
_spawning = threading.RLock()


def _after_fork() -> None:
    global pid, _spawning
    pid = os.getpid()
    _spawning = threading.RLock()


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(
        before=lambda: _spawning.acquire(),
        after_in_parent=lambda: _spawning.release(),
        after_in_child=_after_fork,
    )


def spawn(command: Sequence[str | Path], **options: Any) -> subprocess.Popen[bytes]:
    """Start a process of ours, with pipes to and from it. Neither Ctrl-C nor a signal to the job's group reaches it."""
    with _spawning:
        started = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True, **options
        )
    return cast("subprocess.Popen[bytes]", started)


PASSES_SIGNALS_ON = "TORCHRUN_PASSES_SIGNALS_ON"
"""The variable by which `resultbus.training.torchrun` tells its workers that it is their launcher."""


def is_interactive() -> bool:
    """Whether Python is running in a notebook or at a prompt."""
    return hasattr(sys, "ps1")


def latest_uncaught_error() -> BaseException | None:
    """The exception whose traceback was shown last."""
    return getattr(sys, "last_value", None)


class Departure:
    """Made while a loop's generator is being closed, which it is both by `break` and by an exception."""

    def __init__(self) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        # Past the generators of ours and of any progress bar, the first frame is that of the ``for`` statement.
        outer = (frame for frame in frames if frame.f_globals is not globals())
        frame = next((frame for frame in outer if not frame.f_code.co_flags & inspect.CO_GENERATOR), None)
        self._code = None if frame is None else frame.f_code
        # These drop the loop's iterator, and cannot raise. An exception is still at the instruction that raised it.
        instruction = None if frame is None else dis.opname[frame.f_code.co_code[frame.f_lasti]]
        self.is_break = instruction in ("POP_TOP", "POP_ITER")
        """Whether the loop is surely being left by `break` or `return`."""
        self.is_between_steps = instruction in ("FOR_ITER", "END_FOR")
        """Whether an iterator around the loop's, such as `zip` or `islice`, has run out or has raised."""
        self._error_before = latest_uncaught_error()

    def was_by_error(self) -> bool:
        """Whether an exception has since reached the prompt from that statement."""
        error = latest_uncaught_error()
        if not is_interactive() or error is None or error is self._error_before:
            return False
        return any(frame.f_code is self._code for frame, _ in traceback.walk_tb(error.__traceback__))


def command(program: str, *arguments: str) -> str:
    """One command line, quoted for this platform's shell, that also works if the environment is not activated."""
    installed = None if shutil.which(program) else shutil.which(program, path=sysconfig.get_path("scripts"))
    words = [short_path(Path(installed)) if installed else program, *arguments]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def short_path(path: Path) -> str:
    """`path` as seen from the working directory, if it lies below that."""
    try:
        return str(path.relative_to(Path.cwd()))
    except (ValueError, OSError):
        return str(path)


def read_signal(given: object) -> signal.Signals:
    """The signal that a name such as ``SIGUSR1`` or ``usr1``, or a number, stands for."""
    by_name = signal.Signals.__members__
    by_number = {str(found.value): found for found in by_name.values()}
    word = given.name if isinstance(given, signal.Signals) else str(given).strip().upper()
    found = by_name.get(word) or by_name.get(f"SIG{word}") or by_number.get(word)
    if found is None:
        raise ConfigError(unknown("signal", given, by_name))
    return found


def slurm_seconds_left() -> float | None:
    """The seconds until the SLURM job's time limit, or None outside such a job."""
    end = os.environ.get("SLURM_JOB_END_TIME", "").strip()
    if end.isdecimal():
        return max(0.0, int(end) - time.time())
    if end or "SLURM_JOB_ID" in os.environ:
        raise ConfigError(
            f"this SLURM job does not give its end (SLURM_JOB_END_TIME is {end or 'not set'}); "
            "give the job's time limit as the duration, with `scope: job`"
        )
    return None


def is_requeued_by_slurm() -> bool:
    """Whether this is a SLURM job that has run before."""
    return os.environ.get("SLURM_RESTART_COUNT", "").strip() not in ("", "0")


def kills_torchrun(number: signal.Signals) -> bool:
    """Whether this is rank 0 of a SLURM job under a torchrun that would die of this signal, and not pass it on."""
    is_under_both = {"SLURM_JOB_ID", "TORCHELASTIC_RUN_ID"} <= os.environ.keys() and os.environ.get("RANK") == "0"
    handled = os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "SIGTERM,SIGINT,SIGHUP,SIGQUIT")
    return is_under_both and PASSES_SIGNALS_ON not in os.environ and number.name not in handled


class _OwnWrites(threading.local):
    under_way = False


own_writes = _OwnWrites()


@contextmanager
def own_write() -> Generator[None]:
    """Inside, on this thread, attached loggers hear nothing."""
    before, own_writes.under_way = own_writes.under_way, True
    try:
        yield
    finally:
        own_writes.under_way = before
