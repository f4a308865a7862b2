"""Run the tests with other versions and servers than the usual ones. Unknown options go to pytest.

Each part builds its environment under .compat/. `newest` runs all tests without the lock, and `pythons` the core tests
under the oldest and the newest Python, which must be on the PATH. `frameworks`, `client`, `server` and `file-store` use
the oldest versions of common/versions.py. `postgres` starts that database on loopback for MLflow. `ray` has real Ray
Tune and Train, and `stacks` has TRL, sentence-transformers and DeepSpeed.
"""

import argparse
import os
import subprocess
import sys

from . import environments, selections
from .environments import ROOT
from .postgres import running_postgres


def pytest(python, patterns, *arguments, inside=(), **variables):
    # A program that a test starts by name must be that of the same environment.
    path = {"PATH": os.pathsep.join([os.path.dirname(python), os.environ["PATH"]])}  # noqa: PTH120
    command = [*inside, python, "-m", "pytest", *selections.files(patterns), *for_pytest, *arguments]
    return subprocess.run(command, cwd=ROOT, env=os.environ | path | variables).returncode == 0


def newest():
    return pytest(environments.newest(), [])


def pythons():
    passed = [pytest(environments.under(name), [], "--core") for name in ("python3.10", "python3.14")]
    return all(passed)


def frameworks():
    return pytest(environments.old_frameworks(), selections.FRAMEWORKS)


def client():
    return pytest(environments.old_client(), selections.MLFLOW)


def server(store="sqlite:///mlflow.db"):
    variables = {"TEST_MLFLOW_PYTHON": str(environments.old_server()), "TEST_MLFLOW_STORE": store}
    return pytest(sys.executable, selections.MLFLOW, "--only-with-server", **variables)


def file_store():
    return server("mlruns")


def postgres():
    driver = str(environments.postgres_driver())
    with running_postgres() as uri:
        options = ["--only-with-server", "--numprocesses=0"]  # Two servers would both create the tables.
        return pytest(sys.executable, selections.POSTGRES, *options, PYTHONPATH=driver, TEST_MLFLOW_STORE=uri)


def ray():
    """Ray contacts outside addresses when it starts, so it gets a network with nothing but loopback."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    inside = ["unshare", "--net", *as_root, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    return pytest(environments.with_ray(), selections.RAY, inside=inside)


def stacks():
    return pytest(environments.with_stacks(), selections.STACKS)


PARTS = {
    "newest": newest,
    "pythons": pythons,
    "frameworks": frameworks,
    "client": client,
    "server": server,
    "file-store": file_store,
    "postgres": postgres,
    "ray": ray,
    "stacks": stacks,
}

parser = argparse.ArgumentParser(description=__doc__, usage=f"make compat ARGS='[{'] ['.join(PARTS)}] [OPTIONS]'")
_, words = parser.parse_known_args()
chosen = [word for word in words if word in PARTS]
for_pytest = [word for word in words if word not in PARTS]
passed = {name: PARTS[name]() for name in chosen or PARTS}
for name, is_ok in passed.items():
    print(f"{'ok' if is_ok else 'FAILED'}: {name}")
sys.exit(not all(passed.values()))
