"""Translating events into MLflow's metrics, params, tags and artifacts, within MLflow's limits.

This does not import mlflow, since the reader of a local store, which does without it, needs the names of the keys.
"""

import hashlib
import io
import json
import math
import posixpath
import re
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple

from ....common.errors import report
from ....common.plain import param_text
from ...events import (
    OWN_PREFIX,
    CheckpointDeleted,
    CheckpointSaved,
    Event,
    MediaLogged,
    MetricsLogged,
    MonitorUpdated,
    ParamsLogged,
    RunEnded,
    RunRenamed,
    RunResumed,
    RunStarted,
    RunStopped,
    RunTagged,
)
from ...media import Histogram, import_extra, write_content

KEY_TAG = "resultbus.key."
"""With a stored key after it, the tag that holds the key as it was logged."""
BEST_PREFIX = "resultbus/best/"
"""With the monitored key after it, the metric that holds its best so far."""
NAME_TAG = "mlflow.runName"
NAME_LIMIT = 250
REQUEST_BYTES = 900_000

_TABLES_TAG = "mlflow.loggedArtifacts"
_KEY_LIMIT = 250
_PARAM_LIMIT = 6000
_TAG_LIMIT = 8000
_REQUEST_ENTRIES = 1000
# A colon is valid too, but not on Windows, and a key should be stored under one name everywhere.
_INVALID = re.compile(r"[^\w./\- ]")

_LONGEST_NAME = 120
_PREVIEW_SIZE = (256, 256)
_CHART_WIDTH, _CHART_HEIGHT, _CAPTION_HEIGHT = 512, 256, 28


class Entry(NamedTuple):
    """One thing that a `log_batch` request stores."""

    kind: Literal["metric", "param", "tag"]
    key: str
    value: Any
    milliseconds: int = 0
    step: int = 0

    def size(self) -> int:
        """About how many bytes it takes in a request."""
        return 100 + len(json.dumps(self.key)) + (0 if self.kind == "metric" else len(json.dumps(self.value)))


class Translator:
    """Collects the entries for one MLflow run, given the `data` that it already has.

    Where something has to be renamed or cut, the original goes into a tag, and the change is reported once: `reported`
    outlives the translator. `checkpoints` holds the steps of the run's checkpoints, and is kept up to date.
    """

    def __init__(self, data: Any, checkpoints: list[int], reported: set[str]) -> None:
        params: Mapping[str, str] = data.params
        tags: Mapping[str, str] = data.tags
        self._bests = {
            latest.key: Entry("metric", latest.key, latest.value, latest.timestamp, latest.step)
            for latest in data._metric_objs
            if latest.key.startswith(BEST_PREFIX)
        }
        self._new_bests: dict[tuple[str, int], Entry] = {}
        self._params = {
            valid_key(tags[KEY_TAG + name]) if KEY_TAG + name in tags else name: text for name, text in params.items()
        }
        self._tags = dict(tags)
        self._checkpoints = checkpoints
        self._reported = reported
        self._keys: dict[str, str] = {}
        self._entries: list[Entry] = []
        self._new_tags: dict[str, str] = {}

    def add(self, event: Event) -> None:
        match event:
            case MetricsLogged():
                self._add_metrics(event)
            case MediaLogged():
                self._add_media(event)
            case ParamsLogged():
                for key, value in event.params.items():
                    self._add_param(key, param_text(value))
            case RunRenamed():
                self.set_tags({NAME_TAG: event.name})
            case RunTagged():
                self.set_tags({key: text or "" for key, text in event.tags.items()})  # A batch cannot delete one.
            case RunStarted():  # A job that finds the training done has no resume that counts.
                self._clear_own_tags("error")
            case RunResumed():
                self._add_resume(event)
            case MonitorUpdated() if event.best_step is not None:
                self._set_own_tags(monitor=event.metric, best_step=event.best_step, best_value=event.best_value)
                self._add_best(event)
            case CheckpointSaved() | CheckpointDeleted():
                others = set(self._checkpoints) - {event.step}
                self._set_checkpoints(others | {event.step} if type(event) is CheckpointSaved else others)
            case RunStopped():
                self._set_own_tags(stop_reason=event.reason, stop_step=event.step, stop_message=event.message)
            case RunEnded():
                self._set_own_tags(best_checkpoint=event.best_checkpoint, error=event.error)
            case _:
                pass

    def set_tags(self, tags: Mapping[str, str]) -> None:
        """Set tags. A text that is too long for one goes on in ``<key>.2``, ``<key>.3`` and so on."""
        for key, text in tags.items():
            parts = [text[start : start + _TAG_LIMIT] for start in range(0, len(text) or 1, _TAG_LIMIT)]
            names = [self._key(key), *(valid_key(f"{key}.{number}") for number in range(2, len(parts) + 1))]
            while len(self._tags.get(names[-1], "")) == _TAG_LIMIT:  # The text that it replaces may be longer.
                if (rest := valid_key(f"{key}.{len(names) + 1}")) not in self._tags:
                    break
                names.append(rest)
                parts.append("")
            for name, part in zip(names, parts, strict=True):
                if self._tags.get(name) != part:
                    self._tags[name] = self._new_tags[name] = part

    def take(self) -> list[Entry]:
        """The entries collected since the last call. A tag that was set several times is there once."""
        tags = (Entry("tag", key, text) for key, text in self._new_tags.items())
        entries = [*self._entries, *self._new_bests.values(), *tags]
        self._entries = []
        self._new_bests = {}
        self._new_tags = {}
        return entries

    def original(self, name: str) -> str:
        """The key that was logged, of an entry with the key `name`."""
        return self._tags.get(KEY_TAG + name, name)

    def report_stand_in(self, entry: Entry, stand_in: Entry) -> None:
        """Say that a store has not taken `entry`, and gets `stand_in` in its place."""
        if stand_in.key != entry.key:
            self._report_rename(self.original(entry.key), stand_in.key)
        elif len(stand_in.value) < len(entry.value):
            self._report("name", f"MLflow cuts the run's name to {NAME_LIMIT} characters; see the tag 'resultbus.name'")
        else:
            self._report("nul", f"MLflow cannot store a NUL, as in the {entry.kind} {entry.key!r}, and gets ␀ for it")

    def _add_metrics(self, event: MetricsLogged) -> None:
        # With the event's own time, a point that is sent again can be recognised.
        milliseconds = round(event.time * 1000)
        for key, value in event.metrics.items():
            self._entries.append(Entry("metric", self._key(key), value, milliseconds, event.step))
            if math.isinf(value):
                self._report("infinity", f"MLflow's databases store {key} = {value} as the largest finite number")

    def _add_best(self, event: MonitorUpdated) -> None:
        """The run table shows a metric's point of the highest step. After a resume that may be one of a void step."""
        name = valid_key(BEST_PREFIX + event.metric)
        entry = Entry("metric", name, event.best_value, round(event.time * 1000), event.step)
        last = self._bests.get(name)
        if last is not None:
            is_unsent = (name, last.step) in self._new_bests
            is_repeated = not is_unsent and (entry.milliseconds, entry.step) <= (last.milliseconds, last.step)
            if entry.value == last.value or is_repeated:
                return
            entry = entry._replace(step=max(entry.step, last.step))
        self._bests[name] = self._new_bests[name, entry.step] = entry

    def _add_media(self, event: MediaLogged) -> None:
        """The tags that tell MLflow's pages to look for pictures, and which file is each key's latest table."""
        if event.kind in ("image", "histogram"):
            self.set_tags({"mlflow.loggedImages": "True"})
        elif event.kind == "table":
            path = artifact_path(event)
            with suppress(ValueError, TypeError, KeyError):  # Somebody else has set it.
                listed = json.loads(self._tags.get(_TABLES_TAG, "[]"))
                others = [each for each in listed if posixpath.dirname(each["path"]) != posixpath.dirname(path)]
                text = json.dumps([*others, {"path": path, "type": "table"}])
                if len(text) <= _TAG_LIMIT:
                    self.set_tags({_TABLES_TAG: text})

    def _add_resume(self, event: RunResumed) -> None:
        # MLflow cannot delete points. This says which ones were made void, by their timestamps.
        since, until = round(event.void_since * 1000), round(event.time * 1000)
        void = f"what the loop logged after step {event.step or 0}, at timestamps from {since} to {until}"
        self._clear_own_tags("stop_reason", "stop_step", "stop_message", "error")
        if event.void_since < event.time:  # An export has left them out.
            self.set_tags({f"resultbus.void.{until}": void})
        self._set_checkpoints(step for step, _ in event.checkpoints)

    def _clear_own_tags(self, *names: str) -> None:
        self._set_own_tags(**{name: "" for name in names if f"resultbus.{name}" in self._tags})

    def _set_checkpoints(self, steps: Iterable[int]) -> None:
        self._checkpoints[:] = sorted(steps)
        self._set_own_tags(checkpoints=", ".join(map(str, self._checkpoints[-300:])))

    def _add_param(self, key: str, text: str) -> None:
        name = self._key(key)
        if name not in self._params:
            self._params[name] = text[:_PARAM_LIMIT]
            self._entries.append(Entry("param", name, self._params[name]))
        elif self._params[name] == without_nul(text):
            self._params[name] = text
        tag = valid_key(f"resultbus.param.{name}")
        if self._params[name] != text:
            why = f"cuts a param to {_PARAM_LIMIT} characters" if len(text) > _PARAM_LIMIT else "cannot change a param"
            if not key.startswith(f"{OWN_PREFIX}/"):  # A requeued job's config often differs, and that is no news.
                self._report(tag, f"MLflow {why}; the value of {key!r} is in the tag {tag!r}")
        if self._params[name] != text or tag in self._tags:
            self.set_tags({tag: text})

    def _key(self, key: str) -> str:
        name = self._keys.get(key)
        if name is None:
            name = self._keys[key] = valid_key(key)
            if name != key:
                self._report_rename(key, name)
                self.set_tags({KEY_TAG + name: key})
        return name

    def _report_rename(self, key: str, name: str) -> None:
        self._report("rename", f"MLflow stores {key!r} as {name!r}; the tags '{KEY_TAG}*' list such keys")

    def _set_own_tags(self, **tags: object) -> None:
        self.set_tags({f"resultbus.{name}": str(value) for name, value in tags.items() if value is not None})

    def _report(self, topic: str, message: str) -> None:
        if topic not in self._reported:
            self._reported.add(topic)
            report(message)


def valid_key(key: str) -> str:
    """`key` if MLflow takes it, or else a look-alike that ends in a hash of it.

    The hash keeps ``hits@10`` apart from ``hits_10``, and gives a key the same name in every run.
    """
    is_plain_path = posixpath.normpath(key) == key and key != "." and not key.startswith(("..", "/"))
    if is_plain_path and len(key) <= _KEY_LIMIT and not _INVALID.search(key):
        return key
    folders = (folder.strip(".") for folder in _INVALID.sub("_", key)[:200].split("/"))
    return f"{'/'.join(filter(None, folders)) or 'key'}-{_hash(key)}"


def file_key(key: str) -> str:
    """A look-alike of `key` that is a short file name, and so fits into a file store beside any other key."""
    return f"{re.sub(r'[^A-Za-z0-9_ -]', '_', key)[:200]}-{_hash(key)}"


def without_nul(text: str) -> str:
    """`text` with the symbol ␀ for each NUL, which PostgreSQL cannot store."""
    return text.replace("\0", "␀")


def in_requests(entries: list[Entry], most_bytes: Callable[[], int]) -> Iterator[list[Entry]]:
    """Split `entries` into groups that each fit one request. The limit may change from one group to the next."""
    request: list[Entry] = []
    size = 0
    for entry in entries:
        entry_size = entry.size()
        if request and (len(request) == _REQUEST_ENTRIES or size + entry_size > most_bytes()):
            yield request
            request = []
            size = 0
        request.append(entry)
        size += entry_size
    if request:
        yield request


def upload_media(artifacts: Any, event: MediaLogged) -> None:
    """Store `event` in a run's artifact repository. Raises `JournalError` if its content is lost."""
    with tempfile.TemporaryDirectory() as folder:
        content = Path(folder, artifact_path(event))
        write_content(event, content)
        if event.kind == "file":  # A local store keeps the permissions of one file, and not those in a folder.
            artifacts.log_artifact(str(content), content.parent.name)
            return
        if event.kind in ("image", "histogram"):
            stem = Path(folder, _picture_path(event))
            if event.kind == "image":
                picture = import_extra("PIL.Image").open(io.BytesIO(event.read()))
            else:  # MLflow has no histograms, but it lets people slide through a key's pictures.
                stem.parent.mkdir()
                picture = _drawn(Histogram.model_validate_json(event.read()))
                picture.save(f"{stem}.png")
            picture.thumbnail(_PREVIEW_SIZE)
            picture.save(f"{stem}+compressed.webp", lossless=True)
        artifacts.log_artifacts(folder)


def artifact_path(event: MediaLogged) -> str:
    """Where the content goes. It is the same each time, so an upload that is repeated stores nothing twice."""
    if event.kind == "image":
        return f"{_picture_path(event)}.png"
    name = _name(event)
    suffix = "".join(PurePosixPath(event.path).suffixes)
    if event.kind == "file":
        return f"files/{name.removesuffix(suffix)}{suffix}"
    return f"{event.kind}s/{name}/step-{event.step:08}{suffix}"


def _name(event: MediaLogged) -> str:
    name = valid_key(event.key)
    return name.replace("/", "~") if len(name.encode()) <= _LONGEST_NAME else file_key(event.key)[-_LONGEST_NAME:]


def _picture_path(event: MediaLogged) -> str:
    """As `mlflow.log_image` names it, without its ending."""
    own_id = uuid.uuid5(uuid.NAMESPACE_URL, event.path)
    return f"images/{_name(event)}+step+{event.step}+timestamp+{round(event.time * 1000)}+{own_id}"


def _drawn(histogram: Histogram) -> Any:
    picture = import_extra("PIL.Image").new("RGB", (_CHART_WIDTH, _CHART_HEIGHT + _CAPTION_HEIGHT), "white")
    pen = import_extra("PIL.ImageDraw").Draw(picture)
    width = _CHART_WIDTH / len(histogram.counts)
    highest = max(histogram.counts)
    for index, count in enumerate(histogram.counts):
        if count:
            top = (_CHART_HEIGHT - 2) * (1 - count / highest)
            pen.rectangle((index * width, top, (index + 1) * width - 2, _CHART_HEIGHT), fill="#0077bb")
    pen.text((4, _CHART_HEIGHT + 4), histogram.in_words(), fill="black", font_size=16)
    return picture


def _hash(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:8]
