"""Writes docs/reference.md from the schema of a config: `make reference`."""

import json

from resultbus.training.config.schema import RESOLVERS, json_schema
from support import ROOT

PAGE = ROOT / "docs/reference.md"
_INTRODUCTION = """\
# Config reference

Every key of a [config](config.md). `make reference` writes this page from the models that validate it, and a test fails
if the two differ. [Trackers](trackers.md), [policies](policies.md) and [clusters](clusters.md) explain them.
"""
_WORDS = {"string": "text", "integer": "whole number", "boolean": "true or false", "object": "mapping"}
_PHRASES = {
    "whole number, text, mapping": "steps, duration",
    "text, number, mapping": "duration",
    "text, number": "text",
}


def render():
    schema = json_schema()
    keys = dict(schema["properties"])
    keys |= {f"checkpoints.{name}": key for name, key in keys["checkpoints"]["anyOf"][1]["properties"].items()}
    for section in ("recover", "mirror"):
        keys |= {f"{section}.{name}": key for name, key in keys[section]["anyOf"][2]["properties"].items()}
    parts = [_INTRODUCTION, "## The run\n", _table({"properties": keys}, with_meaning=True)]
    monitor = schema["$defs"]["monitor"]["anyOf"][1]
    parts += ["## A monitor\n", _table(monitor)]
    for resolver in RESOLVERS:
        parts.append(f"## {resolver.kind.capitalize()}s\n")
        for case in schema["$defs"][resolver.kind]["else"]["allOf"]:
            name = case["if"]["properties"]["type"]["const"]
            settings = case["then"]
            parts += [f"### `{name}`\n", prose(settings["description"]), _table(settings)]
    return "\n".join(parts)


def prose(docstring):
    return docstring.replace("``", "`").replace(":class:", "").replace(":meth:", "").replace(":func:", "") + "\n"


def _table(schema, with_meaning=False):
    rows = [["Key", "Takes", "Default", "Meaning"], ["---"] * 4]
    for name, key in schema["properties"].items():
        default = f"`{json.dumps(key['default'])}`" if "default" in key else ""
        needed = name in schema.get("required", ())
        if name != "type":
            rows.append([f"`{name}`", _takes(key), "required" if needed else default, key.get("description")])
    columns = 4 if with_meaning else 3
    return "".join(f"| {' | '.join(row[:columns])} |\n" for row in rows)


def _takes(key):
    if "$ref" in key:
        return key["$ref"].rpartition("/")[2]
    if "else" in key:
        return f"{_takes(key['else'])}s"
    if "const" in key:
        return json.dumps(key["const"])
    if "enum" in key:
        return ", ".join(f"`{choice}`" for choice in key["enum"])
    if "anyOf" in key:
        choices = ", ".join(dict.fromkeys(filter(None, ", ".join(map(_takes, key["anyOf"])).split(", "))))
        for kinds, phrase in _PHRASES.items():
            choices = choices.replace(kinds, phrase)
        return choices
    kinds = key.get("type", "anything")
    words = [_WORDS.get(kind, kind) for kind in ([kinds] if isinstance(kinds, str) else kinds) if kind != "null"]
    bounds = [f" {word} {key[name]}" for name, word in (("minimum", "from"), ("maximum", "to")) if name in key]
    return ", ".join(words).replace("array", "list") + "".join(bounds)


if __name__ == "__main__":
    PAGE.write_text(render())
