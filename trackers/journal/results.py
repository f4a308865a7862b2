"""A run's values as a table of results has them: each key's latest, and its value at the best step.

Most lines of a journal have the same keys as a later one, and are never parsed here.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from ..events import MetricsLogged, MonitorUpdated, StepEnded
from .format import event_in, read_from, start_of
from .lines import BLOCK, find, find_last, lines_in, start_of_line
from .state import RunState
from .void import Void, in_force, valid_events

_METRICS = start_of(MetricsLogged)
_STEP_END = b"\n" + start_of(StepEnded)
_MOST_KINDS_HELD = 4096


@dataclass
class Results:
    """What the journal says up to byte `position`. No void value is among them.

    A value is `at_best` if it was logged for that step, at any time. A loop of the user's own names no step for its
    values, so there one that is charted further on, as by batch, also counts for the step that ends next.
    """

    last: dict[str, float] = field(default_factory=dict[str, float])
    at_best: dict[str, float] = field(default_factory=dict[str, float])
    position: int = 0
    _history: tuple[Any, ...] = ()
    _best: tuple[Any, ...] = ()

    def advance(self, journal: Path, start: int, end: int, state: RunState, ended_step: int | None) -> None:
        """Go on to byte `end`, where the run that began at byte `start` has this `state` and has ended that step."""
        history = (start, len(state.resumes))
        if history != self._history:
            self.last, self.position, self._history, self._best = {}, start, history, ()
        is_new = self.position == start
        with journal.open("rb", buffering=BLOCK) as file:
            voids = in_force(state.voids_in(journal))[::-1] if is_new else []
            for event in _valid_values(file, self.position, end, voids):
                self.last.update(event.metrics)
            if state.best is None:
                self.at_best, self._best = {}, ()
            else:
                step = state.best[0]
                has_ended = ended_step is not None and step <= ended_step
                best = (step, has_ended, len(state.steps_back))
                since = self.position
                if best != self._best:
                    voids = voids if is_new else in_force(state.voids_in(journal))[::-1]
                    self.at_best, self._best = {}, best
                    since = self._take_step(file, step, start, end, voids, has_ended=has_ended)
                for event in _valid_values(file, since, end, voids, step):
                    self.at_best.update(event.metrics)
        self.position = end

    def _take_step(
        self, file: BinaryIO, step: int, start: int, end: int, voids: Sequence[Void], *, has_ended: bool
    ) -> int:
        """Take the values that came while `step` was last trained. Returns from where to look for more of them."""
        step_end = _end_of_step(file, step, start, end) if has_ended else end
        if step_end is None:
            return start
        before = find_last(file, _STEP_END, start, step_end)
        since = start if before is None else before + 1
        if not has_ended:
            return since
        for event in _valid_values(file, since, step_end, voids):
            if event.counted_step == step or (event.loop_step is None and event.step > step):
                self.at_best.update(event.metrics)
        return step_end + 1


def _end_of_step(file: BinaryIO, step: int, start: int, end: int) -> int | None:
    """The position of the line break before the last `StepEnded` of `step`."""
    while (found := find_last(file, b',"step":%d}' % step, start, end)) is not None:
        end = max(start_of_line(file, found) - 1, start)
        file.seek(end)
        if file.read(len(_STEP_END)) == _STEP_END:
            return end
    return None


def _valid_values(
    file: BinaryIO, start: int, end: int, voids: Sequence[Void], step: int | None = None
) -> Iterator[MetricsLogged]:
    """Enough of the valid values between two positions to give each key's last one: of all, or of those for `step`."""
    for void in voids:
        if start <= void.end and void.start < end:
            yield from _last_of_each_kind(file, start, void.start, step)
            # What is void there depends on the lines before it.
            entries = read_from(Path(file.name), void.start, (StepEnded, MonitorUpdated), min(end, void.end))
            wanted = ((event, at) for event, at in entries if at > start or type(event) is not MetricsLogged)
            for event in valid_events(wanted, [void]):
                if type(event) is MetricsLogged and step in (None, event.counted_step):
                    yield event
            start = void.end + 1
    yield from _last_of_each_kind(file, start, end, step)


def _last_of_each_kind(file: BinaryIO, start: int, end: int, step: int | None) -> Iterator[MetricsLogged]:
    """Of the lines with the same keys, only the last is parsed. If one is damaged, all are."""
    events = [event_in(line) for line in _last_lines(_lines_of_values(file, start, end, step))]
    if None in events:
        events = map(event_in, _lines_of_values(file, start, end, step))
    return (event for event in events if type(event) is MetricsLogged and step in (None, event.counted_step))


def _last_lines(lines: Iterator[bytes]) -> Iterator[bytes]:
    last: dict[object, tuple[int, bytes]] = {}
    for number, line in enumerate(lines):
        # Every other piece is a key, unless one has a quote in it.
        last[line if b"\\" in line else tuple(line.split(b'"')[9::2])] = number, line
        if len(last) == _MOST_KINDS_HELD:
            yield from (line for _, line in sorted(last.values()))
            last.clear()
    yield from (line for _, line in sorted(last.values()))


def _lines_of_values(file: BinaryIO, start: int, end: int, step: int | None) -> Iterator[bytes]:
    if step is None:
        file.seek(start)
        return (line for line, _ in lines_in(file, end) if line.startswith(_METRICS))
    # The bytes are searched first, since few lines are about that step.
    mention = b'step":%d' % step
    endings = (b',"loop_step":%d}' % step, b',"step":%d,"loop_step":null}' % step)
    first = find(file, mention, start, end)
    if first is None:
        return iter(())
    file.seek(start_of_line(file, first))
    lines = (line for line, _ in lines_in(file, end) if mention in line[-64:])
    return (line for line in lines if line.startswith(_METRICS) and line.rstrip().endswith(endings))
