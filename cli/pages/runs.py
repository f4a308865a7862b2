"""The page of a run or of a sweep: which runs it has, in which order, and with which charts."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...listeners.logs.reading import each_run
from ...listeners.logs.runs import Entrant, differing_params, standings
from ...trackers.events import facts_of
from ..curves import MOST_BUCKETS, MOST_CURVES, STEP, TIME
from ..results import Field, Fields, Group, grouped, meeting
from .media import Gallery
from .page import Page, PageTable, Part, packed, rendered
from .shown_run import Reading, ShownRun
from .tables import Entry, group_names, groups_table, param_values, runs_table, value_column

_MOST_PARAMS = 24
# As many as the page's script has colours. These runs' curves keep more detail than the grey ones behind them.
_LEADING_RUNS = 8
# A bucket takes about 25 bytes of a page.
_BUCKETS_OF_THE_LEADING = 60_000
_BUCKETS_OF_THE_OTHERS = 135_000
_FEWEST_BUCKETS = 8
# The monitored key has a chart that is so many times as wide.
_WIDTH_OF_A_MAIN_CHART = 4
# The buckets that all runs together keep of one key while they are read.
_BUCKETS_IN_MEMORY = 50_000


@dataclass(frozen=True)
class Choice:
    """The flags that ask about the runs' rows."""

    where: Sequence[str] = ()
    group_by: Sequence[str] = ()
    show: Sequence[str] = ()


@dataclass
class RunsPage:
    """Follows the runs of `logs`, and makes their page. Making it again packs only the curves that have changed."""

    logs: list[str]
    reading: Reading
    choice: Choice
    runs: list[ShownRun] = field(default_factory=list[ShownRun], init=False)
    """Those that meet the conditions."""
    problems: list[str] = field(default_factory=list[str], init=False)
    """Unless the refresh was final: the logs and the names that are not there yet, and other tools' bad logs."""
    _all_runs: dict[str, ShownRun] = field(default_factory=dict[str, ShownRun], init=False)
    _group_by: list[Field] = field(default_factory=list[Field], init=False)
    _shown: list[Field] = field(default_factory=list[Field], init=False)
    _packed: dict[object, Part] = field(default_factory=dict[object, Part], init=False)
    _gallery: Gallery = field(default_factory=Gallery, init=False)

    def refresh(self, *, final: bool, progress: Callable[[float], object] = lambda _: None) -> object:
        """Find the runs and read what is new. What it returns changes whenever the page would."""
        sources = each_run(self.logs)
        buckets = min(max(_BUCKETS_IN_MEMORY // len(sources), 64), MOST_BUCKETS)
        known = self._all_runs
        self._all_runs = {source: known.get(source) or ShownRun(source, self.reading, buckets) for source in sources}
        runs = list(self._all_runs.values())
        # A run folder says without being read whether it meets the conditions.
        waiting = {run for run in runs if self.choice.where and run.curves.folder and self.reading.policies is None}

        def read(chosen: list[ShownRun]) -> None:
            for done, run in enumerate(chosen):
                run.refresh(final=final, progress=lambda share, done=done: progress((done + share) / len(chosen)))

        read([run for run in runs if run not in waiting])
        for run in waiting:
            run.look()
        rows = [run.row for run in runs]
        fields = Fields(rows, may_come=not final)
        chosen = set(map(id, meeting(rows, self.choice.where, fields)))
        self._group_by = fields.several(self.choice.group_by, "--group-by")
        self._shown = fields.several(self.choice.show, "--show")
        self.problems = [run.curves.log.problem for run in runs if run.curves.log.problem]
        self.problems += [str(run.error) for run in runs if run.error and not run.curves.folder]
        self.problems += [f"No run has {name!r} yet" for name in dict.fromkeys(fields.awaited)]
        self.runs = [run for run in runs if id(run.row) in chosen and (run.curves.folder or not run.curves.log.problem)]
        read([run for run in self.runs if run in waiting])
        return [(run.source, run.version, run.row.get("status"), dict(run.row.get("tags", {}))) for run in self.runs]

    def page(self, notes: Sequence[str] = ()) -> Page:
        """The tables, a large chart of each monitored metric, its best against each param, and all other keys."""
        entries, places = _ranked(self.runs)
        runs = [entry.run for entry in entries]
        monitored = list(dict.fromkeys(run.metric for run in runs if run.metric))
        params = _differing(entries)[:_MOST_PARAMS]
        scores, charted, keys_left_out = _sorted_keys(runs, monitored)
        groups, members = self._groups(entries)
        group_of = {run: number for number, of_group in enumerate(members) for run in of_group}
        curves = self._curves(runs, places, monitored, charted)
        media, media_left_out = self._gallery.groups({at: runs[at].media for at in _in_turn(runs, places, members)})
        is_simulated = self.reading.policies is not None
        job = runs[0].curves.state.job if len(runs) == 1 else None
        title = runs[0].name if len(runs) == 1 else f"{len(runs)} runs"
        body = rendered(
            "runs_page",
            title=title,
            notes=notes,
            runs=runs_table(entries, params, scores, self._shown, is_simulated=is_simulated),
            groups=groups_table(groups, members, scores, self._shown) if groups else None,
            is_simulated=is_simulated,
            param_charts={metric: _params_by_sweep(metric, params, entries) for metric in monitored},
            charted=charted,
            keys_left_out=keys_left_out,
            media=media,
            media_left_out=media_left_out,
            origin=None if job is None else PageTable([], list(facts_of(job).items())),
        )
        described = [
            {
                "id": run.name,
                "name": name,
                "place": places[at],
                "sweep": sweep,
                "group": group_of.get(run),
                "metric": run.metric,
                "best": run.best.value if run.best else None,
                "curves": curves[at].name,
            }
            for at, (name, run, sweep, _) in enumerate(entries)
        ]
        data = {
            "x": self.reading.x,
            "runs": described,
            "groups": group_names(groups),
            "params": [(key, _axis_of(param_values(key, entries))) for key in params],
        }
        return Page(title, body, data, list(dict.fromkeys([*curves, *self._gallery.parts.values()])))

    def _groups(self, entries: list[Entry]) -> tuple[list[Group[Any]], list[list[ShownRun]]]:
        if not self._group_by:
            return [], []
        # A copy does not count beside its original, whose name in this report is the short one.
        rows = [run.row | {"run": name, "copy_of": copy_of or None, "shown": run} for name, run, _, copy_of in entries]
        groups: list[Group[Any]] = grouped(rows, self._group_by)
        return groups, [[row["shown"] for row in group.rows] for group in groups]

    def _curves(
        self, runs: list[ShownRun], places: dict[int, int], monitored: list[str], charted: list[str]
    ) -> list[Part]:
        """A part for each run. Together they stay within the page's budget."""
        widths = dict.fromkeys(monitored, _WIDTH_OF_A_MAIN_CHART) | dict.fromkeys(charted, 1)
        leading = [run for at, run in enumerate(runs) if places[at] < _LEADING_RUNS]
        others = [run for run in runs if run not in leading]
        if self._group_by or not others:  # The runs of a band must be thinned alike.
            few = many = _buckets_within(_BUCKETS_OF_THE_LEADING + _BUCKETS_OF_THE_OTHERS, runs, widths)
        else:
            few = _buckets_within(_BUCKETS_OF_THE_OTHERS, others, widths)
            many = _buckets_within(_BUCKETS_OF_THE_LEADING, leading, widths)
        earlier, self._packed = self._packed, {}
        for run in runs:
            buckets = many if run in leading else few
            wanted = tuple((key, buckets * width) for key, width in widths.items() if key in run.curves.latest)
            identity = (run, run.version, wanted)
            self._packed[identity] = earlier.get(identity) or _packed_curves(run, wanted)
        return list(self._packed.values())


def _ranked(runs: list[ShownRun]) -> tuple[list[Entry], dict[int, int]]:
    """The runs in the table's order, and each one's place in the queue for a colour, which takes the sweeps in turn."""
    names = _short_names([run.name for run in runs])
    ranking = standings(
        [
            Entrant(run.name, run.sweep, run.curves.state.started, run.best and run.best.value, run.row.get("mode"))
            for run in runs
        ]
    )
    entries = [
        Entry(names[position], runs[position], sweep, "" if original is None else names[original])
        for position, sweep, original in ranking
    ]
    firsts = {entry.sweep: at for at, entry in reversed(list(enumerate(entries)))}
    queue = sorted(range(len(runs)), key=lambda at: (entries[at].run.best is None, at - firsts[entries[at].sweep]))
    return entries, {at: place for place, at in enumerate(queue)}


def _in_turn(runs: list[ShownRun], places: dict[int, int], members: list[list[ShownRun]]) -> list[int]:
    """The numbers of the runs by their places, but first the best of each group, then its second, and so on."""
    turns = {run: turn for of_group in members for turn, run in enumerate(of_group)}
    return sorted(places, key=lambda at: (turns.get(runs[at], len(runs)), places[at]))


def _short_names(names: list[str]) -> list[str]:
    """The names without the folders that all have in common, and numbered if two are the same."""
    paths = [name.rstrip("/").split("/") for name in names]
    while paths and all(len(path) > 1 and path[0] == paths[0][0] for path in paths):
        paths = [path[1:] for path in paths]
    short = ["/".join(path) for path in paths]
    counts = Counter(short)
    return [name if counts[name] == 1 else f"{name} ({index + 1})" for index, name in enumerate(short)]


def _differing(entries: list[Entry]) -> list[str]:
    return differing_params([(entry.run.row.get("params", {}), bool(entry.run.curves.latest)) for entry in entries])


def _sorted_keys(runs: list[ShownRun], monitored: list[str]) -> tuple[list[str], list[str], int]:
    """The keys that have one value in each run, such as test scores; those that get a chart; and how many are left."""
    having: dict[str, list[ShownRun]] = {}
    for run in runs:
        for key in run.curves.keys:
            having.setdefault(key, []).append(run)
    scores: list[str] = []
    charted: list[str] = []
    others = [key for key in having if key not in monitored and (key != runs[0].curves.x or key in (STEP, TIME))]
    for key in others:
        # While all are live, the first value of a curve looks like a score.
        if all(_has_one_value(run, key) for run in having[key]) and any(map(_has_ended, having[key])):
            scores.append(key)
        elif all(run.curves.curve(key) or run.metric == key for run in having[key]):
            charted.append(key)
    scores, charted = scores[:MOST_CURVES], charted[:MOST_CURVES]
    return scores, charted, len(others) - len(scores) - len(charted)


def _has_one_value(run: ShownRun, key: str) -> bool:
    curve = run.curves.curve(key)
    return run.curves.latest[key].total == 1 or (curve is not None and curve.is_single)


def _has_ended(run: ShownRun) -> bool:
    return run.row.get("status") != "running"


def _params_by_sweep(metric: str, params: list[str], entries: list[Entry]) -> list[tuple[int | None, list[str]]]:
    """For each sweep that ranks by `metric`, the params to chart its bests against. It has no number if it is alone."""
    are_several = len({entry.sweep for entry in entries} - {None}) > 1
    sweeps: dict[int | None, list[Entry]] = {}
    for entry in entries:
        if entry.run.metric == metric:
            sweeps.setdefault(entry.sweep if are_several else None, []).append(entry)
    found: list[tuple[int | None, list[str]]] = []
    for sweep, members in sweeps.items():
        with_best = [entry.run.row["params"] for entry in members if entry.run.best]
        differing = set(_differing(members))
        if keys := [key for key in params if key in differing and sum(key in each for each in with_best) > 1]:
            found.append((sweep, keys))
    return found


def _axis_of(values: list[Any]) -> list[Any]:
    """The runs' values of one param, each as a number if it can be one on a chart, and as its cell."""
    cells = value_column("", values).cells
    return [
        None if value is None else (value if type(value) in (int, float) and abs(value) < 1e300 else None, cell)
        for value, cell in zip(values, cells, strict=True)
    ]


def _buckets_within(budget: int, runs: list[ShownRun], widths: dict[str, int]) -> int:
    """How many a small chart's curves may have. It is a power of two, so that it seldom changes under `--watch`."""
    lengths = Counter(
        (run.curves.latest[key].total, width)
        for run in runs
        for key, width in widths.items()
        if key in run.curves.latest
    )
    buckets = 1 << MOST_BUCKETS.bit_length()
    while buckets > _FEWEST_BUCKETS:
        if sum(min(length, buckets * width) * count for (length, width), count in lengths.items()) <= budget:
            break
        buckets //= 2
    return buckets


def _packed_curves(run: ShownRun, wanted: Sequence[tuple[str, int]]) -> Part:
    """Each key with the numbers of its arrays. Keys that are logged together share some."""
    numbers: dict[bytes, int] = {}
    arrays: list[str] = []
    lines: list[tuple[str, list[int]]] = []
    for key, buckets in wanted:
        line = run.curves.line(key, buckets)
        if line is not None:
            own: list[int] = []
            for each in line if line.counts.sum() > len(line.counts) else line[:2]:
                own.append(numbers.setdefault(each.tobytes(), len(arrays)))
                if own[-1] == len(arrays):
                    arrays.append(packed(each))
            lines.append((key, own))
    return Part.of({"arrays": arrays, "lines": lines, "marks": _marks(run)})


def _marks(run: ShownRun) -> list[tuple[str, float, float, str]]:
    """The kind, the place and the label of each decision on the monitored curve."""
    labelled = [("kept", step, "kept checkpoint") for step in run.kept]
    labelled += [("back", each.step, f"back to step {each.target}: {each.reason}") for each in run.rollbacks]
    labelled += [("alert", each.step, f"alert: {each.reason}") for each in run.curves.state.alerts.values()]
    if run.stop:
        labelled.append(("stop", run.stop.step, f"stop: {run.stop.reason}"))
    if run.best:
        labelled.append(("best", run.best.step, "best"))
    points = run.curves.on_line(run.metric, [step for _, step, _ in labelled]) if run.metric and labelled else []
    at_step = run.curves.x != STEP
    return [
        (kind, x, run.best.value if kind == "best" and run.best else y, f"{label}, step {step}" if at_step else label)
        for (kind, step, label), (x, y) in zip(labelled, points, strict=False)
    ]
