"""Where a job starts: afresh, from a checkpoint of its own run, or from another run's."""

import uuid
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from ..common.errors import JournalError, report
from ..common.manifest import CHECKPOINT_FOLDER, CheckpointError, NewerCheckpointError, named_checkpoints
from ..policies.decide import inherited_stop
from ..trackers.base import ResultTracker
from ..trackers.events import CheckpointSaved, LoopStarted, RunStopped, TimeMeasured
from ..trackers.journal.folder import RunFolder
from ..trackers.journal.format import is_line_end
from ..trackers.journal.state import RunState
from .checkpoints.lineage import Lineage
from .checkpoints.loader import Loader
from .config.models import RunConfig
from .loop import Loop

_WHAT_TO_DO = "Put the whole journal back, or start another run with `from_checkpoint`"


@dataclass(frozen=True)
class Origin:
    """What every rank needs: the run's folder and id, and the loader of the checkpoint that the job starts from.

    `is_own` says whether that checkpoint is this run's, and not the config's `from_checkpoint`.
    """

    dir: Path
    run_id: str
    loader: Loader | None
    is_own: bool
    time_spent: TimeMeasured | None


def find_origin(folder: RunFolder, config: RunConfig, known_id: str | None) -> tuple[Origin, Lineage | None]:
    """Where this job starts, and what earlier jobs of the run have left, if there were any.

    The run's own checkpoints come before `from_checkpoint`, so that one config serves every job. `known_id` is
    the run's id if its journal has none.
    """
    state = folder.state
    lineage = None
    run_id = known_id or uuid.uuid4().hex
    if state.started is not None:
        run_id = state.started.id
        only = None if config.from_checkpoint else config.resume_items
        lineage = _lineage_to_resume(folder.path, state, only)
        if lineage.checkpoints:
            loader = Loader(lineage.checkpoints[-1].location, only, is_verified=True)
            return Origin(folder.path, run_id, loader, is_own=True, time_spent=state.time_spent), lineage
    elif folder.journal.exists() and any(named_checkpoints(folder.path / CHECKPOINT_FOLDER)):
        raise JournalError(f"{folder.journal} has lost the run that its checkpoints are of. {_WHAT_TO_DO}")
    source = config.from_checkpoint
    loader = Loader.of_other_run(source, config.resume_items, folder.path) if source else None
    return Origin(folder.path, run_id, loader, is_own=False, time_spent=state.time_spent), lineage


def resume(run: ResultTracker, loop: Loop, lineage: Lineage) -> None:
    """Bring the checkpoints, the policies and the loop back to the latest checkpoint.

    The policies hear the journal again, under today's config. The backends have those events already.
    """
    state, resumed = lineage.state, lineage.resumed
    loop.checkpoints.take_over(lineage)
    unannounced = dict(resumed.checkpoints)
    had_loop = False
    for event in lineage.events():
        run.count_on_from(event)
        if type(event) is LoopStarted:
            had_loop = True
        elif type(event) is CheckpointSaved:
            unannounced.pop(event.step, None)
        elif type(event) is RunStopped and event.requested:  # The stoppers are asked again; a request cannot be.
            loop.verdicts.request_stop(event.reason)
        run.bus.publish(event)
    run.emit(resumed)
    for step, path in unannounced.items():  # The job died between completing the checkpoint and announcing it.
        run.emit(CheckpointSaved(step, path))
    state.note(resumed)
    standing = state.standing
    is_void = standing is not None and not any(standing.metric in each.metrics for each in lineage.checkpoints)
    void_step = standing.step if standing and is_void else None
    loop.resume(inherited_stop(loop.policies, state), had_loop=had_loop, void_step=void_step)


def _lineage_to_resume(run_dir: Path, state: RunState, only: Collection[str] | None) -> Lineage:
    """Go on from the latest checkpoint that is whole. A later one, damaged or slim, is reported, and left where it is.

    Raises if all of them are damaged, or if one is from a later version: starting afresh would waste their training.
    """
    lineage = Lineage.find(run_dir, state, only, to_resume=True)
    step, position = lineage.resumed.step, lineage.resumed.position
    for problem in lineage.damage:
        if isinstance(problem, NewerCheckpointError):
            raise problem
    if lineage.slim and step is None:
        cause = lineage.damage[0] if lineage.damage else f"{run_dir} has no whole checkpoint left"
        raise CheckpointError(
            f"{cause}. The others are slim, so training cannot go on from them. restore() still loads them, and "
            f"another run can start from one, as with `from_checkpoint: {lineage.slim[0].location}` and "
            "`resume_items: [model]`"
        )
    if lineage.damage and step is None:
        raise CheckpointError(f"{lineage.damage[-1]}. There is no other to resume from; remove it to start afresh")
    for problem in lineage.damage:
        report(f"{problem}; it is passed over and left alone")
    for checkpoint in lineage.slim:
        report(f"{checkpoint.location} is slim, so training cannot go on from it; it is passed over and left alone")
    if not is_line_end(lineage.journal, position):
        raise JournalError(
            f"{lineage.journal} was cut or edited: it no longer has the {position} bytes that led to "
            f"{lineage.checkpoints[-1].location}. {_WHAT_TO_DO}"
        )
    if not lineage.damage and state.last_saved_step is not None and (step is None or step < state.last_saved_step):
        instead = "starts afresh" if step is None else f"goes on after step {step}"
        report(f"the checkpoint of step {state.last_saved_step} is gone from {run_dir}; it {instead}")
    return lineage
