"""Freeing the disk space of a sweep: choosing the checkpoints that may go, and deleting them."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...common.errors import ConfigError, ResultbusError
from ...common.files import file_identity
from ...common.manifest import CHECKPOINT_FOLDER, Manifest, named_checkpoints, size_of
from ...listeners.logs.runs import RunRow, best_first, monitor_of
from ...trackers.events import CheckpointDeleted, RunStarted
from ...trackers.journal.folder import RunFolder
from ...trackers.journal.format import JOURNAL_NAME
from ...trackers.journal.state import RunState
from ...trackers.mirror import items_here
from ..ranks import Ranks
from ..restoring import choose_checkpoints, lineage_in
from .store import Checkpoint, CheckpointStore, list_checkpoints


class Cleaning(NamedTuple):
    """What is to become of one run: the checkpoints that are `doomed` and `kept`, or why it is `left_alone`."""

    row: RunRow
    doomed: list[Checkpoint]
    kept: list[Checkpoint]
    left_alone: str | None = None
    journal_bytes: int = 0
    """The journal's length when this was decided."""

    @property
    def bytes_freed(self) -> int:
        return sum(size_of(checkpoint.location) for checkpoint in self.doomed)


def plan_cleaning(
    rows: list[RunRow], keep_runs: int | None, *, best_only: bool, progress: Callable[[float], object]
) -> list[Cleaning]:
    """For each run, in the order of their best checkpoints. Of each monitor, the first `keep_runs` keep theirs.

    A place among those goes only to a run that is over and whose best checkpoint is intact, so the checkpoints that
    stay are really there. With `best_only`, a run that keeps any keeps just that one. `progress` gets the share done.
    """
    plans: list[Cleaning] = []
    places_taken = Counter[tuple[str | None, str | None]]()
    for row in best_first(map(_with_best_saved, rows)):
        has_place = keep_runs is None or places_taken[monitor_of(row)] < keep_runs
        try:
            cleaning = _plan(row, has_place=has_place, best_only=best_only)
        except (ResultbusError, OSError) as error:
            cleaning = Cleaning(row, [], [], str(error))
        if cleaning.kept:
            places_taken[monitor_of(row)] += 1
        plans.append(cleaning)
        progress(len(plans) / len(rows))
    return _sparing_shared(plans)


def carry_out(cleaning: Cleaning) -> None:
    """Delete the doomed checkpoints, and journal that. Raises `ConfigError` if a job has been in the folder since."""
    with RunFolder.open(_folder_of(cleaning.row)) as folder:
        if folder.journal.stat().st_size != cleaning.journal_bytes or folder.state.started is None:
            raise ConfigError(f"a job has gone on in {folder.path} meanwhile, so it is left alone")
        run_id = folder.state.started.id
        journal = folder.append_to_journal(RunStarted(run_id, dir=folder.path))
        store = CheckpointStore(folder.path, run_id, journal.position, Ranks())
        for checkpoint in cleaning.doomed:
            store.delete(checkpoint)  # First, since the disk may be too full for even one more line.
            journal.emit(CheckpointDeleted(checkpoint.step, store.relative_path(checkpoint)))
        store.clear_leftovers()


def _sparing_shared(plans: list[Cleaning]) -> list[Cleaning]:
    """Doom no checkpoint that stays under another path, as when a copy of a run links to that run's checkpoints."""
    staying: set[object] = set()
    for plan in plans:
        doomed = {checkpoint.location for checkpoint in plan.doomed}
        for _, path in named_checkpoints(_folder_of(plan.row) / CHECKPOINT_FOLDER):
            if path not in doomed:
                with suppress(FileNotFoundError):  # A live run has just deleted it.
                    staying.add(file_identity(path))
    spared: list[Cleaning] = []
    for plan in plans:
        shared = [checkpoint for checkpoint in plan.doomed if file_identity(checkpoint.location) in staying]
        own = [checkpoint for checkpoint in plan.doomed if checkpoint not in shared]
        spared.append(plan._replace(doomed=own, kept=[*plan.kept, *shared]))
    return spared


def _with_best_saved(row: RunRow) -> RunRow:
    """`row` with the score of its best checkpoint. A run that crashed may have logged a better one than it saved."""
    row = row.copy()
    with suppress(ResultbusError, OSError):  # `_plan` meets the same error, and leaves the run alone.
        scores = lineage_in(_folder_of(row)).ranking().values()
        row["best_value"] = next(iter(scores), row["best_value"])
    return row


def _plan(row: RunRow, *, has_place: bool, best_only: bool) -> Cleaning:
    if row["status"] in ("running", "paused", "unreadable"):
        return Cleaning(row, [], [], row["status"])
    folder = _folder_of(row)
    journal_bytes = (folder / JOURNAL_NAME).stat().st_size
    found = [checkpoint for checkpoint, _ in list_checkpoints(folder, _id_of(folder))[0]]
    if not found:
        return Cleaning(row, [], [])
    if row["monitor"] is None:
        return Cleaning(row, [], [], "it has no monitor to be ranked by")
    if not has_place:
        return Cleaning(row, found, [], None, journal_bytes)
    (best,) = choose_checkpoints(folder, "best")
    manifest = Manifest.read(best)
    manifest.verify(best, items_here(best, manifest))
    kept = [checkpoint for checkpoint in found if checkpoint.location == best or not best_only]
    return Cleaning(row, [checkpoint for checkpoint in found if checkpoint not in kept], kept, None, journal_bytes)


def _folder_of(row: RunRow) -> Path:
    return Path(row["run"]).expanduser().absolute()


def _id_of(folder: Path) -> str:
    started = RunState.read(folder / JOURNAL_NAME).started
    return started.id if started else ""
