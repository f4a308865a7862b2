"""Laying settings over earlier ones. Nothing that is passed in is changed."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from ...trackers.common.errors import ConfigError, located
from ...trackers.common.settings import as_list
from .models import as_settings
from .overrides import LISTS

# Two mappings that differ in one of these describe different things.
_IDENTITIES = ("type", "classpath", "module")


def merged(old: object, new: object, name: str = "") -> object:
    """Mappings merge key by key, unless they name different things. Anything else, a list too, is replaced."""
    before, after = as_settings(old), as_settings(new)
    if after is None and name in ("params", "tags"):  # In YAML, a heading with nothing under it.
        return old
    if not isinstance(before, Mapping) or not isinstance(after, Mapping):
        return new
    before, after = cast("Mapping[Any, Any]", before), cast("Mapping[Any, Any]", after)
    if name == "smooth" or _name_different_things(before, after, name):
        return after
    return {**before, **{key: merged(before.get(key), value, str(key)) for key, value in after.items()}}


def with_value(node: object, path: Sequence[str], value: object, above: tuple[str, ...] = ()) -> object:
    """`node` with `value` merged in at `path`. Missing sections are created; the index past a list's end appends."""
    if not path:
        return merged(node, value, above[-1])
    name, rest, node = path[0], path[1:], as_settings(node)
    with located(name):
        if isinstance(node, list | tuple) or (name.isdecimal() and ".".join(above) in LISTS):
            items = as_list(cast("object", node))
            if not name.isdecimal() or int(name) > len(items):
                raise ConfigError(f"cannot be overridden: expected a list index from 0 to {len(items)}")
            index = int(name)
            item = items[index] if index < len(items) else None
            items[index : index + 1] = [with_value(item, rest, value, (*above, name))]
            return items
        section = _as_section(node, above)
        key = key_for(name, section)
        return section | {key: with_value(section.get(key), rest, value, (*above, name))}


def key_for(name: str, section: Mapping[Any, Any]) -> Any:
    """The key of `section` that `name` means: the environment has no lower case, and a path no numbers."""
    alike = [key for key in section if str(key).lower() == name.lower()]
    return alike[0] if len(alike) == 1 and name == name.lower() else name


def _name_different_things(before: Mapping[Any, Any], after: Mapping[Any, Any], name: str) -> bool:
    if name == "monitor":  # One metric's mode must not pass to another.
        return "metric" in after and after["metric"] != before.get("metric", after["metric"])
    if name in ("", "params", "tags"):
        return False
    old, new = ({key: str(side[key]).lower() for key in _IDENTITIES if key in side} for side in (before, after))
    return bool(old and new) and not new.items() <= old.items()


def _as_section(node: object, above: tuple[str, ...]) -> dict[Any, object]:
    if node is None or (above == ("checkpoints",) and node is True):
        return {}
    if isinstance(node, Mapping):
        return dict(cast("Mapping[Any, object]", node))
    # The short forms: `monitor: val/loss`, and a bare name in a list.
    if isinstance(node, str) and above[0] != "params" and (above[-1] == "monitor" or above[-1].isdecimal()):
        return {"metric" if above[-1] == "monitor" else "type": node}
    raise ConfigError(f"cannot be overridden: {node!r} has no settings inside")
