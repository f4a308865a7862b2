"""How much training `tune` saves on runs that it has not seen, beside plainer rules and stoppers that it does not use.

The curves are those of Baker, Gupta, Raskar and Naik, "Accelerating Neural Architecture Search using Performance
Prediction" (2018), in the folder `curves` of SHARED_DATA.
"""

import csv
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from resultbus.listeners import MetricSelection
from resultbus.policies import tune
from resultbus.policies.offline.watch import Watcher
from resultbus.policies.tuning.choosing import Judge
from resultbus.policies.tuning.inputs import Curve
from resultbus.policies.tuning.search import FAMILIES, Curves, Family, Search, Trigger, misses_in_a_row, stalls
from resultbus.trackers import MetricsLogged

FOLDER = Path(os.environ.get("SHARED_DATA", Path(__file__).parents[2] / "shared"), "curves")
MODES = {"deep_resnets_tinyimagenet": "max", "lstm_ptb": "min", "metaqnn_cifar10": "max"}
TUNED_ON, JUDGED_ON, SPLITS, MAX_REGRET = 50, 200, 20, 0.01

# Takes the runs to tune on and those to judge on, and gives the evaluation at which each of the latter stops.
Method = Callable[[list[Curve], list[Curve], MetricSelection], np.ndarray]


def read_family(name: str) -> list[Curve]:
    """One run per row."""
    with (FOLDER / f"{name}.csv").open(newline="") as file:
        rows = [
            [float(cell) for key, cell in row.items() if re.fullmatch(r"(acc|ep)_\d+", key)]
            for row in csv.DictReader(file)
        ]
    return [Curve(name, range(1, len(row) + 1), row) for row in rows]


def by_tune(known: list[Curve], new: list[Curve], selection: MetricSelection) -> np.ndarray:
    """The public function, and then the policy objects of a live run."""
    tuning = tune([run.values for run in known], selection, max_regret=MAX_REGRET)

    def stop_of(run: Curve) -> int:
        watcher = Watcher({"monitor": selection, "stop": tuning.stop})
        stops = (
            watcher.hear([MetricsLogged({selection.key: value}, step)])
            for step, value in zip(run.steps, run.values, strict=True)
        )
        return next((index for index, stop in enumerate(stops) if stop), len(run.values) - 1)

    return np.array([stop_of(run) for run in new])


def by_search(families: list[Family], known: list[Curve], new: list[Curve], selection: MetricSelection) -> np.ndarray:
    """The same search over other stoppers. The new runs are only stopped: grids and choice come from the known ones."""
    search = Search(known, selection, families, also=new)
    return search.stops(Judge(search, MAX_REGRET).within(MAX_REGRET)[0])[-len(new) :]


def by_plain_grid(patience_only: bool, known: list[Curve], new: list[Curve], selection: MetricSelection) -> np.ndarray:
    """The cheapest rule whose regret on the known runs is within the limit."""
    curves = Curves(known + new, selection)
    length, rows = curves.values.shape[1], np.arange(len(known) + len(new))
    deltas = [{"min_relative_delta": delta} for delta in ([0] if patience_only else [0, 0.001, 0.003, 0.01, 0.03])]
    tenths = [round(length * tenth / 10) for tenth in range(11)]
    stops = np.array(
        [
            np.minimum(
                ((misses >= patience) & (np.arange(length) >= first) | (np.arange(length) == length - 1)).argmax(1),
                last - 1,
            )
            for misses in misses_in_a_row(curves.values, deltas)
            for patience in (range(1, length + 1) if patience_only else [1, 2, 3, 5, 10, 20, 40, length])
            for first in ([0] if patience_only else tenths[:-1])
            for last in ([length] if patience_only else tenths[1:])
        ]
    )
    regrets = curves.losses[rows, stops][:, : len(known)].mean(1) / abs(np.median(curves.bests[: len(known), -1]))
    return stops[np.where(regrets <= MAX_REGRET, stops[:, : len(known)].mean(1), np.inf).argmin(), len(known) :]


def in_advance(known: list[Curve], new: list[Curve], selection: MetricSelection) -> np.ndarray:
    """The cheapest stops whose mean regret is within the limit: each run pays the same price for its training."""
    curves = Curves(new, selection)
    regrets = curves.losses / abs(np.median(curves.bests[:, -1]))
    choices = ((regrets + price * curves.shares).argmin(1) for price in np.geomspace(2, 1e-3, 400))
    return next(stops for stops in choices if regrets[np.arange(len(new)), stops].mean() <= MAX_REGRET)


def extrapolation(curves: Curves, real: int) -> Iterator[Trigger]:
    """Stop when the best's recent pace, kept up to the end, would gain little."""
    length = curves.values.shape[1]
    for window in sorted({round(window) for window in np.geomspace(1, length / 3, 7)}):
        gains = np.full(curves.bests.shape, np.inf)
        gains[:, window:] = (
            (curves.bests[:, window:] - curves.bests[:, :-window]) * np.arange(length - window)[::-1] / window
        )
        yield from (Trigger({}, gains < share * np.abs(curves.bests), 2) for share in np.geomspace(0.002, 0.2, 12))


def trailing(curves: Curves, real: int) -> Iterator[Trigger]:
    """The median rule, also with lower quantiles: stop a run that is behind the earlier runs at the same step."""
    for quantile in (0.02, 0.05, 0.1, 0.25, 0.5):
        yield Trigger({}, curves.bests < np.quantile(curves.bests[:real], quantile, axis=0), 1)


def generalisation_loss(curves: Curves, real: int) -> Iterator[Trigger]:
    """Prechelt's GL, and his UP: worse than the best by a share, or worse than before in several strips in a row."""
    for share in (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2):
        yield Trigger({}, curves.bests - curves.values > share * np.abs(curves.bests), 1)
    for strip in (1, 2, 5):
        is_worse = np.zeros(curves.values.shape, bool)
        is_worse[:, strip:] = curves.values[:, strip:] < curves.values[:, :-strip]
        in_a_row = is_worse
        for _ in range(4):
            yield Trigger({}, in_a_row, 2)
            in_a_row = is_worse & np.pad(in_a_row, [(0, 0), (strip, 0)])[:, :-strip]


METHODS: dict[str, Method] = {
    "the best plain patience": partial(by_plain_grid, True),
    "a plain grid": partial(by_plain_grid, False),
    "tune": by_tune,
    "tune without target": partial(by_search, [stalls]),
    "tune with extrapolation": partial(by_search, [*FAMILIES, extrapolation]),
    "tune with the median rule": partial(by_search, [*FAMILIES, trailing]),
    "tune with Prechelt's criteria": partial(by_search, [*FAMILIES, generalisation_loss]),
    "knowing each curve in advance": in_advance,
}


def judged(method: Method, runs: list[Curve], mode: str, seed: int) -> tuple[float, float]:
    """The share of training that is used on the runs of one split that the method has not seen, and their regret."""
    order = np.random.default_rng(seed).permutation(len(runs))
    known, new = ([runs[index] for index in part] for part in (order[:TUNED_ON], order[TUNED_ON:][:JUDGED_ON]))
    curves = Curves(new, selection := MetricSelection("value", mode=mode))
    at = np.arange(len(new)), method(known, new, selection)
    return curves.shares[at].mean(), curves.losses[at].mean() / abs(np.median(curves.bests[:, -1]))


def seconds_to_tune() -> float:
    """On 50 noisy runs of 500 evaluations."""
    rng = np.random.default_rng(0)
    runs = 1 + np.exp(-np.arange(500) / rng.uniform(30, 90, (50, 1))) + rng.normal(0, 0.01, (50, 500))
    began = time.perf_counter()
    tune(runs, "loss", mode="min")
    return time.perf_counter() - began


if __name__ == "__main__":
    print(f"Tuning on 50 runs of 500 evaluations takes {np.median([seconds_to_tune() for _ in range(5)]):.1f} s")
    if not FOLDER.is_dir():
        print(f"The rest is skipped: there is no {FOLDER}; set SHARED_DATA to the folder that holds it")
        sys.exit()
    families = {name: read_family(name) for name in MODES}
    print(f"Share of training used, and mean regret (in the worst split), for {', '.join(MODES)}")
    for label, method in METHODS.items():
        results = np.array(
            [[judged(method, families[name], mode, seed) for seed in range(SPLITS)] for name, mode in MODES.items()]
        )
        cells = [
            f"{used.mean():.3f}  {regrets.mean():.2%} ({regrets.max():.1%})"
            for used, regrets in results.transpose(0, 2, 1)
        ]
        print(f"  {label:<30} mean {results[..., 0].mean():.3f}   {'   '.join(cells)}", flush=True)
