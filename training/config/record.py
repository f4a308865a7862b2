"""The resolved config as plain data: for the run folder, for the trackers, and for showing."""

import functools
import itertools
import operator
from collections.abc import Collection, Mapping
from datetime import date, timedelta
from pathlib import Path
from typing import Any, cast

from ...common.errors import ConfigError
from ...common.files import replace_durably
from ...common.oversize import is_bulk, to_limited, within_limit
from ...common.plain import Walker, as_mapping, fields_of, recorded_config, to_plain, to_text
from ...common.secrets import HIDDEN, is_masked, with_masked_fields, without_secrets
from ...common.settings.capture import ConfigTracker
from ...common.settings.classes import CLASSPATH, classpath_of
from ...common.settings.masked import MASKED_SETTING, name_of, note_secrets, refuse_masked, texts_in
from ...listeners.selection import MetricSelection
from ...policies.decide import PolicySet
from ...trackers.factory import tracker_resolver
from ...trackers.values import to_params
from .files import parse_yaml, read_config, to_yaml
from .models import RunConfig, as_settings
from .params import validated

CONFIG_NAME = "config.yaml"
_ONLY_SHOWN = ("name", "tags")
_SAY_NOTHING_OF_TRAINING = ("alert", "dir", "may_change", "mirror", "report_to_ray", "resume", "system_metrics")


def as_record(config: RunConfig, params: object, policies: PolicySet) -> dict[str, Any]:
    """What starts the same run again: with the defaults, with each ready-made object's config, and without secrets.

    Raises `ConfigError` if `config` is such a record, and a secret that it lacks was not given again.
    """
    settings = as_settings(config)
    # A tracker sees to its own settings when it is built.
    refuse_masked({key: value for key, value in settings.items() if key not in (*_ONLY_SHOWN, "trackers")})
    if policies.checkpoints is not None:
        settings["checkpoints"] = dict(policies.checkpoints.entries)
    given = settings.pop("params")
    described = _Described().convert(settings)
    described["trackers"] = _without_secret_settings(described["trackers"])
    return _masked(to_plain(described, is_redacted=False) | {"params": within_limit(_repeatable(given, params))})


def as_params(record: Mapping[str, Any], monitor: MetricSelection | None) -> dict[str, Any]:
    """The run's own settings, for logging. The entries of a list are numbered, so that each setting gets a key."""
    settings = {**record, "monitor": to_plain(monitor.settings())} if monitor else record
    return {key: _numbered(value) for key, value in settings.items() if key not in ("params", "tags") and value != []}


class StoredConfig:
    """Keeps ``config.yaml`` the config of the latest job that trained. No other config that was there is lost.

    A job may open a finished run only to test its best, with other params or none. That must not pass for how the
    run was trained. `record` is this job's config.
    """

    def __init__(self, record: Mapping[str, Any]) -> None:
        self._text = to_yaml(record)

    def put_in(self, run_dir: Path, *, replaces: bool) -> None:
        """Write it. If it `replaces` one that would train differently, that gets a number. Raises `OSError`."""
        path = run_dir / CONFIG_NAME
        # After a power cut, a file may be empty or hold only zeros.
        stored = path.read_bytes().strip(b"\0") if path.exists() else b""
        if stored == self._text.encode() or (stored and not replaces):
            return
        if stored and not self._trains_like(path):
            replace_durably(_free_name(path), stored)  # A copy, so that the folder is never without a config.
        replace_durably(path, self._text.encode())

    def _trains_like(self, path: Path) -> bool:
        try:
            return _settings_in(read_config(path)) == _settings_in(parse_yaml(self._text))
        except ConfigError:  # One is damaged, or too large to be read. Their bytes differ, and that is all we know.
            return False


class _Described(Walker):
    """Settings as a file would give them: a ready-made object by its config, and a class or function by its path."""

    def convert(self, value: Any) -> Any:
        config = None if isinstance(value, MetricSelection) else recorded_config(value)
        if config is not None:
            return config
        container = value
        value = as_settings(value)
        if isinstance(value, Mapping):
            settings = dict(cast("Mapping[Any, Any]", value))
            if isinstance(settings.get("type"), type):
                settings = {CLASSPATH: classpath_of(settings.pop("type"))} | settings
            return self.copy(container, settings)
        if isinstance(value, list | tuple | range):
            return self.copy(container, value)
        if isinstance(value, timedelta):
            return value.total_seconds()
        if callable(value) or isinstance(value, ConfigTracker):
            named = value if hasattr(value, "__qualname__") and hasattr(value, "__module__") else type(value)
            return {CLASSPATH: classpath_of(named)}
        return value


def _masked(settings: dict[str, Any]) -> dict[str, Any]:
    """Without secrets, and so that a job which starts from them can tell each mask from the user's own stars."""
    record = without_secrets(settings)
    given = dict(texts_in(settings))
    for place, text in texts_in(record):
        if text != given.get(place) and place[0] not in _ONLY_SHOWN and not is_masked(name_of(place), text):
            holder = functools.reduce(operator.getitem, place[:-1], record)
            holder[place[-1]] = text.replace(HIDDEN, MASKED_SETTING)
    return record


def _without_secret_settings(entries: Any) -> Any:
    """The entries of trackers, also those inside another, with their `secret_settings` hidden."""
    if isinstance(entries, list):
        return [_without_secret_settings(entry) for entry in cast("list[Any]", entries)]
    if not isinstance(entries, dict):
        return entries
    entry = cast("dict[str, Any]", entries)
    naming = {key: entry[key] for key in ("type", CLASSPATH) if key in entry}
    try:
        secret = tracker_resolver.recipe(naming).cls.secret_settings
    except ConfigError:  # It is a setting's value, or building it says what is wrong.
        return entry
    note_secrets(entry, secret)
    return {key: HIDDEN if key in secret and value else _without_secret_settings(value) for key, value in entry.items()}


def _repeatable(given: dict[Any, Any], params: Any) -> dict[Any, Any]:
    """The params as validated, with their defaults; or as given, if only that validates to the same again.

    A validator may scale a value, and a field may be derived, or be written under another name than it is read.
    """
    if isinstance(params, dict):
        return _Storable().convert(given)
    shown = to_limited(params)

    def validates_alike(candidate: object) -> bool:
        try:
            return to_limited(validated(params.__class__, _Storable(hides_secrets=False).convert(candidate))) == shown
        except ConfigError:
            return False

    if validates_alike(params) or not validates_alike(given):
        return _Storable().convert(params)
    finder = _SecretFinder()
    finder.convert(params)
    return _Storable(secret_texts=finder.texts).convert(given)


class _Storable(Walker):
    """Like `to_plain`, but not yet redacted, and with the keys and dates that YAML can hold. It spares bulk data.

    It leaves out each `SecretStr` if it `hides_secrets`, and each value that is one of the `secret_texts`.
    """

    def __init__(self, *, hides_secrets: bool = True, secret_texts: Collection[str] = ()) -> None:
        super().__init__()
        self._hides_secrets = hides_secrets
        self._secret_texts = secret_texts

    def convert(self, value: Any) -> Any:
        if is_bulk(value):
            return value
        container = value
        value = as_mapping(value, self)
        if isinstance(value, Mapping):
            items = cast("Mapping[Any, Any]", value).items()
            return self.copy(container, {_storable_key(key): item for key, item in items if not self._hides(item)})
        if isinstance(value, list | tuple):
            return self.copy(container, with_masked_fields(value, MASKED_SETTING) if self._hides_secrets else value)
        if type(value) is str and value in self._secret_texts:
            return None
        if type(value) is date or (_is_secret(value) and not self._hides_secrets):
            return value
        return to_plain(value, is_redacted=False)

    def _hides(self, value: object) -> bool:
        if type(value) in (str, int):
            return bool(self._secret_texts) and str(value) in self._secret_texts
        return self._hides_secrets and _is_secret(value)


def _storable_key(key: object) -> object:
    return key if type(key) in (int, float, bool) else to_text(key)


class _SecretFinder(Walker):
    """Collects the text of each `SecretStr`, and of each field that a model excludes from its dumps."""

    def __init__(self) -> None:
        super().__init__()
        self.texts: set[str] = set()

    def convert(self, value: Any) -> None:
        if _is_secret(value):
            secret = value.get_secret_value()
            self.texts.add(secret.decode(errors="replace") if isinstance(secret, bytes) else str(secret))
            return
        fields: dict[str, Any] = getattr(value.__class__, "model_fields", {})
        self.texts.update(str(getattr(value, name)) for name, field in fields.items() if field.exclude)
        parts = fields_of(value) or value
        if isinstance(parts, Mapping | list | tuple):
            self.copy(value, parts)


def _is_secret(value: object) -> bool:
    return hasattr(value, "get_secret_value")


def _numbered(value: Any) -> Any:
    if isinstance(value, list) and any(isinstance(item, dict | str) for item in cast("list[Any]", value)):
        value = dict(enumerate(cast("list[Any]", value)))
    if isinstance(value, dict):
        return {key: _numbered(item) for key, item in cast("dict[Any, Any]", value).items()}
    return cast("Any", value)


def _free_name(path: Path) -> Path:
    names = (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def _settings_in(config: object) -> dict[str, str]:
    if not isinstance(config, dict):
        raise ConfigError("is not a mapping")
    settings = cast("dict[Any, Any]", config).items()
    flat = without_secrets(
        to_params({key: value for key, value in settings if key not in _SAY_NOTHING_OF_TRAINING}, None)
    )
    return {key: repr(value) for key, value in flat.items() if value != {}}  # As text, so that NaN equals NaN.
