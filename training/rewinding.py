"""Setting a run back to one of its checkpoints, between two jobs.

A rewind is one line in the journal, and touches no checkpoint. So a kill leaves the run either rewound or as it was.
The next job's resume goes back over that line too, and backends hear of nothing else.
"""

import math
import tempfile
import time
from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ..common.durations import to_seconds
from ..common.errors import ConfigError, JournalError
from ..common.files import sync_file
from ..common.manifest import CheckpointError, Manifest, NewerCheckpointError
from ..listeners.logs.folders import has_journal
from ..trackers.events import MonitorUpdated, RunEnded, RunRewound, RunStarted
from ..trackers.journal.folder import RunFolder
from ..trackers.journal.format import JOURNAL_NAME, is_line_end
from ..trackers.journal.lines import start_of_line
from ..trackers.journal.state import RunState
from ..trackers.journal.summary import glance
from ..trackers.mirror import current_folder, is_bucket_url, items_here, naming_urls
from ..trackers.mirror.job import JobMirror
from ..trackers.mirror.writer import MirrorRecord
from .checkpoints.lineage import Lineage
from .checkpoints.store import Checkpoint, folder_name
from .config.models import MirrorConfig
from .verdicts import STOP_NAME


@dataclass(frozen=True)
class Rewind:
    """What is to become of the run in `source`, a path or a URL, whose journal has led to `state`."""

    source: str
    state: RunState
    event: RunRewound
    reached_step: int = 0
    later_checkpoints: tuple[tuple[int, str], ...] = ()
    """The step and the path of each that becomes void."""
    stop_file: Path | None = None
    """If there is one, which would stop the next job at once."""

    def carry_out(self) -> list[str]:
        """Journal it. Returns what the run's mirror lacks. Raises `ConfigError` if the run has changed meanwhile."""
        with _taken(self.source) as (folder, mirror):
            state = folder.state
            if state.started is None or _course_of(state) != _course_of(self.state):
                raise ConfigError(f"the run in {self.source} has changed meanwhile, so it is not rewound; ask again")
            journal = folder.append_to_journal(RunStarted(state.started.id, dir=folder.path))
            if state.is_visited:  # That job was killed. What follows must not pass for its doing.
                journal.emit(RunEnded("killed", kept_status=state.lasting_status))
            journal.emit(replace(self.event, time=time.time()))
            journal.position()
            if losses := journal.losses():
                raise JournalError(losses[0])
            sync_file(folder.journal)
            if self.stop_file is not None:
                self.stop_file.unlink(missing_ok=True)
            if mirror is None:
                return []
            mirror.follow(journal, id, trust=False)
            mirror.finish()
            if mirror.losses() and is_bucket_url(self.source):
                return [f"the rewind may not have reached {self.source}; ask again"]
            return mirror.losses()


def plan_rewind(source: str, step: int) -> Rewind | None:
    """Change nothing, and say what a rewind to `step` would. None if nothing. Raises a `ResultbusError` to refuse."""
    with naming_urls():
        folder = current_folder(source)
        if not has_journal(folder.path):
            raise ConfigError(f"{source} is not a run folder")
        journal = folder.path / JOURNAL_NAME
        seen = glance(journal)
        state, before = seen.state, seen.state.before_open_rewind()
        if not state.has_job_ended and folder.is_in_use():
            raise ConfigError(f"a job is running in {source}; end it first, as by `resultbus stop --wait`")
        whole_run = Lineage.find(folder.path, before, only=())
        stop_file = folder.path / STOP_NAME if (folder.path / STOP_NAME).exists() else None
        reached = max([step, *(each.step or 0 for each in (seen.step_ended, before.loop_ended) if each)])
        if _goes_on_after(step, whole_run):
            if state.open_rewind is not None:
                return Rewind(source, state, _undoing(*state.open_rewind, reached, whole_run))
            if stop_file is None:
                return None
        rewound = _lineage_up_to(step, whole_run)
        paths = dict(whole_run.resumed.checkpoints)
        later = tuple(sorted(paths.items() - set(rewound.resumed.checkpoints)))
        precious = {whole_run.best_path(), *map(paths.get, whole_run.requested)}
        precious.update(paths.get(best) for _, best in before.earlier_bests)
        event = replace(
            _with_standing(rewound),
            discarded=tuple(path for _, path in later if path not in precious),
            spared=tuple(path for _, path in later if path in precious),
        )
        return Rewind(source, state, event, reached, later, stop_file)


def _goes_on_after(step: int, lineage: Lineage) -> bool:
    """Whether the next job would begin after `step` without a rewind, and inherit no stop."""
    state, stop = lineage.state, lineage.state.stop
    is_last = step == (state.last_saved_step if state.is_cleaned else lineage.resumed.step)
    return is_last and state.divergence is None and not (stop and (stop.requested or stop.step > step))


def _undoing(first: RunRewound, end: int, step: int, whole_run: Lineage) -> RunRewound:
    """The event that goes back over the `first` rewind, whose line has that `end`, to the `step` it had found."""
    with whole_run.journal.open("rb") as file:
        position = start_of_line(file, end - 1)
    return RunRewound(step, position, math.nextafter(first.time, 0), whole_run.resumed.checkpoints, is_undo=True)


def _lineage_up_to(step: int, whole_run: Lineage) -> Lineage:
    """What the next job will find after a rewind to `step`. Raises unless that can go on from there."""
    journal, state = whole_run.journal, whole_run.state
    for error in whole_run.damage:
        if isinstance(error, NewerCheckpointError):
            raise error
    problems = {each.step: _why_unfit(each) for each in whole_run.checkpoints}
    problem = problems.get(step, "it has no checkpoint")
    if problem is None:
        manifest = Manifest.read(next(each.location for each in whole_run.checkpoints if each.step == step))
        if not is_line_end(journal, manifest.journal_position):
            raise JournalError(f"{journal} was cut or edited: it no longer has the lines that led to step {step}")
        rewind = RunRewound(step, manifest.journal_position, manifest.time), journal.stat().st_size + 1
        lineage = Lineage.find(journal.parent, replace(state, rewinds=[*state.rewinds, rewind]), None, to_resume=True)
        if lineage.resumed.step == step:
            return lineage
        problem = next((str(each) for each in lineage.damage if folder_name(step) in str(each)), "it is damaged")
    others = [str(each) for each in sorted(problems) if each != step and problems[each] is None]
    choices = f"These steps have a whole checkpoint: {', '.join(others)}" if others else "No other step has a whole one"
    raise CheckpointError(f"cannot rewind to step {step}: {problem}. {choices}")


def _why_unfit(checkpoint: Checkpoint) -> str | None:
    """Why training cannot go on from it, as far as that shows without reading its items."""
    try:
        manifest = Manifest.read(checkpoint.location)
        manifest.require_whole(checkpoint.location, items_here(checkpoint.location, manifest))
    except CheckpointError as error:
        return str(error)
    if manifest.is_slim:
        return "its checkpoint is slim, so training cannot go on from it"
    return None if manifest.registered else "its checkpoint is empty"


def _with_standing(rewound: Lineage) -> RunRewound:
    """The event of the rewind that leads to this lineage, with the monitor as the valid values leave it."""
    event = replace(rewound.state.rewinds[-1][0], checkpoints=rewound.resumed.checkpoints)
    view, paths = rewound.monitor_view(), dict(event.checkpoints)
    if view is None or view.last is None:
        return event
    standing = MonitorUpdated(view.selection.key, *view.last, *(view.best or (None, None)), patience_left=None)
    return replace(event, standing=standing, best_checkpoint=next(map(paths.get, view.ranked(paths)), None))


def _course_of(state: RunState) -> object:
    """What a job, another rewind or a cleaning would change."""
    return state.started, state.jobs, len(state.resumes), state.checkpoints


@contextmanager
def _taken(source: str) -> Generator[tuple[RunFolder, JobMirror | None]]:
    """The run's folder and its mirror, taken as by a job. For a URL, that is a temporary folder."""
    with ExitStack() as held:
        if is_bucket_url(source):
            path = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="resultbus-")))
            copy = MirrorConfig(url=source)
        else:
            path = Path(source).expanduser().absolute()
            copy = MirrorRecord.read(path)
        try:
            folder = held.enter_context(RunFolder.open(path))
        except OSError as error:
            raise ConfigError(f"cannot write to {source}: {error.strerror}") from None
        mirror = None if copy is None else JobMirror(copy.url, to_seconds(copy.lease), path, resume=True)
        if mirror is not None:
            held.callback(mirror.abandon)
        yield folder, mirror
