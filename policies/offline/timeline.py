"""The steps of a stored log at which a replay asks the policies."""

import heapq
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from itertools import compress, count, groupby
from operator import itemgetter
from typing import NamedTuple

from ...common.errors import report
from ..base import Policy, Until, call
from ..decide import PolicySet
from .tracks import Track, Tracks

_MOST_SCHEDULED_STEPS = 1_000_000

# A step, the time, and the keys and values; None for those at a step that only a schedule asks for.
_Entry = tuple[int, float, list[tuple[str, float]] | None]


class TimelineStep(NamedTuple):
    """A step, with the keys and values that count at it in their order, and the log's time by then.

    `is_logged` is false at a step that only a schedule asks for. `is_decided` is false at a step that the loop left by
    `break` or by an exception, since a run decides nothing there.
    """

    step: int
    values: list[tuple[str, float]]
    time: float
    is_logged: bool
    is_last: bool
    is_decided: bool


def timeline(tracks: Tracks, policies: PolicySet, idle_until: Callable[[int], Until]) -> Iterator[TimelineStep]:
    """Each step in its order. `idle_until` is called after a step, and says which later ones need not come.

    Those with a value come in any case, as does the end of each loop.
    """
    by_key = dict(tracks.by_key)
    main = by_key[policies.monitor.key] if policies.monitor else None
    if main and not tracks.has_loop:
        by_key = {key: track if track is main else track.on_axis_of(main) for key, track in by_key.items()}
    logged = [track for track in (*by_key.values(), tracks.steps) if track]
    if not logged:
        return
    last = max(track.steps[-1] for track in logged)
    entries: list[Iterable[_Entry]] = [_entries(key, track) for key, track in by_key.items()]
    if not tracks.is_run:
        entries += [((step, 0.0, None) for step in steps) for steps in _scheduled(policies, last)]
    groups = groupby(heapq.merge(*entries, key=itemgetter(0)), itemgetter(0))
    ends = _Ends(tracks)
    next_step, group = next(groups, (last + 1, ()))
    while (step := min(next_step, ends.next_step(last + 1))) <= last:
        values: list[tuple[str, float]] = []
        end_time = ends.take(step)
        latest = end_time or 0.0
        is_logged = end_time is not None
        is_decided = is_logged or step == 0 or not tracks.has_loop
        if step == next_step:
            for _, time, of_key in group:
                latest = max(latest, time)
                is_logged |= of_key is not None
                is_decided |= of_key is None
                values += of_key or ()
            next_step, group = next(groups, (last + 1, ()))
        is_last = step in tracks.last_steps if tracks.is_run else step == last
        yield TimelineStep(step, values, latest, is_logged, is_last, is_decided)
        if is_decided and ends.next_step(next_step) < next_step:
            until = idle_until(step)
            ends.pass_over(min(until.step, next_step), until.time)


class _Ends:
    """Goes through the steps that a log has ended."""

    def __init__(self, tracks: Tracks) -> None:
        self._steps, self._times = tracks.steps.steps, tracks.steps.times
        self._of_loops = sorted({*tracks.last_steps, *self._steps[-1:]})
        self._index = 0

    def next_step(self, default: int) -> int:
        return self._steps[self._index] if self._index < len(self._steps) else default

    def take(self, step: int) -> float | None:
        """If `step` is the next one, move past it and give its time."""
        if self.next_step(step + 1) != step:
            return None
        self._index += 1
        return self._times[self._index - 1]

    def pass_over(self, step: float, time: float) -> None:
        """Move on to the first end at which `step` or `time` is reached, or at which a loop is over."""
        start = self._index
        end_of_loop = self._of_loops[bisect_left(self._of_loops, self._steps[start])]
        end = bisect_left(self._steps, min(step, end_of_loop), start)
        are_late = map(float(time).__le__, memoryview(self._times)[start:end])
        self._index = next(compress(count(start), are_late), end)


def _entries(key: str, track: Track) -> Iterator[_Entry]:
    for step, value, time in zip(track.steps, track.values, track.times, strict=True):
        yield step, time, [(key, each) for each in (*track.replaced.get(step, ()), value)]


def _scheduled(policies: PolicySet, last: int) -> Iterator[Iterable[int]]:
    """For each schedule, the steps before `last` at which it is due, in order."""
    for schedule in policies.schedules:
        due = call(Policy.due_steps, schedule, last) or ()
        if len(due) <= _MOST_SCHEDULED_STEPS:
            yield (step for step in (due if isinstance(due, range) else sorted(due)) if 0 < step < last)
        else:  # The log counts tokens or samples, and the schedule was meant for another unit.
            report(f"saving at {len(due):,} of {last:,} steps is replayed at the evaluations only")
