"""What programs can rely on, one line each: `python -m support.surface` prints it."""

import ast
import dataclasses
import importlib
import inspect
import itertools
import json
import os
import sys
import textwrap

import typer

import resultbus
from resultbus.cli.app import app
from resultbus.listeners import MetricView
from resultbus.listeners.loggers.tracker import AttachedTracker
from resultbus.listeners.series import Point
from resultbus.policies.offline.replay import Outcome
from resultbus.policies.tuning.inputs import Expectation
from resultbus.trackers.bus import Bus, Subscription
from resultbus.training import LoopDriver
from resultbus.training.config.schema import RESOLVERS, json_schema
from resultbus.training.frameworks.finding import FRAMEWORKS
from resultbus.training.loop import Steps

PACKAGES = [f"resultbus.{name}" for name in ("trackers", "listeners", "policies", "training", "callbacks", "cli")]
# Nobody imports these, but public calls return them.
RETURNED = [AttachedTracker, Bus, Expectation, Outcome, Point, Steps, Subscription]
# These can be imported for annotations, but only the library builds them.
HANDED_OUT = [LoopDriver, MetricView]
_PROTOCOLS = {"__call__", "__enter__", "__iter__", "__len__", "__getitem__", "__next__"}


def public_names():
    modules = map(importlib.import_module, PACKAGES)
    return {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}


def public_classes():
    named = {name: value for name, value in public_names().items() if inspect.isclass(value)}
    return named | {f"<{cls.__name__}>": cls for cls in RETURNED}


def members(cls):
    """By name: each public method, property and attribute that `cls` adds to its public bases, and its docstring."""
    public_bases = [base for base in cls.__mro__[1:] if base in public_classes().values()]
    hidden = [base for base in cls.__mro__ if _is_ours(base) and not any(base in b.__mro__ for b in public_bases)]
    inherited = {name for base in cls.__mro__ if base not in hidden and _is_ours(base) for name in _declared(base)}
    # A framework calls its own hooks, and says what they are.
    inherited |= {
        name for base in cls.__mro__ if base.__module__.partition(".")[0] in FRAMEWORKS for name in vars(base)
    }
    found = {}
    for base in reversed(hidden):
        found |= {name: doc or found.get(name) for name, doc in _declared(base).items()}
    found.pop("model_config", None)  # pydantic's
    return {
        name: doc
        for name, doc in sorted(found.items())
        if (name in _PROTOCOLS or not name.startswith("_")) and name not in inherited and not _is_internal(doc)
    }


def docstring_of(name, value):
    """Not one that is inherited or generated. That of a resolver stands below its assignment."""
    if inspect.isclass(value) or inspect.isfunction(value):
        return ast.get_docstring(ast.parse(textwrap.dedent(inspect.getsource(value))).body[0])
    package, _, variable = name.rpartition(".")
    modules = [module for path, module in sys.modules.items() if path.startswith(f"{package}.")]
    trees = (ast.parse(inspect.getsource(module)) for module in modules if variable in vars(module))
    return next(filter(None, (_documented(tree).get(variable) for tree in trees)), None)


def lines():
    found = [line for name, value in (public_names() | public_classes()).items() for line in lines_of(name, value)]
    found += [f"resultbus.{name}" for name in resultbus.__all__]
    return [*found, *_config_lines(), *_command_lines(), *(f"framework {name}" for name in FRAMEWORKS)]


def lines_of(name, value):
    if inspect.isclass(value):
        return list(_class_lines(name, value))
    return [name + _signature(value) if inspect.isfunction(value) else name]


def _class_lines(name, cls):
    known = [
        *public_classes().values(),
        ValueError,
        TypeError,
        LookupError,
        ImportError,
        RuntimeError,
        UserWarning,
        tuple,
    ]
    bases = [base for base in cls.__mro__[1:] if base in known]
    nearest = [base.__name__ for base in bases if not any(base in other.__mro__[1:] for other in bases)]
    yield name + (f" extends {', '.join(nearest)}" if nearest else "")
    is_built_by_users = cls not in (*RETURNED, *HANDED_OUT)
    if is_built_by_users and _is_ours(cls.__init__) and not _is_internal(cls.__init__.__doc__):
        yield name + _signature(cls.__init__, skip=1)
    fields = [field.name for field in dataclasses.fields(cls)] if "__dataclass_fields__" in vars(cls) else []
    for member in members(cls):
        if member in fields and not name.startswith("<") and member in inspect.signature(cls.__init__).parameters:
            continue
        value = inspect.getattr_static(cls, member, None)
        function = getattr(value, "__func__", value)
        yield f"{name}.{member}{_signature(function, skip=1) if inspect.isfunction(function) else ''}"


def _config_lines():
    schema = json_schema()
    sections = {
        "": schema,
        "checkpoints.": schema["properties"]["checkpoints"]["anyOf"][1],
        "monitor.": schema["$defs"]["monitor"]["anyOf"][1],
    }
    for resolver in RESOLVERS:
        for case in schema["$defs"][resolver.kind]["else"]["allOf"]:
            sections[f"{resolver.kind} {case['if']['properties']['type']['const']}: "] = case["then"]
    for prefix, section in sections.items():
        keys = (f"{name}{_default(key)}" for name, key in section["properties"].items() if name != "type")
        yield from (f"config {prefix}{key}" for key in keys)


def _command_lines():
    group = typer.main.get_command(app)
    for name, command in {"": group, **group.commands}.items():
        for parameter in command.params:
            is_flag = parameter.opts[0].startswith("-")
            spelled = " ".join(parameter.opts) if is_flag else parameter.metavar
            default = f" = {parameter.default}" if parameter.default not in (None, False) else ""
            yield " ".join(filter(None, ["resultbus", name, spelled])) + default + " (required)" * parameter.required


def _default(key):
    return f" = {json.dumps(key['default'])}" if "default" in key else ""


def _signature(function, skip=0):
    """Without annotations, which may be refined, and without the parameters that are the library's own."""
    parameters = [
        parameter.replace(annotation=parameter.empty, default=_shown(parameter.default))
        for parameter in list(inspect.signature(function).parameters.values())[skip:]
        if not parameter.name.startswith("_")
    ]
    return str(inspect.Signature(parameters))


def _shown(default):
    is_plain = default is inspect.Parameter.empty or isinstance(default, str | int | float | tuple | None)
    return default if is_plain else _Text(getattr(default, "__name__", "..."))


@dataclasses.dataclass(repr=False)
class _Text:
    text: str

    def __repr__(self):
        return self.text


def _declared(cls):
    """The names in the body of `cls`, and those that its methods set on `self`, with the docstring after each."""
    body = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0]
    names = {node.name: ast.get_docstring(node) for node in body.body if isinstance(node, ast.FunctionDef)}
    return _documented(body) | names


def _documented(tree):
    names = {}
    for block in (node for node in ast.walk(tree) if isinstance(getattr(node, "body", None), list)):
        for node, following in itertools.pairwise([*block.body, None]):
            text = getattr(getattr(following, "value", None), "value", None) if type(following) is ast.Expr else None
            for name in _assigned(node, is_at_top=block is tree):
                names[name] = names.get(name) or (text if isinstance(text, str) else None)
    return names


def _assigned(node, is_at_top):
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    for target in (inner for outer in targets for inner in getattr(outer, "elts", [outer])):
        if isinstance(target, ast.Name) and is_at_top:
            yield target.id
        elif isinstance(target, ast.Attribute) and getattr(target.value, "id", None) == "self":
            yield target.attr


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("resultbus.")


def _is_internal(docstring):
    return (docstring or "").startswith("Internal")


if __name__ == "__main__":
    os.environ.setdefault("KERAS_BACKEND", "torch")
    print(*lines(), sep="\n")
