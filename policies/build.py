"""Building the policies of a config: for a run, or for a log that somebody else writes or wrote."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar, cast

from ..common.errors import ConfigError, located
from ..common.settings.capture import config_of
from ..common.settings.classes import Recipe
from ..common.settings.resolver import Resolver
from ..listeners.adapter import ResultListenerAdapter
from ..listeners.selection import MetricSelection
from ..trackers.backends.memory import UnrecordedTracker
from ..trackers.base import ResultTracker
from .alerts import require_fit_to_tell
from .base import (
    CatchesSignals,
    CheckpointKeeper,
    KeepsTime,
    Policy,
    Stopper,
    WaitsForRollback,
    alternatives_of,
    call,
    divergence_checks_of,
    listeners_of,
    make_members,
    with_named_members,
)
from .config import CheckpointConfig, PolicyConfig, read_as
from .decide import CheckpointRules, PolicySet
from .keepers import UnionCheckpointKeeper, keeper_resolver, limit_to_items
from .recovery import Recovery, growing_steps
from .schedules import UnionCheckpointSchedule, schedule_resolver
from .stoppers.basic import EarlyStopping
from .stoppers.combined import stopper_resolver
from .stoppers.gate import Clock, Gated, GatedStopper
from .stoppers.stall import NoticesSilence

P = TypeVar("P", bound=Policy)


# About so many, for the warning about disk space.
_KEPT_AGAINST_TROUBLE = 6

POLICY_KEYS = ("monitor", "stop", "alert", "checkpoints", "recover")


def build_policies(config: PolicyConfig, tracker: ResultTracker, clock: Clock = time.monotonic) -> PolicySet:
    """The policies of a config, listening to `tracker`. Raises :class:`ConfigError` with the place of a bad entry."""
    builder = _Builder(tracker, config.monitor, clock)
    entries = config.checkpoints or CheckpointConfig()
    # Keepers come first, since a best schedule takes its `top` from them.
    keepers, kept_by = builder.build(keeper_resolver, entries.keep, "checkpoints", "keep")
    schedules, saved_by = builder.build(schedule_resolver, entries.save, "checkpoints", "save")
    stoppers, stopped_by = builder.build(stopper_resolver, config.stop, "stop")
    triggers, recovered_by = builder.build(stopper_resolver, config.recover and config.recover.when, "recover", "when")
    monitor = config.monitor or next(iter(kept_by + saved_by + stopped_by + recovered_by), None)
    if config.recover is not None:
        _check_recovery(config, triggers, stoppers)

    rules = None
    if config.checkpoints is not False:
        best_of_each = _best_entries([monitor, *kept_by, *saved_by], config.monitor)
        if entries.keep is None:
            entries = entries.model_copy(update={"keep": [*best_of_each, "last"]})
            keepers, _ = builder.build(keeper_resolver, entries.keep)
        if entries.save is None:
            entries = entries.model_copy(update={"save": [*best_of_each, {"type": "time", "interval": "10m"}]})
            schedules, _ = builder.build(schedule_resolver, entries.save)
        if config.recover is not None:
            schedules += builder.build(schedule_resolver, _saves_to_go_back_to(schedules, recovered_by))[0]
        keeper = UnionCheckpointKeeper(keepers)
        most_kept = _most_kept(keeper, monitor) + entries.pending
        slow = list(filter(_is_slow_to_tell, with_named_members(stoppers)))
        most_kept += _KEPT_AGAINST_TROUBLE if slow or triggers else 0
        rules = CheckpointRules(
            UnionCheckpointSchedule(schedules), keeper, entries.pending, most_kept, entries, slow_to_tell=slow
        )

    view = None if monitor is None else ResultListenerAdapter(tracker, monitor).view
    listeners = listeners_of([*keepers, *schedules, *stoppers, *triggers])
    selections = [listener.selection for listener in listeners]
    # The tracker knows the key of each listener on it, even of one that its policy does not list.
    keys = tracker.thinning.monitored.union(selection.key for selection in selections)
    with_deadline = frozenset(each.key for each in [monitor, *selections] if each and each.expect_within is not None)
    views = [view, *(listener.view for listener in listeners)]
    deciding = {each.selection: each for each in views if each and each.series.keeps == "one"}
    if rules is not None and config.recover is not None:
        recovery = Recovery(tracker, config.recover, triggers, [*deciding.values()])
        for stopper in with_named_members(stoppers):
            if isinstance(stopper, WaitsForRollback):
                stopper.wait_while(recovery.may_go_back)
        stoppers, rules = [*stoppers, recovery], replace(rules, recovery=recovery)
    policies = PolicySet(
        view, stoppers, rules, divergence_checks_of(stoppers), keys, with_deadline, [*deciding.values()]
    )

    # The alerts come last, so that nothing above depends on them.
    alerts, _ = builder.build(stopper_resolver, config.alert, "alert")
    with located("alert"):
        require_fit_to_tell(alerts)
    return replace(policies, alerts=alerts, alert_keys=tracker.thinning.monitored - keys)


def policies_outside_a_run(
    config: Mapping[str, Any], clock: Clock = time.monotonic
) -> tuple[UnrecordedTracker, PolicySet]:
    """The policies of `config`, and the tracker that they hear. A ready-made one is built again for that tracker."""
    given = read_as(PolicyConfig, config)
    checkpoints = given.checkpoints
    if checkpoints is not False:
        lists = {"save": _as_configs(checkpoints.save), "keep": _as_configs(checkpoints.keep)}
        checkpoints = checkpoints.model_copy(update=lists)
    stoppers = {"stop": _as_configs(given.stop), "alert": _as_configs(given.alert)}
    recover = given.recover and given.recover.model_copy(update={"when": _as_configs(given.recover.when)})
    rebuilt = given.model_copy(update={**stoppers, "checkpoints": checkpoints, "recover": recover})
    tracker = UnrecordedTracker()
    policies = build_policies(rebuilt, tracker, clock)
    for stopper in policies.stoppers_that(CatchesSignals):
        stopper.signals = ()  # They would be this process's, and not the job's.
    return tracker, policies


def _is_slow_to_tell(stopper: object) -> bool:
    """Whether it tells of diverged weights, with an onset that may lie before the step at which it does."""
    dates_back = getattr(type(stopper), "possible_onsets", None) is not Stopper.possible_onsets
    return dates_back and bool(divergence_checks_of([stopper]))


def _check_recovery(config: PolicyConfig, triggers: Sequence[Stopper], stoppers: Sequence[Stopper]) -> None:
    if config.checkpoints is False:
        raise ConfigError("needs checkpoints to go back to; remove `checkpoints: false`", "recover")
    for trigger in with_named_members(triggers):
        if isinstance(trigger, CatchesSignals | KeepsTime | NoticesSilence):
            problem = f"going back cannot undo what {type(trigger).__name__} reacts to"
            raise ConfigError(f"{problem}; put it under `stop`", "recover", "when")
    if any(_always_comes_before(stopper, trigger) for stopper in stoppers for trigger in triggers):
        problem = "the early_stopping under `stop` has less patience, and would end the run before it ever goes back"
        raise ConfigError(f"{problem}; remove that one, since the run stops when no attempt is left", "recover", "when")


def _always_comes_before(stopper: object, trigger: object) -> bool:
    """Whether both are the same early stopping, but `stopper` has less patience."""
    if not (isinstance(stopper, EarlyStopping) and isinstance(trigger, EarlyStopping)):
        return False
    rule_of = attrgetter("listener.selection", "min_delta", "min_relative_delta", "min_steps", "check_every")
    limits = [(stopper.patience, trigger.patience), (stopper.patience_steps, trigger.patience_steps)]
    return rule_of(stopper) == rule_of(trigger) and any(own and other and own < other for own, other in limits)


def _saves_to_go_back_to(schedules: Iterable[object], selections: Iterable[MetricSelection]) -> list[object]:
    """The entries that `recover` adds: the first step, more unless a schedule counts steps, and its triggers' bests."""
    counts_steps = any(call(Policy.due_steps, each, 2**31) for each in alternatives_of(schedules))
    bests = ({"type": "best", "monitor": selection, "top": 1} for selection in selections)
    return [{"type": "explicit", "steps": [1] if counts_steps else growing_steps()}, *bests]


def _best_entries(selections: Iterable[MetricSelection | None], run_monitor: MetricSelection | None) -> list[object]:
    """A `best` entry for each metric. That for the config's own monitor need not name it."""
    distinct = dict.fromkeys(selection for selection in selections if selection is not None)
    return ["best" if selection == run_monitor else {"type": "best", "monitor": selection} for selection in distinct]


def _most_kept(keeper: UnionCheckpointKeeper, monitor: MetricSelection | None) -> int:
    """How many stay whole: the keepers', and the newest and the best, which stay even if no keeper wants them."""
    whole = [each for each in keeper.alternatives() if isinstance(each, CheckpointKeeper) and not each.keeps_items]
    is_newest_extra = not any(each.keeps_last for each in whole)
    is_best_extra = monitor is not None and monitor not in [listener.selection for listener in listeners_of([keeper])]
    return sum(each.most_kept for each in whole) + is_newest_extra + is_best_extra


class _Builder:
    """Gives each policy what a config leaves out: the tracker, the clock, the run's monitor, and `top`."""

    def __init__(self, tracker: ResultTracker, monitor: MetricSelection | None, clock: Clock) -> None:
        self._clock = clock
        self._tracker = tracker
        self._monitor = monitor
        self._selections: list[MetricSelection] = []
        self._keepers: list[CheckpointKeeper] = []

    def build(self, resolver: Resolver[P], entries: object, *place: str) -> tuple[list[P], list[MetricSelection]]:
        """The policies of one list in the config, and the metrics that they read."""
        self._selections = []
        with located(*place):
            policies = make_members(resolver, entries, None, partial(self._build_one, resolver))
        return policies, self._selections

    def _build_one(self, resolver: Resolver[P], recipe: Recipe[P]) -> P:
        settings = recipe.settings
        reads_metric = recipe.takes("metric_selection")
        # Any stopper has these. One that does not take them itself is put behind a gate.
        limits = ["min_steps", "check_every"] if issubclass(recipe.cls, Stopper) else []
        of_any_keeper = ["items"] if issubclass(recipe.cls, CheckpointKeeper) else []
        if reads_metric and "metric_selection" in settings:  # As a policy's own `config` calls it.
            settings.setdefault("monitor", settings.pop("metric_selection"))
        of_metric = ["monitor", "mode"] if reads_metric else []
        recipe.check(["result_tracker", "metric_selection"], also_valid=[*of_metric, *limits, *of_any_keeper])
        gate = recipe.take_unless_its_own(*limits)
        items = recipe.take_unless_its_own(*of_any_keeper).get("items")
        supplied: dict[str, Any] = {"result_tracker": self._tracker} if recipe.takes("result_tracker") else {}
        if recipe.takes("clock") and "clock" not in settings and self._clock is not time.monotonic:
            supplied["clock"] = self._clock
        if reads_metric:
            selection = self._take_selection(settings)
            supplied["metric_selection"] = selection
            declared = vars(recipe.cls)  # Not inherited: a subclass may have another purpose, or a `top` of its own.
            if declared.get("defines_best", True):
                self._selections.append(selection)
            if declared.get("takes_top_from_keepers"):
                settings.setdefault("top", self._best_kept(selection))
        if name := recipe.cls.members_setting:
            member_settings = settings.pop(f"{name}_kwargs", None)
            with located(name):
                build_member = partial(self._build_one, resolver)
                settings[name] = make_members(resolver, settings.get(name), member_settings, build_member)
        policy = recipe.build(**supplied)
        if isinstance(policy, CheckpointKeeper):
            limit_to_items(policy, items)
            self._keepers.append(policy)
        built = Gated(cast("Stopper", policy), **gate) if gate else policy
        if isinstance(built, GatedStopper) and "clock" not in settings:
            built.check_by(self._clock)
        return cast("P", built)

    def _take_selection(self, settings: dict[str, Any]) -> MetricSelection:
        monitor = settings.pop("monitor", None)
        mode = settings.pop("mode", None)
        if monitor is not None:
            with located("monitor"):
                return MetricSelection.of(monitor, mode)
        if self._monitor is None:
            raise ConfigError(
                "missing; this policy reads a metric, so give it or the whole run a monitor, "
                "such as {metric: val/loss, mode: min}",
                "monitor",
            )
        return MetricSelection.of(self._monitor, mode)

    def _best_kept(self, selection: MetricSelection) -> int:
        """How many of the best by this metric the keepers want."""
        counts = (
            keeper.keeps_best
            for keeper in self._keepers
            if any(listener.selection.key == selection.key for listener in listeners_of([keeper]))
        )
        return max([1, *counts])


def _as_configs(entries: list[Any] | None) -> list[Any] | None:
    if entries is None:
        return None
    return [config_of(entry) if isinstance(entry, Policy) else entry for entry in entries]
