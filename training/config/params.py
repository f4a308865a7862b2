"""Validating the user's own settings with their pydantic model or dataclass."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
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
from pydantic_core import ErrorDetails, PydanticUndefined

from ...trackers.common.errors import ConfigError, closest, did_you_mean, located
from ...trackers.common.settings import as_list, check_names, config_error

T = TypeVar("T")

_LIST_ERRORS = ("list_type", "tuple_type", "set_type", "frozen_set_type")
_UNKNOWN_NAME_ERRORS = ("extra_forbidden", "unexpected_keyword_argument")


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
            raise ConfigError(
                f"{info.field_name!r} has {len(values)} value{'s' * (len(values) != 1)} but {other!r} has {count}; "
                f"give a single value, or a list of {count}"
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


def validated(cls: type[T], data: Mapping[Any, Any]) -> T:
    """`data` as an instance of `cls`. Raises :class:`ConfigError`.

    A single item will do for a list. An unknown key is an error, unless the model says what to do with `extra` ones.
    """
    value = validated_by(adapter_for(require_settings_class(cls)), dict(data))
    _refuse_ignored_keys(data, value)
    return value


def validated_by(adapter: TypeAdapter[T], data: object) -> T:
    """Like :func:`validated`, for any type."""
    wrapped: set[tuple[int | str, ...]] = set()
    while True:
        try:
            return adapter.validate_python(data)
        except ValidationError as error:
            singles = [found for found in error.errors() if _is_single_item(found, wrapped)]
            if not singles:
                raise _explained(error, adapter) from None
        for single in singles:
            wrapped.add(single["loc"])
            data = _with_list_at(data, single["loc"], single["input"])


def _is_single_item(error: ErrorDetails, wrapped: set[tuple[int | str, ...]]) -> bool:
    place = error["loc"]
    is_new = not any(place[: len(done)] == done and set(place[len(done) :]) <= {0} for done in wrapped)
    return error["type"] in _LIST_ERRORS and error["input"] is not None and is_new


def _with_list_at(node: Any, place: tuple[int | str, ...], item: object) -> Any:
    if not place:
        return [item] if node is item else node
    step, rest = place[0], place[1:]
    if isinstance(node, Mapping) and step in node:
        section = cast("Mapping[Any, Any]", node)
        return {**section, step: _with_list_at(section[step], rest, item)}
    if isinstance(node, list) and isinstance(step, int):
        return [_with_list_at(old, rest, item) if n == step else old for n, old in enumerate(cast("list[Any]", node))]
    return _with_list_at(node, rest, item)  # The step names a member of a union.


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
            for typo in closest(str(name), strangers, 1, cutoff=0.6):
                return ConfigError(f"unknown setting {typo!r}; did you mean {name!r}?", *above, typo)
    return config_error(error)


def _field_names(schema: Any, seen: set[int]) -> Iterator[str]:
    """Those of every model and dataclass in a schema of pydantic's."""
    if id(schema) in seen or not isinstance(schema, dict | list | tuple):
        return
    node = cast("Any", schema)
    seen.add(id(node))
    if isinstance(schema, dict) and is_settings_class(node.get("cls")):
        yield from _accepted_keys(node["cls"])
    for inner in node.values() if isinstance(schema, dict) else node:
        yield from _field_names(inner, seen)


def _accepted_keys(cls: Any) -> dict[str, str]:
    """Each key that fills a field of `cls`, with that field's name."""
    fields: Mapping[str, Any] = getattr(cls, "__pydantic_fields__", None) or {
        name: field.default for name, field in cls.__dataclass_fields__.items() if field.init
    }
    settings, keys = _settings_of(cls), dict[str, str]()
    for name, field in fields.items():
        alias = getattr(field, "validation_alias", None) or getattr(field, "alias", None)
        for choice in alias.choices if isinstance(alias, AliasChoices) else as_list(alias and [alias]):
            keys[str(choice.path[0] if isinstance(choice, AliasPath) else choice)] = name
        if alias is None or settings.get("populate_by_name") or settings.get("validate_by_name"):
            keys[name] = name
    return keys


def _settings_of(cls: type) -> Mapping[str, Any]:
    return getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})


def _refuse_ignored_keys(given: Any, value: Any) -> None:
    """By default pydantic passes over a key that it does not know, and a misspelt `lr` would train with the default."""
    inner: list[tuple[Any, Any, Any]] = []
    if isinstance(value, list | tuple):
        inner = [(n, *pair) for n, pair in enumerate(zip(as_list(given), cast("list[Any]", value), strict=False))]
    elif isinstance(given, Mapping):
        settings, cls = cast("Mapping[Any, Any]", given), cast("Any", type(value))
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
