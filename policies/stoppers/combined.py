"""Stoppers that combine others, and all stoppers by config name."""

from collections.abc import Callable
from typing import Any

from ...common.errors import ConfigError, located
from ...common.settings.checks import Cadence, Count, checked
from ...common.settings.resolver import Resolver
from ..base import Stop, Stopper, divergence_checks_of, highest_priority_stop, make_members, step_limit_of
from .early_stopping import EarlyStopping
from .gate import GatedStopper
from .halving import Halving
from .limits import Divergence, MaxSteps, Target
from .preemption import Preemption
from .timer import Timer


class _Combination(GatedStopper):
    members_setting = "of"

    @checked
    def __init__(self, of: Any, *, min_steps: Count = 0, check_every: Cadence | None = None) -> None:
        super().__init__(min_steps, check_every)
        with located("of"):
            self.of = make_members(stopper_resolver, of, None)
            if not self.of:
                raise ConfigError("needs at least one stopper")

    def _verdicts(self, step: int) -> list[Stop | None]:
        # Each is asked, so that one which reads a clock gives the same answers wherever it stands in the list.
        return [member(step) for member in self.of]


class AnyOf(_Combination):
    """Stops when any of the stoppers `of` says so, with that one's :class:`Stop`."""

    def verdict(self, step: int) -> Stop | None:
        return highest_priority_stop(self._verdicts(step))

    def divergence_checks(self) -> list[Callable[[int], Stop | None]]:
        return divergence_checks_of(self.of)

    def _ungated_limit(self) -> int | None:
        return min((limit for member in self.of if (limit := step_limit_of(member)) is not None), default=None)


class AllOf(_Combination):
    """Stops when all of the stoppers `of` say so at once. The stop is resumable if one of theirs is."""

    def verdict(self, step: int) -> Stop | None:
        stops = [stop for stop in self._verdicts(step) if stop]
        if len(stops) < len(self.of):
            return None
        message = " ".join(stop.message if stop.message.endswith(".") else f"{stop.message}." for stop in stops)
        return Stop(step, "all", message, any(stop.resumable for stop in stops))

    def _ungated_limit(self) -> int | None:
        limits = [step_limit_of(member) for member in self.of]
        return None if None in limits else max(filter(None, limits), default=0)


stopper_resolver: Resolver[Stopper] = Resolver(
    "stopper",
    Stopper,
    {
        "all": AllOf,
        "any": AnyOf,
        "divergence": Divergence,
        "early_stopping": EarlyStopping,
        "halving": Halving,
        "max_steps": MaxSteps,
        "preemption": Preemption,
        "target": Target,
        "timer": Timer,
    },
)
"""The stoppers by config name. `register(cls)` adds one, as does an entry point in ``resultbus.stoppers``."""
