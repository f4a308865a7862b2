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
from ..listeners.series import Series
from ..policies.base import ComparesWithSiblings
from ..policies.offline.tracks import CountedValues, replaced_by
from ..policies.stoppers.rivals import Entrant, Marks, Rivalry, planned_steps
from ..trackers.base import ResultTracker
from ..trackers.events import (
    LoopStarted,
    MediaLogged,
    MetricsLogged,
    MonitorUpdated,
    ParamsLogged,
    SiblingsSeen,
    StepEnded,
)
from ..trackers.journal.format import JOURNAL_NAME
from ..trackers.journal.summary import glance
from ..trackers.journal.sweep import sweep_of

_SHORTEST_REST_SECONDS = 0.1
# The thread's computing holds the GIL, so after its first round it takes no more than this share of the time.
_CPU_SHARE = 0.01
_WAIT_AT_START_SECONDS = 2.0
_UNNEEDED_EVENTS = (StepEnded, MonitorUpdated, MediaLogged)


class Lookout:
    """A thread that knows how the siblings of the `run` in `folder` stood at each rung, until :meth:`close`.

    The loop never waits: if it gets to a rung before all have been read once, the stopper hears of them later.
    """

    def __init__(self, run: ResultTracker, folder: Path, stopper: ComparesWithSiblings) -> None:
        self._run = run
        self._folder = folder.resolve()
        self._state = glance(folder / JOURNAL_NAME).state
        self._state.note(LoopStarted(1, None))  # The run as it is once this job trains.
        for kind in (ParamsLogged, LoopStarted):
            run.bus.subscribe(self._state.note, kind)
        self._sweep = sweep_of(folder, self._state)
        self._rivalry = Rivalry(stopper, self._state.params)
        self._own = self._own_entrant()
        self._top = Path(self._sweep.folder if stopper.siblings is None else stopper.siblings).resolve()
        self._siblings: dict[Path, _Sibling] = {}
        self._known: list[tuple[Entrant, Marks]] = []
        self._has_looked = False
        self._has_read_all = threading.Event()
        self._closed = threading.Event()
        if not self._top.is_dir():
            report(f"the folder of the run's `siblings`, {self._top}, does not exist, so far")
        stopper.look_with(self._look)
        threading.Thread(target=self._work, name="resultbus-siblings", daemon=True).start()
        self._has_read_all.wait(_WAIT_AT_START_SECONDS)

    def close(self) -> None:
        """Stop reading, and say so if the run has had no rival, unless it is simply the first."""
        is_alone = not self._known
        self._closed.set()
        if not self._has_looked or self._rivalry.has_met_rival:
            return
        if any(type(event) is SiblingsSeen and event.values for event in self._run.past_events()):
            return
        self._rivalry.report_if_alone()
        if is_alone and self._rivalry.stopper.siblings is None and (cousin := self._lone_cousin()):
            advice = f"If {cousin} is of the same sweep, set `siblings: {self._top.parent}`"
            report(f"halving had no rival for this run, which is alone in {self._top}. {advice}")

    def _lone_cousin(self) -> Path | None:
        """A run of the same script that is alone in the next folder, as if each job had one of its own."""
        with suppress(OSError, ResultbusError):
            for folder in subfolders(self._top.parent) if self._top != Path.cwd() else ():
                cousin = folder / self._folder.name
                if cousin != self._folder and has_journal(cousin) and sum(map(has_journal, subfolders(folder))) == 1:
                    sweep = sweep_of(cousin, glance(cousin / JOURNAL_NAME).state)
                    if (sweep.script, sweep.monitor) == (self._sweep.script, self._sweep.monitor):
                        return cousin
        return None

    def _own_entrant(self) -> Entrant:
        return self._rivalry.entrant(self._sweep, self._state, self._rivalry.planned_steps)

    def _look(self, rung: float, step: int) -> None:
        if self._has_read_all.is_set():
            self._has_looked = True
            others = [(entrant, marks.get(rung)) for entrant, marks in self._known]
            self._run.emit(self._rivalry.sighting(self._own_entrant(), others, rung, step))

    def _work(self) -> None:
        report_failure = FailureReporter("Reading the run's siblings")
        rest = 0.0
        while not self._closed.wait(rest):
            began = time.thread_time()
            try:
                self._known = self._read_all()
            except Exception as error:
                report_failure(error)
            cost = time.thread_time() - began if self._has_read_all.is_set() else 0.0
            self._has_read_all.set()
            rest = max(cost / _CPU_SHARE, _SHORTEST_REST_SECONDS)

    def _read_all(self) -> list[tuple[Entrant, Marks]]:
        is_flat = self._rivalry.stopper.siblings is None and self._top == self._folder.parent
        by_run: dict[object, tuple[Entrant, Marks]] = {}  # A copy of a run, or a link to it, counts once.
        for folder in filter(has_journal, subfolders(self._top)) if is_flat else run_folders(self._top):
            if self._closed.is_set():
                break
            if folder not in self._siblings:
                self._siblings[folder] = _Sibling(folder, self._rivalry)
            sibling = self._siblings[folder]
            with suppress(OSError, ResultbusError):  # One that is damaged, or has just been deleted, is no rival.
                if folder != self._folder and (seen := sibling.update(self._own)):
                    by_run.setdefault(sibling.id, seen)
        by_run.pop(self._state.started and self._state.started.id, None)
        return list(by_run.values())


class _Sibling:
    """Follows one journal. Of a run whose job has ended it keeps only the marks, so a large sweep takes no memory."""

    def __init__(self, folder: Path, rivalry: Rivalry) -> None:
        self.id: str | None = None
        self._journal = folder / JOURNAL_NAME
        self._rivalry = rivalry
        self._selection = rivalry.stopper.listener.selection
        self._size = -1
        self._seen: tuple[Entrant, Marks] | None = None
        self._reading: tuple[JournalReader, CountedValues[None], Series] | None = None

    def update(self, own: Entrant) -> tuple[Entrant, Marks] | None:
        """What it is by now, with its marks if it is of the sweep of `own`. None while it is still starting."""
        size = os.stat(self._journal).st_size  # noqa: PTH116 - pathlib is slow
        if size != self._size:
            seen = glance(self._journal)
            state = seen.state
            self._seen = None
            if state.started is not None and state.experiment is not None and state.config:
                planned = planned_steps(state, seen.step)
                entrant = self._rivalry.entrant(sweep_of(self._journal.parent, state), state, planned)
                marks = self._rivalry.marks_of(self._read_on(), planned) if entrant.sweep == own.sweep else {}
                self.id, self._seen = state.started.id, (entrant, marks)
            self._size = size
        return self._seen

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
