"""Reading JSON Lines, a list of records such as Hugging Face's `log_history`, and Keras's and Sacred's lists."""

import heapq
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeGuard, cast

from ....common.settings.capture import MAX_DEPTH
from ....trackers.events import FrozenDict, MetricsLogged
from ....trackers.values import STEP_LIMIT, join_key
from ..base import MAX_LINE, LogError, Request
from .parser import (
    NO_VALUE,
    ROW,
    AmbiguousLogError,
    LineParser,
    Parser,
    Splits,
    as_date,
    as_step,
    split_among,
    step_column,
    time_column,
    unknown_step_column,
)

HISTORY_START = re.compile(r'"log_history"\s*:\s*\[')
COMMENTS = re.compile(r"(?:\s*(?:#|//|```).*\n){0,100}\s*")
"""What may stand above a document: comments, and the opening of a Markdown fence."""
_LIST_START = re.compile(COMMENTS.pattern + r"\[")
_STEPS_SUFFIX = "_T"
_BETWEEN_RECORDS = re.compile(r"[\s,]*")
_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"


class JSONLinesParser(LineParser):
    """A line that is no JSON object is reported and skipped, since scripts print other things into such files."""

    def __init__(self, path: Path, request: Request) -> None:
        super().__init__(path, request)
        self._records = Records(request)

    def parse(self, line: str, *, is_whole: bool) -> Iterator[MetricsLogged]:
        try:
            record = _loaded(line)
            if isinstance(record, dict):
                yield from self._records.read(cast("dict[str, Any]", record))
            elif line.strip():
                what = "is no JSON object, and is left out like any other such line" if is_whole else "is cut short"
                self._request.report_once(what, f"{self._path}: line {self.line_number} {what}")
        except AmbiguousLogError as error:
            raise LogError(f"line {self.line_number}: {error}") from None
        except (LogError, RecursionError) as error:
            self._refuse(f"line {self.line_number}: {error if isinstance(error, LogError) else _TOO_DEEP}")

    def pause(self, *, final: bool) -> Iterator[MetricsLogged]:
        yield from super().pause(final=final)
        if final:
            self._records.require_step_column()


class JSONListParser(Parser):
    """Reads one record at a time, so that the document never has to fit into memory."""

    def __init__(self, path: Path, request: Request) -> None:
        self._path = path
        self._request = request
        self._records = Records(request)
        self._text = ""
        self._has_begun = self._has_ended = False
        self._problem = ""

    def feed(self, text: str) -> Iterator[MetricsLogged]:
        self._text = "" if self._has_ended else self._text + text
        if not self._has_begun:
            start = _LIST_START.match(self._text) or HISTORY_START.search(self._text)
            if start:
                self._text = self._text[start.end() :]
                self._has_begun = True
        if self._has_begun and not self._has_ended:
            yield from self._read_records()
        if len(self._text) > MAX_LINE:
            raise LogError(f"has no whole record within {MAX_LINE:,} characters{self._problem}")

    def pause(self, *, final: bool) -> Iterator[MetricsLogged]:
        if final and not self._has_begun:
            raise LogError("is JSON, but neither JSON Lines, nor a list of records, nor has it a `log_history`")
        if final and not self._has_ended:
            raise LogError(f"is cut short or damaged after record {self._records.count}{self._problem}")
        if final:
            self._records.require_step_column()
        return iter(())

    def _read_records(self) -> Iterator[MetricsLogged]:
        decoder = json.JSONDecoder()
        text = self._text
        at = 0
        while True:
            at = cast("re.Match[str]", _BETWEEN_RECORDS.match(text, at)).end()
            if at == len(text) or text[at] == "]":
                break
            try:
                record, at = decoder.raw_decode(text, at)
                if not isinstance(record, dict):
                    raise LogError("is no JSON object")
                yield from self._records.read(cast("dict[str, Any]", record))
            except (LogError, RecursionError) as error:
                problem = error if isinstance(error, LogError) else _TOO_DEEP
                raise LogError(f"after record {self._records.count}: {problem}") from None
            except ValueError as error:  # The rest of it may be in the next piece.
                self._problem = f" ({getattr(error, 'msg', error)})"
                break
        self._text = text[at:]
        self._has_ended = text[at : at + 1] == "]"


class JSONColumnsParser(Parser):
    """No row is whole before the document is, so that is held in memory."""

    def __init__(self, path: Path, request: Request) -> None:
        self._path = path
        self._request = request
        self._text = ""

    def feed(self, text: str) -> Iterator[MetricsLogged]:
        self._text += text
        if len(self._text) > MAX_LINE:
            raise LogError(f"is one JSON object of more than {MAX_LINE:,} characters; write JSON Lines instead")
        return iter(())

    def pause(self, *, final: bool) -> Iterator[MetricsLogged]:
        if not self._text.strip():
            return
        try:
            document = json.loads(unwrapped(self._text))
        except (ValueError, RecursionError) as error:
            if final:
                raise LogError(
                    f"is cut short or damaged ({getattr(error, 'msg', 'it is nested too deeply')})"
                ) from None
            return
        if not is_columns(document):
            raise LogError("is one JSON object, but not one that has a list for each metric and nothing else")
        self._text = ""
        curves = list(_take_curves(document))
        columns = {name: column for name, column in document.items() if column}
        tables = [*curves, columns] if columns else curves
        yield from heapq.merge(*map(self._events, tables), key=lambda event: event.step)

    def _events(self, columns: dict[str, list[Any]]) -> Iterator[MetricsLogged]:
        records = Records(self._request)
        for row in self._rows(columns):
            yield from records.read(row)
        records.require_step_column()

    def _rows(self, columns: dict[str, list[Any]]) -> Iterator[dict[str, Any]]:
        chosen = self._request.step_column
        length = max(map(len, columns.values()), default=0)
        step = None if chosen == ROW else step_column(columns, chosen)
        for name in [name for name, column in columns.items() if len(column) < length]:
            # Keras does not store which epochs a `validation_freq` has left out.
            problem = f"{name!r} has {len(columns[name])} values in {length} rows, so its steps are not known"
            if step is not None and (name == step or name in self._request.keys):
                raise LogError(f"{problem}; --step-column {ROW} numbers them")
            if step is not None:
                del columns[name]
            if name in self._request.keys or not self._request.only:
                outcome = "they are numbered from 1" if step is None else "it is left out"
                self._request.report_once(("short", name), f"{self._path}: {problem}; {outcome}")
        for index in range(length):
            columns = {name: column for name, column in columns.items() if index < len(column)}
            yield {name: column[index] for name, column in columns.items()}


class Records:
    """Turns objects into events. One without a step has that of the one before, or if none has any, its number."""

    def __init__(self, request: Request) -> None:
        self.count = 0
        self._request = request
        self._step: int | None = None
        self._splits = Splits(request)
        self._axes: dict[str, str] = {}
        self._layouts: dict[tuple[str, ...], tuple[str | None, str | None]] = {}

    def read(self, record: dict[str, Any]) -> Iterator[MetricsLogged]:
        fields = dict(_flattened(record, None, depth=1))
        step_field, time_field = self._layout_of(tuple(fields))
        written = None if step_field is None else fields.pop(step_field)
        if step_field is not None and written is not None:
            is_exact = type(written) is int and abs(written) < STEP_LIMIT  # A float would round it.
            self._step = cast("int", written) if is_exact else as_step(_number(written), step_field, written)
        given = fields.get(time_field or "")
        time = as_date(_number(given) or given) if isinstance(given, str | int | float) else None
        if time is not None:
            del fields[time_field or ""]
            self._request.note_start(time)
        metrics: dict[str, float] = {}
        split = split_among(field for field in fields.values() if type(field) is str)
        for name, written in fields.items():
            value = _number(written)
            key = name if value is None or not name else self._splits.key(name, split)
            if value is None:
                if key in self._request.keys and str(written).strip().lower() not in NO_VALUE:
                    raise LogError(f"in {key!r}, {str(written)[:50]!r} is no number")
            elif key and self._request.needs(key):
                metrics[key] = value
                if step_field and key in self._request.keys and self._axes.setdefault(key, step_field) != step_field:
                    raise AmbiguousLogError(
                        f"{key!r} goes by {self._axes[key]!r} and by {step_field!r}; choose with --step-column"
                    )
        self.count += 1
        step = self.count if self._step is None else self._step
        if split:
            self._splits.note_row(split, step, metrics)
        if metrics:
            yield MetricsLogged(FrozenDict(metrics), step, time=time or 0.0)

    def require_step_column(self) -> None:
        chosen = self._request.step_column
        if chosen not in (None, ROW) and self._step is None:
            raise unknown_step_column(str(chosen), self._request.seen)

    def _layout_of(self, names: tuple[str, ...]) -> tuple[str | None, str | None]:
        if names not in self._layouts:
            if len(self._layouts) > 1000:
                self._layouts.clear()
            self._layouts[names] = step_column(names, self._request.step_column), time_column(names)
        return self._layouts[names]


def unwrapped(text: str) -> str:
    """`text` without the `COMMENTS` above it, and without the end of a fence below it."""
    text = COMMENTS.sub("", text, count=1)
    bare = text.rstrip()
    return bare.rstrip("`") if bare.endswith("`") else text


def is_columns(document: object) -> TypeGuard[dict[str, Any]]:
    """Whether it is an object that holds nothing but lists, or objects with the lists `steps` and `values`."""
    fields = cast("dict[str, object]", document).values() if isinstance(document, dict) else ()
    return bool(fields) and all(isinstance(field, list) or _is_curve(field) for field in fields)


def _is_curve(field: Any) -> bool:
    parts = cast("dict[str, object]", field) if isinstance(field, dict) else {}
    return isinstance(parts.get("steps"), list) and isinstance(parts.get("values"), list)


def _take_curves(document: dict[str, Any]) -> Iterator[dict[str, list[Any]]]:
    """Remove each metric that has steps of its own, and yield its columns. Sacred has them inside, or as `NAME_T`."""
    for name in list(document):
        if _is_curve(document.get(name)):
            curve = document.pop(name)
            times = curve.get("timestamps")
            in_utc = {"timestamp": [f"{time}Z" for time in cast("list[Any]", times)]} if isinstance(times, list) else {}
            yield {**in_utc, "step": curve["steps"], name: curve["values"]}
        elif name in document and isinstance(document.get(name + _STEPS_SUFFIX), list):
            # It stores one of NumPy's numbers as an object with the field `value`.
            values = [cast("Any", each).get("value") if isinstance(each, dict) else each for each in document.pop(name)]
            yield {"step": document.pop(name + _STEPS_SUFFIX), name: values}


def _loaded(line: str) -> object:
    """None if it is no JSON."""
    try:
        return json.loads(line)
    except ValueError:
        return None


def _flattened(record: dict[str, Any], prefix: str | None, depth: int) -> Iterator[tuple[str, object]]:
    if depth > MAX_DEPTH:
        raise LogError(_TOO_DEEP)
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(cast("dict[str, Any]", value), join_key(prefix, name), depth + 1)
        else:
            yield join_key(prefix, name), value


def _number(written: object) -> float | None:
    """Scripts also write numbers as text, to round them or to get NaN past a strict encoder."""
    try:
        return float(written) if isinstance(written, str | int | float) else None
    except (ValueError, OverflowError):
        return None
