"""Writing a run folder's copy in a bucket, from taking it over to letting it go, for a job or after one."""

import itertools
import uuid
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Literal

from ...common.anchor import Following, anchor_of
from ...common.durations import countdown
from ...common.errors import ConfigError, ResultbusError
from ..delivery.worker import Delivery
from ..journal.folder import FolderInUseError, RunFolder
from ..journal.format import JOURNAL_NAME
from .client import Bucket, checked_url
from .commits import Committer
from .layout import Head, MirrorRecord, read_head
from .lease import Claim, LastWordsError, Lease, await_turn
from .pull import JournalCopy
from .push import Uploader

__all__ = ["GIVE_UP_SECONDS", "MirrorRecord", "MirrorWriter", "sync_mirror"]

GIVE_UP_SECONDS = 30.0
_SECOND_CHANCE_SECONDS = 3.0
_MOST_TRIES_TO_TAKE_OVER = 20
_COMMITS_PER_LEASE = 4
_MOST_SECONDS_BETWEEN_COMMITS = 10.0

Outcome = Literal["up to date", "incomplete", "in use", "ahead"]


class _BucketIsAheadError(Exception):
    """A later job has gone on from all that the folder has."""


def sync_mirror(
    folder: Path, record: MirrorRecord, give_up_after: float, progress: Callable[[float], object] = id
) -> Outcome:
    """Copy what the bucket lacks, unless a job is running in the folder. It never replaces another job's work.

    `progress` gets the share that is done of the upload under way. Raises `ConfigError` if the two have gone different
    ways or another job is writing there, and `MirrorError`.
    """

    def admit(bucket: Bucket, head: Head | None) -> str:
        relation = JournalCopy(folder / JOURNAL_NAME).compared_with(bucket, head) if head else "has it all"
        if relation == "behind":
            raise _BucketIsAheadError
        if relation == "diverged":
            raise ConfigError(f"{bucket.url} holds another run, or another job has gone on there; it is left as it is")
        return run_id

    checked_url(record.url)
    with ExitStack() as held:
        try:
            started = held.enter_context(RunFolder.open(folder)).state.started
        except FolderInUseError:
            return "in use"
        if started is None:
            return "up to date"
        run_id = started.id
        mirror = held.enter_context(closing(MirrorWriter(folder, record, uuid.uuid4().hex, lambda: False)))
        try:
            mirror.take_over(admit)
        except _BucketIsAheadError:
            return "ahead"
        mirror.follow()
        meter = mirror.uploader.meter
        is_whole = mirror.wait_while_progress(give_up_after, lambda: progress(meter.done / max(meter.total, 1)))
        mirror.release()
        return "up to date" if is_whole else "incomplete"


class MirrorWriter:
    """Holds the lease for a `folder` that is locked, from :meth:`take_over` until :meth:`close`.

    Two threads then :meth:`follow` the folder, each with a client of its own. So a checkpoint that takes an hour to
    send holds up neither the journal nor the lease. `mark` and `is_gone` are those of a `Claim`.
    """

    _folder = Following()

    def __init__(self, folder: Path, record: MirrorRecord, mark: str, is_gone: Callable[[], bool]) -> None:
        self.has_lease = False
        self.seconds_between_commits = min(record.lease / _COMMITS_PER_LEASE, _MOST_SECONDS_BETWEEN_COMMITS)
        self._folder = folder
        self._anchor = anchor_of(folder)
        self._claim = Claim(record.writer(folder), mark, is_gone)
        self._commits, self._uploads = Bucket(record.url), Bucket(record.url)
        self._deliveries: list[Delivery] = []
        self._gave_up_at: str | None = None
        """The head's nonce when a wait last failed. It changes with each commit."""

    def take_over(self, admit: Callable[[Bucket, Head | None], str]) -> None:
        """`admit` raises if this head must not be taken over, and otherwise gives the run's id.

        Raises `ConfigError` or `MirrorError`.
        """
        for tries in itertools.count(1):
            found = read_head(self._commits)
            admit(self._commits, found.head if found else None)  # At once, and again if the wait has changed anything.
            found = await_turn(self._commits, found, self._claim.writer)
            run_id = admit(self._commits, found.head if found else None)
            try:
                self.lease = Lease(self._commits, found, self._claim, run_id, probes=tries == 1)
                break
            except LastWordsError:
                if tries == _MOST_TRIES_TO_TAKE_OVER:
                    raise
        self._committer = Committer(self._commits, self.lease, self._folder)
        self.uploader = Uploader(self._uploads, self._committer, self._folder)
        self._deliveries.append(Delivery(self._committer, self.seconds_between_commits, needs_folder=True))
        self.has_lease = True

    @property
    def current_at(self) -> float:
        """The monotonic time up to which a job on another machine would find the run."""
        return min(self._committer.current_at, self.uploader.current_at)

    def follow(self) -> None:
        """Begin to copy the folder, which must have all that the bucket has."""
        self.uploader.release_pins()
        self._committer.is_following = True
        self._deliveries.insert(0, Delivery(self.uploader, needs_folder=True))

    def wait(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds, and say whether the bucket has all that the folder has now."""
        time_left = countdown(timeout)
        arrived = [delivery.wait(time_left()) for delivery in self._deliveries]
        return all(arrived) and not self.uploader.lacks_damaged

    def wait_while_progress(self, give_up_after: float, on_progress: Callable[[], object]) -> bool:
        """Like :meth:`wait`, until there have been `give_up_after` seconds without progress. The newest goes first."""
        self.uploader.gives_way = True
        try:
            self._deliveries[-1].wait(0)  # The journal need not wait for the checkpoints.
            arrived = [self._wait_for(delivery, give_up_after, on_progress) for delivery in self._deliveries]
        finally:
            self.uploader.gives_way = False
        return all(arrived) and not self.uploader.lacks_damaged

    def release(self) -> None:
        """Tell the next job that it need not wait. If that fails, it waits for one lease."""
        for delivery in self._deliveries:
            delivery.close()
        self._uploads.close()
        self._anchor.check()
        if self._anchor.eviction is not None:  # The bucket may have the only checkpoints now, and must not drop them.
            self._committer.is_following = False
        if self._gave_up_at != self.lease.head.nonce:  # Or else the store does not answer, and this would hang too.
            with suppress(ResultbusError, OSError):
                self._committer.release()

    def close(self) -> None:
        """End the threads and their clients. What is under way is cancelled."""
        for delivery in self._deliveries:
            delivery.close()
        self._uploads.close()
        self._commits.close()
        for delivery in self._deliveries:
            delivery.join(_SECOND_CHANCE_SECONDS)
        if self.has_lease:
            self.uploader.release_pins()

    def _wait_for(self, delivery: Delivery, seconds: float, on_progress: Callable[[], object]) -> bool:
        # A preempted job waits at its stop and again at its end, and must not wait long for a dead store each time.
        if self._gave_up_at == self.lease.head.nonce:
            seconds = min(seconds, _SECOND_CHANCE_SECONDS)
        has_arrived = delivery.wait_while_progress(seconds, on_progress)
        if not has_arrived:
            self._gave_up_at = self.lease.head.nonce
        return has_arrived
