"""`resultbus replay`: what the policies would have decided on stored logs."""

import os
from collections import deque
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

import typer

from ..common.errors import ResultbusError
from ..common.secrets import redact
from ..listeners.logs.base import Hints, LogError, Reading, Request
from ..listeners.logs.detect import as_path
from ..listeners.logs.reading import Log, Summary, each_run
from ..listeners.series import Point
from ..policies.base import ComparesWithSiblings
from ..policies.build import policies_outside_a_run
from ..policies.offline.replay import Outcome, Replay, Replayer, Sweep
from ..trackers.events import AlertRaised, RolledBack, RunStopped
from ..trackers.journal.format import JOURNAL_NAME
from ..trackers.journal.state import RunState
from . import options
from .output import at_step, complain, figure, listed, progress_bar, reading_lines, say, say_json, table

_MOST_ALERTS = 10


def replay(
    logs: options.Logs,
    config: options.Config = None,
    monitor: options.Monitor = None,
    mode: options.Mode = None,
    patience: options.Patience = None,
    patience_steps: options.PatienceSteps = None,
    min_delta: options.MinDelta = None,
    blowup: options.Blowup = False,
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
    policies = options.PolicyFlags(config, monitor, mode, patience, patience_steps, min_delta, blowup).resolved()
    hints = options.hints(step_column, pattern)
    if workers is not None:
        sources = each_run(logs)
        played = _play_sweep(sources, policies, hints, workers)
        if as_json:
            for log in played:
                say_json(_as_json(log))
        else:
            say(*_sweep_lines(played, policies))
        raise typer.Exit(2 if len(played) < len(sources) else 0)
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
        elif log.replay:
            say(log.name, *_replay_lines(log, log.replay, policies["stop"]))
        else:
            say(log.name, *_summary_lines(log))
    raise typer.Exit(status)


@dataclass(frozen=True)
class Examined:
    """What was found in one log. Without a policy there is no `replay`.

    `recorded` is what a run of resultbus really did, and `folder` is its run folder, if the log is in one.
    """

    name: str
    summary: Summary
    replay: Replay | None
    recorded: RunState
    folder: Path | None
    readings: dict[str, Reading]
    """Only a printed log has any."""

    @property
    def on_disk(self) -> list[int] | None:
        """The steps of the run's checkpoints that are in its folder now. None for a log without a folder."""
        if self.folder is None:
            return None
        return sorted(step for step, path in self.recorded.checkpoints.items() if (self.folder / path).is_dir())


def examine(source: str, config: Mapping[str, Any], hints: Hints) -> Examined:
    """With a monitored metric, only what the policies need is read. Otherwise the log is summarised."""
    replayer = Replayer(config)
    summary = Summary()
    with progress_bar(f"Reading {source}") as progress:
        request = Request(replayer.keys, bool(replayer.keys), progress=progress, marks_void=True, in_bulk=True, **hints)
        log = Log(source, request)
        events = log.read() if request.only else summary.noting(log.read())
        if not has_policy(config):
            deque(events, maxlen=0)
            if not summary.keys and not summary.has_media:
                raise LogError(f"{log.name}: holds no metric")
            return Examined(log.name, summary, None, summary.state, run_folder(source), request.readings)
        replay = replayer.run(log, events, progress)
    return Examined(log.name, summary, replay, replayer.tracks.state, run_folder(source), request.readings)


def has_policy(config: Mapping[str, Any]) -> bool:
    """Whether there is anything to replay."""
    policies = policies_outside_a_run(config)[1]
    has_stoppers = policies.stoppers or policies.alerts
    return bool(policies.monitored_keys or has_stoppers or _has_checkpoint_rules(config.get("checkpoints")))


def run_folder(source: str) -> Path | None:
    """The run folder that `source` names, or whose journal it names."""
    path = as_path(source)
    folder = path.parent if path.name == JOURNAL_NAME else path
    return folder if os.path.isfile(folder / JOURNAL_NAME) else None  # noqa: PTH113 - it never raises


def _has_checkpoint_rules(section: Any) -> bool:
    """Whether a config says what to save or keep. How that is written decides nothing."""
    return bool(section) and bool("save" in section or "keep" in section or section.get("pending"))


def _replay_lines(log: Examined, replayed: Replay, entries: list[Any]) -> list[str]:
    """A run of ours has made decisions of its own. There the simulated ones must not be taken for those."""
    is_own = log.folder is not None or bool(log.recorded.stop or log.recorded.checkpoints)
    stops, keeps = ("Would stop", "Would keep") if is_own else ("Stop", "Checkpoints")
    rows: list[tuple[str, str]] = []
    if replayed.metric is not None:
        rows.append(("Best", f"{replayed.metric} {at_step(replayed.best)}, of {replayed.evaluations} evaluations"))
    stop, rollback = replayed.stop, replayed.next_rollback
    if rollback is not None:
        rows += [("Would go back", _rollback_in_words(rollback)), ("After that", "the log cannot tell")]
    elif stop is not None:
        rows += [(stops, f"at step {stop.step} of {replayed.last_step}"), ("Why", f"{stop.reason}: {stop.message}")]
        share = replayed.steps_saved / max(replayed.last_step, 1)
        rows.append(("Steps saved", f"{replayed.steps_saved} ({share:.0%})"))
        if replayed.metric is not None:
            best_by_then = at_step(replayed.best_at_stop)
            rows.append(("Gives up", f"{figure(replayed.given_up)}; the best by then is {best_by_then}"))
    elif entries or replayed.rollbacks:
        rows.append((stops, f"never, in {replayed.last_step} steps"))
    rows += [("Would alert" if is_own else "Alert", _at_step(alert)) for alert in replayed.alerts[:_MOST_ALERTS]]
    if later := replayed.alerts[_MOST_ALERTS:]:
        rows.append(("", f"and again at {listed(alert.step for alert in later)}"))
    rows.append((keeps, listed(replayed.kept_checkpoints)))
    if len(entries) > 1:
        rows += [(f"stop.{index} alone", _in_a_line(outcome)) for index, outcome in enumerate(replayed.stoppers)]
    for key, reading in log.readings.items():
        rows += [("Read from", f"{reading.lines} for {key}, such as: {reading.example}"), ("Step", reading.step)]
    return table(rows + _recorded_rows(log))


def _recorded_rows(log: Examined) -> list[tuple[str, str]]:
    """What a run of ours really did."""
    rows = [("It went back", _rollback_in_words(each)) for each in log.recorded.rollbacks]
    stop = log.recorded.stop
    if stop is not None:
        rows.append(("It stopped", _at_step(stop)))
    rows += [("It alerted", _at_step(alert)) for alert in log.recorded.alerts.values()]
    kept = log.recorded.checkpoints
    on_disk = log.on_disk
    if kept or (log.replay and on_disk is not None):
        gone = () if on_disk is None else kept.keys() - on_disk
        remark = f"; no longer on disk: {listed(gone)}" if gone else ""
        rows.append(("It kept", listed(kept) + remark))
    return rows


def _at_step(event: RunStopped | AlertRaised) -> str:
    return f"at step {event.step}; {event.reason}: {event.message}"


def _rollback_in_words(event: RolledBack) -> str:
    return f"at step {event.step}, to the weights of step {event.target}; {event.reason}: {event.message}"


def _in_a_line(outcome: Outcome) -> str:
    stop = outcome.stop
    if stop is None:
        return "never stops"
    cost = f"saves {outcome.steps_saved} steps, gives up {figure(outcome.given_up)}"
    return f"stops at step {stop.step}, {cost}; {stop.reason}: {stop.message}"


def _summary_lines(log: Examined) -> list[str]:
    summary = log.summary
    rows: list[tuple[str, ...]] = [("Key", "Values", "Steps", "Lowest", "Highest", "Last")]
    for key, values in summary.keys.items():
        figures = map(figure, (values.lowest, values.highest, values.last))
        rows.append((key, str(values.count), f"{values.first_step} to {values.last_step}", *figures))
    decided: list[tuple[str, str]] = []
    state = summary.state
    if state.standing and state.best:
        decided.append(("Its best", f"{state.standing.metric} {at_step(Point(*state.best))}"))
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
        **({"rollbacks": list(map(asdict, log.recorded.rollbacks))} if log.recorded.rollbacks else {}),
        **({"next_rollback": asdict(replayed.next_rollback)} if replayed.next_rollback else {}),
        **({} if log.on_disk is None else {"checkpoints_on_disk": log.on_disk}),
        **({"read_from": {key: vars(of) for key, of in log.readings.items()}} if log.readings else {}),
        "stoppers": [_outcome_as_json(outcome) for outcome in replayed.stoppers],
        "alerts": [{"step": each.step, "reason": each.reason, "message": each.message} for each in replayed.alerts],
        **({} if log.replay else {"metrics": {key: vars(of) for key, of in keys.items()}}),
    }


def _outcome_as_json(outcome: Outcome) -> dict[str, Any]:
    stop = outcome.stop
    best_step, best_value = outcome.best_at_stop or (None, None)
    return {
        "stop_step": stop.step if stop else None,
        "reason": stop.reason if stop else None,
        "message": stop.message if stop else None,
        "best_step_at_stop": best_step,
        "best_value_at_stop": best_value,
        "steps_saved": outcome.steps_saved,
        "given_up": outcome.given_up,
    }


def _play_sweep(sources: list[str], config: Mapping[str, Any], hints: Hints, workers: int) -> list[Examined]:
    """The runs that could be read. Each of the others gets a message."""
    if policies_outside_a_run(config)[1].monitor is None:
        raise options.no_monitor()
    sweep = Sweep(config, workers)
    read: list[tuple[str, Replayer]] = []
    with progress_bar("Reading the runs") as progress:
        for done, source in enumerate(sources, 1):
            try:
                read.append((source, sweep.add(source, source, hints)))
            except ResultbusError as error:
                complain(error)
            progress(done / len(sources))
    return [
        Examined(redact(source), Summary(), replayed, replayer.tracks.state, run_folder(source), replayer.readings)
        for (source, replayer), replayed in zip(read, sweep.play(), strict=True)
    ]


def _sweep_lines(played: list[Examined], config: Mapping[str, Any]) -> list[str]:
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
    total = sum(run.last_step for _, run in runs)
    saved = sum(run.steps_saved for _, run in runs)
    outcome = [("Steps saved", f"{saved} of {total} ({saved / max(total, 1):.0%})")]
    whole = [(name, run.best.value) for name, run in runs if run.best]
    found = [(name, run.best_at_stop.value) for name, run in runs if run.best_at_stop]
    if whole and found:
        choose = max if monitor.mode == "max" else min
        winner, best = choose(whole, key=itemgetter(1))
        instead, reached = choose(found, key=itemgetter(1))
        if reached == best:
            outcome.append(("Winner", f"survives: {instead}, with {monitor.key} {figure(best)}"))
        else:
            outcome += [
                ("Winner", f"is stopped too early: {winner} would have reached {monitor.key} {figure(best)}"),
                ("Gives up", f"{figure(monitor.gain(best, reached))}; the best is {figure(reached)}, of {instead}"),
            ]
    if not saved and policies.stoppers_that(ComparesWithSiblings):
        outcome.append(("Note", "a run can only trail those that came before it or with it, so shuffle a sorted grid"))
    if cut := sum(log.recorded.stop is not None and log.recorded.stop.reason != "max_steps" for log in played):
        outcome.append(
            ("Note", f"{cut} of the runs had been stopped early, so nobody knows what they would have reached")
        )
    if printed := next((log for log in played if monitor.key in log.readings), None):
        outcome.append(("Note", f"{printed.name} was read from {printed.readings[monitor.key]}"))
    return [*table(rows, indent=""), "", *table(outcome, indent="")]
