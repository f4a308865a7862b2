"""The settings of a run, as pydantic models. Those of its policies are inherited from `PolicyConfig`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, cast

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from ...common.errors import ConfigError, located
from ...common.plain import as_mapping, fields_of
from ...common.settings.capture import ConfigTracker
from ...common.settings.checks import AUTOINDEX, Duration, Name, PathTemplate, Text, as_list, read_by, some_items
from ...listeners.selection import MetricSelection
from ...policies.config import ConfigModel, Entries, PolicyConfig
from ...trackers.mirror import PathOrUrl, checked_url, run_and_checkpoint
from ..checkpoints.store import Checkpoint
from .params import validated

_FOLDER_NAME = "<name>"
# In YAML, a heading with nothing under it is null.
_OR_EMPTY = BeforeValidator(lambda value: {} if value is None else as_settings(value))


def tags_by_name(tags: object) -> object:
    """A list of names as the mapping that it stands for. Anything else stays as it is."""
    return dict.fromkeys(cast("list[object]", tags), "true") if isinstance(tags, list) else tags


_OR_NAMES = BeforeValidator(tags_by_name, json_schema_input_type=dict[str, Any] | list[str] | None)


def _read_mirror_url(value: object) -> str:
    url, checkpoint = run_and_checkpoint(value)
    if checkpoint is not None:
        raise ConfigError(f"names a checkpoint; the run's copy is {url}")
    if unknown := [found for found in re.findall(r"<[^<>]*>", url) if found != _FOLDER_NAME]:
        placeholder = unknown[0]
        advice = f"put it in `dir`, and {_FOLDER_NAME} here" if placeholder == AUTOINDEX else f"there is {_FOLDER_NAME}"
        raise ConfigError(f"unknown placeholder {placeholder}; {advice}")
    return url


class MirrorConfig(ConfigModel):
    """Where the run's copy in an object store is."""

    url: Annotated[str, read_by(_read_mirror_url, str)] = Field(
        description="`s3://`, `gs://` or `az://`. `<name>` stands for the run folder's name"
    )
    lease: Duration = Field(default=60.0, description="How long a job may be silent before another takes its run over")

    @property
    def is_named_by_folder(self) -> bool:
        """Internal. Whether the URL is made from the run folder's name."""
        return _FOLDER_NAME in self.url

    def url_for(self, folder: Path) -> str:
        """Internal. The URL for a run in `folder`. Raises `ConfigError`."""
        return checked_url(self.url.replace(_FOLDER_NAME, folder.name))


def _read_mirror(value: object) -> MirrorConfig | None:
    if value is None or value is False:
        return None
    if isinstance(value, Mapping | MirrorConfig):
        return MirrorConfig.model_validate(value)
    return MirrorConfig(url=_read_mirror_url(value))


def _path_of_checkpoint(value: object) -> object:
    return value.path if isinstance(value, Checkpoint) else value


_CheckpointPath = Annotated[PathOrUrl | None, BeforeValidator(_path_of_checkpoint)]
_Mirror = Annotated[MirrorConfig | None, PlainValidator(_read_mirror)]
_Names = Annotated[list[Name], BeforeValidator(as_list, json_schema_input_type=str | list[str])]
_ItemNames = Annotated[_Names, AfterValidator(some_items)] | None


class RunConfig(PolicyConfig):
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
    tags: Annotated[dict[Name, Text], _OR_EMPTY, _OR_NAMES] = Field(
        default={}, description='Text by name, for MLflow and the journal. Each name in a list gets the text "true"'
    )
    trackers: Entries = Field(default=["console"], description="The backends. The journal is always written")
    distributed: bool = Field(default=True, description="Look for other ranks")
    mirror: _Mirror = Field(default=None, description="Keep a copy of the run in an object store. A URL alone will do")
    system_metrics: Duration | None = Field(
        default=None, description="Log the use of CPU, memory, disk and GPU this often, under `system/`"
    )
    report_to_ray: bool = Field(
        default=False, description="Inside Ray Tune or Train, report each evaluation and its checkpoint to Ray"
    )
    resume: bool = Field(default=False, description="Continue the run in `dir`, or in `mirror`")
    may_change: _Names = Field(
        default=[], description="The params that may differ in a job that resumes, by patterns such as `optim/*`"
    )
    from_checkpoint: _CheckpointPath = Field(
        default=None, description="Start from this checkpoint of another run: a path or a URL"
    )
    resume_items: _ItemNames = Field(default=None, description="The items to load from that checkpoint. Default: all")
    keep_step: bool | None = Field(
        default=None, description="Fork: go on after that checkpoint's step, with its schedule and its generators"
    )
    trust: bool | None = Field(
        default=None, description="Let another run's checkpoint hold more than data. Loading it may then run any code"
    )
    params: Annotated[dict[Any, Any], _OR_EMPTY] = Field(
        default={}, description="Your own settings: logged, and `run.params`"
    )

    @model_validator(mode="after")
    def _check_what_is_loaded(self) -> "RunConfig":
        if self.resume_items is not None and not self.resume and self.from_checkpoint is None:
            raise ConfigError("limits what is loaded, so it needs `from_checkpoint` or `resume`", "resume_items")
        if self.keep_step and self.from_checkpoint is None:
            raise ConfigError("keeps the step of `from_checkpoint`, which is not set", "keep_step")
        if self.keep_step and self.resume_items is not None:
            raise ConfigError("loads all that was saved, so it cannot be combined with `resume_items`", "keep_step")
        return self


def params_of(config: RunConfig, model: type[Any] | None) -> Any:
    """A config's params, validated by the user's `model` if there is one."""
    with located("params"):
        return config.params if model is None else validated(model, config.params)


def as_settings(value: Any, *, only_given: bool = False) -> Any:
    """A config, or a part of one, as nested dicts and lists. Ready-made trackers and policies stay as they are."""
    if isinstance(value, ConfigModel):
        if only_given:
            fields = {name: item for name, item in value if name in value.model_fields_set}
        else:
            fields = {name: item for name, item in value if item is not None}
        return {name: as_settings(item, only_given=only_given) for name, item in fields.items()}
    if isinstance(value, MetricSelection):
        return value.settings()
    if isinstance(value, ConfigTracker):
        return value
    return fields_of(value) or as_mapping(value)
