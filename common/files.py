"""Replacing and syncing files so that a crash leaves them readable, and checking beforehand that it will work."""

import codecs
import functools
import os
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .errors import ConfigError

_LOCAL_FILE_SYSTEMS = {"apfs", "btrfs", "ext3", "ext4", "f2fs", "hfs", "ntfs", "overlay", "tmpfs", "xfs", "zfs"}
_IN_USE_ON_WINDOWS = (5, 32)  # Access denied, and sharing violation.
_RENAME_PAUSES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, *[1.0] * 9)


def rename(source: Path, target: Path, *, replace: bool = False) -> Path:
    """Give a file or a folder the name `target`, and return that. With `replace`, a file may have the name already.

    Windows refuses while another process has the file open, or one in the folder. Virus scanners and the indexer do
    that to new files, so there it is tried for ten seconds.
    """
    attempt = source.replace if replace else source.rename
    for pause in _RENAME_PAUSES:
        try:
            return attempt(target)
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _IN_USE_ON_WINDOWS:
                raise
        time.sleep(pause)
    return attempt(target)


def replace_file(path: Path, data: bytes) -> None:
    """Give `path` this content in one step: a reader sees the old file or the new one, never a part."""
    with replacing(path) as partial:
        partial.write_bytes(data)


def replace_durably(path: Path, data: bytes) -> None:
    """Like :func:`replace_file`, also if the power is cut."""
    with replacing(path) as partial:
        partial.write_bytes(data)
        sync_file(partial)


@contextmanager
def replacing(path: Path) -> Generator[Path]:
    """Yields a path to write to. That file takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        rename(partial, path, replace=True)
    finally:
        partial.unlink(missing_ok=True)


def link_or_copy(file: Path | str, copy: Path | str) -> None:
    """For a file that nobody writes into again, such as a checkpoint's. A hard link takes no room and no time."""
    try:
        os.link(os.path.realpath(file), copy)
    except OSError:
        shutil.copyfile(file, copy)


def create_as_private_as(original: os.stat_result, path: Path) -> None:
    """Create the empty file `path`, which nobody may read who cannot read the `original`. The umask applies too."""
    mode = original.st_mode & 0o066 | 0o600
    path.touch(mode, exist_ok=False)
    if mode & 0o044 != 0o044 and path.stat().st_gid != original.st_gid:  # The group's rights would go to other people.
        path.unlink()  # Somebody may have opened it already.
        path.touch(0o600, exist_ok=False)


def sync_file(path: Path) -> None:
    """Force a file's content, or a folder's list of names, onto the disk."""
    windows = os.name == "nt"
    if windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if windows else os.O_RDONLY)
    try:
        _flush_to_the_drive(descriptor)
    except OSError:
        # Some network and FUSE file systems cannot sync a folder at all.
        if not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def _flush_to_the_drive(descriptor: int) -> None:
    if sys.platform == "darwin":  # There `fsync` leaves the data in the drive's cache.
        import fcntl

        with suppress(OSError):  # Network file systems do not know this request.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_tree(path: Path) -> None:
    """Force a file, or a folder with all that is in it, onto the disk."""
    for inner in [*(path.rglob("*") if path.is_dir() else ()), path]:
        if not inner.is_symlink():
            sync_file(inner)


def require_writable(folder: Path, *place: str) -> None:
    """Raise `ConfigError` unless files can be made in `folder`, which need not exist. Leaves nothing behind."""
    try:
        nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        # Permission bits say little on read-only mounts, under quotas or for root, so try it.
        tempfile.TemporaryFile(dir=nearest).close()
    except (OSError, StopIteration) as error:
        raise ConfigError(f"cannot write to {folder}: {getattr(error, 'strerror', 'no such drive')}", *place) from None


def read_first_line(file: BinaryIO) -> bytes:
    """The next line that is not blank, without a byte-order mark. A header is short, so a long line is cut."""
    lines = (line.removeprefix(codecs.BOM_UTF8) for line in iter(lambda: file.readline(4096), b""))
    return next((line for line in lines if line.strip()), b"")


def first_line(path: Path, setting: str) -> bytes:
    """The first line of a file that `setting` names for appending; empty if the file is new."""
    try:
        if not path.exists():
            require_writable(path.parent, setting)
            return b""
        with path.open("r+b") as file:
            return read_first_line(file)
    except OSError as error:
        raise ConfigError(f"cannot write to {path}: {error.strerror}", setting) from None


def is_on_local_disk(path: Path) -> bool:
    """Whether `path` is on a file system that no other machine can be using too."""
    place = os.path.join(os.path.realpath(path), "")  # noqa: PTH118 - it ends in a separator
    return next((kind for mount, kind in _mounts() if place.startswith(mount)), "") in _LOCAL_FILE_SYSTEMS


@functools.cache
def _mounts() -> list[tuple[str, str]]:
    """The innermost first, and of those at one place the latest."""
    import psutil  # Imported late, to keep `import resultbus.training` quick.

    mounts = {os.path.join(each.mountpoint, ""): each.fstype.lower() for each in psutil.disk_partitions(all=True)}  # noqa: PTH118
    return sorted(mounts.items(), reverse=True)


def stamp_of(path: Path) -> tuple[int, int, int] | None:
    """What changes with a file, or with the names in a folder. None if it cannot be looked at."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def file_identity(path: Path) -> tuple[int, int] | Path:
    """What is equal for all paths to one file or folder, through any link or mount. Raises `OSError`."""
    status = path.stat()
    # Some network and FUSE file systems number no files.
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()
