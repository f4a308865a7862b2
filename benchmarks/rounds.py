"""Timing variants against each other on a machine whose speed drifts."""

import random
import statistics
from collections.abc import Callable, Mapping
from typing import TypeVar

V = TypeVar("V")
R = TypeVar("R")


def in_rounds(variants: Mapping[str, V], measure: Callable[[V], R], count: int) -> list[dict[str, R]]:
    """Measure every variant once per round, in a shuffled order, so that drift hits all of them alike."""
    rng = random.Random(0)
    rounds: list[dict[str, R]] = []
    for _ in range(count):
        results = {name: measure(variants[name]) for name in rng.sample(list(variants), len(variants))}
        rounds.append({name: results[name] for name in variants})
    return rounds


def print_table(title: str, rounds: list[dict[str, float]], peer: str) -> None:
    """Print each variant's median time, and the median and quartiles of its ratio to `peer` in the same round."""
    print(f"\n{title}")
    for name in rounds[0]:
        seconds = statistics.median(times[name] for times in rounds)
        low, ratio, high = statistics.quantiles(times[name] / times[peer] for times in rounds)
        spread = "" if name == peer else f"(quartiles {_factor(low)} to {_factor(high)})"
        print(f"  {name:<58} {seconds * 1e6:12,.1f} us   {_factor(ratio):>7}   {spread}", flush=True)


def _factor(ratio: float) -> str:
    return f"1/{1 / ratio:.1f}" if ratio < 0.5 else f"{ratio:.3f}x" if abs(ratio - 1) < 0.1 else f"{ratio:.2f}x"
