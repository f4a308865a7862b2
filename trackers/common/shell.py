"""Commands that are shown to the user for pasting."""

import os
import shlex
import subprocess


def command(*words: str) -> str:
    """`words` as one command line, quoted for this platform's shell."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
