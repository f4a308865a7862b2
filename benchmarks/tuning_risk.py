"""Whether `tune` keeps its regret, and whether its interval holds it, on runs that it has not seen.

The real curves are in the folders `curves` (Baker et al., 2018) and `sweeps` (TaskSet, Metz et al., 2020) of
SHARED_DATA. The synthetic ones have late starters.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from sweeps import SHARED, read_family

from resultbus.listeners import MetricSelection
from resultbus.policies.tuning.choosing import Judge
from resultbus.policies.tuning.inputs import Curve, fit_to_tune_on
from resultbus.policies.tuning.search import Curves, Search, misses_in_a_row

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.families import TAKE_OFFS, late_starters

TUNED_ON, SPLITS, MAX_REGRET = 50, 20, 0.01


def outcome(rows: np.ndarray, mode: str, seed: int) -> tuple[float, float, bool]:
    """On all the other runs: the share of training used, the regret, and whether the interval holds that."""
    runs = [Curve("", range(1, len(row) + 1), row.tolist()) for row in np.random.default_rng(seed).permutation(rows)]
    selection = MetricSelection("value", mode=mode)
    tuned_on = fit_to_tune_on(runs[:TUNED_ON], selection)[0]
    search = Search(tuned_on, selection)
    rule, expected = Judge(search, MAX_REGRET).within(MAX_REGRET)
    known = slice(search.count)
    assert (stops_of(expected.stop, Curves(tuned_on, selection)) == search.stops(rule)[known]).all()
    new = Curves(runs[TUNED_ON:], selection)
    at = np.arange(len(new.runs)), stops_of(expected.stop, new)
    regret = new.losses[at].mean() / abs(np.median(new.bests[:, -1]))
    return new.shares[at].mean(), regret, expected.mean_regret_interval[0] <= regret <= expected.mean_regret_interval[1]


def stops_of(entries: list[dict], curves: Curves) -> np.ndarray:
    """The evaluation at which a `stop` of `tune` ends each run. Policy objects would take a hundred times as long."""
    steps = np.arange(1, curves.values.shape[1] + 1)

    def fires(entry: dict) -> np.ndarray:
        match entry["type"]:
            case "max_steps":
                flags = steps >= entry["steps"]
            case "divergence":
                flags = np.isnan(curves.values)
            case "target":
                flags = curves.bests >= curves.sign * entry["value"]
            case "all":
                flags = np.logical_and.reduce([fires(each) for each in entry["of"]])
            case _:
                values = curves.smoothed(entry["monitor"]["smooth"]) if "monitor" in entry else curves.values
                flags = misses_in_a_row(values, [entry])[0] >= entry["patience"]
        return flags & (steps >= entry.get("min_steps", 0))

    stopped = np.zeros(curves.values.shape, bool) | (steps == steps[-1])
    for entry in entries:
        stopped |= fires(entry)
    return stopped.argmax(axis=1)


def families() -> dict[str, tuple[np.ndarray, str]]:
    """Each with its mode."""
    found = {
        f"take-offs {kind}, {failing:.0%} fail": (late_starters(kind, 974, failing), "max")
        for kind, failing in [*((kind, 0.3) for kind in TAKE_OFFS), ("thinning out", 0.6)]
    }
    for path in (path for folder in ("curves", "sweeps") for path in sorted((SHARED / folder).glob("*.csv"))):
        rows, mode = read_family(path)
        found[path.stem] = np.array([row for row in rows if np.isfinite(row).any()]), mode
    return found


if __name__ == "__main__":
    print(f"{'':<42}{'used':>6} {'regret':>8} {'worst split':>12} {'covered':>8}")
    with ProcessPoolExecutor(2) as pool:
        for name, (rows, mode) in families().items():
            used, regrets, covered = np.transpose([*pool.map(outcome, [rows] * SPLITS, [mode] * SPLITS, range(SPLITS))])
            figures = f"{used.mean():6.3f} {regrets.mean():8.2%} {regrets.max():12.2%} {covered.mean():8.0%}"
            print(f"{name:<42}{figures}", flush=True)
