"""Where a run goes in MLflow: tracking URIs, the default store and workspaces. Nothing here imports MLflow."""

import importlib.machinery
import importlib.metadata
import importlib.util
import os
import re
import sqlite3
import sys
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from ....common.errors import ConfigError, require_extra
from ....common.files import require_writable
from ....common.process import command
from ....common.secrets import HIDDEN, may_stand_for, redact
from ....common.settings.masked import MASKED_SETTING
from ....common.versions import check_version
from ...journal.sweep import levels_in_multirun

DEFAULT_WORKSPACE = "default"
WORKSPACE_MODULE = "mlflow.utils.workspace_context"

_DEFAULT_NAME = "mlflow.db"
_SQLITE = "sqlite:///"
# SQLAlchemy takes long to import, and its versions differ only in how they escape the other characters.
_PLAIN_PATH = re.compile(r"[\w./: +~-]*", re.ASCII)
_SERVER = re.compile(r"(https?|databricks(-uc)?|(postgresql|mysql|mssql)(\+\w+)?)://.*|databricks(-uc)?")


def require_mlflow() -> None:
    """Raise `MissingExtraError` unless it is installed, and warn of a version that is not supported."""
    require_extra("mlflow", "mlflow")
    for name in ("mlflow-skinny", "mlflow"):
        for distribution in importlib.metadata.distributions(name=name):
            check_version("mlflow", distribution.version)
            return


def sqlite_uri(path: Path) -> str:
    """The URI of a database file, which stays true when the working directory changes."""
    database = path.absolute().as_posix()
    if _PLAIN_PATH.fullmatch(database):
        return _SQLITE + database
    from sqlalchemy.engine import URL

    return URL.create("sqlite", database=database).render_as_string().replace("%2F", "/").replace("%3A", ":")


def sqlite_path(uri: str) -> Path | None:
    """The database file that `uri` names, if it names one. Raises :class:`ConfigError`."""
    database = uri.removeprefix(_SQLITE) if uri.startswith("sqlite:") else None
    if database and (database == uri or not _PLAIN_PATH.fullmatch(database)):
        from sqlalchemy.engine import make_url
        from sqlalchemy.exc import ArgumentError

        try:
            database = make_url(uri).database
        except ArgumentError as error:
            raise unusable(uri, error) from None
    return Path(database) if database and database != ":memory:" else None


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


def with_secrets(uri: str) -> str:
    """A cursor and a stored config hold the URI without its password, which then has to come from the environment."""
    if HIDDEN not in uri:
        return uri
    full = os.environ.get("MLFLOW_TRACKING_URI", "")
    if not may_stand_for(uri.replace(MASKED_SETTING, HIDDEN), full):
        raise ConfigError(f"passwords are not stored; set MLFLOW_TRACKING_URI to the full form of {uri}")
    return full


def checked_uri(uri: str, *, offline: bool) -> str:
    """`uri`, with a database file's absolute path. Raises :class:`ConfigError` if that file is plainly of no use.

    With `offline` no file is touched: a store may be out of this machine's reach too.
    """
    path = sqlite_path(uri)
    if path is None:
        return uri
    if not offline:
        require_writable(path.parent)
        try:
            if path.exists():
                require_database(path, timeout=0)
        except (sqlite3.Error, OSError) as error:
            if "locked" not in str(error):  # Another job is writing to it.
                raise unusable(uri, error) from None
    return uri if path.is_absolute() else sqlite_uri(path)


def is_well_known(uri: str) -> bool:
    """Whether each version of MLflow takes `uri`. About a folder or another scheme, MLflow has to be asked."""
    return bool(_SERVER.fullmatch(uri) or sqlite_path(uri))


def require_database(path: Path, timeout: float) -> None:
    """Raises `sqlite3.Error`. MLflow would retry a file that it cannot open for more than a minute."""
    with closing(sqlite3.connect(path, timeout=timeout)) as database:
        database.execute("PRAGMA schema_version")


def unusable(uri: str, cause: Exception) -> ConfigError:
    """The error for a `uri` that MLflow, or what it builds on, has refused."""
    return ConfigError(
        f"MLflow cannot use {uri!r} (expected, for example, 'sqlite:///mlflow.db' or 'http://host:5000'): {cause}"
    )


def view(uri: str, find_state: Callable[[], Mapping[str, Any]]) -> str:
    """The address of the page of the run in a destination's state, or the command that serves it."""
    is_served = urlsplit(uri).scheme in ("http", "https")
    if not is_served and not uri.startswith("databricks"):
        return command("mlflow", "ui", "--backend-store-uri", redact(uri))  # Quoting could hide its password.
    state = find_state()
    run_id = state.get("run_id")
    workspace = state.get("workspace", DEFAULT_WORKSPACE)
    if is_served:
        page = f"/#/experiments/{state.get('experiment_id')}/runs/{run_id}" if run_id else ""
        return uri.rstrip("/") + page + ("" if workspace == DEFAULT_WORKSPACE else f"?workspace={quote(workspace)}")
    return f"run {run_id or '(not yet created)'} on {uri}"


def current_workspace() -> str | None:
    """The workspace to which this thread's own MLflow calls go, if one is chosen."""
    if context := sys.modules.get(WORKSPACE_MODULE):
        return context.get_request_workspace()
    chosen = os.environ.get("MLFLOW_WORKSPACE", "").strip()
    return chosen if chosen and has_workspaces() else None


def has_workspaces() -> bool:
    """Whether the installed version of MLflow knows of them."""
    package = importlib.util.find_spec("mlflow")
    folders = [str(Path(folder, "utils")) for folder in (package and package.submodule_search_locations) or ()]
    return importlib.machinery.PathFinder.find_spec(WORKSPACE_MODULE, folders) is not None


def require_workspaces(workspace: str | None) -> None:
    """Raise if this version of MLflow would ignore `workspace`."""
    if workspace not in (None, DEFAULT_WORKSPACE) and not has_workspaces():
        raise ConfigError(
            f"the run is in the workspace {workspace!r}, and this MLflow has no workspaces. "
            "Get one that has with: pip install --upgrade mlflow"
        )
