"""What a step of `run.steps` costs at 2 and 4 ranks, beside one all-reduce of one number."""

import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import writers
from rounds import in_rounds, print_table

from resultbus.training import Saver, start

STEPS = 1000


def all_reduce(folder: Path) -> float:
    """The least that agreeing on anything can cost."""
    flag = torch.zeros(1)
    dist.barrier()
    began = time.perf_counter()
    for _ in range(STEPS):
        dist.all_reduce(flag)
    return (time.perf_counter() - began) / STEPS


def steps(folder: Path, **check_every: int) -> float:
    """An empty step that logs ten floats. The last one, which is saved, is not timed."""
    config = writers.run_config(folder) | {"dir": folder / "<autoindex>", "checkpoints": {"save": []}}
    with start(config | {"stop": config["stop"] | check_every}) as run:
        run.register(nothing=Saver(id, id))
        values, began = writers.samples(STEPS + 1), []
        for step in run.steps(STEPS + 1):
            began.append(time.perf_counter())
            run.log_metrics(values[step - 1])
    return (began[-1] - began[0]) / STEPS


VARIANTS: dict[str, Callable[[Path], float]] = {
    "one all-reduce": all_reduce,
    "a step": steps,
    "a step, with check_every=50": partial(steps, check_every=50),
}


def rank(number: int, size: int, folder: str) -> None:
    """All ranks shuffle the variants alike. Rank 0 reports."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=number, world_size=size)
    rounds = in_rounds(VARIANTS, lambda variant: variant(Path(folder)), count=9)
    if number == 0:
        print_table(f"{size} ranks", rounds, peer="one all-reduce")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    for size in (2, 4):
        with tempfile.TemporaryDirectory() as name:
            torch.multiprocessing.spawn(rank, (size, name), nprocs=size)
