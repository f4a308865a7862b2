"""Picking up the deliveries that a run left unfinished."""

from pathlib import Path

from ...common.errors import ConfigError, JournalError
from ..backends.mlflow.address import require_mlflow
from ..backends.mlflow.destination import MLflowDestination
from ..journal.format import find_journal, media_in, read_journal
from ..mirror import LocalFolder
from .feed import CURSOR_FOLDER, Cursor, Feed
from .trust import is_plain_store


def saved_feeds(run: Path, *, trust: bool = False) -> list[Feed]:
    """A feed for each remote backend of a run folder, at the position where its delivery stopped.

    Without `trust`, a store that would load a plugin raises `ConfigError`.
    """
    journal = find_journal(run.resolve())
    next(read_journal(journal), None)  # One that this version cannot read is bad input, and no outage.
    return [_feed(journal, path, trust=trust) for path in sorted((journal.parent / CURSOR_FOLDER).glob("*.json"))]


def feeds_of(folder: LocalFolder) -> list[Feed]:
    """The same for a path or a mirror. A mirror's work on its temporary folder, so its cursors stay where they are."""
    folder.refresh()
    if not folder.is_remote:
        return saved_feeds(folder.path)
    for path in (folder.path / CURSOR_FOLDER).glob("*.json"):
        if Cursor.load(path).settings.get("tracking_uri", "") is None:
            problem = f"the MLflow store of {folder.name} is a file beside its run folder"
            raise JournalError(f"{problem}, so sync that folder")
    feeds = saved_feeds(folder.path)
    if feeds:
        folder.fetch_media(media_in(feeds[0].journal))
    return feeds


def _feed(journal: Path, path: Path, *, trust: bool) -> Feed:
    cursor = Cursor.load(path)
    # A run folder never chooses what is imported, so this is no lookup by name.
    if cursor.backend != "mlflow":
        raise JournalError(f"{path} is for the backend {cursor.backend!r}, which this version cannot deliver to")
    if not trust and not is_plain_store(uri := cursor.settings.get("tracking_uri")):
        raise ConfigError(
            f"{path} names the store {uri!r}, and opening that could run any code. "
            "If you trust whoever made the run, set MLFLOW_TRACKING_URI to it"
        )
    require_mlflow()
    try:
        destination = MLflowDestination(journal.parent, cursor.settings)
        feed = Feed(journal, destination, cursor.thinning)
    except KeyError as error:
        raise JournalError(f"{path} is not a cursor that this version can read: it has no setting {error}") from None
    if destination.has_left_its_store():
        feed.start_over()
    return feed
