"""Keeping one's place in a file that grows, and noticing when it has been written anew."""

import os
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

CHUNK_BYTES = 1 << 18
_MARK_BYTES = 1024


class GrowingFile:
    """A `position` in a file, with the first and the last bytes before it, by which the file is recognised."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.position = 0
        self.size = 0
        self._head: bytes = b""
        self._tail: bytes = b""
        self._read_as: tuple[int, int, int] | None = None

    def has_changed(self) -> bool:
        """Whether anything has happened since it was last read to its end. This costs one `stat`."""
        return _signature(self.path.stat()) != self._read_as or self.position < self.size

    @contextmanager
    def opened(self) -> Generator[tuple[BinaryIO, bool]]:
        """The file at `position`, and whether it was written anew, in which case that is 0 again."""
        with self.path.open("rb") as file:
            status = os.fstat(file.fileno())
            self.size = status.st_size
            is_new = file.read(len(self._head)) != self._head or self._before(file, len(self._tail)) != self._tail
            if is_new:
                self.position, self._head, self._tail = 0, b"", b""
            file.seek(self.position)
            yield file, is_new
            self._read_as = _signature(status)

    def advance(self, read: bytes) -> None:
        """Move past the bytes that stand at `position`."""
        if self.position == len(self._head):
            self._head = (self._head + read[:_MARK_BYTES])[:_MARK_BYTES]
        self._tail = (self._tail + read[-_MARK_BYTES:])[-_MARK_BYTES:]
        self.position += len(read)

    def jump(self, file: BinaryIO, position: int) -> None:
        """Move to `position` without reading what lies between."""
        self.position, length = position, min(position, _MARK_BYTES)
        file.seek(0)
        self._head, self._tail = file.read(length), self._before(file, length)

    def _before(self, file: BinaryIO, length: int) -> bytes:
        file.seek(self.position - length)
        return file.read(length)


def _signature(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
