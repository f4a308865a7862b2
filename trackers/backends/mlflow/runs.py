"""Finding the run in MLflow that a journal belongs in, or creating it."""

import threading
from collections.abc import Mapping
from typing import Any

from mlflow.exceptions import MlflowException

from ....common.errors import ResultbusError
from ....common.notices import report
from . import store
from .entries import NAME_LIMIT

_ID_TAG = "resultbus.id"
# The first batch of each run sets it.
_DELIVERED_TAG = "mlflow.source.type"
_DEFAULT_EXPERIMENT_ID = "0"
_taking_launchers_run = threading.Lock()


class RunFinder:
    """Looks in the store at `uri` for the run that is marked with `own_id`, by a tracker's `settings`."""

    def __init__(self, client: Any, uri: str, settings: Mapping[str, Any], own_id: str) -> None:
        self._client = client
        self._uri = uri
        self._settings = settings
        self._own_id = own_id

    def find_or_create(self, name: str, start_milliseconds: int) -> Any:
        if (launchers := self._launchers_run()) is not None:
            return launchers
        experiment_id = self._experiment_id()
        # An earlier attempt may have created the run and never heard the answer, or the store may have moved since.
        if (found := self._search(experiment_id)) is not None:
            return found
        tags = {_ID_TAG: self._own_id, "mlflow.user": self._settings["tags"].get("mlflow.user", "unknown")}
        # Without a name MLflow draws one from the global `random`, which would change the user's seeded training.
        created = self._client.create_run(experiment_id, start_milliseconds, tags, name[:NAME_LIMIT])
        # If this job stood still since its search, the job that took over from it has created a run as well.
        # MLflow has no conditional create, so each job looks again, and deletes nothing but its own empty run.
        found = self._search(experiment_id)
        if found is None or found.info.run_id == created.info.run_id:
            return created
        self._client.delete_run(created.info.run_id)
        return found

    def _search(self, experiment_id: str) -> Any:
        """The marked run, or None. Of several, all jobs pick the same: the first that has been delivered to, if any."""
        marked = self._client.search_runs([experiment_id], f"tags.`{_ID_TAG}` = '{self._own_id}'")
        return min(marked, key=lambda run: _DELIVERED_TAG not in run.data.tags, default=None)

    def _launchers_run(self) -> Any:
        """The run that ``MLFLOW_RUN_ID`` named, if it is ours. As in `mlflow.start_run`, only one run gets it."""
        if not (run_id := self._settings.get("launcher_run_id")):
            return None
        with _taking_launchers_run:
            try:
                run = self._client.get_run(run_id)
            except MlflowException as error:
                if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                    raise
                run = None
            if run is not None and run.data.tags.get(_ID_TAG, self._own_id) != self._own_id:
                return None
            if problem := self._why_not(run):
                report(f"MLFLOW_RUN_ID names the run {run_id}, which {problem}, so this run gets one of its own")
                return None
            self._client.set_tag(run_id, _ID_TAG, self._own_id, synchronous=True)
        return run

    def _why_not(self, run: Any) -> str | None:
        if run is None or run.info.lifecycle_stage != "active":
            return f"is deleted or is not in {self._uri}"
        name = self._settings["experiment"]
        if name and name != self._client.get_experiment(run.info.experiment_id).name:
            return f"is not in the experiment {name!r}"
        return None

    def _experiment_id(self) -> str:
        name = self._settings["experiment"]
        if not name:
            return self._settings["experiment_id"] or _DEFAULT_EXPERIMENT_ID
        experiment = self._client.get_experiment_by_name(name)
        if experiment is None:
            # MLflow would put a local store's artifacts under whatever the working directory is.
            database = store.sqlite_path(self._uri)
            artifacts = database and (database.parent / "mlartifacts").as_uri()
            try:
                return self._client.create_experiment(name, artifacts)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
                experiment = self._client.get_experiment_by_name(name)  # Another job was faster.
        if experiment.lifecycle_stage != "active":
            raise ResultbusError(f"the experiment {name!r} is deleted; restore it in MLflow, or use another name")
        return experiment.experiment_id
