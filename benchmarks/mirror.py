"""What a mirror costs a log call and a save, how much memory it needs, and how many requests it makes.

The S3 server is the tests' SeaweedFS, on this machine. So it takes its share of the cores, which a real one would not.
"""

import functools
import multiprocessing
import os
import sys
import tempfile
import time
import uuid
from collections.abc import Generator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import saving
import torch
import writers
from rounds import in_rounds, print_table

from resultbus.training import Saver, start

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import buckets

PLAIN, MIRRORED, AGAIN = "A run", "  with a mirror", "  without one again, for the noise"


def new_url() -> str:
    """An empty place in the bucket."""
    return f"s3://{buckets.BUCKET}/{uuid.uuid4().hex}"


@contextmanager
def run_logging(folder: Path, *, is_mirrored: bool) -> Generator[writers.Log]:
    """A run with the default lease, whose start has reached the bucket."""
    with start(writers.run_config(folder) | {"mirror": new_url() if is_mirrored else None}) as run:
        run.flush()
        yield run.log_metrics


def log_calls() -> None:
    """The runs are open side by side and take turns, for long enough that the mirror commits many times."""
    with (
        tempfile.TemporaryDirectory() as folder,
        run_logging(Path(folder, "a"), is_mirrored=False) as plain,
        run_logging(Path(folder, "b"), is_mirrored=True) as mirrored,
        run_logging(Path(folder, "c"), is_mirrored=False) as again,
    ):
        steps = iter(range(10**9))

        def burst(log: writers.Log) -> float:
            time.sleep(0.02)
            began = time.perf_counter()
            for metrics in writers.samples(500):
                log(metrics, next(steps))
            return (time.perf_counter() - began) / 500

        rounds = in_rounds({PLAIN: plain, MIRRORED: mirrored, AGAIN: again}, burst, 600)
    print_table("A log call", rounds, PLAIN)
    # The helper shares the machine with all three. So a run has to be alone to show what it costs.
    variants = {name: functools.partial(run_logging, is_mirrored=name == MIRRORED) for name in (PLAIN, MIRRORED, AGAIN)}
    rounds = in_rounds(variants, lambda writer: busy_for(writer, seconds=12), 7)
    print_table("A log call in a loop that does nothing else, with all that the helper takes from it", rounds, PLAIN)


def busy_for(writer: writers.Writer, seconds: float) -> float:
    """The mean seconds of a call."""
    with tempfile.TemporaryDirectory() as folder, writer(Path(folder)) as log:
        began, step = time.perf_counter(), 0
        while (spent := time.perf_counter() - began) < seconds:
            for step, metrics in enumerate(writers.samples(1000), step + 1):  # noqa: B020
                log(metrics, step)
    return spent / step


def stalls() -> None:
    """Each save comes after the upload of the one before, as in a run whose link keeps up."""
    model, optimizer = saving.trained()
    for background in (False, True):
        config = {"trackers": [], "checkpoints": {"background": background, "keep": "last"}}
        with (
            tempfile.TemporaryDirectory() as folder,
            start(config | {"dir": Path(folder, "a")}) as plain,
            start(config | {"dir": Path(folder, "b"), "mirror": new_url()}) as mirrored,
            start(config | {"dir": Path(folder, "c")}) as again,
        ):
            runs = {PLAIN: plain, MIRRORED: mirrored, AGAIN: again}
            for run in runs.values():
                run.register(model=model, optimizer=optimizer)

            def stall(run) -> float:
                os.sync()
                began = time.perf_counter()
                run.checkpoint(max((each.step for each in run.checkpoints), default=0) + 1, force=True)
                seconds = time.perf_counter() - began
                run.flush()
                return seconds

            _, *rounds = in_rounds(runs, stall, 10)
        print_table(f"The stall of a {'background' if background else 'blocking'} save of 500 MB", rounds, PLAIN)


def upload(megabytes: int) -> tuple[float, float, float]:
    """The seconds of an upload, and the peak MB of the run's process and of those that talk to the store."""

    def write_file(folder: Path) -> None:
        with (folder / "weights").open("wb") as file:
            file.writelines(os.urandom(1 << 20) for _ in range(megabytes))

    def peak(process: psutil.Process) -> float:
        return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1e3

    with tempfile.TemporaryDirectory() as folder, start({"dir": folder, "trackers": [], "mirror": new_url()}) as run:
        run.register(model=Saver(write_file, id))
        run.checkpoint(1, force=True)
        began = time.perf_counter()
        run.flush()
        return time.perf_counter() - began, peak(own := psutil.Process()), sum(map(peak, own.children(recursive=True)))


def memory() -> None:
    """Each size has a process of its own, for its peak."""
    print("\nOne checkpoint, by size")
    for megabytes in (200, 2000):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, own, helpers = process.submit(upload, megabytes).result()
        print(f"  {megabytes:5,} MiB: uploaded in {seconds:.1f} s; peak {own:.0f} MB, and {helpers:.0f} MB in helpers")


def requests(port: int) -> None:
    """A step logs 200 calls, and every tenth is saved. All are kept, so the journal and the head both grow."""
    checkpoints = {"save": {"type": "every", "frequency": 10}, "keep": {"type": "last", "keep": 10**6}}
    print("\nRequests in each minute of a run")
    with (
        tempfile.TemporaryDirectory() as folder,
        buckets.S3Gateway(port) as s3,
        start({"dir": folder, "trackers": [], "mirror": s3.url, "checkpoints": checkpoints}) as run,
    ):
        run.register(model={})
        began, counted = time.monotonic(), len(s3.requests)
        for step in run.steps(600):
            for metrics in writers.samples(200):
                run.log_metrics(metrics)
            time.sleep(max(began + step / 2 - time.monotonic(), 0))
            if step % 120 == 0:
                size = (run.dir / "journal.jsonl").stat().st_size / 1e6
                print(f"  {len(s3.requests) - counted} requests; {size:.0f} MB of journal, {step // 10} checkpoints")
                counted = len(s3.requests)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as objects, buckets.running_object_store(Path(objects)) as store_port:
        for part in (memory, log_calls, stalls, functools.partial(requests, store_port)):
            buckets.aim_at(store_port)
            part()
