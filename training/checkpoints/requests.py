"""The file by which somebody asks a live run for a checkpoint."""

from pathlib import Path

from ...common.anchor import anchor_of
from ...common.durations import SLOW_DISK_SECONDS, Pacer
from ...common.errors import report

SAVE_NAME = "SAVE"
_SECONDS_BETWEEN_LOOKS = 0.01


class SaveRequest:
    """Follows the file SAVE in `run_dir`. That stays until its checkpoint is complete, so a kill loses no request."""

    def __init__(self, run_dir: Path) -> None:
        self.step: int | None = None
        """The step whose save is to answer it."""
        self._anchor = anchor_of(run_dir)
        self._pacer = Pacer(SLOW_DISK_SECONDS, _SECONDS_BETWEEN_LOOKS)
        self._is_there = False
        self._is_answered = False

    def is_open(self) -> bool:
        """Whether the file asks for a checkpoint. Most steps of a quick loop do not ask the disk."""
        if self._pacer.may_look():
            self._is_there = self._anchor.has(SAVE_NAME)
            self._pacer.has_looked()
            self._is_answered &= self._is_there
        return self._is_there and not self._is_answered

    def close(self) -> None:
        """Remove the file, now that `step` is saved. One that cannot be removed does not ask again."""
        report(f"step {self.step} is saved, as the file {SAVE_NAME} has asked. No keeper deletes its checkpoint")
        self.step, self._is_there = None, False
        try:
            (self._anchor.path / SAVE_NAME).unlink(missing_ok=True)
        except OSError as error:
            self._is_answered = True
            report(f"cannot remove {error.filename} ({error.strerror}); remove it before you ask again")
