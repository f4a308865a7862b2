"""Loading a checkpoint outside its run, from a folder that is only read."""

import os
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path

from ..common.errors import report
from ..common.manifest import MANIFEST_NAME, MODEL, CheckpointError, Manifest
from ..listeners.logs.folders import has_journal, subfolders
from ..listeners.logs.runs import best_first, row_of
from ..trackers.journal.format import JOURNAL_NAME
from ..trackers.journal.state import RunState
from ..trackers.mirror.client import is_bucket_url, run_and_checkpoint
from ..trackers.mirror.local import checkpoint_at, naming_urls, replica_of
from .checkpoints.items import Item, Saver, as_item
from .checkpoints.lineage import Lineage
from .checkpoints.loader import Loader
from .checkpoints.store import Checkpoint, Which, step_of
from .frameworks.finding import find_weights_loader
from .ranks import Ranks


def restore(source: str | os.PathLike[str], which: Which = "best", /, **items: object) -> Checkpoint:
    """Load `items` from the ``"best"`` or ``"last"`` checkpoint, or that of a step, of the run folder `source`.

    It starts no run and changes nothing, so it is for inference. `source` may also be one checkpoint's folder, or the
    URL of either in a mirror. Without `items`, it only finds the checkpoint. Of a run that a framework drove, `model`
    gets the weights. Loading unpickles, as `torch.load` does. Raises `CheckpointError`, or `MirrorError`.
    """
    check_items(items)
    with naming_urls():
        return load_into(choose_checkpoint(source, which), items)


def choose_checkpoint(source: str | os.PathLike[str], which: object) -> Path:
    """The folder of the checkpoint that :func:`restore` would load."""
    path = folder_for(source)
    if not (path / MANIFEST_NAME).is_file():
        return _in_folder(path, which, _best_in_bucket if is_bucket_url(source) else Lineage.best_path)
    step = Manifest.read(path).step
    step_of(which, [step], step, "")  # Raises if `which` asks for another step.
    return path


def folder_for(source: str | os.PathLike[str]) -> Path:
    """The folder of a run or a checkpoint. For a URL it is a temporary one, with a stub for each checkpoint."""
    if not is_bucket_url(source):
        return Path(source).expanduser().absolute()
    run_url, checkpoint = run_and_checkpoint(str(source))
    return checkpoint_at(str(source)) if checkpoint else replica_of(run_url)[0]


def ranked_checkpoints(run_dir: Path) -> dict[Path, float | None]:
    """The score of each of a run's checkpoints that has a finite one, by its folder. The best comes first."""
    return {run_dir / path: score for path, score in _lineage_in(run_dir).ranking().items()}


def check_items(items: Mapping[str, object]) -> None:
    """Refuse what could be loaded from no checkpoint. A framework's model need not have a `load_state_dict`."""
    for name in items.keys() - {MODEL}:
        as_item(name, items[name])


def load_into(checkpoint: Path, items: Mapping[str, object]) -> Checkpoint:
    """Load just `items`, which may be none, and must all be in the checkpoint."""
    loader = Loader(checkpoint, expects_slim=True)
    wanted = dict(_stored_as(name, item, loader.stored) for name, item in items.items())
    for name in wanted.keys() - loader.stored.keys():
        raise CheckpointError(f"{checkpoint}: {loader.manifest.why_missing(name)}")
    if wanted:
        loader.load(wanted, Ranks())
    return loader.checkpoint


def _stored_as(name: str, item: object, stored: Collection[str]) -> tuple[str, Item]:
    """The name in the checkpoint of what the user calls `name`, and the item that loads it."""
    if name == MODEL and name not in stored:
        for framework in stored:
            if (load_weights := find_weights_loader(framework)) is not None:
                return framework, Saver(save=lambda _: None, load=partial(load_weights, item))
    return name, as_item(name, item)


def _lineage_in(folder: Path) -> Lineage:
    if not has_journal(folder):
        inside = best_first(map(row_of, filter(has_journal, subfolders(folder)))) if folder.is_dir() else []
        advice = f"; name one of the runs in it, such as the best, {inside[0]['run']}" if inside else ""
        raise CheckpointError(f"{folder} is neither a run folder nor a checkpoint{advice}")
    # Damaged checkpoints stay among the choices. Loading one raises, which is better than other weights in its place.
    return Lineage.find(folder, RunState.read(folder / JOURNAL_NAME), only=())


def _in_folder(folder: Path, which: object, best_path: Callable[[Lineage], str | None]) -> Path:
    lineage = _lineage_in(folder)
    state = lineage.state
    unreadable = {step: path for step, path in state.checkpoints.items() if _is_unreadable(folder / path)}
    if not (paths := dict(sorted((unreadable | dict(lineage.resumed.checkpoints)).items()))):
        raise CheckpointError(f"cannot restore {which!r}: {folder} has no checkpoint")
    best = best_path(lineage) if which == "best" else None
    best_step = next((step for step, path in paths.items() if path == best), None)
    why_no_best = f"{folder / best} is gone" if best else "the run has ranked no checkpoint"
    return folder / paths[step_of(which, paths, best_step, why_no_best)]


def _is_unreadable(checkpoint: Path) -> bool:
    try:
        Manifest.read(checkpoint).require_whole(checkpoint, only=())
    except CheckpointError:
        return checkpoint.exists()
    return False


def _best_in_bucket(lineage: Lineage) -> str | None:
    """A mirror's journal is ahead of its checkpoints, so there the run's best may be still to come."""
    announced = lineage.state.best_checkpoint
    if announced is None or (lineage.journal.parent / announced).exists():
        return lineage.best_path()
    best = next(iter(lineage.ranking()), None)
    if best is not None:
        report(f"the run's best, {announced}, has not reached its mirror; {best} is the best that has")
    return best
