"""Getting entries into an MLflow run, each once, past those that MLflow will not take."""

import re
import time
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from ....common.errors import ResultbusError
from .entries import KEY_TAG, NAME_LIMIT, NAME_TAG, REQUEST_BYTES, Entry, Translator, file_key, in_requests, without_nul

# Narrowing 1,000 keys down to one takes 11 requests.
_MOST_FAILURES_IN_A_ROW = 16
_MOST_POSTPONED = 5000

_Point = tuple[int, int, str]

# MLflow answers BAD_REQUEST for most errors of its database, also for one that is read-only or has no free connection.
# SQLAlchemy ends each message with a link, which is 9h9h for bad data.
_DATABASE_TROUBLE = re.compile(r"sqlalche\.me/e/\d+/(?!9h9h)")
# For these the client gives no code of its own, and the HTTP status only in the message.
_NO_ANSWER_FROM_MLFLOW = re.compile(r"API request to .*?(?:(?:with error code|too many) (\d{3})\b|$)", re.DOTALL)
_QUOTA_CODES = ("QUOTA_EXCEEDED", "RESOURCE_LIMIT_EXCEEDED")


class _Failure(Enum):
    """What a failed request says about its entries."""

    OUTAGE = auto()
    """Nothing: the server was not reached, is overloaded, or does not let us in."""
    INVALID = auto()
    """One of them will never be taken."""
    QUOTA = auto()
    """The run has no room for one of them."""
    TOO_LARGE = auto()
    """They are too many for one request."""
    BAD_REQUEST = auto()
    """One of them is refused, unless the server refuses everything for now."""
    UNEXPLAINED = auto()
    """The server failed on them. A key that it cannot store looks the same as a full disk."""


class Sender:
    """Sends entries to `run`. One bad entry fails its whole request, which is then halved until the entry is alone.

    If the cause is known, the entry is stored in another form. If MLflow refuses it for good, `skip` is told what was
    refused, why, and a topic under which to report that once. If MLflow fails without saying why, the entry is
    postponed. Any other error is raised, and the sender must then not be used again.
    """

    def __init__(self, client: Any, run: Any, translator: Translator, skip: Callable[[str, str, str], None]) -> None:
        self.postponed: list[Entry] = []
        """The entries of the latest `send` that have to be sent again."""
        self.cause = ""
        """Why the last of them failed."""
        self._client = client
        self._run_id: str = run.info.run_id
        self._translator = translator
        self._skip = skip
        self._contents = _Contents(client, run)
        self._request_bytes = REQUEST_BYTES
        self._failures_in_a_row = 0
        self._over_quota: dict[tuple[str, str], str] = {}
        self._stored_keys: dict[tuple[str, str], str] = {}

    def send(self, entries: list[Entry]) -> None:
        self.postponed = []
        self._failures_in_a_row = 0
        self._send([self._under_stored_key(entry) for entry in entries])

    def _send(self, entries: list[Entry]) -> None:
        for request in in_requests(entries, lambda: self._request_bytes):
            wanted = list(filter(self._is_wanted, request))
            error = self._try(wanted)
            if error is not None:
                self._narrow_down(wanted, error)

    def _is_wanted(self, entry: Entry) -> bool:
        if self._contents.had_point(entry):
            return False
        cause = self._over_quota.get((entry.kind, entry.key))
        if cause is not None:
            self._skip(f"each {entry.kind} over its quota, such as {entry.key!r}", cause, f"quota {entry.kind}")
        return cause is None

    def _try(self, entries: list[Entry]) -> MlflowException | None:
        """Make one request, and return the error if its entries may be the cause."""
        if not entries:
            return None
        try:
            self._client.log_batch(
                self._run_id,
                metrics=[Metric(e.key, e.value, e.milliseconds, e.step) for e in entries if e.kind == "metric"],
                params=[Param(e.key, e.value) for e in entries if e.kind == "param"],
                tags=[RunTag(e.key, e.value) for e in entries if e.kind == "tag"],
                synchronous=True,
            )
        except MlflowException as error:
            failure = _failure_of(error)
            if failure is _Failure.UNEXPLAINED:
                self._failures_in_a_row += 1
            if failure is _Failure.OUTAGE or self._failures_in_a_row > _MOST_FAILURES_IN_A_ROW:
                raise
            # This raises in an outage, and for a deleted run, which MLflow calls invalid although it can be restored.
            self._contents = _Contents(self._client, active_run(self._client, self._run_id))
            return error
        self._failures_in_a_row = 0
        self._contents.add(entries)
        return None

    def _narrow_down(self, entries: list[Entry], error: MlflowException) -> None:
        failure = _failure_of(error)
        keys = list(dict.fromkeys((entry.kind, entry.key) for entry in entries))
        if failure is _Failure.TOO_LARGE and len(entries) > 1:
            self._request_bytes = sum(entry.size() for entry in entries) // 2
            self._send(entries)
        elif len(keys) > 1:
            first_half = set(keys[: len(keys) // 2])
            self._send([entry for entry in entries if (entry.kind, entry.key) in first_half])
            self._send([entry for entry in entries if (entry.kind, entry.key) not in first_half])
        elif stand_ins := self._stand_ins(entries, failure):
            if self._fails_while_others_pass(entries, error):
                self._stored_keys.clear()
                self._translator.report_stand_in(entries[0], stand_ins[-1])
                # A tag that explains the others is stored before them, in case the job is killed in between.
                self._send(stand_ins[:1])
                self._send(stand_ins[1:])
        elif failure is _Failure.UNEXPLAINED:
            self._postpone(entries, error)
        elif len(entries) > 1:
            self._send(entries[: len(entries) // 2])
            self._send(entries[len(entries) // 2 :])
        elif failure is _Failure.QUOTA:
            # The key's later entries are skipped unasked, or each of a million points would take a request.
            self._over_quota[keys[0]] = str(error)
            self._send(entries)
        elif failure is _Failure.INVALID or self._fails_while_others_pass(entries, error):
            what = f"the {entries[0].kind} {entries[0].key!r}"
            self._skip(what, str(error), what)

    def _fails_while_others_pass(self, entries: list[Entry], error: MlflowException) -> bool:
        """Send `entries` twice more, between requests that any working server takes. Raises if it takes none."""
        for _ in range(2):
            self._require_writes(error)
            again = self._try([entry for entry in entries if not self._contents.had_point(entry)])
            if again is None:
                return False
            if _failure_of(again) is not _failure_of(error):
                raise again
        self._require_writes(error)
        return True

    def _require_writes(self, error: MlflowException) -> None:
        # A new value each time, since a database writes nothing for the same one.
        probe = self._try([Entry("tag", "resultbus.probe", str(time.time_ns()))])
        if probe is not None and _failure_of(probe) is not _Failure.QUOTA:
            raise error

    def _postpone(self, entries: list[Entry], error: MlflowException) -> None:
        self.postponed += entries
        self.cause = f"it fails on the {entries[0].kind} {entries[0].key!r}: {error}"
        if len(self.postponed) > _MOST_POSTPONED:
            raise error

    def _stand_ins(self, entries: list[Entry], failure: _Failure) -> list[Entry] | None:
        """The entries of one key in a form that every store takes, if they have a form that some do not."""
        first = entries[0]
        if failure is _Failure.UNEXPLAINED and not self._contents.fits_a_file_store(first):
            name = file_key(first.key)
            original = Entry("tag", KEY_TAG + name, self._translator.original(first.key))
            return [original, *(entry._replace(key=name) for entry in entries)]
        if first.kind == "metric" or failure in (_Failure.QUOTA, _Failure.TOO_LARGE):
            return None
        if first.kind == "tag" and first.key == NAME_TAG and len(first.value) > NAME_LIMIT:
            return [first._replace(key="resultbus.name"), first._replace(value=first.value[:NAME_LIMIT])]
        return [first._replace(value=without_nul(first.value))] if "\0" in first.value else None

    def _under_stored_key(self, entry: Entry) -> Entry:
        """`entry`, under the stand-in for its key if the run has one."""
        name = self._stored_keys.get((entry.kind, entry.key))
        if name is None:
            name = file_key(entry.key) if file_key(entry.key) in self._contents.keys[entry.kind] else entry.key
            self._stored_keys[entry.kind, entry.key] = name
        return entry if name == entry.key else entry._replace(key=name)


def active_run(client: Any, run_id: str) -> Any:
    """The run, unless it is deleted."""
    run = client.get_run(run_id)
    if run.info.lifecycle_stage != "active":
        raise ResultbusError(f"the run {run_id} is deleted; restore it in MLflow to receive the rest")
    return run


class _Contents:
    """The keys and points of `run`, as MLflow's client has just returned it.

    A database stores a repeated point once. A file store appends it again, and keeps a part of a request that fails.
    Nothing tells which of the two is behind a server.
    """

    def __init__(self, client: Any, run: Any) -> None:
        self.keys: dict[str, set[str]] = {
            "metric": set(run.data.metrics),
            "param": set(run.data.params),
            "tag": set(run.data.tags),
        }
        self._client = client
        self._run_id: str = run.info.run_id
        self._furthest = {metric.key: (metric.step, metric.timestamp) for metric in run.data._metric_objs}
        self._histories: dict[str, tuple[set[_Point], int]] = {}
        """For a key that was looked up, its points and the latest of their times."""

    def add(self, entries: list[Entry]) -> None:
        """Note the keys of entries that were stored since."""
        for entry in entries:
            self.keys[entry.kind].add(entry.key)

    def had_point(self, entry: Entry) -> bool:
        """Whether `entry` is a point that the run had. MLflow is asked only if the key had got that far."""
        furthest = self._furthest.get(entry.key)
        if entry.kind != "metric" or furthest is None or (entry.step, entry.milliseconds) > furthest:
            return False
        if entry.key not in self._histories:
            history = self._client.get_metric_history(self._run_id, entry.key)
            points = {(metric.timestamp, metric.step, repr(float(metric.value))) for metric in history}
            self._histories[entry.key] = points, max((point[0] for point in points), default=0)
        points, latest = self._histories[entry.key]
        if entry.milliseconds > latest:  # Times never go back, so the history is of no more use.
            del self._histories[entry.key], self._furthest[entry.key]
        return (entry.milliseconds, entry.step, repr(float(entry.value))) in points

    def fits_a_file_store(self, entry: Entry) -> bool:
        """Whether the key can be a file's path beside the run's other keys. ``loss/kl`` cannot, beside ``loss``."""
        keys = self.keys[entry.kind]
        if entry.key in keys:
            return True
        clashes = any(key.startswith(f"{entry.key}/") or entry.key.startswith(f"{key}/") for key in keys)
        return not clashes and all(len(name.encode()) <= 255 for name in entry.key.split("/"))


def _failure_of(error: MlflowException) -> _Failure:
    """The kind of failure that `error` reports."""
    code = error.error_code
    message = str(error.message)
    if unanswered := _NO_ANSWER_FROM_MLFLOW.match(message):
        by_status = {"400": _Failure.BAD_REQUEST, "413": _Failure.TOO_LARGE, "500": _Failure.UNEXPLAINED}
        return by_status.get(unanswered[1], _Failure.OUTAGE)
    if message.startswith(_QUOTA_CODES):
        return _Failure.QUOTA
    if code in ("BAD_REQUEST", "INVALID_PARAMETER_VALUE"):
        if _DATABASE_TROUBLE.search(message):
            return _Failure.OUTAGE
        if "raise this quota" in message:
            return _Failure.QUOTA
        return _Failure.BAD_REQUEST if code == "BAD_REQUEST" else _Failure.INVALID
    return _Failure.UNEXPLAINED if code == "INTERNAL_ERROR" else _Failure.OUTAGE
