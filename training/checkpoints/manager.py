"""Carrying out what the schedules and keepers decide."""

import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

from ...common.durations import countdown
from ...common.errors import in_words, report, warn
from ...common.terminal import showing_progress
from ...listeners.view import MetricView
from ...policies.policy_set import CheckpointRules
from ...trackers.base import ResultTracker
from ...trackers.events import CheckpointStarted
from ...trackers.journal.state import RunState
from ..timekeeping import Timekeeper
from .advice import Advice
from .in_flight import SaveInFlight
from .kept import KeptCheckpoints
from .pruning import Pruner
from .registry import Registry
from .step_metrics import StepMetrics
from .store import Checkpoint, CheckpointStore
from .worker import BackgroundWorker, Worker
from .writing import DiskWriter, Memory, SnapshotWriter


class CheckpointManager:
    """Saves and prunes a run's checkpoints, and announces each change on the run's tracker.

    Without `rules`, none is saved. All ranks take part in a save. Rank 0 does the rest, and the others know its
    checkpoints as of the latest decision.

    In the background, one save is in flight at a time. The keepers are asked right after its snapshot, as they would
    be after a blocking save. The worker does what they say once the save is complete, and announces each change.
    """

    def __init__(
        self,
        tracker: ResultTracker,
        run_dir: Path,
        store: CheckpointStore,
        registry: Registry,
        rules: CheckpointRules | None,
        monitor: MetricView | None,
        timekeeper: Timekeeper,
    ) -> None:
        self._registry = registry
        self._ranks = ranks = registry.ranks
        self._tracker = tracker
        self._store = store
        self._timekeeper = timekeeper
        self._rules = rules
        self._monitor = monitor if ranks.is_main else None
        self._kept = KeptCheckpoints(tracker, run_dir, store, self._monitor)
        in_background = rules is not None and rules.entries.background
        self._memory = Memory() if in_background else None
        self._worker = BackgroundWorker(tracker.bus.lock) if in_background else Worker()
        self._ranks_of_worker = ranks.for_another_thread() if in_background else ranks
        self._pruner = None
        if rules is not None and ranks.is_main:
            self._pruner = Pruner(tracker, self._kept, store, registry, rules, self._worker)
        self._in_flight: SaveInFlight | None = None
        self._untimed: SaveInFlight | None = None
        self._loop_thread: threading.Thread | None = None
        """The one that last saved or pruned. A job that has done neither may only be looking, and deletes nothing."""
        self._owes_pruning = False
        self._agreed_best_step: int | None = None
        self._advice = Advice(tracker, self._kept, registry, rules)
        if ranks.is_main:  # Also in a new run: a power cut may have taken the whole journal of the last one.
            store.clear_leftovers()
        if rules is not None:
            self._step_metrics = StepMetrics(tracker, self._add_late_values)

    @property
    def is_enabled(self) -> bool:
        return self._rules is not None

    @property
    def all(self) -> list[Checkpoint]:
        """The checkpoints that exist, in step order. It waits for a save that is in flight."""
        self.wait()
        return [checkpoint for _, checkpoint in sorted(self._kept.by_step.items()) if self._store.exists(checkpoint)]

    @property
    def best(self) -> Checkpoint | None:
        """The checkpoint with the best score. It waits for a save that is in flight."""
        self.wait()
        return None if (step := self.best_step) is None else self._kept.by_step.get(step)

    @property
    def best_step(self) -> int | None:
        """The step of `best`, which may still be in flight. Ranks other than 0 know it as of the latest decision."""
        if not self._ranks.is_main:
            return self._agreed_best_step
        return self._kept.best_step(also=(in_flight := self._in_flight) and in_flight.step)

    @property
    def newest_unscored(self) -> int | None:
        """The step of the newest checkpoint, if there is a monitor and that has no value for it."""
        self.wait()
        newest = max(self._kept.by_step, default=None)
        return newest if self._monitor and newest is not None and self._monitor.score(newest) is None else None

    @property
    def has_failed(self) -> bool:
        """Whether :meth:`finish_saving` has the error of a background save to raise."""
        return self._worker.failure is not None

    def note_agreed_best(self, step: int | None) -> None:
        """Rank 0's `best_step`, which all ranks have just been told."""
        self._agreed_best_step = step

    def agreed_best_step(self) -> int | None:
        """The best step that all ranks know of, so that they restore the same checkpoint."""
        latest, agreed = self.best_step, self._agreed_best_step
        if self._ranks.size == 1 or latest == agreed:
            return latest
        warn(
            f"step {latest} has become the best since the ranks last agreed, so all restore step {agreed}; "
            "call run.should_stop(step) on all ranks after logging"
        )
        return agreed

    def relative_path(self, checkpoint: Checkpoint) -> str:
        """Its path inside the run folder, as events give it."""
        return self._kept.relative_path(checkpoint)

    def take_over(self, checkpoints: list[Checkpoint], earlier: RunState) -> None:
        """Go on with the `checkpoints` of the run's earlier jobs, whose journal says `earlier`."""
        self._kept.replace_all({checkpoint.step: checkpoint for checkpoint in checkpoints})
        if self._pruner is not None:
            self._pruner.take_over(earlier)
            self._owes_pruning = earlier.status != "finished"

    def share(self) -> None:
        """Tell the other ranks which checkpoints there are."""
        topic = "listing the checkpoints"
        saved, self._agreed_best_step = self._ranks.from_main(topic, lambda: (self._kept.by_step, self.best_step))
        self._adopt(saved)

    def catch_up(self) -> None:
        """Do the pruning that a kill, Ctrl-C or a busy worker has put off. It does not wait for a save."""
        if (save := self._untimed) is not None:
            self._untimed = None if self._worker.is_idle else save
            # A stop may have to wait for one save that has just begun, and then for its own.
            self._timekeeper.expect_save(2 * save.seconds)
        if self._owes_pruning and self._worker.is_idle:
            self._prune()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until the checkpoints are as blocking saves would have left them, and say whether they are.

        A failure is kept for :meth:`finish_saving`.
        """
        if self._memory is None or not self._tracker.is_owned_here:
            return True
        in_flight, time_left = self._in_flight, countdown(timeout)
        with self._progress(f"Saving step {in_flight.step}") if in_flight else nullcontext():
            if not self._worker.wait(time_left()):
                return False
        if threading.current_thread() is self._loop_thread:
            self.catch_up()
        return self._worker.wait(time_left()) and not self.has_failed

    def finish_saving(self) -> None:
        """Wait for a background save and raise its error, and finish any pruning that Ctrl-C has cut off."""
        if self._tracker.is_owned_here:
            if threading.current_thread() is self._loop_thread:
                self.catch_up()
            self.wait()
            self._worker.raise_failure()

    def settle(self) -> None:
        """Like :meth:`finish_saving`, after which all ranks know the same checkpoints. All of them must call it."""
        if self._memory is not None:
            self.finish_saving()
            self.share()

    def close(self) -> None:
        """At the end of the run, free the snapshot's memory. Any later save blocks."""
        self._loop_thread = None
        if self._memory is not None:
            self._memory = self._in_flight = None
            self._worker.close()  # If Ctrl-C has ended the wait for a save, the next job finds what that completes.
            self._ranks_of_worker.leave()

    def prune_by_late_scores(self) -> None:
        """Delete what is no longer wanted, after scores have come for earlier steps."""
        self._prune_soon()
        if self._monitor is not None and (best := self._monitor.best) and best.step in self._kept.dropped_steps:
            message = (
                f"step {best.step} scored best after its checkpoint was deleted; "
                "a larger `checkpoints.pending` keeps more"
            )
            self._tracker.warn_once("scored too late", message)

    def can_save(self, step: int) -> bool:
        """Whether saving is on, and `step` was never saved."""
        return self._rules is not None and not self._is_in_flight(step) and not self._kept.was_saved(step)

    def carry_out(self, step: int, *, save: bool) -> Checkpoint | None:
        """Save `step` if `save`, which must be the same on all ranks, and prune. Returns the step's checkpoint."""
        if save:
            begun = self._save(step)
            try:
                saved, self._agreed_best_step = self._ranks.from_main("pruning", partial(self._tidy_up, step, begun))
                self._adopt(saved)
            finally:
                if begun is not None:  # The other ranks must not load a checkpoint while rank 0 slims it.
                    self._worker.submit(partial(self._ranks_of_worker.exchange, "pruning", bool), begun.note_end)
        elif self._ranks.is_main and (self._is_in_flight(step) or step in self._kept.by_step):
            self._advice.check_score(step)
            self._prune_soon()  # Its score may be new.
        in_flight = self._in_flight
        return in_flight.promise() if in_flight and in_flight.step == step else self._kept.by_step.get(step)

    def warn_of_unsaved_work(self) -> None:
        """Warn, after a loop was left early, if the best step has no checkpoint, or without a monitor if none has."""
        if self._rules is not None and self._ranks.is_main:
            self._advice.check_for_unsaved_work()

    def _save(self, step: int) -> SaveInFlight | None:
        self._loop_thread = threading.current_thread()
        self._registry.end_loading()
        self._advice.check_items()
        with self._timekeeper.saving(), self._progress(f"Saving step {step}"):
            self._worker.wait()
            self._worker.raise_failure()
            self._owes_pruning = self._ranks.is_main
            return self._save_now(step) if self._memory is None else self._save_in_background(step, self._memory)

    def _save_now(self, step: int) -> None:
        try:
            draft = self._store.stage(step, self._registry.items, self._step_metrics.at(step), DiskWriter())
            self._kept.add(self._store.commit(draft, self._ranks))
        except BaseException:
            self._store.discard()
            # Ctrl-C may come when the checkpoint is complete. If the script goes on, that one must count.
            if checkpoint := self._store.completed_despite_error(step):
                self._kept.add(checkpoint)
            raise

    def _save_in_background(self, step: int, memory: Memory) -> SaveInFlight:
        save = None
        try:
            self._tracker.emit(CheckpointStarted(step))
            metrics = self._step_metrics.at(step)
            draft = self._store.stage(step, self._registry.items, metrics, SnapshotWriter(memory))
            save = SaveInFlight(step, metrics, partial(self._store.commit, draft, self._ranks_of_worker))
            self._in_flight = self._untimed = save
            self._worker.submit(save.commit, partial(self._land, save))
        except BaseException:
            if save is None or not self._worker.has(save.commit):  # Or else Ctrl-C came after the thread began.
                self._in_flight = self._untimed = None
                self._store.discard()
            raise
        return save

    def _land(self, save: SaveInFlight, result: Callable[[], Checkpoint]) -> None:
        try:
            self._kept.add(result())
        except Exception as error:
            self._worker.failure, self._in_flight = error, None
            if self._ranks.is_main:  # The next decision may be an hour away, and the job may not live to see it.
                report(f"the checkpoint of step {save.step} could not be written ({in_words(error)})")
        else:
            self._kept.add_late_values(save.step, save.metrics)
            self._in_flight = None

    def _is_in_flight(self, step: int) -> bool:
        return (in_flight := self._in_flight) is not None and in_flight.step == step

    def _adopt(self, of_main: Mapping[int, Checkpoint]) -> None:
        """Take over rank 0's list. This rank's thread may have added the latest save before that of rank 0 has."""
        if not self._ranks.is_main:
            with self._tracker.bus.lock:
                latest = list(self._kept.by_step.items())[-1:]
                self._kept.replace_all({**of_main, **{step: of_main.get(step, own) for step, own in latest}})

    def _tidy_up(self, step: int, in_flight: SaveInFlight | None) -> tuple[Mapping[int, Checkpoint], int | None]:
        """Prune and check the disk after the save of `step`. Returns what the other ranks need to know."""
        self._advice.check_score(step)
        self._advice.check_space(step, self._prune(in_flight), self._store, self._worker)
        return self._kept.by_step, self.best_step

    def _prune_soon(self) -> None:
        self._owes_pruning = self._pruner is not None
        self.catch_up()

    def _prune(self, in_flight: SaveInFlight | None = None) -> int:
        try:
            self._loop_thread = threading.current_thread()
            self._owes_pruning = False  # First, since a receiver of a deletion may ask for the checkpoints.
            return self._pruner.prune(in_flight) if self._pruner else 0
        except BaseException:
            self._owes_pruning = True
            raise

    def _progress(self, label: str) -> AbstractContextManager[None]:
        return showing_progress(label, "write") if self._ranks.is_main else nullcontext()

    def _add_late_values(self, step: int, metrics: Mapping[str, float]) -> None:
        if (save := self._in_flight) is not None and save.step == step:
            save.metrics = {**metrics, **save.metrics}
        self._kept.add_late_values(step, metrics)
