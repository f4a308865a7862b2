"""A prompt or a notebook, where statements are run again, and an exception ends only one of them."""

import sys


def is_interactive() -> bool:
    """Whether this process is one."""
    return hasattr(sys, "ps1")


def latest_uncaught_error() -> BaseException | None:
    """The exception whose traceback was shown last."""
    return getattr(sys, "last_value", None)
