"""The runs of a sweep at a glance: which are alive, which have failed, and which is the best."""

import math
import os
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, TypedDict

from ...common.errors import JournalError, ResultbusError
from ...trackers.journal.format import JOURNAL_NAME
from ...trackers.journal.state import Outcome, RunState
from ...trackers.journal.summary import Glance, glance
from ...trackers.mirror import LocalFolder, local_folder, with_urls
from .base import LogError
from .folders import each_once, run_folders

RunStatus = Outcome | Literal["running", "unreadable"]


class RunRow(TypedDict):
    """One run. `reason` is a stop's, or else the error or why the run cannot be read. `age` is in seconds."""

    run: str
    name: str | None
    status: RunStatus
    reason: str | None
    step: int | None
    monitor: str | None
    mode: str | None
    best_step: int | None
    best_value: float | None
    age: float | None
    params: dict[str, Any]


def read_runs(*folders: str | os.PathLike[str]) -> list[RunRow]:
    """A dict for each run in `folders`, at any depth, with the best first. ``pandas.json_normalize`` makes it a table.

    Its keys are `run`, `name`, `status`, `reason`, `step`, `monitor`, `mode`, `best_step`, `best_value`, `age` and
    `params`. A run that cannot be read has the status ``unreadable``. A folder that is missing raises `LogError`.
    """
    mirrors: dict[str, RunRow] = {}
    found: list[Path] = []
    for given in [os.fspath(folder) for folder in folders]:
        folder = local_folder(given, "journal")
        if folder.is_remote:
            mirrors[given] = _read_row(folder)
        elif folder.path.exists():
            found += run_folders(folder.path)  # It may be a file: `runs/*` takes in those too, such as MLflow's store.
        else:
            raise LogError(f"{given}: does not exist")
    return best_first([*map(row_of, each_once(found)), *mirrors.values()])


def row_of(folder: Path) -> RunRow:
    """That of one run folder."""
    return _read_row(LocalFolder(folder))


def best_first(rows: Iterable[RunRow]) -> list[RunRow]:
    """Only runs with the same monitor can be ranked. The most common one comes first, and runs without a best last."""
    rows = list(rows)
    counts = Counter(monitor_of(row) for row in rows if row["best_value"] is not None)
    places = {monitor: place for place, (monitor, _) in enumerate(counts.most_common())}

    def rank(row: RunRow) -> tuple[float, float]:
        value = row["best_value"]
        if value is None:
            return math.inf, 0
        return places[monitor_of(row)], -value if row["mode"] == "max" else value

    return sorted(rows, key=rank)


def monitor_of(row: RunRow) -> tuple[str | None, str | None]:
    """Two runs compete if this is the same."""
    return row["monitor"], row["mode"]


def differing_params(runs: list[tuple[dict[str, Any], bool]]) -> list[str]:
    """The keys whose values are not the same in all `runs`, each given as its params and whether it has values.

    A missing key is no difference in a run that has no params, or that has not yet come far enough to log them all.
    """
    keys = dict.fromkeys(key for params, _ in runs for key in params)

    def values_of(key: str) -> set[str]:
        return {repr(params.get(key)) for params, has_values in runs if key in params or (params and has_values)}

    return [key for key in keys if len(values_of(key)) > 1]


def _read_row(folder: LocalFolder) -> RunRow:
    journal = folder.path / JOURNAL_NAME
    try:
        folder.refresh()
        if not journal.is_file():
            raise JournalError(f"{journal} is no file")
        seen = glance(journal)
        is_running = not seen.state.has_job_ended and folder.is_in_use()
        if not is_running and not seen.state.has_job_ended:  # It may have ended in between.
            folder.refresh()
            seen = glance(journal)
        return _row(folder.name, seen, is_running=is_running)
    except (ResultbusError, OSError) as error:
        return _unreadable(folder.name, error)
    finally:
        folder.close()


def _row(run: str, seen: Glance, *, is_running: bool) -> RunRow:
    state = seen.state
    if state.started is None and not is_running:
        raise JournalError("its journal holds no run")
    best_step, best_value = state.best or (None, None)
    status = "running" if is_running else state.outcome
    reason = state.ended.error if state.ended else None
    if state.stop is not None and status in ("stopped", "paused"):
        reason = state.stop.reason
    return RunRow(
        run=run,
        name=state.name,
        status=status,
        reason=reason,
        step=seen.step,
        monitor=state.monitor.metric if state.monitor else None,
        mode=state.monitor.mode if state.monitor else None,
        best_step=best_step,
        best_value=best_value,
        age=None if seen.time is None else max(time.time() - seen.time, 0.0),
        params=state.params_at(best_step),
    )


def _unreadable(run: str, error: Exception) -> RunRow:
    row = _row(run, Glance(RunState(), None, None), is_running=True)
    row["status"] = "unreadable"
    row["reason"] = with_urls(str(error))
    return row
