"""Writing files so that a crash or a full disk leaves them readable."""

import codecs
import io
import os
import tempfile
import uuid
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from .errors import ConfigError
from .notices import report


class AppendFile:
    """A file that only grows. Each append reaches the operating system before it returns.

    What cannot be written (the disk is full, a mount is gone) is reported once, held in memory and written, in order,
    as soon as that is possible again. The file opens on first use, and again after :meth:`close`.
    """

    def __init__(self, path: Path, header: bytes = b"", *, lines: bool = False) -> None:
        """`header` starts a new file. With `lines`, a last line that a crash cut short is ended before appending."""
        self.path = path
        self._header = header
        self._lines = lines
        self._file: io.FileIO | None = None
        self._backlog = bytearray()
        self._failing = False

    def append(self, data: bytes) -> None:
        if self._file is not None and not self._backlog:
            try:  # noqa: SIM105 - `suppress` would build an object in each log call
                data = data[self._file.write(data) :]
            except OSError:
                pass  # It is tried again, and reported, below.
        if data:
            self._backlog += data
            self.catch_up()

    def catch_up(self) -> bool:
        """Write what is held in memory, and say whether everything is in the file now."""
        try:
            self._write_backlog()
        except OSError as error:
            if not self._failing:
                report(f"cannot write {self.path} ({error}); holding its data in memory until that works again")
            self._failing = True
            return False
        if self._failing:
            report(f"writing {self.path} works again; nothing was lost")
            self._failing = False
        return True

    def sync(self) -> int:
        """Force everything onto the disk and return the file's size, or raise `OSError`."""
        self._write_backlog()
        sync_file(self.path)
        return self.path.stat().st_size

    def close(self) -> None:
        if not self.catch_up():
            report(f"the last {len(self._backlog)} bytes of {self.path} could not be written")
        if self._file is not None:
            file, self._file = self._file, None
            file.close()

    def _write_backlog(self) -> None:
        while self._backlog:
            file = self._file or self._open()
            # Taken out first: if Ctrl-C arrives right after the write, the data must not be written a second time.
            data, self._backlog = self._backlog, bytearray()
            try:
                written = file.write(data)
            except OSError:
                self._backlog = data
                raise
            if written < len(data):
                self._backlog = data[written:]

    def _open(self) -> io.FileIO:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._file = file = io.FileIO(self.path, "a+")
        if file.seek(0, os.SEEK_END) == 0:
            if not self._backlog.startswith(self._header):
                self._backlog[:0] = self._header
        elif self._lines:
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                self._backlog[:0] = b"\n"
        # Whatever is missing at the end from now on is in the backlog.
        self._lines = False
        return file


def replace_file(path: Path, data: bytes) -> None:
    """Give `path` this content in one step: a reader sees the old file or the new one, never a part."""
    with replacing(path) as partial:
        partial.write_bytes(data)


@contextmanager
def replacing(path: Path) -> Generator[Path]:
    """Yields a path to write to. That file takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync_file(path: Path) -> None:
    """Force a file's content, or a folder's list of names, onto the disk."""
    windows = os.name == "nt"
    if windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        # Some network and FUSE file systems cannot sync a folder at all.
        if not path.is_dir():
            raise
    finally:
        os.close(descriptor)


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
