"""What the backends that append to a local file share."""

from abc import abstractmethod
from contextlib import suppress

from ..common.append_file import AppendFile
from .base import ResultTracker
from .events import Event, MediaLogged, RunStarted
from .media import append_with_content


class FileTracker(ResultTracker):
    """Appends each event to one file per run, before the log call returns."""

    _file: AppendFile | None = None
    _synced_after: type[Event] | None = None
    """The kind of event that is forced onto the disk at once."""
    _keeps_media = False
    """Whether the content of an image and the like goes beside the file."""

    @abstractmethod
    def _file_for(self, run: RunStarted) -> AppendFile: ...

    @abstractmethod
    def _encode(self, event: Event) -> bytes:
        """The bytes to append for `event`, which may be none."""

    def write(self, event: Event) -> None:
        if type(event) is RunStarted:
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
            self._file.close()
