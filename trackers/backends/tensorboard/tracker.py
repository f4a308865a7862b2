"""The tracker that writes TensorBoard event files, and serving them in a process that does not outlive this one."""

import os
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from ....common.append_file import AppendFile
from ....common.errors import JournalError, report
from ....common.files import replace_file, require_writable
from ....common.process import command, short_path
from ....common.settings.checks import Cadence, Count, PathSetting, Texts, checked
from ...base import output_folder
from ...events import (
    CheckpointDeleted,
    CheckpointSaved,
    Event,
    JobDescribed,
    MediaLogged,
    MetricsLogged,
    ParamsLogged,
    RunEnded,
    RunResumed,
    RunStarted,
    RunStopped,
    facts_of,
)
from ...file_tracker import FileTracker
from ...journal.format import JOURNAL_NAME, skim
from ...journal.repair import events_since
from ...thinning import Thinner
from ...values import STEP_LIMIT
from .records import Records
from .resuming import Purge, repair

Port = Annotated[Count, Field(le=65535)]

_FLOAT32_RANGE = (1.4e-45, 3.4028235e38)
# Each resume would add them to the files again. A point has about 50 bytes.
_MOST_COPIES = 100_000
_MOST_COPIED_BYTES = 64 << 20


class TensorBoardTracker(FileTracker):
    """Writes metrics as scalars, params to the HParams tab, and texts, tables, stops and checkpoints to the Text tab.

    `log_dir` defaults to ``tensorboard/`` in the run folder. Neither torch nor TensorFlow is needed.
    TensorBoard stores scalars as float32; listeners hear the original values. With a `port`, TensorBoard serves the
    run there, on loopback, while it lasts. For 0, or a port that is taken, it finds a free one.

    When a run is resumed, the points that a power cut took are written again from its journal, and TensorBoard is told
    to forget those of the steps that will be trained again.
    """

    # A purge without the copies that follow it would lose points.
    _synced_after = RunResumed

    @checked
    def __init__(
        self,
        log_dir: PathSetting | None = None,
        *,
        port: Port | None = None,
        every: Cadence | None = None,
        metrics: Texts | None = None,
    ) -> None:
        super().__init__(every=every, metrics=metrics)
        self._port = port
        self._server: TensorBoardServer | None = None
        self._records = Records()
        self.log_dir = self._given_dir = None if log_dir is None else Path(log_dir).absolute()
        if self.log_dir is not None:
            require_writable(self.log_dir, "log_dir")
        self._params: dict[str, Any] = {}
        self._newest_checkpoint = 0
        self._checkpoint_notes: list[str] = []
        self._reported_range = False
        self._step_ahead: int | None = None
        self._unpurged_from = sys.maxsize

    @property
    def url(self) -> str | None:
        """Where the run is being served, if it is. The server takes a few seconds to answer."""
        return self._server and self._server.url

    def write(self, event: Event) -> None:
        super().write(event)
        if type(event) is RunStarted and self._port is not None and self.log_dir:
            self._server = TensorBoardServer(self.log_dir, self._port)
        elif type(event) is ParamsLogged and self._run_started and self.log_dir:
            # TensorBoard keeps the first params record of a run and ignores later ones. So all params so far go to a
            # file of their own, which is replaced. Its name sorts first, as readers never go back to an earlier file.
            self._params.update(event.params)
            records = self._records.header(self._run_started.time) + self._records.params(
                self._params, self._run_started.time
            )
            replace_file(self.log_dir / f"events.out.tfevents.0000000000.{self._run_started.id}.params", records)

    def release(self) -> None:
        super().release()
        if self._server is not None:
            server, self._server = self._server, None
            server.stop()

    def views(self) -> list[tuple[str, str]]:
        if self.log_dir is None:
            return []
        return [("TensorBoard", command("tensorboard", "--logdir", short_path(self.log_dir)))]

    def _file_for(self, run: RunStarted) -> AppendFile:
        self._params = {}
        self.log_dir = self._given_dir or output_folder(run) / "tensorboard"
        name = f"events.out.tfevents.{run.time:017.6f}.{os.getpid()}.{run.id}"
        file = AppendFile(self.log_dir / name)
        file.append(self._records.header(run.time))
        if run.dir is not None:
            with suppress(OSError):  # Appending reports it.
                for record in self._catch_up(self.log_dir, run, run.dir / JOURNAL_NAME):
                    file.append(record)
        return file

    def _encode(self, event: Event) -> bytes:
        match event:
            case MetricsLogged():
                self._check_range(event)
                return self._records.scalars(event)
            case MediaLogged():
                with suppress(JournalError):  # One of an earlier job may have been lost with it.
                    return self._records.media(event)
                return b""
            case JobDescribed():
                text = "\n".join(f"{name}: {fact}" for name, fact in facts_of(event).items())
                return self._records.text("resultbus/job", text, 0, event.time)
            case CheckpointSaved():
                self._newest_checkpoint, self._checkpoint_notes = event.step, []
                return self._checkpoint_note(f"saved {event.path}", event.time)
            case CheckpointDeleted():
                return self._checkpoint_note(f"deleted {event.path}", event.time)
            case RunStopped():
                return self._records.text("resultbus/stop", f"{event.reason}: {event.message}", event.step, event.time)
            case RunResumed():
                return self._purge(event)
            case RunEnded() if self._params:
                return self._records.session_end(event)
            case _:
                return b""

    def _catch_up(self, log_dir: Path, run: RunStarted, journal: Path) -> Iterator[bytes]:
        """Take over from the run's earlier jobs. Yields the records that their files lack."""
        stored = repair(log_dir, run, self._records)
        self._step_ahead, self._unpurged_from = stored.step_ahead, sys.maxsize
        for earlier, _ in skim(journal):
            if type(earlier) is ParamsLogged:
                self._params.update(earlier.params)
            elif isinstance(earlier, CheckpointSaved | CheckpointDeleted) and earlier.time <= (stored.time or 0):
                self._encode(earlier)  # A deletion that comes next joins the note of the last save.
        for event in events_since(stored.time, run, self.thinning):
            if type(event) is RunResumed:  # What it made void is written too, or is there already.
                self._unpurged_from = min(self._unpurged_from, event.position)
            elif event.time != stored.time:
                yield self._encode(event)

    def _purge(self, resumed: RunResumed) -> bytes:
        """The records that take the stale points off the charts, and put back the others that go with them."""
        run, log_dir = self._run_started, self.log_dir
        if run is None or run.dir is None or log_dir is None:
            return b""
        if any(run.id not in path.name for path in log_dir.glob("*tfevents*")):
            return b""  # It would also take another writer's points, which the journal cannot put back.
        purge = Purge(run.dir / JOURNAL_NAME)
        ahead = () if self._step_ahead is None else (self._step_ahead,)
        if (
            first := min(chain(ahead, purge.stale_steps(min(resumed.position, self._unpurged_from))), default=None)
        ) is None:
            return b""
        first = highest = max(first, 1)  # The params are at step 0.
        copies, size, is_too_much, thinner = list[bytes](), 0, False, Thinner(self.thinning)
        for event in chain.from_iterable(map(thinner.thin, purge.events_to_keep())):
            if isinstance(event, CheckpointSaved | CheckpointDeleted):
                record, step = self._encode(event), self._newest_checkpoint
            elif isinstance(event, MetricsLogged | MediaLogged | RunStopped) and event.step >= first:
                record, step = b"" if is_too_much else self._encode(event), event.step
            else:
                continue
            if step >= first:
                copies.append(record)
                highest, size = max(highest, step), size + len(record)
                is_too_much = len(copies) > _MOST_COPIES or size > _MOST_COPIED_BYTES
        if is_too_much:
            first, copies = min(highest + 1, STEP_LIMIT - 1), []
        return self._records.purge(first, resumed.time) + b"".join(copies)

    def _checkpoint_note(self, note: str, time: float) -> bytes:
        # A record replaces its tag's records from that step on. So a deletion joins the note of the newest save.
        if note not in self._checkpoint_notes:  # After Ctrl-C, an event is encoded again.
            self._checkpoint_notes.append(note)
        text = "\n".join(self._checkpoint_notes)
        return self._records.text("resultbus/checkpoints", text, self._newest_checkpoint, time)

    def _check_range(self, event: MetricsLogged) -> None:
        if self._reported_range:
            return
        smallest, largest = _FLOAT32_RANGE
        for key, value in event.metrics.items():
            if not smallest <= abs(value) <= largest and 0 < abs(value) < float("inf"):
                self._reported_range = True
                report(f"TensorBoard stores float32, which cannot hold {key} = {value}; policies see the real value")
                return


_HOST = "127.0.0.1"
# The pipe on stdin closes when this process ends, however it ends.
_PROGRAM = """
import os, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
from tensorboard.main import run_main
run_main()
"""
_SECONDS_TO_END = 5


class TensorBoardServer:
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
        report(f"TensorBoard serves this run at {self.url}" + (f" (port {port} is taken)" * (port not in (0, chosen))))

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
