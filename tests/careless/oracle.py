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


class Course(NamedTuple):
    """What decides on a rollback, besides the scores. A job that resumes has that of its checkpoint."""

    rollback_steps: tuple[int, ...] = ()
    """Those that have not been trained again."""
    has_nan: bool = False
    """Whether a training loss has been NaN since the last rollback."""
    has_target: bool = False
    """Whether a step has ended before that, so that there has to be a checkpoint to go back to."""

    @property
    def attempts(self):
        return len(self.rollback_steps)


class Oracle:
    """Holds the scores that count, as a history.

    Where the rules leave open whether a value counts, it holds a history for each answer. What the run then does
    narrows them down, and must always agree with one of them.
    """

    def __init__(self, script):
        self.histories = [()]
        self.course = Course()
        self._script = script
        self._sign = 1 if script.mode == "min" else -1

    def count(self, score):
        self.histories = [_with(history, score) for history in self.histories]

    def may_count(self, score):
        self.histories = list(dict.fromkeys(self.histories + [_with(history, score) for history in self.histories]))

    def drop_from(self, step):
        """The steps from `step` on are trained again."""
        self._keep(lambda score, _: score.step < step or not score.is_step_known)

    def note(self, **changes):
        self.course = self.course._replace(**changes)

    def step_back(self, step):
        """A loop of one's own trains `step` again. The steps that it replaces give their attempts back."""
        self.drop_from(step)
        self.note(rollback_steps=tuple(at for at in self.course.rollback_steps if at < step), has_target=False)

    def roll_back(self, step, attempt, target, weights, kept_steps):
        """The run has loaded `weights` from its checkpoint of step `target`. It had those of `kept_steps`."""
        course = self.course
        require(attempt == course.attempts + 1 <= self._script.attempts, "wrong attempt", f"{attempt} after {course}")
        if self._script.recovers_from_nan:
            require(course.has_nan, "a rollback without cause", step)
        else:
            self.narrow(self._has_stalled, "a rollback without cause", step)
            self.narrow(
                lambda history: self.best(history) is None or self.best(history).weights == weights,
                "a plateau does not lead back to the best",
                weights,
            )

        def what_stays(history):
            best = self.best([each for each in history if each.step in kept_steps or not each.is_step_known])
            up_to_best = history[: history.index(best) + 1] if best else ()
            return tuple(each for each in history if each.step <= target or each in up_to_best)

        self.histories = [what_stays(history) for history in self.histories]
        self.note(rollback_steps=(*course.rollback_steps, step), has_nan=False)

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
        if self._script.divergence and any(math.isnan(score.value) for score in history):
            return "divergence"
        return "early_stopping" if self._has_stalled(history) else None

    def _has_stalled(self, history):
        best, patience = self.best(history), self._script.patience
        since_best = history if best is None else history[history.index(best) + 1 :]
        since = max(self.course.rollback_steps, default=-1)  # A rollback gives all the patience back.
        return bool(patience) and sum(score.step > since for score in since_best) >= patience

    def check_best(self, point):
        def agrees(history):
            best = self.best(history)
            if best is None or point is None:
                return best is point
            return best.value == point.value and (best.step == point.step or not best.is_step_known)

        self.narrow(agrees, "run.best is not the best value", point)

    def check_stop(self, stop, step):
        reason, script = stop and stop.reason, self._script
        has_attempt = self.course.attempts < script.attempts
        if stop and self.course.has_nan and reason in (script.recover, "divergence"):
            require(not (has_attempt and self.course.has_target), "a stop in the place of a rollback", stop)
            return
        if reason == "early_stopping" and script.recovers_from_plateau and has_attempt:
            self.narrow(lambda history: self.best(history) is None, "a stop in the place of a rollback", stop)
        self.narrow(lambda history: self.reason_to_stop(history) == reason, "wrong stop", f"{stop} at step {step}")


def _with(history, score):
    def is_replaced(each):
        return each.step == score.step and (each.is_step_known or each.weights == score.weights)

    return (*(each for each in history if not is_replaced(each)), score)
