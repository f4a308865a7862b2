"""Averaged weights in a loop of the user's own: seeing that those which are scored are also saved."""

import gc
import re
import sys
import time
from collections.abc import Collection, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakSet

from ...common.manifest import MODEL
from .items import Saver, of_this_rank
from .wrappers import without_wrappers

_NAME_OF_AN_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|polyak|shadow)(?![a-z])", re.IGNORECASE)
_DEEPEST_HOLDER = 6
_SECONDS_BETWEEN_SEARCHES = 60.0  # One goes through all objects. An average may be made late in training.
# Those that a run of this process has saved. An earlier trial's may still be around.
_saved: WeakSet[Any] = WeakSet()


def average_among(names: Collection[str]) -> str | None:
    """The first of these items that is named like an average of the model. Many are plain copies, with no type."""
    return next((name for name in names if _NAME_OF_AN_AVERAGE.search(name) and "sched" not in name), None)


def schedule_free(item: Any) -> Iterator[Any]:
    """The optimizers that `item` is, wraps or holds, and whose `eval()` swaps averaged weights into the model."""
    attributes: dict[str, Any] = getattr(item, "__dict__", {})
    if "optimizer" in attributes or isinstance(item, Saver):  # accelerate's wrapper, and `sharded`.
        for inner in [attributes.get("optimizer"), *attributes.get("optimizers", ())]:
            yield from schedule_free(inner)
    elif (groups := getattr(item, "param_groups", None)) and ("train_mode" in attributes or "train_mode" in groups[0]):
        yield item


class AveragesCheck:
    """Asked at each evaluation, it says why a checkpoint of the `items` might not have the weights that were scored.

    `slim_items` are the names in the keepers' `items`.
    """

    def __init__(self, items: Mapping[str, Any], slim_items: Collection[str]) -> None:
        self._items = items
        self._slim_items = slim_items
        self._next_search = 0.0

    def find_problem(self) -> str | None:
        items = list(map(of_this_rank, self._items.values()))
        for optimizer in (each for item in items for each in schedule_free(item)):
            if optimizer.param_groups[0].get("train_mode", getattr(optimizer, "train_mode", False)):
                return (
                    "the schedule-free optimizer is in train mode, so the model does not hold the averaged weights "
                    "that are to be scored and saved; call optimizer.eval() before evaluating, and optimizer.train() "
                    "only when the next step begins"
                )
        if time.monotonic() < self._next_search:
            return None
        self._next_search = time.monotonic() + _SECONDS_BETWEEN_SEARCHES
        if _has_unsaved_average(items):
            return (
                "there is an AveragedModel of the registered model, which no checkpoint would hold; register it too, "
                "as in run.register(model=model, ema=averaged), or delete it if it is no longer used"
            )
        torch: Any = sys.modules.get("torch")
        modules = [name for name, item in self._items.items() if torch and isinstance(item, torch.nn.Module)]
        average = average_among(modules)
        if average and average not in self._slim_items and MODEL in self._slim_items:
            return (
                f"a keeper's `items` keeps {MODEL!r} and drops its average {average!r}, whose weights may be those "
                f"that are scored; set `items: [{MODEL}, {average}]`, or `items: [{average}]`"
            )
        return None


def _has_unsaved_average(items: list[Any]) -> bool:
    torch: Any = sys.modules.get("torch")
    if torch is None or any(isinstance(item, Saver) for item in items):  # A `Saver` does not show what it holds.
        return False
    models: set[type] = {type(without_wrappers(item)) for item in items if isinstance(item, torch.nn.Module)}
    base = torch.optim.swa_utils.AveragedModel

    def find() -> list[Any]:
        # Nothing leads from a model to its average. But each object refers to its class.
        found = (each for each in gc.get_referrers(base, *base.__subclasses__()) if issubclass(type(each), base))
        whole = (each for each in found if each not in _saved and hasattr(each, "module"))
        return [each for each in whole if type(without_wrappers(each.module)) in models]

    if not models or not find():
        return False
    _saved.update(each for each in _reachable(items) if issubclass(type(each), base))
    if find():
        gc.collect()
    return bool(find())


def _reachable(items: list[Any]) -> Iterator[Any]:
    """The `items`, and what they hold a few levels down."""
    level: list[Any] = items
    for _ in range(_DEEPEST_HOLDER):
        yield from level
        inner = {id(each): each for each in gc.get_referents(*level) if gc.is_tracked(each)}
        level = [each for each in inner.values() if not issubclass(type(each), type | ModuleType | FunctionType)]
