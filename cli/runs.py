"""`resultbus ls`, `tag` and `stop`: listing the runs of a sweep, labelling them, and ending live ones cleanly."""

import csv
import os
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, cast

import typer
from rich.console import Console
from rich.text import Text

from ..common.errors import ConfigError, JournalError, first_few, unknown
from ..common.limits import LONGEST_KEY
from ..common.plain import param_text, to_text
from ..common.text import counted, printable
from ..listeners.logs.runs import Lister, RunRow, row_of
from ..trackers.backends.csv import as_cell
from . import options
from .cells import alerts_cell, cut
from .listing import Listing, flat_records, group_record, of_groups, of_runs, size_of
from .output import complain, say, say_json
from .results import STATUSES, Field, Fields, Group, grouped, in_order, meeting
from .terminal import fitted, keep_live, plain_lines, put, remark_lines, without_common_folder

_POLL_SECONDS = 0.2


def ls(
    folders: options.Folders,
    show: Annotated[
        list[str] | None,
        typer.Option(help="Add a column: a metric's latest value, at_best.KEY, a param or a tag.", metavar="KEYS"),
    ] = None,
    sort: Annotated[
        str | None,
        typer.Option(help="A column, param, metric or tag; with a minus before it, descending.", metavar="KEY"),
    ] = None,
    status: Annotated[
        list[str] | None, typer.Option(help="Only runs with this status, such as running,failed.", metavar="NAMES")
    ] = None,
    where: options.Where = None,
    group_by: options.GroupBy = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep the table live, until Ctrl-C.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each row.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print all columns, for a spreadsheet.")] = False,
) -> None:
    """List the runs in the folders, at any depth: each sweep's best first, with status and the params that differ."""
    if as_json and as_csv:
        raise ConfigError("cannot be combined with --json", "--csv")
    if watch and (as_json or as_csv):
        raise ConfigError(f"is for the table; for {'JSON' if as_json else 'CSV'}, call it again", "--watch")

    lister = Lister()

    def look() -> _Answer:
        return _Answer.of(lister.rows(*folders), show or [], sort, status or [], where or [], group_by or [], watch)

    console = Console()
    if watch:
        keep_live(console, lambda: _live_view(look(), console))
        return
    answer = look()
    if as_json:
        for record in answer.records():
            say_json(record)
    elif console.is_terminal and not as_csv:
        put(console, _for_terminal(answer.listing(), console))
    elif not answer.rows:
        complain("no run matches" if status or where else "no runs")
    elif as_csv:
        _say_csv(answer)
    else:
        say(*plain_lines(answer.listing().columns))


@dataclass
class _Answer:
    """The `rows` that `ls` was asked for, in their order, and their `groups` if it groups `by` anything."""

    rows: list[RunRow]
    groups: list[Group[RunRow]]
    by: list[Field]
    shown: list[Field]
    awaited: list[str]

    @classmethod
    def of(
        cls,
        found: list[RunRow],
        show: list[str],
        sort: str | None,
        status: list[str],
        where: list[str],
        group_by: list[str],
        is_live: bool,
    ) -> "_Answer":
        fields = Fields(found, may_come=is_live)
        rows = meeting(_with_status(found, status), where, fields)
        by = fields.several(group_by, "--group-by")
        groups = grouped(rows, by) if by else []
        # An empty column misleads nobody, and a test score comes only at a run's end.
        fields.may_come |= any(row["status"] == "running" for row in found)
        shown = fields.several(show, "--show")
        if sort and by and sort.removeprefix("-") == "n":
            groups = in_order(groups, size_of, descending=sort.startswith("-"))
        elif sort:
            fields.may_come = is_live or not found
            name = sort.removeprefix("-")
            key = fields.one("best" if by and name == "best_mean" else name, "--sort")
            rows = in_order(rows, key.of, descending=sort.startswith("-"))
            is_shared = key[1:] in [each[1:] for each in by]
            groups = in_order(
                groups,
                lambda group: key.of(group.rows[0]) if is_shared else group.spread(key).mean,
                descending=sort.startswith("-"),
            )
            if key.section in ("last", "at_best") and key[1:] not in [each[1:] for each in (*shown, *by)]:
                shown.append(key)
        return cls(rows, groups, by, shown, list(dict.fromkeys(fields.awaited)))

    def records(self) -> list[dict[str, Any]]:
        if self.by:
            return [group_record(group, self.shown) for group in self.groups]
        return cast("list[dict[str, Any]]", self.rows)

    def listing(self) -> Listing:
        listing = of_groups(self.groups, self.by, self.shown) if self.by else of_runs(self.rows, self.shown)
        if self.awaited:
            listing.remarks.append(f"no run has {first_few(self.awaited)} yet")
        return listing


def _say_csv(answer: _Answer) -> None:
    """What is shown follows the first column, under the name by which it was asked for."""
    names, rows = flat_records(answer.records())
    if not answer.by:
        shown = [each for each in answer.shown if each.name not in names]
        names[1:1] = [each.name for each in shown]
        for row, run in zip(rows, answer.rows, strict=True):
            row.update((each.name, each.of(run)) for each in shown)

    def cell(value: Any) -> object:
        if value is None or isinstance(value, int | float):
            return value
        text = param_text(tuple(cast("list[Any]", value)) if isinstance(value, list) else value)
        return as_cell("\n".join(map(printable, text.split("\n"))))  # It may be printed to a terminal.

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(cell, names))
    writer.writerows([cell(row.get(name)) for name in names] for row in rows)


def _live_view(answer: _Answer, console: Console) -> tuple[list[Text], object]:
    progress = [
        (row["run"], row["status"], row["step"], row["tags"], alerts_cell(row["alerts"])) for row in answer.rows
    ]
    listing = answer.listing()
    if console.is_terminal:
        return _for_terminal(listing, console, console.height - 1), progress
    return [Text(line) for line in (*plain_lines(listing.columns), "; ".join(listing.remarks))], progress


def _for_terminal(listing: Listing, console: Console, height: int | None = None) -> list[Text]:
    """The table in colour, without the columns and the rows that do not fit."""
    first, *others = listing.columns
    remarks = list(listing.remarks)
    if not first.cells:
        return remark_lines(remarks, console)
    if first.heading == "Run":
        first, folder = without_common_folder(listing.columns, console.width)
        remarks[0] += f", in {folder}" if folder else ""
    columns, rows = [first, *others], range(len(first.cells))
    _, left_out = fitted(columns, console.width, ())
    if left_out:
        remarks.append(f"no room for {first_few(left_out)}, see --show or --csv")
    if height is not None and len(rows) + 1 + len(remark_lines(remarks, console)) > height:
        remark = "{} are shown: the first and the live ones" if listing.live else "the first {} are shown"
        count = max(height - 1 - len(remark_lines([*remarks, remark.format(height)], console)), 1)
        remarks.append(remark.format(count))
        # A run that has just begun ranks last, and is the very one that is being watched.
        rows = sorted(sorted(rows, key=lambda row: row > 0 and row not in listing.live)[:count])
    return [*fitted(columns, console.width, rows)[0], *remark_lines(remarks, console)]


def tag(
    words: Annotated[
        list[str],
        typer.Argument(help="Runs or folders of runs, and then the tags.", metavar="RUN... KEY=VALUE..."),
    ],
) -> None:
    """Label runs or add a note, while they train or afterwards. `KEY=` removes a tag."""
    from ..training.tagging import tag_run  # Imported late, to keep `ls` quick.

    count = next((at for at in range(1, len(words)) if _is_tag(words[at], words[at - 1])), len(words))
    if count == len(words):
        raise ConfigError("expected a tag after the run, as in: resultbus tag runs/3 verdict=keep")
    tags: dict[str, str | None] = {}
    for word in words[count:]:
        key, sign, text = word.partition("=")
        if not sign or not 0 < len(key.strip()) <= LONGEST_KEY:
            raise ConfigError(f"expected KEY=VALUE, got {cut(word)!r}; put a value with spaces in quotes")
        tags[to_text(key.strip())] = to_text(text) or None
    rows = options.local_runs(words[:count])
    tagged: list[str] = []
    for row in rows:
        try:
            if row["status"] == "unreadable":
                raise JournalError(row["reason"])
            tag_run(Path(row["run"]), tags)
            tagged.append(row["run"])
        except (OSError, JournalError) as error:
            complain(f"{row['run']}: cannot be tagged: {getattr(error, 'strerror', None) or error}")
    if tagged:
        say(f"Tagged {tagged[0] if len(tagged) == 1 else counted(len(tagged), 'run')}.")
    raise typer.Exit(int(len(tagged) < len(rows)))


def _is_tag(word: str, run_before: str) -> bool:
    """Hydra names folders like tags. So what exists is a run, and so is a misspelt neighbour of the run before it."""
    folder = Path(word.partition("=")[0]).parent
    is_neighbour = folder != Path() and Path(run_before).is_relative_to(folder) and Path(run_before) != folder
    return "=" in word and not is_neighbour and not os.path.isdir(word)  # noqa: PTH112 - a note may be too long for a path


def stop(
    runs: Annotated[list[str], typer.Argument(help="Run folders, or folders of runs.", metavar="RUN...")],
    wait: Annotated[bool, typer.Option("--wait", help="Wait until they have ended, and say how.")] = False,
) -> None:
    """Ask each live run to finish its step, save it and end, by putting a file named STOP into its folder.

    Remove that file before you resume such a run.
    Exits 1 if a run could not be asked, or with --wait if one has ended without stopping.
    """
    from ..training.verdicts import STOP_NAME  # Imported late, to keep `ls` quick.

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


def _with_status(rows: list[RunRow], given: Iterable[str]) -> list[RunRow]:
    """Each of `given` may name several, with commas between them."""
    wanted = {word.strip().lower() for words in given for word in words.split(",")}
    if unknown_words := wanted.difference(STATUSES):
        raise ConfigError(unknown("status", min(unknown_words), STATUSES), "--status")
    return [row for row in rows if row["status"] in wanted or not wanted]
