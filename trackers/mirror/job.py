"""A job's mirror: the job fetches what the bucket has, and its helper process holds the lease and copies the rest."""

import math
import sys
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ...common.anchor import Following
from ...common.durations import countdown
from ...common.errors import ConfigError, JournalError, ResultbusError, located, report
from ...common.process import command
from ...common.terminal import showing_progress
from ..base import ResultTracker
from ..delivery.commissions import Commission, NoAnswerError
from ..delivery.errands import Errand
from ..delivery.worker import Delivery
from ..events import CheckpointSaved, MirrorUpdated, RunStarted, StepEnded
from ..journal.format import JOURNAL_NAME, end_of_whole_lines, skim
from .client import Bucket, require_client, require_lasting_keys
from .layout import Head, MirrorRecord
from .lease import SupersededError, job_in_words, report_successor
from .pull import bring_into_line
from .writer import GIVE_UP_SECONDS, MirrorWriter, sync_mirror

_SILENT_WAIT_SECONDS = 10.0
_CLOSING_SECONDS = 15.0
# The lag is announced in steps of this. Up to one of them is no more than the pause between two commits.
_LAG_SECONDS = 30


class _Status(NamedTuple):
    """What the `Lease`, the `Uploader` and its `Meter` say. The monotonic clock is the same in all processes."""

    newest_step: int | None
    current_at: float
    longest_seconds: float = 0.0
    lacks_damaged: bool = False
    bytes_done: int = 0
    bytes_total: int = 0
    successor: str | None = None


class JobMirror:
    """A job's `FolderCopy`. It takes `url` over for a job that has locked `folder`, and fetches a run to `resume`."""

    _folder = Following()

    def __init__(self, url: str, lease: float, folder: Path, *, resume: bool) -> None:
        self._url = url
        self._folder = folder
        self._status = _Status(None, time.monotonic())
        require_client()
        with located("mirror"), ExitStack() as undo:
            require_lasting_keys(url)
            self._record = MirrorRecord.for_job(folder, url, lease)
            self._errand = _Mirroring(self._record, uuid.uuid4().hex)
            self._commission = Commission(self._errand, folder, self._note)
            self._is_open = self._is_whole = True
            undo.callback(self.abandon)
            head = self._commission.call(_Mirroring.take_over, resume)
            self._errand.run_id = head.run_id
            with showing_progress(f"Fetching {url}", "write"), Bucket(url) as bucket:
                bring_into_line(folder, bucket, head)
            undo.pop_all()
        self.run_id = head.run_id
        """The id that the bucket has for the run, even if a job died before any of its journal got there."""
        self._finished_at = 0
        self._why_not_whole = ""
        self._announced: tuple[int | None, int] = (None, 0)

    def why_superseded(self) -> str | None:
        """If the run has gone on elsewhere, so that this job must stop, a sentence that says so."""
        successor = self._status.successor
        if successor is None:
            return None
        return f"While this job gave no sign of life, {successor} has taken over the run in {self._url}."

    def follow(self, run: ResultTracker, expect_upload: Callable[[float], object], *, trust: bool) -> None:
        """Begin to copy the folder. `run` is told how far that is, and `expect_upload` how long a checkpoint takes.

        Only with `trust` is a file copied to which a link leads out of a checkpoint.
        """
        self._record.write(self._folder)
        self._errand.trust = trust
        self._commission.tell(_Mirroring.follow, trust)
        for kind in (StepEnded, CheckpointSaved):  # In the loop's own time, so that no log call pays for it.
            run.bus.subscribe(lambda _: self._announce(run, expect_upload), kind)

    def wait(self, timeout: float | None) -> bool:
        if not self._is_open:
            return self._is_whole
        if timeout is None:
            return self._wait_while_progress()
        return self._commission.confirms(_Mirroring.wait, timeout, timeout=timeout)

    def finish(self) -> None:
        if not self._is_whole:
            return
        if self._commission.anchor.eviction is not None:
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
                self._release()
            else:
                self._is_whole = sync_mirror(self._folder, self._record, GIVE_UP_SECONDS) != "incomplete"
        except ResultbusError as error:
            self._why_not_whole = f" ({error})"
        finally:
            self._is_open = False
            self._commission.close(_CLOSING_SECONDS)

    def losses(self) -> list[str]:
        if self._is_whole or not self._finished_at:
            return []
        if (successor := self._status.successor) is not None:
            return [
                f"{successor} has taken over the run in {self._url}. This job's last steps are only in {self._folder}"
            ]
        if self._status.lacks_damaged:
            return [f"{self._url} lacks a damaged checkpoint. See: {command('resultbus', 'verify', str(self._folder))}"]
        step = self._status.newest_step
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
                self._release()
            finally:
                self._commission.close(_CLOSING_SECONDS)

    def views(self) -> list[tuple[str, str]]:
        return [("Mirror", self._url)]

    def _note(self, status: _Status | None) -> None:
        if status is not None and status.current_at:
            self._status = status
        elif status is not None:
            self._status = self._status._replace(successor=status.successor)

    def _release(self) -> None:
        with suppress(NoAnswerError):  # The next job then waits for one lease.
            self._commission.call(_Mirroring.release)

    def _announce(self, run: ResultTracker, expect_upload: Callable[[float], object]) -> None:
        if not self._is_open:
            return
        lag = int(max(time.monotonic() - self._status.current_at, 0) // _LAG_SECONDS) * _LAG_SECONDS
        step = self._status.newest_step
        if (step, lag) != self._announced:
            self._announced = step, lag
            expect_upload(self._status.longest_seconds)
            run.emit(MirrorUpdated(step, lag))

    def _wait_while_progress(self) -> bool:
        """A terminal gets a line with the bytes so far. A log file gets one message, so that nobody kills the job."""
        say_at = time.monotonic() + _SILENT_WAIT_SECONDS

        def bytes_so_far() -> tuple[int, int]:
            return self._status.bytes_done, self._status.bytes_total

        def say_once() -> None:
            nonlocal say_at
            if time.monotonic() > say_at and self._status.bytes_total:
                from rich.filesize import decimal  # Imported late, to keep `import resultbus.training` quick.

                say_at = math.inf
                done, total = map(decimal, bytes_so_far())
                report(f"waiting for {self._url}, which has {done} of {total}")

        with showing_progress(f"Copying to {self._url}", bytes_so_far):
            return self._commission.confirms(_Mirroring.wait_while_progress, while_waiting=say_once)


@dataclass
class _Mirroring(Errand[_Status | None]):
    """The job notes the `run_id` once the lease is taken, and `trust` once the folder is to be followed."""

    record: MirrorRecord
    mark: str
    run_id: str | None = None
    trust: bool | None = None
    _folder = Following()

    def begin(self, folder: Path, job_is_gone: threading.Event) -> None:
        self._folder = folder
        self._job_is_gone = job_is_gone
        self._writer = MirrorWriter(folder, self.record, self.mark, job_is_gone.is_set)
        self._is_following = False
        self._following = threading.Lock()
        self._successor: str | None = None
        self._comeback: Delivery | None = None
        if self.run_id is not None:
            comeback = _Comeback(folder, self.record.url, self._take_over_again)
            self._comeback = Delivery(comeback, self._writer.seconds_between_commits, needs_folder=True)

    def status(self) -> _Status | None:
        writer = self._writer
        if not writer.has_lease:
            return _Status(None, 0.0, successor=self._successor) if self._successor else None
        uploader, meter = writer.uploader, writer.uploader.meter
        uploads = uploader.longest_seconds, uploader.lacks_damaged, meter.done, meter.total
        return _Status(uploader.newest_step, writer.current_at, *uploads, writer.lease.successor)

    def take_over(self, resume: bool) -> Head:
        self._writer.take_over(partial(_admit, self._folder, resume=resume))
        return self._writer.lease.head

    def follow(self, trust: bool | None) -> None:
        with self._following:
            self.trust = self.trust if trust is None else trust
            if self.trust is not None and self._writer.has_lease and not self._is_following:
                self._is_following = True
                self._writer.uploader.follows_links_out = self.trust
                self._writer.follow()

    def wait(self, timeout: float) -> bool:
        time_left = countdown(timeout)
        return (self._comeback is None or self._comeback.wait(timeout)) and self._writer.wait(time_left())

    def wait_while_progress(self) -> bool:
        is_back = self._comeback is None or self._comeback.wait(GIVE_UP_SECONDS)
        return is_back and self._writer.wait_while_progress(GIVE_UP_SECONDS, lambda: None)

    def release(self) -> None:
        if self._comeback is not None:
            self._comeback.wait(_SILENT_WAIT_SECONDS)
        if self._writer.has_lease:
            self._writer.release()

    def carry_on_alone(self) -> None:
        if self.trust is not None:
            self.wait_while_progress()

    def knows_of_successor(self) -> bool:
        status = self.status()
        return status is not None and status.successor is not None

    def close(self) -> None:
        if self._comeback is not None:
            self._comeback.close()
        if self._job_is_gone.is_set() and self._writer.has_lease:
            self._writer.release()
        self._writer.close()

    def _take_over_again(self) -> None:
        """From an earlier helper of this job. If any other has written since, the run has gone on without this job."""

        def admit(bucket: Bucket, head: Head | None) -> str:
            if head is not None and not head.nonce.startswith(self.mark):
                self._successor = job_in_words(head.writer)
                report_successor(self._successor, bucket.url)
                raise SupersededError
            return str(self.run_id)

        if self._successor is not None:
            raise SupersededError
        self._writer.take_over(admit)
        self.follow(None)


class _Comeback:
    """Lets a `Delivery` try to `take_over` until that succeeds, and then counts as having delivered everything."""

    busy_until = 0.0
    journal = Following()

    def __init__(self, folder: Path, url: str, take_over: Callable[[], None]) -> None:
        self.journal = folder / JOURNAL_NAME
        self.delivered = 0
        self._url = url
        self._take_over = take_over

    def __str__(self) -> str:
        return self._url

    def advance(self) -> bool:
        if not self.delivered:
            self._take_over()
            self.delivered = sys.maxsize
        return False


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
