"""`resultbus check`: validate a config, and show what it comes to."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from ..common.errors import ConfigError, located
from ..common.settings.capture import class_named
from ..policies.offline.forecast import forecast
from ..policies.policy_set import PolicySet
from ..training.config.files import to_yaml
from ..training.config.layers import Layers
from ..training.config.params import require_settings_class
from ..training.config.schema import json_schema
from ..training.starting import preflight
from . import options
from .output import complain, listed


def check(
    layers: Annotated[
        list[str] | None,
        typer.Argument(help="Config files, merged in order, and overrides.", metavar="FILE... [KEY=VALUE]..."),
    ] = None,
    params: Annotated[
        str | None, typer.Option(help="The model or dataclass that validates `params`.", metavar="MODULE.CLASS")
    ] = None,
    steps: Annotated[int | None, options.positive_option("Also show the checkpoints of a run of N steps.")] = None,
    schema: Annotated[bool, typer.Option("--schema", help="Print the JSON Schema for editors instead.")] = False,
) -> None:
    """Validate a config, and print it resolved: with its defaults, RESULTBUS_ variables and overrides.

    It starts nothing and writes nothing. The output is a config itself.
    """
    words = [layer for layer in layers or () if "=" in layer and not os.path.exists(layer)]  # noqa: PTH110 - never raises
    files = [layer for layer in layers or () if layer not in words]
    options.import_from([Path(file).parent for file in files])
    with located("--params"):
        model = None if params is None else require_settings_class(class_named(params))
    if schema:
        print(json.dumps(json_schema(model), indent=2))
        return
    if not files:
        raise ConfigError("name a config file to check, or ask for the --schema")
    merged = Layers(files, os.environ, words)
    with merged.blaming():
        checked = preflight(merged.resolve(params_are_checked=model is not None), model)
    print(to_yaml(checked.record), end="")
    if steps is not None:
        print("".join(f"\n# {line}" for line in _checkpoint_lines(checked.policies, steps)))
    for obstacle in checked.obstacles:
        complain(f"the config is valid, but could not start here now: {obstacle}")


def _checkpoint_lines(policies: PolicySet, steps: int) -> list[str]:
    if policies.checkpoints is None:
        return ["No checkpoint is written."]
    plan = forecast(policies, policies.checkpoints, steps)
    lines = [
        f"Checkpoints in {plan.last_step} steps",
        f"  written: {listed(plan.written)}",
        f"  kept:    {listed(plan.kept)}",
    ]
    lines += [f"  also written: {rule}" for rule in plan.also_written]
    lines += [f"  also kept: {rule}" for rule in plan.also_kept]
    return lines
