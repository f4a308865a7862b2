"""Where a job starts: afresh, from a checkpoint of its own run, or from another run's."""

import re
import time
import uuid
from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..common.errors import ConfigError, JournalError, report
from ..common.manifest import CHECKPOINT_FOLDER, CheckpointError, Manifest, NewerCheckpointError, named_checkpoints
from ..common.settings.checks import AUTOINDEX
from ..common.text import matches
from ..trackers.events import (
    CheckpointSaved,
    ExperimentDescribed,
    LoopEnded,
    LoopStarted,
    RunResumed,
    RunStarted,
    RunStopped,
    TimeMeasured,
)
from ..trackers.journal.folder import RunFolder
from ..trackers.journal.format import JOURNAL_NAME, is_line_end
from ..trackers.journal.state import RunState
from ..trackers.mirror import local_folder
from .checkpoints.forking import forget_unstarted_fork, fork
from .checkpoints.lineage import Lineage
from .checkpoints.loader import Loader
from .config.models import RunConfig
from .experiment import Precedent
from .loop import Loop
from .run import Run
from .visit import Visit, spare_results

SOURCE_TAG = "resultbus.from_checkpoint"
_WHAT_TO_DO = "Put the whole journal back, or start another run with `from_checkpoint`"


@dataclass(frozen=True)
class Origin:
    """What every rank needs: the run's folder and id, and the loader of the checkpoint that the job starts from.

    `is_own` says whether the run goes on from that checkpoint, as it does not from the config's `from_checkpoint`.
    """

    dir: Path
    run_id: str
    loader: Loader | None
    is_own: bool
    time_spent: TimeMeasured | None
    precedent: Precedent | None = None
    cleaned_step: int | None = None
    """The last step of a run that is complete, if its checkpoint has been cleaned away."""


def find_origin(
    folder: RunFolder, config: RunConfig, own: ExperimentDescribed, known_id: str | None
) -> tuple[Origin, Lineage | None]:
    """Where the job that is `own` starts, and what earlier jobs of the run have left, if there were any.

    The run's own checkpoints come before `from_checkpoint`, so that one config serves every job. `known_id` is
    the run's id if its journal has none. Raises `ConfigError` if the run is another experiment.
    """
    state = folder.state
    lineage = None
    precedent = Precedent.of(str(folder.path), folder.journal, state)
    run_id = state.started.id if state.started else known_id or uuid.uuid4().hex
    origin = Origin(folder.path, run_id, None, is_own=False, time_spent=state.time_spent, precedent=precedent)
    if precedent is not None:
        precedent.admit(own, config.may_change)
    if state.started is not None:
        if state.is_cleaned and not _has_last_checkpoint(folder.path, state):
            lineage = _lineage_at_the_end(folder, state)
            return replace(origin, loader=_loader_of_best(lineage), cleaned_step=state.last_saved_step), lineage
        only = None if config.from_checkpoint else config.resume_items
        lineage = _lineage_to_resume(folder.path, state, only)
        if lineage.checkpoints:
            _require_same_source(own, config, lineage)
            return replace(origin, loader=_loader_of_latest(lineage, only, config), is_own=True), lineage
    else:
        if config.keep_step:
            forget_unstarted_fork(folder.path)
        if folder.journal.exists() and any(named_checkpoints(folder.path / CHECKPOINT_FOLDER)):
            raise JournalError(f"{folder.journal} has lost the run that its checkpoints are of. {_WHAT_TO_DO}")
    source = config.from_checkpoint
    loader = Loader.of_other_run(source, config.resume_items, folder.path, trust=bool(config.trust)) if source else None
    if loader is not None and config.keep_step:
        fork(loader, folder.path, run_id, trust=bool(config.trust))
        lineage = Lineage.find(folder.path, state if state.started else RunState(RunStarted(run_id)), only=())
        return replace(origin, loader=_loader_of_latest(lineage, None, config), is_own=True), lineage
    return replace(origin, loader=loader), lineage


def require_same_mirrored_run(url: str, config: RunConfig, own: ExperimentDescribed, folder: RunFolder) -> None:
    """Raise `ConfigError` if `url` holds another experiment. Call it before an empty `folder` takes that over."""
    with closing(local_folder(url, "journal")) as copy:
        try:
            copy.refresh()
        except CheckpointError:  # It holds no run.
            return
        journal = copy.path / JOURNAL_NAME
        state = RunState.read(journal)
        if state.experiment is None or state.started is None:
            return
        place = state.experiment.place
        is_same_place = re.fullmatch(re.escape(place).replace(AUTOINDEX, "[0-9]+"), own.place) is not None
        if (
            config.mirror
            and config.mirror.is_named_by_folder
            and not is_same_place
            and state.started.dir != folder.path
        ):
            raise ConfigError(
                f"{url} holds the run whose `dir` is {place}, and this job's is {own.place}. For another experiment, "
                "give another URL. To go on with that run here, write its URL out, without <name>"
            )
        if precedent := Precedent.of(url, journal, state):
            precedent.admit(own, config.may_change)


def resume(run: Run[Any], loop: Loop, lineage: Lineage) -> None:
    """Bring the checkpoints, the policies and the loop back to the latest checkpoint.

    The policies hear the journal again, under today's config. The backends have those events already.
    """
    state = lineage.state
    resumed = replace(lineage.resumed, is_tentative=loop.experiment.precedent is not None)
    loop.checkpoints.take_over(lineage)
    unannounced = dict(resumed.checkpoints)
    last_loop = None
    for event in lineage.events():
        run.count_on_from(event)
        if type(event) is LoopStarted:
            last_loop = event
        elif type(event) is CheckpointSaved:
            unannounced.pop(event.step, None)
        elif type(event) is RunStopped and _is_still_requested(event, state):
            loop.verdicts.request_stop(event.reason)
        run.bus.publish(event)
    run.emit(resumed)
    for step, path in unannounced.items():  # The job died between completing the checkpoint and announcing it.
        run.emit(CheckpointSaved(step, path))
    if loop.registry.source_params is not None:
        # As on the way back to any loop, what is logged before it does not count.
        run.emit(LoopEnded(None, is_cut_short=True))
        last_loop = LoopStarted(loop.step + 1, None, is_own=True)
    standing = state.standing
    is_void = standing is not None and not any(standing.metric in each.metrics for each in lineage.checkpoints)
    void_step = standing.step if standing and is_void else None
    loop.resume(state, last_loop=last_loop, void_step=void_step)
    if resumed.is_tentative:
        run.visit = Visit(run, loop, lineage.journal, state, resumed)
        if not state.has_trained:
            run.visit.follow_values()
    if loop.registry.cleaned_step is not None:
        spare_results(run)


def _loader_of_latest(lineage: Lineage, only: Collection[str] | None, config: RunConfig) -> Loader:
    """For the checkpoint that a job goes on from, which has been verified. A fork's first is still another run's."""
    latest = lineage.checkpoints[-1].location
    return Loader(latest, only, trust=bool(config.trust) or not Manifest.read(latest).is_fork, is_verified=True)


def _is_still_requested(stop: RunStopped, state: RunState) -> bool:
    """The stoppers are asked again, but a request cannot be. It holds until a rewind."""
    return stop.requested and not any(stop.step <= each.step and stop.time < each.time for each, _ in state.rewinds)


def _has_last_checkpoint(run_dir: Path, state: RunState) -> bool:
    """A cleaning may have been killed between announcing a deletion and doing it, or somebody has put it back."""
    return any(step == state.last_saved_step for step, _ in named_checkpoints(run_dir / CHECKPOINT_FOLDER))


def _lineage_at_the_end(folder: RunFolder, state: RunState) -> Lineage:
    """With the checkpoints that are left, and with nothing void."""
    lineage = Lineage.find(folder.path, state, only=())
    end = RunResumed(state.last_saved_step, folder.journal.stat().st_size, time.time(), lineage.resumed.checkpoints)
    return replace(lineage, resumed=end)


def _loader_of_best(lineage: Lineage) -> Loader | None:
    """It stands in for the last checkpoint of a cleaned run, since a script may well export its model at the end."""
    run_dir, best = lineage.journal.parent, lineage.best_path()
    if best is None or not (run_dir / best).exists():
        report(f"the checkpoints of {run_dir} were cleaned away, so this job's model stays untrained")
        return None
    return Loader(run_dir / best, trust=True, expects_slim=True)


def _require_same_source(own: ExperimentDescribed, config: RunConfig, lineage: Lineage) -> None:
    """Refuse a `from_checkpoint` that the run did not start from. The run's own checkpoint would overrule it."""
    state, latest = lineage.state, lineage.checkpoints[-1]
    if own.source is None or state.started is None or matches("from_checkpoint", config.may_change):
        return
    # A run that is still training may have another best by now, and the project may have moved.
    earlier = (state.experiment and state.experiment.source, state.started.tags.get(SOURCE_TAG))
    runs = {Path(each).parent for each in earlier if each}
    source = Path(own.source)
    if source.parent.resolve() == latest.location.parent.resolve():
        is_same = source.name == latest.location.name
    else:
        is_same = not runs.isdisjoint([source.parent, Path(str(config.from_checkpoint)).parent])
    if not is_same:
        raise ConfigError(
            f"the run in {lineage.journal.parent} would go on after its own step {latest.step}, and not from "
            f"{config.from_checkpoint}. To train from there, give another `dir`; in a loop of your own, run.restore() "
            "goes back too. To go on where the run is, leave this out",
            "from_checkpoint",
        )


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
