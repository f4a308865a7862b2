"""`resultbus sync`: deliver what a run could not."""

from pathlib import Path
from typing import Annotated

import typer

from ..common.errors import ResultbusError, noting_losses
from ..trackers.delivery.feed import Feed
from ..trackers.delivery.sync import feeds_of
from ..trackers.delivery.worker import Delivery
from ..trackers.journal.format import find_journal
from ..trackers.mirror import local_folder, naming_urls
from ..trackers.mirror.writer import MirrorRecord, sync_mirror
from .options import seconds_in
from .output import complain, progress_bar, say

_SECOND_CHANCE_SECONDS = 5.0
_OUTCOMES = {
    "up to date": "is up to date",
    "in use": "is left to the job that is running in that folder",
    "ahead": "is ahead of this folder, since a later job has gone on there",
}


def sync(
    runs: Annotated[list[str], typer.Argument(help="Run folders, or the URLs of mirrors.", metavar="RUN...")],
    give_up_after: Annotated[
        str, typer.Option(help="How long to keep trying without progress.", metavar="DURATION")
    ] = "30s",
) -> None:
    """Deliver what is left of each run to its remote backends and to its mirror.

    It can be repeated or interrupted, also while the run goes on: each point is stored once.
    Exits 1 if something could not be delivered, and 2 if a RUN cannot be read.
    """
    seconds = seconds_in(give_up_after, "--give-up-after")
    unreachable: set[str] = set()
    raise typer.Exit(max([_sync_run(run, seconds, unreachable) for run in runs]))


def _sync_run(run: str, seconds: float, unreachable: set[str]) -> int:
    """Deliver one run, and return its exit status. One that is bad must not hold the others up."""
    try:
        source = local_folder(run, "cursors")
        with naming_urls():
            feeds = feeds_of(source)
        folder = find_journal(source.path.resolve()).parent
        record = MirrorRecord.read(folder)
    except (ResultbusError, OSError) as error:
        complain(error)
        return 2
    if not feeds and record is None:
        say(f"{run}: has no remote backend")
    status = 0
    for feed in feeds:
        place = str(feed.destination)
        # Fifty runs must not each wait long for the same dead server. But the fault may have been one run's alone.
        with noting_losses() as losses:
            has_arrived = _deliver(feed, min(seconds, _SECOND_CHANCE_SECONDS) if place in unreachable else seconds)
        refused = feed.destination.rejected
        if not has_arrived:
            status = 1
            unreachable.add(place)
            complain(f"{run}: {place} does not have the whole run yet; run this command again later")
        elif refused or losses:
            status = 1
            lacking = f"{refused} values" if refused else "a part of the run"
            complain(f"{run}: {place} lacks {lacking}, which could not be delivered")
        else:
            say(f"{run}: {place} is up to date")
    # Last, so that the mirror gets the cursors as they are now.
    if record is not None and not _copy(run, folder, record, seconds):
        status = 1
    return status


def _copy(run: str, folder: Path, record: MirrorRecord, give_up_after: float) -> bool:
    try:
        with noting_losses() as losses, progress_bar(record.url) as progress:
            outcome = sync_mirror(folder, record, give_up_after, progress)
    except (ResultbusError, OSError) as error:
        complain(f"{run}: {error}")
        return False
    if losses:
        complain(f"{run}: {record.url} lacks a part of the run, which could not be copied")
        return False
    if outcome == "incomplete":
        complain(f"{run}: {record.url} does not have the whole run yet; run this command again later")
        return False
    say(f"{run}: {record.url} {_OUTCOMES[outcome]}")
    return True


def _deliver(feed: Feed, give_up_after: float) -> bool:
    total = max(feed.end(), 1)
    with progress_bar(str(feed.destination)) as progress:
        progress(feed.position / total)
        return Delivery(feed).finish(give_up_after, lambda: progress(feed.position / total))
