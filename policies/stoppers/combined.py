"""Stoppers that combine others, and all stoppers by config name."""

from typing import Any

from ...common.errors import ConfigError, located
from ...common.settings.checks import Cadence, Count, checked
from ...common.settings.resolver import Resolver
from ..base import Stop, Stopper, Until, call, make_members
from .basic import Divergence, EarlyStopping, MaxSteps, Target
from .blowup import Blowup
from .gate import Gated, GatedStopper
from .halving import Halving
from .preemption import Preemption
from .stall import Stall
from .timer import Timer


class AnyOf(Gated):
    """Stops when any of the stoppers `of` says so, with that one's :class:`Stop`."""

    @checked
    def __init__(self, of: Any, *, min_steps: Count = 0, check_every: Cadence | None = None) -> None:
        super().__init__(_stoppers(of), min_steps=min_steps, check_every=check_every)

    def idle_until(self, step: int) -> Until:
        return self._gate_idle_until(step)


class AllOf(GatedStopper):
    """Stops when all of the stoppers `of` say so at once. The stop is resumable if one of theirs is."""

    members_setting = "of"

    @checked
    def __init__(self, of: Any, *, min_steps: Count = 0, check_every: Cadence | None = None) -> None:
        super().__init__(min_steps, check_every)
        self.of = _stoppers(of)

    def idle_until(self, step: int) -> Until:
        return self._gate_idle_until(step)

    def verdict(self, step: int) -> Stop | None:
        stops = [stop for member in self.of if (stop := member(step))]
        if len(stops) < len(self.of):
            return None
        message = " ".join(stop.message if stop.message.endswith(".") else f"{stop.message}." for stop in stops)
        onset = min((stop.onset for stop in stops if stop.onset is not None), default=None)
        return Stop(step, "all", message, any(stop.resumable for stop in stops), onset)

    def _ungated_limit(self) -> int | None:
        limits = [call(Stopper.step_limit, member) for member in self.of]
        return None if None in limits else max(filter(None, limits), default=0)


def _stoppers(of: object) -> list[Stopper]:
    with located("of"):
        stoppers = make_members(stopper_resolver, of, None)
        if not stoppers:
            raise ConfigError("needs at least one stopper")
    return stoppers


stopper_resolver: Resolver[Stopper] = Resolver(
    "stopper",
    Stopper,
    {
        "all": AllOf,
        "any": AnyOf,
        "blowup": Blowup,
        "divergence": Divergence,
        "early_stopping": EarlyStopping,
        "halving": Halving,
        "max_steps": MaxSteps,
        "preemption": Preemption,
        "stall": Stall,
        "target": Target,
        "timer": Timer,
    },
)
"""The stoppers by config name. `register(cls)` adds one, as does an entry point in ``resultbus.stoppers``."""
