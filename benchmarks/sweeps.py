"""What `halving` saves and loses on real sweeps, beside ASHA, and how long listing a large sweep takes.

The curves are in the folders `curves` (Baker et al., 2018) and `sweeps` (TaskSet, Metz et al., 2020) of SHARED_DATA.

`replay_sweep` plays seeded sweeps from each family, and ASHA gets the same ones. The regret is what the best that a
sweep finds falls short of the best of its whole runs, as a share of that. Each evaluation takes equally long.

For the listing, all files are in the disk's cache, and the long journals are links to one. To time an earlier release
too, set EARLIER_RELEASE to the folder that holds its `resultbus`.
"""

import csv
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import writers
from rounds import in_rounds, print_table

from resultbus.policies import replay_sweep
from resultbus.training import start

SHARED = Path(os.environ.get("SHARED_DATA", Path(__file__).parents[2] / "shared"))
# Sweeps of so many runs, with so many workers, and how many of them are drawn. Each evaluation takes equally long, so
# a run sees the same siblings with any number of workers, and a few sweeps are enough to show that.
SWEEPS = [(50, 4, 150), (12, 4, 400)]
OTHER_WORKERS = (1, 50)


def read_family(path: Path) -> tuple[list[list[float]], str]:
    """One run per row, and the mode."""
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    keys = [key for key in rows[0] if re.fullmatch(r"(acc|ep)_\d+", key)]
    return [[float(row[key] or "nan") for key in keys] for row in rows], "max" if "acc" in keys[0] else "min"


def outcome(runs: list[list[float]], mode: str, workers: int, **settings: int) -> tuple[float, float]:
    """The share of evaluations used, and the regret relative to the best of all whole runs."""
    stop = {"type": "halving", "max_steps": len(runs[0]), **settings}
    played = replay_sweep(runs, workers, monitor={"metric": "score", "mode": mode}, stop=stop, checkpoints=False)
    choose = max if mode == "max" else min
    best = choose(run.best.value for run in played if run.best)
    found = choose(run.best_at_stop.value for run in played if run.best_at_stop)
    return 1 - sum(run.steps_saved for run in played) / (len(runs) * len(runs[0])), abs(best - found) / abs(best)


def figures_of(path: Path) -> list[tuple[float, float]]:
    """For each kind of sweep, the mean cost and regret of the defaults and then of ASHA, on the same sweeps."""
    family, mode = read_family(path)
    figures = []
    for size, workers, count in SWEEPS:
        sweeps = [random.Random(seed).sample(family, size) for seed in range(count)]
        for settings in ({}, {"grace": round(len(family[0]) / 10), "reduction": 2}):
            outcomes = [outcome(runs, mode, workers, **settings) for runs in sweeps]
            for others in OTHER_WORKERS:
                if [outcome(runs, mode, others, **settings) for runs in sweeps[:3]] != outcomes[:3]:
                    raise RuntimeError(f"with {others} workers the outcome is another")
            figures.append(tuple(100 * statistics.fmean(column) for column in zip(*outcomes, strict=True)))
    return figures


def halving() -> None:
    """Print a line for each family."""
    paths = [path for folder in ("curves", "sweeps") for path in sorted((SHARED / folder).glob("*.csv"))]
    if not paths:
        print(f"Skipped: there are no curves in {SHARED}")
        return
    titles = [f"{size} runs, {rule}" for size, *_ in SWEEPS for rule in ("defaults", "ASHA")]
    print(f"{'Evaluations used and regret, in %':<42}", *(f"{title:>18}" for title in titles))
    with ProcessPoolExecutor(2) as pool:
        rows = dict(zip((path.stem for path in paths), pool.map(figures_of, paths), strict=True))
    rows["mean"] = [
        tuple(map(statistics.fmean, zip(*cells, strict=True))) for cells in zip(*rows.values(), strict=True)
    ]
    for name, figures in rows.items():
        print(f"{name:<42}", *(f"{cost:11.1f} {regret:6.2f}" for cost, regret in figures))


def thousand_runs(folder: Path, steps: int, params: dict[str, object], *, is_killed: bool = False) -> Path:
    """Made from the journal of one real run. Each has its own id and `lr`, but long journals are links to one file."""
    with start(writers.run_config(folder) | {"checkpoints": False, "params": {"lr": 0.125, **params}}) as run:
        for _ in run.steps(steps):
            run.log_metrics(writers.samples(1)[0])
    journal = run.dir / "journal.jsonl"
    if is_killed:
        os.truncate(journal, journal.stat().st_size - 5000)
    text = journal.read_bytes()
    run_id = json.loads(text.splitlines()[1])["id"].encode()
    for number in range(1000):
        copy = folder / "runs" / str(number) / "journal.jsonl"
        copy.parent.mkdir(parents=True)
        if len(text) > 1 << 20:
            os.link(journal, copy)
        else:
            copy.write_bytes(text.replace(run_id, b"%032d" % number).replace(b'"lr":0.125', b'"lr":%d' % number))
    shutil.rmtree(run.dir)
    return folder / "runs"


def seconds_to_list(runs: Path | None, *flags: str, release: str | None = None) -> float:
    """The whole command, with the start of Python."""
    script = "from resultbus.cli import main; main()"  # The earlier release has no `python -m resultbus`.
    command = [sys.executable, "-c", script, *(["ls", runs] if runs else []), *flags]
    variables = os.environ | ({"PYTHONPATH": release} if release else {})
    began = time.perf_counter()
    printed = subprocess.run(command, capture_output=True, check=True, env=variables).stdout
    spent = time.perf_counter() - began
    if runs and len(re.findall(rb"finished|killed", printed)) != 1000:
        raise RuntimeError("the runs were not all listed")
    return spent


def listing() -> None:
    """EARLIER_RELEASE may name a folder that has another `resultbus` in it, which is then timed too."""
    release = os.environ.get("EARLIER_RELEASE")
    names = [f"class_number_{number:04}" for number in range(5000)]
    with tempfile.TemporaryDirectory() as folder:
        sweeps = {
            "100 steps": thousand_runs(Path(folder, "short"), 100, {}),
            "100,000 steps": thousand_runs(Path(folder, "long"), 100_000, {}),
            "100,000 steps, killed": thousand_runs(Path(folder, "dead"), 100_000, {}, is_killed=True),
            "100 kB of params in a list": thousand_runs(Path(folder, "list"), 100, {"classes": names}),
            "100 kB of params in 4,000 keys": thousand_runs(
                Path(folder, "keys"), 100, dict.fromkeys(names[:4000], 0.5)
            ),
        }
        print("\nThe first listing of 1,000 runs that have no summary, once")
        for name, runs in sweeps.items():
            print(f"  {name:<58} {seconds_to_list(runs):6.1f} s", flush=True)
        variants = {"resultbus --version": partial(seconds_to_list, None, "--version")}
        for name, runs in sweeps.items():
            variants[name] = partial(seconds_to_list, runs)
            if release:
                variants[f"{name}, earlier release"] = partial(seconds_to_list, runs, release=release)
        variants["100,000 steps, as JSON"] = partial(seconds_to_list, sweeps["100,000 steps"], "--json")
        print_table("Listing 1,000 runs", in_rounds(variants, lambda measure: measure(), 7), "100 steps")


if __name__ == "__main__":
    listing()
    halving()
