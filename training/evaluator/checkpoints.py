"""For an evaluator in another process: a run's checkpoints, as they become complete."""

import math
import os
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from ...common.durations import format_duration, to_seconds
from ...common.errors import located, report
from ...common.manifest import MODEL, CheckpointError, Manifest
from ...common.settings.checks import Duration
from ...listeners.logs.base import Request
from ...listeners.logs.journal import JournalReader
from ...trackers.events import MetricsLogged, MonitorUpdated, StepEnded
from ...trackers.journal.format import JOURNAL_NAME
from ...trackers.journal.state import RunState
from ...trackers.mirror import stubs
from ...trackers.mirror.client import MirrorError, checked_url, is_bucket_url
from ...trackers.mirror.layout import Head
from ...trackers.mirror.pull import NoRunError, Replica
from ..checkpoints.store import Checkpoint, claim
from ..restoring import check_items, load_into


def follow_checkpoints(
    run_dir: str | os.PathLike[str], /, *, after: int = -1, timeout: Duration | None = None, **items: object
) -> Iterator[Checkpoint]:
    """Yield each checkpoint of the run in `run_dir` past step `after`, in order, once it is loaded into `items`.

    `run_dir` may be a mirror's URL. It waits for the run to begin and for each next checkpoint, also while a job is
    requeued, and ends after the last one of a run that has ended. One that is deleted before its turn is passed over. A
    job that is killed outright says nothing, so `timeout` bounds the wait, with a `TimeoutError`. Loading unpickles.
    """
    check_items(items)
    with located("timeout"):
        seconds = math.inf if timeout is None else to_seconds(timeout)
    is_url, waiting_since = is_bucket_url(run_dir), time.monotonic()
    saves = SavesInMirror(checked_url(run_dir)) if is_url else SavesInFolder(Path(run_dir).expanduser().absolute())
    while True:
        try:
            if (found := saves.next_after(after)) is None and saves.is_over(after):
                return
            checkpoint = found and _load_unless_overtaken(saves, found[1], items)
        except MirrorError as error:
            saves.wait_out(error)
            found = checkpoint = None
        if found is not None:
            after = found[0]
            if checkpoint is not None:
                yield checkpoint
                waiting_since = time.monotonic()
        elif time.monotonic() - waiting_since > seconds:
            raise TimeoutError(f"{run_dir} has had no new checkpoint for {format_duration(seconds)}, and has not ended")
        else:
            time.sleep(saves.poll_seconds)


def _load_unless_overtaken(saves: "SavesInFolder", path: Path, items: Mapping[str, object]) -> Checkpoint | None:
    """None if the run has deleted the checkpoint, or has taken from it what is to be loaded."""
    while True:
        before = _dropped_from(path)
        try:
            return load_into(path, items)
        except (CheckpointError, OSError):
            # Slimming may have changed it in the middle of the load. Once it stands still, an error is a real one.
            if saves.has_changed(path) or (path.exists() and _dropped_from(path) != before):
                continue
            if path.exists() and not _has_lost_any(path, items):
                raise
        what = "slimmed" if path.exists() else "deleted"
        report(f"{path} was {what} before its turn; a larger `checkpoints.pending` keeps more")
        return None


def _dropped_from(checkpoint: Path) -> Mapping[str, object]:
    """By item, what slimming has taken."""
    try:
        return Manifest.read(checkpoint).dropped or {}
    except CheckpointError:
        return {}


def _has_lost_any(checkpoint: Path, names: Collection[str]) -> bool:
    manifest = Manifest.read(checkpoint)
    # A framework's save that is slim still has its weights, so there `model` is lost only with the whole item.
    has_lost_model = manifest.is_slim and MODEL in names and manifest.item_called(MODEL) is None
    return has_lost_model or any(name in (manifest.dropped or ()) for name in names)


class SavesInFolder:
    """Follows the journal in a run `folder`, which need not exist yet."""

    poll_seconds = 0.2

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._state = RunState()
        without = (MetricsLogged, StepEnded, MonitorUpdated)
        self._journal = JournalReader(folder / JOURNAL_NAME, Request(), without=without)

    def next_after(self, step: int) -> tuple[int, Path] | None:
        """Look for news, and give the next checkpoint's step and folder if that can be loaded now."""
        self._read_on()
        found = min((each for each in self._state.checkpoints.items() if each[0] > step), default=None)
        if found is None:
            return None
        claim(self.folder / found[1])
        return found[0], self.folder / found[1]

    def is_over(self, step: int) -> bool:
        """Whether none will come after `step`, as of the latest look."""
        return self._state.is_training_over

    def has_changed(self, checkpoint: Path) -> bool:
        """After it failed to load: whether it has been replaced by a version that is worth another try."""
        return False

    def wait_out(self, error: MirrorError) -> None:
        """Return if it makes sense to try again after `error`, and raise it if not."""
        raise error

    def _read_on(self) -> None:
        with suppress(FileNotFoundError):
            for event in self._journal.poll(final=False):
                self._state.note(event)


class SavesInMirror(SavesInFolder):
    """Follows the run at `url`. The checkpoints take turns in a temporary folder, so it needs room for only one.

    A store that cannot be reached is an error at first, and once it has answered is waited for.
    """

    poll_seconds = 1.0

    def __init__(self, url: str) -> None:
        self._replica = Replica(url)
        super().__init__(self._replica.folder)
        self._head: Head | None = None
        self._previous: Path | None = None
        self._has_answered = self._is_down = False
        # The script may keep a checkpoint, and ask for its path when this is gone.
        self._replica.keep_until_exit()

    def next_after(self, step: int) -> tuple[int, Path] | None:
        self._look()
        if (path := self._next_path(step)) is None or self._head is None or path not in self._head.checkpoints:
            return None
        if self._previous not in (None, self.folder / path):
            stubs.evict(self._previous, self._replica.url)
        self._previous = self.folder / path
        return self._head.checkpoints[path].step, self.folder / path

    def is_over(self, step: int) -> bool:
        return self._state.is_training_over and self._next_path(step) is None

    def has_changed(self, checkpoint: Path) -> bool:
        path, before = checkpoint.relative_to(self.folder).as_posix(), self._head
        self._look()
        versions = [head.checkpoints.get(path) for head in (before, self._head) if head]
        return versions[-1] not in (None, versions[0])

    def wait_out(self, error: MirrorError) -> None:
        if not self._has_answered:
            raise error
        if not self._is_down:
            report(f"{error}; trying on")
        self._is_down = True

    def _look(self) -> None:
        with suppress(NoRunError):
            self._head = self._replica.update()
        self._has_answered, self._is_down = True, False
        self._read_on()

    def _next_path(self, step: int) -> str | None:
        """The newest arrives first. So while a job is writing, an earlier one that it keeps is waited for."""
        if (head := self._head) is None:
            return None
        paths = (self._state.checkpoints if head.writer else {}) | {of.step: at for at, of in head.checkpoints.items()}
        return paths[min(later)] if (later := [each for each in paths if each > step]) else None
