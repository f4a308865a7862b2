"""Loading a checkpoint outside its run, from a folder that is only read."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from ..common.errors import ConfigError, report
from ..common.manifest import MANIFEST_NAME, MODEL, CheckpointError, Manifest
from ..listeners.logs.folders import has_journal, subfolders
from ..listeners.logs.runs import read_runs
from ..trackers.journal.format import JOURNAL_NAME
from ..trackers.journal.state import RunState
from ..trackers.mirror import LocalFolder, current_folder, naming_urls
from .checkpoints.items import FrameworkSaver, Item, as_item
from .checkpoints.lineage import Lineage
from .checkpoints.loader import Loader
from .checkpoints.rereading import read_beside_a_job
from .checkpoints.store import Checkpoint, Which, step_of
from .frameworks.finding import find_weights_loader
from .ranks import Ranks

T = TypeVar("T")


def restore(
    source: str | os.PathLike[str], which: Which = "best", /, *, trust: bool = False, **items: object
) -> Checkpoint:
    """Load `items` from the ``"best"`` or ``"last"`` checkpoint, or that of a step, of the run folder `source`.

    It starts no run and changes nothing, so it is for inference. `source` may also be one checkpoint's folder, or the
    URL of either in a mirror. Without `items`, it only finds the checkpoint. Of a run that a framework drove, `model`
    gets the weights. The run may still be training. Raises `CheckpointError`, or `MirrorError`.

    Only tensors, arrays and plain data are loaded. With `trust`, any object is, which may run any code.
    """
    check_items(items, trust)
    return read_checkpoints(source, which, lambda chosen: load_into(chosen[0], items, trust=trust))


def read_checkpoints(
    source: str | os.PathLike[str], which: object, read: Callable[[Sequence[Path]], T], count: int = 1
) -> T:
    """`read` the checkpoint that :func:`restore` would load, and the next best, `count` in all.

    If the run's job deletes or slims one of them meanwhile, they are chosen and read again.
    """
    with naming_urls():
        folder = current_folder(source)
        return read_beside_a_job(folder, partial(_choose, folder, which, count), read)


def _choose(folder: LocalFolder, which: object, count: int) -> list[Path]:
    if (folder.path / MANIFEST_NAME).is_file():
        step = Manifest.read(folder.path).step
        step_of(which, [step], step, "")  # Raises if `which` asks for another step.
        paths = [""]
    else:
        lineage = lineage_in(folder.path)
        paths = [_path_of(which, folder, lineage)]
        if count > 1:
            paths += [path for path in lineage.ranking() if path != paths[0]]
    if len(paths) < count:
        advice = f"to keep that many, use `keep: [{{type: best, keep: {count}}}, last]`"
        raise CheckpointError(
            f"cannot average {count} checkpoints: {folder.name} has {len(paths)} with a score; {advice}"
        )
    return [folder.path / path for path in paths[:count]]


def lineage_in(folder: Path) -> Lineage:
    """The checkpoints of a run folder that is only read. Raises `CheckpointError` if it is none."""
    if not has_journal(folder):
        inside = read_runs(*filter(has_journal, subfolders(folder))) if folder.is_dir() else []
        best = "the best of one of its sweeps" if any(row["sweep"] == 2 for row in inside) else "the best"
        advice = f"; name one of the runs in it, such as {best}, {inside[0]['run']}" if inside else ""
        raise CheckpointError(f"{folder} is neither a run folder nor a checkpoint{advice}")
    # Damaged checkpoints stay among the choices. Loading one raises, which is better than other weights in its place.
    return Lineage.find(folder, RunState.read(folder / JOURNAL_NAME), only=())


def check_items(items: Mapping[str, object], trust: object) -> None:
    """Refuse what could be loaded from no checkpoint. A framework's model need not have a `load_state_dict`."""
    if not isinstance(trust, bool):  # An item of that name, or the text "false", must not pass for a yes.
        raise ConfigError(f"expected True or False, got a {type(trust).__name__}", "trust")
    for name in items.keys() - {MODEL}:
        as_item(name, items[name])


def load_into(checkpoint: Path, items: Mapping[str, object], *, trust: bool) -> Checkpoint:
    """Load just `items`, which may be none, and must all be in the checkpoint."""
    loader = Loader(checkpoint, trust=trust, expects_slim=True)
    wanted = dict(_stored_as(name, item, loader.stored) for name, item in items.items())
    if missing := [name for name in wanted if name not in loader.stored]:
        raise CheckpointError(f"{checkpoint}: {loader.manifest.why_missing(missing[0])}")
    if wanted:
        loader.load(wanted, Ranks())
    return loader.checkpoint


def _stored_as(name: str, item: object, stored: Collection[str]) -> tuple[str, Item]:
    """The name in the checkpoint of what the user calls `name`, and the item that loads it."""
    if name == MODEL and name not in stored:
        for framework in stored:
            if load_weights := find_weights_loader(framework):
                return framework, FrameworkSaver(save=lambda _: None, load=partial(load_weights, item))
    return name, as_item(name, item)


def _path_of(which: object, folder: LocalFolder, lineage: Lineage) -> str:
    """The path in the run folder of the checkpoint that `which` means."""
    announced = lineage.state.checkpoints
    unreadable = {step: path for step, path in announced.items() if _is_unreadable(folder.path / path)}
    paths = unreadable | dict(lineage.resumed.checkpoints)
    if not paths:
        why = ", since `resultbus clean` has deleted them" if lineage.state.is_cleaned else ""
        raise CheckpointError(f"cannot restore {which!r}: {folder.path} has no checkpoint{why}")
    best = _best_path(folder, lineage) if which == "best" else None
    best_step = next((step for step, path in paths.items() if path == best), None)
    why_no_best = f"{folder.path / best} is gone" if best else "the run has ranked no checkpoint"
    return paths[step_of(which, sorted(paths), best_step, why_no_best)]


def _best_path(folder: LocalFolder, lineage: Lineage) -> str | None:
    announced = lineage.state.best_checkpoint
    if announced is None or not folder.is_awaited(folder.path / announced):
        return lineage.best_path()
    best = next(iter(lineage.ranking()), None)
    if best is not None:
        report(f"the run's best, {announced}, has not reached its mirror; {best} is the best that has")
    return best


def _is_unreadable(checkpoint: Path) -> bool:
    try:
        Manifest.read(checkpoint).require_whole(checkpoint, only=())
    except CheckpointError:
        return checkpoint.exists()
    return False
