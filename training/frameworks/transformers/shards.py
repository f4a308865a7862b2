"""Reading and writing weights of which each rank may hold only a part, as under FSDP2 and DeepSpeed ZeRO-3."""

from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..finding import import_framework
from . import torch


def is_sharded(tensor: Any) -> bool:
    """Whether it is a parameter of ZeRO-3, or a DTensor."""
    return hasattr(tensor, "ds_id") or hasattr(tensor, "full_tensor")


def whole(tensor: Any) -> Any:
    """All of `tensor`. All ranks must call it."""
    if hasattr(tensor, "ds_id"):
        with import_framework("deepspeed").zero.GatheredParameters(tensor):
            return tensor.detach().clone()
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()


def fill(tensor: Any, value: Any) -> None:
    """Copy the whole `value` into `tensor`. All ranks must call it."""
    with torch.no_grad(), ExitStack() as gathered:
        if hasattr(tensor, "ds_id"):
            gathered.enter_context(import_framework("deepspeed").zero.GatheredParameters(tensor, modifier_rank=0))
        elif is_sharded(tensor) and not is_sharded(value):
            distribute = import_framework("torch.distributed.tensor").distribute_tensor
            value = distribute(value.detach().to(tensor.dtype), tensor.device_mesh, tensor.placements)
        tensor.copy_(value)


@contextmanager
def taking_whole_tensors(model: Any) -> Generator[None]:
    """Inside, ``model.load_state_dict(..., strict=False)`` takes whole tensors for sharded parameters."""

    def load_shards(module: Any, state: dict[str, Any], prefix: str, *_: object) -> None:
        for name, parameter in module.named_parameters(recurse=False):
            if is_sharded(parameter) and prefix + name in state:
                fill(parameter, state.pop(prefix + name))

    with ExitStack() as hooks:
        # FSDP2 may have gathered some of them for the last forward pass. Its own hook shards those again.
        for module in model.modules() if any(map(is_sharded, model.state_dict(keep_vars=True).values())) else ():
            hooks.enter_context(module.register_load_state_dict_pre_hook(load_shards))
        yield
