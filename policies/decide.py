"""What happens after a step. A run, its ranks, the frameworks, `replay`, `watch` and `check` all ask here.

These functions only answer. Saving, deleting and ending the loop are up to the caller.
"""

from typing import NamedTuple

from ..trackers.events import DIVERGENCE
from ..trackers.journal.state import RunState
from .base import Stop, highest_priority_stop
from .policy_set import NO_STEPS, PolicySet


class Decision(NamedTuple):
    """Whether to `save` a checkpoint of the step, and the `stop` if training ends there."""

    save: bool
    stop: Stop | None


class Jumps:
    """Tells which steps a loop has jumped over. With two optimizers, Lightning skips every other one."""

    def __init__(self, steps_done: int = 0) -> None:
        self._latest = steps_done or None
        self._skipped = NO_STEPS

    def skipped_before(self, step: int) -> range:
        """The steps between `step` and the last other one that was asked about."""
        if step != self._latest:
            self._skipped = NO_STEPS if self._latest is None else range(self._latest + 1, step)
            self._latest = step
        return self._skipped


def decide(
    policies: PolicySet, step: int, *, final: bool = False, known_stop: Stop | None = None, skipped: range = NO_STEPS
) -> Decision:
    """Decide on `step`, whose values have been logged. `final` says that the loop has no further step.

    A step is saved if a schedule says so, or if training ends there. But weights that have diverged are never saved:
    as the newest checkpoint, they would push the last good one out. `known_stop` is a reason to stop that comes from
    elsewhere, such as a request or another rank. With it, the stoppers are not asked.

    `skipped` are the steps that the loop has jumped over. A save that was due at one of them is due now.
    """
    is_due = policies.checkpoints is not None and policies.checkpoints.is_due(step, skipped)
    stop = known_stop or find_stop(policies, step)
    is_last = final or stop is not None
    divergence = _divergence(policies, step) if is_due or is_last else None
    if divergence is not None:
        # At the last step a divergence cannot wait for its `check_every`, and is the real reason for the stop.
        return Decision(False, divergence if is_last else None)
    saves_the_end = policies.checkpoints is not None and is_last and (stop is None or stop.reason != DIVERGENCE)
    return Decision(is_due or saves_the_end, stop)


def find_stop(policies: PolicySet, step: int | None, latest_step: int = 0) -> Stop | None:
    """The half of :func:`decide` that `run.should_stop` asks.

    Without `step`, a stopper answers for the latest value of its metric, and one that has no metric for `latest_step`.
    """
    if policies.monitor_view is not None:
        policies.monitor_view.expect_metric(step)
    stops: list[Stop] = []
    for stopper, has_metric in policies.stoppers_with_metric:
        if stop := stopper(step if has_metric or step is not None else latest_step):
            stops.append(stop)
    return highest_priority_stop(stops) if stops else None


def is_save_due(policies: PolicySet, step: int, skipped: range = NO_STEPS) -> bool:
    """The half of :func:`decide` that `run.checkpoint` asks: whether to save `step` if training goes on after it."""
    rules = policies.checkpoints
    return rules is not None and rules.is_due(step, skipped) and _divergence(policies, step) is None


def has_baseline(policies: PolicySet) -> bool:
    """Whether the model was evaluated before training. Then step 0 is decided on too, since it may never be beaten."""
    return policies.monitor_view is not None and policies.monitor_view.value_at(0) is not None


def inherited_stop(policies: PolicySet, state: RunState) -> Stop | None:
    """The stop of a run that diverged and was requeued. It holds for as long as the config stops on divergence."""
    diverged = state.inherited_divergence
    return Stop(diverged.step, diverged.reason, diverged.message) if diverged and policies.divergence_checks else None


def _divergence(policies: PolicySet, step: int) -> Stop | None:
    return highest_priority_stop(check(step) for check in policies.divergence_checks)
