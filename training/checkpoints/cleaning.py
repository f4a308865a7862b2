"""Freeing the disk space of sweeps: choosing the checkpoints that may go, and deleting them."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from ...common.errors import ConfigError, ResultbusError
from ...common.files import file_identity, is_on_local_disk, sync_file
from ...common.manifest import CHECKPOINT_FOLDER, CheckpointError, Manifest, files_in
from ...common.settings.checks import as_list
from ...listeners.logs.runs import RunRow
from ...policies.stoppers.rivals import split_params
from ...trackers.events import CheckpointDeleted, RunStarted
from ...trackers.journal.folder import RunFolder
from ...trackers.journal.format import JOURNAL_NAME
from ...trackers.journal.state import RunState
from ...trackers.journal.summary import glance
from ...trackers.journal.sweep import Sweep, sweep_of
from ...trackers.mirror import items_here
from ..ranks import Ranks
from .lineage import Lineage
from .needs import Surroundings, awaiting_scores, is_unfinished
from .store import Checkpoint, CheckpointStore, list_checkpoints


@dataclass(eq=False)
class Cleaning:
    """What is to become of the run in `folder`, a real path. Unless it is `left_alone`, all goes that has no reason."""

    row: RunRow
    folder: Path
    state: RunState = field(default_factory=RunState)
    sweep: Sweep | None = None
    fold: str = ""
    """The params that name its fold or data set, as text."""
    setting: int = 0
    """Equal for runs that differ only in that, or in their seed."""
    lineage: Lineage | None = None
    checkpoints: list[Checkpoint] = field(default_factory=list[Checkpoint])
    score: float | None = None
    """That of its best checkpoint. A run may have logged a better one than it saved."""
    best: Path | None = None
    reasons: dict[Path, str] = field(default_factory=dict[Path, str])
    """Why each checkpoint that stays does so, by its path."""
    left_alone: str | None = None
    leftovers: list[Path] = field(default_factory=list[Path])
    """What a kill has left of earlier deletions."""

    @property
    def run_id(self) -> str:
        return self.state.started.id if self.state.started else ""

    @property
    def doomed(self) -> list[Checkpoint]:
        return [] if self.left_alone else [each for each in self.checkpoints if each.location not in self.reasons]

    def keep(self, checkpoints: Iterable[Checkpoint], reason: str) -> None:
        """Have these stay. The first reason that one gets is the one that is shown."""
        for checkpoint in checkpoints:
            self.reasons.setdefault(checkpoint.location, reason)

    @contextmanager
    def left_alone_on_error(self) -> Generator[None]:
        """One run that cannot be read must neither lose anything nor hold the others up."""
        try:
            yield
        except (ResultbusError, OSError) as error:
            self.left_alone = str(error)


def plan_cleaning(
    rows: list[RunRow], keep_runs: int | None, *, best_only: bool, progress: Callable[[float], object]
) -> list[Cleaning]:
    """For each run, by sweep and with the best first. Call :func:`spare_needed` before anything is deleted.

    In each fold of a sweep the first `keep_runs` keep their checkpoints, and so does an unfinished run. With
    `best_only` they keep just the best, and the one to go on from. A place goes only to a run whose best checkpoint is
    intact, and its copies share it. `progress` gets the share that is done.
    """
    sweeps: dict[Sweep | None, list[Cleaning]] = defaultdict(list)
    for row in rows:
        plan = Cleaning(row, Path(row["run"]).expanduser().resolve())
        with plan.left_alone_on_error():
            _read(plan)
        sweeps[plan.sweep].append(plan)
    plans: list[Cleaning] = []
    for rivals in sweeps.values():
        rivals.sort(key=lambda plan: (plan.score is None, _loss(plan)))
        best_on_average = _best_on_average(rivals)
        winners_by_fold: dict[str, set[str]] = defaultdict(set)
        for plan in rivals:
            winners, place = winners_by_fold[plan.fold], None
            if keep_runs is None or plan.run_id in winners or len(winners) < keep_runs:
                place = f"winner for {plan.fold}" if plan.fold else "winner"
            elif plan.run_id in best_on_average:
                place = "its setting is the best on average"
            with plan.left_alone_on_error():
                if _choose(plan, place, best_only=best_only):
                    winners.add(plan.run_id)
            plans.append(plan)
            progress(len(plans) / len(rows))
    return plans


def spare_needed(plans: list[Cleaning], folders: Sequence[str]) -> None:
    """Keep what other runs and links lead to just now, and whatever lies outside the `folders` that were named."""
    named = [Path(folder).expanduser().absolute() for folder in folders]
    real = {folder.resolve() for folder in named}
    sweeps = {Path(plan.sweep.folder) for plan in plans if plan.sweep}
    surroundings = Surroundings([plan.folder for plan in plans], {*named, *real, *sweeps})
    for plan in plans:
        with plan.left_alone_on_error():
            store = (plan.folder / CHECKPOINT_FOLDER).resolve()
            outside = [path for path in (plan.folder, store) if real.isdisjoint([path, *path.parents])]
            if outside:
                plan.keep(plan.doomed, f"{outside[0]} is outside the folders named")
            elif (plan.folder / JOURNAL_NAME).is_symlink():
                plan.keep(plan.doomed, "its journal is a link")
            elif not plan.left_alone:
                plan.leftovers = list(store.glob(".deleting-*"))
            for checkpoint in plan.doomed:
                if checkpoint.location.is_symlink():
                    plan.keep([checkpoint], "it is a link")
                elif reason := surroundings.need_of(checkpoint.location, plan.run_id):
                    plan.keep([checkpoint], reason)


def bytes_freed(plans: list[Cleaning]) -> list[int]:
    """By each of `plans`. A file with several hard links counts when the last of them goes."""
    sizes: list[int] = []
    links_gone = Counter[object]()
    for plan in plans:
        sizes.append(0)
        with plan.left_alone_on_error():
            for folder in [*plan.leftovers, *(checkpoint.location for checkpoint in plan.doomed)]:
                for file in files_in(folder):
                    identity, status = file_identity(file), file.stat()
                    links_gone[identity] += 1
                    if links_gone[identity] == max(status.st_nlink, 1):
                        sizes[-1] += status.st_size
    return sizes


def carry_out(plan: Cleaning) -> None:
    """Delete the doomed checkpoints, and journal that. Raises `ConfigError` if a job has been in the folder since.

    Wherever a kill or a full disk ends this, the run's next job does what it would have done.
    """
    with RunFolder.open(plan.folder) as folder:
        for leftover in plan.leftovers:
            shutil.rmtree(leftover, ignore_errors=True)
        state = folder.state
        if (state.started, state.jobs) != (plan.state.started, plan.state.jobs):
            raise ConfigError(f"a job has gone on in {folder.path} meanwhile, so it is left alone")
        journal = folder.append_to_journal(RunStarted(plan.run_id, dir=folder.path))
        store = CheckpointStore(folder.path, plan.run_id, journal.position, Ranks())
        for checkpoint in sorted(plan.doomed, key=lambda each: each.step == state.last_saved_step):
            deleted = CheckpointDeleted(checkpoint.step, store.relative_path(checkpoint))
            if state.checkpoints.get(deleted.step) != deleted.path:  # The journal does not count it, or no longer.
                store.delete(checkpoint)
            elif checkpoint.step != state.last_saved_step:
                store.delete(checkpoint)  # First, since the disk may be too full for even one more line.
                journal.emit(deleted)
            else:
                # Without this line in its journal, a run that has lost its last checkpoint would train again.
                journal.emit(deleted)
                journal.position()
                sync_file(folder.journal)
                store.delete(checkpoint)


def _read(plan: Cleaning) -> None:
    """Fill in what the run has, or why it is left alone."""
    folder, status = plan.folder, plan.row["status"]
    if status == "unreadable":
        raise ConfigError(status)
    plan.state = state = glance(folder / JOURNAL_NAME).state
    plan.sweep = sweep_of(folder, state)
    same = [name for key, names in state.config.items() if "same" in key.split("/") for name in as_list(names)]
    data, _, plan.setting = split_params(state, same)
    plan.fold = ", ".join(f"{key}={value}" for key, value in sorted(data.items()))
    # On a network file system, a lock seems to be held for minutes after its job. There `carry_out` finds a `reopen`.
    if status == "running" or (RunFolder(folder).is_in_use() and is_on_local_disk(folder)):
        raise ConfigError("running")
    plan.checkpoints = [checkpoint for checkpoint, _ in list_checkpoints(folder, plan.run_id)[0]]
    if not plan.checkpoints:
        return
    if state.monitor is None:
        raise ConfigError("it has no monitor to be ranked by")
    plan.lineage = lineage = Lineage.find(folder, state, only=())
    on_disk = dict(lineage.resumed.checkpoints)
    if state.is_complete and state.best is not None and state.best[0] in on_disk:  # No value has to be read then.
        scores = {on_disk[state.best[0]]: state.best[1]}
    else:
        scores = lineage.ranking()
    if best := next(iter(scores), None):
        plan.best, plan.score = folder / best, scores[best]


def _loss(plan: Cleaning) -> float:
    """Lower is better. Without a checkpoint it is the logged best, so a second cleaning finds the same means."""
    score = (plan.row["best_value"] or 0.0) if plan.score is None else plan.score
    return -score if plan.row["mode"] == "max" else score


def _best_on_average(ranked: list[Cleaning]) -> set[str]:
    """The id of each fold's best run with the setting whose mean over folds and seeds is best. It may have won none."""
    settings: dict[int, dict[str, list[Cleaning]]] = defaultdict(lambda: defaultdict(list))
    for plan in {plan.run_id: plan for plan in ranked if plan.row["best_value"] is not None}.values():
        settings[plan.setting][plan.fold].append(plan)
    if not settings:
        return set()
    most_folds = max(map(len, settings.values()))
    with_all_folds = [list(folds.values()) for folds in settings.values() if len(folds) == most_folds]
    best = min(with_all_folds, key=lambda folds: sum(fmean(map(_loss, runs)) for runs in folds))
    return {runs[0].run_id for runs in best}


def _choose(plan: Cleaning, place: str | None, *, best_only: bool) -> bool:
    """Keep what the run needs, or has earned by the `place` that is open to it. Returns whether it takes that."""
    state, lineage, has_place = plan.state, plan.lineage, place is not None
    if lineage is None or plan.left_alone:
        return False
    # One whose last checkpoint was lost, and not cleaned away, would go on from an earlier one.
    goes_on = is_unfinished(state) or not (state.is_cleaned or lineage.resumed.step == state.last_saved_step)
    if reason := "unfinished" if goes_on else place:
        plan.keep([] if best_only else plan.checkpoints, reason)
        announced = plan.folder / state.best_checkpoint if state.best_checkpoint and state.is_complete else None
        earlier = {step for _, step in state.earlier_bests}
        plan.keep((each for each in lineage.checkpoints if each.location in (plan.best, announced)), "best")
        plan.keep((each for each in lineage.checkpoints if each.step in earlier), "best by an earlier monitor")
        void = {plan.folder / path for path in state.void_checkpoints}
        plan.keep((each for each in plan.checkpoints if each.location in void), "a rewind has set it aside")
    if goes_on:
        plan.keep(lineage.checkpoints[-1:], "the next job goes on from it")
        plan.keep(lineage.checkpoints if state.recovers else [], "a rollback may need it")
    plan.keep(awaiting_scores(lineage), "an evaluator has yet to score it")
    if goes_on and plan.doomed:
        if lineage.damage or _verified(lineage.checkpoints[-1].location).is_slim:
            raise CheckpointError("its next job may have to go back to an earlier checkpoint")
        if plan.best is not None:
            _verified(plan.best)
    elif has_place and not goes_on:
        if plan.best is None:
            raise CheckpointError("it has ranked no checkpoint")
        _verified(plan.best)
    return has_place and not goes_on


def _verified(checkpoint: Path) -> Manifest:
    manifest = Manifest.read(checkpoint)
    manifest.verify(checkpoint, items_here(checkpoint, manifest))
    return manifest
