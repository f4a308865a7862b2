"""What the default checkpoints add to a fit of XGBoost or LightGBM on small data, where each round is the best so far.

The time is that of the library's `train` with the run's callback, the last save included.
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import lightgbm
import numpy as np
import xgboost
from rounds import in_rounds, print_table

from resultbus.training import start

ROUNDS, FEATURES = 300, 20


def with_xgboost(inputs: Any, callback: Any, *, drops_trees: bool) -> Callable[[], object]:
    """A fit that is ready to run."""
    data = xgboost.DMatrix(inputs, inputs.sum(axis=1))
    settings = {"nthread": 1, "eta": 0.01} | ({"booster": "dart", "rate_drop": 0.1} if drops_trees else {})
    return partial(xgboost.train, settings, data, ROUNDS, evals=[(data, "val")], verbose_eval=0, callbacks=[callback])


def with_lightgbm(inputs: Any, callback: Any, *, drops_trees: bool) -> Callable[[], object]:
    """The same for LightGBM."""
    data = lightgbm.Dataset(inputs, inputs.sum(axis=1))
    settings = {"n_jobs": 1, "eta": 0.01, "metric": "rmse", "verbose": -1}
    settings["boosting"] = "dart" if drops_trees else "gbdt"
    validation = [data.create_valid(inputs, inputs.sum(axis=1))]
    return partial(lightgbm.train, settings, data, ROUNDS, validation, ["val"], callbacks=[callback])


def seconds_of(name: str, rows: int, saves: bool, *, drops_trees: bool) -> float:
    """Those of one fit."""
    config = {"trackers": [], "checkpoints": saves, "monitor": {"metric": "val/rmse", "mode": "min"}}
    inputs = np.random.default_rng(0).normal(size=(rows, FEATURES))
    with tempfile.TemporaryDirectory() as folder, start(config | {"dir": folder}) as run:
        prepare = with_xgboost if name == "xgboost" else with_lightgbm
        fit = prepare(inputs, run.callback(name), drops_trees=drops_trees)
        began = time.perf_counter()
        fit()
        return time.perf_counter() - began


if __name__ == "__main__":
    for name in ("xgboost", "lightgbm"):
        for rows, drops_trees in [(400, False), (2000, False), (400, True)]:
            measure = partial(seconds_of, name, rows, drops_trees=drops_trees)
            rounds = in_rounds({"no checkpoints": False, "the default": True}, measure, 3 if drops_trees else 15)
            print_table(f"{name}{', dart' * drops_trees}, {rows} rows", rounds, "no checkpoints")
