"""The records of a TensorBoard event file, built without TensorFlow or torch."""

import functools
import math
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from ....common.append_file import Content
from ....common.errors import JournalError, needs_extra, report
from ....common.plain import param_text
from ...events import (
    CheckpointDeleted,
    CheckpointSaved,
    Event,
    JobDescribed,
    MediaLogged,
    MetricsLogged,
    RunEnded,
    RunStopped,
    facts_of,
    is_system_sample,
)
from ...media import Histogram, Table

_FLOAT32_RANGE = (1.4e-45, 3.4028235e38)
_MOST_ROWS = 1000
_LINE_BREAK = re.compile(r"\r\n|\r|\n")
_PUNCTUATION = re.compile(r"[!-/:-@\[-`{-~]")


class Records:
    """Builds and reads the records of an event file: a length, a protobuf message, and a checksum of each."""

    def __init__(self) -> None:
        with needs_extra("tensorboard"):
            import google_crc32c
            from tensorboard.compat.proto import event_pb2, types_pb2
            from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2
        # The generated protobuf classes have no type information.
        self._tb: Any = SimpleNamespace(events=event_pb2, types=types_pb2, api=api_pb2, data=plugin_data_pb2)
        self._hparams: Any = metadata
        self._crc32c: Any = google_crc32c
        self.params: dict[str, Any] = {}
        """All of the run's params so far."""
        self.newest_checkpoint = 0
        """The step at which the notes about checkpoints are charted."""
        self.run_began = 0.0
        """When the run's first job started."""
        self._checkpoint_notes: list[str] = []
        self._reported_range = False
        self._kinds: dict[str, str] = {}
        # Filling in a message takes a fraction of the time of building one.
        self._scalars_message = functools.lru_cache(maxsize=64)(self._new_scalars_message)

    def encode(self, event: Event) -> bytes:
        """The record of `event`, if it has one."""
        match event:
            case MetricsLogged():
                self._check_range(event)
                return self._scalars(event)
            case MediaLogged():
                with suppress(JournalError):  # One of an earlier job may have been lost with it.
                    return self._media(event)
                return b""
            case JobDescribed():
                text = "\n".join(f"{name}: {fact}" for name, fact in facts_of(event).items())
                return self._text("resultbus/job", text, 0, event.time)
            case CheckpointSaved():
                self.newest_checkpoint = event.step
                self._checkpoint_notes = []
                return self._checkpoint_note(f"saved {event.path}", event.time)
            case CheckpointDeleted():
                return self._checkpoint_note(f"deleted {event.path}", event.time)
            case RunStopped():
                return self._text("resultbus/stop", f"{event.reason}: {event.message}", event.step, event.time)
            case RunEnded() if self.params:
                return self._session_end(event)
            case _:
                return b""

    def step_of(self, event: MetricsLogged | MediaLogged | RunStopped) -> int:
        """TensorBoard keeps one point for each step. So a sample of the system is charted at its millisecond."""
        return max(int((event.time - self.run_began) * 1000), 1) if is_system_sample(event) else event.step

    def header(self, time: float) -> bytes:
        return self._framed(self._tb.events.Event(wall_time=time, file_version="brain.Event:2"))

    def params_file(self, time: float) -> bytes:
        """A whole file that holds nothing but the `params`."""
        return self.header(time) + self._session_start(time)

    def purge(self, step: int, time: float) -> bytes:
        """Makes a loader drop the points of every tag from `step` on."""
        message = self._tb.events.Event(wall_time=time, step=step)
        message.session_log.status = self._tb.events.SessionLog.START
        return 2 * self._framed(message)  # The loader of TensorBoard's server takes a run's first for its beginning.

    def read(self, content: Content) -> Iterator[tuple[Any, int]]:
        """The messages of a file up to its first damage, each with the position after it."""
        start = 0
        while True:
            length = content[start : start + 8]
            if len(length) < 8 or content[start + 8 : start + 12] != self._checksum(length):
                return
            end = start + 12 + struct.unpack("<Q", length)[0]
            data = content[start + 12 : end]
            if content[end : end + 4] != self._checksum(data):
                return
            start = end + 4
            yield self._tb.events.Event.FromString(data), start

    def _scalars(self, event: MetricsLogged) -> bytes:
        message, entries = self._scalars_message(*event.metrics)
        message.wall_time = event.time
        message.step = self.step_of(event)
        for entry, value in zip(entries, event.metrics.values(), strict=True):
            entry.simple_value = value
        return self._framed(message)

    def _check_range(self, event: MetricsLogged) -> None:
        if self._reported_range:
            return
        smallest, largest = _FLOAT32_RANGE
        for key, value in event.metrics.items():
            if not smallest <= abs(value) <= largest and 0 < abs(value) < math.inf:
                self._reported_range = True
                report(f"TensorBoard stores float32, which cannot hold {key} = {value}; policies see the real value")
                return

    def _checkpoint_note(self, note: str, time: float) -> bytes:
        # A record replaces its tag's records from that step on. So a deletion joins the note of the newest save.
        self._checkpoint_notes.append(note)
        return self._text("resultbus/checkpoints", "\n".join(self._checkpoint_notes), self.newest_checkpoint, time)

    def _text(self, tag: str, text: str, step: int, time: float) -> bytes:
        return self._markdown(tag, _as_code_block(text), step, time)

    def _media(self, event: MediaLogged) -> bytes:
        """Raises `JournalError` if its content is lost."""
        tag = self._tag(event.key, event.kind)
        if event.kind == "file":
            return self._text(tag, f"{event.path}, {event.size:,} bytes", event.step, event.time)
        content = event.read()
        if event.kind == "text":
            return self._text(tag, content.decode(errors="replace"), event.step, event.time)
        if event.kind == "table":
            return self._markdown(tag, _as_markdown_table(Table.model_validate_json(content)), event.step, event.time)
        message = self._tb.events.Event(wall_time=event.time, step=event.step)
        value = message.summary.value.add(tag=tag)
        if event.kind == "image":
            value.image.width, value.image.height = struct.unpack(">II", content[16:24])  # As in each PNG.
            value.image.encoded_image_string = content
        else:
            given = Histogram.model_validate_json(content)
            stored = value.histo
            stored.min, stored.max, stored.num = given.min, given.max, sum(given.counts)
            stored.sum, stored.sum_squares = given.sum, given.sum_of_squares
            stored.bucket_limit.extend(given.edges)  # Each is the upper one of its bucket.
            stored.bucket.extend([0, *given.counts])
        return self._framed(message)

    def _session_start(self, time: float) -> bytes:
        data = self._tb.data.HParamsPluginData()
        data.session_start_info.start_time_secs = time
        for key, value in self.params.items():
            entry = data.session_start_info.hparams[key]
            if isinstance(value, bool):
                entry.bool_value = value
            elif isinstance(value, int | float) and (abs(value) <= 2**53 or _is_finite_float(value)):
                entry.number_value = value
            else:  # Also a seed that a double would round, and NaN, which the tab cannot show as a number.
                entry.string_value = param_text(value)
        return self._hparams_record(self._hparams.SESSION_START_INFO_TAG, data, time)

    def _session_end(self, event: RunEnded) -> bytes:
        data = self._tb.data.HParamsPluginData()
        data.session_end_info.end_time_secs = event.time
        api = self._tb.api
        data.session_end_info.status = api.STATUS_SUCCESS if event.status == "finished" else api.STATUS_FAILURE
        return self._hparams_record(self._hparams.SESSION_END_INFO_TAG, data, event.time)

    def _new_scalars_message(self, *keys: str) -> tuple[Any, list[Any]]:
        message = self._tb.events.Event()
        return message, [message.summary.value.add(tag=self._tag(key, "scalar")) for key in keys]

    def _tag(self, key: str, kind: str) -> str:
        """A tag holds one kind. If a key is logged as another too, that gets a tag of its own."""
        return key if self._kinds.setdefault(key, kind) == kind else f"{key}/{kind}"

    def _markdown(self, tag: str, text: str, step: int, time: float) -> bytes:
        message = self._tb.events.Event(wall_time=time, step=step)
        value = message.summary.value.add(tag=tag)
        value.metadata.plugin_data.plugin_name = "text"
        value.tensor.dtype = self._tb.types.DT_STRING
        value.tensor.string_val.append(text.encode())
        return self._framed(message)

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
        return struct.pack("<I", masked(self._crc32c.value(data)))


def masked(crc: int) -> int:
    """A CRC-32C as an event file stores it."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _is_finite_float(value: float) -> bool:
    return isinstance(value, float) and math.isfinite(value)


def _as_code_block(text: str) -> str:
    """Markdown that shows `text` as it is."""
    return "\n".join(f"    {line}" for line in _LINE_BREAK.split(text))


def _as_markdown_table(given: Table) -> str:
    """Its first rows, with a note if there are more."""
    rows, note = given.shown(_MOST_ROWS)
    header, *lines = (f"| {' | '.join(map(_cell, row))} |" for row in [given.columns, *rows])
    return "\n".join([header, "|" + "---|" * len(given.columns), *lines, "", note])


def _cell(text: str) -> str:
    return _LINE_BREAK.sub("<br>", _PUNCTUATION.sub(lambda found: f"&#{ord(found[0])};", text))
