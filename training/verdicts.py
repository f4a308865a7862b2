"""What the ranks of a run agree on: whether to save a step, the stop, and the best."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

from ..common.anchor import anchor_of
from ..common.durations import SLOW_DISK_SECONDS, Pacer
from ..common.errors import ResultbusError
from ..common.interrupts import uninterrupted
from ..common.plain import to_text
from ..listeners.series import Point
from ..policies.base import CatchesSignals, CountsPatience, Stop, Stopper, highest_priority_stop, listeners_of
from ..policies.decide import PolicySet
from ..policies.recovery import Rollback
from ..trackers.base import ResultTracker
from ..trackers.events import STOP_FILE, SUPERSEDED, MonitorUpdated, RunStopped
from .checkpoints.manager import CheckpointManager
from .means import Means, Share

STOP_NAME = "STOP"
_FOLDER_LOST = "folder_lost"


class Verdict(NamedTuple):
    """Whether to save and to stop. If the save `is_scheduled`, the stoppers have yet to be asked.

    A `refusal` is raised on all ranks, after the save. After a `rollback`, the step has yet to be decided on.
    """

    save: bool = False
    stop: Stop | None = None
    is_scheduled: bool = False
    refusal: ResultbusError | None = None
    rollback: Rollback | None = None


NOTHING = Verdict()


class _Answer(NamedTuple):
    """What a rank tells the others. It travels as a plain tuple, which keeps the message short enough for one round."""

    save: bool
    stop: Stop | None
    is_scheduled: bool
    refusal: ResultbusError | None
    rollback: Rollback | None
    best: tuple[int, float] | None
    best_checkpoint_step: int | None
    has_failed_save: bool


class _Request(Stop):
    """A stop that no stopper would repeat in a resumed run, so that the journal has to say so."""


class Verdicts:
    """Gives all ranks the answers of rank 0's `policies`, and announces the stop and the best on `tracker`.

    A signal or a request on any rank stops all. `stoppers` are asked before the config's.
    """

    def __init__(
        self,
        tracker: ResultTracker,
        run_dir: Path,
        policies: PolicySet,
        stoppers: Sequence[Callable[[int], Stop | None]],
        checkpoints: CheckpointManager,
        means: Means,
    ) -> None:
        self.stop: Stop | None = None
        """The first stop that the ranks agree on is final."""
        self._tracker = tracker
        self._checkpoints = checkpoints
        self._means = means
        self._ranks = ranks = checkpoints.registry.ranks
        if ranks.is_main:
            self.policies = replace(policies, stoppers=[*stoppers, *policies.stoppers, _AskedByFolder(run_dir)])
        else:  # It stores nothing, and of all reasons to stop it can only know of a signal.
            self.policies = PolicySet(stoppers=cast("list[Stopper]", policies.stoppers_that(CatchesSignals)))
        self._counting_patience = _counting_patience(self.policies)
        self._requested_reason: str | None = None
        self.inherited_stop: Stop | None = None
        self._best_of_main: Point | None = None
        self._values_announced = 0
        self._announced_step: int | None = None

    @property
    def best(self) -> Point | None:
        """The monitored metric's best. Ranks other than 0 know it as of the latest decision."""
        monitor = self.policies.monitor_view
        return self._best_of_main if monitor is None else monitor.best

    def agree(self, topic: str, ask: Callable[[], Verdict], *, is_after_save: bool = False) -> Verdict:
        """Rank 0's answer to `ask`. On the way, all ranks take the same one of their stops, and learn rank 0's best."""
        if self._ranks.size == 1:  # Nobody has to be told, and some loops ask after each batch.
            decision = ask()
            if decision.stop is not None:
                self.accept(decision.stop)
            return decision

        def answer() -> tuple[Any, ...]:
            decision, best, checkpoints = ask(), self.best, self._checkpoints
            plain_best = None if best is None else (best.step, best.value)
            return tuple(_Answer(*decision, plain_best, checkpoints.best_step, checkpoints.has_failed))

        # A rank with means to log sends those in place of its answer. So a run without any pays nothing for them.
        messages: list[Any] = self._ranks.exchange(topic, lambda: self._means.take() or answer())
        if shares := [cast("Share", message) for message in messages if type(message) is list]:
            self._means.log(shares)
            messages = self._ranks.exchange(topic, answer)
        answers = [_Answer(*message) for message in messages]
        # That of a save which has only just begun waits for the next call, however quickly it has come.
        if not is_after_save and any(answer.has_failed_save for answer in answers):
            self._checkpoints.finish_saving()  # A save fails on all ranks, so each raises here.
        of_main = answers[0]
        self._best_of_main = None if of_main.best is None else Point(*of_main.best)
        self._checkpoints.agreed_best_step = of_main.best_checkpoint_step
        # The other ranks' stops wait until rank 0 can say whether its own comes first.
        if of_main.is_scheduled or of_main.refusal is not None or of_main.rollback:
            return Verdict(of_main.save, None, of_main.is_scheduled, of_main.refusal, of_main.rollback)
        if stop := highest_priority_stop(answer.stop for answer in answers):
            self.accept(stop)
        return Verdict(of_main.save, of_main.stop)

    def announce_standing(self) -> None:
        """Publish the monitor's latest value, its best and the patience left, unless nothing is new."""
        monitor = self.policies.monitor_view
        if monitor is None:
            return
        values_heard = monitor.values_heard
        if values_heard == self._values_announced:
            return
        last = monitor.last
        if last is None and self._announced_step is not None:  # It has been taken back.
            last = Point(self._announced_step, math.nan)
        self._values_announced = values_heard
        self._announced_step = None if last is None else last.step
        if last is not None:
            best_step, best_value = monitor.best or (None, None)
            patience = _least_patience(self._counting_patience)
            self._tracker.emit(
                MonitorUpdated(monitor.selection.key, last.step, last.value, best_step, best_value, patience)
            )

    def note_void_standing(self, step: int) -> None:
        """Have an earlier job's standing at `step` be replaced, even if no value comes."""
        self._values_announced, self._announced_step = -1, step

    def request_stop(self, reason: str) -> None:
        """Ask for a stop at the next decision. It takes no lock, so a signal handler may call it."""
        self._requested_reason = self._requested_reason or reason

    def accept_request(self, step: int) -> None:
        """Record a request that came too late for any decision."""
        if stop := self._requested_stop(step):
            self.accept(stop)

    def known_stop(self, step: int) -> Stop | None:
        """A stop for which no stopper has to be asked: the run's, an earlier job's, or one that was requested."""
        return self.stop or self.inherited_stop or self._requested_stop(step)

    def _requested_stop(self, step: int) -> Stop | None:
        reason = self._requested_reason
        return None if reason is None else _Request(step, reason, f"run.request_stop({reason!r}) was called.")

    def accept(self, stop: Stop) -> None:
        """Make `stop` the run's and announce it, unless the run has one."""
        with self._tracker.bus.lock, uninterrupted:
            if self.stop is None:
                is_requested = type(stop) is _Request
                self.stop = Stop(**vars(stop)) if is_requested else stop
                reason, message = to_text(stop.reason), to_text(stop.message)
                self._tracker.emit(RunStopped(int(stop.step), reason, message, stop.resumable, is_requested))


class _AskedByFolder(Stopper):
    """Stops while `run_dir` holds a file named STOP, and once the job has had to leave that folder."""

    def __init__(self, run_dir: Path) -> None:
        self._anchor = anchor_of(run_dir)
        self._pacer = Pacer(SLOW_DISK_SECONDS)

    def __call__(self, step: int | None = None) -> Stop | None:
        if (eviction := self._anchor.eviction) is not None:
            reason = SUPERSEDED if eviction.is_superseded else _FOLDER_LOST
            return Stop(step or 0, reason, f"The job cannot go on: {eviction.why}.")
        if not self._pacer.may_look():
            return None
        if self._anchor.has(STOP_NAME):
            return Stop(step or 0, STOP_FILE, f"The run folder holds a file named {STOP_NAME}. Remove it to go on.")
        self._pacer.has_looked()
        return None


def _counting_patience(policies: PolicySet) -> list[CountsPatience]:
    """The stoppers whose `patience_left` is about the run's monitor."""
    monitor = policies.monitor
    return [
        cast("CountsPatience", stopper)
        for stopper in policies.stoppers
        # Looked up without reading it, which may fail before the first value.
        if inspect.getattr_static(stopper, "patience_left", None) is not None
        and any(monitor is not None and each.selection.key == monitor.key for each in listeners_of([stopper]))
    ]


def _least_patience(stoppers: list[CountsPatience]) -> int | None:
    least = None
    for stopper in stoppers:
        try:
            left = stopper.patience_left
        except Exception:  # It is only shown, so it must not end the run.
            continue
        if type(left) is int and (least is None or left < least):
            least = left
    return least
