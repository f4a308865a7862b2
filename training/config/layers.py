"""Resolving a config from its layers: the defaults, the files, the environment and the overrides."""

import os
import re
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast

from ...common.errors import ConfigError, closest, located, unknown, warn
from ...common.plain import Walker, as_mapping
from ...common.secrets import remember
from ...common.settings.checks import as_list
from ...common.settings.masked import note_secrets, texts_in
from ...common.spelling import meant_by
from ...policies.config import read_as
from .files import MAX_DEPTH, check_finite, parse_yaml, read_config
from .models import RunConfig, as_settings, tags_by_name

Layer = str | os.PathLike[str] | Mapping[str, Any] | RunConfig
Place = Sequence[str | int]
Keys = tuple[str, ...]
Overrides = Mapping[str, Any] | Iterable[str]

_ENVIRONMENT_PREFIX = "RESULTBUS_"
# Kubernetes sets these for each service, and one may well be called resultbus.
_OF_A_SERVICE = re.compile(r".*_(SERVICE_(HOST|PORT.*)|PORT_\d+_(TCP|UDP|SCTP).*)=.*|.*_PORT=(tcp|udp|sctp)://.*")
_LISTS = re.compile(r"trackers|stop|alert|resume_items|may_change|checkpoints\.(save|keep)|recover\.(when|items)")
_LONGEST_PATH = 1000
_DEEPEST_SETTING = 4  # As in checkpoints.keep.0.keep.
_TEXTS = re.compile(r"dir|name|from_checkpoint|tags\..+")
# A number with a leading zero is an id. Where a number is expected, validation still reads it as one.
_SCALAR = re.compile(r"null|true|false|[-+]?\.(inf|nan)|[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


class Override(NamedTuple):
    """One setting's new value, and where that was said. One that `is_new` had a plus before its path."""

    path: tuple[str, ...]
    value: object
    source: str
    is_new: bool = False


class Layers:
    """Merges `configs` in order, then `environment`, then `overrides`, and remembers which of them said what."""

    def __init__(
        self, configs: Layer | Sequence[Layer] | None, environment: Mapping[str, str], overrides: Overrides | None
    ) -> None:
        self._data: Any = as_settings(RunConfig())
        self._said: list[tuple[str | None, object]] = []
        self._misspelt_params: list[ConfigError] = []
        for config in cast("Sequence[Layer]", configs) if isinstance(configs, list | tuple) else [configs or {}]:
            self._add(config)
        for layer in (list(_from_environment(environment, self._data)), read_overrides(overrides)):
            for index, override in enumerate(layer):
                self._override(override, layer[:index])

    def resolve(self, *, params_are_checked: bool) -> RunConfig:
        """The config. Unless a model checks the params, one that a later layer misspells is a `ConfigError`."""
        note_secrets(self._data)  # Before any error can quote one.
        for place, text in texts_in(self._data.get("trackers")):
            if "://" in text and all(type(part) is int for part in place):  # It was meant for `notify`.
                remember(text)
        if self._misspelt_params and not params_are_checked:
            raise self._misspelt_params[0]
        params = as_settings(self._data.get("params"))
        for name in self._data.keys() - RunConfig.model_fields.keys():
            if isinstance(params, Mapping) and name in params:
                raise ConfigError(f"unknown setting {name!r}; did you mean 'params.{name}'?", name)
        return read_as(RunConfig, self._data)

    @contextmanager
    def blaming(self) -> Generator[None]:
        """Give a `ConfigError` that is raised inside the file or the variable in which its setting stands."""
        try:
            yield
        except ConfigError as error:
            error.source = error.source or self._source_of(error.place)
            raise

    def _add(self, config: object) -> None:
        source = os.fspath(cast("str", config)) if isinstance(config, str | os.PathLike) else None
        with located(source=source):
            if isinstance(config, RunConfig):
                data = as_settings(config, only_given=True)
            elif source is None:
                data = as_mapping(config)
            else:
                data = read_config(Path(os.path.expanduser(source)))  # noqa: PTH111 - never raises
            if not hasattr(data, "keys"):
                read_as(RunConfig, data)  # Says what was expected.
        before = self._data
        self._data = _Merger(before).convert(data)
        self._note_misspelt_param(before, data, source)
        self._said.append((source, data))

    def _override(self, override: Override, earlier: list[Override]) -> None:
        before = self._data
        with located(source=override.source):
            self._data = _with_value(self._data, override.path, override.value)
            # Another `type` or `metric` clears its section, but not of what the same layer has put there.
            if override.path[-1] in ("type", "classpath", "module", "metric"):
                for other in earlier:
                    if other.path[:-1] == override.path[:-1] and other.path != override.path:
                        self._data = _with_value(self._data, other.path, other.value)
        said = override.value
        for part in reversed(override.path):
            said = {part: said}
        if not override.is_new:
            self._note_misspelt_param(before, said, override.source)
        self._said.append((override.source, said))

    def _note_misspelt_param(self, before: Any, said: Any, source: str | None) -> None:
        """Look at what the latest layer, which has `said` that, has added to the params that there were `before`."""
        for place, meant in _misspelt(before.get("params"), self._data.get("params"), said, ("params",), set()):
            advice = f"give it beside {'.'.join((*place[:-1], meant))} in the config"
            if source == "overrides":
                advice = f"write +{'.'.join(place)}"
            error = ConfigError(f"unknown param {place[-1]!r}; did you mean {meant!r}? To add it, {advice}", *place)
            error.source = source
            self._misspelt_params.append(error)

    def _source_of(self, place: Place) -> str | None:
        """The last layer that gives the setting or replaces what holds it; or else the one that comes nearest."""
        reached = [(source, *_follow(data, place)) for source, data in reversed(self._said)]
        for source, depth, node in reached:
            if depth == len(place) or not isinstance(node, Mapping):
                return source
        return max(reversed(reached), key=lambda entry: entry[1])[0] if reached else None


def read_overrides(overrides: Overrides | None) -> list[Override]:
    """Read overrides from ``{"a.b": value}``, or from words such as ``a.b=value`` and ``--a.b=value``.

    A plus before the path, as in ``+params.layer=3``, says that a param is new, though it is spelled like another.
    """
    if isinstance(overrides, Mapping):
        given = cast("Mapping[object, object]", overrides).items()
        return [Override(_path_of(str(name)), value, "overrides", str(name).startswith("+")) for name, value in given]
    return [_from_word(word) for word in as_list(overrides)]


def _follow(node: Any, place: Place) -> tuple[int, Any]:
    """How many parts of `place` lead into `node`, and to what."""
    for depth, part in enumerate(place):
        node = as_settings(node)
        if not isinstance(node, Mapping):
            return depth, node
        section = cast("Mapping[Any, Any]", node)
        key = next((key for key in section if str(key).lower() == str(part).lower()), None)
        if key is not None:
            node = section[key]
        elif part != 0 or any(str(key).isdecimal() for key in section):  # One entry stands for a list of one.
            return depth, section
    return len(place), cast("Any", node)


def _misspelt(before: object, after: object, said: object, place: Keys, seen: set[int]) -> Iterator[tuple[Keys, str]]:
    """The place of each key that a layer has added to the section at `place` by a slip, and the key that it meant.

    A section that the layer has in several places is looked at once, since there may be no end to them.
    """
    depth, given = _follow(said, place)
    if depth < len(place) or id(given) in seen:
        return
    seen.add(id(given))
    given = as_settings(given)
    if not isinstance(given, Mapping) or depth > MAX_DEPTH:
        return
    old, new = _entries(before), _entries(after)
    # A layer that gives both names knows that they are two.
    untouched = [key for key in old if key in new and key not in given]
    for key, value in new.items():
        if key in old:
            yield from _misspelt(old[key], value, said, (*place, str(key)), seen)
        elif meant := meant_by(key, untouched):
            yield (*place, key), meant


def _entries(node: object) -> Mapping[Any, object]:
    """Those of a section, or of a list by their index. A plain value has none."""
    node = as_settings(node)
    if isinstance(node, list | tuple):
        return dict(enumerate(cast("Sequence[object]", node)))
    return cast("Mapping[Any, object]", node) if isinstance(node, Mapping) else {}


def _from_environment(environment: Mapping[str, str], config: object) -> Iterator[Override]:
    """From the variables that are not empty: ``RESULTBUS_STOP__0__PATIENCE`` sets ``stop.0.patience``.

    A whole section comes before its parts. `config` is what the earlier layers have made.
    """
    paths: dict[str, Keys] = {}
    for name, text in environment.items():
        if not text.strip() or _OF_A_SERVICE.fullmatch(f"{name}={text}"):
            continue
        if name.startswith(_ENVIRONMENT_PREFIX):
            paths[name] = _split(name.removeprefix(_ENVIRONMENT_PREFIX), "__")
        else:
            _refuse_misspelt_prefix(name)
    for name in sorted(paths, key=lambda name: [part.lower().zfill(9) for part in paths[name]]):
        path = tuple(part.lower() if part.isupper() else part for part in paths[name])
        with located(source=name):
            if path[0] in RunConfig.model_fields:
                yield Override(path, _value_of(environment[name], path), name)
            else:
                _refuse_if_meant_as_setting(path, config)
                # Others set such names too, such as RESULTBUS_VERSION in a container's recipe.
                warn(f"{name} is ignored: {unknown('setting', path[0], RunConfig.model_fields)}")


def _refuse_misspelt_prefix(name: str) -> None:
    """Raise for a variable such as ``RESULTSBUS_TRACKERS``."""
    parts = re.fullmatch(r"(.{8,10}?)_(([A-Z]+(?:_[A-Z]+)*)(?:__.*)?)", name)
    if parts and parts[3].lower() in RunConfig.model_fields and meant_by(parts[1], [_ENVIRONMENT_PREFIX]):
        with located(source=name):
            raise ConfigError(f"is not read; did you mean {_ENVIRONMENT_PREFIX}{parts[2]}?")


def _refuse_if_meant_as_setting(path: Keys, config: object) -> None:
    """Raise if a variable whose `path` leads to no setting was surely meant to."""
    name, *rest = path
    keys = RunConfig.model_fields
    if section := next((key for key in keys if name.startswith(f"{key}_")), None):
        raise ConfigError(f"is no setting; two underscores lead into one: {_ENVIRONMENT_PREFIX}{section.upper()}__")
    if rest or closest(name, keys, 1, cutoff=0.75):
        raise ConfigError(unknown("setting", name, keys))
    for place in _places_in(config, ()):
        if place[-1].lower() == name.lower():
            raise ConfigError(f"is no setting; did you mean {_ENVIRONMENT_PREFIX}{'__'.join(place).upper()}?")


def _places_in(node: object, above: Keys) -> Iterator[Keys]:
    """Those of a config's own settings, and of the params at the top. Deeper params can have any name at all."""
    for key, value in _entries(node).items():
        place = (*above, str(key))
        yield place
        if above != ("params",) and len(place) < _DEEPEST_SETTING:
            yield from _places_in(value, place)


def _from_word(word: object) -> Override:
    with located(source="overrides"):
        if not isinstance(word, str) or "=" not in word:
            raise ConfigError(f"expected a word such as 'stop.0.patience=3', got {word!r}")
        name, _, text = word.partition("=")
        name = name.strip().removeprefix("--")
        path = _path_of(name)
        return Override(path, _value_of(text, path), "overrides", name.startswith("+"))


def _path_of(name: str) -> Keys:
    return _split(name.removeprefix("+"), ".")


def _split(path: str, separator: str) -> tuple[str, ...]:
    parts = tuple(re.sub(r"\[(\d+)\]", r".\1", path).split(separator))
    if not all(parts) or len(parts) > MAX_DEPTH or len(path) > _LONGEST_PATH:
        raise ConfigError(f"cannot read {path[:200]!r} as the path of a setting, such as 'stop.0.patience'")
    return parts


def _value_of(text: str, path: tuple[str, ...]) -> object:
    """Lists, mappings, quoted text, numbers, true, false and null are read as YAML.

    The rest is the text as it is, or for a setting that is a list, the names between its commas.
    """
    key = ".".join(path)
    trimmed = text.strip()
    with located(*path):
        if not trimmed or trimmed == "null":
            return None
        if _TEXTS.fullmatch(key):
            return text
        if trimmed.startswith(("[", '"', "'")) or re.match(r"\{(\}|.*:)", trimmed):
            return parse_yaml(trimmed)
        if _LISTS.fullmatch(key) or (path[0] != "params" and path[-1] in ("metrics", "signals")):
            return [name.strip() for name in trimmed.split(",") if name.strip()]
        return parse_yaml(trimmed.lower()) if _SCALAR.fullmatch(trimmed) else text


class _Merger(Walker):
    """Lays a layer over `old`. Both stand at the place `above` in the config.

    Mappings merge key by key, unless they describe different things. Anything else, a list too, is replaced.
    """

    def __init__(self, old: object, above: Keys = ()) -> None:
        super().__init__()
        self._old: Any = old
        self._above = above

    def convert(self, value: Any) -> Any:
        path = (*self._above, *map(str, self.path))
        old = self._old.get(self.path[-1]) if self.path else self._old
        if path and path[0] != "params" and (not self.path or len(path) == 1):  # Params may hold anything.
            with located(*path):
                check_finite(value)
        before, after = as_settings(old), as_settings(value)
        if after is None and path in (("params",), ("tags",)):  # In YAML, a heading with nothing under it.
            return old
        if path == ("tags",) and isinstance(after, Mapping):
            before = tags_by_name(before)
        if not isinstance(before, Mapping) or not isinstance(after, Mapping):
            return value
        before, after = cast("Mapping[Any, Any]", before), cast("Mapping[Any, Any]", after)
        if _describe_different_things(before, after, path):
            return after
        outer = self._old
        self._old = before
        over = self.copy(value, after)
        self._old = outer
        return value if isinstance(over, str) else {**before, **over}  # A note says that it has no end.


def _with_value(node: object, path: Sequence[str], value: object, above: Keys = ()) -> object:
    """`node` with `value` merged in at `path`. Missing sections are created; the index past a list's end appends."""
    if not path:
        return _Merger(node, above).convert(value)
    name, *rest = path
    node = as_settings(node)
    if above == ("tags",) and not name.isdecimal():
        node = tags_by_name(node)
    with located(name):
        if isinstance(node, list | tuple) or (name.isdecimal() and _LISTS.fullmatch(".".join(above))):
            items = as_list(cast("object", node))
            if not name.isdecimal() or int(name) > len(items):
                example = "" if name.isdecimal() else f", as in {'.'.join((*above, '0', *path))}"
                raise ConfigError(f"cannot be overridden: expected a list index from 0 to {len(items)}{example}")
            index = int(name)
            item = items[index] if index < len(items) else None
            items[index : index + 1] = [_with_value(item, rest, value, (*above, name))]
            return items
        section = _as_section(node, above)
        key = _key_for(name, section)
        if not rest and _describe_different_things(section, {key: value}, above):
            section = {}
        return section | {key: _with_value(section.get(key), rest, value, (*above, name))}


def _key_for(name: str, section: Mapping[Any, Any]) -> Any:
    """The key of `section` that `name` means: the environment has no lower case, and a path no numbers."""
    alike = [key for key in section if str(key).lower() == name.lower()]
    return alike[0] if len(alike) == 1 and name == name.lower() else name


def _describe_different_things(before: Mapping[Any, Any], after: Mapping[Any, Any], path: Keys) -> bool:
    """Then the one's settings must not pass to the other, as one metric's mode to another metric."""
    if not path or (len(path) == 1 and path[0] not in ("monitor", "stop", "alert", "trackers")):
        return False
    if path[0] == "params":
        naming = ["classpath", "module"]
    elif path[-1] == "smooth":
        return bool(before) and not after.keys() <= before.keys()
    else:
        naming = ["metric"] if path[-1] == "monitor" else ["type", "classpath"]
    old = _names_in(before, naming)
    new = _names_in(after, naming)
    return bool(old) and any(old.get(key) != name for key, name in new.items())


def _names_in(section: Mapping[Any, Any], keys: list[str]) -> dict[str, str]:
    """What `section` has under `keys`, as text. A `type` counts in any letter case."""
    return {key: str(section[key]).lower() if key == "type" else str(section[key]) for key in keys if key in section}


def _as_section(node: object, above: Keys) -> dict[Any, object]:
    if node is None or (above == ("checkpoints",) and node is True):
        return {}
    if isinstance(node, Mapping):
        return dict(cast("Mapping[Any, object]", node))
    # The short forms: a mirror's URL, `monitor: val/loss`, and a bare name in a list.
    if isinstance(node, str) and above == ("mirror",):
        return {"url": node}
    if isinstance(node, str) and above[0] != "params" and (above[-1] == "monitor" or above[-1].isdecimal()):
        return {"metric" if above[-1] == "monitor" else "type": node}
    raise ConfigError(f"cannot be overridden: {node!r} has no settings inside")
