"""Finding and reading the lines of a journal in little memory, however large the damage in it."""

import io
import sys
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, starmap
from typing import BinaryIO

from ...common.errors import JournalError
from ...common.limits import LONGEST_EVENT, LONGEST_LINE

BLOCK = 65536
_OWN_START = b'{"event"'

Line = tuple[bytes, int]
"""A line with its break, and the position after it."""
Block = tuple[list[bytes], int]
"""Consecutive lines, and the position before them."""


def lines_in(file: BinaryIO, end: int = sys.maxsize) -> Iterator[Line]:
    """The lines that begin before byte `end`, from where `file` stands. Only the last one may lack its break.

    Two kinds of long line are never held in memory. One with zeros, which a power cut has left, comes as its last zero
    and what follows that. One over its limit raises `JournalError`: `LONGEST_EVENT` if it begins like ours, and
    else `LONGEST_LINE`.
    """
    return lines_of(blocks_in(file, end))


def lines_of(blocks: Iterable[Block]) -> Iterator[Line]:
    """Those of `blocks`. No Python code runs for each line."""
    return chain.from_iterable(starmap(_with_ends, blocks))


def find(file: BinaryIO, wanted: bytes, start: int, end: int = sys.maxsize) -> int | None:
    """The first position of `wanted` between two others."""
    for position in range(start, end, BLOCK):
        file.seek(position)
        block = file.read(min(BLOCK + len(wanted) - 1, end - position))
        if (index := block.find(wanted)) >= 0:
            return position + index
        if not block:
            break
    return None


def find_last(file: BinaryIO, wanted: bytes, start: int, end: int) -> int | None:
    """The last position of `wanted` between two others."""
    for block_end in range(end, start, -BLOCK):
        position = file.seek(max(block_end - BLOCK - len(wanted) + 1, start))
        if (index := file.read(block_end - position).rfind(wanted)) >= 0:
            return position + index
    return None


def start_of_line(file: BinaryIO, position: int) -> int:
    """The position after the last line break before `position`, or 0."""
    found = find_last(file, b"\n", 0, position)
    return 0 if found is None else found + 1


def blocks_in(file: BinaryIO, end: int = sys.maxsize) -> Iterator[Block]:
    """The same lines as :func:`lines_in`, many at a time."""
    position = file.tell()
    while position < end:
        block = file.read(min(BLOCK, end - position - 1)) + file.readline(BLOCK)
        lines = io.BytesIO(block).readlines()
        is_open = not block.endswith(b"\n")
        if is_open and lines and len(lines[-1]) >= BLOCK:
            first_part = lines.pop()
            yield lines, position
            line, position = _long_line(file, position + len(block) - len(first_part))
            yield [line], position - len(line)
            is_open = not line.endswith(b"\n")
        else:
            yield lines, position
            position += len(block)
        if is_open:  # What a writer adds from now on is the rest of that line.
            return


def _with_ends(lines: list[bytes], start: int) -> Iterable[Line]:
    positions = accumulate(map(len, lines), initial=start)
    next(positions)
    return zip(lines, positions, strict=True)


def _long_line(file: BinaryIO, start: int) -> Line:
    """It is measured before it is read."""
    end = file.seek(start)
    part = file.readline(BLOCK)
    limit = LONGEST_EVENT if part.startswith(_OWN_START) else LONGEST_LINE
    while part:
        if (zero := part.rfind(b"\0")) >= 0:
            start = end + zero
            limit = LONGEST_EVENT
        end += len(part)
        if end - start > limit:
            raise JournalError(f"{file.name} has a line of more than {limit:,} bytes, at byte {start}")
        part = b"" if part.endswith(b"\n") else file.readline(BLOCK)
    file.seek(start)
    try:
        return file.read(end - start), end
    except MemoryError:
        problem = f"has a line of {end - start:,} bytes, at byte {start}, which is too much for this process's memory"
        raise JournalError(f"{file.name} {problem}") from None
