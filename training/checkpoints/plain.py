"""Dicts, lists, tensors and arrays as checkpoint items. They are restored in place, so the script's own names hold.

None of their libraries is imported here.
"""

# What a script's containers hold is anything, and narrowing them to dict or list does not tell more.
# pyright: reportUnknownVariableType=false, reportUnknownArgumentType=false, reportUnknownMemberType=false

import copy
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from ...common.errors import ConfigError
from ...common.manifest import CheckpointError

# Under this key stand the arrays of a JAX structure such as Flax's TrainState, whose functions cannot be pickled.
PYTREE = "__pytree__"
# Any other kind of dict or list may be immutable, so inside an item it is replaced and not filled.
_MUTABLE = (dict, list, OrderedDict, defaultdict, Counter)


class PlainState:
    """Gives a dict, a list, a tensor or an array the two methods of an item."""

    def __init__(self, name: str, value: Any) -> None:
        self._name = name
        self._value = value

    def state_dict(self) -> Any:
        return self._value.detach() if _is_tensor(self._value) else _storable(self._value)

    def load_state_dict(self, state: Any) -> None:
        if not _can_hold(self._value, state):
            raise CheckpointError(f"{self._name!r} is {_in_words(self._value)}, but was saved as {_in_words(state)}")
        _Restorer(self._name).fill(self._value, state)


def plain_state(name: str, candidate: Any, is_item: Callable[[object], bool]) -> PlainState | None:
    """The item for `candidate`, if it can be restored in place. Refuses one that would not restore what it seems to."""
    if not (isinstance(candidate, dict | list) or _is_tensor(candidate) or _is_array(candidate)):
        return None
    value: Any = candidate
    is_of_a_module = isinstance(value, OrderedDict) and "_metadata" in vars(value)
    if is_of_a_module or (isinstance(value, dict) and {"state", "param_groups"} <= value.keys()):
        raise ConfigError(f"cannot register {name!r}: this is the result of state_dict(); register the object itself")
    inner = next(filter(is_item, _leaves(value)), None)
    if inner is not None:
        raise ConfigError(
            f"cannot register {name!r}: it holds a {type(inner).__name__}, which restoring would replace by a copy; "
            "register that under a name of its own"
        )
    return PlainState(name, value)


class _Restorer:
    def __init__(self, name: str) -> None:
        self._name = name
        self._filled: dict[int, tuple[Any, Any]] = {}

    def restored(self, current: Any, saved: Any) -> Any:
        """`current` with the content of `saved` if it can hold that, and otherwise what has to take its place."""
        if isinstance(saved, dict) and PYTREE in saved:
            return self._pytree(current, saved[PYTREE])
        is_fillable = _can_hold(current, saved) and (type(current) in _MUTABLE or not isinstance(current, dict | list))
        # Two entries may be one object now, and have been two when they were saved.
        if is_fillable and self._filled.setdefault(id(current), (current, saved))[1] is saved:
            self.fill(current, saved)
            return current
        if type(saved) in _MUTABLE:
            self.fill(saved, saved)  # Refuses a JAX structure in there, for which the script has no place.
            return saved
        if isinstance(saved, tuple) and type(current) is type(saved) and len(current) == len(saved):
            parts = [self.restored(*pair) for pair in zip(current, saved, strict=True)]
            is_same = all(new is old for new, old in zip(parts, saved, strict=True))
            return saved if is_same else getattr(saved, "_make", type(saved))(parts)
        return _on_device_of(current, saved)

    def fill(self, current: Any, saved: Any) -> None:
        """Give `current`, which can hold it, the content of `saved`."""
        own: Any = {} if current is saved else current
        if isinstance(current, dict):
            entries = {key: self.restored(own.get(key), part) for key, part in saved.items()}
            current.clear()
            for key, part in entries.items():  # Not `update`, which a Counter takes for adding.
                current[key] = part
        elif isinstance(current, list):
            current[:] = [self.restored(own[at] if at < len(own) else None, part) for at, part in enumerate(saved)]
        elif _is_tensor(current):
            with sys.modules["torch"].no_grad():
                current.copy_(saved)
        else:
            current[...] = saved

    def _pytree(self, current: Any, saved: dict[str, Any]) -> Any:
        own = _arrays_by_path(current) if _is_pytree(current) else {}
        if own.keys() != saved.keys():
            other = ", ".join(sorted(own.keys() ^ saved.keys())[:5])
            advice = "build it as it was when it was saved, before you register it"
            raise CheckpointError(f"a JAX structure in {self._name!r} differs from the saved one in {other}; {advice}")
        tree = sys.modules["jax"].tree_util
        return tree.tree_unflatten(tree.tree_structure(current), [self.restored(own[at], saved[at]) for at in own])


def _on_device_of(current: Any, saved: Any) -> Any:
    if _is_tensor(current) and _is_tensor(saved):
        return saved.to(current.device)
    jax = sys.modules.get("jax")
    if jax and isinstance(current, jax.Array) and isinstance(saved, jax.Array) and current.committed:
        return jax.device_put(saved, current.sharding)
    return saved


def _storable(value: Any) -> Any:
    if "jax" not in sys.modules:
        return value
    if _is_pytree(value):
        return {PYTREE: _arrays_by_path(value)}
    if type(value) in _MUTABLE:
        stored: Any = copy.copy(value)
        for key in value if isinstance(value, dict) else range(len(value)):
            stored[key] = _storable(value[key])
        return stored
    return value


def _is_pytree(value: Any) -> bool:
    """Whether `value` is of a class that was registered with JAX as a container."""
    jax = sys.modules.get("jax")
    is_builtin = value is None or isinstance(value, dict | list | tuple)
    return jax is not None and not is_builtin and not jax.tree_util.all_leaves([value])


def _arrays_by_path(pytree: Any) -> dict[str, Any]:
    leaves = sys.modules["jax"].tree_util.tree_leaves_with_path(pytree)
    return {".".join(str(key).strip(".[]'") for key in path): leaf for path, leaf in leaves}


def _can_hold(current: Any, saved: Any) -> bool:
    if _is_tensor(current) and _is_tensor(saved):
        return (current.shape, current.dtype, current.layout) == (saved.shape, saved.dtype, saved.layout)
    if _is_array(current) and _is_array(saved):
        return (current.shape, current.dtype) == (saved.shape, saved.dtype) and current.flags.writeable
    return any(isinstance(current, kind) and isinstance(saved, kind) for kind in (dict, list))


def _leaves(value: Any) -> Iterator[object]:
    if not isinstance(value, dict | list | tuple):
        yield value
        return
    for part in value.values() if isinstance(value, dict) else value:
        yield from _leaves(part)


def _is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def _in_words(value: Any) -> str:
    shape = f" of {value.dtype} with the shape {tuple(value.shape)}" if _is_tensor(value) or _is_array(value) else ""
    return f"a {type(value).__name__}{shape}"
