"""Loading a model's weights straight from a mapped file, which saves a copy of them all.

Nothing that is restored may keep a mapped tensor: it would change with the file, hold its space after it is pruned, and
crash the process once it is cut. So a file is mapped only for a model that is known to copy each tensor.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...common.files import is_on_local_disk

_LOADING_METHODS = ("load_state_dict", "_load_from_state_dict", "set_extra_state")


def read_for(item: Any, path: Path, read: Callable[..., Any]) -> Any:
    """The state for `item` that `read` gets from `path`. It is given the `mmap` of `torch.load`."""
    torch: Any = sys.modules["torch"]
    # If another machine deletes a mapped file, reading on kills the process.
    if isinstance(item, torch.nn.Module) and is_on_local_disk(path) and all(map(_only_copies, item.modules())):
        with suppress(Exception):  # Not each file can be mapped. Any other error comes again.
            state = read(mmap=True)
            # A state remembers that it was once loaded with `assign=True`.
            if not any("assign_to_params_buffers" in notes for notes in getattr(state, "_metadata", {}).values()):
                return state
    return read(mmap=False)


def _only_copies(module: Any) -> bool:
    """Whether all that gets to see this layer's saved tensors is the code of torch's own layers."""
    torch: Any = sys.modules["torch"]
    # Unlike `__module__`, this is not copied onto a wrapper.
    owners = (getattr(getattr(module, name), "__globals__", {}).get("__name__") for name in _LOADING_METHODS)
    tensors = (*module._parameters.values(), *module._buffers.values())
    return (
        not module._load_state_dict_pre_hooks
        and all(str(owner).startswith("torch.nn.modules.") for owner in owners)
        and not any(name in vars(module) for name in _LOADING_METHODS)
        and all(tensor is None or type(tensor) in (torch.Tensor, torch.nn.Parameter) for tensor in tensors)
    )
