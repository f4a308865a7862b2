"""Foreseeing that the checkpoints will fill the disk."""

import shutil
from pathlib import Path

from .manifest import size_of


def space_problem(checkpoint: Path, more: int) -> str | None:
    """Say so if the disk has no room for `more` further checkpoints as large as this one."""
    try:
        size, disk = size_of(checkpoint), shutil.disk_usage(checkpoint)
    except OSError:
        return None
    # Some network and FUSE file systems give zeros, which mean that they do not know.
    if disk.total == 0 or more * size <= disk.free:
        return None
    return (
        f"the disk will fill up: a checkpoint takes {_amount(size)} and the run needs room for {more} more, counting "
        f"the one being written, but {checkpoint.parent} has {_amount(disk.free)} free; make room, or keep fewer"
    )


def _amount(size: int) -> str:
    unit, name = next((unit for unit in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")) if size >= unit[0]), (1e3, "kB"))
    return f"{size / unit:.1f} {name}"
