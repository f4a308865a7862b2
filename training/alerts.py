"""A run's alerts. They stand beside its loop on rank 0: they hear its bus, and put what they find onto it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..common.errors import report
from ..common.process import short_path
from ..policies.alerts import Episodes
from ..policies.base import listeners_of
from ..policies.stoppers.stall import NoticesSilence, Pace
from ..trackers.base import ResultTracker
from ..trackers.delivery.commissions import Commission, NoAnswerError
from ..trackers.delivery.watchdog import Watchdog
from ..trackers.events import (
    AlertEnded,
    AlertRaised,
    Event,
    LoopEnded,
    MetricsLogged,
    PaceMeasured,
    RolledBack,
    RunRewound,
    RunStarted,
    StepEnded,
    SteppedBack,
)
from ..trackers.journal.format import skim
from ..trackers.journal.stalls import is_progress
from .checkpoints.lineage import Lineage
from .loop import Loop, Phase
from .run import Run

_HELPER_SECONDS = 10.0
# The announced limit of a silence is renewed once it is off by this share.
_LEAST_CHANGE = 0.1


def follow_alerts(run: Run[Any], loop: Loop, started: RunStarted, earlier: Lineage | None) -> None:
    """Have the config's alerts tell from now on. `earlier` is what the jobs before this one have left."""
    stoppers = loop.policies.alerts
    episodes = Episodes(stoppers)
    if earlier is not None and earlier.state.alerts:
        episodes.recall(earlier.state.alerts | earlier.state.ended_alerts, _furthest_step(earlier.journal))
        episodes.resume(earlier.resumed.step or 0)
    _ask_at_each_step(run, loop, episodes, stoppers)
    for stopper in stoppers:
        if isinstance(stopper, NoticesSilence):
            pace = stopper.new_pace()
            pace.note(started, started.time)
            pace.longest_pause = earlier.state.pace.longest_pause if earlier and earlier.state.pace else 0.0
            monitor = loop.policies.monitor_view
            pace.awaited_key = monitor.selection.key if monitor and monitor.last is None else None
            run.held.callback(_StallWatch(run, pace, Watchdog(started.id, short_path(run.dir)), run.dir).close)


def _ask_at_each_step(run: ResultTracker, loop: Loop, episodes: Episodes, stoppers: Sequence[Any]) -> None:
    keys = {listener.selection.key for listener in listeners_of(stoppers)}

    def ask(event: StepEnded | LoopEnded) -> None:
        if event.step is not None and not (type(event) is LoopEnded and event.is_cut_short):
            for change in episodes.ask(event.step):
                run.emit(change)

    def ask_without_a_loop(event: MetricsLogged) -> None:
        """A script may only log, and never end a step."""
        if loop.phase is not Phase.NEW:
            subscription.unsubscribe()
        elif not keys or not keys.isdisjoint(event.metrics):
            for change in episodes.ask(event.step, is_of_loop=False):
                run.emit(change)

    subscription = run.bus.subscribe(ask_without_a_loop, MetricsLogged)
    run.bus.subscribe(ask, StepEnded)
    run.bus.subscribe(ask, LoopEnded)
    run.bus.subscribe(lambda event: episodes.go_back(event.step), SteppedBack)
    run.bus.subscribe(lambda _: episodes.roll_back(), RolledBack)


def _furthest_step(journal: Path) -> int:
    """That of any job, void or not, since the run last chose to go back."""
    step = 0
    for event, _ in skim(journal, latest=[StepEnded]):
        if type(event) is StepEnded:
            step = max(step, event.step)
        elif isinstance(event, SteppedBack | RunRewound):
            step = event.step
    return step


class _StallWatch:
    """Says how long the job may be silent: in its journal, and to the `watchdog` in the helper process.

    If that has told of a stall and the job then wakes, the stall goes into the journal too.
    """

    def __init__(self, run: ResultTracker, pace: Pace, watchdog: Watchdog, folder: Path) -> None:
        self._run = run
        self._pace = pace
        self._watchdog = watchdog
        self._journalled: AlertRaised | None = None
        self._commission = Commission(watchdog, folder, self._note_told)
        self._subscription = run.bus.subscribe(self._hear)

    def close(self) -> None:
        self._subscription.unsubscribe()
        self._commission.close(timeout=0)

    def _note_told(self, alert: AlertRaised | None) -> None:
        self._watchdog.told = alert

    def _hear(self, event: Event) -> None:
        pace, watchdog = self._pace, self._watchdog
        if type(event) in (AlertRaised, AlertEnded, PaceMeasured):
            return
        limit, since = watchdog.limit, pace.progress_time
        is_late = limit is not None and since is not None and event.time - since > limit
        if is_late and (is_progress(event) or type(event) is LoopEnded):
            self._await_helper()  # Only it knows whether the job has hung, or the whole machine has slept.
        told = watchdog.told
        has_hung = told is not None and told != self._journalled
        pace.note(event, event.time, has_slept=is_late and not has_hung)
        if told is not None and has_hung and (is_progress(event) or pace.limit is None):
            self._journalled = told
            self._run.emit(told)
            self._run.emit(AlertEnded(pace.step, told.rule))
        if pace.limit != limit and not (limit and pace.limit and abs(pace.limit / limit - 1) < _LEAST_CHANGE):
            self._announce(pace.limit)

    def _announce(self, limit: float | None) -> None:
        is_first = self._watchdog.limit is None
        self._watchdog.limit = limit
        self._commission.tell(Watchdog.set_limit, limit)
        self._run.emit(PaceMeasured(limit, self._pace.longest_pause))
        if is_first:  # The helper begins an errand with a question, which a job that hangs could not answer.
            self._await_helper()

    def _await_helper(self) -> None:
        try:
            self._commission.call(Watchdog.status, timeout=_HELPER_SECONDS)
        except (NoAnswerError, OSError) as error:
            report(f"a stall may go untold: {error}")
