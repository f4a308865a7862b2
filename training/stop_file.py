"""Stopping a run from outside, by a file in its folder."""

import os
from pathlib import Path

from ..policies.base import Stop, Stopper
from .pacing import Pacer

STOP_NAME = "STOP"
# A local disk answers in microseconds.
_SLOW_SECONDS = 0.0005


class StopFile(Stopper):
    """Stops while `run_dir` holds a file named STOP."""

    def __init__(self, run_dir: Path) -> None:
        self._path = str(run_dir / STOP_NAME)
        self._pacer = Pacer(_SLOW_SECONDS)

    def __call__(self, step: int | None = None) -> Stop | None:
        if not self._pacer.may_look():
            return None
        if os.access(self._path, os.F_OK):
            return Stop(step or 0, "stop_file", f"the run folder holds a file named {STOP_NAME}; remove it to go on")
        self._pacer.has_looked()
        return None
