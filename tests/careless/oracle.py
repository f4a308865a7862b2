"""What a run should have decided, worked out from the manual's rules and without any of the library's code."""

import math
from typing import NamedTuple


class WrongResultError(AssertionError):
    """`kind` says which promise is broken."""

    def __init__(self, kind, details=""):
        super().__init__(f"{kind}: {details}")
        self.kind = kind


def require(condition, kind, details=""):
    if not condition:
        raise WrongResultError(kind, details)


class Score(NamedTuple):
    step: int
    value: float
    weights: int
    is_step_known: bool = True
    """False if the script has not ended the step, so that the run has to make up its number."""


class Oracle:
    """Holds the scores that count, as a history.

    Where the rules leave open whether a value counts, it holds a history for each answer. What the run then does
    narrows them down, and must always agree with one of them.
    """

    def __init__(self, script):
        self.histories = [()]
        self._script = script
        self._sign = 1 if script.mode == "min" else -1

    def count(self, score):
        self.histories = [_with(history, score) for history in self.histories]

    def may_count(self, score):
        self.histories = list(dict.fromkeys(self.histories + [_with(history, score) for history in self.histories]))

    def drop_from(self, step):
        """The steps from `step` on are trained again."""
        self._keep(lambda score, _: score.step < step or not score.is_step_known)

    def drop_lost_bests(self, kept_steps):
        """A value whose checkpoint was deleted while it was not the best must not become the best."""

        def stays(score, history):
            best = self.best([each for each in history if each.step in kept_steps or not each.is_step_known])
            rivals = [each for each in history if each in (score, best)]
            return score == best or self.best(rivals) != score

        self._keep(stays)

    def _keep(self, stays):
        self.histories = [tuple(score for score in history if stays(score, history)) for history in self.histories]

    def may_drop_unended(self, step, but):
        """The run has had to guess the number of a step that was left, so `step` may be that one again."""
        before = self.histories
        self._keep(lambda score, _: score.is_step_known or score.step < step or score.weights == but)
        self.histories = list(dict.fromkeys(before + self.histories))

    def narrow(self, agrees, kind, details):
        left = [history for history in self.histories if agrees(history)]
        require(left, kind, f"{details}, after {' or '.join(str([each[:3] for each in h]) for h in self.histories)}")
        self.histories = left

    def best(self, history):
        finite = [score for score in history if math.isfinite(score.value)]
        return min(finite, key=lambda score: self._sign * score.value, default=None)

    def may_be_best(self, score):
        return any(self.best(_with(history, score)) == score for history in self.histories)

    def is_as_good(self, score, other):
        return score is not None and self._sign * score.value <= self._sign * other.value

    def reason_to_stop(self, history):
        script, best = self._script, self.best(history)
        if script.divergence and any(math.isnan(score.value) for score in history):
            return "divergence"
        stalled = len(history) if best is None else len(history) - 1 - history.index(best)
        return "early_stopping" if script.patience and stalled >= script.patience else None

    def check_best(self, point):
        def agrees(history):
            best = self.best(history)
            if best is None or point is None:
                return best is point
            return best.value == point.value and (best.step == point.step or not best.is_step_known)

        self.narrow(agrees, "run.best is not the best value", point)

    def check_stop(self, stop, step):
        reason = stop and stop.reason
        self.narrow(lambda history: self.reason_to_stop(history) == reason, "wrong stop", f"{stop} at step {step}")


def _with(history, score):
    def is_replaced(each):
        return each.step == score.step and (each.is_step_known or each.weights == score.weights)

    return (*(each for each in history if not is_replaced(each)), score)
