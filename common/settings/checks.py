"""Checking constructor arguments against their annotations, so that Python and config files get the same errors."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, ParamSpec, TypeVar, cast

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    PlainValidator,
    ValidationError,
    create_model,
)

from ..durations import to_seconds
from ..errors import ConfigError, did_you_mean, unknown
from ..secrets import HIDDEN, is_secret

P = ParamSpec("P")
T = TypeVar("T")

AUTOINDEX = "<autoindex>"

_checked_functions: set[object] = set()


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ConfigError(f"expected a number, got {value}")
    return value


def as_list(value: object) -> list[Any]:
    """`value` as a list: a single item stands for a list of one, and None for an empty one."""
    if value is None:
        return []
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return list(cast("Iterable[Any]", value))
    return [value]


def _as_path_template(value: Any) -> Path:
    # pathlib would quietly make a local folder "s3:" of it.
    if re.match(r"[A-Za-z][\w+.-]+:/", str(value)):
        advice = "; a run's `mirror` copies it to a bucket" if str(value).startswith(("s3:", "gs:", "az:")) else ""
        raise ConfigError(f"expected a local path, got the URI {str(value)!r}{advice}")
    try:
        path = Path(value).expanduser()
    except (TypeError, RuntimeError):
        raise ConfigError(f"expected a path, got {value!r}") from None
    if value == "" or "\0" in str(path):
        raise ConfigError(f"expected a path, got {value!r}")
    return path


def _as_path(value: Any) -> Path:
    path = _as_path_template(value)
    if AUTOINDEX in str(path):
        raise ConfigError(f"{AUTOINDEX} works only in a run's `dir`; leave this out to write into that folder")
    return path


def _as_text(value: object) -> object:
    """YAML and TOML read ``name: 2024`` or ``name: 2024-05-01`` as something else than the text that was meant."""
    return str(value) if isinstance(value, int | float) or hasattr(value, "isoformat") else value


class _Seconds(float):
    """A cadence that has been read. A bare float from a user could mean steps or seconds."""


def _read_cadence(value: object) -> int | float:
    """A count of steps as an int, or a duration as seconds in a float."""
    if isinstance(value, _Seconds):
        return value
    if isinstance(value, bool | float):
        raise ConfigError(f"expected a whole number of steps, or a duration such as '30s', got {value!r}")
    if isinstance(value, int) or (isinstance(value, str) and value.strip().isdecimal()):
        if int(value) < 1:
            raise ConfigError(f"expected at least 1 step, got {value}")
        return int(value)
    return _Seconds(to_seconds(value))


def _list_of(item: Any) -> GetPydanticSchema:
    as_given = BeforeValidator(as_list, json_schema_input_type=item | list[item])
    return GetPydanticSchema(lambda _, build: build(Annotated[list[item], as_given]))


def some_items(names: list[str]) -> list[str]:
    """Refuse an empty list of a checkpoint's items."""
    if not names:
        raise ConfigError("names no item; leave it out for all of them")
    return names


def read_by(reader: Callable[[Any], object], written_as: Any) -> PlainValidator:
    """Marks a setting that `reader` checks and converts. `written_as` is its type in a file, for the schema."""
    return PlainValidator(reader, json_schema_input_type=written_as)


Step = Annotated[int, BeforeValidator(_not_bool)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_not_bool)]
PositiveCount = Annotated[int, Field(ge=1), BeforeValidator(_not_bool)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_bool)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_bool)]
Text = Annotated[str, BeforeValidator(_as_text, json_schema_input_type=str | float)]
Name = Annotated[str, Field(min_length=1), BeforeValidator(_as_text, json_schema_input_type=str | float)]
PathTemplate = Annotated[str | Path, read_by(_as_path_template, str)]
PathSetting = Annotated[str | Path, read_by(_as_path, str)]
WrittenDuration = str | float | dict[str, float]
Duration = Annotated[float | str | timedelta | Mapping[str, float], read_by(to_seconds, WrittenDuration)]
DurationOrZero = Annotated[
    float | str | timedelta | Mapping[str, float],
    read_by(functools.partial(to_seconds, may_be_zero=True), WrittenDuration),
]
Cadence = Annotated[Any, read_by(_read_cadence, int | str | dict[str, float])]
Steps = Annotated[Step | Iterable[Step], _list_of(Step)]
Texts = Annotated[Text | Iterable[Text], _list_of(Text)]
ItemNames = Annotated[Name | Iterable[Name], _list_of(Name), AfterValidator(some_items)]


def config_error(error: ValidationError) -> ConfigError:
    """The first problem that pydantic found, in our words."""
    first = error.errors()[0]
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, ConfigError):
        return ConfigError(cause.problem, *first["loc"], *cause.place)
    if first["type"] == "missing":
        return ConfigError("missing", *first["loc"])
    if isinstance(cause, Exception):  # A validator of the user's own has said it all.
        return ConfigError(str(cause) or type(cause).__name__, *first["loc"])
    problem = first["msg"].removeprefix("Input ")
    choices = re.findall(r"'([^']*)'", str(first.get("ctx", {}).get("expected", "")))
    given = HIDDEN if is_secret("/".join(map(str, first["loc"])), first["input"]) else first["input"]
    got = f"got {given!r}{did_you_mean(given, choices)}"
    return ConfigError(f"{problem[0].lower()}{problem[1:]}, {got}", *first["loc"])


def first_problem(error: ValidationError) -> str:
    """The place and the first fault that pydantic has found in a stored file."""
    first = error.errors()[0]
    return ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))


def check_names(given: Iterable[object], valid: Iterable[str]) -> None:
    """Refuse a setting that is not among the `valid` ones, and name the nearest that is."""
    valid = list(valid)
    for name in given:
        if name not in valid:
            raise ConfigError(unknown("setting", name, valid), str(name))


def checked(function: Callable[P, T]) -> Callable[P, T]:
    """Validate and convert a function's annotated arguments on each call; a bad one raises :class:`ConfigError`."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:
            return function(*args, **kwargs)  # Python's own error names the function, and any keyword that is unknown.
        bound.arguments.update(check_arguments(call, bound.arguments))
        return function(*bound.args, **bound.kwargs)

    _checked_functions.add(call)
    return call


def check_arguments(function: Callable[..., object], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that a :func:`checked` function would get, without calling it. For another function, nothing."""
    if function not in _checked_functions:
        return {}
    try:
        valid = _model_of(function).model_validate(arguments)
    except ValidationError as error:
        raise config_error(error) from None
    return {name: getattr(valid, name) for name in valid.model_fields_set}


@functools.cache  # Built on first use: it takes milliseconds, and most programs use few of the classes.
def _model_of(function: Callable[..., object]) -> type[BaseModel]:
    fields: dict[str, Any] = {
        name: (parameter.annotation, None)
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.annotation is not parameter.empty
    }
    return create_model(function.__qualname__, __config__=ConfigDict(arbitrary_types_allowed=True), **fields)
