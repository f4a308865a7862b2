"""Running policies on a stored log, or on several as one sweep in which each sees its siblings as of then."""

import heapq
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ...common.errors import ConfigError, report
from ...common.settings.checks import PositiveCount, checked
from ...listeners.logs.base import Hints, LogError, Reading, Request, hints_of
from ...listeners.logs.detect import as_path
from ...listeners.logs.folders import has_journal
from ...listeners.logs.reading import Log, Source, is_source
from ...listeners.selection import MissingMetricError
from ...listeners.series import Point
from ...trackers.events import STALL, AlertRaised, Event, FrozenDict, MetricsLogged, RolledBack
from ...trackers.journal.sweep import sweep_of
from ..alerts import Episodes, refuse_stall
from ..base import ComparesWithSiblings, KeepsTime, Stop, Until, all_idle_until, highest_priority_stop
from ..build import policies_outside_a_run
from ..decide import (
    Jumps,
    are_sound,
    decide,
    divergence_at,
    has_baseline,
    inherited_stop,
    is_save_due,
)
from ..keepers import NO_STEPS, Circumstances
from ..stoppers.rivals import Entrant, Mark, Rivalry
from ..stoppers.stall import NoticesSilence
from .timeline import TimelineStep, timeline
from .tracks import PastRun, Tracks, named_runs, points_of

_FEW_CHECKPOINTS = 20
_ROUNDING_SECONDS = 0.001


@dataclass(frozen=True)
class Outcome:
    """What a stop comes to: the best by then, the steps of the log after it, and how much better the log's best is.

    Without a `stop`, the whole log was needed. What has no value, for want of a monitor or a finite value, is None.
    """

    stop: Stop | None
    best_at_stop: Point | None
    steps_saved: int
    given_up: float | None


@dataclass(frozen=True)
class Replay(Outcome):
    """The outcome of all stoppers together, and in `stoppers` that of each one alone, in the config's order.

    `evaluations` and `best` are of the monitored `metric` in the whole log, after its repeats are resolved.
    `alerts` are those that would have come before the stop.
    `rollbacks` are the log's own. If the config's `recover` would have gone back where the log did not, that is the
    `next_rollback`. Nothing is decided after it, since the values would have been others.
    """

    metric: str | None
    evaluations: int
    last_step: int
    best: Point | None
    kept_checkpoints: list[int]
    stoppers: list[Outcome]
    alerts: list[AlertRaised] = field(default_factory=list[AlertRaised])
    rollbacks: list[RolledBack] = field(default_factory=list[RolledBack])
    next_rollback: RolledBack | None = None


def replay(source: Source, /, *, step_column: str | None = None, pattern: str | None = None, **config: Any) -> Replay:
    """What a run with this `monitor`, `stop`, `alert` and `checkpoints` would have decided on a stored log.

    They are written as in a config, whose other keys are ignored: ``replay(run.dir, **run.config)``. Time is the log's.
    Raises `LogError`, `ConfigError`, or `MissingMetricError` if the log lacks a monitored metric.
    """
    replayer = Replayer(config)
    log = Log(source, replayer.request(hints_of(step_column, pattern)))
    return replayer.run(log, log.read())


def replay_sweep(
    logs: Source | Iterable[PastRun] | Mapping[Any, PastRun],
    /,
    workers: int = 1,
    *,
    step_column: str | None = None,
    pattern: str | None = None,
    **config: Any,
) -> list[Replay]:
    """Like `replay` for each of `logs`, as one sweep: they start in this order, and `workers` of them run at a time.

    A run is a log, a list of its values at the steps 1, 2, 3 and so on, or a mapping from step to value. A folder of
    runs stands for those. Each evaluation takes equally long. A run meets the rivals that it would have met live.
    """
    sweep = Sweep(config, workers)
    for name, run in named_runs(logs):
        sweep.add(run, name, hints_of(step_column, pattern))
    return sweep.play()


class Replayer:
    """Runs the policies of one config on one log, which must be read with `marks_void`."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._now = self._began = 0.0
        self._last_step = 0
        self.tracker, self.policies = policies_outside_a_run(config, lambda: self._now)
        refuse_stall(self.policies.stoppers)
        self.keys = self.policies.followed_keys
        self._episodes = Episodes(self.policies.alerts)
        self._alerts: list[AlertRaised] = []
        self.tracks = Tracks(self.keys)
        self.readings: dict[str, Reading] = {}
        self._monitor = self.policies.monitor_view
        self._metric = self.policies.monitor.key if self.policies.monitor else None
        # Each stopper is followed on its own, so `decide` is told their answer and does not ask them again.
        self._without_stoppers = replace(self.policies, stoppers=())
        self._saved: dict[int, Circumstances] = {}
        self._latest_values: dict[str, float] = {}
        self._kept_before = 0
        self._jumps = Jumps()
        self._stop: tuple[Stop, Point | None] | None = None
        self._own_stops: dict[int, tuple[Stop, Point | None]] = {}
        self._unheard_rollbacks: deque[RolledBack] = deque()
        self._next_rollback: RolledBack | None = None
        self._owes_save = self.policies.recovery is not None
        if self.policies.recovery is not None:
            self.policies.recovery.find_saved = lambda _: self._saved

    @property
    def has_stopped(self) -> bool:
        return self._stop is not None

    def request(self, hints: Hints) -> Request:
        """How the log must be read."""
        return Request(self.keys, only=bool(self.keys), marks_void=True, in_bulk=True, **hints)

    def run(self, log: Log, events: Iterable[Event], progress: Callable[[float], object] | None = None) -> Replay:
        """Replay `events`, which were read from `log`. `progress` is told the share that is done."""
        tracks = self.load(log, events)
        for seen in tracks.sightings:  # Each counts from its own step on.
            self.tracker.emit(seen)
        if tracks.sightings:
            for stopper in self.policies.stoppers_that(ComparesWithSiblings):
                stopper.look_with(lambda rung, step: None)  # The run got no further.
        last = max([1, *(track.steps[-1] for track in (*tracks.by_key.values(), tracks.steps) if track)])
        for count, entry in enumerate(self.steps()):
            if progress is not None and not count % 10_000:
                progress(max(entry.step, 0) / last)
        return self.result()

    def load(self, log: Log, events: Iterable[Event]) -> Tracks:
        """Take in the whole log. Raises if it lacks what the policies need."""
        tracks = self.tracks.gather(events)
        self._check(log)
        self.readings = log.request.readings
        self._unheard_rollbacks = deque(tracks.rollbacks)
        loop = tracks.first_loop
        # `run.steps` saves its start. If a kill has made that loop void, only a rollback to its start shows it.
        began_with_steps = loop is not None and loop.first_step == 1 and loop.last_step is not None
        if self._owes_save and (began_with_steps or any(each.target == 0 for each in tracks.rollbacks)):
            self._saved[0], self._owes_save = Circumstances(NO_STEPS, True), False
        self._began = min(filter(None, [tracks.first_time, log.request.started_at]), default=0.0)
        return tracks

    def steps(self) -> Iterator[TimelineStep]:
        """Decide on one step after the other. It goes on past a stop, to see what that gives up."""
        for entry in timeline(self.tracks, self.policies, self._idle_until):
            self._now = max(self._now, entry.time - self._began)
            self._last_step = entry.step
            self._hear_rollbacks(entry.step - 1)
            before, after = self._around_rollback(entry)
            self._hear_values(before, entry.step)
            self._hear_rollbacks(entry.step)
            self._hear_values(after, entry.step)
            if entry.is_decided and not self._departs_from_log(entry.step):
                self._decide(entry)
            yield entry

    def result(self) -> Replay:
        """The outcome, once :meth:`steps` is done."""
        self._prune()
        last_step = self._last_step
        inherited = inherited_stop(self.policies, self.tracks.state.inherited_divergence)
        if self._stop is None and inherited is not None:
            self._stop = (inherited, self._best())
            last_step = max(last_step, inherited.step)
        alone = map(self._own_stops.get, range(len(self.policies.stoppers) - bool(self.policies.recovery)))
        return Replay(
            **vars(self._outcome(self._stop, last_step)),
            metric=self._metric,
            evaluations=len(self.tracks.by_key[self._metric]) if self._metric else 0,
            last_step=last_step,
            best=self._best(),
            kept_checkpoints=sorted(self._saved),
            stoppers=[self._outcome(stopped, last_step) for stopped in alone],
            alerts=self._alerts,
            rollbacks=self.tracks.rollbacks,
            next_rollback=self._next_rollback,
        )

    def _idle_until(self, step: int) -> Until:
        """When the next policy has to be asked if no value comes, with the time as in the log."""
        policies = self.policies
        if policies.keys_with_deadline or not self.tracks.has_loop:
            return Until(step + 1)
        until = all_idle_until(
            [*policies.stoppers, *(() if self.has_stopped else [*policies.schedules, *self._episodes.stoppers])], step
        )
        return Until(until.step, self._began + until.time - _ROUNDING_SECONDS)

    def _check(self, log: Log) -> None:
        tracks = self.tracks
        if not log.request.seen:
            raise LogError(f"{log.name}: holds no metric")
        for key, track in tracks.by_key.items():
            if not track:
                why = "no value of it counts" if key in log.request.seen else log.request.why_missing(key)
                raise MissingMetricError(f"{log.name}: has no metric {key!r} to go by; {why}")
            tracks.feed.strays[key].report(log.name, key)
            if track.went_back:
                latest, step = track.went_back
                report(f"{log.name}: {key!r} goes back from step {latest} to {step}, which replaces the later values")
            if track.repeats > len(track) and not tracks.has_loop and key == self._metric:
                counts = f"{track.repeats + len(track)} values at only {len(track)} steps"
                report(f"{log.name}: {key!r} has {counts}, and the last at each counts; see --step-column")
        if any(isinstance(stopper, NoticesSilence) for stopper in self.policies.alerts):
            report(f"{log.name}: `{STALL}` is not replayed, since a log cannot tell a hang from a machine that slept")
        if tracks.runs > 1:
            report(f"{log.name}: holds {tracks.runs} runs; the last one is replayed")
        if tracks.first_time is None and any(timer.duration for timer in self.policies.stoppers_that(KeepsTime)):
            report(f"{log.name}: has no times, so no timer stops")

    def _hear_values(self, values: Iterable[tuple[str, float]], step: int) -> None:
        for key, value in values:
            self._latest_values[key] = value
            self.tracker.emit(MetricsLogged(FrozenDict({key: value}), step))

    def _around_rollback(self, entry: TimelineStep) -> tuple[list[tuple[str, float]], list[tuple[str, float]]]:
        """The step's values from before its rollback, if it has one, and those that the loaded weights have earned."""
        if not self._unheard_rollbacks or self._unheard_rollbacks[0].step != entry.step:
            return entry.values, []
        before: list[tuple[str, float]] = []
        after: list[tuple[str, float]] = []
        for key in self.tracks.by_key:
            values = [each for each in entry.values if each[0] == key]
            count = max(len(values) - len(self.tracks.after_rollback[entry.step, key]), 0)
            before += values[:count]
            after += values[count:]
        return before, after

    def _hear_rollbacks(self, step: int) -> None:
        """Take in those of the log up to `step`. Whatever the config says, the later values come from their weights."""
        recovery = self.policies.recovery
        while self._unheard_rollbacks and self._unheard_rollbacks[0].step <= step:
            event = self._unheard_rollbacks.popleft()
            may_stop_here = not (self._next_rollback or (recovery and recovery.plan(event.step, ungated=True)))
            if may_stop_here:
                self._decide(TimelineStep(event.step, [], 0.0, is_logged=True, is_last=False, is_decided=True))
            self.tracker.emit(event)
            if not self.has_stopped:
                self._saved = {at: each for at, each in self._saved.items() if at < event.void_from}
                self._latest_values, self._owes_save = {}, recovery is not None

    def _departs_from_log(self, step: int) -> bool:
        """Whether, by `step`, a run with this config would have gone back where the log did not."""
        recovery = self.policies.recovery
        if recovery and not (self._next_rollback or self.has_stopped) and (choices := recovery.plan(step)):
            if step in self.tracks.resumed_steps and self.tracks.state.recovers:
                return True  # Its job was killed after saving it in mid-step, and the next goes back a step later.
            if self._is_next_in_log(choices[0]):
                return True
            self._next_rollback = replace(choices[0], time=self._began + self._now)
        return self._next_rollback is not None

    def _is_next_in_log(self, planned: RolledBack) -> bool:
        """Whether the log's own loop went back for the same finding at its next end of a step.

        It does so if it logs a step's loss after that step's end, as one that evaluates at its top does.
        """
        if not (self._unheard_rollbacks and self.tracks.first_loop and self.tracks.first_loop.is_own):
            return False
        logged, ends = self._unheard_rollbacks[0], self.tracks.steps.steps
        return logged.message == planned.message and bisect_left(ends, logged.step) == bisect_right(ends, planned.step)

    def _decide(self, entry: TimelineStep) -> None:
        step = entry.step
        stops = self._ask_stoppers(step) if entry.is_logged else []
        if self._stop is not None:
            return
        if self.policies.alerts and entry.is_logged:
            changes = self._episodes.ask(step)
            self._alerts += [replace(each, time=entry.time) for each in changes if type(each) is AlertRaised]
        known_stop = highest_priority_stop(stops) if stops else None
        # Any other log does not say where its loop went. There, the timeline has each step that a schedule asks for.
        skipped = self._skipped_before(step) if self.tracks.is_run else NO_STEPS
        save, stop = decide(self._without_stoppers, step, final=entry.is_last, known_stop=known_stop, skipped=skipped)
        if stop is not None:
            self._stop = stop, self._best()
        is_owed = self._owes_save and step not in self._saved and divergence_at(self.policies, step) is None
        if (save or is_owed) and self._would_have_saved(step, skipped):
            self._owes_save = False
            self._saved[step] = Circumstances(skipped, are_sound(self._latest_values, self.policies.monitored_keys))
            # Pruning many after each save would take quadratic time, and a keeper never wants back what it has let go.
            if len(self._saved) < _FEW_CHECKPOINTS or len(self._saved) > 2 * self._kept_before:
                self._prune()

    def _skipped_before(self, step: int) -> range:
        """The steps that the loop has jumped over, which are not those that the timeline has passed over."""
        ends = self.tracks.steps.steps
        if self.tracks.has_loop and (index := bisect_left(ends, step)):
            self._jumps.skipped_before(ends[index - 1])
        return self._jumps.skipped_before(step)

    def _would_have_saved(self, step: int, skipped: range) -> bool:
        """Whether the loop that wrote the log would have carried out a decision to save."""
        is_own = self.tracks.first_loop is not None and self.tracks.first_loop.is_own  # It saves only what it ends.
        if step == 0 and self.tracks.is_run and not is_own and has_baseline(self.policies):
            return True
        if self.tracks.has_loop:
            return step != 0 or self.tracks.steps.steps[:1].tolist() == [0]
        # A run that has announced no loop has saved only what a schedule asked for.
        return not self.tracks.is_run or is_save_due(self.policies, step, skipped)

    def _prune(self) -> None:
        if self.policies.checkpoints is not None and self._saved:
            kept = self.policies.checkpoints.steps_to_keep(self._saved, self._monitor)
            self._saved = {step: each for step, each in self._saved.items() if step in kept}
            self._kept_before = len(self._saved)

    def _ask_stoppers(self, step: int) -> list[Stop]:
        stops: list[Stop] = []
        for index, stopper in enumerate(self.policies.stoppers):
            stop = None if index in self._own_stops else stopper(step)
            # Where the log shows that the run went on in another job, the end of a job is no stop.
            if stop and not (stop.resumable and self.tracks.was_resumed):
                self._own_stops[index] = stop, self._best()
                stops.append(stop)
        return stops

    def _best(self) -> Point | None:
        return self._monitor.best if self._monitor else None

    def _outcome(self, stopped: tuple[Stop, Point | None] | None, last_step: int) -> Outcome:
        of_log = self._best()
        stop, best = stopped or (None, of_log)
        given_up = self._monitor.selection.gain(of_log.value, best.value) if self._monitor and of_log and best else None
        return Outcome(stop, best, last_step - stop.step if stop else 0, given_up)


class Sweep:
    """Takes the runs in their order, and then plays them once."""

    def __init__(self, config: Mapping[str, Any], workers: int) -> None:
        self._config = config
        self._workers = _checked_workers(workers)
        self._runs: list[Replayer] = []
        self._passed: dict[tuple[int, float], list[tuple[Entrant, Mark]]] = defaultdict(list)
        """The runs that have passed a rung, by the stopper's number and the rung."""
        self._rivalries: list[Rivalry] = []
        Replayer(config)  # A bad config is no fault of the first run's.

    def add(self, run: PastRun, name: object, hints: Hints) -> Replayer:
        """Raises as `replay` does, and then leaves the run out."""
        replayer = Replayer(self._config)
        request = replayer.request(hints)
        monitor = replayer.policies.monitor
        sweep = None
        if is_source(run):
            log = Log(run, request)
            state = replayer.load(log, log.read()).state
            if state.started is not None and state.started.dir is not None:
                folder = as_path(log.name)
                sweep = sweep_of(folder if has_journal(folder) else state.started.dir, state)._replace(monitor=())
        elif monitor is None:
            raise ConfigError("missing; say which metric the values are, as in {metric: loss, mode: min}", "monitor")
        else:
            points = zip(*points_of(run, name), strict=True)
            request.seen.add(monitor.key)
            events = (MetricsLogged(FrozenDict({monitor.key: value}), step, time=0.0) for step, value in points)
            replayer.load(Log(f"run {name}", request), events)
        state = replayer.tracks.state
        for number, stopper in enumerate(replayer.policies.stoppers_that(ComparesWithSiblings)):
            # Each run is played with this config, and so with its monitor and its planned length.
            rivalry = Rivalry(stopper, state.params)
            own = rivalry.entrant(sweep, state, rivalry.planned_steps)
            stopper.look_with(partial(self._look, replayer, number, rivalry, own))
            self._rivalries.append(rivalry)
        self._runs.append(replayer)
        return replayer

    def play(self) -> list[Replay]:
        waiting = deque(enumerate(self._runs))
        running: list[tuple[int, int, Iterator[TimelineStep]]] = []  # By the time of the next evaluation, and by age.
        now = 0
        while waiting or running:
            while waiting and len(running) < self._workers:
                number, replayer = waiting.popleft()
                heapq.heappush(running, (now + 1, number, replayer.steps()))
            now, number, steps = heapq.heappop(running)
            evaluated = next((entry for entry in steps if entry.values), None)
            if evaluated is None or evaluated.is_last or self._runs[number].has_stopped:
                for _ in steps:  # Its worker is free. The rest only shows what a stop gives up.
                    pass
            else:
                heapq.heappush(running, (now + 1, number, steps))
        if self._rivalries and not any(rivalry.has_met_rival for rivalry in self._rivalries):
            self._rivalries[-1].report_if_alone()
        return [replayer.result() for replayer in self._runs]

    def _look(self, run: Replayer, number: int, rivalry: Rivalry, own: Entrant, rung: float, step: int) -> None:
        passed, stopper = self._passed[number, rung], rivalry.stopper
        run.tracker.emit(rivalry.sighting(own, passed, rung, step))
        if not run.has_stopped:
            passed.append((own, stopper.marks_of(stopper.listener.view.series)[rung]))


@checked
def _checked_workers(workers: PositiveCount) -> int:
    return workers
