"""Which checkpoints a job has, and what it knows of each. A save adds to that, and pruning takes from it."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from ...common.anchor import Place
from ...policies.decide import PolicySet
from ...policies.keepers import NO_STEPS, Circumstances
from ...trackers.base import ResultTracker
from ...trackers.events import FrozenDict
from .lineage import Lineage
from .metrics import StepMetrics
from .store import Checkpoint, checkpoint_at


@dataclass
class Save:
    """One save, from the moment at which its items are staged until the pruning after it is done."""

    step: int
    metrics: Mapping[str, float]
    replaced: list[Checkpoint]
    began: float = 0.0
    ended: float | None = None
    path: Future[Place] | None = None
    is_in_flight: bool = True
    """Until its checkpoint has been announced, or its failure."""


class Inventory:
    """It touches no file and announces nothing. Values that come late on `tracker` are given to their checkpoint."""

    def __init__(self, tracker: ResultTracker, policies: PolicySet) -> None:
        self.kept: Mapping[int, Checkpoint] = {}
        """In the order of saving. It is replaced and never changed, so any thread may go through it."""
        self.dropped_steps: set[int] = set()
        self.skipped: dict[int, range] = {}
        """For each checkpoint, the steps that the loop had jumped over right before it."""
        self.replaced: list[Checkpoint] = []
        """Those that no longer count. They are deleted when the next one is complete."""
        self.left_over: list[Checkpoint] = []
        """Those that an earlier job had replaced, and did not live to delete."""
        self.latest_save: Save | None = None
        self.requested: set[int] = set()
        """The steps that the file SAVE has asked for. They stay whole."""
        self.slim_steps: set[int] = set()
        """With those that the worker has yet to slim."""
        if policies.checkpoints is not None:
            self.step_metrics = StepMetrics(tracker, self._add_late_values, policies.alert_keys)

    def in_flight(self) -> Save | None:
        save = self.latest_save
        return save if save is not None and save.is_in_flight and save.step not in self.kept else None

    def steps(self) -> list[int]:
        """Those of the checkpoints, in the order of saving. A save in flight counts as the newest."""
        save = self.in_flight()  # First, since it may become one of the others at any moment.
        return list(dict.fromkeys([*self.kept, *([] if save is None else [save.step])]))

    def circumstances(self, steps: Sequence[int]) -> dict[int, Circumstances]:
        """What the keepers need to know of each of `steps`."""
        unsound = self.step_metrics.unsound_steps
        slim, requested = self.slim_steps, self.requested
        return {
            step: Circumstances(self.skipped.get(step, NO_STEPS), step not in unsound, step in slim, step in requested)
            for step in steps
        }

    def take_over(self, lineage: Lineage) -> None:
        """Go on with the checkpoints of the run's earlier jobs."""
        self.kept = {checkpoint.step: checkpoint for checkpoint in lineage.checkpoints}
        self.skipped = dict(lineage.skipped)
        self.replaced, self.left_over = list(lineage.discarded), list(lineage.replaced)
        self.requested = set(lineage.requested)
        self.slim_steps = set(lineage.slimmed)

    def add(self, checkpoint: Checkpoint) -> None:
        """A new step becomes the latest. One that it has already keeps its place."""
        self.kept = {**self.kept, checkpoint.step: checkpoint}

    def drop(self, step: int) -> None:
        """Take in that `step` was pruned, and must not be saved again."""
        self.dropped_steps.add(step)
        self.skipped.pop(step, None)
        self._remove(step)

    def make_way_for_save(self, of_same_step: Checkpoint | None) -> list[Checkpoint]:
        """Returns all that the save which is about to be committed replaces."""
        if of_same_step is not None:
            self.replaced.append(of_same_step)
            self._remove(of_same_step.step)
        self.replaced, self.left_over = [*self.replaced, *self.left_over], []  # One may have the new one's name.
        return [*self.replaced]

    def replace_from(self, step: int) -> None:
        """Have the checkpoints from `step` on no longer count."""
        self.replaced += [checkpoint for at, checkpoint in self.kept.items() if at >= step]
        self.kept = {at: checkpoint for at, checkpoint in self.kept.items() if at < step}
        self.dropped_steps = {at for at in self.dropped_steps if at < step}
        self.requested &= self.kept.keys()
        self.slim_steps &= self.kept.keys()

    def _remove(self, step: int) -> None:
        self.kept = {at: checkpoint for at, checkpoint in self.kept.items() if at != step}

    def _add_late_values(self, step: int, metrics: Mapping[str, float]) -> None:
        """Give the checkpoint of `step` the values that it does not have yet."""
        save, checkpoint = self.in_flight(), self.kept.get(step)
        if save is not None and save.step == step:
            save.metrics = FrozenDict({**metrics, **save.metrics})
        elif checkpoint is not None and not metrics.keys() <= checkpoint.metrics.keys():
            with_all = checkpoint_at(step, checkpoint.place, FrozenDict({**metrics, **checkpoint.metrics}))
            self.add(with_all)
