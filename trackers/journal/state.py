"""What a journal says about its run. Whoever needs to know folds the events into a :class:`RunState`."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..events import (
    DIVERGED_REASONS,
    OWN_PREFIX,
    REWOUND,
    AlertEnded,
    AlertRaised,
    CheckpointDeleted,
    CheckpointRestored,
    CheckpointSaved,
    CheckpointSlimmed,
    Event,
    ExperimentDescribed,
    JobDescribed,
    LoopEnded,
    LoopStarted,
    MediaLogged,
    MetricsLogged,
    MirrorUpdated,
    MonitorUpdated,
    PaceMeasured,
    ParamsLogged,
    RolledBack,
    RunEnded,
    RunRenamed,
    RunResumed,
    RunRewound,
    RunStarted,
    RunStopped,
    RunTagged,
    Status,
    StepEnded,
    SteppedBack,
    TimeMeasured,
    ValuesRecounted,
)
from .experiment import described_by_config, script_in
from .format import HEADER, JOURNAL_NAME, is_line_end, mentions, read_from, skim
from .void import Void, Voided, valid_events

Outcome = Literal["finished", "stopped", "paused", "failed", "killed"]


NEVER_HELD = frozenset({MetricsLogged, MediaLogged, StepEnded})
TRUE_OF_ANY_JOB = (
    AlertRaised,
    AlertEnded,
    PaceMeasured,
    CheckpointSaved,
    CheckpointSlimmed,
    CheckpointDeleted,
    MirrorUpdated,
    TimeMeasured,
    RunRenamed,
    RunTagged,
)
_ABOUT_THE_END = (RunStarted, JobDescribed, MonitorUpdated, RunStopped, LoopEnded)
_CHANGED_BY_A_REWIND = (
    *("status", "stop", "divergence", "inherited_divergence", "loop", "loop_ended", "is_cleaned"),
    *("standing", "best_checkpoint", "last_saved_step", "rollbacks", "rewinds"),
)


class Monitor(NamedTuple):
    """The metric by which a run ranks. `settings` has these two and the rest, as `MetricSelection.of` takes them."""

    metric: str
    mode: str
    settings: Mapping[str, Any]


@dataclass
class RunState:
    """A run as of the events that it was given. Of several runs in one journal, it describes the last.

    A run may take several jobs, each of which is one process that calls `start`. A later job is only a *visit* until it
    trains, and changes nothing here but the checkpoints and the time spent. "The latest job" leaves visits out.
    """

    started: RunStarted | None = None
    """How the first job began, which gives the run's id."""
    name: str | None = None
    job_tags: dict[str, str] = field(default_factory=dict[str, str])
    """Those with which the jobs have started."""
    set_tags: dict[str, str | None] = field(default_factory=dict[str, str | None])
    """Those that were set or removed by hand."""
    jobs: int = 0
    job: JobDescribed | None = None
    """Where the latest job ran, and what."""
    config: Mapping[str, Any] = field(default_factory=dict[str, Any])
    """The latest job's config by flat key, such as ``checkpoints/pending``."""
    experiment: ExperimentDescribed | None = None
    """The latest job's record. A journal that no `Run` wrote has none."""
    first_experiment: ExperimentDescribed | None = None
    """That of the job which began the training. It says to which sweep the run belongs."""
    params: dict[str, Any] = field(default_factory=dict[str, Any])
    """The latest value of each of the user's params and the framework's settings, by flat key."""
    replaced_params: list[tuple[int, dict[str, Any]]] = field(default_factory=list[tuple[int, dict[str, Any]]])
    """For each change of params, its step and the values that held up to there."""
    has_trained: bool = False
    status: Status | Literal["running"] | None = None
    """How the latest job ended. One that was killed outright wrote no end, and stays ``running``."""
    ended: RunEnded | None = None
    """The latest job's end."""
    loop: LoopStarted | None = None
    """The loop that is under way."""
    last_loop: LoopStarted | None = None
    """The latest loop of any job, also after its end."""
    loop_ended: LoopEnded | None = None
    """The end of the latest job's loop, unless another has begun since."""
    is_end_in_doubt: bool = False
    """Whether a loop of the user's own may have had further to go: an exit has left it, or a visit has completed it."""
    stop: RunStopped | None = None
    """The latest job's stop."""
    divergence: RunStopped | None = None
    """The stop by divergence past which no job has trained."""
    inherited_divergence: RunStopped | None = None
    """An earlier job's stop by divergence. The value that caused it is void, so no stopper could find it again."""
    standing: MonitorUpdated | None = None
    """The monitored metric's latest and best value, as the run last announced them."""
    alerts: dict[str, AlertRaised] = field(default_factory=dict[str, AlertRaised])
    """The latest alert of each rule."""
    ended_alerts: dict[str, AlertEnded] = field(default_factory=dict[str, AlertEnded])
    """The end of each of those whose episode is over."""
    pace: PaceMeasured | None = None
    """It has no limit unless the newest job has set one, be that a visit."""
    time_spent: TimeMeasured | None = None
    mirror: MirrorUpdated | None = None
    """How far the latest job's mirror was when the run last said so."""
    checkpoints: dict[int, str] = field(default_factory=dict[int, str])
    """The path in the run folder of each checkpoint that was saved and not deleted, by its step."""
    slim_checkpoints: dict[str, tuple[str, ...]] = field(default_factory=dict[str, tuple[str, ...]])
    """The items that are left of each of them that was slimmed, by its path."""
    best_checkpoint: str | None = None
    """The path of the one that the run last announced as its best. A kill may have left a better one unannounced."""
    last_saved_step: int | None = None
    is_cleaned: bool = False
    """Whether the last checkpoint was deleted once the run was complete, so that it stays at that step for good."""
    earlier_bests: list[tuple[Mapping[str, Any], int]] = field(default_factory=list[tuple[Mapping[str, Any], int]])
    """The settings of each monitor that the run no longer has, with a step that was its best."""
    resumes: list[tuple[RunResumed, int]] = field(default_factory=list[tuple[RunResumed, int]])
    """Each resume with the position after its line, if positions were given. A rewind counts as one."""
    rewinds: list[tuple[RunRewound, int]] = field(default_factory=list[tuple[RunRewound, int]])
    """Each rewind that no other has replaced, likewise."""
    open_rewind: tuple[RunRewound, int] | None = None
    """The first of the rewinds that can still be undone, since no job has trained after them."""
    steps_back: list[tuple[int, int]] = field(default_factory=list[tuple[int, int]])
    """The step from which each `SteppedBack` or `RolledBack` has replaced the checkpoints, with its position."""
    rollbacks: list[RolledBack] = field(default_factory=list[RolledBack])
    """Those whose steps have not been trained again, after a resume or a restore."""
    is_visited: bool = False
    """Whether a job has started, and has neither trained nor ended. It may have been killed."""
    _visit: list[tuple[Event, int | None]] = field(default_factory=list[tuple[Event, int | None]])
    _visits_resume: RunResumed | None = None
    _before_rewind: Mapping[str, Any] = field(default_factory=dict[str, Any])
    _job_start: RunStarted | None = None
    _job_params: Mapping[str, Any] = field(default_factory=dict[str, Any])
    _job_has_record: bool = False
    _job_is_unbound: bool = False
    _step: int = 0

    @classmethod
    def read(cls, journal: Path) -> "RunState":
        """The state at the end of `journal`. The lines of metrics are not parsed, so this is quick."""
        state = cls()
        for event, position in skim(journal, saved=lambda: state.checkpoints):
            state.note(event, position)
        return state

    @property
    def monitor(self) -> Monitor | None:
        """The metric by which the run ranks."""
        settings: Mapping[str, Any] = self.experiment.monitor if self.experiment and self.experiment.monitor else {}
        metric, mode = settings.get("metric"), settings.get("mode")
        return Monitor(metric, mode, settings) if isinstance(metric, str) and isinstance(mode, str) else None

    @property
    def tags(self) -> dict[str, str]:
        """Those of the jobs' configs, with what was done by hand on top."""
        return {key: text for key, text in (self.job_tags | self.set_tags).items() if text is not None}

    def params_at(self, step: int | None) -> dict[str, Any]:
        """The params that `step` was trained with, and those that were only added later. For None, the latest."""
        params = dict(self.params)
        for last_step, earlier in reversed(self.replaced_params):
            if step is not None and step <= last_step:
                params.update(earlier)
        return params

    def bests_besides(self, monitor: Mapping[str, Any] | None) -> list[tuple[Mapping[str, Any], int]]:
        """The `earlier_bests` once the run has changed to a monitor with these settings."""
        steps = {step for step, path in self.checkpoints.items() if path == self.best_checkpoint}
        steps.update(self.best[:1] if self.best else ())
        latest = [(self.monitor.settings, step) for step in sorted(steps)] if self.monitor else []
        return [(settings, step) for settings, step in [*self.earlier_bests, *latest] if settings != monitor]

    def before_open_rewind(self) -> "RunState":
        """The run as it would be without the rewinds that can still be undone."""
        return replace(self, open_rewind=None, _before_rewind={}, **self._before_rewind)

    @property
    def void_checkpoints(self) -> set[str]:
        """The paths of those that rewinds have made void, and that the run has yet to delete or never will."""
        waiting = [each.discarded for each, _ in self.rewinds if each.step == self.last_saved_step]
        void = set[str]().union(*waiting, *(each.spared for each, _ in self.rewinds))
        return void.difference(self.checkpoints.values())  # The name of one that was removed by hand is used again.

    @property
    def is_paused(self) -> bool:
        """Whether the latest job has stopped so that another can go on, as after a preemption."""
        return self.stop is not None and self.stop.resumable

    @property
    def outcome(self) -> Outcome:
        """What has become of the latest job, unless it is still running. One that wrote no end was killed."""
        if self.status != "finished":
            return "failed" if self.status == "failed" else "killed"
        if self.stop is None:
            return "finished"
        return "paused" if self.is_paused else "stopped"

    @property
    def best(self) -> tuple[int, float] | None:
        """The step and the value of the monitored metric's best, as the run last announced them."""
        standing = self.standing
        if standing is None or standing.best_step is None or standing.best_value is None:
            return None
        return standing.best_step, standing.best_value

    @property
    def has_job_ended(self) -> bool:
        """Whether each job, a visit too, has ended or has had a successor."""
        return self.status not in (None, "running") and not self.is_visited

    @property
    def lasting_status(self) -> Status:
        """The `status`, for one who knows that the latest job no longer runs."""
        return "killed" if self.status in (None, "running") else self.status

    @property
    def recovers(self) -> bool:
        """Whether the latest job's config has `recover`."""
        return any(key.startswith("recover/") for key in self.config)

    @property
    def is_complete(self) -> bool:
        """Whether the run has finished, or has stopped for good."""
        return self.outcome in ("finished", "stopped")

    @property
    def is_training_over(self) -> bool:
        """Whether no more steps are to be expected, from this job or from a requeued one. A visit may yet train."""
        if self.stop is not None:
            return not self.is_paused and (self.loop_ended is not None or self.status != "running")
        # Without a stop, the end of a loop says nothing: the script may have another.
        return self.status == "finished" or (self.status not in (None, "running") and not self.config.get("resume"))

    def note(self, event: Event, position: int | None = None) -> None:
        """Take in the next event, whose line ends at byte `position`. Void events belong here too."""
        if type(event) is Voided:
            event, position = event.event, None
        if type(event) is RunStarted:
            if self.started is None or event.id != self.started.id:
                vars(self).update(vars(RunState(event)))
            self.jobs += 1
            self.pace = self.pace and replace(self.pace, limit=None)
            self._end_visit(())
            self.is_visited = self.jobs > 1
        elif type(event) is RunResumed:
            self._note_disk(event)
        if self.is_visited:
            self._note_visit(event, position)
        else:
            self._apply(event, position)

    def _note_visit(self, event: Event, position: int | None) -> None:
        resume = self._visits_resume
        if type(event) is RunResumed:
            self._visits_resume = event
            # A job's second resume takes the place of its first.
            self._visit = [each for each in self._visit if type(each[0]) is not RunResumed]
            # Earlier releases did not say so, but a job could only have come to look if nothing was left to train.
            trains = not event.is_tentative and not (self.is_complete and event.step is not None)
        else:
            trains = type(event) is LoopStarted if resume is None else resume.is_confirmed_by(event)
        if trains:
            self._end_visit(Event)
            self._apply(event, position)
        elif type(event) is RunEnded:
            # It may have found the work done, by a job that was killed before it could say so.
            completes = event.kept_status is None and not self.is_complete
            self._end_visit(_ABOUT_THE_END if completes else ())
            if completes:
                self._apply(event, position)
                self.is_end_in_doubt = True
            else:
                self.status = self.lasting_status
        elif isinstance(event, TRUE_OF_ANY_JOB):
            self._apply(event, position)
        elif type(event) not in NEVER_HELD:
            self._visit.append((event, position))

    def _end_visit(self, counting: type[Event] | tuple[type[Event], ...]) -> None:
        """Of the visit's events, take in those of the kinds that are `counting`."""
        held, self._visit = self._visit, []
        self.is_visited, self._visits_resume = False, None
        for event, position in held:
            if isinstance(event, counting):
                self._apply(event, position)

    def _apply(self, event: Event, position: int | None) -> None:
        match event:
            case MonitorUpdated():
                self.standing = event
                self._step = event.step
                if event.best_step in self.checkpoints:  # A score may come after its save.
                    self.best_checkpoint = self.checkpoints[event.best_step]
            case ValuesRecounted() if self.monitor is not None and self.monitor.metric in event.values:
                if any(
                    step >= event.first_step and path == self.best_checkpoint for step, path in self.checkpoints.items()
                ):
                    self.best_checkpoint = None
            case CheckpointSaved():
                self._note_save(event)
            case CheckpointSlimmed():
                self.slim_checkpoints[event.path] = event.items
            case CheckpointDeleted():
                self.checkpoints.pop(event.step, None)
                self.slim_checkpoints.pop(event.path, None)
                self.is_cleaned |= self.is_complete and event.step == self.last_saved_step
            case RunStarted():
                self._note_start(event)
            case RunResumed():
                self._note_resume(event, position)
            case RunRewound():
                self._note_rewind(event, position)
            case RunRenamed():
                self.name = event.name
            case RunTagged():
                self.set_tags.update(event.tags)
            case JobDescribed():
                self._note_job(event)
            case ExperimentDescribed():
                if self._job_is_unbound and not self._job_has_record:  # The earlier params have trained nothing.
                    self.params, self.replaced_params = {}, []
                self._note_experiment(event)
                self._job_has_record = True
            case ParamsLogged():
                self._note_params(event)
            case LoopStarted():
                self.has_trained = True
                self.loop = self.last_loop = event
                self.loop_ended = None
                self.divergence = self.inherited_divergence = None
            case LoopEnded():
                self.loop = None
                self.loop_ended = event
                self.is_end_in_doubt = event.is_cut_short
                self._step = event.step or self._step
            case CheckpointRestored():  # It was that which cut the loop short.
                self.is_end_in_doubt = False
            case SteppedBack():
                self.last_saved_step = None
                self.rollbacks = [each for each in self.rollbacks if each.step < event.step]
                if position is not None:
                    self.steps_back.append((event.step, position))
            case AlertRaised():
                self.alerts[event.rule] = event
                self.ended_alerts.pop(event.rule, None)
            case AlertEnded():
                self.ended_alerts[event.rule] = event
            case PaceMeasured():
                self.pace = event
            case RolledBack():
                self.rollbacks.append(event)
                if position is not None:
                    self.steps_back.append((event.void_from, position))
            case TimeMeasured():
                self.time_spent = event
            case MirrorUpdated():
                self.mirror = event
            case RunStopped():
                self.stop = event
                self.divergence = event if event.reason in DIVERGED_REASONS else None
            case RunEnded():
                self.status = event.status
                self.ended = event
                self.best_checkpoint = event.best_checkpoint or self.best_checkpoint
            case _:
                pass

    def voids_in(self, journal: Path) -> list[Void]:
        """What the run's resumes made void, as positions in `journal`, from which this state was read.

        A resume names a byte of the run's own journal. A copy that was exported, thinned or saved with other line ends
        has other positions, so there the void part begins with the first event after the checkpoint's time.
        """
        # In an earlier release, a loop of the user's own announced no start. Its values look like results.
        is_counted = self.last_loop is not None and not self.last_loop.is_own
        # A resume's own line is not void.
        voids = [Void(each.step, each.position, end - 1, each.is_tentative or is_counted) for each, end in self.resumes]
        if not voids or self._is_the_original(journal, voids):
            return voids
        starts: dict[float, int] = {}
        times = sorted({resume.void_since for resume, _ in self.resumes}, reverse=True)
        before = 0
        for event, position in read_from(journal, 0):
            while times and event is not None and event.time > times[-1]:
                starts[times.pop()] = before
            if not times:
                break
            before = position
        pairs = zip(voids, self.resumes, strict=True)
        return [void._replace(start=starts.get(resume.void_since, end)) for void, (resume, end) in pairs]

    def _is_the_original(self, journal: Path, voids: list[Void]) -> bool:
        with journal.open("rb") as file:
            is_as_written = file.read(len(HEADER)) == HEADER
        is_in_run_folder = journal.name == JOURNAL_NAME and self.started is not None and self.started.dir is not None
        return is_as_written and is_in_run_folder and all(is_line_end(journal, void.start) for void in voids)

    def _note_start(self, event: RunStarted) -> None:
        self._job_start, self._job_params, self._job_has_record = event, {}, False
        self._job_is_unbound = False
        self.name = event.name
        self.job_tags.update(event.tags)
        self.status = "running"
        self.stop = self.loop = self.loop_ended = self.mirror = self.ended = None

    def _note_experiment(self, event: ExperimentDescribed) -> None:
        self.earlier_bests = self.bests_besides(event.monitor)
        self._set_experiment(event)

    def _set_experiment(self, experiment: ExperimentDescribed) -> None:
        self.experiment = experiment
        if self.jobs <= 1 or not self.has_trained:
            self.first_experiment = experiment

    def _note_job(self, event: JobDescribed) -> None:
        self.job = event
        if self.experiment and self._job_start and not self._job_has_record:
            script = script_in(event.command, self.experiment.place, self._job_start)
            self._set_experiment(replace(self.experiment, script=script))

    def _note_params(self, event: ParamsLogged) -> None:
        start = f"{OWN_PREFIX}/"
        if f"{start}dir" in event.params:  # Each job logs its whole config at once.
            self.config = {key.removeprefix(start): value for key, value in event.params.items()}
            if self._job_start and not self._job_has_record:
                # A job without params had most likely come to look.
                params = self._job_params or (self.experiment.params if self.experiment else self._job_params)
                self._note_experiment(described_by_config(self.config, params, self._job_start, self._step))
            return
        known = self.params
        if changed := [key for key in known.keys() & event.params.keys() if known[key] != event.params[key]]:
            self.replaced_params.append((self._step, {key: known[key] for key in changed}))
        known.update(event.params)
        self._job_params = event.params

    def _note_disk(self, event: RunResumed) -> None:
        self.checkpoints = dict(event.checkpoints)
        if self.best_checkpoint not in self.checkpoints.values():
            self.best_checkpoint = None
        self.inherited_divergence = self.divergence

    def _note_resume(self, event: RunResumed, position: int | None) -> None:
        self.open_rewind, self._before_rewind = None, {}
        self.last_saved_step = event.step
        self.is_cleaned = False
        self._job_is_unbound = not event.is_tentative and event.step is None
        self.stop = None
        self._step = event.step or 0
        self._forget_rollbacks_after(self._step, event.void_since)
        self.replaced_params = [(min(step, self._step), earlier) for step, earlier in self.replaced_params]
        if position is not None:
            self.resumes.append((event, position))

    def _note_rewind(self, event: RunRewound, position: int | None) -> None:
        """The run is paused at that step, whatever had ended it."""
        self.checkpoints = dict(event.checkpoints)
        if position is not None:
            resume = RunResumed(event.step, event.position, event.void_since, is_tentative=True, time=event.time)
            self.resumes.append((resume, position))
        first_open = self.open_rewind or (event, position or 0)
        vars(self).update(self._before_rewind, open_rewind=None, _before_rewind={})
        if event.is_undo:
            return
        self.open_rewind = first_open
        self._before_rewind = {name: getattr(self, name) for name in _CHANGED_BY_A_REWIND}
        self.rewinds = [*self.rewinds, (event, position or 0)]
        self._forget_rollbacks_after(event.step, event.void_since)
        self.status, self.is_cleaned = "finished", False
        self.stop = RunStopped(event.step, REWOUND, "The run was rewound.", resumable=True, time=event.time)
        self.divergence = self.inherited_divergence = self.loop = None
        self.loop_ended = LoopEnded(event.step, time=event.time)
        self.standing, self.best_checkpoint, self.last_saved_step = event.standing, event.best_checkpoint, event.step

    def _forget_rollbacks_after(self, step: int, time: float) -> None:
        self.rollbacks = [each for each in self.rollbacks if (each.step, each.time) <= (step, time)]

    def _note_save(self, event: CheckpointSaved) -> None:
        self.has_trained = True
        self.checkpoints[event.step] = event.path
        self.last_saved_step = event.step
        self.slim_checkpoints.pop(event.path, None)  # The name may be that of one which was removed by hand.
        if event.is_best:
            self.best_checkpoint = event.path
        elif event.path == self.best_checkpoint:  # The step was trained again, and other weights have its name now.
            self.best_checkpoint = None
        # In an earlier release, a loop of the user's own announced no start. This shows that it has trained on.
        if self.divergence is not None and event.step > self.divergence.step:
            self.divergence = self.inherited_divergence = None


def valid_media(journal: Path, end: int = sys.maxsize) -> list[MediaLogged]:
    """Those up to position `end` that still count. A void one may have been lost with its job, which is no damage."""
    if not mentions(journal, MediaLogged, 0, min(end, journal.stat().st_size)):
        return []
    entries = read_from(journal, 0, (MetricsLogged, StepEnded, MonitorUpdated), end=end)
    valid = valid_events(entries, RunState.read(journal).voids_in(journal))
    return [event for event in valid if type(event) is MediaLogged]
