"""Reading the checkpoints of a run whose job may delete or slim them at any moment."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from ...common.manifest import CHECKPOINT_FOLDER, CheckpointError, Manifest, manifest_bytes, named_checkpoints
from ...trackers.mirror import LocalFolder

T = TypeVar("T")
_MOST_TRIES = 100


def read_beside_a_job(
    folder: LocalFolder, choose: Callable[[], Sequence[Path]], read: Callable[[Sequence[Path]], T]
) -> T:
    """`read` the checkpoints that `choose` finds in `folder`, a run's or one checkpoint's. Both may be called again.

    An error is a real one only if what was chosen has stood still meanwhile, or the whole run if choosing has failed.
    """
    failure = None
    for _ in range(_MOST_TRIES):
        before = _manifests_in(folder.path)
        chosen: Sequence[Path] = ()
        try:
            chosen = choose()
            return read(chosen)
        except Exception as error:  # Each library has its own error for a file that is gone.
            if folder.is_remote:
                folder.refresh()
                folder.close()
            now = _manifests_in(folder.path)
            has_changed = any(now.get(path) != before.get(path) or not path.exists() for path in chosen)
            # Slimming replaces the manifest first, and the files after that.
            may_be_changing = any(map(_is_slim, chosen)) and str(error) != str(failure)
            is_same_failure = str(error) == str(failure) and now == before
            if is_same_failure or not (has_changed or may_be_changing or (not chosen and now != before)):
                raise
            failure = error
    raise CheckpointError(f"the job in {folder.name} deletes its checkpoints faster than they can be read") from failure


def _manifests_in(folder: Path) -> dict[Path, bytes | None]:
    paths = [folder, *(path for _, path in named_checkpoints(folder / CHECKPOINT_FOLDER))]
    return {path: manifest_bytes(path) for path in paths}


def _is_slim(checkpoint: Path) -> bool:
    with suppress(CheckpointError):
        return Manifest.read(checkpoint).is_slim
    return False
