"""A run inside a trial of Ray Tune, or inside a worker of Ray Train. Nothing here imports Ray unless it is there."""

import importlib
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from ...common.errors import ConfigError
from ..checkpoints.metrics import StepMetrics
from ..loop import Loop, Phase
from ..run import Run
from .internals import wrap_method


class RayTask:
    """The trial or the worker that this process runs. Only a trial has a `session`."""

    def __init__(self, storage: Any, session: Any) -> None:
        self.session = session
        self.library: Any = importlib.import_module("ray.train" if session is None else "ray.tune")
        self._storage = storage

    @classmethod
    def find(cls) -> "RayTask | None":
        of_tune: Any = sys.modules.get("ray.train._internal.session")
        session = None if of_tune is None else of_tune.get_session()
        if session is not None and session.world_rank is None:
            return cls(session.storage, session)
        of_train: Any = sys.modules.get("ray.train.v2._internal.execution.context")
        if of_train is not None:
            with suppress(RuntimeError):  # This is the process that launches the workers.
                return cls(of_train.get_train_context().get_storage(), None)
        return None

    def lasting(self, folder: Path) -> Path:
        """`folder`, or for a relative one its place among Ray's results. Ray's working directory is a temporary one."""
        if folder.is_absolute() or os.environ.get("RAY_CHDIR_TO_TRIAL_DIR", "1") == "0":
            return folder
        if self._storage.storage_filesystem.type_name != "local":
            problem = "is relative, so under Ray it would be lost with a temporary folder, and Ray's storage is remote"
            raise ConfigError(f"{problem}; give an absolute path, and a `mirror` to keep the run in a bucket")
        return Path(self._storage.experiment_fs_path if self.session is None else self._storage.trial_fs_path, folder)


class RayReporter:
    """Keeps a run whole when Tune ends its trial, and if it `reports`, gives Ray each evaluation with its checkpoint.

    Tune ends a trial by raising `SystemExit` inside a report, and kills the process a moment later. So whatever has to
    be saved is saved before the report.
    """

    def __init__(self, task: RayTask, run: Run[Any], loop: Loop, *, reports: bool) -> None:
        self._task = task
        self._run = run
        self._loop = loop
        self._monitor = loop.policies.monitor_view
        self._checkpoints = loop.checkpoints
        self._metrics = StepMetrics(run, lambda step, values: None, loop.policies.alert_keys)
        self._ranks = loop.ranks
        self._last_report: Callable[[], object] | None = None
        self._hooks = ExitStack()
        if task.session is not None:
            self._hooks.callback(wrap_method(task.session, "report", self._around_report))
        if reports:
            loop.after_step = self._report_step
        run.after_finish = self._finish

    def _finish(self) -> None:
        """Make the report that was put off. The run has ended, so Tune may now end the process."""
        self.close()
        with suppress(SystemExit):
            self._send_last_report()

    def close(self) -> None:
        self._hooks.close()

    def _report_step(self, step: int) -> None:
        self._send_last_report()  # Another loop has followed.
        if not self._ranks.from_main("reporting to Ray", lambda: self._is_evaluated(step)):
            return
        self._checkpoints.finish_saving()
        saved = next((each for each in self._run.checkpoints if each.step == step and self._run.is_main), None)
        metrics, library = {"step": step, **self._metrics.at(step)}, self._task.library

        def send() -> None:
            checkpoint = None if saved is None else library.Checkpoint.from_directory(saved.path)
            library.report(metrics, checkpoint=checkpoint)

        if self._task.session is not None and (self._run.stop is not None or step == self._loop.last_step):
            self._last_report = send  # Tune ends a trial at its last step too, which would cut off the test after it.
        else:
            send()

    def _send_last_report(self) -> None:
        send, self._last_report = self._last_report, None
        if send is not None:
            send()

    def _is_evaluated(self, step: int) -> bool:
        """Tune refuses a report without its metric."""
        if self._monitor is None:
            return bool(self._metrics.at(step))
        return self._monitor.selection.key in self._metrics.at(step)

    def _around_report(self, report: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step, is_walking = self._loop.step, self._loop.is_under_run_steps
        is_last = is_walking and step == self._loop.last_step
        if is_walking and self._monitor is not None and self._is_evaluated(step):  # The script reports inside its step.
            self._run.checkpoint(step, force=is_last)
        self._checkpoints.finish_saving()
        try:
            return report(*args, **kwargs)
        except SystemExit:
            if is_last:  # The trial has done all its steps, so the script may as well end in good order.
                return None
            if self._loop.phase is not Phase.ENDED:
                self._loop.verdicts.request_stop("pruned")
                self._loop.verdicts.accept_request(step or self._loop.latest_logged_step)
            raise
