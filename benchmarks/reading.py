"""Reading logs: event files beside TensorBoard's own reader, and how time and memory grow with a log."""

import json
import tempfile
import time
import tracemalloc
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from rounds import in_rounds, print_table
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from resultbus.listeners import read_log
from resultbus.listeners.logs.base import Request
from resultbus.listeners.logs.reading import Log
from resultbus.policies import replay
from resultbus.trackers import JournalTracker, TensorBoardTracker

KEYS = [f"train/metric_{number}" for number in range(10)]
POLICY = {"monitor": {"metric": "val/loss", "mode": "min"}, "stop": {"type": "early_stopping", "patience": 10**9}}


def rows(steps: Iterable[int], evaluate_every: int) -> Iterable[tuple[int, dict[str, float]]]:
    """Ten values at each step, and the monitored one at some."""
    for step in steps:
        yield step, dict.fromkeys(KEYS, 1 / step) | ({} if step % evaluate_every else {"val/loss": 1 / step})


def write_with(tracker_type: type, path: Path, steps: range, evaluate_every: int) -> None:
    """Append through one of our own trackers."""
    with tracker_type(path) as tracker:
        for step, values in rows(steps, evaluate_every):
            tracker.log_metrics(values, step)


def write_csv(path: Path, steps: range, evaluate_every: int) -> None:
    """Append sparse rows, as Lightning does."""
    with path.open("a") as file:
        file.write(f"step,{','.join(KEYS)},val/loss\n" * (file.tell() == 0))
        for step, values in rows(steps, evaluate_every):
            file.write(f"{step},{','.join(str(values.get(key, '')) for key in [*KEYS, 'val/loss'])}\n")


def write_json_lines(path: Path, steps: range, evaluate_every: int) -> None:
    """Append a record per step."""
    with path.open("a") as file:
        file.writelines(json.dumps({"step": step, **values}) + "\n" for step, values in rows(steps, evaluate_every))


WRITERS: dict[str, Callable[[Path, range, int], None]] = {
    "event files": partial(write_with, TensorBoardTracker),
    "journal": partial(write_with, JournalTracker),
    "CSV": write_csv,
    "JSON Lines": write_json_lines,
}


def seconds(work: Callable[[], object]) -> float:
    """The time of one call."""
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def beside_the_accumulator(folder: Path) -> None:
    """100,000 scalars, in each way in which they are written."""
    for name, options in {"torch": {}, "torch, new_style": {"new_style": True}}.items():
        with SummaryWriter(folder / name) as writer:
            for step, values in rows(range(1, 10_001), 10**9):
                for key, value in values.items():
                    writer.add_scalar(key, value, step, **options)
    write_with(TensorBoardTracker, folder / "resultbus, ten to a record", range(1, 10_001), 10**9)
    for log in sorted(folder.iterdir()):
        variants = {
            "EventAccumulator": lambda log=log: EventAccumulator(str(log), {"scalars": 0, "tensors": 0}).Reload(),
            "read_log": lambda log=log: deque(read_log(log), maxlen=0),
        }
        print_table(f"100,000 scalars from {log.name}", in_rounds(variants, seconds, count=9), peer="EventAccumulator")


def as_it_grows(folder: Path, name: str) -> None:
    """Replay time, replay memory and the cost of a poll, for a log and for one that is ten times as long."""
    logs = {steps: folder / f"{name}-{steps}" for steps in (10_000, 100_000)}
    for steps, log in logs.items():
        WRITERS[name](log, range(1, steps + 1), 10)
    replays = {f"{steps:,} steps": partial(replay, log, **POLICY) for steps, log in logs.items()}
    print_table(f"Replaying {name}", in_rounds(replays, seconds, count=5), peer="10,000 steps")

    for steps, log in logs.items():
        tracemalloc.start()
        replay(log, **POLICY)
        size = sum(path.stat().st_size for path in [log, *log.glob("*")] if path.is_file())
        print(
            f"  peak memory {tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB for {size / 1e6:.1f} MB, {steps:,} steps"
        )
        tracemalloc.stop()

    def follower(steps: int) -> Callable[[], float]:
        followed, next_steps = Log(logs[steps], Request()), iter(range(steps + 1, 10 * steps, 100))
        deque(followed.poll(), maxlen=0)

        def poll() -> float:
            WRITERS[name](logs[steps], range(first := next(next_steps), first + 100), 10)
            return seconds(lambda: deque(followed.poll(), maxlen=0))

        return poll

    polls = {f"after {steps:,} steps": follower(steps) for steps in logs}
    print_table(f"A poll of {name} with 100 new steps", in_rounds(polls, lambda poll: poll(), 21), "after 10,000 steps")


with tempfile.TemporaryDirectory() as scratch:
    beside_the_accumulator(Path(scratch))
    for format_name in WRITERS:
        as_it_grows(Path(scratch), format_name)
