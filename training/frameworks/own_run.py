"""The run of a callback that starts and ends it by itself."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...listeners.selection import log_numbers
from ...trackers.events import RunEnded
from ...trackers.journal.format import JOURNAL_NAME
from ..config.layers import Layers, Overrides
from ..config.models import RunConfig
from ..reopening import reopen
from ..run import Run
from ..starting import start

# What `start` takes. LightningCLI reads this type, and would make text of a mapping for `os.PathLike`.
Config = dict[str, Any] | Path | RunConfig | str | list[Any] | None


class OwnRun:
    """Holds the arguments of `start`, and the latest `run` that was started with them. A copy has no run."""

    def __init__(self, config: Config, overrides: Overrides | None) -> None:
        self.run: Run[Any] | None = None
        self._config = config
        self._overrides = overrides
        self._is_open = False

    def open(self) -> Run[Any]:
        """The run that is open, or else a new one."""
        if self.run is None or not self._is_open:
            self.run = start(self._config, self._overrides)
            self._is_open = True
            self.run.bus.subscribe(lambda _: setattr(self, "_is_open", False), RunEnded)
        return self.run

    def folder(self) -> Path:
        """That of the latest run, or else the config's `dir`."""
        if self.run is not None:
            return self.run.dir
        return Path(Layers(self._config, os.environ, self._overrides).resolve(params_are_checked=False).dir)

    def end(self, error: BaseException | None = None) -> None:
        """End the run as a ``with`` block does. Repeating it is harmless."""
        if self.run is not None:
            self.run.__exit__(None if error is None else type(error), error, None)

    def log_evaluation(self, metrics: Mapping[str, Any], step: int, *, is_main: bool) -> None:
        """Record scores that come before any training in this process. All ranks must call it.

        They join the run in the config's `dir`. If there is none, they start the run, in which they decide nothing.
        """
        folder = self.folder()
        if self._is_open or not (folder / JOURNAL_NAME).is_file():
            run = self.open()
            run.end_training()
            log_numbers(run, metrics, step)
        elif is_main:
            with reopen(folder) as reopened:
                log_numbers(reopened, metrics, step or (reopened.best.step if reopened.best else 0))

    def __reduce__(self) -> tuple[Any, ...]:
        return OwnRun, (self._config, self._overrides)
