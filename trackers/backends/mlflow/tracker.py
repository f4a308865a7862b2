"""The MLflow tracker's settings, and where they point."""

import getpass
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import TypeAdapter, ValidationError

from ....common.durations import to_seconds
from ....common.errors import ConfigError, located
from ....common.plain import to_plain, to_text
from ....common.settings.checks import Cadence, Duration, Name, Text, Texts, as_list, checked, read_by
from ...delivery.commissions import in_helper
from ...delivery.feed import Destination
from ...delivery.tracker import RemoteTracker
from ...events import RunStarted
from ...thinning import Thinning
from . import address
from .destination import MLflowDestination


def _read_all_or_items(value: object) -> bool | list[str]:
    with suppress(ValidationError):  # Also the words that YAML 1.2 leaves as text, such as `yes`.
        return TypeAdapter(bool).validate_python(value)
    names = as_list(value)
    if not names or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"expected true, false or names of items such as [model], got {value!r}")
    return names


_AllOrItems = Annotated[bool | str | Iterable[str], read_by(_read_all_or_items, bool | str | list[str])]


class MLflowTracker(RemoteTracker):
    """Delivers a run to MLflow from a helper process, so the script need not import MLflow. It sets no active run.

    `tracking_uri` defaults to ``MLFLOW_TRACKING_URI``, or else to an SQLite file ``mlflow.db`` beside the run folder
    or in its Hydra multirun (without a folder, in the working directory). `experiment` is a name, and is created if
    need be. With `run_id`, that run is continued. ``MLFLOW_RUN_ID`` and ``MLFLOW_WORKSPACE`` are read when the tracker
    is built. `log_best_checkpoint` uploads the best checkpoint when the run ends, or only the items of it that a list
    names. With `offline` the store is never touched, and ``resultbus sync`` delivers the run.
    """

    _takes_masked = ("tracking_uri", "run_name", "tags")  # The URI then comes from its variable. The others are labels.

    @checked
    def __init__(
        self,
        tracking_uri: Name | None = None,
        experiment: Name | None = None,
        *,
        run_name: Name | None = None,
        tags: Mapping[Name, Text] | None = None,
        parent_run_id: Name | None = None,
        run_id: Name | None = None,
        log_best_checkpoint: _AllOrItems = False,
        give_up_after: Duration = 30,
        offline: bool = False,
        every: Cadence | None = None,
        metrics: Texts | None = None,
    ) -> None:
        super().__init__(to_seconds(give_up_after), Thinning.of(every, metrics), offline=offline)
        address.require_mlflow()
        uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        with located("tracking_uri"):
            uri = address.checked_uri(address.with_secrets(uri), offline=offline) if uri else None
            if uri and not address.is_well_known(uri):
                in_helper(_check_uri, uri, offline)
        self.tracking_uri = self._given_uri = uri
        if run_id and experiment:
            raise ConfigError("an existing run already has its experiment; give one or the other", "run_id")
        database = address.sqlite_path(uri) if uri and not offline else None  # A server is not asked: it may be down.
        for setting, given_id in (("run_id", run_id), ("parent_run_id", parent_run_id)):
            if given_id and database is not None and database.exists():
                with located(setting):
                    in_helper(_check_run_exists, uri, given_id)
        self._settings = {
            "experiment": experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME"),
            "experiment_id": None if experiment else os.environ.get("MLFLOW_EXPERIMENT_ID"),
            "run_id": run_id,
            # A run that is to be nested cannot be the launcher's, which is most likely its parent.
            "launcher_run_id": None if run_id or parent_run_id else os.environ.get("MLFLOW_RUN_ID"),
            "workspace": address.current_workspace(),
            "run_name": to_plain(run_name),
            "tags": ({} if run_id else _origin_tags()) | _parent_tag(parent_run_id) | to_plain(tags or {}),
            "log_best_checkpoint": log_best_checkpoint,
        }

    @property
    def run_id(self) -> str | None:
        """MLflow's id of the run, or None until it exists there. `flush()` waits for that."""
        return self._place().get("run_id")

    def views(self) -> list[tuple[str, str]]:
        if self._feed is None or self.tracking_uri is None:
            return []
        return [("MLflow", address.view(self.tracking_uri, self._awaited_place))]

    def _destination_for(self, run: RunStarted, folder: Path) -> Destination:
        uri = self._given_uri or (None if run.dir else address.default_uri(Path.cwd()))
        destination = MLflowDestination(folder, {"tracking_uri": uri, **self._settings})
        self.tracking_uri = destination.uri
        return destination


def _check_uri(uri: str, offline: bool) -> None:
    from .store import check_uri

    check_uri(uri, offline=offline)


def _check_run_exists(uri: str, run_id: str) -> None:
    from .store import check_run_exists

    check_run_exists(uri, run_id)


def _origin_tags() -> dict[str, str]:
    """What MLflow's own `start_run` would show in the columns User and Source."""
    tags = {"mlflow.source.name": to_text(sys.argv[0] if sys.argv else ""), "mlflow.source.type": "LOCAL"}
    with suppress(OSError, KeyError):  # A container's user may have no name.
        tags["mlflow.user"] = getpass.getuser()
    return tags


def _parent_tag(parent_run_id: str | None) -> dict[str, str]:
    return {"mlflow.parentRunId": parent_run_id} if parent_run_id else {}
