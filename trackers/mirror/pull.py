"""From the bucket to a folder: the run's own before a job goes on in it, or a temporary one for a reader."""

import atexit
import itertools
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal

from ...common import process
from ...common.checksums import checksum_of_part
from ...common.errors import JournalError, NewerJournalError, first_few, report
from ...common.files import rename, replace_durably, sync_file
from ...common.manifest import CHECKPOINT_FOLDER, CheckpointError, Manifest, named_checkpoints
from ..delivery.feed import CURSOR_FOLDER
from ..events import MediaLogged
from ..journal.format import JOURNAL_NAME, media_in
from ..journal.repair import repair
from ..journal.state import RunState, valid_media
from ..media import MEDIA_FOLDER
from . import stubs
from .client import Bucket, MirrorError, Transfer
from .layout import SMALL_FILE, Blob, Head, LostObjectError, StoredCheckpoint, read_blob, read_blobs, read_head

_MOST_TRIES = 10
_MOVING = ".setting-aside"
_OF_THE_RUN = (
    CHECKPOINT_FOLDER,
    CURSOR_FOLDER,
    MEDIA_FOLDER,
    "tensorboard",
    "metrics.csv",
    "config.yaml",
    "config.*.yaml",
    f"{JOURNAL_NAME}*",
)

Relation = Literal["has it all", "behind", "diverged"]
Needs = Literal["journal", "checkpoints", "cursors"]
"""What a reader needs: the journal, or also a stub for each checkpoint, or also the config and the cursors."""

URLS_OF_REPLICAS: dict[str, str] = {}
"""By the folder of each that exists."""


def bring_into_line(folder: Path, bucket: Bucket, head: Head) -> None:
    """Give `folder` all that the bucket has, with stubs for the checkpoints. A kill at any point does no harm.

    A folder that has more than the bucket goes on as it is. One that has gone another way is set aside first.
    """
    journal = folder / JOURNAL_NAME
    relation = "diverged" if (folder / _MOVING).exists() else _relation_of(folder, bucket, head)
    if relation == "diverged":
        aside = _set_aside(folder)
        report(
            f"the run in {folder} has gone another way than its copy in {bucket.url}, which is the one that counts. "
            f"What was in the folder is now in {aside}"
        )
    _abandon_stubs_of_the_deleted(folder, bucket, head)
    if relation == "has it all":
        stubs.make_stubs(bucket, _removed_by_hand(folder, head))
        _complete_media(folder, bucket, head)
        return
    journal.touch()  # First, since a config without a journal looks like the user's.
    stored = {folder / path: each for path, each in head.checkpoints.items()}
    stubs.make_stubs(bucket, {path: each for path, each in stored.items() if _needs_stub(path, each)})
    for path in _fetch_small_files(bucket, head, folder):
        report(f"{path.name} is missing or damaged in {bucket.url}; the run goes on without it")
    JournalCopy(journal).complete(bucket, head)
    _complete_media(folder, bucket, head)
    kept = RunState.read(journal).checkpoints
    if missing := [str(step) for step, path in kept.items() if not (folder / path).exists()]:
        report(f"an earlier job ended before its checkpoints of these steps reached {bucket.url}: {first_few(missing)}")


class Replica:
    """A temporary `folder` that follows the run at `url`, and lasts as long as this object.

    Its methods raise `MirrorError`, and change nothing in the bucket. Any thread may :meth:`update` it.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self.folder = Path(tempfile.mkdtemp(prefix="resultbus-"), "run")
        self.folder.mkdir()
        URLS_OF_REPLICAS[str(self.folder)] = url
        self._journal = JournalCopy(self.folder / JOURNAL_NAME)
        self._turn = threading.Lock()
        self._bucket: Bucket | None = None
        self._connection = ExitStack()
        self._removal = weakref.finalize(self, _remove_replica, process.pid, self.folder)
        weakref.finalize(self, self._connection.close)

    def update(self, needs: Needs) -> Head:
        """Get what is new, and return the head that the folder now shows. Raises `CheckpointError` if there is no run.

        A job that is training deletes objects. So one that is missing counts as lost only if the head has not changed.
        """
        with self._turn:
            head = self._read_head()
            for _ in range(_MOST_TRIES):
                problem = None
                try:
                    if self._copy(head, needs):
                        return head
                except LostObjectError as error:
                    problem = error
                earlier, head = head, self._read_head()
                if head == earlier:
                    if problem is None:
                        return head
                    raise problem
        raise MirrorError(f"{self.url} changes faster than it can be read")

    def bucket(self) -> Bucket:
        """The first call starts a process, which is kept for the next until :meth:`disconnect`."""
        if self._bucket is None:
            self._bucket = self._connection.enter_context(Bucket(self.url))
        return self._bucket

    def disconnect(self) -> None:
        with self._turn:
            self._bucket = None
            self._connection.close()

    def keep_until_exit(self) -> None:
        """Have the folder outlast this object."""
        self._removal.detach()
        atexit.register(_remove_replica, process.pid, self.folder)

    def _read_head(self) -> Head:
        found = read_head(self.bucket())
        if found is None or not found.head.journal:
            raise CheckpointError(f"{self.url} holds no run")
        return found.head

    def _copy(self, head: Head, needs: Needs) -> bool:
        """Returns whether all was there. A lost piece of the journal raises `LostObjectError`."""
        bucket = self.bucket()
        journal = self._journal.path
        if not self._journal.complete(bucket, head) or journal.stat().st_size > head.journal_bytes:
            journal.unlink()  # The URL was emptied, and holds another run now.
            self._journal = JournalCopy(journal)
            self._journal.complete(bucket, head)
        if needs == "journal":
            return True
        stored = {self.folder / path: each for path, each in head.checkpoints.items()}
        for path in {*self.folder.glob(f"{CHECKPOINT_FOLDER}/step-*")} - stored.keys():
            stubs.remove(path)
        stale = {path: each for path, each in stored.items() if not stubs.is_version_of(path, each)}
        lost = stubs.make_stubs(bucket, stale)
        if needs == "cursors":
            lost += _fetch_small_files(bucket, head, self.folder)
        return not lost


class JournalCopy:
    """The file at `path`, which need not exist. Nobody else may change it meanwhile, except by appending."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._known: set[tuple[int, Blob]] = set()
        """The pieces that the file is known to have, each with its position."""

    def compared_with(self, bucket: Bucket, head: Head) -> Relation:
        """It is "behind" if it is the beginning of the bucket's journal, and so can be completed."""
        first = next(self._pieces_lacking(head), None)
        if first is None:
            return "has it all"
        start, piece = first
        if self._size() >= start + piece.bytes:
            return "diverged"
        if self._size() == start:
            return "behind"
        with self.path.open("rb") as file:
            file.seek(start)
            return "behind" if read_blob(bucket, piece).startswith(file.read()) else "diverged"

    def complete(self, bucket: Bucket, head: Head) -> bool:
        """Append what it lacks, and return True. If it has diverged, leave it as it is and return False."""
        for start, piece in self._pieces_lacking(head):
            data = read_blob(bucket, piece)
            with self.path.open("a+b") as file:
                file.seek(start)
                there = file.read(len(data) + 1)
                if not data.startswith(there):
                    return False
                file.write(data[len(there) :])
            sync_file(self.path)
            self._known.add((start, piece))
        return True

    def _pieces_lacking(self, head: Head) -> Iterator[tuple[int, Blob]]:
        known, self._known = self._known, set[tuple[int, Blob]]()
        start = 0
        for piece in head.journal:
            if (start, piece) in known or self._has(start, piece):
                self._known.add((start, piece))
            else:
                yield start, piece
            start += piece.bytes

    def _has(self, start: int, piece: Blob) -> bool:
        return self._size() >= start + piece.bytes and checksum_of_part(self.path, start, piece.bytes) == piece.checksum

    def _size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0


def fetch_media(bucket: Bucket, folder: Path, events: Iterable[MediaLogged]) -> list[MediaLogged]:
    """Download those of their files that `folder` lacks. Returns those that the bucket does not have intact."""
    lacking = {event.path: event for event in events if not event.is_in(folder)}
    for parent in {(folder / path).parent for path in lacking}:
        parent.mkdir(parents=True, exist_ok=True)
    for path, event in lacking.items():
        if event.kind == "file":  # The bucket does not know who could read the original.
            (folder / path).touch(0o600)
    lost: list[MediaLogged] = []
    transfers = [Transfer(path, folder / path, event.size) for path, event in lacking.items()]
    for transfer, checksum in bucket.download(transfers):
        if checksum == lacking[transfer.key].checksum:
            sync_file(transfer.path)
        else:
            transfer.path.unlink()
            lost.append(lacking[transfer.key])
    return lost


def _fetch_small_files(bucket: Bucket, head: Head, folder: Path) -> list[Path]:
    """Put the config and the cursors into `folder`. Returns those that are lost."""
    blobs = {folder / name: blob for name, blob in head.files.items() if SMALL_FILE.fullmatch(name)}
    contents = dict(zip(blobs, read_blobs(bucket, list(blobs.values())), strict=True))
    for path, content in contents.items():
        if content is not None:
            replace_durably(path, content)
    return [path for path, content in contents.items() if content is None]


def _remove_replica(owner_pid: int, folder: Path) -> None:
    if process.pid == owner_pid:  # A forked child must leave it to its parent.
        URLS_OF_REPLICAS.pop(str(folder), None)
        shutil.rmtree(folder.parent, ignore_errors=True)


def _complete_media(folder: Path, bucket: Bucket, head: Head) -> None:
    """Those after `media_until` belong to no checkpoint in the bucket, and may never have got there."""
    if not head.journal:
        return
    journal = folder / JOURNAL_NAME
    absent = [event for event in media_in(journal, end=head.journal_bytes) if not _has_size(folder, event)]
    if not absent:
        return
    expected = {event.path for event in valid_media(journal, head.media_until)}
    if lost := [event.path for event in fetch_media(bucket, folder, absent) if event.path in expected]:
        report(f"these logged files are not in {bucket.url}, or are damaged there: {first_few(lost)}")


def _has_size(folder: Path, event: MediaLogged) -> bool:
    """Quicker than a checksum, and enough to tell a download that was cut off."""
    return (folder / event.path).is_file() and (folder / event.path).stat().st_size == event.size


def _relation_of(folder: Path, bucket: Bucket, head: Head) -> Relation:
    journal = folder / JOURNAL_NAME
    if journal.exists():
        try:
            repair(journal)
        except NewerJournalError:
            raise
        except JournalError:
            if not head.journal:
                raise
            return "diverged"  # The bucket's journal is whole.
    relation = JournalCopy(journal).compared_with(bucket, head)
    if relation == "behind" and any(_is_another(folder / path, each) for path, each in head.checkpoints.items()):
        return "diverged"
    return relation


def _is_another(checkpoint: Path, stored: StoredCheckpoint) -> bool:
    """Whether something else has the name of a checkpoint in the bucket. A slim one and its whole are the same."""
    with suppress(CheckpointError):
        return Manifest.read(checkpoint).journal_position != stored.position
    return checkpoint.exists() and stubs.url_of(checkpoint) is None


def _needs_stub(checkpoint: Path, stored: StoredCheckpoint) -> bool:
    is_stale_stub = stubs.url_of(checkpoint) is not None and not stubs.is_version_of(checkpoint, stored)
    return is_stale_stub or not checkpoint.exists()


def _removed_by_hand(folder: Path, head: Head) -> dict[Path, StoredCheckpoint]:
    """The bucket's checkpoints that the folder lacks. Not those that the run has deleted, while it has others."""
    absent = {path: each for path, each in head.checkpoints.items() if not (folder / path).exists()}
    if not absent:
        return {}
    has_others = any(named_checkpoints(folder / CHECKPOINT_FOLDER))
    kept = RunState.read(folder / JOURNAL_NAME).checkpoints.values()
    return {folder / path: each for path, each in absent.items() if path in kept or not has_others}


def _abandon_stubs_of_the_deleted(folder: Path, bucket: Bucket, head: Head) -> None:
    for _, checkpoint in list(named_checkpoints(folder / CHECKPOINT_FOLDER)):
        if stubs.url_of(checkpoint) == bucket.url and f"{CHECKPOINT_FOLDER}/{checkpoint.name}" not in head.checkpoints:
            stubs.abandon(checkpoint)


def _set_aside(folder: Path) -> Path:
    """Move the run's files into a folder inside. The folder itself may be a mount point, and has the user's files."""
    moving = folder / _MOVING
    moving.mkdir(exist_ok=True)
    for path in [path for pattern in _OF_THE_RUN for path in folder.glob(pattern)]:
        rename(path, moving / path.name)
    names = (folder / f"diverged-{number}" for number in itertools.count(1))
    return rename(moving, next(name for name in names if not name.exists()))
