"""MLflow's stores, through its client: opening one safely, choosing a workspace, and how often a request is retried."""

import glob
import importlib
import threading
import uuid
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit

from mlflow import MlflowClient, environment_variables
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.mlflow_artifacts_repo import MlflowArtifactsRepository
from mlflow.tracking._tracking_service.utils import _tracking_store_registry  # pyright: ignore[reportPrivateUsage]
from mlflow.utils.uri import get_uri_scheme  # pyright: ignore[reportUnknownVariableType]

from ....common.errors import ConfigError, unknown
from ....common.files import rename
from ....common.locks import Lock
from .address import (
    DEFAULT_WORKSPACE,
    WORKSPACE_MODULE,
    current_workspace,
    has_workspaces,
    require_database,
    sqlite_path,
    sqlite_uri,
    unusable,
)

# Alembic, which creates MLflow's tables, keeps its state in module globals.
_creating_tables = threading.Lock()
_LONGEST_CREATION_SECONDS = 180.0

_workspace_context: Any = importlib.import_module(WORKSPACE_MODULE) if has_workspaces() else None

_RETRIES_SETTING: Any = environment_variables.MLFLOW_HTTP_REQUEST_MAX_RETRIES
_read_retries_setting: Callable[[], int] = _RETRIES_SETTING.get
_threads_without_retries: set[int] = set()


def check_uri(uri: str, *, offline: bool) -> None:
    """Refuse a scheme that MLflow does not know and, unless `offline`, a folder that it does not take."""
    try:
        scheme = cast("str", get_uri_scheme(uri))
        schemes = cast("Any", _tracking_store_registry)._registry
        if scheme not in schemes:
            raise ConfigError(f"cannot use {uri!r}: {unknown('scheme', scheme, filter(None, schemes))}")
        if scheme in ("", "file") and not offline:
            MlflowClient(uri)  # Recent versions refuse a plain folder, and say what to do.
    except (MlflowException, OSError) as error:
        raise unusable(uri, error) from None


def check_run_exists(uri: str, run_id: str) -> None:
    """Refuse an id that the store does not have."""
    try:
        connect(uri).get_run(run_id)
    except MlflowException as error:
        raise ConfigError(f"not in {uri}: {error}") from None


def prepare_sqlite(uri: str) -> None:
    """Create the tables of an SQLite store, one job at a time: MLflow fails when several do so at once."""
    path = sqlite_path(uri)
    if path is None:
        return
    with _creating_tables, ExitStack() as held:
        lock = Lock(path.with_name(f".{path.name}.lock"))
        held.callback(lock.release)
        # A holder that hangs is in nobody's way once the file is there, since it appears only when it is whole.
        if not lock.acquire(_LONGEST_CREATION_SECONDS) and not path.exists():
            raise TimeoutError(f"another job is creating {path} and does not finish; end that job")
        if not path.exists():
            _create_whole(path)
        require_database(path, timeout=20)
        _open_and_disconnect(uri)  # MLflow keeps its connections, also to a file that has since been replaced.


def connect(uri: str) -> Any:
    """A client for `uri`."""
    prepare_sqlite(uri)
    return MlflowClient(uri)


def artifacts_of(client: Any, run_id: str) -> Any:
    """Where a run's files are uploaded to."""
    location: str = client.get_run(run_id).info.artifact_uri
    if urlsplit(location).scheme == "mlflow-artifacts":
        # An older client would look for the server under MLflow's global tracking URI, and not under its own.
        return MlflowArtifactsRepository(location, client.tracking_uri)
    return client._tracking_client._get_artifact_repo(run_id)


@contextmanager
def in_workspace(workspace: str | None) -> Generator[None]:
    """Inside, on this thread, MLflow's calls go to `workspace`. With None, nothing changes."""
    # A server without workspaces refuses even the default one by name.
    if workspace is None or workspace == (current_workspace() or DEFAULT_WORKSPACE):
        yield
        return
    # MLflow's public setter also sets the environment variable, which the user's own calls read.
    token = _workspace_context._WORKSPACE.set(workspace)
    try:
        yield
    finally:
        _workspace_context._WORKSPACE.reset(token)


@contextmanager
def without_retries() -> Generator[None]:
    """Inside, on this thread, a request is not retried, unless the user has set the number of retries.

    We retry by ourselves. MLflow's retries would hide an outage for four minutes, create a second run when an
    answer is lost, and draw their jitter from the global `random`, which changes a seeded training.

    MLflow's only switch is an environment variable. A log may be read in the user's process, whose own calls read that
    too. So its reader is replaced.
    """
    _threads_without_retries.add(threading.get_ident())
    _RETRIES_SETTING.get = _retries
    try:
        yield
    finally:
        _threads_without_retries.discard(threading.get_ident())
        if not _threads_without_retries:
            _RETRIES_SETTING.__dict__.pop("get", None)


def _create_whole(path: Path) -> None:
    """Build a store under another name first. One whose creation was killed halfway is of no use to MLflow."""
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.*.partial*"):
        leftover.unlink()
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    _open_and_disconnect(sqlite_uri(partial))
    rename(partial, path.resolve(), replace=True)


def _open_and_disconnect(uri: str) -> None:
    cast("Any", MlflowClient(uri))._tracking_client.store.engine.dispose()


def _retries() -> int:
    return (
        0
        if threading.get_ident() in _threads_without_retries and not _RETRIES_SETTING.defined
        else _read_retries_setting()
    )
