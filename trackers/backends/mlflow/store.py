"""MLflow's stores: checking a tracking URI, opening it safely, its workspaces, and how often its client retries."""

# MLflow imports this only when it needs a thread pool, and that import fails once the interpreter is shutting down.
import concurrent.futures.thread  # noqa: F401  # pyright: ignore[reportUnusedImport]
import glob
import importlib
import importlib.util
import logging.config
import sqlite3
import threading
import uuid
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote, urlsplit

from mlflow import MlflowClient, environment_variables
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.mlflow_artifacts_repo import MlflowArtifactsRepository
from mlflow.tracking._tracking_service.utils import _tracking_store_registry  # pyright: ignore[reportPrivateUsage]
from mlflow.utils.uri import get_uri_scheme  # pyright: ignore[reportUnknownVariableType]
from sqlalchemy.engine import URL, make_url
from sqlalchemy.exc import ArgumentError

from ....common.errors import ConfigError, unknown
from ....common.files import rename, require_writable
from ....common.locks import Lock
from ....common.process import command
from ...journal.sweep import levels_in_multirun

_DEFAULT_NAME = "mlflow.db"
# Alembic, which creates MLflow's tables, keeps its state in module globals.
_creating_tables = threading.Lock()
_LONGEST_CREATION_SECONDS = 180.0

DEFAULT_WORKSPACE = "default"
_WORKSPACE_MODULE = "mlflow.utils.workspace_context"
_workspace_context: Any = (
    importlib.import_module(_WORKSPACE_MODULE) if importlib.util.find_spec(_WORKSPACE_MODULE) else None
)

_RETRIES_SETTING: Any = environment_variables.MLFLOW_HTTP_REQUEST_MAX_RETRIES
_read_retries_setting: Callable[[], int] = _RETRIES_SETTING.get
_threads_without_retries: set[int] = set()


def sqlite_uri(path: Path) -> str:
    """The URI of a database file, which stays true when the working directory changes."""
    escaped = URL.create("sqlite", database=path.absolute().as_posix()).render_as_string()
    return escaped.replace("%2F", "/").replace("%3A", ":")


def default_uri(folder: Path) -> str:
    """The store in `folder`, for a tracker that was given none."""
    return sqlite_uri(folder / _DEFAULT_NAME)


def default_home(run_dir: Path) -> Path:
    """The folder of a run's default store: the one above `run_dir`, or that of its Hydra multirun.

    A store that is beside the run already goes first, so no run leaves the one that has it.
    """
    run_dir = run_dir.resolve()
    levels = None if (run_dir.parent / _DEFAULT_NAME).exists() else levels_in_multirun(run_dir)
    return run_dir.parents[levels - 1] if levels else run_dir.parent


def run_name(run_dir: Path) -> str:
    """Its folder's name. In a multirun, where all may have the same, with that of its job before it."""
    return "/".join(run_dir.parts[-(levels_in_multirun(run_dir) or 1) :])


def sqlite_path(uri: str) -> Path | None:
    """The database file that `uri` names, if it names one."""
    database = make_url(uri).database if uri.startswith("sqlite:") else None
    return Path(database) if database and database != ":memory:" else None


def checked_uri(uri: str, *, offline: bool) -> str:
    """`uri`, once all that can be checked without a network is checked. Raises :class:`ConfigError`.

    With `offline` no file is touched: a store may be out of this machine's reach too.
    """
    try:
        scheme = cast("str", get_uri_scheme(uri))
        schemes = cast("Any", _tracking_store_registry)._registry
        path = sqlite_path(uri)
        if path is not None:
            uri = uri if path.is_absolute() else sqlite_uri(path)
            if offline:
                return uri
            require_writable(path.parent)
            if path.parent.exists():  # Otherwise it may lie in a run folder, which a failed start must not leave.
                prepare_sqlite(uri)
        elif scheme in ("", "file"):
            if not offline:
                MlflowClient(uri)  # Recent versions refuse a plain folder, and say what to do.
        elif scheme not in schemes:
            raise ConfigError(f"cannot use {uri!r}: {unknown('scheme', scheme, filter(None, schemes))}")
    except (MlflowException, ArgumentError, sqlite3.Error, OSError) as error:
        raise ConfigError(
            f"MLflow cannot use {uri!r} (expected, for example, 'sqlite:///mlflow.db' or 'http://host:5000'): {error}"
        ) from None
    return uri


def check_run_exists(uri: str | None, run_id: str) -> None:
    """Refuse an id that a local store does not have. A server is not asked, since it may be down."""
    path = None if uri is None else sqlite_path(uri)
    if uri is not None and path is not None and path.exists():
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
        # MLflow would retry a file that it cannot open for more than a minute.
        with closing(sqlite3.connect(path, timeout=20)) as database:
            database.execute("PRAGMA schema_version")
        open_client(uri)


def open_client(uri: str) -> Any:
    """A client. Older versions replace the script's logging handlers with their own when they open a database."""
    with ExitStack() as undo:
        if logging.config.fileConfig is not _configure_nothing:  # Another thread may be here too.
            undo.callback(setattr, logging.config, "fileConfig", logging.config.fileConfig)
            logging.config.fileConfig = _configure_nothing
        return MlflowClient(uri)


def connect(uri: str) -> Any:
    """A client for `uri`."""
    prepare_sqlite(uri)
    return open_client(uri)


def artifacts_of(client: Any, run_id: str) -> Any:
    """Where a run's files are uploaded to."""
    location: str = client.get_run(run_id).info.artifact_uri
    if urlsplit(location).scheme == "mlflow-artifacts":
        # An older client would look for the server under MLflow's global tracking URI, and not under its own.
        return MlflowArtifactsRepository(location, client.tracking_uri)
    return client._tracking_client._get_artifact_repo(run_id)


def view(uri: str, state: Mapping[str, Any]) -> str:
    """The address of the page of the run in a destination's `state`, or the command that serves it."""
    run_id = state.get("run_id")
    workspace = state.get("workspace", DEFAULT_WORKSPACE)
    if urlsplit(uri).scheme in ("http", "https"):
        page = f"/#/experiments/{state.get('experiment_id')}/runs/{run_id}" if run_id else ""
        return uri.rstrip("/") + page + ("" if workspace == DEFAULT_WORKSPACE else f"?workspace={quote(workspace)}")
    if uri.startswith("databricks"):
        return f"run {run_id or '(not yet created)'} on {uri}"
    return command("mlflow", "ui", "--backend-store-uri", uri)


def current_workspace() -> str | None:
    """The workspace to which this thread's own MLflow calls go, if one is chosen."""
    return None if _workspace_context is None else _workspace_context.get_request_workspace()


def require_workspaces(workspace: str | None) -> None:
    """Raise if this version of MLflow would ignore `workspace`."""
    if _workspace_context is None and workspace not in (None, DEFAULT_WORKSPACE):
        raise ConfigError(
            f"the run is in the workspace {workspace!r}, and this MLflow has no workspaces. "
            "Get one that has with: pip install --upgrade mlflow"
        )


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

    Delivery retries by itself. MLflow's retries would hide an outage for four minutes, create a second run when an
    answer is lost, and draw their jitter from the global `random`, which changes a seeded training.

    MLflow's only switch is an environment variable, which the user's own calls read too. So its reader is replaced.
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
    open_client(sqlite_uri(partial))._tracking_client.store.engine.dispose()
    rename(partial, path.resolve(), replace=True)


def _configure_nothing(*args: object, **kwargs: object) -> None:
    pass


def _retries() -> int:
    return (
        0
        if threading.get_ident() in _threads_without_retries and not _RETRIES_SETTING.defined
        else _read_retries_setting()
    )
