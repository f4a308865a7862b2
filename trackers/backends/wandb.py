"""The tracker that logs to Weights & Biases."""

import glob
import html
import importlib
import re
import sys
import tempfile
from pathlib import Path
from typing import Any, Literal

from ...common.errors import needs_extra
from ...common.files import require_writable
from ...common.process import command, own_write, short_path
from ...common.secrets import redact_command
from ...common.settings.checks import Cadence, Name, PathSetting, Texts, as_list, checked
from ..base import ResultTracker, output_folder
from ..events import (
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
from ..exits import end_at_exit, forget_at_exit
from ..journal.sifter import Sifter
from ..media import Histogram, Table, slug, write_content

# wandb's own step may never go back, but keys have different step axes. So ours is a value that charts are drawn over.
_STEP_KEY = "resultbus/step"
# wandb makes a file's path of a key.
_PLAIN_KEY = re.compile(r"\w[\w. -]{0,60}(/\w[\w. -]{0,60}){0,5}", re.ASCII)

# Starting wandb takes seconds, and makes a folder. So after a run's end, it is started once for all values that follow,
# and finished by `flush`, the next run or the end of the process.
_open_after_end: "set[WandbTracker]" = set()


class WandbTracker(ResultTracker):
    """Logs to a wandb run of its own; `wandb.run` is never touched. Decisions are in the run's summary.

    wandb's own process stores each call on disk under `dir` (default: the run folder) and uploads it from there.
    """

    @checked
    def __init__(
        self,
        project: Name | None = None,
        *,
        entity: Name | None = None,
        group: Name | None = None,
        tags: Texts = (),
        mode: Literal["online", "offline"] | None = None,
        dir: PathSetting | None = None,
        every: Cadence | None = None,
        metrics: Texts | None = None,
    ) -> None:
        super().__init__(every=every, metrics=metrics)
        with needs_extra("wandb"):
            self._wandb: Any = importlib.import_module("wandb")
        self._given_dir = None if dir is None else Path(dir).absolute()
        if self._given_dir is not None:
            require_writable(self._given_dir, "dir")
        # Starts wandb's process now, so that its exit hook is older than ours and runs after it.
        self._wandb.setup()
        self._options = {"project": project, "entity": entity, "group": group, "mode": mode}
        self._tags: list[str] = as_list(tags)
        self._wandb_run: Any = None
        self._view: str | None = None
        self._sifter = Sifter()
        self._exit_code = 0

    @property
    def run(self) -> Any:
        """Wandb's own run, for what only it can do, such as `watch` or audio. None outside a run."""
        return self._wandb_run

    def write(self, event: Event) -> None:
        with own_write():
            if type(event) is RunStarted:
                if self in _open_after_end:  # First, so that two threads never wait for each other's tracker.
                    self._finish()
                for tracker in list(_open_after_end):
                    tracker._finish()
                self._sifter = Sifter.after(event)
                self._exit_code = 0
            # Only at the start, or for a value after the end: a login that failed is not tried again at each step.
            if self._run_started is not None and (type(event) is RunStarted or self._is_late(event)):
                self._open(self._run_started)
                if type(event) is not RunStarted:
                    _open_after_end.add(self)
                    end_at_exit(self._finish)
            if self._wandb_run is not None and type(event) is not RunStarted:
                for counted in self._sifter.sift(event):
                    self._store(self._wandb_run, counted)

    def release(self) -> None:
        if self not in _open_after_end:
            self._finish()

    def wait_until_stored(self, timeout: float) -> bool:
        if self in _open_after_end:
            self._finish()
        return True

    def views(self) -> list[tuple[str, str]]:
        return [("W&B", self._view)] if self._view else []

    def _finish(self, _error: BaseException | None = None) -> None:
        with self.bus.lock, own_write():
            _open_after_end.discard(self)
            forget_at_exit(self._finish)
            wandb_run, self._wandb_run = self._wandb_run, None
            if wandb_run is not None and self.is_owned_here:
                wandb_run.finish(exit_code=self._exit_code)

    def _is_late(self, event: Event) -> bool:
        return (
            self._wandb_run is None and not self._run_is_open and self._view is not None and type(event) is not RunEnded
        )

    def _open(self, run: RunStarted) -> None:
        folder = self._given_dir or output_folder(run)
        folder.mkdir(parents=True, exist_ok=True)
        self._view = None
        offline = (self._options["mode"] or self._wandb.setup().settings.mode) in ("offline", "dryrun")
        # An offline folder replaces the run's history on the server, unless it is marked or synced as a continuation.
        stores_resume = hasattr(importlib.import_module("wandb.proto.wandb_internal_pb2").RunRecord(), "resume")
        is_visit = self._sifter.is_visited  # Without tags, wandb keeps those that the run has.
        self._wandb_run = wandb_run = self._wandb.init(
            **self._options,
            id=run.id,
            resume="allow" if stores_resume or not offline else None,
            reinit="create_new",
            name=self._sifter.name or (None if is_visit else run.name) or output_folder(run).name,
            tags=None if is_visit else self._tags_of(run),
            dir=folder,
            # wandb would otherwise redirect stdout, and print a summary of its own.
            settings=self._wandb.Settings(console="off", silent=True, **_hiding_the_command()),
        )
        wandb_run.define_metric(_STEP_KEY, hidden=True)
        wandb_run.define_metric("*", step_metric=_STEP_KEY)
        each_job = short_path(Path(wandb_run.dir).parents[1] / "offline-run-")
        sync = command("wandb", "sync", *([] if stores_resume else ["--append"]), each_job)
        self._view = f"{sync}*-{run.id}*" if offline else wandb_run.url

    def _tags_of(self, run: RunStarted) -> list[str]:
        tags = {**(self._sifter.job_tags if self._sifter.started else run.tags), **self._sifter.set_tags}
        return [*self._tags, *(f"{key}={text}"[:64] for key, text in tags.items() if text is not None)]

    def _store(self, wandb_run: Any, event: Event) -> None:
        match event:
            case MetricsLogged():
                wandb_run.log({**event.metrics, _STEP_KEY: event.step})
            case MediaLogged():
                self._store_media(wandb_run, event)
            case ParamsLogged():
                wandb_run.config.update(dict(event.params), allow_val_change=True)
            case RunRenamed():
                wandb_run.name = event.name
            case RunTagged() if (run := self._run_started) is not None:
                wandb_run.tags = self._tags_of(run)
            case MonitorUpdated() if event.best_step == event.step:
                _summarise(wandb_run, monitor=event.metric, best_step=event.best_step, best_value=event.best_value)
            case RunResumed() if (run := self._run_started) is not None:
                wandb_run.name = run.name or output_folder(run).name
                wandb_run.tags = self._tags_of(run) or wandb_run.tags
                outdated = ("stop_reason", "stop_step", "stop_message", "error")
                wandb_run.summary.update({f"resultbus/{name}": None for name in outdated})
                _summarise(wandb_run, checkpoints=sorted(self._sifter.checkpoints))
            case CheckpointSaved() | CheckpointDeleted():
                _summarise(wandb_run, checkpoints=sorted(self._sifter.checkpoints))
            case RunStopped():
                _summarise(wandb_run, stop_reason=event.reason, stop_step=event.step, stop_message=event.message)
            case RunEnded():
                self._exit_code = {"finished": 0, "failed": 1, "killed": 255}[event.status]
                _summarise(wandb_run, best_checkpoint=event.best_checkpoint, error=event.error)
            case _:
                pass

    def _store_media(self, wandb_run: Any, event: MediaLogged) -> None:
        if event.kind == "file":
            path = Path(wandb_run.dir, event.path)
            write_content(event, path)
            wandb_run.save(glob.escape(str(path)), base_path=wandb_run.dir, policy="now")
            return
        key = event.key if _PLAIN_KEY.fullmatch(event.key) else slug(event.key)
        with tempfile.TemporaryDirectory() as folder:
            wandb_run.log({key: self._in_their_form(event, Path(folder)), _STEP_KEY: event.step})

    def _in_their_form(self, event: MediaLogged, scratch: Path) -> Any:
        if event.kind == "image":
            write_content(event, scratch / "image.png")
            return self._wandb.Image(str(scratch / "image.png"))
        if event.kind == "text":
            return self._wandb.Html(f"<pre>{html.escape(event.read().decode(errors='replace'))}</pre>")
        if event.kind == "histogram":
            histogram = Histogram.model_validate_json(event.read())
            return self._wandb.Histogram(np_histogram=(histogram.counts, histogram.edges))
        table = Table.model_validate_json(event.read())
        return self._wandb.Table(columns=table.columns, data=table.data, allow_mixed_types=True)


def _hiding_the_command() -> dict[str, bool]:
    """Settings that keep wandb from describing a job with a secret in `sys.argv`, which it would store as it is."""
    return {} if redact_command(sys.argv) == sys.argv else {"x_disable_meta": True}


def _summarise(wandb_run: Any, **values: object) -> None:
    wandb_run.summary.update({f"resultbus/{name}": value for name, value in values.items() if value is not None})
