"""The items that a run saves, and loading them when it starts from a checkpoint.

Building a scheduler sets its optimizer's learning rate to that of the first step, and loading the scheduler's state
does not set it back. So an optimizer that was loaded before its scheduler was built has to be loaded again.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from ...common.errors import ConfigError
from ...common.manifest import GENERATORS, MODEL, CheckpointError
from ..ranks import Ranks
from .generators import GlobalGenerators
from .items import FrameworkSaver, GeneratorState, Item, PerRank, Saver, Shrink, as_item, is_generator, of_this_rank
from .loader import Loader
from .settings import BuiltSettings
from .sharding import require_whole
from .store import Checkpoint


class Registry:
    """A run's items by name. Until training goes on, each is loaded by `loader` as it is registered.

    `is_own` says whether the loader's checkpoint is this run's, and not the config's `from_checkpoint`. Only then are
    the global generators loaded. Raises `CheckpointError` if the job would skip steps of which nothing was saved.

    A run that is complete, and whose last checkpoint was deleted, stays at its `cleaned_step`. It loads its best.
    `trusts` says whether a checkpoint that the script restores may hold more than data.
    """

    def __init__(
        self,
        loader: Loader | None,
        ranks: Ranks,
        trusts: Callable[[Path], bool],
        *,
        is_own: bool,
        cleaned_step: int | None,
    ) -> None:
        self._trusts = trusts
        self.cleaned_step = cleaned_step
        self.ranks = ranks
        self.items: dict[str, Item] = {}
        self.settings = BuiltSettings(ranks.rank)
        self.started_from = None if loader is None else loader.checkpoint
        self.is_own = is_own
        self.source_params = loader.manifest.source_params if loader is not None and is_own else None
        """If the job begins a fork, the params of the run that it forks."""
        self.lr_factors = loader.manifest.lr_factors if loader is not None and is_own else None
        """As a manifest has them."""
        self._reloads: Callable[[Item], bool] = is_generator
        self._loader = loader
        if loader is not None and self.resumed_step and not loader.manifest.registered:
            raise CheckpointError(
                f"{loader.checkpoint.location} is empty: nothing was registered when it was saved, so the run cannot "
                "go on from it; call run.register(model=model), and start afresh in another `dir`"
            )
        self.generators = GlobalGenerators(loader.read_generators(ranks) if loader is not None and is_own else None)

    @property
    def resumed_step(self) -> int:
        """The step after which this job goes on. Another run's checkpoint does not count."""
        return self.started_from.step if self.started_from is not None and self.is_own else self.cleaned_step or 0

    @property
    def items_to_save(self) -> Mapping[str, Item]:
        """The `items`, and each rank's global generators."""
        generators = self.generators.item
        return {**self.items, GENERATORS: PerRank(generators) if self.ranks.size > 1 else generators}

    @property
    def can_hold(self) -> bool:
        """Whether each of the `items` can be saved later as it is now."""
        return all(isinstance(item, FrameworkSaver) and item.hold for item in self.items.values())

    def hold(self) -> Callable[[], Mapping[str, Item]]:
        """If it `can_hold`: a function that gives the `items_to_save` of a single rank as they are now."""
        savers = cast("dict[str, Any]", self.items)
        held, generators = (
            [(name, each, each.hold()) for name, each in savers.items()],
            self.generators.item_as_of_now(),
        )
        return lambda: {name: replace(each, save=save) for name, each, save in held} | {GENERATORS: generators}

    @property
    def shrinks(self) -> dict[str, Shrink]:
        """The `shrink` of each framework's save that has one."""
        return {
            name: each.shrink for name, each in self.items.items() if isinstance(each, FrameworkSaver) and each.shrink
        }

    def knows(self, name: str) -> bool:
        """Whether `name` means one of the items. Under a framework, ``model`` does."""
        has_framework = any(isinstance(item, FrameworkSaver) for item in self.items.values())
        return name in self.items or (name == MODEL and has_framework)

    def register(self, given: Mapping[str, object]) -> None:
        """Add items, and load them if the job starts from a checkpoint. If one is refused, none is added."""
        items = {name: as_item(name, item) for name, item in given.items()}
        for name, item in items.items():
            require_whole(name, item, self.ranks)
        if self.ranks.size > 1:
            # Each rank draws its own numbers.
            items |= {name: PerRank(item) for name, item in items.items() if isinstance(item, GeneratorState)}
        for name in items:
            if any(other != name and other.lower() == name.lower() for other in [*self.items, *items]):
                raise ConfigError(f"cannot register {name!r}: on macOS and Windows another item has the same file name")
        for name, item in items.items():
            self.settings.note(name, item)
        if self._loader is not None:
            loaded = {name: item for name, item in self.items.items() if name in self._loader.stored}
            new = {name: item for name, item in items.items() if name in self._loader.stored}
            self._load(self._loader, reset_by_schedulers(loaded, new) | items)
        self.items.update(items)
        self.generators.note_register(self.items)

    def register_framework(self, name: str, saver: FrameworkSaver) -> bool:
        """Add a framework's save. Returns whether it was loaded, as it is only from another run's checkpoint.

        A framework resumes its own run by itself, from its callback's `resume_path`.
        """
        self.items[name] = saver
        if self._loader is None or self.is_own or name not in self._loader.stored:
            return False
        self._loader.load({name: saver}, self.ranks)
        return True

    def require_trainable(self) -> None:
        """Raise `CheckpointError` if the state from which training would go on is gone."""
        if self.cleaned_step is not None:
            raise CheckpointError(
                f"the run has ended at step {self.cleaned_step}, and that checkpoint was cleaned away, so it cannot "
                "train on. Start another run in another `dir`, with `from_checkpoint` if one is left"
            )

    def skip_loop(self) -> None:
        """Note that the script has passed a loop that an earlier job finished, and will repeat what came after it."""
        self._reloads = lambda item: True

    def reach_checkpoint(self, *, trains_on: bool) -> None:
        """Undo what a resumed script has repeated on its way to the loop in which the checkpoint was saved.

        It may have drawn random numbers, so the generators are loaded again. If it has skipped a loop, it may have
        changed anything after that one, as by restoring the best weights. Then all items are loaded again.
        """
        self.generators.note_loop()
        if self._loader is None or not (trains_on or self._loader.stored.keys() <= self.items.keys()):
            return
        stale = {name: item for name, item in self.items.items() if name in self._loader.stored and self._reloads(item)}
        if stale:
            self._load(self._loader, stale)
        self.generators.load()
        self.end_loading(has_trained=False)

    def end_loading(self, *, has_trained: bool = True) -> None:
        """Raise if something that was saved has not been registered, and so is not loaded. It loads nothing.

        `has_trained` says that this job has ended a step, so that the script's set-up is over.
        """
        if self._loader is not None:
            self._loader.require_registered(self.items, "; register it, or list the others in `resume_items`")
            self._loader = None
        if has_trained:  # A registered generator may be a global one, and has been loaded.
            self.generators.note_trained(may_seed=not any(map(is_generator, self.items.values())))

    def restore(self, checkpoint: Checkpoint, *, trust: bool = False) -> None:
        """Load `checkpoint` into the items."""
        loader = Loader(checkpoint.location, trust=trust or self._trusts(checkpoint.location), expects_slim=True)
        loader.require_registered(self.items)
        with self.settings.loading(self.items, loader, "restore"):
            loader.load(self.items, self.ranks)

    def _load(self, loader: Loader, items: Mapping[str, Item]) -> None:
        with self.settings.loading(items, loader, "resume" if self.is_own else "from_checkpoint"):
            loader.load(items, self.ranks)
        for item in items.values():
            hide_draws_of_resuming(item, self._loaded_generators)

    def _loaded_generators(self) -> list[GeneratorState]:
        """Until the global ones are loaded, the set-up has to draw from them what it drew in the first job."""
        registered = [of_this_rank(item) for item in self.items.values() if is_generator(item)]
        return [*registered, self.generators.item] if self.generators.are_loaded else registered


def reset_by_schedulers(loaded: Mapping[str, Item], new: Mapping[str, Item]) -> dict[str, Item]:
    """Those among the items that were `loaded` earlier which hold the optimizer of a scheduler among the `new` ones."""
    scheduled = {groups for item in new.values() for groups in _optimizers_inside(of_this_rank(item))}
    scheduled -= {_identity(of_this_rank(item)) for item in new.values()}
    optimizers = {name: item for name, item in loaded.items() if _identity(of_this_rank(item)) in scheduled}
    if scheduled <= {_identity(of_this_rank(item)) for item in optimizers.values()}:
        return optimizers
    # The optimizer is no item of its own. A `Saver`, such as that of `sharded`, does not show what it holds.
    return optimizers | {
        name: item
        for name, item in loaded.items()
        if isinstance(of_this_rank(item), Saver) or scheduled & _optimizers_inside(of_this_rank(item))
    }


def _identity(candidate: object) -> int | None:
    """What an optimizer shares with the wrappers that accelerate or Fabric put around it. None for anything else."""
    groups = getattr(candidate, "param_groups", None)
    return id(cast("object", groups)) if isinstance(groups, list) else None


def _optimizers_inside(item: object) -> set[int]:
    """Torch's schedulers, timm's and accelerate's all hold them under one of these names."""
    several: Any = getattr(item, "optimizers", None)
    held = [getattr(item, "optimizer", None), *(cast("list[object]", several) if isinstance(several, list) else ())]
    return {identity for each in held if (identity := _identity(each)) is not None}


def hide_draws_of_resuming(item: Item, find_generators: Callable[[], list[GeneratorState]]) -> None:
    """If `item` is a `StatefulDataLoader` of torchdata that was just loaded, undo its draws when it finds its position.

    It does so at its next `iter()`, by making an iterator that an unbroken run already had. That draws a seed, which
    would shift each dropout mask after it. `find_generators` is called only then.
    """
    loader = of_this_rank(item)
    if getattr(loader, "next_iter_state", None) is None or not hasattr(loader, "_get_iterator"):
        return

    def get_iterator() -> Any:
        del loader._get_iterator
        generators = find_generators()
        states = [generator.state_dict() for generator in generators]
        iterator = loader._get_iterator()
        for generator, state in zip(generators, states, strict=True):
            generator.load_state_dict(state)
        return iterator

    loader._get_iterator = get_iterator
