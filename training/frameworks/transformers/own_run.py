"""The callback for the Hugging Face Trainer that starts and ends a run by itself."""

import weakref
from collections.abc import Callable
from typing import Any

from ....listeners.loggers.patching import intercept
from ...config.layers import Overrides
from ...run import Run
from ..own_run import Config, OwnRun
from . import transformers


class TrainerCallback(transformers.TrainerCallback):
    """Makes each `train` a run of `config`, which is whatever `start` takes. With ``resume: true`` it resumes too."""

    def __init__(self, config: Config = None, overrides: Overrides | None = None) -> None:
        self._own = OwnRun(config, overrides)
        self._inner: Any = None
        self._is_training = False
        # The Trainer has loaded its checkpoint before it tells a callback anything, and it tells none of an exception.
        own = weakref.ref(self)

        def around_train(train: Callable[..., Any], call: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            callback = own()
            if callback is None or callback._is_training or callback not in call[0].callback_handler.callbacks:
                return train(*call, **kwargs)
            return callback._train(*call, **kwargs)

        weakref.finalize(self, intercept(transformers.Trainer, "train", around_train))

    @property
    def run(self) -> Run[Any] | None:
        """The run, once `train` has begun. It stays after its end, for `run.restore` and the like."""
        return self._own.run

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._is_training:
            raise RuntimeError('this Trainer trains without Trainer.train(); use run.callback("transformers") for it')

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any) -> None:
        if self._inner is None:
            self._own.log_evaluation(metrics or {}, state.global_step, is_main=state.is_world_process_zero)

    on_predict = on_evaluate

    def _train(self, trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        with self._own.open() as run:
            callbacks = trainer.callback_handler.callbacks
            callbacks[:] = [callback for callback in callbacks if callback is not self._inner]
            self._inner = run.callback("transformers")
            self._is_training = True
            callbacks.insert(callbacks.index(self), self._inner)
            try:
                # From the top, so that it passes the hooks that the run's callback has just put in.
                path = self._inner.resume_path or resume_from_checkpoint
                return transformers.Trainer.train(trainer, path, *args, **kwargs)
            finally:
                self._is_training = False
