"""Arranging a registered model's tensors as its `save_pretrained` does, by the `layout` in the manifest."""

import json
from functools import lru_cache, partial
from typing import Any

import numpy as np

from .tensors import Tensors


def arranged(tensors: Tensors, layout: str) -> dict[str, Tensors]:
    """The tensors of each file. `checkpoints.tracing` says what a part is."""

    @lru_cache(maxsize=2)  # Hundreds of experts are cut from one tensor, one after the other.
    def whole(part: str) -> Any:
        return array_of(json.loads(part))

    def array_of(part: Any) -> Any:
        if isinstance(part, str):
            return tensors[part]()
        if part[0] == "join":
            return np.concatenate([array_of(each) for each in part[1]], part[2])
        _, source, offset, shape, strides = part
        array: Any = np.ascontiguousarray(whole(json.dumps(source)))
        data, size = array.reshape(-1).view(np.uint8), array.itemsize
        view: Any = np.ndarray(shape, array.dtype, data, offset * size, [each * size for each in strides])
        return view.copy()  # NumPy has checked the bounds.

    files: dict[str, dict[str, Any]] = json.loads(layout)
    return {
        name: {key: tensors[part] if isinstance(part, str) else partial(array_of, part) for key, part in parts.items()}
        for name, parts in files.items()
    }
