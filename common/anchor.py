"""Paths that follow a folder when it is moved, so that a job writes neither into the void nor into another's folder.

A job holds its run folder by an :class:`Anchor`. Whoever keeps a path into that folder declares the attribute as
:class:`Following`, and otherwise uses it as any path.
"""

import errno
import math
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from . import process

T = TypeVar("T")

# Longer than a heartbeat, whose thread thus does the checks. Much shorter than the silence that costs a job its lock.
_SURE_SECONDS = 5.0

_held: list["Anchor"] = []


@dataclass(frozen=True)
class Eviction:
    """Why a job has had to leave its folder. If it `is_superseded`, another job has gone on with the run."""

    why: str
    is_superseded: bool = False


Guard = Callable[[Path], Eviction | None]
"""Gets the folder's path, and says if the job must write there no more."""


class Anchor:
    """Knows where the folder that was at `path` is now, from :meth:`hold` until :meth:`release`.

    An anchor with `guards` also gives up a folder that is gone, or is no longer this job's. Its `path` is then that of
    a new, empty folder, where the job can still save what it has.
    """

    def __init__(self, path: Path) -> None:
        self.guards: list[Guard] = []
        self.eviction: Eviction | None = None
        self.sure_until = math.inf
        """The guards need not be asked until this `time.time`, which goes on while a machine is suspended."""
        self._path = path
        self._descriptor: int | None = None
        self._pid = process.pid
        self._changing = threading.RLock()

    @property
    def path(self) -> Path:
        if self._descriptor is not None and (time.time() > self.sure_until or not self._is_at(self._path)):
            self.check()
        return self._path

    def hold(self) -> None:
        """Raises `OSError`. Windows cannot open a folder, but neither moves one in which a file is open."""
        if os.name != "nt":
            self._descriptor = os.open(self._path, os.O_RDONLY)
            _held.insert(0, self)  # The helper process may still hold the same folder for a job that has ended.
            self.check()

    def release(self) -> None:
        """Its `path` changes no more. Repeating it is harmless."""
        self.guards = []
        self.check()
        with self._changing:
            descriptor, self._descriptor = self._descriptor, None
            if descriptor is not None:
                _held.remove(self)
                os.close(descriptor)

    def check(self) -> None:
        """Find the folder, and ask the guards."""
        while self._descriptor is not None:
            began, known, guards = time.time(), self._path, self.guards if process.pid == self._pid else []
            found = next(filter(self._is_at, self._candidates()), None)
            eviction = None
            if found is None and guards and not is_out_of_reach(known):
                eviction = Eviction(f"{known} was deleted, or moved to where this job cannot follow")
            elif found is not None and self.eviction is None:
                eviction = next(filter(None, (guard(found) for guard in guards)), None)
            if eviction is None and found in (known, None):
                self.note_check(began)
                return
            with self._changing:
                # Unless another thread was quicker, or the folder has moved on while the guards looked.
                if self in _held and self._path is known and (found is None or self._is_at(found)):
                    self.move_to(found if found is not None and eviction is None else self.refuge_near(known))
                    self.eviction = eviction or self.eviction

    def note_check(self, began: float) -> None:
        """A check that `began` at this `time.time` has found the folder as it is known now."""
        self.sure_until = began + _SURE_SECONDS

    def refuge_near(self, folder: Path) -> Path:
        """A new folder, as near as possible, since a cluster node's /tmp may go with the job."""
        for parent in [*folder.parents[:-1], None]:
            with suppress(OSError):
                return Path(tempfile.mkdtemp(prefix=f"{folder.name}.rescued-", dir=parent))
        return Path(os.devnull)  # Nothing can be written below it.

    def move_to(self, path: Path) -> None:
        """Follow the folder at `path` from now on."""
        with self._changing:
            if self._descriptor is not None and not self._is_at(path):
                try:
                    other = os.open(path, os.O_RDONLY)
                except OSError:
                    self.guards = []
                else:
                    os.dup2(other, self._descriptor, inheritable=False)  # Other threads may be using that number.
                    os.close(other)
            self._path = path

    def _is_at(self, path: Path) -> bool:
        return path == self._path if self._descriptor is None else leads_to(path, self._descriptor)

    def has(self, name: str) -> bool:
        """Whether the folder holds something of that name. It is one system call."""
        if self._descriptor is None:
            return os.access(self._path / name, os.F_OK)
        return os.access(name, os.F_OK, dir_fd=self._descriptor)

    def repeat_if_moved(self, task: Callable[[], T]) -> T:
        """The outcome of `task` from an attempt during which the folder has stayed in its place."""
        while True:
            before = self.path
            try:
                result = task()
            except Exception:
                if self.path == before:
                    raise
            else:
                if self.path == before:
                    return result

    def _candidates(self) -> Iterator[Path]:
        yield self._path
        asked = None
        with suppress(OSError):
            while self._descriptor is not None and (named := _path_of(self._descriptor)) != asked:
                yield (asked := named)
        with suppress(OSError):  # An NFS client hears of another machine's rename only when it meets the new name.
            yield from self._path.parent.iterdir()


class Place:
    """A `path` that moves with the held folder in which it lies, if there is one."""

    def __init__(self, path: Path, anchor: Anchor | None = None) -> None:
        """With an `anchor`, `path` is relative to that."""
        for held in sorted(_held, key=lambda each: -len(each.path.parts)) if anchor is None else ():  # Innermost first.
            if path.is_relative_to(folder := held.path):
                anchor, path = held, path.relative_to(folder)
                break
        self.anchor = anchor or Anchor(Path())
        self.relative = path
        self._known = None, path

    @property
    def path(self) -> Path:
        folder, known = self.anchor.path, self._known
        if known[0] is not folder:
            self._known = known = folder, folder / self.relative
        return known[1]


def anchor_of(folder: Path) -> Anchor:
    """The one by which this process holds `folder`, or else one that stays there."""
    return next((held for held in [*_held] if held.path == folder), None) or Anchor(folder)


class Following:
    """An attribute whose path moves as a :class:`Place` does: ``journal = Following()``, in the body of a class."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = f"_place_of_{name}"

    def __set__(self, instance: object, path: Path) -> None:
        setattr(instance, self._name, Place(path))

    def __get__(self, instance: object, owner: type | None = None) -> Path:
        return getattr(instance, self._name).path


def leads_to(path: Path, descriptor: int) -> bool:
    """Whether `path` is the open file or folder."""
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except OSError:
        return False


def is_out_of_reach(path: Path) -> bool:
    """Whether the file system fails to say what is at `path`, as in an outage. Then nothing is known to be lost."""
    try:
        path.stat()
    except OSError as error:
        return error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)
    return False


def _path_of(descriptor: int) -> Path:
    if sys.platform == "darwin":
        import fcntl

        return Path(os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).partition(b"\0")[0]))
    return Path(f"/proc/self/fd/{descriptor}").readlink()
