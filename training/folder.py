"""Claiming a run folder."""

import os
import re
from contextlib import ExitStack, suppress
from pathlib import Path

from ..trackers.common.errors import ConfigError, closest
from ..trackers.common.files import replace_file, require_writable
from ..trackers.common.settings import AUTOINDEX
from ..trackers.journal_format import JOURNAL_NAME, read_journal

CONFIG_NAME = "config.yaml"


class RunFolder:
    """A folder that this job alone writes to, from :meth:`claim` until :meth:`release`.

    ``<autoindex>`` in `template` becomes one more than the highest number in use. Building this only checks the path.
    """

    def __init__(self, template: Path, *, resume: bool) -> None:
        if resume and AUTOINDEX in str(template):
            raise ConfigError(f"`resume` continues the run in one folder, so it cannot be combined with {AUTOINDEX}")
        for placeholder in re.findall(r"<[^<>]*>", str(template)):
            if placeholder != AUTOINDEX and closest(placeholder, [AUTOINDEX], 1, cutoff=0.5):
                raise ConfigError(f"unknown placeholder {placeholder}; did you mean {AUTOINDEX}?")
        if str(template).count(AUTOINDEX) > 1:
            raise ConfigError(f"{AUTOINDEX} may appear only once")
        self.path = Path(os.path.abspath(template))  # noqa: PTH100 - without "..", but with symbolic links kept
        self._resume = resume
        self._held = ExitStack()
        require_writable(self.path)
        self._require_unused()

    def claim(self, config_text: str) -> None:
        """Create and lock the folder, and write the config. A failure leaves nothing behind."""
        from filelock import FileLock, Timeout  # Imported late, to keep `import resultbus.training` quick.

        with ExitStack() as undo:
            try:
                self._create(undo)
                lock = FileLock(self.path / ".lock", timeout=0, thread_local=False)
                self._held.enter_context(lock)
                undo.callback(self.release)
                self._require_unused()
                replace_file(self.path / CONFIG_NAME, config_text.encode())
            except Timeout:
                undo.pop_all()  # The folder is the other job's, whoever created it.
                raise ConfigError(f"another job is running in {self.path}") from None
            except OSError as error:
                raise ConfigError(f"cannot write to {self.path}: {error.strerror}") from None
            undo.pop_all()

    def release(self) -> None:
        self._held.close()

    def _require_unused(self) -> None:
        if (self.path / JOURNAL_NAME).exists():
            if not self._resume:
                raise ConfigError(f"{self.path} already holds a run; set `resume: true`, or put {AUTOINDEX} in `dir`")
            # Before the config is replaced: a journal that this version cannot read leaves the folder as it is.
            next(read_journal(self.path), None)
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
        if [entry.name for entry in folder.iterdir()] == [".lock"]:
            (folder / ".lock").unlink()
        folder.rmdir()
