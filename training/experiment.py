"""Holding a job against the record of its run's experiment, and journaling what the job is."""

import os
import re
import sys
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..common.errors import ConfigError
from ..common.oversize import ADDRESS, NOT_FINITE, NOTE, comparable
from ..common.plain import to_plain, to_text
from ..common.secrets import HIDDEN, may_stand_for, without_secrets
from ..common.settings.checks import as_list
from ..common.text import matches
from ..listeners.selection import MetricSelection
from ..trackers.base import ResultTracker
from ..trackers.events import OWN_PREFIX, ExperimentDescribed, MetricsLogged, ParamsLogged, frozen, is_of_script
from ..trackers.journal.format import read_from
from ..trackers.journal.state import RunState
from ..trackers.values import to_params
from .config.models import RunConfig

_MOST_LISTED = 10
_NOT_SET = "not set"
# Scripts log all their arguments, and facts about the job among them. This matches the last part of such a key, in
# lower case and with letters alone.
_OF_THE_JOB = re.compile(
    ".*(attempt|command|device|git(commit|hash|sha|branch)|gpu|host|job|restart|resum|slurm|uuid|verbose|wandb|workers).*"
    "|.*(timestamp|time|seconds|duration|url)|(created|started|start|master|tmp|temp(dir|path)|cache|dist[bu]).*"
    "|(local|global|node)?rank|worldsize|(n|num)?nodes|pid|port|commit|date|now|name|id|tags?|notes?|version|dir"
    "|(n|num|max|total|last|train)*(epochs?|steps?|iters|iterations)"
    "|(out|output|log|logging|print|save|run|exp|experiment|work|checkpoint|ckpt|results?)"
    "(dir|folder|path|root|file|name|id|every|steps|interval|freq|frequency|level)?"
)
_SHOWN = 60


def describe(config: RunConfig, params: object, monitor: MetricSelection | None) -> ExperimentDescribed:
    """What a job with this `config` and these validated `params` says that it is, before any framework is known."""
    source = config.from_checkpoint
    script = getattr(sys.modules.get("__main__"), "__file__", None) or os.environ.get("JPY_SESSION_NAME")
    return ExperimentDescribed(
        step=0,
        monitor=None if monitor is None else frozen(to_plain(monitor.settings())),
        params=frozen(to_params(params, None)),
        script=None if script is None else _absolute(script),
        place=to_text(config.dir),
        source=_absolute(source) if isinstance(source, Path) else source,
    )


@dataclass(frozen=True)
class Precedent:
    """What earlier jobs have bound a run to. `name` is its folder or URL. `logged` has each param's values, as text."""

    name: str
    record: ExperimentDescribed
    logged: Mapping[str, Collection[str]] = field(repr=False)

    @classmethod
    def of(cls, name: str, journal: Path, state: RunState) -> "Precedent | None":
        """None unless the run has a result. Until then, any job may make of it what it likes."""
        if state.experiment is None:
            return None
        # A fork has a checkpoint before it has trained.
        has_trained = state.last_loop is not None if state.config.get("keep_step") else state.has_trained
        keys = (key for event, _ in read_from(journal, 0) if type(event) is MetricsLogged for key in event.metrics)
        if not has_trained and not any(map(is_of_script, keys)):
            return None
        logged = {key: {_text(value)} for key, value in state.params.items()}
        for _, replaced in state.replaced_params:
            for key, value in replaced.items():
                logged[key].add(_text(value))
        return cls(name, state.experiment, logged)

    def admit(self, own: ExperimentDescribed, may_change: Collection[str]) -> None:
        """Raise `ConfigError` unless the job that is `own` may start. One without params may have come to look."""
        if own.params:
            self.compare_params(own, may_change)

    def compare_params(self, own: ExperimentDescribed, may_change: Collection[str]) -> None:
        """Raise `ConfigError` if the config's params differ from the run's, but for those that `may_change`."""
        earlier = self.record.params
        pairs = {key: (_text_in(earlier, key), _text_in(own.params, key)) for key in {**earlier, **own.params}}
        self._refuse("params", pairs, may_change)

    def compare_settings(self, settings: Mapping[str, Any], may_change: Collection[str], whose: str) -> None:
        """Likewise for a framework's. One that only its newer version has is no difference."""
        pairs: dict[str, tuple[str, str]] = {}
        for key, value in settings.items():
            if key in self.record.settings:
                if key in self.record.params or not self.has_had(key, value):  # Of an earlier phase.
                    pairs[key] = _text(self.record.settings[key]), _text(value)
            elif key not in self.record.params:  # Earlier releases stored them only as params.
                pairs |= self._pair_of_logged(key, value)
        self._refuse(f"settings of {whose}", pairs, may_change)

    def compare_logged(self, params: Mapping[str, Any], may_change: Collection[str]) -> None:
        """Likewise for those that the script has logged by itself."""
        pairs: dict[str, tuple[str, str]] = {}
        for key, value in params.items():
            # Data is often copied to a disk of each job's own.
            ends = {Path(text.strip("'")).name for text in self.logged.get(key, ()) if text.startswith("'/")}
            is_same_file = isinstance(value, str) and Path(value).is_absolute() and Path(value).name in ends
            if not is_of_the_job(key) and not is_same_file:
                pairs |= self._pair_of_logged(key, value)
        self._refuse("params", pairs, may_change)

    def require_any_logged(self, params: Mapping[str, Any], may_change: Collection[str]) -> None:
        """Raise `ConfigError` if a job has logged none of the run's params."""
        own = {key: values for key, values in self.logged.items() if not is_of_the_job(key)}
        if own.keys().isdisjoint(params):
            self._refuse("params", {key: (min(values), _NOT_SET) for key, values in own.items()}, may_change)

    def has_had(self, key: str, value: object) -> bool:
        """Whether the param has had this value, in any phase of the run."""
        return any(_may_be_same(earlier, _text(value)) for earlier in self.logged.get(key, ()))

    def _pair_of_logged(self, key: str, value: object) -> dict[str, tuple[str, str]]:
        """A script may log another value for each phase of its training, so any that the run has had will do."""
        earlier = self.logged.get(key, ())
        is_new = earlier and not self.has_had(key, value)
        return {key: (" and ".join(sorted(earlier)), _text(value))} if is_new else {}

    def _refuse(self, what: str, pairs: Mapping[str, tuple[str, str]], may_change: Collection[str]) -> None:
        keys = [key for key, pair in pairs.items() if not _may_be_same(*pair) and not matches(key, may_change)]
        if not keys:
            return
        listed = [_in_words(key, *pairs[key]) for key in keys[:_MOST_LISTED]]
        if len(keys) > _MOST_LISTED:
            listed.append(f"and so for {', '.join(keys[_MOST_LISTED:])}")
        raise ConfigError(
            f"the run in {self.name} was trained with other {what}: {'; '.join(listed)}. For another experiment, give "
            f"another `dir`. To go on with this one, set `may_change: [{', '.join(keys[:_MOST_LISTED])}]`"
        )


class Experiment:
    """A job's own `record`, which it journals on `tracker`. Ranks may log different params, so rank 0's count.

    `find_rates` gives the learning rates that the registered optimizers have now.
    """

    def __init__(
        self,
        tracker: ResultTracker,
        record: ExperimentDescribed,
        precedent: Precedent | None,
        may_change: Collection[str],
        find_rates: Callable[[], Collection[float]],
        *,
        is_main: bool,
    ) -> None:
        self.record = record
        self.precedent = precedent
        self._tracker = tracker
        self._may_change = may_change
        self.logged: dict[str, Any] = {}
        """The latest value of each param that this job has logged."""
        self.source_params: Mapping[str, Any] | None = None
        """If this job begins a fork, the params of the run that it forks."""
        self._find_rates = find_rates
        self._is_to_be_compared = is_main
        self._has_settings = False

    @property
    def is_same_script(self) -> bool:
        """Whether the run was trained by a script of this one's name, as far as is known."""
        own, theirs = self.record.script, self.precedent and self.precedent.record.script
        return not own or not theirs or Path(own).name == Path(theirs).name

    @property
    def changed_params(self) -> list[str]:
        """The keys of the params and settings so far whose values the run has never had, or its source had not."""
        if (source := self.source_params) is not None:
            return [key for key, value in self.logged.items() if _text_in(source, key) != _text(value)]
        earlier = self.precedent
        if earlier is None:
            return []
        return [key for key, value in self.logged.items() if key in earlier.logged and not earlier.has_had(key, value)]

    def announce(self) -> None:
        """Journal the record, and log its params."""
        self._tracker.bus.subscribe(self._hear, ParamsLogged)
        if self.precedent is not None:  # Until a framework says otherwise.
            self.record = replace(self.record, settings=self.precedent.record.settings)
        self._tracker.emit(replace(self.record, time=time.time()))
        self._tracker.log_params(self.record.params)

    def add_settings(self, settings: Mapping[str, Any], whose: str, free: Iterable[str] = ()) -> None:
        """Take in the flat `settings` of a framework, and log them as params, where the user's own win.

        Raises `ConfigError` if the run was trained with others, but for those that match a pattern among `free`.
        """
        settings = without_secrets(dict(settings))  # As the record will have them.
        if self.precedent is not None and not self._has_settings:  # A script's later phases may have any.
            # A param that may change takes along the settings of its name, as `lr` does `optimizer/learning_rate`.
            names = {_name_of(key) for key in (*self._may_change, *self.logged) if matches(key, self._may_change)}
            following = [key for key in settings if _name_of(key) in names]
            self.precedent.compare_settings(settings, [*self._may_change, *following, *free], whose)
        self._has_settings = True
        users_own = self.logged.keys() - self.record.settings.keys() | self.record.params.keys()
        new = {key: value for key, value in settings.items() if _text_in(self.logged, key) != _text(value)}
        if any(_text_in(self.record.settings, key) != _text(value) for key, value in settings.items()):
            self.record = replace(self.record, settings=frozen({**self.record.settings, **settings}), time=time.time())
            self._tracker.emit(self.record)
        self._tracker.log_params({key: value for key, value in new.items() if key not in users_own})

    def require_same(self) -> None:
        """Raise `ConfigError` if this is another experiment. Call it when the script reaches a loop.

        Only then has it logged its params. And a job without params may open any run, but not train it. Once this
        has passed, what the script logs is part of the run.
        """
        self.compare()
        self._is_to_be_compared = False

    def compare(self) -> None:
        """Like :meth:`require_same`, for a script that may have more params to log."""
        precedent = self.precedent
        if precedent is None or not self._is_to_be_compared:
            return
        precedent.compare_params(self.record, self._may_change)
        known = self.record.params.keys() | self.record.settings.keys()
        rates = set(map(repr, self._find_rates()))
        logged = {key: value for key, value in self.logged.items() if key not in known}
        logged = {key: value for key, value in logged.items() if not _shows_rate(key, value, rates)}
        precedent.compare_logged(logged, self._may_change)
        if not self.is_same_script:
            precedent.require_any_logged(self.logged, self._may_change)

    def _hear(self, event: ParamsLogged) -> None:
        if f"{OWN_PREFIX}/dir" not in event.params:
            self.logged.update(event.params)


def is_of_the_job(key: str) -> bool:
    """Whether a param of this name seems to be a fact about the job, and not about what it trains."""
    name = re.sub("[^a-z]", "", re.split("[/.]", key)[-1].lower())
    return _OF_THE_JOB.fullmatch(name) is not None or key.lower().startswith(("slurm", "wandb", "git/", "hydra/"))


def _may_be_same(then: str, now: str) -> bool:
    """A mask stands for anything. One job may know a value as a secret that another, or an earlier release, did not."""
    if then.count(HIDDEN) == now.count(HIDDEN):
        return then == now
    masked, other = sorted([then, now], key=lambda text: -text.count(HIDDEN))
    if not masked.strip("*'[], "):
        return True
    # Within a longer text a secret is part of one word. More stars in a prompt are a change.
    words, others = masked.split(), other.split()
    return len(words) == len(others) and all(map(may_stand_for, words, others))


def _in_words(key: str, then: str, now: str) -> str:
    """Long values are shown from a little before where they differ. Of the longest there is only a checksum."""
    if NOTE.search(then) and NOTE.search(now):
        return f"{key} has changed"
    if then.count(HIDDEN) != now.count(HIDDEN) and _NOT_SET not in (then, now):
        return f"{key} has changed"  # What is masked in the one may be in clear in the other.
    same = len(os.path.commonprefix([then, now]))  # noqa: RUF071 - they are no paths
    start = 0 if same < _SHOWN // 2 or max(len(then), len(now)) <= _SHOWN else same - _SHOWN // 3
    then, now = ("..." * bool(start) + text[start : start + _SHOWN] for text in (then, now))
    return f"{key} was {then}, and is now {now}"


def _shows_rate(key: str, value: object, rates: Collection[str]) -> bool:
    """A script may log the rate of an optimizer that has been loaded, or that optimizer as a whole."""
    shown = re.findall(r"\blr: (\S+)", value) if isinstance(value, str) else []
    if "lr" in _name_of(key).split("_"):
        shown += map(repr, as_list(value))
    return any(rate in rates for rate in shown)


def _name_of(key: str) -> str:
    return re.split("[/.]", key)[-1].replace("learning_rate", "lr")


def _text_in(params: Mapping[str, Any], key: str) -> str:
    return _NOT_SET if params.get(key, {}) == {} else _text(params[key])


def _text(value: Any) -> str:
    """The same for values that are equal, also after the way through a journal or into another process."""
    return _spelt_out(comparable(value))


def _spelt_out(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spelt_out, value))}]"  # pyright: ignore[reportUnknownArgumentType]
    if isinstance(value, dict):
        return f"{{{', '.join(sorted(f'{key}: {_spelt_out(item)}' for key, item in value.items()))}}}"  # pyright: ignore
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return repr(int(value))
    if value in NOT_FINITE:
        return repr(float(value))
    return ADDRESS.sub("", repr(value))


def _absolute(path: str | Path) -> str:
    return to_text(os.path.abspath(path))  # noqa: PTH100 - as a run names its folder
