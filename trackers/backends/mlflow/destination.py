"""MLflow as the destination of a feed. It imports MLflow only when there is something to deliver."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ....common.errors import needs_extra
from ....common.secrets import redact, without_secrets
from ...delivery.feed import Destination
from ...events import Event
from .address import default_home, default_uri, require_workspaces, sqlite_path, with_secrets

if TYPE_CHECKING:
    from .remote_run import RemoteRun

# A request takes 1,000 entries, and some of them are tags.
_VALUES_PER_BATCH = 990


class MLflowDestination(Destination):
    """Stores events through `MlflowClient`.

    A `tracking_uri` of None stands for the SQLite file in `default_home`, wherever that is now. The settings
    `workspace` and `launcher_run_id` are missing from older cursors. The state says where the run is (`store`,
    `workspace`, `experiment_id`, `run_id`), and holds its `checkpoints`, the `postponed` entries, the `media` that
    are yet to be uploaded, when the latest `job` began, and whether that is `superseded`.
    """

    backend = "mlflow"
    address_settings = ("tracking_uri", "experiment", "experiment_id", "run_id")

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        super().__init__(folder, settings | {"tags": without_secrets(settings["tags"])})
        self.uri = with_secrets(settings["tracking_uri"] or default_uri(default_home(folder)))
        self.values_per_batch = _VALUES_PER_BATCH
        self._run: RemoteRun | None = None
        self._reported: set[str] = set()
        require_workspaces(settings.get("workspace"))

    def __str__(self) -> str:
        return f"MLflow at {redact(self.uri)}"

    def replace_state(self, state: dict[str, Any]) -> None:
        super().replace_state(state)
        self._run = None

    @property
    def unfinished(self) -> str | None:
        run = self._run
        if self.state.get("postponed"):
            return (run and run.why_postponed) or "it has failed on some values"
        if self.state.get("media"):
            return (run and run.why_media_wait) or "it has failed on an upload"
        return None

    def has_left_its_store(self) -> bool:
        """Whether the run was delivered to a default store that is not the one beside its folder now."""
        return self.settings["tracking_uri"] is None and self.state.get("store", self.uri) != self.uri

    def prepare(self) -> None:
        if sqlite_path(self.uri):
            self._remote_run()
        else:  # The client of a database server connects as it is built.
            importlib.import_module(".remote_run", __package__)

    def deliver(self, events: Sequence[Event]) -> None:
        self._remote_run().deliver(events)

    def mark_killed(self, milliseconds: int) -> None:
        self._remote_run().mark_killed(milliseconds)

    def _remote_run(self) -> "RemoteRun":
        with needs_extra("mlflow"):
            from .remote_run import RemoteRun

        self._run = self._run or RemoteRun(self, self.uri, self._reported)
        return self._run
