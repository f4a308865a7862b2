"""Wrapping a method, and taking the wrapper away again in any order.

The wrapper is one plain function, however many objects are intercepted. With the proxies of `wrapt`, no method of a
patched class could be pickled or copied, and each attached logger would slow the calls of all the others.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

# Gets the wrapped function, with its positional and keyword arguments, and must call it and return its result.
Interceptor = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_lock = threading.RLock()
_patches: dict[tuple[int, str], "_Patch"] = {}


def intercept(owner: object, name: str, interceptor: Interceptor, *, only: object = None) -> Callable[[], None]:
    """Route the calls of the function `owner.name` through `interceptor`, until the returned function is called.

    With `only`, just the calls whose first argument is that object. `owner` is then its class, so the object itself is
    not changed: it pickles and copies as before, and a copy is not intercepted.
    """
    with _lock:
        patch = _patches.get((id(owner), name))
        if patch is None or not patch.is_in_place:
            patch = _patches[id(owner), name] = _Patch(owner, name)
        return patch.add(None if only is None else id(only), interceptor)


def answering(result: object) -> Interceptor:
    """An interceptor that skips the call, and gives `result` in its place."""
    return lambda _function, _args, _kwargs: result


def owner_of(instance: object, name: str) -> object:
    """Where `instance` gets its attribute `name` from: itself, one of its classes, or None."""
    candidates = (instance, *type(instance).__mro__)
    return next((owner for owner in candidates if name in getattr(owner, "__dict__", ())), None)


class _Patch:
    """One wrapper, shared by all the interceptors of a function."""

    def __init__(self, owner: object, name: str) -> None:
        self._owner = owner
        self._name = name
        self._original: Any = vars(owner)[name]
        # The tuples are replaced and never changed, so calls need no lock.
        self._by_target: dict[int | None, tuple[Interceptor, ...]] = {}
        is_classmethod = hasattr(self._original, "__func__") and isinstance(owner, type)
        wrapper = self._wrap(self._original.__func__ if is_classmethod else self._original)
        self._wrapper: object = type(self._original)(wrapper) if is_classmethod else wrapper
        setattr(owner, name, self._wrapper)

    @property
    def is_in_place(self) -> bool:
        return vars(self._owner).get(self._name) is self._wrapper

    def add(self, target: int | None, interceptor: Interceptor) -> Callable[[], None]:
        self._by_target[target] = (*self._by_target.get(target, ()), interceptor)
        return functools.partial(self._remove, target, interceptor)

    def _remove(self, target: int | None, interceptor: Interceptor) -> None:
        with _lock:
            if remaining := tuple(other for other in self._by_target.get(target, ()) if other is not interceptor):
                self._by_target[target] = remaining
            else:
                self._by_target.pop(target, None)
            if self._by_target:
                return
            # If somebody has wrapped our wrapper since, it has to stay. It only passes calls on from now.
            if self.is_in_place:
                setattr(self._owner, self._name, self._original)
            if _patches.get((id(self._owner), self._name)) is self:
                del _patches[id(self._owner), self._name]

    def _wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        by_target = self._by_target

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            interceptors = by_target.get(id(args[0]), ()) if args else ()
            if None in by_target:
                interceptors += by_target.get(None, ())
            if len(interceptors) == 1:
                return interceptors[0](function, args, kwargs)
            return _call_through(interceptors, function, args, kwargs)

        return wrapper


def _call_through(
    interceptors: tuple[Interceptor, ...], function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if not interceptors:
        return function(*args, **kwargs)
    return interceptors[0](lambda *a, **k: _call_through(interceptors[1:], function, a, k), args, kwargs)
