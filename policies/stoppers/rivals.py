"""Which of a run's siblings are its rivals. A live run and `replay_sweep` both ask here."""

import functools
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ...common.errors import report
from ...common.settings.classes import CLASSPATH
from ...common.text import letters, matches
from ...listeners.series import Series
from ...trackers.events import SiblingsSeen
from ...trackers.journal.state import RunState
from ...trackers.journal.sweep import Sweep
from ..base import ChoosesRivals, ComparesWithSiblings

Mark = tuple[float, float]
"""A run's value at a rung, and its best by then."""
Marks = dict[float, Mark]

# These match a flat key in lower case, without its underscores and with slashes for its dots.
_OF_THE_DATA = re.compile(
    "(.*/)?(cv|k|inner|outer|train|val|valid|validation|eval|test|source|target|data)?"
    "(fold|split|data|dataset|datamodule|corpus|task|benchmark|subset|env|environment|game|lang|language|subject)s?"
    "(/?(name|id|idx|index|num|number|path|dir|root|file|version|config|target|type))*"
    "|(.*/)?((train|val|valid|validation|eval|test)/?(file|path|dir|set|csv|json|jsonl)s?|cv)"
)
_FOLD_FOLDER = re.compile(r"fold[-_=]?(\d+)", re.IGNORECASE)
_SEED = re.compile(".*(seeds?|randomstate)")
# They differ between any two runs, and so do not make another setting of one that has another seed.
_OF_THE_JOB = re.compile(
    "name|.*(dir|folder|path|file|host|hostname|timestamp|device|gpu|(run|job|exp|experiment)/?name)"
)
_ENDS_LIKE_THE_JOBS = re.compile(".*(droppath|per(device|gpu)|nameorpath|modelid|pretrained.*|configfile|profile)")
# This matches the key as it is written. Only a whole word counts, since `nhid` and `target_update` are settings.
_WORD_OF_THE_JOB = re.compile(
    r"(.*[\W_])?(?i:(run|job|uu|p)?id|(date|run)?time|date|port)|.*[a-z](Id|ID|Time|Date|Port)"
)
_ONLY_THE_SEED = "only another seed"
# A loop may be a step or so shorter than planned.
_NEARLY = 0.9


class Entrant(NamedTuple):
    """What decides with which others a run is compared."""

    sweep: Sweep | None
    """None for a log that is no run of ours."""
    data: Mapping[str, str]
    """The params in which rivals agree, with their values as text."""
    seeds: Mapping[str, str]
    setting: int
    """A hash of the other params."""
    has_length: bool
    stretch: float | None
    """The length of its loop, as a multiple of the planned one."""


class Rivalry:
    """Chooses the rivals for the `stopper` of a run with these `params`, which may still grow."""

    def __init__(self, stopper: ComparesWithSiblings, params: Mapping[str, Any]) -> None:
        self.stopper = stopper
        self.has_met_rival = False
        self._chooser = stopper if isinstance(stopper, ChoosesRivals) else None
        self.planned_steps = self._chooser.max_steps if self._chooser else None
        self._differences = Counter[str | None]()
        if self._chooser:
            self._chooser.know_params(params)

    def entrant(self, sweep: Sweep | None, state: RunState, planned: int | None) -> Entrant:
        """The run of this `state`, which is to take `planned` steps."""
        if sweep is not None and self.stopper.siblings is not None:
            sweep = sweep._replace(folder="", first_name="")
        data, seeds, setting = split_params(state, self._chooser.same if self._chooser else ())
        last_step = state.last_loop.last_step if state.last_loop else None
        stretch = last_step / planned if last_step and planned and self._chooser else None
        return Entrant(sweep, data, seeds, setting, bool(planned or not self._chooser), stretch)

    def marks_of(self, series: Series, planned: int | None) -> Marks:
        """Those of a sibling that is to take `planned` steps."""
        if self._chooser and planned and planned != self.planned_steps:
            return self._chooser.marks_by_share(series, planned)
        return self.stopper.marks_of(series)

    def sighting(
        self, own: Entrant, others: Iterable[tuple[Entrant, Mark | None]], rung: float, step: int
    ) -> SiblingsSeen:
        """The event for the marks that the rivals among `others` have at `rung`. One that is not as far has None."""
        judged = [(_difference(own, other), mark) for other, mark in others]
        marks = [mark for difference, mark in judged if difference is None and mark is not None]
        self._differences = Counter(difference for difference, _ in judged)
        self.has_met_rival |= None in self._differences
        values = tuple(value for value, _ in marks if not math.isnan(value))
        bests = tuple(best for _, best in marks if not math.isnan(best))
        return SiblingsSeen(self.stopper.listener.selection.key, step, float(rung), values, bests)

    def report_if_alone(self) -> None:
        """Say why none of the runs of the latest sighting was a rival, unless one was a repeat with another seed."""
        if self._differences and _ONLY_THE_SEED not in self._differences:
            reasons = ", ".join(f"{count} with {difference}" for difference, count in self._differences.most_common(3))
            report(f"halving found no rival, which is right only for the first run of its kind. It left out {reasons}")


def split_params(state: RunState, same: Sequence[str]) -> tuple[dict[str, str], dict[str, str], int]:
    """The `data`, `seeds` and `setting` of an :class:`Entrant`. Those that `same` names count as data."""
    by_role: dict[str, dict[str, Any]] = {"data": {}, "seed": {}, "job": {}, "setting": {}}
    for key, value in state.params.items():
        role = _role_of(key, is_flag=isinstance(value, bool))
        by_role["data" if same and matches(key, same) else role][key] = value
    fold = _FOLD_FOLDER.search(state.started.dir.name) if state.started and state.started.dir else None
    if fold and not any("fold" in key.lower() for key in by_role["data"]):  # Only its folder says which it is.
        by_role["data"]["fold"] = fold[1]
    data, seeds = ({key: _text(value) for key, value in by_role[role].items()} for role in ("data", "seed"))
    return data, seeds, hash(_text(by_role["setting"]))


def planned_steps(state: RunState, reached: int | None) -> int | None:
    """The length of a sibling: what it has told its own halving or its loop, or the step at which it has finished."""
    for key, name in state.config.items():
        entry, _, setting = key.rpartition("/")
        if setting in ("type", CLASSPATH) and letters(str(name)).endswith("halving"):
            max_steps = state.config.get(f"{entry}/max_steps")
            if isinstance(max_steps, int | float):
                return int(max_steps)
    if state.last_loop is not None and state.last_loop.last_step is not None:
        return state.last_loop.last_step
    has_run_out = state.is_complete and (state.stop is None or state.stop.reason == "max_steps")
    return reached if has_run_out else None


def _difference(own: Entrant, other: Entrant) -> str | None:
    """What `other` has that makes it no rival, if anything."""
    if own.sweep and other.sweep and own.sweep.script != other.sweep.script:
        return "another script"
    if own.sweep and other.sweep and own.sweep.monitor != other.sweep.monitor:
        return "another monitor"
    if own.sweep != other.sweep:
        return "another place"
    if own.data != other.data:
        return f"another `{min(own.data.items() ^ other.data.items())[0]}`"
    if own.seeds != other.seeds and own.setting == other.setting:
        return _ONLY_THE_SEED
    if not other.has_length:
        return "no known length"
    # Then `max_steps` is untrue of one of them, and at a rung the other run is nearer to its end.
    if own.stretch and other.stretch and other.stretch < _NEARLY * own.stretch:
        return "a shorter loop for its `max_steps`"
    return None


@functools.lru_cache(maxsize=65536)
def _role_of(key: str, *, is_flag: bool) -> str:
    plain = key.lower().replace("_", "").replace("-", "").replace(".", "/")
    if _SEED.fullmatch(plain):
        return "seed"
    if _OF_THE_DATA.fullmatch(plain) and not is_flag:
        return "data"
    is_of_the_job = _OF_THE_JOB.fullmatch(plain) or _WORD_OF_THE_JOB.fullmatch(key)
    return "job" if is_of_the_job and not _ENDS_LIKE_THE_JOBS.fullmatch(plain) else "setting"


def _text(value: Any) -> str:
    """The same for a value as it was logged and as a journal gives it back, and for fold 1 and fold "1"."""
    return json.dumps(value, sort_keys=True, default=str).replace('"', "")
