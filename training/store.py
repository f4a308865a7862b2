"""The checkpoints on disk. docs/formats.md describes their layout."""

import itertools
import json
import re
import shutil
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from ..trackers.common.errors import ResultbusError
from ..trackers.common.files import sync_file
from ..trackers.common.notices import warn
from ..trackers.events import FrozenDict
from .items import Item, StoredItem, fits, load_item, save_item

MANIFEST_NAME = "manifest.json"
FORMAT = "resultbus-checkpoint"
VERSION = 1


class CheckpointError(ResultbusError, LookupError):
    """A checkpoint cannot be restored: there is none, or it does not match what is registered."""


@dataclass(frozen=True)
class Checkpoint:
    """A complete checkpoint: its step, its folder, and the first value of each metric known for that step."""

    step: int
    path: Path
    metrics: Mapping[str, float]


class CheckpointStore:
    """Writes, loads and deletes one run's checkpoints. A folder with a checkpoint's name is always complete.

    `sync_journal` forces the run's journal onto the disk and returns its length.
    """

    def __init__(self, folder: Path, run_id: str, sync_journal: Callable[[], int]) -> None:
        self._folder = folder
        self._run_id = run_id
        self._sync_journal = sync_journal

    def save(self, step: int, items: Mapping[str, Item], metrics: Mapping[str, float]) -> Checkpoint:
        """Write `items` under a temporary name, sync, and rename. A failure removes the partial one and is raised."""
        partial = self._folder / f".partial-{step:08}-{uuid.uuid4().hex[:8]}"
        partial.mkdir(parents=True)
        try:
            manifest = {
                "format": FORMAT,
                "version": VERSION,
                "run_id": self._run_id,
                "step": step,
                "items": {name: save_item(name, item, partial) for name, item in items.items()},
                "metrics": metrics,
                "journal_position": self._sync_journal(),
                "time": time.time(),
            }
            (partial / MANIFEST_NAME).write_bytes(to_json(manifest, indent=2, inf_nan_mode="strings"))
            for path in [*partial.rglob("*"), partial]:
                if not path.is_symlink():
                    sync_file(path)
            path = partial.rename(self._free_path(step))
        except BaseException:
            shutil.rmtree(partial, ignore_errors=True)
            raise
        sync_file(self._folder)
        sync_file(self._folder.parent)
        return Checkpoint(step, path, metrics)

    def recover(self) -> list[tuple[Checkpoint, int, float]]:
        """This run's checkpoints, each with its journal position and time, oldest first. Clears what crashes left."""
        for leftover in [*self._folder.glob(".partial-*"), *self._folder.glob(".deleting-*")]:
            shutil.rmtree(leftover, ignore_errors=True)
        found: list[tuple[Checkpoint, int, float]] = []
        for path in self._folder.glob(f"step-*/{MANIFEST_NAME}"):
            manifest = _read_manifest(path.parent)
            # A copy that the user made under another name is theirs.
            if manifest["run_id"] == self._run_id and re.fullmatch(
                rf"step-{manifest['step']:08}(-\d+)?", path.parent.name
            ):
                metrics = FrozenDict({key: float(value) for key, value in manifest["metrics"].items()})
                checkpoint = Checkpoint(manifest["step"], path.parent, metrics)
                found.append((checkpoint, manifest["journal_position"], manifest["time"]))
        return sorted(found, key=lambda entry: entry[1])

    def require_registered(self, checkpoint: Checkpoint, items: Mapping[str, Item]) -> None:
        """Raise unless there is an item for everything that `checkpoint` holds."""
        for name in _read_manifest(checkpoint.path)["items"]:
            if name not in items:
                raise CheckpointError(f"{checkpoint.path} holds {name!r}, but nothing is registered under that name")

    def load(self, checkpoint: Checkpoint, items: Mapping[str, Item]) -> None:
        """Load `items` from `checkpoint`. Nothing is loaded unless all of them fit."""
        saved: dict[str, StoredItem] = _read_manifest(checkpoint.path)["items"]
        if not saved:
            raise CheckpointError(f"{checkpoint.path} is empty: nothing was registered when it was saved")
        stored = {name: entry for name, entry in saved.items() if name in items}
        for name, entry in stored.items():
            if not fits(items[name], entry):
                raise CheckpointError(f"{name!r} is registered as another kind of item than {checkpoint.path} holds")
            if not (checkpoint.path / entry["path"]).exists():
                raise CheckpointError(f"{checkpoint.path} has lost {entry['path']}")
        for name, entry in stored.items():
            load_item(items[name], entry, checkpoint.path)
        if unsaved := [name for name in items if name not in stored]:
            warn(f"{', '.join(unsaved)}: not in {checkpoint.path}, so not restored; it was registered after that save")

    def delete(self, checkpoint: Checkpoint) -> None:
        """Remove a checkpoint, unless somebody has put something of their own in its place. Raises `OSError`."""
        try:
            own = not checkpoint.path.is_symlink() and _read_manifest(checkpoint.path).get("run_id") == self._run_id
        except CheckpointError:
            own = False
        if own:
            # Renamed first, so that a crash cannot leave half a checkpoint under a checkpoint's name.
            doomed = self._folder / f".deleting-{checkpoint.step:08}-{uuid.uuid4().hex[:8]}"
            shutil.rmtree(checkpoint.path.rename(doomed))

    def _free_path(self, step: int) -> Path:
        """The step's own name, unless the user has something there."""
        suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        paths = (self._folder / f"step-{step:08}{suffix}" for suffix in suffixes)
        return next(path for path in paths if not (path.exists() or path.is_symlink()))


def _read_manifest(checkpoint: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((checkpoint / MANIFEST_NAME).read_bytes())
        known, version = manifest["format"] == FORMAT, int(manifest["version"])
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise CheckpointError(f"cannot read the manifest of {checkpoint}: {error}") from None
    if not known:
        raise CheckpointError(f"{checkpoint} is not a resultbus checkpoint")
    if version > VERSION:
        raise CheckpointError(f"{checkpoint} has checkpoint format {version}; this resultbus reads up to {VERSION}")
    return manifest
