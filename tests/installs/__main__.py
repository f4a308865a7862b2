"""Install into a new environment outside the checkout for each combination of the options, and run the main job."""

import argparse
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tomli

ROOT = Path(__file__).parents[2]


def call(*command, **options):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "RESULTBUS_"))}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def wheel_from_sdist(folder):
    """From a copy, since the checkout's own build files would fill in for what the sdist lacks."""
    shutil.copytree(ROOT, folder / "source", ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "runs"))
    call(sys.executable, "-m", "build", "--outdir", folder / "dist", folder / "source")
    (wheel,) = (folder / "dist").glob("*.whl")
    return wheel.as_uri()


def lowest_versions():
    project = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]
    allowed = itertools.chain(project["dependencies"], *project["optional-dependencies"].values())
    return "".join(f"{line.replace('>=', '==')}\n" for line in allowed if ">=" in line)


def check(python, url, extras, *, lowest):
    with tempfile.TemporaryDirectory() as folder:
        call(python, "-m", "venv", "environment", cwd=folder)
        scripts = Path(folder, "environment", "Scripts" if os.name == "nt" else "bin")
        Path(folder, "versions.txt").write_text(lowest_versions() if lowest else "")
        requirement = f"resultbus{'[all]' * (extras == 'all')} @ {url}"
        call(scripts / "python", "-m", "pip", "install", "--constraint", "versions.txt", requirement, cwd=folder)
        call(scripts / "resultbus", "--version")
        call(scripts / "python", shutil.copy(Path(__file__).with_name("job.py"), folder), extras, cwd=folder)
        return call(scripts / "python", "--version").strip()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--python", nargs="+", default=[sys.executable], help="interpreters")
parser.add_argument(
    "--source", nargs="+", default=["wheel"], choices=["wheel", "git"], help="git takes the last commit"
)
parser.add_argument("--extras", nargs="+", default=["none"], choices=["none", "all"])
parser.add_argument("--lowest", action="store_true", help="the lowest versions that pyproject.toml allows")
options = parser.parse_args()
with tempfile.TemporaryDirectory() as built:
    for source in options.source:
        # Older versions of pip refuse a URL without a host.
        url = (
            wheel_from_sdist(Path(built))
            if source == "wheel"
            else f"git+{ROOT.as_uri()}".replace("://", "://localhost", 1)
        )
        for python, extras in itertools.product(options.python, options.extras):
            version = check(python, url, extras, lowest=options.lowest)
            print(f"ok: {version}, from {source}, extras: {extras}{', lowest versions' * options.lowest}", flush=True)
