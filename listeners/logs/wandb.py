"""Reading the history in a wandb run's `.wandb` file, which is a LevelDB log of protobuf records."""

import importlib
import json
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from ...common.errors import needs_extra
from ...common.limits import LARGEST_SMALL_FILE
from ...common.text import letters
from ...trackers.events import Event
from .base import GrowingFile, LogError, Reader, Request
from .text.json import Records
from .text.parser import step_column

START = b":W&B\xe1\xbe"

_FILE_HEADER_BYTES = 7
_BLOCK_BYTES = 32_768
# A record is cut into chunks, so that none crosses the end of a block. Each has a checksum, a length and a kind.
_CHUNK = struct.Struct("<IHB")
_WHOLE, _FIRST, _LAST = 1, 2, 4


def run_file(folder: Path) -> Path | None:
    """The file of the wandb run whose folder this is."""
    return next(folder.glob("run-*.wandb"), None)


class WandbReader(Reader):
    """A record that is not whole yet is waited for. A damaged one costs the rest of its block."""

    has_step_column = True

    def __init__(self, path: Path, request: Request) -> None:
        with needs_extra("wandb"):
            importlib.import_module("wandb")
            self._record: Any = importlib.import_module("wandb.proto.wandb_internal_pb2").Record
        self._file = GrowingFile(path)
        self._request = request
        self._records = Records(request)

    def poll(self, *, final: bool) -> Iterator[Event]:
        if self._file.has_changed():
            with self._file.opened() as (file, _):
                version = file.read(_FILE_HEADER_BYTES)[len(START) :] if self._file.position == 0 else b""
                if version not in (b"", b"\0"):
                    raise LogError(f"has version {version[0]} of wandb's format, and only 0 is known")
                for data in self._whole_records(file):
                    self._request.note_progress(self._file.position, self._file.size)
                    if row := self._history_in(data):
                        yield from self._records.read(row)
        if final:
            self._records.require_step_column()

    def _whole_records(self, file: BinaryIO) -> Iterator[bytes]:
        chunks: list[bytes] = []
        while True:
            left = _BLOCK_BYTES - file.tell() % _BLOCK_BYTES
            if left < _CHUNK.size:
                file.seek(left, 1)
                continue
            header = file.read(_CHUNK.size)
            if len(header) < _CHUNK.size:
                return
            checksum, length, kind = _CHUNK.unpack(header)
            fits = _CHUNK.size + length <= left
            data = file.read(min(length, left - _CHUNK.size))
            if len(data) < length and fits:
                return
            if not fits or checksum != zlib.crc32(data, zlib.crc32(bytes([kind]))):
                self._request.report_once("damage", f"{self._file.path}: a damaged part is left out", is_loss=True)
                file.seek(left - _CHUNK.size - len(data), 1)
                chunks = []
                continue
            if kind in (_WHOLE, _FIRST):
                chunks = [data]
            elif chunks:
                chunks.append(data)
                if len(chunks) * _BLOCK_BYTES > LARGEST_SMALL_FILE:
                    raise LogError(f"has a record of more than {LARGEST_SMALL_FILE:,} bytes")
            if chunks and kind in (_WHOLE, _LAST):
                self._file.jump(file, file.tell())
                yield b"".join(chunks)
                chunks = []

    def _history_in(self, data: bytes) -> dict[str, Any]:
        row: dict[str, Any] = {}
        for item in self._record.FromString(data).history.item:
            with suppress(ValueError):
                row["/".join(item.nested_key) or item.key] = json.loads(item.value_json)
        # An image or a histogram comes as an object, or as its fields.
        media = tuple(key.removesuffix("_type") for key in row if key.endswith("/_type"))
        row = {key: value for key, value in row.items() if not key.startswith(media) and not _is_media(value)}
        row.pop("_runtime", None)
        # `_step` counts the calls. Lightning and the Trainer log their own step beside it.
        others = [key for key in row if key != "_step"]
        chosen = self._request.step_column
        has_own = letters(step_column(others) or "").endswith("step")
        if chosen != "_step" and (chosen or has_own):
            row.pop("_step", None)
        return row


def _is_media(value: object) -> bool:
    return isinstance(value, dict) and "_type" in value
