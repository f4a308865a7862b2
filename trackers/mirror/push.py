"""From the folder to the bucket: making the checkpoints there follow those that the run keeps.

Each round begins with what the run keeps at that moment, so one that has come and gone meanwhile is never sent. The
vital ones are sent first, and are committed together. Only that commit drops older ones. So the bucket always has a
checkpoint to resume from, and the one that was the best by then.
"""

import os
import re
import shutil
import time
import uuid
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ...common.checksums import checksum_of_bytes, checksum_of_file
from ...common.errors import report
from ...common.manifest import MANIFEST_NAME, CheckpointError, Manifest, is_stub, name_in_manifest, path_of
from ..events import CheckpointDeleted, CheckpointSaved, CheckpointSlimmed, MediaLogged
from ..journal.format import JOURNAL_NAME, end_of_whole_lines, media_in, mentions, skim
from ..journal.state import RunState
from . import stubs
from .client import CHECKPOINT_PATH, Bucket, MirrorError, Progress, Transfer
from .layout import JOBS, Blob, Head, Index, StoredCheckpoint, job_and_kind, read_indexes
from .lease import Committer, Garbage
from .pull import send_media

# The run deletes or slims a checkpoint a moment before it says so.
_SECONDS_UNTIL_ANNOUNCED = 5.0


class LocalCheckpoint(NamedTuple):
    """A checkpoint at `path` in the run folder. Its `version` is the checksum of its manifest."""

    path: str
    version: str
    manifest: Manifest


@dataclass(frozen=True)
class Wanted:
    """The `paths` that the run kept at one `position` of its journal, and the `checkpoints` that are there on disk.

    Both have the newest first. `vital` are those on disk without which another job would not do what this one does: the
    newest, the best, and those that may still turn out to be the best. `can_resume` says whether the newest is whole.
    """

    position: int
    paths: Collection[str]
    checkpoints: dict[str, LocalCheckpoint]
    vital: list[str]
    best: str | None
    can_resume: bool


class KeptInJournal:
    """Follows the journal of a run `folder`. Each line is read once, and so is each manifest."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._state = RunState()
        self._position = 0
        self._known: dict[str, LocalCheckpoint] = {}
        self._unsettled: tuple[list[str], float] | None = None

    def look(self) -> Wanted | None:
        """What is wanted now, or None while the disk is a step ahead of the journal."""
        self._read_on()
        state = self._state
        paths = list(reversed(state.checkpoints.values()))
        found = {path: local for path in paths if (local := self._local(path))}
        best = state.best_checkpoint if state.best_checkpoint in paths else None
        pending = given if type(given := state.config.get("checkpoints/pending")) is int else 0
        # After a resume the journal may not say which one is the best.
        may_be_best = paths if state.standing and best is None else paths[: pending + 1]
        vital = list(dict.fromkeys(filter(None, [*paths[:1], best, *may_be_best])))
        can_resume = bool(paths) and paths[0] in found and not found[paths[0]].manifest.is_slim
        if paths and not (can_resume and found.keys() >= set(vital)):
            if self._unsettled is None or self._unsettled[0] != vital:
                self._unsettled = vital, time.monotonic()
            if time.monotonic() - self._unsettled[1] < _SECONDS_UNTIL_ANNOUNCED:
                return None
        return Wanted(self._position, set(paths), found, [path for path in vital if path in found], best, can_resume)

    def forget(self, path: str) -> None:
        """Read that checkpoint's manifest again next time."""
        self._known.pop(path, None)

    def _read_on(self) -> None:
        journal = self._folder / JOURNAL_NAME
        if journal.stat().st_size == self._position:
            return
        end = end_of_whole_lines(journal)
        for event, position in skim(journal, self._position):
            if position > end:
                break
            self._state.note(event)
            if isinstance(event, CheckpointSaved | CheckpointSlimmed | CheckpointDeleted):
                self.forget(event.path)
        self._position = end

    def _local(self, path: str) -> LocalCheckpoint | None:
        # A journal may come from anybody, and must not make `sync` send other files.
        if path not in self._known and re.fullmatch(CHECKPOINT_PATH, path):
            with suppress(OSError, CheckpointError):
                # In this order, a manifest that is replaced in between makes the version look stale, and not new.
                version = checksum_of_file(self._folder / path / MANIFEST_NAME)
                self._known[path] = LocalCheckpoint(path, version, Manifest.read(self._folder / path))
        return self._known.get(path)


PIN_FOLDER = ".mirroring"


@dataclass
class Pinned:
    """One version of a checkpoint. `files` says where each file of its items can be read, by its name."""

    local: LocalCheckpoint
    manifest: bytes = b""
    files: dict[str, Path] = field(default_factory=dict[str, Path])
    folders: list[str] = field(default_factory=list[str])


class Pins:
    """Hard links in a hidden folder of the run. They take no room until the run deletes their checkpoint."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._folder = run_dir / PIN_FOLDER
        self._has_reported_link = False

    def pin(self, local: LocalCheckpoint) -> Pinned | None:
        """None if the checkpoint is gone, or is no longer that version."""
        checkpoint, pinned = self._run_dir / local.path, Pinned(local)
        try:
            self._folder.mkdir(exist_ok=True)
            for path in self._paths_in(checkpoint, local):
                if path.is_dir():
                    pinned.folders.append(name_in_manifest(path, checkpoint))
                elif path.is_file():
                    pinned.files[name_in_manifest(path, checkpoint)] = self._linked(path)
            # Last: deleting and slimming both take the manifest away before any other file.
            pinned.manifest = (checkpoint / MANIFEST_NAME).read_bytes()
        except FileNotFoundError:
            return None
        return pinned if checksum_of_bytes(pinned.manifest) == local.version else None

    def release(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _paths_in(self, checkpoint: Path, local: LocalCheckpoint) -> Iterator[Path]:
        dropped = [checkpoint / path for path in local.manifest.dropped_paths]
        for item in local.manifest.items.values():
            for path in [checkpoint / item.path, *sorted((checkpoint / item.path).rglob("*"))]:
                if not path.is_symlink():
                    if not any(map(path.is_relative_to, dropped)):
                        yield path
                elif not self._has_reported_link:
                    self._has_reported_link = True
                    report(f"{path} is a symbolic link, and the mirror leaves those out; save a copy in its place")

    def _linked(self, file: Path) -> Path:
        link = self._folder / uuid.uuid4().hex
        try:
            os.link(file, link)
        except FileNotFoundError:
            raise
        except OSError:  # The file system has no hard links. If the file goes before it is sent, another one is chosen.
            return file
        return link


# The client takes several parts before the first has arrived, and may then say nothing until one has.
_MOST_BYTES_UNDER_WAY = 56 << 20
_SLOWEST_BYTES_PER_SECOND = 1e6


class Meter:
    """Counts the bytes that are handed to the client: `done` of `total` in the upload that is under way."""

    def __init__(self) -> None:
        self.done = self.total = 0
        self.busy_until = 0.0
        """The monotonic time until which silence still counts as progress."""
        self._has_failed = False

    @contextmanager
    def measuring(self, total: int) -> Generator[None]:
        self.done, self.total = 0, total
        try:
            yield
        except MirrorError:
            self._has_failed, self.busy_until = True, 0.0
            raise
        else:
            self._has_failed = False
            self.note_activity()
        finally:
            self.done = self.total = 0

    def add(self, size: int) -> None:
        self.done += size
        # During an outage each new attempt takes its first parts too, and that is no progress.
        if not self._has_failed or self.done > _MOST_BYTES_UNDER_WAY:
            self.busy_until = time.monotonic() + min(self.done, _MOST_BYTES_UNDER_WAY) / _SLOWEST_BYTES_PER_SECOND

    def note_activity(self) -> None:
        self.busy_until = time.monotonic()


@dataclass
class Upload:
    """The upload of one version of a checkpoint. After a failure, it goes on with the files that are not there yet."""

    prefix: str
    keys: set[str] = field(default_factory=set[str])
    """All that it may have written."""
    _files: dict[str, Blob] = field(default_factory=dict[str, Blob])

    @classmethod
    def of(cls, pinned: Pinned, head: Head, earlier: Index | None) -> "Upload":
        """`earlier` is that of a version in the bucket. Files that slimming has left alone are not sent again."""
        name = f"{path_of(pinned.local.path).name}.{uuid.uuid4().hex[:8]}"
        checksums = pinned.local.manifest.checksums or {}
        same = {
            name: blob
            for name, blob in (earlier.files if earlier else {}).items()
            if blob.checksum == checksums.get(name)
        }
        return cls(head.key_for("checkpoints", name), _files=same)

    def left_of(self, pinned: Pinned) -> dict[Transfer, str]:
        """What is still to be sent, with the name of each file."""
        left = ((name, path) for name, path in pinned.files.items() if name not in self._files)
        return {Transfer(f"{self.prefix}/{name}", path, path.stat().st_size): name for name, path in left}

    def send(self, bucket: Bucket, pinned: Pinned, progress: Progress) -> tuple[StoredCheckpoint, Index]:
        """Raises `CheckpointError` if the checkpoint is damaged, since then it must not replace an intact one."""
        manifest, left = pinned.local.manifest, self.left_of(pinned)
        checksums, earlier = manifest.checksums or {}, manifest.earlier_checksums or {}
        manifest.require_whole(path_of(pinned.local.path), only=())
        for name in checksums.keys() - pinned.files.keys() - {MANIFEST_NAME}:
            raise CheckpointError(f"{pinned.local.path} has lost {path_of(name).as_posix()}")
        self.keys.update(transfer.key for transfer in left)
        for transfer, checksum in bucket.upload(left, progress):
            if (name := left[transfer]) in checksums and checksum not in (checksums[name], earlier.get(name)):
                problem = f"{path_of(name).as_posix()} no longer has the checksum that was saved"
                raise CheckpointError(f"{pinned.local.path} is damaged: {problem}")
            self._files[name] = Blob(key=transfer.key, bytes=transfer.size, checksum=checksum)
        index = Index(files={name: self._files[name] for name in pinned.files}, folders=pinned.folders)
        stored = StoredCheckpoint(
            step=manifest.step,
            position=manifest.journal_position,
            manifest=self._write(bucket, f"{self.prefix}/{MANIFEST_NAME}", pinned.manifest),
            index=self._write(bucket, f"{self.prefix}.json", index.model_dump_json(indent=1).encode()),
        )
        return stored, index

    def _write(self, bucket: Bucket, key: str, data: bytes) -> Blob:
        self.keys.add(key)
        bucket.write(key, data)
        return Blob(key=key, bytes=len(data), checksum=checksum_of_bytes(data))


class Holdings:
    """The indexes of the bucket's checkpoints, each of which is read when it is first needed."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._has_swept = False
        self._garbage = Garbage(bucket)
        self._indexes: dict[StoredCheckpoint, Index | None] = {}

    def index_of(self, stored: StoredCheckpoint) -> Index | None:
        """None if it is lost."""
        self._load([stored])
        return self._indexes[stored]

    def add(self, stored: StoredCheckpoint, index: Index) -> None:
        self._indexes[stored] = index

    def delete_unused(self, before: Head, committed: Head, uploaded: Iterable[str]) -> None:
        """After a commit, delete what that has dropped, and what was `uploaded` for it in vain."""
        earlier, now = set(before.checkpoints.values()), set(committed.checkpoints.values())
        dropped = (earlier | self._indexes.keys()) - now
        # Only another version of the same checkpoint can share a file with one that is dropped.
        positions = {stored.position for stored in dropped}
        akin = set(filter(lambda stored: stored.position in positions, now)) | (now - earlier)
        self._load(dropped | akin)
        unused = {*uploaded, *self._keys_of(dropped)} - self._keys_of(akin)
        self._indexes = {stored: index for stored, index in self._indexes.items() if stored in now}
        self._garbage.delete(unused)

    def sweep(self, head: Head) -> None:
        """Once, delete what earlier jobs have left: uploads that a kill cut off, and deletions that it did.

        A later head can name no object of theirs that this `head` does not. So even a job that has been superseded
        meanwhile deletes nothing that is in use.
        """
        if self._has_swept:
            return
        checkpoints = list(head.checkpoints.values())
        self._load(checkpoints)
        if all(self._indexes[stored] for stored in checkpoints):  # Or else nobody knows which files that one has.
            named = self._keys_of(checkpoints) | {blob.key for blob in [*head.journal, *head.files.values()]}
            unnamed = set(self._bucket.keys_below(JOBS)) - named
            self._garbage.delete(key for key in unnamed if _is_of_earlier_job(key, head))
        self._has_swept = True

    def _load(self, checkpoints: Iterable[StoredCheckpoint]) -> None:
        unknown = [stored for stored in checkpoints if stored not in self._indexes]
        self._indexes.update(zip(unknown, read_indexes(self._bucket, unknown), strict=True))

    def _keys_of(self, checkpoints: Iterable[StoredCheckpoint]) -> set[str]:
        keys: set[str] = set()
        for stored in checkpoints:
            files = index.files.values() if (index := self._indexes.get(stored)) else ()
            keys.update(blob.key for blob in [stored.manifest, stored.index, *files])
        return keys


def _is_of_earlier_job(key: str, head: Head) -> bool:
    """A job that died before its first commit has left its number to the next one, and a probe under it."""
    job, kind = job_and_kind(key) or (head.job, "")
    return job < head.job or (job, kind) == (head.job, "probes")


_MEDIA_PER_TRY = 60


class _OvertakenError(Exception):
    """The run has gone on, so that this round's choice is out of date."""


class Uploader:
    """Does the rounds, in one thread. A round that has begun is finished, or a slow link would never get anywhere."""

    def __init__(self, bucket: Bucket, committer: Committer, folder: Path) -> None:
        self.journal = committer.journal
        self.delivered = 0
        self.meter = Meter()
        self.current_at = time.monotonic()
        """The latest moment whose vital checkpoints are in the bucket."""
        self.newest_step = _newest_step(committer.head)
        self.longest_seconds = 0.0
        """The longest that it has taken to send them."""
        self.gives_way = False
        """Set it to have the upload that is under way cancelled for a newer checkpoint's. That clears it again."""
        self._bucket = bucket
        self._committer = committer
        self._folder = folder
        self._kept = KeptInJournal(folder)
        self._pins = Pins(folder)
        self._holdings = Holdings(bucket)
        self._uploads: dict[tuple[int, str], Upload] = {}
        """Those since the last commit, by job and version."""
        self._damaged: set[str] = set()
        self._sent_media: set[str] = set()
        """Those that a failure will not make it send again."""
        self._wanted: Wanted | None = None

    @property
    def busy_until(self) -> float:
        return self.meter.busy_until

    @property
    def lacks_damaged(self) -> bool:
        """Whether a checkpoint that the run keeps is left out, since it is damaged."""
        kept = self._wanted.checkpoints.values() if self._wanted else ()
        return any(local.version in self._damaged for local in kept)

    def __str__(self) -> str:
        return f"{self._bucket.url}/checkpoints"

    def advance(self) -> bool:
        """One round: the media, the vital checkpoints, and one of the others. Returns whether there is more to do."""
        began = time.monotonic()
        if (wanted := self._kept.look()) is None:
            return False
        self._wanted, lacking = wanted, self._lacking(wanted)
        others = [local for path, local in lacking.items() if path not in wanted.vital]
        self._send_media(wanted.position)
        try:
            if vital := [lacking[path] for path in wanted.vital if path in lacking]:
                self._send_and_commit(wanted, vital)
                self.longest_seconds = max(self.longest_seconds, time.monotonic() - began)
            self.current_at = began
            self._holdings.sweep(self._committer.head)
            self._send_and_commit(wanted, others[:1])
        except _OvertakenError:
            return True
        if len(others) <= 1:
            self.delivered = wanted.position
        return len(others) > 1

    def release_pins(self) -> None:
        self._pins.release()

    def _send_media(self, end: int) -> None:
        """They go before the checkpoint that follows them, so that no job resumes from it without them."""
        job, start = self._committer.head.job, self._committer.media_until
        if start < end and mentions(self.journal, MediaLogged, start, end):
            events = [event for event in media_in(self.journal, start, end) if event.path not in self._sent_media]
            with self.meter.measuring(sum(event.size for event in events)):
                for first in range(0, len(events), _MEDIA_PER_TRY):
                    some = events[first : first + _MEDIA_PER_TRY]
                    lost = {event.path for event in send_media(self._bucket, self._folder, some, self.meter.add)}
                    for path in lost:
                        if (self._folder / path).exists():  # Or else it went with an earlier job's machine.
                            report(f"{path} has changed, so it is not copied to {self._bucket.url}")
                    # A lost one is not sent: the step that is trained again may log the same file once more.
                    self._sent_media.update({event.path for event in some} - lost)
        self._committer.media_sent, self._sent_media = (job, max(start, end)), set[str]()

    def _lacking(self, wanted: Wanted) -> dict[str, LocalCheckpoint]:
        settled = {stored.manifest.checksum for stored in self._committer.head.checkpoints.values()} | self._damaged
        return {path: local for path, local in wanted.checkpoints.items() if local.version not in settled}

    def _send_and_commit(self, wanted: Wanted, checkpoints: Sequence[LocalCheckpoint]) -> None:
        head = self._committer.head
        stored, best = self._to_hold(wanted, head, self._send(wanted, head, checkpoints) if checkpoints else {})
        if (stored, best) != (head.checkpoints, head.best) or self._uploads:
            self._committer.commit(head.job, checkpoints=stored, best=best)
            self.newest_step = _newest_step(self._committer.head)
            uploaded = [key for upload in self._uploads.values() for key in upload.keys]
            self._uploads = {}
            self._holdings.delete_unused(head, self._committer.head, uploaded)

    def _to_hold(
        self, wanted: Wanted, head: Head, sent: dict[str, StoredCheckpoint]
    ) -> tuple[dict[str, StoredCheckpoint], str | None]:
        """The checkpoints of the next head, and its best. Whatever has no intact successor there stays."""
        stored = head.checkpoints | sent
        intact = {path for path, local in wanted.checkpoints.items() if local.version not in self._damaged}
        best = wanted.best if wanted.best in stored else head.best
        if wanted.can_resume and wanted.vital[0] in intact:
            stored = {path: each for path, each in stored.items() if path in wanted.paths or path == best}
        return stored, best

    def _send(self, wanted: Wanted, head: Head, checkpoints: Sequence[LocalCheckpoint]) -> dict[str, StoredCheckpoint]:
        def note_progress(size: int) -> None:
            self.meter.add(size)
            if self.gives_way and (now := self._kept.look()) and now.vital[:1] != wanted.vital[:1]:
                self.gives_way = False
                raise _OvertakenError

        sent: dict[str, StoredCheckpoint] = {}
        try:
            uploads = [(pinned, self._upload_of(pinned, head)) for pinned in filter(None, map(self._pin, checkpoints))]
            with self.meter.measuring(sum(each.size for pinned, upload in uploads for each in upload.left_of(pinned))):
                for pinned, upload in uploads:
                    try:
                        sent[pinned.local.path], index = upload.send(self._bucket, pinned, note_progress)
                        self._holdings.add(sent[pinned.local.path], index)
                    except CheckpointError as error:
                        self._leave_out(pinned.local, error)
        except FileNotFoundError:  # There are no hard links here, and the run has deleted it.
            for local in checkpoints:
                self._kept.forget(local.path)
            raise _OvertakenError from None
        finally:
            self._pins.release()
        return sent

    def _pin(self, local: LocalCheckpoint) -> Pinned | None:
        """None if it is damaged."""
        if is_stub(checkpoint := self._folder / local.path):  # The run's earlier jobs had another mirror.
            try:
                stubs.fetch(checkpoint, progress=lambda _: self.meter.note_activity())
            except CheckpointError as error:
                self._leave_out(local, error)
                return None
        if (pinned := self._pins.pin(local)) is None:
            self._kept.forget(local.path)
            raise _OvertakenError
        return pinned

    def _upload_of(self, pinned: Pinned, head: Head) -> Upload:
        if (key := (head.job, pinned.local.version)) not in self._uploads:
            earlier = head.checkpoints.get(pinned.local.path)
            self._uploads[key] = Upload.of(pinned, head, earlier and self._holdings.index_of(earlier))
        return self._uploads[key]

    def _leave_out(self, local: LocalCheckpoint, problem: CheckpointError) -> None:
        self._damaged.add(local.version)
        report(f"{problem}; it is not copied to {self._bucket.url}, which keeps the ones before it")


def _newest_step(head: Head) -> int | None:
    return max(((each.position, each.step) for each in head.checkpoints.values()), default=(0, None))[1]
