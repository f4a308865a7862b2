"""An optimizer's learning rate across rollbacks: its schedule goes on, and its steps are scaled."""

import importlib
import sys
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

# What a schedule or the script sets in a parameter group. Some optimizers also keep state there, which has to go back.
_SCHEDULED = ("lr", "initial_lr", "max_lr", "min_lr", "momentum", "betas", "weight_decay")


class ScaledRates:
    """Multiplies the rates of `optimizers` by `factor`, only for the duration of each of their steps.

    A lasting change would be lost to a script or a scheduler that sets the rate, and compounded by one that goes on
    from it. The hooks are global, since a wrapper such as SAM's steps an inner optimizer.
    """

    def __init__(self, optimizers: Sequence[Any], factor: float) -> None:
        self._optimizers = optimizers
        self._factor = factor
        self._stepping: Any = None
        self._rates: list[tuple[dict[str, Any], Any]] = []
        torch_optimizers: Any = importlib.import_module("torch.optim.optimizer")
        self.hooks = ExitStack()
        self.hooks.callback(torch_optimizers.register_optimizer_step_pre_hook(self._before_step).remove)
        self.hooks.callback(torch_optimizers.register_optimizer_step_post_hook(self._after_step).remove)
        self.hooks.callback(self._unscale)

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._stepping not in (None, optimizer) or not self._is_ours(optimizer):
            return None

        def unscaled(closure: Callable[[], Any]) -> Any:  # Lightning's holds the whole training step.
            self._unscale()
            loss = closure()
            self._scale(optimizer)
            return loss

        self._scale(optimizer)
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": partial(unscaled, kwargs["closure"])}
        return (*args[:1], *(partial(unscaled, each) if callable(each) else each for each in args[1:])), kwargs

    def _after_step(self, optimizer: Any, *_: object) -> None:
        if optimizer is self._stepping:
            self._unscale()

    def _is_ours(self, optimizer: Any) -> bool:
        if optimizer in self._optimizers:
            return True
        first = next(iter(_parameters_of([optimizer])), None)
        return any(each is first for each in _parameters_of(self._optimizers))

    def _scale(self, optimizer: Any) -> None:
        self._unscale()  # A step that has raised has had no `_after_step`.
        self._stepping, self._rates = optimizer, [(group, group["lr"]) for group in optimizer.param_groups]
        for group, rate in self._rates:
            group["lr"] = rate * self._factor

    def _unscale(self) -> None:
        for group, rate in self._rates:
            group["lr"] = rate
        self._stepping, self._rates = None, []


@contextmanager
def keeping_schedules(optimizers: Collection[Any]) -> Generator[None]:
    """Optimizers that are loaded inside keep their place in the schedule, and lose their gradients."""
    before = [
        [{key: group[key] for key in _SCHEDULED if key in group} for group in each.param_groups] for each in optimizers
    ]
    try:
        yield
    finally:
        for optimizer, settings in zip(optimizers, before, strict=True):
            for group, own in zip(optimizer.param_groups, settings, strict=False):
                group.update(own)
        for parameter in _parameters_of(optimizers):
            if getattr(parameter, "grad", None) is not None:
                parameter.grad.detach().zero_()


def has_rates(optimizer: Any) -> bool:
    """Whether :class:`ScaledRates` can scale it."""
    torch: Any = sys.modules.get("torch")
    is_torchs = torch is not None and isinstance(optimizer, torch.optim.Optimizer)
    return is_torchs and all(group.get("lr") is not None for group in optimizer.param_groups)


def _parameters_of(optimizers: Iterable[Any]) -> Iterable[Any]:
    return (each for optimizer in optimizers for group in optimizer.param_groups for each in group.get("params", ()))
