"""A run's checkpoints: which there are, saving one, and when the others are pruned."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import NamedTuple

from ...common.anchor import Place
from ...common.durations import countdown
from ...common.errors import StepError, in_words, report
from ...common.interrupts import uninterrupted
from ...common.manifest import CheckpointError
from ...common.plain import to_plain
from ...common.terminal import showing_progress
from ...listeners.selection import MissingMetricError, closest_keys
from ...policies.decide import PolicySet
from ...policies.keepers import NO_STEPS, Saved
from ...trackers.base import ResultTracker
from ...trackers.events import (
    CheckpointDeleted,
    CheckpointSaved,
    CheckpointStarted,
    MetricsLogged,
)
from ..timekeeping import Timekeeper
from .holding import Held, HeldSaves
from .inventory import Inventory, Save
from .lineage import Lineage
from .pruning import Pruner
from .registry import Registry
from .requests import SaveRequest
from .store import Checkpoint, CheckpointStore, checkpoint_at, step_of
from .worker import Worker
from .writing import DiskWriter, Memory, SnapshotWriter


class _Taken(NamedTuple):
    """How things stood when the latest checkpoint was taken. They may have moved on within its step."""

    step: int
    score: float | None
    has_final_weights: bool
    latest_log: MetricsLogged | None
    is_in_mid_step: bool


class CheckpointManager:
    """Carries out what the schedules and keepers of `policies` decide, and announces each change on `tracker`.

    All ranks take part in a save. Rank 0 does the rest, and the others know its checkpoints as of the latest decision.

    The `Worker` commits a save, and then does what the `Pruner` says. It does so at once for a blocking save, and
    later for a background save. So both keep the same checkpoints.
    """

    def __init__(
        self,
        tracker: ResultTracker,
        store: CheckpointStore,
        registry: Registry,
        policies: PolicySet,
        timekeeper: Timekeeper,
        *,
        resumes: bool,
    ) -> None:
        self.registry = registry
        self.holds_pruning = False
        """Whether the newest checkpoint's score may yet change, so that it must push no other out."""
        self.owes_save = policies.recovery is not None
        """Whether the next sound step has to be saved: the first of a run that recovers, or after a rollback."""
        self.awaits_scores = False
        """Whether the run follows an evaluator."""
        self.agreed_best_step: int | None = None
        """Rank 0's `best_step`, as all ranks were last told it."""
        self.is_resumable = resumes
        """Whether a later job would go on from these checkpoints."""
        self._tracker = tracker
        self._store = store
        self._timekeeper = timekeeper
        self._ranks = registry.ranks
        self._rules = policies.checkpoints
        self._selection = policies.monitor
        self._monitor = policies.monitor_view if self._ranks.is_main else None
        in_background = self._rules is not None and self._rules.entries.background
        self._worker = Worker(tracker.bus.lock, in_background=in_background)
        self._memory = Memory()
        self._inventory = Inventory(tracker, policies)
        self._pruner = Pruner(tracker, store, registry, self._inventory, self._worker, self._rules, self._monitor)
        self._held = HeldSaves(self._pruner.lasting_among, self._write)
        # The worker's exchanges must not mix with those of the loop.
        self._ranks_of_worker = self._ranks.for_another_thread() if in_background else self._ranks

        self._taken: _Taken | None = None
        self._owes_pruning = False
        self._loop_thread: threading.Thread | None = None
        """The one that last saved or pruned. A job that has done neither may only be looking, and deletes nothing."""
        self._request = SaveRequest(store.run_dir)
        self._inherited_best: int | None = None
        """For a job without a monitor, the step that is best by the run's."""

        if self._ranks.is_main:  # Also in a new run: a power cut may have taken the whole journal of the last one.
            store.clear_leftovers()
        if policies.recovery is not None:
            policies.recovery.find_saved = self._saved_for_good

    # What there is

    @property
    def is_enabled(self) -> bool:
        return self._rules is not None

    @property
    def has_failed(self) -> bool:
        """Whether :meth:`finish_saving` has the error of a background save to raise."""
        return self._worker.has_failed

    @property
    def all(self) -> list[Checkpoint]:
        """The checkpoints that exist, in step order. It waits for a save that is in flight."""
        self.wait()
        return [checkpoint for _, checkpoint in sorted(self._inventory.kept.items()) if self._store.exists(checkpoint)]

    @property
    def best(self) -> Checkpoint | None:
        """The checkpoint with the best score. It waits for a save that is in flight."""
        self.wait()
        step = self.best_step
        return None if step is None else self._inventory.kept.get(step)

    @property
    def best_step(self) -> int | None:
        """The step of `best`, which may still be in flight. Ranks other than 0 know it as of the latest decision."""
        if not self._ranks.is_main:
            return self.agreed_best_step
        if self._monitor is None:
            return self._inherited_best if self._inherited_best in self._inventory.kept else None
        steps, kept = self._inventory.steps(), self._inventory.kept
        existing = (step for step in self._monitor.ranked(steps) if step not in kept or self._store.exists(kept[step]))
        return next(existing, None)

    @property
    def newest_unscored(self) -> int | None:
        """The step of the newest checkpoint, if there is a monitor and that has no value for it."""
        self.wait()
        if self._monitor is None or not self._inventory.kept:
            return None
        newest = max(self._inventory.kept)
        return newest if self._monitor.score(newest) is None else None

    def of_step(self, step: int) -> Checkpoint | None:
        """The checkpoint of `step`. If that is in flight, asking for its `path` waits."""
        save = self._inventory.in_flight()
        if save is not None and save.step == step and save.path is not None:
            return checkpoint_at(step, save.path, save.metrics)
        return self._inventory.kept.get(step)

    def has(self, step: int) -> bool:
        """Whether `step` has a checkpoint, which may be in flight."""
        return self.of_step(step) is not None

    def can_save(self, step: int) -> bool:
        """Whether saving is on, and `step` was never saved or has gone on since."""
        if self._rules is None or step in self._inventory.dropped_steps or self.registry.cleaned_step is not None:
            return False
        taken = self._taken
        if not self.has(step):
            return True
        if taken is None or taken.step != step:
            return False
        # Weights that were saved with their score stay, whatever the rest of the step has done to them.
        has_logged = taken.is_in_mid_step and self._inventory.step_metrics.latest_log is not taken.latest_log
        return self._has_new_value(taken) or (taken.score is None and has_logged)

    def must_save_again(self, step: int) -> bool:
        """Whether `step` has to take the place of checkpoints that no longer count, or of its own outdated one."""
        replaces = bool(self._inventory.replaced) and self._rules is not None and self._inventory.in_flight() is None
        return replaces or self._is_outdated(step)

    def _saved_for_good(self, step: int) -> Saved:
        """Without an outdated one of `step`. A rollback would spare its score, and its own weights would get that."""
        return self._inventory.circumstances(
            [each for each in self._inventory.steps() if each != step or not self._is_outdated(step)]
        )

    def _is_outdated(self, step: int) -> bool:
        """Whether the checkpoint of `step` would rank by a value that other weights have earned, or the reverse."""
        taken = self._taken
        if taken is None or taken.step != step or not self._has_new_value(taken):
            return False
        return taken.score is not None or self.best_step == step

    def is_requested(self, step: int) -> bool:
        """Whether `step` is to be saved for the file SAVE. That waits for a step whose losses are finite."""
        request = self._request
        if self._rules is None or not (self._ranks.is_main and request.is_open()):
            return False
        with self._tracker.bus.lock:  # A background save may be about to answer it.
            save = self._inventory.in_flight()
            is_in_flight = save is not None and save.step == request.step
            if is_in_flight or not (request.is_open() and self.registry.items):
                return False
            request.step = step if self.can_save(step) and self._inventory.step_metrics.are_sound() else None
            return request.step is not None

    def has_items(self, *, force: bool) -> bool:
        """Whether there is anything to save. Raises `StepError` if there is not, though the script relies on it."""
        if self.registry.items:
            return True
        problem = "nothing is registered, so there is no checkpoint"
        advice = "call run.register(model=model), or set `checkpoints: false`"
        if force or self.is_resumable:
            raise StepError(f"{problem}{'' if force else ' to resume from'}; {advice}")
        self._tracker.warn_once("nothing registered", f"{problem}; {advice}")
        return False

    def _has_new_value(self, taken: _Taken) -> bool:
        value = None if self._monitor is None else self._monitor.value_at(taken.step)
        if value is None:  # If it has been taken back, a job that resumes from the checkpoint must not count it.
            return taken.score is not None
        if not math.isfinite(value) or value == taken.score:
            return False
        return taken.score is not None or not taken.has_final_weights

    def choose(self, which: object) -> Checkpoint:
        """The ``"best"`` or ``"last"`` checkpoint, or that of a step. Raises `CheckpointError`."""
        existing = {checkpoint.step: checkpoint for checkpoint in self.all}
        if not existing:
            why = "no checkpoint has been saved" if self.is_enabled else "the config says `checkpoints: false`"
            if self.registry.cleaned_step is not None:
                why = f"the run is complete at step {self.registry.cleaned_step}, and its checkpoints were cleaned away"
            raise CheckpointError(f"cannot restore {which!r}: {why}")
        best_step = self._best_step_of_all_ranks() if which == "best" else None
        return existing[step_of(which, existing, best_step, self._why_no_best())]

    def relative_path(self, checkpoint: Checkpoint) -> str:
        """Its path inside the run folder, as events give it."""
        return self._store.relative_path(checkpoint)

    def take_over(self, lineage: Lineage) -> None:
        """Go on with the checkpoints of the run's earlier jobs."""
        earlier = lineage.state
        self.owes_save &= not lineage.checkpoints
        own_monitor = None if self._selection is None else to_plain(self._selection.settings())
        self._inventory.take_over(lineage)
        self._pruner.take_over(lineage, own_monitor)
        # Under another monitor, only a job that trains may delete anything.
        self._owes_pruning = earlier.status != "finished" and own_monitor == (
            earlier.monitor and earlier.monitor.settings
        )
        if own_monitor is None and earlier.monitor is not None:
            self._inherited_best = {path: step for step, path in lineage.resumed.checkpoints}.get(
                lineage.best_path() or ""
            )

    def replace_from(self, step: int) -> None:
        """Have the checkpoints from `step` on no longer count, since the run has gone back before them."""
        self._inventory.replace_from(step)
        self._pruner.forget_from(step)

    def share(self) -> None:
        """Tell all ranks which checkpoints there are. All of them must call it."""
        self._share_after("listing the checkpoints", lambda: None)

    def _share_after(self, topic: str, task_of_main: Callable[[], object]) -> None:
        def tell() -> tuple[Mapping[int, Checkpoint], int | None]:
            task_of_main()
            return self._inventory.kept, self.best_step

        of_main, self.agreed_best_step = self._ranks.from_main(topic, tell)
        if not self._ranks.is_main:
            with self._tracker.bus.lock:
                # This rank's worker may have added the latest save before that of rank 0 has.
                own_latest = dict(list(self._inventory.kept.items())[-1:])
                self._inventory.kept = {**of_main, **{step: of_main.get(step, own) for step, own in own_latest.items()}}

    # Saving

    def save(
        self, step: int, skipped: range, steps_left: int | None, *, has_final_weights: bool, is_in_mid_step: bool
    ) -> None:
        """Stage, commit and prune, on all ranks. A loop with only `steps_left` needs no room for more saves than that.

        Unless the step `has_final_weights`, a score that comes for it later may have been earned by other weights.

        A failure leaves the earlier checkpoints untouched. It is raised here, or after a background save by
        :meth:`finish_saving`.
        """
        with self._held.written_before(step):
            self._save(step, skipped, steps_left, has_final_weights=has_final_weights, is_in_mid_step=is_in_mid_step)

    def hold(self, step: int) -> bool:
        """In the place of :meth:`save`, keep `step` in memory if it may wait. Returns whether it does.

        It may if only its value asks for it, the last save was a moment ago, and all items can be held.
        """
        rules, held = self._rules, self._held
        if rules is None or self._ranks.size > 1 or self.awaits_scores or not self.registry.can_hold:
            return False
        if held.is_pause_over or self._inventory.replaced or self.has(step) or rules.is_due_by_step(step):
            return False
        if step == self._request.step:
            return False
        self._loop_thread = threading.current_thread()
        self.registry.end_loading()
        items, metrics = self.registry.hold(), self._inventory.step_metrics.at(step)
        held.add(Held(step, items, metrics, self._store.position(), time.time()))
        return True

    def write_held(self, *, may_wait: bool = False) -> None:
        """Save what is held, unless it `may_wait` for the pause's end. A failure is kept for :meth:`finish_saving`."""
        if not self._held or (may_wait and not self._held.is_pause_over) or self.has_failed:
            return
        try:
            with self._held.written_before(None):
                pass
        except Exception as error:
            report(f"saving the best checkpoint has failed ({in_words(error)})")
            self._worker.note_failure(error)

    def _write(self, held: Held) -> None:
        self._save(held.step, NO_STEPS, None, has_final_weights=True, is_in_mid_step=False, held=held)

    def _save(
        self,
        step: int,
        skipped: range,
        steps_left: int | None,
        *,
        has_final_weights: bool,
        is_in_mid_step: bool,
        held: Held | None = None,
    ) -> None:
        self._loop_thread = threading.current_thread()
        self.registry.end_loading(has_trained=step > 0)
        self._pruner.warn_of_unknown_items()
        with uninterrupted:  # So a handler that saves or exits does not cut into a save, unless that takes long.
            with self._timekeeper.saving(), self._progress(step):
                self._worker.wait()  # One save is in flight at a time.
                self._worker.raise_failure()
                self._owes_pruning = True
                score = None if self._monitor is None else self._monitor.value_at(step)
                taken = _Taken(step, score, has_final_weights, self._inventory.step_metrics.latest_log, is_in_mid_step)
                self._inventory.skipped[step] = skipped
                save = self._stage_and_commit(step, held)
            if save is not None:
                self._taken, self.owes_save = taken, False
                self._prune_after(save, steps_left)

    def rescore(self, step: int) -> None:
        """Prune again if `step` has been saved already, since its score may be new."""
        if self._ranks.is_main and self.has(step):
            self._prune_soon()

    def prune_by_late_scores(self) -> None:
        """Delete what is no longer wanted, after scores have come for earlier steps."""
        self._prune_soon()
        best = None if self._monitor is None else self._monitor.best
        if best is not None and best.step in self._inventory.dropped_steps:
            problem = f"step {best.step} scored best after its checkpoint was deleted"
            self._tracker.warn_once("scored too late", f"{problem}; a larger `checkpoints.pending` keeps more")

    def release_pruning(self) -> None:
        """Do the pruning that was held, now that no score can change. A refusal that held it is not raised again."""
        if self.holds_pruning:
            self.holds_pruning = False
            with suppress(MissingMetricError):
                self.catch_up()

    def catch_up(self) -> None:
        """Do the pruning that a kill, Ctrl-C or a busy worker has put off. It does not wait for a background save."""
        save = self._inventory.latest_save
        if save is not None and self._worker.in_background:
            # A stop may have to wait for one save that has just begun, and then for its own.
            self._timekeeper.expect_save(2 * ((save.ended or time.monotonic()) - save.began))
            if self._worker.is_idle:
                self._inventory.latest_save = None
        if self._owes_pruning and self._worker.is_idle and not self.holds_pruning:
            self._prune()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until the worker has done all, and say whether it has. A failure is kept for :meth:`finish_saving`."""
        if not self._tracker.is_owned_here:
            return True
        if threading.current_thread() is self._loop_thread:  # Another must not read a model that is being trained.
            self.write_held()
        time_left, save = countdown(timeout), self._inventory.in_flight()
        with nullcontext() if save is None else self._progress(save.step):
            if not self._worker.wait(time_left()):
                return False
        if self._worker.in_background and threading.current_thread() is self._loop_thread:
            self.catch_up()
        return self._worker.wait(time_left()) and not self.has_failed and not self._held

    def finish_saving(self) -> None:
        """Wait for a background save and raise its error, and finish any pruning that Ctrl-C has cut off."""
        if self._tracker.is_owned_here:
            if threading.current_thread() is self._loop_thread:
                self.catch_up()
            self.write_held()
            self.wait()
            self._worker.raise_failure()

    def settle(self) -> None:
        """Like :meth:`finish_saving`, after which all ranks know the same checkpoints. All of them must call it."""
        if self._worker.in_background:
            self.finish_saving()
            self.share()

    def close(self) -> None:
        """At the end of the run, free the snapshot's memory. Any later save blocks."""
        self._worker.close()  # If Ctrl-C has ended the wait for a save, the next job finds what that completes.
        self._loop_thread = self._inventory.latest_save = None
        self._held.clear()
        self._memory = Memory()
        self._store.close()
        if self._ranks_of_worker is not self._ranks:
            self._ranks_of_worker.leave()

    def _stage_and_commit(self, step: int, held: Held | None) -> Save | None:
        """Returns None if a signal handler has saved the same step while its items were being written."""
        if held is not None:
            self._inventory.step_metrics.note_saved(step, held.metrics)
        if self._worker.in_background:
            self._tracker.emit(CheckpointStarted(step))  # It fixes the score, since the loop goes on before the save.
            writer = SnapshotWriter(self._memory)
        else:
            writer = DiskWriter()
        kept_before = self._inventory.kept.get(step)
        save = Save(step, held.metrics if held else self._inventory.step_metrics.at(step), [])
        taken_before = self._taken
        draft = None
        try:
            items, settings = held.items() if held else self.registry.items_to_save, self.registry.settings.to_save()
            draft = self._store.stage(step, items, settings, save.metrics, writer, self._inventory.skipped[step])
            draft.manifest.lr_factors = self.registry.lr_factors
            if step == self._request.step or step in self._inventory.requested:
                self._inventory.requested.add(step)
                draft.manifest.is_requested = True
            if held is not None:  # A job that resumes from it goes back to that point.
                draft.manifest.journal_position, draft.manifest.time = held.journal_position, held.time
            if self._taken is not taken_before and self.has(step):
                self._store.discard(draft.place)
                return None
            save.replaced = self._inventory.make_way_for_save(kept_before)
            save.began = time.monotonic()
            self._inventory.latest_save = save
            commit = partial(self._store.commit, draft, self._ranks_of_worker, save.replaced)
            save.path = self._worker.submit(commit, then=partial(self._land, save))
        except BaseException:
            if draft is not None and self._worker.is_idle:
                save.is_in_flight = False
                self._store.discard(draft.place)
                # Ctrl-C may come when the checkpoint is complete. If the script goes on, that one must count.
                completed = self._store.completed_despite_error(draft)
                if completed is not None and step not in self._inventory.kept:
                    self._add(checkpoint_at(step, completed, save.metrics))
            raise
        return save

    def _prune_after(self, save: Save, steps_left: int | None) -> None:
        def prune() -> None:
            if not self.holds_pruning:
                self._pruner.check_space(self._prune(), steps_left)

        def note_end(_: object) -> None:
            save.ended = time.monotonic()

        try:
            self._share_after("pruning", prune)
        finally:
            if self._worker.in_background:  # The other ranks must not load a checkpoint while rank 0 slims it.
                self._worker.submit(partial(self._ranks_of_worker.exchange, "pruning", bool), note_end)

    def _land(self, save: Save, commit: Future[Place]) -> None:
        try:
            checkpoint = checkpoint_at(save.step, commit.result(), save.metrics)
            self._inventory.replaced = [each for each in self._inventory.replaced if each not in save.replaced]
            for old in save.replaced:
                is_gone = old.location == checkpoint.location or not self._store.exists(old)
                if is_gone and old.step not in self._inventory.kept:
                    self._tracker.emit(CheckpointDeleted(old.step, self.relative_path(old)))
            self._add(checkpoint)
        except Exception as error:
            # The next decision may be an hour away, and the job may not live to see it.
            if self._worker.in_background and self._ranks.is_main:
                report(f"the checkpoint of step {save.step} could not be written ({in_words(error)})")
            raise
        finally:
            save.is_in_flight = False

    def _add(self, checkpoint: Checkpoint) -> None:
        with self._tracker.bus.lock, uninterrupted:
            self._inventory.add(checkpoint)
            is_best = self._ranks.is_main and self.best_step == checkpoint.step
            self._tracker.emit(CheckpointSaved(checkpoint.step, self.relative_path(checkpoint), is_best))
            if checkpoint.step == self._request.step:
                self._request.close()

    def _progress(self, step: int) -> AbstractContextManager[None]:
        return showing_progress(f"Saving step {step}", "write") if self._ranks.is_main else nullcontext()

    # When to prune

    def _prune_soon(self) -> None:
        self._owes_pruning = True
        self.catch_up()

    def _prune(self) -> int:
        """Have the worker delete and slim what is no longer wanted. Returns how many checkpoints stay whole."""
        self._loop_thread = threading.current_thread()
        try:
            self._owes_pruning = False  # First, since a receiver of a deletion may ask for the checkpoints.
            return self._pruner.prune(awaits_scores=self.awaits_scores) if self._ranks.is_main else 0
        except BaseException as error:
            self._owes_pruning = not isinstance(error, MissingMetricError)  # That would only come again.
            raise

    # Which is the best

    def _best_step_of_all_ranks(self) -> int | None:
        """The best step that all ranks know of, so that they restore the same checkpoint."""
        latest, agreed = self.best_step, self.agreed_best_step
        if self._ranks.size == 1 or latest == agreed:
            return latest
        raise CheckpointError(
            f"cannot restore 'best': step {latest} has become the best since the ranks last agreed on step {agreed}; "
            "call run.should_stop() on all ranks first"
        )

    def _why_no_best(self) -> str:
        if self._selection is None:
            return "there is no monitor"
        key, logged_keys = self._selection.key, list(self._tracker.last_steps)
        if key not in logged_keys:
            return f"{key!r} was never logged, and {closest_keys(key, logged_keys)}"
        return f"no checkpoint has a finite {key!r}"
