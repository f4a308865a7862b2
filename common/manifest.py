"""The file that says what a checkpoint holds. docs/formats.md describes it."""

import json
import os
import re
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote, unquote_to_bytes

from pydantic import AfterValidator, BaseModel, ConfigDict, NonNegativeInt, PrivateAttr, ValidationError

from .checksums import checksum_of_bytes, checksum_of_file, is_torch_archive, passes_own_crc
from .errors import ResultbusError, unknown
from .limits import LARGEST_MANIFEST, read_whole
from .settings.checks import first_problem

CHECKPOINT_FOLDER = "checkpoints"
MANIFEST_NAME = "manifest.json"
FORMAT = "resultbus-checkpoint"
VERSION = 1
MODEL = "model"
"""The name that also stands for the weights in a framework's save."""
GENERATORS = "resultbus.generators"
"""The item that holds the global random generators. No user can register a name with a dot, or is shown this one."""


class CheckpointError(ResultbusError, LookupError):
    """A checkpoint cannot be restored: there is none, it is damaged, or it does not match what is registered."""


class NewerCheckpointError(CheckpointError):
    """A later version of resultbus wrote the checkpoint. Unlike a damaged one, it is never passed over."""


def _inside_the_checkpoint(name: str) -> str:
    # A manifest may come from anybody, and must not make us read other files.
    path = path_of(name)
    if path.anchor or not path.parts or ".." in path.parts:
        raise ValueError(f"{name!r} is not inside the checkpoint")
    return name


RelativePath = Annotated[str, AfterValidator(_inside_the_checkpoint)]


class StoredItem(BaseModel):
    """An item's file or directory, relative to the checkpoint, and its size."""

    model_config = ConfigDict(defer_build=True)

    format: Literal["torch", "pickle", "directory", "per-rank"]
    path: RelativePath
    bytes: NonNegativeInt
    ranks: NonNegativeInt | None = None
    """For the format ``per-rank``, how many parts there are."""
    training_only: list[str] | None = None
    """For a framework's save, patterns of the names in its directory that the model's weights can do without."""
    pretrained: dict[str, str] | None = None
    """For a Hugging Face model, the text of each file that `from_pretrained` needs beside the weights."""
    layout: str | None = None
    """Beside `pretrained`, as JSON: the part of the saved tensors for each key of each file of `save_pretrained`."""
    why_no_layout: str | None = None
    """For a Hugging Face model whose folder cannot be made from the saved tensors, the reason."""

    def training_only_entries(self, checkpoint: Path) -> list[Path]:
        """What is in its directory and matches `training_only`."""
        patterns = self.training_only or ()
        entries = sorted((checkpoint / self.path).iterdir()) if patterns else []
        return [entry for entry in entries if any(fnmatchcase(entry.name, pattern) for pattern in patterns)]

    def require_whole(self, checkpoint: Path) -> None:
        """Raise if it is gone or has shrunk, as after a copy that was cut off."""
        if not (checkpoint / self.path).exists():
            raise CheckpointError(f"{checkpoint} has lost {self.path}")
        size = size_of(checkpoint / self.path)
        if size < self.bytes:
            raise CheckpointError(f"{checkpoint} has only {size} of the {self.bytes} bytes of {self.path}")


class Manifest(BaseModel):
    """What a checkpoint holds, and where it stands in its run."""

    model_config = ConfigDict(defer_build=True, ser_json_inf_nan="strings")

    format: str = FORMAT
    version: int = VERSION
    run_id: str
    step: NonNegativeInt
    skipped_from: NonNegativeInt | None = None
    """If the loop jumped over steps to get to `step`, the first of them."""
    is_requested: bool | None = None
    """Whether the file SAVE has asked for it, so that it stays whatever the keepers say."""
    source_params: dict[str, Any] | None = None
    """If it is the copy with which a fork begins: the params of the run that saved it, as far as they are known."""
    lr_factors: tuple[float, float] | None = None
    """If rollbacks have scaled the learning rate: by how much before this run was forked, and in all."""
    items: dict[str, StoredItem]
    settings: dict[str, list[dict[str, Any]]] | None = None
    """What each optimizer's groups and each scheduler were built with, by their path in the items."""
    metrics: dict[str, float]
    journal_position: NonNegativeInt
    journal_checksum: str | None = None
    """That of the journal up to `journal_position`."""
    time: float
    checksums: dict[RelativePath, str] | None = None
    """By :func:`name_in_manifest`, also of the manifest itself. Checkpoints of the first release have none."""
    dropped: dict[str, list[RelativePath]] | None = None
    """For a slim checkpoint, each item that has lost something, with the paths that are no longer part of it."""
    earlier_checksums: dict[RelativePath, str] | None = None
    """Those of files that slimming replaces by smaller ones. Until it has done so, the old file is as good."""

    _is_as_written: bool = PrivateAttr(True)

    @property
    def is_slim(self) -> bool:
        """Whether it has lost some of what was saved, so that training cannot go on from it."""
        return self.dropped is not None

    @property
    def is_fork(self) -> bool:
        """Whether another run has saved it, and this one has begun with a copy."""
        return self.source_params is not None

    @property
    def registered(self) -> dict[str, StoredItem]:
        """The items that the user or a framework has registered, which are all that a user sees or names."""
        return {name: item for name, item in self.items.items() if name != GENERATORS}

    @property
    def dropped_paths(self) -> list[Path]:
        """Relative to the checkpoint."""
        return [path_of(name) for names in (self.dropped or {}).values() for name in names]

    def item_called(self, name: str) -> str | None:
        """The item that a user means by `name`: the one of that name, or else for ``model`` a framework's save."""
        if name in self.registered:
            return name
        frameworks = (own for own, item in self.items.items() if item.training_only is not None)
        return next(frameworks, None) if name == MODEL else None

    def why_missing(self, name: str) -> str:
        """In words, why it has no item `name`."""
        if name in (self.dropped or ()):
            return f"it no longer holds {name!r}, since a keeper's `items` left it only {', '.join(self.registered)}"
        return unknown("item", name, self.registered)

    def keeping(self, names: Collection[str], checkpoint: Path) -> "Manifest | None":
        """The manifest that `checkpoint` would have with only the items `names`. It changes no file.

        None if one of the names means nothing there, as after a typing error, or if nothing would be left.
        """
        called = {name: self.item_called(name) for name in names}
        dropped = self.dropped or {}
        if not any(called.values()) or not all(own or name in dropped for name, own in called.items()):
            return None
        slim = self.model_copy(deep=True)
        for name, item in self.registered.items():
            if name not in called.values():
                del slim.items[name]
                slim.note_dropped(name, [checkpoint / item.path], checkpoint)
            elif name not in names and name not in dropped:  # A framework's save, of which only `model` is wanted.
                entries = item.training_only_entries(checkpoint)
                if entries:
                    slim.items[name].bytes = max(item.bytes - sum(map(size_of, entries)), 0)
                    slim.note_dropped(name, entries, checkpoint)
        if slim.is_slim and GENERATORS in slim.items:  # They only serve to train on.
            slim.note_dropped(GENERATORS, [checkpoint / slim.items.pop(GENERATORS).path], checkpoint)
        return slim

    def note_dropped(self, item: str, paths: Collection[Path], checkpoint: Path) -> None:
        """Say that `item` has lost something, and that `paths` are no longer part of it."""
        self.dropped = self.dropped or {}
        self.dropped.setdefault(item, []).extend(name_in_manifest(path, checkpoint) for path in paths)
        for name in list(self.checksums or ()):
            if self.checksums and any((checkpoint / path_of(name)).is_relative_to(path) for path in paths):
                del self.checksums[name]

    def items_among(self, only: Collection[str] | None) -> dict[str, StoredItem]:
        """The items that `only` names, or all of them."""
        return {name: item for name, item in self.items.items() if only is None or name in only}

    def require_whole(self, checkpoint: Path, only: Collection[str] | None = None) -> None:
        """Raise if the manifest has changed, or if one of the items `only` is gone or has shrunk. It reads no item."""
        for item in self.items_among(only).values():
            item.require_whole(checkpoint)
        if not self._is_as_written:
            raise CheckpointError(f"{checkpoint} is damaged: its {MANIFEST_NAME} has changed since it was saved")

    def verify(self, checkpoint: Path, only: Collection[str] | None = None) -> list[Path]:
        """Read the files of the items `only`, or of all, and raise if one has changed. Added files do no harm.

        Without checksums, a torch archive is checked by its own CRC. Returns the files that could not be checked.
        """
        self.require_whole(checkpoint, only)
        try:
            items = self.items_among(only).values()
            if self.checksums is None:
                return [file for item in items for file in _verify_by_crc(checkpoint, item)]
            entries = {item.path for item in items}
            for name, checksum in self.checksums.items():
                path = path_of(name)
                if path.parts[0] in entries:
                    _require_checksum(checkpoint, path, [checksum, (self.earlier_checksums or {}).get(name)])
        except OSError as error:
            raise CheckpointError(f"cannot read {checkpoint}: {error}") from error
        return []

    def to_bytes(self) -> bytes:
        """The content of its file. Raises :class:`CheckpointError` if that would be too large to read."""
        fields = json.loads(self.model_dump_json(exclude_none=True))
        if self.checksums is not None:
            fields["checksums"][MANIFEST_NAME] = _own_checksum(fields)
        content = json.dumps(fields, indent=2).encode()
        if len(content) > LARGEST_MANIFEST:
            problem = f"would have {len(content):,} bytes, and the limit is {LARGEST_MANIFEST:,}"
            raise CheckpointError(f"the manifest of step {self.step} {problem}; save fewer files")
        return content

    @classmethod
    def read(cls, checkpoint: Path) -> "Manifest":
        """Read the manifest in the folder `checkpoint`. Raises :class:`CheckpointError`."""
        try:
            fields = json.loads(read_whole(checkpoint / MANIFEST_NAME, LARGEST_MANIFEST))
            if fields["format"] != FORMAT:
                raise CheckpointError(f"{checkpoint} is not a resultbus checkpoint")
            version = int(fields["version"])
            if version > VERSION:
                raise NewerCheckpointError(
                    f"{checkpoint} has checkpoint format {version}; this resultbus reads up to {VERSION}. Upgrade it."
                )
            manifest = cls.model_validate(fields)
            if manifest.checksums is not None:
                manifest._is_as_written = manifest.checksums.get(MANIFEST_NAME) == _own_checksum(fields)
            return manifest
        except ValidationError as error:
            problem = first_problem(error)
        except KeyError as error:
            problem = f"it has no field {error}"
        except (OSError, ValueError, TypeError, OverflowError, RecursionError) as error:
            problem = str(error)
        raise CheckpointError(f"cannot read the manifest of {checkpoint}: {problem}")


def named_checkpoints(folder: Path) -> Iterator[tuple[int, Path]]:
    """The step and path of each checkpoint in `folder`, by its name. A copy under another name is the user's."""
    for manifest in sorted(folder.glob(f"step-*/{MANIFEST_NAME}")):
        if match := re.fullmatch(r"step-([0-9]{8,})(-[0-9]+)?", manifest.parent.name):
            yield int(match[1]), manifest.parent


def manifest_bytes(checkpoint: Path) -> bytes | None:
    """The content of its manifest, which tells one version of a checkpoint from another. None if it cannot be read."""
    try:
        return read_whole(checkpoint / MANIFEST_NAME, LARGEST_MANIFEST)
    except OSError:
        return None


def files_in(path: Path) -> Iterator[Path]:
    """A file, or the files of a directory at any depth. What a symbolic link in there points to is not among them."""
    found = (inner for inner in path.rglob("*") if not inner.is_symlink()) if path.is_dir() else [path]
    return (file for file in found if file.is_file())


def size_of(path: Path) -> int:
    """The bytes in the :func:`files_in` a path."""
    return sum(file.stat().st_size for file in files_in(path))


def name_in_manifest(file: Path, checkpoint: Path) -> str:
    """A file's path inside the checkpoint, quoted as in a URL, since JSON cannot hold every name that a disk can."""
    return quote(os.fsencode(file.relative_to(checkpoint).as_posix()))


def path_of(name: str) -> Path:
    """The reverse of :func:`name_in_manifest`."""
    return Path(os.fsdecode(unquote_to_bytes(name)))


def _own_checksum(fields: dict[str, Any]) -> str:
    """That of the manifest's data and not of its bytes, so that an editor's line ends or indentation do no harm."""
    of_the_rest = {name: checksum for name, checksum in fields["checksums"].items() if name != MANIFEST_NAME}
    return checksum_of_bytes(json.dumps(fields | {"checksums": of_the_rest}, sort_keys=True).encode())


def _require_checksum(checkpoint: Path, path: Path, checksums: Collection[str | None]) -> None:
    if not (checkpoint / path).is_file():
        raise CheckpointError(f"{checkpoint} has lost {path.as_posix()}")
    if checksum_of_file(checkpoint / path) not in checksums:
        raise CheckpointError(f"{checkpoint} is damaged: {path.as_posix()} no longer has the checksum that was saved")


def _verify_by_crc(checkpoint: Path, item: StoredItem) -> list[Path]:
    unchecked: list[Path] = []
    for file in files_in(checkpoint / item.path):
        if item.format != "torch" and not is_torch_archive(file):
            unchecked.append(file)
        elif not passes_own_crc(file):
            name = file.relative_to(checkpoint).as_posix()
            raise CheckpointError(f"{checkpoint} is damaged: {name} fails the CRC check of torch's archive")
    return unchecked
