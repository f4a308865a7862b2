"""Logging more to a run that has ended."""

import os
from collections.abc import Collection, Hashable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from ..common.errors import ConfigError, JournalError, located, report
from ..common.process import command, short_path
from ..common.settings.checks import as_list
from ..common.settings.classes import ARGTYPES, CLASSPATH, classpath_of
from ..common.settings.masked import MaskedSettingError
from ..listeners.series import Point
from ..trackers.base import ResultTracker
from ..trackers.delivery.helped_feed import HelpedFeed
from ..trackers.delivery.sync import saved_feeds
from ..trackers.delivery.tracker import RemoteTracker
from ..trackers.delivery.trust import is_plain_store
from ..trackers.events import Event, LoopEnded, MonitorUpdated, RunEnded, RunStarted, Status, StepEnded
from ..trackers.factory import make_tracker, tracker_resolver
from ..trackers.journal.folder import FolderInUseError, RunFolder
from ..trackers.journal.format import JOURNAL_NAME, read_from
from ..trackers.journal.tags import take_tags
from ..trackers.journal.void import valid_events
from ..trackers.mirror import is_bucket_url
from ..trackers.mirror.job import JobMirror
from ..trackers.mirror.writer import GIVE_UP_SECONDS, MirrorRecord
from ..trackers.multi import MultiTracker
from .config.files import read_config
from .config.record import CONFIG_NAME
from .folder import own_journal

_PLACES = ("path", "log_dir", "dir")
_CLOCK_OF_THE_CONSOLE = ("clock", "time.monotonic")


def reopen(run_dir: str | os.PathLike[str], *, trust: bool = False) -> "ReopenedRun":
    """Open a run that has ended, to log more to it inside a ``with`` block.

    What is logged reaches the run's journal, its backends and its mirror. Its config, its status, its decisions and
    its checkpoints stay as they are. Without a `step`, a key that the run does not have yet is logged at its best step.
    Raises `JournalError` if there is no run, and `ConfigError` if a job has it open.

    A folder that is behind its mirror is first brought up to date, so the store has to answer. Without `trust`, the
    run may name only the built-in backends, and no file outside its folder.
    """
    if is_bucket_url(run_dir):
        raise ConfigError("reopen() takes a run folder; start() with `resume: true` fetches one from a mirror")
    return ReopenedRun(Path(os.path.abspath(run_dir)), trust=trust)  # noqa: PTH100 - as a run names its folder


class ReopenedRun(ResultTracker):
    """What :func:`reopen` gives: a tracker for the run in `dir`, whose `best` step and value it knows."""

    def __init__(self, folder: Path, *, trust: bool) -> None:
        """Internal. Use :func:`reopen`."""
        super().__init__()
        journal = folder / JOURNAL_NAME
        if not journal.is_file():
            raise JournalError(f"there is no run in {folder}")
        self._backends = MultiTracker([])
        self._deliveries: list[HelpedFeed] = []
        with ExitStack() as self._held:
            try:
                self._folder = self._held.enter_context(RunFolder.open(folder))
            except FolderInUseError:
                advice = "log through that, or wait for its end"
                raise ConfigError(f"a job has the run in {folder} open; {advice}") from None
            self._mirror = None
            if (record := MirrorRecord.read(folder)) is not None:  # As a job does, so that none goes on meanwhile.
                self._mirror = JobMirror(record.url, record.lease, folder, resume=True)
                self._held.callback(self._mirror.abandon)
                self._folder.copies = [self._mirror]
            self._state = state = self._folder.state
            if state.started is None:
                raise JournalError(f"there is no run in {folder}")
            self._start = RunStarted(state.started.id, state.name, state.started.tags, folder)
            self._journal = self._folder.append_to_journal(self._start)
            self._folder.anchor.guards.append(self._journal.guard)
            self._open_backends(trust=trust)
            self.start_run()
            for event in valid_events(read_from(journal, 0, (StepEnded, MonitorUpdated)), state.voids_in(journal)):
                self.count_on_from(event)
            if self._mirror is not None:
                self._mirror.follow(self, id, trust=trust)
            take_tags(folder, self.emit)
            self._held = self._held.pop_all()

    @property
    def dir(self) -> Path:
        """The run folder."""
        return self._folder.path

    @property
    def best(self) -> Point | None:
        """The `step` and `value` of the monitored metric's best, as the run recorded them."""
        best = self._state.best
        return None if best is None else Point(*best)

    def write(self, event: Event) -> None:
        # The journal gets no start and no end: this is no job, and what it says of the run must stay true.
        if type(event) is RunStarted:
            if self._state.is_visited:  # That job was killed. What follows must not pass for its doing.
                self._journal.emit(RunEnded("killed", kept_status=self._state.lasting_status))
            if self._state.loop_ended is None:  # It was killed. What follows must not pass for training.
                self._journal.emit(LoopEnded(None))
        elif type(event) is not RunEnded:
            self._journal.emit(event)
        self._backends.emit(event)

    def wait_until_stored(self, timeout: float) -> bool:
        stored = [self._journal.flush(timeout), self._backends.flush(timeout)]
        stored.append(self._mirror is None or self._mirror.wait(timeout))
        return all([*stored, *(delivery.wait(timeout) for delivery in self._deliveries)])

    def release(self) -> None:
        deliveries, self._deliveries = self._deliveries, []
        with self._held:
            self._journal.release()
            arrived = [delivery.finish() for delivery in deliveries]
            if self._mirror is not None:  # Last, so that it gets the cursors as they are now.
                self._mirror.finish()
        if not all(arrived):
            rest = command("resultbus", "sync", short_path(self.dir))
            report(f"not all that was added to {self.dir} has been delivered yet. Deliver the rest with: {rest}")

    def losses(self) -> list[str]:
        return self._folder.losses() + self._journal.losses()

    def views(self) -> list[tuple[str, str]]:
        return self._backends.views()

    def _step_after(self, keys: Collection[Hashable], last: int) -> int:
        """A key that is new to the run is a result, such as a test score, and so belongs to the best weights."""
        return self.best.step if self.best is not None and not last else super()._step_after(keys, last)

    def _open_backends(self, *, trust: bool) -> None:
        """A remote backend is fed by its cursor, which says where the run went, whatever the variables say now."""
        with located("trackers", source=str(self.dir / CONFIG_NAME)):
            config: Any = read_config(self.dir / CONFIG_NAME)
            for entry in () if trust else as_list(config.get("trackers", [])):
                for name in _foreign_in(entry, self.dir, is_entry=True):
                    advice = "If you trust whoever made the run, pass `trust=True`"
                    raise ConfigError(f"names {name}, which is neither a part of resultbus nor of the run. {advice}")
            entries = [(entry, tracker_resolver.recipe(entry)) for entry in as_list(config.get("trackers", []))]
            remote = [recipe for _, recipe in entries if issubclass(recipe.cls, RemoteTracker)]
            trackers = _able_to_log_in(
                [entry for entry, recipe in entries if not issubclass(recipe.cls, RemoteTracker)]
            )
        self._backends = MultiTracker([each for each in trackers if each is not own_journal(trackers, self.dir)])
        if any(recipe.settings.get("offline") for recipe in remote):
            report(f"this run is logged offline. Deliver it with: {command('resultbus', 'sync', short_path(self.dir))}")
        elif remote:
            for feed in saved_feeds(self.dir, trust=trust):
                self._deliveries.append(HelpedFeed(feed, GIVE_UP_SECONDS))
                self._held.callback(self._deliveries[-1].close)

    def _describe_start(self, name: str | None) -> RunStarted:
        if self.has_started:
            raise RuntimeError(f"the run in {self.dir} is closed again; call reopen() once more")
        return self._start

    def _describe_end(self, status: Status, error: str | None) -> RunEnded:
        """The run's own end, whatever has happened to this script."""
        ended = super()._describe_end("killed", None)
        return replace(self._state.ended, time=ended.time, views=ended.views) if self._state.ended else ended


def _able_to_log_in(entries: list[Any]) -> list[ResultTracker]:
    """The trackers of `entries`, but for those that need a secret, which the stored config does not have."""
    trackers: list[ResultTracker] = []
    for index, entry in enumerate(entries):
        try:
            with located(index):
                trackers.append(make_tracker(entry))
        except MaskedSettingError as error:
            report(f"the tracker with the secret setting {error.place[-1]!r} gets nothing that is logged now")
    return trackers


def _foreign_in(value: Any, folder: Path, *, is_entry: bool) -> Iterator[object]:
    """What building a stored tracker's `value` would load beside our own code, or write outside the `folder`."""
    ours = [*tracker_resolver.by_name().values(), MultiTracker]
    if is_entry and not isinstance(value, dict):
        value = {"type": value}
    settings = cast("dict[str, Any]", value) if isinstance(value, dict) else {}
    if is_entry or CLASSPATH in settings:
        if CLASSPATH in settings and settings[CLASSPATH] not in map(classpath_of, ours):
            yield settings[CLASSPATH]
        if "type" in settings and tracker_resolver.normalize(str(settings["type"])) not in map(
            tracker_resolver.normalize_cls, ours
        ):
            yield settings["type"]
        kinds: Any = settings.get(ARGTYPES)
        for name, kind in cast("dict[str, Any]", kinds).items() if isinstance(kinds, dict) else ():
            if kind == "import" and (name, settings.get(name)) != _CLOCK_OF_THE_CONSOLE:
                yield settings.get(name, name)
        for place in filter(None, map(settings.get, _PLACES)):
            if not Path(str(place)).expanduser().resolve().is_relative_to(folder.resolve()):
                yield place
        if not is_plain_store(settings.get("tracking_uri")):
            yield settings["tracking_uri"]
    for part in cast("list[Any]", value) if isinstance(value, list) else settings.values():
        yield from _foreign_in(part, folder, is_entry=False)
