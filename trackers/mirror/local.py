"""A mirror as local folders, which are all that a reader sees: a URL becomes a folder, and a stub gets its files."""

import os
import shutil
import sys
from collections.abc import Collection, Generator, Iterable, Mapping
from contextlib import contextmanager
from pathlib import Path

from ...common import process
from ...common.errors import JournalError
from ...common.manifest import CheckpointError
from ...common.terminal import showing_progress
from ..events import MediaLogged
from ..journal.folder import RunFolder
from . import stubs
from .client import Bucket, Progress, checked_url, is_bucket_url, run_and_checkpoint
from .layout import Head, read_head
from .lease import is_writer_alive
from .pull import URLS_OF_REPLICAS, Needs, Replica, fetch_media

_MOST_CHOICES_LISTED = 10

_shared_replicas: dict[tuple[int, str], Replica] = {}
"""Those of :func:`current_folder`, by process and URL."""


class LocalFolder:
    """The folder at `path`, as a reader sees it. `name` is for messages. No method changes the run.

    This class is a folder on disk, which has all that there is. Its subclass for a mirror raises `MirrorError`.
    """

    is_remote = False

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = str(path)
        self.media_until = sys.maxsize
        """The position in the journal up to which the files of logged media must be there."""

    def refresh(self) -> None:
        """Get what is new. Raises `CheckpointError` if the store answers, but has no such run or checkpoint."""

    def fetch_media(self, events: Iterable[MediaLogged]) -> list[MediaLogged]:
        """Get their files. Returns those that are missing or have changed."""
        return [event for event in events if not event.is_in(self.path)]

    def is_in_use(self) -> bool:
        """Whether a job works on the run. For a mirror that may take a lease to tell."""
        return RunFolder(self.path).is_in_use()

    def expected_checkpoints(self, announced: Mapping[int, str], void: Collection[str]) -> Mapping[int, str]:
        """The paths of those that are here or may still come, by step. The journal has `announced` some.

        A mirror also keeps those that a rewind has made `void`, which are left out.
        """
        return announced

    def is_awaited(self, checkpoint: Path) -> bool:
        """Whether a checkpoint that the journal names has not got here. A mirror's journal is ahead of those."""
        return False

    def evict(self, checkpoint: Path) -> None:
        """Free the disk of what was downloaded for `checkpoint`. It can be fetched again."""

    def keep_until_exit(self) -> None:
        """Have `path` outlast this object."""

    def close(self) -> None:
        """End the connection. The next method that needs one makes it again."""


class _MirrorFolder(LocalFolder):
    """The temporary folder of a `replica`, or the one `checkpoint` in it."""

    is_remote = True

    def __init__(self, replica: Replica, needs: Needs, checkpoint: str | None = None) -> None:
        super().__init__(replica.folder / (checkpoint or ""))
        self.name = replica.url
        self._replica = replica
        self._needs: Needs = needs
        self._checkpoint = checkpoint
        self._head: Head | None = None

    def refresh(self) -> None:
        self._head = self._replica.update(self._needs)
        self.media_until = self._head.media_until
        if self._checkpoint is not None:
            _one_of(self._head, self.name, self._checkpoint)

    def fetch_media(self, events: Iterable[MediaLogged]) -> list[MediaLogged]:
        return fetch_media(self._replica.bucket(), self.path, events)

    def is_in_use(self) -> bool:
        return self._head is not None and is_writer_alive(self._replica.bucket(), self._head)

    def expected_checkpoints(self, announced: Mapping[int, str], void: Collection[str]) -> Mapping[int, str]:
        """The newest arrives first. So while a job is writing, an earlier one that it keeps is still to come."""
        if self._head is None:
            return {}
        arrived = {stored.step: path for path, stored in self._head.checkpoints.items() if path not in void}
        return {**announced, **arrived} if self._head.writer else arrived

    def is_awaited(self, checkpoint: Path) -> bool:
        return not checkpoint.exists()

    def evict(self, checkpoint: Path) -> None:
        stubs.evict(checkpoint, self.name)

    def keep_until_exit(self) -> None:
        self._replica.keep_until_exit()

    def close(self) -> None:
        self._replica.disconnect()


def local_folder(source: str | os.PathLike[str], needs: Needs) -> LocalFolder:
    """The folder that a path names, or a temporary one for a URL. Raises `ConfigError` for a URL that is not valid.

    The temporary one is empty until it is refreshed, and then has what the caller `needs`. With ``"checkpoints"``, the
    URL may go on to one of them.
    """
    if not is_bucket_url(source):
        return LocalFolder(Path(os.path.expanduser(source)))  # noqa: PTH111 - unlike pathlib's, it never raises
    if needs != "checkpoints":
        return _MirrorFolder(Replica(checked_url(source)), needs)
    url, checkpoint = run_and_checkpoint(source)
    return _MirrorFolder(Replica(url), needs, checkpoint)


def current_folder(source: str | os.PathLike[str]) -> LocalFolder:
    """A :func:`local_folder` with the checkpoints as they are now, for a script that may keep their paths.

    A run has one until the process exits, so no item is downloaded twice.
    """
    if not is_bucket_url(source):
        return LocalFolder(Path(source).expanduser().absolute())
    url, checkpoint = run_and_checkpoint(source)
    key = (process.pid, url)
    replica = _shared_replicas.get(key) or _shared_replicas.setdefault(key, Replica(url))
    folder = _MirrorFolder(replica, "checkpoints", checkpoint)
    try:
        folder.refresh()
    finally:
        folder.close()
    return folder


@contextmanager
def local_checkpoint(source: str | os.PathLike[str], scratch: Path) -> Generator[Path]:
    """The path `source`, or for the URL of one checkpoint a stub in the folder `scratch`. Raises `CheckpointError`.

    Nothing else of its run is downloaded. `scratch` is for it alone, and is removed again after an error.
    """
    if not is_bucket_url(source):
        yield Path(source).absolute()
        return
    url, path = run_and_checkpoint(source)
    try:
        with Bucket(url) as bucket:
            found = read_head(bucket)
            if found is None:
                raise CheckpointError(f"{url} holds no run")
            path = _one_of(found.head, url, path)
            stored = found.head.checkpoints[path]
            checkpoint = scratch / Path(path).name
            if not stubs.is_version_of(checkpoint, stored):
                shutil.rmtree(scratch, ignore_errors=True)
                stubs.make_stubs(bucket, {checkpoint: stored})
        yield checkpoint
    except BaseException:
        shutil.rmtree(scratch, ignore_errors=True)
        raise


def fetch_items(checkpoint: Path, only: Collection[str] | None = None, progress: Progress | None = None) -> None:
    """Download the items `only`, or all, unless they are here. Raises `CheckpointError` or `MirrorError`.

    `progress` gets the size of each piece that has come. Without it, a terminal shows a line.
    """
    if not stubs.is_stub(checkpoint):
        return
    with naming_urls():
        if progress is not None:
            stubs.fetch(checkpoint, only, progress)
            return
        sizes: list[int] = []
        total = sum(stubs.absent_items(checkpoint, only).values())
        with showing_progress(f"Fetching {checkpoint.name}", lambda: (sum(sizes), total)):
            stubs.fetch(checkpoint, only, sizes.append)


def with_urls(message: str) -> str:
    """`message` with each run's URL in place of the temporary folder that stands in for it."""
    for folder, url in list(URLS_OF_REPLICAS.items()):
        message = message.replace(folder, url)
    return message


@contextmanager
def naming_urls() -> Generator[None]:
    """Apply :func:`with_urls` to an error about a checkpoint or a journal."""
    try:
        yield
    except (CheckpointError, JournalError) as error:
        error.args = (with_urls(str(error)),)
        raise


def _one_of(head: Head, url: str, path: str | None) -> str:
    if path is not None and path in head.checkpoints:
        return path
    choices = ", ".join(f"{url}/{each}" for each in sorted(head.checkpoints)[-_MOST_CHOICES_LISTED:])
    problem = f"{url}/{path} does not exist" if path else f"{url} is not one checkpoint"
    raise CheckpointError(f"{problem}; choose from {choices}" if choices else f"{url} has no checkpoint")
