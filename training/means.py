"""Logging the mean of values over the ranks."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ..trackers.base import ResultTracker
from ..trackers.values import refusal, to_metrics
from .ranks import Ranks


def log_rank_means(
    tracker: ResultTracker, ranks: Ranks, metrics: Mapping[str, Any], step: int | None, prefix: str | None
) -> None:
    """Log each key's mean over the ranks that have it. What is no number is refused afterwards, on its own rank."""
    values, refused = to_metrics(metrics, prefix)
    by_key: dict[str, list[float]] = defaultdict(list)
    for of_rank in ranks.exchange("logging means", lambda: dict(values)):
        for key, value in of_rank.items():
            by_key[key].append(value)
    tracker.log_metrics({key: sum(of_key) / len(of_key) for key, of_key in by_key.items()}, step)
    if refused:
        raise refusal(refused)
