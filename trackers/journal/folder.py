"""A run folder, and the one way in which it is taken for writing."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Protocol

from ...common.anchor import Anchor, Eviction
from ...common.errors import ConfigError
from ...common.locks import Heartbeat, Lock
from ..base import ResultTracker
from ..events import RunStarted
from .format import JOURNAL_NAME
from .repair import repair
from .state import RunState
from .summary import update_summary
from .tags import requested_tags, take_tags
from .tracker import JournalTracker

LOCK_NAME = ".lock"
_BUSY_SECONDS = 0.1


class FolderInUseError(ConfigError):
    """A live process is writing to the run folder."""


class FolderCopy(Protocol):
    """A copy of a run folder elsewhere, which follows the folder in the background."""

    def wait(self, timeout: float | None) -> bool:
        """Say whether it has everything after `timeout` seconds, or for None once it makes no progress."""
        ...

    def finish(self) -> None:
        """Complete it. Called at the end of the run, and again after each event that comes later."""

    def losses(self) -> list[str]:
        """What it lacks after :meth:`finish`, with the remedy."""
        ...

    def views(self) -> list[tuple[str, str]]:
        """Its rows in the run's summary."""
        ...


class RunFolder:
    """The folder at `path`. Only a process that has it from :meth:`open` may change its journal and its checkpoints.

    While it is open, `path` follows it when it is moved. If it is deleted or taken over, `path` is a new folder's.
    """

    def __init__(self, path: Path) -> None:
        self.anchor = Anchor(path)
        self.copies: Sequence[FolderCopy] = ()
        self.tracker: ResultTracker | None = None
        """The one that writes the journal, while it can take the tags that others ask for."""
        self._held = ExitStack()

    @property
    def path(self) -> Path:
        return self.anchor.path

    @property
    def journal(self) -> Path:
        return self.path / JOURNAL_NAME

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        """Lock the folder until :meth:`close`. Raises `FolderInUseError`, or `OSError` if it cannot be written."""
        folder = cls(path)
        with ExitStack() as held:
            path.mkdir(parents=True, exist_ok=True)
            folder.anchor.hold()
            held.callback(folder.anchor.release)
            lock = Lock(folder.path / LOCK_NAME)
            if not lock.acquire_unless_in_use():
                raise FolderInUseError(f"another job is running in {path}")
            held.callback(lock.release)

            def still_locked(now: Path) -> Eviction | None:
                is_lost = lock.was_taken_over(now / LOCK_NAME)
                return Eviction(f"another job has taken over {now}", is_superseded=True) if is_lost else None

            folder.anchor.guards.append(still_locked)
            held.callback(folder._beat)
            held.enter_context(Heartbeat(folder._beat))
            folder._held = held.pop_all()
        return folder

    def _beat(self) -> None:
        self.anchor.check()
        self.take_tags()
        update_summary(self.journal)

    def take_tags(self) -> None:
        """Have the `tracker` journal the tags that wait, unless it is busy. Any thread may call this."""
        tracker = self.tracker
        # A run that is ending holds the lock while it waits for the heartbeat's thread.
        if tracker is not None and requested_tags(self.path) and tracker.bus.lock.acquire(timeout=_BUSY_SECONDS):
            try:
                if self.tracker is not None:
                    take_tags(self.path, tracker.emit)
            finally:
                tracker.bus.lock.release()

    def take_last_tags(self) -> None:
        """Call it just before the `tracker` ends. Later tags wait for whoever opens the folder next."""
        if (tracker := self.tracker) is not None and tracker.is_owned_here:
            with tracker.bus.lock:
                self.take_tags()
                self.tracker = None

    def losses(self) -> list[str]:
        """What the job could not leave in the folder, or else what the copies lack, with the remedy."""
        eviction = self.anchor.eviction
        if eviction is None:
            return [loss for copy in self.copies for loss in copy.losses()]
        saved = f"What this job could still save is in {self.path}"
        if eviction.is_superseded:
            return [f"{eviction.why}, and has gone on with the run. {saved}, which that job does not need"]
        return [f"{eviction.why}. {saved}. To go on, copy that over what is left of the run, or resume in it"]

    @cached_property
    def state(self) -> RunState:
        """What the journal of an open folder says. Asking first cuts off anything that a crash has torn."""
        if not self.journal.exists():
            return RunState()
        repair(self.journal)
        return RunState.read(self.journal)

    def is_in_use(self) -> bool:
        """Whether a job works in it, on any machine. This waits for nothing, and writes nothing."""
        return Lock(self.path / LOCK_NAME).is_held()

    def append_to_journal(self, run: RunStarted) -> JournalTracker:
        """A tracker that adds events to the journal of `run` without beginning a job, until the folder is closed."""
        tracker = JournalTracker()
        tracker.rejoin(run)
        self._held.callback(tracker.release)
        return tracker

    def close(self) -> None:
        """Let the folder go. Repeating it is harmless."""
        self.tracker = None
        self._held.close()

    def __enter__(self) -> "RunFolder":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
