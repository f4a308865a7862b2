"""How much logging to the console, TensorBoard and MLflow slows a 10 ms step of pure Python.

Such a step never lets go of the GIL by itself, so it pays for all that a background thread computes. The helper
process needs a core of its own.
"""

import contextlib
import io
import statistics
import tempfile
import time
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path

import psutil
import writers
from rounds import in_rounds

from resultbus.training import Saver, start

STEPS = 500
STEP_SECONDS = 0.01

Loop = Callable[[Path], Generator[None]]

helper_costs: list[tuple[float, float, int]] = []
"""For each round, the helper's CPU seconds before the loop and for each step, and then its memory."""


def compute() -> None:
    """Work for `STEP_SECONDS` of this thread's own CPU time, however fast the machine is just now."""
    until, total = time.thread_time() + STEP_SECONDS, 0
    while time.thread_time() < until:
        for number in range(500):
            total += number % 7


# Each loop yields where it has been set up, and where its last step is done.


def without_logging(folder: Path) -> Generator[None]:
    """The steps alone."""
    yield
    for _ in range(STEPS):
        compute()
    yield


def with_peers(folder: Path, *, synchronous: bool) -> Generator[None]:
    """`print`, torch's `SummaryWriter` and `mlflow.log_metrics`."""
    with writers.summary_writer(folder) as board, writers.fluent_mlflow(folder, synchronous=synchronous) as mlflow:
        yield
        for step, metrics in enumerate(writers.samples(STEPS), 1):
            compute()
            print(step, metrics)
            board(metrics, step)
            mlflow(metrics, step)
        yield


def with_run(folder: Path) -> Generator[None]:
    """`run.steps`, which also asks for a checkpoint and a stop after each step."""
    mlflow = {"type": "mlflow", "tracking_uri": writers.new_store(folder)}
    with start(writers.run_config(folder, "console", "tensorboard", mlflow)) as run:
        run.register(nothing=Saver(id, id))
        run.flush()
        helper = next(child for child in psutil.Process().children() if "delivery.helper" in " ".join(child.cmdline()))
        before = sum(helper.cpu_times()[:2])
        yield
        for _, metrics in zip(run.steps(STEPS), writers.samples(STEPS), strict=True):
            compute()
            run.log_metrics(metrics)
        yield
        run.flush()
        helper_costs.append((before, (sum(helper.cpu_times()[:2]) - before) / STEPS, helper.memory_info().rss))


def cost(loop: Loop) -> writers.Cost:
    """Seconds per step: until the last step is done, and until everything is stored too."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        began, trained = (time.perf_counter() for _ in loop(Path(folder)))
        return writers.Cost((trained - began) / STEPS, (time.perf_counter() - began) / STEPS)


LOOPS: dict[str, Loop] = {
    "no logging": without_logging,
    "print, SummaryWriter and mlflow.log_metrics": partial(with_peers, synchronous=True),
    "  with MLflow asynchronous": partial(with_peers, synchronous=False),
    "Run with console, tensorboard and mlflow": with_run,
}

rounds = in_rounds(LOOPS, cost, count=7)
writers.print_costs("A step, in the loop", rounds, "in_caller", peer="no logging")
writers.print_costs("A step, until stored", rounds, "until_stored", peer="no logging")
started, per_step, memory = zip(*helper_costs, strict=True)
print(
    f"The helper: {started[0]:.1f} s of CPU to start, {statistics.median(per_step) * 1e6:.0f} µs for each step, "
    f"and {max(memory) / 1e6:.0f} MB"
)
