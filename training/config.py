"""The settings of a run."""

from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainValidator, ValidationError, model_validator

from ..listeners.selection import MetricSelection
from ..trackers.base import ResultTracker
from ..trackers.common.errors import ConfigError
from ..trackers.common.settings import Count, Name, PathSetting, PathTemplate, Text, as_list, check_names, config_error
from ..trackers.values import to_plain
from .store import Checkpoint

Entries = Annotated[list[Any], BeforeValidator(as_list)]
# In YAML, a heading with nothing under it is null.
_OR_EMPTY = BeforeValidator(lambda value: {} if value is None else value)


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, data: object) -> object:
        if isinstance(data, cls):
            return data
        if not isinstance(data, Mapping):
            raise ConfigError(f"expected a mapping of settings ({', '.join(cls.model_fields)}), got {data!r}")
        settings = dict(cast("Mapping[object, object]", data))
        check_names(settings, cls.model_fields)
        return settings


class CheckpointConfig(_Section):
    """When to save and what to keep. Each list is a union; None stands for the default."""

    save: Entries | None = None
    """Schedules. The default saves on the best and every ten minutes."""
    keep: Entries | None = None
    """Keepers. The default keeps the best and the last."""
    pending: Count = 0
    """How many of the newest checkpoints without a score are kept too, for an evaluator that lags."""


def _read_checkpoints(value: object) -> CheckpointConfig | Literal[False]:
    # YAML 1.2 reads `no` and `off` as text.
    word = str(value).lower() if value is None or isinstance(value, bool | str) else None
    if word in ("false", "no", "off"):
        return False
    return CheckpointConfig.model_validate({} if word in ("none", "true", "yes", "on") else value)


def _read_monitor(value: Any) -> MetricSelection | None:
    return None if value is None else MetricSelection.of(value)


def _path_of_checkpoint(value: object) -> object:
    return value.path if isinstance(value, Checkpoint) else value


def _read_item_names(value: object) -> list[object] | None:
    if value is not None and not as_list(value):
        raise ConfigError("names no item; leave it out to load all of them")
    return None if value is None else as_list(value)


class RunConfig(_Section):
    """Everything that `start` needs. docs/runs.md describes each key.

    An entry of `trackers`, `stop`, `save` or `keep` is a name, a mapping with ``type`` or ``classpath`` and settings,
    or a ready-made object. `start` checks these entries when it builds them.
    """

    dir: PathTemplate = Path("runs/run_<autoindex>")
    name: Name | None = None
    tags: Annotated[dict[Name, Text], _OR_EMPTY] = {}
    trackers: Entries = ["console"]
    monitor: Annotated[MetricSelection | None, PlainValidator(_read_monitor)] = None
    stop: Entries = []
    checkpoints: Annotated[CheckpointConfig | Literal[False], PlainValidator(_read_checkpoints)] = CheckpointConfig()
    distributed: bool = True
    resume: bool = False
    from_checkpoint: Annotated[PathSetting | None, BeforeValidator(_path_of_checkpoint)] = None
    resume_items: Annotated[list[Name] | None, BeforeValidator(_read_item_names)] = None
    params: Annotated[dict[Any, Any], _OR_EMPTY] = {}

    @model_validator(mode="after")
    def _check_resume_items(self) -> "RunConfig":
        if self.resume_items is not None and not self.resume and self.from_checkpoint is None:
            raise ConfigError("limits what is loaded, so it needs `from_checkpoint` or `resume`", "resume_items")
        return self


def validate(data: object) -> RunConfig:
    """`data` as a config, or one :class:`ConfigError` that names the place."""
    try:
        return RunConfig.model_validate(data)
    except ValidationError as error:
        raise config_error(error) from None


def as_settings(value: Any) -> Any:
    """A config, or a part of one, as nested dicts and lists. Ready-made objects stay as they are."""
    if isinstance(value, _Section):
        return {name: as_settings(item) for name, item in value if item is not None}
    return value.settings() if isinstance(value, MetricSelection) else value


def as_record(config: RunConfig) -> dict[str, Any]:
    """The config as plain data for the run folder: no secrets, and a class path for each ready-made object."""
    settings = as_settings(config)
    params = settings.pop("params")
    return to_plain(_described(settings) | {"params": params})


def _described(value: Any) -> Any:
    value = as_settings(value)
    if isinstance(value, Mapping):
        settings = {key: _described(item) for key, item in cast("Mapping[Any, Any]", value).items()}
        is_class = isinstance(cast("Mapping[Any, Any]", value).get("type"), type)
        return settings.pop("type") | settings if is_class else settings
    if isinstance(value, list | tuple | range):
        return [_described(item) for item in cast("list[Any]", value)]
    if isinstance(value, timedelta):
        return value.total_seconds()
    if callable(value) or isinstance(value, ResultTracker):
        named = value if hasattr(value, "__qualname__") and hasattr(value, "__module__") else type(value)
        return {"classpath": f"{named.__module__}.{named.__qualname__}"}
    return value
