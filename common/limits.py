"""How much may come in, by each way. docs/guarantees.md states these.

What is over a limit is turned away before it is copied. The limits on other logs' lines and keys do not apply to the
CSV tables and event files that resultbus wrote. The zeros that a power cut leaves in a journal have no limit.
"""

import errno
import os
from pathlib import Path

MOST_VALUES = 2**20
"""In one call that logs metrics or params, and in one cell of a table."""
LONGEST_KEY = 10_000
LONGEST_TEXT = 2**24

MOST_NUMBERS = 2**28
"""In an image, or in a list for a histogram. Those are copied as a whole."""
MOST_COUNTED_NUMBERS = 2**32
"""In an array for a histogram, which is counted piece by piece."""
MOST_CELLS = 1_000_000
MOST_TABLE_CHARACTERS = 2**26

LONGEST_LINE = 10_000_000
"""Of a log, unless the line is a whole event of a journal."""
LONGEST_EVENT = 2**32
"""Far more than a log call makes. Earlier releases stored params of any size, and their journals must open."""
LARGEST_MANIFEST = 2**28
LARGEST_SMALL_FILE = 2**26
"""Of any other file, or record, that is read as a whole."""


def read_whole(path: Path, limit: int = LARGEST_SMALL_FILE) -> bytes:
    """The content of a file. Raises `OSError`, also if it has more than `limit` bytes."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > limit:
            raise OSError(errno.EFBIG, f"it has {size:,} bytes, and the limit is {limit:,}", str(path))
        return file.read(size)
