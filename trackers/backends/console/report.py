"""The wording of the console: step lines, the monitor's standing and the summary."""

import textwrap
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from operator import itemgetter

from ....common.anchor import Place
from ....common.durations import format_duration
from ....common.errors import JournalError
from ....common.plain import param_text
from ....common.process import short_path
from ...events import (
    CheckpointDeleted,
    CheckpointSaved,
    Event,
    LoopStarted,
    MediaLogged,
    MetricsLogged,
    MirrorUpdated,
    MonitorUpdated,
    RunEnded,
    RunResumed,
    RunStarted,
)
from ...journal.format import JOURNAL_NAME
from ...journal.state import RunState

_MOST_STEPS_LISTED = 8
_LONGEST_PARAM = 60
# A framework has hundreds.
_MOST_PARAMS = 30


class Report:
    """What the console knows of a run, and the part of that which it has not printed yet."""

    def __init__(self, started: RunStarted) -> None:
        self._started = started
        self._folder = started.dir and Place(started.dir)
        self._state = RunState()
        self._state.note(started)
        self._unprinted: dict[str, MetricsLogged] = {}
        self._fresh: dict[str, MetricsLogged] = {}
        """Those of the unprinted that came since the last step ended."""
        self._fresh_step: int | None = None
        """The step at which they all count, if there is one."""
        self._media: dict[tuple[str, str], MediaLogged] = {}
        self._saved: set[int] = set()
        self._deleted: list[int] = []
        self._monitor_moved = False
        self._mirror_printed: MirrorUpdated | None = None

    @property
    def loop(self) -> LoopStarted | None:
        """The loop that is under way."""
        return self._state.loop

    def note(self, event: Event) -> None:
        """Take in anything but metrics."""
        if type(event) is RunResumed and self._folder:
            with suppress(OSError, JournalError):  # The resume then takes out the rollbacks that it makes void.
                earlier, state = RunState.read(self._folder.path / JOURNAL_NAME), self._state
                state.rollbacks, state.alerts = earlier.rollbacks, earlier.alerts
                state.slim_checkpoints = earlier.slim_checkpoints
        self._state.note(event)
        match event:
            case MonitorUpdated():
                self._monitor_moved = True
            case MediaLogged():
                self._media[event.kind, event.key] = event
            case CheckpointSaved():
                self._saved.add(event.step)
            case CheckpointDeleted():
                if event.step in self._saved:  # Came and went between two lines.
                    self._saved.remove(event.step)
                else:
                    self._deleted.append(event.step)
            case _:
                pass

    def note_values(self, event: MetricsLogged, keys: Iterable[str]) -> bool:
        """Take in the values of `keys`. Returns whether one of them replaces a value that was never printed."""
        latest = dict.fromkeys(keys, event)
        replaces = not self._unprinted.keys().isdisjoint(latest)
        self._unprinted.update(latest)
        if self._fresh:
            self._fresh.update(latest)
            self._fresh_step = self._fresh_step if self._fresh_step == event.counted_step else None
        else:
            self._fresh, self._fresh_step = latest, event.counted_step
        return replaces

    @property
    def has_unprinted(self) -> bool:
        return bool(self._unprinted or self._media or self._saved or self._deleted)

    def end_step(self, step: int) -> list[str]:
        """Take in the end of `step`. Returns the keys whose unprinted value was logged in it."""
        fresh, self._fresh = self._fresh, {}
        if self._fresh_step == step:
            return list(fresh)
        return [key for key, event in fresh.items() if event.counted_step == step]

    def take_lines(self, *, with_standing: bool) -> list[list[str]]:
        """The cells of a line per step: the latest unprinted value of each key, and what became of the checkpoints."""
        cells: dict[int, list[str]] = {}
        for key, event in self._unprinted.items():
            cells.setdefault(event.counted_step, []).append(f"{key} {_number(event.metrics[key])}")
        standing = self._state.standing
        if with_standing and standing and self._monitor_moved and standing.step in cells:
            cells[standing.step] += self._standing(standing)
        if self._saved or self._deleted:
            step = max([*cells, *(self._saved or self._state.checkpoints)], default=0)
            last_line = cells.setdefault(step, [])
            if self._saved:
                last_line.append("saved" if self._saved == {step} else f"saved {_steps(self._saved)}")
            if self._deleted:
                last_line.append(f"deleted {_steps(self._deleted)}")
        # The bar has this at all times. Without one, a line says what has changed, and each says that it lags.
        mirror = self._state.mirror
        if with_standing and cells and mirror:
            if mirror is not self._mirror_printed or mirror.seconds_behind:
                cells[max(cells)] += self._mirror_cells()
            self._mirror_printed = mirror
        self._unprinted = {}
        self._fresh = {}
        self._saved = set()
        self._deleted = []
        self._monitor_moved = False
        total = f"/{self.loop.last_step}" if self.loop and self.loop.last_step else ""
        media = self._media.values()
        self._media = {}
        lines = [*cells.items(), *((event.counted_step, self._media_cells(event)) for event in media)]
        return [[f"step {step:>{len(total[1:])}}{total}", *line] for step, line in sorted(lines, key=itemgetter(0))]

    def heading(self) -> str:
        return f"{self._title()} started" + (f" in {short_path(self._started.dir)}" if self._started.dir else "")

    def status(self) -> list[str]:
        """The cells of the progress bar: the monitored value, the best so far, the patience left and the mirror."""
        monitor = self._state.standing
        cells = [] if monitor is None else [f"{monitor.metric} {_number(monitor.value)}", *self._standing(monitor)]
        return cells + self._mirror_cells()

    def stop_lines(self) -> list[str]:
        stop = self._state.stop
        return [f"Stopped at step {stop.step} by {stop.reason}: {stop.message}"] if stop else []

    def summary(self, ended: RunEnded, width: int | None) -> list[str]:
        """How the run ended, what it kept, and how to open each backend."""
        state = self._state
        stop = self._state.stop
        last = stop or state.loop_ended
        at = "" if last is None or last.step is None else f" at step {last.step}"
        rows: list[tuple[str, str]] = []
        if ended.error:
            rows.append(("Error", ended.error.splitlines()[0]))
        if stop:
            why = stop.message
            parts = [why] if width is None else textwrap.wrap(why, max(width - 20, 20), break_on_hyphens=False)
            rows += [("Stopped by", stop.reason), *(("" if index else "Why", part) for index, part in enumerate(parts))]
        rows += [("Went back", f"at step {each.step} to {each.target}, by {each.reason}") for each in state.rollbacks]
        rows += [("Alert", f"{alert.reason} at step {alert.step}") for alert in state.alerts.values()]
        if state.is_paused:
            rows.append(("To go on", "Start the job again, in the same folder and with `resume: true`."))
        monitor = state.standing
        if monitor and monitor.best_value is not None:
            rows.append(("Best", f"{monitor.metric} {_number(monitor.best_value)} at step {monitor.best_step}"))
        folder = self._folder and self._folder.path
        if state.checkpoints and folder:
            if ended.best_checkpoint:
                rows.append(("Best checkpoint", short_path(folder / ended.best_checkpoint)))
            parent = (folder / next(iter(state.checkpoints.values()))).parent
            noun = "steps" if len(state.checkpoints) > 1 else "step"
            rows.append(("Checkpoints", f"{noun} {_steps(state.checkpoints)}, in {short_path(parent)}"))
            rows += [("", line) for line in self._slim_lines()]
        rows += ended.views
        column = max((len(label) for label, _ in rows), default=0)
        title = f"{self._title()} {self._outcome(ended)}{at} after {format_duration(ended.time - self._started.time)}"
        return [title, *(f"  {label:<{column}}  {text}" for label, text in rows)]

    def _outcome(self, ended: RunEnded) -> str:
        if ended.status != "finished":
            return "was killed" if ended.status == "killed" else "failed"
        if self._state.is_paused:
            return "paused"
        return "stopped" if self._state.stop else "finished"

    def _slim_lines(self) -> list[str]:
        by_items: dict[tuple[str, ...], list[int]] = {}
        for step, path in self._state.checkpoints.items():
            if items := self._state.slim_checkpoints.get(path):
                by_items.setdefault(items, []).append(step)
        return [f"{_steps(steps)} with only {', '.join(items)}" for items, steps in by_items.items()]

    def _media_cells(self, event: MediaLogged) -> list[str]:
        folder = self._folder and self._folder.path
        return [f"{event.kind} {event.key}", *([] if folder is None else [short_path(folder / event.path)])]

    def _mirror_cells(self) -> list[str]:
        mirror = self._state.mirror
        if mirror is None:
            return []
        parts: list[str] = []
        if mirror.step is not None:
            parts.append(f"at {mirror.step}")
        if mirror.seconds_behind > 0:
            parts.append(f"{format_duration(mirror.seconds_behind)} behind")
        return [f"mirror {', '.join(parts)}"] if parts else []

    def _title(self) -> str:
        return f"Run {self._state.name}" if self._state.name else "Run"

    @staticmethod
    def _standing(monitor: MonitorUpdated) -> list[str]:
        cells: list[str] = []
        if monitor.best_value is not None:
            cells.append(f"best {_number(monitor.best_value)} at {monitor.best_step}")
        if monitor.patience_left is not None:
            cells.append(f"patience {monitor.patience_left}")
        return cells


def params_line(params: Mapping[str, object]) -> list[str]:
    """The cells of the line for one `log_params` call."""
    cells = ["params"]
    for key, value in islice(params.items(), _MOST_PARAMS):
        text = param_text(value)
        cells.append(f"{key}={text}" if len(text) <= _LONGEST_PARAM else f"{key}={text[:_LONGEST_PARAM]}...")
    if len(params) > _MOST_PARAMS:
        cells.append(f"and {len(params) - _MOST_PARAMS} more")
    return cells


def laid_out(lines: Iterable[list[str]], width: int | None) -> list[str]:
    """Join each line's cells. Given a `width`, a long line breaks between two cells and goes on indented."""
    rows: list[list[str]] = []
    for first, *cells in lines:
        rows.append([first])
        used = len(first)
        for cell in cells:
            if width is not None and used + 2 + len(cell) > width:
                rows.append([" " * len(first)])
                used = len(first)
            rows[-1].append(cell)
            used += 2 + len(cell)
    return ["  ".join(row) for row in rows]


def _number(value: float) -> str:
    """Four significant digits, but counts in full."""
    is_count = abs(value) < 1e12 and (abs(value) >= 999.95 or value.is_integer())
    return f"{value:.0f}" if is_count else f"{value:#.4g}"


def _steps(steps: Iterable[int]) -> str:
    ordered = sorted(steps)
    more = f" and {len(ordered) - _MOST_STEPS_LISTED} earlier" if len(ordered) > _MOST_STEPS_LISTED else ""
    return ", ".join(map(str, ordered[-_MOST_STEPS_LISTED:])) + more
