"""A job that has resumed a run and has not trained yet. If it never does, it leaves the run as it was."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from time import time

from ..common.errors import report
from ..trackers.base import ResultTracker
from ..trackers.events import (
    PASSING_REASONS,
    CheckpointRestored,
    CheckpointSaved,
    CheckpointStarted,
    Event,
    FrozenDict,
    LoopEnded,
    LoopStarted,
    MediaLogged,
    MetricsLogged,
    RunEnded,
    RunResumed,
    RunStarted,
    Status,
    is_of_script,
)
from ..trackers.journal.format import read_from
from ..trackers.journal.state import RunState
from ..trackers.journal.void import valid_events
from .host import own_command
from .loop import Loop


class Visit:
    """Follows the job that has just announced `resumed` on `tracker`. `earlier` is the run as it found it."""

    def __init__(
        self, tracker: ResultTracker, loop: Loop, journal: Path, earlier: RunState, resumed: RunResumed
    ) -> None:
        self._journal = journal
        self._end_of_earlier = journal.stat().st_size
        self._tracker = tracker
        self._loop = loop
        self._earlier = earlier
        self._resumed = resumed
        self._on_training: Callable[[], object] = lambda: None
        self._has_trained = False
        self._subscriptions = ExitStack()
        for kind in (LoopStarted, CheckpointStarted, CheckpointSaved):
            self._subscriptions.enter_context(tracker.bus.subscribe(self._hear, kind))

    def once_training(self, call: Callable[[], object]) -> None:
        """Have `call` made when the job begins to train."""
        self._on_training = call

    def follow_values(self) -> None:
        """In a run that only logs, no loop shows that a job trains. It does if it logs a key that the run has.

        If it begins a curve again at its first step, all earlier values are void. Otherwise it adds to them.
        """
        journal = self._journal
        steps: dict[str, tuple[int, int]] = {}
        for event in valid_events(read_from(journal, 0), self._earlier.voids_in(journal)):
            if type(event) is MetricsLogged:
                for key in filter(is_of_script, event.metrics):
                    steps[key] = steps.get(key, (event.step,))[0], event.step
        tracker, hold_back = self._tracker, self._tracker.hold_back

        def confirm_first(values: FrozenDict[float], step: int | None) -> FrozenDict[float]:
            known = [] if self._has_trained else [steps[key] for key in values if key in steps]
            starts_over = any(first < last and (step or 0) <= first for first, last in known)
            if starts_over or any(first < (step or 0) for first, _ in known):
                self._loop.experiment.require_same()
                position, since = (0, 0.0) if starts_over else (journal.stat().st_size, time())
                own = list(self._results_of_this_job()) if starts_over else []
                tracker.emit(RunResumed(None, position, since))
                self._note_training()
                for event in own:  # The resume has made them void too.
                    tracker.emit(replace(event, time=time()))
            return values if hold_back is None else hold_back(values, step)

        tracker.hold_back = confirm_first
        tracker.bus.subscribe(lambda _: steps.clear(), RunEnded)

    def _results_of_this_job(self) -> Iterator[MetricsLogged | MediaLogged]:
        for event, _ in read_from(self._journal, self._end_of_earlier):
            if type(event) is MediaLogged or (type(event) is MetricsLogged and any(map(is_of_script, event.metrics))):
                yield event

    def kept_status(self, status: Status) -> Status | None:
        """The run's status after this job has ended as `status`, or None if the job's end is the run's."""
        earlier = self._earlier
        if self._has_trained or (status == "finished" and not earlier.is_complete and self._has_found_all_done()):
            return None
        return earlier.lasting_status

    def _has_found_all_done(self) -> bool:
        """Whether the earlier job had done all the training, and was only killed or failed before it could say so."""
        loop, earlier, step = self._loop, self._earlier, self._resumed.step or 0
        if earlier.experiment is None or earlier.experiment.monitor != loop.experiment.record.monitor:
            return False
        # A script whose own loop is empty looks like one that has been told to just evaluate. But the first has the
        # same command, or the earlier job had left its loop for a restore.
        is_same_command = earlier.job is None or earlier.job.command == own_command()
        had_left_loop = earlier.loop_ended is not None and not earlier.is_end_in_doubt
        is_rerun = loop.has_asked_where_to_begin and (is_same_command or had_left_loop)
        if loop.stop is not None:
            if not (loop.is_reached or is_rerun or earlier.stop):
                return False
            has_lost_best = earlier.best is not None and earlier.best[0] > step
            return not (has_lost_best or loop.stop.resumable or loop.stop.reason in PASSING_REASONS)
        # If the earlier job went further, or meant to, this one merely asks for fewer steps.
        planned, ended = earlier.loop, earlier.loop_ended
        reached = (planned and planned.last_step, ended and ended.step, *self._steps_trained_since_checkpoint())
        has_no_steps_left = loop.had_no_steps_left or (is_rerun and not earlier.is_paused)
        return has_no_steps_left and all((each or 0) <= step for each in reached)

    def _steps_trained_since_checkpoint(self) -> Iterator[int]:
        monitor, is_in_loop = self._earlier.monitor, True
        for event, _ in read_from(self._journal, self._resumed.position, end=self._end_of_earlier):
            if type(event) is LoopStarted:
                is_in_loop = True
                yield event.first_step if event.is_own else 0  # That is announced when its first step ends.
            elif type(event) in (LoopEnded, RunStarted):
                is_in_loop = False
            elif is_in_loop and type(event) is MetricsLogged and monitor and monitor.metric in event.metrics:
                yield event.counted_step

    def _hear(self, event: Event) -> None:
        if not self._has_trained and self._resumed.is_confirmed_by(event):
            self._note_training()

    def _note_training(self) -> None:
        self._has_trained = True
        self._subscriptions.close()
        self._on_training()


def spare_results(tracker: ResultTracker) -> None:
    """In a run whose last checkpoint was cleaned away, keep a script's closing scores from replacing the real ones.

    Until the script restores a checkpoint, its model has the best weights, or untrained ones.
    """
    results, hold_back = set(tracker.last_steps), tracker.hold_back
    reported: set[str] = set()

    def without_results(values: FrozenDict[float], step: int | None) -> FrozenDict[float]:
        if new := results.intersection(values) - reported:
            reported.update(new)
            report(f"the run's last weights were cleaned away, so its earlier {', '.join(sorted(new))} stays")
        values = FrozenDict({key: value for key, value in values.items() if key not in results})
        return values if hold_back is None else hold_back(values, step)

    tracker.hold_back = without_results
    tracker.bus.subscribe(lambda _: results.clear(), CheckpointRestored)
