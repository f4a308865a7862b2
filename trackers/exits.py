"""How a run ended, ending the runs that a script leaves open, and the exit status after a loss."""

import atexit
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from ..common.errors import ResultbusError, report
from ..common.process import is_interactive, latest_uncaught_error
from .events import Status

_KILLED_EXIT_CODES = (128 + signal.SIGINT, 128 + signal.SIGTERM)
# Python's own, for data that could not be written as it exited.
_STATUS_AFTER_LOSS = 120

EndRun = Callable[[BaseException | None], None]

_open_runs: dict[EndRun, BaseException | None] = {}
_hooked_pid: int | None = None
_must_fail = False
_error_before_the_runs: BaseException | None = None


class DataLossError(ResultbusError, RuntimeError):
    """A run has ended, and something that it logged or saved is not where it belongs. The message has the remedy."""


def status_after(error: BaseException | None) -> Status:
    """The status of a run that `error` ended. Ctrl-C, and the exit codes that stand for a signal, mean killed."""
    if isinstance(error, SystemExit):
        if not error.code:
            return "finished"
        return "killed" if error.code in _KILLED_EXIT_CODES else "failed"
    if error is None or is_pruning(error):
        return "finished"
    return "killed" if isinstance(error, KeyboardInterrupt) else "failed"


def is_pruning(error: BaseException | None) -> bool:
    """Whether `error` is Optuna's way to end a trial early, which is a stop and no failure."""
    exceptions = sys.modules.get("optuna.exceptions")
    return exceptions is not None and isinstance(error, exceptions.TrialPruned)


def end_at_exit(end_run: EndRun) -> None:
    """Call `end_run` when this process exits, with the uncaught exception that made it exit, if any."""
    global _hooked_pid, _must_fail, _error_before_the_runs
    if _hooked_pid != os.getpid():
        _hooked_pid = os.getpid()
        _open_runs.clear()  # A forked child inherits its parent's.
        _must_fail = False
        multiprocessing = sys.modules.get("multiprocessing")
        if multiprocessing is not None and multiprocessing.parent_process() is not None:
            # A multiprocessing worker leaves through os._exit, which skips atexit but comes after these.
            from multiprocessing.util import Finalize

            Finalize(None, _end_open_runs, exitpriority=0)
            Finalize(None, _fail_worker, exitpriority=-1000)
    # Exit hooks run newest first, and ours must come before those of the libraries that it still has to write to.
    atexit.unregister(_end_open_runs)
    atexit.register(_end_open_runs)
    _open_runs[end_run] = _error_before_the_runs = _uncaught_error()


def forget_at_exit(end_run: EndRun) -> None:
    """Undo :func:`end_at_exit`."""
    _open_runs.pop(end_run, None)


def fail_at_exit() -> None:
    """Keep this process from exiting with the status 0, after a loss that cannot be raised. A prompt has no status."""
    global _must_fail
    _must_fail = not is_interactive()


def _uncaught_error() -> BaseException | None:
    # At a prompt, an exception ends a statement and not the run.
    return None if is_interactive() else latest_uncaught_error()


def _end_open_runs() -> None:
    if _hooked_pid != os.getpid():
        return
    error = _uncaught_error()
    with ExitStack() as endings:
        endings.callback(_set_status, has_failed=error not in (None, _error_before_the_runs))
        for end_run, error_before_the_run in list(_open_runs.items()):
            endings.callback(_end, end_run, None if error is error_before_the_run else error)


def _end(end_run: EndRun, error: BaseException | None) -> None:
    try:
        end_run(error)
    except Exception as failure:  # Python would print it, and exit with 0.
        traceback.print_exception(failure)
        fail_at_exit()


def _set_status(*, has_failed: bool) -> None:
    if _must_fail and not has_failed and not isinstance(sys.stderr, _FailingAtExit):
        report(f"this process exits with the status {_STATUS_AFTER_LOSS}, for what a run has lost")
        sys.stderr = _FailingAtExit(sys.stderr)


class _FailingAtExit:
    """A standard stream whose last flush fails, for which Python exits with 120, as `sys.exit` documents.

    An exit hook has no other say in the status but `os._exit`, which skips the other hooks and the open files' buffers.
    """

    closed = False

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing():
            raise OSError("a run has lost data")


def _fail_worker() -> None:
    if _must_fail:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        os._exit(_STATUS_AFTER_LOSS)
