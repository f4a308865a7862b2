"""Carrying out a rollback: the weights and the optimizers go back, and all else goes on.

`policies/recovery.py` says when, and to which checkpoint. `rates.py` sees to the learning rate.
"""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import time as now
from typing import Any, NamedTuple

from ..common.errors import ConfigError, in_words, report
from ..common.interrupts import uninterrupted
from ..common.manifest import MODEL, CheckpointError
from ..common.settings.checks import as_list
from ..policies.base import Stop
from ..policies.recovery import Recovery, Rollback
from ..trackers.base import ResultTracker
from ..trackers.events import DIVERGENCE, RolledBack
from .checkpoints.averages import average_among
from .checkpoints.items import FrameworkSaver, Item, Saver, is_generator, leaves_of, of_this_rank
from .checkpoints.loader import Loader
from .checkpoints.manager import CheckpointManager
from .checkpoints.registry import Registry
from .checkpoints.settings import optimizers_in
from .checkpoints.sharding import ShardedSaver
from .rates import ScaledRates, has_rates, keeping_schedules

_NAME_OF_PROGRESS = re.compile("sched|loader|sampler|data|buffer|replay", re.IGNORECASE)
_NAME_OF_WEIGHTS = re.compile(f"{MODEL}|optim|scaler", re.IGNORECASE)


class FrameworkWeights(NamedTuple):
    """See `LoopDriver.allow_rollbacks`."""

    load: Callable[[Path], object]
    parts: Callable[[], Sequence[Any]]


class Rollbacks:
    """Acts on the plans of `recovery`. All ranks make each call."""

    def __init__(self, tracker: ResultTracker, recovery: Recovery, checkpoints: CheckpointManager) -> None:
        self.framework: FrameworkWeights | None = None
        self.lr_factor = 1.0
        """That of the run's latest rollback."""
        self._tracker = tracker
        self._recovery = recovery
        self._checkpoints = checkpoints
        self._registry = checkpoints.registry
        self._ranks = checkpoints.registry.ranks
        self._own_factor = 1.0
        self._scaling = ExitStack()

    def begin(self) -> None:
        """Call this when a loop begins. Raises `ConfigError` if a rollback could not be done right."""
        config, parts = self._recovery.config, self._parts()
        if not parts:
            raise ConfigError("has no weights to go back to; register the model, or name it in `items`", "recover")
        optimizers = optimizers_in(parts)
        if not optimizers and config.items is None and any(map(_is_module, parts)):
            problem = "a blow-up would stay in the optimizer's state"
            raise ConfigError(f"{problem}; register the optimizer, or set `items: [{MODEL}]` if it has none", "recover")
        if config.lr_factor != 1 and config.attempts > 1 and not (optimizers and all(map(has_rates, optimizers))):
            problem = "scales the `lr` of a registered torch optimizer, and there is none"
            remedy = "register it" if config.items is None else "name it in `items`"
            raise ConfigError(f"{problem}; {remedy}, or set this to 1", "recover", "lr_factor")
        self.share_factor()

    def share_factor(self) -> None:
        """Have all ranks scale the learning rate as the rollbacks that rank 0 knows of say."""
        factors = [1.0, *(each.lr_factor for each in self._recovery.rollbacks)]
        self._scale_by(self._ranks.from_main("looking for rollbacks", lambda: factors[-1]))

    def note_items(self) -> None:
        """Call this when items are registered. A loop of the user's own begins only after its first updates."""
        self._scale_by(self._own_factor)

    def close(self) -> None:
        """Stop scaling the learning rate."""
        self._scaling.close()

    def carry_out(self, choices: Rollback, forget_values: Callable[[int], object]) -> Stop | None:
        """Go back to the first of the `choices` that proves sound, and announce that. Returns a stop if none does.

        `forget_values` is called with the announcement, so that no Ctrl-C comes between the two.
        """
        self._checkpoints.finish_saving()
        for event in choices:
            with uninterrupted:  # A handler that saves must not find weights of which the journal does not know.
                problem = None if event.target == event.step else self._load(event.target)
                if problem is None:
                    self._announce(replace(event, time=now()), forget_values)
                    return None
            if self._ranks.is_main:
                report(f"cannot go back to the checkpoint of step {event.target} ({problem})")
        # The model may hold a part of what was tried, so it must not be saved.
        return Stop(choices[0].step, DIVERGENCE, f"{choices[0].message} No checkpoint from before that is sound.")

    def _announce(self, event: RolledBack, forget_values: Callable[[int], object]) -> None:
        with self._tracker.bus.lock:
            self._checkpoints.replace_from(event.void_from)
            self._checkpoints.owes_save = True  # Until then, a job that resumes has to find the trouble again.
            self._scale_by(event.lr_factor)
            forget_values(event.void_from)
            self._tracker.emit(event)
        self._tracker.log_metrics({"recover/attempt": event.attempt, "recover/lr_factor": self.lr_factor}, event.step)

    def _load(self, step: int) -> str | None:
        """Returns what is wrong with the checkpoint of `step`, on any rank."""
        topic = f"going back to step {step}"
        items, parts = self._items(), self._parts()
        loaders: list[Loader] = []

        def verify(folder: Path) -> None:
            loaders.append(Loader(folder, items.keys(), trust=True))
            loaders[0].verify(items, self._ranks)

        def load() -> None:
            with keeping_schedules(optimizers_in(parts)):
                loaders[0].load(items, self._ranks)
            if any(map(_has_nan, parts)):
                raise CheckpointError("it holds a NaN")

        checkpoint = self._ranks.from_main(topic, lambda: self._checkpoints.of_step(step))
        if checkpoint is None:
            return "it is gone"
        # Rank 0 may first have to fetch the files. A load may hold collectives, so all ranks begin it, or none.
        for task in (lambda: self._ranks.is_main and checkpoint.path, partial(verify, checkpoint.location), load):
            if problem := next(filter(None, self._ranks.exchange(topic, partial(_problem_of, task))), None):
                return problem
        return None

    def _items(self) -> dict[str, Item]:
        """Those that go back."""
        registered, named = self._registry.items, self._recovery.config.items
        if unknown := [name for name in as_list(named) if not self._registry.knows(name)]:
            raise ConfigError(
                f"has {unknown[0]!r}, but only {', '.join(registered)} are registered", "recover", "items"
            )
        items: dict[str, Item] = {}
        for name, item in registered.items():
            if isinstance(item, FrameworkSaver):
                if self.framework is None:
                    problem = "works in run.steps, in a loop of your own, and under Lightning and the Trainer"
                    raise ConfigError(f"{problem}, but not under {name}; use `stop` there", "recover")
                items[name] = replace(item, load=self.framework.load)
            elif _goes_back(name, item) if named is None else name in as_list(named):
                items[name] = item
        return items

    def _parts(self) -> list[Any]:
        """The objects that the items load into, as far as they show them."""
        parts: list[Any] = []
        for item in map(of_this_rank, self._items().values()):
            if isinstance(item, FrameworkSaver) and self.framework is not None:
                parts += self.framework.parts()
            else:
                parts += [item.model, *item.optimizers] if isinstance(item, ShardedSaver) else [item]
        return parts

    def _scale_by(self, factor: float) -> None:
        self._scaling.close()
        inherited = self._registry.lr_factors[0] if self._registry.lr_factors else 1.0  # From the source of a fork.
        self._own_factor = factor
        self.lr_factor = factor = inherited * factor
        self._registry.lr_factors = None if factor == inherited == 1 else (inherited, factor)
        with suppress(ConfigError):  # More may be registered, and `begin` says what is wrong by then.
            if factor != 1 and (optimizers := optimizers_in(self._parts())):
                self._scaling = ScaledRates(optimizers, factor).hooks


def end_scaling(registry: Registry) -> None:
    """Call this when a loop without `recover` begins. It trains at the optimizer's own rate, whatever came before."""
    factors, registry.lr_factors = registry.lr_factors, None
    if factors and registry.ranks.is_main:
        report(
            f"rollbacks had scaled the learning rate by {factors[1]:g}. This job has no `recover`, so it trains at "
            "the unscaled rate"
        )


def holds_weights(state: object) -> bool:
    """Whether `state` has a tensor or an array of real numbers."""
    return any(map(_is_real_array, leaves_of(state)))


def _goes_back(name: str, item: Item) -> bool:
    """Whether `item` is part of what is trained, and not of how far training has got. Raises if it cannot tell."""
    inner = of_this_rank(item)
    is_optimizer_or_scaler = hasattr(inner, "param_groups") or hasattr(inner, "get_scale")
    if _is_module(inner) or isinstance(inner, ShardedSaver) or is_optimizer_or_scaler:
        return True
    is_loader_or_scheduler = hasattr(inner, "__iter__") or hasattr(inner, "optimizer")
    if is_generator(item) or is_loader_or_scheduler or _NAME_OF_PROGRESS.search(name):
        return False
    if _NAME_OF_WEIGHTS.search(name) or average_among([name]):
        return True
    if isinstance(inner, Saver):
        raise ConfigError(
            f"missing; {name!r} may hold weights or the data's position, so list those that go back", "recover", "items"
        )
    return holds_weights(inner.state_dict())


def _problem_of(task: Callable[[], object]) -> str | None:
    try:
        task()
    except Exception as error:  # Whatever it is, an earlier checkpoint may do.
        return str(error) if isinstance(error, CheckpointError) else in_words(error)
    return None


def _has_nan(part: Any) -> bool:
    """An infinity may be there on purpose, as in a mask. It looks only at this rank's share."""
    if isinstance(part, Saver):
        return False
    if _is_module(part):
        state: object = [*part.parameters(), *part.buffers()]
    else:  # The `state_dict` of a sharded optimizer would wait for the other ranks.
        state = part.state if isinstance(getattr(part, "state", None), Mapping) else part.state_dict()
    arrays: list[Any] = list(filter(_is_real_array, leaves_of(state)))
    shares = (each.to_local() if hasattr(each, "to_local") else each for each in arrays)
    return any((each != each).any() for each in shares)


def _is_real_array(value: Any) -> bool:
    return "float" in str(getattr(value, "dtype", "")) and not getattr(value, "is_sparse", False)


def _is_module(candidate: object) -> bool:
    torch: Any = sys.modules.get("torch")
    return torch is not None and isinstance(candidate, torch.nn.Module)
