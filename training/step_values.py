"""What has been logged for the step under way, and whether that gives each deciding metric one value."""

import math
import sys
from array import array
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any

from ..common.errors import StepError
from ..listeners.selection import is_evaluation
from ..listeners.series import points_kept
from ..listeners.view import MetricView
from ..policies.base import listeners_of
from ..policies.decide import PolicySet
from ..trackers.base import ResultTracker
from ..trackers.events import FrozenDict, MetricsLogged, ValuesRecounted
from .checkpoints.averages import AveragesCheck


@dataclass
class _Logged:
    """One key's values since the last decision, with the step at which each was counted."""

    steps: "array[int]" = field(default_factory=partial(array, "q"))
    values: "array[float]" = field(default_factory=partial(array, "d"))
    is_step_omitted: bool = False
    """About the latest."""


class StepValues:
    """Follows the monitored keys on `tracker`, and sets right at which step their values count.

    `run.steps` and the frameworks name a step before it begins, so its values count there from the start. A loop of the
    user's own names it only at its end. `is_saved` says whether a step has a checkpoint.
    """

    def __init__(
        self, tracker: ResultTracker, policies: PolicySet, is_saved: Callable[[int], bool], items: Mapping[str, object]
    ) -> None:
        self.latest_log: MetricsLogged | None = None
        self.is_next_step_omitted = False
        self.is_listening = True
        self.replaceable_keys: set[str] = set()
        """Those that a framework logs. Each of its values is a whole one, so a later one takes the earlier's place."""
        self._tracker = tracker
        self._rules = policies.checkpoints
        self._is_saved = is_saved
        self._items = items
        self._deciding = {view.selection.key: view for view in policies.deciding_views}
        self._single_keys = {view.selection.key for view in policies.deciding_views if view.selection.reduce is None}
        triggers = listeners_of(policies.recovery.when if policies.recovery else [])
        self._dated_keys = policies.keys_judged_singly | {each.selection.key for each in triggers}
        """Those from which a stopper tells where trouble began. It has to name a step of the loop, and not a batch."""
        by_value = listeners_of(self._rules.schedules_by_value if self._rules else [])
        self._saving_keys = {listener.selection.key for listener in by_value}
        self._evaluation_keys = set(filter(is_evaluation, self._saving_keys & self._single_keys))
        self._updates = _UpdateWatch(items)
        self._scored_keys = {key for key in self._saving_keys if not key.lower().startswith("train")}
        self._averages = AveragesCheck(items, self._rules.named_items if self._rules else ())
        self._fresh: dict[str, _Logged] = {}
        self._step = -1
        self._of_step: dict[str, list[float]] = {}
        self._latest: dict[str, tuple[int, Sequence[float]]] = {}
        """For each key, the latest step before that one which has values, and those."""
        self._highest_steps: dict[str, int] = {}
        tracker.bus.subscribe(self._hear, MetricsLogged)

    @property
    def fresh_step(self) -> int | None:
        """The highest step at which a deciding key was logged since the last decision."""
        return max((max(self._fresh[key].steps) for key in self._fresh if key in self._deciding), default=None)

    def note_evaluation(self, keys: Iterable[str]) -> None:
        """Say that values of `keys` have been computed from the weights as they are now."""
        if not self._evaluation_keys.isdisjoint(keys):
            self._updates.begin()

    def forget(self) -> None:
        """Leave what has been logged so far as it is."""
        self._fresh = {}
        self._updates.end()

    def note_restore(self) -> None:
        """The weights have been replaced. A value that comes for the same step takes the place of the earlier ones."""
        self._leave_step()
        self.forget()

    def note_rollback(self, void_from: int) -> None:
        """Like :meth:`note_restore`. The values from step `void_from` on must never be counted again."""
        self.note_restore()
        self._latest = {}
        for key, view in self._deciding.items():
            steps, values = view.series.raw_points()
            if count := points_kept(steps, void_from):
                self._latest[key] = (steps[count - 1], [values[count - 1]])

    def close(self) -> None:
        self.is_listening = False
        self.forget()

    def gather(self, step: int) -> None:
        """Take what was logged in `step`, in a loop that had named it beforehand."""
        for key, logged in self._take_fresh(step).items():
            if key in self._deciding:
                values = [value for at, value in zip(logged.steps, logged.values, strict=True) if at == step]
                self._of_step.setdefault(key, []).extend(values)

    def assign(
        self, step: int, *, have_counted: bool, closed_steps: Collection[int], may_be_given: bool, is_strict: bool
    ) -> None:
        """Have what was logged since the last decision count at `step`, in a loop that names it only now.

        That holds for a value without a step, and for one that is charted further on, as by batch. One at an earlier
        step is about other weights. If those can no longer be saved as the best, it is taken back, and with `is_strict`
        this raises `StepError`. But at `closed_steps` it is only a baseline or a test score.

        Unless they `have_counted`, the values came while no loop ran. Omitted steps that count up to `step`
        `may_be_given` ones, in a script that logs at each step but asks only now and then.
        """
        step_before, values_before = self._step, self._of_step
        problems: list[str] = []
        for key, logged in self._take_fresh(step).items():
            if key in self._deciding and have_counted and len(logged.steps) == 1 and logged.steps[0] == step:
                self._of_step.setdefault(key, []).append(logged.values[0])  # The usual case.
                continue
            if key not in self._deciding:
                # Each of these is looked at, whatever its step. But one that goes back has not counted.
                steps = [self._highest_steps.get(key, 0), *logged.steps]
                if not have_counted or steps != sorted(steps):
                    self._recount(key, step, step, logged.values)
                elif key in self._dated_keys and (steps[-1] > step or (logged.is_step_omitted and steps[-1] < step)):
                    self._recount(key, step, min(step, max(steps[1], step_before + 1)), logged.values)
                self._highest_steps[key] = max(steps)
                continue
            past, current = _split(logged, step, closed_steps, may_be_given=may_be_given and key in self._single_keys)
            first_step = min([step, *(at for at, _ in current if have_counted)])
            # Before the first loop has begun, a reader of the journal takes a step's second value for a test score.
            is_doubtful = step_before < 0 and len(current) > 1
            must_recount = is_doubtful or not have_counted or any(at != step for at, _ in current)
            for at, value in past:
                kept = values_before.get(key, ()) if at == step_before else ()
                if _differ([*kept[-1:], value]) or self._is_lost_best(key, at, value):
                    if have_counted and (at >= step_before or self._deciding[key].value_at(at) == value):
                        self._recount(key, at, at, kept)
                        must_recount = True
                    if at not in closed_steps:
                        problems.append(_too_late(key, at, step))
                    break
            if current:
                new = [value for _, value in current]
                self._of_step.setdefault(key, []).extend(new)
                lowest = min(at for at, _ in current)
                if have_counted and not past and lowest > step and len(self._of_step[key]) > len(new):
                    self._recount(key, step, lowest, new)  # The step's earlier values are in their place already.
                elif must_recount:
                    self._recount(key, step, first_step, self._of_step[key])
        if problems and is_strict:
            raise StepError(problems[0])

    def was_trained_on(self) -> bool:
        """Whether the weights have been updated since they were evaluated. It is said once."""
        return self._updates.end()

    def require_one_each(self, step: int, *, was_trained_on: bool) -> None:
        """Raise `StepError` unless the weights of `step` have earned its values. Those at fault are taken back."""
        for key, values in self._of_step.items():
            if was_trained_on and values and key in self._evaluation_keys:
                problem = (
                    f"the model was updated after {key!r} was logged, so step {step} has other weights than those that "
                    "were scored; evaluate after the step's updates, or call run.end_step(step) right after evaluating"
                )
            elif len(values) > 1 and key in self._single_keys - self.replaceable_keys and _differ(values):
                problem = (
                    f"{key!r} has {len(values)} values in step {step}, and decisions need one. Give each batch's value "
                    "to run.average and end the step once, or give the monitor `reduce: mean` or `reduce: last`. "
                    "Log a baseline with step=0, and a test score under a key of its own"
                )
            elif not (values and key in self._scored_keys and (problem := self._averages.find_problem())):
                continue
            self.take_back([key], step)
            self.take_back_lost_bests()
            raise StepError(problem)

    def take_back(self, keys: Iterable[str], step: int) -> None:
        """Have the values that `keys` have at `step` no longer count."""
        for key in keys:
            if step == self._step and self._of_step.get(key):
                self._of_step[key] = []
                self._recount(key, step, step, ())

    def withdraw(self, step: int) -> None:
        """Undo what has just been logged for `step`, which is over. It has counted if no later step has a value."""
        for key, view in self._deciding.items():
            if key in self._fresh and step in self._fresh[key].steps and view.last and view.last.step == step:
                del self._fresh[key]
                at, values = self._latest.get(key, (-1, ()))
                self._recount(key, step, step, values if at == step else ())

    def drop_closing_scores(self, last_step: int) -> None:
        """Take back what was logged after `last_step` had ended, as a test score is, unless it names a later step."""
        awaits_scores = self._rules is not None and self._rules.pending
        for key, view in self._deciding.items():
            logged = self._fresh.get(key)
            if logged is None or not (logged.is_step_omitted or (max(logged.steps) <= last_step and not awaits_scores)):
                continue
            del self._fresh[key]
            if view.last is not None and view.last.step in logged.steps:
                at, values = self._step, self._of_step.get(key)
                if min(logged.steps) > self._step:
                    at, values = min(logged.steps), ()
                elif not values:
                    at, values = self._latest.get(key, (min(logged.steps), ()))
                self._recount(key, at, at, values)

    def take_back_lost_bests(self) -> None:
        """Take back the values without a checkpoint that have become the best, since better ones were taken back."""
        for key in self._saving_keys & self._deciding.keys():
            view = self._deciding[key]
            if view.best is None or not self._is_lost_best(key, *view.best):
                continue
            steps, values = view.series.raw_points()
            ranked = view.ranked(steps)
            lost = set(takewhile(lambda step: not self._is_saved(step), ranked))
            first = min(lost)
            self._recount(key, first, first, ())
            for step, value in zip(steps, values, strict=True):
                if step > first and step not in lost:
                    self._recount(key, step, step, [value])

    def take_back_unsaved_baseline(self) -> None:
        """If the first step has its value, do now what its end will, so that no stop rests on the baseline."""
        for key in self._saving_keys & self._deciding.keys() & self._fresh.keys():
            logged, baseline = self._fresh[key], self._deciding[key].value_at(0)
            later = [(step, value) for step, value in zip(logged.steps, logged.values, strict=True) if step]
            if baseline is not None and len(later) == 1 and self._is_lost_best(key, 0, baseline):
                [(step, value)] = later
                self._recount(key, step, 0, [value])

    def abandon(self, decided_step: int) -> ValuesRecounted | None:
        """Take back what came after the decision on `decided_step`. Returns how to undo that.

        A whole value stays if it was saved with its weights, and so does the score that a checkpoint was waiting for.
        """
        undone: dict[str, tuple[float, ...]] = {}
        step = self._step
        for key in self._deciding:
            logged = self._fresh.get(key, _Logged())
            fresh = [(at, value) for at, value in zip(logged.steps, logged.values, strict=True) if at >= decided_step]
            gathered = self._of_step.get(key, ())
            is_whole = key in self._single_keys and not fresh
            if gathered and self._step > decided_step and not (is_whole and self._is_saved(self._step)):
                fresh = [*((self._step, value) for value in gathered), *fresh]
                gathered = ()
            if fresh:
                step = min(at for at, _ in fresh)
                kept = gathered if step == self._step else ()
                is_awaited = step == decided_step and self._is_saved(step) and not kept
                if not is_awaited:
                    self._recount(key, step, step, kept)
                    undone[key] = (*kept, *(value for _, value in fresh))
        self._of_step = {}
        self.forget()
        return ValuesRecounted(step, step, FrozenDict(undone)) if undone else None

    def _hear(self, event: MetricsLogged) -> None:
        self.latest_log = event
        is_step_omitted, self.is_next_step_omitted = self.is_next_step_omitted, False
        metrics = event.metrics
        for key in self._tracker.thinning.monitored:
            if key in metrics and self.is_listening:
                logged = self._fresh.get(key)
                if logged is None:
                    logged = self._fresh[key] = _Logged()
                logged.steps.append(event.step if event.loop_step is None else event.loop_step)
                logged.values.append(metrics[key])
                logged.is_step_omitted = is_step_omitted
                if key in self._evaluation_keys:
                    self._updates.begin()

    def _take_fresh(self, step: int) -> dict[str, _Logged]:
        if step != self._step:
            self._leave_step()
            self._step = step
        with self._tracker.bus.lock:
            fresh, self._fresh = self._fresh, {}
        return fresh

    def _leave_step(self) -> None:
        self._latest |= {key: (self._step, values) for key, values in self._of_step.items() if values}
        self._of_step = {}

    def _is_lost_best(self, key: str, step: int, value: float) -> bool:
        if key not in self._saving_keys or not self._items or self._is_saved(step):
            return False
        if self._rules is not None and self._rules.pending:  # The user has said how long a checkpoint waits.
            return False
        # A baseline that the first step has beaten is the best again if that step is taken back.
        return step == 0 or _is_best(self._deciding[key], step, value)

    def _recount(self, key: str, step: int, first_step: int, values: Iterable[float]) -> None:
        self._tracker.emit(ValuesRecounted(step, first_step, FrozenDict({key: tuple(values)})))


class _UpdateWatch:
    """Notices if a torch optimizer updates one of the `items` after an evaluation. At other times it costs nothing."""

    def __init__(self, items: Mapping[str, Any]) -> None:
        self._items = items
        self._hook: Any = None
        self._has_updated = False
        self._alternates = False
        """Whether values and updates take turns, as for a running mean. Then no weights in particular were scored."""

    def begin(self) -> None:
        self._alternates = self._alternates or self._has_updated
        optimizers: Any = sys.modules.get("torch.optim.optimizer")
        if self._hook is None and optimizers is not None:
            self._hook = optimizers.register_optimizer_step_post_hook(self._after_update)

    def end(self) -> bool:
        """Stop watching, and say whether there was an update."""
        if self._hook is None:
            return False
        self._hook.remove()
        has_updated = self._has_updated and not self._alternates
        self._hook = None
        self._has_updated = self._alternates = False
        return has_updated

    def _after_update(self, optimizer: Any, *_: object) -> None:
        if not self._has_updated:
            updated = {id(each) for group in optimizer.param_groups for each in group["params"]}
            module = sys.modules["torch.nn"].Module
            weights = (each for item in self._items.values() if isinstance(item, module) for each in item.parameters())
            self._has_updated = optimizer in self._items.values() or not updated.isdisjoint(map(id, weights))


_Points = list[tuple[int, float]]


def _split(logged: _Logged, step: int, closed_steps: Collection[int], *, may_be_given: bool) -> tuple[_Points, _Points]:
    """The values that are about earlier weights, and those that are about the weights of `step`."""
    are_guesses = logged.is_step_omitted and not (may_be_given and logged.steps[-1] == step)
    past: _Points = []
    current: _Points = []
    for at, value in zip(logged.steps, logged.values, strict=True):
        is_current = at == step or (at not in closed_steps and (at > step or are_guesses))
        (current if is_current else past).append((at, value))
    if are_guesses and not current:
        current.append(past.pop())
    return past, current


def _differ(values: Sequence[float]) -> bool:
    """Whether there is a choice among `values`. A NaN at the end takes the others back."""
    return math.isfinite(values[-1]) and any(value != values[-1] for value in values)


def _is_best(view: MetricView, step: int, value: float) -> bool:
    best = view.best
    if best is None or not math.isfinite(value):
        return math.isfinite(value) and step > (view.selection.warmup_steps or -1)
    return best.step == step or (view.value_at(step) != value and view.selection.gain(value, best.value) > 0)


def _too_late(key: str, logged_at: int, step: int) -> str:
    return (
        f"{key!r} was logged for step {logged_at}, but the step that ends is {step}, so it may be too late to save the "
        "weights that earned it. Call run.end_step(step) right after each evaluation, and log with that step or none. "
        "For scores that come later, save by `every` and set `checkpoints.pending`"
    )
