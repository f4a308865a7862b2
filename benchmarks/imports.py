"""How long importing takes, in a new interpreter and with the bytecode compiled, as after `pip install`."""

import os
import subprocess
import sys
import tempfile

from rounds import in_rounds, print_table

MODULES = {f"import {module}": module for module in ("mlflow", "resultbus.training")}
SCRIPT = "import time; began = time.perf_counter(); import {}; print(time.perf_counter() - began)"


def seconds(module: str) -> float:
    """The interpreter's own start is left out."""
    return float(subprocess.check_output([sys.executable, "-c", SCRIPT.format(module)], cwd=cache))


with tempfile.TemporaryDirectory() as cache:
    os.environ["PYTHONPYCACHEPREFIX"] = cache
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    in_rounds(MODULES, seconds, count=1)
    print_table("Importing", in_rounds(MODULES, seconds, count=15), peer="import mlflow")
