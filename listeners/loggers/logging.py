"""A standard `logging.Logger`: metrics in `extra`, or in the message."""

import logging
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from ...common.errors import InvalidValueError
from ...trackers.values import to_step
from ..printed_line import Count, WantedKeys, as_pattern, captured, named_numbers, read_line
from ..selection import MissingMetricError
from .tracker import AttachedTracker, Logged, LoggerKind, add_kind

_ANY_FORM: Any = object()
_ROUNDING_FORMAT = re.compile(r"%%|(%(?:\([^)]*\))?)[#0 +-]*\d*(?:\.\d+)?[efg]", re.IGNORECASE)
_STEP_KEYS = ("step", "global_step", "iteration", "epoch")
_RECORD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def _connect(tracker: AttachedTracker, logger: logging.Logger, pattern: Any = _ANY_FORM) -> None:
    compiled = None if pattern is None or pattern is _ANY_FORM else as_pattern(pattern)

    def in_message(record: logging.LogRecord) -> dict[str, Any]:
        if compiled is not None:
            return {found.name: found.value for found in captured(compiled, _unrounded_message(record))}
        return {} if pattern is None else _in_any_form(_unrounded_message(record), tracker.thinning.monitored)

    def read(source: logging.Logger, record: logging.LogRecord) -> Logged | None:
        return _read(record, in_message(record)) if record.name != "resultbus" and _reaches(source, logger) else None

    def require_heard(key: str) -> None:
        if not (logger.isEnabledFor(logging.INFO) or tracker.has_started):
            raise MissingMetricError(
                f"the logger {logger.name!r} drops INFO records, so {key!r} is not heard; "
                "call its setLevel(logging.INFO)"
            )

    # Not a handler: adding one would silence the handler of last resort, and make basicConfig do nothing.
    tracker.attachment.listen(logging.Logger, "callHandlers", read)
    tracker.attachment.catch_up = require_heard


def _reaches(source: logging.Logger | None, target: logging.Logger) -> bool:
    while source is not None and source is not target:
        source = source.parent if source.propagate else None
    return source is target


def _in_any_form(message: str, monitored: Collection[str]) -> dict[str, Any]:
    """A message that has ``key=value`` is taken at its word. Any other is read like a line of a printed log."""
    values: dict[str, Any] = {}
    for found in named_numbers(message):
        if found.mark == "=" and not found.is_in_brackets:
            values[found.name.rpartition(" ")[2]] = found.value
    is_explicit = bool(values)
    wanted = WantedKeys(monitored)
    counts: dict[str, float] = {}
    for found in read_line(message):
        if isinstance(found, Count):
            counts.setdefault(found.counter, found.value)
        elif key := wanted.key_of(found):
            values.setdefault(key, found.value)
        elif found.has_mark and not is_explicit:  # Without a mark, `took 3.5 s` would be a metric.
            values.setdefault(found.labelled, found.value)
    return values if is_explicit or not values else counts | values


def _read(record: logging.LogRecord, values: dict[str, Any]) -> Logged:
    extra = {key: value for key, value in vars(record).items() if key not in _RECORD_ATTRIBUTES}
    if isinstance(extra.get("metrics"), dict):
        extra |= extra.pop("metrics")
    values |= extra
    for key in (key for name in _STEP_KEYS for key in values if str(key).lower() == name):
        with suppress(InvalidValueError):  # "3/10" or 2.5 is no step.
            step = to_step(values[key])
            del values[key]
            return values, step
    return values, None


def _unrounded_message(record: logging.LogRecord) -> str:
    """The message with all the digits of its arguments: ``loss=%.2f`` would make a tie of each small gain."""
    message = str(record.msg)
    if not record.args:
        return message
    try:
        return _ROUNDING_FORMAT.sub(lambda spec: f"{spec[1]}.17g" if spec[1] else "%%", message) % record.args
    except (TypeError, ValueError, KeyError):
        return ""  # The logger's handlers have complained already.


add_kind(logging.Logger, LoggerKind("a logging.Logger", _connect))
