"""`resultbus replay`: what the policies would have decided on stored logs."""

from collections.abc import Mapping
from operator import itemgetter
from typing import Annotated, Any

import typer

from ..common.errors import ResultbusError
from ..listeners.logs.base import Hints
from ..listeners.logs.reading import Summary, each_run
from ..listeners.series import Point
from ..policies.abilities import ComparesWithSiblings
from ..policies.offline.build import policies_outside_a_run
from ..policies.offline.replay import Outcome, Replay, Replayer
from ..policies.offline.sweep import Sweep
from . import options
from .log_summary import Examined, examine, run_folder
from .output import at_step, complain, figure, listed, progress_bar, reading_lines, say, say_json, table


def replay(
    logs: options.Logs,
    config: options.Config = None,
    monitor: options.Monitor = None,
    mode: options.Mode = None,
    patience: options.Patience = None,
    patience_steps: options.PatienceSteps = None,
    min_delta: options.MinDelta = None,
    step_column: options.StepColumn = None,
    pattern: options.Pattern = None,
    workers: Annotated[
        int | None, options.positive_option("Play the logs as one sweep, with so many runs at a time.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line, one per log.")] = False,
) -> None:
    """Say where the policies would have stopped each run and why, what that saves and gives up, and what they keep.

    With no policy it summarises each log. If one cannot be read, it goes on with the others and exits 2.
    """
    policies = options.PolicyFlags(config, monitor, mode, patience, patience_steps, min_delta).resolved()
    hints = options.hints(step_column, pattern)
    if workers is not None:
        played, status = play_sweep(each_run(logs), policies, hints, workers)
        for log in played if as_json else ():
            say_json(_as_json(log))
        say(*([] if as_json else sweep_lines(played, policies)))
        raise typer.Exit(status)
    status = 0
    for source in each_run(logs):
        try:
            log = examine(source, policies, hints)
        except ResultbusError as error:
            complain(error)
            status = 2
            continue
        if as_json:
            say_json(_as_json(log))
        else:
            say(log.name, *(_replay_lines(log, log.replay, policies["stop"]) if log.replay else _summary_lines(log)))
    raise typer.Exit(status)


def _replay_lines(log: Examined, replayed: Replay, entries: list[Any]) -> list[str]:
    """A run of ours has made decisions of its own. There the simulated ones must not be taken for those."""
    is_own = log.folder is not None or bool(log.recorded.stop or log.recorded.checkpoints)
    stops, keeps = ("Would stop", "Would keep") if is_own else ("Stop", "Checkpoints")
    rows: list[tuple[str, str]] = []
    if replayed.metric is not None:
        rows.append(("Best", f"{replayed.metric} {at_step(replayed.best)}, of {replayed.evaluations} evaluations"))
    if (stop := replayed.stop) is not None:
        rows += [(stops, f"at step {stop.step} of {replayed.last_step}"), ("Why", f"{stop.reason}: {stop.message}")]
        rows.append(
            ("Steps saved", f"{replayed.steps_saved} ({replayed.steps_saved / max(replayed.last_step, 1):.0%})")
        )
        if replayed.metric is not None:
            rows.append(
                ("Gives up", f"{figure(replayed.given_up)}; the best by then is {at_step(replayed.best_at_stop)}")
            )
    elif entries:
        rows.append((stops, f"never, in {replayed.last_step} steps"))
    rows.append((keeps, listed(replayed.kept_checkpoints)))
    if len(entries) > 1:
        rows += [(f"stop.{index} alone", _in_a_line(outcome)) for index, outcome in enumerate(replayed.stoppers)]
    for key, reading in log.readings.items():
        rows += [("Read from", f"{reading.lines} for {key}, such as: {reading.example}"), ("Step", reading.step)]
    return table(rows + _recorded_rows(log))


def _recorded_rows(log: Examined) -> list[tuple[str, str]]:
    """What a run of ours really did."""
    rows: list[tuple[str, str]] = []
    if (stop := log.recorded.stop) is not None:
        rows.append(("It stopped", f"at step {stop.step}; {stop.reason}: {stop.message}"))
    kept, on_disk = log.recorded.checkpoints, log.on_disk
    if kept or (log.replay and on_disk is not None):
        gone = () if on_disk is None else kept.keys() - on_disk
        rows.append(("It kept", listed(kept) + f"; no longer on disk: {listed(gone)}" * bool(gone)))
    return rows


def _in_a_line(outcome: Outcome) -> str:
    if (stop := outcome.stop) is None:
        return "never stops"
    cost = f"saves {outcome.steps_saved} steps, gives up {figure(outcome.given_up)}"
    return f"stops at step {stop.step}, {cost}; {stop.reason}: {stop.message}"


def _summary_lines(log: Examined) -> list[str]:
    summary = log.summary
    rows: list[tuple[str, ...]] = [("Key", "Values", "Steps", "Lowest", "Highest", "Last")]
    for key, of in summary.keys.items():
        rows.append(
            (key, str(of.count), f"{of.first_step} to {of.last_step}", *map(figure, (of.lowest, of.highest, of.last)))
        )
    decided: list[tuple[str, str]] = []
    if (standing := summary.state.standing) and (best := summary.state.best):
        decided.append(("Its best", f"{standing.metric} {at_step(Point(*best))}"))
    return [*table(rows), *table(decided + _recorded_rows(log)), *reading_lines(log.readings)]


def _as_json(log: Examined) -> dict[str, Any]:
    replayed = log.replay or Replay(None, None, 0, None, None, 0, 0, None, [], [])
    best_step, best_value = replayed.best or (None, None)
    keys = log.summary.keys
    return {
        "log": log.name,
        "metric": replayed.metric,
        "evaluations": replayed.evaluations if replayed.metric else None,
        "last_step": replayed.last_step if log.replay else max((of.last_step for of in keys.values()), default=0),
        "best_step": best_step,
        "best_value": best_value,
        **_outcome_as_json(replayed),
        "kept_checkpoints": replayed.kept_checkpoints,
        **({} if log.on_disk is None else {"checkpoints_on_disk": log.on_disk}),
        **({"read_from": {key: vars(of) for key, of in log.readings.items()}} if log.readings else {}),
        "stoppers": [_outcome_as_json(outcome) for outcome in replayed.stoppers],
        **({} if log.replay else {"metrics": {key: vars(of) for key, of in keys.items()}}),
    }


def _outcome_as_json(outcome: Outcome) -> dict[str, Any]:
    stop, (best_step, best_value) = outcome.stop, outcome.best_at_stop or (None, None)
    return {
        "stop_step": stop and stop.step,
        "reason": stop and stop.reason,
        "message": stop and stop.message,
        "best_step_at_stop": best_step,
        "best_value_at_stop": best_value,
        "steps_saved": outcome.steps_saved,
        "given_up": outcome.given_up,
    }


def play_sweep(sources: list[str], config: Mapping[str, Any], hints: Hints, workers: int) -> tuple[list[Examined], int]:
    """The runs that could be read, and the exit status."""
    if policies_outside_a_run(config)[1].monitor is None:
        raise options.no_monitor()
    sweep, read = Sweep(config, workers), list[tuple[str, Replayer]]()
    with progress_bar("Reading the runs") as progress:
        for done, source in enumerate(sources, 1):
            try:
                read.append((source, sweep.add(source, source, hints)))
            except ResultbusError as error:
                complain(error)
            progress(done / len(sources))
    played = [
        Examined(source, Summary(), replayed, None, replayer.tracks.state, run_folder(source), replayer.readings)
        for (source, replayer), replayed in zip(read, sweep.play(), strict=True)
    ]
    return played, 2 * (len(read) < len(sources))


def sweep_lines(played: list[Examined], config: Mapping[str, Any]) -> list[str]:
    """A line for each run, and the outcome."""
    policies = policies_outside_a_run(config)[1]
    monitor = policies.monitor
    runs = [(log.name, log.replay) for log in played if log.replay]
    if monitor is None or not runs:
        return []
    rows = [("Run", "Would stop", "Best by then", "Best of the whole run")]
    for name, run in runs:
        stop = f"at step {run.stop.step} of {run.last_step}, by {run.stop.reason}" if run.stop else "never"
        rows.append((name, stop, at_step(run.best_at_stop), at_step(run.best)))
    total, saved = sum(run.last_step for _, run in runs), sum(run.steps_saved for _, run in runs)
    outcome = [("Steps saved", f"{saved} of {total} ({saved / max(total, 1):.0%})")]
    whole = [(name, run.best.value) for name, run in runs if run.best]
    found = [(name, run.best_at_stop.value) for name, run in runs if run.best_at_stop]
    if whole and found:
        choose = max if monitor.mode == "max" else min
        (winner, best), (instead, reached) = choose(whole, key=itemgetter(1)), choose(found, key=itemgetter(1))
        if reached == best:
            outcome.append(("Winner", f"survives: {instead}, with {monitor.key} {figure(best)}"))
        else:
            outcome.append(
                ("Winner", f"is stopped too early: {winner} would have reached {monitor.key} {figure(best)}")
            )
            outcome.append(
                ("Gives up", f"{figure(monitor.gain(best, reached))}; the best is {figure(reached)}, of {instead}")
            )
    if not saved and policies.stoppers_that(ComparesWithSiblings):
        outcome.append(("Note", "a run can only trail those that came before it or with it, so shuffle a sorted grid"))
    if cut := sum(log.recorded.stop is not None and log.recorded.stop.reason != "max_steps" for log in played):
        outcome.append(
            ("Note", f"{cut} of the runs had been stopped early, so nobody knows what they would have reached")
        )
    if printed := next((log for log in played if monitor.key in log.readings), None):
        outcome.append(("Note", f"{printed.name} was read from {printed.readings[monitor.key]}"))
    return [*table(rows, indent=""), "", *table(outcome, indent="")]
