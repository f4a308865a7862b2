"""A feed that the helper process keeps up to date for a job, as ``resultbus sync`` would after it."""

import shutil
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..journal.format import JOURNAL_NAME
from ..thinning import Thinning
from .commissions import Commission
from .errands import Errand
from .feed import Destination, Feed
from .worker import Delivery

OWN_JOURNALS = ".resultbus"
"""The folder in which trackers without a run keep their journals."""

_FIRST_BATCH_SECONDS = 2.0
_CLOSING_SECONDS = 5.0


class HelpedFeed:
    """Has the helper process deliver `feed`, which is itself out of date until :meth:`finish`. Raises `OSError`.

    A wait at the end lasts until there have been `give_up_after` seconds without progress. With `owns_folder`, the
    helper of a killed job deletes the journal's folder once all of it has arrived.
    """

    def __init__(self, feed: Feed, give_up_after: float, *, owns_folder: bool = False) -> None:
        self._feed = feed
        to = feed.destination
        self._errand = _Feeding(type(to), to.settings, feed.thinning, give_up_after, owns_folder)
        self._commission = Commission(self._errand, feed.journal.parent, self._note)

    @property
    def place(self) -> Mapping[str, Any]:
        """The texts in the destination's state, which say where the run is."""
        status = self._commission.status
        return self._feed.destination.state if status is None else status.place

    def wait(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for what is in the journal now, and say whether it has arrived."""
        return self._commission.confirms(_Feeding.wait, timeout, timeout=timeout)

    def await_first_batch(self) -> None:
        """Wait for the helper to start, and then for a moment, in which a server that is well creates the run."""
        self._commission.confirms(_Feeding.wait, min(_FIRST_BATCH_SECONDS, self._errand.give_up_after))

    def finish(self) -> bool:
        """Wait while there is progress, and close. Returns whether everything has arrived."""
        has_arrived = False
        try:
            has_arrived = self._commission.confirms(_Feeding.wait_while_progress)
        finally:
            self._commission.close(_CLOSING_SECONDS if has_arrived else 0)
            self._feed.follow_cursor()
            self._feed.destination.state.update(self.place)  # A full disk may have kept it from the cursor.
        return has_arrived

    def close(self) -> None:
        self._commission.close(timeout=0)

    def change_thinning(self, thinning: Thinning) -> None:
        # Here too, since the helper may be killed with the job before it has saved that.
        self._feed.follow_cursor()
        self._feed.change_thinning(thinning)
        self._errand.thinning = thinning
        self._commission.tell(_Feeding.change_thinning, thinning)

    def _note(self, status: "_Status") -> None:
        to = self._feed.destination
        to.rejected = max(to.rejected, status.rejected)


def remove_own_folder(folder: Path) -> None:
    """Delete the folder in which a tracker without a run has kept its journal."""
    shutil.rmtree(folder, ignore_errors=True)
    if folder.parent.name == OWN_JOURNALS:
        with suppress(OSError):  # Another tracker's journal is still in there.
            folder.parent.rmdir()


class _Status(NamedTuple):
    place: dict[str, Any]
    rejected: int


@dataclass
class _Feeding(Errand[_Status]):
    kind: type[Destination]
    settings: dict[str, Any]
    thinning: Thinning
    give_up_after: float
    owns_folder: bool

    def begin(self, folder: Path, job_is_gone: threading.Event) -> None:
        destination = self.kind(folder, self.settings)
        self._feed = Feed(folder / JOURNAL_NAME, destination, self.thinning)
        with suppress(Exception):  # Delivery tries again, and says why.
            destination.prepare()
        self._delivery = Delivery(self._feed)

    def status(self) -> _Status:
        self._delivery.check_pulse()
        to = self._feed.destination
        return _Status({name: text for name, text in list(to.state.items()) if isinstance(text, str)}, to.rejected)

    def wait(self, timeout: float) -> bool:
        return self._delivery.wait(timeout)

    def wait_while_progress(self) -> bool:
        return self._delivery.wait_while_progress(self.give_up_after)

    def change_thinning(self, thinning: Thinning) -> None:
        self._feed.change_thinning(thinning)

    def carry_on_alone(self) -> None:
        self._feed.note_kill()
        if self._delivery.finish(self.give_up_after) and self.owns_folder and not self._feed.destination.rejected:
            remove_own_folder(self._feed.journal.parent)

    def close(self) -> None:
        self._delivery.close()
        self._delivery.join(_CLOSING_SECONDS / 2)
