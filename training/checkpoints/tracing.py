"""Noting how a function of torch rearranges tensors, so that NumPy can do the same later, without torch.

A *part* is a key of the input, ``["view", part, offset, shape, strides]`` or ``["join", parts, axis]``.
"""

import importlib
from collections.abc import Callable, Mapping
from typing import Any


def traced(rearrange: Callable[[dict[str, Any]], Mapping[str, Any]], state: Mapping[str, Any]) -> dict[str, Any]:
    """The part for each tensor that `rearrange` returns. Raises if it computes one, and does not just move values.

    It is given tensors without data in place of those of `state`, so that it costs no memory.
    """
    torch: Any = importlib.import_module("torch")
    mode: Any = importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode
    aten = torch.ops.aten
    # By their storage, which all views share. Holding a tensor keeps its storage's number from being used again.
    wholes: dict[int, tuple[Any, Any]] = {}
    keys = {id(value): key for key, value in state.items()}

    def note(whole: Any, part: Any) -> Any:
        if whole.is_contiguous():
            wholes[whole.untyped_storage()._cdata] = (whole, part)
        return whole

    def part_of(tensor: Any) -> Any:
        if id(tensor) in keys:
            return keys[id(tensor)]
        whole, part = wholes.get(tensor.untyped_storage()._cdata, (None, None))
        if whole is None or whole.dtype != tensor.dtype:
            return None
        if tensor.shape == whole.shape and tensor.is_contiguous():
            return part
        return ["view", part, tensor.storage_offset(), list(tensor.shape), list(tensor.stride())]

    class Tracer(mode):
        def __torch_dispatch__(self, function: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
            if function._schema.is_mutable:
                raise ValueError(f"it changes a tensor in place, with {function}")
            result = function(*arguments, **options or {})
            if function is aten.clone.default and (part := part_of(arguments[0])):
                note(result, part)
            elif function in (aten.cat.default, aten.stack.default):
                pieces, axis = arguments[0], arguments[1] if len(arguments) > 1 else 0
                parts = [part_of(each.unsqueeze(axis) if function is aten.stack.default else each) for each in pieces]
                if all(parts) and all(each.dtype == result.dtype for each in pieces):
                    note(result, ["join", parts, axis])
            return result

    with torch.inference_mode(False):  # In that mode, `reshape` and its like do not show whether they copy.
        blanks = {
            key: note(torch.empty(value.shape, dtype=value.dtype, device="meta"), key)
            if torch.is_tensor(value)
            else value
            for key, value in state.items()
        }
        with Tracer():
            parts = rearrange(blanks)
    parts = {key: part_of(tensor) for key, tensor in parts.items()}
    if computed := [key for key, part in parts.items() if part is None]:
        raise ValueError(f"{computed[0]} is not among the model's weights, but is computed when it is saved")
    return parts
