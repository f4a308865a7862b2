"""The commands about checkpoints: `clean`, `rewind`, `verify` and `weights`."""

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
from ..trackers.events import PASSING_REASONS
from ..trackers.journal.format import JOURNAL_NAME
from ..training import verifying
from ..training.checkpoints.cleaning import Cleaning, bytes_freed, carry_out, plan_cleaning, spare_needed
from ..training.rewinding import Rewind, plan_rewind
from ..training.verifying import Finding, Verdict
from ..training.weights.export import export_weights
from . import options
from .output import complain, figure, listed, progress_bar, say, table


def clean(
    folders: options.Folders,
    keep: Annotated[
        int | None, options.positive_option("Keep the checkpoints of only the best N runs of each sweep.")
    ] = None,
    best_only: Annotated[bool, typer.Option("--best-only", help="Of a run's checkpoints, keep only the best.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would be deleted.")] = False,
) -> None:
    """Delete checkpoints, after showing which and asking. Logs stay, and so does whatever a later job needs.

    Exits 1 if the answer is no, or if something could not be deleted.
    """
    if keep is None and not best_only:
        raise ConfigError("say what stays: --keep N for the best N runs, --best-only for each run's best, or both")
    rows = options.local_runs(folders)
    with progress_bar("Checking the checkpoints that stay") as progress:
        plans = plan_cleaning(rows, keep, best_only=best_only, progress=progress)
        spare_needed(plans, folders)
    sizes = bytes_freed(plans)
    header = ("Run", "Status", "Best saved", "Keeps", "Deletes", "Frees", "Why it keeps them")
    say(*table([header, *map(_cells, plans, sizes)], indent=""))
    due = [plan for plan in plans if plan.doomed or plan.leftovers]
    if not due:
        say("There is nothing to delete.")
        return
    if dry_run:
        say(f"This would delete {_in_all(plans, sizes)}.")
        return
    if not yes:
        if not _confirms(f"Delete {_in_all(plans, sizes)}? [y/N] "):
            say("Nothing was deleted. To delete without being asked, add --yes.")
            raise typer.Exit(1)
        spare_needed(plans, folders)  # A run may have started from one of them while the question stood.
        sizes = bytes_freed(plans)
    failed = [plan for plan in due if not _succeeds(plan)]
    if failed:
        say(f"Deleted all but those of {counted(len(failed), 'run')}.")
        raise typer.Exit(1)
    say(f"Deleted {_in_all(plans, sizes)}.")


def _in_all(plans: list[Cleaning], sizes: list[int]) -> str:
    return f"{counted(sum(len(plan.doomed) for plan in plans), 'checkpoint')}, {decimal(sum(sizes))}"


def _cells(plan: Cleaning, size: int) -> tuple[str, ...]:
    run = plan.row["run"], plan.row["status"], figure(plan.score)
    if plan.left_alone:
        return *run, "all", "none", "", f"left alone: {plan.left_alone}"
    kept = [(each.step, plan.reasons[each.location]) for each in plan.checkpoints if each.location in plan.reasons]
    reasons = list(dict.fromkeys(reason for _, reason in kept))
    if len(reasons) > 1:
        reasons = [f"{listed(step for step, own in kept if own == reason)}: {reason}" for reason in reasons]
    doomed = listed(checkpoint.step for checkpoint in plan.doomed)
    return *run, listed(step for step, _ in kept), doomed, decimal(size), "; ".join(reasons)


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


def rewind(
    run: Annotated[str, typer.Argument(help="A run folder, or its URL.", metavar="RUN", show_default=False)],
    to: Annotated[int, typer.Option(help="The step of the checkpoint.", metavar="STEP", show_default=False)],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would become void.")] = False,
) -> None:
    """Have the run's next job go on from an earlier checkpoint, after showing what becomes void and asking.

    It deletes no checkpoint. Until that job trains, another rewind takes the place of this one, also to a later step.
    Exits 1 if the answer is no, or if the run's mirror could not be brought up to date.
    """
    plan = plan_rewind(run, to)
    if plan is None:
        say(f"There is nothing to rewind: the next job goes on after step {to} as it is.")
        return
    say(*_consequences(plan))
    if dry_run:
        return
    if not yes and not _confirms(f"Rewind {run} to step {to}? [y/N] "):
        say("Nothing was changed. To rewind without being asked, add --yes.")
        raise typer.Exit(1)
    losses = plan.carry_out()
    for loss in losses:
        complain(loss)
    if losses:
        raise typer.Exit(1)
    say("Undone." if plan.event.is_undo else f"Rewound. A job with `resume: true` goes on after step {to}.")


def _consequences(plan: Rewind) -> Iterator[str]:
    event, before = plan.event, plan.state.before_open_rewind()
    if plan.state.open_rewind is not None:
        yield f"This undoes the rewind to step {plan.state.last_saved_step}."
    if event.is_undo:
        return
    if plan.reached_step > event.step:
        yield f"What was logged after step {event.step}, up to step {plan.reached_step}, becomes void."
    if stop := before.divergence or before.stop:
        is_asked_again = stop.step <= event.step and not (stop.requested or stop.reason in PASSING_REASONS)
        fate = "is lifted, unless the config leads to it again" if is_asked_again else "becomes void"
        yield f"The stop at step {stop.step} ({stop.reason}) {fate}."
    if steps := [each.step for each in before.rollbacks if each.step > event.step]:
        yield f"The rollbacks at these steps become void, and no longer count as attempts: {listed(steps)}."
    if plan.stop_file is not None:
        yield f"The file {plan.stop_file.name} is removed."
    if before.best is not None and before.best[0] > event.step:
        yield f"The best, {figure(before.best[1])} at step {before.best[0]}, becomes void."
        if event.standing is not None and event.standing.best_step is not None:
            step, value = event.standing.best_step, figure(event.standing.best_value)
            lack = "" if step in dict(event.checkpoints) else ", which has no checkpoint"
            yield f"The best is then {value} at step {step}{lack}."
    if steps := [step for step, path in plan.later_checkpoints if path in event.discarded]:
        yield f"The next job deletes the checkpoints of these steps, once it has saved one of its own: {listed(steps)}."
    for path in event.spared:
        yield f"{plan.source.rstrip('/')}/{path} stays, though the run no longer counts it."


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
    item: Annotated[
        str | None, typer.Option(help="The name under which it was registered.", metavar="NAME", show_default=MODEL)
    ] = None,
    average: Annotated[int, options.positive_option("Write the mean of the best N checkpoints.")] = 1,
    overwrite: options.Overwrite = False,
) -> None:
    """Write the best checkpoint's model alone, as safetensors.

    A Hugging Face model becomes a folder that from_pretrained opens, unless PATH ends in .safetensors.
    No pickled code is run, and the run may be training meanwhile.
    """
    try:
        chosen = int(which) if which.isdecimal() else which
        used = export_weights(run, output, which=chosen, item=item, average=average, overwrite=overwrite)
    except ConfigError as error:
        if error.place and error.place[0] in ("output", "item", "average"):
            raise ConfigError(error.problem, f"--{error.place[0]}") from None
        raise
    steps = ", ".join(str(checkpoint.step) for checkpoint in used)
    what = f"{item or MODEL} of step" if average == 1 else f"the mean {item or MODEL} of steps"
    say(f"Wrote {output}: {what} {steps}")
    folder = Path(run).expanduser()
    if which == "best" and has_journal(folder):
        row = row_of(folder)
        if row["best_step"] not in (None, used[0].step):
            complain(f"the run's best, {figure(row['best_value'])} at step {row['best_step']}, has no checkpoint")
