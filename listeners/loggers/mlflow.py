"""The `mlflow` module and `MlflowClient`.

Fluent calls, autolog and async logging all pass through the client's `log_metric` or `log_batch`, each with a client of
its own. So those are what is heard, and an attachment picks out the calls for one MLflow run. Autolog gets there late,
so its values are heard where it queues them, or sooner if a policy is asked.
"""

import importlib
import itertools
import sys
import threading
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from ..selection import MissingMetricError
from .hooks import coming_from_autolog, repeated_by_autolog
from .tracker import AttachedTracker, Logged, LoggerKind, Reader, add_kind, calls, listen_to_methods


class _OneRun:
    """Reads the client calls for the run `run_id`, or else for the first run that is logged to."""

    def __init__(self, tracker: AttachedTracker, run_id: str | None) -> None:
        self.run_id = run_id
        self.readers: dict[str, Reader] = {"log_metric": self._log_metric, "log_batch": self._log_batch}
        self._tracker = tracker
        self._was_given_run = run_id is not None
        self._other_run: str | None = None
        self._times_at_zero: dict[str, int | None] = {}
        tracker.attachment.catch_up = self._catch_up

    def _is_ours(self, run_id: str, keys: Collection[str]) -> bool:
        self.run_id = self.run_id or run_id
        if not self._was_given_run and any(key in self._tracker.thinning.monitored for key in keys):
            self._other_run = None if run_id == self.run_id else run_id
        return run_id == self.run_id

    def _read(self, run_id: str, metrics: Mapping[str, Any], step: Any) -> Logged | None:
        if not metrics or not self._is_ours(run_id, metrics):
            return None
        return {key: float(value) if isinstance(value, str) else value for key, value in metrics.items()}, step

    def _catch_up(self, key: str) -> None:
        if self._other_run:
            raise MissingMetricError(
                f"this policy listens to the MLflow run {self.run_id}, but the values now go to {self._other_run}; "
                "build it inside that run, or on attach(client, run_id=...)"
            )

    def _log_metric(
        self,
        _: object,
        run_id: str,
        key: str,
        value: Any,
        timestamp: Any = None,
        step: Any = None,
        *rest: Any,
        **options: Any,
    ) -> Logged | None:
        return self._numbered(self._read(run_id, {key: value}, step))

    def _log_batch(
        self, _: object, run_id: str, metrics: Iterable[Any] = (), *rest: Any, **options: Any
    ) -> list[Logged]:
        by_step = itertools.groupby(metrics or (), lambda metric: metric.step)
        read = (self._read(run_id, {each.key: each.value for each in at_step}, step) for step, at_step in by_step)
        return list(filter(None, map(self._numbered, read)))

    def _numbered(self, logged: Logged | None) -> Logged | None:
        """An omitted step may have become 0 on its way here. A key that keeps coming at 0 is numbered in order."""
        if logged is None or logged[1] is None:
            return logged
        values, step = logged
        for key in values:
            count = self._times_at_zero.get(key, 0)
            self._times_at_zero[key] = None if step or count is None else count + 1
        times = min(self._times_at_zero[key] or 0 for key in values)
        return values, times if times > 1 else step


class _ActiveRun(_OneRun):
    """Reads the calls for the run that is active on this thread now, or else for the next one that is."""

    def __init__(self, tracker: AttachedTracker, mlflow: Any) -> None:
        super().__init__(tracker, _active_run_id(mlflow))
        self._mlflow = mlflow
        self._thread = threading.current_thread()
        self._latest: dict[str, tuple[Any, str]] = {}
        """The step and the value that were last heard of each key. As text, a NaN equals itself."""
        self._heard_early: dict[str, tuple[Any, str]] = {}
        """Those of them that MLflow is yet to log."""

    def is_current(self) -> bool:
        """Whether attaching now means this run. So attaching before a run starts, and again inside it, is one."""
        run_id = self._bound_run()
        return run_id == _active_run_id(self._mlflow) and (bool(run_id) or threading.current_thread() is self._thread)

    def log_metric(
        self,
        key: str,
        value: Any,
        step: Any = None,
        synchronous: Any = None,
        timestamp: Any = None,
        run_id: Any = None,
        *rest: Any,
        **options: Any,
    ) -> Logged | None:
        """Reads `mlflow.log_metric`."""
        return self.log_metrics({key: value}, step, run_id=run_id)

    def log_metrics(
        self,
        metrics: Mapping[str, Any],
        step: Any = None,
        synchronous: Any = None,
        run_id: Any = None,
        *rest: Any,
        **options: Any,
    ) -> Logged | None:
        """Reads `mlflow.log_metrics`."""
        return self._read(run_id or _active_run_id(self._mlflow) or "", metrics, step)

    def record_metrics(self, batch: Any, metrics: Mapping[str, Any], step: Any = None) -> Logged | None:
        """Reads the call with which autolog adds to a batch, for Lightning, XGBoost and LightGBM."""
        repeated = repeated_by_autolog()
        return self.log_metrics({k: v for k, v in metrics.items() if k not in repeated}, step, run_id=batch.run_id)

    def add_to_metrics_queue(self, key: str, value: float, step: int, time: int, run_id: str) -> Logged | None:
        """Reads the call with which autolog queues a scalar of a `SummaryWriter`."""
        logged = self._read(run_id, {key: value}, step)
        if logged:
            self._heard_early[key] = step, repr(value)
        return logged

    def _catch_up(self, key: str) -> None:
        if self._tracker.is_attached and self._tracker not in calls.under_way:
            values, step = coming_from_autolog(key) or ({}, 0)
            if key in values and self._is_ours(_active_run_id(self._mlflow) or "", [key]):
                value = float(values[key])
                if self._latest.get(key) != (step, repr(value)):
                    self._latest[key] = self._heard_early[key] = step, repr(value)
                    self._tracker.attachment.publish({key: value}, step)
        super()._catch_up(key)

    def _read(self, run_id: str, metrics: Mapping[str, Any], step: Any) -> Logged | None:
        logged = super()._read(run_id, metrics, step)
        if logged is None:
            return None
        news = dict(logged[0])
        for key, value in logged[0].items():
            self._latest[key] = step, repr(float(value)) if isinstance(value, float | int) else ""
            if self._heard_early.pop(key, None) == self._latest[key]:
                del news[key]
        return (news, step) if news else None

    def _bound_run(self) -> str | None:
        if self.run_id is None and threading.current_thread() is self._thread:
            self.run_id = _active_run_id(self._mlflow)
        return self.run_id

    def _is_ours(self, run_id: str, keys: Collection[str]) -> bool:
        if run_id == self._bound_run():
            return True
        active = self._mlflow.active_run()
        is_next_run = (
            active is not None and active.info.run_id == run_id and "mlflow.parentRunId" not in active.data.tags
        )
        if is_next_run and threading.current_thread() is self._thread:
            # Ours has ended. Letting go keeps a search over many runs from piling up listeners.
            self._other_run = run_id
            self._tracker.detach()
        return False


def _active_run_id(mlflow: Any) -> str | None:
    run = mlflow.active_run()
    return run.info.run_id if run else None


def _connect_module(tracker: AttachedTracker, mlflow: Any) -> None:
    run = _ActiveRun(tracker, mlflow)
    tracker.attachment.is_current = run.is_current
    for name, read in run.readers.items():
        tracker.attachment.listen(mlflow.MlflowClient, name, read)
    # Only here can an omitted step still be told from step 0.
    tracker.attachment.listen(mlflow, "log_metric", run.log_metric)
    tracker.attachment.listen(mlflow, "log_metrics", run.log_metrics)
    # `log_model` logs earlier metrics again. As a call of this logger, it hides the calls inside it.
    tracker.attachment.listen(mlflow.models.Model, "log", _nothing)
    batches = importlib.import_module("mlflow.utils.autologging_utils").BatchMetricsLogger
    tracker.attachment.listen(batches, "record_metrics", run.record_metrics)
    tracker.attachment.listen(batches, "flush", _nothing)
    if "torch" in sys.modules:
        with suppress(ImportError):  # mlflow-skinny lacks what this autolog needs.
            autolog = importlib.import_module("mlflow.pytorch._pytorch_autolog")
            tracker.attachment.listen(autolog, "add_to_metrics_queue", run.add_to_metrics_queue)


def _nothing(*args: object, **kwargs: object) -> None:
    return None


def _connect_client(tracker: AttachedTracker, client: object, run_id: str | None = None) -> None:
    listen_to_methods(tracker, client, _OneRun(tracker, run_id).readers)


add_kind("mlflow", LoggerKind("the mlflow module", _connect_module))
add_kind("mlflow.tracking.client.MlflowClient", LoggerKind("an MlflowClient", _connect_client))
