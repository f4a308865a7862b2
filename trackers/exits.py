"""How a run ended, and ending the runs that a script leaves open."""

import atexit
import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack

from ..common.process import is_interactive, latest_uncaught_error
from .events import Status

_KILLED_EXIT_CODES = (128 + signal.SIGINT, 128 + signal.SIGTERM)

EndRun = Callable[[BaseException | None], None]

_open_runs: dict[EndRun, BaseException | None] = {}
_hooked_pid: int | None = None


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
    global _hooked_pid
    if _hooked_pid != os.getpid():
        _hooked_pid = os.getpid()
        _open_runs.clear()  # A forked child inherits its parent's.
        multiprocessing = sys.modules.get("multiprocessing")
        if multiprocessing is not None and multiprocessing.parent_process() is not None:
            # A multiprocessing worker leaves through os._exit, which skips atexit but comes after these.
            from multiprocessing.util import Finalize

            Finalize(None, _end_open_runs, exitpriority=0)
    # Exit hooks run newest first, and ours must come before those of the libraries that it still has to write to.
    atexit.unregister(_end_open_runs)
    atexit.register(_end_open_runs)
    _open_runs[end_run] = _uncaught_error()


def forget_at_exit(end_run: EndRun) -> None:
    """Undo :func:`end_at_exit`."""
    _open_runs.pop(end_run, None)


def _uncaught_error() -> BaseException | None:
    # At a prompt, an exception ends a statement and not the run.
    return None if is_interactive() else latest_uncaught_error()


def _end_open_runs() -> None:
    if _hooked_pid != os.getpid():
        return
    error = _uncaught_error()
    with ExitStack() as endings:
        for end_run, error_before_the_run in list(_open_runs.items()):
            endings.callback(end_run, None if error is error_before_the_run else error)
