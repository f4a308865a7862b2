"""A run's checkpoints: saving one, pruning the others, and announcing each change."""

import math
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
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
from ...policies.decide import CheckpointRules, PolicySet
from ...policies.keepers import NO_STEPS, Circumstances
from ...trackers.base import ResultTracker
from ...trackers.events import (
    CheckpointDeleted,
    CheckpointSaved,
    CheckpointSlimmed,
    CheckpointStarted,
    FrozenDict,
    MetricsLogged,
)
from ...trackers.mirror import is_stub
from ..timekeeping import Timekeeper
from .holding import Held, HeldSaves
from .lineage import Lineage
from .metrics import StepMetrics
from .registry import Registry
from .requests import SaveRequest
from .store import Checkpoint, CheckpointStore, checkpoint_at, step_of
from .worker import Worker
from .writing import DiskWriter, Memory, SnapshotWriter


@dataclass
class _Save:
    """One save, from the moment at which its items are staged until the pruning after it is done."""

    step: int
    metrics: Mapping[str, float]
    replaced: list[Checkpoint]
    began: float = 0.0
    ended: float | None = None
    path: Future[Place] | None = None
    is_in_flight: bool = True
    """Until its checkpoint has been announced, or its failure."""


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

    The keepers are asked in the loop's thread, and the `Worker` does what they say. It does so at once for a
    blocking save, and later for a background save. So both keep the same checkpoints.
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
        self._held = HeldSaves(self._lasting_among, self._write)
        # The worker's exchanges must not mix with those of the loop.
        self._ranks_of_worker = self._ranks.for_another_thread() if in_background else self._ranks

        self._kept: Mapping[int, Checkpoint] = {}
        """In the order of saving. It is replaced and never changed, so any thread may go through it."""
        self._dropped_steps: set[int] = set()
        self._skipped: dict[int, range] = {}
        """For each checkpoint, the steps that the loop had jumped over right before it."""
        self._replaced: list[Checkpoint] = []
        """Those that no longer count. They are deleted when the next one is complete."""
        self._left_over: list[Checkpoint] = []
        """Those that an earlier job had replaced, and did not live to delete."""
        self._taken: _Taken | None = None
        self._latest_save: _Save | None = None
        self._owes_pruning = False
        self._loop_thread: threading.Thread | None = None
        """The one that last saved or pruned. A job that has done neither may only be looking, and deletes nothing."""
        self._ranked_by_earlier_job: set[int] = set()
        self._earlier_bests: set[int] = set()
        self._request = SaveRequest(store.run_dir)
        self._requested: set[int] = set()
        """The steps that the file SAVE has asked for. They stay whole."""
        self._inherited_best: int | None = None
        """For a job without a monitor, the step that is best by the run's."""
        self._slimmed_for: dict[int, frozenset[str]] = {}
        self._slim_steps: set[int] = set()
        """With those that the worker has yet to slim."""
        self._announced_items: dict[str, tuple[str, ...]] = {}

        if self._ranks.is_main:  # Also in a new run: a power cut may have taken the whole journal of the last one.
            store.clear_leftovers()
        if self._rules is not None:
            self._step_metrics = StepMetrics(tracker, self._add_late_values, policies.alert_keys)
        if policies.recovery is not None:
            policies.recovery.find_saved = lambda: self._circumstances(self._steps())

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
        return [checkpoint for _, checkpoint in sorted(self._kept.items()) if self._store.exists(checkpoint)]

    @property
    def best(self) -> Checkpoint | None:
        """The checkpoint with the best score. It waits for a save that is in flight."""
        self.wait()
        step = self.best_step
        return None if step is None else self._kept.get(step)

    @property
    def best_step(self) -> int | None:
        """The step of `best`, which may still be in flight. Ranks other than 0 know it as of the latest decision."""
        if not self._ranks.is_main:
            return self.agreed_best_step
        if self._monitor is None:
            return self._inherited_best if self._inherited_best in self._kept else None
        steps, kept = self._steps(), self._kept
        existing = (step for step in self._monitor.ranked(steps) if step not in kept or self._store.exists(kept[step]))
        return next(existing, None)

    @property
    def newest_unscored(self) -> int | None:
        """The step of the newest checkpoint, if there is a monitor and that has no value for it."""
        self.wait()
        if self._monitor is None or not self._kept:
            return None
        newest = max(self._kept)
        return newest if self._monitor.score(newest) is None else None

    def of_step(self, step: int) -> Checkpoint | None:
        """The checkpoint of `step`. If that is in flight, asking for its `path` waits."""
        save = self._in_flight()
        if save is not None and save.step == step and save.path is not None:
            return checkpoint_at(step, save.path, save.metrics)
        return self._kept.get(step)

    def has(self, step: int) -> bool:
        """Whether `step` has a checkpoint, which may be in flight."""
        return self.of_step(step) is not None

    def can_save(self, step: int) -> bool:
        """Whether saving is on, and `step` was never saved or has gone on since."""
        if self._rules is None or step in self._dropped_steps or self.registry.cleaned_step is not None:
            return False
        taken = self._taken
        if not self.has(step):
            return True
        if taken is None or taken.step != step:
            return False
        # Weights that were saved with their score stay, whatever the rest of the step has done to them.
        has_logged = taken.is_in_mid_step and self._step_metrics.latest_log is not taken.latest_log
        return self._has_new_value(taken) or (taken.score is None and has_logged)

    def must_save_again(self, step: int) -> bool:
        """Whether the checkpoint of `step` would rank by a value that other weights have earned, or the reverse."""
        taken = self._taken
        if self._replaced and self._rules is not None and self._in_flight() is None:
            return True
        if taken is None or taken.step != step or not self._has_new_value(taken):
            return False
        return taken.score is not None or self.best_step == step

    def is_requested(self, step: int) -> bool:
        """Whether `step` is to be saved for the file SAVE. That waits for a step whose losses are finite."""
        request = self._request
        if not (self._ranks.is_main and request.is_open()):
            return False
        with self._tracker.bus.lock:  # A background save may be about to answer it.
            save = self._in_flight()
            is_in_flight = save is not None and save.step == request.step
            if is_in_flight or not (request.is_open() and self.registry.items and self.is_enabled):
                return False
            request.step = step if self.can_save(step) and self._step_metrics.are_sound() else None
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
        checkpoints, earlier = lineage.checkpoints, lineage.state
        self.owes_save &= not checkpoints
        self._skipped = dict(lineage.skipped)
        self._replaced, self._left_over = list(lineage.discarded), list(lineage.replaced)
        self._requested = set(lineage.requested)
        self._kept = {checkpoint.step: checkpoint for checkpoint in checkpoints}
        paths = set(map(self.relative_path, checkpoints))
        self._announced_items = {path: items for path, items in earlier.slim_checkpoints.items() if path in paths}
        self._slim_steps = {step for step, path in lineage.resumed.checkpoints if path in self._announced_items}
        own_monitor = None if self._selection is None else to_plain(self._selection.settings())
        # Under another monitor, only a job that trains may delete anything.
        self._owes_pruning = earlier.status != "finished" and own_monitor == (
            earlier.monitor and earlier.monitor.settings
        )
        self._earlier_bests = {step for _, step in earlier.bests_besides(own_monitor)} & self._kept.keys()
        if own_monitor is None and earlier.monitor is not None:
            self._inherited_best = {path: step for step, path in lineage.resumed.checkpoints}.get(
                lineage.best_path() or ""
            )
        standing = earlier.standing
        if standing is not None and standing.best_step is not None:
            for checkpoint in checkpoints:
                score = checkpoint.metrics.get(standing.metric, math.nan)
                if checkpoint.step == standing.best_step or (checkpoint.step <= standing.step and math.isfinite(score)):
                    self._ranked_by_earlier_job.add(checkpoint.step)

    def replace_from(self, step: int) -> None:
        """Have the checkpoints from `step` on no longer count, since the run has gone back before them."""
        self._replaced += [checkpoint for at, checkpoint in self._kept.items() if at >= step]
        self._kept = {at: checkpoint for at, checkpoint in self._kept.items() if at < step}
        self._dropped_steps = {at for at in self._dropped_steps if at < step}
        self._ranked_by_earlier_job &= self._kept.keys()
        self._earlier_bests &= self._kept.keys()
        self._requested &= self._kept.keys()
        self._slim_steps &= self._kept.keys()

    def share(self) -> None:
        """Tell all ranks which checkpoints there are. All of them must call it."""
        self._share_after("listing the checkpoints", lambda: None)

    def _share_after(self, topic: str, task_of_main: Callable[[], object]) -> None:
        def tell() -> tuple[Mapping[int, Checkpoint], int | None]:
            task_of_main()
            return self._kept, self.best_step

        of_main, self.agreed_best_step = self._ranks.from_main(topic, tell)
        if not self._ranks.is_main:
            with self._tracker.bus.lock:
                # This rank's worker may have added the latest save before that of rank 0 has.
                own_latest = dict(list(self._kept.items())[-1:])
                self._kept = {**of_main, **{step: of_main.get(step, own) for step, own in own_latest.items()}}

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
        if held.is_pause_over or self._replaced or self.has(step) or rules.is_due_by_step(step):
            return False
        if step == self._request.step:
            return False
        self._loop_thread = threading.current_thread()
        self.registry.end_loading()
        held.add(Held(step, self.registry.hold(), self._step_metrics.at(step), self._store.position(), time.time()))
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

    def _lasting_among(self, new: Sequence[int]) -> set[int]:
        """Those of the `new` steps that have yet to be saved, and that would not be pruned once all of them are."""
        steps = self._steps()
        latest = max(steps, default=0)
        lasting = {step for step in new if step > latest}
        if lasting and self._rules is not None:
            with suppress(Exception):  # A keeper's error must not cost the best. It comes again after the save.
                lasting &= self._rules.steps_to_keep(self._circumstances([*steps, *sorted(lasting)]), self._monitor)
        return lasting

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
        self._warn_of_unknown_items()
        with uninterrupted:  # So a handler that saves or exits does not cut into a save, unless that takes long.
            with self._timekeeper.saving(), self._progress(step):
                self._worker.wait()  # One save is in flight at a time.
                self._worker.raise_failure()
                self._owes_pruning = True
                score = None if self._monitor is None else self._monitor.value_at(step)
                taken = _Taken(step, score, has_final_weights, self._step_metrics.latest_log, is_in_mid_step)
                self._skipped[step] = skipped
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
        if best is not None and best.step in self._dropped_steps:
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
        save = self._latest_save
        if save is not None and self._worker.in_background:
            # A stop may have to wait for one save that has just begun, and then for its own.
            self._timekeeper.expect_save(2 * ((save.ended or time.monotonic()) - save.began))
            if self._worker.is_idle:
                self._latest_save = None
        if self._owes_pruning and self._worker.is_idle and not self.holds_pruning:
            self._prune()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until the worker has done all, and say whether it has. A failure is kept for :meth:`finish_saving`."""
        if not self._tracker.is_owned_here:
            return True
        if threading.current_thread() is self._loop_thread:  # Another must not read a model that is being trained.
            self.write_held()
        time_left, save = countdown(timeout), self._in_flight()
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
        self._loop_thread = self._latest_save = None
        self._held.clear()
        self._memory = Memory()
        self._store.close()
        if self._ranks_of_worker is not self._ranks:
            self._ranks_of_worker.leave()

    def _stage_and_commit(self, step: int, held: Held | None) -> _Save | None:
        """Returns None if a signal handler has saved the same step while its items were being written."""
        if held is not None:
            self._step_metrics.note_saved(step, held.metrics)
        if self._worker.in_background:
            self._tracker.emit(CheckpointStarted(step))  # It fixes the score, since the loop goes on before the save.
            writer = SnapshotWriter(self._memory)
        else:
            writer = DiskWriter()
        kept_before = self._kept.get(step)
        save = _Save(step, held.metrics if held else self._step_metrics.at(step), [])
        taken_before = self._taken
        draft = None
        try:
            items, settings = held.items() if held else self.registry.items_to_save, self.registry.settings.to_save()
            draft = self._store.stage(step, items, settings, save.metrics, writer, self._skipped[step])
            draft.manifest.lr_factors = self.registry.lr_factors
            if step == self._request.step or step in self._requested:
                self._requested.add(step)
                draft.manifest.is_requested = True
            if held is not None:  # A job that resumes from it goes back to that point.
                draft.manifest.journal_position, draft.manifest.time = held.journal_position, held.time
            if self._taken is not taken_before and self.has(step):
                self._store.discard(draft.place)
                return None
            if kept_before is not None:
                self._replaced.append(kept_before)
                self._kept = {at: checkpoint for at, checkpoint in self._kept.items() if at != step}
            self._replaced, self._left_over = [*self._replaced, *self._left_over], []  # One may have this step's name.
            save.replaced = [*self._replaced]
            save.began = time.monotonic()
            self._latest_save = save
            commit = partial(self._store.commit, draft, self._ranks_of_worker, save.replaced)
            save.path = self._worker.submit(commit, then=partial(self._land, save))
        except BaseException:
            if draft is not None and self._worker.is_idle:
                save.is_in_flight = False
                self._store.discard(draft.place)
                # Ctrl-C may come when the checkpoint is complete. If the script goes on, that one must count.
                completed = self._store.completed_despite_error(draft)
                if completed is not None and step not in self._kept:
                    self._add(checkpoint_at(step, completed, save.metrics))
            raise
        return save

    def _prune_after(self, save: _Save, steps_left: int | None) -> None:
        def prune() -> None:
            if not self.holds_pruning:
                self._check_space(self._prune(), steps_left)

        def note_end(_: object) -> None:
            save.ended = time.monotonic()

        try:
            self._share_after("pruning", prune)
        finally:
            if self._worker.in_background:  # The other ranks must not load a checkpoint while rank 0 slims it.
                self._worker.submit(partial(self._ranks_of_worker.exchange, "pruning", bool), note_end)

    def _land(self, save: _Save, commit: Future[Place]) -> None:
        try:
            checkpoint = checkpoint_at(save.step, commit.result(), save.metrics)
            self._replaced = [each for each in self._replaced if each not in save.replaced]
            for old in save.replaced:
                is_gone = old.location == checkpoint.location or not self._store.exists(old)
                if is_gone and old.step not in self._kept:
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
            self._kept = {**self._kept, checkpoint.step: checkpoint}
            is_best = self._ranks.is_main and self.best_step == checkpoint.step
            self._tracker.emit(CheckpointSaved(checkpoint.step, self.relative_path(checkpoint), is_best))
            if checkpoint.step == self._request.step:
                self._request.close()

    def _add_late_values(self, step: int, metrics: Mapping[str, float]) -> None:
        """Give the checkpoint of `step` the values that it does not have yet."""
        save, checkpoint = self._in_flight(), self._kept.get(step)
        if save is not None and save.step == step:
            save.metrics = FrozenDict({**metrics, **save.metrics})
        elif checkpoint is not None and not metrics.keys() <= checkpoint.metrics.keys():
            with_all = checkpoint_at(step, checkpoint.place, FrozenDict({**metrics, **checkpoint.metrics}))
            self._kept = {**self._kept, step: with_all}

    def _in_flight(self) -> _Save | None:
        save = self._latest_save
        return save if save is not None and save.is_in_flight and save.step not in self._kept else None

    def _steps(self) -> list[int]:
        """Those of the checkpoints, in the order of saving. A save in flight counts as the newest."""
        save = self._in_flight()  # First, since it may become one of the others at any moment.
        return list(dict.fromkeys([*self._kept, *([] if save is None else [save.step])]))

    def _progress(self, step: int) -> AbstractContextManager[None]:
        return showing_progress(f"Saving step {step}", "write") if self._ranks.is_main else nullcontext()

    # Pruning

    def _prune_soon(self) -> None:
        self._owes_pruning = True
        self.catch_up()

    def _prune(self) -> int:
        """Have the worker delete and slim what is no longer wanted. Returns how many checkpoints stay whole."""
        self._loop_thread = threading.current_thread()
        try:
            self._owes_pruning = False  # First, since a receiver of a deletion may ask for the checkpoints.
            return self._prune_by(self._rules) if self._rules is not None and self._ranks.is_main else 0
        except BaseException as error:
            self._owes_pruning = not isinstance(error, MissingMetricError)  # That would only come again.
            raise

    def _prune_by(self, rules: CheckpointRules) -> int:
        # One that was removed by hand must not take a place among the best from one that exists.
        for checkpoint in self._store.missing(self._kept.values()):
            self._store.clear_leftovers(of_saves=False)  # Or Ctrl-C has cut its deletion short.
            self._drop(checkpoint)
        while self._left_over:
            self._delete(self._left_over.pop(), self._store.exists)
        save, monitor = self._latest_save, self._monitor
        steps, kept = self._steps(), self._kept
        if not steps:
            return 0
        saved = self._circumstances(steps)
        wanted = rules.steps_to_keep(saved, monitor)
        wanted_in_part = rules.items_to_keep(saved, monitor)
        # A monitor that was changed must never cost the earlier one's best, nor any that it ranked while none ranks.
        whole = wanted - wanted_in_part.keys() | self._earlier_bests
        if self._ranked_by_earlier_job and (monitor is None or not monitor.ranked(steps)):
            whole |= self._ranked_by_earlier_job
        unscored: list[Checkpoint] = []
        if (rules.pending or self.awaits_scores) and monitor is not None:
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

    def _circumstances(self, steps: Sequence[int]) -> dict[int, Circumstances]:
        unsound = self._step_metrics.unsound_steps
        slim, requested = self._slim_steps, self._requested
        return {
            step: Circumstances(self._skipped.get(step, NO_STEPS), step not in unsound, step in slim, step in requested)
            for step in steps
        }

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
        if self._slimmed_for.get(checkpoint.step) == names or not all(map(self.registry.knows, names)):
            return
        if is_stub(checkpoint.location):  # It takes no room here, and the loop must not wait for a download.
            return
        path, shrinks = self.relative_path(checkpoint), self.registry.shrinks
        self._slim_steps.add(checkpoint.step)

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
            if items_left and items_left != self._announced_items.get(path):
                self._announced_items[path] = items_left
                self._tracker.emit(CheckpointSlimmed(checkpoint.step, path, items_left))

        self._worker.submit(slim, announce)

    def _drop(self, checkpoint: Checkpoint) -> None:
        """Stop managing a checkpoint. It is announced as deleted only if it is really gone."""
        with self._tracker.bus.lock, uninterrupted:
            kept = self._kept.get(checkpoint.step)
            if kept is None or kept.location != checkpoint.location:
                return
            self._dropped_steps.add(checkpoint.step)
            self._skipped.pop(checkpoint.step, None)
            self._kept = {step: other for step, other in self._kept.items() if step != checkpoint.step}
            if not self._store.exists(checkpoint):
                self._tracker.emit(CheckpointDeleted(checkpoint.step, self.relative_path(checkpoint)))

    # Telling the author of a script whose checkpoints will not be what they expect

    def _warn_of_unknown_items(self) -> None:
        named: Collection[str] = () if self._rules is None else self._rules.named_items
        if unknown := sorted(name for name in named if not self.registry.knows(name)):
            problem = f"a keeper's `items` has {unknown[0]!r}, but only {', '.join(self.registry.items)} are registered"
            self._tracker.warn_once("unknown items", f"{problem}, so its checkpoints stay whole")

    def _check_space(self, whole: int, steps_left: int | None) -> None:
        """Warn if the disk has no room for the whole checkpoints to come, beyond the `whole` that there are."""
        most_kept = 0 if self._rules is None else self._rules.most_kept
        more = max(most_kept - whole, 0) + 1
        if steps_left is not None:
            more = min(more, steps_left)

        def warn_of(problem: Future[str | None]) -> None:
            if text := problem.result():
                self._tracker.warn_once("disk space", text)

        self._worker.submit(partial(self._store.space_problem, more), warn_of)  # After the deletions.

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
