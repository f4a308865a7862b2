"""`read_metrics` beside pyarrow's JSON reader, and `replay` beside a search for its lines, on journals of many shapes.

Times are CPU seconds. pyarrow gets only the lines of metrics, knows of no void values, and gives a wide table.
"""

import json
import random
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import pyarrow.json
from rounds import in_rounds, print_table

import resultbus
from resultbus.policies import replay

MONITOR = {"metric": "val/loss", "mode": "min"}


def job(folder: Path, steps: int, keys: Callable[[], Iterable[int]], fails_at: int | None = None) -> None:
    """Train on to `steps`, with the layers that `keys` draws at each, and an evaluation at every hundredth."""
    saving = {"save": {"type": "every", "frequency": 1000}}
    config = {"dir": folder, "resume": True, "trackers": [], "monitor": MONITOR, "checkpoints": saving}
    with suppress(TimeoutError), resultbus.start(config) as run:
        run.register(state={"weight": 0})
        for step in run.steps(steps):
            run.log_metrics({f"layer{number}/norm": random.random() for number in keys()})
            if step % 100 == 0:
                run.log_metrics({"val/loss": step**-0.5 + random.random() / 100})
            if step == fails_at:
                raise TimeoutError


def resumed(folder: Path) -> None:
    """Each of ten failures makes 500 steps void."""
    for fails_at in [*range(3500, 40_000, 4000), None]:
        job(folder, 40_000, partial(range, 10), fails_at)


def short_runs(folder: Path) -> None:
    """A sweep."""
    for number in range(200):
        job(folder / str(number), 200, partial(range, 10))


SHAPES: dict[str, Callable[[Path], None]] = {
    "40,000 steps of 10 keys": partial(job, steps=40_000, keys=partial(range, 10)),
    "100,000 steps of 1 key": partial(job, steps=100_000, keys=partial(range, 1)),
    "400 steps of 1,000 keys": partial(job, steps=400, keys=partial(range, 1000)),
    "40,000 steps of any 3 of 100 keys": partial(job, steps=40_000, keys=partial(random.sample, range(100), 3)),
    "40,000 steps of 10 keys, resumed ten times": resumed,
    "200 runs of 200 steps": short_runs,
}


def with_pyarrow(journals: list[Path]) -> None:
    """A DataFrame of each, on one thread."""
    for journal in journals:
        with journal.open("rb") as file:
            lines = b"".join([line for line in file if line.startswith(b'{"event":"metrics",')])
        options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1)
        pyarrow.json.read_json(pyarrow.BufferReader(lines), options).flatten().to_pandas()


def parse_evaluations(journals: list[Path]) -> None:
    """Find and parse the lines with the monitored key."""
    for journal in journals:
        with journal.open("rb") as file:
            [json.loads(line) for line in file if b'"val/loss"' in line]


def replay_each(journals: list[Path]) -> None:
    """With early stopping and the default checkpoints."""
    for journal in journals:
        replay(journal, monitor=MONITOR, stop={"type": "early_stopping", "patience": 10**6})


def seconds(work: Callable[[], object]) -> float:
    """The CPU time of one call."""
    began = time.process_time()
    work()
    return time.process_time() - began


if __name__ == "__main__":
    random.seed(0)
    for name, write in SHAPES.items():
        with tempfile.TemporaryDirectory() as scratch:
            write(top := Path(scratch, "runs"))
            found = sorted(top.rglob("journal.jsonl"))
            tables = {"pyarrow": partial(with_pyarrow, found), "read_metrics": partial(resultbus.read_metrics, top)}
            print_table(name, in_rounds(tables, seconds, 7), "pyarrow")
            replays = {"the search": partial(parse_evaluations, found), "replay": partial(replay_each, found)}
            print_table(name, in_rounds(replays, seconds, 7), "the search")
