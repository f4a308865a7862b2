"""A lock between processes that ends with its holder, also on a file system without ``flock``.

filelock's `SoftFileLease` would be shorter, but it takes the lock from a holder that is alive and only suspended. That
job would then write on in a folder that another has taken.
"""

import glob
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal

from .anchor import Following
from .errors import report
from .files import is_on_local_disk

_BEAT_SECONDS = 2.0
# Long, because a call that keeps the GIL, such as unpickling a data set, holds the beat up.
_SILENCE_SECONDS = 60.0
_POLL_SECONDS = 0.05
# Whoever only looks whether a lock is held has it for a moment.
_LOOK_SECONDS = 0.2
# Long, since NFS remembers a file's date for up to a minute, and two machines' clocks may differ.
_STALE_DATE_SECONDS = 120.0

_Holder = Literal["alive", "gone", "unknown"]


class Lock:
    """The lock at `path`. Any thread may release it. Its methods raise `OSError` if the folder cannot be written.

    It is the operating system's lock where there is one. Lustre without the ``flock`` option and NFS without its lock
    daemon have none. There the holder keeps a :class:`_Claim` beside `path`.
    """

    path = Following()

    def __init__(self, path: Path) -> None:
        self.path = path
        self._held = ExitStack()
        self._claim_name: str | None = None
        self._file_number: int | None = None
        self._last_change: dict[Path, tuple[bytes, float]] = {}
        """What each claim of another process said last, and since when."""

    def acquire(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for the lock, and return whether it is ours now."""
        return self._try_for(timeout) == "gone"

    def acquire_unless_in_use(self) -> bool:
        """Take the lock for long, unless a live process has it. Without ``flock``, finding that out can take a minute.

        The holder gives signs of life from then on, by which :meth:`is_held` can tell on another machine.
        """
        holder = self._try_for(_LOOK_SECONDS)
        if holder == "unknown":
            holder = self._try_while(("unknown",), 2 * _BEAT_SECONDS)
        if holder == "unknown":
            report(
                f"{self.path.parent} was claimed by a job that may have been killed, and its file system has no locks "
                f"to tell. This job goes on if that one gives no sign of life for {_SILENCE_SECONDS:.0f} s"
            )
            holder = self._try_while(("unknown",), float("inf"))
        if holder == "gone" and self._claim_name is None:  # A claim has its heartbeat already.
            self._file_number = self.path.stat().st_ino
            self._held.enter_context(Heartbeat(lambda: os.utime(self.path)))
        return holder == "gone"

    def release(self) -> None:
        self._held.close()

    def was_taken_over(self, path: Path) -> bool:
        """Whether another process has got the lock, which this one took for long and which is now at `path`.

        That one has then removed this one's claim, after a long silence, or has found the lock's file deleted.
        """
        with suppress(OSError):
            number = path.stat().st_ino
            if self._claim_name is None:
                return self._file_number not in (None, number)
            return self._claim_name not in os.listdir(path.parent)  # noqa: PTH208 - only the names are needed
        return False

    def is_held(self) -> bool:
        """Whether a live process has it. It waits for nothing, and writes nothing."""
        is_held = self._is_held_for_certain()
        return time.time() - self.latest_sign() < _STALE_DATE_SECONDS if is_held is None else is_held

    def latest_sign(self) -> float:
        """When its holder last gave a sign of life. :meth:`acquire_unless_in_use` gives the first one at once."""
        dates = [0.0]
        for path in [self.path, *self._claims()]:
            with suppress(OSError):
                dates.append(path.stat().st_mtime)
        return max(dates)

    def _is_held_for_certain(self) -> bool | None:
        """None if this machine cannot tell.

        A network file system may keep each machine's locks to itself, or keep the lock of a machine that has died.
        """
        try:
            import fcntl

            with self.path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            is_held = False
        except FileNotFoundError:
            is_held = False
        except BlockingIOError:
            is_held = True
        except (ImportError, OSError):
            is_held = None
        with suppress(OSError):
            holders = {_look_up_process(claim.read_bytes()) for claim in self._claims()}
            if "alive" in holders:
                return True
            if holders:
                return None if "unknown" in holders else False
        return is_held if is_on_local_disk(self.path) else None

    def _try_for(self, seconds: float) -> _Holder:
        from filelock import FileLock, Timeout  # Imported late, to keep `import resultbus.training` quick.

        self.path.parent.mkdir(parents=True, exist_ok=True)
        if _has_locks(self.path):
            try:
                self._held.enter_context(FileLock(self.path, timeout=seconds, thread_local=False))
            except Timeout:
                return "alive"
            return "gone"
        return self._try_while(("alive", "unknown"), seconds)

    def _try_while(self, holders: tuple[_Holder, ...], seconds: float) -> _Holder:
        deadline = time.monotonic() + seconds
        while (holder := self._try_claim()) in holders and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return holder

    def _try_claim(self) -> _Holder:
        """Claim the lock if its holder is gone. Of those who try at once, each sees the others, and all try again."""
        while True:
            holders = {self._holder_of(claim) for claim in self._claims()} - {"gone"}
            if holders:
                return "alive" if "alive" in holders else "unknown"
            with ExitStack() as withdraw:
                claim = _Claim(self.path)
                withdraw.callback(claim.remove)
                claim.create()
                if self._claims() == [claim.path]:
                    withdraw.enter_context(Heartbeat(claim.renew))
                    self._held.push(withdraw.pop_all())
                    self._claim_name = claim.path.name
                    return "gone"
            time.sleep(os.urandom(1)[0] / 255 * _POLL_SECONDS)  # Not `random`, which the training may have seeded.

    def _claims(self) -> list[Path]:
        return list(self.path.parent.glob(f"{glob.escape(self.path.name)}.*.claim"))

    def _holder_of(self, claim: Path) -> _Holder:
        """Whether the process that made `claim` is alive. If it is gone, the claim is removed."""
        try:
            text = claim.read_bytes()
        except FileNotFoundError:
            return "gone"
        # Only this process's own clock is read, so those of two hosts need not agree.
        before, since = self._last_change.setdefault(claim, (text, time.monotonic()))
        if text != before:
            self._last_change[claim] = text, time.monotonic()
            return "alive"
        holder = _look_up_process(text)
        if holder == "gone" or (holder == "unknown" and time.monotonic() - since > _SILENCE_SECONDS):
            claim.unlink(missing_ok=True)
            return "gone"
        return holder


class Heartbeat:
    """Calls `beat` again and again inside its block, from a thread, since a step may log nothing for hours."""

    def __init__(self, beat: Callable[[], object]) -> None:
        self._beat = beat
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._work, name="resultbus-heartbeat", daemon=True)

    def __enter__(self) -> None:
        with suppress(OSError):
            self._beat()
        with suppress(RuntimeError):  # No thread can start while Python exits.
            self._thread.start()

    def __exit__(self, *exc_info: object) -> None:
        if self._thread.is_alive():  # In a forked child it is not.
            self._stopped.set()
            self._thread.join(_BEAT_SECONDS)

    def _work(self) -> None:
        while not self._stopped.wait(_BEAT_SECONDS):
            with suppress(OSError):
                self._beat()


class _Claim:
    """A file that names this process. It keeps changing, so that other hosts can see that the process is alive."""

    path = Following()

    def __init__(self, lock: Path) -> None:
        import psutil

        self.path = lock.with_name(f"{lock.name}.{os.urandom(8).hex()}.claim")
        self._process = {"host": _host(), "pid": os.getpid(), "started": psutil.Process().create_time()}
        self._beats = 0

    def create(self) -> None:
        self._write("xb")

    def renew(self) -> None:
        self._write("r+b")

    def remove(self) -> None:
        if os.getpid() == self._process["pid"]:  # A forked child does not own it.
            with suppress(OSError):
                self.path.unlink()

    def _write(self, mode: str) -> None:
        self._beats += 1
        # Opened anew each time, since NFS shows a change to other hosts when the file is closed.
        with self.path.open(mode) as file:
            file.write(json.dumps(self._process | {"beats": self._beats}).encode())


def _has_locks(path: Path) -> bool:
    """Whether the system can lock `path`. filelock cannot say: some versions take any error for "held"."""
    try:
        import fcntl
    except ImportError:  # Windows has locks of another kind, on any file system.
        return True
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    except OSError as error:
        return isinstance(error, BlockingIOError | PermissionError)  # Somebody holds it.
    finally:
        os.close(descriptor)
    return True


def _look_up_process(claim_text: bytes) -> _Holder:
    """What this host's list of processes says about a claim."""
    import psutil

    try:
        claim = json.loads(claim_text)
        if claim["host"] != _host():
            return "unknown"
        process = psutil.Process(claim["pid"])
        if process.status() == psutil.STATUS_ZOMBIE:
            return "gone"
        # Another start means that the number has been given out again, or only that the clock has been set.
        return "alive" if process.create_time() == claim["started"] else "unknown"
    except psutil.NoSuchProcess:
        return "gone"
    except (psutil.Error, ValueError, KeyError, TypeError):
        return "unknown"


def _host() -> str:
    """Where a process's number is valid. Containers may share a host's name without seeing each other's processes."""
    try:
        return f"{socket.gethostname()} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return socket.gethostname()
