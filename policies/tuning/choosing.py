"""Choosing a rule by some of the runs: the safest of the cheapest that stay within a budget of regret."""

from collections.abc import Iterator, Sequence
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
_RENUMBERED_FACTOR = 2
"""A limit that comes one step early may cost this much more, but must not fall short of a drop of the learning rate."""
_LARGEST_REGRET = 1e9
"""Its square still fits a float32."""
_TRIGGERS_AT_ONCE = 4096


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
    triggers = np.arange(len(search.settings))
    batches = (triggers[start : start + _TRIGGERS_AT_ONCE] for start in range(0, len(triggers), _TRIGGERS_AT_ONCE))
    found = [
        part for batch in batches for part in _score(search, batch, groups, max(budgets), on_divergence=on_divergence)
    ]
    # By column, since each group's are read again for each budget.
    scores = _Scores(*(np.asfortranarray(np.concatenate(parts)) for parts in zip(*found, strict=True)))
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


def _score(
    search: Search, triggers: Indices, groups: Flags, budget: float, *, on_divergence: bool
) -> Iterator[_Scores]:
    """Of the rules that are within `budget` for some group. In float32, since memory traffic is the cost here."""
    real, rows, sizes = slice(search.count), np.arange(search.renumbered.stop), groups.sum(axis=1)
    weights = np.transpose(groups / sizes[:, None]).astype(np.float32)
    shares = search.curves.shares.astype(np.float32)
    losses = (np.minimum(search.curves.losses, _LARGEST_REGRET * search.scale) / search.scale).astype(np.float32)
    stops = search.trigger_stops[triggers, : len(rows)]
    stops = np.minimum(stops, search.divergences[rows]) if on_divergence else stops
    trigger_shares, trigger_losses = shares[rows, stops], losses[rows, stops]
    for index, limit in enumerate(search.limit_stops[:, rows]):
        # A trigger that this limit hides in every run is no rule of its own.
        own = np.flatnonzero((stops[:, real] < limit[real]).any(axis=1) | (triggers == 0))
        used = np.minimum(trigger_shares[own, real], shares[rows, limit][real])
        lost = np.maximum(trigger_losses[own], losses[rows, limit])
        mean = lost[:, real] @ weights
        variance = np.maximum(np.square(lost[:, real]) @ weights - np.square(mean), 0)
        regrets = mean + _MARGIN * np.sqrt(variance / np.maximum(sizes - 1, 1))
        regrets = np.maximum(regrets, lost[:, search.noisy] @ weights)
        # Conformal risk control: as if there had been one more run, and it had been the latest to take off.
        regrets += np.maximum(lost[:, search.late].mean(axis=1, keepdims=True) - mean, 0) / (sizes + 1)
        if (renumbered := lost[:, search.renumbered]).size:
            regrets = np.maximum(regrets, renumbered @ weights / _RENUMBERED_FACTOR)
        keep = regrets.min(axis=1) <= budget
        kept, slow_regrets = triggers[own[keep]], lost[keep, search.slow].mean(axis=1)
        yield _Scores(kept, np.full_like(kept, index), used[keep] @ weights, regrets[keep], slow_regrets)
