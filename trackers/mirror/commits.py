"""Committing to the mirror: each new head takes the journal and the small files along, and renews the lease."""

import itertools
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...common.anchor import Following
from ...common.checksums import checksum_of_bytes
from ...common.errors import JournalError, report
from ...common.secrets import redact
from ..delivery.feed import CURSOR_FOLDER
from ..journal.format import JOURNAL_NAME, end_of_whole_lines
from .client import Bucket, MirrorError, Transfer
from .layout import SMALL_FILE, Blob, Head
from .lease import Lease

# One commit sends no more of the journal than this, and so cannot hold up the lease for long.
_LARGEST_PIECE = 8 << 20
_KEYS_PER_REQUEST = 1000
_FAILURES_BEFORE_REPORT = 3


class Committer:
    """Writes the heads of `lease`, for any thread. Until it `is_following` the `folder`, they only renew the lease."""

    busy_until = 0.0
    journal = Following()
    _folder = Following()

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
        head = self.head
        began = time.monotonic()
        changes = changes | {"media_until": self.media_until}
        contents = dict(self._small_files())  # First, so that no cursor is ahead of the journal.
        end = end_of_whole_lines(self.journal)
        self._maybe_stored |= head.keys_of_journal_and_files
        journal = self._with_next_piece(head, end)
        is_all = sum(piece.bytes for piece in journal) == end
        if is_all:
            stored = {name: self._stored(head, name, content) for name, content in contents.items()}
            self._lease.commit(journal=journal, files=head.files | stored, **changes)
            self.current_at = began
        else:
            self._lease.commit(journal=journal)
        unused = self._maybe_stored - self.head.keys_of_journal_and_files
        self._maybe_stored = set()
        self._garbage.delete(unused)
        return is_all

    def _with_next_piece(self, head: Head, end: int) -> list[Blob]:
        pieces = list(head.journal)
        start = head.journal_bytes
        if end < start:
            raise JournalError(f"{self.journal} has become shorter than its copy")
        if end == start:
            return pieces
        if end - start > _LARGEST_PIECE:
            with self.journal.open("rb") as file:
                file.seek(start + _LARGEST_PIECE)
                file.readline()
                end = min(file.tell(), end)
        # An object cannot grow. Small pieces are sent again as one, so that the head names only a few of them.
        while pieces and pieces[-1].bytes <= min(2 * (end - start), _LARGEST_PIECE - (end - start)):
            start -= pieces.pop().bytes
        key = head.key_for("journal", f"{start:012}-{end:012}.jsonl")
        self._maybe_stored.add(key)
        ((_, checksum),) = self._bucket.upload([Transfer(key, self.journal, end - start, start)])
        return [*pieces, Blob(key=key, bytes=end - start, checksum=checksum)]

    def _small_files(self) -> Iterator[tuple[str, bytes]]:
        for path in [*self._folder.glob("config*.yaml"), *(self._folder / CURSOR_FOLDER).glob("*.json")]:
            name = path.relative_to(self._folder).as_posix()
            if SMALL_FILE.fullmatch(name):
                with suppress(FileNotFoundError):
                    content = path.read_bytes()
                    text = content.decode(errors="replace")
                    # Our configs are masked, but the script may have written its own under such a name.
                    if path.suffix != ".yaml" or redact(text) == text:
                        yield name, content

    def _stored(self, head: Head, name: str, content: bytes) -> Blob:
        checksum = checksum_of_bytes(content)
        if name in head.files and head.files[name].checksum == checksum:
            return head.files[name]
        key = head.key_for("files", f"{uuid.uuid4().hex[:8]}/{name}")
        self._maybe_stored.add(key)
        self._bucket.write(key, content)
        return Blob(key=key, bytes=len(content), checksum=checksum)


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
