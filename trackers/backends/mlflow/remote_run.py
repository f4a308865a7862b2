"""One run in MLflow: finding or creating it, and storing batches of events and checkpoints in it."""

import json
import os
import tempfile
import threading
import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mlflow.entities import RunStatus
from mlflow.exceptions import MlflowException
from requests import HTTPError

from ....common.errors import ConfigError, JournalError, ResultbusError, in_words, report, report_loss
from ....common.manifest import MANIFEST_NAME, CheckpointError, Manifest, files_in
from ....common.secrets import HIDDEN, redact
from ...base import output_folder
from ...delivery.feed import Destination, RemoteRunGoneError
from ...events import (
    SUPERSEDED,
    Event,
    JobDescribed,
    MediaLogged,
    RunEnded,
    RunStarted,
    RunStopped,
    facts_of,
)
from ...journal.format import decode_media, encode
from ...mirror import fetch_items
from . import store
from .address import DEFAULT_WORKSPACE, current_workspace, run_name, sqlite_path
from .entries import NAME_LIMIT, NAME_TAG, Entry, Translator, artifact_path, upload_media
from .sender import Sender, active_run
from .store import in_workspace, without_retries

_ORIGIN_TAGS = ("mlflow.source.name", "mlflow.source.type", "mlflow.user")
# An upload reports no progress. It is taken for stuck only when it is slower than this.
_SLOWEST_UPLOAD_BYTES_PER_SECOND = 1e6
# Each is a line in the cursor.
_MOST_MEDIA_WAITING = 5000

_ID_TAG = "resultbus.id"
# When the latest job began, in milliseconds.
_JOB_TAG = "resultbus.job"
# The first batch of each run sets it.
_DELIVERED_TAG = "mlflow.source.type"
_DEFAULT_EXPERIMENT_ID = "0"
_taking_launchers_run = threading.Lock()

_ARTIFACT = "best_checkpoint"


class RemoteRun:
    """Writes for a `destination`, whose state it keeps up to date. Make a new one if that state is replaced."""

    def __init__(self, destination: Destination, uri: str, reported: set[str]) -> None:
        self.why_postponed = self.why_media_wait = ""
        self._to = destination
        self._uri = uri
        self._reported = reported
        self._client: Any = store.connect(uri)
        self._open: tuple[Translator, Sender] | None = None

    def deliver(self, events: Sequence[Event]) -> None:
        events, is_superseded = _without_superseded(events, is_superseded=self._to.state.get("superseded", False))
        with self._asking():
            self._store(events)
        self._to.state["superseded"] = is_superseded

    def mark_killed(self, milliseconds: int) -> None:
        if "run_id" in self._to.state and not self._to.state.get("superseded"):
            with self._asking():
                run = self._client.get_run(self._to.state["run_id"])
                if run.info.status == "RUNNING" and _latest_job(run) <= self._to.state.get("job", 0):
                    self._set_status("KILLED", milliseconds)

    @contextmanager
    def _asking(self) -> Generator[None]:
        """In the workspace that the job had chosen, or else the one that the run is in, or else the environment's."""
        with without_retries(), in_workspace(self._to.settings.get("workspace") or self._to.state.get("workspace")):
            yield

    def _store(self, events: Sequence[Event]) -> None:
        started = next((event for event in events if type(event) is RunStarted), None)
        # A resumed run starts and ends several times. The latest of those is its status.
        latest = next((event for event in reversed(events) if type(event) in (RunStarted, RunEnded)), None)
        translator, sender = self._open or self._open_run(started)
        self._open = None  # After a failure nobody knows what arrived, so they are made anew from what the server has.
        for event in events:
            translator.add(event)
            if type(event) is RunStarted:
                name = event.name or self._to.settings["run_name"]
                translator.set_tags({**event.tags, **self._tags(), **({NAME_TAG: name} if name else {})})
            elif type(event) is JobDescribed:
                translator.set_tags(self._tags_of_job(event))
        self._send(sender, translator.take())
        self._upload_media([event for event in events if type(event) is MediaLogged])
        if type(latest) is RunStarted:
            self._set_running(round(latest.time * 1000))
        elif type(latest) is RunEnded:
            self._set_status(latest.status.upper(), round(latest.time * 1000))
            if latest.best_checkpoint and self._to.settings["log_best_checkpoint"]:
                self._upload(self._to.folder / latest.best_checkpoint)
        self._open = translator, sender

    def _tags(self) -> dict[str, str]:
        """The tracker's tags. A launcher knows better than we do where its run came from."""
        is_launchers = self._to.state["run_id"] == self._to.settings.get("launcher_run_id")
        left_out = _ORIGIN_TAGS if is_launchers else ()
        return {key: text for key, text in self._to.settings["tags"].items() if key not in left_out}

    def _tags_of_job(self, job: JobDescribed) -> dict[str, str]:
        facts = facts_of(job)
        tags = {f"resultbus.{name}": facts[name] for name in ("command", "host", "versions") if name in facts}
        if self._to.state["run_id"] not in (self._to.settings.get("launcher_run_id"), self._to.settings["run_id"]):
            dirty = None if job.is_dirty is None else str(job.is_dirty).lower()
            git = {"commit": job.commit, "dirty": dirty, "branch": job.branch, "repoURL": job.repository}
            tags |= {f"mlflow.source.git.{name}": text for name, text in git.items() if text}
        return {key: text for key, text in tags.items() if key not in self._to.settings["tags"]}

    def _open_run(self, started: RunStarted | None) -> tuple[Translator, Sender]:
        run_id = self._to.state.get("run_id") or self._to.settings["run_id"]
        run = self._known_run(run_id) if run_id else self._new_run(started or RunStarted(os.urandom(16).hex()))
        self._to.state.update(run_id=run.info.run_id, experiment_id=run.info.experiment_id, store=redact(self._uri))
        self._to.state["workspace"] = current_workspace() or DEFAULT_WORKSPACE
        checkpoints = self._to.state.setdefault("checkpoints", [])
        translator = Translator(run.data, checkpoints, self._reported)
        return translator, Sender(self._client, run, translator, self._skip)

    def _known_run(self, run_id: str) -> Any:
        try:
            return active_run(self._client, run_id)
        except MlflowException as error:
            # The folder has moved away from its default store, or the store was replaced. The journal has it all.
            if error.error_code == "RESOURCE_DOES_NOT_EXIST" and not self._to.settings["run_id"]:
                raise RemoteRunGoneError from error
            raise

    def _new_run(self, started: RunStarted) -> Any:
        finder = _RunFinder(self._client, self._uri, self._to.settings, f"{started.id}-{self._to.digest(['run_name'])}")
        name = run_name(self._to.folder) if started.dir else output_folder(started).name
        return finder.find_or_create(name, round(started.time * 1000))

    def _send(self, sender: Sender, entries: list[Entry]) -> None:
        """Send `entries`, after those that were postponed. The cursor keeps what has to be postponed again."""
        if earlier := [Entry(*json.loads(text)) for text in self._to.state.get("postponed", [])]:
            # A tag has only its latest value, and a batch that is repeated brings its entries again.
            by_identity = {_identity_of(entry): entry for entry in [*earlier, *entries]}
            entries = list(by_identity.values())
        sender.send(entries)
        self._to.state["postponed"] = [json.dumps(entry) for entry in sender.postponed]
        self.why_postponed = sender.cause

    def _upload_media(self, events: list[MediaLogged]) -> None:
        """Upload these and those that wait. Artifacts have their own store, whose failure holds up no metric."""
        earlier = [decode_media(line.encode(), self._to.folder) for line in self._to.state.get("media", [])]
        # Of those that go to one path only the latest, since a failure changes their order.
        waiting = {artifact_path(event): event for event in [*earlier, *events]}
        if not waiting:
            return
        try:
            artifacts = store.artifacts_of(self._client, self._to.state["run_id"])
            for path in list(waiting):
                waiting[path] = waiting.pop(path)  # To the end, so that one which always fails holds up no other.
                self._upload_one(artifacts, waiting[path])
                del waiting[path]
        except Exception as error:  # The clients of the clouds raise errors of their own.
            self.why_media_wait = f"it fails on an upload: {in_words(error)}"
        lines = [encode(event).decode() for event in waiting.values()]
        for _ in lines[:-_MOST_MEDIA_WAITING]:
            self._skip(f"uploads until {_MOST_MEDIA_WAITING:,} were waiting", self.why_media_wait, "too many media")
        self._to.state["media"] = lines[-_MOST_MEDIA_WAITING:]

    def _upload_one(self, artifacts: Any, event: MediaLogged) -> None:
        try:
            with self._uploading(f"the {event.kind} {event.key!r}", event.size):
                upload_media(artifacts, event)
        except JournalError as error:
            self._to.rejected += 1
            report_loss(f"{error}, so it is not uploaded to {self._to}")

    @contextmanager
    def _uploading(self, what: str, size: int) -> Generator[None]:
        self._to.busy_until = time.monotonic() + size / _SLOWEST_UPLOAD_BYTES_PER_SECOND
        try:
            yield
        except BaseException as error:
            self._to.busy_until = 0.0
            if not isinstance(error, HTTPError) or error.response is None or error.response.status_code != 413:
                raise
            self._skip(what, "a file is too large for it or its proxy", what)
        self._to.busy_until = time.monotonic()

    def _note_activity(self, _: object) -> None:
        self._to.busy_until = time.monotonic()

    def _skip(self, what: str, cause: str, topic: str) -> None:
        self._to.rejected += 1
        self._to.busy_until = time.monotonic()
        if topic not in self._reported:
            self._reported.add(topic)
            report_loss(f"{self._to} refused {what} ({cause}). It is skipped there, and kept in {self._to.folder}")

    def _set_running(self, start_milliseconds: int) -> None:
        """A job that stood still can deliver its start after a later job has ended the run. That end then holds."""
        run = self._client.get_run(self._to.state["run_id"])
        self._to.state["job"] = start_milliseconds
        if _latest_job(run) < start_milliseconds:
            self._client.set_tag(run.info.run_id, _JOB_TAG, start_milliseconds, synchronous=True)
        if run.info.status != "RUNNING" and (run.info.end_time or 0) <= start_milliseconds:
            self._set_status("RUNNING", None)

    def _set_status(self, status: str, end_milliseconds: int | None) -> None:
        # Not `set_terminated`: that prints the tracking URI with its password, and ends the user's own async logging.
        tracking_store = self._client._tracking_client.store
        tracking_store.update_run_info(self._to.state["run_id"], RunStatus.from_string(status), end_milliseconds, None)

    def _upload(self, checkpoint: Path) -> None:
        # The path comes from a journal, which `sync` may have been handed by somebody else.
        if not checkpoint.is_dir() or not Path(os.path.normpath(checkpoint)).is_relative_to(self._to.folder):
            report_loss(f"{checkpoint} is not in the run folder, so it is not uploaded to {self._to}")
            return
        try:
            fetch_items(checkpoint, progress=self._note_activity)
        except CheckpointError as error:
            report_loss(f"{error}, so it is not uploaded to {self._to}")
            return
        size = sum(path.stat().st_size for path in checkpoint.rglob("*") if path.is_file())
        with self._uploading(f"the checkpoint {checkpoint.name}", size):
            artifacts = store.artifacts_of(self._client, self._to.state["run_id"])
            _upload_checkpoint(artifacts, checkpoint, self._to.settings["log_best_checkpoint"])


def _latest_job(run: Any) -> int:
    began = run.data.tags.get(_JOB_TAG, "")
    return int(began) if began.isdecimal() else 0


def _identity_of(entry: Entry) -> object:
    """Of the entries that share this, only the last has to be sent. A point is text here, since NaN equals nothing."""
    return json.dumps(entry) if entry.kind == "metric" else (entry.kind, entry.key)


def _without_superseded(events: Sequence[Event], *, is_superseded: bool) -> tuple[list[Event], bool]:
    """Leave out the stop and the end of a job that another one has replaced: the run's status is that one's to set."""
    kept: list[Event] = []
    for event in events:
        if type(event) is RunStarted:
            is_superseded = False
        elif type(event) is RunStopped and event.reason == SUPERSEDED:
            is_superseded = True
        if not is_superseded:
            kept.append(event)
    return kept, is_superseded


class _RunFinder:
    """Looks in the store at `uri` for the run that is marked with `own_id`, by a tracker's `settings`."""

    def __init__(self, client: Any, uri: str, settings: Mapping[str, Any], own_id: str) -> None:
        self._client = client
        self._uri = uri
        self._settings = settings
        self._own_id = own_id

    def find_or_create(self, name: str, start_milliseconds: int) -> Any:
        launchers = self._launchers_run()
        if launchers is not None:
            return launchers
        experiment_id = self._experiment_id()
        # An earlier attempt may have created the run and never heard the answer, or the store may have moved since.
        found = self._search(experiment_id)
        if found is not None:
            return found
        tags = {_ID_TAG: self._own_id, "mlflow.user": self._settings["tags"].get("mlflow.user", "unknown")}
        created = self._client.create_run(experiment_id, start_milliseconds, tags, name[:NAME_LIMIT])
        # If this job stood still since its search, the job that took over from it has created a run as well.
        # MLflow has no conditional create, so each job looks again, and deletes nothing but its own empty run.
        found = self._search(experiment_id)
        if found is None or found.info.run_id == created.info.run_id:
            return created
        self._client.delete_run(created.info.run_id)
        return found

    def _search(self, experiment_id: str) -> Any:
        """The marked run, or None. Of several, all jobs pick the same: the first that has been delivered to, if any."""
        marked = self._client.search_runs([experiment_id], f"tags.`{_ID_TAG}` = '{self._own_id}'")
        return min(marked, key=lambda run: _DELIVERED_TAG not in run.data.tags, default=None)

    def _launchers_run(self) -> Any:
        """The run that ``MLFLOW_RUN_ID`` named, if it is ours. As in `mlflow.start_run`, only one run gets it."""
        run_id = self._settings.get("launcher_run_id")
        if not run_id:
            return None
        with _taking_launchers_run:
            try:
                run = self._client.get_run(run_id)
            except MlflowException as error:
                if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                    raise
                run = None
            if run is not None and run.data.tags.get(_ID_TAG, self._own_id) != self._own_id:
                return None
            if problem := self._why_not(run):
                report(f"MLFLOW_RUN_ID names the run {run_id}, which {problem}, so this run gets one of its own")
                return None
            self._client.set_tag(run_id, _ID_TAG, self._own_id, synchronous=True)
        return run

    def _why_not(self, run: Any) -> str | None:
        if run is None or run.info.lifecycle_stage != "active":
            return f"is deleted or is not in {self._uri}"
        name = self._settings["experiment"]
        if name and name != self._client.get_experiment(run.info.experiment_id).name:
            return f"is not in the experiment {name!r}"
        return None

    def _experiment_id(self) -> str:
        name = self._settings["experiment"]
        if not name:
            return self._settings["experiment_id"] or _DEFAULT_EXPERIMENT_ID
        experiment = self._client.get_experiment_by_name(name)
        if experiment is None:
            if HIDDEN in name:
                raise ConfigError(f"the experiment's name {name!r} has a secret in it, which the cursor does not store")
            # MLflow would put a local store's artifacts under whatever the working directory is.
            database = sqlite_path(self._uri)
            artifacts = None if database is None else (database.parent / "mlartifacts").as_uri()
            try:
                return self._client.create_experiment(name, artifacts)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
                experiment = self._client.get_experiment_by_name(name)  # Another job was faster.
        if experiment.lifecycle_stage != "active":
            raise ResultbusError(f"the experiment {name!r} is deleted; restore it in MLflow, or use another name")
        return experiment.experiment_id


def _upload_checkpoint(artifacts: Any, checkpoint: Path, items: bool | list[str]) -> None:
    """Store `checkpoint` in a run's artifact repository. With a list of `items`, what arrives is a slim checkpoint."""
    slim = None if isinstance(items, bool) else _keeping(items, checkpoint)
    if slim is None:
        artifacts.log_artifacts(str(checkpoint), _ARTIFACT)
        return
    for file in (file for item in slim.items.values() for file in files_in(checkpoint / item.path)):
        inside = file.relative_to(checkpoint)
        if not any(inside.is_relative_to(dropped) for dropped in slim.dropped_paths):
            artifacts.log_artifact(str(file), (_ARTIFACT / inside.parent).as_posix())
    with tempfile.TemporaryDirectory() as folder:
        manifest = Path(folder, MANIFEST_NAME)
        manifest.write_bytes(slim.to_bytes())
        artifacts.log_artifact(str(manifest), _ARTIFACT)


def _keeping(items: list[str], checkpoint: Path) -> Manifest | None:
    try:
        manifest = Manifest.read(checkpoint)
        manifest.require_whole(checkpoint, only=())
        slim = manifest.keeping(items, checkpoint)
        if slim is not None:
            return slim
        problem = next(manifest.why_missing(name) for name in items if manifest.item_called(name) is None)
    except CheckpointError as error:
        problem = str(error)
    report(f"log_best_checkpoint: {problem}; all of {checkpoint} is uploaded")
    return None
