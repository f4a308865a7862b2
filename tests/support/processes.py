"""Calling a function in a new process, without paying for the import of a framework each time."""

import gc
import importlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

_LONGEST_SECONDS = 240


class KilledError(Exception):
    """The process died of SIGKILL."""


class NewProcesses:
    """Holds a process that has imported `modules` and done nothing else. Each call runs in a fork of that one.

    The frameworks import much only when they first train. That is then imported here too, for the calls that follow.
    """

    def __init__(self, *modules):
        self._parent = subprocess.Popen(
            [sys.executable, "-m", __name__, *modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
        )

    def call(self, function, *arguments, **keywords):
        """The result of `function`, which runs in this process's working directory. It must be importable by name."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "call").write_bytes(pickle.dumps((Path.cwd(), function, arguments, keywords)))
            self._parent.stdin.write(f"{folder}\n".encode())
            self._parent.stdin.flush()
            status = int(self._parent.stdout.readline())
            if status == -signal.SIGKILL:
                raise KilledError
            assert status == 0, Path(folder, "output").read_text(errors="replace")[-6000:]
            return pickle.loads(Path(folder, "result").read_bytes())

    def close(self):
        self._parent.kill()
        self._parent.communicate()


def _serve(modules):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What an import prints is no answer.
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # A fork that searched these objects for garbage would have to copy them all.
    for line in sys.stdin:
        folder = Path(line.strip())
        if (child := os.fork()) == 0:
            os._exit(_run(folder))
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) == 0:
            _import_too((folder / "modules").read_text().split())
        print(status, file=answers, flush=True)


def _import_too(modules):
    for module in modules:
        if module not in sys.modules and not module.startswith("resultbus"):
            with suppress(ImportError):  # Some are made at run time.
                importlib.import_module(module)
    gc.freeze()


def _run(folder):
    signal.alarm(_LONGEST_SECONDS)
    output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    try:
        directory, function, arguments, keywords = pickle.loads((folder / "call").read_bytes())
        os.chdir(directory)
        (folder / "result").write_bytes(pickle.dumps(function(*arguments, **keywords)))
        (folder / "modules").write_text("\n".join(sys.modules))
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    _serve(sys.argv[1:])
