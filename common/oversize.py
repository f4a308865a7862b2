"""Keeping params within their limit: a note with a checksum stands for a value that is too large to store.

The checksum is that of the value, and not of its type. So an array, an equal list, and that list as an earlier
release has put it into a journal all get one note, and a resumed job can still tell whether the param has changed.
"""

import math
import re
import sys
from array import array
from collections.abc import Callable, Sequence
from typing import Any, cast

import xxhash

from .limits import LONGEST_TEXT, MOST_VALUES
from .plain import to_plain
from .secrets import HIDDEN, is_secret

ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
"""The part of an object's text that differs from one process to the next."""
NOT_FINITE = ("NaN", "Infinity", "-Infinity")
"""Those numbers as a journal gives them back."""

NOTE = re.compile(r"<too large to store, checksum [0-9a-f]{32}>")

_CHARACTERS_PER_VALUE = LONGEST_TEXT // MOST_VALUES
_SMALL = 1000  # A value of this size is always stored, and compared as it is.
_BLOCK = 2**16
_EXACT = 2**53  # A float holds each whole number up to this.
_NUMBERS = {bool, int, float}
_REAL_TYPE = re.compile(r"(torch\.)?(bool|u?int\d+|b?float(16|32|64|8_\w+))")


def note_for(value: Any) -> str:
    """What is stored in place of plain data that is too large."""
    return f"<too large to store, checksum {_Checksum({}).of(value).hex()}>"


def to_limited(value: Any, stand_in: Callable[[Any], Any] = note_for) -> Any:
    """Like `to_plain`, but :func:`within_limit`. An array that is too large is never turned into lists."""
    return within_limit(to_plain(value, spares=is_bulk), stand_in)


def within_limit(plain: Any, stand_in: Callable[[Any], Any] = note_for, room: int = MOST_VALUES) -> Any:
    """`plain`, in which `stand_in` has replaced the largest lists, arrays and texts until the rest fits the `room`."""
    if not isinstance(plain, dict):
        size = size_of(plain)
        return _as_lists(plain) if size <= max(room, _SMALL) else stand_in(plain)
    fitted = dict(cast("dict[Any, Any]", plain))
    sizes = {key: size_of(item) for key, item in fitted.items() if type(item) not in _NUMBERS}
    if sum(sizes.values()) <= room:  # Or else each level of a deep mapping would measure all below it again.
        return _as_lists(fitted)
    for key in sorted(sizes, key=sizes.__getitem__):
        fitted[key] = within_limit(fitted[key], stand_in, room)
        room -= size_of(fitted[key])
    return fitted


def comparable(plain: Any) -> Any:
    """The same for a param and for its note, since a large one may be stored whole by one job and not by the next."""
    return note_for(plain) if size_of(plain) > _SMALL else plain


def is_bulk(value: Any) -> bool:
    """Whether `value` can be measured as it is, and making plain data of it first could take long."""
    if type(value) in (str, bytes):
        return len(value) > LONGEST_TEXT
    if type(value) in (list, tuple):
        return len(value) > MOST_VALUES and _are_numbers(value)
    return _is_array(value)


def size_of(plain: Any) -> int:
    """How many values it holds. Each list and mapping counts as one, and so do 16 characters."""
    if plain is None or type(plain) in _NUMBERS:
        return 1
    if isinstance(plain, str | bytes):
        return 1 + len(plain) // _CHARACTERS_PER_VALUE
    if isinstance(plain, dict):
        return 1 + sum(map(size_of, cast("dict[Any, Any]", plain).values()))
    if isinstance(plain, list | tuple):
        items = cast("Sequence[Any]", plain)
        return 1 + (len(items) if _are_numbers(items) else sum(map(size_of, items)))
    shape = getattr(plain, "shape", ())
    return sum(math.prod(shape[:depth]) for depth in range(len(shape) + 1))


def _is_array(value: Any) -> bool:
    """Of real numbers, from NumPy, torch, JAX or pandas."""
    if isinstance(value, type) or not hasattr(value, "tolist") or not getattr(value, "shape", ()):
        return False
    if getattr(value, "is_meta", False) is True or "sparse" in str(getattr(value, "layout", "")):
        return False
    return _REAL_TYPE.fullmatch(str(getattr(value, "dtype", ""))) is not None


def _are_numbers(items: Sequence[Any]) -> bool:
    return _NUMBERS.issuperset(map(type, items))


def _as_lists(plain: Any) -> Any:
    if isinstance(plain, dict):
        return {key: _as_lists(item) for key, item in cast("dict[Any, Any]", plain).items()}
    if isinstance(plain, list):
        return [item if type(item) in _NUMBERS else _as_lists(item) for item in cast("list[Any]", plain)]
    return plain.tolist() if hasattr(plain, "tolist") else plain


class _Checksum:
    """Hashes a value as two streams: its numbers as doubles, and its layout with a ``#`` for each of those.

    Neither depends on the pieces in which they are fed, so an array goes in as blocks of bytes. Notes are stored, so
    what this gives for a value must never change. `known` has the large items so far, by their `id`.
    """

    def __init__(self, known: dict[int, tuple[Any, bytes]]) -> None:
        self._known = known
        self._layout = xxhash.xxh3_128()
        self._numbers = xxhash.xxh3_128()

    def of(self, value: Any) -> bytes:
        self._add(value)
        return xxhash.xxh3_128_digest(self._layout.digest() + self._numbers.digest())

    def _add(self, value: Any) -> None:
        if isinstance(value, float) or (isinstance(value, int) and abs(value) <= _EXACT):
            self._add_numbers([math.nan if math.isnan(value) else value])
        elif isinstance(value, str) and value in NOT_FINITE:
            self._add(float(value))
        elif isinstance(value, str | bytes):
            self._add_text(ADDRESS.sub("", value) if isinstance(value, str) else value)
        elif isinstance(value, dict):
            self._layout.update(b"{")
            items = sorted(cast("dict[Any, Any]", value).items(), key=lambda item: str(item[0]))
            self._add([(key, HIDDEN if is_secret(str(key), item) else item) for key, item in items])
        elif isinstance(value, list | tuple) or _is_array(value):
            self._layout.update(b"[")
            add = self._add_rows if _is_array(value) else self._add_items
            add(cast("Any", value))
            self._layout.update(b"]")
        else:
            self._layout.update(f"({hex(value) if isinstance(value, int) else value})".encode())

    def _add_numbers(self, numbers: Sequence[float]) -> None:
        self._layout.update(b"#" * len(numbers))
        self._numbers.update(array("d", [number + 0.0 for number in numbers]).tobytes())  # -0.0 becomes 0.0.

    def _add_text(self, text: str | bytes) -> None:
        self._layout.update(b'"%d:' % len(text))
        for start in range(0, len(text), _BLOCK):
            piece = text[start : start + _BLOCK]
            self._layout.update(piece if isinstance(piece, bytes) else piece.encode("utf-8", "surrogatepass"))

    def _add_items(self, items: Sequence[Any]) -> None:
        for start in range(0, len(items), _BLOCK):
            block = items[start : start + _BLOCK]
            if _are_numbers(block) and max(max(block), -min(block)) <= _EXACT and not math.isnan(sum(block)):
                self._add_numbers(block)
                continue
            for item in block:
                if size_of(item) <= _BLOCK:
                    self._add(item)
                    continue
                if id(item) not in self._known:  # A list may hold one image a thousand times.
                    self._known[id(item)] = item, _Checksum(self._known).of(item)
                self._layout.update(b"&" + self._known[id(item)][1])

    def _add_rows(self, rows: Any) -> None:
        numpy: Any = sys.modules.get("numpy")
        if numpy is None:  # torch can do without it.
            self._add_items(rows.tolist())
            return
        rows = rows.detach() if hasattr(rows, "detach") else numpy.asarray(rows)
        row_size = size_of(rows[0]) if len(rows) else 1
        if row_size > _BLOCK:
            for row in rows:
                self._layout.update(b"&" + _Checksum(self._known).of(row))
            return
        row_layout = b"#"
        for length in reversed(rows.shape[1:]):
            row_layout = b"[" + row_layout * length + b"]"
        for start in range(0, len(rows), _BLOCK // row_size):
            block = rows[start : start + _BLOCK // row_size]
            on_host = block.cpu().double().numpy() if hasattr(block, "detach") else block
            doubles = numpy.array(on_host, "float64", order="C")
            if "int" in str(block.dtype) and (abs(doubles) >= _EXACT).any():
                self._add_items(block.tolist())
                continue
            doubles[numpy.isnan(doubles)] = math.nan  # There are many of them.
            doubles += 0.0
            self._layout.update(row_layout * len(block))
            self._numbers.update(doubles.tobytes())
