"""Reaching what a framework has no extension point for, one object at a time, and checking that it is still there."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

from ...common.errors import ConfigError
from ...common.versions import SUPPORTED
from ...listeners.loggers.patching import Interceptor


def require_internals(package: str, needs: dict[Any, str]) -> None:
    """Raise `ConfigError` unless each class or function of `package` in `needs` has the names that stand beside it.

    A class must have the attribute, or a method that uses it. A function must have the parameter or the variable.
    Call it when the callback is built, with all that the callback patches or reads and that is not public.
    """
    missing = [
        f"{name} in {owner.__qualname__}"
        for owner, names in needs.items()
        for name in names.split()
        if not hasattr(owner, name) and name not in _names_inside(owner)
    ]
    if missing:
        oldest, newest_major = SUPPORTED[package]
        raise ConfigError(
            f"this release of {package} has no {', and no '.join(missing)}, which resultbus relies on; upgrade "
            f"resultbus, or install another release of {package} between {oldest} and {newest_major}.x"
        )


def _names_inside(owner: Any) -> Iterator[str]:
    if not isinstance(owner, type):
        code = inspect.unwrap(owner).__code__
        yield from code.co_varnames + code.co_cellvars
        return
    for kind in owner.__mro__:
        for method in filter(inspect.isfunction, vars(kind).values()):
            yield from inspect.unwrap(method).__code__.co_names


def variables_of_caller(function: Any) -> dict[str, Any]:
    """The variables of the innermost call of `function` that is under way in this thread. Empty if there is none.

    A framework shows a callback neither the other callbacks nor their container, but its own caller has them.
    """
    code = inspect.unwrap(function).__code__
    frame: FrameType | None = inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return {} if frame is None else dict(frame.f_locals)


def wrap_method(instance: object, name: str, interceptor: Interceptor) -> Callable[[], None]:
    """Route the calls of one object's method through `interceptor`, until the returned function is called.

    Its class stays as it is. The interceptor gets the bound method, and is left out of a pickle.
    """
    attributes = vars(instance)
    own = {name: attributes[name]} if name in attributes else {}
    wrapper = attributes[name] = _Wrapper(getattr(instance, name), interceptor)

    def undo() -> None:
        wrapper.interceptor = None  # In case somebody has wrapped it since.
        if attributes.get(name) is wrapper:
            del attributes[name]
            attributes.update(own)

    return undo


class _Wrapper:
    def __init__(self, method: Callable[..., Any], interceptor: Interceptor) -> None:
        self._method = method
        self.interceptor: Interceptor | None = interceptor

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.interceptor is None:
            return self._method(*args, **kwargs)
        return self.interceptor(self._method, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._method,)
