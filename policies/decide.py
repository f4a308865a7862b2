"""What happens after a step. A run, its ranks, the frameworks, `replay`, `watch` and `check` all ask here.

These functions only answer. Saving, deleting and ending the loop are up to the caller.
"""

import math
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from ..listeners.selection import MetricSelection
from ..listeners.view import MetricView
from ..trackers.events import DIVERGED_REASONS, RunStopped
from .base import (
    CheckpointKeeper,
    Policy,
    Stop,
    call,
    has_own_metric,
    highest_priority_stop,
    listeners_of,
    with_named_members,
)
from .config import CheckpointConfig
from .keepers import NO_STEPS, Saved, UnionCheckpointKeeper
from .recovery import Recovery, steps_before_trouble
from .schedules import UnionCheckpointSchedule

A = TypeVar("A")

_LOSS = re.compile("loss|nll|ppl|perplexity", re.IGNORECASE)


@dataclass(frozen=True)
class CheckpointRules:
    """When to save, what to keep, and how many unscored checkpoints wait for their score.

    `most_kept` is how many whole checkpoints that comes to, without those of keepers that cannot say.
    `entries` are those of the config, with the defaults filled in.
    """

    schedule: UnionCheckpointSchedule
    keeper: UnionCheckpointKeeper
    pending: int
    most_kept: int
    entries: CheckpointConfig
    recovery: Recovery | None = None
    slow_to_tell: Sequence[object] = ()
    """The stoppers that may find only later that a checkpoint's weights had diverged."""

    def is_due(self, step: int, skipped: range) -> bool:
        """Whether a schedule says to save `step`, or one of the steps that were `skipped` right before it."""
        if not skipped:
            return self.schedule(step)
        # Each schedule is asked, and about the earlier steps first, since one may remember what it was asked.
        was_due = [any(map(rule, _due_among(rule, skipped) or ())) for rule in self.schedule.alternatives()]
        return self.schedule(step) or any(was_due)

    def is_due_by_value(self, step: int) -> bool:
        """Whether one of the schedules that go by a metric says to save `step`."""
        return any(rule(step) for rule in self.schedules_by_value)

    def is_due_by_step(self, step: int) -> bool:
        """Whether one of the other schedules says so."""
        return any(rule(step) for rule in self._schedules_by_step)

    @cached_property
    def _schedules_by_step(self) -> list[Any]:
        return [rule for rule in self.schedule.alternatives() if not listeners_of([rule])]

    @cached_property
    def schedules_by_value(self) -> list[Any]:
        return [rule for rule in self.schedule.alternatives() if listeners_of([rule])]

    def steps_to_keep(self, saved: Saved, monitor: MetricView | None) -> set[int]:
        """Which of the steps `saved` stay: the keepers', the best, and those that stay whole in any case."""
        return {*self._keepers_of(saved), *self._always_whole(saved, monitor), *_best_of(sorted(saved), monitor)}

    def items_to_keep(self, saved: Saved, monitor: MetricView | None) -> dict[int, frozenset[str]]:
        """Those of the steps `saved` that only keepers with `items` want, each with the items that one of them names.

        The newest and the pending stay whole. So does the best, unless a keeper of the best wants it.
        """
        if not self.named_items:
            return {}
        steps = sorted(saved)
        wanting = self._keepers_of(saved)
        whole = self._always_whole(saved, monitor)
        for step in _best_of(steps, monitor):
            if not any(getattr(keeper, "keeps_best", 0) for keeper in wanting[step]):
                whole.add(step)
        return {
            step: frozenset(name for keeper in wanting[step] for name in _items_of(keeper))
            for step in steps
            if step not in whole and wanting[step] and all(map(_items_of, wanting[step]))
        }

    @cached_property
    def named_items(self) -> frozenset[str]:
        """The names in all the keepers' `items`."""
        return frozenset(name for keeper in self.keeper.alternatives() for name in _items_of(keeper))

    def _keepers_of(self, saved: Saved) -> dict[int, list[Any]]:
        """For each of the steps `saved`, the keepers that want it, or that want a step which was skipped for it."""
        steps = tuple(sorted(saved))
        jumps = {step: each.skipped for step, each in saved.items() if each.skipped}
        wanting: dict[int, list[Any]] = defaultdict(list)
        for keeper in self.keeper.alternatives():
            for step in {*keeper(steps), *(step for step, skipped in jumps.items() if _due_among(keeper, skipped))}:
                wanting[step].append(keeper)
        return wanting

    def _always_whole(self, saved: Saved, monitor: MetricView | None) -> set[int]:
        """The newest, the newest sound one, the pending, the requested, and those from before a blow-up."""
        # The highest step and the latest save differ only if the steps of an old run went back.
        whole = {max(saved), [*saved][-1]}
        whole.update([step for step, each in saved.items() if each.is_sound][-1:])
        if self.pending:
            unscored = sorted(step for step in saved if monitor is None or monitor.score(step) is None)
            whole.update(unscored[-self.pending :])
        whole.update(step for step, each in saved.items() if each.is_requested)
        if self.slow_to_tell:
            steps = sorted(step for step, each in saved.items() if not each.is_slim)
            whole.update(steps_before_trouble(self.slow_to_tell, steps, max(saved), 1))
        if self.recovery is not None:
            whole.update(self.recovery.steps_to_keep(saved))
        return whole


@dataclass(frozen=True)
class PolicySet:
    """All policies of a run, which :func:`decide` asks together.

    The monitor defines the run's best. It is the config's, or else the first metric that a policy names.
    """

    monitor_view: MetricView | None = None
    stoppers: Sequence[Callable[[Any], Stop | None]] = ()
    checkpoints: CheckpointRules | None = None
    divergence_checks: Sequence[Callable[[int], Stop | None]] = ()
    monitored_keys: frozenset[str] = frozenset()
    """The keys that any decision depends on."""
    keys_with_deadline: frozenset[str] = frozenset()
    """Those of them whose monitor has `expect_within`, and so says by when they must be logged."""
    deciding_views: Sequence[MetricView] = ()
    """The metrics that need one value for each step: all but those that only a check for divergence reads."""
    alerts: Sequence[Callable[[Any], Stop | None]] = ()
    """The stoppers that only tell. No function here asks them."""
    alert_keys: frozenset[str] = frozenset()
    """The keys that only they read."""

    def __post_init__(self) -> None:
        if self.monitor_view is not None:
            rules = [self.checkpoints.schedule, self.checkpoints.keeper] if self.checkpoints else []
            self.monitor_view.share_records(listener.view for listener in listeners_of([*self.stoppers, *rules]))

    @property
    def monitor(self) -> MetricSelection | None:
        return self.monitor_view.selection if self.monitor_view else None

    @property
    def followed_keys(self) -> frozenset[str]:
        """The keys that a decision or an alert depends on."""
        return self.monitored_keys | self.alert_keys

    @property
    def recovery(self) -> Recovery | None:
        """The config's `recover`. It is also the last of the `stoppers`."""
        return self.checkpoints.recovery if self.checkpoints else None

    @cached_property
    def keys_judged_singly(self) -> set[str]:
        """Those of which a stopper or an alert hears every value, also several in one step, as `blowup` does."""
        listeners = listeners_of([*self.stoppers, *self.alerts])
        return {each.selection.key for each in listeners if each.view.series.keeps == "all"}

    @cached_property
    def schedules(self) -> list[Any]:
        """The schedules of which any one saves a step."""
        return self.checkpoints.schedule.alternatives() if self.checkpoints else []

    @cached_property
    def stoppers_with_metric(self) -> list[tuple[Callable[[Any], Stop | None], bool]]:
        """Each stopper, and whether it can be asked without a step."""
        return [(stopper, has_own_metric(stopper)) for stopper in self.stoppers]

    def stoppers_that(self, ability: type[A]) -> list[A]:
        """The stoppers with one of the protocols in `base.py`, also those inside other stoppers."""
        return [stopper for stopper in with_named_members(self.stoppers) if isinstance(stopper, ability)]

    def is_quiet(self, step: int, skipped: range = NO_STEPS) -> bool:
        """Whether the numbers of `step` and of those `skipped` rule out a stop, and any save that can't wait."""
        if not self.stoppers:  # Then only a request can stop the run, and that must not wait for the next save.
            return False
        steps = range(skipped.start if skipped else step, step + 1)
        due_steps = (_due_among(rule, steps) for rule in [*self.stoppers, *self.schedules])
        return all(due is not None and not due for due in due_steps)


class Decision(NamedTuple):
    """Whether to `save` a checkpoint of the step, and the `stop` if training ends there."""

    save: bool
    stop: Stop | None


class Jumps:
    """Tells which steps a loop has jumped over. With two optimizers, Lightning skips every other one."""

    def __init__(self, steps_done: int = 0) -> None:
        self._latest = steps_done or None
        self._skipped = NO_STEPS

    def skipped_before(self, step: int) -> range:
        """The steps between `step` and the last other one that was asked about."""
        if step != self._latest:
            self._skipped = NO_STEPS if self._latest is None else range(self._latest + 1, step)
            self._latest = step
        return self._skipped


def decide(
    policies: PolicySet,
    step: int,
    *,
    final: bool = False,
    known_stop: Stop | None = None,
    skipped: range = NO_STEPS,
    by_schedule: bool = True,
) -> Decision:
    """Decide on `step`, whose values have been logged. `final` says that the loop has no further step.

    A step is saved if a schedule says so, or if training ends there. But weights that have diverged are never saved:
    as the newest checkpoint, they would push the last good one out. `known_stop` is a reason to stop that comes from
    elsewhere, such as a request or another rank. With it, the stoppers are not asked.

    `skipped` are the steps that the loop has jumped over. A save that was due at one of them is due now. A caller that
    has asked the schedules already turns `by_schedule` off.
    """
    is_due = by_schedule and policies.checkpoints is not None and policies.checkpoints.is_due(step, skipped)
    stop = known_stop or find_stop(policies, step)
    is_last = final or stop is not None
    divergence = divergence_at(policies, step) if is_due or is_last else None
    if divergence is not None:
        # At the last step a divergence cannot wait for its `check_every`, and is the real reason for the stop.
        return Decision(False, highest_priority_stop([stop, divergence]) if is_last else None)
    saves_the_end = (
        policies.checkpoints is not None and is_last and (stop is None or stop.reason not in DIVERGED_REASONS)
    )
    return Decision(is_due or saves_the_end, stop)


def find_stop(policies: PolicySet, step: int | None, latest_step: int = 0) -> Stop | None:
    """The half of :func:`decide` that `run.should_stop` asks.

    Without `step`, a stopper answers for the latest value of its metric, and one that has no metric for `latest_step`.
    """
    if policies.monitor_view is not None:
        policies.monitor_view.expect_metric(step)
    stops: list[Stop] = []
    for stopper, has_metric in policies.stoppers_with_metric:
        if stop := stopper(step if has_metric or step is not None else latest_step):
            stops.append(stop)
    return highest_priority_stop(stops) if stops else None


def is_save_due(policies: PolicySet, step: int, skipped: range = NO_STEPS) -> bool:
    """The half of :func:`decide` that `run.checkpoint` asks: whether to save `step` if training goes on after it."""
    rules = policies.checkpoints
    return rules is not None and rules.is_due(step, skipped) and divergence_at(policies, step) is None


def are_sound(latest: Mapping[str, float], monitored_keys: Collection[str]) -> bool:
    """Whether each loss and each monitored metric is finite, going by the `latest` value of each key."""
    broken = (key for key, value in latest.items() if not math.isfinite(value))
    return not any(key in monitored_keys or _LOSS.search(key) for key in broken)


def has_baseline(policies: PolicySet) -> bool:
    """Whether the model was evaluated before training. Then step 0 is decided on too, since it may never be beaten."""
    return policies.monitor_view is not None and policies.monitor_view.value_at(0) is not None


def inherited_stop(policies: PolicySet, diverged: RunStopped | None) -> Stop | None:
    """The stop of a run that diverged and was requeued. It holds for as long as the config stops on divergence."""
    return Stop(diverged.step, diverged.reason, diverged.message) if diverged and policies.divergence_checks else None


def divergence_at(policies: PolicySet, step: int) -> Stop | None:
    """A stop that says that the weights of `step` are not worth saving."""
    return highest_priority_stop(check(step) for check in policies.divergence_checks)


def _due_among(rule: object, steps: range) -> Sequence[int] | None:
    """Those of `steps` at which `rule` has to be asked, in order, or None if it cannot say."""
    # A subclass that answers in a way of its own may say yes at other steps than the `due_steps` that it inherits.
    answering = next((cls for cls in type(rule).__mro__ if vars(cls).keys() & {"__call__", "due_steps"}), object)
    due = call(Policy.due_steps, rule, steps[-1]) if "due_steps" in vars(answering) else None
    if due is None:
        return None
    if isinstance(due, range) and due.step > 0:  # Steps may count tokens, so neither is gone through one by one.
        return due[bisect_left(due, steps.start) : bisect_left(due, steps.stop)]
    if len(steps) < len(due):
        return [step for step in steps if step in due]
    return sorted(step for step in due if step in steps)


def _best_of(steps: Sequence[int], monitor: MetricView | None) -> list[int]:
    return monitor.ranked(steps)[:1] if monitor else []


def _items_of(keeper: object) -> frozenset[str]:
    """The items to which a keeper is limited. Empty if it wants all, as a plain function does."""
    return (keeper.keeps_items if isinstance(keeper, CheckpointKeeper) else None) or frozenset()
