"""Reads tests/surface.txt, the list of all that is public, and compares it with the code."""

import ast
import functools
import importlib
import inspect
import itertools
import json
import re
import sys
import textwrap
from typing import NamedTuple

import typer

from resultbus.cli.app import application
from resultbus.training.config.schema import RESOLVERS, json_schema
from resultbus.training.frameworks.finding import FRAMEWORKS
from support import ROOT

_SUBPACKAGES = ("trackers", "listeners", "policies", "training", "callbacks", "cli")
PACKAGES = [importlib.import_module(name) for name in ("resultbus", *(f"resultbus.{name}" for name in _SUBPACKAGES))]
_NAME_LINE = re.compile(r"(resultbus(?:\.\w+){1,2}|<\w+>)(?:\.(\w+))?(\(.*\))?(?: extends (.+))?")


class Entry(NamedTuple):
    """A line about a Python name. A part that the line lacks is empty."""

    path: str
    member: str
    signature: str
    bases: str


def parse(line):
    return Entry(*_NAME_LINE.fullmatch(line).groups(default=""))


_LINES = [line for line in (ROOT / "tests/surface.txt").read_text().splitlines() if line and not line.startswith("#")]
NAME_LINES = [line for line in _LINES if _NAME_LINE.fullmatch(line)]
SETTING_LINES = [line for line in _LINES if not _NAME_LINE.fullmatch(line)]
ENTRIES = [parse(line) for line in NAME_LINES]


def exported_names():
    return [f"{package.__name__}.{name}" for package in PACKAGES for name in package.__all__]


def find(path):
    """The object at `path`. A `<Name>` has no public path, so that class may be in any of our modules."""
    if not path.startswith("<"):
        package, _, name = path.rpartition(".")
        return getattr(sys.modules[package], name)
    values = [vars(module).get(path.strip("<>")) for module in _our_modules()]
    classes = {value for value in values if inspect.isclass(value) and _is_ours(value)}
    if len(classes) != 1:
        raise AttributeError(f"there must be one class {path}, and there are {len(classes)}")
    return classes.pop()


def problem_with(entry):
    """How the code differs from `entry`, or None if it does not."""
    try:
        value = owner = find(entry.path)
    except AttributeError as error:
        return str(error)
    if entry.member:
        if not hasattr(owner, entry.member) and entry.member not in _members(owner):
            return "is gone"
        value = getattr(owner, entry.member, None)
    if entry.bases and not set(entry.bases.split(", ")) <= {base.__name__ for base in value.__mro__}:
        return "has lost a base"
    if entry.signature or inspect.isfunction(value) or inspect.ismethod(value):
        signature = _signature(value) if callable(value) else "cannot be called"
        if signature != entry.signature:
            return f"is now: {signature}"
    return None


def docstring_of(entry):
    """That of a member may come from any of our base classes. That of a class is never inherited or generated."""
    value = find(entry.path)
    if entry.member:
        return _members(value).get(entry.member, "")
    name = entry.path.strip("<>").rpartition(".")[2]
    holders = [module for module in _our_modules() if vars(module).get(name) is value]
    return next(filter(None, (_docstrings(module).get(name) for module in holders)), "")


def setting_lines():
    """The config keys, the commands' arguments and the frameworks that the code has, as the list spells them."""
    return [*_config_lines(), *_command_lines(), *(f"framework {name}" for name in FRAMEWORKS)]


def _config_lines():
    schema = json_schema()
    sections = {
        "": schema,
        "checkpoints.": schema["properties"]["checkpoints"]["anyOf"][1],
        "recover.": schema["properties"]["recover"]["anyOf"][2],
        "mirror.": schema["properties"]["mirror"]["anyOf"][2],
        "monitor.": schema["$defs"]["monitor"]["anyOf"][1],
    }
    for resolver in RESOLVERS:
        for case in schema["$defs"][resolver.kind]["else"]["allOf"]:
            sections[f"{resolver.kind} {case['if']['properties']['type']['const']}: "] = case["then"]
    for prefix, section in sections.items():
        for name, key in section["properties"].items():
            default = f" = {json.dumps(key['default'])}" if "default" in key else ""
            if name != "type":
                yield f"config {prefix}{name}{default}"


def _command_lines():
    group = typer.main.get_command(application())
    commands = {"resultbus": group} | {f"resultbus {name}": command for name, command in group.commands.items()}
    for name, command in commands.items():
        for parameter in command.params:
            spelled = " ".join(parameter.opts) if parameter.opts[0].startswith("-") else parameter.metavar
            default = f" = {parameter.default}" if parameter.default not in (None, False) else ""
            required = " (required)" if parameter.required else ""
            yield f"{name} {spelled}{default}{required}"


def _signature(function):
    """Without annotations, which may be refined, and without the parameters that are the library's own."""
    parameters = [
        parameter.replace(annotation=parameter.empty, default=_shown(parameter.default))
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self" and not name.startswith("_")
    ]
    return str(inspect.Signature(parameters))


def _shown(default):
    is_plain = default is inspect.Parameter.empty or isinstance(default, str | int | float | tuple | None)
    return default if is_plain else _Unquoted(getattr(default, "__name__", "..."))


class _Unquoted(str):
    __repr__ = str.__str__


def _members(cls):
    """All that `cls` and our base classes declare, each with the nearest docstring that it has."""
    members = {}
    for base in filter(_is_ours, cls.__mro__):
        for name, docstring in _docstrings(base).items():
            members[name] = members.get(name) or docstring
    return members


@functools.cache
def _docstrings(scope):
    """What a module or class defines, or sets on `self`, by name. A variable's docstring is the string below it."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(scope)))
    top = tree.body[0] if inspect.isclass(scope) else tree
    found = {}
    for block in ast.walk(top):
        statements = block.body if isinstance(getattr(block, "body", None), list) else []
        for statement, following in itertools.pairwise([*statements, None]):
            for name, docstring in _declared(statement, following):
                if block is top or name.startswith("self."):
                    name = name.removeprefix("self.")
                    found[name] = found.get(name) or docstring
    return found


def _declared(statement, following):
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        yield statement.name, ast.get_docstring(statement) or ""
    elif isinstance(statement, ast.Assign | ast.AnnAssign):
        docstring = ast.get_docstring(ast.Module([following], [])) or ""
        target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
        for single in getattr(target, "elts", [target]):
            yield ast.unparse(single), docstring


def _our_modules():
    return [module for name, module in list(sys.modules.items()) if name.startswith("resultbus.")]


def _is_ours(cls):
    return cls.__module__.startswith("resultbus.")
