"""Reading TensorBoard's event files: one, or a folder of them with its sub-runs.

The records of one tag differ only in their time, their step and the bytes of their values. So their layout is learnt
from the first, and the rest are unpacked without protobuf. Without this, reading torch's files is only about twice as
quick as with TensorBoard's own reader.
"""

import importlib
import math
import os
import struct
from array import array
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ...common.errors import needs_extra
from ...trackers.backends.tensorboard.records import masked
from ...trackers.backends.tensorboard.resuming import OWN_NAME
from ...trackers.events import Event, FrozenDict, MetricsLogged, ParamsLogged
from ...trackers.values import join_key, to_params
from .base import CHUNK_BYTES, GrowingFile, LogError, Reader, Request

_MAX_RECORD_BYTES = 2**31
"""What protobuf can hold."""
LARGEST_READ_BYTES = 1 << 24
"""A larger record is a graph or a video, and is passed over unread, unless the file is one of ours."""
_HEADER_BYTES = 12
_CHECKSUM_BYTES = 4
_MOST_REMEMBERED = 10_000
_TIME_FIELD = 0x09
_STEP_FIELD = 0x10
_AFTER_TIME = 9
_NO_STEP = b"\0"  # No field begins so.

_read_header = struct.Struct("<QI").unpack
_read_checksum = struct.Struct("<I").unpack_from
_read_time = struct.Struct("<xd").unpack_from

_FLOAT32 = 1
_MOST_KNOWN = 10_000
_MOST_LAYOUTS_PER_LENGTH = 8
# Two values of which every byte differs, both as float32 and as float64.
_MARKERS = (1 / 3, -1234.56789)

_Unpack = Callable[[bytes, int], tuple[Any, ...]]
_Keys = tuple[str, ...]
"""That of a value which is not needed is empty."""


def event_files(folder: Path) -> Iterator[Path]:
    """Those in `folder` and below it, as TensorBoard finds them: by name, and in each folder in the order of names."""
    for parent, folders, names in os.walk(folder):
        folders.sort()
        yield from (Path(parent, name) for name in sorted(names) if "tfevents" in name)


def is_event_file(head: bytes) -> bool:
    """Whether a file that begins with `head` is one: a short length, and then a message that begins with its time."""
    return head[3:8] == bytes(5) and head[_HEADER_BYTES : _HEADER_BYTES + 1] == bytes([_TIME_FIELD])


class TensorBoardReader(Reader):
    """A sub-run's folder is the prefix of its keys. Each file has its own position, so none is ever left behind.

    A script often chooses its own folder inside the one that is named. So where that holds no files itself, a key that
    is requested may leave out the folders that it begins with, if only one sub-run has it.
    """

    def __init__(self, path: Path, request: Request) -> None:
        self._path = path
        self._request = request
        self._files: dict[Path, _EventFile] = {}
        self._omitted = _OmittedSteps()
        self._keys: dict[tuple[Path, str], str | None] = {}
        self._full_keys: dict[str, str] = {}
        self._has_own_files = False
        self._skipped: set[Path] = set()

    def poll(self, *, final: bool) -> Iterator[Event]:
        return self._omitted.numbered(self._events(final))

    def skip_existing(self) -> None:
        for known in self._discover():
            with known.file.opened() as (file, _):
                known.file.jump(file, known.file.size)
        self._has_own_files = False
        self._skipped = set(self._files)

    def _events(self, final: bool) -> Iterator[Event]:
        files = self._discover()
        done = 0
        total = sum(known.file.path.stat().st_size for known in files) if self._request.progress else 0
        for known in files:
            with suppress(FileNotFoundError):  # Somebody has tidied up since it was listed.
                yield from known.poll(final=final, on_progress=partial(self._note_progress, done, total))
            done += known.file.size

    def _note_progress(self, done: int, total: int, position: int) -> None:
        self._request.note_progress(done + position, total)

    def _discover(self) -> "list[_EventFile]":
        paths = list(event_files(self._path)) if self._path.is_dir() else [self._path]
        for path in paths:
            if path not in self._files:
                self._has_own_files |= self._path in (path, path.parent)
                self._files[path] = _EventFile(path, self._request, partial(self._key_of, path))
        return [self._files[path] for path in paths]

    def _key_of(self, path: Path, tag: str) -> str | None:
        if (path, tag) not in self._keys:
            key = self._as_requested(path, tag)
            self._keys[path, tag] = key if self._request.needs(key) else None
        return self._keys[path, tag]

    def _as_requested(self, path: Path, tag: str) -> str:
        folders = path.relative_to(self._path).parts[:-1]
        full, *shorter = (join_key("/".join(folders[start:]), tag) for start in range(len(folders) + 1))
        # A file that was there before the job began and still grows is another job's.
        spellings = [full] if self._has_own_files or path in self._skipped else [full, *shorter]
        key = next((key for key in spellings if key in self._request.keys), full)
        if self._full_keys.setdefault(key, full) != full:
            raise LogError(
                f"{key!r} could be {self._full_keys[key]!r} or {full!r}; name one run's folder, or give the whole key"
            )
        return key


class _OmittedSteps:
    """Holds a key's values at step 0 back until it is clear what they are: until a later step, or the end of a poll.

    Several without a later step become 1, 2, 3, as they do for a logger that is attached. One alone stays at 0.
    """

    def __init__(self) -> None:
        self._has_steps: set[str] = set()
        self._counts: dict[str, int] = {}
        self._held: dict[str, array[float]] = {}
        """Each value, followed by its time."""

    def numbered(self, events: Iterable[Event]) -> Iterator[Event]:
        has_steps = self._has_steps
        for event in events:
            if type(event) is not MetricsLogged or has_steps.issuperset(event.metrics):
                yield event
            elif event.step != 0:
                for key in event.metrics:
                    has_steps.add(key)
                    yield from self._release(key, is_numbered=False)
                yield event
            else:
                yield from self._hold(event)
        for key in list(self._held):
            yield from self._release(key, is_numbered=key in self._counts or len(self._held[key]) > 2)

    def _hold(self, event: MetricsLogged) -> Iterator[Event]:
        for key, value in event.metrics.items():
            if key in self._has_steps:
                yield MetricsLogged(FrozenDict({key: value}), 0, time=event.time)
            else:
                self._held.setdefault(key, array("d")).extend((value, event.time))

    def _release(self, key: str, *, is_numbered: bool) -> Iterator[Event]:
        held = iter(self._held.pop(key, ()))
        for value, time in zip(held, held, strict=True):
            self._counts[key] = count = self._counts.get(key, 0) + 1
            yield MetricsLogged(FrozenDict({key: value}), count if is_numbered else 0, time=time)


class _EventFile:
    """The scalars and the params in a file. `key_of` gives a tag's key, or None if its values are not needed.

    A torn last record is waited for. One whose checksum is wrong is reported and skipped.
    """

    def __init__(self, path: Path, request: Request, key_of: Callable[[str], str | None]) -> None:
        with needs_extra("tensorboard"):
            self._crc32c: Callable[[bytes], int] = importlib.import_module("google_crc32c").value
            self._message_type: Any = importlib.import_module("tensorboard.compat.proto.event_pb2").Event
            self._decode_error: type[Exception] = importlib.import_module("google.protobuf.message").DecodeError
        self.file = GrowingFile(path)
        self._request = request
        self._key_of = key_of
        self._largest_read = LARGEST_READ_BYTES
        if OWN_NAME.fullmatch(path.name):
            self._largest_read = _MAX_RECORD_BYTES
            request.most_keys = math.inf
        self._scalar_tags: set[str] = set()
        self._lengths: dict[bytes, int] = {}
        """By header, so that the checksum of each is computed once."""
        self._shapes = _Shapes()

    def poll(self, *, final: bool, on_progress: Callable[[int], object]) -> Iterator[Event]:
        """The new events. `on_progress` gets the position now and then."""
        if not self.file.has_changed():
            return
        with self.file.opened() as (file, _):
            wanted = CHUNK_BYTES
            while data := file.read(wanted):
                used, next_length = yield from self._parse(data, is_end=len(data) < wanted and not final)
                self.file.advance(data[:used])
                on_progress(self.file.position)
                if next_length is None or self.file.position + next_length > max(self.file.size, file.tell()):
                    return
                if next_length > self._largest_read:
                    self.file.jump(file, self.file.position + next_length)
                wanted = next_length + CHUNK_BYTES if next_length <= self._largest_read else CHUNK_BYTES
                file.seek(self.file.position)

    def _parse(self, data: bytes, *, is_end: bool) -> Generator[Event, None, tuple[int, int | None]]:
        """Yields the events in `data`. Returns the bytes that they took, and the next record's size if it has one."""
        # Nearly all the time goes here, so the usual record costs no call of a Python function but the event's.
        lengths = self._lengths
        layouts = self._shapes.by_length
        crc32c = self._crc32c
        size = len(data)
        start = 0
        step = 0
        after_step = 0
        step_bytes = _NO_STEP
        while start + _HEADER_BYTES <= size:
            begin = start + _HEADER_BYTES
            header = data[start:begin]
            length = lengths.get(header) or self._length_in(header, start, is_end)
            if length is None:
                return start, None
            end = begin + length
            if end + _CHECKSUM_BYTES > size:
                return start, end + _CHECKSUM_BYTES - start
            record = data[begin:end]
            crc = crc32c(record)
            if ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF != _read_checksum(data, end)[0]:  # `masked`
                if is_end and end + _CHECKSUM_BYTES == size:  # A network file system may show a size before the data.
                    return start, None
                self._report_damage(start, "that record is skipped")
            else:
                if not record.startswith(step_bytes, _AFTER_TIME):
                    step, after_step = _step_in(record)
                    step_bytes = record[_AFTER_TIME : after_step + 1] if after_step else _NO_STEP
                for unpack, known in layouts.get(length - after_step, ()) if after_step else ():
                    parts = unpack(record, after_step)
                    keys = known.get(parts[::2])
                    if keys is not None and record[0] == _TIME_FIELD:
                        if len(keys) == 1:  # As torch and TensorFlow write them.
                            metrics = FrozenDict({keys[0]: parts[1]})
                        else:
                            metrics = FrozenDict(zip(keys, parts[1::2]))  # noqa: B905 - equally long
                        if "" in keys:
                            metrics = FrozenDict({key: value for key, value in metrics.items() if key})
                        if metrics:
                            yield MetricsLogged(metrics, step, time=_read_time(record)[0])
                        break
                else:
                    yield from self._decode(record, after_step, start)
            start = end + _CHECKSUM_BYTES
        return start, _HEADER_BYTES

    def _length_in(self, header: bytes, start: int, is_end: bool) -> int | None:
        length, checksum = _read_header(header)
        if masked(self._crc32c(header[:8])) != checksum:
            if not is_end or any(header):
                self._report_damage(start, "the rest of the file cannot be read")
            return None
        if length > _MAX_RECORD_BYTES:
            raise LogError(
                f"the record at byte {self.file.position + start} is larger than {_MAX_RECORD_BYTES:,} bytes"
            )
        if len(self._lengths) < _MOST_REMEMBERED:
            self._lengths[header] = length
        return length

    def _decode(self, record: bytes, after_step: int, start: int) -> Iterator[Event]:
        try:
            message = self._message_type.FromString(record)
        except self._decode_error:
            self._report_damage(start, "that record is skipped")
            return
        self._request.note_start(message.wall_time)
        numbers: list[tuple[str, float]] = []
        for value in message.summary.value:
            if value.metadata.plugin_data.plugin_name == "hparams":
                yield from _params_in(value, message.wall_time)
                continue
            number = self._number_in(value)
            if number is not None:
                numbers.append((self._key_of(value.tag) or "", number))
        if metrics := {key: number for key, number in numbers if key}:
            yield MetricsLogged(FrozenDict(metrics), message.step, time=message.wall_time)
        if after_step and numbers and len(numbers) == len(message.summary.value):
            self._shapes.learn(record, after_step, message, [key for key, _ in numbers])

    def _number_in(self, value: Any) -> float | None:
        kind = value.WhichOneof("value")
        if kind == "simple_value":
            return value.simple_value
        # TensorFlow gives a tag's metadata with its first value only.
        if value.metadata.plugin_data.plugin_name == "scalars":
            self._scalar_tags.add(value.tag)
        if kind != "tensor" or value.tag not in self._scalar_tags:
            return None
        numbers = value.tensor.float_val or value.tensor.double_val
        if len(numbers) == 1:
            return numbers[0]
        try:
            return float(importlib.import_module("tensorboard.util.tensor_util").make_ndarray(value.tensor).item())
        except (ValueError, TypeError, KeyError):
            self._request.report_once(value.tag, f"{self.file.path}: {value.tag!r} holds a tensor that is no number")
            return None

    def _report_damage(self, start: int, outcome: str) -> None:
        problem = f"{self.file.path} is damaged at byte {self.file.position + start} (wrong checksum); {outcome}"
        self._request.report_once((self.file.path, outcome), problem, is_loss=True)


class _Shapes:
    """`by_length` has, by the number of bytes after the step, pairs of a function and a table.

    The function splits those bytes into fixed parts and values, in turn. The table has the keys by the fixed parts.
    """

    def __init__(self) -> None:
        self.by_length: dict[int, list[tuple[_Unpack, dict[tuple[bytes, ...], _Keys]]]] = {}
        self._tables: dict[str, dict[tuple[bytes, ...], _Keys]] = {}
        self._lessons = 0

    def learn(self, record: bytes, after_step: int, message: Any, keys: Sequence[str]) -> None:
        """Learn the layout of a `message` that has one number for each of `keys`. This overwrites the numbers."""
        self._lessons += 1
        layout = _layout_of(record, after_step, message) if self._lessons <= _MOST_KNOWN else None
        if layout is None:
            return
        unpack = struct.Struct(layout).unpack_from
        layouts = self.by_length.setdefault(len(record) - after_step, [])
        if layout not in self._tables and len(layouts) < _MOST_LAYOUTS_PER_LENGTH:
            layouts.append((unpack, self._tables.setdefault(layout, {})))
        self._tables.get(layout, {})[unpack(record, after_step)[::2]] = tuple(keys)


def _step_in(record: bytes) -> tuple[int, int]:
    """The step of a record that is laid out as usual, and where it ends; else (0, 0), and protobuf has to read it."""
    if len(record) < 20 or record[0] != _TIME_FIELD:
        return 0, 0
    if record[_AFTER_TIME] != _STEP_FIELD:  # Protobuf leaves a 0 out.
        return 0, _AFTER_TIME
    step = shift = 0
    for at in range(_AFTER_TIME + 1, 19):
        step |= (record[at] & 0x7F) << shift
        if record[at] < 0x80:
            return step, at + 1
        shift += 7
    return 0, 0


def _params_in(value: Any, time: float) -> list[Event]:
    data = importlib.import_module("tensorboard.plugins.hparams.plugin_data_pb2").HParamsPluginData()
    try:
        data.ParseFromString(value.metadata.plugin_data.content)
    except importlib.import_module("google.protobuf.message").DecodeError:
        return []
    entries = data.session_start_info.hparams.items()
    params = {name: getattr(entry, kind) for name, entry in entries if (kind := entry.WhichOneof("kind"))}
    return [ParamsLogged(FrozenDict(to_params(params, None)), time=time)] if params else []


def _layout_of(record: bytes, after_step: int, message: Any) -> str | None:
    """The `struct` format. The values are where the bytes change when protobuf writes the message with other values."""
    written: list[bytes] = []
    codes: list[str] = []
    for marker in _MARKERS:
        codes = [_overwrite(value, marker) for value in message.summary.value]
        written.append(message.SerializeToString())
    if not all(codes) or {len(version) for version in written} != {len(record)}:
        return None
    layout = "<"
    position = after_step
    for code in codes:
        start = next((at for at in range(position, len(record)) if written[0][at] != written[1][at]), None)
        if start is None or record[position:start] != written[0][position:start]:
            return None
        layout = f"{layout}{start - position}s{code}"
        position = start + struct.calcsize(code)
    ends_alike = record[position:] == written[0][position:] == written[1][position:]
    return f"{layout}{len(record) - position}s" if ends_alike else None


def _overwrite(value: Any, number: float) -> str:
    """Overwrite a value with marker bytes. Returns its `struct` code, or nothing if it is stored in a rare way."""
    tensor = value.tensor
    if value.WhichOneof("value") == "simple_value":
        value.simple_value = number
    elif tensor.float_val:
        tensor.float_val[0] = number
    elif tensor.double_val:
        tensor.double_val[0] = number
        return "d"
    elif tensor.dtype == _FLOAT32 and len(tensor.tensor_content) == 4:
        tensor.tensor_content = struct.pack("<f", number)
    else:
        return ""
    return "f"
