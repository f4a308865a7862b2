"""Choosing the safest of the cheapest rules within a budget of regret, and judging that on runs it has not seen.

A rule is within a budget if its mean regret plus a margin is, also with one more run that takes off later than all that
were seen, as in conformal risk control. Of the rules that are about as cheap, the safest wins: the one with the least
regret, the fewest settings, and the least loss on slow starters.

The choice is repeated without each tenth of the runs, and tried on that tenth. The budget is tightened until this
held-out regret is within the limit, so the outcomes that are printed are optimistic. Their intervals are a Bayesian
bootstrap. That of the regret also holds one run that was not seen, and allows for a smaller median best.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .inputs import Expectation, TuningError
from .search import NEVER, Flags, Floats, Indices, Rule, Search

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

_FOLDS = 10
_AROUND = (0.25, 0.5, 1.0, 2.0, 4.0)
_TIGHTER = (1.0, 0.9, 0.8, 0.7, 0.6)
_RESAMPLES = 2000
_TAIL = 0.05
_BEYOND_THE_WORST = 2
"""The run that was not seen may lose so many times as much as the worst that was."""
_MEDIANS_REACH = 0.82
"""Nine times in ten, the true median lies within this share of the runs, over the root of their number."""
_MOST_DOUBT = 100


class Judge:
    """Repeats the search without each tenth of the runs, and tries what it chooses on that tenth."""

    def __init__(self, search: Search, max_regret: float) -> None:
        self._search = search
        self.limits = sorted({limit for factor in _AROUND if (limit := max_regret * factor) < 1})
        self._budgets = sorted(
            {0.0, *(limit * factor for limit in [*self.limits, max_regret / 8] for factor in _TIGHTER)}, reverse=True
        )
        # Shuffled, since logs often come sorted by a hyperparameter. Seeded, so that the answer is repeatable.
        self._folds = np.random.default_rng(0).permutation(search.count) % min(_FOLDS, search.count)
        groups = np.array([self._folds != fold for fold in range(-1, self._folds.max() + 1)])
        if not search.scale:
            raise TuningError("the median best is 0, and a regret is a share of that; tune on another metric")
        self._chosen, *self._chosen_without = _choose(search, groups, self._budgets)

    def within(self, limit: float) -> tuple[Rule, Expectation]:
        """The rule for the largest budget at which the held-out regret is within `limit`; at worst, not to stop."""
        for index, budget in enumerate(self._budgets):
            if budget <= limit and self._chosen[index] != NEVER:
                shares, regrets = self._held_out([rules[index] for rules in self._chosen_without])
                if regrets.mean() <= limit:
                    return self._expect(self._chosen[index], limit, shares, regrets)
        return self._expect(NEVER, limit, np.ones(self._search.count), np.zeros(self._search.count))

    def _held_out(self, rules: Sequence[Rule]) -> tuple[Floats, Floats]:
        outcomes = np.array([self._search.outcome(rule) for rule in rules])
        shares, losses = np.transpose(outcomes[self._folds, :, np.arange(self._search.count)])
        return shares, losses / self._search.scale

    def _expect(self, rule: Rule, limit: float, shares: Floats, regrets: Floats) -> tuple[Rule, Expectation]:
        # With few runs, the rules that were chosen without some may differ much from this one.
        own = self._search.outcome(rule)[1][: len(shares)] / self._search.scale
        worst = max(float(regrets.max()), float(own.max()))
        unseen = max(self._search.regret_of_later_take_off(rule), _BEYOND_THE_WORST * worst)
        # A Bayesian bootstrap, with one more run: at best it loses nothing, and at worst more than any that was seen.
        weights = np.random.default_rng(0).dirichlet(np.ones(len(shares) + 1), _RESAMPLES)
        saved = np.quantile(weights @ np.append(1 - shares, 1 - shares.mean()), [_TAIL, 1 - _TAIL]).tolist()
        lowest = float(np.quantile(weights @ np.append(min(regrets, own, key=np.mean), 0), _TAIL))
        highest = float(np.quantile(weights @ np.append(regrets, unseen), 1 - _TAIL))
        regret = lowest, highest * self._doubt_in_the_scale()
        return rule, Expectation(
            max_regret=limit,
            stop=self._search.entries(rule),
            training_saved=float(1 - shares.mean()),
            training_saved_interval=(saved[0], saved[1]),
            mean_regret=float(regrets.mean()),
            mean_regret_interval=regret,
            worst_regret=worst,
        )

    def _doubt_in_the_scale(self) -> float:
        """How many times smaller the median best of other runs may be. That is much if about half of them fail."""
        search = self._search
        reach = min(_MEDIANS_REACH / search.count**0.5, 0.5)
        ends = np.abs(np.quantile(search.curves.bests[: search.count, -1], [0.5 - reach, 0.5 + reach]))
        return search.scale / min(max(float(ends.min()), search.scale / _MOST_DOUBT), search.scale)


class _Scores(NamedTuple):
    """A row per rule. `costs` and `regrets` have a column per group of runs; a regret includes the margin."""

    triggers: Indices
    limits: Indices
    costs: Floats
    regrets: Floats
    slow_regrets: Floats


def _choose(search: Search, groups: Flags, budgets: Sequence[float]) -> list[list[Rule]]:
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
    rows = np.arange(search.count)
    at = search.divergences[: search.count]
    return bool((at < search.curves.last[rows]).any() and not search.curves.losses[rows, at].any())


def _score(
    search: Search, triggers: Indices, groups: Flags, budget: float, *, on_divergence: bool
) -> Iterator[_Scores]:
    """Of the rules that are within `budget` for some group. In float32, since memory traffic is the cost here."""
    real = slice(search.count)
    rows = np.arange(search.renumbered.stop)
    sizes = groups.sum(axis=1)
    weights = np.transpose(groups / sizes[:, None]).astype(np.float32)
    shares = search.curves.shares.astype(np.float32)
    losses = (np.minimum(search.curves.losses, _LARGEST_REGRET * search.scale) / search.scale).astype(np.float32)
    stops = search.trigger_stops[triggers, : len(rows)]
    stops = np.minimum(stops, search.divergences[rows]) if on_divergence else stops
    trigger_shares = shares[rows, stops]
    trigger_losses = losses[rows, stops]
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
        renumbered = lost[:, search.renumbered]
        if renumbered.size:
            regrets = np.maximum(regrets, renumbered @ weights / _RENUMBERED_FACTOR)
        keep = regrets.min(axis=1) <= budget
        kept = triggers[own[keep]]
        slow_regrets = lost[keep, search.slow].mean(axis=1)
        yield _Scores(kept, np.full_like(kept, index), used[keep] @ weights, regrets[keep], slow_regrets)
