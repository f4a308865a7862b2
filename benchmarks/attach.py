"""What attaching adds to the cost of torch's `SummaryWriter.add_scalar`.

    python benchmarks/attach.py

Each round times every variant once, in a shuffled order, so that the machine's drift hits all of them alike.
"""

import random
import statistics
import tempfile
import time
from collections.abc import Callable

from torch.utils.tensorboard import SummaryWriter

from resultbus.listeners import attach
from resultbus.policies import BestCheckpointSchedule, EarlyStopping

ROUNDS = 41
CALLS = 2000


def two_policies(writer: SummaryWriter, key: str) -> None:
    """What a script typically attaches."""
    BestCheckpointSchedule(writer, key, mode="min")
    EarlyStopping(writer, key, mode="min", patience=5)


VARIANTS: dict[str, Callable[[SummaryWriter], object]] = {
    "not attached": lambda writer: None,
    "attached": attach,
    "two policies, on another key": lambda writer: two_policies(writer, "val/loss"),
    "two policies, on this key": lambda writer: two_policies(writer, "train/loss"),
}


def seconds_per_call(prepare: Callable[[SummaryWriter], object]) -> float:
    """One new writer's mean time for `add_scalar`, in the caller."""
    with tempfile.TemporaryDirectory() as folder, SummaryWriter(folder) as writer:
        prepare(writer)
        writer.add_scalar("val/loss", 1.0, 0)
        began = time.perf_counter()
        for step in range(1, CALLS + 1):
            writer.add_scalar("train/loss", 1 / step, step)
        elapsed = time.perf_counter() - began
        attach(writer).detach()
    return elapsed / CALLS


def main() -> None:
    """Print each variant's median cost, and the median and quartiles of its ratio to the plain writer's."""
    rng = random.Random(0)
    rounds = [{name: seconds_per_call(VARIANTS[name]) for name in rng.sample(list(VARIANTS), 4)} for _ in range(ROUNDS)]
    for name in VARIANTS:
        cost = statistics.median(times[name] for times in rounds)
        low, ratio, high = statistics.quantiles(times[name] / times["not attached"] for times in rounds)
        print(f"{name:<30} {cost * 1e6:6.1f} us   {ratio:.2f}x   (quartiles {low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
