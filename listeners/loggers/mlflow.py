"""The `mlflow` module and `MlflowClient`.

Fluent calls, autolog and async logging all pass through the client's `log_metric` or `log_batch`, each with a client of
its own. So those are what is heard, and an attachment picks out the calls for one MLflow run.
"""

import itertools
import threading
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from .tracker import AttachedTracker, Logged, LoggerKind, Reader, add_kind, listen_to_methods


class _OneRun:
    """Reads the client calls for the run `run_id`, or else for the first run that is logged to."""

    def __init__(self, tracker: AttachedTracker, run_id: str | None) -> None:
        self.run_id = run_id
        self.readers: dict[str, Reader] = {"log_metric": self._log_metric, "log_batch": self._log_batch}
        self._tracker = tracker
        self._other_run: str | None = None
        self._times_at_zero: dict[str, int | None] = {}
        tracker.attachment.why_deaf = self._why_deaf

    def _is_ours(self, run_id: str) -> bool:
        self.run_id = self.run_id or run_id
        self._other_run = None if run_id == self.run_id else run_id
        return self._other_run is None

    def _why_deaf(self) -> str | None:
        if not self._other_run:
            return None
        return (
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
        return ({key: _as_stored(value)}, self._numbered([key], step)) if self._is_ours(run_id) else None

    def _log_batch(
        self, _: object, run_id: str, metrics: Iterable[Any] = (), *rest: Any, **options: Any
    ) -> list[Logged]:
        logged: list[Logged] = []
        if metrics and self._is_ours(run_id):
            for step, at_step in itertools.groupby(metrics, lambda metric: metric.step):
                values = {metric.key: _as_stored(metric.value) for metric in at_step}
                logged.append((values, self._numbered(values, step)))
        return logged

    def _numbered(self, keys: Collection[str], step: Any) -> Any:
        """An omitted step may have become 0 on its way here. A key that keeps coming at 0 is numbered in order."""
        if step is None:
            return None
        for key in keys:
            count = self._times_at_zero.get(key, 0)
            self._times_at_zero[key] = None if step or count is None else count + 1
        times = min(self._times_at_zero[key] or 0 for key in keys)
        return times if times > 1 else step


class _ActiveRun(_OneRun):
    """Reads the calls for the run that is active on this thread now, or else for the next one that is."""

    def __init__(self, tracker: AttachedTracker, mlflow: Any) -> None:
        super().__init__(tracker, _active_run_id(mlflow))
        self._mlflow = mlflow
        self._thread = threading.current_thread()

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
        ours = self._is_ours(run_id or _active_run_id(self._mlflow) or "")
        return ({key: _as_stored(value) for key, value in metrics.items()}, step) if ours else None

    def _bound_run(self) -> str | None:
        if self.run_id is None and threading.current_thread() is self._thread:
            self.run_id = _active_run_id(self._mlflow)
        return self.run_id

    def _is_ours(self, run_id: str) -> bool:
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


def _as_stored(value: Any) -> Any:
    return float(value) if isinstance(value, str) else value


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


def _nothing(*args: object, **kwargs: object) -> None:
    return None


def _connect_client(tracker: AttachedTracker, client: object, run_id: str | None = None) -> None:
    listen_to_methods(tracker, client, _OneRun(tracker, run_id).readers)


add_kind("mlflow", LoggerKind("the mlflow module", _connect_module))
add_kind("mlflow.tracking.client.MlflowClient", LoggerKind("an MlflowClient", _connect_client))
