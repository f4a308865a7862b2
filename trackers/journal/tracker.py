"""The tracker that writes a run's own record."""

from contextlib import suppress
from pathlib import Path

from ...common.anchor import Eviction
from ...common.append_file import AppendFile
from ...common.errors import ConfigError, JournalError
from ...common.files import first_line
from ...common.process import short_path
from ...common.settings.checks import Cadence, PathSetting, Texts, checked
from ..base import output_folder
from ..events import RunResumed, RunStarted
from ..file_tracker import FileTracker
from .format import HEADER, JOURNAL_NAME, check_header, encode
from .repair import drop_zeroed_lines


class JournalTracker(FileTracker):
    """Appends every event, at full precision, to a JSON Lines file that `read_log` reads back.

    `path` defaults to ``journal.jsonl`` in the run folder. An existing journal is continued; any other file is refused.
    """

    _encode = staticmethod(encode)  # pyright: ignore[reportAssignmentType]
    # A resume may announce a checkpoint next, and `repair` relies on all before such a line being on the disk.
    _synced_after = RunResumed
    _keeps_media = True

    @checked
    def __init__(
        self, path: PathSetting | None = None, *, every: Cadence | None = None, metrics: Texts | None = None
    ) -> None:
        super().__init__(every=every, metrics=metrics)
        self._given_path = None if path is None else Path(path).absolute()
        if self.path is not None and (header := first_line(self.path, "path")):
            try:
                check_header(header, self.path)
            except JournalError as error:
                raise ConfigError(str(error), "path") from None

    @property
    def path(self) -> Path | None:
        """The file of the latest run."""
        return self._given_path if self._file is None else self._file.path

    def guard(self, folder: Path) -> Eviction | None:
        """Internal. A job cannot go on in a run `folder` that no longer has the journal which it writes."""
        is_missing = self._file is not None and self._file.is_missing_at(folder / JOURNAL_NAME)
        return Eviction(f"{folder / JOURNAL_NAME} was deleted or replaced") if is_missing else None

    def position(self) -> int:
        """Internal. Get all events into the file, and return the position after the last. Raises `OSError`."""
        with self.bus.lock:
            return 0 if self._file is None else self._file.size()

    def rejoin(self, run: RunStarted) -> None:
        """Internal. Append to the journal of a `run` that has ended, without beginning a job there."""
        self._follow_run(run)
        self._file = self._file_for(run)

    def views(self) -> list[tuple[str, str]]:
        return [] if self.path is None else [("Journal", short_path(self.path))]

    def _file_for(self, run: RunStarted) -> AppendFile:
        path = self._given_path or output_folder(run) / JOURNAL_NAME
        is_of_run = run.dir is not None and path.resolve() == (run.dir / JOURNAL_NAME).resolve()
        self._is_only_record = is_of_run or run.dir is None
        if not is_of_run:  # The run repairs its own.
            with suppress(OSError):  # Writing reports it.
                drop_zeroed_lines(path)
        return AppendFile(path, HEADER, lines=True)
