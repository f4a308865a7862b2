"""A prompt or a notebook, where statements are run again, and an exception ends only one of them."""

import inspect
import sys
import traceback


def is_interactive() -> bool:
    """Whether this process is one."""
    return hasattr(sys, "ps1")


def latest_uncaught_error() -> BaseException | None:
    """The exception whose traceback was shown last."""
    return getattr(sys, "last_value", None)


class Departure:
    """Made while a loop's generator is being closed, which looks the same after `break` and after an exception."""

    def __init__(self) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        # Past the generators of ours and of any progress bar, the first frame is that of the ``for`` statement.
        outer = (frame.f_code for frame in frames if frame.f_globals is not globals())
        self._code = next((code for code in outer if not code.co_flags & inspect.CO_GENERATOR), None)
        self._error_before = latest_uncaught_error()

    def was_by_error(self) -> bool:
        """Whether an exception has since reached the prompt from that statement."""
        error = latest_uncaught_error()
        if not is_interactive() or error is None or error is self._error_before:
            return False
        return any(frame.f_code is self._code for frame, _ in traceback.walk_tb(error.__traceback__))
