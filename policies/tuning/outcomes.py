"""What tuning gives."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Expectation:
    """A config's `stop` for a `max_regret`, and what it did on runs that were held out of the search.

    All are shares: of a run's evaluations, or of the median best. From 30 runs on, an interval holds the mean
    about 9 times in 10.
    """

    max_regret: float
    stop: list[dict[str, Any]]
    training_saved: float
    training_saved_interval: tuple[float, float]
    mean_regret: float
    mean_regret_interval: tuple[float, float]
    worst_regret: float


@dataclass(frozen=True)
class Tuning(Expectation):
    """The rule for the `monitor`, from so many `runs`. An empty `stop` means: do not stop early.

    `notes` say what was left out and what to beware of. `trade_off` has the rules for smaller and larger regrets.
    """

    monitor: dict[str, Any]
    runs: int
    notes: list[str]
    trade_off: list[Expectation]
