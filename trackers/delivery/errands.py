"""What a job and its helper process tell each other: the errands, and the messages on the pipes between them.

`commissions.py` is the job's side, and `helper.py` the other. docs/architecture.md says why there is a process.
"""

import os
import pickle
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from blinker import Signal

from ...common.anchor import Eviction
from ...common.errors import fit_to_print, report
from ...common.secrets import remember

StatusT_co = TypeVar("StatusT_co", covariant=True)

GREETING = b"[resultbus helper is ready]"
"""What comes before it from the helper is the output of a Python that is starting."""

_LENGTH_BYTES = 4

found_in_helper = Signal()
"""Carries an `event` that one errand has found out to the others. The sender is the run's id."""


class _JobsStderr:
    """In the helper, the job's standard error, which a report would reach only through a job that is awake."""

    descriptor: int | None = None

    def say(self, message: str) -> None:
        if self.descriptor is None:
            report(message)
        else:
            with suppress(OSError):
                os.write(self.descriptor, f"resultbus: {fit_to_print(message)}\n".encode(errors="replace"))


jobs_stderr = _JobsStderr()


class Errand(ABC, Generic[StatusT_co]):
    """Work that the helper does for a job. The job builds it, and the helper gets a pickled copy.

    A helper may die at any moment. The next one gets a new copy, and the calls that had no answer yet. So the job
    keeps its own copy up to date, and each method must be safe to repeat. All of them run in the helper.
    """

    @abstractmethod
    def begin(self, folder: Path, job_is_gone: threading.Event) -> None:
        """Start the work for the run in `folder`. No other method is called before this has returned."""

    @abstractmethod
    def status(self) -> StatusT_co:
        """What the job needs to know. It gets each change. This must neither wait nor look at the folder."""

    @abstractmethod
    def carry_on_alone(self) -> None:
        """The job was killed outright. Do the rest, and return when that is done or makes no progress."""

    def knows_of_successor(self) -> bool:
        """Whether it has heard that another job has gone on with the run, on another disk."""
        return False

    @abstractmethod
    def close(self) -> None:
        """End the work, and whatever waits for it."""


class Whereabouts(NamedTuple):
    """A run's folder as the job knows it. Up to `journal_bytes`, no later job has written to its journal."""

    path: Path
    eviction: Eviction | None
    journal_bytes: int


class Surroundings(NamedTuple):
    """What of a job's process a client may read, such as credentials. It is sent again whenever it has changed."""

    variables: dict[str, str]
    folder: str | None
    import_path: list[str]
    secrets: list[str]

    def take_over(self, before: "Surroundings") -> None:
        """Make this process alike. It was like `before`, but for what its own libraries have changed."""
        for name in before.variables.keys() - self.variables.keys():
            os.environ.pop(name, None)
        os.environ.update(self.variables.items() - before.variables.items())
        if self.folder is not None:
            with suppress(OSError):
                os.chdir(self.folder)
        sys.path[:] = self.import_path
        for secret in self.secrets:
            remember(secret)


class Begin(NamedTuple):
    """To the helper. Errands with the same `folder_number` are for the same folder."""

    number: int
    errand: Errand[Any]
    folder_number: int
    whereabouts: Whereabouts


class Call(NamedTuple):
    """To the helper. It answers a `ticket` with a :class:`Result`. Calls without one are done in their order."""

    number: int
    method: Callable[..., object]
    arguments: tuple[object, ...]
    ticket: int | None


class Close(NamedTuple):
    """To the helper."""

    number: int
    ticket: int


class Result(NamedTuple):
    """To the job."""

    ticket: int
    value: object
    error: Exception | None


class Statuses(NamedTuple):
    """To the job: those that have changed, by their errand's number. One comes each second, as a sign of life."""

    changed: dict[int, object]


class Report(NamedTuple):
    """To the job, for its own output."""

    message: str
    is_loss: bool


class Question(NamedTuple):
    """To the job: it is to say where that folder is now, and whether it still has it."""

    ticket: int
    folder_number: int


class Answer(NamedTuple):
    """To the helper. There are no `whereabouts` if the job has no errand left for that folder."""

    ticket: int
    whereabouts: Whereabouts | None


def send(pipe: int, message: object) -> None:
    """The caller lets one thread send at a time. If nobody listens any more, that shows when receiving."""
    data = pickle.dumps(message)
    left = memoryview(len(data).to_bytes(_LENGTH_BYTES, "little") + data)
    with suppress(OSError):
        while left:
            left = left[os.write(pipe, left) :]


def receive(pipe: int) -> Iterator[Any]:
    """Each message, until the other side has gone."""
    with suppress(EOFError, OSError):
        while True:
            yield pickle.loads(_read(pipe, int.from_bytes(_read(pipe, _LENGTH_BYTES), "little")))


def _read(pipe: int, size: int) -> bytes:
    # Not through a buffered file, whose lock a waiting thread would hold in each fork of the job.
    data = b""
    while len(data) < size:
        if not (more := os.read(pipe, size - len(data))):
            raise EOFError
        data += more
    return data
