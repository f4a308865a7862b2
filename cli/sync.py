"""`resultbus sync`: deliver what a run could not."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from ..trackers.common.durations import to_seconds
from ..trackers.common.errors import located
from ..trackers.delivery import Delivery
from ..trackers.feed import Feed
from ..trackers.sync import saved_feeds

_SECOND_CHANCE_SECONDS = 5.0


def sync(
    runs: Annotated[list[Path], typer.Argument(help="Run folders.", metavar="RUN...")],
    give_up_after: Annotated[
        str, typer.Option(help="How long to keep trying without progress.", metavar="DURATION")
    ] = "30s",
) -> None:
    """Deliver what is left of each run's journal to its remote backends.

    It can be repeated or interrupted, also while the run goes on: each point is stored once.
    Exits 1 if something could not be delivered.
    """
    with located("--give-up-after"):
        seconds = to_seconds(give_up_after)
    feeds = [(run, saved_feeds(run)) for run in runs]
    failed: set[str] = set()
    for run, of_run in feeds:
        if not of_run:
            print(f"{run}: has no remote backend")
        for feed in of_run:
            place = str(feed.destination)
            # Fifty runs must not each wait for the same dead server. But the fault may have been one run's alone.
            if _deliver(feed, min(seconds, _SECOND_CHANCE_SECONDS) if place in failed else seconds):
                refused = feed.destination.rejected
                print(f"{run}: {place} is up to date" + (f"; it refused {refused} values" if refused else ""))
            else:
                failed.add(place)
                typer.echo(f"{run}: {place} does not have the whole run yet; run this command again later", err=True)
    raise typer.Exit(int(bool(failed)))


def _deliver(feed: Feed, give_up_after: float) -> bool:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(escape(str(feed.destination)), total=feed.end(), completed=feed.position)
        return Delivery(feed).finish(give_up_after, lambda: progress.update(task, completed=feed.position))
