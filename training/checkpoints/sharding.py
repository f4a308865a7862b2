"""Saving state that is spread over the ranks, through torch.distributed.checkpoint."""

import importlib
import sys
from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...common.manifest import CheckpointError
from ...trackers.values import is_one_part
from ..ranks import Ranks
from .items import Saver, as_item, sharded_error
from .writing import create_file


def sharded(model: Any, *optimizers: Any) -> Saver:
    """An item for a model of which each rank holds a part, as under FSDP, together with its `optimizers`.

    Every rank saves its part, and a job with another number of ranks can load it. All ranks must restore it together.
    Without optimizers, `model` may be anything whose `state_dict` holds sharded tensors.
    """
    as_item("model", model)
    state = _ShardedState(model, optimizers)
    return ShardedSaver(state.save, state.load, all_ranks=True, model=model, optimizers=optimizers)


@dataclass(frozen=True)
class ShardedSaver(Saver):
    """What :func:`sharded` gives."""

    model: Any = None
    optimizers: Sequence[Any] = ()


class _ShardedState:
    """torch's helpers know each kind of wrapper. But they assume an optimizer that has just been built.

    They step one that has no state, skip that if any gradient exists, and leave out frozen parameters.
    """

    def __init__(self, model: Any, optimizers: Sequence[Any]) -> None:
        self._model = model
        self._optimizers = optimizers
        self._torch: Any = importlib.import_module("torch")
        self._checkpoints: Any = importlib.import_module("torch.distributed.checkpoint")
        self._helpers: Any = importlib.import_module("torch.distributed.checkpoint.state_dict")
        self._is_module = isinstance(model, self._torch.nn.Module)

    def save(self, folder: Path) -> None:
        writer = self._checkpoints.FileSystemWriter(folder, sync_files=False)  # The run syncs all of its files.
        create_stream = writer.fs.create_stream

        def create_shard(path: Path, mode: str) -> AbstractContextManager[Any]:
            # Not the small index: torch renames that, so it has to be written at once.
            return create_file(Path(path)) if Path(path).suffix == ".distcp" else create_stream(path, mode)

        writer.fs.create_stream = create_shard
        with self._without_a_step():
            self._checkpoints.save(self._state(), storage_writer=writer)

    def load(self, folder: Path) -> None:
        metadata = self._checkpoints.FileSystemReader(folder).read_metadata()
        saved = {path[1:]: key for key, path in metadata.planner_data.items() if path[0] == "optimizers"}
        with self._only_trainable({path[1] for path in saved if path[0] == "state"}):
            state = self._state()  # This gives the optimizers the tensors that loading fills.
            if self._optimizers:
                self._match_saved_keys(state["optimizers"], saved, metadata, folder)
            self._checkpoints.load(state, checkpoint_id=folder)
            if self._is_module:
                self._helpers.set_model_state_dict(self._model, state["model"])
            else:
                self._model.load_state_dict(state["model"])
            if self._optimizers:
                self._load_optimizers(state["optimizers"])

    def _state(self) -> dict[str, Any]:
        helpers, model = self._helpers, self._model
        state = {"model": helpers.get_model_state_dict(model) if self._is_module else model.state_dict()}
        if self._optimizers:
            state["optimizers"] = helpers.get_optimizer_state_dict(model, self._optimizers)
        return state

    @contextmanager
    def _without_a_step(self) -> Generator[None]:
        """Inside, each optimizer that has no state has a gradient, which keeps torch from stepping it."""
        with ExitStack() as undo:
            for optimizer in self._optimizers:
                parameters = [each for each in _parameters(optimizer) if each.is_floating_point()]
                if parameters and not optimizer.state and all(each.grad is None for each in parameters):
                    smallest = min(parameters, key=lambda each: each.numel())
                    smallest.grad = self._torch.zeros_like(smallest)
                    undo.callback(setattr, smallest, "grad", None)
            yield

    @contextmanager
    def _only_trainable(self, names: Collection[str]) -> Generator[None]:
        """Inside, the optimizers are as if just built, and only the parameters with these `names` are not frozen."""
        with ExitStack() as undo:
            for optimizer in self._optimizers:
                with self._without_a_step():
                    groups = self._helpers.get_optimizer_state_dict(self._model, optimizer)["param_groups"]
                own_names, parameters = [name for group in groups for name in group["params"]], _parameters(optimizer)
                optimizer.state.clear()
                for parameter in parameters:
                    undo.callback(setattr, parameter, "grad", parameter.grad)
                    parameter.grad = None
                if len(own_names) == len(parameters):  # Or else FSDP has joined several into one.
                    for name, parameter in zip(own_names, parameters, strict=True):
                        undo.callback(parameter.requires_grad_, parameter.requires_grad)
                        parameter.requires_grad_(name in names)
            yield

    def _match_saved_keys(self, own: Any, saved: Mapping[tuple[Any, ...], str], metadata: Any, folder: Path) -> None:
        """Make the optimizers' state `own` ask for just what was `saved`. torch would leave the rest out in silence."""
        with_state = {path[1] for path in saved if path[0] == "state"}
        for name in own["state"].keys() - with_state:
            del own["state"][name]
        names = {name for group in own["param_groups"] for name in group["params"]}
        for (kind, owner, part, *_), key in ((path, key) for path, key in saved.items() if len(path) > 2):
            if kind == "state" and owner in names and part not in own["state"].get(owner, ()):
                raise CheckpointError(f"{folder} holds {part!r} for {owner}, which this optimizer has no place for")
            if kind == "param_groups" and owner >= len(own[kind]):
                raise CheckpointError(f"{folder} holds more parameter groups than the {len(own[kind])} of this job")
            if kind == "param_groups" and part not in own[kind][owner]:  # As a scheduler adds, when it is built.
                own[kind][owner][part] = self._place_for(metadata.state_dict_metadata[key])

    def _place_for(self, stored: Any) -> Any:
        """A tensor is loaded into one of its shape. Any other value replaces whatever stands there."""
        return self._torch.empty(stored.size, dtype=stored.properties.dtype) if hasattr(stored, "size") else None

    def _load_optimizers(self, state: Mapping[str, Any]) -> None:
        # One by one: if none has a state, as with plain SGD, torch would give each the parameter groups of all.
        groups, options = iter(state["param_groups"]), self._helpers.StateDictOptions(strict=False)
        for optimizer in self._optimizers:
            own: dict[str, Any] = {
                "state": state["state"],
                "param_groups": [next(groups) for _ in optimizer.param_groups],
            }
            self._helpers.set_optimizer_state_dict(self._model, optimizer, own, options=options)


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def require_whole(name: str, item: Any, ranks: Ranks) -> None:
    """Refuse a sharded model unless all of its ranks will save it. Its `state_dict` might wait for the others."""
    torch: Any = sys.modules.get("torch")
    model: Any = item.model if isinstance(item, ShardedSaver) and ranks.size == 1 else item
    if torch is None or not isinstance(model, torch.nn.Module):
        return
    wrapper = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", None)
    is_wrapped = wrapper is not None and wrapper.fsdp_modules(model) and torch.distributed.get_world_size() > 1
    if is_wrapped or any(map(is_one_part, model.parameters())):
        raise sharded_error(name, ranks)
