"""Telling a folder that holds several runs, such as ``lightning_logs``, from one that is a run."""

import os
import re
from contextlib import suppress
from pathlib import Path

from ...common.files import file_identity
from ...trackers.journal.format import JOURNAL_NAME
from .base import LogError
from .mlflow import FolderStore
from .tensorboard import event_files
from .wandb import run_file

_TABLE_NAMES = ("metrics.csv", "results.csv", "summary.csv")
USUAL_NAMES = (*_TABLE_NAMES, "log.txt")
TRAINER_STATE = "trainer_state.json"
_HOLD_NO_RUNS = {"__pycache__", "mlartifacts", "mlruns", "node_modules", "site-packages"}


def runs_in(folder: Path) -> list[Path]:
    """The runs in `folder`, in the order of their numbers. Nothing if it is one run, even with sub-runs."""
    if not may_hold_runs(folder):
        return []
    if in_mlflow := FolderStore.runs_below(folder):
        return in_mlflow
    if of_wandb := [path for path in subfolders(folder) if run_file(path) and not path.is_symlink()]:
        return sorted(of_wandb, key=_by_number)
    runs = [path for path in subfolders(folder) if has_journal_or_table(path) or has_event_files(path)]
    # Beside Keras's `train` and `validation`, a folder with a table is no run.
    are_all_runs = all(has_journal_or_table(run) or re.fullmatch(r"version_\d+", run.name) for run in runs)
    if not are_all_runs and not any(map(has_journal, runs)):
        return []
    return sorted(runs, key=_by_number)


def run_folders(top: Path) -> list[Path]:
    """Our run folders at any depth, in the order of their numbers; or `top` itself, if it is one."""
    found: list[Path] = []
    seen: set[str] = set()
    ahead = [top]
    while ahead:
        folder = ahead.pop()
        if os.path.lexists(folder / JOURNAL_NAME):
            found.append(folder)
            continue
        with suppress(OSError), os.scandir(str(folder)) as entries:
            real = os.path.realpath(folder)
            if real not in seen:  # A link may lead back up.
                seen.add(real)
                names = (entry.name for entry in entries if entry.is_dir())
                ahead += [folder / name for name in names if not name.startswith(".") and name not in _HOLD_NO_RUNS]
    return each_once(sorted(found, key=_by_number))


def each_once(runs: list[Path]) -> list[Path]:
    """`runs` without those that are another path to one of them. A link such as ``latest`` gives way to the folder."""
    chosen: dict[object, Path] = {}
    for run in sorted(runs, key=Path.is_symlink):
        with suppress(FileNotFoundError):  # It has just been removed.
            chosen.setdefault(file_identity(run), run)
    kept = set(chosen.values())
    return [run for run in dict.fromkeys(runs) if run in kept]


def runs_below(folder: Path) -> list[Path]:
    """Like :func:`runs_in`, with our own runs at any depth, as under Hydra's dated folders."""
    near = runs_in(folder)
    own = run_folders(folder) if may_hold_runs(folder) else []
    if not own or any(map(FolderStore.is_one, near)):
        return near
    holding = {*own, *(parent for run in own for parent in run.parents)}
    return sorted([*own, *(run for run in near if run not in holding and not has_journal(run))], key=_by_number)


def may_hold_runs(folder: Path) -> bool:
    """Whether it is a folder that is no log itself."""
    if not folder.is_dir() or has_journal(folder):
        return False
    # Beside runs of ours, such a file is the sweep's table or output.
    if any((folder / name).is_file() for name in USUAL_NAMES) and not any(map(has_journal, subfolders(folder))):
        return False
    is_one = FolderStore.is_one(folder) or trainer_states(folder) or run_file(folder)
    return not is_one and not any(folder.glob("*tfevents*"))


def subfolders(folder: Path) -> list[Path]:
    """The folders in `folder` that are not hidden."""
    return [path for path in folder.glob("*") if path.is_dir() and not path.name.startswith(".")]


def trainer_states(folder: Path) -> list[Path]:
    """The state files of a Hugging Face Trainer whose `output_dir` is `folder`."""
    return [*folder.glob(TRAINER_STATE), *folder.glob(f"checkpoint-*/{TRAINER_STATE}")]


def has_journal(folder: Path) -> bool:
    """Whether it is a run folder of ours. Its journal knows the loop's steps, which its other files do not."""
    return (folder / JOURNAL_NAME).is_file()


def has_journal_or_table(folder: Path) -> bool:
    """Whether `folder` holds a log under a name by which it is known. An MLflow run's ``metrics`` counts as a table."""
    return has_journal(folder) or has_table(folder) or FolderStore.is_one(folder)


def has_table(folder: Path) -> bool:
    """Whether `folder` holds one under a name by which it is known."""
    return any((folder / name).is_file() for name in _TABLE_NAMES)


def has_event_files(folder: Path) -> bool:
    """Whether there are any in `folder` or below it."""
    return next(event_files(folder), None) is not None


def several_runs_in(runs: list[Path]) -> LogError:
    """The error for a folder of runs where one run is needed."""
    return LogError(f"holds runs; name one ({', '.join(run.name for run in runs[-10:])})")


def _by_number(run: Path) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(run))
