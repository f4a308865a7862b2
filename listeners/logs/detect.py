"""Finding out from a log's content which reader it needs."""

import os
import re
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from ...common.errors import did_you_mean, needs_extra
from ...common.text import decoder_for, is_binary
from ...trackers.backends.csv import HEADER
from ...trackers.journal.format import FORMAT, JOURNAL_NAME
from ...trackers.mirror import local_folder
from .base import LogError, LogUnavailableError, Reader, Request
from .folders import (
    TRAINER_STATE,
    USUAL_NAMES,
    has_event_files,
    has_journal,
    has_table,
    runs_in,
    several_runs_in,
    trainer_states,
)
from .journal import JournalReader, RemoteJournalReader
from .mlflow import SQLITE_START, FolderStore, MLflowReader, SQLiteStore
from .tensorboard import TensorBoardReader, is_event_file
from .text.reader import TextReader
from .wandb import START as WANDB_START
from .wandb import WandbReader, run_file

_URI = re.compile(r"[a-z][a-z0-9+.-]+:/|databricks(#|$)")
_RUN_PAGE = re.compile(r"(?P<uri>.*?)/?#/experiments/[^/]+/runs/(?P<run>\w+).*")
_WORKSPACE = re.compile(r"#/.*[?&]workspace=([^&]+)")
_PACKED = {b"PK\x03\x04": "a workbook or a zip file; save it as CSV", b"\x1f\x8b": "compressed; unpack it first"}
_JOURNAL_HEADER = re.compile(rf'"format":\s*"{FORMAT}"')
_BYTES_TO_TELL_BY = 64


def reader_for(source: str, request: Request, *, final: bool) -> Reader:
    """The reader for a log's format. Raises `OSError`, or `LogUnavailableError` while the log is too short to tell."""
    folder = local_folder(source, "journal")
    if folder.is_remote:
        return RemoteJournalReader(folder, request)
    if source.startswith("runs:/"):
        source = f"{os.environ.get('MLFLOW_TRACKING_URI') or 'mlflow.db'}#{source.removeprefix('runs:/').strip('/')}"
    page = _RUN_PAGE.fullmatch(source)
    place, name = page.groups() if page else source.partition("#")[::2]
    if local := re.match(r"sqlite:///|file:(//)?", place):
        place = unquote(place[local.end() :].partition("?")[0])
    elif _URI.match(place):
        workspace = _WORKSPACE.search(source)
        return _on_server(place, name, unquote(workspace[1]) if workspace else None, request)
    if os.path.lexists(as_path(source)):
        place, name = source, ""
    if not place:
        raise LogError("names no file or folder")
    path = as_path(place)
    if path.is_dir():
        return _in_folder(_run_in_tree(path, name) if name else path, request, final=final)
    return _in_file(path, name or None, request, final=final)


def as_path(place: str) -> Path:
    """The file or folder that a source would name."""
    return Path(os.path.expanduser(place))  # noqa: PTH111 - unlike pathlib's, it never raises


def _on_server(uri: str, name: str, workspace: str | None, request: Request) -> Reader:
    if not name:
        raise LogError("names no MLflow run; give the address of its page, or add #ID or #NAME")
    with needs_extra("mlflow"):
        from .mlflow_server import ServerStore
    return MLflowReader(ServerStore(uri, name, workspace, request), request)


def _run_in_tree(mlruns: Path, run_id: str) -> Path:
    for experiment in mlruns.iterdir():
        if FolderStore.is_one(experiment / run_id):
            return experiment / run_id
    raise LogUnavailableError("has no run with that id")


def _in_folder(folder: Path, request: Request, *, final: bool) -> Reader:
    if has_journal(folder):
        return JournalReader(folder / JOURNAL_NAME, request)
    if FolderStore.is_one(folder):
        return MLflowReader(FolderStore(folder), request)
    of_wandb = run_file(folder)
    if of_wandb is not None and not has_table(folder):
        return _in_file(of_wandb, None, request, final=final)
    runs = runs_in(folder)
    in_mlflow = any(map(FolderStore.is_one, runs))  # Event files in there are only artifacts.
    if final and (in_mlflow or any(has_journal(run) or not has_event_files(run) for run in runs)):  # Else sub-runs.
        if len(runs) > 1:
            raise several_runs_in(runs)
        return _in_folder(runs[0], request, final=final)
    if not in_mlflow and has_event_files(folder):
        return TensorBoardReader(folder, request)
    if trainer_states(folder):
        return TextReader(partial(_latest_trainer_state, folder), request)
    if runs:
        raise LogUnavailableError("has no new run; to follow one that is there, name its folder")
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    # A job's first file may be its config, so a file alone is taken for the log only in a folder that is complete.
    chosen = [name for name in names if name in USUAL_NAMES]
    if final and not chosen:
        chosen = names
    if len(chosen) == 1 and (folder / chosen[0]).is_file():
        return _in_file(folder / chosen[0], None, request, final=final)
    raise LogUnavailableError(f"is no log; name one of its files or folders ({', '.join(names[:10]) or 'it is empty'})")


def _latest_trainer_state(folder: Path) -> Path:
    """The state file of the Trainer's newest checkpoint, which has the whole history so far."""
    return max(
        trainer_states(folder),
        key=lambda path: (path.stat().st_mtime_ns // 10**9, path.parent == folder, path.parent.name.zfill(30)),
        default=folder / TRAINER_STATE,
    )


def _in_file(path: Path, run_name: str | None, request: Request, *, final: bool) -> Reader:
    if not path.exists():
        neighbours = (other.name for other in path.parent.glob("*"))
        raise LogUnavailableError(f"does not exist{did_you_mean(path.name, neighbours, cutoff=0.8)}")
    if path.is_dir():  # Its writer has made it since the caller looked, so the next poll finds it.
        raise LogUnavailableError("has only just been created")
    if not path.is_file():
        raise LogError("is no regular file; save it to one first")
    with path.open("rb") as file:
        head = file.read(4096)
    text = decoder_for(head, "replace").decode(head, final=True).lstrip()
    if not text or (not final and len(head) < _BYTES_TO_TELL_BY and "\n" not in text and not is_event_file(head)):
        raise LogUnavailableError("is empty")
    if head.startswith(SQLITE_START):
        return MLflowReader(SQLiteStore(path, run_name, request), request)
    if run_name is not None:
        raise LogError(f"{path} is no MLflow store")
    if is_event_file(head):
        return TensorBoardReader(path, request)
    for start, what in _PACKED.items():
        if head.startswith(start):
            raise LogError(f"is {what}")
    if f'"{FORMAT}"' in text.partition("\n")[0]:
        return JournalReader(path, request)
    if _JOURNAL_HEADER.search(text):  # As other JSON, its params and void values would be metrics.
        raise LogError("is a journal that has been reformatted; it needs its header first, and one event a line")
    if head.startswith(WANDB_START):
        return WandbReader(path, request)
    if is_binary(head) and not head.startswith(HEADER):
        raise LogError("is a binary file, and of no kind that holds a log which can be read")
    return TextReader(lambda: path, request)
