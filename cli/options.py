"""What several subcommands share in reading their arguments."""

import sys
from collections.abc import Iterable
from pathlib import Path


def import_from(folders: Iterable[Path]) -> None:
    """Let a config name the user's modules as it does under their script: those in `folders` and in the working one."""
    sys.path += [str(folder.absolute()) for folder in (Path(), *folders)]
