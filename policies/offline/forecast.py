"""What a run's checkpoint rules will do, as far as that is known before anything is logged."""

from dataclasses import dataclass, replace

from ..base import CheckpointKeeper, CheckpointSchedule, Stopper, call, listeners_of
from ..decide import decide
from ..keepers import UnionCheckpointKeeper
from ..policy_set import CheckpointRules, PolicySet
from ..schedules import UnionCheckpointSchedule


@dataclass(frozen=True)
class Forecast:
    """The checkpoints that step numbers alone decide on, and in words those that depend on the log or the clock."""

    last_step: int
    written: list[int]
    kept: list[int]
    also_written: list[str]
    also_kept: list[str]


def forecast(policies: PolicySet, rules: CheckpointRules, steps: int) -> Forecast:
    """The checkpoints of a loop of `steps` steps, or of fewer if a stopper has a step limit."""
    limits = [call(Stopper.step_limit, stopper) for stopper in policies.stoppers]
    last = min(limit for limit in [steps, *limits] if limit is not None)
    schedules = [(schedule, call(CheckpointSchedule.in_words, schedule)) for schedule in rules.schedule.alternatives()]
    by_step = replace(
        rules,
        schedule=UnionCheckpointSchedule([schedule for schedule, words in schedules if words is None]),
        keeper=UnionCheckpointKeeper([keeper for keeper in rules.keeper.alternatives() if not listeners_of([keeper])]),
        pending=0,
    )
    foreseeable = PolicySet(checkpoints=by_step)
    written = [step for step in range(1, last + 1) if decide(foreseeable, step, final=step == last).save]
    # What a keeper of step numbers has let go it never wants back, so asking once gives what asking each time would.
    kept = sorted(by_step.steps_to_keep(written, None)) if written else []
    return Forecast(last, written, kept, [words for _, words in schedules if words], _kept_by_score(policies, rules))


def _kept_by_score(policies: PolicySet, rules: CheckpointRules) -> list[str]:
    counts = {policies.monitor.key: 1} if policies.monitor else {}
    for keeper in rules.keeper.alternatives():
        if isinstance(keeper, CheckpointKeeper) and keeper.keeps_best:
            for key in (listener.selection.key for listener in listeners_of([keeper])):
                counts[key] = max(keeper.keeps_best, counts.get(key, 0))
    kept = [f"the best by {key}" if count == 1 else f"the best {count} by {key}" for key, count in counts.items()]
    if rules.pending:
        kept.append(f"the newest {rules.pending} without a score")
    return kept
