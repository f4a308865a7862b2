"""The checkpoints on disk. docs/formats.md describes their layout."""

import functools
import itertools
import os
import shutil
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ...common.checksums import GrowingChecksum, checksum_of_file
from ...common.errors import report
from ...common.files import rename, replace_durably, sync_file, sync_tree
from ...common.manifest import (
    CHECKPOINT_FOLDER,
    GENERATORS,
    MANIFEST_NAME,
    CheckpointError,
    Manifest,
    StoredItem,
    files_in,
    name_in_manifest,
    named_checkpoints,
    path_of,
    size_of,
)
from ...trackers.events import FrozenDict
from ...trackers.journal.format import JOURNAL_NAME, media_in
from ...trackers.media import MEDIA_FOLDER
from ...trackers.mirror import fetch_items
from ..ranks import Ranks
from .items import Item, PerRank, Saver, Shrink, is_generator, part_of_rank, save_item
from .writing import DiskWriter, writing_through

_CLAIM_NAME = ".claimed"
_WAITING = ".slimming"


Which = Literal["best", "last"] | int


@dataclass(frozen=True)
class _Fields:
    step: int
    path: Path
    metrics: Mapping[str, float]


class Checkpoint(_Fields):
    """A complete checkpoint: its step, its folder, and the first value of each metric known for that step.

    Asking for its `path` waits for a background save, and fetches any files that are only in the run's mirror.
    """

    @property
    def path(self) -> Path:
        """Its folder."""
        fetch_items(self.location)
        return self.location

    @path.setter
    def path(self, path: "Path | Future[Path]") -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        vars(self)["path"] = path  # Only the constructor gets here, since the fields are frozen.

    @property
    def location(self) -> Path:
        """Internal. Its `path`, without fetching anything. So listing, comparing and printing it download nothing."""
        path: Path | Future[Path] = vars(self)["path"]
        return path.result() if isinstance(path, Future) else path

    def __eq__(self, other: object) -> bool:
        return self.__reduce__() == other.__reduce__() if isinstance(other, Checkpoint) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.step)

    def __repr__(self) -> str:
        return f"Checkpoint(step={self.step!r}, path={self.location!r}, metrics={self.metrics!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (self.step, self.location, self.metrics)


def described_by(manifest: Manifest, path: Path) -> Checkpoint:
    """The checkpoint at `path`, whose manifest this is."""
    return Checkpoint(manifest.step, path, FrozenDict(manifest.metrics))


@dataclass
class Draft:
    """A checkpoint whose state has been taken, but which is not on the disk yet, or not safely."""

    folder: Path
    manifest: Manifest
    """Without the sizes and the checksums."""
    writer: DiskWriter
    own_parts: list[Path]
    """What this rank has saved as its part of a `PerRank` item."""
    path: Path | None = None
    """The name that rank 0 is giving it."""


class CheckpointStore:
    """Writes and deletes one run's checkpoints. It gives a folder a checkpoint's name only when that is complete.

    `journal_position` gets the run's events into its journal, and returns the journal's length.
    """

    def __init__(self, run_dir: Path, run_id: str, journal_position: Callable[[], int], ranks: Ranks) -> None:
        self._ranks = ranks
        self._folder = run_dir / CHECKPOINT_FOLDER
        self._run_id = run_id
        self._journal = run_dir / JOURNAL_NAME
        self._journal_position = journal_position
        self._media_synced = 0
        self._journal_checksum = GrowingChecksum(self._journal)
        self._latest: Path | None = None

    def stage(
        self,
        step: int,
        items: Mapping[str, Item],
        settings: Mapping[str, Any],
        metrics: Mapping[str, float],
        writer: DiskWriter,
        skipped: range,
    ) -> Draft:
        """Take the state of `items`, into `writer` and a folder with a temporary name. Training may go on after this.

        All ranks call it. A failure on any of them removes the folder, and is raised on all.
        """
        ranks = self._ranks
        label = f".partial-{step:08}-{uuid.uuid4().hex[:8]}"
        together = [name for name, item in items.items() if isinstance(item, Saver) and item.all_ranks]
        per_rank = [name for name, item in items.items() if isinstance(item, PerRank)]
        alone = [name for name in items if name not in together and (ranks.is_main or name in per_rank)]
        alone.sort(key=lambda name: is_generator(items[name]))  # Last, since saving another item may draw from them.
        of_all_ranks = sorted({*together, *per_rank} - {GENERATORS})
        folder = self._folder / ranks.from_main(f"saving {of_all_ranks} at step {step}", lambda: label)
        stored: dict[str, StoredItem] = {}

        def write(names: list[str]) -> Mapping[str, Any]:
            folder.mkdir(parents=True, exist_ok=True)
            with writing_through(writer):
                for name in names:
                    stored[name] = save_item(name, items[name], folder, ranks)
            return settings if names is alone else {}

        try:
            of_all: dict[str, Any] = {}
            # One by one, since each may hold collectives, which a rank that has just failed would never enter.
            for names in [[], *([name] for name in together), alone]:
                for share in ranks.exchange(f"saving step {step}", functools.partial(write, names)):
                    of_all.update(share)
            manifest = Manifest(
                run_id=self._run_id,
                step=step,
                skipped_from=skipped.start if skipped else None,
                items={name: stored[name] for name in items if name in stored},
                settings=of_all or None,
                metrics=dict(metrics),
                journal_position=ranks.from_main(f"saving step {step}", self._journal_position),
                time=time.time(),
            )
            return Draft(folder, manifest, writer, [part_of_rank(folder / name, ranks) for name in per_rank])
        except BaseException:
            self.discard(folder)
            raise

    def commit(self, draft: Draft, ranks: Ranks, replaced: Iterable[Checkpoint]) -> Path:
        """Write the rest of `draft`, sync it, and give it its name. It counts once all ranks are done, and not before.

        Then the checkpoints that it has `replaced` are deleted.

        It talks only through `ranks`, so any thread may call it. A failure discards the draft, and is raised on all.
        """

        def write() -> dict[Path, str]:
            written = draft.writer.finish()
            for path in () if ranks.is_main else {*written, *draft.own_parts}:
                sync_tree(path)  # Rank 0 syncs all files, but cannot reach the cache of another machine.
            return written

        try:
            shares = ranks.exchange(f"writing step {draft.manifest.step}", write)
            checksums = {file: checksum for share in shares for file, checksum in share.items()}
            checksums |= _checksums_of_the_rest(draft.folder, checksums, ranks)
            complete = functools.partial(self._complete, draft, checksums, replaced)
            return ranks.from_main(f"completing step {draft.manifest.step}", complete)
        except BaseException:
            self.discard(draft.folder)
            raise

    def discard(self, draft_folder: Path) -> None:
        """Remove a draft, unless it was committed."""
        if self._ranks.is_main:
            shutil.rmtree(draft_folder, ignore_errors=True)

    def completed_despite_error(self, draft: Draft) -> Path | None:
        """After a commit has raised: the checkpoint's folder, if that had got its name and is safely on the disk."""
        if draft.path is not None and draft.path.exists():
            with suppress(OSError):
                self._sync_names()
                return draft.path
        return None

    def clear_leftovers(self, *, of_saves: bool = True) -> None:
        """Remove what a kill or Ctrl-C has left of deletions, and unless one may be under way, `of_saves`."""
        for pattern in (".deleting-*", ".partial-*") if of_saves else (".deleting-*",):
            for leftover in list(self._folder.glob(pattern)):
                shutil.rmtree(leftover, ignore_errors=True)

    def relative_path(self, checkpoint: Checkpoint) -> str:
        """Its path inside the run folder, as events give it."""
        return checkpoint.location.relative_to(self._folder.parent).as_posix()

    def exists(self, checkpoint: Checkpoint) -> bool:
        """Whether its folder is still there. Somebody may have removed it by hand."""
        return checkpoint.location.exists()

    def missing(self, checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
        """Those of `checkpoints` that do not exist. It lists the folder once, however many there are."""
        try:
            with os.scandir(self._folder) as entries:
                names = {entry.name for entry in entries if entry.is_dir()}
        except OSError:
            names = set[str]()
        return [each for each in checkpoints if each.location.name not in names and not self.exists(each)]

    @staticmethod
    def is_claimed(checkpoint: Checkpoint) -> bool:
        """Whether an evaluator has begun on it."""
        return (checkpoint.location / _CLAIM_NAME).exists()

    def delete(self, checkpoint: Checkpoint) -> None:
        """Remove a checkpoint. Raises `OSError`, or `CheckpointError` if its folder may now be the user's."""
        self._own_manifest(checkpoint)
        # Renamed first, so that a crash cannot leave half a checkpoint under a checkpoint's name.
        doomed = self._folder / f".deleting-{checkpoint.step:08}-{uuid.uuid4().hex[:8]}"
        shutil.rmtree(rename(checkpoint.location, doomed))

    def slim(self, checkpoint: Checkpoint, names: Collection[str], shrinks: Mapping[str, Shrink]) -> tuple[str, ...]:
        """Leave only the items `names`. Returns those that it has, or none if it is still whole."""
        return _slim(checkpoint.location, self._own_manifest(checkpoint), names, shrinks)

    def _own_manifest(self, checkpoint: Checkpoint) -> Manifest:
        """Raises `CheckpointError` unless the checkpoint is still the one that this run saved."""
        if checkpoint.location.is_symlink():
            raise CheckpointError("it has been replaced by a link")
        manifest = Manifest.read(checkpoint.location)
        if manifest.run_id != self._run_id:
            raise CheckpointError("it has been replaced by that of another run")
        return manifest

    def space_problem(self, more: int) -> str | None:
        """A warning if the disk has no room for `more` further checkpoints as large as the latest."""
        if self._latest is None:
            return None
        try:
            size, disk = size_of(self._latest), shutil.disk_usage(self._latest)
        except OSError:
            return None
        # Some network and FUSE file systems give zeros, which mean that they do not know.
        if disk.total == 0 or more * size <= disk.free:
            return None
        from rich.filesize import decimal  # Imported late, to keep `import resultbus.training` quick.

        return (
            f"the disk will fill up: a checkpoint takes {decimal(size)} and the run needs room for {more} more, "
            f"counting the one being written, but {self._folder} has {decimal(disk.free)} free; "
            "make room, or keep fewer"
        )

    def _complete(self, draft: Draft, checksums: Mapping[Path, str], replaced: Iterable[Checkpoint]) -> Path:
        folder, manifest = draft.folder, draft.manifest
        self._sync_media(manifest.journal_position)
        sync_file(self._journal)
        manifest.journal_checksum = self._journal_checksum.up_to(manifest.journal_position)
        manifest.checksums = {name_in_manifest(file, folder): checksums[file] for file in sorted(checksums)}
        for item in manifest.items.values():
            item.bytes = size_of(folder / item.path)
        (folder / MANIFEST_NAME).write_bytes(manifest.to_bytes())
        sync_tree(folder)
        draft.path = self._free_path(manifest.step)
        rename(folder, draft.path)
        self._sync_names()
        for checkpoint in filter(self.exists, replaced):
            try:
                self.delete(checkpoint)
            except (OSError, CheckpointError) as error:
                report(f"cannot delete the checkpoint {checkpoint.location} ({error}); it is left alone")
            if checkpoint.step == manifest.step and not self.exists(checkpoint):  # Its name is free now.
                draft.path = rename(draft.path, checkpoint.location)
                self._sync_names()
        self._latest = draft.path
        return draft.path

    def _sync_names(self) -> None:
        sync_file(self._folder)
        sync_file(self._folder.parent)

    def _sync_media(self, end: int) -> None:
        """What was logged before a checkpoint will not be logged again, so it has to survive a power cut too."""
        run_dir = self._journal.parent
        if (run_dir / MEDIA_FOLDER).exists():
            files = {run_dir / event.path for event in media_in(self._journal, self._media_synced, end)}
            for path in [*files, *{file.parent for file in files}, run_dir / MEDIA_FOLDER] if files else ():
                with suppress(FileNotFoundError):
                    sync_file(path)
        self._media_synced = end

    def _free_path(self, step: int) -> Path:
        """The step's own name, unless the user has something there."""
        suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        paths = (self._folder / f"step-{step:08}{suffix}" for suffix in suffixes)
        return next(path for path in paths if not (path.exists() or path.is_symlink()))


def _checksums_of_the_rest(folder: Path, known: Collection[Path], ranks: Ranks) -> dict[Path, str]:
    """Those of the files that a `Saver` wrote. They have to be read again, so the ranks share the work."""
    topic = "computing checksums"
    files = ranks.from_main(topic, lambda: [file for file in files_in(folder) if file not in known])
    if not files:
        return {}
    own = files[ranks.rank :: ranks.size]
    shares = ranks.exchange(topic, lambda: {file: checksum_of_file(file) for file in own})
    return {file: checksum for share in shares for file, checksum in share.items()}


def list_checkpoints(run_dir: Path, run_id: str) -> tuple[list[tuple[Checkpoint, Manifest]], list[CheckpointError]]:
    """A run's checkpoints in the order of saving, and what is wrong with each whose manifest is damaged."""
    found: list[tuple[Checkpoint, Manifest]] = []
    damage: list[CheckpointError] = []
    for step, path in named_checkpoints(run_dir / CHECKPOINT_FOLDER):
        try:
            manifest = Manifest.read(path)
            manifest.require_whole(path, only=())  # First, since damage must not pass for another run's checkpoint.
            if (manifest.run_id, manifest.step) == (run_id, step):
                found.append((described_by(manifest, path), manifest))
        except CheckpointError as error:
            if path.exists():  # Or else a job that is training has just deleted it.
                damage.append(error)
    return sorted(found, key=lambda entry: entry[1].journal_position), damage


def step_of(which: object, existing: Collection[int], best_step: int | None, why_no_best: str) -> int:
    """The one among the `existing` steps that `which` means. Raises `CheckpointError`."""
    wanted = which
    if which == "best":
        wanted = best_step
    elif which == "last":
        wanted = max(existing)
    for step in existing:
        if step == wanted:
            return step
    choices = f"'last' or one of the steps {', '.join(map(str, existing))}"
    why = f"{why_no_best}; restore" if which == "best" else "expected 'best',"
    raise CheckpointError(f"cannot restore {which!r}: {why} {choices}")


def claim(checkpoint: Path) -> None:
    """Tell the run that an evaluator has begun on `checkpoint`, if this process may write there."""
    with suppress(OSError):
        (checkpoint / _CLAIM_NAME).touch()


def _slim(
    checkpoint: Path, manifest: Manifest, names: Collection[str], shrinks: Mapping[str, Shrink]
) -> tuple[str, ...]:
    """Leave only the items `names`. Returns those that it has, or none if it is still whole. It may be repeated.

    `shrinks` has the function of each framework that keeps its weights and its optimizer in one file.

    A kill at any moment leaves the rest intact. The new manifest is the one step that counts. Before it, smaller files
    wait under hidden names. After it, the manifest says what is left to do, so the next job can finish that.
    """
    manifest.require_whole(checkpoint)  # A new manifest must not vouch for a damaged checkpoint.
    _finish(checkpoint, manifest)
    slimmer = manifest.keeping(names, checkpoint)
    if slimmer is None:
        return ()
    try:
        for name in slimmer.items.keys() & shrinks.keys() - {*names, *(manifest.dropped or ())}:
            _prepare_smaller_files(checkpoint, manifest, slimmer, name, shrinks[name])
        if slimmer.dropped != manifest.dropped:
            replace_durably(checkpoint / MANIFEST_NAME, slimmer.to_bytes())
            sync_file(checkpoint)
    finally:
        _finish(checkpoint, Manifest.read(checkpoint))
    return tuple(sorted(filter(slimmer.item_called, names))) if slimmer.is_slim else ()


def _prepare_smaller_files(checkpoint: Path, old: Manifest, new: Manifest, name: str, shrink: Shrink) -> None:
    old.verify(checkpoint, [name])
    item, waiting = new.items[name], checkpoint / _WAITING / new.items[name].path
    waiting.mkdir(parents=True)
    shrink(checkpoint / item.path, waiting)
    for smaller in files_in(waiting):
        sync_file(smaller)
        file = checkpoint / smaller.relative_to(checkpoint / _WAITING)
        key, earlier = name_in_manifest(file, checkpoint), new.earlier_checksums or {}
        new.checksums = new.checksums or {}
        new.earlier_checksums = earlier | {key: new.checksums.get(key) or checksum_of_file(file)}
        new.checksums[key] = checksum_of_file(smaller)
        item.bytes = max(item.bytes - max(file.stat().st_size - smaller.stat().st_size, 0), 0)
        new.note_dropped(name, [], checkpoint)
    sync_file(waiting)


def _finish(checkpoint: Path, manifest: Manifest) -> None:
    """Make the files what `manifest` says, and remove what an attempt that it does not tell of has left."""
    for name in manifest.earlier_checksums or ():
        smaller = checkpoint / _WAITING / path_of(name)
        if smaller.exists():
            rename(smaller, checkpoint / path_of(name), replace=True)
    leftovers = [checkpoint / _WAITING, *checkpoint.glob(".*.partial")]
    for path in [*leftovers, *(checkpoint / dropped for dropped in manifest.dropped_paths)]:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
