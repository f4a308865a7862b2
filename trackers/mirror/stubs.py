"""Checkpoints that stay in the bucket until somebody needs their files.

A stub is a checkpoint's folder with its manifest, and with a mark that has the bucket's URL. So a run can list, rank
and delete it like any other. Each of its items is either whole or not there, and the mark goes when the last has come.
"""

import shutil
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from ...common.checksums import checksum_of_file
from ...common.files import rename, replace_file, sync_file, sync_tree
from ...common.locks import Lock
from ...common.manifest import MANIFEST_NAME, CheckpointError, Manifest, path_of
from .client import Bucket, Progress, Transfer, checked_url
from .layout import Index, StoredCheckpoint, lost, read_blobs, read_head, read_indexes

_MARK = Path(".in-bucket", "url")
_SECONDS_BETWEEN_TRIES = 1.0


def make_stubs(bucket: Bucket, checkpoints: Mapping[Path, StoredCheckpoint]) -> list[Path]:
    """Put a stub at each of these paths, in the place of what is there. Returns those whose manifest is lost.

    They get an empty one, so that they count as damaged and not as deleted.
    """
    contents = read_blobs(bucket, [stored.manifest for stored in checkpoints.values()])
    manifests = dict(zip(checkpoints, contents, strict=True))
    for path, manifest in manifests.items():
        partial = _hidden_beside(path, "partial")
        (partial / _MARK).parent.mkdir(parents=True)
        (partial / _MARK).write_text(bucket.url, "utf-8")
        (partial / MANIFEST_NAME).write_bytes(manifest or b"")
        sync_tree(partial)
        remove(path)
        rename(partial, path)
    for folder in {path.parent for path in checkpoints}:
        sync_file(folder)
    return [path for path, manifest in manifests.items() if manifest is None]


def is_stub(checkpoint: Path) -> bool:
    """Whether some of its items have to be fetched from the run's mirror before they can be read."""
    return (checkpoint / _MARK).is_file()


def items_here(checkpoint: Path, manifest: Manifest, only: Collection[str] | None = None) -> list[str]:
    """The names among the items `only`, or all, that have to be in its folder: all but those that a stub has left."""
    items = manifest.items_among(only)
    if not is_stub(checkpoint):
        return list(items)
    return [name for name, item in items.items() if (checkpoint / item.path).exists()]


def url_of(checkpoint: Path) -> str | None:
    """The run's copy from which a stub gets its files, or None if `checkpoint` is no stub."""
    try:
        return (checkpoint / _MARK).read_text("utf-8", "replace").strip()
    except (FileNotFoundError, NotADirectoryError):
        return None


def is_version_of(checkpoint: Path, stored: StoredCheckpoint) -> bool:
    """Whether the local `checkpoint` has the very manifest that the bucket has."""
    manifest = checkpoint / MANIFEST_NAME
    return manifest.is_file() and checksum_of_file(manifest) == stored.manifest.checksum


def remove(checkpoint: Path) -> None:
    """Remove it if it is there, such that a kill cannot leave a part of it under its name."""
    if checkpoint.exists():
        shutil.rmtree(rename(checkpoint, _hidden_beside(checkpoint, "deleting")))


def evict(checkpoint: Path, url: str) -> None:
    """Make a stub again of a checkpoint that was fetched from `url`, to free the disk."""
    if checkpoint.exists():
        replace_file(checkpoint / _MARK, url.encode())
        for entry in set(checkpoint.iterdir()) - {checkpoint / MANIFEST_NAME, (checkpoint / _MARK).parent}:
            if entry.is_dir():
                remove(entry)
            else:
                entry.unlink()


def abandon(checkpoint: Path) -> None:
    """End a stub whose checkpoint has left the bucket. If some of its items had come, those stay."""
    if {path.name for path in checkpoint.iterdir()} <= {MANIFEST_NAME, _MARK.parts[0]}:
        remove(checkpoint)
    else:
        (checkpoint / _MARK).unlink()


def absent_items(checkpoint: Path, only: Collection[str] | None = None) -> dict[str, int]:
    """The size of each of a stub's items, or of `only` some, that is still in the bucket alone, by its path."""
    items = Manifest.read(checkpoint).items_among(only).values() if is_stub(checkpoint) else ()
    return {item.path: item.bytes for item in items if not (checkpoint / item.path).exists()}


def fetch(checkpoint: Path, only: Collection[str] | None = None, progress: Progress = id) -> None:
    """If `checkpoint` is a stub, download the items `only`, or all. Several processes may ask at once.

    Raises `CheckpointError` if the bucket does not have them intact, and `MirrorError` if it cannot be asked.
    """
    if not is_stub(checkpoint) or only == ():
        return
    work = (checkpoint / _MARK).parent
    lock = Lock(work / "lock")
    try:
        is_ours = False
        while not is_ours and is_stub(checkpoint):
            # Whoever fetches the last item removes the lock's folder.
            with suppress(FileNotFoundError, FileExistsError):
                is_ours = lock.acquire(_SECONDS_BETWEEN_TRIES)
        url = url_of(checkpoint)
        entries = absent_items(checkpoint, only)
        if url and entries:
            with Bucket(checked_url(url)) as bucket:
                _download(bucket, checkpoint, entries, work / "arriving", progress)
        if not absent_items(checkpoint):
            (checkpoint / _MARK).unlink(missing_ok=True)
    finally:
        lock.release()
        if not is_stub(checkpoint):
            shutil.rmtree(work, ignore_errors=True)


def _download(bucket: Bucket, checkpoint: Path, entries: Collection[str], arriving: Path, progress: Progress) -> None:
    index = _index_of(bucket, checkpoint)
    shutil.rmtree(arriving, ignore_errors=True)
    arriving.mkdir()
    try:
        files = {path_of(name): blob for name, blob in index.files.items() if path_of(name).parts[0] in entries}
        folders = [path for path in map(path_of, index.folders) if path.parts[0] in entries]
        for folder in folders:
            (arriving / folder).mkdir(parents=True, exist_ok=True)
        blobs = {Transfer(blob.key, arriving / path, blob.bytes): blob for path, blob in files.items()}
        for transfer, checksum in bucket.download(blobs, progress):
            if checksum != blobs[transfer].checksum:
                raise CheckpointError(f"{checkpoint} is damaged: {lost(bucket, blobs[transfer])}")
        sync_tree(arriving)
        for entry in entries:
            if not (arriving / entry).exists():
                raise CheckpointError(f"{checkpoint} is damaged: {bucket.url} does not have its {entry}")
            rename(arriving / entry, checkpoint / entry)
        sync_file(checkpoint)
    finally:
        shutil.rmtree(arriving, ignore_errors=True)


def _index_of(bucket: Bucket, checkpoint: Path) -> Index:
    found = read_head(bucket)
    stored = found.head.checkpoints.values() if found else ()
    checksum = checksum_of_file(checkpoint / MANIFEST_NAME)
    same = next((each for each in stored if each.manifest.checksum == checksum), None)
    if same is None:
        raise CheckpointError(f"{checkpoint} was left in {bucket.url}, where it has since been deleted or slimmed")
    (index,) = read_indexes(bucket, [same])
    if index is None:
        raise CheckpointError(f"{checkpoint} is damaged: {lost(bucket, same.index)}")
    return index


def _hidden_beside(checkpoint: Path, purpose: str) -> Path:
    """Named like the leftovers of a save or a deletion, which the next job clears away."""
    return checkpoint.with_name(f".{purpose}-{uuid.uuid4().hex[:8]}")
