"""`resultbus check`: validate a config, and show what it comes to."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ..common.errors import ConfigError, located
from ..common.settings.capture import class_named
from ..policies.base import CheckpointKeeper, CheckpointSchedule, Stopper, call, listeners_of
from ..policies.decide import CheckpointRules, PolicySet, decide
from ..policies.keepers import Circumstances, UnionCheckpointKeeper
from ..policies.schedules import UnionCheckpointSchedule
from ..training.config.files import to_yaml
from ..training.config.layers import Layers
from ..training.config.params import require_settings_class
from ..training.config.schema import json_schema
from ..training.starting import preflight
from . import options
from .output import complain, listed, say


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
        say("", *(f"# {line}" for line in _checkpoint_lines(checked.policies, steps)))
    for obstacle in checked.obstacles:
        complain(f"the config is valid, but could not start here now: {obstacle}")


def _checkpoint_lines(policies: PolicySet, steps: int) -> list[str]:
    """The checkpoints of a loop of `steps` steps, or of fewer if a stopper has a step limit.

    Those that step numbers alone decide on are listed. Those that depend on the log or the clock are put in words.
    """
    rules = policies.checkpoints
    if rules is None:
        return ["No checkpoint is written."]
    limits = [call(Stopper.step_limit, stopper) for stopper in policies.stoppers]
    last = min(limit for limit in [steps, *limits] if limit is not None)
    schedules = [(schedule, call(CheckpointSchedule.in_words, schedule)) for schedule in rules.schedule.alternatives()]
    by_step = replace(
        rules,
        schedule=UnionCheckpointSchedule([schedule for schedule, words in schedules if words is None]),
        keeper=UnionCheckpointKeeper([keeper for keeper in rules.keeper.alternatives() if not listeners_of([keeper])]),
        pending=0,
        recovery=None,
        slow_to_tell=(),
    )
    foreseeable = PolicySet(checkpoints=by_step)
    written = [step for step in range(1, last + 1) if decide(foreseeable, step, final=step == last).save]
    # What a keeper of step numbers has let go it never wants back, so asking once gives what asking each time would.
    kept = sorted(by_step.steps_to_keep(dict.fromkeys(written, Circumstances()), None)) if written else []
    lines = [f"Checkpoints in {last} steps", f"  written: {listed(written)}", f"  kept:    {listed(kept)}"]
    lines += [f"  also written: {words}" for _, words in schedules if words]
    if rules.recovery:
        lines.append("  also written: the start, and each rollback")
    return lines + [f"  also kept: {rule}" for rule in _kept_by_score(policies, rules)]


def _kept_by_score(policies: PolicySet, rules: CheckpointRules) -> list[str]:
    counts = {policies.monitor.key: 1} if policies.monitor else {}
    for keeper in rules.keeper.alternatives():
        if isinstance(keeper, CheckpointKeeper) and keeper.keeps_best:
            for key in (listener.selection.key for listener in listeners_of([keeper])):
                counts[key] = max(keeper.keeps_best, counts.get(key, 0))
    kept = [f"the best by {key}" if count == 1 else f"the best {count} by {key}" for key, count in counts.items()]
    if rules.pending:
        kept.append(f"the newest {rules.pending} without a score")
    if rules.recovery or rules.slow_to_tell:
        kept.append("a few from before any trouble that may yet be found")
    return kept
