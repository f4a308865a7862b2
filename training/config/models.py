"""The settings of a run."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, cast

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)

from ...common.errors import ConfigError, located
from ...common.plain import as_mapping, fields_of
from ...common.settings.capture import ConfigTracker
from ...common.settings.checks import (
    AUTOINDEX,
    Count,
    Duration,
    Name,
    PathTemplate,
    Text,
    as_list,
    check_names,
    config_error,
    read_by,
)
from ...listeners.selection import MetricSelection
from ...policies.build import build_policies
from ...policies.policy_set import CheckpointEntries, PolicySet
from ...trackers.base import ResultTracker
from ...trackers.mirror.client import PathOrUrl, checked_url, run_and_checkpoint
from ..checkpoints.store import Checkpoint
from .params import validated

FOLDER_NAME = "<name>"
Entries = Annotated[list[Any], BeforeValidator(as_list)]
# In YAML, a heading with nothing under it is null.
_OR_EMPTY = BeforeValidator(lambda value: {} if value is None else as_settings(value))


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

    save: Entries | None = Field(
        default=None, description="Schedules; any of them makes a save. Default: the best, and every 10m"
    )
    keep: Entries | None = Field(
        default=None, description="Keepers; what any of them wants stays. Default: the best and the last"
    )
    pending: Count = Field(
        default=0, description="Also keep this many of the newest checkpoints that have no score yet"
    )
    background: bool = Field(
        default=False, description="Write beside training. It costs one copy of the state in memory"
    )


def _read_mirror_url(value: object) -> str:
    url, checkpoint = run_and_checkpoint(checked_url(value))
    if checkpoint is not None:
        raise ConfigError(f"names a checkpoint; the run's copy is {url}")
    for placeholder in set(re.findall(r"<[^<>]*>", url)) - {FOLDER_NAME}:
        advice = f"put it in `dir`, and {FOLDER_NAME} here" if placeholder == AUTOINDEX else f"there is {FOLDER_NAME}"
        raise ConfigError(f"unknown placeholder {placeholder}; {advice}")
    return url


class MirrorConfig(_Section):
    """Where the run's copy in an object store is."""

    url: Annotated[str, read_by(_read_mirror_url, str)] = Field(
        description="`s3://`, `gs://` or `az://`. `<name>` stands for the run folder's name"
    )
    lease: Duration = Field(default=60.0, description="How long a job may be silent before another takes its run over")

    def url_for(self, folder: Path) -> str:
        """Internal. The URL for a run in `folder`. Raises `ConfigError`."""
        return checked_url(self.url.replace(FOLDER_NAME, folder.name))


def _read_mirror(value: object) -> MirrorConfig | None:
    if value is None or value is False:
        return None
    if isinstance(value, Mapping | MirrorConfig):
        return MirrorConfig.model_validate(value)
    return MirrorConfig(url=_read_mirror_url(value))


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


_Monitor = Annotated[MetricSelection | None, PlainValidator(_read_monitor)]
_Checkpoints = Annotated[CheckpointConfig | Literal[False], PlainValidator(_read_checkpoints)]
_CheckpointPath = Annotated[PathOrUrl | None, BeforeValidator(_path_of_checkpoint)]
_Mirror = Annotated[MirrorConfig | None, PlainValidator(_read_mirror)]
_ItemNames = Annotated[
    list[Name] | None, BeforeValidator(_read_item_names, json_schema_input_type=str | list[str] | None)
]


class RunConfig(_Section):
    """Everything that `start` needs. docs/reference.md lists each key.

    An entry of `trackers`, `stop`, `save` or `keep` is a name, a mapping with ``type`` or ``classpath`` and settings,
    or a ready-made object. `start` checks these entries when it builds them.
    """

    dir: PathTemplate = Field(
        default=Path("runs/run_<autoindex>"), description="The run folder, from the working directory"
    )
    name: Name | None = Field(
        default=None, description="Shown by the console and MLflow, which falls back to the folder's name"
    )
    tags: Annotated[dict[Name, Text], _OR_EMPTY] = Field(
        default={}, description="Text by name, for MLflow and the journal"
    )
    trackers: Entries = Field(default=["console"], description="The backends. The journal is always written")
    monitor: _Monitor = Field(default=None, description="The metric of each policy that names none of its own")
    stop: Entries = Field(default=[], description="Stoppers; any of them ends the loop")
    checkpoints: _Checkpoints = Field(default=CheckpointConfig(), description="When to save and what to keep, or false")
    distributed: bool = Field(default=True, description="Look for other ranks")
    mirror: _Mirror = Field(default=None, description="Keep a copy of the run in an object store. A URL alone will do")
    system_metrics: Duration | None = Field(
        default=None, description="Log the use of CPU, memory, disk and GPU this often, under `system/`"
    )
    report_to_ray: bool = Field(
        default=False, description="Inside Ray Tune or Train, report each evaluation and its checkpoint to Ray"
    )
    resume: bool = Field(default=False, description="Continue the run in `dir`, or in `mirror`")
    from_checkpoint: _CheckpointPath = Field(
        default=None, description="Start from this checkpoint of another run: a path or a URL"
    )
    resume_items: _ItemNames = Field(default=None, description="The items to load from that checkpoint. Default: all")
    params: Annotated[dict[Any, Any], _OR_EMPTY] = Field(
        default={}, description="Your own settings: logged, and `run.params`"
    )

    @model_validator(mode="after")
    def _check_resume_items(self) -> "RunConfig":
        if self.resume_items is not None and not self.resume and self.from_checkpoint is None:
            raise ConfigError("limits what is loaded, so it needs `from_checkpoint` or `resume`", "resume_items")
        return self


def policies_of(config: RunConfig, tracker: ResultTracker) -> PolicySet:
    """A config's policies, listening to `tracker`. Raises :class:`ConfigError` with a bad entry's place."""
    section = config.checkpoints or None
    entries = section and CheckpointEntries(section.save, section.keep, section.pending, section.background)
    return build_policies(tracker, config.monitor, config.stop, entries)


def params_of(config: RunConfig, model: type[Any] | None) -> Any:
    """A config's params, validated by the user's `model` if there is one."""
    with located("params"):
        return config.params if model is None else validated(model, config.params)


def validate(data: object) -> RunConfig:
    """`data` as a config, or one :class:`ConfigError` that names the place."""
    try:
        return RunConfig.model_validate(data)
    except ValidationError as error:
        raise config_error(error) from None


def as_settings(value: Any, *, only_given: bool = False) -> Any:
    """A config, or a part of one, as nested dicts and lists. Ready-made trackers and policies stay as they are."""
    if isinstance(value, _Section):
        fields = (
            (name, item) for name, item in value if (name in value.model_fields_set if only_given else item is not None)
        )
        return {name: as_settings(item, only_given=only_given) for name, item in fields}
    if isinstance(value, MetricSelection):
        return value.settings()
    return value if isinstance(value, ConfigTracker) else fields_of(value) or as_mapping(value)
