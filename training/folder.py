"""Claiming a run folder."""

import glob
import os
import re
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..common.errors import ConfigError, closest, located
from ..common.files import require_writable
from ..common.locks import Lock
from ..common.process import is_interactive
from ..common.settings.checks import AUTOINDEX
from ..trackers.base import ResultTracker
from ..trackers.events import RunStarted
from ..trackers.journal.format import JOURNAL_NAME, skim
from ..trackers.journal.liveness import LOCK_NAME, Heartbeat
from ..trackers.journal.tracker import JournalTracker
from ..trackers.multi import MultiTracker
from .config.record import CONFIG_NAME, StoredConfig

# NFS clients remember for up to a minute that a name does not exist.
_VISIBLE_WITHIN_SECONDS = 70

_held_here: dict[Path, ResultTracker] = {}
"""The open runs of this process, by their folder."""


class RunFolder:
    """A folder that this job alone writes to, from :meth:`claiming` until :meth:`release`.

    ``<autoindex>`` in `template` becomes one more than the highest number in use. Building this only checks the path.
    """

    def __init__(self, template: Path, *, resume: bool) -> None:
        check_template(template, resume=resume)
        self.path = Path(os.path.abspath(template))  # noqa: PTH100 - without "..", but with symbolic links kept
        self._resume = resume
        self._held = ExitStack()
        require_writable(self.path)
        self._require_unused()

    @property
    def has_journal(self) -> bool:
        return (self.path / JOURNAL_NAME).exists()

    @contextmanager
    def claiming(self, config: StoredConfig, run: ResultTracker) -> Generator[None]:
        """Create and lock the folder, and after the block write the config. A failure leaves the folder as it was."""
        self._take_over_from_this_process()
        with ExitStack() as undo:
            with self._writing():
                self._create(undo)
                lock = Lock(self.path / LOCK_NAME)
                if not lock.acquire_unless_in_use():
                    undo.pop_all()  # The folder is the other job's, whoever created it.
                    raise ConfigError(f"another job is running in {self.path}")
                self._held.callback(lock.release)
                self._held.callback(Heartbeat(self.path).stop)
                _held_here[self.path] = run
                self._held.callback(_held_here.pop, self.path, None)
                undo.callback(self.release)
                self._require_unused()
            yield
            with self._writing():
                # The journal comes first. If the job is killed, a config without one would look like the user's.
                if not self.has_journal:
                    (self.path / JOURNAL_NAME).touch()
                    undo.callback((self.path / JOURNAL_NAME).unlink)
                config.put_in(self.path)
            undo.pop_all()

    def release(self) -> None:
        self._held.close()

    @contextmanager
    def _writing(self) -> Generator[None]:
        with located("dir"):
            try:
                yield
            except OSError as error:
                raise ConfigError(f"cannot write to {self.path}: {error.strerror}") from None

    def _take_over_from_this_process(self) -> None:
        if (earlier := _held_here.get(self.path)) is not None and earlier.is_owned_here:
            if not is_interactive():  # There, the cell that starts the run is being run again.
                raise ConfigError(f"this process has a run open in {self.path}; call its end_run() first", "dir")
            earlier.end_run()

    def _require_unused(self) -> None:
        if self.has_journal:
            if not self._resume:
                raise ConfigError(f"{self.path} already holds a run; set `resume: true`, or put {AUTOINDEX} in `dir`")
        elif (self.path / CONFIG_NAME).exists():
            raise ConfigError(f"{self.path} already holds a {CONFIG_NAME}, which the run would overwrite")

    def _create(self, undo: ExitStack) -> None:
        path = Path()
        for part in self.path.parts:
            if AUTOINDEX in part:
                path = _create_next(path, *part.split(AUTOINDEX))
            elif (path := path / part).is_dir():
                continue
            else:
                path.mkdir(exist_ok=True)
            undo.callback(_remove_if_empty, path)
        self.path = path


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
    if (journal := own_journal(trackers, run_dir)) is not None and journal.thinning.thins:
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


def _create_next(parent: Path, before: str, after: str) -> Path:
    numbered = re.compile(f"{re.escape(before)}([0-9]+){re.escape(after)}")
    in_use = (int(match[1]) for other in parent.iterdir() if (match := numbered.fullmatch(other.name)))
    # Creating a folder succeeds for exactly one of the jobs that try, so the others move on to the next number.
    number = max(in_use, default=0)
    while True:
        number += 1
        with suppress(FileExistsError):
            (path := parent / f"{before}{number}{after}").mkdir()
            return path


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        if [entry.name for entry in folder.iterdir()] == [LOCK_NAME]:
            (folder / LOCK_NAME).unlink()
        folder.rmdir()


def require_latest_job(run_dir: Path, started: RunStarted) -> None:
    """Raise if another job has gone on in the folder of a run that has ended, and so holds no lock."""
    if any(type(event) is RunStarted and event.time > started.time for event, _ in skim(run_dir / JOURNAL_NAME)):
        raise RuntimeError(f"this run has ended, and another job has gone on in {run_dir}; use that one's Run")
