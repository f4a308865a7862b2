"""What the stopper `blowup` finds, how often it is wrong, and what it costs.

The real curves are the files ``spikes/*.csv`` in the folder SHARED_DATA, on which the rule was designed. HEALTHY_CURVES
names a folder of further ones. Each file has the columns ``step`` and ``loss``.

Every alarm on those is taken for false. The figures in docs/benchmarks.md are for the training losses, of 100 values or
more, in the public logs of the GitHub repositories NVIDIA/Megatron-LM, KellerJordan/modded-nanogpt,
openai/parameter-golf, phlippe/saved_models, AGNDM/build-nanogpt, sail-sg/Adan and THU-MIG/RepViT, and a dozen from
others. Of the generated kinds, the rule was designed with noise of 3% in view that is correlated over 100 steps.
"""

import csv
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from rounds import in_rounds, print_table

from resultbus.policies import Blowup, Stop, replay
from resultbus.trackers import MemoryTracker
from resultbus.training import start

SHARED = Path(os.environ.get("SHARED_DATA", Path(__file__).parents[2] / "shared"))
LOSS = {"metric": "loss", "mode": "min"}
LANGUAGE_MODELS = ("mixtral_a", "mixtral_b", "bert", "gpt2_1b_noisy", "gpt2_llmc")
LENGTH = 20_000
SEEDS = range(5, 10)  # The first five were used in the design.

Curve = list[tuple[int, float]]


def read_curves(folder: Path) -> dict[str, Curve]:
    """The curves at any depth of `folder`, by name."""
    return {
        path.stem: [(int(row["step"]), float(row["loss"])) for row in csv.DictReader(path.read_text().splitlines())]
        for path in sorted(folder.rglob("*.csv"))
    }


def alarms(curve: Curve) -> Iterator[Stop]:
    """The first stop of each episode."""
    tracker = MemoryTracker()
    stopper = Blowup(tracker, LOSS)
    previous = None
    for step, value in curve:
        tracker.log_metrics({"loss": value}, step)
        stop = stopper(step)
        if stop and not previous:
            yield stop
        previous = stop


def print_false_alarms(title: str, curves: list[Curve]) -> None:
    """Every alarm counts as false."""
    counts = [len(list(alarms(curve))) for curve in curves]
    values = sum(map(len, curves))
    print(
        f"  {title:<44} {sum(counts):3} alarms on {sum(map(bool, counts))} of {len(curves)} curves, {values:,} values: "
        f"{sum(counts) / values * 10_000:.2f} per 10,000",
        flush=True,
    )


def print_added_rises(title: str, curves: list[Curve], share: float, over: int) -> None:
    """Raise each curve by `share` in the course of `over` values, at ten evenly spread places in turn."""
    delays: list[int] = []
    onsets: list[int] = []
    for curve in curves:
        index_of = {step: index for index, (step, _) in enumerate(curve)}
        for place in range(10):
            first = int((len(curve) - 700) * (place + 0.5) / 10)
            risen = [
                (step, value * (1 + share * min(1, count / over)))
                for count, (step, value) in enumerate(curve[first : first + 700], 1)
            ]
            stop = next(alarms(curve[:first] + risen), None)
            if stop and stop.onset is not None and index_of[stop.step] >= first:
                delays.append(index_of[stop.step] - first)
                onsets.append(index_of[stop.onset] - first)
    found = f"  {title}, +{share:.0%} over {over} values: {len(delays)} of {10 * len(curves)} found"
    if delays:
        found += (
            f", after a median of {statistics.median(delays):.0f} values; onset off by {statistics.median(onsets):+.0f}"
            f" ({min(onsets):+} to {max(onsets):+}), late in {sum(onset > 0 for onset in onsets)}"
        )
    print(found, flush=True)


def generated(seed: int) -> dict[str, Any]:
    """Curves of runs that nobody would want stopped, with a value at each step."""
    rng = np.random.default_rng(seed)
    steps = np.arange(1, LENGTH + 1)
    trend = 2 + 8 * steps**-0.4

    def normal() -> Any:
        return rng.standard_normal(LENGTH)

    def correlated(memory: int) -> Any:
        kernel = np.exp(-np.arange(10 * memory) / memory)
        return np.convolve(rng.standard_normal(LENGTH + len(kernel) - 1), kernel / np.linalg.norm(kernel), "valid")

    def restarts(height: float) -> Any:
        return trend * (1 + height * np.cos(np.pi / 2 * (steps % 4000) / 4000) ** 2 + 0.02 * normal())

    def spikes() -> Any:
        heights = np.zeros(LENGTH + 60)
        for first in range(500, LENGTH, 1000):
            length = rng.integers(1, 61)
            heights[first : first + length] = rng.uniform(0.2, 2) * np.linspace(1, 0.1, length)
        return heights[:LENGTH]

    return {
        "normal noise": trend * (1 + 0.03 * normal()),
        "heavy tails (Student's t, 2 degrees)": trend * (1 + 0.03 * rng.standard_t(2, LENGTH)),
        "log-normal, falling to zero": steps**-0.8 * np.exp(normal()),
        "around zero": 0.01 * normal(),
        "errors in a batch of 32": rng.binomial(32, 0.5 * steps**-0.6) / 32,
        "rounded to 0.1": np.round(trend * (1 + 0.01 * normal()), 1),
        "spikes of up to 60 steps": trend * (1 + 0.01 * normal() + spikes()),
        "noise of 3%, correlated over 10 steps": trend * (1 + 0.03 * correlated(10)),
        "noise of 3%, correlated over 100 steps": trend * (1 + 0.03 * correlated(100) + 0.01 * normal()),
        "noise of 6%, correlated over 100 steps": trend * (1 + 0.06 * correlated(100) + 0.01 * normal()),
        "a sawtooth of 10% in each epoch": trend * (1 + 0.1 * (steps % 500) / 500 + 0.03 * normal()),
        "a running mean that each epoch resets": (
            np.cumsum((trend * (1 + 0.2 * normal())).reshape(-1, 500), axis=1) / np.arange(1, 501)
        ).ravel(),
        "warm restarts that cost 5%": restarts(0.05),
        "warm restarts that cost 30%": restarts(0.3),
    }


def print_costs(count: int) -> None:
    """Beside `divergence`, which hears the same values and does next to nothing with them."""
    values = generated(0)["normal noise"][-1000:].tolist() * (count // 1000)

    def live(stop: str) -> None:
        with start({"dir": f"{folder}/<autoindex>", "stop": {"type": stop, "monitor": LOSS}, **quiet}) as run:
            for step in run.steps(count):
                run.log_metrics({"loss": values[step - 1]})
        assert run.stop is None

    def replayed(stop: str) -> None:
        assert replay(table, stop={"type": stop, "monitor": LOSS}, checkpoints=False).stop is None

    quiet = {"trackers": [], "checkpoints": False}
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "log.csv")
        table.write_text("step,loss\n" + "".join(f"{step},{value}\n" for step, value in enumerate(values, 1)))
        for title, play in (("A run", live), ("replay", replayed)):

            def seconds_per_value(stop: str, play: Callable[[str], None] = play) -> float:
                began = time.process_time()
                play(stop)
                return (time.process_time() - began) / count

            rounds = in_rounds({name: name for name in ("divergence", "blowup")}, seconds_per_value, 3)
            print_table(f"{title} of {count:,} values, CPU time per value", rounds, "divergence")


if __name__ == "__main__":
    if real := read_curves(SHARED / "spikes"):
        print("The curves that it was designed on")
        for name, curve in real.items():
            print(f"  {name}: {'; '.join(stop.message for stop in alarms(curve)) or 'no alarm'}")
        for share, over in ((0.5, 1), (0.5, 30), (0.5, 500), (0.25, 1), (0.25, 500)):
            print_added_rises("Language models", [real[name] for name in LANGUAGE_MODELS], share, over)
        for share in (0.5, 2):
            print_added_rises("ResNet", [real["resnet_cifar"]], share, 1)
    else:
        print(f"There is no {SHARED / 'spikes'}; set SHARED_DATA to the folder that holds it")
    print("\nFalse alarms")
    if healthy := os.environ.get("HEALTHY_CURVES"):
        print_false_alarms("real curves", list(read_curves(Path(healthy)).values()))
    families = [generated(seed) for seed in SEEDS]
    for name in families[0]:
        print_false_alarms(name, [list(enumerate(family[name].tolist(), 1)) for family in families])
    for count in (10_000, 100_000):
        print_costs(count)
