"""Install into a new environment outside the checkout for each combination of the options, and run the main job."""

import argparse
import itertools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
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
    left_out = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs")
    shutil.copytree(ROOT, folder / "source", ignore=left_out)
    call(sys.executable, "-m", "build", "--outdir", folder / "dist", folder / "source")
    (wheel,) = (folder / "dist").glob("*.whl")
    check_contents(wheel, folder / "source")
    return wheel.as_uri()


def check_contents(wheel, source):
    """The wheel has each file of the source's folders, whatever its kind, and nothing else of the repository."""
    folders = [path.parent for path in source.glob("*/__init__.py")]
    paths = [*source.glob("*.py"), source / "py.typed", *(path for folder in folders for path in folder.rglob("*"))]
    expected = {f"resultbus/{path.relative_to(source).as_posix()}" for path in paths if path.is_file()}
    expected.remove("resultbus/setup.py")
    with zipfile.ZipFile(wheel) as archive:
        found = {name for name in archive.namelist() if ".dist-info/" not in name}
    if expected - found:
        sys.exit(f"The wheel lacks {sorted(expected - found)}. See package-data in pyproject.toml.")
    if found - expected:
        sys.exit(f"The wheel should not have {sorted(found - expected)}.")


def last_commit():
    # Older versions of pip refuse a URL without a host.
    return f"git+{ROOT.as_uri()}".replace("://", "://localhost", 1)


def lowest_versions():
    project = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]
    allowed = itertools.chain(project["dependencies"], *project["optional-dependencies"].values())
    # A constraint can name no extra.
    return "".join(re.sub(r"(\[.*\])?>=", "==", line) + "\n" for line in allowed if ">=" in line)


def check(python, url, extras, *, lowest):
    with tempfile.TemporaryDirectory() as folder:
        call(python, "-m", "venv", "environment", cwd=folder)
        scripts = Path(folder, "environment", "Scripts" if os.name == "nt" else "bin")
        Path(folder, "versions.txt").write_text(lowest_versions() if lowest else "")
        requirement = f"resultbus[all] @ {url}" if extras == "all" else f"resultbus @ {url}"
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
        url = wheel_from_sdist(Path(built)) if source == "wheel" else last_commit()
        for python, extras in itertools.product(options.python, options.extras):
            version = check(python, url, extras, lowest=options.lowest)
            versions = "lowest" if options.lowest else "newest"
            print(f"ok: {version}, from {source}, extras: {extras}, {versions} versions", flush=True)
