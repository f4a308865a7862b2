"""A run on an MLflow server. Only a log that names one imports this, and with it mlflow."""

import logging.config
import re
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.utils.search_utils import SearchUtils

from ...common.process import own_write
from ...trackers.backends.mlflow.address import require_workspaces
from ...trackers.backends.mlflow.store import in_workspace, without_retries
from ..loggers.patching import answering, intercept
from .base import LogError, LogUnavailableError, Request
from .mlflow import Row, RunInfo, Store, several_runs

PAGE_POINTS = 25_000


class ServerStore(Store):
    """`name` is a run's id or name; the newest of that name is meant."""

    def __init__(self, uri: str, name: str, workspace: str | None, request: Request) -> None:
        require_workspaces(workspace)
        try:
            self._client: Any = _client_for(uri)
        except MlflowException as error:
            raise LogError(f"MLflow cannot use it: {error}") from None
        # Databricks has page tokens of its own.
        self._has_offsets = uri.startswith("http")
        self._name = name
        self._workspace = workspace
        self._request = request
        self._ends: dict[tuple[str, str], tuple[int, str]] = {}
        """For each key, how many points it had and the last of them."""

    def run(self) -> RunInfo:
        with _asking(self._workspace):
            run = self._by_id() or self._newest()
        latest = {metric.key: repr(_row(metric)) for metric in run.data._metric_objs}
        return RunInfo(run.info.run_id, run.info.start_time or 0, latest, run.data.params, run.data.tags)

    def rows(self, run_id: str, key: str) -> tuple[list[Row], bool]:
        """The history cannot be asked for "since". But a page token is an offset, so it can begin at the last point."""
        count, last = self._ends.get((run_id, key), (0, ""))
        rows = self._history(run_id, key, count - 1) if count and self._has_offsets else []
        if rows and repr(rows[0]) == last:
            self._ends[run_id, key] = count - 1 + len(rows), repr(rows[-1])
            return rows[1:], False
        # A point has arrived out of order, and has moved the later ones.
        if rows := self._history(run_id, key, 0):
            self._ends[run_id, key] = len(rows), repr(rows[-1])
        return rows, True

    def _history(self, run_id: str, key: str, offset: int) -> list[Row]:
        rows: list[Row] = []
        token = SearchUtils.create_page_token(offset).decode() if offset else None  # pyright: ignore[reportUnknownMemberType]
        while True:
            with _asking(self._workspace):
                page = self._client._tracking_client.store.get_metric_history(run_id, key, PAGE_POINTS, token)
            rows += map(_row, page)
            token = page.token
            if not token:
                return rows

    def _by_id(self) -> Any:
        if not re.fullmatch("[0-9a-f]{32}", self._name):
            return None
        try:
            return self._client.get_run(self._name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None

    def _newest(self) -> Any:
        experiments: list[str] = []
        token = None
        while token or not experiments:
            page = self._client.search_experiments(page_token=token)
            experiments += [found.experiment_id for found in page]
            token = page.token
            if not page:
                break
        # A name with a quote in it has no spelling in MLflow's filters, so it is narrowed down by a pattern.
        pattern = re.sub(r"[^\w ./-]", "_", self._name)
        found = self._client.search_runs(
            experiments, f"attributes.run_name LIKE '{pattern}'", order_by=["start_time DESC"]
        )
        runs = [run for run in found if run.info.run_name == self._name]
        if not runs:
            raise LogUnavailableError("has no such run")
        if len(runs) > 1:
            self._request.report_once("name", several_runs(self._name, runs[0].info.run_id))
        return runs[0]


@contextmanager
def _asking(workspace: str | None) -> Generator[None]:
    try:
        with without_retries(), own_write(), in_workspace(workspace):
            yield
    except MlflowException as error:
        raise LogUnavailableError(f"MLflow answers: {error}") from None


def _row(metric: Any) -> Row:
    return metric.timestamp, metric.step, metric.value


def _client_for(uri: str) -> MlflowClient:
    """Older versions replace the script's logging handlers with their own when they open a database."""
    undo = intercept(logging.config, "fileConfig", answering(None))
    try:
        return MlflowClient(uri)
    finally:
        undo()
