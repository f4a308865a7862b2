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
from typing import Any, Literal, cast

from ...common.anchor import Anchor, Following, Place, anchor_of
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
    """A complete checkpoint: its step, its folder, and that step's metrics as saved. Later values only add keys.

    Asking for its `path` waits for a background save, and fetches any files that are only in the run's mirror.
    """

    @property
    def path(self) -> Path:
        """Its folder."""
        fetch_items(self.location)
        return self.location

    @path.setter
    def path(self, path: "Path | Place | Future[Place]") -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        # Only the constructor gets here, since the fields are frozen.
        vars(self)["path"] = Place(path) if isinstance(path, Path) else path

    @property
    def place(self) -> Place:
        """Internal. Where it is, also after its run's folder has been moved."""
        place: Path | Place | Future[Place] = vars(self)["path"]  # The pickle of an earlier release has a `Path`.
        place = place.result() if isinstance(place, Future) else place
        return Place(place) if isinstance(place, Path) else place

    @property
    def location(self) -> Path:
        """Internal. Its `path`, without fetching anything. So listing, comparing and printing it download nothing."""
        return self.place.path

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Checkpoint):
            return NotImplemented
        return self.step == other.step and self.__reduce__() == other.__reduce__()

    def __hash__(self) -> int:
        return hash(self.step)

    def __repr__(self) -> str:
        return f"Checkpoint(step={self.step!r}, path={self.location!r}, metrics={self.metrics!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (self.step, self.location, self.metrics)


def checkpoint_at(step: int, place: Place | Future[Place], metrics: Mapping[str, float]) -> Checkpoint:
    """The checkpoint that is at `place`, or will be."""
    return Checkpoint(step, cast("Path", place), metrics)


def described_by(manifest: Manifest, path: Path) -> Checkpoint:
    """The checkpoint at `path`, whose manifest this is."""
    return Checkpoint(manifest.step, path, FrozenDict(manifest.metrics))


@dataclass
class Draft:
    """A checkpoint whose state has been taken, but which is not on the disk yet, or not safely."""

    place: Place
    staged_in: Path
    """Where it was when its state was taken."""
    manifest: Manifest
    """Without the sizes and the checksums."""
    writer: DiskWriter
    own_parts: list[Path]
    """What this rank has saved as its part of a `PerRank` item."""
    named: Place | None = None
    """Where rank 0 is putting it."""

    def now_at(self, staged: Path) -> Path:
        """Where the file is that was `staged` there."""
        return self.place.path / staged.relative_to(self.staged_in)


class CheckpointStore:
    """Writes and deletes one run's checkpoints. It gives a folder a checkpoint's name only when that is complete.

    `position` gets the run's events into its journal, and returns the journal's length.

    The run folder may be moved at any moment. Whatever that has cut into is done again in the new place.
    """

    _folder = Following()
    _journal = Following()

    def __init__(self, run_dir: Path, run_id: str, position: Callable[[], int], ranks: Ranks) -> None:
        self._ranks = ranks
        self._anchor = anchor_of(run_dir)
        if not ranks.is_main:  # Rank 0 holds the folder with its lock.
            self._anchor = Anchor(run_dir)
            self._anchor.hold()
        self._folder = run_dir / CHECKPOINT_FOLDER
        self._run_id = run_id
        self._journal = run_dir / JOURNAL_NAME
        self.position = position
        self._media_synced = 0
        self._journal_checksum = GrowingChecksum(self._journal)
        self._latest: Place | None = None

    @property
    def run_dir(self) -> Path:
        return self._anchor.path

    def close(self) -> None:
        """At the end of the run, stop following its folder."""
        if not self._ranks.is_main:
            self._anchor.release()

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
        label = temporary_name("partial", step)
        together = [name for name, item in items.items() if isinstance(item, Saver) and item.all_ranks]
        per_rank = [name for name, item in items.items() if isinstance(item, PerRank)]
        alone = [name for name in items if name not in together and (ranks.is_main or name in per_rank)]
        alone.sort(key=lambda name: is_generator(items[name]))  # Last, since saving another item may draw from them.
        of_all_ranks = sorted({*together, *per_rank} - {GENERATORS})
        topic = f"saving step {step}"

        def choose_folder() -> tuple[Path, str]:
            self._anchor.check()
            return self._anchor.path, label

        run_dir, label = ranks.from_main(f"saving {of_all_ranks} at step {step}", choose_folder)
        if not ranks.is_main:
            self._anchor.move_to(run_dir)
        place, folder = self._place_of(label), run_dir / CHECKPOINT_FOLDER / label
        stored: dict[str, StoredItem] = {}
        has_moved = False

        def write(names: list[str]) -> Mapping[str, Any]:
            nonlocal has_moved
            try:
                folder.mkdir(parents=True, exist_ok=True)
                with writing_through(writer):
                    for name in names:
                        stored[name] = save_item(name, items[name], folder, ranks)
            except Exception:
                has_moved = self._anchor.path != run_dir
                # Inside a collective, the other ranks would wait for this one.
                if not has_moved or (ranks.size > 1 and names is not alone):
                    raise
            return settings if names is alone else {}

        def conclude() -> tuple[int, bool]:
            return self.position() if ranks.is_main else 0, has_moved or self._anchor.path != run_dir

        try:
            writer.clear()
            of_all: dict[str, Any] = {}
            # One by one, since each may hold collectives, which a rank that has just failed would never enter.
            for names in [[], *([name] for name in together), alone]:
                for share in ranks.exchange(topic, functools.partial(write, names)):
                    of_all.update(share)
            positions, moves = zip(*ranks.exchange(topic, conclude), strict=True)
        except BaseException:
            self.discard(place)
            raise
        if any(moves):
            self.discard(place)
            if ranks.is_main:  # An item may have made the old path anew.
                shutil.rmtree(folder, ignore_errors=True)
                with suppress(OSError):
                    folder.parent.rmdir()
                    run_dir.rmdir()
            return self.stage(step, items, settings, metrics, writer, skipped)
        manifest = Manifest(
            run_id=self._run_id,
            step=step,
            skipped_from=skipped.start if skipped else None,
            items={name: stored[name] for name in items if name in stored},
            settings=of_all or None,
            metrics=dict(metrics),
            journal_position=positions[0],
            time=time.time(),
        )
        return Draft(place, folder, manifest, writer, [part_of_rank(folder / name, ranks) for name in per_rank])

    def commit(self, draft: Draft, ranks: Ranks, replaced: Iterable[Checkpoint]) -> Place:
        """Write the rest of `draft`, sync it, and give it its name. It counts once all ranks are done, and not before.

        Then the checkpoints that it has `replaced` are deleted.

        It talks only through `ranks`, so any thread may call it. A failure discards the draft, and is raised on all.
        """

        def write() -> dict[str, str]:
            written = draft.writer.finish(draft.now_at)
            for path in () if ranks.is_main else {*written, *draft.own_parts}:
                sync_tree(draft.now_at(path))  # Rank 0 syncs all files, but cannot reach the cache of another machine.
            return {name_in_manifest(file, draft.staged_in): checksum for file, checksum in written.items()}

        try:
            shares = ranks.exchange(f"writing step {draft.manifest.step}", lambda: self._anchor.repeat_if_moved(write))
            checksums = {name: checksum for share in shares for name, checksum in share.items()}
            checksums |= _checksums_of_the_rest(draft.place, checksums, ranks)
            complete = functools.partial(self._complete, draft, checksums, replaced)
            return self._place_of(ranks.from_main(f"completing step {draft.manifest.step}", complete))
        except BaseException:
            self.discard(draft.place)
            raise

    def discard(self, draft: Place) -> None:
        """Remove a draft, unless it was committed."""
        if self._ranks.is_main:
            shutil.rmtree(draft.path, ignore_errors=True)

    def completed_despite_error(self, draft: Draft) -> Place | None:
        """After a commit has raised: the checkpoint's folder, if that had got its name and is safely on the disk."""
        if draft.named is not None and draft.named.path.exists():
            with suppress(OSError):
                self._sync_names()
                return draft.named
        return None

    def clear_leftovers(self, *, of_saves: bool = True) -> None:
        """Remove what a kill or Ctrl-C has left of deletions, and unless one may be under way, `of_saves`."""
        for pattern in (".deleting-*", ".partial-*") if of_saves else (".deleting-*",):
            for leftover in list(self._folder.glob(pattern)):
                shutil.rmtree(leftover, ignore_errors=True)

    def relative_path(self, checkpoint: Checkpoint) -> str:
        """Its path inside the run folder, as events give it."""
        return f"{CHECKPOINT_FOLDER}/{checkpoint.place.relative.name}"

    def exists(self, checkpoint: Checkpoint) -> bool:
        """Whether its folder is still there. Somebody may have removed it by hand."""
        return checkpoint.location.exists() or self._anchor.repeat_if_moved(lambda: checkpoint.location.exists())

    def missing(self, checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
        """Those of `checkpoints` that do not exist. It lists the folder once, however many there are."""
        try:
            with os.scandir(self._folder) as entries:
                names = {entry.name for entry in entries if entry.is_dir()}
        except OSError:
            names = set[str]()
        return [each for each in checkpoints if each.place.relative.name not in names and not self.exists(each)]

    @staticmethod
    def is_claimed(checkpoint: Checkpoint) -> bool:
        """Whether an evaluator has begun on it."""
        return (checkpoint.location / _CLAIM_NAME).exists()

    def delete(self, checkpoint: Checkpoint) -> None:
        """Remove a checkpoint. Raises `OSError`, or `CheckpointError` if its folder may now be the user's."""
        self._anchor.repeat_if_moved(lambda: self._own_manifest(checkpoint))
        # Renamed first, so that a crash cannot leave half a checkpoint under a checkpoint's name.
        doomed = self._place_of(temporary_name("deleting", checkpoint.step))
        self._rename(checkpoint.place, doomed)
        self._anchor.repeat_if_moved(lambda: doomed.path.exists() and shutil.rmtree(doomed.path))

    def slim(self, checkpoint: Checkpoint, names: Collection[str], shrinks: Mapping[str, Shrink]) -> tuple[str, ...]:
        """Leave only the items `names`. Returns those that it has, or none if it is still whole."""
        return self._anchor.repeat_if_moved(
            lambda: _slim(checkpoint.location, self._own_manifest(checkpoint), names, shrinks)
        )

    def _place_of(self, name: str) -> Place:
        return Place(Path(CHECKPOINT_FOLDER, name), self._anchor)

    def _rename(self, source: Place, target: Place) -> None:
        is_done = False

        def attempt() -> None:
            nonlocal is_done
            if not is_done:
                rename(source.path, target.path)
                is_done = True

        self._anchor.repeat_if_moved(attempt)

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
            size, disk = size_of(self._latest.path), shutil.disk_usage(self._latest.path)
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

    def _complete(self, draft: Draft, checksums: Mapping[str, str], replaced: Iterable[Checkpoint]) -> str:
        """Returns the checkpoint's name."""
        manifest = draft.manifest

        def seal() -> Place:
            folder = draft.place.path
            self._sync_media(self._media_synced, manifest.journal_position)
            sync_file(self._journal)
            manifest.journal_checksum = self._journal_checksum.up_to(manifest.journal_position)
            manifest.checksums = {name: checksums[name] for name in sorted(checksums, key=path_of)}
            for item in manifest.items.values():
                item.bytes = size_of(folder / item.path)
            (folder / MANIFEST_NAME).write_bytes(manifest.to_bytes())
            sync_tree(folder)
            return self._place_of(self._free_path(manifest.step).name)

        draft.named = self._anchor.repeat_if_moved(seal)
        self._media_synced = manifest.journal_position
        self._anchor.check()  # Writing may have taken long. If another job has the folder by now, the draft is gone.
        self._rename(draft.place, draft.named)
        self._sync_names()
        for checkpoint in filter(self.exists, replaced):
            try:
                self.delete(checkpoint)
            except (OSError, CheckpointError) as error:
                report(f"cannot delete the checkpoint {checkpoint.location} ({error}); it is left alone")
            if checkpoint.step == manifest.step and not self.exists(checkpoint):  # Its name is free now.
                self._rename(draft.named, checkpoint.place)
                draft.named = checkpoint.place
                self._sync_names()
        self._latest = draft.named
        return draft.named.relative.name

    def _sync_names(self) -> None:
        self._anchor.repeat_if_moved(lambda: (sync_file(self._folder), sync_file(self._folder.parent)))

    def _sync_media(self, start: int, end: int) -> None:
        """What was logged before a checkpoint will not be logged again, so it has to survive a power cut too."""
        run_dir = self._journal.parent
        if (run_dir / MEDIA_FOLDER).exists():
            files = {run_dir / event.path for event in media_in(self._journal, start, end)}
            for path in [*files, *{file.parent for file in files}, run_dir / MEDIA_FOLDER] if files else ():
                with suppress(FileNotFoundError):
                    sync_file(path)

    def _free_path(self, step: int) -> Path:
        """The step's own name, unless the user has something there."""
        suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        paths = (self._folder / f"{folder_name(step)}{suffix}" for suffix in suffixes)
        return next(path for path in paths if not (path.exists() or path.is_symlink()))


def _checksums_of_the_rest(draft: Place, known: Collection[str], ranks: Ranks) -> dict[str, str]:
    """Those of the files that a `Saver` wrote. They have to be read again, so the ranks share the work."""

    def unknown() -> list[str]:
        folder = draft.path
        return [name for file in files_in(folder) if (name := name_in_manifest(file, folder)) not in known]

    def own_share() -> dict[str, str]:
        return {name: checksum_of_file(draft.path / path_of(name)) for name in names[ranks.rank :: ranks.size]}

    topic, repeat = "computing checksums", draft.anchor.repeat_if_moved
    names = ranks.from_main(topic, lambda: repeat(unknown))
    shares = ranks.exchange(topic, lambda: repeat(own_share)) if names else []
    return {name: checksum for share in shares for name, checksum in share.items()}


def folder_name(step: int) -> str:
    """That of the checkpoint of `step`. If it is taken, a save adds a suffix."""
    return f"step-{step:08}"


def temporary_name(purpose: Literal["partial", "deleting"], step: int) -> str:
    """A new name for a folder that is no checkpoint yet, or no longer. The next job clears such folders away."""
    return f".{purpose}-{step:08}-{uuid.uuid4().hex[:8]}"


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
