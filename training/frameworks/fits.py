"""What a framework's own stopper and scheduler have counted, which the framework forgets between two jobs.

A script may fit several times, as in two phases of fine-tuning, and a requeued job passes through all of them again. So
a checkpoint lists the run's fits, and each fit of a job looks for itself there.
"""

import json
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from .driver import LoopDriver

FITS_FILE = "fits.json"
# How many of the listed fits each model or run has passed in this process, by the run's folder.
_passed: WeakKeyDictionary[object, dict[Path, int]] = WeakKeyDictionary()


class Fit:
    """One fit of `owner`: the model, or the run where each fit makes a new model.

    It is one that was saved if it has the same `settings` and `length`. The owner's first may have another length.
    """

    def __init__(self, driver: LoopDriver, owner: object, settings: object, length: int | None = None) -> None:
        self._identity = {"settings": json.loads(json.dumps(settings, default=str)), "length": length}
        self._passed, self._run_dir = _passed.setdefault(owner, {}), driver.run.dir
        self.folder = driver.latest_folder()
        """The framework's part of the latest checkpoint."""
        file = self.folder / FITS_FILE if self.folder else None
        fits: list[dict[str, Any]] = json.loads(file.read_text("utf-8")) if file and file.exists() else []
        is_first = self._run_dir not in self._passed
        first_unpassed = self._passed.setdefault(self._run_dir, 0)
        alike = [at for at in range(first_unpassed, len(fits)) if fits[at]["settings"] == self._identity["settings"]]
        same = [at for at in alike if fits[at]["length"] == length] or (alike[-1:] if is_first else [])
        self._earlier = fits[: same[0]] if same else fits
        self._is_listed = bool(same)
        self.has_ended: bool = bool(same) and fits[same[0]]["has_ended"]
        """Whether the framework's own stopper has ended it."""
        self.is_latest = same[0] == len(fits) - 1 if same else is_first
        """Whether it is the one that the latest checkpoint was saved in, as far as that says."""
        self.states: list[dict[str, Any]] = fits[same[0]]["states"] if same and self.is_latest else []
        """What was saved of each of the framework's own callbacks, if it is to go on from there."""
        if self.has_ended:
            self.end()

    def save(self, folder: Path, states: list[dict[str, Any]], *, has_ended: bool) -> None:
        """Write the list of the fits, with this one last. Without any `states` so far, there is nothing to write."""
        if states or self._earlier:
            fits = [*self._earlier, self._identity | {"states": states, "has_ended": has_ended}]
            (folder / FITS_FILE).write_text(json.dumps(fits, default=float), "utf-8")
            self._is_listed = True

    def end(self) -> None:
        """Have the owner's next fit be another one."""
        if self._is_listed:
            self._passed[self._run_dir] = len(self._earlier) + 1
