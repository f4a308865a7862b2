"""Claiming the folder that a config's `dir` names for a job."""

import glob
import os
import re
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..common.errors import ConfigError, closest, located
from ..common.files import require_writable
from ..common.process import is_interactive
from ..common.settings.checks import AUTOINDEX
from ..trackers.base import ResultTracker
from ..trackers.events import RunStarted
from ..trackers.journal.folder import LOCK_NAME, FolderInUseError, RunFolder
from ..trackers.journal.format import JOURNAL_NAME, skim
from ..trackers.journal.tracker import JournalTracker
from ..trackers.multi import MultiTracker
from .config.record import CONFIG_NAME, StoredConfig

# NFS clients remember for up to a minute that a name does not exist.
_VISIBLE_WITHIN_SECONDS = 70

_runs_here: dict[RunFolder, ResultTracker] = {}
"""The open runs of this process, by their folder."""


def usable_path(template: Path, *, resume: bool) -> Path:
    """`template` as an absolute path. Raises `ConfigError` unless a job could start there. It writes nothing."""
    check_template(template, resume=resume)
    path = Path(os.path.abspath(template))  # noqa: PTH100 - without "..", but with symbolic links kept
    require_writable(path)
    _require_unused(path, resume=resume)
    return path


@contextmanager
def claiming(
    path: Path, run: ResultTracker, held: ExitStack, config: StoredConfig, *, resume: bool
) -> Generator[RunFolder]:
    """Create and open the folder for `run`, and after the block see that it has a config. A failure changes nothing.

    ``<autoindex>`` in `path` becomes one more than the highest number in use. The folder is let go with `held`.
    """
    _take_over_from_this_process(path)
    with ExitStack() as undo:
        with _writing_to(path):
            path = _create(path, undo)
            try:
                folder = undo.enter_context(RunFolder.open(path))
            except FolderInUseError:
                undo.pop_all()  # The folder is the other job's, whoever created it.
                raise
            _require_unused(path, resume=resume)
        held.enter_context(folder)
        _runs_here[folder] = run
        held.callback(_runs_here.pop, folder, None)
        yield folder
        with _writing_to(path):
            # The journal comes first. If the job is killed, a config without one would look like the user's.
            if not folder.journal.exists():
                folder.journal.touch()
                undo.callback(folder.journal.unlink)
            config.put_in(folder.path, replaces=False)
        undo.pop_all()


def check_template(template: Path, *, resume: bool) -> None:
    """Refuse a `dir` whose placeholder is misspelt, repeated, or of no use to `resume`."""
    if resume and AUTOINDEX in str(template):
        numbered = glob.glob(glob.escape(str(template)).replace(AUTOINDEX, "[0-9]*"))  # noqa: PTH207 - may be absolute
        newest = max(numbered, key=lambda path: (len(path), path), default=str(template).replace(AUTOINDEX, "1"))
        problem = f"`resume` continues the run in one folder, so it cannot be combined with {AUTOINDEX}"
        raise ConfigError(f"{problem}; name that folder, such as {newest}. `resultbus ls` shows which were killed")
    for placeholder in re.findall(r"<[^<>]*>", str(template)):
        if placeholder != AUTOINDEX and closest(placeholder, [AUTOINDEX], 1, cutoff=0.5):
            raise ConfigError(f"unknown placeholder {placeholder}; did you mean {AUTOINDEX}?")
    if str(template).count(AUTOINDEX) > 1:
        raise ConfigError(f"{AUTOINDEX} may appear only once")


def own_journal(trackers: Iterable[ResultTracker], run_dir: Path) -> JournalTracker | None:
    """The one among `trackers` that writes the run's own journal, if any."""
    journals = (tracker for tracker in trackers if isinstance(tracker, JournalTracker))
    return next((journal for journal in journals if journal.path in (None, run_dir.absolute() / JOURNAL_NAME)), None)


def require_whole_journal(trackers: Sequence[ResultTracker], run_dir: Path) -> None:
    """Refuse to thin the run's own journal, or to write it twice."""
    for tracker in trackers:
        if isinstance(tracker, MultiTracker) and own_journal(tracker.trackers, run_dir):
            raise ConfigError("a run writes its own journal; give the one inside a MultiTracker a `path`")
    journal = own_journal(trackers, run_dir)
    if journal is not None and journal.thinning.thins:
        raise ConfigError(
            "the run's own journal cannot be thinned, since resuming and delivery read it; "
            "for a thinned copy, give a `path`"
        )


def require_visible(run_dir: Path) -> None:
    """Raise unless this machine sees the run folder that rank 0 has made."""
    deadline = time.monotonic() + _VISIBLE_WITHIN_SECONDS
    while not (run_dir / CONFIG_NAME).exists():
        if time.monotonic() > deadline:
            raise ConfigError(f"{run_dir} is not on this machine; all ranks need it on one shared file system", "dir")
        time.sleep(0.1)


def require_latest_job(run_dir: Path, started: RunStarted) -> None:
    """Raise if another job has gone on in the folder of a run that has ended, and so holds no lock."""
    if any(type(event) is RunStarted and event.time > started.time for event, _ in skim(run_dir / JOURNAL_NAME)):
        raise RuntimeError(f"this run has ended, and another job has gone on in {run_dir}; use that one's Run")


def _require_unused(path: Path, *, resume: bool) -> None:
    if (path / JOURNAL_NAME).exists():
        if not resume:
            raise ConfigError(f"{path} already holds a run; set `resume: true`, or put {AUTOINDEX} in `dir`")
    elif (path / CONFIG_NAME).exists():
        raise ConfigError(f"{path} already holds a {CONFIG_NAME}, which the run would overwrite")


def _take_over_from_this_process(path: Path) -> None:
    earlier = next((run for folder, run in list(_runs_here.items()) if folder.path == path), None)
    if earlier is not None and earlier.is_owned_here:
        if not is_interactive():  # There, the cell that starts the run is being run again.
            raise ConfigError(f"this process has a run open in {path}; call its end_run() first", "dir")
        # As if its script had exited, which saves nothing: an interrupt may have cut its step short.
        earlier.__exit__(SystemExit, SystemExit(0), None)


@contextmanager
def _writing_to(path: Path) -> Generator[None]:
    with located("dir"):
        try:
            yield
        except OSError as error:
            raise ConfigError(f"cannot write to {path}: {error.strerror}") from None


def _create(template: Path, undo: ExitStack) -> Path:
    path = Path()
    for part in template.parts:
        if AUTOINDEX in part:
            path = _create_next(path, *part.split(AUTOINDEX))
        else:
            path = path / part
            if path.is_dir():
                continue
            path.mkdir(exist_ok=True)
        undo.callback(_remove_if_empty, path)
    return path


def _create_next(parent: Path, before: str, after: str) -> Path:
    numbered = re.compile(f"{re.escape(before)}([0-9]+){re.escape(after)}")
    in_use = (int(match[1]) for other in parent.iterdir() if (match := numbered.fullmatch(other.name)))
    # Creating a folder succeeds for exactly one of the jobs that try, so the others move on to the next number.
    number = max(in_use, default=0)
    while True:
        number += 1
        with suppress(FileExistsError):
            path = parent / f"{before}{number}{after}"
            path.mkdir()
            return path


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        if [entry.name for entry in folder.iterdir()] == [LOCK_NAME]:
            (folder / LOCK_NAME).unlink()
        folder.rmdir()
