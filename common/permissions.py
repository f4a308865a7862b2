"""Making a copy of a file no more readable than its original."""

import os
from pathlib import Path


def create_as_private_as(original: os.stat_result, path: Path) -> None:
    """Create the empty file `path`, which nobody may read who cannot read the `original`. The umask applies too."""
    mode = original.st_mode & 0o066 | 0o600
    path.touch(mode, exist_ok=False)
    if mode & 0o044 != 0o044 and path.stat().st_gid != original.st_gid:  # The group's rights would go to other people.
        path.unlink()  # Somebody may have opened it already.
        path.touch(0o600, exist_ok=False)
