"""A run arrives in the MLflow workspace that it was logged for."""

import mlflow
import pytest
from mlflow.utils.workspace_context import WorkspaceContext

from resultbus.trackers import MLflowTracker
from support import log_points, points, readers
from support.mlflow_runs import deliver, logged_offline, only_run
from support.servers import running_mlflow_server

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def uri(empty_database, tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspaces")
    with running_mlflow_server(folder, options="--enable-workspaces", template=empty_database) as uri:
        for name in ("team-a", "team-b"):
            mlflow.MlflowClient(uri).create_workspace(name)
        yield uri


def workspaces_with(uri, experiment):
    found = []
    for name in ("default", "team-a", "team-b"):
        with WorkspaceContext(name):
            if readers.client(uri).get_experiment_by_name(experiment):
                assert only_run(uri, experiment)[1].series == points([1])
                found.append(name)
    return found


@pytest.mark.parametrize("in_the_shell_of_sync", [None, "team-b"])
@pytest.mark.parametrize("logged_for", [None, "team-a"])
def test_sync_delivers_to_the_workspace_of_the_job(uri, experiment, reports, logged_for, in_the_shell_of_sync):
    with pytest.MonkeyPatch.context() as job:
        if logged_for:
            job.setenv("MLFLOW_WORKSPACE", logged_for)
        with logged_offline(uri, experiment, reports) as run:
            log_points(run, [1])
    with pytest.MonkeyPatch.context() as shell:
        if in_the_shell_of_sync:
            shell.setenv("MLFLOW_WORKSPACE", in_the_shell_of_sync)
        deliver(run.dir)
    assert workspaces_with(uri, experiment) == [logged_for or in_the_shell_of_sync or "default"]


def test_a_workspace_that_was_chosen_in_code_reaches_the_thread_that_delivers(uri, experiment):
    with WorkspaceContext("team-b"):
        tracker = MLflowTracker(uri, experiment)
    with tracker:
        log_points(tracker, [1])
    assert workspaces_with(uri, experiment) == ["team-b"]
