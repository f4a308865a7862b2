"""The resolved config as plain data: for the run folder, for the trackers, and for showing."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date, timedelta
from typing import Any, cast

from ...common.errors import ConfigError
from ...common.plain import as_mapping, to_plain, to_text
from ...common.secrets import HIDDEN
from ...common.settings.capture import CLASSPATH, MAX_DEPTH, ConfigTracker, config_of, fields_of
from ...common.settings.classpaths import classpath_of
from ...listeners.selection import MetricSelection
from ...policies.policy_set import PolicySet
from ...trackers.factory import tracker_resolver
from .models import RunConfig, as_settings
from .params import validated


def as_record(config: RunConfig, params: object, policies: PolicySet) -> dict[str, Any]:
    """What starts the same run again: with the defaults, with each ready-made object's config, and without secrets."""
    settings = as_settings(config)
    if policies.checkpoints is not None:
        settings["checkpoints"] = policies.checkpoints.entries._asdict()
    given = settings.pop("params")
    described = _described(settings)
    described["trackers"] = _without_secrets(described["trackers"])
    return to_plain(described) | {"params": _repeatable(given, params)}


def as_params(record: Mapping[str, Any], monitor: MetricSelection | None) -> dict[str, Any]:
    """The run's own settings, for logging. The entries of a list are numbered, so that each setting gets a key.

    The `monitor` is among them even if only a policy names it, so that `restore` can rank by it.
    """
    settings = {**record, "monitor": to_plain(monitor.settings())} if monitor else record
    return {key: _numbered(value) for key, value in settings.items() if key not in ("params", "tags") and value != []}


def _without_secrets(entries: Any) -> Any:
    """The entries of trackers, also those inside another, with their `secret_settings` hidden."""
    if isinstance(entries, list):
        return [_without_secrets(entry) for entry in cast("list[Any]", entries)]
    if not isinstance(entries, dict):
        return entries
    entry = cast("dict[str, Any]", entries)
    try:
        secret = tracker_resolver.recipe(
            {key: entry[key] for key in ("type", CLASSPATH) if key in entry}
        ).cls.secret_settings
    except ConfigError:  # It is a setting's value, or building it says what is wrong.
        return entry
    return {key: HIDDEN if key in secret and value else _without_secrets(value) for key, value in entry.items()}


def _repeatable(given: dict[Any, Any], params: Any) -> dict[Any, Any]:
    """The params as validated, with their defaults; or as given, if only that validates to the same again.

    A validator may scale a value, and a field may be derived, or be written under another name than it is read.
    """
    if isinstance(params, dict):
        return _storable(given, set())
    shown, secrets = to_plain(params), set(_secrets_in(params))
    for candidate in (params, given):
        with suppress(ConfigError):
            if to_plain(validated(params.__class__, _storable(candidate, None))) == shown:
                return _storable(candidate, secrets if candidate is given else set())
    return _storable(params, set())


def _storable(value: Any, secrets: set[str] | None, depth: int = 0) -> Any:
    """Like `to_plain`, but with the keys and dates that YAML can hold, and without `secrets`, unless that is None."""
    value = as_mapping(value) if depth < MAX_DEPTH else to_plain(value)
    if isinstance(value, Mapping):
        items = cast("Mapping[Any, Any]", value).items()
        return {
            key if type(key) in (int, float, bool) else to_text(key): _storable(item, secrets, depth + 1)
            for key, item in items
            if secrets is None or not (_is_secret(item) or (type(item) in (str, int) and str(item) in secrets))
        }
    if isinstance(value, list | tuple):
        return [_storable(item, secrets, depth + 1) for item in cast("list[Any]", value)]
    if secrets and type(value) is str and value in secrets:
        return None
    return value if type(value) is date or (secrets is None and _is_secret(value)) else to_plain(value)


def _secrets_in(value: Any, depth: int = 0) -> Iterator[str]:
    """The text of each `SecretStr`, and of each field that a model excludes from its dumps."""
    if _is_secret(value):
        secret = value.get_secret_value()
        yield secret.decode(errors="replace") if isinstance(secret, bytes) else str(secret)
    elif depth < MAX_DEPTH:
        fields: dict[str, Any] = getattr(value.__class__, "model_fields", {})
        yield from (str(getattr(value, name)) for name, field in fields.items() if field.exclude)
        inner: Any = fields_of(value) or value
        inner = list(inner.values()) if hasattr(inner, "values") and hasattr(inner, "items") else inner
        for item in inner if type(inner) in (list, tuple) else ():
            yield from _secrets_in(item, depth + 1)


def _is_secret(value: object) -> bool:
    return hasattr(value, "get_secret_value")


def _numbered(value: Any) -> Any:
    if isinstance(value, list) and any(isinstance(item, dict | str) for item in cast("list[Any]", value)):
        value = dict(enumerate(cast("list[Any]", value)))
    if isinstance(value, dict):
        return {key: _numbered(item) for key, item in cast("dict[Any, Any]", value).items()}
    return cast("Any", value)


def _described(value: Any) -> Any:
    if isinstance(value, ConfigTracker) and not isinstance(value, MetricSelection):
        with suppress(ConfigError):
            return config_of(value)
    value = as_settings(value)
    if isinstance(value, Mapping):
        settings = {key: _described(item) for key, item in cast("Mapping[Any, Any]", value).items()}
        is_class = isinstance(cast("Mapping[Any, Any]", value).get("type"), type)
        return settings.pop("type") | settings if is_class else settings
    if isinstance(value, list | tuple | range):
        return [_described(item) for item in cast("list[Any]", value)]
    if isinstance(value, timedelta):
        return value.total_seconds()
    if callable(value) or isinstance(value, ConfigTracker):
        named = value if hasattr(value, "__qualname__") and hasattr(value, "__module__") else type(value)
        return {CLASSPATH: classpath_of(named)}
    return value
