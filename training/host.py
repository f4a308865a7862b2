"""What a job logs about its machine: its host, command, packages and commit, and the use of CPU, memory and GPUs."""

import functools
import os
import platform
import shlex
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from ..common import process
from ..common.anchor import Place
from ..common.errors import FailureReporter, report
from ..common.plain import to_text
from ..common.secrets import redact_command
from ..trackers.base import ResultTracker
from ..trackers.events import SYSTEM_PREFIX, FrozenDict, JobDescribed, LoopStarted, MetricsLogged

# By the name under which each is imported.
_FRAMEWORKS = (
    "accelerate",
    "catboost",
    "deepspeed",
    "diffusers",
    "flax",
    "jax",
    "keras",
    "lightgbm",
    "lightning",
    "numpy",
    "peft",
    "pykeen",
    "pytorch_lightning",
    "sklearn",
    "stable_baselines3",
    "tensorflow",
    "torch",
    "transformers",
    "trl",
    "xgboost",
)
_LONGEST_COMMAND = 8000
# On a network file system, looking for changes in a large repository can take minutes.
_GIT_SECONDS = 5


def describe_job(run: ResultTracker) -> None:
    """Record where this job came from. It is recorded again if a loop begins with more frameworks imported."""
    command = own_command()
    describe = functools.partial(JobDescribed, to_text(socket.gethostname()), command, **_git_facts(_script_folder()))
    recorded: FrozenDict[str] | None = None

    def record(_: object = None) -> None:
        nonlocal recorded
        versions = _versions()
        if versions != recorded:
            recorded = versions
            run.emit(describe(versions))

    record()
    run.bus.subscribe(record, LoopStarted)


def own_command() -> str:
    """This process's command line, as a run records it."""
    return to_text(shlex.join(redact_command(sys.orig_argv)))[:_LONGEST_COMMAND]


def _versions() -> FrozenDict[str]:
    imported = ["resultbus", *(name for name in _FRAMEWORKS if sys.modules.get(name))]
    found = {name: version for name in imported if (version := _version_of(name))}
    return FrozenDict({"python": platform.python_version()} | found)


@functools.cache
def _version_of(name: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return to_text(vars(sys.modules[name]).get("__version__") or metadata.version(name))
    return None


def _script_folder() -> Path:
    """For a notebook or an installed command, the working directory stands in."""
    script = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "").resolve()
    return script.parent if script.is_file() and not script.is_relative_to(Path(sys.prefix).resolve()) else Path()


def _git_facts(folder: Path) -> dict[str, Any]:
    if not any((each / ".git").exists() for each in (folder.absolute() / "x").parents):
        return {}
    commit, _, branch = (_git(folder, "rev-parse", "HEAD", "--abbrev-ref", "HEAD") or "").partition("\n")
    if not commit:
        return {}
    # Files that git does not know, such as those of earlier runs, do not make the tree dirty.
    changes = _git(folder, "status", "--porcelain", "--untracked-files=no")
    return {
        "commit": commit,
        "is_dirty": None if changes is None else bool(changes),
        "branch": None if branch == "HEAD" else branch,
        "repository": _git(folder, "remote", "get-url", "origin"),
    }


def _git(folder: Path, *arguments: str) -> str | None:
    """What git prints, or None if it is missing, fails or takes too long."""
    with suppress(OSError, subprocess.SubprocessError):
        # Without its lock, so that the jobs of a sweep do not get in the way of the user's own commands.
        words = ["git", "--no-optional-locks", "-C", os.fspath(folder), *arguments]
        done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_SECONDS, check=True)
        return to_text(done.stdout.strip())
    return None


# NVIDIA's names for what is asked, and ours, which are those of MLflow's own system metrics.
_OF_A_GPU = {
    "utilization.gpu": "utilization_percentage",
    "memory.used": "memory_usage_megabytes",
    "power.draw": "power_usage_watts",
}
_NVIDIA_SECONDS = 10
_MEBIBYTE = 1 << 20


class SystemSampler:
    """A thread that logs on `run` once in so many `seconds`, until :meth:`stop`.

    It logs at the run's own step, which `step_of_run` gives. So a sample never moves a decision to another step.
    """

    def __init__(self, run: ResultTracker, folder: Path, seconds: float, step_of_run: Callable[[], int]) -> None:
        self._run = run
        self._folder = Place(folder)
        self._seconds = seconds
        self._step_of_run = step_of_run
        self._owner_pid = process.pid
        self._stopped = threading.Event()
        threading.Thread(target=self._work, name="resultbus-system", daemon=True).start()

    def stop(self) -> None:
        """Nothing is logged after this. It does not wait for a measurement that is under way."""
        if process.pid == self._owner_pid:
            with self._run.bus.lock:
                self._stopped.set()

    def _work(self) -> None:
        import psutil  # Imported late, to keep `import resultbus.training` quick.

        report_failure = FailureReporter("system_metrics")
        has_missed_gpus = False
        psutil.cpu_percent()  # Each call gives the use since the one before.
        while not self._stopped.wait(self._seconds):
            gpus: dict[str, float] = {}
            try:
                gpus = _of_the_gpus()
            except (OSError, subprocess.SubprocessError) as error:
                if not has_missed_gpus:
                    report(f"system_metrics has no GPU figures, and keeps trying: {error}")
                has_missed_gpus = True
            try:
                self._log(_of_the_machine(self._folder.path) | gpus)
            except Exception as error:
                report_failure(error)

    def _log(self, sample: dict[str, float]) -> None:
        values = FrozenDict({SYSTEM_PREFIX + name: float(value) for name, value in sample.items()})
        with self._run.bus.lock:
            if not self._stopped.is_set():
                loop_step = self._run.loop_step
                self._run.emit(
                    MetricsLogged(values, self._step_of_run() if loop_step is None else loop_step, loop_step)
                )


def _of_the_machine(folder: Path) -> dict[str, float]:
    import psutil

    memory, disk = psutil.virtual_memory(), psutil.disk_usage(str(folder))
    return {
        "cpu_utilization_percentage": psutil.cpu_percent(),
        "system_memory_usage_megabytes": (memory.total - memory.available) / 1e6,
        "system_memory_usage_percentage": memory.percent,
        "process_memory_usage_megabytes": psutil.Process().memory_info().rss / 1e6,
        "disk_usage_percentage": disk.percent,
        "disk_available_megabytes": disk.free / 1e6,
    }


def _of_the_gpus() -> dict[str, float]:
    """NVIDIA's program comes with its driver, and asking it neither needs a package nor touches CUDA.

    It lists all of the machine's GPUs. Those that this job can use are numbered as CUDA numbers them.
    """
    program = shutil.which("nvidia-smi")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if program is None or visible in ("", "-1"):
        return {}
    words = [program, f"--query-gpu=index,{','.join(_OF_A_GPU)},uuid", "--format=csv,noheader,nounits"]
    done = subprocess.run(words, capture_output=True, errors="replace", timeout=_NVIDIA_SECONDS, check=False)
    if done.returncode:
        raise OSError(f"nvidia-smi ended with status {done.returncode}: {(done.stdout + done.stderr).strip()}")
    rows = [[cell.strip() for cell in line.split(",")] for line in done.stdout.splitlines() if "," in line]
    names = [row[0] for row in rows] if visible is None else [name.strip() for name in visible.split(",")]
    values: dict[str, float] = {}
    for number, name in enumerate(names):
        row = next((row for row in rows if row[0] == name or (name[:4] == "GPU-" and row[-1].startswith(name))), None)
        if row is None:  # CUDA, too, ignores the rest of the list.
            break
        for key, cell in zip(_OF_A_GPU.values(), row[1:], strict=False):
            with suppress(ValueError):  # What a GPU does not measure is "[N/A]".
                values[f"gpu_{number}_{key}"] = float(cell) * (_MEBIBYTE / 1e6 if "megabytes" in key else 1)
    if visible and not values:
        raise OSError(f"nvidia-smi has no figures for CUDA_VISIBLE_DEVICES={visible}")
    return values
