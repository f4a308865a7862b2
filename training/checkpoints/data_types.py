"""The names that a pickle may use and still be data: those of containers, tensors, arrays and our value types.

Nothing here unpickles, imports, or calls by a name that the pickle gives. So `getattr`, `functools.partial`,
`copyreg._reconstructor` and `torch.storage._load_from_bytes` must never be added, nor `Section`, which imports.
"""

import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ...trackers import events

_NUMBERS = r"(b?float|u?int|complex)\d+\w*"
# Patterns of modules, each with that of its names. `__builtin__` and its names are how torch's protocol spells them.
_LIBRARIES = {
    "builtins|__builtin__": (
        "bool|int|long|float|complex|str|unicode|bytes|bytearray|list|tuple|dict|set|frozenset|x?range|slice|Ellipsis"
    ),
    "_codecs": "encode",
    "argparse": "Namespace",
    "collections": "OrderedDict|defaultdict|Counter|deque",
    "datetime": "date|time|datetime|timedelta|timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    r"pathlib(\._local)?": "(Pure)?(Posix|Windows)?Path",
    "types": "SimpleNamespace",
    "uuid": "UUID",
    "numpy": f"ndarray|dtype|bool_?|{_NUMBERS}",
    r"numpy\._?core\.(multiarray|numeric|_internal)": "_reconstruct|scalar|_frombuffer|_convert_to_stringdtype_kwargs",
    "ml_dtypes": _NUMBERS,
    r"jax\._src\.array": "_reconstruct_array",
    r"jax\._src\.(random\.)?(prng|threefry2x32)": "PRNGKeyArray|PRNGImpl|threefry_(seed|split|random_bits|fold_in)",
    "torch": rf"Tensor|Size|device|[A-Z]\w+Storage|bool|qu?int\d\w*|per_(tensor|channel)_\w+|{_NUMBERS}",
    r"torch\._tensor": "_rebuild_from_type_v2",
    r"torch\._utils": (
        "_rebuild_(tensor(_v2|_v3)?|parameter(_with_state)?|qtensor|sparse_tensor|nested_tensor|wrapper_subclass"
        "|meta_tensor_no_storage|device_tensor_from_(cpu_tensor|numpy))"
    ),
    r"torch\.nn\.parameter": "Parameter",
    r"torch\.serialization": "_get_layout",
    r"torch\.storage": "UntypedStorage",
    r"torch\.torch_version": "TorchVersion",
    r"torch\.distributed\.checkpoint\.(metadata|filesystem)": (
        "((Tensor|Bytes|Chunk)Storage)?Metadata|MetadataIndex|TensorProperties|StorageMeta|_MEM_FORMAT_ENCODING"
        "|_StorageInfo"
    ),
    r"stable_baselines3\.common\.running_mean_std": "RunningMeanStd",
}
_OF_A_LIBRARY = re.compile("|".join(f"({modules}):({names})" for modules, names in _LIBRARIES.items()))
_OUR_VALUES = {
    *("Checkpoint", "FrozenDict", "History", "MetricSelection", "Point", "Smoothing", "Stop"),
    *("Expectation", "Outcome", "Replay", "Tuning", "CheckpointConfig", "MirrorConfig", "RunConfig", "ConfigError"),
    *(name for name, value in vars(events).items() if isinstance(value, type) and issubclass(value, events.Event)),
}
_TAKES_A_CODEC = ("encode", "str", "unicode", "bytes", "bytearray")
# Each of these calls its first argument, which has to be one of those.
_CALLS_ITS_ARGUMENT = {
    "_rebuild_from_type_v2": r"torch\._utils\._rebuild_(?!device)\w+",
    "_reconstruct_array": r"numpy\._?core\.multiarray\._reconstruct",
}
RESTRICTED = ("ndarray", "dtype", "scalar", *_TAKES_A_CODEC, *_CALLS_ITS_ARGUMENT)
"""These are data only in the way in which their libraries write them. See :func:`is_usual_call`."""
_OBJECT_DTYPES = ("O4", "O8")
_HOLDS_POINTERS = 0b111  # Among the flags of a dtype.


def is_data(module: str, name: str) -> bool:
    """Whether a pickle may name this. It imports nothing.

    Beside the fixed names, there are the named tuples of modules that the script has imported, such as an optax
    state, and what has been given to `torch.serialization.add_safe_globals`.
    """
    if module.startswith("resultbus."):
        return name in _OUR_VALUES
    if _OF_A_LIBRARY.fullmatch(f"{module}:{name}"):
        return True
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if isinstance(found, type) and found.__bases__ == (tuple,) and "_fields" in vars(found):
        return True
    declared: list[object] = getattr(sys.modules.get("torch.serialization"), "get_safe_globals", list)()
    return found is not None and any(found is each for each in declared)


def is_usual_call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a library would write this call of one of the `RESTRICTED`. The objects among the `args` are `Inert`."""
    if kwargs or name == "ndarray":  # It would take any bytes for pointers to objects.
        return False
    if name in _TAKES_A_CODEC:  # Any other is imported by its name.
        return tuple(args[1:]) in ((), ("latin1",), ("latin-1",))
    first: Any = args[0]
    is_named = isinstance(args[0], type)
    if name == "dtype":
        return is_named or re.fullmatch(r"[a-zA-Z]\d+", first) is not None
    if name == "scalar":  # Older versions give an object back as it is, even a class.
        return _is_dtype_of_values(first)
    return is_named and re.fullmatch(_CALLS_ITS_ARGUMENT[name], first.name) is not None


def is_usual_dtype(kind: object, state: Sequence[Any]) -> bool:
    """Whether this state is honest about pointers. NumPy believes its flags, and would follow any bytes."""
    subarray, _, fields, _, _, flags = state[2:8]
    parts: list[Any] = list(fields.values()) if fields else []
    if subarray:
        parts.append(subarray)
    if kind in _OBJECT_DTYPES:
        return not parts and flags & _HOLDS_POINTERS == _HOLDS_POINTERS
    return not flags & _HOLDS_POINTERS and all(_is_dtype_of_values(part[0]) for part in parts)


def _is_dtype_of_values(inert: Any) -> bool:
    return inert.name == "numpy.dtype" and inert.args[0] not in _OBJECT_DTYPES
