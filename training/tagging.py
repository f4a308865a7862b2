"""Labelling a run from outside its job, while it trains or afterwards."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..common.errors import ResultbusError, report
from ..trackers.journal.folder import FolderInUseError, RunFolder
from ..trackers.journal.format import JOURNAL_NAME
from ..trackers.journal.summary import glance
from ..trackers.journal.tags import request_tags, take_tags
from ..trackers.mirror.writer import MirrorRecord
from .reopening import reopen


def tag_run(folder: Path, tags: Mapping[str, str | None]) -> None:
    """Set `tags` on the run in `folder`, and remove those that are None. Raises `OSError` or `JournalError`.

    They count at once. If the run's job has not ended, they are left for it, or for the next, to journal. Taking the
    folder of a job that was killed would make it look alive on a network file system.
    """
    request_tags(folder, tags)
    state = glance(folder / JOURNAL_NAME).state
    if state.started is None or not state.has_job_ended or RunFolder(folder).is_in_use():
        return
    if MirrorRecord.read(folder) is None:
        with suppress(FolderInUseError), RunFolder.open(folder) as opened:
            take_tags(folder, opened.append_to_journal(replace(state.started, dir=opened.path)).emit)
        return
    try:  # The run may have gone on elsewhere, and then the folder's journal must not go another way.
        reopen(folder).end_run()
    except ResultbusError as error:
        report(f"{folder} is tagged, but its mirror is not until it is tagged again, reopened or resumed: {error}")
