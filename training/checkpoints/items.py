"""Writing the things that a run registered into a checkpoint folder, and loading them again."""

import importlib
import io
import pickle
import random
import re
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol, cast

from ...common.errors import ConfigError
from ...common.manifest import CheckpointError, StoredItem
from ...trackers.values import is_one_part
from ..ranks import Ranks
from . import unpickling
from .mapping import read_for
from .plain import plain_state
from .pretrained import pretrained_fields
from .wrappers import with_keys_of
from .writing import create_file, save_with_torch


@dataclass(frozen=True)
class GeneratorState:
    """Gives a random generator the two methods of an item."""

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]


def generator_state(candidate: Any) -> GeneratorState | None:
    """The item for a generator of Python, NumPy or torch, or for the module that holds their global one."""
    numpy_random: Any = sys.modules.get("numpy.random")
    torch: Any = sys.modules.get("torch")
    if _is_pythons(candidate):
        return GeneratorState(candidate.getstate, candidate.setstate)
    if numpy_random is not None:
        if candidate is numpy_random or isinstance(candidate, numpy_random.RandomState):
            return GeneratorState(partial(candidate.get_state, legacy=False), candidate.set_state)
        if isinstance(candidate, numpy_random.Generator):
            bits = candidate.bit_generator
            return GeneratorState(lambda: bits.state, partial(setattr, bits, "state"))
    if torch is not None:
        if candidate is torch or candidate is torch.random:
            return GeneratorState(partial(torch_state, torch), partial(set_torch_state, torch))
        if isinstance(candidate, torch.Generator):
            return GeneratorState(candidate.get_state, candidate.set_state)
    return None


def _is_pythons(candidate: object) -> bool:
    has_state = isinstance(candidate, random.Random) and not isinstance(candidate, random.SystemRandom)
    return has_state or candidate is random


def torch_state(torch: Any) -> dict[str, Any]:
    """That of torch's global generators: the CPU's, and a list for each kind of accelerator."""
    state: dict[str, Any] = {"cpu": torch.get_rng_state()}
    for kind, device in devices_that_start_late(torch).items():
        # Asking for its state would start it in a job that does not use it.
        state[kind] = device.get_rng_state_all() if device.is_initialized() else []
    state["mps"] = [torch.mps.get_rng_state()] if torch.backends.mps.is_available() else []
    return state


def set_torch_state(torch: Any, state: dict[str, Any]) -> None:
    """The reverse of :func:`torch_state`. This job may have fewer devices."""
    torch.set_rng_state(state["cpu"])
    for kind, device in devices_that_start_late(torch).items():
        if state.get(kind) and device.device_count():
            device.init()  # If it started later, it would apply the script's seed after these.
            device.set_rng_state_all(state[kind][: device.device_count()])
    if state.get("mps") and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"][0])


def devices_that_start_late(torch: Any) -> dict[str, Any]:
    """Torch's modules for the accelerators that have no generator until their first use. An older torch lacks XPU."""
    return {kind: getattr(torch, kind) for kind in ("cuda", "xpu") if hasattr(torch, kind)}


_PROTOCOL_WITHOUT_COPIES = 5  # Earlier ones copy each NumPy array, and keep all the copies until the end.


class Stateful(Protocol):
    """A model, an optimizer, or anything else with these two methods."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


@dataclass(frozen=True)
class Saver:
    """Makes anything part of a checkpoint: `save` fills an empty directory, and `load` reads it back.

    With several ranks, all of them load. Rank 0 alone saves, or with `all_ranks` they all do, into the one directory.
    """

    save: Callable[[Path], object]
    load: Callable[[Path], object]
    all_ranks: bool = False

    def __post_init__(self) -> None:
        for name in ("save", "load"):
            function = getattr(self, name)
            if not callable(function):
                raise ConfigError(f"expected a function of a directory, got {function!r}", name)


Shrink = Callable[[Path, Path], object]


@dataclass(frozen=True)
class FrameworkSaver(Saver):
    """A framework's save, which says how its weights can be had alone. See `LoopDriver.register`."""

    training_only: Collection[str] = ()
    shrink: Shrink | None = None
    hold: Callable[[], Callable[[Path], object]] | None = None


@dataclass(frozen=True)
class PerRank:
    """Wraps an item that differs between the ranks, such as a data loader's position. Each saves and loads its own."""

    item: Any


Item = Stateful | Saver | PerRank


def as_item(name: str, item: object) -> Item:
    """What the user registers, as an item. Refuses, before any training, what would only fail at the first save."""
    if not re.fullmatch(r"\w[\w-]{0,99}", name):
        raise ConfigError(f"cannot register {name!r}: a name becomes a file name, so use letters, digits, _ and -")
    if isinstance(item, PerRank):
        inner = as_item(name, item.item)
        return inner if isinstance(inner, PerRank) else PerRank(inner)
    if _is_item(item):
        return generator_state(item) or cast("Item", item)
    plain = plain_state(name, item, _is_item)
    if plain is None:
        raise ConfigError(
            f"cannot register {name!r}: a {type(item).__name__} has no state_dict() and load_state_dict(), and cannot "
            "be restored in place; put it in a dict and register that, or register Saver(save=..., load=...) for it"
        )
    return plain


def is_generator(item: Item) -> bool:
    """Whether `item` is a random generator."""
    return isinstance(of_this_rank(item), GeneratorState)


def of_this_rank(item: Item) -> Any:
    """`item` without a `PerRank` around it."""
    return item.item if isinstance(item, PerRank) else item


def save_item(name: str, item: Item, checkpoint: Path, ranks: Ranks) -> StoredItem:
    """Write this rank's part of `item`. A state with tensors in it goes through `torch.save`, and any other is pickled.

    The size is left at 0, since the file may be written later, or by other ranks too.
    """
    if isinstance(item, PerRank):
        (checkpoint / name).mkdir(exist_ok=True)
        save_item(_name_of_rank(ranks), item.item, checkpoint / name, ranks)
        return StoredItem(format="per-rank", path=name, bytes=0, ranks=ranks.size)
    if isinstance(item, Saver):
        (checkpoint / name).mkdir(exist_ok=True)
        item.save(checkpoint / name)
        training_only = list(item.training_only) if isinstance(item, FrameworkSaver) else None
        return StoredItem(format="directory", path=name, bytes=0, training_only=training_only)
    state = item.state_dict()
    if name != _name_of_rank(ranks) and any(map(is_one_part, leaves_of(state))):
        raise sharded_error(name, ranks)
    torch = sys.modules.get("torch")
    if torch is not None and any(isinstance(leaf, torch.Tensor) for leaf in leaves_of(state)):
        save_with_torch(state, checkpoint / f"{name}.pt")
        return StoredItem(format="torch", path=f"{name}.pt", bytes=0, **pretrained_fields(item, state))
    with create_file(checkpoint / f"{name}.pkl") as file:
        pickle.dump(state, file, _PROTOCOL_WITHOUT_COPIES)
    return StoredItem(format="pickle", path=f"{name}.pkl", bytes=0)


def sharded_error(name: str, ranks: Ranks) -> ConfigError:
    """The error for an item of which this rank holds only a part."""
    on_all = "" if ranks.size > 1 else "start the run on all ranks, without `distributed: false`, and "
    return ConfigError(f"{name!r} is sharded, so rank 0 has only a part of it; {on_all}register it with sharded()")


def part_of_rank(folder: Path, ranks: Ranks) -> Path:
    """This rank's file or directory in the `folder` of a `PerRank` item."""
    own = next(folder.glob(f"{_name_of_rank(ranks)}*"), None)
    if own is None:
        raise CheckpointError(f"{folder} has lost the part of rank {ranks.rank}")
    return own


def fits(item: Item, stored: StoredItem) -> bool:
    """Whether `item` is of the kind that was saved."""
    return (isinstance(item, Saver), isinstance(item, PerRank)) == (stored.format == "directory", bool(stored.ranks))


def require_data(stored: StoredItem, checkpoint: Path) -> None:
    """Raise `UntrustedError` unless our own files of this item are data. What a `Saver` reads shows only later."""
    path = checkpoint / stored.path
    if stored.format == "per-rank":
        for part in sorted(path.iterdir()):
            require_data(_stored_part(part), path)
    elif stored.format != "directory":
        unpickling.require_data(path, is_torch=stored.format == "torch")
    else:
        for index in sorted(path.rglob("*.metadata")):
            if re.fullmatch(r"(__\d+)?\.metadata", index.name):  # That of all ranks, or of one.
                _require_data_in_shards(index, is_of_framework=stored.training_only is not None)


def load_item(item: Item, stored: StoredItem, checkpoint: Path, ranks: Ranks, *, trust: bool) -> None:
    """Load what :func:`save_item` wrote. Without `trust`, it must have passed :func:`require_data`."""
    path = checkpoint / stored.path
    if isinstance(item, PerRank):
        load_item(item.item, _stored_part(part_of_rank(path, ranks)), path, ranks, trust=trust)
        return
    with unpickling.allowing("anything" if trust else "weights" if isinstance(item, FrameworkSaver) else "data"):
        if isinstance(item, Saver):
            item.load(path)
        elif stored.format == "torch":
            _load_tensors(item, path, ranks)
        elif stored.format == "pickle":
            with path.open("rb") as file:
                item.load_state_dict(unpickling.load(file, is_checked=True))
        else:
            raise CheckpointError(f"{path} was saved by a Saver, so it needs one to load it")


def _load_tensors(item: Stateful, path: Path, ranks: Ranks) -> None:
    """Load through the CPU, so that an accelerator never has to hold two copies.

    Most items copy each tensor into its place. One that the item keeps instead goes back to its kind of device.
    """
    torch: Any = importlib.import_module("torch")
    devices: dict[int, Any] = {}

    def on_the_cpu(storage: Any, location: str) -> Any:
        saved = torch.device(location)
        count = 0 if saved.type == "cpu" else getattr(getattr(torch, saved.type, None), "device_count", int)()
        if count:  # Each rank has a device of its own, whichever rank has saved.
            devices[storage._cdata] = saved if ranks.size == 1 and (saved.index or 0) < count else saved.type
        return storage

    read = partial(unpickling.load_torch, path, map_location=on_the_cpu, is_checked=True)
    state = with_keys_of(item, read_for(item, path, read))
    follows_parameters = isinstance(item, torch.nn.Module | torch.optim.Optimizer)
    leaves = () if follows_parameters or not devices else leaves_of(state)
    tensors = [weakref.ref(leaf) for leaf in leaves if type(leaf) in (torch.Tensor, torch.nn.Parameter)]
    item.load_state_dict(state)
    del state
    for reference in tensors:
        kept: Any = reference()
        if kept is not None and kept.layout == torch.strided and kept.untyped_storage()._cdata in devices:
            kept.data = kept.data.to(devices[kept.untyped_storage()._cdata])


def _stored_part(part: Path) -> StoredItem:
    kind = "directory" if part.is_dir() else "torch" if part.suffix == ".pt" else "pickle"
    return StoredItem(format=kind, path=part.name, bytes=0)


def _require_data_in_shards(index: Path, *, is_of_framework: bool) -> None:
    """torch.distributed.checkpoint opens any path that its `index` gives, and fills tensors between its pickles."""
    unpickling.require_data(index, is_torch=False)
    with index.open("rb") as file:
        metadata = unpickling.load_inert(file).state
    for key, place in metadata["storage_data"].items():
        shard = index.parent / place.state["relative_path"]
        if shard.parent != index.parent:
            raise CheckpointError(f"{index} names {shard}, which is not inside the checkpoint")
        is_tensor = metadata["state_dict_metadata"][key.state["fqn"]].name.endswith("TensorStorageMetadata")
        if not is_tensor and not is_of_framework:
            with shard.open("rb") as file:
                file.seek(place.state["offset"])
                unpickling.require_data(io.BytesIO(file.read(place.state["length"])), is_torch=True, name=shard)


def _is_item(candidate: object) -> bool:
    has_methods = all(callable(getattr(candidate, method, None)) for method in ("state_dict", "load_state_dict"))
    is_stateful = has_methods and not isinstance(candidate, type)
    return is_stateful or isinstance(candidate, Saver | PerRank) or generator_state(candidate) is not None


def _name_of_rank(ranks: Ranks) -> str:
    return f"rank-{ranks.rank:06}"


def leaves_of(state: object) -> Iterator[object]:
    """What the dicts, lists and tuples of `state` hold, but for whole numbers."""
    if isinstance(state, Mapping):
        state = list(cast("Mapping[object, object]", state).values())
    if not isinstance(state, list | tuple):
        yield state
        return
    for part in cast("list[object]", state):
        if type(part) is not int:  # A generator's state has hundreds of numbers, which are not worth a call each.
            yield from leaves_of(part)
