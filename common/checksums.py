"""Telling whether a checkpoint's files still have the bytes that were written. Nothing here unpickles."""

import pickle
import threading
import zipfile
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from .anchor import Following

_BLOCK = 1 << 20
# After each block a thread has to get the GIL back, for which a busy loop lets it wait 5 ms.
_LARGE_BLOCK = 1 << 24
_ZIP_START = b"PK\x03\x04"
_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")


class ChecksummingWriter:
    """Writes to `file`, and works out the checksum on the way, which is quicker than reading the file again."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._hash = xxhash.xxh3_128()

    def write(self, data: Any) -> int:
        data = as_bytes(data)
        self._hash.update(data)
        return self._file.write(data)

    def tell(self) -> int:
        return self._file.tell()

    def flush(self) -> None:
        self._file.flush()

    close = flush  # The file is its owner's to close.

    @property
    def checksum(self) -> str:
        return self._hash.hexdigest()


class GrowingChecksum:
    """The checksum of the start of a file that is only appended to. Each part of the file is read once."""

    _path = Following()

    def __init__(self, path: Path) -> None:
        self._path = path
        self._at_start: tuple[int, Any] = (0, xxhash.xxh3_128())
        self._so_far: tuple[int, Any] = self._at_start

    def up_to(self, end: int) -> str:
        """That of the first `end` bytes. For fewer than the time before, it reads the file anew."""
        position, digest = self._so_far if end >= self._so_far[0] else self._at_start
        digest = digest.copy()  # A copy, so that an interrupt changes nothing.
        with self._path.open("rb") as file:
            file.seek(position)
            while position < end:
                block = file.read(min(_BLOCK, end - position))
                if not block:
                    break
                digest.update(block)
                position += len(block)
        self._so_far = (position, digest)
        return digest.hexdigest()


def as_bytes(data: Any) -> memoryview:
    """What is given to a file's `write`, without a copy. pickle passes an array's memory as it is, with its shape."""
    # Not a `PickleBuffer` around torch's memoryview: if a traceback holds both, collecting them can crash Python.
    return data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data).cast("B")


def checksum_of_bytes(data: bytes) -> str:
    """The XXH3 hash of 128 bits, in hexadecimal, as ``xxh128sum`` prints it."""
    return xxhash.xxh3_128_hexdigest(data)


def checksum_of_file(path: Path) -> str:
    """Like :func:`checksum_of_bytes`. It holds one block in memory at a time."""
    block_size = _BLOCK if threading.current_thread() is threading.main_thread() else _LARGE_BLOCK
    digest = xxhash.xxh3_128()
    block = memoryview(bytearray(min(block_size, path.stat().st_size + 1)))
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(block):
            digest.update(block[:size])
    return digest.hexdigest()


def checksum_of_part(path: Path, start: int, size: int) -> str:
    """That of `size` bytes of a file, from `start` on. They are held in memory."""
    with path.open("rb") as file:
        file.seek(start)
        return checksum_of_bytes(file.read(size))


def checksums_up_to(ends: Collection[int], blocks: Iterable[bytes]) -> dict[int, str]:
    """What :class:`GrowingChecksum` gives for each of `ends` at which a line ends in a file's `blocks`."""
    digest = xxhash.xxh3_128()
    position = 0
    checksums: dict[int, str] = {}
    waiting = sorted((end for end in set(ends) if end > 0), reverse=True)
    for block in blocks:
        while waiting and waiting[-1] <= position + len(block):
            end = waiting.pop()
            part, block = block[: end - position], block[end - position :]
            digest.update(part)
            position = end
            if part.endswith(b"\n"):
                checksums[end] = digest.hexdigest()
        digest.update(block)
        position += len(block)
    return checksums


def is_torch_archive(path: Path) -> bool:
    """Whether the file is named and begins like one that `torch.save` wrote."""
    with path.open("rb") as file:
        return path.suffix in _TORCH_SUFFIXES and file.read(len(_ZIP_START)) == _ZIP_START


def passes_own_crc(archive: Path) -> bool:
    """Whether each part of a torch archive has the CRC that the archive gives for it. `torch.load` does not look."""
    try:
        with zipfile.ZipFile(archive) as parts:
            # torch compresses no tensor, and writes a CRC of 0 if it was told not to compute them.
            for info in parts.infolist():
                if info.compress_type == zipfile.ZIP_STORED and info.CRC:
                    with parts.open(info) as part:
                        while part.read(_BLOCK):
                            pass
    except (zipfile.BadZipFile, ValueError, EOFError, NotImplementedError, RuntimeError):
        return False
    return True
