"""The JSON Schema of a config, made from the models and the constructors that validate it."""

import inspect
from typing import Any, cast

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from ...common.plain import to_plain
from ...common.settings.classes import signature_of
from ...common.settings.resolver import Resolver
from ...listeners.selection import MetricSelection
from ...policies.base import Stopper
from ...policies.config import CheckpointConfig, ConfigModel, RecoverConfig
from ...policies.keepers import keeper_resolver
from ...policies.schedules import schedule_resolver
from ...policies.stoppers.combined import stopper_resolver
from ...trackers.factory import tracker_resolver
from .models import MirrorConfig, RunConfig
from .params import adapter_for

Schema = dict[str, Any]

RESOLVERS: tuple[Resolver[Any], ...] = (tracker_resolver, stopper_resolver, schedule_resolver, keeper_resolver)
_MODE: Schema = {"enum": ["min", "max", "decrease", "increase"]}
_SMOOTH: Schema = {
    "type": "object",
    "properties": {"median": {"type": "integer"}, "mean": {"type": "integer"}, "ema": {"type": "number"}},
    "additionalProperties": False,
    "maxProperties": 1,
}


def json_schema(params: type | None = None) -> Schema:
    """The JSON Schema of a config, for editors. With the user's model, it covers `params` too."""
    selection = _settings_of(MetricSelection)
    selection["properties"] |= {"mode": _MODE, "smooth": _SMOOTH}
    definitions: Schema = {"monitor": {"anyOf": [{"type": "string"}, selection]}}
    for resolver in RESOLVERS:
        definitions[resolver.kind] = _entry_of(resolver)
    checkpoints = _fields_of(CheckpointConfig, save=_list_of("schedule"), keep=_list_of("keeper"))
    of_params: Schema = {"type": ["object", "null"]}
    if params is not None:
        of_params = adapter_for(params).json_schema(schema_generator=_AsPeopleWriteIt)
        definitions |= of_params.pop("$defs", {})
    schema = _fields_of(
        RunConfig,
        trackers=_list_of("tracker"),
        monitor=_or_null(_reference("monitor")),
        stop=_list_of("stopper"),
        alert=_list_of("stopper"),
        checkpoints={"anyOf": [{"type": ["boolean", "null"]}, checkpoints]},
        recover={
            "anyOf": [
                {"type": "null"},
                {"const": False},
                _fields_of(RecoverConfig, when=_list_of("stopper")) | {"required": ["when"]},
            ]
        },
        mirror={
            "anyOf": [{"type": ["string", "null"]}, {"const": False}, _fields_of(MirrorConfig) | {"required": ["url"]}]
        },
        params=of_params,
    )
    return {"$schema": GenerateJsonSchema.schema_dialect, "title": "A resultbus config", **schema, "$defs": definitions}


class _AsPeopleWriteIt(GenerateJsonSchema):
    """The user's model as a run reads it: a single item will do for a list, and an unknown key will not."""

    def list_schema(self, schema: Any) -> Schema:
        of_list = super().list_schema(schema)
        return {"anyOf": [of_list["items"], of_list]}

    def model_schema(self, schema: Any) -> Schema:
        is_open = schema["cls"].model_config.get("extra") is not None or schema.get("root_model")
        return ({} if is_open else {"additionalProperties": False}) | super().model_schema(schema)

    def dataclass_schema(self, schema: Any) -> Schema:
        return {"additionalProperties": False} | super().dataclass_schema(schema)

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        return {}


def _fields_of(model: type[ConfigModel], **given: Schema) -> Schema:
    properties: dict[str, Schema] = {}
    for name, field in model.model_fields.items():
        schema = given.get(name) or _schema_of(field.rebuild_annotation())
        default = {} if name == "checkpoints" or field.is_required() else _default(field.default)
        properties[name] = {**schema, **default, "description": field.description}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _entry_of(resolver: Resolver[Any]) -> Schema:
    """A name, or a mapping. With `if` and `then`, an editor speaks only of the settings of the type that is named."""
    classes = resolver.by_name()
    names: Schema = {"enum": sorted({*classes, *resolver.plugin_names()})}
    by_type = [
        {"if": {"properties": {"type": {"const": name}}, "required": ["type"]}, "then": _entry_settings(resolver, cls)}
        for name, cls in classes.items()
    ]
    mapping = {
        "type": "object",
        "properties": {"type": names, "classpath": {"type": "string"}},
        "oneOf": [{"required": ["type"]}, {"required": ["classpath"]}],
        "allOf": by_type,
    }
    return {"if": {"type": "string"}, "then": names, "else": mapping}


def _entry_settings(resolver: Resolver[Any], cls: Any) -> Schema:
    schema = _settings_of(cls)
    properties = schema["properties"]
    if "metric_selection" in signature_of(cls).parameters:
        properties |= {"monitor": _reference("monitor"), "mode": _MODE}
    if members := getattr(cls, "members_setting", None):
        properties[members] = _list_of(resolver.kind)
    if issubclass(cls, Stopper) and "signals" in properties:
        properties["signals"] |= _schema_of(str | int | list[str | int])
    properties["type"] = {}
    return schema


def _settings_of(cls: type) -> Schema:
    supplied = ("result_tracker", "metric_selection", "clock")
    parameters = {name: p for name, p in signature_of(cls).parameters.items() if name not in supplied}
    return {
        "type": "object",
        "description": " ".join(str(inspect.getdoc(cls)).split("\n\n")[0].split()),
        "properties": {name: _schema_of(p.annotation) | _default(p.default) for name, p in parameters.items()},
        "required": [name for name, p in parameters.items() if p.default is p.empty],
        "additionalProperties": False,
    }


def _schema_of(annotation: Any) -> Schema:
    return _with_standard_bounds(TypeAdapter(annotation).json_schema())


def _with_standard_bounds(node: Any) -> Any:
    """Behind a validator, pydantic leaves a bound under its own name."""
    names = {"ge": "minimum", "le": "maximum"}
    if isinstance(node, dict):
        return {names.get(key, key): _with_standard_bounds(item) for key, item in cast("Schema", node).items()}
    return [_with_standard_bounds(item) for item in cast("list[Any]", node)] if isinstance(node, list) else node


def _default(value: object) -> Schema:
    return {} if value is inspect.Parameter.empty or value is None else {"default": to_plain(value)}


def _reference(kind: str) -> Schema:
    return {"$ref": f"#/$defs/{kind}"}


def _or_null(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "null"}]}


def _list_of(kind: str) -> Schema:
    return {"if": {"type": ["array", "null"]}, "then": {"items": _reference(kind)}, "else": _reference(kind)}
