"""Which runs belong to one sweep. Only those are ranked against each other, by any command or policy."""

import os
from pathlib import Path
from typing import NamedTuple

from ...common.settings.checks import AUTOINDEX
from .state import RunState

# How far below a Hydra job's folder a run is looked for, and that below its multirun's.
_HYDRA_DEPTH = 3


class Sweep(NamedTuple):
    """What comparable runs have in common."""

    folder: str
    """Where they are now, with links followed."""
    first_name: str
    """That of the folder in which they began. It keeps apart the sweeps that were later moved into one folder."""
    script: str | None
    """As seen from that folder, so that a project may move."""
    monitor: tuple[tuple[str, str], ...]
    """Each setting that bears on the best, with its value as text."""


def sweep_of(run_dir: Path, state: RunState) -> Sweep:
    """That of the run in `run_dir`, whose journal says `state`."""
    experiment = state.experiment
    run_dir = run_dir.resolve()
    folder = sweep_folder(run_dir, experiment.place if experiment else "")
    first_dir = state.started.dir if state.started and state.started.dir else run_dir
    first = Path(os.path.normpath(first_dir.joinpath(*[".."] * len(run_dir.relative_to(folder).parts))))
    script = experiment.script if experiment else None
    if script is not None and Path(script).is_absolute():
        script = os.path.relpath(script, first)
    settings = state.monitor.settings.items() if state.monitor else ()
    monitor = tuple(sorted((name, repr(value)) for name, value in settings if name != "expect_within"))
    return Sweep(str(folder), first.resolve().name, script, monitor)


def sweep_folder(run_dir: Path, place: str = "") -> Path:
    """The folder that holds the absolute `run_dir` and the other runs of its sweep. `place` is the config's `dir`.

    That is the one above it, or above ``<autoindex>``. Under Hydra it is the multirun's.
    """
    near = [run_dir, *run_dir.parents][:_HYDRA_DEPTH]
    job = next((folder for folder in near if (folder / ".hydra").is_dir()), None)
    above = (job or run_dir).parents[:_HYDRA_DEPTH]
    if multirun := next((folder for folder in above if (folder / "multirun.yaml").is_file()), None):
        return multirun
    if job is not None:
        return job.parent
    depth = next((depth for depth, part in enumerate(reversed(Path(place).parts)) if AUTOINDEX in part), 0)
    return run_dir.parents[depth] if depth < len(run_dir.parents) else run_dir.parent
