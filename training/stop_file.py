"""Stopping a run from outside, by a file in its folder."""

import os
import time
from pathlib import Path

from ..policies.base import Stop, Stopper

STOP_NAME = "STOP"
# A local disk answers in microseconds. A network one that takes longer than this gets a hundredth of the loop's time.
_SLOW_SECONDS = 0.0005


class StopFile(Stopper):
    """Stops while `run_dir` holds a file named STOP."""

    def __init__(self, run_dir: Path) -> None:
        self._path = str(run_dir / STOP_NAME)
        self._last_cost = self._next_look = 0.0

    def __call__(self, step: int | None = None) -> Stop | None:
        if (began := time.monotonic()) < self._next_look:
            return None
        if os.access(self._path, os.F_OK):
            return Stop(step or 0, "stop_file", f"the run folder holds a file named {STOP_NAME}; remove it to go on")
        cost = time.monotonic() - began
        if (usual := min(cost, self._last_cost)) > _SLOW_SECONDS:  # One slow look may be chance.
            self._next_look = began + 100 * usual
        self._last_cost = cost
        return None
