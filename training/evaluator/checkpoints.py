"""For an evaluator in another process: a run's checkpoints, as they become complete."""

import math
import os
import time
from collections.abc import Collection, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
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
from ...trackers.mirror import LocalFolder, MirrorError, local_folder, naming_urls, with_urls
from ..checkpoints.rereading import read_beside_a_job
from ..checkpoints.store import Checkpoint, claim
from ..restoring import check_items, load_into

_POLL_SECONDS = 0.2
_REMOTE_POLL_SECONDS = 1.0


def follow_checkpoints(
    run_dir: str | os.PathLike[str],
    /,
    *,
    after: int = -1,
    timeout: Duration | None = None,
    trust: bool = False,
    **items: object,
) -> Iterator[Checkpoint]:
    """Yield each checkpoint of the run in `run_dir` past step `after`, in order, once it is loaded into `items`.

    `run_dir` may be a mirror's URL. It waits for the run to begin and for each next checkpoint, also while a job is
    requeued, and ends after the last one of a run that has ended. One that is deleted before its turn is passed over. A
    job that is killed outright says nothing, so `timeout` bounds the wait, with a `TimeoutError`.
    `trust` is that of `restore`.
    """
    check_items(items, trust)
    with located("timeout"):
        seconds = math.inf if timeout is None else to_seconds(timeout)
    folder = local_folder(run_dir, "checkpoints")
    folder.keep_until_exit()  # The script may keep a checkpoint, and ask for its path later.
    saves = _Saves(folder, trust=trust)
    waiting_since = time.monotonic()
    while True:
        step = checkpoint = None
        with saves.waiting_out_outages():
            saves.look()
            if saves.is_over(after):
                return
            step, checkpoint = saves.load_next(after, items)
        if step is not None:
            after = step
            if checkpoint is not None:
                yield checkpoint
                waiting_since = time.monotonic()
        elif time.monotonic() - waiting_since > seconds:
            raise TimeoutError(f"{run_dir} has had no new checkpoint for {format_duration(seconds)}, and has not ended")
        else:
            time.sleep(_REMOTE_POLL_SECONDS if folder.is_remote else _POLL_SECONDS)


class _Saves:
    """Follows the journal in a run's `folder`, which need not exist yet.

    Checkpoints that have to be downloaded take turns, so the disk needs room for only one.
    """

    def __init__(self, folder: LocalFolder, *, trust: bool) -> None:
        self._trust = trust
        self._folder = folder
        self._path = folder.path.absolute()
        self._state = RunState()
        without = (MetricsLogged, StepEnded, MonitorUpdated)
        self._journal = JournalReader(self._path / JOURNAL_NAME, Request(), without=without)
        self._previous: Path | None = None
        self._has_answered = self._is_down = False

    def look(self) -> None:
        """Take in what is new."""
        with suppress(CheckpointError):  # The run has not begun.
            self._folder.refresh()
        self._has_answered = self._folder.is_remote
        self._is_down = False
        with suppress(FileNotFoundError):
            for event in self._journal.poll(final=False):
                self._state.note(event)

    def is_over(self, step: int) -> bool:
        """Whether no checkpoint will come after `step`, as of the latest look."""
        is_over = self._state.is_training_over and self._next_after(step) is None
        return is_over and not (self._state.is_visited and self._folder.is_in_use())

    def load_next(self, after: int, items: Mapping[str, object]) -> tuple[int | None, Checkpoint | None]:
        """The step of the next checkpoint if it has come, and that checkpoint unless it has to be passed over."""
        found = self._next_after(after)
        if found is None:
            return None, None
        step, path = found
        if self._folder.is_awaited(path):
            return None, None
        if self._previous is not None and self._previous != path:
            self._folder.evict(self._previous)
        self._previous = path
        claim(path)
        return step, self._load_unless_overtaken(path, items)

    @contextmanager
    def waiting_out_outages(self) -> Generator[None]:
        """A store that cannot be reached is an error at first, and once it has answered is waited for."""
        try:
            with naming_urls():
                yield
        except MirrorError as error:
            if not self._has_answered:
                raise
            if not self._is_down:
                report(f"{error}; trying on")
            self._is_down = True

    def _next_after(self, after: int) -> tuple[int, Path] | None:
        expected = self._folder.expected_checkpoints(self._state.checkpoints, self._state.void_checkpoints)
        step = min((step for step in expected if step > after), default=None)
        return None if step is None else (step, self._path / expected[step])

    def _load_unless_overtaken(self, path: Path, items: Mapping[str, object]) -> Checkpoint | None:
        """None if the run has deleted the checkpoint, or has taken from it what is to be loaded."""
        try:
            return read_beside_a_job(self._folder, lambda: [path], lambda _: load_into(path, items, trust=self._trust))
        except (CheckpointError, OSError):
            if path.exists() and not _has_lost_any(path, items):
                raise
        what = "slimmed" if path.exists() else "deleted"
        report(with_urls(f"{path} was {what} before its turn; a larger `checkpoints.pending` keeps more"))
        return None


def _has_lost_any(checkpoint: Path, names: Collection[str]) -> bool:
    manifest = Manifest.read(checkpoint)
    # A framework's save that is slim still has its weights, so there `model` is lost only with the whole item.
    has_lost_model = manifest.is_slim and MODEL in names and manifest.item_called(MODEL) is None
    return has_lost_model or any(name in (manifest.dropped or ()) for name in names)
