"""What a framework is about to log, while one of its callbacks is asking a policy.

MLflow's autolog puts its callback after the user's, and Lightning calls its loggers after an epoch's hooks. So the
question comes before the value. But it is asked from inside the framework's loop over its callbacks, and that function
has the values. Reading them from the call stack needs no patch, and leaves the order of the callbacks as it is.
"""

import re
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ...common.errors import StepError
from .tracker import Logged

_Locals = Mapping[str, Any]

_LIGHTNING_LOOPS = {
    (f"{package}.trainer.call", function)
    for package in ("lightning.pytorch", "pytorch_lightning")
    for function in ("_call_callback_hooks", "_call_lightning_module_hook")
}


def coming_from_autolog(key: str) -> Logged | None:
    """What MLflow's callback logs for the hook that is under way. Raises `StepError` if `key` cannot be known yet."""
    found = _innermost_call(_AUTOLOG_READERS)
    return found and _AUTOLOG_READERS[found[0]](found[1], key)


def repeated_by_autolog() -> Collection[str]:
    """The keys of an earlier validation, which autolog logs again at the end of a Lightning epoch that had none."""
    found = _innermost_call(_LIGHTNING_LOOPS)
    if found is None or found[1]["hook_name"] != "on_train_epoch_end":
        return ()
    trainer = found[1]["trainer"]
    if (trainer.current_epoch + 1) % (trainer.check_val_every_n_epoch or 1) == 0:
        return ()
    return {name for result in trainer.fit_loop.epoch_loop.val_loop._results.values() for name in _names(result)}


def require_given_to_lightning_loggers(key: str) -> None:
    """Raise `StepError` if Lightning has a value of `key` that its loggers get only after the hook under way."""
    found = _innermost_call(_LIGHTNING_LOOPS)
    hook = found[1]["hook_name"] if found else ""
    later = {"on_train_epoch_end": "on_train_epoch_start", "on_validation_epoch_end": "on_validation_end"}.get(hook)
    if found and later and not found[1]["trainer"].sanity_checking:
        results = found[1]["trainer"]._results.values()
        if any(each.meta.on_epoch and each.meta.logger and each.meta.forked_name(False) == key for each in results):
            raise StepError(
                f"Lightning gives {key!r} to its loggers only after {hook}, so a policy cannot answer there; "
                f"ask in {later}, or use resultbus.callbacks.LightningCallback"
            )


def _innermost_call(functions: Collection[tuple[str, str]]) -> tuple[tuple[str, str], _Locals] | None:
    """Which of `functions`, each given by its module and name, this thread is in, and the variables of that call."""
    frame = sys._getframe(1)  # pyright: ignore[reportPrivateUsage]
    while frame is not None:
        function = (frame.f_globals.get("__name__", ""), frame.f_code.co_name)
        if function in functions:
            return function, frame.f_locals
        frame = frame.f_back
    return None


def _named(name: str, callbacks: Collection[Any]) -> Any:
    """The callback whose class, or a base of that, has this name. Importing the class would import its framework."""
    return next((each for each in callbacks if any(cls.__name__ == name for cls in type(each).__mro__)), None)


def _names(result: Any) -> set[str]:
    """The keys of one `self.log` call in Lightning's `callback_metrics`."""
    return {result.meta.name, result.meta.forked_name(False)}


def _of_lightning(call: _Locals, key: str) -> Logged | None:
    trainer, hook = call["trainer"], call["hook_name"]
    autolog = _named("__MlflowPLCallback", trainer.callbacks)
    if autolog is None or trainer.state.fn != "fit" or trainer.sanity_checking:
        return None
    if hook == "on_train_batch_end" and autolog.log_every_n_step:
        is_due = (trainer.global_step // len(trainer.optimizers) + 1) % autolog.log_every_n_step == 0
        values = trainer.callback_metrics
        is_of_steps = key not in autolog._epoch_metrics and f"{key}_step" not in values
        return (values, trainer.global_step) if is_due and is_of_steps else None
    if hook not in ("on_train_epoch_end", "on_validation_epoch_end", "on_validation_end"):
        return None
    if key in autolog._step_metrics or key in repeated_by_autolog() or key not in trainer.callback_metrics:
        return None
    results = [result for result in trainer._results.values() if key in _names(result)]
    if any(result.has_reset and result.meta.fx == hook for result in results):
        raise StepError(f"{key!r} is logged later in {hook} than this question; ask after that `self.log` call")
    if hook != "on_train_epoch_end" and not (results and trainer.is_last_batch):
        raise StepError(
            f"MLflow's autolog logs {key!r} only at the end of an epoch, so a policy cannot answer in this {hook}; "
            "ask in on_train_epoch_end, or use resultbus.callbacks.LightningCallback"
        )
    is_due = (trainer.current_epoch + 1) % autolog.log_every_n_epoch == 0
    return (trainer.callback_metrics, trainer.current_epoch) if is_due else None


def _of_keras(call: _Locals, _: str) -> Logged | None:
    autolog = _named("MlflowCallback", call["self"].callbacks)
    return (call["logs"], call["epoch"]) if autolog and autolog.log_every_epoch else None


def _of_keras_batch(call: _Locals, _: str) -> Logged | None:
    autolog = _named("MlflowCallback", call["self"].callbacks)
    if autolog is None or autolog.log_every_n_steps is None:
        return None
    step = int(autolog.model.optimizer.iterations.numpy())
    return None if step % autolog.log_every_n_steps else (call["logs"], step)


def _of_transformers(call: _Locals, _: str) -> Logged | None:
    state = call["state"]
    if call["event"] != "on_log" or not state.is_world_process_zero:
        return None
    values = {re.sub(r"[^0-9A-Za-z_\-. :/]", "_", key): value for key, value in call["kwargs"]["logs"].items()}
    return _named("MLflowCallback", call["self"].callbacks) and (values, state.global_step)


def _of_xgboost(call: _Locals, _: str) -> Logged | None:
    history = call["self"].history
    values = {_of_trees(data, name): scores[-1] for data in history for name, scores in history[data].items()}
    return _named("AutologCallback", call["self"].callbacks) and (values, call["epoch"])


def _of_lightgbm(call: _Locals, _: str) -> Logged | None:
    callbacks = call.get("callbacks_after_iter", ())
    wrapped = (getattr(each, "__wrapped__", None) for each in callbacks)
    if call.get("cb") not in callbacks or not any("metrics_logger" in getattr(f, "keywords", ()) for f in wrapped):
        return None
    return {_of_trees(data, name): value for data, name, value, *_ in call["evaluation_result_list"]}, call["i"]


def _of_trees(data: str, metric: str) -> str:
    return f"{data}-{metric}".replace("@", "_at_")


_AUTOLOG_READERS: dict[tuple[str, str], Callable[[_Locals, str], Logged | None]] = {
    **dict.fromkeys(_LIGHTNING_LOOPS, _of_lightning),
    ("keras.src.callbacks.callback_list", "on_epoch_end"): _of_keras,
    ("keras.src.callbacks.callback_list", "_on_train_batch_end"): _of_keras_batch,
    ("transformers.trainer_callback", "call_event"): _of_transformers,
    ("xgboost.callback", "after_iteration"): _of_xgboost,
    ("lightgbm.engine", "train"): _of_lightgbm,
}
