"""The callback for Lightning that starts and ends a run by itself."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from ....trackers.journal.format import JOURNAL_NAME
from ....trackers.journal.state import RunState
from ...config.layers import Overrides
from ...run import Run
from ..driver import second_fit
from ..internals import wrap_method
from ..own_run import Config, OwnRun
from . import class_named, pl
from .callback import stand_aside_in_trial
from .ckpt_path import EarlyCallback
from .logger import RunLogger

_launches: set[object] = set()


class LightningCallback(EarlyCallback):
    """Makes each `fit` a run of `config`, which is whatever `start` takes. With ``resume: true`` it resumes too.

    It starts the run in the process that trains, so it works under each of Lightning's launchers. If the Trainer has no
    logger, the run becomes that.
    """

    def __init__(self, config: Config = None, overrides: Overrides | None = None) -> None:
        super().__init__()
        self._own = OwnRun(config, overrides)
        self._inner: Any = None
        self._has_fitted = False
        self._resuming = ExitStack()

    @property
    def run(self) -> Run[Any] | None:
        """The run, once `fit` has begun in this process. It stays after its end, for `run.restore` and the like."""
        return self._own.run

    @property
    def run_folder(self) -> Path:
        """Internal. That of the run, or else the config's `dir`."""
        return self._own.folder()

    def meet(self, trainer: Any) -> None:
        """Internal."""
        super().meet(trainer)
        if class_named(trainer.strategy.launcher, "_MultiProcessingLauncher") and "fit" not in vars(trainer):
            wrap_method(trainer, "fit", partial(self._refuse_second_launch, trainer))

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stand_aside_in_trial(trainer, self):
            trainer.loggers = trainer.loggers or [pl.loggers.logger.DummyLogger()]  # The module may count on one.
            return
        super().meet(trainer)  # It may have been added later, as by `configure_callbacks`.
        if stage != "fit":
            if self._inner is not None and self._inner not in trainer.callbacks:  # Another Trainer, for testing.
                self._put_in(trainer, self._inner).setup(trainer, pl_module, stage)
            return
        # Only now have the processes been launched, and joined in a group.
        run = self._own.open()
        self._has_fitted = False
        if all(isinstance(logger, RunLogger) for logger in trainer.loggers):
            trainer.loggers = [run.logger("lightning")]
        inner = self._put_in(trainer, run.callback("lightning"))
        inner.follows_any_launcher = True
        inner.setup(trainer, pl_module, stage)
        if (path := inner.resume_path) is not None:

            def from_the_run(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
                return function(path, *args[1:], **kwargs)

            # Lightning has chosen its checkpoint already. The run's own comes first, as a requeued job must go on.
            connector = trainer._checkpoint_connector
            self._resuming.callback(wrap_method(connector, "_restore_modules_and_callbacks", from_the_run))

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._has_fitted = True  # A tuner's trial never gets here, and leaves the run open for the real `fit`.

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._inner is None:
            step = self.step_saved_in(trainer.ckpt_path) or trainer.global_step
            self._own.log_evaluation(trainer.callback_metrics, step, is_main=trainer.is_global_zero)

    on_test_end = on_validation_end

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._resuming.close()
        if stage == "fit" and self._has_fitted:
            self._own.end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._resuming.close()
        # Lightning would do this after the run's end, and so put the run's handlers back for good.
        trainer._signal_connector.teardown()
        self._own.end(exception)

    def _refuse_second_launch(self, trainer: Any, fit: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Under ``ddp_spawn`` and its like, each fit has new processes, which know nothing of an earlier one."""
        if self in trainer.callbacks and not trainer.fast_dev_run:
            folder = self._own.folder().resolve()
            journal, launch = folder / JOURNAL_NAME, (folder, trainer.max_epochs, trainer.max_steps)
            if launch in _launches and journal.is_file() and RunState.read(journal).is_complete:
                raise second_fit(folder, "is complete")
            _launches.add(launch)
        fit(*args, **kwargs)

    def _put_in(self, trainer: Any, inner: Any) -> Any:
        """Have the run's callback come right before this one. The list is new, as Lightning is going through it."""
        others = [callback for callback in trainer.callbacks if callback is not self._inner]
        place = others.index(self)
        self._inner = inner
        trainer.callbacks = [*others[:place], inner, *others[place:]]
        return inner
