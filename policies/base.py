"""The three kinds of policy, and the interface through which a run uses any of them, ours or the user's."""

import math
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar, cast, runtime_checkable

from pydantic import SkipValidation

from ..common.errors import ConfigError, located
from ..common.settings.capture import CLASSPATH, ConfigTracker, config_of
from ..common.settings.checks import as_list
from ..common.settings.classes import Recipe
from ..common.settings.resolver import Resolver
from ..listeners.adapter import ResultListenerAdapter, Selection
from ..listeners.series import Series
from ..trackers.events import DIVERGED_REASONS

T = TypeVar("T")

# The first two arguments of a policy that reads a metric: a tracker or a foreign logger, and what to read from it.
# The listener checks them, with messages of its own.
TrackerOrLogger = SkipValidation[object]
Metric = SkipValidation[Selection]

# Enough for a dict of lists of pairs.
_DEEPEST_CONTAINER = 3


@dataclass(frozen=True)
class Stop:
    """A verdict to stop at `step`.

    `reason` is the stopper's config name and `message` gives the figures. `resumable` says that the job should be
    continued later, as after a preemption. `onset` is the first step of the trouble, if the stopper knows one.
    """

    step: int
    reason: str
    message: str
    resumable: bool = False
    onset: int | None = field(default=None, compare=False)


class Until(NamedTuple):
    """A `step`, or a `time` on the policy's clock, whichever comes first. By default, never."""

    step: float = math.inf
    time: float = math.inf


class Policy(ConfigTracker, ABC):
    """Answers one question about a step, from what was logged. Asking about a step again gives the same answer.

    Ask about steps in their order. A policy with `check_every` or with a clock remembers the latest step that it was
    asked about, so going back to an earlier step first can change a later answer. No other policy minds the order.
    """

    # A policy that was built again with a tracker of its own would hear nothing, and never say so.
    config_exclude = ("result_tracker", "clock")

    members_setting: ClassVar[str | None] = None
    """For a policy that combines others: the parameter under which a config lists them, and the attribute for them."""
    defines_best: ClassVar[bool] = True
    """Whether this policy's metric may become the run's monitor, in a config that names none. Not inherited."""

    def listeners(self) -> list[ResultListenerAdapter]:
        """This policy's own listeners: by default those among its attributes, also inside lists, tuples and dicts.

        Override it if they are kept in some other object.
        """
        return _held_by(self, ResultListenerAdapter)

    def members(self) -> list["Policy"]:
        """The policies that this one asks in turn. By default they are found as the listeners are.

        One that is merely found may be shared, or private. So `detach` and a run's timers and signals leave it alone,
        unless this method is overridden or `members_setting` names it.
        """
        if self.members_setting is not None:
            return [member for member in getattr(self, self.members_setting, ()) if isinstance(member, Policy)]
        # One that refers back to this policy may be its owner just as well as its member.
        return [member for member in _held_by(self, Policy) if not _holds(member, self, set())]

    def alternatives(self) -> list[Any]:
        """The rules of which any one makes this policy say yes: the members of a union, and otherwise just itself."""
        return [self]

    def due_steps(self, last: int) -> Collection[int] | None:
        """The steps up to `last` at which this policy has to be asked, or None if that can be any step.

        `replay` asks a schedule at these steps even where nothing was logged. Ranks do not talk at a step at which no
        policy is due. A keeper with such steps also keeps the checkpoint at which a loop has jumped over one of them.

        It may be called at every step, so return a range or a set; later steps in it do no harm.
        """
        return None

    def idle_until(self, step: int) -> Until:
        """After `step`, when it next has to be asked if no value comes. `replay` passes over the steps in between."""
        return Until(step + 1)

    def forget_from(self, step: int) -> None:
        """A run trains `step` again, after a restore. Override it to drop what you remember beside your listeners."""

    def state_dict(self) -> dict[str, Any]:
        """What it has heard, as plain data, for a checkpoint of your own. A run needs none: it has its journal."""
        return {
            "listeners": [listener.state_dict() for listener in call(Policy.listeners, self)],
            "members": [member.state_dict() for member in call(Policy.members, self)],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from the state of a policy of the same kind on the same metrics. Its other settings may differ."""
        listeners = call(Policy.listeners, self)
        members = call(Policy.members, self)
        counts = [len(state[name]) for name in ("listeners", "members") if name in state]
        if counts != [len(listeners), len(members)]:
            # A state of the first release has only the listeners that are attributes themselves, and named members.
            listeners = _listener_attributes(self)
            members = members if self.members_setting else []
        if counts != [len(listeners), len(members)]:
            raise ConfigError(f"this is not the state of a {type(self).__name__} like this one")
        for part, its_state in zip([*listeners, *members], [*state["listeners"], *state["members"]], strict=True):
            part.load_state_dict(its_state)

    def detach(self) -> None:
        """Stop listening to the tracker."""
        for part in [*call(Policy.listeners, self), *_named_members(self)]:
            part.detach()

    def __repr__(self) -> str:
        settings: dict[str, Any] = {}
        with suppress(ConfigError):
            settings = config_of(self, typed=False)
        shown = (f"{name}={value!r}" for name, value in settings.items() if name != CLASSPATH and value is not None)
        return f"{type(self).__name__}({', '.join(shown)})"


class CheckpointSchedule(Policy):
    """Decides when to save."""

    takes_top_from_keepers: ClassVar[bool] = False
    """Whether a config that leaves out `top` sets it to the keepers' `keeps_best` for its metric. Not inherited."""

    @abstractmethod
    def __call__(self, step: int) -> bool:
        """Whether to save a checkpoint at `step`."""

    def in_words(self) -> str | None:
        """When it saves, for `resultbus check --steps`. None says that the step's number alone decides."""
        return f"what {type(self).__name__} chooses" if listeners_of([self]) else None


class CheckpointKeeper(Policy):
    """Decides which checkpoints stay."""

    most_kept: int = 0
    """How many it keeps at most, for the warning about disk space; 0 if it cannot say."""
    keeps_best: int = 0
    """How many of the best checkpoints by its listener's metric it keeps. The `best` schedule saves that many."""
    keeps_last: int = 0
    """How many of the newest checkpoints it keeps."""
    keeps_items: frozenset[str] | None = None
    """The items that it wants of a checkpoint, or None for all. A config's `items` sets this on any keeper."""

    @abstractmethod
    def __call__(self, steps: Sequence[int]) -> Iterable[int]:
        """Those of the saved `steps` that should be kept. The built-in keepers return an ascending list."""


class Stopper(Policy):
    """Decides when training ends."""

    @abstractmethod
    def __call__(self, step: int | None = None) -> Stop | None:
        """A :class:`Stop` if training should end at `step`, which defaults to the latest."""

    def divergence_checks(self) -> list[Callable[[int], Stop | None]]:
        """Functions of a step that give a `Stop` if its weights are not worth saving. They are called before a save.

        Without them, NaN weights could be saved between two checks of a stopper, and push the last good ones out.
        A stopper that combines others has theirs.
        """
        return divergence_checks_of(_named_members(self))

    def possible_onsets(self, step: int) -> range:
        """The range in which the `onset` of a later stop may lie, as far as the values up to `step` tell.

        Under `recover`, the run keeps checkpoints from before it. A stopper that combines others has theirs.
        """
        spans = [call(Stopper.possible_onsets, member, step) for member in _named_members(self)]
        spans = spans or [range(step, step + 1)]
        return range(min(span.start for span in spans), max(span.stop for span in spans))

    def step_limit(self) -> int | None:
        """The step at which it stops whatever is logged, for `resultbus check --steps`. None if there is none."""
        return None


@runtime_checkable
class CountsPatience(Protocol):
    """A stopper whose remaining patience the console and the trackers show, if it listens to the run's monitor."""

    @property
    def patience_left(self) -> int:
        """How many more evaluations may pass without an improvement."""
        ...


@runtime_checkable
class SuspectsTrouble(Protocol):
    """A trigger of `recover` that needs several values to be sure, as `Blowup` does."""

    def suspects_since(self, step: int) -> bool:
        """Whether trouble that began at `step` or earlier is still going on."""
        ...


@runtime_checkable
class WaitsForRollback(Protocol):
    """A stopper that holds its stop back while a rollback may yet cure the trouble, as `EarlyStopping` does."""

    def wait_while(self, may_go_back: Callable[[int], bool]) -> None:
        """Do not stop while `may_go_back` says so for the step at which the stop became due."""


@runtime_checkable
class CatchesSignals(Protocol):
    """A stopper that reacts to `signals`. Every rank asks it, since a signal may reach only one of them.

    `replay` and `watch` set `signals` to nothing, because the signals would be their own and not the job's.
    """

    signals: tuple[signal.Signals, ...]

    def listen(self) -> None:
        """Install the handlers. Called when the run starts, and again after a framework has installed its own."""

    def detach(self) -> None:
        """Put the earlier handlers back. Called when the run ends."""


@runtime_checkable
class ComparesWithSiblings(Protocol):
    """A stopper that compares the metric of its `listener` with other runs', as `Halving` does.

    A run reads their logs for it: those of its sweep, or those in the folder `siblings` unless that is None. It is
    shown only the runs with the same script, monitor, fold and data set.
    """

    listener: ResultListenerAdapter
    siblings: Any

    def marks_of(self, series: Series) -> dict[float, tuple[float, float]]:
        """For each rung that a series, with its `steps` and `values`, has passed: the value there, and the best."""
        ...

    def look_with(self, look: Callable[[float, int], object]) -> None:
        """It calls ``look(rung, step)`` until it has heard a `SiblingsSeen` for that rung, and decides by that."""


@runtime_checkable
class ChoosesRivals(ComparesWithSiblings, Protocol):
    """One that also plans for `max_steps`, and whose rivals must agree in the params that `same` names."""

    max_steps: int
    same: Sequence[str]

    def know_params(self, keys: Collection[str]) -> None:
        """Be given the keys of the run's params. The collection grows as more are logged."""

    def marks_by_share(self, series: Series, planned_steps: int) -> dict[float, tuple[float, float]]:
        """Like `marks_of` for a run of another length: at the share of it that each rung is of `max_steps`."""
        ...


@runtime_checkable
class KeepsTime(Protocol):
    """A stopper that measures time. The run tells it what the time goes to, and carries its state from job to job.

    `duration`, `scope` and `reserve` mean what they do for a `Timer`. One that also has that class's `expect_save` is
    told how long background saves take.
    """

    duration: float | None
    scope: str
    reserve: float | None

    def time_elapsed(self, stage: str | None = None) -> float:
        """The seconds so far, in one stage or in all."""
        ...

    def stage(self, name: str) -> AbstractContextManager[None]:
        """The time inside goes to ``train``, ``validate`` or ``test``."""
        ...

    def saving(self) -> AbstractContextManager[None]:
        """The time inside goes to saving a checkpoint."""
        ...

    def set_training(self, is_training: bool) -> None:
        """A loop has begun, or has ended."""

    def set_inside_epoch(self, is_inside: bool) -> None:
        """Whether the next question comes in the middle of one of a framework's epochs."""

    def restart_step(self, steps_done: int) -> None:
        """The step after `steps_done` begins now. What came before was setting up."""

    def state_dict(self) -> dict[str, Any]:
        """The fields of `TimeMeasured`: `seconds` by stage and in ``total``, `step_seconds` and `save_seconds`."""
        ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Count on from an earlier job's `state_dict`."""


def highest_priority_stop(stops: Iterable[Stop | None]) -> Stop | None:
    """Which of several stops a run reports: a divergence, or else the first that is final, or else the first."""
    return min(filter(None, stops), key=_priority, default=None)


def call(method: Callable[..., T], policy: object, *arguments: object) -> T:
    """Call `policy`'s version of an optional `method` of the interface, as in ``call(Stopper.step_limit, stopper)``.

    A plain function gets the default. So does a policy that keeps data under that name, as in ``self.step_limit = 9``.
    """
    own = getattr(type(policy), method.__name__, None) if isinstance(policy, Policy) else None
    return (own if isinstance(own, FunctionType) else method)(policy, *arguments)


def all_idle_until(policies: Iterable[object], step: int) -> Until:
    """The earliest `idle_until` of `policies`. It is not inherited, since a subclass may answer in its own way."""
    first_step = first_time = math.inf
    for policy in policies:
        own = vars(type(policy)).get("idle_until")
        until: Until = own(policy, step) if isinstance(own, FunctionType) else Until(step + 1)
        first_step, first_time = min(first_step, until.step), min(first_time, until.time)
    return Until(first_step, first_time)


def listeners_of(policies: Iterable[object]) -> list[ResultListenerAdapter]:
    """The listeners of `policies`, and of their members at any depth. A plain function has none."""
    listeners: list[ResultListenerAdapter] = []
    for policy in policies:
        if isinstance(policy, Policy):
            listeners += call(Policy.listeners, policy)
            listeners += listeners_of(call(Policy.members, policy))
    return listeners


def with_named_members(policies: Iterable[Any]) -> Iterator[Any]:
    """`policies` and their members at any depth, but not those that are merely found among a policy's attributes."""
    for policy in policies:
        yield policy
        yield from with_named_members(_named_members(policy))


def has_own_metric(stopper: object) -> bool:
    """Whether a stopper plainly has a listener, from which it knows the latest step. Any other must be told that."""
    return any(isinstance(each, Policy) and _listener_attributes(each) for each in with_named_members([stopper]))


def alternatives_of(policies: Iterable[object]) -> list[Any]:
    """The `alternatives` of all `policies`."""
    return [rule for policy in policies for rule in call(Policy.alternatives, policy)]


def divergence_checks_of(stoppers: Iterable[object]) -> list[Callable[[int], Stop | None]]:
    """The `divergence_checks` of all `stoppers`."""
    return [check for stopper in stoppers for check in call(Stopper.divergence_checks, stopper)]


def make_members(
    resolver: Resolver[T], bases: object, bases_kwargs: object, build: Callable[[Recipe[T]], T] | None = None
) -> list[T]:
    """A policy for each of `bases`: policies, names, classes or config mappings, with settings from `bases_kwargs`."""
    members: list[T] = []
    for index, (base, settings) in enumerate(_paired(as_list(bases), as_list(bases_kwargs))):
        with located(index):
            if callable(base) and not isinstance(base, type):  # A policy already, or a plain function.
                if settings:
                    raise ConfigError(f"{base!r} is built already and takes no settings")
                members.append(cast("T", base))
            else:
                recipe = resolver.recipe(base)
                recipe.settings.update(settings or {})
                members.append(build(recipe) if build else recipe.build())
    return members


def _paired(bases: list[Any], settings: list[Any]) -> Iterator[tuple[Any, Mapping[str, Any] | None]]:
    if not all(entry is None or isinstance(entry, Mapping) for entry in settings):
        raise ConfigError(f"bases_kwargs must be mappings of settings, got {settings!r}")
    # One of either goes with each of the other, as in class-resolver's `make_many`.
    if len(settings) <= 1:
        settings = (settings or [None]) * len(bases)
    elif len(bases) == 1:
        bases = bases * len(settings)
    if len(bases) != len(settings):
        raise ConfigError(f"there are {len(bases)} bases but {len(settings)} bases_kwargs")
    return zip(bases, settings, strict=True)


def _priority(stop: Stop) -> tuple[bool, bool]:
    if not isinstance(stop, Stop):  # pyright: ignore[reportUnnecessaryIsInstance]
        raise TypeError(f"a stopper must return a Stop or None, got {stop!r}")
    return stop.reason not in DIVERGED_REASONS, stop.resumable


def _named_members(policy: object) -> list[Policy]:
    if not isinstance(policy, Policy):
        return []
    is_named = policy.members_setting is not None or type(policy).members is not Policy.members
    return call(Policy.members, policy) if is_named else []


def _listener_attributes(policy: Policy) -> list[ResultListenerAdapter]:
    return [value for value in vars(policy).values() if isinstance(value, ResultListenerAdapter)]


def _held_by(policy: Policy, kind: type[T]) -> list[T]:
    """The instances of `kind` among the attributes of `policy`, also inside containers, each of them once."""
    found = _instances_in(vars(policy).values(), kind, _DEEPEST_CONTAINER)
    return list({id(each): each for each in found}.values())


def _holds(policy: Policy, other: Policy, seen: set[int]) -> bool:
    """Whether `other` is `policy`, or is held by it at any depth."""
    seen.add(id(policy))
    return policy is other or any(
        id(held) not in seen and _holds(held, other, seen) for held in _held_by(policy, Policy)
    )


def _instances_in(values: Iterable[object], kind: type[T], depth: int) -> Iterator[T]:
    for value in values:
        if isinstance(value, kind):
            yield value
        elif depth and isinstance(value, dict):
            yield from _instances_in(cast("dict[object, object]", value).values(), kind, depth - 1)
        elif depth and isinstance(value, list | tuple):
            yield from _instances_in(cast("list[object]", value), kind, depth - 1)
