"""Getting the tracker that stands for a foreign logger, and passing what it hears on to a run."""

import inspect
import struct
import threading
import weakref
from collections import OrderedDict
from contextlib import ExitStack
from functools import partial
from typing import Any

from ...common.settings.checks import check_names
from ...trackers.base import ResultTracker
from ...trackers.events import MetricsLogged

# Importing them describes their loggers.
from . import frameworks, logging, mlflow, wandb  # noqa: F401  # pyright: ignore[reportUnusedImport]
from .tracker import AttachedTracker, calls, kind_of

# MLflow's autolog holds up to 500 values before it copies them.
_REMEMBERED_VALUES = 5000

_lock = threading.RLock()
# By the logger's id, since a logger need not be hashable and must not be kept alive.
_attached: dict[int, list[tuple[dict[str, Any], AttachedTracker]]] = {}


def attach(logger: object, **options: Any) -> AttachedTracker:
    """A tracker whose bus carries what is logged through `logger`, which behaves exactly as before.

    Attaching again gives the same tracker, until its `detach()` is called. The options are `pattern` for a
    `logging.Logger`, and `run_id` for an `MlflowClient`. Raises `ConfigError` for an object that is not supported.
    """
    tracker = tracker_for(logger, options)
    tracker.attachment.hold()
    return tracker


def tracker_for(logger: object, options: dict[str, Any]) -> AttachedTracker:
    """Like :func:`attach`, for a caller that holds the tracker itself and lets go of it later."""
    with _lock:
        for its_options, tracker in list(_attached.get(id(logger), [])):
            if options in ({}, its_options) and tracker.attachment.is_current():
                return tracker
        return _connect(logger, options)


def _connect(logger: object, options: dict[str, Any]) -> AttachedTracker:
    kind = kind_of(logger)
    check_names(options, list(inspect.signature(kind.connect).parameters)[2:])
    tracker = AttachedTracker(kind.label)
    key = id(logger)
    try:
        kind.connect(tracker, logger, **options)
    except BaseException:
        tracker.detach()
        raise
    _attached.setdefault(key, []).append((options, tracker))
    tracker.attachment.on_detach(lambda: _forget(key, (options, tracker)))
    # Another object may get the id of a logger that is gone, so the attachment goes with it, or else keeps it alive.
    try:
        finalizer = weakref.finalize(logger, tracker.attachment.orphan)
    except TypeError:
        tracker.attachment.on_detach(lambda: logger)
    else:
        finalizer.atexit = False
        tracker.attachment.on_detach(finalizer.detach)
    return tracker


def _forget(key: int, entry: tuple[dict[str, Any], AttachedTracker]) -> None:
    with _lock:
        _attached[key].remove(entry)
        if not _attached[key]:
            del _attached[key]


class AttachedLoggers:
    """Logs the values of the attached loggers to `run`, each once however many of the loggers it passes through."""

    def __init__(self, run: ResultTracker) -> None:
        self._run = run
        self._sources: set[AttachedTracker] = set()
        self._recent: OrderedDict[tuple[str, int, bytes], AttachedTracker] = OrderedDict()
        self._undo = ExitStack()

    def attach(self, logger: object, options: dict[str, Any]) -> AttachedTracker:
        source = tracker_for(logger, options)
        if source not in self._sources:
            self._sources.add(source)
            source.never_thin(self._run.thinning.monitored)  # So it knows which values it must not drop in silence.
            source.unusable_values = self._run.unusable_values
            self._undo.callback(source.attachment.hold())
            self._undo.enter_context(source.bus.subscribe(partial(self._pass_on, source), MetricsLogged))
        return source

    def close(self) -> None:
        self._undo.close()
        self._sources.clear()

    def _pass_on(self, source: AttachedTracker, event: MetricsLogged) -> None:
        # A logger that another one calls: the outer one is heard next, with the names that the user gave.
        outer = calls.under_way[: calls.under_way.index(source)] if source in calls.under_way else ()
        if any(tracker in self._sources and tracker.is_attached for tracker in outer):
            return
        with self._run.bus.lock:
            if not self._run.is_writing:  # Or else one of the run's backends is calling the logger.
                metrics = {k: v for k, v in event.metrics.items() if not self._is_copy(source, k, event.step, v)}
                self._run.log_metrics(metrics, None if calls.step_was_omitted else event.step)

    def _is_copy(self, source: AttachedTracker, key: str, step: int, value: float) -> bool:
        """Whether another logger had this value already. Autolog copies TensorBoard's later, and as float32."""
        if len(self._sources) == 1:
            return False
        first = self._recent.setdefault((key, step, _as_float32(value)), source)
        if len(self._recent) > _REMEMBERED_VALUES:
            self._recent.popitem(last=False)
        return first is not source


def _as_float32(value: float) -> bytes:
    try:
        return struct.pack("<f", value)
    except OverflowError:
        return struct.pack("<f", value * float("inf"))
