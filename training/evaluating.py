"""For an evaluator in another process: a run's checkpoints, as they become complete."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..listeners.logs.base import Request
from ..listeners.logs.journal import JournalReader
from ..trackers.common.durations import format_duration, to_seconds
from ..trackers.common.errors import located
from ..trackers.common.notices import report
from ..trackers.events import (
    CheckpointDeleted,
    CheckpointSaved,
    LoopEnded,
    LoopStarted,
    MetricsLogged,
    MonitorUpdated,
    ParamsLogged,
    RunEnded,
    RunResumed,
    RunStarted,
    RunStopped,
    StepEnded,
)
from ..trackers.journal_format import JOURNAL_NAME
from ..trackers.params import OWN_PREFIX
from .items import as_item
from .loading import Loader
from .manifest import CheckpointError
from .ranks import Ranks
from .store import CLAIM_NAME, Checkpoint

_POLL_SECONDS = 0.2


def follow_checkpoints(
    run_dir: str | os.PathLike[str], /, *, after: int = -1, timeout: float | str | None = None, **items: object
) -> Iterator[Checkpoint]:
    """Yield each checkpoint of the run in `run_dir` past step `after`, in order, once it is loaded into `items`.

    It waits for the run to begin and for each next checkpoint, also while a job is requeued, and ends after the last
    one of a run that has ended. One that is deleted before its turn is passed over. A job that is killed outright says
    nothing, so `timeout` bounds the wait, with a `TimeoutError`. Loading unpickles, as `torch.load` does.
    """
    loaded = {name: as_item(name, item) for name, item in items.items()}
    with located("timeout"):
        seconds = math.inf if timeout is None else to_seconds(timeout)
    run, waiting_since = _OtherRun(Path(run_dir).expanduser().absolute()), time.monotonic()
    while True:
        run.catch_up()
        if (step := min((step for step in run.checkpoints if step > after), default=None)) is not None:
            path, after = run.checkpoints[step], step
            with suppress(OSError):  # This process may not be allowed to write there.
                (path / CLAIM_NAME).touch()
            try:
                loader = Loader(path, only=list(loaded))
                if loaded:
                    loader.load(loaded, Ranks())
            except (CheckpointError, OSError):
                if path.exists():
                    raise
                report(f"{path} was deleted before its turn; a larger `checkpoints.pending` keeps more")
                continue
            yield loader.checkpoint
            waiting_since = time.monotonic()
        elif run.has_ended:
            return
        elif time.monotonic() - waiting_since > seconds:
            raise TimeoutError(f"{run_dir} has had no new checkpoint for {format_duration(seconds)}, and has not ended")
        else:
            time.sleep(_POLL_SECONDS)


class _OtherRun:
    """What a run's journal says of its checkpoints and of its end."""

    def __init__(self, folder: Path) -> None:
        self.checkpoints: dict[int, Path] = {}
        self.has_ended = False
        self._folder = folder
        self._journal = JournalReader(
            folder / JOURNAL_NAME, Request(), without=(MetricsLogged, StepEnded, MonitorUpdated)
        )
        self._stop: RunStopped | None = None
        self._resumes = False

    def catch_up(self) -> None:
        with suppress(FileNotFoundError):
            for event in self._journal.poll(final=False):
                match event:
                    case CheckpointSaved():
                        self.checkpoints[event.step] = self._folder / event.path
                    case CheckpointDeleted():
                        self.checkpoints.pop(event.step, None)
                    case RunResumed():
                        self.checkpoints = {step: self._folder / path for step, path in event.checkpoints}
                    case RunStarted() | LoopStarted():
                        self._stop, self.has_ended = None, False
                    case RunStopped():
                        self._stop = event
                    case LoopEnded():  # Without a stop, the script may have another loop.
                        self.has_ended = self._stop is not None and not self._stop.resumable
                    case RunEnded():
                        may_be_requeued = self._resumes and event.status != "finished"
                        self.has_ended = not (self._stop.resumable if self._stop else may_be_requeued)
                    case ParamsLogged():
                        self._resumes = event.params.get(f"{OWN_PREFIX}/resume", self._resumes)
                    case _:
                        pass
