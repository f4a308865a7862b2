"""Loading a checkpoint into the registered items."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, cast

from ...common.errors import ConfigError, warn
from ...common.manifest import (
    CHECKPOINT_FOLDER,
    GENERATORS,
    MANIFEST_NAME,
    MODEL,
    CheckpointError,
    Manifest,
    named_checkpoints,
)
from ...common.terminal import showing_reading
from ...trackers.mirror import LocalFolder, current_folder, fetch_items, local_checkpoint
from ..ranks import Ranks
from .generators import SavedGenerators
from .items import FrameworkSaver, GeneratorState, Item, PerRank, fits, is_generator, load_item, require_data
from .rereading import read_beside_a_job
from .store import Checkpoint, described_by

_FETCHED_FOLDER = ".from_checkpoint"


class Loader:
    """Loads one checkpoint's items, or `only` some of them. Raises :class:`CheckpointError` if it cannot be read.

    An item's files are verified before anything is loaded, unless the caller says that the checkpoint `is_verified`.
    A registered item that the checkpoint never had gets a warning, but the model is refused. So is an item that
    slimming took, unless the caller `expects_slim`. Without `trust`, the checkpoint may hold nothing but data.
    """

    def __init__(
        self,
        path: Path,
        only: Collection[str] | None = None,
        *,
        trust: bool = False,
        is_verified: bool = False,
        expects_slim: bool = False,
    ) -> None:
        self.manifest = manifest = Manifest.read(path)
        for name in only or ():
            if name not in manifest.registered:
                raise ConfigError(f"{path}: {manifest.why_missing(name)}", "resume_items")
        self.checkpoint = described_by(manifest, path)
        self.stored = {name: item for name, item in manifest.registered.items() if only is None or name in only}
        self._trust = trust
        self._takes_all = only is None
        self._expects_slim = expects_slim
        self._verified = set(manifest.items_among(only) if is_verified else ())

    @classmethod
    def of_other_run(cls, source: Path | str, only: Collection[str] | None, run_dir: Path, *, trust: bool) -> "Loader":
        """The loader for the config's `from_checkpoint`. Raises :class:`ConfigError`, or `MirrorError`.

        One in a bucket is fetched into `run_dir`, which all ranks can read.
        """

        def verified(chosen: Sequence[Path]) -> Loader:
            loader = cls(chosen[0], only, trust=trust)
            loader.verify(loader.stored, Ranks())
            return loader

        try:
            with local_checkpoint(source, run_dir / _FETCHED_FOLDER) as path:
                folder = _one_checkpoint(path)
                return read_beside_a_job(LocalFolder(folder), lambda: [_one_checkpoint(folder)], verified)
        except (CheckpointError, OSError) as error:
            raise ConfigError(str(error), "from_checkpoint") from None

    def require_registered(self, items: Mapping[str, Item], advice: str = "") -> None:
        """Raise unless there is an item for everything that is to be loaded."""
        for name in self.stored:
            if name not in items:
                path = self.checkpoint.location
                raise CheckpointError(f"{path} holds {name!r}, but nothing is registered under that name{advice}")

    def load(self, items: Mapping[str, Item], ranks: Ranks) -> None:
        """Load this rank's `items`. Nothing is loaded unless all of them fit, are intact and are allowed."""
        path = self.checkpoint.location
        if not self.stored:
            raise CheckpointError(f"{path} is empty: nothing was registered when it was saved")
        missing = [name for name in items if name not in self.stored] if self._takes_all else []
        self._refuse_missing(missing)
        wanted = {name: stored for name, stored in self.stored.items() if name in items}
        for name, stored in list(wanted.items()):
            other_ranks = f"{name!r} in {path} is of {stored.ranks or 1} ranks, but this job has {ranks.size}"
            if is_generator(items[name]) and (stored.ranks or 1) != ranks.size:
                del wanted[name]
                if ranks.is_main:
                    warn(f"{other_ranks}, so that random generator is not restored")
            elif stored.ranks not in (None, ranks.size):
                raise CheckpointError(f"{other_ranks}; list the other items in `resume_items`")
            elif not fits(items[name], stored):
                raise CheckpointError(f"{name!r} is registered as another kind of item than {path} holds")
        self.verify(wanted, ranks)
        with self._progress("Loading", wanted, ranks):
            # A framework's save comes first: only its own loading shows whether it is allowed.
            for name in sorted(wanted, key=lambda name: self._trust or not isinstance(items[name], FrameworkSaver)):
                load_item(items[name], wanted[name], path, ranks, trust=self._trust)
        unsaved = [name for name in missing if name not in (self.manifest.dropped or ())]
        if unsaved and ranks.is_main:
            warn(f"{', '.join(unsaved)}: not in {path}, so not restored; it was registered after that save")

    def read_generators(self, ranks: Ranks) -> SavedGenerators | None:
        """This rank's global generators. None for a checkpoint of an older release, which has none."""
        stored = self.manifest.items.get(GENERATORS)
        if stored is None:
            return None
        try:
            self.verify([GENERATORS], ranks)
        except CheckpointError:  # Only beside `resume_items`, which says that all other files may be gone.
            return SavedGenerators(self.checkpoint.step, None, None, None)
        has_same_ranks = (stored.ranks or 1) == ranks.size
        state: dict[str, Any] = {}
        reader = GeneratorState(dict, state.update)
        item = PerRank(reader) if stored.ranks else reader
        load_item(item, stored, self.checkpoint.location, ranks if has_same_ranks else Ranks(), trust=self._trust)
        registered = state["registered"] and [name for name in state["registered"] if name in self.stored]
        states = state["states"] if has_same_ranks else None
        return SavedGenerators(self.checkpoint.step, states, registered, state["read"])

    def _refuse_missing(self, names: list[str]) -> None:
        path, dropped = self.checkpoint.location, self.manifest.dropped or {}
        lost = [name for name in names if name in dropped]
        if lost and not self._expects_slim:
            advice = f"to start without, set `resume_items: [{', '.join(self.stored)}]`"
            raise CheckpointError(f"{', '.join(lost)}: no longer in {path}, which is slim; {advice}")
        if MODEL in names and MODEL not in dropped and self.manifest.item_called(MODEL) is None:
            raise CheckpointError(
                f"{path} has no {MODEL!r}, so the weights would not be those of its step; it has "
                f"{', '.join(self.stored)}. To start from those alone, list them in `resume_items`"
            )

    def verify(self, names: Collection[str], ranks: Ranks) -> None:
        """Raise unless these items are intact and allowed. :meth:`load` does so too, but only once for each."""
        if unverified := set(names) - self._verified:
            fetch_items(self.checkpoint.location, unverified)
            with self._progress("Checking", unverified, ranks):
                self.manifest.verify(self.checkpoint.location, unverified)
            for stored in () if self._trust else self.manifest.items_among(unverified).values():
                require_data(stored, self.checkpoint.location)
            self._verified |= unverified

    def _progress(self, verb: str, names: Collection[str], ranks: Ranks) -> AbstractContextManager[None]:
        return showing_reading(verb, self.manifest, names) if ranks.is_main else nullcontext()


def named_checkpoint(which: object) -> Checkpoint | None:
    """The checkpoint of any run that `which` is, or whose path or URL it is. None for a word or a step."""
    if isinstance(which, Checkpoint):
        return which
    if isinstance(which, os.PathLike) or (isinstance(which, str) and len(Path(which).parts) > 1):
        return Loader(_one_checkpoint(current_folder(cast("str", which)).path)).checkpoint
    return None


def _one_checkpoint(path: Path) -> Path:
    """The folder of the checkpoint that `path` is, or whose manifest it is. Raises `CheckpointError`."""
    folder = path.parent if path.name == MANIFEST_NAME else path
    if not (folder / MANIFEST_NAME).is_file():
        raise CheckpointError(_why_no_checkpoint(folder))
    return folder


def _why_no_checkpoint(path: Path) -> str:
    if not path.exists():
        return f"{path} does not exist"
    inside = [str(found) for folder in (path, path / CHECKPOINT_FOLDER) for _, found in named_checkpoints(folder)]
    if inside:
        return f"{path} is not one checkpoint; choose from {', '.join(inside[-10:])}. `restore(folder)` finds the best"
    return f"{path} is not a checkpoint, which is a folder with a {MANIFEST_NAME}"
