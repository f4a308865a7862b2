"""Reading the logs of a run's siblings beside its loop, for a stopper that compares with them."""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from ..common.errors import FailureReporter, ResultbusError, report
from ..listeners.logs.base import Request
from ..listeners.logs.folders import has_journal, run_folders, subfolders
from ..listeners.logs.journal import JournalReader
from ..listeners.selection import MetricSelection
from ..listeners.series import Series
from ..policies.base import ComparesWithSiblings
from ..policies.offline.tracks import CountedValues, replaced_by
from ..policies.stoppers.halving import sighting
from ..trackers.base import ResultTracker
from ..trackers.events import MediaLogged, MetricsLogged, MonitorUpdated, RunStarted, StepEnded
from ..trackers.journal.format import JOURNAL_NAME
from ..trackers.journal.summary import glance

Marks = dict[float, tuple[float, float]]

_SHORTEST_REST_SECONDS = 0.1
# The thread's computing holds the GIL, so after its first round it takes no more than this share of the time.
_CPU_SHARE = 0.01
_WAIT_AT_START_SECONDS = 2.0
_UNNEEDED_EVENTS = (StepEnded, MonitorUpdated, MediaLogged)


class Lookout:
    """A thread that knows how the siblings of `run` stood at each rung, until :meth:`close`.

    A sibling is another run with the same `monitor`. The loop never waits: if it gets to a rung before all have been
    read once, the stopper hears of them at a later step.
    """

    def __init__(
        self, run: ResultTracker, started: RunStarted, monitor: MetricSelection, stopper: ComparesWithSiblings
    ) -> None:
        self._run = run
        self._own_id = started.id
        self._own_folder = started.dir or Path()
        self._monitor = monitor
        self._stopper = stopper
        self._top = None if stopper.siblings is None else Path(stopper.siblings).absolute()
        self._siblings: dict[Path, _Sibling | None] = {}
        self._marks: list[Marks] = []
        self._has_read_all = threading.Event()
        self._closed = threading.Event()
        if self._top is not None and not self._top.is_dir():
            report(f"the folder of the run's `siblings`, {self._top}, does not exist, so far")
        stopper.look_with(self._look)
        threading.Thread(target=self._work, name="resultbus-siblings", daemon=True).start()
        self._has_read_all.wait(_WAIT_AT_START_SECONDS)

    def close(self) -> None:
        self._closed.set()

    def _look(self, rung: float, step: int) -> None:
        if self._has_read_all.is_set():
            marks = [of_one[rung] for of_one in self._marks if rung in of_one]
            self._run.emit(sighting(self._stopper.listener.selection.key, rung, step, marks))

    def _work(self) -> None:
        report_failure = FailureReporter("Reading the run's siblings")
        rest = 0.0
        while not self._closed.wait(rest):
            began = time.thread_time()
            try:
                self._marks = self._read_all()
            except Exception as error:
                report_failure(error)
            cost = time.thread_time() - began if self._has_read_all.is_set() else 0.0
            self._has_read_all.set()
            rest = max(cost / _CPU_SHARE, _SHORTEST_REST_SECONDS)

    def _read_all(self) -> list[Marks]:
        beside = filter(has_journal, subfolders(self._own_folder.parent))
        by_run: dict[str, Marks] = {}  # A copy of a run, or a link to it, counts once.
        for folder in beside if self._top is None else run_folders(self._top):
            with suppress(OSError, ResultbusError):  # One that is damaged, or has just been deleted, is no rival.
                sibling = self._meet(folder)
                if sibling is not None and not self._closed.is_set():
                    by_run[sibling.id] = sibling.marks()
        return list(by_run.values())

    def _meet(self, folder: Path) -> "_Sibling | None":
        if folder not in self._siblings:
            state = glance(folder / JOURNAL_NAME).state
            if state.started is None or not state.config:
                return None  # It is still starting.
            theirs, own = state.monitor, self._monitor
            is_alike = theirs is not None and (theirs.metric, theirs.mode) == (own.key, own.mode)
            is_sibling = is_alike and state.started.id != self._own_id
            self._siblings[folder] = _Sibling(folder, state.started.id, self._stopper) if is_sibling else None
        return self._siblings[folder]


class _Sibling:
    """Follows one journal. Of a run whose job has ended it keeps only the marks, so a large sweep takes no memory."""

    def __init__(self, folder: Path, run_id: str, stopper: ComparesWithSiblings) -> None:
        self.id = run_id
        self._journal = folder / JOURNAL_NAME
        self._stopper = stopper
        self._selection = stopper.listener.selection
        self._size = -1
        self._marks = Marks()
        self._reading: tuple[JournalReader, CountedValues[None], Series] | None = None

    def marks(self) -> Marks:
        size = os.stat(self._journal).st_size  # noqa: PTH116 - pathlib is slow
        if size != self._size:
            self._marks = self._stopper.marks_of(self._read_on())
            self._size = size
        return self._marks

    def _read_on(self) -> Series:
        key = self._selection.key
        if self._reading is None:
            reader = JournalReader(self._journal, Request([key], marks_void=True), _UNNEEDED_EVENTS, key)
            self._reading = (reader, CountedValues[None]([key]), Series(self._selection))
        reader, feed, series = self._reading
        self._reading = None  # After an error, it is read from the start.
        for event in reader.poll(final=False):
            if type(event) is MetricsLogged:
                for step, value, _ in feed.sift(key, event, None):
                    series.add(step, value)
            elif feed.note(event):
                series.clear()
            elif replacement := replaced_by(event, key):
                first_step, points = replacement
                series.drop_from(first_step)
                for step, value in points:
                    series.add(step, value)
        if not feed.state.has_job_ended:
            self._reading = (reader, feed, series)
        return series
