"""Commands and paths that are shown to the user for pasting."""

import os
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path


def command(program: str, *arguments: str) -> str:
    """One command line, quoted for this platform's shell, that also works if the environment is not activated."""
    installed = None if shutil.which(program) else shutil.which(program, path=sysconfig.get_path("scripts"))
    words = [short_path(Path(installed)) if installed else program, *arguments]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def short_path(path: Path) -> str:
    """`path` as seen from the working directory, if it lies below that."""
    try:
        return str(path.relative_to(Path.cwd()))
    except (ValueError, OSError):
        return str(path)
