"""`resultbus export`: copy any log into any backend."""

import dataclasses
import itertools
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from ..common.errors import ConfigError, JournalError, located, noting_losses, report_loss
from ..listeners.logs.base import FIRST_DATE, LogError, Request
from ..listeners.logs.reading import Log
from ..trackers.backends.tensorboard.tracker import TensorBoardTracker
from ..trackers.base import ResultTracker
from ..trackers.events import Event, LoopEnded, MediaLogged, MetricsLogged, RunEnded, RunResumed, RunRewound, RunStarted
from ..trackers.factory import make_tracker
from ..trackers.journal.state import RunState
from ..trackers.journal.void import Voided
from ..training.config.files import parse_yaml
from ..training.config.layers import read_overrides
from ..training.outputs import require_outside_runs
from . import options
from .output import complain, progress_bar, reading_lines, say, table

_PLACE_SETTINGS = {"csv": "path", "journal": "path", "mlflow": "tracking_uri", "tensorboard": "log_dir", "wandb": "dir"}


def export(
    log: options.OneLog,
    to: Annotated[
        str,
        typer.Option(
            help="A name, or an entry such as '{type: mlflow, experiment: old}'.", metavar="TRACKER", show_default=False
        ),
    ],
    output: Annotated[
        str | None, typer.Option("--output", "-o", help="The tracker's file, folder or URI.", metavar="PLACE")
    ] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", help="Another setting of the tracker.", metavar="KEY=VALUE")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The new run's name. Default: the log's.", metavar="TEXT")] = None,
    step_column: options.StepColumn = None,
    pattern: options.Pattern = None,
    include_void: Annotated[
        bool, typer.Option("--include-void", help="Also copy the values that a resume has made void.")
    ] = False,
) -> None:
    """Write a log to a tracker as one new run, with its own steps and times.

    Exits 1 if a part of the log could not be read, or if the tracker could not store all of it.
    """
    options.import_from([])
    hints = options.hints(step_column, pattern)
    with located(source="--to"):
        tracker = make_tracker(_entry(to, output, settings or []))
        _require_outside(Path(log), tracker)
    with noting_losses() as losses, progress_bar(f"Exporting {log}") as progress:
        source = Log(log, Request(progress=progress, marks_void=True, **hints))
        events = _dated(_as_one_job(source.read(), include_void=include_void), Path(log))
        values = _export_events(events, tracker, name, fallback_name=source.name)
    if not tracker.has_started:
        raise LogError(f"{source.name}: holds no metric")
    if not tracker.flush(0):
        complain(f"the tracker has not stored all {values} values")
        raise typer.Exit(1)
    say(f"Exported {values} values of {source.name}", *table(tracker.views()))
    say(*reading_lines(source.request.readings))
    if losses:
        complain(f"the export lacks a part of {source.name}")
        raise typer.Exit(1)


def _entry(to: str, output: str | None, words: list[str]) -> dict[str, Any]:
    entry: Any = parse_yaml(to) if to.lstrip().startswith("{") else {"type": to}
    entry |= {".".join(word.path): word.value for word in read_overrides(words)}
    if output is not None:
        setting = _PLACE_SETTINGS.get(str(entry.get("type")).lower())
        if setting is None:
            raise ConfigError(f"--output is for {', '.join(_PLACE_SETTINGS)}; use --set for another tracker")
        is_file = setting == "tracking_uri" and ":/" not in output and output != "databricks"
        entry[setting] = f"sqlite:///{output}" if is_file else output
    return entry


def _require_outside(source: Path, tracker: ResultTracker) -> None:
    """Refuse a part of a run, and a target inside the source: what is written there would be read again, for ever."""
    if isinstance(tracker, TensorBoardTracker):
        is_read = (tracker.log_dir or Path("runs")).resolve().is_relative_to(source.resolve())
    else:
        path: Path | None = getattr(tracker, "path", None)
        is_read = path is not None and path.exists() and path.resolve().is_relative_to(source.resolve())
    if is_read:
        raise ConfigError(f"would write into {source}, which is being read; choose another place with --output")
    if place := getattr(tracker, "path", None) or getattr(tracker, "log_dir", None):
        require_outside_runs(place)


def _as_one_job(events: Iterable[Event], *, include_void: bool) -> Iterator[Event]:
    """What one job has to log to say the same as `events`, which were read with `marks_void`. Its end comes last."""
    state = RunState()
    latest = 0.0
    for event in events:
        latest = max(latest, event.time)
        if type(event) is not MetricsLogged:
            state.note(event)
        match event:
            case Voided(event=RunResumed(), is_of_visit=True) if state.loop_ended is None:
                yield LoopEnded(None, time=event.time)  # The visit's values must not pass for training.
            case Voided(is_of_visit=False) if include_void:
                yield event.event
            case RunResumed() | RunRewound() if not include_void:
                yield dataclasses.replace(event, void_since=latest)
            case Voided() | RunEnded():
                pass
            case _:
                yield event
    if state.started is not None:
        yield RunEnded(state.lasting_status, state.ended.error if state.ended else None, time=latest)


def _dated(events: Iterable[Event], source: Path) -> Iterator[Event]:
    """A backend needs dates. A log without any gets that of its file."""
    date = time.time()
    with suppress(OSError):
        date = source.stat().st_mtime
    for event in events:
        yield event if event.time >= FIRST_DATE else dataclasses.replace(event, time=date + event.time)


def _export_events(events: Iterable[Event], tracker: ResultTracker, name: str | None, *, fallback_name: str) -> int:
    """Make one new run of `events`, with their own steps and times. Returns the number of values.

    A journal's run keeps its tags and its last status. Nothing is started if the first event cannot be read.
    """
    rest = iter(events)
    first = next(rest, None)
    if first is None:
        return 0
    # Not the source's folder, into which the backends would write, nor its id, whose MLflow run they would continue.
    started = first if isinstance(first, RunStarted) else RunStarted("", time=first.time)
    tracker.emit(
        dataclasses.replace(started, id=uuid.uuid4().hex, name=name or started.name or fallback_name, dir=None)
    )
    values = 0
    latest = first.time
    ended = RunEnded("finished")
    try:
        for event in itertools.chain([first], rest):
            latest = max(latest, event.time)
            if type(event) is MetricsLogged:
                values += len(event.metrics)
            elif type(event) is MediaLogged:
                if not _is_intact(event):
                    continue
                values += 1
            if isinstance(event, RunEnded):
                ended = event
            elif not isinstance(event, RunStarted):
                tracker.emit(event)
    except BaseException as error:
        ended = RunEnded("failed", f"the export was cut short: {error}")
        raise
    finally:
        tracker.emit(RunEnded(ended.status, ended.error, views=tuple(tracker.views()), time=latest))
    return values


def _is_intact(event: MediaLogged) -> bool:
    try:
        event.content_or_file()
    except JournalError as error:
        report_loss(f"{error}, so it is left out")
        return False
    return True
