"""What a mirror means for one job of a run: at its start, at each step, at a stop and at its end."""

import time
import uuid
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from ...common.errors import ConfigError, JournalError, ResultbusError, located, report
from ...common.process import command
from ...common.terminal import showing_progress
from ..base import ResultTracker
from ..events import CheckpointSaved, MirrorUpdated, RunStarted, StepEnded
from ..journal.format import JOURNAL_NAME, end_of_whole_lines, skim
from .client import Bucket
from .layout import Head, MirrorRecord
from .pull import bring_into_line
from .writer import Mirror, sync_mirror

GIVE_UP_SECONDS = 30.0
# The lag is announced in steps of this. Up to one of them is no more than the pause between two commits.
_LAG_SECONDS = 30
_SILENT_WAIT_SECONDS = 10.0


class JobMirror:
    """A job's `FolderCopy`. It takes `url` over for a job that has locked `folder`, and fetches a run to `resume`."""

    def __init__(self, url: str, lease: float, folder: Path, *, resume: bool) -> None:
        self._folder = folder
        with located("mirror"), ExitStack() as undo:
            self._record = MirrorRecord.for_job(folder, url, lease)
            self._mirror = mirror = Mirror(folder, self._record, partial(_admit, folder, resume=resume))
            self._is_open = self._is_whole = True
            undo.callback(self.abandon)
            with showing_progress(f"Fetching {mirror.url}", "write"):
                bring_into_line(folder, mirror.bucket, mirror.head)
            undo.pop_all()
        self.run_id = mirror.head.run_id
        """The id that the bucket has for the run, even if a job died before any of its journal got there."""
        self._finished_at = 0
        self._announced: tuple[int | None, int] = (None, 0)

    def why_superseded(self) -> str | None:
        """If the run has gone on elsewhere, so that this job must stop, a sentence that says so."""
        successor = self._mirror.successor
        if successor is None:
            return None
        return f"While this job gave no sign of life, {successor} has taken over the run in {self._mirror.url}."

    def follow(self, run: ResultTracker, expect_upload: Callable[[float], object]) -> None:
        """Begin to copy the folder. `run` is told how far that is, and `expect_upload` how long a checkpoint takes."""
        self._mirror.follow()
        for kind in (StepEnded, CheckpointSaved):  # In the loop's own time, so that no log call pays for it.
            run.bus.subscribe(lambda _: self._announce(run, expect_upload), kind)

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
        """Let the bucket go after a failed start. It is harmless after :meth:`finish`."""
        if self._is_open:
            self._is_open = self._is_whole = False
            try:
                self._mirror.release()
            finally:
                self._mirror.close()

    def views(self) -> list[tuple[str, str]]:
        return [("Mirror", self._mirror.url)]

    def _announce(self, run: ResultTracker, expect_upload: Callable[[float], object]) -> None:
        if not self._is_open:
            return
        seconds, step = self._mirror.seconds_behind, self._mirror.newest_step
        if (standing := (step, int(seconds // _LAG_SECONDS))) != self._announced:
            self._announced = standing
            expect_upload(self._mirror.upload_seconds)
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
