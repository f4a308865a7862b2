"""The part of a config that says which policies there are. A run and a replay check it with the same model."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, ValidationError, model_validator

from ..common.errors import ConfigError
from ..common.settings.checks import Amount, Count, ItemNames, PositiveCount, as_list, check_names, config_error
from ..listeners.selection import MetricSelection

C = TypeVar("C", bound="PolicyConfig")
Entries = Annotated[list[Any], BeforeValidator(as_list)]


class ConfigModel(BaseModel):
    """A mapping of settings in a config. An unknown key is an error that names the nearest known one."""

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


class CheckpointConfig(ConfigModel):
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


class RecoverConfig(ConfigModel):
    """When the run goes back to an earlier checkpoint by itself, and how often."""

    when: Entries = Field(min_length=1, description="Stoppers; where one would stop, the run goes back and trains on")
    attempts: PositiveCount = Field(default=3, description="After so many rollbacks it stops")
    lr_factor: Annotated[Amount, Field(gt=0, le=1)] = Field(
        default=0.5, description="Each attempt after the first multiplies the learning rate by this"
    )
    items: ItemNames | None = Field(default=None, description="The items that go back. Default: those with weights")


def _read_recover(value: object) -> RecoverConfig | None:
    return None if value is None or value is False else RecoverConfig.model_validate(value)


def _read_checkpoints(value: object) -> CheckpointConfig | Literal[False]:
    # YAML 1.2 reads `no` and `off` as text.
    word = str(value).lower() if value is None or isinstance(value, bool | str) else None
    if word in ("false", "no", "off"):
        return False
    return CheckpointConfig.model_validate({} if word in ("none", "true", "yes", "on") else value)


def _read_monitor(value: Any) -> MetricSelection | None:
    return None if value is None else MetricSelection.of(value)


_Monitor = Annotated[MetricSelection | None, PlainValidator(_read_monitor)]
_Checkpoints = Annotated[CheckpointConfig | Literal[False], PlainValidator(_read_checkpoints)]


class PolicyConfig(ConfigModel):
    """The keys of a config, in the order in which they are stored, and the settings of its policies.

    Only a run reads the keys that take `Any` here, and `RunConfig` gives them their types. A replay passes over
    them, so that it can be given a run's whole config and still refuse a misspelt key.
    """

    dir: Any = None
    name: Any = None
    tags: Any = None
    trackers: Any = None
    monitor: _Monitor = Field(default=None, description="The metric of each policy that names none of its own")
    stop: Entries = Field(default=[], description="Stoppers; any of them ends the loop")
    alert: Entries | None = Field(default=None, description="Stoppers that only tell, and `stall`")
    checkpoints: _Checkpoints = Field(
        default_factory=CheckpointConfig, description="When to save and what to keep, or false"
    )
    recover: Annotated[RecoverConfig | None, PlainValidator(_read_recover)] = Field(
        default=None, description="Go back to a checkpoint after a blow-up or on a plateau, and train on"
    )
    distributed: Any = None
    mirror: Any = None
    system_metrics: Any = None
    report_to_ray: Any = None
    resume: Any = None
    from_checkpoint: Any = None
    resume_items: Any = None
    keep_step: Any = None
    trust: Any = None
    may_change: Any = None
    params: Any = None


def read_as(model: type[C], data: object) -> C:
    """`data` as a config of this `model`, or one :class:`ConfigError` that names the place."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise config_error(error) from None
