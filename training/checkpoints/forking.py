"""`keep_step`: making another run's checkpoint the first of this one, from which it then resumes like any run.

So a fork needs its source only for a moment, though that may be training and pruning.
"""

import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...common.errors import ConfigError, ResultbusError
from ...common.files import link_or_copy, rename, sync_file, sync_tree
from ...common.manifest import (
    CHECKPOINT_FOLDER,
    GENERATORS,
    MANIFEST_NAME,
    CheckpointError,
    Manifest,
    files_in,
    named_checkpoints,
)
from ...trackers.journal.format import JOURNAL_NAME
from ...trackers.journal.summary import glance
from ...trackers.mirror import fetch_items
from . import unpickling
from .items import require_data
from .loader import Loader
from .store import folder_name, temporary_name

# The others load their optimizer, or build on their model, in a way that would overrule a new learning rate.
_FRAMEWORKS = ("lightning", "transformers")
_PICKLES = (".pt", ".pth", ".ckpt", ".bin", ".pkl")
_NEVER_LOADED = "training_args.bin"


def fork(source: Loader, run_dir: Path, run_id: str, *, trust: bool) -> None:
    """Give the run in `run_dir` the checkpoint of `source` as its own. Raises `ConfigError`, or `MirrorError`."""
    require_forkable(source)
    original, manifest = source.checkpoint.location, source.manifest
    place = run_dir / CHECKPOINT_FOLDER / folder_name(manifest.step)
    draft = place.with_name(temporary_name("partial", manifest.step))
    try:
        if place.exists():
            raise CheckpointError(f"{place} is in the way; give the fork a `dir` of its own")
        fetch_items(original)
        manifest.verify(original, [GENERATORS])
        if not trust:
            _require_only_data(original, manifest)
        own: dict[str, Any] = {"run_id": run_id, "journal_position": 0, "journal_checksum": None, "time": time.time()}
        own |= {"is_requested": None, "skipped_from": None, "source_params": _params_of(original, manifest)}
        if manifest.lr_factors:
            own["lr_factors"] = (manifest.lr_factors[1],) * 2
        _copy(original, manifest.model_copy(update=own), draft)
        rename(draft, place)
        sync_file(draft.parent)
    except (CheckpointError, OSError) as error:
        raise ConfigError(str(error), "keep_step") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        with suppress(OSError):
            draft.parent.rmdir()


def forget_unstarted_fork(run_dir: Path) -> None:
    """In a folder whose journal has no run, remove the copy that a job has made just before it was killed."""
    found = list(named_checkpoints(run_dir / CHECKPOINT_FOLDER))
    if len(found) == 1:
        [(step, path)] = found
        with suppress(CheckpointError):
            if Manifest.read(path).is_fork:
                shutil.rmtree(rename(path, path.with_name(temporary_name("deleting", step))))


def require_forkable(source: Loader) -> None:
    """Raise `ConfigError` unless a run can go on from the step of that checkpoint."""
    checkpoint, manifest = source.checkpoint.location, source.manifest
    advice = "Leave this out to start from its weights"
    if manifest.is_slim or not manifest.registered:
        what = "slim" if manifest.is_slim else "empty"
        raise ConfigError(f"{checkpoint} is {what}, so training cannot go on from its step. {advice}", "keep_step")
    for name, item in manifest.items.items():
        if item.training_only is not None and name not in _FRAMEWORKS:
            raise ConfigError(f"a run of {name} cannot go on from another's step. {advice}", "keep_step")


def _require_only_data(checkpoint: Path, manifest: Manifest) -> None:
    """A framework resumes by itself and unpickles as it likes, so its files have to be checked beforehand."""
    for name, item in manifest.items.items():
        path = checkpoint / item.path
        if name in _FRAMEWORKS and item.path != name:
            raise CheckpointError(f"{checkpoint} has its {name!r} under another name")
        if link := next(filter(Path.is_symlink, [path, *path.rglob("*")]), None):
            raise CheckpointError(f"{link} is a symbolic link, which is followed only with `trust: true`")
        if name == GENERATORS or name in _FRAMEWORKS:
            require_data(item.model_copy(update={"training_only": None}), checkpoint)
        for file in files_in(path) if name in _FRAMEWORKS else ():
            if file.suffix in _PICKLES and file.name != _NEVER_LOADED:
                unpickling.require_data(file, is_torch=file.suffix != ".pkl")


def _params_of(checkpoint: Path, manifest: Manifest) -> Mapping[str, Any]:
    """Those that it was trained with, or none if its run's journal is not beside it."""
    with suppress(ResultbusError, OSError):
        state = glance(checkpoint.parents[1] / JOURNAL_NAME).state
        if state.started is not None and state.started.id == manifest.run_id:
            return state.params_at(manifest.step)
    return {}


def _copy(original: Path, manifest: Manifest, draft: Path) -> None:
    draft.mkdir(parents=True)
    for item in manifest.items.values():
        if (original / item.path).is_dir():
            shutil.copytree(original / item.path, draft / item.path, copy_function=link_or_copy)
        else:
            link_or_copy(original / item.path, draft / item.path)
    manifest.require_whole(draft)  # Its run may have deleted or slimmed it meanwhile.
    (draft / MANIFEST_NAME).write_bytes(manifest.to_bytes())
    sync_tree(draft)
