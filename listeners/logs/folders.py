"""Telling a folder that holds several runs, such as ``lightning_logs``, from one that is a run."""

import re
from pathlib import Path

from ...trackers.journal_format import JOURNAL_NAME
from .tensorboard import event_files

TABLE_NAMES = ("metrics.csv", "results.csv", "summary.csv")


def runs_in(folder: Path) -> list[Path]:
    """The runs in `folder`, in the order of their numbers. Nothing if it is one run, even with sub-runs."""
    if not folder.is_dir() or has_journal_or_table(folder) or any(folder.glob("*tfevents*")):
        return []
    inner = (path for path in folder.iterdir() if path.is_dir() and not path.name.startswith("."))
    runs = [path for path in inner if has_journal_or_table(path) or has_event_files(path)]
    if not any(has_journal_or_table(run) or re.fullmatch(r"version_\d+", run.name) for run in runs):
        return []
    return sorted(runs, key=lambda run: re.sub(r"\d+", lambda number: number[0].zfill(20), run.name))


def has_journal_or_table(folder: Path) -> bool:
    """Whether `folder` holds a log under a name by which it is known."""
    return any((folder / name).is_file() for name in (JOURNAL_NAME, *TABLE_NAMES))


def has_event_files(folder: Path) -> bool:
    """Whether there are any in `folder` or below it."""
    return next(event_files(folder), None) is not None
