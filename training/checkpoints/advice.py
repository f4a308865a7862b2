"""Warning of a script whose checkpoints will not be what its author expects."""

import math
from collections.abc import Callable
from functools import partial

from ...common.errors import warn
from ...policies.policy_set import CheckpointRules
from ...trackers.base import ResultTracker
from ...trackers.events import Event, LoopEnded, LoopStarted
from .kept import KeptCheckpoints
from .registry import Registry
from .store import CheckpointStore
from .worker import Worker


class Advice:
    """The checks that go with saving. They only warn, and change no checkpoint."""

    def __init__(
        self, tracker: ResultTracker, kept: KeptCheckpoints, registry: Registry, rules: CheckpointRules | None
    ) -> None:
        self._tracker = tracker
        self._kept = kept
        self._monitor = kept.monitor
        self._registry = registry
        self._rules = rules
        self._last_step_of_loop: int | None = None
        if rules is not None:
            for kind in (LoopStarted, LoopEnded):
                tracker.bus.subscribe(self._hear_loop, kind)

    def check_items(self) -> None:
        """Warn if nothing is registered, or if a keeper names an item that is not."""
        registry = self._registry
        if not registry.items:
            self._tracker.warn_once(
                "nothing registered",
                "checkpoints are empty because nothing is registered; "
                "call run.register(model=model), or set `checkpoints: false`",
            )
        elif self._rules and (names := sorted(name for name in self._rules.named_items if not registry.knows(name))):
            self._tracker.warn_once(
                "unknown items",
                f"a keeper's `items` has {names[0]!r}, but only {', '.join(registry.items)} are registered, "
                "so its checkpoints stay whole",
            )

    def check_space(self, step: int, whole: int, store: CheckpointStore, worker: Worker) -> None:
        """Warn if the disk has no room for the whole checkpoints to come, beyond the `whole` that there are."""
        more = max((self._rules.most_kept if self._rules else 0) - whole, 0) + 1
        if self._last_step_of_loop is not None:
            more = min(more, self._last_step_of_loop - step)

        def warn_of(problem: Callable[[], str | None]) -> None:
            if text := problem():
                self._tracker.warn_once("disk space", text)

        worker.submit(partial(store.space_problem, more), warn_of)  # After the deletions.

    def check_score(self, step: int) -> None:
        """Warn if the monitored value of `step` has changed since the step was saved."""
        if self._monitor is None:
            return
        score, value = self._monitor.score(step), self._monitor.value_at(step)
        if score is not None and value is not None and math.isfinite(value) and value != score:
            self._tracker.warn_once(
                "saved before its value",
                f"step {step} was saved when {self._monitor.selection.key} was {score:.6g}, and is now {value:.6g}; "
                "a step is saved only once, and keeps its first score",
            )

    def check_for_unsaved_work(self) -> None:
        """Warn if the best step has no checkpoint, or without a monitor if no step has."""
        advice = "run.checkpoint(step, force=True) before `break` saves that step"
        if self._monitor is None:
            if self._registry.items and not self._kept.by_step:
                warn(f"the loop was left early, and no checkpoint has been saved; {advice}")
        elif (best := self._monitor.best) and best.step not in self._kept.by_step:
            what = f"the best {self._monitor.selection.key} ({best.value:.6g} at step {best.step})"
            warn(f"the loop was left early, and {what} has no checkpoint; {advice}")

    def _hear_loop(self, event: Event) -> None:
        self._last_step_of_loop = event.last_step if isinstance(event, LoopStarted) else None
