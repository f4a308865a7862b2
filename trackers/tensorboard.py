"""The tracker that writes TensorBoard event files."""

import functools
import os
import struct
import textwrap
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

from pydantic import Field

from .base import output_folder
from .common.errors import needs_extra
from .common.files import AppendFile, replace_file, require_writable
from .common.notices import report
from .common.settings import Cadence, Count, PathSetting, Texts, checked
from .common.shell import command, short_path
from .events import (
    CheckpointDeleted,
    CheckpointSaved,
    Event,
    MetricsLogged,
    ParamsLogged,
    RunEnded,
    RunResumed,
    RunStarted,
    RunStopped,
)
from .journal_format import JOURNAL_NAME, skim
from .local import FileTracker
from .tensorboard_server import TensorBoardServer
from .values import param_text

Port = Annotated[Count, Field(le=65535)]

_FLOAT32_RANGE = (1.4e-45, 3.4028235e38)


class TensorBoardTracker(FileTracker):
    """Writes metrics as scalars, params to the HParams tab, and stops and checkpoints to the Text tab.

    `log_dir` defaults to ``tensorboard/`` in the run folder. Neither torch nor TensorFlow is needed.
    TensorBoard stores scalars as float32; listeners hear the original values. With a `port`, TensorBoard serves the
    run there, on loopback, while it lasts. For 0, or a port that is taken, it finds a free one.
    """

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
        self._records = _Records()
        self.log_dir = self._given_dir = None if log_dir is None else Path(log_dir).absolute()
        if self.log_dir is not None:
            require_writable(self.log_dir, "log_dir")
        self._params: dict[str, Any] = {}
        self._newest_checkpoint = 0
        self._checkpoint_notes: list[str] = []
        self._reported_range = False

    @property
    def url(self) -> str | None:
        """Where the run is being served, if it is. The server takes a few seconds to answer."""
        return self._server and self._server.url

    def write(self, event: Event) -> None:
        super().write(event)
        if type(event) is RunStarted and self._port is not None and self.log_dir:
            self._server = TensorBoardServer(self.log_dir, self._port)
        elif type(event) is RunResumed and self._run_started and self._run_started.dir:
            for earlier, _ in skim(self._run_started.dir / JOURNAL_NAME):
                if type(earlier) is ParamsLogged:
                    self._params.update(earlier.params)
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
        return file

    def _encode(self, event: Event) -> bytes:
        match event:
            case MetricsLogged():
                self._check_range(event)
                return self._records.scalars(event)
            case CheckpointSaved():
                self._newest_checkpoint, self._checkpoint_notes = event.step, []
                return self._checkpoint_note(f"saved {event.path}", event.time)
            case CheckpointDeleted():
                return self._checkpoint_note(f"deleted {event.path}", event.time)
            case RunStopped():
                return self._records.text("resultbus/stop", f"{event.reason}: {event.message}", event.step, event.time)
            case RunEnded() if self._params:
                return self._records.session_end(event)
            case _:
                return b""

    def _checkpoint_note(self, note: str, time: float) -> bytes:
        # A record replaces its tag's records from that step on. So a deletion joins the note of the newest save.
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


class _Records:
    """Builds the records of an event file: a length, a protobuf message, and a checksum of each."""

    def __init__(self) -> None:
        with needs_extra("tensorboard"):
            import google_crc32c
            from tensorboard.compat.proto import event_pb2, types_pb2
            from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2
        # The generated protobuf classes have no type information.
        self._tb: Any = SimpleNamespace(events=event_pb2, types=types_pb2, api=api_pb2, data=plugin_data_pb2)
        self._hparams: Any = metadata
        self._crc32c: Any = google_crc32c
        # Filling in a message takes a fraction of the time of building one.
        self._scalars_message = functools.lru_cache(maxsize=64)(self._new_scalars_message)

    def header(self, time: float) -> bytes:
        return self._framed(self._tb.events.Event(wall_time=time, file_version="brain.Event:2"))

    def scalars(self, event: MetricsLogged) -> bytes:
        message, entries = self._scalars_message(*event.metrics)
        message.wall_time, message.step = event.time, event.step
        for entry, value in zip(entries, event.metrics.values(), strict=True):
            entry.simple_value = value
        return self._framed(message)

    def text(self, tag: str, text: str, step: int, time: float) -> bytes:
        message = self._tb.events.Event(wall_time=time, step=step)
        value = message.summary.value.add(tag=tag)
        value.metadata.plugin_data.plugin_name = "text"
        value.tensor.dtype = self._tb.types.DT_STRING
        # The Text tab renders Markdown. An indented block is shown as it is.
        value.tensor.string_val.append(textwrap.indent(text, "    ").encode())
        return self._framed(message)

    def params(self, params: dict[str, Any], time: float) -> bytes:
        data = self._tb.data.HParamsPluginData()
        data.session_start_info.start_time_secs = time
        for key, value in params.items():
            entry = data.session_start_info.hparams[key]
            if isinstance(value, bool):
                entry.bool_value = value
            elif isinstance(value, int | float) and (abs(value) <= 2**53 or _is_finite_float(value)):
                entry.number_value = value
            else:  # Also a seed that a double would round, and NaN, which the tab cannot show as a number.
                entry.string_value = param_text(value)
        return self._hparams_record(self._hparams.SESSION_START_INFO_TAG, data, time)

    def session_end(self, event: RunEnded) -> bytes:
        data = self._tb.data.HParamsPluginData()
        data.session_end_info.end_time_secs = event.time
        api = self._tb.api
        data.session_end_info.status = api.STATUS_SUCCESS if event.status == "finished" else api.STATUS_FAILURE
        return self._hparams_record(self._hparams.SESSION_END_INFO_TAG, data, event.time)

    def _new_scalars_message(self, *keys: str) -> tuple[Any, list[Any]]:
        message = self._tb.events.Event()
        return message, [message.summary.value.add(tag=key) for key in keys]

    def _hparams_record(self, tag: str, data: Any, time: float) -> bytes:
        message = self._tb.events.Event(wall_time=time)
        metadata = self._hparams.create_summary_metadata(data)
        message.summary.value.add(tag=tag, metadata=metadata, tensor=self._hparams.NULL_TENSOR)
        return self._framed(message)

    def _framed(self, message: Any) -> bytes:
        data: bytes = message.SerializeToString()
        length = struct.pack("<Q", len(data))
        return b"".join((length, self._checksum(length), data, self._checksum(data)))

    def _checksum(self, data: bytes) -> bytes:
        crc: int = self._crc32c.value(data)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _is_finite_float(value: float) -> bool:
    return isinstance(value, float) and abs(value) < float("inf")
