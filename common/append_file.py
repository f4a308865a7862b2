"""Appending to a file so that a crash or a full disk loses nothing, and mending what a power cut leaves of one."""

import io
import itertools
import mmap
import os
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .anchor import Place, is_out_of_reach, leads_to
from .errors import report
from .files import replacing, sync_file
from .interrupts import uninterrupted

_BLOCK = 1 << 20


class AppendFile:
    """A file that only grows. Each append reaches the operating system before it returns.

    What cannot be written (the disk is full, a mount is gone) is reported once, held in memory and written, in order,
    as soon as that is possible again. The file opens on first use, and again after :meth:`close`.

    A job that has to leave its run folder takes the file along, as far as it has written it.
    """

    def __init__(self, path: Path, header: bytes = b"", *, lines: bool = False) -> None:
        """`header` starts a new file. With `lines`, a last line that a crash cut short is ended before appending."""
        self._place = Place(path)
        self.anchor = self._place.anchor
        self._eviction = self.anchor.eviction
        self._header = header
        self._lines = lines
        self._file: io.FileIO | None = None
        self._least_size = 0  # Of the open file. Another process may add to it.
        self._backlog = bytearray()
        self._writes_before: deque[Callable[[Path], None]] = deque()
        self._failing = False
        self._last_error = ""
        self._rescued: Path | None = None

    @property
    def path(self) -> Path:
        return self._place.path

    def append(self, data: bytes) -> None:
        # A job that has stood still must find out whether the file is still its own.
        is_ours = time.time() < self.anchor.sure_until and self.anchor.eviction is self._eviction
        if is_ours and self._file is not None and not self._backlog:
            try:
                written = self._file.write(data)
                self._least_size += written
                data = data[written:]
            except OSError:
                pass  # It is tried again, and reported, below.
        if data:
            self._backlog += data
            self.catch_up()

    def append_after(self, write: Callable[[Path], None], data: bytes) -> None:
        """Hold `data`, and all that follows it, until `write` has put another file into the same folder."""
        self._writes_before.append(write)
        self._backlog += data
        self.catch_up()

    def catch_up(self) -> bool:
        """Write what is held in memory, and say whether everything is in the file now."""
        try:
            self._write_backlog()
        except OSError as error:
            if not self._failing:
                report(f"cannot write {self.path} ({error}); holding its data in memory until that works again")
            self._failing, self._last_error = True, error.strerror or str(error)
            return False
        if self._failing:
            report(f"writing {self.path} works again; nothing was lost")
            self._failing = False
        return True

    def size(self) -> int:
        """Write what is held in memory and return the file's size, or raise `OSError`."""
        if self._file is not None and not self._backlog and self.anchor.eviction is self._eviction:
            return os.fstat(self._file.fileno()).st_size  # Some loops ask at each step, and a path has to be checked.
        self._write_backlog()
        return self.path.stat().st_size

    def sync(self) -> None:
        """Force everything onto the disk, or raise `OSError`."""
        self._write_backlog()
        sync_file(self.path)

    def is_missing_at(self, path: Path) -> bool:
        """Whether the file is open, and `path` leads to another or to none. Any thread may ask."""
        file = self._file
        with suppress(ValueError):  # It has just been closed.
            if file is not None and not leads_to(path, file.fileno()):
                return not is_out_of_reach(path) and not file.closed
        return False

    def loss(self, *, rescues: bool = False) -> str | None:
        """What is lost if the file is closed now, in words. If it `rescues`, a copy goes to a temporary folder."""
        if not self.catch_up():
            loss = f"the last {len(self._backlog):,} bytes of {self.path} could not be written ({self._last_error})"
        elif self._file is not None and self.is_missing_at(self.path) and not os.fstat(self._file.fileno()).st_nlink:
            loss = f"{self.path} was deleted while it was being written"
        elif self._file is not None and self._has_shrunk(self._file):
            return f"{self.path} was emptied or cut while it was being written"  # No copy would have more.
        else:
            return None
        if not rescues:
            return loss
        try:
            self._rescued = self._rescued or Path(tempfile.mkdtemp(prefix="resultbus-rescued-"))
            self._copy_to(self._rescued / self.path.name, self._backlog)
            for write in self._writes_before:
                write(self._rescued)
        except OSError:
            if self._rescued is not None:
                with suppress(OSError):  # Unless it has a part of what was lost.
                    self._rescued.rmdir()
                    self._rescued = None
        if self._rescued is None:
            return f"{loss}, and no copy could be made either. Make room, and run the job again"
        return f"{loss}. What could still be saved is in {self._rescued}. Copy that into {self.path.parent}"

    def close(self) -> None:
        self.catch_up()
        if self._file is not None:
            file, self._file = self._file, None
            file.close()

    def _has_shrunk(self, file: io.FileIO) -> bool:
        try:
            return os.fstat(file.fileno()).st_size < self._least_size
        except OSError:  # In an outage, nothing is known to be lost.
            return False

    def _copy_to(self, target: Path, rest: bytes | bytearray = b"") -> None:
        """Write what the file has, without anything that another job has added since, and then `rest`."""
        with replacing(target) as partial, partial.open("wb") as copy:
            if self._file is not None:
                end = self._file.tell()
                try:
                    self._file.seek(0)
                    while block := self._file.read(min(_BLOCK, end - copy.tell())):
                        copy.write(block)
                finally:
                    self._file.seek(end)
            elif self.path.is_file():
                with self.path.open("rb") as closed:
                    shutil.copyfileobj(closed, copy)
            copy.write(rest)

    def _write_backlog(self) -> None:
        folder = self.path.parent  # First, since that may find that the job has to leave.
        if (eviction := self.anchor.eviction) is not self._eviction:
            if self._file is not None:
                self._copy_to(self.path)
                file, self._file = self._file, None
                file.close()
            self._eviction = eviction
        while self._writes_before:
            self._writes_before[0](folder)
            self._writes_before.popleft()
        while self._backlog:
            file = self._file or self._open()
            with uninterrupted:  # What has been written must not be written a second time.
                written = file.write(self._backlog)
                self._least_size += written
                del self._backlog[:written]

    def _open(self) -> io.FileIO:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._file = file = io.FileIO(self.path, "a+")
        self._least_size = file.seek(0, os.SEEK_END)
        if self._least_size == 0:
            if not self._backlog.startswith(self._header):
                self._backlog[:0] = self._header
        elif self._lines:
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                self._backlog[:0] = b"\n"
        # Whatever is missing at the end from now on is in the backlog.
        self._lines = False
        return file


Content = bytes | mmap.mmap


@contextmanager
def content_of(path: Path) -> Generator[Content]:
    """The bytes of a file, to be searched without being read into memory. A file that is missing has none."""
    if not path.is_file() or path.stat().st_size == 0:
        yield b""
        return
    with path.open("rb") as file:
        try:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError:  # Some FUSE file systems cannot map a file.
            mapped = None
        if mapped is None:
            yield file.read()
            return
        with mapped:
            yield mapped


def lines_before(content: Content, end: int) -> Iterator[tuple[int, bytes]]:
    """The lines that lie before byte `end`, the last one first, each with its position."""
    while end > 0:
        start = content.rfind(b"\n", 0, end - 1) + 1
        yield start, content[start:end]
        end = start


def is_zeroed(first_line: bytes, header: bytes) -> bool:
    """Whether `first_line` is what is left of a `header` that zeros have replaced, wholly or in part."""
    start = first_line[: len(header)]
    return 0 in start and all(found in (0, written) for found, written in zip(start, header, strict=False))


def cut_off(path: Path, position: int, *, keep_rest: bool) -> None:
    """End a damaged file at `position`, and report that. With `keep_rest`, what came after goes to a file beside it."""
    outcome = "is dropped"
    if keep_rest:
        # TensorBoard would read any file that has this word in its name.
        names = (f"{path.name.replace('tfevents', 'tf')}.damaged-{number}" for number in itertools.count(1))
        aside = next(other for other in map(path.with_name, names) if not other.exists())
        with path.open("rb") as damaged, aside.open("wb") as copy:
            damaged.seek(position)
            shutil.copyfileobj(damaged, copy)
        sync_file(aside)
        outcome = f"is set aside in {aside.name}"
    os.truncate(path, position)
    sync_file(path)
    report(f"{path} is cut short or zeroed from byte {position} on, as after a power cut; that part {outcome}")
