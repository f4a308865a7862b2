"""What the backends that append to a local file share."""

import errno
from abc import abstractmethod
from contextlib import suppress
from functools import partial
from pathlib import Path

from ..common.append_file import AppendFile
from ..common.errors import report
from .base import ResultTracker
from .events import Event, MediaLogged, RunStarted
from .media import write_content


class FileTracker(ResultTracker):
    """Appends each event to one file per run, before the log call returns."""

    _file: AppendFile | None = None
    _synced_after: type[Event] | None = None
    """The kind of event that is forced onto the disk at once."""
    _keeps_media = False
    """Whether the content of an image and the like goes beside the file."""
    _is_only_record = True
    """False beside a run's journal, from which the next job fills the file up."""
    _loss: str | None = None

    @abstractmethod
    def _file_for(self, run: RunStarted) -> AppendFile: ...

    @abstractmethod
    def _encode(self, event: Event) -> bytes:
        """The bytes to append for `event`, which may be none."""

    def write(self, event: Event) -> None:
        if type(event) is RunStarted:
            self._is_only_record, self._loss = event.dir is None, None
            self._file = self._file_for(event)
        if self._file is None:
            return
        if data := self._encode(event):
            if type(event) is MediaLogged and self._keeps_media:
                append_with_content(self._file, data, event)
                return
            self._file.append(data)
            if type(event) is self._synced_after:
                with suppress(OSError):  # Appending has reported it.
                    self._file.sync()

    def wait_until_stored(self, timeout: float) -> bool:
        with self.bus.lock:
            return self._file is None or self._file.catch_up()

    def release(self) -> None:
        if self._file is not None:
            loss = self._file.loss(rescues=self._is_only_record)
            if loss is not None and not self._is_only_record:
                report(loss)
            self._loss = loss or self._loss
            self._file.close()

    def losses(self) -> list[str]:
        loss = self._file.loss() if self._file is not None and self._run_is_open else self._loss
        return super().losses() + ([loss] if loss else [])

    @property
    def keeps_everything(self) -> bool:
        return self._keeps_media and not self.thinning.thins


def append_with_content(file: AppendFile, data: bytes, event: MediaLogged) -> None:
    """Put the content of `event` beside `file`, and only then append the `data` that names it."""
    try:
        file.anchor.repeat_if_moved(lambda: _store(event, file.path.parent))
    except OSError as error:
        # A large file may never fit, and must not hold up all that comes after it.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not isinstance(event.content_or_file(), bytes):
            raise
        file.append_after(partial(_store, event), data)
    else:
        file.append(data)


def _store(event: MediaLogged, folder: Path) -> None:
    target = folder / event.path
    if target.exists():  # A step that is trained again may give the same content, of which a crash has left a part.
        if event.is_in(folder):
            return
        target.unlink()
    write_content(event, target)
