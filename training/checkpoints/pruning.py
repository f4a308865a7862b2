"""Deleting and slimming the checkpoints as the keepers say."""

import math
from collections.abc import Callable
from functools import partial

from ...common.errors import report
from ...common.manifest import CheckpointError, is_stub
from ...policies.policy_set import CheckpointRules
from ...trackers.base import ResultTracker
from ...trackers.events import CheckpointSlimmed
from ...trackers.journal.state import RunState
from .in_flight import SaveInFlight
from .kept import KeptCheckpoints
from .registry import Registry
from .slimming import slim
from .store import Checkpoint, CheckpointStore
from .worker import Worker


class Pruner:
    """Decides in the caller's thread, and leaves the slow work on the disk to `worker`. Only rank 0 has one.

    Whatever the keepers say, the newest checkpoint and the best one stay.
    """

    def __init__(
        self,
        tracker: ResultTracker,
        kept: KeptCheckpoints,
        store: CheckpointStore,
        registry: Registry,
        rules: CheckpointRules,
        worker: Worker,
    ) -> None:
        self._tracker = tracker
        self._kept = kept
        self._store = store
        self._registry = registry
        self._rules = rules
        self._worker = worker
        self._ranked_earlier: set[int] = set()
        self._slimmed_for: dict[str, frozenset[str]] = {}
        self._announced: dict[str, tuple[str, ...]] = {}

    def take_over(self, earlier: RunState) -> None:
        """Go on after the run's earlier jobs, whose journal says `earlier`."""
        paths = set(map(self._kept.relative_path, self._kept.by_step.values()))
        self._announced = {path: items for path, items in earlier.slim_checkpoints.items() if path in paths}
        if (then := earlier.standing) is not None and then.best_step is not None:
            self._ranked_earlier = {
                step
                for step, saved in self._kept.by_step.items()
                if step == then.best_step
                or (step <= then.step and math.isfinite(saved.metrics.get(then.metric, math.nan)))
            }

    def prune(self, in_flight: SaveInFlight | None = None) -> int:
        """Delete and slim what is no longer wanted. Returns how many checkpoints stay whole.

        The worker must be idle, or have just been given the save `in_flight`. That counts as the newest checkpoint,
        and if it fails, nothing is touched.
        """
        # One that was removed by hand must not take a place among the best from one that exists.
        for checkpoint in self._store.missing(self._kept.by_step.values()):
            self._store.clear_leftovers()  # Or Ctrl-C has cut its deletion short.
            self._kept.drop(checkpoint)
        saved, monitor = self._kept.by_step, self._kept.monitor
        if not (steps := list({**saved, **({in_flight.step: None} if in_flight else {})})):
            return 0
        wanted, in_part = self._rules.steps_to_keep(steps, monitor), self._rules.items_to_keep(steps, monitor)
        whole = wanted - in_part.keys()
        # A monitor that was changed, misspelt or left out must not cost the earlier best before there is a new one.
        if self._ranked_earlier and (monitor is None or not monitor.ranked(steps)):
            whole |= self._ranked_earlier
        unscored = [
            saved[step] for step in sorted(saved) if self._rules.pending and monitor and monitor.score(step) is None
        ]
        for step in sorted(saved.keys() - whole):
            may_touch = partial(self._may_touch, saved[step], unscored, in_flight)
            if step in wanted:
                self._slim(saved[step], in_part[step], may_touch)
            else:
                self._delete(saved[step], may_touch)
        return len(whole.intersection(steps))

    def _may_touch(self, checkpoint: Checkpoint, unscored: list[Checkpoint], in_flight: SaveInFlight | None) -> bool:
        """Asked by the worker, when its turn has come."""
        if in_flight is not None and not in_flight.is_complete:
            return False
        # An evaluator may be busy with it, so that it may turn out to be the best. But claims must not pile up.
        claimed = list(filter(self._store.is_claimed, unscored)) if checkpoint in unscored else []
        return checkpoint not in claimed[-self._rules.pending - 1 :]

    def _delete(self, checkpoint: Checkpoint, may_touch: Callable[[], bool]) -> None:
        def task() -> bool:
            if is_due := may_touch():
                self._store.delete(checkpoint)
            return is_due

        def announce(was_due: Callable[[], bool]) -> None:
            try:
                if not was_due():
                    return
            except (OSError, CheckpointError) as error:
                report(f"cannot delete the checkpoint {checkpoint.path} ({error}); it is left alone")
            self._kept.drop(checkpoint)

        self._worker.submit(task, announce)

    def _slim(self, checkpoint: Checkpoint, names: frozenset[str], may_touch: Callable[[], bool]) -> None:
        path, shrinks = self._kept.relative_path(checkpoint), self._registry.shrinks
        # A name may be misspelt, which has had its warning. Or a resumed job has not registered its items yet.
        if self._slimmed_for.get(path) == names or not all(map(self._registry.knows, names)):
            return
        if is_stub(checkpoint.path):  # It takes no room here, and the loop must not wait for the bucket.
            return

        def task() -> tuple[str, ...] | None:
            if not may_touch():
                return None
            return slim(checkpoint.path, self._store.own_manifest(checkpoint), names, shrinks)

        def announce(result: Callable[[], tuple[str, ...] | None]) -> None:
            try:
                if (left := result()) is None:
                    return
                if left and left != self._announced.get(path):
                    self._tracker.emit(CheckpointSlimmed(checkpoint.step, path, left))
                    self._announced[path] = left
            except Exception as error:  # It may be a framework's, and must not end the training.
                report(f"cannot slim the checkpoint {checkpoint.path} ({error}); it is left alone")
            self._slimmed_for[path] = names

        self._worker.submit(task, announce)
