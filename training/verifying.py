"""Checking a run folder, or its mirror, for damage. It is only read, and nothing is unpickled or imported."""

from collections.abc import Iterator
from contextlib import suppress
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
from ..trackers.events import MediaLogged
from ..trackers.journal.format import JOURNAL_NAME, damaged_lines
from ..trackers.journal.repair import lines_as_written
from ..trackers.journal.state import RunState, valid_media
from ..trackers.mirror import stubs
from ..trackers.mirror.client import is_bucket_url, run_and_checkpoint
from ..trackers.mirror.layout import LostObjectError
from ..trackers.mirror.local import fetch_items
from ..trackers.mirror.pull import Replica

Verdict = Literal["damaged", "intact", "partly unchecked"]


class Finding(NamedTuple):
    """What is known of the journal or of one checkpoint. `problem` says why it is not `intact`."""

    path: Path
    verdict: Verdict
    problem: str = ""


def verify(source: Path | str) -> Iterator[Finding]:
    """Check a run or one checkpoint, by its folder or its URL. Raises if it is neither, or is of a later version."""
    return _verify_mirror(str(source)) if is_bucket_url(source) else _verify_folder(Path(source))


def _verify_mirror(url: str) -> Iterator[Finding]:
    """Download one checkpoint after the other, so that the disk needs room for only one."""
    run_url, only = run_and_checkpoint(url)
    replica = Replica(run_url)
    folder, journal = replica.folder, replica.folder / JOURNAL_NAME

    def by_url(finding: Finding) -> Finding:
        return finding._replace(problem=finding.problem.replace(str(folder), run_url))

    try:
        head = replica.update()
    except LostObjectError as error:
        yield Finding(journal, "damaged", str(error))
        return
    if only is None:
        state, finding = _verify_journal(journal, [folder / path for path in head.checkpoints])
        if finding.verdict == "intact":
            finding = _with_media(journal, replica.fetch_media(valid_media(journal, head.media_until)))
        yield by_url(finding)
        for path in sorted({*state.checkpoints.values()} - head.checkpoints.keys()):
            yield Finding(folder / path, "partly unchecked", f"{path} has not reached {run_url}")
    elif only not in head.checkpoints:
        raise CheckpointError(f"{url} does not exist")
    for path in [only] if only else sorted(head.checkpoints):
        try:
            fetch_items(folder / path)
            yield by_url(_verify_checkpoint(folder / path))
        except NewerCheckpointError:
            raise
        except CheckpointError as error:
            # A job that is training may have deleted or slimmed it meanwhile.
            if replica.update_journal().checkpoints.get(path) == head.checkpoints[path]:
                yield by_url(Finding(folder / path, "damaged", str(error)))
        stubs.remove(folder / path)


def _verify_folder(source: Path) -> Iterator[Finding]:
    if (source / MANIFEST_NAME).is_file():
        yield _verify_checkpoint(source)
        return
    on_disk = [path for _, path in named_checkpoints(source / CHECKPOINT_FOLDER)]
    if not on_disk and not has_journal(source):
        raise CheckpointError(f"{source} is neither a run folder nor a checkpoint")
    journal = source / JOURNAL_NAME
    state, finding = _verify_journal(journal, on_disk)
    if finding.verdict == "intact":
        finding = _with_media(journal, [event for event in valid_media(journal) if not event.is_in(source)])
    yield finding
    for path in sorted(
        {*on_disk, *(source / CHECKPOINT_FOLDER / Path(each).name for each in state.checkpoints.values())}
    ):
        finding = _verify_checkpoint(path)
        if finding.verdict == "damaged" and _is_slim(path):  # A job that is training may have slimmed it meanwhile.
            finding = _verify_checkpoint(path)
        # Or it may have deleted it.
        if finding.verdict != "damaged" or path.exists() or _is_still_announced(journal, path):
            yield finding


def _verify_journal(journal: Path, checkpoints: list[Path]) -> tuple[RunState, Finding]:
    try:
        damaged, state = list(damaged_lines(journal)), RunState.read(journal)
    except NewerJournalError:
        raise
    except (JournalError, OSError) as error:
        return RunState(), Finding(journal, "damaged", str(error))
    if damaged:
        lines = "a damaged line" if len(damaged) == 1 else f"{len(damaged)} damaged lines, the first"
        return state, Finding(journal, "damaged", f"{journal} has {lines} at byte {damaged[0]}")
    if (unexplained := _first_without_its_past(checkpoints, journal, state)) is not None:
        problem = f"{journal} was cut or changed: it no longer has the lines that led to {unexplained}"
        return state, Finding(journal, "damaged", problem)
    return state, Finding(journal, "intact")


def _with_media(journal: Path, lost: list[MediaLogged]) -> Finding:
    if not lost:
        return Finding(journal, "intact")
    names = first_few([event.path for event in lost])
    return Finding(journal, "damaged", f"{journal} names files that are gone or have changed: {names}")


def _first_without_its_past(checkpoints: list[Path], journal: Path, state: RunState) -> Path | None:
    """The first checkpoint of this run that was saved after other lines than the journal has now."""
    manifests: dict[Path, Manifest] = {}
    for path in checkpoints:
        with suppress(CheckpointError):  # That is the checkpoint's own finding.
            manifest = Manifest.read(path)
            manifest.require_whole(path, only=())
            if state.started is None or manifest.run_id == state.started.id:
                manifests[path] = manifest
    # An editor may have taken the break from the last line.
    lines = (line.removesuffix(b"\n") + b"\n" for line in lines_as_written(journal))
    found = checksums_up_to({manifest.journal_position for manifest in manifests.values()}, lines)
    for path, manifest in manifests.items():
        checksum = found.get(manifest.journal_position)
        if checksum is None or manifest.journal_checksum not in (None, checksum):
            return path
    return None


def _verify_checkpoint(path: Path) -> Finding:
    if not path.exists():
        return Finding(path, "damaged", f"{path} is gone, though the run has not deleted it")
    try:
        manifest, absent = Manifest.read(path), stubs.absent_items(path)
        unchecked = manifest.verify(path, [name for name, item in manifest.items.items() if item.path not in absent])
    except NewerCheckpointError:
        raise
    except CheckpointError as error:
        return Finding(path, "damaged", str(error))
    if absent:
        problem = f"{path} has its {', '.join(absent)} only in {stubs.url_of(path)}; verify that too"
        return Finding(path, "partly unchecked", problem)
    if unchecked:
        names = ", ".join(file.relative_to(path).as_posix() for file in unchecked[:5]) + ", ..." * (len(unchecked) > 5)
        problem = f"{path} was saved without checksums, so only the size is known of {names}"
        return Finding(path, "partly unchecked", problem)
    return Finding(path, "intact")


def _is_slim(checkpoint: Path) -> bool:
    with suppress(CheckpointError):
        return Manifest.read(checkpoint).is_slim
    return False


def _is_still_announced(journal: Path, checkpoint: Path) -> bool:
    return any(Path(path).name == checkpoint.name for path in RunState.read(journal).checkpoints.values())
