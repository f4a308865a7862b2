"""Reading an MLflow run in the order in which it was logged. A local store is read without MLflow, which is slow."""

import heapq
import itertools
import math
import sqlite3
import sys
import time
from abc import ABC, abstractmethod
from array import array
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ...common.limits import read_whole
from ...trackers.backends.mlflow.entries import BEST_PREFIX, KEY_TAG
from ...trackers.events import Event, FrozenDict, MetricsLogged, ParamsLogged
from ...trackers.values import STEP_LIMIT, join_key, stored_params
from .base import MAX_LINE, GrowingFile, LogError, LogUnavailableError, Reader, Request

Row = tuple[int, int, float]
"""A point's timestamp in milliseconds, its step and its value."""

SETTLING_SECONDS = 1.0
"""Asynchronous points arrive out of order. Each waits this long for the ones before it, which may hold a gain."""

SQLITE_START = b"SQLite format 3\0"
_META = "meta.yaml"
_MOST_RUNS_LISTED = 10
# Of two runs that begin this close together, either may be the job's.
_RIVAL_MILLISECONDS = 60_000


class RunInfo(NamedTuple):
    """What a store knows of a run besides its points. `keys` has, for each, something that changes when it grows."""

    id: str
    start_milliseconds: int
    keys: Mapping[str, object]
    params: Mapping[str, str]
    tags: Mapping[str, str]


class Store(ABC):
    """One run in one kind of store. Its methods raise `LogUnavailableError` for what may pass."""

    @abstractmethod
    def run(self) -> RunInfo: ...

    @abstractmethod
    def rows(self, run_id: str, key: str) -> tuple[list[Row], bool]:
        """The points of `key` that are new since the last call, or all of them; and whether it is all."""

    def await_next_run(self) -> None:  # noqa: B027 - most stores need a name
        """If no run was named, follow the next one that is created."""


class MLflowReader(Reader):
    """Orders each key's points by time. After one that arrives late, the later ones come again, and so replace."""

    is_remote = True

    def __init__(self, store: Store, request: Request) -> None:
        self._store = store
        self._request = request
        self._run: RunInfo | None = None
        self._series: dict[str, _Series] = {}
        self._params: dict[str, str] = {}

    def poll(self, *, final: bool) -> Iterator[Event]:
        run = self._store.run()
        if self._run is not None and self._run.id != run.id:  # A newer run has taken the name.
            self._run = None
            self._series = {}
            self._params = {}
        self._request.note_start(run.start_milliseconds / 1000)
        for done, (stored, mark) in enumerate(run.keys.items()):
            key = join_key(None, run.tags.get(KEY_TAG + stored, stored))
            may_have_grown = final or key in self._request.keys or not self._run or self._run.keys.get(stored) != mark
            # The best follows from the monitored key, and was never logged.
            if not key.startswith(BEST_PREFIX) and self._request.needs(key) and may_have_grown:
                self._series.setdefault(key, _Series(key)).add(*self._store.rows(run.id, stored))
            self._request.note_progress(done + 1, len(run.keys))
        self._run = run
        if new := {run.tags.get(KEY_TAG + k, k): text for k, text in run.params.items() if k not in self._params}:
            self._params = dict(run.params)
            yield ParamsLogged(FrozenDict(stored_params(new)), time=run.start_milliseconds / 1000)
        points = heapq.merge(*(series.take(final=final) for series in self._series.values()), key=_moment)
        for (milliseconds, step), group in itertools.groupby(points, _moment):
            calls: list[dict[str, float]] = [{}]
            for _, _, value, key in group:  # A quick loop logs a key several times in one millisecond.
                if key in calls[-1] and repr(calls[-1][key]) != repr(value):
                    calls.append({})
                calls[-1][key] = value
            yield from (MetricsLogged(FrozenDict(call), step, time=milliseconds / 1000) for call in calls)

    def skip_existing(self) -> None:
        self._store.await_next_run()
        deque(self.poll(final=True), maxlen=0)
        for series in self._series.values():
            series.earlier_jobs = series.taken


class _Series:
    """One key's points in order, at 24 bytes each, and how many of them have been taken."""

    def __init__(self, key: str) -> None:
        self.taken = self.earlier_jobs = 0
        self._key = key
        self._times, self._steps, self._values = array("q"), array("q"), array("d")
        self._has_steps = False
        self._arrivals: deque[tuple[float, int]] = deque()
        """When a poll brought points, and the latest timestamp among them."""

    def add(self, rows: list[Row], is_all: bool) -> None:
        if not rows:
            return
        rows.sort(key=_moment)
        kept = 0 if is_all else len(self._times)
        while kept and (self._times[kept - 1], self._steps[kept - 1]) > _moment(rows[0]):
            kept -= 1
        old = list(zip(self._times[kept:], self._steps[kept:], self._values[kept:], strict=True))
        new = rows if is_all else sorted([*old, *rows], key=_moment)
        differing = (at for at, pair in enumerate(zip(old, new, strict=False)) if _moment(pair[0]) != _moment(pair[1]))
        same = next(differing, min(len(old), len(new)))
        self.taken = max(min(self.taken, kept + same), self.earlier_jobs)
        del self._times[kept:], self._steps[kept:], self._values[kept:]
        for milliseconds, step, value in new:
            self._times.append(milliseconds)
            self._steps.append(step)
            # MLflow's databases store infinity as the largest finite number.
            self._values.append(math.copysign(math.inf, value) if abs(value) == sys.float_info.max else value)
            self._has_steps |= step != 0
        self._arrivals.append((time.monotonic(), new[-1][0]))

    def take(self, *, final: bool) -> Iterator[tuple[int, int, float, str]]:
        settled = -math.inf
        while self._arrivals and (final or time.monotonic() - self._arrivals[0][0] >= SETTLING_SECONDS):
            settled = max(settled, self._arrivals.popleft()[1])
        # MLflow stores an omitted step as 0.
        is_numbered = not self._has_steps and len(self._times) > 1
        while self.taken < len(self._times) and self._times[self.taken] <= settled:
            index = self.taken
            self.taken += 1
            yield self._times[index], index + 1 if is_numbered else self._steps[index], self._values[index], self._key


class SQLiteStore(Store):
    """`name` is a run's id or name; the newest of that name is meant. It may be left out if there is only one run."""

    def __init__(self, path: Path, name: str | None, request: Request) -> None:
        self._path = path
        self._name = name
        self._request = request
        self._earlier: set[str] = set()
        self._found: tuple[str, int] | None = None
        """The run that was the only one, and its start."""
        self._last_rows: dict[tuple[str, str], int] = {}

    def run(self) -> RunInfo:
        with self._connected() as database:
            run_id, start = self._find_run(database)

            def pairs(table: str, value: str = "value") -> dict[str, Any]:
                return dict(database.execute(f"SELECT key, {value} FROM {table} WHERE run_uuid = ?", [run_id]))

            # Any new row may be this run's. Finding out costs no more than the new rows do.
            (last_row,) = database.execute("SELECT max(rowid) FROM metrics").fetchone()
            keys = dict.fromkeys(pairs("latest_metrics"), last_row)
            return RunInfo(run_id, start or 0, keys, pairs("params"), pairs("tags"))

    def rows(self, run_id: str, key: str) -> tuple[list[Row], bool]:
        after = self._last_rows.get((run_id, key), 0)
        with self._connected() as database:
            (last_row,) = database.execute("SELECT coalesce(max(rowid), 0) FROM metrics").fetchone()
            hint = "NOT INDEXED" if after else ""
            found = database.execute(
                f"SELECT timestamp, step, value, is_nan FROM metrics {hint} "
                "WHERE rowid > ? AND rowid <= ? AND run_uuid = ? AND key = ? ORDER BY rowid",
                [after, last_row, run_id, key],
            )
            rows = [(at, _step(step), math.nan if is_nan else value) for at, step, value, is_nan in found]
        self._last_rows[run_id, key] = last_row
        return rows, False

    def await_next_run(self) -> None:
        if self._name is None:
            with self._connected() as database:
                self._earlier = {run_id for (run_id,) in database.execute("SELECT run_uuid FROM runs")}

    def _find_run(self, database: sqlite3.Connection) -> tuple[str, int | None]:
        query = "SELECT run_uuid, start_time, name FROM runs WHERE {} ORDER BY start_time DESC LIMIT ?"
        active = "lifecycle_stage = 'active'"
        if self._name is not None:
            named = query.format(f"run_uuid = ? OR (name = ? AND {active})")
            if runs := database.execute(named, [self._name, self._name, 2]).fetchall():
                if len(runs) > 1:
                    self._request.report_once("name", several_runs(self._name, runs[0][0]))
                return runs[0][:2]
        runs = database.execute(query.format(active), [_MOST_RUNS_LISTED]).fetchall()
        runs = [run for run in runs if run[0] not in self._earlier]
        if self._name is None and len(runs) == 1:
            self._found = self._found or (runs[0][0], runs[0][1] or 0)
        if self._found is not None:
            ours, began = self._found
            if all(run_id == ours or (start or 0) > began + _RIVAL_MILLISECONDS for run_id, start, _ in runs):
                return self._found
        newest = "; the newest are " + ", ".join(f"{run_id} ({name})" for run_id, _, name in runs) if runs else ""
        if self._name is None and runs:
            raise LogError(f"holds several runs; add #ID or #NAME to choose one{newest}")
        if self._name:
            raise LogUnavailableError(f"has no such run{newest}")
        raise LogUnavailableError(f"has no new run{newest}" if self._earlier else f"has no run{newest}")

    @contextmanager
    def _connected(self) -> Generator[sqlite3.Connection]:
        try:
            with closing(
                sqlite3.connect(f"{self._path.absolute().as_uri()}?mode=ro", uri=True, timeout=20)
            ) as database:
                yield database
        except sqlite3.OperationalError as error:  # Locked, or MLflow is still making its tables.
            raise LogUnavailableError(f"cannot be read as an MLflow store: {error}") from None
        except sqlite3.Error as error:
            raise LogError(f"cannot be read as an MLflow store: {error}") from None


class FolderStore(Store):
    """A run's folder in an `mlruns` tree: a file per key, with a line of timestamp, value and step per point."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, GrowingFile] = {}

    @staticmethod
    def is_one(folder: Path) -> bool:
        return (folder / _META).is_file() and (folder / "metrics").is_dir()

    @staticmethod
    def runs_below(folder: Path) -> list[Path]:
        """The runs of an experiment's folder or of a whole `mlruns` tree, oldest first, without the deleted ones."""
        experiments = [folder] if (folder / _META).is_file() else [meta.parent for meta in folder.glob(f"*/{_META}")]
        runs = (run for experiment in experiments for run in experiment.iterdir() if FolderStore.is_one(run))
        active = (run for run in runs if _meta(run, "lifecycle_stage") != "deleted")
        return sorted(active, key=lambda run: (_meta(run, "start_time").zfill(20), run))

    def run(self) -> RunInfo:
        keys = {key: path.stat().st_size for key, path in self._files_in("metrics").items()}
        params, tags = (
            {key: _text_of(path) for key, path in self._files_in(kind).items()} for kind in ("params", "tags")
        )
        start = _meta(self._folder, "start_time")
        return RunInfo(self._folder.name, int(start) if start.isdecimal() else 0, keys, params, tags)

    def rows(self, run_id: str, key: str) -> tuple[list[Row], bool]:
        growing = self._files.setdefault(key, GrowingFile(self._folder / "metrics" / key))
        rows: list[Row] = []
        with growing.opened() as (file, is_new):
            while line := file.readline(MAX_LINE):
                if not line.endswith(b"\n") and len(line) < MAX_LINE:  # It is still being written.
                    break
                try:
                    if fields := line.split():  # Before MLflow 1.0 there was no step.
                        rows.append((_int64(fields[0]), _int64(fields[2]) if fields[2:] else 0, float(fields[1])))
                except (ValueError, IndexError):
                    raise LogError(f"the line at byte {growing.position} of metrics/{key} is damaged") from None
                growing.advance(line)
        return rows, is_new

    def _files_in(self, kind: str) -> dict[str, Path]:
        paths = sorted(path for path in (self._folder / kind).rglob("*") if path.is_file() and path.name != ".DS_Store")
        return {path.relative_to(self._folder / kind).as_posix(): path for path in paths}


def several_runs(name: str, newest_id: str) -> str:
    """What to say when a name is not enough to tell a run."""
    return f"several MLflow runs are called {name!r}; the newest, {newest_id}, is read"


def _moment(point: tuple[int, int, float] | tuple[int, int, float, str]) -> tuple[int, int]:
    return point[0], point[1]


def _meta(run: Path, field: str) -> str:
    """A field of the `meta.yaml` in a run's folder, or nothing."""
    lines = _text_of(run / _META).splitlines()
    return next((line.split()[-1] for line in lines if line.startswith(f"{field}:")), "")


def _text_of(path: Path) -> str:
    return read_whole(path).decode("utf-8", "replace").replace("\r\n", "\n")


def _step(stored: bytes | float) -> int:
    """MLflow lets a NumPy integer through to SQLite, which stores its bytes."""
    return int.from_bytes(stored, "little", signed=True) if isinstance(stored, bytes) else int(stored)


def _int64(text: bytes) -> int:
    number = int(text)
    if abs(number) >= STEP_LIMIT:
        raise ValueError(number)
    return number
