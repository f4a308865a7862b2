"""Where a command may write: into no part of a run, and over no file but its own output, unless it is told to."""

import os
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from ..common.errors import ConfigError
from ..common.files import require_writable
from ..common.manifest import MANIFEST_NAME
from ..trackers.journal.format import JOURNAL_NAME
from .config.record import CONFIG_NAME

_OF_A_RUN = (JOURNAL_NAME, CONFIG_NAME, "config.*.yaml", "metrics.csv", "mirror.json")
MARK_WITHIN_BYTES = 512


@dataclass(frozen=True)
class Output:
    """The `path` that the user has named for a `command`. Raises `ConfigError` if nothing may be written there.

    The command puts its :attr:`mark` near the start of each file, and knows its own output by that.
    """

    path: Path
    command: str
    overwrite: bool

    def __post_init__(self) -> None:
        require_outside_runs(self.path)
        require_writable(self.target.parent, "output")

    @property
    def target(self) -> Path:
        """What is written. A symbolic link stays, and leads to the new output."""
        return Path(os.path.realpath(self.path))

    @property
    def mark(self) -> str:
        return f"resultbus-{self.command}-output"

    def require_replaceable(self, name: str = "", content: bytes | None = None) -> None:
        """Raise unless the file, or the one of that `name` in the folder, is new, empty or the command's own.

        One that cannot bear the mark counts as its own if it already has the `content` that it is to get.
        """
        path = self.path / name
        try:
            if not path.exists():
                return
            if not path.is_file():
                raise ConfigError(f"{path} is {'a folder' if path.is_dir() else 'a device'}; name a file", "output")
            if self.overwrite:
                return
            with path.open("rb") as file:
                start = file.read(MARK_WITHIN_BYTES if content is None else len(content) + 1)
        except OSError as error:
            raise ConfigError(f"cannot write {path}: {error.strerror}", "output") from None
        is_own = self.mark.encode() in start if content is None else start == content
        if start and not is_own:
            advice = "choose another name, or add --overwrite (in Python, overwrite=True)"
            raise ConfigError(f"{path} exists, and is no output of `resultbus {self.command}`; {advice}", "output")


def require_outside_runs(path: Path) -> None:
    """Raise `ConfigError` if `path` is in a checkpoint, or is one of a run folder's own files."""
    real = Path(os.path.realpath(path))
    is_in_checkpoint = any(_is_checkpoint(folder) for folder in [real, *real.parents])
    is_in_run = all(os.path.isfile(real.parent / name) for name in (JOURNAL_NAME, CONFIG_NAME))  # noqa: PTH113
    if is_in_checkpoint or (is_in_run and any(fnmatchcase(real.name, pattern) for pattern in _OF_A_RUN)):
        raise ConfigError(f"{path} is a part of a run, which must not be changed; choose another place", "output")


def _is_checkpoint(folder: Path) -> bool:
    return folder.name.startswith("step-") and os.path.isfile(folder / MANIFEST_NAME)  # noqa: PTH113 - it never raises
