"""`resultbus clean`: free the disk space of a sweep."""

import sys
from typing import Annotated

import typer
from rich.filesize import decimal

from ..common.errors import ConfigError, ResultbusError
from ..training.sweeps.cleaning import Cleaning, carry_out, plan_cleaning
from . import options
from .output import complain, figure, listed, progress_bar, say, table


def clean(
    folders: options.Folders,
    keep: Annotated[
        int | None, typer.Option(help="Keep the checkpoints of only the best N runs.", metavar="N", min=1)
    ] = None,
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
    if not (count := sum(len(plan.doomed) for plan in plans)):
        say("There is nothing to delete.")
        return
    what = f"{count} checkpoint{'s' * (count != 1)}, {decimal(sum(sizes))}"
    if dry_run:
        say(f"This would delete {what}.")
        return
    if not yes and not _confirms(f"Delete {what}? [y/N] "):
        say("Nothing was deleted. To delete without being asked, add --yes.")
        raise typer.Exit(1)
    failed = [plan for plan in plans if plan.doomed and not _succeeds(plan)]
    say(f"Deleted {what}." if not failed else f"Deleted all but those of {len(failed)} runs.")
    raise typer.Exit(bool(failed))


def _cells(plan: Cleaning, size: int) -> tuple[str, ...]:
    row, kept, doomed = plan.row, *(listed(each.step for each in some) for some in (plan.kept, plan.doomed))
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
