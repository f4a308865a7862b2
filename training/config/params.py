"""Validating the user's own settings with their pydantic model or dataclass."""

import dataclasses
import inspect
import typing
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar, cast

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    PydanticSchemaGenerationError,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails, PydanticUndefined

from ...common.errors import ConfigError, closest, did_you_mean, located
from ...common.plain import fields_of
from ...common.settings.checks import as_list, check_names, config_error
from ...common.settings.masked import refuse_masked
from ...common.text import counted
from .files import check_finite

T = TypeVar("T")
Place = tuple[int | str, ...]

_LIST_ERRORS = ("list_type", "tuple_type", "set_type", "frozen_set_type")
_UNKNOWN_NAME_ERRORS = ("extra_forbidden", "unexpected_keyword_argument")


def validated(cls: type[T], data: Mapping[Any, Any]) -> T:
    """`data` as an instance of `cls`. Raises :class:`ConfigError`.

    A single item will do for a list, and a whole number for text. An unknown key is an error, unless the model says
    what to do with `extra` ones.
    """
    check_finite(data)
    refuse_masked(data)
    data = _over_defaults(require_settings_class(cls), data)
    value = validated_by(adapter_for(cls), data)
    _refuse_ignored_keys(data, value)
    return value


def validated_by(adapter: TypeAdapter[T], data: object) -> T:
    """Like :func:`validated`, for any type."""
    mended: set[tuple[str, Place]] = set()
    while True:
        try:
            return adapter.validate_python(data)
        except ValidationError as error:
            mendable = [found for found in error.errors() if _is_mendable(found, mended)]
            if not mendable:
                raise _explained(error, adapter) from None
        for found in mendable:
            mended.add((found["type"], found["loc"]))
            meant = [found["input"]] if found["type"] in _LIST_ERRORS else str(found["input"])
            data = _replaced(data, found["loc"], found["input"], meant)


def one_per(other: str, default: Any = PydanticUndefined) -> Any:
    """A list field that has one value for each item of the field `other`, which must be declared before it.

    ``lr: list[float] = one_per("optimizers", 1e-3)`` repeats a single value, and refuses a list of another length.
    """

    def match(value: object, validate: ValidatorFunctionWrapHandler, info: ValidationInfo) -> object:
        if other not in info.data:
            raise ConfigError(f"is given per item of {other!r}, which must be a field that is declared before it")
        count = len(info.data[other])
        if not isinstance(value, list | tuple):
            return validate([value] * count)
        try:
            values = validate(value)
        except ValidationError as error:
            try:  # The single value may be a list itself, as Adam's betas are.
                return validate([value] * count)
            except ValidationError:
                raise error from None
        if len(values) != count:
            given = counted(len(values), "value")
            raise ConfigError(
                f"{info.field_name!r} has {given} but {other!r} has {count}; give a single value, or a list of {count}"
            )
        return values

    field: Any = Field(default, validate_default=True, description=f"One value, or one per item of `{other}`.")
    field.metadata.append(WrapValidator(match))
    return field


def is_settings_class(cls: object) -> bool:
    """Whether `cls` is a pydantic model or a dataclass."""
    return inspect.isclass(cls) and (BaseModel in cls.__mro__ or dataclasses.is_dataclass(cls))


def require_settings_class(cls: type[T]) -> type[T]:
    """`cls`, if it is a pydantic model or a dataclass."""
    if not is_settings_class(cls):
        raise ConfigError(f"expected a pydantic model or a dataclass to validate with, got {cls!r}")
    return cls


def adapter_for(annotation: Any) -> TypeAdapter[Any]:
    """Validates `annotation`. For a class that pydantic does not know, it checks that a value is an instance."""
    try:
        return TypeAdapter(annotation)
    except PydanticSchemaGenerationError:
        # A dataclass takes no config, so it is wrapped in a type that does.
        wrapped = cast("Any", annotation | None)
        return TypeAdapter[Any](wrapped, config=ConfigDict(arbitrary_types_allowed=True))


def _accepted_keys(cls: Any) -> dict[str, str]:
    """Each key that fills a field of `cls`, with that field's name."""
    settings = _settings_of(cls)
    keys: dict[str, str] = {}
    for name, field in _fields(cls).items():
        alias = field.validation_alias or field.alias
        if alias:
            for choice in alias.choices if isinstance(alias, AliasChoices) else [alias]:
                keys[str(choice.path[0] if isinstance(choice, AliasPath) else choice)] = name
        if alias is None or settings.get("populate_by_name") or settings.get("validate_by_name"):
            keys[name] = name
    return keys


def _over_defaults(cls: Any, given: Mapping[Any, Any]) -> dict[Any, Any]:
    """`given` as a layer over the defaults of `cls`: what it leaves out of a nested model or a list stays as it is.

    A key in lower case, as all from the environment are, finds its field in any case.
    """
    keys = _accepted_keys(cls)
    fields = _fields(cls)
    fitted: dict[Any, Any] = {}
    by_lower_case = {key.lower(): key for key in keys if key not in given}
    for key, value in given.items():
        meant: Any = key if key in keys else by_lower_case.get(key, key)
        is_nested = meant in keys and isinstance(value, Mapping)
        fitted[meant] = _over_default(fields[keys[meant]], cast("Mapping[Any, Any]", value)) if is_nested else value
    return fitted


def _refuse_ignored_keys(given: Any, value: Any) -> None:
    """By default pydantic passes over a key that it does not know, and a misspelt `lr` would train with the default."""
    inner: list[tuple[Any, Any, Any]] = []
    if isinstance(value, list | tuple):
        inner = [(n, *pair) for n, pair in enumerate(zip(as_list(given), cast("list[Any]", value), strict=False))]
    elif isinstance(given, Mapping):
        settings = cast("Mapping[Any, Any]", given)
        cls = cast("Any", type(value))
        if isinstance(value, dict):
            inner = [(key, item, cast("Any", value).get(key)) for key, item in settings.items()]
        elif getattr(cls, "__pydantic_root_model__", False):
            _refuse_ignored_keys(given, value.root)
        elif is_settings_class(cls):
            keys = _accepted_keys(cls)
            if _settings_of(cls).get("extra") is None:
                check_names(settings, keys)
            inner = [(key, item, getattr(value, keys[key], None)) for key, item in settings.items() if key in keys]
    for key, its_given, its_value in inner:
        with located(key):
            _refuse_ignored_keys(its_given, its_value)


def _over_default(field: FieldInfo, given: Mapping[Any, Any]) -> object:
    default: Any = None
    with suppress(TypeError, ValueError):  # A factory may need the other fields.
        default = field.get_default(call_default_factory=True)
    # An override such as `sizes.0=3`, where no file gave the list.
    if isinstance(default, list | tuple) and given and all(str(key).isdecimal() for key in given):
        by_index = dict(enumerate(cast("list[Any]", default))) | {int(key): item for key, item in given.items()}
        return [item for _, item in sorted(by_index.items())] if max(by_index) < len(by_index) else given
    models: list[Any] = [
        cls for cls in (field.annotation, *typing.get_args(field.annotation)) if is_settings_class(cls)
    ]
    if len(models) != 1 or typing.get_origin(field.annotation) in (dict, list, tuple, Mapping):
        return given
    defaults = fields_of(default) if isinstance(default, models[0]) else None
    return (defaults or {}) | _over_defaults(models[0], given)


def _fields(cls: Any) -> Mapping[str, FieldInfo]:
    if issubclass(cls, BaseModel):
        return cls.model_fields
    hints: dict[str, Any] = {}
    with suppress(Exception):  # A name may be defined only inside a function.
        hints = typing.get_type_hints(cls, include_extras=True)
    fields = (field for field in dataclasses.fields(cls) if field.init)
    return {field.name: FieldInfo.from_annotated_attribute(hints.get(field.name, Any), field) for field in fields}


def _settings_of(cls: type) -> Mapping[str, Any]:
    return getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})


def _is_mendable(error: ErrorDetails, mended: set[tuple[str, Place]]) -> bool:
    """Each place is mended once, or a type that contains itself would be wrapped in lists for ever."""
    kind = error["type"]
    for mended_kind, place in mended:
        is_same_place = error["loc"][: len(place)] == place and set(error["loc"][len(place) :]) <= {0}
        if kind == mended_kind and is_same_place:
            return False
    given = error["input"]
    return (kind in _LIST_ERRORS and given is not None) or (kind == "string_type" and type(given) is int)


def _replaced(node: Any, place: Place, old: object, new: object) -> Any:
    if not place:
        return new if node is old else node
    step, rest = place[0], place[1:]
    if isinstance(node, Mapping) and step in node:
        section = cast("Mapping[Any, Any]", node)
        return {**section, step: _replaced(section[step], rest, old, new)}
    if isinstance(node, list) and isinstance(step, int):
        items = enumerate(cast("list[Any]", node))
        return [_replaced(item, rest, old, new) if index == step else item for index, item in items]
    return _replaced(node, rest, old, new)  # The step names a member of a union.


def _explained(error: ValidationError, adapter: TypeAdapter[Any]) -> ConfigError:
    """A misspelt key is the cause, if there is one, though pydantic may first say that the right one is missing."""
    names = set(_field_names(adapter.core_schema, set()))
    for found in error.errors():
        *above, name = found["loc"] or ("",)
        if found["type"] in _UNKNOWN_NAME_ERRORS:
            return ConfigError(f"unknown setting {name!r}{did_you_mean(name, names - {name})}", *found["loc"])
        given = getattr(found["input"], "kwargs", found["input"]) if found["type"] == "missing" else None
        if isinstance(given, Mapping):
            strangers = {str(key) for key in cast("Mapping[object, object]", given)} - names
            if typos := closest(str(name), strangers, 1, cutoff=0.6):
                return ConfigError(f"unknown setting {typos[0]!r}; did you mean {name!r}?", *above, typos[0])
    return config_error(error)


def _field_names(schema: Any, seen: set[int]) -> Iterator[str]:
    """The field names of every model and dataclass in a schema of pydantic's."""
    if id(schema) in seen or not isinstance(schema, dict | list | tuple):
        return
    node = cast("Any", schema)
    seen.add(id(node))
    if isinstance(schema, dict) and is_settings_class(node.get("cls")):
        yield from _accepted_keys(node["cls"])
    for inner in node.values() if isinstance(schema, dict) else node:
        yield from _field_names(inner, seen)
