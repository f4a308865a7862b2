"""What needs a checkpoint after its job has ended: the run's next job, an evaluator, another run, or a link."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from ...common.errors import ResultbusError
from ...common.files import file_identity
from ...common.manifest import CHECKPOINT_FOLDER, MANIFEST_NAME, named_checkpoints
from ...common.process import short_path
from ...trackers.events import PASSING_REASONS
from ...trackers.journal.format import JOURNAL_NAME
from ...trackers.journal.state import RunState
from ...trackers.journal.summary import glance
from ...trackers.mirror.writer import MirrorRecord
from .lineage import Lineage
from .store import Checkpoint, CheckpointStore, list_checkpoints

# What lies around a sweep may be a data set or a whole home folder, so only so many levels are searched.
_DEPTH = 3


def is_unfinished(state: RunState) -> bool:
    """Whether a job with `resume: true` would train on. The config need not say so yet: people add it after a crash."""
    if not state.is_complete:
        return True
    if state.is_cleaned:
        return False
    if state.stop is not None:
        return state.stop.reason in PASSING_REASONS
    loop, end = state.last_loop, state.loop_ended
    if loop is None or loop.is_own:  # Nothing says how long that was meant to be.
        return loop is not None and state.is_end_in_doubt
    reached = state.last_saved_step if end is None else end.step
    return (end is not None and end.is_cut_short) or (reached or 0) < (loop.last_step or 0)


def awaiting_scores(lineage: Lineage) -> list[Checkpoint]:
    """The checkpoints that an evaluator in another process has yet to get to, or to score."""
    state, checkpoints = lineage.state, lineage.checkpoints
    claimed = [each.step for each in checkpoints if CheckpointStore.is_claimed(each)]
    pending = state.config.get("checkpoints/pending")
    metric = state.monitor.metric if state.monitor else None
    if not (claimed or pending) and any(metric in each.metrics for each in checkpoints):
        return []  # The run has scored them itself.
    scored = {lineage.journal.parent / path for path in lineage.ranking()}
    passed = -1 if pending or state.standing is None else state.standing.step
    return [
        each
        for each in checkpoints
        if (each.step > passed and each.location not in scored) or each.step > max(claimed, default=each.step)
    ]


class Surroundings:
    """The `runs`, and the other runs and the symbolic links beside the `folders`. All paths are absolute.

    Checkpoints are told apart as files, and not by how their paths are spelt. What cannot be read is passed over.
    """

    def __init__(self, runs: Iterable[Path], folders: Iterable[Path]) -> None:
        self._reasons: dict[object, str] = {}
        self._lost_sources: dict[tuple[str, ...], str] = {}
        """By the end of its path, each `from_checkpoint` that is a URL or cannot be found."""
        self._owners: dict[tuple[object, str], set[Path]] = defaultdict(set)
        """The runs that keep their checkpoints in one folder under one id."""
        tops = {folder.parent if len(folder.parts) > 2 else folder for folder in folders}
        found, links = _runs_and_links([*runs, *sorted(tops)])
        sharing: dict[object, list[Path]] = defaultdict(list)
        for run in found:
            store = run / CHECKPOINT_FOLDER
            sharing[file_identity(store) if os.path.isdir(store) else run].append(run)  # noqa: PTH112 - never raises
        for store, users in sharing.items():
            for run in users:
                with suppress(ResultbusError, OSError):
                    if len(users) > 1 or not any(named_checkpoints(run / CHECKPOINT_FOLDER)):
                        self._note_run(run, store)
        for link in links:
            with suppress(OSError):
                if "step-" in os.fspath(link.readlink()):
                    self._keep(link, f"{short_path(link)} links to it")

    def need_of(self, checkpoint: Path, run_id: str) -> str | None:
        """Why `checkpoint`, which is in the folder of the run `run_id`, has to stay. Raises `OSError`."""
        run = checkpoint.parents[1]
        if copies := self._owners[file_identity(checkpoint.parent), run_id] - {run}:
            return f"{short_path(min(copies))} has it too"
        paths = [checkpoint]
        if self._lost_sources and (mirror := MirrorRecord.read(run)):
            paths.append(Path(mirror.url, CHECKPOINT_FOLDER, checkpoint.name))
        by_name = (self._lost_sources.get(path.parts[-3:]) for path in paths)
        return self._reasons.get(file_identity(checkpoint)) or next(filter(None, by_name), None)

    def _note_run(self, run: Path, store: object) -> None:
        state = glance(run / JOURNAL_NAME).state
        if state.started is None:
            return
        self._owners[store, state.started.id].add(run)
        source = state.experiment and state.experiment.source
        starts_again = is_unfinished(state) or state.is_visited or state.config.get("resume")
        if not source or state.is_cleaned or not starts_again or list_checkpoints(run, state.started.id)[0]:
            return
        reason = f"{short_path(run)} starts from it"
        path = Path(source.removesuffix(MANIFEST_NAME))
        places = [path] if path.is_absolute() else []
        if places and state.started.dir is not None:  # The project may have been moved or copied since.
            places.append(Path(os.path.normpath(run / os.path.relpath(path, state.started.dir))))
        for place in filter(Path.exists, places):
            self._reasons[file_identity(place)] = reason
        if not any(map(Path.exists, places)):
            self._lost_sources[path.parts[-3:]] = reason

    def _keep(self, link: Path, reason: str) -> None:
        target = Path(os.path.realpath(link))
        for folder in (target, *target.parents):
            if folder.name.startswith("step-") and not link.is_relative_to(folder):
                self._reasons.setdefault(file_identity(folder), reason)


def _runs_and_links(tops: Collection[Path]) -> tuple[set[Path], list[Path]]:
    """The real paths of the run folders in `tops`, and the links among those and in their checkpoints."""
    runs: set[Path] = set()
    links: set[str] = set()
    depth_searched: dict[str, int] = {}
    ahead = [(os.path.realpath(top), _DEPTH) for top in tops]
    while ahead:
        folder, depth = ahead.pop()
        if depth_searched.get(folder, -1) >= depth:
            continue
        depth_searched[folder] = depth
        with suppress(OSError):
            entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]
            links.update(entry.path for entry in entries if entry.is_symlink())
            if any(entry.name == JOURNAL_NAME for entry in entries):
                runs.add(Path(folder))
                entries = [entry for entry in entries if entry.name == CHECKPOINT_FOLDER]
                depth = depth_searched[folder] = _DEPTH
            for entry in entries if depth else ():
                with suppress(OSError):  # A link may go round in a circle.
                    if entry.is_dir():
                        ahead.append((os.path.realpath(entry) if entry.is_symlink() else entry.path, depth - 1))
    return runs, [Path(link) for link in sorted(links)]
