"""A `python` that has imported torch already, which takes far longer than most of the tests' scripts.

It runs ``-c`` and script files. Each is a fork of one waiting process, with the caller's folder, variables and streams.
It imports resultbus itself, and exits as any Python does. Of the signals to the caller, only a fatal one reaches it.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import re
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

_TORCH = ("torch", "torch._dynamo", "torch.distributed.checkpoint", "sklearn.datasets")
# Not Lightning itself, which reads its rank from the variables while it is imported. Most of its time is torchmetrics'.
_FRAMEWORKS = (*_TORCH, "torchmetrics", "transformers.trainer")


def warm_python_for(script):
    """The program that has imported most of what `script` will."""
    return warm_python(_FRAMEWORKS if re.search("(?i)lightning|transformers|trainer", script) else _TORCH)


@functools.cache
def warm_python(modules):
    """The path of the program, which is alone in its folder but for a socket. It may have other `modules`."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    with socket.create_server(str(folder / "socket"), family=socket.AF_UNIX) as listener:
        command = [sys.executable, "-c", f"from {__name__} import _serve; _serve({listener.fileno()}, {modules})"]
        server = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])
    atexit.register(server.communicate)
    call = shlex.join([sys.executable, "-IS", __file__, str(folder / "socket")])
    (folder / "python").write_text(f'#!/bin/sh\nexec {call} "$@"\n')
    (folder / "python").chmod(0o755)
    return folder / "python"


def _call(address, *arguments):
    """Have the script run, and end as it did."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"."], [0, 1, 2])
        connection.sendall(json.dumps([str(Path.cwd()), dict(os.environ), arguments]).encode() + b"\n")
        status = int(connection.recv(16))
    if status < 0:
        os.kill(os.getpid(), -status)
    sys.exit(status)


def _serve(descriptor, modules):
    """Fork for each call, until the tests close stdin."""
    listener = socket.socket(fileno=descriptor)
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # A fork that searched these objects for garbage would have to copy them all.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if script := os.fork():
                _watch(script, connection)
            _run(connection)
            return
        connection.close()


def _watch(script, connection):
    """Tell the caller how the script ended, or kill the script if the caller dies first."""

    def kill_with_the_caller():
        (hangup := select.poll()).register(connection, 0)
        hangup.poll()
        with contextlib.suppress(ProcessLookupError):
            os.kill(script, signal.SIGKILL)

    threading.Thread(target=kill_with_the_caller, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(script, 0)[1])
    with contextlib.suppress(OSError):
        connection.sendall(str(status).encode())
    os._exit(0)


def _run(connection):
    with connection, connection.makefile() as request:
        for number, stream in enumerate(socket.recv_fds(connection, 1, 3)[1]):
            os.dup2(stream, number)
            os.close(stream)
        folder, variables, sys.argv = json.loads(request.readline())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    if "torch" in sys.modules:
        sys.modules["torch"].seed()
        sys.modules["numpy"].random.seed()
    main = sys.modules["__main__"]
    if sys.argv[0] == "-c":
        source = sys.argv.pop(1)
    else:
        main.__file__ = str(path := Path(sys.argv[0]).absolute())
        source, sys.path[0] = path.read_text(), str(path.parent)
    exec(compile(source, sys.argv[0], "exec"), vars(main))


if __name__ == "__main__":
    _call(*sys.argv[1:])
