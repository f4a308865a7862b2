"""The process that talks to an object store, for a `Bucket`. It is run as a script, and imports none of resultbus.

Once a process has used obstore, that library hangs in its forks, such as the workers of a DataLoader. So the training
process never imports it. Nor does it then spend its GIL on hashing and sending.

Requests and answers are pickles on the standard streams. A request is a method of :class:`Transfers` with its
arguments. The end of the input, or a None, cancels what is under way and ends the process.
"""

import functools
import os
import pickle
import queue
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import Any

import access  # The file beside this one.
import xxhash
from obstore.exceptions import AlreadyExistsError, PreconditionError
from obstore.store import AzureStore, GCSStore, S3Store

_STORES: dict[str, tuple[Any, Callable[[], access.Options]]] = {
    "s3": (S3Store, access.s3_options),
    "gs": (GCSStore, access.gcs_options),
    "az": (AzureStore, access.azure_options),
}
_PARTS_AT_ONCE = 6
_PART_BYTES = 8 << 20
_MOST_PARTS = 9000  # S3 takes 10,000.
_SMALL_BYTES = 1 << 18
_SECONDS_FOR_SMALL, _SECONDS_FOR_LARGE = 15, 300
_SECONDS_TO_CANCEL = 2.0
_SECRET_VARIABLE = re.compile(r"(AWS|GOOGLE|AZURE|SERVICE_ACCOUNT)\w*(KEY|SECRET|TOKEN|SAS)\w*")
_WRONG_REGION = re.compile("redirect without LOCATION|<Code>AuthorizationHeaderMalformed<")
_KEYS_REFUSED = re.compile(r"status code: 40[013]\b")


class Transfers:
    """The operations on the objects below `url`. `note_progress` gets the size of each piece that has been moved."""

    def __init__(self, url: str, note_progress: Callable[[int], None]) -> None:
        self.is_cancelled = False
        self._scheme, _, place = url.partition("://")
        self._bucket, _, self._prefix = place.partition("/")
        self._note_progress = note_progress
        self._pool = ThreadPoolExecutor(_PARTS_AT_ONCE)
        self._connecting = threading.Lock()
        self._stores: dict[int, Any] = {}
        """By the seconds that they give each request."""
        self._region: str | None = None
        """The bucket's own, if the configured one has turned out to be another."""

    def perform(self, operation: str, *arguments: object) -> Any:
        """Call one of the methods below. If S3 says that the bucket is in another region, do it again there."""
        try:
            return getattr(self, operation)(*arguments)
        except Exception as error:
            is_elsewhere = self._scheme == "s3" and self._region is None and _WRONG_REGION.search(str(error))
            # A tool may have put new keys into a file, which is read only when the clients are made.
            if is_elsewhere or _KEYS_REFUSED.search(str(error)):
                self._stores = {}
            if is_elsewhere:
                self._region = access.s3_region(self._bucket)
            if not is_elsewhere or self._region is None:
                raise
        return self.perform(operation, *arguments)

    def read(self, keys: list[str], size: int) -> list[tuple[bytes, dict[str, Any]] | None]:
        """The content and the version of each object, or None if it does not exist. None is larger than `size`."""

        def read_one(key: str) -> tuple[bytes, dict[str, Any]] | None:
            try:
                answer = self._store_for(size).get(key)
            except FileNotFoundError as error:
                _require_bucket(error)
                return None
            version = _version_in(answer.meta)
            return bytes(answer.bytes()), version

        return list(self._pool.map(read_one, keys))

    def write(self, key: str, data: bytes, mode: Any) -> dict[str, Any] | None:
        """The object's new version, or None if the condition `mode` does not hold."""
        try:
            return _version_in(self._store_for(len(data)).put(key, data, mode=mode, use_multipart=False))
        except (AlreadyExistsError, PreconditionError):
            if mode == "overwrite":  # obstore takes any 409 for these, and stores also send one for a plain write.
                raise
            return None

    def upload(self, pieces: list[tuple[str, str, int, int]]) -> list[str]:
        """Store `size` bytes of each file, from `start` on, under its key. Returns the checksums of what was sent."""
        return list(self._pool.map(self._upload, *zip(*pieces, strict=True)))

    def download(self, objects: list[tuple[str, str, int]]) -> list[str | None]:
        """Write each object to its file. Returns the checksums, with None for one that is missing."""
        if len(objects) == 1:
            return [self._download(*objects[0], self._pool.map)]
        return list(self._pool.map(functools.partial(self._download, apply=map), *zip(*objects, strict=True)))

    def delete(self, keys: list[str]) -> None:
        def delete_one(key: str) -> None:
            with suppress(FileNotFoundError):
                self._store_for(0).delete(key)

        try:
            self._store_for(0).delete(keys)
        except FileNotFoundError:  # S3 does not mind a key that is missing. With the others, obstore stops there.
            list(self._pool.map(delete_one, keys))

    def keys_below(self, prefix: str) -> list[str]:
        return [entry["path"] for page in self._store_for(_PART_BYTES).list(prefix) for entry in page]

    def _upload(self, key: str, path: str, start: int, size: int) -> str:
        digest = xxhash.xxh3_128()
        part_bytes = max(_PART_BYTES, size // _MOST_PARTS)

        def parts() -> Iterator[bytes]:
            with open(path, "rb") as file:  # noqa: PTH123 - pathlib takes long to import
                file.seek(start)
                for done in range(0, size, part_bytes):
                    if self.is_cancelled:  # obstore then withdraws the parts, which would otherwise be billed.
                        raise InterruptedError
                    part = file.read(min(part_bytes, size - done))
                    digest.update(part)
                    self._note_progress(len(part))
                    yield part

        if size <= part_bytes:
            self._store_for(size).put(key, b"".join(parts()), use_multipart=False)
        else:
            self._store_for(size).put(key, parts(), chunk_size=part_bytes, max_concurrency=_PARTS_AT_ONCE)
        return digest.hexdigest()

    def _download(self, key: str, path: str, size: int, apply: Callable[..., Iterator[Any]]) -> str | None:
        store = self._store_for(size)
        digest = xxhash.xxh3_128()
        starts = range(0, size, _PART_BYTES)

        def part_at(start: int) -> Any:
            return store.get_range(key, start=start, end=min(start + _PART_BYTES, size))

        with open(path, "wb") as file:  # noqa: PTH123
            try:
                if size > _PART_BYTES and store.head(key)["size"] != size:  # A range past its end would be an error.
                    return ""
                for first in range(0, len(starts), _PARTS_AT_ONCE):
                    for part in apply(part_at, starts[first : first + _PARTS_AT_ONCE]):
                        digest.update(part)
                        self._note_progress(file.write(part))
            except FileNotFoundError as error:
                _require_bucket(error)
                return None
        return digest.hexdigest()

    def _store_for(self, size: int) -> Any:
        with self._connecting:
            self._stores = self._stores or self._connect()
            return self._stores[_SECONDS_FOR_SMALL if size <= _SMALL_BYTES else _SECONDS_FOR_LARGE]

    def _connect(self) -> dict[int, Any]:
        """Plain HTTP is used only if the endpoint asks for it."""
        store, find_options = _STORES[self._scheme]
        try:
            options = find_options()
        except OSError as error:  # A missing file of certificates or keys must not pass for a missing object.
            raise ValueError(error) from None
        if self._region is not None:
            options["region"] = self._region
        client_options = {"allow_http": True, **options.pop("client_options", {})}
        return {
            seconds: store(
                self._bucket,
                prefix=self._prefix,
                client_options=client_options | {"timeout": timedelta(seconds=seconds)},
                retry_config={"retry_timeout": timedelta(seconds=seconds)},
                **options,
            )
            for seconds in (_SECONDS_FOR_SMALL, _SECONDS_FOR_LARGE)
        }


def _version_in(answer: dict[str, Any]) -> dict[str, Any]:
    """S3 and Azure go by the ETag, and GCS by the other. obstore gives None for what is missing, but takes none."""
    return {name: answer[name] for name in ("e_tag", "version") if answer[name] is not None}


def _require_bucket(not_found: FileNotFoundError) -> None:
    if re.search("<Code>(NoSuchBucket|ContainerNotFound)<", str(not_found)):
        raise not_found


def _in_words(error: BaseException) -> str:
    """The cause, without the server's whole answer, in which S3 repeats the request with its key and its token."""
    text = str(error).partition("\n\nDebug source")[0]
    if answer := re.search(r"status code: (\d+)[^:]*:.*<Code>(.*?)</Code>\s*(?:<Message>([^<\n]*))?", text, re.DOTALL):
        text = f"{answer[1]} {answer[2]}: {answer[3] or ''}"
    elif causes := re.findall(r'message: "([^"\\]+)"', str(error)):
        text = f"{text}: {causes[-1]}"
    in_variables = [value for name, value in os.environ.items() if _SECRET_VARIABLE.match(name)]
    for secret in [*in_variables, *access.secrets_in_use]:
        if len(secret) > 3:
            text = text.replace(secret, "***")
    text = text.partition("\n")[0].strip(" :.")[:400] or type(error).__name__
    if "InvalidCertificate" in str(error):
        return f"{text}; its certificate is not trusted, so name its issuer's in AWS_CA_BUNDLE or SSL_CERT_FILE"
    return f"{text}; set AWS_REGION to the bucket's region" if _WRONG_REGION.search(str(error)) else text


def _serve(url: str) -> None:
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    answering = threading.Lock()
    # A profile may run a program or ask for a code. Neither must get at the requests, or at this Python's modules.
    incoming = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    os.environ.pop("PYTHONPATH", None)

    def answer(kind: str, content: object) -> None:
        with answering, suppress(OSError):  # The parent has gone, which `listen` is about to notice.
            sys.stdout.buffer.write(pickle.dumps((kind, content)))
            sys.stdout.buffer.flush()

    def listen() -> None:
        with suppress(EOFError, OSError, pickle.UnpicklingError):
            while (request := pickle.load(incoming)) is not None:
                requests.put(request)
        transfers.is_cancelled = True
        requests.put(None)
        time.sleep(_SECONDS_TO_CANCEL)
        os._exit(0)

    transfers = Transfers(url, functools.partial(answer, "progress"))
    threading.Thread(target=listen, daemon=True).start()
    for operation, arguments in iter(requests.get, None):
        try:
            answer("done", transfers.perform(operation, *arguments))
        except BaseException as error:  # A panic in obstore is no `Exception`.
            is_of_local_file = isinstance(error, OSError) and error.errno is not None  # obstore's have no number.
            if is_of_local_file or isinstance(error, ImportError):
                answer("local failure", error)
            else:
                answer("failure", _in_words(error))
    os._exit(0)


if __name__ == "__main__":
    # A scheduler's warning goes to all processes of the job, and that is just when this one is needed.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    _serve(sys.argv[1])
