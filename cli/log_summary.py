"""Reading one log for `replay` and `report`: its summary, and what the policies make of it."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..listeners.logs.base import Hints, LogError, Reading, Request
from ..listeners.logs.detect import as_path
from ..listeners.logs.reading import Log, Summary
from ..policies.offline.replay import Replay, Replayer
from ..policies.offline.tracks import Track
from ..trackers.events import Event
from ..trackers.journal.format import JOURNAL_NAME
from ..trackers.journal.state import RunState
from .output import progress_bar

Observer = Callable[[Iterable[Event]], Iterable[Event]]


@dataclass(frozen=True)
class Examined:
    """What was found in one log. Without a policy there is no `replay`. `monitored` is the track of its metric.

    `recorded` is what a run of resultbus really did, and `folder` is its run folder, if the log is in one.
    """

    name: str
    summary: Summary
    replay: Replay | None
    monitored: Track | None
    recorded: RunState
    folder: Path | None
    readings: dict[str, Reading]
    """Only a printed log has any."""

    @property
    def on_disk(self) -> list[int] | None:
        """The steps of the run's checkpoints that are in its folder now. None for a log without a folder."""
        if (folder := self.folder) is None:
            return None
        return sorted(step for step, path in self.recorded.checkpoints.items() if (folder / path).is_dir())


def examine(source: str, config: Mapping[str, Any], hints: Hints, observe: Observer | None = None) -> Examined:
    """`observe` sees every event on its way. Without it, only what the policies need is read, and summarised."""
    replayer, summary = Replayer(config), Summary()
    has_policy = bool(replayer.keys or replayer.policies.stoppers or _has_checkpoint_rules(config.get("checkpoints")))
    with progress_bar(f"Reading {source}") as progress:
        request = Request(
            replayer.keys, bool(replayer.keys) and observe is None, progress=progress, marks_void=True, **hints
        )
        log = Log(source, request)
        events = log.read() if request.only else summary.noting(log.read())
        events = observe(events) if observe else events
        if not has_policy:
            deque(events, maxlen=0)
            if not summary.keys and not summary.has_media:
                raise LogError(f"{log.name}: holds no metric")
            return Examined(log.name, summary, None, None, summary.state, run_folder(source), request.readings)
        replay = replayer.run(log, events, progress)
    monitored = replayer.tracks.by_key.get(replay.metric or "")
    return Examined(log.name, summary, replay, monitored, replayer.tracks.state, run_folder(source), request.readings)


def run_folder(source: str) -> Path | None:
    """The run folder that `source` names, or whose journal it names."""
    path = as_path(source)
    folder = path.parent if path.name == JOURNAL_NAME else path
    return folder if os.path.isfile(folder / JOURNAL_NAME) else None  # noqa: PTH113 - it never raises


def _has_checkpoint_rules(section: Any) -> bool:
    """Whether a config says what to save or keep. How that is written decides nothing."""
    return bool(section) and bool("save" in section or "keep" in section or section.get("pending"))
