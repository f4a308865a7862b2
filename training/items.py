"""Writing the things that a run registered into a checkpoint folder, and loading them again."""

import pickle
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, cast

from ..trackers.common.errors import ConfigError
from .generators import generator_state
from .manifest import StoredItem, size_of


class Stateful(Protocol):
    """A model, an optimizer, or anything else with these two methods."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


@dataclass(frozen=True)
class Saver:
    """Makes anything part of a checkpoint: `save` fills an empty directory, and `load` reads it back."""

    save: Callable[[Path], object]
    load: Callable[[Path], object]

    def __post_init__(self) -> None:
        for name, function in vars(self).items():
            if not callable(function):
                raise ConfigError(f"expected a function of a directory, got {function!r}", name)


Item = Stateful | Saver


def as_item(name: str, item: object) -> Item:
    """What the user registers, as an item. Refuses, before any training, what would only fail at the first save."""
    if not re.fullmatch(r"\w[\w-]{0,99}", name):
        raise ConfigError(f"cannot register {name!r}: a name becomes a file name, so use letters, digits, _ and -")
    item = generator_state(item) or item
    has_methods = all(callable(getattr(item, method, None)) for method in ("state_dict", "load_state_dict"))
    if isinstance(item, type) or not (has_methods or isinstance(item, Saver)):
        raise ConfigError(
            f"cannot register {name!r}: a {type(item).__name__} has no state_dict() and load_state_dict(); "
            "register Saver(save=..., load=...) for it"
        )
    return cast("Item", item)


def save_item(name: str, item: Item, checkpoint: Path) -> StoredItem:
    """Write `item`. A state with tensors in it is written by `torch.save`, and any other by pickle."""
    if isinstance(item, Saver):
        (checkpoint / name).mkdir()
        item.save(checkpoint / name)
        return StoredItem(format="directory", path=name, bytes=size_of(checkpoint / name))
    state = item.state_dict()
    torch = sys.modules.get("torch")
    uses_torch = torch is not None and _contains(state, torch.Tensor)
    path = checkpoint / f"{name}.{'pt' if uses_torch else 'pkl'}"
    with path.open("wb") as file:
        try:
            (cast("Any", torch).save if uses_torch else pickle.dump)(state, file)
        except RuntimeError as error:
            # When a write fails, torch's attempt to close its archive fails too, and hides a full disk or Ctrl-C.
            if isinstance(error.__context__, OSError | KeyboardInterrupt | SystemExit) and uses_torch:
                raise error.__context__ from None
            raise
    return StoredItem(format="torch" if uses_torch else "pickle", path=path.name, bytes=size_of(path))


def fits(item: Item, stored: StoredItem) -> bool:
    """Whether `item` is of the kind that was saved."""
    return isinstance(item, Saver) == (stored.format == "directory")


def load_item(item: Item, stored: StoredItem, checkpoint: Path) -> None:
    """Load what :func:`save_item` wrote. This unpickles, so it is only for checkpoints that the user asks for."""
    path = checkpoint / stored.path
    if isinstance(item, Saver):
        item.load(path)
    elif stored.format == "torch":
        import torch

        # Through the CPU, so that an accelerator never has to hold two copies. load_state_dict moves each tensor.
        item.load_state_dict(torch.load(path, map_location="cpu", weights_only=False))
    else:
        with path.open("rb") as file:
            item.load_state_dict(pickle.load(file))


def _contains(state: object, kind: type) -> bool:
    if isinstance(state, Mapping):
        state = list(cast("Mapping[object, object]", state).values())
    if isinstance(state, list | tuple):
        return any(_contains(part, kind) for part in cast("list[object]", state))
    return isinstance(state, kind)
