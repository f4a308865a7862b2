"""Where the bytes of a checkpoint's files go: straight to the disk, or into memory for a thread to write."""

import importlib
import importlib.util
import mmap
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ...common.checksums import ChecksummingWriter, as_bytes

# A thread has to get the GIL back twice for each, so they are large.
_BLOCK = 1 << 26


class DiskWriter:
    """Writes the files of one checkpoint as they come, and notes their checksums."""

    def __init__(self) -> None:
        self._checksums: dict[Path, str] = {}

    @contextmanager
    def create(self, path: Path) -> Generator[Any]:
        """A new binary file, which can be written to and asked to `tell`."""
        with path.open("wb") as file:
            writer = ChecksummingWriter(file)
            yield writer
        self._checksums[path] = writer.checksum

    def clear(self) -> None:
        """Forget all files, to begin again."""
        self._checksums.clear()

    def finish(self, now_at: Callable[[Path], Path]) -> dict[Path, str]:
        """See that each file is written, and return their checksums. It syncs nothing, and may be repeated.

        The folder may have been moved. `now_at` says where to, for the path with which a file was created.
        """
        return self._checksums


class SnapshotWriter(DiskWriter):
    """Holds the files in `memory` until :meth:`finish`, which any thread may call. They stay empty until then."""

    def __init__(self, memory: "Memory") -> None:
        super().__init__()
        self._memory = memory
        self._spans: dict[Path, range] = {}

    @contextmanager
    def create(self, path: Path) -> Generator[Any]:
        path.touch()
        start = self._memory.used
        with _quick_torch_saves():
            yield _FileInMemory(self._memory)
        self._spans[path] = range(start, self._memory.used)

    def clear(self) -> None:
        self._spans.clear()
        self._memory.clear()

    def finish(self, now_at: Callable[[Path], Path]) -> dict[Path, str]:
        checksums: dict[Path, str] = {}
        for path, span in self._spans.items():
            with super().create(now_at(path)) as file:
                for part in self._memory.parts(span):
                    file.write(part)
            checksums[path] = file.checksum
        return checksums


class Memory:
    """Room for one snapshot. It is used again for the next, since fresh memory takes three times as long to fill."""

    def __init__(self) -> None:
        # Anonymous maps take up only what was written to. And unlike ordinary memory, they are not copied when we
        # write to them while a forked data loader is alive.
        self._blocks: list[mmap.mmap] = []
        self._current = -1

    @property
    def used(self) -> int:
        return 0 if self._current < 0 else self._current * _BLOCK + self._blocks[self._current].tell()

    def clear(self) -> None:
        self._current = -1

    def append(self, data: Any) -> int:
        """Like a file's `write`. torch calls that five times for each tensor, so what fits takes a single step."""
        try:
            if self._current >= 0:
                return self._blocks[self._current].write(data)
        except (ValueError, BufferError):  # It does not fit, or is in Fortran's order. Nothing was written.
            pass
        rest = whole = as_bytes(data)
        while rest:
            if not (room := -self.used % _BLOCK):
                self._current += 1
                if self._current == len(self._blocks):
                    self._blocks.append(mmap.mmap(-1, _BLOCK))
                self._blocks[self._current].seek(0)
                room = _BLOCK
            rest = rest[self._blocks[self._current].write(rest[:room]) :]
        return len(whole)

    def parts(self, span: range) -> Iterator[memoryview]:
        """The bytes at the positions `span`, without a copy."""
        position = span.start
        while position < span.stop:
            number, start = divmod(position, _BLOCK)
            part = memoryview(self._blocks[number])[start : start + span.stop - position]
            position += len(part)
            yield part


class _FileInMemory:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._start = memory.used
        self.write = memory.append

    def tell(self) -> int:
        return self._memory.used - self._start

    def flush(self) -> None:
        pass

    close = flush


_writer: ContextVar[DiskWriter | None] = ContextVar("writer", default=None)


@contextmanager
def writing_through(writer: DiskWriter) -> Generator[None]:
    """Inside, this thread's :func:`create_file` goes to `writer`. So a `Saver` needs no more than its folder."""
    token = _writer.set(writer)
    try:
        yield
    finally:
        _writer.reset(token)


def is_taking_snapshot() -> bool:
    """Whether this thread is in a save whose files are written later."""
    return isinstance(_writer.get(), SnapshotWriter)


def create_file(path: Path) -> AbstractContextManager[Any]:
    """A new file of the checkpoint that is being saved. It cannot be read back during the save."""
    return (_writer.get() or DiskWriter()).create(path)


def save_with_torch(state: object, path: Path, **options: Any) -> None:
    """`torch.save` into :func:`create_file`."""
    with create_file(path) as file:
        try:
            importlib.import_module("torch").save(state, file, **options)
        except RuntimeError as error:
            # When a write fails, torch's attempt to close its archive fails too, and hides a full disk or Ctrl-C.
            if isinstance(error.__context__, OSError | KeyboardInterrupt | SystemExit):
                raise error.__context__ from None
            raise


def _quick_torch_saves() -> AbstractContextManager[object]:
    """Inside, `torch.save` only copies. Before torch 2.7 it has no such settings.

    Its CRC takes longer than the copy, and `torch.load` never looks at it. A GPU's tensors come one at a time, through
    pinned memory that torch's allocator keeps for the next save.
    """
    if "torch" not in sys.modules or importlib.util.find_spec("torch.utils.serialization") is None:
        return nullcontext()
    config = importlib.import_module("torch.utils.serialization.config")
    uses_cuda = sys.modules["torch"].cuda.is_initialized()
    return config.patch({"save.compute_crc32": False, "save.use_pinned_memory_for_d2h": uses_cuda})
