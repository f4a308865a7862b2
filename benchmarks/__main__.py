"""Runs the benchmarks that are named, or all of them, each in a process of its own.

python benchmarks [NAME ...]
"""

import os
import platform
import subprocess
import sys
from pathlib import Path

NAMES = (
    "log_call",
    "backends",
    "media",
    "training_step",
    "long_run",
    "saving",
    "framework_saves",
    "boosting",
    "mirror",
    "ranks",
    "imports",
    "attach",
    "reading",
    "curves",
    "tuning",
    "tuning_risk",
    "printed",
    "sweeps",
    "blowup",
    "recovery",
)

names = sys.argv[1:] or NAMES
if unknown := [name for name in names if name not in NAMES]:
    sys.exit(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(NAMES)}")
print(f"Python {platform.python_version()} on {platform.platform()}, {os.cpu_count()} cores")
for name in names:
    print(f"\n== {name}", flush=True)
    script = Path(__file__).with_name(f"{name}.py")
    subprocess.run([sys.executable, script], env=os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true"}, check=True)
