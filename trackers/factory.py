"""Building trackers from a config."""

from typing import Any

from ..common.errors import ConfigError, located
from ..common.settings.checks import as_list, check_arguments
from ..common.settings.classes import Recipe
from ..common.settings.resolver import Resolver
from .backends.console.tracker import ConsoleTracker
from .backends.csv import CSVTracker
from .backends.memory import MemoryTracker
from .backends.mlflow.tracker import MLflowTracker
from .backends.notify import NotifyTracker
from .backends.tensorboard.tracker import TensorBoardTracker
from .backends.wandb import WandbTracker
from .base import ResultTracker
from .journal.tracker import JournalTracker
from .multi import MultiTracker
from .thinning import Thinning

tracker_resolver: Resolver[ResultTracker] = Resolver(
    "tracker",
    ResultTracker,
    {
        "console": ConsoleTracker,
        "csv": CSVTracker,
        "journal": JournalTracker,
        "memory": MemoryTracker,
        "mlflow": MLflowTracker,
        "notify": NotifyTracker,
        "tensorboard": TensorBoardTracker,
        "wandb": WandbTracker,
    },
    suffix="tracker",
)
"""The trackers by config name. `register(cls)` adds one, as does an entry point in ``resultbus.trackers``."""


_HARMLESS_TO_BUILD = (
    ConsoleTracker,
    CSVTracker,
    JournalTracker,
    MemoryTracker,
    MultiTracker,
    NotifyTracker,
    TensorBoardTracker,
)


def make_tracker(config: Any) -> ResultTracker:
    """Build a tracker from a name, from a mapping with ``type`` or ``classpath`` and settings, or from a list of those.

    A list gives a :class:`MultiTracker`. A tracker is passed through. Raises :class:`ConfigError` for a bad config.
    """
    if isinstance(config, list | tuple):
        return MultiTracker(make_trackers(as_list(config)))  # pyright: ignore[reportUnknownArgumentType]
    return config if isinstance(config, ResultTracker) else _build(tracker_resolver.recipe(config))


def make_trackers(entries: list[Any]) -> list[ResultTracker]:
    """One tracker per entry. Every name is looked up before the first is built, which can take seconds."""
    trackers: list[ResultTracker] = []
    for index, recipe in enumerate(_recipes(entries)):
        with located(index):
            trackers.append(_build(recipe) if isinstance(recipe, Recipe) else recipe)
    return trackers


def try_trackers(entries: list[Any]) -> list[ResultTracker]:
    """Check each entry as far as that starts nothing and writes nothing. Returns the trackers that this builds."""
    trackers: list[ResultTracker] = []
    for index, recipe in enumerate(_recipes(entries)):
        with located(index):
            if not isinstance(recipe, Recipe):
                trackers.append(recipe)
            elif recipe.cls in _HARMLESS_TO_BUILD:
                trackers.append(_build(recipe))
            else:
                _take_thinning(recipe)
                recipe.check()
                check_arguments(recipe.cls.__init__, recipe.settings)
                if recipe.cls is MLflowTracker:
                    Recipe(MLflowTracker, recipe.settings | {"offline": True}).build()
    return trackers


def _recipes(entries: list[Any]) -> list[Recipe[ResultTracker] | ResultTracker]:
    recipes: list[Recipe[ResultTracker] | ResultTracker] = []
    for index, entry in enumerate(entries):
        with located(index):
            recipe = entry if isinstance(entry, ResultTracker) else tracker_resolver.recipe(entry)
            if recipe in recipes and not (isinstance(recipe, Recipe) and recipe.cls is MemoryTracker):
                raise ConfigError(f"repeats entry {recipes.index(recipe)}; both would write to the same place")
            recipes.append(recipe)
    return recipes


def _build(recipe: Recipe[ResultTracker]) -> ResultTracker:
    thinning = _take_thinning(recipe)
    tracker = recipe.build()
    if thinning.thins:
        tracker.thin_like(thinning)
    return tracker


def _take_thinning(recipe: Recipe[ResultTracker]) -> Thinning:
    """Take `every` and `metrics` out of a config entry whose class has no parameters for them."""
    recipe.check_names(also_valid=["every", "metrics"])
    return Thinning.of(**recipe.take_unless_its_own("every", "metrics"))
