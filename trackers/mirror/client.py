"""The addresses of runs in object stores, and moving their objects through a process of our own.

`transfers.py` says why it is a process.
"""

import os
import pickle
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Annotated, Any, Literal, NamedTuple, cast

from pydantic import WrapValidator

from ...common import process
from ...common.errors import ConfigError, ResultbusError, needs_extra, require_extra
from ...common.settings.checks import PathSetting

SCHEMES = ("s3", "gs", "az")
CHECKPOINT_PATH = r"checkpoints/step-[0-9]{8,}(?:-[0-9]+)?"

_START = re.compile(rf"({'|'.join(SCHEMES)})://", re.IGNORECASE)
_CHECKPOINT = re.compile(rf"(?P<run>.*)/(?P<path>{CHECKPOINT_PATH})(/manifest\.json)?")
_SCRIPT = Path(__file__).with_name("transfers.py")
_LARGE_BYTES = 8 << 20
_MOST_FILES_PER_CALL = 60

Version = dict[str, Any]
"""What the store calls one content of an object."""
Progress = Callable[[int], object]
"""Gets the size of each piece that has been moved. What it raises cancels the transfer."""


def is_bucket_url(value: object) -> bool:
    """Whether `value` is meant as one. :func:`checked_url` says whether it is valid."""
    return isinstance(value, str) and _START.match(value) is not None


def checked_url(value: object) -> str:
    """`value` without a slash at its end. Raises `ConfigError`, which does not repeat what may be a secret."""
    if not isinstance(value, str) or not is_bucket_url(value):
        starts = ", ".join(f"{scheme}://" for scheme in SCHEMES)
        raise ConfigError(f"expected a URL that begins with one of {starts}, got {value!r}")
    scheme, _, place = value.rstrip("/").partition("://")
    bucket, *folders = place.split("/")
    # A secret key may have slashes in it, so the "@" after it need not come before the first slash.
    if "@" in bucket or ":" in bucket or "?" in place:
        raise ConfigError("a URL takes no credentials, host or query; those come from environment variables")
    if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII):
        raise ConfigError(f"{value!r} names no valid bucket")
    if not folders:
        raise ConfigError(f"{value} is a whole bucket; give the run a place of its own, such as {bucket}/runs/first")
    if {"", ".", ".."}.intersection(folders) or not place.isprintable():
        raise ConfigError(f"{value!r} has an empty part, a part of dots or a control character")
    return f"{scheme.lower()}://{place}"


def run_and_checkpoint(url: object) -> tuple[str, str | None]:
    """The URL of the run, and the path inside it if `url` goes on to one of its checkpoints."""
    url = checked_url(url)
    match = _CHECKPOINT.fullmatch(url)
    return (match["run"], match["path"]) if match else (url, None)


def _url_or_path(value: object, as_path: Callable[[object], object]) -> object:
    return checked_url(value) if is_bucket_url(value) else as_path(value)


PathOrUrl = Annotated[PathSetting, WrapValidator(_url_or_path)]
"""A setting that becomes a `Path`, or stays text if it is a bucket's URL."""


class MirrorError(ResultbusError, RuntimeError):
    """An object store cannot be reached or refuses a request, or a run's copy in it cannot be used."""

    def __init__(self, message: str) -> None:
        super().__init__(message)


class Transfer(NamedTuple):
    """The `size` bytes of a local file, from `start` on, that are or become the object `key`."""

    key: str
    path: Path
    size: int
    start: int = 0


def require_client() -> None:
    """Raise `MissingExtraError` unless obstore is installed, without importing it."""
    require_extra("cloud", "obstore")


def require_lasting_keys(url: str) -> None:
    """Raise `ConfigError` if a job's keys are known to expire. Nobody can renew those in a process's variables."""
    expiry = os.environ.get("AWS_CREDENTIAL_EXPIRATION")
    if expiry and os.environ.get("AWS_ACCESS_KEY_ID") and url.startswith("s3://"):
        raise ConfigError(
            f"the keys in the variables expire at {expiry}, and nothing would reach {url} after that. Unset "
            "AWS_ACCESS_KEY_ID and set AWS_PROFILE, whose keys are renewed. If this job ends in time, unset "
            "AWS_CREDENTIAL_EXPIRATION"
        )


class Bucket:
    """The objects below `url`, for one thread at a time. Any thread may :meth:`close` it, which cancels a call.

    The store's failures are a :class:`MirrorError`, and those of local files an `OSError`.
    """

    def __init__(self, url: str) -> None:
        require_client()
        self.url = url
        self._owner_pid = process.pid
        self._guard = threading.Lock()
        self._is_closed = False
        self._process: subprocess.Popen[bytes] | None = None
        self._dismissed: list[subprocess.Popen[bytes]] = []

    def read(self, key: str) -> tuple[bytes, Version] | None:
        """A small object and its version, or None if there is none."""
        return self._call("read", [key], 0)[0]

    def read_all(self, keys: Sequence[str], largest: int) -> list[bytes | None]:
        """Several objects at once, of which none has more than `largest` bytes."""
        if not keys:
            return []
        return [None if found is None else found[0] for found in self._call("read", list(keys), largest)]

    def write(self, key: str, data: bytes) -> Version:
        return self._call("write", key, data, "overwrite")

    def write_if(self, key: str, data: bytes, expected: Version | Literal["create"]) -> Version | None:
        """Write only over the version `expected`, or only a new object. Returns None if that is not what it finds."""
        return self._call("write", key, data, expected)

    def upload(self, transfers: Iterable[Transfer], progress: Progress = id) -> Iterator[tuple[Transfer, str]]:
        """Yield each transfer when it is done, with the checksum of what was sent."""
        for batch in _batches(transfers):
            pieces = [(key, os.fspath(path), start, size) for key, path, size, start in batch]
            yield from zip(batch, self._call("upload", pieces, progress=progress), strict=True)

    def download(self, transfers: Iterable[Transfer], progress: Progress = id) -> Iterator[tuple[Transfer, str | None]]:
        """Yield each transfer when it is done, with the checksum of what came, or None if there is no such object."""
        for batch in _batches(transfers):
            objects = [(key, os.fspath(path), size) for key, path, size, _ in batch]
            yield from zip(batch, self._call("download", objects, progress=progress), strict=True)

    def delete(self, keys: Sequence[str]) -> None:
        self._call("delete", list(keys))

    def keys_below(self, prefix: str) -> list[str]:
        return self._call("keys_below", prefix)

    def close(self) -> None:
        """End the process. In a forked child it does nothing, since the process is the parent's."""
        if process.pid == self._owner_pid:
            self._is_closed = True
            self._dismiss()
            while self._dismissed:
                self._dismissed.pop().wait()

    def __enter__(self) -> "Bucket":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _call(self, operation: str, *arguments: object, progress: Progress = id) -> Any:
        try:
            with self._guard:
                helper = self._running()
                _send(helper, (operation, arguments))
            kind, content = _receive(helper)
            while kind == "progress":
                progress(content)
                kind, content = _receive(helper)
        except BaseException:  # The rest of its answer must not be taken for that of the next call.
            self._dismiss()
            raise
        if kind == "lost":
            self._dismiss()
            raise MirrorError(f"the process that talks to {self.url} has ended")
        if kind == "failure":
            raise MirrorError(f"cannot use {self.url}: {content}")
        if kind == "local failure":
            with needs_extra("cloud"):
                raise content
        return content

    def _running(self) -> subprocess.Popen[bytes]:
        if self._is_closed or process.pid != self._owner_pid:
            raise MirrorError(f"the connection to {self.url} is closed")
        self._process = self._process or process.spawn(
            [sys.executable, _SCRIPT, self.url],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [_SCRIPT.parent, *sys.path]))},
        )
        return self._process

    def _dismiss(self) -> None:
        with self._guard:
            helper, self._process = self._process, None
            if helper is not None:
                self._dismissed.append(helper)
                _send(helper, None)  # Closing the pipe is not enough, since forked workers hold it open.
                with suppress(OSError):
                    cast("IO[bytes]", helper.stdin).close()


def _send(helper: subprocess.Popen[bytes], request: object) -> None:
    requests = cast("IO[bytes]", helper.stdin)
    with suppress(OSError):  # It has ended, which shows when the answer is read.
        requests.write(pickle.dumps(request))
        requests.flush()


def _receive(helper: subprocess.Popen[bytes]) -> tuple[str, Any]:
    try:
        return pickle.load(cast("IO[bytes]", helper.stdout))
    except (EOFError, pickle.UnpicklingError):
        return "lost", None


def _batches(transfers: Iterable[Transfer]) -> Iterator[list[Transfer]]:
    """Small files go side by side. A large one goes alone, since its parts do. So the memory in use has a bound."""
    small: list[Transfer] = []
    for transfer in transfers:
        if transfer.size > _LARGE_BYTES:
            yield [transfer]
        else:
            small.append(transfer)
    for first in range(0, len(small), _MOST_FILES_PER_CALL):
        yield small[first : first + _MOST_FILES_PER_CALL]
