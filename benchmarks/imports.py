"""How long importing and the first step take, in a new interpreter whose bytecode is compiled."""

import os
import subprocess
import sys
import tempfile

from rounds import in_rounds, print_table

MODULES = {f"import {module}": module for module in ("mlflow", "resultbus.training")}
SCRIPT = "import time; began = time.perf_counter(); import {}; print(time.perf_counter() - began)"
FIRST_STEP = """
import sys, time
began = time.perf_counter()
import resultbus
with resultbus.start({"dir": "runs/<autoindex>", "trackers": sys.argv[1:], "checkpoints": False}) as run:
    for _ in run.steps(1):
        print(time.perf_counter() - began)
"""
TRACKERS = {"no tracker": [], "MLflow": ["mlflow"]}


def seconds_to_first_step(trackers: list[str]) -> float:
    """By the wall clock, so the helper process needs a core of its own."""
    return float(subprocess.check_output([sys.executable, "-c", FIRST_STEP, *trackers], cwd=cache))


def seconds(module: str) -> float:
    """The interpreter's own start is left out."""
    return float(subprocess.check_output([sys.executable, "-c", SCRIPT.format(module)], cwd=cache))


with tempfile.TemporaryDirectory() as cache:
    os.environ["PYTHONPYCACHEPREFIX"] = cache
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    in_rounds(MODULES, seconds, count=1)
    print_table("Importing", in_rounds(MODULES, seconds, count=15), peer="import mlflow")
    in_rounds(TRACKERS, seconds_to_first_step, count=1)
    print_table("Up to the first step", in_rounds(TRACKERS, seconds_to_first_step, count=9), peer="no tracker")
