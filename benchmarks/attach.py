"""What attaching adds to the cost of torch's `SummaryWriter.add_scalar`."""

import tempfile
import time
from collections.abc import Callable

from rounds import in_rounds, print_table
from torch.utils.tensorboard import SummaryWriter

from resultbus.listeners import attach
from resultbus.policies import BestCheckpointSchedule, EarlyStopping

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


print_table("One add_scalar, in the caller", in_rounds(VARIANTS, seconds_per_call, count=41), peer="not attached")
