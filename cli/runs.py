"""`resultbus ls` and `resultbus stop`: listing the runs of a sweep, and ending live ones cleanly."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from rich.cells import cell_len
from rich.console import Console
from rich.live import Live
from rich.text import Text

from ..common.errors import ConfigError, unknown
from ..common.plain import param_text
from ..common.text import counted
from ..listeners.logs.runs import RunRow, differing_params, read_runs, row_of
from ..trackers.journal.state import Outcome
from ..training.verdicts import STOP_NAME
from . import options
from .cells import best_cell, cut, status_cell
from .output import complain, figure, say, say_json, table
from .results import Fields, in_order, meeting

_REFRESH_SECONDS = 1.0
_POLL_SECONDS = 0.2
_COLOURS = {"running": "green", "paused": "yellow", "failed": "red", "killed": "red", "unreadable": "red"}
_STATUSES = ("running", *get_args(Outcome), "unreadable")


def ls(
    folders: options.Folders,
    sort: Annotated[
        str | None, typer.Option(help="A column or a param; with a minus before it, descending.", metavar="KEY")
    ] = None,
    status: Annotated[
        list[str] | None, typer.Option(help="Only runs with this status, such as running,failed.", metavar="NAMES")
    ] = None,
    where: Annotated[
        list[str] | None, typer.Option(help="Only runs that meet this, such as 'lr<0.01'.", metavar="CONDITION")
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep the table live, until Ctrl-C.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line, one per run.")] = False,
) -> None:
    """List the runs in the folders, at any depth: each sweep's best first, with status and the params that differ."""

    def chosen() -> list[RunRow]:
        found = read_runs(*folders)
        fields = Fields(found, may_come=watch)
        rows = meeting(_with_status(found, status or ()), where or (), fields)
        if not sort:
            return rows
        return in_order(rows, fields.one(sort.removeprefix("-"), "--sort").of, descending=sort.startswith("-"))

    if watch and as_json:
        raise ConfigError("is for the table; for JSON, call it again", "--watch")
    console = Console()
    if watch:
        with suppress(KeyboardInterrupt):
            _watch(console, chosen)
    elif as_json:
        for row in chosen():
            say_json(row)
    elif console.is_terminal:
        console.print(_for_terminal(chosen(), console.width), soft_wrap=True)
    elif rows := chosen():
        say(*table(_cells_of(rows), indent=""))
    else:
        complain("no run matches" if status or where else "no runs")


def stop(
    runs: Annotated[list[str], typer.Argument(help="Run folders, or folders of runs.", metavar="RUN...")],
    wait: Annotated[bool, typer.Option("--wait", help="Wait until they have ended, and say how.")] = False,
) -> None:
    """Ask each live run to finish its step, save it and end, by putting a file named STOP into its folder.

    Remove that file before you resume such a run.
    Exits 1 if a run could not be asked, or with --wait if one has ended without stopping.
    """
    rows = options.local_runs(runs)
    asked: list[Path] = []
    status = 0
    for row in rows:
        folder = Path(row["run"])
        if row["status"] == "running":
            try:
                (folder / STOP_NAME).touch()
            except OSError as error:
                complain(f"{folder}: cannot be asked to stop: {error.strerror}")
                status = 1
            else:
                asked.append(folder)
                say(f"{folder}: asked to stop after its current step")
        elif len(rows) <= len(runs):  # It was named itself.
            say(f"{folder}: is not running; it is {row['status']}")
    if not asked and not status and len(rows) > len(runs):
        say(f"None of the {len(rows)} runs is running.")
    if wait:
        for folder in asked:
            row = _wait_for_end(folder)
            if row["status"] == "stopped":
                say(f"{folder}: {_how_it_ended(row)}")
            else:
                complain(f"{folder}: did not stop as asked: {_how_it_ended(row)}. Its {STOP_NAME} file stays")
                status = 1
    raise typer.Exit(status)


def _how_it_ended(row: RunRow) -> str:
    step = "" if row["step"] is None else f" at step {row['step']}"
    reason = f" ({row['reason']})" if row["reason"] else ""
    return f"{row['status']}{step}{reason}"


def _wait_for_end(folder: Path) -> RunRow:
    while True:
        row = row_of(folder)
        if row["status"] != "running":
            return row
        time.sleep(_POLL_SECONDS)


def _watch(console: Console, chosen: Callable[[], list[RunRow]]) -> None:
    """On a terminal the table is redrawn. Anywhere else it is printed again when a status or a step has changed."""
    printed = None
    with Live(console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False) as live:
        while True:
            began = time.monotonic()
            rows = chosen()
            progress = [(row["run"], row["status"], row["step"]) for row in rows]
            if console.is_terminal:
                live.update(_for_terminal(rows, console.width, console.height - 1), refresh=True)
            elif progress != printed:
                printed = progress
                say(*table(_cells_of(rows), indent=""), _tally(rows), "")
            time.sleep(max(_REFRESH_SECONDS, 4 * (time.monotonic() - began)))


def _for_terminal(rows: list[RunRow], width: int, height: int | None = None) -> Text:
    """The table in colour, without the params and the runs that do not fit."""
    shown = rows if height is None else rows[: max(height - 2, 1)]
    cells = _cells_of(rows)[: len(shown) + 1]
    all_columns = len(cells[0])
    before_params = cells[0].index("Age") + 1  # These stay however narrow the terminal is.
    ends = accumulate(max(map(cell_len, column)) + 2 for column in zip(*cells, strict=True))
    fitting = max(before_params, sum(end - 2 <= width for end in ends))
    header, *lines = table([line[:fitting] for line in cells], indent="")
    text = Text(f"{header}\n" if rows else "", no_wrap=True, overflow="ellipsis")
    text.stylize("bold")
    for row, line, (_, status, *_) in zip(shown, lines, cells[1:], strict=True):
        start = len(text) + max(line.find(f"  {row['status']}", len(row["run"])) + 2, 0)
        text.append(f"{line}\n").stylize(_COLOURS.get(row["status"], ""), start, start + len(status))
    remarks = [_tally(rows)]
    if len(shown) < len(rows):
        remarks.append(f"the first {len(shown)} are shown")
    if fitting < all_columns:
        remarks.append(f"{all_columns - fitting} more params differ, see --json")
    return text.append("; ".join(remarks), "dim")


def _with_status(rows: list[RunRow], given: Iterable[str]) -> list[RunRow]:
    """Each of `given` may name several, with commas between them."""
    wanted = {word.strip().lower() for words in given for word in words.split(",")}
    if unknown_words := wanted.difference(_STATUSES):
        raise ConfigError(unknown("status", min(unknown_words), _STATUSES), "--status")
    return [row for row in rows if row["status"] in wanted or not wanted]


def _cells_of(rows: list[RunRow]) -> list[list[str]]:
    """The header, and a line for each run. Its last columns are the params that differ."""
    monitors = {row["monitor"] for row in rows} - {None}
    keys = differing_params([(row["params"], bool(row["step"])) for row in rows])
    best_heading = f"Best {next(iter(monitors))}" if len(monitors) == 1 else "Best"
    marks = {"Sweep": "sweep"} if len({row["sweep"] for row in rows} - {None}) > 1 else {}
    if any(row["copy_of"] for row in rows):
        marks["Copy of"] = "copy_of"
    lines = [["Run", "Status", "Step", *marks, best_heading, "At", "Age", *keys]]
    for row in rows:
        value = row["best_value"]
        best = "" if value is None else best_cell(value, row["monitor"], names_metric=len(monitors) > 1)
        step = "" if row["step"] is None else str(row["step"])
        best_step = "" if row["best_step"] is None else str(row["best_step"])
        age = "" if row["age"] is None else _in_one_unit(row["age"])
        params = (param_cell(row["params"], key) for key in keys)
        status = status_cell(row["status"], row["reason"])
        marked = (str(row.get(key) or "") for key in marks.values())
        lines.append([row["run"], status, step, *marked, best, best_step, age, *params])
    return lines


def param_cell(params: dict[str, Any], key: str) -> str:
    """Empty if the run lacks it."""
    value = params.get(key, "")
    return figure(value) if isinstance(value, float) else cut(param_text(value))


def _tally(rows: list[RunRow]) -> str:
    """How many runs there are, of each status."""
    counts = Counter(row["status"] for row in rows)
    each = ", ".join(f"{counts[status]} {status}" for status in _STATUSES if counts[status])
    return f"{counted(len(rows), 'run')}: {each}" if rows else "0 runs"


def _in_one_unit(seconds: float) -> str:
    units = [("d", 86400), ("h", 3600), ("m", 60)]
    name, size = next(((name, size) for name, size in units if seconds >= 2 * size), ("s", 1))
    return f"{seconds // size:.0f}{name}"
