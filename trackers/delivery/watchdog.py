"""The errand that tells of a job which hangs. From its first look on, it needs nothing of that job."""

import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from ..events import AlertRaised
from ..journal.format import JOURNAL_NAME
from ..journal.stalls import LOOKS_PER_LIMIT, Progress, Silence, latest_progress, stall_alert, step_of
from .errands import Errand, found_in_helper, jobs_stderr

_LONGEST_REST_SECONDS = 1.0


@dataclass
class Watchdog(Errand[AlertRaised | None]):
    """Tells when the journal of the run `run_id` shows no progress for `limit` seconds. Its status is what it `told`.

    That goes to the job's stderr, and to the run's other errands. The journal is the job's alone to write.
    """

    run_id: str
    name: str
    limit: float | None = None
    told: AlertRaised | None = None

    def begin(self, folder: Path, job_is_gone: threading.Event) -> None:
        self._job_is_gone = job_is_gone
        self._is_closed = False
        self._progress: Progress | None = None
        # It stays open, since only the job can say where its folder has been moved.
        journal = (folder / JOURNAL_NAME).open("rb", buffering=0)
        # Two threads, since the job may well hang on a file system that does not answer.
        threading.Thread(target=self._read, args=[journal], daemon=True).start()
        threading.Thread(target=self._keep_time, daemon=True).start()

    def status(self) -> AlertRaised | None:
        return self.told

    def set_limit(self, limit: float | None) -> None:
        self.limit = limit

    def carry_on_alone(self) -> None:
        pass

    def close(self) -> None:
        self._is_closed = True

    def _rest(self) -> bool:
        """Wait until the next look, and say whether there is to be one."""
        limit = self.limit
        seconds = min(_LONGEST_REST_SECONDS, limit / LOOKS_PER_LIMIT) if limit else _LONGEST_REST_SECONDS / 5
        return not self._job_is_gone.wait(seconds) and not self._is_closed

    def _read(self, journal: BinaryIO) -> None:
        position = 0
        with journal:
            while self._rest():
                with suppress(OSError):
                    size = os.fstat(journal.fileno()).st_size
                    self._progress = latest_progress(journal, position, size) or self._progress
                    position = size

    def _keep_time(self) -> None:
        progress, silence = None, Silence(time.monotonic())
        while self._rest():
            limit = self.limit
            if self._progress is not progress:
                progress, silence = self._progress, Silence(time.monotonic())
            elif silence.is_over(limit, time.monotonic()) and progress and limit:
                is_news = self.told is None or self.told.time < progress.time
                if is_news:
                    self._tell(replace(stall_alert(step_of(progress), silence.seconds, limit), is_told=True))

    def _tell(self, alert: AlertRaised) -> None:
        self.told = alert
        found_in_helper.send(self.run_id, event=alert)
        jobs_stderr.say(f"{self.name}: {alert.in_words()}")  # Last, since a full pipe may be why the job hangs.
