"""Reading YAML, TOML and JSON config files as people save them, within limits of size and depth, and writing YAML."""

import io
import json
import re
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...common.errors import ConfigError, did_you_mean
from ...common.plain import Walker, plain_parts
from ...common.text import NUL_PROBLEM, decoder_for

_MAX_BYTES = 1_000_000
"""Of a file, and of what it holds once its YAML aliases are written out."""
MAX_DEPTH = 30
_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"

# The time that TOML's parser takes for a dotted key grows with the square of its length.
_LONG_DOTTED_KEY = re.compile(rf"""(?:\.[ \t]*(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*){{{10 * MAX_DEPTH}}}""")

_NO_BREAK = "\N{NO-BREAK SPACE}"
_LAYOUT = re.compile(
    # After plain indentation, a colon between no-break spaces is how French is written, and belongs to no key.
    r"^(?!(?: +| *- +)[\w.-]+\xa0:\xa0)"
    r'(?P<indent>[ \xa0]*)(?:-[ \xa0]+)?(?:(?:[\w.-]+|"[\w.-]+")[ \xa0]*[:=][ \xa0]+)?',
    re.MULTILINE,
)
_TOML_TEXT = re.compile(r"""#.*|"{3}(?:\\[\s\S]|[^\\])*?"{3}|'{3}[\s\S]*?'{3}|"(?:\\.|[^"\\\n])*"|'[^'\n]*'""")

_Spans = list[tuple[int, int]]


def read_config(path: Path) -> object:
    """The data in a ``.toml`` or ``.json`` file, or else a YAML 1.2 one. A duplicate key is an error."""
    text = _decode(_read_bytes(path))
    try:
        match path.suffix.lower():
            case ".toml":
                data = _parse_toml(_with_plain_layout(text, _toml_values))
            case ".json":  # No string spans lines, so none has a line's layout in it.
                data = _parse_json(_with_plain_layout(text, lambda _: []))
            case _:
                data = parse_yaml(_with_plain_layout(text, _yaml_values))
    except ConfigError:
        raise
    except RecursionError:
        raise ConfigError(_TOO_DEEP) from None
    except ValueError as error:
        raise ConfigError(f"cannot be read: {error}") from None
    _check_depth(data)
    return {} if data is None else data


def parse_yaml(text: str) -> object:
    """The data in `text`. No tag runs code, and aliases cannot blow it up. Raises :class:`ConfigError`."""
    from ruamel.yaml.error import YAMLError

    try:
        _check_yaml(_yaml().parse(text))
        return _locating_errors(_yaml()).load(text)
    except ConfigError:
        raise
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = str(error).splitlines()[0] if mark is None else f"{_place_of(mark)}: {getattr(error, 'problem', '')}"
    except (ValueError, TypeError, AssertionError) as error:
        problem = str(error)
    raise ConfigError(f"cannot be read: {problem}")


def to_yaml(data: object) -> str:
    """Plain data as YAML, with keys in their order."""
    return _dumped(data, default_flow_style=False)


def to_yaml_line(data: object) -> str:
    """A mapping or a list of plain data as one line of YAML."""
    return _dumped(data, default_flow_style=True, width=sys.maxsize).strip()


def check_finite(data: object) -> None:
    """Refuse dicts and lists from Python that could never be written out, and so never be validated."""
    if obstacle := Walker().obstacle_in(data, plain_parts):
        raise ConfigError(f"has a part without an end ({obstacle.strip('<>')}); leave that part out")


def _dumped(data: object, **style: object) -> str:
    yaml = _yaml()
    for name, value in (style | {"sort_base_mapping_type_on_output": False}).items():
        setattr(yaml, name, value)
    text = io.StringIO()
    yaml.dump(data, text)
    return text.getvalue()


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        neighbours = (other.name for other in path.parent.glob("*") if other != path)
        raise ConfigError(f"cannot be read: {error.strerror}{did_you_mean(path.name, neighbours, 0.8)}") from None
    if len(content) > _MAX_BYTES:
        raise ConfigError(f"is larger than {_MAX_BYTES:,} bytes, which is too much for a config")
    return content


def _decode(content: bytes) -> str:
    try:
        text = decoder_for(content).decode(content, final=True)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line} is not valid UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise ConfigError(NUL_PROBLEM)
    return text


def _yaml() -> Any:
    from ruamel.yaml import YAML  # Imported late, to keep `import resultbus.training` quick.

    return YAML(typ="safe", pure=True)


def _locating_errors(yaml: Any) -> Any:
    """ruamel.yaml gives no line for a value that is not what it looks like, such as a 13th month."""
    construct = yaml.constructor.construct_object

    def locating(node: Any, deep: bool = False) -> object:
        try:
            return construct(node, deep)
        except ConfigError:
            raise
        except (ValueError, LookupError) as error:
            raise ConfigError(f"cannot be read: {_place_of(node.start_mark)}: {error}") from None

    yaml.constructor.construct_object = locating
    return yaml


def _parse_toml(text: str) -> object:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    if _LONG_DOTTED_KEY.search(text):
        raise ConfigError(_TOO_DEEP)
    return tomllib.loads(text)


def _parse_json(text: str) -> object:
    def without_duplicates(pairs: list[tuple[str, object]]) -> dict[str, object]:
        mapping: dict[str, object] = {}
        for key, value in pairs:
            if key in mapping:
                raise ValueError(f"found duplicate key {key!r}")
            mapping[key] = value
        return mapping

    return json.loads(text, object_pairs_hook=without_duplicates)


@dataclass
class _OpenNode:
    """A YAML list or mapping that has begun and not ended."""

    anchor: str | None
    size_before: int
    is_mapping: bool
    children: int = 0
    keys: set[str] = field(default_factory=set[str])

    def add(self, event: Any) -> None:
        # ruamel.yaml itself overlooks a duplicate in a mapping that has a merge key.
        is_key = self.is_mapping and self.children % 2 == 0
        key = getattr(event, "value", None)
        if is_key and key is not None:
            if key in self.keys:
                raise ConfigError(f"{_place_of(event.start_mark)}: found duplicate key {key!r}")
            self.keys.add(key)
        self.children += 1


def _check_yaml(events: Iterable[Any]) -> None:
    """Measure a YAML text by its parser's events, before anything is built from it."""
    size = 0
    sizes: dict[str | None, int] = {}  # By anchor.
    open_nodes: list[_OpenNode] = []
    for event in events:
        kind = type(event).__name__.removesuffix("Event")
        if open_nodes and kind in ("Scalar", "Alias", "MappingStart", "SequenceStart"):
            open_nodes[-1].add(event)
        if kind == "Scalar":
            sizes[event.anchor] = len(event.value) + 1
            size += sizes[event.anchor]
        elif kind == "Alias":
            is_endless = any(node.anchor == event.anchor for node in open_nodes)
            size += _MAX_BYTES if is_endless else sizes.get(event.anchor, 0)
        elif kind in ("MappingStart", "SequenceStart"):
            open_nodes.append(_OpenNode(event.anchor, size, is_mapping=kind == "MappingStart"))
            size += 1
        elif kind in ("MappingEnd", "SequenceEnd"):
            node = open_nodes.pop()
            sizes[node.anchor] = size - node.size_before
        if len(open_nodes) > MAX_DEPTH:
            raise ConfigError(f"{_place_of(event.start_mark)}: {_TOO_DEEP}")
        if size > _MAX_BYTES:
            raise ConfigError(f"{_place_of(event.start_mark)}: its aliases make it more than {_MAX_BYTES:,} characters")


def _check_depth(data: object) -> None:
    """Refuse parsed data that is nested too deeply."""
    level: list[Any] = [data]
    for _ in range(MAX_DEPTH + 1):
        containers = [parts for parts in map(plain_parts, level) if parts is not None]
        if not containers:
            return
        level = [item for parts in containers for item in parts]
    raise ConfigError(_TOO_DEEP)


def _place_of(mark: Any) -> str:
    """A position in a YAML text, as people count."""
    return f"line {mark.line + 1}, column {mark.column + 1}"


def _with_plain_layout(text: str, values_in: Callable[[str], _Spans]) -> str:
    """`text` without the no-break spaces that copying from a web page leaves in its layout.

    They stand in the indentation, and around a line's first ``:`` or ``=``. Inside a value, such as a French prompt,
    they are the user's text and stay. `values_in` gives the start and the end of each text value, in order.
    """
    if _NO_BREAK not in text:
        return text
    as_written = values_in(text)
    if all(_is_inside(line.start(), as_written) for line in _LAYOUT.finditer(text) if _NO_BREAK in line[0]):
        return text
    # Where the values are shows only once the layout is readable. Replacing spaces moves none of them.
    values = values_in(_LAYOUT.sub(lambda line: line[0].replace(_NO_BREAK, " "), text))

    def plain(line: re.Match[str]) -> str:
        layout = line["indent"] if _is_inside(line.start(), values) else line[0]
        return layout.replace(_NO_BREAK, " ") + line[0][len(layout) :]

    return _LAYOUT.sub(plain, text)


def _toml_values(text: str) -> _Spans:
    """The strings of a TOML text."""
    return [found.span() for found in _TOML_TEXT.finditer(text)]


def _yaml_values(text: str) -> _Spans:
    """The scalars of a YAML text that are certainly values, up to the first error."""
    from ruamel.yaml.error import YAMLError

    spans: _Spans = []
    line_of_key = None
    depth = 0
    with suppress(YAMLError, ValueError):
        for token in _yaml().scan(text):
            # Without quotes, a scalar that begins a line may be keys that no-break spaces have run together.
            # And one in which a no-break space follows a line break has taken in some later line's indentation.
            if token.id == "<scalar>" and (
                not token.plain or (token.start_mark.line == line_of_key and not re.search("[ \n]\xa0", token.value))
            ):
                spans.append((token.start_mark.index, token.end_mark.index))
            line_of_key = token.start_mark.line if token.id == ":" else None
            if token.id in ("[", "{"):
                depth += 1
            elif token.id in ("]", "}"):
                depth -= 1
            if depth > MAX_DEPTH:  # It is refused later, and scanning on would be slow.
                break
    return spans


def _is_inside(position: int, spans: _Spans) -> bool:
    index = bisect_right(spans, position, key=lambda span: span[1])
    return index < len(spans) and spans[index][0] < position
