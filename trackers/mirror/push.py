"""From the folder to the bucket: making the checkpoints there follow those that the run keeps.

The uploader works in rounds. Each begins with what the run keeps at that moment, so a checkpoint that has come and gone
meanwhile is never sent. The vital ones are sent first, and are committed together. Only that commit drops older ones.
So the bucket always has a checkpoint to resume from, and the one that was the best by then.
"""

import os
import re
import shutil
import time
import uuid
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ...common.anchor import Following
from ...common.checksums import checksum_of_bytes, checksum_of_file
from ...common.errors import report_loss
from ...common.manifest import MANIFEST_NAME, CheckpointError, Manifest, name_in_manifest, path_of
from ..events import CheckpointDeleted, CheckpointSaved, CheckpointSlimmed, MediaLogged
from ..journal.format import JOURNAL_NAME, end_of_whole_lines, media_in, mentions, skim
from ..journal.state import RunState
from . import stubs
from .client import CHECKPOINT_PATH, Bucket, MirrorError, Progress, Transfer
from .commits import Committer, Garbage
from .layout import JOBS, Blob, Head, Index, StoredCheckpoint, job_and_kind, read_indexes

_PIN_FOLDER = ".mirroring"
_MEDIA_PER_TRY = 60
# The run deletes or slims a checkpoint a moment before it says so.
_SECONDS_UNTIL_ANNOUNCED = 5.0
# The client takes several parts before the first has arrived, and may then say nothing until one has.
_MOST_BYTES_UNDER_WAY = 56 << 20
_SLOWEST_BYTES_PER_SECOND = 1e6


class _LocalCheckpoint(NamedTuple):
    """A checkpoint at `path` in the run folder. Its `version` is the checksum of its manifest."""

    path: str
    version: str
    manifest: Manifest


class _Wanted(NamedTuple):
    """The `paths` that the run kept at one `position` of its journal, and the `checkpoints` that are there on disk.

    Both have the newest first. `vital` are those on disk without which another job would not do what this one does: the
    newest, the best, and those that may still turn out to be the best. `can_resume` says whether the newest is whole.
    """

    position: int
    paths: Collection[str]
    checkpoints: dict[str, _LocalCheckpoint]
    vital: list[str]
    best: str | None
    can_resume: bool


class _Pinned(NamedTuple):
    """One version of a checkpoint. `files` says where each file of its items can be read, by its name."""

    local: _LocalCheckpoint
    manifest: bytes
    files: dict[str, Path]
    folders: list[str]


class _OvertakenError(Exception):
    """The run has gone on, so that this round's choice is out of date."""


class Uploader:
    """Does the rounds, in one thread. A round that has begun is finished, or a slow link would never get anywhere."""

    journal = Following()
    _folder = Following()

    def __init__(self, bucket: Bucket, committer: Committer, folder: Path) -> None:
        self.journal = committer.journal
        self.delivered = 0
        self.meter = Meter()
        self.current_at = time.monotonic()
        """The latest moment whose vital checkpoints are in the bucket."""
        self.newest_step = committer.head.newest_step
        """The step from which a job on another machine would go on. It is kept here, since each step asks."""
        self.longest_seconds = 0.0
        """The longest that it has taken to send the vital checkpoints of a round."""
        self.gives_way = False
        """Set it to have the upload that is under way cancelled for a newer checkpoint's. That clears it again."""
        self.follows_links_out = False
        """A folder may come from anybody, and must not make `sync` send other files."""
        self._bucket = bucket
        self._committer = committer
        self._folder = folder
        self._kept = _KeptInJournal(folder)
        self._holdings = _Holdings(bucket)
        self._uploads: dict[tuple[int, str], _Upload] = {}
        """Those since the last commit, by job and version."""
        self._damaged: set[str] = set()
        self._sent_media: set[str] = set()
        """Those that a failure will not make it send again."""
        self._wanted: _Wanted | None = None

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
        wanted = self._kept.look()
        if wanted is None:
            return False
        self._wanted = wanted
        self._note_newest()
        lacking = self._lacking(wanted)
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
        """Remove the hard links of :meth:`_pin`, also those that a killed job has left."""
        shutil.rmtree(self._folder / _PIN_FOLDER, ignore_errors=True)

    def _note_newest(self) -> None:
        """The bucket keeps void checkpoints, but no job would go on from one."""
        head, void = self._committer.head, self._kept.void
        valid = {path: each for path, each in head.checkpoints.items() if path not in void}
        self.newest_step = head.model_copy(update={"checkpoints": valid}).newest_step

    def _send_media(self, end: int) -> None:
        """They go before the checkpoint that follows them, so that no job resumes from it without them."""
        job = self._committer.head.job
        start = self._committer.media_until
        if start < end and mentions(self.journal, MediaLogged, start, end):
            events = [event for event in media_in(self.journal, start, end) if event.path not in self._sent_media]
            with self.meter.measuring(sum(event.size for event in events)):
                for first in range(0, len(events), _MEDIA_PER_TRY):
                    self._send_intact(events[first : first + _MEDIA_PER_TRY])
        self._committer.media_sent = job, max(start, end)
        self._sent_media = set()

    def _send_intact(self, events: Sequence[MediaLogged]) -> None:
        """A lost file must not replace an intact object. It stays unsent: a retrained step may log it again."""
        transfers: list[Transfer] = []
        changed: list[str] = []
        for path, event in {event.path: event for event in events}.items():
            if event.is_in(self._folder):
                transfers.append(Transfer(path, self._folder / path, event.size))
            elif (self._folder / path).exists():  # Or else it went with an earlier job's machine.
                changed.append(path)
        sent = [transfer.key for transfer, _ in self._bucket.upload(transfers, self.meter.add)]
        self._sent_media.update(sent)
        for path in changed:
            report_loss(f"{path} has changed, so it is not copied to {self._bucket.url}")

    def _lacking(self, wanted: _Wanted) -> dict[str, _LocalCheckpoint]:
        settled = {stored.manifest.checksum for stored in self._committer.head.checkpoints.values()} | self._damaged
        return {path: local for path, local in wanted.checkpoints.items() if local.version not in settled}

    def _send_and_commit(self, wanted: _Wanted, checkpoints: Sequence[_LocalCheckpoint]) -> None:
        head = self._committer.head
        sent = self._send(wanted, head, checkpoints) if checkpoints else {}
        stored, best = self._to_hold(wanted, head, sent)
        if (stored, best) != (head.checkpoints, head.best) or self._uploads:
            self._committer.commit(head.job, checkpoints=stored, best=best)
            self._note_newest()
            uploaded = [key for upload in self._uploads.values() for key in upload.keys]
            self._uploads = {}
            self._holdings.delete_unused(head, self._committer.head, uploaded)

    def _to_hold(
        self, wanted: _Wanted, head: Head, sent: dict[str, StoredCheckpoint]
    ) -> tuple[dict[str, StoredCheckpoint], str | None]:
        """The checkpoints of the next head, and its best. Whatever has no intact successor there stays."""
        stored = head.checkpoints | sent
        intact = {path for path, local in wanted.checkpoints.items() if local.version not in self._damaged}
        best = wanted.best if wanted.best in stored else head.best
        if wanted.can_resume and wanted.vital[0] in intact:
            stored = {path: each for path, each in stored.items() if path in wanted.paths or path == best}
        return stored, best

    def _send(
        self, wanted: _Wanted, head: Head, checkpoints: Sequence[_LocalCheckpoint]
    ) -> dict[str, StoredCheckpoint]:
        def note_progress(size: int) -> None:
            self.meter.add(size)
            now = self._kept.look() if self.gives_way else None
            if now is not None and now.vital[:1] != wanted.vital[:1]:
                self.gives_way = False
                raise _OvertakenError

        sent: dict[str, StoredCheckpoint] = {}
        try:
            intact = [pinned for local in checkpoints if (pinned := self._pin(local))]
            uploads = [(pinned, self._upload_of(pinned.local, head)) for pinned in intact]
            total = sum(transfer.size for pinned, upload in uploads for transfer in upload.left_of(pinned))
            with self.meter.measuring(total):
                for pinned, upload in uploads:
                    try:
                        stored, index = upload.send(self._bucket, pinned, note_progress)
                    except CheckpointError as error:
                        self._leave_out(pinned.local, error)
                    else:
                        sent[pinned.local.path] = stored
                        self._holdings.add(stored, index)
        except FileNotFoundError:  # The run has deleted one before it was pinned, or there are no hard links here.
            for local in checkpoints:
                self._kept.forget(local.path)
            raise _OvertakenError from None
        finally:
            self.release_pins()
        return sent

    def _pin(self, local: _LocalCheckpoint) -> _Pinned | None:
        """Hold its files by hard links, which take no room until the run deletes it. None if it is damaged."""
        checkpoint = self._folder / local.path
        try:  # It is a stub if the run's earlier jobs had another mirror.
            stubs.fetch(checkpoint, progress=lambda _: self.meter.note_activity())
            paths = list(_paths_in(checkpoint, local.manifest, self.follows_links_out))
        except CheckpointError as error:
            self._leave_out(local, error)
            return None
        pins = self._folder / _PIN_FOLDER
        pins.mkdir(exist_ok=True)
        files = {name_in_manifest(path, checkpoint): _hard_link(path, pins) for path in paths if path.is_file()}
        folders = [name_in_manifest(path, checkpoint) for path in paths if path.is_dir()]
        # Last: deleting and slimming both take the manifest away before any other file.
        manifest = (checkpoint / MANIFEST_NAME).read_bytes()
        if checksum_of_bytes(manifest) != local.version:
            self._kept.forget(local.path)
            raise _OvertakenError
        return _Pinned(local, manifest, files, folders)

    def _upload_of(self, local: _LocalCheckpoint, head: Head) -> "_Upload":
        key = (head.job, local.version)
        if key not in self._uploads:
            earlier = head.checkpoints.get(local.path)
            self._uploads[key] = _Upload(local, head, self._holdings.index_of(earlier) if earlier else None)
        return self._uploads[key]

    def _leave_out(self, local: _LocalCheckpoint, problem: CheckpointError) -> None:
        self._damaged.add(local.version)
        report_loss(f"{problem}; it is not copied to {self._bucket.url}, which keeps the ones before it")


class _KeptInJournal:
    """Follows the journal of a run `folder`. Each line is read once, and so is each manifest."""

    _folder = Following()

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._state = RunState()
        self._position = 0
        self._known: dict[str, _LocalCheckpoint] = {}
        self._unsettled: tuple[list[str], float] | None = None

    def look(self) -> _Wanted | None:
        """What is wanted now, or None while the disk is a step ahead of the journal."""
        self._read_on()
        state = self._state
        paths = list(reversed(state.checkpoints.values()))
        found = {path: local for path in paths if (local := self._local(path))}
        best = state.best_checkpoint if state.best_checkpoint in paths else None
        pending = state.config.get("checkpoints/pending")
        if type(pending) is not int:
            pending = 0
        # After a resume the journal may not say which one is the best.
        may_be_best = paths if state.standing and best is None else paths[: pending + 1]
        vital = list(dict.fromkeys(filter(None, [*paths[:1], best, *may_be_best])))
        can_resume = bool(paths) and paths[0] in found and not found[paths[0]].manifest.is_slim
        if paths and not (can_resume and found.keys() >= set(vital)):
            if self._unsettled is None or self._unsettled[0] != vital:
                self._unsettled = vital, time.monotonic()
            if time.monotonic() - self._unsettled[1] < _SECONDS_UNTIL_ANNOUNCED:
                return None
        staying = {*paths, *state.void_checkpoints}  # A rewind may yet be undone, also on another machine.
        return _Wanted(self._position, staying, found, [path for path in vital if path in found], best, can_resume)

    @property
    def void(self) -> set[str]:
        """The paths of those that a rewind has made void."""
        return self._state.void_checkpoints

    def forget(self, path: str) -> None:
        """Read that checkpoint's manifest again next time."""
        self._known.pop(path, None)

    def _read_on(self) -> None:
        journal = self._folder / JOURNAL_NAME
        if journal.stat().st_size == self._position:
            return
        end = end_of_whole_lines(journal)
        for event, _ in skim(journal, self._position, end=end, saved=lambda: self._state.checkpoints):
            self._state.note(event)
            if isinstance(event, CheckpointSaved | CheckpointSlimmed | CheckpointDeleted):
                self.forget(event.path)
        self._position = end

    def _local(self, path: str) -> _LocalCheckpoint | None:
        # A journal may come from anybody, and must not make `sync` send other files.
        if path not in self._known and re.fullmatch(CHECKPOINT_PATH, path):
            with suppress(OSError, CheckpointError):
                # In this order, a manifest that is replaced in between makes the version look stale, and not new.
                version = checksum_of_file(self._folder / path / MANIFEST_NAME)
                self._known[path] = _LocalCheckpoint(path, version, Manifest.read(self._folder / path))
        return self._known.get(path)


class _Upload:
    """The upload of one version of a checkpoint. After a failure, it goes on with the files that are not there yet.

    `earlier` is the index of another version in the bucket. Files that slimming has left alone are not sent again.
    """

    def __init__(self, local: _LocalCheckpoint, head: Head, earlier: Index | None) -> None:
        self.keys: set[str] = set()
        """All that it may have written."""
        self._prefix = head.key_for("checkpoints", f"{path_of(local.path).name}.{uuid.uuid4().hex[:8]}")
        checksums = local.manifest.checksums or {}
        in_bucket = earlier.files if earlier else {}
        self._files = {name: blob for name, blob in in_bucket.items() if blob.checksum == checksums.get(name)}

    def left_of(self, pinned: _Pinned) -> dict[Transfer, str]:
        """What is still to be sent, with the name of each file."""
        left = ((name, path) for name, path in pinned.files.items() if name not in self._files)
        return {Transfer(f"{self._prefix}/{name}", path, path.stat().st_size): name for name, path in left}

    def send(self, bucket: Bucket, pinned: _Pinned, progress: Progress) -> tuple[StoredCheckpoint, Index]:
        """Raises `CheckpointError` if the checkpoint is damaged, since then it must not replace an intact one."""
        path, manifest = pinned.local.path, pinned.local.manifest
        checksums = manifest.checksums or {}
        earlier_checksums = manifest.earlier_checksums or {}
        left = self.left_of(pinned)
        manifest.require_whole(path_of(path), only=())
        if missing := checksums.keys() - pinned.files.keys() - {MANIFEST_NAME}:
            raise CheckpointError(f"{path} has lost {path_of(min(missing)).as_posix()}")
        self.keys.update(transfer.key for transfer in left)
        for transfer, checksum in bucket.upload(left, progress):
            name = left[transfer]
            if name in checksums and checksum not in (checksums[name], earlier_checksums.get(name)):
                problem = f"{path_of(name).as_posix()} no longer has the checksum that was saved"
                raise CheckpointError(f"{path} is damaged: {problem}")
            self._files[name] = Blob(key=transfer.key, bytes=transfer.size, checksum=checksum)
        index = Index(files={name: self._files[name] for name in pinned.files}, folders=pinned.folders)
        stored = StoredCheckpoint(
            step=manifest.step,
            position=manifest.journal_position,
            manifest=self._write(bucket, f"{self._prefix}/{MANIFEST_NAME}", pinned.manifest),
            index=self._write(bucket, f"{self._prefix}.json", index.model_dump_json(indent=1).encode()),
        )
        return stored, index

    def _write(self, bucket: Bucket, key: str, data: bytes) -> Blob:
        self.keys.add(key)
        bucket.write(key, data)
        return Blob(key=key, bytes=len(data), checksum=checksum_of_bytes(data))


class Meter:
    """Counts the bytes that are handed to the client: `done` of `total` in the upload that is under way."""

    def __init__(self) -> None:
        self.done = self.total = 0
        self.busy_until = 0.0
        """The monotonic time until which silence still counts as progress."""
        self._has_failed = False

    @contextmanager
    def measuring(self, total: int) -> Generator[None]:
        self.done = 0
        self.total = total
        try:
            yield
        except MirrorError:
            self._has_failed = True
            self.busy_until = 0.0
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


class _Holdings:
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
        earlier = set(before.checkpoints.values())
        now = set(committed.checkpoints.values())
        dropped = (earlier | self._indexes.keys()) - now
        # Only another version of the same checkpoint can share a file with one that is dropped.
        positions = {stored.position for stored in dropped}
        akin = [stored for stored in now if stored.position in positions or stored not in earlier]
        self._load(dropped.union(akin))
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
            named = self._keys_of(checkpoints) | head.keys_of_journal_and_files
            unnamed = set(self._bucket.keys_below(JOBS)) - named
            self._garbage.delete(key for key in unnamed if _is_of_earlier_job(key, head))
        self._has_swept = True

    def _load(self, checkpoints: Iterable[StoredCheckpoint]) -> None:
        unknown = [stored for stored in checkpoints if stored not in self._indexes]
        self._indexes.update(zip(unknown, read_indexes(self._bucket, unknown), strict=True))

    def _keys_of(self, checkpoints: Iterable[StoredCheckpoint]) -> set[str]:
        keys: set[str] = set()
        for stored in checkpoints:
            index = self._indexes.get(stored)
            files = index.files.values() if index else ()
            keys.update(blob.key for blob in [stored.manifest, stored.index, *files])
        return keys


def _paths_in(checkpoint: Path, manifest: Manifest, follows_links_out: bool) -> Iterator[Path]:
    """The files and folders of its items, without those that slimming has yet to remove. Raises `CheckpointError`.

    A symbolic link stands for what it leads to, which another machine may not have.
    """
    dropped = {checkpoint / path for path in manifest.dropped_paths}
    inside = checkpoint.resolve()

    def walk(path: Path, above: list[Path]) -> Iterator[Path]:
        if path in dropped:
            return
        real = Path(os.path.realpath(path))  # Unlike `resolve`, it does not raise for a link to itself.
        if not follows_links_out and not real.is_relative_to(inside):
            raise CheckpointError(f"{path} is a symbolic link out of its checkpoint; put a copy in its place")
        if any(folder.is_relative_to(real) for folder in above):
            raise CheckpointError(f"{path} is a symbolic link to a folder that it is in, so a copy would never end")
        yield path
        for inner in sorted(path.iterdir()) if path.is_dir() else ():
            yield from walk(inner, [*above, real])

    for item in manifest.items.values():
        yield from walk(checkpoint / item.path, [inside])


def _hard_link(file: Path, folder: Path) -> Path:
    link = folder / uuid.uuid4().hex
    try:
        os.link(file.resolve(), link)
    except FileNotFoundError:
        raise
    except OSError:  # The file system has no hard links. If the file goes before it is sent, another one is chosen.
        return file
    return link


def _is_of_earlier_job(key: str, head: Head) -> bool:
    """A job that died before its first commit has left its number to the next one, and a probe under it."""
    job, kind = job_and_kind(key) or (head.job, "")
    return job < head.job or (job, kind) == (head.job, "probes")
