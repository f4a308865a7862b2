"""The callback for the Hugging Face Trainer that starts and ends a run by itself."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ....trackers.journal.format import JOURNAL_NAME
from ...config.layers import Overrides
from ...run import Run
from ..own_run import Config, OwnRun
from .hooks import WrappingCallback


class TrainerCallback(WrappingCallback):
    """Makes each `train` a run of `config`, which is whatever `start` takes. With ``resume: true`` it resumes too."""

    def __init__(self, config: Config = None, overrides: Overrides | None = None) -> None:
        super().__init__()
        self._own = OwnRun(config, overrides)
        self._inner: Any = None
        self._is_training = False

    @property
    def run(self) -> Run[Any] | None:
        """The run, once `train` has begun. It stays after its end, for `run.restore` and the like."""
        return self._own.run

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._is_training:
            raise RuntimeError(self._BYPASSED)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any) -> None:
        if self._inner is None:
            self._own.log_evaluation(metrics or {}, state.global_step, is_main=state.is_world_process_zero)

    on_predict = on_evaluate

    def wrappers(self) -> dict[str, Callable[..., Any]]:
        return {"train": self._train} | {name: partial(self._score, name) for name in ("evaluate", "predict")}

    def _score(self, name: str, trainer: Any, score: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Start a new run before its first evaluation, so that this is one of the weights of `from_checkpoint`."""
        if self._inner is None and not (self._own.folder() / JOURNAL_NAME).is_file():
            self._add_callback_of(self._own.open(), trainer)
        if self._inner is not None and self._inner in trainer.callback_handler.callbacks:
            score = partial(self._inner.wrappers()[name], trainer, score)
        return score(*args, **kwargs)

    def _train(self, trainer: Any, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._own.open() as run:
            self._add_callback_of(run, trainer)
            if path := self._inner.resume_path:
                args, kwargs = ((path, *args[1:]), kwargs) if args else ((), kwargs | {"resume_from_checkpoint": path})
            self._is_training = True
            try:
                return self._inner.wrappers()["train"](trainer, train, *args, **kwargs)
            finally:
                self._is_training = False

    def _add_callback_of(self, run: Run[Any], trainer: Any) -> None:
        callbacks = trainer.callback_handler.callbacks
        callbacks[:] = [callback for callback in callbacks if callback is not self._inner]
        self._inner = run.callback("transformers")
        self._inner.wraps_trainers = False
        callbacks.insert(callbacks.index(self), self._inner)
