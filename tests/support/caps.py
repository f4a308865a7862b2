"""Calling a function in a process that may take little memory and time."""

import os
import resource
import sys
from contextlib import contextmanager

import pytest

from support.processes import NewProcesses

MEMORY = 1 << 30
CPU_SECONDS = 30
MORE_THAN_MEMORY = MEMORY + (200 << 20)


@contextmanager
def capped_processes():
    """Yields a function like `NewProcesses.call`. A process that goes over a cap fails the test."""
    if sys.platform != "linux":
        pytest.skip("only Linux enforces the cap on memory")
    processes = NewProcesses("numpy", "PIL.Image", "resultbus.training", "resultbus.cli")
    try:
        yield lambda function, *arguments: processes.call(_under_caps, function, arguments)
    finally:
        processes.close()


def add_zeros(path, then=b""):
    """More than the cap lets a process hold. They take no room on the disk."""
    os.truncate(path, os.stat(path).st_size + MORE_THAN_MEMORY)  # noqa: PTH116
    with open(path, "ab") as file:  # noqa: PTH123
        file.write(then)


def _under_caps(function, arguments):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    return function(*arguments)
