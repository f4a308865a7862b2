"""One writer at a time: taking a run's copy over, and committing new heads until another job has taken it."""

import itertools
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...common.checksums import checksum_of_bytes
from ...common.durations import format_duration
from ...common.errors import ConfigError, JournalError, report
from ..delivery.feed import CURSOR_FOLDER
from ..delivery.worker import DeliveryEndedError
from ..journal.format import JOURNAL_NAME, end_of_whole_lines
from .client import Bucket, MirrorError, Transfer, Version
from .layout import HEAD_KEY, JOBS, SMALL_FILE, Blob, Found, Head, Writer, job_and_kind, read_head

_LOOKS_PER_LEASE = 20
_LONGEST_LOOK_SECONDS = 1.0


class SupersededError(DeliveryEndedError):
    """Another job has taken the run's copy over."""


class Lease:
    """The right to replace the head, which was `found` so. Each write names the version that it replaces.

    So a job that has stood still while another one took over cannot commit, however sure it is of its lease. Raises
    `ConfigError` if another job is quicker, or if the store cannot keep two apart.
    """

    def __init__(self, bucket: Bucket, found: Found | None, writer: Writer, run_id: str) -> None:
        self.successor: str | None = None
        """Words for the job that has taken over, once that is known."""
        self._bucket = bucket
        self._own_mark = uuid.uuid4().hex
        self._version = found and found.version
        earlier = found.head if found else _first_head(bucket, run_id)
        self.head = earlier.model_copy(update={"job": earlier.job + 1, "writer": writer, "run_id": run_id})
        """As of the last write that is known to have succeeded."""
        _require_conditional_writes(bucket, self.head.key_for("probes", self._own_mark))
        try:
            self.commit()
        except SupersededError:
            raise ConfigError(f"{self.successor} is writing to {bucket.url}") from None

    def commit(self, **changes: Any) -> None:
        """Replace the head by one with these changes. After a `MirrorError` that may or may not have happened."""
        if self.successor is not None:
            raise SupersededError
        # A store's version is often a hash of the content, so no two heads may be alike.
        head = self.head.model_copy(update={**changes, "nonce": f"{self._own_mark}-{uuid.uuid4().hex[:12]}"})
        data = head.model_dump_json(indent=1).encode()
        version = self._bucket.write_if(HEAD_KEY, data, self._version or "create")
        if version is None and (version := self._version_in_the_way(head)) is None:
            version = self._bucket.write_if(HEAD_KEY, data, self._version or "create")
        if version is None:
            raise MirrorError(f"{self._bucket.url}/{HEAD_KEY} could not be replaced")
        self.head, self._version = head, version

    def _version_in_the_way(self, refused: Head) -> Version | None:
        """Find out why a write was refused. Returns its version if it has in fact succeeded.

        The client repeats a request whose answer was lost, and an earlier commit may have landed though it raised.
        """
        if (found := read_head(self._bucket)) is None:
            if self._version is None:
                return None
            self._version = None
            self.head = Head(run_id=refused.run_id, job=refused.job + 1, writer=self.head.writer)
            report(f"{self._bucket.url} has been emptied, so the run is copied there again")
            raise MirrorError(f"{self._bucket.url} has been emptied")
        # A store may also refuse a write because another one is under way, and then nothing has changed.
        if found.version != self._version and not found.head.nonce.startswith(self._own_mark):
            self.successor = _in_words(found.head.writer)
            if self.head.nonce.startswith(self._own_mark):
                report(f"{self.successor} has taken over {self._bucket.url}, so nothing more of this job gets there")
            raise SupersededError
        self._version = found.version
        return found.version if found.head.nonce == refused.nonce else None


def await_turn(bucket: Bucket, found: Found | None, own: Writer) -> Found | None:
    """The head, once its writer has ended or has been silent for a lease. Raises `ConfigError` if that is alive."""
    # The same id means the same folder on the same machine, whose lock this job holds.
    if found is None or (earlier := found.head.writer) is None or earlier.id == own.id:
        return found
    seconds = max(earlier.lease, own.lease)  # It has promised no more than its own lease.
    report(
        f"{bucket.url} was last written by {_in_words(earlier)}, which has not said that it ended. "
        f"This job goes on if that one gives no sign of life for {format_duration(seconds)}"
    )
    silent_since, has_changed = time.monotonic(), False
    while time.monotonic() - silent_since < seconds:
        time.sleep(min(seconds / _LOOKS_PER_LEASE, _LONGEST_LOOK_SECONDS))
        if (latest := read_head(bucket)) is None or latest.head.writer is None:
            return latest
        if latest.head.nonce != found.head.nonce:
            if has_changed:  # Once may be the last request of a job that has just been killed.
                raise ConfigError(f"{_in_words(latest.head.writer)} is still writing to {bucket.url}")
            silent_since, has_changed = time.monotonic(), True
        found = latest
    return found


def _first_head(bucket: Bucket, run_id: str) -> Head:
    """A head that is lost must not pass for an empty place: the run would start afresh, and clear its past away."""
    if any((of := job_and_kind(key)) and of[1] != "probes" for key in bucket.keys_below(JOBS)):
        problem = f"{bucket.url} has objects of a run, but not the {HEAD_KEY} that names them"
        raise ConfigError(f"{problem}; put that back, or remove them all")
    return Head(run_id=run_id)


def _require_conditional_writes(bucket: Bucket, key: str) -> None:
    stale = bucket.write(key, b"1")
    bucket.write(key, b"2")
    is_ignored = bucket.write_if(key, b"3", "create") or bucket.write_if(key, b"4", stale)
    try:
        bucket.delete([key])
    except MirrorError as error:
        raise MirrorError(f"{error}. A mirror has to delete what it has replaced") from None
    if is_ignored:
        raise ConfigError(
            f"the store of {bucket.url} ignores conditional writes (If-Match and If-None-Match), so two jobs could "
            "write over each other there; use a newer version of it, or another store"
        )


def _in_words(writer: Writer | None) -> str:
    return "another job" if writer is None else f"a job on {writer.host!r}"


_KEYS_PER_REQUEST = 1000
_FAILURES_BEFORE_REPORT = 3


class Garbage:
    """Keys that will never be used again. Failing to delete them costs only storage, so it holds nothing up."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._keys: set[str] = set()
        self._failures = 0

    def delete(self, keys: Iterable[str]) -> None:
        """Delete these, and what is left from before. Call it only after a commit that does not name them."""
        self._keys.update(keys)
        try:
            while batch := list(itertools.islice(self._keys, _KEYS_PER_REQUEST)):
                self._bucket.delete(batch)
                self._keys.difference_update(batch)
        except MirrorError as error:
            self._failures += 1
            if self._failures == _FAILURES_BEFORE_REPORT:
                report(f"objects that are no longer needed stay in the mirror for now ({error})")


# One commit sends no more of the journal than this, and so cannot hold up the lease for long.
_LARGEST_PIECE = 8 << 20


class Committer:
    """Writes the heads of `lease`, for any thread. Until it `is_following` the `folder`, they only renew the lease."""

    busy_until = 0.0

    def __init__(self, bucket: Bucket, lease: Lease, folder: Path) -> None:
        self.journal = folder / JOURNAL_NAME
        self.is_following = False
        self.current_at = time.monotonic()
        """The latest moment whose journal is wholly in the bucket."""
        self.media_sent = lease.head.job, lease.head.media_until
        """A head's job, and the position up to which the media are in the bucket for it. The next head says so."""
        self._bucket = bucket
        self._lease = lease
        self._folder = folder
        self._turn = threading.Lock()
        self._garbage = Garbage(bucket)
        self._maybe_stored: set[str] = set()

    @property
    def head(self) -> Head:
        return self._lease.head

    @property
    def delivered(self) -> int:
        return self.head.journal_bytes

    @property
    def media_until(self) -> int:
        """The position up to which the media are in the bucket. One that was emptied has another job's head."""
        job, position = self.media_sent
        return position if job == self.head.job else 0

    def __str__(self) -> str:
        return self._bucket.url

    def advance(self) -> bool:
        """Commit what is new, and say whether there is more."""
        with self._turn:
            if self.is_following:
                return not self._commit_next_piece({})
            self._lease.commit()
            return False

    def commit(self, job: int, **changes: Any) -> None:
        """Commit `changes` to a head of this `job`, with all that the journal has now. So it explains them."""
        is_done = False
        while not is_done:
            with self._turn:
                if job != self.head.job:
                    raise MirrorError(f"{self} has been emptied")
                is_done = self._commit_next_piece(changes)

    def release(self) -> None:
        """Say that this job writes no more, so that the next one need not wait."""
        with self._turn:
            if not self.is_following or not self._commit_next_piece({"writer": None}):
                self._lease.commit(writer=None)

    def _commit_next_piece(self, changes: dict[str, Any]) -> bool:
        """Returns whether that was the rest of the journal. Only then is anything else changed."""
        head, began = self.head, time.monotonic()
        changes = changes | {"media_until": self.media_until}
        contents = dict(self._small_files())  # First, so that no cursor is ahead of the journal.
        end = end_of_whole_lines(self.journal)
        self._maybe_stored |= _keys_in(head)
        journal = self._with_next_piece(head, end)
        if is_all := sum(piece.bytes for piece in journal) == end:
            stored = {name: self._stored(head, name, content) for name, content in contents.items()}
            self._lease.commit(journal=journal, files=head.files | stored, **changes)
            self.current_at = began
        else:
            self._lease.commit(journal=journal)
        unused, self._maybe_stored = self._maybe_stored - _keys_in(self.head), set[str]()
        self._garbage.delete(unused)
        return is_all

    def _with_next_piece(self, head: Head, end: int) -> list[Blob]:
        pieces, start = list(head.journal), head.journal_bytes
        if end < start:
            raise JournalError(f"{self.journal} has become shorter than its copy")
        if end == start:
            return pieces
        if end - start > _LARGEST_PIECE:
            with self.journal.open("rb") as file:
                end = min(file.seek(start + _LARGEST_PIECE) + len(file.readline()), end)
        # An object cannot grow. Small pieces are sent again as one, so that the head names only a few of them.
        while pieces and pieces[-1].bytes <= min(2 * (end - start), _LARGEST_PIECE - (end - start)):
            start -= pieces.pop().bytes
        key = head.key_for("journal", f"{start:012}-{end:012}.jsonl")
        self._maybe_stored.add(key)
        ((_, checksum),) = self._bucket.upload([Transfer(key, self.journal, end - start, start)])
        return [*pieces, Blob(key=key, bytes=end - start, checksum=checksum)]

    def _small_files(self) -> Iterator[tuple[str, bytes]]:
        for path in [*self._folder.glob("config*.yaml"), *(self._folder / CURSOR_FOLDER).glob("*.json")]:
            if SMALL_FILE.fullmatch(name := path.relative_to(self._folder).as_posix()):
                with suppress(FileNotFoundError):
                    yield name, path.read_bytes()

    def _stored(self, head: Head, name: str, content: bytes) -> Blob:
        checksum = checksum_of_bytes(content)
        if (blob := head.files.get(name)) is None or blob.checksum != checksum:
            blob = Blob(
                key=head.key_for("files", f"{uuid.uuid4().hex[:8]}/{name}"), bytes=len(content), checksum=checksum
            )
            self._maybe_stored.add(blob.key)
            self._bucket.write(blob.key, content)
        return blob


def _keys_in(head: Head) -> set[str]:
    """Those of the journal and of the small files."""
    return {blob.key for blob in [*head.journal, *head.files.values()]}
