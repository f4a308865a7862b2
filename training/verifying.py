"""Checking a run folder, or its mirror, for damage. It is only read, and nothing is unpickled or imported."""

from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal, NamedTuple

from ..common.checksums import checksums_up_to
from ..common.errors import JournalError, NewerJournalError, first_few
from ..common.manifest import (
    CHECKPOINT_FOLDER,
    MANIFEST_NAME,
    CheckpointError,
    Manifest,
    NewerCheckpointError,
    named_checkpoints,
)
from ..listeners.logs.folders import has_journal
from ..trackers.journal.format import JOURNAL_NAME, damaged_lines
from ..trackers.journal.repair import lines_as_written
from ..trackers.journal.state import RunState, valid_media
from ..trackers.mirror import (
    LocalFolder,
    LostObjectError,
    fetch_items,
    items_here,
    local_folder,
    naming_urls,
    url_of,
    with_urls,
)
from .checkpoints.rereading import read_beside_a_job

Verdict = Literal["damaged", "intact", "partly unchecked"]


class Finding(NamedTuple):
    """What is known of the journal or of one checkpoint. `problem` says why it is not `intact`."""

    path: Path
    verdict: Verdict
    problem: str = ""


def verify(source: Path | str) -> Iterator[Finding]:
    """Check a run or one checkpoint, by its folder or its URL. Raises if it is neither, or is of a later version."""
    with naming_urls(), closing(local_folder(source, "checkpoints")) as folder:
        try:
            folder.refresh()
        except LostObjectError as error:
            yield Finding(folder.path / JOURNAL_NAME, "damaged", str(error))
            return
        is_checkpoint = (folder.path / MANIFEST_NAME).is_file()
        findings = [_verify_beside_a_job(folder, folder.path)] if is_checkpoint else _verify_run(folder)
        for finding in findings:
            yield finding._replace(problem=with_urls(finding.problem))


def _verify_run(folder: LocalFolder) -> Iterator[Finding]:
    journal = folder.path / JOURNAL_NAME
    on_disk = [path for _, path in named_checkpoints(folder.path / CHECKPOINT_FOLDER)]
    if not on_disk and not has_journal(folder.path):
        raise CheckpointError(f"{folder.path} is neither a run folder nor a checkpoint")
    state, finding = _verify_journal(journal, on_disk)
    if finding.verdict == "intact":
        lost = [event.path for event in folder.fetch_media(valid_media(journal, folder.media_until))]
        if lost:
            problem = f"{journal} names files that are gone or have changed: {first_few(lost)}"
            finding = Finding(journal, "damaged", problem)
    yield finding

    announced = {folder.path / CHECKPOINT_FOLDER / Path(path).name for path in state.checkpoints.values()}
    awaited = set(filter(folder.is_awaited, announced))
    for path in sorted(awaited):
        yield Finding(path, "partly unchecked", f"{CHECKPOINT_FOLDER}/{path.name} has not reached {folder.name}")
    for path in sorted({*on_disk, *announced} - awaited):
        finding = _verify_beside_a_job(folder, path)
        if finding.verdict != "damaged" or path.exists() or _is_missed(folder, path):
            yield finding


def _verify_beside_a_job(folder: LocalFolder, path: Path) -> Finding:
    try:
        return read_beside_a_job(folder, lambda: [path], lambda _: _verify_checkpoint(folder, path))
    except NewerCheckpointError:
        raise
    except CheckpointError as error:
        return Finding(path, "damaged", str(error))
    finally:
        folder.evict(path)  # So the disk needs room for only one.


def _verify_journal(journal: Path, checkpoints: list[Path]) -> tuple[RunState, Finding]:
    try:
        damaged = list(damaged_lines(journal))
        state = RunState.read(journal)
    except NewerJournalError:
        raise
    except (JournalError, OSError) as error:
        return RunState(), Finding(journal, "damaged", str(error))
    if damaged:
        lines = "a damaged line" if len(damaged) == 1 else f"{len(damaged)} damaged lines, the first"
        return state, Finding(journal, "damaged", f"{journal} has {lines} at byte {damaged[0]}")
    if unexplained := _first_without_its_past(checkpoints, journal, state):
        problem = f"{journal} was cut or changed: it no longer has the lines that led to {unexplained}"
        return state, Finding(journal, "damaged", problem)
    return state, Finding(journal, "intact")


def _first_without_its_past(checkpoints: list[Path], journal: Path, state: RunState) -> Path | None:
    """The first checkpoint of this run that was saved after other lines than the journal has now."""
    manifests: dict[Path, Manifest] = {}
    for path in checkpoints:
        with suppress(CheckpointError):  # That is the checkpoint's own finding.
            manifest = Manifest.read(path)
            manifest.require_whole(path, only=())
            if not manifest.is_fork and (state.started is None or manifest.run_id == state.started.id):
                manifests[path] = manifest
    # An editor may have taken the break from the last line.
    lines = (block.removesuffix(b"\n") + b"\n" for block in lines_as_written(journal))
    found = checksums_up_to({manifest.journal_position for manifest in manifests.values()}, lines)
    for path, manifest in manifests.items():
        checksum = found.get(manifest.journal_position)
        if checksum is None or manifest.journal_checksum not in (None, checksum):
            return path
    return None


def _verify_checkpoint(folder: LocalFolder, path: Path) -> Finding:
    """Raises `CheckpointError` if it is damaged."""
    if not path.exists():
        raise CheckpointError(f"{path} is gone, though the run has not deleted it")
    if folder.is_remote:  # A run's own folder is only read, so there nothing is fetched.
        fetch_items(path)
    manifest = Manifest.read(path)
    here = items_here(path, manifest)
    unchecked = manifest.verify(path, here)
    if manifest.items.keys() - here:
        absent = [item.path for name, item in manifest.registered.items() if name not in here]
        problem = f"{path} has its {', '.join(absent) or 'random generators'} only in {url_of(path)}; verify that too"
        return Finding(path, "partly unchecked", problem)
    if unchecked:
        names = first_few([file.relative_to(path).as_posix() for file in unchecked])
        problem = f"{path} was saved without checksums, so only the size is known of {names}"
        return Finding(path, "partly unchecked", problem)
    return Finding(path, "intact")


def _is_missed(folder: LocalFolder, checkpoint: Path) -> bool:
    """Whether the run still counts on one that is gone. A job announces a deletion only after it has happened."""
    if not folder.is_remote and folder.is_in_use():
        return False
    announced = RunState.read(folder.path / JOURNAL_NAME).checkpoints.values()
    return any(Path(path).name == checkpoint.name for path in announced)
