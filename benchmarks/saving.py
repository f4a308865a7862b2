"""Saving 500 MB: how long the loop stands still, and how long until the checkpoint would survive a power cut.

The first part saves ten times as much, and needs 12 GB of memory and 15 GB on the disk.

The state is a transformer with a tied embedding and its AdamW, with torch on one thread. A run's time until durable
includes its checksums. A disk's times vary widely, so the ratios of those are good to about a fifth.
"""

import multiprocessing
import os
import resource
import statistics
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from rounds import in_rounds, print_table

from resultbus.common.files import sync_tree
from resultbus.training import start

PLAIN = "torch.save with fsync"
BLOCKING = "A run's blocking save"
BACKGROUND = "A run's background save"
COPY = "The floor: a copy into reused buffers"

Wait = Callable[[], object]
Save = Callable[[Path], Wait | None]
"""Saves into an empty folder. It returns when training could go on, with what waits for the rest."""


class Seconds(NamedTuple):
    """Both count from the start of the save."""

    stall: float
    until_durable: float


def trained(layers: int = 8, words: int = 32_000) -> tuple[Any, Any]:
    """A transformer with a tied embedding, and its AdamW. By default they come to 500 MB."""
    model = torch.nn.ModuleDict(
        {
            "embedding": torch.nn.Embedding(words, 512),
            "layers": torch.nn.ModuleList(torch.nn.TransformerEncoderLayer(512, 8) for _ in range(layers)),
            "head": torch.nn.Linear(512, words, bias=False),
        }
    )
    model.head.weight = model.embedding.weight
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = parameter.detach()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def tensors_of(model: Any, optimizer: Any) -> list[Any]:
    """Each tensor of the state, once."""
    return [*map(torch.detach, model.parameters()), *(t for state in optimizer.state.values() for t in state.values())]


@contextmanager
def saves_of_a_run(model: Any, optimizer: Any, *, background: bool) -> Iterator[Save]:
    """The earlier checkpoint is removed outside the timing, as the peers' files are."""
    checkpoints = {"background": background, "keep": "last"}
    with (
        tempfile.TemporaryDirectory() as folder,
        start({"dir": folder, "trackers": [], "checkpoints": checkpoints}) as run,
    ):
        run.register(model=model, optimizer=optimizer)
        steps = iter(range(10_000))

        def save(scratch: Path) -> Wait:
            checkpoint = run.checkpoint(next(steps), force=True)
            return lambda: checkpoint.path.rename(scratch / "checkpoint")

        yield save


def peers(model: Any, optimizer: Any) -> dict[str, Save]:
    """Other ways to save the same state, and the floors."""
    from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO

    tensors = tensors_of(model, optimizer)
    buffers = [tensor.clone() for tensor in tensors]

    def state() -> dict[str, Any]:
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    def copy(_: Path) -> None:
        for buffer, tensor in zip(buffers, tensors, strict=True):
            buffer.copy_(tensor)

    def write(folder: Path) -> None:
        with (folder / "raw").open("wb") as file:
            file.writelines(tensor.numpy().data for tensor in tensors)
        sync_tree(folder)

    def plain(folder: Path) -> None:
        torch.save(state(), folder / "state.pt")
        sync_tree(folder)

    def of_torch(folder: Path) -> Wait:
        return dcp.async_save(state(), checkpoint_id=folder).result  # It syncs its files.

    def of_lightning(folder: Path) -> Wait:
        plugin = AsyncCheckpointIO(TorchCheckpointIO())
        plugin.save_checkpoint(state(), folder / "state.ckpt")
        return lambda: (plugin.teardown(), sync_tree(folder))

    return {
        COPY: copy,
        "The floor: a raw write with fsync": write,
        PLAIN: plain,
        "torch's dcp.async_save": of_torch,
        "Lightning's AsyncCheckpointIO": of_lightning,
    }


def measure(save: Save, *, beside_python: bool = False) -> Seconds:
    """With `beside_python`, this thread runs pure Python until the save is durable."""
    with tempfile.TemporaryDirectory() as folder:
        os.sync()
        began = time.perf_counter()
        wait = save(Path(folder))
        stall = time.perf_counter() - began
        if wait is not None:
            (waiting := threading.Thread(target=wait)).start()
            while beside_python and waiting.is_alive():
                sum(number * number for number in range(1000))
            waiting.join()
        return Seconds(stall, time.perf_counter() - began)


def compare() -> None:
    """Print the tables for 500 MB."""
    model, optimizer = trained()
    print(f"{sum(tensor.nbytes for tensor in tensors_of(model, optimizer)) / 1e6:.0f} MB")
    with (
        saves_of_a_run(model, optimizer, background=False) as blocking,
        saves_of_a_run(model, optimizer, background=True) as background,
    ):
        variants = peers(model, optimizer) | {BLOCKING: blocking, BACKGROUND: background}
        first, *rounds = in_rounds(variants, measure, 12)
        busy = {name: save for name, save in variants.items() if "floor" not in name and name != BLOCKING}
        beside_python = in_rounds(busy, lambda save: measure(save, beside_python=True), 5)
    stalls = [{name: seconds.stall for name, seconds in times.items()} for times in rounds]
    print_table("The stall, to a blocking save", stalls, BLOCKING)
    print_table(
        "The stall, to the floor", [{name: times[name] for name in (COPY, BACKGROUND)} for times in stalls], COPY
    )
    print(f"  The first background save, which has to get its memory: {first[BACKGROUND].stall * 1e6:,.0f} us")
    for title, results in [("Until durable", rounds), ("Until durable, beside a pure-Python loop", beside_python)]:
        durable = [{name: of.until_durable for name, of in times.items() if name != COPY} for times in results]
        print_table(title, durable, PLAIN)


def alone(times: int) -> tuple[float, float, float, float]:
    """A state's bytes, its median stall and time until durable, and the extra peak memory in copies of it."""
    torch.set_num_threads(1)
    model, optimizer = trained(8 * times, 32_000 * times)
    size = sum(tensor.nbytes for tensor in tensors_of(model, optimizer))
    before = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    with saves_of_a_run(model, optimizer, background=True) as save:
        _, *seconds = [measure(save) for _ in range(4)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return size, *map(statistics.median, zip(*seconds, strict=True)), (peak - before) / size


def grow() -> None:
    """Print what a state ten times as large takes. Each size has a process of its own, for its peak memory."""
    print("\nBackground saves by size")
    for times in (1, 10):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            size, stall, durable, copies = process.submit(alone, times).result()
        print(f"  {size / 1e6:6,.0f} MB: stall {stall:.3f} s, durable {durable:.2f} s, {copies:.2f} extra copies")


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
    grow()  # First, since a new process inherits the peak of its parent.
    compare()
