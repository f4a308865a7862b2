"""Gathering the values that count from a stored log, without those that are replaced, void or stray.

Scripts log a closing test score under the validation key: at step 0, at the best step or at the last one. By the usual
rule it would replace the evaluations from its step on. A restart goes back too, but training goes on from there.
"""

import itertools
import math
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from operator import lt
from typing import Any, Generic, TypeVar, cast

from ...common.errors import ConfigError, report
from ...listeners.counting import CountingRule
from ...listeners.logs.base import FIRST_DATE, StartedOver
from ...listeners.logs.columns import Columns
from ...listeners.logs.reading import Source, each_run, is_source
from ...listeners.series import points_kept
from ...trackers.events import (
    Event,
    LoopEnded,
    LoopStarted,
    MetricsLogged,
    RolledBack,
    RunResumed,
    RunStarted,
    RunStopped,
    SiblingsSeen,
    StepEnded,
    SteppedBack,
    ValuesRecounted,
)
from ...trackers.journal.state import RunState
from ...trackers.journal.stretches import Stretch
from ...trackers.journal.void import Voided
from ...trackers.values import to_step

T = TypeVar("T")
PastRun = Source | Iterable[float] | Mapping[int, float]

_MOST_HELD = 10


class CountedValues(Generic[T]):
    """Says which stored values of `keys` count, and when. `replay`, `watch`, `tune` and a run's siblings all ask here.

    A value counts if it would in a run, and is no stray. Give it the events of a log that is read with `marks_void`, in
    their order: values to :meth:`sift`, and the others to :meth:`note`. A `T` is whatever the caller wants back.
    """

    def __init__(self, keys: Iterable[str]) -> None:
        self.keys = tuple(keys)
        self.state = RunState()
        self._begin_run()

    @property
    def may_have_restarted(self) -> bool:
        """Whether a value is held that could be the first of a restart."""
        return not self.has_loop and any(strays.may_have_restarted for strays in self.strays.values())

    def note(self, event: Event) -> bool:
        """Take in an event other than values. True if a run begins with it, so that no earlier value counts."""
        if type(event) is StartedOver:
            self.state = RunState()
        else:
            self.state.note(event)
        if type(event) is StartedOver or (type(event) is RunStarted and self.state.jobs == 1):
            self._begin_run()
            return True
        if type(event) is RunStarted:
            self.is_visited = False
        elif type(event) is Voided:
            self.is_visited |= event.is_of_visit
        elif type(event) is LoopStarted:
            self.has_loop = True
            if event.is_own:  # It says itself which of the values so far are its first step's.
                self.strays = {key: Strays() for key in self.keys}
        for key, rule in self._rules.items():
            rule.note(event)
            if type(event) is ValuesRecounted and key in event.values:
                rule.recount(event, key)
        return False

    def sift(self, key: str, event: MetricsLogged, item: T) -> Sequence[tuple[int, float, T]]:
        """The step, value and item of each value of `key` that counts now: any that were held, then that of `event`."""
        value = event.metrics.get(key)
        step = None if value is None or self.is_visited else self._rules[key].admit(event)
        if value is None or step is None:
            return ()
        point = (step, value, item)
        if self.has_loop:  # The run has said which values are those of training.
            return (point,)
        return self.strays[key].sift(step, value, point, in_loop=event.loop_step is not None)

    def _begin_run(self) -> None:
        self.has_loop = False
        """Whether a run has announced its steps."""
        self.is_visited = False
        """Whether the latest job is a visit, or was one. Its values count for nothing."""
        self.strays: dict[str, Strays[tuple[int, float, T]]] = {key: Strays() for key in self.keys}
        self._rules = {key: CountingRule() for key in self.keys}


class Strays(Generic[T]):
    """Holds back one key's values that would replace others, until the next value shows what they are.

    What is still held when the log ends is left out. A `T` is whatever the caller needs to get back with a value.
    """

    def __init__(self) -> None:
        self._held: list[tuple[int, float, T]] = []
        self._dropped = 0
        self._first_dropped: tuple[int, float] | None = None
        self._first = self._first_after_0 = self._last = self._highest = -math.inf
        self._last_value = math.nan
        self._steps = self._repeated_steps = 0
        self._last_is_repeated = self._was_in_loop = False

    @property
    def count(self) -> int:
        """How many values are left out if the log ends here."""
        return self._dropped + len(self._held)

    @property
    def may_have_restarted(self) -> bool:
        """Whether a value is held that could be the first of a restart, after which the later ones mean nothing."""
        return any(step < self._last and (step > 0 or step >= self._first) for step, _, _ in self._held)

    def sift(self, step: int, value: float, item: T, *, in_loop: bool = False) -> Sequence[T]:
        """Take in the next value, and return the items that count now, in order.

        `in_loop` says that a run's own loop has numbered the value, which leaves no doubt about its step.
        """
        if not self._held and step > self._last and in_loop == self._was_in_loop:
            self._follow(step, value)
            return (item,)
        if self._was_in_loop and not in_loop and step >= self._last:  # As in the run, it does not count.
            self._drop(step, value)
            return ()
        counting: list[T] = []
        if self._held and (in_loop or step > self._held[-1][0] or len(self._held) >= _MOST_HELD):
            counting += self._settle(step, in_loop=in_loop)
        if not in_loop and (self._held or self._is_suspect(step, value)):
            self._held.append((step, value, item))
            return counting
        self._was_in_loop = in_loop
        self._follow(step, value)
        return [*counting, item]

    def take_rising(self, steps: Sequence[int], values: Sequence[float]) -> bool:
        """Take in many values whose steps rise, if all of them count at once. If not, :meth:`sift` each of them."""
        if self._held or self._was_in_loop or steps[0] <= self._last:
            return False
        # The values in between change nothing but the count.
        first_above = bisect_right(steps, max(self._highest, 0))
        telling = sorted({0, min(first_above, len(steps) - 1), max(first_above - 1, 0), len(steps) - 1})
        for index in telling:
            self._follow(steps[index], values[index])
        self._steps += len(steps) - len(telling)
        return True

    def report(self, log: str, key: str) -> None:
        """Say what was left out, if anything was."""
        if self.count:
            step, value = self._first_dropped or self._held[0][:2]
            more = f", and so are {self.count - 1} more" if self.count > 1 else ""
            report(
                f"{log}: the value {value:.6g} of {key!r} at step {step} is left out{more}: training did not go "
                "on from it, so it looks like a test score. Log such a value under a key of its own"
            )

    def _is_suspect(self, step: int, value: float) -> bool:
        if step != self._last:
            return step < self._last
        # A second value at the end of training, unless the key often has several. NaN is no score, and may stop a run.
        is_unusual = not self._last_is_repeated and 2 * self._repeated_steps < self._steps - 1
        return is_unusual and step == self._highest and math.isfinite(value) and value != self._last_value

    def _settle(self, next_step: int, *, in_loop: bool) -> list[T]:
        """The held items, unless they went back to step 0 and the curve goes on further ahead, as after a baseline."""
        held, self._held = self._held, []
        if held[-1][0] <= 0 < self._first_after_0 < next_step:
            for step, value, _ in held:
                self._drop(step, value)
            return []
        for step, value, _ in held:
            self._follow(step, value)
        self._was_in_loop = in_loop
        return [item for _, _, item in held]

    def _follow(self, step: int, value: float) -> None:
        self._last_value = value
        if step != self._last:
            self._steps += 1
        elif not self._last_is_repeated:
            self._repeated_steps += 1
        self._last_is_repeated = step == self._last
        self._last = step
        if step > self._highest:
            if self._steps == 1:
                self._first = step
            if self._highest <= 0:
                self._first_after_0 = step
            self._highest = step

    def _drop(self, step: int, value: float) -> None:
        self._dropped += 1
        if self._first_dropped is None:
            self._first_dropped = (step, value)


class Track:
    """One key's values in step order, with the time of each and its place in the log: 32 bytes a point."""

    def __init__(self) -> None:
        self.steps = array("q")
        self.values = array("d")
        self.times = array("d")
        self.places = array("q")
        self.replaced: dict[int, array[float]] = {}
        """For a step with several values, those before the last."""
        self.went_back: tuple[int, int] | None = None
        """From and to which step it first went back."""
        self.repeats = 0
        """How many values came at the step of the one before."""
        self.dropped = 0
        """How many have been replaced."""

    def __len__(self) -> int:
        return len(self.steps)

    def add(self, step: int, value: float, time: float = 0.0, place: int = 0) -> None:
        """A value at or before the last step replaces the values from that step on."""
        if self.steps and step == self.steps[-1]:
            earlier = self.replaced.get(step) or array("d")
            earlier.append(self.values[-1])
            self.drop_from(step)
            self.replaced[step] = earlier
            self.repeats += 1
        elif self.steps and step < self.steps[-1]:
            self.went_back = self.went_back or (self.steps[-1], step)
            self.drop_from(step)
        self.steps.append(step)
        self.values.append(value)
        self.times.append(time)
        self.places.append(place)

    def extend(self, steps: "array[int]", times: "array[float]") -> None:
        """Add each of `steps` with its time, and with no value."""
        if all(map(lt, self.steps[-1:] + steps, steps if self.steps else steps[1:])):
            self.steps += steps
            self.times += times
            for zeros in (self.values, self.places):
                zeros.frombytes(bytes(zeros.itemsize * len(steps)))
        else:
            for step, time in zip(steps, times, strict=True):
                self.add(step, 0.0, time)

    def drop_from(self, step: int) -> None:
        """Drop the values that a new one at `step` replaces."""
        count = points_kept(self.steps, step)
        self.dropped += len(self.steps) - count
        for dropped in self.steps[count:]:
            self.replaced.pop(dropped, None)
        del self.steps[count:], self.values[count:], self.times[count:], self.places[count:]

    def reduce(self, how: str | None) -> None:
        """Make one value of a step's several, as a monitor with this `reduce` does."""
        if how == "mean":
            for step, earlier in self.replaced.items():
                index = bisect_left(self.steps, step)
                self.values[index] = (sum(earlier) + self.values[index]) / (len(earlier) + 1)
            self.replaced = {}

    def on_axis_of(self, main: "Track") -> "Track":
        """This track; or, if it counts its steps in another way, its values at the step of `main` that came next.

        So a loss that is charted by batch counts at its epoch, as it would in a run.
        """
        following = [bisect_left(range(len(main)), self._moment(n), key=main._moment) for n in range(len(self))]
        bounds = [-(2**63), *main.steps, 2**63]
        between = sum(bounds[at] <= step <= bounds[at + 1] for step, at in zip(self.steps, following, strict=True))
        if 2 * between >= len(self):
            return self
        moved = Track()
        for step, value, time, at in zip(self.steps, self.values, self.times, following, strict=True):
            for each in (*self.replaced.get(step, ()), value):
                moved.add(main.steps[at] if at < len(main) else main.steps[-1] + 1, each, time)
        return moved

    def _moment(self, index: int) -> tuple[float, int]:
        return self.times[index] if self.times[index] >= FIRST_DATE else 0.0, self.places[index]


class Tracks:
    """The tracks of `keys` in a log's last run, and the steps at which that run decided. Read with `marks_void`.

    Without keys, or in a journal with a loop, `steps` has those steps. Times leave out the waits between jobs.
    """

    def __init__(self, keys: Iterable[str]) -> None:
        self.feed: CountedValues[tuple[float, int]] = CountedValues(keys)
        self.runs = 0
        self._places = itertools.count()  # A live log is gathered in parts.
        self._begin_run()

    @property
    def state(self) -> RunState:
        return self.feed.state

    @property
    def is_run(self) -> bool:
        """Whether the log is the journal of a run folder."""
        return self.state.started is not None and self.state.started.dir is not None

    @property
    def has_loop(self) -> bool:
        """Whether a run has announced its steps."""
        return self.feed.has_loop

    @property
    def own_reduce(self) -> str | None:
        """The `reduce` of the run's own monitor."""
        return None if self.state.monitor is None else self.state.monitor.settings.get("reduce")

    def gather(self, events: Iterable[Event]) -> "Tracks":
        for event, place in zip(events, self._places, strict=False):
            if type(event) is MetricsLogged:
                self._hear_metrics(event, place)
            elif type(event) is StepEnded:
                self.steps.add(event.step, 0.0, self._time_of(event.time) if self.state.jobs else 0.0)
            elif type(event) is Stretch:
                self._hear_stretch(event)
            elif type(event) is not Columns:
                self._hear(event)
        return self

    def _begin_run(self) -> None:
        self.by_key = {key: Track() for key in self.feed.keys}
        self.steps = Track()
        self.last_steps: set[int] = set()
        """Where a loop or a job ended, which a run saves."""
        self.sightings: list[SiblingsSeen] = []
        self.rollbacks: list[RolledBack] = []
        """The tracks keep the values that these have made void, since those led to them."""
        self.after_rollback: dict[tuple[int, str], list[float]] = {}
        """By the step of each rollback and by key, those of that step's values that came after it."""
        self.resumed_steps: set[int] = set()
        self.first_loop: LoopStarted | None = None
        self.first_time: float | None = None
        self.was_resumed = False
        """Whether a later job has gone on with the run."""
        self._is_driven = False
        """Whether the latest loop is a framework's or the user's, and so has not said beforehand where it ends."""
        self._latest_time = self._waited = 0.0

    def _hear_metrics(self, event: MetricsLogged, place: int) -> None:
        time = self._time_of(event.time)
        for key, track in self.by_key.items():
            for step, value, (its_time, its_place) in self.feed.sift(key, event, (time, place)):
                track.add(step, value, its_time, its_place)
                if self.after_rollback and (step, key) in self.after_rollback:
                    self.after_rollback[step, key].append(value)
        if self._counts_steps:
            self._count_step(event.step, time)

    def _hear_stretch(self, stretch: Stretch) -> None:
        for call in stretch.calls if self._counts_steps else ():
            self._count_step(call["step"], self._time_of(call["time"]))
        self._time_of(stretch.time)
        times = stretch.end_times
        self.steps.extend(
            stretch.ended_steps, array("d", [each - self._waited for each in times]) if self._waited else times
        )

    @property
    def _counts_steps(self) -> bool:
        """Whether nothing but the values of any key shows which steps there were."""
        return not (self.by_key or self.has_loop or self.feed.is_visited)

    def _count_step(self, step: int, time: float) -> None:
        if not self.steps or step > self.steps.steps[-1]:
            self.steps.add(step, 0.0, time)

    def _hear(self, event: Event) -> None:
        if self.feed.note(event):
            self.runs = 0 if type(event) is StartedOver else self.runs + 1
            self._begin_run()
        elif type(event) is RunStarted or (type(event) is RunResumed and self.state.jobs == 1):  # An export is one job.
            self._waited += max(event.time - self._latest_time, 0.0)
        self.was_resumed |= type(event) is RunResumed
        time = self._time_of(event.time) if self.state.jobs else 0.0
        for key, track in self.by_key.items():
            if type(event) is not RolledBack and (replacement := replaced_by(event, key)):
                first_step, points = replacement
                track.drop_from(first_step)
                for step, value in points:
                    track.add(step, value, time)
                for each in self.rollbacks:
                    if each.step >= first_step:
                        self.after_rollback[each.step, key] = [value for step, value in points if step == each.step]
        match event:
            case LoopStarted():
                self.first_loop = self.first_loop or event
                self._is_driven = event.last_step is None
                self.steps.drop_from(event.first_step)
                self.last_steps = {last for last in self.last_steps if last < event.first_step}
                if event.last_step is not None:
                    self.last_steps.add(event.last_step)
            case LoopEnded(step=int(step), is_cut_short=False):
                self.last_steps.add(step)
            case RolledBack():
                self.rollbacks.append(event)
                self.after_rollback |= {(event.step, key): [] for key in self.by_key}
            case SteppedBack():
                self.rollbacks = [each for each in self.rollbacks if each.step < event.step]
            case SiblingsSeen():
                self.sightings.append(event)
            case RunStopped() if self.has_loop:
                self.last_steps.add(event.step)
                # The value of a step that was cut short may stop the next loop before it begins.
                is_scored = any(track and track.steps[-1] == event.step for track in self.by_key.values())
                if is_scored and (not self.steps or self.steps.steps[-1] < event.step):
                    self.steps.add(event.step, 0.0, time)
            case RunResumed(step=int(step)) if self.has_loop:
                self.resumed_steps.add(step)
                # The job may have died between saving that step and announcing its end.
                if step and (not self.steps or self.steps.steps[-1] < step):
                    self.steps.add(step, 0.0, time)
                if self._is_driven:  # If the loop ended there, the event that said so is void.
                    self.last_steps.add(step)
            case _:
                pass

    def _time_of(self, time: float) -> float:
        if 0 < time < self._latest_time < FIRST_DATE:  # Seconds since the start, which a resume began anew.
            self._waited -= self._latest_time
        if time:
            self._latest_time = time
            if self.first_time is None:
                self.first_time = time if time >= FIRST_DATE else 0.0
        return self._latest_time - self._waited


def replaced_by(event: Event, key: str) -> tuple[int, list[tuple[int, float]]] | None:
    """If `event` replaces values of `key`: from which step on, and the steps and values that count instead."""
    if type(event) is ValuesRecounted and key in event.values:
        return event.first_step, [(event.step, value) for value in event.values[key]]
    if type(event) is RolledBack:
        return event.void_from, []
    return (event.step, []) if type(event) is SteppedBack else None


def named_runs(runs: Any) -> Iterable[tuple[Any, PastRun]]:
    """Each run with its name or number. Among logs, a folder of runs stands for those."""
    if hasattr(runs, "items"):
        return runs.items()
    listed: list[Any] = [runs] if is_source(runs) else list(runs)
    return enumerate(each_run(listed) if all(map(is_source, listed)) else listed)


def points_of(run: Any, name: Any) -> tuple[list[int], list[float]]:
    """The steps and values of a mapping from step to value, or of a list of the values at the steps 1, 2, 3, ..."""
    try:
        points = sorted(cast("Mapping[int, float]", run).items()) if isinstance(run, Mapping) else [*enumerate(run, 1)]
        return [to_step(step) for step, _ in points], [float(value) for _, value in points]
    except (TypeError, ValueError) as error:
        raise ConfigError(f"expected a log, or a run's values as numbers: {error}", "runs", name) from None
