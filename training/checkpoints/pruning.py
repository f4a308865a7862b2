"""Deleting and slimming the checkpoints that no keeper wants. `manager.py` says when."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from ...common.errors import report
from ...common.interrupts import uninterrupted
from ...listeners.view import MetricView
from ...policies.decide import CheckpointRules
from ...trackers.base import ResultTracker
from ...trackers.events import CheckpointDeleted, CheckpointSlimmed
from ...trackers.mirror import is_stub
from .inventory import Inventory
from .lineage import Lineage
from .registry import Registry
from .store import Checkpoint, CheckpointStore
from .worker import Worker


class Pruner:
    """Asks the keepers of `rules` about the `inventory`, in the loop's thread, and has the `worker` do what they say.

    Each deletion and slimming is announced on `tracker`. Only rank 0 prunes.
    """

    def __init__(
        self,
        tracker: ResultTracker,
        store: CheckpointStore,
        registry: Registry,
        inventory: Inventory,
        worker: Worker,
        rules: CheckpointRules | None,
        monitor: MetricView | None,
    ) -> None:
        self._tracker = tracker
        self._store = store
        self._registry = registry
        self._inventory = inventory
        self._worker = worker
        self._rules = rules
        self._monitor = monitor
        self._ranked_by_earlier_job: set[int] = set()
        self._earlier_bests: set[int] = set()
        self._slimmed_for: dict[int, frozenset[str]] = {}
        self._announced_items: dict[int, tuple[str, ...]] = {}

    def take_over(self, lineage: Lineage, own_monitor: Mapping[str, Any] | None) -> None:
        """Take in what the earlier jobs have slimmed and ranked. `own_monitor` has the settings of this job's."""
        checkpoints, earlier = lineage.checkpoints, lineage.state
        slim = earlier.slim_checkpoints
        self._announced_items = {step: slim[path] for step, path in lineage.resumed.checkpoints if path in slim}
        self._earlier_bests = {step for _, step in earlier.bests_besides(own_monitor)} & self._inventory.kept.keys()
        standing = earlier.standing
        if standing is not None and standing.best_step is not None:
            for checkpoint in checkpoints:
                score = checkpoint.metrics.get(standing.metric, math.nan)
                if checkpoint.step == standing.best_step or (checkpoint.step <= standing.step and math.isfinite(score)):
                    self._ranked_by_earlier_job.add(checkpoint.step)

    def forget_from(self, step: int) -> None:
        """What is saved from `step` on is no longer what an earlier job has ranked, nor what has been slimmed."""
        self._ranked_by_earlier_job = {at for at in self._ranked_by_earlier_job if at < step}
        self._earlier_bests = {at for at in self._earlier_bests if at < step}
        self._slimmed_for = {at: names for at, names in self._slimmed_for.items() if at < step}
        self._announced_items = {at: items for at, items in self._announced_items.items() if at < step}

    def lasting_among(self, new: Sequence[int]) -> set[int]:
        """Those of the `new` steps that have yet to be saved, and that would not be pruned once all of them are."""
        steps = self._inventory.steps()
        latest = max(steps, default=0)
        lasting = {step for step in new if step > latest}
        if lasting and self._rules is not None:
            with suppress(Exception):  # A keeper's error must not cost the best. It comes again after the save.
                lasting &= self._rules.steps_to_keep(
                    self._inventory.circumstances([*steps, *sorted(lasting)]), self._monitor
                )
        return lasting

    def prune(self, *, awaits_scores: bool) -> int:
        """Have the worker delete and slim what is no longer wanted. Returns how many checkpoints stay whole.

        A run that follows an evaluator `awaits_scores`.
        """
        rules = self._rules
        if rules is None:
            return 0
        # One that was removed by hand must not take a place among the best from one that exists.
        for checkpoint in self._store.missing(self._inventory.kept.values()):
            self._store.clear_leftovers(of_saves=False)  # Or Ctrl-C has cut its deletion short.
            self._drop(checkpoint)
        while self._inventory.left_over:
            self._delete(self._inventory.left_over.pop(), self._store.exists)
        save, monitor = self._inventory.latest_save, self._monitor
        steps, kept = self._inventory.steps(), self._inventory.kept
        if not steps:
            return 0
        saved = self._inventory.circumstances(steps)
        wanted = rules.steps_to_keep(saved, monitor)
        wanted_in_part = rules.items_to_keep(saved, monitor)
        # A monitor that was changed must never cost the earlier one's best, nor any that it ranked while none ranks.
        whole = wanted - wanted_in_part.keys() | self._earlier_bests
        if self._ranked_by_earlier_job and (monitor is None or not monitor.ranked(steps)):
            whole |= self._ranked_by_earlier_job
        unscored: list[Checkpoint] = []
        if (rules.pending or awaits_scores) and monitor is not None:
            unscored = [kept[step] for step in sorted(kept) if monitor.score(step) is None]
            if not rules.pending:  # No limit is set, so all wait that the evaluator has not passed over.
                whole |= {each.step for each in unscored if monitor.last is None or each.step > monitor.last.step}
        successor = save.path if save is not None and save.step in steps else None

        def may_touch(checkpoint: Checkpoint) -> bool:
            """Asked by the worker, when the checkpoint's turn has come."""
            if successor is not None and successor.exception() is not None:
                return False
            if checkpoint not in unscored:
                return True
            # An evaluator may be busy with it, so that it may turn out to be the best. But claims must not pile up.
            claimed = list(filter(self._store.is_claimed, unscored))
            return checkpoint not in claimed[-rules.pending - 1 :]

        for step in sorted(kept.keys() - whole):
            if step in wanted:
                self._slim(kept[step], wanted_in_part[step], may_touch)
            else:
                self._delete(kept[step], may_touch)
        return len(whole.intersection(steps))

    def _delete(self, checkpoint: Checkpoint, may_touch: Callable[[Checkpoint], bool]) -> None:
        def delete() -> bool:
            is_due = may_touch(checkpoint)
            if is_due:
                self._store.delete(checkpoint)
            return is_due

        def announce(deletion: Future[bool]) -> None:
            error = deletion.exception()
            if error is not None:
                report(f"cannot delete the checkpoint {checkpoint.location} ({error}); it is left alone")
            if error is not None or deletion.result():
                self._drop(checkpoint)

        self._worker.submit(delete, announce)

    def _slim(self, checkpoint: Checkpoint, names: frozenset[str], may_touch: Callable[[Checkpoint], bool]) -> None:
        # A name may be misspelt, which has had its warning. Or a resumed job has not registered its items yet.
        if self._slimmed_for.get(checkpoint.step) == names or not all(map(self._registry.knows, names)):
            return
        if is_stub(checkpoint.location):  # It takes no room here, and the loop must not wait for a download.
            return
        path, shrinks = self._store.relative_path(checkpoint), self._registry.shrinks
        self._inventory.slim_steps.add(checkpoint.step)

        def slim() -> tuple[str, ...] | None:
            return self._store.slim(checkpoint, names, shrinks) if may_touch(checkpoint) else None

        def announce(slimming: Future[tuple[str, ...] | None]) -> None:
            error = slimming.exception()
            if error is not None:  # It may be a framework's, and must not end the training.
                report(f"cannot slim the checkpoint {checkpoint.location} ({error}); it is left alone")
                self._slimmed_for[checkpoint.step] = names
                return
            items_left = slimming.result()
            if items_left is not None:
                self._slimmed_for[checkpoint.step] = names
            if items_left and items_left != self._announced_items.get(checkpoint.step):
                self._announced_items[checkpoint.step] = items_left
                self._tracker.emit(CheckpointSlimmed(checkpoint.step, path, items_left))

        self._worker.submit(slim, announce)

    def _drop(self, checkpoint: Checkpoint) -> None:
        """Stop managing a checkpoint. It is announced as deleted only if it is really gone."""
        with self._tracker.bus.lock, uninterrupted:
            kept = self._inventory.kept.get(checkpoint.step)
            if kept is None or kept.location != checkpoint.location:
                return
            self._inventory.drop(checkpoint.step)
            if not self._store.exists(checkpoint):
                self._tracker.emit(CheckpointDeleted(checkpoint.step, self._store.relative_path(checkpoint)))

    # Telling the author of a script whose checkpoints will not be what they expect

    def warn_of_unknown_items(self) -> None:
        named: Collection[str] = () if self._rules is None else self._rules.named_items
        if unknown := sorted(name for name in named if not self._registry.knows(name)):
            problem = (
                f"a keeper's `items` has {unknown[0]!r}, but only {', '.join(self._registry.items)} are registered"
            )
            self._tracker.warn_once("unknown items", f"{problem}, so its checkpoints stay whole")

    def check_space(self, whole: int, steps_left: int | None) -> None:
        """Warn if the disk has no room for the whole checkpoints to come, beyond the `whole` that there are."""
        most_kept = 0 if self._rules is None else self._rules.most_kept
        more = max(most_kept - whole, 0) + 1
        if steps_left is not None:
            more = min(more, steps_left)

        def warn_of(problem: Future[str | None]) -> None:
            if text := problem.result():
                self._tracker.warn_once("disk space", text)

        self._worker.submit(partial(self._store.space_problem, more), warn_of)  # After the deletions.
