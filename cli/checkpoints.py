"""`resultbus clean`, `verify` and `weights`: deleting checkpoints, checking them, and getting the model out."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, get_args

import typer
from rich.filesize import decimal

from ..common.errors import ConfigError, ResultbusError
from ..common.manifest import MODEL
from ..common.text import counted
from ..listeners.logs.folders import has_journal
from ..listeners.logs.runs import row_of
from ..trackers.journal.format import JOURNAL_NAME
from ..training import verifying
from ..training.checkpoints.cleaning import Cleaning, carry_out, plan_cleaning
from ..training.verifying import Finding, Verdict
from ..training.weights.export import export_weights
from . import options
from .output import complain, figure, listed, progress_bar, say, table


def clean(
    folders: options.Folders,
    keep: Annotated[int | None, options.positive_option("Keep the checkpoints of only the best N runs.")] = None,
    best_only: Annotated[bool, typer.Option("--best-only", help="Of a run's checkpoints, keep only the best.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would be deleted.")] = False,
) -> None:
    """Delete checkpoints, after showing which and asking. Logs stay, and a run that is live or paused is left alone.

    Exits 1 if the answer is no, or if something could not be deleted.
    """
    if keep is None and not best_only:
        raise ConfigError("say what stays: --keep N for the best N runs, --best-only for each run's best, or both")
    rows = options.local_runs(folders)
    with progress_bar("Checking the checkpoints that stay") as progress:
        plans = plan_cleaning(rows, keep, best_only=best_only, progress=progress)
    sizes = [plan.bytes_freed for plan in plans]
    say(*table([("Run", "Status", "Best saved", "Keeps", "Deletes", "Frees"), *map(_cells, plans, sizes)], indent=""))
    count = sum(len(plan.doomed) for plan in plans)
    if not count:
        say("There is nothing to delete.")
        return
    what = f"{counted(count, 'checkpoint')}, {decimal(sum(sizes))}"
    if dry_run:
        say(f"This would delete {what}.")
        return
    if not yes and not _confirms(f"Delete {what}? [y/N] "):
        say("Nothing was deleted. To delete without being asked, add --yes.")
        raise typer.Exit(1)
    failed = [plan for plan in plans if plan.doomed and not _succeeds(plan)]
    if failed:
        say(f"Deleted all but those of {len(failed)} runs.")
        raise typer.Exit(1)
    say(f"Deleted {what}.")


def _cells(plan: Cleaning, size: int) -> tuple[str, ...]:
    row = plan.row
    kept = listed(checkpoint.step for checkpoint in plan.kept)
    doomed = listed(checkpoint.step for checkpoint in plan.doomed)
    fate = ("all", "none", f"left alone: {plan.left_alone}") if plan.left_alone else (kept, doomed, decimal(size))
    best = row["best_value"] if plan.kept or plan.doomed or plan.left_alone else None
    return row["run"], row["status"], figure(best), *fate


def _confirms(question: str) -> bool:
    """No answer is a no."""
    print(question, end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _succeeds(plan: Cleaning) -> bool:
    try:
        carry_out(plan)
    except (ResultbusError, OSError) as error:
        complain(f"{plan.row['run']}: {error}")
        return False
    return True


def verify(
    runs: Annotated[
        list[str], typer.Argument(help="Run folders or single checkpoints, or their URLs.", metavar="RUN...")
    ],
) -> None:
    """Check that each run's journal and checkpoints still have the bytes that were written.

    Nothing is changed or unpickled, and the run may be training meanwhile.
    Exits 1 if something is damaged, and otherwise 2 if a RUN cannot be read.
    """
    statuses = {_verify_run(run) for run in runs}
    raise typer.Exit(1 if 1 in statuses else max(statuses))


def _verify_run(run: str) -> int:
    """Say what is wrong with one run, and return its exit status. One that is bad must not hold the others up."""
    findings: list[Finding] = []
    try:
        for finding in verifying.verify(run):
            findings.append(finding)
            if finding.problem:
                say(finding.problem)
    except (ResultbusError, OSError) as error:
        complain(error)
        status = 2
    else:
        say(f"{run}: {'; '.join(_in_words(findings))}")
        status = 0
    return 1 if any(finding.verdict == "damaged" for finding in findings) else status


def _in_words(findings: list[Finding]) -> Iterator[str]:
    for verdict in get_args(Verdict):
        names = [finding.path.name for finding in findings if finding.verdict == verdict]
        parts = ["the journal"] if JOURNAL_NAME in names else []
        if count := len(names) - names.count(JOURNAL_NAME):
            parts.append(counted(count, "checkpoint"))
        if parts:
            yield f"{' and '.join(parts)} {'are' if len(names) > 1 else 'is'} {verdict}"


def weights(
    run: Annotated[
        str, typer.Argument(help="A run folder or one checkpoint, or its URL.", metavar="RUN", show_default=False)
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The file or folder to write.", metavar="PATH", show_default=False)
    ],
    which: Annotated[str, typer.Option(help="The checkpoint.", metavar="best|last|STEP")] = "best",
    item: Annotated[str, typer.Option(help="The name under which it was registered.", metavar="NAME")] = MODEL,
    average: Annotated[int, options.positive_option("Write the mean of the best N checkpoints.")] = 1,
) -> None:
    """Write the best checkpoint's model alone, as safetensors.

    A Hugging Face model becomes a folder that from_pretrained opens, unless PATH ends in .safetensors.
    No pickled code is run, and the run may be training meanwhile.
    """
    try:
        used = export_weights(run, output, which=int(which) if which.isdecimal() else which, item=item, average=average)
    except ConfigError as error:
        if error.place and error.place[0] in ("output", "item", "average"):
            raise ConfigError(error.problem, f"--{error.place[0]}") from None
        raise
    steps = ", ".join(str(checkpoint.step) for checkpoint in used)
    what = f"{item} of step" if average == 1 else f"the mean {item} of steps"
    say(f"Wrote {output}: {what} {steps}")
    folder = Path(run).expanduser()
    if which == "best" and has_journal(folder):
        row = row_of(folder)
        if row["best_step"] not in (None, used[0].step):
            complain(f"the run's best, {figure(row['best_value'])} at step {row['best_step']}, has no checkpoint")
