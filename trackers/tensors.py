"""Reading several tensors from an accelerator with one wait."""

import sys
from collections import defaultdict
from contextlib import suppress
from typing import Any


def fetched_together(entries: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """`entries`, in which the one-element torch tensors that share an accelerator are now their numbers.

    Each `item()` waits for the device. Joined there and copied over as one, they wait once.
    """
    torch = sys.modules.get("torch")
    tensor_type = getattr(torch, "Tensor", None)  # Another thread may still be importing it.
    if tensor_type is None:
        return entries
    by_device: dict[Any, list[int]] = defaultdict(list)
    for index, (_, value) in enumerate(entries):
        # Not a subclass: joining sharded tensors could start a collective that the other ranks never enter.
        if type(value) is tensor_type and not value.is_cpu and value.numel() == 1 and not value.is_complex():
            by_device[value.device].append(index)
    for indices in by_device.values():
        # What cannot be joined is read one by one: sparse tensors, or mixed types on a device without float64.
        with suppress(Exception):
            numbers = _fetch(torch, [entries[index][1] for index in indices])
            for index, number in zip(indices, numbers, strict=True):
                entries[index] = (entries[index][0], number)
    return entries


def _fetch(torch: Any, tensors: list[Any]) -> list[float]:
    flat = [tensor.detach().reshape(1) for tensor in tensors]
    # torch's own promotion would round a count to a half-precision loss.
    if len({tensor.dtype for tensor in flat}) > 1:
        flat = [tensor.to(torch.float64) for tensor in flat]
    return torch.cat(flat).cpu().tolist()
