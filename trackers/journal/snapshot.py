"""A `RunState` as lines of JSON, whatever fields it has. Only the types that are listed here are ever made from them.

Each container is an object whose one key names its type. A long value that cannot change is a *part*: it has a line of
its own, and is named by that line's checksum. The runs of a sweep have most of their params in common, so a process
that reads them all parses each part once.
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, cast

from ...common.checksums import checksum_of_bytes
from ..events import Event, FrozenDict
from .results import Results
from .state import RunState

_LONG = 1024
_KEYS_IN_A_PIECE = 256
_MOST_KNOWN_PARTS = 256
_MAKERS: dict[str, Callable[[Any], Any]] = {"tuple": tuple, "list": list, "set": set, "piece": dict, "path": Path}
_RECORDS: dict[str, Any] = {kind.__name__: kind for kind in (RunState, Results, *Event.__subclasses__())}

_known_parts: dict[str, Any] = {}


def snapshot_of(value: object) -> bytes:
    """The lines for `value`, each after its checksum. Raises `TypeError` if it holds another type."""
    parts: dict[str, bytes] = {}
    first = json.dumps(_packed(value, parts)).encode()
    lines = {checksum_of_bytes(first): first} | parts
    return b"".join(b"%s %s\n" % (checksum.encode(), line) for checksum, line in lines.items())


def value_in(lines: Iterator[bytes]) -> Any:
    """What :func:`snapshot_of` has made `lines` of. It takes only those it needs, and raises if one is damaged."""

    @functools.cache
    def part_lines() -> dict[bytes, bytes]:
        return {line[: line.find(b" ")]: line for line in lines}

    def parsed(line: bytes) -> Any:
        checksum, _, text = line.rstrip().partition(b" ")
        if checksum_of_bytes(text) != checksum.decode():
            raise ValueError("the line is damaged")
        return json.loads(text, object_hook=unpacked)

    def unpacked(packed: dict[str, Any]) -> Any:
        kind, content = packed.popitem()
        if kind != "part":
            return _made(kind, content)
        part = _known_parts.get(content)
        if part is None:
            if len(_known_parts) >= _MOST_KNOWN_PARTS:
                _known_parts.clear()
            part = _known_parts[content] = parsed(part_lines()[content.encode()])
        return part

    return parsed(next(lines, b""))


def _made(kind: str, content: Any) -> Any:
    if kind in _MAKERS:
        return _MAKERS[kind](content)
    if kind in _RECORDS:  # Not by its constructor, since an event would search its params for secrets again.
        record: Any = object.__new__(_RECORDS[kind])
        for name, value in content:
            object.__setattr__(record, name, value)
        return record
    merged: dict[Any, Any] = {}
    for piece in content:
        merged |= piece
    return {"dict": dict, "FrozenDict": FrozenDict}[kind](merged)


def _packed(value: Any, parts: dict[str, bytes]) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, str):
        return value if len(value) < _LONG else _as_part(value, parts)
    if isinstance(value, Path):
        return {"path": str(value)}

    def pairs(items: Iterable[tuple[Any, Any]]) -> list[list[Any]]:
        return [[_packed(key, parts), _packed(item, parts)] for key, item in items]

    kind = value.__class__.__name__
    if kind in _RECORDS:
        return {kind: pairs((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))}
    if kind in ("dict", "FrozenDict"):
        items = pairs(cast("dict[Any, Any]", value).items())
        starts = range(0, len(items), _KEYS_IN_A_PIECE)
        return {kind: [_as_part({"piece": items[start : start + _KEYS_IN_A_PIECE]}, parts) for start in starts]}
    if kind in _MAKERS:
        return _as_part({kind: [_packed(item, parts) for item in value]}, parts)
    raise TypeError(f"a snapshot cannot hold a {kind}")


def _as_part(packed: Any, parts: dict[str, bytes]) -> Any:
    """What stands for `packed`: itself if it is short, or if it holds something that two runs must not share."""
    line = json.dumps(packed).encode()
    if len(line) < _LONG or any(mutable in line for mutable in (b'{"list"', b'{"set"', b'{"dict"')):
        return packed
    checksum = checksum_of_bytes(line)
    parts[checksum] = line
    return {"part": checksum}
