"""Writing the weights of a run's best checkpoint, or the mean of its best few, as safetensors."""

import os
import pickle
import struct
import tempfile
import zipfile
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...common.errors import ConfigError, in_words, needs_extra, warn
from ...common.files import rename, sync_tree
from ...common.manifest import CheckpointError, Manifest
from ...common.settings.checks import Name, PathSetting, PositiveCount, checked
from ...common.terminal import showing_progress, showing_reading
from ...trackers.mirror import PathOrUrl, fetch_items
from ..checkpoints.store import Checkpoint, described_by
from ..outputs import MARK_WITHIN_BYTES, Output
from ..restoring import read_checkpoints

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
    item: Name | None = None,
    average: PositiveCount = 1,
    overwrite: bool = False,
) -> list[Checkpoint]:
    """Write the tensors of one `item` of a checkpoint to `output`, and return the checkpoints that they are from.

    `source` and `which` are those of `restore`. With `average`, it writes the mean of that many best checkpoints.
    The `item` is ``model`` by default. It has to be named if another one is an average of that, such as ``ema``.
    `output` becomes a safetensors file. For a Hugging Face model it becomes a folder that `from_pretrained` opens,
    unless it ends in ``.safetensors``. Each file is whole or not there. No pickled code is run.
    Raises `CheckpointError`.

    It replaces its own earlier output. For any other file it raises `ConfigError`, unless you say `overwrite`.
    """
    with needs_extra("weights"):
        from . import tensors  # noqa: F401  # pyright: ignore[reportUnusedImport]
    path = Path(output)
    if path.suffix in _SUFFIXES_OF_PICKLES:
        problem = f"it will be safetensors, which torch.load cannot read under the name {path.name}"
        raise ConfigError(f"{problem}; call it {path.stem}{_SUFFIX}", "output")
    place = Output(path, "weights", overwrite)
    if not place.target.is_dir():  # Before anything is downloaded. Whether it takes a folder shows only then.
        place.require_replaceable()
    if average > 1 and which != "best":
        raise ConfigError(f"takes the best checkpoints, so it cannot go with {which!r}", "average")
    return read_checkpoints(source, which, lambda paths: _export(paths, item, place), average)


def _export(paths: Sequence[Path], item: str | None, output: Output) -> list[Checkpoint]:
    from .sources import item_in, weights_in
    from .tensors import moved_to_disk

    manifests = {path: Manifest.read(path) for path in paths}
    items = {path: item_in(manifest, item, path) for path, manifest in manifests.items()}
    output.target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".weights-", dir=output.target.parent) as scratch:
        models: dict[Path, Weights] = {}
        for path, manifest in manifests.items():
            stored = manifest.items[items[path]]
            if stored.why_no_layout is not None:
                _accept_plain_keys(stored.why_no_layout, output)
            fetch_items(path, [items[path]])
            with showing_reading("Checking", manifest, [items[path]]), _reading(path):
                manifest.verify(path, [items[path]])
                models[path] = weights_in(stored, path)
            if _takes_a_folder(models[path], output):
                _require_no_links(path / stored.path)
            if len(paths) > 1:
                # By name, since a variable would keep these arrays in memory while the next checkpoint is read.
                for name in models[path].tensors:
                    models[path].tensors[name] = moved_to_disk(models[path].tensors[name], Path(scratch, "waiting"))
        _write(models, Path(scratch, "output"), output)
    return [described_by(manifest, path) for path, manifest in manifests.items()]


def _write(models: "dict[Path, Weights]", partial: Path, output: Output) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file  # pyright: ignore[reportUnknownVariableType]

    from .tensors import averaged

    path, best = next(iter(models.items()))
    as_folder = _takes_a_folder(best, output)
    if as_folder:
        _require_own_folder(output, best)
    else:
        output.require_replaceable()
    if not as_folder and len(best.tensors) > 1:
        raise ConfigError(f"the weights are in {', '.join(best.tensors)}, so they need a folder", "output")
    if as_folder:
        _require_same_pickles(models)
    try:
        for name in best.tensors:
            with showing_progress(f"Reading {name}", "read"), _reading(path):
                arrays = averaged({path: model.tensors.get(name, {}) for path, model in models.items()})
            file = partial / name if as_folder else partial
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()
            mode = file.stat().st_mode  # Newer versions of safetensors make a file that only its owner can read.
            save_file(arrays, os.fspath(file), {"format": "pt", "generator": output.mark})
            _put_in_order(file, ['"format":"pt"', f'"generator":"{output.mark}"'])
            file.chmod(mode)
            del arrays
        if as_folder:
            for name, content in best.other_files.items():
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                (partial / name).write_bytes(content)
        sync_tree(partial)
        if as_folder and output.target.exists():
            for name in [*best.other_files, *best.tensors]:
                (output.target / name).parent.mkdir(parents=True, exist_ok=True)
                rename(partial / name, output.target / name, replace=True)
        else:
            rename(partial, output.target, replace=True)
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"cannot write {output.path}: {error}", "output") from error


def _put_in_order(file: Path, entries: list[str]) -> None:
    """The library writes these two in a random order, so that equal weights would not give equal files."""
    with file.open("r+b") as opened:
        start = opened.read(MARK_WITHIN_BYTES)
        opened.seek(0)
        opened.write(start.replace(",".join(reversed(entries)).encode(), ",".join(entries).encode(), 1))


def _takes_a_folder(model: "Weights", output: Output) -> bool:
    return (bool(model.other_files) or len(model.tensors) > 1) and output.path.suffix != _SUFFIX


def _accept_plain_keys(reason: str, output: Output) -> None:
    """Allow the keys of `state_dict()` in a single file. Raise for a folder, which `from_pretrained` might misread."""
    problem = f"cannot write this model as its save_pretrained does ({reason})"
    if output.path.suffix != _SUFFIX:
        advice = f"load it with restore(folder, ...) and call that, or export its state_dict() to a {_SUFFIX} file"
        raise CheckpointError(f"{problem}; {advice}")
    warn(f"{problem}, so {output.path} is a file for load_state_dict")


def _require_same_pickles(models: "dict[Path, Weights]") -> None:
    """Such a file, as of a head that a model saves by itself, is copied as it is. So it cannot be part of a mean."""
    best, *others = models.values()
    for name, content in best.other_files.items():
        if name.endswith(_SUFFIXES_OF_PICKLES) and any(other.other_files.get(name) != content for other in others):
            raise CheckpointError(f"cannot average {name}, which is no safetensors file; export one checkpoint")


def _require_no_links(item: Path) -> None:
    """They are not followed, since a checkpoint may come from anybody. So the folder would lack those files."""
    link = next((path for path in item.rglob("*") if path.is_symlink()), None)
    if link is not None:
        advice = f"put a copy in its place, or export the weights alone to a name that ends in {_SUFFIX}"
        raise CheckpointError(f"{link} is a symbolic link, which an export does not follow; {advice}")


def _require_own_folder(output: Output, model: "Weights") -> None:
    """Nothing is ever deleted there, and what is left of another model would be loaded along with this one."""
    contents = dict.fromkeys(model.tensors) | model.other_files
    there = (path.relative_to(output.target).as_posix() for path in output.target.rglob("*") if not path.is_dir())
    other = next((name for name in there if name not in contents), None)
    if other or output.target.is_file():
        problem = f"has other files, such as {other}" if other else "is a file"
        raise ConfigError(f"{output.path} {problem}; a Hugging Face model needs a folder of its own", "output")
    for name, content in contents.items():
        output.require_replaceable(name, content)


@contextmanager
def _reading(checkpoint: Path) -> Generator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except _UNREADABLE as error:
        raise CheckpointError(f"cannot read the tensors of {checkpoint} ({in_words(error)})") from error
