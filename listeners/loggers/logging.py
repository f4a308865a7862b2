"""A standard `logging.Logger`: metrics in `extra`, or in the message."""

import logging
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

from ...common.errors import InvalidValueError
from ...trackers.values import to_step
from ..printed_line import as_number, as_pattern, assignments, captured, read_line, split_line
from ..printed_series import EXAMPLE_LENGTH, Source, Wanted, best_fit, is_echo, several_series
from ..selection import MissingMetricError, resembles
from .tracker import AttachedTracker, Logged, LoggerKind, add_kind

_ANY_FORM: Any = object()
_ROUNDING_FORMAT = re.compile(r"%%|(%(?:\([^)]*\))?)[#0 +-]*\d*(?:\.\d+)?[efg]", re.IGNORECASE)
_STEP_KEYS = ("step", "global_step", "iteration", "epoch")
_RECORD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class _Kind(NamedTuple):
    """A value of a monitored key, as an example of its kind of message."""

    source: Source
    message: str
    number: str


def _connect(tracker: AttachedTracker, logger: logging.Logger, pattern: Any = _ANY_FORM) -> None:
    compiled = None if pattern is None or pattern is _ANY_FORM else as_pattern(pattern)
    messages = _Messages()

    def in_message(record: logging.LogRecord) -> dict[str, Any]:
        if compiled is not None:
            return {name: as_number(number) for name, number in captured(compiled, _unrounded_message(record))}
        return {} if pattern is None else messages.values_in(_unrounded_message(record), tracker.thinning.monitored)

    def read(source: logging.Logger, record: logging.LogRecord) -> Logged | None:
        return _read(record, in_message(record)) if record.name != "resultbus" and _reaches(source, logger) else None

    def require_heard(key: str) -> None:
        if key in messages.refusals:
            raise MissingMetricError(messages.refusals[key])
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


class _Messages:
    """Reads the messages of one logger, and keeps a monitored key to one series of them.

    A message of another kind with that name is passed over, unless it is the second in a row: then the script has gone
    on to that kind. Kinds that alternate are two series, and the next question about the key raises.
    """

    def __init__(self) -> None:
        self.refusals: dict[str, str] = {}
        self._followed: dict[str, _Kind] = {}
        self._others: dict[str, _Kind] = {}
        self._latest: dict[str, _Kind] = {}

    def values_in(self, message: str, monitored: Collection[str]) -> dict[str, Any]:
        """A message that has ``key=value`` is taken at its word. Any other, and a step, are read as if printed."""
        message = message.replace("\0", "")
        values: dict[str, Any] = {key: as_number(number) for key, number in assignments(message)}
        is_explicit = bool(values)
        shape, numbers = read_line(*split_line(message))
        wanted = [Wanted(key) for key in monitored]
        found: dict[str, float] = {}
        for value in shape.values:
            number, source = numbers[value.at], Source(value, shape)
            if (amount := value.amount(number)) is None:
                continue
            its_word = value.name.rpartition(" ")[2]
            fit = best_fit(wanted, source)
            if key := fit.key if fit else its_word if value.mark == "=" and its_word in monitored else None:
                values.pop(key, None)
                if self._counts(key, _Kind(source, message[:EXAMPLE_LENGTH], number)):
                    found[key] = amount
            # Without a mark, `took 3.5 s` would be a metric. But a misspelt monitor has to be found out.
            elif not is_explicit and (value.mark or any(resembles(value.labelled, each) for each in monitored)):
                values.setdefault(value.labelled, amount)
        values |= found
        counts = {count.counter: as_number(numbers[count.at]) for count in reversed(shape.counts)}
        counts = {counter: count for counter, count in counts.items() if count is not None}
        has_step = any(key.lower() in _STEP_KEYS for key in values)
        return values if has_step or not values else counts | values

    def _counts(self, key: str, kind: _Kind) -> bool:
        followed, other, latest = self._followed.setdefault(key, kind), self._others.get(key), self._latest.get(key)
        if key in self.refusals:
            return False
        is_followed = followed.source.is_like(kind.source)
        if not is_followed and latest and is_echo(kind.number, latest.number):
            return False
        self._latest[key] = kind
        if is_followed:
            return True
        self._others[key] = kind
        if other is None or latest is None or not other.source.is_like(kind.source):
            return False
        if latest is other:
            self._followed[key], self._others[key] = kind, followed
            return True
        examples = [(each.source, repr(each.message)) for each in (followed, kind)]
        self.refusals[key] = f"{several_series(key, examples)}or give `attach` a `pattern`"
        return False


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
