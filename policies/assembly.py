"""Building a run's policies from its config."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

from ..listeners.adapter import ResultListenerAdapter
from ..listeners.selection import MetricSelection
from ..trackers.base import ResultTracker
from ..trackers.common.errors import ConfigError, located
from ..trackers.common.recipe import Recipe
from ..trackers.common.resolver import Resolver
from .base import Policy, Stopper, listeners_of, with_members
from .gate import Clock, Gated, GatedStopper
from .keepers import BestCheckpointKeeper, LastCheckpointKeeper, UnionCheckpointKeeper, keeper_resolver
from .limits import Divergence
from .members import make_members
from .schedules import (
    BestCheckpointSchedule,
    EveryCheckpointSchedule,
    ExplicitCheckpointSchedule,
    TimeCheckpointSchedule,
    UnionCheckpointSchedule,
    schedule_resolver,
)
from .stoppers import AllOf, stopper_resolver

P = TypeVar("P", bound=Policy)


class CheckpointEntries(NamedTuple):
    """A config's `checkpoints`. None stands for the default."""

    save: list[Any] | None = None
    keep: list[Any] | None = None
    pending: int = 0


@dataclass(frozen=True)
class CheckpointRules:
    """When to save, what to keep, and how many unscored checkpoints wait for their score.

    `most_kept` is how many checkpoints that comes to, without those of keepers that cannot say.
    `entries` are those of the config, with the defaults filled in.
    """

    schedule: UnionCheckpointSchedule
    keeper: UnionCheckpointKeeper
    pending: int
    most_kept: int
    entries: CheckpointEntries

    def steps_to_keep(self, saved: Sequence[int], monitor: ResultListenerAdapter | None) -> set[int]:
        """Of the steps in the order of saving: what a keeper wants, the newest, the best, and the pending ones."""
        steps = sorted(saved)
        # The highest step and the latest save differ only if the user's steps went back. Then both are the newest.
        kept = {*self.keeper(tuple(steps)), steps[-1], saved[-1], *(monitor.ranked(steps)[:1] if monitor else ())}
        if self.pending:
            unscored = [step for step in steps if monitor is None or monitor.score(step) is None]
            kept.update(unscored[-self.pending :])
        return kept


@dataclass(frozen=True)
class Policies:
    """A run's decisions. `monitor` defines its best: the config's, or else the first that a policy names."""

    monitor: MetricSelection | None
    stoppers: list[Stopper]
    checkpoints: CheckpointRules | None

    def stoppers_of(self, kind: type[P]) -> list[P]:
        """The stoppers of this kind, also those inside others."""
        return [stopper for stopper in with_members(self.stoppers) if isinstance(stopper, kind)]

    @property
    def divergences(self) -> list[Divergence]:
        """Those that stop the run on their own."""
        in_all = with_members(self.stoppers_of(AllOf))
        needs_others = [stopper for stopper in in_all if isinstance(stopper, Divergence)]
        return [stopper for stopper in self.stoppers_of(Divergence) if stopper not in needs_others]

    def is_quiet(self, step: int) -> bool:
        """Whether the step's number alone rules out a stop, and any save that could not wait."""
        cadences = [getattr(stopper, "check_every", None) for stopper in self.stoppers]
        if not cadences or not all(type(every) is int and step % every for every in cadences):
            return False
        schedules = with_members([self.checkpoints.schedule] if self.checkpoints else [])
        return all(
            type(schedule) in (UnionCheckpointSchedule, TimeCheckpointSchedule)
            or (type(schedule) in (EveryCheckpointSchedule, ExplicitCheckpointSchedule) and not schedule(step))
            for schedule in schedules
        )

    @property
    def monitored_keys(self) -> set[str]:
        """The keys that any decision depends on."""
        rules = [self.checkpoints.schedule, self.checkpoints.keeper] if self.checkpoints else []
        selections = [self.monitor, *(listener.selection for listener in listeners_of([*self.stoppers, *rules]))]
        return {selection.key for selection in selections if selection is not None}


def build_policies(
    tracker: ResultTracker,
    monitor: MetricSelection | None,
    stop: object,
    checkpoints: CheckpointEntries | None,
    clock: Clock = time.monotonic,
) -> Policies:
    """The policies of a config, listening to `tracker`. Raises :class:`ConfigError` with the place of a bad entry."""
    builder = _Builder(tracker, monitor, clock)
    section = checkpoints or CheckpointEntries()
    # Keepers come first, since a best schedule takes its `top` from them.
    keepers, kept_by = builder.build(keeper_resolver, section.keep, "checkpoints", "keep")
    schedules, saved_by = builder.build(schedule_resolver, section.save, "checkpoints", "save")
    stoppers, stopped_by = builder.build(stopper_resolver, stop, "stop")
    given, monitor = monitor, monitor or next(iter(kept_by + saved_by + stopped_by), None)
    if checkpoints is None:
        return Policies(monitor, stoppers, None)

    ranked_by = dict.fromkeys(filter(None, [monitor, *kept_by, *saved_by]))
    best_of_each = ["best" if chosen == given else {"type": "best", "monitor": chosen} for chosen in ranked_by]
    if section.keep is None:
        section = section._replace(keep=[*best_of_each, "last"])
        keepers, _ = builder.build(keeper_resolver, section.keep)
    if section.save is None:
        section = section._replace(save=[*best_of_each, {"type": "time", "interval": "10m"}])
        schedules, _ = builder.build(schedule_resolver, section.save)
    keeper = UnionCheckpointKeeper(keepers)
    # The newest and the best stay even if no keeper wants them.
    is_newest_extra = not any(isinstance(base, LastCheckpointKeeper) for base in keepers)
    is_best_extra = monitor is not None and monitor not in [listener.selection for listener in keeper.listeners()]
    most_kept = keeper.most_kept + section.pending + is_newest_extra + is_best_extra
    rules = CheckpointRules(UnionCheckpointSchedule(schedules), keeper, section.pending, most_kept, section)
    return Policies(monitor, stoppers, rules)


class _Builder:
    """Gives each policy what a config leaves out: the tracker, the clock, the run's monitor, and `top`."""

    def __init__(self, tracker: ResultTracker, monitor: MetricSelection | None, clock: Clock) -> None:
        self._clock = clock
        self._tracker = tracker
        self._monitor = monitor
        self._selections: list[MetricSelection] = []
        self._best_keepers: list[BestCheckpointKeeper] = []

    def build(self, resolver: Resolver[P], entries: object, *place: str) -> tuple[list[P], list[MetricSelection]]:
        """The policies of one list in the config, and the metrics that they read."""
        self._selections = []
        with located(*place):
            return make_members(resolver, entries, None, partial(self._build_one, resolver)), self._selections

    def _build_one(self, resolver: Resolver[P], recipe: Recipe[P]) -> P:
        settings = recipe.settings
        reads_metric = recipe.takes("metric_selection")
        # Any stopper has these. One that does not take them itself is put behind a gate.
        limits = ["min_steps", "check_every"] * issubclass(recipe.cls, Stopper)
        if reads_metric and "metric_selection" in settings:  # As a policy's own `config` calls it.
            settings.setdefault("monitor", settings.pop("metric_selection"))
        recipe.check(["result_tracker", "metric_selection"], also_valid=["monitor", "mode"] * reads_metric + limits)
        gate = recipe.take_unless_its_own(*limits)
        supplied: dict[str, Any] = {"result_tracker": self._tracker} if recipe.takes("result_tracker") else {}
        if recipe.takes("clock") and "clock" not in settings and self._clock is not time.monotonic:
            supplied["clock"] = self._clock
        if reads_metric:
            supplied["metric_selection"] = selection = self._take_selection(settings)
            if recipe.cls is not Divergence:  # What it watches, usually the training loss, says nothing of the best.
                self._selections.append(selection)
            if recipe.cls is BestCheckpointSchedule:
                settings.setdefault("top", self._most_kept(selection))
        if name := recipe.cls.members_setting:
            member_settings = settings.pop(f"{name}_kwargs", None)
            with located(name):
                build_member = partial(self._build_one, resolver)
                settings[name] = make_members(resolver, settings.get(name), member_settings, build_member)
        policy = recipe.build(**supplied)
        if isinstance(policy, BestCheckpointKeeper):
            self._best_keepers.append(policy)
        built = Gated(cast("Stopper", policy), **gate) if gate else policy
        if isinstance(built, GatedStopper) and "clock" not in settings:
            built.check_by(self._clock)
        return cast("P", built)

    def _take_selection(self, settings: dict[str, Any]) -> MetricSelection:
        monitor, mode = settings.pop("monitor", None), settings.pop("mode", None)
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

    def _most_kept(self, selection: MetricSelection) -> int:
        return max((k.keep for k in self._best_keepers if k.listener.selection.key == selection.key), default=1)
