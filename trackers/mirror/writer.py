"""Writing a run folder's copy in a bucket, from taking it over to letting it go, for a job or after one."""

import math
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Literal

from ...common.anchor import Following, anchor_of
from ...common.durations import countdown
from ...common.errors import ConfigError, JournalError, ResultbusError, located, report
from ...common.process import command
from ...common.terminal import showing_progress
from ..base import ResultTracker
from ..delivery.worker import Delivery
from ..events import CheckpointSaved, MirrorUpdated, RunStarted, StepEnded
from ..journal.folder import FolderInUseError, RunFolder
from ..journal.format import JOURNAL_NAME, end_of_whole_lines, skim
from .client import Bucket, checked_url
from .commits import Committer
from .layout import Head, MirrorRecord, read_head
from .lease import Lease, await_turn
from .pull import JournalCopy, bring_into_line
from .push import Uploader

__all__ = ["GIVE_UP_SECONDS", "JobMirror", "MirrorRecord", "sync_mirror"]

GIVE_UP_SECONDS = 30.0
_SECOND_CHANCE_SECONDS = 3.0
_SILENT_WAIT_SECONDS = 10.0
# The lag is announced in steps of this. Up to one of them is no more than the pause between two commits.
_LAG_SECONDS = 30
_COMMITS_PER_LEASE = 4
_MOST_SECONDS_BETWEEN_COMMITS = 10.0

Outcome = Literal["up to date", "incomplete", "in use", "ahead"]


class _BucketIsAheadError(Exception):
    """A later job has gone on from all that the folder has."""


class JobMirror:
    """A job's `FolderCopy`. It takes `url` over for a job that has locked `folder`, and fetches a run to `resume`."""

    _folder = Following()

    def __init__(self, url: str, lease: float, folder: Path, *, resume: bool) -> None:
        self._url = url
        self._folder = folder
        with located("mirror"), ExitStack() as undo:
            self._record = MirrorRecord.for_job(folder, url, lease)
            self._mirror = _Mirror(folder, self._record, partial(_admit, folder, resume=resume))
            self._is_open = self._is_whole = True
            undo.callback(self.abandon)
            with showing_progress(f"Fetching {url}", "write"):
                bring_into_line(folder, self._mirror.bucket, self._mirror.lease.head)
            undo.pop_all()
        self.run_id = self._mirror.lease.head.run_id
        """The id that the bucket has for the run, even if a job died before any of its journal got there."""
        self._finished_at = 0
        self._why_not_whole = ""
        self._announced: tuple[int | None, int] = (None, 0)

    def why_superseded(self) -> str | None:
        """If the run has gone on elsewhere, so that this job must stop, a sentence that says so."""
        successor = self._mirror.lease.successor
        if successor is None:
            return None
        return f"While this job gave no sign of life, {successor} has taken over the run in {self._url}."

    def follow(self, run: ResultTracker, expect_upload: Callable[[float], object], *, trust: bool) -> None:
        """Begin to copy the folder. `run` is told how far that is, and `expect_upload` how long a checkpoint takes.

        Only with `trust` is a file copied to which a link leads out of a checkpoint.
        """
        self._mirror.uploader.follows_links_out = trust
        self._mirror.follow()
        for kind in (StepEnded, CheckpointSaved):  # In the loop's own time, so that no log call pays for it.
            run.bus.subscribe(lambda _: self._announce(run, expect_upload), kind)

    def wait(self, timeout: float | None) -> bool:
        if not self._is_open:
            return self._is_whole
        return self._wait_while_progress() if timeout is None else self._mirror.wait(timeout)

    def finish(self) -> None:
        if not self._is_whole:
            return
        if self._mirror.has_lost_folder:
            self.abandon()
            return
        end = end_of_whole_lines(self._folder / JOURNAL_NAME)
        if end == self._finished_at:
            return
        self._finished_at = end
        self._is_whole = False  # It stays so if Ctrl-C ends the wait.
        try:
            if self._is_open:
                self._is_whole = self.wait(None)
                self._mirror.release()
            else:
                self._is_whole = sync_mirror(self._folder, self._record, GIVE_UP_SECONDS) != "incomplete"
        except ResultbusError as error:
            self._why_not_whole = f" ({error})"
        finally:
            self._is_open = False
            self._mirror.close()

    def losses(self) -> list[str]:
        if self._is_whole or not self._finished_at:
            return []
        if (successor := self._mirror.lease.successor) is not None:
            return [
                f"{successor} has taken over the run in {self._url}. This job's last steps are only in {self._folder}"
            ]
        if self._mirror.uploader.lacks_damaged:
            return [f"{self._url} lacks a damaged checkpoint. See: {command('resultbus', 'verify', str(self._folder))}"]
        step = self._mirror.uploader.newest_step
        has = "It has no checkpoint" if step is None else f"Its newest checkpoint is that of step {step}"
        return [
            f"{self._url} does not have the whole run yet{self._why_not_whole}. {has}. Keep this disk, "
            f"and copy the rest with: {command('resultbus', 'sync', str(self._folder))}"
        ]

    def abandon(self) -> None:
        """Let the bucket go after a failed start. It is harmless after :meth:`finish`."""
        if self._is_open:
            self._is_open = self._is_whole = False
            try:
                self._mirror.release()
            finally:
                self._mirror.close()

    def views(self) -> list[tuple[str, str]]:
        return [("Mirror", self._url)]

    def _announce(self, run: ResultTracker, expect_upload: Callable[[float], object]) -> None:
        if not self._is_open:
            return
        lag = int(self._mirror.seconds_behind // _LAG_SECONDS) * _LAG_SECONDS
        step = self._mirror.uploader.newest_step
        if (step, lag) != self._announced:
            self._announced = step, lag
            expect_upload(self._mirror.uploader.longest_seconds)
            run.emit(MirrorUpdated(step, lag))

    def _wait_while_progress(self) -> bool:
        """A terminal gets a line with the bytes so far. A log file gets one message, so that nobody kills the job."""
        meter = self._mirror.uploader.meter
        say_at = time.monotonic() + _SILENT_WAIT_SECONDS

        def say_once() -> None:
            nonlocal say_at
            if time.monotonic() > say_at and meter.total:
                from rich.filesize import decimal  # Imported late, to keep `import resultbus.training` quick.

                say_at = math.inf
                report(f"waiting for {self._url}, which has {decimal(meter.done)} of {decimal(meter.total)}")

        with showing_progress(f"Copying to {self._url}", lambda: (meter.done, meter.total)):
            return self._mirror.wait_while_progress(GIVE_UP_SECONDS, say_once)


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
        try:
            mirror = held.enter_context(closing(_Mirror(folder, record, admit)))
        except _BucketIsAheadError:
            return "ahead"
        mirror.follow()
        meter = mirror.uploader.meter
        is_whole = mirror.wait_while_progress(give_up_after, lambda: progress(meter.done / max(meter.total, 1)))
        mirror.release()
        return "up to date" if is_whole else "incomplete"


class _Mirror:
    """Takes the lease for a `folder` whose lock this process holds, and renews it until :meth:`close`.

    Two threads then :meth:`follow` the folder, each with a client of its own. So a checkpoint that takes an hour to
    send holds up neither the journal nor the lease. Raises `ConfigError` or `MirrorError`.

    `admit` raises if this head must not be taken over, and otherwise gives the run's id.
    """

    _folder = Following()

    def __init__(self, folder: Path, record: MirrorRecord, admit: Callable[[Bucket, Head | None], str]) -> None:
        self._folder = folder
        self._anchor = anchor_of(folder)
        self._record = record
        self._deliveries: list[Delivery] = []
        self._gave_up_at: str | None = None
        """The head's nonce when a wait last failed. It changes with each commit."""
        with ExitStack() as self._held:
            commits = self._held.enter_context(Bucket(record.url))
            self.bucket = self._held.enter_context(Bucket(record.url))
            writer = record.writer(folder)
            found = read_head(commits)
            admit(commits, found.head if found else None)  # At once, and again if the wait has changed anything.
            found = await_turn(commits, found, writer)
            run_id = admit(commits, found.head if found else None)
            self.lease = Lease(commits, found, writer, run_id)
            self._committer = Committer(commits, self.lease, folder)
            self.uploader = Uploader(self.bucket, self._committer, folder)
            every = min(record.lease / _COMMITS_PER_LEASE, _MOST_SECONDS_BETWEEN_COMMITS)
            self._deliveries.append(Delivery(self._committer, every, needs_folder=True))
            self._held = self._held.pop_all()

    @property
    def seconds_behind(self) -> float:
        """How much of the run a job on another machine would not find."""
        return time.monotonic() - min(self._committer.current_at, self.uploader.current_at)

    @property
    def has_lost_folder(self) -> bool:
        """Then nothing more is copied. The bucket may have the only checkpoints now, and must not drop them too."""
        return self._anchor.eviction is not None

    def follow(self) -> None:
        """Begin to copy the folder, which must have all that the bucket has. `bucket` is then no longer free to use."""
        self._record.write(self._folder)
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
        self.bucket.close()
        if self.has_lost_folder:
            self._committer.is_following = False
        if self._gave_up_at != self.lease.head.nonce:  # Or else the store does not answer, and this would hang too.
            with suppress(ResultbusError, OSError):
                self._committer.release()

    def close(self) -> None:
        """End the threads and their clients. What is under way is cancelled."""
        for delivery in self._deliveries:
            delivery.close()
        self._held.close()
        for delivery in self._deliveries:
            delivery.join(_SECOND_CHANCE_SECONDS)
        self.uploader.release_pins()

    def _wait_for(self, delivery: Delivery, seconds: float, on_progress: Callable[[], object]) -> bool:
        # A preempted job waits at its stop and again at its end, and must not wait long for a dead store each time.
        if self._gave_up_at == self.lease.head.nonce:
            seconds = min(seconds, _SECOND_CHANCE_SECONDS)
        has_arrived = delivery.wait_while_progress(seconds, on_progress)
        if not has_arrived:
            self._gave_up_at = self.lease.head.nonce
        return has_arrived


def _admit(folder: Path, bucket: Bucket, head: Head | None, *, resume: bool) -> str:
    """The id of the run that this job works on. Raises `ConfigError` if the bucket holds another."""
    own_id = _id_of_run_in(folder)
    if head is None or not head.journal:
        if own_id:
            return own_id
        return head.run_id if head and resume else uuid.uuid4().hex
    if not resume:
        raise ConfigError(f"{bucket.url} already holds a run; set `resume: true`, or give this run another URL")
    if own_id not in (None, head.run_id):
        raise ConfigError(f"{bucket.url} holds another run than {folder}; give each run its own URL and its own folder")
    return head.run_id


def _id_of_run_in(folder: Path) -> str | None:
    with suppress(OSError, JournalError):  # Resuming says what is wrong with it.
        return next((event.id for event, _ in skim(folder / JOURNAL_NAME) if type(event) is RunStarted), None)
    return None
