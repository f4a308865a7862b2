"""The arguments that several subcommands take, and what they come to."""

import re
import sys
from collections.abc import Generator, Iterable
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..common.durations import to_seconds
from ..common.errors import ConfigError, located
from ..listeners.logs.base import Hints, hints_of
from ..listeners.logs.runs import RunRow, read_runs
from ..trackers.mirror import is_bucket_url

# The policies and the training layer are imported late, to keep `ls` quick.
if TYPE_CHECKING:
    from ..training.outputs import Output


def _policy_option(text: str, metavar: str) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Policies", show_default=False)


def positive_option(text: str) -> Any:
    """An option for a whole number from 1 up. Typer's own bound is `min` in older versions and `ge` in newer ones."""
    return typer.Option(help=text, metavar="N", callback=_require_positive)


def _require_positive(number: int | None) -> int | None:
    if number is not None and number < 1:
        raise typer.BadParameter(f"expected at least 1, got {number}")
    return number


Logs = Annotated[
    list[str], typer.Argument(help="Files, folders, mirrors or MLflow runs.", metavar="LOG...", show_default=False)
]
OneLog = Annotated[
    str, typer.Argument(help="A file, a folder, a mirror or an MLflow run.", metavar="LOG", show_default=False)
]
Folders = Annotated[
    list[str], typer.Argument(help="Runs, or folders with runs at any depth.", metavar="FOLDER...", show_default=False)
]
X = Annotated[str, typer.Option("--x", help="Chart by this key, such as tokens, or by `time`.", metavar="KEY")]
StepColumn = Annotated[
    str | None, typer.Option(help="The column or field that holds the step, or `row` to count rows.", metavar="NAME")
]
Pattern = Annotated[
    str | None,
    typer.Option(help="For a printed log: a regular expression with a named group per metric.", metavar="REGEX"),
]
Where = Annotated[
    list[str] | None,
    typer.Option(help="Only runs whose param, metric or tag meets this, such as 'lr<0.01'.", metavar="CONDITION"),
]
GroupBy = Annotated[
    list[str] | None,
    typer.Option(help="Take the runs that agree in these as one setting, such as lr,width.", metavar="PARAMS"),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Also replace a file that this command did not make.")]
Config = Annotated[list[str] | None, _policy_option("Take the monitor and the policies from a config.", "FILE")]
Monitor = Annotated[str | None, _policy_option("The key of the metric.", "KEY")]
Mode = Annotated[str | None, _policy_option("Whether lower or higher is better.", "min|max")]
Patience = Annotated[int | None, _policy_option("Stop after so many evaluations without an improvement.", "N")]
PatienceSteps = Annotated[int | None, _policy_option("Stop after so many steps without an improvement.", "N")]
MinDelta = Annotated[float | None, _policy_option("An improvement has to be larger than this.", "X")]
Blowup = Annotated[
    bool, typer.Option("--blowup", help="Stop if the metric blows up, or is not finite.", rich_help_panel="Policies")
]


@dataclass(frozen=True)
class PolicyFlags:
    """The short flags lie over the config. A patience replaces that of its early stopping, or adds one."""

    config: list[str] | None
    monitor: str | None
    mode: str | None
    patience: int | None = None
    patience_steps: int | None = None
    min_delta: float | None = None
    blowup: bool = False

    def resolved(self) -> dict[str, Any]:
        """The keys of a config that are about policies. Raises `ConfigError`."""
        from ..policies.build import POLICY_KEYS, policies_outside_a_run
        from ..training.config.layers import Layers
        from ..training.config.models import as_settings

        import_from(Path(file).parent for file in self.config or ())
        given = {"monitor.metric": self.monitor, "monitor.mode": self.mode}
        layers = Layers(self.config, {}, {path: value for path, value in given.items() if value is not None})
        with _named_by_flag(), layers.blaming():
            settings = as_settings(layers.resolve(params_are_checked=True))
            config = {key: settings[key] for key in POLICY_KEYS if key in settings}
            config["stop"] = self._with_early_stopping(config["stop"])
            if self.blowup:
                config["stop"] = [*config["stop"], "blowup"]
            policies_outside_a_run(config)
        return config

    def _with_early_stopping(self, stop: list[Any]) -> list[Any]:
        from ..policies.stoppers.combined import stopper_resolver

        flags = {"patience": self.patience, "patience_steps": self.patience_steps, "min_delta": self.min_delta}
        given = {name: value for name, value in flags.items() if value is not None}
        if not given:
            return stop
        entries: list[Any] = [{"type": entry} if isinstance(entry, str) else entry for entry in stop]
        is_early = [all(map(stopper_resolver.recipe(entry).takes, flags)) for entry in entries]
        index = is_early.index(True) if any(is_early) else len(stop)
        old: dict[str, Any] = entries[index] if any(is_early) else {"type": "early_stopping"}
        cleared = {"patience": None, "patience_steps": None} if given.keys() != {"min_delta"} else {}
        return [*stop[:index], old | cleared | given, *stop[index + 1 :]]


def local_runs(folders: list[str]) -> list[RunRow]:
    """The runs for a command that changes their folders, as `ls` lists them. Raises if there are none."""
    if urls := list(filter(is_bucket_url, folders)):
        raise ConfigError(f"{urls[0]} is a mirror, which only its run changes; name the run's folder")
    rows = read_runs(*folders)
    if not rows:
        raise ConfigError(f"there is no run in {', '.join(folders)}")
    return rows


def hints(step_column: str | None, pattern: str | None) -> Hints:
    """What the two flags say about the logs."""
    with _named_by_flag():
        return hints_of(step_column, pattern)


def no_monitor() -> ConfigError:
    """The error for a command that needs a metric and was given none."""
    return ConfigError("missing; name the metric, as in --monitor val/loss --mode min", "--monitor")


def seconds_in(text: str, flag: str, *, may_be_zero: bool = False) -> float:
    """A duration on the command line, where even a number of seconds is text."""
    with located(flag):
        return to_seconds(float(text) if re.fullmatch(r"(\d*\.)?\d+", text) else text, may_be_zero=may_be_zero)


def page_output(path: Path, command: str, overwrite: bool) -> "Output":
    """Where a page goes. It is checked before any log is read: `-o *.csv` must not cost one."""
    from ..training.outputs import Output

    with _named_by_flag():
        output = Output(path, command, overwrite)
        output.require_replaceable()
    return output


def import_from(folders: Iterable[Path]) -> None:
    """Let a config name the user's modules as it does under their script: those in `folders` and in the working one."""
    sys.path += [str(folder.absolute()) for folder in (Path(), *folders)]


@contextmanager
def _named_by_flag() -> Generator[None]:
    try:
        yield
    except ConfigError as error:
        if error.source in (None, "overrides") and error.place:
            name = str(error.place[-1]).replace("_", "-")
            if name in ("metric", "monitor"):
                raise no_monitor() from None
            raise ConfigError(error.problem, f"--{name}") from None
        raise
