"""A mirror as local folders, which are all that the core sees: a URL becomes a folder, and a stub gets its files."""

import shutil
import threading
from collections.abc import Collection, Generator
from contextlib import contextmanager
from pathlib import Path

from ...common import process
from ...common.manifest import CheckpointError, is_stub
from ...common.terminal import showing_progress
from . import stubs
from .client import Bucket, run_and_checkpoint
from .layout import Head, read_head
from .pull import NoRunError, Replica

_MOST_CHOICES_LISTED = 10
# They last until the process exits, since the script may keep a checkpoint's path.
_replicas: dict[tuple[int, str], tuple[Replica, threading.Lock]] = {}


def fetch_items(checkpoint: Path, only: Collection[str] | None = None) -> None:
    """Download the items `only`, or all, unless they are here. Raises `CheckpointError` or `MirrorError`."""
    if is_stub(checkpoint):
        sizes, total = list[int](), sum(stubs.absent_items(checkpoint, only).values())
        with naming_urls(), showing_progress(f"Fetching {checkpoint.name}", lambda: (sum(sizes), total)):
            stubs.fetch(checkpoint, only, sizes.append)


def replica_of(url: str) -> tuple[Path, Head]:
    """A folder with the journal of the run at `url` and a stub for each checkpoint, and the head that it shows."""
    if (key := (process.pid, url)) not in _replicas:
        _replicas.setdefault(key, (Replica(url), threading.Lock()))
    replica, turn = _replicas[key]
    with turn:
        try:
            return replica.folder, replica.update()
        except NoRunError as error:
            raise CheckpointError(str(error)) from None
        finally:
            replica.disconnect()


def checkpoint_at(url: str) -> Path:
    """The stub, in a temporary folder, of the one checkpoint that `url` names. Raises `CheckpointError`."""
    run_url, path = run_and_checkpoint(url)
    folder, head = replica_of(run_url)
    return folder / _one_of(head, run_url, path)


@contextmanager
def stub_in(folder: Path, url: str) -> Generator[Path]:
    """Like :func:`checkpoint_at`, in a `folder` that is for it alone, and that is removed again after an error."""
    run_url, path = run_and_checkpoint(url)
    try:
        with Bucket(run_url) as bucket:
            if (found := read_head(bucket)) is None:
                raise CheckpointError(f"{run_url} holds no run")
            stored = found.head.checkpoints[path := _one_of(found.head, run_url, path)]
            if not stubs.is_version_of(checkpoint := folder / Path(path).name, stored):
                shutil.rmtree(folder, ignore_errors=True)
                stubs.make_stubs(bucket, {checkpoint: stored})
        yield checkpoint
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


@contextmanager
def naming_urls() -> Generator[None]:
    """Have a `CheckpointError` speak of a run's URL, and not of the temporary folder that stands in for it."""
    try:
        yield
    except CheckpointError as error:
        for replica, _ in list(_replicas.values()):
            error.args = (str(error).replace(str(replica.folder), replica.url),)
        raise


def _one_of(head: Head, url: str, path: str | None) -> str:
    if path is not None and path in head.checkpoints:
        return path
    choices = ", ".join(f"{url}/{each}" for each in sorted(head.checkpoints)[-_MOST_CHOICES_LISTED:])
    problem = f"{url}/{path} does not exist" if path else f"{url} is not one checkpoint"
    raise CheckpointError(f"{problem}; choose from {choices}" if choices else f"{url} has no checkpoint")
