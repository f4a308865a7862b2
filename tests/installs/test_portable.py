import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT

# What Windows lacks. The standard library and psutil choose their POSIX parts by platform, so they are imported first.
WITHOUT_POSIX = """
import os, signal, subprocess, sys, psutil
for name in ("fork", "register_at_fork", "killpg", "getsid", "setsid", "getpgid", "getuid", "geteuid", "fchmod"):
    delattr(os, name)
for name in ("SIGUSR1", "SIGUSR2", "SIGHUP", "SIGQUIT", "SIGALRM", "SIGCHLD", "SIGPIPE", "SIGWINCH", "setitimer"):
    delattr(signal, name)
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"]))
"""


@pytest.mark.heavy
def test_the_main_job_needs_nothing_that_only_posix_has():
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(WITHOUT_POSIX)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path("site").absolute()), os.environ["PYTHONPATH"]])}
    assert subprocess.run([sys.executable, "-c", "import fcntl"], env=environment, capture_output=True).returncode
    done = subprocess.run(
        [sys.executable, ROOT / "tests/installs/job.py"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
