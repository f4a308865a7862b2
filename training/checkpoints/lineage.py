"""Finding the checkpoints of a run on disk, the events that led to the latest of them, and which is the best.

The disk says which checkpoints exist, and not the journal: a job may die between completing one and announcing it.
Resuming and `restore(folder)` both start here, so they find the same checkpoints and rank them alike.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...common.errors import ConfigError, report
from ...common.manifest import CHECKPOINT_FOLDER, CheckpointError, Manifest
from ...common.settings.classes import Recipe
from ...common.terminal import showing_reading
from ...listeners.adapter import ResultListenerAdapter
from ...listeners.selection import MetricSelection
from ...listeners.view import MetricView
from ...trackers.backends.memory import UnrecordedTracker
from ...trackers.events import (
    CheckpointRestored,
    CheckpointSaved,
    CheckpointStarted,
    Event,
    LoopEnded,
    LoopStarted,
    MediaLogged,
    MetricsLogged,
    MonitorUpdated,
    RolledBack,
    RunResumed,
    RunStopped,
    SiblingsSeen,
    StepEnded,
    SteppedBack,
    ValuesRecounted,
)
from ...trackers.journal.format import JOURNAL_NAME, is_line_end, read_from
from ...trackers.journal.state import RunState
from ...trackers.journal.void import Void, leads_to, valid_events
from ...trackers.mirror import fetch_items, items_here
from .store import Checkpoint, list_checkpoints

_FOR_LISTENERS = {
    MetricsLogged,
    MediaLogged,
    LoopStarted,
    LoopEnded,
    CheckpointRestored,
    RolledBack,
    RunResumed,
    RunStopped,
    SiblingsSeen,
    SteppedBack,
    ValuesRecounted,
}


@dataclass(frozen=True)
class Lineage:
    """A run's complete checkpoints, the latest one last, and what is wrong with those that are damaged.

    `resumed` is the event that a job would write to go on from the latest. `slim` are the slim checkpoints
    that were passed over on the way to it. `replaced` are those that a job was about to delete, since it had saved
    their steps anew or gone back before them. `skipped` has the steps that the loop had jumped over right before each.
    `requested` are the steps of those that the file SAVE has asked for. A rewind has `discarded` some.
    `slimmed` are the steps of those whose slimming is complete and announced.
    """

    journal: Path
    state: RunState
    checkpoints: list[Checkpoint]
    damage: list[CheckpointError]
    resumed: RunResumed
    slim: Sequence[Checkpoint] = ()
    replaced: Sequence[Checkpoint] = ()
    skipped: Mapping[int, range] = field(default_factory=dict[int, range])
    requested: Collection[int] = ()
    discarded: Sequence[Checkpoint] = ()
    slimmed: Collection[int] = ()

    @classmethod
    def find(
        cls, run_dir: Path, state: RunState, only: Collection[str] | None, *, to_resume: bool = False
    ) -> "Lineage":
        """`state` is that of the run's journal. A checkpoint is complete if the items `only`, or all of them, are.

        Those items of the latest are verified byte for byte. The other checkpoints are when somebody loads them.
        With `to_resume`, slim checkpoints at the end are passed over, since training cannot go on from them.
        """
        journal = run_dir / JOURNAL_NAME
        found, damage = _complete_checkpoints(run_dir, state.started.id, only) if state.started else ([], [])
        found, discarded = _without_rewound(found, state)
        slim: list[Checkpoint] = []
        while found:
            if to_resume and found[-1][1].is_slim:
                slim.append(found[-1][0])
            elif problem := _problem_with(*found[-1], only):
                damage.append(problem)
            else:
                break
            found.pop()
        if not found:
            return cls(journal, state, [], damage, RunResumed(None, 0, 0.0), slim)
        _, latest = found[-1]
        voids = state.voids_in(journal)
        # One that an earlier job passed over belongs to steps that have been trained again since.
        end = latest.journal_position
        ancestors = [(saved, manifest) for saved, manifest in found if leads_to(manifest.journal_position, end, voids)]
        steps_back = [(step, at) for step, at in state.steps_back if at <= end and leads_to(at, end, voids)]
        kept = {
            saved.step: saved
            for saved, manifest in ancestors
            if not any(saved.step >= step and manifest.journal_position < at for step, at in steps_back)
        }
        replaced = [saved for saved, _ in ancestors if kept.get(saved.step) is not saved]
        skipped = {each.step: range(each.skipped_from or each.step, each.step) for _, each in ancestors}
        paths = tuple((step, kept[step].location.relative_to(run_dir).as_posix()) for step in sorted(kept))
        checkpoints = [saved for saved, _ in found if kept.get(saved.step) is saved]
        resumed = RunResumed(latest.step, latest.journal_position, latest.time, paths)
        manifests = {saved.step: each for saved, each in ancestors if kept.get(saved.step) is saved}
        requested = [step for step, each in manifests.items() if each.is_requested]
        # A mirror may have given back the whole of one that the journal calls slim.
        slimmed = [step for step, path in paths if path in state.slim_checkpoints and manifests[step].is_slim]
        return cls(journal, state, checkpoints, damage, resumed, slim, replaced, skipped, requested, discarded, slimmed)

    def events(self) -> Iterator[Event]:
        """What a listener must hear to stand where the run stood at its latest checkpoint."""
        after_the_end = self.journal.stat().st_size + 1
        as_if_resumed = replace(self.state, resumes=[*self.state.resumes, (self.resumed, after_the_end)])
        return events_for_listeners(self.journal, as_if_resumed.voids_in(self.journal), dict(self.resumed.checkpoints))

    def ranking(self) -> dict[str, float | None]:
        """The score of each checkpoint that has a finite one, by its path in the run folder. The best comes first."""
        view, paths = self.monitor_view(), dict(self.resumed.checkpoints)
        return {} if view is None else {paths[step]: view.score(step) for step in view.ranked(paths)}

    def monitor_view(self) -> MetricView | None:
        """The run's monitored metric. It hears the journal again as a live run does, so the two cannot disagree."""
        if self.state.monitor is None:
            return None
        try:
            # Not `of`: it takes a config too, which can name code, and this journal may be anybody's.
            monitor = Recipe(MetricSelection, dict(self.state.monitor.settings)).build()
        except ConfigError:  # A later version may rank in a way that this one does not know.
            return None
        tracker = UnrecordedTracker()
        view = ResultListenerAdapter(tracker, monitor).view
        with tracker.muted():
            for event in self.events():
                tracker.bus.publish(event)
        return view

    def best_path(self) -> str | None:
        """The first of the :meth:`ranking`, unless the run has had the last word. Somebody may have removed that one.

        A job that ended in good order has named its best. After any other, the last save or score may be unannounced.
        """
        state = self.state
        announced = state.best_checkpoint
        on_disk = dict(self.resumed.checkpoints)
        is_each_announced = on_disk.items() <= state.checkpoints.items()
        is_removed_by_hand = announced in state.checkpoints.values() and announced not in on_disk.values()
        if is_each_announced and (state.status == "finished" or is_removed_by_hand):
            return announced
        if not is_line_end(self.journal, self.resumed.position):
            report(f"{self.journal} was cut or edited, so the newest checkpoints may be without their scores")
        return next(iter(self.ranking()), announced)


def events_for_listeners(journal: Path, voids: Sequence[Void], checkpoints: Mapping[int, str]) -> Iterator[Event]:
    """The valid events of `journal` that a metric's series depends on. Of the saves, those of `checkpoints`."""
    end = journal.stat().st_size  # A listener may log what it derives, and must not hear that twice.
    for event in valid_events(read_from(journal, 0, (StepEnded, MonitorUpdated), end=end), voids):
        is_of_kept = (type(event) is CheckpointStarted and event.step in checkpoints) or (
            type(event) is CheckpointSaved and checkpoints.get(event.step) == event.path
        )
        if is_of_kept or type(event) in _FOR_LISTENERS:
            yield event


def _complete_checkpoints(
    run_dir: Path, run_id: str, only: Collection[str] | None
) -> tuple[list[tuple[Checkpoint, Manifest]], list[CheckpointError]]:
    """Those whose items `only` have their size, or are yet to be fetched, and what is wrong with each of the others."""
    listed, damage = list_checkpoints(run_dir, run_id)
    complete: list[tuple[Checkpoint, Manifest]] = []
    for checkpoint, manifest in listed:
        try:
            manifest.require_whole(checkpoint.location, items_here(checkpoint.location, manifest, only))
        except CheckpointError as error:
            damage.append(error)
        else:
            complete.append((checkpoint, manifest))
    return complete, damage


def _without_rewound(
    found: list[tuple[Checkpoint, Manifest]], state: RunState
) -> tuple[list[tuple[Checkpoint, Manifest]], list[Checkpoint]]:
    """Those that no rewind has gone back over, and those of the others that are to be deleted."""
    valid: list[tuple[Checkpoint, Manifest]] = []
    discarded: list[Checkpoint] = []
    for checkpoint, manifest in found:
        rewinds = [each for each, end in state.rewinds if each.position < manifest.journal_position < end]
        if not rewinds:
            valid.append((checkpoint, manifest))
        elif f"{CHECKPOINT_FOLDER}/{checkpoint.location.name}" in rewinds[0].discarded:
            discarded.append(checkpoint)
    return valid, discarded


def _problem_with(checkpoint: Checkpoint, manifest: Manifest, only: Collection[str] | None) -> CheckpointError | None:
    try:
        fetch_items(checkpoint.location, only)
        with showing_reading("Checking", manifest, only):
            manifest.verify(checkpoint.location, only)
    except CheckpointError as error:
        return error
    return None
