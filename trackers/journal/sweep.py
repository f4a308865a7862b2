"""Which runs belong to one sweep. Only those are ranked against each other, by any command or policy."""

# A listing asks about each of its runs, and pathlib would take several times as long.
# ruff: noqa: PTH110, PTH117, PTH118

import os
import re
from pathlib import Path
from typing import NamedTuple

from ...common.settings.checks import AUTOINDEX
from .state import RunState

# Hydra makes a level of folders for each slash in a job's overrides, if they name its folder.
_MOST_LEVELS = 6
_TRIAL = re.compile(r"(trial|job)?\d+|(trial|job)[_-].+")


class Sweep(NamedTuple):
    """What comparable runs have in common."""

    folder: str
    """Where they are now, with links followed."""
    first_name: str
    """That of the folder in which they began. It keeps apart the sweeps that were later moved into one folder."""
    script: str | None
    """Its path from the nearest folder that holds the runs too, so that a project may move."""
    monitor: tuple[tuple[str, str], ...]
    """Each setting that bears on the best, with its value as text."""


def sweep_of(run_dir: Path, state: RunState) -> Sweep:
    """That of the run in `run_dir`, whose journal says `state`. The script and the place are those that began it."""
    run_dir = run_dir.resolve()
    first_dir = state.started.dir if state.started and state.started.dir else run_dir
    first_dir = first_dir.absolute()  # A journal may come from another kind of system.
    experiment = state.first_experiment
    script = _script_name(experiment.script, first_dir, run_dir) if experiment and experiment.script else None
    levels = _levels_in_sweep(run_dir, experiment.place if experiment else "", script)
    folder, first = _above(run_dir, levels), _above(first_dir, levels)
    settings = state.monitor.settings.items() if state.monitor else ()
    monitor = tuple(sorted((name, repr(value)) for name, value in settings if name != "expect_within"))
    return Sweep(str(folder), (first if first == folder else first.resolve()).name, script, monitor)


def levels_in_multirun(run_dir: Path, script: str | None = None) -> int | None:
    """How far the absolute `run_dir` lies below the folder of a Hydra multirun, if it does."""
    return _levels_below("multirun.yaml", run_dir, script)


def _levels_in_sweep(run_dir: Path, place: str, script: str | None) -> int:
    """How far `run_dir` lies below the folder of its sweep. `place` is the config's `dir`."""
    if levels := levels_in_multirun(run_dir, script) or _levels_below("tuner.pkl", run_dir, script):  # Ray Tune's
        return levels
    if AUTOINDEX in place:
        inside = Path(os.path.normpath(place).rpartition(AUTOINDEX)[2].partition(os.sep)[2]).parts
        if run_dir.parts[len(run_dir.parts) - len(inside) :] == inside:  # Otherwise it was moved out.
            return len(inside) + 1
    job = run_dir.parent
    is_job = os.path.exists(os.path.join(job, ".hydra")) or (run_dir.name == "run" and _TRIAL.fullmatch(job.name))
    return 2 if is_job and not _is_project(job, script) else 1


def _script_name(script: str, first_dir: Path, run_dir: Path) -> str:
    """The same for each way to name one script. An earlier release may have left only what the command had."""
    if os.path.isabs(script):
        real = os.path.realpath(script)
        names = [_way_down(script, first_dir), *([_way_down(real, run_dir)] if os.path.exists(real) else [])]
        script = min(names, key=lambda name: name.count(os.sep))
    script = os.path.normpath(script).rpartition(f"site-packages{os.sep}")[2].rpartition(f"..{os.sep}")[2]
    return script.replace(f"{os.sep}__main__.py", ".py")


def _way_down(path: str, run_dir: Path) -> str:
    """To `path`, from the nearest folder that holds both."""
    return os.path.relpath(path, os.path.commonpath([path, run_dir]))


def _levels_below(marker: str, run_dir: Path, script: str | None) -> int | None:
    """How far it lies below the folder in which a launcher has left the file `marker`.

    The project's own folder does not count, where Hydra leaves its file for ``hydra.sweep.dir=.``, nor any above it.
    """
    folder = str(run_dir)
    for levels in range(1, _MOST_LEVELS + 1):
        folder = folder.rpartition(os.sep)[0]
        if os.path.exists(f"{folder}{os.sep}{marker}"):
            *between, top = run_dir.parents[:levels]
            # A job's folder may have a copy of the script.
            others = [each for each in between if not (each / ".hydra").exists()]
            return None if any(_is_project(each, script) for each in (*others, top)) else levels
    return None


def _is_project(folder: Path, script: str | None) -> bool:
    return any(os.path.exists(os.path.join(folder, name)) for name in (script, ".git", "pyproject.toml") if name)


def _above(path: Path, levels: int) -> Path:
    return path.parents[levels - 1] if levels <= len(path.parents) else Path(path.anchor)
