"""Writing logs for the tests that read them, and other people's logs."""

import os
from pathlib import Path

import pytest

from resultbus.listeners import read_log
from resultbus.listeners.logs.base import Request
from resultbus.listeners.logs.reading import Log

from . import ROOT, readers

SHARED_DATA = Path(os.environ.get("SHARED_DATA", ROOT.parent / "shared"))


def shared(name):
    """A folder of other people's data, which is not part of the project."""
    if not (SHARED_DATA / name).is_dir():
        pytest.skip(f"there is no {SHARED_DATA / name}; set SHARED_DATA to the folder that holds it")
    return SHARED_DATA / name


def series(source, **options):
    """Each key's steps and values."""
    return readers.from_events(read_log(source, **options)).series


def poller(source, *keys):
    """A function that gives what is new in a growing log, as `series` does."""
    log = Log(source, Request(keys))
    return lambda: readers.from_events(log.poll()).series


def write(name, text, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, **options)
    return name


def append(name, text):
    with Path(name).open("ab") as file:
        file.write(text if isinstance(text, bytes) else text.encode())


def losses_csv(values, name="log.csv", first=1):
    return write(name, "epoch,loss\n" + "".join(f"{step},{value}\n" for step, value in enumerate(values, first)))
