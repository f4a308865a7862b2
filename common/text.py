"""Text as people save, spell and count in it. Config files and logs become text here."""

import codecs
import functools
import io
import json
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

NUL_PROBLEM = "holds NUL bytes, as UTF-16 without a byte-order mark does; save the file as UTF-8"

_WIDE_ENCODINGS = ("utf-16", "utf-32")
_WIDE_TEXT = re.compile(rb"(?:[^\0]\0{1,3}){6}")
_NOT_IN_TEXT = re.compile(rb"[\x01-\x06\x0e-\x1a\x1c-\x1f]")


def decoder_for(head: bytes, errors: str = "strict", *, keeps_line_ends: bool = False) -> io.IncrementalNewlineDecoder:
    """The decoder for a file that begins with `head`. Unless it `keeps_line_ends`, each becomes a newline.

    The encoding is the one that a byte-order mark names, or else UTF-8. It is never guessed.
    """
    decoder = codecs.getincrementaldecoder(_encoding_of(head))(errors)
    return io.IncrementalNewlineDecoder(decoder, translate=not keeps_line_ends)


@functools.lru_cache(maxsize=4096)
def letters(name: str) -> str:
    """`name` without case and separators."""
    return re.sub(r"[\W_]", "", name.casefold())


def counted(count: int, noun: str) -> str:
    """Such as ``1 step`` or ``2 steps``."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that a metric's name cannot steer the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def is_binary(head: bytes) -> bool:
    """Whether a file that begins with `head` is no text in any encoding."""
    head = head.lstrip(b"\0")  # A log that was emptied while its writer went on.
    if _encoding_of(head) in _WIDE_ENCODINGS or _WIDE_TEXT.match(head):
        return False
    return b"\0" in head[:8] or 100 * len(_NOT_IN_TEXT.findall(head)) > len(head)


def _encoding_of(head: bytes) -> str:
    # It gives these two names only for a byte-order mark, and needs no whole character, as a growing file may lack.
    encoding = json.detect_encoding(head)
    return encoding if encoding in _WIDE_ENCODINGS else "utf-8-sig"


def matches(key: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern means the flat `key`, or a section that holds it. It may have dots for the slashes."""
    spellings = (spelling for pattern in patterns for spelling in (pattern, pattern.replace(".", "/")))
    return any(key == each or fnmatchcase(key, each) or fnmatchcase(key, f"{each}/*") for each in spellings)
