"""The tracker that prints."""

import math
import sys
import time
from collections.abc import Callable, Hashable, Iterable
from itertools import repeat
from typing import Literal, TextIO

from ....common.durations import format_duration, to_seconds
from ....common.process import is_interactive
from ....common.settings.checks import Cadence, DurationOrZero, Texts, checked
from ....common.terminal import drop_unwritten, is_terminal, print_lines, terminal_width
from ...base import ResultTracker
from ...events import (
    OWN_PREFIX,
    AlertRaised,
    CheckpointDeleted,
    CheckpointSaved,
    Event,
    LoopEnded,
    LoopStarted,
    MediaLogged,
    MetricsLogged,
    ParamsLogged,
    RolledBack,
    RunEnded,
    RunResumed,
    RunStarted,
    StepEnded,
    is_system_sample,
)
from .progress import ProgressLine
from .report import Report, laid_out, params_line

_TERMINAL_INTERVAL = 1.0
_PIPE_INTERVAL = 10.0
_REDRAW_SECONDS = 0.1

_BURST = 20
_RESERVE = 10


class ConsoleTracker(ResultTracker):
    """Prints a line per step and a summary at the end. On a terminal, `run.steps` also gets a progress bar.

    After a first burst there is one line per `interval` (default: 1 s on a terminal, 10 s when piped; 0 prints
    all), with each key's latest value.
    """

    config_exclude = ("clock",)

    @checked
    def __init__(
        self,
        metrics: Texts | None = None,
        *,
        every: Cadence | None = None,
        interval: DurationOrZero | None = None,
        progress_bar: bool = True,
        stream: Literal["stdout", "stderr"] = "stdout",
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        super().__init__(every=every, metrics=metrics)
        self._stream_name = stream
        self._clock = clock
        by_stream = _TERMINAL_INTERVAL if is_terminal(self._stream) else _PIPE_INTERVAL
        self._interval = by_stream if interval is None else to_seconds(interval, may_be_zero=True)
        self._wants_bar = progress_bar
        self._bar: ProgressLine | None = None
        self._begin(RunStarted(""))

    def write(self, event: Event) -> None:
        match event:
            case MetricsLogged():
                self._show_metrics(event)
            case MediaLogged():
                self._report.note(event)
                if self._report.loop is None:
                    self._print_if_allowed([(event.kind, event.key)])
            case StepEnded():
                self._steps_done += 1
                self._quiet_since = self._clock()
                if self._report.has_unprinted:
                    self._print_if_allowed([StepEnded, *self._report.end_step(event.step)])
                self._draw_bar()
            case RunStarted():
                self._begin(event)
                self._print([self._report.heading()])
            case RunResumed():
                self._report.note(event)
                self._print(
                    ["Starting afresh: no checkpoint" if event.step is None else f"Resuming after step {event.step}"]
                )
            case ParamsLogged():
                self._show_params(event)
            case LoopStarted():
                self._print_unprinted()
                self._report.note(event)
                self._open_bar(event)
            case LoopEnded():
                self._print_unprinted()
                self._report.note(event)
                self._close_bar()
                if is_interactive():  # There the run, and so its summary, may not end for a long time.
                    self._print(self._report.stop_lines())
            case AlertRaised(is_told=False) | RolledBack():
                self._print_unprinted()
                self._report.note(event)
                self._print([event.in_words()])
            case RunEnded():
                self._print_unprinted()
                self._print(self._report.summary(event, terminal_width(self._stream)))
            case _:
                self._report.note(event)
                if self._report.loop is None and isinstance(event, CheckpointSaved | CheckpointDeleted):
                    self._print_if_allowed([type(event)])

    def wait_until_stored(self, timeout: float) -> bool:
        with self.bus.lock:
            self._print_unprinted()
        return True

    def losses(self) -> list[str]:
        return []  # It only shows the run.

    def release(self) -> None:
        self._close_bar()
        self._print_unprinted()

    @property
    def _stream(self) -> TextIO:
        # Looked up each time, because notebooks and `redirect_stdout` swap it.
        return getattr(sys, self._stream_name)

    def _begin(self, run: RunStarted) -> None:
        self._report = Report(run)
        self._throttle = _Throttle(self._interval, self._clock)
        self._loop_began = self._quiet_since = self._drawn_at = self._clock()
        self._steps_done = 0

    def _show_metrics(self, event: MetricsLogged) -> None:
        keys = list(event.metrics)
        if is_system_sample(event) and self.thinning.metrics is None:
            return  # The run's `system_metrics` are for charts, unless `metrics` asks for them.
        if self._report.loop is None or not self._interval:
            self._report.note_values(event, keys)
            self._print_if_allowed(keys)
            return
        # A step gets one line at its end. Only a long step with values that keep coming gets some on the way.
        if self._report.note_values(event, keys) and self._clock() - self._quiet_since >= self._interval:
            self._quiet_since = self._clock()
            self._print_if_allowed(keys)
        self._draw_bar()

    def _show_params(self, event: ParamsLogged) -> None:
        params = {key: value for key, value in event.params.items() if not key.startswith(f"{OWN_PREFIX}/")}
        if params and self._throttle.allows(params):
            self._print(laid_out([params_line(params)], terminal_width(self._stream)))

    def _print_if_allowed(self, topics: Iterable[object]) -> None:
        if self._throttle.allows(topics):
            self._print_unprinted()

    def _print_unprinted(self) -> None:
        lines = self._report.take_lines(with_standing=self._bar is None or self._bar.has_given_way)
        self._print(laid_out(lines, terminal_width(self._stream)))

    def _print(self, lines: list[str]) -> None:
        if self._bar is None:
            try:
                print_lines(self._stream, lines)
            except BrokenPipeError:  # Nobody reads any more, as under `| head`.
                drop_unwritten(self._stream)
        else:
            self._bar.print_lines(lines)

    def _open_bar(self, loop: LoopStarted) -> None:
        self._loop_began = self._quiet_since = self._clock()
        self._steps_done = 0
        # A framework draws a bar of its own.
        if self._wants_bar and loop.last_step and ProgressLine.fits(self._stream):
            self._bar = ProgressLine(self._stream)
            self._draw_bar(now=True)

    def _draw_bar(self, *, now: bool = False) -> None:
        loop = self._report.loop
        if self._bar is None or loop is None or loop.last_step is None:
            return
        if not now and self._clock() - self._drawn_at < _REDRAW_SECONDS:
            return
        self._drawn_at = self._clock()
        step = loop.first_step - 1 + self._steps_done
        cells = [f"{step}/{loop.last_step}", *self._report.status()]
        if self._steps_done:
            seconds_per_step = (self._drawn_at - self._loop_began) / self._steps_done
            cells.append(f"{format_duration(seconds_per_step * (loop.last_step - step))} left")
        self._bar.show(step / loop.last_step, cells)

    def _close_bar(self) -> None:
        if self._bar is not None:
            bar, self._bar = self._bar, None
            bar.close()


class _Throttle:
    """Allows a burst of lines, and then one per `interval` seconds.

    Part of the allowance is reserved for news: lines about something that was not mentioned within the last interval.
    So a validation score is shown at once, however fast the training loss is logged.
    """

    def __init__(self, interval: float, clock: Callable[[], float]) -> None:
        self._interval = interval
        self._clock = clock
        self._allowance = float(_BURST + _RESERVE)
        self._refilled_at = clock()
        self._mentioned_at: dict[Hashable, float] = {}
        self._latest: list[Hashable] = []
        """The topics at `_refilled_at`. Most lines have the same, so they are entered above only once others come."""

    def allows(self, topics: Iterable[Hashable]) -> bool:
        """Whether a line about `topics` may be printed now. A yes uses up allowance."""
        if not self._interval:
            return True
        now, topics = self._clock(), list(topics)
        oldest = self._refilled_at
        if not topics or topics != self._latest:
            self._mentioned_at.update(dict.fromkeys(self._latest, self._refilled_at))
            self._latest = topics
            oldest = min(map(self._mentioned_at.get, topics, repeat(-math.inf)), default=now)
        self._allowance = min(self._allowance + (now - self._refilled_at) / self._interval, _BURST + _RESERVE)
        self._refilled_at = now
        needed = 1 if now - oldest >= self._interval else 1 + _RESERVE
        if self._allowance < needed:
            return False
        self._allowance -= 1
        return True
