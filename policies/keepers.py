"""Which checkpoints to keep.

Each keeper takes `items`, such as ``["model"]``. A checkpoint that only such keepers want loses its other items.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from ..common.errors import located
from ..common.settings.checks import ItemNames, PositiveCount, Steps, as_list, checked
from ..common.settings.resolver import Resolver
from ..listeners.adapter import ResultListenerAdapter
from .base import CheckpointKeeper, Metric, TrackerOrLogger, alternatives_of, make_members

NO_STEPS = range(0)


class Circumstances(NamedTuple):
    """How a step came to be saved, and what is left of it. `skipped` are the steps jumped over right before."""

    skipped: range = NO_STEPS
    is_sound: bool = True
    is_slim: bool = False
    is_requested: bool = False
    """Whether somebody has asked for it. Then the run never deletes it."""


Saved = Mapping[int, Circumstances]
"""The steps that have a checkpoint, in the order of saving."""


class LastCheckpointKeeper(CheckpointKeeper):
    """Keeps the `keep` highest steps."""

    @checked
    def __init__(self, keep: PositiveCount = 1, *, items: ItemNames | None = None) -> None:
        self.keep = self.most_kept = self.keeps_last = keep
        limit_to_items(self, items)

    def __call__(self, steps: Iterable[int]) -> list[int]:
        return sorted(set(steps))[-self.keep :]


class BestCheckpointKeeper(CheckpointKeeper):
    """Keeps the `keep` saved steps with the best values. A step without a finite value of its own is not ranked."""

    @checked
    def __init__(
        self,
        result_tracker: TrackerOrLogger,
        metric_selection: Metric,
        keep: PositiveCount = 1,
        *,
        mode: str | None = None,
        items: ItemNames | None = None,
    ) -> None:
        self.keep = self.most_kept = self.keeps_best = keep
        limit_to_items(self, items)
        self.listener = ResultListenerAdapter(result_tracker, metric_selection, mode=mode)

    def __call__(self, steps: Iterable[int]) -> list[int]:
        steps = set(steps)
        self.listener.view.expect_metric(max(steps, default=None))
        return sorted(self.listener.view.ranked(steps)[: self.keep])


class ModuloCheckpointKeeper(CheckpointKeeper):
    """Keeps the multiples of `divisor`."""

    @checked
    def __init__(self, divisor: PositiveCount, *, items: ItemNames | None = None) -> None:
        self.divisor = divisor
        limit_to_items(self, items)

    def __call__(self, steps: Iterable[int]) -> list[int]:
        return sorted({step for step in steps if step % self.divisor == 0})

    def due_steps(self, last: int) -> Collection[int] | None:
        return range(0, last + 1, self.divisor)


class ExplicitCheckpointKeeper(CheckpointKeeper):
    """Keeps the steps listed in `keep`."""

    @checked
    def __init__(self, keep: Steps, *, items: ItemNames | None = None) -> None:
        self.keep = frozenset(as_list(keep))
        self.most_kept = len(self.keep)
        limit_to_items(self, items)

    def __call__(self, steps: Iterable[int]) -> list[int]:
        return sorted(self.keep.intersection(steps))

    def due_steps(self, last: int) -> Collection[int] | None:
        return self.keep


class UnionCheckpointKeeper(CheckpointKeeper):
    """Keeps what any of `bases` keeps: keepers, or names and classes with their settings in `bases_kwargs`."""

    members_setting = "bases"

    def __init__(self, bases: Any, bases_kwargs: Any = None, *, items: ItemNames | None = None) -> None:
        with located("bases"):
            self.bases = make_members(keeper_resolver, bases, bases_kwargs)
        self.most_kept = sum(getattr(base, "most_kept", 0) for base in self.bases)  # Some are plain functions.
        limit_to_items(self, items)

    def __call__(self, steps: Iterable[int]) -> list[int]:
        saved = tuple(steps)
        return sorted({step for base in self.bases for step in base(saved)})

    def alternatives(self) -> list[Any]:
        return alternatives_of(self.bases)


@checked
def limit_to_items(keeper: Any, items: ItemNames | None) -> None:
    """Have `keeper` want only these `items`, unless they are None. In a union, a member's own items stand."""
    if items is None:
        return
    for each in alternatives_of([keeper]):
        if isinstance(each, CheckpointKeeper) and (each is keeper or each.keeps_items is None):
            each.keeps_items = frozenset(as_list(items))


keeper_resolver: Resolver[CheckpointKeeper] = Resolver(
    "keeper",
    CheckpointKeeper,
    {
        "best": BestCheckpointKeeper,
        "explicit": ExplicitCheckpointKeeper,
        "last": LastCheckpointKeeper,
        "modulo": ModuloCheckpointKeeper,
        "union": UnionCheckpointKeeper,
    },
)
"""The keepers by config name. `register(cls)` adds one, as does an entry point in ``resultbus.keepers``."""
