"""Alerts: stoppers that only tell. A run, `replay` and `watch` all find their episodes here.

An episode begins when an alert's stopper says stop, and ends when it no longer does.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ..common.errors import ConfigError, ResultbusError, in_words, located
from ..common.plain import to_text
from ..trackers.events import STALL, AlertEnded, AlertRaised
from .base import (
    CatchesSignals,
    ComparesWithSiblings,
    KeepsTime,
    Policy,
    Stop,
    call,
    has_own_metric,
    highest_priority_stop,
    listeners_of,
    with_named_members,
)
from .stoppers.gate import GatedStopper
from .stoppers.stall import NoticesSilence

Change = AlertRaised | AlertEnded


class Episodes:
    """Asks the `stoppers` of a config's `alert`, and says when an episode begins or ends."""

    def __init__(self, stoppers: Sequence[Any]) -> None:
        self.stoppers = [each for each in stoppers if not isinstance(each, NoticesSilence)]
        """Those that can be asked about a step."""
        self._by_rule = _by_rule(self.stoppers)
        self._latest: dict[str, Change] = {}
        self._reached = 0
        self._muted: set[str] = set()
        """The rules that have told of steps up to `_reached`, which are now being trained again."""

    def recall(self, latest: Mapping[str, Change], reached: int) -> None:
        """Go on from earlier jobs, which have `reached` a step, and whose `latest` event of each rule is given."""
        self._latest, self._reached = dict(latest), reached

    def resume(self, step: int) -> None:
        """The steps after `step` are trained again. What has been told of them is not told again."""
        self._muted = {rule for rule, last in self._latest.items() if type(last) is AlertRaised or last.step > step}

    def roll_back(self) -> None:
        """The run has other weights now, so what comes is news. The stoppers have lost the trouble, and fall silent."""
        self._muted.clear()

    def go_back(self, step: int) -> None:
        """The run has chosen to drop its training from `step` on. So what comes now is news."""
        self._muted.clear()
        self._reached = step - 1
        for stopper in with_named_members(self.stoppers):
            call(Policy.forget_from, stopper, step)

    def ask(self, step: int, *, is_of_loop: bool = True) -> list[Change]:
        """What has changed with `step`. Unless that `is_of_loop`, it is only a value's, and may count batches."""
        if step > self._reached and is_of_loop:
            self._reached = step
            self._muted.clear()
        changes: list[Change] = []
        for rule, stopper in self._by_rule.items():
            stop = _answer_of(stopper, step if is_of_loop or has_own_metric(stopper) else 0)
            if rule in self._muted and step <= (self._reached if is_of_loop else self._latest[rule].step):
                continue
            is_open = type(self._latest.get(rule)) is AlertRaised
            if stop is not None and not is_open:
                onset = None if stop.onset is None else int(stop.onset)
                changes.append(AlertRaised(step, rule, to_text(stop.reason), to_text(stop.message), onset))
            elif stop is None and is_open and not _awaits_its_check(stopper, step):
                changes.append(AlertEnded(step, rule))
        for change in changes:
            self._latest[change.rule] = change
        return changes


def require_fit_to_tell(stoppers: Sequence[Any]) -> None:
    """Raise `ConfigError` for an entry of `alert` that would act on the run, or that could not tell."""
    require_stalls_alone(stoppers)
    if sum(isinstance(stopper, NoticesSilence) for stopper in stoppers) > 1:
        raise ConfigError(f"takes only one `{STALL}`")
    for index, stopper in enumerate(stoppers):
        for member in with_named_members([stopper]):
            if isinstance(member, CatchesSignals):
                problem = "would take the job's signals and then not stop it"
            elif isinstance(member, ComparesWithSiblings):
                problem = "takes part in a sweep's race, where a run that trails has to stop"
            elif isinstance(member, KeepsTime) and (member.reserve is not None or _waits_for_epochs(member)):
                problem = "plans a stop with `reserve` or `interval`, where an alert needs only a `duration`"
            else:
                continue
            raise ConfigError(f"this {type(member).__name__} {problem}; it belongs under `stop`", index)


def require_stalls_alone(stoppers: Sequence[Any]) -> None:
    """Raise `ConfigError` for a stall inside another stopper, which is not asked while the job hangs."""
    for index, stopper in enumerate(stoppers):
        if any(isinstance(member, NoticesSilence) for member in list(with_named_members([stopper]))[1:]):
            raise ConfigError(f"`{STALL}` has to be an entry of its own, without `min_steps` or `check_every`", index)


def refuse_stall(stoppers: Sequence[Any]) -> None:
    """Raise `ConfigError` for a stall among the `stoppers` of a run or a replay."""
    with located("stop"):
        if any(isinstance(member, NoticesSilence) for member in with_named_members(stoppers)):
            raise ConfigError(
                f"a job that hangs cannot stop itself. Put `{STALL}` under `alert` to be told, or give it to "
                "`resultbus watch`, which can end the job"
            )


def _waits_for_epochs(timer: object) -> bool:
    return getattr(timer, "interval", None) == "epoch"


def _by_rule(stoppers: Sequence[Any]) -> dict[str, Any]:
    """Each under a name by which a later job knows it, even if the list or the settings have changed."""
    named: dict[str, Any] = {}
    counts = Counter[str]()
    for stopper in stoppers:
        kinds = [getattr(each, "__name__", type(each).__name__) for each in with_named_members([stopper])]
        name = " ".join([*kinds, *(listener.selection.key for listener in listeners_of([stopper]))])
        counts[name] += 1
        named[name if counts[name] == 1 else f"{name} {counts[name]}"] = stopper
    return named


def _answer_of(stopper: Any, step: int) -> Stop | None:
    """An alert must neither end the run nor fail unnoticed. So its failure is what it tells."""
    try:
        return highest_priority_stop([stopper(step)])
    except Exception as error:
        cause = error if isinstance(error, ResultbusError) else in_words(error)
        return Stop(step, "broken_alert", f"An alert does not work: {cause}")


def _awaits_its_check(stopper: Any, step: int) -> bool:
    """Whether it is silent only because of a `check_every`."""
    gates = (each for each in with_named_members([stopper]) if isinstance(each, GatedStopper) and each.check_every)
    return any(_answer_of(gate.verdict, step) for gate in gates)
