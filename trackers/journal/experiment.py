"""The record of a run's experiment, as it is made from the journal of a release that wrote none."""

import os
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..events import ExperimentDescribed, RunStarted, frozen


def described_by_config(
    config: Mapping[str, Any], params: Mapping[str, Any], job: RunStarted, step: int
) -> ExperimentDescribed:
    """From the flat `config` that `job` has logged, after its `params`."""
    monitor: dict[str, Any] = {}
    for key, value in config.items():
        match key.split("/"):
            case ["monitor", name]:
                monitor[name] = value
            case ["monitor", "smooth", kind]:
                monitor["smooth"] = {kind: value}
            case _:
                pass
    place, source = str(config["dir"]), config.get("from_checkpoint")
    if isinstance(source, str) and "://" not in source:
        source = _from_working_directory(source, place, job)
    settings = frozen(monitor) or None
    return ExperimentDescribed(step, settings, frozen(dict(params)), place=place, source=source, time=job.time)


def script_in(command: str, place: str, job: RunStarted) -> str | None:
    """The script that Python's `command` names."""
    with suppress(ValueError, StopIteration):  # A long command is cut short.
        words = iter(shlex.split(command)[1:])
        while (word := next(words)) not in ("-c", "-"):
            if word in ("-W", "-X"):
                next(words)
            elif word == "-m":
                return _from_working_directory(next(words).replace(".", "/") + ".py", place, job)
            elif not word.startswith("-"):
                return _from_working_directory(word, place, job)
    return None


def _from_working_directory(path: str, place: str, job: RunStarted) -> str:
    """The job's folder shows where it ran, unless its `place` is absolute. Then `path` stays as it is."""
    if job.dir is None or Path(place).is_absolute() or ".." in Path(place).parts:
        return path
    return os.path.normpath(job.dir.joinpath(*[".."] * len(Path(place).parts), path))
