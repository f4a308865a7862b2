"""One writer at a time: whether a run's copy has a live one, taking it over, and replacing its head from then on."""

import time
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from ...common.durations import format_duration
from ...common.errors import ConfigError, report
from ..delivery.worker import DeliveryEndedError
from .client import Bucket, MirrorError, Version
from .layout import HEAD_KEY, JOBS, Found, Head, Writer, job_and_kind, read_head

_LOOKS_PER_LEASE = 20
_LONGEST_LOOK_SECONDS = 1.0


class SupersededError(DeliveryEndedError):
    """Another job has taken the run's copy over."""


class LastWordsError(ConfigError):
    """A job that has ended, or its helper, has changed the head just as it was to be taken over. Try again."""


class Claim(NamedTuple):
    """Who wants a lease. The nonce of each head of theirs begins with the `mark`.

    Once their job `is_gone`, the heads say that nobody writes, so that the next job need not wait for what is left.
    """

    writer: Writer
    mark: str
    is_gone: Callable[[], bool]


class Lease:
    """The right to replace the head, which was `found` so. Each write names the version that it replaces.

    So a job that has stood still while another one took over cannot commit, however sure it is of its lease. Raises
    `ConfigError` if another job is quicker, or if it `probes` the store and that cannot keep two apart.
    """

    def __init__(self, bucket: Bucket, found: Found | None, claim: Claim, run_id: str, *, probes: bool) -> None:
        self.successor: str | None = None
        """Words for the job that has taken over, once that is known."""
        self._bucket = bucket
        self._claim = claim
        self._rival: Writer | None = None
        self._version = found.version if found else None
        earlier = found.head if found else _first_head(bucket, run_id)
        self.head = earlier.model_copy(update={"job": earlier.job + 1, "writer": claim.writer, "run_id": run_id})
        """As of the last write that is known to have succeeded."""
        if probes:
            _require_conditional_writes(bucket, self.head.key_for("probes", claim.mark))
        try:
            self.commit()
        except SupersededError:
            is_alive = self._rival is not None and self._rival.id != claim.writer.id
            raise (ConfigError if is_alive else LastWordsError)(
                f"{self.successor} is writing to {bucket.url}"
            ) from None

    def commit(self, **changes: Any) -> None:
        """Replace the head by one with these changes. After a `MirrorError` that may or may not have happened."""
        if self.successor is not None:
            raise SupersededError
        if self._claim.is_gone():
            changes["writer"] = None
        # A store's version is often a hash of the content, so no two heads may be alike.
        head = self.head.model_copy(update={**changes, "nonce": f"{self._claim.mark}-{uuid.uuid4().hex[:12]}"})
        data = head.model_dump_json(indent=1).encode()
        version = self._bucket.write_if(HEAD_KEY, data, self._version or "create")
        if version is None:
            version = self._version_in_the_way(head)
        if version is None:
            version = self._bucket.write_if(HEAD_KEY, data, self._version or "create")
        if version is None:
            raise MirrorError(f"{self._bucket.url}/{HEAD_KEY} could not be replaced")
        self.head, self._version = head, version

    def _version_in_the_way(self, refused: Head) -> Version | None:
        """Find out why a write was refused. Returns its version if it has in fact succeeded.

        The client repeats a request whose answer was lost, and an earlier commit may have landed though it raised.
        """
        found = read_head(self._bucket)
        if found is None:
            if self._version is None:
                return None
            self._version = None
            self.head = Head(run_id=refused.run_id, job=refused.job + 1, writer=self.head.writer)
            report(f"{self._bucket.url} has been emptied, so the run is copied there again")
            raise MirrorError(f"{self._bucket.url} has been emptied")
        # A store may also refuse a write because another one is under way, and then nothing has changed.
        if found.version != self._version and not found.head.nonce.startswith(self._claim.mark):
            self._rival = found.head.writer
            self.successor = job_in_words(self._rival)
            if self.head.nonce.startswith(self._claim.mark):
                report_successor(self.successor, self._bucket.url)
            raise SupersededError
        self._version = found.version
        return found.version if found.head.nonce == refused.nonce else None


def report_successor(successor: str, url: str) -> None:
    """Tell a job that it has been superseded."""
    report(f"{successor} has taken over {url}, so nothing more of this job gets there")


def await_turn(bucket: Bucket, found: Found | None, own: Writer) -> Found | None:
    """The head, once its writer has ended or has been silent for a lease. Raises `ConfigError` if that is alive."""
    earlier = found.head.writer if found else None
    # The same id means the same folder on the same machine, whose lock this job holds.
    if found is None or earlier is None or earlier.id == own.id:
        return found
    seconds = max(earlier.lease, own.lease)  # It has promised no more than its own lease.
    report(
        f"{bucket.url} was last written by {job_in_words(earlier)}, which has not said that it ended. "
        f"This job goes on if that one gives no sign of life for {format_duration(seconds)}"
    )
    for _ in range(2):  # One sign of life may be the last request of a job that has just been killed.
        found, has_given_sign = _watch(bucket, found.head, seconds)
        if found is None or not has_given_sign:
            return found
    raise ConfigError(f"{job_in_words(found.head.writer)} is still writing to {bucket.url}")


def is_writer_alive(bucket: Bucket, head: Head) -> bool:
    """A bucket has no lock. A job that has not let it go is alive if it replaces the `head` within its lease."""
    return head.writer is not None and _watch(bucket, head, head.writer.lease)[1]


def _watch(bucket: Bucket, head: Head, seconds: float) -> tuple[Found | None, bool]:
    """Wait up to `seconds` for `head` to change. Returns what is there then, and whether a live writer has put it."""
    deadline = time.monotonic() + seconds
    while True:
        time.sleep(min(seconds / _LOOKS_PER_LEASE, _LONGEST_LOOK_SECONDS))
        latest = read_head(bucket)
        if latest is None or latest.head.writer is None:
            return latest, False
        if latest.head.nonce != head.nonce:
            return latest, True
        if time.monotonic() >= deadline:
            return latest, False


def _first_head(bucket: Bucket, run_id: str) -> Head:
    """A head that is lost must not pass for an empty place: the run would start afresh, and clear its past away."""
    own_objects = filter(None, map(job_and_kind, bucket.keys_below(JOBS)))
    if any(kind != "probes" for _, kind in own_objects):
        problem = f"{bucket.url} has objects of a run, but not the {HEAD_KEY} that names them"
        raise ConfigError(f"{problem}; put that back, or remove them all")
    return Head(run_id=run_id)


def _require_conditional_writes(bucket: Bucket, key: str) -> None:
    stale = bucket.write(key, b"1")
    bucket.write(key, b"2")
    is_ignored = bucket.write_if(key, b"3", "create") or bucket.write_if(key, b"4", stale)
    try:
        bucket.delete([key])
    except MirrorError as error:
        raise MirrorError(f"{error}. A mirror has to delete what it has replaced") from None
    if is_ignored:
        raise ConfigError(
            f"the store of {bucket.url} ignores conditional writes (If-Match and If-None-Match), so two jobs could "
            "write over each other there; use a newer version of it, or another store"
        )


def job_in_words(writer: Writer | None) -> str:
    """How a message names the job of this `writer`."""
    return "another job" if writer is None else f"a job on {writer.host!r}"
