"""What all tests share. A warning or a report of ours that a test does not expect fails it.

Property tests are seeded. HYPOTHESIS_PROFILE=soak gives each 10,000 examples and tries Ctrl-C at every line; add
ARGS="--timeout 0 -m ''" for that. The tests' folders are removed at the end, unless you pass --basetemp=FOLDER.
"""

import functools
import gc
import logging.config
import os
import re
import runpy
import shutil
import signal
import sys
import tempfile
import uuid
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, settings

from resultbus.listeners.loggers import attach
from resultbus.trackers import exits
from resultbus.trackers.delivery import commissions
from support import ROOT, buckets, helper
from support.servers import Gateway, running_mlflow_server

# Set before anything imports mlflow, and inherited by the processes that tests start.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "KERAS_BACKEND": "torch"}
# The models are tiny, and the tests' processes share the cores.
os.environ |= dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
# Hundreds of processes are started. None should compile the library anew, and each gets sitecustomize.py.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests")]))
runpy.run_path(str(ROOT / "tests/sitecustomize.py"))
buckets.aim_at(buckets.NOWHERE)
# These would write into the home folder.
_home = tempfile.TemporaryDirectory()
os.environ |= dict.fromkeys(
    ["KERAS_HOME", "PYSTOW_HOME", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "MPLCONFIGDIR"], _home.name
)
for name in ("TRACKING_URI", "EXPERIMENT_NAME", "EXPERIMENT_ID", "RUN_ID", "WORKSPACE", "ALLOW_FILE_STORE"):
    os.environ.pop(f"MLFLOW_{name}", None)
for name in [name for name in os.environ if name.startswith("RESULTBUS_")]:
    del os.environ[name]
# An old MLflow client that a test opens for itself would take pytest's handlers away, and with them all reports.
logging.config.fileConfig = lambda *args, **kwargs: None
# A shell has what runs in the background ignore Ctrl-C, and the processes that it starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
# One helper serves all tests of this process, so that it imports MLflow only once.
commissions._IDLE_SIGNS_OF_LIFE = sys.maxsize

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.register_profile("soak", settings.get_profile("seeded"), max_examples=10_000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))

MEMORY = "/dev/shm"
HEAVY_FIXTURES = {"empty_database", "server_uri", "object_store"}
HEAVY_PACKAGES = {
    "accelerate",
    "keras",
    "lightgbm",
    "lightning",
    "mlflow",
    "pykeen",
    "stable_baselines3",
    "torch",
    "transformers",
    "wandb",
    "xgboost",
}


class NoHeavyPackages:
    """Makes a core test fail if it needs one of them, also where they are installed."""

    def find_spec(self, name, path=None, target=None):
        if name in HEAVY_PACKAGES:
            raise ModuleNotFoundError(f"a test that imports {name} needs the mark `heavy`", name=name)


def pytest_addoption(parser):
    parser.addoption("--core", action="store_true", help="run only the tests without the mark `heavy`")
    parser.addoption("--only-with-server", action="store_true", help="run only the tests that use an MLflow server")


@pytest.hookimpl(tryfirst=True)  # Before pytest reads `basetemp`.
def pytest_configure(config):
    if config.getoption("--core"):
        sys.meta_path.insert(0, NoHeavyPackages())
    elif config.option.basetemp is None and has_room_in_memory():
        # A short run spends two fifths of its time on a disk, most of that in syncing.
        folder = tempfile.TemporaryDirectory(prefix="pytest-", dir=MEMORY, ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        config.option.basetemp = folder.name


def has_room_in_memory():
    """A container may have only 64 MB there, and forbid running the programs that tests write."""
    if not os.access(MEMORY, os.W_OK) or os.statvfs(MEMORY).f_flag & os.ST_NOEXEC:
        return False
    return min(shutil.disk_usage(MEMORY).free, psutil.virtual_memory().available / 2) > 4e9


def pytest_ignore_collect(collection_path, config):
    """A file that is heavy as a whole is not even imported."""
    if config.getoption("--core") and collection_path.match("test_*.py"):
        return (
            bool(re.search(r"(?m)^pytestmark = (.*|\[[^\]]*)mark\.heavy", collection_path.read_text("utf-8"))) or None
        )
    return None


def pytest_collection_modifyitems(config, items):
    if config.getoption("--core"):
        heavy = [item for item in items if item.get_closest_marker("heavy") or HEAVY_FIXTURES & {*item.fixturenames}]
        config.hook.pytest_deselected(items=heavy)
        items[:] = [item for item in items if item not in heavy]
    if config.getoption("--only-with-server"):
        others = [item for item in items if "server" not in " ".join([item.name, *item.fixturenames])]
        config.hook.pytest_deselected(items=others)
        items[:] = [item for item in items if item not in others]


@pytest.fixture(autouse=True)
def quick_garbage_collection(request):
    """Hides from the collector the millions of objects that imports and earlier files have left.

    The frameworks collect garbage in each fit, and a run searches all objects for averaged models. Either would take
    longer than a tiny training.
    """
    freeze_once_for(request.path, len(sys.modules) // 200)


@functools.lru_cache(maxsize=1)
def freeze_once_for(*_):
    gc.collect()
    gc.freeze()


@pytest.fixture
def tmp_path(tmp_path, request):
    if request.node.get_closest_marker("disk"):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            yield Path(folder).resolve()
    else:
        yield tmp_path


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def reports(caplog):
    """What resultbus reported. A test that does not take its reports must not cause any."""
    taken = 0

    def take():
        nonlocal taken
        records = caplog.records or caplog.get_records("call")
        messages = [record.getMessage() for record in records if record.name == "resultbus"]
        fresh, taken = messages[taken:], len(messages)
        return fresh

    yield take
    assert take() == []


@pytest.fixture
def set_in_both(monkeypatch):
    """Like `monkeypatch.setattr` for a module, here and in the helper process."""
    undo = []

    def set_both(module, name, value):
        monkeypatch.setattr(module, name, value)
        undo.append((module.__name__, name, commissions.in_helper(helper.replace, module.__name__, name, value)))

    yield set_both
    for arguments in reversed(undo):
        commissions.in_helper(helper.replace, *arguments)


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    from mlflow import MlflowClient

    path = tmp_path_factory.mktemp("template") / "mlflow.db"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path.parent)  # The Default experiment keeps its artifacts where the store was created.
        MlflowClient(f"sqlite:///{path}")
    return path


@pytest.fixture
def sqlite_uri(empty_database, tmp_path):
    """A store of this test's own. Copying one is seconds quicker than creating it."""
    (tmp_path / "store").mkdir()
    return f"sqlite:///{shutil.copy(empty_database, tmp_path / 'store')}"


@pytest.fixture
def fluent_mlflow(sqlite_uri):
    """The mlflow module, pointed at this test's store."""
    import mlflow

    mlflow.set_tracking_uri(sqlite_uri)
    yield mlflow
    while mlflow.active_run():
        mlflow.end_run()
    mlflow.set_tracking_uri(None)
    os.environ.pop("MLFLOW_TRACKING_URI", None)


@pytest.fixture(scope="session")
def server_uri(empty_database, tmp_path_factory):
    with running_mlflow_server(tmp_path_factory.mktemp("server"), template=empty_database) as uri:
        yield uri


@pytest.fixture
def experiment():
    """A name that the shared server does not have yet."""
    return uuid.uuid4().hex


@pytest.fixture
def gateway(server_uri):
    """The real server behind a gateway that can be made to fail."""
    with Gateway(server_uri) as gateway:
        yield gateway


@pytest.fixture(scope="session")
def starting_object_store(tmp_path_factory):
    with buckets.starting_object_store(tmp_path_factory.mktemp("objects")) as await_port:
        yield await_port


@pytest.fixture(scope="session", autouse=True)
def object_store_starts_early(request):
    """SeaweedFS takes no object in its first 15 seconds. Other tests can run meanwhile."""
    if buckets.WEED and any("object_store" in item.fixturenames for item in request.session.items):
        request.getfixturevalue("starting_object_store")


@pytest.fixture(scope="session")
def object_store(request):
    if buckets.WEED is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(buckets.NO_SERVER)
    return request.getfixturevalue("starting_object_store")()


@pytest.fixture
def s3(object_store):
    """The real S3 server behind a gateway that can be made to fail. Its `url` is an empty place of this test's own."""
    with buckets.S3Gateway(object_store) as gateway:
        yield gateway


@pytest.fixture(autouse=True)
def losses_do_not_fail_pytest(monkeypatch):
    """A loss that a test's own exception has kept from being raised would set this process's exit status."""
    monkeypatch.setattr(exits, "_must_fail", False)


@pytest.fixture(autouse=True)
def nothing_stays_attached():
    yield
    for attachments in list(attach._attached.values()):
        for _, tracker in list(attachments):
            tracker.detach()
