"""The tracker that stands for somebody else's logger, and the kinds of logger that can be attached."""

import re
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

from ...common.errors import ConfigError, FailureReporter, InvalidValueError
from ...common.process import own_writes
from ...trackers.base import ResultTracker
from ...trackers.events import Event
from ..selection import note_no_number
from .patching import intercept, owner_of

_ARTICLE = re.compile(r"^(an?|the) ")

# What one call logged: values by key, and the step, if one was given.
Logged = tuple[Mapping[str, Any], Any]
# Takes the arguments of a logger's method, and returns what they log: one pair, a list of them, or None.
Reader = Callable[..., Logged | list[Logged] | None]


class _Calls(threading.local):
    """This thread's calls to attached loggers."""

    under_way: tuple["AttachedTracker", ...] = ()
    """The trackers whose logger is in the middle of one, the outermost first."""
    step_was_omitted = False
    """About the values that are being published."""


calls = _Calls()


class AttachedTracker(ResultTracker):
    """What `attach` returns. Its bus carries the values that are logged through a foreign logger; it stores nothing."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.is_attached = True
        self.attachment = Attachment(self, name)
        """Internal. The hooks on the logger."""

    def detach(self) -> None:
        """Put the logger back as it was, for all who listen to it. Repeating it is harmless."""
        self.is_attached = False
        self.attachment.undo()
        self.end_run()

    def write(self, event: Event) -> None:
        """Store nothing: the logger has stored the values."""


class Attachment:
    """The hooks through which `tracker` hears its logger, and who needs them to stay."""

    def __init__(self, tracker: AttachedTracker, name: str) -> None:
        self.is_orphaned = False
        """Whether the logger no longer exists."""
        self.catch_up: Callable[[str], None] = lambda key: None
        """Called before a policy answers. It publishes a value of `key` that is on its way, or raises if it cannot."""
        self.is_current: Callable[[], bool] = lambda: True
        """Whether attaching the logger now means this tracker. The mlflow module has one per MLflow run."""
        self._tracker = tracker
        self._undo = ExitStack()
        self._holders = 0
        self._report_unread = FailureReporter(f"reading a call of {name}")

    def hold(self) -> Callable[[], None]:
        """Keep the logger attached until the returned function is called. The last holder detaches it."""
        held = ExitStack()
        self._holders += 1
        held.callback(self._let_go)
        return held.close

    def orphan(self) -> None:
        """Detach, because the logger no longer exists."""
        self.is_orphaned = True
        self._tracker.detach()

    def on_detach(self, undo: Callable[[], object]) -> None:
        """Call `undo` when the logger is detached."""
        self._undo.callback(undo)

    def undo(self) -> None:
        """Remove the hooks."""
        self._undo.close()

    def listen(self, owner: object, name: str, read: Reader, *, only: object = None) -> None:
        """After each call of `owner.name` that succeeds, publish what `read` makes of its arguments.

        Calls that this one makes to the same logger are not heard again.
        """

        def interceptor(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            outer = calls.under_way
            if self._tracker in outer or own_writes.under_way:
                return function(*args, **kwargs)
            calls.under_way = (*outer, self._tracker)
            try:
                result = function(*args, **kwargs)
                try:
                    logged = read(*args, **kwargs)
                    if isinstance(logged, list):
                        for metrics, step in logged:
                            self.publish(metrics, step)
                    elif logged:
                        self.publish(*logged)
                except Exception as error:
                    self._report_unread(error)
            finally:
                calls.under_way = outer
            return result

        self.on_detach(intercept(owner, name, interceptor, only=only))

    def publish(self, metrics: Mapping[str, Any], step: Any) -> None:
        """Put values that the logger has got on the tracker's bus."""
        if not self._tracker.is_owned_here:  # The logger has stored the values, and no policy is asked in a fork.
            return
        calls.step_was_omitted = step is None
        try:
            self._tracker.log_metrics(metrics, None if step is None else int(step))
        except InvalidValueError as error:  # The numbers beside them are published.
            note_no_number(self._tracker, metrics, error)

    def _let_go(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._tracker.detach()


@dataclass(frozen=True)
class LoggerKind:
    """How to hear the loggers of one class, or a module: `connect(tracker, logger, **options)` starts listening."""

    label: str
    connect: Callable[..., None]


_kinds: dict[type | str, LoggerKind] = {}


def describe_logger(cls: type | str, methods: Mapping[str, Reader], *, label: str | None = None) -> None:
    """Teach `attach` a class of logger, and its subclasses. Give `cls` as ``"module.Name"`` to avoid importing it.

    `methods` has a function for each method that logs. It takes that method's arguments, ``self`` included, and returns
    ``(metrics, step)``, a list of such pairs, or None. `step` may be None. What is not a number is skipped.
    """
    if not methods or not all(map(callable, methods.values())):
        raise ConfigError("expected a function for each method that logs, by the method's name", "methods")

    def connect(tracker: AttachedTracker, logger: object) -> None:
        listen_to_methods(tracker, logger, methods)

    name = cls if isinstance(cls, str) else cls.__name__
    add_kind(cls, LoggerKind(label or name, connect))


def add_kind(cls: type | str, kind: LoggerKind) -> None:
    """Like :func:`describe_logger`, for a logger that takes options or is a module, which is given by name."""
    _kinds[cls] = kind


def kind_of(logger: object) -> LoggerKind:
    """The kind that describes `logger` most closely, or an error that lists all kinds."""
    names: list[type | str] = [logger.__name__] if isinstance(logger, ModuleType) else []
    for cls in type(logger).__mro__:
        names += [cls, f"{cls.__module__}.{cls.__qualname__}"]
    if kind := next((_kinds[name] for name in names if name in _kinds), None):
        return kind
    what = f"the module {names[0]}" if isinstance(logger, ModuleType) else f"this {type(logger).__name__}"
    labels = {kind.label for kind in _kinds.values()}
    supported = "; ".join(sorted(labels, key=lambda label: _ARTICLE.sub("", label).casefold()))
    raise ConfigError(
        f"cannot listen to {what}. Supported: a ResultTracker; {supported}. describe_logger() adds any other logger"
    )


def listen_to_methods(tracker: AttachedTracker, logger: object, methods: Mapping[str, Reader]) -> None:
    """Hear these methods of this one logger."""
    for name, read in methods.items():
        owner = owner_of(logger, name)
        if owner is logger:  # Somebody has put a function on the object itself.
            tracker.attachment.listen(logger, name, partial(read, logger))
        elif owner is not None:
            tracker.attachment.listen(owner, name, read, only=logger)
        else:
            raise ConfigError(f"cannot listen to this {type(logger).__name__}: it has no method {name!r}")
