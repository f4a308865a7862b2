"""Run the tests with other versions and servers than the usual ones. Unknown options go to pytest."""

import argparse
import os
import subprocess
import sys

from . import environments
from .environments import ROOT
from .postgres import running_postgres

FRAMEWORK_TESTS = [
    "conformance",
    "training/frameworks/test_frameworks.py",
    "training/frameworks/lightning",
    "training/frameworks/transformers/test_trainer.py",
    "training/frameworks/transformers/test_trainer_weights.py",
    "training/frameworks/test_keras.py",
    "training/frameworks/test_boosting_and_rl.py",
    "training/frameworks/test_logger_slot.py",
]
MLFLOW_TESTS = [
    "trackers/backends/mlflow/test_mlflow*.py",
    "trackers/delivery",
    "listeners/logs/test_mlflow_runs.py",
]
"""Without test_workspaces.py, since only recent clients and servers have workspaces."""


def pytest(python, patterns, *arguments, inside=(), **variables):
    files = [path for pattern in patterns for path in sorted((ROOT / "tests").glob(pattern))]
    # A program that a test starts by name must be that of the same environment.
    path = {"PATH": os.pathsep.join([os.path.dirname(python), os.environ["PATH"]])}  # noqa: PTH120
    command = [*inside, python, "-m", "pytest", *files, *for_pytest, *arguments]
    return subprocess.run(command, cwd=ROOT, env=os.environ | path | variables).returncode == 0


def pythons():
    passed = [pytest(environments.under(name), [], "--core") for name in ("python3.10", "python3.14")]
    return all(passed)


def frameworks():
    return pytest(environments.old_frameworks(), FRAMEWORK_TESTS)


def client():
    return pytest(environments.old_client(), MLFLOW_TESTS)


def server(store="sqlite:///mlflow.db"):
    variables = {"TEST_MLFLOW_PYTHON": str(environments.old_server()), "TEST_MLFLOW_STORE": store}
    return pytest(sys.executable, MLFLOW_TESTS, "--only-with-server", **variables)


def file_store():
    return server("mlruns")


def postgres():
    driver = str(environments.postgres_driver())
    with running_postgres() as uri:
        tests = [*MLFLOW_TESTS, "compat/on_postgres.py"]
        options = ["--only-with-server", "--numprocesses=0"]  # Two servers would both create the tables.
        return pytest(sys.executable, tests, *options, PYTHONPATH=driver, TEST_MLFLOW_STORE=uri)


def ray():
    """Ray contacts outside addresses when it starts, so it gets a network with nothing but loopback."""
    as_root = ["--map-root-user"] * (os.geteuid() != 0)
    inside = ["unshare", "--net", *as_root, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    return pytest(environments.with_ray(), ["compat/on_ray.py"], inside=inside)


PARTS = {
    "pythons": pythons,
    "frameworks": frameworks,
    "client": client,
    "server": server,
    "file-store": file_store,
    "postgres": postgres,
    "ray": ray,
}

parser = argparse.ArgumentParser(description=__doc__, usage=f"make compat ARGS='[{'] ['.join(PARTS)}] [OPTIONS]'")
_, words = parser.parse_known_args()
chosen, for_pytest = [word for word in words if word in PARTS], [word for word in words if word not in PARTS]
passed = {name: PARTS[name]() for name in chosen or PARTS}
for name, is_ok in passed.items():
    print(f"{'ok' if is_ok else 'FAILED'}: {name}")
sys.exit(not all(passed.values()))
