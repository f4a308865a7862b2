"""Writing the weights of a run's best checkpoint, or the mean of its best few, as safetensors."""

import os
import pickle
import struct
import tempfile
import zipfile
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...common.errors import ConfigError, in_words, needs_extra, warn
from ...common.files import require_writable, sync_tree
from ...common.manifest import MANIFEST_NAME, MODEL, CheckpointError, Manifest
from ...common.settings.checks import Name, PathSetting, PositiveCount, checked
from ...common.terminal import showing_progress, showing_reading
from ...trackers.journal.format import JOURNAL_NAME
from ...trackers.mirror import PathOrUrl, fetch_items, naming_urls
from ..checkpoints.store import Checkpoint, described_by
from ..checkpoints.wrappers import OUTSIDE_ADAPTERS
from ..restoring import choose_checkpoints

if TYPE_CHECKING:
    from .sources import Weights

_SUFFIX = ".safetensors"
_SUFFIXES_OF_PICKLES = (".pt", ".pth", ".ckpt", ".bin", ".pkl")
# How the readers fail on a file that is not what its name says, or that a job has just deleted.
_UNREADABLE = (
    *(OSError, EOFError, pickle.UnpicklingError, zipfile.BadZipFile, struct.error),
    *(ValueError, TypeError, LookupError, AttributeError, RecursionError),
)


@checked
def export_weights(
    source: PathOrUrl,
    output: PathSetting,
    *,
    which: Any = "best",
    item: Name = MODEL,
    average: PositiveCount = 1,
) -> list[Checkpoint]:
    """Write the tensors of one `item` of a checkpoint to `output`, and return the checkpoints that they are from.

    `source` and `which` are those of `restore`. With `average`, it writes the mean of that many best checkpoints.
    `output` becomes a safetensors file. For a Hugging Face model it becomes a folder that `from_pretrained` opens,
    unless it ends in ``.safetensors``. It is whole or not there. No pickled code is run. Raises `CheckpointError`.
    """
    with needs_extra("weights"):
        from . import tensors  # noqa: F401  # pyright: ignore[reportUnusedImport]
    target = Path(output).absolute()
    if target.suffix in _SUFFIXES_OF_PICKLES:
        problem = f"it will be safetensors, which torch.load cannot read under the name {target.name}"
        raise ConfigError(f"{problem}; call it {target.stem}{_SUFFIX}", "output")
    _require_outside_checkpoints(target)
    require_writable(target.parent, "output")
    with naming_urls():
        return _export(_chosen(source, which, average), item, target)


def _export(paths: list[Path], item: str, target: Path) -> list[Checkpoint]:
    from .sources import item_in, weights_in
    from .tensors import moved_to_disk

    manifests = {path: Manifest.read(path) for path in paths}
    items = {path: item_in(manifest, item, path) for path, manifest in manifests.items()}
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".weights-", dir=target.parent) as scratch:
        models: dict[Path, Weights] = {}
        for path, manifest in manifests.items():
            stored = manifest.items[items[path]]
            fetch_items(path, [items[path]])
            with showing_reading("Checking", manifest, [items[path]]), _reading(path):
                manifest.verify(path, [items[path]])
                models[path] = weights_in(stored, path)
            if len(paths) > 1:
                # By name, since a variable would keep these arrays in memory while the next checkpoint is read.
                for name in models[path].tensors:
                    models[path].tensors[name] = moved_to_disk(models[path].tensors[name], Path(scratch, "waiting"))
        _write(models, Path(scratch, "output"), target)
    return [described_by(manifest, path) for path, manifest in manifests.items()]


def _chosen(source: Path | str, which: object, average: int) -> list[Path]:
    if average > 1 and which != "best":
        raise ConfigError(f"takes the best checkpoints, so it cannot go with {which!r}", "average")
    paths = choose_checkpoints(source, which, average)
    if len(paths) < average:
        advice = f"to keep that many, use `keep: [{{type: best, keep: {average}}}, last]`"
        raise CheckpointError(f"cannot average {average} checkpoints: {source} has {len(paths)} with a score; {advice}")
    return paths


def _require_outside_checkpoints(target: Path) -> None:
    is_in_checkpoint = any(_is_checkpoint(folder) for folder in target.resolve().parents)
    if is_in_checkpoint or target.name == JOURNAL_NAME:
        raise ConfigError(f"{target} is a part of a run, which must not be changed; choose another place", "output")


def _is_checkpoint(folder: Path) -> bool:
    return folder.name.startswith("step-") and (folder / MANIFEST_NAME).is_file()


def _write(models: "dict[Path, Weights]", partial: Path, target: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file  # pyright: ignore[reportUnknownVariableType]

    from .tensors import averaged

    path, best = next(iter(models.items()))
    as_folder = bool(best.other_files) and target.suffix != _SUFFIX
    _require_free(target, as_folder=as_folder)
    if not as_folder and len(best.tensors) > 1:
        raise ConfigError(f"the weights are in {', '.join(best.tensors)}, so they need a folder", "output")
    if OUTSIDE_ADAPTERS in best.tensors:
        advice = "load it with load_state_dict(strict=False)"
        warn(f"training has also changed what is in {OUTSIDE_ADAPTERS}, which from_pretrained leaves out; {advice}")
    try:
        for name in best.tensors:
            with showing_progress(f"Reading {name}", "read"), _reading(path):
                arrays = averaged({path: model.tensors.get(name, {}) for path, model in models.items()})
            file = partial / name if as_folder else partial
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()
            mode = file.stat().st_mode  # Newer versions of safetensors make a file that only its owner can read.
            save_file(arrays, os.fspath(file), {"format": "pt"})
            file.chmod(mode)
            del arrays
        if as_folder:
            for name, content in best.other_files.items():
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                (partial / name).write_bytes(content)
        sync_tree(partial)
        partial.replace(target)
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"cannot write {target}: {error}", "output") from error


def _require_free(target: Path, *, as_folder: bool) -> None:
    if not as_folder and target.is_dir():
        raise ConfigError(f"{target} is a folder; name a file, such as {target / ('model' + _SUFFIX)}", "output")
    if as_folder and target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ConfigError(f"{target} exists already; a Hugging Face model needs a new or empty folder", "output")


@contextmanager
def _reading(checkpoint: Path) -> Generator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except _UNREADABLE as error:
        raise CheckpointError(f"cannot read the tensors of {checkpoint} ({in_words(error)})") from error
