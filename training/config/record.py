"""The resolved config as plain data: for the run folder, for the trackers, and for showing."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from datetime import date, timedelta
from pathlib import Path
from typing import Any, cast

from ...common.errors import ConfigError, warn
from ...common.files import replace_durably
from ...common.plain import as_mapping, to_plain, to_text
from ...common.secrets import HIDDEN
from ...common.settings.capture import CLASSPATH, MAX_DEPTH, ConfigTracker, config_of, fields_of
from ...common.settings.classpaths import classpath_of
from ...listeners.selection import MetricSelection
from ...policies.policy_set import PolicySet
from ...trackers.bus import Bus
from ...trackers.events import CheckpointSaved, CheckpointStarted, LoopStarted
from ...trackers.factory import tracker_resolver
from ...trackers.values import to_params
from .files import parse_yaml, read_config, to_yaml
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


CONFIG_NAME = "config.yaml"
_SAY_NOTHING_OF_TRAINING = ("dir", "mirror", "report_to_ray", "resume", "system_metrics")
_MOST_DIFFERENCES_LISTED = 10


class StoredConfig:
    """Keeps ``config.yaml`` the config of the latest job that trained. No other config that was there is lost.

    A job may open a finished run only to test its best, with other params or none. That must not pass for how the
    run was trained. `record` is this job's config.
    """

    def __init__(self, record: Mapping[str, Any]) -> None:
        self._text = to_yaml(record)
        self._waiting: Path | None = None
        self._subscriptions = ExitStack()

    def put_in(self, run_dir: Path) -> None:
        """Write it, unless the folder has another: then it waits, and warns if the params differ. Raises `OSError`."""
        path = run_dir / CONFIG_NAME
        # After a power cut, a file may be empty or hold only zeros.
        if not path.exists() or (stored := path.read_bytes().strip(b"\0")) in (b"", self._text.encode()):
            self._write(path)
            return
        try:
            earlier, own = _settings_in(read_config(path)), _settings_in(parse_yaml(self._text))
        except ConfigError:  # One is damaged, or too large to be read. Only their bytes can be compared.
            earlier, own = {"": stored}, {}
        if not (differences := _differences(earlier, own)):
            self._write(path)
            return
        self._waiting = path
        if of_params := [text for key, text in differences.items() if key.startswith("params/")]:
            more = len(of_params) - _MOST_DIFFERENCES_LISTED
            listed = "; ".join(of_params[:_MOST_DIFFERENCES_LISTED]) + f"; and {more} more" * (more > 0)
            warn(
                f"the run in {run_dir} was trained with other params: {listed}. Its {CONFIG_NAME} stays, and becomes "
                f"{_free_name(path).name} if this job trains; to use its params, pass it to start(). "
                "What a checkpoint holds wins over new params, such as the learning rate in an optimizer's state"
            )

    def replace_once_training(self, bus: Bus) -> None:
        """If it is waiting, write it when this job begins a loop or saves."""
        if self._waiting is not None:
            for kind in (LoopStarted, CheckpointStarted, CheckpointSaved):
                self._subscriptions.enter_context(bus.subscribe(self._replace, kind))

    def _replace(self, _: object) -> None:
        if (path := self._waiting) is not None:
            # A copy, so that the folder is never without a config.
            replace_durably(_free_name(path), path.read_bytes())
            self._write(path)
        self._subscriptions.close()

    def _write(self, path: Path) -> None:
        replace_durably(path, self._text.encode())
        self._waiting = None


def _free_name(path: Path) -> Path:
    names = (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def _settings_in(config: object) -> dict[str, Any]:
    if not isinstance(config, dict):
        raise ConfigError("is not a mapping")
    settings = cast("dict[Any, Any]", config).items()
    return to_params({key: value for key, value in settings if key not in _SAY_NOTHING_OF_TRAINING}, None)


def _differences(earlier: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, str]:
    """Each setting that differs, in words, by its key."""
    differences: dict[str, str] = {}
    for key in {**earlier, **own}:
        then, now = (repr(side[key]) if side.get(key, {}) != {} else "not set" for side in (earlier, own))
        if then != now:  # As text, so that NaN equals NaN.
            differences[key] = f"{key.removeprefix('params/')} was {then:.60}, and is now {now:.60}"
    return differences
