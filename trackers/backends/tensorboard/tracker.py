"""The tracker that writes TensorBoard event files, and serving them in a process that does not outlive this one."""

import os
import socket
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import Field

from ....common.append_file import AppendFile
from ....common.errors import report
from ....common.files import replace_file, require_writable
from ....common.process import command, short_path
from ....common.settings.checks import Cadence, Count, PathSetting, Texts, checked
from ...base import output_folder
from ...events import Event, ParamsLogged, RunResumed, RunStarted
from ...file_tracker import FileTracker
from ...journal.format import JOURNAL_NAME
from ...journal.sifter import Sifter
from .records import Records
from .resuming import EarlierJobs

_Port = Annotated[Count, Field(le=65535)]

_HOST = "127.0.0.1"
# The pipe on stdin closes when this process ends, however it ends.
_PROGRAM = """
import os, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
from tensorboard.main import run_main
run_main()
"""
_SECONDS_TO_END = 5


class TensorBoardTracker(FileTracker):
    """Writes metrics as scalars, params to the HParams tab, and texts, tables, stops and checkpoints to the Text tab.

    `log_dir` defaults to ``tensorboard/`` in the run folder. Neither torch nor TensorFlow is needed.
    TensorBoard stores scalars as float32; listeners hear the original values. With a `port`, TensorBoard serves the
    run there, on loopback, while it lasts. For 0, or a port that is taken, it finds a free one.

    When a run is resumed, the points that a power cut took are written again from its journal. Once the job trains,
    TensorBoard is told to forget the void ones.
    """

    # A purge without the copies that follow it would lose points.
    _synced_after = RunResumed

    @checked
    def __init__(
        self,
        log_dir: PathSetting | None = None,
        *,
        port: _Port | None = None,
        every: Cadence | None = None,
        metrics: Texts | None = None,
    ) -> None:
        super().__init__(every=every, metrics=metrics)
        self._port = port
        self._server: _TensorBoardServer | None = None
        self._records = Records()
        self._given_dir = None if log_dir is None else Path(log_dir).absolute()
        if self.log_dir is not None:
            require_writable(self.log_dir, "log_dir")
        self._earlier_jobs: EarlierJobs | None = None
        self._sifter = Sifter()

    @property
    def log_dir(self) -> Path | None:
        """The folder of the latest run's files."""
        return self._given_dir if self._file is None else self._file.path.parent

    @property
    def url(self) -> str | None:
        """Where the run is being served, if it is. The server takes a few seconds to answer."""
        return None if self._server is None else self._server.url

    def write(self, event: Event) -> None:
        if type(event) is RunStarted:
            self._sifter = Sifter.after(event)
            super().write(event)
            if self._port is not None and self.log_dir:
                self._server = _TensorBoardServer(self.log_dir, self._port)
            self._write_params(replaces=False)
            return
        for counted in self._sifter.sift(event):
            super().write(counted)
            if type(counted) is ParamsLogged:
                self._records.params.update(counted.params)
                self._write_params(replaces=True)

    def release(self) -> None:
        super().release()
        if self._server is not None:
            server, self._server = self._server, None
            server.stop()

    def views(self) -> list[tuple[str, str]]:
        if self.log_dir is None:
            return []
        return [("TensorBoard", command("tensorboard", "--logdir", short_path(self.log_dir)))]

    def _write_params(self, *, replaces: bool) -> None:
        # TensorBoard keeps the first params record of a run and ignores later ones. So all params so far go to a file
        # of their own, which is replaced. Its name sorts first, as readers never go back to an earlier file.
        run = self._run_started
        if run and self.log_dir and self._records.params:
            path = self.log_dir / f"events.out.tfevents.0000000000.{run.id}.params"
            if replaces or not path.exists():
                replace_file(path, self._records.params_file(run.time))

    def _file_for(self, run: RunStarted) -> AppendFile:
        self._records.params = {}
        self._records.run_began = run.time
        self._earlier_jobs = None
        log_dir = self._given_dir or output_folder(run) / "tensorboard"
        name = f"events.out.tfevents.{run.time:017.6f}.{os.getpid()}.{run.id}"
        file = AppendFile(log_dir / name)
        file.append(self._records.header(run.time))
        if run.dir is not None:
            self._earlier_jobs = EarlierJobs(log_dir, run, run.dir / JOURNAL_NAME, self._records)
            with suppress(OSError):  # Appending reports it.
                for record in self._earlier_jobs.catch_up(self.thinning):
                    file.append(record)
        return file

    def _encode(self, event: Event) -> bytes:
        if type(event) is RunResumed and self._earlier_jobs is not None:
            return self._earlier_jobs.purge(event, self.thinning)
        return self._records.encode(event)


class _TensorBoardServer:
    """Starts serving `log_dir` on loopback without waiting for it. If `port` is 0 or taken, it takes a free one."""

    def __init__(self, log_dir: Path, port: int) -> None:
        chosen = _free_port(port)
        self.url = f"http://{_HOST}:{chosen}/"
        self._is_wanted = True
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, f"--logdir={log_dir}", f"--host={_HOST}", f"--port={chosen}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C, and a scheduler's warning to the job's group, are not meant for it.
        )
        self._watcher = threading.Thread(target=self._watch, name="resultbus-tensorboard", daemon=True)
        self._watcher.start()
        note = "" if port in (0, chosen) else f" (port {port} is taken)"
        report(f"TensorBoard serves this run at {self.url}{note}")

    def stop(self) -> None:
        self._is_wanted = False
        self._process.terminate()
        try:
            self._process.wait(_SECONDS_TO_END)
        except subprocess.TimeoutExpired:
            self._process.kill()
        self._watcher.join(_SECONDS_TO_END)

    def _watch(self) -> None:
        with self._process as process:
            last_lines = deque(process.stdout or (), maxlen=5)
        if self._is_wanted:
            output = b"".join(last_lines).decode(errors="replace").strip()
            report(f"TensorBoard no longer serves {self.url}; its files are still written. It said:\n{output}")


def _free_port(wanted: int) -> int:
    try:
        probe = socket.create_server((_HOST, wanted))
    except OSError:
        probe = socket.create_server((_HOST, 0))
    with probe:
        return probe.getsockname()[1]
