"""Building trackers from a config."""

from typing import Any

from .base import ResultTracker
from .common.errors import ConfigError, located
from .common.resolver import Recipe, Resolver
from .common.settings import as_list
from .console.tracker import ConsoleTracker
from .csv import CSVTracker
from .journal import JournalTracker
from .memory import MemoryTracker
from .mlflow.tracker import MLflowTracker
from .multi import MultiTracker
from .tensorboard import TensorBoardTracker
from .wandb import WandbTracker

tracker_resolver: Resolver[ResultTracker] = Resolver(
    "tracker",
    ResultTracker,
    {
        "console": ConsoleTracker,
        "csv": CSVTracker,
        "journal": JournalTracker,
        "memory": MemoryTracker,
        "mlflow": MLflowTracker,
        "tensorboard": TensorBoardTracker,
        "wandb": WandbTracker,
    },
    suffix="tracker",
)


def make_tracker(config: Any) -> ResultTracker:
    """Build a tracker from a name, from a mapping with ``type`` or ``classpath`` and settings, or from a list of those.

    A list gives a :class:`MultiTracker`. A tracker is passed through. Raises :class:`ConfigError` for a bad config.
    """
    if isinstance(config, list | tuple):
        return MultiTracker(make_trackers(as_list(config)))  # pyright: ignore[reportUnknownArgumentType]
    return config if isinstance(config, ResultTracker) else tracker_resolver.recipe(config).build()


def make_trackers(entries: list[Any]) -> list[ResultTracker]:
    """One tracker per entry. Every name is looked up before the first is built, which can take seconds."""
    recipes: list[Recipe[ResultTracker] | ResultTracker] = []
    for index, entry in enumerate(entries):
        with located(index):
            recipe = entry if isinstance(entry, ResultTracker) else tracker_resolver.recipe(entry)
            if recipe in recipes and not (isinstance(recipe, Recipe) and recipe.cls is MemoryTracker):
                raise ConfigError(f"repeats entry {recipes.index(recipe)}; both would write to the same place")
            recipes.append(recipe)
    trackers: list[ResultTracker] = []
    for index, recipe in enumerate(recipes):
        with located(index):
            trackers.append(recipe.build() if isinstance(recipe, Recipe) else recipe)
    return trackers
