"""A run folder, and the one way in which it is taken for writing."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Protocol

from ...common.errors import ConfigError
from ...common.locks import Heartbeat, Lock
from ..events import RunStarted
from .format import JOURNAL_NAME
from .repair import repair
from .state import RunState
from .summary import update_summary
from .tracker import JournalTracker

LOCK_NAME = ".lock"


class FolderInUseError(ConfigError):
    """A live process is writing to the run folder."""


class FolderCopy(Protocol):
    """A copy of a run folder elsewhere, which follows the folder in the background."""

    def wait(self, timeout: float | None) -> bool:
        """Say whether it has everything after `timeout` seconds, or for None once it makes no progress."""
        ...

    def finish(self) -> None:
        """Complete it. Called at the end of the run, and again after each event that comes later."""

    def views(self) -> list[tuple[str, str]]:
        """Its rows in the run's summary."""
        ...


class RunFolder:
    """The folder at `path`. Only a process that has it from :meth:`open` may change its journal and its checkpoints."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.journal = path / JOURNAL_NAME
        self.copies: Sequence[FolderCopy] = ()
        self._lock = Lock(path / LOCK_NAME)
        self._held = ExitStack()

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        """Lock the folder until :meth:`close`. Raises `FolderInUseError`, or `OSError` if it cannot be written."""
        folder = cls(path)
        if not folder._lock.acquire_unless_in_use():
            raise FolderInUseError(f"another job is running in {path}")
        with ExitStack() as held:
            held.callback(folder._lock.release)
            held.callback(update_summary, folder.journal)
            held.enter_context(Heartbeat(partial(update_summary, folder.journal)))
            folder._held = held.pop_all()
        return folder

    @cached_property
    def state(self) -> RunState:
        """What the journal of an open folder says. Asking first cuts off anything that a crash has torn."""
        if not self.journal.exists():
            return RunState()
        repair(self.journal)
        return RunState.read(self.journal)

    def is_in_use(self) -> bool:
        """Whether a job works in it, on any machine. This waits for nothing, and writes nothing."""
        return self._lock.is_held()

    def append_to_journal(self, run: RunStarted) -> JournalTracker:
        """A tracker that adds events to the journal of `run` without beginning a job, until the folder is closed."""
        tracker = JournalTracker()
        tracker.rejoin(run)
        self._held.callback(tracker.release)
        return tracker

    def close(self) -> None:
        """Let the folder go. Repeating it is harmless."""
        self._held.close()

    def __enter__(self) -> "RunFolder":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
