"""Running stoppers on a log as it grows."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ...common.errors import ConfigError, located
from ...listeners.counting import CountingRule
from ...listeners.logs.base import Hints, Request, StartedOver
from ...trackers.events import (
    STALL,
    AlertRaised,
    Event,
    FrozenDict,
    MetricsLogged,
    RunEnded,
    RunResumed,
    RunStarted,
    StepEnded,
)
from ...trackers.journal.stalls import Silence, is_progress, stall_alert
from ...trackers.journal.void import Voided
from ..alerts import Episodes, require_stalls_alone
from ..base import Stop, listeners_of
from ..build import policies_outside_a_run
from ..decide import decide, inherited_stop
from ..stoppers.gate import Clock
from ..stoppers.stall import NoticesSilence, Pace
from .tracks import CountedValues


class Watcher:
    """Hears a log in batches, and says stop if the stoppers do after a whole batch.

    So a stall that the log has since made good stops nothing. The `Stop` is the one with which the stall began.
    """

    def __init__(self, config: Mapping[str, Any], clock: Clock = time.monotonic) -> None:
        self._tracker, self.policies = policies_outside_a_run({**config, "checkpoints": False, "recover": None})
        self._main_key = self.policies.monitor.key if self.policies.monitor else None
        self._listeners = listeners_of(self.policies.stoppers)
        # Timers and the like, which hold whatever the values turn out to mean.
        blind = tuple(stopper for stopper in self.policies.stoppers if not listeners_of([stopper]))
        self._without_listeners = replace(self.policies, stoppers=blind)
        self._keys = self.policies.followed_keys
        self._feed: CountedValues[MetricsLogged] = CountedValues(self._keys)
        self._episodes = Episodes(self.policies.alerts)
        self._alerts: list[AlertRaised] = []
        self._furthest_step = self._heard_before = -1
        """After a resume the log is heard again from its start, and the steps up to this one are no news."""
        self._ending_stalls = _stalls_among(self.policies.stoppers, clock)
        self._telling_stalls = _stalls_among(self.policies.alerts, clock)
        with located("stop"):
            require_stalls_alone(self.policies.stoppers)
            if any(stall.pace.fixed is None for stall in self._ending_stalls):
                raise ConfigError(f"to end a job, `{STALL}` needs `after`: a time that none of its pauses can take")
        self._begin()

    @property
    def has_ended(self) -> bool:
        """Whether the log says that its job is over and was not just paused, as a journal does."""
        return self._feed.state.has_job_ended and not self._feed.state.is_paused

    def request(self, hints: Hints | None = None) -> Request:
        """How the log must be read for :meth:`hear`."""
        return Request(self._keys, marks_void=True, skips_bad_lines=True, **(hints or {}))

    def hear(self, events: Iterable[Event]) -> Stop | None:
        """Take in what the log has gained. Raises `MissingMetricError` past a monitor's `expect_within`."""
        stalls = [*self._ending_stalls, *self._telling_stalls]
        for event in events:
            for stall in stalls:
                stall.hear(event)
            if type(event) is MetricsLogged:
                for counting in self._counting_values(event):
                    if self._hear_metrics(counting):
                        self._ask()
                    if not self._is_inside_step and not self._keys.isdisjoint(counting.metrics):
                        self._ask_alerts(counting.step)
            elif self._hear(event):
                self._ask()
                self._ask_alerts(self._step)
        self._alerts += filter(None, [stall.look() for stall in self._telling_stalls])
        if alert := next(filter(None, [stall.look() for stall in self._ending_stalls]), None):
            return Stop(alert.step, alert.reason, alert.message)
        state = self._feed.state
        if stop := inherited_stop(self.policies, state.inherited_divergence):  # No job will train past it.
            return self._stop or stop
        if not self._is_inside_step:  # Time has passed, even if nothing was logged.
            self._ask()
        may_become_void = state.is_visited and self._stop is not None and self._stop.step > self._safe_step
        if self._feed.may_have_restarted or may_become_void:
            # The stall may be that of a job which is gone. The next job will tell.
            return decide(self._without_listeners, self._step).stop
        return self._stop

    def take_alerts(self) -> list[AlertRaised]:
        """Those that have come since the last call."""
        alerts, self._alerts = self._alerts, []
        return alerts

    def report_strays(self, log: str) -> None:
        """Say which values of `log` were left out."""
        for key, strays in self._feed.strays.items():
            strays.report(log, key)

    def end(self) -> None:
        """Warn of a monitored metric that never came."""
        self._tracker.emit(RunEnded("finished"))

    def _begin(self) -> None:
        self._counting = CountingRule()
        """For all keys together, since any value that counts may move the step."""
        self._step = 0
        self._safe_step = -1
        """The last step whose values stand if the latest job begins to train."""
        self._stop: Stop | None = None
        self._is_inside_step = False

    def _counting_values(self, event: MetricsLogged) -> list[MetricsLogged]:
        """The held values that `event` has shown to count, and then `event` without those that do not count now."""
        if self._feed.is_visited:
            return []
        released: list[MetricsLogged] = []
        rest = {key: value for key, value in event.metrics.items() if key not in self._keys}
        for key in self._feed.keys:
            for _, value, logged in self._feed.sift(key, event, event):
                if logged is event:
                    rest[key] = value
                else:
                    released.append(_with_values(logged, {key: value}))
        return [*released, _with_values(event, rest)] if rest else released

    def _hear_metrics(self, event: MetricsLogged) -> bool:
        """Pass values on to the listeners, and say whether there is something new to decide on."""
        self._tracker.emit(event)
        if self._counting.admit(event) is None:
            return False
        loop = self._feed.state.loop
        self._is_inside_step = event.loop_step is not None or (loop is not None and loop.is_own)
        if not self._is_inside_step and (self._main_key is None or self._main_key in event.metrics):
            self._step = event.step
        return not self._is_inside_step and not self.policies.monitored_keys.isdisjoint(event.metrics)

    def _hear(self, event: Event) -> bool:
        """Follow the run's course, and say whether a step has ended."""
        had_started = self._feed.state.started is not None
        begins_run = self._feed.note(event)
        match event:
            case StepEnded():
                self._step = event.step
                self._is_inside_step = False
                return True
            case StartedOver():
                self._tracker.forget()
                self._heard_before = self._furthest_step
                self._begin()
            case RunStarted() if begins_run and had_started:
                self.end()
                self._tracker.emit(event)
                self._begin()
                self._episodes = Episodes(self.policies.alerts)
                self._furthest_step = self._heard_before = -1
            case RunStarted():
                self._safe_step = -1
            case Voided(event=RunResumed(step=int(step)), is_of_visit=True):
                self._safe_step = step
            case RunEnded():
                pass  # Another job may go on with the same series.
            case _:
                self._counting.note(event)
                self._tracker.emit(event)
                if type(event) is RunResumed:
                    self._step = event.step or 0
                    self._is_inside_step = False
        return False

    def _ask_alerts(self, step: int) -> None:
        if step > self._heard_before:
            self._furthest_step = max(self._furthest_step, step)
            self._alerts += [each for each in self._episodes.ask(step) if type(each) is AlertRaised]

    def _ask(self) -> None:
        for listener in self._listeners:  # Only a listener knows how far the log is without its metric.
            listener.view.expect_metric(None)
        state = self._feed.state
        is_final = state.loop is not None and self._step == state.loop.last_step
        stop = decide(self.policies, self._step, final=is_final).stop
        if stop is not None:
            self._stop = self._stop or stop
        # After the loop has ended nothing can make a stall good, and its last step is not known to be final any more.
        elif state.loop_ended is None:
            self._stop = None


class _Stall:
    """Times the silences of a log by when its events are heard, since few logs have times of their own."""

    def __init__(self, pace: Pace, clock: Clock) -> None:
        self.pace = pace
        self._clock = clock
        self._silence: Silence | None = None
        pace.note(RunStarted(""), clock())

    def hear(self, event: Event) -> None:
        self.pace.note(event, self._clock())
        if is_progress(event):
            self._silence = Silence(self._clock())

    def look(self) -> AlertRaised | None:
        """The alert, once for each silence that is too long."""
        silence, limit = self._silence, self.pace.limit
        if silence is None or not silence.is_over(limit, self._clock()) or limit is None:
            return None
        self._silence = None
        return stall_alert(self.pace.step, silence.seconds, limit)


def _stalls_among(stoppers: Iterable[object], clock: Clock) -> list[_Stall]:
    return [_Stall(stopper.new_pace(), clock) for stopper in stoppers if isinstance(stopper, NoticesSilence)]


def _with_values(event: MetricsLogged, values: Mapping[str, float]) -> MetricsLogged:
    return MetricsLogged(FrozenDict(values), event.step, event.loop_step, time=event.time)
