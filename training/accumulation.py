"""Counting mini-batches for gradient accumulation."""

from collections.abc import Mapping

from ..common.errors import InvalidValueError
from ..trackers.values import to_count


class History:
    """Counts `batches` and `updates`, across epochs. Register it with a run, and a resumed job counts on.

    An update is due once `gradient_accumulation` batches have come since the last one, so that number may change.
    """

    def __init__(self) -> None:
        self.batches = 0
        self.updates = 0
        self.accumulated = 0
        """The batches since the last update."""

    def step(self, gradient_accumulation: int = 1) -> bool:
        """Count one mini-batch, and say whether to update now."""
        is_due = self.accumulated + 1 >= _batches_per_update(gradient_accumulation)
        self.batches += 1
        self.updates += is_due
        self.accumulated = 0 if is_due else self.accumulated + 1
        return is_due

    def num_training_steps(self, num_batches: int, gradient_accumulation: int = 1) -> int:
        """How many of the next `num_batches` calls of :meth:`step` will say yes. It counts nothing."""
        per_update = _batches_per_update(gradient_accumulation)
        return (min(self.accumulated, per_update - 1) + to_count(num_batches, "num_batches")) // per_update

    def state_dict(self) -> dict[str, int]:
        """The counts of batches and updates, as plain data."""
        return {"batches": self.batches, "updates": self.updates, "accumulated": self.accumulated}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Count on from a `state_dict`."""
        self.batches, self.updates, self.accumulated = state["batches"], state["updates"], state["accumulated"]


def _batches_per_update(value: object) -> int:
    count = to_count(value, "gradient_accumulation")
    if count == 0:
        raise InvalidValueError("gradient_accumulation must be at least 1, got 0")
    return count
