"""The runs of a sweep at a glance: which are alive, which have failed, and which is the best."""

import math
import os
import time
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import asdict
from itertools import compress
from operator import is_not
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

from ...common.errors import ConfigError, JournalError, ResultbusError, report
from ...common.files import stamp_of
from ...common.text import letters
from ...trackers.events import RunStarted
from ...trackers.journal.format import JOURNAL_NAME
from ...trackers.journal.stalls import stall_in
from ...trackers.journal.state import Outcome, RunState
from ...trackers.journal.summary import Glance, glance
from ...trackers.journal.sweep import Sweep, sweep_of
from ...trackers.journal.tags import requested_tags
from ...trackers.mirror import LocalFolder, is_bucket_url, local_folder, with_urls
from .base import LogError
from .folders import each_once, run_folders

RunStatus = Outcome | Literal["running", "unreadable"]


class AlertRow(TypedDict):
    """The latest episode of one of a run's alerts. It `is_over` once its stopper has fallen silent."""

    reason: str
    step: int
    message: str
    time: float
    is_over: bool


class RunRow(TypedDict):
    """One run. `reason` is a stop's, or else the error or why the run cannot be read. `age` is in seconds.

    `last` has each key's latest value, and `at_best` its value at the best step. `planned_step` is where the loop is to
    end, and `seconds_left` how long a live run needs for that at its pace so far.

    `sweep` numbers the sweeps of one listing from 1. `copy_of` is another run in that listing with the same id.
    """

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
    sweep: int | None
    copy_of: str | None
    planned_step: int | None
    seconds_left: float | None
    alerts: list[AlertRow]
    rollbacks: list[dict[str, Any]]
    params: dict[str, Any]
    tags: dict[str, str]
    last: dict[str, float]
    at_best: dict[str, float]


class Entrant(NamedTuple):
    """What ranking needs of the run in `source`. One that cannot be read, or has not begun, has no `sweep`."""

    source: str
    sweep: Hashable | None = None
    started: RunStarted | None = None
    best_value: float | None = None
    mode: str | None = None


class Standing(NamedTuple):
    """Of the entrant at `position`: the number of its `sweep`, and the position of its `original` if it is a copy."""

    position: int
    sweep: int | None
    original: int | None


def read_runs(*folders: str | os.PathLike[str]) -> list[RunRow]:
    """A dict for each run in `folders`, at any depth. ``pandas.json_normalize`` makes it a table.

    The runs of a sweep stand together with the best first, and the largest sweep comes first. The keys are `run`,
    `name`, `status`, `reason`, `step`, `monitor`, `mode`, `best_step`, `best_value`, `age`, `sweep`, `copy_of`,
    `planned_step`, `seconds_left`, `alerts`, `rollbacks`, `params`, `tags`, `last` (each key's latest value) and
    `at_best` (its value at the best step). A run that cannot be read has the status ``unreadable``. A folder that is
    missing raises `LogError`.
    """
    for folder in folders:
        if not isinstance(folder, str | os.PathLike):  # pyright: ignore[reportUnnecessaryIsInstance]
            problem = f"expected a path, got {type(folder).__name__}; give several as in read_runs(*folders)"
            raise ConfigError(problem, "folders")
    return Lister().rows(*folders)


class Lister:
    """For listing again and again. A run that has ended is read again only once it has changed."""

    def __init__(self) -> None:
        self._ended: dict[Path, tuple[object, float, RunRow, Entrant]] = {}

    def rows(self, *folders: str | os.PathLike[str]) -> list[RunRow]:
        """Those of :func:`read_runs`."""
        mirrors: dict[str, tuple[RunRow, Entrant]] = {}
        found: list[Path] = []
        for given in [os.fspath(folder) for folder in folders]:
            folder = local_folder(given, "journal")
            if folder.is_remote:
                mirrors[folder.name] = _read(folder)
            elif folder.path.exists():
                found += run_folders(folder.path)  # `runs/*` takes in files too, such as MLflow's store.
            elif folder.path.is_symlink():
                report(f"{given} is a link that leads nowhere")
            else:
                raise LogError(f"{given}: does not exist")
        runs = [*map(self._local, each_once(found)), *mirrors.values()]
        rows: list[RunRow] = []
        for position, sweep, original in standings([entrant for _, entrant in runs]):
            row, _ = runs[position]
            row["sweep"] = sweep
            row["copy_of"] = None if original is None else runs[original][0]["run"]
            rows.append(row)
        return rows

    def _local(self, path: Path) -> tuple[RunRow, Entrant]:
        stamp = (stamp_of(path / JOURNAL_NAME), list(requested_tags(path)))
        if path in self._ended and self._ended[path][0] == stamp:
            _, read_at, row, entrant = self._ended[path]
            row = row.copy()
            row["age"] = None if row["age"] is None else row["age"] + time.time() - read_at
            return row, entrant
        row, entrant = _read(LocalFolder(path))
        if row["status"] not in ("running", "killed", "unreadable"):  # Those can change while the journal does not.
            self._ended[path] = stamp, time.time(), row, entrant
        return row, entrant


def row_of(folder: Path, *, with_results: bool = True) -> RunRow:
    """That of one run folder. It is part of no listing, so it has no `sweep`.

    Unless it is asked for `with_results`, which may take a reading of the journal, `last` and `at_best` may be behind.
    """
    return _read(LocalFolder(folder), with_results=with_results)[0]


def sweep_at(source: str, state: RunState) -> Sweep:
    """Like `sweep_of`, for a run's folder or its mirror. Mirrors are of one sweep only if their URLs are neighbours."""
    if not is_bucket_url(source):
        return sweep_of(Path(source), state)
    first_dir = state.started.dir if state.started else None
    return sweep_of(first_dir or Path(), state)._replace(folder=source.rstrip("/").rpartition("/")[0])


def standings(entrants: Sequence[Entrant]) -> list[Standing]:
    """The order of a listing: sweep by sweep, those with most results first, and in each the best first."""
    with_one_id: dict[object, list[int]] = {}
    for position, entrant in enumerate(entrants):
        with_one_id.setdefault(entrant.started.id if entrant.started else position, []).append(position)
    originals: dict[int, int] = {}
    for positions in with_one_id.values():
        if len(positions) > 1:
            original = min(positions, key=lambda position: _has_moved(entrants[position]))
            originals |= {position: original for position in positions if position != original}
    results = Counter[Hashable]()
    for entrant in entrants:
        if entrant.sweep is not None:
            results[entrant.sweep] += entrant.best_value is not None
    numbers = {sweep: number for number, (sweep, _) in enumerate(results.most_common(), 1)}

    def rank(standing: Standing) -> tuple[float, bool, float, bool]:
        entrant = entrants[standing.position]
        loss = (entrant.best_value or 0.0) * (-1 if entrant.mode == "max" else 1)
        return standing.sweep or math.inf, entrant.best_value is None, loss, standing.original is not None

    return sorted(
        (Standing(at, numbers.get(each.sweep), originals.get(at)) for at, each in enumerate(entrants)), key=rank
    )


def differing_params(runs: list[tuple[dict[str, Any], bool]]) -> list[str]:
    """The keys whose values are not the same in all `runs`, each given as its params and whether it has values.

    A missing key is no difference in a run that has no params, or that has not yet come far enough to log them all.
    A key such as ``model/lr`` is left out if it only repeats ``lr``, as when a config and a framework both log it.
    So is the text of an object, such as ``Net(8)`` under ``net``, if keys such as ``net/width`` say how it differs.
    """
    first_values: dict[str, Any] = {}
    differing: set[str] = set()
    previous: dict[str, Any] = {}
    for params, _ in runs:
        # There may be thousands, and most are the very objects that the previous run has.
        are_new = map(is_not, params.values(), previous.values())
        for key in compress(params, are_new) if list(params) == list(previous) else params:
            first = first_values.setdefault(key, params[key])
            if first != params[key] or type(first) is not type(params[key]):
                differing.add(key)
        previous = params
    for params, has_values in runs:
        if has_values and 0 < len(params) < len(first_values):
            # A run has the settings of its registered optimizers among its params only once they have changed.
            missing = (key for key in first_values.keys() - params.keys() if not key.startswith("registered/"))
            differing.update(key for key in missing if first_values[key] is not None)

    def repeats_another(key: str) -> bool:
        endings = differing.intersection(key[at + 1 :] for at, letter in enumerate(key) if letter == "/")
        having = [params for params, _ in runs if key in params] if endings else []
        return any(all(end in each and repr(each[end]) == repr(each[key]) for each in having) for end in endings)

    def is_spelled_out(key: str) -> bool:
        is_object = isinstance(first_values[key], str) and first_values[key].endswith(")")
        parts = [other for other in differing if f"/{key}/" in f"/{other}"] if is_object else []
        seen = {(repr([*map(params.get, parts)]), repr(params[key])) for params, _ in runs if parts and key in params}
        return bool(seen) and len(seen) == len(dict(seen))

    return [key for key in first_values if key in differing and not (repeats_another(key) or is_spelled_out(key))]


def _has_moved(entrant: Entrant) -> bool:
    first_dir = entrant.started.dir if entrant.started else None
    return first_dir is None or os.path.realpath(first_dir) != os.path.realpath(entrant.source)


def _read(folder: LocalFolder, *, with_results: bool = True) -> tuple[RunRow, Entrant]:
    journal = folder.path / JOURNAL_NAME
    try:
        folder.refresh()
        if not journal.is_file():
            raise JournalError(f"{journal} is no file")
        requests = requested_tags(folder.path)
        seen = glance(journal, with_results=with_results)
        is_running = not seen.state.has_job_ended and folder.is_in_use()
        if not is_running and not seen.state.has_job_ended:  # It may have ended in between.
            folder.refresh()
            seen = glance(journal, with_results=with_results)
        for request in requests.values():
            seen.state.note(request)
        if is_running and (stall := stall_in(journal, seen.state, time.time())):
            seen.state.note(stall)
        row = _row(folder.name, seen, is_running=is_running)
        sweep = sweep_at(folder.name, seen.state) if seen.state.started else None
        return row, Entrant(folder.name, sweep, seen.state.started, row["best_value"], row["mode"])
    except (ResultbusError, OSError) as error:
        return _unreadable(folder.name, error), Entrant(folder.name)
    finally:
        folder.close()


def _row(run: str, seen: Glance, *, is_running: bool) -> RunRow:
    state = seen.state
    if state.started is None and not is_running:
        raise JournalError("its journal holds no run")
    best_step, best_value = state.best or (None, None)
    status = "running" if is_running else state.outcome
    reason = state.ended.error if state.ended and not is_running else None
    if state.stop is not None and status in ("stopped", "paused"):
        reason = state.stop.reason
    at_best = seen.results.at_best
    if state.monitor and best_value is not None and not state.monitor.settings.get("smooth"):
        at_best[state.monitor.metric] = best_value  # Under `reduce`, the step's last value is not the one that counted.
    planned_step = _planned_step(state)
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
        sweep=None,
        copy_of=None,
        planned_step=planned_step,
        seconds_left=_seconds_left(seen, planned_step) if is_running else None,
        alerts=alert_rows(state),
        rollbacks=list(map(asdict, state.rollbacks)),
        params=state.params_at(best_step),
        tags=state.tags,
        last=seen.results.last,
        at_best=at_best,
    )


def alert_rows(state: RunState) -> list[AlertRow]:
    """Those that go on come first, and otherwise the latest."""
    rows = [
        AlertRow(
            reason=each.reason, step=each.step, message=each.message, time=each.time, is_over=rule in state.ended_alerts
        )
        for rule, each in state.alerts.items()
    ]
    return sorted(rows, key=lambda row: (row["is_over"], -row["time"]))


def _planned_step(state: RunState) -> int | None:
    """The first at which the loop or a `max_steps` stopper ends the run."""
    loop = state.last_loop
    ends = [loop.last_step, loop.expected_step] if loop else []
    for key, name in state.config.items():
        if key.startswith("stop/") and key.count("/") == 2 and letters(str(name)).endswith("maxsteps"):
            ends.append(state.config.get(f"{key.rpartition('/')[0]}/steps"))
    return min((end for end in ends if isinstance(end, int)), default=None)


def _seconds_left(seen: Glance, planned_step: int | None) -> float | None:
    loop, ended = seen.state.loop, seen.step_ended
    if planned_step is None or loop is None or ended is None or ended.time < loop.time or seen.state.is_visited:
        return None
    done = ended.step - loop.first_step + (0 if loop.is_own else 1)  # Such a loop is announced as its first step ends.
    if done <= 0:
        return None
    seconds_per_step = (ended.time - loop.time) / done
    return max(seconds_per_step * (planned_step - ended.step) - (time.time() - ended.time), 0.0)


def _unreadable(run: str, error: Exception) -> RunRow:
    row = _row(run, Glance(), is_running=True)
    row["status"] = "unreadable"
    row["reason"] = with_urls(str(error))
    return row
