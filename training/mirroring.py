"""What a mirror means for one job of a run: at its start, at each step, at a stop and at its end."""

import time
import uuid
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import cast

from ..common.errors import ConfigError, JournalError, ResultbusError, located, report
from ..common.process import command
from ..common.terminal import showing_progress
from ..policies.base import Stop, Stopper
from ..trackers.base import ResultTracker
from ..trackers.events import SUPERSEDED, CheckpointSaved, MirrorUpdated, RunStarted, StepEnded
from ..trackers.journal.format import JOURNAL_NAME, end_of_whole_lines, skim
from ..trackers.mirror.client import Bucket
from ..trackers.mirror.layout import Head, MirrorRecord
from ..trackers.mirror.pull import bring_into_line
from ..trackers.mirror.writer import Mirror, sync_mirror
from .config.models import MirrorConfig
from .timekeeping import Timekeeper

GIVE_UP_SECONDS = 30.0
# The lag is announced in steps of this. Up to one of them is no more than the pause between two commits.
_LAG_SECONDS = 30
_SILENT_WAIT_SECONDS = 10.0


class JobMirror:
    """What a run asks of its mirror. This class is for a job without one, as is each rank but the first."""

    run_id: str | None = None
    """The id that the bucket has for the run, even if a job died before any of its journal got there."""
    stoppers: tuple[Stopper, ...] = ()

    def follow(self, run: ResultTracker, timekeeper: Timekeeper) -> None:
        """Begin to copy the run folder, and to tell `run` how far that is."""

    def wait(self, timeout: float | None) -> bool:
        """Say whether the bucket has everything after `timeout` seconds, or for None once it makes no progress."""
        return True

    def finish(self) -> None:
        """At the end of the run, and after each event that comes later: wait for the bucket, and let it go."""

    def abandon(self) -> None:
        """Let the bucket go after a failed start. It is harmless after :meth:`finish`."""

    def views(self) -> list[tuple[str, str]]:
        return []


class ActiveJobMirror(JobMirror):
    """Takes the bucket over for a job that has locked `folder`, and fetches the run if it is to `resume`."""

    def __init__(self, config: MirrorConfig, folder: Path, *, resume: bool) -> None:
        self._folder, lease = folder, cast("float", config.lease)
        with located("mirror"), ExitStack() as undo:
            self._record = MirrorRecord.for_job(folder, config.url_for(folder), lease)
            self._mirror = mirror = Mirror(folder, self._record, partial(_admit, folder, resume=resume))
            self._is_open = self._is_whole = True
            undo.callback(self.abandon)
            with showing_progress(f"Fetching {mirror.url}", "write"):
                bring_into_line(folder, mirror.bucket, mirror.head)
            undo.pop_all()
        self.run_id = mirror.head.run_id
        self.stoppers = (_Superseded(mirror),)
        self._finished_at = 0
        self._announced: tuple[int | None, int] = (None, 0)

    def follow(self, run: ResultTracker, timekeeper: Timekeeper) -> None:
        self._mirror.follow()
        for kind in (StepEnded, CheckpointSaved):  # In the loop's own time, so that no log call pays for it.
            run.bus.subscribe(lambda _: self._announce(run, timekeeper), kind)

    def wait(self, timeout: float | None) -> bool:
        if not self._is_open:
            return self._is_whole
        if timeout is not None:
            return self._mirror.wait(timeout)
        with self._showing_the_wait() as on_progress:
            return self._mirror.wait_while_progress(GIVE_UP_SECONDS, on_progress)

    def finish(self) -> None:
        if not self._is_whole or (end := end_of_whole_lines(self._folder / JOURNAL_NAME)) == self._finished_at:
            return
        self._is_whole, self._finished_at = False, end  # Stays so if Ctrl-C ends the wait.
        why = ""
        try:
            if self._is_open:
                self._is_whole = self.wait(None)
                self._mirror.release()
            else:
                self._is_whole = sync_mirror(self._folder, self._record, GIVE_UP_SECONDS) != "incomplete"
        except ResultbusError as error:
            why = f" ({error})"
        finally:
            self._is_open = False
            self._mirror.close()
            if not self._is_whole and self._mirror.successor is None:
                rest = command("resultbus", "sync", str(self._folder))
                report(f"{self._mirror.url} does not have the whole run yet{why}. Copy the rest with: {rest}")

    def abandon(self) -> None:
        if self._is_open:
            self._is_open = self._is_whole = False
            try:
                self._mirror.release()
            finally:
                self._mirror.close()

    def views(self) -> list[tuple[str, str]]:
        return [("Mirror", self._mirror.url)]

    def _announce(self, run: ResultTracker, timekeeper: Timekeeper) -> None:
        if not self._is_open:
            return
        seconds, step = self._mirror.seconds_behind, self._mirror.newest_step
        if (standing := (step, int(seconds // _LAG_SECONDS))) != self._announced:
            self._announced = standing
            timekeeper.expect_upload(self._mirror.upload_seconds)
            run.emit(MirrorUpdated(step, standing[1] * _LAG_SECONDS))

    @contextmanager
    def _showing_the_wait(self) -> Generator[Callable[[], None]]:
        """A terminal gets a line with the bytes so far. A log file gets one message, so that nobody kills the job."""
        meter, due = self._mirror.meter, [time.monotonic() + _SILENT_WAIT_SECONDS]

        def say_once() -> None:
            if due and time.monotonic() > due[0] and meter.total:
                from rich.filesize import decimal  # Imported late, to keep `import resultbus.training` quick.

                due.clear()
                report(f"waiting for {self._mirror.url}, which has {decimal(meter.done)} of {decimal(meter.total)}")

        with showing_progress(f"Copying to {self._mirror.url}", lambda: (meter.done, meter.total)):
            yield say_once


class _Superseded(Stopper):
    """Stops a job whose run has gone on elsewhere. The stop is not resumable, so that no script requeues it."""

    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror

    def __call__(self, step: int | None = None) -> Stop | None:
        if (successor := self._mirror.successor) is None:
            return None
        why = f"While this job gave no sign of life, {successor} has taken over the run in {self._mirror.url}."
        return Stop(step or 0, SUPERSEDED, why)


def _admit(folder: Path, bucket: Bucket, head: Head | None, *, resume: bool) -> str:
    """The id of the run that this job works on. Raises `ConfigError` if the bucket holds another."""
    own_id = _id_of_run_in(folder)
    if head is None or not head.journal:
        return own_id or (head.run_id if head and resume else uuid.uuid4().hex)
    if not resume:
        raise ConfigError(f"{bucket.url} already holds a run; set `resume: true`, or give this run another URL")
    if own_id not in (None, head.run_id):
        raise ConfigError(f"{bucket.url} holds another run than {folder}; give each run its own URL and its own folder")
    return head.run_id


def _id_of_run_in(folder: Path) -> str | None:
    with suppress(OSError, JournalError):  # Resuming says what is wrong with it.
        return next((event.id for event, _ in skim(folder / JOURNAL_NAME) if type(event) is RunStarted), None)
    return None
