"""The helper processes of one job. They are forks of a process that has imported MLflow, and can be killed."""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from resultbus.trackers.delivery import commissions, helper
from support.helper import has_ended
from warm_python import warm_python

from .moments import Moment, Trap

_IMPORTED = ("crash.helpers", "mlflow.store.tracking.sqlalchemy_store", "resultbus.trackers.backends.mlflow.remote_run")


class Helpers(NamedTuple):
    """They are noted in `folder`. The first meets `moment`, if that is in delivering, and may take the job along."""

    folder: Path
    python: Path
    moment: Moment | None = None
    kills_job: bool = False

    @classmethod
    def below(cls, parent, moment=None, *, kills_job=False):
        (folder := parent / f"helpers-{os.urandom(4).hex()}").mkdir()
        return cls(folder, warm_python(_IMPORTED), moment, kills_job)

    def use(self):
        """In the job."""
        arguments = json.dumps([str(self.folder), self.moment, os.getpid() if self.kills_job else None])
        commissions._command = lambda: [self.python, "-c", f"from {__name__} import _serve; _serve()", arguments]

    def kill(self):
        """Returns whether one was running. The job will start another."""
        running = self._running()
        for process in running:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return bool(running)

    def switch_off(self):
        """As if their machine were gone: none is left, and none can start."""
        (self.folder / "off").touch()
        self.kill()
        self.wait()

    def wait(self):
        deadline = time.monotonic() + 100
        while self._running():
            assert time.monotonic() < deadline, "a helper is left behind"
            time.sleep(0.005)

    def have_started(self):
        return any(self.folder.glob("*.pid"))

    def has_hit(self):
        return (self.folder / "hit").exists()

    def count_moments(self):
        return (self.folder / "moments").stat().st_size

    def _running(self):
        found = []
        for path in self.folder.glob("*.pid"):
            pid, started = path.stem.split("-")
            with suppress(psutil.NoSuchProcess):
                if (process := psutil.Process(int(pid))).create_time() == float(started) and not has_ended(process):
                    found.append(process)
        return found


def _serve():
    folder, moment, job = json.loads(sys.argv[1])
    folder = Path(folder)
    is_first = not any(folder.glob("*.pid"))
    (folder / f"{os.getpid()}-{psutil.Process().create_time()}.pid").touch()
    if (folder / "off").exists():
        os._exit(1)

    def hit():
        (folder / "hit").touch()
        if job is not None:
            os.kill(job, signal.SIGKILL)

    if moment is not None and is_first:
        counted = os.open(folder / "moments", os.O_WRONLY | os.O_CREAT)
        Trap(Moment(*moment), hit, ["delivering"], on_moment=lambda: os.write(counted, b"."))
    helper.main()
