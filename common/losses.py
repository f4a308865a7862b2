"""Telling a command that what it has copied is not whole, wherever and in whichever thread that shows."""

from collections.abc import Generator
from contextlib import contextmanager

from .errors import report

_listeners: dict[object, list[str]] = {}


def report_loss(message: str) -> None:
    """Report that something is left out for good, such as a damaged line or a value that a server has refused."""
    for losses in list(_listeners.values()):
        losses.append(message)
    report(message)


@contextmanager
def noting_losses() -> Generator[list[str]]:
    """Yields a list, which gets each loss that is reported inside the block."""
    key = object()
    _listeners[key] = []
    try:
        yield _listeners[key]
    finally:
        del _listeners[key]
