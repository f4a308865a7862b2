"""Turning what people pass to a log call into plain keys, floats, steps and params."""

import functools
import math
import reprlib
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from decimal import Decimal
from itertools import islice
from numbers import Real
from typing import Any, cast

from ..common.errors import InvalidValueError
from ..common.limits import LONGEST_KEY, MOST_VALUES
from ..common.oversize import note_for, to_limited
from ..common.plain import CYCLE, MAX_DEPTH, Walker, as_mapping, to_plain, to_text
from ..common.secrets import HIDDEN, is_secret
from .events import FrozenDict

# Every backend stores a step as a signed 64-bit integer.
STEP_LIMIT = 2**63
ONE_PART = "only this rank's part of a DTensor; call its full_tensor() on all ranks, and log that"
_MOST_LISTED = 20
_LONGEST_QUOTE = 120
_SHOWN_OF_A_KEY = 100


def join_key(prefix: str | None, name: object) -> str:
    """The full key of `name` under `prefix`."""
    key = name if type(name) is str else to_text(name)
    if prefix:
        key = f"{(prefix if type(prefix) is str else to_text(prefix)).rstrip('/')}/{key}"
    return key if key.isascii() and ":" not in key else to_text(key)


def to_metrics(
    metrics: Mapping[Any, Any], prefix: str | None, unread: dict[str, Any] | None = None
) -> tuple[FrozenDict[float], dict[str, str]]:
    """Split a log call's mapping into its values and a description of each entry that is refused, both by full key.

    Given `unread`, the values that are on an accelerator go there, so that nothing waits for it. Raises
    `InvalidValueError` if there are too many.
    """
    entries = metrics
    if type(metrics) is dict and (prefix is None or type(prefix) is str):
        try:
            return FrozenDict(_usual_values(entries, prefix, None, 0)), {}
        except Exception:  # What follows takes anything, and says what is wrong with it.
            pass
    entries = _as_mapping(entries, "metrics")
    if hasattr(entries, "__len__") and len(entries) > MOST_VALUES:  # It may only have `items`.
        raise InvalidValueError(f"not logged: the call {_too_many(len(entries))}")
    values: dict[str, float] = {}
    refused: dict[str, str] = {}
    leaves = _leaves(entries, prefix, refused)
    if unread is not None:
        unread.update((key, value) for key, value in leaves if _is_key(key) and is_on_accelerator(value))
        leaves = [leaf for leaf in leaves if leaf[0] not in unread]
    for key, value in fetched_together(leaves):
        if len(key) > LONGEST_KEY:
            refused[key] = long_key(key)
            continue
        try:
            number = value if type(value) is float else float(_scalar(value))
        except Exception:  # Array libraries raise errors of their own.
            wanted = f"not a number or a one-element tensor{_better_call(value)}"
            shown = describe(HIDDEN if is_secret(key, value) else value)
            refused[key] = f"{key!r} is {ONE_PART if is_one_part(value) else f'{shown}, {wanted}'}"
            continue
        if not key:
            refused[key] = f"the value {number} has an empty key"
        elif key in values:
            refused[key] = f"{key!r} is given twice"
        else:
            values[key] = number
    return FrozenDict(values), refused


def refusal(refused: Mapping[str, str]) -> InvalidValueError:
    """The error for the entries that :func:`to_metrics` refused."""
    listed = "; ".join(islice(refused.values(), _MOST_LISTED))
    more = f"; and {len(refused) - _MOST_LISTED:,} more" if len(refused) > _MOST_LISTED else ""
    error = InvalidValueError(f"not logged: {listed}{more}")
    error.refused = refused
    return error


def long_key(key: str) -> str:
    """Words for a key that is over the limit."""
    return f"the key {key[:_SHOWN_OF_A_KEY]!r}... has {len(key):,} characters, and the limit is {LONGEST_KEY:,}"


def to_step(step: object, what: str = "step") -> int:
    """`step` as a builtin int. Whole floats, NumPy integers and one-element tensors will do."""
    if type(step) is int and -STEP_LIMIT <= step < STEP_LIMIT:
        return step
    try:
        number: Any = _scalar(step)
        if not isinstance(number, bool) and number == int(number) and -STEP_LIMIT <= number < STEP_LIMIT:
            return int(number)
    except (TypeError, ValueError, ArithmeticError):
        pass
    raise InvalidValueError(f"{what} must be a whole number that fits 64 bits, got {describe(step)}")


def to_count(value: object, what: str) -> int:
    """`value` as a builtin int that is not negative. `what` names it in the error."""
    count = to_step(value, what)
    if count < 0:
        raise InvalidValueError(f"{what} cannot be negative, got {count}")
    return count


def to_params(params: object, prefix: str | None) -> dict[str, Any]:
    """A log call's params by full key, as plain data. A note stands for what is over a limit."""
    plain = to_limited(params)  # The object itself, since its parts may point back at it.
    if not isinstance(plain, dict):  # It may still have `items`.
        plain = to_limited(dict(_as_mapping(as_mapping(params), "params").items()))
    flat = dict(_flattened(cast("dict[str, Any]", plain), prefix))
    if len(flat) > MOST_VALUES:  # The deepest go, since a vocabulary lies deeper than the settings beside it.
        others = sorted(flat, key=lambda key: (key.count("/"), key))[MOST_VALUES - 1 :]
        flat[join_key(prefix, "<others>")] = note_for([[key, flat.pop(key)] for key in others])
    return flat


def stored_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """Like :func:`to_params`, for those that a log holds already. They come whole."""
    return dict(_flattened(to_plain(params), None))


def is_on_accelerator(value: Any) -> bool:
    """Whether `value` is one number that may still be being computed: a tensor off the CPU, or any array of JAX."""
    if type(value) is getattr(sys.modules.get("torch"), "Tensor", None):
        return not (value.is_cpu or value.is_meta or value.is_complex()) and value.numel() == 1
    return hasattr(value, "block_until_ready") and value.size == 1


def is_one_part(value: Any) -> bool:
    """Whether `value` is a DTensor of which other ranks hold other parts. Joining them would be a collective."""
    if not isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())):
        return False
    return any(not each.is_replicate() and value.device_mesh.size(at) > 1 for at, each in enumerate(value.placements))


def describe(value: Any) -> str:
    """Words for a value that is refused."""
    if shape := getattr(value, "shape", None):
        return f"a {type(value).__name__} of shape {tuple(shape)}"
    shown = value[: reprlib.aRepr.maxlist + 1] if type(value) in (list, tuple) else value
    text = reprlib.repr(to_limited(shown, lambda _: "..."))  # It shortens each level, of which there may be many.
    return f"{text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + '...'} ({type(value).__name__})"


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


class _UnusualError(Exception):
    """The call needs a look at each of its entries."""


def _usual_values(metrics: Mapping[Any, Any], prefix: str | None, entered: set[int] | None, depth: int) -> Any:
    """What :func:`to_metrics` makes a dict of, for numbers and CPU tensors under the same names as last time.

    Raises for any other call. `entered` has the ids of the dicts so far, of which `depth` lie around this one.
    """
    keys, values = _full_keys(prefix, *metrics), metrics.values()
    if keys is None:
        raise _UnusualError
    for value in values:
        if type(value) is not float:
            break
    else:
        return zip(keys, values) if prefix else metrics  # noqa: B905 - equally long
    kinds = set(map(type, values))
    if (tensor := getattr(sys.modules.get("torch"), "Tensor", None)) in kinds:
        values = [value.item() if type(value) is tensor and value.is_cpu else value for value in values]
        kinds = set(map(type, values))
    if not all(map(_is_plain_number, kinds - {dict})):
        raise _UnusualError
    if dict not in kinds:
        return zip(keys, map(float, values))  # noqa: B905 - equally long
    entered = entered or {id(metrics)}
    pairs: list[tuple[str, float]] = []
    for key, value in zip(keys, values, strict=True):
        kind: type = value.__class__
        if kind is not dict:
            pairs.append((key, float(value)))
        elif id(value) in entered or depth == MAX_DEPTH:
            raise _UnusualError
        else:
            entered.add(id(value))
            pairs += _usual_values(value, key, entered, depth + 1)
    flat = dict(pairs)
    if len(flat) < len(pairs) or len(flat) + len(entered) > MOST_VALUES:
        raise _UnusualError
    return flat.items()


@functools.lru_cache(maxsize=64)
def _is_plain_number(kind: type) -> bool:
    """Whether `float` is all that such a value needs. It would also take text, and drop an imaginary part."""
    is_numpys = kind.__module__ == "numpy" and kind.__name__.startswith(("float", "int", "uint", "bool"))
    return is_numpys or kind in (float, int, bool)


@functools.lru_cache(maxsize=256, typed=True)
def _full_keys(prefix: str | None, *names: object) -> tuple[str, ...] | None:
    """The full keys of `names`, if each is text that needs no change."""
    if len(names) > MOST_VALUES:
        return None
    if not all(type(name) is str and name and join_key(None, name) == name for name in names):
        return None
    keys = tuple(join_key(prefix, name) for name in names)
    return keys if len(set(keys)) == len(keys) and all(map(_is_key, keys)) else None


def _is_key(key: str) -> bool:
    return 0 < len(key) <= LONGEST_KEY


def _too_many(count: int) -> str:
    return f"has {count:,} values, and the limit is {MOST_VALUES:,} in one call (use log_histogram or log_file)"


def _as_mapping(value: Any, name: str) -> Mapping[Any, Any]:
    if not hasattr(value, "items"):
        raise InvalidValueError(f"{name} must be a mapping of names to values, got {describe(value)}")
    return value


def _leaves(metrics: Mapping[Any, Any], prefix: str | None, refused: dict[str, str]) -> list[tuple[str, Any]]:
    """The values of nested metrics by full key. A mapping that would never end is added to `refused`."""
    leaves: list[tuple[str, Any]] = []
    for name, value in metrics.items():
        if type(value) is not float and isinstance(value, Mapping):  # Most calls nest nothing, and need no walker.
            return _NestedMetrics(prefix, refused).leaves_of(metrics)
        leaves.append((join_key(prefix, name), _unwrapped(value)))
    return leaves


def _unwrapped(value: Any) -> Any:
    """A scheduler gives a learning rate for each group, and most optimizers have one group."""
    return value[0] if type(value) in (list, tuple) and len(value) == 1 else value


class _NestedMetrics(Walker):
    deepest = MAX_DEPTH + 1

    def __init__(self, prefix: str | None, refused: dict[str, str]) -> None:
        super().__init__()
        self._prefix: Any = prefix
        self._refused = refused
        self._leaves: list[tuple[str, Any]] = []

    def leaves_of(self, metrics: Mapping[Any, Any]) -> list[tuple[str, Any]]:
        self.copy(metrics, dict(metrics.items()))
        return self._leaves

    def convert(self, value: Any) -> None:
        key = join_key(self._prefix, self.path[-1])
        if type(value) is float:
            self._leaves.append((key, value))
        elif isinstance(value, Mapping):
            if (count := len(self._leaves) + len(cast("Sized", value))) > MOST_VALUES:
                self._refused[key] = f"with {key!r} the call {_too_many(count)}"
                return
            outer_prefix = self._prefix
            self._prefix = key
            self.copy(value, value)
            self._prefix = outer_prefix
        else:
            self._leaves.append((key, _unwrapped(value)))

    def turn_back(self, parts: Any, note: str) -> None:
        example = f", as in {join_key(self._prefix, self.path[-1])}/..." if note == CYCLE else ""
        self._refused[self._prefix] = f"{self._prefix!r} is a mapping without an end: {note.strip('<>')}{example}"


def _flattened(plain: dict[str, Any], prefix: str | None) -> Iterator[tuple[str, Any]]:
    for name, value in plain.items():
        key = join_key(prefix, name)
        if len(key) > LONGEST_KEY:
            key = key[:_SHOWN_OF_A_KEY] + note_for(key)
        if isinstance(value, dict) and value:
            yield from _flattened(cast("dict[str, Any]", value), key)
        else:
            yield key, value


def _scalar(value: Any) -> float | Real | Decimal:
    if isinstance(value, float | int):  # Also NumPy's float64. The abstract classes below are slow to ask.
        return value
    shape = getattr(value, "shape", None)
    if shape is not None and math.prod(shape) == 1 and not is_one_part(value):
        if isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())) and value.mask.any():
            return math.nan  # Such as the mean of no valid values. Its `item` is 0, which would be the best loss.
        value = value.item() if hasattr(value, "item") else value.numpy().item()
    if isinstance(value, float | Real | Decimal):
        return value
    raise TypeError(value)


def _better_call(value: Any) -> str:
    """The end of a message about a `value` that is no number: the method that would take it."""
    first: Any = value[0] if type(value) in (list, tuple) and value else None
    if isinstance(value, str):
        return " (use log_text for text)"
    if hasattr(value, "columns") or isinstance(first, Mapping):
        return " (use log_table for a table)"
    if hasattr(value, "savefig") or hasattr(value, "getbands"):
        return " (use log_image for a picture)"
    if len(getattr(value, "shape", ())) > 1:
        return " (use log_image or log_histogram for an array)"
    if first is not None or len(getattr(value, "shape", ())) == 1:
        return " (use log_histogram for many numbers)"
    return ""


def _fetch(torch: Any, tensors: list[Any]) -> list[float]:
    flat = [tensor.detach().reshape(1) for tensor in tensors]
    # torch's own promotion would round a count to a half-precision loss.
    if len({tensor.dtype for tensor in flat}) > 1:
        flat = [tensor.to(torch.float64) for tensor in flat]
    return torch.cat(flat).cpu().tolist()
