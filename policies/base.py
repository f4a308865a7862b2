"""What all policies share: the three kinds, and the verdict to stop."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import SkipValidation

from ..listeners.adapter import ResultListenerAdapter, Selection

# The first two arguments of a policy that reads a metric: a tracker or a foreign logger, and what to read from it.
# The listener checks them, with messages of its own.
Source = SkipValidation[object]
Metric = SkipValidation[Selection]


@dataclass(frozen=True)
class Stop:
    """A verdict to stop at `step`.

    `reason` is the stopper's config name and `message` gives the figures. `resumable` says that the job should be
    continued later, as after a preemption.
    """

    step: int
    reason: str
    message: str
    resumable: bool = False


class Policy(ABC):  # noqa: B024 - each kind has an abstract `__call__` with a signature of its own
    """A decision. Asking changes nothing: the answer is the same however often, and in whatever order, it is asked."""

    members_setting: ClassVar[str | None] = None
    """For a policy that combines others of its kind, the constructor parameter that takes them."""

    def listeners(self) -> list[ResultListenerAdapter]:
        """The listeners whose metrics this policy reads."""
        return [value for value in vars(self).values() if isinstance(value, ResultListenerAdapter)]

    def detach(self) -> None:
        """Stop listening to the tracker."""
        for listener in self.listeners():
            listener.detach()


class CheckpointSchedule(Policy):
    """Decides when to save."""

    @abstractmethod
    def __call__(self, step: int) -> bool:
        """Whether to save a checkpoint at `step`."""


class CheckpointKeeper(Policy):
    """Decides which checkpoints stay."""

    most_kept: int = 0
    """How many it keeps at most, for the warning about disk space; 0 if it cannot say."""

    @abstractmethod
    def __call__(self, steps: Sequence[int]) -> Iterable[int]:
        """Those of the saved `steps` that should be kept. The built-in keepers return an ascending list."""


class Stopper(Policy):
    """Decides when training ends."""

    @abstractmethod
    def __call__(self, step: int | None = None) -> Stop | None:
        """A :class:`Stop` if training should end at `step`, which defaults to the latest."""


def listeners_of(policies: Iterable[Any]) -> list[ResultListenerAdapter]:
    """The listeners of `policies`, among which may be plain functions."""
    return [listener for policy in policies if isinstance(policy, Policy) for listener in policy.listeners()]
