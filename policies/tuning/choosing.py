"""Choosing a rule by some of the runs: the safest of the cheapest that stay within a budget of regret."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .curves import Flags, Floats, Indices
from .search import NEVER, Rule, Search

_NEAR_EQUAL = 0.005
"""Rules whose shares of the training differ by less than this count as equally cheap."""
_MARGIN = 0.5
"""In standard errors. The cheapest of many rules has had luck on the runs that chose it."""
_RISK_PER_SETTING = 0.02
"""As a share of the regret that is allowed, so that a setting has to earn its place."""


class _Scores(NamedTuple):
    """A row per rule. `costs` and `regrets` have a column per group of runs; a regret includes the margin."""

    triggers: Indices
    limits: Indices
    costs: Floats
    regrets: Floats
    slow_regrets: Floats


def choose(search: Search, groups: Flags, budgets: Sequence[float]) -> list[list[Rule]]:
    """A rule for each group of runs and each budget. A group is a row of `groups`, with a flag for each run."""
    on_divergence = _divergence_is_final(search)
    scores = _score(search, groups, max(budgets), on_divergence=on_divergence)
    settings = search.settings[scores.triggers] + (scores.limits > 0)

    def safest(group: int, budget: float) -> Rule:
        cost = np.where(scores.regrets[:, group] <= budget, scores.costs[:, group], np.inf)
        near = np.flatnonzero(np.isfinite(cost) & (cost <= cost.min(initial=np.inf) + _NEAR_EQUAL))
        if not len(near):
            return NEVER
        # As if one more run had been there, and had been a slow starter.
        risk = scores.regrets[near, group] + scores.slow_regrets[near] / (groups[group].sum() + 1)
        risk += _RISK_PER_SETTING * budget * settings[near]
        chosen = near[np.lexsort([cost[near], settings[near], risk])[0]]
        return Rule(int(scores.triggers[chosen]), int(scores.limits[chosen]), on_divergence)

    return [[safest(group, budget) for budget in budgets] for group in range(len(groups))]


def _divergence_is_final(search: Search) -> bool:
    """Whether runs have gone to NaN and none has gained after that, so that it is free to stop there."""
    rows, at = np.arange(search.count), search.divergences[: search.count]
    return bool((at < search.curves.last[rows]).any() and not search.curves.losses[rows, at].any())


def _score(search: Search, groups: Flags, budget: float, *, on_divergence: bool) -> _Scores:
    """Of the rules that are within `budget` for some group. In float32, since memory traffic is the cost here."""
    real, rows, sizes = slice(search.count), np.arange(search.slow.stop), groups.sum(axis=1)
    weights = np.transpose(groups / sizes[:, None]).astype(np.float32)
    scales = np.array([search.scale(group) or np.inf for group in groups])
    shares, losses = search.curves.shares.astype(np.float32), (search.curves.losses / scales.min()).astype(np.float32)
    stops = np.minimum(search.trigger_stops, search.divergences) if on_divergence else search.trigger_stops
    stops = stops[:, rows]
    trigger_shares, trigger_losses = shares[rows, stops], losses[rows, stops]
    found: list[_Scores] = []
    for index, limit in enumerate(search.limit_stops[:, rows]):
        # A trigger that this limit hides in every run is no rule of its own.
        triggers = np.flatnonzero((stops[:, real] < limit[real]).any(axis=1) | (search.settings == 0))
        used = np.minimum(trigger_shares[triggers, real], shares[rows, limit][real])
        lost = np.maximum(trigger_losses[triggers], losses[rows, limit])
        mean = lost[:, real] @ weights
        variance = np.maximum(np.square(lost[:, real]) @ weights - np.square(mean), 0)
        regrets = (mean + _MARGIN * np.sqrt(variance / np.maximum(sizes - 1, 1))) * (scales.min() / scales)
        keep = regrets.min(axis=1) <= budget
        slow_regrets = lost[keep, search.slow].mean(axis=1)
        found.append(
            _Scores(
                triggers[keep], np.full_like(triggers[keep], index), used[keep] @ weights, regrets[keep], slow_regrets
            )
        )
    return _Scores(*(np.concatenate(parts) for parts in zip(*found, strict=True)))
