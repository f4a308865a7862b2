"""Environments of their own under `.compat/`, each built again only when what it should hold has changed."""

import subprocess
import sys
from pathlib import Path

import tomli

from resultbus.common.versions import SUPPORTED

OLDEST_MLFLOW_SERVER = "2.17"  # Earlier ones take shorter tags than resultbus sends.
ROOT = Path(__file__).parents[2]
LOCK = ROOT / "constraints.txt"
SETTINGS = tomli.loads((ROOT / "pyproject.toml").read_text())
TEST_TOOLS = SETTINGS["dependency-groups"]["core"]
TORCH = next(entry for entry in SETTINGS["dependency-groups"]["dev"] if str(entry).startswith("torch=="))
# The old releases set no upper bounds on these, and cannot be imported with the newest ones.
OF_THEIR_TIME = ["sqlalchemy<2.1", "setuptools<81"]


def newest():
    """What `make test` installs, at the newest versions that pyproject.toml allows. Each call looks for newer ones."""
    python = _environment("newest", ["pip>=25.1"])  # An older one reads no dependency groups.
    print("Upgrading all that has a newer release.", flush=True)
    _pip(python, "--upgrade", "--upgrade-strategy=eager", "--editable", ".[all]", "--group", "dev")
    return python


def under(python):
    """What `make test-core` installs, at the locked versions, for the interpreter of that name."""
    arguments = ["--constraint", LOCK, "--editable", ".[all]", *TEST_TOOLS]
    return _environment(python, arguments, also_depends_on=[SETTINGS["project"], LOCK.read_text()], base=python)


def old_frameworks():
    frameworks = [_oldest(name) for name in SUPPORTED if name != "mlflow"]
    # These have no range of their own. They are the releases of the time of the oldest transformers.
    companions = ["accelerate==1.1.*", "peft==0.13.*", "scikit-learn==1.5.*"]
    return _with_project("frameworks", "tensorboard", [TORCH, *frameworks, *companions, "torchdata", "hydra-core"])


def old_client():
    return _with_project("client", "mlflow,tensorboard,cloud,notify", [_oldest("mlflow")])


def old_server():
    return _environment("server", [f"mlflow=={OLDEST_MLFLOW_SERVER}.*", *OF_THEIR_TIME])


def with_ray():
    return _with_project("ray", "tensorboard", [TORCH, "ray[train,tune]>=2.55"])


def with_stacks():
    """What `make test` installs, at the locked versions, and the libraries that people put on top of the frameworks."""
    stacks = ["trl==1.21.*", "sentence-transformers==6.3.*", "deepspeed==0.20.*", "schedulefree==1.4.*"]
    python = _environment("stacks", ["pip>=25.1"])  # An older one reads no dependency groups.
    _pip(python, "--constraint", LOCK, "--editable", ".[all]", "--group", "dev", *stacks)
    return python


def postgres_driver():
    """A folder for PYTHONPATH, which lets this environment's MLflow speak to PostgreSQL."""
    folder = ROOT / ".compat/driver"
    if not folder.exists():
        _pip(sys.executable, "--target", folder, "psycopg2-binary")
    return folder


def _oldest(package):
    """A requirement for the latest patch of the oldest supported version."""
    return f"{package}=={SUPPORTED[package].oldest}.*"


def _with_project(name, extras, requirements):
    arguments = ["--editable", f".[{extras}]", *TEST_TOOLS, *requirements, *OF_THEIR_TIME]
    return _environment(name, arguments, also_depends_on=SETTINGS["project"])


def _environment(name, arguments, also_depends_on=None, base=sys.executable):
    """The interpreter of an environment in which `pip install` has run with these `arguments`."""
    folder = ROOT / ".compat" / name
    python = folder / "bin/python"
    stamp = folder / "installed.txt"
    wanted = repr([arguments, also_depends_on])
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing into {folder}; the first time, this takes a few minutes.", flush=True)
        if not python.exists():
            subprocess.run([base, "-m", "venv", folder], check=True)
        _pip(python, *arguments)
        stamp.write_text(wanted)
    return python


def _pip(python, *arguments):
    subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments], cwd=ROOT, check=True)
