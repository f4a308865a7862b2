"""A million calls that log ten floats while MLflow cannot be reached, and then resuming that run."""

import json
import resource
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import writers
from pydantic_core import from_json
from rounds import in_rounds, print_table

from resultbus.training import Saver, start

PARTS = 10
CALLS_PER_PART = 100_000
CALLS_PER_TURN = 1000
# In the series, and until its step has ended.
BYTES_PER_MONITORED_VALUE = 24 + 16


def peak_megabytes() -> float:
    """The most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def log_a_million(folder: Path, uri: str) -> None:
    """The floor takes turns with the run, so that a part's ratio to it does not depend on the machine's mood."""
    print("\nEach 100,000 calls, with the monitored value in every one")
    values, step = writers.samples(CALLS_PER_TURN), 0
    mlflow = {"type": "mlflow", "tracking_uri": uri, "give_up_after": 1}
    config = writers.run_config(folder, mlflow) | {"checkpoints": {"save": []}}  # It ends only its last step.
    with writers.floor(folder) as floor, start(config) as run:
        run.register(nothing=Saver(id, id))
        for part in range(1, PARTS + 1):
            seconds = {run.log_metrics: 0.0, floor: 0.0}
            for _ in range(CALLS_PER_PART // CALLS_PER_TURN):
                for log in seconds:
                    began = time.perf_counter()
                    for number, metrics in enumerate(values, step + 1):
                        log(metrics, number)
                    seconds[log] += time.perf_counter() - began
                step += CALLS_PER_TURN
            ours, floors = seconds.values()
            series = step * BYTES_PER_MONITORED_VALUE / 1e6
            print(
                f"  {part:>2}   {ours / CALLS_PER_PART * 1e6:5.1f} us   {ours / floors:.2f}x the floor   "
                f"peak {peak_megabytes():.1f} MB, {peak_megabytes() - series:.1f} MB without the monitored series"
            )
        run.checkpoint(step, force=True)


def parse(folder: Path, loads: Callable[[bytes], object]) -> None:
    """Parse each line of the journal, and keep nothing."""
    with (folder / "run" / "journal.jsonl").open("rb") as journal:
        for line in journal:
            loads(line)


def resume(folder: Path) -> None:
    """Start the run again, and ask its policies, which makes them go through the whole series."""
    with start(writers.run_config(folder) | {"resume": True}) as run:
        if run.should_stop() or run.resumed_from is None or run.best is None:
            raise RuntimeError("the run did not resume")


def seconds_per_line(task: Callable[[], None]) -> float:
    """The journal has one line per call."""
    began = time.perf_counter()
    task()
    return (time.perf_counter() - began) / (PARTS * CALLS_PER_PART)


with tempfile.TemporaryDirectory() as name, socket.socket() as closed:
    closed.bind(("127.0.0.1", 0))  # Nobody listens, so connections are refused.
    log_a_million(Path(name), f"http://127.0.0.1:{closed.getsockname()[1]}")
    tasks = {
        "parsing with json.loads": lambda: parse(Path(name), json.loads),
        "parsing with pydantic's codec": lambda: parse(Path(name), from_json),
        "resuming": lambda: resume(Path(name)),
    }
    rounds = in_rounds(tasks, seconds_per_line, count=5)
    print_table("Per line of the journal", rounds, peer="parsing with json.loads")
    print_table("The same, beside the quickest parser", rounds, peer="parsing with pydantic's codec")
