"""`resultbus sync`: deliver what a run could not."""

import os
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from ..trackers.common.secrets import redact
from ..trackers.feed import Feed
from ..trackers.sync import saved_feeds


def sync(runs: Annotated[list[Path], typer.Argument(help="Run folders.", metavar="RUN...")]) -> None:
    """Deliver what is left of each run's journal to its remote backends.

    It can be repeated or interrupted: each point is stored once. Exits 1 if a backend cannot be reached.
    """
    # By default MLflow retries for four minutes without a word. Here somebody is waiting, and can run this again.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    feeds = [(run, saved_feeds(run)) for run in runs]
    failed = False
    for run, of_run in feeds:
        if not of_run:
            print(f"{run}: has no remote backend")
        for feed in of_run:
            try:
                _deliver(feed)
            except Exception as error:
                failed = True
                typer.echo(redact(f"{run}: delivery to {feed.destination} failed: {error}"), err=True)
            else:
                refused = feed.destination.rejected
                print(
                    f"{run}: {feed.destination} is up to date" + (f"; it refused {refused} values" if refused else "")
                )
    raise typer.Exit(int(failed))


def _deliver(feed: Feed) -> None:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(escape(str(feed.destination)), total=feed.end(), completed=feed.position)
        while feed.advance():
            progress.update(task, completed=feed.position)
