"""Writing a run folder's copy in a bucket, from taking it over to letting it go, for a job or `resultbus sync`."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Literal

from ...common.durations import countdown
from ...common.errors import ConfigError, ResultbusError
from ..delivery.worker import Delivery
from ..journal.folder import FolderInUseError, RunFolder
from ..journal.format import JOURNAL_NAME
from .client import Bucket, checked_url
from .layout import Head, MirrorRecord, read_head
from .lease import Committer, Lease, await_turn
from .pull import JournalCopy
from .push import Meter, Uploader

_COMMITS_PER_LEASE = 4
_MOST_SECONDS_BETWEEN_COMMITS = 10.0
_SECOND_CHANCE_SECONDS = 3.0

Admission = Callable[[Bucket, Head | None], str]
"""Raises if a job must not take over this head. Otherwise it gives the run's id."""


class Mirror:
    """Takes the lease for a `folder` whose lock this process holds, and renews it until :meth:`close`.

    Two threads then :meth:`follow` the folder, each with a client of its own. So a checkpoint that takes an hour to
    send holds up neither the journal nor the lease. Raises `ConfigError` or `MirrorError`.
    """

    def __init__(self, folder: Path, record: MirrorRecord, admit: Admission) -> None:
        self.url = record.url
        self._folder = folder
        self._record = record
        self._deliveries: list[Delivery] = []
        self._gave_up_at: str | None = None
        with ExitStack() as self._held:
            commits, self.bucket = (self._held.enter_context(Bucket(record.url)) for _ in range(2))
            writer, found = record.writer(folder), read_head(commits)
            admit(commits, found and found.head)  # At once, and again if the wait has changed anything.
            found = await_turn(commits, found, writer)
            self._lease = Lease(commits, found, writer, admit(commits, found and found.head))
            self._committer = Committer(commits, self._lease, folder)
            self._uploader = Uploader(self.bucket, self._committer, folder)
            every = min(record.lease / _COMMITS_PER_LEASE, _MOST_SECONDS_BETWEEN_COMMITS)
            self._deliveries.append(Delivery(self._committer, every))
            self._held = self._held.pop_all()

    @property
    def head(self) -> Head:
        """What the bucket is known to hold."""
        return self._lease.head

    @property
    def newest_step(self) -> int | None:
        """The step from which a job on another machine would go on. It is quick, however many checkpoints there are."""
        return self._uploader.newest_step

    @property
    def successor(self) -> str | None:
        """Words for the job that has taken the bucket over, if one has."""
        return self._lease.successor

    @property
    def seconds_behind(self) -> float:
        """How much of the run a job on another machine would not find."""
        return time.monotonic() - min(self._committer.current_at, self._uploader.current_at)

    @property
    def upload_seconds(self) -> float:
        """The longest that a new checkpoint has taken to reach the bucket."""
        return self._uploader.longest_seconds

    @property
    def meter(self) -> Meter:
        return self._uploader.meter

    def follow(self) -> None:
        """Begin to copy the folder, which must have all that the bucket has. `bucket` is then no longer free to use."""
        self._record.write(self._folder)
        self._uploader.release_pins()
        self._committer.is_following = True
        self._deliveries.insert(0, Delivery(self._uploader))

    def wait(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds, and say whether the bucket has all that the folder has now."""
        time_left = countdown(timeout)
        arrived = [delivery.wait(time_left()) for delivery in self._deliveries]
        return all(arrived) and not self._uploader.lacks_damaged

    def wait_while_progress(self, give_up_after: float, on_progress: Callable[[], object] = lambda: None) -> bool:
        """Like :meth:`wait`, until there have been `give_up_after` seconds without progress. The newest goes first."""
        self._uploader.gives_way = True
        try:
            self._deliveries[-1].wait(0)  # The journal need not wait for the checkpoints.
            arrived = [self._wait_for(delivery, give_up_after, on_progress) for delivery in self._deliveries]
        finally:
            self._uploader.gives_way = False
        return all(arrived) and not self._uploader.lacks_damaged

    def release(self) -> None:
        """Tell the next job that it need not wait. If that fails, it waits for one lease."""
        for delivery in self._deliveries:
            delivery.close()
        self.bucket.close()
        if self._gave_up_at != self._progress():  # Or else the store does not answer, and this would hang too.
            with suppress(ResultbusError, OSError):
                self._committer.release()

    def close(self) -> None:
        """End the threads and their clients. What is under way is cancelled."""
        for delivery in self._deliveries:
            delivery.close()
        self._held.close()
        for delivery in self._deliveries:
            delivery.join(_SECOND_CHANCE_SECONDS)
        self._uploader.release_pins()

    def _wait_for(self, delivery: Delivery, seconds: float, on_progress: Callable[[], object]) -> bool:
        # A preempted job waits at its stop and again at its end, and must not wait long for a dead store each time.
        if self._gave_up_at == self._progress():
            seconds = min(seconds, _SECOND_CHANCE_SECONDS)
        if not (has_arrived := delivery.wait_while_progress(seconds, on_progress)):
            self._gave_up_at = self._progress()
        return has_arrived

    def _progress(self) -> str:
        """It changes with each commit."""
        return self.head.nonce


Outcome = Literal["up to date", "incomplete", "in use", "ahead"]


class _BucketIsAheadError(Exception):
    """A later job has gone on from all that the folder has."""


def sync_mirror(
    folder: Path, record: MirrorRecord, give_up_after: float, on_progress: Callable[[Meter], object] = id
) -> Outcome:
    """Copy what the bucket lacks, unless a job is running in the folder. It never replaces another job's work.

    Raises `ConfigError` if the two have gone different ways or another job is writing there, and `MirrorError`.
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
        try:
            mirror = held.enter_context(closing(Mirror(folder, record, admit)))
        except _BucketIsAheadError:
            return "ahead"
        mirror.follow()
        is_whole = mirror.wait_while_progress(give_up_after, lambda: on_progress(mirror.meter))
        mirror.release()
        return "up to date" if is_whole else "incomplete"
