"""What the backends that are fed from a journal share."""

import os
import tempfile
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...common.anchor import anchor_of
from ...common.append_file import AppendFile
from ...common.errors import report
from ...common.process import command
from ..base import ResultTracker
from ..events import Event, MediaLogged, RunEnded, RunStarted
from ..file_tracker import append_with_content
from ..journal.format import HEADER, JOURNAL_NAME, encode
from ..thinning import Thinning
from .feed import Destination, Feed
from .helped_feed import OWN_JOURNALS, HelpedFeed, remove_own_folder


class RemoteTracker(ResultTracker):
    """A backend that no log call waits for: the helper process reads the journal and delivers it.

    In a run folder that is the run's journal. Elsewhere the tracker keeps one of its own, under ``.resultbus/``, until
    all of it is delivered. Ending the run waits while there is progress, and `give_up_after` seconds without any.
    With `offline` nothing is delivered, and the end of the run prints the command that does it.
    """

    def __init__(self, give_up_after: float, thinning: Thinning, *, offline: bool) -> None:
        super().__init__()
        self.thinning = thinning
        self._give_up_after = give_up_after
        self._feed: Feed | None = None
        self._own_journal: AppendFile | None = None
        self._delivery: HelpedFeed | None = None
        self._offline = offline
        self._gave_up = False
        self._loss: str | None = None

    @abstractmethod
    def _destination_for(self, run: RunStarted, folder: Path) -> Destination: ...

    def write(self, event: Event) -> None:
        if type(event) is RunStarted:
            self._begin(event)
        if self._own_journal is not None and type(event) is MediaLogged:
            append_with_content(self._own_journal, encode(event), event)
        elif self._own_journal is not None:
            self._own_journal.append(encode(event))
        if self._delivery is None and self._feed is not None and not self._gave_up:
            # Saved before anything is sent, so that `sync` knows the destination even if nothing ever arrives.
            self._feed.save_cursor(self._feed.position)
            self._gave_up = True  # Stays so if no process can be started.
            if not self._offline:
                self._delivery = HelpedFeed(self._feed, self._give_up_after, owns_folder=self._own_journal is not None)
                self._gave_up = False
        if type(event) is RunEnded and self._offline and self._feed is not None:
            report(f"this run was logged offline. Deliver it to {self._feed.destination} with: {_sync(self._feed)}")

    def wait_until_stored(self, timeout: float) -> bool:
        with self.bus.lock:
            journaled = self._own_journal is None or self._own_journal.catch_up()
            delivery = self._delivery
        delivered = not self._gave_up if delivery is None else delivery.wait(timeout)
        return delivered and journaled

    def losses(self) -> list[str]:
        return super().losses() + ([self._loss] if self._loss else [])

    @property
    def keeps_everything(self) -> bool:
        return not self.thinning.thins

    def release(self) -> None:
        feed = self._feed
        if self._own_journal is not None:
            loss = self._own_journal.loss(rescues=True)  # What that lacks can never be delivered.
            self._own_journal.close()
            if loss is not None and feed is not None:
                self._loss = f"{feed.destination} lacks a part of the run: {loss}. Then run: {_sync(feed)}"
        delivery, self._delivery = self._delivery, None
        if feed is None or delivery is None:
            return
        self._gave_up = True  # Stays so if Ctrl-C ends the wait.
        try:
            self._gave_up = not delivery.finish()
        finally:
            if self._gave_up and not self._loss and anchor_of(feed.journal.parent).eviction is None:
                report(f"{feed.destination} does not have the whole run yet. Deliver the rest with: {_sync(feed)}")
        if self._own_journal is not None and not (self._gave_up or self._loss or feed.destination.rejected):
            remove_own_folder(feed.journal.parent)
            feed.position = 0

    def _begin(self, run: RunStarted) -> None:
        folder = run.dir or _own_folder()
        journal = folder / JOURNAL_NAME
        self._own_journal = None if run.dir else AppendFile(journal, HEADER)
        self._feed = self._loss = None
        self._gave_up = False
        self._feed = Feed(journal, self._destination_for(run, folder), self.thinning)

    def _thin_by(self, thinning: Thinning) -> None:
        # The journal gets everything. The feed thins, so that `sync` delivers what the job would have.
        with self.bus.lock:
            self.thinning = thinning
            if self._feed is not None and self._run_is_open:
                (self._delivery or self._feed).change_thinning(thinning)

    def _place(self) -> Mapping[str, Any]:
        """Where the run is in the backend, as far as that is known."""
        if (delivery := self._delivery) is not None:
            return delivery.place
        return {} if self._feed is None else self._feed.destination.state

    def _awaited_place(self) -> Mapping[str, Any]:
        """For the summary. A short run first waits for the helper to start, as its end has to anyway."""
        if self._delivery is not None and not self._delivery.place:
            self._delivery.await_first_batch()
        return self._place()


def _sync(feed: Feed) -> str:
    return command("resultbus", "sync", str(feed.journal.parent))


def _own_folder() -> Path:
    # The working directory comes first because it outlives the job, which a cluster node's /tmp may not.
    try:
        folder = Path(OWN_JOURNALS, os.urandom(6).hex()).absolute()
        folder.mkdir(parents=True)
    except OSError:
        return Path(tempfile.mkdtemp(prefix="resultbus-"))
    return folder
