"""The callback for Lightning that starts and ends a run by itself."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ....listeners.loggers.patching import intercept, intercept_method
from ....trackers.journal.format import JOURNAL_NAME
from ....trackers.journal.state import RunState
from ...config.layers import Overrides
from ...run import Run
from ..driver import second_fit
from ..own_run import Config, OwnRun
from . import class_named, pl
from .callback import stand_aside_in_trial
from .checkpoints import options_for_stored_run
from .logger import RunLogger

_launches: set[object] = set()


class LightningCallback(pl.Callback):
    """Makes each `fit` a run of `config`, which is whatever `start` takes. With ``resume: true`` it resumes too.

    It starts the run in the process that trains, so it works under each of Lightning's launchers. If the Trainer has no
    logger, the run becomes that.
    """

    def __init__(self, config: Config = None, overrides: Overrides | None = None) -> None:
        self._own = OwnRun(config, overrides)
        self._inner: Any = None
        self._has_fitted = False
        self._resuming = ExitStack()
        # Lightning has chosen its checkpoint before it tells a callback anything.
        own = weakref.ref(self)

        def around_evaluation(evaluate: Callable[..., Any], call: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            callback = own()
            trainer = call[0]
            if callback is not None and callback in trainer.callbacks and callback._inner not in trainer.callbacks:
                kwargs = kwargs | options_for_stored_run(trainer, kwargs.get("ckpt_path"), callback._own.folder)
            return evaluate(*call, **kwargs)

        def around_fit(fit: Callable[..., Any], call: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            callback = own()
            if callback is not None and callback in call[0].callbacks:
                callback._refuse_second_launch(call[0])
            return fit(*call, **kwargs)

        weakref.finalize(self, intercept(pl.Trainer, "fit", around_fit))
        for method in ("validate", "test", "predict"):
            weakref.finalize(self, intercept(pl.Trainer, method, around_evaluation))

    @property
    def run(self) -> Run[Any] | None:
        """The run, once `fit` has begun in this process. It stays after its end, for `run.restore` and the like."""
        return self._own.run

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stand_aside_in_trial(trainer, self):
            trainer.loggers = trainer.loggers or [pl.loggers.logger.DummyLogger()]  # The module may count on one.
            return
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
                return function(args[0], path, *args[2:], **kwargs)

            # Lightning has chosen its checkpoint already. The run's own comes first, as a requeued job must go on.
            connector = trainer._checkpoint_connector
            self._resuming.callback(intercept_method(connector, "_restore_modules_and_callbacks", from_the_run))

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._has_fitted = True  # A tuner's trial never gets here, and leaves the run open for the real `fit`.

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._inner is None:
            self._own.log_evaluation(trainer.callback_metrics, trainer.global_step, is_main=trainer.is_global_zero)

    on_test_end = on_validation_end

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._resuming.close()
        if stage == "fit" and self._has_fitted:
            self._own.end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._resuming.close()
        self._own.end(exception)

    def _refuse_second_launch(self, trainer: Any) -> None:
        """Under ``ddp_spawn`` and its like, each fit has new processes, which know nothing of an earlier one."""
        if class_named(trainer.strategy.launcher, "_MultiProcessingLauncher") and not trainer.fast_dev_run:
            folder = self._own.folder().resolve()
            journal, launch = folder / JOURNAL_NAME, (folder, trainer.max_epochs, trainer.max_steps)
            if launch in _launches and journal.is_file() and RunState.read(journal).is_complete:
                raise second_fit(folder, "is complete")
            _launches.add(launch)

    def _put_in(self, trainer: Any, inner: Any) -> Any:
        """Have the run's callback come right before this one. The list is new, as Lightning is going through it."""
        others = [callback for callback in trainer.callbacks if callback is not self._inner]
        place = others.index(self)
        self._inner = inner
        trainer.callbacks = [*others[:place], inner, *others[place:]]
        return inner
