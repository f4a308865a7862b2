"""Writes docs/api.md from the lines of tests/surface.txt and the docstrings of what they name: `make reference`."""

import os

from support import ROOT, surface
from support.reference import prose

PAGE = ROOT / "docs/api.md"
_INTRODUCTION = """\
# API reference

Every public name. A name or member that is not on this page may change in any release. `start`, `restore`, `Run`,
`read_runs` and `read_metrics` can also be imported from `resultbus` itself. A class lists only what it adds to its
base. `make reference` writes this page from
[the list of public names](architecture.md#the-public-surface) and their docstrings.
"""


def render():
    packages = {}
    for entry in surface.ENTRIES:
        package, _, name = entry.path.strip("<>").rpartition(".")
        packages.setdefault(package, {}).setdefault(name, []).append(entry)
    del packages["resultbus"]
    parts = [_INTRODUCTION]
    for package, names in packages.items():
        parts.append(f"## `{package}`\n" if package else "## What calls return\n")
        parts += [_section(name, entries) for name, entries in names.items()]
    return "\n".join(parts)


def _section(name, entries):
    own = [entry for entry in entries if not entry.member]
    heading = [f"`{name}{entry.signature}`" for entry in own if entry.signature]
    heading += [f"Extends `{entry.bases}`." for entry in own if entry.bases]
    members = [_member(entry) for entry in entries if entry.member]
    docstring = prose(surface.docstring_of(own[0])).rstrip()
    paragraphs = [f"### `{name}`", " ".join(heading), docstring, "\n".join(members)]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _member(entry):
    item = f"- `{entry.member}{entry.signature}`"
    docstring = " ".join(prose(surface.docstring_of(entry)).split())
    return f"{item}: {docstring}" if docstring else item


if __name__ == "__main__":
    os.environ.setdefault("KERAS_BACKEND", "torch")
    PAGE.write_text(render())
