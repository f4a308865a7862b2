"""Readying a journal for another job, and reading its end, from which a backend gets what its files lack.

The journal is synced with each checkpoint, and those files never are. Their rows and records have the time of their
event, which says how far a file got. After a kill, a power cut or a resume from a mirror alike, the backend ends its
file before any damage and appends :func:`events_since` that time.

A file is cut and continued, and not written anew: the journal may not have all that it has, and a long run would resume
slowly.
"""

import codecs
import os
from collections.abc import Iterator
from itertools import dropwhile
from pathlib import Path

from ...common.append_file import content_of, cut_off, lines_before
from ...common.errors import JournalError
from ...common.files import create_as_private_as, replacing, sync_file
from ..events import CheckpointSaved, CheckpointStarted, Event, RunResumed, RunStarted
from ..thinning import Thinner, Thinning
from .format import HEADER, JOURNAL_NAME, LINE_START, end_of_whole_lines, event_in, read_from, skim, start_of
from .lines import BLOCK, blocks_in, find, lines_in, start_of_line
from .sifter import Sifter


def repair(journal: Path) -> None:
    """End a run's journal before what a crash cut short or zeroed, and undo what saving the file as text did.

    Checkpoints and cursors count bytes, which a byte-order mark or Windows line ends would shift.
    """
    next(skim(journal), None)  # A file that this version cannot read is refused before it is changed.
    with journal.open("rb") as file:
        header = file.readline(4096)
    if header.startswith(codecs.BOM_UTF8) or header.endswith(b"\r\n"):
        with replacing(journal) as partial:
            create_as_private_as(journal.stat(), partial)
            with partial.open("wb") as new:
                new.writelines(lines_as_written(journal))
            sync_file(partial)
    _cut_at_zeros(journal)
    end = end_of_whole_lines(journal)
    os.truncate(journal, end)
    with journal.open("r+b") as file:
        file.seek(max(end - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            file.write(b"\n")


def lines_as_written(journal: Path) -> Iterator[bytes]:
    """The lines without the byte-order mark and the Windows line ends that an editor may have given them.

    They come many at a time. Of a long line with zeros, only the end comes.
    """
    with journal.open("rb") as file:
        for lines, _ in blocks_in(file):
            block = b"".join(lines)
            if not block.isascii() or b"\r" in block:
                block = b"".join(line.removeprefix(codecs.BOM_UTF8) for line in lines).replace(b"\r\n", b"\n")
            if block:
                yield block


def drop_zeroed_lines(journal: Path) -> None:
    """Ready a journal that is no run's own. Nothing will be logged again, so the lines after the zeros stay."""
    with journal.open("rb", buffering=BLOCK) as file:
        head = file.read(len(HEADER))
        has_torn_header = 0 < len(head) < len(HEADER) - 1 and HEADER.startswith(head)
        zero = 0 if has_torn_header else find(file, b"\0", 0)
        if zero is None:
            return
        start = start_of_line(file, zero)
        file.seek(zero)
        lines = [line.rpartition(b"\0")[2] for line, _ in lines_in(file) if line.endswith(b"\n")]
    cut_off(journal, start, keep_rest=bool(lines))
    with journal.open("ab") as file:
        if start == 0:
            file.write(HEADER)
        file.writelines(line for line in lines if line.startswith(LINE_START))


def events_since(time: float | None, run: RunStarted, thinning: Thinning) -> Iterator[Event]:
    """What the jobs before `run` gave a backend, from the event of that `time` on. For None, all of it."""
    if run.dir is None:
        return
    journal = run.dir / JOURNAL_NAME
    with content_of(journal) as content:
        end = content.rfind(start_of(RunStarted))
        if end <= 0:
            return
        if content.find(b'"time":%a,' % run.time, end) < 0:  # `reopen` journals no start, so all jobs are before it.
            end = len(content)
        found = -1 if time is None else content.rfind(b'"time":%a,' % time, 0, end)
        start = content.rfind(b"\n", 0, found) + 1 if found >= 0 else 0
    sifter, thinner = Sifter.at(journal, start), Thinner(thinning)
    logged = (event for event, _ in read_from(journal, start, end=end) if event is not None)
    events = (counted for event in logged for counted in sifter.sift(event))
    # The place in the journal comes first, since a clock can step back. But the journal may have lost that event.
    if found >= 0:  # If it was held back, the backend has also got the values that came meanwhile.
        events = dropwhile(lambda event: event.time != time, events)
    for event in events:
        if found >= 0 or time is None or event.time > time:
            yield from thinner.thin(event)


def last_time_before(run: RunStarted) -> float:
    """The time of the last event that the jobs before `run` have left in the journal, or 0."""
    if run.dir is None:
        return 0.0
    with content_of(run.dir / JOURNAL_NAME) as content:
        events = (event_in(line) for _, line in lines_before(content, content.rfind(start_of(RunStarted))))
        return next((event.time for event in events if event is not None and event.time), 0.0)


def _cut_at_zeros(journal: Path) -> None:
    """What follows zeros was written after the last checkpoint, and cannot be understood without the lines before it.

    Without it, the journal is what a kill at that moment would have left.
    """
    searched = 0
    while True:
        with journal.open("rb", buffering=0) as file:
            zero = find(file, b"\0", searched)
            if zero is None:
                return
            start = start_of_line(file, zero)
            is_tail = find(file, b"\n", zero) is None
        if is_tail and start:
            return  # It is dropped like any last line without an end.
        later = list(skim(journal, start))
        # An earlier version may have resumed the run, and left the zeros among the lines that this made void.
        resumes = (end for event, end in later if type(event) is RunResumed and event.position <= start)
        searched = next(resumes, 0)
        if searched == 0:
            break
    # A background save syncs only what led to its snapshot. The loop has logged more by the time it is announced.
    snapshots = [event.step for event, end in skim(journal) if end <= start and type(event) is CheckpointStarted]
    for event, _ in later:
        if (
            type(event) is CheckpointSaved
            and event.step not in snapshots[-1:]
            and (journal.parent / event.path).exists()
        ):
            raise JournalError(
                f"{journal} has zeros at byte {zero}, in place of lines that led to {event.path}. "
                "Put the whole journal back, or start another run with `from_checkpoint`"
            )
    cut_off(journal, start, keep_rest=not is_tail)
